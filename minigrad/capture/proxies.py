"""Stand-ins for the floats and arrays among a jitted function's arguments.

Among themselves they follow Python's and NumPy's rules, so `lr * 0.1` stays a double and `x / 255`
stays a plain array, just as in the plain function.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import numpy as np

from minigrad.core import Tensor, float32, float64, trees
from minigrad.core.errors import JitError, user_line
from minigrad.ops.interop import COUNTERPARTS, call_function
from minigrad.ops.operands import Proxy, as_tensor

_METHODS = (
    "all any argmax argmin argsort astype clip copy flatten max mean min ravel reshape squeeze std sum swapaxes "
    "transpose var"
)


def _refuse(action: str) -> NoReturn:
    raise JitError(
        f"{user_line()}: mg.jit cannot record {action}. Floats and arrays among the arguments are run-time inputs, "
        "whose values differ from call to call.",
        "Use arithmetic and minigrad's functions on them (mg.where, not `if`; a tensor to index into), or do this "
        "outside the function.",
    )


def _unwrapped(value: Any) -> Any:
    return value.tensor if isinstance(value, ArgumentProxy) and not value.is_number else value


def _apply(ufunc: np.ufunc, *operands: Any) -> Any:
    op = COUNTERPARTS[ufunc]
    if any(isinstance(x, Tensor) for x in operands):
        return op(*operands)
    is_number = [x.is_number if isinstance(x, ArgumentProxy) else type(x) in (bool, int, float) for x in operands]
    kinds: list[Any] = [x.dtype if isinstance(x, ArgumentProxy) else np.asarray(x).dtype for x in operands]
    if not all(is_number):  # a Python number follows the array's dtype
        kinds = [{"f": float, "i": int}.get(d.kind, d) if weak else d for d, weak in zip(kinds, is_number)]
    dtypes = ufunc.resolve_dtypes((*kinds, None))
    inputs = [as_tensor(x, float32 if dtype == np.float16 else dtype) for x, dtype in zip(operands, dtypes)]
    # A literal exponent keeps its shortcut.
    exponent = operands[1:] if ufunc is np.power and type(operands[1]) in (int, float) else inputs[1:]
    return ArgumentProxy(op(inputs[0], *exponent), all(is_number))


def _operator(ufunc: np.ufunc) -> Callable[..., Any]:
    return lambda *operands: _apply(ufunc, *operands)


def _both_ways(ufunc: np.ufunc) -> tuple[Callable[..., Any], Callable[..., Any]]:
    return _operator(ufunc), lambda self, other: _apply(ufunc, other, self)


def _in_place(ufunc: np.ufunc) -> Callable[..., Any]:
    def update(self: ArgumentProxy, other: Any) -> Any:
        return _apply(ufunc, self, other) if self.is_number or not self.ndim else self._write()

    return update


class ArgumentProxy(Proxy):
    def __init__(self, tensor: Tensor, is_number: bool) -> None:
        self.tensor, self.is_number = tensor, is_number
        self.shape, self.dtype, self.ndim, self.size = tensor.shape, tensor.dtype, tensor.ndim, tensor.size

    def _read(self, *args: object, **kwargs: object) -> NoReturn:
        _refuse("reading an argument's value")

    def _write(self, *args: object) -> NoReturn:
        _refuse("changing an array in place (write x = x + y, or pass a tensor)")

    __bool__ = __float__ = __int__ = __round__ = __array__ = item = tolist = _read
    __setitem__ = _write
    __add__, __radd__ = _both_ways(np.add)
    __sub__, __rsub__ = _both_ways(np.subtract)
    __mul__, __rmul__ = _both_ways(np.multiply)
    __truediv__, __rtruediv__ = _both_ways(np.divide)
    __floordiv__, __rfloordiv__ = _both_ways(np.floor_divide)
    __mod__, __rmod__ = _both_ways(np.remainder)
    __pow__, __rpow__ = _both_ways(np.power)
    __matmul__, __rmatmul__ = _both_ways(np.matmul)
    __and__, __rand__ = _both_ways(np.bitwise_and)
    __or__, __ror__ = _both_ways(np.bitwise_or)
    __xor__, __rxor__ = _both_ways(np.bitwise_xor)
    __lt__, __gt__ = _both_ways(np.less)
    __le__, __ge__ = _both_ways(np.less_equal)
    __neg__, __abs__, __invert__ = _operator(np.negative), _operator(np.abs), _operator(np.invert)
    __iadd__, __isub__ = _in_place(np.add), _in_place(np.subtract)
    __imul__, __itruediv__ = _in_place(np.multiply), _in_place(np.divide)
    __ifloordiv__, __imod__, __ipow__ = _in_place(np.floor_divide), _in_place(np.remainder), _in_place(np.power)

    def __eq__(self, other: Any) -> Any:
        return other is not None and not isinstance(other, str) and _apply(np.equal, self, other)

    def __ne__(self, other: Any) -> Any:
        return other is None or isinstance(other, str) or _apply(np.not_equal, self, other)

    def __hash__(self) -> int:
        self._read()

    def __len__(self) -> int:
        return len(self.tensor)

    def __iter__(self) -> Iterator[ArgumentProxy]:
        return (self[i] for i in range(len(self)))

    def __getitem__(self, key: Any) -> ArgumentProxy:
        return ArgumentProxy(self.tensor[key], False)

    def __repr__(self) -> str:
        return "<float argument of mg.jit>" if self.is_number else f"<array argument of mg.jit, shape {self.shape}>"

    def __format__(self, spec: str) -> str:
        return self._read() if spec else repr(self)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(float if self.is_number else np.ndarray, name):
            raise AttributeError(f"'{'float' if self.is_number else 'numpy.ndarray'}' has no attribute '{name}'")
        if name in ("T", "mT"):
            return ArgumentProxy(getattr(self.tensor, name), False)
        if name not in _METHODS.split():
            _refuse(f".{name} on an argument")
        averages_integers = name in ("mean", "std", "var") and self.dtype.kind != "f"
        method = getattr(self.tensor.astype(float64) if averages_integers else self.tensor, name)
        return lambda *args, **kwargs: ArgumentProxy(method(*args, **kwargs), False)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        if method != "__call__" or kwargs or ufunc not in COUNTERPARTS:
            _refuse(f"this call of np.{ufunc.__name__}")
        out = _apply(ufunc, *inputs)
        return ArgumentProxy(out.tensor, False) if isinstance(out, ArgumentProxy) else out

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if any(isinstance(x, Tensor) for x in trees.leaves((args, kwargs))):
            return call_function(self.tensor, function, types, args, kwargs)
        if function.__name__ in ("mean", "std", "var") and args[0] is self:
            return getattr(self, function.__name__)(*args[1:], **kwargs)
        out = call_function(self.tensor, function, types, trees.map(_unwrapped, args), kwargs)
        return ArgumentProxy(out, False) if isinstance(out, Tensor) else out
