"""Batches of tensors, in an order that a checkpoint can take up again."""

from __future__ import annotations

import itertools
import operator
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from contextlib import nullcontext
from typing import Any, TypeAlias

import numpy as np

from minigrad import random
from minigrad.core import Device, DeviceLike, DTypeLike, Tensor, as_dtype, host_only
from minigrad.core.errors import DTypeError, StateMismatchError
from minigrad.data.indexed import checked_indices
from minigrad.data.provenance import Provenance
from minigrad.data.reading import Target
from minigrad.data.samplers import WeightedRandomSampler
from minigrad.data.sources import Arrays, CollateFn, Items, Stream, source_for
from minigrad.files.loading import require_version

_RUN_BYTES = 1 << 20  # so that a run is still in the cache when the step reads it
Key: TypeAlias = int | list[int]  # a seed, or the indices that a sampler gave


class DataLoader:
    """Yields batches, as tuples. It takes arrays with a row for each example, a data set, or an iterable of items.

    A data set has `__len__` and `__getitem__`, and is read afresh on every pass. Its items are stacked leaf by
    leaf, or given as a list to `collate_fn`. With `shuffle`, each pass takes a new order from minigrad's
    generator; with `sampler`, it takes the indices that this yields.

    Floats are cast to `dtype`, and NaN raises unless `check_nan` is off. Batches go to `device`, or else to
    where their source is. `epoch` counts the passes that have run to their end.

    >>> loader = mg.data.DataLoader(np.ones((5, 3)), np.arange(5), batch_size=2)
    >>> [y.tolist() for x, y in loader]
    [[0, 1], [2, 3], [4]]
    """

    __unguarded__ = ("_key", "_served", "_resumes", "_provenance")  # a step may reach its loader, but not loop over it

    def __init__(
        self,
        *arrays: Any,
        batch_size: int,
        shuffle: bool = False,
        drop_last: bool = False,
        device: DeviceLike | None = None,
        dtype: DTypeLike = "float32",
        collate_fn: CollateFn | None = None,
        sampler: Iterable[int] | None = None,
        check_nan: bool = True,
    ) -> None:
        if not arrays:
            raise ValueError("DataLoader needs at least one array: DataLoader(x, y, batch_size=32).")
        if operator.index(batch_size) < 1:
            raise ValueError(f"batch_size must be at least 1, but got {batch_size}.")
        self.batch_size, self.shuffle, self.drop_last = operator.index(batch_size), shuffle, drop_last
        self.dtype, self.sampler = as_dtype(dtype), sampler
        if self.dtype.kind != "f":
            raise DTypeError(f"dtype is what floats are cast to, so it is float32 or float64, not {self.dtype}.")
        if not (collate_fn is None or callable(collate_fn)):
            raise TypeError(f"collate_fn is a function of a list of items, not a {type(collate_fn).__name__}.")
        target = Target(self.dtype, Device(device) if device else None, bool(check_nan))
        self._source, self._stream = source_for(arrays, collate_fn, target)
        self._check_order()
        if sampler is not None and not isinstance(sampler, Sized):  # it may have no end
            self._stream = Stream(sampler)
        self.epoch = 0
        self._key: Key = 0  # gives the order of the pass under way
        self._served: int | None = None  # that pass's batches so far, or None between passes
        self._resumes = False
        self._provenance = Provenance(self._parts())
        if drop_last and not self._stream and 0 < (rows := self._items_in_a_pass()) < batch_size:
            raise ValueError(f"drop_last would drop all {rows} rows. Use a batch_size below {batch_size}.")

    def _check_order(self) -> None:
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
                "It needs one for each item: from a weight for each class, that is class_weights[labels]."
            )

    @property
    def dataset(self) -> Any:
        """The data set or iterable that was given. Arrays come as a `TensorDataset`."""
        return self._source.dataset

    def _parts(self) -> list[Any]:
        return self._source.parts

    def _items_in_a_pass(self) -> int:
        counted = self.sampler if self.sampler is not None else self._stream.iterable if self._stream else self._source
        if not isinstance(counted, Sized):
            raise TypeError(f"This loader has no length, since its {type(counted).__name__} has none.")
        return len(counted)

    def _batches_in(self, items: int) -> int:
        return items // self.batch_size if self.drop_last else -(-items // self.batch_size)

    def __len__(self) -> int:
        """The number of batches in one pass."""
        return self._batches_in(self._items_in_a_pass())

    def __iter__(self) -> Iterator[tuple[Any, ...]]:
        first, key = self._begin()
        batches = self._streamed(first, key) if self._stream else self._indexed(first, key)
        # Looking at other generators takes as long as a small batch does, so only the start of a pass is watched.
        with self._provenance.noting_draws() if self._runs_users_code() else nullcontext():
            start = list(itertools.islice(batches, 1))
        self._provenance.check_resumed(self._parts())
        for number, batch in itertools.chain(start, batches):
            self._serve(key, number, 1)
            yield batch
        self.epoch, self._served = self.epoch + 1, None

    def _runs_users_code(self) -> bool:
        return bool(self._stream) or not isinstance(self._source, Arrays)

    def _indexed(self, first: int, key: Key) -> Iterator[tuple[int, tuple[Any, ...]]]:
        source = self._source.for_a_pass()
        order, items = self._order(key, len(source))
        read = source.batch if order is None else lambda span: source.batch(order[span])
        for number in range(first, self._batches_in(items)):
            yield number, self._batch(read, self._span(number, items))

    def _streamed(self, first: int, key: Key) -> Iterator[tuple[int, tuple[Any, ...]]]:
        assert self._stream and isinstance(key, int)
        source, number = self._source.for_a_pass(), -1

        def read(span: slice) -> tuple[Any, ...]:
            if self.sampler is None and isinstance(source, Items):
                return source.collated(group[span], range(number * self.batch_size + span.start, sys.maxsize))
            return source.batch(checked_indices("The sampler", group[span], len(source)))

        for number, group in self._stream.groups(key, self.batch_size):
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

    def __runs__(self) -> Iterator[_Run] | None:
        return None if self._stream or not isinstance(self._source.for_a_pass(), Arrays) else self._runs()

    def _runs(self) -> Iterator[_Run]:
        """One pass for `for_each`, which takes one or more batches each time that it gets the run."""
        (first, key), source = self._begin(), self._source.for_a_pass()
        assert isinstance(source, Arrays)
        self._provenance.check_resumed(self._parts())
        run = _Run(self, source, key, first)
        while run.next < self._batches_in(run.items):
            yield run
        self.epoch, self._served = self.epoch + 1, None

    def _begin(self) -> tuple[int, Key]:
        """The first batch and the key of the pass that starts or goes on now."""
        host_only("a loop over a DataLoader", "Loop outside the function, or use step.for_each(loader).")
        first = self._served if self._resumes or (self._stream and self._stream.cannot_restart) else None
        self._resumes = False
        if first is None and (self.shuffle or self._stream or self.sampler is not None):
            self._key, self._served = self._new_key(), 0
        return first or 0, self._key

    def _new_key(self) -> Key:
        if self._stream or self.sampler is None:
            return random.integers(0, 2**40).item()
        with self._provenance.noting_draws():
            indices = list(itertools.islice(self.sampler, self._items_in_a_pass()))
        return checked_indices("The sampler", indices, len(self._source)).tolist()

    def _order(self, key: Key, rows: int) -> tuple[np.ndarray | None, int]:
        """Which item comes at each place of a pass, unless they come in turn, and how many places there are."""
        if isinstance(key, list):
            return np.array(key, np.int64), len(key)
        return random.shuffled(rows, key) if self.shuffle else None, rows

    def _span(self, batch: int, items: int) -> slice:
        """Which places in the pass's order a batch takes."""
        return slice(batch * self.batch_size, min((batch + 1) * self.batch_size, items))

    def _batch(self, read: Callable[[slice], tuple[Any, ...]], span: slice) -> tuple[Any, ...]:
        return read(span)

    def _serve(self, key: Key, first: int, count: int) -> None:
        self._key, self._served = key, first + count

    def state_dict(self) -> dict[str, Any]:
        """Where the loader is, as JSON data."""
        key = self._key if isinstance(self._key, int) else 0 if self._served is None else list(self._key)
        position = {"epoch": self.epoch, "key": key, "served": self._served}
        data = self._provenance.state(self._parts(), self.sampler)
        return {"version": 1, **settings_of(self), **position, "data": data}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go back to a saved position. The next loop over the loader finishes the pass that was under way."""
        self.__prepare_load__(state)()

    def __prepare_load__(self, state: Mapping[str, Any]) -> Callable[[], None]:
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
            self.epoch, self._served, self._resumes = epoch, served, True
            self._key = list(key) if isinstance(key, list) else key

        return commit

    def _is_position(self, epoch: Any, key: Any, served: Any) -> bool:
        def are_below(limit: int, *counts: Any) -> bool:
            return all(type(n) is int and 0 <= n < limit for n in counts)

        if self._stream or served is None:
            return are_below(2**63, epoch, key, 0 if served is None else served)
        if self.sampler is None:
            return are_below(2**63, epoch, key) and are_below(len(self) + 1, served)
        is_order = isinstance(key, list) and are_below(len(self._source), *key)
        return is_order and are_below(2**63, epoch) and are_below(self._batches_in(len(key)) + 1, served)

    def __repr__(self) -> str:
        source, rows = self._source, settings_of(self)["rows"]
        if isinstance(source, Arrays):
            parts = [f"arrays of {' and '.join(str(array.shape) for array in source.arrays)}"]
        else:
            parts = [type(source.dataset).__name__ + ("" if rows is None else f" of {rows} items")]
        parts += [f"batch_size={self.batch_size}"]
        parts += [f"{name}=True" for name in ("shuffle", "drop_last") if getattr(self, name)]
        parts += [f"sampler={type(self.sampler).__name__}"] * (self.sampler is not None)
        parts += [f"epoch={self.epoch}"] + [f"at batch {self._served}"] * (self._served is not None)
        return f"{type(self).__name__}({', '.join(parts)})"


class _Run:
    """A pass over arrays, read as stacks of equal batches. It implements `minigrad.capture.batch_loop.Run`."""

    def __init__(self, loader: DataLoader, source: Arrays, key: Key, first: int) -> None:
        self._loader, self._source, self._key = loader, source, key
        self._order, self.items = loader._order(key, len(source))
        self.next = first  # the number of the next batch
        self.owners = source.owners
        row_bytes = sum(array[:1].nbytes for array in source.arrays)
        self._most = max(1, _RUN_BYTES // max(1, loader.batch_size * row_bytes))

    def read(self, most: int | None) -> tuple[Tensor, ...]:
        size, span = self._loader.batch_size, self._loader._span(self.next, self.items)
        count = min(most or self._most, self.items // size - self.next) or 1  # or the short one at the end
        places = np.add.outer(size * np.arange(count), np.arange(span.start, span.stop))
        rows = places if self._order is None else self._order[places]
        try:
            return self._source.batch(rows)
        except ValueError:  # some batch fails its check. Those before it are still due, one at a time.
            self._most = 1
        return tuple(x[None] for x in self._source.batch(rows[0]))

    def serve(self, count: int) -> None:
        self._loader._serve(self._key, self.next, count)
        self.next += count


def settings_of(loader: DataLoader) -> dict[str, Any]:
    """What two loaders must agree on for a position in one to mean the same in the other."""
    has_sampler = loader.sampler is not None
    settings = {"rows": None if loader._stream and not has_sampler else len(loader._source)}
    settings |= {"batch_size": loader.batch_size, "shuffle": bool(loader.shuffle), "drop_last": bool(loader.drop_last)}
    return settings | ({"sampler": True} if has_sampler else {})
