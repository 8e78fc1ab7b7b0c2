"""One rank's view of a loader."""

from __future__ import annotations

from minigrad.data.loader import DataLoader
from minigrad.parallel.channel import Channel
from minigrad.parallel.shards import shard_span


class ShardedLoader(DataLoader):
    """Yields this rank's rows of each batch. Its state is the same on all ranks, and for any number of them."""

    def __init__(self, loader: DataLoader, channel: Channel) -> None:
        vars(self).update(vars(loader))
        self._channel = channel

    def _new_key(self) -> int:
        return self._channel.exchange("the start of a shuffled pass", super()._new_key)[0]

    def _span(self, batch: int) -> slice:
        whole = super()._span(batch)
        part = shard_span(whole.stop - whole.start, self._channel.rank, self._channel.size)
        return slice(whole.start + part.start, whole.start + part.stop)
