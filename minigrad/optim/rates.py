"""The forms that a learning rate can take."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any, TypeAlias

from minigrad.core import Tensor, current, mode
from minigrad.core.errors import TapeError
from minigrad.ops.checks import check_range
from minigrad.ops.operands import Proxy, scalar
from minigrad.optim.validation import NOT_NEGATIVE, ConfigError

Schedule: TypeAlias = Callable[[int], float]
Rate: TypeAlias = float | Tensor | Schedule


def refuse_to_lose_gradient(action: str, *values: object) -> None:
    """Inside `mg.grad` and its kin, a write in place would make the derivative silently zero."""
    for value in values if mode.differentiating else ():
        if isinstance(value, Tensor) and value.requires_grad and value.id > mode.differentiating:
            raise TapeError(
                f"{action} writes in place, so no derivative can pass through it to the rate or the gradients.",
                "Use `new_param, state = config.update(lr, param, grad, state)`, which is differentiable, and "
                "mg.functional_call to run a module on the new values. To leave the step out, .detach() what it gets.",
            )


def rate_at(lr: Rate, count: Tensor | None, meet: Callable[[Any], None] = lambda schedule: None) -> float | Tensor:
    """The checked rate for the step after `count` steps: a float, or a scalar tensor if its value is not known yet.

    `meet` is shown a schedule each time before it is asked.
    """
    if isinstance(lr, (Tensor, Proxy)):
        refuse_to_lose_gradient("An optimizer's step", lr)
        rate = scalar(lr)
        if rate.size != 1:
            raise ConfigError(f"lr must be one number, but has shape {rate.shape}.")
        if current().values_known:
            return _checked(rate.item())
        return check_range(scalar(rate.reshape(())), 0, sys.float_info.max, _bad_rate)

    def ask(step: int) -> float:
        if not callable(lr):
            return _checked(lr)
        meet(lr)
        return _checked(lr(step))

    # A number comes from the host too, so that a new one does not change any generated code.
    return current().from_host(ask, count, lr if callable(lr) else None)


def _checked(value: object) -> float:
    if type(value) is float and 0 <= value <= sys.float_info.max:
        return value
    refuse_to_lose_gradient("An optimizer's step", value)
    return NOT_NEGATIVE.check("lr", value.item() if getattr(value, "shape", None) == () else value)  # type: ignore[attr-defined]


def _bad_rate(value: float) -> Exception:
    return ConfigError(f"lr must be {NOT_NEGATIVE}, but got {value}.")
