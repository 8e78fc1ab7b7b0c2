"""The few things that are spelt one way for NumPy's arrays and another for CuPy's."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from minigrad.core.device import Array


def to_host(array: Array) -> np.ndarray:
    """A new NumPy array with the same values."""
    return np.array(array, order="C") if isinstance(array, (np.ndarray, np.generic)) else array.get(order="C")


def receive(xp: Any, array: Array) -> Array:
    """A dense copy of any device's array, on the device that is running."""
    return to_host(array) if xp is np else xp.receive(array)


def add_at(xp: Any, out: Array, indices: Sequence[Array], values: Array) -> None:
    """`out[*indices] += values`, where a repeated index adds each of its values."""
    if xp is np:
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
    total = np.vdot(array, array)
    return bool(total != total)


def unless_nan(*grads: Array | None) -> Sequence[Array | None] | None:
    """The gradients that a plain `g * slope` gave, unless `chain` might have made a NaN among them zero."""
    return None if any(grad is not None and has_nan(grad) for grad in grads) else grads


def blocks(xp: Any, *arrays: Array) -> Iterator[list[Array]]:
    """Matching flat stretches of the arrays, then scratch space, all small enough to stay in the cache."""
    flat = [array.reshape(-1) for array in arrays]
    size = flat[0].size
    length = 24_576 if xp is np else size  # a GPU wants all of it at once
    scratch = xp.empty(min(size, length), flat[0].dtype)
    if size <= length:
        yield [*flat, scratch]
        return
    for start in range(0, size, length):
        yield [*(array[start : start + length] for array in flat), scratch[: size - start]]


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
