"""Measures where the time of a compiled call goes, for the report of `mg.jit`.

The time of each kernel is credited to the *origins* of its ops: the layers and lines of the user's program that they
come from. The calls run on copies of the state and of the arguments, so measuring does not train the model.
"""

from __future__ import annotations

import ctypes
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from minigrad.compiler.code_cache import find_code
from minigrad.compiler.cpu.program import CpuProgram
from minigrad.compiler.ir import Buffer, CodeInput, Op, TraceData
from minigrad.compiler.lowering import lower
from minigrad.compiler.pipeline import make_program
from minigrad.compiler.toolchain import CannotBuild
from minigrad.core import CPU, run_on
from minigrad.core.arrays import clone, set_at
from minigrad.graph.cache_key import GraphKey
from minigrad.graph.graphs import Graph
from minigrad.graph.tracing import Sources
from minigrad.ops import families

# A measurement repeats the call until it has taken this many seconds in all, within these limits on the repeats.
SECONDS = 0.1
FEWEST_CALLS, MOST_CALLS = 3, 200

# The seconds of each whole call, and the seconds that were spent in each group of ops.
Measured = tuple[list[float], list[tuple[list[Op], float]]]


def time_ops(
    graph: Graph, sources: Sources, graph_key: GraphKey, inputs: Any, answers: Sequence[float]
) -> tuple[float, dict[Any, float]] | str:
    """Return the median seconds of a call and each origin's fraction of the time, or else why it cannot be measured.

    `sources` says where each input of the graph gets its value. `inputs` holds the arrays and numbers for the graph's
    arguments. `answers` holds the numbers that Python supplies before a call, such as a scheduled learning rate.
    """
    code = find_code(graph, sources, graph_key)
    code.build()
    state = list(sources.state.values())
    constants = code.given(sources, graph_key).arrays[len(state) :]
    devices = [CPU if var in sources.numbers else var.device for var in (*sources.state, *sources.arguments)]
    originals = [run_on(device, lambda xp, x: xp.asarray(x), x) for device, x in zip(devices, [*state, *inputs])]
    copies = [run_on(device, clone, array) for device, array in zip(devices, originals)]
    given = TraceData(copies[: len(state)] + constants, graph_key.callbacks)
    arguments = [*copies[len(state) :], *answers]

    def time_calls(
        call: Callable[[Sequence[CodeInput]], object], wait: Callable[[], None] = lambda: None
    ) -> list[float]:
        """Return the seconds of several calls, each from the same state. `wait` waits until the GPUs are idle."""
        times: list[float] = []
        while len(times) < FEWEST_CALLS or (sum(times) < SECONDS and len(times) < MOST_CALLS):
            for device, copy, array in zip(devices, copies, originals):
                run_on(device, set_at, copy, (), array)
            wait()
            started = time.perf_counter()
            call(arguments)
            wait()
            times.append(time.perf_counter() - started)
        return times

    try:
        if isinstance(code.program, CpuProgram):
            timed = make_program(*lower(graph, sources, code.groups_in(graph_key), graph_key.callbacks), is_timed=True)
            times, spent = _measure_on_cpu(code.program, timed, given, time_calls)
        else:
            times, spent = _measure_on_gpu(code.program, given, time_calls)
    except CannotBuild:
        return "there is no working C compiler"
    except (IndexError, ValueError) as error:  # a check has failed
        return f"the step raises {error!r}"

    by_origin: dict[Any, float] = defaultdict(float)
    for ops, seconds in spent:
        responsible = _responsible_ops(ops)
        for op in responsible:
            by_origin[_origin_of(op)] += seconds / len(responsible)
    total = sum(by_origin.values())
    return float(np.median(times)), {origin: seconds / total for origin, seconds in by_origin.items()}


def _measure_on_cpu(
    program: CpuProgram, timed: Any, given: TraceData, time_calls: Callable[..., list[float]]
) -> Measured:
    """Time whole calls with `program`, and single kernels with `timed`, which is the same program with timers in it."""
    timed.build()
    times = time_calls(program.bind(given))
    call = timed.bind(given)
    call.pauses = defaultdict(float)  # this collects the seconds of each op that runs through NumPy
    time_calls(call)

    # Each timer has a row of two numbers: its nanoseconds, and how often it ran. The last timer times empty code, which
    # shows the cost of reading the clock. See `cpu/timers.h`.
    library = call.library.handle
    library.mg_time_nothing()
    timers = np.array((ctypes.c_int64 * 2 * (len(timed.listing.timed) + 1)).in_dll(library, "mg_times"))
    nanoseconds, runs = timers[:-1, 0], timers[:-1, 1]
    overhead = runs * timers[-1, 0] / timers[-1, 1]
    spent = np.maximum(nanoseconds - overhead, runs) * 1e-9  # at least a nanosecond for each run
    return times, [*zip(timed.listing.timed, spent), *(([op], seconds) for op, seconds in call.pauses.items())]


def _measure_on_gpu(program: Any, given: TraceData, time_calls: Callable[..., list[float]]) -> Measured:
    """Time whole calls of a `CudaProgram`, and then each of its launches by itself."""
    from minigrad.compiler.cuda.stopwatch import Stopwatch

    stopwatch = Stopwatch(program)
    call = program.bind(given)
    time_calls(call, stopwatch.wait)  # the first calls capture the CUDA graphs, so their times are discarded
    times = time_calls(call, stopwatch.wait)
    time_calls(program.bind(given, stopwatch.wrap), stopwatch.wait)
    return times, list(stopwatch.spent())


def _responsible_ops(ops: list[Op]) -> list[Op]:
    """Return the ops that share a kernel's time.

    Ops with a known origin are preferred. If some of those are matrix products, the products get all the time.
    """
    known = [op for op in ops if _origin_of(op)] or ops
    return [op for op in known if op.family is families.CONTRACTION] or known


def _origin_of(op: Op) -> Any:
    """Return where an op comes from, or None. An op that a pass has added takes the origin of a value that it reads."""
    for value in (op.output, *op.inputs):
        buffer: Buffer | None = value.buffer
        while buffer and not buffer.origin:
            buffer = buffer.parent
        if buffer:
            return buffer.origin
    return None
