"""What a tensor holds instead of an array while it is being recorded."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NoReturn

from minigrad.compiler.graph import Buffer, Layout, Value
from minigrad.core.errors import JitError


@dataclass(eq=False, slots=True)
class Memory:
    """What a tensor and its views share. A write swaps `current` for a new buffer, and all of them see it."""

    recorder: object
    current: Buffer
    home: Buffer | None = None  # where the last value is stored, if the memory outlives the call
    writes: int = 0


class Placeholder:
    __slots__ = ("dtype", "layout", "memory", "ndim", "shape", "size")

    def __init__(self, memory: Memory, layout: Layout) -> None:
        self.memory, self.layout, self.dtype = memory, layout, memory.current.dtype
        self.shape, self.ndim, self.size = layout.shape, len(layout.shape), layout.size

    @property
    def value(self) -> Value:
        return Value(self.memory.current, self.layout)

    def escaped(self, *args: object, **kwargs: object) -> NoReturn:
        raise JitError(
            "This tensor was made while mg.jit recorded a function, and has no values outside it. "
            "Return it from the function, or copy it into an existing tensor with .assign()."
        )

    # Whatever array code does with one first, it ends in the message above.
    __array__ = __array_ufunc__ = __array_function__ = __getitem__ = __setitem__ = __matmul__ = escaped

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        self.escaped()
