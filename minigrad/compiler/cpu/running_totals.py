"""Writing the C for a running total, such as `cumsum`. `kernels.py` registers the writer.

Each step of a running total has to wait for the step before it. So several *lines* advance together, where a line is
the elements along the op's axis. If the lines are neighbours in memory, as in `x.cumsum(0)`, that vectorises. If they
are not, it still keeps the processor busy.
"""

from __future__ import annotations

from minigrad.compiler.c_text import KernelSource, block, c_type, merge_axes, nest, subscript
from minigrad.compiler.fused_loop_body import c_expression
from minigrad.compiler.ir import Op
from minigrad.core import DType, Primitive, float32, float64

# The most lines that advance together, if they are neighbours in memory and if they are not.
_NEIGHBOURING_LINES, _DISTANT_LINES = 128, 8

Size = int | str  # a number, or a C expression for one that is known only at run time


def total_type(op: Primitive, dtype: DType) -> DType:
    """Return the dtype of a long running result. A float32 sum is kept in a double: see `core/sums.py`."""
    return float64 if dtype == float32 and op.kernel == "{0} + {1}" else dtype


def running_total_loops(
    op: Op, lines: Size, length: Size, together: Size, x_strides: tuple[Size, Size], out_strides: tuple[Size, Size]
) -> list[str]:
    """Return loops that read the lines of the C array `x`, and write their running totals to `out`.

    `together` is how many lines advance together. Each pair of strides leads to the next line, and along a line.
    """
    element, result = (
        f"{name}[(first + k) * {line_stride} + step * {stride}]"
        for name, (line_stride, stride) in (("x", x_strides), ("out", out_strides))
    )
    each_line = f"for (int64_t k = 0; k < mg_min({together}, {lines} - first); k++)"
    start = ["const int64_t step = 0;", f"{result} = totals[k] = {element};"]
    advance = [f"{result} = totals[k] = {c_expression(op, 'totals[k]', element)};"]
    some_lines = [
        f"{c_type(total_type(op.primitive, op.output.dtype))} totals[{together}];",
        *block(each_line, start),
        *block(f"for (int64_t step = 1; step < {length}; step++)", block(each_line, advance)),
    ]
    return block(f"for (int64_t first = 0; first < {lines}; first += {together})", some_lines)


def running_total(op: Op) -> list[KernelSource]:
    """Write the kernel for an op in which each output combines the output before it with one more input."""
    (x,) = op.inputs
    (axis,) = op.axes
    out = op.output
    source = KernelSource("running", f"{op.primitive.name} along axis {axis} of {x.shape}", [out.buffer])
    if not out.buffer.size:
        return []

    # The innermost of the other axes counts the lines that may advance together, and the rest get plain loops.
    others = [1 if i == axis else size for i, size in enumerate(x.shape)]
    sizes, merged = merge_axes(others, [out.layout.strides, x.layout.strides])
    *outer, lines = sizes or [1]
    *x_outer, x_line = merged[x.layout.strides] or [0]
    *out_outer, out_line = merged[out.layout.strides] or [0]
    together = min(lines, _NEIGHBOURING_LINES if out_line == 1 else _DISTANT_LINES)
    strides = (x_line, x.layout.strides[axis]), (out_line, out.layout.strides[axis])
    body = [
        f"const {c_type(x.dtype)} *x = {source.pointer(x.buffer, x.layout.offset)} + {subscript(x_outer)};",
        f"{c_type(x.dtype)} *out = {source.pointer(out.buffer)} + {subscript(out_outer)};",
        *running_total_loops(op, lines, x.shape[axis], together, *strides),
    ]
    source.body = nest(outer, body)
    return [source]
