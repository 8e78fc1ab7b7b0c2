"""Comparisons, logic, `where` and `nonzero`."""

from __future__ import annotations

from typing import overload

import numpy as np

from minigrad.core import Primitive, Tensor, bool_, float64, host_only, int64
from minigrad.core.errors import DTypeError, ShapeError
from minigrad.core.slots import is_mapped, is_scalar
from minigrad.ops.elementwise import elementwise, run, run_promoted
from minigrad.ops.operands import TensorLike, all_scalars, as_tensor, common_dtype, device_of, promote

__all__ = ["bitwise_and", "bitwise_or", "bitwise_xor", "equal", "greater", "greater_equal", "invert"]
__all__ += ["isfinite", "isinf", "isnan", "less", "less_equal", "nonzero", "not_equal", "where"]
__all__ += ["logical_and", "logical_not", "logical_or", "logical_xor"]


EQUAL = elementwise("equal", "{0} == {1}")
NOT_EQUAL = elementwise("not_equal", "{0} != {1}")
LESS = elementwise("less", "{0} < {1}")
LESS_EQUAL = elementwise("less_equal", "{0} <= {1}")
BITWISE_AND = elementwise("bitwise_and", "{0} & {1}")
BITWISE_OR = elementwise("bitwise_or", "{0} | {1}")
BITWISE_XOR = elementwise("bitwise_xor", "{0} ^ {1}")
ISFINITE = elementwise("isfinite", "{0} - {0} == 0")
WHERE: Primitive = elementwise(
    "where",
    "{0} ? {1} : {2}",
    lambda g, out, condition, x, y: None,
    lambda g, out, condition, x, y: where(condition, g, 0),
    lambda g, out, condition, x, y: where(condition, 0, g),
)


def comparable(*operands: TensorLike) -> list[Tensor]:
    """The operands as tensors of the dtype that they are compared in."""
    dtype = common_dtype(operands)
    if not any(isinstance(x, Tensor) and x.dtype.kind == "f" and not is_scalar(x) for x in operands):
        # Nothing is stored in this dtype, so take one that holds both sides: uint8 < 300 is fine.
        dtype = {"f": float64, "i": int64, "u": dtype if dtype.itemsize == 8 else int64, "b": bool_}[dtype.kind]
    device = device_of(operands)
    return [as_tensor(x, dtype, device) for x in operands]


def _compare(primitive: Primitive, *operands: TensorLike) -> Tensor:
    return run_promoted(primitive, operands, comparable(*operands), {})


def equal(x1: TensorLike, x2: TensorLike) -> Tensor:
    """`x1 == x2`."""
    return _compare(EQUAL, x1, x2)


def not_equal(x1: TensorLike, x2: TensorLike) -> Tensor:
    """`x1 != x2`."""
    return _compare(NOT_EQUAL, x1, x2)


def less(x1: TensorLike, x2: TensorLike) -> Tensor:
    """`x1 < x2`."""
    return _compare(LESS, x1, x2)


def less_equal(x1: TensorLike, x2: TensorLike) -> Tensor:
    """`x1 <= x2`."""
    return _compare(LESS_EQUAL, x1, x2)


def greater(x1: TensorLike, x2: TensorLike) -> Tensor:
    """`x1 > x2`."""
    return _compare(LESS, x2, x1)


def greater_equal(x1: TensorLike, x2: TensorLike) -> Tensor:
    """`x1 >= x2`."""
    return _compare(LESS_EQUAL, x2, x1)


def isnan(x: TensorLike) -> Tensor:
    """Where `x` is NaN."""
    return not_equal(x, x)


def isinf(x: TensorLike) -> Tensor:
    """Where `x` is infinite."""
    return equal(x, x) & ~isfinite(x)


def isfinite(x: TensorLike) -> Tensor:
    """Where `x` is neither infinite nor NaN."""
    return run(ISFINITE, x)


def _bitwise(primitive: Primitive, x1: TensorLike, x2: TensorLike) -> Tensor:
    inputs = promote(x1, x2)
    if inputs[0].dtype.kind == "f":
        raise DTypeError("&, |, ^ and ~ need bools or integers.", "Put comparisons in brackets: (x > 0) & (x < 1).")
    return run_promoted(primitive, (x1, x2), inputs, {})


def bitwise_and(x1: TensorLike, x2: TensorLike) -> Tensor:
    """`x1 & x2`."""
    return _bitwise(BITWISE_AND, x1, x2)


def bitwise_or(x1: TensorLike, x2: TensorLike) -> Tensor:
    """`x1 | x2`."""
    return _bitwise(BITWISE_OR, x1, x2)


def bitwise_xor(x1: TensorLike, x2: TensorLike) -> Tensor:
    """`x1 ^ x2`."""
    return _bitwise(BITWISE_XOR, x1, x2)


def invert(x: TensorLike) -> Tensor:
    """`~x`."""
    dtype = common_dtype([x])
    return bitwise_xor(x, {"b": True, "u": 256**dtype.itemsize - 1}.get(dtype.kind, -1))


def _logical(primitive: Primitive, x1: TensorLike, x2: TensorLike) -> Tensor:
    device = device_of((x1, x2))
    return _bitwise(primitive, as_tensor(x1, bool_, device), as_tensor(x2, bool_, device))


def logical_not(x: TensorLike) -> Tensor:
    """Where `x` is zero."""
    return equal(x, False)


def logical_and(x1: TensorLike, x2: TensorLike) -> Tensor:
    """Where both are non-zero."""
    return _logical(BITWISE_AND, x1, x2)


def logical_or(x1: TensorLike, x2: TensorLike) -> Tensor:
    """Where either is non-zero."""
    return _logical(BITWISE_OR, x1, x2)


def logical_xor(x1: TensorLike, x2: TensorLike) -> Tensor:
    """Where just one is non-zero."""
    return _logical(BITWISE_XOR, x1, x2)


def values_for_shape(name: str, x: Tensor, cure: str) -> np.ndarray:
    """The values of `x`, for an op whose result's shape depends on them."""
    host_only(f"{name}, whose shape depends on the values", cure)
    if is_mapped(x):
        raise ShapeError(f"mg.vmap cannot map {name}, whose shape would differ from example to example.", cure)
    return x.numpy()


def _places(name: str, a: TensorLike) -> tuple[Tensor, ...]:
    x = as_tensor(a, bool_)
    if not x.ndim:
        raise ShapeError(f"{name} needs at least one axis, but got shape ().", "Use mg.atleast_1d.")
    mask = values_for_shape(name, x, "Keep the mask, and use mg.where(mask, x, 0).")
    return tuple(as_tensor(places, int64, x.device) for places in mask.nonzero())


def nonzero(a: TensorLike) -> tuple[Tensor, ...]:
    """The indices of the values that are not zero: one vector for each axis, where PyTorch gives a matrix."""
    return _places("nonzero", a)


@overload
def where(condition: TensorLike, x: TensorLike, y: TensorLike) -> Tensor: ...
@overload
def where(condition: TensorLike) -> tuple[Tensor, ...]: ...
def where(
    condition: TensorLike, x: TensorLike | None = None, y: TensorLike | None = None
) -> Tensor | tuple[Tensor, ...]:
    """`x` where `condition` holds and `y` elsewhere. The branch not taken gets no gradient.

    With neither, it is `nonzero(condition)`.

    >>> x = mg.tensor([0.0, 2.0], requires_grad=True)
    >>> mg.where(x > 0, mg.log(x), 3 * x).sum().backward()[x]
    tensor([3. , 0.5])
    """
    if x is None or y is None:
        if x is not y:
            raise ValueError("where needs both x and y, or neither.")
        return _places("where(condition)", condition)
    operands = (condition, x, y)
    # The condition has no say in the dtype, except that scalars stay doubles only if it is one too.
    dtype = common_dtype(operands if all_scalars(operands) else (x, y, np.False_))
    device = device_of(operands)
    inputs = [as_tensor(condition, bool_, device), as_tensor(x, dtype, device), as_tensor(y, dtype, device)]
    return run_promoted(WHERE, operands, inputs, {})
