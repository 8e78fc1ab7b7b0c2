"""`Formula`, the wrapper that lets a built-in learning-rate schedule be printed, pickled and looked into.

A schedule is a function from the step number to a rate. Those in `schedules.py` are closures, which print as an
address and cannot be pickled. So the decorator `described` wraps each in a `Formula`, which remembers the call that
made it. For example, `cosine(0.1, 90)` prints as `cosine(lr=0.1, steps=90)`, and is unpickled by making that call
again.
"""

from __future__ import annotations

import copy
import functools
import inspect
from collections.abc import Callable, Iterator, KeysView, Sequence, ValuesView
from typing import Any, ParamSpec

from minigrad.core.hint_base import HintBase
from minigrad.optim.rates import Schedule
from minigrad.optim.validation import name_of_function

P = ParamSpec("P")


class Formula(HintBase):
    """A schedule, together with the call that made it.

    `parts` lists the schedules that this one is built from, as `warmup` is built from another. A checkpoint looks
    through them for schedules that have state to save. The empty base class only makes room for porting hints: see
    `core/hint_base.py`.
    """

    def __init__(self, rate: Schedule, parts: Sequence[Schedule] = ()) -> None:
        self._rate = rate
        self.parts = parts
        self._factory_call: Any = None  # `(function, args, kwargs)`, which `described` fills in

    def __call__(self, step: int) -> float:
        return self._rate(step)

    def __schedule_parts__(self) -> list[object]:
        return list(self.parts)

    def __reduce__(self) -> tuple[object, ...]:
        return _call_factory, self._factory_call

    def __repr__(self) -> str:
        make, args, kwargs = self._factory_call
        words = []
        for name, value in inspect.signature(make).bind(*args, **kwargs).arguments.items():
            if isinstance(value, (list, tuple)):
                words.append(f"{name}=[{', '.join(map(name_of_function, value))}]")
            else:
                words.append(f"{name}={name_of_function(value)}")
        return f"{make.__name__}({', '.join(words)})"


def _call_factory(make: Callable[..., Schedule], args: Sequence[object], kwargs: dict[str, object]) -> Schedule:
    return make(*args, **kwargs)


def _snapshot(value: object) -> object:
    """Return a copy of an argument that is safe to keep, since an iterator gets used up and a list may change."""
    if isinstance(value, Iterator | KeysView | ValuesView):
        return list(value)
    return value if callable(value) else copy.copy(value)


def described(make: Callable[P, Schedule]) -> Callable[P, Schedule]:
    """Decorate a function that makes schedules, so that each schedule prints and pickles as the call that made it."""

    @functools.wraps(make)
    def make_formula(*args: P.args, **kwargs: P.kwargs) -> Schedule:
        saved_args = [_snapshot(value) for value in args]
        saved_kwargs = {name: _snapshot(value) for name, value in kwargs.items()}
        schedule = _call_factory(make, saved_args, saved_kwargs)
        formula = schedule if isinstance(schedule, Formula) else Formula(schedule)
        formula._factory_call = make_formula, saved_args, saved_kwargs
        return formula

    return make_formula


def users_functions(lr: object) -> list[Callable[..., object]]:
    """Return the functions written by the user that would run if the value of `lr` were worked out.

    `mg.jit` needs to know, because a user's function may have side effects, and a built-in schedule has none. Built-in
    objects list the schedules that they call in `__schedule_parts__`. Any other callable counts as the user's.
    """
    if hasattr(lr, "__schedule_parts__"):
        lr = lr.__schedule_parts__()
    else:
        owner = getattr(lr, "__self__", None)
        if hasattr(owner, "__schedule_parts__"):  # `lr` is a method, such as `BoundOptimizer._rate_at`
            return users_functions(owner)
    if isinstance(lr, (list, tuple)):
        return [function for part in lr for function in users_functions(part)]
    return [lr] if callable(lr) else []
