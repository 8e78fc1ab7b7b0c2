"""Long sums of float32 arrays.

Adding a term to a running total rounds by a part of the *total*, so a million terms in a row end up a percent off.
A sum is therefore either short, or made of short ones that are added up in doubles.
"""

from __future__ import annotations

import math
from collections.abc import Container, Sequence
from typing import Any

import numpy as np

from minigrad.core.device import Array
from minigrad.core.dtypes import DType, float32, float64
from minigrad.core.system import IN_A_BROWSER

SHORT_SUM = 256  # terms. So many in a row are right to 1e-5.
SHORT_PRODUCT = 1024  # BLAS keeps several running totals, or blocks of them
DEEP_PRODUCT = 1 << 16  # the same where both sides are wide, since then it always works in blocks


def terms_in_a_row(shape: Sequence[int], axes: Container[int], is_dense: bool) -> int:
    """NumPy and our C take care of neighbours in memory by themselves, so the last axes count as one term."""
    kept = [axis for axis, size in enumerate(shape) if axis not in axes and size != 1]
    end = len(shape) if not is_dense else kept[-1] if kept else 0
    return math.prod(shape[axis] for axis in range(end) if axis in axes)


def total(xp: Any, x: Array, axis: tuple[int, ...], keepdims: bool) -> Array:
    """`x.sum(axis)`."""
    may_be_long = x.size > SHORT_SUM and x.dtype == float32
    if may_be_long and terms_in_a_row(x.shape, axis, xp is np and x.flags.c_contiguous) > SHORT_SUM:
        return x.sum(axis=axis, keepdims=keepdims, dtype=float64).astype(float32)
    return x.sum(axis=axis, keepdims=keepdims)


def running_type(dtype: DType, terms: int) -> DType:
    return float64 if terms > SHORT_SUM and dtype == float32 else dtype


def product_segment_length(a: Array, b: Array) -> int:
    """How much of the inner axis one product of these matrices may cover; 0 for all of it."""
    if (depth := a.shape[-1]) <= SHORT_PRODUCT or a.dtype != float32:
        return 0
    rows, columns = a.shape[-2], b.shape[-1]
    is_wide = min(rows, columns) >= 8 and rows * columns * depth > 1 << 21
    if is_wide and IN_A_BROWSER:  # NumPy has no BLAS there, and keeps one running total
        return 2 * SHORT_SUM
    return SHORT_SUM if not is_wide else DEEP_PRODUCT // 4 * (depth > DEEP_PRODUCT)


def product(xp: Any, a: Array, b: Array) -> Array:
    """`a @ b`, for two axes or more."""
    if not (stretch := product_segment_length(a, b)):
        return xp.matmul(a, b)
    count = a.shape[-1] // stretch
    end = count * stretch
    left = a[..., :end].reshape(*a.shape[:-1], count, stretch).swapaxes(-2, -3)
    parts = xp.matmul(left, b[..., :end, :].reshape(*b.shape[:-2], count, stretch, b.shape[-1]))
    return (parts.sum(axis=-3, dtype=float64) + xp.matmul(a[..., end:], b[..., end:, :])).astype(float32)
