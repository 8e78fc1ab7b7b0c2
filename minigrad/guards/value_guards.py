"""Watching a value whole: one rule for each kind that is understood. Any other kind is a doubt."""

from __future__ import annotations

import array
import ctypes
import functools
import gc
import operator
import types
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from minigrad.core import Primitive, Tensor
from minigrad.guards import trust
from minigrad.guards.guard_kinds import BytesGuard, Guard, Role, Source, contents_guard, slot_guard, tensor_guards
from minigrad.ops.operands import Proxy

# Beyond these, comparing costs more than running the Python again.
MOST_ITEMS, MOST_BYTES = 10_000, 8 << 20

_CONTAINERS = (OrderedDict, dict, list, set, deque)
_BUFFERS: Any = (np.ndarray, bytearray, array.array, memoryview, ctypes.Structure, ctypes.Array, ctypes.c_int.__base__)
_KNOWN_BASES = {*_CONTAINERS, object, tuple, frozenset, defaultdict, int, float, str, types.SimpleNamespace}
_CACHED = type(functools.lru_cache(len))
_BUILT_IN = (types.BuiltinFunctionType, types.MethodWrapperType)
_UNBOUND = (types.WrapperDescriptorType, types.MethodDescriptorType, types.ClassMethodDescriptorType)
# These hold other values for good, and have no state of their own.
_LINKS: set[type] = {
    types.MethodType,
    property,
    staticmethod,
    classmethod,
    slice,
    types.MappingProxyType,
    functools.partial,
}
_LINKS |= {operator.itemgetter, _CACHED, type({}.keys()), type({}.values()), type({}.items())}


class UnguardableRead(NamedTuple):
    source: Source
    problem: str
    is_volatile: bool = False  # whether using it once changes it, in a way that cannot be undone


class Values:
    """The walk. A subclass says what to do with functions, and with whatever has attributes."""

    def __init__(self) -> None:
        self.watches: list[Guard] = []
        self.doubts: list[UnguardableRead] = []
        self.on_doubt: Callable[[], object] = bool  # it is called before what is doubted has been used
        self.has_limits = True  # whether a value that is too large to compare on each call is a doubt
        self.tensors: dict[Tensor, Source] = {}
        self.integer_keys: set[int] = set()
        self.seen: dict[int, object] = {}
        self._pending: deque[tuple[Source, object]] = deque()
        self._is_walking = False

    def doubt(self, source: Source, problem: str, is_volatile: bool = False) -> None:
        self.doubts.append(UnguardableRead(source, problem, is_volatile))
        self.on_doubt()

    def visit(self, source: Source, value: object) -> None:
        self._pending.append((source, value))
        if self._is_walking:  # a long chain must not overflow the stack
            return
        self._is_walking = True
        while self._pending:
            source, value = self._pending.popleft()
            if type(value) is str and "{" in value:
                self.add_text(source, value)
            elif id(value) not in self.seen and not trust.is_constant(value):
                self.seen[id(value)] = value
                self._visit(source, value)
            if self.has_limits and len(self.seen) > 10 * MOST_ITEMS:
                self.doubt(source, "is one of too many values to watch")
                self._pending.clear()
        self._is_walking = False

    def add_function(self, source: Source, function: types.FunctionType) -> None:
        raise NotImplementedError

    def add_holder(self, source: Source, holder: object) -> None:
        raise NotImplementedError

    def add_text(self, source: Source, text: str) -> None:
        raise NotImplementedError

    def read_any_attribute(self, source: Source) -> None:
        raise NotImplementedError

    def _visit(self, source: Source, value: Any) -> None:
        kind: Any = type(value)
        if issubclass(kind, Tensor):
            self.tensors[value] = source
            self.watches += tensor_guards(source, value)
            if is_users_tensor(value):
                self.add_holder(source, value)
                self.visit(source._replace(label=kind.__name__), kind)
        elif issubclass(kind, Proxy) or kind.__name__ in ("_lru_list_elem", "_tuplegetter"):
            pass
        elif kind is Primitive:
            self.visit(source, value.vjp)  # its forward runs on every call
        elif kind is types.FunctionType:
            self.add_function(source, value)
        elif kind in _LINKS:
            for part in gc.get_referents(value):
                is_table = kind is _CACHED and type(part) is dict
                self.visit(source._replace(is_ours=True, is_cache=True) if is_table else source, part)
        elif kind in (weakref.ref, weakref.KeyedRef):
            self.watches.append(Guard(source, value))
            self.visit(source, value())
        elif kind in (operator.attrgetter, operator.methodcaller):
            self.read_any_attribute(source)
        elif kind in _UNBOUND:
            self.visit(source, value.__objclass__)
        elif kind in _BUILT_IN and not isinstance(value.__self__, (types.ModuleType, types.NoneType)):
            self.visit(source, value.__self__)
        elif kind in _BUILT_IN or (callable(value) and _is_compiled_function(kind)):
            self._call(source, value)
        elif issubclass(kind, types.ModuleType):
            self.add_holder(source, value)
        elif issubclass(kind, type):
            self._visit_class(source, value)
        elif issubclass(kind, _BUFFERS) and (kind in (np.ndarray, np.memmap) or not issubclass(kind, np.ndarray)):
            self.watch_bytes(source, lambda: np.asarray(memoryview(value)) if kind is bytearray else value)
        else:
            self._visit_object(source, value)

    def _call(self, source: Source, function: Any) -> None:
        name = getattr(function, "__name__", None)
        module = getattr(function, "__module__", None) or type(function).__module__
        if not trust.is_pure(module, name) or getattr(function, "pyfunc", None):
            self.doubt(source, "may give something else on each call", trust.is_volatile(module, name))

    def _visit_class(self, source: Source, kind: type) -> None:
        if trust.is_written_in_c(kind):
            self._call(source, kind)
        elif str(kind.__module__).startswith("minigrad.porting"):  # it holds only advice
            return
        elif trust.package_of(kind.__module__) == "minigrad" or not trust.is_pure_class(kind):
            self.add_holder(source, kind)
            for other in (*kind.__bases__, type(kind)):
                self.visit(source._replace(label=other.__name__), other)

    def watch_bytes(self, source: Source, read: Callable[[], Any]) -> None:
        values = read()
        if self.has_limits and getattr(values, "nbytes", 0) > MOST_BYTES:
            self.doubt(source, f"is too large to compare on each call, at over {MOST_BYTES >> 20} MB")
        elif isinstance(values, np.ndarray) and values.dtype.kind in "OmMT":
            self.doubt(source, f"is an array of {values.dtype}")
        elif isinstance(values, (ctypes.Structure, ctypes.Array)):
            self.watches.append(
                BytesGuard(source, lambda: np.frombuffer(memoryview(values), np.uint8), role=Role.CONTENTS)
            )
        else:
            self.watches.append(BytesGuard(source, read, role=Role.CONTENTS))

    def _visit_object(self, source: Source, value: Any) -> None:
        kind = type(value)
        if trust.package_of(kind.__module__) == "numpy" and kind.__name__.endswith(("Class", "Expression")):
            return  # np.r_, np.s_ and their kin
        hidden = [base for base in kind.__mro__ if base not in _KNOWN_BASES and trust.is_written_in_c(base)]
        if hidden := [base for base in hidden if base.__module__ != "typing"]:
            is_volatile = hasattr(kind, "__next__") or any(trust.is_volatile(base.__module__) for base in hidden)
            self.doubt(source, f"is a {kind.__name__}, whose state cannot be seen", is_volatile)
            return
        if issubclass(kind, (*_CONTAINERS, tuple, frozenset)):
            self._visit_items(source, value, next(b for b in (*_CONTAINERS, tuple, frozenset) if issubclass(kind, b)))
        if issubclass(kind, defaultdict):
            self.visit(source, value.default_factory)
        if kind not in _KNOWN_BASES or hasattr(value, "__dict__"):
            self.add_holder(source, value)
            self.visit(source._replace(label=kind.__name__), kind)

    def _visit_items(self, source: Source, container: Any, base: Any) -> None:
        if self.has_limits and base in _CONTAINERS and base.__len__(container) > MOST_ITEMS:
            self.doubt(source, f"is too large to compare on each call, at over {MOST_ITEMS:,} items")
            return
        if base in _CONTAINERS:
            self.watches.append(contents_guard(source, container, base))
        is_map = issubclass(base, dict)
        for key, item in list(base.items(container) if is_map else enumerate(base.__iter__(container))):
            if is_map and type(key) is int:
                self.integer_keys.add(key)
            elif is_map:
                self.visit(source, key)
            if not trust.is_constant(item) or (type(item) is str and "{" in item):
                self.visit(source.at(f"[{key!r}]" if type(key) in (int, str) else "[...]"), item)


def is_users_tensor(x: Tensor) -> bool:
    """Whether it is of a user's subclass, which may have attributes of its own."""
    return trust.package_of(type(x).__module__) != "minigrad"


def has_own_attributes(x: Tensor) -> bool:
    return bool(getattr(x, "__dict__", None)) or len(slots_of(type(x))) > len(slots_of(Tensor))


def _is_compiled_function(kind: type) -> bool:
    return trust.package_of(kind.__module__).startswith(("numpy", "cython", "_cython")) and trust.is_written_in_c(kind)


def guards_of_container(source: Source, container: Any) -> list[Guard]:
    """For the top level of a tree alone."""
    watches = [contents_guard(source, container, base) for base in _CONTAINERS if isinstance(container, base)][:1]
    watches += [contents_guard(source, vars(container), dict)] if hasattr(container, "__dict__") else []
    return watches + [slot_guard(source, container, name) for name in slots_of(type(container))]


def slots_of(kind: type) -> list[str]:
    members = [item for base in kind.__mro__ for item in vars(base).items()]
    return [name for name, member in members if isinstance(member, types.MemberDescriptorType)]
