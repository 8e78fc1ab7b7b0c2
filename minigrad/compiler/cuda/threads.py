"""A CUDA kernel: how its loops become threads, and how it is compiled and launched."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from minigrad.compiler.buffers import Value
from minigrad.compiler.c_text import Kernel, handwritten, nest

BLOCK, WARP = 256, 32  # threads
# Without fused multiply-add, arithmetic rounds as on the CPU, so random draws have the same bits.
OPTIONS = ("--fmad=false",)


def prelude() -> str:
    return "\n".join(map(handwritten, ("cuda/prelude.cuh", "scalars.h", "cuda/overloads.cuh")))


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
class CudaKernel(Kernel):
    """A part of a kernel: see `emit.py`."""

    blocks: int = 0
    effort: int = 1  # how long one block takes, where a simple one takes 1
    cooperates: bool = False  # whether its threads exchange values, so that a barrier has to follow
    can_fail: bool = False  # then it is passed the `flag`, and a place for its `report`

    def each(self, shape: Sequence[int], body: Sequence[str]) -> list[str]:
        return self.across(range(len(shape)), shape, body)

    def across(self, axes: Sequence[int], sizes: Sequence[int], body: Sequence[str]) -> list[str]:
        """`body` in one thread for each index along `axes`."""
        count = math.prod(sizes)
        self.blocks = -(-count // BLOCK)
        return [f"if (MG_THREAD >= {count}) return;", *counters("MG_THREAD", axes, sizes), *body]

    def scatter(self, values: Value, index_axes: int, element: str, value: str, add: bool) -> list[str]:
        shape = values.shape
        if add and values.dtype.kind == "f":
            return self.each(shape, [f"atomicAdd(&{element}, {value});"])
        # One thread takes all the indices in turn, so that the last write wins.
        self.effort = -(-math.prod(shape[:index_axes]) // 16)
        in_turn = nest(shape[:index_axes], [f"{element} {'+=' if add else '='} {value};"])
        return self.across(range(index_axes, len(shape)), shape[index_axes:], in_turn)
