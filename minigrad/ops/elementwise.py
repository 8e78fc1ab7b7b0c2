"""What element-wise ops share: how they are defined, promoted and broadcast."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from minigrad.core import Array, Primitive, Tensor, apply, bool_, define, each, mode, put_on_tape
from minigrad.core.arrays import compute, has_nan
from minigrad.core.errors import DTypeError, ShapeError
from minigrad.core.kernel_registry import COMPILED_KERNELS, MANY_ELEMENTS, attempt_kernel
from minigrad.core.slots import are_alike, array_of, set_scalar
from minigrad.ops import families
from minigrad.ops.copies import COPY
from minigrad.ops.operands import TensorLike, all_scalars, as_tensor, common_dtype, promote

Unary: TypeAlias = Callable[[TensorLike], Tensor]
Binary: TypeAlias = Callable[[TensorLike, TensorLike], Tensor]


def elementwise(name: str, kernel: str, *rules: Callable[..., Any], forward: Any = None, **fields: Any) -> Primitive:
    """Define an element-wise op from its C expression and one derivative rule for each input.

    In the expression, `{0}` is the first input and `{slope}` an attribute. The forward is the array module's
    function of the same name, unless one is given.
    """
    forward = forward or (lambda xp, *arrays, **attrs: getattr(xp, name)(*arrays))
    return define(name, families.ELEMENTWISE, forward, vjp=each(*rules) if rules else None, kernel=kernel, **fields)


def on_a_kernel_if_large(primitive: Primitive, inputs: tuple[Tensor, ...], attrs: dict[str, Any]) -> Tensor:
    """Run an op such as `exp` on a compiled kernel if an input is large, and otherwise on its array module."""
    device, arrays = inputs[0].device, []
    for x in inputs:
        arrays.append(array_of(x))
    is_large = arrays[0].size >= MANY_ELEMENTS or arrays[-1].size >= MANY_ELEMENTS
    if is_large and mode.use_kernels and (result := attempt_kernel(COMPILED_KERNELS[primitive], inputs, attrs)):
        return put_on_tape(primitive, inputs, attrs, *result)
    return put_on_tape(primitive, inputs, attrs, compute(primitive, device, arrays, attrs))


def unary(name: str, doc: str, *entry: Any, floating: bool = True, bools: bool = True, **fields: Any) -> Unary:
    """Define an element-wise op, and return its public function. With `floating`, integers become floats."""
    primitive = elementwise(name, *entry, **fields)

    def function(x: TensorLike) -> Tensor:
        if are_alike((x,)):
            return apply(primitive, x)  # type: ignore[arg-type]
        if not bools:
            refuse_bools(name, x)
        return run(primitive, x, floating=floating)

    return _published(function, name, doc)


def binary(name: str, doc: str, *entry: Any, floating: bool = True, bools: bool = True, **fields: Any) -> Binary:
    """As `unary`, for two operands."""
    primitive = elementwise(name, *entry, **fields)

    def function(x1: TensorLike, x2: TensorLike) -> Tensor:
        return run_pair(primitive, x1, x2, floating, bools)

    return _published(function, name, doc)


def _published(function: Any, name: str, doc: str) -> Any:
    function.__name__ = function.__qualname__ = name
    function.__module__, function.__doc__ = "minigrad", doc
    return function


def refuse_bools(name: str, *operands: TensorLike) -> None:
    if getattr(operands[0], "dtype", bool_) == bool_ and common_dtype(operands) == bool_:
        raise DTypeError(f"{name} is not defined for bools.", "Use ~, & and ^, or convert with .astype('int64').")


def broadcast_shapes(name: str, *shapes: tuple[int, ...]) -> tuple[int, ...]:
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        raise ShapeError(
            f"{name} cannot broadcast shapes {' and '.join(map(str, shapes))}.",
            "Counting from the last axis, sizes must be equal or 1; add an axis with x[:, None] if one is missing.",
        ) from None


def run(primitive: Primitive, *operands: Any, floating: bool = False, **attrs: Any) -> Tensor:
    """Apply an element-wise primitive to operands of any kind. With `floating`, integers become floats."""
    return run_promoted(primitive, operands, promote(*operands, floating=floating), attrs)


def run_pair(primitive: Primitive, a: Any, b: Any, floating: bool = False, bools: bool = True) -> Tensor:
    """`run` for two operands, with no promotion in the usual cases. Without `bools`, it refuses two of those."""
    if not are_alike((a, b)):
        if type(a) in (float, int) and are_alike((b,)):
            return apply(primitive, as_tensor(a, b.dtype, b.device), b)
        if type(b) in (float, int) and are_alike((a,)):
            return apply(primitive, a, as_tensor(b, a.dtype, a.device))
        if not bools:
            refuse_bools(primitive.name, a, b)
        return run(primitive, a, b, floating=floating)
    try:
        return apply(primitive, a, b)
    except ValueError:
        broadcast_shapes(primitive.name, a.shape, b.shape)  # says it better, if that was the cause
        raise


def run_promoted(
    primitive: Primitive, operands: Sequence[TensorLike], inputs: Sequence[Tensor], attrs: dict[str, Any]
) -> Tensor:
    try:
        out = apply(primitive, *inputs, **attrs)
    except ValueError:
        broadcast_shapes(primitive.name, *(x.shape for x in inputs))  # says it better, if that was the cause
        raise
    if not out.ndim:
        set_scalar(out, all_scalars(operands))
    return out


def chain(g: TensorLike, slope: TensorLike) -> Tensor:
    """The chain rule's `g * slope`, except that a zero `g` gives zero even if the slope is infinite or NaN.

    So the branch that `where(x > 0, log(x), 0)` did not take cannot spoil the gradient.
    Where zero is not the right answer, the sweep puts NaN in its place: see `autodiff/zero_times_infinity.py`.
    """
    return run_pair(CHAIN, g, slope)


def _chain(xp: Any, g: Array, slope: Array) -> Array:
    product = xp.multiply(g, slope)
    is_fine = xp is np and not has_nan(product)  # on a GPU, looking would cost more than it saves
    return product if is_fine else xp.where(g == 0, product.dtype.type(0), product)


CHAIN = elementwise(
    "chain",
    "{0} == 0 ? 0 : {0} * {1}",
    lambda g, out, a, b: chain(g, b),
    lambda g, out, a, b: chain(a, g),
    forward=_chain,
)
# A copy whose derivative is NaN. The sweep puts it into a gradient that is right, but whose own slope is not known.
UNKNOWN_SLOPE = replace(COPY, vjp=each(lambda g, out, x, dtype: chain(g, math.nan)))
