"""Where a tensor's elements lie in memory, and the two ops that let a pure graph say what views share."""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from minigrad.core import Array, Primitive
from minigrad.core.arrays import address, set_at, strided
from minigrad.ops import families
from minigrad.ops.views import RESHAPE


class Layout(NamedTuple):
    """Where a tensor's elements lie in a buffer, counted in elements. Views change only this."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

    @staticmethod
    @functools.lru_cache(4096)
    def dense(shape: tuple[int, ...]) -> Layout:
        return Layout.of(shape, tuple(math.prod(shape[i + 1 :]) for i in range(len(shape))))

    @staticmethod
    def of(shape: tuple[int, ...], strides: tuple[int, ...], offset: int = 0) -> Layout:
        """With the strides that do not matter set to 0, so that equal layouts compare equal."""
        if 0 in shape:
            return Layout(shape, (0,) * len(shape))
        return Layout(shape, tuple(0 if size == 1 else stride for size, stride in zip(shape, strides)), offset)

    @staticmethod
    def within(view: Array, memory: Array) -> Layout:
        offset = (address(view) - address(memory)) // view.itemsize
        return Layout.of(view.shape, tuple(stride // view.itemsize for stride in view.strides), offset)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def is_all_of(self, size: int) -> bool:
        """Whether this is all of a memory of that size, in order."""
        return self.size == size and self == Layout.dense(self.shape)

    def strides_over(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """The strides once broadcast to `shape`."""
        return (0,) * (len(shape) - len(self.shape)) + self.strides

    def view(self, memory: Array) -> Array:
        return strided(memory, *self)


_NOWHERE = np.empty(1, np.uint8)
_layouts: dict[object, Layout | None] = {}


def view_layout(primitive: Primitive, layout: Layout, attrs: dict[str, Any]) -> Layout | None:
    """The layout after a view op, or `None` for a reshape that has to copy."""
    key = primitive, layout.shape, layout.strides, repr(attrs)
    if (found := _layouts.get(key, layout)) is layout:
        if len(_layouts) > 10_000:
            _layouts.clear()
        found = _layouts[key] = _ask_numpy(primitive, layout, attrs)
    return found and Layout.of(found.shape, found.strides, layout.offset + found.offset)


def _ask_numpy(primitive: Primitive, layout: Layout, attrs: dict[str, Any]) -> Layout | None:
    """It works on an array that has the right strides, and whose memory is never touched."""
    phantom = np.lib.stride_tricks.as_strided(_NOWHERE, layout.shape, layout.strides, writeable=False)
    if primitive is not RESHAPE:
        return Layout.within(primitive.forward(np, phantom, **attrs), _NOWHERE)
    try:
        return Layout.within(np.reshape(phantom, attrs["shape"], copy=False), _NOWHERE)
    except ValueError:
        return None


def are_apart(a: Layout, b: Layout) -> bool:
    """Whether two layouts surely have no element in common."""
    start = np.lib.stride_tricks.as_strided(_NOWHERE, (1 << 60,), (1,), writeable=False)
    phantoms = [np.lib.stride_tricks.as_strided(start[x.offset :], *x[:2], writeable=False) for x in (a, b)]
    try:
        return not np.shares_memory(*phantoms, max_work=1000)  # type: ignore[arg-type, misc]
    except np.exceptions.TooHardError:
        return False


def _overwrite(xp: Any, old: Array, values: Array, *indices: Array, into: Layout) -> Array:
    out = old.copy()
    set_at(xp, into.view(out), indices, values)
    return out


# These exist only in graphs, so they are not in the table. Both count the elements of their first input in order.
# The first is a copy, with new values in a part of it.
OVERWRITE = Primitive("overwrite", families.SCATTER, _overwrite, batch=families.OPAQUE.batch)
STRIDED = Primitive(
    "strided", families.VIEW, lambda xp, x, layout: layout.view(xp.asarray(x, order="C")), batch=families.OPAQUE.batch
)
