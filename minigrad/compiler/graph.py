"""What a recording is made of: buffers, strided ways to read them, and ops between them."""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from minigrad.core.dtypes import DType
from minigrad.core.errors import JitError
from minigrad.core.primitive import QUIET, Family, Primitive


class Kind(enum.Enum):
    ARGUMENT = enum.auto()  # a tensor or array that each call brings
    STATE = enum.auto()  # a tensor that outlives the call, used where it lives
    CONSTANT = enum.auto()
    HOST = enum.auto()  # a double that Python supplies before each call
    TEMPORARY = enum.auto()
    RESULT = enum.auto()  # new memory on each call


@dataclass(eq=False, slots=True)
class Buffer:
    """Flat memory. One op at most writes it."""

    kind: Kind
    size: int
    dtype: DType
    name: str = ""
    array: np.ndarray | None = None  # for the kinds whose memory is known in advance


class Layout(NamedTuple):
    """Where a tensor's elements lie in a buffer, counted in elements. Views change only this."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

    @staticmethod
    def dense(shape: tuple[int, ...]) -> Layout:
        return Layout.of(shape, tuple(math.prod(shape[i + 1 :]) for i in range(len(shape))))

    @staticmethod
    def of(shape: tuple[int, ...], strides: tuple[int, ...], offset: int = 0) -> Layout:
        """With the strides that do not matter set to 0, so that equal layouts compare equal."""
        if 0 in shape:
            return Layout(shape, (0,) * len(shape))
        return Layout(shape, tuple(0 if size == 1 else stride for size, stride in zip(shape, strides)), offset)

    @staticmethod
    def within(view: np.ndarray, memory: np.ndarray) -> Layout:
        offset = (view.ctypes.data - memory.ctypes.data) // view.itemsize
        return Layout.of(view.shape, tuple(stride // view.itemsize for stride in view.strides), offset)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def strides_over(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """The strides once broadcast to `shape`."""
        return (0,) * (len(shape) - len(self.shape)) + self.strides

    def view(self, memory: np.ndarray) -> np.ndarray:
        step = memory.itemsize
        return np.ndarray(self.shape, memory.dtype, memory, self.offset * step, [s * step for s in self.strides])


class Value(NamedTuple):
    buffer: Buffer
    layout: Layout

    @staticmethod
    def new(kind: Kind, shape: tuple[int, ...], dtype: DType, name: str = "", array: np.ndarray | None = None) -> Value:
        return Value(Buffer(kind, math.prod(shape), dtype, name, array), Layout.dense(shape))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.layout.shape

    @property
    def dtype(self) -> DType:
        return self.buffer.dtype

    @property
    def is_whole(self) -> bool:
        """Whether this is all of its buffer, in order."""
        return self.layout.size == self.buffer.size and self.layout == Layout.dense(self.shape)


@dataclass(eq=False, slots=True)
class Op:
    primitive: Primitive
    inputs: tuple[Value, ...]
    attrs: dict[str, Any]
    output: Value  # always whole

    @property
    def family(self) -> Family:
        return self.primitive.family

    @property
    def is_store(self) -> bool:
        """Whether it changes something that outlives the call."""
        return self.output.buffer.kind in (Kind.STATE, Kind.ARGUMENT)

    def forward(self, memory: Mapping[Buffer, np.ndarray]) -> np.ndarray:
        """Compute the output with NumPy."""
        arrays = [value.layout.view(memory[value.buffer]) for value in self.inputs]
        return np.asarray(QUIET.copy().run(self.primitive.forward, np, *arrays, **self.attrs), order="C")

    def run(self, memory: Mapping[Buffer, np.ndarray]) -> None:
        """Compute the output with NumPy, into its buffer."""
        out, expected = self.forward(memory), self.output
        if (out.shape, out.dtype) != (expected.shape, expected.dtype):
            raise JitError(
                f"{self.primitive.name} gave {out.dtype} of shape {out.shape}, but {expected.dtype} of shape "
                f"{expected.shape} when it was recorded. Under mg.jit, shapes cannot depend on values."
            )
        expected.layout.view(memory[expected.buffer])[...] = out


@dataclass
class Graph:
    """Ops in an order that works. Stores come last, so every other op sees state as the call found it."""

    ops: list[Op] = field(default_factory=list)
    inputs: list[Buffer] = field(default_factory=list)  # one for each tensor, array or float passed in
    live_arrays: list[tuple[Buffer, np.ndarray]] = field(default_factory=list)  # read anew on each call
    host_inputs: list[tuple[Buffer, Callable[[], float]]] = field(default_factory=list)
    results: list[Value] = field(default_factory=list)
