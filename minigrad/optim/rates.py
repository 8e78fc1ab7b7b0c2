"""Turning the `lr` that a user passes to a step into a checked learning rate.

`lr` may be a number, a scalar tensor, or a schedule, which is a function from the step number to a rate. For an
`nn.Ensemble`, it may also have one rate for each member, that is, for each of the ensemble's models.

In eager mode the result is simply a number, or a vector for the members. While `mg.jit` traces a step, the rate must
not become a constant of the compiled code, since each new rate would then need a compile. So the rate is fetched with
`from_host`, which makes it an input that Python (the host) supplies before each call.
"""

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
# The last three forms give a rate for each member of an ensemble: a list, an array, or a schedule that returns several.
Rate: TypeAlias = float | Tensor | Schedule | Sequence[float | Schedule] | np.ndarray | Callable[[int], Any]

_ONLY_FOR_ENSEMBLES = "Several rates need an nn.Ensemble, and a schedule that gives several must do so from the start."


def refuse_to_lose_gradient(action: str, *values: object) -> None:
    """Raise if a transform such as `mg.grad` is differentiating through any of the `values`.

    The `action`, such as an optimizer's step, writes in place. No derivative passes through a write, so without this
    error the derivative would silently be zero.
    """
    if not mode.differentiating:
        return
    for value in values:
        # `mode.differentiating` is the tick at which the outermost transform began. A tensor's id is the tick at which
        # it was made, so this asks whether the tensor was made inside that transform.
        if isinstance(value, Tensor) and value.requires_grad and value.id > mode.differentiating:
            raise TapeError(
                f"{action} writes in place, so no derivative can pass through it to the rate or the gradients.",
                "Use `new_param, state = config.update(lr, param, grad, state)`, which is differentiable, and "
                "mg.functional_call to run a module on the new values. To leave the step out, .detach() what it gets.",
            )


def rate_at(lr: Rate, count: Tensor | None, attach: Callable[[Rate], None] = lambda schedule: None) -> float | Tensor:
    """Return the checked rate for the next step: a float, or a scalar tensor while `mg.jit` traces.

    Args:
        lr: A number, a scalar tensor or a schedule.
        count: The number of steps so far, which a schedule is called with.
        attach: A function that is given the schedule before each call of it, so that the optimizer can restore the
            schedule's saved state. See `ScheduleState.attach`.
    """
    if isinstance(lr, (Tensor, Proxy)):  # a `Proxy` stands for a number or array argument while `mg.jit` traces
        refuse_to_lose_gradient("An optimizer's step", lr)
        rate = scalar(lr)
        if rate.size != 1:
            raise ConfigError(f"lr must be one number, but has shape {rate.shape}.", _ONLY_FOR_ENSEMBLES)
        if current().values_known:
            return _checked(rate.item())
        # The value is not known yet, so the check has to be an op that the compiled code runs.
        return check_range(scalar(rate.reshape(())), 0, sys.float_info.max, _bad_rate)

    def ask(step: int) -> float:
        if not callable(lr):
            return _checked(lr)
        attach(lr)
        return _checked(lr(step))

    # A plain number goes through `from_host` too, so that a different number does not change the generated code.
    # The last argument tells `mg.jit` which schedule, if any, `ask` consults.
    return current().from_host(ask, count, lr if callable(lr) else None)


def rates_at(lr: Any, count: Tensor, attach: Callable[[Rate], None]) -> float | Tensor:
    """Do as `rate_at` does, for an ensemble. If `lr` has a rate for each member, return them as a float64 vector."""
    if is_scheduled(lr):
        return _scheduled_rates(lr, count, attach)
    if not is_per_member(lr):
        return rate_at(lr, count, attach)
    parts = lr if isinstance(lr, (list, tuple)) else [lr]
    refuse_to_lose_gradient("An optimizer's step", *parts)
    can_check_now = current().values_known or not any(isinstance(part, (Tensor, Proxy)) for part in parts)
    rates = as_tensor(checked_rates(lr) if can_check_now else lr, float64)
    if rates.ndim != 1:
        raise ConfigError(f"lr must be one number or one for each member, but has shape {rates.shape}.")
    return rates if can_check_now else check_range(rates, 0, sys.float_info.max, _bad_rate)


def _scheduled_rates(lr: Rate, count: Tensor, attach: Callable[[Rate], None]) -> float | Tensor:
    """Do as `rates_at` does, when `lr` is a schedule or a list with a schedule in it."""

    def ask(step: int) -> Any:
        attach(lr)
        return value_at(lr, step)

    # Only calling a schedule shows whether it gives one rate or several, so it is called even during a trace.
    with outside_trace():
        first = ask(int(array_of(count)))
        first = checked_rates(first) if is_per_member(first) else _checked(first)
    if current().values_known:
        return as_tensor(first, float64) if isinstance(first, tuple) else first
    if not isinstance(first, tuple):
        return current().from_host(lambda step: _checked(ask(step)), count, lr)

    # `from_host` fetches one number at a time, so it is used once for each member. The schedule is still called only
    # once a step, for member 0, and its rates are kept here by step number for the other members.
    latest: dict[int, tuple[float, ...]] = {}

    def ask_for(member: int, step: int) -> float:
        if member == 0 or step not in latest:
            latest.clear()
            value = ask(step)
            rates = checked_rates(value) if is_per_member(value) else (_checked(value),) * len(first)
            if len(rates) != len(first):
                raise ConfigError(f"lr has {len(rates)} rates, but the ensemble has {len(first)} members.")
            latest[step] = rates
        return latest[step][member]

    return stack([current().from_host(partial(ask_for, member), count, lr) for member in range(len(first))])


def is_per_member(lr: object) -> bool:
    """Return whether `lr` is a list, a tuple or an array with axes, and so holds a rate for each member."""
    return isinstance(lr, (list, tuple)) or getattr(lr, "ndim", 0) > 0


def is_scheduled(lr: object) -> bool:
    """Return whether `lr` is a schedule, or a list with a schedule in it."""
    return callable(lr) or (isinstance(lr, (list, tuple)) and any(map(callable, lr)))


def value_at(lr: Rate, step: int) -> Any:
    """Return `lr` with each schedule in it replaced by its value at `step`. Nothing is checked."""
    if isinstance(lr, (list, tuple)):
        return [each(step) if callable(each) else each for each in lr]
    return lr(step) if callable(lr) else lr


def checked_rates(values: Any) -> tuple[float, ...]:
    """Return a list or a vector of rates as a tuple of floats, or raise if any is not a valid rate."""
    if getattr(values, "ndim", 1) != 1:
        raise ConfigError(f"lr must be one number or one for each member, but has shape {values.shape}.")
    return tuple(map(_checked, values.tolist() if hasattr(values, "tolist") else values))


def _checked(value: object) -> float:
    """Return one rate as a float, or raise unless it is a finite number that is not negative."""
    if type(value) is float and 0 <= value <= sys.float_info.max:  # the usual case, kept quick
        return value
    if is_per_member(value):
        raise ConfigError(f"lr must be a number, not {brief(value)}.", _ONLY_FOR_ENSEMBLES)
    refuse_to_lose_gradient("An optimizer's step", value)
    return NOT_NEGATIVE.check("lr", value.item() if getattr(value, "shape", None) == () else value)  # type: ignore[attr-defined]


def _bad_rate(value: float) -> Exception:
    return ConfigError(f"lr must be {NOT_NEGATIVE}, but got {value}.")
