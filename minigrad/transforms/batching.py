"""`vmap`, which runs a function that is written for one example on a whole batch.

The function runs only once, on **mapped** tensors. A mapped tensor reports the shape of one example, but holds all the
examples, **stacked** along a new first axis. An interpreter intercepts each op on such a tensor, and calls the op's
**batching rule**, which does the same job on the stack. Most ops share the batching rule of their family, in
`ops/families.py`. For `mg.vmap(lambda x: x.sum(0))` on a tensor of shape `(8, 3)`:

    the function sees               what really runs
    x has shape (3,)                the stack has shape (8, 3)
    x.sum(0) has shape ()           stack.sum(1) has shape (8,)

Both columns are recorded on the tape. A `grad` inside `vmap` sweeps through the nodes of the left one, whose derivative
ops are mapped in turn, and so gets a gradient for each example. A `grad` outside sweeps through those of the right one.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar, overload

import numpy as np

from minigrad.autodiff.models import ModuleBase
from minigrad.autodiff.multiple_outputs import put_all_on_tape
from minigrad.core import AbstractArray, Attrs, Interpreter, Primitive, Tensor, apply, trees, using, wrap
from minigrad.core.errors import ShapeError, TapeError
from minigrad.core.recipes import Recipe, recipe_of, set_recipe
from minigrad.core.slots import array_of, set_needs_grad
from minigrad.core.trees import ContainerSpec, Tree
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
    """What a mapped tensor holds in place of an array. Its shape is that of one example.

    Attributes:
        batch: The running `vmap` that it belongs to.
        stacked: All the examples, along the first axis. Under nested `vmap`s, this tensor is itself mapped.
    """

    is_mapped = True

    def __init__(self, batch: BatchInterpreter, stacked: Tensor) -> None:
        self.batch = batch
        self.stacked = stacked
        self.shape, self.ndim, self.dtype = stacked.shape[1:], stacked.ndim - 1, stacked.dtype
        self.size = math.prod(self.shape)

    def refuse(self) -> NoReturn:
        raise TapeError(
            "This tensor stands for every example of an mg.vmap, so it has no single value to read, to branch on "
            "or to store.",
            "Return it from the function; choose with mg.where, and set with x.at[i].set(v). "
            "Batch norm needs eval() here, unless each example has its own statistics, as in nn.Ensemble.",
        )


class BatchInterpreter(Interpreter):
    """One running `vmap`, over `size` examples. It is also the `families.Batch` that each batching rule gets.

    Interpreters form a stack. `self.below` is the next one down, or `None`. `self.rest` is the same, with eager mode in
    place of `None`, so that a call can always be passed on to it.
    """

    observes_derivatives = True
    is_mapping = True

    def __init__(self, size: int) -> None:
        self.size = size

    def apply(self, primitive: Primitive, inputs: tuple[Tensor, ...], attrs: Attrs) -> Tensor | tuple[Tensor, ...]:
        """Apply the op to all the examples. If no input is mapped, it runs once and its result is shared."""
        if not any(map(self.maps, inputs)):
            return apply(primitive, *inputs, **attrs)
        batching_rule = primitive.batch or primitive.family.batch
        out = batching_rule(self, primitive, *inputs, **attrs)
        data = tuple(MappedArray(self, x) for x in out) if type(out) is tuple else MappedArray(self, out)
        return put_all_on_tape(primitive, inputs, attrs, data)

    def looks_inside(self, inputs: tuple[Tensor, ...]) -> bool:
        """Ask to see the ops inside a composite (an op that is defined by other ops) only if an input is mapped."""
        return any(map(self.maps, inputs))

    def write(self, target: Tensor, values: Tensor, indices: Sequence[Tensor]) -> None:
        """Let each example write into its own row. A target that is not mapped raises if the values are mapped."""
        if not self.maps(target):
            return self.rest.write(target, values, indices)
        with using(interpreter=self.below, grad=False):
            rows = self.stacked(target)
            if indices:
                return write(rows, self.stacked(values), self.numbered(indices))
            return write(rows, broadcast_to(self.aligned(values, target.ndim), rows.shape))

    def per_example(self, draw: Callable[[tuple[int, ...]], Tensor]) -> Tensor:
        """Give each example its own random numbers. `draw` gets the size of each running `vmap`, outermost first."""
        return self.wrap(self.rest.per_example(lambda sizes: draw((*sizes, self.size))))

    def wrap(self, stacked: Tensor) -> Tensor:
        """Return the mapped tensor whose examples are the rows of `stacked`."""
        return set_needs_grad(wrap(MappedArray(self, stacked), stacked.device), stacked.requires_grad)

    # The tools for batching rules

    def maps(self, x: Tensor) -> bool:
        """Return whether `x` differs between the examples of this `vmap`."""
        data = array_of(x)
        return type(data) is MappedArray and data.batch is self

    def stacked(self, x: Tensor) -> Tensor:
        """Return `x` with the examples along its first axis. A tensor that they all share is broadcast."""
        return array_of(x).stacked if self.maps(x) else broadcast_to(x, (self.size, *x.shape))

    def aligned(self, x: Tensor, ndim: int) -> Tensor:
        """Return `x` in a shape that broadcasts against a stack of examples that have `ndim` axes each.

        For 8 examples of shape `(3,)` and `ndim=2`, that shape is `(8, 1, 3)`. A shared tensor needs no change.
        """
        if not self.maps(x):
            return x
        if x.ndim == ndim:
            return self.stacked(x)
        return self.stacked(x).reshape(self.size, *[1] * (ndim - x.ndim), *x.shape)

    def numbered(self, indices: Sequence[Tensor]) -> list[Tensor]:
        """Return indices for the stack, given those for one example, by putting each example's number in front."""
        stacked = [self.stacked(index) for index in indices]
        numbers = np.arange(self.size).reshape(self.size, *[1] * indices[0].ndim)
        return [broadcast_to(as_tensor(numbers, device=indices[0].device), stacked[0].shape), *stacked]

    def by_definition(self, op: Primitive, *inputs: Tensor, **attrs: object) -> Tensor:
        """Batch a composite op by mapping each op of its definition, and return the stacked result."""
        with using(interpreter=self):
            out = op.definition(*inputs, **attrs)
        return self.stacked(out)

    def one_by_one(self, op: Primitive, *inputs: Tensor, **attrs: object) -> Tensor | tuple[Tensor, ...]:
        """Batch an op of which nothing is known, by applying it to each example in a Python loop."""
        examples = []
        for i in range(self.size):
            examples.append([self.stacked(x)[i] if self.maps(x) else x for x in inputs])
        return trees.map(lambda *results: stack(results), *(apply(op, *example, **attrs) for example in examples))


# These types leave the arguments unchecked, since the caller may pass an array where `f` gets a tensor.
@overload
def vmap(f: D, in_axes: Tree = 0, out_axes: Tree = 0) -> D: ...
@overload
def vmap(f: Callable[..., R], in_axes: Tree = 0, out_axes: Tree = 0) -> Callable[..., R]: ...
def vmap(f: Callable[..., Any], in_axes: Tree = 0, out_axes: Tree = 0) -> Callable[..., Any]:
    """Turn a function of one example into a function of a batch, with no Python loop.

    `vmap(f)(xs)` equals `mg.stack([f(x) for x in xs])`, but `f` runs only once, and each of its ops handles the whole
    batch. So `f` cannot read a value that differs between examples, or use one in an `if`: choose with `mg.where` or
    `mg.cond`. Each example gets its own random numbers. Keyword arguments are shared by all the examples.

    Args:
        f: The function of one example. Its arguments and results may be trees.
        in_axes: The axis of the arguments that holds the examples. It is one integer for all the arguments, or a tuple
            with an entry for each. An entry is an integer, `None` for an argument that all the examples share (as a
            module must be), or a tree of those that is nested as its argument is.
        out_axes: The axis of the results that is to hold the examples, given in the same way. `None` is for a result
            that is the same for all the examples.

    Shapes:
        - Input: `(batch, ...)` by default, where `f` takes `(...)`. All the mapped axes must have the same size.
        - Output: `(batch, ...)` by default, where `f` returns `(...)`.

    Examples:
        The dot product of each row with one shared vector:

        >>> rows = mg.tensor([[1.0, 2.0], [3.0, 4.0]])
        >>> mg.vmap(lambda row, w: row @ w, in_axes=(0, None))(rows, mg.tensor([10.0, 1.0]))
        tensor([12., 34.])

        A module's gradient for each of 8 examples:

        >>> model, x = nn.Linear(3, 1), mg.ones((8, 3))
        >>> mg.vmap(mg.grad(lambda m, row: m(row).sum()), in_axes=(None, 0))(model, x)[model.weight].shape
        (8, 1, 3)
    """

    def mapped(*args: Tree, **kwargs: object) -> Tree:
        if isinstance(in_axes, (list, tuple)) and len(in_axes) != len(args):
            raise ValueError(f"vmap got in_axes for {len(in_axes)} arguments, but was called with {len(args)}.")
        marked_args = map_axes(_mark_stack, in_axes, args)
        sizes = [len(leaf.tensor) for leaf in trees.leaves(marked_args) if isinstance(leaf, _Stack)]
        if len(set(sizes)) != 1:
            raise ShapeError(
                f"vmap needs mapped axes of one size, but they have the sizes {sizes}.",
                "Set in_axes to None for an argument that all the examples share.",
            )
        batch = BatchInterpreter(sizes[0])

        def to_example(leaf: object) -> object:
            if not isinstance(leaf, _Stack):
                return leaf
            with batch:  # a recipe belongs to the interpreter that it is made in
                recipe = Recipe(batch.wrap, [leaf.tensor]) if recipe_of(leaf.tensor) else None
            return set_recipe(batch.wrap(leaf.tensor), recipe)

        def to_stack(leaf: Any, axis: int | None) -> Any:
            if axis is None:
                if isinstance(leaf, Tensor) and batch.maps(leaf):
                    raise ShapeError("vmap got out_axes=None for a result that differs from example to example.")
                return leaf
            return moveaxis(batch.stacked(as_tensor(leaf)), 0, axis).copy()

        # An argument with nothing to map over is passed as the very same object, and not as a rebuilt tree.
        examples = list(args)
        for i, marked in enumerate(marked_args):
            if any(isinstance(leaf, _Stack) for leaf in trees.leaves(marked)):
                examples[i] = trees.map(to_example, marked)
        with batch:
            result = f(*examples, **kwargs)
        return map_axes(to_stack, out_axes, result)

    return transformed(mapped, vmap, f, in_axes, out_axes)


class _Stack:
    """Marks a leaf of the arguments that is to be mapped over. Its `tensor` has the examples along the first axis."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor


def _mark_stack(leaf: Any, axis: int | None) -> Any:
    """Return a `_Stack` for a leaf that has examples along `axis`, or the leaf itself if `axis` is `None`."""
    if axis is None:
        return leaf
    if isinstance(leaf, (ModuleBase, str)) or callable(leaf):
        raise TypeError(f"vmap cannot map over a {type(leaf).__name__}. Set its entry in in_axes to None.")
    tensor = as_tensor(leaf)
    return _Stack(moveaxis(tensor, one_axis("vmap", axis, tensor.shape), 0))


def map_axes(function: Callable[[Any, int | None], object], axes: Tree, tree: Tree) -> Tree:
    """Return `tree` with `function(leaf, axis)` in the place of each leaf.

    `axes` is nested as `tree` is, except that one integer or `None` may stand for a whole subtree.
    """
    if axes is None or isinstance(axes, int):
        return trees.map(lambda leaf: function(leaf, axes), tree, is_leaf=trees.is_settings if axes is None else None)
    try:
        shell, children = trees.split(tree) or (ContainerSpec(type(tree), ()), ())
        pairs = list(zip(trees.children_like(shell, axes), children))
    except ValueError:
        fix = "Use integers and None, nested as it is."
        raise ValueError(f"vmap's axes {axes!r} do not fit a {type(tree).__name__}. {fix}") from None
    return trees.join(shell, [map_axes(function, child_axes, child) for child_axes, child in pairs])
