"""Putting the C file together: headers, each distinct kernel once, and the functions that call them."""

from __future__ import annotations

from dataclasses import dataclass, field

from minigrad.compiler.buffers import Buffer, Op
from minigrad.compiler.c_text import Kernel, block, c_type, handwritten, identifier, nest
from minigrad.compiler.cpu.kernels import has_kernel, kernels_for
from minigrad.compiler.cpu.tiles import Tiled, Window
from minigrad.compiler.fuse import Step
from minigrad.compiler.loop_body import clear, reductions
from minigrad.compiler.memory import Arena
from minigrad.ops import families

# Compilers slow down badly on very long functions.
CALLS_PER_FUNCTION = 200
KERNELS_PER_UNIT = 16  # fewer do not pay for starting another compiler
FIRST_SLOT = 2


@dataclass
class Listing:
    """C source, and how to run it.

    Each stretch is `int name(void **memory)`. `memory[0]` is the arena, `memory[1]` the thread pool, and
    `slots` says where the other buffers go. A stretch returns 0, or `n` if `checks[n - 1]` failed.
    """

    source: str = ""
    stages: list[str | Op] = field(default_factory=list)  # a stretch's name, or an op for NumPy
    slots: dict[Buffer, int] = field(default_factory=dict)
    checks: list[Op] = field(default_factory=list)
    threads: int = 1
    units: list[str] = field(default_factory=list)  # the same source in pieces that compile side by side


class _Emitter:
    def __init__(self, arena: Arena) -> None:
        self.arena, self.listing = arena, Listing()
        self.names: dict[Buffer, str] = {}
        self.defines: list[str] = []
        self.kernels: dict[tuple[str, ...], str] = {}
        self.functions: list[tuple[Kernel, str]] = []  # with its head
        self.callers: list[str] = []
        self.calls: list[str] = []
        self.regions = 0
        self.product_types: set[str] = set()

    def name(self, buffer: Buffer) -> str:
        if buffer not in self.names:
            if isinstance(buffer, Window) and buffer.whole is not None:
                whole = self.name(buffer.whole)
                offset = f" + {buffer.start}" * bool(buffer.start) + f" + (int64_t){buffer.step} * {buffer.counter}"
                name, place = f"w{len(self.names)}_{whole}", f"((char *){whole}{offset})"
            elif buffer in self.arena.offsets:
                name, place = f"t{len(self.names)}", f"((char *)memory[0] + {self.arena.offsets[buffer]})"
            else:
                slot = self.listing.slots[buffer] = len(self.listing.slots) + FIRST_SLOT
                name, place = f"m{slot}_{identifier(buffer.name)}", f"memory[{slot}]"
            self.names[buffer] = name
            self.defines.append(f"#define {name} (({c_type(buffer.dtype)} *){place})")
        return self.names[buffer]

    def call(self, kernel: Kernel) -> str:
        text = (kernel.parameters(), *kernel.body)
        if text not in self.kernels:
            self.kernels[text] = f"{kernel.kind}_{len(self.kernels)}"
            head = f"{kernel.declaration} {self.kernels[text]}({kernel.parameters()})"
            self.functions.append((kernel, head))
        arguments = [self.name(buffer) + (f" + {offset}" if offset else "") for buffer, offset in kernel.arguments]
        return f"{self.kernels[text]}({', '.join([*arguments, *kernel.extra.values()])})"

    def calls_for(self, step: Step) -> list[str]:
        op, calls = step.ops[0], []
        if op.family is families.CONTRACTION:
            self.product_types.add(c_type(op.output.dtype))
        for kernel in kernels_for(step):
            if op.family is families.CHECK:
                self.listing.checks.append(op)
                calls.append(f"if ({self.call(kernel)}) return {len(self.listing.checks)};")
            else:
                calls.append(f"{self.call(kernel)};")
        return calls

    def add(self, step: Step) -> None:
        op = step.ops[0]
        if has_kernel(op):
            self.calls += self.calls_for(step)
            return
        self.end_stretch()
        self.listing.stages.append(op)
        inputs = ", ".join(self.name(value.buffer) for value in op.inputs)
        call = f"{self.name(op.output.buffer)} = {identifier(op.primitive.name)}({inputs})"
        self.callers += [f"/* Runs through NumPy, as it has no generated kernel: {call} */", ""]

    def add_region(self, region: Tiled) -> None:
        name, count, parts = f"region_{self.regions}", region.count, region.parts
        self.regions += 1
        self.listing.threads = max(self.listing.threads, region.threads)
        body = []
        for op in (op for step in region.tile if step.accumulates for op in reductions(step)):
            kernel = Kernel("start", f"the start of a {op.primitive.name}", [op.output.buffer])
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

    def _tile(self, name: str, steps: list[Step]) -> list[str]:
        calls, lines = [call for step in steps for call in self.calls_for(step)], []
        for start in range(0, len(calls), CALLS_PER_FUNCTION):
            head = f"MG_KERNEL void {name}_{start}(void *const *memory, int part, int thread, int64_t tile)"
            self.callers += [*block(head, calls[start : start + CALLS_PER_FUNCTION]), ""]
            lines.append(f"{name}_{start}(memory, part, thread, tile);")
        return lines

    def end_stretch(self) -> None:
        if not self.calls:
            return
        name, calls = f"stretch_{len(self.listing.stages)}", self.calls
        if len(calls) > CALLS_PER_FUNCTION:
            calls = ["int failed;"]
            for start in range(0, len(self.calls), CALLS_PER_FUNCTION):
                part = [*self.calls[start : start + CALLS_PER_FUNCTION], "return 0;"]
                self.callers += [*block(f"MG_KERNEL int {name}_{start}(void *const *memory)", part), ""]
                calls.append(f"if ((failed = {name}_{start}(memory))) return failed;")
        self.callers += [*block(f"int {name}(void *const *memory)", [*calls, "return 0;"]), ""]
        self.listing.stages.append(name)
        self.calls = []


def emit(plan: list[Step | Tiled], arena: Arena, compilers: int = 1) -> Listing:
    emitter = _Emitter(arena)
    for item in plan:
        if isinstance(item, Tiled):
            emitter.add_region(item)
        else:
            emitter.add(item)
    emitter.end_stretch()
    lines = ["/* Generated by minigrad. Read it from the end: the step, its buffers, then its kernels. */", ""]
    lines += [handwritten("cpu/prelude.h"), handwritten("scalars.h")]
    for element in sorted(emitter.product_types):
        lines += [f"#define T {element}", f"#define TYPED(name) name##_{element}", handwritten("cpu/matmul.h")]
    end = [f"/* Buffers. The temporaries share {arena.size} bytes. */", *emitter.defines, "", *emitter.callers]
    listing, functions = emitter.listing, emitter.functions
    listing.source = "\n".join([*lines, *_definitions(functions), *end])
    count = min(compilers, len(functions) // KERNELS_PER_UNIT)
    if count > 1:
        lines.insert(0, '#define MG_KERNEL __attribute__((noinline, visibility("hidden")))')
        functions = sorted(functions, key=lambda function: function[0].kind)  # so that each gets its share of products
        listing.units = ["\n".join([*lines, *_definitions(functions[i::count])]) for i in range(count)]
        listing.units[-1] += "\n".join([*(f"{head};" for _, head in functions), *end])
    return listing


def _definitions(functions: list[tuple[Kernel, str]]) -> list[str]:
    return [line for kernel, head in functions for line in (f"/* {kernel.comment} */", *block(head, kernel.body), "")]
