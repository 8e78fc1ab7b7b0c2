"""Convolutions and transposed convolutions as modules.

A convolution slides a small array of weights, called its kernel, over a sequence or an image. The axes that it slides
along (the length, or the height and width) are the spatial axes. The classes here check their settings and hold the
weights, and `functional/convolution.py` does the computation.
"""

from __future__ import annotations

import math

from minigrad.core import DeviceLike, DTypeLike, Tensor
from minigrad.core.errors import ShapeError
from minigrad.nn.functional.convolution import convolve, convolve_transposed, padding_widths
from minigrad.nn.functional.windows import PAD_MODES, Window, per_axis
from minigrad.nn.init import default_parameter
from minigrad.nn.module import Module
from minigrad.ops.axes import ShapeLike
from minigrad.ops.operands import TensorLike

__all__ = ["Conv1d", "Conv2d", "ConvTranspose1d", "ConvTranspose2d"]

# For each `padding_mode`, the mode of `mg.pad` that does the same.
_PAD_MODES = {"zeros": "constant", **PAD_MODES}


class _Conv(Module):
    """The base of all four convolution layers, which checks their settings and makes their weights."""

    _spatial_axes = 2  # how many axes the kernel slides along
    _is_transposed = False

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: ShapeLike,
        stride: ShapeLike = 1,
        padding: ShapeLike | str = 0,
        dilation: ShapeLike = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: DeviceLike | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        name = type(self).__name__
        if groups < 1 or in_channels % groups or out_channels % groups:
            raise ShapeError(
                f"{name} cannot split {in_channels} and {out_channels} channels into {groups} groups.",
                "Choose a number of groups that divides both.",
            )
        if padding_mode not in _PAD_MODES:
            raise ValueError(f"{name}'s padding_mode is one of {', '.join(_PAD_MODES)}, not {padding_mode!r}.")
        self.in_channels, self.out_channels = in_channels, out_channels
        self.kernel_size = per_axis("kernel_size", kernel_size, self._spatial_axes)
        self.stride = per_axis("stride", stride, self._spatial_axes)
        self.dilation = per_axis("dilation", dilation, self._spatial_axes)
        # The widths are not needed yet. The call is here to raise at once if `padding` is invalid.
        padding_widths(name, padding, Window(self.kernel_size, self.stride, self.dilation))
        self.padding, self.groups, self.padding_mode = padding, groups, padding_mode

        if self._is_transposed:
            shape = (in_channels, out_channels // groups, *self.kernel_size)
        else:
            shape = (out_channels, in_channels // groups, *self.kernel_size)
        fan = math.prod(shape[1:])
        self.weight = default_parameter(shape, fan, device, dtype)
        self.bias = default_parameter((out_channels,), fan, device, dtype) if bias else None

    def forward(self, x: TensorLike) -> Tensor:
        geometry = (self.stride, self.padding, self.dilation, self.groups, _PAD_MODES[self.padding_mode])
        return convolve(self._spatial_axes, x, self.weight, self.bias, *geometry)


class Conv1d(_Conv):
    r"""A convolution over sequences, which slides a learnt kernel along the last axis of its input.

    With $x$ the input after padding, output channel $o$ at position $i$ is a weighted sum over the input channels $c$
    and the kernel's positions $k$:

    $$
    y_{o,i} = b_o + \sum_c \sum_{k=0}^{K-1} W_{o,c,k} \, x_{c, \, s i + d k}
    $$

    The kernel is not flipped, so strictly this is a cross-correlation. An input of length $L$ gives an output of length

    $$
    L' = \left\lfloor \frac{L + 2 p - d (K - 1) - 1}{s} \right\rfloor + 1
    $$

    The weight and the bias start uniformly distributed between $-1 / \sqrt{n}$ and $1 / \sqrt{n}$, where $n$ is
    `in_channels / groups * kernel_size`.

    Args:
        in_channels: The number of channels in the input.
        out_channels: The number of channels in the output.
        kernel_size: The number $K$ of positions in the kernel.
        stride: The distance $s$ that the kernel moves from one output to the next.
        padding: The number $p$ of elements that are added at each end of the input. `"valid"` means 0. `"same"` keeps
            the length unchanged, and needs a stride of 1.
        dilation: The distance $d$ between the input elements that the kernel reads.
        groups: The number of equal groups that the input and output channels are split into. An output channel reads
            only the input channels of its own group. `groups` must divide both numbers of channels.
        bias: Whether the layer learns a bias $b$.
        padding_mode: What the padding holds: `"zeros"`, `"reflect"` (a mirror image of the input), `"replicate"`
            (copies of the edge) or `"circular"` (the values from the opposite end).
        device: The device that holds the weights. By default it is the CPU.
        dtype: The float dtype of the weights. By default it is `mg.get_default_dtype()`.

    Shapes:
        - Input: `(batch, in_channels, L)`, or the same without the batch axis.
        - Output: `(batch, out_channels, L')`, with a batch axis only if the input has one.

    Attributes:
        weight: $W$, of shape `(out_channels, in_channels / groups, kernel_size)`.
        bias: $b$, of shape `(out_channels,)`, or `None`.

    Examples:
        >>> difference = nn.Conv1d(1, 1, kernel_size=2, bias=False)
        >>> _ = difference.weight.assign([[[-1, 1]]])
        >>> difference(mg.tensor([[1.0, 4.0, 9.0, 16.0]])).tolist()
        [[3.0, 5.0, 7.0]]

    References:
        LeCun, Bottou, Bengio and Haffner (1998), "Gradient-Based Learning Applied to Document Recognition".
    """

    _spatial_axes = 1


class Conv2d(_Conv):
    r"""A convolution over images, which slides a learnt kernel over the last two axes of its input.

    With $x$ the input after padding, output channel $o$ at pixel $(i, j)$ is a weighted sum over the input channels $c$
    and the kernel's positions $(k, l)$:

    $$
    y_{o,i,j} = b_o + \sum_c \sum_{k=0}^{K_1 - 1} \sum_{l=0}^{K_2 - 1}
    W_{o,c,k,l} \, x_{c, \, s_1 i + d_1 k, \, s_2 j + d_2 l}
    $$

    The kernel is not flipped, so strictly this is a cross-correlation. An input of height $H$ gives an output of the
    following height, and likewise for the width:

    $$
    H' = \left\lfloor \frac{H + 2 p_1 - d_1 (K_1 - 1) - 1}{s_1} \right\rfloor + 1
    $$

    Each of `kernel_size`, `stride`, `padding` and `dilation` is one number for both axes, or a pair: the first for the
    height and the second for the width. The weight and the bias start uniformly distributed between $-1 / \sqrt{n}$ and
    $1 / \sqrt{n}$, where $n$ is `in_channels / groups * K1 * K2`.

    Args:
        in_channels: The number of channels in the input.
        out_channels: The number of channels in the output.
        kernel_size: The kernel's height and width, $K$.
        stride: The distance $s$ that the kernel moves from one output to the next.
        padding: The number $p$ of pixels that are added on each side of the input. `"valid"` means 0. `"same"` keeps
            the height and width unchanged, and needs a stride of 1.
        dilation: The distance $d$ between the input pixels that the kernel reads.
        groups: The number of equal groups that the input and output channels are split into. An output channel reads
            only the input channels of its own group. `groups` must divide both numbers of channels.
        bias: Whether the layer learns a bias $b$.
        padding_mode: What the padding holds: `"zeros"`, `"reflect"` (a mirror image of the input), `"replicate"`
            (copies of the edge) or `"circular"` (the values from the opposite end).
        device: The device that holds the weights. By default it is the CPU.
        dtype: The float dtype of the weights. By default it is `mg.get_default_dtype()`.

    Shapes:
        - Input: `(batch, in_channels, height, width)`, or the same without the batch axis.
        - Output: `(batch, out_channels, new height, new width)`, with a batch axis only if the input has one.

    Attributes:
        weight: $W$, of shape `(out_channels, in_channels / groups, K1, K2)`.
        bias: $b$, of shape `(out_channels,)`, or `None`.

    Examples:
        >>> nn.Conv2d(1, 16, 3, stride=2, padding=1)(mg.ones((8, 1, 28, 28))).shape
        (8, 16, 14, 14)

    References:
        LeCun, Bottou, Bengio and Haffner (1998), "Gradient-Based Learning Applied to Document Recognition".
    """


class _ConvTranspose(_Conv):
    """The base of the transposed convolutions, which take `output_padding` and have no `padding_mode`."""

    _is_transposed = True

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: ShapeLike,
        stride: ShapeLike = 1,
        padding: ShapeLike | str = 0,
        output_padding: ShapeLike = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: ShapeLike = 1,
        *,
        device: DeviceLike | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        self.output_padding = per_axis("output_padding", output_padding, self._spatial_axes, least=0)
        super().__init__(
            in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bias, "zeros", device, dtype
        )

    def forward(self, x: TensorLike) -> Tensor:
        geometry = (self.stride, self.padding, self.output_padding, self.groups, self.dilation)
        return convolve_transposed(self._spatial_axes, x, self.weight, self.bias, *geometry)


class ConvTranspose1d(_ConvTranspose):
    r"""The transpose of `nn.Conv1d`. With a stride above 1, it makes a sequence longer.

    The input element of channel $c$ at position $i$ adds a copy of the kernel, scaled by its value, to the output. So
    output channel $o$ at position $u$ sums over all the pairs of $i$ and a kernel position $k$ that land on $u$:

    $$
    y_{o,u} = b_o + \sum_c \sum_{s i + d k - p = u} W_{c,o,k} \, x_{c,i}
    $$

    Apart from the bias, this is how a convolution's gradient passes from its output to its input. It is not the
    convolution's inverse. An input of length $L$ gives an output of length

    $$
    L' = (L - 1) s - 2 p + d (K - 1) + q + 1
    $$

    The weight and the bias start uniformly distributed between $-1 / \sqrt{n}$ and $1 / \sqrt{n}$, where $n$ is
    `out_channels / groups * kernel_size`.

    Args:
        in_channels: The number of channels in the input.
        out_channels: The number of channels in the output.
        kernel_size: The number $K$ of positions in the kernel.
        stride: The distance $s$ in the output between the copies of the kernel that neighbouring inputs add.
        padding: The number $p$ of elements that are cropped from both ends of each spatial axis of the output, which
            mirrors the padding of a convolution. `"valid"` means 0. `"same"` keeps the input's size, and needs a stride
            of 1.
        output_padding: The number $q$ of extra elements at the far end of each spatial axis of the output. A
            convolution with a stride maps several sizes to the same size, and $q$ chooses which of them to return to.
            It must be less than the stride or the dilation.
        groups: The number of equal groups that the input and output channels are split into. An output channel reads
            only the input channels of its own group. `groups` must divide both numbers of channels.
        bias: Whether the layer learns a bias $b$.
        dilation: The distance $d$ in the output between the elements of one copy of the kernel.
        device: The device that holds the weights. By default it is the CPU.
        dtype: The float dtype of the weights. By default it is `mg.get_default_dtype()`.

    Shapes:
        - Input: `(batch, in_channels, L)`, or the same without the batch axis.
        - Output: `(batch, out_channels, L')`, with a batch axis only if the input has one.

    Attributes:
        weight: $W$, of shape `(in_channels, out_channels / groups, kernel_size)`.
        bias: $b$, of shape `(out_channels,)`, or `None`.

    Examples:
        >>> layer = nn.ConvTranspose1d(1, 1, kernel_size=2, stride=2, bias=False)
        >>> _ = layer.weight.assign([[[1, 10]]])
        >>> layer(mg.tensor([[1.0, 2.0]])).tolist()
        [[1.0, 10.0, 2.0, 20.0]]

    References:
        Dumoulin and Visin (2016), "A Guide to Convolution Arithmetic for Deep Learning".
    """

    _spatial_axes = 1


class ConvTranspose2d(_ConvTranspose):
    r"""The transpose of `nn.Conv2d`. With a stride above 1, it makes an image larger.

    The input pixel $(i, j)$ of channel $c$ adds a copy of the kernel, scaled by its value, to the output. So output
    channel $o$ at pixel $(u, v)$ sums over all the input pixels and kernel positions $(k, l)$ that land there:

    $$
    y_{o,u,v} = b_o + \sum_c \sum_{s_1 i + d_1 k - p_1 = u} \; \sum_{s_2 j + d_2 l - p_2 = v} W_{c,o,k,l} \, x_{c,i,j}
    $$

    Apart from the bias, this is how a convolution's gradient passes from its output to its input. It is not the
    convolution's inverse. An input of height $H$ gives an output of the following height, and likewise for the width:

    $$
    H' = (H - 1) s_1 - 2 p_1 + d_1 (K_1 - 1) + q_1 + 1
    $$

    Each of `kernel_size`, `stride`, `padding`, `output_padding` and `dilation` is one number for both axes, or a pair:
    the first for the height and the second for the width. The weight and the bias start uniformly distributed between
    $-1 / \sqrt{n}$ and $1 / \sqrt{n}$, where $n$ is `out_channels / groups * K1 * K2`.

    Args:
        in_channels: The number of channels in the input.
        out_channels: The number of channels in the output.
        kernel_size: The kernel's height and width, $K$.
        stride: The distance $s$ in the output between the copies of the kernel that neighbouring inputs add.
        padding: The number $p$ of pixels that are cropped from both ends of each spatial axis of the output, which
            mirrors the padding of a convolution. `"valid"` means 0. `"same"` keeps the input's size, and needs a stride
            of 1.
        output_padding: The number $q$ of extra pixels at the far end of each spatial axis of the output. A convolution
            with a stride maps several sizes to the same size, and $q$ chooses which of them to return to. It must be
            less than the stride or the dilation.
        groups: The number of equal groups that the input and output channels are split into. An output channel reads
            only the input channels of its own group. `groups` must divide both numbers of channels.
        bias: Whether the layer learns a bias $b$.
        dilation: The distance $d$ in the output between the pixels of one copy of the kernel.
        device: The device that holds the weights. By default it is the CPU.
        dtype: The float dtype of the weights. By default it is `mg.get_default_dtype()`.

    Shapes:
        - Input: `(batch, in_channels, height, width)`, or the same without the batch axis.
        - Output: `(batch, out_channels, new height, new width)`, with a batch axis only if the input has one.

    Attributes:
        weight: $W$, of shape `(in_channels, out_channels / groups, K1, K2)`.
        bias: $b$, of shape `(out_channels,)`, or `None`.

    Examples:
        >>> nn.ConvTranspose2d(16, 1, 4, stride=2, padding=1)(mg.ones((8, 16, 14, 14))).shape
        (8, 1, 28, 28)

    References:
        Dumoulin and Visin (2016), "A Guide to Convolution Arithmetic for Deep Learning".
    """
