"""Choosing the size of each step of an adaptive method, so that the step's error is just within the tolerance.

No gradient flows through these choices. A derivative treats the sizes as constants. The formulas are from Hairer,
Nørsett and Wanner, "Solving Ordinary Differential Equations", sections II.4 and IV.2.

Times here are *elapsed* times, which start at 0 and rise even if the user's times fall. They are always float64, since
a stiff problem may need steps that are too small for float32 to add to the time.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from minigrad.core import Tensor, float64
from minigrad.ops.arithmetic import sqrt
from minigrad.ops.logic import isfinite, where
from minigrad.ops.piecewise import clip, maximum, minimum
from minigrad.solvers.methods import ORDER, AdaptiveMethod, Slope, Step
from minigrad.solvers.settings import Tolerance

_SAFETY = 0.9  # the next step is a little smaller than seems possible, since a rejected step is wasted
_LEAST_FACTOR = 0.2  # from one step's size to the next
_GREATEST_FACTOR = 10.0
# While the state is at rest, its error is zero, and the steps would grow until they leapt over a later push. So they
# are then limited to this fraction of the whole time.
_LONGEST_STEP_AT_REST = 0.02
_NEARLY_UNSTABLE = 2.0  # Dormand and Prince's method is stable until the step times the fastest rate is about 3.3


class Problem(NamedTuple):
    """A differential equation on a vector, with all that an adaptive method needs in order to solve it."""

    f: Slope
    first_time: Tensor
    direction: Tensor  # 1 if the user's times rise, and -1 if they fall
    span: Tensor  # the elapsed time at the end
    method: AdaptiveMethod
    tolerance: Tolerance
    max_steps: int

    def user_time(self, elapsed: Tensor | float) -> Tensor:
        return self.first_time + self.direction * elapsed

    def step(self, y: Tensor, slope: Tensor, start: Tensor, end: Tensor) -> Step:
        """Take one step between two elapsed times."""
        h = self.direction * (end - start)
        return self.method(self.f, y, slope, self.user_time(start).astype(y.dtype), h.astype(y.dtype))


def mean_square(x: Tensor) -> Tensor:
    return (x * x).sum() * (1 / x.size)


def total_mean_square(vectors: Sequence[Tensor]) -> Tensor:
    squares = [mean_square(x) for x in vectors]
    return sum(squares[1:], squares[0])


def first_step_size(problem: Problem, y: Tensor, slope: Tensor) -> Tensor:
    """Guess a size for the first step from the first two derivatives of the solution."""
    allowed = problem.tolerance.allowed(abs(y))

    def size_of(x: Tensor) -> Tensor:
        return sqrt(mean_square((x / allowed).astype(float64)))

    # A short Euler step, in which the state changes by about 1%, gives an estimate of the second derivative.
    fallback = 1e-6 * problem.span
    speed = size_of(slope)
    short = where((size_of(y) > 1e-5) & (speed > 1e-5), 0.01 * size_of(y) / speed, fallback)
    short = minimum(short, problem.span)
    nearby = y + (problem.direction * short).astype(y.dtype) * slope
    acceleration = size_of(problem.f(nearby, problem.user_time(short).astype(y.dtype)) - slope) / short
    guess = minimum(100 * short, (0.01 / maximum(speed, acceleration)) ** (1 / ORDER))
    return where(guess > 0, guess, fallback)  # the comparison is false for a NaN too


class Verdict(NamedTuple):
    is_accepted: Tensor
    next_size: Tensor  # of the next step, or of the next try at this step


def judge_step(problem: Problem, y: Tensor, step: Step, size: Tensor, other_error: Tensor | None) -> Verdict:
    """Decide on a step of this `size` that began at the state `y`.

    The errors here are squared, and are relative to what is allowed. `other_error` is that of a sensitivity.
    """
    weights = 1 / problem.tolerance.allowed(maximum(abs(y), abs(step.y)))
    error = total_mean_square([estimate * weights for estimate in step.errors])
    if other_error is not None:
        error = maximum(error, other_error)
    # A step that is too long may overflow, or leave the domain of `f`. A shorter one may still succeed.
    error = where(isfinite(step.y + step.slope).all() & (error >= 0), error, math.inf)

    # The error is proportional to `size ** ORDER`, so this factor would bring it to the limit.
    factor = _SAFETY * error ** (-0.5 / ORDER)
    next_size = size * clip(factor, _LEAST_FACTOR, _GREATEST_FACTOR).astype(float64)
    is_at_rest = mean_square((step.y - y) * weights) < 1
    return Verdict(error <= 1, where(is_at_rest, minimum(next_size, _LONGEST_STEP_AT_REST * problem.span), next_size))


def is_too_small(size: Tensor, time: Tensor, y: Tensor) -> Tensor:
    """Return whether a step of this size would be lost in rounding, so that the solver can get no further."""
    return size <= 10 * float(np.finfo(float64).eps) * time + float(np.finfo(y.dtype).tiny)


def is_stiff(step: Step, size: Tensor) -> Tensor | bool:
    """Return whether an explicit step is about as long as it can be without becoming unstable.

    The difference between the slopes at two nearby states shows the rate of the equation's fastest motion. If that rate
    limits the step, then looser tolerances would not make the steps any longer.
    """
    if not step.last_stages:
        return False
    state, other_state, slope, other_slope = step.last_stages
    growth = size.astype(slope.dtype) * (slope - other_slope)
    return mean_square(growth) > _NEARLY_UNSTABLE**2 * mean_square(state - other_state)
