"""One rank's view of a loader."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from minigrad.data.collation import without_rows
from minigrad.data.loader import DataLoader, Key
from minigrad.parallel.channel import Channel
from minigrad.parallel.shards import shard_span


class ShardedLoader(DataLoader):
    """Yields this rank's rows of each batch. Its state is the same on all ranks, and for any number of them."""

    def __init__(self, loader: DataLoader, channel: Channel) -> None:
        vars(self).update(vars(loader))
        self._channel = channel

    def _new_key(self) -> Key:
        draw = super()._new_key

        def first_ranks() -> Key | None:
            key = draw()  # on every rank, so that their generators move alike
            return None if self._channel.rank else key

        return self._channel.exchange("the start of a shuffled pass", first_ranks)[0]

    def _span(self, batch: int, items: int) -> slice:
        whole = super()._span(batch, items)
        part = shard_span(whole.stop - whole.start, self._channel.rank, self._channel.size)
        return slice(whole.start + part.start, whole.start + part.stop)

    def _batch(self, read: Callable[[slice], tuple[Any, ...]], span: slice) -> tuple[Any, ...]:
        """An empty share borrows the batch's last item, to learn what a batch looks like."""
        return read(span) if span.stop > span.start else without_rows(read(slice(span.stop - 1, span.stop)))
