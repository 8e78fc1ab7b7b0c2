"""Joining the tensors of a tree into one vector, and splitting the vector again.

The user's function works on a tree, such as `{"position": ..., "velocity": ...}`. The solvers work on one vector.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from minigrad.core import Device, Tensor, float64, trees
from minigrad.core.dtypes import DType
from minigrad.core.errors import ShapeError
from minigrad.core.slots import is_weak_scalar, set_weak_scalar
from minigrad.core.trees import Tree
from minigrad.ops.joining import concatenate
from minigrad.ops.operands import Proxy, TensorLike, as_tensor, common_dtype, scalar


def as_exact_tensor(value: TensorLike) -> Tensor:
    """Return `value` as a tensor. A Python number becomes a weak scalar, so that it is not rounded to float32."""
    is_number = type(value) in (int, float) or (isinstance(value, Proxy) and value.is_number)
    return scalar(value, float64) if is_number else as_tensor(value)


def float_dtype_of(tensors: Sequence[Tensor]) -> DType:
    """Return the float dtype to compute in: the widest among the tensors, or the default if they are only numbers."""
    return common_dtype([0.0, *(x for x in tensors if not is_weak_scalar(x))])


def join(tensors: Sequence[Tensor], dtype: DType, device: Device) -> Tensor:
    """Return one vector with the elements of all the tensors."""
    parts = [as_tensor(x, dtype, device) for x in tensors]
    parts = [x if x.ndim == 1 else set_weak_scalar(x.reshape(-1), False) for x in parts]
    return parts[0] if len(parts) == 1 else concatenate(parts)


class TreeLayout:
    """The nesting and the shapes of a tree, which say where each of its leaves lies in the vector.

    Args:
        name: The name of the solver's argument, for errors.
        tree: A tensor, an array, a number, or a tree of those.

    Attributes:
        tree: The same tree, with a tensor for each leaf.
        leaves: Those tensors, in their order in the vector.
    """

    def __init__(self, name: str, tree: Tree) -> None:
        self.tree = trees.map(as_exact_tensor, tree)
        self.leaves, self._structure = trees.flatten(self.tree)
        self._shapes = [leaf.shape for leaf in self.leaves]
        self._name = name
        self.size = sum(leaf.size for leaf in self.leaves)
        if not self.size:
            raise ShapeError(f"{name} has no elements, so there is nothing to solve for.")

    def split(self, vector: Tensor) -> Tree:
        """Return the tree for a vector. For a stack of vectors, each leaf is a stack too."""
        leaves = []
        start = 0
        for shape in self._shapes:
            size = math.prod(shape)
            part = vector if size == self.size else vector[..., start : start + size]
            leaves.append(part if len(shape) == 1 else part.reshape(vector.shape[:-1] + shape))
            start += size
        return trees.unflatten(self._structure, leaves)

    def leaves_of(self, other: Tree, other_name: str) -> list[Tensor]:
        """Return the leaves of another tree, which must be nested and shaped as this one is."""
        leaves: list[Tensor] = []
        found: list[TensorLike] = []
        try:
            trees.map(lambda own, leaf: found.append(leaf), self.tree, other)
        except ValueError as error:
            raise TypeError(
                f"{other_name} must be nested as {self._name} is. {error} A list counts as a tree of separate "
                f"values. To make {self._name} one vector, write mg.tensor({self._name})."
            ) from None
        for shape, leaf in zip(self._shapes, map(as_exact_tensor, found)):
            if leaf.shape != shape:
                raise ShapeError(f"{other_name} has shape {leaf.shape} where {self._name} has shape {shape}.")
            leaves.append(leaf)
        return leaves
