"""Deciding whether the slope that the tape claims along one direction is right.

The *claimed* slope is the gradient dotted with the direction. The *measured* slope is the central difference
`(f(x + h) - f(x - h)) / 2h`. Usually the two agree to five digits at the first step `h`, and that settles it.

But no single step suits every function. A short step is spoilt by rounding, and a long step by curvature or by a kink
within its reach. So if the slopes differ, this file measures at many steps, estimates the error of each measurement,
and compares the claim with the best. All tolerances are relative, so a gradient of 1e-12 is held to the same five
digits.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np

from minigrad.core import AbstractArray, Interpreter, Node, Tensor, wrap
from minigrad.core.errors import MinigradError
from minigrad.core.slots import array_of
from minigrad.testing.subject import ByVariable, Subject

# An `atol` at or below this default gives way to a floor relative to the gradient, so that tiny gradients are checked.
DEFAULT_ATOL = 1e-8
# A bound on the relative rounding error of one float64 op, with a margin.
_ROUNDING = 2e-15
# A derivative rule's own rounding may be this large, relative to the largest gradient of the variable.
_GRADIENT_ROUNDING = 1e-12
_LONGEST = 1e4  # The longest step, as a multiple of the first.
_NEARBY = 1e-4  # How far from a kink the tape is asked again, relative to the size of the variable.
_UNIT_SIZE = 0.7  # A size at which ordinary functions are neither saturated nor singular, as `log1p(-x)` is at 1.


class Tolerances(NamedTuple):
    """The arguments of `gradcheck` that have these names."""

    eps: float
    rtol: float
    atol: float


class Measurement(NamedTuple):
    """A slope from finite differences."""

    slope: float
    error: float  # An estimate of how far it may be from the true slope.
    step: float


class Verdict(NamedTuple):
    outcome: Literal["right", "kink", "wrong"]
    claimed: float
    measured: Measurement


class _RoundingMeter(Interpreter):
    """Adds up `|gradient * value|` over the results on the tape, during a backward pass.

    Rounding changes each result by a tiny share of its value, and its gradient says how much of that reaches the
    output. So the total is the scale of the output's rounding error, even where large intermediate values cancel.
    """

    total = 0.0

    def pull_back(self, node: Node, grad: Tensor, derivative: Callable[[], Sequence[Any]]) -> Sequence[Any]:
        # Inside `vmap`, and for an op with several results, there are no plain arrays to read.
        if not any(isinstance(data, AbstractArray) for data in (node.output, array_of(grad))):
            self.total += _finite_sum(grad.numpy() * wrap(node.output, grad.device).numpy())
        return derivative()


def _finite_sum(terms: np.ndarray) -> float:
    return float(np.abs(terms).sum(where=np.isfinite(terms)))


def _size_of(values: np.ndarray) -> float:
    """Return the typical magnitude of some values, or 1 if they are all zero."""
    return _finite_sum(values) / max(values.size, 1) or 1.0


class Comparison:
    """The tape's gradients of `weights @ subject.values()`, and the means to test them along any direction."""

    def __init__(self, subject: Subject, weights: np.ndarray, tolerances: Tolerances) -> None:
        self.subject = subject
        self.weights = weights
        self.tolerances = tolerances
        self.values = subject.values()
        meter = _RoundingMeter()
        self.grads = subject.gradients(weights, meter)
        at_inputs = sum(_finite_sum(grad * subject.point(name)) for name, grad in self.grads.items())
        # How much rounding may change the weighted sum of the outputs.
        self._noise = _ROUNDING * (_finite_sum(weights * self.values) + meter.total + at_inputs)
        self._with_fewer_outputs: dict[bytes, Comparison] = {}

    # Measuring

    def claimed(self, direction: ByVariable) -> float:
        # Elements that the direction does not move are left out, so that a NaN elsewhere does no harm.
        return sum(float((self.grads[name] * along).sum(where=along != 0)) for name, along in direction.items())

    def change(self, direction: ByVariable, step: float) -> np.ndarray:
        """Return how much each output changes with one step along the direction."""
        try:
            return self.subject.values({name: step * along for name, along in direction.items()}) - self.values
        except (MinigradError, ValueError, ArithmeticError):
            # The step has left the function's domain, for example by making a probability negative.
            return np.full(self.values.shape, np.nan)

    def slopes(self, direction: ByVariable, step: float) -> np.ndarray:
        """Return the central difference of each output."""
        return (self.change(direction, step) - self.change(direction, -step)) / (2 * step)

    def measure(self, direction: ByVariable, step: float) -> Measurement:
        return Measurement(float(self.weights @ self.slopes(direction, step)), self._noise / step, step)

    def _scale_along(self, direction: ByVariable) -> float:
        """Return the typical magnitude of the elements that the direction moves, or of their variables if that is 0."""
        points = {name: self.subject.point(name) for name in direction}
        moved = np.concatenate([points[name][along != 0] for name, along in direction.items()])
        return _size_of(moved) if moved.any() else max(map(_size_of, points.values()))

    def first_step(self, direction: ByVariable) -> float:
        """Return `eps`, or for very large or very small values that share of their size."""
        scale = self._scale_along(direction)
        return self.tolerances.eps * (1 if 1e-4 <= scale <= 10 else scale)

    def _all_steps(self, direction: ByVariable) -> list[float]:
        """Return steps that suit the scale of the values, as `log(x)` needs, and a scale of 1, as `sin(x)` does."""
        bases = {self.first_step(direction), self.tolerances.eps}
        return sorted({base * factor for base in bases for factor in (1e-4, 1e-2, 1, 1e2, _LONGEST)})

    # Judging

    def _is_close(self, direction: ByVariable, claimed: float, slope: float, error: float = 0) -> bool:
        _, rtol, atol = self.tolerances
        if atol <= DEFAULT_ATOL:
            largest = max(np.abs(self.grads[name]).max(initial=0) for name in direction)
            atol = _GRADIENT_ROUNDING * largest
        allowed = error + atol + rtol * max(abs(claimed), abs(slope))
        return math.isfinite(claimed - slope) and abs(claimed - slope) <= allowed

    def judge(self, direction: ByVariable, looks_elsewhere: bool = True) -> Verdict:
        """Return whether the claimed slope along the direction is right, wrong, or undefined because of a kink.

        With `looks_elsewhere`, a claim that finite differences cannot settle here is tested at other inputs.
        """
        claimed = self.claimed(direction)
        first = self.measure(direction, self.first_step(direction))
        if claimed != 0 and abs(claimed - first.slope) <= self.tolerances.rtol * abs(claimed) < math.inf:
            return Verdict("right", claimed, first)

        # The slope may be zero, or too small to measure at this step. A much longer step tells the two apart.
        if self._is_close(direction, claimed, first.slope, first.error):
            longest = self.measure(direction, self._all_steps(direction)[-1])
            if self._is_close(direction, claimed, longest.slope, longest.error):
                return self._judge_changed_outputs_alone(direction, Verdict("right", claimed, first))

        best = self._best_measurement(direction, claimed)
        if self._is_close(direction, claimed, best.slope):
            return Verdict("right", claimed, best)
        if self._is_close(direction, claimed, best.slope, best.error):
            # If the measurements scatter far more than rounding explains, the function jumps here.
            scatters = best.error > max(100 * self._noise / best.step, 0.1 * abs(best.slope))
            return Verdict("kink" if scatters else "right", claimed, best)
        if looks_elsewhere and self._is_kink(direction, claimed):
            return Verdict("kink", claimed, best)
        if looks_elsewhere and self._is_lost_in_rounding(direction, claimed) and self._is_right_at_unit_size(direction):
            return Verdict("right", claimed, best)
        return Verdict("wrong", claimed, best)

    def _judge_changed_outputs_alone(self, direction: ByVariable, verdict: Verdict) -> Verdict:
        """Judge again with only the outputs that the direction changes, if the rounding of the others hid the slope."""
        if verdict.claimed == verdict.measured.slope:
            return verdict
        changes = self.change(direction, verdict.measured.step * _LONGEST) != 0
        terms = self.weights * self.values
        if not changes.any() or _finite_sum(terms[changes]) >= 1e-3 * _finite_sum(terms):
            return verdict
        key = changes.tobytes()
        if key not in self._with_fewer_outputs:
            self._with_fewer_outputs[key] = Comparison(self.subject, self.weights * changes, self.tolerances)
        return self._with_fewer_outputs[key].judge(direction)

    def _best_measurement(self, direction: ByVariable, claimed: float) -> Measurement:
        """Measure at ever longer steps, and return the first measurement that confirms the claim, or else the best."""
        best = Measurement(math.nan, math.inf, self.first_step(direction))
        for step in self._all_steps(direction):
            slope, noise, _ = self.measure(direction, step)
            if claimed != 0 and self._is_close(direction, claimed, slope):
                return Measurement(slope, noise, step)
            # The gap between two steps of a similar length shows the error that curvature and rounding cause.
            error = noise + 4 * abs(slope - self.measure(direction, 0.37 * step).slope)
            # A longer step counts only if the shorter ones allow its result. Otherwise it has reached past a kink.
            is_consistent = math.isnan(best.slope) or abs(slope - best.slope) <= 10 * (error + best.error)
            if error < best.error and is_consistent:
                best = Measurement(slope, error, step)
        return best

    def _is_lost_in_rounding(self, direction: ByVariable, claimed: float) -> bool:
        """Return whether rounding inside an op could explain the gap between the claim and the measurements.

        The tape does not show the values inside one op. For example, `log(1 + exp(x))` at x = -40 adds 4e-18 to 1, so
        it is exactly flat in float64 although its true slope is not 0. This test assumes such a hidden value of size 1.
        """
        hidden_size = max(1.0, self._scale_along(direction))
        noise = max(self._noise, _ROUNDING * hidden_size * np.abs(self.weights).max())
        for factor in (1, 1e2, _LONGEST):
            step = self.tolerances.eps * factor
            slope = self.measure(direction, step).slope
            # Over a step h, curvature changes the slope by about h**2 times a derivative of the third order.
            curvature_error = 100 * step**2 * abs(slope)
            if not self._is_close(direction, claimed, slope, noise / step + curvature_error):
                return False
        return True

    def _is_right_at_unit_size(self, direction: ByVariable) -> bool:
        """Return whether the claim is right once the variables that the direction moves are scaled to a size near 1."""
        subject = self.subject
        factor = _UNIT_SIZE / self._scale_along(direction)
        shifts = {name: subject.offset.get(name, 0) + (factor - 1) * subject.point(name) for name in direction}
        with suppress(MinigradError, ValueError, ArithmeticError):  # the scaled inputs may be outside the domain
            scaled = Comparison(subject.changed(offset=subject.offset | shifts), self.weights, self.tolerances)
            return scaled.judge(direction, looks_elsewhere=False).outcome == "right"
        return False

    def _is_kink(self, direction: ByVariable, claimed: float) -> bool:
        """Return whether the slope jumps here, the claim lies within the jump, and the tape is right close by."""
        first = self.first_step(direction)
        # If the value itself jumps, both sides can show the same slope. But that slope then depends on the step.
        steps = [first, -first, 10 * first, -10 * first]
        one_sided = [float(self.weights @ self.change(direction, step)) / step for step in steps]
        if not math.isfinite(sum(one_sided)) or self._is_close(direction, min(one_sided), max(one_sided)):
            return False
        around = [nearby.judge(direction, looks_elsewhere=False) for nearby in self._nearby]
        slopes = one_sided + [verdict.claimed for verdict in around]
        # Several kinks at one point can add up to a little outside what these samples saw.
        margin = (max(slopes) - min(slopes)) / 2
        is_right_nearby = sum(verdict.outcome != "wrong" for verdict in around) >= len(around) - 1
        return is_right_nearby and min(slopes) - margin <= claimed <= max(slopes) + margin

    @cached_property
    def _nearby(self) -> list[Comparison]:
        """The same comparison at four points around this one, in two opposite pairs."""
        subject = self.subject
        rng = np.random.default_rng(0)
        comparisons = []
        for _ in range(2):
            shifts = {}
            for name, grad in self.grads.items():
                shifts[name] = _NEARBY * _size_of(subject.point(name)) * rng.normal(size=grad.shape)
            for sign in (1, -1):
                offset = {name: subject.offset.get(name, 0) + sign * shift for name, shift in shifts.items()}
                comparisons.append(Comparison(subject.changed(offset=offset), self.weights, self.tolerances))
        return comparisons
