"""Memory planning: all temporaries get a place in one arena, and reuse it once they are dead."""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from minigrad.compiler.ir import Buffer, Kind

ALIGNMENT = 64  # a cache line, and the widest vector


class Arena(NamedTuple):
    offsets: dict[Buffer, int]  # in bytes
    size: int


class Use(NamedTuple):
    inputs: list[Buffer]
    outputs: list[Buffer]


class UsesMemory(Protocol):
    @property
    def inputs(self) -> list[Buffer]: ...
    @property
    def outputs(self) -> list[Buffer]: ...


def plan_memory(steps: Sequence[UsesMemory]) -> Arena:
    """First fit, in the order of the steps. A step's outputs never overlap its inputs."""
    last_use = {buffer: i for i, step in enumerate(steps) for buffer in (*step.inputs, *step.outputs)}
    dying = defaultdict(list)
    for buffer, i in last_use.items():
        dying[i].append(buffer)

    offsets: dict[Buffer, int] = {}
    free = [(0, 1 << 62)]  # (start, end), in order
    size = 0
    for i, step in enumerate(steps):
        for buffer in step.outputs:
            if buffer.kind is Kind.TEMPORARY:
                offsets[buffer] = _take(free, _padded(buffer))
                size = max(size, offsets[buffer] + _padded(buffer))
        for buffer in dying[i]:
            if buffer in offsets:
                _give_back(free, offsets[buffer], offsets[buffer] + _padded(buffer))
    return Arena(offsets, size)


def out_of_memory(size: int) -> MemoryError:
    return MemoryError(
        f"This compiled function needs {size / 2**30:,.1f} GB for its temporaries, and cannot get that much. "
        "Use a smaller batch or a shorter sequence, or mg.remat. If it differentiates a while_loop, lower max_steps: "
        "memory is set aside for that many turns."
    )


def _padded(buffer: Buffer) -> int:
    return max(1, -(-buffer.size * buffer.dtype.itemsize // ALIGNMENT)) * ALIGNMENT


def _take(free: list[tuple[int, int]], length: int) -> int:
    i = next((i for i, (start, end) in enumerate(free) if end - start >= length), None)
    if i is None:
        raise out_of_memory(length)
    start, end = free[i]
    free[i : i + 1] = [(start + length, end)] if start + length < end else []
    return start


def _give_back(free: list[tuple[int, int]], start: int, end: int) -> None:
    i = bisect.bisect(free, (start, end))
    if free[i][0] == end:
        end = free.pop(i)[1]
    if i and free[i - 1][1] == start:
        i -= 1
        start = free.pop(i)[0]
    free.insert(i, (start, end))


def nest_arenas(outer: Arena, inner: dict[Buffer, Arena]) -> Arena:
    """`outer`, with the temporaries of each loop's body inside the buffer that it has set aside for them."""
    for scratch, arena in inner.items():
        outer.offsets.update({buffer: outer.offsets[scratch] + offset for buffer, offset in arena.offsets.items()})
    return outer
