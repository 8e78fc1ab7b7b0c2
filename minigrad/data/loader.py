"""`DataLoader`, which yields batches of tensors in an order that can be resumed from a checkpoint.

This file decides which items go into each batch, and `sources.py` fetches them. A *pass*, or epoch, is one loop over
the loader. The order of a pass is fixed by its *key*, which is either a random seed or the list of indices that a
sampler gave. So the loader's position is just three values: the number of finished passes, the key, and the number of
batches that this pass has *served*, which means handed out. A loader that is given those values makes the same order
again and skips the batches that were served.

`parallel/sharded_loader.py` overrides `_new_key`, `_span` and `_batch`, to give each process its share of a batch.
"""

from __future__ import annotations

import itertools
import operator
import sys
from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import nullcontext
from typing import Any, TypeAlias

import numpy as np

from minigrad import random
from minigrad.core import Device, DeviceLike, DTypeLike, Tensor, as_dtype, refuse_while_tracing
from minigrad.core.dtypes import get_default_dtype
from minigrad.core.errors import DTypeError, StateMismatchError
from minigrad.data.collation import Batch
from minigrad.data.indexed import checked_indices
from minigrad.data.provenance import Provenance
from minigrad.data.reading import Target
from minigrad.data.samplers import WeightedRandomSampler
from minigrad.data.sources import Arrays, CollateFn, Items, Stream, source_for
from minigrad.files.loading import SavedState, StateDict, require_version

# `for_each` reads about this many bytes of batches at once, few enough to still be in the processor's cache when the
# training step reads them.
_STACK_BYTES = 1 << 20
# What fixes the order of a pass: a seed, or the indices that a sampler gave.
Key: TypeAlias = int | list[int]


class DataLoader:
    """An iterable that yields the data in batches. Each batch is a tuple, even if it has only one part.

    One loop over the loader is called a pass, or an epoch.

    Args:
        *arrays: The data, in one of three forms. Arrays or tensors with a row for each example give a tensor each. A
            data set, which has `__len__` and `__getitem__`, is read afresh on every pass. Any other iterable is read in
            its own order. The items of a data set or an iterable are stacked part by part.
        batch_size: The number of examples in a batch.
        shuffle: Whether each pass takes a new random order from minigrad's generator.
        drop_last: Whether to leave out the last batch if it is short.
        device: The device of the batches. By default, a batch is on the same device as its source.
        dtype: The dtype that floats are cast to, by default `mg.get_default_dtype()`. Integers and bools keep theirs.
        collate_fn: A function that makes the batch from a list of items, in place of stacking them.
        sampler: An iterable of the indices that a pass takes, in place of `shuffle`.
        check_nan: Whether a NaN in the data raises an error.

    Attributes:
        epoch: The number of passes that have run to their end.

    Examples:
        >>> loader = mg.data.DataLoader(np.ones((5, 3)), np.arange(5), batch_size=2)
        >>> [y.tolist() for x, y in loader]
        [[0, 1], [2, 3], [4]]
    """

    # `mg.jit` must not trace a function again merely because these attributes have changed. A compiled step may refer
    # to its loader, but it cannot loop over it, so it does not depend on them.
    __unguarded__ = ("_key", "_served", "_resumes", "_provenance")

    def __init__(
        self,
        *arrays: Any,
        batch_size: int,
        shuffle: bool = False,
        drop_last: bool = False,
        device: DeviceLike | None = None,
        dtype: DTypeLike | None = None,
        collate_fn: CollateFn | None = None,
        sampler: Iterable[int] | None = None,
        check_nan: bool = True,
    ) -> None:
        if not arrays:
            raise ValueError("DataLoader needs at least one array: DataLoader(x, y, batch_size=32).")
        if operator.index(batch_size) < 1:
            raise ValueError(f"batch_size must be at least 1, but got {batch_size}.")
        self.batch_size = operator.index(batch_size)
        self.shuffle = shuffle
        self.drop_last = drop_last
        self.dtype = get_default_dtype() if dtype is None else as_dtype(dtype)
        self.sampler = sampler
        if self.dtype.kind != "f":
            raise DTypeError(f"dtype is what floats are cast to, so it is float32 or float64, not {self.dtype}.")
        if not (collate_fn is None or callable(collate_fn)):
            raise TypeError(f"collate_fn is a function of a list of items, not a {type(collate_fn).__name__}.")
        target = Target(self.dtype, Device(device) if device else None, bool(check_nan))
        # The source makes the batches. The stream is None, unless the data is an iterable that has no indices.
        self._source, self._stream = source_for(arrays, collate_fn, target)
        self._check_order()
        # A sampler with no length may be endless, so its indices are read a batch at a time.
        if sampler is not None and not isinstance(sampler, Sized):
            self._stream = Stream(sampler)
        self.epoch = 0
        # The key of the current pass.
        self._key: Key = 0
        # How many batches the current pass has served, or None between passes.
        self._served: int | None = None
        # Whether a position has just been loaded, so that the next loop continues from there.
        self._resumes = False
        # This keeps summaries of the data, to check that a resumed run reads the same data as the run that was saved.
        self._provenance = Provenance(self._parts())
        if drop_last and not self._stream:
            rows = self._items_in_a_pass()
            if 0 < rows < batch_size:
                raise ValueError(f"drop_last would drop all {rows} rows. Use a batch_size below {batch_size}.")

    def _check_order(self) -> None:
        """Raise if `shuffle` and `sampler` conflict with each other or with the source."""
        sampler = self.sampler
        if self._stream and (self.shuffle or sampler is not None):
            raise ValueError("An iterable comes in its own order. To shuffle or sample it, pass list(iterable).")
        if sampler is None:
            return
        if self.shuffle:
            raise ValueError("The sampler sets the order, so leave out shuffle=True.")
        if not isinstance(sampler, Iterable):
            raise TypeError(f"sampler is an iterable of indices, not a {type(sampler).__name__}.")
        if isinstance(sampler, WeightedRandomSampler) and len(sampler.weights) != len(self._source):
            raise ValueError(
                f"The sampler has {len(sampler.weights)} weights for {len(self._source)} items. "
                "It needs a weight for each item. If you have a weight for each class, pass class_weights[labels]."
            )

    @property
    def dataset(self) -> Any:
        """The data set or iterable that the loader reads. Arrays are returned as a `TensorDataset`."""
        return self._source.dataset

    def _parts(self) -> list[object]:
        return self._source.parts

    def _items_in_a_pass(self) -> int:
        counted: object
        if self.sampler is not None:
            counted = self.sampler
        elif self._stream:
            counted = self._stream.iterable
        else:
            counted = self._source
        if not isinstance(counted, Sized):
            raise TypeError(f"This loader has no length, since its {type(counted).__name__} has none.")
        return len(counted)

    def _batches_in(self, items: int) -> int:
        """Return how many batches this many items make. A short last batch counts, unless `drop_last` is set."""
        return items // self.batch_size if self.drop_last else -(-items // self.batch_size)

    def __len__(self) -> int:
        """Return the number of batches in one pass."""
        return self._batches_in(self._items_in_a_pass())

    def __iter__(self) -> Iterator[Batch]:
        first, key = self._begin()
        batches = self._streamed(first, key) if self._stream else self._indexed(first, key)
        # The user's code may draw from a random generator that no checkpoint holds. Checking for that takes as long as
        # making a small batch, so only the first batch of a pass is checked.
        with self._provenance.noting_draws() if self._calls_user_code() else nullcontext():
            start = list(itertools.islice(batches, 1))
        self._provenance.check_resumed(self._parts())
        for number, batch in itertools.chain(start, batches):
            self._serve(key, number, 1)
            yield batch
        self.epoch += 1
        self._served = None

    def _calls_user_code(self) -> bool:
        return bool(self._stream) or not isinstance(self._source, Arrays)

    def _indexed(self, first: int, key: Key) -> Iterator[tuple[int, Batch]]:
        """Yield `(batch number, batch)` from batch `first` on, for a pass whose order is known in advance."""
        source = self._source.for_a_pass()
        order, items = self._order(key, len(source))
        read = source.batch if order is None else lambda span: source.batch(order[span])
        for number in range(first, self._batches_in(items)):
            yield number, self._batch(read, self._span(number, items))

    def _streamed(self, first: int, key: Key) -> Iterator[tuple[int, Batch]]:
        """Yield `(batch number, batch)` from batch `first` on, for a pass that reads a stream.

        The stream gives either the items themselves, or the indices of a sampler that has no length. A stream cannot
        jump ahead, so the batches before `first` are read and thrown away.
        """
        assert self._stream and isinstance(key, int)
        source = self._source.for_a_pass()
        number = -1  # It stays -1 if the stream turns out to be empty.

        def read(span: slice) -> Batch:
            """Make a batch from a slice of `group`, the list that the loop below has just taken from the stream."""
            if self.sampler is None and isinstance(source, Items):
                return source.collated(group[span], range(number * self.batch_size + span.start, sys.maxsize))
            return source.batch(checked_indices("The sampler", group[span], len(source)))

        for number, group in self._stream.groups(key, self.batch_size):
            # The last batch before a resumed position should end with the item that the checkpoint noted.
            if number == first - 1:
                self._provenance.note_item(group[-1])
                self._provenance.check_resumed(self._parts())
            if number >= first and (len(group) == self.batch_size or not self.drop_last):
                self._provenance.note_item(group[-1])
                yield number, self._batch(read, self._span(0, len(group)))
        if number < 0 and self.epoch and not first and isinstance(self._stream.iterable, Iterator):
            raise RuntimeError(
                f"This loader's {type(self._stream.iterable).__name__} was used up by the first pass. "
                "Make a new loader for each pass, or pass an object whose __iter__ starts afresh."
            )

    def __batch_stacks__(self) -> Iterator[_BatchStacks] | None:
        """Return one pass in the form that lets `for_each`, a method of a compiled function, loop over batches in C.

        That needs batches that are only rows of arrays. For any other source, this returns None.
        """
        return None if self._stream or not isinstance(self._source.for_a_pass(), Arrays) else self._stacked_pass()

    def _stacked_pass(self) -> Iterator[_BatchStacks]:
        """Yield the same `_BatchStacks` until the pass is over. Each time, `for_each` takes some batches from it."""
        first, key = self._begin()
        source = self._source.for_a_pass()
        assert isinstance(source, Arrays)
        self._provenance.check_resumed(self._parts())
        stacks = _BatchStacks(self, source, key, first)
        while stacks.next < self._batches_in(stacks.items):
            yield stacks
        self.epoch += 1
        self._served = None

    def _begin(self) -> tuple[int, Key]:
        """Start a new pass or continue an interrupted one, and return the number of its next batch and its key."""
        refuse_while_tracing("a loop over a DataLoader", "Loop outside the function, or use step.for_each(loader).")
        continues = self._resumes or (self._stream and self._stream.cannot_restart)
        first = self._served if continues else None
        self._resumes = False
        if first is None and (self.shuffle or self._stream or self.sampler is not None):
            self._key = self._new_key()
            self._served = 0
        return first or 0, self._key

    def _new_key(self) -> Key:
        """Return the key of a new pass: all the indices of a sampler that has a length, and otherwise a seed."""
        if self._stream or self.sampler is None:
            return random.integers(0, 2**40).item()
        with self._provenance.noting_draws():
            indices = list(itertools.islice(self.sampler, self._items_in_a_pass()))
        return checked_indices("The sampler", indices, len(self._source)).tolist()

    def _order(self, key: Key, rows: int) -> tuple[np.ndarray | None, int]:
        """Return `(order, number of items)` for the pass with this key, over a source with `rows` items.

        `order[i]` is the index of the item that comes at position `i`. It is None if the items come in their own order.
        """
        if isinstance(key, list):
            return np.array(key, np.int64), len(key)
        return random.shuffled(rows, key) if self.shuffle else None, rows

    def _span(self, batch: int, items: int) -> slice:
        """Return the positions in the pass's order that batch number `batch` takes, in a pass of `items` items."""
        return slice(batch * self.batch_size, min((batch + 1) * self.batch_size, items))

    def _batch(self, read: Callable[[slice], Batch], span: slice) -> Batch:
        """Return the batch at `span`. This is a separate method so that a subclass can handle an empty span."""
        return read(span)

    def _serve(self, key: Key, first: int, count: int) -> None:
        """Record that `count` batches, from number `first` on, have been handed out in the pass with this key."""
        self._key = key
        self._served = first + count

    def state_dict(self) -> StateDict:
        """Return the loader's position and settings as JSON data, which `load_state_dict` accepts."""
        key: Key
        if isinstance(self._key, int):
            key = self._key
        elif self._served is None:
            key = 0  # Between passes, the sampler's last indices are no longer needed.
        else:
            key = list(self._key)
        position = {"epoch": self.epoch, "key": key, "served": self._served}
        data = self._provenance.state(self._parts(), self.sampler)
        return {"version": 1, **settings_of(self), **position, "data": data}

    def load_state_dict(self, state: SavedState) -> None:
        """Go back to a saved position. The next loop over the loader finishes the pass that was under way.

        Args:
            state: A result of `state_dict`, from a loader with the same data and settings.
        """
        self.__prepare_load__(state)()

    def __prepare_load__(self, state: SavedState) -> Callable[[], None]:
        """Check a saved state, and return a function that loads it.

        The two stages let a checkpoint check all its parts before it changes any of them.
        """
        require_version(state, "a DataLoader", ["rows", "batch_size", "shuffle", "drop_last", "epoch", "key", "served"])
        problems = [
            f"the loader was saved with {name}={state.get(name, False)}, but has {name}={value}"
            for name, value in ({"sampler": False} | settings_of(self)).items()
            if state.get(name, False) != value
        ]
        epoch, key, served = position = state["epoch"], state["key"], state["served"]
        if not problems and not self._is_position(epoch, key, served):
            problems.append("the loader's position is not valid")
        if self._stream and self._stream.cannot_restart and position != (self.epoch, self._key, self._served):
            problems.append("the loader has begun to read an iterator, which cannot go back: make a new loader")
        problems = problems or self._provenance.problems(state.get("data"), self._parts())
        if problems:
            raise StateMismatchError(problems)
        load_provenance = self._provenance.prepare_load(state.get("data"), is_in_a_pass=served is not None)

        def commit() -> None:
            load_provenance()
            self.epoch = epoch
            self._served = served
            self._resumes = True
            self._key = list(key) if isinstance(key, list) else key

        return commit

    def _is_position(self, epoch: object, key: Any, served: object) -> bool:
        """Return whether these values, which were read from a file, are a position that this loader can be at."""

        def are_below(limit: int, *counts: object) -> bool:
            return all(type(n) is int and 0 <= n < limit for n in counts)

        if self._stream or served is None:
            return are_below(2**63, epoch, key, 0 if served is None else served)
        if self.sampler is None:
            return are_below(2**63, epoch, key) and are_below(len(self) + 1, served)
        is_order = isinstance(key, list) and are_below(len(self._source), *key)
        return is_order and are_below(2**63, epoch) and are_below(self._batches_in(len(key)) + 1, served)

    def __repr__(self) -> str:
        source = self._source
        rows = settings_of(self)["rows"]
        if isinstance(source, Arrays):
            parts = [f"arrays of {' and '.join(str(array.shape) for array in source.arrays)}"]
        else:
            parts = [type(source.dataset).__name__ + ("" if rows is None else f" of {rows} items")]
        parts += [f"batch_size={self.batch_size}"]
        parts += [f"{name}=True" for name in ("shuffle", "drop_last") if getattr(self, name)]
        if self.sampler is not None:
            parts.append(f"sampler={type(self.sampler).__name__}")
        parts.append(f"epoch={self.epoch}")
        if self._served is not None:
            parts.append(f"at batch {self._served}")
        return f"{type(self).__name__}({', '.join(parts)})"


class _BatchStacks:
    """One pass over arrays, read as stacks of several batches of equal size, for `for_each`.

    It implements the protocol `BatchSource` of `capture/batch_loop.py`.

    Attributes:
        items: The number of items in the pass.
        next: The number of the next batch.
        owners: The tensors that hold the data.
    """

    def __init__(self, loader: DataLoader, source: Arrays, key: Key, first: int) -> None:
        self._loader = loader
        self._source = source
        self._key = key
        self._order, self.items = loader._order(key, len(source))
        self.next = first
        self.owners = source.owners
        row_bytes = sum(array[:1].nbytes for array in source.arrays)
        self._batches_per_stack = max(1, _STACK_BYTES // max(1, loader.batch_size * row_bytes))

    def read(self, most: int | None) -> tuple[Tensor, ...]:
        """Return up to `most` of the next batches, as tensors of shape `(batches, batch size, ...)`.

        With None, the limit is as many as fit in `_STACK_BYTES`. The position does not move until `serve` is called.
        """
        size = self._loader.batch_size
        span = self._loader._span(self.next, self.items)
        full_batches_left = self.items // size - self.next
        # When no full batch is left, the stack holds only the short batch at the end.
        count = min(most or self._batches_per_stack, full_batches_left) or 1
        places = np.add.outer(size * np.arange(count), np.arange(span.start, span.stop))
        rows = places if self._order is None else self._order[places]
        try:
            return self._source.batch(rows)
        except ValueError:
            # Some batch holds a bad value. The batches before it must still be served, so read one at a time.
            self._batches_per_stack = 1
        return tuple(x[None] for x in self._source.batch(rows[0]))

    def serve(self, count: int) -> None:
        """Move on by `count` batches, which have been handed out."""
        self._loader._serve(self._key, self.next, count)
        self.next += count


def settings_of(loader: DataLoader) -> dict[str, int | bool | None]:
    """Return the settings that two loaders must share for a saved position to mean the same in both."""
    has_sampler = loader.sampler is not None
    settings = {"rows": None if loader._stream and not has_sampler else len(loader._source)}
    settings |= {"batch_size": loader.batch_size, "shuffle": bool(loader.shuffle), "drop_last": bool(loader.drop_last)}
    return settings | ({"sampler": True} if has_sampler else {})
