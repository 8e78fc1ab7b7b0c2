"""The tensor as data, the table of primitives and `apply`. These are the names that nearly every part needs."""

from minigrad.core.change_tracking import Tracked, count_changes, note_change
from minigrad.core.device import CPU, QUIET, Array, Device, DeviceLike, require, run_on
from minigrad.core.dispatch import apply, put_on_tape
from minigrad.core.dtypes import DType, DTypeLike, as_dtype, bool_, float32, float64, int64
from minigrad.core.interpreters import AbstractArray, Interpreter, current, host_only, outside_trace
from minigrad.core.modes import enable_grad, mode, no_grad, using
from minigrad.core.primitive import PRIMITIVES, Family, Primitive, define, each
from minigrad.core.tensors import Node, Tensor, tick, wrap

__all__ = ["CPU", "PRIMITIVES", "QUIET", "AbstractArray", "Array", "DType", "DTypeLike", "Device", "DeviceLike"]
__all__ += ["Family", "Interpreter", "Node", "Primitive", "Tensor", "Tracked", "apply", "as_dtype", "bool_"]
__all__ += ["count_changes", "current", "define", "each", "enable_grad", "float32", "float64", "host_only", "int64"]
__all__ += [
    "mode",
    "no_grad",
    "note_change",
    "outside_trace",
    "put_on_tape",
    "require",
    "run_on",
    "tick",
    "using",
    "wrap",
]
