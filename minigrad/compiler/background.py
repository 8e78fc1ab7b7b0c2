"""Compiling in a background thread, so that a program can go on running in the meantime.

Python may exit at any moment, even in the middle of a compile, and must leave no compiler running and no files behind.
So each background compile has a *sweeper*: a small shell process, in whose process group the compiler runs. When the
compile is over, or when Python ends for any reason, the sweeper kills that group and deletes the scratch folder.
Windows has no sweeper: see `windows.py`.
"""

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

# The sweeper's script. `read` returns when Python sends a line, or when Python exits and so closes the pipe. The script
# then ends the rest of its process group, removes the folder `$0`, and tries again in case that was too early.
_SWEEPER = 'PATH=$PATH:/bin; trap "" TERM; read -r line; kill -TERM 0; rm -rf -- "$0" || { sleep 1; rm -rf -- "$0"; }'
_PREFIX = "minigrad-compiling-"  # of the name of each scratch folder

before_exit = new_lock()  # Python's exit waits while the worker thread holds this lock
_jobs_lock = new_lock()
# The jobs that are waiting, oldest first. The references are weak, so code that nobody wants any more is not compiled.
_jobs: dict[weakref.WeakMethod[Callable[[], object]], None] = {}
_worker: threading.Thread | None = None
_sweeper: subprocess.Popen[bytes] | None = None


def submit(job: Callable[[], object]) -> None:
    """Have the worker thread call the bound method `job` soon. The job that was submitted last runs first."""
    global _worker, _sweeper
    with _jobs_lock:
        key = weakref.WeakMethod(job)
        _jobs.pop(key, None)  # a job that is submitted again becomes the newest
        _jobs[key] = None
        # A forked child inherits these two variables, but neither the thread nor the sweeper is its own.
        if not (_worker and _worker.is_alive()):
            _sweeper = None
            _worker = threading.Thread(target=_work, name="minigrad compiler", daemon=True)
            _worker.start()


def _work() -> None:
    """Run jobs until there are none left. This is all that the worker thread does."""
    global _worker
    while True:
        with _jobs_lock:
            if not _jobs:
                _worker = None
                return
            reference, _ = _jobs.popitem()
            job = reference()
        if job is not None:
            job()


def is_current() -> bool:
    """Return whether the calling thread is the background worker."""
    return threading.current_thread() is _worker


def process_group() -> int | None:
    """Return the process group in which to start a compiler: the sweeper's in the background, and otherwise None."""
    return _sweeper.pid if _sweeper and is_current() else None


@contextmanager
def scratch_folder(place: str) -> Iterator[str]:
    """Make a folder inside `place` to compile in, and remove it afterwards. In the background, a sweeper guards it."""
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
    """Remove the scratch folders of earlier processes.

    They were left behind because Windows does not let a process delete a library that it has loaded.
    """
    remove_abandoned(place, _PREFIX)


def _sweep() -> None:
    """Tell the sweeper, if there is one, to clean up now, and wait until it has."""
    global _sweeper
    with before_exit, suppress(OSError):
        sweeper, _sweeper = _sweeper, None
        if sweeper is not None:
            sweeper.communicate(b"\n")


@atexit.register
def _stop() -> None:
    """End any background compile as Python exits, and remove its scratch folder."""
    if _worker and _worker.is_alive():
        before_exit.acquire()  # this is never released, so the worker can start nothing new
        _sweep()
