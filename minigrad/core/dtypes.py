"""The element types that a tensor can hold. They are NumPy's own dtype objects."""

from typing import Any, TypeAlias

import numpy as np

from minigrad.core.errors import ComplexOperandError, DTypeError
from minigrad.core.modes import mode

__all__ = ["bool_", "float32", "float64", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"]
__all__ += ["get_default_dtype", "set_default_dtype"]

DType: TypeAlias = np.dtype[Any]
DTypeLike: TypeAlias = DType | type | str

float32: DType = np.dtype("float32")
float64: DType = np.dtype("float64")
int8: DType = np.dtype("int8")
int16: DType = np.dtype("int16")
int32: DType = np.dtype("int32")
int64: DType = np.dtype("int64")
uint8: DType = np.dtype("uint8")
uint16: DType = np.dtype("uint16")
uint32: DType = np.dtype("uint32")
uint64: DType = np.dtype("uint64")
bool_: DType = np.dtype("bool")

# The default float dtype. It is kept in a dict because the guards of `mg.jit` can check a dict without calling Python.
DEFAULTS = {"float": float32}


def as_dtype(spec: DTypeLike) -> DType:
    """Return the dtype that `spec` names, in this machine's byte order. Raise if a tensor cannot hold that dtype."""
    try:
        dtype = np.dtype(spec)
    except TypeError:
        raise DTypeError(f"{spec!r} is not a dtype.", "Use float32, float64, an integer type or bool.") from None
    # NumPy's kinds are "b" for bool, "i" and "u" for signed and unsigned integers, and "f" for floats.
    if dtype.kind in "biu" or (dtype.kind == "f" and dtype.itemsize in (4, 8)):
        return np.dtype(dtype.str[1:])  # the first character, as in ">f4", is the byte order
    if dtype.kind == "f":
        raise DTypeError(f"minigrad does not compute in {dtype}.", "Use float32: pass dtype='float32'.")
    if dtype.kind == "c":
        raise ComplexOperandError(f"A tensor is real, and cannot hold {dtype}.", "Write mg.complex(x, 0) for a real x.")
    raise DTypeError(f"A tensor holds float32, float64, integers or bool, not {dtype}.", "Convert the data first.")


def get_default_dtype() -> DType:
    """Return the float dtype that is used where none is given. It is float32 until `mg.set_default_dtype` changes it.

    Examples:
        >>> mg.get_default_dtype()
        dtype('float32')
    """
    return DEFAULTS["float"]


def set_default_dtype(dtype: DTypeLike) -> None:
    """Choose the float dtype of Python floats, constructors such as `mg.zeros`, random draws, new layers and loaders.

    The choice holds in all threads, and a jitted function follows it. Tensors and layers that exist keep their dtypes.

    Args:
        dtype: float32 or float64.

    Examples:
        >>> mg.set_default_dtype("float64")
        >>> mg.tensor(0.1).item(), nn.Linear(2, 3).weight.dtype
        (0.1, dtype('float64'))
        >>> mg.set_default_dtype("float32")
    """
    chosen = None if dtype is None else as_dtype(dtype)  # NumPy would take None to mean float64
    if chosen is None or chosen.kind != "f":
        raise DTypeError(f"The default dtype is for floats, so it cannot be {chosen}.", "Use float32 or float64.")
    if mode.interpreter is not None:
        mode.interpreter.refuse_while_tracing("set_default_dtype", "Call it outside the function.")
    DEFAULTS["float"] = chosen
