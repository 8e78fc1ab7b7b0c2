"""What a tensor holds instead of an array while it is being recorded."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NoReturn

from minigrad.compiler.buffers import Buffer, Layout, Value
from minigrad.core.errors import JitError
from minigrad.core.modes import NoValues


@dataclass(eq=False, slots=True)
class Memory:
    """What a tensor and its views share. A write swaps `current` for a new buffer, and all of them see it."""

    recorder: object
    current: Buffer
    home: Buffer | None = None  # where the last value is stored, if the memory outlives the call
    writes: int = 0


class Placeholder(NoValues):
    __slots__ = ("dtype", "layout", "memory", "ndim", "shape", "size")

    def __init__(self, memory: Memory, layout: Layout) -> None:
        self.memory, self.layout, self.dtype = memory, layout, memory.current.dtype
        self.shape, self.ndim, self.size = layout.shape, len(layout.shape), layout.size

    @property
    def value(self) -> Value:
        return Value(self.memory.current, self.layout)

    def refuse(self) -> NoReturn:
        raise JitError(
            "This tensor was made while mg.jit recorded a function, and has no values outside it.",
            "Return it from the function, or copy it into an existing tensor with .assign().",
        )
