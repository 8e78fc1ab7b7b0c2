"""Schedules that can say what they are."""

from __future__ import annotations

import copy
import functools
import inspect
from collections.abc import Callable, Iterator, KeysView, Sequence, ValuesView
from typing import Any, ParamSpec

from minigrad.core.hint_base import Advisable
from minigrad.optim.rates import Schedule
from minigrad.optim.validation import name_of_function

P = ParamSpec("P")


class Formula(Advisable):
    """A schedule, and the call that made it. It lists its `parts`, so that a checkpoint finds those with state."""

    def __init__(self, rate: Schedule, parts: Sequence[Schedule] = ()) -> None:
        self._rate, self.parts = rate, parts
        self._made_by: Any = None

    def __call__(self, step: int) -> float:
        return self._rate(step)

    def __schedule_parts__(self) -> list[Any]:
        return list(self.parts)

    def __reduce__(self) -> tuple[Any, ...]:
        return _made_again, self._made_by

    def __repr__(self) -> str:
        make, args, kwargs = self._made_by
        words = []
        for name, value in inspect.signature(make).bind(*args, **kwargs).arguments.items():
            if isinstance(value, (list, tuple)):
                words.append(f"{name}=[{', '.join(map(name_of_function, value))}]")
            else:
                words.append(f"{name}={name_of_function(value)}")
        return f"{make.__name__}({', '.join(words)})"


def _made_again(make: Callable[..., Schedule], args: Sequence[Any], kwargs: dict[str, Any]) -> Schedule:
    return make(*args, **kwargs)


def _kept(value: Any) -> Any:
    """An argument as it is now, though an iterator gets used up and a list may change."""
    if isinstance(value, Iterator | KeysView | ValuesView):
        return list(value)
    return value if callable(value) else copy.copy(value)


def described(make: Callable[P, Schedule]) -> Callable[P, Schedule]:
    """Let the schedules that `make` returns print and pickle as the call."""

    @functools.wraps(make)
    def make_formula(*args: P.args, **kwargs: P.kwargs) -> Schedule:
        call = [*map(_kept, args)], {name: _kept(value) for name, value in kwargs.items()}
        formula = rate if isinstance(rate := _made_again(make, *call), Formula) else Formula(rate)
        formula._made_by = make_formula, *call
        return formula

    return make_formula


def users_functions(lr: object) -> list[Callable[..., Any]]:
    """The functions of the user's that asking this rate would run."""
    if hasattr(lr, "__schedule_parts__"):
        lr = lr.__schedule_parts__()
    elif hasattr(holder := getattr(lr, "__self__", None), "__schedule_parts__"):  # a bound optimizer's method
        return users_functions(holder)
    if isinstance(lr, (list, tuple)):
        return [function for part in lr for function in users_functions(part)]
    return [lr] if callable(lr) else []
