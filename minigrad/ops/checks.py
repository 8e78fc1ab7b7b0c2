"""Checks on the values of tensors, such as that an index is in range.

A Python `if` cannot look at a tensor's values while `mg.jit` traces a function. So these checks are ops: they become
part of the compiled code, and run on every call.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from minigrad.core import Array, ArrayModule, Tensor, apply, current, define, int64, per_input
from minigrad.core.arrays import to_host
from minigrad.core.errors import NeedsEagerMode, user_line
from minigrad.core.slots import is_weak_scalar, set_weak_scalar
from minigrad.ops import families


def _check_range(xp: ArrayModule, x: Array, low: float, high: float, error: Callable[[Any], Exception]) -> Array:
    inside = xp.greater_equal(x, low) & xp.less_equal(x, high)
    if int(xp.count_nonzero(inside)) < x.size:
        raise error(to_host(x)[~to_host(inside)][0].item())
    return x.copy()


CHECK_RANGE = define(
    "check_range", families.CHECK, _check_range, vjp=per_input(lambda g, out, x, **attrs: g), reads_inputs=False
)


def check_range(x: Tensor, low: float, high: float, error: Callable[[Any], Exception]) -> Tensor:
    """Return a copy of `x`, after checking that all of its values lie from `low` to `high`, both included.

    If some do not, the exception `error(value)` is raised, for the first such value.
    """
    return set_weak_scalar(apply(CHECK_RANGE, x, low=low, high=high, error=error), is_weak_scalar(x))


def assume(condition: Tensor, cause: str, remedy: str) -> None:
    """Let `mg.jit` go on tracing as if `condition` held. A call in which it does not hold runs in eager mode instead.

    Both strings go into the message for such a call: `cause` says why the call cannot be compiled, and `remedy` says
    what the user could write so that it can.
    """
    line = user_line()
    current().note_assumption()
    check_range(condition.astype(int64), 1, 1, lambda value: NeedsEagerMode(cause, remedy, line))
