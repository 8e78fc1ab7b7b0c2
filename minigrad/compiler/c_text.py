"""Helpers for writing C and CUDA as text: types, literals, nested loops, and `KernelSource`, which holds one function.

Code is passed around as lists of lines. The counter of the loop over axis `k` is always called `ik`, so the helpers
fit together. For example, `nest((2, 3), [f"out0[{subscript((3, 1))}] = 0;"])` gives:

    for (int64_t i0 = 0; i0 < 2; i0++) {
        for (int64_t i1 = 0; i1 < 3; i1++) {
            out0[3 * i0 + i1] = 0;
        }
    }
"""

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

# These headers hold the scalar functions that are the same in C and in CUDA.
SCALAR_HEADERS = ("functions/indices.h", "functions/division.h", "functions/random.h", "functions/special.h")


@functools.cache
def handwritten(path: str) -> str:
    """Return the text of a hand-written C or CUDA file, given its path within this package."""
    with open(os.path.join(os.path.dirname(__file__), path), encoding="utf-8") as file:
        return file.read()


@functools.cache
def c_type(dtype: DType) -> str:
    """Return the C type of an element in memory."""
    return {"float32": "float", "float64": "double", "bool": "uint8_t"}.get(dtype.name, f"{dtype.name}_t")


def local_type(dtype: DType) -> str:
    """Return the C type for a local variable. A boolean is an `int`, which compilers vectorise best."""
    return "int" if dtype.kind == "b" else c_type(dtype)


def literal(number: float, dtype: DType) -> str:
    """Return a C expression that has exactly the value of `number` in this dtype."""
    if dtype.kind == "b":
        return str(int(number))
    if dtype.kind != "f":
        integer = int(number)
        # A large integer is written as its 64 bits in hexadecimal, which the cast turns back into the right value.
        digits = str(integer) if abs(integer) < 2**31 else f"0x{integer % 2**64:X}u"
        return f"({c_type(dtype)}){digits}"
    if not math.isfinite(number):
        sign = "-" if math.copysign(1, number) < 0 else ""
        return f"(({c_type(dtype)}){sign}{'NAN' if math.isnan(number) else 'INFINITY'})"
    if dtype.itemsize == 8:
        text = repr(float(number))
    else:
        shortest = np.format_float_scientific(np.float32(number))  # the fewest digits that identify this float32
        text = f"{float(shortest)!r}f"
    return f"({text})" if text.startswith("-") else text


def identifier(text: str) -> str:
    """Reduce a name to letters, digits and underscores, and keep its last 48 characters.

    A user's names reach the generated source only through this function, so they cannot become code.
    """
    return re.sub(r"[^A-Za-z0-9]+", "_", text).strip("_")[-48:]


def indent(lines: Sequence[str]) -> list[str]:
    return ["    " + line for line in lines]


def block(head: str, body: Sequence[str]) -> list[str]:
    """Return the lines of `head { body }`."""
    return [f"{head} {{", *indent(body), "}"]


def nest(shape: Sequence[int], body: Sequence[str], first: int = 0) -> list[str]:
    """Return `body` inside one `for` loop for each axis of `shape`. The counters are numbered from `first` on."""
    lines = list(body)
    for axis, size in reversed(list(enumerate(shape, first))):
        lines = block(f"for (int64_t i{axis} = 0; i{axis} < {size}; i{axis}++)", lines)
    return lines


def subscript(strides: Sequence[int], first: int = 0) -> str:
    """Return the index of the current element, such as `3 * i0 + i1`. The counters are numbered from `first` on."""
    terms = [
        f"i{axis}" if stride == 1 else f"{stride} * i{axis}" for axis, stride in enumerate(strides, first) if stride
    ]
    return " + ".join(terms) or "0"


def merge_axes(shape: Sequence[int], operands: Sequence[Strides]) -> tuple[list[int], dict[Strides, Strides]]:
    """Find the fewest nested loops that visit the same elements as loops over `shape` would.

    Two neighbouring axes can be merged if every operand moves through them as through one longer axis. For example, the
    shape (4, 8) with strides (8, 1) becomes one loop of 32 with stride 1.

    Before merging, the axes are sorted so that one operand, the guide, is visited in the order of its memory. The guide
    is the first operand that is not broadcast, which means that it has no stride of 0 along an axis longer than 1.

    Args:
        operands: The strides of each operand along the axes of `shape`.

    Returns:
        The sizes of the new loops, and a map from each operand's old strides to its strides in the new loops.
    """
    axes = [axis for axis, size in enumerate(shape) if size != 1]
    guide = next((strides for strides in operands if all(strides[axis] for axis in axes)), None)
    if guide:
        axes.sort(key=lambda axis: -abs(guide[axis]))
    sizes: list[int] = []
    kept: list[int] = []  # for each new loop, the innermost of the old axes that it covers
    for axis in axes:
        if kept and all(strides[kept[-1]] == strides[axis] * shape[axis] for strides in operands):
            sizes[-1] *= shape[axis]
            kept[-1] = axis
        else:
            sizes.append(shape[axis])
            kept.append(axis)
    return sizes, {strides: tuple(strides[axis] for axis in kept) for strides in operands}


# A placeholder among the values of `KernelSource.extra`. For it, the caller passes the scratch memory of its thread.
THREAD_SCRATCH = "<room>"


@dataclass
class KernelSource:
    """The source of one C function, together with the arguments for one call of that function.

    The text refers to memory only through parameters such as `in0` and `out0`, and never names a buffer. So kernels
    that do the same work on different buffers have equal text, and their function is emitted only once.
    """

    kind: str  # a word such as "loop" or "matmul", for the function's name
    comment: str  # it is written above the function
    writes: Sequence[Buffer]
    body: list[str] = field(default_factory=list)  # the statements; a kernel with none is left out
    declaration: str = "MG_KERNEL void"  # what comes before the function's name
    # The declarations of any further parameters, each with the C expression that the caller passes for it.
    extra: dict[str, str] = field(default_factory=dict)
    # The name of each pointer parameter, by the buffer and the offset in elements that it points at.
    arguments: dict[tuple[Buffer, int], str] = field(default_factory=dict)
    # Roughly how many lines the functions that it inlines from headers add to the C compiler's work.
    inlined_lines: int = 0
    # The bytes of scratch memory that the kernel needs, which are too many for a small stack.
    scratch_bytes: int = 0
    # How many threads of the pool the kernel itself shares its work among. Each of them gets the scratch memory.
    threads: int = 1
    # The hand-written headers that the kernel needs besides the usual ones, each after those that it builds on. A
    # generic header comes with its element type, as in ("matmul", "float"), and any other is a path.
    headers: Sequence[str | tuple[str, str]] = ()

    def request_scratch(self, size: int, dtype: DType) -> str:
        """Ask for scratch memory for `size` elements, and return the name of the parameter that points at it.

        That memory is allocated along with the arena, the block that holds all the temporaries (see `memory.py`). This
        happens before the call starts, so a call cannot run out of memory halfway.
        """
        self.scratch_bytes = size * dtype.itemsize
        self.extra[f"{c_type(dtype)} *restrict room"] = THREAD_SCRATCH
        return "room"

    def each(self, shape: Sequence[int], body: Sequence[str]) -> list[str]:
        """Return code that runs `body` for every index of `shape`, in any order.

        Here that is nested loops. The subclass `CudaKernelSource` gives each index a thread of the GPU instead.
        """
        return nest(shape, body)

    def scatter(self, values: Value, index_axes: int, element: str, value: str, add: bool) -> list[str]:
        """Return code that runs `element = value`, or `element += value`, for every index of `values`.

        `element` and `value` are C expressions in the loop counters. Along the first `index_axes` axes, `element` may
        name the same memory more than once, which matters to the threads of a GPU.
        """
        return nest(values.shape, [f"{element} {'+=' if add else '='} {value};"])

    def pointer(self, buffer: Buffer, offset: int = 0) -> str:
        """Return the name of the parameter that points at `offset` in `buffer`, and add that parameter if it is new."""
        if (buffer, offset) not in self.arguments:
            prefix = "out" if buffer in self.writes else "in"
            count = sum(name.startswith(prefix) for name in self.arguments.values())
            self.arguments[buffer, offset] = f"{prefix}{count}"
        return self.arguments[buffer, offset]

    def read(self, value: Value, index: str) -> str:
        """Return a C expression for the element of `value` at `index`. A known single number becomes a literal."""
        buffer = value.buffer
        if buffer.kind is Kind.CONSTANT and buffer.size == 1 and buffer.array is not None:
            return literal(buffer.array.item(), buffer.dtype)
        return f"{self.pointer(buffer, value.layout.offset)}[{index}]"

    def parameters(self) -> str:
        """Return the function's parameter list. Call this only once the body is complete."""
        pointers = []
        for (buffer, _), name in self.arguments.items():
            qualifier = "" if buffer in self.writes else "const "
            pointers.append(f"{qualifier}{c_type(buffer.dtype)} *restrict {name}")
        return ", ".join([*pointers, *self.extra])
