"""Separate streams of random numbers for the replicas of `Replicas` and the processes of `World`.

If all the copies of a model started from one random state, they would draw the same dropout masks. If threads shared
one generator, the numbers would depend on timing. So each copy gets its own *stream*: a generator state, which is one
64-bit integer, derived from the state of minigrad's generator.
"""

from __future__ import annotations

from contextlib import AbstractContextManager

from minigrad import random
from minigrad.core import Tensor, using
from minigrad.ops.joining import stack
from minigrad.ops.logic import where


def branches(state: Tensor, count: int) -> Tensor:
    """Return `count` generator states, at unrelated places in the generator's cycle. `state` is not advanced."""
    return random.bits_after(state, (count,)).astype("uint64")


class Streams:
    """A stream for each replica. Each call of `Replicas.run` derives them anew, so checkpoints need not hold them."""

    def __init__(self, count: int) -> None:
        self._states = [Tensor(0, "uint64") for _ in range(count)]

    def start(self) -> Tensor:
        """Restart the streams from the generator's current state. Return their first states, for `finish`."""
        starts = branches(random.generator, len(self._states))
        for state, start in zip(self._states, starts):
            state.assign(start.to(state.device))
        return starts

    def drawing_from(self, index: int) -> AbstractContextManager[None]:
        """Return a context in which this thread's random numbers come from stream `index`."""
        return using(stream=self._states[index])

    def finish(self, starts: Tensor) -> None:
        """Advance the generator if any replica drew a number, so that the next run gets new streams.

        Otherwise leave it alone. A model without dropout then sees its data shuffled just as it would on one device.
        """
        drew = (stack(self._states).to(starts.device) != starts).any()
        # Each number that the generator gives adds GAMMA to its state, and `start` used one number for each stream.
        moved = random.generator + len(self._states) * random.GAMMA % 2**64
        random.generator.assign(where(drew, moved, random.generator))
