"""Where a GPU's time goes. It waits for each launch, so a light one counts for more than it does in a graph."""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator, Sequence

from minigrad.compiler.cuda.emit import Iterations, Launch, Stage
from minigrad.compiler.cuda.products import Gemm
from minigrad.compiler.cuda.program import Action, CudaProgram, Memory
from minigrad.compiler.cuda.tasks import LoopTask, Work, effort, works_of
from minigrad.compiler.cuda.thread_mapping import CudaKernelSource
from minigrad.compiler.ir import Op
from minigrad.core import run_on


class Stopwatch:
    def __init__(self, program: CudaProgram) -> None:
        self._gpus, self._stages = list(program.listing.places), list[tuple[Stage, list[float]]]()

    def wait(self) -> None:
        for gpu in self._gpus:
            run_on(gpu, lambda xp: xp.wait())

    def watch(self, stage: Stage, action: Action) -> Action:
        if isinstance(stage, Iterations):  # its own stages are watched
            return action
        self._stages.append((stage, times := list[float]()))

        def timed(memory: Memory) -> None:
            started = time.perf_counter()
            action(memory)
            self.wait()
            times.append(time.perf_counter() - started)

        return timed

    def spent(self) -> Iterator[tuple[list[Op], float]]:
        """The parts of a kernel share its seconds by their effort. A first run loads code, and is left out."""
        for stage, times in self._stages:
            parts = list(_parts(stage.works if isinstance(stage, Launch) else [stage]))
            total, seconds = sum(weight for _, weight in parts), sum(times[1:])
            yield from ((list(ops), seconds * weight / total) for ops, weight in parts if ops)


def _parts(works: Iterable[Work | Stage], iterations: int = 1) -> Iterator[tuple[Sequence[Op], int]]:
    for work in works:
        if isinstance(work, LoopTask):
            for level in work.levels:
                yield from _parts(works_of(level), iterations * (work.body.length or 1))
        elif isinstance(work, CudaKernelSource):
            yield work.ops, iterations * max(effort([work]), 1)
        elif isinstance(work, (Gemm, Op)):
            yield [work.op if isinstance(work, Gemm) else work], 1
