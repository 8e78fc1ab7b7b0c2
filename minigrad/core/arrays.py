"""Helpers that work on raw arrays, below the level of tensors.

`compute` runs an op's forward function for `apply`. Most of the other functions hide a difference between NumPy and
CuPy. Their argument `xp` is the array module of the device that is running: NumPy, or the class `CuPy` of `gpu.py`.
An array is *dense* if it is C-contiguous: its elements lie in memory in row-major order, with no gaps.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy import asarray, generic  # looking up `np.asarray` costs four times as much, and `compute` runs for every op

from minigrad.core.device import QUIET, Array, ArrayModule, Device, run_on
from minigrad.core.dtypes import DType
from minigrad.core.modes import mode
from minigrad.core.primitive import Attrs, Primitive

# An op tries a compiled kernel, which uses several threads, if an input has at least this many elements.
MANY_ELEMENTS = 1 << 16
# For a dot product of more float64 elements than this, BLAS wakes its threads. Those then keep spinning on the cores
# that minigrad's own kernels need, so a larger array is checked without BLAS.
_MOST_DOUBLES_FOR_A_DOT = 10_000
# With no more values than this, `np.add.at` is quick enough on any array.
_WORTH_FLATTENING = 256
# `eager/routes.py` replaces this with a function that copies between large arrays on several threads.
compiled_copy: Callable[[np.ndarray, np.ndarray], None] = np.copyto


def compute(primitive: Primitive, device: Device, arrays: Sequence[Array], attrs: Attrs) -> Array:
    """Run the op's forward function on the inputs' arrays, and return the result's array.

    Unless the op is a view, its result is made dense. The layout decides whether a later reshape shares memory or
    copies, so it must be the same in eager mode and in compiled code.
    """
    if device.kind != "cpu":
        data = run_on(device, primitive.forward, *arrays, **attrs)
    elif primitive.family.is_view:  # a view does no arithmetic, so there are no warnings to silence
        return primitive.forward(np, arrays[0], **attrs)
    else:
        for x in arrays:
            if x.size >= MANY_ELEMENTS:
                data = from_compiled_kernel(primitive, arrays, attrs)
                if data is not None:
                    return data
                break
        # `QUIET` runs a function with NumPy's floating-point warnings off. `device.py` says why it is copied.
        data = QUIET.copy().run(primitive.forward, np, *arrays, **attrs)
    if isinstance(data, generic):  # NumPy returns a scalar in place of a 0-d array
        return asarray(data)
    if primitive.family.is_view or type(data) is tuple or data.flags.c_contiguous:  # a tuple holds several results
        return data
    return dense(device, data)


def from_compiled_kernel(primitive: Primitive, arrays: Sequence[Array], attrs: Attrs) -> Array | None:
    """Return the result from the kernel that `eager/routes.py` gives the op's family, or `None` if it declines."""
    kernel = primitive.family.kernels.get("eager")
    return kernel(primitive, arrays, attrs) if kernel and mode.use_kernels else None


def dense(device: Device, data: Array) -> Array:
    """Return the array itself if it is dense, and otherwise a dense copy."""
    return data if data.flags.c_contiguous else run_on(device, clone, data)


def to_host(array: Array) -> np.ndarray:
    """Return a copy of any device's array, as a dense NumPy array."""
    return np.array(array, order="C") if isinstance(array, (np.ndarray, np.generic)) else array.get(order="C")


def receive(xp: ArrayModule, array: Array) -> Array:
    """Return a dense copy of any device's array, on the device that `xp` is running on."""
    return to_host(array) if xp is np else xp.receive(array)


def row_numbers(indices: Sequence[np.ndarray], shape: Sequence[int]) -> np.ndarray:
    """Return one index in place of several, for an array of this shape whose indexed axes are merged into one."""
    return np.ravel_multi_index([index.astype(np.intp, copy=False) for index in indices], shape[: len(indices)], "wrap")


def add_at(xp: ArrayModule, out: Array, indices: Sequence[Array], values: Array) -> None:
    """Do `out[*indices] += values` in place. An index that occurs several times adds each of its values."""
    if xp is np and out.ndim > 1 and out.flags.c_contiguous and out.size and np.size(values) > _WORTH_FLATTENING:
        # `np.add.at` is several times faster on a vector than on rows or on several axes, so flatten the array.
        row_size = math.prod(out.shape[len(indices) :])
        flat_indices = (row_numbers(indices, out.shape) * row_size)[..., None] + np.arange(row_size)
        flat_values = np.broadcast_to(values, indices[0].shape + out.shape[len(indices) :]).ravel()
        np.add.at(out.reshape(-1), flat_indices.ravel(), flat_values)
    elif xp is np:
        np.add.at(out, tuple(indices), values)
    else:
        xp.add_at(out, indices, values)


def set_at(xp: ArrayModule, out: Array, indices: Sequence[Array], values: Array) -> None:
    """Do `out[*indices] = values` in place. An index that occurs several times gets the last of its values."""
    if xp is np:
        out[tuple(indices) or ...] = values
    else:
        xp.set_at(out, indices, values)


def convert(xp: ArrayModule, x: Array, dtype: DType) -> Array:
    """Return a dense copy of `x` with the given dtype."""
    return x.astype(dtype, order="C") if xp is np else xp.convert(x, dtype)


def clone(xp: ArrayModule, array: Array) -> Array:
    """Return a dense copy. It takes the array module `xp`, so that it can serve as an op's forward function."""
    if xp is not np or array.size < MANY_ELEMENTS:
        return array.copy()
    out = np.empty(array.shape, array.dtype)
    fill(out, ..., array)
    return out


def fill(out: Array, key: Any, values: Array) -> None:
    """Do `out[key] = values`, for a key of slices and ints. `out` must be new, so that it cannot overlap `values`."""
    if values.size >= MANY_ELEMENTS and type(out) is np.ndarray and out.dtype == values.dtype and mode.use_kernels:
        compiled_copy(out[key], values)
    else:
        out[key] = values


def has_nan(array: np.ndarray) -> bool:
    """Return whether any element is NaN.

    A sum of squares is NaN only if one of its terms is, and BLAS computes that sum in one quick pass.
    """
    if array.size > _MOST_DOUBLES_FOR_A_DOT and array.itemsize == 8:
        return math.isnan(array.max())
    if not array.ndim:
        return math.isnan(array)
    flat = array.ravel()
    return math.isnan(flat.dot(flat))


def is_all_finite(array: np.ndarray) -> bool:
    """Return true only if no element is NaN or infinite.

    Like `has_nan`, this looks at the sum of squares. So it may also return false for finite numbers whose squares
    overflow.
    """
    if array.size > _MOST_DOUBLES_FOR_A_DOT and array.itemsize == 8:
        return math.isfinite(array.max()) and math.isfinite(array.min())
    flat = array.ravel()
    return math.isfinite(QUIET.copy().run(flat.dot, flat))


def address(array: Array) -> int:
    """Return the memory address of the first element."""
    return array.ctypes.data if isinstance(array, np.ndarray) else array.data.ptr


def root_array(array: Array) -> Array:
    """Return the array that owns the memory which `array` is a view of, or `array` itself if it is no view."""
    while isinstance(array.base, np.ndarray if isinstance(array, np.ndarray) else type(array)):
        array = array.base
    return array


def memory_around(array: Array) -> Array:
    """Return all the memory that `array` is a view of, as a flat array with the dtype of `array`.

    The owner of the memory may have another dtype, as when the bytes of a file are viewed as floats. Only the owner's
    address and length are used.
    """
    root = root_array(array)
    skipped = (address(array) - address(root)) % array.itemsize  # bytes before the first whole element
    shape = ((root.size * root.itemsize - skipped) // array.itemsize,)
    if isinstance(array, np.ndarray):
        return np.ndarray(shape, array.dtype, root.ravel("K"), skipped)
    return type(array)(shape, array.dtype, root.data + skipped)


def strided(memory: Array, shape: tuple[int, ...], strides: Sequence[int], offset: int = 0) -> Array:
    """Return a view into the dense array `memory`. `strides` and `offset` count elements, not bytes."""
    byte_strides = tuple(stride * memory.itemsize for stride in strides)
    if isinstance(memory, np.ndarray):
        return np.ndarray(shape, memory.dtype, memory, offset * memory.itemsize, byte_strides)
    return type(memory)(shape, memory.dtype, memory.data + offset * memory.itemsize, byte_strides)
