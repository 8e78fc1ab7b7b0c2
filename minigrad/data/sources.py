"""Where a loader's batches come from: arrays, data sets and iterables."""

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
from minigrad.data.collation import collate, collate_with
from minigrad.data.indexed import Dataset, TensorDataset, arrays_behind, common_length
from minigrad.data.reading import Target, as_array, is_memory_map, read_rows

Rows: TypeAlias = slice | np.ndarray
CollateFn: TypeAlias = Callable[[list[Any]], Any]
_SEQUENCES = (list, tuple, range, deque, array.array, bytearray, memoryview)


class Arrays:
    """Rows of arrays, which have been read from `sources`. Those at the places in `unchecked` are checked by batch."""

    def __init__(self, arrays: list[np.ndarray], sources: Sequence[Any], target: Target, unchecked: list[int]) -> None:
        self._target, self._unchecked = target, set(unchecked)
        self._devices = [target.device_for(source) for source in sources]
        self._rows = common_length("DataLoader's arrays", arrays)
        self._tensors = {i: x for i, x in enumerate(sources) if isinstance(x, Tensor)}
        self._arrays = arrays
        self._read_at = {i: written_at(x) for i, x in self._tensors.items()}
        self.subset: np.ndarray | None = None

    def __len__(self) -> int:
        return self._rows if self.subset is None else len(self.subset)

    @property
    def arrays(self) -> list[np.ndarray]:
        """With the values that the tensors among the sources have now."""
        for i, x in self._tensors.items():
            if written_at(x) != self._read_at[i]:
                self._arrays[i], self._read_at[i] = _values_of(x), written_at(x)
                self._unchecked.add(i)
        return self._arrays

    @property
    def owners(self) -> set[Tensor]:
        return set(map(owner_of, self._tensors.values()))

    @property
    def parts(self) -> list[Any]:
        return list(self.arrays)

    @property
    def dataset(self) -> Any:
        return TensorDataset(*(self._tensors.get(i, array) for i, array in enumerate(self._arrays)))

    def for_a_pass(self) -> Arrays:
        return self

    def batch(self, rows: Rows) -> tuple[Tensor, ...]:
        rows = rows if self.subset is None else self.subset[rows]
        parts = [_rows_of(array, rows) for array in self.arrays]
        for i in self._unchecked:
            numbers = range(self._rows)[rows] if isinstance(rows, slice) else rows
            self._target.check(f"DataLoader's array {i}", parts[i], lambda row: f"row {numbers[row]}")  # noqa: B023
        return tuple(map(self._tensor, parts, self._devices))

    def _tensor(self, part: np.ndarray, device: Device) -> Tensor:
        """Rows that have been gathered are a copy already, and need no second one."""
        is_own = type(part) is np.ndarray and part.flags.owndata and part.flags.c_contiguous
        if is_own and part.dtype == self._target.dtype and device is CPU:
            # An unpickled array has a copy of its dtype, and minigrad compares dtypes by identity.
            return set_result(wrap(part.view(as_dtype(part.dtype)), CPU), False)
        return self._target.tensor(part, device)


def _values_of(x: Tensor) -> np.ndarray:
    """On the CPU, the tensor's own memory."""
    return array_of(x) if x.device.kind == "cpu" else x.numpy()


def _rows_of(array: np.ndarray, rows: Rows) -> np.ndarray:
    """`take` is faster than indexing, but would first copy the whole of an array that is not dense."""
    is_dense = array.flags.c_contiguous and array.flags.aligned
    return array.take(rows.astype(np.intp, copy=False), 0) if isinstance(rows, np.ndarray) and is_dense else array[rows]


class Items:
    """The items of a data set, or of several side by side, each read when its batch is due."""

    def __init__(self, datasets: Sequence[Any], collate_fn: CollateFn | None, target: Target) -> None:
        self._datasets, self._collate_fn, self._target = tuple(datasets), collate_fn, target

    def __len__(self) -> int:
        return common_length("DataLoader's sources", self._datasets)

    @property
    def dataset(self) -> Any:
        return self._datasets[0] if len(self._datasets) == 1 else self

    @property
    def parts(self) -> list[Any]:
        return list(self._datasets)

    def __getitem__(self, index: int) -> Any:
        items = tuple(dataset[index] for dataset in self._datasets)
        return items if len(items) > 1 else items[0]

    def for_a_pass(self) -> Arrays | Items:
        """Items that are only rows of arrays are taken a batch at once."""
        if self._collate_fn or not (found := arrays_behind(self.dataset)):
            return self
        arrays = [
            _values_of(x) if isinstance(x, Tensor) else read_rows(f"DataLoader's array {i}", x)
            for i, x in enumerate(found[0])
        ]
        source = Arrays(arrays, found[0], self._target, list(range(len(arrays))))
        source.subset = found[1]
        return source

    def batch(self, rows: Rows) -> tuple[Any, ...]:
        numbers = range(rows.start, rows.stop) if isinstance(rows, slice) else rows.tolist()
        return self.collated([self._read(number) for number in numbers], numbers)

    def _read(self, number: int) -> Any:
        try:
            return self[number]
        except Exception as error:
            error.add_note(f"DataLoader was reading item {number} of its data set.")
            raise

    def collated(self, items: list[Any], numbers: Sequence[int]) -> tuple[Any, ...]:
        if self._collate_fn:
            return collate_with(self._collate_fn, items, self._target)
        return collate(items, numbers, self._target)


class Stream:
    """An iterable, read a batch's worth at a time.

    It draws random numbers of its own, which depend only on the pass's key. So it can be read up to the same
    place again, and gives every rank the same items.
    """

    __unguarded__ = ("_groups", "_random_state")

    def __init__(self, iterable: Iterable[Any]) -> None:
        self.iterable = iterable
        # A class of the user's may be its own iterator, and still start afresh in __iter__.
        self.reads_once = isinstance(iterable, Iterator) and not isinstance(type(iterable).__iter__, types.FunctionType)
        self._random_state = Tensor(0, "uint64")
        self._groups: Iterator[tuple[int, list[Any]]] | None = None

    @property
    def cannot_restart(self) -> bool:
        return self._groups is not None

    def groups(self, key: int, size: int) -> Iterator[tuple[int, list[Any]]]:
        """Numbered lists of `size` items. What can be read only once goes on from where it was left."""
        groups = self._groups or enumerate(self._read(key, size))
        if self.reads_once:
            self._groups = groups
        return groups

    def _read(self, state: int, size: int) -> Iterator[list[Any]]:
        items = itertools.chain.from_iterable([self.iterable])  # so that __iter__ too runs with those numbers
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
    """What makes batches of `given`, and the stream of items if it is an iterable."""
    names = [f"DataLoader's array {i}" for i in range(len(given))]
    arrays = [_as_rows(name, each, bool(collate_fn), target) for name, each in zip(names, given)]
    if all(rows is not None for rows in arrays) and not collate_fn:
        found = [rows for rows in arrays if rows is not None]
        unchecked = [i for i, rows in enumerate(found) if is_memory_map(rows)]
        for i, rows in enumerate(found):
            if i not in unchecked:
                target.check(names[i], rows)
        return Arrays(found, given, target, unchecked), None
    datasets = [each if rows is None or isinstance(each, Tensor) else rows for each, rows in zip(given, arrays)]
    if all(list(map(_is_indexed, datasets))):
        common_length("DataLoader's sources", datasets)
        return Items(datasets, collate_fn, target), None
    if len(given) > 1:
        raise TypeError(
            "An iterable must be a DataLoader's only source. Join them first: DataLoader(zip(xs, ys), ...)."
        )
    return Items(given, collate_fn, target), Stream(given[0])


def _as_rows(name: str, source: Any, has_collate_fn: bool, target: Target) -> np.ndarray | None:
    """`source` as an array, or None if its items are to be read one by one."""
    read = getattr(type(source), "__getitem__", None)
    if any(read is kind.__getitem__ for kind in _SEQUENCES):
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
    if is_array and has_collate_fn:  # which may want text, so any dtype will do
        return as_array(name, source) if getattr(source, "ndim", 1) else read_rows(name, source)
    is_single = isinstance(source, (str, bytes, np.generic)) or not (read or isinstance(source, Iterable))
    return read_rows(name, source, target) if is_array or is_single else None


def _has_parts(item: Any) -> bool:
    """Whether a list's item is a tree, such as `(image, label)`, and not a row of an array."""
    if isinstance(item, list):
        with suppress(ValueError):
            return np.asarray(item).dtype == object
    return isinstance(item, Mapping) or trees.split(item) is not None


def _is_indexed(source: Any) -> bool:
    """Whether it is a data set. If not it is an iterable, or this raises."""
    kind, read = type(source), getattr(type(source), "__getitem__", Dataset.__getitem__)
    family = {base.__name__ for base in kind.__mro__}
    if "DataLoader" in family:
        raise TypeError("DataLoader makes batches of items, but got a loader's batches. Pass its .dataset.")
    if isinstance(source, Mapping) and source and 0 not in source:
        raise TypeError(f"DataLoader cannot number the items of a {kind.__name__}. Pass its arrays: DataLoader(x, y).")
    # PyTorch's IterableDataset inherits a __getitem__ that only raises.
    if read is not Dataset.__getitem__ and isinstance(source, Sized) and "IterableDataset" not in family:
        return True
    if not isinstance(source, Iterable):
        raise TypeError(f"{kind.__name__} has no __len__, so DataLoader cannot tell where its items end. Add one.")
    return False
