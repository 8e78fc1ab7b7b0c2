"""Schedules a program for GPUs: it turns fused kernels into *tasks*, and sorts the tasks into *levels*.

A task is some work for one device, together with the buffers that it reads and writes. Each task goes into the earliest
level that comes after all that it depends on. So the tasks of one level need nothing from each other, and `emit.py` can
run them all in one launch. Two independent branches, for example, need only three levels for five kernels:

    fused kernels         levels
    a = x @ w1            1:  a = x @ w1     c = x @ w2
    b = sum(a, 0)         2:  b = sum(a, 0)  d = sum(c, 0)
    c = x @ w2            3:  e = b + d
    d = sum(c, 0)
    e = b + d

The host has tasks too: running an op through NumPy or CuPy, driving a long loop, and reading the *flag*. A GPU cannot
raise an exception, so a check that fails there sets a flag in the GPU's memory, and the host raises when it reads that.
Reading makes the host wait for the GPU, so it is put off for as long as is safe.

`__init__.py` defines the other terms: part, block, effort, arena and upload buffer. A *window* is a buffer that lies
inside another, such as the row that a loop is reading: see `Buffer` in `compiler/ir.py`.
"""

from __future__ import annotations

import enum
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

from minigrad.compiler import data_movement
from minigrad.compiler.cuda.fused_loops import split_long_reductions
from minigrad.compiler.cuda.kernels import has_kernel, kernels_for
from minigrad.compiler.cuda.products import Gemm, fit_large_products, gemms, is_large_product
from minigrad.compiler.cuda.thread_mapping import CudaKernelSource
from minigrad.compiler.fuse import FusedKernel, fuse
from minigrad.compiler.ir import GPU_TRANSFER, Buffer, Kind, Op, copy_into
from minigrad.compiler.lowered_loops import Body, body_of
from minigrad.compiler.memory import Arena, Use, nest_arenas, plan_memory
from minigrad.core import CPU, Device, as_dtype, int64
from minigrad.ops import families

# A temporary of more elements than this is not computed ahead of its place in the program, since that costs memory.
LARGE_TEMPORARY = 1 << 16
# A loop runs inside a single block, which saves all its launches, if its average level has at most this much effort.
LIGHT_LEVEL = 8
# A loop with no bound returns to the host after this many iterations, so that Ctrl-C can stop it.
ITERATIONS_PER_LAUNCH = 4096


class ReadFlag(NamedTuple):
    """The work of reading a GPU's flag, and stopping if a check has failed there."""

    device: Device


@dataclass(eq=False)
class LoopWork:
    """The work of running a loop, such as `mg.scan`.

    If its task is on a GPU, one block runs all the iterations. If its task is on the CPU, the host drives the loop, and
    launches the body's kernels in each iteration.
    """

    body: Body
    levels: list[Level]  # of one iteration
    arenas: dict[Buffer, Arena]  # for each GPU: the scratch buffer for the body's temporaries, and their places in it


# One thing to do. A `CudaKernelSource` is a part, a `Gemm` is a call of cuBLAS, and an `Op` runs through CuPy or NumPy.
Work: TypeAlias = CudaKernelSource | Gemm | LoopWork | ReadFlag | Op


class When(enum.Enum):
    """How far a task may move ahead of its place in the program. It always waits for its inputs."""

    EARLY = enum.auto()  # it may run as soon as its inputs exist, even ahead of an earlier read of a flag
    READY = enum.auto()  # it may run as soon as its inputs exist, but after every earlier read of a flag
    LATE = enum.auto()  # it may share a level with earlier tasks, but may not run ahead of any of them
    ALONE = enum.auto()  # it runs after every earlier task


@dataclass(eq=False)
class Task:
    """Some work for one device, with what the scheduler needs to know about it."""

    works: list[Work]  # the host does these in order, but a GPU may do them in any order
    device: Device  # where they run; this is the CPU for everything that the host has to drive
    reads: list[Buffer]  # these two lists name the buffers that hold the memory, and never a window into one
    writes: list[Buffer]
    when: When = When.READY
    commits: bool = False  # whether it changes state, and so must wait for everything that can raise an error


Level: TypeAlias = list[Task]


def root_of(buffer: Buffer) -> Buffer:
    """Return the buffer that holds a window's memory. Any other buffer is its own root."""
    return buffer if buffer.parent is None else root_of(buffer.parent)


def works_of(level: Level) -> list[Work]:
    return [work for task in level for work in task.works]


def every_task(levels: list[Level]) -> Iterator[Task]:
    """Yield the tasks of these levels, and also the tasks inside their loops."""
    for level in levels:
        for task in level:
            yield task
            work = task.works[0]
            if isinstance(work, LoopWork):
                yield from every_task(work.levels)


def effort(works: Iterable[Work]) -> int:
    """Estimate how long a single block would take to do all these works. Anything but a part counts as 1."""
    return sum(work.blocks * work.effort if isinstance(work, CudaKernelSource) else 1 for work in works)


def is_upload(op: Op) -> bool:
    """Return whether the op sends values from the host to a GPU. Such values travel together, in the upload buffer.

    `GPU_TRANSFER` is the primitive for any copy to or from a GPU.
    """
    return (
        op.primitive is GPU_TRANSFER and op.inputs[0].buffer.device is CPU and op.output.buffer.kind is Kind.TEMPORARY
    )


class Planner:
    """Plans a whole program. It collects what `emit.py` must find room for in the arenas, besides the temporaries."""

    def __init__(self) -> None:
        self.checks: list[Op] = []  # the ops on a GPU that can fail, in the order of the program
        self.uploads: list[Buffer] = []  # the temporaries that arrive in the upload buffer
        # The current iteration of the loop at each depth, on each GPU. It is kept in memory for a loop that the host
        # drives, so that the body's launches are the same in every iteration.
        self.counters: dict[tuple[Device, int], Buffer] = {}

    def plan(self, ops: list[Op], body: Body | None = None) -> tuple[list[Level], dict[Device, Arena]]:
        """Return the levels for these ops, and each GPU's plan of memory. `body` is the ops' loop, if any."""
        kernels = []
        for kernel in split_long_reductions(fit_large_products(fuse(ops))):
            if loop := body_of(kernel.ops[0]):  # its carries first need their starting values
                kernels += [FusedKernel([copy_into(c.start, c.last)], [c.last.buffer]) for c in loop.carries]
            kernels.append(kernel)
        levels = _in_levels(self._tasks(kernels, is_outermost=body is None))

        to_place = {buffer for kernel in kernels for op in kernel.ops for buffer, _ in op.outputs}
        to_place.difference_update(self.uploads)
        for level in levels:
            for work in works_of(level):
                if isinstance(work, CudaKernelSource):
                    to_place.update(work.scratch)
        return levels, _plan_memory(levels, to_place)

    def _tasks(self, kernels: list[FusedKernel], is_outermost: bool) -> list[Task]:
        """Return the tasks for these kernels in the order of the program, with reads of the flags where needed."""
        tasks: list[Task] = []
        unread: dict[Device, None] = {}  # an ordered set of the GPUs whose flag a check may have set

        def read_flags() -> None:
            tasks.extend(Task([ReadFlag(device)], CPU, [], [], When.ALONE) for device in unread)
            unread.clear()

        for fused in kernels:
            op = fused.ops[0]
            body = body_of(op)
            new_tasks = self._tasks_for_loop(op, body) if body else self._tasks_for_kernel(fused)
            commits = fused.commits and is_outermost
            for task in new_tasks:
                task.commits = commits
            # After a check has failed, the GPU goes on with made-up values. The call must stop before those values
            # change any state, are handed to other code, or are relied on to end a loop.
            runs_other_code = any(task.device is CPU and task.when is When.ALONE for task in new_tasks)
            if commits or runs_other_code or (body and body.length is None):
                read_flags()
            tasks += new_tasks
            if self.checks and self.checks[-1] is op:
                unread[new_tasks[0].device] = None
            elif body and new_tasks[-1].device is not CPU and new_tasks[-1].when is When.ALONE:
                # This loop has a check inside it, so it may have stopped early and left its outputs incomplete.
                unread[new_tasks[-1].device] = None
                read_flags()
        read_flags()
        return tasks

    def _tasks_for_kernel(self, fused: FusedKernel) -> list[Task]:
        """Return the tasks for a fused kernel that is not a loop with a body."""
        first = fused.ops[0]
        device = first.output.buffer.device
        reads = [buffer for op in fused.ops for buffer, _ in op.inputs]
        writes = [buffer for op in fused.ops for buffer, _ in op.outputs]
        if device is not CPU and is_large_product(first):
            return [self._gpu_task([*gemms(first)], device, reads, writes)]
        if device is CPU or not has_kernel(first):
            return [self._host_task(fused, reads, writes)]

        parts = kernels_for(fused)
        if parts and parts[0].can_fail:
            # The arena starts with the flag, which is followed by a report of two words for each check.
            parts[0].extra = {
                "uint64_t *flag": "(uint64_t *)arena",
                "uint64_t *report": f"(uint64_t *)arena + {1 + 2 * len(self.checks)}",
            }
            self.checks.append(first)
        tasks = []
        for group in _independent_groups(first, parts):
            arguments = [buffer for part in group for buffer, _ in part.arguments]
            tasks.append(self._gpu_task([*group], device, arguments, group[0].writes))
        return tasks

    def _host_task(self, fused: FusedKernel, reads: list[Buffer], writes: list[Buffer]) -> Task:
        """Return the task that runs a kernel's ops through NumPy or CuPy."""
        op = fused.ops[0]
        task = Task([*fused.ops], CPU, [*map(root_of, reads)], [*map(root_of, writes)])
        if op.family in (families.OPAQUE, families.MATRIX) and op.primitive is not GPU_TRANSFER:
            # The op runs other code, such as a user's function or a library's factorisation. So `_tasks` reads the
            # flags first, and the op never sees the made-up values that follow a failed check.
            task.when = When.ALONE
        elif is_upload(op):
            task.when = When.EARLY
            self.uploads += writes
        elif all(buffer.device is CPU for buffer in reads + writes):
            task.when = When.EARLY
        return task

    def _gpu_task(self, works: list[Work], device: Device, reads: list[Buffer], writes: Iterable[Buffer]) -> Task:
        # To find a window that moves with a loop, the task has to read that loop's counter.
        counters = [self.counter(device, int(window.counter)) for buffer in reads for window in _moving_windows(buffer)]
        task = Task(works, device, [*map(root_of, reads), *counters], [*map(root_of, writes)])
        if any(buffer.kind is Kind.TEMPORARY and buffer.size > LARGE_TEMPORARY for buffer in writes):
            task.when = When.LATE
        return task

    def counter(self, device: Device, depth: int) -> Buffer:
        """Return the buffer on this GPU that holds the current iteration of the loop at this depth."""
        return self.counters.setdefault((device, depth), Buffer(Kind.STATE, 1, int64, "iteration", device=device))

    def _tasks_for_loop(self, op: Op, body: Body) -> list[Task]:
        """Plan a loop's body, and decide whether one block of a GPU runs the whole loop, or the host drives it."""
        levels, arenas = self.plan(body.with_stores(), body)
        scratch = {
            Buffer(Kind.TEMPORARY, arena.size, as_dtype("uint8"), device=device): arena
            for device, arena in arenas.items()
        }
        loop = LoopWork(body, levels, scratch)
        device = op.output.buffer.device

        inside = list(every_task(levels))
        read_inside = {buffer for task in inside for buffer in task.reads}
        counters = {key: counter for key, counter in self.counters.items() if counter in read_inside}
        reads = [*(root_of(buffer) for buffer, _ in op.inputs), *counters.values()]
        writes = [*(root_of(buffer) for buffer, _ in op.outputs), *scratch]

        computing = [task for task in inside if not isinstance(task.works[0], ReadFlag)]
        has_checks = len(computing) < len(inside)
        fits_one_block = (
            device is not CPU
            and all(task.device is device and not isinstance(task.works[0], Gemm) for task in computing)
            and sum(effort(works_of(level)) for level in levels) <= LIGHT_LEVEL * (len(levels) + 1)
        )
        if fits_one_block and body.length is not None:
            return [Task([loop], device, reads, writes, When.ALONE if has_checks else When.LATE)]
        if fits_one_block:
            # The loop has no bound, so the host drives an outer loop, in which each launch runs many iterations.
            segment = LoopWork(replace(body, length=ITERATIONS_PER_LAUNCH), levels, {})
            loop.levels = [[Task([segment], device, reads, writes)]]
            if has_checks:
                loop.levels.append([Task([ReadFlag(device)], CPU, [], [])])
            return [Task([loop], CPU, reads, writes, When.ALONE)]

        # The host drives the loop. Its counters are reset before it, and advanced at the end of each iteration.
        own_counters = [counter for (_, depth), counter in counters.items() if depth == body.depth]
        if body.length != 1:
            loop.levels += [[_counter_task(counter, "+= 1")] for counter in own_counters]
        resets = [_counter_task(counter, "= 0") for counter in own_counters]
        return [*resets, Task([loop], CPU, reads, writes + own_counters, When.ALONE)]


def _independent_groups(op: Op, parts: list[CudaKernelSource]) -> list[list[CudaKernelSource]]:
    """Split an op's parts into groups that must run in order, while the parts within a group may run side by side."""
    if op.family is families.JOIN and data_movement.are_apart(data_movement.destinations(op), op.output.buffer.size):
        groups = [[part for part in parts if part.kind == kind] for kind in ("zero", "move")]
        return [group for group in groups if group]
    return [[part] for part in parts]


def _moving_windows(buffer: Buffer) -> Iterator[Buffer]:
    """Yield each window that moves with a loop's iterations, on the way from this buffer down to its root."""
    while buffer.parent is not None:
        if buffer.counter_stride:
            yield buffer
        buffer = buffer.parent


def _counter_task(counter: Buffer, change: str) -> Task:
    """Return a task that changes a loop's counter on its GPU. `change` is C text, such as "+= 1"."""
    part = CudaKernelSource("loop", "the current iteration", [counter])
    part.body = part.each([], [f"{part.pointer(counter)}[0] {change};"])
    return Task([part], counter.device, [counter], [counter])


class _Slot(NamedTuple):
    """A point in the schedule. In each round, the host does its tasks first, and then the GPUs run their levels."""

    round: int
    level: int  # 0 for the host's tasks, and 1 or more for the levels of the GPUs


def _in_levels(tasks: list[Task]) -> list[Level]:
    """Give each task the earliest slot that it may have, and return the levels in the order in which they run.

    All the tasks of a level are on one device. Each of the host's tasks is a level by itself.
    """
    start = _Slot(0, 0)
    last_write: dict[Buffer, _Slot] = {}
    last_use: dict[Buffer, _Slot] = {}  # whether a read or a write
    latest = latest_on_host = last_flag_read = start
    # A key is (round, whether the device is a GPU, the device's index, level), so the keys sort into running order.
    by_slot: dict[tuple[int, bool, int, int], Level] = defaultdict(list)
    for task in tasks:
        limits = [last_write.get(buffer, start) for buffer in task.reads]
        limits += [last_use.get(buffer, start) for buffer in task.writes]
        if task.commits:
            limits.append(latest_on_host)  # anything that the host does may raise an error
        if task.when is When.ALONE:
            limits.append(latest)
        elif task.when is not When.EARLY:
            limits.append(last_flag_read)
        if task.when is When.LATE:
            limits.append(_Slot(latest.round, max(latest.level - 1, 0)))  # so that it lands in the latest level
        after = max(limits, default=start)

        if task.device is not CPU:
            slot = _Slot(after.round, after.level + 1)
        elif after.level == 0:
            slot = after  # the host does the tasks of one slot in order
        else:
            slot = _Slot(after.round + 1, 0)
        by_slot[slot.round, task.device is not CPU, task.device.index, slot.level].append(task)

        last_write.update(dict.fromkeys(task.writes, slot))
        last_use.update({buffer: max(slot, last_use.get(buffer, start)) for buffer in task.reads + task.writes})
        latest = max(latest, slot)
        if task.device is CPU:
            latest_on_host = max(latest_on_host, slot)
        if isinstance(task.works[0], ReadFlag):
            last_flag_read = slot

    levels = []
    for key in sorted(by_slot):
        together = by_slot[key]
        levels += [[task] for task in together] if together[0].device is CPU else [together]
    return levels


def _plan_memory(levels: list[Level], to_place: set[Buffer]) -> dict[Device, Arena]:
    """Return a plan of memory for each GPU, which places the temporaries in `to_place` and those inside the loops.

    The tasks of a level run at the same time, so a whole level counts as one use of memory.
    """
    loops = [work for level in levels for work in works_of(level) if isinstance(work, LoopWork)]
    inner = {scratch: arena for loop in loops for scratch, arena in loop.arenas.items()}
    unplaced = {buffer for buffer in (*to_place, *inner) if buffer.kind is Kind.TEMPORARY}
    uses = []
    for level in levels:
        touched = list(dict.fromkeys(buffer for task in level for buffer in task.reads + task.writes))
        # A buffer gets its place at the first level that touches it.
        uses.append(Use(touched, [buffer for buffer in touched if buffer in unplaced]))
        unplaced.difference_update(touched)

    arenas = {}
    for device in dict.fromkeys(buffer.device for use in uses for buffer in use.outputs):
        if device is not CPU:
            uses_here = [Use(use.inputs, [buffer for buffer in use.outputs if buffer.device is device]) for use in uses]
            inner_here = {scratch: arena for scratch, arena in inner.items() if scratch.device is device}
            arenas[device] = nest_arenas(plan_memory(uses_here), inner_here)
    return arenas
