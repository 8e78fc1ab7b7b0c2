"""Functions that change the grid of an image: padding it, resizing it, and reading it at arbitrary points.

Each is written in indexing and arithmetic on tensors, so none needs a derivative rule of its own. `along(axis, key)`
builds an index that applies `key` to one axis. `chain(a, b)` is `a * b`, except that it is 0 where `a` is 0, so a pixel
of weight 0 has no effect even if it is infinite or NaN.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from minigrad.core import Tensor, int64
from minigrad.core.errors import ShapeError
from minigrad.nn.functional.fusing import fused
from minigrad.nn.functional.windows import PAD_MODES, padded, per_axis
from minigrad.ops.axes import ShapeLike, along, integers
from minigrad.ops.elementwise import chain
from minigrad.ops.joining import stack
from minigrad.ops.logic import where
from minigrad.ops.operands import TensorLike, as_tensor, promote
from minigrad.ops.piecewise import floor, round
from minigrad.ops.repeats import repeat

__all__ = ["grid_sample", "interpolate", "pad", "pixel_shuffle"]

# The modes of `interpolate` that blend neighbours, with the number of axes that each one resizes.
_BLENDING_MODES = {"linear": 1, "bilinear": 2, "trilinear": 3, "bicubic": 2}
# The slope of the cubic weight at a distance of one pixel. This is PyTorch's and OpenCV's choice.
_CUBIC_SLOPE = -0.75


def pad(input: TensorLike, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Tensor:
    """Add elements at the ends of the last axes, or crop them.

    The modes extend `[1, 2, 3]` by two elements on the left as follows:

    - `"constant"`: `[value, value, 1, 2, 3]`.
    - `"reflect"`: `[3, 2, 1, 2, 3]`. The padding must be shorter than the axis.
    - `"replicate"`: `[1, 1, 1, 2, 3]`.
    - `"circular"`: `[2, 3, 1, 2, 3]`. The padding may be at most as long as the axis.

    Args:
        input: The tensor to pad.
        pad: The amounts `(left, right, top, bottom, ...)`. The last axis comes first, unlike in `mg.pad`. A negative
            amount crops.
        mode: How to fill the new elements.
        value: The value of the new elements in the mode `"constant"`. The default is 0.

    Shapes:
        - Input: `(..., height, width)`, with at least one axis for each pair of amounts.
        - Output: `(..., top + height + bottom, left + width + right)`.

    Examples:
        >>> F.pad(mg.tensor([1, 2, 3]), (2, -1), value=9)
        tensor([9, 9, 1, 2])
    """
    x = as_tensor(input)
    numbers = integers(pad, "F.pad's pad, unlike mg.pad's,")
    if mode != "constant" and mode not in PAD_MODES:
        raise ValueError(f"F.pad's mode is one of constant, {', '.join(PAD_MODES)}, not {mode!r}.")
    if mode != "constant" and value:
        raise ValueError(f"F.pad takes a value only in mode 'constant', not in {mode!r}.")
    if len(numbers) % 2 or len(numbers) > 2 * x.ndim:
        raise ShapeError(f"F.pad needs two numbers for each padded axis of shape {x.shape}, but got {numbers}.")
    pairs = list(zip(numbers[::2], numbers[1::2]))[::-1]
    widths = [(max(before, 0), max(after, 0)) for before, after in pairs]
    crops = [(max(-before, 0), max(-after, 0)) for before, after in pairs]
    for size, width, crop in zip(x.shape[x.ndim - len(pairs) :], widths, crops):
        if sum(crop) > size:
            raise ShapeError(f"F.pad cannot crop {sum(crop)} elements from an axis of {size}, in shape {x.shape}.")
        max_width = {"reflect": max(size - 1, 0), "circular": size - sum(crop)}.get(mode)
        if max_width is not None and max(width) > max_width:
            raise ShapeError(
                f"F.pad in mode {mode!r} adds at most {max_width} to a side, but got {numbers} for {x.shape}."
            )
    key = (..., *(slice(before, -after or None) for before, after in crops))
    if not any(map(any, widths)):
        return x[key].copy()
    # As in PyTorch, circular padding wraps around what is left after cropping. The other modes pad first.
    if mode == "circular":
        return padded(x[key], widths, "wrap")
    return padded(x, widths, PAD_MODES.get(mode, mode), value or 0)[key]


def pixel_shuffle(input: TensorLike, upscale_factor: int) -> Tensor:
    r"""Enlarge an image by laying out each set of $r^2$ channels as $r \times r$ blocks of pixels.

    $$
    y_{c, \, r i + u, \, r j + v} = x_{c r^2 + u r + v, \, i, \, j}, \quad 0 \le u, v < r
    $$

    Args:
        input: The images $x$.
        upscale_factor: The factor $r$ by which the height and the width grow.

    Shapes:
        - Input: `(..., channels * r * r, height, width)`.
        - Output: `(..., channels, height * r, width * r)`.

    Examples:
        >>> F.pixel_shuffle(mg.arange(4).reshape(4, 1, 1), 2).tolist()
        [[[0, 1], [2, 3]]]

    References:
        Shi et al. (2016), "Real-Time Single Image and Video Super-Resolution Using an Efficient Sub-Pixel Convolutional
            Neural Network".
    """
    x = as_tensor(input)
    (r,) = per_axis("upscale_factor", upscale_factor, 1)
    if x.ndim < 3 or x.shape[-3] % r**2:
        raise ShapeError(f"pixel_shuffle by {r} needs (..., a multiple of {r * r}, height, width), not {x.shape}.")
    *batch, channels, height, width = x.shape
    blocks = x.reshape(*batch, channels // r**2, r, r, height, width)
    # The last four axes go from (row in block, column in block, height, width) to (height, row in block, width, column
    # in block).
    blocks = blocks.transpose(*range(len(batch) + 1), -2, -4, -1, -3)
    return blocks.reshape(*batch, channels // r**2, height * r, width * r)


def _resize_nearest(x: Tensor, axis: int, size: int, step: float) -> Tensor:
    """Resize `axis` to `size`, with element `i` of the output copied from element `floor(i * step)` of the input."""
    old_size = x.shape[axis]
    # This is computed in float32, so that a position on the border of two pixels picks the same pixel as in PyTorch.
    sources = np.minimum((np.arange(size, dtype="float32") * np.float32(step)).astype(int), old_size - 1)
    # If every pixel is copied equally often, `repeat` can take the place of indexing with an array.
    is_regular = size % old_size == 0 and np.array_equal(sources, np.arange(size) // (size // old_size))
    return repeat(x, size // old_size, axis) if is_regular else x[along(axis, sources)]


def _resize_linear(x: Tensor, axis: int, size: int, step: float, align_corners: bool | None) -> Tensor:
    """Resize `axis` to `size`, with each output a weighted mean of the two inputs on either side of its position.

    `step` is the width of an output pixel, measured in input pixels.
    """
    last = x.shape[axis] - 1
    positions = np.linspace(0, last, size) if align_corners else ((np.arange(size) + 0.5) * step - 0.5).clip(0, last)
    low = positions.astype(int)
    fraction = (positions - low).reshape(-1, *[1] * (x.ndim - 1 - axis))
    pairs = x[along(axis, np.stack([low, np.minimum(low + 1, last)]))]
    weights = (as_tensor(weight, x.dtype, x.device) for weight in (1 - fraction, fraction))
    return fused(_blend, pairs[along(axis, 0)], pairs[along(axis, 1)], *weights)


def _blend(low: Tensor, high: Tensor, low_weight: Tensor, high_weight: Tensor) -> Tensor:
    return chain(low_weight, low) + chain(high_weight, high)


def _resize_cubic(x: Tensor, axis: int, size: int, step: float, align_corners: bool | None) -> Tensor:
    """Resize `axis` to `size`, with each output a weighted sum of the two inputs on each side of its position."""
    last = x.shape[axis] - 1
    positions = np.linspace(0, last, size) if align_corners else (np.arange(size) + 0.5) * step - 0.5
    sources = np.floor(positions).astype(int) + np.arange(-1, 3)[:, None]
    distance = abs(positions - sources)
    near = (distance - 1) * ((_CUBIC_SLOPE + 2) * distance**2 - distance - 1)
    far = _CUBIC_SLOPE * (distance - 1) * (distance - 2) ** 2
    weights = np.where(distance <= 1, near, far).reshape(4, size, *[1] * (x.ndim - 1 - axis))
    # A source beyond an end of the axis reads the element at that end.
    neighbours = x[along(axis, sources.clip(0, last))]
    return chain(as_tensor(weights, x.dtype, x.device), neighbours).sum(axis)


def interpolate(
    input: TensorLike,
    size: ShapeLike | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
) -> Tensor:
    r"""Resize signals, images or volumes, by copying the nearest element or by linear or cubic interpolation.

    Each axis is resized on its own. Let it go from $m$ elements to $n$, and let $h$ be $m / n$, or 1 over the scale
    factor if that is given. The mode `"nearest"` takes $y_i = x_{\lfloor i h \rfloor}$. The linear modes read the input
    at the position $t$, which is $(i + 1/2) h - 1/2$ limited to the range from 0 to $m - 1$:

    $$
    y_i = (1 - f) \, x_{\lfloor t \rfloor} + f \, x_{\lfloor t \rfloor + 1}, \quad f = t - \lfloor t \rfloor
    $$

    The linear modes leave an axis as it is if $n = m$.

    The mode `"bicubic"` does not limit $t$, and reads four elements, with the element at an end repeated beyond it.
    Its result is sharper, but can overshoot the range of the input. With $a = -3/4$:

    $$
    y_i = \sum_j w(|t - j|) \, x_j, \quad w(d) = \begin{cases}
    (a + 2) d^3 - (a + 3) d^2 + 1 & \text{if } d \le 1 \\
    a (d - 1) (d - 2)^2 & \text{if } 1 < d < 2 \\
    0 & \text{otherwise}
    \end{cases}
    $$

    Args:
        input: The input $x$.
        size: The new size of each axis after the channels, or one size for all. Give either this or `scale_factor`.
        scale_factor: The factor for each such axis, or one factor for all. The new sizes are rounded down.
        mode: `"nearest"`; `"linear"`, `"bilinear"` or `"trilinear"` for one, two or three axes; or `"bicubic"` for two.
        align_corners: Whether a linear or cubic mode lines up the centres of the old and new corner pixels, so that
            $t = i (m - 1) / (n - 1)$. By default it lines up their outer edges.

    Shapes:
        - Input: `(batch, channels, *old_size)`.
        - Output: `(batch, channels, *size)`.

    Examples:
        >>> x = mg.tensor([[[0.0, 4.0]]])
        >>> F.interpolate(x, scale_factor=2).tolist()
        [[[0.0, 0.0, 4.0, 4.0]]]
        >>> F.interpolate(x, size=4, mode="linear").tolist()
        [[[0.0, 1.0, 3.0, 4.0]]]
        >>> F.interpolate(x[None], size=(1, 4), mode="bicubic").tolist()
        [[[[-0.421875, 0.90625, 3.09375, 4.421875]]]]

    References:
        Keys (1981), "Cubic Convolution Interpolation for Digital Image Processing".
    """
    if mode != "nearest" and mode not in _BLENDING_MODES:
        raise ValueError(f"interpolate's mode is one of nearest, {', '.join(_BLENDING_MODES)}, not {mode!r}.")
    if mode == "nearest" and align_corners is not None:
        raise ValueError("interpolate takes align_corners only in a linear or cubic mode, such as mode='bilinear'.")
    if (size is None) == (scale_factor is None):
        raise ValueError("interpolate takes either size or scale_factor.")
    x = as_tensor(input) if mode == "nearest" else promote(input, floating=True)[0]
    old_size = x.shape[2:]
    factors = np.atleast_1d(1.0 if scale_factor is None else scale_factor)
    if not old_size or 0 in old_size or len(factors) not in (1, len(old_size)):
        raise ShapeError(f"interpolate needs (batch, channels, ...) and a size for each later axis, but got {x.shape}.")
    if len(old_size) != _BLENDING_MODES.get(mode, len(old_size)):
        raise ShapeError(
            f"interpolate in mode {mode!r} needs {_BLENDING_MODES[mode] + 2} axes, but got shape {x.shape}.",
            "The first two are the batch and the channels: add a missing one with x[None].",
        )
    factors = np.broadcast_to(factors, len(old_size))
    new_size = per_axis(
        "size", [int(n * factor) for n, factor in zip(old_size, factors)] if size is None else size, len(old_size)
    )
    # The last axis is the slowest to resize, since its elements move one by one. So it goes first, while there are few.
    for axis, (before, after, factor) in reversed(list(enumerate(zip(old_size, new_size, factors), 2))):
        step = 1 / factor if size is None else before / after
        if mode == "nearest":
            x = _resize_nearest(x, axis, after, step)
        elif mode == "bicubic":
            x = _resize_cubic(x, axis, after, step, align_corners)
        else:
            x = _resize_linear(x, axis, after, 1 if before == after else step, align_corners)
    return x


def _in_pixels(coordinate: Tensor, size: int, padding_mode: str, align_corners: bool | None) -> Tensor:
    """Convert a coordinate of `grid_sample`, from -1 to 1, into a position in pixels along an axis of `size`.

    The centres of the first and last pixels have the positions 0 and `size - 1`.
    """
    if padding_mode == "reflection":
        # This triangle wave of period 4 leaves [-1, 1] unchanged, and mirrors every other coordinate into that range.
        coordinate = 1 - abs((coordinate + 1) % 4 - 2)
    if align_corners:
        position = (coordinate + 1) * ((size - 1) / 2)
    else:
        position = ((coordinate + 1) * size - 1) / 2
    if padding_mode == "zeros":
        return position
    return where(position <= 0, 0, where(position >= size - 1, size - 1, position))


def grid_sample(
    input: TensorLike,
    grid: TensorLike,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool | None = None,
) -> Tensor:
    r"""Read images at arbitrary points, in a way that is differentiable in both the images and the points.

    For a point that lies at row $r$ and column $c$, measured in pixels, the bilinear mode gives

    $$
    y = \sum_{i, j} x_{i, j} \, \max(0, 1 - |r - i|) \, \max(0, 1 - |c - j|)
    $$

    which is a weighted mean of the four pixels around the point.

    Args:
        input: The images $x$.
        grid: The points, each with its horizontal coordinate first. The coordinates run from -1 at the left and top to
            1 at the right and bottom.
        mode: `"bilinear"`, or `"nearest"` to copy the nearest pixel.
        padding_mode: What lies outside the image: `"zeros"`, `"border"` for the nearest pixel on the edge, or
            `"reflection"` for a mirror image.
        align_corners: Whether -1 and 1 are the centres of the corner pixels. By default they are their outer edges.

    Shapes:
        - Input: `(batch, channels, height, width)`.
        - Grid: `(batch, rows, columns, 2)`.
        - Output: `(batch, channels, rows, columns)`.

    Examples:
        >>> image = mg.tensor([[[[1.0, 2.0], [3.0, 4.0]]]])
        >>> centre_and_top_right = mg.tensor([[[[0.0, 0.0], [1.0, -1.0]]]])
        >>> F.grid_sample(image, centre_and_top_right, align_corners=True).tolist()
        [[[[2.5, 2.0]]]]

    References:
        Jaderberg, Simonyan, Zisserman and Kavukcuoglu (2015), "Spatial Transformer Networks".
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

    def neighbours(coordinate: Tensor, size: int) -> tuple[Tensor, Tensor]:
        """Return the indices and the weights of the pixels that are read along one axis, as two stacks."""
        position = _in_pixels(coordinate, size, padding_mode, align_corners)
        position = round(position) if mode == "nearest" else position
        low = floor(position).detach()
        pixels, weights = [low, low + 1], [low + 1 - position, position - low]
        count = 1 if mode == "nearest" else 2  # a rounded position gives the first pixel the whole weight
        pixel = stack(pixels[:count])
        return where((pixel >= 0) & (pixel < size), pixel, size).astype(int64), stack(weights[:count])

    # The channels go last, so that one index fetches all those of a pixel. Every point outside the image reads one more
    # row or column, of zeros.
    pixels = padded(x.transpose(0, 2, 3, 1), [(0, 1), (0, 1), (0, 0)])
    rows, row_weights = neighbours(points[..., 1], x.shape[2])
    columns, column_weights = neighbours(points[..., 0], x.shape[3])
    corners = pixels[np.arange(len(x))[:, None, None], rows[:, None], columns]
    weights = row_weights[:, None] * column_weights
    # With the points in one axis, the backward pass puts the gradient's channels last once, and not for each corner.
    flat = math.prod(weights.shape[:2]), math.prod(points.shape[:3])
    blended = chain(weights.reshape(*flat, 1), corners.reshape(*flat, x.shape[1])).sum(0)
    return blended.reshape(*points.shape[:3], x.shape[1]).transpose(0, 3, 1, 2)
