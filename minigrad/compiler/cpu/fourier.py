"""Fourier transforms in C: lowering the three primitives, and writing the call of a function in `fourier.h`.

NumPy's own transforms are quick. But compiled code has to pause for them, copy the data into complex arrays and back,
and leave its other threads idle, which makes a spectrogram several times as slow. The kernel reads and writes the parts
where they lie, and can share its tiles with the ops around it.

A *row* is one sequence that is transformed, and all the other axes are the *batch*. `fourier_plans.py` chooses
the method, and leaves to NumPy the longest rows, and long rows of prime length.

Importing this file registers the kernel with `compiler/lowering.py`. `eager/fourier.py` calls the same C.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from minigrad.compiler.c_text import KernelSource, c_type, literal, merge_axes, nest, subscript
from minigrad.compiler.cpu.fourier_plans import Method, method_for, tables_for
from minigrad.compiler.ir import Op, Value
from minigrad.compiler.lowering import Lowering
from minigrad.core import CPU, Attrs, Family, Primitive
from minigrad.core.kernel_registry import register
from minigrad.graph.graphs import Var
from minigrad.ops import families
from minigrad.ops.fourier import FFT, IRFFT, RFFT

# A tile should have at least this many rows, so that few of its vectors are partly empty.
ROWS_PER_TILE = 64

# The family of the lowered ops, which have the names of the primitives. Their second input holds the tables.
FOURIER_KERNEL = Family("fourier kernel", None, families.OPAQUE.batch)
_LOWERED = {op: Primitive(op.name, FOURIER_KERNEL, None) for op in (FFT, RFFT, IRFFT)}


def batch_axes(ndim: int, axis: int, is_stacked: bool) -> list[int]:
    """Return the axes other than the negative `axis` that is transformed, and the axis of parts if there is one."""
    return [i for i in range(ndim) if i - ndim != axis and not (is_stacked and i - ndim == axis - 1)]


class Walk(NamedTuple):
    """How the kernel moves through its input or its output. All the numbers count elements."""

    offset: int  # of the part that the kernel takes for the real one
    outer: tuple[int, ...]  # the strides of the loops around the call
    strides: tuple[int, int, int]  # as in `mg_fourier_strides`


def arrange(
    name: str, shape: Sequence[int], x_strides: Sequence[int], out_strides: Sequence[int], axis: int, inverse: bool
) -> tuple[list[int], int, Walk, Walk]:
    """Choose the axis of the batch that fills the lanes, for a result of this `shape`.

    Returns:
        The sizes of the loops around the call, the number of rows in one call, and the walks of the input and output.
    """
    operands = [(x_strides, name != "rfft"), (out_strides, name != "irfft")]
    batch = [shape[i] for i in batch_axes(len(shape), axis, name != "irfft")]
    batch_strides = [tuple(each[i] for i in batch_axes(len(each), axis, is_stacked)) for each, is_stacked in operands]
    sizes, merged = merge_axes(batch, batch_strides)
    # The innermost axis that is long enough is best, since its rows lie closest together.
    lanes = max(range(len(sizes)), key=lambda i: (min(sizes[i], 16), i), default=None)
    rows = 1 if lanes is None else sizes.pop(lanes)

    walks = []
    for (strides, is_stacked), key in zip(operands, batch_strides):
        outer = list(merged[key])
        row = 0 if lanes is None else outer.pop(lanes)
        part = strides[axis - 1] if is_stacked else 0
        if name == "fft" and inverse:  # swap the two parts
            walks.append(Walk(part, tuple(outer), (row, -part, strides[axis])))
        else:
            walks.append(Walk(0, tuple(outer), (row, part, strides[axis])))
    return sizes, rows, walks[0], walks[1]


def method_of(name: str, shape: Sequence[int], attrs: Attrs) -> Method | None:
    """Return the method for the primitive called `name`, given its result's shape, or None if NumPy should run it."""
    rows = math.prod(shape[i] for i in batch_axes(len(shape), attrs["axis"], name != "irfft"))
    return method_for(name, attrs["n"], rows)


def _lower(
    primitive: Primitive, lowering: Lowering, inputs: Sequence[Value], attrs: Attrs, shape: tuple[int, ...]
) -> list[Value] | None:
    """Emit the op for the kernel, with its tables as a constant input, or return None to leave it to NumPy."""
    (x,) = inputs
    method = method_of(primitive.name, shape, attrs)
    if method is None:
        return None
    tables = lowering.constant(tables_for(method.plans, x.dtype), CPU)
    return lowering.emit(_LOWERED[primitive], [x, tables], attrs | {"method": method}, Var(shape, x.dtype, CPU))


def _output_batch(op: Op) -> list[int]:
    return batch_axes(len(op.output.shape), op.attrs["axis"], op.primitive.name != "irfft")


def estimate_cycles(op: Op) -> int:
    """Return a rough estimate of the clock cycles that the transforms take on one core."""
    rows = math.prod(op.output.shape[i] for i in _output_batch(op))
    return rows * op.attrs["method"].cycles_per_row(op.output.dtype)


def axes_to_cut(op: Op) -> tuple[int, int, int] | None:
    """Return the outermost axis of the batch in the input and in the output, and how long a tile should be along it."""
    x, _ = op.inputs
    shape = op.output.shape
    input_batch = batch_axes(len(x.shape), op.attrs["axis"], op.primitive.name != "rfft")
    for input_axis, axis in zip(input_batch, _output_batch(op)):
        if shape[axis] > 1:
            rows_per_slice = math.prod(shape[i] for i in _output_batch(op) if i != axis)
            fewest_rows = 1 if op.attrs["method"].is_split else ROWS_PER_TILE
            return input_axis, axis, max(1, fewest_rows // rows_per_slice)
    return None


def _as_initialiser(value: int | Sequence[Any]) -> str:
    """Return nested tuples of integers as C, with braces in place of parentheses."""
    return "{" + ", ".join(map(_as_initialiser, value)) + "}" if isinstance(value, Sequence) else str(value)


def _write_kernel(op: Op) -> list[KernelSource]:
    """Return the C for an op that `_lower` has made."""
    (x, tables), out = op.inputs, op.output
    name, element = op.primitive.name, c_type(out.dtype)
    method: Method = op.attrs["method"]
    loops, rows, *walks = arrange(
        name, out.shape, x.layout.strides, out.layout.strides, op.attrs["axis"], op.attrs["inverse"]
    )
    source = KernelSource(name, f"{name} of {x.shape} along axis {op.attrs['axis']}, from fourier.h", [out.buffer])
    source.headers = [("matmul", element), ("fourier", element)]
    arguments = ["plan", source.pointer(tables.buffer), str(rows)]
    for value, walk in zip((x, out), walks):
        pointer = source.pointer(value.buffer, value.layout.offset)
        arguments.append(f"{pointer} + {walk.offset} + {subscript(walk.outer)}")
        arguments.append(f"(mg_fourier_strides){_as_initialiser(walk.strides)}")
    room = source.request_scratch(method.scratch_size(out.dtype), out.dtype)
    arguments += [literal(op.attrs["scale"], out.dtype), room]
    source.body = [f"static const mg_fourier_plan plan[] = {_as_initialiser(method.plans)};"]
    source.body += nest(loops, [f"{method.function}_{element}({', '.join(arguments)});"])
    return [source]


FOURIER_KERNEL.kernels["c"] = _write_kernel
for _primitive in _LOWERED:
    register(_primitive, "c", functools.partial(_lower, _primitive))
