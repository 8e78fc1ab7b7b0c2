"""Grouping fused kernels into regions. A region runs all its kernels on one tile of rows before it begins the next.

Take `softmax(relu(x @ w))` on 4,096 rows. If each kernel ran whole, its first rows would have left the cache before the
next kernel read them. But a row of each result needs only the same row of the result before, so this order works too:

    for rows in tiles:  # a few hundred rows each
        h = x[rows] @ w
        y[rows] = softmax(relu(h))

What one kernel writes, the next finds in the cache, and threads can take different tiles without waiting for each
other. This one pass thus fuses a product with its bias and activation, and the stages of a softmax, a layer norm, an
attention or a convolution. A region ends where a row needs other rows, as in `h - h.mean(0)`.

A kernel's **cut** (see `tiling.py`) divides it into slices, such as rows, that can run in any order. The kernels of a
region may have different numbers of slices, so a region counts in **units**, whose number divides them all. With
kernels of 32 and of 320 slices there are 32 units, of 1 slice and of 10 slices.

`plans.py` calls `find_regions`, and `region_tiles.py` then builds each region's tiles.
"""

from __future__ import annotations

import heapq
import itertools
import math
from collections import Counter
from dataclasses import dataclass, field

from minigrad.compiler.cpu.kernels import has_kernel
from minigrad.compiler.cpu.packing import PACK, PACKED_MATMUL
from minigrad.compiler.cpu.sizes import ceil_div
from minigrad.compiler.cpu.tiling import Cut, estimate_cycles, find_cut
from minigrad.compiler.fuse import FusedKernel
from minigrad.compiler.ir import Buffer
from minigrad.compiler.lowered_loops import can_fail
from minigrad.ops.basics import MATMUL

# One kernel should touch about this much memory on one tile, so that the tile stays in the L2 cache.
TILE_BYTES = 192 * 1024
# A kernel that takes fewer cycles is light: it may join a region, but it usually starts none.
LIGHT_KERNEL_CYCLES = 4_000
# A region that takes fewer cycles also takes in kernels that have nothing to do with it.
SHORT_REGION_CYCLES = 200_000
# Less work than this does not pay for handing it to another thread.
CYCLES_PER_THREAD = 15_000
# A region accepts tiles that make its busiest thread do up to this multiple of an even share of the work.
TOLERATED_IMBALANCE = 1.2


@dataclass(eq=False)
class Region:
    """A run of kernels that share their tiles. It starts empty and grows by `try_add`.

    Attributes:
        threads: The number of threads that are available.
        cuts: The kernels in the order in which they run, each with its cut.
        units: The largest number of equal pieces into which all of the kernels can be cut.
        max_tiles: The largest number of tiles with which all of the kernels still run efficiently.
        tiles_for_cache: The number of tiles that are needed for each to fit in the cache.
        bytes: The size of the buffers of which a tile touches only its own block, summed over the kernels.
        cycles: The estimated time of all the kernels on one core.
        in_order: For each buffer, whether in every kernel a tile touches only its own block of the buffer.
        written: The buffers that the kernels write.
    """

    threads: int
    cuts: dict[FusedKernel, Cut] = field(default_factory=dict)
    units: int = 0
    max_tiles: int = 1 << 62
    tiles_for_cache: int = 1
    bytes: int = 0
    cycles: int = 0
    in_order: dict[Buffer, bool] = field(default_factory=dict)
    written: set[Buffer] = field(default_factory=set)

    def try_add(self, kernel: FusedKernel, cut: Cut | None) -> bool:
        """Add the kernel and return True, unless sharing tiles with it would be wrong or slow."""
        if cut is None:
            return False
        # A kernel whose tiles must be a multiple of some length has a region to itself.
        if self.cuts and (cut.multiple > 1 or self.multiple > 1):
            return False
        if self._would_cross_tiles(kernel, cut):
            return False

        touched = {*kernel.inputs, *kernel.outputs}
        kernel_bytes = sum(buffer.size * buffer.dtype.itemsize for buffer in touched if cut.in_order[buffer])
        kernel_cycles = estimate_cycles(kernel)
        kernel_max_tiles = max(cut.length // cut.min_slices, min(self.threads, cut.length))
        if cut.shared_bytes:
            # Every tile reads one of the operands in full, such as the `w` of `x[rows] @ w`. Reading it so often does
            # no harm if the region moves much more memory anyway.
            kernel_max_tiles = max(kernel_max_tiles, self.bytes // (2 * cut.shared_bytes))

        units = math.gcd(self.units, cut.length)
        max_tiles = min(self.max_tiles, kernel_max_tiles, units)
        if self.cuts:
            # Neither the region so far nor the new kernel, unless it is light, may do much worse than it would alone.
            alone = [(self.units, self.max_tiles, self.tiles_for_cache)]
            if kernel_cycles >= LIGHT_KERNEL_CYCLES:
                alone.append((cut.length, min(kernel_max_tiles, cut.length), kernel_bytes // TILE_BYTES))
            for units_alone, max_tiles_alone, tiles_for_cache_alone in alone:
                has_too_few_tiles = max_tiles < min(max_tiles_alone, max(self.threads, tiles_for_cache_alone // 4))
                if has_too_few_tiles or self._imbalance(units) > max(TOLERATED_IMBALANCE, self._imbalance(units_alone)):
                    return False

        self.cuts[kernel] = cut
        self.units = units
        self.max_tiles = max_tiles
        self.tiles_for_cache = max(self.tiles_for_cache, ceil_div(kernel_bytes, TILE_BYTES))
        self.bytes += kernel_bytes
        self.cycles += kernel_cycles
        self.written.update(kernel.outputs)
        for buffer, in_order in cut.in_order.items():
            self.in_order[buffer] = in_order and self.in_order.get(buffer, True)
        return True

    def _would_cross_tiles(self, kernel: FusedKernel, cut: Cut) -> bool:
        """Return whether, with this kernel added, one tile could touch memory that another tile writes."""
        for buffer, in_order in cut.in_order.items():
            is_written = buffer in self.written or buffer in kernel.outputs
            if is_written and buffer in self.in_order and not (in_order and self.in_order[buffer]):
                return True
        return False

    @property
    def multiple(self) -> int:
        """The number of units in a tile must be a multiple of this."""
        return next(iter(self.cuts.values())).multiple

    def _imbalance(self, units: int) -> float:
        """Return the busiest thread's work over an even share, if the threads divide `units` units among them."""
        return ceil_div(units, self.threads) * self.threads / units

    def choose_tiling(self) -> tuple[int, int]:
        """Return how many units go in a tile, and how many threads share the tiles."""
        threads_worth_using = self.cycles // CYCLES_PER_THREAD
        threads = max(1, min(self.threads, self.max_tiles, threads_worth_using))
        # If each thread has several tiles, a fast thread can take some over from a slow one.
        tiles_for_balance = min(4 * threads, threads_worth_using // 2) if threads > 1 else 1
        target_tiles = max(threads, min(max(self.tiles_for_cache, tiles_for_balance), self.max_tiles))

        def cost(length: int) -> float:
            """Score tiles of `length` units, chiefly by the busiest thread's work over an even share."""
            tiles = ceil_div(self.units, length)
            bounds = [min(self.units, i * tiles // threads * length) for i in range(threads + 1)]
            imbalance = max(end - start for start, end in itertools.pairwise(bounds)) * threads / self.units
            off_target_penalty = 0.03 * abs(math.log2(tiles / target_tiles))
            tail_penalty = 0.04 if self.units % length else 0.0  # a shorter last tile needs code of its own
            return imbalance + off_target_penalty + tail_penalty

        tile_counts = range(max(threads, target_tiles // 2), min(self.max_tiles, 2 * target_tiles + threads) + 1)
        lengths = [ceil_div(self.units, count * self.multiple) * self.multiple for count in tile_counts]
        length = min(lengths, key=cost)
        return length, min(threads, ceil_div(self.units, length))


def find_regions(kernels: list[FusedKernel], threads: int) -> list[FusedKernel | Region]:
    """Return the kernels in a new order, with runs of them grouped into regions that are as long as they can be.

    This is a topological sort. A kernel is ready once all the kernels that it waits for have been scheduled. A light
    kernel is scheduled by itself. A heavy kernel starts a region, which then takes in every kernel that it makes ready
    and that can share its tiles.
    """
    position = {kernel: i for i, kernel in enumerate(kernels)}
    cuts = {kernel: find_cut(kernel, threads) for kernel in kernels}
    waits_for = dict.fromkeys(kernels, 0)
    for kernel in kernels:
        for later in kernel.successors:
            waits_for[later] += 1
    # These kernels may raise, and are not scheduled yet. A kernel that `commits` writes to a tensor that outlives the
    # call, such as a weight, or follows such a write. It must run after them all, so that a failure changes nothing.
    fallible = {kernel for kernel in kernels if can_fail(kernel.ops[0]) or not has_kernel(kernel.ops[0])}

    products = {
        kernel: cut for kernel, cut in cuts.items() if cut and kernel.ops[0].primitive in (MATMUL, PACKED_MATMUL)
    }
    product_cycles_by_length = Counter[int]()
    for kernel, cut in products.items():
        product_cycles_by_length[cut.length] += estimate_cycles(kernel)

    def is_heavy(kernel: FusedKernel) -> bool:
        """Return whether the kernel should start a region.

        A small product does so too if many others have the same batch size, as in a Python loop over time.
        """
        if kernel in products and product_cycles_by_length[products[kernel].length] >= SHORT_REGION_CYCLES // 2:
            return True
        return cuts[kernel] is not None and estimate_cycles(kernel) >= LIGHT_KERNEL_CYCLES

    def priority(kernel: FusedKernel) -> tuple[int, int]:
        """Return the kernel's heap entry. The kernels for which a region might otherwise have to wait go first.

        Those are the light kernels, and then the ones that rearrange a matrix for a product (see `packing.py`).
        """
        if not is_heavy(kernel):
            return 0, position[kernel]
        if kernel.ops[0].primitive is PACK:
            return 1, position[kernel]
        return 2, position[kernel]

    def mark_scheduled(kernel: FusedKernel) -> list[FusedKernel]:
        """Note that the kernel has its place, and return the kernels that this makes ready."""
        fallible.discard(kernel)
        for later in kernel.successors:
            waits_for[later] -= 1
        return [later for later in kernel.successors if not waits_for[later]]

    def grow_region(first: FusedKernel) -> Region:
        """Return the region that starts with `first`. The kernels that it refuses go on the `ready` heap."""
        region = Region(threads)
        candidates = [position[first]]
        refused = []
        while candidates:
            kernel = kernels[heapq.heappop(candidates)]
            if (kernel.commits and fallible) or not region.try_add(kernel, cuts[kernel]):
                refused.append(kernel)
            else:
                for later in mark_scheduled(kernel):
                    heapq.heappush(candidates, position[later])
            if not candidates and ready:
                # The next ready kernel reads nothing from the region. Still, a short region can use more work, and
                # the kernel may be what keeps a reader of the region's results waiting.
                _, next_position = ready[0]
                if region.cycles < SHORT_REGION_CYCLES or _unblocks_a_reader(kernels[next_position], region):
                    heapq.heappop(ready)
                    candidates.append(next_position)
        for kernel in refused:
            heapq.heappush(ready, priority(kernel))
        return region

    ready = sorted(priority(kernel) for kernel in kernels if not waits_for[kernel])
    postponed: list[tuple[int, int]] = []  # kernels that commit, for as long as another kernel can fail
    result: list[FusedKernel | Region] = []
    while ready or postponed:
        if postponed and not fallible:
            ready = sorted(ready + postponed)
            postponed = []
        _, next_position = heapq.heappop(ready)
        kernel = kernels[next_position]
        if kernel.commits and fallible:
            postponed.append(priority(kernel))
        elif is_heavy(kernel):
            result.append(grow_region(kernel))
        else:
            result.append(kernel)
            for later in mark_scheduled(kernel):
                heapq.heappush(ready, priority(later))
    return result


def _unblocks_a_reader(kernel: FusedKernel, region: Region) -> bool:
    """Return whether some kernel that waits for `kernel` also reads a result of the region."""
    return any(buffer in region.written for later in kernel.successors for buffer in later.inputs)
