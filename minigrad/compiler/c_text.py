"""Small pieces of C: types, literals, loop nests, and the kernel that they add up to."""

from __future__ import annotations

import functools
import math
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from minigrad.compiler.ir import Buffer, Kind, Value
from minigrad.core import DType

Strides = tuple[int, ...]

# These hold the scalar functions that are the same in C and in CUDA.
SCALAR_HEADERS = ("functions/indices.h", "functions/division.h", "functions/random.h", "functions/special.h")


@functools.cache
def handwritten(path: str) -> str:
    """The text of a C or CUDA file, by its path in this package."""
    with open(os.path.join(os.path.dirname(__file__), path), encoding="utf-8") as file:
        return file.read()


@functools.cache
def c_type(dtype: DType) -> str:
    """The type in memory."""
    return {"float32": "float", "float64": "double", "bool": "uint8_t"}.get(dtype.name, f"{dtype.name}_t")


def local_type(dtype: DType) -> str:
    """The type in a register. Compilers vectorise conditions best as ints."""
    return "int" if dtype.kind == "b" else c_type(dtype)


def literal(number: float, dtype: DType) -> str:
    if dtype.kind == "b":
        return str(int(number))
    if dtype.kind != "f":
        whole = int(number)
        return f"({c_type(dtype)}){whole if abs(whole) < 2**31 else f'0x{whole % 2**64:X}u'}"
    if not math.isfinite(number):
        sign = "-" if math.copysign(1, number) < 0 else ""
        return f"(({c_type(dtype)}){sign}{'NAN' if math.isnan(number) else 'INFINITY'})"
    text = repr(float(number)) if dtype.itemsize == 8 else np.format_float_scientific(np.float32(number))
    text = text if dtype.itemsize == 8 else f"{float(text)!r}f"
    return f"({text})" if text.startswith("-") else text


def identifier(text: str) -> str:
    """Users' names reach the source only through here, so they cannot become code."""
    return re.sub(r"[^A-Za-z0-9]+", "_", text).strip("_")[-48:]


def indent(lines: Sequence[str]) -> list[str]:
    return ["    " + line for line in lines]


def block(head: str, body: Sequence[str]) -> list[str]:
    return [f"{head} {{", *indent(body), "}"]


def nest(shape: Sequence[int], body: Sequence[str], first: int = 0) -> list[str]:
    """`body` inside one loop for each axis, with counters named from `i{first}` on."""
    lines = list(body)
    for axis, size in reversed(list(enumerate(shape, first))):
        lines = block(f"for (int64_t i{axis} = 0; i{axis} < {size}; i{axis}++)", lines)
    return lines


def subscript(strides: Sequence[int], first: int = 0) -> str:
    terms = [
        f"i{axis}" if stride == 1 else f"{stride} * i{axis}" for axis, stride in enumerate(strides, first) if stride
    ]
    return " + ".join(terms) or "0"


def merge_axes(shape: Sequence[int], operands: Sequence[Strides]) -> tuple[list[int], dict[Strides, Strides]]:
    """The fewest loops that visit the same elements, and each operand's strides in them.

    The axes are first sorted so that the first operand that moves along all of them is read in order.
    """
    axes = [axis for axis, size in enumerate(shape) if size != 1]
    if guide := next((strides for strides in operands if all(strides[axis] for axis in axes)), None):
        axes.sort(key=lambda axis: -abs(guide[axis]))
    sizes: list[int] = []
    kept: list[int] = []
    for axis in axes:
        if kept and all(strides[kept[-1]] == strides[axis] * shape[axis] for strides in operands):
            sizes[-1], kept[-1] = sizes[-1] * shape[axis], axis
        else:
            sizes.append(shape[axis])
            kept.append(axis)
    return sizes, {strides: tuple(strides[axis] for axis in kept) for strides in operands}


ROOM = "<room>"  # in `KernelSource.extra`: the caller passes the working memory of its thread


@dataclass
class KernelSource:
    """A C function and one call of it. The text names no buffer, so equal kernels are emitted once."""

    kind: str
    comment: str
    writes: Sequence[Buffer]
    body: list[str] = field(default_factory=list)
    declaration: str = "MG_KERNEL void"
    extra: dict[str, str] = field(default_factory=dict)  # more parameters, each with what the caller passes
    arguments: dict[tuple[Buffer, int], str] = field(default_factory=dict)  # (buffer, offset) -> parameter
    inlined_lines: int = 0  # what a header's function adds to the compiler's work, roughly
    room: int = 0  # the bytes of working memory that it needs, which are too many for a small stack

    def room_for(self, size: int, dtype: DType) -> str:
        """The parameter that points at working memory for so many elements.

        That memory is set aside with the rest before the step starts, so a step cannot run out of it halfway.
        """
        self.room = size * dtype.itemsize
        self.extra[f"{c_type(dtype)} *restrict room"] = ROOM
        return "room"

    def each(self, shape: Sequence[int], body: Sequence[str]) -> list[str]:
        """`body` for every index of `shape`, in any order. On a GPU each gets a thread."""
        return nest(shape, body)

    def scatter(self, values: Value, index_axes: int, element: str, value: str, add: bool) -> list[str]:
        """Put each of `values` into its `element`. Along the first `index_axes` axes, elements may repeat."""
        return nest(values.shape, [f"{element} {'+=' if add else '='} {value};"])

    def pointer(self, buffer: Buffer, offset: int = 0) -> str:
        """The parameter that points at `offset` in `buffer`."""
        if (buffer, offset) not in self.arguments:
            prefix = "out" if buffer in self.writes else "in"
            count = sum(name.startswith(prefix) for name in self.arguments.values())
            self.arguments[buffer, offset] = f"{prefix}{count}"
        return self.arguments[buffer, offset]

    def read(self, value: Value, index: str) -> str:
        buffer = value.buffer
        if buffer.kind is Kind.CONSTANT and buffer.size == 1 and buffer.array is not None:
            return literal(buffer.array.item(), buffer.dtype)
        return f"{self.pointer(buffer, value.layout.offset)}[{index}]"

    def parameters(self) -> str:
        pointers = [
            f"{'' if buffer in self.writes else 'const '}{c_type(buffer.dtype)} *restrict {name}"
            for (buffer, _), name in self.arguments.items()
        ]
        return ", ".join([*pointers, *self.extra])
