"""Guards: telling in about a microsecond whether many watches all still hold."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from operator import call, is_
from types import CodeType, FunctionType
from typing import Any

from minigrad.core import Tensor, count_changes
from minigrad.watching.watches import MISSING, Role, Watch, last_key

MOST_TERMS = 500


class _Group:
    """Most watches hold by identity. If it `is_hot`, those are written out as one expression, which is the quickest."""

    def __init__(self, watches: list[Watch], is_hot: bool) -> None:
        self._quick = [w for w in watches if w.role is Role.VARIABLE or (type(w.value) is int and w.value <= 256)]
        self._others = list(filter({*watches}.difference(self._quick).__contains__, watches))
        self._is_hot = is_hot and len(self._quick) <= MOST_TERMS
        self._are_same = self._test_for([watch.value for watch in self._quick])

    def _test_for(self, values: list[Any]) -> Callable[[], bool]:
        reads = [watch.read for watch in self._quick]
        if not self._is_hot:
            return lambda: all(map(is_, map(call, reads), values))
        names: dict[str, Any] = {}
        terms = [_term(i, read, value, names) for i, (read, value) in enumerate(zip(reads, values))]
        return function_of("", " and ".join(terms) or "True", names)

    def changed(self) -> Watch | None:
        try:
            is_same = self._are_same()
        except (KeyError, ValueError):  # a variable has been deleted
            is_same = False
        if is_same and not self._others:
            return None
        for watch in self._others if is_same else self._quick + self._others:
            if not watch.holds():
                return watch
        if not is_same:  # equal numbers, in other objects
            self._are_same = self._test_for([watch.read() for watch in self._quick])
        return None


def _term(i: int, read: Any, value: Any, names: dict[str, Any]) -> str:
    """Source for `read() is value`. It holds only names of ours, which are added to `names`."""
    operands: Any = getattr(read, "args", None)
    names[f"v{i}"], function = value, getattr(read, "func", None)
    if type(mapping := getattr(function, "__self__", None)) is dict:
        names[f"d{i}"], names[f"k{i}"] = mapping, operands[0]
        return f"k{i} not in d{i}" if value is MISSING else f"d{i}[k{i}] is v{i}"
    if function is last_key:
        names[f"d{i}"] = operands[0]
        return f"next(d{i}.__reversed__(), None) is v{i}"
    if function is getattr and operands[1] in ("cell_contents", "__code__", "__mro__"):
        names[f"x{i}"] = operands[0]
        return f"x{i}.{operands[1]} is v{i}"
    names[f"read{i}"] = read
    return f"read{i}() is v{i}"


def function_of(parameters: str, expression: str, names: dict[str, Any]) -> Callable[..., Any]:
    """Each gets code of its own, since Python adapts that to the globals that it meets."""
    return FunctionType(_compiled(f"lambda {parameters}: {expression}").replace(), names)


@functools.lru_cache(256)
def _compiled(source: str) -> CodeType:
    return compile(source, "<guards>", "eval").co_consts[0]


class Guards:
    """What an object owns is looked at only once some object has changed."""

    def __init__(self, watches: Iterable[Watch]) -> None:
        watches = list(watches)
        self._always = _Group([watch for watch in watches if watch.owner is None], is_hot=True).changed
        self._owned = _Group([watch for watch in watches if watch.owner is not None], is_hot=False).changed
        owners = {id(watch.owner): watch.owner for watch in watches if not isinstance(watch.owner, Tensor)}
        self._spaces = [vars(owner) for owner in owners.values() if hasattr(owner, "__dict__")]
        self._copies: list[dict[str, Any]] = []
        self._checked_at = -1

    def changed(self) -> Watch | None:
        """The first watch that no longer holds."""
        if (watch := self._always()) is not None:
            return watch
        try:  # a write straight into `__dict__` is not counted
            if self._checked_at == (changes := count_changes()) and self._spaces == self._copies:
                return None
        except Exception:  # it put in something that does not compare, such as an array
            pass
        if (watch := self._owned()) is None:
            self._checked_at, self._copies = changes, list(map(dict, self._spaces))
        return watch
