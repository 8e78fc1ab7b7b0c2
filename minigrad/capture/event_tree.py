"""The tree of events that a function's earlier traces have gone through.

An *event* is one request that Python makes of the tracer, such as an op, a constant or a write. Take this step:

    def step(x):
        state.n += 1
        y = x * 2
        return y.sum() if state.n % 10 else y.max()

Its two traces start alike, so the tree has one stem and two branches:

    input x -> constant 2 -> multiply -+-> sum -> end
                                       +-> max -> end

Each event holds the tracer's answer, and a checkpoint of the tracer as it was afterwards. So a later call can take its
answers from the tree for as long as it stays on a branch, and go on from the checkpoint if it leaves.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

Container = list[Any] | dict[Any, Any]


class Checkpoint(NamedTuple):
    """A tracer's lists and dicts only grow, so their lengths say what they held at some time."""

    containers: Sequence[Container]
    lengths: Sequence[int]

    def restore_into(self, empty: Sequence[Container]) -> None:
        for new, old, length in zip(empty, self.containers, self.lengths):
            if isinstance(new, dict) and isinstance(old, dict):
                new.update(itertools.islice(old.items(), length))
            elif isinstance(new, list):
                new.extend(itertools.islice(old, length))


class Change(NamedTuple):
    """A write to an attribute of a traced array or of its memory. All the branches share those objects."""

    holder: object
    name: str
    old: object
    new: object


@dataclass(eq=False, slots=True)
class Event:
    key: tuple[Any, ...]  # all that the answer depends on, besides the earlier events
    answer: Any
    checkpoint: Checkpoint
    next: list[Event] = field(default_factory=list)
    endings: dict[tuple[Any, ...], Any] = field(default_factory=dict)  # compiled code, for the calls that end here
