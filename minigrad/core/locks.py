"""Locks that a forked child finds open, though a thread of its parent held them."""

from __future__ import annotations

import os
import threading
import weakref
from typing import Any

_locks: weakref.WeakSet[Any] = weakref.WeakSet()


def new_lock() -> threading.RLock:
    _locks.add(lock := threading.RLock())
    return lock


def _open_all() -> None:
    for lock in _locks:
        if lock.acquire(blocking=False):  # it is free, or the forking thread's own
            lock.release()
        else:
            lock._at_fork_reinit()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_open_all)
