"""Checking hyper-parameters."""

from __future__ import annotations

import contextlib
import difflib
import math
import numbers
import reprlib
import types
import typing
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from minigrad.core.errors import MinigradError

brief = reprlib.repr  # a value from a file may be huge


class ConfigError(MinigradError, ValueError):
    """A hyper-parameter of the wrong type or out of its range, or a config file that cannot be read."""


@dataclass(frozen=True)
class Range:
    low: float = -math.inf
    high: float = math.inf
    open_low: bool = False
    open_high: bool = False

    def check(self, name: str, value: object) -> float:
        """`value` as a float, if it is a finite number in this range."""
        if isinstance(value, (bool, np.bool_)) or not isinstance(value, numbers.Real):
            raise ConfigError(f"{name} must be a number, not {brief(value)}.")
        try:
            number = float(value)
        except OverflowError:
            number = math.inf
        above = number > self.low if self.open_low else number >= self.low
        below = number < self.high if self.open_high else number <= self.high
        if not (above and below and math.isfinite(number)):
            raise ConfigError(f"{name} must be {self}, but got {number}.")
        return number

    def __str__(self) -> str:
        low = f"{'above' if self.open_low else 'at least'} {self.low:g}" if self.low > -math.inf else ""
        high = f"{'below' if self.open_high else 'at most'} {self.high:g}" if self.high < math.inf else ""
        return " and ".join(filter(None, [low, high or "finite"]))


ANY = Range()
NOT_NEGATIVE = Range(0)
POSITIVE = Range(0, open_low=True)
FRACTION = Range(0, 1)
DECAY_RATE = Range(0, 1, open_high=True)


def hyperparameter(
    default: Any,
    *,
    at_least: float = -math.inf,
    above: float | None = None,
    at_most: float = math.inf,
    below: float | None = None,
) -> Any:
    """A config field with a range, such as `beta: float = hyperparameter(0.9, at_least=0, below=1)`."""
    low, high = at_least if above is None else above, at_most if below is None else below
    return field(default=default, metadata={"range": Range(low, high, above is not None, below is not None)})


def check_flag(name: str, value: object) -> bool:
    if not isinstance(value, (bool, np.bool_)):
        raise ConfigError(f"{name} must be True or False, not {brief(value)}.")
    return bool(value)


def check_whole(name: str, value: object, allowed: Range = NOT_NEGATIVE) -> int:
    if not allowed.check(name, value).is_integer():
        raise ConfigError(f"{name} must be a whole number, but got {value}.")
    return int(value)  # type: ignore[call-overload]


def check_value(name: str, value: Any, kind: Any, allowed: Range = ANY) -> Any:
    """`value` as the annotation `kind` describes it. Annotations that are not plain data are not checked."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (typing.Union, types.UnionType):
        options = [option for option in arguments if option is not type(None)]
        if value is None and len(options) < len(arguments):
            return None
        for option in options[:-1]:
            with contextlib.suppress(ConfigError):
                return check_value(name, value, option, allowed)
        return check_value(name, value, options[-1], allowed)
    if kind is bool:
        return check_flag(name, value)
    if kind in (float, int):
        return allowed.check(name, value) if kind is float else check_whole(name, value, allowed)
    if kind is str and not isinstance(value, str):
        raise ConfigError(f"{name} must be a string, not {brief(value)}.")
    if origin is typing.Literal and not any(type(value) is type(option) and value == option for option in arguments):
        raise ConfigError(f"{name} must be {' or '.join(map(repr, arguments))}, not {brief(value)}.")
    if (origin or kind) is tuple:
        if not isinstance(value, (tuple, list)):
            raise ConfigError(f"{name} must be a tuple or list, not {brief(value)}.")
        kinds = arguments if arguments and arguments[-1] is not ... else [(*arguments, Any)[0]] * len(value)
        if len(kinds) != len(value):
            raise ConfigError(f"{name} must have {len(kinds)} values, but has {len(value)}.")
        return tuple(check_value(f"{name}[{i}]", *pair, allowed) for i, pair in enumerate(zip(value, kinds)))
    return value


def name_of_function(value: object) -> str:
    """A function's name, in place of its address. Anything else gives its repr."""
    return value.__name__ if isinstance(value, types.FunctionType) else repr(value)


def suggest(word: str, choices: Iterable[str]) -> str:
    """'Did you mean ...?' if a choice is near to `word`, and otherwise a list of them all."""
    choices = list(choices)
    near = [choice for choice in choices if len(word) > 2 and choice.lower().startswith(word.lower())]
    near = difflib.get_close_matches(word[:100], choices, n=1) or near
    return f"Did you mean '{near[0]}'?" if near else f"The choices are {', '.join(choices)}."
