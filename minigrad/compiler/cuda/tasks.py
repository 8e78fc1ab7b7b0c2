"""The fused steps as tasks, sorted into levels. The tasks of a level on a GPU need nothing from each other."""

from __future__ import annotations

import enum
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

from minigrad.compiler import data_movement
from minigrad.compiler.cuda.fused_loops import split_long_reductions
from minigrad.compiler.cuda.kernels import has_kernel, kernels_for
from minigrad.compiler.cuda.products import Gemm, fit_large_products, gemms, is_large
from minigrad.compiler.cuda.thread_mapping import CudaKernelSource
from minigrad.compiler.fuse import FusedKernel, fuse
from minigrad.compiler.ir import CROSSING, Buffer, Kind, Op, copy_into
from minigrad.compiler.lowered_loops import Body, body_of
from minigrad.compiler.memory import Arena, Use, nest_arenas, plan_memory
from minigrad.core import CPU, Device, as_dtype, int64
from minigrad.ops import families

LARGE = 1 << 16  # elements. Making so many before their time would cost memory.
LIGHT_LEVEL = 8  # the effort that one block may spend on the average level of a loop, to save its launches
STRETCH = 4096  # turns. A loop with no bound comes back to the host after so many, so that Ctrl-C can stop it.


class ReadFlag(NamedTuple):
    """Stop if a check has failed."""

    device: Device


@dataclass(eq=False)
class LoopTask:
    """In a GPU's task, one block takes all of its turns. In the CPU's, the host drives it."""

    body: Body
    levels: list[Level]
    arenas: dict[Buffer, Arena]  # for each GPU: the memory set aside for the body's temporaries, and their places


Work: TypeAlias = CudaKernelSource | Gemm | LoopTask | ReadFlag | Op  # an op runs through CuPy or NumPy


class When(enum.Enum):
    EARLY = enum.auto()  # as soon as its inputs are there, even before a check is read
    READY = enum.auto()  # the same, but after every check that was read before it
    LATE = enum.auto()  # no earlier than any task before it
    ALONE = enum.auto()  # after every task before it


@dataclass(eq=False)
class Task:
    works: list[Work]  # the host does them in order, a GPU in any
    device: Device  # that which runs them; the CPU for all that the host has to drive
    reads: list[Buffer]
    writes: list[Buffer]
    when: When = When.READY
    commits: bool = False


Level: TypeAlias = list[Task]


def root_of(buffer: Buffer) -> Buffer:
    return buffer if buffer.whole is None else root_of(buffer.whole)


def works_of(level: Level) -> list[Work]:
    return [work for task in level for work in task.works]


def every_task(levels: list[Level]) -> Iterator[Task]:
    for task in (task for level in levels for task in level):
        yield task
        if isinstance(loop := task.works[0], LoopTask):
            yield from every_task(loop.levels)


def effort(works: Iterable[Work]) -> int:
    """How long one block would take over all of them, in units of a simple part. A loop counts as one."""
    return sum(work.blocks * work.effort if isinstance(work, CudaKernelSource) else 1 for work in works)


def is_upload(op: Op) -> bool:
    """Whether it brings a GPU values from the host. All those travel in one copy."""
    return op.primitive is CROSSING and op.inputs[0].buffer.device is CPU and op.output.buffer.kind is Kind.TEMPORARY


class Planner:
    def __init__(self) -> None:
        self.checks: list[Op] = []  # in the order of the program
        self.mail: list[Buffer] = []
        self.counters: dict[tuple[Device, int], Buffer] = {}  # the running turn of the loop at each depth

    def plan(self, ops: list[Op], body: Body | None = None) -> tuple[list[Level], dict[Device, Arena]]:
        steps = []
        for step in split_long_reductions(fit_large_products(fuse(ops))):
            carries = inner.carries if (inner := body_of(step.ops[0])) else []
            steps += [*(FusedKernel([copy_into(c.start, c.last)], [c.last.buffer]) for c in carries), step]
        levels = _in_levels(self._tasks(steps, is_outermost=body is None))
        own = {buffer for step in steps for op in step.ops for buffer, _ in op.outputs}.difference(self.mail)
        own.update(b for level in levels for w in works_of(level) if isinstance(w, CudaKernelSource) for b in w.scratch)
        return levels, _plan_memory(levels, own)

    def _tasks(self, steps: list[FusedKernel], is_outermost: bool) -> list[Task]:
        tasks: list[Task] = []
        unread: dict[Device, None] = {}  # the flags that a check may have raised

        def read_flags() -> None:
            tasks.extend(Task([ReadFlag(device)], CPU, [], [], When.ALONE) for device in unread)
            unread.clear()

        for step in steps:
            op, body = step.ops[0], body_of(step.ops[0])
            new = self._loop(op, body) if body else self._step(step)
            for task in new:
                task.commits = step.commits and is_outermost
            # A check that fails must stop the step before it changes anything, hands made-up values to other code,
            # or waits for them to end a loop.
            is_other_code = any(task.device is CPU and task.when is When.ALONE for task in new)
            if is_other_code or (step.commits and is_outermost) or (body and body.length is None):
                read_flags()
            tasks += new
            if self.checks[-1:] == [op]:
                unread[new[0].device] = None
            elif body and new[-1].device is not CPU and new[-1].when is When.ALONE:  # it may have left gaps
                unread[new[-1].device] = None
                read_flags()
        read_flags()
        return tasks

    def _step(self, step: FusedKernel) -> list[Task]:
        op, device = step.ops[0], step.ops[0].output.buffer.device
        reads = [buffer for op in step.ops for buffer, _ in op.inputs]
        writes = [buffer for op in step.ops for buffer, _ in op.outputs]
        if device is not CPU and is_large(op):
            return [self._task([*gemms(op)], device, reads, writes)]
        if device is CPU or not has_kernel(op):
            task = Task([*step.ops], CPU, [*map(root_of, reads)], [*map(root_of, writes)])
            if op.family in (families.OPAQUE, families.MATRIX) and op.primitive is not CROSSING:
                task.when = When.ALONE
            elif is_upload(op) or all(buffer.device is CPU for buffer in reads + writes):
                task.when = When.EARLY
                self.mail += writes * is_upload(op)
            return [task]
        kernels = kernels_for(step)
        if kernels and kernels[0].can_fail:
            kernels[0].extra = {
                "uint64_t *flag": "(uint64_t *)arena",
                "uint64_t *report": f"(uint64_t *)arena + {1 + 2 * len(self.checks)}",
            }
            self.checks.append(op)
        groups = [[kernel] for kernel in kernels]
        if op.family is families.JOIN and data_movement.are_apart(
            data_movement.destinations(op), op.output.buffer.size
        ):
            groups = [[kernel for kernel in kernels if kernel.kind == kind] for kind in ("zero", "move")]
        return [
            self._task([*group], device, [b for kernel in group for b, _ in kernel.arguments], group[0].writes)
            for group in groups
            if group
        ]

    def _task(self, works: list[Work], device: Device, reads: list[Buffer], writes: Iterable[Buffer]) -> Task:
        counters = [self.counter(device, int(window.counter)) for buffer in reads for window in moving(buffer)]
        task = Task(works, device, [*map(root_of, reads), *counters], [*map(root_of, writes)])
        if any(buffer.kind is Kind.TEMPORARY and buffer.size > LARGE for buffer in writes):
            task.when = When.LATE
        return task

    def counter(self, device: Device, depth: int) -> Buffer:
        return self.counters.setdefault((device, depth), Buffer(Kind.STATE, 1, int64, "turn", device=device))

    def _loop(self, op: Op, body: Body) -> list[Task]:
        levels, arenas = self.plan(body.with_stores(), body)
        scratch = {
            Buffer(Kind.TEMPORARY, arena.size, as_dtype("uint8"), device=device): arena
            for device, arena in arenas.items()
        }
        inside, device = list(every_task(levels)), op.output.buffer.device
        read = {buffer for task in inside for buffer in task.reads}
        counters = {place: counter for place, counter in self.counters.items() if counter in read}
        reads = [*(root_of(buffer) for buffer, _ in op.inputs), *counters.values()]
        writes = [*(root_of(buffer) for buffer, _ in op.outputs), *scratch]
        busy = [task for task in inside if not isinstance(task.works[0], ReadFlag)]
        is_one_block = (
            device is not CPU
            and all(task.device is device and not isinstance(task.works[0], Gemm) for task in busy)
            and sum(effort(works_of(level)) for level in levels) <= LIGHT_LEVEL * (len(levels) + 1)
        )
        loop = LoopTask(body, levels, scratch)
        if is_one_block and body.length is None:
            stretch = Task([LoopTask(replace(body, length=STRETCH), levels, {})], device, reads, writes)
            loop.levels = [[stretch], *[[Task([ReadFlag(device)], CPU, [], [])]] * (busy != inside)]
            return [Task([loop], CPU, reads, writes, When.ALONE)]
        if is_one_block:
            return [Task([loop], device, reads, writes, When.LATE if busy == inside else When.ALONE)]
        own = [counter for (_, depth), counter in counters.items() if depth == body.depth]
        levels += [[_count(counter, "+= 1")] for counter in own if body.length != 1]
        return [*(_count(counter, "= 0") for counter in own), Task([loop], CPU, reads, writes + own, When.ALONE)]


def moving(buffer: Buffer) -> Iterator[Buffer]:
    """The windows, from this buffer down to its memory, that move with a loop's turns."""
    if buffer.whole is not None:
        yield from [buffer] if buffer.step else []
        yield from moving(buffer.whole)


def _count(counter: Buffer, change: str) -> Task:
    kernel = CudaKernelSource("loop", "the running turn", [counter])
    kernel.body = kernel.each([], [f"{kernel.pointer(counter)}[0] {change};"])
    return Task([kernel], counter.device, [counter], [counter])


def _in_levels(tasks: list[Task]) -> list[Level]:
    """Each task as early as it may be. A place is a round, and a level in it: 0 for the host, and then the GPUs'."""
    Place = tuple[int, int]
    written: dict[Buffer, Place] = {}
    used: dict[Buffer, Place] = {}
    latest = latest_on_host = checked = start = (0, 0)
    levels: dict[tuple[int, bool, int, int], Level] = defaultdict(list)
    for task in tasks:
        after = max(
            *(written.get(buffer, start) for buffer in task.reads),
            *(used.get(buffer, start) for buffer in task.writes),
            latest_on_host if task.commits else start,  # what the host does may raise
            {When.EARLY: start, When.ALONE: latest}.get(task.when, checked),
        )
        after = max(after, (latest[0], max(latest[1] - 1, 0))) if task.when is When.LATE else after
        place = (after[0] + (after[1] > 0), 0) if task.device is CPU else (after[0], after[1] + 1)
        levels[place[0], task.device is not CPU, task.device.index, place[1]].append(task)
        written.update(dict.fromkeys(task.writes, place))
        used.update({buffer: max(place, used.get(buffer, start)) for buffer in task.reads + task.writes})
        latest = max(latest, place)
        latest_on_host = max(latest_on_host, place) if task.device is CPU else latest_on_host
        checked = place if isinstance(task.works[0], ReadFlag) else checked
    in_order = (levels[key] for key in sorted(levels))
    return [each for level in in_order for each in ([[t] for t in level] if level[0].device is CPU else [level])]


def _plan_memory(levels: list[Level], own: set[Buffer]) -> dict[Device, Arena]:
    loops = [work for level in levels for work in works_of(level) if isinstance(work, LoopTask)]
    inner = {scratch: arena for loop in loops for scratch, arena in loop.arenas.items()}
    own, uses = {buffer for buffer in (*own, *inner) if buffer.kind is Kind.TEMPORARY}, []
    for level in levels:
        touched = list(dict.fromkeys(buffer for task in level for buffer in task.reads + task.writes))
        uses.append(Use(touched, [buffer for buffer in touched if buffer in own]))
        own.difference_update(touched)
    return {
        device: nest_arenas(
            plan_memory([Use(use.inputs, [b for b in use.outputs if b.device is device]) for use in uses]),
            {scratch: arena for scratch, arena in inner.items() if scratch.device is device},
        )
        for device in dict.fromkeys(buffer.device for use in uses for buffer in use.outputs)
        if device is not CPU
    }
