"""A pass that moves a loop's small values from the CPU to the GPU that does the rest of the loop's work.

Even for a model on a GPU, a few scalars live on the CPU: a loop's counter, the random state, the optimizer's step
count. Inside a loop, they would make the GPU wait for the host in every iteration. After this pass, they are sent to
the GPU once, and no iteration needs the host:

    before                                   after
    loop:                                    count_on_gpu = transfer(count)
        count = count + 1       (CPU)        loop:
        c = transfer(count)                      count_on_gpu = count_on_gpu + 1    (GPU)
        w = update(w, c)        (GPU)            w = update(w, count_on_gpu)        (GPU)
                                             count = count + 1 * iterations         (CPU)

The last line shows that the host predicts a final value where it can, since fetching it would mean waiting for the GPU.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import numpy as np

from minigrad.compiler.cuda.kernels import has_kernel
from minigrad.compiler.ir import GPU_TRANSFER, Buffer, Kind, Op, Value, copy_into
from minigrad.compiler.lowered_loops import Body, CarriedBuffer, all_ops, body_of, move_to
from minigrad.compiler.simplify import drop_unused, share_repeats
from minigrad.core import CPU, Device
from minigrad.graph.layouts import Layout
from minigrad.ops.basics import ADD, MULTIPLY

# A buffer on the CPU with at most this many elements counts as a few numbers, and not as data.
FEW_ELEMENTS = 256


def move_numbers_into_loops(ops: list[Op]) -> list[Op]:
    """Move each loop wholly onto its GPU where that is possible, and add the transfers that are then needed."""
    result: list[Op] = []
    moved: set[Buffer] = set()  # the outputs of loops that used to be on the CPU
    copies: dict[tuple[Buffer, Device], Buffer] = {}

    def copy_on(device: Device, buffer: Buffer) -> Buffer:
        if buffer.array is not None:  # a known constant needs no transfer
            return copies.setdefault((buffer, device), replace(buffer, device=device))
        if (buffer, device) not in copies:
            out = Value.new(Kind.TEMPORARY, (buffer.size,), buffer.dtype, buffer.name, device)
            result.append(Op(GPU_TRANSFER, (Value(buffer, Layout.dense(out.shape)),), {"device": device}, out))
            copies[buffer, device] = out.buffer
        return copies[buffer, device]

    # Here `share_repeats` serves to make one op read other buffers.
    for op in _predict_final_values(ops):
        if gpu := _gpu_for_whole_loop(op):
            sent = {buffer: copy_on(gpu, buffer) for buffer, _ in op.inputs if buffer.device is not gpu}
            (op,) = share_repeats([op], sent)
            moved.update(buffer for buffer, _ in op.outputs if buffer.device is CPU)
            move_to(gpu, [op])
        elif op.primitive is GPU_TRANSFER and op.inputs[0].buffer.device is op.output.buffer.device:
            move_to(op.output.buffer.device, [op])  # its input has moved to its destination, so it becomes a copy
        else:
            fetched = {buffer: copy_on(CPU, buffer) for buffer, _ in op.inputs if buffer in moved}
            if fetched:
                (op,) = share_repeats([op], fetched)
        result.append(op)
    return result


def _predict_final_values(ops: list[Op]) -> list[Op]:
    """Have the host compute what a loop will leave in a step count, a learning rate or the random state.

    Later ops then read that prediction, so the host need not wait for the loop to finish.
    """
    result: list[Op] = []
    predictions: dict[Buffer, Buffer] = {}
    for op in ops:
        body = body_of(op)
        if body and not body.stops and _gpu_for_whole_loop(op):
            for carry in body.carries:
                formula = _closed_form(body, carry) if carry.last.buffer.device is CPU else []
                if formula:
                    result += formula
                    predictions[carry.last.buffer] = formula[-1].output.buffer
        result.append(op)
    return drop_unused(share_repeats(result, predictions)) if predictions else ops


def _closed_form(body: Body, carry: CarriedBuffer) -> list[Op]:
    """Return ops that compute a carry's final value without running the loop, or no ops if there is no such formula.

    A carry is a value that each iteration hands on to the next (see `compiler/lowered_loops.py`). There is a formula if
    every iteration sets the carry to the same value, or adds the same integers to it.
    """
    writers = {value: op for op in body.ops for value in op.outputs}
    varying = {*body.rows, *(value.buffer for value in writers), *(each.current.buffer for each in body.carries)}
    shape, dtype = carry.last.shape, carry.last.dtype
    new_value = partial(Value.new, Kind.TEMPORARY, shape, dtype)
    if carry.new.buffer not in varying:
        return [copy_into(carry.new, new_value())]

    # Take `new = current + a + b + ...` apart, from the last addition to the first.
    value = carry.new
    increments = []
    while value in writers and writers[value].primitive is ADD and writers[value].inputs[1].buffer not in varying:
        value, increment = writers[value].inputs
        increments.append(increment)
    if value != carry.current or dtype.kind not in "iu" or any(increment.shape != shape for increment in increments):
        return []

    length = np.array([body.length]).astype(dtype)  # this wraps around just as the repeated additions would
    iterations = Value(Buffer(Kind.CONSTANT, 1, dtype, "iterations", length), Layout.dense(()))
    ops = [copy_into(carry.start, new_value())]
    for increment in increments:
        so_far = ops[-1].output
        in_all = new_value()
        ops.append(Op(MULTIPLY, (increment, iterations), {}, in_all))
        ops.append(Op(ADD, (so_far, in_all), {}, new_value()))
    return ops


def _gpu_for_whole_loop(loop: Op) -> Device | None:
    """Return the GPU that a loop uses, if there is just one and it can take over the CPU's ops too. Otherwise None."""
    if not body_of(loop):
        return None
    inside = list(all_ops([loop]))
    gpus = {buffer.device for op in inside for buffer, _ in (*op.inputs, *op.outputs)} - {CPU}
    on_cpu = [op for op in inside if op.output.buffer.device is CPU and not body_of(op)]
    can_move = all(
        (has_kernel(op) or op.primitive is GPU_TRANSFER) and op.output.buffer.size <= FEW_ELEMENTS for op in on_cpu
    )
    has_little_to_send = all(buffer.size <= FEW_ELEMENTS**2 for buffer, _ in loop.inputs if buffer.device is CPU)
    return gpus.pop() if len(gpus) == 1 and can_move and has_little_to_send else None
