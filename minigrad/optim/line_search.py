"""The line search with which `LBFGS` decides how far to move along a downhill direction.

Along that line, the loss is a function of one number, the distance. The search looks for a distance that meets the two
strong Wolfe conditions: the loss has fallen enough, and the slope has flattened enough. It first tries longer and
longer distances until it has a "bracket", an interval that must hold such a point, and then narrows the bracket.
See Nocedal and Wright (2006), "Numerical Optimization", algorithms 3.5 and 3.6.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from minigrad.core import Array

DECREASE = 1e-4  # the loss must fall by at least this share of what the starting slope predicts
CURVATURE = 0.9  # the size of the slope must fall to at most this share of the starting slope's

_LEAST_EXTENSION = 0.01  # with no bracket, the next trial goes further by at least this share of the latest advance
_MOST_GROWTH = 10  # with no bracket, the next distance is at most this many times the latest
_MARGIN = 0.1  # the share of the bracket at each end that a trial avoids, so that the bracket always shrinks


class Trial(NamedTuple):
    """The loss and its derivatives at one distance along the line."""

    distance: float
    loss: float
    slope: float  # the derivative of the loss with respect to the distance
    grad: Array  # the gradient with respect to all the parameters


def strong_wolfe(
    probe: Callable[[float], Trial], origin: Trial, distance: float, resolution: float, budget: int
) -> Trial:
    """Return a trial that meets the strong Wolfe conditions.

    If the search gives up, it returns the lowest trial at which the loss has fallen enough, or else `origin`.

    Args:
        probe: The function that evaluates the loss at a distance.
        origin: The trial at distance 0, whose slope must be negative.
        distance: The first distance to try.
        resolution: The search gives up once the bracket is no wider than this.
        budget: The search gives up after this many calls of `probe`.
    """
    best = origin
    far = None  # the other end of the bracket: once it is known, an acceptable point lies between it and `best`
    for _ in range(budget):
        previous = best
        trial = probe(distance)
        highest_allowed = origin.loss + DECREASE * distance * origin.slope
        is_finite = math.isfinite(trial.loss + trial.slope)
        if not (is_finite and trial.loss <= highest_allowed and trial.loss < best.loss):
            far = trial
        elif abs(trial.slope) <= -CURVATURE * origin.slope:
            return trial
        else:
            # If the loss is rising again at the trial, a minimum lies between it and the previous best.
            if trial.slope * (trial.distance - best.distance) >= 0:
                far = best
            best = trial

        if far is None:  # the loss is still falling steeply, so look further on
            nearest = distance + _LEAST_EXTENSION * (distance - previous.distance)
            distance = _lowest_of_cubic(previous, best, nearest, _MOST_GROWTH * distance)
            continue
        low, high = sorted((best.distance, far.distance))
        if high - low <= resolution:
            break
        margin = _MARGIN * (high - low)
        distance = _lowest_of_cubic(best, far, low + margin, high - margin)
    return best


def _lowest_of_cubic(a: Trial, b: Trial, low: float, high: float) -> float:
    """Fit a cubic to the losses and slopes of two trials, and return its local minimum, clamped to `[low, high]`.

    If the cubic has no minimum, or a trial is not finite, return the middle of that interval.
    """
    try:
        width = b.distance - a.distance
        bend = a.slope + b.slope - 3 * (b.loss - a.loss) / width
        root = math.copysign(math.sqrt(bend * bend - a.slope * b.slope), width)
        lowest = b.distance - width * (b.slope + root - bend) / (b.slope - a.slope + 2 * root)
    except (ValueError, ZeroDivisionError):
        lowest = math.nan
    return min(max(lowest, low), high) if math.isfinite(lowest) else (low + high) / 2
