"""The tolerant twin of each op of `linalg/`, which runs in the op's place inside `mg.nan_on_failure()`.

A twin gives NaN for a matrix that the op would raise an error for. Since the twin is an op of its own, the tape and
the graphs remember the choice. So it still holds in a backward pass that runs after the `with` block has ended.

A twin has its op's name, and so the same C kernels. Those give NaN by themselves for a matrix that is sure to fail.
If rounding could decide the outcome, they leave the call to the twin's forward function here.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from minigrad.core import PRIMITIVES, Array, ArrayModule, Primitive, Tensor, apply, mode
from minigrad.core.arrays import has_nan
from minigrad.core.modes import nan_on_failure
from minigrad.linalg.shared import known_values, zeros_with_nan_slope
from minigrad.ops.logic import isnan, where

# The ops whose forward can raise. Each one's result has the shape of its last input, broadcast to the whole batch.
CAN_FAIL = ("solve", "solve_lower", "solve_upper", "inv", "cholesky")


def apply_matrix_op(op: Primitive, *inputs: Tensor, **attrs: object) -> Tensor:
    """Apply the op, or inside `mg.nan_on_failure()` its twin."""
    return apply(tolerant_twin(op) if mode.nan_on_failure else op, *inputs, **attrs)


def tolerant_twin(op: Primitive) -> Primitive:
    """Return the op's twin. Even an op that cannot fail has one, since its derivative rule may. A twin is its own."""
    return _twin_by_name(op.name)


@functools.cache
def _twin_by_name(name: str) -> Primitive:
    op = PRIMITIVES[name]
    if name not in CAN_FAIL:
        return replace(op, vjp=nan_on_failure()(op.vjp))
    forward = _cholesky_or_nan if name == "cholesky" else functools.partial(_forward_or_nan, op.forward)
    vjp = functools.partial(_vjp_without_unused_failures, op.vjp)
    return replace(op, forward=forward, vjp=nan_on_failure()(vjp))


def gives_nan(op: Primitive) -> bool:
    """Return whether this is the twin of an op that can fail, or one of the compiler's copies of such a twin."""
    return op.name in CAN_FAIL and op.vjp is tolerant_twin(op).vjp


def _forward_or_nan(forward: Callable[..., Array], xp: ArrayModule, *inputs: Array) -> Array:
    """Return `forward(xp, *inputs)`, with NaN for each matrix that it fails on."""
    try:
        return forward(xp, *inputs)
    except np.linalg.LinAlgError:
        batch = np.broadcast_shapes(*(x.shape[:-2] for x in inputs))
    count = math.prod(batch)
    stacks = [xp.broadcast_to(x, batch + x.shape[-2:]).reshape(count, *x.shape[-2:]) for x in inputs]
    out = stacks[-1] * math.nan
    # NumPy's error does not say which matrix has failed. So each span that fails is halved, down to single matrices.
    failed_spans = [(0, count)]
    while failed_spans:
        start, stop = failed_spans.pop()
        if stop - start <= 1:
            continue
        middle = (start + stop) // 2
        for half in (slice(start, middle), slice(middle, stop)):
            try:
                out[half] = forward(xp, *(x[half] for x in stacks))
            except np.linalg.LinAlgError:
                failed_spans.append((half.start, half.stop))
    return out.reshape(batch + out.shape[-2:])


def _cholesky_or_nan(xp: ArrayModule, a: Array) -> Array:
    """LAPACK may pass a NaN on with no error, into only a part of the factor. That part includes the last element."""
    lower = _forward_or_nan(PRIMITIVES["cholesky"].forward, xp, a)
    return xp.where(xp.isfinite(lower[..., -1:, -1:]), lower, lower * math.nan)


def _vjp_without_unused_failures(
    vjp: Callable[..., Any], needs: Sequence[bool], g: Tensor, out: Tensor, *inputs: Tensor
) -> list[Tensor | None]:
    """Apply the derivative rule `vjp`, but let a result that has failed and is not used contribute zero.

    The rule multiplies `g` by `out`, and zero times NaN is NaN. So one example's failure would otherwise spoil the
    gradient of all that the examples share, even if the loss leaves that example out.
    """
    known = known_values(out)
    if known is not None and not has_nan(known):
        return vjp(needs, g, out, *inputs)
    if len(inputs) == 2:
        # Each column of a solution is a system of its own, and under `mg.vmap` perhaps an example of its own.
        is_unused_column = isnan(out).any(-2, keepdims=True) & (g == 0).all(-2, keepdims=True)
        out = where(is_unused_column, 0, out)
        is_unused = is_unused_column.all(-1, keepdims=True)
    else:
        is_unused = isnan(out[..., -1:, -1:]) & (g == 0).all((-2, -1), keepdims=True)
    # Forward mode differentiates this rule at a `g` of zeros, and must still find NaN for a matrix that has failed.
    zeros = zeros_with_nan_slope(g.sum((-2, -1), keepdims=True), is_unused) if g.requires_grad else 0
    return [None if grad is None else where(is_unused, zeros, grad) for grad in vjp(needs, g, out, *inputs)]
