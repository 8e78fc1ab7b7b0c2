"""Measures where a program's time goes on a GPU, for `timing.py`.

The stopwatch waits for the GPU after every launch. That adds a fixed cost to each, so a small kernel seems to take a
larger share of the time than it does when it is replayed in a CUDA graph.

A *stage* is one thing that the host does, such as launching a kernel, and an *action* is the Python function that does
it. A launch lists in `works` what its kernel runs. That is *parts*, which are CUDA functions for groups of fused ops,
or loops. The parts of a loop's body are sorted into *levels*, which run one after another (see `tasks.py`).
"""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator, Sequence

from minigrad.compiler.cuda.emit import HostLoop, Launch, Stage
from minigrad.compiler.cuda.products import Gemm
from minigrad.compiler.cuda.program import Action, CudaProgram, Memory
from minigrad.compiler.cuda.tasks import LoopWork, Work, effort, works_of
from minigrad.compiler.cuda.thread_mapping import CudaKernelSource
from minigrad.compiler.ir import Op
from minigrad.core import run_on


class Stopwatch:
    """Collects the times of a program's stages. Pass its method `wrap` to `CudaProgram.bind`."""

    def __init__(self, program: CudaProgram) -> None:
        self._gpus = list(program.listing.layouts)
        self._stages: list[tuple[Stage, list[float]]] = []  # each stage, with the seconds of each of its runs

    def wait(self) -> None:
        """Wait until the program's GPUs have finished their work."""
        for gpu in self._gpus:
            run_on(gpu, lambda xp: xp.wait())

    def wrap(self, stage: Stage, action: Action) -> Action:
        """Return an action that does the same as `action`, and notes how long that takes."""
        if isinstance(stage, HostLoop):  # the stages inside the loop are timed instead
            return action
        times: list[float] = []
        self._stages.append((stage, times))

        def timed(memory: Memory) -> None:
            started = time.perf_counter()
            action(memory)
            self.wait()
            times.append(time.perf_counter() - started)

        return timed

    def spent(self) -> Iterator[tuple[list[Op], float]]:
        """Yield groups of ops, each with the seconds that were spent on it.

        A kernel's time is divided among its parts in proportion to their effort, which is an estimate of their time.
        """
        for stage, times in self._stages:
            parts = list(_parts(stage.works if isinstance(stage, Launch) else [stage]))
            total = sum(weight for _, weight in parts)
            seconds = sum(times[1:])  # the first run has to load the code, so it is left out
            yield from ((list(ops), seconds * weight / total) for ops, weight in parts if ops)


def _parts(works: Iterable[Work | Stage], iterations: int = 1) -> Iterator[tuple[Sequence[Op], int]]:
    """Yield the ops of each part with its weight: its effort, times the iterations of the loops around it.

    A loop with no limit on its iterations has the `length` None, and counts as one iteration.
    """
    for work in works:
        if isinstance(work, LoopWork):
            for level in work.levels:
                yield from _parts(works_of(level), iterations * (work.body.length or 1))
        elif isinstance(work, CudaKernelSource):
            yield work.ops, iterations * max(effort([work]), 1)
        elif isinstance(work, (Gemm, Op)):
            yield [work.op if isinstance(work, Gemm) else work], 1
