"""A line search for the strong Wolfe conditions (Nocedal and Wright, 2006, algorithms 3.5 and 3.6)."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from minigrad.core import Array

DECREASE, CURVATURE = 1e-4, 0.9


class Trial(NamedTuple):
    """What was found at one distance along the line."""

    distance: float
    loss: float
    slope: float
    grad: Array


def strong_wolfe(
    probe: Callable[[float], Trial], origin: Trial, distance: float, resolution: float, budget: int
) -> Trial:
    """A point where the loss has fallen enough and the slope has flattened enough.

    If `budget` probes find none, or the bracket gets narrower than `resolution`, the lowest point found.
    """
    best, far = origin, None  # once there is a far end, an acceptable point lies between the two
    for _ in range(budget):
        trial, previous = probe(distance), best
        enough = origin.loss + DECREASE * distance * origin.slope
        if not (math.isfinite(trial.loss + trial.slope) and trial.loss <= enough and trial.loss < best.loss):
            far = trial
        elif abs(trial.slope) <= -CURVATURE * origin.slope:
            return trial
        else:
            if trial.slope * (trial.distance - best.distance) >= 0:  # it has passed the bottom
                far = best
            best = trial

        if far is None:
            distance = _lowest_of_cubic(previous, best, distance + 0.01 * (distance - previous.distance), 10 * distance)
            continue
        low, high = sorted((best.distance, far.distance))
        if high - low <= resolution:
            break
        distance = _lowest_of_cubic(best, far, low + 0.1 * (high - low), high - 0.1 * (high - low))
    return best


def _lowest_of_cubic(a: Trial, b: Trial, low: float, high: float) -> float:
    """The minimum of the cubic with both points' values and slopes, kept in `[low, high]`; else the middle."""
    try:
        width = b.distance - a.distance
        bend = a.slope + b.slope - 3 * (b.loss - a.loss) / width
        root = math.copysign(math.sqrt(bend * bend - a.slope * b.slope), width)
        lowest = b.distance - width * (b.slope + root - bend) / (b.slope - a.slope + 2 * root)
    except (ValueError, ZeroDivisionError):
        lowest = math.nan
    return min(max(lowest, low), high) if math.isfinite(lowest) else (low + high) / 2
