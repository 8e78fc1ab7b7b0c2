"""The forms that a learning rate can take."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from minigrad.core import Tensor, current, float64, mode, outside_trace
from minigrad.core.errors import TapeError
from minigrad.core.slots import array_of
from minigrad.ops.checks import check_range
from minigrad.ops.joining import stack
from minigrad.ops.operands import Proxy, as_tensor, scalar
from minigrad.optim.validation import NOT_NEGATIVE, ConfigError, brief

Schedule: TypeAlias = Callable[[int], float]
# The last three hold a rate for each member of an ensemble.
Rate: TypeAlias = float | Tensor | Schedule | Sequence[float | Schedule] | np.ndarray | Callable[[int], Any]
_ONLY_FOR_ENSEMBLES = "Several rates need an nn.Ensemble, and a schedule that gives several must do so from the start."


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
            raise ConfigError(f"lr must be one number, but has shape {rate.shape}.", _ONLY_FOR_ENSEMBLES)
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


def rates_at(lr: Any, count: Tensor, meet: Callable[[Any], None]) -> float | Tensor:
    """`rate_at` for an ensemble: if `lr` has a rate for each member, a vector of doubles."""
    if not is_scheduled(lr):
        if not is_several(lr):
            return rate_at(lr, count, meet)
        parts = lr if isinstance(lr, (list, tuple)) else [lr]
        refuse_to_lose_gradient("An optimizer's step", *parts)
        is_given = current().values_known or not any(isinstance(part, (Tensor, Proxy)) for part in parts)
        rates = as_tensor(checked_rates(lr) if is_given else lr, float64)
        if rates.ndim != 1:
            raise ConfigError(f"lr must be one number or one for each member, but has shape {rates.shape}.")
        return rates if is_given else check_range(rates, 0, sys.float_info.max, _bad_rate)

    def ask(step: int) -> Any:
        meet(lr)
        return value_at(lr, step)

    with outside_trace():
        first = ask(int(array_of(count)))
        first = checked_rates(first) if is_several(first) else _checked(first)
    if current().values_known:
        return as_tensor(first, float64) if isinstance(first, tuple) else first
    if not isinstance(first, tuple):
        return current().from_host(lambda step: _checked(ask(step)), count, lr)
    latest: dict[int, tuple[float, ...]] = {}

    def ask_for(member: int, step: int) -> float:
        if member == 0 or step not in latest:  # the schedule is asked once for all the members
            latest.clear()
            rates = checked_rates(value) if is_several(value := ask(step)) else (_checked(value),) * len(first)
            if len(rates) != len(first):
                raise ConfigError(f"lr has {len(rates)} rates, but the ensemble has {len(first)} members.")
            latest[step] = rates
        return latest[step][member]

    return stack([current().from_host(partial(ask_for, member), count, lr) for member in range(len(first))])


def is_several(lr: object) -> bool:
    return isinstance(lr, (list, tuple)) or getattr(lr, "ndim", 0) > 0


def is_scheduled(lr: object) -> bool:
    """Whether `lr` is a schedule, or a list with one in it."""
    return callable(lr) or (isinstance(lr, (list, tuple)) and any(map(callable, lr)))


def value_at(lr: Any, step: int) -> Any:
    if isinstance(lr, (list, tuple)):
        return [each(step) if callable(each) else each for each in lr]
    return lr(step) if callable(lr) else lr


def checked_rates(values: Any) -> tuple[float, ...]:
    if getattr(values, "ndim", 1) != 1:
        raise ConfigError(f"lr must be one number or one for each member, but has shape {values.shape}.")
    return tuple(map(_checked, values.tolist() if hasattr(values, "tolist") else values))


def _checked(value: object) -> float:
    if type(value) is float and 0 <= value <= sys.float_info.max:
        return value
    if is_several(value):
        raise ConfigError(f"lr must be a number, not {brief(value)}.", _ONLY_FOR_ENSEMBLES)
    refuse_to_lose_gradient("An optimizer's step", value)
    return NOT_NEGATIVE.check("lr", value.item() if getattr(value, "shape", None) == () else value)  # type: ignore[attr-defined]


def _bad_rate(value: float) -> Exception:
    return ConfigError(f"lr must be {NOT_NEGATIVE}, but got {value}.")
