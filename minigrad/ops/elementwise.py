"""The helpers that define and run element-wise ops, and `chain`, the product that their derivative rules use.

`elementwise` defines a primitive, and `unary` and `binary` also make its public function. So this defines `mg.sin`:

    sin = unary("sin", "Return the sine.", "sin({0})", lambda g, out, x: chain(g, cos(x)))

The arguments are the name, the docstring, the op as a C expression, and a derivative rule for each input. A derivative
rule takes `g`, the gradient of the result, then the result `out` and the inputs, and returns one input's gradient.

`run` and `run_pair` apply such a primitive to whatever the user has passed. They first *promote* the operands, which
means converting them to tensors of one dtype (see `operands.py`).
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from minigrad.core import (
    Array,
    ArrayModule,
    Attrs,
    Primitive,
    Tensor,
    apply,
    bool_,
    define,
    per_input,
)
from minigrad.core.arrays import has_nan
from minigrad.core.errors import ComplexOperandError, DTypeError, ShapeError
from minigrad.core.slots import set_weak_scalar, share_float_dtype
from minigrad.ops import families
from minigrad.ops.complex_operands import on_complex
from minigrad.ops.copies import COPY
from minigrad.ops.operands import TensorLike, all_scalars, as_tensor_like, common_dtype, promote
from minigrad.porting.hooks import F

# The types of the public functions that `unary` and `binary` return.
Unary: TypeAlias = Callable[[TensorLike], Tensor]
Binary: TypeAlias = Callable[[TensorLike, TensorLike], Tensor]


def elementwise(
    name: str,
    kernel: str,
    *rules: Callable[..., Tensor | None],
    forward: Callable[..., Array] | None = None,
    **fields: object,
) -> Primitive:
    """Define an element-wise primitive, and return it.

    Args:
        name: The op's name.
        kernel: The C expression for one element. In it, `{0}` is the first input, `{1}` is the second, and a name in
            braces, such as `{slope}`, is the attribute of that name.
        rules: One derivative rule for each input, or none if the op has no derivative.
        forward: The function `forward(xp, *arrays, **attrs)` that computes the result. By default it is the function
            called `name` in the array module `xp`, which is NumPy or CuPy.
        fields: Further fields of the `Primitive`.
    """
    forward = forward or (lambda xp, *arrays, **attrs: getattr(xp, name)(*arrays))
    return define(
        name, families.ELEMENTWISE, forward, vjp=per_input(*rules) if rules else None, kernel=kernel, **fields
    )


def unary(
    name: str, doc: str, *kernel_and_rules: Any, floating: bool = True, bools: bool = True, **fields: Any
) -> Unary:
    """Define an element-wise op of one operand, and return its public function.

    Args:
        name: The name of the op and of the function.
        doc: The function's docstring.
        kernel_and_rules: The C expression and then the derivative rule, as for `elementwise`.
        floating: Whether integers and bools are converted to floats first.
        bools: Whether an operand of bools is accepted.
        fields: Further keyword arguments for `elementwise`.
    """
    primitive = elementwise(name, *kernel_and_rules, **fields)

    def function(x: TensorLike) -> Tensor:
        # This is the fast path: an ordinary float tensor needs no promotion.
        if share_float_dtype((x,)):
            return apply(primitive, x)  # type: ignore[arg-type]
        try:
            if not bools:
                refuse_bools(name, x)
            return run(primitive, x, floating=floating)
        except ComplexOperandError:
            return on_complex(name, x)

    return _as_public_function(function, name, doc)


def binary(
    name: str, doc: str, *kernel_and_rules: Any, floating: bool = True, bools: bool = True, **fields: Any
) -> Binary:
    """Define an element-wise op of two operands, and return its public function. The arguments are as for `unary`."""
    primitive = elementwise(name, *kernel_and_rules, **fields)

    def function(x1: TensorLike, x2: TensorLike) -> Tensor:
        return run_pair(primitive, x1, x2, floating, bools)

    return _as_public_function(function, name, doc)


def _as_public_function(function: F, name: str, doc: str) -> F:
    """Give `function` the name, module and docstring that `help` and the API reference should show."""
    function.__name__ = function.__qualname__ = name
    function.__module__ = "minigrad"
    function.__doc__ = doc
    return function


def refuse_bools(name: str, *operands: TensorLike) -> None:
    """Raise an error if the operands of the op called `name` are all bools."""
    if getattr(operands[0], "dtype", bool_) == bool_ and common_dtype(operands) == bool_:
        raise DTypeError(f"{name} is not defined for bools.", "Use ~, & and ^, or convert with .astype('int64').")


def broadcast_shapes(name: str, *shapes: tuple[int, ...]) -> tuple[int, ...]:
    """Return the shape that `shapes` broadcast to, or raise an error that names the op as `name`."""
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        raise ShapeError(
            f"{name} cannot broadcast shapes {' and '.join(map(str, shapes))}.",
            "Counting from the last axis, sizes must be equal or 1; add an axis with x[:, None] if one is missing.",
        ) from None


def run(primitive: Primitive, *operands: TensorLike, floating: bool = False, **attrs: object) -> Tensor:
    """Promote the operands and apply an element-wise primitive. With `floating`, integers and bools become floats."""
    return run_promoted(primitive, operands, promote(*operands, floating=floating), attrs)


def run_pair(primitive: Primitive, a: Any, b: Any, floating: bool = False, bools: bool = True) -> Tensor:
    """Do what `run` does for two operands, but skip the general promotion in the usual cases, for speed.

    The usual cases are two float tensors of one dtype, which `share_float_dtype` tests for, and a float tensor with a
    Python number. If `bools` is false, two operands of bools are an error.
    """
    if not share_float_dtype((a, b)):
        if type(a) in (float, int) and share_float_dtype((b,)):
            return apply(primitive, as_tensor_like(b, a), b)
        if type(b) in (float, int) and share_float_dtype((a,)):
            return apply(primitive, a, as_tensor_like(a, b))
        try:
            if not bools:
                refuse_bools(primitive.name, a, b)
            return run(primitive, a, b, floating=floating)
        except ComplexOperandError:
            return on_complex(primitive.name, a, b)
    try:
        return apply(primitive, a, b)
    except ValueError:
        # If the shapes were the cause, this raises a clearer error than NumPy's.
        broadcast_shapes(primitive.name, a.shape, b.shape)
        raise


def run_promoted(
    primitive: Primitive, operands: Sequence[TensorLike], inputs: Sequence[Tensor], attrs: Attrs
) -> Tensor:
    """Apply an element-wise primitive to `inputs`, which are the user's `operands` after promotion.

    If the operands were only weak scalars and Python numbers, the result is a weak scalar too (see `operands.py`).
    """
    try:
        out = apply(primitive, *inputs, **attrs)
    except ValueError:
        # If the shapes were the cause, this raises a clearer error than NumPy's.
        broadcast_shapes(primitive.name, *(x.shape for x in inputs))
        raise
    if not out.ndim:
        set_weak_scalar(out, all_scalars(operands))
    return out


def chain(g: TensorLike, slope: TensorLike) -> Tensor:
    """Return the chain rule's `g * slope`, except that a zero `g` gives zero even if the slope is infinite or NaN.

    In `where(x > 0, log(x), 0)` at x = 0, the branch `log(x)` gets a zero gradient and has an infinite slope. An
    ordinary product would be NaN, so a branch that was not taken would spoil the gradient. In the rare cases where zero
    is not the right answer, the backward sweep puts NaN in its place: see `autodiff/zero_times_infinity.py`.
    """
    return run_pair(CHAIN, g, slope)


def _chain(xp: ArrayModule, g: Array, slope: Array) -> Array:
    product = xp.multiply(g, slope)
    # Zero times infinity shows up as NaN, so a product with no NaN is right already. On a GPU, looking for a NaN would
    # cost more than it saves.
    if xp is np and not has_nan(product):
        return product
    return xp.where(g == 0, product.dtype.type(0), product)


CHAIN = elementwise(
    "chain",
    "{0} == 0 ? 0 : {0} * {1}",
    lambda g, out, a, b: chain(g, b),
    lambda g, out, a, b: chain(a, g),
    forward=_chain,
)
# A copy whose derivative is NaN. The backward sweep puts it into a gradient whose value is right but whose own slope is
# not known, so that differentiating the gradient again gives NaN rather than a wrong number.
UNKNOWN_SLOPE = replace(COPY, vjp=per_input(lambda g, out, x, dtype: chain(g, math.nan)))
