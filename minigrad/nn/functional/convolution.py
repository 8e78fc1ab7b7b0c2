"""Convolutions, as slices and one matrix product. So they differentiate, batch and compile like any other."""

from __future__ import annotations

import math
from typing import Any

from minigrad.autodiff.by_definition import inlined_composite
from minigrad.core import Tensor, apply
from minigrad.core.errors import CHECK_THE_LAYER_BEFORE, ShapeError
from minigrad.nn.functional.windows import Sizes, Window, padded, per_axis, require_images
from minigrad.ops.axes import ShapeLike, along
from minigrad.ops.data_movement import JOIN
from minigrad.ops.joining import stack
from minigrad.ops.operands import TensorLike, as_tensor, promote

__all__ = ["conv1d", "conv2d", "conv_transpose1d", "conv_transpose2d"]


def _operands(
    name: str, count: int, input: TensorLike, weight: TensorLike, bias: TensorLike | None, groups: int, transposed: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    (weight,) = promote(weight, floating=True)
    x = as_tensor(input, weight.dtype, weight.device)
    if weight.ndim != count + 2 or groups < 1 or len(weight) % groups or 0 in weight.shape[2:]:
        raise ShapeError(f"{name} with groups={groups} cannot use a weight of shape {weight.shape}.")
    require_images(name, x, count)
    inputs, outputs = (len(weight), weight.shape[1] * groups)[:: 1 if transposed else -1]
    if x.shape[-count - 1] != inputs:
        cure = "Move the channels there with mg.moveaxis." if x.shape[-1] == inputs else CHECK_THE_LAYER_BEFORE
        if inputs == 1 and x.ndim == count + 1:
            cure = "If axis 0 is the batch, add the channel axis with x[:, None]."
        raise ShapeError(
            f"{name} with a weight of shape {weight.shape} needs {inputs} channels in axis {x.ndim - count - 1}, but "
            f"got shape {x.shape}.",
            cure,
        )
    if bias is None:
        return x, weight, None
    bias = as_tensor(bias, weight.dtype, weight.device)
    if bias.shape != (outputs,):
        raise ShapeError(f"{name} needs a bias of shape {(outputs,)}, not {bias.shape}.")
    return x, weight, bias.reshape(outputs, *[1] * count)


def padding_widths(name: str, padding: ShapeLike | str, window: Window) -> list[tuple[int, int]]:
    if padding == "same" and set(window.stride) == {1}:
        return [((span - 1) // 2, span // 2) for span in window.span]
    if isinstance(padding, str) and padding != "valid":
        raise ValueError(f"{name}'s padding is numbers, 'valid', or with a stride of 1 'same', not {padding!r}.")
    return [
        (n, n) for n in per_axis("padding", 0 if isinstance(padding, str) else padding, len(window.kernel), least=0)
    ]


def convolve(
    count: int,
    input: TensorLike,
    weight: TensorLike,
    bias: TensorLike | None,
    stride: ShapeLike,
    padding: ShapeLike | str,
    dilation: ShapeLike,
    groups: int,
    mode: str = "constant",
) -> Tensor:
    name = f"conv{count}d"
    x, weight, bias = _operands(name, count, input, weight, bias, groups, transposed=False)
    window = Window(weight.shape[2:], per_axis("stride", stride, count), per_axis("dilation", dilation, count))
    widths = padding_widths(name, padding, window)
    window.positions(name, x.shape, widths)  # raises if there are none
    if mode != "constant":
        x, widths = padded(x, widths, mode), [(0, 0)] * count
    return apply(CONVOLUTION, x, weight, *([] if bias is None else [bias]), window=window, widths=widths, groups=groups)


def _slide(x: Tensor, weight: Tensor, *bias: Tensor, window: Window, widths: Any, groups: int) -> Tensor:
    positions, batch = window.positions("conv", x.shape, widths), x.shape[: -len(widths) - 1]
    x, depth = padded(x, widths), math.prod(weight.shape[1:])
    columns = stack([x[key] for key in window.keys(positions)], -len(widths) - 1)
    kernels = weight.reshape(groups, len(weight) // groups, depth)
    out = (kernels @ columns.reshape(*batch, groups, depth, math.prod(positions))).reshape(
        *batch, len(weight), *positions
    )
    return out + bias[0] if bias else out


CONVOLUTION = inlined_composite("convolution", _slide)


def conv1d(
    input: TensorLike,
    weight: TensorLike,
    bias: TensorLike | None = None,
    stride: ShapeLike = 1,
    padding: ShapeLike | str = 0,
    dilation: ShapeLike = 1,
    groups: int = 1,
) -> Tensor:
    """Slide `weight`, of shape `(out, in / groups, k)`, along `input`, of shape `(batch, in, length)`."""
    return convolve(1, input, weight, bias, stride, padding, dilation, groups)


def conv2d(
    input: TensorLike,
    weight: TensorLike,
    bias: TensorLike | None = None,
    stride: ShapeLike = 1,
    padding: ShapeLike | str = 0,
    dilation: ShapeLike = 1,
    groups: int = 1,
) -> Tensor:
    """Slide `weight`, of shape `(out, in / groups, kh, kw)`, over `input`, of shape `(batch, in, height, width)`.

    >>> F.conv2d(mg.ones((8, 3, 28, 28)), mg.ones((16, 3, 3, 3)), padding="same").shape
    (8, 16, 28, 28)
    """
    return convolve(2, input, weight, bias, stride, padding, dilation, groups)


def convolve_transposed(
    count: int,
    input: TensorLike,
    weight: TensorLike,
    bias: TensorLike | None,
    stride: ShapeLike,
    padding: ShapeLike | str,
    output_padding: ShapeLike,
    groups: int,
    dilation: ShapeLike,
) -> Tensor:
    name = f"conv_transpose{count}d"
    x, weight, bias = _operands(name, count, input, weight, bias, groups, transposed=True)
    window = Window(weight.shape[2:], per_axis("stride", stride, count), per_axis("dilation", dilation, count))
    crops, extra = padding_widths(name, padding, window), per_axis("output_padding", output_padding, count, least=0)
    if any(n >= max(step, gap) for n, step, gap in zip(extra, window.stride, window.dilation)):
        raise ShapeError(f"{name}'s output_padding {extra} must be less than its stride or its dilation.")
    sizes = spread_sizes(x.shape, window, extra)
    if 0 in x.shape[-count:] or any(size <= sum(crop) for size, crop in zip(sizes, crops)):
        raise ShapeError(f"{name} has no output left for shape {x.shape} after padding={padding}.")
    biases = [] if bias is None else [bias]
    return apply(TRANSPOSED_CONVOLUTION, x, weight, *biases, window=window, crops=crops, extra=extra, groups=groups)


def spread_sizes(shape: Sizes, window: Window, extra: Sizes) -> list[int]:
    settings = zip(shape[-len(extra) :], window.stride, window.span, extra)
    return [(n - 1) * step + span + more for n, step, span, more in settings]


def _spread(x: Tensor, weight: Tensor, *bias: Tensor, window: Window, crops: Any, extra: Sizes, groups: int) -> Tensor:
    count, sizes = len(extra), spread_sizes(x.shape, window, extra)
    batch, positions, per_group = x.shape[: -count - 1], x.shape[-count:], len(weight) // groups
    kernels = weight.reshape(groups, per_group, math.prod(weight.shape[1:])).mT
    columns = kernels @ x.reshape(*batch, groups, per_group, math.prod(positions))
    keys, channels = window.keys(positions), weight.shape[1] * groups
    columns = columns.reshape(*batch, channels, len(keys), *positions)
    parts = [columns[along(len(batch) + 1, i)] for i in range(len(keys))]
    out = apply(JOIN, *parts, keys=keys, shape=(*batch, channels, *sizes), add=True)
    out = out[(..., *(slice(before, size - after) for (before, after), size in zip(crops, sizes)))]
    return out + bias[0] if bias else out


TRANSPOSED_CONVOLUTION = inlined_composite("transposed_convolution", _spread)


def conv_transpose1d(
    input: TensorLike,
    weight: TensorLike,
    bias: TensorLike | None = None,
    stride: ShapeLike = 1,
    padding: ShapeLike | str = 0,
    output_padding: ShapeLike = 0,
    groups: int = 1,
    dilation: ShapeLike = 1,
) -> Tensor:
    """The transpose of `conv1d`: each element adds a copy of `weight`, of shape `(in, out / groups, k)`."""
    return convolve_transposed(1, input, weight, bias, stride, padding, output_padding, groups, dilation)


def conv_transpose2d(
    input: TensorLike,
    weight: TensorLike,
    bias: TensorLike | None = None,
    stride: ShapeLike = 1,
    padding: ShapeLike | str = 0,
    output_padding: ShapeLike = 0,
    groups: int = 1,
    dilation: ShapeLike = 1,
) -> Tensor:
    """The transpose of `conv2d`: each pixel adds a copy of `weight`, of shape `(in, out / groups, kh, kw)`."""
    return convolve_transposed(2, input, weight, bias, stride, padding, output_padding, groups, dilation)
