"""Replacing a file so that a crash at any moment leaves the old one or the new one, whole."""

from __future__ import annotations

import contextlib
import os
import shutil
import sys
import time
from collections.abc import Iterator
from typing import TypeAlias

FilePath: TypeAlias = str | os.PathLike[str]

_PREFIX = ".minigrad-saving-"
_ABANDONED_AFTER_SECONDS = 3600
_PAUSES = (0.01, 0.03, 0.1, 0.3, 0.6, 1.0, 0.0)  # seconds


@contextlib.contextmanager
def replacing(path: FilePath) -> Iterator[str]:
    """Give a name to write to. If the block ends well, that file is synced and moved to `path`."""
    target = os.path.realpath(os.path.expanduser(path))  # a link stays a link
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
        with open(draft, "xb"):  # shows the permissions that a new file gets
            permissions = os.stat(target if os.path.exists(target) else draft).st_mode & 0o777
        yield draft
        with open(draft, "rb+") as file:
            _sync(file.fileno())
        with contextlib.suppress(OSError):  # some file systems have no permissions
            os.chmod(draft, permissions)
        _move(draft, target)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    with contextlib.suppress(OSError):  # and some cannot sync a folder
        handle = os.open(folder, os.O_RDONLY)
        try:
            _sync(handle)
        finally:
            os.close(handle)


def _sync(handle: int) -> None:
    os.fsync(handle)
    if sys.platform == "darwin":  # where that leaves the data in the drive's own cache
        import fcntl

        with contextlib.suppress(OSError):  # a network drive may not know how
            fcntl.fcntl(handle, fcntl.F_FULLFSYNC)


def _move(draft: str, target: str) -> None:
    if (
        sys.platform == "win32"
    ):  # which refuses while either is open, as a virus scanner has every new file for a moment
        for pause in _PAUSES:
            with contextlib.suppress(PermissionError):
                return os.replace(draft, target)
            time.sleep(pause)
        cure = "Close it, or save under another name. Any earlier file is unchanged."
        raise PermissionError(f"Cannot save '{target}': it is open in some program, or read-only. {cure}")
    os.replace(draft, target)


def remove_abandoned(folder: str, prefix: str) -> None:
    """Clear away the scratch folders that other processes have had to leave."""
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            if entry.name.startswith(prefix) and time.time() - entry.stat().st_mtime > _ABANDONED_AFTER_SECONDS:
                shutil.rmtree(entry.path, ignore_errors=True)
