"""`vmap`: running a function written for one example on a whole batch, with one rule for each family of ops.

A mapped tensor has one example's shape, and holds the stacked batch. Both go on the tape: a `grad`
inside `vmap` walks the examples' nodes, and one outside walks the batch's.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from minigrad.autodiff.models import ModuleBase
from minigrad.core import trees
from minigrad.core.errors import ShapeError
from minigrad.core.modes import Batched, mode, using
from minigrad.core.primitive import Family, Primitive, apply
from minigrad.core.tensors import Tensor, wrap
from minigrad.core.trees import Shell
from minigrad.ops.axes import one_axis
from minigrad.ops.joining import stack
from minigrad.ops.operands import as_tensor
from minigrad.ops.views import BROADCAST, broadcast_to, moveaxis


class _Batch:
    """Implements `minigrad.core.modes.Batch`."""

    def __init__(self, size: int) -> None:
        self.size = size

    def wrap(self, stacked: Tensor) -> Tensor:
        example = wrap(Batched(self, stacked), stacked.device)
        example._requires_grad = stacked._requires_grad
        return example

    def maps(self, x: Tensor) -> bool:
        return type(x._data) is Batched and x._data.batch is self

    def stacked(self, x: Tensor) -> Tensor:
        """`x` with the batch as its first axis."""
        return x._data.stacked if self.maps(x) else broadcast_to(x, (self.size, *x.shape))

    def _aligned(self, x: Tensor, ndim: int) -> Tensor:
        """`x` in a shape that broadcasts against a stack of examples that have `ndim` axes."""
        if not self.maps(x):
            return x
        return (
            self.stacked(x) if x.ndim == ndim else self.stacked(x).reshape(self.size, *[1] * (ndim - x.ndim), *x.shape)
        )

    def _with_example_numbers(self, indices: Sequence[Tensor]) -> list[Tensor]:
        stacked = [self.stacked(index) for index in indices]
        numbers = np.arange(self.size).reshape(self.size, *[1] * indices[0].ndim)
        return [broadcast_to(as_tensor(numbers, device=indices[0].device), stacked[0].shape), *stacked]

    def _shifted(self, attrs: dict[str, Any]) -> dict[str, Any]:
        """The attributes of the same op with one more axis in front."""
        rules: dict[str, Callable[[Any], Any]] = {
            "axis": lambda axis: axis + 1 if isinstance(axis, int) else tuple(i + 1 for i in axis),
            "axes": lambda axes: (0, *(i + 1 for i in axes)),
            "shape": lambda shape: (self.size, *shape),
            "key": lambda key: (slice(None), *key),
            "keys": lambda keys: [(slice(None), *key) for key in keys],
        }
        return {name: rules[name](value) if name in rules else value for name, value in attrs.items()}

    def apply(self, primitive: Primitive, inputs: Sequence[Tensor], attrs: dict[str, Any]) -> Batched | None:
        if not any(map(self.maps, inputs)):
            return None
        family, (first, *rest), shifted = primitive.family, inputs, self._shifted(attrs)
        if family in (Family.ELEMENTWISE, Family.CONTRACTION, Family.MATRIX) or primitive is BROADCAST:
            ndim = len(attrs["shape"]) if primitive is BROADCAST else max(x.ndim for x in inputs)
            aligned = [self._aligned(x, ndim) for x in inputs]
            out = aligned[0] @ aligned[1] if family is Family.CONTRACTION else apply(primitive, *aligned, **shifted)
            out.device = attrs.get("device", out.device)
        elif family is Family.GATHER and not self.maps(first):
            out = apply(primitive, first, *map(self.stacked, rest))
        elif family in (Family.GATHER, Family.SCATTER):
            out = apply(primitive, self.stacked(first), *self._with_example_numbers(rest), **shifted)
        elif family not in (Family.FUSED, Family.OPAQUE) or "axis" in attrs:
            out = apply(primitive, *map(self.stacked, inputs), **shifted)
        elif primitive.expand is not None:
            out = self.stacked(primitive.expand(*inputs, **attrs))
        else:  # a user's own forward, which is written for one example
            rows = [[self.stacked(x)[i] if self.maps(x) else x for x in inputs] for i in range(self.size)]
            out = stack([apply(primitive, *row, **attrs) for row in rows])
        return Batched(self, out)


def vmap(f: Callable[..., Any], in_axes: Any = 0, out_axes: Any = 0) -> Callable[..., Any]:
    """Turn a function of one example into one of a batch, with no Python loop.

    `in_axes` says which axis of each argument holds the examples: one integer, or one entry for each
    argument, with `None` for an argument that all share. Keyword arguments are shared. Random draws
    differ from example to example. The gradients of each example, for a module:

    >>> model, x = nn.Linear(3, 1), mg.ones((8, 3))
    >>> mg.vmap(mg.grad(lambda m, row: m(row).sum()), in_axes=(None, 0))(model, x)[model.weight].shape
    (8, 1, 3)
    """

    @functools.wraps(f, updated=())
    def mapped(*args: Any, **kwargs: Any) -> Any:
        if isinstance(in_axes, (list, tuple)) and len(in_axes) != len(args):
            raise ValueError(f"vmap got in_axes for {len(in_axes)} arguments, but was called with {len(args)}.")
        stacks = _map_axes(_examples_first, in_axes, args)
        sizes = [len(leaf.tensor) for leaf in trees.leaves(stacks) if isinstance(leaf, _Stack)]
        if len(set(sizes)) != 1:
            raise ShapeError(
                f"vmap needs mapped axes of one size, but they have the sizes {sizes}.",
                "Set in_axes to None for an argument that all the examples share.",
            )
        batch = _Batch(sizes[0])
        examples = [
            trees.map(lambda leaf: batch.wrap(leaf.tensor) if isinstance(leaf, _Stack) else leaf, nest)
            if any(isinstance(leaf, _Stack) for leaf in trees.leaves(nest))
            else original
            for nest, original in zip(stacks, args)
        ]
        with using(batches=(*mode.batches, batch), transforms=mode.transforms + 1):
            result = f(*examples, **kwargs)

        def unwrap(leaf: Any, axis: int | None) -> Any:
            if axis is None:
                if isinstance(leaf, Tensor) and batch.maps(leaf):
                    raise ShapeError("vmap got out_axes=None for a result that differs from example to example.")
                return leaf
            return moveaxis(batch.stacked(as_tensor(leaf)), 0, axis).copy()

        return _map_axes(unwrap, out_axes, result)

    return mapped


class _Stack:
    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor


def _examples_first(leaf: Any, axis: int | None) -> Any:
    if axis is None:
        return leaf
    if isinstance(leaf, (ModuleBase, str)) or callable(leaf):
        raise TypeError(f"vmap cannot map over a {type(leaf).__name__}. Set its entry in in_axes to None.")
    tensor = as_tensor(leaf)
    return _Stack(moveaxis(tensor, one_axis("vmap", axis, tensor.shape), 0))


def _map_axes(function: Callable[[Any, int | None], Any], axes: Any, tree: Any) -> Any:
    """Apply `function(leaf, axis)`. `axes` is nested as `tree` is, but may stop short of the leaves."""
    if axes is None or isinstance(axes, int):
        return trees.map(lambda leaf: function(leaf, axes), tree, is_leaf=trees.is_settings if axes is None else None)
    try:
        shell, children = trees.split(tree) or (Shell(type(tree), ()), ())
        pairs = list(zip(trees.children_like(shell, axes), children))
    except ValueError:
        cure = "Use integers and None, nested as it is."
        raise ValueError(f"vmap's axes {axes!r} do not fit a {type(tree).__name__}. {cure}") from None
    return trees.join(shell, [_map_axes(function, *pair) for pair in pairs])
