"""Converting what users give a `DataLoader` into NumPy arrays, and refusing values that no model can use.

Most functions take a `name`, such as "DataLoader's array 0", which is the subject of their error messages. The test
`dtype.kind in "biuf"` asks whether an array is numeric: bool, signed or unsigned integer, or float.
"""

from __future__ import annotations

import mmap
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from minigrad.core import Device, DType, Tensor
from minigrad.core.errors import DTypeError, ShapeError
from minigrad.ops.operands import refuse_masked

# This is how each message about NaN ends.
_LET_NAN_IN = "or pass check_nan=False."


@dataclass(frozen=True)
class Target:
    """The settings with which a loader turns arrays into tensors.

    Attributes:
        dtype: The dtype that floats are cast to. Integers and bools keep their dtypes.
        device: The device of the tensors, or None for the device that each source is on.
        check_nan: Whether a NaN raises an error.
    """

    dtype: DType
    device: Device | None
    check_nan: bool

    def device_for(self, source: object) -> Device:
        return self.device or (source.device if isinstance(source, Tensor) else Device("cpu"))

    def tensor(self, array: np.ndarray, device: Device) -> Tensor:
        return Tensor(array, self.dtype if array.dtype.kind == "f" else None, device)

    def check(self, name: str, array: np.ndarray, place: Callable[[int], str] = "row {}".format) -> None:
        """Raise for a NaN, if `check_nan` is set, or for a float that the cast to `dtype` would make infinite.

        `place` turns the number of a row into words for the message, such as "item 12".
        """
        if array.dtype.kind != "f" or not array.size:
            return
        # The minimum is NaN if any element is, and finding it needs no temporary array.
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


def as_array(name: str, value: object) -> np.ndarray:
    """Return `value` as a NumPy array, as `np.asarray` does, without copying a value that is an array already.

    It also accepts a tensor on any device, and it raises for masked values where `np.asarray` would drop the mask.
    """
    if isinstance(value, Tensor):
        return value.numpy()
    refuse_masked(name, value)
    try:
        array = np.asarray(value)
    except ValueError:
        cure = "Pad them to one length, as collate_fn=mg.data.pad_sequence does for each batch."
        raise ShapeError(f"The rows of {name} differ in length.", cure) from None
    if isinstance(value, (int, list, tuple, range)) and array.dtype == np.int_:
        # In a browser, NumPy reads Python's ints as int32.
        return array.astype(np.int64, copy=False)
    return array


def read_rows(name: str, source: Any, target: Target | None = None) -> np.ndarray:
    """Return `source` as a numeric array with at least one axis, or raise.

    If `source` is a pandas object and `target` is given, each column is also checked, so that an error can name the
    column.
    """
    # This recognises a pandas object without importing pandas.
    if hasattr(source, "iloc"):
        owner = name.rpartition(" array ")[0]  # "DataLoader's array 0" gives "DataLoader's"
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
    """Return a pandas column as a numeric array. A missing value becomes NaN, unless `target` refuses NaN."""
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


def is_memory_map(array: object) -> bool:
    """Return whether the array's memory is mapped from a file, even if the array is a view of a view of it."""
    while isinstance(array, (np.ndarray, memoryview)):
        array = array.base if isinstance(array, np.ndarray) else array.obj
    return isinstance(array, mmap.mmap)
