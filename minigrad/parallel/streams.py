"""Random streams that branch off minigrad's generator, so that replicas and ranks draw different numbers."""

from __future__ import annotations

from contextlib import AbstractContextManager

from minigrad import random
from minigrad.core import Tensor, using
from minigrad.ops.joining import stack
from minigrad.ops.logic import where


def branches(state: Tensor, count: int) -> Tensor:
    """`count` states at unrelated places in the generator's cycle. It takes nothing from `state`."""
    return random.bits_after(state, (count,)).astype("uint64")


class Streams:
    """One stream for each replica. They start afresh from the generator at each step, so they need no saving."""

    def __init__(self, count: int) -> None:
        self._states = [Tensor(0, "uint64") for _ in range(count)]

    def start(self) -> Tensor:
        starts = branches(random.generator, len(self._states))
        for state, start in zip(self._states, starts):
            state.assign(start.to(state.device))
        return starts

    def drawing_from(self, index: int) -> AbstractContextManager[None]:
        return using(stream=self._states[index])

    def finish(self, starts: Tensor) -> None:
        """Move the generator on, but only if a replica drew: without dropout, shuffling is as on one device."""
        drew = (stack(self._states).to(starts.device) != starts).any()
        moved = random.generator + len(self._states) * random.GAMMA % 2**64
        random.generator.assign(where(drew, moved, random.generator))
