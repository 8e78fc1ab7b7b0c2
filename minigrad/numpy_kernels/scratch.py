"""What the NumPy forms share: memory that stays in the cache, and the test for when to decline."""

from __future__ import annotations

import ctypes
import functools
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from minigrad.core import Array, sums
from minigrad.core.arrays import has_nan

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
WAKES_THREADS, WORTH_THREADS = 1 << 19, 1 << 21  # multiplications in one of OpenBLAS's products


def unless_nan(*grads: Array | None) -> Sequence[Array | None] | None:
    """The gradients that a plain `g * slope` gave, unless `chain` might have made a NaN among them zero."""
    for grad in grads:
        if grad is not None and has_nan(grad):
            return None
    return grads


@functools.lru_cache(64)
def filled(size: int, value: float, dtype: np.dtype[Any]) -> np.ndarray:
    """A vector to take sums or means with, since NumPy multiplies much faster than it reduces. Do not write to it."""
    return np.full(size, value, dtype)


def dot(a: Array, b: Array) -> Array:
    """`a.dot(b)` for vectors and matrices, with the care that a long sum needs."""
    if len(b) <= sums.SHORT_PRODUCT:
        return a.dot(b) if a.size > 1 < b.size else a @ b  # `dot` makes 0 of a lone 0 times NaN
    return sums.product(np, a.reshape(-1, len(b)), b.reshape(len(b), -1)).reshape(a.shape[:-1] + b.shape[1:])


def matrix_product(a: Array, b: Array) -> Array:
    """`dot` for two matrices. A product of middling size is cut into pieces that BLAS does on one thread.

    Its other threads would save little. But once woken, they spin for a long time, on the cores that our kernels need.
    """
    work = a.size * b.shape[1]
    if work < WAKES_THREADS and 1 < len(b) <= sums.SHORT_PRODUCT:  # the usual case, with no further call
        return a.dot(b)
    if not WAKES_THREADS <= work < WORTH_THREADS:
        return dot(a, b)
    (rows, depth), columns = a.shape, b.shape[1]
    pieces = work // WAKES_THREADS + 1
    if depth > max(rows, columns):  # the longest of the three axes is the one to cut
        step = min(depth // pieces, sums.SHORT_PRODUCT)
        parts = [a[:, i : i + step] @ b[i : i + step] for i in range(0, depth, step)]
        return np.add.reduce(parts, dtype=np.float64).astype(a.dtype)
    out = np.empty((rows, columns), a.dtype)
    step = max(rows, columns) // pieces
    for i in range(0, max(rows, columns), step):
        if rows > columns:
            np.matmul(a[i : i + step], b, out[i : i + step])
        else:
            np.matmul(a, b[:, i : i + step], out[:, i : i + step])
    return out


def row_sums(x: Array, scale: float = 1.0) -> Array:
    size = x.shape[-1]
    return dot(x.reshape(-1, size), filled(size, scale, x.dtype)).reshape(*x.shape[:-1], 1)


def row_dots(a: Array, b: Array) -> Array:
    is_short = a.shape[-1] <= sums.SHORT_PRODUCT
    return np.einsum("...i,...i->...", a, b)[..., None] if is_short else row_sums(a * b)


def channel_sums(x: Array) -> Array:
    """The sum for each channel of (batch, channels, pixels)."""
    return dot(filled(len(x), 1.0, x.dtype), x.reshape(len(x), -1)).reshape(x.shape[1:]).sum(1)


def copy_lines(into: Array, source: Array) -> None:
    """`into[...] = source`. NumPy takes twice as long over a short last axis as over one element of that many bytes."""
    if into.size and into.strides[-1] == source.strides[-1] == into.itemsize:
        line = _line_type(into.shape[-1] * into.itemsize)
        into, source = into.view(line), source.view(line)
    into[...] = source


@functools.lru_cache(256)
def _line_type(size: int) -> np.dtype[Any]:
    return np.dtype((np.void, size))


def blocks(*arrays: Array) -> list[tuple[Array, ...]]:
    """Matching stretches of the arrays, then scratch space, all small enough to stay in the cache."""
    first, length = arrays[0], 24_576
    if first.size <= length:
        return [(*arrays, np.empty(first.shape, first.dtype))]
    flat, scratch = [array.reshape(-1) for array in arrays], np.empty(length, first.dtype)
    starts = range(0, first.size, length)
    return [(*[array[start : start + length] for array in flat], scratch[: first.size - start]) for start in starts]


@functools.cache
def keep_freed_memory() -> None:
    """glibc gives freed memory back to the system, and each step would then spend a third of its time on page faults.

    This has it serve blocks of up to 32 MB from its heap, and keep up to 256 MB there that is not in use.
    """
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "mallopt"):
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 256 << 20)
