"""A pass that finds the loops whose iterations threads can share. `plans.py` runs it.

`mg.vmap` of a `while_loop` may become a loop over the examples, each of which runs an inner loop of its own length:

    for i in range(examples):
        y = starts[i]
        while not done(y):
            y = step(y)
        ends[i] = y

No iteration of the outer loop reads what another has computed, so they can run in any order, and the results cannot
depend on which thread ran which. Nobody knows beforehand how long each will take. So they are not divided in advance:
each thread is a **worker**, which takes more iterations whenever it is free. `workers.h` has the C for that.

`parallel_loops.py` is for the opposite case, in which each iteration needs the one before.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from minigrad.compiler.cpu.kernels import has_kernel
from minigrad.compiler.cpu.regions import CYCLES_PER_THREAD
from minigrad.compiler.cpu.tiling import estimate_cycles
from minigrad.compiler.fuse import FusedKernel
from minigrad.compiler.ir import Buffer, Kind, Op, Value, copy_into
from minigrad.compiler.lowered_loops import Body, all_ops, body_of
from minigrad.compiler.simplify import drop_unused
from minigrad.core import Primitive
from minigrad.graph.layouts import Layout
from minigrad.ops import families
from minigrad.ops.basics import ADD

# A loop whose iterations are independent. Its attribute "body" holds a `Body` with no carries, not even a counter.
INDEPENDENT_LOOP = Primitive("independent loop", families.LOOP, None)

# A loop that stops on a condition is assumed to take this many iterations.
TYPICAL_ITERATIONS = 10
# With fewer iterations than this, threads do better to share the tiles of each large kernel.
FEW_ITERATIONS = 8


def mark_independent_loops(ops: list[Op]) -> list[Op]:
    """Return the ops with each suitable loop made an `INDEPENDENT_LOOP`. The number of threads plays no part."""
    result = []
    for op in ops:
        body = body_of(op)
        if body is None or not (_is_independent(body) and _is_worth_sharing(body)):
            result.append(op)
            continue
        (counter,) = body.carries
        length = Buffer(Kind.CONSTANT, 1, counter.last.dtype, array=np.array([body.length], counter.last.dtype))
        result.append(Op(ADD, (counter.start, Value(length, Layout.dense(()))), {}, counter.last))
        body = _with_private_carries(replace(body, carries=[]))
        body = replace(body, ops=drop_unused(body.ops, body.results))
        result.append(replace(body.as_op(), primitive=INDEPENDENT_LOOP))
    return result


def _is_independent(body: Body) -> bool:
    """Return whether the loop carries nothing but its counter, on which its results do not depend."""
    return len(body.carries) == 1 and bool(body.stacks) and body.carries[0] in body.totals()


def _with_private_carries(body: Body) -> Body:
    """Return the body with a copy between each inner loop's last carry and the stack that keeps it.

    Otherwise the carry would live in its row of the stack, next to the rows of other workers. Cores that keep writing
    to one cache line slow each other down many times over, which is known as false sharing.
    """
    inner_carries = {carry.last.buffer for op in body.ops if (inner := body_of(op)) for carry in inner.carries}
    ops, stacks = body.ops.copy(), []
    for row, stack in body.stacks:
        if row.buffer in inner_carries:
            ops.append(copy_into(row, Value.new(Kind.TEMPORARY, row.shape, row.dtype)))
            row = ops[-1].output
        stacks.append((row, stack))
    return replace(body, ops=ops, stacks=stacks)


def _is_worth_sharing(body: Body) -> bool:
    """Return whether the iterations have loops of unknown length, need no NumPy, and have enough work in all."""
    inner_loops = [inner for op in all_ops(body.ops) if (inner := body_of(op))]
    kernels = [op for op in all_ops(body.ops) if not body_of(op)]
    if not any(inner.stops and inner.length != 1 for inner in inner_loops) or not all(map(has_kernel, kernels)):
        return False
    iterations = body.length or 0
    has_large_kernels = sum(estimate_cycles(FusedKernel([op])) for op in kernels) > 2 * CYCLES_PER_THREAD
    if iterations < FEW_ITERATIONS and has_large_kernels:
        return False
    return iterations * _cycles(body.ops) > CYCLES_PER_THREAD


def _cycles(ops: list[Op]) -> int:
    """Return a rough estimate of the clock cycles that the ops take, with all the iterations of their loops."""
    total = 0
    for op in ops:
        if body := body_of(op):
            iterations = body.length or TYPICAL_ITERATIONS
            total += _cycles(body.ops) * (min(iterations, TYPICAL_ITERATIONS) if body.stops else iterations)
        else:
            total += 2 + estimate_cycles(FusedKernel([op]))
    return total
