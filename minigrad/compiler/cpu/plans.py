"""From ops to a plan: steps, regions and loops in their order, each loop with a plan of its own."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeAlias

from minigrad.compiler.cpu.fuse_concat import place_parts
from minigrad.compiler.cpu.fused_loops import around_functions
from minigrad.compiler.cpu.in_place_carries import overwrite_in_place
from minigrad.compiler.cpu.parallel_loops import SHARED, share_loops
from minigrad.compiler.cpu.region_tiles import Tiled, cut_regions
from minigrad.compiler.cpu.regions import find_regions
from minigrad.compiler.cpu.scalarisation import gather_scalars
from minigrad.compiler.cpu.tiling import cycles
from minigrad.compiler.fuse import FusedKernel, fuse
from minigrad.compiler.ir import Buffer, Kind, Op
from minigrad.compiler.lowered_loops import Body
from minigrad.compiler.memory import Arena, nest_arenas, plan_memory
from minigrad.core import as_dtype
from minigrad.ops import families

Plan: TypeAlias = "list[FusedKernel | Tiled | Repeat]"


@dataclass(eq=False)
class Repeat:
    """A loop. If threads share it, each has a body and a plan of its own."""

    shares: list[tuple[Body, Plan]]
    cycles: int  # of one turn, roughly, and without the loops inside
    inputs: list[Buffer]
    outputs: list[Buffer]


def make_plan(ops: list[Op], threads: int, is_body: bool = False) -> tuple[Plan, Arena, int]:
    """The plan, its memory, and about how many cycles it takes."""
    steps = fuse(place_parts(share_loops(ops, threads)), around_functions)
    if is_body:
        steps = as_a_body(steps)
    plan: Plan = []
    inner: dict[Buffer, Arena] = {}
    for item in cut_regions(find_regions(steps, threads)):
        if not (isinstance(item, FusedKernel) and (op := item.ops[0]).family is families.LOOP):
            plan.append(item)
            continue
        plan.append(repeat := Repeat([], 0, item.inputs, item.outputs.copy()))
        for body in op.attrs["shares"] if op.primitive is SHARED else [op.attrs["body"]]:
            inside = overwrite_in_place(body).with_stores()
            iteration, arena, repeat.cycles = make_plan(inside, 1 if op.primitive is SHARED else threads, is_body=True)
            inner[scratch := Buffer(Kind.TEMPORARY, arena.size, as_dtype("uint8"))] = arena
            repeat.shares.append((body, iteration))
            repeat.outputs.append(scratch)
    return plan, nest_arenas(plan_memory(plan), inner), sum(map(cycles, steps))


def as_a_body(steps: list[FusedKernel]) -> list[FusedKernel]:
    """The steps of one iteration of a loop. Those on small tensors are joined into one."""
    steps = gather_scalars(steps)
    for step in steps:
        step.commits = False  # nothing outside sees a carry before the loop has ended
    return steps
