"""Convolution and its two gradients as direct kernels, which are in `convolution.h`. Each works on one image."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from minigrad.compiler.buffers import Value
from minigrad.compiler.cpu import direct
from minigrad.compiler.cpu.packing import WIDEST
from minigrad.core import CPU
from minigrad.core.fast_forms import register
from minigrad.core.sums import SHORT_PRODUCT, SHORT_SUM
from minigrad.graph.graphs import Var
from minigrad.graph.layouts import Layout
from minigrad.ops.basics import ADD, SUM

# With fewer outputs a vector would be mostly padding; with fewer terms the copies would cost more than columns do.
LEAST_OUTPUTS, LEAST_TERMS = 8, 32
MOST_TAPS = 49  # in a depthwise filter, as in the header


class Window(NamedTuple):
    """As `mg_window`."""

    height: int
    width: int
    y_step: int
    x_step: int
    y_gap: int
    x_gap: int


class Image(NamedTuple):
    """As `mg_image`."""

    channels: int
    pitch: int
    height: int
    width: int
    top: int
    left: int
    padded_height: int
    padded_width: int

    @property
    def padded_size(self) -> int:
        return self.padded_height * self.padded_width * self.pitch


class _Convolution:
    def __init__(self, lowering: Any, x: Value, weight: Value, window: Any, widths: Any, groups: int) -> None:
        self._lowering, self._dtype, count = lowering, x.dtype, len(widths)
        ones = (1,) * (2 - count)  # a sequence is an image of one row
        (top, bottom), (left, right) = [(0, 0)] * (2 - count) + list(widths)
        height, width = ones + x.shape[-count:]
        rows, columns = ones + tuple(window.positions("conv", x.shape, widths))
        outputs, inputs = weight.shape[:2]
        self.images, self.taps = math.prod(x.shape[: -count - 1]), math.prod(window.kernel)
        self.inputs, self.kind = inputs, "_depthwise" * (groups > 1)
        pitch = self.in_vectors(groups) if groups > 1 else inputs
        self.x = Image(inputs * groups, pitch, height, width, top, left, top + height + bottom, left + width + right)
        self.y = Image(outputs, self.in_vectors(outputs), rows, columns, 0, 0, rows, columns)
        self.window = Window(*(n for pair in window for n in (*ones, *pair)))
        self.cycles = self.y.padded_size * max(inputs, 2) * self.taps // 16

    def in_vectors(self, channels: int) -> int:
        lanes = WIDEST // self._dtype.itemsize
        return -(-channels // lanes) * lanes

    def call(
        self, function: str, sizes: Any, inputs: list[Value], size: int, batched: int = 0, slices: int = 0
    ) -> Value:
        """`size` is that of the result for one slice."""
        slices = slices or (self.images if batched else 1)
        inputs = [x if x.is_whole else self._lowering.copy(x) for x in inputs]
        inputs[:batched] = [_shaped(x, (slices, x.buffer.size // slices)) for x in inputs[:batched]]
        is_copy = len(inputs) == 1
        cycles = size // 2 if is_copy else self.cycles * self.images // slices
        return direct.call(self._lowering, direct.CONVOLUTION, function, sizes, inputs, (slices, size), batched, cycles)

    def channels_last(self, x: Value, image: Image) -> Value:
        return self.call("channels_last", (image,), [x], image.padded_size, 1)

    def channels_first(self, x: Value, image: Image, shape: tuple[int, ...]) -> Value:
        return _shaped(self.call("channels_first", (image,), [x], math.prod(shape) // self.images, 1), shape)

    def packed(self, weight: Value, depth: int, depth_step: int, image: Image, column_step: int) -> Value:
        if self.kind:
            return self.call("pack_depthwise", (self.taps, self.y), [weight], self.taps * self.y.pitch)
        sizes = self.taps, depth, depth_step, image.channels, column_step, image.pitch
        return self.call("pack_filters", sizes, [weight], self.taps * depth * image.pitch)

    def total(self, x: Value, axes: tuple[int, ...]) -> Value:
        shape = tuple(size for axis, size in enumerate(x.shape) if axis not in axes)
        return self._lowering.emit(SUM, [x], {"axis": axes, "keepdims": False}, Var(shape, x.dtype, CPU))[0]


def _shaped(x: Value, shape: tuple[int, ...]) -> Value:
    return Value(x.buffer, Layout.dense(shape))


def _suits(lowering: Any, x: Value, weight: Value, groups: int) -> bool:
    terms = math.prod(weight.shape[1:])
    if not (lowering.is_on_cpu and x.layout.size and weight.shape[0] >= LEAST_OUTPUTS):
        return False
    if groups > 1:
        return weight.shape[:2] == (groups, 1) and terms <= MOST_TAPS
    return terms >= LEAST_TERMS and max(weight.shape[:2]) <= 2 * SHORT_PRODUCT


def _forward(lowering: Any, x: Value, weight: Value, *bias: Value, window: Any, widths: Any, groups: int) -> Any:
    if not _suits(lowering, x, weight, groups):
        return None
    c = _Convolution(lowering, x, weight, window, widths, groups)
    filters = c.packed(weight, c.x.channels, c.taps, c.y, c.x.channels * c.taps)
    out = c.call(f"convolve{c.kind}", (c.x, c.y, c.window), [c.channels_last(x, c.x), filters], c.y.padded_size, 1)
    shape = (*x.shape[: -len(widths) - 1], c.y.channels, *(c.y.height, c.y.width)[-len(widths) :])
    out = c.channels_first(out, c.y, shape)
    return lowering.emit(ADD, [out, *bias], {}, Var(shape, x.dtype, CPU)) if bias else [out]


def _backward(lowering: Any, x: Value, weight: Value, *rest: Value, wanted: Sequence[bool], attrs: Any) -> Any:
    if not _suits(lowering, x, weight, attrs["groups"]):
        return None
    c, g, grads = _Convolution(lowering, x, weight, **attrs), rest[-1], []
    turned = c.channels_last(g, c.y)
    if wanted[0]:
        wide = c.x._replace(pitch=c.in_vectors(c.x.channels))
        filters = c.packed(weight, c.y.channels, c.x.channels * c.taps, wide, c.taps)
        spread = c.call(f"spread{c.kind}", (wide, c.y, c.window), [turned, filters], wide.padded_size, 1)
        grads.append(c.channels_first(spread, wide, x.shape))
    if wanted[1]:
        most = max(1, min(SHORT_SUM // (c.y.height * c.y.width), c.images // 2))
        together = next(n for n in range(most, 0, -1) if c.images % n == 0)  # small images, to spare partial sums
        inputs, size = [c.channels_last(x, c.x), turned], c.taps * c.inputs * c.y.pitch
        parts = c.call(f"correlate{c.kind}", (together, c.x, c.y, c.window), inputs, size, 2, c.images // together)
        sizes = c.taps, c.inputs, c.y.channels, c.y.pitch
        grads.append(_shaped(c.call("unpack_filters", sizes, [c.total(parts, (0,))], weight.layout.size), weight.shape))
    if wanted[2:] == (True,):
        channel_axis = len(g.shape) - len(attrs["widths"]) - 1
        grads.append(_shaped(c.total(g, tuple(i for i in range(len(g.shape)) if i != channel_axis)), rest[0].shape))
    return grads


register("convolution", "c", _forward)
register("convolution_vjp", "c", _backward)
