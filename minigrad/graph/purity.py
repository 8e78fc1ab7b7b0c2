"""Proving from its bytecode that a method is pure: that it reads only its arguments and constants, and changes nothing.

One trace of a pure method serves for every later call. Optimizers rely on that to replay a trace of their update rule,
and `mg.jit` uses the same proof to find out whether a learning-rate schedule changes anything. A method that reads a
global list is not pure, since the list may have changed since the trace:

>>> __name__ = "__main__"  # as in a user's script, since minigrad's own methods are trusted
>>> from dataclasses import dataclass
>>> history = [0.5]
>>> @dataclass(frozen=True)
... class Config:
...     decay: float = 0.9
...     def shrink(self, x):
...         return x * math.sqrt(self.decay)
...     def follow(self, x):
...         return x * history[-1]
>>> Proof(Config(), ["shrink"]).is_proved, Proof(Config(), ["follow"]).is_proved
(True, False)

The proof never runs the method. It goes through the instructions, and checks each global, closure variable and
attribute that they name. Immutable values pass, and functions and frozen dataclasses are checked in the same way.
Bytecode does not say which object an attribute is taken from, so each attribute name is checked on every object that
has been met. Anything that is not known to be constant, such as a list, an array or the clock, makes the proof fail.

A name can still be bound to a new value later. So the proof keeps each look-up that it made, and `holds` repeats them.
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
from typing import TypeVar

import numpy as np

# Values of these types cannot change, and lead to nothing else that needs a check.
_IMMUTABLE = (int, float, str, bytes, range, type(None), np.generic, np.dtype, np.ufunc, types.MemberDescriptorType)
_PURE_BUILTINS = "abs all any bool callable dict enumerate float int isinstance len list max min pow range reversed "
_PURE_BUILTINS += "round sorted sum super tuple type zip TypeError ValueError"
# The ids of the functions and classes that have no bytecode to check, and are known to be pure.
_PURE_IDS = {id(getattr(builtins, name)) for name in _PURE_BUILTINS.split()}
_PURE_IDS |= set(map(id, [*vars(math).values(), np.finfo, np.float32, np.float64]))
# An instruction whose name starts with one of these has a side effect.
_EFFECT_OPCODES = ("STORE_GLOBAL", "STORE_ATTR", "DELETE_GLOBAL", "DELETE_ATTR", "IMPORT_")
# Python calls these methods without the code naming them, so they are always checked.
_IMPLICIT_METHODS = ("__getattr__", "__getattribute__", "__getitem__", "__call__")
T = TypeVar("T")
_MISSING = object()  # the result of looking up a name that is not there


class _Impure(Exception):
    """Ends the search as soon as it meets something that may change, or that has a side effect."""


class Proof:
    """An attempt to prove that using the attributes `names` of `instance`, a frozen dataclass or a function, is pure.

    Attributes:
        is_proved: Whether the attempt succeeded. That verdict is valid for as long as `holds()` is true.
    """

    def __init__(self, instance: object, names: Iterable[str]) -> None:
        self._lookups: list[Callable[[], object]] = []  # each look-up of a name that the proof relies on
        self._values: list[object] = []  # what each of those look-ups gave
        self._attribute_names = {*names, *_IMPLICIT_METHODS}  # it grows as more code is read
        self._seen: dict[int, object] = {}  # the values that have been checked, by id
        # The objects whose attributes the code may read, each with the names that have been checked on it.
        self._objects: list[tuple[object, set[str]]] = []
        try:
            self._check(instance)
            self._check_all_attributes()
            self.is_proved = True
        except (_Impure, ValueError):  # reading a closure variable that has no value yet raises ValueError
            self.is_proved = False
            self._lookups, self._values = [], []
        del self._objects, self._seen

    def holds(self) -> bool:
        """Return whether each name that the proof looked up still has the same value. A failed proof keeps no names."""
        return all(map(operator.is_, map(operator.call, self._lookups), self._values))

    def _look_up(self, lookup: Callable[[], T]) -> T:
        """Return `lookup()`, and keep both the look-up and its result for `holds`."""
        self._lookups.append(lookup)
        value = lookup()
        self._values.append(value)
        return value

    def _check_all_attributes(self) -> None:
        """Check every attribute name on every object. That may reveal more of both, so repeat until none is left."""
        while True:
            unchecked = []
            for owner, checked in self._objects:
                unchecked += [(owner, checked, name) for name in self._attribute_names - checked]
            if not unchecked:
                return
            for owner, checked, name in unchecked:
                checked.add(name)
                self._check_attribute(owner, name)

    def _check_attribute(self, owner: object, name: str) -> None:
        """Check each definition of `name` in `owner` and its classes, since `super()` reaches overridden ones."""
        namespaces = [getattr(owner, "__dict__", {}), *map(vars, type(owner).__mro__[:-1])]
        if isinstance(owner, types.FunctionType):
            namespaces = namespaces[:1]
        if not any(name in namespace for namespace in namespaces):
            return
        for namespace in namespaces:
            value = self._look_up(partial(namespace.get, name, _MISSING))
            if isinstance(value, types.MemberDescriptorType):  # the attribute is in `__slots__`
                value = getattr(owner, name, None)
            if isinstance(value, types.FunctionType) and _is_from_minigrad(value):
                # minigrad's own methods are trusted, but they may call a method that the user has overridden.
                if name not in _IMPLICIT_METHODS:
                    self._attribute_names.update(value.__code__.co_names)
            else:
                self._check(value)

    def _check(self, value: object) -> None:
        """Raise `_Impure` unless `value` is constant. An object with attributes is queued for a check of those."""
        if value is _MISSING or isinstance(value, _IMMUTABLE) or id(value) in _PURE_IDS or id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if type(value) is tuple or type(value) is frozenset:
            for item in value:
                self._check(item)
        elif isinstance(value, (property, staticmethod, classmethod)):
            self._check(value.fget if isinstance(value, property) else value.__func__)
        elif isinstance(value, type):
            # A class passes if it is minigrad's, or if its attributes are being checked through one of its instances.
            if not (value.__module__.startswith("minigrad.") or any(isinstance(x, value) for x, _ in self._objects)):
                raise _Impure
        elif isinstance(value, types.FunctionType):
            # minigrad's top-level functions are trusted. Its closures are not, since they may hold anything.
            if not (_is_from_minigrad(value) and getattr(sys.modules[value.__module__], value.__name__, None) is value):
                self._objects.append((value, set()))
                self._check((value.__defaults__, tuple((value.__kwdefaults__ or {}).values())))
                self._check_code(value, self._look_up(partial(getattr, value, "__code__")))
        elif getattr(getattr(value, "__dataclass_params__", None), "frozen", False):
            self._objects.append((value, set()))
        else:
            raise _Impure

    def _check_code(self, function: types.FunctionType, code: types.CodeType) -> None:
        """Check the instructions of `code`, which is that of `function` or of a function or comprehension inside it."""
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or ()))
        loaded = None  # what the latest instruction has loaded, if that is known
        for instruction in dis.get_instructions(code):
            opname, name = instruction.opname, instruction.argval
            if opname == "EXTENDED_ARG":
                continue
            reads_attribute = opname in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR")
            has_effect = opname.startswith(_EFFECT_OPCODES) or (opname == "STORE_DEREF" and name in cells)
            # An attribute such as `__dict__` or `__globals__` would lead to values that this search does not see.
            reads_special_attribute = reads_attribute and name.startswith("__") and name != "__name__"
            if has_effect or reads_special_attribute:
                raise _Impure
            if isinstance(loaded, types.ModuleType):
                # A module may be used only as in `math.sqrt`, and then just that one attribute has to be constant.
                if not reads_attribute:
                    raise _Impure
                loaded = self._look_up(partial(getattr, loaded, name, _MISSING))
            elif opname == "LOAD_GLOBAL":
                loaded = self._look_up(partial(function.__globals__.get, name, vars(builtins).get(name, _MISSING)))
            elif opname == "LOAD_DEREF" and name in cells:
                loaded = self._look_up(partial(getattr, cells[name], "cell_contents"))
            else:
                loaded = None
                if reads_attribute:
                    self._attribute_names.add(name)
                if isinstance(instruction.argval, types.CodeType):
                    self._check_code(function, instruction.argval)
            if not isinstance(loaded, types.ModuleType):
                self._check(loaded)


def _is_from_minigrad(function: types.FunctionType) -> bool:
    return function.__module__.partition(".")[0] == "minigrad"
