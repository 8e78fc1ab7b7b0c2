"""Locks that are safe to use in a forked process.

A fork copies only the thread that calls it. If another thread held a lock at that moment, the child would wait for
that lock for ever. So the locks from `new_lock` are reset in the child.
"""

from __future__ import annotations

import os
import threading
import weakref
from typing import Any

_locks: weakref.WeakSet[Any] = weakref.WeakSet()


def new_lock() -> threading.RLock:
    """Return a reentrant lock that a forked child finds released, even if another thread of the parent held it."""
    lock = threading.RLock()
    _locks.add(lock)
    return lock


def _reset_in_child() -> None:
    for lock in _locks:
        if lock.acquire(blocking=False):  # the lock is free, or it belongs to the thread that forked
            lock.release()
        else:
            lock._at_fork_reinit()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_in_child)
