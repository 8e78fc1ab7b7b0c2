"""Reading and checking a distribution's parameters, for the constructors of all the families.

The checks are tensor ops rather than Python `if`s, so a function that `mg.jit` has compiled makes them too.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from minigrad.core import Tensor, no_grad
from minigrad.ops.checks import check_range
from minigrad.ops.elementwise import broadcast_shapes
from minigrad.ops.operands import TensorLike, promote
from minigrad.ops.views import broadcast_to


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

    def check(self, name: str, x: Tensor) -> None:
        """Raise a ValueError about the parameter `name`, unless every element of `x` is in the range."""
        # `check_range` allows both ends, so an open end is replaced by the next float inwards, in the dtype of `x`.
        low, high = self.low, self.high
        if self.low in self.open_ends:
            low = float(np.nextafter(x.dtype.type(self.low), x.dtype.type(self.high)))
        if self.high in self.open_ends:
            high = float(np.nextafter(x.dtype.type(self.high), x.dtype.type(self.low)))
        problem = f"{name} must be {self.words}, but got"
        advice = f" {self.remedy}" if self.remedy else ""
        with no_grad():
            check_range(x, low, high, lambda bad: ValueError(f"{problem} {bad:g}.{advice}"))


FINITE = Range("finite", -math.inf, math.inf, (-math.inf, math.inf))
NUMBER = Range("a number", -math.inf, math.inf)  # anything but NaN
POSITIVE = Range(
    "positive and finite", 0, math.inf, (0, math.inf), "Pass a net's output through exp or F.softplus first."
)
NOT_NEGATIVE = Range("finite and not negative", 0, math.inf, (math.inf,))
PROBABILITY = Range("between 0 and 1", 0, 1)


def require(is_valid: Tensor, requirement: str, remedy: str = "") -> None:
    """Raise a ValueError that states the `requirement`, unless every element of `is_valid` is true."""
    size = is_valid.size
    check_range(
        is_valid.sum(),
        size,
        size,
        lambda n: ValueError(f"{requirement}, but {size - n} of {size} failed. {remedy}".strip()),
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
        for (name, (_, allowed)), x in zip(given.items(), tensors):
            allowed.check(f"{owner}'s {name}", x)
    return [broadcast_if_needed(x, shape) for x in tensors]


def the_only_given(owner: str, **choices: TensorLike | None) -> tuple[str, TensorLike]:
    """Return the name and value of the argument in `choices` that is not None. Raise unless there is exactly one."""
    given = [(name, value) for name, value in choices.items() if value is not None]
    if len(given) != 1:
        raise ValueError(f"{owner} takes exactly one of {' and '.join(choices)}, but got {len(given)}.")
    return given[0]
