"""Proving that a method reads nothing but its arguments and constants, so that one trace of it serves every call.

It fails closed: whatever is not known to be constant, such as a list, an array or the clock, spoils the proof.
"""

from __future__ import annotations

import builtins
import dis
import math
import operator
import sys
import types
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np

_ATOMS = (int, float, str, bytes, range, type(None), np.generic, np.dtype, np.ufunc, types.MemberDescriptorType)
_BUILTINS = "abs all any bool callable dict enumerate float int isinstance len list max min pow range reversed "
_BUILTINS += "round sorted sum super tuple type zip TypeError ValueError"
_PURE = {id(getattr(builtins, name)) for name in _BUILTINS.split()}
_PURE |= set(map(id, [*vars(math).values(), np.finfo, np.float32, np.float64]))
_EFFECTS = ("STORE_GLOBAL", "STORE_ATTR", "DELETE_GLOBAL", "DELETE_ATTR", "IMPORT_")
_HOOKS = ("__getattr__", "__getattribute__", "__getitem__", "__call__")
_MISSING: Any = object()


class _Impure(Exception):
    pass


class Proof:
    """That using the attributes `names` of a frozen dataclass is pure, for as long as `holds()`."""

    def __init__(self, instance: object, names: Iterable[str]) -> None:
        self._reads: list[Callable[[], Any]] = []
        self._values: list[Any] = []
        self._names, self._seen = {*names, *_HOOKS}, {}  # type: ignore[var-annotated]
        self._holders: list[tuple[Any, set[str]]] = []  # each with the attributes that have been checked
        try:
            self._check(instance)
            while todo := [(holder, done, name) for holder, done in self._holders for name in self._names - done]:
                for holder, done, name in todo:
                    done.add(name)
                    self._check_attribute(holder, name)
            self.is_found = True
        except (_Impure, ValueError):  # the second for a closure's variable that has no value yet
            self.is_found, self._reads, self._values = False, [], []
        del self._holders, self._seen

    def holds(self) -> bool:
        """Whether all that the proof, or its failure, rests on is as it was."""
        return all(map(operator.is_, map(operator.call, self._reads), self._values))

    def _note(self, read: Callable[[], Any]) -> Any:
        self._reads.append(read)
        self._values.append(value := read())
        return value

    def _check_attribute(self, holder: Any, name: str) -> None:
        """Any attribute that the code names may be this object's."""
        spaces = [getattr(holder, "__dict__", {}), *map(vars, type(holder).__mro__[:-1])]
        if isinstance(holder, types.FunctionType):
            spaces = spaces[:1]
        for space in spaces if any(name in space for space in spaces) else ():
            value = self._note(partial(space.get, name, _MISSING))
            if isinstance(value, types.MemberDescriptorType):
                value = getattr(holder, name, None)
            if isinstance(value, types.FunctionType) and _is_ours(value):  # trusted, but it may call a user's method
                self._names.update(() if name in _HOOKS else value.__code__.co_names)
            else:
                self._check(value)

    def _check(self, value: Any) -> None:
        if value is _MISSING or isinstance(value, _ATOMS) or id(value) in _PURE or id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if type(value) in (tuple, frozenset):
            for item in value:
                self._check(item)
        elif isinstance(value, (property, staticmethod, classmethod)):
            self._check(value.fget if isinstance(value, property) else value.__func__)
        elif isinstance(value, type):
            if not (value.__module__.startswith("minigrad.") or any(isinstance(x, value) for x, _ in self._holders)):
                raise _Impure
        elif isinstance(value, types.FunctionType):
            if not (_is_ours(value) and getattr(sys.modules[value.__module__], value.__name__, None) is value):
                self._holders.append((value, set()))
                self._check((value.__defaults__, tuple((value.__kwdefaults__ or {}).values())))
                self._check_code(value, self._note(partial(getattr, value, "__code__")))
        elif getattr(getattr(value, "__dataclass_params__", None), "frozen", False):
            self._holders.append((value, set()))
        else:
            raise _Impure

    def _check_code(self, function: types.FunctionType, code: types.CodeType) -> None:
        cells, value = dict(zip(function.__code__.co_freevars, function.__closure__ or ())), None
        for instruction in dis.get_instructions(code):
            kind, name = instruction.opname, instruction.argval
            is_attribute = kind in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR")
            if kind == "EXTENDED_ARG":
                continue
            is_effect = kind.startswith(_EFFECTS) or (kind == "STORE_DEREF" and name in cells)
            if is_effect or (is_attribute and name.startswith("__") and name != "__name__"):
                raise _Impure
            if isinstance(value, types.ModuleType):  # it counts for just the attribute that is taken from it
                if not is_attribute:
                    raise _Impure
                value = self._note(partial(getattr, value, name, _MISSING))
            elif kind == "LOAD_GLOBAL":
                value = self._note(partial(function.__globals__.get, name, vars(builtins).get(name, _MISSING)))
            elif kind == "LOAD_DEREF" and name in cells:
                value = self._note(partial(getattr, cells[name], "cell_contents"))
            else:
                value = None
                self._names.update([name] * is_attribute)
                if isinstance(name, types.CodeType):
                    self._check_code(function, name)
            if not isinstance(value, types.ModuleType):
                self._check(value)


def _is_ours(function: types.FunctionType) -> bool:
    return function.__module__.partition(".")[0] == "minigrad"
