"""The few things that are spelt one way for NumPy's arrays and another for CuPy's."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from minigrad.core.device import Array

# glibc gives freed memory back to the system, and each step would then spend a third of its time on page faults.
# It keeps twice as much as the largest block that was ever freed, up to 32 MB; so free one. It is never touched.
np.empty(31 << 20, "uint8")


def to_host(array: Array) -> np.ndarray:
    """A new NumPy array with the same values."""
    return np.array(array, order="C") if isinstance(array, (np.ndarray, np.generic)) else array.get(order="C")


def receive(xp: Any, array: Array) -> Array:
    """A dense copy of any device's array, on the device that is running."""
    return to_host(array) if xp is np else xp.receive(array)


def add_at(xp: Any, out: Array, indices: Sequence[Array], values: Array) -> None:
    """`out[*indices] += values`, where a repeated index adds each of its values."""
    if xp is np and len(indices) == 1 < out.ndim and out.flags.c_contiguous and out.size:
        # NumPy is several times faster on single elements than on rows.
        width = out.size // len(out)
        places = (indices[0] * width)[..., None] + np.arange(width)
        np.add.at(out.reshape(-1), places.ravel(), np.broadcast_to(values, indices[0].shape + out.shape[1:]).ravel())
    elif xp is np:
        np.add.at(out, tuple(indices), values)
    else:
        xp.add_at(out, indices, values)


def set_at(xp: Any, out: Array, indices: Sequence[Array], values: Array) -> None:
    """`out[*indices] = values`, where a repeated index takes its last value."""
    if xp is np:
        out[tuple(indices) or ...] = values
    else:
        xp.set_at(out, indices, values)


def clone(xp: Any, array: Array) -> Array:
    return array.copy()


def has_nan(array: np.ndarray) -> bool:
    """A sum of squares is NaN only if a term is, and BLAS finds it in one quick pass."""
    flat = array.ravel()
    return math.isnan(flat.dot(flat))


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


def blocks(xp: Any, *arrays: Array) -> list[tuple[Array, ...]]:
    """Matching stretches of the arrays, then scratch space, all small enough to stay in the cache."""
    first, length = arrays[0], 24_576
    if first.size <= length or xp is not np:  # a GPU wants all of it at once
        return [(*arrays, xp.empty(first.shape, first.dtype))]
    flat, scratch = [array.reshape(-1) for array in arrays], np.empty(length, first.dtype)
    starts = range(0, first.size, length)
    return [(*[array[start : start + length] for array in flat], scratch[: first.size - start]) for start in starts]


def address(array: Array) -> int:
    """Where the first element is."""
    return array.ctypes.data if isinstance(array, np.ndarray) else array.data.ptr


def root_array(array: Array) -> Array:
    """The array that owns the memory."""
    while isinstance(array.base, np.ndarray if isinstance(array, np.ndarray) else type(array)):
        array = array.base
    return array


def strided(memory: Array, shape: tuple[int, ...], strides: Sequence[int], offset: int = 0) -> Array:
    """A view of a dense array's memory. Strides and offset count elements."""
    steps = tuple(stride * memory.itemsize for stride in strides)
    if isinstance(memory, np.ndarray):
        return np.ndarray(shape, memory.dtype, memory, offset * memory.itemsize, steps)
    return type(memory)(shape, memory.dtype, memory.data + offset * memory.itemsize, steps)
