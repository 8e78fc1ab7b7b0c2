"""Communication between MPI processes, or *ranks*, in which a mistake on one rank cannot leave the others waiting.

MPI's collective calls need every rank to take part. If one rank raises an exception, exits or makes a different call,
the other ranks would wait for ever. So every method of `World` starts with `Channel.exchange`, in which each rank sends
all the others a short message that says what it is doing and whether it has failed:

    rank 0: {"action": "world.mean", "data": [32.0, 0.71]}
    rank 1: {"action": "world.mean", "error": "ValueError", "text": "..."}

Here both ranks raise a `ValueError`. Large buffers are sent only after an exchange in which all ranks agreed. A rank
that exits keeps answering exchanges until all ranks are exiting, and an uncaught exception aborts the whole job. The
messages are JSON, so nothing is ever pickled.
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
from types import ModuleType, TracebackType
from typing import Any

import numpy as np

from minigrad.core import errors

# A buffer is sent in pieces of at most this many bytes, because MPI before version 4 counts in 32 bits.
LARGEST_MESSAGE = 1 << 30
# The action of a rank that is exiting. It completes the sentence "rank 1 has reached ..." in an error message.
_LEAVING = "the end of its program"
# The environment variables in which MPICH, Open MPI and Slurm say how many processes they have started.
_LAUNCHER_SIZES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS")
# The exception classes, by name, that a rank can raise on behalf of another. Each can be made from a message alone.
_SHARED_ERRORS = {
    name: kind
    for name, kind in (vars(builtins) | vars(errors)).items()
    if isinstance(kind, type) and issubclass(kind, Exception) and kind is not errors.MinigradError
    if not issubclass(kind, (errors.StateMismatchError, UnicodeError, ExceptionGroup))  # these need more arguments
}


def _import_mpi() -> ModuleType:
    """Return the module `mpi4py.MPI`, or raise an `ImportError` that says what to install."""
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:  # mpi4py raises RuntimeError if it finds no MPI library
        # The mpich package is empty on Windows, so Intel's MPI library is suggested there.
        library = "impi_rt" if sys.platform == "win32" else "mpich"
        raise ImportError(
            f"parallel.World needs mpi4py and an MPI library, and could not load them: {error}\n"
            'In your clone of minigrad, run `pip install ".[mpi]"`. '
            f"If the machine has no MPI, add `pip install {library}`."
        ) from error
    return MPI


class Channel:
    """This process's link to all the ranks of its job.

    Attributes:
        rank: This process's number, from 0.
        size: The number of processes in the job.
        local_rank: This process's number among the processes on its machine.
    """

    def __init__(self) -> None:
        self._mpi = mpi = _import_mpi()
        self._comm = mpi.COMM_WORLD.Dup()  # a private communicator, so these messages never mix with the user's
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
            self._pid = os.getpid()
            self._earlier_hook = sys.excepthook
            sys.excepthook = self._end_job
            atexit.register(self._leave)

    def _is_open(self) -> bool:
        """Return whether MPI may be used. It may not in a forked child process, or after it has been shut down."""
        return os.getpid() == self._pid and not self._mpi.Is_finalized()

    def _end_job(self, kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        """Print an uncaught exception, and then abort all the ranks. This method is the `sys.excepthook`."""
        try:
            self._earlier_hook(kind, error, traceback)
            print(f"Rank {self.rank} of {self.size} failed, so the job ends.", file=sys.stderr, flush=True)
            sys.stdout.flush()
            time.sleep(0.2)  # on an abort, the launcher drops any output that it has not yet passed on
        finally:
            if self._is_open():
                self._mpi.COMM_WORLD.Abort(1)

    def _leave(self) -> None:
        """At exit, keep answering the other ranks' exchanges until all of them are exiting too.

        `_end_job` does not see a rank that calls `sys.exit`, or whose training loop ends early. This answer makes the
        ranks that still expect this rank raise an error, instead of waiting.
        """
        while self._is_open() and any(message["action"] != _LEAVING for message in self._gather({"action": _LEAVING})):
            pass

    def _gather(self, message: dict[str, Any]) -> list[dict[str, Any]]:
        """Send `message` to all the ranks, and return every rank's message, in the order of the ranks."""
        own_bytes = np.frombuffer(json.dumps(message).encode(), np.uint8)
        lengths = np.empty(self.size, np.int64)
        self._comm.Allgather(np.array([own_bytes.size], np.int64), lengths)
        all_bytes = np.empty(lengths.sum(), np.uint8)
        self._comm.Allgatherv(own_bytes, [all_bytes, lengths.tolist()])
        return [json.loads(part.tobytes()) for part in np.split(all_bytes, lengths.cumsum()[:-1])]

    def exchange(self, action: str, prepare: Callable[[], object]) -> list[Any]:
        """Call `prepare` on each rank, and return the list of all the ranks' results, which must be JSON data.

        If `prepare` raises on any rank, this method raises on every rank. It also raises if the ranks differ in
        `action`, which names what they are doing, such as "world.broadcast".
        """
        # The error is popped from a list as it is raised. A variable would keep it in a cycle with its own traceback.
        errors_here = []
        try:
            message = {"action": action, "data": prepare()}
        except Exception as error:
            errors_here.append(error)
            # The other ranks will raise the nearest base class that they can make from a name and a message.
            kind = next(kind for kind in type(error).__mro__ if _SHARED_ERRORS.get(kind.__name__) is kind)
            message = {"action": action, "error": kind.__name__, "text": str(error)}
        messages = self._gather(message)
        if errors_here:
            raise errors_here.pop()
        for rank, received in enumerate(messages):
            if received["action"] != action:
                raise RuntimeError(
                    f"Rank {self.rank} has reached {action}, but rank {rank} has reached {received['action']}. Every "
                    "rank must make the same calls in the same order: keep them out of `if world.rank == 0`, and "
                    "loop over world.shard(loader), which gives all ranks the same number of batches."
                )
        for rank, received in enumerate(messages):
            if "error" in received:  # raise the same type, so that all the ranks enter the same `except` clause
                raise _SHARED_ERRORS[received["error"]](f"{action} failed on rank {rank}: {received['text']}")
        return [received["data"] for received in messages]

    def add_up(self, buffer: np.ndarray) -> None:
        """Replace a flat array with its sum over the ranks."""
        for piece in _pieces(buffer):
            self._comm.Allreduce(self._mpi.IN_PLACE, piece, self._mpi.SUM)

    def copy_from_first(self, buffer: np.ndarray) -> None:
        """Overwrite a C-contiguous array with the values that it has on rank 0."""
        for piece in _pieces(buffer.reshape(-1).view(np.uint8)):
            self._comm.Bcast(piece, 0)


def _pieces(flat: np.ndarray) -> list[np.ndarray]:
    """Cut a flat array into views of at most `LARGEST_MESSAGE` bytes."""
    length = LARGEST_MESSAGE // flat.itemsize
    return [flat[start : start + length] for start in range(0, flat.size, length)]


@functools.cache
def connect() -> Channel:
    """Return this process's only channel. With two channels, ranks could wait for each other on different ones."""
    return Channel()
