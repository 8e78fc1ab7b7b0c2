"""Comparisons, logic and `where`."""

from __future__ import annotations

import numpy as np

from minigrad.core import Primitive, Tensor, bool_, float64, int64
from minigrad.core.errors import DTypeError
from minigrad.core.slots import is_scalar
from minigrad.ops.elementwise import elementwise, run, run_promoted
from minigrad.ops.operands import TensorLike, all_scalars, as_tensor, common_dtype, device_of, promote

__all__ = ["bitwise_and", "bitwise_or", "bitwise_xor", "equal", "greater", "greater_equal", "invert"]
__all__ += ["isfinite", "isinf", "isnan", "less", "less_equal", "not_equal", "where"]
__all__ += ["logical_and", "logical_not", "logical_or", "logical_xor"]


EQUAL = elementwise("equal", "{0} == {1}")
NOT_EQUAL = elementwise("not_equal", "{0} != {1}")
LESS = elementwise("less", "{0} < {1}")
LESS_EQUAL = elementwise("less_equal", "{0} <= {1}")
BITWISE_AND = elementwise("bitwise_and", "{0} & {1}")
BITWISE_OR = elementwise("bitwise_or", "{0} | {1}")
BITWISE_XOR = elementwise("bitwise_xor", "{0} ^ {1}")
ISFINITE = elementwise("isfinite", "{0} - {0} == 0")
WHERE = elementwise(
    "where",
    "{0} ? {1} : {2}",
    lambda g, out, condition, x, y: None,
    lambda g, out, condition, x, y: where(condition, g, 0),
    lambda g, out, condition, x, y: where(condition, 0, g),
)


def _compare(primitive: Primitive, *operands: TensorLike) -> Tensor:
    dtype = common_dtype(operands)
    if not any(isinstance(x, Tensor) and x.dtype.kind == "f" and not is_scalar(x) for x in operands):
        # Nothing is stored in this dtype, so take one that holds both sides: uint8 < 300 is fine.
        dtype = {"f": float64, "i": int64, "u": dtype if dtype.itemsize == 8 else int64, "b": bool_}[dtype.kind]
    device = device_of(operands)
    return run_promoted(primitive, operands, [as_tensor(x, dtype, device) for x in operands], {})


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


def where(condition: TensorLike, x: TensorLike, y: TensorLike) -> Tensor:
    """`x` where `condition` holds and `y` elsewhere. The branch not taken gets no gradient.

    >>> x = mg.tensor([0.0, 2.0], requires_grad=True)
    >>> mg.where(x > 0, mg.log(x), 3 * x).sum().backward()[x]
    tensor([3. , 0.5])
    """
    operands = (condition, x, y)
    # The condition has no say in the dtype, except that scalars stay doubles only if it is one too.
    dtype = common_dtype(operands if all_scalars(operands) else (x, y, np.False_))
    device = device_of(operands)
    inputs = [as_tensor(condition, bool_, device), as_tensor(x, dtype, device), as_tensor(y, dtype, device)]
    return run_promoted(WHERE, operands, inputs, {})
