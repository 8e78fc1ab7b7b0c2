"""The kernel that finds the first few ranks of each row, as `top_k` does. NumPy does every other sort."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from functools import partial

import numpy as np

from minigrad.compiler.c_text import c_type, handwritten
from minigrad.compiler.cpu.emit import ALWAYS_INCLUDED
from minigrad.compiler.cpu.program import address_of
from minigrad.compiler.cpu.sorting import is_a_selection, select_first
from minigrad.core import Attrs, DType, Primitive, int64
from minigrad.eager.cache import cached
from minigrad.eager.libraries import Library, c_source
from minigrad.eager.strided import dense, packed


class _Kernel(Library):
    """The selection for one dtype and one direction. The sizes are run-time arguments."""

    def __init__(self, dtype: DType, descending: bool) -> None:
        one_row = " ".join(select_first("T", "length", "count", descending))
        macros = [f"#define T {c_type(dtype)}", f"#define SELECT_FIRST {one_row}"]
        super().__init__("\n".join([*map(handwritten, ALWAYS_INCLUDED), *macros, c_source("selection.c")]))

    def bind(self, library: ctypes.CDLL) -> None:
        self.run = library.mg_select


def first_ranks(op: Primitive, arrays: Sequence[np.ndarray], attrs: Attrs) -> np.ndarray | None:
    (x,) = arrays
    axis, descending, (start, stop) = attrs["axis"], attrs["descending"], attrs["ranks"]
    if not is_a_selection((start, stop), x.shape[axis]):
        return None
    kernel = cached((op, x.dtype, descending), "top_k", partial(_Kernel, x.dtype, descending))
    if kernel is None:
        return None
    rows = dense(x.swapaxes(axis, -1))
    order = np.empty((*rows.shape[:-1], stop), int64)
    sizes = order.size // stop, rows.shape[-1], stop
    kernel.run(packed(kernel.pool, kernel.most_threads, address_of(rows), address_of(order), *sizes))
    return dense(order[..., start:].swapaxes(axis, -1))
