"""The tolerant twin of each op of `linalg/`, which runs in the op's place inside `mg.nan_on_failure()`.

A twin gives NaN for a matrix that the op would raise an error for. Since the twin is an op of its own, the tape and
the graphs remember the choice. So it still holds in a backward pass that runs after the `with` block has ended.

A twin has its op's name, and so the same C kernels. When one of those gives up on a matrix, it leaves the call to the
twin's forward function here.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from minigrad.core import PRIMITIVES, Array, ArrayModule, Primitive, Tensor, apply, mode
from minigrad.core.modes import nan_on_failure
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
    vjp = functools.partial(_vjp_without_unused_failures, op.vjp)
    return replace(op, forward=functools.partial(_forward_or_nan, op.forward), vjp=nan_on_failure()(vjp))


def gives_nan(op: Primitive) -> bool:
    """Return whether this is the twin of an op that can fail."""
    return op.name in CAN_FAIL and op is tolerant_twin(op)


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


def _vjp_without_unused_failures(
    vjp: Callable[..., Any], needs: Sequence[bool], g: Tensor, out: Tensor, *inputs: Tensor
) -> list[Tensor | None]:
    """Apply the derivative rule `vjp`, but let a result that has failed and is not used contribute zero.

    The rule multiplies `g` by `out`, and zero times NaN is NaN. So one example's failure would otherwise spoil the
    gradient of all that the examples share, even if the loss leaves that example out.
    """
    # Each column of a solution belongs to a system of its own. Under `mg.vmap`, it may belong to an example of its own.
    axes = (-2,) if len(inputs) == 2 else (-2, -1)
    is_unused_failure = isnan(out).any(axes, keepdims=True) & (g == 0).all(axes, keepdims=True)
    is_whole_matrix_unused = is_unused_failure.all(-1, keepdims=True)
    grads = vjp(needs, g, where(is_unused_failure, 0, out), *inputs)
    return [None if grad is None else where(is_whole_matrix_unused, 0, grad) for grad in grads]
