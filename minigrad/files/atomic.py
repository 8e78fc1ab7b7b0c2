"""Replacing a file so that a crash at any moment leaves either the whole old file or the whole new one.

Weights, checkpoints, configs and exported models are all written through `replacing`. The new contents go to a draft in
a scratch folder beside the target. The draft is flushed to the disk, and only then renamed to the target. A rename
within one file system is atomic: it has either happened or not.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import sys
import time
from collections.abc import Iterator
from typing import TypeAlias

FilePath: TypeAlias = str | os.PathLike[str]

_PREFIX = ".minigrad-saving-"  # of the name of a scratch folder
_ABANDONED_AFTER_SECONDS = 3600  # a scratch folder this old is taken to be left by a process that was killed
_RETRY_PAUSES = (0.01, 0.03, 0.1, 0.3, 0.6, 1.0, 0.0)  # the seconds to wait after each failed rename on Windows


@contextlib.contextmanager
def replacing(path: FilePath) -> Iterator[str]:
    """Yield the name of a draft file to write to, and move the draft to `path` once the `with` block has finished.

    If the block raises, the draft is removed, and any file at `path` stays as it was.
    """
    # If `path` is a symbolic link, the file that it points to is replaced, and the link is kept.
    target = os.path.realpath(os.path.expanduser(path))
    folder = os.path.dirname(target)
    if not os.path.isdir(folder):
        raise FileNotFoundError(f"Cannot save '{os.fspath(path)}': there is no folder '{folder}'. Make it first.")
    if os.path.isdir(target):
        raise IsADirectoryError(f"Cannot save '{os.fspath(path)}': it is a folder. Add a file name.")
    if os.path.exists(target) and not os.path.isfile(target):
        raise OSError(f"Cannot save '{os.fspath(path)}': it is not a regular file, so it cannot be replaced.")
    remove_abandoned(folder, _PREFIX)
    scratch = os.path.join(folder, _PREFIX + os.urandom(6).hex())
    try:
        # On Windows a file keeps the access rights of the folder that it was made in, so that must not be private.
        os.mkdir(scratch, 0o777 if sys.platform == "win32" else 0o700)
        draft = os.path.join(scratch, "draft")
        # The file keeps the permissions of the one it replaces. If there is none, an empty draft shows the default.
        with open(draft, "xb"):
            permissions = os.stat(target if os.path.exists(target) else draft).st_mode & 0o777
        yield draft
        with open(draft, "rb+") as file:
            _sync(file.fileno())
        with contextlib.suppress(OSError):  # some file systems have no permissions
            os.chmod(draft, permissions)
        _move(draft, target)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    # The rename is a change to the folder, which must reach the disk too. Some file systems cannot sync a folder.
    with contextlib.suppress(OSError):
        handle = os.open(folder, os.O_RDONLY)
        try:
            _sync(handle)
        finally:
            os.close(handle)


def _sync(handle: int) -> None:
    """Wait until all that has been written to an open file or folder is on the disk."""
    os.fsync(handle)
    # On macOS, `fsync` leaves the data in the drive's own cache.
    if sys.platform == "darwin":
        import fcntl

        with contextlib.suppress(OSError):  # a network drive may not support this
            fcntl.fcntl(handle, fcntl.F_FULLFSYNC)


def _move(draft: str, target: str) -> None:
    """Rename `draft` to `target`, replacing any file that is there."""
    # Windows refuses to rename while either file is open, and a virus scanner opens every new file for a moment.
    if sys.platform == "win32":
        for pause in _RETRY_PAUSES:
            with contextlib.suppress(PermissionError):
                return os.replace(draft, target)
            time.sleep(pause)
        remedy = "Close it, or save under another name. Any earlier file is unchanged."
        raise PermissionError(f"Cannot save '{target}': it is open in some program, or read-only. {remedy}")
    os.replace(draft, target)


def remove_abandoned(folder: str, prefix: str) -> None:
    """Delete the old scratch folders in `folder` whose names start with `prefix`, as killed processes leave them."""
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            if entry.name.startswith(prefix) and time.time() - entry.stat().st_mtime > _ABANDONED_AFTER_SECONDS:
                shutil.rmtree(entry.path, ignore_errors=True)
