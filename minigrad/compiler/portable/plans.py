"""The order of an exported function's kernels. It has one thread and no tiles, so each kernel runs whole."""

from __future__ import annotations

from minigrad.compiler.cpu.in_place_carries import overwrite_in_place
from minigrad.compiler.cpu.plans import Plan, Repeat, as_a_body
from minigrad.compiler.cpu.regions import find_regions
from minigrad.compiler.fuse import FusedKernel, fuse
from minigrad.compiler.ir import Op
from minigrad.compiler.lowered_loops import body_of


def make_portable_plan(ops: list[Op], is_body: bool = False) -> Plan:
    steps = fuse(ops)
    if is_body:
        steps = _in_order(as_a_body(steps))
    plan: Plan = []
    for step in steps:
        if body := body_of(step.ops[0]):
            inside = make_portable_plan(overwrite_in_place(body).with_stores(), is_body=True)
            plan.append(Repeat([(body, inside)], 0, step.inputs, step.outputs))
        else:
            plan.append(step)
    return plan


def _in_order(steps: list[FusedKernel]) -> list[FusedKernel]:
    """Gathering a body's small steps leaves them out of order. The search for regions sorts them again."""
    return [
        step for item in find_regions(steps, 1) for step in ([item] if isinstance(item, FusedKernel) else item.cuts)
    ]
