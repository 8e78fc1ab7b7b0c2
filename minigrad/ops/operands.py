"""Turning the operands that users pass (tensors, arrays, lists, numbers) into tensors of the right dtype and device.

A primitive needs inputs of one dtype, so the public ops first call `promote`, or `as_tensor` for a single operand.
Choosing that dtype is called *promotion*. Unlike NumPy, minigrad lets the float tensors alone decide, so that a float32
model does not slip into float64 by meeting a NumPy array:

>>> (mg.ones(2) * np.ones(2, "float64")).dtype
dtype('float32')
>>> (mg.ones(2) * mg.ones(2, "float64")).dtype
dtype('float64')

Python numbers are *weak*: they take on the dtype of the tensor that they meet. A *weak scalar*, made by `scalar`, is a
0-d tensor that behaves in the same way; `is_weak_scalar` tests for it. Arithmetic among weak scalars and Python numbers
runs in 64 bits, and gives another weak scalar:

>>> rate = 1 - scalar(0.1)
>>> rate.dtype, (rate * mg.ones(2)).dtype
(dtype('float64'), dtype('float32'))

If no operand has a float dtype of its own, the result has the default dtype. In float32 it then keeps a *recipe*, by
which it is computed again if it meets a float64 tensor. See `core/recipes.py`.

>>> (mg.sqrt(2.0) * mg.ones((), "float64")).item()
1.4142135623730951
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from minigrad.core import CPU, QUIET, Device, Tensor, current, gpu, mode, refuse_while_tracing, wrap
from minigrad.core.dtypes import DType, as_dtype, float32, float64, get_default_dtype, int64
from minigrad.core.errors import ComplexOperandError, DTypeError, ShapeError
from minigrad.core.recipes import Recipe, recipe_of, set_recipe
from minigrad.core.slots import array_of, is_weak_scalar, set_weak_scalar
from minigrad.ops import copies
from minigrad.ops.complex_operands import ComplexBase
from minigrad.ops.data_movement import stacked
from minigrad.ops.unrounding import in_float64, rounded

if TYPE_CHECKING:
    from numpy.typing import ArrayLike


class Proxy:
    """The base class of what a function receives in place of a number or an array while `mg.jit` traces it.

    The real values differ from call to call, so they are an input of the compiled code. Ops treat a proxy as they would
    treat the number or array. The subclasses are in `capture/`.
    """

    tensor: Tensor  # the traced tensor that represents the values
    is_number: bool  # whether the proxy replaces a Python number, rather than something of NumPy's
    is_index: bool = False  # whether it replaces an int, which Python code can still compute with and compare
    is_complex: bool = False  # whether it replaces something complex, such as `1j * t`, which has no `tensor`

    def in_dtype(self, dtype: DType) -> Tensor:
        """Return the values as a tensor of `dtype`."""
        return copies.astype(self.tensor, dtype)

    def concrete(self) -> Any:
        """Return the real value if this is the proxy of an int, and otherwise the proxy. See `concrete` below."""
        return self


def concrete(value: Any) -> Any:
    """Replace the proxy of an int argument by the int itself. Return any other `value` unchanged.

    The trace is then valid only for calls that pass the same int.
    """
    return value.concrete() if isinstance(value, Proxy) else value


# Anything that an op accepts as an operand.
TensorLike: TypeAlias = "Tensor | ArrayLike | Proxy"


def as_tensor(value: TensorLike, dtype: DType | None = None, device: Device | None = None) -> Tensor:
    """Return `value` as a tensor of `dtype`, or of its own dtype if none is given.

    A tensor that has the right dtype is returned as it is, and stays on its device unless it is a weak scalar.
    Any other value is copied onto `device`. If Python numbers, a weak scalar or a tensor of integers become float32,
    the result has a recipe.
    """
    if isinstance(value, Tensor):
        acts_as_number = is_weak_scalar(value)
        if device is not None and acts_as_number:
            value = copies.to(value, device)
        if dtype is None or dtype is value.dtype:
            return value
        out = copies.cast(value, dtype)
        if dtype is float32 and (acts_as_number or value.dtype.kind != "f"):
            set_recipe(out, Recipe(in_float64, (value,), value.size))
        return out
    out = from_data(value, dtype, device)
    if type(value) is np.ndarray or array_of(out).dtype is not float32:
        return out
    if type(value) in (float, int, np.float64) or (isinstance(value, Proxy) and value.is_number):
        return set_recipe(out, Recipe(from_data, (value, float64, out.device)))
    if _lacks_a_dtype(value):  # a list is copied, since it may be changed later
        return set_recipe(out, Recipe(from_data, (np.array(value, float64), float64, out.device), out.size))
    return out


def as_tensor_like(x: Tensor, value: TensorLike) -> Tensor:
    """Return `value` with the dtype and device of `x`, for an op on both. A number gets a recipe if `x` has one."""
    is_plain = type(value) in (float, int) and recipe_of(x) is None
    return (from_data if is_plain else as_tensor)(value, x.dtype, x.device)


def from_data(value: Any, dtype: DType | None = None, device: Device | None = None) -> Tensor:
    """Do what `as_tensor` does, for a value that is not a tensor. It takes less time, since it writes no recipe."""
    if isinstance(value, Proxy):
        dtype = dtype or as_dtype(_own_dtype(value))
        return copies.to(value.in_dtype(dtype), device or CPU)

    # This is a fast path for a Python number, such as the 2 in `x * 2`, when no interpreter (such as the tracer of
    # `mg.jit`) is active. QUIET is a `contextvars.Context` in which NumPy does not warn of overflow.
    if (
        type(value) in (float, int)
        and dtype is not None
        and dtype.kind == "f"
        and device is CPU
        and mode.interpreter is None
    ):
        return wrap(QUIET.copy().run(np.array, float(value), dtype), device)
    if holds_tensors(value):
        dtype, device = dtype or common_dtype(value), device or device_of(value)
        return stacked([as_tensor(row, dtype, device) for row in value])

    if hasattr(value, "__cuda_array_interface__"):
        return _from_gpu(value, dtype, device)
    if type(value) is int and dtype is not None and dtype.kind == "f":
        array = _host_array(float(value))  # the int may be too large for any of NumPy's integer types
    else:
        array = _host_array(value)
    dtype = dtype or as_dtype(_own_dtype(value, array))
    device = device or CPU
    if dtype.kind in "iu" and type(value) is int:
        # NumPy raises an error here if the int does not fit, whereas a cast would silently wrap around.
        array = np.asarray(value, dtype)
    return current().constant(array, dtype, device)


def _from_gpu(value: object, dtype: DType | None, device: Device | None) -> Tensor:
    """Return a tensor with a copy of a CuPy array, or of another library's array on a GPU."""
    refuse_while_tracing(
        "reading another library's GPU array", "Make it a tensor outside the function, with mg.tensor."
    )
    array = gpu.adopt(value)
    source = wrap(array, Device(f"cuda:{array.device.id}"))
    return copies.to(copies.astype(source, dtype or array.dtype), device or source.device)


def holds_tensors(value: object) -> bool:
    """Return whether `value` is a list or a tuple that contains a tensor or a proxy, at any depth."""
    if not isinstance(value, (list, tuple)):
        return False
    types = set(map(type, value))
    nested = not types.isdisjoint((list, tuple)) and any(map(holds_tensors, value))
    return nested or any(issubclass(kind, (Tensor, Proxy, ComplexBase)) for kind in types)


def refuse_masked(name: str, value: object) -> None:
    """Raise an error if `value` is, or contains, a NumPy masked array with masked elements. The error calls it `name`.

    `np.asarray` would drop the mask, and silently use the values that the mask hides.
    """
    if isinstance(value, (list, tuple)):
        if not {int, float, bool, np.ndarray}.issuperset(map(type, value)):
            for part in value:
                refuse_masked(name, part)
    elif type(value) is not np.ndarray and isinstance(value, np.ndarray) and np.ma.is_masked(value):
        raise ValueError(f"{name} has masked values. Fill them in with .filled(value).")


def _host_array(value: object) -> np.ndarray:
    """Return `value` as a NumPy array of floats, integers or bools, or raise an error that says why it is not one."""
    if isinstance(value, ComplexBase):
        raise ComplexOperandError("This function takes real tensors, but got a complex value.")
    refuse_masked("This array", value)
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise ShapeError(f"The rows of this {type(value).__name__} differ in length: {error}") from None
    if array.dtype.kind not in "biuf":
        if array.dtype.kind == "c":
            cure = "mg.asarray makes a complex value of it, whose .real and .imag are tensors."
            raise ComplexOperandError("A tensor is real, and cannot hold a complex number or array.", cure)
        raise DTypeError(
            f"Cannot make a tensor from this {type(value).__name__}: NumPy reads it as {array.dtype}, "
            "but a tensor holds floats, integers or bools."
        )
    return array


def _is_python_data(value: object) -> bool:
    """Return whether `value` is a Python number or a nested list of them. Such data has no dtype of its own."""
    while isinstance(value, (list, tuple)) and value:
        value = value[0]
    if isinstance(value, Proxy):
        return value.is_number
    return not isinstance(value, np.generic) and isinstance(value, (int, float, list, tuple, range))


def _own_dtype(value: Any, array: np.ndarray | None = None) -> DType:
    """Return the dtype of `value` before promotion. Python floats have the default dtype, and Python ints are int64.

    A caller that has already converted `value` to an array can pass that `array`, to save a second conversion.
    """
    if isinstance(value, Tensor):
        return value.dtype
    if type(value) is float:
        return get_default_dtype()
    if array is None and holds_tensors(value):
        return common_dtype(value)
    if isinstance(value, Proxy):
        dtype = value.tensor.dtype
    elif array is None and hasattr(value, "__cuda_array_interface__"):
        return np.dtype(value.__cuda_array_interface__["typestr"])
    else:
        dtype = (_host_array(value) if array is None else array).dtype
    if dtype is not int64 and dtype == np.int_ and _is_python_data(value):
        return int64  # in a browser, NumPy reads Python's ints as int32
    return get_default_dtype() if dtype.kind == "f" and _is_python_data(value) else dtype


def common_dtype(operands: Sequence[TensorLike], floating: bool = False) -> DType:
    """Return the dtype in which an op on `operands` computes. With `floating`, it is always a float dtype.

    1. If there are float tensors, other than weak scalars, it is the widest of their dtypes.
    2. Otherwise, if some operand is a float or `floating` is set, it is the default dtype. It is float64 if an
       operand is a float64 array, or if the operands are just weak scalars and Python numbers.
    3. Integers and bools are promoted as in NumPy. Python ints and weak int64 scalars have no say, except that they
       turn bools into int64.
    """
    floats = [x.dtype for x in operands if _is_strong_tensor(x) and x.dtype.kind == "f"]  # type: ignore[union-attr]
    if floats:
        return float64 if float64 in floats else float32
    dtypes = [_own_dtype(x) for x in operands]
    if floating or any(d.kind == "f" for d in dtypes):
        floats = [d for d, x in zip(dtypes, operands) if d.kind == "f" and not _lacks_a_dtype(x)]
        if float64 in floats or all_scalars(operands):
            return float64
        return float32 if floats else get_default_dtype()
    strong = [d for d, x in zip(dtypes, operands) if not (type(x) is int or (d == int64 and _acts_as_number(x)))]
    dtype = np.result_type(*strong) if strong else int64
    return int64 if dtype.kind == "b" and len(strong) < len(dtypes) else as_dtype(dtype)


def _lacks_a_dtype(value: object) -> bool:
    """Return whether `value` is a weak scalar, or is made of Python numbers."""
    if isinstance(value, Tensor):
        return is_weak_scalar(value)
    return type(value) in (float, int) or (_is_python_data(value) and not holds_tensors(value))


def _acts_as_number(value: object) -> bool:
    """Return whether `value` is a weak scalar, or the proxy of a Python number."""
    return is_weak_scalar(value) if isinstance(value, Tensor) else isinstance(value, Proxy) and value.is_number


def _is_strong_tensor(value: object) -> bool:
    """Return whether `value` is an ordinary tensor, rather than a weak scalar."""
    return isinstance(value, Tensor) and not is_weak_scalar(value)


def all_scalars(operands: Sequence[TensorLike]) -> bool:
    """Return whether some operand is a weak scalar, and all the others are weak scalars or Python numbers."""
    found = False
    for x in operands:
        is_number = isinstance(x, (int, float)) or (isinstance(x, Proxy) and x.is_number)
        if is_number:
            continue
        if not (isinstance(x, Tensor) and is_weak_scalar(x)):
            return False
        found = True
    return found


def device_of(operands: Sequence[TensorLike]) -> Device:
    """Return the device on which an op on `operands` runs.

    It is the device of the first ordinary tensor. Failing that, it is the device of a weak scalar, with a GPU preferred
    to the CPU so that no scalar has to be fetched from a GPU. If no operand is a tensor, it is the CPU.
    """
    tensors = [x for x in operands if isinstance(x, Tensor)]
    if not tensors:
        return CPU
    return min(tensors, key=lambda x: (is_weak_scalar(x), is_weak_scalar(x) and x.device.kind == "cpu")).device


def promote(*operands: TensorLike, floating: bool = False) -> Sequence[Tensor]:
    """Return the operands as tensors of their `common_dtype`. With `floating`, integers and bools become floats."""
    first: Any = operands[0]
    last: Any = operands[-1]
    if len(operands) <= 2:  # the usual cases come first, for speed
        if _decides_dtype(first, last):
            return (first,) if len(operands) == 1 else (first, as_tensor_like(first, last))
        if _decides_dtype(last, first):
            return as_tensor_like(last, first), last
    dtype, device = common_dtype(operands, floating), device_of(operands)
    return [as_tensor(x, dtype, device) for x in operands]


def _decides_dtype(x: object, other: object) -> bool:
    """Return whether `x` is a float tensor whose dtype and device `other` simply takes on.

    This is a quick test for the usual cases of `common_dtype` and `device_of`. It may say no where they would agree.
    """
    if not isinstance(x, Tensor):
        return False
    dtype = x.dtype
    if dtype.kind != "f":
        return False
    if not isinstance(other, Tensor):
        return not is_weak_scalar(x) or (dtype is float64 and type(other) in (int, float))
    if is_weak_scalar(x):
        return is_weak_scalar(other) and dtype is float64 and other.device is x.device
    return is_weak_scalar(other) or other.dtype is dtype


def in_common_dtype(result: Tensor, operands: Sequence[TensorLike]) -> Tensor:
    """Return `result` in the dtype of an op on `operands`. This is for a formula that has had to work in float64."""
    dtype = common_dtype(operands, floating=True)
    if dtype is not result.dtype and all(map(_is_unrounded, operands)):
        return rounded(result)
    return copies.cast(result, dtype)


def _is_unrounded(value: TensorLike) -> bool:
    """Return whether nothing of `value` has been lost to float32."""
    if isinstance(value, Tensor):
        return value.dtype is not float32 or recipe_of(value) is not None
    return _lacks_a_dtype(value)


def scalar(value: TensorLike, dtype: DType = float64) -> Tensor:
    """Return a weak scalar: a 0-d tensor that, like a Python number, is 64 bits wide until it meets an ordinary tensor.

    Learning rates and step counts are weak scalars, so `1 - beta ** step` is computed in float64 and still does not
    turn a float32 parameter into float64.
    """
    return set_weak_scalar(copies.copy(as_tensor(value, dtype)), True)
