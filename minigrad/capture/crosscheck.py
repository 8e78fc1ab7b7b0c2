"""`mg.jit(f, check=True)`: runs each call both in eager mode and as compiled code, and raises if the two disagree.

The two ways round differently, so floats are compared with a tolerance. Both the results and the *state* are compared.
The state is the tensors that the function finds by itself, such as parameters, and any arguments that it writes.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import numpy as np

from minigrad.capture.arguments import Leaf, Spec, describe, parts
from minigrad.capture.cached_trace import CachedTrace
from minigrad.core import QUIET, Tensor, run_on
from minigrad.core.arrays import receive, set_at
from minigrad.core.errors import JitError
from minigrad.core.slots import array_of, describe_tensor, owner_of


class _Tolerances(NamedTuple):
    """How far the two ways may differ. Each number is a fraction of the quantity that its comment names."""

    result: float  # the largest element of that result
    step: float  # the distance by which the step has moved all the state
    rounding: float  # the norm of that tensor of the state


_FLOAT32 = _Tolerances(result=1e-4, step=2e-2, rounding=1e-6)
_FLOAT64 = _Tolerances(result=1e-9, step=1e-7, rounding=1e-14)


class _FlatResult(NamedTuple):
    """A function's result, in a form that is easy to compare."""

    python_values: list[Spec | None]  # for each part of the result, its description if it is a string or the like
    arrays: list[np.ndarray]  # the tensors, arrays and numbers


R = TypeVar("R")


def run_both(
    cached_trace: CachedTrace, leaves: list[Leaf], run_eagerly: Callable[[], object], run_compiled: Callable[[], R]
) -> R:
    """Take the step both ways from the same state, and return the compiled result.

    The state is left as the compiled code leaves it. If the two ways disagree, the state is put back as it was before
    the call, and `JitError` is raised. `leaves` holds the tensors, arrays and numbers in the call's arguments.
    """
    tensors = [
        *{owner_of(tensor) for tensor in cached_trace.state},
        *(leaves[i] for i in cached_trace.sharing.written_arguments),
    ]
    start = [tensor.numpy() for tensor in tensors]

    def rewind() -> list[np.ndarray]:
        """Put the state back as it was at the start, and return the values that it had reached."""
        reached = [tensor.numpy() for tensor in tensors]
        for tensor, array in zip(tensors, start):
            on_device = run_on(tensor.device, receive, array)
            run_on(tensor.device, set_at, array_of(tensor), (), on_device)  # with no indices, this sets every element
        return reached

    # A log is a list that the function appends to. Both ways append, so eager mode's entries are removed again.
    log_lengths = [(log, len(log)) for log in cached_trace.result.logs]
    try:
        expected = _flatten(run_eagerly())
    finally:
        for log, length in log_lengths:
            del log[length:]
        expected_state = rewind()
    result = run_compiled()
    state = [tensor.numpy() for tensor in tensors]

    # Under `QUIET`, NumPy does not warn about arithmetic on infinities and NaN.
    difference = QUIET.copy().run(_difference_in_results, _flatten(result), expected)
    if not difference:
        difference = QUIET.copy().run(_difference_in_state, tensors, start, state, expected_state)
    if difference:
        rewind()
        raise JitError(
            f"The compiled function and eager mode disagree: {difference}.",
            "With frozen=True, a counter or other Python state is read only while tracing: pass its value in as an "
            "argument. Otherwise the step magnifies rounding, or this is a fault in minigrad.",
        )
    return result


def _flatten(result: object) -> _FlatResult:
    leaves: list[Leaf] = []
    spec = describe(result, leaves)
    python_values = [part if part[0] == "value" else None for part in parts(spec)]
    arrays = [leaf.numpy() if isinstance(leaf, Tensor) else np.array(leaf) for leaf in leaves]
    return _FlatResult(python_values, arrays)


def _tolerances_for(array: np.ndarray) -> _Tolerances:
    return _FLOAT32 if array.itemsize == 4 else _FLOAT64


def _gap(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return `abs(a - b)`. It is 0 where both are the same infinity or both are NaN, and infinite where only one is."""
    are_both_nan = (a != a) & (b != b)
    gap = np.where((a == b) | are_both_nan, 0, np.abs(a.astype(float) - b))
    return np.where(np.isnan(gap), np.inf, gap)


def _finite_magnitudes(array: np.ndarray) -> np.ndarray:
    return np.abs(array[np.isfinite(array)], dtype=float)


def _difference_in_results(got: _FlatResult, expected: _FlatResult) -> str | None:
    """Return a phrase that says how the results differ, or None if they agree."""
    have_same_shapes = [a.shape for a in got.arrays] == [b.shape for b in expected.arrays]
    if got.python_values != expected.python_values or not have_same_shapes:
        return "they return different Python values or shapes"
    # A result that is zero but for rounding has no scale of its own. So no result's scale is taken to be less than a
    # hundredth of the largest result's.
    scales = [_finite_magnitudes(b).max(initial=1e-2) for b in expected.arrays if b.dtype.kind == "f"]
    least_scale = 1e-2 * max(scales, default=0)
    for position, (a, b) in enumerate(zip(got.arrays, expected.arrays)):
        if b.dtype.kind == "f":
            tolerance = _tolerances_for(b).result * _finite_magnitudes(b).max(initial=least_scale)
            wrong = _gap(a, b) > tolerance
        else:
            wrong = a != b
        if wrong.any():
            return f"result {position} holds {a[wrong][0]} when compiled and {b[wrong][0]} in eager mode"
    return None


def _difference_in_state(
    tensors: list[Tensor], start: list[np.ndarray], got: list[np.ndarray], expected: list[np.ndarray]
) -> str | None:
    """Return a phrase that names a tensor that the two ways leave with different values, or None if they agree."""
    # Adam turns a gradient that is nothing but rounding error into a full-sized step, so single elements prove nothing.
    # The difference is therefore measured against how far the step has moved all the state together.
    floats = [i for i, array in enumerate(start) if array.dtype.kind == "f"]
    moved = np.linalg.norm([np.linalg.norm(_finite_magnitudes(expected[i] - start[i])) for i in floats])
    for tensor, a, b in zip(tensors, got, expected):
        if b.dtype.kind == "f":
            tolerances = _tolerances_for(b)
            allowed = tolerances.step * moved + tolerances.rounding * np.linalg.norm(_finite_magnitudes(b))
            differs = np.linalg.norm(_gap(a, b)) > allowed
        else:
            differs = (a != b).any()
        if differs:
            return f"they leave different values in {describe_tensor(tensor)}"
    return None
