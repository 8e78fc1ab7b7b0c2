"""Turning each region into the kernels of one tile, and giving each thread its own memory for them.

A region (see `regions.py`) is a run of kernels that all work on one block of rows, a tile, before the next. Suppose
that it computes `h = x @ w`, `y = relu(h)` and `s = y.sum(0)`, and that later kernels read `y` and `s`. In a tile, each
buffer is replaced by a **window**, which points into other memory at an offset that is worked out at run time:

- `x` and `y` exist whole, and their windows move along them from tile to tile.
- `h` never leaves the region, so it never exists whole. Its window points into scratch memory, where each thread has
  room for one tile.
- `s` is a sum across the tiles. The tiles are grouped into a fixed number of **parts**, and each part adds to a running
  total of its own. A last kernel adds up those totals in order, so the result is the same whichever thread ran a part.

A kernel's **cut** divides it into slices, such as rows, and `region.cuts` maps each kernel to its cut. A tile's length
is counted in **units**, which are the equal pieces into which all the region's kernels can be cut. A window's
`counter` says whether it moves with the tile, the part or the thread, and `counter_stride` says by how many bytes.

`plans.py` calls `tile_regions`, and `emit.py` writes the loop over the tiles.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

from minigrad.compiler.cpu.regions import Region
from minigrad.compiler.cpu.sizes import ceil_div, round_up
from minigrad.compiler.cpu.tiling import tile_of
from minigrad.compiler.fuse import FusedKernel, combining_kernel
from minigrad.compiler.ir import Buffer, Kind, Op, Value
from minigrad.compiler.memory import ALIGNMENT, plan_memory
from minigrad.core import as_dtype, float64
from minigrad.graph.layouts import Layout
from minigrad.ops.basics import MATMUL, SUM

# A region has up to this many parts for each thread, so that a thread that finishes early can help the others.
PARTS_PER_THREAD = 8


@dataclass(eq=False)
class TiledRegion:
    """A region that has been cut into tiles.

    Attributes:
        count: The number of tiles.
        parts: The number of runs of tiles. A thread takes one run at a time.
        threads: The number of threads that share the parts.
        inputs: The whole buffers that the region reads, for planning memory.
        outputs: The whole buffers that it writes, including its scratch memory.
        tile: The kernels that compute one tile.
        tail: The kernels for the last tile, if that is shorter than the others.
    """

    count: int
    parts: int
    threads: int
    inputs: list[Buffer]
    outputs: list[Buffer]
    tile: list[FusedKernel] = field(default_factory=list)
    tail: list[FusedKernel] = field(default_factory=list)


def tile_regions(plan: list[FusedKernel | Region]) -> list[FusedKernel | TiledRegion]:
    """Return the plan with each region cut into tiles."""
    reads = Counter[Buffer]()
    for item in plan:
        for kernel in item.cuts if isinstance(item, Region) else [item]:
            reads.update(kernel.inputs)
    result: list[FusedKernel | TiledRegion] = []
    for item in plan:
        result += _tile_region(item, reads) if isinstance(item, Region) else [item]
    return result


def _tile_region(region: Region, reads: Counter[Buffer]) -> list[FusedKernel | TiledRegion]:
    """Return the tiled region and the kernels that finish its sums; or just its kernels, if one tile covers them.

    `reads` counts how often each buffer is read in the whole plan.
    """
    tile_units, threads = region.choose_tiling()
    if tile_units >= region.units:
        return list(region.cuts)
    count = ceil_div(region.units, tile_units)
    parts = 1 if threads == 1 else min(count, PARTS_PER_THREAD * threads)

    # A temporary that is read only inside the region is private: it needs room for just one tile in each thread.
    # That holds only if it is `in_order`, which means that each tile touches only its own block of the buffer.
    reads_inside = Counter(buffer for kernel in region.cuts for buffer in kernel.inputs)
    private = {
        buffer
        for buffer in region.written
        if buffer.kind is Kind.TEMPORARY and region.in_order[buffer] and reads_inside[buffer] == reads[buffer]
    }
    totals, final_kernels = _running_totals(region, parts)
    scratch = Buffer(Kind.TEMPORARY, 0, as_dtype("uint8"))

    outputs = []
    for kernel in region.cuts:
        for buffer in kernel.outputs:
            if buffer in private:
                continue
            if buffer in totals:  # the region writes the parts' totals, and a final kernel writes the buffer itself
                buffer = totals[buffer].parent or buffer
            outputs.append(buffer)
    tiled = TiledRegion(count, parts, threads, list(reads_inside), [*outputs, scratch])
    scratch_windows = []

    def kernels_for_tile(units: int) -> list[FusedKernel]:
        """Return the kernels for a tile of this many units, and lay out their private buffers in `scratch`."""
        windows: dict[tuple[Buffer, int], Buffer] = {}

        def tile_buffer(buffer: Buffer, stride: int, size: int) -> Buffer:
            if buffer in totals:
                return totals[buffer]
            if not stride:  # it is not cut
                return buffer
            # `plan_memory` finds a place for each buffer of the kind TEMPORARY, so only private ones keep that kind.
            # `Kind.PART` means any piece of another buffer, and not only the totals of a group of tiles.
            kind = Kind.PART if buffer.kind is Kind.TEMPORARY and buffer not in private else buffer.kind
            step = stride * buffer.dtype.itemsize
            window = Buffer(
                kind, size, buffer.dtype, parent=buffer, counter_stride=step, counter="tile", origin=buffer.origin
            )
            return windows.setdefault((buffer, stride), window)

        kernels = []
        for kernel, cut in region.cuts.items():
            slices_per_unit = cut.length // region.units
            spacing, length = tile_units * slices_per_unit, units * slices_per_unit
            kernels.append(tile_of(kernel, cut, spacing, length, tile_buffer))
        arena = plan_memory(kernels)
        scratch.size = max(scratch.size, arena.size)
        for window, offset in arena.offsets.items():
            window.parent = scratch
            window.start = offset
            window.counter = "thread"
            scratch_windows.append(window)
        return kernels

    tiled.tile = kernels_for_tile(tile_units)
    if region.units % tile_units:
        tiled.tail = kernels_for_tile(region.units % tile_units)
    # Up to here, `scratch.size` is what one thread needs. The threads' copies lie one after the other.
    for window in scratch_windows:
        window.counter_stride = scratch.size
    scratch.size *= threads
    return [tiled, *final_kernels]


def _running_totals(region: Region, parts: int) -> tuple[dict[Buffer, Buffer], list[FusedKernel]]:
    """Give each part a running total of its own, for every reduction or product that sums across the tiles.

    Returns:
        For the output of each such op, the window onto the current part's total; and the kernels that combine the
        parts' totals, in order, after the region.
    """
    totals, final_kernels = {}, []
    for cut in region.cuts.values():
        for op, axes in cut.axes.items():
            if axes[-1] is not None:  # the output is cut too, so the op does not sum across the tiles
                continue
            out = op.output
            size = out.buffer.size
            # A sum with very few results has many terms in each, so its totals are kept in doubles.
            is_long_sum = op.primitive is SUM and out.dtype.kind == "f" and size < 8
            dtype = float64 if is_long_sum else out.dtype
            stride = round_up(size, ALIGNMENT)  # so that no two threads write to the same cache line
            all_totals = Buffer(Kind.TEMPORARY, parts * stride, dtype, origin=out.buffer.origin)
            totals[out.buffer] = Buffer(
                Kind.PART, size, dtype, parent=all_totals, counter_stride=stride * dtype.itemsize, counter="part"
            )
            row_per_part = Value(all_totals, Layout.of((parts, size), (stride, 1)))
            reduction = Op(SUM, (), {"keepdims": False}, out) if op.primitive is MATMUL else op
            final_kernels.append(combining_kernel(reduction, row_per_part))
    return totals, final_kernels
