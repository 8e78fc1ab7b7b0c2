"""Changing the grid that an image lies on: padding, resizing, and reading it at any points."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

from minigrad.core import Tensor, int64
from minigrad.core.errors import ShapeError
from minigrad.nn.functional.windows import PAD_MODES, padded, per_axis
from minigrad.ops.axes import ShapeLike, along, integers
from minigrad.ops.elementwise import chain
from minigrad.ops.logic import where
from minigrad.ops.operands import TensorLike, as_tensor, promote
from minigrad.ops.piecewise import floor, round
from minigrad.ops.repeats import repeat

__all__ = ["grid_sample", "interpolate", "pad", "pixel_shuffle"]

_LINEAR_MODES = {"linear": 1, "bilinear": 2, "trilinear": 3}  # with the number of axes that each resizes


def pad(input: TensorLike, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Tensor:
    """Add `(left, right, top, bottom, ...)` elements: the last axis comes first, unlike in `mg.pad`.

    `mode` is constant, reflect, replicate or circular. A negative number crops.

    >>> F.pad(mg.tensor([1, 2, 3]), (2, -1), value=9)
    tensor([9, 9, 1, 2])
    """
    x, numbers = as_tensor(input), integers(pad, "F.pad's pad, unlike mg.pad's,")
    if mode != "constant" and mode not in PAD_MODES:
        raise ValueError(f"F.pad's mode is one of constant, {', '.join(PAD_MODES)}, not {mode!r}.")
    if mode != "constant" and value:
        raise ValueError(f"F.pad takes a value only in mode 'constant', not in {mode!r}.")
    if len(numbers) % 2 or len(numbers) > 2 * x.ndim:
        raise ShapeError(f"F.pad needs two numbers for each padded axis of shape {x.shape}, but got {numbers}.")
    pairs = list(zip(numbers[::2], numbers[1::2]))[::-1]
    widths, crops = ([(max(sign * a, 0), max(sign * b, 0)) for a, b in pairs] for sign in (1, -1))
    for size, width, crop in zip(x.shape[x.ndim - len(pairs) :], widths, crops):
        if sum(crop) > size:
            raise ShapeError(f"F.pad cannot crop {sum(crop)} elements from an axis of {size}, in shape {x.shape}.")
        most = {"reflect": max(size - 1, 0), "circular": size - sum(crop)}.get(mode)
        if most is not None and max(width) > most:
            raise ShapeError(f"F.pad in mode {mode!r} adds at most {most} to a side, but got {numbers} for {x.shape}.")
    key = (..., *(slice(before, -after or None) for before, after in crops))
    if not any(map(any, widths)):
        return x[key].copy()
    if mode == "circular":  # as in PyTorch, it wraps around what is left
        return padded(x[key], widths, "wrap")
    return padded(x, widths, PAD_MODES.get(mode, mode), value or 0)[key]


def pixel_shuffle(input: TensorLike, upscale_factor: int) -> Tensor:
    """Lay `(..., channels * r * r, height, width)` out as `(..., channels, height * r, width * r)`."""
    x, (r,) = as_tensor(input), per_axis("upscale_factor", upscale_factor, 1)
    if x.ndim < 3 or x.shape[-3] % r**2:
        raise ShapeError(f"pixel_shuffle by {r} needs (..., a multiple of {r * r}, height, width), not {x.shape}.")
    *batch, channels, height, width = x.shape
    blocks = x.reshape(*batch, channels // r**2, r, r, height, width)
    blocks = blocks.transpose(*range(len(batch) + 1), -2, -4, -1, -3)
    return blocks.reshape(*batch, channels // r**2, height * r, width * r)


def _nearest(x: Tensor, axis: int, size: int, step: float) -> Tensor:
    old = x.shape[axis]
    # In float32, so that a position on the border of two sources picks the one that PyTorch does.
    sources = np.minimum((np.arange(size, dtype="float32") * np.float32(step)).astype(int), old - 1)
    is_regular = size % old == 0 and np.array_equal(sources, np.arange(size) // (size // old))
    return repeat(x, size // old, axis) if is_regular else x[along(axis, sources)]


def _linear(x: Tensor, axis: int, size: int, step: float, align_corners: bool | None) -> Tensor:
    last = x.shape[axis] - 1
    places = np.linspace(0, last, size) if align_corners else ((np.arange(size) + 0.5) * step - 0.5).clip(0, last)
    low = places.astype(int)
    share = (places - low).reshape(-1, *[1] * (x.ndim - 1 - axis))
    pairs = x[along(axis, np.stack([low, np.minimum(low + 1, last)]))]
    return chain(1 - share, pairs[along(axis, 0)]) + chain(share, pairs[along(axis, 1)])


def interpolate(
    input: TensorLike,
    size: ShapeLike | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
) -> Tensor:
    """Resize the axes after `(batch, channels)` to `size`, or by `scale_factor`.

    `mode` is nearest, or for one, two or three such axes linear, bilinear or trilinear. With `align_corners`,
    those line up the centres of the old and new corner pixels, and not their outer edges.
    """
    if mode != "nearest" and mode not in _LINEAR_MODES:
        raise ValueError(f"interpolate's mode is one of nearest, {', '.join(_LINEAR_MODES)}, not {mode!r}.")
    if mode == "nearest" and align_corners is not None:
        raise ValueError("interpolate takes align_corners only in a linear mode, such as mode='bilinear'.")
    if (size is None) == (scale_factor is None):
        raise ValueError("interpolate takes either size or scale_factor.")
    x = as_tensor(input) if mode == "nearest" else promote(input, floating=True)[0]
    old, factors = x.shape[2:], np.atleast_1d(1.0 if scale_factor is None else scale_factor)
    if not old or 0 in old or len(factors) not in (1, len(old)):
        raise ShapeError(f"interpolate needs (batch, channels, ...) and a size for each later axis, but got {x.shape}.")
    if len(old) != _LINEAR_MODES.get(mode, len(old)):
        raise ShapeError(
            f"interpolate in mode {mode!r} needs {_LINEAR_MODES[mode] + 2} axes, but got shape {x.shape}.",
            "The first two are the batch and the channels: add a missing one with x[None].",
        )
    factors = np.broadcast_to(factors, len(old))
    new = per_axis("size", [int(n * factor) for n, factor in zip(old, factors)] if size is None else size, len(old))
    for axis, (before, after, factor) in enumerate(zip(old, new, factors), 2):
        step = 1 / factor if size is None else before / after
        if mode == "nearest":
            x = _nearest(x, axis, after, step)
        else:
            x = _linear(x, axis, after, 1 if before == after else step, align_corners)
    return x


def _in_pixels(coordinate: Tensor, size: int, padding_mode: str, align_corners: bool | None) -> Tensor:
    """From -1 and 1 for the ends of an axis, to 0 and `size - 1` for the centres of its end pixels."""
    if padding_mode == "reflection":
        coordinate = 1 - abs((coordinate + 1) % 4 - 2)
    place = (coordinate + 1) * ((size - 1) / 2) if align_corners else ((coordinate + 1) * size - 1) / 2
    return place if padding_mode == "zeros" else where(place <= 0, 0, where(place >= size - 1, size - 1, place))


def grid_sample(
    input: TensorLike,
    grid: TensorLike,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool | None = None,
) -> Tensor:
    """Read `(batch, channels, height, width)` at the points of `grid`, which is `(batch, rows, columns, 2)`.

    A point is `(x, y)`, from -1 at the left and top to 1 at the right and bottom. `mode` is bilinear or nearest.
    `padding_mode` says what lies outside: zeros, border or reflection. `align_corners` is as in `interpolate`.
    """
    x, points = promote(input, grid, floating=True)
    if mode not in ("bilinear", "nearest"):
        raise ValueError(f"grid_sample's mode is 'bilinear' or 'nearest', not {mode!r}.")
    if padding_mode not in ("zeros", "border", "reflection"):
        raise ValueError(f"grid_sample's padding_mode is 'zeros', 'border' or 'reflection', not {padding_mode!r}.")
    if x.ndim != 4 or 0 in x.shape[2:] or points.ndim != 4 or (len(points), points.shape[-1]) != (len(x), 2):
        raise ShapeError(
            "grid_sample needs images (batch, channels, height, width) and a grid (batch, rows, columns, 2), "
            f"but got shapes {x.shape} and {points.shape}."
        )

    def neighbours(coordinate: Tensor, size: int) -> list[tuple[Tensor, Tensor, Tensor]]:
        """The pixels that a point reads along one axis: the index of each, whether it exists, and its weight."""
        place = _in_pixels(coordinate, size, padding_mode, align_corners)
        place = round(place) if mode == "nearest" else place
        low, found = floor(place).detach(), []
        for pixel, weight in [(low, low + 1 - place), (low + 1, place - low)][: 1 if mode == "nearest" else 2]:
            exists = (pixel >= 0) & (pixel < size)
            found.append((where(exists, pixel, 0).astype(int64), exists, weight))
        return found

    pixels, images = x.transpose(0, 2, 3, 1), np.arange(len(x))[:, None, None]
    rows, columns = neighbours(points[..., 1], x.shape[2]), neighbours(points[..., 0], x.shape[3])
    first, *rest = (
        chain((up * across)[..., None], where((has_row & has_column)[..., None], pixels[images, row, column], 0))
        for (row, has_row, up), (column, has_column, across) in itertools.product(rows, columns)
    )
    return sum(rest, first).transpose(0, 3, 1, 2)
