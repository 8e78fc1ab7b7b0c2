"""Stand-ins for the arrays among a jitted function's arguments.

Views and arithmetic go into the graph, where they fuse. NumPy does the rest, before each replay.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from minigrad.capture.proxies import ARITHMETIC, ArgumentProxy, attribute_of, derive, is_our_call, operands_in
from minigrad.core import Tensor, float64, outside_trace
from minigrad.core.errors import user_line

_SAME_IN_OPS = {"T", "mT", "astype", "copy", "flatten", "ravel", "reshape", "squeeze", "swapaxes", "transpose"}
_IN_OPS = _SAME_IN_OPS | {
    "all",
    "any",
    "argmax",
    "argmin",
    "argsort",
    "clip",
    "max",
    "mean",
    "min",
    "std",
    "sum",
    "var",
}
_BEYOND_VALUES = {"base", "ctypes", "data", "dump", "flags", "flat", "resize", "setflags", "strides", "tofile"}
# Of other libraries' arrays, these are known to change nothing and to draw nothing.
_PURE_ELSEWHERE = _IN_OPS | {"values", "to_numpy", "numpy", "detach", "cpu", "float", "double", "long", "view", "size"}


class ArrayProxy(ArgumentProxy):
    """One that has been indexed with a tensor has no value in Python, only in the graph."""

    __hash__ = None  # type: ignore[assignment]

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        if isinstance(self._value, np.ndarray) and self._place is not None:  # so that no step can write
            self._value = self._inputs.formulas.values[self._place] = self._value.view()
            self._value.flags.writeable = False

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return ArrayProxy if is_our_call() else self._value_type

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if name in ("shape", "dtype", "ndim") or (name == "size" and (self._is_numpys or is_our_call())):
            array = self.tensor if self._place is None else self._array if is_our_call() else self._value
            with outside_trace():
                return getattr(array, name)
        with outside_trace():  # a missing one raises
            getattr(self._value_type if self._place is None else self._value, name)
        if self._inputs.is_open and (name in _BEYOND_VALUES or not (self._is_numpys or name in _PURE_ELSEWHERE)):
            self._unsupported()
        return attribute_of(self, name, partial(self._in_ops, name) if name in _IN_OPS else None, name in _SAME_IN_OPS)

    def _in_ops(self, name: str, /, *args: Any, **kwargs: Any) -> Tensor:
        averages_integers = name in ("mean", "std", "var") and self.dtype.kind != "f"
        member = getattr(self.tensor.astype(float64) if averages_integers else self.tensor, name)
        return member(*args, **kwargs) if callable(member) else member

    def __getitem__(self, key: Any) -> Any:
        is_basic = all(type(x) in (int, type(None), type(...)) for x in operands_in(key)) and type(key) is not list
        return derive(operator.getitem, (self, key), None, lambda: self.tensor[key], is_basic)

    def __len__(self) -> int:
        return len(self.tensor if self._place is None else self._array)

    def __iter__(self) -> Iterator[Any]:
        if not self._is_numpys:  # a DataFrame yields its columns' names
            return self._unsupported() if self._inputs.is_open else iter(self._value)
        return (self[i] for i in range(len(self)))

    def __contains__(self, item: Any) -> bool:
        return bool(derive(operator.contains, (self, item)))

    def __copy__(self, *memo: Any) -> Any:
        return self.copy()

    __deepcopy__ = __copy__

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        if self._place is None:
            return np.asarray(self.tensor, dtype)
        if self._inputs.is_open:
            self._inputs.looked_at = user_line()
        return np.array(self._value, dtype, copy=copy)

    def __setitem__(self, key: Any, value: Any) -> None:
        self._unsupported() if self._inputs.is_open else self._value.__setitem__(key, value)


def _in_place(name: str) -> Callable[..., Any]:
    def update(self: ArrayProxy, other: Any) -> Any:
        if self._place is None and not self.ndim:  # NumPy has a number here
            return NotImplemented
        return self._unsupported() if self._inputs.is_open else getattr(operator, name)(self._value, other)

    return update


for _name in ARITHMETIC:
    setattr(ArrayProxy, f"__i{_name}__", _in_place(f"i{_name}"))
ArgumentProxy.for_arrays = ArrayProxy
