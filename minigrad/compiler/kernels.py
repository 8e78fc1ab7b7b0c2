"""C for the ops that have a kernel to themselves: products, gathers, scatters, joins, scans and checks."""

from __future__ import annotations

from collections.abc import Sequence

from minigrad.compiler.c_text import Kernel, c_type, literal, merge_axes, nest, subscript
from minigrad.compiler.fuse import Step, is_loop
from minigrad.compiler.graph import Buffer, Layout, Op, Value
from minigrad.compiler.loops import loop_kernel
from minigrad.compiler.record import OVERWRITE
from minigrad.compiler.shapes import view_layout
from minigrad.core.ops.indexing import SLICE
from minigrad.core.primitive import Family


def kernels_for(step: Step) -> list[Kernel] | None:
    """The kernels that carry out `step`, or `None` if it has to run through NumPy."""
    op = step.ops[0]
    if is_loop(op):
        kernels = [loop_kernel(step)]
    elif op.family is Family.CONTRACTION and op.output.dtype.kind == "f":
        kernels = [_matmul(op)]
    elif op.family in _OTHERS:
        kernels = _OTHERS[op.family](op)
    else:
        return None
    return [kernel for kernel in kernels if kernel.body]


def _matmul(op: Op) -> Kernel:
    (a, b), out = op.inputs, op.output
    (*batch, rows, columns), depth = out.shape, a.shape[-1]
    if not depth or not out.buffer.size:
        return _zero(out.buffer)
    kernel = Kernel("matmul", f"{a.shape} @ {b.shape}", [out.buffer], declaration="MG_PRODUCT_KERNEL void")

    def matrix(value: Value) -> str:
        step = subscript(value.layout.strides_over(out.shape)[:-2])
        return kernel.pointer(value.buffer, value.layout.offset) + ("" if step == "0" else f" + {step}")

    operands = ", ".join(f"{matrix(v)}, {v.layout.strides[-2]}, {v.layout.strides[-1]}" for v in (a, b))
    kernel.body = nest(
        batch, [f"mg_matmul_{c_type(out.dtype)}({rows}, {columns}, {depth}, {operands}, {matrix(out)});"]
    )
    return kernel


def _zero(out: Buffer) -> Kernel:
    kernel = Kernel("zero", f"{out.size} zeros", [out])
    if out.size:
        kernel.body = [f"memset({kernel.pointer(out)}, 0, {out.size * out.dtype.itemsize});"]
    return kernel


def _move(source: Value, out: Buffer, into: Layout, operator: str) -> Kernel:
    kernel = Kernel("move", f"slice {operator} values over {into.shape}", [out])
    if into.size:
        strides = source.layout.strides_over(into.shape)
        shape, merged = merge_axes(into.shape, [into.strides, strides])
        target = f"{kernel.pointer(out, into.offset)}[{subscript(merged[into.strides])}]"
        kernel.body = nest(shape, [f"{target} {operator} {kernel.read(source, subscript(merged[strides]))};"])
    return kernel


def _join(op: Op) -> list[Kernel]:
    out, add = op.output, op.attrs["add"]
    kernels = [_zero(out.buffer)] if add else []
    for part, key in zip(op.inputs, op.attrs["keys"]):
        into = view_layout(SLICE, out.layout, {"key": key})
        assert into is not None
        kernels.append(_move(part, out.buffer, into, "+=" if add else "="))
    return kernels


def _indexed(name: str, table: Value, indices: Sequence[Value], rows: Value, statement: str, out: Buffer) -> Kernel:
    """Run `statement` on each pair of elements from `table[*indices]` and `rows`."""
    kernel = Kernel(name, f"{name} of {rows.shape} in {table.shape}", [out])
    if not rows.layout.size:
        return kernel
    count, depth = len(indices), len(indices[0].shape)
    places = [
        f"mg_wrap({kernel.read(index, subscript(index.layout.strides))}, {size}) * {stride}"
        for index, size, stride in zip(indices, table.shape, table.layout.strides)
    ]
    inner = statement.format(
        table=kernel.read(table, f"row + {subscript(table.layout.strides[count:], depth)}"),
        rows=kernel.read(rows, subscript(rows.layout.strides)),
    )
    body = [f"const int64_t row = {' + '.join(places)};", *nest(rows.shape[depth:], [inner], depth)]
    kernel.body = nest(rows.shape[:depth], body)
    return kernel


def _gather(op: Op) -> list[Kernel]:
    return [_indexed("gather", op.inputs[0], op.inputs[1:], op.output, "{rows} = {table};", op.output.buffer)]


def _scatter(op: Op) -> list[Kernel]:
    out = op.output.buffer
    if op.primitive is not OVERWRITE:
        statement = "{table} += {rows};" if op.attrs["add"] else "{table} = {rows};"
        return [_zero(out), _indexed("scatter", op.output, op.inputs[1:], op.inputs[0], statement, out)]
    (old, values, *indices), into = op.inputs, op.attrs["into"]
    return [
        _move(old, out, op.output.layout, "="),
        _indexed("scatter", Value(out, into), indices, values, "{table} = {rows};", out)
        if indices
        else _move(values, out, into, "="),
    ]


def _scan(op: Op) -> list[Kernel]:
    (x,), out, axis = op.inputs, op.output, op.attrs["axis"]
    kernel = Kernel("scan", f"{op.primitive.name} along axis {axis} of {x.shape}", [out.buffer])
    if out.buffer.size and op.primitive.kernel:
        target, index = kernel.pointer(out.buffer), subscript(out.layout.strides)
        running = op.primitive.kernel.format(f"{target}[{index} - {out.layout.strides[axis]}]", "x")
        element = f"const {c_type(x.dtype)} x = {kernel.read(x, subscript(x.layout.strides))};"
        kernel.body = nest(x.shape, [element, f"{target}[{index}] = i{axis} ? {running} : x;"])
    return [kernel]


def _check(op: Op) -> list[Kernel]:
    """Copies its input and returns 0; or returns 1, with the bad value first in the output."""
    (x,), out = op.inputs, op.output
    kernel = Kernel("check", f"range check over {x.shape}", [out.buffer], declaration="MG_KERNEL int")
    if out.buffer.size:
        low, high, target = (
            literal(op.attrs["low"], x.dtype),
            literal(op.attrs["high"], x.dtype),
            kernel.pointer(out.buffer),
        )
        body = [
            f"const {c_type(x.dtype)} x = {kernel.read(x, subscript(x.layout.strides))};",
            f"if (!(x >= {low} && x <= {high})) return {target}[0] = x, 1;",
            f"{target}[{subscript(out.layout.strides)}] = x;",
        ]
        kernel.body = [*nest(x.shape, body), "return 0;"]
    return [kernel]


_OTHERS = {
    Family.JOIN: _join,
    Family.GATHER: _gather,
    Family.SCATTER: _scatter,
    Family.SCAN: _scan,
    Family.CHECK: _check,
}
