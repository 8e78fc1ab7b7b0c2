"""Writing a plan out as one C file. `compiler/pipeline.py` calls `emit`, and `program.py` compiles and runs the result.

A plan is a list of kernels, regions and loops, in the order in which they run (see `plans.py`). The file has this
layout:

    ...                                                   the handwritten headers
    MG_KERNEL void loop_0(const float *in0, float *out0)  each distinct kernel, once
    #define t1 ((float *)((char *)memory[0] + 64))        a macro for the address of each buffer
    int segment_0(memory) { loop_0(m3_x, t1); ... }       the segments and regions, which call the kernels
    int mg_step(memory, resume) { ... }                   the entry point, which holds the loops

A **segment** is a run of kernel calls with no loop or pause among them. A **region** runs some kernels on one tile of
rows after another (see `regions.py`). Its tiles are divided into **parts**, and a thread takes one part at a time.
In a parallel loop, each thread takes some rows of the batch through its own copy of the body, called its **share**.
In a loop with independent iterations, **workers** take whole iterations instead (see `independent_loops.py`).

The C never calls Python. When it needs NumPy to run an op, or a long loop should give Ctrl-C a chance, `mg_step`
**pauses**: it returns a negative number. Python does the work and calls `mg_step` again with that number, and a
`switch` jumps back to the place where it left off.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from minigrad.compiler.c_text import (
    SCALAR_HEADERS,
    THREAD_SCRATCH,
    KernelSource,
    block,
    c_type,
    handwritten,
    identifier,
    nest,
)
from minigrad.compiler.cpu.kernels import has_kernel, sources_for
from minigrad.compiler.cpu.parallel_loops import COUNTER_SPACING
from minigrad.compiler.cpu.plans import Plan, PlannedLoop
from minigrad.compiler.cpu.region_tiles import TiledRegion
from minigrad.compiler.cpu.sizes import round_up
from minigrad.compiler.data_movement import move
from minigrad.compiler.fuse import FusedKernel
from minigrad.compiler.fused_loop_body import clear, reductions
from minigrad.compiler.ir import Buffer, Op
from minigrad.compiler.memory import ALIGNMENT, Arena
from minigrad.ops import families

# A longer run of calls is split among several functions, since C compilers slow down badly on very long ones.
CALLS_PER_FUNCTION = 200
# A large file is also split into units, which compile in parallel. Fewer kernels than this do not pay for a unit.
KERNELS_PER_UNIT = 16
# The functions that call the kernels get a unit to themselves if they have more characters than this.
CALLER_CHARACTERS_FOR_A_UNIT = 50_000
# Those functions only work out addresses, so with light optimisation gcc does as well on that unit in half the time.
LIGHT_OPTIMISATION = '#ifndef __clang__\n#pragma GCC optimize("Og")\n#endif\n'
ALWAYS_INCLUDED = ("cpu/prelude.h", "cpu/exponentials.h", "cpu/functions.h", "cpu/lanes.h", *SCALAR_HEADERS)
# The index in `memory` of the first buffer's pointer. `Listing` says what comes before it.
FIRST_SLOT = 3
# A loop pauses for Ctrl-C after this many clock cycles, by an estimate that may be ten times too low.
CYCLES_BETWEEN_PAUSES = 20_000_000


@dataclass
class Listing:
    """The C source of a program, and what a caller must know to run it.

    The entry point is `int mg_step(void **memory, int resume)`, and `resume` is 0 at the start of a call. `memory[0]`
    points at the arena, which holds the temporaries, `memory[1]` at the thread pool, and `memory[2]` at the loops'
    counters. The other slots of `memory` each point at one buffer. The function returns:

    - 0 when it has finished;
    - `n` if `checks[n - 1]` has failed;
    - `-n` to pause for `pauses[n - 1]`. It carries on when it is called again with `resume = -n`.

    Attributes:
        source: The whole C file.
        slots: The index in `memory` of each buffer that lies outside the arena.
        checks: The ops that can fail, such as the check of an index's range.
        pauses: For each pause, the op that NumPy must run, or None if it is only a chance for Ctrl-C.
        counters: How many 64-bit counters `memory[2]` must hold.
        threads: The most threads that the program uses at once.
        workers: The most workers that any loop has, or 0 if no loop has workers.
        scratch_bytes: The scratch memory that each thread needs. That memory follows the temporaries in the arena.
        units: The same source in pieces that can compile in parallel, or nothing if the source is small.
        private: For each temporary of which every worker has its own copy, the bytes from one copy to the next.
        worker_counter: The index of the counter that says which worker has failed or paused.
        timed: If the program is timed, the ops behind each row of `mg_times` (see timers.h).
        may_leave_rows_unused: Whether a loop that stops on a condition has stacks with a row for every iteration that
            it might take. Most of the arena may then never be touched.
    """

    source: str = ""
    slots: dict[Buffer, int] = field(default_factory=dict)
    checks: list[Op] = field(default_factory=list)
    pauses: list[Op | None] = field(default_factory=list)
    counters: int = 1
    threads: int = 1
    workers: int = 0
    scratch_bytes: int = 0
    units: list[str] = field(default_factory=list)
    private: dict[Buffer, int] = field(default_factory=dict)
    worker_counter: int = 0
    timed: list[list[Op]] = field(default_factory=list)
    may_leave_rows_unused: bool = False


class _Function(NamedTuple):
    """A kernel that the file defines, with its full C signature."""

    source: KernelSource
    signature: str


def _segment_name(number: int) -> str:
    return f"segment_{number}"


class _Emitter:
    """Walks through a plan, and collects the pieces of the C file.

    Attributes:
        buffer_names: The name of the macro for each buffer that has been used.
        defines: The definitions of those macros.
        kernel_names: The C name of each distinct kernel, by its text.
        functions: Those kernels, in order.
        callers: The lines of the finished segments and regions.
        pending_calls: The calls of the segment that is being built.
        region_count: How many regions have been numbered.
        segment_count: How many segments have been numbered.
        share: Inside a parallel loop, the number of the thread whose calls are being written. Otherwise 0.
        is_in_a_region: Whether the calls that are being written can use the C variable `thread`.
        is_in_a_worker: Whether the statements that are being written are for a worker's function, and not `mg_step`.
        headers: An ordered set of the headers that the kernels need, as in `KernelSource.headers`.
    """

    def __init__(self, arena: Arena, is_timed: bool) -> None:
        self.arena = arena
        self.is_timed = is_timed
        self.listing = Listing()
        self.buffer_names: dict[Buffer, str] = {}
        self.defines: list[str] = []
        self.kernel_names: dict[tuple[str, ...], str] = {}
        self.functions: list[_Function] = []
        self.callers: list[str] = []
        self.pending_calls: list[str] = []
        self.region_count = 0
        self.segment_count = 0
        self.share = 0
        self.is_in_a_region = False
        self.is_in_a_worker = False
        self.headers: dict[str | tuple[str, str], None] = {}

    def name_of(self, buffer: Buffer) -> str:
        """Return the macro for the buffer's address, and define it on first use.

        Its first letter is w for a window onto another buffer, t for a temporary, or m for a slot of `memory`.
        """
        if buffer in self.buffer_names:
            return self.buffer_names[buffer]
        if buffer.parent is not None:
            whole = self.name_of(buffer.parent)
            offset = f" + {buffer.start}" if buffer.start else ""
            if buffer.counter_stride:
                counter = buffer.counter if isinstance(buffer.counter, str) else f"iteration[{buffer.counter}]"
                offset += f" + (int64_t){buffer.counter_stride} * {counter}"
            name = f"w{len(self.buffer_names)}_{whole}"
            address = f"((char *){whole}{offset})"
        elif buffer in self.arena.offsets:
            name = f"t{len(self.buffer_names)}"
            offset = f"{self.arena.offsets[buffer]}"
            if buffer in self.listing.private:
                offset += f" + {self.listing.private[buffer]} * MG_WORKER"
            address = f"((char *)memory[0] + {offset})"
        else:
            slot = FIRST_SLOT + len(self.listing.slots)
            self.listing.slots[buffer] = slot
            name = f"m{slot}_{identifier(buffer.name)}"
            address = f"memory[{slot}]"
        self.buffer_names[buffer] = name
        self.defines.append(f"#define {name} (({c_type(buffer.dtype)} *){address})")
        return name

    def call(self, source: KernelSource) -> str:
        """Return a C expression that calls the kernel. Add the kernel to the file, unless an equal one is there."""
        self.headers |= dict.fromkeys(source.headers)
        text = (source.parameters(), *source.body)
        if text not in self.kernel_names:
            name = f"{source.kind}_{len(self.kernel_names)}"
            self.kernel_names[text] = name
            self.functions.append(_Function(source, f"{source.declaration} {name}({source.parameters()})"))
        arguments = [self.name_of(buffer) + (f" + {offset}" if offset else "") for buffer, offset in source.arguments]
        self.listing.scratch_bytes = max(self.listing.scratch_bytes, round_up(source.scratch_bytes, ALIGNMENT))
        self.listing.threads = max(self.listing.threads, source.threads)
        thread = f"{self.share} + thread" if self.is_in_a_region else f"{self.share}"
        if self.is_in_a_worker:
            thread = "MG_WORKER"
        arguments += [f"room_of({thread})" if value == THREAD_SCRATCH else value for value in source.extra.values()]
        return f"{self.kernel_names[text]}({', '.join(arguments)})"

    def calls_for(self, fused: FusedKernel) -> list[str]:
        """Return the C statements that run a fused kernel."""
        op = fused.ops[0]
        calls = []
        for source in sources_for(fused):
            if op.family is families.CHECK:
                self.listing.checks.append(op)
                calls.append(f"if ({self.call(source)}) return {len(self.listing.checks)};")
            else:
                calls.append(f"{self.call(source)};")
        # The call of a factorisation becomes the condition of an `if`, so it cannot be wrapped in a timer.
        if self.is_timed and calls and op.family is not families.MATRIX:
            self.listing.timed.append(fused.ops)
            return [f"MG_TIMED({len(self.listing.timed) - 1}, {' '.join(calls)})"]
        return calls

    def statements(self, plan: Plan) -> list[str]:
        """Return the statements of `mg_step` for a plan: its loops, its pauses, and calls of the segments between."""
        lines = []
        for item in plan:
            if isinstance(item, TiledRegion):
                self._add_region(item)
            elif isinstance(item, PlannedLoop):
                lines += self._loop_on_workers(item) if item.workers > 1 else self._loop(item)
            elif not has_kernel(item.ops[0]):
                lines += self._numpy_op(item.ops[0])
            elif item.ops[0].family is families.MATRIX:
                lines += self._factorisation(item)
            else:
                self.pending_calls += self.calls_for(item)
        return lines + self._end_segment()

    def _factorisation(self, fused: FusedKernel) -> list[str]:
        """Return statements that try a factorisation in C, and pause for NumPy if the kernel gives up on the matrix."""
        op = fused.ops[0]
        # Every operand gets an address, since NumPy needs even the constants that the kernel has as literals.
        for value in (*op.inputs, op.output):
            self.name_of(value.buffer)
        lines = self._end_segment()
        for call in self.calls_for(fused):
            lines += block(f"if ({call.removesuffix(';')})", self._pause(op))
        return lines

    def _numpy_op(self, op: Op) -> list[str]:
        """Return statements that pause for NumPy to run the op. A comment that says so takes the place of a segment."""
        lines = self._end_segment()
        inputs = ", ".join(self.name_of(value.buffer) for value in op.inputs)
        call = f"{self.name_of(op.output.buffer)} = {identifier(op.primitive.name)}({inputs})"
        self.callers += [f"/* Runs through NumPy, as it has no generated kernel: {call} */", ""]
        self.segment_count += 1
        return lines + self._pause(op)

    def _loop(self, loop: PlannedLoop) -> list[str]:
        """Return statements that give the carries their starting values, and then run the loop.

        A carry is a value that each iteration hands on to the next (see `compiler/lowered_loops.py`).
        """
        for body, _ in loop.shares:
            self.listing.counters = max(self.listing.counters, body.depth + 1)
            for carry in body.carries:
                source = move(KernelSource, carry.start, carry.last.buffer, carry.last.layout, "=")
                if source.body:
                    self.pending_calls.append(f"{self.call(source)};")
        before = self._end_segment()

        body, plan = loop.shares[0]
        iteration_cycles = loop.cycles + 10  # with a little for the loop itself
        if len(loop.shares) == 1:
            counter = f"iteration[{body.depth}]"
            iterations_at_once = 1
            inside = self.statements(plan)
        else:
            # The threads of a parallel loop meet only to pause, so each runs many iterations at once. They have
            # counters of their own, and the loop's original counter says at which iteration they all start.
            counter = f"iteration[{body.depth - COUNTER_SPACING}]"
            iterations_at_once = min(CYCLES_BETWEEN_PAUSES // iteration_cycles + 1, body.length or 0)
            inside = [self._parallel_iterations(loop, counter, iterations_at_once)]

        conditions = []
        if body.length is not None:
            conditions.append(f"{counter} < {body.length}")
        if body.stops:  # in a while loop, the second carry says whether to go on
            conditions.append(f"*{self.name_of(body.carries[1].last.buffer)}")
            self.listing.may_leave_rows_unused |= bool(body.stacks) and body.length != 1
        is_time_to_pause = f"(cycles += {iteration_cycles * iterations_at_once}) > {CYCLES_BETWEEN_PAUSES}"
        inside += block(f"if ({is_time_to_pause})", self._pause(None))
        head = f"for ({counter} = 0; {' && '.join(conditions)}; {counter} += {iterations_at_once})"
        return before + block(head, inside)

    def _parallel_iterations(self, loop: PlannedLoop, first: str, iterations: int) -> str:
        """Return a statement in which each thread runs `iterations` iterations, from the counter `first` on."""
        lines = []
        for share, (body, plan) in enumerate(loop.shares):
            # A thread's share of the loop has no inner loops, pauses or checks. So its statements are dropped, and
            # its segments are called directly.
            first_segment = self.segment_count
            self.share = share
            self.statements(plan)
            self.share = 0
            calls = [f"{_segment_name(number)}(memory);" for number in range(first_segment, self.segment_count)]
            counter = f"iteration[{body.depth}]"
            head = f"for ({counter} = {first}; {counter} < mg_min({first} + {iterations}, {body.length}); {counter}++)"
            lines += block(f"if (part == {share})", block(head, calls))
        threads = len(loop.shares)
        name = self._new_region(threads)
        self.callers += [*block(f"MG_KERNEL void {name}(void *const *memory, int part, int thread)", lines), ""]
        return f"mg_in_parts({name}, memory, {threads}, {threads});"

    def _loop_on_workers(self, loop: PlannedLoop) -> list[str]:
        """Write the function in which a worker runs iterations, and return statements that drive the workers.

        That function pauses and fails just as `mg_step` does, which passes its status on. See workers.h.
        """
        ((body, plan),) = loop.shares
        before = self._end_segment()
        listing = self.listing
        listing.counters = max(listing.counters, body.depth + 1)
        listing.private |= dict.fromkeys(loop.private, loop.private_bytes)
        listing.workers = max(listing.workers, loop.workers)
        first_pause = len(listing.pauses) + 1

        self.is_in_a_worker = True
        inside = self.statements(plan)
        inside += block(f"if ((cycles += {loop.cycles + 10}) > {CYCLES_BETWEEN_PAUSES})", self._pause(None))
        self.is_in_a_worker = False
        name = self._new_region(loop.workers)
        lines = _resumable(block("while (mg_take_iteration(worker))", inside), "worker->cycles += cycles;")
        head = f"MG_KERNEL int {name}(void *const *memory, int resume, struct mg_worker *worker)"
        self.callers += [*block(head, lines), ""]

        # A call that Python resumes after any of the workers' pauses comes back to the same place.
        labels = [f"case -{number}:;" for number in range(first_pause, len(listing.pauses) + 1)]
        start = f"mg_start_workers(memory, {name}, {loop.workers}, {body.depth}, {body.length});"
        run = "if ((failed = mg_run_workers(memory, &cycles))) return failed;"
        return [*before, start, *labels, run]

    def _pause(self, op: Op | None) -> list[str]:
        """Return the statement that leaves `mg_step`, and the label at which the next call comes back in."""
        self.listing.pauses.append(op)
        number = len(self.listing.pauses)
        lines = [f"return -{number};", f"case -{number}:;"]
        if self.is_in_a_worker and op is None:
            lines.insert(0, "worker->can_go_on = 1;")
        return lines

    def _new_region(self, threads: int) -> str:
        """Return the name for a new function whose parts run on this many threads."""
        name = f"region_{self.region_count}"
        self.region_count += 1
        self.listing.threads = max(self.listing.threads, threads)
        return name

    def _add_region(self, region: TiledRegion) -> None:
        """Write the function that runs one part (a run of tiles) of the region, and add a call to the segment."""
        name = self._new_region(region.threads)
        body = []
        # A part starts by resetting its running totals, which belong to a kernel's reductions or else to its product.
        for fused in region.tile:
            if not fused.accumulates:
                continue
            for op in reductions(fused) or fused.ops:
                source = KernelSource("start", f"the start of a {op.primitive.name}", [op.output.buffer])
                source.body = nest([op.output.buffer.size], [clear(source, op)])
                body.append(f"{self.call(source)};")

        tile = self._tile_calls(f"{name}_tile", region.tile)
        if region.tail:  # the last tile is shorter than the others, so it has kernels of its own
            tail = self._tile_calls(f"{name}_tail", region.tail)
            tile = [*block(f"if (tile < {region.count - 1})", tile)[:-1], *block("} else", tail)]
        first = f"(int64_t){region.count} * part / {region.parts}"
        end = f"(int64_t){region.count} * (part + 1) / {region.parts}"
        body += block(f"for (int64_t tile = {first}; tile < {end}; tile++)", tile)
        self.callers += [*block(f"MG_KERNEL void {name}(void *const *memory, int part, int thread)", body), ""]
        if region.parts > 1:
            self.pending_calls.append(f"mg_in_parts({name}, memory, {region.parts}, {region.threads});")
        else:
            self.pending_calls.append(f"{name}(memory, 0, 0);")

    def _tile_calls(self, name: str, kernels: list[FusedKernel]) -> list[str]:
        """Write the functions that run the kernels on one tile, and return the statements that call them."""
        self.is_in_a_region = True
        calls = [call for fused in kernels for call in self.calls_for(fused)]
        self.is_in_a_region = False
        lines = []
        for start in range(0, len(calls), CALLS_PER_FUNCTION):
            head = f"MG_KERNEL void {name}_{start}(void *const *memory, int part, int thread, int64_t tile)"
            self.callers += [*block(head, calls[start : start + CALLS_PER_FUNCTION]), ""]
            lines.append(f"{name}_{start}(memory, part, thread, tile);")
        return lines

    def _end_segment(self) -> list[str]:
        """Write the pending calls out as one or more segments, and return the statements that call those."""
        lines = []
        for start in range(0, len(self.pending_calls), CALLS_PER_FUNCTION):
            name = _segment_name(self.segment_count)
            self.segment_count += 1
            calls = [*self.pending_calls[start : start + CALLS_PER_FUNCTION], "return 0;"]
            declaration = "MG_KERNEL" if len(calls) > 8 else "static"  # a short segment may as well be inlined
            self.callers += [*block(f"{declaration} int {name}(void *const *memory)", calls), ""]
            lines.append(f"if ((failed = {name}(memory))) return failed;")
        self.pending_calls = []
        return lines


def _resumable(statements: list[str], *at_the_end: str) -> list[str]:
    """Return the body of a function that runs the statements, from the start or from the pause that `resume` names."""
    switch = block("switch (resume)", ["case 0:;", *statements])
    return ["int failed;", "int64_t cycles = 0;", *switch, *at_the_end, "return 0;"]


def for_element_type(element: str) -> list[str]:
    """Return the macros that make C generic: `T` is the element type, and `TYPED(f)` is a name such as `f_float`."""
    return [f"#define T {element}", f"#define TYPED(name) name##_{element}"]


def typed_header(name: str, element: str) -> list[str]:
    """Return the text of a generic handwritten header, such as "matmul", set up for "float" or "double"."""
    return [*for_element_type(element), handwritten(f"cpu/{name}.h")]


def emit(plan: Plan, arena: Arena, compilers: int = 1, is_timed: bool = False) -> Listing:
    """Return the C for a plan.

    Args:
        plan: What to run.
        arena: Where the plan's temporaries lie.
        compilers: How many C compilers may work on the source at once.
        is_timed: Whether to wrap each kernel's call in a timer.
    """
    emitter = _Emitter(arena, is_timed)
    listing = emitter.listing
    entry_point = _resumable(emitter.statements(plan))
    emitter.callers += [*block("int mg_step(void *const *memory, int resume)", entry_point), ""]

    top = ["/* Generated by minigrad. Read it from the end: the step, its buffers, then its kernels. */", ""]
    top += map(handwritten, ALWAYS_INCLUDED)
    for header in emitter.headers:
        top += [handwritten(header)] if isinstance(header, str) else typed_header(*header)

    bottom = [f"/* Buffers. The temporaries share {arena.size} bytes. */", "#define iteration ((int64_t *)memory[2])"]
    if listing.scratch_bytes:  # `room_of(n)` is the address of the scratch memory of thread `n`
        bottom.append(
            f"#define room_of(n) ((void *)((char *)memory[0] + {arena.size} + (int64_t){listing.scratch_bytes} * (n)))"
        )
    if listing.workers:
        bottom += _support_for_workers(listing)
    if is_timed:
        bottom += [f"#define MG_TIMERS {len(listing.timed)}", handwritten("cpu/timers.h")]
    bottom += [*emitter.defines, "", *emitter.callers, handwritten("cpu/calls.h")]

    listing.source = "\n".join([*top, *_definitions(emitter.functions), *bottom])
    listing.units = _split_into_units(emitter, top, bottom, compilers)
    return listing


def _support_for_workers(listing: Listing) -> list[str]:
    """Return workers.h and the sizes that it needs, and make room after the listing's counters for its state."""
    listing.worker_counter = listing.counters
    sizes = {"MG_COUNTERS": listing.counters + 1, "MG_SLOTS": FIRST_SLOT + len(listing.slots)}
    sizes["MG_WORKERS"] = listing.workers
    # This is ample for `struct mg_team`, as a static assertion in workers.h confirms.
    listing.counters = sizes["MG_ROOM"] = (listing.workers + 2) * (listing.counters + 32)
    return [*(f"#define {name} {size}" for name, size in sizes.items()), handwritten("cpu/workers.h")]


def _split_into_units(emitter: _Emitter, top: list[str], bottom: list[str], compilers: int) -> list[str]:
    """Return the source as several files that take about equally long to compile, or no files if it is too small.

    Each unit starts with the headers in `top`, and has some of the kernels. The last one ends with `bottom`, which
    calls them all.
    """
    functions = emitter.functions
    kernel_lines = sum(len(function.source.body) for function in functions)
    size_in_kernels = len(functions) + kernel_lines // 200  # a long kernel counts as several
    count = min(compilers, size_in_kernels // KERNELS_PER_UNIT)
    if count <= 1:
        return []

    # Kernels cannot be static here, since they are called from another unit.
    top = ['#define MG_KERNEL MG_NO_INLINE __attribute__((visibility("hidden")))', *top]
    callers = "\n".join([*(f"{function.signature};" for function in functions), *bottom])
    units: list[list[_Function]] = [[] for _ in range(count)]
    efforts = [0] * count
    if len(callers) > CALLER_CHARACTERS_FOR_A_UNIT:
        units.append([])
        callers = LIGHT_OPTIMISATION + callers
    else:
        efforts[-1] = len(emitter.callers)
    # The largest kernels are placed first, each in the unit that has the least work so far.
    for function in sorted(functions, key=lambda function: -_compile_effort(function.source)):
        lightest = efforts.index(min(efforts))
        units[lightest].append(function)
        efforts[lightest] += _compile_effort(function.source)
    texts = ["\n".join([*top, *_definitions(unit), ""]) for unit in units]
    texts[-1] += callers
    return texts


def _compile_effort(source: KernelSource) -> int:
    """Return roughly how much work the kernel is for the C compiler, in lines."""
    return 10 + len(source.body) + source.inlined_lines


def _definitions(functions: list[_Function]) -> list[str]:
    """Return the lines that define the kernels, each under its comment."""
    lines = []
    for source, signature in functions:
        lines += [f"/* {source.comment} */", *block(signature, source.body), ""]
    return lines
