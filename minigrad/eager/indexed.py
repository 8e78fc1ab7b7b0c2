"""The kernels of gathers and of scatters that add, which `indexed.c` runs. They return `None` to decline a call."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from minigrad.core import Attrs, Primitive, int64
from minigrad.core.arrays import MANY_ELEMENTS
from minigrad.eager.elements import converted
from minigrad.eager.strided import MOST_ARRAYS, Movers, dense, fields_of, movers, packed
from minigrad.ops.data_movement import GATHER, SCATTER, scatter_total_dtype

Array = np.ndarray


def _arguments(library: Movers, table: Array, rows: Array, indices: Sequence[Array]) -> bytes:
    """Return the struct `indexed_arguments` of indexed.c."""
    return packed(
        *(library.pool, library.most_threads, fields_of(table), fields_of(rows)),
        *(table.itemsize, rows.itemsize, rows.dtype.kind == "f", len(indices), *map(fields_of, indices)),
    )


def _library_for(indices: Sequence[Array]) -> Movers | None:
    """Return the compiled code, if it can take these indices."""
    return movers() if len(indices) <= MOST_ARRAYS and all(index.dtype == int64 for index in indices) else None


def gather(op: Primitive, arrays: Sequence[Array], attrs: Attrs) -> Array | None:
    table, *indices = arrays
    # A few rows of a large table are no work for threads.
    has_large_result = table.size and indices[0].size * table[(0,) * len(indices)].size >= MANY_ELEMENTS
    library = _library_for(indices) if op is GATHER and has_large_result else None
    if library is None:
        return None
    rows = np.empty(indices[0].shape + table.shape[len(indices) :], table.dtype)
    library.gather(_arguments(library, table, rows, indices))
    return rows


def scatter(op: Primitive, arrays: Sequence[Array], attrs: Attrs) -> Array | None:
    rows, *indices = arrays
    if op is not SCATTER or not attrs["add"] or not rows.size or (rows.dtype.kind != "f" and rows.itemsize != 8):
        return None
    library = _library_for(indices)
    if library is None or rows.shape != indices[0].shape + tuple(attrs["shape"][len(indices) :]):
        return None
    table = np.zeros(attrs["shape"], scatter_total_dtype(np, rows, indices, attrs["shape"]))
    rows = dense(rows)  # the name keeps the copy alive during the call
    library.scatter_add(_arguments(library, table, rows, indices))
    return converted(table, rows.dtype)
