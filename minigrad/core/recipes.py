"""Recipes, which keep a Python number from being rounded before it meets a tensor.

`mg.sqrt(2.0)` has no float tensor to take a dtype from, so it gets the default dtype, float32. If it then met a float64
tensor, the product would have only seven right digits. So a float32 tensor that is computed from nothing but Python
numbers, integers and bools keeps a *recipe*, which says how to compute it again:

    y = mg.sqrt(2.0)        # float32, with the recipe "sqrt of 2.0"
    y * x                   # for a float64 `x`, the recipe is followed in float64, and `y` itself is not used

Only a conversion to float64 follows a recipe. This file writes recipes, and `ops/unrounding.py` follows them.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from minigrad.core.dtypes import float32, float64
from minigrad.core.modes import mode
from minigrad.core.primitive import PRIMITIVES, Attrs, Primitive
from minigrad.core.slots import owner_of, written_at
from minigrad.core.tensors import Tensor, tick

# A recipe keeps its operands alive, so it may not grow without end. Its work may be this many times the size of its
# tensor, or else may reach this total.
_MOST_PASSES = 32
_MOST_WORK_IF_SMALL = 10_000


class Recipe:
    """How to compute a float32 tensor in float64.

    Attributes:
        function: Takes the operands, with each float32 one in float64, and returns the float64 tensor.
        operands: The function's arguments. A tensor's recipe may take the tensor's place, so that its memory is freed.
        work: The number of elements on the recipe's longest chain of ops.
        made_at: The tick at which the recipe was made. A later write into an operand spoils the recipe.
        interpreter: The interpreter, such as a tracer, that the ops went to. They must go to the same one again.
        is_taped: Whether the ops may go on the tape. No gradient may find a way around `mg.no_grad`.
        result: The float64 tensor, once the recipe has been followed.
    """

    __slots__ = ("function", "interpreter", "is_taped", "made_at", "operands", "result", "work")

    def __init__(self, function: Callable[..., Tensor], operands: Sequence[object] = (), work: int = 0) -> None:
        self.function = function
        self.operands = operands
        self.work = work
        self.made_at = tick()
        self.interpreter: Any = mode.interpreter
        self.is_taped = mode.grad
        self.result: Tensor | None = None


def recipe_of(x: Tensor) -> Recipe | None:
    """Return the tensor's recipe, unless it has none, or has been changed in place, or has been made a variable."""
    if x._recipe is None or written_at(x) or (x._requires_grad and x._node is None):
        return None
    return x._recipe


def set_recipe(x: Tensor, recipe: Recipe | None) -> Tensor:
    x._recipe = recipe
    return x


def as_operand(x: Tensor, recipe: Recipe | None) -> Tensor | Recipe:
    """Return what a new recipe holds for `x`. A tensor from outside a trace is kept, since it may be overwritten."""
    return recipe if recipe and recipe.interpreter is mode.interpreter else x


def pass_on_recipes(
    apply: Callable[..., Tensor], primitive: Primitive, inputs: Sequence[Tensor], attrs: Attrs, out: object
) -> None:
    """Give the op's result `out` a recipe, if all its float inputs have one."""
    for x in inputs:
        if x._recipe is None and x._data.dtype.kind == "f":
            return  # this is the usual case, so it is found quickly
    if not isinstance(out, Tensor) or out._data.dtype is not float32:
        return

    operands: list[Tensor | Recipe] = []
    work = 0
    for x in inputs:
        recipe = recipe_of(x)
        if recipe is None and x._recipe is not None:
            return  # its recipe no longer holds
        operands.append(as_operand(x, recipe))
        if recipe and recipe.work > work:
            work = recipe.work
    work += 1 if primitive.family.is_view else out._data.size
    if work > _MOST_WORK_IF_SMALL and work > _MOST_PASSES * owner_of(out).size:
        return
    if primitive is PRIMITIVES["copy"] or primitive.family.name == "check":  # a check need not be made again
        out._recipe = Recipe(partial(apply, PRIMITIVES["copy"], dtype=float64), operands, work)
    elif _can_run_again(primitive, attrs):
        out._recipe = Recipe(partial(apply, primitive, **attrs), operands, work)


def _can_run_again(primitive: Primitive, attrs: Attrs) -> bool:
    """Return whether the op would do the same in float64. The user's own op may not, nor one that names a dtype."""
    is_users_own = primitive.family.name == "opaque" and primitive.run is not None
    return not is_users_own and "dtype" not in attrs and "device" not in attrs
