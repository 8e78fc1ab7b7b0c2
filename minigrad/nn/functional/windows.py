"""The geometry that convolution and pooling share: a window that slides over the last axes of a tensor.

Those axes are the *spatial* axes: the length of a signal, or the height and width of an image. Rather than loop over
the many positions of the window, the layers loop over its few elements, because everything that one element of the
window visits is a strided slice. For example, a window of size 2 and stride 2 takes 3 positions on an axis of size 6.
Its first element visits `x[0:5:2]` and its second `x[1:6:2]`, so max pooling is the element-wise maximum of those two
slices.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from minigrad.core import Tensor
from minigrad.core.errors import ShapeError
from minigrad.ops.axes import ShapeLike, SliceKey, integers
from minigrad.ops.repeats import pad

# A size for each axis.
Sizes = tuple[int, ...]
# PyTorch's name for each way of padding, and NumPy's name for it, which `mg.pad` takes.
PAD_MODES = {"reflect": "reflect", "replicate": "edge", "circular": "wrap"}


def per_axis(name: str, value: ShapeLike, count: int, least: int = 1) -> Sizes:
    """Return the argument `name` as `count` integers, each at least `least`. A single integer serves for every axis."""
    sizes = integers(value, name)
    if len(sizes) not in (1, count) or min(sizes) < least:
        raise ShapeError(f"{name} must be one number or {count}, each at least {least}, but got {value}.")
    return sizes * (count // len(sizes))


def require_images(name: str, x: Tensor, count: int) -> None:
    """Raise unless `x` has `count` spatial axes, preceded by a channel axis and optionally by a batch axis."""
    if x.ndim not in (count + 1, count + 2):
        layout = "length" if count == 1 else "height, width"
        raise ShapeError(
            f"{name} needs (batch, channels, {layout}) or (channels, {layout}), but got shape {x.shape}.",
            "Add a missing channel axis with x[:, None].",
        )


def padded(x: Tensor, widths: Sequence[tuple[int, int]], mode: str = "constant", fill: float = 0) -> Tensor:
    """Return `x` with its last axes padded. `widths` has a pair `(before, after)` for each of those axes."""
    if not any(map(any, widths)):
        return x
    return pad(x, [(0, 0)] * (x.ndim - len(widths)) + list(widths), mode, constant_values=fill)


class Window(NamedTuple):
    """The shape of a sliding window. Each field has one number for each spatial axis.

    Attributes:
        kernel: The number of elements in the window.
        stride: The distance from one position of the window to the next.
        dilation: The distance between neighbouring elements of the window.
    """

    kernel: Sizes
    stride: Sizes
    dilation: Sizes

    @property
    def span(self) -> Sizes:
        """The length of input that the window covers along each axis, including the gaps that dilation leaves."""
        return tuple(gap * (size - 1) + 1 for size, gap in zip(self.kernel, self.dilation))

    def positions(self, name: str, shape: Sizes, widths: Sequence[tuple[int, int]]) -> Sizes:
        """Return how many positions the window takes along each axis, which is the spatial shape of the output.

        The input has the shape `shape` before it is padded by `widths`. If the window does not fit even once, the error
        names the function `name`.
        """
        sizes = [sum(width, size) for width, size in zip(widths, shape[-len(widths) :])]
        if any(size < span for size, span in zip(sizes, self.span)):
            raise ShapeError(f"{name} has a window that spans {self.span}, too much for shape {shape}.", "Add padding.")
        return tuple((size - span) // stride + 1 for size, span, stride in zip(sizes, self.span, self.stride))

    def keys(self, positions: Sizes) -> list[SliceKey]:
        """Return an index for each element of the window, in row-major order.

        `x[key]` holds the value under that element at each of the window's `positions`, for an `x` that is already
        padded.
        """
        slices_by_axis = []
        for size, stride, gap, count in zip(*self, positions):
            length = (count - 1) * stride + 1
            slices_by_axis.append([slice(i * gap, i * gap + length, stride) for i in range(size)])
        return [(..., *key) for key in itertools.product(*slices_by_axis)]
