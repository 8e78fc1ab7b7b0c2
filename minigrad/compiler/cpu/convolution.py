"""Lowering a convolution and its gradients to calls of the handwritten C in `convolution.h` and `winograd.h`.

By definition, a convolution copies every window of its input into a column of a large matrix, and multiplies that by
the filters. The C here makes no such copy. The forward pass takes four stages:

    channels_last   (channels, height, width) -> (padded height, padded width, channels), for each image
    pack_filters    put the weights in the order in which they are read
    convolve        for each output pixel, sum over the taps and the input channels
    channels_first  (height, width, channels) -> (channels, height, width), for each image

A **tap** is one position in a filter, so a 3 by 3 filter has 9 taps. With the channels last, a vector register holds
neighbouring channels of one pixel, whatever the stride and dilation.

`_choose_method` picks one of three classes: `_Convolution` sums directly, `_Winograd` needs fewer multiplications for
3 by 3 filters, and `_Pointwise` treats 1 by 1 filters as a matrix product. It may also decline, and the definition is
then compiled. Importing this file registers it with `compiler/lowering.py`.

A long sum loses accuracy in float32. `SHORT_SUM` is the most terms that may be added one after another, and
`SHORT_PRODUCT` is the longest summed axis that a matrix product may have (see `core/sums.py`).
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from minigrad.compiler.cpu import handwritten_kernels
from minigrad.compiler.cpu.handwritten_kernels import CONVOLUTION, WINOGRAD, ConstantArguments
from minigrad.compiler.cpu.packing import CACHED_MATRIX_BYTES, MAX_VECTOR_BYTES
from minigrad.compiler.cpu.sizes import ceil_div, round_up
from minigrad.compiler.ir import Value, transposed
from minigrad.compiler.lowering import Lowering
from minigrad.core import CPU, Attrs, float32
from minigrad.core.kernel_registry import register
from minigrad.core.sums import SHORT_PRODUCT, SHORT_SUM
from minigrad.graph.graphs import Var
from minigrad.graph.layouts import Layout
from minigrad.ops.basics import ADD, MATMUL, SUM

if TYPE_CHECKING:
    from minigrad.nn.functional import windows

# For each spatial axis, how many zeros are added before and after the input.
Padding = Sequence[tuple[int, int]]

# With fewer output channels than this, a vector would be mostly padding.
MIN_OUTPUT_CHANNELS = 8
# With fewer terms in each output's sum, moving the channels would cost more than the definition's columns do.
MIN_TERMS = 32
# The most taps in a depthwise filter. It equals MG_MAX_TAPS in convolution.h.
MAX_DEPTHWISE_TAPS = 49
# A large filter's gradient is computed for a band of input channels at a time. The band is the first of these sizes
# that divides the channels into at least MIN_BANDS bands.
BAND_SIZES = (64, 48, 32)
MIN_BANDS = 4
# Winograd's method needs this many input and output channels. With fewer, its transforms cost as much as they save.
MIN_WINOGRAD_CHANNELS = 12
# With 1 by 1 filters, an image needs this many pixels to be worth a matrix product of its own.
MIN_PIXELS_FOR_OWN_PRODUCT = 100

# These sizes mirror winograd.h, for float32 on the processor with the widest vectors.
WINOGRAD_PLANES = 16  # one matrix product for each element of a transformed 4 by 4 patch
MAX_TILES = 64  # the 2 by 2 blocks of outputs that are transformed at a time
MAX_FILLER_TILES = 16  # the further tiles that may be added to fill the registers
CHANNEL_BLOCK = 32  # the output channels that are computed at a time
PLANE_PADDING = 48  # the elements that keep two planes apart
CACHE_LINE = 16  # in elements


class Window(NamedTuple):
    """The C struct `mg_window`: a filter's size, then its strides (the steps), then its dilations (the gaps)."""

    height: int
    width: int
    y_step: int
    x_step: int
    y_gap: int
    x_gap: int


class Image(NamedTuple):
    """The C struct `mg_image`, for an image that is stored with the shape (padded_height, padded_width, pitch).

    Attributes:
        channels: The number of real channels.
        pitch: The number of elements for each pixel, which may include padding after the channels.
        height: The number of real rows.
        width: The number of real columns.
        top: The rows of padding above the image.
        left: The columns of padding to its left.
        padded_height: The number of rows, with the padding on both sides.
        padded_width: The number of columns, with the padding on both sides.
    """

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
    """Emits the ops of a direct convolution, which is either full (one group) or depthwise (a group for each channel).

    Attributes:
        images: The number of images in the batch.
        taps: The number of positions in a filter.
        in_channels: The number of input channels that one filter reads, which is 1 if it is depthwise.
        is_depthwise: Whether each channel is a group of its own.
        suffix: "_depthwise" or "", for the names of the C functions.
        x: How the input is stored once its channels are last.
        y: How the output and its gradient are stored while their channels are last.
        window: The filter's size, strides and dilations.
        cycles: An estimate of the clock cycles that one image takes.
    """

    def __init__(
        self, lowering: Lowering, x: Value, weight: Value, window: windows.Window, widths: Padding, groups: int
    ) -> None:
        self._lowering = lowering
        self._dtype = x.dtype
        spatial_axes = len(widths)
        # A sequence is treated as an image with one row.
        missing_axes = 2 - spatial_axes
        ones = (1,) * missing_axes
        (top, bottom), (left, right) = [(0, 0)] * missing_axes + list(widths)
        height, width = ones + x.shape[-spatial_axes:]
        out_height, out_width = ones + tuple(window.positions("conv", x.shape, widths))
        out_channels, in_channels = weight.shape[:2]

        self.images = math.prod(x.shape[: -spatial_axes - 1])
        self.taps = math.prod(window.kernel)
        self.in_channels = in_channels
        self.is_depthwise = groups > 1
        self.suffix = "_depthwise" if self.is_depthwise else ""
        pitch = self.padded_channels(groups) if self.is_depthwise else in_channels
        padded_height, padded_width = top + height + bottom, left + width + right
        self.x = Image(in_channels * groups, pitch, height, width, top, left, padded_height, padded_width)
        out_pitch = self.padded_channels(out_channels)
        self.y = Image(out_channels, out_pitch, out_height, out_width, 0, 0, out_height, out_width)
        self.window = Window(*ones, *window.kernel, *ones, *window.stride, *ones, *window.dilation)
        self.cycles = self.y.padded_size * max(in_channels, 2) * self.taps // 16

    def padded_channels(self, channels: int) -> int:
        """Return the number of channels rounded up to whole vectors."""
        return round_up(channels, MAX_VECTOR_BYTES // self._dtype.itemsize)

    def call(
        self, function: str, sizes: ConstantArguments, inputs: list[Value], size: int, batched: int = 0, calls: int = 0
    ) -> Value:
        """Emit calls of a C function on contiguous inputs, and return their results with the shape (calls, size).

        Args:
            function: The function's name, without its prefix and its element type.
            sizes: Its constant arguments.
            inputs: The arrays that it reads.
            size: The number of elements that one call writes.
            batched: How many of the first inputs are divided equally among the calls.
            calls: The number of calls. By default there is one for each image, or just one if no input is batched.
        """
        if not calls:
            calls = self.images if batched else 1
        inputs = [self._lowering.whole(x) for x in inputs]
        inputs[:batched] = [_reshaped(x, (calls, x.buffer.size // calls)) for x in inputs[:batched]]
        return self._emit_calls(function, sizes, inputs, (calls, size), batched)

    def _emit_calls(
        self, function: str, sizes: Sequence[Any], inputs: list[Value], shape: tuple[int, int], batched: int
    ) -> Value:
        """Do the work of `call`, for batched inputs that already have one row for each call."""
        calls, size = shape
        header = WINOGRAD if function.endswith(("_tiles", "_planes")) else CONVOLUTION
        # A function with one input only rearranges it. The others divide the convolution's arithmetic among the calls.
        cycles = size // 2 if len(inputs) == 1 else self.cycles * self.images // calls
        scratch = _winograd_scratch_size(function, *sizes[-2:]) if function.endswith("_tiles") else 0
        lowering = self._lowering
        return handwritten_kernels.call(lowering, header, function, sizes, inputs, shape, batched, cycles, scratch)

    def channels_last(self, x: Value, image: Image) -> Value:
        """Return a copy of the batch `x` in which each image is stored as `image` describes."""
        return self.call("channels_last", (image,), [x], image.padded_size, batched=1)

    def channels_first(self, x: Value, image: Image, shape: tuple[int, ...]) -> Value:
        """Undo `channels_last`, and return a tensor of this shape."""
        return _reshaped(self.call("channels_first", (image,), [x], math.prod(shape) // self.images, batched=1), shape)

    def packed_filters(self, weight: Value, depth: int, depth_stride: int, out: Image, out_stride: int) -> Value:
        """Return the weights in the order in which the C reads them.

        Args:
            weight: The weights, as (output channels, input channels, taps).
            depth: The number of channels that are summed over: inputs in the forward pass, outputs on the way back.
            depth_stride: The stride between those channels in `weight`.
            out: The image that the packed filters will produce.
            out_stride: The stride between that image's channels in `weight`.
        """
        if self.is_depthwise:
            return self.call("pack_depthwise", (self.taps, self.y), [weight], self.taps * self.y.pitch)
        sizes = self.taps, depth, depth_stride, out.channels, out_stride, out.pitch
        return self.call("pack_filters", sizes, [weight], self.taps * depth * out.pitch)

    def sum(self, x: Value, axes: tuple[int, ...]) -> Value:
        shape = tuple(size for axis, size in enumerate(x.shape) if axis not in axes)
        return self._lowering.emit(SUM, [x], {"axis": axes, "keepdims": False}, Var(shape, x.dtype, CPU))[0]

    def images_per_call(self, limit: int) -> int:
        """Return the largest divisor of the batch size, up to `limit`, that leaves two calls for threads to share."""
        largest = max(1, min(limit, self.images // 2))
        return next(n for n in range(largest, 0, -1) if self.images % n == 0)

    # The images that the next three methods take and return have their channels last.

    def convolve(self, x: Value, weight: Value) -> tuple[Value, Image]:
        """Return the output, and how it is stored."""
        filters = self.packed_filters(weight, self.x.channels, self.taps, self.y, self.x.channels * self.taps)
        sizes = self.x, self.y, self.window
        return self.call(f"convolve{self.suffix}", sizes, [x, filters], self.y.padded_size, batched=1), self.y

    def input_gradient(self, grad: Value, weight: Value) -> tuple[Value, Image]:
        """Return the gradient of the input, and how it is stored. `grad` is the gradient of the output."""
        out = self.x._replace(pitch=self.padded_channels(self.x.channels))
        filters = self.packed_filters(weight, self.y.channels, self.x.channels * self.taps, out, self.taps)
        sizes = out, self.y, self.window
        return self.call(f"input_gradient{self.suffix}", sizes, [grad, filters], out.padded_size, batched=1), out

    def filter_gradient(self, x: Value, grad: Value) -> Value:
        """Return the gradient of the weight, with its elements in the weight's order.

        Usually each call takes some of the images, and the calls' results are summed. For a large filter those
        partial sums would outweigh the images, so each call instead takes all the images and a band of input channels.
        """
        in_channels = self.in_channels
        pixels = self.y.height * self.y.width
        bands = [n for n in BAND_SIZES if in_channels % n == 0 and in_channels >= MIN_BANDS * n]
        # With bands, one call sums over the whole batch, which must be short enough for float32.
        band = bands[0] if bands and self.images * pixels <= SHORT_SUM**2 else in_channels
        size = self.taps * band * self.y.pitch
        if band < in_channels:
            calls = in_channels // band
            band_starts = Value(x.buffer, Layout((calls, band), (band, 1)))
            function, sizes = self._filter_gradient_function(self.images, self.x._replace(channels=band))
            total = self._emit_calls(function, sizes, [band_starts, grad], (calls, size), batched=1)
        else:
            images = self.images_per_call(SHORT_SUM // pixels)  # small images share a call, for fewer partial sums
            function, sizes = self._filter_gradient_function(images, self.x)
            partial_sums = self.call(function, sizes, [x, grad], size, batched=2, calls=self.images // images)
            total = self.sum(partial_sums, (0,))
        sizes = self.taps, in_channels, band, self.y.channels, self.y.pitch
        return self.call("unpack_filters", sizes, [total], self.taps * in_channels * self.y.channels)

    def _filter_gradient_function(self, images: int, x: Image) -> tuple[str, ConstantArguments]:
        """Return the C function for the filters' gradient over this many images, and its constant arguments."""
        return f"filter_gradient{self.suffix}", (images, x, self.y, self.window)


class _Winograd(_Convolution):
    """Emits a convolution with 3 by 3 filters by Winograd's method, which winograd.h explains.

    The method computes 2 by 2 outputs from 4 by 4 inputs, so the images are padded to even sizes. The input's gradient
    is a convolution too, of the output's gradient with the flipped filters, so `y` is padded as well.
    """

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        x, y = self.x, self.y
        self.x = self._with_padding(x, x.top, x.left, _even(y.height) + 2, _even(y.width) + 2)
        top, left = 2 - x.top, 2 - x.left
        height = max(_even(x.height) + 2, top + _even(y.height))
        width = max(_even(x.width) + 2, left + _even(y.width))
        self.y = self._with_padding(y, top, left, height, width)
        self.cycles //= 2

    def _with_padding(self, image: Image, top: int, left: int, padded_height: int, padded_width: int) -> Image:
        """Return the image with this padding, and with its channels padded to whole vectors."""
        pitch = self.padded_channels(image.channels)
        return Image(image.channels, pitch, image.height, image.width, top, left, padded_height, padded_width)

    def _transform_and_convolve(self, x: Value, weight: Value, is_flipped: bool) -> tuple[Value, Image]:
        """Return the output, or with `is_flipped` the input's gradient, and how that result is stored."""
        in_channel_stride, out_channel_stride = self.taps, self.in_channels * self.taps  # in `weight`
        if is_flipped:
            source, out = self.y, self.x
            depth_stride, out_stride = out_channel_stride, in_channel_stride
        else:
            source, out = self.x, self.y
            depth_stride, out_stride = in_channel_stride, out_channel_stride
        out = self._with_padding(out, 0, 0, _even(out.height), _even(out.width))
        filters = self.packed_filters(weight, source.channels, depth_stride, out, out_stride)

        # Three spare channels leave space for the padding between planes. The cache line before the planes holds a flag
        # that says whether any weight is zero.
        planes_size = WINOGRAD_PLANES * (source.channels + 3) * out.pitch
        sizes: ConstantArguments = source.channels, out.channels, out.pitch, int(is_flipped)
        planes = self.call("filter_planes", sizes, [filters], CACHE_LINE + planes_size)

        # If the transformed filters are large, several small images share a call, so that they are read less often.
        has_large_filters = planes_size * float32.itemsize > CACHED_MATRIX_BYTES // 4
        images = self.images_per_call(SHORT_SUM // (out.padded_height * out.padded_width)) if has_large_filters else 1
        sizes = images, int(is_flipped), source, out
        size = images * out.padded_size
        result = self.call("convolve_tiles", sizes, [x, planes, filters], size, batched=1, calls=self.images // images)
        return result, out

    def convolve(self, x: Value, weight: Value) -> tuple[Value, Image]:
        return self._transform_and_convolve(x, weight, is_flipped=False)

    def input_gradient(self, grad: Value, weight: Value) -> tuple[Value, Image]:
        return self._transform_and_convolve(grad, weight, is_flipped=True)

    def _filter_gradient_function(self, images: int, x: Image) -> tuple[str, ConstantArguments]:
        return "filter_gradient_tiles", (images, x, self.y)


class _Pointwise(_Convolution):
    """Emits a convolution with 1 by 1 filters as a linear layer, whose rows are the pixels of all the images."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.y = self.y._replace(pitch=self.y.channels)

    def _product(self, a: Value, b: Value) -> Value:
        return self._lowering.emit(MATMUL, [a, b], {}, Var((a.shape[0], b.shape[1]), a.dtype, CPU))[0]

    def _matrix(self, x: Value, columns: int) -> Value:
        """Return `x.reshape(-1, columns)`."""
        return _reshaped(self._lowering.whole(x), (x.layout.size // columns, columns))

    def convolve(self, x: Value, weight: Value) -> tuple[Value, Image]:
        pixels = self._matrix(x, self.in_channels)
        return self._product(pixels, transposed(self._matrix(weight, self.in_channels))), self.y

    def input_gradient(self, grad: Value, weight: Value) -> tuple[Value, Image]:
        return self._product(self._matrix(grad, self.y.channels), self._matrix(weight, self.in_channels)), self.x

    def filter_gradient(self, x: Value, grad: Value) -> Value:
        return self._product(transposed(self._matrix(grad, self.y.channels)), self._matrix(x, self.in_channels))


def _winograd_scratch_size(function: str, x: Image, y: Image) -> int:
    """Return how many elements of scratch memory a function of winograd.h needs, on any processor."""
    # Each plane holds some transformed input tiles, and their results for one block of output channels.
    size = WINOGRAD_PLANES * ((MAX_TILES + MAX_FILLER_TILES) * (x.pitch + CHANNEL_BLOCK) + 2 * PLANE_PADDING)
    if function == "filter_gradient_tiles":  # this function also keeps the planes of the filters' gradient
        size += WINOGRAD_PLANES * ceil_div(y.pitch, CHANNEL_BLOCK) * (x.channels * CHANNEL_BLOCK + PLANE_PADDING)
    return size


def _even(size: int) -> int:
    return round_up(size, 2)


def _reshaped(x: Value, shape: tuple[int, ...]) -> Value:
    """Return a view of all of the buffer of `x` in this shape."""
    return Value(x.buffer, Layout.dense(shape))


def _choose_method(
    lowering: Lowering, x: Value, weight: Value, window: windows.Window, widths: Padding, groups: int
) -> _Convolution | None:
    """Return the object that emits this convolution's ops, or None to have its definition compiled."""
    out_channels, in_channels = weight.shape[:2]
    terms = math.prod(weight.shape[1:])
    if groups > 1:
        is_suitable = (out_channels, in_channels) == (groups, 1) and terms <= MAX_DEPTHWISE_TAPS
    else:
        # With more channels than this, a sum over them would be too long to stay accurate in float32.
        is_suitable = terms >= MIN_TERMS and max(out_channels, in_channels) <= 2 * SHORT_PRODUCT
    if not (is_suitable and lowering.is_on_cpu and x.layout.size and out_channels >= MIN_OUTPUT_CHANNELS):
        return None

    direct = _Convolution(lowering, x, weight, window, widths, groups)
    widest_padding = max(map(max, widths))
    if groups == 1 and direct.window == Window(1, 1, 1, 1, 1, 1) and not any(map(any, widths)):
        # The definition computes `weight @ image` for each image, with no copy, which suits large images. Small images
        # would each read all the filters for little work, so they are put together into one product.
        pixels = direct.y.height * direct.y.width
        break_even = out_channels * in_channels / (2 * (out_channels + in_channels))
        is_large = pixels >= max(MIN_PIXELS_FOR_OWN_PRODUCT, break_even)
        return None if is_large else _Pointwise(lowering, x, weight, window, widths, groups)

    is_3_by_3 = direct.window == Window(3, 3, 1, 1, 1, 1)
    has_tiles = is_3_by_3 and widest_padding <= 2 and min(direct.y.height, direct.y.width) > 1
    # Winograd's method rounds differently. Whoever chooses float64 wants its accuracy, and so gets direct sums.
    if has_tiles and x.dtype == float32 and min(out_channels, in_channels) >= MIN_WINOGRAD_CHANNELS:
        return _Winograd(lowering, x, weight, window, widths, groups)
    return direct


def _forward(
    lowering: Lowering, x: Value, weight: Value, *bias: Value, window: windows.Window, widths: Padding, groups: int
) -> list[Value] | None:
    """Emit a convolution and return its result in a list, or return None to decline."""
    method = _choose_method(lowering, x, weight, window, widths, groups)
    if method is None:
        return None
    spatial_axes = len(widths)
    shape = (*x.shape[: -spatial_axes - 1], method.y.channels, *(method.y.height, method.y.width)[-spatial_axes:])
    out, image = method.convolve(method.channels_last(x, method.x), weight)
    out = method.channels_first(out, image, shape)
    return lowering.emit(ADD, [out, *bias], {}, Var(shape, x.dtype, CPU)) if bias else [out]


def _backward(
    lowering: Lowering, x: Value, weight: Value, *rest: Value, wanted: Sequence[bool], attrs: Attrs
) -> list[Value] | None:
    """Emit a convolution's vjp (vector-Jacobian product) and return the wanted gradients, or return None to decline.

    `rest` is the bias, if there is one, and then the gradient of the output. `wanted` says which of `x`, `weight` and
    the bias need a gradient, and `attrs` holds the keyword arguments of the forward pass.
    """
    method = _choose_method(lowering, x, weight, **attrs)
    if method is None:
        return None
    grad = rest[-1]
    grad_channels_last = method.channels_last(grad, method.y)
    grads = []
    if wanted[0]:
        x_grad, image = method.input_gradient(grad_channels_last, weight)
        grads.append(method.channels_first(x_grad, image, x.shape))
    if wanted[1]:
        weight_grad = method.filter_gradient(method.channels_last(x, method.x), grad_channels_last)
        grads.append(_reshaped(weight_grad, weight.shape))
    if wanted[2:] == (True,):
        channel_axis = len(grad.shape) - len(attrs["widths"]) - 1
        other_axes = tuple(i for i in range(len(grad.shape)) if i != channel_axis)
        grads.append(_reshaped(method.sum(grad, other_axes), rest[0].shape))
    return grads


register("convolution", "c", _forward)
register("convolution_vjp", "c", _backward)
