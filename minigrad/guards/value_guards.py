"""Guards everything inside a value that a function has read, by walking from the value to all that it refers to.

A *guard* is a check that a value is still what it was when `mg.jit` traced the function. Its `Source` says how the
function reached the value, as in `args.lr`, so that messages can name it. Both are defined in `guard_kinds.py`.

If a line reads the global `sizes = [[1, 2], np.ones(3)]`, it is not enough to check that `sizes` is still the same
list. The walk adds a guard on the items of the outer list, one on the items of the inner list, and one on the bytes of
the array.

The walk has a case for each kind of value that it understands. Any other kind, such as an iterator or an open file,
may change in ways that cannot be seen. It is noted as an *unguardable read*, which makes `mg.jit` run the function's
Python on every call. Functions and objects with attributes are left to the subclass `ReadSet`, in `read_set.py`,
which knows which of their parts the function uses.
"""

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

# For a container or a buffer larger than this, comparing it on each call costs more than running the Python again.
MAX_ITEMS = 10_000
MAX_BYTES = 8 << 20
# The walk gives up once it has met this many objects in all.
_MAX_OBJECTS = 10 * MAX_ITEMS

# `OrderedDict` comes before its base `dict`, since the first class that matches is used.
_MUTABLE_CONTAINERS = (OrderedDict, dict, list, set, deque)
_ALL_CONTAINERS = (*_MUTABLE_CONTAINERS, tuple, frozenset)
# Values of these types are compared byte for byte. The last is the base of all the scalar types of ctypes.
_BUFFERS: Any = (np.ndarray, bytearray, array.array, memoryview, ctypes.Structure, ctypes.Array, ctypes.c_int.__base__)
# The classes that are written in C, but whose whole state the walk can see.
_KNOWN_BASES = {*_ALL_CONTAINERS, object, defaultdict, int, float, str, types.SimpleNamespace}
_LRU_CACHE_WRAPPER = type(functools.lru_cache(len))
# Functions and methods that are written in C, with and without an object that they are bound to.
_BUILT_IN_FUNCTIONS = (types.BuiltinFunctionType, types.MethodWrapperType)
_UNBOUND_BUILT_IN_METHODS = (types.WrapperDescriptorType, types.MethodDescriptorType, types.ClassMethodDescriptorType)
# A value of these types always refers to the same other objects, and has no further state. Only those are walked.
_FIXED_WRAPPERS: set[type] = {
    types.MethodType,
    property,
    staticmethod,
    classmethod,
    slice,
    types.MappingProxyType,
    functools.partial,
    operator.itemgetter,
    _LRU_CACHE_WRAPPER,
    type({}.keys()),
    type({}.values()),
    type({}.items()),
}


class UnguardableRead(NamedTuple):
    """The use of a value whose changes no guard could detect."""

    source: Source
    problem: str  # completes a sentence that starts with `source.label`
    is_volatile: bool = False  # whether merely using the value changes it for good, as with an iterator


class ValueWalker:
    """Walks values, and collects guards on them. A subclass supplies the four methods that are not implemented here.

    Attributes:
        guards: All the guards so far, in the order in which they were made.
        unguardable_reads: The unguardable reads so far.
        on_unguardable_read: Called for each new unguardable read, before the function has used the value. It may
            raise, to stop the function while all that it has done can still be undone.
        has_size_limits: Whether a value that is too large to compare on each call counts as unguardable.
        tensors: The tensors that the walk has reached, each with its source.
        integer_keys: The int keys of all the dicts reached. They may be ids of tensors, as in a map of gradients,
            and `capture/cached_trace.py` needs to know which ids a trace relies on.
        seen: Every object that has been visited, by its id. Keeping the object alive keeps its id from being reused.
    """

    def __init__(self) -> None:
        self.guards: list[Guard] = []
        self.unguardable_reads: list[UnguardableRead] = []
        self.on_unguardable_read: Callable[[], object] | None = None
        self.has_size_limits = True
        self.tensors: dict[Tensor, Source] = {}
        self.integer_keys: set[int] = set()
        self.seen: dict[int, object] = {}
        self._pending: deque[tuple[Source, object]] = deque()
        self._is_walking = False

    def note_unguardable(self, source: Source, problem: str, is_volatile: bool = False) -> None:
        self.unguardable_reads.append(UnguardableRead(source, problem, is_volatile))
        if self.on_unguardable_read is not None:
            self.on_unguardable_read()

    def visit(self, source: Source, value: object) -> None:
        """Guard `value` and all that it refers to."""
        self._pending.append((source, value))
        if self._is_walking:  # leave the value to the outermost call, so that a long chain cannot overflow the stack
            return
        self._is_walking = True
        while self._pending:
            source, value = self._pending.popleft()
            if type(value) is str and "{" in value:
                self.add_format_string(source, value)
            elif id(value) not in self.seen and not trust.is_constant(value):
                self.seen[id(value)] = value
                self._visit(source, value)
            if self.has_size_limits and len(self.seen) > _MAX_OBJECTS:
                self.note_unguardable(source, "is one of too many values to compare on each call")
                self._pending.clear()
        self._is_walking = False

    def add_function(self, source: Source, function: types.FunctionType) -> None:
        """Note that a Python function has been reached, and so may be called."""
        raise NotImplementedError

    def add_holder(self, source: Source, holder: object) -> None:
        """Note that an object with attributes has been reached, so that any line may read those attributes."""
        raise NotImplementedError

    def add_format_string(self, source: Source, text: str) -> None:
        """Note that a string has been reached whose `format` method may read attributes, as that of "{0.lr}" does."""
        raise NotImplementedError

    def read_any_attribute(self, source: Source) -> None:
        """Note that the function may read attributes without naming them in its bytecode."""
        raise NotImplementedError

    def _visit(self, source: Source, value: Any) -> None:
        """Guard one new value, in the way that suits its kind, and queue the values that it refers to."""
        kind: Any = type(value)
        if issubclass(kind, Tensor):
            self.tensors[value] = source
            self.guards += tensor_guards(source, value)
            if is_users_tensor(value):
                self.add_holder(source, value)
                self.visit(source._replace(label=kind.__name__), kind)
        elif issubclass(kind, Proxy) or kind.__name__ in ("_lru_list_elem", "_tuplegetter"):
            # A proxy stands in for an argument that may vary, so it is an input of the trace and needs no guard.
            # The other two kinds are internals of `lru_cache` and `namedtuple`.
            pass
        elif kind is Primitive:
            # Only a custom op's derivative rule is traced. Its forward function runs again even in a replay.
            self.visit(source, value.vjp)
        elif kind is types.FunctionType:
            self.add_function(source, value)
        elif kind in _FIXED_WRAPPERS:
            for part in gc.get_referents(value):
                is_cache_table = kind is _LRU_CACHE_WRAPPER and type(part) is dict  # see `Source` for its two flags
                self.visit(source._replace(is_internal=True, is_cache=True) if is_cache_table else source, part)
        elif kind in (weakref.ref, weakref.KeyedRef):
            self.guards.append(Guard(source, read=value))  # calling a weak reference returns its target
            self.visit(source, value())
        elif kind in (operator.attrgetter, operator.methodcaller):
            self.read_any_attribute(source)
        elif kind in _UNBOUND_BUILT_IN_METHODS:
            self.visit(source, value.__objclass__)
        elif kind in _BUILT_IN_FUNCTIONS and not isinstance(value.__self__, (types.ModuleType, types.NoneType)):
            self.visit(source, value.__self__)  # a bound method, such as `table.get`, reads the object it is bound to
        elif kind in _BUILT_IN_FUNCTIONS or (callable(value) and _is_compiled_function(kind)):
            self._require_pure(source, value)
        elif issubclass(kind, types.ModuleType):
            self.add_holder(source, value)
        elif issubclass(kind, type):
            self._visit_class(source, value)
        elif _is_plain_buffer(kind):
            self._guard_bytes(source, lambda: np.asarray(memoryview(value)) if kind is bytearray else value)
        else:
            self._visit_object(source, value)

    def _require_pure(self, source: Source, function: object) -> None:
        """Note a compiled callable as an unguardable read, unless `trust.py` says that it uses only its arguments."""
        name = getattr(function, "__name__", None)
        module = getattr(function, "__module__", None) or type(function).__module__
        # `np.vectorize` keeps the user's own function in `pyfunc`.
        if not trust.is_pure(module, name) or getattr(function, "pyfunc", None):
            self.note_unguardable(source, "may give something else on each call", trust.is_volatile(module, name))

    def _visit_class(self, source: Source, kind: type) -> None:
        if trust.is_written_in_c(kind):
            self._require_pure(source, kind)
        elif str(kind.__module__).startswith("minigrad.porting"):  # these classes only give hints in error messages
            return
        elif trust.package_of(kind.__module__) == "minigrad" or not trust.is_pure_class(kind):
            self.add_holder(source, kind)
            for base_or_metaclass in (*kind.__bases__, type(kind)):
                self.visit(source._replace(label=base_or_metaclass.__name__), base_or_metaclass)

    def _guard_bytes(self, source: Source, read: Callable[[], Any]) -> None:
        """Guard the contents of the buffer that `read` returns."""
        buffer = read()
        if self.has_size_limits and getattr(buffer, "nbytes", 0) > MAX_BYTES:
            self.note_unguardable(source, f"is too large to compare on each call, at over {MAX_BYTES >> 20} MB")
        elif isinstance(buffer, np.ndarray) and buffer.dtype.kind in "OmMT":  # objects, times or strings of any length
            self.note_unguardable(source, f"is an array of {buffer.dtype}")
        elif isinstance(buffer, (ctypes.Structure, ctypes.Array)):
            self.guards.append(
                BytesGuard(source, lambda: np.frombuffer(memoryview(buffer), np.uint8), role=Role.CONTENTS)
            )
        else:
            self.guards.append(BytesGuard(source, read, role=Role.CONTENTS))

    def _visit_object(self, source: Source, value: Any) -> None:
        """Guard a container, or an instance of any class that `_visit` has no special case for."""
        kind = type(value)
        if trust.package_of(kind.__module__) == "numpy" and kind.__name__.endswith(("Class", "Expression")):
            return  # NumPy's helpers for indexing, such as `np.r_` and `np.s_`
        opaque_bases = [
            base
            for base in kind.__mro__
            if base not in _KNOWN_BASES and trust.is_written_in_c(base) and base.__module__ != "typing"
        ]
        if opaque_bases:
            is_volatile = hasattr(kind, "__next__") or any(trust.is_volatile(base.__module__) for base in opaque_bases)
            self.note_unguardable(source, f"is a {kind.__name__}, whose state cannot be seen", is_volatile)
            return
        if issubclass(kind, _ALL_CONTAINERS):
            self._visit_items(source, value, next(base for base in _ALL_CONTAINERS if issubclass(kind, base)))
        if issubclass(kind, defaultdict):
            self.visit(source, value.default_factory)
        if kind not in _KNOWN_BASES or hasattr(value, "__dict__"):
            self.add_holder(source, value)
            self.visit(source._replace(label=kind.__name__), kind)

    def _visit_items(self, source: Source, container: object, base: Any) -> None:
        """Guard which items a container holds, and visit them. `base` is the built-in class that it derives from."""
        if base in _MUTABLE_CONTAINERS:
            if self.has_size_limits and base.__len__(container) > MAX_ITEMS:
                self.note_unguardable(source, f"is too large to compare on each call, at over {MAX_ITEMS:,} items")
                return
            self.guards.append(contents_guard(source, container, base))
        is_dict = issubclass(base, dict)
        entries = list(base.items(container) if is_dict else enumerate(base.__iter__(container)))
        for key, item in entries:
            if is_dict and type(key) is int:
                self.integer_keys.add(key)
            elif is_dict:
                self.visit(source, key)
            if not trust.is_constant(item) or (type(item) is str and "{" in item):
                self.visit(source.with_suffix(f"[{key!r}]" if type(key) in (int, str) else "[...]"), item)


def is_users_tensor(x: Tensor) -> bool:
    """Return whether the tensor is an instance of a user's subclass, and so may have attributes of its own."""
    return trust.package_of(type(x).__module__) != "minigrad"


def has_own_attributes(x: Tensor) -> bool:
    """Return whether the tensor has any attribute or slot beyond those that `Tensor` defines."""
    return bool(getattr(x, "__dict__", None)) or len(slots_of(type(x))) > len(slots_of(Tensor))


def _is_compiled_function(kind: type) -> bool:
    """Return whether this is one of the types of function that NumPy and Cython define in C."""
    return trust.package_of(kind.__module__).startswith(("numpy", "cython", "_cython")) and trust.is_written_in_c(kind)


def _is_plain_buffer(kind: type) -> bool:
    """Return whether the bytes of such a value are all its state. A subclass of `ndarray` may have more, as a mask."""
    if issubclass(kind, np.ndarray):
        return kind in (np.ndarray, np.memmap)
    return issubclass(kind, _BUFFERS)


def guards_of_container(source: Source, container: object) -> list[Guard]:
    """Return guards on the items and the attributes of one container, without walking into them."""
    guards = []
    for base in _MUTABLE_CONTAINERS:
        if isinstance(container, base):
            guards.append(contents_guard(source, container, base))
            break
    if hasattr(container, "__dict__"):
        guards.append(contents_guard(source, vars(container), dict))
    return guards + [slot_guard(source, container, name) for name in slots_of(type(container))]


def slots_of(kind: type) -> list[str]:
    """Return the names of all the slots that instances of the class have, including inherited slots."""
    members = [item for base in kind.__mro__ for item in vars(base).items()]
    return [name for name, member in members if isinstance(member, types.MemberDescriptorType)]
