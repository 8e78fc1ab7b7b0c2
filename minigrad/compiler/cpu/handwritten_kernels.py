"""Ops that call a function of a handwritten header, once for each slice of a batch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from minigrad.compiler.c_text import KernelSource, c_type, nest, subscript
from minigrad.compiler.ir import Op, Value
from minigrad.core import CPU, Family, Primitive
from minigrad.graph.graphs import Var
from minigrad.ops import families

DIRECT = Family("direct", None, families.OPAQUE.batch)
# Each is named as its header.
CONVOLUTION, WINOGRAD, ATTENTION = (Primitive(name, DIRECT, None) for name in ("convolution", "winograd", "attention"))


def headers_for(op: Op) -> list[str]:
    """Those that a product or a direct op needs, each after the ones that it builds on."""
    return ["matmul", *["convolution"] * (op.primitive is WINOGRAD), *[op.primitive.name] * (op.family is DIRECT)]


def call(
    lowering: Any,
    header: Primitive,
    function: str,
    sizes: Sequence[Any],
    inputs: Sequence[Value],
    shape: tuple[int, ...],
    batched: int,
    cycles: int,
    room: int = 0,
) -> Value:
    """`mg_{function}(*sizes, *inputs, output)`, which takes so many `cycles`, for each row of a result of this shape.

    The first `batched` inputs start with the same axes as the result. A size may be a named tuple, for a struct.
    If the function needs `room` for so many elements, that is its last argument.
    """
    attrs = {"function": function, "sizes": tuple(sizes), "batched": batched, "cycles": cycles, "room": room}
    return lowering.emit(header, inputs, attrs, Var(shape, inputs[0].dtype, CPU))[0]


def _kernel(op: Op) -> list[KernelSource]:
    function, sizes, batched = (op.attrs[name] for name in ("function", "sizes", "batched"))
    kernel = KernelSource(function, f"{function.replace('_', ' ')}, from {op.primitive.name}.h", [op.output.buffer])
    kernel.declaration, arguments, batch = "MG_PRODUCT_KERNEL void", [], op.output.shape[:-1]
    kernel.inlined_lines = 500 if op.primitive is ATTENTION else 250
    for i, size in enumerate(sizes):
        arguments.append(f"s{i}" if isinstance(size, tuple) else str(size))
        if isinstance(size, tuple):
            kernel.body.append(f"const mg_{type(size).__name__.lower()} s{i} = {{{', '.join(map(str, size))}}};")
    for i, x in enumerate((*op.inputs, op.output)):
        step = subscript(x.layout.strides[: len(batch)] if i < batched or x is op.output else ())
        arguments.append(kernel.pointer(x.buffer, x.layout.offset) + f" + {step}" * (step != "0"))
    if op.attrs["room"]:
        arguments.append(kernel.room_for(op.attrs["room"], op.output.dtype))
    kernel.body += nest(batch, [f"mg_{function}_{c_type(op.output.dtype)}({', '.join(arguments)});"])
    return [kernel]


DIRECT.kernels["c"] = _kernel
