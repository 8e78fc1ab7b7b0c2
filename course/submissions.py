"""Finding the engine's files in what a student has handed in: a folder or a zip file, nested in any way."""

import io
import zipfile
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO

from gaps import ENGINE_FILES

LARGEST_FILE = 1_000_000  # bytes
MOST_FILES = 100


class Unreadable(Exception):
    """The submission cannot be graded. The message says why."""


def engine_files(submission: Path) -> dict[str, bytes]:
    """Return the content of each Python file in the submission's engine, by name. That includes the student's own."""
    try:
        if submission.is_dir():
            paths = {path.relative_to(submission).as_posix(): path for path in submission.rglob("*.py")}
            return _read_engine({name: partial(io.FileIO, path) for name, path in paths.items() if path.is_file()})
        with zipfile.ZipFile(submission) as archive:
            return _read_engine({name: partial(archive.open, name) for name in archive.namelist()})
    except Unreadable:
        raise
    except Exception as error:  # a damaged or locked archive can raise almost anything
        raise Unreadable(f"It cannot be read as a folder or a zip file: {error}") from None


def _read_engine(openers: dict[str, Callable[[], IO[bytes]]]) -> dict[str, bytes]:
    folders: dict[PurePosixPath, dict[str, str]] = defaultdict(dict)
    for name in openers:
        path = PurePosixPath(name.replace("\\", "/"))
        # An editor's hidden folders, and a virtual environment, may hold files of the same names.
        is_foreign = any(part.startswith(".") or part == "site-packages" for part in path.parts)
        if path.suffix == ".py" and path.stem.isidentifier() and not is_foreign:
            folders[path.parent][path.name] = name

    lab_files = set(ENGINE_FILES) - {"__init__.py"}
    with_lab_files = [folder for folder, files in folders.items() if lab_files & files.keys()]
    candidates = [folder for folder in with_lab_files if folder.name == "engine"] or with_lab_files
    if not candidates:
        raise Unreadable("It has none of the engine's files.")
    if len(candidates) > 1:
        raise Unreadable(f"It has several engines, in {' and '.join(sorted(map(str, candidates)))}. Keep only one.")

    names = folders[candidates[0]]
    if len(names) > MOST_FILES:
        raise Unreadable(f"Its engine has more than {MOST_FILES} files.")
    files = {}
    for file_name, name in names.items():
        with openers[name]() as file:
            files[file_name] = file.read(LARGEST_FILE + 1)
        if len(files[file_name]) > LARGEST_FILE:
            raise Unreadable(f"Its {file_name} is larger than {LARGEST_FILE:,} bytes.")
    return files
