"""Write a workbook in which you build your own minigrad. A file that is already there is never overwritten."""

import argparse
import itertools
import sys
from collections.abc import Collection
from pathlib import Path

from gaps import ENGINE_FILES, SOLUTION, engine_source

sys.path.insert(0, str(SOLUTION))
from checks.catalogue import LABS

# What a workbook gets from the solution's folder as it is.
COPIED = ["README.md", "pytest.ini", "conftest.py", "labs/*.md", "labs/*.svg", "checks/*.py", "milestones/*.py"]


def write_workbook(folder: Path, solved: Collection[str] = ()) -> list[str]:
    """Write each file that the folder lacks, and return their names. `solved` names the engine files with no gaps."""
    files = {f"engine/{name}": engine_source(name, name in solved).encode() for name in ENGINE_FILES}
    for pattern in COPIED:
        files |= {path.relative_to(SOLUTION).as_posix(): path.read_bytes() for path in SOLUTION.glob(pattern)}

    written = []
    for name, content in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with path.open("xb") as file:
                file.write(content)
        except FileExistsError:
            continue
        written.append(name)
    return written


def set_aside(folder: Path, name: str) -> None:
    """Move one of the engine's files to attempts/, under a name that is still free, if it holds any work."""
    path = folder / "engine" / name
    if not path.exists():
        return
    if path.read_bytes() in (engine_source(name, is_solved).encode() for is_solved in (False, True)):
        path.unlink()
        return
    (folder / "attempts").mkdir(exist_ok=True)
    places = (folder / "attempts" / f"{path.stem}_{number}.py" for number in itertools.count(1))
    place = next(place for place in places if not place.exists())
    path.rename(place)
    print(f"Your engine/{name} is now attempts/{place.name}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, metavar="FOLDER", help="a new folder, or a workbook that lacks files")
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument("--solved", action="store_true", help="fill all the gaps")
    choice.add_argument(
        "--take",
        type=int,
        nargs="+",
        default=[],
        choices=range(1, len(LABS) + 1),
        metavar="LAB",
        help="take the solution of these labs, and move your own attempts to the folder attempts/",
    )
    args = parser.parse_args()
    folder: Path = args.folder

    if folder.resolve().is_relative_to(SOLUTION.parent):
        parser.error(f"{folder} is inside the course's own folder. Name a new folder elsewhere.")
    try:
        is_workbook = (folder / "engine").is_dir() or (folder / "checks/catalogue.py").is_file()
        # Hidden files do not count, so that a new git repository is an empty folder.
        if folder.exists() and not is_workbook and any(not path.name.startswith(".") for path in folder.iterdir()):
            parser.error(f"{folder} holds other files, and is not a workbook. Name a new or empty folder.")
        taken = [name for lab in LABS if lab.number in args.take for name in lab.files]
        for name in taken:
            set_aside(folder, name)
        written = write_workbook(folder, ENGINE_FILES if args.solved else taken)
    except OSError as error:
        parser.error(f"cannot write a workbook in {folder}: {error.strerror}. Name another folder.")

    print(f"Wrote {len(written)} {'file' if len(written) == 1 else 'files'} in {folder.resolve()}.")
    if any(f"engine/{name}" not in written for name in ENGINE_FILES):
        print("The files that were already there are unchanged.")
        if args.solved:
            print("For a solved workbook, name a new folder. For one lab's solution, use --take LAB.")
    print(f"Read {folder / 'README.md'}, and run `python -m pytest` in that folder.")


if __name__ == "__main__":
    main()
