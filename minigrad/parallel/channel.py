"""Talking to the other MPI ranks, in such a way that a mistake on one of them cannot leave the rest waiting.

Every operation opens with `Channel.exchange`, in which each rank says what it is doing and whether it
has failed. Only when all agree do large buffers follow. Nothing is pickled: messages are JSON.
"""

from __future__ import annotations

import atexit
import builtins
import functools
import json
import os
import sys
import time
from collections.abc import Callable
from types import TracebackType
from typing import Any

import numpy as np

from minigrad.core import errors

LARGEST_MESSAGE = 1 << 30  # bytes. Before version 4, MPI counts in 32 bits.
_LEAVING = "the end of its program"
_LAUNCHER_SIZES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS")
_SHARED_ERRORS = {
    name: kind
    for name, kind in (vars(builtins) | vars(errors)).items()
    if isinstance(kind, type) and issubclass(kind, Exception) and kind is not errors.MinigradError
    if not issubclass(kind, (errors.StateMismatchError, UnicodeError, ExceptionGroup))  # not made from a message
}


def _import_mpi() -> Any:
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:  # mpi4py raises the second if it finds no MPI library
        library = "impi_rt" if sys.platform == "win32" else "mpich"  # Intel's; the mpich package is empty on Windows
        raise ImportError(
            f"parallel.World needs mpi4py and an MPI library, and could not load them: {error}\n"
            'In your clone of minigrad, run `pip install ".[mpi]"`. '
            f"If the machine has no MPI, add `pip install {library}`."
        ) from error
    return MPI


class Channel:
    """This process's link to all the ranks of its job."""

    def __init__(self) -> None:
        self._mpi = mpi = _import_mpi()
        self._comm = mpi.COMM_WORLD.Dup()  # our messages never meet the user's own
        self.rank: int = self._comm.Get_rank()
        self.size: int = self._comm.Get_size()
        for name in _LAUNCHER_SIZES:
            if self.size == 1 and os.environ.get(name, "1") not in ("", "1"):
                raise RuntimeError(
                    f"{name} says that {os.environ[name]} processes were started, but MPI sees only this one, so each "
                    "would train alone. Use the mpiexec of the MPI that mpi4py loads, or srun's --mpi option."
                )
        machine = self._comm.Split_type(mpi.COMM_TYPE_SHARED, key=self.rank)
        self.local_rank: int = machine.Get_rank()
        machine.Free()
        if self.size > 1:
            self._pid, self._earlier_hook = os.getpid(), sys.excepthook
            sys.excepthook = self._end_job
            atexit.register(self._leave)

    def _is_open(self) -> bool:
        return os.getpid() == self._pid and not self._mpi.Is_finalized()

    def _end_job(self, kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        try:
            self._earlier_hook(kind, error, traceback)
            print(f"Rank {self.rank} of {self.size} failed, so the job ends.", file=sys.stderr, flush=True)
            sys.stdout.flush()
            time.sleep(0.2)  # a launcher drops the output that it has not passed on yet
        finally:
            if self._is_open():
                self._mpi.COMM_WORLD.Abort(1)

    def _leave(self) -> None:
        """Answer the ranks that still expect this one. No hook sees `sys.exit`, or a loop that ended early."""
        while self._is_open() and any(message["action"] != _LEAVING for message in self._gather({"action": _LEAVING})):
            pass

    def _gather(self, message: dict[str, Any]) -> list[dict[str, Any]]:
        mine = np.frombuffer(json.dumps(message).encode(), np.uint8)
        lengths = np.empty(self.size, np.int64)
        self._comm.Allgather(np.array([mine.size], np.int64), lengths)
        everyones = np.empty(lengths.sum(), np.uint8)
        self._comm.Allgatherv(mine, [everyones, lengths.tolist()])
        return [json.loads(part.tobytes()) for part in np.split(everyones, lengths.cumsum()[:-1])]

    def exchange(self, action: str, prepare: Callable[[], Any]) -> list[Any]:
        """The JSON data that `prepare` returns on each rank. If it raises on any, this raises on all."""
        errors_here = []
        try:
            message = {"action": action, "data": prepare()}
        except Exception as error:
            errors_here.append(error)
            kind = next(kind for kind in type(error).__mro__ if _SHARED_ERRORS.get(kind.__name__) is kind)
            message = {"action": action, "error": kind.__name__, "text": str(error)}
        messages = self._gather(message)
        if errors_here:
            raise errors_here.pop()
        for rank, theirs in enumerate(messages):
            if theirs["action"] != action:
                raise RuntimeError(
                    f"Rank {self.rank} has reached {action}, but rank {rank} has reached {theirs['action']}. Every "
                    "rank must make the same calls in the same order: keep them out of `if world.rank == 0`, and "
                    "loop over world.shard(loader), which gives all ranks the same number of batches."
                )
        for rank, theirs in enumerate(messages):
            if "error" in theirs:  # of the same type, so that an `except` takes all the ranks the same way
                raise _SHARED_ERRORS[theirs["error"]](f"{action} failed on rank {rank}: {theirs['text']}")
        return [theirs["data"] for theirs in messages]

    def add_up(self, buffer: np.ndarray) -> None:
        """Replace a flat array with its sum over the ranks."""
        for piece in _pieces(buffer):
            self._comm.Allreduce(self._mpi.IN_PLACE, piece, self._mpi.SUM)

    def copy_from_first(self, buffer: np.ndarray) -> None:
        """Replace a C-ordered array with rank 0's."""
        for piece in _pieces(buffer.reshape(-1).view(np.uint8)):
            self._comm.Bcast(piece, 0)


def _pieces(flat: np.ndarray) -> list[np.ndarray]:
    length = LARGEST_MESSAGE // flat.itemsize
    return [flat[start : start + length] for start in range(0, flat.size, length)]


@functools.cache
def connect() -> Channel:
    """The one channel of this process. With two, ranks could wait for each other on different ones."""
    return Channel()
