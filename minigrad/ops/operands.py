"""Turning what users pass (tensors, arrays, lists, numbers) into tensors of the right dtype."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from minigrad.core import CPU, QUIET, Device, Tensor, current, gpu, host_only, mode, wrap
from minigrad.core.dtypes import DType, as_dtype, float32, float64, int64
from minigrad.core.errors import DTypeError, ShapeError
from minigrad.core.slots import is_scalar, set_scalar
from minigrad.ops import copies
from minigrad.ops.data_movement import stacked

if TYPE_CHECKING:
    from numpy.typing import ArrayLike


class Proxy:
    """Stands for a number or an array whose values will come later, as an argument of a jitted function does.

    Ops treat it as they would the number or array, and `tensor` stands for those values.
    """

    tensor: Tensor
    is_number: bool  # whether it is one of Python's own
    is_index: bool = False  # whether it is an int, which Python can compute with and compare

    def in_dtype(self, dtype: DType) -> Tensor:
        return copies.astype(self.tensor, dtype)

    def settled(self) -> Any:
        return self


def settled(value: Any) -> Any:
    """For an int argument, its value, which the trace then holds for. Anything else stays as it is."""
    return value.settled() if isinstance(value, Proxy) else value


TensorLike: TypeAlias = "Tensor | ArrayLike | Proxy"


def as_tensor(value: TensorLike, dtype: DType | None = None, device: Device | None = None) -> Tensor:
    """`value` as a tensor of `dtype`. Anything but a tensor is copied, onto `device`."""
    if isinstance(value, Tensor):
        if device is not None and is_scalar(value):
            value = copies.to(value, device)
        return value if dtype is None or dtype is value.dtype else copies.cast(value, dtype)
    if isinstance(value, Proxy):
        dtype = dtype or as_dtype(_own_dtype(value))
        return copies.to(value.in_dtype(dtype), device or CPU)

    if (
        type(value) in (float, int)
        and dtype is not None
        and dtype.kind == "f"
        and device is CPU
        and mode.interpreter is None
    ):
        return wrap(QUIET.copy().run(np.array, float(value), dtype), device)  # type: ignore[arg-type]
    if _holds_tensors(value):
        rows: Any = value
        dtype, device = dtype or common_dtype(rows), device or device_of(rows)
        return stacked([as_tensor(row, dtype, device) for row in rows])

    if hasattr(value, "__cuda_array_interface__"):
        return _from_gpu(value, dtype, device)
    array = _host_array(float(value) if type(value) is int and dtype is not None and dtype.kind == "f" else value)
    dtype = dtype or as_dtype(_own_dtype(value, array))
    device = device or CPU
    if dtype.kind in "iu" and type(value) is int:
        array = np.asarray(value, dtype)  # raises if it does not fit, where a cast would wrap around
    return current().constant(array, dtype, device)


def _from_gpu(value: Any, dtype: DType | None, device: Device | None) -> Tensor:
    """A copy of a CuPy array, or of another library's array on a GPU."""
    host_only("reading another library's GPU array", "Make it a tensor outside the function, with mg.tensor.")
    array = gpu.adopt(value)
    source = wrap(array, Device(f"cuda:{array.device.id}"))
    return copies.to(copies.astype(source, dtype or array.dtype), device or source.device)


def _holds_tensors(value: object) -> bool:
    if not isinstance(value, (list, tuple)):
        return False
    types = set(map(type, value))
    nested = not types.isdisjoint((list, tuple)) and any(map(_holds_tensors, value))
    return nested or any(issubclass(kind, (Tensor, Proxy)) for kind in types)


def refuse_masked(name: str, value: Any) -> None:
    """`np.asarray` would drop the mask, and give whatever lies under it."""
    if isinstance(value, (list, tuple)):
        if not {int, float, bool, np.ndarray}.issuperset(map(type, value)):
            for part in value:
                refuse_masked(name, part)
    elif type(value) is not np.ndarray and isinstance(value, np.ndarray) and np.ma.is_masked(value):
        raise ValueError(f"{name} has masked values. Fill them in with .filled(value).")


def _host_array(value: Any) -> np.ndarray:
    refuse_masked("This array", value)
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise ShapeError(f"The rows of this {type(value).__name__} differ in length: {error}") from None
    if array.dtype.kind not in "biuf":
        raise DTypeError(
            f"Cannot make a tensor from this {type(value).__name__}: NumPy reads it as {array.dtype}, "
            "but a tensor holds floats, integers or bools."
        )
    return array


def _is_python_data(value: Any) -> bool:
    """Whether `value` is Python numbers, which have no dtype of their own."""
    while isinstance(value, (list, tuple)) and value:
        value = value[0]
    if isinstance(value, Proxy):
        return value.is_number
    return not isinstance(value, np.generic) and isinstance(value, (int, float, list, tuple, range))


def _own_dtype(value: Any, array: np.ndarray | None = None) -> DType:
    if isinstance(value, Tensor):
        return value.dtype
    if array is None and _holds_tensors(value):
        return common_dtype(value)
    if isinstance(value, Proxy):
        dtype = value.tensor.dtype
    elif array is None and hasattr(value, "__cuda_array_interface__"):
        return np.dtype(value.__cuda_array_interface__["typestr"])
    else:
        dtype = (_host_array(value) if array is None else array).dtype
    if dtype is not int64 and dtype == np.int_ and _is_python_data(value):
        return int64  # in a browser, NumPy reads Python's ints as int32
    return float32 if dtype.kind == "f" and _is_python_data(value) else dtype


def common_dtype(operands: Sequence[TensorLike], floating: bool = False) -> DType:
    """The dtype in which an op on `operands` computes; with `floating`, never an integer type.

    Float tensors decide among themselves, and everything else follows them.
    """
    floats = [x.dtype for x in operands if _is_full_tensor(x) and x.dtype.kind == "f"]  # type: ignore[union-attr]
    if floats:
        return float64 if float64 in floats else float32
    dtypes = [_own_dtype(x) for x in operands]
    floats = [d for d, x in zip(dtypes, operands) if d.kind == "f" and not isinstance(x, Tensor)]
    if floating or any(d.kind == "f" for d in dtypes):
        return float64 if float64 in floats or all_scalars(operands) else float32
    sized = [d for d, x in zip(dtypes, operands) if not (type(x) is int or (d == int64 and _acts_as_number(x)))]
    dtype = np.result_type(*sized) if sized else int64
    return int64 if dtype.kind == "b" and len(sized) < len(dtypes) else as_dtype(dtype)


def _acts_as_number(value: object) -> bool:
    return is_scalar(value) if isinstance(value, Tensor) else isinstance(value, Proxy) and value.is_number


def _is_full_tensor(value: object) -> bool:
    return isinstance(value, Tensor) and not is_scalar(value)


def all_scalars(operands: Sequence[TensorLike]) -> bool:
    """Whether the operands are scalar tensors (see `scalar`), perhaps with Python numbers."""
    found = False
    for x in operands:
        is_number = isinstance(x, (int, float)) or (isinstance(x, Proxy) and x.is_number)
        if not is_number and not (found := isinstance(x, Tensor) and is_scalar(x)):
            return False
    return found


def device_of(operands: Sequence[TensorLike]) -> Device:
    """Where an op runs. Scalars follow other tensors, and among themselves go to a GPU, never from one."""
    found = [x for x in operands if isinstance(x, Tensor)]
    return min(found, key=lambda x: (is_scalar(x), is_scalar(x) and x.device.kind == "cpu")).device if found else CPU


def promote(*operands: TensorLike, floating: bool = False) -> Sequence[Tensor]:
    """The operands as tensors of one dtype."""
    first: Any = operands[0]
    last: Any = operands[-1]
    if len(operands) <= 2:  # the usual cases come first, for speed
        if _decides(first, last):
            return (first,) if len(operands) == 1 else (first, as_tensor(last, first.dtype, first.device))
        if _decides(last, first):
            return as_tensor(first, last.dtype, last.device), last
    dtype, device = common_dtype(operands, floating), device_of(operands)
    return [as_tensor(x, dtype, device) for x in operands]


def _decides(x: Any, other: Any) -> bool:
    """Whether `x` is a float tensor whose dtype and device `other` takes."""
    if not isinstance(x, Tensor) or (dtype := x.dtype).kind != "f":
        return False
    if not isinstance(other, Tensor):
        return not is_scalar(x) or (dtype is float64 and type(other) in (int, float))
    if is_scalar(x):
        return is_scalar(other) and dtype is float64 and other.device is x.device
    return is_scalar(other) or other.dtype is dtype


def scalar(value: TensorLike, dtype: DType = float64) -> Tensor:
    """A 0-d tensor that acts like a Python number: 64 bits wide until it meets an ordinary tensor.

    Learning rates and step counts are such scalars, so `1 - beta ** step` is computed in doubles
    and still does not turn a float32 parameter into float64.
    """
    return set_scalar(copies.copy(as_tensor(value, dtype)), True)
