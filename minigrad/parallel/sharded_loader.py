"""The loader that `World.shard` returns. It gives each MPI process, or *rank*, its own rows of every batch."""

from __future__ import annotations

from collections.abc import Callable

from minigrad.data.collation import Batch, without_rows
from minigrad.data.loader import DataLoader, Key
from minigrad.parallel.channel import Channel
from minigrad.parallel.shards import shard_span


class ShardedLoader(DataLoader):
    """A copy of a `DataLoader` that yields only this rank's rows of each batch.

    Its `state_dict` counts whole batches, not this rank's rows. So the saved position is the same on all ranks, and
    does not depend on their number.
    """

    def __init__(self, loader: DataLoader, channel: Channel) -> None:
        vars(self).update(vars(loader))
        self._channel = channel

    def _new_key(self) -> Key:
        """Return the key that fixes the order of a new pass over the data. All ranks use the key of rank 0."""
        draw = super()._new_key

        def key_of_rank_0() -> Key | None:
            key = draw()  # every rank draws a key, so that all their random generators advance equally
            return None if self._channel.rank else key

        keys_by_rank = self._channel.exchange("the start of a shuffled pass", key_of_rank_0)
        return keys_by_rank[0]

    def _span(self, batch: int, items: int) -> slice:
        """Return this rank's share of the positions that batch number `batch` has in a pass of `items` items."""
        whole = super()._span(batch, items)
        part = shard_span(whole.stop - whole.start, self._channel.rank, self._channel.size)
        return slice(whole.start + part.start, whole.start + part.stop)

    def _batch(self, read: Callable[[slice], Batch], span: slice) -> Batch:
        """Read the items in `span`.

        An empty share must still have the structure and dtypes of a batch. So it reads the batch's last item, and then
        drops that row.
        """
        return read(span) if span.stop > span.start else without_rows(read(slice(span.stop - 1, span.stop)))
