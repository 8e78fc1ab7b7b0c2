"""Following a recipe, to get a float32 tensor's values as they were before any rounding. See `core/recipes.py`.

Every conversion to float64 comes through here. So the ops of this file, which are defined later, are found by name.
"""

from __future__ import annotations

from minigrad.core import PRIMITIVES, Interpreter, Tensor, apply, float32, float64, mode, using
from minigrad.core.recipes import Recipe, recipe_of, set_recipe
from minigrad.core.slots import set_weak_scalar, written_at


def in_float64(x: Tensor) -> Tensor:
    """Return a new float64 tensor with the values of `x`, which come from its recipe if it has one."""
    recipe = recipe_of(x)
    unrounded = None if recipe is None else _follow(recipe)
    if recipe is None or unrounded is None:
        return _copy(x, float64)
    level = _still_running(recipe.interpreter)
    if level is mode.interpreter or x.requires_grad:  # nothing can overwrite a result that is on the tape
        return _copy(unrounded, float64)
    # `x` comes from outside the function or the loop's body that is being traced. Compiled code runs many times, and
    # `x` may be overwritten in between. So that code uses the recipe only where `x` still has its present values.
    with using(interpreter=level, grad=False):
        values_now = _copy(x, float32)
    return apply(PRIMITIVES["where"], apply(PRIMITIVES["equal"], x, values_now), unrounded, _copy(x, float64))


def number_in_float64(x: Tensor) -> Tensor:
    """Return a weak scalar in place of a single number that has a recipe. Return any other tensor as it is."""
    return set_weak_scalar(in_float64(x), True) if not x.ndim and recipe_of(x) else x


def rounded(unrounded: Tensor) -> Tensor:
    """Return a float64 tensor in float32, with a recipe that leads back to it."""
    return set_recipe(_copy(unrounded, float32), Recipe(in_float64, [unrounded], unrounded.size))


def _copy(x: Tensor, dtype: object) -> Tensor:
    return apply(PRIMITIVES["copy"], x, dtype=dtype)


def _follow(wanted: Recipe) -> Tensor | None:
    """Return the recipe's result, or None if an operand has been overwritten. A recipe may be too long to recurse."""
    waiting = [wanted]
    with using(interpreter=_still_running(wanted.interpreter)):
        while wanted.result is None:
            recipe = waiting[-1]
            operands = recipe.operands  # this is read first, since another thread may finish the recipe meanwhile
            earlier = [x for x in operands if isinstance(x, Recipe) and x.result is None]
            if recipe.result is not None:
                waiting.pop()
            elif earlier:
                waiting += earlier
            elif any(isinstance(x, Tensor) and written_at(x) > recipe.made_at for x in operands):
                return None
            else:
                mode.grad = recipe.is_taped  # the `with` block puts the setting back
                recipe.result = recipe.function(*map(_value_of, operands))
                # The chain ends here from now on, which frees the operands and lets later recipes be longer.
                recipe.operands, recipe.work = (), recipe.result.size
    return wanted.result


def _value_of(operand: object) -> object:
    if isinstance(operand, Recipe):
        return operand.result
    return in_float64(operand) if isinstance(operand, Tensor) and operand.dtype is float32 else operand


def _still_running(interpreter: Interpreter | None) -> Interpreter | None:
    """Return the interpreter if it is still on the stack, and otherwise the nearest one below it that is."""
    stack = [mode.interpreter]
    while stack[-1] is not None:
        stack.append(stack[-1].below)
    while interpreter is not None and interpreter not in stack:
        interpreter = interpreter.below
    return interpreter
