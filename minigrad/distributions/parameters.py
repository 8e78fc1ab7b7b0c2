"""Reading and checking a distribution's parameters. The checks are ops, so a compiled step makes them too."""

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
    """The values that a parameter may have. An open end is not one of them."""

    words: str
    low: float
    high: float
    open_ends: tuple[float, ...] = ()
    cure: str = ""

    def check(self, name: str, x: Tensor) -> None:
        low, high = (
            float(np.nextafter(x.dtype.type(end), x.dtype.type(other))) if end in self.open_ends else end
            for end, other in ((self.low, self.high), (self.high, self.low))
        )
        problem, cure = f"{name} must be {self.words}, but got", self.cure
        with no_grad():
            check_range(x, low, high, lambda bad: ValueError(f"{problem} {bad:g}.{' ' * bool(cure)}{cure}"))


FINITE = Range("finite", -math.inf, math.inf, (-math.inf, math.inf))
NUMBER = Range("a number", -math.inf, math.inf)
POSITIVE = Range(
    "positive and finite", 0, math.inf, (0, math.inf), "Pass a net's output through exp or F.softplus first."
)
NOT_NEGATIVE = Range("finite and not negative", 0, math.inf, (math.inf,))
SHARE = Range("between 0 and 1", 0, 1)


def require(is_fine: Tensor, rule: str, cure: str = "") -> None:
    """Raise a ValueError that states the rule, unless all of `is_fine` is true."""
    size = is_fine.size
    check_range(
        is_fine.sum(), size, size, lambda n: ValueError(f"{rule}, but {size - n} of {size} failed. {cure}".strip())
    )


def spread(x: Tensor, shape: tuple[int, ...]) -> Tensor:
    """`x` broadcast to `shape`, or `x` itself, so that a leaf stays one."""
    return x if x.shape == shape else broadcast_to(x, shape)


def read(owner: str, validates: bool, **given: tuple[TensorLike, Range]) -> list[Tensor]:
    """The parameters as floats of one dtype and one shape."""
    tensors = promote(*(value for value, _ in given.values()), floating=True)
    shape = broadcast_shapes(f"{owner}({', '.join(given)})", *(x.shape for x in tensors))
    if validates:
        for (name, (_, allowed)), x in zip(given.items(), tensors):
            allowed.check(f"{owner}'s {name}", x)
    return [spread(x, shape) for x in tensors]


def the_one_given(owner: str, **choices: TensorLike | None) -> tuple[str, TensorLike]:
    given = [(name, value) for name, value in choices.items() if value is not None]
    if len(given) != 1:
        raise ValueError(f"{owner} takes exactly one of {' and '.join(choices)}, but got {len(given)}.")
    return given[0]
