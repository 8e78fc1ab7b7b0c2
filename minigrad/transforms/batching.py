"""`vmap`: running a function written for one example on a whole batch, with one rule for each family of ops.

A mapped tensor has one example's shape, and holds the stacked batch. Both go on the tape: a `grad`
inside `vmap` walks the examples' nodes, and one outside walks the batch's.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar, overload

import numpy as np

from minigrad.autodiff.models import ModuleBase
from minigrad.autodiff.multiple_outputs import put_all_on_tape
from minigrad.core import AbstractArray, Interpreter, Primitive, Tensor, apply, trees, using, wrap
from minigrad.core.errors import ShapeError, TapeError
from minigrad.core.slots import array_of, set_needs_grad
from minigrad.core.trees import Shell
from minigrad.core.wrappers import transformed
from minigrad.ops.axes import one_axis
from minigrad.ops.joining import stack
from minigrad.ops.operands import as_tensor
from minigrad.ops.views import broadcast_to, moveaxis
from minigrad.ops.writes import write

if TYPE_CHECKING:
    from minigrad.transforms.signatures import Derivative

R = TypeVar("R")
D = TypeVar("D", bound="Derivative[Any, Any, Any]")


class MappedArray(AbstractArray):
    """What a tensor holds while `vmap` maps over it."""

    is_mapped = True

    def __init__(self, batch: _Mapper, stacked: Tensor) -> None:
        self.batch, self.stacked = batch, stacked
        self.shape, self.ndim, self.dtype = stacked.shape[1:], stacked.ndim - 1, stacked.dtype
        self.size = math.prod(self.shape)

    def refuse(self) -> NoReturn:
        raise TapeError(
            "This tensor stands for every example of an mg.vmap, so it has no single value to read, to branch on "
            "or to store.",
            "Return it from the function; choose with mg.where, and set with x.at[i].set(v). "
            "Batch norm needs eval() here, unless each example has its own statistics, as in nn.Ensemble.",
        )


class _Mapper(Interpreter):
    """One running `vmap`. To the families' rules, it is a `Batch`."""

    observes_derivatives = is_mapping = True

    def __init__(self, size: int) -> None:
        self.size = size

    def apply(self, primitive: Primitive, inputs: tuple[Tensor, ...], attrs: dict[str, Any]) -> Any:
        if not any(map(self.maps, inputs)):
            return apply(primitive, *inputs, **attrs)
        out = (primitive.batch or primitive.family.batch)(self, primitive, *inputs, **attrs)
        data = tuple(MappedArray(self, x) for x in out) if type(out) is tuple else MappedArray(self, out)
        return put_all_on_tape(primitive, inputs, attrs, data)

    def looks_inside(self, inputs: tuple[Tensor, ...]) -> bool:
        return any(map(self.maps, inputs))

    def write(self, target: Tensor, values: Tensor, indices: Sequence[Tensor]) -> None:
        """Each example writes into its own row. An unmapped target has no rows, and refuses mapped values."""
        if not self.maps(target):
            return self.rest.write(target, values, indices)
        with using(interpreter=self.below, grad=False):
            rows = self.stacked(target)
            if indices:
                return write(rows, self.stacked(values), self.numbered(indices))
            return write(rows, broadcast_to(self.aligned(values, target.ndim), rows.shape))

    def per_example(self, draw: Callable[[tuple[int, ...]], Tensor]) -> Tensor:
        return self.wrap(self.rest.per_example(lambda sizes: draw((*sizes, self.size))))

    def wrap(self, stacked: Tensor) -> Tensor:
        """The mapped tensor whose examples are the rows of `stacked`."""
        return set_needs_grad(wrap(MappedArray(self, stacked), stacked.device), stacked.requires_grad)

    def maps(self, x: Tensor) -> bool:
        return type(data := array_of(x)) is MappedArray and data.batch is self

    def stacked(self, x: Tensor) -> Tensor:
        return array_of(x).stacked if self.maps(x) else broadcast_to(x, (self.size, *x.shape))

    def aligned(self, x: Tensor, ndim: int) -> Tensor:
        if not self.maps(x):
            return x
        return (
            self.stacked(x) if x.ndim == ndim else self.stacked(x).reshape(self.size, *[1] * (ndim - x.ndim), *x.shape)
        )

    def numbered(self, indices: Sequence[Tensor]) -> list[Tensor]:
        stacked = [self.stacked(index) for index in indices]
        numbers = np.arange(self.size).reshape(self.size, *[1] * indices[0].ndim)
        return [broadcast_to(as_tensor(numbers, device=indices[0].device), stacked[0].shape), *stacked]

    def by_definition(self, op: Primitive, *inputs: Tensor, **attrs: Any) -> Tensor:
        with using(interpreter=self):
            out = op.definition(*inputs, **attrs)
        return self.stacked(out)

    def one_by_one(self, op: Primitive, *inputs: Tensor, **attrs: Any) -> Any:
        rows = [[self.stacked(x)[i] if self.maps(x) else x for x in inputs] for i in range(self.size)]
        return trees.map(lambda *results: stack(results), *(apply(op, *row, **attrs) for row in rows))


# The arguments go unchecked, since an array may be given where `f` gets a tensor.
@overload
def vmap(f: D, in_axes: Any = 0, out_axes: Any = 0) -> D: ...
@overload
def vmap(f: Callable[..., R], in_axes: Any = 0, out_axes: Any = 0) -> Callable[..., R]: ...
def vmap(f: Callable[..., Any], in_axes: Any = 0, out_axes: Any = 0) -> Callable[..., Any]:
    """Turn a function of one example into one of a batch, with no Python loop.

    `in_axes` says which axis of each argument holds the examples: one integer, or one entry for each
    argument, with `None` for an argument that all share. Keyword arguments are shared. Random draws
    differ from example to example. The gradients of each example, for a module:

    >>> model, x = nn.Linear(3, 1), mg.ones((8, 3))
    >>> mg.vmap(mg.grad(lambda m, row: m(row).sum()), in_axes=(None, 0))(model, x)[model.weight].shape
    (8, 1, 3)
    """

    def mapped(*args: Any, **kwargs: Any) -> Any:
        if isinstance(in_axes, (list, tuple)) and len(in_axes) != len(args):
            raise ValueError(f"vmap got in_axes for {len(in_axes)} arguments, but was called with {len(args)}.")
        stacks = map_axes(_examples_first, in_axes, args)
        sizes = [len(leaf.tensor) for leaf in trees.leaves(stacks) if isinstance(leaf, _Stack)]
        if len(set(sizes)) != 1:
            raise ShapeError(
                f"vmap needs mapped axes of one size, but they have the sizes {sizes}.",
                "Set in_axes to None for an argument that all the examples share.",
            )
        batch = _Mapper(sizes[0])
        examples = [
            trees.map(lambda leaf: batch.wrap(leaf.tensor) if isinstance(leaf, _Stack) else leaf, nest)
            if any(isinstance(leaf, _Stack) for leaf in trees.leaves(nest))
            else original
            for nest, original in zip(stacks, args)
        ]
        with batch:
            result = f(*examples, **kwargs)

        def unwrap(leaf: Any, axis: int | None) -> Any:
            if axis is None:
                if isinstance(leaf, Tensor) and batch.maps(leaf):
                    raise ShapeError("vmap got out_axes=None for a result that differs from example to example.")
                return leaf
            return moveaxis(batch.stacked(as_tensor(leaf)), 0, axis).copy()

        return map_axes(unwrap, out_axes, result)

    return transformed(mapped, vmap, f, in_axes, out_axes)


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


def map_axes(function: Callable[[Any, int | None], Any], axes: Any, tree: Any) -> Any:
    """Apply `function(leaf, axis)`. `axes` is nested as `tree` is, but may stop short of the leaves."""
    if axes is None or isinstance(axes, int):
        return trees.map(lambda leaf: function(leaf, axes), tree, is_leaf=trees.is_settings if axes is None else None)
    try:
        shell, children = trees.split(tree) or (Shell(type(tree), ()), ())
        pairs = list(zip(trees.children_like(shell, axes), children))
    except ValueError:
        cure = "Use integers and None, nested as it is."
        raise ValueError(f"vmap's axes {axes!r} do not fit a {type(tree).__name__}. {cure}") from None
    return trees.join(shell, [map_axes(function, *pair) for pair in pairs])
