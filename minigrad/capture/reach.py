"""Finding every Python value that a function can read, by following the names in its bytecode."""

from __future__ import annotations

import ctypes
import dis
import functools
import operator
import random
import sys
import sysconfig
import types
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from minigrad.core import Family, Tensor, Tracked
from minigrad.core.arrays import root_array
from minigrad.core.slots import array_of, is_result
from minigrad.core.trees import holds
from minigrad.graph.tracing import TracedArray
from minigrad.ops.operands import Proxy

MISSING: Any = object()
SMALL_ARRAY_BYTES = 1 << 16  # up to this size, an array's contents are compared before each call
_SMALL_DICT = 256
_ATOMS: tuple[type, ...] = (
    int,
    float,
    complex,
    str,
    bytes,
    type(None),
    np.generic,
    np.dtype,
    range,
    types.BuiltinFunctionType,
)
_ATOMS += (Family,)  # the compiler adds to it, which changes nothing that a step does
_READS_ANY_ATTRIBUTE = {"getattr", "vars", "__dict__", "asdict", "astuple"}


@dataclass(slots=True)
class Watch:
    """One place that the function can read, and what it held when we looked."""

    label: str
    read: Callable[[], Any]
    write: Callable[[Any], object] | None = None
    role: str = "variable"  # or "contents" of a container, or the "attributes" or keys that an object or dict has
    tracked: bool = False  # cannot change without moving `count_changes()`
    value: Any = None

    @property
    def place(self) -> object:
        """The same for any two watches on one variable or container."""
        if not isinstance(self.read, partial):
            return id(self.read.__self__)  # type: ignore[attr-defined]
        holder, *key = self.read.args
        return id(holder), self.role, *key[:1]


class _Names(NamedTuple):
    globals: frozenset[str]
    cells: frozenset[str]
    attributes: frozenset[str]


@functools.lru_cache(4096)
def _names_in(code: types.CodeType) -> _Names:
    """The names that `code` and the functions inside it load. Strings count, for `getattr`'s sake."""
    found: tuple[set[str], ...] = (set(), set(), set())
    for instruction in dis.get_instructions(code):
        name, argument = instruction.opname, instruction.argval
        if isinstance(argument, types.CodeType):
            for names, inner in zip(found, _names_in(argument)):
                names |= inner
        elif isinstance(argument, str) and name.startswith(("LOAD_", "IMPORT_")) and "FAST" not in name:
            found[0 if name in ("LOAD_GLOBAL", "LOAD_NAME") else 1 if name.endswith(("DEREF", "CLOSURE")) else 2].add(
                argument
            )
    return _Names(*map(frozenset, found))


def is_recorded(value: object) -> bool:
    return isinstance(value, Proxy) or (isinstance(value, Tensor) and isinstance(array_of(value), TracedArray))


def _package(module: object) -> str:
    return module.partition(".")[0] if isinstance(module, str) else ""


def _cell_value(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


def _class_attribute(cls: type, name: str) -> Any:
    return cls.__dict__.get(name, MISSING)


def _keys_and_values(mapping: dict[Any, Any]) -> tuple[Any, ...]:
    return (*mapping, *mapping.values())


def _refill(container: Any, items: Iterable[Any]) -> None:
    container.clear()
    container.extend(items)


class Reach:
    """All that `roots` can reach. An object's attribute counts if any reachable code names it."""

    def __init__(self, roots: Iterable[tuple[str, object]], skipped: Iterable[object] = ()) -> None:
        self._roots = list(roots)
        self.watches: list[Watch] = []
        self.tensors: dict[Tensor, str] = {}
        self.generators: list[tuple[str, Any]] = []
        self.large_arrays: dict[int, np.ndarray] = {}  # by the id of the array that owns the memory
        self.integer_keys: set[int] = set()
        self.names = {"forward"}
        self._seen = {id(value): value for value in skipped}
        self._objects: list[tuple[str, Any, set[str]]] = []  # with the attributes not watched yet
        self._global_names: set[tuple[int, str]] = set()
        self._own_packages: set[str] = set()
        self._queue = deque(self._roots)
        self._own_packages.update(_package(getattr(root, "__module__", "")) for _, root in self._queue)
        while self._queue:
            while self._queue:
                self._visit(*self._queue.popleft())
            for label, holder, unwatched in self._objects:
                for name in sorted(name for name in unwatched if self._is_read(holder, name)):
                    unwatched.remove(name)
                    self._watch_attribute(label, holder, name)

    def places_without(self, skipped: Iterable[object]) -> set[object]:
        """The places that can still be reached without going through `skipped`."""
        return {watch.place for watch in Reach(self._roots, skipped).watches}

    def _is_library(self, module: object) -> bool:
        package = _package(module)
        if package in ("minigrad", "numpy"):
            return True
        path = getattr(sys.modules.get(package), "__file__", None) or ""
        if package in sys.stdlib_module_names and (not path or path.startswith(sysconfig.get_path("stdlib"))):
            return True
        return package not in self._own_packages and ("site-packages" in path or "dist-packages" in path)

    def _watch(self, watch: Watch) -> None:
        watch.value = watch.read()
        self.watches.append(watch)
        if watch.role == "variable":
            self._queue.append((watch.label, watch.value))

    def _watch_key(self, label: str, mapping: dict[Any, Any], key: Any, tracked: bool = False) -> None:
        read = partial(dict.get, mapping, key, MISSING)
        self._watch(Watch(label, read, partial(operator.setitem, mapping, key), tracked=tracked))

    def _visit(self, label: str, value: Any) -> None:
        if value is MISSING or isinstance(value, _ATOMS) or id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if isinstance(value, Tensor):
            self.tensors[value] = label
        elif isinstance(value, np.ndarray) and value.nbytes > SMALL_ARRAY_BYTES:
            self.large_arrays[id(root_array(value))] = value
        elif isinstance(value, (np.ndarray, ctypes.Structure, bytearray)):
            read = value.tobytes if isinstance(value, np.ndarray) else partial(bytes, value)
            self._watch(Watch(label, read, role="contents"))
        elif isinstance(value, random.Random) or _package(type(value).__module__) == "numpy":
            if hasattr(value, "random") and not isinstance(value, (type, random.SystemRandom)):
                self.generators.append((label, value))
        elif isinstance(value, types.FunctionType):
            self._visit_function(value)
        elif isinstance(value, (types.MethodType, partial, property, staticmethod, classmethod)):
            links = ("__self__", "__func__", "func", "args", "keywords", "fget")
            self._queue.extend((label, getattr(value, link, None)) for link in links)
        elif isinstance(value, (type, types.ModuleType)):
            self._visit_namespace(value)
        elif isinstance(value, (list, tuple, set, frozenset, deque, dict)):
            self._visit_container(label, value)
            if not self._is_library(type(value).__module__):
                self._visit_object(label, value)
        elif not is_recorded(value):
            self._visit_object(label, value)

    def _visit_function(self, function: types.FunctionType) -> None:
        names, scope = _names_in(function.__code__), function.__globals__
        is_library = self._is_library(scope.get("__name__"))
        self.names |= names.attributes - _READS_ANY_ATTRIBUTE
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
            if is_library:  # a decorator, perhaps, with the user's function inside
                self._queue.append((name, _cell_value(cell)))
            elif name in names.cells:
                self._watch(Watch(name, partial(_cell_value, cell), partial(setattr, cell, "cell_contents")))
        if is_library:
            return
        self.names |= (names.globals | names.attributes) & _READS_ANY_ATTRIBUTE
        self._queue.extend((function.__name__, value) for value in (function.__defaults__, function.__kwdefaults__))
        self._queue.extend((name, sys.modules.get(name)) for name in sorted(names.attributes))  # local imports
        self._objects.append((function.__name__, function, set(vars(function))))
        for name in sorted(names.globals):
            if (id(scope), name) not in self._global_names:
                self._global_names.add((id(scope), name))
                self._watch_key(name, scope, name)

    def _visit_container(self, label: str, container: Any) -> None:
        if isinstance(container, dict):
            self.integer_keys.update(key for key in container if type(key) is int)
            if len(container) <= _SMALL_DICT:
                self._watch(Watch(f"the keys of {label}", partial(tuple, container), role="attributes"))
                for key in container:
                    self._watch_key(f"{label}[{key!r}]", container, key)
                self._queue.extend((label, key) for key in container)
                return
            self._watch(Watch(label, partial(_keys_and_values, container), role="contents"))
            container = container.values()
        elif not isinstance(container, (tuple, frozenset)):
            write = None if isinstance(container, set) else partial(_refill, container)
            self._watch(Watch(label, partial(tuple, container), write, role="contents"))
        self._queue.extend((f"{label}[{i}]", item) for i, item in enumerate(container) if not isinstance(item, _ATOMS))

    def _visit_namespace(self, space: Any) -> None:
        """A class or a Python module."""
        if isinstance(space, type):
            self._queue.extend((base.__name__, base) for base in space.__bases__)
            if _package(space.__module__) == "minigrad":  # its methods read attributes too
                self._queue.extend(
                    (name, member)
                    for name, member in vars(space).items()
                    if name != "__init__" and (callable(member) or isinstance(member, property))
                )
        if not self._is_library(space.__module__ if isinstance(space, type) else space.__name__):
            self._objects.append((space.__name__, space, set(vars(space))))

    def _visit_object(self, label: str, value: Any) -> None:
        kind = type(value)
        if isinstance(value, Tracked):
            self._own_packages.add(_package(kind.__module__))
        self._queue.append((kind.__name__, kind))
        names = {name for base in kind.__mro__ for name, member in vars(base).items() if _is_slot(name, member)}
        if getattr(getattr(kind, "__dataclass_params__", None), "frozen", False):
            self._queue.extend((f"{label}.{name}", getattr(value, name, None)) for name in kind.__dataclass_fields__)
            return
        if isinstance(attributes := getattr(value, "__dict__", None), dict):
            names.update(attributes)
            watch = Watch(f"the attributes of {label}", partial(tuple, attributes), role="attributes")
            watch.tracked = isinstance(value, Tracked)
            self._watch(watch)
        self._objects.append((label, value, names - set(getattr(kind, "__unwatched__", ()))))

    def _is_read(self, holder: Any, name: str) -> bool:
        if name in self.names:
            return name not in ("__dict__", "__init__", "__name__", "__class__")
        if isinstance(holder, (type, types.ModuleType)):
            is_hook = name.startswith("__") and name not in ("__init__", "__repr__", "__post_init__")
            return is_hook and isinstance(holder, type) and isinstance(vars(holder)[name], types.FunctionType)
        if name == "__wrapped__" or hasattr(type(holder), "__getattr__") or self.names & _READS_ANY_ATTRIBUTE:
            return True
        if isinstance(holder, Tracked):  # parameters() finds its layers without naming them
            value = vars(holder).get(name)
            return value is None or name.startswith("_") or holds(value, _is_part_of_model)
        return False

    def _watch_attribute(self, label: str, holder: Any, name: str) -> None:
        attributes, label = getattr(holder, "__dict__", {}), f"{label}.{name}"
        if isinstance(holder, type):
            self._watch(Watch(label, partial(_class_attribute, holder, name), partial(setattr, holder, name)))
        elif name in attributes:
            self._watch_key(label, attributes, name, tracked=isinstance(holder, Tracked))
        else:
            self._watch(Watch(label, partial(getattr, holder, name, MISSING), partial(setattr, holder, name)))


def _is_slot(name: str, member: object) -> bool:
    return isinstance(member, types.MemberDescriptorType) and not name.startswith("__")


def _is_part_of_model(value: object) -> bool:
    return isinstance(value, Tracked) or (isinstance(value, Tensor) and not is_result(value) and not is_recorded(value))
