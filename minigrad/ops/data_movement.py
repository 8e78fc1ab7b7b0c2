"""The primitives that only move elements about. Indexing, stacking, concatenating and padding are made of them.

    SLICE      x[key], for a key of slices and ints: a view of the same memory
    GATHER     x[indices], for integer tensors: a copy of the selected elements
    SCATTER    zeros, with out[indices] += values
    JOIN       a new tensor, with out[keys[i]] = parts[i] for each part

They are each other's derivatives, since a gradient goes back to wherever its element came from. The gradient of a
gather is a scatter, and that of a scatter is a gather. Slices and joins are paired in the same way. The
op that stores into a copy is in `putting.py`.

In each definition, `forward` computes on arrays with the array module `xp`, which is NumPy or CuPy. `vjp`, the
vector-Jacobian product, turns `g`, the gradient of the result, into the gradients of the inputs. `reads_inputs=False`
says that `vjp` needs only the inputs' shapes. `batch` is the op's batching rule for `mg.vmap` (see `families.py`). In
such a rule, `batch.stacked(x)` is `x` with the examples along its first axis, and `batch.numbered(indices)` stacks the
indices and puts one more in front, which selects each example's own row.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from minigrad.core import (
    CPU,
    PRIMITIVES,
    Array,
    ArrayModule,
    Attrs,
    DType,
    Tensor,
    apply,
    define,
    mode,
    per_input,
    put_on_tape,
    sums,
)
from minigrad.core.arrays import MANY_ELEMENTS, add_at, compute, fill, row_numbers, set_at
from minigrad.core.errors import ShapeError
from minigrad.core.recipes import recipe_of
from minigrad.core.slots import array_of
from minigrad.ops import families
from minigrad.ops.axes import SliceKey, along, one_axis

# `_join` checks whether its parts overlap only if a part has more elements than this. For smaller parts, adding them up
# is quicker than comparing their keys.
_WORTH_COMPARING_KEYS = 1000
# The attributes of a join are cached if it has at most this many parts.
_MOST_PARTS_TO_CACHE = 64


@dataclass(slots=True)
class Piece:
    """A sparse gradient: it is `values` at `place`, and zero in the rest of a tensor whose shape is `within`.

    The derivative of `x[i]` returns a piece, rather than a tensor as large as `x` that is nearly all zeros. The
    backward sweep collects all the pieces for `x`, and hands them to `assemble` at once. So a loop that reads each of
    the n elements of `x` has a backward pass that takes time proportional to n, and not to n squared.

    If `x` is itself a reshape or a transpose, its pieces are passed further back without being assembled (see
    `autodiff/accumulation.py`). `views` then lists the steps that undo those ops.
    """

    values: Tensor  # the part of the gradient that is not zero
    within: tuple[int, ...]  # the shape of the tensor that was indexed
    place: Any  # a slice's key, or a list of index tensors
    assemble: Callable[[list[Piece]], Tensor]  # adds up pieces of this kind into one tensor of shape `within`
    shape: tuple[int, ...]  # the shape of the finished gradient, after `views` have been applied
    views: tuple[tuple[Callable[[Tensor, Any], Tensor], Any], ...] = ()  # (function, argument), to apply in order


def _assemble_slices(pieces: list[Piece]) -> Tensor:
    """Add up the gradients of several slices of one tensor, with a single JOIN."""
    return apply(JOIN, *(p.values for p in pieces), keys=[p.place for p in pieces], shape=pieces[0].within, add=True)


def _assemble_gathers(pieces: list[Piece]) -> Tensor:
    """Add up the gradients of several gathers from one tensor, with a single SCATTER."""
    shape = pieces[0].within
    values, indices = pieces[0].values, pieces[0].place
    if len(pieces) > 1:
        values = concatenated([p.values.reshape(p.place[0].size, *shape[len(indices) :]) for p in pieces], 0)
        indices = [concatenated([p.place[i].ravel() for p in pieces], 0) for i in range(len(indices))]
    return apply(SCATTER, values, *indices, shape=shape, add=True)


def scatter_total_dtype(xp: ArrayModule, values: Array, indices: Sequence[Array], shape: tuple[int, ...]) -> DType:
    """Return the dtype in which a scatter adds: float64, if many float32 values may land on one element."""
    dtype = sums.accumulator_dtype(values.dtype, indices[0].size)
    # To look at the indices is worth the time if there are far fewer of them than elements in the result.
    if dtype != values.dtype and xp is np and indices[0].size < math.prod(shape) // 4:
        rows = np.sort(row_numbers(indices, shape), None)
        if not (rows[sums.SHORT_SUM :] == rows[: -sums.SHORT_SUM]).any():
            return values.dtype
    return dtype


def _scatter(xp: ArrayModule, values: Array, *indices: Array, shape: tuple[int, ...], add: bool) -> Array:
    """The forward of SCATTER."""
    dtype = scatter_total_dtype(xp, values, indices, shape) if add else values.dtype
    out = xp.zeros(shape, dtype)
    (add_at if add else set_at)(xp, out, indices, values.astype(dtype, copy=False))
    return out.astype(values.dtype, copy=False)


def _are_disjoint(keys: Sequence[SliceKey]) -> bool:
    """Return True if the slices that `keys` select certainly do not overlap, like the parts that `split` makes.

    Only a simple case is recognised: the keys differ along just one axis, where they select separate ranges that are
    counted from the start of the axis. In any other case the answer is False.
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


def _join(xp: ArrayModule, *parts: Array, keys: Sequence[SliceKey], shape: tuple[int, ...], add: bool) -> Array:
    """The forward of JOIN."""
    # Copying is several times quicker than adding, and gives the same where no two parts overlap.
    if not add or len(parts) == 1 or (parts[0].size > _WORTH_COMPARING_KEYS and _are_disjoint(keys)):
        has_gaps = add and sum(part.size for part in parts) < math.prod(shape)
        out = (xp.zeros if has_gaps else xp.empty)(shape, parts[0].dtype)
        for key, part in zip(keys, parts):
            fill(out, key, part)
        return out
    out = xp.zeros(shape, sums.accumulator_dtype(parts[0].dtype, len(parts)))
    for key, part in zip(keys, parts):
        if xp is np and part.size >= MANY_ELEMENTS and part.dtype == out.dtype:
            fill(out, key, compute(PRIMITIVES["add"], CPU, [out[key], part], {}))  # both steps use several threads
        else:
            out[key] += part
    return out.astype(parts[0].dtype, copy=False)


SLICE = define(
    "slice",
    families.VIEW,
    forward=lambda xp, x, key: x[key],
    vjp=per_input(lambda g, out, x, key: Piece(g, x.shape, key, _assemble_slices, x.shape)),
    reads_inputs=False,
    batch=lambda batch, op, x, key: apply(op, batch.stacked(x), key=(slice(None), *key)),
)
# `x[key]` for a single element: a slice and its copy, as one node on the tape. It speeds up code that works on single
# numbers. Only eager mode uses it, so `mg.jit` and `mg.vmap` never see it.
ELEMENT = replace(SLICE, family=families.OPAQUE, forward=lambda xp, x, key: x[key].copy(), is_linear=True)
# The indices all have one shape, have already been checked to be in range, and apply to the leading axes.
GATHER = define(
    "gather",
    families.GATHER,
    forward=lambda xp, x, *indices: x[indices] if indices[0].ndim else x[indices].copy(),
    vjp=per_input(lambda g, out, x, *indices: Piece(g, x.shape, list(indices), _assemble_gathers, x.shape)),
    # The derivative does read the indices, but they are the range check's private copies, which no write can change.
    reads_inputs=False,
)
# Without the attribute `add`, values are stored rather than added, and the last of several for one place wins. That
# variant is used only on integers, so the derivative need not handle it.
SCATTER = define(
    "scatter",
    families.SCATTER,
    _scatter,
    vjp=per_input(lambda g, out, values, *indices, **attrs: apply(GATHER, g, *indices)),
    reads_inputs=False,
)
# Part i goes to out[keys[i]]. With the attribute `add`, the slices may overlap, in which case they add up, or leave
# gaps, which are zero. Without it, they must cover the result exactly.
JOIN = define(
    "join",
    families.JOIN,
    _join,
    vjp=lambda needs, g, out, *parts, keys, **attrs: [
        apply(SLICE, g, key=key) if needed else None for key, needed in zip(keys, needs)
    ],
    reads_inputs=False,
)


def concatenated(parts: Sequence[Tensor], axis: int, name: str = "concatenate") -> Tensor:
    """Concatenate tensors that already have one dtype. An error message calls the op `name`."""
    shapes = [array_of(part).shape for part in parts]
    join_attrs = _cached_join_attrs if len(parts) <= _MOST_PARTS_TO_CACHE else _join_attrs
    return apply(JOIN, *parts, **join_attrs(name, operator.index(axis), False, *shapes))


def stacked(parts: Sequence[Tensor], axis: int = 0) -> Tensor:
    """Stack tensors that already have one dtype along a new axis."""
    device = parts[0].device
    shapes, arrays = [], []
    for part in parts:
        array = array_of(part)
        shapes.append(array.shape)
        if type(array) is np.ndarray and part.device is device:
            arrays.append(array)
    axis = operator.index(axis)
    join_attrs = _cached_join_attrs if len(parts) <= _MOST_PARTS_TO_CACHE else _join_attrs
    attrs = join_attrs("stack", axis, True, *shapes)
    # This fast path, for NumPy arrays in eager mode, skips `apply`, which is most of the cost when the parts are tiny.
    if not axis and len(arrays) == len(parts) and mode.interpreter is None and not recipe_of(parts[0]):
        return put_on_tape(JOIN, tuple(parts), attrs, np.array(arrays, order="C"))
    return apply(JOIN, *parts, **attrs)


def _join_attrs(name: str, axis: int, is_new_axis: bool, *shapes: tuple[int, ...]) -> Attrs:
    """Return the attributes of the JOIN of parts that have these `shapes`, or raise an error if they do not fit.

    With `is_new_axis` the parts are stacked along a new axis, and otherwise concatenated along an existing one.
    """
    first = shapes[0]
    axis = one_axis(name, axis, first, added=is_new_axis)
    next_axis = axis if is_new_axis else axis + 1  # the first of a part's axes that come after the joined one
    before, after = first[:axis], first[next_axis:]
    keys: list[SliceKey] = []
    end = 0
    for position, shape in enumerate(shapes):
        if len(shape) != len(first) or shape[:axis] != before or shape[next_axis:] != after:
            wanted = "equal shapes" if is_new_axis else f"shapes that differ only in axis {axis}"
            raise ShapeError(f"{name} needs {wanted}, but tensor 0 has {first} and tensor {position} has {shape}.")
        start = end
        end += 1 if is_new_axis else shape[axis]
        keys.append((*along(axis, start), ...) if is_new_axis else along(axis, slice(start, end)))
    return {"keys": keys, "shape": (*before, end, *after), "add": False}


_cached_join_attrs = functools.lru_cache(64)(_join_attrs)
