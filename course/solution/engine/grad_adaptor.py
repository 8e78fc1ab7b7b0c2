"""Lab 7: one way for an optimizer to read gradients, whether one device computed them or several did."""

from typing import NamedTuple

from engine.backward import Gradients
from engine.tensors import Tensor


class MultiGradientsParams(NamedTuple):
    """The gradients that several devices computed, each from the mean loss over its own shard of a batch."""

    shards: list[tuple[Gradients, str]]  # each device's gradient map, with the device's name
    weights: list[int]  # the number of examples in each shard


class GradAdaptor:
    """Hands out each gradient once, and does not change the maps that it reads."""

    def __init__(self, grads: Gradients | MultiGradientsParams) -> None:
        self.source = grads
        self.taken: set[int] = set()

    def remove(self, id: int) -> Tensor | None:
        """Return the gradient for this id, or None if there is none or it has been handed out before."""
        if id in self.taken:
            return None
        self.taken.add(id)
        if isinstance(self.source, Gradients):
            return self.source.by_id.get(id)
        return self.combine(self.source, id)

    def combine(self, multi: MultiGradientsParams, id: int) -> Tensor | None:
        """Return the whole batch's gradient for this id, on the first shard's device, or None if no shard has one."""
        # BEGIN TASK 7.3
        _, target = multi.shards[0]
        total = None
        for (grads, _), weight in zip(multi.shards, multi.weights):
            if id in grads.by_id:
                moved = Tensor(grads.by_id[id].data, device=target)
                part = moved * (weight / sum(multi.weights))
                total = part if total is None else total + part
        return total
        # END TASK
