"""Stand-ins for the numbers among a jitted function's arguments, and what they share with those for arrays.

Python itself computes with their values, and notes each step, so they follow its rules to the bit. A value enters
the graph where it meets a tensor. Where Python reads one, the trace holds for as long as it would read the same.
"""

from __future__ import annotations

import contextlib
import math
import operator
import sys
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, ClassVar, NoReturn

import numpy as np

from minigrad.capture.argument_expressions import Formulas
from minigrad.capture.arguments import NUMBER_TYPES, as_array
from minigrad.core import CPU, DType, Tensor, as_dtype, float64, outside_trace, trees, wrap
from minigrad.core.errors import JitError, user_line
from minigrad.graph.tracing import Tracer
from minigrad.guards import trust
from minigrad.ops.copies import astype
from minigrad.ops.interop import COUNTERPARTS, call_function, call_ufunc
from minigrad.ops.operands import Proxy, as_tensor

Kinds = frozenset[str]  # of the arguments that a value comes from: "int", "float" or "array"
_SCALARS = NUMBER_TYPES | {bool, np.bool_}
_UFUNCS = {"sub": "subtract", "mul": "multiply", "truediv": "divide", "floordiv": "floor_divide", "pow": "power"}
_UFUNCS |= {"and": "bitwise_and", "or": "bitwise_or", "xor": "bitwise_xor", "lshift": "left_shift", "eq": "equal"}
_UFUNCS |= {"rshift": "right_shift", "lt": "less", "gt": "greater", "le": "less_equal", "ge": "greater_equal"}
_UFUNCS |= {"ne": "not_equal", "neg": "negative", "pos": "positive"}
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
    """It ends a run, which then starts again with the arguments themselves."""


class Inputs:
    """What one run takes from its arguments. Once it is closed, its stand-ins are nothing but their values."""

    def __init__(self, tracer: Tracer, leaves: list[Any]) -> None:
        self.tracer, self.formulas, self.is_open = tracer, Formulas(leaves), True
        self.places: list[int] = []  # for each argument of the graph
        self.proxies: list[weakref.ref[ArgumentProxy]] = []
        self.wants_real: dict[str, str] = {}  # the kinds that no stand-in can serve, each with the line
        self.has_bools = False
        self.looked_at = ""  # the line at which an array's values have gone out of sight

    def feed(self, place: int) -> Tensor:
        self.places.append(place)
        return self.tracer.made(wrap(self.tracer.add_argument(self.formulas.values[place], CPU), CPU))

    def give_up(self, kinds: Kinds) -> NoReturn:
        self.wants_real.update(dict.fromkeys(kinds, user_line()))
        raise NeedsRealValue

    def stand_in(self, place: int, kinds: Kinds, tensor: Tensor | None = None) -> Any:
        kind = type(value := self.formulas.values[place])
        if kind in _SCALARS and not (kind in (bool, np.bool_) and kinds == {"int"}):
            self.has_bools |= kind is bool
            return NumberProxy(self, place, kinds, tensor)
        if kind in (tuple, list):
            rows = (self.formulas.step(operator.itemgetter(i), [place], _why(kinds)) for i in range(len(value)))
            return kind(self.stand_in(row, kinds) for row in rows)
        if trust.is_constant(value):
            return self.read(lambda value: value, [place], kinds)
        with outside_trace():
            is_array = as_array(value) is not None
        if not is_array:
            self.give_up(kinds)
        return ArgumentProxy.for_arrays(self, place, kinds, tensor)

    def read(self, function: Callable[..., Any], places: list[int], kinds: Kinds) -> Any:
        return self.formulas.values[self.formulas.step(function, places, _why(kinds), is_read=True)]

    def place_of(self, value: Any, kinds: Kinds) -> int:
        kind = type(value)
        if issubclass(kind, ArgumentProxy):
            return value._place if value._inputs is self else self.formulas.constant(value._value)
        if kind in (tuple, list, slice):
            items = [self.place_of(item, kinds) for item in _items(value)]
            place = self.formulas.step(slice if kind is slice else lambda *items: kind(items), items, _why(kinds))
            self.formulas.spare(place)
            return place
        if kind is np.ndarray:  # as it is now, and safe from `out=`
            (value := value.copy()).flags.writeable = False
        elif not (trust.is_constant(value) or kind is type):
            self.give_up(kinds)
        return self.formulas.constant(value)


def _why(kinds: Kinds) -> str:
    return f"{user_line()}: Python reads a value that comes from the {' and '.join(sorted(kinds))} arguments"


def _items(value: Any) -> Any:
    return (value.start, value.stop, value.step) if type(value) is slice else value


def operands_in(value: Any) -> Iterator[Any]:
    if type(value) in (tuple, list, slice):
        for item in _items(value):
            yield from operands_in(item)
    else:
        yield value


def _real(value: Any) -> Any:
    if (kind := type(value)) in (tuple, list, slice):
        return slice(*map(_real, _items(value))) if kind is slice else kind(map(_real, value))
    return value._value if issubclass(kind, ArgumentProxy) else value


def is_our_call() -> bool:
    """Whether it is minigrad's own code that is using a stand-in."""
    frame: Any = sys._getframe(1)
    while (module := str(frame.f_globals.get("__name__"))).endswith("proxies") or module == "abc":
        frame = frame.f_back
    return trust.package_of(module) == "minigrad"


def derive(
    function: Callable[..., Any], args: Any, kwargs: Any = None, in_ops: Any = None, is_same_in_ops: bool = False
) -> Any:
    """`function(*args, **kwargs)`, where some are stand-ins. `in_ops()` gives the result in tensor ops.

    That is a must if it rests on a tensor. Otherwise it is used where it is known to be the same, since it fuses.
    """
    if kwargs:
        function, args = partial(_with_keywords, function, tuple(kwargs)), (*args, *kwargs.values())
    operands = list(operands_in(args))
    proxies = [x for x in operands if issubclass(type(x), ArgumentProxy)]
    if not (live := [x for x in proxies if x._inputs.is_open]):
        return function(*_real(args))
    inputs, kinds = live[0]._inputs, frozenset().union(*(x._kinds for x in live))
    if any(x._place is None for x in live) or any(isinstance(x, Tensor) for x in operands):
        out = in_ops() if in_ops else inputs.give_up(kinds)
        return trees.map(
            lambda x: ArgumentProxy.for_arrays(inputs, None, kinds, x) if isinstance(x, Tensor) else x, out
        )
    try:
        place = inputs.formulas.step(function, [inputs.place_of(x, kinds) for x in args], _why(kinds))
    except Exception:  # it may have tried to write. If not, the real values raise the same.
        inputs.give_up(kinds)
    value, tensor = inputs.formulas.values[place], None
    if is_same_in_ops and all(x._is_numpys for x in proxies) and any(x._value_type is np.ndarray for x in proxies):
        with contextlib.suppress(TypeError, ValueError):  # NumPy has more dtypes and options
            tensor = in_ops()
    if tensor is None or (tensor.shape, tensor.dtype) != (value.shape, value.dtype):
        return inputs.stand_in(place, kinds)
    inputs.formulas.spare(place)
    return inputs.stand_in(place, kinds, tensor)


def _with_keywords(function: Callable[..., Any], names: tuple[str, ...], *values: Any) -> Any:
    return function(*values[: -len(names)], **dict(zip(names, values[-len(names) :])))


def as_operand(value: Any) -> Any:
    """An array's stand-in as a tensor, so that its dtype counts as in NumPy."""
    return value.tensor if isinstance(value, Proxy) and not value.is_number else value


def _ufunc_in_ops(ufunc: np.ufunc, *operands: Any) -> Tensor:
    def dtype_of(x: Any) -> Any:
        if type(_real(x)) in (int, float):  # a Python number follows the array's dtype
            return type(_real(x))
        return x.tensor.dtype if isinstance(x, Proxy) else np.asarray(_real(x)).dtype

    if ufunc not in COUNTERPARTS:
        raise TypeError(f"minigrad has no {ufunc.__name__}.")
    dtypes = ufunc.resolve_dtypes((*map(dtype_of, operands), None))
    inputs = [as_tensor(x, as_dtype(dtype)) for x, dtype in zip(operands, dtypes)]
    # A literal exponent keeps its shortcut.
    exponent = operands[1:] if ufunc is np.power and type(operands[1]) in (int, float) else inputs[1:]
    return COUNTERPARTS[ufunc](inputs[0], *exponent)


class ArgumentProxy(Proxy):
    for_arrays: ClassVar[Callable[..., ArgumentProxy]]

    def __init__(self, inputs: Inputs, place: int | None, kinds: Kinds, tensor: Tensor | None) -> None:
        self._inputs, self._place, self._kinds, self._tensor = inputs, place, kinds, tensor
        self._value: Any = None if place is None else inputs.formulas.values[place]
        with outside_trace():
            self._array: Any = None if place is None else np.asarray(self._value)
        self._value_type = type(self._value) if place is not None else np.ndarray
        self._is_numpys = self._value_type is np.ndarray or self._value_type in _SCALARS
        self.is_number = self._value_type in (bool, int, float)
        self.is_index = isinstance(self._value, (int, np.integer)) and kinds == {"int"}
        inputs.proxies.append(weakref.ref(self))

    @property
    def tensor(self) -> Tensor:  # type: ignore[override]
        if not self._inputs.is_open and self._place is not None:
            return as_tensor(self._array)
        if self._tensor is None:
            self._tensor = self._converted(as_dtype(self._array.dtype))
        return self._tensor

    def in_dtype(self, dtype: DType) -> Tensor:
        if not self._inputs.is_open and self._place is not None:
            return as_tensor(self._value, dtype)
        if self._value_type is int:  # so that one that does not fit raises, as in eager mode
            return astype(self._converted(float64 if dtype.kind == "f" else dtype), dtype)
        is_half = self._tensor is None and self._array.dtype == np.float16
        return astype(self._converted(dtype) if is_half else self.tensor, dtype)

    def _converted(self, dtype: DType) -> Tensor:
        place: Any = self._place
        if self._value_type in _SCALARS and (self._value_type is int or np.dtype(self._value_type) != dtype):
            place = self._inputs.formulas.step(dtype.type, [place], _why(self._kinds))
        elif self._value_type not in _SCALARS and not (self._is_numpys and self._value.dtype == dtype):
            place = self._inputs.formulas.step(
                lambda x: np.asarray(x).astype(dtype, copy=False), [place], _why(self._kinds)
            )
        return self._inputs.feed(place)

    def _read(self, function: Callable[..., Any]) -> Any:
        if self._place is None:
            return function(self.tensor)
        if not self._inputs.is_open:
            return function(self._value)
        return self._inputs.read(function, [self._place], self._kinds)

    def _number(self, function: Callable[..., Any]) -> Any:
        if "float" in self._kinds and self._inputs.is_open and self._place is not None and not is_our_call():
            raise JitError(
                f"{user_line()}: mg.jit cannot trace reading the value of a float argument, which may differ from "
                "call to call.",
                "Use arithmetic, NumPy's functions and mg.where on it; or name it in static_argnums or "
                "static_argnames, which records once for each value.",
            )
        return self._read(function)

    def _unsupported(self, *args: object, **kwargs: object) -> NoReturn:
        self._inputs.give_up(self._kinds)

    def _takes(self, other: Any) -> bool:
        kind = type(other)
        is_sequence = kind in (list, tuple) and not self.is_number
        return is_sequence or kind in _SCALARS or issubclass(kind, (ArgumentProxy, np.ndarray, np.generic, complex))

    def __bool__(self) -> bool:
        return self._number(bool)

    def __float__(self) -> float:
        return self._number(float)

    def __int__(self) -> int:
        return self._number(int)

    def __index__(self) -> int:
        return self._read(operator.index)

    def __repr__(self) -> str:
        return self._read(repr)

    def __str__(self) -> str:
        return self._read(str)

    def __format__(self, spec: str) -> str:
        return self._read(lambda value: format(value, spec))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._unsupported() if self._inputs.is_open else self._value.__reduce_ex__(protocol)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        if tensors := [x for x in inputs if isinstance(x, Tensor)]:
            return call_ufunc(tensors[0], ufunc, method, *inputs, **kwargs)
        if method == "at" and self._inputs.is_open:  # it would write even into what is read-only
            self._unsupported()
        is_plain = method == "__call__" and not kwargs and ufunc in COUNTERPARTS
        in_ops = partial(_ufunc_in_ops, ufunc, *inputs) if is_plain else None
        return derive(getattr(ufunc, method), inputs, kwargs, in_ops, is_plain)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if tensors := [x for x in trees.leaves((args, kwargs)) if isinstance(x, Tensor)]:
            return call_function(tensors[0], function, types, args, kwargs)
        if function in (np.shape, np.ndim, np.size) and self._place is not None:
            return function(*_real(args), **kwargs)
        if not trust.is_pure(function.__module__, function.__name__) and self._inputs.is_open:
            self._unsupported()
        if function in (np.mean, np.std, np.var) and args[0] is self and self._place is None:
            return getattr(self, function.__name__)(*args[1:], **kwargs)

        def in_ops() -> Any:
            return call_function(self.tensor, function, types, trees.map(as_operand, args), kwargs)

        return derive(function, args, kwargs, in_ops)


def _operator(name: str, is_reflected: bool = False) -> Callable[..., Any]:
    function, ufunc = getattr(operator, f"__{name}__"), getattr(np, _UFUNCS.get(name, name))

    def method(self: ArgumentProxy, *other: Any) -> Any:
        if not all(map(self._takes, other)):
            return NotImplemented
        operands = (*other, self) if is_reflected else (self, *other)
        return derive(function, operands, None, partial(_ufunc_in_ops, ufunc, *operands), True)

    return method


for _name in (*ARITHMETIC, "lt", "gt", "le", "ge", "eq", "ne", "neg", "pos", "abs", "invert"):
    setattr(ArgumentProxy, f"__{_name}__", _operator(_name))
for _name in ARITHMETIC:
    setattr(ArgumentProxy, f"__r{_name}__", _operator(_name, is_reflected=True))


def _method(function: Any) -> Callable[..., Any]:
    return lambda *args: derive(function, args)


class NumberProxy(ArgumentProxy):
    __round__, __floor__, __ceil__, __trunc__ = map(_method, (round, math.floor, math.ceil, math.trunc))
    __divmod__, __rdivmod__ = _method(divmod), _method(lambda self, other: divmod(other, self))
    __copy__ = __deepcopy__ = lambda self, *memo: self

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._value_type

    def settled(self) -> Any:
        return self._read(lambda value: value) if self.is_index or not self._inputs.is_open else self

    def __hash__(self) -> int:
        return self._number(hash)

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.asarray(self._number(lambda value: value), dtype)

    def __getattr__(self, name: str) -> Any:
        if name in ("shape", "dtype", "ndim", "size"):
            return getattr(self._array if is_our_call() else self._value, name)
        if name.startswith("__"):
            raise AttributeError(name)
        return attribute_of(self, name)


def attribute_of(proxy: ArgumentProxy, name: str, in_ops: Any = None, is_same_in_ops: bool = False) -> Any:
    """`in_ops` takes a method's arguments."""

    def method(*args: Any, **kwargs: Any) -> Any:
        ops = in_ops and partial(in_ops, *args, **kwargs)
        return derive(lambda x, *a, **k: getattr(x, name)(*a, **k), (proxy, *args), kwargs, ops, is_same_in_ops)

    with outside_trace():
        if callable(getattr(proxy._value_type if proxy._place is None else proxy._value, name)):
            return method
    return derive(operator.attrgetter(name), (proxy,), None, in_ops, is_same_in_ops)
