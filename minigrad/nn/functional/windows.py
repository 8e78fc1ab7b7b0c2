"""The geometry that convolution and pooling share: a window that slides over the last axes."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from minigrad.core import Tensor
from minigrad.core.errors import ShapeError
from minigrad.ops.axes import ShapeLike, integers
from minigrad.ops.repeats import pad

Sizes = tuple[int, ...]
PAD_MODES = {"reflect": "reflect", "replicate": "edge", "circular": "wrap"}  # PyTorch's words, and NumPy's


def per_axis(name: str, value: ShapeLike, count: int, least: int = 1) -> Sizes:
    """One number or `count` of them, as `count` numbers."""
    sizes = integers(value, name)
    if len(sizes) not in (1, count) or min(sizes) < least:
        raise ShapeError(f"{name} must be one number or {count}, each at least {least}, but got {value}.")
    return sizes * (count // len(sizes))


def require_images(name: str, x: Tensor, count: int) -> None:
    if x.ndim not in (count + 1, count + 2):
        layout = "length" if count == 1 else "height, width"
        raise ShapeError(
            f"{name} needs (batch, channels, {layout}) or (channels, {layout}), but got shape {x.shape}.",
            "Add a missing channel axis with x[:, None].",
        )


def padded(x: Tensor, widths: Sequence[tuple[int, int]], mode: str = "constant", fill: float = 0) -> Tensor:
    """`x` with its last axes padded."""
    if not any(map(any, widths)):
        return x
    return pad(x, [(0, 0)] * (x.ndim - len(widths)) + list(widths), mode, constant_values=fill)


class Window(NamedTuple):
    kernel: Sizes
    stride: Sizes
    dilation: Sizes

    @property
    def span(self) -> Sizes:
        return tuple(gap * (size - 1) + 1 for size, gap in zip(self.kernel, self.dilation))

    def positions(self, name: str, shape: Sizes, widths: Sequence[tuple[int, int]]) -> Sizes:
        """How many places the window takes along each axis of an input that is padded by `widths`."""
        sizes = [sum(width, size) for width, size in zip(widths, shape[-len(widths) :])]
        if any(size < span for size, span in zip(sizes, self.span)):
            raise ShapeError(f"{name} has a window that spans {self.span}, too much for shape {shape}.", "Add padding.")
        return tuple((size - span) // stride + 1 for size, span, stride in zip(sizes, self.span, self.stride))

    def keys(self, positions: Sizes) -> list[tuple[Any, ...]]:
        """For each element of the window, in order, the slice of all the places that it visits."""
        axes = [
            [slice(i * gap, i * gap + (count - 1) * stride + 1, stride) for i in range(size)]
            for size, stride, gap, count in zip(*self, positions)
        ]
        return [(..., *key) for key in itertools.product(*axes)]
