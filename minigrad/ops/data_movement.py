"""The ops that only move elements: slices, gathers, scatters and joins. Indexing and stacking are made of them."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from minigrad.core import Array, Primitive, Tensor, apply, current, define, each, mode, put_on_tape, sums
from minigrad.core.arrays import add_at, set_at
from minigrad.core.errors import ShapeError
from minigrad.core.slots import array_of
from minigrad.ops import families
from minigrad.ops.axes import along, one_axis

_WORTH_COMPARING_KEYS = 1000  # elements in a part. Smaller parts are added up sooner than their keys are compared.


@dataclass(slots=True)
class Piece:
    """A gradient that is `values` at `place`, and zero in the rest of the shape `within`.

    The sweep hands all of a tensor's pieces to `assemble` at once, so indexing in a loop stays linear.
    """

    values: Tensor
    within: tuple[int, ...]
    place: Any  # a slice's key, or a list of index tensors
    assemble: Callable[[list[Piece]], Tensor]
    shape: tuple[int, ...]  # `within`, once it has been through the views
    views: tuple[tuple[Callable[[Tensor, Any], Tensor], Any], ...] = ()  # still to be applied, after `assemble`


def _joined(pieces: list[Piece]) -> Tensor:
    return apply(JOIN, *(p.values for p in pieces), keys=[p.place for p in pieces], shape=pieces[0].within, add=True)


def _scattered(pieces: list[Piece]) -> Tensor:
    shape, values, indices = pieces[0].within, pieces[0].values, pieces[0].place
    if len(pieces) > 1:
        values = side_by_side([p.values.reshape(p.place[0].size, *shape[len(indices) :]) for p in pieces], 0)
        indices = [side_by_side([p.place[i].ravel() for p in pieces], 0) for i in range(len(indices))]
    return apply(SCATTER, values, *indices, shape=shape, add=True)


def _scatter(xp: Any, values: Array, *indices: Array, shape: tuple[int, ...], add: bool) -> Array:
    repeats = indices[0].size * add
    if xp is np and repeats > sums.SHORT_SUM:  # a large table is worth keeping in float32, if that will do
        places = [(index % size).ravel().astype(np.intp, copy=False) for index, size in zip(indices, shape)]
        repeats = min(np.bincount(each).max() for each in places)
    out = xp.zeros(shape, dtype := sums.running_type(values.dtype, repeats))
    (add_at if add else set_at)(xp, out, indices, values.astype(dtype, copy=False))
    return out.astype(values.dtype, copy=False)


def _put(xp: Any, x: Array, values: Array, *indices: Array) -> Array:
    set_at(xp, out := x.copy(), indices, values)
    return out


def _zeros_like(x: Tensor) -> Tensor:
    return current().constant(np.zeros(x.shape), x.dtype, x.device)


def _are_apart(keys: Sequence[Any]) -> bool:
    """Whether the keys surely do not overlap, as those of `split` do not. In doubt, the answer is no.

    They must differ along one axis alone, and select separate ranges of it, counted from its start.
    """
    if len(set(map(len, keys))) > 1:
        return False
    differing = [items for items in zip(*keys) if items.count(items[0]) < len(items)]
    if len(differing) != 1:
        return False
    spans: list[tuple[float, float]] = []
    for item in differing[0]:
        if type(item) is int:
            spans.append((item, item + 1))
        elif type(item) is slice and item.step in (None, 1):
            spans.append((item.start or 0, math.inf if item.stop is None else item.stop))
        else:
            return False
    spans.sort()
    counts_from_the_end = any(start < 0 or stop < 0 for start, stop in spans)
    return not counts_from_the_end and all(stop <= start for (_, stop), (start, _) in itertools.pairwise(spans))


def _join(xp: Any, *parts: Array, keys: Sequence[Any], shape: tuple[int, ...], add: bool) -> Array:
    # Copying is several times quicker than adding, and gives the same where no two parts overlap.
    if not add or len(parts) == 1 or (parts[0].size > _WORTH_COMPARING_KEYS and _are_apart(keys)):
        has_gaps = add and sum(part.size for part in parts) < math.prod(shape)
        out = (xp.zeros if has_gaps else xp.empty)(shape, parts[0].dtype)
        for key, part in zip(keys, parts):
            out[key] = part
        return out
    out = xp.zeros(shape, sums.running_type(parts[0].dtype, len(parts)))
    for key, part in zip(keys, parts):
        out[key] += part
    return out.astype(parts[0].dtype, copy=False)


SLICE = define(
    "slice",
    families.VIEW,
    forward=lambda xp, x, key: x[key],
    vjp=each(lambda g, out, x, key: Piece(g, x.shape, key, _joined, x.shape)),
    reads_inputs=False,
    batch=lambda batch, op, x, key: apply(op, batch.stacked(x), key=(slice(None), *key)),
)
# A slice and its copy as one node, for scalar code in eager mode. No interpreter meets it.
ELEMENT = replace(SLICE, family=families.OPAQUE, forward=lambda xp, x, key: x[key].copy())
# The indices have one shape, are known to be in range, and apply to the leading axes.
GATHER = define(
    "gather",
    families.GATHER,
    forward=lambda xp, x, *indices: x[indices] if indices[0].ndim else x[indices].copy(),
    vjp=each(lambda g, out, x, *indices: Piece(g, x.shape, list(indices), _scattered, x.shape)),
    reads_inputs=False,  # the indices are private copies, made by the range check
)
# Without `add`, the last of several writes to one place wins. That form is used on integers only.
SCATTER = define(
    "scatter",
    families.SCATTER,
    _scatter,
    vjp=each(lambda g, out, values, *indices, **attrs: apply(GATHER, g, *indices)),
    reads_inputs=False,
)
# A copy of the first input, with the second at the indices. No place comes twice.
PUT: Primitive = define(
    "put",
    families.SCATTER,
    _put,
    vjp=each(
        lambda g, out, x, values, *indices: apply(PUT, g, _zeros_like(values), *indices),
        lambda g, out, x, values, *indices: apply(GATHER, g, *indices),
    ),
    reads_inputs=False,
    batch=lambda batch, op, x, new, *places: apply(op, batch.stacked(x), batch.stacked(new), *batch.numbered(places)),
)
# Part i goes to out[keys[i]]. With `add` the slices may overlap or leave gaps; without, they tile.
JOIN = define(
    "join",
    families.JOIN,
    _join,
    vjp=lambda needs, g, out, *parts, keys, **attrs: [
        apply(SLICE, g, key=key) if needed else None for key, needed in zip(keys, needs)
    ],
    reads_inputs=False,
)


def side_by_side(parts: Sequence[Tensor], axis: int, name: str = "concatenate") -> Tensor:
    """`concatenate`, for tensors of one dtype."""
    shapes = [array_of(part).shape for part in parts]
    layout = _usual_layout if len(parts) <= 64 else _layout
    return apply(JOIN, *parts, **layout(name, operator.index(axis), False, *shapes))


def stacked(parts: Sequence[Tensor], axis: int = 0) -> Tensor:
    """`stack`, for tensors of one dtype."""
    device, shapes, arrays = parts[0].device, [], []
    for part in parts:
        shapes.append((array := array_of(part)).shape)
        if type(array) is np.ndarray and part.device is device:
            arrays.append(array)
    attrs = (_usual_layout if len(parts) <= 64 else _layout)("stack", axis := operator.index(axis), True, *shapes)
    # For scalar code, `apply` is most of the cost.
    if not axis and len(arrays) == len(parts) and mode.interpreter is None:
        return put_on_tape(JOIN, tuple(parts), attrs, np.array(arrays, order="C"))
    return apply(JOIN, *parts, **attrs)


def _layout(name: str, axis: int, is_new: bool, *shapes: tuple[int, ...]) -> dict[str, Any]:
    """The attributes of a join of such parts along a new axis or an old one, if they fit."""
    first, keys, end = shapes[0], list[Any](), 0
    axis = one_axis(name, axis, first, added=is_new)
    before, after = first[:axis], first[axis + (not is_new) :]
    for position, shape in enumerate(shapes):
        if len(shape) != len(first) or shape[:axis] != before or shape[axis + (not is_new) :] != after:
            wanted = "equal shapes" if is_new else f"shapes that differ only in axis {axis}"
            raise ShapeError(f"{name} needs {wanted}, but tensor 0 has {first} and tensor {position} has {shape}.")
        start, end = end, end + (1 if is_new else shape[axis])
        keys.append((*along(axis, start), ...) if is_new else along(axis, slice(start, end)))
    return {"keys": keys, "shape": (*before, end, *after), "add": False}


_usual_layout = functools.lru_cache(64)(_layout)
