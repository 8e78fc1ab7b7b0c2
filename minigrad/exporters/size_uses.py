"""Finding where a function's Python decides something by the batch size.

Python sees plain sizes, so a file with a free batch size comes from traces at a few of them. Those cannot show what
`min(len(x), 8192)` or `if len(x) == 7` does at the others. So the function runs once more at each size, with sizes
that note each comparison and each division that they take part in.
"""

from __future__ import annotations

import builtins
import contextlib
import itertools
import operator
import sys
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np

from minigrad.core import Tensor
from minigrad.guards import trust

_SMOOTH = ("add", "sub", "mul", "truediv", "pow")
_STEPWISE = ("floordiv", "mod", "and", "or", "xor", "rshift")
_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
# What NumPy's functions that are not smooth come down to.
_UFUNCS = dict.fromkeys(["minimum", "maximum", "fmin", "fmax", "less", "less_equal", "greater", "greater_equal"], "lt")
_UFUNCS |= {"equal": "eq", "not_equal": "eq", "remainder": "mod", "fmod": "mod", "floor_divide": "floordiv"}
_ROUNDING_UFUNCS = ("floor", "ceil", "rint", "trunc")


class Use(NamedTuple):
    """An operation whose result does not follow its operands smoothly."""

    line: str
    name: str
    left: float
    right: float


_uses: ContextVar[list[Use]] = ContextVar("uses")


class _Noting:
    """A size, or a number that has been computed from one."""

    def _note(self, name: str, left: Any, right: Any) -> None:
        if (line := _users_line()) and all(isinstance(x, (int, float, np.number)) for x in (left, right)):
            _uses.get([]).append(Use(line, name, _plain(left), _plain(right)))

    def _result(self, value: Any) -> Any:
        return _noting(value) if _users_line() else value

    def __bool__(self) -> bool:
        self._note("ne", self, 0)
        return _plain(self) != 0

    def __neg__(self) -> Any:
        return self._result(-_plain(self))

    def __abs__(self) -> Any:
        self._note("lt", self, 0)
        return self._result(abs(_plain(self)))

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if ufunc.__name__ in _UFUNCS and len(inputs) == 2:
            self._note(_UFUNCS[ufunc.__name__], *inputs)
        if ufunc.__name__ in _ROUNDING_UFUNCS:
            self._note("floordiv", inputs[0], 1)
        return self._result(getattr(ufunc, method)(*map(_plain, inputs), **options))

    def clip(self, low: Any = None, high: Any = None, **options: Any) -> Any:
        """`np.clip` looks for this method."""
        self._note("lt", self, low)
        self._note("lt", self, high)
        return self._result(np.clip(_plain(self), low, high))


def _method(name: str, is_reflected: bool) -> Callable[[Any, Any], Any]:
    def method(self: _Noting, other: Any) -> Any:
        if not isinstance(other, (int, float)):
            return NotImplemented
        left, right = (other, self) if is_reflected else (self, other)
        if name not in _SMOOTH:
            self._note(name, left, right)
        return self._result(getattr(operator, f"__{name}__")(_plain(left), _plain(right)))

    return method


for _name in (*_SMOOTH, *_STEPWISE, *_COMPARISONS):
    setattr(_Noting, f"__{_name}__", _method(_name, is_reflected=False))
    if _name not in _COMPARISONS:
        setattr(_Noting, f"__r{_name}__", _method(_name, is_reflected=True))


class _Int(_Noting, int):
    __hash__ = int.__hash__


class _Float(_Noting, float):
    __hash__ = float.__hash__


def _rounding(name: str) -> Callable[..., Any]:
    """`int(0.001 * len(x))` moves in steps, as a floor division does."""

    def method(self: _Float, *digits: int) -> Any:
        self._note("floordiv", self, 1)
        return getattr(float, name)(_plain(self), *digits)

    return method


for _name in ("__int__", "__floor__", "__ceil__", "__round__", "__trunc__"):
    setattr(_Float, _name, _rounding(_name))


def _noting(value: Any) -> Any:
    kind: Any = {int: _Int, float: _Float, np.float64: _Float}.get(type(value))
    return value if kind is None else kind(value)


def _plain(value: Any) -> Any:
    if not isinstance(value, _Noting):
        return value
    return int.__int__(value) if isinstance(value, int) else float.__float__(value)  # type: ignore[arg-type]


def _users_line() -> str:
    """The line that called into this file, unless that is a trusted library's, or another thread's."""
    if _uses.get(None) is None:
        return ""
    frame: Any = sys._getframe()
    while frame.f_globals is globals() or frame.f_code.co_name in ("_wrapfunc", "clip"):  # NumPy's way to `clip`
        frame = frame.f_back
    is_trusted = trust.is_pure(trust.module_of(frame.f_globals))
    return "" if is_trusted else f"{frame.f_code.co_filename}:{frame.f_lineno}"


@contextlib.contextmanager
def noting_uses() -> Iterator[list[Use]]:
    """In this block, the user's code gets sizes that note their uses.

    Python's `len` turns whatever it is given into a plain `int`, so it has to be replaced too.
    """
    real_len, real = builtins.len, {name: getattr(Tensor, name) for name in ("shape", "size", "__getitem__")}

    def noting_len(value: Any) -> int:
        length = real_len(value)
        return _noting(length) if isinstance(value, Tensor) and _users_line() else length

    def shape(x: Tensor) -> tuple[int, ...]:
        sizes = real["shape"].fget(x)
        return tuple([_noting(size) for size in sizes]) if _users_line() else sizes

    def size(x: Tensor) -> int:
        return _noting(real["size"].fget(x)) if _users_line() else real["size"].fget(x)

    def getitem(x: Tensor, key: Any) -> Tensor:
        if line := _users_line():
            _uses.get().extend(Use(line, "slice", *pair) for pair in _sizes_and_bounds(real["shape"].fget(x), key))
        return real["__getitem__"](x, key)

    def install(new_len: Any, members: dict[str, Any]) -> None:
        vars(builtins)["len"] = new_len
        for name, member in members.items():
            setattr(Tensor, name, member)

    token = _uses.set([])
    try:
        install(noting_len, {"shape": property(shape), "size": property(size), "__getitem__": getitem})
        yield _uses.get()
    finally:
        _uses.reset(token)
        install(real_len, real)
        del Tensor.__getitem__  # it inherits that one


def _sizes_and_bounds(shape: tuple[int, ...], key: Any) -> Iterator[tuple[int, int]]:
    """For each end of a slice in `key`: the size of its axis, and how far along that the end lies."""
    items = [item for item in (key if isinstance(key, tuple) else (key,)) if item is not None]
    gap = next((i for i, item in enumerate(items) if item is ...), len(items))
    for i, item in enumerate(items):
        axis = i if i < gap else i - len(items)
        if isinstance(item, slice) and -len(shape) <= axis < len(shape):
            yield from ((shape[axis], abs(int(end))) for end in (item.start, item.stop) if isinstance(end, int))


def first_decision(uses_by_size: Mapping[int, list[Use]]) -> Use | None:
    """The first use that may come out in another way at a size that has not been tried. The sizes rise."""
    for column in itertools.zip_longest(*uses_by_size.values()):
        uses = [use for use in column if use is not None]
        is_same_place = len(uses) == len(column) and len({use[:2] for use in uses}) == 1
        if not is_same_place or (len(set(uses)) > 1 and not _holds_at_any_size(uses)):
            return uses[-1]
    return None


def _holds_at_any_size(uses: list[Use]) -> bool:
    name = uses[0].name
    if name in ("floordiv", "mod"):  # as in `x.size // len(x)`
        return all(use.right and use.left % use.right == 0 for use in uses)
    if name == "slice":  # an end that no size has passed would cut a larger batch short, unseen
        return uses[-1].left > uses[-1].right or uses[-1].right > uses[0].right or uses[-1].left == uses[0].left
    if name not in _COMPARISONS:
        return False
    # The two sides must be equal at every size, or draw further apart as it grows.
    gaps = [use.left - use.right for use in uses]
    answers = {getattr(operator, name)(use.left, use.right) for use in uses}
    is_steady = all(abs(a) <= abs(b) and a * b >= 0 for a, b in itertools.pairwise(gaps))
    return is_steady and len(answers) == 1
