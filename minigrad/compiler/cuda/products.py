"""Matrix products on a GPU. There are three ways to compute one:

- A small product gets generated code (`product_kernels`), so that it can share a launch with other work.
- A float32 product whose inner axis is too long to add up accurately in one go becomes an element-wise multiplication
  and a sum (`_as_reduction`). Usually such a product is thin: it has few rows or few columns.
- Any other product goes to cuBLAS, NVIDIA's library, whose name for a product is GEMM (general matrix multiply).
  `fit_large_products` prepares the operands, `gemms` describes the calls, and `cublas.py` makes them.

The *depth* of a product is the length of its inner axis, which is the number of terms in each sum.
"""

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

# A product with more multiplications than this, or with a greater depth, is worth a call of cuBLAS.
SMALL_PRODUCT = 1 << 22
SMALL_DEPTH = 256
# One block computes a square tile of a small product with this side, with one thread for each element.
TILE = 16
# A call of cuBLAS can loop over only one batch axis, so further axes need several calls. A product that would need
# more calls than this has its operands copied instead, which lets all its batch axes merge into one.
MOST_CALLS = 16


class GemmOperand(NamedTuple):
    """A stack of matrices, as it is described to cuBLAS. Offsets and distances count elements, not bytes."""

    is_transposed: bool  # whether each matrix is stored column by column
    offset: int  # where in the buffer the first matrix starts
    leading: int  # the distance between rows, or between columns if the matrix is transposed
    stride: int  # the distance between matrices


class Gemm(NamedTuple):
    """One call of cuBLAS, which multiplies `batch` pairs of matrices for the product `op`."""

    op: Op
    batch: int
    operands: list[GemmOperand]  # the two inputs, and the output


def is_large_product(op: Op) -> bool:
    """Return whether the op is a product of floats that is too large for the generated code."""
    if op.family is not families.CONTRACTION or op.output.dtype.kind != "f" or not op.output.buffer.size:
        return False
    depth = op.inputs[0].shape[-1]
    return depth > SMALL_DEPTH or depth * op.output.buffer.size > SMALL_PRODUCT


def product_kernels(op: Op) -> list[KernelSource]:
    """Return a list of one CUDA function that computes a small product. `emit.py` packs such functions into kernels."""
    (a, b), out = op.inputs, op.output
    *batch, rows, columns = out.shape
    depth = a.shape[-1]
    if not depth or not out.buffer.size:
        return [data_movement.zero(CudaKernelSource, out.buffer)]
    kernel = CudaKernelSource("matmul", f"{a.shape} @ {b.shape}", [out.buffer])
    kernel.effort = -(-depth // (2 * TILE))  # a block's rough time, where a simple element-wise block takes 1
    tiles_would_be_mostly_empty = depth < TILE // 2 or (batch and rows * columns < TILE * TILE // 4)
    kernel.body = _untiled(kernel, a, b, out) if tiles_would_be_mostly_empty else _tiled(kernel, a, b, out)
    return [kernel]


def _untiled(kernel: CudaKernelSource, a: Value, b: Value, out: Value) -> list[str]:
    """Return code in which each thread computes one element of the output, straight from the operands."""
    row, column = f"i{len(out.shape) - 2}", f"i{len(out.shape) - 1}"
    add_term = _multiply_add(out, _element(kernel, a, out, row, "k"), _element(kernel, b, out, "k", column))
    body = [
        f"{c_type(out.dtype)} total = 0;",
        f"for (int64_t k = 0; k < {a.shape[-1]}; k++) {add_term}",
        f"{kernel.pointer(out.buffer)}[MG_THREAD] = total;",
    ]
    return kernel.each(out.shape, body)


def _tiled(kernel: CudaKernelSource, a: Value, b: Value, out: Value) -> list[str]:
    """Return code in which each block computes one tile of the output, whose corner is at row `top` and column `edge`.

    The block goes along the inner axis in segments. For each segment, its threads load one tile of each operand into
    shared memory, and then all use those tiles. So each element is read once by a block, and not once by each thread.
    """
    *batch, rows, columns = out.shape
    depth, last_axis, element = a.shape[-1], len(out.shape) - 1, c_type(out.dtype)
    pitch = TILE + 1  # the distance between a tile's rows in shared memory; the padding avoids bank conflicts

    def load(tile: str, value: Value, first_row: str, first_column: str) -> str:
        """Return the statement with which each thread loads one element of a tile, or 0 outside the matrix."""
        # Neighbouring threads take neighbouring elements, whether the matrix is stored by rows or by columns.
        i, j = ("x", "y") if abs(value.layout.strides[-2]) == 1 else ("y", "x")
        row, column = f"{first_row} + {i}", f"{first_column} + {j}"
        height, width = value.shape[-2:]
        is_inside = f"{row} < {height} && {column} < {width}"
        return f"{tile}[{pitch} * {i} + {j}] = {is_inside} ? {_element(kernel, value, out, row, column)} : 0;"

    tiles = [*batch, -(-rows // TILE), -(-columns // TILE)]
    kernel.blocks = math.prod(tiles)
    kernel.cooperates = True  # the threads of a block exchange values
    add_term = _multiply_add(out, f"left[{pitch} * y + k]", f"right[{pitch} * k + x]")
    segment = [
        "if (start) __syncthreads();",
        load("left", a, "top", "start"),
        load("right", b, "start", "edge"),
        "__syncthreads();",
        f"for (int k = 0; k < {min(TILE, depth)}; k++) {add_term}",
    ]
    index = f"{subscript(out.layout.strides[:-2])} + {columns} * (top + y) + edge + x"
    return [
        *counters("block", range(last_axis + 1), tiles),
        f"const int64_t top = {TILE} * i{last_axis - 1}, edge = {TILE} * i{last_axis};",
        f"const int x = threadIdx.x % {TILE}, y = threadIdx.x / {TILE};",
        f"{element} *left = ({element} *)mg_shared, *right = left + {TILE * pitch}, total = 0;",
        *block(f"for (int64_t start = 0; start < {depth}; start += {TILE})", segment),
        f"if (top + y < {rows} && edge + x < {columns}) {kernel.pointer(out.buffer)}[{index}] = total;",
    ]


def _element(kernel: CudaKernelSource, operand: Value, out: Value, row: str, column: str) -> str:
    """Return a C expression for one element of an operand, in the current matrix of the batch."""
    strides = operand.layout.strides_over(out.shape)
    return kernel.read(operand, f"{subscript(strides[:-2])} + {strides[-2]} * ({row}) + {strides[-1]} * ({column})")


def _multiply_add(out: Value, x: str, y: str) -> str:
    """Return the statement that adds `x * y` to the variable `total`, in the dtype of `out`."""
    if out.dtype.kind == "f":
        return f"total = fma({x}, {y}, total);"
    if out.dtype.kind == "b":
        return f"total = total | ({x} & {y});"
    return f"total = total + {x} * {y};"


def fit_large_products(kernels: list[FusedKernel]) -> list[FusedKernel]:
    """Prepare each large product on a GPU for cuBLAS, or else turn it into a reduction.

    A CUDA graph replays a call of cuBLAS with the addresses that it had when it was captured. So an operand or output
    whose address changes, between calls of the compiled function or iterations of a loop, is copied through a temporary
    buffer, whose address is fixed. So is an operand whose strides cuBLAS cannot handle.
    """
    result: list[FusedKernel] = []
    copies: dict[Value, Value] = {}

    def copied(value: Value) -> Value:
        if value not in copies:
            copies[value] = Value.new(Kind.TEMPORARY, value.shape, value.dtype, device=value.buffer.device)
            result.append(FusedKernel([copy_into(value, copies[value])], [copies[value].buffer]))
        return copies[value]

    def readable_by_cublas(value: Value) -> Value:
        buffer, layout = value
        if _storage(layout) is None:
            return copied(value)
        if buffer.has_fixed_address:
            return value
        if buffer.parent is None and layout.size == buffer.size:
            # The buffer is not a window into a larger one, and the value has as many elements as the buffer.
            # Copying the flat buffer lets one copy serve both a matrix and its transpose.
            return Value(copied(Value(buffer, Layout.dense((buffer.size,)))).buffer, layout)
        return copied(value)

    for kernel in kernels:
        op = kernel.ops[0]
        out = op.output
        if not is_large_product(op) or out.buffer.device is CPU:
            result.append(kernel)
        elif sums.product_segment_length(*op.inputs):
            result.append(_as_reduction(op))
        else:
            batch_sizes, _ = _batch_axes(op)
            calls = math.prod(sorted(batch_sizes)[:-1])
            if calls > MOST_CALLS:
                op.inputs = tuple(copied(_broadcast_to_batch(value, out.shape[:-2])) for value in op.inputs)
            op.inputs = tuple(map(readable_by_cublas, op.inputs))
            if not out.buffer.has_fixed_address:
                op.output = Value.new(Kind.TEMPORARY, out.shape, out.dtype, device=out.buffer.device)
            result.append(FusedKernel([op], [op.output.buffer]))
            if op.output is not out:
                result.append(FusedKernel([copy_into(op.output, out)], [out.buffer]))
    return result


def gemms(op: Op) -> list[Gemm]:
    """Return the calls of cuBLAS for a product that `fit_large_products` has prepared.

    Each call covers the longest batch axis, and there is one call for each index along the other batch axes.
    """
    sizes, batch_strides = _batch_axes(op)
    # An extra axis of size 1 ensures that there is a longest axis, even with no batch.
    sizes = [*sizes, 1]
    batch_strides = [(*strides, 0) for strides in batch_strides]
    longest = sizes.index(max(sizes))
    calls = []
    for index in itertools.product(*(range(1 if axis == longest else size) for axis, size in enumerate(sizes))):
        operands = []
        for (_, layout), strides in zip((*op.inputs, op.output), batch_strides):
            storage = _storage(layout)
            assert storage is not None
            is_transposed, leading = storage
            offset = layout.offset + sum(i * stride for i, stride in zip(index, strides))
            operands.append(GemmOperand(is_transposed, offset, leading, strides[longest]))
        calls.append(Gemm(op, sizes[longest], operands))
    return calls


def _storage(layout: Layout) -> tuple[bool, int] | None:
    """Return `is_transposed` and `leading` of a `GemmOperand` with this layout, or None if cuBLAS cannot read it."""
    rows, columns = layout.shape[-2:]
    down, across = layout.strides[-2:]  # the strides to the next row and to the next column
    if min(layout.strides) < 0:
        return None
    if (across == 1 or columns == 1) and (columns <= down < 2**31 or rows == 1):
        return False, max(down, columns)
    if (down == 1 or rows == 1) and rows <= across < 2**31:
        return True, across
    return None


def _broadcast_to_batch(value: Value, batch: tuple[int, ...]) -> Value:
    shape = (*batch, *value.shape[-2:])
    return Value(value.buffer, Layout.of(shape, value.layout.strides_over(shape), value.layout.offset))


def _batch_axes(op: Op) -> tuple[list[int], list[tuple[int, ...]]]:
    """Return the sizes of a product's merged batch axes, and their strides in each input and in the output."""
    a, b, out = (value.layout.strides_over(op.output.shape)[:-2] for value in (*op.inputs, op.output))
    sizes, merged = merge_axes(op.output.shape[:-2], [out, a, b])
    return sizes, [merged[a], merged[b], merged[out]]


def _as_reduction(op: Op) -> FusedKernel:
    """Return a product as one fused loop that multiplies and sums, so that it is as accurate as any other long sum."""
    (a, b), out = op.inputs, op.output
    # The loop has the output's axes and the inner axis. The inner axis goes last if the larger operand is contiguous
    # along it, and otherwise before the rows and columns, so that the larger operand is read in the order of memory.
    inner_stride = a.layout.strides[-1] if a.layout.size >= b.layout.size else b.layout.strides[-2]
    axis = len(out.shape) if inner_stride == 1 else len(out.shape) - 2
    shape = (*out.shape[:axis], a.shape[-1], *out.shape[axis:])

    factors = []
    for (buffer, layout), inner_axis in zip(op.inputs, (-1, -2)):
        strides = list(layout.strides_over(out.shape))
        stride = strides[inner_axis]
        strides[inner_axis] = 0  # `a` is the same for every column of the output, and `b` for every row
        factors.append(Value(buffer, Layout.of(shape, (*strides[:axis], stride, *strides[axis:]), layout.offset)))
    terms = Value.new(Kind.TEMPORARY, shape, out.dtype, device=out.buffer.device)
    ops = [Op(MULTIPLY, tuple(factors), {}, terms), Op(SUM, (terms,), {"axis": (axis,), "keepdims": False}, out)]
    return FusedKernel(ops, [out.buffer])
