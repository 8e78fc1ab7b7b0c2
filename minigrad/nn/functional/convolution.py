"""Convolutions and transposed convolutions in one and two dimensions.

Each is defined by slices and one matrix product, so it can be differentiated, batched and compiled like any other code.
The method is known as im2col: the input under each position of the window is laid out as a column of a matrix, and the
filters, flattened into rows, multiply that matrix. For example, the filter `[a, b]` on the signal `[1, 2, 3]` is
`[a, b] @ [[1, 2], [2, 3]]`.

`_convolution` and `_transposed_convolution` hold those definitions, and faster kernels may run in their place.
`spatial_ndim` is the number of axes that the window slides over. See `windows.py` for the window's geometry.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from minigrad.autodiff.by_definition import inlined_composite
from minigrad.core import Tensor, apply
from minigrad.core.errors import CHECK_THE_LAYER_BEFORE, ShapeError
from minigrad.nn.functional.patches import from_patches, to_patches
from minigrad.nn.functional.windows import Sizes, Window, padded, per_axis, require_images
from minigrad.ops.axes import ShapeLike
from minigrad.ops.operands import TensorLike, as_tensor, promote

__all__ = ["conv1d", "conv2d", "conv_transpose1d", "conv_transpose2d"]


def _checked_operands(
    name: str,
    spatial_ndim: int,
    input: TensorLike,
    weight: TensorLike,
    bias: TensorLike | None,
    groups: int,
    transposed: bool,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Check the shapes of the input, the weight and the bias, and return the three in the weight's dtype.

    The bias comes back with an axis of size 1 for each spatial axis, so that it broadcasts against the output.
    """
    (weight,) = promote(weight, floating=True)
    x = as_tensor(input, weight.dtype, weight.device)
    if weight.ndim != spatial_ndim + 2 or groups < 1 or len(weight) % groups or 0 in weight.shape[2:]:
        raise ShapeError(f"{name} with groups={groups} cannot use a weight of shape {weight.shape}.")
    require_images(name, x, spatial_ndim)
    if transposed:
        in_channels, out_channels = len(weight), weight.shape[1] * groups
    else:
        out_channels, in_channels = len(weight), weight.shape[1] * groups
    if x.shape[-spatial_ndim - 1] != in_channels:
        remedy = "Move the channels there with mg.moveaxis." if x.shape[-1] == in_channels else CHECK_THE_LAYER_BEFORE
        if in_channels == 1 and x.ndim == spatial_ndim + 1:
            remedy = "If axis 0 is the batch, add the channel axis with x[:, None]."
        raise ShapeError(
            f"{name} with a weight of shape {weight.shape} needs {in_channels} channels in axis "
            f"{x.ndim - spatial_ndim - 1}, but got shape {x.shape}.",
            remedy,
        )
    if bias is None:
        return x, weight, None
    bias = as_tensor(bias, weight.dtype, weight.device)
    if bias.shape != (out_channels,):
        raise ShapeError(f"{name} needs a bias of shape {(out_channels,)}, not {bias.shape}.")
    return x, weight, bias.reshape(out_channels, *[1] * spatial_ndim)


def padding_widths(name: str, padding: ShapeLike | str, window: Window) -> list[tuple[int, int]]:
    """Turn a `padding` argument into a pair `(before, after)` for each spatial axis."""
    if padding == "same" and set(window.stride) == {1}:
        return [((span - 1) // 2, span // 2) for span in window.span]
    if isinstance(padding, str) and padding != "valid":
        raise ValueError(f"{name}'s padding is numbers, 'valid', or with a stride of 1 'same', not {padding!r}.")
    amounts = 0 if isinstance(padding, str) else padding
    return [(n, n) for n in per_axis("padding", amounts, len(window.kernel), least=0)]


def convolve(
    spatial_ndim: int,
    input: TensorLike,
    weight: TensorLike,
    bias: TensorLike | None,
    stride: ShapeLike,
    padding: ShapeLike | str,
    dilation: ShapeLike,
    groups: int,
    mode: str = "constant",
) -> Tensor:
    """Check the arguments of `conv1d` or `conv2d`, and apply the op. `mode` says how to pad, as in `mg.pad`."""
    name = f"conv{spatial_ndim}d"
    x, weight, bias = _checked_operands(name, spatial_ndim, input, weight, bias, groups, transposed=False)
    window = Window(
        weight.shape[2:], per_axis("stride", stride, spatial_ndim), per_axis("dilation", dilation, spatial_ndim)
    )
    widths = padding_widths(name, padding, window)
    window.positions(name, x.shape, widths)  # called only to raise if the window does not fit
    if mode != "constant":
        # The op itself can pad only with zeros, so any other padding is added first.
        x = padded(x, widths, mode)
        widths = [(0, 0)] * spatial_ndim
    biases = [] if bias is None else [bias]
    return apply(CONVOLUTION, x, weight, *biases, window=window, widths=widths, groups=groups)


def _convolution(
    x: Tensor, weight: Tensor, *bias: Tensor, window: Window, widths: Sequence[tuple[int, int]], groups: int
) -> Tensor:
    """Define the op `CONVOLUTION`. `widths` is the zero padding, and `bias` holds one tensor or none."""
    positions = window.positions("conv", x.shape, widths)
    batch = x.shape[: -len(widths) - 1]
    filter_size = math.prod(weight.shape[1:])
    x = padded(x, widths)
    # The shape of `columns` is (*batch, in_channels, elements of the window, *positions).
    columns = to_patches(x, window, positions)
    filters = weight.reshape(groups, len(weight) // groups, filter_size)
    out = filters @ columns.reshape(*batch, groups, filter_size, math.prod(positions))
    out = out.reshape(*batch, len(weight), *positions)
    return out + bias[0] if bias else out


# This op is defined by the simpler ops in `_convolution`, and its derivative follows from theirs.
CONVOLUTION = inlined_composite("convolution", _convolution)


def conv1d(
    input: TensorLike,
    weight: TensorLike,
    bias: TensorLike | None = None,
    stride: ShapeLike = 1,
    padding: ShapeLike | str = 0,
    dilation: ShapeLike = 1,
    groups: int = 1,
) -> Tensor:
    r"""Slide filters along a signal, and return their dot product with it at each position.

    $$
    y_{o, i} = b_o + \sum_c \sum_u W_{o, c, u} \; x_{c, \, s i + d u - p}
    $$

    Here $o$ is an output channel, $c$ an input channel, and $u$ an element of the filter. As usual in deep learning,
    the filter is not flipped, so this is strictly a cross-correlation.

    Args:
        input: The input $x$.
        weight: The filters $W$.
        bias: The bias $b$, with one value for each output channel.
        stride: The distance $s$ between positions of the window.
        padding: The number $p$ of zeros on each side of the input. `"valid"` means none. `"same"` keeps the input's
            size, and needs a stride of 1. If that takes an odd number of zeros, the end gets one more than the start.
        dilation: The distance $d$ between the elements that the window reads.
        groups: The number of equal groups that the input and output channels are split into. An output channel depends
            only on the input channels of its own group, and the sum over $c$ covers just those.

    Shapes:
        - Input: `(batch, in_channels, length)`. The batch axis is optional.
        - Weight: `(out_channels, in_channels / groups, k)`.
        - Output: `(batch, out_channels, (length + 2 * p - d * (k - 1) - 1) // s + 1)`.

    Examples:
        >>> F.conv1d(mg.tensor([[1.0, 2.0, 4.0]]), mg.tensor([[[-1.0, 1.0]]])).tolist()  # differences
        [[1.0, 2.0]]

    References:
        LeCun, Bottou, Bengio and Haffner (1998), "Gradient-Based Learning Applied to Document Recognition".
    """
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
    r"""Slide filters over an image, and return their dot product with it at each position.

    $$
    y_{o, i, j} = b_o + \sum_c \sum_{u, v} W_{o, c, u, v} \; x_{c, \, s i + d u - p, \, s j + d v - p}
    $$

    Here $o$ is an output channel, $c$ an input channel, and $(u, v)$ an element of the filter, which is not flipped.
    The stride, padding and dilation are each one number, or a pair for the height and the width.

    Args:
        input: The input $x$.
        weight: The filters $W$.
        bias: The bias $b$, with one value for each output channel.
        stride: The distance $s$ between positions of the window.
        padding: The number $p$ of zeros on each side of the input. `"valid"` means none. `"same"` keeps the input's
            size, and needs a stride of 1. If that takes an odd number of zeros, the end gets one more than the start.
        dilation: The distance $d$ between the elements that the window reads.
        groups: The number of equal groups that the input and output channels are split into. An output channel depends
            only on the input channels of its own group, and the sum over $c$ covers just those.

    Shapes:
        - Input: `(batch, in_channels, height, width)`. The batch axis is optional.
        - Weight: `(out_channels, in_channels / groups, kernel_height, kernel_width)`.
        - Output: `(batch, out_channels, out_height, out_width)`. An axis of size `n`, with a filter of size `k`, gets
          the size `(n + 2 * p - d * (k - 1) - 1) // s + 1`.

    Examples:
        >>> F.conv2d(mg.ones((8, 3, 28, 28)), mg.ones((16, 3, 3, 3)), padding="same").shape
        (8, 16, 28, 28)

    References:
        LeCun, Bottou, Bengio and Haffner (1998), "Gradient-Based Learning Applied to Document Recognition".
    """
    return convolve(2, input, weight, bias, stride, padding, dilation, groups)


def convolve_transposed(
    spatial_ndim: int,
    input: TensorLike,
    weight: TensorLike,
    bias: TensorLike | None,
    stride: ShapeLike,
    padding: ShapeLike | str,
    output_padding: ShapeLike,
    groups: int,
    dilation: ShapeLike,
) -> Tensor:
    """Check the arguments of `conv_transpose1d` or `conv_transpose2d`, and apply the op."""
    name = f"conv_transpose{spatial_ndim}d"
    x, weight, bias = _checked_operands(name, spatial_ndim, input, weight, bias, groups, transposed=True)
    window = Window(
        weight.shape[2:], per_axis("stride", stride, spatial_ndim), per_axis("dilation", dilation, spatial_ndim)
    )
    crops = padding_widths(name, padding, window)
    extra = per_axis("output_padding", output_padding, spatial_ndim, least=0)
    if any(n >= max(step, gap) for n, step, gap in zip(extra, window.stride, window.dilation)):
        raise ShapeError(f"{name}'s output_padding {extra} must be less than its stride or its dilation.")
    sizes = uncropped_output_sizes(x.shape, window, extra)
    if 0 in x.shape[-spatial_ndim:] or any(size <= sum(crop) for size, crop in zip(sizes, crops)):
        raise ShapeError(f"{name} has no output left for shape {x.shape} after padding={padding}.")
    biases = [] if bias is None else [bias]
    return apply(TRANSPOSED_CONVOLUTION, x, weight, *biases, window=window, crops=crops, extra=extra, groups=groups)


def uncropped_output_sizes(shape: Sizes, window: Window, extra: Sizes) -> list[int]:
    """Return the spatial shape of a transposed convolution's output before it is cropped.

    `shape` is the shape of the input, and `extra` is the output padding of each spatial axis.
    """
    settings = zip(shape[-len(extra) :], window.stride, window.span, extra)
    return [(n - 1) * step + span + more for n, step, span, more in settings]


def _transposed_convolution(
    x: Tensor,
    weight: Tensor,
    *bias: Tensor,
    window: Window,
    crops: Sequence[tuple[int, int]],
    extra: Sizes,
    groups: int,
) -> Tensor:
    """Define the op `TRANSPOSED_CONVOLUTION`, which transposes each stage of `_convolution`, in reverse order.

    `crops` says how much to cut from both ends of each spatial axis, and `extra` is the output padding.
    """
    spatial_ndim = len(extra)
    sizes = uncropped_output_sizes(x.shape, window, extra)
    batch, positions = x.shape[: -spatial_ndim - 1], x.shape[-spatial_ndim:]
    per_group = len(weight) // groups
    out_channels = weight.shape[1] * groups
    filters = weight.reshape(groups, per_group, math.prod(weight.shape[1:])).mT
    columns = filters @ x.reshape(*batch, groups, per_group, math.prod(positions))
    columns = columns.reshape(*batch, out_channels, math.prod(window.kernel), *positions)
    out = from_patches(columns, window, tuple(sizes))
    kept = (slice(before, size - after) for (before, after), size in zip(crops, sizes))
    out = out[(..., *kept)]
    return out + bias[0] if bias else out


TRANSPOSED_CONVOLUTION = inlined_composite("transposed_convolution", _transposed_convolution)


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
    r"""Apply the transpose of `F.conv1d`: each input element adds a scaled copy of a filter to the output.

    $$
    y_{o, m} = b_o + \sum_c \; \sum_{s i + d u - p = m} W_{c, o, u} \; x_{c, i}
    $$

    The inner sum runs over each input position $i$ and filter element $u$ that land on the output position $m$. With a
    stride above 1, this upsamples the signal.

    Args:
        input: The input $x$.
        weight: The filters $W$.
        bias: The bias $b$, with one value for each output channel.
        stride: The distance $s$ in the output between the copies of a filter.
        padding: The number $p$ of elements to crop from each side of the output. `"valid"` and `"same"` crop as much as
            they would pad in the convolution.
        output_padding: The number $q$ of elements to add at the end of the output. With a stride, several sizes
            convolve to the same size, and $q$ chooses among them. It must be less than the stride or the dilation.
        groups: The number of equal groups that the input and output channels are split into. An output channel depends
            only on the input channels of its own group, and the sum over $c$ covers just those.
        dilation: The distance $d$ in the output between the elements of a filter.

    Shapes:
        - Input: `(batch, in_channels, length)`. The batch axis is optional.
        - Weight: `(in_channels, out_channels / groups, k)`.
        - Output: `(batch, out_channels, (length - 1) * s - 2 * p + d * (k - 1) + 1 + q)`.

    Examples:
        >>> F.conv_transpose1d(mg.tensor([[1.0, 10.0]]), mg.tensor([[[1.0, 2.0]]]), stride=2).tolist()
        [[1.0, 2.0, 10.0, 20.0]]

    References:
        Dumoulin and Visin (2016), "A Guide to Convolution Arithmetic for Deep Learning".
    """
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
    r"""Apply the transpose of `F.conv2d`: each input pixel adds a scaled copy of a filter to the output.

    $$
    y_{o, m, n} = b_o + \sum_c \; \sum_{s i + d u - p = m} \; \sum_{s j + d v - p = n} W_{c, o, u, v} \; x_{c, i, j}
    $$

    The inner sums run over each input pixel $(i, j)$ and filter element $(u, v)$ that land on the output pixel
    $(m, n)$. The stride, paddings and dilation are each one number, or a pair for the height and the width.

    Args:
        input: The input $x$.
        weight: The filters $W$.
        bias: The bias $b$, with one value for each output channel.
        stride: The distance $s$ in the output between the copies of a filter.
        padding: The number $p$ of elements to crop from each side of the output. `"valid"` and `"same"` crop as much as
            they would pad in the convolution.
        output_padding: The number $q$ of elements to add at the end of the output. With a stride, several sizes
            convolve to the same size, and $q$ chooses among them. It must be less than the stride or the dilation.
        groups: The number of equal groups that the input and output channels are split into. An output channel depends
            only on the input channels of its own group, and the sum over $c$ covers just those.
        dilation: The distance $d$ in the output between the elements of a filter.

    Shapes:
        - Input: `(batch, in_channels, height, width)`. The batch axis is optional.
        - Weight: `(in_channels, out_channels / groups, kernel_height, kernel_width)`.
        - Output: `(batch, out_channels, out_height, out_width)`. An axis of size `n`, with a filter of size `k`, gets
          the size `(n - 1) * s - 2 * p + d * (k - 1) + 1 + q`.

    Examples:
        >>> F.conv_transpose2d(mg.ones((8, 16, 7, 7)), mg.ones((16, 3, 4, 4)), stride=2, padding=1).shape
        (8, 3, 14, 14)

    References:
        Dumoulin and Visin (2016), "A Guide to Convolution Arithmetic for Deep Learning".
    """
    return convolve_transposed(2, input, weight, bias, stride, padding, output_padding, groups, dilation)
