"""`mg.jit(f, check=True)`: running the plain function beside the compiled one."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from minigrad.capture.arguments import describe, parts
from minigrad.capture.cached_trace import CachedTrace
from minigrad.core import QUIET, Tensor, run_on
from minigrad.core.arrays import receive, set_at
from minigrad.core.errors import JitError
from minigrad.core.slots import array_of, mention, owner_of


def run_both(
    cached_trace: CachedTrace, leaves: list[Any], plain: Callable[[], Any], compiled: Callable[[], Any]
) -> Any:
    """Take the step both ways from the same state. The compiled one counts, unless they differ."""
    tensors = [
        *{owner_of(tensor) for tensor in cached_trace.state},
        *(leaves[i] for i in cached_trace.sharing.written_arguments),
    ]
    start = [tensor.numpy() for tensor in tensors]

    def rewind() -> list[np.ndarray]:
        reached = [tensor.numpy() for tensor in tensors]
        for tensor, array in zip(tensors, start):
            run_on(tensor.device, set_at, array_of(tensor), (), run_on(tensor.device, receive, array))
        return reached

    logs = [(log, len(log)) for log in cached_trace.result.logs]
    try:
        expected = _flatten(plain())
    finally:
        for log, length in logs:
            del log[length:]
        expected_state = rewind()
    result = compiled()
    state = [tensor.numpy() for tensor in tensors]
    difference = QUIET.copy().run(_results_differ, _flatten(result), expected) or QUIET.copy().run(
        _states_differ, tensors, start, state, expected_state
    )
    if difference:
        rewind()
        raise JitError(
            f"The compiled function and the plain one disagree: {difference}.",
            "With frozen=True, a counter or other Python state is read only while tracing: pass its value in as an "
            "argument. Otherwise the step magnifies rounding, or this is a fault in minigrad.",
        )
    return result


def _flatten(result: Any) -> tuple[list[Any], list[np.ndarray]]:
    leaves: list[Any] = []
    spec = describe(result, leaves)
    graph_key = [part if part[0] == "value" else None for part in parts(spec)]
    return graph_key, [leaf.numpy() if isinstance(leaf, Tensor) else np.array(leaf) for leaf in leaves]


def _gap(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """|a - b|: 0 where both are the same infinity or NaN, and infinite where only one is."""
    gap = np.where((a == b) | ((a != a) & (b != b)), 0, np.abs(a.astype(float) - b))
    return np.where(np.isnan(gap), np.inf, gap)


def _finite(array: np.ndarray) -> np.ndarray:
    return np.abs(array[np.isfinite(array)], dtype=float)


def _results_differ(
    got: tuple[list[Any], list[np.ndarray]], expected: tuple[list[Any], list[np.ndarray]]
) -> str | None:
    if got[0] != expected[0] or [a.shape for a in got[1]] != [b.shape for b in expected[1]]:
        return "they return different Python values or shapes"
    # A result that is zero but for rounding is measured against the others.
    floor = 1e-2 * max((_finite(b).max(initial=1e-2) for b in expected[1] if b.dtype.kind == "f"), default=0)
    for position, (a, b) in enumerate(zip(got[1], expected[1])):
        if b.dtype.kind == "f":
            tolerance = (1e-4 if b.itemsize == 4 else 1e-9) * _finite(b).max(initial=floor)
            wrong = _gap(a, b) > tolerance
        else:
            wrong = a != b
        if wrong.any():
            return f"result {position} holds {a[wrong][0]} compiled and {b[wrong][0]} plain"
    return None


def _states_differ(
    tensors: list[Tensor], start: list[np.ndarray], got: list[np.ndarray], expected: list[np.ndarray]
) -> str | None:
    # Adam turns a gradient that is pure rounding into a whole step, so single elements prove nothing.
    # The difference is measured against how far the step moved all the state together.
    floats = [i for i, array in enumerate(start) if array.dtype.kind == "f"]
    moved = np.linalg.norm([np.linalg.norm(_finite(expected[i] - start[i])) for i in floats])
    for tensor, a, b in zip(tensors, got, expected):
        if b.dtype.kind == "f":
            share, rounding = (2e-2, 1e-6) if b.itemsize == 4 else (1e-7, 1e-14)
            differs = np.linalg.norm(_gap(a, b)) > share * moved + rounding * np.linalg.norm(_finite(b))
        else:
            differs = (a != b).any()
        if differs:
            return f"they leave different values in {mention(tensor)}"
    return None
