"""Memory planning: every temporary gets a fixed place in one block of memory, the *arena*, at compile time.

A compiled call then allocates nothing for its intermediate results. A temporary is live from the kernel that writes it
to the last kernel that reads it, and afterwards its place can be reused. For four results of 1,024 bytes each:

    kernel      its output goes to    freed afterwards
    a = f(x)    offset 0
    b = f(a)    offset 1024           a
    c = f(b)    offset 0              b
    d = f(c)    offset 1024           c

However long such a chain is, its arena needs only 2,048 bytes.
"""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from minigrad.compiler.ir import Buffer, Kind

ALIGNMENT = 64  # bytes: the size of a cache line, and of the widest vector
_UNLIMITED = 1 << 62  # bytes: more than any machine has


class Arena(NamedTuple):
    """A plan of memory: where each temporary starts, and the size of the whole block. Both are in bytes."""

    offsets: dict[Buffer, int]
    size: int


class UsesMemory(Protocol):
    """Anything that reads and writes buffers at one point in a program, such as a `FusedKernel`."""

    @property
    def inputs(self) -> list[Buffer]: ...
    @property
    def outputs(self) -> list[Buffer]: ...


class Use(NamedTuple):
    """The simplest `UsesMemory`: just the buffers that are read and written."""

    inputs: list[Buffer]
    outputs: list[Buffer]


def plan_memory(kernels: Sequence[UsesMemory]) -> Arena:
    """Give each temporary the first gap that is large enough, going through the kernels in the order that they run.

    A kernel's outputs are placed before its inputs are freed, so the two never overlap.
    """
    last_use = {buffer: i for i, kernel in enumerate(kernels) for buffer in (*kernel.inputs, *kernel.outputs)}
    dead_after = defaultdict(list)
    for buffer, i in last_use.items():
        dead_after[i].append(buffer)

    offsets: dict[Buffer, int] = {}
    gaps = [(0, _UNLIMITED)]  # the start and end of each free range, sorted
    size = 0
    for i, kernel in enumerate(kernels):
        for buffer in kernel.outputs:
            if buffer.kind is Kind.TEMPORARY:
                offsets[buffer] = _take(gaps, _padded_bytes(buffer))
                size = max(size, offsets[buffer] + _padded_bytes(buffer))
        for buffer in dead_after[i]:
            if buffer in offsets:
                _give_back(gaps, offsets[buffer], offsets[buffer] + _padded_bytes(buffer))
    return Arena(offsets, size)


def out_of_memory(size: int) -> MemoryError:
    """Return the error for an arena of `size` bytes that cannot be allocated."""
    return MemoryError(
        f"This compiled function needs {size / 2**30:,.1f} GB for its temporaries, and cannot get that much. "
        "Use a smaller batch or a shorter sequence, or mg.remat. If it differentiates a while_loop, lower max_steps: "
        "memory is set aside for that many iterations."
    )


def _padded_bytes(buffer: Buffer) -> int:
    """Return the buffer's size in bytes, rounded up to a positive multiple of `ALIGNMENT`."""
    return max(1, -(-buffer.size * buffer.dtype.itemsize // ALIGNMENT)) * ALIGNMENT


def _take(gaps: list[tuple[int, int]], length: int) -> int:
    """Take `length` bytes from the start of the first gap that is large enough, and return their offset."""
    for i, (start, end) in enumerate(gaps):
        if end - start == length:
            del gaps[i]
            return start
        if end - start > length:
            gaps[i] = start + length, end
            return start
    raise out_of_memory(length)


def _give_back(gaps: list[tuple[int, int]], start: int, end: int) -> None:
    """Add a range to the gaps, and merge it with the gap after it and the gap before it if they touch."""
    i = bisect.bisect(gaps, (start, end))
    if gaps[i][0] == end:
        end = gaps.pop(i)[1]
    if i and gaps[i - 1][1] == start:
        i -= 1
        start = gaps.pop(i)[0]
    gaps.insert(i, (start, end))


def nest_arenas(outer: Arena, inner: dict[Buffer, Arena]) -> Arena:
    """Add the temporaries of loop bodies to the arena `outer`, and return `outer`.

    A loop's body has its own plan of memory, for which `outer` holds one scratch buffer. `inner` maps each such scratch
    buffer to the body's plan.
    """
    for scratch, arena in inner.items():
        outer.offsets.update({buffer: outer.offsets[scratch] + offset for buffer, offset in arena.offsets.items()})
    return outer
