"""The proxy that a traced function gets in place of an array argument. `proxies.py` explains proxies.

The function may treat the proxy as the array that it stands for. Where minigrad has an op that gives the same result
as NumPy, as for views and arithmetic, that op goes into the graph, and fuses with its neighbours. Anything else is
left to NumPy, which computes it again before each replay. For example, in

    def step(pixels):
        return model(pixels.reshape(-1, 784) / 255) * np.median(pixels)

the reshape and the division become a part of the compiled code, and `np.median` runs before each replay.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from minigrad.capture.proxies import (
    ARITHMETIC,
    ArgumentProxy,
    attribute_of,
    call_on_proxies,
    is_used_by_minigrad,
    operands_in,
)
from minigrad.core import Tensor, float64, outside_trace
from minigrad.core.dtypes import DTypeLike
from minigrad.core.errors import user_line

# For these methods and attributes, a tensor gives exactly what a NumPy array does.
_EXACT_ON_TENSORS = {"T", "mT", "astype", "copy", "flatten", "ravel", "reshape", "squeeze", "swapaxes", "transpose"}
# A tensor has these too. Those that may not be exact are used only on a proxy whose value exists only in the graph.
_ON_TENSORS = _EXACT_ON_TENSORS | {"all", "any", "argmax", "argmin", "argsort", "clip"}
_ON_TENSORS |= {"max", "mean", "min", "std", "sum", "var"}
# These concern an array's memory rather than its values, so a function that uses them must get the real array.
_NEED_THE_REAL_ARRAY = {"base", "ctypes", "data", "dump", "flags", "flat", "resize", "setflags", "strides", "tofile"}
# On the arrays of other libraries, only these are known to change nothing and to draw no random numbers.
_PURE_IN_OTHER_LIBRARIES = _ON_TENSORS | {"values", "to_numpy", "numpy", "detach", "cpu"}
_PURE_IN_OTHER_LIBRARIES |= {"float", "double", "long", "view", "size"}


class ArrayProxy(ArgumentProxy):
    """A proxy for an array of NumPy's or of another known library, or for an array that is computed from proxies.

    `_value` is the real array, and `_slot` is its index among the values that the trace keeps. `_array` is `_value`
    converted to NumPy. If the real array belongs to another library, such as PyTorch, `_follows_numpy` is false.
    Indexing a proxy with a tensor gives a proxy whose value exists only in the graph, and whose `_slot` is None.

    Where a proxy will not do, `_demand_real_value` raises. `mg.jit` then traces again, and passes the real array.
    """

    __hash__ = None  # type: ignore[assignment]

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        if isinstance(self._value, np.ndarray) and self._slot is not None:
            # Work on a read-only view, so that a write raises, and does not change the caller's array unnoticed.
            self._value = self._context.expressions.values[self._slot] = self._value.view()
            self._value.flags.writeable = False

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`isinstance` falls back on this, so the user's code takes the proxy for a real array."""
        return ArrayProxy if is_used_by_minigrad() else self._value_type

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        # In PyTorch `size` is a method, so the user's code gets it as any other method, further down.
        if name in ("shape", "dtype", "ndim") or (name == "size" and (self._follows_numpy or is_used_by_minigrad())):
            if self._slot is None:
                array = self.tensor
            else:
                array = self._array if is_used_by_minigrad() else self._value
            with outside_trace():
                return getattr(array, name)
        with outside_trace():  # this raises AttributeError if the real array has no such attribute
            getattr(self._value_type if self._slot is None else self._value, name)
        is_pure = self._follows_numpy or name in _PURE_IN_OTHER_LIBRARIES
        if self._context.is_tracing and (name in _NEED_THE_REAL_ARRAY or not is_pure):
            self._demand_real_value()
        tensor_version = partial(self._on_tensor, name) if name in _ON_TENSORS else None
        return attribute_of(self, name, tensor_version, name in _EXACT_ON_TENSORS)

    def _on_tensor(self, name: str, /, *args: object, **kwargs: object) -> Tensor:
        """Return the attribute `name` of the proxy's tensor, or the result of calling it if it is a method."""
        averages_integers = name in ("mean", "std", "var") and self.dtype.kind != "f"  # NumPy does that in float64
        member = getattr(self.tensor.astype(float64) if averages_integers else self.tensor, name)
        return member(*args, **kwargs) if callable(member) else member

    def __getitem__(self, key: Any) -> Any:
        # Basic indexing, by fixed ints and slices, is a view, and so is exact on a tensor.
        is_basic = all(type(x) in (int, type(None), type(...)) for x in operands_in(key)) and type(key) is not list
        return call_on_proxies(operator.getitem, (self, key), None, lambda: self.tensor[key], is_basic)

    def __len__(self) -> int:
        return len(self.tensor if self._slot is None else self._array)

    def __iter__(self) -> Iterator[Any]:
        if self._follows_numpy:
            return (self[i] for i in range(len(self)))
        if self._context.is_tracing:  # another library's array may not yield its rows: a DataFrame yields names
            self._demand_real_value()
        return iter(self._value)

    def __contains__(self, item: object) -> bool:
        return bool(call_on_proxies(operator.contains, (self, item)))

    def __copy__(self, *memo: object) -> Any:
        return self.copy()

    __deepcopy__ = __copy__

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        if self._slot is None:
            return np.asarray(self.tensor, dtype)
        if self._context.is_tracing:
            self._context.converted_at = user_line()
        return np.array(self._value, dtype, copy=copy)

    def __setitem__(self, key: object, value: object) -> None:
        if self._context.is_tracing:
            self._demand_real_value()
        self._value.__setitem__(key, value)


def _in_place_operator(name: str) -> Callable[..., object]:
    """Return the method for an operator such as `+=`, whose `name` is "iadd". A write needs the real array."""

    def method(self: ArrayProxy, other: object) -> object:
        if self._slot is None and not self.ndim:  # NumPy would have a number here, for which `a += b` is `a = a + b`
            return NotImplemented
        if self._context.is_tracing:
            self._demand_real_value()
        return getattr(operator, name)(self._value, other)

    return method


for _name in ARITHMETIC:
    setattr(ArrayProxy, f"__i{_name}__", _in_place_operator(f"i{_name}"))
ArgumentProxy.array_proxy_class = ArrayProxy
