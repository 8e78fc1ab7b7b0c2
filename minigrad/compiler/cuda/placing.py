"""A pass that moves a loop's numbers, such as its counter and the random state, to the GPU that does the rest of it.

Then no turn needs the host.
"""

from __future__ import annotations

from dataclasses import replace

from minigrad.compiler.bodies import all_ops, body_of
from minigrad.compiler.buffers import CROSSING, Buffer, Kind, Op, Value
from minigrad.compiler.cuda.kernels import has_kernel
from minigrad.compiler.simplify import share_repeats
from minigrad.core import CPU, Device
from minigrad.graph.layouts import Layout
from minigrad.ops.copies import COPY

FEW = 256  # elements. So many are numbers rather than data.


def move_numbers_into_loops(ops: list[Op]) -> list[Op]:
    result: list[Op] = []
    moved: set[Buffer] = set()
    copies: dict[tuple[Buffer, Device], Buffer] = {}

    def on(device: Device, buffer: Buffer) -> Buffer:
        if buffer.array is not None:
            return copies.setdefault((buffer, device), replace(buffer, device=device))
        if (buffer, device) not in copies:
            out = Value.new(Kind.TEMPORARY, (buffer.size,), buffer.dtype, buffer.name, device)
            result.append(Op(CROSSING, (Value(buffer, Layout.dense(out.shape)),), {"device": device}, out))
            copies[buffer, device] = out.buffer
        return copies[buffer, device]

    for op in ops:
        if gpu := _its_gpu(op):
            (op,) = share_repeats([op], {b: on(gpu, b) for b, _ in op.inputs if b.device is not gpu})
            moved.update(buffer for buffer, _ in op.outputs if buffer.device is CPU)
            _move(op, gpu)
        elif op.primitive is CROSSING and op.inputs[0].buffer.device is op.output.buffer.device:
            _move(op, op.output.buffer.device)
        elif strays := {buffer: on(CPU, buffer) for buffer, _ in op.inputs if buffer in moved}:
            (op,) = share_repeats([op], strays)
        result.append(op)
    return result


def _its_gpu(loop: Op) -> Device | None:
    """The one GPU that a loop uses, if that can do the CPU's share as well."""
    if not body_of(loop):
        return None
    inside = list(all_ops([loop]))
    gpus = {buffer.device for op in inside for buffer, _ in (*op.inputs, *op.outputs)} - {CPU}
    on_cpu = [op for op in inside if op.output.buffer.device is CPU and not body_of(op)]
    can_move = all((has_kernel(op) or op.primitive is CROSSING) and op.output.buffer.size <= FEW for op in on_cpu)
    is_light = all(buffer.size <= FEW * FEW for buffer, _ in loop.inputs if buffer.device is CPU)
    return gpus.pop() if len(gpus) == 1 and can_move and is_light else None


def _move(outer: Op, gpu: Device) -> None:
    for op in all_ops([outer]):
        buffers = [buffer for buffer, _ in op.outputs]
        if body := body_of(op):
            buffers += [*body.rows, *(carry.held.buffer for carry in body.carries)]
        for buffer in buffers:
            buffer.device = gpu
        if op.primitive is CROSSING:
            op.primitive, op.attrs = COPY, {"dtype": op.output.dtype}
