"""Convolutions as modules."""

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

_PAD_MODES = {"zeros": "constant", **PAD_MODES}


class _Conv(Module):
    _axes, _is_transposed = 2, False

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
        self.kernel_size = per_axis("kernel_size", kernel_size, self._axes)
        self.stride, self.dilation = per_axis("stride", stride, self._axes), per_axis("dilation", dilation, self._axes)
        padding_widths(name, padding, Window(self.kernel_size, self.stride, self.dilation))
        self.padding, self.groups, self.padding_mode = padding, groups, padding_mode
        first, second = (in_channels, out_channels) if self._is_transposed else (out_channels, in_channels)
        shape = (first, second // groups, *self.kernel_size)
        self.weight = default_parameter(shape, math.prod(shape[1:]), device, dtype)
        self.bias = default_parameter((out_channels,), math.prod(shape[1:]), device, dtype) if bias else None

    def forward(self, x: TensorLike) -> Tensor:
        geometry = (self.stride, self.padding, self.dilation, self.groups, _PAD_MODES[self.padding_mode])
        return convolve(self._axes, x, self.weight, self.bias, *geometry)


class Conv1d(_Conv):
    """Convolution from `(batch, in_channels, length)` to `(batch, out_channels, new length)`."""

    _axes = 1


class Conv2d(_Conv):
    """Convolution from `(batch, in_channels, height, width)` to `(batch, out_channels, new height, new width)`.

    >>> nn.Conv2d(1, 16, 3, stride=2, padding=1)(mg.ones((8, 1, 28, 28))).shape
    (8, 16, 14, 14)
    """


class _ConvTranspose(_Conv):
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
        self.output_padding = per_axis("output_padding", output_padding, self._axes, least=0)
        super().__init__(
            in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bias, "zeros", device, dtype
        )

    def forward(self, x: TensorLike) -> Tensor:
        geometry = (self.stride, self.padding, self.output_padding, self.groups, self.dilation)
        return convolve_transposed(self._axes, x, self.weight, self.bias, *geometry)


class ConvTranspose1d(_ConvTranspose):
    """The transpose of `Conv1d`: with a stride, it makes a sequence longer."""

    _axes = 1


class ConvTranspose2d(_ConvTranspose):
    """The transpose of `Conv2d`: with a stride, it makes an image larger."""
