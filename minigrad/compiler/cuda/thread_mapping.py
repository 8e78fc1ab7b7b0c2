"""A CUDA kernel: how its loops become threads, and how it is compiled and launched."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from minigrad.compiler.c_text import SCALAR_HEADERS, KernelSource, c_type, handwritten, nest
from minigrad.compiler.ir import Buffer, Kind, Op, Value
from minigrad.core import as_dtype

BLOCK, WARP = 256, 32  # threads
FEW_INDICES = 64  # One thread writes at so many in turn, so that the last of equal ones wins.
# Without fused multiply-add, arithmetic rounds as on the CPU, so random draws have the same bits.
OPTIONS = ("--fmad=false",)


def prelude() -> str:
    return "\n".join(map(handwritten, ("cuda/prelude.cuh", *SCALAR_HEADERS, "cuda/overloads.cuh")))


def compile_module(xp: Any, source: str) -> Any:
    """CuPy compiles it with NVRTC on first use, and caches the result on disk."""
    return xp.RawModule(code=source, options=OPTIONS)


def counters(number: str, axes: Sequence[int], sizes: Sequence[int]) -> list[str]:
    """Take `number` apart into the loop counters of `axes`, the last of which moves fastest."""
    lines, narrow = [], math.prod(sizes) < 2**32  # a GPU divides 64-bit integers slowly
    for place, (axis, size) in enumerate(zip(axes, sizes)):
        below = math.prod(sizes[place + 1 :])
        digit = f"(uint32_t){number}" if narrow else number
        digit += (f" / {below}" if below > 1 else "") + (f" % {size}" if place else "")
        lines.append(f"const int64_t i{axis} = {digit};")
    return lines


@dataclass
class CudaKernelSource(KernelSource):
    """A part of a kernel: see `emit.py`."""

    blocks: int = 0
    effort: int = 1  # how long one block takes, where a simple one takes 1
    cooperates: bool = False  # whether its threads exchange values, so that a barrier has to follow
    can_fail: bool = False  # then it is passed the `flag`, and a place for its `report`
    before: Sequence[CudaKernelSource] = ()  # parts that prepare its `scratch`, one after another
    scratch: Sequence[Buffer] = ()
    ops: Sequence[Op] = ()  # those that it computes, for reports

    def each(self, shape: Sequence[int], body: Sequence[str]) -> list[str]:
        return self.across(range(len(shape)), shape, body)

    def across(self, axes: Sequence[int], sizes: Sequence[int], body: Sequence[str]) -> list[str]:
        """`body` in one thread for each index along `axes`."""
        count = math.prod(sizes)
        self.blocks = -(-count // BLOCK)
        return [f"if (MG_THREAD >= {count}) return;", *counters("MG_THREAD", axes, sizes), *body]

    def scatter(self, values: Value, index_axes: int, element: str, value: str, add: bool) -> list[str]:
        shape, dtype = values.shape, values.dtype
        if add and dtype.itemsize >= 4:  # integers wrap around alike, and CUDA has the unsigned ones
            kind = c_type(dtype) if dtype.kind == "f" else f"uint{8 * dtype.itemsize}_t"
            return self.each(shape, [f"atomicAdd(({kind} *)&{element}, ({kind}){value});"])
        if not add and math.prod(shape[:index_axes]) > FEW_INDICES:
            return self._last_wins(shape, element, value)
        self.effort = -(-math.prod(shape[:index_axes]) // 16)
        in_turn = nest(shape[:index_axes], [f"{element} {'+=' if add else '='} {value};"])
        return self.across(range(index_axes, len(shape)), shape[index_axes:], in_turn)

    def _last_wins(self, shape: Sequence[int], element: str, value: str) -> list[str]:
        """Each thread bids for its element with its own number, and the highest writes."""
        (out,), bits = self.writes, 32 if math.prod(shape) <= 2**32 else 64
        bids = Buffer(Kind.TEMPORARY, out.size, as_dtype(f"uint{bits}"), "bids", device=out.device)
        self.writes, self.scratch = [out, bids], [bids]
        bid = f"{self.pointer(bids)}[&{element} - {self.pointer(out)}]"
        rounds = f"atomicAnd(&{bid}, (uint{bits}_t)0);", f"atomicMax(&{bid}, (uint{bits}_t)MG_THREAD);"
        bodies = [self.each(shape, [line]) for line in rounds]
        self.before = [replace(self, body=body) for body in bodies]
        return self.each(shape, [f"if ({bid} == MG_THREAD) {element} = {value};"])
