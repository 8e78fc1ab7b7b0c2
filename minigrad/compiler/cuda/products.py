"""Matrix products on a GPU. Small ones are tiled, thin deep ones are reductions, and the rest go to cuBLAS."""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple

from minigrad.compiler import data_movement
from minigrad.compiler.c_text import KernelSource, block, c_type, merge_axes, subscript
from minigrad.compiler.cuda.thread_mapping import CudaKernelSource, counters
from minigrad.compiler.fuse import FusedKernel
from minigrad.compiler.ir import Kind, Op, Value, copy_into
from minigrad.core import CPU, sums
from minigrad.graph.layouts import Layout
from minigrad.ops import families
from minigrad.ops.basics import MULTIPLY, SUM

# A product with more multiplications than this, or longer sums, is worth a call of cuBLAS.
SMALL_PRODUCT, SMALL_DEPTH = 1 << 22, 256
TILE = 16  # its square is a block
MOST_CALLS = 16  # of cuBLAS for one product, where the batch has axes that no one stride covers


class Matrices(NamedTuple):
    """A stack of them, as cuBLAS is told of it. All three numbers count elements."""

    is_transposed: bool
    offset: int
    leading: int
    stride: int


class Gemm(NamedTuple):
    """One call of cuBLAS's strided product."""

    op: Op
    batch: int
    operands: list[Matrices]  # the two inputs, and the output


def is_large(op: Op) -> bool:
    if op.family is not families.CONTRACTION or op.output.dtype.kind != "f" or not op.output.buffer.size:
        return False
    depth = op.inputs[0].shape[-1]
    return depth > SMALL_DEPTH or depth * op.output.buffer.size > SMALL_PRODUCT


def product_kernels(op: Op) -> list[KernelSource]:
    (a, b), out = op.inputs, op.output
    (*batch, rows, columns), depth, last = out.shape, a.shape[-1], len(out.shape) - 1
    if not depth or not out.buffer.size:
        return [data_movement.zero(CudaKernelSource, out.buffer)]
    kernel, element = CudaKernelSource("matmul", f"{a.shape} @ {b.shape}", [out.buffer]), c_type(out.dtype)
    left, right = a.layout.strides_over(out.shape), b.layout.strides_over(out.shape)
    kernel.effort = -(-depth // (2 * TILE))

    def read(value: Value, strides: tuple[int, ...], row: str, column: str) -> str:
        return kernel.read(value, f"{subscript(strides[:-2])} + {strides[-2]} * ({row}) + {strides[-1]} * ({column})")

    def add(x: str, y: str) -> str:
        term = {"f": f"fma({x}, {y}, total)", "b": f"total | ({x} & {y})"}.get(out.dtype.kind, f"total + {x} * {y}")
        return f"total = {term};"

    if depth < TILE // 2 or (batch and rows * columns < TILE * TILE // 4):  # a tile would be mostly empty
        step = add(read(a, left, f"i{last - 1}", "k"), read(b, right, "k", f"i{last}"))
        body = [f"{element} total = 0;", f"for (int64_t k = 0; k < {depth}; k++) {step}"]
        kernel.body = kernel.each(out.shape, [*body, f"{kernel.pointer(out.buffer)}[MG_THREAD] = total;"])
        return [kernel]

    def load(tile: str, value: Value, strides: tuple[int, ...], top: str, edge: str) -> str:
        """Neighbouring threads take neighbouring elements, whichever way the matrix lies."""
        i, j = ("x", "y") if abs(strides[-2]) == 1 else ("y", "x")
        row, column, (height, width) = f"{top} + {i}", f"{edge} + {j}", value.shape[-2:]
        is_inside = f"{row} < {height} && {column} < {width}"
        return f"{tile}[{TILE + 1} * {i} + {j}] = {is_inside} ? {read(value, strides, row, column)} : 0;"

    tiles = [*batch, -(-rows // TILE), -(-columns // TILE)]
    kernel.blocks, kernel.cooperates = math.prod(tiles), True
    stretch = [
        "if (start) __syncthreads();",
        load("left", a, left, "top", "start"),
        load("right", b, right, "start", "edge"),
        "__syncthreads();",
        f"for (int k = 0; k < {min(TILE, depth)}; k++) "
        + add(f"left[{TILE + 1} * y + k]", f"right[{TILE + 1} * k + x]"),
    ]
    place = f"{subscript(out.layout.strides[:-2])} + {columns} * (top + y) + edge + x"
    kernel.body = [
        *counters("block", range(last + 1), tiles),
        f"const int64_t top = {TILE} * i{last - 1}, edge = {TILE} * i{last};",
        f"const int x = threadIdx.x % {TILE}, y = threadIdx.x / {TILE};",
        f"{element} *left = ({element} *)mg_shared, *right = left + {TILE * (TILE + 1)}, total = 0;",
        *block(f"for (int64_t start = 0; start < {depth}; start += {TILE})", stretch),
        f"if (top + y < {rows} && edge + x < {columns}) {kernel.pointer(out.buffer)}[{place}] = total;",
    ]
    return [kernel]


def fit_large_products(steps: list[FusedKernel]) -> list[FusedKernel]:
    """A graph fixes the addresses that cuBLAS gets. So what moves, or lies in a way that it cannot read, is copied."""
    result: list[FusedKernel] = []
    copies: dict[Value, Value] = {}

    def copied(value: Value) -> Value:
        if value not in copies:
            copies[value] = Value.new(Kind.TEMPORARY, value.shape, value.dtype, device=value.buffer.device)
            result.append(FusedKernel([copy_into(value, copies[value])], [copies[value].buffer]))
        return copies[value]

    def readable(value: Value) -> Value:
        buffer, layout = value
        if _form(layout) is None:
            return copied(value)
        if buffer.stays_put:
            return value
        if buffer.whole is None and layout.size == buffer.size:  # one copy serves it and its transpose
            return Value(copied(Value(buffer, Layout.dense((buffer.size,)))).buffer, layout)
        return copied(value)

    for step in steps:
        op, out = step.ops[0], step.ops[0].output
        if not is_large(op) or out.buffer.device is CPU:
            result.append(step)
        elif sums.product_segment_length(*op.inputs):
            result.append(_as_reduction(op))
        else:
            if math.prod(sorted(_batch_axes(op)[0])[:-1]) > MOST_CALLS:
                op.inputs = tuple(copied(_over(value, out.shape[:-2])) for value in op.inputs)
            op.inputs = tuple(map(readable, op.inputs))
            if not out.buffer.stays_put:
                op.output = Value.new(Kind.TEMPORARY, out.shape, out.dtype, device=out.buffer.device)
            result.append(FusedKernel([op], [op.output.buffer]))
            result += [FusedKernel([copy_into(op.output, out)], [out.buffer])] if op.output is not out else []
    return result


def gemms(op: Op) -> list[Gemm]:
    """The calls for a product that has been fitted. The longest axis of the batch is within each."""
    sizes, steps = _batch_axes(op)
    sizes, steps = [*sizes, 1], [(*strides, 0) for strides in steps]
    axis, calls = sizes.index(max(sizes)), []
    for index in itertools.product(*(range(1 if i == axis else size) for i, size in enumerate(sizes))):
        operands = []
        for (_, layout), strides in zip((*op.inputs, op.output), steps):
            form, offset = _form(layout), layout.offset + sum(i * stride for i, stride in zip(index, strides))
            assert form is not None
            operands.append(Matrices(form[0], offset, form[1], strides[axis]))
        calls.append(Gemm(op, sizes[axis], operands))
    return calls


def _form(layout: Layout) -> tuple[bool, int] | None:
    """Whether it is stored by columns, and the distance between its lines; if cuBLAS can read it."""
    (rows, columns), (down, across) = layout.shape[-2:], layout.strides[-2:]
    if min(layout.strides) < 0:
        return None
    if (across == 1 or columns == 1) and (columns <= down < 2**31 or rows == 1):
        return False, max(down, columns)
    if (down == 1 or rows == 1) and rows <= across < 2**31:
        return True, across
    return None


def _over(value: Value, batch: tuple[int, ...]) -> Value:
    shape = (*batch, *value.shape[-2:])
    return Value(value.buffer, Layout.of(shape, value.layout.strides_over(shape), value.layout.offset))


def _batch_axes(op: Op) -> tuple[list[int], list[tuple[int, ...]]]:
    a, b, out = (value.layout.strides_over(op.output.shape)[:-2] for value in (*op.inputs, op.output))
    sizes, merged = merge_axes(op.output.shape[:-2], [out, a, b])
    return sizes, [merged[a], merged[b], merged[out]]


def _as_reduction(op: Op) -> FusedKernel:
    """One loop that multiplies and adds up, so that the long sums are as accurate as any others."""
    out, depth = op.output, op.inputs[0].shape[-1]
    larger = max((0, 1), key=lambda i: op.inputs[i].layout.size)
    axis = len(out.shape) - (0 if op.inputs[larger].layout.strides[-1 - larger] == 1 else 2)  # it is read in order
    shape, factors = (*out.shape[:axis], depth, *out.shape[axis:]), []
    for (buffer, layout), inner in zip(op.inputs, (-1, -2)):
        strides = list(layout.strides_over(out.shape))
        step, strides[inner] = strides[inner], 0
        factors.append(Value(buffer, Layout.of(shape, (*strides[:axis], step, *strides[axis:]), layout.offset)))
    terms = Value.new(Kind.TEMPORARY, shape, out.dtype, device=out.buffer.device)
    ops = [Op(MULTIPLY, tuple(factors), {}, terms), Op(SUM, (terms,), {"axis": (axis,), "keepdims": False}, out)]
    return FusedKernel(ops, [out.buffer])
