"""Numerical failures, which raise an error by default, and give NaN inside `mg.nan_on_failure()`.

A numerical failure depends on the values and not on the program: a matrix turns out singular, or a solver does not
converge. A mistake in the program, such as an index out of range, always raises: see `checks.py`.

The setting is read when these functions are called. So a trace holds either the check or the NaNs, and `mg.jit` keeps
a trace for each setting.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, TypeVar

from minigrad.core import Tensor, mode, trees
from minigrad.ops.checks import check_range
from minigrad.ops.elementwise import chain
from minigrad.ops.logic import isnan, where
from minigrad.ops.operands import as_tensor

T = TypeVar("T")


def raise_or_nan(result: T, has_failed: Tensor, error: Callable[[int], Exception]) -> T:
    """Return `result`, after dealing with its failures. This works eagerly, compiled and mapped.

    Args:
        result: A float tensor, or a tree of them.
        has_failed: Bools that say where the result is invalid, as `nan_where` takes them.
        error: By default, `error(number of failures)` is raised if there are any. Inside `mg.nan_on_failure()`, the
            parts that have failed become NaN instead.
    """
    if mode.nan_on_failure:
        return trees.map(lambda x: nan_where(has_failed, x), result)
    check_range(has_failed.sum(), 0, 0, error)
    return result


def in_range_or_nan(x: Tensor, low: float, high: float, error: Callable[[Any], Exception]) -> Tensor:
    """Do what `check_range` does. But inside `mg.nan_on_failure()`, turn the values that are out of range into NaN."""
    if mode.nan_on_failure:
        return nan_where(~((x >= low) & (x <= high)), x)
    return check_range(x, low, high, error)


def nan_where(has_failed: Tensor, x: Tensor) -> Tensor:
    """Return `x` with NaN where `has_failed` is true. The axes of `has_failed` line up with the first axes of `x`.

    The gradient is NaN there too, so that a failure cannot pass for a flat spot. But a gradient of zero stays zero. So
    a loss that leaves the failures out with `mg.where` has the right gradient for what the examples share.
    """
    has_failed = has_failed.reshape(has_failed.shape + (1,) * (x.ndim - has_failed.ndim))
    return x * where(has_failed, as_tensor(math.nan, x.dtype, x.device), 1)


def tolerant_chain(a: Tensor, b: Tensor) -> Tensor:
    """Return `chain(a, b)`, for an `a` that may have failed.

    The derivative of `chain` passes a NaN in `a` on to `b` even where the result is not used. That of `*` does not.
    """
    if not mode.nan_on_failure:
        return chain(a, b)
    has_failed = isnan(a)
    return where(has_failed, a * b, chain(where(has_failed, 0, a), b))
