"""The class of complex values, and the functions that take any operand apart into a real and an imaginary part."""

from __future__ import annotations

import builtins
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import numpy as np

from minigrad.core import Device, DeviceLike, DType, DTypeLike, Tensor, current, float64, mode, trees
from minigrad.core.errors import ComplexOperandError, DeviceError, DTypeError, TapeError
from minigrad.core.slots import is_weak_scalar, set_weak_scalar, share_float_dtype
from minigrad.ops import interop
from minigrad.ops.axes import Index
from minigrad.ops.complex_operands import ComplexBase, on_complex
from minigrad.ops.creation import zeros_like
from minigrad.ops.elementwise import broadcast_shapes
from minigrad.ops.operands import Proxy, TensorLike, all_scalars, as_tensor, promote
from minigrad.ops.views import broadcast_to

__all__ = ["complex"]


def _operator(name: str, is_reflected: bool = False) -> Callable[..., Any]:
    """Return the method for an operator, which calls the complex version of the op called `name`."""
    if is_reflected:
        return lambda self, other: on_complex(name, other, self)
    return lambda self, *others: on_complex(name, self, *others)


def _on_both_parts(name: str) -> Callable[..., Complex]:
    """Return the method that calls the tensor's method of this name on each part. That is right if it is linear."""

    def method(self: Complex, *args: object, **kwargs: object) -> Complex:
        return Complex(getattr(self.real, name)(*args, **kwargs), getattr(self.imag, name)(*args, **kwargs))

    return method


class Complex(ComplexBase):
    """A complex value: the real tensors `real` and `imag`, which have one shape, one float dtype and one device.

    The constructor checks nothing, since `mg.tree.map` may put anything in the place of the parts. `mg.complex` checks.
    """

    __slots__ = ("imag", "real")

    def __init__(self, real: Tensor, imag: Tensor) -> None:
        self.real = real
        self.imag = imag

    @property
    def shape(self) -> tuple[int, ...]:
        return self.real.shape

    @property
    def ndim(self) -> int:
        return self.real.ndim

    @property
    def size(self) -> int:
        return self.real.size

    @property
    def dtype(self) -> DType:
        """NumPy's complex64 if the parts are float32, and complex128 if they are float64."""
        return np.result_type(self.real.dtype, np.complex64)

    @property
    def device(self) -> Device:
        return self.real.device

    @property
    def requires_grad(self) -> bool:
        return self.real.requires_grad or self.imag.requires_grad

    @property
    def T(self) -> Complex:
        return Complex(self.real.T, self.imag.T)

    @property
    def mT(self) -> Complex:
        return Complex(self.real.mT, self.imag.mT)

    @property
    def at(self) -> _Updater:
        return _Updater(self, ...)

    def numpy(self) -> np.ndarray:
        """Return a copy of the values as a complex NumPy array. No gradient flows through the copy."""
        return self._as_array(self.real.numpy(), self.imag.numpy())

    def _as_array(self, real: np.ndarray, imag: np.ndarray) -> np.ndarray:
        array = np.empty(self.shape, self.dtype)
        array.real, array.imag = real, imag  # `real + 1j * imag` would turn an infinite part into NaN
        return array

    def item(self) -> builtins.complex:
        return builtins.complex(self.real.item(), self.imag.item())

    def tolist(self) -> Any:
        return self.numpy().tolist()

    def astype(self, dtype: DTypeLike, *, copy: bool = True, device: DeviceLike | None = None) -> Complex:
        return on_complex("astype", self, dtype, copy=copy, device=device)

    def __complex__(self) -> builtins.complex:
        return self.item()

    def __bool__(self) -> bool:
        return bool(self.item())

    def __float__(self) -> NoReturn:
        raise ComplexOperandError("A complex value cannot become a float.")

    def __len__(self) -> int:
        return len(self.real)

    def __iter__(self) -> Iterator[Complex]:
        return map(Complex, self.real, self.imag)

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else repr(self)

    def __repr__(self) -> str:
        is_readable = isinstance(self.real, Tensor) and isinstance(self.imag, Tensor) and current().values_known
        if not is_readable or "<traced" in repr(self.real) + repr(self.imag):
            return f"complex({self.real!r}, {self.imag!r})"
        texts = [np.array2string(self.numpy(), separator=", ", prefix="tensor("), f"dtype={self.dtype}"]
        if self.device != "cpu":
            texts.append(f"device='{self.device}'")
        if self.requires_grad:
            texts.append("requires_grad=True")
        return f"tensor({', '.join(texts)})"

    def __copy__(self) -> Complex:
        return Complex(self.real.__copy__(), self.imag.__copy__())

    def __reduce__(self) -> tuple[object, ...]:
        return Complex, (self.real, self.imag)

    def __setitem__(self, key: Index, value: TensorLike) -> None:
        real, imag = parts(value)
        # Check both parts before writing either, so that an error leaves the value as it was.
        if mode.grad and any(getattr(x, "requires_grad", False) for x in trees.leaves([self, real, imag])):
            raise TapeError("`z[i] = v` would lose a gradient.", "Write z = z.at[i].set(v).")
        self.real[key] = real
        self.imag[key] = imag

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_") or name in self.__slots__ or not hasattr(Tensor, name):
            raise AttributeError(f"A complex value has no attribute {name!r}.")
        if name == "backward":
            raise MissingMethodError("backward needs a real loss.", "Use one such as (abs(z) ** 2).sum().")
        raise MissingMethodError(f"{name} is not defined for complex values.")

    def __eq__(self, other: object) -> Tensor:  # type: ignore[override]
        return on_complex("equal", self, other) if interop.is_numeric(other) else NotImplemented

    def __ne__(self, other: object) -> Tensor:  # type: ignore[override]
        return on_complex("not_equal", self, other) if interop.is_numeric(other) else NotImplemented

    __hash__ = object.__hash__

    # The rest is a table. There is no `__iadd__`, so `z += w` means `z = z + w`.
    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", True)
    __pow__, __rpow__ = _operator("power"), _operator("power", True)
    __matmul__, __rmatmul__ = _operator("matmul"), _operator("matmul", True)
    __neg__, __pos__, __abs__ = _operator("negative"), _operator("positive"), _operator("abs")
    # These ops have no complex version, and so raise an error that says what to write.
    __lt__, __le__, __gt__, __ge__ = map(_operator, ["less", "less_equal", "greater", "greater_equal"])
    __floordiv__ = __rfloordiv__ = _operator("floor_divide")
    __mod__ = __rmod__ = _operator("remainder")

    conj = conjugate = _operator("conj")
    abs, exp, log, sqrt, square, dot = map(_operator, ["abs", "exp", "log", "sqrt", "square", "dot"])
    __getitem__, copy, detach, to = map(_on_both_parts, ["__getitem__", "copy", "detach", "to"])
    reshape, transpose, swapaxes = map(_on_both_parts, ["reshape", "transpose", "swapaxes"])
    flatten, ravel, squeeze = map(_on_both_parts, ["flatten", "ravel", "squeeze"])
    take, repeat, diagonal, trace = map(_on_both_parts, ["take", "repeat", "diagonal", "trace"])

    # These three take a dtype, which their complex versions translate.
    def sum(self, *args: object, **kwargs: object) -> Complex:
        return on_complex("sum", self, *args, **kwargs)

    def mean(self, *args: object, **kwargs: object) -> Complex:
        return on_complex("mean", self, *args, **kwargs)

    def cumsum(self, *args: object, **kwargs: object) -> Complex:
        return on_complex("cumsum", self, *args, **kwargs)

    # NumPy's functions treat a complex value as they treat a tensor: see `ops/interop.py`.
    __array_ufunc__, __array_function__ = interop.call_ufunc, interop.call_function

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        array = self._as_array(interop.to_array(self.real, copy=copy), interop.to_array(self.imag, copy=copy))
        return array if dtype is None else array.astype(dtype, copy=False)


class MissingMethodError(ComplexOperandError, AttributeError):
    """Raised for a method that tensors have and complex values lack. It is an AttributeError, so `hasattr` works."""


trees.set_handler(
    Complex,
    trees.TreeHandler(lambda z: (("real", "imag"), (z.real, z.imag), None), lambda shell, children: Complex(*children)),
)


class _Updater:
    """The object that `z.at` and `z.at[key]` return. It is the counterpart of `Updater` in `ops/at.py`."""

    def __init__(self, z: Complex, key: Index) -> None:
        self._z, self._key = z, key

    def __getitem__(self, key: Index) -> _Updater:
        return _Updater(self._z, key)

    def set(self, values: TensorLike) -> Complex:
        real, imag = parts(values)
        return Complex(self._z.real.at[self._key].set(real), self._z.imag.at[self._key].set(imag))

    def add(self, values: TensorLike) -> Complex:
        real, imag = parts(values)
        return Complex(self._z.real.at[self._key].add(real), self._z.imag.at[self._key].add(imag))

    def multiply(self, values: TensorLike) -> Complex:
        z, key = self._z, self._key
        if not is_complex(values):
            return Complex(z.real.at[key].multiply(values), z.imag.at[key].multiply(values))
        if z.real.at[key].may_repeat():
            raise DTypeError(
                "z.at[key].multiply takes complex factors only for a key of ints and slices.",
                "If no index repeats, write z.at[key].set(z[key] * factors).",
            )
        return self.set(z[key] * values)

    def max(self, values: TensorLike) -> NoReturn:
        raise ComplexOperandError("Complex values have no order, and so no largest or smallest.")

    min = max


def is_complex(value: Any) -> bool:
    """Return whether `value` is a complex value, number or array, or a list that holds one."""
    if isinstance(value, (Complex, builtins.complex)):
        return True
    if isinstance(value, (Tensor, int, float)):
        return False
    if isinstance(value, Proxy):
        return value.is_complex
    if isinstance(value, (list, tuple)):
        return any(map(is_complex, value))
    return np.iscomplexobj(value)


def parts(value: Any) -> tuple[Any, Any]:
    """Return the real and the imaginary part of any operand, each as an operand of the same kind and shape.

    So a Python number gives two Python numbers, which will still take on the dtype of the tensor that they meet.
    """
    if isinstance(value, Proxy) and not is_complex(value):
        return value, 0.0 if value.is_number else zeros_like(value)
    if isinstance(value, (Complex, Proxy, int, float, builtins.complex, np.ndarray, np.generic)):
        return value.real, value.imag  # type: ignore[union-attr]
    if isinstance(value, Tensor):
        return value, 0.0 if is_weak_scalar(value) else zeros_like(value)
    if isinstance(value, (list, tuple)):
        both = [parts(item) for item in value]
        return [real for real, _ in both], [imag for _, imag in both]
    # What is left is another library's array, or something that the op will refuse.
    if not is_complex(value):
        return value, zeros_like(value)
    array = value if hasattr(value, "__cuda_array_interface__") else np.asarray(value)
    return array.real, array.imag


def promoted_parts(*operands: TensorLike) -> list[Tensor]:
    """Return the real and the imaginary part of each operand in turn, as tensors of one float dtype.

    The imaginary part of a real operand is a single zero. Among weak scalars and Python numbers, the parts stay weak
    scalars, as they do in a real op.
    """
    found: list[Any] = []
    for operand in operands:
        found += parts(operand) if is_complex(operand) else (operand, 0.0)
    tensors = [part for part in found if isinstance(part, Tensor)]
    if share_float_dtype(tensors):  # this is the usual case, and quicker than `promote`
        return [as_tensor(part, tensors[0].dtype, tensors[0].device) for part in found]
    if all_scalars(found):
        return [set_weak_scalar(as_tensor(part, float64).copy(), True) for part in found]
    return list(promote(*found, floating=True))


def as_complex(value: TensorLike) -> Complex:
    """Return any operand as a complex value, which may share memory with the operand."""
    return value if isinstance(value, Complex) else Complex(*promote(*parts(value), floating=True))


def complex(real: TensorLike, imag: TensorLike) -> Complex:
    """Return the complex value `real + 1j * imag`. The two shapes broadcast, and gradients flow back to both parts.

    A complex value is a pair of real tensors, `z.real` and `z.imag`. It is a tree, so it can be an argument or a result
    of `mg.jit`, `mg.vmap` and `mg.grad`, or the carry of a loop. It has arithmetic, `abs`, `mg.angle`, `mg.exp`,
    `mg.log`, `mg.sqrt`, products, and the linear ops, such as indexing, reshaping, joining and sums.

    Examples:
        >>> z = mg.complex([3.0, 0.0], [4.0, 1.0])
        >>> z * z
        tensor([-7.+24.j, -1. +0.j], dtype=complex64)
        >>> abs(z)
        tensor([5., 1.])
    """
    if is_complex(real) or is_complex(imag):
        raise DTypeError("complex takes two real parts, but got a complex one.", "Write a + 1j * b.")
    real, imag = promote(real, imag, floating=True)
    if real.device is not imag.device:
        raise DeviceError(f"complex got parts on '{real.device}' and '{imag.device}'.", "Move one with .to(device).")
    if real.shape != imag.shape:
        shape = broadcast_shapes("complex", real.shape, imag.shape)
        real, imag = broadcast_to(real, shape), broadcast_to(imag, shape)
    return Complex(real.copy(), imag.copy())
