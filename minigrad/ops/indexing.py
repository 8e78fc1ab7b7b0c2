"""`x[key]`, with NumPy's rules: slices give views, and integer arrays and masks gather."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from types import EllipsisType, NoneType
from typing import Any

import numpy as np
from numpy import ndarray

from minigrad.core import Tensor, apply, bool_, current, int64, mode, put_on_tape
from minigrad.core.errors import DeviceError, ShapeError
from minigrad.core.slots import array_of, is_scalar
from minigrad.ops.checks import check_range
from minigrad.ops.copies import copy, to
from minigrad.ops.data_movement import ELEMENT, GATHER, SLICE
from minigrad.ops.elementwise import broadcast_shapes
from minigrad.ops.logic import where
from minigrad.ops.operands import Proxy, as_tensor, refuse_masked
from minigrad.ops.views import broadcast_to, moveaxis, reshape

_BASIC = (int, slice, NoneType, EllipsisType)
_ENDS = {int, NoneType}


@dataclass(slots=True)
class Selection:
    """`x[key]` as `view[*indices]`, after which the indices' axes move from the front to `place`."""

    view: Tensor
    indices: Sequence[Tensor] = ()
    place: int = 0
    is_view: bool = False  # whether eager mode, which knows the indices' values, would make a view

    @property
    def shape(self) -> tuple[int, ...]:
        rest = self.view.shape[len(self.indices) :]
        return (*rest[: self.place], *self.indices[0].shape, *rest[self.place :]) if self.indices else rest

    def _axes(self) -> tuple[range, range]:
        count = self.indices[0].ndim
        return range(count), range(self.place, self.place + count)

    def to_place(self, values: Tensor) -> Tensor:
        return moveaxis(values, *self._axes()) if self.place else values

    def to_front(self, values: Tensor) -> Tensor:
        return moveaxis(values, *self._axes()[::-1]) if self.place else values


@dataclass(slots=True)
class Window:
    """A slice of a fixed size, from a start that is not known yet."""

    start: Any
    size: int


def getitem(x: Tensor, key: Any) -> Tensor:
    """`x[key]`. Where an index repeats, its gradients add up."""
    shape = (array := array_of(x)).shape
    if simple := (key, ...) if type(key) is int and shape and -shape[0] <= key < shape[0] else _simple(shape, key):
        if mode.interpreter is not None or type(array) is not ndarray:
            view = apply(SLICE, x, key=simple)
            return view if view.ndim else copy(view)
        if (part := array[simple]).ndim:  # for scalar code, `apply` would add a third to the cost
            return put_on_tape(SLICE, (x,), {"key": simple}, part)
        return put_on_tape(ELEMENT, (x,), {"key": simple}, part.copy())
    selection = select(x, key)
    if selection.indices:
        out = selection.to_place(apply(GATHER, selection.view, *selection.indices))
        if selection.is_view and out.ndim:
            current().note_eager_view(out, x)
        return out
    # One element is a value, as in NumPy: it does not follow later writes.
    return selection.view if selection.view.ndim else selection.view.copy()


def _simple(shape: tuple[int, ...], key: Any) -> tuple[Any, ...] | None:
    """The key as `SLICE` takes it, if it is only plain slices, `None`, `...` and integers in range."""
    key = key if type(key) is tuple else (key,)
    axis, ndim, is_open = 0, len(shape), False
    for item in key:
        if type(item) is int:
            if axis >= ndim or not -shape[axis] <= item < shape[axis]:
                return None
        elif type(item) is slice:
            if item.step is not None or type(item.start) not in _ENDS or type(item.stop) not in _ENDS:
                return None
        elif item is None:
            continue
        elif item is ... and not is_open and (spare := ndim - sum(x is not None for x in key) + 1) >= 0:
            axis, is_open = axis + spare, True
            continue
        else:
            return None
        axis += 1
    return None if axis > ndim else key if is_open else (*key, ...)


def select(x: Tensor, key: Any) -> Selection:
    key = key if isinstance(key, tuple) else (key,)
    takes_windows = not current().values_known and all(map(_is_one_place, key))
    items = [(takes_windows and _as_window(item)) or _read_item(item) for item in key]
    ellipses = [item is ... for item in items].count(True)
    spare = x.ndim - sum(map(_axes_used, items))
    if spare < 0:
        raise IndexError(f"Too many indices: {x.ndim - spare} for a tensor of shape {x.shape}.")
    if ellipses > 1:
        raise IndexError("An index can hold only one '...'.")

    basic: list[Any] = []
    arrays: dict[int, Tensor] = {}  # by axis of the sliced tensor
    advanced: list[int] = []  # positions in the key; NumPy counts integers among them
    windows: dict[int, Tensor] = {}
    axis = view_axis = place = 0
    for position, item in enumerate(items):
        if type(item) is Window:
            windows[view_axis], item = _window_indices(x, axis, item), slice(None)
        elif type(item) is int or type(item) not in _BASIC:
            place = place if advanced else view_axis
            advanced.append(position)
        if type(item) in _BASIC:
            if type(item) is int and not -x.shape[axis] <= item < x.shape[axis]:
                raise _out_of_range(item, axis, x.shape)
            basic.append(item)
            view_axis += spare if item is ... else type(item) is not int
        else:
            for index in _index_tensors(x, axis, item):
                basic.append(slice(None) if _axes_used(item) else None)
                arrays[view_axis] = index
                view_axis += 1
        axis += spare if item is ... else _axes_used(item)

    if not (arrays or windows):
        return Selection(apply(SLICE, x, key=(*basic, ...) if not ellipses else tuple(basic)))
    if any(item not in (slice(None), ...) for item in basic):
        x = apply(SLICE, x, key=tuple(basic))
    if windows:  # they keep their places, so the axes between them are gathered too
        span = [axis for axis in range(min(windows), max(windows) + 1) if axis not in arrays]
        place = span[0] - sum(axis < span[0] for axis in arrays)
        for later, axis in enumerate(reversed(span)):
            steps = windows[axis] if axis in windows else as_tensor(np.arange(x.shape[axis]), int64, x.device)
            arrays[axis] = reshape(steps, steps.shape + (1,) * later)
    elif advanced[-1] - advanced[0] != len(advanced) - 1:
        place = 0
    if list(arrays) != list(range(len(arrays))):
        x = moveaxis(x, list(arrays), range(len(arrays)))
    is_view = takes_windows and not any(isinstance(item, (Tensor, np.ndarray)) for item in key)
    return Selection(x, _broadcast_indices(list(arrays.values())), place, is_view)


def _is_one_place(item: Any) -> bool:
    """Whether this entry of a key adds no axes of its own."""
    return type(item) in _BASIC or (getattr(item, "shape", None) == () and item.dtype.kind in "iu")


def _as_window(item: Any) -> Window | None:
    if type(item) is not slice or not (item.step is None or (type(item.step) is int and item.step == 1)):
        return None
    start, stop = item.start, item.stop
    if isinstance(start, Proxy) and start.is_index and isinstance(stop, Proxy) and stop.is_index:
        return Window(start, size) if start >= 0 and (size := operator.index(stop - start)) > 0 else None  # type: ignore[operator]
    if not all(isinstance(end, (Tensor, Proxy)) and _is_one_place(end) for end in (start, stop)):
        return None
    length = current().difference(as_tensor(stop), as_tensor(start))
    return Window(start, length) if length is not None and length > 0 else None


def _window_indices(x: Tensor, axis: int, window: Window) -> Tensor:
    start, size, shape = window.start, window.size, x.shape
    if isinstance(start, Proxy) and start.is_index:
        size = operator.index(shape[axis] - start) if start + size > shape[axis] else size  # type: ignore[operator]
        return as_tensor(start, int64, x.device) + np.arange(size)

    def error(bad: int) -> Exception:
        return IndexError(
            f"The slice {bad}:{bad + size} does not lie within axis {axis} of {shape}, "
            "and compiled code cannot shorten it."
        )

    first = to(as_tensor(start, int64), x.device)
    first = check_range(where(first < -size, first + shape[axis], first), 0, shape[axis] - size, error)
    return first + np.arange(size)


def as_mask(x: Tensor, key: Any) -> Tensor | None:
    """If `key` is one mask over the leading axes of `x`, that mask, shaped to broadcast against `x`."""
    if getattr(key, "dtype", None) != bool_ or key.shape != x.shape[: key.ndim]:
        return None
    return reshape(as_tensor(key, device=x.device), key.shape + (1,) * (x.ndim - key.ndim))


def _read_item(item: Any) -> Any:
    """One entry of a key, as a basic index or as something with an integer or bool dtype."""
    if type(item) is slice:
        return slice(*(None if n is None else operator.index(n) for n in (item.start, item.stop, item.step)))
    if type(item) in _BASIC:
        return item
    if isinstance(item, np.integer) and not isinstance(item, Proxy):
        return int(item)
    if not isinstance(item, (Tensor, Proxy)):
        refuse_masked("This index", item)
        is_empty_list = isinstance(item, (list, tuple, range)) and not np.size(item)
        item = np.asarray(item, int64 if is_empty_list else None)
    if item.dtype.kind not in "biu":
        raise IndexError(
            f"An index is made of integers, slices, None, ... and masks, but got {item.dtype}. "
            "Convert whole numbers with .astype('int64')."
        )
    return item


def _axes_used(item: Any) -> int:
    if item is None or item is ...:
        return 0
    return item.ndim if type(item) not in (*_BASIC, Window) and item.dtype == bool_ else 1


def _out_of_range(index: int, axis: int, shape: tuple[int, ...]) -> IndexError:
    return IndexError(f"Index {index} is out of range for axis {axis}, of size {shape[axis]}, in shape {shape}.")


def _index_tensors(x: Tensor, axis: int, item: Any) -> list[Tensor]:
    """Checked int64 indices for the axes of `x` that `item` covers, from `axis` on."""
    shape = x.shape
    if isinstance(item, Tensor) and item.device is not x.device and not is_scalar(item):
        raise DeviceError(f"The index is on '{item.device}'.", f"Move it with .to('{x.device}').")
    if item.dtype != bool_:
        index = as_tensor(item, int64, x.device)
        return [check_range(index, -shape[axis], shape[axis] - 1, lambda bad: _out_of_range(bad, axis, shape))]
    # As in NumPy, an axis of a mask that has no elements fits any.
    if any(own not in (0, size) for own, size in zip(item.shape, shape[axis:])):
        raise IndexError(f"A mask of shape {item.shape} does not fit shape {shape} from axis {axis} on.")
    if not isinstance(item, np.ndarray):
        action = "x[mask] with a mask that changes, since the shape depends on its values"
        cure = "For a mean over it, write mg.where(mask, x, 0).sum() / mask.sum()."
        item = current().fixed_values(as_tensor(item), action, cure)
    return [as_tensor(index, int64, x.device) for index in np.atleast_1d(item).nonzero()]


def _broadcast_indices(indices: list[Tensor]) -> list[Tensor]:
    try:
        shape = broadcast_shapes("Indexing", *(index.shape for index in indices))
    except ShapeError as error:
        raise IndexError(str(error)) from None
    return [index if index.shape == shape else broadcast_to(index, shape) for index in indices]
