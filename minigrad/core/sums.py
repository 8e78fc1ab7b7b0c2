"""Sums and matrix products that stay accurate in float32, however many terms they have.

Each addition to a running total makes a rounding error that is proportional to the *total*, not to the term. So a
million float32 terms that are added one after another can end up a percent off. To avoid that, a long sum is either
computed in float64, or cut into short float32 sums whose results are added up in float64.

The ops call `total` and `product`. The kernels and the compiler use the same limits, so that all modes agree.
"""

from __future__ import annotations

import math
from collections.abc import Container, Sequence

import numpy as np

from minigrad.core.device import Array, ArrayModule
from minigrad.core.dtypes import DType, float32, float64
from minigrad.core.system import IN_A_BROWSER

# The most terms that may be added one after another in float32. Such a sum is accurate to 1e-5.
SHORT_SUM = 256
# A float32 matrix product whose inner axis is at most this long is never cut into segments. The limit exceeds
# `SHORT_SUM` because BLAS, the library that multiplies matrices, keeps several running totals or works in blocks.
SHORT_PRODUCT = 1024
# The same limit for a *wide* product, which BLAS always computes in blocks.
DEEP_PRODUCT = 1 << 16
# A product is wide if its result has at least this many rows and this many columns, and it needs more than this many
# multiplications.
_WIDE_MIN_SIDE = 8
_WIDE_MIN_WORK = 1 << 21


def terms_in_a_row(shape: Sequence[int], axes: Container[int], is_dense: bool) -> int:
    """Return how many terms a sum over `axes` adds to each running total, one after another.

    NumPy and the generated C already add up elements accurately if they are neighbours in memory. So in a dense
    (C-contiguous) array, the summed axes at the end of the shape count as a single term. For the shape (1000, 50),
    a sum over axis 0 has 1000 terms in a row, and a sum over axis 1 has one.
    """
    kept_axes = [axis for axis, size in enumerate(shape) if axis not in axes and size != 1]
    if not is_dense:
        end = len(shape)
    elif kept_axes:
        end = kept_axes[-1]
    else:
        end = 0
    return math.prod(shape[axis] for axis in range(end) if axis in axes)


def total(xp: ArrayModule, x: Array, axis: tuple[int, ...], keepdims: bool) -> Array:
    """Return `x.sum(axis)`. A long float32 sum is computed in float64, and then rounded."""
    may_be_long = x.size > SHORT_SUM and x.dtype == float32
    if may_be_long and terms_in_a_row(x.shape, axis, is_dense=xp is np and x.flags.c_contiguous) > SHORT_SUM:
        return x.sum(axis=axis, keepdims=keepdims, dtype=float64).astype(float32)
    return x.sum(axis=axis, keepdims=keepdims)


def accumulator_dtype(dtype: DType, terms: int) -> DType:
    """Return the dtype in which to keep a running total of that many terms."""
    return float64 if terms > SHORT_SUM and dtype == float32 else dtype


def product_segment_length(a: Array, b: Array) -> int:
    """Return the length of the segments into which `a @ b` must cut its inner axis, or 0 if it needs no cutting."""
    depth = a.shape[-1]
    if depth <= SHORT_PRODUCT or a.dtype != float32:
        return 0
    rows, columns = a.shape[-2], b.shape[-1]
    is_wide = min(rows, columns) >= _WIDE_MIN_SIDE and rows * columns * depth > _WIDE_MIN_WORK
    if not is_wide:
        return SHORT_SUM
    if IN_A_BROWSER:  # NumPy has no BLAS there, and keeps a single running total
        return 2 * SHORT_SUM
    return DEEP_PRODUCT // 4 if depth > DEEP_PRODUCT else 0


def product(xp: ArrayModule, a: Array, b: Array) -> Array:
    """Return `a @ b`, for arrays with at least two axes. A long inner axis is multiplied segment by segment."""
    length = product_segment_length(a, b)
    if not length:
        return xp.matmul(a, b)
    # Turn the whole segments into one more batch axis, so that a single matmul handles them all.
    count = a.shape[-1] // length
    end = count * length
    a_segments = a[..., :end].reshape(*a.shape[:-1], count, length).swapaxes(-2, -3)
    b_segments = b[..., :end, :].reshape(*b.shape[:-2], count, length, b.shape[-1])
    of_segments = xp.matmul(a_segments, b_segments).sum(axis=-3, dtype=float64)
    of_remainder = xp.matmul(a[..., end:], b[..., end:, :])
    return (of_segments + of_remainder).astype(float32)
