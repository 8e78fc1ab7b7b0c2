"""Where the time of a compiled call goes. It is measured on copies of the state, so no step is taken."""

from __future__ import annotations

import ctypes
import time
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from minigrad.compiler.backends import make_program
from minigrad.compiler.buffers import Given, Op
from minigrad.compiler.codes import find_code
from minigrad.compiler.lowering import lower
from minigrad.compiler.toolchain import CannotBuild
from minigrad.graph.graphs import Graph
from minigrad.graph.outlines import Outline
from minigrad.graph.tracing import Sources
from minigrad.ops import families

SECONDS, MOST_CALLS = 0.1, 200


def time_ops(
    graph: Graph, sources: Sources, outline: Outline, inputs: Any, answers: Sequence[Any]
) -> tuple[float, dict[Any, float]] | str:
    """The seconds of a call, and the share of each origin; or why they cannot be had."""
    if any(var.device.kind != "cpu" for call in graph.calls for var in call.outputs):
        return "the step runs on a GPU"
    (code := find_code(graph, sources, outline)).build()
    timed: Any = make_program(*lower(graph, sources, code.groups_in(outline), outline.callbacks), True)
    state, constants = list(sources.state.values()), code.given(sources, outline).arrays[len(sources.state) :]
    copies, passed = [array.copy() for array in state], [*map(np.array, inputs), *answers]

    def seconds_of(call: Any) -> list[float]:
        times: list[float] = []
        while len(times) < 3 or (sum(times) < SECONDS and len(times) < MOST_CALLS):
            for copy, array in zip([*copies, *passed], [*state, *inputs]):
                copy[...] = array
            started = time.perf_counter()
            call(passed)
            times.append(time.perf_counter() - started)
        return times

    try:
        timed.build()
        whole = float(np.median(seconds_of(code.program.bind(Given(copies + constants, outline.callbacks)))))
        call = timed.bind(Given(copies + constants, outline.callbacks))
        call.pauses = defaultdict(float)
        seconds_of(call)
    except CannotBuild:
        return "there is no working C compiler"
    except (IndexError, ValueError) as error:  # a check has failed
        return f"the step raises {error!r}"
    call.library.handle.mg_time_nothing()
    counts = np.array((ctypes.c_int64 * 2 * (len(timed.listing.timed) + 1)).in_dll(call.library.handle, "mg_times"))
    spent = np.maximum(counts[:-1, 0] - counts[:-1, 1] * counts[-1, 0] / counts[-1, 1], counts[:-1, 1]) * 1e-9
    shares: dict[Any, float] = defaultdict(float)
    for ops, seconds in [*zip(timed.listing.timed, spent), *(([op], seconds) for op, seconds in call.pauses.items())]:
        for op in (heavy := _heaviest(ops)):
            shares[_origin_of(op)] += seconds / len(heavy)
    return whole, {origin: seconds / sum(shares.values()) for origin, seconds in shares.items()}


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
