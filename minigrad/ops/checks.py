"""Checks on values. They are ops, so they survive compilation."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from minigrad.core import Array, Tensor, apply, current, define, each, int64
from minigrad.core.arrays import to_host
from minigrad.core.errors import NeedsEagerMode, user_line
from minigrad.core.slots import is_scalar, set_scalar
from minigrad.ops import families


def _check_range(xp: Any, x: Array, low: float, high: float, error: Callable[[Any], Exception]) -> Array:
    inside = xp.greater_equal(x, low) & xp.less_equal(x, high)
    if int(xp.count_nonzero(inside)) < x.size:
        raise error(to_host(x)[~to_host(inside)][0].item())
    return x.copy()


CHECK_RANGE = define(
    "check_range", families.CHECK, _check_range, vjp=each(lambda g, out, x, **attrs: g), reads_inputs=False
)


def check_range(x: Tensor, low: float, high: float, error: Callable[[Any], Exception]) -> Tensor:
    """`x`, if all of it lies in `[low, high]`; else raise `error(the first value that does not)`."""
    return set_scalar(apply(CHECK_RANGE, x, low=low, high=high, error=error), is_scalar(x))


def assume(condition: Tensor, cause: str, cure: str) -> None:
    """Let the trace go on as if `condition` held. A call in which it does not runs in eager mode instead.

    `cause` says why that call cannot be compiled, and `cure` what to write so that it can.
    """
    line = user_line()
    current().note_assumption()
    check_range(condition.astype(int64), 1, 1, lambda value: NeedsEagerMode(cause, cure, line))
