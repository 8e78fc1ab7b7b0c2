"""The tree of events that a function's earlier reruns have gone through. `rerun_tracer.py` builds and walks it.

A *rerun* is a call of a jitted function whose Python has to run again, though its ops are probably those of an earlier
call. An *event* is one request that the Python makes of the tracer, such as an op, a constant or a write. Take this
step:

    def step(x):
        state.n += 1
        y = x * 2
        return y.sum() if state.n % 10 else y.max()

Its calls go two ways, which start alike. So the tree has one stem and two branches:

    input x -> constant 2 -> multiply -+-> sum -> end
                                       +-> max -> end

Each event holds the tracer's answer to the request, and a snapshot of the tracer as it was afterwards. A later call
takes its answers from the tree, and builds no graph, for as long as it stays on a branch. If it leaves the tree, the
tracer restores the snapshot of the last matching event, and goes on tracing from there.
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

# One of the lists and dicts in which a tracer builds its graph. Items are only ever added at the end.
GrowingContainer = list[Any] | dict[Any, Any]


class TracerSnapshot(NamedTuple):
    """What a tracer held at some moment. Its containers only grow, so noting their lengths is enough."""

    containers: Sequence[GrowingContainer]
    lengths: Sequence[int]

    def restore_into(self, empty_containers: Sequence[GrowingContainer]) -> None:
        """Fill new containers with the items that the tracer's containers had at that moment."""
        for new, old, length in zip(empty_containers, self.containers, self.lengths):
            if isinstance(new, dict) and isinstance(old, dict):
                new.update(itertools.islice(old.items(), length))
            elif isinstance(new, list):
                new.extend(itertools.islice(old, length))


class AttributeChange(NamedTuple):
    """An assignment to an attribute of a `TracedArray` or of its `Memory`, such as an in-place write causes.

    All the branches of the tree share those objects. So a call's changes are undone when the call ends, and are made
    again when a later call restores a snapshot that includes them.
    """

    holder: object
    name: str
    old: object
    new: object


@dataclass(eq=False, slots=True)
class Event:
    """One node of the tree: a request, the tracer's answer, and the requests that have come next."""

    key: tuple[object, ...]  # all that the answer depends on, besides the earlier events
    answer: Any
    snapshot: TracerSnapshot
    children: list[Event] = field(default_factory=list)
    # The compiled code for the calls that end here. There is one `Ending` (see `reruns.py`) for each set of tensors
    # that are still alive when such a call ends, since the code has to give those tensors their values.
    endings: dict[tuple[Hashable, ...], Any] = field(default_factory=dict)
