"""The layers that cut images into patches, and that add patches back into images."""

from __future__ import annotations

from minigrad.core import Tensor
from minigrad.nn import functional as F
from minigrad.nn.module import Module
from minigrad.ops.axes import ShapeLike
from minigrad.ops.operands import TensorLike

__all__ = ["Fold", "Unfold"]


class Unfold(Module):
    r"""Slides a window over images, and returns each patch that it covers as a column.

    $$
    y_{(c, u, v), \, (i, j)} = x_{c, \; s i + d u - p, \; s j + d v - p}
    $$

    Here $(u, v)$ is an element of the window and $(i, j)$ is a position of the window. Each group of indices is
    flattened in row-major order.

    Args:
        kernel_size: The height and width of the window. Like each setting below, it is one number or a pair.
        dilation: The distance $d$ between neighbouring elements of the window.
        padding: The number $p$ of zeros that are added on each side.
        stride: The distance $s$ from one position of the window to the next.

    Shapes:
        - Input: `(batch, channels, height, width)`, or the same without the batch.
        - Output: `(batch, channels * kernel height * kernel width, positions)`.

    Examples:
        A vision transformer starts by cutting each image into patches that do not overlap.

        >>> nn.Unfold(kernel_size=4, stride=4)(mg.zeros((10, 3, 32, 32))).shape
        (10, 48, 64)
    """

    def __init__(
        self, kernel_size: ShapeLike, dilation: ShapeLike = 1, padding: ShapeLike = 0, stride: ShapeLike = 1
    ) -> None:
        self.kernel_size, self.dilation, self.padding, self.stride = kernel_size, dilation, padding, stride

    def forward(self, x: TensorLike) -> Tensor:
        return F.unfold(x, self.kernel_size, self.dilation, self.padding, self.stride)


class Fold(Module):
    r"""Puts each column back as a patch of an image, at the place from which `nn.Unfold` would take it.

    $$
    y_{c, m, n} = \sum_{s i + d u - p = m} \; \sum_{s j + d v - p = n} x_{(c, u, v), \, (i, j)}
    $$

    Patches that overlap are added up. So this undoes `nn.Unfold` only if the patches cover each pixel exactly once.

    Args:
        output_size: The height and width of the images. Like each setting below, it is one number or a pair.
        kernel_size: The height and width of the window.
        dilation: The distance $d$ between neighbouring elements of the window.
        padding: The number $p$ of pixels on each side that the patches cover but the result leaves out.
        stride: The distance $s$ from one position of the window to the next.

    Shapes:
        - Input: `(batch, channels * kernel height * kernel width, positions)`, or the same without the batch.
        - Output: `(batch, channels, *output_size)`.

    Examples:
        >>> nn.Fold(output_size=32, kernel_size=4, stride=4)(mg.zeros((10, 48, 64))).shape
        (10, 3, 32, 32)
    """

    def __init__(
        self,
        output_size: ShapeLike,
        kernel_size: ShapeLike,
        dilation: ShapeLike = 1,
        padding: ShapeLike = 0,
        stride: ShapeLike = 1,
    ) -> None:
        self.output_size = output_size
        self.kernel_size, self.dilation, self.padding, self.stride = kernel_size, dilation, padding, stride

    def forward(self, x: TensorLike) -> Tensor:
        return F.fold(x, self.output_size, self.kernel_size, self.dilation, self.padding, self.stride)
