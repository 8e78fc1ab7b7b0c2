"""Layouts, which say where a tensor's elements lie in memory, and the two ops that read and write through a layout.

The tracer uses layouts to follow which tensors share memory, and the compiler uses them to turn views into index
arithmetic.

Memory is a flat row of elements. Element `[i, j]` of a tensor lies at `offset + i * strides[0] + j * strides[1]`, and
likewise for more axes. A view, such as a slice or a transpose, moves no data: it is the same memory with another
layout. For a matrix `x` with 2 rows and 3 columns:

    tensor     shape    strides   offset   positions in memory
    x          (2, 3)   (3, 1)    0        [[0, 1, 2], [3, 4, 5]]
    x.T        (3, 2)   (1, 3)    0        [[0, 3], [1, 4], [2, 5]]
    x[:, 1]    (2,)     (3,)      1        [1, 4]

>>> Layout.dense((2, 3)).strides
(3, 1)
>>> Layout((2,), (3,), 1).view(np.arange(6)).tolist()
[1, 4]

A stride of 0 reads one element again and again, which is how broadcasting works.
"""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import numpy as np

from minigrad.core import Array, ArrayModule, Attrs, Primitive
from minigrad.core.arrays import address, set_at, strided
from minigrad.ops import families
from minigrad.ops.putting import View
from minigrad.ops.views import RESHAPE


class Layout(NamedTuple):
    """Where a tensor's elements lie in a flat buffer. Unlike NumPy's, its strides count elements and not bytes."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]  # for each axis, the distance from one element to the next
    offset: int = 0  # the position of the first element

    @staticmethod
    @functools.lru_cache(4096)
    def dense(shape: tuple[int, ...]) -> Layout:
        """Return the layout of a new array: row after row, with no gaps."""
        return Layout.of(shape, tuple(math.prod(shape[i + 1 :]) for i in range(len(shape))))

    @staticmethod
    def of(shape: tuple[int, ...], strides: tuple[int, ...], offset: int = 0) -> Layout:
        """Return a layout in normal form, so that two layouts of the same elements compare equal.

        Numbers that have no effect are set to 0: the stride of an axis of size 1, and all those of an empty tensor.
        """
        if 0 in shape:
            return Layout(shape, (0,) * len(shape))
        return Layout(shape, tuple(0 if size == 1 else stride for size, stride in zip(shape, strides)), offset)

    @staticmethod
    def within(view: Array, memory: Array) -> Layout:
        """Return the layout of the array `view`, relative to the start of the array `memory` that it is a view of."""
        offset = (address(view) - address(memory)) // view.itemsize
        return Layout.of(view.shape, tuple(stride // view.itemsize for stride in view.strides), offset)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def is_all_of(self, size: int) -> bool:
        """Return whether this layout covers the whole of a buffer of `size` elements, in order."""
        return self.size == size and self == Layout.dense(self.shape)

    def strides_over(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """Return the strides that the tensor has when it is broadcast to `shape`."""
        return (0,) * (len(shape) - len(self.shape)) + self.strides

    def view(self, memory: Array) -> Array:
        """Return the view of the dense array `memory` that has this layout."""
        return strided(memory, *self)


# NumPy works out strides for us, on dummy arrays that claim to start at this byte and whose elements are never read.
# An element is one byte long, so NumPy's strides in bytes are also strides in elements.
_DUMMY_MEMORY = np.empty(1, np.uint8)
_DUMMY_LENGTH = 1 << 60  # longer than any real buffer

_view_layouts: dict[object, Layout | None] = {}  # the cache of `view_layout`
_MOST_CACHED_LAYOUTS = 10_000  # beyond this many, the cache is emptied
_OVERLAP_EFFORT = 1000  # how many candidate solutions NumPy may try when it looks for a shared element


def view_layout(primitive: Primitive, layout: Layout, attrs: Attrs) -> Layout | None:
    """Return the layout that a view op gives a tensor of `layout`, or `None` for a reshape that has to copy."""
    key = primitive, layout.shape, layout.strides, repr(attrs)
    # `None` is a valid entry, so `layout` itself serves as the sign of a missing one.
    relative = _view_layouts.get(key, layout)
    if relative is layout:
        if len(_view_layouts) > _MOST_CACHED_LAYOUTS:
            _view_layouts.clear()
        relative = _view_layouts[key] = _ask_numpy(primitive, layout, attrs)
    if relative is None:
        return None
    return Layout.of(relative.shape, relative.strides, layout.offset + relative.offset)


def layout_of(view: View, shape: tuple[int, ...]) -> Layout:
    """Return the layout of this view of a dense tensor that has this shape."""
    dummy = np.lib.stride_tricks.as_strided(_DUMMY_MEMORY, shape, Layout.dense(shape).strides, writeable=False)
    return Layout.within(view.of(dummy), _DUMMY_MEMORY)


def _ask_numpy(primitive: Primitive, layout: Layout, attrs: Attrs) -> Layout | None:
    """Apply the view op to a dummy array, and return the result's layout as if `layout.offset` were 0."""
    dummy = np.lib.stride_tricks.as_strided(_DUMMY_MEMORY, layout.shape, layout.strides, writeable=False)
    if primitive is not RESHAPE:
        return Layout.within(primitive.forward(np, dummy, **attrs), _DUMMY_MEMORY)
    try:
        return Layout.within(np.reshape(dummy, attrs["shape"], copy=False), _DUMMY_MEMORY)
    except ValueError:
        return None


def are_apart(a: Layout, b: Layout) -> bool:
    """Return whether two layouts of one buffer have no element in common. If that is too hard to tell, return False."""
    as_strided = np.lib.stride_tricks.as_strided
    buffer = as_strided(_DUMMY_MEMORY, (_DUMMY_LENGTH,), (1,), writeable=False)
    dummies = [as_strided(buffer[x.offset :], x.shape, x.strides, writeable=False) for x in (a, b)]
    try:
        return not np.shares_memory(*dummies, max_work=_OVERLAP_EFFORT)  # type: ignore[arg-type, misc]
    except np.exceptions.TooHardError:
        return False


def _overwrite(xp: ArrayModule, old: Array, values: Array, *indices: Array, into: Layout) -> Array:
    """Return a copy of `old` in which `view[indices] = values` has been done, where `view` has the layout `into`."""
    out = old.copy()
    set_at(xp, into.view(out), indices, values)
    return out


# Only the tracer creates these two ops, so they are not in the table of ops. Each takes the elements of its first
# input, in order, as the flat memory that its layout refers to.

# The pure counterpart of an in-place write: a copy of the memory, with new values in a part of it.
OVERWRITE = Primitive("overwrite", families.SCATTER, _overwrite, batch=families.OPAQUE.batch)
# Reads a view, given as a layout, from the memory.
STRIDED = Primitive(
    "strided", families.VIEW, lambda xp, x, layout: layout.view(xp.asarray(x, order="C")), batch=families.OPAQUE.batch
)
