"""NumPy's functions on tensors: they differentiate or raise, and never drop a gradient quietly."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import numpy as np

from minigrad.core import Tensor, mode, no_grad, trees
from minigrad.core.errors import TapeError
from minigrad.ops.operands import Proxy

# Our op for each NumPy function; the package's `__init__` fills it in from its public names.
COUNTERPARTS: dict[Any, Callable[..., Any]] = {}

# These give no floats, so there is no gradient to lose.
_QUESTIONS = {np.allclose, np.isclose, np.array_equal, np.count_nonzero, np.nonzero}
_METADATA = {np.shape, np.ndim, np.size}


def stand_in_for_numpy(ops: dict[str, Any], namespace: Any = np) -> None:
    """Send each NumPy function to the op of the same name."""
    for name, op in ops.items():
        if inspect.isfunction(op) and name in vars(namespace):
            COUNTERPARTS[getattr(namespace, name)] = op


def is_numeric(value: object) -> bool:
    return isinstance(value, (int, float, list, tuple, Proxy)) or hasattr(value, "__array__")


def to_array(tensor: Tensor, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
    if copy is False:
        raise ValueError("A tensor never shares its memory with an array. Leave out copy=False.")
    array = tensor.numpy()
    if tensor.requires_grad and mode.grad:
        raise TapeError(
            "Turning this tensor into an array would lose its gradient.",
            "Use a minigrad function (mg.stack for a list of tensors), or .numpy() if you want just the values.",
        )
    return array if dtype is None else array.astype(dtype, copy=False)


def to_dlpack(tensor: Tensor, *, copy: bool | None = None, **options: Any) -> Any:
    """A copy, for `np.from_dlpack`, `torch.from_dlpack` and the like."""
    if copy is False:
        raise BufferError("A tensor never shares its memory. Leave out copy=False.")
    return to_array(tensor).__dlpack__(**options)


def dlpack_device(tensor: Tensor) -> tuple[int, int]:
    return 1, 0  # DLPack's name for host memory


def call_ufunc(tensor: Tensor, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
    if any(isinstance(out, Tensor) for out in kwargs.get("out", ())):
        raise TypeError("NumPy cannot write into a tensor through out=. Use .assign(value).")
    if method == "at" and isinstance(inputs[0], Tensor):
        raise TypeError(f"np.{ufunc.__name__}.at cannot write into a tensor. Use .assign(value).")
    return call_function(tensor, ufunc if method == "__call__" else getattr(ufunc, method), (), inputs, kwargs)


def call_function(tensor: Tensor, function: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    ours = COUNTERPARTS.get(function)
    if ours is not None and _accepts(ours, args, kwargs, function):
        return ours(*args, **kwargs)
    if function in _METADATA:
        return function(np.broadcast_to(0, tensor.shape), *args[1:], **kwargs)
    try:
        with no_grad() if function in _QUESTIONS else nullcontext():
            args, kwargs = trees.map(_read_only_array, (args, kwargs))
    except TapeError:
        raise TapeError(
            f"minigrad cannot differentiate this call of np.{function.__name__}.",
            "Use minigrad's functions, or pass t.numpy() if you want just the values.",
        ) from None
    return function(*args, **kwargs)


def _accepts(ours: Callable[..., Any], args: Any, kwargs: dict[str, Any], function: Any) -> bool:
    if isinstance(function, np.ufunc):
        return not kwargs
    try:
        inspect.signature(ours).bind(*args, **kwargs)
    except TypeError:
        return False
    return True


def _read_only_array(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    array = to_array(value)
    array.flags.writeable = False  # so that np.copyto(t, ...) raises instead of filling a copy
    return array
