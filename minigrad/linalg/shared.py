"""The checks and small tools that the files of `linalg/` share."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from minigrad.core import Array, Attrs, Primitive, Tensor, define, mode, put_on_tape
from minigrad.core.arrays import compute
from minigrad.core.errors import ShapeError, TapeError
from minigrad.core.kernel_registry import COMPILED_KERNELS, attempt_compiled_kernel, may_use_kernels
from minigrad.core.slots import array_of
from minigrad.ops import families
from minigrad.ops.creation import eye
from minigrad.ops.elementwise import chain
from minigrad.ops.failures import raise_or_nan
from minigrad.ops.logic import where
from minigrad.ops.operands import TensorLike, promote


def _run(primitive: Primitive, inputs: tuple[Tensor, ...], attrs: Attrs) -> Tensor:
    """Run an op in eager mode: on a compiled kernel if it has one that suits the call, and else with NumPy or CuPy."""
    kernel = COMPILED_KERNELS.get(primitive) if mode.use_kernels else None
    result = attempt_compiled_kernel(kernel, inputs, attrs) if kernel else None
    data = result[0] if result else compute(primitive, inputs[0].device, [array_of(x) for x in inputs], attrs)
    return put_on_tape(primitive, inputs, attrs, data)


def define_matrix_op(name: str, forward: Callable[..., Array], vjp: Any, **fields: object) -> Primitive:
    """Define an op on the last two axes. `vjp` is its derivative rule, and `fields` go to `Primitive` too."""
    return define(name, families.MATRIX, forward, vjp=vjp, run=_run, **fields)


def as_matrices(name: str, a: TensorLike) -> Tensor:
    """Return `a` as a float tensor, after checking that it has two axes or more. Errors mention `name`."""
    (a,) = promote(a, floating=True)
    if a.ndim < 2:
        raise ShapeError(f"{name} needs a matrix, or a stack of them, but got shape {a.shape}.")
    return a


def as_square_matrices(name: str, a: TensorLike) -> Tensor:
    """Return `a` as a float tensor, after checking that its matrices are square. `name` is the caller's, for errors."""
    (a,) = promote(a, floating=True)
    if a.ndim < 2 or a.shape[-1] != a.shape[-2]:
        raise ShapeError(f"{name} needs square matrices, but got shape {a.shape}.")
    return a


def identity(like: Tensor) -> Tensor:
    """Return one identity matrix, with the dtype, the device and the number of columns of `like`."""
    return eye(like.shape[-1], dtype=like.dtype, device=like.device)


def symmetric_part(a: Tensor) -> Tensor:
    """Return the average of `a` and its transpose. Halving comes first, so that the sum cannot overflow."""
    half = a * 0.5
    return half + half.mT


def known_values(x: Tensor) -> np.ndarray | None:
    """Return the values of `x` in eager mode on the CPU, and otherwise None.

    A formula that guards against a rare case takes many ops, each of which costs a pass in eager mode. By looking at
    the values, a function can skip those ops where they would change nothing.
    """
    data = array_of(x)
    return data if may_use_kernels(x.device) and isinstance(data, np.ndarray) else None


def refuse_gradient(grad: Tensor, is_undefined: Tensor, problem: str, fix: str) -> Tensor:
    """Return the matrices `grad`, or raise a `TapeError` if any element of the matrices `is_undefined` is true.

    Inside `mg.nan_on_failure()`, the gradient of such a matrix is NaN instead.
    """
    return raise_or_nan(grad, is_undefined.any((-2, -1)), lambda count: TapeError(problem, fix))


def zeros_with_nan_slope(x: Tensor, is_undefined: Tensor) -> Tensor | float:
    """Return zeros whose derivative by `x` is NaN where `is_undefined` is true, and 0 elsewhere.

    `jvp` differentiates a derivative rule, and assumes that the rule is linear in the gradient that it gets. A rule
    that makes choices by looking at that gradient breaks this assumption. By adding these zeros, such a rule makes
    `jvp` and second derivatives give NaN in those places, rather than a wrong number.
    """
    if not x.requires_grad:
        return 0
    # `chain` multiplies, except that it takes 0 times NaN to be 0. So the value is 0, and the slope is the NaN or 0.
    return chain(x - x.detach(), where(is_undefined, math.nan, 0).astype(x.dtype))
