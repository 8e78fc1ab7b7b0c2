"""The read set: guards on all the Python state that one run of a function may have read.

A *guard* remembers what one place, such as a global variable, held, so that `mg.jit` can tell when it has changed.

`line_tracer.py` reports each line just before it runs, and `bytecode.py` says which names the line uses. For a global
or a closure's variable, the name says exactly which place is read. An attribute is harder. In

    def step(x):
        layer = layers[i]
        return x * layer.gain

the bytecode of the last line shows that `.gain` is read, but not which object the local `layer` refers to. The read
set therefore errs on the safe side, and keeps two collections:

- the *holders*: every object with attributes that the run has reached. Here the first line reads the global `layers`,
  which makes each of its items a holder.
- the attribute names that any line has used: here `gain`.

Whenever a name and a holder match, whichever came first, that attribute gets a guard, and its value is reached in
turn. So `gain` is guarded on all the layers, while an attribute that no line names may change freely.

Each guard is made before its line runs. So a guard that no longer holds when the function returns shows a change that
the function itself has made.

A *path* is the chain of accesses that a line makes on a value, such as `["lr"]` in `settings["lr"]`. *Trusted* or
*pure* code is library code, such as NumPy's, that is assumed to compute from its arguments alone (see `trust.py`).
"""

from __future__ import annotations

import functools
import inspect
import sys
import types
from collections import defaultdict, deque
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from minigrad.autodiff.models import ModuleBase, buffer_names, members
from minigrad.core import Tensor, Tracked, trees
from minigrad.core.errors import user_line
from minigrad.guards import trust
from minigrad.guards.bytecode import (
    Line,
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
from minigrad.guards.module_guards import member_guards, names_holding_members
from minigrad.guards.value_guards import ValueWalker, slots_of

# For these types, a line that takes only the `len` needs a guard only on the length.
_SIZED = (dict, list, set, deque, np.ndarray)
# These trusted functions, as (package, name), read every field of a dataclass or of another tree without naming any.
_READ_ALL_FIELDS = {
    ("minigrad", "_split_object"),
    *(("dataclasses", name) for name in ("asdict", "astuple", "replace")),
}
# Reading these attributes of an array does not depend on its elements.
_ARRAY_METADATA = {"shape", "ndim", "size", "dtype"}
# Python keeps these attributes for its own purposes. They are never matched with the names that lines use.
_BOOKKEEPING = {"__dict__", "__weakref__", "__class__", "__doc__", "__module__", "__name__", "__builtins__"}
_BOOKKEEPING |= {"__dataclass_fields__", "__dataclass_params__", "__annotations__", "_abc_impl"}
# Several methods take the `package` of the trusted library that names an attribute. This stands for any other code.
_USER = ""


class Obstacle(NamedTuple):
    """Why the lines of a function cannot be followed, such as a debugger that is in the way."""

    cause: str
    cure: str  # what the user can do about it


class ReadSet(ValueWalker):
    """Collects `guards` and unguardable reads while a function runs. `root` names the function in messages.

    Attributes:
        obstacle: Why some lines may have run unseen, if they may have.
        type_calls: For each class whose instance was passed to `type()`, the first line that did so. The key `object`
            means that the class is not known. `mg.jit` replaces some arguments with proxies, which `type()` exposes.
        bool_identity_line: A line of the user's that has `is True` or `is False`, which also exposes a proxy, or "".
        compares_identity: Whether any line has `a is b`, where `b` is not a constant.
    """

    def __init__(self, root: Source) -> None:
        super().__init__()
        self.root = root
        self.obstacle: Obstacle | None = None
        self.type_calls: dict[type, str] = {}
        self.bool_identity_line = ""
        self.compares_identity = False

        # The lines that need no second look, as (id of the code, line number, id of the globals).
        self._lines_done: set[tuple[int, int, int]] = set()
        # The guard on each place, by (id of the holder, key or attribute).
        self._guard_at: dict[tuple[int, object], Guard] = {}
        # The attribute reads that have been handled, as (id of the holder, name, path, whether a library read it).
        self._attributes_done: set[tuple[int, object, Path, bool]] = set()

        # The code objects that have run, by id.
        self._code_that_ran: dict[int, types.CodeType] = {}
        # For each trusted function that has run, as (id of its code, package): whether it computes attributes' names.
        self._computes_names: dict[tuple[int, str], bool] = {}
        # By the id of a code object: what to do when it first runs, the reached functions that have that code, and
        # the closure variables that its lines have read. A frame shows its code, but not which function it belongs to.
        self._actions_on_entry: dict[int, list[Callable[[], None]]] = defaultdict(list)
        self._functions: dict[int, list[types.FunctionType]] = defaultdict(list)
        self._cell_reads: dict[int, list[tuple[Read, Source]]] = defaultdict(list)

        # How each holder was reached, by its id.
        self._holder_sources: dict[int, Source] = {}
        # For each attribute name, the holders that have such an attribute.
        self._holders: dict[str, list[tuple[Source, object]]] = defaultdict(list)
        # For each attribute name, its uses so far: from (package that names it, path taken from it) to the line.
        self._name_uses: dict[str, dict[tuple[str, Path], str]] = defaultdict(dict)
        # The first line that may read every attribute of some holders. The key says which holders: `object` for all,
        # `SimpleNamespace` for namespaces, and `trees.TreeHandler` for dataclasses and other trees.
        self._reflection_lines: dict[type, str] = {}

        self.add_holder(root._replace(label="Tensor"), Tensor)  # users may patch the methods of tensors

    # What the line tracer reports

    def lose_track(self, obstacle: Obstacle) -> None:
        """Note that lines may run unseen, so that nothing is known of what they read or change."""
        self.obstacle = obstacle
        self.note_unguardable(self.root, f"cannot be followed. {obstacle.cause}")

    def enter(self, code: types.CodeType) -> None:
        """Note that a function with this code is about to run."""
        self._code_that_ran[id(code)] = code
        for action in self._actions_on_entry.pop(id(code), ()):
            action()

    def enter_library(self, frame: types.FrameType) -> bool:
        """Note that a trusted function is about to run. Return whether its later calls can be ignored.

        The lines of such a function are not followed. Instead it is assumed to read every attribute that its code
        names, but only of objects whose classes come from its own package.
        """
        code = frame.f_code
        package = trust.package_of(trust.module_of(frame.f_globals))
        key = id(code), package
        if key not in self._computes_names:
            self._computes_names[key] = package == "minigrad" and computes_names(code)
            self._add_library_reads(code, package, frame.f_globals)
        if not self._computes_names[key]:
            return True
        # The function builds names at run time, as a recurrent layer does to find its weights. So guard the tensors
        # of each holder among its arguments, and also the numbers of those holders that are not layers.
        for holder in frame.f_locals.values():
            if id(holder) not in self._holder_sources:
                continue
            for name, value in list((_attribute_dict(holder) or {}).items()):
                if isinstance(value, Tensor) or (type(value) in (int, float) and not isinstance(holder, ModuleBase)):
                    self._read_attribute(self._holder_sources[id(holder)], holder, name, (), self.root.line, _USER)
        return False

    def _add_library_reads(self, code: types.CodeType, package: str, global_variables: dict[str, object]) -> None:
        """Add all that a trusted function is assumed to read. This is done on its first call only."""
        self.enter(code)
        for name in attributes_in(code):
            self._use_attribute_name(name, (), self.root.line, package)
        if impure_name := trust.impure_name_in(code, global_variables):
            source = Source(f"{global_variables.get('__name__')}.{code.co_qualname}", user_line())
            problem = f"uses {impure_name}, which may give something else on each call"
            self.note_unguardable(source, problem, is_volatile=impure_name != "open")
        if (package, code.co_name) in _READ_ALL_FIELDS:
            self.read_any_attribute(self.root, trees.TreeHandler)
        if package == "minigrad" and code.co_name == "forward":  # users patch the functions that layers call: `F.relu`
            for line in lines_of(code).values():
                for read in line.reads:
                    if read.root == "global" and isinstance(global_variables.get(read.name), types.ModuleType):
                        self._guard_path(Source(read.name, self.root.line), global_variables[read.name], read.path)

    def at_line(self, frame: types.FrameType) -> None:
        """Guard all that the frame's next line may read. That line has not run yet."""
        code, number = frame.f_code, frame.f_lineno
        key = id(code), number, id(frame.f_globals)
        if key in self._lines_done:
            return
        line = lines_of(code).get(number)
        if line is None:
            return
        location = user_line(frame)  # the line itself, or else the line of the user's that has called this library
        if line.unknown_opcode:
            problem = f"has {line.unknown_opcode}, which minigrad does not know in this Python"
            self.note_unguardable(Source("this line", location), problem)
        self._note_what_exposes_proxies(line, frame, location)
        if not line.type_arguments:  # a line with `type(x)` is inspected each time, since `x` may differ
            self._lines_done.add(key)
        self.compares_identity |= line.compares_identity
        if line.reads_any_attribute:
            self.read_any_attribute(Source("", location), object)
        elif line.makes_text:  # formatting a `SimpleNamespace` as text reads all its attributes, unseen, in C
            self.read_any_attribute(Source("", location), types.SimpleNamespace)

        for read in line.reads:
            source = Source(read.name, location)
            if read.root == "global":
                value = self._guard_place(frame.f_globals, read.name, partial(key_guard, source))
                if value is MISSING:
                    value = self._guard_place(frame.f_builtins, read.name, partial(key_guard, source))
                self._guard_path(source, value, read.path)
            elif read.root == "cell":
                self._cell_reads[id(code)].append((read, source))
                for function in self._functions[id(code)].copy():
                    self._read_cell(function, read, source)
            elif read.root == "module":
                self._read_import(source, frame)
            else:
                self._use_attribute_name(read.name, read.path, location)

    def _note_what_exposes_proxies(self, line: Line, frame: types.FrameType, location: str) -> None:
        """Note `type(x)` and `x is True`, for which a proxy cannot answer as the real value would."""
        is_users_line = location == f"{frame.f_code.co_filename}:{frame.f_lineno}"
        for name in line.type_arguments:
            if name is not None and name in frame.f_locals:
                self.type_calls.setdefault(type(frame.f_locals[name]), location)
            elif name or is_users_line:
                self.type_calls.setdefault(object, location)
        if line.compares_with_bool and is_users_line:
            self.bool_identity_line = location

    def _read_import(self, source: Source, frame: types.FrameType) -> None:
        """Guard each entry of `sys.modules` that an import of the name `source.label` may mean."""
        name = source.label
        candidates = [name.partition(".")[0], name]
        package = frame.f_globals.get("__package__")
        if package:  # the import may be relative to this package, or to any package around it
            for level in range(package.count(".") + 1):
                parent = package.rsplit(".", level)[0]
                candidates.append(f"{parent}.{name}" if name else parent)
        make_guard = partial(key_guard, source._replace(is_internal=True))
        for candidate in candidates:
            self.visit(source, self._guard_place(sys.modules, candidate, make_guard))

    def add_format_string(self, source: Source, text: str) -> None:
        for name in attributes_in_format(text):
            self._use_attribute_name(name, (), source.line)
        if has_open_field(text):
            self.read_any_attribute(source)

    # Places

    def _guard_place(self, holder: object, key: Hashable, make_guard: Callable[[Any, Any], Guard]) -> Any:
        """Add `make_guard(holder, key)`, unless that place has a guard already. Return the place's original value."""
        if (id(holder), key) not in self._guard_at:
            guard = make_guard(holder, key)
            self._guard_at[id(holder), key] = guard
            self.guards.append(guard)
        return self._guard_at[id(holder), key].value

    def _guard_path(self, source: Source, value: Any, path: Path) -> None:
        """Guard as little of `value` as possible, given that the line uses only `path` of it."""
        kind = type(value)
        access, key = path[0] if path else (None, None)
        is_append = kind is list and access == "attribute" and key == "append"
        if access == "attribute" and issubclass(kind, types.ModuleType) and key != "__dict__":
            source = source.with_suffix(f".{key}")
            if trust.is_pure(trust.module_of(vars(value))):
                getattr(value, str(key), None)  # a library may load an attribute on first use, which is not a change
            found = self._guard_place(vars(value), key, partial(key_guard, source))
            if found is MISSING:
                self.visit(source, vars(value).get("__getattr__"))
            self._guard_path(source, found, path[1:])
        elif access == "item" and kind is dict:
            source = source.with_suffix(f"[{key!r}]")
            found = self._guard_place(value, key, partial(key_guard, source))
            self._guard_path(source, found, path[1:])
        elif is_append or (access == "length" and kind in _SIZED):
            self._guard_place(value, (access,), lambda container, _: size_guard(source, container, is_log=is_append))
        elif access == "attribute" and kind is np.ndarray and key in _ARRAY_METADATA:
            self._guard_place(value, key, lambda *place: Guard(source, partial(getattr, *place), role=Role.CONTENTS))
        else:
            self.visit(source, value)
            for position, (access, key) in enumerate(path, 1):
                if access == "attribute":
                    self._use_attribute_name(key, path[position:], source.line)

    # Functions

    def add_function(self, source: Source, function: types.FunctionType) -> None:
        module = trust.module_of(function.__globals__)
        if not trust.is_pure(module):  # its lines will be followed, if it is called
            self._functions[id(function.__code__)].append(function)
            self._once_it_runs(function.__code__, partial(self._guard_function, source, function))
            if vars(function):
                self.add_holder(source, function)
        elif trust.is_pure(module, function.__name__):  # a trusted decorator may have wrapped a function of the user's
            for cell in function.__closure__ or ():
                self.visit(source, slot_guard(source, cell, "cell_contents").value)
        else:  # an impure function of a trusted library, such as `np.load`
            self._require_pure(source, function)

    def _once_it_runs(self, code: types.CodeType, action: Callable[[], None]) -> None:
        """Call `action` when `code` first runs, or at once if it has run already."""
        if id(code) in self._code_that_ran:
            action()
        else:
            self._actions_on_entry[id(code)].append(action)

    def _guard_function(self, source: Source, function: types.FunctionType) -> None:
        """Guard a function's code and defaults, and the closure variables that its code has read so far."""
        for name in ("__code__", "__defaults__", "__kwdefaults__"):
            if getattr(function, name) is not None:
                read, write = partial(getattr, function, name), partial(setattr, function, name)
                self.guards.append(Guard(source.with_suffix(f".{name}"), read, write))
                self.visit(source.with_suffix(f".{name}"), read())
        self.guards.append(names_guard(source, function, vars(function)))
        for cell_read, cell_source in self._cell_reads[id(function.__code__)].copy():
            self._read_cell(function, cell_read, cell_source)

    def _read_cell(self, function: Any, read: Read, source: Source) -> None:
        cell = function.__closure__[function.__code__.co_freevars.index(read.name)]
        value = self._guard_place(cell, "cell_contents", partial(slot_guard, source))
        self._guard_path(source, value, read.path)

    # Attributes

    def add_holder(self, source: Source, holder: Any) -> None:
        kind = type(holder)
        is_class = issubclass(kind, type)
        self._holder_sources[id(holder)] = source
        attributes = _attribute_dict(holder)
        names = list(attributes or ())
        if is_class:
            self._add_class(source, holder)
        elif not issubclass(kind, (types.ModuleType, types.FunctionType)):
            tensor_slots = slots_of(Tensor) if issubclass(kind, Tensor) else []  # `tensor_guards` covers these
            names += [name for name in slots_of(kind) if name not in tensor_slots]
            self._add_instance(source, holder, attributes)

        may_gain_names = _class_may_gain_attributes(holder) if is_class else attributes is not None
        # A library's module is exempt, since it gains names harmlessly as it loads its parts on first use.
        if may_gain_names and not _is_trusted_module(holder):
            self.guards.append(names_guard(source, holder, attributes))
            self.guards[-1].owner = _owner(holder)

        # A class lists in `__unguarded__` the attributes of its instances that no compiled step depends on.
        unguarded = () if is_class else getattr(kind, "__unguarded__", ())
        for name in names:
            if isinstance(name, str) and name not in _BOOKKEEPING and name not in unguarded:
                self._add_attribute(source, holder, name)

    def _add_attribute(self, source: Source, holder: object, name: str) -> None:
        """Note that `holder` has an attribute `name`, and guard it if an earlier line may have meant it."""
        self._holders[name].append((source, holder))
        for (package, path), line in list(self._name_uses[name].items()):
            self._read_attribute(source, holder, name, path, line, package)
        if name == "__wrapped__":  # a wrapper is bound to call the function that it wraps
            self._read_attribute(source, holder, name, (), source.line, _USER)
        elif self._reflection_lines:
            self._read_by_reflection(source, holder, name)

    def _add_instance(self, source: Source, holder: object, attributes: Any) -> None:
        """Guard an instance's `__dict__` and class against being replaced, and the members of an `nn.Module`."""
        owner = _owner(holder)
        if attributes is not None:
            self.guards.append(Guard(source, partial(object.__getattribute__, holder, "__dict__"), owner=owner))
        of_class = source._replace(label=f"the class of {source.label}")
        self.guards.append(Guard(of_class, partial(type, holder), owner=owner))
        if isinstance(holder, ModuleBase):  # `parameters()` finds a module's layers without naming them
            for name in [*buffer_names(holder), *names_holding_members(holder)]:
                if name in attributes:
                    self._read_attribute(source, holder, name, (), source.line, "minigrad")
            self._once_it_runs(members.__code__, lambda: self.guards.extend(member_guards(source, holder)))

    def _add_class(self, source: Source, kind: type) -> None:
        """Guard a class's bases, and each method once it runs. No line has to name `__getitem__` to call it."""
        is_minigrads = trust.package_of(kind.__module__) == "minigrad"
        if not is_minigrads:
            self.guards.append(Guard(source.with_suffix(".__mro__"), partial(getattr, kind, "__mro__")))
        class_source = source._replace(label=kind.__name__)
        for name, member in list(vars(kind).items()):
            function = getattr(member, "__func__", member)  # looks inside a classmethod or a staticmethod
            is_special = name.startswith("__") and name.endswith("__")
            guard_method = partial(self._read_attribute, class_source, kind, name, (), source.line, _USER)
            if type(function) is types.FunctionType:
                # minigrad's own private methods are assumed not to be patched, unless one has been already.
                if not is_minigrads or name == "__call__" or name[0] != "_" or not trust.is_pure(function.__module__):
                    self._once_it_runs(function.__code__, guard_method)
            elif is_special and name not in _BOOKKEEPING and callable(function):  # its call would not be seen
                guard_method()

    def _use_attribute_name(self, name: str, path: Path, line: str, package: str = _USER) -> None:
        """Note that `line` uses the attribute `name` of some object, and guard it on every holder that has it."""
        uses = self._name_uses[name]
        if (package, path) not in uses:
            uses[package, path] = line
            for source, holder in self._holders[name].copy():
                self._read_attribute(source, holder, name, path, line, package)

    def read_any_attribute(self, source: Source, of: type = object) -> None:
        if of not in self._reflection_lines:
            self._reflection_lines[of] = source.line
            for name, holders in list(self._holders.items()):
                for holder_source, holder in holders.copy():
                    self._read_by_reflection(holder_source, holder, name)

    def _read_by_reflection(self, source: Source, holder: object, name: str) -> None:
        """Guard the attribute if some line may have read it without naming it, as `vars(holder)` does."""
        is_trusted = trust.is_pure_class(holder) if isinstance(holder, type) else _is_trusted_module(holder)
        is_minigrads_private = name[0] == "_" and trust.package_of(type(holder).__module__) == "minigrad"
        kind = trees.TreeHandler if trees.handler_for(type(holder)) else type(holder)
        line = self._reflection_lines.get(object) or self._reflection_lines.get(kind)
        if not line or is_trusted or name.startswith("__") or is_minigrads_private:
            return
        if not isinstance(holder, types.ModuleType):
            self._read_attribute(source, holder, name, (), line, _USER)
        elif not self.unguardable_reads:
            # Through its imports, one Python module would lead to all the others. So the read counts as unguardable.
            # `unguardable_reads` lists such reads, and this one is added only if there is none yet.
            self.note_unguardable(Source(source.label, line), "is a module whose attributes may be read by name")

    def _read_attribute(self, source: Source, holder: object, name: str, path: Path, line: str, package: str) -> None:
        """Guard `holder.name`, and `path` of its value. `package` is the library that names it, or `_USER`."""
        is_by_library = package != _USER
        if is_by_library and not _library_may_read(package, holder, name):
            return
        key = id(holder), name, path, is_by_library
        if key in self._attributes_done:
            return
        self._attributes_done.add(key)

        source = Source(f"{source.label}.{name}", source.line if is_by_library else line, package == "minigrad")
        attributes = _attribute_dict(holder)
        if isinstance(holder, type):
            value = self._guard_place(holder, name, partial(class_guard, source))
        elif attributes and name in attributes:
            value = self._guard_place(attributes, name, partial(key_guard, source, owner=_owner(holder)))
        else:
            value = self._guard_place(holder, name, partial(slot_guard, source))

        # If minigrad read this attribute first, and now the user's code does, messages should name the user's line.
        guard = self._guard_at.get((id(attributes), name))
        if not is_by_library and guard and guard.source.is_internal:
            guard.source = source
        self._guard_path(source, value, path)


def _attribute_dict(holder: object) -> Any:
    """Return the holder's `__dict__`, or None if it has none, without running any `__getattribute__` of its own."""
    try:
        return dict_of_class(holder) if isinstance(holder, type) else object.__getattribute__(holder, "__dict__")
    except AttributeError:
        return None


def _is_trusted_module(holder: object) -> bool:
    return isinstance(holder, types.ModuleType) and trust.is_pure(trust.module_of(vars(holder)))


def _owner(holder: object) -> object:
    """Return the `Guard.owner` for the holder's attributes: the holder if it is frozen or `Tracked`, or else None.

    A frozen dataclass refuses assignments, and a `Tracked` object adds each one to a global count of changes. So a
    guard that has an owner need not be checked while that count stays the same.
    """
    is_frozen = getattr(vars(type(holder)).get("__dataclass_params__"), "frozen", False)
    return holder if is_frozen or isinstance(holder, Tracked) else None


def _class_may_gain_attributes(kind: type) -> bool:
    """Return whether a user might add attributes to the class. Of minigrad's classes, users patch only public ones."""
    is_public = kind.__name__[0] != "_" and kind not in (ModuleBase, Tracked)
    return is_public or trust.package_of(kind.__module__) != "minigrad"


def _library_may_read(package: str, holder: Any, name: str) -> bool:
    """Return whether code in a trusted package that uses the attribute `name` may mean `holder.name`."""
    kind: Any = holder if isinstance(holder, type) else type(holder)
    is_class = kind is holder
    if is_class and trust.package_of(kind.__module__) == package:
        # The package's own methods are left out here, because `_add_class` guards them when they run.
        member = vars(kind).get(name)
        function = getattr(member, "fget", member)  # looks inside a property
        if name[0] == "_" or trust.is_pure(getattr(function, "__module__", None)):
            return False
    if package == "minigrad" and issubclass(kind, ModuleBase) and not is_class:
        return (
            name in _names_in_minigrad_bases(kind)
            or name in buffer_names(holder)
            or name in names_holding_members(holder)
        )
    return any(trust.package_of(base.__module__) == package for base in kind.__mro__)


@functools.lru_cache(1024)
def _names_in_minigrad_bases(kind: type) -> frozenset[str]:
    """Return the attribute names that minigrad's classes among the bases of a layer define, or use in their methods.

    Any other attribute of a user's layer, such as a count of steps, is the user's own, and minigrad never reads it.
    """
    names: set[str] = set()
    for base in kind.__mro__:
        if trust.package_of(base.__module__) != "minigrad":
            continue
        for name, member in vars(base).items():
            names.add(name)
            function = inspect.unwrap(getattr(member, "fget", None) or getattr(member, "__func__", member))
            if isinstance(function, types.FunctionType):
                names |= attributes_in(function.__code__)
    return frozenset(names)
