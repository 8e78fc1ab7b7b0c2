"""How the loops of a kernel become the threads of a GPU, and how the resulting CUDA is compiled.

Where C has nested loops, CUDA has one thread for each index. Each thread works out its loop counters from its own
number, `MG_THREAD`, so the statements inside can stay the same. For a shape of (4, 8):

    C                                           CUDA
    for (int64_t i0 = 0; i0 < 4; i0++)          if (MG_THREAD >= 32) return;
        for (int64_t i1 = 0; i1 < 8; i1++)      const int64_t i0 = (uint32_t)MG_THREAD / 8;
            body                                const int64_t i1 = (uint32_t)MG_THREAD % 8;
                                                body
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from types import ModuleType
from typing import TYPE_CHECKING

from minigrad.compiler.c_text import SCALAR_HEADERS, KernelSource, c_type, handwritten, nest
from minigrad.compiler.ir import Buffer, Kind, Op, Value
from minigrad.core import as_dtype

if TYPE_CHECKING:
    import cupy

BLOCK = 256  # the threads in each block of every launch
WARP = 32  # the threads in a warp, which run together and can exchange values without a barrier
# A scatter with up to this many indices goes through them in order in one thread, so that the last of equal ones wins.
FEW_INDICES = 64
# Without fused multiply-add, arithmetic rounds as on the CPU, so random draws have the same bits.
OPTIONS = ("--fmad=false",)


def prelude() -> str:
    """Return the hand-written text that every CUDA source starts with."""
    return "\n".join(map(handwritten, ("cuda/prelude.cuh", *SCALAR_HEADERS, "cuda/overloads.cuh")))


def compile_module(xp: ModuleType, source: str) -> cupy.RawModule:
    """Return a CuPy module for the source. On first use, CuPy compiles it with NVRTC and caches the result on disk."""
    return xp.RawModule(code=source, options=OPTIONS)


def counters(number: str, axes: Sequence[int], sizes: Sequence[int]) -> list[str]:
    """Return statements that split the C variable `number` into the counters of `axes`, like `np.unravel_index`."""
    if math.prod(sizes) < 2**32:  # a GPU is slow at dividing 64-bit integers
        number = f"(uint32_t){number}"
    lines = []
    for position, (axis, size) in enumerate(zip(axes, sizes)):
        stride = math.prod(sizes[position + 1 :])
        counter = number
        if stride > 1:
            counter += f" / {stride}"
        if position > 0:
            counter += f" % {size}"
        lines.append(f"const int64_t i{axis} = {counter};")
    return lines


@dataclass
class CudaKernelSource(KernelSource):
    """The source of one *part*: a CUDA function that is written as if it had a launch of its own.

    `emit.py` packs parts into the real kernels.
    """

    blocks: int = 0  # how many blocks the part needs
    effort: int = 1  # roughly how long each block takes, where a block of a simple element-wise part takes 1
    cooperates: bool = False  # whether its threads exchange values, so that a barrier has to follow it
    can_fail: bool = False  # whether it is a check; if so, it gets the parameters `flag` and `report`
    before: Sequence[CudaKernelSource] = ()  # parts that must run first, one after another, to prepare `scratch`
    scratch: Sequence[Buffer] = ()  # temporaries that only this part and those in `before` use
    ops: Sequence[Op] = ()  # the ops that it computes, for the report of where the time goes

    def each(self, shape: Sequence[int], body: Sequence[str]) -> list[str]:
        return self.across(range(len(shape)), shape, body)

    def across(self, axes: Sequence[int], sizes: Sequence[int], body: Sequence[str]) -> list[str]:
        """Return code that runs `body` in one thread for each index along `axes`, and set `blocks` to match."""
        count = math.prod(sizes)
        self.blocks = -(-count // BLOCK)
        return [f"if (MG_THREAD >= {count}) return;", *counters("MG_THREAD", axes, sizes), *body]

    def scatter(self, values: Value, index_axes: int, element: str, value: str, add: bool) -> list[str]:
        """Return the code for a scatter, in which threads must not race each other at a repeated index.

        The code runs `element = value`, or with `add` `element += value`, for every index of `values`. `element` and
        `value` are C expressions. Along the first `index_axes` axes, `element` may name the same memory more than once.
        """
        shape, dtype = values.shape, values.dtype
        if add and dtype.itemsize >= 4:
            # CUDA has an atomic addition for unsigned integers, which gives the right bits for signed integers too.
            atomic_type = c_type(dtype) if dtype.kind == "f" else f"uint{8 * dtype.itemsize}_t"
            return self.each(shape, [f"atomicAdd(({atomic_type} *)&{element}, ({atomic_type}){value});"])
        index_count = math.prod(shape[:index_axes])
        if not add and index_count > FEW_INDICES:
            return self._last_wins(shape, element, value)
        # Each thread goes through all the indices in order, and the threads divide the other axes between them.
        self.effort = -(-index_count // 16)  # a rough estimate: one unit for every 16 indices, rounded up
        over_indices = nest(shape[:index_axes], [f"{element} {'+=' if add else '='} {value};"])
        return self.across(range(index_axes, len(shape)), shape[index_axes:], over_indices)

    def _last_wins(self, shape: Sequence[int], element: str, value: str) -> list[str]:
        """Return a parallel scatter in which the last value for a repeated index wins, as it does in NumPy.

        It takes three parts. The first clears a *bid* for each element that will be written. In the second, each thread
        bids for its element with its own number. In the third, only the thread with the highest bid writes.
        """
        (out,) = self.writes
        bits = 32 if math.prod(shape) <= 2**32 else 64
        bids = Buffer(Kind.TEMPORARY, out.size, as_dtype(f"uint{bits}"), "bids", device=out.device)
        self.writes = [out, bids]
        self.scratch = [bids]
        bid = f"{self.pointer(bids)}[&{element} - {self.pointer(out)}]"
        clearing = self.each(shape, [f"atomicAnd(&{bid}, (uint{bits}_t)0);"])
        bidding = self.each(shape, [f"atomicMax(&{bid}, (uint{bits}_t)MG_THREAD);"])
        self.before = [replace(self, body=clearing), replace(self, body=bidding)]
        return self.each(shape, [f"if ({bid} == MG_THREAD) {element} = {value};"])
