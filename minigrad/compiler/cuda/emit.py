"""Writes a program's CUDA source, and the list of *stages*: what the host does, in order, to run that program.

`tasks.py` has sorted the program's parts (one CUDA function for each fused kernel) into levels of independent work.
Each distinct part is written once, and the CUDA kernels that call the parts take one of two forms:

    a heavy level: its parts side by side           several light levels: one block runs them all
    if (blockIdx.x < 40) {                          loop_2(0, ...);
        matmul_0(blockIdx.x, ...);                  loop_3(0, ...);
    } else if (blockIdx.x < 48) {                   __syncthreads();
        loop_1(blockIdx.x - 40, ...);               loop_4(0, ...);
    }                                               __syncthreads();

A kernel's only parameter is its GPU's arena, in which it finds everything else. So a launch is the same in every call,
and can be replayed in a CUDA graph. `__init__.py` defines the terms. A `Work` is one thing to do: a part, a loop, a
reading of the flag, a call of cuBLAS, or an op that has no generated code.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from minigrad.compiler.c_text import block, c_type, handwritten, identifier
from minigrad.compiler.cuda.products import Gemm
from minigrad.compiler.cuda.tasks import (
    Level,
    LoopWork,
    Planner,
    ReadFlag,
    Work,
    effort,
    every_task,
    is_upload,
    works_of,
)
from minigrad.compiler.cuda.thread_mapping import CudaKernelSource, prelude
from minigrad.compiler.ir import Buffer, Kind, Op
from minigrad.compiler.lowered_loops import Body
from minigrad.compiler.memory import Arena
from minigrad.core import CPU, Device

# A level with more effort than this gets a launch of its own, and is spread over the whole GPU.
WORTH_A_LAUNCH = 4
# The most parts that one kernel runs side by side. Each block finds its own part by testing them one after another.
MOST_SIDE_BY_SIDE = 64
# A part that is called from more places than this is compiled once, instead of being inlined at each of them.
MOST_COPIES = 3

_WORD = 8  # bytes: the size of an address, of the flag, and of each half of a check's report
_LARGE_ALIGNMENT = 256  # bytes: anything in the arena that is larger than this starts at a multiple of this


class Launch(NamedTuple):
    """One launch of the CUDA kernel called `name`."""

    device: Device
    name: str
    blocks: int
    works: Sequence[Work]  # what the kernel does, for the report of where the time goes


class HostLoop(NamedTuple):
    """A loop that the host drives, by going through `stages` in each iteration."""

    body: Body
    stages: list[Stage]


# One thing that the host does. A `Gemm` is a call of cuBLAS, and an `Op` is an upload or runs through CuPy or NumPy.
Stage: TypeAlias = Launch | Gemm | ReadFlag | HostLoop | Op


class ArenaLayout:
    """Where everything lies in one GPU's arena, in bytes. The arena has four sections, in this order:

    1. The flag, and a report of two words for each check, in which a failed check leaves the bad value.
    2. The upload buffer, which is what the host sends in a call: numbers, arrays, and the address of each tensor that
       lies outside the arena.
    3. The loops' counters and the constants.
    4. The temporaries.

    Attributes:
        offsets: Where each buffer that lies in the arena starts.
        addresses: For each argument, result and piece of state, where in the upload buffer its address is kept.
        upload_buffer: The extent of the second section.
        initialised: The size of the first three sections, which the host fills when it creates the arena.
        size: The size of the whole arena.
    """

    def __init__(self, buffers: list[Buffer], planner: Planner, temporaries: Arena) -> None:
        self.offsets: dict[Buffer, int] = {}
        self.addresses: dict[Buffer, int] = {}
        uploads, counters = set(planner.uploads), set(planner.counters.values())
        self.size = _WORD * (1 + 2 * len(planner.checks))

        start = self.size
        for buffer in buffers:
            if buffer in uploads or buffer.kind is Kind.HOST:
                self.offsets[buffer] = self._take(buffer.size * buffer.dtype.itemsize)
            elif buffer.kind in (Kind.ARGUMENT, Kind.RESULT, Kind.STATE) and buffer not in counters:
                self.addresses[buffer] = self._take(_WORD)
        self.upload_buffer = slice(start, self.size)

        for buffer in buffers:
            if buffer.kind is Kind.CONSTANT or buffer in counters:
                self.offsets[buffer] = self._take(buffer.size * buffer.dtype.itemsize)

        self.initialised = self._take(temporaries.size)
        self.offsets.update({buffer: self.initialised + offset for buffer, offset in temporaries.offsets.items()})

    def _take(self, length: int) -> int:
        """Add `length` bytes to the end of the arena, and return where they start."""
        alignment = _LARGE_ALIGNMENT if length > _LARGE_ALIGNMENT else _WORD
        start = -(-self.size // alignment) * alignment
        self.size = start + max(length, 1)
        return start


class Listing:
    """The CUDA source for some ops that have been through the passes, and all that the host needs in order to run it.

    Attributes:
        source: The text of the CUDA file.
        stages: What the host does in each call, in order.
        layouts: The layout of each GPU's arena.
        buffers: Every buffer that the program reads or writes, on any device.
        checks: The ops that can fail on a GPU, in the order of their reports in the arena.
        depth: How many iteration counters the host needs: one for each depth of nested loops, and at least one.
    """

    def __init__(self, ops: list[Op]) -> None:
        self._planner = planner = Planner()
        levels, arenas = planner.plan(ops)
        loops = [work for task in every_task(levels) for work in task.works if isinstance(work, LoopWork)]
        self.checks = planner.checks
        self.depth = 1 + max((loop.body.depth for loop in loops), default=0)
        self.buffers = list(dict.fromkeys(buffer for task in every_task(levels) for buffer in task.reads + task.writes))
        self.layouts: dict[Device, ArenaLayout] = {}
        for device in dict.fromkeys(buffer.device for buffer in self.buffers):
            if device is not CPU:
                buffers = [buffer for buffer in self.buffers if buffer.device is device]
                self.layouts[device] = ArenaLayout(buffers, planner, arenas.get(device, Arena({}, 0)))

        self._parts: dict[tuple[str, ...], tuple[str, CudaKernelSource]] = {}  # each with its name, keyed by its text
        self._calls: Counter[str] = Counter()  # from how many places each part is called, by its name
        self._functions: list[list[str]] = []  # the lines of each kernel, and of each function that runs a loop
        self._numbers: dict[Buffer, int] = {}  # these tell buffers apart in comments
        self.stages = self._stages(levels)
        self.source = self._whole_file()

    def _whole_file(self) -> str:
        lines = ["/* Generated by minigrad. The end lists what the host does, in order. */", "", prelude()]
        lines.append(handwritten("cuda/parts.cuh"))
        if any(part.kind == "matrix" for _, part in self._parts.values()):
            lines.append(handwritten("cuda/matrices.cuh"))
        for name, part in self._parts.values():
            qualifier = "MG_COMMON_PART" if self._calls[name] > MOST_COPIES else "MG_PART"
            head = f"{qualifier} void {name}(uint32_t block, {part.parameters()})"
            lines += [f"/* {part.comment} */", *block(head, part.body), ""]
        for function in self._functions:
            lines += [*function, ""]
        return "\n".join([*lines, *(f"// {line}" for line in self._summary(self.stages)), ""])

    def _stages(self, levels: list[Level]) -> list[Stage]:
        """Write the kernels for these levels, and return what the host must do to run them."""
        stages: list[Stage] = []
        light: list[Level] = []  # consecutive light levels on one GPU, which are waiting to be launched as one block

        def launch_light_levels() -> None:
            if light:
                works = [work for level in light for work in works_of(level)]
                stages.append(self._launch(light[0][0].device, works, self._in_one_block(light, set()), 1))
                light.clear()

        for level in levels:
            device = level[0].device
            works = works_of(level)
            in_kernels = [work for work in works if not isinstance(work, Gemm)] if device is not CPU else []
            is_light = effort(in_kernels) <= WORTH_A_LAUNCH or sum(map(_blocks, in_kernels)) == 1
            if not is_light or (light and light[0][0].device is not device):
                launch_light_levels()

            if not is_light:
                for start in range(0, len(in_kernels), MOST_SIDE_BY_SIDE):
                    stages.append(self._side_by_side(device, in_kernels[start : start + MOST_SIDE_BY_SIDE]))
            elif in_kernels:
                light.append([task for task in level if not isinstance(task.works[0], Gemm)])

            if len(in_kernels) < len(works):  # the host does the rest itself
                launch_light_levels()
                for work in works:
                    if device is CPU and isinstance(work, LoopWork):
                        stages.append(HostLoop(work.body, self._stages(work.levels)))
                    elif isinstance(work, (Gemm, ReadFlag, Op)):
                        stages.append(work)
        launch_light_levels()
        return stages

    def _launch(self, device: Device, works: Sequence[Work], lines: list[str], blocks: int) -> Launch:
        """Add a kernel whose body is `lines`. It is named after its heaviest part, for those who use a profiler."""
        heaviest = max(works, key=lambda work: effort([work]))
        kind = heaviest.kind if isinstance(heaviest, CudaKernelSource) else "loop"
        name = f"{kind}_kernel_{len(self._functions)}"
        self._functions.append(block(f"MG_KERNEL void {name}(char *arena)", lines))
        return Launch(device, name, blocks, works)

    def _side_by_side(self, device: Device, works: Sequence[Work]) -> Launch:
        """Add a kernel in which each of these independent works gets its own range of blocks."""
        lines: list[str] = []
        blocks = 0
        for work in works:
            call = self._call(work, f"blockIdx.x - {blocks}" if blocks else "blockIdx.x", set())
            blocks += _blocks(work)
            if len(works) == 1:
                lines += call
            else:
                keyword = "else if" if lines else "if"
                lines += block(f"{keyword} (blockIdx.x < {blocks})", call)
        return self._launch(device, works, lines, blocks)

    def _in_one_block(self, levels: list[Level], depths: set[int]) -> list[str]:
        """Return code with which a single block runs these levels in order, with a barrier after each.

        Here and below, `depths` holds the depths of the enclosing loops that are inside the same kernel. The counters
        of those loops are local variables, whereas the counter of a loop that the host drives is in the arena.
        """
        lines = []
        for level in levels:
            for work in works_of(level):
                blocks = _blocks(work)
                if blocks == 1:
                    lines += self._call(work, "0", depths)
                else:
                    lines += block(f"for (uint32_t b = 0; b < {blocks}; b++)", self._call(work, "b", depths))
            if lines[-1:] != ["__syncthreads();"]:
                lines.append("__syncthreads();")
        return lines

    def _call(self, work: Work, block_number: str, depths: set[int]) -> list[str]:
        """Return the statements that do one block's share of a work. `block_number` is a C expression."""
        if isinstance(work, ReadFlag):
            return ["if (mg_is_set((uint64_t *)arena)) return;"]
        if isinstance(work, LoopWork):
            return self._loop(work, depths)
        assert isinstance(work, CudaKernelSource)
        name, _ = self._parts.setdefault((work.parameters(), *work.body), (f"{work.kind}_{len(self._parts)}", work))
        self._calls[name] += 1
        pointers = [self._pointer(buffer, offset, depths) for buffer, offset in work.arguments]
        names = ", ".join(self._name(buffer) for buffer, _ in work.arguments)
        call = f"{name}({', '.join([block_number, *pointers, *work.extra.values()])}); /* {names} */"
        # A part cooperates if its threads exchange values, and then a barrier has to follow it.
        return [call, "__syncthreads();"] if work.cooperates else [call]

    def _loop(self, loop: LoopWork, depths: set[int]) -> list[str]:
        """Return code with which a single block runs all the iterations of a loop.

        The outermost loop in a kernel becomes a function of its own. After a failed check, `return` then leaves that
        loop and all those inside it, but not the rest of the kernel.
        """
        body = loop.body
        counter = f"iteration{body.depth}"
        conditions = []
        if body.length is not None:
            conditions.append(f"{counter} < {body.length}")
        if body.stops:  # the second carry is then the loop's condition
            conditions.append(f"mg_is_set({self._pointer(body.carries[1].last.buffer, 0, depths)})")
        head = f"for (int64_t {counter} = 0; {' && '.join(conditions)}; {counter}++)"
        lines = block(head, self._in_one_block(loop.levels, depths | {body.depth}))
        if depths:
            return lines
        name = f"iterations_{len(self._functions)}"
        self._functions.append(block(f"MG_PART void {name}(char *arena)", lines))
        return [f"{name}(arena);"]

    def _pointer(self, buffer: Buffer, offset: int, depths: set[int]) -> str:
        """Return a C pointer to element `offset` of `buffer`."""
        element = c_type(buffer.dtype)
        layout = self.layouts[buffer.device]
        byte_offset = offset * buffer.dtype.itemsize
        terms = []
        while buffer.parent is not None:  # a window, which may move with the iterations of a loop
            if buffer.counter_stride and buffer.counter in depths:
                terms.append(f"{buffer.counter_stride} * iteration{buffer.counter}")
            elif buffer.counter_stride:
                counter = self._planner.counters[buffer.device, int(buffer.counter)]
                terms.append(f"{buffer.counter_stride} * MG_WORD({layout.offsets[counter]})")
            byte_offset += buffer.start
            buffer = buffer.parent
        base = f"MG_AT({layout.addresses[buffer]})" if buffer in layout.addresses else "arena"
        byte_offset += layout.offsets.get(buffer, 0)
        if byte_offset:
            terms.insert(0, str(byte_offset))
        return f"({element} *)({' + '.join([base, *terms])})"

    def _name(self, buffer: Buffer) -> str:
        """Return the name by which comments refer to a buffer."""
        number = self._numbers.setdefault(buffer, len(self._numbers))
        return f"{identifier(buffer.name) or 't'}_{number}"

    def _summary(self, stages: list[Stage]) -> list[str]:
        """Describe the stages, one to a line, for the comment at the end of the file."""
        lines = []
        for stage in stages:
            if isinstance(stage, Launch):
                lines.append(f"{stage.device}: {stage.name} in {stage.blocks} blocks")
            elif isinstance(stage, HostLoop):
                lines += block(f"up to {stage.body.length or 'any number of'} iterations", self._summary(stage.stages))
            elif isinstance(stage, ReadFlag):
                lines.append(f"{stage.device}: read the flag, and raise if a check has failed")
            else:
                op = stage.op if isinstance(stage, Gemm) else stage
                out = op.output.buffer
                inputs = ", ".join(self._name(value.buffer) for value in op.inputs)
                call = f"{identifier(op.primitive.name)}({inputs})"
                lines.append(f"{out.device}: {self._name(out)} = {call} through {_route(stage)}")
        return lines


def _route(stage: Gemm | Op) -> str:
    """Return the name of what carries out a stage that has no generated code."""
    if isinstance(stage, Gemm):
        return "cuBLAS"
    if stage.output.buffer.device is CPU:
        return "NumPy"
    return "the upload buffer" if is_upload(stage) else "CuPy"


def _blocks(work: Work) -> int:
    return work.blocks if isinstance(work, CudaKernelSource) else 1
