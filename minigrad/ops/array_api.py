"""The names that the Python array API standard asks for beyond the ops: aliases, constants and questions about dtypes.

The standard lets code such as einops work with any array library. That code asks a tensor for its *namespace*, the
module that holds the standard's functions, and here the namespace is `minigrad` itself. NumPy has these names too.
"""

from __future__ import annotations

import builtins
import sys
from math import e, inf, nan, pi
from types import ModuleType
from typing import Any

import numpy as np

from minigrad.core import CPU, Device, DeviceLike, DType, DTypeLike, Tensor, as_dtype, bool_, int64
from minigrad.core.device import devices
from minigrad.core.dtypes import get_default_dtype
from minigrad.core.errors import DTypeError
from minigrad.ops import arithmetic, joining, logic, trigonometry, views
from minigrad.ops.creation import zeros_like
from minigrad.ops.operands import TensorLike, as_tensor, common_dtype

__all__ = ["acos", "acosh", "asin", "asinh", "atan", "atan2", "atanh", "bitwise_invert", "concat", "pow"]
__all__ += ["bool", "can_cast", "e", "finfo", "iinfo", "inf", "isdtype", "nan", "newaxis", "pi", "result_type"]
__all__ += ["conj", "imag", "permute_dims", "positive", "real"]

# The editions of the standard that minigrad follows, oldest first.
VERSIONS = ("2021.12", "2022.12", "2023.12", "2024.12", "2025.12")
_DTYPES = ("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64", "float32", "float64")

newaxis = None
bool = bool_  # this hides Python's own `bool`, which the rest of the file calls `builtins.bool`

# These are the standard's names for ops that minigrad defines under NumPy's older names.
acos = trigonometry.arccos
asin = trigonometry.arcsin
atan = trigonometry.arctan
atan2 = trigonometry.arctan2
acosh = trigonometry.arccosh
asinh = trigonometry.arcsinh
atanh = trigonometry.arctanh
bitwise_invert = logic.invert
concat = joining.concatenate
permute_dims = views.transpose
pow = arithmetic.power


def positive(x: TensorLike) -> Tensor:
    """Return `+x`, which is a copy of `x`."""
    return as_tensor(x).copy()


def conj(x: TensorLike) -> Tensor:
    """Return the complex conjugate. For a tensor, which is always real, that is a copy of `x`."""
    return as_tensor(x).copy()


def real(val: TensorLike) -> Tensor:
    """Return the real part. For a tensor, which is always real, that is the tensor itself."""
    return as_tensor(val)


def imag(val: TensorLike) -> Tensor:
    """Return the imaginary part. For a tensor, which is always real, that is a tensor of zeros."""
    return zeros_like(val)


def _dtype_of(x: DTypeLike | Tensor) -> DType:
    return as_dtype(x.dtype if isinstance(x, (Tensor, np.ndarray)) else x)


def finfo(type: DTypeLike | Tensor, /) -> np.finfo[Any]:
    """Return the limits of a float dtype, or of a tensor's dtype: `eps`, `max`, `min`, `smallest_normal` and `bits`."""
    dtype = _dtype_of(type)
    if dtype.kind != "f":
        raise DTypeError(f"finfo is for floats, not {dtype}.", "For integers, use mg.iinfo.")
    return np.finfo(dtype)


def iinfo(type: DTypeLike | Tensor, /) -> np.iinfo[Any]:
    """Return the limits of an integer dtype, or of a tensor's dtype: `max`, `min` and `bits`."""
    dtype = _dtype_of(type)
    if dtype.kind not in "iu":
        raise DTypeError(f"iinfo is for integers, not {dtype}.", "For floats, use mg.finfo.")
    return np.iinfo(dtype)


def isdtype(dtype: DTypeLike, kind: DType | str | tuple[DType | str, ...]) -> builtins.bool:
    """Return whether `dtype` is of the given `kind`.

    `kind` is a dtype, the name of a group such as "real floating" or "integral", or a tuple of which any may match.
    """
    dtype = as_dtype(dtype)
    if isinstance(kind, tuple):
        return any(isdtype(dtype, each) for each in kind)
    if isinstance(kind, np.dtype):  # the standard allows a dtype as the kind, but NumPy has deprecated doing so
        return dtype == kind
    return np.isdtype(dtype, kind)


def can_cast(from_: DTypeLike | Tensor, to: DTypeLike) -> builtins.bool:
    """Return whether the dtype `to` can hold every value of the dtype `from_`, as NumPy judges a "safe" cast."""
    return np.can_cast(_dtype_of(from_), as_dtype(to))


def result_type(*arrays_and_dtypes: TensorLike | DTypeLike) -> DType:
    """Return the dtype in which minigrad would add these operands. A dtype counts as a tensor of that dtype.

    Examples:
        >>> mg.result_type(mg.int64, mg.float32)
        dtype('float32')
    """
    if not arrays_and_dtypes:
        raise TypeError("result_type needs at least one tensor or dtype.")
    operands = [as_tensor(0, as_dtype(x)) if isinstance(x, (np.dtype, type, str)) else x for x in arrays_and_dtypes]
    for operand in operands:
        common_dtype([operand])  # this raises for a complex operand, which a float tensor beside it would hide
    return common_dtype(operands)


def namespace(x: Tensor, /, *, api_version: str | None = None) -> ModuleType:
    """Return the module whose functions work on this tensor, `minigrad`. This is `Tensor.__array_namespace__`."""
    if api_version is not None and api_version not in VERSIONS:
        raise ValueError(f"minigrad follows the array API standard up to {VERSIONS[-1]}, not {api_version!r}.")
    return sys.modules["minigrad"]


class NamespaceInfo:
    """Answers the standard's questions about minigrad's features, devices and dtypes: `__array_namespace_info__`."""

    def capabilities(self) -> dict[str, builtins.bool | int]:
        return {"boolean indexing": True, "data-dependent shapes": True, "max dimensions": 64}

    def default_device(self) -> Device:
        return CPU

    def devices(self) -> tuple[Device, ...]:
        return tuple(devices())

    def default_dtypes(self, *, device: DeviceLike | None = None) -> dict[str, DType | None]:
        return {"real floating": get_default_dtype(), "complex floating": None, "integral": int64, "indexing": int64}

    def dtypes(
        self, *, device: DeviceLike | None = None, kind: DType | str | tuple[DType | str, ...] | None = None
    ) -> dict[str, DType]:
        return {name: as_dtype(name) for name in _DTYPES if kind is None or isdtype(name, kind)}
