"""Computing on arrays, and the few things that are spelt one way for NumPy's and another for CuPy's."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy import asarray, generic  # a quarter of the cost of `np.`, which counts in `compute`

from minigrad.core.device import QUIET, Array, Device, run_on
from minigrad.core.primitive import Primitive

# For more doubles than this, BLAS wakes its threads, which then spin on the cores that our kernels need.
_MOST_DOUBLES_FOR_A_DOT = 10_000


def compute(primitive: Primitive, device: Device, arrays: Sequence[Array], attrs: dict[str, Any]) -> Array:
    """The op's forward. What is not a view comes out dense, so that views of it alias alike in every mode."""
    if device.kind != "cpu":
        data = run_on(device, primitive.forward, *arrays, **attrs)
    elif primitive.family.is_view:  # it has nothing to warn of
        return primitive.forward(np, arrays[0], **attrs)
    else:
        data = QUIET.copy().run(primitive.forward, np, *arrays, **attrs)
    if isinstance(data, generic):
        return asarray(data)
    return data if primitive.family.is_view or type(data) is tuple or data.flags.c_contiguous else dense(device, data)


def dense(device: Device, data: Array) -> Array:
    return data if data.flags.c_contiguous else run_on(device, clone, data)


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


def convert(xp: Any, x: Array, dtype: np.dtype[Any]) -> Array:
    """A dense copy in that dtype."""
    return x.astype(dtype, order="C") if xp is np else xp.convert(x, dtype)


def clone(xp: Any, array: Array) -> Array:
    return array.copy()


def has_nan(array: np.ndarray) -> bool:
    """A sum of squares is NaN only if a term is, and BLAS finds it in one quick pass."""
    if array.size > _MOST_DOUBLES_FOR_A_DOT and array.itemsize == 8:
        return math.isnan(array.max())
    return math.isnan((flat := array.ravel()).dot(flat) if array.ndim else array)


def is_all_finite(array: np.ndarray) -> bool:
    """As `has_nan`, it takes one quick pass. It may also be false for numbers whose squares overflow."""
    if array.size > _MOST_DOUBLES_FOR_A_DOT and array.itemsize == 8:
        return math.isfinite(array.max()) and math.isfinite(array.min())
    return math.isfinite(QUIET.copy().run((flat := array.ravel()).dot, flat))


def address(array: Array) -> int:
    """Where the first element is."""
    return array.ctypes.data if isinstance(array, np.ndarray) else array.data.ptr


def root_array(array: Array) -> Array:
    """The array that owns the memory."""
    while isinstance(array.base, np.ndarray if isinstance(array, np.ndarray) else type(array)):
        array = array.base
    return array


def memory_around(array: Array) -> Array:
    """All the memory that `array` is a view of, as a flat array of the same dtype.

    The owner may have another dtype, as when bytes from a file are viewed as floats. Only its extent counts.
    """
    root = root_array(array)
    skipped = (address(array) - address(root)) % array.itemsize  # bytes before the first whole element
    shape = ((root.size * root.itemsize - skipped) // array.itemsize,)
    if isinstance(array, np.ndarray):
        return np.ndarray(shape, array.dtype, root.ravel("K"), skipped)
    return type(array)(shape, array.dtype, root.data + skipped)


def strided(memory: Array, shape: tuple[int, ...], strides: Sequence[int], offset: int = 0) -> Array:
    """A view of a dense array's memory. Strides and offset count elements."""
    steps = tuple(stride * memory.itemsize for stride in strides)
    if isinstance(memory, np.ndarray):
        return np.ndarray(shape, memory.dtype, memory, offset * memory.itemsize, steps)
    return type(memory)(shape, memory.dtype, memory.data + offset * memory.itemsize, steps)
