"""Compiling in a thread of its own, so that a process may end at any moment and leave nothing behind."""

from __future__ import annotations

import atexit
import functools
import subprocess
import sys
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from minigrad.core.locks import new_lock
from minigrad.files.atomic import remove_abandoned

# It waits for a line, or for this process to end, however that happens. Then it ends the compiler and tidies up.
_SWEEPER = 'PATH=$PATH:/bin; trap "" TERM; read -r line; kill -TERM 0; rm -rf -- "$0" || { sleep 1; rm -rf -- "$0"; }'
_PREFIX = "minigrad-compiling-"

before_exit = new_lock()  # the process does not end while the worker holds this
_queue = new_lock()
_jobs: dict[weakref.WeakMethod[Callable[[], object]], None] = {}  # weak, since nobody may want one any more
_worker: Any = None
_sweeper: Any = None


def submit(job: Callable[[], object]) -> None:
    """Have a method called soon. The one that was asked for last goes first."""
    global _worker, _sweeper
    with _queue:
        _jobs.pop(key := weakref.WeakMethod(job), None)
        _jobs[key] = None
        if not (_worker and _worker.is_alive()):  # a forked child has neither
            _sweeper, _worker = None, threading.Thread(target=_work, name="minigrad compiler", daemon=True)
            _worker.start()


def _work() -> None:
    global _worker
    while True:
        with _queue:
            if not _jobs:
                _worker = None
                return
            job = _jobs.popitem()[0]()
        if job is not None:
            job()


def is_current() -> bool:
    return threading.current_thread() is _worker


def process_group() -> int | None:
    return _sweeper.pid if _sweeper and is_current() else None


@contextmanager
def scratch_folder(place: str) -> Iterator[str]:
    global _sweeper
    with ExitStack() as stack:
        if sys.platform == "win32":
            _tidy_once(place)
        if sys.platform == "win32" or not is_current():
            yield stack.enter_context(tempfile.TemporaryDirectory(None, _PREFIX, place, ignore_cleanup_errors=True))
            return
        with before_exit:
            scratch = tempfile.mkdtemp(prefix=_PREFIX, dir=place)
            stack.callback(_sweep)
            quiet: Any = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
            _sweeper = subprocess.Popen(
                ["/bin/sh", "-c", _SWEEPER, scratch], stdin=subprocess.PIPE, process_group=0, **quiet
            )
        yield scratch


@functools.cache
def _tidy_once(place: str) -> None:
    """Windows cannot delete a library that is loaded, so a later process has to."""
    remove_abandoned(place, _PREFIX)


def _sweep() -> None:
    global _sweeper
    with before_exit, suppress(OSError):
        sweeper, _sweeper = _sweeper, None
        if sweeper is not None:
            sweeper.communicate(b"\n")


@atexit.register
def _stop() -> None:
    if _worker and _worker.is_alive():
        before_exit.acquire()  # for good, so the worker starts nothing new
        _sweep()
