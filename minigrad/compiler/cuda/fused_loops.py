"""CUDA for a fused loop of element-wise ops and reductions. `fused_loop_body.py` provides the statements inside it.

A loop with no reduction has one thread for each element. A reduction has a *team* of threads for each output, all in
one block. Each member of the team adds up some of the terms, and then the members combine their totals.

A long reduction with few outputs would leave most of the GPU idle. So its terms are divided into *shares*, each with a
team of its own, and a second kernel combines the results of the shares. The op's attribute "teams" is the number of
teams for each output, which is also the number of shares.

A *part* is a CUDA function that `emit.py` packs into a kernel, perhaps with others. Its *effort* is roughly how long
each of its blocks takes, where a block of a simple element-wise part takes 1.
"""

from __future__ import annotations

import math
from dataclasses import replace

from minigrad.compiler.c_text import block, local_type, subscript
from minigrad.compiler.cuda.thread_mapping import BLOCK, WARP, CudaKernelSource, counters
from minigrad.compiler.fuse import FusedKernel, combining_kernel, loop_shape, output_strides
from minigrad.compiler.fused_loop_body import (
    FusedLoop,
    accumulator_type,
    clear,
    describe,
    fold,
    identity,
    loop_of,
    reductions,
)
from minigrad.compiler.ir import Kind, Op, Value
from minigrad.ops.copies import COPY

FULL_GPU = 1024 * BLOCK  # about as many threads as the largest GPUs run at once
SHORTEST_SPLIT = 64 * BLOCK  # a reduction whose input has fewer elements than this is never divided into shares
FEWEST_TERMS = 8  # dividing a reduction into shares must leave each thread at least this many terms
TERMS_PER_MEMBER = 4  # a team is made large enough, if it can be, that no member has more terms than this


def split_long_reductions(kernels: list[FusedKernel]) -> list[FusedKernel]:
    """Divide each long reduction into shares, and add a kernel after it that combines the results of the shares."""
    result = []
    for kernel in kernels:
        result.append(kernel)
        for op in reductions(kernel):
            out = op.output
            shares = _count_shares(op)
            if shares > 1 and out.buffer.device.kind == "cuda":
                subtotals = Value.new(Kind.TEMPORARY, (shares, out.buffer.size), out.dtype, device=out.buffer.device)
                result.append(combining_kernel(op, subtotals))
                kernel.outputs = [subtotals.buffer if buffer is out.buffer else buffer for buffer in kernel.outputs]
                op.output = Value(subtotals.buffer, out.layout)
                op.attrs = op.attrs | {"teams": shares}
    return result


def _count_shares(op: Op) -> int:
    """Return how many shares a reduction should have: enough to fill the GPU, if there is work for so many threads."""
    terms, outputs = op.inputs[0].layout.size, op.output.buffer.size
    if terms < SHORTEST_SPLIT:
        return 1
    reduces_last_axis = not output_strides(op)[-1]
    threads = outputs * _largest_team(reduces_last_axis, outputs)
    return min(FULL_GPU // threads, terms // (threads * FEWEST_TERMS))


def _largest_team(reduces_last_axis: bool, outputs: int) -> int:
    """Return the most threads that a team may have.

    A GPU reads fastest when neighbouring threads read neighbouring elements. If the last axis is reduced, those
    elements belong to one output, so a team may fill the block. Otherwise, a block should hold at least 8 teams.
    """
    return BLOCK if reduces_last_axis or outputs < 8 else BLOCK // 8


def loop_kernel(fused: FusedKernel) -> CudaKernelSource:
    """Return the part that computes a fused loop."""
    source = CudaKernelSource("loop", describe(fused), fused.outputs)
    if 0 in loop_shape(fused.ops[0]):
        # There are no elements, but a reduction over no terms still has a result, such as 0 for a sum.
        nonempty = [op for op in reductions(fused) if op.output.buffer.size]
        if nonempty:
            source.body = source.each([nonempty[0].output.buffer.size], [clear(source, op) for op in nonempty])
        return source
    loop = loop_of(source, replace(fused, ops=list(map(_with_wrapping_cast, fused.ops))))
    source.body = _reduce(source, loop) if reductions(fused) else source.each(loop.shape, loop.body)
    return source


def _with_wrapping_cast(op: Op) -> Op:
    """Make a cast of a negative float to an unsigned integer wrap around, as on the CPU. A GPU would give 0."""
    if op.primitive is COPY and op.inputs[0].dtype.kind == "f" and op.output.dtype.kind == "u":
        return replace(op, primitive=replace(COPY, kernel="{0} < 0 ? (uint64_t)(int64_t){0} : (uint64_t){0}"))
    return op


def _reduce(source: CudaKernelSource, loop: FusedLoop) -> list[str]:
    """Return the body of a part whose loop has reductions, and set the part's blocks and effort."""
    kept_axes = [axis for axis, stride in enumerate(loop.reduction_strides) if stride]
    reduced_axes = [axis for axis, stride in enumerate(loop.reduction_strides) if not stride]
    kept_sizes = [loop.shape[axis] for axis in kept_axes]
    reduced_sizes = [loop.shape[axis] for axis in reduced_axes]
    outputs = math.prod(kept_sizes)
    length = math.prod(reduced_sizes)  # the number of terms for each output
    shares = next(iter(loop.terms)).attrs.get("teams", 1)

    reduces_last_axis = len(loop.shape) - 1 in reduced_axes
    members_wanted = -(-length // (TERMS_PER_MEMBER * shares))
    next_power_of_two = 1 << (members_wanted - 1).bit_length()
    team_size = min(next_power_of_two, _largest_team(reduces_last_axis, outputs))
    teams_per_block = BLOCK // team_size
    terms_per_thread = -(-length // (team_size * shares))
    source.blocks = -(-outputs * shares // teams_per_block)
    source.effort = -(-terms_per_thread // 8)
    source.cooperates = team_size > 1

    # Neighbouring threads must read neighbouring elements. So a team's members are consecutive threads if the last axis
    # is reduced, and otherwise the teams are interleaved. `gap` is the distance in threads between two members.
    if reduces_last_axis:
        member, team, gap = f"% {team_size}", f"/ {team_size}", 1
    else:
        member, team, gap = f"/ {teams_per_block}", f"% {teams_per_block}", teams_per_block

    before, inside, after = [], list(loop.body), []
    for number, (op, term) in enumerate(loop.terms.items()):
        total_type = local_type(accumulator_type(op, terms_per_thread))
        total = f"total{number}"
        before.append(f"{total_type} {total} = {identity(op)};")
        inside.append(fold(op, total, term))
        after += _combine_in_team(op, total, total_type, team_size, gap, is_first=number == 0)
        result = f"{source.pointer(op.output.buffer)}[share * {outputs} + {subscript(loop.reduction_strides)}]"
        after.append(f"if (!member && share < {shares}) {result} = {total};")
    # The last block may have teams to spare. Those get no terms, but still have to reach the barriers.
    over_terms = f"for (int64_t term = share * {team_size} + member; term < {length}; term += {team_size * shares})"
    return [
        f"const int member = threadIdx.x {member};",
        f"const int64_t team = (int64_t)block * {teams_per_block} + threadIdx.x {team};",
        f"const int64_t share = team / {outputs}, output = team % {outputs};",
        *counters("output", kept_axes, kept_sizes),
        *before,
        *block(f"if (share < {shares}) {over_terms}", [*counters("term", reduced_axes, reduced_sizes), *inside]),
        *after,
    ]


def _combine_in_team(op: Op, total: str, total_type: str, team_size: int, gap: int, is_first: bool) -> list[str]:
    """Return statements that leave the result of a whole team in the variable `total` of the team's first member.

    The team's members are `gap` threads apart. `is_first` says that no earlier reduction in this part uses the block's
    shared memory.
    """
    span = gap * team_size  # the range of threads over which the team is spread
    lines = []
    if gap < min(span, WARP):
        # The members within one warp exchange totals in pairs, until each of them has the total for that warp.
        exchange = [f"const {total_type} other = __shfl_xor_sync(0xFFFFFFFF, {total}, k);", fold(op, total, "other")]
        lines += block(f"for (int k = {gap}; k < {min(span, WARP)}; k *= 2)", exchange)
    to_next_warp = max(gap, WARP)
    if to_next_warp < span:
        # Then the first member takes in one total from each of the other warps, through shared memory.
        shared = f"(({total_type} *)mg_shared)"
        if not is_first:
            lines.append("__syncthreads();")
        lines += [f"{shared}[threadIdx.x] = {total};", "__syncthreads();"]
        take_in = fold(op, total, f"{shared}[threadIdx.x + k]")
        lines.append(f"if (!member) for (int k = {to_next_warp}; k < {span}; k += {to_next_warp}) {take_in}")
    return lines
