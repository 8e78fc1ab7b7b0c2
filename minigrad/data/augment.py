"""Data augmentation: random changes to training images, so that a model sees more variety and overfits less.

Each function takes a whole batch, and makes a separate random draw for each image. The functions consist of tensor ops,
so `mg.jit` compiles them into a training step. The first axis of `images` is the batch, and the last two axes are the
height and the width.

Examples:
    >>> images = mg.data.augment.random_flip(mg.data.augment.random_crop(mg.ones((8, 3, 32, 32)), 32, padding=4))
    >>> mg.data.augment.normalize(images, (0.49, 0.48, 0.45), (0.25, 0.24, 0.26)).shape
    (8, 3, 32, 32)
"""

from __future__ import annotations

import math
import operator

import numpy as np

from minigrad import random
from minigrad.core import Tensor
from minigrad.core.errors import DTypeError, LabelError, ShapeError
from minigrad.ops.axes import advises_on_dim, as_shape, one_axis
from minigrad.ops.checks import check_range
from minigrad.ops.joining import concatenate
from minigrad.ops.logic import where
from minigrad.ops.operands import TensorLike, as_tensor, promote
from minigrad.ops.ordering import flip
from minigrad.ops.repeats import pad
from minigrad.ops.views import moveaxis

__all__ = ["mixup", "normalize", "random_crop", "random_flip"]


def _batch(name: str, images: TensorLike, min_ndim: int) -> Tensor:
    """Return `images` as a tensor, after checking that it has enough axes. `name` is the caller's, for the message."""
    x = as_tensor(images)
    if x.ndim < min_ndim:
        raise ShapeError(
            f"{name} takes a batch of images, but got shape {x.shape}.", "For a single image, pass image[None]."
        )
    return x


def _per_image(values: Tensor, like: Tensor) -> Tensor:
    """Reshape a vector with one value for each image, so that it broadcasts against the batch `like`."""
    return values.reshape(len(like), *[1] * (like.ndim - 1))


def random_crop(images: TensorLike, size: int | tuple[int, int], padding: int = 0) -> Tensor:
    """Cut a window out of each image, at a random position that is drawn separately for each.

    Args:
        images: The batch of images.
        size: The side of a square window, or the window's `(height, width)`.
        padding: How many zeros are added on each side of an image before the window is cut out.

    Shapes:
        - Input: `(batch, ..., image_height, image_width)`.
        - Output: `(batch, ..., height, width)`.

    Examples:
        >>> mg.data.augment.random_crop(mg.ones((2, 3, 8, 8)), (4, 6), padding=1).shape
        (2, 3, 4, 6)
    """
    x = _batch("random_crop", images, 3)
    window = as_shape(size)
    padding = operator.index(padding)
    if len(window) > 2 or min(window, default=0) < 1 or padding < 0:
        raise ValueError(f"random_crop needs one or two sizes above 0 and padding of 0 or more: {size} and {padding}.")
    window = (window[0], window[-1])
    padded_size = tuple(length + 2 * padding for length in x.shape[-2:])
    if window[0] > padded_size[0] or window[1] > padded_size[1]:
        raise ShapeError(
            f"A crop of {window} does not fit into images of {x.shape[-2:]} with a padding of {padding}.",
            "The height and the width must be the last two axes.",
        )
    # For each image, these hold the indices of the window's rows and columns: a random start plus 0, 1, 2, ...
    rows, columns = (
        random.integers(0, whole - part + 1, (len(x), 1), device=x.device) + np.arange(part)
        for whole, part in zip(padded_size, window)
    )
    padded = pad(x, [(0, 0)] * (x.ndim - 2) + [(padding, padding)] * 2) if padding else x
    crops = padded[np.arange(len(x))[:, None, None], ..., rows[:, :, None], columns[:, None, :]]
    # The indexing has put the window's axes before the channels, so they are moved back to the end.
    return moveaxis(crops, (1, 2), (-2, -1))


@advises_on_dim
def random_flip(images: TensorLike, p: float = 0.5, axis: int = -1) -> Tensor:
    """Mirror each image with probability `p`.

    Args:
        images: The batch of images.
        p: The probability that an image is mirrored.
        axis: The axis to reverse. The default mirrors left to right, and -2 turns an image upside down.

    Examples:
        >>> mg.data.augment.random_flip([[[1, 2, 3]]], p=1.0).tolist()
        [[[3, 2, 1]]]
    """
    x = _batch("random_flip", images, 2)
    axis = one_axis("random_flip", axis, x.shape)
    if axis == 0:
        raise ValueError("random_flip cannot flip axis 0, which is the batch. Use axis=-1 or axis=-2.")
    is_flipped = random.bernoulli(p, len(x), dtype="bool", device=x.device)
    return where(_per_image(is_flipped, x), flip(x, axis), x)


def normalize(images: TensorLike, mean: TensorLike, std: TensorLike) -> Tensor:
    """Return `(images - mean) / std`, which standardises each channel.

    Args:
        images: The batch of images, with the channels on axis 1.
        mean: One number, or one for each channel.
        std: The standard deviation: one number, or one for each channel. It must be finite and above 0.

    Examples:
        >>> mg.data.augment.normalize([[3.0, 10.0]], mean=[1, 2], std=[2, 4]).tolist()
        [[1.0, 2.0]]
    """
    (x,) = promote(_batch("normalize", images, 2), floating=True)

    def per_channel(name: str, values: TensorLike) -> Tensor:
        tensor = as_tensor(values, x.dtype, x.device)
        if tensor.shape not in ((), (1,), x.shape[1:2]):
            raise ShapeError(
                f"{name} has shape {tensor.shape}, but images of shape {x.shape} have {x.shape[1]} channels.",
                "Give one number for each channel, and images of shape (batch, channels, height, width).",
            )
        return tensor.reshape(tensor.size, *[1] * (x.ndim - 2))

    def refuse(bad: float) -> Exception:
        return ValueError(f"normalize divides by std, so it must be finite and above 0, but got {bad}.")

    limits = np.finfo(x.dtype)
    scale = check_range(per_channel("std", std), float(limits.tiny), float(limits.max), refuse)
    return (x - per_channel("mean", mean)) / scale


def mixup(
    images: TensorLike, labels: TensorLike, alpha: float = 1.0, num_classes: int | None = None
) -> tuple[Tensor, Tensor]:
    r"""Blend each image and its label with the image and label before it in the batch.

    $$
    x'_i = \lambda_i x_i + (1 - \lambda_i) x_{i-1}, \quad y'_i = \lambda_i y_i + (1 - \lambda_i) y_{i-1}
    $$

    Each $\lambda_i$ is drawn from the distribution $\mathrm{Beta}(\alpha, \alpha)$. The first image is blended with the
    last.

    Args:
        images: The batch of images $x$.
        labels: The labels $y$. Integer labels are turned into class probabilities, which `F.cross_entropy` accepts.
            Float labels are blended as they are.
        alpha: $\alpha$. Near 0, each blend is almost all one image. At 1, every proportion is equally likely.
        num_classes: The number of classes, which integer labels need.

    Returns:
        The blended images and the blended labels.

    Examples:
        >>> images, labels = mg.data.augment.mixup(mg.ones((4, 1, 8, 8)), [0, 2, 1, 1], num_classes=3)
        >>> labels.shape
        (4, 3)

    References:
        Zhang, Cisse, Dauphin and Lopez-Paz (2018), "mixup: Beyond Empirical Risk Minimization".
    """
    (x,) = promote(_batch("mixup", images, 1), floating=True)
    y = as_tensor(labels, device=x.device)
    if y.shape[:1] != x.shape[:1]:
        raise ShapeError(f"mixup needs a label for each of the {len(x)} images, but the labels have shape {y.shape}.")
    if y.dtype.kind != "f":
        y = _one_hot(y, num_classes).astype(x.dtype)
    elif num_classes is not None and y.shape[1:2] != (num_classes,):
        raise ShapeError(f"Float labels of shape {y.shape} are not {num_classes} classes.", "Make class labels ints.")
    if isinstance(alpha, (int, float)) and not 0 < alpha < math.inf:
        raise ValueError(f"alpha must be finite and above 0, but got {alpha}. For no mixing, leave mixup out.")
    shares = random.beta(alpha, alpha, len(x), dtype="float64", device=x.device)

    def blend(values: Tensor) -> Tensor:
        share = _per_image(shares.astype(values.dtype), values)
        return share * values + (1 - share) * concatenate([values[-1:], values[:-1]])

    return blend(x), blend(y)


def _one_hot(labels: Tensor, num_classes: int | None) -> Tensor:
    """Return a bool matrix with a row for each label, which is true in that label's column."""
    if num_classes is None or labels.ndim != 1:
        raise DTypeError(
            "mixup can blend integer labels only as classes, one for each image.",
            "Pass num_classes=, or make the labels floats.",
        )

    def refuse(bad: int) -> Exception:
        return LabelError(f"mixup got the label {bad}, but {num_classes} classes go from 0 to {num_classes - 1}.")

    last = operator.index(num_classes) - 1
    return check_range(labels.astype("int64"), 0, last, refuse)[:, None] == np.arange(num_classes)
