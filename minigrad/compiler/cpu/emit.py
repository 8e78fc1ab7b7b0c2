"""Putting the C file together: headers, each distinct kernel once, and the functions that call them."""

from __future__ import annotations

from dataclasses import dataclass, field

from minigrad.compiler.c_text import ROOM, SCALAR_HEADERS, KernelSource, block, c_type, handwritten, identifier, nest
from minigrad.compiler.cpu.handwritten_kernels import DIRECT, headers_for
from minigrad.compiler.cpu.kernels import has_kernel, kernels_for
from minigrad.compiler.cpu.parallel_loops import COUNTERS_APART
from minigrad.compiler.cpu.plans import Plan, Repeat
from minigrad.compiler.cpu.region_tiles import Tiled
from minigrad.compiler.data_movement import move
from minigrad.compiler.fuse import FusedKernel
from minigrad.compiler.fused_loop_body import clear, reductions
from minigrad.compiler.ir import Buffer, Op
from minigrad.compiler.memory import ALIGNMENT, Arena
from minigrad.ops import families

# Compilers slow down badly on very long functions.
CALLS_PER_FUNCTION = 200
CALLERS_WORTH_A_UNIT = 50_000  # characters
KERNELS_PER_UNIT = 16  # fewer do not pay for starting another compiler
# The callers only work out addresses. In a unit with no kernels, gcc can do as well in half the time.
LIGHTLY = '#ifndef __clang__\n#pragma GCC optimize("Og")\n#endif\n'
ALWAYS_INCLUDED = ("cpu/prelude.h", "cpu/exponentials.h", "cpu/functions.h", "cpu/lanes.h", *SCALAR_HEADERS)
FIRST_SLOT = 3
PAUSE_AFTER = 20_000_000  # cycles, by an estimate that may be ten times too low


@dataclass
class Listing:
    """C source, and how to run it.

    The call is `int mg_step(void **memory, int resume)`. `memory[0]` is the arena, `memory[1]` the thread pool,
    `memory[2]` the loops' counters, and `slots` says where the other buffers go. It returns 0 at the end, or `n` if
    `checks[n - 1]` failed. With `-n` it pauses for `pauses[n - 1]`, and then goes on if it is called with that.
    """

    source: str = ""
    slots: dict[Buffer, int] = field(default_factory=dict)
    checks: list[Op] = field(default_factory=list)
    pauses: list[Op | None] = field(default_factory=list)  # an op for NumPy, or just a chance for Ctrl-C
    counters: int = 1
    threads: int = 1
    room: int = 0  # the bytes of working memory for each thread, which follow the temporaries in the arena
    units: list[str] = field(default_factory=list)  # the same source in pieces that compile side by side
    timed: list[list[Op]] = field(default_factory=list)  # the ops behind each pair of numbers in `mg_times`


class _Emitter:
    def __init__(self, arena: Arena, is_timed: bool) -> None:
        self.arena, self.listing, self.is_timed = arena, Listing(), is_timed
        self.names: dict[Buffer, str] = {}
        self.defines: list[str] = []
        self.kernels: dict[tuple[str, ...], str] = {}
        self.functions: list[tuple[KernelSource, str]] = []  # with its head
        self.callers: list[str] = []
        self.calls: list[str] = []
        self.regions = self.stages = 0
        self.share, self.is_in_a_region = 0, False  # these say which thread runs the calls that are emitted now
        self.has_matrices = False
        self.headers: dict[tuple[str, str], None] = {}  # in order, each with the element type that it is for

    def name(self, buffer: Buffer) -> str:
        if buffer not in self.names:
            if buffer.whole is not None:
                whole, counter = self.name(buffer.whole), buffer.counter
                offset = f" + {buffer.start}" * bool(buffer.start)
                if buffer.step:
                    offset += f" + (int64_t){buffer.step} * {counter if isinstance(counter, str) else f'iteration[{counter}]'}"
                name, place = f"w{len(self.names)}_{whole}", f"((char *){whole}{offset})"
            elif buffer in self.arena.offsets:
                name, place = f"t{len(self.names)}", f"((char *)memory[0] + {self.arena.offsets[buffer]})"
            else:
                slot = self.listing.slots[buffer] = len(self.listing.slots) + FIRST_SLOT
                name, place = f"m{slot}_{identifier(buffer.name)}", f"memory[{slot}]"
            self.names[buffer] = name
            self.defines.append(f"#define {name} (({c_type(buffer.dtype)} *){place})")
        return self.names[buffer]

    def call(self, kernel: KernelSource) -> str:
        text = (kernel.parameters(), *kernel.body)
        if text not in self.kernels:
            self.kernels[text] = f"{kernel.kind}_{len(self.kernels)}"
            head = f"{kernel.declaration} {self.kernels[text]}({kernel.parameters()})"
            self.functions.append((kernel, head))
        arguments = [self.name(buffer) + (f" + {offset}" if offset else "") for buffer, offset in kernel.arguments]
        self.listing.room = max(self.listing.room, -(-kernel.room // ALIGNMENT) * ALIGNMENT)
        room = f"room_of({self.share}{' + thread' if self.is_in_a_region else ''})"
        arguments += [room if value == ROOM else value for value in kernel.extra.values()]
        return f"{self.kernels[text]}({', '.join(arguments)})"

    def calls_for(self, step: FusedKernel) -> list[str]:
        op, calls = step.ops[0], []
        self.has_matrices |= op.family is families.MATRIX
        if op.family in (families.CONTRACTION, DIRECT) and not step.is_scalar:
            for header in headers_for(op):
                self.headers[header, c_type(op.output.dtype)] = None
        for kernel in kernels_for(step):
            if op.family is families.CHECK:
                self.listing.checks.append(op)
                calls.append(f"if ({self.call(kernel)}) return {len(self.listing.checks)};")
            else:
                calls.append(f"{self.call(kernel)};")
        if self.is_timed and calls and op.family is not families.MATRIX:
            self.listing.timed.append(step.ops)
            return [f"MG_TIMED({len(self.listing.timed) - 1}, {' '.join(calls)})"]
        return calls

    def control(self, plan: Plan) -> list[str]:
        """The statements of `mg_step` for a plan. Between its loops and pauses, calls go into a stretch."""
        lines = []
        for item in plan:
            if isinstance(item, Tiled):
                self.add_region(item)
            elif isinstance(item, Repeat):
                lines += self.loop(item)
            elif has_kernel(op := item.ops[0]) and op.family is families.MATRIX:
                for value in (*op.inputs, op.output):
                    self.name(value.buffer)  # NumPy may need even those that the kernel has as literals
                lines += self.end_stretch()
                for call in self.calls_for(item):
                    lines += block(f"if ({call[:-1]})", self.pause(op))
            elif has_kernel(op):
                self.calls += self.calls_for(item)
            else:
                lines += self.end_stretch()
                inputs = ", ".join(self.name(value.buffer) for value in op.inputs)
                call = f"{self.name(op.output.buffer)} = {identifier(op.primitive.name)}({inputs})"
                self.callers += [f"/* Runs through NumPy, as it has no generated kernel: {call} */", ""]
                lines += self.pause(op)
                self.stages += 1
        return lines + self.end_stretch()

    def loop(self, repeat: Repeat) -> list[str]:
        for body, _ in repeat.shares:
            self.listing.counters = max(self.listing.counters, body.depth + 1)
            starts = (move(KernelSource, start, last.buffer, last.layout, "=") for start, _, _, last in body.carries)
            self.calls += [f"{self.call(kernel)};" for kernel in starts if kernel.body]
        before, (body, plan), cost = self.end_stretch(), repeat.shares[0], repeat.cycles + 10
        if len(repeat.shares) == 1:
            iteration, iterations, inside = f"iteration[{body.depth}]", 1, self.control(plan)
        else:  # the threads meet only to pause
            iteration, iterations = (
                f"iteration[{body.depth - COUNTERS_APART}]",
                min(PAUSE_AFTER // cost + 1, body.length or 0),
            )
            inside = [self._shared_turns(repeat, iteration, iterations)]
        tests = [f"{iteration} < {body.length}"] * (body.length is not None)
        tests += [f"*{self.name(body.carries[1].last.buffer)}"] if body.stops else []
        inside += block(f"if ((cycles += {cost * iterations}) > {PAUSE_AFTER})", self.pause(None))
        return before + block(f"for ({iteration} = 0; {' && '.join(tests)}; {iteration} += {iterations})", inside)

    def _shared_turns(self, repeat: Repeat, first: str, iterations: int) -> str:
        lines, count = [], len(repeat.shares)
        for part, (body, plan) in enumerate(repeat.shares):
            iteration, first_stretch = f"iteration[{body.depth}]", self.stages
            self.share = part
            self.control(plan)  # only stretches, none of which can fail
            self.share = 0
            calls = [f"stretch_{number}(memory);" for number in range(first_stretch, self.stages)]
            head = f"for ({iteration} = {first}; {iteration} < mg_min({first} + {iterations}, {body.length}); {iteration}++)"
            lines += block(f"if (part == {part})", block(head, calls))
        name, self.regions = f"region_{self.regions}", self.regions + 1
        self.listing.threads = max(self.listing.threads, count)
        self.callers += [*block(f"MG_KERNEL void {name}(void *const *memory, int part, int thread)", lines), ""]
        return f"mg_in_parts({name}, memory, {count}, {count});"

    def pause(self, op: Op | None) -> list[str]:
        self.listing.pauses.append(op)
        return [f"return -{len(self.listing.pauses)};", f"case -{len(self.listing.pauses)}:;"]

    def add_region(self, region: Tiled) -> None:
        name, count, parts = f"region_{self.regions}", region.count, region.parts
        self.regions += 1
        self.listing.threads = max(self.listing.threads, region.threads)
        body = []
        for op in (op for step in region.tile if step.accumulates for op in reductions(step) or step.ops):
            kernel = KernelSource("start", f"the start of a {op.primitive.name}", [op.output.buffer])
            kernel.body = nest([op.output.buffer.size], [clear(kernel, op)])
            body.append(f"{self.call(kernel)};")
        tile = self._tile(f"{name}_tile", region.tile)
        if region.tail:
            tail = self._tile(f"{name}_tail", region.tail)
            tile = [*block(f"if (tile < {count - 1})", tile)[:-1], *block("} else", tail)]
        first, end = (f"(int64_t){count} * {part} / {parts}" for part in ("part", "(part + 1)"))
        body += block(f"for (int64_t tile = {first}; tile < {end}; tile++)", tile)
        self.callers += [*block(f"MG_KERNEL void {name}(void *const *memory, int part, int thread)", body), ""]
        self.calls.append(
            f"mg_in_parts({name}, memory, {parts}, {region.threads});" if parts > 1 else f"{name}(memory, 0, 0);"
        )

    def _tile(self, name: str, steps: list[FusedKernel]) -> list[str]:
        self.is_in_a_region = True
        calls, lines = [call for step in steps for call in self.calls_for(step)], []
        self.is_in_a_region = False
        for start in range(0, len(calls), CALLS_PER_FUNCTION):
            head = f"MG_KERNEL void {name}_{start}(void *const *memory, int part, int thread, int64_t tile)"
            self.callers += [*block(head, calls[start : start + CALLS_PER_FUNCTION]), ""]
            lines.append(f"{name}_{start}(memory, part, thread, tile);")
        return lines

    def end_stretch(self) -> list[str]:
        lines = []
        for start in range(0, len(self.calls), CALLS_PER_FUNCTION):
            name, calls = f"stretch_{self.stages}", [*self.calls[start : start + CALLS_PER_FUNCTION], "return 0;"]
            declaration = "MG_KERNEL" if len(calls) > 8 else "static"  # a short one may as well be inlined
            self.callers += [*block(f"{declaration} int {name}(void *const *memory)", calls), ""]
            lines.append(f"if ((failed = {name}(memory))) return failed;")
            self.stages += 1
        self.calls = []
        return lines


def for_element_type(element: str) -> list[str]:
    return [f"#define T {element}", f"#define TYPED(name) name##_{element}"]


def typed_header(name: str, element: str) -> list[str]:
    """A handwritten header whose functions are for any element type, made for this one."""
    return [*for_element_type(element), handwritten(f"cpu/{name}.h")]


def emit(plan: Plan, arena: Arena, compilers: int = 1, is_timed: bool = False) -> Listing:
    emitter = _Emitter(arena, is_timed)
    steps = ["int failed;", "int64_t cycles = 0;", *block("switch (resume)", ["case 0:;", *emitter.control(plan)])]
    emitter.callers += [*block("int mg_step(void *const *memory, int resume)", [*steps, "return 0;"]), ""]
    lines = ["/* Generated by minigrad. Read it from the end: the step, its buffers, then its kernels. */", ""]
    lines += map(handwritten, ALWAYS_INCLUDED)
    lines += [handwritten("cpu/matrices.h")] if emitter.has_matrices else []
    for header, element in emitter.headers:
        lines += typed_header(header, element)
    end = [f"/* Buffers. The temporaries share {arena.size} bytes. */", "#define iteration ((int64_t *)memory[2])"]
    if emitter.listing.room:
        end += [
            f"#define room_of(n) ((void *)((char *)memory[0] + {arena.size} + (int64_t){emitter.listing.room} * (n)))"
        ]
    end += [f"#define MG_TIMERS {len(emitter.listing.timed)}", handwritten("cpu/timers.h")] * is_timed
    end += [*emitter.defines, "", *emitter.callers, handwritten("cpu/calls.h")]
    listing, functions = emitter.listing, emitter.functions
    listing.source = "\n".join([*lines, *_definitions(functions), *end])
    count = min(
        compilers, (len(functions) + sum(len(kernel.body) for kernel, _ in functions) // 200) // KERNELS_PER_UNIT
    )
    if count > 1:
        lines.insert(0, '#define MG_KERNEL MG_APART __attribute__((visibility("hidden")))')
        callers = "\n".join([*(f"{head};" for _, head in functions), *end])
        is_apart = len(callers) > CALLERS_WORTH_A_UNIT
        units: list[list[tuple[KernelSource, str]]] = [[] for _ in range(count + is_apart)]
        efforts = [0] * (count - 1) + [0 if is_apart else len(emitter.callers)]
        for function in sorted(functions, key=lambda function: -_effort(function[0])):
            units[lightest := efforts.index(min(efforts))].append(function)
            efforts[lightest] += _effort(function[0])
        listing.units = ["\n".join([*lines, *_definitions(unit), ""]) for unit in units]
        listing.units[-1] += LIGHTLY * is_apart + callers
    return listing


def _effort(kernel: KernelSource) -> int:
    """For the compiler, in lines."""
    return 10 + len(kernel.body) + kernel.inlined_lines


def _definitions(functions: list[tuple[KernelSource, str]]) -> list[str]:
    return [line for kernel, head in functions for line in (f"/* {kernel.comment} */", *block(head, kernel.body), "")]
