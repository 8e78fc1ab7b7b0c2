"""`assert_close`: comparing two nested values, with a message that points at the worst difference."""

from __future__ import annotations

import numbers
from collections.abc import Iterator
from typing import Any

import numpy as np

from minigrad.autodiff.models import tensors_of
from minigrad.core import Tensor, refuse_while_tracing, trees
from minigrad.nn.module import Module
from minigrad.ops.complex_operands import ComplexBase
from minigrad.ops.operands import as_tensor
from minigrad.testing.results import CheckFailure, CheckReport, Mistake
from minigrad.text import counted

# The default (rtol, atol), by the number of bytes in a float. Other dtypes must be equal.
_TOLERANCES = {2: (1e-3, 1e-5), 4: (1.3e-6, 1e-5), 8: (1e-7, 1e-7)}


def assert_close(
    actual: Any,
    expected: Any,
    rtol: float | None = None,
    atol: float | None = None,
    *,
    shapes: bool = True,
    equal_nan: bool = False,
) -> CheckReport:
    r"""Check that two tensors, arrays or numbers agree, or that two nested structures of them do.

    Two elements agree if

    $$
    |\text{actual} - \text{expected}| \le \text{atol} + \text{rtol} \cdot |\text{expected}|
    $$

    The default tolerances follow the coarser dtype of each pair. For float32, `rtol` is 1.3e-6 and `atol` is 1e-5. For
    float64, both are 1e-7. Integers and booleans must be equal. Dtypes and devices may differ.

    Args:
        actual: The result to check. A module stands for its parameters and buffers.
        expected: What it should be, nested in the same way. A list of numbers may stand for a tensor.
        rtol: The relative tolerance.
        atol: The absolute tolerance.
        shapes: Whether the shapes must be equal. If not, they only have to broadcast.
        equal_nan: Whether a NaN agrees with a NaN.

    Raises:
        CheckFailure: If they differ. The message names the path and the worst element.

    Examples:
        >>> mg.testing.assert_close({"w": mg.tensor([0.1, 0.2]) * 3}, {"w": [0.3, 0.6]})
        assert_close
          ok    2 elements agree, in 1 array.
    """
    __tracebackhide__ = True
    refuse_while_tracing("assert_close", "Return the values, and compare them outside the function.")
    if not all(tolerance is None or tolerance >= 0 for tolerance in (rtol, atol)):
        raise ValueError(f"rtol and atol must be at least 0, but got {rtol} and {atol}.")
    sizes = []
    try:
        for path, ours, theirs in _paired_leaves("", actual, expected):
            sizes.append(_compare(f" at '{path}'" if path else "", ours, theirs, rtol, atol, shapes, equal_nan))
    except CheckFailure as failure:
        raise failure.with_traceback(None) from None
    verb = "agrees" if sum(sizes) == 1 else "agree"
    return CheckReport(
        "assert_close", (f"{counted(sum(sizes), 'element')} {verb}, in {counted(len(sizes), 'array')}.",)
    )


def require_same(actual: Any, expected: Any, finding: str, mistake: Mistake, rtol: float = 0, atol: float = 0) -> None:
    """Compare as `assert_close` does, for another check. A failure starts with `finding`, and ends with `mistake`."""
    try:
        assert_close(actual, expected, rtol=rtol, atol=atol, equal_nan=True)
    except CheckFailure as difference:
        raise mistake.failure(finding, str(difference)) from None


def _is_numeric(value: Any) -> bool:
    return isinstance(value, (Tensor, numbers.Number)) or hasattr(value, "dtype")


def _paired_leaves(path: str, actual: Any, expected: Any) -> Iterator[tuple[str, Any, Any]]:
    """Yield each pair of numeric leaves with its path, and raise where the two values are nested differently."""
    where = f" at '{path}'" if path else ""
    actual, expected = (tensors_of(x, saved_only=False) if isinstance(x, Module) else x for x in (actual, expected))
    # A list of numbers stands for an array, if the other side is one.
    could_be_arrays = all(_is_numeric(x) or isinstance(x, (list, tuple)) for x in (actual, expected))
    if could_be_arrays and (_is_numeric(actual) or _is_numeric(expected)):
        yield path, actual, expected
        return
    container = trees.split(actual)
    if container is None:
        if type(actual) is not type(expected) or actual != expected:
            raise CheckFailure(f"The values differ{where}: {actual!r:.80} against {expected!r:.80}.", "structure")
        return
    spec, children = container
    try:
        expected_children = trees.children_like(spec, expected)
    except ValueError as error:
        raise CheckFailure(f"The two values are nested differently{where}. {error}", "structure") from None
    for key, child, expected_child in zip(spec.keys, children, expected_children):
        yield from _paired_leaves(trees.join_path(path, key), child, expected_child)


def _as_array(value: Any) -> np.ndarray:
    """Return the values on the host. Python's floats count as float64, so the other side's dtype sets the tolerance."""
    if isinstance(value, (list, tuple)):
        return np.array([_as_array(item) for item in value])
    if isinstance(value, ComplexBase):
        return value.numpy()  # type: ignore[attr-defined]
    if isinstance(value, (np.ndarray, np.generic, numbers.Number)):
        return np.asarray(value)
    return as_tensor(value).numpy()


def _compare(
    where: str, ours: Any, theirs: Any, rtol: float | None, atol: float | None, shapes: bool, equal_nan: bool
) -> int:
    """Raise unless the two leaves agree, and return the number of elements."""
    actual, expected = _as_array(ours), _as_array(theirs)
    problem = f"The shapes differ{where}: {actual.shape} against the expected {expected.shape}."
    if shapes and actual.shape != expected.shape:
        raise CheckFailure(problem, "shape")
    try:
        actual, expected = np.broadcast_arrays(actual, expected)
    except ValueError:
        raise CheckFailure(problem, "shape") from None

    float_sizes = [x.real.itemsize for x in (actual, expected) if x.dtype.kind in "fc"]
    default_rtol, default_atol = _TOLERANCES.get(min(float_sizes, default=0), (0, 0))
    rtol = default_rtol if rtol is None else rtol
    atol = default_atol if atol is None else atol
    with np.errstate(all="ignore"):
        wide = complex if "c" in (actual.dtype.kind, expected.dtype.kind) else float
        gaps = np.abs(actual.astype(wide) - expected.astype(wide))
        allowed = atol + rtol * np.abs(expected.astype(wide))
        # Large integers may differ although their floats are equal, so with no tolerance only `==` counts.
        agrees = (actual == expected) | ((gaps <= allowed) & (allowed > 0) & np.isfinite(gaps))
        if equal_nan:
            agrees |= np.isnan(actual) & np.isnan(expected)
        if agrees.all():
            return actual.size
        excess = np.where(agrees, -np.inf, np.nan_to_num(gaps - allowed, nan=np.inf))

    worst = np.unravel_index(excess.argmax(), actual.shape)
    element = f"The worst is element {[int(i) for i in worst]}, which" if actual.ndim else "It"
    raise CheckFailure(
        f"The values differ{where}, in {np.count_nonzero(~agrees):,} of {counted(actual.size, 'element')}. {element} "
        f"is {actual[worst]!s}, but {expected[worst]!s} was expected. They differ by {gaps[worst]:.3g}, and "
        f"{allowed[worst]:.3g} is allowed (rtol={rtol:g}, atol={atol:g}).",
        "values",
    )
