"""Choosing the directions along which the gradients are tested. One such test is a *probe*.

A small problem is probed element by element. That would cost two evaluations for each weight of a large model, so a
large variable is probed along a few directions instead: its steepest element, and two random directions. A random
direction moves every element, so one wrong element is enough to spoil its slope.

A deep model has many variables. Those are probed in groups, and a group is split only if its probe does not pass. So
the number of evaluations is bounded, and the cost of a check grows no faster than the cost of the model.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from minigrad.testing.finite_differences import Comparison, Verdict
from minigrad.testing.subject import ByVariable, unit

_RANDOM_DIRECTIONS = 2
_MOST_GROUPS = 24


class Probe(NamedTuple):
    """The verdict on one variable along one direction."""

    name: str
    direction: np.ndarray
    verdict: Verdict
    is_sampled: bool  # Whether the variable is probed along a few directions, rather than element by element.


def probe_all(comparison: Comparison, max_elements: int) -> Iterator[Probe]:
    """Probe every variable. The probes are made as they are asked for, so a caller can stop at the first wrong one."""
    grads = comparison.grads
    for name, grad in grads.items():
        if not np.isfinite(grad).all():
            yield _probe_element(comparison, name, int(np.argmin(np.isfinite(grad))))

    is_small = sum(grad.size for grad in grads.values()) <= max_elements
    is_few = len(grads) <= _MOST_GROUPS
    sampled = []
    for name, grad in grads.items():
        if is_small or not grad.size or (is_few and grad.size <= _RANDOM_DIRECTIONS + 1):
            # Held elements, such as an embedding's padding row, are left out of the check.
            held = comparison.subject.held.get(name, np.zeros(grad.shape, bool))
            for position in np.flatnonzero(~held):
                yield _probe_element(comparison, name, int(position))
        else:
            sampled.append(name)

    # A group holds gradients of a similar size, so that an error in one is not lost beside the others.
    if not is_few:
        sampled.sort(key=lambda name: float(np.abs(grads[name]).mean()))
    group_size = math.ceil(len(sampled) / _MOST_GROUPS) or 1
    rng = np.random.default_rng(comparison.subject.order)
    for start in range(0, len(sampled), group_size):
        for direction in _sampled_directions(comparison, sampled[start : start + group_size], rng):
            yield from _probe_group(comparison, direction)


def _probe_element(comparison: Comparison, name: str, position: int) -> Probe:
    direction = unit(comparison.grads[name].shape, position)
    return Probe(name, direction, comparison.judge({name: direction}), is_sampled=False)


def _sampled_directions(comparison: Comparison, names: list[str], rng: np.random.Generator) -> Iterator[ByVariable]:
    grads = {name: comparison.grads[name] for name in names}
    directions = [{name: unit(grad.shape, int(np.abs(grad).argmax())) for name, grad in grads.items()}]
    for _ in range(_RANDOM_DIRECTIONS):
        directions.append({name: rng.normal(size=grad.shape) / math.sqrt(grad.size) for name, grad in grads.items()})
    held = comparison.subject.held
    for direction in directions:
        yield {name: np.where(held.get(name, False), 0.0, along) for name, along in direction.items()}


def _probe_group(comparison: Comparison, direction: ByVariable) -> Iterator[Probe]:
    """Probe several variables at once. If that does not pass, probe each half of them by itself."""
    is_single = len(direction) == 1
    verdict = comparison.judge(direction, looks_elsewhere=is_single)
    if is_single or verdict.outcome == "right":
        for name, along in direction.items():
            yield Probe(name, along, verdict, is_sampled=True)
        return
    parts = list(direction.items())
    middle = len(parts) // 2
    yield from _probe_group(comparison, dict(parts[:middle]))
    yield from _probe_group(comparison, dict(parts[middle:]))


def first_wrong(comparison: Comparison, max_elements: int) -> Probe | None:
    return next((probe for probe in probe_all(comparison, max_elements) if probe.verdict.outcome == "wrong"), None)


def wrong_element(comparison: Comparison, probe: Probe) -> int:
    """Return the flat position of one wrong element, by halving the elements that a wrong probe has moved."""

    def discrepancy(positions: np.ndarray) -> float:
        part = np.zeros(probe.direction.shape)
        part.flat[positions] = probe.direction.flat[positions]
        measured = comparison.measure({probe.name: part}, probe.verdict.measured.step)
        return float(np.nan_to_num(abs(comparison.claimed({probe.name: part}) - measured.slope), nan=math.inf))

    positions = np.flatnonzero(probe.direction)
    while len(positions) > 1:
        positions = max(np.array_split(positions, 2), key=discrepancy)
    return int(positions[0])
