"""Compiled libraries on disk. Whatever goes wrong here costs one compile, and nothing more."""

from __future__ import annotations

import contextlib
import hashlib
import os
import sys
import tempfile

MAX_ENTRIES = 1000
_SUFFIX = ".mglib"  # a checksum, then the library


def wanted_folder() -> str | None:
    if path := os.environ.get("MINIGRAD_CACHE_DIR"):
        return os.path.abspath(path)
    if sys.platform == "win32":
        home = os.environ.get("LOCALAPPDATA") or os.path.expanduser(r"~\AppData\Local")
    else:
        home = os.path.expanduser("~/Library/Caches" if sys.platform == "darwin" else "~/.cache")
    path = os.path.join(os.environ.get("XDG_CACHE_HOME") or home, "minigrad")
    return path if os.path.isabs(path) else None  # or there is no home


def folder() -> str | None:
    """This user's cache folder, if it can be made and nobody else can write to it."""
    if (path := wanted_folder()) is None:
        return None
    try:
        os.makedirs(path, mode=0o700, exist_ok=True)
        status = os.stat(path)
    except OSError:
        return None
    if sys.platform == "win32":  # which shows no owner here, and keeps a user's own folders private
        return path
    # Code from here gets executed, so a folder that others can write to is as good as none.
    return path if status.st_uid == os.getuid() and not status.st_mode & 0o022 else None


def _checksum(key: str, library: bytes) -> bytes:
    return hashlib.sha256(key.encode() + library).digest()


def fetch(key: str) -> bytes | None:
    if (place := folder()) is None:
        return None
    path = os.path.join(place, key + _SUFFIX)
    try:
        with open(path, "rb") as file:
            checksum, library = file.read(32), file.read()
    except OSError:
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # so that pruning drops what has gone unused the longest
    return library if checksum == _checksum(key, library) else None


def store(key: str, library: bytes) -> None:
    if (place := folder()) is not None:
        with contextlib.suppress(OSError):
            _write(place, key, _checksum(key, library) + library)


def loadable_copy(library: bytes) -> str | None:
    """The path of a lasting file that holds just this library. It is only ever replaced whole, never rewritten."""
    if (place := folder()) is None:
        return None
    place, name = os.path.join(place, "loadable"), hashlib.sha256(library).hexdigest()
    path = os.path.join(place, name + _SUFFIX)
    with contextlib.suppress(OSError), open(path, "rb") as file:
        if file.read() == library:
            return path
    try:
        os.makedirs(place, mode=0o700, exist_ok=True)
        _write(place, name, library)
    except OSError:
        return None
    return path


def _write(place: str, name: str, content: bytes) -> None:
    """Add an entry to a folder, and drop the oldest ones if it then has too many."""
    with tempfile.TemporaryDirectory(dir=place) as scratch:
        draft = os.path.join(scratch, "draft")
        with open(draft, "wb") as file:
            file.write(content)
        os.chmod(draft, 0o600)
        os.replace(draft, os.path.join(place, name + _SUFFIX))  # other processes see all of it or none
    if len(found := entries(place)) > MAX_ENTRIES:
        for entry in sorted(found, key=lambda entry: entry.stat().st_mtime)[:-MAX_ENTRIES]:
            os.unlink(entry.path)


def entries(place: str) -> list[os.DirEntry[str]]:
    return [entry for entry in os.scandir(place) if entry.name.endswith(_SUFFIX)]


def can_store() -> bool:
    store("trial", library := os.urandom(8))
    return fetch("trial") == library
