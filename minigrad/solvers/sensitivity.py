"""Estimating the error that a step makes in the derivatives of the solution.

A step that is accurate for the state need not be accurate for its derivatives. Take `dy/dt = -y` from `y = 0`. The
state stays at 0, so a step of any size has no error. But the derivative of the last state with respect to the first is
`exp(-t)`, and long steps get that badly wrong. The same happens to a force whose amplitude starts at 0.

So when a derivative may be taken, one sensitivity is carried through the steps by `jvp`, and its error must be small
too. It is the response to a change of the first state and of all the parameters at once, each by an arbitrary amount.
So it holds a share of every motion that some derivative could depend on.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from minigrad.core import Tensor
from minigrad.core.errors import TapeError, warn
from minigrad.ops.logic import isfinite, where
from minigrad.solvers.methods import Step
from minigrad.solvers.step_control import Problem, mean_square, total_mean_square
from minigrad.transforms.closures import Replacing
from minigrad.transforms.forward_mode import jvp
from minigrad.transforms.probes import irregular_fractions

# The sensitivity may have this many times the relative error of the state. So in most solves it changes no step.
_SLACK = 10
# Once the sensitivity has decayed to this fraction of its first size, its error is compared with that fraction.
_FLOOR = 0.01


class Sensitivity(NamedTuple):
    """The derivatives of the state and of its slope in the chosen direction."""

    y: Tensor
    slope: Tensor


class SensitivityProbe:
    """Takes the steps of one solve together with a sensitivity.

    Args:
        problem: The equation.
        y: The first state.
        parameters: The tensors that `problem.f` closes over, and that a derivative may be taken for.

    Attributes:
        first: The sensitivity at the start.
    """

    def __init__(self, problem: Problem, y: Tensor, parameters: Sequence[Tensor]) -> None:
        self._problem = problem
        self._parameters = list(parameters)
        y_change, *self._changes = _arbitrary_changes([y, *parameters])
        self._floor = _FLOOR**2 * mean_square(y_change)

        def first_slope(y: Tensor, parameters: list[Tensor]) -> Tensor:
            with Replacing(dict(zip(self._parameters, parameters))):
                return problem.f(y, problem.first_time.astype(y.dtype))

        _, slope_change = jvp(first_slope, (y, self._parameters), (y_change, self._changes))
        self.first = Sensitivity(y_change, slope_change)

    def step(
        self, y: Tensor, slope: Tensor, sensitivity: Sensitivity, start: Tensor, end: Tensor
    ) -> tuple[Step, Sensitivity, Tensor]:
        """Return the step, the sensitivity after it, and the squared ratio of that sensitivity's error to its limit."""

        def step_from(y: Tensor, slope: Tensor, parameters: list[Tensor]) -> Step:
            with Replacing(dict(zip(self._parameters, parameters))):
                return self._problem.step(y, slope, start, end)

        step, change = jvp(step_from, (y, slope, self._parameters), (*sensitivity, self._changes))
        allowed = (_SLACK * self._problem.tolerance.relative) ** 2 * (mean_square(change.y) + self._floor)
        error = total_mean_square(change.errors) / allowed
        # Where `f` has an infinite derivative, no step would be small enough, so the sensitivity has no say.
        return step, Sensitivity(change.y, change.slope), where(isfinite(error), error, 0)


def probe_for(problem: Problem, y: Tensor, parameters: Sequence[Tensor]) -> SensitivityProbe | None:
    """Return a probe, or `None` if `f` has only a reverse-mode derivative, as a custom op in NumPy may."""
    try:
        return SensitivityProbe(problem, y, parameters)
    except TapeError as error:
        warn(
            f"odeint cannot check the error of its derivatives, which may be large near an equilibrium. {error.problem}"
        )
        return None


def _arbitrary_changes(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Return a change for each tensor, of about that tensor's own size, and never near zero.

    All the elements differ, so that no symmetry of the equation can hide a motion.
    """
    changes = []
    start = 1
    for x in tensors:
        factors = (0.5 + irregular_fractions(x, start)).astype(x.dtype)
        changes.append(factors * (1 + abs(x)))
        start += x.size
    return changes
