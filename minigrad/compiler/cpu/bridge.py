"""The parts of a call that are quicker in C: testing guards, and starting a step. Python can do both without it."""

from __future__ import annotations

import ctypes
import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from minigrad.compiler import toolchain
from minigrad.compiler.c_text import handwritten
from minigrad.watching.watches import MISSING, last_key

LIBRARY = handwritten("cpu/bridge.c"), ["-O1"]
_END, _KEY, _LAST_KEY, _ATTRIBUTE, _CALL = range(5)
_ALWAYS_THERE = ("cell_contents", "__code__", "__mro__")  # so `getattr` needs no default

# NumPy's binary interface puts these after the object's head.
DATA_AT = object.__basicsize__
_FLAGS_AT = DATA_AT + 6 * ctypes.sizeof(ctypes.c_void_p)


def _has_that_layout(array: np.ndarray) -> bool:
    data, flags = ctypes.c_void_p.from_address(id(array) + DATA_AT), ctypes.c_int.from_address(id(array) + _FLAGS_AT)
    return (data.value, flags.value) == (array.ctypes.data, array.flags.num)


@functools.cache
def load() -> Bridge | None:
    sample = np.zeros((4, 4))
    if np.ndarray.__basicsize__ <= _FLAGS_AT or not all(map(_has_that_layout, [sample, sample.T, sample[1::2]])):
        return None
    library = toolchain.load(*LIBRARY, quietly=True)
    return None if library is None else Bridge(library)


class Bridge:
    def __init__(self, library: ctypes.CDLL) -> None:
        self._library, python = library, ctypes.pythonapi
        for name in re.findall(r"\(\*mg_(Py\w+)\)", LIBRARY[0]):
            ctypes.c_void_p.in_dll(library, f"mg_{name}").value = address_of(python[name])
        for name, offset in {"mg_data_at": DATA_AT, "mg_flags_at": _FLAGS_AT}.items():
            ctypes.c_ssize_t.in_dll(library, name).value = offset
        signature = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
        self._new_function = signature(("PyCFunction_NewEx", python))

    def _function(self, name: str, words: list[int], kept: object) -> Any:
        method = ctypes.addressof(ctypes.c_void_p.in_dll(self._library, name))
        return self._new_function(method, (np.array(words, np.uintp), kept), None)

    def test_for(self, reads: list[Callable[[], Any]], values: list[Any]) -> Callable[[], bool]:
        """Whether each of `reads` still gives that very value."""
        words = [word for read, value in zip(reads, values) for word in (*_term(read, value), 0)]
        return self._function("mg_hold", [*words, _END], (*reads, *values))

    def starter(
        self,
        step: Any,
        memory: ctypes.Array[ctypes.c_void_p],
        numbers: Sequence[tuple[int, np.ndarray]],
        arrays: Sequence[tuple[int, int]],
        results: Sequence[tuple[Any, int]],
    ) -> Callable[[Sequence[Any], list[np.ndarray]], int | None]:
        """From the inputs and a list for the results to the status of `step`, or to `None` if an array needs a copy.

        `numbers` pair an input's position with the array that it goes into, and `arrays` with its slot in `memory`.
        `results` pair the arguments of `np.empty` with a slot.
        """
        constants = np.ndarray, np.empty, 0, None
        words = [address_of(step), ctypes.addressof(memory), *map(id, constants), *map(len, (numbers, arrays, results))]
        words += [word for position, array in numbers for word in (position, 0, id(array))]
        words += [word for position, slot in arrays for word in (position, slot, 0)]
        words += [word for arguments, slot in results for word in (0, slot, id(arguments))]
        return self._function("mg_start", words, (memory, *constants, *numbers, *results))


def address_of(function: Any) -> Any:
    return ctypes.c_void_p.from_buffer(function).value


def _term(read: Any, value: Any) -> tuple[int, int, int, int]:
    """Its kind, holder, key and expected value. `read` keeps the holder and the key alive."""
    if type(read) is functools.partial:
        function, operands = read.func, read.args
        if type(mapping := getattr(function, "__self__", None)) is dict and function == mapping.get:
            return _KEY, id(mapping), id(operands[0]), 0 if value is MISSING else id(value)
        if function is last_key and type(operands[0]) is dict and value is not None:
            return _LAST_KEY, id(operands[0]), 0, id(value)
        if function is getattr and operands[1] in _ALWAYS_THERE and value is not MISSING:
            return _ATTRIBUTE, id(operands[0]), id(operands[1]), id(value)
    return _CALL, id(read), 0, id(value)
