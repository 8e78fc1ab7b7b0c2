"""Pooling and upsampling as modules. Each class keeps its settings and calls its function in `nn.functional`.

Pooling shrinks a sequence or an image by replacing each window of neighbouring values with their maximum or their mean.
Upsampling enlarges it. None of these layers has weights.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from minigrad.core import Tensor
from minigrad.nn import functional as F
from minigrad.nn.module import Module
from minigrad.ops.axes import ShapeLike
from minigrad.ops.operands import TensorLike

__all__ = ["AdaptiveAvgPool1d", "AdaptiveAvgPool2d", "AdaptiveMaxPool2d", "AvgPool1d", "AvgPool2d", "MaxPool1d"]
__all__ += ["MaxPool2d", "PixelShuffle", "Upsample"]


class _MaxPool(Module):
    """The settings that `MaxPool1d` and `MaxPool2d` share."""

    def __init__(
        self,
        kernel_size: ShapeLike,
        stride: ShapeLike | None = None,
        padding: ShapeLike = 0,
        dilation: ShapeLike = 1,
        return_indices: bool = False,
        ceil_mode: bool = False,
    ) -> None:
        self.kernel_size, self.stride, self.padding = kernel_size, stride, padding
        self.dilation, self.return_indices, self.ceil_mode = dilation, return_indices, ceil_mode


class MaxPool1d(_MaxPool):
    r"""Max pooling over sequences: each output is the largest value in one window of a channel.

    With $x$ one channel of the input after padding:

    $$
    y_i = \max_{0 \le k < K} x_{s i + d k}
    $$

    If several values in a window are equally large, the first gets the whole gradient. An input of length $L$ gives an
    output of length

    $$
    L' = \left\lfloor \frac{L + 2 p - d (K - 1) - 1}{s} \right\rfloor + 1
    $$

    Args:
        kernel_size: The number $K$ of elements in a window.
        stride: The distance $s$ from one window to the next. By default it is `kernel_size`.
        padding: The number $p$ of `-inf` elements that are added at each end. It is at most half of `kernel_size`.
        dilation: The distance $d$ between the elements of a window.
        return_indices: Whether to return the pair `(output, indices)`, where an index is the position of a maximum
            along the input's last axis.
        ceil_mode: Whether to round the output's size up instead of down, which keeps a last window that only partly
            fits. A window that would start beyond the input's last element is still left out.

    Shapes:
        - Input: `(batch, channels, L)`, or the same without the batch axis.
        - Output: `(batch, channels, L')`, with a batch axis only if the input has one.
        - Indices, with `return_indices`: integers in the shape of the output.

    Examples:
        >>> nn.MaxPool1d(2)(mg.tensor([[1.0, 5.0, 4.0, 2.0]])).tolist()
        [[5.0, 4.0]]
    """

    def forward(self, x: TensorLike) -> Any:
        return F.max_pool1d(
            x, self.kernel_size, self.stride, self.padding, self.dilation, self.ceil_mode, self.return_indices
        )


class MaxPool2d(_MaxPool):
    r"""Max pooling over images: each output is the largest value in one window of a channel.

    With $x$ one channel of the input after padding:

    $$
    y_{i,j} = \max_{0 \le k < K_1} \; \max_{0 \le l < K_2} x_{s_1 i + d_1 k, \, s_2 j + d_2 l}
    $$

    If several values in a window are equally large, the first in reading order gets the whole gradient. An input of
    height $H$ gives an output of the following height, and likewise for the width:

    $$
    H' = \left\lfloor \frac{H + 2 p_1 - d_1 (K_1 - 1) - 1}{s_1} \right\rfloor + 1
    $$

    Each of `kernel_size`, `stride`, `padding` and `dilation` is one number for both axes, or a pair: the first for the
    height and the second for the width.

    Args:
        kernel_size: The window's height and width, $K$.
        stride: The distance $s$ from one window to the next. By default it is `kernel_size`.
        padding: The number $p$ of `-inf` pixels that are added on each side. It is at most half of `kernel_size`.
        dilation: The distance $d$ between the pixels of a window.
        return_indices: Whether to return the pair `(output, indices)`. An index is the position of a maximum in its
            channel of the input, counted as `row * width + column`.
        ceil_mode: Whether to round the output's size up instead of down, which keeps a last window that only partly
            fits. A window that would start beyond the input's last element is still left out.

    Shapes:
        - Input: `(batch, channels, height, width)`, or the same without the batch axis.
        - Output: `(batch, channels, new height, new width)`, with a batch axis only if the input has one.
        - Indices, with `return_indices`: integers in the shape of the output.

    Examples:
        >>> image = mg.tensor([[[1.0, 2.0, 0.0, 7.0], [3.0, 4.0, 5.0, 6.0]]])
        >>> nn.MaxPool2d(2)(image).tolist()
        [[[4.0, 7.0]]]
    """

    def forward(self, x: TensorLike) -> Any:
        return F.max_pool2d(
            x, self.kernel_size, self.stride, self.padding, self.dilation, self.ceil_mode, self.return_indices
        )


class AvgPool1d(Module):
    r"""Average pooling over sequences: each output is the mean of one window of a channel.

    With $x$ one channel of the input after padding:

    $$
    y_i = \frac{1}{K} \sum_{k=0}^{K-1} x_{s i + k}
    $$

    At the ends, `count_include_pad` and `ceil_mode` can make the divisor less than $K$. An input of length $L$ gives an
    output of length

    $$
    L' = \left\lfloor \frac{L + 2 p - K}{s} \right\rfloor + 1
    $$

    Args:
        kernel_size: The number $K$ of elements in a window.
        stride: The distance $s$ from one window to the next. By default it is `kernel_size`.
        padding: The number $p$ of zeros that are added at each end. It is at most half of `kernel_size`.
        ceil_mode: Whether to round the output's size up instead of down, which keeps a last window that only partly
            fits. A window that would start beyond the input's last element is still left out.
        count_include_pad: Whether the zeros of the padding count towards the divisor. Any part of a window that
            `ceil_mode` lets hang over the end of the padded input never counts.

    Shapes:
        - Input: `(batch, channels, L)`, or the same without the batch axis.
        - Output: `(batch, channels, L')`, with a batch axis only if the input has one.

    Examples:
        >>> nn.AvgPool1d(2)(mg.tensor([[1.0, 3.0, 4.0, 8.0]])).tolist()
        [[2.0, 6.0]]
    """

    def __init__(
        self,
        kernel_size: ShapeLike,
        stride: ShapeLike | None = None,
        padding: ShapeLike = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
    ) -> None:
        self.kernel_size, self.stride, self.padding = kernel_size, stride, padding
        self.ceil_mode, self.count_include_pad = ceil_mode, count_include_pad

    def forward(self, x: TensorLike) -> Tensor:
        return F.avg_pool1d(x, self.kernel_size, self.stride, self.padding, self.ceil_mode, self.count_include_pad)


class AvgPool2d(Module):
    r"""Average pooling over images: each output is the mean of one window of a channel.

    With $x$ one channel of the input after padding:

    $$
    y_{i,j} = \frac{1}{K_1 K_2} \sum_{k=0}^{K_1 - 1} \sum_{l=0}^{K_2 - 1} x_{s_1 i + k, \, s_2 j + l}
    $$

    At the edges, `count_include_pad` and `ceil_mode` can make the divisor less than $K_1 K_2$. An input of height $H$
    gives an output of the following height, and likewise for the width:

    $$
    H' = \left\lfloor \frac{H + 2 p_1 - K_1}{s_1} \right\rfloor + 1
    $$

    Each of `kernel_size`, `stride` and `padding` is one number for both axes, or a pair: the first for the height and
    the second for the width.

    Args:
        kernel_size: The window's height and width, $K$.
        stride: The distance $s$ from one window to the next. By default it is `kernel_size`.
        padding: The number $p$ of zeros that are added on each side. It is at most half of `kernel_size`.
        ceil_mode: Whether to round the output's size up instead of down, which keeps a last window that only partly
            fits. A window that would start beyond the input's last element is still left out.
        count_include_pad: Whether the zeros of the padding count towards the divisor. Any part of a window that
            `ceil_mode` lets hang over the end of the padded input never counts.
        divisor_override: A number to divide the sum of every window by, in place of its number of pixels.

    Shapes:
        - Input: `(batch, channels, height, width)`, or the same without the batch axis.
        - Output: `(batch, channels, new height, new width)`, with a batch axis only if the input has one.

    Examples:
        >>> nn.AvgPool2d(2)(mg.tensor([[[1.0, 2.0], [3.0, 4.0]]])).tolist()
        [[[2.5]]]
    """

    def __init__(
        self,
        kernel_size: ShapeLike,
        stride: ShapeLike | None = None,
        padding: ShapeLike = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> None:
        self.kernel_size, self.stride, self.padding = kernel_size, stride, padding
        self.ceil_mode, self.count_include_pad, self.divisor_override = ceil_mode, count_include_pad, divisor_override

    def forward(self, x: TensorLike) -> Tensor:
        return F.avg_pool2d(
            x,
            self.kernel_size,
            self.stride,
            self.padding,
            self.ceil_mode,
            self.count_include_pad,
            self.divisor_override,
        )


class _AdaptivePool(Module):
    """The setting that `AdaptiveAvgPool1d` and `AdaptiveAvgPool2d` share."""

    def __init__(self, output_size: int | Sequence[int | None]) -> None:
        self.output_size = output_size


class AdaptiveAvgPool1d(_AdaptivePool):
    r"""Average pooling of sequences to a given length, whatever the length of the input.

    Each output is the mean of one window of a channel $x$. To go from length $L$ to length $L'$, the windows are chosen
    to cover the input, and may overlap if $L'$ does not divide $L$:

    $$
    y_i = \frac{1}{b_i - a_i} \sum_{k = a_i}^{b_i - 1} x_k, \qquad
    a_i = \left\lfloor \frac{i L}{L'} \right\rfloor, \qquad
    b_i = \left\lceil \frac{(i + 1) L}{L'} \right\rceil
    $$

    Args:
        output_size: The length $L'$ of the output.

    Shapes:
        - Input: `(batch, channels, L)`, or the same without the batch axis.
        - Output: `(batch, channels, L')`, with a batch axis only if the input has one.

    Examples:
        >>> nn.AdaptiveAvgPool1d(2)(mg.tensor([[1.0, 3.0, 7.0]])).tolist()  # both windows include the 3
        [[2.0, 5.0]]
    """

    def forward(self, x: TensorLike) -> Tensor:
        return F.adaptive_avg_pool1d(x, self.output_size)


class AdaptiveAvgPool2d(_AdaptivePool):
    r"""Average pooling of images to a given size, whatever the size of the input.

    Each output is the mean of one window of a channel $x$:

    $$
    y_{i,j} = \frac{1}{|R_i| \, |C_j|} \sum_{k \in R_i} \sum_{l \in C_j} x_{k,l}
    $$

    To go from height $H$ to height $H'$, the windows are chosen to cover the input, and may overlap if $H'$ does not
    divide $H$. Output row $i$ reads the input rows $R_i$, and output column $j$ reads the columns $C_j$, which follow
    from the widths in the same way:

    $$
    R_i = \left\{ k : \left\lfloor \frac{i H}{H'} \right\rfloor \le k
    < \left\lceil \frac{(i + 1) H}{H'} \right\rceil \right\}
    $$

    Args:
        output_size: The output's height and width, as one number for both or as a pair. A `None` in the pair keeps the
            input's size along that axis.

    Shapes:
        - Input: `(batch, channels, height, width)`, or the same without the batch axis.
        - Output: `(batch, channels, new height, new width)`, with a batch axis only if the input has one.

    Examples:
        >>> nn.AdaptiveAvgPool2d(1)(mg.ones((8, 16, 5, 7))).shape  # the mean of each whole channel
        (8, 16, 1, 1)
    """

    def forward(self, x: TensorLike) -> Tensor:
        return F.adaptive_avg_pool2d(x, self.output_size)


class AdaptiveMaxPool2d(Module):
    r"""Max pooling of images to a given size, whatever the size of the input.

    Each output is the largest value in one window of a channel $x$. If several are equally large, the first in reading
    order gets the whole gradient.

    $$
    y_{i,j} = \max_{k \in R_i} \; \max_{l \in C_j} x_{k,l}
    $$

    To go from height $H$ to height $H'$, the windows are chosen to cover the input, and may overlap if $H'$ does not
    divide $H$. Output row $i$ reads the input rows $R_i$, and output column $j$ reads the columns $C_j$, which follow
    from the widths in the same way:

    $$
    R_i = \left\{ k : \left\lfloor \frac{i H}{H'} \right\rfloor \le k
    < \left\lceil \frac{(i + 1) H}{H'} \right\rceil \right\}
    $$

    Args:
        output_size: The output's height and width, as one number for both or as a pair. A `None` in the pair keeps the
            input's size along that axis.
        return_indices: Whether to return the pair `(output, indices)`. An index is the position of a maximum in its
            channel of the input, counted as `row * width + column`.

    Shapes:
        - Input: `(batch, channels, height, width)`, or the same without the batch axis.
        - Output: `(batch, channels, new height, new width)`, with a batch axis only if the input has one.
        - Indices, with `return_indices`: integers in the shape of the output.

    Examples:
        >>> values, indices = nn.AdaptiveMaxPool2d(1, return_indices=True)(mg.tensor([[[1.0, 2.0], [9.0, 4.0]]]))
        >>> values.item(), indices.item()
        (9.0, 2)
    """

    def __init__(self, output_size: int | Sequence[int | None], return_indices: bool = False) -> None:
        self.output_size, self.return_indices = output_size, return_indices

    def forward(self, x: TensorLike) -> Any:
        return F.adaptive_max_pool2d(x, self.output_size, self.return_indices)


class Upsample(Module):
    r"""Resizes a sequence, an image or a volume, by repeating the nearest value or by blending neighbours.

    Each axis after the batch and the channels is resized in turn, from its length $L$ to a length $L'$. The distance
    between two outputs, measured in input elements, is $r = L / L'$, or `1 / scale_factor` if that is given. The mode
    `"nearest"` copies values:

    $$
    y_i = x_{\lfloor r i \rfloor}
    $$

    The linear modes place output $i$ at a position $u$ in the input, and blend the two values around that position:

    $$
    y_i = (1 - f) \, x_{\lfloor u \rfloor} + f \, x_{\lfloor u \rfloor + 1}, \qquad f = u - \lfloor u \rfloor
    $$

    By default $u = r (i + 1/2) - 1/2$, limited to the range from 0 to $L - 1$. With `align_corners`,
    $u = i (L - 1) / (L' - 1)$.

    The mode `"bicubic"` blends the four values around $u$ instead, with the weights that `F.interpolate` gives.

    Args:
        size: The new size, as one number or as a number for each resized axis. Give either this or `scale_factor`.
        scale_factor: The factor, or a factor for each resized axis, to multiply the size by. The product is rounded
            down.
        mode: `"nearest"`; `"linear"`, `"bilinear"` or `"trilinear"` for one, two or three resized axes; or `"bicubic"`
            for two.
        align_corners: Whether the centres of the old and new corner pixels line up, instead of their outer edges. It is
            not for the mode `"nearest"`.

    Shapes:
        - Input: `(batch, channels, *old sizes)`.
        - Output: `(batch, channels, *new sizes)`.

    Examples:
        >>> x = mg.tensor([[[0.0, 4.0]]])
        >>> nn.Upsample(scale_factor=2)(x).tolist()
        [[[0.0, 0.0, 4.0, 4.0]]]
        >>> nn.Upsample(scale_factor=2, mode="linear")(x).tolist()
        [[[0.0, 1.0, 3.0, 4.0]]]
    """

    def __init__(
        self,
        size: ShapeLike | None = None,
        scale_factor: float | Sequence[float] | None = None,
        mode: str = "nearest",
        align_corners: bool | None = None,
    ) -> None:
        self.size, self.scale_factor, self.mode, self.align_corners = size, scale_factor, mode, align_corners

    def forward(self, x: TensorLike) -> Tensor:
        return F.interpolate(x, self.size, self.scale_factor, self.mode, self.align_corners)


class PixelShuffle(Module):
    r"""Makes an image larger by rearranging its channels into blocks of pixels.

    Each group of $r^2$ channels becomes one channel, in which each old pixel $(i, j)$ becomes a block of $r \times r$
    pixels. For $k$ and $l$ from 0 to $r - 1$:

    $$
    y_{c, \, r i + k, \, r j + l} = x_{c r^2 + k r + l, \, i, \, j}
    $$

    Args:
        upscale_factor: The factor $r$ by which the height and the width grow.

    Shapes:
        - Input: `(..., channels * r * r, height, width)`.
        - Output: `(..., channels, height * r, width * r)`.

    Examples:
        >>> nn.PixelShuffle(2)(mg.arange(4).reshape(4, 1, 1)).tolist()
        [[[0, 1], [2, 3]]]

    References:
        Shi et al. (2016), "Real-Time Single Image and Video Super-Resolution Using an Efficient Sub-Pixel Convolutional
        Neural Network".
    """

    def __init__(self, upscale_factor: int) -> None:
        self.upscale_factor = upscale_factor

    def forward(self, x: TensorLike) -> Tensor:
        return F.pixel_shuffle(x, self.upscale_factor)
