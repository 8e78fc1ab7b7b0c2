"""Grouping steps into regions. A region runs all its steps on one tile before it moves to the next.

So what one step writes, the next finds in the cache, and threads take their own tiles without waiting for
each other. This one pass fuses a product with its bias and activation, and the passes of a softmax, a layer
norm, an attention or a convolution.
"""

from __future__ import annotations

import heapq
import itertools
import math
from collections import Counter
from dataclasses import dataclass, field

from minigrad.compiler.cpu.kernels import has_kernel
from minigrad.compiler.cpu.packing import PACK, PACKED_MATMUL
from minigrad.compiler.cpu.tiling import Cut, cycles, find_cut
from minigrad.compiler.fuse import FusedKernel
from minigrad.compiler.ir import Buffer
from minigrad.compiler.lowered_loops import can_fail
from minigrad.ops.basics import MATMUL

TILE_BYTES = 192 * 1024  # what one step should touch on one tile, to stay in the second cache
LIGHT = 4_000  # cycles: a step that takes fewer starts no region
SHORT = 200_000  # cycles: a region that takes fewer also takes in unrelated steps
CYCLES_PER_THREAD = 15_000  # less work does not pay for handing it over


@dataclass(eq=False)
class Region:
    threads: int
    cuts: dict[FusedKernel, Cut] = field(default_factory=dict)
    units: int = 0  # the most tiles that every step can be cut into
    most: int = 1 << 62  # the most that they all run well in
    wanted: int = 1  # as many as the cache asks for
    bytes: int = 0
    cycles: int = 0
    in_order: dict[Buffer, bool] = field(default_factory=dict)
    written: set[Buffer] = field(default_factory=set)

    def take(self, step: FusedKernel, cut: Cut | None) -> bool:
        """Add the step, unless a tile would read what another writes, or the tiles would suit it badly."""
        if cut is None or (self.cuts and (cut.multiple > 1 or self.multiple > 1)):
            return False
        for buffer, in_order in cut.in_order.items():
            is_changed = buffer in self.written or buffer in step.outputs
            if is_changed and buffer in self.in_order and not (in_order and self.in_order[buffer]):
                return False
        touched, own_cycles = {*step.inputs, *step.outputs}, cycles(step)
        size = sum(buffer.size * buffer.dtype.itemsize for buffer in touched if cut.in_order[buffer])
        own_most = max(cut.length // cut.least, min(self.threads, cut.length))
        if cut.shared_bytes:  # reading that again is fine where the region moves much more anyway
            own_most = max(own_most, self.bytes // (2 * cut.shared_bytes))
        units, wanted = math.gcd(self.units, cut.length), max(self.wanted, -(-size // TILE_BYTES))
        most = min(self.most, own_most, units)
        if self.cuts:
            sides = [(self.units, self.most, self.wanted)]
            if own_cycles >= LIGHT:
                sides.append((cut.length, min(own_most, cut.length), size // TILE_BYTES))
            for its_units, its_most, its_wanted in sides:
                too_few = most < min(its_most, max(self.threads, its_wanted // 4))
                if too_few or self._imbalance(units) > max(1.2, self._imbalance(its_units)):
                    return False
        self.cuts[step], self.units, self.most, self.wanted = cut, units, most, wanted
        self.bytes, self.cycles = self.bytes + size, self.cycles + own_cycles
        self.written.update(step.outputs)
        for buffer, in_order in cut.in_order.items():
            self.in_order[buffer] = in_order and self.in_order.get(buffer, True)
        return True

    @property
    def multiple(self) -> int:
        return next(iter(self.cuts.values())).multiple

    def _imbalance(self, units: int) -> float:
        return -(-units // self.threads) * self.threads / units

    def tiling(self) -> tuple[int, int]:
        """How many units go in a tile, and how many threads share the tiles."""
        shares = self.cycles // CYCLES_PER_THREAD
        threads = max(1, min(self.threads, self.most, shares))
        # With several each, a fast thread can help a slow one.
        spare = min(4 * threads, shares // 2) if threads > 1 else 1
        target = max(threads, min(max(self.wanted, spare), self.most))

        def cost(length: int) -> float:
            tiles = -(-self.units // length)
            ends = [min(self.units, i * tiles // threads * length) for i in range(threads + 1)]
            slowest = max(end - start for start, end in itertools.pairwise(ends)) * threads / self.units
            return (
                slowest + 0.03 * abs(math.log2(tiles / target)) + 0.04 * bool(self.units % length)
            )  # a tail is more code

        counts = range(max(threads, target // 2), min(self.most, 2 * target + threads) + 1)
        length = min((-(-self.units // (count * self.multiple)) * self.multiple for count in counts), key=cost)
        return length, min(threads, -(-self.units // length))


def find_regions(steps: list[FusedKernel], threads: int) -> list[FusedKernel | Region]:
    """The steps in a new order, in which each region goes on for as long as it can."""
    position = {step: i for i, step in enumerate(steps)}
    cuts = {step: find_cut(step, threads) for step in steps}
    waits_for = dict.fromkeys(steps, 0)
    for step in steps:
        for later in step.unblocks:
            waits_for[later] += 1
    fallible = {step for step in steps if can_fail(step.ops[0]) or not has_kernel(step.ops[0])}

    products = {step: cut for step, cut in cuts.items() if cut and step.ops[0].primitive in (MATMUL, PACKED_MATMUL)}
    work = Counter[int]()
    for step, cut in products.items():
        work[cut.length] += cycles(step)

    def is_heavy(step: FusedKernel) -> bool:
        """Alone; or as one of many products on a batch, as in a Python loop over time."""
        is_one_of_many = step in products and work[products[step].length] >= SHORT // 2
        return is_one_of_many or (cuts[step] is not None and cycles(step) >= LIGHT)

    def entry(step: FusedKernel) -> tuple[int, int]:
        """Whatever could hold up a region goes before it: the steps that start none, then packing."""
        return 0 if not is_heavy(step) else 1 if step.ops[0].primitive is PACK else 2, position[step]

    def finish(step: FusedKernel) -> list[FusedKernel]:
        fallible.discard(step)
        for later in step.unblocks:
            waits_for[later] -= 1
        return [later for later in step.unblocks if not waits_for[later]]

    ready = sorted(entry(step) for step in steps if not waits_for[step])
    held: list[tuple[int, int]] = []  # stores, for as long as something can fail
    result: list[FusedKernel | Region] = []
    while ready or held:
        if held and not fallible:
            ready, held = sorted(ready + held), []
        step = steps[heapq.heappop(ready)[1]]
        if step.commits and fallible:
            held.append(entry(step))
            continue
        if not is_heavy(step):
            result.append(step)
            for later in finish(step):
                heapq.heappush(ready, entry(later))
            continue
        result.append(region := Region(threads))
        candidates, refused = [position[step]], []
        while candidates:
            step = steps[heapq.heappop(candidates)]
            if (step.commits and fallible) or not region.take(step, cuts[step]):
                refused.append(step)
            else:
                for later in finish(step):
                    heapq.heappush(candidates, position[later])
            # A step that reads nothing of the region's may still be what its next one waits for, or just more work.
            if not candidates and ready and (region.cycles < SHORT or _feeds(steps[ready[0][1]], region)):
                candidates.append(heapq.heappop(ready)[1])
        for step in refused:
            heapq.heappush(ready, entry(step))
    return result


def _feeds(step: FusedKernel, region: Region) -> bool:
    return any(buffer in region.written for later in step.unblocks for buffer in later.inputs)
