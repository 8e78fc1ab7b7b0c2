"""A pass that moves a loop's numbers, such as its counter and the random state, to the GPU that does the rest of it.

Then no turn needs the host.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import numpy as np

from minigrad.compiler.cuda.kernels import has_kernel
from minigrad.compiler.ir import CROSSING, Buffer, Kind, Op, Value, copy_into
from minigrad.compiler.lowered_loops import Body, CarriedBuffer, all_ops, body_of, move_to
from minigrad.compiler.simplify import drop_unused, share_repeats
from minigrad.core import CPU, Device
from minigrad.graph.layouts import Layout
from minigrad.ops.basics import ADD, MULTIPLY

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

    for op in _foresee_counts(ops):
        if gpu := _its_gpu(op):
            (op,) = share_repeats([op], {b: on(gpu, b) for b, _ in op.inputs if b.device is not gpu})
            moved.update(buffer for buffer, _ in op.outputs if buffer.device is CPU)
            move_to(gpu, [op])
        elif op.primitive is CROSSING and op.inputs[0].buffer.device is op.output.buffer.device:
            move_to(op.output.buffer.device, [op])
        elif strays := {buffer: on(CPU, buffer) for buffer, _ in op.inputs if buffer in moved}:
            (op,) = share_repeats([op], strays)
        result.append(op)
    return result


def _foresee_counts(ops: list[Op]) -> list[Op]:
    """The host works out what a loop will leave in a step count, a rate or the random state, so it need not wait."""
    result: list[Op] = []
    foreseen: dict[Buffer, Buffer] = {}
    for op in ops:
        if (body := body_of(op)) and not body.stops and _its_gpu(op):
            for carry in body.carries:
                if carry.last.buffer.device is CPU and (formula := _closed_form(body, carry)):
                    result += formula
                    foreseen[carry.last.buffer] = formula[-1].output.buffer
        result.append(op)
    return drop_unused(share_repeats(result, foreseen)) if foreseen else ops


def _closed_form(body: Body, carry: CarriedBuffer) -> list[Op]:
    """Ops that give the last value of a number which each turn sets, or moves on by the same whole amount."""
    made = {value: op for op in body.ops for value in op.outputs}
    varying = {*body.rows, *(value.buffer for value in made), *(each.held.buffer for each in body.carries)}
    value, shape, dtype, terms = carry.new, carry.last.shape, carry.last.dtype, []
    new = partial(Value.new, Kind.TEMPORARY, shape, dtype)
    if value.buffer not in varying:
        return [copy_into(value, new())]
    while (op := made.get(value)) and op.primitive is ADD and op.inputs[1].buffer not in varying:
        value, term = op.inputs
        terms.append(term)
    if value != carry.held or dtype.kind not in "iu" or any(term.shape != shape for term in terms):
        return []
    length = Buffer(
        Kind.CONSTANT, 1, dtype, "iterations", np.array([body.length]).astype(dtype)
    )  # wraps as the sums would
    iterations, ops = Value(length, Layout.dense(())), [copy_into(carry.start, new())]
    for term in terms:
        ops += [Op(MULTIPLY, (term, iterations), {}, whole := new()), Op(ADD, (ops[-1].output, whole), {}, new())]
    return ops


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
