"""A watch is one place that a function has read, and what it held then."""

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

MISSING: Any = object()


class Source(NamedTuple):
    """How a value was reached, for messages."""

    label: str
    line: str  # `file:number`
    is_ours: bool = False  # whether it was minigrad's own code that asked for it
    is_cache: bool = False  # whether it lies in the table of a function under `functools.lru_cache`

    def at(self, suffix: str) -> Source:
        return Source(self.label + suffix, self.line, self.is_ours, self.is_cache)


class Role(enum.Enum):
    VARIABLE = enum.auto()
    CONTENTS = enum.auto()  # or a size, or anything else that is read anew each time
    NAMES = enum.auto()  # which attributes an object has
    LOG = enum.auto()  # the length of a list that is only appended to


def same(a: Any, b: Any) -> bool:
    if a is b or type(a) is not type(b):
        return a is b
    if type(a) is tuple:
        return len(a) == len(b) and (all(map(operator.is_, a, b)) or all(map(same, a, b)))
    if type(a) is float or isinstance(a, np.floating):
        return repr(a) == repr(b)  # NaN is NaN, and -0.0 is not 0.0
    return (type(a) in (int, str, bytes, frozenset) or isinstance(a, np.integer)) and bool(a == b)


@dataclass(slots=True, eq=False)
class Guard:
    source: Source
    read: Callable[[], Any]
    write: Callable[[Any], object] | None = None
    role: Role = Role.VARIABLE
    owner: Any = None  # a `Tracked` object or a tensor, if a change to this moves `count_changes()`
    value: Any = None

    def __post_init__(self) -> None:
        self.note()

    def note(self) -> None:
        self.value = self.read()

    def renewed(self) -> Guard:
        """A watch on the same place, for what it holds now."""
        return replace(self)

    def holds(self) -> bool:
        try:
            return (now := self.read()) is self.value or same(now, self.value)
        except ValueError:  # a closure's variable has been deleted
            return False

    def undo(self) -> None:
        if self.write is not None and not self.holds():
            self.write(self.value)


class BytesGuard(Guard):
    """`read` gives an array, or another buffer."""

    __slots__ = ()

    def note(self) -> None:
        array = np.asarray(self.read(), order="C")
        self.value = array.shape, array.dtype, bytearray(array.tobytes())

    def holds(self) -> bool:
        array, (shape, dtype, data) = np.asarray(self.read(), order="C"), self.value
        return array.shape == shape and array.dtype == dtype and data.__eq__(array) is True

    def undo(self) -> None:
        if not self.holds():
            with contextlib.suppress(ValueError):  # it has another size now
                np.asarray(self.read())[...] = np.ndarray(*self.value)


def _set_key(mapping: dict[Any, Any], key: Any, value: Any) -> None:
    if value is MISSING:
        del mapping[key]
    else:
        mapping[key] = value


def _set_attribute(holder: object, name: str, value: Any) -> None:
    kind: Any = type if isinstance(holder, type) else object
    kind.__delattr__(holder, name) if value is MISSING else kind.__setattr__(holder, name, value)


def key_guard(source: Source, mapping: dict[Any, Any], key: Any, owner: object = None) -> Guard:
    return Guard(source, partial(mapping.get, key, MISSING), partial(_set_key, mapping, key), owner=owner)


def dict_of_class(kind: type) -> dict[str, Any]:
    """Only for reading, which takes half as long as through `vars`."""
    return gc.get_referents(vars(type)["__dict__"].__get__(kind))[0]


def class_guard(source: Source, kind: type, name: str) -> Guard:
    return Guard(source, partial(dict_of_class(kind).get, name, MISSING), partial(_set_attribute, kind, name))


def slot_guard(source: Source, holder: object, name: str) -> Guard:
    """For a slot, or the contents of a cell."""

    def read_maybe() -> Any:
        with contextlib.suppress(ValueError):  # a cell that is empty so far
            return getattr(holder, name, MISSING)
        return MISSING

    read = read_maybe if read_maybe() is MISSING else partial(getattr, holder, name, MISSING)
    return Guard(source, read, partial(_set_attribute, holder, name))


def size_guard(source: Source, container: Any, is_log: bool = False) -> Guard:
    def shorten(size: int) -> None:
        del container[size:]

    return Guard(source, container.__len__, *((shorten, Role.LOG) if is_log else (None, Role.CONTENTS)))


def last_key(mapping: dict[Any, Any]) -> Any:
    return next(mapping.__reversed__(), None)


def has_names(attributes: dict[str, Any], names: list[str]) -> bool:
    return list(attributes) == names


def names_guard(source: Source, holder: Any, attributes: dict[str, Any]) -> Guard:
    """Whether `holder` still has the same attributes, in the same order."""
    names = list(attributes)

    def remove_new(was: object) -> None:
        for name in set(attributes).difference(names):
            _set_attribute(holder, name, MISSING)

    # A class or a module has too many names to compare on each call. A new one is its last.
    is_large = isinstance(holder, (type, types.ModuleType)) and names
    read = partial(last_key, attributes) if is_large else partial(has_names, attributes, names)
    return Guard(source._replace(label=f"the attributes of {source.label}"), read, remove_new, Role.NAMES)


def contents_guard(source: Source, container: Any, base: Any, owner: object = None) -> Guard:
    """`base` is the container's class in C, whose methods no subclass has replaced."""

    def refill(items: Iterable[Any]) -> None:
        base.clear(container)
        (base.extend if hasattr(base, "extend") else base.update)(container, items)

    if not issubclass(base, dict):
        return Guard(source, lambda: tuple(base.__iter__(container)), refill, Role.CONTENTS, owner)

    def read() -> tuple[Any, ...]:
        return tuple(chain.from_iterable(base.items(container)))

    return Guard(source, read, lambda flat: refill(zip(flat[::2], flat[1::2])), Role.CONTENTS, owner)


def tensor_guards(source: Source, x: Tensor) -> list[Guard]:
    """Its values need none, since compiled code reads them where they live."""
    name, line = name_of(x) or source.label, source.line
    return [
        Guard(Source(f"the dtype or device of {name}", line, True), partial(array_of, x), owner=x),
        Guard(
            Source(f"requires_grad of {name}", line, True), partial(needs_grad, x), partial(set_needs_grad, x), owner=x
        ),
    ]


def most_telling(changes: list[Guard]) -> Guard:
    """Of several places that have changed, the one that a message should name."""
    return min(changes, key=lambda watch: (watch.source.is_ours, watch.role is Role.NAMES))
