"""Proxies: the objects that a traced function gets in place of its number and array arguments.

If `step(x, lr)` were traced with the real float `lr=0.1`, then 0.1 would be baked into the graph, and each new rate
would need a new trace. So the function gets a `NumberProxy`, which holds 0.1 and notes what is done with it:

    def step(x, lr):
        half = lr / 2       # Python computes 0.05. `half` is a new proxy, and each replay repeats the division.
        y = x * half        # `half` meets a tensor, so it becomes an input of the graph.
        print(f"{lr:.2f}")  # Python reads the value. The trace now fits only rates that also give "0.10".
        if lr > 0: ...      # An error: a float would need a trace for each value. An int is allowed in an `if`.

A *replay* is a later call that reuses the trace instead of running the function.

Python itself does the arithmetic, on the real values, so the results are those of eager mode to the last bit. The
operations are kept in a list of values with numbered *slots*, which `argument_expressions.py` describes.

Some things cannot be done to a proxy, such as writing into it, or passing it to a function with effects. The proxy then
raises `NeedsRealValue`, and `trace_cache.py` starts the call again. That attempt has no proxies for the *kinds* of
argument (ints, floats or arrays) from which the proxy was computed.

This file has the proxy for numbers, and all that it shares with the proxy for arrays in `array_proxies.py`.
"""

from __future__ import annotations

import contextlib
import math
import operator
import sys
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from typing import Any, ClassVar, NoReturn, SupportsIndex, TypeVar

import numpy as np

from minigrad.capture.argument_expressions import ArgumentExpressions
from minigrad.capture.arguments import NUMBER_TYPES, Leaf, as_array
from minigrad.core import CPU, DType, Tensor, as_dtype, float64, outside_trace, trees, wrap
from minigrad.core.dtypes import DTypeLike
from minigrad.core.errors import JitError, user_line
from minigrad.graph.tracing import Tracer
from minigrad.guards import trust
from minigrad.ops.copies import astype
from minigrad.ops.interop import COUNTERPARTS, call_function, call_ufunc
from minigrad.ops.operands import Proxy, as_tensor

# The kinds of the arguments that a value was computed from. Each is "int", "float" or "array".
Kinds = frozenset[str]

_SCALARS = NUMBER_TYPES | {bool, np.bool_}
# For each of Python's operators, the name of NumPy's ufunc, where the two names differ.
_UFUNCS = {"sub": "subtract", "mul": "multiply", "truediv": "divide", "floordiv": "floor_divide", "pow": "power"}
_UFUNCS |= {"and": "bitwise_and", "or": "bitwise_or", "xor": "bitwise_xor", "lshift": "left_shift", "eq": "equal"}
_UFUNCS |= {"rshift": "right_shift", "lt": "less", "gt": "greater", "le": "less_equal", "ge": "greater_equal"}
_UFUNCS |= {"ne": "not_equal", "neg": "negative", "pos": "positive"}
_COMPLEX_NUMBERS = (complex, np.complex64, np.complex128)
# The operators that also have a reflected and an in-place method, as `__add__` has `__radd__` and `__iadd__`.
ARITHMETIC = (
    "add",
    "sub",
    "mul",
    "truediv",
    "floordiv",
    "mod",
    "pow",
    "matmul",
    "and",
    "or",
    "xor",
    "lshift",
    "rshift",
)


class NeedsRealValue(BaseException):
    """Ends an attempt to trace, so that the call can start again with real arguments in place of proxies.

    It is not an `Exception`, so that an `except Exception` in the user's function lets it pass.
    """


R = TypeVar("R")


class ProxyContext:
    """What all the proxies of one attempt to trace share.

    Attributes:
        expressions: What has been computed from the arguments, and the value in each slot.
        is_tracing: Whether the attempt is still running. Afterwards, a proxy that survives just acts as its value.
        input_slots: For each argument of the graph, in order, the slot that its value comes from.
        proxies: Every proxy that has been made. One that is alive after the call has been stored somewhere.
        needs_real: The kinds of argument for which proxies have failed, each with the line at which that happened.
        has_bools: Whether any proxy stands for a Python bool, for which `proxy is True` would be wrong.
        converted_at: The line at which an array's proxy was turned into a real array, or "". What the function did
            with the values after that is not known.
    """

    def __init__(self, tracer: Tracer, leaves: list[Leaf]) -> None:
        self.tracer = tracer
        self.expressions = ArgumentExpressions(leaves)
        self.is_tracing = True
        self.input_slots: list[int] = []
        self.proxies: list[weakref.ref[ArgumentProxy]] = []
        self.needs_real: dict[str, str] = {}
        self.has_bools = False
        self.converted_at = ""

    def add_graph_input(self, slot: int) -> Tensor:
        """Make the value in `slot` an argument of the graph, and return the traced tensor for it."""
        self.input_slots.append(slot)
        traced = self.tracer.add_argument(self.expressions.values[slot], CPU)
        return self.tracer.note_tensor(wrap(traced, CPU))

    def demand_real_values(self, kinds: Kinds) -> NoReturn:
        """End this attempt, and ask that the next one pass the arguments of these kinds as they are."""
        self.needs_real.update(dict.fromkeys(kinds, user_line()))
        raise NeedsRealValue

    def proxy_for(self, slot: int, kinds: Kinds, tensor: Tensor | None = None) -> Any:
        """Return what the function gets for the value in `slot`. `tensor` is that value in the graph, or None."""
        value = self.expressions.values[slot]
        kind = type(value)
        # A bool that comes from ints alone, as in `i > 1`, gets no proxy. It is read below, as a constant is.
        is_bool_from_ints = kind in (bool, np.bool_) and kinds == {"int"}
        if kind in _SCALARS and not is_bool_from_ints:
            self.has_bools |= kind is bool
            return NumberProxy(self, slot, kinds, tensor)
        if kind in _COMPLEX_NUMBERS and kinds != {"int"}:  # so that `1j * t` does not tie the trace to one value of `t`
            return NumberProxy(self, slot, kinds, None)
        if kind in (tuple, list):
            items = []
            for i in range(len(value)):
                item_slot = self.expressions.add(operator.itemgetter(i), [slot], _failure_text(kinds))
                items.append(self.proxy_for(item_slot, kinds))
            return kind(items)
        if trust.is_constant(value):
            return self.read(lambda value: value, [slot], kinds)
        with outside_trace():
            is_array = as_array(value) is not None or (kind is np.ndarray and value.dtype.kind == "c")
        if not is_array:
            self.demand_real_values(kinds)
        return ArgumentProxy.array_proxy_class(self, slot, kinds, tensor)

    def read(self, function: Callable[..., object], slots: list[int], kinds: Kinds) -> Any:
        """Return the real result of `function` on these slots. The trace then fits only calls that give the same."""
        slot = self.expressions.add(function, slots, _failure_text(kinds), fix_value=True)
        return self.expressions.values[slot]

    def slot_of(self, value: Any, kinds: Kinds) -> int:
        """Return a slot that holds an operand: a proxy, a constant, or a tuple, list or slice of those."""
        kind = type(value)
        if issubclass(kind, ArgumentProxy):
            return value._slot if value._context is self else self.expressions.add_constant(value._value)
        if kind in (tuple, list, slice):
            item_slots = [self.slot_of(item, kinds) for item in _items(value)]
            build = slice if kind is slice else lambda *items: kind(items)
            slot = self.expressions.add(build, item_slots, _failure_text(kinds))
            self.expressions.make_optional(slot)
            return slot
        if kind is np.ndarray:  # keep the values that the array has now, in a copy that `out=` cannot write into
            value = value.copy()
            value.flags.writeable = False
        elif not (trust.is_constant(value) or kind is type):
            self.demand_real_values(kinds)
        return self.expressions.add_constant(value)


def _failure_text(kinds: Kinds) -> str:
    """Return the reason to report if what the current line computes from the arguments differs in a later call."""
    return f"{user_line()}: Python reads a value that comes from the {' and '.join(sorted(kinds))} arguments"


def _items(value: Any) -> Any:
    return (value.start, value.stop, value.step) if type(value) is slice else value


def operands_in(value: object) -> Iterator[Any]:
    """Yield the values inside nested tuples, lists and slices."""
    if type(value) in (tuple, list, slice):
        for item in _items(value):
            yield from operands_in(item)
    else:
        yield value


def _without_proxies(value: Any) -> Any:
    """Return `value` with each proxy, also inside tuples, lists and slices, replaced by its real value."""
    kind = type(value)
    if kind is slice:
        return slice(*map(_without_proxies, _items(value)))
    if kind in (tuple, list):
        return kind(map(_without_proxies, value))
    return value._value if issubclass(kind, ArgumentProxy) else value


def is_used_by_minigrad() -> bool:
    """Return whether the code that is using a proxy at this moment is minigrad's own, rather than the user's."""
    frame: Any = sys._getframe(1)
    while True:
        module = str(frame.f_globals.get("__name__"))
        # Skip the proxies' own methods, and the frames of `abc` that `isinstance` goes through.
        if module not in (__name__, "minigrad.capture.array_proxies", "abc"):
            return trust.package_of(module) == "minigrad"
        frame = frame.f_back


def call_on_proxies(
    function: Callable[..., object],
    args: Sequence[object],
    kwargs: dict[str, object] | None = None,
    tensor_version: Any = None,
    is_exact: bool = False,
) -> Any:
    """Return `function(*args, **kwargs)`, where some arguments are proxies. The result is usually a proxy too.

    Args:
        tensor_version: A function of no arguments that computes the same result with tensor ops, or None. It is the
            only way if some operand is a tensor, or has a value only in the graph.
        is_exact: Whether `tensor_version` gives exactly NumPy's result. If so, it is also used for NumPy's arrays,
            because tensor ops fuse with the rest of the graph.
    """
    if kwargs:
        function = partial(_call_with_keywords, function, tuple(kwargs))
        args = (*args, *kwargs.values())
    operands = list(operands_in(args))
    proxies = [x for x in operands if issubclass(type(x), ArgumentProxy)]
    active = [x for x in proxies if x._context.is_tracing]
    if not active:  # these proxies are left over from a trace that has ended
        return function(*_without_proxies(args))
    context = active[0]._context
    kinds = frozenset().union(*(x._kinds for x in active))

    if any(x._slot is None for x in active) or any(isinstance(x, Tensor) for x in operands):
        if not tensor_version:
            context.demand_real_values(kinds)

        def as_graph_only_proxy(x: object) -> object:
            return ArgumentProxy.array_proxy_class(context, None, kinds, x) if isinstance(x, Tensor) else x

        return trees.map(as_graph_only_proxy, tensor_version())

    try:
        slot = context.expressions.add(function, [context.slot_of(x, kinds) for x in args], _failure_text(kinds))
    except Exception:
        # The function may have tried to write into a proxy's read-only array. If the error has some other cause, the
        # real values will raise it again.
        context.demand_real_values(kinds)
    value = context.expressions.values[slot]

    tensor = None
    if is_exact and all(x._follows_numpy for x in proxies) and any(x._value_type is np.ndarray for x in proxies):
        with contextlib.suppress(TypeError, ValueError):  # NumPy has dtypes and options that minigrad lacks
            tensor = tensor_version()
    if tensor is None or (tensor.shape, tensor.dtype) != (value.shape, value.dtype):
        return context.proxy_for(slot, kinds)
    context.expressions.make_optional(slot)  # the graph computes this value, so NumPy need not
    return context.proxy_for(slot, kinds, tensor)


def _call_with_keywords(function: Callable[..., object], names: tuple[str, ...], *values: object) -> object:
    """Call `function` with `values`, of which the last are passed as the keywords `names`."""
    return function(*values[: -len(names)], **dict(zip(names, values[-len(names) :])))


def _array_proxy_as_tensor(value: object) -> object:
    """Return an array's proxy as a tensor, so that its dtype affects the result as in NumPy. Keep any other value."""
    return value.tensor if isinstance(value, Proxy) and not value.is_number else value


def _ufunc_on_tensors(ufunc: np.ufunc, *operands: Any) -> Tensor:
    """Apply minigrad's counterpart of a ufunc, after converting the operands to the dtypes that NumPy would use."""

    def dtype_of(x: Any) -> DType | type:
        if type(_without_proxies(x)) in (int, float):  # given the bare type, NumPy lets the array's dtype decide
            return type(_without_proxies(x))
        return x.tensor.dtype if isinstance(x, Proxy) else np.asarray(_without_proxies(x)).dtype

    if ufunc not in COUNTERPARTS:
        raise TypeError(f"minigrad has no {ufunc.__name__}.")
    dtypes = ufunc.resolve_dtypes((*map(dtype_of, operands), None))
    tensors = [as_tensor(x, as_dtype(dtype)) for x, dtype in zip(operands, dtypes)]
    if ufunc is np.power and type(operands[1]) in (int, float):  # `power` has quicker paths for a literal exponent
        return COUNTERPARTS[ufunc](tensors[0], *operands[1:])
    return COUNTERPARTS[ufunc](*tensors)


class ArgumentProxy(Proxy):
    """The base of the proxies for numbers and for arrays. Its arithmetic operators are attached further down.

    `Proxy`, in `ops/operands.py`, describes `is_number`, `is_index` and `in_dtype`.

    Args:
        context: What the proxies of this attempt to trace share.
        slot: Where the real value is among `context.expressions.values`, or None if it exists only in the graph.
        kinds: The kinds of the arguments that the value was computed from.
        tensor: The same value in the graph, or None if it is not there yet.
    """

    # This is `ArrayProxy`. Its file imports this one, and so has to set the attribute itself.
    array_proxy_class: ClassVar[Callable[..., ArgumentProxy]]

    def __init__(self, context: ProxyContext, slot: int | None, kinds: Kinds, tensor: Tensor | None) -> None:
        self._context = context
        self._slot = slot
        self._kinds = kinds
        self._tensor = tensor
        # The real value in the traced call, and the same value as a NumPy array.
        self._value: Any = None if slot is None else context.expressions.values[slot]
        with outside_trace():
            self._array: Any = None if slot is None else np.asarray(self._value)
        self._value_type = type(self._value) if slot is not None else np.ndarray
        # This is false for the array of another library, such as PyTorch.
        self._follows_numpy = self._value_type is np.ndarray or self._value_type in _SCALARS
        self.is_number = self._value_type in (bool, int, float)
        self.is_index = isinstance(self._value, (int, np.integer)) and kinds == {"int"}
        self.is_complex = self._array is not None and self._array.dtype.kind == "c"
        context.proxies.append(weakref.ref(self))

    @property
    def tensor(self) -> Tensor:  # type: ignore[override]
        """The value as a tensor. While tracing, the first use makes the value an input of the graph."""
        if not self._context.is_tracing and self._slot is not None:
            return as_tensor(self._array)
        if self._tensor is None:
            self._tensor = self._as_graph_input(as_dtype(self._array.dtype))
        return self._tensor

    def in_dtype(self, dtype: DType) -> Tensor:
        if self.is_complex or (not self._context.is_tracing and self._slot is not None):
            return as_tensor(self._value, dtype)
        if self._value_type is int:  # NumPy converts it, so that an int that does not fit raises, as in eager mode
            return astype(self._as_graph_input(float64 if dtype.kind == "f" else dtype), dtype)
        is_half = self._tensor is None and self._array.dtype == np.float16  # no tensor has this dtype
        return astype(self._as_graph_input(dtype) if is_half else self.tensor, dtype)

    def _as_graph_input(self, dtype: DType) -> Tensor:
        """Add the value to the graph's inputs. If need be, NumPy converts it to `dtype` before each replay."""
        slot: Any = self._slot
        expressions = self._context.expressions
        if self._value_type in _SCALARS:
            if self._value_type is int or np.dtype(self._value_type) != dtype:
                slot = expressions.add(dtype.type, [slot], _failure_text(self._kinds))
        elif not (self._follows_numpy and self._value.dtype == dtype):
            slot = expressions.add(
                lambda x: np.asarray(x).astype(dtype, copy=False), [slot], _failure_text(self._kinds)
            )
        return self._context.add_graph_input(slot)

    def _read(self, function: Callable[[Any], R]) -> R:
        """Return `function` of the real value, such as its `str`. The trace then depends on that answer."""
        if self._slot is None:
            return function(self.tensor)
        if not self._context.is_tracing:
            return function(self._value)
        return self._context.read(function, [self._slot], self._kinds)

    def _read_unless_float(self, function: Callable[[Any], R]) -> R:
        """As `_read`, but raise if the user's code reads what comes from a float, which may differ in every call."""
        is_traced_float = "float" in self._kinds and self._context.is_tracing and self._slot is not None
        if is_traced_float and not is_used_by_minigrad():
            raise JitError(
                f"{user_line()}: mg.jit cannot trace reading the value of a float argument, which may differ from "
                "call to call.",
                "Use arithmetic, NumPy's functions and mg.where on it; or name it in static_argnums or "
                "static_argnames, which traces the function once for each value.",
            )
        return self._read(function)

    def _demand_real_value(self) -> NoReturn:
        self._context.demand_real_values(self._kinds)

    def _accepts_operand(self, other: object) -> bool:
        """Return whether the proxy's operators handle `other`. If not, as for a tensor, Python asks `other` instead."""
        kind = type(other)
        is_sequence = kind in (list, tuple) and not self.is_number
        return is_sequence or kind in _SCALARS or issubclass(kind, (ArgumentProxy, np.ndarray, np.generic, complex))

    def __bool__(self) -> bool:
        return self._read_unless_float(bool)

    def __float__(self) -> float:
        return self._read_unless_float(float)

    def __complex__(self) -> complex:
        return self._read_unless_float(complex)

    def __int__(self) -> int:
        return self._read_unless_float(int)

    def __index__(self) -> int:
        return self._read(operator.index)

    def __repr__(self) -> str:
        return self._read(repr)

    def __str__(self) -> str:
        return self._read(str)

    def __format__(self, spec: str) -> str:
        return self._read(lambda value: format(value, spec))

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[object, ...]:
        if self._context.is_tracing:
            self._demand_real_value()
        return self._value.__reduce_ex__(protocol)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: object, **kwargs: object) -> object:
        """NumPy calls this when a ufunc, such as `np.cos`, is given a proxy."""
        if tensors := [x for x in inputs if isinstance(x, Tensor)]:
            return call_ufunc(tensors[0], ufunc, method, *inputs, **kwargs)
        if method == "at" and self._context.is_tracing:  # `np.add.at` would write even into a read-only array
            self._demand_real_value()
        has_counterpart = method == "__call__" and not kwargs and ufunc in COUNTERPARTS
        tensor_version = partial(_ufunc_on_tensors, ufunc, *inputs) if has_counterpart else None
        return call_on_proxies(getattr(ufunc, method), inputs, kwargs, tensor_version, is_exact=has_counterpart)

    def __array_function__(
        self, function: Callable[..., object], types: Collection[type], args: tuple[object, ...], kwargs: dict[str, Any]
    ) -> object:
        """NumPy calls this when any other of its functions, such as `np.median`, is given a proxy."""
        if tensors := [x for x in trees.leaves((args, kwargs)) if isinstance(x, Tensor)]:
            return call_function(tensors[0], function, types, args, kwargs)
        if function in (np.shape, np.ndim, np.size) and self._slot is not None:  # every replay has the same shapes
            return function(*_without_proxies(args), **kwargs)
        if not trust.is_pure(function.__module__, function.__name__) and self._context.is_tracing:
            self._demand_real_value()
        if function in (np.mean, np.std, np.var) and args[0] is self and self._slot is None:
            return getattr(self, function.__name__)(*args[1:], **kwargs)  # the method also averages integers

        def tensor_version() -> object:
            return call_function(self.tensor, function, types, trees.map(_array_proxy_as_tensor, args), kwargs)

        return call_on_proxies(function, args, kwargs, tensor_version)


def _operator(name: str, is_reflected: bool = False) -> Callable[..., object]:
    """Return the method for an operator: for "add", that is `__add__`, or `__radd__` if it `is_reflected`."""
    function = getattr(operator, f"__{name}__")
    ufunc = getattr(np, _UFUNCS.get(name, name))

    def method(self: ArgumentProxy, *other: object) -> object:  # `other` is empty for a unary operator
        if not all(map(self._accepts_operand, other)):
            return NotImplemented
        operands = (*other, self) if is_reflected else (self, *other)
        return call_on_proxies(function, operands, None, partial(_ufunc_on_tensors, ufunc, *operands), is_exact=True)

    return method


for _name in (*ARITHMETIC, "lt", "gt", "le", "ge", "eq", "ne", "neg", "pos", "abs", "invert"):
    setattr(ArgumentProxy, f"__{_name}__", _operator(_name))
for _name in ARITHMETIC:
    setattr(ArgumentProxy, f"__r{_name}__", _operator(_name, is_reflected=True))


def _as_method(function: Callable[..., object]) -> Callable[..., object]:
    return lambda *args: call_on_proxies(function, args)


class NumberProxy(ArgumentProxy):
    """A proxy for a single number of Python's or of NumPy's."""

    __round__ = _as_method(round)
    __floor__ = _as_method(math.floor)
    __ceil__ = _as_method(math.ceil)
    __trunc__ = _as_method(math.trunc)
    __divmod__ = _as_method(divmod)
    __rdivmod__ = _as_method(lambda self, other: divmod(other, self))
    __copy__ = __deepcopy__ = lambda self, *memo: self

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`isinstance` falls back on this, so `isinstance(lr, float)` is true for the proxy of a float."""
        return self._value_type

    def concrete(self) -> Any:
        """Return the real value of an int, for an op that needs it, as for an axis. A float stays a proxy."""
        return self._read(lambda value: value) if self.is_index or not self._context.is_tracing else self

    def __hash__(self) -> int:
        return self._read_unless_float(hash)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self._read_unless_float(lambda value: value), dtype)

    def __getattr__(self, name: str) -> Any:
        if name in ("shape", "dtype", "ndim", "size"):  # minigrad's ops need these, though a Python number has none
            return getattr(self._array if is_used_by_minigrad() else self._value, name)
        if name.startswith("__"):
            raise AttributeError(name)
        return attribute_of(self, name)


def attribute_of(
    proxy: ArgumentProxy, name: str, tensor_version: Callable[..., object] | None = None, is_exact: bool = False
) -> Any:
    """Return `proxy.name`: a proxy for the attribute's value, or for a method, a function that returns such a proxy.

    `tensor_version` and `is_exact` are as in `call_on_proxies`, but here `tensor_version` takes a method's arguments.
    """

    def call_real_method(value: object, /, *args: object, **kwargs: object) -> object:
        return getattr(value, name)(*args, **kwargs)

    def method(*args: object, **kwargs: object) -> object:
        with_arguments = partial(tensor_version, *args, **kwargs) if tensor_version else None
        return call_on_proxies(call_real_method, (proxy, *args), kwargs, with_arguments, is_exact)

    with outside_trace():
        if callable(getattr(proxy._value_type if proxy._slot is None else proxy._value, name)):
            return method
    return call_on_proxies(operator.attrgetter(name), (proxy,), None, tensor_version, is_exact)
