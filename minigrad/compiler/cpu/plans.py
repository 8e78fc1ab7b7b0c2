"""From a list of ops to a plan, which says what runs in which order. `emit.py` turns the plan into C.

An item of a plan is a fused kernel, a region (kernels that run together on one tile of rows after another), or a loop
such as `mg.scan`, whose body has a plan of its own. A recurrent net might get this plan:

    kernel: pack the weights
    loop 50 times:
        kernel: matmul
        kernel: add, tanh
    for each of 8 tiles, on 2 threads:
        kernel: matmul
        kernel: add, max

`compiler/pipeline.py` calls `make_plan`. Set `MINIGRAD_SHOW_IR=1` to have real plans printed.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TypeAlias

from minigrad.compiler.cpu.cache_conflicts import avoid_cache_conflicts
from minigrad.compiler.cpu.fuse_concat import fuse_concats
from minigrad.compiler.cpu.fused_loops import breaks_around_functions
from minigrad.compiler.cpu.in_place_carries import overwrite_in_place
from minigrad.compiler.cpu.independent_loops import INDEPENDENT_LOOP, mark_independent_loops
from minigrad.compiler.cpu.parallel_loops import PARALLEL_LOOP, parallelise_loops
from minigrad.compiler.cpu.region_tiles import TiledRegion, tile_regions
from minigrad.compiler.cpu.regions import find_regions
from minigrad.compiler.cpu.scalarisation import merge_small_kernels
from minigrad.compiler.cpu.tiling import estimate_cycles
from minigrad.compiler.fuse import FusedKernel, fuse
from minigrad.compiler.ir import Buffer, Kind, Op
from minigrad.compiler.lowered_loops import Body
from minigrad.compiler.memory import Arena, nest_arenas, plan_memory
from minigrad.core import as_dtype
from minigrad.ops import families

# A core fetches memory ahead of what it uses, as far as the end of a page. That must not reach another worker's memory.
BYTES_BETWEEN_WORKERS = 4096

Plan: TypeAlias = "list[FusedKernel | TiledRegion | PlannedLoop]"


@dataclass(eq=False)
class PlannedLoop:
    """A loop in a plan.

    Attributes:
        shares: The loop's body, with the plan for one iteration. If threads divide the rows of the batch among them
            (see `parallel_loops.py`), there is one such pair for each thread.
        cycles: A rough estimate of the time of one iteration, without any loops inside it.
        inputs: The buffers that the loop reads from outside.
        outputs: The buffers that it writes, including the memory for its bodies' temporaries.
        workers: If threads take whole iterations (see `independent_loops.py`), how many do so. Otherwise 1.
        private: The temporaries of which each of those workers has a copy of its own.
        private_bytes: The distance in memory from one worker's copies to the next worker's.
    """

    shares: list[tuple[Body, Plan]]
    cycles: int
    inputs: list[Buffer]
    outputs: list[Buffer]
    workers: int = 1
    private: list[Buffer] = field(default_factory=list)
    private_bytes: int = 0


def make_plan(ops: list[Op], threads: int, is_body: bool = False) -> tuple[Plan, Arena, int]:
    """Return the plan for the ops, the arena for its temporaries, and an estimate of its clock cycles.

    An arena gives each temporary an offset in one block of memory. `is_body` says that the ops are one iteration of
    a loop.
    """
    ops = mark_independent_loops(ops)
    ops = parallelise_loops(ops, threads)
    ops = avoid_cache_conflicts(ops)
    ops = fuse_concats(ops)
    kernels = fuse(ops, breaks_around_functions)  # a function such as exp may get a loop of its own, to vectorise well
    if is_body:
        kernels = prepare_loop_body(kernels)

    plan: Plan = []
    body_arenas: dict[Buffer, Arena] = {}
    for item in tile_regions(find_regions(kernels, threads)):
        if isinstance(item, FusedKernel) and item.ops[0].family is families.LOOP:
            plan.append(_plan_loop(item, threads, body_arenas))
        else:
            plan.append(item)
    return plan, nest_arenas(plan_memory(plan), body_arenas), sum(map(estimate_cycles, kernels))


def _plan_loop(kernel: FusedKernel, threads: int, body_arenas: dict[Buffer, Arena]) -> PlannedLoop:
    """Plan the loop that is the kernel's only op.

    The temporaries of each body lie in one scratch buffer, which is added to `body_arenas` with their places in it.
    """
    op = kernel.ops[0]
    bodies = op.attrs["shares"] if op.primitive is PARALLEL_LOOP else [op.attrs["body"]]
    loop = PlannedLoop([], 0, kernel.inputs, kernel.outputs.copy())
    if op.primitive is INDEPENDENT_LOOP:
        loop.workers = min(threads, bodies[0].length)
    if op.primitive in (PARALLEL_LOOP, INDEPENDENT_LOOP):
        threads = 1  # each body already has a thread to itself

    for body in bodies:
        # `with_stores` adds the ops that write out an iteration's results.
        body_ops = overwrite_in_place(body).with_stores()
        body_plan, arena, loop.cycles = make_plan(body_ops, threads, is_body=True)
        scratch = Buffer(Kind.TEMPORARY, arena.size, as_dtype("uint8"))
        if loop.workers > 1:
            loop.private = list(arena.offsets)
            loop.private_bytes = arena.size + BYTES_BETWEEN_WORKERS
            scratch.size = loop.workers * loop.private_bytes
        body_arenas[scratch] = arena
        loop.shares.append((body, body_plan))
        loop.outputs.append(scratch)
    return loop


def prepare_loop_body(kernels: list[FusedKernel]) -> list[FusedKernel]:
    """Prepare the kernels of one iteration of a loop, and merge neighbouring kernels on small tensors."""
    kernels = merge_small_kernels(kernels)
    for kernel in kernels:
        # A kernel that `commits` changes state, so it waits until every check, such as that of an index, has passed. A
        # write to a carry, which one iteration hands to the next, need not wait: only the loop sees it until it ends.
        kernel.commits = False
    return kernels
