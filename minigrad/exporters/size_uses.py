"""Finding the places where a function's Python makes a decision from the batch size. `onnx_files.py` calls this.

An ONNX file for any batch size is pieced together from traces at a few sizes, such as 2, 3, 8 and 5120. In a trace,
`len(x)` is an ordinary int, so the trace does not show what Python did with it. This function gives the same graph at
all four sizes, and the file would be silently wrong for 7 rows:

    def f(x):
        return x * 2 if len(x) == 7 else x

So the function runs once more at each size, while `len(x)`, `x.shape` and `x.size` return *observed numbers*. These
behave as ints and floats, but they log a `Use` whenever the user's code compares or rounds them, and arithmetic on them
gives observed numbers again. Here the four logs read 2 == 7, 3 == 7, 8 == 7 and 5120 == 7. `first_decision` sees that
the left side passes the right side between two of the sizes, and reports the line. A test such as `len(x) > 0` is
accepted, since its sides only move further apart.
"""

from __future__ import annotations

import builtins
import contextlib
import itertools
import operator
import sys
from collections.abc import Callable, Iterator, Mapping, Sized
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np

from minigrad.core import Tensor
from minigrad.guards import trust

# Python's operators, by the names of their special methods. The result of a smooth operator changes gradually with
# its operands, so it needs no logging. The results of the other two groups jump.
_SMOOTH = ("add", "sub", "mul", "truediv", "pow")
_STEPWISE = ("floordiv", "mod", "and", "or", "xor", "rshift")
_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
# NumPy's functions whose results jump or have a kink, each with the Python operator that it is logged as.
_UFUNCS = dict.fromkeys(["minimum", "maximum", "fmin", "fmax", "less", "less_equal", "greater", "greater_equal"], "lt")
_UFUNCS |= {"equal": "eq", "not_equal": "eq", "remainder": "mod", "fmod": "mod", "floor_divide": "floordiv"}
_ROUNDING_UFUNCS = ("floor", "ceil", "rint", "trunc")


class Use(NamedTuple):
    """One comparison, rounding or slice in which a size took part."""

    line: str  # the user's file and line
    name: str  # the operator, such as "lt" or "floordiv", or else "slice"
    left: float  # the left operand; for a slice, the size of the axis
    right: float  # the right operand; for a slice, the magnitude of its start or stop


# The log of the current run. It is set only inside `observing_size_uses`, and only for the thread that entered it.
_uses: ContextVar[list[Use]] = ContextVar("uses")


class _Observed:
    """A size, or a number computed from a size, which logs its uses. Its binary operators are added below."""

    def _log(self, name: str, left: object, right: object) -> None:
        """Log an operation, if the user's code performed it and both operands are numbers."""
        line = _users_line()
        if line and all(isinstance(x, (int, float, np.number)) for x in (left, right)):
            _uses.get([]).append(Use(line, name, _unobserved(left), _unobserved(right)))

    def _result(self, value: object) -> Any:
        """Return the result of an operation, as an observed number if it goes to the user's code."""
        return _observed(value) if _users_line() else value

    def __bool__(self) -> bool:
        self._log("ne", self, 0)
        return _unobserved(self) != 0

    def __neg__(self) -> Any:
        return self._result(-_unobserved(self))

    def __abs__(self) -> Any:
        self._log("lt", self, 0)
        return self._result(abs(_unobserved(self)))

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: object, **options: object) -> object:
        if ufunc.__name__ in _UFUNCS and len(inputs) == 2:
            self._log(_UFUNCS[ufunc.__name__], *inputs)
        if ufunc.__name__ in _ROUNDING_UFUNCS:
            self._log("floordiv", inputs[0], 1)
        return self._result(getattr(ufunc, method)(*map(_unobserved, inputs), **options))

    def clip(self, low: float | None = None, high: float | None = None, **options: object) -> object:
        """Log both bounds as comparisons, and clip the number. `np.clip` calls this method if its argument has it."""
        self._log("lt", self, low)
        self._log("lt", self, high)
        return self._result(np.clip(_unobserved(self), low, high))


def _binary_operator(name: str, is_reflected: bool) -> Callable[[_Observed, object], object]:
    """Return the special method for an operator: `__add__` for "add", or `__radd__` if `is_reflected`."""

    def method(self: _Observed, other: object) -> object:
        if not isinstance(other, (int, float)):
            return NotImplemented
        left, right = (other, self) if is_reflected else (self, other)
        if name not in _SMOOTH:
            self._log(name, left, right)
        return self._result(getattr(operator, f"__{name}__")(_unobserved(left), _unobserved(right)))

    return method


for _name in (*_SMOOTH, *_STEPWISE, *_COMPARISONS):
    setattr(_Observed, f"__{_name}__", _binary_operator(_name, is_reflected=False))
    if _name not in _COMPARISONS:
        setattr(_Observed, f"__r{_name}__", _binary_operator(_name, is_reflected=True))


class _ObservedInt(_Observed, int):
    """An int that logs its uses."""

    __hash__ = int.__hash__


class _ObservedFloat(_Observed, float):
    """A float that logs its uses."""

    __hash__ = float.__hash__


def _rounding_method(name: str) -> Callable[..., object]:
    """Return a method such as `__int__` that logs the rounding as a floor division by 1.

    An expression such as `int(0.001 * len(x))` jumps as the size grows, just as a floor division does.
    """

    def method(self: _ObservedFloat, *digits: int) -> object:
        self._log("floordiv", self, 1)
        return getattr(float, name)(_unobserved(self), *digits)

    return method


for _name in ("__int__", "__floor__", "__ceil__", "__round__", "__trunc__"):
    setattr(_ObservedFloat, _name, _rounding_method(_name))


def _observed(value: Any) -> Any:
    """Return an int or a float as an observed number, and any other value unchanged."""
    kind: Any = {int: _ObservedInt, float: _ObservedFloat, np.float64: _ObservedFloat}.get(type(value))
    return value if kind is None else kind(value)


def _unobserved(value: Any) -> Any:
    """Return an observed number as an ordinary int or float, without logging, and any other value unchanged."""
    if not isinstance(value, _Observed):
        return value
    return int.__int__(value) if isinstance(value, int) else float.__float__(value)  # type: ignore[arg-type]


def _users_line() -> str:
    """Return "file:line" for the user's code that called into this module, or "" if the call should not be observed.

    Calls from trusted libraries, such as minigrad itself and NumPy, are not observed, nor are calls from other threads.
    """
    if _uses.get(None) is None:
        return ""
    frame: Any = sys._getframe()
    # Skip this module's own frames, and the two frames through which `np.clip` reaches `_Observed.clip`.
    while frame.f_globals is globals() or frame.f_code.co_name in ("_wrapfunc", "clip"):
        frame = frame.f_back
    is_trusted = trust.is_pure(trust.module_of(frame.f_globals))
    return "" if is_trusted else f"{frame.f_code.co_filename}:{frame.f_lineno}"


@contextlib.contextmanager
def observing_size_uses() -> Iterator[list[Use]]:
    """Make tensors give observed numbers as their sizes inside the `with` block, and yield the list of their uses.

    This patches `Tensor.shape`, `Tensor.size` and indexing. It also replaces the built-in `len`, which would convert
    the result of `Tensor.__len__` to an ordinary int.
    """
    original_len = builtins.len
    originals = {name: getattr(Tensor, name) for name in ("shape", "size", "__getitem__")}

    def observed_len(value: Sized) -> int:
        length = original_len(value)
        return _observed(length) if isinstance(value, Tensor) and _users_line() else length

    def shape(x: Tensor) -> tuple[int, ...]:
        sizes = originals["shape"].fget(x)
        return tuple([_observed(size) for size in sizes]) if _users_line() else sizes

    def size(x: Tensor) -> int:
        return _observed(originals["size"].fget(x)) if _users_line() else originals["size"].fget(x)

    def getitem(x: Tensor, key: object) -> Tensor:
        if line := _users_line():
            _uses.get().extend(Use(line, "slice", *pair) for pair in _sizes_and_bounds(originals["shape"].fget(x), key))
        return originals["__getitem__"](x, key)

    def install(new_len: Callable[[Sized], int], members: dict[str, object]) -> None:
        vars(builtins)["len"] = new_len
        for name, member in members.items():
            setattr(Tensor, name, member)

    token = _uses.set([])
    try:
        install(observed_len, {"shape": property(shape), "size": property(size), "__getitem__": getitem})
        yield _uses.get()
    finally:
        _uses.reset(token)
        install(original_len, originals)
        # `Tensor` inherits this method, so remove the copy that `install` has just put on the class itself.
        del Tensor.__getitem__


def _sizes_and_bounds(shape: tuple[int, ...], key: object) -> Iterator[tuple[int, int]]:
    """Yield the size of the axis and the magnitude of the bound, for each integer start or stop of a slice in `key`.

    A slice hides a comparison: `x[:8192]` keeps `min(len(x), 8192)` rows.
    """
    items = [item for item in (key if isinstance(key, tuple) else (key,)) if item is not None]
    # Items after a `...` count their axes from the end.
    ellipsis_at = next((i for i, item in enumerate(items) if item is ...), len(items))
    for i, item in enumerate(items):
        axis = i if i < ellipsis_at else i - len(items)
        if isinstance(item, slice) and -len(shape) <= axis < len(shape):
            yield from ((shape[axis], abs(int(end))) for end in (item.start, item.stop) if isinstance(end, int))


def first_decision(uses_by_size: Mapping[int, list[Use]]) -> Use | None:
    """Return the first use that might have another outcome at an untried batch size, or None if all are safe.

    `uses_by_size` holds the log of one run for each batch size, in increasing order of size. The logs are compared
    entry by entry. An entry is safe if every run reached it, and either its operands were the same in every run, so
    that they do not depend on the batch, or `_holds_at_any_size` accepts it.
    """
    for column in itertools.zip_longest(*uses_by_size.values()):
        uses = [use for use in column if use is not None]
        is_same_place = len(uses) == len(column) and len({use[:2] for use in uses}) == 1
        if not is_same_place or (len(set(uses)) > 1 and not _holds_at_any_size(uses)):
            return uses[-1]
    return None


def _holds_at_any_size(uses: list[Use]) -> bool:
    """Return whether an operation looks safe at every batch size, given its uses at increasing sizes."""
    name = uses[0].name
    # A division is safe if it is always exact, as `x.size // len(x)` is.
    if name in ("floordiv", "mod"):
        return all(use.right and use.left % use.right == 0 for use in uses)
    # A fixed bound that no tried size exceeds would cut a larger batch short, and no trace would show that. So the
    # largest size must exceed the bound, or the bound must grow too, or the axis must not grow at all.
    if name == "slice":
        return uses[-1].left > uses[-1].right or uses[-1].right > uses[0].right or uses[-1].left == uses[0].left
    if name not in _COMPARISONS:
        return False
    # A comparison is safe if its answer never changes, and its two sides never move closer or cross as the size grows.
    gaps = [use.left - use.right for use in uses]
    answers = {getattr(operator, name)(use.left, use.right) for use in uses}
    is_steady = all(abs(a) <= abs(b) and a * b >= 0 for a, b in itertools.pairwise(gaps))
    return is_steady and len(answers) == 1
