"""Checking that hyperparameters have the right type and range, with errors that name the one at fault.

Configs, schedules and the loader of config files all use these checks. Each returns the value in its standard form, so
`check_whole("steps", 10.0)` returns the int 10.
"""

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

# A shortened repr for error messages, since a value from a file may be huge.
brief = reprlib.repr


class ConfigError(MinigradError, ValueError):
    """Raised for a hyperparameter of the wrong type or out of its range, or a config file that cannot be read."""


@dataclass(frozen=True)
class Range:
    """An interval of allowed numbers. An open end leaves out the bound itself."""

    low: float = -math.inf
    high: float = math.inf
    open_low: bool = False
    open_high: bool = False

    def check(self, name: str, value: object) -> float:
        """Return `value` as a float if it is a finite number in this range. Otherwise raise, calling it `name`."""
        if isinstance(value, (bool, np.bool_)) or not isinstance(value, numbers.Real):
            raise ConfigError(f"{name} must be a number, not {brief(value)}.")
        try:
            number = float(value)
        except OverflowError:  # an int that is too large for a float
            number = math.inf
        above = number > self.low if self.open_low else number >= self.low
        below = number < self.high if self.open_high else number <= self.high
        if not (above and below and math.isfinite(number)):
            raise ConfigError(f"{name} must be {self}, but got {number}.")
        return number

    def __str__(self) -> str:
        """Describe the range in words, such as "at least 0 and below 1" or "above 0 and finite"."""
        words = []
        if self.low > -math.inf:
            words.append(f"{'above' if self.open_low else 'at least'} {self.low:g}")
        if self.high < math.inf:
            words.append(f"{'below' if self.open_high else 'at most'} {self.high:g}")
        else:
            words.append("finite")
        return " and ".join(words)


ANY = Range()
NOT_NEGATIVE = Range(0)
POSITIVE = Range(0, open_low=True)
FRACTION = Range(0, 1)
DECAY_RATE = Range(0, 1, open_high=True)  # for the share of a moving average that each step keeps


def hyperparameter(
    default: object,
    *,
    at_least: float = -math.inf,
    above: float | None = None,
    at_most: float = math.inf,
    below: float | None = None,
) -> Any:
    """Declare a field of an `optim.OptimizerConfig` whose value must lie in a range.

    Args:
        default: The field's default value.
        at_least: The lowest value allowed.
        above: A bound that the value must exceed. It replaces `at_least`.
        at_most: The highest value allowed.
        below: A bound that the value must stay under. It replaces `at_most`.

    Examples:
        >>> class MyConfig(optim.OptimizerConfig):
        ...     beta: float = optim.hyperparameter(0.9, at_least=0, below=1)
        >>> MyConfig(beta=1)
        Traceback (most recent call last):
        minigrad.optim.validation.ConfigError: MyConfig.beta must be at least 0 and below 1, but got 1.0.
    """
    low = at_least if above is None else above
    high = at_most if below is None else below
    allowed = Range(low, high, open_low=above is not None, open_high=below is not None)
    return field(default=default, metadata={"range": allowed})


def check_flag(name: str, value: object) -> bool:
    """Return `value` as a bool, or raise unless it is True or False. The numbers 0 and 1 are refused."""
    if not isinstance(value, (bool, np.bool_)):
        raise ConfigError(f"{name} must be True or False, not {brief(value)}.")
    return bool(value)


def check_whole(name: str, value: object, allowed: Range = NOT_NEGATIVE) -> int:
    """Return `value` as an int, or raise unless it is a whole number in the allowed range."""
    if not allowed.check(name, value).is_integer():
        raise ConfigError(f"{name} must be a whole number, but got {value}.")
    return int(value)  # type: ignore[call-overload]


def check_value(name: str, value: Any, kind: Any, allowed: Range = ANY) -> Any:
    """Return `value` converted to the type annotation `kind`, or raise if it does not fit.

    The annotations that are checked are bool, int, float, str, `Literal`, tuples and unions. With any other, the value
    passes as it is. Each number in the value must lie in the range `allowed`.
    """
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (typing.Union, types.UnionType):
        options = [option for option in arguments if option is not type(None)]
        if value is None and len(options) < len(arguments):
            return None
        # The first option that fits wins. If none does, the error is that of the last.
        for option in options[:-1]:
            with contextlib.suppress(ConfigError):
                return check_value(name, value, option, allowed)
        return check_value(name, value, options[-1], allowed)
    if kind is bool:
        return check_flag(name, value)
    if kind is float:
        return allowed.check(name, value)
    if kind is int:
        return check_whole(name, value, allowed)
    if kind is str and not isinstance(value, str):
        raise ConfigError(f"{name} must be a string, not {brief(value)}.")
    if origin is typing.Literal and not any(type(value) is type(option) and value == option for option in arguments):
        raise ConfigError(f"{name} must be {' or '.join(map(repr, arguments))}, not {brief(value)}.")
    if (origin or kind) is tuple:
        if not isinstance(value, (tuple, list)):
            raise ConfigError(f"{name} must be a tuple or list, not {brief(value)}.")
        if not arguments:  # a bare `tuple`
            kinds: tuple[object, ...] = (Any,) * len(value)
        elif arguments[-1] is ...:  # as in `tuple[int, ...]`
            kinds = (arguments[0],) * len(value)
        else:
            kinds = arguments
        if len(kinds) != len(value):
            raise ConfigError(f"{name} must have {len(kinds)} values, but has {len(value)}.")
        return tuple(check_value(f"{name}[{i}]", *pair, allowed) for i, pair in enumerate(zip(value, kinds)))
    return value


def name_of_function(value: object) -> str:
    """Return a function's name, since its repr would show an address. For any other value, return the repr."""
    return value.__name__ if isinstance(value, types.FunctionType) else repr(value)


def suggest(word: str, choices: Iterable[str]) -> str:
    """Return "Did you mean ...?" if one of the choices is near to `word`, and otherwise a list of all the choices."""
    choices = list(choices)
    # An abbreviation, such as "eps" for "epsilon", may be too short to count as a close match.
    completions = [choice for choice in choices if len(word) > 2 and choice.lower().startswith(word.lower())]
    near = difflib.get_close_matches(word[:100], choices, n=1) or completions
    return f"Did you mean '{near[0]}'?" if near else f"The choices are {', '.join(choices)}."
