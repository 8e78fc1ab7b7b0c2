"""Ops whose kernel calls a function from a handwritten header, once for each item of a batch.

`convolution.py` and `attention.py` use `call`, below, to add such an op to a program. The last axis of the op's output
holds all that one call of the C function writes, and the other axes are the batch. For 8 images, the kernel looks like
this:

    const mg_image s0 = {4, 4, 28, 28, 1, 1, 30, 30};
    for (int64_t i0 = 0; i0 < 8; i0++) mg_channels_last_float(s0, in0 + 3136 * i0, out0 + 3600 * i0);

Because the loop over the batch is outside the function, `tiling.py` can cut these ops into tiles like any others.
"""

from __future__ import annotations

from collections.abc import Sequence

from minigrad.compiler.c_text import KernelSource, c_type, nest, subscript
from minigrad.compiler.ir import Op, Value
from minigrad.compiler.lowering import Lowering
from minigrad.core import CPU, Family, Primitive
from minigrad.graph.graphs import Var
from minigrad.ops import families

# The arguments of a C function that are known when it is compiled. Each is a number, a C expression, or a named tuple
# that becomes a struct: a tuple of the class `Image` becomes an `mg_image`.
ConstantArguments = Sequence[int | str | tuple[int | str, ...]]

# These ops appear only after tracing, so the family needs no shape rule, and just borrows a batching rule.
HANDWRITTEN = Family("handwritten", None, families.OPAQUE.batch)
# There is one primitive for each header, and it has the header's name.
CONVOLUTION = Primitive("convolution", HANDWRITTEN, None)
WINOGRAD = Primitive("winograd", HANDWRITTEN, None)
ATTENTION = Primitive("attention", HANDWRITTEN, None)


def headers_for(op: Op) -> list[tuple[str, str]]:
    """Return the headers that a matrix product or a handwritten op needs, each after those that it builds on."""
    headers = ["matmul"]
    if op.primitive is WINOGRAD:
        headers.append("convolution")
    if op.family is HANDWRITTEN:
        headers.append(op.primitive.name)
    return [(header, c_type(op.output.dtype)) for header in headers]


def call(
    lowering: Lowering,
    header: Primitive,
    function: str,
    sizes: ConstantArguments,
    inputs: Sequence[Value],
    shape: tuple[int, ...],
    batched: int,
    cycles: int,
    room: int = 0,
) -> Value:
    """Emit an op that calls `mg_{function}(*sizes, *inputs, output)` for each item of a batch, and return its result.

    Args:
        lowering: The lowering in progress, which collects the op.
        header: `CONVOLUTION`, `WINOGRAD` or `ATTENTION`, for the header that defines the function.
        function: The function's name, without its prefix and its element type.
        sizes: The arguments that are constants.
        inputs: The arrays that the function reads.
        shape: The shape of the batch, followed by the number of elements that one call writes.
        batched: How many of the first inputs start with the batch's axes. Every call reads all of the other inputs.
        cycles: An estimate of the clock cycles of one call.
        room: How many elements of scratch memory the function needs. If it needs any, that is its last argument.
    """
    attrs = {"function": function, "sizes": tuple(sizes), "batched": batched, "cycles": cycles, "room": room}
    return lowering.emit(header, inputs, attrs, Var(shape, inputs[0].dtype, CPU))[0]


def _write_kernel(op: Op) -> list[KernelSource]:
    """Return the C for an op that `call` has made."""
    function = op.attrs["function"]
    batch = op.output.shape[:-1]
    source = KernelSource(function, f"{function.replace('_', ' ')}, from {op.primitive.name}.h", [op.output.buffer])
    source.declaration = "MG_PRODUCT_KERNEL void"
    source.headers = headers_for(op)
    # A rough count of the lines that the header's function adds, for estimating the C compiler's work.
    source.inlined_lines = 500 if op.primitive is ATTENTION else 250

    arguments = []
    for i, size in enumerate(op.attrs["sizes"]):
        if isinstance(size, tuple):
            fields = ", ".join(map(str, size))
            source.body.append(f"const mg_{type(size).__name__.lower()} s{i} = {{{fields}}};")
            arguments.append(f"s{i}")
        else:
            arguments.append(str(size))
    for i, x in enumerate((*op.inputs, op.output)):
        is_batched = i < op.attrs["batched"] or x is op.output
        offset = subscript(x.layout.strides[: len(batch)]) if is_batched else "0"
        pointer = source.pointer(x.buffer, x.layout.offset)
        arguments.append(pointer if offset == "0" else f"{pointer} + {offset}")
    if op.attrs["room"]:
        arguments.append(source.request_scratch(op.attrs["room"], op.output.dtype))
    source.body += nest(batch, [f"mg_{function}_{c_type(op.output.dtype)}({', '.join(arguments)});"])
    return [source]


HANDWRITTEN.kernels["c"] = _write_kernel
