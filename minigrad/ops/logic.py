"""Comparisons, bitwise and logical ops, `where` and `nonzero`.

All of these work element by element and broadcast their operands, except `nonzero`. Only `where` has a derivative,
since the others return bools or integers. `elementwise` defines a primitive from its name, its C expression and any
derivative rules (see `elementwise.py`).
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import overload

import numpy as np

from minigrad.core import Primitive, Tensor, apply, bool_, float64, int64, refuse_while_tracing
from minigrad.core.errors import ComplexOperandError, DTypeError, ShapeError
from minigrad.core.recipes import pass_on_recipes, recipe_of
from minigrad.core.slots import is_mapped, is_weak_scalar
from minigrad.ops.complex_operands import on_complex
from minigrad.ops.elementwise import elementwise, run, run_promoted
from minigrad.ops.operands import TensorLike, all_scalars, as_tensor, common_dtype, device_of, from_data, promote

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
ISFINITE = elementwise("isfinite", "{0} - {0} == 0")  # x - x is NaN if x is infinite or NaN
WHERE: Primitive = elementwise(
    "where",
    "{0} ? {1} : {2}",
    lambda g, out, condition, x, y: None,
    lambda g, out, condition, x, y: where(condition, g, 0),
    lambda g, out, condition, x, y: where(condition, 0, g),
)


def comparable(*operands: TensorLike) -> list[Tensor]:
    """Return the operands as tensors of the dtype in which they are to be compared."""
    dtype = common_dtype(operands)
    if not any(isinstance(x, Tensor) and x.dtype.kind == "f" and not is_weak_scalar(x) for x in operands):
        # The result holds only bools, so a wide dtype costs little, and can hold both sides: uint8 values can be
        # compared with 300.
        wide_for_unsigned = dtype if dtype.itemsize == 8 else int64  # int64 holds every unsigned dtype but uint64
        dtype = {"f": float64, "i": int64, "u": wide_for_unsigned, "b": bool_}[dtype.kind]
    device = device_of(operands)
    return [(from_data if type(x) in (float, int) else as_tensor)(x, dtype, device) for x in operands]


def _compare(primitive: Primitive, *operands: TensorLike) -> Tensor:
    try:
        return run_promoted(primitive, operands, comparable(*operands), {})
    except ComplexOperandError:
        return on_complex(primitive.name, *operands)


def equal(x1: TensorLike, x2: TensorLike) -> Tensor:
    """Return `x1 == x2`, element by element, as bools."""
    return _compare(EQUAL, x1, x2)


def not_equal(x1: TensorLike, x2: TensorLike) -> Tensor:
    """Return `x1 != x2`, element by element, as bools."""
    return _compare(NOT_EQUAL, x1, x2)


def less(x1: TensorLike, x2: TensorLike) -> Tensor:
    """Return `x1 < x2`, element by element, as bools."""
    return _compare(LESS, x1, x2)


def less_equal(x1: TensorLike, x2: TensorLike) -> Tensor:
    """Return `x1 <= x2`, element by element, as bools."""
    return _compare(LESS_EQUAL, x1, x2)


def greater(x1: TensorLike, x2: TensorLike) -> Tensor:
    """Return `x1 > x2`, element by element, as bools."""
    return _compare(LESS, x2, x1)


def greater_equal(x1: TensorLike, x2: TensorLike) -> Tensor:
    """Return `x1 >= x2`, element by element, as bools."""
    return _compare(LESS_EQUAL, x2, x1)


def isnan(x: TensorLike) -> Tensor:
    """Return bools that say where `x` is NaN."""
    return not_equal(x, x)  # only NaN differs from itself


def isinf(x: TensorLike) -> Tensor:
    """Return bools that say where `x` is +inf or -inf."""
    return equal(x, x) & ~isfinite(x)


def isfinite(x: TensorLike) -> Tensor:
    """Return bools that say where `x` is neither infinite nor NaN."""
    return run(ISFINITE, x)


def _bitwise(primitive: Primitive, x1: TensorLike, x2: TensorLike) -> Tensor:
    inputs = promote(x1, x2)
    if inputs[0].dtype.kind == "f":
        raise DTypeError("&, |, ^ and ~ need bools or integers.", "Put comparisons in brackets: (x > 0) & (x < 1).")
    return run_promoted(primitive, (x1, x2), inputs, {})


def bitwise_and(x1: TensorLike, x2: TensorLike) -> Tensor:
    """Return `x1 & x2`, element by element, for bools or integers."""
    return _bitwise(BITWISE_AND, x1, x2)


def bitwise_or(x1: TensorLike, x2: TensorLike) -> Tensor:
    """Return `x1 | x2`, element by element, for bools or integers."""
    return _bitwise(BITWISE_OR, x1, x2)


def bitwise_xor(x1: TensorLike, x2: TensorLike) -> Tensor:
    """Return `x1 ^ x2`, element by element, for bools or integers."""
    return _bitwise(BITWISE_XOR, x1, x2)


def invert(x: TensorLike) -> Tensor:
    """Return `~x`: the opposite of each bool, or each integer with all its bits flipped."""
    dtype = common_dtype([x])
    all_bits_set = {"b": True, "u": 256**dtype.itemsize - 1}.get(dtype.kind, -1)
    return bitwise_xor(x, all_bits_set)


def _logical(primitive: Primitive, x1: TensorLike, x2: TensorLike) -> Tensor:
    device = device_of((x1, x2))
    return _bitwise(primitive, as_tensor(x1, bool_, device), as_tensor(x2, bool_, device))


def logical_not(x: TensorLike) -> Tensor:
    """Return bools that say where `x` is zero or False."""
    return equal(x, False)


def logical_and(x1: TensorLike, x2: TensorLike) -> Tensor:
    """Return bools that say where both `x1` and `x2` are non-zero."""
    return _logical(BITWISE_AND, x1, x2)


def logical_or(x1: TensorLike, x2: TensorLike) -> Tensor:
    """Return bools that say where at least one of `x1` and `x2` is non-zero."""
    return _logical(BITWISE_OR, x1, x2)


def logical_xor(x1: TensorLike, x2: TensorLike) -> Tensor:
    """Return bools that say where exactly one of `x1` and `x2` is non-zero."""
    return _logical(BITWISE_XOR, x1, x2)


def values_for_shape(name: str, x: Tensor, remedy: str) -> np.ndarray:
    """Return the values of `x` as an array, for an op called `name` whose result's shape depends on those values.

    Neither `mg.jit` nor `mg.vmap` can handle such an op. Their error messages suggest the `remedy`.
    """
    refuse_while_tracing(f"{name}, whose shape depends on the values", remedy)
    if is_mapped(x):
        raise ShapeError(f"mg.vmap cannot map {name}, whose shape would differ from example to example.", remedy)
    return x.numpy()


def true_indices(mask: np.ndarray) -> Sequence[np.ndarray]:
    """Return `mask.nonzero()`. NumPy searches a vector ten times as fast as a matrix, so the mask is flattened."""
    rest = np.flatnonzero(mask)
    indices = []
    for size in mask.shape[:0:-1]:
        outer = rest // max(size, 1)
        indices.append(rest - outer * size)
        rest = outer
    return [rest, *indices[::-1]]


def _nonzero(name: str, a: TensorLike) -> tuple[Tensor, ...]:
    x = as_tensor(a, bool_)
    if not x.ndim:
        raise ShapeError(f"{name} needs at least one axis, but got shape ().", "Use mg.atleast_1d.")
    mask = values_for_shape(name, x, "Keep the mask, and use mg.where(mask, x, 0).")
    return tuple(as_tensor(indices, int64, x.device) for indices in true_indices(mask))


def nonzero(a: TensorLike) -> tuple[Tensor, ...]:
    """Return the indices of the non-zero elements, as a tuple with one vector for each axis, as in NumPy.

    PyTorch returns one matrix instead. The length of the vectors depends on the values, so this function does not work
    under `mg.jit` or `mg.vmap`.

    Examples:
        >>> mg.nonzero([[0, 7], [8, 9]])
        (tensor([0, 1, 1]), tensor([1, 0, 1]))
    """
    return _nonzero("nonzero", a)


@overload
def where(condition: TensorLike, x: TensorLike, y: TensorLike) -> Tensor: ...
@overload
def where(condition: TensorLike) -> tuple[Tensor, ...]: ...
def where(
    condition: TensorLike, x: TensorLike | None = None, y: TensorLike | None = None
) -> Tensor | tuple[Tensor, ...]:
    """Return `x` where `condition` is true, and `y` elsewhere. The three shapes broadcast.

    Each element's gradient goes to the branch that was taken. The other branch gets zero, even where its own slope is
    infinite or NaN, like that of `log` at 0 in the example. Without `x` and `y`, this is `mg.nonzero(condition)`.

    Examples:
        >>> x = mg.tensor([0.0, 2.0], requires_grad=True)
        >>> mg.where(x > 0, mg.log(x), 3 * x).sum().backward()[x]
        tensor([3. , 0.5])
    """
    if x is None or y is None:
        if x is not y:
            raise ValueError("where needs both x and y, or neither.")
        return _nonzero("where(condition)", condition)
    operands = (condition, x, y)
    # An op on nothing but weak scalars and Python numbers computes floats in float64 (see `operands.py`). That holds
    # here only if the condition is one of those too. Any other condition is represented by `np.False_`, which is not
    # weak and does not widen the dtype.
    device = device_of(operands)
    try:
        dtype = common_dtype(operands if all_scalars(operands) else (x, y, np.False_))
        branches = as_tensor(x, dtype, device), as_tensor(y, dtype, device)
    except ComplexOperandError:
        return on_complex("where", condition, x, y)
    inputs = [as_tensor(condition, bool_, device), *branches]
    out = run_promoted(WHERE, operands, inputs, {})
    if recipe_of(inputs[1]):  # `apply` looks for a recipe only on the first input, which here holds bools
        pass_on_recipes(apply, WHERE, inputs, {}, out)
    return out
