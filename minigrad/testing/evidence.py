"""What is known about one wrong gradient, for the guesses in `mistakes.py` to test.

The Jacobian is measured by finite differences, one column for each of up to a few hundred elements of the variable.
That gives the *true* gradient of those elements. A guess then transforms the *claimed* gradient, say by negating it,
and asks whether the result matches the truth.
"""

from __future__ import annotations

from contextlib import suppress
from functools import cached_property

import numpy as np

from minigrad.core.errors import MinigradError
from minigrad.testing.finite_differences import Comparison
from minigrad.testing.localising import OpCall, OpLog
from minigrad.testing.probes import Probe
from minigrad.testing.subject import unit

_MOST_COLUMNS = 200
_MOST_ENTRIES = 4_000_000  # The limit on the size of the measured part of the Jacobian.


def is_match(a: np.ndarray, b: np.ndarray) -> bool:
    """Return whether two gradients agree to about five digits of the larger one's largest element."""
    return bool(np.abs(a - b).max() <= 2e-5 * max(np.abs(a).max(), np.abs(b).max()) < np.inf)


class Evidence:
    """The true and the claimed gradient of a variable for which a probe (see `probes.py`) has found a wrong slope.

    Attributes:
        call: The op whose derivative rule is wrong, or None if the fault could not be traced to one op.
        weights: The incoming gradient, as a flat vector with an entry for each output.
        positions: The flat positions of the elements that were measured. The first is known to be wrong.
        jacobian: The slope of each output (a row) with respect to each of those elements (a column).
        true: The true gradient of those elements.
        claimed: The tape's gradient of those elements.
        whole_claim: The tape's gradient of the whole variable.
        ratio_at_the_inputs: The claimed slope over the true slope, for the wrong element at the user's own inputs.
    """

    def __init__(self, comparison: Comparison, probe: Probe, position: int, call: OpCall | None) -> None:
        self.call = call
        self.name = probe.name
        self.shape = probe.direction.shape
        self.step = probe.verdict.measured.step
        direction = {self.name: unit(self.shape, position)}
        self.ratio_at_the_inputs = np.divide(comparison.claimed(direction), comparison.measure(direction, self.step)[0])

        self.comparison = _at_less_special_inputs(comparison, direction)
        self.subject = self.comparison.subject
        self.weights = self.comparison.weights
        self.output_shapes = [values.shape for values in self.subject.outputs().values()]
        self.positions, self.jacobian = self._measure_columns(position)
        self.true = self.weights @ self.jacobian
        self.whole_claim = self.comparison.grads[self.name]
        self.claimed = self.at_positions(self.whole_claim)

    def _measure_columns(self, wrong_position: int) -> tuple[np.ndarray, np.ndarray]:
        size = int(np.prod(self.shape))
        count = min(size, _MOST_COLUMNS, max(_MOST_ENTRIES // self.weights.size, 8))
        others = np.random.default_rng(0).choice(size, count, replace=False)
        columns = {}
        for position in dict.fromkeys([wrong_position, *others]):
            direction = {self.name: unit(self.shape, position)}
            above, below = (self.comparison.change(direction, step) for step in (self.step, -self.step))
            # At a kink the two sides disagree, and there is no true slope to compare with.
            is_smooth = np.abs(above + below).max() <= 0.1 * np.abs(above - below).max()
            if is_smooth or position == wrong_position:
                columns[position] = (above - below) / (2 * self.step)
        return np.array(list(columns)), np.stack(list(columns.values()), axis=1)

    @cached_property
    def rule_calls(self) -> list[OpCall]:
        """The ops that the backward pass applies."""
        log = OpLog()
        self.subject.gradients(self.weights, log)
        return log.calls

    def at_positions(self, gradient: np.ndarray) -> np.ndarray:
        return np.ravel(gradient)[self.positions]

    def claim_for(self, weights: np.ndarray) -> np.ndarray:
        """Return the tape's gradient of the measured elements, for another incoming gradient."""
        return self.at_positions(self.subject.gradients(np.ravel(weights))[self.name])

    def is_true(self, gradient: np.ndarray) -> bool:
        """Return whether a gradient of the whole variable is the true one."""
        return gradient.shape == self.shape and is_match(self.at_positions(gradient), self.true)

    def operands(self) -> dict[str, np.ndarray]:
        """Return the values of the op's float inputs and of its output, by name."""
        values = {name: self.subject.point(name) for name in self.subject.variables}
        for i, x in enumerate(self.call.operands if self.call else ()):
            if x.dtype.kind == "f":
                values.setdefault(f"input {i}", x.numpy())
        return values | self.subject.outputs()


def _at_less_special_inputs(comparison: Comparison, direction: dict[str, np.ndarray]) -> Comparison:
    """Return the comparison at slightly random inputs, if the gradient is still wrong there.

    At inputs such as all ones, many different mistakes give the same numbers.
    """
    subject = comparison.subject
    rng = np.random.default_rng(0)
    offset = {}
    for name in subject.variables:
        point = subject.point(name)
        offset[name] = subject.offset.get(name, 0) + point * rng.uniform(-0.2, -0.05, point.shape)
    with suppress(MinigradError, ValueError):
        moved = Comparison(subject.changed(offset=offset), comparison.weights, comparison.tolerances)
        was_finite = np.isfinite(comparison.claimed(direction))
        if was_finite and np.isfinite(moved.values).all() and moved.judge(direction).outcome == "wrong":
            return moved
    return comparison
