"""The cache of compiled libraries on disk, which saves compiling the same source again in a later run of Python.

`toolchain.py` makes the key of each entry, from the source, the compiler and the processor. The cache is only an
optimisation: whatever goes wrong here, such as a damaged file or a full disk, costs one compile and raises no error.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import stat
import sys
import tempfile

MAX_ENTRIES = 1000  # beyond this, the entries that have gone unused the longest are deleted
_SUFFIX = ".mglib"  # an entry's file holds a checksum, followed by the library
_CHECKSUM_BYTES = 32


def wanted_folder() -> str | None:
    """Return where the cache should be: `MINIGRAD_CACHE_DIR`, or else this system's usual place for a user's caches."""
    if path := os.environ.get("MINIGRAD_CACHE_DIR"):
        return os.path.abspath(path)
    if sys.platform == "win32":
        home = os.environ.get("LOCALAPPDATA") or os.path.expanduser(r"~\AppData\Local")
    else:
        home = os.path.expanduser("~/Library/Caches" if sys.platform == "darwin" else "~/.cache")
    path = os.path.join(os.environ.get("XDG_CACHE_HOME") or home, "minigrad")
    return path if os.path.isabs(path) else None  # the path is still relative if the user has no home folder


def folder() -> str | None:
    """Return the cache's folder, creating it if needed. Return None if that fails, or if others can write to it."""
    if (path := wanted_folder()) is None:
        return None
    try:
        os.makedirs(path, mode=0o700, exist_ok=True)
        status = os.stat(path)
    except OSError:
        return None
    if sys.platform == "win32":  # Windows reports no owner here, but it keeps a user's own folders private
        return path
    # Code from here gets executed, so a folder that others can write to is as good as none.
    others_can_write = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    return path if status.st_uid == os.getuid() and not others_can_write else None


def _checksum(key: str, library: bytes) -> bytes:
    return hashlib.sha256(key.encode() + library).digest()


def fetch(key: str) -> bytes | None:
    """Return the library that is stored under `key`, or None if it is missing or damaged."""
    if (place := folder()) is None:
        return None
    path = os.path.join(place, key + _SUFFIX)
    try:
        with open(path, "rb") as file:
            checksum, library = file.read(_CHECKSUM_BYTES), file.read()
    except OSError:
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # so that pruning drops what has gone unused the longest
    return library if checksum == _checksum(key, library) else None


def store(key: str, library: bytes) -> None:
    """Store a library under `key`, if the cache can be written to."""
    if (place := folder()) is not None:
        with contextlib.suppress(OSError):
            _write(place, key, _checksum(key, library) + library)


def loadable_copy(library: bytes) -> str | None:
    """Return the path of a file in the cache that holds just this library, with no checksum, or None if that fails.

    macOS scans each new file that is loaded, so there `toolchain.py` loads a library from the same file in every run.
    Such a file is only ever replaced whole, and never rewritten, since another process may have it loaded.
    """
    if (place := folder()) is None:
        return None
    place = os.path.join(place, "loadable")
    name = hashlib.sha256(library).hexdigest()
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
    """Add an entry to a folder, and drop the oldest entries if the folder then has too many."""
    with tempfile.TemporaryDirectory(dir=place) as scratch:
        draft = os.path.join(scratch, "draft")
        with open(draft, "wb") as file:
            file.write(content)
        os.chmod(draft, 0o600)
        os.replace(draft, os.path.join(place, name + _SUFFIX))  # so other processes never see half a file
    found = entries(place)
    if len(found) > MAX_ENTRIES:
        for entry in sorted(found, key=lambda entry: entry.stat().st_mtime)[:-MAX_ENTRIES]:
            os.unlink(entry.path)


def entries(place: str) -> list[os.DirEntry[str]]:
    return [entry for entry in os.scandir(place) if entry.name.endswith(_SUFFIX)]


def can_store() -> bool:
    """Return whether the cache works, by storing some bytes and fetching them again."""
    library = os.urandom(8)
    store("trial", library)
    return fetch("trial") == library
