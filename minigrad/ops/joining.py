"""Putting tensors side by side."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from minigrad.core.device import Array
from minigrad.core.errors import ShapeError
from minigrad.core.primitive import Family, apply, define
from minigrad.ops.axes import one_axis, takes_axis
from minigrad.ops.operands import TensorLike, promote
from minigrad.ops.views import expand_dims, ravel

if TYPE_CHECKING:
    from minigrad.core.tensors import Tensor


def _join(xp: Any, *parts: Array, keys: Sequence[Any], shape: tuple[int, ...], add: bool) -> Array:
    out = (xp.zeros if add else xp.empty)(shape, parts[0].dtype)
    for key, part in zip(keys, parts):
        if add:
            out[key] += part
        else:
            out[key] = part
    return out


# Part i goes to out[keys[i]]. With `add` the slices may overlap or leave gaps; without, they tile.
JOIN = define(
    "join",
    Family.JOIN,
    _join,
    vjp=lambda needs, g, out, *parts, keys, **attrs: [g[key] if need else None for key, need in zip(keys, needs)],
    reads_inputs=False,
)


def _parts(name: str, arrays: Iterable[TensorLike]) -> Sequence[Tensor]:
    arrays = list(arrays)
    if not arrays:
        raise ShapeError(f"{name} needs at least one tensor.")
    return promote(*arrays)


@takes_axis
def concatenate(arrays: Iterable[TensorLike], axis: int | None = 0) -> Tensor:
    """Join along an existing axis; with `axis=None`, flatten first."""
    parts = _parts("concatenate", arrays)
    if axis is None:
        parts, axis = [ravel(part) for part in parts], 0
    first = parts[0].shape
    axis = one_axis("concatenate", axis, first)
    keys, end = [], 0
    for position, part in enumerate(parts):
        if part.ndim != len(first) or any(a != b for i, (a, b) in enumerate(zip(part.shape, first)) if i != axis):
            raise ShapeError(
                f"concatenate needs shapes that differ only in axis {axis}, "
                f"but tensor 0 has {first} and tensor {position} has {part.shape}."
            )
        keys.append((*[slice(None)] * axis, slice(end, end := end + part.shape[axis])))
    return apply(JOIN, *parts, keys=keys, shape=(*first[:axis], end, *first[axis + 1 :]), add=False)


@takes_axis
def stack(arrays: Iterable[TensorLike], axis: int = 0) -> Tensor:
    """Join tensors of one shape along a new axis."""
    parts = _parts("stack", arrays)
    for position, part in enumerate(parts):
        if part.shape != parts[0].shape:
            raise ShapeError(
                f"stack needs equal shapes, but tensor 0 has {parts[0].shape} and tensor {position} has {part.shape}."
            )
    axis = one_axis("stack", axis, parts[0].shape, added=1)
    return concatenate([expand_dims(part, axis) for part in parts], axis)
