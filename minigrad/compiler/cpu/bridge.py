"""Loading the bridge: C versions of the Python that runs around each call of a compiled function.

A small training step computes for only a few microseconds. Python would take longer than that to check the arguments,
test the guards (the conditions under which a trace may be replayed), and wrap the results in tensors. So bridge.c does
the same work in C. The bridge is optional: if it cannot be built, Python does it all.

bridge.c is compiled once, and knows nothing of any trace. Each of its functions works from a `Table`, a C struct that
is filled in from Python. For example, `Table(7, Object(x), [(1, 2), (3, 4)])` has the layout of

    struct { word seven; object *x; word rows; struct { word a, b; } *row; }

`Bridge.function` binds a C function to a table, and returns a built-in function that Python can call. Its users are
`guards/guard_set.py`, `CpuCall.in_c` in program.py, and `capture/fast_dispatch.py`.
"""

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
from minigrad.guards.guard_set import GuardTest, GuardTestMaker

# A function starts to use the bridge after this many calls. With fewer, nobody would miss the microseconds it saves.
AFTER_CALLS = 16
# The size in bytes of the header that every Python object starts with.
OBJECT_HEADER_BYTES = object.__basicsize__
# The kinds of `struct guard`, as bridge.c numbers them. Its enum says what each kind tests.
_END, _KEY, _LAST_KEY, _NAMES, _ATTRIBUTE, _READ = range(6)
# A guard on one of these attributes can read it in C, since `getattr` needs no default for it.
_ALWAYS_PRESENT = ("cell_contents", "__code__", "__mro__")


class Object(NamedTuple):
    """Marks an item of a `Table` that is stored as a pointer to a Python object."""

    value: object


class Table:
    """A C struct whose fields are all words, which are integers of the size of a pointer.

    An int or an `Object` takes one word, and None is a null pointer. A list of rows, each with more such items, takes
    two words: the number of rows, and a pointer to them.

    Attributes:
        words: The struct's memory.
        kept_alive: Everything that the struct points at, which must not be freed while the struct is in use.
    """

    def __init__(self, *items: object) -> None:
        self.kept_alive: list[object] = []
        self.words = self._words(items)

    def _words(self, items: Iterable[Any]) -> np.ndarray:
        words = []
        for item in items:
            if type(item) is Object:
                self.kept_alive.append(item.value)
                words.append(id(item.value))
            elif type(item) is list:
                rows = self._words(each for row in item for each in row)
                self.kept_alive.append(rows)
                words += len(item), rows.ctypes.data
            else:
                words.append(item or 0)
        return np.array(words, np.uintp)


class Bridge(GuardTestMaker):
    """The loaded library. Its `for_reads` and `for_dicts` make C versions of the tests that a `GuardSet` runs."""

    def __init__(self, library: ctypes.CDLL, source: str) -> None:
        self._library = library
        python = ctypes.pythonapi
        # bridge.c does not link to Python. It declares a pointer such as `mg_PyList_New` for each function of Python's
        # that it calls, and those are filled in here, along with three other globals.
        c_globals = {name: address_of(python[name]) for name in re.findall(r"\(\*mg_(Py\w+)\)", source)}
        c_globals |= {"head": OBJECT_HEADER_BYTES, "ndarray": id(np.ndarray), "None": id(None)}
        for name, word in c_globals.items():
            ctypes.c_void_p.in_dll(library, f"mg_{name}").value = word
        signature = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
        self._new_function = signature(("PyCFunction_NewEx", python))

    def function(self, name: str, table: Table) -> Callable[..., Any]:
        """Return the function `name` of bridge.c as a built-in function that works from this table."""
        method = ctypes.addressof(ctypes.c_void_p.in_dll(self._library, f"mg_{name}"))
        return self._new_function(method, (table.words, table.kept_alive), None)

    def for_reads(self, reads: list[Callable[[], object]], values: list[object]) -> GuardTest:
        """Return a test of whether each function in `reads` still gives the very same object as in `values`."""
        fields: list[int | Object | None] = []
        for read, value in zip(reads, values):
            fields += [*_guard_fields(read, value), 0]  # the 0 is `position`, a hint that bridge.c keeps up to date
        return self.function("guards_hold", Table(*fields, _END))

    def for_dicts(self, dicts: list[dict[str, object]]) -> GuardTest:
        """Return a test of whether each dict still holds the very objects that it holds now."""
        return self.function("dicts_are_same", Table([(Object(each), items_of(each)) for each in dicts]))


def items_of(mapping: dict[str, object]) -> list[tuple[Object, Object]]:
    """Return the dict's keys and values as an item of a `Table`, which bridge.c reads as a `struct items`."""
    return [(Object(key), Object(value)) for key, value in list(mapping.items())]


def _guard_fields(read: Callable[[], object], value: object) -> tuple[int, Object, Object | None, Object | None]:
    """Return the kind, holder, key and expected value of a `struct guard` that tests `read() is value`.

    The common kinds of `read` are recognised, so that the C can do them itself. For any other kind it calls `read`.
    """
    if type(read) is functools.partial:
        function, operands = read.func, read.args
        mapping = getattr(function, "__self__", None)
        if type(mapping) is dict and function == mapping.get:
            return _KEY, Object(mapping), Object(operands[0]), None if value is MISSING else Object(value)
        if function is last_key and type(operands[0]) is dict and value is not None:
            return _LAST_KEY, Object(operands[0]), None, Object(value)
        if function is has_names and type(operands[0]) is dict and value is True:
            return _NAMES, Object(operands[0]), Object(tuple(operands[1])), Object(value)
        if function is getattr and operands[1] in _ALWAYS_PRESENT and value is not MISSING:
            return _ATTRIBUTE, Object(operands[0]), Object(operands[1]), Object(value)
    return _READ, Object(read), None, Object(value)


def address_of(function: Any) -> Any:
    """Return the address of the C function behind a ctypes function."""
    return ctypes.c_void_p.from_buffer(function).value


def offset_of(kind: type, slot: str) -> int:
    """Return the offset in bytes at which an instance of the class `kind` keeps one of its `__slots__`.

    It is found by putting a marker in that slot of a blank instance, and searching the instance's memory for it.
    """
    blank: object = object.__new__(kind)
    marker = object()
    setattr(blank, slot, marker)
    word_size = ctypes.sizeof(ctypes.c_void_p)
    words = (ctypes.c_void_p * (kind.__basicsize__ // word_size)).from_address(id(blank))
    return word_size * list(words).index(id(marker))


class _ArrayFields(ctypes.Structure):
    """The fields that follow a NumPy array's object header, as `struct array` in bridge.c assumes them to be."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("ndim", ctypes.c_int),
        ("shape", ctypes.POINTER(ctypes.c_ssize_t)),
        ("strides", ctypes.c_void_p),
        ("base", ctypes.c_void_p),
        ("dtype", ctypes.c_void_p),
        ("flags", ctypes.c_int),
    )


def _has_expected_fields(matrix: np.ndarray) -> bool:
    """Return whether reading the matrix's memory as `_ArrayFields` gives the values that NumPy reports."""
    seen = _ArrayFields.from_address(id(matrix) + OBJECT_HEADER_BYTES)
    expected = (matrix.ctypes.data, 2, id(matrix.dtype), matrix.flags.num)
    return (seen.data, seen.ndim, seen.dtype, seen.flags) == expected and tuple(seen.shape[:2]) == matrix.shape


def can_work() -> bool:
    """Return whether bridge.c is safe here. It relies on the global interpreter lock, and on the layout of an array."""
    if np.ndarray.__basicsize__ < OBJECT_HEADER_BYTES + ctypes.sizeof(_ArrayFields):
        return False
    sample = np.zeros((4, 3))
    has_expected_layout = all(map(_has_expected_fields, [sample, sample.T, sample[1::2]]))
    return has_expected_layout and not sysconfig.get_config_var("Py_GIL_DISABLED")


class _Loader:
    """Compiles and loads the bridge. It tries only once, whether or not that succeeds."""

    def __init__(self) -> None:
        self.bridge: Bridge | None = None
        self.has_tried = False
        self._lock = new_lock()

    def load(self) -> None:
        with self._lock:
            if not self.has_tried and can_work():
                source = handwritten("cpu/bridge.c")
                library = toolchain.load(source, ["-O1"], quietly=True)
                self.bridge = None if library is None else Bridge(library, source)
            self.has_tried = True


_loader = _Loader()


def load(wait: bool = True) -> Bridge | None:
    """Return the bridge, or None if it cannot be built.

    With `wait=False` it is built in the background, and the result is None until it is ready.
    """
    if not _loader.has_tried:
        if wait:
            _loader.load()
        else:
            background.submit(_loader.load)
    return _loader.bridge
