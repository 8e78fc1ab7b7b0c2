"""Loading bridge.c, which has the parts of a call that are quicker in C. Python can do them all without it."""

from __future__ import annotations

import ctypes
import functools
import re
import sysconfig
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from minigrad.compiler import background, toolchain
from minigrad.compiler.c_text import handwritten
from minigrad.core.locks import new_lock
from minigrad.guards.guard_kinds import MISSING, has_names, last_key
from minigrad.guards.guard_set import Test, Tests

AFTER_CALLS = 16  # of a function. With fewer, nobody would miss the microseconds that the bridge saves.
HEAD = object.__basicsize__
_END, _KEY, _LAST_KEY, _NAMES, _ATTRIBUTE, _READ = range(6)
_ALWAYS_THERE = ("cell_contents", "__code__", "__mro__")  # so `getattr` needs no default


class Object(NamedTuple):
    """In a table, a pointer to the value."""

    value: Any


class Table:
    """A C struct of words. An item is an int, an `Object`, `None` for null, or a list of rows of items.

    A list takes two words: the number of its rows, and a pointer to them.
    """

    def __init__(self, *items: Any) -> None:
        self.kept: list[Any] = []
        self.words = self._words(items)

    def _words(self, items: Iterable[Any]) -> np.ndarray:
        words = []
        for item in items:
            if type(item) is Object:
                self.kept.append(item.value)
                words.append(id(item.value))
            elif type(item) is list:
                self.kept.append(rows := self._words(each for row in item for each in row))
                words += len(item), rows.ctypes.data
            else:
                words.append(item or 0)
        return np.array(words, np.uintp)


class Bridge(Tests):
    def __init__(self, library: ctypes.CDLL, source: str) -> None:
        self._library, python = library, ctypes.pythonapi
        words = {name: address_of(python[name]) for name in re.findall(r"\(\*mg_(Py\w+)\)", source)}
        for name, word in (words | {"head": HEAD, "ndarray": id(np.ndarray), "None": id(None)}).items():
            ctypes.c_void_p.in_dll(library, f"mg_{name}").value = word
        signature = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
        self._new_function = signature(("PyCFunction_NewEx", python))

    def function(self, name: str, table: Table) -> Any:
        method = ctypes.addressof(ctypes.c_void_p.in_dll(self._library, f"mg_{name}"))
        return self._new_function(method, (table.words, table.kept), None)

    def for_reads(self, reads: list[Callable[[], Any]], values: list[Any]) -> Test:
        terms = [item for read, value in zip(reads, values) for item in (*_term(read, value), 0)]
        return self.function("hold", Table(*terms, _END))

    def for_dicts(self, dicts: list[dict[str, Any]]) -> Test:
        return self.function("are_same", Table([(Object(each), items_of(each)) for each in dicts]))


def items_of(mapping: dict[str, Any]) -> list[tuple[Object, Object]]:
    """A `struct items`."""
    return [(Object(key), Object(value)) for key, value in list(mapping.items())]


def _term(read: Any, value: Any) -> tuple[int, Object, Object | None, Object | None]:
    """Its kind, holder, key and expected value."""
    if type(read) is functools.partial:
        function, operands = read.func, read.args
        if type(mapping := getattr(function, "__self__", None)) is dict and function == mapping.get:
            return _KEY, Object(mapping), Object(operands[0]), None if value is MISSING else Object(value)
        if function is last_key and type(operands[0]) is dict and value is not None:
            return _LAST_KEY, Object(operands[0]), None, Object(value)
        if function is has_names and type(operands[0]) is dict and value is True:
            return _NAMES, Object(operands[0]), Object(tuple(operands[1])), Object(value)
        if function is getattr and operands[1] in _ALWAYS_THERE and value is not MISSING:
            return _ATTRIBUTE, Object(operands[0]), Object(operands[1]), Object(value)
    return _READ, Object(read), None, Object(value)


def address_of(function: Any) -> Any:
    return ctypes.c_void_p.from_buffer(function).value


def offset_of(kind: type, slot: str) -> int:
    """Where an instance keeps that slot, as found by putting something there."""
    blank: object = object.__new__(kind)
    setattr(blank, slot, marker := object())
    size = ctypes.sizeof(ctypes.c_void_p)
    return size * list((ctypes.c_void_p * (kind.__basicsize__ // size)).from_address(id(blank))).index(id(marker))


class _Array(ctypes.Structure):
    """As in NumPy's binary interface."""

    _fields_ = (
        *(("data", ctypes.c_void_p), ("ndim", ctypes.c_int), ("shape", ctypes.POINTER(ctypes.c_ssize_t))),
        *((name, ctypes.c_void_p) for name in ("strides", "base", "dtype")),
        ("flags", ctypes.c_int),
    )


def _has_that_layout(array: np.ndarray) -> bool:
    seen, expected = _Array.from_address(id(array) + HEAD), (array.ctypes.data, 2, id(array.dtype), array.flags.num)
    return (seen.data, seen.ndim, seen.dtype, seen.flags) == expected and tuple(seen.shape[:2]) == array.shape


def can_work() -> bool:
    """The C relies on the global interpreter lock, and on where an array has its fields."""
    sample, has_room = np.zeros((4, 3)), np.ndarray.__basicsize__ >= HEAD + ctypes.sizeof(_Array)
    is_as_expected = has_room and all(map(_has_that_layout, [sample, sample.T, sample[1::2]]))
    return is_as_expected and not sysconfig.get_config_var("Py_GIL_DISABLED")


class _Loader:
    def __init__(self) -> None:
        self.bridge: Bridge | None = None
        self.has_tried, self._lock = False, new_lock()

    def load(self) -> None:
        with self._lock:
            if not self.has_tried and can_work():
                library = toolchain.load(source := handwritten("cpu/bridge.c"), ["-O1"], quietly=True)
                self.bridge = None if library is None else Bridge(library, source)
            self.has_tried = True


_loader = _Loader()


def load(wait: bool = True) -> Bridge | None:
    """`None` if it cannot be had, or not yet."""
    if not _loader.has_tried:
        _loader.load() if wait else background.submit(_loader.load)
    return _loader.bridge
