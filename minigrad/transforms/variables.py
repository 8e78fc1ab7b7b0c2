"""Turning a function's arguments into the variables of a derivative, which both forward and reverse mode need.

The arguments that are differentiated for are the **primals**. They may be numbers, arrays, tensors, modules, or trees
of those. A **variable** is a new tensor with the values of one primal, which stands for that primal in one derivative.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from minigrad.autodiff.gradient_maps import GradientsParams
from minigrad.autodiff.models import ModuleBase
from minigrad.autodiff.pruning import fresh_input, without_history
from minigrad.core import DType, Tensor, float32, float64, trees
from minigrad.core.dtypes import get_default_dtype
from minigrad.core.errors import DTypeError, ShapeError
from minigrad.core.recipes import recipe_of
from minigrad.core.slots import is_weak_scalar
from minigrad.core.trees import Tree
from minigrad.ops.operands import TensorLike, as_tensor
from minigrad.ops.unrounding import in_float64, rounded
from minigrad.transforms.substitution import ShallowCopy

Argnums: TypeAlias = int | Sequence[int]


def with_chosen_arguments(
    f: Callable[..., Tree], argnums: Argnums, args: tuple[object, ...], kwargs: dict[str, object]
) -> tuple[Callable[..., Tree], list[Tree]]:
    """Return `f(*args, **kwargs)` as a function of the arguments in `argnums` alone, and those arguments."""
    numbers = [argnums] if isinstance(argnums, int) else list(argnums)
    positions = [number % len(args) for number in numbers if -len(args) <= number < len(args)]
    if len(set(positions)) != len(numbers):
        raise TypeError(f"argnums={argnums} must name different ones of the {len(args)} positional arguments.")

    def f_of_chosen(*chosen: Tree) -> Tree:
        replaced = dict(zip(positions, chosen))
        return f(*(replaced.get(position, arg) for position, arg in enumerate(args)), **kwargs)

    return f_of_chosen, [args[position] for position in positions]


class Variables:
    """The variables of one derivative.

    Attributes:
        tree: The variables, nested as the primals are. In the place of a module there is a `GradientsParams` of its
            trainable parameters.
    """

    def __init__(self, primals: Sequence[Tree]) -> None:
        self._primals = tuple(primals)
        # The variable for a Python number is a float64, so it is not rounded. `f` gets it in float32, with a recipe.
        self._numbers: set[Tensor] = set()
        self._has_float64_output = False
        self.tree = trees.map(self._variables_for, self._primals)

    def _variables_for(self, leaf: TensorLike | ModuleBase) -> Tensor | GradientsParams:
        """Return what takes the place of one leaf of the primals. A Python int is taken as a float."""
        if isinstance(leaf, ModuleBase):
            return GradientsParams({p.id: _as_variable(p) for _, p in leaf.named_parameters() if p.requires_grad})
        tensor = as_tensor(leaf, get_default_dtype() if type(leaf) is int else None)
        if tensor.ndim or not recipe_of(tensor):
            return _as_variable(tensor)
        variable = _as_variable(in_float64(tensor))
        self._numbers.add(variable)
        return variable

    def dtype_for(self, variable: Tensor) -> DType:
        """Return the dtype of a derivative by this variable. For a Python number, it depends on the output of `f`."""
        return float32 if variable in self._numbers and not self._has_float64_output else variable.dtype

    def call(self, f: Callable[..., Tree], has_aux: bool) -> tuple[Tree, Tree]:
        """Run `f` on the variables. Return its output as a tree of tensors, and its second result if `has_aux`."""
        module_copies: list[ShallowCopy[ModuleBase]] = []

        def argument_for(leaf: TensorLike | ModuleBase, variables: Any) -> Tensor | ModuleBase:
            """Return what `f` gets for one leaf: its variable, or a copy of the module that holds its variables."""
            if not isinstance(leaf, ModuleBase):
                return rounded(variables) if variables in self._numbers else variables
            substitutes: dict[Tensor, Tensor] = {p: variables[p] for _, p in leaf.named_parameters() if p in variables}
            module_copies.append(ShallowCopy(leaf, substitutes))
            return module_copies[-1].module

        result = f(*trees.map(argument_for, self._primals, self.tree))
        if has_aux and not (isinstance(result, (tuple, list)) and len(result) == 2):
            raise TypeError("With has_aux=True, the function must return a pair: (output, anything else).")
        output, aux = result if has_aux else (result, None)
        output = trees.map(as_tensor, output)
        self._has_float64_output = any(x.dtype is float64 and not is_weak_scalar(x) for x in trees.leaves(output))
        # `f` may have set attributes on its copy of a module, such as a hidden state. The original gets them too.
        for copy in module_copies:
            copy.update_original(without_history)
        return output, aux


def _as_variable(tensor: Tensor) -> Tensor:
    """Return a new tensor with these values that needs a gradient."""
    if tensor.dtype.kind != "f":
        raise DTypeError(f"Only floats have gradients, not {tensor.dtype}.", "Cast it, or leave it out of argnums.")
    return fresh_input(tensor)


def as_direction(value: TensorLike, x: Tensor) -> Tensor:
    """Return the tangent or cotangent that a user has given for `x`, as a tensor like `x`."""
    direction = as_tensor(value, x.dtype, x.device)
    if direction.shape != x.shape:
        raise ShapeError(f"A tangent or cotangent has shape {direction.shape}, but must have shape {x.shape}.")
    return direction


def off_the_tape(tree: Tree) -> Tree:
    """Return a function's results with each tensor detached, for a caller that will not differentiate them."""
    return trees.map(lambda leaf: leaf.detach() if isinstance(leaf, Tensor) else leaf, tree, is_leaf=trees.is_settings)
