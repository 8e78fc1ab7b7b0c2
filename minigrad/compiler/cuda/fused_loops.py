"""CUDA for a fused loop. An element-wise one has a thread for each element; a reduction has a team for each output."""

from __future__ import annotations

import math
from dataclasses import replace

from minigrad.compiler.c_text import block, local_type, subscript
from minigrad.compiler.cuda.thread_mapping import BLOCK, WARP, CudaKernelSource, counters
from minigrad.compiler.fuse import FusedKernel, folding_step, loop_shape, output_strides
from minigrad.compiler.fused_loop_body import FusedLoop, clear, describe, fold, identity, lane_type, loop_of, reductions
from minigrad.compiler.ir import Kind, Op, Value
from minigrad.ops.copies import COPY

FULL_CARD = 1024 * BLOCK  # threads: about as many as the largest GPUs run at once
FEWEST_TERMS = 8  # for each thread, where several teams share a reduction


def split_long_reductions(steps: list[FusedKernel]) -> list[FusedKernel]:
    """Let each of several teams reduce a share of the terms, and add a step that folds the shares."""
    result = []
    for step in steps:
        result.append(step)
        for op in reductions(step):
            out = op.output
            teams = _shares(op)
            if teams > 1 and out.buffer.device.kind == "cuda":
                shares = Value.new(Kind.TEMPORARY, (teams, out.buffer.size), out.dtype, device=out.buffer.device)
                result.append(folding_step(op, shares))
                step.outputs = [shares.buffer if buffer is out.buffer else buffer for buffer in step.outputs]
                op.output, op.attrs = Value(shares.buffer, out.layout), op.attrs | {"teams": teams}
    return result


def _shares(op: Op) -> int:
    """Enough to fill the card, if there is work for so many."""
    terms, outputs = op.inputs[0].layout.size, op.output.buffer.size
    if terms < 64 * BLOCK:
        return 1
    is_along_rows = not output_strides(op)[-1]
    threads = outputs * _largest_team(is_along_rows, outputs)
    return min(FULL_CARD // threads, terms // (threads * FEWEST_TERMS))


def _largest_team(is_along_rows: bool, outputs: int) -> int:
    """Neighbouring threads read neighbouring elements: they are one team if the last axis is folded, else several."""
    return BLOCK if is_along_rows or outputs < 8 else BLOCK // 8


def loop_kernel(step: FusedKernel) -> CudaKernelSource:
    kernel, folds = CudaKernelSource("loop", describe(step), step.outputs), reductions(step)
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


def _reduce(kernel: CudaKernelSource, loop: FusedLoop) -> list[str]:
    shape, body, terms, strides, _ = loop
    kept, folded = ([axis for axis, stride in enumerate(strides) if bool(stride) is wanted] for wanted in (True, False))
    outputs, length = (math.prod(shape[axis] for axis in axes) for axes in (kept, folded))
    shares = next(iter(terms)).attrs.get("teams", 1)
    is_along_rows = len(shape) - 1 in folded
    size = min(1 << (-(-length // (4 * shares)) - 1).bit_length(), _largest_team(is_along_rows, outputs))
    teams, each = BLOCK // size, -(-length // (size * shares))
    kernel.blocks, kernel.effort, kernel.cooperates = -(-outputs * shares // teams), -(-each // 8), size > 1
    member, team, gap = ("% {0}", "/ {0}", 1) if is_along_rows else ("/ {1}", "% {1}", teams)
    # The members in one warp trade totals until all have the same. Then the first takes one from each other warp.
    span, far = gap * size, max(gap, WARP)

    start, inside, finish = [], list(body), []
    for number, (op, term) in enumerate(terms.items()):
        element, total = local_type(lane_type(op, each)), f"total{number}"
        start.append(f"{element} {total} = {identity(op)};")
        inside.append(fold(op, total, term))
        if gap < min(span, WARP):
            trade = [f"const {element} other = __shfl_xor_sync(0xFFFFFFFF, {total}, k);", fold(op, total, "other")]
            finish += block(f"for (int k = {gap}; k < {min(span, WARP)}; k *= 2)", trade)
        if far < span:
            totals = f"(({element} *)mg_shared)"
            finish += ["__syncthreads();"] * bool(number) + [f"{totals}[threadIdx.x] = {total};", "__syncthreads();"]
            theirs = fold(op, total, f"{totals}[threadIdx.x + k]")
            finish.append(f"if (!member) for (int k = {far}; k < {span}; k += {far}) {theirs}")
        place = f"{kernel.pointer(op.output.buffer)}[share * {outputs} + {subscript(strides)}]"
        finish.append(f"if (!member && share < {shares}) {place} = {total};")
    iterations = f"for (int64_t term = share * {size} + member; term < {length}; term += {size * shares})"
    return [
        f"const int member = threadIdx.x {member.format(size, teams)};",
        f"const int64_t team = (int64_t)block * {teams} + threadIdx.x {team.format(size, teams)};",
        f"const int64_t share = team / {outputs}, output = team % {outputs};",
        *counters("output", kept, [shape[axis] for axis in kept]),
        *start,
        *block(f"if (share < {shares}) {iterations}", [*counters("term", folded, [shape[a] for a in folded]), *inside]),
        *finish,
    ]
