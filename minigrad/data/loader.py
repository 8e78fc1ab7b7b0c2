"""Batches of tensors from arrays."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

from minigrad import random
from minigrad.core import Device, DeviceLike, DType, DTypeLike, Tensor, as_dtype, host_only
from minigrad.core.errors import DTypeError, ShapeError, StateMismatchError
from minigrad.files.loading import require_version

_RUN_BYTES = 1 << 20  # so that a run is still in the cache when the step reads it


class DataLoader:
    """Yields tuples of tensors: the same `batch_size` rows of each array, tensor or pandas object.

    Floats are cast to `dtype`; integers and bools stay as they are. With `shuffle`, each pass takes
    a new order from minigrad's generator. Batches go to `device`, or else to where their source is.
    `epoch` counts the passes that have run to their end.

    >>> loader = mg.data.DataLoader(np.ones((5, 3)), np.arange(5), batch_size=2)
    >>> [y.tolist() for x, y in loader]
    [[0, 1], [2, 3], [4]]
    """

    __unwatched__ = ("_key", "_served", "_resumes")  # a step may reach its loader, but cannot loop over it

    def __init__(
        self,
        *arrays: Any,
        batch_size: int,
        shuffle: bool = False,
        drop_last: bool = False,
        device: DeviceLike | None = None,
        dtype: DTypeLike = "float32",
    ) -> None:
        if not arrays:
            raise ValueError("DataLoader needs at least one array: DataLoader(x, y, batch_size=32).")
        if operator.index(batch_size) < 1:
            raise ValueError(f"batch_size must be at least 1, but got {batch_size}.")
        self.batch_size, self.shuffle, self.drop_last = operator.index(batch_size), shuffle, drop_last
        self.dtype = as_dtype(dtype)
        if self.dtype.kind != "f":
            raise DTypeError(f"dtype is what floats are cast to, so it is float32 or float64, not {self.dtype}.")
        self._arrays = [_read(f"array {i}", array, self.dtype) for i, array in enumerate(arrays)]
        self._devices = [Device(device or (a.device if isinstance(a, Tensor) else "cpu")) for a in arrays]
        rows = [len(array) for array in self._arrays]
        if len(set(rows)) > 1:
            raise ShapeError(f"DataLoader's arrays must have one row for each example, but their lengths are {rows}.")
        self._rows = rows[0]
        self.epoch = 0
        self._key = 0  # gives the order of the pass under way
        self._served: int | None = None  # that pass's batches so far, or None between passes
        self._resumes = False
        if drop_last and 0 < self._rows < batch_size:
            raise ValueError(f"drop_last would drop all {self._rows} rows. Use a batch_size below {batch_size}.")

    def __len__(self) -> int:
        """The number of batches in one pass."""
        return self._rows // self.batch_size if self.drop_last else -(-self._rows // self.batch_size)

    def __iter__(self) -> Iterator[tuple[Tensor, ...]]:
        first, key, order = self._begin()
        for batch in range(first, len(self)):
            self._serve(key, batch, 1)
            yield self._tensors(self._span(batch) if order is None else order[self._span(batch)])
        self.epoch, self._served = self.epoch + 1, None

    def __runs__(self) -> Iterator[tuple[tuple[Tensor, ...], Callable[[int], None]]]:
        """One pass, as stacks of equal batches. With each comes a function to tell how many of them were taken."""
        first, key, order = self._begin()
        most = max(1, _RUN_BYTES // max(1, self.batch_size * sum(array[:1].nbytes for array in self._arrays)))
        while first < len(self):
            count, span = min(most, self._rows // self.batch_size - first) or 1, self._span(first)  # or the short one
            places = np.add.outer(self.batch_size * np.arange(count), np.arange(span.start, span.stop))
            yield self._tensors(places if order is None else order[places]), partial(self._serve, key, first)
            first += count
        self.epoch, self._served = self.epoch + 1, None

    def _begin(self) -> tuple[int, int, np.ndarray | None]:
        """The first batch, the key and the order of the pass that starts or goes on now."""
        host_only("a loop over a DataLoader", "Loop outside the function, or use step.for_each(loader).")
        first = self._served if self._resumes else None
        self._resumes = False
        if first is None and self.shuffle:
            self._key = self._new_key()
        return first or 0, self._key, random.shuffled(self._rows, self._key) if self.shuffle else None

    def _serve(self, key: int, first: int, count: int) -> None:
        self._key, self._served = key, first + count

    def _tensors(self, rows: slice | np.ndarray) -> tuple[Tensor, ...]:
        return tuple(
            Tensor(_rows_of(array, rows), self.dtype if array.dtype.kind == "f" else None, device)
            for array, device in zip(self._arrays, self._devices)
        )

    def _new_key(self) -> int:
        return random.integers(0, 2**40).item()

    def _span(self, batch: int) -> slice:
        """Which places in the pass's order a batch takes."""
        return slice(batch * self.batch_size, min((batch + 1) * self.batch_size, self._rows))

    def state_dict(self) -> dict[str, Any]:
        """Where the loader is, as JSON data."""
        return {"version": 1, **settings_of(self), "epoch": self.epoch, "key": self._key, "served": self._served}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go back to a saved position. The next loop over the loader finishes the pass that was under way."""
        self.__prepare_load__(state)()

    def __prepare_load__(self, state: Mapping[str, Any]) -> Callable[[], None]:
        require_version(state, "a DataLoader", self.state_dict())
        problems = [
            f"the loader was saved with {name}={state[name]}, but has {name}={value}"
            for name, value in settings_of(self).items()
            if state[name] != value
        ]
        counts = [state["epoch"], state["key"], state["served"] or 0]
        if not problems and not (all(type(n) is int and 0 <= n < 2**63 for n in counts) and counts[2] <= len(self)):
            problems.append("the loader's position is not valid")
        if problems:
            raise StateMismatchError(problems)

        def commit() -> None:
            self.epoch, self._key, self._served, self._resumes = state["epoch"], state["key"], state["served"], True

        return commit


def _rows_of(array: np.ndarray, rows: slice | np.ndarray) -> np.ndarray:
    """`take` is faster than indexing, but would first copy the whole of an array that is not dense."""
    return array.take(rows, 0) if isinstance(rows, np.ndarray) and array.flags.c_contiguous else array[rows]


def settings_of(loader: DataLoader) -> dict[str, Any]:
    """What two loaders must agree on for a position in one to mean the same in the other."""
    settings = {"rows": loader._rows, "batch_size": loader.batch_size}
    return settings | {"shuffle": bool(loader.shuffle), "drop_last": bool(loader.drop_last)}


def _read(name: str, source: Any, dtype: DType) -> np.ndarray:
    """`source` as a numeric array with no missing values. An array is not copied."""
    if hasattr(source, "iloc"):  # pandas, which is not imported for this
        if source.ndim == 1:
            return _read_column(name if source.name is None else f"column {source.name!r}", source, dtype)
        columns = [_read_column(f"column {label!r}", column, dtype) for label, column in source.items()]
        return np.stack(columns, axis=1) if columns else np.empty(source.shape, dtype)
    if np.ma.is_masked(source):
        raise ValueError(f"DataLoader's {name} has masked values. Fill them in with .filled(value).")
    try:
        array = source.numpy() if isinstance(source, Tensor) else np.asarray(source)
    except ValueError:
        raise ShapeError(f"The rows of DataLoader's {name} differ in length.", "Pad them to one length.") from None
    if not array.ndim:
        raise ShapeError(f"DataLoader's {name} has no rows: it is a single {type(source).__name__}.")
    if array.dtype.kind not in "biuf":
        raise DTypeError(f"DataLoader's {name} is not numeric: it holds {array.dtype}.", "Encode it as numbers first.")
    _refuse_unusable_floats(name, array, dtype)
    return array


def _read_column(name: str, column: Any, dtype: DType) -> np.ndarray:
    column = column.infer_objects()
    if column.dtype.kind not in "biuf":
        example = f", such as {column.dropna().iloc[0]!r}" if column.count() else ""
        raise DTypeError(
            f"DataLoader's {name} is not numeric: it holds {column.dtype}{example}.",
            "Drop it, or convert it with pd.to_numeric, pd.factorize or pd.get_dummies.",
        )
    if column.hasnans:
        raise ValueError(
            f"DataLoader's {name} holds NaN or a missing value, first in row {column.isna().to_numpy().argmax()}. "
            "Use .dropna() or .fillna(value)."
        )
    array = np.asarray(column.to_numpy(getattr(column.dtype, "numpy_dtype", None)))
    _refuse_unusable_floats(name, array, dtype)
    return array


def _refuse_unusable_floats(name: str, array: np.ndarray, dtype: DType) -> None:
    if array.dtype.kind != "f" or not array.size:
        return
    if np.isnan(array.min()):
        row, *rest = np.unravel_index(np.isnan(array).argmax(), array.shape)
        column = f", column {rest[0]}" if len(rest) == 1 else ""
        raise ValueError(f"DataLoader's {name} holds NaN, first in row {row}{column}. Drop or fill such rows.")
    if array.dtype.itemsize > dtype.itemsize:
        peak = max(-array.min(), array.max())
        if np.finfo(dtype).max < peak < np.inf:
            raise ValueError(f"DataLoader's {name} holds {peak:g}, too large for {dtype}. Rescale it, or use float64.")
