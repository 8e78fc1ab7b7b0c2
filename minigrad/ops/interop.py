"""What happens when a NumPy function is called on a tensor: it differentiates or it raises, but never drops a gradient.

NumPy hands such a call to the tensor, through the methods that `methods.py` makes from the functions here:

- `np.sin(t)` and the other *ufuncs* (NumPy's element-wise functions) arrive at `call_ufunc`.
- `np.sum(t)` and most other functions arrive at `call_function`.
- `np.asarray(t)`, and any code that converts its argument to an array, arrives at `to_array`.

If minigrad has an op of the same name, the function's *counterpart*, then that op runs and returns a tensor. Otherwise
NumPy's own function runs on the tensor's values. That is an error if it would lose a gradient, or if the tensor has no
single value to read, as under `mg.jit` and `mg.vmap`.

While `mg.jit` traces a function, `current().values_known` is false, and a `Proxy` stands in for a number or an array
among the arguments. Under `mg.vmap`, a tensor that stands for a whole stack of examples is called *mapped*.

A complex value, which is a pair of tensors, hands NumPy's calls to the same functions.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import nullcontext
from types import ModuleType
from typing import Any

import numpy as np
import numpy.typing as npt

from minigrad.core import Node, Tensor, current, mode, no_grad, refuse_while_tracing, trees
from minigrad.core.errors import DTypeError, TapeError
from minigrad.core.slots import is_forward_only, is_mapped, node_of
from minigrad.core.trees import Tree
from minigrad.ops.complex_operands import ComplexBase
from minigrad.ops.numpy_callers import caller_needs_arrays, caller_only_looks, library_call, name_of_call
from minigrad.ops.operands import Proxy
from minigrad.porting.advice import for_foreign_function

# minigrad's op for each NumPy function. `minigrad/__init__.py` fills this in from its public names.
COUNTERPARTS: dict[Callable[..., Any], Callable[..., Any]] = {}
# For a module of NumPy's whose counterparts are imported only on first use, the function that imports them.
LOADERS: dict[str, Callable[[], object]] = {}

# These functions return bools, so there is no gradient to lose.
_COMPARISONS = {np.allclose, np.isclose, np.array_equal}
# These functions look only at shapes and dtypes, so they need no values.
_METADATA = {np.shape, np.ndim, np.size, np.result_type, np.can_cast, np.iscomplexobj, np.isrealobj}


def override_numpy_functions(ops: Mapping[str, object], namespace: ModuleType = np) -> None:
    """Make each of `ops` the counterpart of the function of the same name in `namespace`, if there is one."""
    for name, op in ops.items():
        if inspect.isfunction(op) and name in vars(namespace):
            COUNTERPARTS[getattr(namespace, name)] = op


def is_numeric(value: object) -> bool:
    """Return whether `value` looks like something that can become a tensor. `==` uses this to decline other objects."""
    return isinstance(value, (int, float, complex, list, tuple, Proxy)) or hasattr(value, "__array__")


def to_array(tensor: Tensor, dtype: npt.DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
    """Return a copy of the values as a NumPy array, unless that would lose a gradient. This is `Tensor.__array__`.

    If the conversion happens inside a NumPy or SciPy function, an error names that function.
    """
    if copy is False:
        raise ValueError("A tensor never shares its memory with an array. Leave out copy=False.")
    if not current().values_known:
        name = library_call()
        if name:
            _announce_read(name)
    if is_mapped(tensor):
        name = library_call()
        if name:
            raise _cannot_vmap(name)
    array = tensor.numpy()
    if _would_lose_a_gradient(tensor):
        if name := library_call():
            raise _cannot_differentiate(name)
        raise TapeError(
            "Turning this tensor into an array would lose its gradient.",
            "Use a minigrad function (mg.stack for a list of tensors), or .numpy() if you want just the values.",
        )
    return array if dtype is None else array.astype(dtype, copy=False)


def _would_lose_a_gradient(tensor: Tensor) -> bool:
    """Return whether turning `tensor` into an array here could silently cut off a gradient that the user wants."""
    if not (tensor.requires_grad and mode.grad):
        return False
    # The conversion is harmless if the caller only looks at the values, to plot or compare them. It is also harmless
    # when a SciPy solver asks the user's function for plain numbers, except inside `mg.grad`, which could want the
    # derivative of the solver's answer.
    solvers = [] if mode.differentiating else ["scipy.optimize."]
    return not caller_only_looks(*solvers) and _leads_to_a_leaf(tensor)


def _leads_to_a_leaf(tensor: Tensor) -> bool:
    """Return whether `backward` could reach a leaf from `tensor`, and so give a gradient, or it has a tangent.

    It cannot if the tape has been freed, or if the tape ends at the result of compiled code.
    """
    pending, seen = [tensor], set[Node]()
    while pending:
        node = node_of(pending.pop())
        if node is None or is_forward_only(node):
            return True
        if node not in seen:
            seen.add(node)
            pending += [x for x, is_needed in zip(node.inputs or (), node.needs) if is_needed]
    return False


def to_dlpack(tensor: Tensor, *, copy: bool | None = None, **options: Any) -> Any:
    """Export a copy of the values, for `np.from_dlpack`, `torch.from_dlpack` and the like. This is `__dlpack__`."""
    if copy is False:
        raise BufferError("A tensor never shares its memory. Leave out copy=False.")
    return to_array(tensor).__dlpack__(**options)


def dlpack_device(tensor: Tensor) -> tuple[int, int]:
    """Return DLPack's (device type, device number) for the CPU, since `to_dlpack` always exports a copy there."""
    return 1, 0


def call_ufunc(tensor: Tensor, ufunc: np.ufunc, method: str, *inputs: object, **kwargs: Any) -> Any:
    """Run a ufunc such as `np.sin`, or a `method` of one such as `np.add.reduce`. This is `Tensor.__array_ufunc__`."""
    if any(isinstance(out, (Tensor, ComplexBase)) for out in kwargs.get("out", ())):
        raise TypeError("NumPy cannot write into a tensor through out=. Use .assign(value).")
    if method == "at" and isinstance(inputs[0], (Tensor, ComplexBase)):
        raise TypeError(f"np.{ufunc.__name__}.at cannot write into a tensor. Use .assign(value).")
    return call_function(tensor, ufunc if method == "__call__" else getattr(ufunc, method), (), inputs, kwargs)


def call_function(
    tensor: Tensor,
    function: Callable[..., Any],
    types: Collection[type],
    args: Sequence[object],
    kwargs: dict[str, object],
) -> Any:
    """Run a NumPy `function` whose arguments include a tensor. This is `Tensor.__array_function__`."""
    if function in _METADATA:
        args, kwargs = trees.map(_without_values, (args, kwargs), is_leaf=_has_values)
        return function(*args, **kwargs)
    # Code in libraries such as Matplotlib expects an array back, so it gets one if that loses nothing.
    if caller_needs_arrays() and _can_do_without_tensors((args, kwargs)):
        args, kwargs = trees.map(lambda x: x.numpy() if _has_values(x) else x, (args, kwargs), is_leaf=_has_values)
        return function(*args, **kwargs)

    counterpart = COUNTERPARTS.get(function)
    if counterpart is None and getattr(function, "__module__", None) in LOADERS:
        LOADERS[function.__module__]()
        counterpart = COUNTERPARTS.get(function)
    reason = ""  # why the counterpart could not be used, if there is one
    if function is np.allclose and current().values_known and not current().is_mapping:
        counterpart = None  # NumPy's own function returns a Python bool, and can compare tensors on different devices
    if counterpart is not None:
        reason = _argument_mismatch(counterpart, args, kwargs, function)
        if not reason:
            try:
                return counterpart(*args, **kwargs)
            except DTypeError as error:  # unlike minigrad, NumPy also takes strings and None, and any complex array
                if isinstance(function, np.ufunc):
                    raise
                reason = error.problem

    # Fall back on NumPy's own function, with the tensors converted to arrays.
    if not current().values_known:
        _announce_read(name_of_call(function), reason)
    try:
        with no_grad() if function in _COMPARISONS else nullcontext():
            args, kwargs = trees.map(_read_only_array, (args, kwargs), is_leaf=_has_values)
    except TapeError:
        is_batch = any(isinstance(x, Tensor) and is_mapped(x) for x in trees.leaves((args, kwargs)))
        make_error = _cannot_vmap if is_batch else _cannot_differentiate
        raise make_error(name_of_call(function), reason) from None
    return function(*args, **kwargs)


def _has_values(value: object) -> bool:
    """Return whether `value` is a tensor or a complex value. Either becomes one array for NumPy."""
    return isinstance(value, (Tensor, ComplexBase))


def _can_do_without_tensors(arguments: Tree) -> bool:
    """Return whether arrays could replace the tensors among `arguments` without losing a gradient, batch or trace."""
    tensors = [x for x in trees.leaves(arguments) if isinstance(x, Tensor)]
    return current().values_known and not any(is_mapped(x) or _would_lose_a_gradient(x) for x in tensors)


def _argument_mismatch(
    counterpart: Callable[..., Any], args: Sequence[object], kwargs: dict[str, object], function: Callable[..., Any]
) -> str:
    """Return a sentence on why `counterpart` cannot take these arguments of NumPy's `function`, or "" if it can."""
    if isinstance(function, np.ufunc) and not kwargs:
        return ""
    try:
        inspect.signature(counterpart).bind(*args, **kwargs)
    except TypeError as error:
        return f"minigrad's {counterpart.__name__} has fewer options: {error}."
    return ""


def _announce_read(name: str, reason: str = "") -> None:
    """Tell the tracer that the function called `name` reads a tensor's values, which compiled code cannot repeat."""
    refuse_while_tracing(f"this call of {name}, which reads a tensor's values", reason or _what_to_use(name))


def _cannot_differentiate(name: str, reason: str = "") -> TapeError:
    remedy = f"{reason or _what_to_use(name)} Pass t.numpy() if you want just the values."
    return TapeError(f"minigrad cannot differentiate this call of {name}.", remedy)


def _cannot_vmap(name: str, reason: str = "") -> TapeError:
    return TapeError(
        f"mg.vmap cannot map this call of {name}, which reads a tensor's values.", reason or _what_to_use(name)
    )


def _what_to_use(name: str) -> str:
    """Return a sentence that says what to write instead of the NumPy or SciPy function called `name`."""
    return for_foreign_function(name) or "Use minigrad's functions."


def _without_values(value: Any) -> object:
    """Replace a tensor or a proxy by zeros of the same shape and dtype, without reading it or allocating its size."""
    if isinstance(value, Proxy):
        return np.zeros((), value.tensor.dtype).item() if value.is_number else _without_values(value.tensor)
    return np.broadcast_to(np.zeros((), value.dtype), value.shape) if _has_values(value) else value


def _read_only_array(value: Any) -> object:
    """Replace a tensor or a complex value by a read-only array of its values. Return anything else unchanged."""
    if not _has_values(value):
        return value
    array = value.__array__()
    array.flags.writeable = False  # so that np.copyto(t, ...) raises instead of filling a copy
    return array
