"""Where the time of a compiled call goes. It is measured on copies of the state, so no step is taken."""

from __future__ import annotations

import ctypes
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from minigrad.compiler.code_cache import find_code
from minigrad.compiler.cpu.program import CpuProgram
from minigrad.compiler.ir import Given, Op
from minigrad.compiler.lowering import lower
from minigrad.compiler.pipeline import make_program
from minigrad.compiler.toolchain import CannotBuild
from minigrad.core import CPU, run_on
from minigrad.core.arrays import clone, set_at
from minigrad.graph.cache_key import GraphKey
from minigrad.graph.graphs import Graph
from minigrad.graph.tracing import Sources
from minigrad.ops import families

SECONDS, MOST_CALLS = 0.1, 200
Measured = tuple[list[float], list[tuple[list[Op], float]]]  # the seconds of each call, and of each group of ops


def time_ops(
    graph: Graph, sources: Sources, graph_key: GraphKey, inputs: Any, answers: Sequence[Any]
) -> tuple[float, dict[Any, float]] | str:
    """The seconds of a call, and the share of each origin; or why they cannot be had."""
    (code := find_code(graph, sources, graph_key)).build()
    state, constants = list(sources.state.values()), code.given(sources, graph_key).arrays[len(sources.state) :]
    devices = [CPU if var in sources.numbers else var.device for var in (*sources.state, *sources.arguments)]
    originals = [run_on(device, lambda xp, x: xp.asarray(x), x) for device, x in zip(devices, [*state, *inputs])]
    copies = [run_on(device, clone, array) for device, array in zip(devices, originals)]
    given, passed = Given(copies[: len(state)] + constants, graph_key.callbacks), [*copies[len(state) :], *answers]

    def seconds_of(call: Any, wait: Callable[[], None] = lambda: None) -> list[float]:
        times: list[float] = []
        while len(times) < 3 or (sum(times) < SECONDS and len(times) < MOST_CALLS):
            for device, copy, array in zip(devices, copies, originals):
                run_on(device, set_at, copy, (), array)
            wait()
            started = time.perf_counter()
            call(passed)
            wait()
            times.append(time.perf_counter() - started)
        return times

    try:
        if isinstance(code.program, CpuProgram):
            timed = make_program(*lower(graph, sources, code.groups_in(graph_key), graph_key.callbacks), True)
            times, spent = _on_cpu(code.program, timed, given, seconds_of)
        else:
            times, spent = _on_gpu(code.program, given, seconds_of)
    except CannotBuild:
        return "there is no working C compiler"
    except (IndexError, ValueError) as error:  # a check has failed
        return f"the step raises {error!r}"
    shares: dict[Any, float] = defaultdict(float)
    for ops, seconds in spent:
        for op in (heavy := _heaviest(ops)):
            shares[_origin_of(op)] += seconds / len(heavy)
    return float(np.median(times)), {origin: seconds / sum(shares.values()) for origin, seconds in shares.items()}


def _on_cpu(program: Any, timed: Any, given: Given, seconds_of: Callable[..., list[float]]) -> Measured:
    timed.build()
    times = seconds_of(program.bind(given))
    call = timed.bind(given)
    call.pauses = defaultdict(float)
    seconds_of(call)
    call.library.handle.mg_time_nothing()
    counts = np.array((ctypes.c_int64 * 2 * (len(timed.listing.timed) + 1)).in_dll(call.library.handle, "mg_times"))
    spent = np.maximum(counts[:-1, 0] - counts[:-1, 1] * counts[-1, 0] / counts[-1, 1], counts[:-1, 1]) * 1e-9
    return times, [*zip(timed.listing.timed, spent), *(([op], seconds) for op, seconds in call.pauses.items())]


def _on_gpu(program: Any, given: Given, seconds_of: Callable[..., list[float]]) -> Measured:
    from minigrad.compiler.cuda.stopwatch import Stopwatch

    stopwatch, call = Stopwatch(program), program.bind(given)
    seconds_of(call, stopwatch.wait)  # these capture its graphs
    times = seconds_of(call, stopwatch.wait)
    seconds_of(program.bind(given, stopwatch.watch), stopwatch.wait)
    return times, list(stopwatch.spent())


def _heaviest(ops: list[Op]) -> list[Op]:
    known = [op for op in ops if _origin_of(op)] or ops
    return [op for op in known if op.family is families.CONTRACTION] or known


def _origin_of(op: Op) -> Any:
    """An op that a pass has added counts for what it reads."""
    for value in (op.output, *op.inputs):
        buffer: Any = value.buffer
        while buffer and not buffer.origin:
            buffer = buffer.whole
        if buffer:
            return buffer.origin
    return None
