"""NumPy's functions on tensors: they differentiate or raise, and never drop a gradient quietly."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import numpy as np

from minigrad.core import Node, Tensor, current, host_only, mode, no_grad, trees
from minigrad.core.errors import DTypeError, TapeError
from minigrad.core.slots import is_mapped, node_of
from minigrad.ops.numpy_callers import caller_needs_arrays, caller_only_looks, library_call, name_of_call
from minigrad.ops.operands import Proxy
from minigrad.porting.advice import for_foreign_function

# Our op for each NumPy function; the package's `__init__` fills it in from its public names.
COUNTERPARTS: dict[Any, Callable[..., Any]] = {}

# These give no floats, so there is no gradient to lose.
_QUESTIONS = {np.allclose, np.isclose, np.array_equal}
_METADATA = {np.shape, np.ndim, np.size, np.result_type, np.can_cast, np.iscomplexobj, np.isrealobj}


def override_numpy_functions(ops: dict[str, Any], namespace: Any = np) -> None:
    """Send each NumPy function to the op of the same name."""
    for name, op in ops.items():
        if inspect.isfunction(op) and name in vars(namespace):
            COUNTERPARTS[getattr(namespace, name)] = op


def is_numeric(value: object) -> bool:
    return isinstance(value, (int, float, list, tuple, Proxy)) or hasattr(value, "__array__")


def to_array(tensor: Tensor, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
    if copy is False:
        raise ValueError("A tensor never shares its memory with an array. Leave out copy=False.")
    if not current().values_known and (name := library_call()):
        _announce_read(name)
    if is_mapped(tensor) and (name := library_call()):
        raise _no_batch(name)
    array = tensor.numpy()
    if _would_lose_a_gradient(tensor):
        if name := library_call():
            raise _no_derivative(name)
        raise TapeError(
            "Turning this tensor into an array would lose its gradient.",
            "Use a minigrad function (mg.stack for a list of tensors), or .numpy() if you want just the values.",
        )
    return array if dtype is None else array.astype(dtype, copy=False)


def _would_lose_a_gradient(tensor: Tensor) -> bool:
    if not (tensor.requires_grad and mode.grad):
        return False
    # A solver asks its function for numbers. Only an enclosing `mg.grad` could want the derivative of its answer.
    solvers = [] if mode.differentiating else ["scipy.optimize."]
    return not caller_only_looks(*solvers) and _leads_to_a_leaf(tensor)


def _leads_to_a_leaf(tensor: Tensor) -> bool:
    """Whether `backward` could give a gradient. It cannot if the tape has been freed, or ends at compiled code."""
    pending, seen = [tensor], set[Node]()
    while pending:
        node = node_of(pending.pop())
        if node is None:
            return True
        if node not in seen:
            seen.add(node)
            pending += [x for x, is_needed in zip(node.inputs or (), node.needs) if is_needed]
    return False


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
    if function in _METADATA:
        args, kwargs = trees.map(_without_values, (args, kwargs))
        return function(*args, **kwargs)
    if caller_needs_arrays() and _can_do_without_tensors((args, kwargs)):
        args, kwargs = trees.map(lambda x: x.numpy() if isinstance(x, Tensor) else x, (args, kwargs))
        return function(*args, **kwargs)
    ours, reason = COUNTERPARTS.get(function), ""
    if function is np.allclose and current().values_known and not current().is_mapping:
        ours = None  # NumPy's own gives a Python bool, and looks across devices
    if ours is not None and not (reason := _misfit(ours, args, kwargs, function)):
        try:
            return ours(*args, **kwargs)
        except DTypeError as error:  # NumPy also takes strings, None and complex numbers
            if isinstance(function, np.ufunc):
                raise
            reason = error.problem
    if not current().values_known:
        _announce_read(name_of_call(function), reason)
    try:
        with no_grad() if function in _QUESTIONS else nullcontext():
            args, kwargs = trees.map(_read_only_array, (args, kwargs))
    except TapeError:
        is_batch = any(isinstance(x, Tensor) and is_mapped(x) for x in trees.leaves((args, kwargs)))
        raise (_no_batch if is_batch else _no_derivative)(name_of_call(function), reason) from None
    return function(*args, **kwargs)


def _can_do_without_tensors(arguments: Any) -> bool:
    """Whether the values of these tensors are all that there is to them."""
    tensors = [x for x in trees.leaves(arguments) if isinstance(x, Tensor)]
    return current().values_known and not any(is_mapped(x) or _would_lose_a_gradient(x) for x in tensors)


def _misfit(ours: Callable[..., Any], args: Any, kwargs: dict[str, Any], function: Any) -> str:
    """Why our op cannot take these arguments, if it cannot."""
    if isinstance(function, np.ufunc) and not kwargs:
        return ""
    try:
        inspect.signature(ours).bind(*args, **kwargs)
    except TypeError as error:
        return f"minigrad's {ours.__name__} has fewer options: {error}."
    return ""


def _announce_read(name: str, reason: str = "") -> None:
    host_only(f"this call of {name}, which reads a tensor's values", reason or _what_to_use(name))


def _no_derivative(name: str, reason: str = "") -> TapeError:
    cure = f"{reason or _what_to_use(name)} Pass t.numpy() if you want just the values."
    return TapeError(f"minigrad cannot differentiate this call of {name}.", cure)


def _no_batch(name: str, reason: str = "") -> TapeError:
    return TapeError(
        f"mg.vmap cannot map this call of {name}, which reads a tensor's values.", reason or _what_to_use(name)
    )


def _what_to_use(name: str) -> str:
    return for_foreign_function(name) or "Use minigrad's functions."


def _without_values(value: Any) -> Any:
    if isinstance(value, Proxy):
        return np.zeros((), value.tensor.dtype).item() if value.is_number else _without_values(value.tensor)
    return np.broadcast_to(np.zeros((), value.dtype), value.shape) if isinstance(value, Tensor) else value


def _read_only_array(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    array = to_array(value)
    array.flags.writeable = False  # so that np.copyto(t, ...) raises instead of filling a copy
    return array
