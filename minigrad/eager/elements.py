"""The kernels of element-wise ops, of their derivative rules, and of range checks. `strided.py` runs them.

Each function takes the op as its first argument, and returns `None` to leave the call to NumPy. `needs` says which
inputs need a gradient, `g` is the gradient of the op's result `out`, and `attrs` are the op's other arguments.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Sequence
from functools import partial

import numpy as np

from minigrad.core import CPU, Attrs, DType, Primitive, Tensor, apply, int64
from minigrad.core.arrays import compute
from minigrad.eager.layers import with_derivative
from minigrad.eager.strided import copy_of, run_on_elements
from minigrad.graph.cache_key import frozen
from minigrad.ops.checks import check_range
from minigrad.ops.copies import COPY, TRANSFER
from minigrad.ops.logic import isfinite

Array = np.ndarray


def primitive(op: Primitive, arrays: Sequence[Array], attrs: Attrs) -> Array | None:
    """Return the result of an element-wise op, whose inputs may broadcast."""
    if op is TRANSFER or op.kernel is None or "{position}" in op.kernel:
        return None
    return _forward(op, arrays, attrs)


def _forward(op: Primitive, arrays: Sequence[Array], attrs: Attrs) -> Array | None:
    for x in arrays:
        if not x.size:
            return None
    if op is COPY and arrays[0].dtype == attrs["dtype"]:
        return copy_of(arrays[0])
    found = run_on_elements((op, frozen(attrs)) if attrs else op, op.name, partial(apply, op, **attrs), arrays)
    return found[0] if found else None


def converted(x: Array, dtype: DType) -> Array:
    """Return `x` in this dtype, which may be `x` itself."""
    return x if x.dtype == dtype else compute(COPY, CPU, [x], {"dtype": dtype})


def composite_vjp(
    op: Primitive, needs: Sequence[bool], g: Array, out: Array, saved: None, *inputs: Array, **attrs: object
) -> list[Array | None] | None:
    """Return the gradients of any element-wise op. Each has the shape of `g`, and the sweep undoes any broadcast."""

    def derivative(*tensors: Tensor) -> list[Tensor]:
        return list(itertools.compress(op.vjp(needs, *tensors, **attrs), needs))

    key = op, frozen(attrs) if attrs else None, *needs
    found = run_on_elements(key, f"the derivative of {op.name}", derivative, (g, out, *inputs))
    if found is None:
        return None
    grads = iter(found)
    return [next(grads) if needed else None for needed in needs]


@with_derivative(composite_vjp)
def composite(op: Primitive, *arrays: Array, **attrs: object) -> Array | None:
    """Return the result of an op, such as GELU, that is defined by element-wise ops."""
    return _forward(op, arrays, attrs)


def _require(condition: Tensor) -> None:
    """Make the kernel that is being traced decline any call in which the condition is false somewhere."""
    check_range(condition, True, True, ValueError)


fused_vjp = composite_vjp


@with_derivative(fused_vjp)
def fused(op: Primitive, *arrays: Array, **attrs: object) -> Array | None:
    """Run several element-wise ops, such as those of SiLU, as one kernel. Decline if an input is not finite.

    When this declines, the ops go on the tape one by one, so that the backward sweep can follow what each does with an
    infinity.
    """

    def if_finite(*inputs: Tensor) -> Tensor:
        _require(functools.reduce(operator.and_, map(isfinite, inputs)))
        return apply(op, *inputs, **attrs)

    found = run_on_elements((op, frozen(attrs)), op.name, if_finite, arrays)
    return found[0] if found else None


def _copy_if_in_range(x: Tensor, low: Tensor, high: Tensor) -> Tensor:
    _require((x >= low) & (x <= high))
    return x.copy()


def checked_copy(op: Primitive, arrays: Sequence[Array], attrs: Attrs) -> Array | None:
    """Return the result of a range check that passes. NumPy repeats one that fails, and raises its error."""
    (x,) = arrays
    # The limits are inputs of the kernel, since they change with the size of whatever is being indexed.
    limits = attrs["low"], attrs["high"]
    if x.dtype.kind != "f" and not (x.dtype == int64 and all(type(limit) is int for limit in limits)):
        return None  # a limit might not fit the dtype
    found = run_on_elements(op, op.name, _copy_if_in_range, [x, *(np.array(limit, x.dtype) for limit in limits)])
    return found[0] if found else None
