"""Reading `x[key]`, with the same meaning as in NumPy. `writes.py` uses the same analysis for `x[key] = value`.

A key is a tuple of *items*, which are of two kinds:

- *Basic* items are ints, slices, `None` and `...`. They select a view of the same memory, with the SLICE primitive.
- *Advanced* items are integer arrays and boolean masks. They copy the selected elements, with the GATHER primitive.
  A mask is first turned into the integer indices of its true elements.

`select` splits a mixed key in two. For `x[1:, [0, 2]]` it slices `x[1:, :]`, and moves axis 1 to the front, because
GATHER indexes only leading axes. `getitem` then gathers with `[0, 2]`, and moves the resulting axis back to position 1.
As in NumPy, the axes that advanced items produce take the place of those items if the items are adjacent in the key,
and otherwise come first:

>>> x = mg.zeros((3, 4, 5, 6))
>>> x[:, [0, 1], [0, 1]].shape, x[:, [0, 1], :, [0, 1]].shape
((3, 2, 6), (2, 3, 5))

While `mg.jit` traces a function, the `i` in `x[i : i + 8]` may have no value yet, although the size of the slice is
known. Such a slice is a `Window`, and is read with GATHER too.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from types import EllipsisType, NoneType

import numpy as np
from numpy import ndarray

from minigrad.core import Tensor, apply, bool_, current, int64, mode, put_on_tape
from minigrad.core.errors import DeviceError, ShapeError
from minigrad.core.recipes import recipe_of
from minigrad.core.slots import array_of, is_weak_scalar
from minigrad.ops.axes import Index, SliceKey
from minigrad.ops.checks import check_range
from minigrad.ops.copies import copy, to
from minigrad.ops.data_movement import ELEMENT, GATHER, SLICE
from minigrad.ops.elementwise import broadcast_shapes
from minigrad.ops.logic import true_indices, where
from minigrad.ops.operands import Proxy, as_tensor, refuse_masked
from minigrad.ops.putting import WHOLE, View
from minigrad.ops.views import broadcast_to, moveaxis, reshape

_BASIC_TYPES = (int, slice, NoneType, EllipsisType)
_SLICE_END_TYPES = {int, NoneType}


@dataclass(slots=True)
class Selection:
    """The plan for `x[key]`: take `view[*indices]`, and then move the axes that the indices produced to `place`."""

    view: Tensor  # `x` after the basic items of the key, with the axes that are to be gathered in front
    indices: Sequence[Tensor] = ()  # one index for each of those axes, all of one shape; none if the key is basic
    place: int = 0  # the axis of the result at which the indices' axes start
    is_view: bool = False  # whether eager mode, which knows the indices' values, would make a view rather than a copy
    recipe: View = WHOLE  # how `view` is made from `x`

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of `x[key]`."""
        rest = self.view.shape[len(self.indices) :]
        return (*rest[: self.place], *self.indices[0].shape, *rest[self.place :]) if self.indices else rest

    def _axes(self) -> tuple[range, range]:
        """Return where the indices' axes are after the gather, and where they belong in `x[key]`."""
        count = self.indices[0].ndim
        return range(count), range(self.place, self.place + count)

    def to_place(self, values: Tensor) -> Tensor:
        """Reorder the axes of gathered `values` into those of `x[key]`."""
        return moveaxis(values, *self._axes()) if self.place else values

    def to_front(self, values: Tensor) -> Tensor:
        """Undo `to_place`, for `values` that have the shape of `x[key]` and are to be written."""
        return moveaxis(values, *self._axes()[::-1]) if self.place else values


@dataclass(slots=True)
class Window:
    """A slice whose size is known while a function is traced, but whose start is not, such as `i : i + 8`."""

    start: Tensor | Proxy
    size: int


def getitem(x: Tensor, key: Index) -> Tensor:
    """Return `x[key]`. If an element is selected more than once, its gradients add up.

    Slices give views, which see later writes to `x`. As in NumPy, a single element is always a copy.
    """
    array = array_of(x)
    shape = array.shape
    # The commonest keys skip the general analysis in `select`.
    is_one_int = type(key) is int and shape and -shape[0] <= key < shape[0]
    simple = (key, ...) if is_one_int else _simple_key(shape, key)
    if simple:
        if mode.interpreter is not None or type(array) is not ndarray or recipe_of(x):
            view = apply(SLICE, x, key=simple)
            return view if view.ndim else copy(view)
        # In eager mode on the CPU, skip `apply` too, which would add a third to the cost of reading one element.
        part = array[simple]
        if part.ndim:
            return put_on_tape(SLICE, (x,), {"key": simple}, part)
        return put_on_tape(ELEMENT, (x,), {"key": simple}, part.copy())
    selection = select(x, key)
    if selection.indices:
        out = selection.to_place(apply(GATHER, selection.view, *selection.indices))
        if selection.is_view and out.ndim:
            # Tell the tracer that `out` is a copy, where eager mode would have given a view of `x`.
            current().note_eager_view(out, x)
        return out
    return selection.view if selection.view.ndim else selection.view.copy()


def _simple_key(shape: tuple[int, ...], key: Index) -> SliceKey | None:
    """Return `key` ready for SLICE if it has only ints in range, slices with no step, `None` and `...`. Else None.

    The result always contains `...`, which makes NumPy return a 0-d array for one element, rather than a number.
    """
    key = key if type(key) is tuple else (key,)
    ndim = len(shape)
    axis = 0
    has_ellipsis = False
    for item in key:
        if type(item) is int:
            if axis >= ndim or not -shape[axis] <= item < shape[axis]:
                return None
            axis += 1
        elif type(item) is slice:
            if (
                item.step is not None
                or type(item.start) not in _SLICE_END_TYPES
                or type(item.stop) not in _SLICE_END_TYPES
            ):
                return None
            axis += 1
        elif item is None:
            continue
        elif item is ... and not has_ellipsis:
            # Every item but `None` and this one uses up an axis, and `...` stands for the axes that are left.
            ellipsis_axes = ndim - sum(x is not None for x in key) + 1
            if ellipsis_axes < 0:
                return None
            axis += ellipsis_axes
            has_ellipsis = True
        else:
            return None
    if axis > ndim:
        return None
    return key if has_ellipsis else (*key, ...)


def select(x: Tensor, key: Index) -> Selection:
    """Check `key`, apply its basic items to `x`, and turn its other items into index tensors. See `Selection`."""
    key = key if isinstance(key, tuple) else (key,)
    # Windows arise only in a trace, and only in a key that has no mask and no index array with axes.
    allows_windows = not current().values_known and all(map(_is_basic_or_0d, key))
    if allows_windows:
        items = [_as_window(item) or _normalise_item(item) for item in key]
    else:
        items = [_normalise_item(item) for item in key]
    ellipses = [item is ... for item in items].count(True)
    ellipsis_axes = x.ndim - sum(map(_axes_used, items))  # the number of axes that no item uses
    if ellipsis_axes < 0:
        raise IndexError(f"Too many indices: {x.ndim - ellipsis_axes} for a tensor of shape {x.shape}.")
    if ellipses > 1:
        raise IndexError("An index can hold only one '...'.")

    # Sort the items by kind. `basic` is the key for SLICE, and leaves whole any axis that is to be gathered.
    basic: list[Index] = []
    arrays: dict[int, Tensor] = {}  # the index tensors of the advanced items, by axis of the sliced tensor
    windows: dict[int, Tensor] = {}  # the index tensors of the windows, likewise
    advanced: list[int] = []  # the positions of the advanced items in the key. Here NumPy counts ints among them.
    axis = 0  # the axis of `x` that the next item applies to
    view_axis = 0  # the matching axis of the sliced tensor, which has lost an axis for each int and gained one for None
    place = 0
    for position, item in enumerate(items):
        if type(item) is Window:
            windows[view_axis] = _window_indices(x, axis, item)
            item = slice(None)
        elif type(item) is int or type(item) not in _BASIC_TYPES:
            if not advanced:
                place = view_axis
            advanced.append(position)
        if type(item) in _BASIC_TYPES:
            if type(item) is int and not -x.shape[axis] <= item < x.shape[axis]:
                raise _out_of_range(item, axis, x.shape)
            basic.append(item)
            if item is ...:
                view_axis += ellipsis_axes
            elif type(item) is not int:
                view_axis += 1
        else:
            for index in _index_tensors(x, axis, item):
                # A 0-d mask uses no axis of `x`. It indexes a new axis of size 1 instead.
                basic.append(slice(None) if _axes_used(item) else None)
                arrays[view_axis] = index
                view_axis += 1
        axis += ellipsis_axes if item is ... else _axes_used(item)

    if not (arrays or windows):
        recipe = View((*basic, ...) if not ellipses else tuple(basic))
        return Selection(recipe.of(x), recipe=recipe)
    recipe = WHOLE
    if any(item not in (slice(None), ...) for item in basic):
        recipe = View(tuple(basic))
        x = recipe.of(x)
    if windows:
        # A window is a slice, so its axis must stay in order with the others. The axes between two windows are
        # therefore gathered too, whole. Each index is shaped to vary along an axis of its own.
        span = [axis for axis in range(min(windows), max(windows) + 1) if axis not in arrays]
        place = span[0] - sum(axis < span[0] for axis in arrays)
        for later_axes, axis in enumerate(reversed(span)):
            index = windows[axis] if axis in windows else as_tensor(np.arange(x.shape[axis]), int64, x.device)
            arrays[axis] = reshape(index, index.shape + (1,) * later_axes)
    elif advanced[-1] - advanced[0] != len(advanced) - 1:
        place = 0  # the advanced items are not adjacent, so their axes come first
    if list(arrays) != list(range(len(arrays))):
        recipe = recipe._replace(axes=(*arrays, *(axis for axis in range(x.ndim) if axis not in arrays)))
        x = x.transpose(recipe.axes)
    is_view = allows_windows and not any(isinstance(item, (Tensor, np.ndarray)) for item in key)
    return Selection(x, _broadcast_indices(list(arrays.values())), place, is_view, recipe)


def _is_basic_or_0d(item: Index) -> bool:
    """Return whether this item of a key is basic, or is a 0-d integer array or tensor, which acts like an int."""
    return type(item) in _BASIC_TYPES or (getattr(item, "shape", None) == () and item.dtype.kind in "iu")


def _as_window(item: Index) -> Window | None:
    """Return `item` as a `Window` if it is a slice whose two ends are traced, and a known distance apart. Else None."""
    if type(item) is not slice or not (item.step is None or (type(item.step) is int and item.step == 1)):
        return None
    start, stop = item.start, item.stop
    if isinstance(start, Proxy) and start.is_index and isinstance(stop, Proxy) and stop.is_index:
        # Both ends come from int arguments of the traced function. Their proxies can be compared and subtracted.
        size = operator.index(stop - start) if start >= 0 else 0  # type: ignore[operator]
        return Window(start, size) if size > 0 else None
    if not all(isinstance(end, (Tensor, Proxy)) and _is_basic_or_0d(end) for end in (start, stop)):
        return None
    length = current().difference(as_tensor(stop), as_tensor(start))
    return Window(start, length) if length is not None and length > 0 else None


def _window_indices(x: Tensor, axis: int, window: Window) -> Tensor:
    """Return the indices `start, start + 1, ...` that `window` selects along `axis` of `x`."""
    start, size, shape = window.start, window.size, x.shape
    if isinstance(start, Proxy) and start.is_index:
        # The start comes from an int argument, so a slice that runs past the end can be shortened, as in Python.
        size = operator.index(shape[axis] - start) if start + size > shape[axis] else size  # type: ignore[operator]
        return as_tensor(start, int64, x.device) + np.arange(size)

    def error(bad: int) -> Exception:
        return IndexError(
            f"The slice {bad}:{bad + size} does not lie within axis {axis} of {shape}, "
            "and compiled code cannot shorten it."
        )

    # The start is a tensor, whose value is known only when the compiled code runs. So the slice has to fit.
    first = to(as_tensor(start, int64), x.device)
    first = check_range(where(first < -size, first + shape[axis], first), 0, shape[axis] - size, error)
    return first + np.arange(size)


def as_mask(x: Tensor, key: Index) -> Tensor | None:
    """If `key` is a single mask over the leading axes of `x`, return it shaped to broadcast against `x`. Else None."""
    if getattr(key, "dtype", None) != bool_ or key.shape != x.shape[: key.ndim]:
        return None
    return reshape(as_tensor(key, device=x.device), key.shape + (1,) * (x.ndim - key.ndim))


def _normalise_item(item: Index) -> Index:
    """Return one item of a key as a basic item made of Python ints, or as an array or tensor of integers or bools."""
    if type(item) is slice:
        return slice(*(None if n is None else operator.index(n) for n in (item.start, item.stop, item.step)))
    if type(item) in _BASIC_TYPES:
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


def _axes_used(item: Index) -> int:
    """Return how many axes a normalised item indexes. A mask uses as many as it has, and `...` counts as 0."""
    if item is None or item is ...:
        return 0
    return item.ndim if type(item) not in (*_BASIC_TYPES, Window) and item.dtype == bool_ else 1


def _out_of_range(index: int, axis: int, shape: tuple[int, ...]) -> IndexError:
    return IndexError(f"Index {index} is out of range for axis {axis}, of size {shape[axis]}, in shape {shape}.")


def _index_tensors(x: Tensor, axis: int, item: Index) -> list[Tensor]:
    """Return a range-checked int64 index for each axis of `x` that an advanced item covers, starting at `axis`."""
    shape = x.shape
    if isinstance(item, Tensor) and item.device is not x.device and not is_weak_scalar(item):
        raise DeviceError(f"The index is on '{item.device}'.", f"Move it with .to('{x.device}').")
    if item.dtype != bool_:
        index = as_tensor(item, int64, x.device)
        return [check_range(index, -shape[axis], shape[axis] - 1, lambda bad: _out_of_range(bad, axis, shape))]
    # As in NumPy, an empty axis of a mask fits an axis of any size.
    if any(own not in (0, size) for own, size in zip(item.shape, shape[axis:])):
        raise IndexError(f"A mask of shape {item.shape} does not fit shape {shape} from axis {axis} on.")
    if not isinstance(item, np.ndarray):
        action = "x[mask] with a mask that changes, since the shape depends on its values"
        remedy = "For a mean over it, write mg.where(mask, x, 0).sum() / mask.sum()."
        item = current().fixed_values(as_tensor(item), action, remedy)
    return [as_tensor(index, int64, x.device) for index in true_indices(np.atleast_1d(item))]


def _broadcast_indices(indices: list[Tensor]) -> list[Tensor]:
    """Return the index tensors broadcast to one shape. If they do not broadcast, raise IndexError, as NumPy does."""
    try:
        shape = broadcast_shapes("Indexing", *(index.shape for index in indices))
    except ShapeError as error:
        raise IndexError(str(error)) from None
    return [index if index.shape == shape else broadcast_to(index, shape) for index in indices]
