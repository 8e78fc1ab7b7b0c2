"""CUDA for a fused loop. An element-wise one has a thread for each element; a reduction has a team for each output."""

from __future__ import annotations

import math
from dataclasses import replace

from minigrad.compiler.buffers import Kind, Op, Value
from minigrad.compiler.c_text import block, local_type, subscript
from minigrad.compiler.cuda.threads import BLOCK, CudaKernel, counters
from minigrad.compiler.fuse import Step, folding_step, loop_shape
from minigrad.compiler.loop_body import Loop, clear, describe, fold, identity, lane_type, loop_of, reductions
from minigrad.ops.copies import COPY

LONG = 64 * BLOCK  # terms. Several teams share a reduction that is longer.


def split_long_reductions(steps: list[Step]) -> list[Step]:
    """Let each of several teams reduce a share of the terms, and add a step that folds the shares."""
    result = []
    for step in steps:
        result.append(step)
        for op in reductions(step):
            out = op.output
            teams = min(op.inputs[0].layout.size // max(out.buffer.size, 1) // LONG, 1024)
            if teams > 1 and out.buffer.device.kind == "cuda":
                shares = Value.new(Kind.TEMPORARY, (teams, out.buffer.size), out.dtype, device=out.buffer.device)
                result.append(folding_step(op, shares))
                step.outputs = [shares.buffer if buffer is out.buffer else buffer for buffer in step.outputs]
                op.output, op.attrs = Value(shares.buffer, out.layout), op.attrs | {"teams": teams}
    return result


def loop_kernel(step: Step) -> CudaKernel:
    kernel, folds = CudaKernel("loop", describe(step), step.outputs), reductions(step)
    if 0 in loop_shape(step.ops[0]):
        if folds := [op for op in folds if op.output.buffer.size]:
            kernel.body = kernel.each([folds[0].output.buffer.size], [clear(kernel, op) for op in folds])
        return kernel
    loop = loop_of(kernel, replace(step, ops=list(map(_wrapping, step.ops))))
    kernel.body = _reduce(kernel, loop) if folds else kernel.each(loop.shape, loop.body)
    return kernel


def _wrapping(op: Op) -> Op:
    """A GPU turns a negative float into an unsigned 0, where the CPU wraps it around."""
    if op.primitive is COPY and op.inputs[0].dtype.kind == "f" and op.output.dtype.kind == "u":
        return replace(op, primitive=replace(COPY, kernel="{0} < 0 ? (uint64_t)(int64_t){0} : (uint64_t){0}"))
    return op


def _reduce(kernel: CudaKernel, loop: Loop) -> list[str]:
    shape, body, terms, strides, _ = loop
    kept, folded = ([axis for axis, stride in enumerate(strides) if bool(stride) is wanted] for wanted in (True, False))
    outputs, length = (math.prod(shape[axis] for axis in axes) for axes in (kept, folded))
    shares = next(iter(terms)).attrs.get("teams", 1)
    # Neighbouring threads read neighbouring elements: they are one team if the last axis is folded, else several.
    is_along_rows = len(shape) - 1 in folded
    size = min(
        1 << (-(-length // (4 * shares)) - 1).bit_length(), BLOCK if is_along_rows or outputs < 8 else BLOCK // 8
    )
    teams = BLOCK // size
    kernel.blocks = -(-outputs * shares // teams)
    member, team, gap = ("% {0}", "/ {0}", 1) if is_along_rows else ("/ {1}", "% {1}", teams)

    start, inside, publish, finish = [], list(body), [], []
    for number, (op, term) in enumerate(terms.items()):
        element = local_type(lane_type(op, length))
        start += [f"__shared__ {element} totals{number}[{BLOCK}];", f"{element} total{number} = {identity(op)};"]
        inside.append(fold(op, f"total{number}", term))
        publish.append(f"totals{number}[threadIdx.x] = total{number};")
        theirs = f"totals{number}[threadIdx.x + {gap} * k]"
        finish += [
            f"for (int k = 1; k < {size}; k++) {fold(op, f'total{number}', theirs)}",
            f"{kernel.pointer(op.output.buffer)}[share * {outputs} + {subscript(strides)}] = total{number};",
        ]
    turns = f"for (int64_t term = share * {size} + member; term < {length}; term += {size * shares})"
    return [
        f"const int member = threadIdx.x {member.format(size, teams)};",
        f"const int64_t team = (int64_t)blockIdx.x * {teams} + threadIdx.x {team.format(size, teams)};",
        f"const int64_t share = team / {outputs}, output = team % {outputs};",
        *counters("output", kept, [shape[axis] for axis in kept]),
        *start,
        *block(f"if (share < {shares}) {turns}", [*counters("term", folded, [shape[a] for a in folded]), *inside]),
        *publish,
        "__syncthreads();",
        f"if (member || share >= {shares}) return;",
        *finish,
    ]
