"""Helpers that the NumPy kernels share: a check for NaNs, quick sums and products, and control over memory.

Many of them work around a weakness of NumPy. Its reductions are much slower than its matrix products, so a sum is
written as a product with a vector of ones. Each NumPy call is also a pass over memory, so a long sequence of calls is
made on one block at a time, which stays in the processor's cache.
"""

from __future__ import annotations

import ctypes
import functools
import sys
from collections.abc import Sequence

import numpy as np

from minigrad.core import Array, DType, sums
from minigrad.core.arrays import has_nan

# The numbers of two options of glibc's `mallopt`, from malloc.h.
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
# OpenBLAS, which does NumPy's matrix products, wakes its threads for a product with this many multiplications.
WAKES_THREADS = 1 << 19
# The threads are worth waking only for a product with this many multiplications.
WORTH_THREADS = 1 << 21


def unless_nan(*grads: Array | None) -> Sequence[Array | None] | None:
    """Return the gradients, or `None` if any of them has a NaN, which leaves the work to the op's derivative rule.

    A kernel computes `g * slope`, which is NaN where `g` is 0 and the slope is infinite. The derivative rules compute
    `chain(g, slope)`, which is 0 there. So a NaN from a kernel may be wrong, and the derivative rule has to decide.
    """
    for grad in grads:
        if grad is not None and has_nan(grad):
            return None
    return grads


@functools.lru_cache(64)
def filled(size: int, value: float, dtype: DType) -> np.ndarray:
    """Return a cached vector of `value`, for taking a sum or a mean by a matrix product. Do not write to it."""
    return np.full(size, value, dtype)


def dot(a: Array, b: Array) -> Array:
    """Return `a.dot(b)` for vectors and matrices. A long sum goes to `sums.product`, which limits rounding error."""
    if len(b) <= sums.SHORT_PRODUCT:
        # If an operand is a single 0, NumPy's `dot` gives 0 even where the other operand is NaN. `@` does not.
        return a.dot(b) if a.size > 1 and b.size > 1 else a @ b
    return sums.product(np, a.reshape(-1, len(b)), b.reshape(len(b), -1)).reshape(a.shape[:-1] + b.shape[1:])


def matrix_product(a: Array, b: Array) -> Array:
    """Return `a @ b` for two matrices. A product of middling size is cut into pieces that BLAS does on one thread.

    More threads would save little on such a product. But once they are woken, they keep spinning for a long time, on
    the cores that the compiled kernels need.
    """
    work = a.size * b.shape[1]
    if work < WAKES_THREADS and 1 < len(b) <= sums.SHORT_PRODUCT:  # the usual case, which skips the call of `dot`
        return a.dot(b)
    if not WAKES_THREADS <= work < WORTH_THREADS:
        return dot(a, b)
    rows, depth = a.shape
    columns = b.shape[1]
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
    """Return `scale` times the sum over the last axis, which is kept with a length of 1."""
    size = x.shape[-1]
    return dot(x.reshape(-1, size), filled(size, scale, x.dtype)).reshape(*x.shape[:-1], 1)


def row_dots(a: Array, b: Array) -> Array:
    """Return the sum of `a * b` over the last axis, which is kept with a length of 1."""
    is_short = a.shape[-1] <= sums.SHORT_PRODUCT
    return np.einsum("...i,...i->...", a, b)[..., None] if is_short else row_sums(a * b)


def channel_sums(x: Array) -> Array:
    """Return the sum for each channel of `x`, whose shape is `(batch, channels, pixels)`."""
    return dot(filled(len(x), 1.0, x.dtype), x.reshape(len(x), -1)).reshape(x.shape[1:]).sum(1)


def copy_lines(into: Array, source: Array) -> None:
    """Do `into[...] = source`, quickly even if the last axis is short.

    Where that axis is contiguous, each line is viewed as one wide element, which NumPy copies in half the time.
    """
    if into.size and into.strides[-1] == source.strides[-1] == into.itemsize:
        line = _line_type(into.shape[-1] * into.itemsize)
        into, source = into.view(line), source.view(line)
    into[...] = source


@functools.lru_cache(256)
def _line_type(size: int) -> DType:
    """Return the dtype of an opaque element of `size` bytes."""
    return np.dtype((np.void, size))


def blocks(*arrays: Array) -> list[tuple[Array, ...]]:
    """Cut arrays of one shape into blocks that are small enough to stay in the processor's cache.

    Each tuple has the same range of elements from every array, followed by a scratch array of the same size. An array
    that is to be written must be contiguous, so that its blocks are views.
    """
    first = arrays[0]
    length = 24_576  # the number of elements in a block
    if first.size <= length:
        return [(*arrays, np.empty(first.shape, first.dtype))]
    flat = [array.reshape(-1) for array in arrays]
    scratch = np.empty(length, first.dtype)
    starts = range(0, first.size, length)
    return [(*[array[start : start + length] for array in flat], scratch[: first.size - start]) for start in starts]


@functools.cache
def keep_freed_memory() -> None:
    """Ask glibc, on Linux, to keep freed memory for reuse. Only the first call does anything.

    By default glibc returns large freed blocks to the system, and a training step then spends a third of its time on
    page faults. With these options it serves blocks of up to 32 MB from its heap, and keeps up to 256 MB there unused.
    """
    if sys.platform == "linux":
        libc = ctypes.CDLL(None)
        if hasattr(libc, "mallopt"):
            libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
            libc.mallopt(_M_TRIM_THRESHOLD, 256 << 20)
