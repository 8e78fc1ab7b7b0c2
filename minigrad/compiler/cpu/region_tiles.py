"""Turning a region into the steps of one tile, and giving each thread its own memory for them."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

from minigrad.compiler.cpu.regions import Region
from minigrad.compiler.cpu.tiling import tile_of
from minigrad.compiler.fuse import FusedKernel, folding_step
from minigrad.compiler.ir import Buffer, Kind, Op, Value
from minigrad.compiler.memory import ALIGNMENT, plan_memory
from minigrad.core import as_dtype, float64
from minigrad.graph.layouts import Layout
from minigrad.ops.basics import MATMUL, SUM

PARTS_PER_THREAD = 8


@dataclass(eq=False)
class Tiled:
    """`count` tiles, in `parts` runs that `threads` share out. If there is a `tail`, that is the last tile."""

    count: int
    parts: int
    threads: int
    inputs: list[Buffer]
    outputs: list[Buffer]
    tile: list[FusedKernel] = field(default_factory=list)
    tail: list[FusedKernel] = field(default_factory=list)


def cut_regions(plan: list[FusedKernel | Region]) -> list[FusedKernel | Tiled]:
    steps = [step for item in plan for step in (item.cuts if isinstance(item, Region) else [item])]
    readers = Counter(buffer for step in steps for buffer in step.inputs)
    return [part for item in plan for part in (_cut(item, readers) if isinstance(item, Region) else [item])]


def _cut(region: Region, readers: Counter[Buffer]) -> list[FusedKernel | Tiled]:
    length, threads = region.tiling()
    if length >= region.units:
        return list(region.cuts)
    count = -(-region.units // length)
    parts = 1 if threads == 1 else min(count, PARTS_PER_THREAD * threads)
    inside = Counter(buffer for step in region.cuts for buffer in step.inputs)
    # What never leaves the region needs room for just one tile in each thread.
    private = {b for b in region.written if b.kind is Kind.TEMPORARY and region.in_order[b] and inside[b] == readers[b]}
    totals, folds = _running_totals(region, parts)
    scratch = Buffer(Kind.TEMPORARY, 0, as_dtype("uint8"))
    outputs = [buffer for step in region.cuts for buffer in step.outputs if buffer not in private]
    outputs = [totals[buffer].whole or buffer if buffer in totals else buffer for buffer in outputs]
    tiled = Tiled(count, parts, threads, list(inside), [*outputs, scratch])
    placed = []

    def steps_on(units: int) -> list[FusedKernel]:
        windows: dict[tuple[Buffer, int], Buffer] = {}

        def stand_in(buffer: Buffer, stride: int, size: int) -> Buffer:
            if buffer in totals or not stride:
                return totals.get(buffer, buffer)
            kind = Kind.TEMPORARY if buffer in private else Kind.PART if buffer.kind is Kind.TEMPORARY else buffer.kind
            step = stride * buffer.dtype.itemsize
            window = Buffer(kind, size, buffer.dtype, whole=buffer, step=step, counter="tile", origin=buffer.origin)
            return windows.setdefault((buffer, stride), window)

        steps = []
        for step, cut in region.cuts.items():
            slices = cut.length // region.units
            steps.append(tile_of(step, cut, length * slices, units * slices, stand_in))
        arena = plan_memory(steps)
        scratch.size = max(scratch.size, arena.size)
        for window, offset in arena.offsets.items():
            window.whole, window.start, window.counter = scratch, offset, "thread"
            placed.append(window)
        return steps

    tiled.tile = steps_on(length)
    if region.units % length:
        tiled.tail = steps_on(region.units % length)
    for window in placed:
        window.step = scratch.size
    scratch.size *= threads
    return [tiled, *folds]


def _running_totals(region: Region, parts: int) -> tuple[dict[Buffer, Buffer], list[FusedKernel]]:
    """For a reduction or product across the tiles, each part keeps its own total. A last step folds them, in order."""
    totals, folds = {}, []
    for cut in region.cuts.values():
        for op in (op for op, axes in cut.axes.items() if axes[-1] is None):
            out = op.output
            is_long_sum = op.primitive is SUM and out.dtype.kind == "f" and out.buffer.size < 8
            dtype = float64 if is_long_sum else out.dtype
            pitch = -(-out.buffer.size // ALIGNMENT) * ALIGNMENT  # no two threads write to one cache line
            whole = Buffer(Kind.TEMPORARY, parts * pitch, dtype, origin=out.buffer.origin)
            totals[out.buffer] = Buffer(
                Kind.PART, out.buffer.size, dtype, whole=whole, step=pitch * dtype.itemsize, counter="part"
            )
            rows = Value(whole, Layout.of((parts, out.buffer.size), (pitch, 1)))
            adding = Op(SUM, (), {"keepdims": False}, out)
            folds.append(folding_step(adding if op.primitive is MATMUL else op, rows))
    return totals, folds
