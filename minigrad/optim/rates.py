"""The forms that a learning rate can take."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any, TypeAlias

from minigrad.core.device import CPU
from minigrad.core.modes import Pending, mode
from minigrad.core.tensors import Tensor, wrap
from minigrad.ops.checks import check_range
from minigrad.ops.operands import scalar
from minigrad.optim.validation import NOT_NEGATIVE, ConfigError

Schedule: TypeAlias = Callable[[int], float]
Rate: TypeAlias = float | Tensor | Schedule


def rate_at(lr: Rate, count: Tensor, meet: Callable[[Any], None] = lambda schedule: None) -> float | Tensor:
    """The checked rate for the step after `count` steps: a float, or while recording a scalar tensor.

    `meet` is shown a schedule each time before it is asked.
    """
    recorder = mode.recorder
    if isinstance(lr, (Tensor, Pending)):
        rate = scalar(lr)
        if rate.size != 1:
            raise ConfigError(f"lr must be one number, but has shape {rate.shape}.")
        if recorder is None:
            return _checked(rate.item())
        return check_range(scalar(rate.reshape(())), 0, sys.float_info.max, _bad_rate)

    earlier = 0 if recorder is None else recorder.count_writes(count)  # steps earlier in the same call

    def current() -> float:
        if not callable(lr):
            return _checked(lr)
        meet(lr)
        return _checked(lr(int(count._data) + earlier))

    # A number also goes in as a host input, so that a new one does not change the generated code.
    return (
        current() if recorder is None else scalar(wrap(recorder.host_input(current, lr if callable(lr) else None), CPU))
    )


def _checked(value: object) -> float:
    if type(value) is float and 0 <= value <= sys.float_info.max:
        return value
    return NOT_NEGATIVE.check("lr", value.item() if getattr(value, "shape", None) == () else value)  # type: ignore[attr-defined]


def _bad_rate(value: float) -> Exception:
    return ConfigError(f"lr must be {NOT_NEGATIVE}, but got {value}.")
