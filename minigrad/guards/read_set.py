"""All the Python state that the lines of one run can have read.

A line's globals and closure variables are known exactly. Its locals are not, so an attribute that it names counts
for every object that has been reached. Each place is noted before the line runs, so a change shows as well.
"""

from __future__ import annotations

import functools
import inspect
import sys
import types
from collections import defaultdict, deque
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from minigrad.autodiff.models import ModuleBase, buffer_names, members
from minigrad.core import Tensor, Tracked, trees
from minigrad.core.errors import user_line
from minigrad.guards import trust
from minigrad.guards.bytecode import (
    Path,
    Read,
    attributes_in,
    attributes_in_format,
    computes_names,
    has_open_field,
    lines_of,
)
from minigrad.guards.guard_kinds import (
    MISSING,
    Guard,
    Role,
    Source,
    class_guard,
    dict_of_class,
    key_guard,
    names_guard,
    size_guard,
    slot_guard,
)
from minigrad.guards.module_guards import member_watches, names_holding_members
from minigrad.guards.value_guards import Values, slots_of

_SIZED = (dict, list, set, deque, np.ndarray)
_TAKE_TREES_APART = {
    ("minigrad", "_split_object"),
    *(("dataclasses", name) for name in ("asdict", "astuple", "replace")),
}
_METADATA = {"shape", "ndim", "size", "dtype"}
_BOOKKEEPING = {"__dict__", "__weakref__", "__class__", "__doc__", "__module__", "__name__", "__builtins__"}
_BOOKKEEPING |= {"__dataclass_fields__", "__dataclass_params__", "__annotations__", "_abc_impl"}


class Obstacle(NamedTuple):
    """Why the lines of a function cannot be followed."""

    cause: str
    cure: str


class ReadSet(Values):
    def __init__(self, root: Source) -> None:
        super().__init__()
        self.root = root
        self.obstacle: Obstacle | None = None
        # What no stand-in can answer as the real value would: `type(x)`, by the class of `x` if known, and `is True`.
        self.typed: dict[type, str] = {}
        self.compares_with_bool, self.compares_identity = "", False
        self._lines: set[tuple[int, int, int]] = set()
        self._places: dict[tuple[int, object], Guard] = {}
        self._followed: set[tuple[int, object, Path, bool]] = set()
        self._sources: dict[int, Source] = {}  # of the holders
        self._ran: dict[int, types.CodeType] = {}
        self._computes_names: dict[tuple[int, str], bool] = {}  # for each trusted code object that has run
        self._waiting: dict[int, list[Callable[[], None]]] = defaultdict(list)  # for a code object to run
        self._functions: dict[int, list[types.FunctionType]] = defaultdict(list)  # by the id of their code
        self._cells: dict[int, list[tuple[Read, Source]]] = defaultdict(list)
        self._holders: dict[str, list[tuple[Source, Any]]] = defaultdict(list)  # by each attribute that they have
        # For each attribute: which package names it ("" for the user's code), what it takes from it, and where.
        self._asked: dict[str, dict[tuple[str, Path], str]] = defaultdict(dict)
        # The first line that reads every attribute: of any `object`, of a namespace, or of what has a tree's `Rule`.
        self._reflections: dict[type, str] = {}
        self.add_holder(root._replace(label="Tensor"), Tensor)

    # What runs

    def lose_track(self, obstacle: Obstacle) -> None:
        """Note that lines may run unseen, so that nothing is known of what they read or change."""
        self.obstacle = obstacle
        self.doubt(self.root, f"cannot be followed. {obstacle.cause}")

    def enter(self, code: types.CodeType) -> None:
        self._ran[id(code)] = code
        for action in self._waiting.pop(id(code), ()):
            action()

    def enter_library(self, frame: types.FrameType) -> bool:
        """Trusted code may read the attributes that it names, of the classes of its own package.

        Returns whether its later calls can tell nothing more.
        """
        code, package = frame.f_code, trust.package_of(trust.module_of(frame.f_globals))
        if (key := (id(code), package)) not in self._computes_names:
            self._computes_names[key] = package == "minigrad" and computes_names(code)
            self._read_as_library(code, package, frame.f_globals)
        if not self._computes_names[key]:
            return True
        for holder in frame.f_locals.values():  # as a recurrent layer finds its weights
            for name, value in list((_attributes(holder) or {}).items()) if id(holder) in self._sources else ():
                if isinstance(value, Tensor) or (type(value) in (int, float) and not isinstance(holder, ModuleBase)):
                    self._read_attribute(self._sources[id(holder)], holder, name, (), self.root.line, "")
        return False

    def _read_as_library(self, code: types.CodeType, package: str, variables: dict[str, Any]) -> None:
        self.enter(code)
        for name in attributes_in(code):
            self._ask(name, (), self.root.line, package)
        if changing := trust.changing_value_in(code, variables):
            source = Source(f"{variables.get('__name__')}.{code.co_qualname}", user_line())
            self.doubt(source, f"uses {changing}, which may give something else on each call", changing != "open")
        if (package, code.co_name) in _TAKE_TREES_APART:
            self.read_any_attribute(self.root, trees.Rule)
        if package == "minigrad" and code.co_name == "forward":  # users patch the functions that layers call
            for read in (read for line in lines_of(code).values() for read in line.reads):
                if read.root == "global" and isinstance(variables.get(read.name), types.ModuleType):
                    self._follow(Source(read.name, self.root.line), variables[read.name], read.path)

    def at_line(self, frame: types.FrameType) -> None:
        code, number = frame.f_code, frame.f_lineno
        if (key := (id(code), number, id(frame.f_globals))) in self._lines or not (line := lines_of(code).get(number)):
            return
        place = user_line(frame)
        if line.unknown:
            self.doubt(Source("this line", place), f"has {line.unknown}, which minigrad does not know in this Python")
        is_custom_op = place == f"{code.co_filename}:{number}"
        for name in line.typed:
            if name or is_custom_op:
                is_bound = name is not None and name in frame.f_locals
                self.typed.setdefault(type(frame.f_locals[str(name)]) if is_bound else object, place)
        if not line.typed:  # else this line is looked at each time
            self._lines.add(key)
        self.compares_identity |= line.compares_identity
        self.compares_with_bool = place if line.compares_with_bool and is_custom_op else self.compares_with_bool
        if line.reads_any_attribute or line.makes_text:
            self.read_any_attribute(Source("", place), object if line.reads_any_attribute else types.SimpleNamespace)
        for read in line.reads:
            source = Source(read.name, place)
            if read.root == "global":
                value = self._watch(frame.f_globals, read.name, partial(key_guard, source))
                if value is MISSING:
                    value = self._watch(frame.f_builtins, read.name, partial(key_guard, source))
                self._follow(source, value, read.path)
            elif read.root == "cell":
                self._cells[id(code)].append((read, source))
                for function in self._functions[id(code)].copy():
                    self._read_cell(function, read, source)
            elif read.root == "module":
                self._import(source, frame)
            else:
                self._ask(read.name, read.path, place)

    def _import(self, source: Source, frame: types.FrameType) -> None:
        name, package = source.label, frame.f_globals.get("__package__") or ""
        near = [package.rsplit(".", level)[0] + f".{name}" * bool(name) for level in range(package.count(".") + 1)]
        for each in (name.partition(".")[0], name, *near * bool(package)):
            self.visit(source, self._watch(sys.modules, each, partial(key_guard, source._replace(is_ours=True))))

    def add_text(self, source: Source, text: str) -> None:
        for name in attributes_in_format(text):
            self._ask(name, (), source.line)
        if has_open_field(text):
            self.read_any_attribute(source)

    # Places

    def _watch(self, holder: Any, key: Any, make: Callable[[Any, Any], Guard]) -> Any:
        """What the place held at first."""
        if (id(holder), key) not in self._places:
            self._places[id(holder), key] = watch = make(holder, key)
            self.watches.append(watch)
        return self._places[id(holder), key].value

    def _follow(self, source: Source, value: Any, path: Path) -> None:
        """Watch as little of `value` as `path` allows."""
        kind, (step, key) = type(value), path[0] if path else (None, None)
        if step == "attribute" and issubclass(kind, types.ModuleType) and key != "__dict__":
            source = source.at(f".{key}")
            if trust.is_pure(trust.module_of(vars(value))):
                getattr(value, str(key), None)  # it may load on first use
            found = self._watch(vars(value), key, partial(key_guard, source))
            if found is MISSING:
                self.visit(source, vars(value).get("__getattr__"))
            self._follow(source, found, path[1:])
        elif step == "item" and kind is dict:
            source = source.at(f"[{key!r}]")
            self._follow(source, self._watch(value, key, partial(key_guard, source)), path[1:])
        elif kind in _SIZED and (step == "length" or (kind is list and step == "attribute" and key == "append")):
            self._watch(value, (step,), lambda container, _: size_guard(source, container, key == "append"))
        elif kind is np.ndarray and step == "attribute" and key in _METADATA:
            self._watch(value, key, lambda *place: Guard(source, partial(getattr, *place), role=Role.CONTENTS))
        else:
            self.visit(source, value)
            for position, (step, key) in enumerate(path, 1):
                if step == "attribute":
                    self._ask(key, path[position:], source.line)

    # Functions

    def add_function(self, source: Source, function: types.FunctionType) -> None:
        module = trust.module_of(function.__globals__)
        if not trust.is_pure(module):
            self._functions[id(function.__code__)].append(function)
            self._once_it_runs(function.__code__, partial(self._watch_function, source, function))
            if vars(function):
                self.add_holder(source, function)
        elif trust.is_pure(module, function.__name__):  # it may wrap the user's own
            for cell in function.__closure__ or ():
                self.visit(source, slot_guard(source, cell, "cell_contents").value)
        else:
            self._call(source, function)

    def _once_it_runs(self, code: types.CodeType, action: Callable[[], None]) -> None:
        action() if id(code) in self._ran else self._waiting[id(code)].append(action)

    def _watch_function(self, source: Source, function: types.FunctionType) -> None:
        for name in ("__code__", "__defaults__", "__kwdefaults__"):
            if getattr(function, name) is not None:
                read, write = partial(getattr, function, name), partial(setattr, function, name)
                self.watches.append(Guard(source.at(f".{name}"), read, write))
                self.visit(source.at(f".{name}"), read())
        self.watches.append(names_guard(source, function, vars(function)))
        for cell, at in self._cells[id(function.__code__)].copy():
            self._read_cell(function, cell, at)

    def _read_cell(self, function: Any, read: Read, source: Source) -> None:
        cell = function.__closure__[function.__code__.co_freevars.index(read.name)]
        self._follow(source, self._watch(cell, "cell_contents", partial(slot_guard, source)), read.path)

    # Attributes

    def add_holder(self, source: Source, holder: Any) -> None:
        kind, self._sources[id(holder)] = type(holder), source
        names = list((attributes := _attributes(holder)) or ())
        if issubclass(kind, type):
            self._add_class(source, holder)
        elif not issubclass(kind, (types.ModuleType, types.FunctionType)):
            ours = slots_of(Tensor) if issubclass(kind, Tensor) else []  # `tensor_guards` covers those
            names += [name for name in slots_of(kind) if name not in ours]
            self._add_instance(source, holder, attributes)
        may_gain = _may_gain_attributes(holder) if issubclass(kind, type) else attributes is not None
        if may_gain and not _is_library_module(holder):  # a library gains names as it loads its parts on first use
            self.watches.append(names_guard(source, holder, attributes))
            self.watches[-1].owner = _owner(holder)
        unwatched = () if issubclass(kind, type) else getattr(kind, "__unguarded__", ())
        for name in names:
            if isinstance(name, str) and name not in _BOOKKEEPING and name not in unwatched:
                self._holders[name].append((source, holder))
                for (package, path), line in list(self._asked[name].items()):
                    self._read_attribute(source, holder, name, path, line, package)
                if name == "__wrapped__":
                    self._read_attribute(source, holder, name, (), source.line, "")
                elif self._reflections:
                    self._reflect(source, holder, name)

    def _add_instance(self, source: Source, holder: Any, attributes: Any) -> None:
        owner = _owner(holder)
        if attributes is not None:
            self.watches.append(Guard(source, partial(object.__getattribute__, holder, "__dict__"), owner=owner))
        self.watches.append(Guard(source._replace(label=f"the class of {source.label}"), partial(type, holder)))
        self.watches[-1].owner = owner
        if isinstance(holder, ModuleBase):  # parameters() finds its layers without naming them
            for name in [*buffer_names(holder), *names_holding_members(holder)]:
                if name in attributes:
                    self._read_attribute(source, holder, name, (), source.line, "minigrad")
            self._once_it_runs(members.__code__, lambda: self.watches.extend(member_watches(source, holder)))

    def _add_class(self, source: Source, kind: type) -> None:
        """Python calls a method such as `__getitem__` without naming it, so a method counts once it runs."""
        is_ours = trust.package_of(kind.__module__) == "minigrad"
        if not is_ours:
            self.watches.append(Guard(source.at(".__mro__"), partial(getattr, kind, "__mro__")))
        for name, member in list(vars(kind).items()):
            function, is_hook = getattr(member, "__func__", member), name.startswith("__") and name.endswith("__")
            read = partial(self._read_attribute, source._replace(label=kind.__name__), kind, name, (), source.line, "")
            if type(function) is types.FunctionType:
                if not is_ours or name == "__call__" or name[0] != "_" or not trust.is_pure(function.__module__):
                    self._once_it_runs(function.__code__, read)
            elif is_hook and name not in _BOOKKEEPING and callable(function):
                read()

    def _ask(self, name: str, path: Path, line: str, package: str = "") -> None:
        if (package, path) not in (asked := self._asked[name]):
            asked[package, path] = line
            for source, holder in self._holders[name].copy():
                self._read_attribute(source, holder, name, path, line, package)

    def read_any_attribute(self, source: Source, of: type = object) -> None:
        if of not in self._reflections:
            self._reflections[of] = source.line
            for name, holders in list(self._holders.items()):
                for reached, holder in holders.copy():
                    self._reflect(reached, holder, name)

    def _reflect(self, source: Source, holder: Any, name: str) -> None:
        is_library = trust.is_pure_class(holder) if isinstance(holder, type) else _is_library_module(holder)
        is_internal = name.startswith("__") or (
            name[0] == "_" and trust.package_of(type(holder).__module__) == "minigrad"
        )
        kind = trees.Rule if trees.rule_for(type(holder)) else type(holder)
        line = self._reflections.get(object) or self._reflections.get(kind)
        if not line or is_library or is_internal:
            return
        if not isinstance(holder, types.ModuleType):
            self._read_attribute(source, holder, name, (), line, "")
        elif not self.doubts:  # one module leads to all the others
            self.doubt(Source(source.label, line), "is a module whose attributes may be read by name")

    def _read_attribute(self, source: Source, holder: Any, name: str, path: Path, line: str, package: str) -> None:
        if (package and not _belongs_to(package, holder, name)) or (
            key := (id(holder), name, path, bool(package))
        ) in self._followed:
            return
        self._followed.add(key)
        source = Source(f"{source.label}.{name}", source.line if package else line, package == "minigrad")
        if isinstance(holder, type):
            value = self._watch(holder, name, partial(class_guard, source))
        elif name in (attributes := _attributes(holder) or {}):
            value = self._watch(attributes, name, partial(key_guard, source, owner=_owner(holder)))
        else:
            value = self._watch(holder, name, partial(slot_guard, source))
        if not package and (watch := self._places.get((id(_attributes(holder)), name))) and watch.source.is_ours:
            watch.source = source
        self._follow(source, value, path)


def _attributes(holder: Any) -> Any:
    try:
        return dict_of_class(holder) if isinstance(holder, type) else object.__getattribute__(holder, "__dict__")
    except AttributeError:
        return None


def _is_library_module(holder: Any) -> bool:
    return isinstance(holder, types.ModuleType) and trust.is_pure(trust.module_of(vars(holder)))


def _owner(holder: Any) -> Any:
    """The holder, if an ordinary assignment to one of its attributes is counted or refused."""
    is_frozen = getattr(vars(type(holder)).get("__dataclass_params__"), "frozen", False)
    return holder if is_frozen or isinstance(holder, Tracked) else None


def _may_gain_attributes(kind: type) -> bool:
    """Of minigrad's classes, users patch only those that they can name."""
    is_named = kind.__name__[0] != "_" and kind not in (ModuleBase, Tracked)
    return is_named or trust.package_of(kind.__module__) != "minigrad"


def _belongs_to(package: str, holder: Any, name: str) -> bool:
    """Whether a package's code may mean this attribute. Its methods are watched when they run."""
    kind: Any = holder if isinstance(holder, type) else type(holder)
    if kind is holder and trust.package_of(kind.__module__) == package:
        member = vars(kind).get(name)
        if name[0] == "_" or trust.is_pure(getattr(getattr(member, "fget", member), "__module__", None)):
            return False
    if package == "minigrad" and issubclass(kind, ModuleBase) and kind is not holder:
        return (
            name in _named_by_our_bases(kind) or name in buffer_names(holder) or name in names_holding_members(holder)
        )
    return any(trust.package_of(base.__module__) == package for base in kind.__mro__)


@functools.lru_cache(1024)
def _named_by_our_bases(kind: type) -> frozenset[str]:
    """Other attributes of a user's module, such as a step count, are the user's own."""
    members = [
        item for base in kind.__mro__ if trust.package_of(base.__module__) == "minigrad" for item in vars(base).items()
    ]
    functions = [
        inspect.unwrap(getattr(member, "fget", None) or getattr(member, "__func__", member)) for _, member in members
    ]
    names = [attributes_in(function.__code__) for function in functions if isinstance(function, types.FunctionType)]
    return frozenset(name for name, _ in members).union(*names)
