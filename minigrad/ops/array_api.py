"""What the Python array API standard asks for beyond the ops: its spellings, its constants and questions on dtypes.

NumPy has all these names too. `minigrad` itself is the namespace.
"""

from __future__ import annotations

import builtins
import sys
from math import e, inf, nan, pi
from typing import Any

import numpy as np

from minigrad.core import CPU, Device, DeviceLike, DType, DTypeLike, Tensor, as_dtype, bool_, float32, int64
from minigrad.core.device import devices
from minigrad.core.errors import DTypeError
from minigrad.ops import arithmetic, joining, logic, trigonometry, views
from minigrad.ops.creation import zeros_like
from minigrad.ops.operands import TensorLike, as_tensor, common_dtype

__all__ = ["acos", "acosh", "asin", "asinh", "atan", "atan2", "atanh", "bitwise_invert", "concat", "pow"]
__all__ += ["bool", "can_cast", "e", "finfo", "iinfo", "inf", "isdtype", "nan", "newaxis", "pi", "result_type"]
__all__ += ["conj", "imag", "permute_dims", "positive", "real"]

VERSIONS = ("2021.12", "2022.12", "2023.12", "2024.12", "2025.12")
_DTYPES = ("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64", "float32", "float64")

newaxis, bool = None, bool_
acos, asin, atan, atan2 = trigonometry.arccos, trigonometry.arcsin, trigonometry.arctan, trigonometry.arctan2
acosh, asinh, atanh = trigonometry.arccosh, trigonometry.arcsinh, trigonometry.arctanh
bitwise_invert, concat, permute_dims, pow = logic.invert, joining.concatenate, views.transpose, arithmetic.power


def positive(x: TensorLike) -> Tensor:
    """`+x`, which is a copy."""
    return as_tensor(x).copy()


def conj(x: TensorLike) -> Tensor:
    """A copy, as every tensor is real."""
    return as_tensor(x).copy()


def real(val: TensorLike) -> Tensor:
    """The tensor itself, as every tensor is real."""
    return as_tensor(val)


def imag(val: TensorLike) -> Tensor:
    """Zeros, as every tensor is real."""
    return zeros_like(val)


def _dtype_of(x: DTypeLike | Tensor) -> DType:
    return as_dtype(x.dtype if isinstance(x, (Tensor, np.ndarray)) else x)


def finfo(type: DTypeLike | Tensor, /) -> np.finfo[Any]:
    """The `eps`, `max`, `min`, `smallest_normal` and `bits` of a float dtype, or of a tensor's."""
    if (dtype := _dtype_of(type)).kind != "f":
        raise DTypeError(f"finfo is for floats, not {dtype}.", "For integers, use mg.iinfo.")
    return np.finfo(dtype)


def iinfo(type: DTypeLike | Tensor, /) -> np.iinfo[Any]:
    """The `max`, `min` and `bits` of an integer dtype, or of a tensor's."""
    if (dtype := _dtype_of(type)).kind not in "iu":
        raise DTypeError(f"iinfo is for integers, not {dtype}.", "For floats, use mg.finfo.")
    return np.iinfo(dtype)


def isdtype(dtype: DTypeLike, kind: DType | str | tuple[DType | str, ...]) -> builtins.bool:
    """Whether `dtype` is of `kind`: a dtype, a name such as "real floating" or "integral", or a tuple of those."""
    dtype = as_dtype(dtype)
    if isinstance(kind, tuple):
        return any(isdtype(dtype, each) for each in kind)
    if isinstance(kind, np.dtype):  # the standard allows a dtype here, and NumPy has deprecated that
        return dtype == kind
    return np.isdtype(dtype, kind)


def can_cast(from_: DTypeLike | Tensor, to: DTypeLike) -> builtins.bool:
    """Whether `to` holds every value of the first dtype, by NumPy's rule for safe casts."""
    return np.can_cast(_dtype_of(from_), as_dtype(to))


def result_type(*arrays_and_dtypes: TensorLike | DTypeLike) -> DType:
    """The dtype in which minigrad adds such operands. A dtype stands for a tensor of it."""
    if not arrays_and_dtypes:
        raise TypeError("result_type needs at least one tensor or dtype.")
    return common_dtype(
        [as_tensor(0, as_dtype(x)) if isinstance(x, (np.dtype, type, str)) else x for x in arrays_and_dtypes]
    )


def namespace(x: Tensor, /, *, api_version: str | None = None) -> Any:
    """The module whose functions work on this tensor: `minigrad`."""
    if api_version is not None and api_version not in VERSIONS:
        raise ValueError(f"minigrad follows the array API standard up to {VERSIONS[-1]}, not {api_version!r}.")
    return sys.modules["minigrad"]


class NamespaceInfo:
    """What code that is written for any array library can ask about this one."""

    def capabilities(self) -> dict[str, Any]:
        return {"boolean indexing": True, "data-dependent shapes": True, "max dimensions": 64}

    def default_device(self) -> Device:
        return CPU

    def devices(self) -> tuple[Device, ...]:
        return tuple(devices())

    def default_dtypes(self, *, device: DeviceLike | None = None) -> dict[str, DType | None]:
        return {"real floating": float32, "complex floating": None, "integral": int64, "indexing": int64}

    def dtypes(self, *, device: DeviceLike | None = None, kind: Any = None) -> dict[str, DType]:
        return {name: as_dtype(name) for name in _DTYPES if kind is None or isdtype(name, kind)}
