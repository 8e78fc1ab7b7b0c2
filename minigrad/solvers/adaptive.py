"""The loops of an adaptive method, which take steps and read off the states at the *targets*, the times asked for.

The steps do not stop at the targets. Each step leaves a polynomial, which gives the state at any target within it. So
a thousand targets need no more steps than one does.

A solve that may be differentiated goes through the time twice. The first pass, off the tape, only finds the times at
which the steps end. The second pass takes those steps on the tape. So the tape never holds a rejected step, whose NaNs
would spoil the gradient.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from minigrad.core import Tensor, int64, no_grad, trees
from minigrad.ops.creation import arange, zeros, zeros_like
from minigrad.ops.logic import isinf, where
from minigrad.ops.piecewise import minimum
from minigrad.solvers.loops import do_while, traced_if_possible
from minigrad.solvers.methods import interpolate
from minigrad.solvers.sensitivity import Sensitivity, SensitivityProbe, probe_for
from minigrad.solvers.step_control import Problem, first_step_size, is_stiff, is_too_small, judge_step
from minigrad.transforms.control import while_loop
from minigrad.transforms.loop_op import Tensors

_PATIENCE = 500  # an equation counts as stiff once stiffness has limited this many steps


class _Position(NamedTuple):
    """How far a solve has come, and its latest step."""

    time: Tensor  # infinite if the solver has given up, which ends every loop
    y: Tensor
    slope: Tensor
    steps: Tensor  # how many steps have been tried
    step_start: Tensor
    polynomial: list[Tensor]


class _Search(NamedTuple):
    """A position, with what is needed to choose the next step."""

    position: _Position
    next_size: Tensor
    stiff_steps: Tensor  # how many steps have been limited by stiffness
    sensitivity: Sensitivity | None


class _Replay(NamedTuple):
    """A position, in a pass whose steps are already chosen."""

    position: _Position


Progress = TypeVar("Progress", _Search, _Replay)


class Outcome(NamedTuple):
    states: Tensor  # one row for each target
    # At most one of these three is true, and says why the solve has failed.
    has_blown_up: Tensor
    is_too_stiff: Tensor
    is_out_of_steps: Tensor
    last_time: Tensor  # the user's time at which a failed solve gave up


def solve_once(problem: Problem, y: Tensor, slope: Tensor, targets: Tensor) -> Outcome:
    """Choose the steps, and read off the states as they go by."""

    def start_leg(first: _Search, most_steps: int) -> Callable[[_Search], _Search]:
        return lambda search: _try_step(problem, search, None)

    search, states = _read_off(start_leg, _first_search(problem, y, slope, None), targets, problem)
    return _outcome(problem, states, search)


def solve_for_derivatives(
    problem: Problem, y: Tensor, slope: Tensor, targets: Tensor, parameters: Sequence[Tensor]
) -> Outcome:
    """Choose steps that suit the derivatives too, and then take those steps again on the tape."""
    with no_grad():
        probe = probe_for(problem, y, parameters)
        search = _first_search(problem, y.detach(), slope.detach(), probe.first if probe else None)

        def try_step(search: _Search) -> tuple[_Search, Tensors]:
            search = _try_step(problem, search, probe)
            return search, [search.position.time]

        def goes_on(search: _Search) -> Tensor:
            return search.position.time < problem.span

        # In eager mode, `jvp` spends far longer on its bookkeeping than on the arithmetic of a small step.
        search, (step_ends,) = do_while(traced_if_possible(try_step, search), goes_on, search, problem.max_steps)

    def start_leg(first: _Replay, most_steps: int) -> Callable[[_Replay], _Replay]:
        # A leg gets only its own part of `step_ends`. Under `vmap`, all that it reads may be copied for each example.
        first_step = first.position.steps
        ends = step_ends[minimum(first_step + arange(most_steps, device=y.device), len(step_ends) - 1)]
        return lambda replay: _repeat_step(problem, replay, ends[replay.position.steps - first_step])

    targets = where(isinf(search.position.time), 0, targets)  # after a failure, no step is repeated
    _, states = _read_off(start_leg, _Replay(_first_position(problem, y, slope)), targets, problem)
    return _outcome(problem, states, search)


def _outcome(problem: Problem, states: Tensor, last: _Search) -> Outcome:
    has_failed = isinf(last.position.time)
    has_blown_up = has_failed & is_too_small(last.next_size, last.position.step_start, last.position.y)
    is_too_stiff = has_failed & ~has_blown_up & (last.stiff_steps >= _PATIENCE)
    is_out_of_steps = has_failed & ~(has_blown_up | is_too_stiff)
    return Outcome(states, has_blown_up, is_too_stiff, is_out_of_steps, problem.user_time(last.position.step_start))


def _first_position(problem: Problem, y: Tensor, slope: Tensor) -> _Position:
    """Return the position before any step. Its polynomial is the tangent line, which serves for targets at time 0."""
    time = zeros_like(problem.span)
    zero = zeros_like(y)
    polynomial = [y, problem.direction.astype(y.dtype) * slope, zero, zero, zero]
    return _Position(time, y, slope, zeros((), int64, y.device), time, polynomial)


def _first_search(problem: Problem, y: Tensor, slope: Tensor, sensitivity: Sensitivity | None) -> _Search:
    with no_grad():
        size = first_step_size(problem, y, slope)
    position = _first_position(problem, y, slope)
    return _Search(position, size, zeros_like(position.steps), sensitivity)


def _try_step(problem: Problem, search: _Search, probe: SensitivityProbe | None) -> _Search:
    """Try one step. If it is rejected, the time and the state stay as they were, and the next size is smaller."""
    time, y, slope, steps, _, _ = search.position
    end = minimum(time + search.next_size, problem.span)
    if probe is None or search.sensitivity is None:
        step, sensitivity, sensitivity_error = problem.step(y, slope, time, end), None, None
    else:
        step, sensitivity, sensitivity_error = probe.step(y, slope, search.sensitivity, time, end)
    with no_grad():
        is_accepted, next_size = judge_step(problem, y, step, end - time, sensitivity_error)
        was_stiff = is_accepted & is_stiff(step, end - time)

    end, y, slope, sensitivity = trees.map(
        lambda new, old: where(is_accepted, new, old),
        (end, step.y, step.slope, sensitivity),
        (time, y, slope, search.sensitivity),
    )
    steps, stiff_steps = steps + 1, search.stiff_steps + was_stiff
    # A stiff equation fails early if, at its present pace, it would not get near the end in `max_steps` steps.
    is_hopeless = was_stiff & (stiff_steps >= _PATIENCE) & (problem.span - end > 2 * problem.max_steps * next_size)
    gives_up = (end < problem.span) & (is_too_small(next_size, time, y) | is_hopeless | (steps == problem.max_steps))
    position = _Position(where(gives_up, math.inf, end), y, slope, steps, time, step.polynomial)
    return _Search(position, next_size, stiff_steps, sensitivity)


def _repeat_step(problem: Problem, replay: _Replay, end: Tensor) -> _Replay:
    """Take a step again. A rejected step ended where it began, so it comes back as a harmless step of size zero."""
    time, y, slope, steps, _, _ = replay.position
    step = problem.step(y, slope, time, end)
    return _Replay(_Position(end, step.y, step.slope, steps + 1, time, step.polynomial))


def _read_off(
    start_leg: Callable[[Progress, int], Callable[[Progress], Progress]],
    start: Progress,
    targets: Tensor,
    problem: Problem,
) -> tuple[Progress, Tensor]:
    """Take steps from `start` until they have passed every target. Return where they end, and the targets' states.

    The derivative of a compiled loop sets memory aside for as many iterations as the loop might take. So the steps are
    taken in *legs*. A leg ends at the next target, or else after at most the square root of `max_steps` steps. Memory
    is then needed only for the start of each leg, and for the steps of one leg at a time.

    `start_leg` gets the start of a leg and the most steps in it, and returns the function that takes one such step.
    """
    count = len(targets)
    # With many targets there are many legs anyway, and short ones cost less to set up.
    steps_per_leg = min(math.isqrt(problem.max_steps), problem.max_steps // (2 * count) + 4)
    most_legs = count + problem.max_steps // steps_per_leg

    def leg(carry: tuple[Progress, Tensor, Tensor]) -> tuple[tuple[Progress, Tensor, Tensor], Tensors]:
        progress, i, legs = carry
        target = targets[i]
        step_limit = progress.position.steps + steps_per_leg

        def goes_on(progress: Progress) -> Tensor:
            return (progress.position.time < target) & (progress.position.steps < step_limit)

        progress = while_loop(goes_on, start_leg(progress, steps_per_leg), progress, steps_per_leg)
        position = progress.position
        falls_short = position.time < target
        step_size = position.time - position.step_start
        fraction = where(falls_short, 0, target - position.step_start) / where(step_size > 0, step_size, 1)
        state = interpolate(position.polynomial, fraction.astype(position.y.dtype))
        return (progress, where(falls_short, i, i + 1), legs + 1), [state, where(falls_short, count, i)]

    zero = zeros((), int64, targets.device)
    (last, _, legs), (states, reached) = do_while(leg, lambda carry: carry[1] < count, (start, zero, zero), most_legs)

    # `reached` says which target each leg has reached, with `count` for none. Invert that, to find each target's leg.
    leg_numbers = arange(len(reached), device=targets.device)
    reached = where(leg_numbers < legs, reached, count)
    leg_of_target = zeros(count + 1, int64, targets.device).at[reached].set(leg_numbers)
    return last, states[leg_of_target[:count]]
