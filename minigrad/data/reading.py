"""Reading what users pass as NumPy arrays, and refusing the values that no model can use."""

from __future__ import annotations

import mmap
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from minigrad.core import Device, DType, Tensor
from minigrad.core.errors import DTypeError, ShapeError
from minigrad.ops.operands import refuse_masked

_LET_NAN_IN = "or pass check_nan=False."


@dataclass(frozen=True)
class Target:
    """What a loader makes of an array."""

    dtype: DType  # of floats
    device: Device | None  # None for wherever the source is
    check_nan: bool

    def device_for(self, source: object) -> Device:
        return self.device or (source.device if isinstance(source, Tensor) else Device("cpu"))

    def tensor(self, array: np.ndarray, device: Device) -> Tensor:
        return Tensor(array, self.dtype if array.dtype.kind == "f" else None, device)

    def check(self, name: str, array: np.ndarray, place: Callable[[int], str] = "row {}".format) -> None:
        """Refuse NaN, and floats that the cast would make infinite. `place` words a row's number."""
        if array.dtype.kind != "f" or not array.size:
            return
        if self.check_nan and np.isnan(array.min()):
            row, *rest = np.unravel_index(np.isnan(array).argmax(), array.shape or (1,))
            column = f", column {rest[0]}" if len(rest) == 1 else ""
            raise ValueError(f"{name} holds NaN, first in {place(int(row))}{column}. Drop or fill it, {_LET_NAN_IN}")
        if array.dtype.itemsize > self.dtype.itemsize:
            peak = max(-np.fmin.reduce(array, None), np.fmax.reduce(array, None))
            if peak == np.inf:
                peak = np.abs(array[np.isfinite(array)]).max(initial=0)
            if peak > np.finfo(self.dtype).max:
                raise ValueError(f"{name} holds {peak:g}, too large for {self.dtype}. Rescale it, or use float64.")


def as_array(name: str, value: Any) -> np.ndarray:
    """`np.asarray`, for tensors on any device too. It does not drop a mask, and copies no array."""
    if isinstance(value, Tensor):
        return value.numpy()
    refuse_masked(name, value)
    try:
        array = np.asarray(value)
    except ValueError:
        cure = "Pad them to one length, as collate_fn=mg.data.pad_sequence does for each batch."
        raise ShapeError(f"The rows of {name} differ in length.", cure) from None
    if isinstance(value, (int, list, tuple, range)) and array.dtype == np.int_:
        return array.astype(np.int64, copy=False)  # in a browser, NumPy reads Python's ints as int32
    return array


def read_rows(name: str, source: Any, target: Target | None = None) -> np.ndarray:
    """`source` as a numeric array with rows. With a `target`, pandas columns are checked, each by its name."""
    if hasattr(source, "iloc"):  # pandas, which is not imported for this
        owner = name.rpartition(" array ")[0]
        if source.ndim == 1:
            return _read_column(name if source.name is None else f"{owner} column {source.name!r}", source, target)
        columns = [_read_column(f"{owner} column {label!r}", column, target) for label, column in source.items()]
        return np.stack(columns, axis=1) if columns else np.empty(source.shape)
    array = as_array(name, source)
    if not array.ndim:
        raise ShapeError(f"{name} has no rows: it is a single {type(source).__name__}.")
    if array.dtype.kind not in "biuf":
        cure = "Encode it as numbers first, or in a collate_fn."
        raise DTypeError(f"{name} is not numeric: it holds {array.dtype}.", cure)
    return array


def _read_column(name: str, column: Any, target: Target | None) -> np.ndarray:
    column = column.infer_objects()
    if column.dtype.kind not in "biuf":
        example = f", such as {column.dropna().iloc[0]!r}" if column.count() else ""
        raise DTypeError(
            f"{name} is not numeric: it holds {column.dtype}{example}.",
            "Drop it, or convert it with pd.to_numeric, pd.factorize or pd.get_dummies.",
        )
    if not column.hasnans:
        array = np.asarray(column.to_numpy(getattr(column.dtype, "numpy_dtype", None)))
    elif target and target.check_nan:
        raise ValueError(
            f"{name} holds NaN or a missing value, first in row {column.isna().to_numpy().argmax()}. "
            f"Use .dropna() or .fillna(value), {_LET_NAN_IN}"
        )
    else:
        array = column.to_numpy("float64", na_value=np.nan)
    if target:
        target.check(name, array)
    return array


def is_memory_map(array: Any) -> bool:
    """Whether the array's memory is a file's, however many views lie between."""
    while isinstance(array, (np.ndarray, memoryview)):
        array = array.base if isinstance(array, np.ndarray) else array.obj
    return isinstance(array, mmap.mmap)
