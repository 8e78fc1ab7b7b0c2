"""Writing the C for a range check, such as that of an index. `kernels.py` registers the writer.

A check copies its input to its output. Whatever reads an index reads that copy, and so cannot run before the check.
"""

from __future__ import annotations

from collections.abc import Sequence

from minigrad.compiler.c_text import KernelSource, c_type, literal, merge_axes, nest, subscript
from minigrad.compiler.ir import Op, Value
from minigrad.compiler.lowering import Lowering
from minigrad.core import CPU, Attrs
from minigrad.core.kernel_registry import register
from minigrad.graph.graphs import Var
from minigrad.ops.checks import CHECK_RANGE

_WORTH_SAVING_A_COPY = 4096  # the fewest elements


def range_check(op: Op) -> list[KernelSource]:
    """Write a kernel that returns 0 if all the values are in range.

    If one is not, the kernel returns 1, and leaves that value first in the output for the error message.
    """
    (x,) = op.inputs
    out = op.output
    source = KernelSource("check", f"range check over {x.shape}", [out.buffer], declaration="MG_KERNEL int")
    if not out.buffer.size:
        return [source]
    low, high = (literal(op.attrs[end], x.dtype) for end in ("low", "high"))
    target = source.pointer(out.buffer)
    copies = out.shape == x.shape
    shape, merged = merge_axes(x.shape, [out.layout.strides, x.layout.strides] if copies else [x.layout.strides])
    is_inside = f"(x >= {low}) & (x <= {high})"

    def each_element(loops: Sequence[int], strides: Sequence[int], *statements: str) -> list[str]:
        load = f"const {c_type(x.dtype)} x = {source.read(x, subscript(strides))};"
        return nest(loops or [1], [load, *statements])

    # A loop that can be left early is not vectorised. So the bad value is looked for only once there is one.
    copy = [f"{target}[{subscript(merged[out.layout.strides])}] = x;"] if copies else []
    source.body = [
        "int all_inside = 1;",
        *each_element(shape, merged[x.layout.strides], f"all_inside &= {is_inside};", *copy),
        "if (all_inside) return 0;",
        *each_element(x.shape, x.layout.strides, f"if (!({is_inside})) return {target}[0] = x, 1;"),
        "return 1;",
    ]
    return [source]


def _lower_with_no_copy(
    lowering: Lowering, inputs: Sequence[Value], attrs: Attrs, shape: tuple[int, ...]
) -> list[Value] | None:
    """Let later ops read a large tensor of floats itself. Unlike a bad index, a bad float harms no memory."""
    (x,) = inputs
    if x.dtype.kind != "f" or x.layout.size < _WORTH_SAVING_A_COPY:
        return None
    lowering.emit(CHECK_RANGE, inputs, attrs, Var((), x.dtype, CPU))
    return [x]


register(CHECK_RANGE, "c", _lower_with_no_copy)
