"""The basic layers: linear layers, reshaping, dropout and embeddings.

Each class holds its settings and weights, and leaves most of the computation to `nn.functional`.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Self

from minigrad import random
from minigrad.autodiff.models import Parameter
from minigrad.core import DeviceLike, DTypeLike, Tensor
from minigrad.core.errors import ShapeError
from minigrad.nn import functional as F
from minigrad.nn.init import default_parameter
from minigrad.nn.module import Module
from minigrad.ops.axes import advises_on_dim, as_shape, integers, one_axis
from minigrad.ops.operands import TensorLike, as_tensor, promote

__all__ = ["Dropout", "Dropout2d", "Embedding", "Flatten", "Identity", "Linear", "Unflatten"]


class Linear(Module):
    r"""A fully connected layer, which multiplies the last axis of its input by a matrix and adds a bias.

    $$
    y = x W^T + b
    $$

    The weight and the bias start uniformly distributed between $-1 / \sqrt{n}$ and $1 / \sqrt{n}$, where $n$ is
    `in_features`.

    Args:
        in_features: The size of the input's last axis.
        out_features: The size of the output's last axis.
        bias: Whether the layer learns a bias $b$.
        device: The device that holds the weights. By default it is the CPU.
        dtype: The float dtype of the weights. By default it is `mg.get_default_dtype()`.

    Shapes:
        - Input: `(..., in_features)`.
        - Output: `(..., out_features)`.

    Attributes:
        weight: $W$, of shape `(out_features, in_features)`.
        bias: $b$, of shape `(out_features,)`, or `None`.

    Examples:
        >>> nn.Linear(3, 2)(mg.ones((5, 3))).shape
        (5, 2)
        >>> layer = nn.Linear(2, 1)
        >>> _ = layer.load_state_dict({"weight": [[1, 10]], "bias": [100]})
        >>> layer(mg.tensor([2.0, 3.0])).tolist()
        [132.0]
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: DeviceLike | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        self.in_features, self.out_features = as_shape((in_features, out_features))
        self.weight = default_parameter((out_features, in_features), in_features, device, dtype)
        self.bias = default_parameter((out_features,), in_features, device, dtype) if bias else None

    def forward(self, x: TensorLike) -> Tensor:
        return F.linear(x, self.weight, self.bias)

    def extra_repr(self) -> str:
        sizes = f"{self.in_features}, {self.out_features}"
        return f"{sizes}, bias=False" if self.bias is None else sizes


class Flatten(Module):
    r"""Merges a range of axes into one. By default it merges all the axes after the batch axis.

    The elements keep their order, with the last axis varying fastest. So when two axes of sizes $H$ and $W$ are merged:

    $$
    y_{n, \, i W + j} = x_{n, i, j}
    $$

    Args:
        start_axis: The first axis to merge.
        end_axis: The last axis to merge, which is included.

    Shapes:
        - Input: `(*before, *merged, *after)`, where `merged` runs from `start_axis` to `end_axis`.
        - Output: `(*before, prod(merged), *after)`.

    Examples:
        >>> nn.Flatten()(mg.ones((8, 3, 4, 5))).shape
        (8, 60)
    """

    @advises_on_dim
    def __init__(self, start_axis: int = 1, end_axis: int = -1) -> None:
        self.start_axis = start_axis
        self.end_axis = end_axis

    def forward(self, x: TensorLike) -> Tensor:
        x = as_tensor(x)
        start = one_axis("Flatten", self.start_axis, x.shape)
        end = one_axis("Flatten", self.end_axis, x.shape)
        if start > end:
            raise ShapeError(f"Flatten's start_axis {start} comes after its end_axis {end} in shape {x.shape}.")
        return x.reshape(*x.shape[:start], math.prod(x.shape[start : end + 1]), *x.shape[end + 1 :])


class Unflatten(Module):
    r"""Splits one axis into several, which undoes `nn.Flatten`.

    The elements keep their order. So when an axis is split into two of sizes $H$ and $W$:

    $$
    y_{n, i, j} = x_{n, \, i W + j}
    $$

    Args:
        axis: The axis to split.
        unflattened_size: The sizes of the new axes, whose product must be the size of `axis`. One of them may be -1,
            and is then worked out from the others.

    Shapes:
        - Input: `(*before, size, *after)`, where `size` is that of `axis`.
        - Output: `(*before, *unflattened_size, *after)`.

    Examples:
        >>> nn.Unflatten(1, (2, -1))(mg.ones((5, 6))).shape
        (5, 2, 3)
    """

    @advises_on_dim
    def __init__(self, axis: int, unflattened_size: Sequence[int]) -> None:
        sizes = integers(unflattened_size, "unflattened_size")
        if not sizes or min(sizes) < -1 or sizes.count(-1) > 1:
            raise ShapeError(f"Unflatten needs one or more sizes, of which only one may be -1, but got {sizes}.")
        self.axis = axis
        self.unflattened_size = sizes

    def forward(self, x: TensorLike) -> Tensor:
        x = as_tensor(x)
        axis = one_axis("Unflatten", self.axis, x.shape)
        known_product = abs(math.prod(self.unflattened_size))  # `abs` takes a -1 out of the product
        sizes = [x.shape[axis] // max(known_product, 1) if size == -1 else size for size in self.unflattened_size]
        if math.prod(sizes) != x.shape[axis]:
            raise ShapeError(f"Unflatten cannot split axis {axis} of shape {x.shape} into {self.unflattened_size}.")
        return x.reshape(*x.shape[:axis], *sizes, *x.shape[axis + 1 :])


class Dropout(Module):
    r"""Zeroes random elements during training, so that a network cannot rely on any single feature.

    Each call draws anew, and independently for each element:

    $$
    y = \begin{cases} 0 & \text{with probability } p \\ x / (1 - p) & \text{otherwise} \end{cases}
    $$

    Dividing by $1 - p$ keeps the expected value of each element as it was. So after `eval()` the layer can simply
    return its input.

    Args:
        p: The probability $p$ that an element is zeroed, from 0 to 1.
        inplace: Accepted so that PyTorch code runs unchanged. It has no effect.

    Shapes:
        - Input: any shape.
        - Output: the same shape as the input.

    Examples:
        >>> dropout = nn.Dropout(0.5)
        >>> sorted(set(dropout(mg.ones(100)).tolist()))
        [0.0, 2.0]
        >>> dropout.eval()(mg.ones(3))
        tensor([1., 1., 1.])

    References:
        Srivastava, Hinton, Krizhevsky, Sutskever and Salakhutdinov (2014), "Dropout: A Simple Way to Prevent Neural
        Networks from Overfitting".
    """

    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        if not 0 <= p <= 1:
            raise ValueError(f"{type(self).__name__}'s p is a probability, between 0 and 1, but got {p}.")
        self.p = p

    def forward(self, x: TensorLike) -> Tensor:
        return F.dropout(x, self.p, self.training)


class Dropout2d(Dropout):
    r"""Zeroes whole channels of images at random during training.

    Neighbouring pixels hold nearly the same information, so dropping single pixels hides little. This layer draws once
    for each example $n$ and channel $c$, and treats all the pixels $(i, j)$ of that channel alike:

    $$
    y_{n,c,i,j} = \frac{m_{n,c}}{1 - p} \, x_{n,c,i,j}, \qquad
    m_{n,c} = \begin{cases} 0 & \text{with probability } p \\ 1 & \text{otherwise} \end{cases}
    $$

    After `eval()` the layer returns its input.

    Args:
        p: The probability $p$ that a channel is zeroed, from 0 to 1.
        inplace: Accepted so that PyTorch code runs unchanged. It has no effect.

    Shapes:
        - Input: `(batch, channels, height, width)` or `(batch, channels, length)`.
        - Output: the same shape as the input.

    Examples:
        >>> y = nn.Dropout2d(0.5)(mg.ones((1, 100, 2, 2)))
        >>> sorted(set(y.sum((2, 3)).ravel().tolist()))  # a channel's four pixels are all 0 or all 2
        [0.0, 8.0]

    References:
        Tompson, Goroshin, Jain, LeCun and Bregler (2015), "Efficient Object Localization Using Convolutional Networks".
    """

    def forward(self, x: TensorLike) -> Tensor:
        return F.dropout2d(x, self.p, self.training)


class Identity(Module):
    """Returns its input as a tensor. It accepts any settings, so it can replace a layer that is to be left out.

    $$
    y = x
    $$

    Args:
        *args: Ignored.
        **kwargs: Ignored.

    Shapes:
        - Input: any shape.
        - Output: the same shape as the input.

    Examples:
        >>> nn.Identity(64, eps=0.1)(mg.tensor([1.0, 2.0]))
        tensor([1., 2.])
    """

    def __init__(self, *args: object, **kwargs: object) -> None:
        pass

    def forward(self, x: TensorLike) -> Tensor:
        return as_tensor(x)


class Embedding(Module):
    r"""A table of learnt vectors that is looked up by integers, such as the ids of words.

    Each integer $x_i$ of the input is replaced by that row of the table $W$:

    $$
    y_{i,j} = W_{x_i, \, j}
    $$

    The table starts as draws from the standard normal distribution.

    Args:
        num_embeddings: The number of rows. The input's integers run from 0 to `num_embeddings - 1`.
        embedding_dim: The size of each vector.
        padding_idx: The id that pads short sequences, if any. Its row starts as zeros and gets no gradient.
        device: The device that holds the weights. By default it is the CPU.
        dtype: The float dtype of the weights. By default it is `mg.get_default_dtype()`.

    Shapes:
        - Input: integers of any shape, `(...)`.
        - Output: `(..., embedding_dim)`.

    Attributes:
        weight: $W$, of shape `(num_embeddings, embedding_dim)`.

    Examples:
        >>> table = nn.Embedding(10, 3, padding_idx=0)
        >>> vectors = table(mg.tensor([[4, 7], [2, 0]]))
        >>> vectors.shape, vectors[1, 1].tolist()
        ((2, 2, 3), [0.0, 0.0, 0.0])
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        *,
        device: DeviceLike | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        if padding_idx is not None and not -num_embeddings <= padding_idx < num_embeddings:
            raise ValueError(f"padding_idx {padding_idx} is not one of the {num_embeddings} rows.")
        self.num_embeddings = num_embeddings
        self.embedding_dim = embedding_dim
        self.padding_idx = padding_idx
        with random.drawing_once():
            table = random.normal((num_embeddings, embedding_dim), dtype=dtype, device=device)
        if padding_idx is not None:
            table[padding_idx] = 0
        self.weight = Parameter(table)

    @classmethod
    def from_pretrained(cls, embeddings: TensorLike, freeze: bool = True, padding_idx: int | None = None) -> Self:
        """Return a layer whose table is a copy of `embeddings`.

        Args:
            embeddings: The vectors, of shape `(num_embeddings, embedding_dim)`.
            freeze: Whether the vectors are kept out of training.
            padding_idx: The row that gets no gradient, if any. It is copied like the others, and is not zeroed.

        Examples:
            >>> nn.Embedding.from_pretrained([[1.0, 2.0], [3.0, 4.0]])(mg.tensor([1, 0])).tolist()
            [[3.0, 4.0], [1.0, 2.0]]
        """
        (table,) = promote(embeddings, floating=True)
        if table.ndim != 2:
            raise ShapeError(f"from_pretrained needs (num_embeddings, embedding_dim), but got shape {table.shape}.")
        # The layer starts with a table of no columns, so that making it uses up no random numbers.
        layer = cls(len(table), 0, padding_idx)
        weight = Parameter(table, requires_grad=not freeze)
        layer.embedding_dim = table.shape[1]
        layer.weight = weight
        return layer

    def forward(self, x: TensorLike) -> Tensor:
        return F.embedding(x, self.weight, self.padding_idx)
