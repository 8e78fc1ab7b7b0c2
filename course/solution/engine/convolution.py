"""Lab 8: convolution and pooling, built on an op that picks rows. Images are (batch, channels, height, width)."""

import numpy as np

from engine.nn import Module, Parameter, kaiming_normal
from engine.tensors import Primitive, Tensor, apply


def take(x: Tensor, indices: np.ndarray) -> Tensor:
    """Return `x[indices]`: the row of `x` at each index."""
    return apply(TAKE, x, indices=indices)


def scatter_add(rows: Tensor, indices: np.ndarray, length: int) -> Tensor:
    """Start from `length` rows of zeros, and add each of `rows` to the row that its index names."""
    return apply(SCATTER_ADD, rows, indices=indices, length=length)


def scatter_add_forward(rows: np.ndarray, indices: np.ndarray, length: int) -> np.ndarray:
    # BEGIN TASK 8.1
    total = np.zeros((length, *rows.shape[indices.ndim :]))
    np.add.at(total, indices, rows)
    return total
    # END TASK


def take_vjp(g: Tensor, out: Tensor, x: Tensor, indices: np.ndarray) -> tuple[Tensor]:
    # BEGIN TASK 8.1
    return (scatter_add(g, indices, x.shape[0]),)
    # END TASK


TAKE = Primitive("take", lambda x, indices: x[indices], take_vjp)
SCATTER_ADD = Primitive("scatter_add", scatter_add_forward, lambda g, out, rows, indices, length: (take(g, indices),))


def windows(x: Tensor, size: int, stride: int) -> Tensor:
    """Return the square windows of the images, in the shape (batch, channels, rows, columns, size, size)."""
    # BEGIN TASK 8.2
    positions = np.arange(x.data.size).reshape(x.shape)
    every_window = np.lib.stride_tricks.sliding_window_view(positions, (size, size), axis=(2, 3))
    return take(x.reshape((-1,)), every_window[:, :, ::stride, ::stride])
    # END TASK


def conv2d(x: Tensor, weight: Tensor, bias: Tensor, stride: int = 1) -> Tensor:
    """Apply filters of shape (filters, channels, size, size), and return (batch, filters, rows, columns)."""
    # BEGIN TASK 8.3
    filters, _, size, _ = weight.shape
    patches = windows(x, size, stride).transpose((0, 2, 3, 1, 4, 5))
    batch, rows, columns = patches.shape[:3]
    out = patches.reshape((batch * rows * columns, -1)) @ weight.reshape((filters, -1)).mT + bias
    return out.reshape((batch, rows, columns, filters)).transpose((0, 3, 1, 2))
    # END TASK


def max_pool2d(x: Tensor, size: int) -> Tensor:
    """Return the maximum of each window, at a stride of `size`. In a tie, the first maximum gets all the gradient."""
    # BEGIN TASK 8.4
    patches = windows(x, size, size)
    flat = patches.reshape((*patches.shape[:4], size * size))
    is_winner = np.eye(size * size)[flat.data.argmax(axis=-1)]
    return (flat * is_winner).sum(-1)
    # END TASK


class Conv2d(Module):
    def __init__(self, channels: int, filters: int, size: int, rng: np.random.Generator) -> None:
        self.weight = Parameter(kaiming_normal((filters, channels, size, size), rng))
        self.bias = Parameter(np.zeros(filters))

    def forward(self, x: Tensor) -> Tensor:
        return conv2d(x, self.weight, self.bias)
