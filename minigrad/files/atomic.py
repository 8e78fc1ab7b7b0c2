"""Replacing a file so that a crash at any moment leaves the old one or the new one, whole."""

from __future__ import annotations

import contextlib
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from typing import TypeAlias

FilePath: TypeAlias = str | os.PathLike[str]

_PREFIX = ".minigrad-saving-"
_ABANDONED_AFTER_SECONDS = 3600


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
    _remove_abandoned(folder)
    with tempfile.TemporaryDirectory(prefix=_PREFIX, dir=folder) as scratch:
        draft = os.path.join(scratch, "draft")
        with open(draft, "xb"):  # shows the permissions that a new file gets
            permissions = os.stat(target if os.path.exists(target) else draft).st_mode & 0o777
        yield draft
        with open(draft, "rb+") as file:
            os.fsync(file.fileno())
        with contextlib.suppress(OSError):  # some file systems have no permissions
            os.chmod(draft, permissions)
        os.replace(draft, target)
    with contextlib.suppress(OSError):  # and some cannot sync a folder
        handle = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(handle)
        finally:
            os.close(handle)


def _remove_abandoned(folder: str) -> None:
    """Clear away the drafts of processes that were killed."""
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            if entry.name.startswith(_PREFIX) and time.time() - entry.stat().st_mtime > _ABANDONED_AFTER_SECONDS:
                shutil.rmtree(entry.path, ignore_errors=True)
