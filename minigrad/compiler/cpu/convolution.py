"""Convolution and its two gradients as calls of the kernels in `convolution.h` and `winograd.h`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from minigrad.compiler.cpu import handwritten_kernels
from minigrad.compiler.cpu.packing import LARGEST, WIDEST
from minigrad.compiler.ir import Value, transposed
from minigrad.core import CPU, float32
from minigrad.core.kernel_registry import register
from minigrad.core.sums import SHORT_PRODUCT, SHORT_SUM
from minigrad.graph.graphs import Var
from minigrad.graph.layouts import Layout
from minigrad.ops.basics import ADD, MATMUL, SUM

# With fewer outputs a vector would be mostly padding; with fewer terms the copies would cost more than columns do.
LEAST_OUTPUTS, LEAST_TERMS = 8, 32
MOST_TAPS = 49  # in a depthwise filter, as in the header
BANDS, LEAST_BANDS = (64, 48, 32), 4  # a large filter's gradient is computed for so many inputs at a time
LEAST_FOR_TILES = 12  # channels on both sides. With fewer, making the planes costs what they save.
# These are as in winograd.h, for float32 on the widest target.
MOST_TILES, MOST_ROWS = 64, 16  # the tiles that it takes at a time, and how many more may fill up its registers
BLOCK = 32  # channels
PLANE_PADDING, LINE = 48, 16  # the elements that keep two planes apart, and those of a cache line
LEAST_PIXELS = 100  # for an image to make a product of its own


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
    """Images go in and out with their channels last. `x` and `y` are how the input and the result then lie."""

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
        inputs = [self._lowering.whole(x) for x in inputs]
        inputs[:batched] = [_shaped(x, (slices, x.buffer.size // slices)) for x in inputs[:batched]]
        return self._on_slices(function, sizes, inputs, (slices, size), batched)

    def _on_slices(self, function: str, sizes: Any, inputs: list[Value], shape: tuple[int, int], batched: int) -> Value:
        header = (
            handwritten_kernels.WINOGRAD
            if function.endswith(("_tiles", "_planes"))
            else handwritten_kernels.CONVOLUTION
        )
        cycles = shape[1] // 2 if len(inputs) == 1 else self.cycles * self.images // shape[0]
        room = _room_for_planes(function, *sizes[-2:]) if function.endswith("_tiles") else 0
        return handwritten_kernels.call(self._lowering, header, function, sizes, inputs, shape, batched, cycles, room)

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

    def together(self, most: int) -> int:
        """How many images go into one call. It leaves at least two calls, for the threads."""
        return next(n for n in range(max(1, min(most, self.images // 2)), 0, -1) if self.images % n == 0)

    def convolved(self, x: Value, weight: Value) -> tuple[Value, Image]:
        filters = self.packed(weight, self.x.channels, self.taps, self.y, self.x.channels * self.taps)
        sizes = self.x, self.y, self.window
        return self.call(f"convolve{self.kind}", sizes, [x, filters], self.y.padded_size, 1), self.y

    def spread(self, grad: Value, weight: Value) -> tuple[Value, Image]:
        wide = self.x._replace(pitch=self.in_vectors(self.x.channels))
        filters = self.packed(weight, self.y.channels, self.x.channels * self.taps, wide, self.taps)
        return self.call(f"spread{self.kind}", (wide, self.y, self.window), [grad, filters], wide.padded_size, 1), wide

    def correlation(self, images: int, x: Image) -> tuple[str, Any]:
        return f"correlate{self.kind}", (images, x, self.y, self.window)

    def filter_gradient(self, x: Value, grad: Value) -> Value:
        """Threads take their own images; or their own inputs, where a total for each would outweigh the images."""
        inputs, pixels = self.inputs, self.y.height * self.y.width
        bands = [n for n in BANDS if inputs % n == 0 and inputs >= LEAST_BANDS * n]
        band = bands[0] if bands and self.images * pixels <= SHORT_SUM**2 else inputs
        size = self.taps * band * self.y.pitch
        if band < inputs:
            starts = Value(x.buffer, Layout((inputs // band, band), (band, 1)))
            function, sizes = self.correlation(self.images, self.x._replace(channels=band))
            total = self._on_slices(function, sizes, [starts, grad], (inputs // band, size), 1)
        else:
            together = self.together(SHORT_SUM // pixels)  # small images, to spare partial sums
            parts = self.call(*self.correlation(together, self.x), [x, grad], size, 2, self.images // together)
            total = self.total(parts, (0,))
        sizes = self.taps, inputs, band, self.y.channels, self.y.pitch
        return self.call("unpack_filters", sizes, [total], self.taps * inputs * self.y.channels)


class _InTiles(_Convolution):
    """By Winograd's method. The input's gradient is then a convolution too, for which `y` is padded."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        x, y = self.x, self.y
        self.x = self._in_tiles(x, x.top, x.left, _even(y.height) + 2, _even(y.width) + 2)
        top, left = 2 - x.top, 2 - x.left
        height, width = max(_even(x.height) + 2, top + _even(y.height)), max(_even(x.width) + 2, left + _even(y.width))
        self.y, self.cycles = self._in_tiles(y, top, left, height, width), self.cycles // 2

    def _in_tiles(self, image: Image, top: int, left: int, height: int, width: int) -> Image:
        return Image(
            image.channels, self.in_vectors(image.channels), image.height, image.width, top, left, height, width
        )

    def _through_planes(self, x: Value, weight: Value, is_flipped: bool) -> tuple[Value, Image]:
        source, out = (self.y, self.x) if is_flipped else (self.x, self.y)
        out = self._in_tiles(out, 0, 0, _even(out.height), _even(out.width))
        steps = (self.taps, self.inputs * self.taps)[:: -1 if is_flipped else 1]
        filters = self.packed(weight, source.channels, steps[0], out, steps[1])
        size = 16 * (source.channels + 3) * out.pitch  # with room to keep the planes apart
        sizes: Any = source.channels, out.channels, out.pitch, int(is_flipped)
        planes = self.call("filter_planes", sizes, [filters], LINE + size)
        is_large = 4 * size > LARGEST // 4  # then small images had better share each reading of the filters
        together = self.together(SHORT_SUM // (out.padded_height * out.padded_width) * is_large)
        sizes, inputs = (together, int(is_flipped), source, out), [x, planes, filters]
        return self.call("convolve_tiles", sizes, inputs, together * out.padded_size, 1, self.images // together), out

    def convolved(self, x: Value, weight: Value) -> tuple[Value, Image]:
        return self._through_planes(x, weight, is_flipped=False)

    def spread(self, grad: Value, weight: Value) -> tuple[Value, Image]:
        return self._through_planes(grad, weight, is_flipped=True)

    def correlation(self, images: int, x: Image) -> tuple[str, Any]:
        return "correlate_tiles", (images, x, self.y)


class _Pointwise(_Convolution):
    """Filters of 1 by 1 make a linear layer, whose rows are the pixels of all the images."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.y = self.y._replace(pitch=self.y.channels)

    def _product(self, a: Value, b: Value) -> Value:
        return self._lowering.emit(MATMUL, [a, b], {}, Var((a.shape[0], b.shape[1]), a.dtype, CPU))[0]

    def _matrix(self, x: Value, columns: int) -> Value:
        return _shaped(self._lowering.whole(x), (x.layout.size // columns, columns))

    def convolved(self, x: Value, weight: Value) -> tuple[Value, Image]:
        return self._product(self._matrix(x, self.inputs), transposed(self._matrix(weight, self.inputs))), self.y

    def spread(self, grad: Value, weight: Value) -> tuple[Value, Image]:
        return self._product(self._matrix(grad, self.y.channels), self._matrix(weight, self.inputs)), self.x

    def filter_gradient(self, x: Value, grad: Value) -> Value:
        return self._product(transposed(self._matrix(grad, self.y.channels)), self._matrix(x, self.inputs))


def _room_for_planes(function: str, x: Image, y: Image) -> int:
    """The elements of working memory that a function of `winograd.h` needs, on any target."""
    size = 16 * ((MOST_TILES + MOST_ROWS) * (x.pitch + BLOCK) + 2 * PLANE_PADDING)
    if function == "correlate_tiles":  # it also keeps the planes of the filters' gradient
        size += 16 * -(-y.pitch // BLOCK) * (x.channels * BLOCK + PLANE_PADDING)
    return size


def _even(size: int) -> int:
    return size + size % 2


def _shaped(x: Value, shape: tuple[int, ...]) -> Value:
    return Value(x.buffer, Layout.dense(shape))


def _planned(lowering: Any, x: Value, weight: Value, window: Any, widths: Any, groups: int) -> _Convolution | None:
    """None leaves it to the definition."""
    (outputs, inputs), terms = weight.shape[:2], math.prod(weight.shape[1:])
    if groups > 1:
        suits = (outputs, inputs) == (groups, 1) and terms <= MOST_TAPS
    else:
        suits = terms >= LEAST_TERMS and max(outputs, inputs) <= 2 * SHORT_PRODUCT
    if not (suits and lowering.is_on_cpu and x.layout.size and outputs >= LEAST_OUTPUTS):
        return None
    c = _Convolution(lowering, x, weight, window, widths, groups)
    if groups == 1 and c.window == (1,) * 6 and not any(map(any, widths)):
        # Large images are already the right side of a product. Small ones would each read all the filters.
        pixels = c.y.height * c.y.width
        is_large = pixels >= max(LEAST_PIXELS, outputs * inputs / (2 * (outputs + inputs)))
        return None if is_large else _Pointwise(lowering, x, weight, window, widths, groups)
    has_tiles = c.window == (3, 3, 1, 1, 1, 1) and max(map(max, widths)) <= 2 and min(c.y.height, c.y.width) > 1
    if has_tiles and x.dtype == float32 and min(outputs, inputs) >= LEAST_FOR_TILES:  # float64 is chosen for its digits
        return _InTiles(lowering, x, weight, window, widths, groups)
    return c


def _forward(lowering: Any, x: Value, weight: Value, *bias: Value, window: Any, widths: Any, groups: int) -> Any:
    if not (c := _planned(lowering, x, weight, window, widths, groups)):
        return None
    shape = (*x.shape[: -len(widths) - 1], c.y.channels, *(c.y.height, c.y.width)[-len(widths) :])
    out = c.channels_first(*c.convolved(c.channels_last(x, c.x), weight), shape)
    return lowering.emit(ADD, [out, *bias], {}, Var(shape, x.dtype, CPU)) if bias else [out]


def _backward(lowering: Any, x: Value, weight: Value, *rest: Value, wanted: Sequence[bool], attrs: Any) -> Any:
    if not (c := _planned(lowering, x, weight, **attrs)):
        return None
    g, grads = rest[-1], []
    turned = c.channels_last(g, c.y)
    if wanted[0]:
        grads.append(c.channels_first(*c.spread(turned, weight), x.shape))
    if wanted[1]:
        grads.append(_shaped(c.filter_gradient(c.channels_last(x, c.x), turned), weight.shape))
    if wanted[2:] == (True,):
        channel_axis = len(g.shape) - len(attrs["widths"]) - 1
        grads.append(_shaped(c.total(g, tuple(i for i in range(len(g.shape)) if i != channel_axis)), rest[0].shape))
    return grads


register("convolution", "c", _forward)
register("convolution_vjp", "c", _backward)
