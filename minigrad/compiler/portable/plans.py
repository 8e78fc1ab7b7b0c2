"""Fuses the ops of an exported function into kernels, and puts those in order. The result is a `Plan`.

This is a simpler version of `cpu/plans.py`. The CPU target groups kernels into *regions*, which run on one *tile* of
rows at a time (see `cpu/regions.py`). An export has one thread and no tiles, so each kernel runs whole.
"""

from __future__ import annotations

from minigrad.compiler.cpu.in_place_carries import overwrite_in_place
from minigrad.compiler.cpu.plans import Plan, PlannedLoop, prepare_loop_body
from minigrad.compiler.cpu.regions import find_regions
from minigrad.compiler.fuse import FusedKernel, fuse
from minigrad.compiler.ir import Op
from minigrad.compiler.lowered_loops import body_of


def make_portable_plan(ops: list[Op], is_body: bool = False) -> Plan:
    """Return the kernels and loops for these ops, in order. `is_body` says that the ops are one iteration of a loop."""
    kernels = fuse(ops)
    if is_body:
        kernels = _in_order(prepare_loop_body(kernels))
    plan: Plan = []
    for kernel in kernels:
        if body := body_of(kernel.ops[0]):
            # `with_stores` adds the ops that write each iteration's outputs and its new carries.
            body_ops = overwrite_in_place(body).with_stores()
            inside = make_portable_plan(body_ops, is_body=True)
            plan.append(PlannedLoop([(body, inside)], cycles=0, inputs=kernel.inputs, outputs=kernel.outputs))
        else:
            plan.append(kernel)
    return plan


def _in_order(kernels: list[FusedKernel]) -> list[FusedKernel]:
    """Sort kernels so that each comes after the kernels that it depends on.

    `prepare_loop_body` merges a body's small kernels, which leaves them out of order. The CPU target's search for
    regions sorts kernels as it goes, so it is used here just for that, and the regions that it finds are taken apart
    again.
    """
    ordered: list[FusedKernel] = []
    for item in find_regions(kernels, 1):
        ordered += [item] if isinstance(item, FusedKernel) else item.cuts  # a region's kernels are the keys of `cuts`
    return ordered
