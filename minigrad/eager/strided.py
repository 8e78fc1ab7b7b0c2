"""Runs an element-wise function, or a copy, on large arrays of any shapes and strides, on several threads.

The function is traced and compiled for one *tile*, a fixed number of contiguous elements (see `tiles.py`), and
`strided.c` feeds it the real arrays a tile at a time. So a function is compiled once for each choice of dtypes,
whatever is broadcast or transposed.

Such a call takes only some tens of microseconds, so the Python around it is kept short.
"""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable, Hashable, Sequence

import numpy as np

from minigrad.compiler.cpu.bridge import OBJECT_HEADER_BYTES
from minigrad.eager.cache import cached
from minigrad.eager.kernels import trace
from minigrad.eager.libraries import Library
from minigrad.eager.tiles import DRIVER_SOURCE, FLAT_TILE, Role, TileProgram, driver

MOST_ARRAYS = 16  # the most inputs and outputs of one function, as in strided.c


def fields_of(array: np.ndarray) -> int:
    """Return the address at which C finds the array's data, shape and strides."""
    return id(array) + OBJECT_HEADER_BYTES


def packed(*numbers: int) -> bytes:
    """Return a C struct of 64-bit integers. ctypes passes one struct much sooner than it passes many arguments."""
    return struct.pack(f"{len(numbers)}q", *numbers)


def common_shape(arrays: Sequence[np.ndarray]) -> tuple[int, ...]:
    """Return the shape that the arrays broadcast to. NumPy is asked only if the answer is not plain to see."""
    shape = arrays[0].shape
    for x in arrays:
        if x.shape != shape and x.shape:
            if shape:
                return np.broadcast(*arrays).shape
            shape = x.shape
    return shape


class _MapProgram(TileProgram):
    """An element-wise function that is compiled for one tile."""

    def bind(self, library: ctypes.CDLL) -> None:
        super().bind(library)
        self._map = driver().mg_map
        self._first_fields = self.pool, self.most_threads, self._job.buffer_info()[0]

    def run(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray] | None:
        shape = common_shape(inputs)
        outputs = [np.empty(shape, dtype) for _, dtype, _ in self._results]
        call = packed(*self._first_fields, len(inputs) + len(outputs), *map(fields_of, (*inputs, *outputs)))
        return None if self._map(call) else outputs


def run_on_elements(
    key: Hashable, name: str, function: Callable[..., object], arrays: Sequence[np.ndarray]
) -> list[np.ndarray] | None:
    """Return the results of an element-wise function from a compiled kernel, or `None` if NumPy must do the work.

    NumPy must also do it if a check inside the function fails.

    Args:
        key: Identifies the function in the cache.
        name: What to call the function in a message to the user.
        function: A function of tensors. Each element of its results may depend only on that element of its inputs.
        arrays: The inputs, which must broadcast to a shape that is not empty. Every result has that shape.
    """

    def make() -> _MapProgram | None:
        graph = trace(function, [((FLAT_TILE,), x.dtype) for x in arrays])
        count = len(graph.inputs) + len(graph.outputs)
        if count > MOST_ARRAYS:
            return None
        program = _MapProgram(graph, [Role.ROWS] * count, FLAT_TILE)
        return None if program.needs_numpy else program

    program = cached((key, *[x.dtype for x in arrays]), name, make)
    return None if program is None else program.run(arrays)


class Movers(Library):
    """The copy, the gather and the scatter. They need no generated code, only strided.c and indexed.c."""

    def __init__(self) -> None:
        super().__init__(DRIVER_SOURCE)

    def bind(self, library: ctypes.CDLL) -> None:
        self.copy, self.gather, self.scatter_add = library.mg_copy, library.mg_gather, library.mg_scatter_add


def movers() -> Movers | None:
    return cached(Movers, "a copy", Movers)


def copy_into(target: np.ndarray, source: np.ndarray) -> None:
    """Do `target[...] = source`, for arrays of one dtype that do not overlap. `source` must broadcast to `target`."""
    copier = movers()
    if copier is None:
        target[...] = source
    elif target.size:
        copier.copy(packed(copier.pool, copier.most_threads, target.itemsize, fields_of(target), fields_of(source)))


def copy_of(x: np.ndarray) -> np.ndarray:
    out = np.empty(x.shape, x.dtype)
    copy_into(out, x)
    return out


def dense(x: np.ndarray) -> np.ndarray:
    """Return `x` itself if it is contiguous and aligned, and otherwise a copy that is."""
    return x if x.flags.c_contiguous and x.flags.aligned else copy_of(x)
