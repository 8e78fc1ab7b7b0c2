"""Fetching the items of a batch for `DataLoader`, from arrays, data sets or iterables.

The loader decides which items make up each batch, and a *source* fetches them and returns tensors. `source_for` picks
one of two kinds. `Arrays` gathers rows of arrays, a whole batch at once. `Items` reads a data set one item at a time,
and then *collates* the items, which means stacking them. An iterable has no indices, so a `Stream` reads its items and
an `Items` collates them. A *pass* is one loop over the loader, and a `Target` holds the dtype and device of a batch.
"""

from __future__ import annotations

import array
import itertools
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import suppress
from typing import Any, TypeAlias

import numpy as np

from minigrad.core import CPU, Device, Tensor, as_dtype, trees, using, wrap
from minigrad.core.errors import DTypeError, ShapeError
from minigrad.core.slots import array_of, owner_of, set_result, written_at
from minigrad.data.collation import Batch, collate, collate_with
from minigrad.data.indexed import Dataset, TensorDataset, arrays_behind, common_length
from minigrad.data.reading import Target, as_array, is_memory_map, read_rows

# The items of a batch: a slice if they are consecutive, and otherwise an array of indices.
Rows: TypeAlias = slice | np.ndarray
CollateFn: TypeAlias = Callable[[list[Any]], object]
# A source that is indexed as one of these types is read as a single array, if NumPy can convert it.
_SEQUENCES = (list, tuple, range, deque, array.array, bytearray, memoryview)


class Arrays:
    """A source whose items are the rows of some arrays.

    Args:
        arrays: The data, as NumPy arrays with the same number of rows.
        sources: What the user passed for each array. A tensor among them is read again whenever it has been written to.
        target: The dtype and device of a batch.
        unchecked: The positions in `arrays` of those that have not been checked for bad values as a whole, such as
            memory maps. They are checked batch by batch.

    Attributes:
        subset: The row of each item, if the items are those of a `Subset`. With None, item `i` is row `i`.
    """

    def __init__(
        self, arrays: list[np.ndarray], sources: Sequence[object], target: Target, unchecked: list[int]
    ) -> None:
        self._target = target
        self._unchecked = set(unchecked)
        self._devices = [target.device_for(source) for source in sources]
        self._rows = common_length("DataLoader's arrays", arrays)
        self._tensors = {i: x for i, x in enumerate(sources) if isinstance(x, Tensor)}
        self._arrays = arrays
        # Each write gives a tensor a new time stamp. These are the stamps from when the tensors were last read.
        self._read_at = {i: written_at(x) for i, x in self._tensors.items()}
        self.subset: np.ndarray | None = None

    def __len__(self) -> int:
        return self._rows if self.subset is None else len(self.subset)

    @property
    def arrays(self) -> list[np.ndarray]:
        """The arrays, brought up to date with any writes to the tensors that they came from."""
        for i, x in self._tensors.items():
            if written_at(x) != self._read_at[i]:
                self._arrays[i] = _values_of(x)
                self._read_at[i] = written_at(x)
                self._unchecked.add(i)
        return self._arrays

    @property
    def owners(self) -> set[Tensor]:
        """The tensors that own the memory of the data. For a view, that is the tensor that it is a view of."""
        return set(map(owner_of, self._tensors.values()))

    @property
    def parts(self) -> list[object]:
        """The data that a checkpoint summarises, to tell whether a resumed run has the same (`provenance.py`)."""
        return list(self.arrays)

    @property
    def dataset(self) -> TensorDataset:
        return TensorDataset(*(self._tensors.get(i, array) for i, array in enumerate(self._arrays)))

    def for_a_pass(self) -> Arrays:
        """Return the source to read one pass from. See `Items.for_a_pass`."""
        return self

    def batch(self, rows: Rows) -> tuple[Tensor, ...]:
        """Return a tensor for each array, which holds the items at `rows`."""
        rows = rows if self.subset is None else self.subset[rows]
        parts = [_rows_of(array, rows) for array in self.arrays]
        for i in self._unchecked:
            indices = range(self._rows)[rows] if isinstance(rows, slice) else rows
            self._target.check(f"DataLoader's array {i}", parts[i], lambda row: f"row {indices[row]}")  # noqa: B023
        return tuple(map(self._tensor, parts, self._devices))

    def _tensor(self, part: np.ndarray, device: Device) -> Tensor:
        """Return `part` as a tensor. Rows that were gathered by index are a copy already, and are not copied again."""
        is_fresh_copy = type(part) is np.ndarray and part.flags.owndata and part.flags.c_contiguous
        if is_fresh_copy and part.dtype == self._target.dtype and device is CPU:
            # An unpickled array has a copy of its dtype, and minigrad compares dtypes by identity.
            return set_result(wrap(part.view(as_dtype(part.dtype)), CPU), False)
        return self._target.tensor(part, device)


def _values_of(x: Tensor) -> np.ndarray:
    """Return a tensor's values as a NumPy array. On the CPU this is the tensor's own memory, not a copy."""
    return array_of(x) if x.device.kind == "cpu" else x.numpy()


def _rows_of(array: np.ndarray, rows: Rows) -> np.ndarray:
    """Return `array[rows]`."""
    # `take` is faster than indexing, but it would first copy the whole of an array that is not contiguous and aligned.
    is_dense = array.flags.c_contiguous and array.flags.aligned
    if isinstance(rows, np.ndarray) and is_dense:
        return array.take(rows.astype(np.intp, copy=False), 0)
    return array[rows]


class Items:
    """A source that reads a data set one item at a time, when the item's batch is needed.

    With several data sets, item `i` is the tuple of item `i` of each.
    """

    def __init__(self, datasets: Sequence[Any], collate_fn: CollateFn | None, target: Target) -> None:
        self._datasets = tuple(datasets)
        self._collate_fn = collate_fn
        self._target = target

    def __len__(self) -> int:
        return common_length("DataLoader's sources", self._datasets)

    @property
    def dataset(self) -> Any:
        return self._datasets[0] if len(self._datasets) == 1 else self

    @property
    def parts(self) -> list[object]:
        """The data that a checkpoint summarises, to tell whether a resumed run has the same (`provenance.py`)."""
        return list(self._datasets)

    def __getitem__(self, index: int) -> object:
        items = tuple(dataset[index] for dataset in self._datasets)
        return items if len(items) > 1 else items[0]

    def for_a_pass(self) -> Arrays | Items:
        """Return the source to read one pass from: the faster `Arrays` if the items are only rows of arrays."""
        found = None if self._collate_fn else arrays_behind(self.dataset)
        if not found:
            return self
        sources, subset = found
        arrays = [
            _values_of(x) if isinstance(x, Tensor) else read_rows(f"DataLoader's array {i}", x)
            for i, x in enumerate(sources)
        ]
        source = Arrays(arrays, sources, self._target, unchecked=list(range(len(arrays))))
        source.subset = subset
        return source

    def batch(self, rows: Rows) -> Batch:
        indices = range(rows.start, rows.stop) if isinstance(rows, slice) else rows.tolist()
        return self.collated([self._read(index) for index in indices], indices)

    def _read(self, index: int) -> object:
        try:
            return self[index]
        except Exception as error:
            error.add_note(f"DataLoader was reading item {index} of its data set.")
            raise

    def collated(self, items: list[object], indices: Sequence[int]) -> Batch:
        """Return the items as a batch. `indices` are their places in the data set, for error messages."""
        if self._collate_fn:
            return collate_with(self._collate_fn, items, self._target)
        return collate(items, indices, self._target)


class Stream:
    """An iterable that is read one batch of items at a time.

    While the iterable's code runs, `mg.random` draws from a separate state, which is seeded by the pass's *key*. So the
    same key gives the same items, whatever the training step draws in between. That lets a resumed run read up to the
    same position again, and gives every process of a parallel run the same items.

    Attributes:
        reads_once: Whether the iterable is an iterator, such as a generator, that cannot start again.
    """

    # `mg.jit` must not trace a function again merely because these attributes have changed.
    __unguarded__ = ("_groups", "_random_state")

    def __init__(self, iterable: Iterable[object]) -> None:
        self.iterable = iterable
        # A user's class may be its own iterator and still start afresh, so one with a Python __iter__ does not count.
        self.reads_once = isinstance(iterable, Iterator) and not isinstance(type(iterable).__iter__, types.FunctionType)
        self._random_state = Tensor(0, "uint64")
        # This is set once an iterable that `reads_once` has been started, so that the next loop can continue it.
        self._groups: Iterator[tuple[int, list[Any]]] | None = None

    @property
    def cannot_restart(self) -> bool:
        return self._groups is not None

    def groups(self, key: int, size: int) -> Iterator[tuple[int, list[Any]]]:
        """Return an iterator of `(batch number, list of up to size items)`.

        An iterable that can be read only once continues from where the last loop left it.
        """
        groups = self._groups or enumerate(self._read(key, size))
        if self.reads_once:
            self._groups = groups
        return groups

    def _read(self, state: int, size: int) -> Iterator[list[Any]]:
        # `chain` delays the call of the iterable's `__iter__` until the first item is read, so that `__iter__` too
        # draws from the separate random state.
        items = itertools.chain.from_iterable([self.iterable])
        while True:
            with using(stream=self._random_state.assign(state)):
                group = list(itertools.islice(items, size))
            state = self._random_state.item()
            if not group:
                return
            yield group


def source_for(
    given: Sequence[Any], collate_fn: CollateFn | None, target: Target
) -> tuple[Arrays | Items, Stream | None]:
    """Return `(source, stream)` for the positional arguments of a `DataLoader`.

    The stream is None, unless the loader was given an iterable that has no indices.
    """
    names = [f"DataLoader's array {i}" for i in range(len(given))]
    arrays = [_as_rows(name, each, bool(collate_fn), target) for name, each in zip(names, given)]
    if all(rows is not None for rows in arrays) and not collate_fn:
        found = [rows for rows in arrays if rows is not None]
        # Checking a memory map now would read the whole file, so it is checked batch by batch instead.
        unchecked = [i for i, rows in enumerate(found) if is_memory_map(rows)]
        for i, rows in enumerate(found):
            if i not in unchecked:
                target.check(names[i], rows)
        return Arrays(found, given, target, unchecked), None
    datasets = [each if rows is None or isinstance(each, Tensor) else rows for each, rows in zip(given, arrays)]
    are_indexed = [_is_indexed(each) for each in datasets]  # every source is tested, so that any unusable one raises
    if all(are_indexed):
        common_length("DataLoader's sources", datasets)
        return Items(datasets, collate_fn, target), None
    if len(given) > 1:
        raise TypeError(
            "An iterable must be a DataLoader's only source. Join them first: DataLoader(zip(xs, ys), ...)."
        )
    return Items(given, collate_fn, target), Stream(given[0])


def _as_rows(name: str, source: Any, has_collate_fn: bool, target: Target) -> np.ndarray | None:
    """Return `source` as an array, or None if its items are to be read one by one."""
    getitem = getattr(type(source), "__getitem__", None)
    if any(getitem is kind.__getitem__ for kind in _SEQUENCES):
        if has_collate_fn:
            return None
        try:
            return read_rows(name, source)
        except (ShapeError, DTypeError):
            if _has_parts(source[0]):
                return None
            raise
    if isinstance(source, Tensor) and source.ndim:
        return _values_of(source)
    is_array = isinstance(source, (np.ndarray, Tensor)) or hasattr(source, "__dlpack__") or hasattr(source, "to_numpy")
    # A `collate_fn` may want text, so the array need not be numeric.
    if is_array and has_collate_fn:
        return as_array(name, source) if getattr(source, "ndim", 1) else read_rows(name, source)
    # A single value, such as a number or a file name, goes to `read_rows` too, which raises a helpful error.
    is_single = isinstance(source, (str, bytes, np.generic)) or not (getitem or isinstance(source, Iterable))
    return read_rows(name, source, target) if is_array or is_single else None


def _has_parts(item: object) -> bool:
    """Return whether an item of a list has several parts, as `(image, label)` has, and is not a row of an array."""
    if isinstance(item, list):
        with suppress(ValueError):
            return np.asarray(item).dtype == object
    return isinstance(item, Mapping) or trees.split(item) is not None


def _is_indexed(source: Any) -> bool:
    """Return True for a data set and False for an iterable. Raise a `TypeError` if `source` is usable as neither."""
    kind = type(source)
    getitem = getattr(kind, "__getitem__", Dataset.__getitem__)
    # Classes are compared by name, so that PyTorch's are recognised without importing PyTorch.
    class_names = {base.__name__ for base in kind.__mro__}
    if "DataLoader" in class_names:
        raise TypeError("DataLoader makes batches of items, but got a loader's batches. Pass its .dataset.")
    if isinstance(source, Mapping) and source and 0 not in source:
        raise TypeError(f"DataLoader cannot number the items of a {kind.__name__}. Pass its arrays: DataLoader(x, y).")
    # PyTorch's IterableDataset inherits a __getitem__ that only raises.
    if getitem is not Dataset.__getitem__ and isinstance(source, Sized) and "IterableDataset" not in class_names:
        return True
    if not isinstance(source, Iterable):
        raise TypeError(f"{kind.__name__} has no __len__, so DataLoader cannot tell where its items end. Add one.")
    return False
