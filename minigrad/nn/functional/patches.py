"""Cutting images into the patches that a sliding window covers, and adding patches back into images.

These are the two halves of the im2col method that `convolution.py` uses, so the convolutions call `to_patches` and
`from_patches` too. Each is the transpose of the other, and so also its derivative.
"""

from __future__ import annotations

import math

from minigrad.core import Tensor, apply
from minigrad.core.errors import ShapeError
from minigrad.nn.functional.windows import Sizes, Window, padded, per_axis, require_images
from minigrad.ops.axes import ShapeLike, along
from minigrad.ops.data_movement import JOIN
from minigrad.ops.joining import stack
from minigrad.ops.operands import TensorLike, as_tensor

__all__ = ["fold", "unfold"]


def to_patches(x: Tensor, window: Window, positions: Sizes) -> Tensor:
    """Return what lies under the window at each of its `positions`, for an `x` that is already padded.

    The result has the shape `(..., elements of the window, *positions)`.
    """
    return stack([x[key] for key in window.keys(positions)], -len(positions) - 1)


def from_patches(patches: Tensor, window: Window, sizes: Sizes) -> Tensor:
    """Add patches of shape `(..., elements of the window, *positions)` into zeros of shape `(..., *sizes)`."""
    window_axis = patches.ndim - len(sizes) - 1
    keys = window.keys(patches.shape[window_axis + 1 :])
    # Each element of the window contributes one part. `JOIN` starts from zeros and does `out[key] += part` for each.
    parts = [patches[along(window_axis, i)] for i in range(len(keys))]
    return apply(JOIN, *parts, keys=keys, shape=(*patches.shape[:window_axis], *sizes), add=True)


def _window_and_widths(
    kernel_size: ShapeLike, dilation: ShapeLike, padding: ShapeLike, stride: ShapeLike
) -> tuple[Window, list[tuple[int, int]]]:
    """Check the settings of `unfold` or `fold`. Return the window, and the padding `(before, after)` of each axis."""
    window = Window(
        per_axis("kernel_size", kernel_size, 2), per_axis("stride", stride, 2), per_axis("dilation", dilation, 2)
    )
    return window, [(amount, amount) for amount in per_axis("padding", padding, 2, least=0)]


def _tiles(window: Window, positions: Sizes, sizes: Sizes) -> bool:
    """Return whether the patches lie side by side and fill the image, as those of a vision transformer do.

    One transpose then moves all the pixels, which is quicker than a slice for each element of the window. The
    caller copies the transpose, so that its result never shares memory with its input.
    """
    covered = tuple(count * size for count, size in zip(positions, window.kernel))
    return window.kernel == window.stride == window.span and covered == sizes


def unfold(
    input: TensorLike, kernel_size: ShapeLike, dilation: ShapeLike = 1, padding: ShapeLike = 0, stride: ShapeLike = 1
) -> Tensor:
    r"""Slide a window over images, and return each patch that it covers as a column.

    $$
    y_{(c, u, v), \, (i, j)} = x_{c, \; s i + d u - p, \; s j + d v - p}
    $$

    Here $(u, v)$ is an element of the window and $(i, j)$ is a position of the window. Each group of indices is
    flattened in row-major order. A convolution is then a matrix product of the flattened filters with these columns.

    Args:
        input: The images $x$.
        kernel_size: The height and width of the window. Like each setting below, it is one number or a pair.
        dilation: The distance $d$ between neighbouring elements of the window.
        padding: The number $p$ of zeros that are added on each side.
        stride: The distance $s$ from one position of the window to the next.

    Shapes:
        - Input: `(batch, channels, height, width)`, or the same without the batch.
        - Output: `(batch, channels * kernel height * kernel width, positions)`.

    Examples:
        >>> image = mg.arange(6).reshape(1, 2, 3)
        >>> F.unfold(image, 2).T.tolist()  # a row for each patch
        [[0, 1, 3, 4], [1, 2, 4, 5]]
    """
    x = as_tensor(input)
    require_images("unfold", x, 2)
    window, widths = _window_and_widths(kernel_size, dilation, padding, stride)
    positions = window.positions("unfold", x.shape, widths)
    x = padded(x, widths)
    if _tiles(window, positions, x.shape[-2:]):
        blocks = x.reshape(*x.shape[:-2], positions[0], window.kernel[0], positions[1], window.kernel[1])
        patches = blocks.transpose(*range(x.ndim - 2), -3, -1, -4, -2).copy()
    else:
        patches = to_patches(x, window, positions)
    return patches.reshape(*x.shape[:-3], x.shape[-3] * math.prod(window.kernel), math.prod(positions))


def fold(
    input: TensorLike,
    output_size: ShapeLike,
    kernel_size: ShapeLike,
    dilation: ShapeLike = 1,
    padding: ShapeLike = 0,
    stride: ShapeLike = 1,
) -> Tensor:
    r"""Put each column back as a patch of an image, at the place from which `F.unfold` would take it.

    $$
    y_{c, m, n} = \sum_{s i + d u - p = m} \; \sum_{s j + d v - p = n} x_{(c, u, v), \, (i, j)}
    $$

    Patches that overlap are added up. So this undoes `F.unfold` only if the patches cover each pixel exactly once.

    Args:
        input: The columns $x$.
        output_size: The height and width of the images. Like each setting below, it is one number or a pair.
        kernel_size: The height and width of the window.
        dilation: The distance $d$ between neighbouring elements of the window.
        padding: The number $p$ of pixels on each side that the patches cover but the result leaves out.
        stride: The distance $s$ from one position of the window to the next.

    Shapes:
        - Input: `(batch, channels * kernel height * kernel width, positions)`, or the same without the batch.
        - Output: `(batch, channels, *output_size)`.

    Examples:
        Both patches cover the middle column.

        >>> F.fold(mg.ones((4, 2)), output_size=(2, 3), kernel_size=2).tolist()
        [[[1.0, 2.0, 1.0], [1.0, 2.0, 1.0]]]
    """
    x = as_tensor(input)
    sizes = per_axis("output_size", output_size, 2)
    window, widths = _window_and_widths(kernel_size, dilation, padding, stride)
    positions = window.positions("fold", sizes, widths)
    elements = math.prod(window.kernel)
    if x.ndim not in (2, 3) or x.shape[-2] % elements or x.shape[-1] != math.prod(positions):
        raise ShapeError(
            f"fold needs (batch, channels * {elements}, {math.prod(positions)}) for a window of size {window.kernel} "
            f"that takes {positions} positions in an image of size {sizes}, but got shape {x.shape}.",
            "Give fold the same settings as unfold, and the size of the image that was unfolded.",
        )
    batch_and_channels = (*x.shape[:-2], x.shape[-2] // elements)
    padded_sizes = tuple(before + size + after for size, (before, after) in zip(sizes, widths))
    if _tiles(window, positions, padded_sizes):
        patches = x.reshape(*batch_and_channels, *window.kernel, *positions)
        blocks = patches.transpose(*range(x.ndim - 1), -2, -4, -1, -3).copy()
        images = blocks.reshape(*batch_and_channels, *padded_sizes)
    else:
        images = from_patches(x.reshape(*batch_and_channels, elements, *positions), window, padded_sizes)
    kept = (slice(before, before + size) for size, (before, _) in zip(sizes, widths))
    return images[(..., *kept)]
