"""Reading and checking a distribution's parameters, for the constructors of all the families.

The checks are tensor ops rather than Python `if`s, so a function that `mg.jit` has compiled makes them too. Inside
`mg.nan_on_failure()` they raise no error, but make all the parameters of an invalid distribution NaN.
"""

from __future__ import annotations

import functools
import math
import operator
from typing import NamedTuple, TypeVar

import numpy as np

from minigrad.core import Tensor, mode, no_grad
from minigrad.ops.checks import check_range
from minigrad.ops.elementwise import broadcast_shapes
from minigrad.ops.failures import nan_where, raise_or_nan
from minigrad.ops.logic import isnan, logical_not
from minigrad.ops.operands import TensorLike, promote
from minigrad.ops.views import broadcast_to

T = TypeVar("T")


class Range(NamedTuple):
    """The values that a parameter may have.

    Attributes:
        words: The range in words, which complete the error message "... must be".
        low: The lower end.
        high: The upper end.
        open_ends: The ends, if any, that are not themselves allowed.
        remedy: Advice to add to the error message.
    """

    words: str
    low: float
    high: float
    open_ends: tuple[float, ...] = ()
    remedy: str = ""

    def checked(self, name: str, x: Tensor) -> Tensor:
        """Return the parameter `x`, which fails where it is out of range. The ValueError calls it `name`."""
        # `check_range` allows both ends, so an open end is replaced by the next float inwards, in the dtype of `x`.
        low, high = self.low, self.high
        if self.low in self.open_ends:
            low = float(np.nextafter(x.dtype.type(self.low), x.dtype.type(self.high)))
        if self.high in self.open_ends:
            high = float(np.nextafter(x.dtype.type(self.high), x.dtype.type(self.low)))
        if mode.nan_on_failure:
            return nan_where(~((x >= low) & (x <= high)), x)
        problem = f"{name} must be {self.words}, but got"
        advice = f" {self.remedy}" if self.remedy else ""
        with no_grad():
            check_range(x, low, high, lambda bad: ValueError(f"{problem} {bad:g}.{advice}"))
        return x  # not the copy that `check_range` makes, so that a leaf stays a leaf


FINITE = Range("finite", -math.inf, math.inf, (-math.inf, math.inf))
NUMBER = Range("a number", -math.inf, math.inf)  # anything but NaN
POSITIVE = Range(
    "positive and finite", 0, math.inf, (0, math.inf), "Pass a net's output through exp or F.softplus first."
)
NOT_NEGATIVE = Range("finite and not negative", 0, math.inf, (math.inf,))
PROBABILITY = Range("between 0 and 1", 0, 1)


def require(result: T, is_valid: Tensor, requirement: str, remedy: str = "") -> T:
    """Return the tensors in `result`, which fail where `is_valid` is false. The ValueError states the `requirement`."""
    size = is_valid.size
    return raise_or_nan(
        result,
        logical_not(is_valid),
        lambda count: ValueError(f"{requirement}, but {count} of {size} failed. {remedy}".strip()),
    )


def broadcast_if_needed(x: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Return `x` broadcast to `shape`. If it has that shape already, return `x` itself, so that a leaf stays a leaf."""
    return x if x.shape == shape else broadcast_to(x, shape)


def read(owner: str, validates: bool, **given: tuple[TensorLike, Range]) -> list[Tensor]:
    """Return a family's parameters as float tensors of one dtype and one shape.

    Each is given as `name=(value, allowed range)`, and its range is checked if `validates` is true. `owner` is the
    family's name, for error messages.
    """
    tensors = promote(*(value for value, _ in given.values()), floating=True)
    shape = broadcast_shapes(f"{owner}({', '.join(given)})", *(x.shape for x in tensors))
    if validates:
        tensors = [allowed.checked(f"{owner}'s {name}", x) for (name, (_, allowed)), x in zip(given.items(), tensors)]
    tensors = [broadcast_if_needed(x, shape) for x in tensors]
    if validates and mode.nan_on_failure and len(tensors) > 1:
        # A formula that does not read the invalid parameter, such as that of the mean, must give NaN too.
        has_failed = functools.reduce(operator.or_, map(isnan, tensors))
        tensors = [nan_where(has_failed, x) for x in tensors]
    return tensors


def the_only_given(owner: str, **choices: TensorLike | None) -> tuple[str, TensorLike]:
    """Return the name and value of the argument in `choices` that is not None. Raise unless there is exactly one."""
    given = [(name, value) for name, value in choices.items() if value is not None]
    if len(given) != 1:
        raise ValueError(f"{owner} takes exactly one of {' and '.join(choices)}, but got {len(given)}.")
    return given[0]
