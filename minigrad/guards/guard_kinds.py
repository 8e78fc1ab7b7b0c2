"""The `Guard` class, and a function that makes a guard for each kind of place that Python keeps values in.

`mg.jit` may reuse compiled code only while the Python values that the function read are unchanged. A guard remembers
one such value, and knows how to read its place again:

>>> settings = {"lr": 0.1}
>>> guard = key_guard(Source("settings['lr']", "train.py:7"), settings, "lr")
>>> settings["lr"] = 0.5
>>> guard.holds()
False
>>> guard.undo()
>>> settings
{'lr': 0.1}

Most `read` functions are `functools.partial` objects on purpose. `compiler/cpu/bridge.py` looks inside them, and has
C make the common reads directly.
"""

from __future__ import annotations

import contextlib
import enum
import gc
import operator
import types
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from minigrad.core import Tensor
from minigrad.core.slots import array_of, name_of, needs_grad, set_needs_grad

# What a guard reads from a place that does not exist. Writing it to a place deletes the place.
MISSING = object()


class Source(NamedTuple):
    """How the function reached a value. Messages use it to name the value."""

    label: str  # an expression such as "args.lr"
    line: str  # where the value was read, as "file:number"
    is_internal: bool = False  # whether minigrad's own code read the value, rather than the user's
    is_cache: bool = False  # whether the value lies in the table of a function under `functools.lru_cache`

    def with_suffix(self, suffix: str) -> Source:
        """Return the source of a part of the value. `suffix` is text such as ".lr" or "[0]"."""
        return Source(self.label + suffix, self.line, self.is_internal, self.is_cache)


class Role(enum.Enum):
    """What a guard's `read` returns."""

    # The object that a variable, an attribute or a key refers to.
    VARIABLE = enum.auto()
    # A snapshot that each read builds anew, such as a container's items or its size.
    CONTENTS = enum.auto()
    # Which attributes an object has.
    NAMES = enum.auto()
    # The length of a "log": a list that the function only appends to, such as a history of losses.
    LOG = enum.auto()


def same(a: Any, b: Any) -> bool:
    """Return whether `a` and `b` are one object, or are immutable values of one type that behave alike."""
    if a is b or type(a) is not type(b):
        return a is b
    if type(a) is tuple:
        return len(a) == len(b) and (all(map(operator.is_, a, b)) or all(map(same, a, b)))
    if type(a) is float or isinstance(a, np.floating):
        return repr(a) == repr(b)  # unlike `==`, this finds NaN equal to NaN, and tells -0.0 from 0.0
    return (type(a) in (int, str, bytes, frozenset) or isinstance(a, np.integer)) and bool(a == b)


@dataclass(slots=True, eq=False)
class Guard:
    """One place that a function has read, and the value that the place held when the guard was made."""

    source: Source
    read: Callable[[], object]  # returns what the place holds now
    write: Callable[[Any], object] | None = None  # puts a value back, if that is possible
    role: Role = Role.VARIABLE
    # The object that the place belongs to. It is given only if every ordinary change to the place is either refused or
    # counted by the global `count_changes()`. `GuardSet` skips guards that have an owner while that count is unchanged.
    owner: object = None
    value: Any = None

    def __post_init__(self) -> None:
        self.take_snapshot()

    def take_snapshot(self) -> None:
        self.value = self.read()

    def renewed(self) -> Guard:
        """Return a new guard on the same place, which expects the value that the place holds now."""
        return replace(self)

    def holds(self) -> bool:
        """Return whether the place still has the value that it had."""
        try:
            now = self.read()
            return now is self.value or same(now, self.value)
        except ValueError:  # a closure's variable has been deleted
            return False

    def undo(self) -> None:
        """Put the old value back, if the place has changed and can be written."""
        if self.write is not None and not self.holds():
            self.write(self.value)


class BytesGuard(Guard):
    """A guard on the contents of an array or another buffer, which `read` returns. It keeps a copy of the bytes."""

    __slots__ = ()

    def take_snapshot(self) -> None:
        array = np.asarray(self.read(), order="C")
        self.value = array.shape, array.dtype, bytearray(array.tobytes())

    def holds(self) -> bool:
        array = np.asarray(self.read(), order="C")
        shape, dtype, data = self.value
        # A bytearray compares itself with any buffer byte for byte, and makes no copy.
        return array.shape == shape and array.dtype == dtype and data.__eq__(array) is True

    def undo(self) -> None:
        if not self.holds():
            with contextlib.suppress(ValueError):  # the buffer has been resized, so the old bytes do not fit
                np.asarray(self.read())[...] = np.ndarray(*self.value)


def _set_key(mapping: dict[Any, Any], key: object, value: object) -> None:
    if value is MISSING:
        del mapping[key]
    else:
        mapping[key] = value


def _set_attribute(holder: object, name: str, value: object) -> None:
    """Set or delete an attribute without running any `__setattr__` or `__delattr__` that the holder's class defines."""
    base: Any = type if isinstance(holder, type) else object
    if value is MISSING:
        base.__delattr__(holder, name)
    else:
        base.__setattr__(holder, name, value)


def key_guard(source: Source, mapping: dict[Any, Any], key: object, owner: object = None) -> Guard:
    """Return a guard on `mapping[key]`. Globals and most attributes are keys of a dict, so it serves those too."""
    return Guard(source, partial(mapping.get, key, MISSING), partial(_set_key, mapping, key), owner=owner)


def dict_of_class(kind: type) -> dict[str, object]:
    """Return the real dict behind `vars(kind)`. Reading it takes half as long, but it must never be written."""
    return gc.get_referents(vars(type)["__dict__"].__get__(kind))[0]


def class_guard(source: Source, kind: type, name: str) -> Guard:
    """Return a guard on an attribute of the class itself, leaving aside what the class inherits."""
    return Guard(source, partial(dict_of_class(kind).get, name, MISSING), partial(_set_attribute, kind, name))


def slot_guard(source: Source, holder: object, name: str) -> Guard:
    """Return a guard on an attribute that no dict holds: one of `__slots__`, or a closure cell's `cell_contents`."""

    def read_if_set() -> object:
        with contextlib.suppress(ValueError):  # a cell raises this until its variable is assigned
            return getattr(holder, name, MISSING)
        return MISSING

    read = read_if_set if read_if_set() is MISSING else partial(getattr, holder, name, MISSING)
    return Guard(source, read, partial(_set_attribute, holder, name))


def size_guard(source: Source, container: Any, is_log: bool = False) -> Guard:
    """Return a guard on `len(container)`. For a log, `undo` removes the items that have been appended."""

    def shorten(size: int) -> None:
        del container[size:]

    if is_log:
        return Guard(source, container.__len__, shorten, Role.LOG)
    return Guard(source, container.__len__, None, Role.CONTENTS)


def last_key(mapping: dict[Any, object]) -> object:
    return next(mapping.__reversed__(), None)


def has_names(attributes: dict[str, object], names: list[str]) -> bool:
    return list(attributes) == names


def names_guard(source: Source, holder: object, attributes: dict[str, object]) -> Guard:
    """Return a guard on which attributes `holder` has, and in what order. `attributes` is the holder's dict.

    A new attribute matters because it may hide an inherited attribute, or change the answer of `hasattr`.
    """
    names = list(attributes)

    def remove_new(old_value: object) -> None:
        for name in set(attributes).difference(names):
            _set_attribute(holder, name, MISSING)

    # A class or a module has too many names to compare on each call. But a dict keeps its keys in the order of their
    # insertion, so a new name shows as a different last key.
    is_large = isinstance(holder, (type, types.ModuleType)) and names
    read = partial(last_key, attributes) if is_large else partial(has_names, attributes, names)
    return Guard(source._replace(label=f"the attributes of {source.label}"), read, remove_new, Role.NAMES)


def contents_guard(source: Source, container: object, base: Any, owner: object = None) -> Guard:
    """Return a guard on which objects a list, set, deque or dict holds.

    `base` is the built-in class that the container is an instance of. The guard calls the methods of `base`, since a
    subclass may have replaced its own.
    """

    def refill(items: Iterable[object]) -> None:
        base.clear(container)
        add_all = base.extend if hasattr(base, "extend") else base.update
        add_all(container, items)

    if not issubclass(base, dict):
        return Guard(source, lambda: tuple(base.__iter__(container)), refill, Role.CONTENTS, owner)

    def read_dict() -> tuple[object, ...]:
        return tuple(chain.from_iterable(base.items(container)))  # key, value, key, value, ...

    def refill_dict(flat: tuple[object, ...]) -> None:
        refill(zip(flat[::2], flat[1::2]))

    return Guard(source, read_dict, refill_dict, Role.CONTENTS, owner)


def tensor_guards(source: Source, x: Tensor) -> list[Guard]:
    """Return guards on which array a tensor holds, which a cast or a move replaces, and on its `requires_grad`.

    The tensor's values need no guard, since compiled code reads them from the array on every call.
    """
    name = name_of(x) or source.label
    of_array = Source(f"the dtype or device of {name}", source.line, is_internal=True)
    of_flag = Source(f"requires_grad of {name}", source.line, is_internal=True)
    return [
        Guard(of_array, partial(array_of, x), owner=x),
        Guard(of_flag, partial(needs_grad, x), partial(set_needs_grad, x), owner=x),
    ]


def best_change_to_report(changes: list[Guard]) -> Guard:
    """Return the failed guard that a message should name: preferably on the user's own state, and on a single value."""
    return min(changes, key=lambda guard: (guard.source.is_internal, guard.role is Role.NAMES))
