"""What a recording is made of: buffers, strided ways to read them, and ops between them."""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from minigrad.core.arrays import address, set_at, strided
from minigrad.core.device import CPU, Array, Device
from minigrad.core.dtypes import DType
from minigrad.core.errors import JitError
from minigrad.core.primitive import Family, Primitive, dense


class Kind(enum.Enum):
    ARGUMENT = enum.auto()  # a tensor or array that each call brings
    STATE = enum.auto()  # a tensor that outlives the call, used where it lives
    CONSTANT = enum.auto()
    HOST = enum.auto()  # a double that Python supplies before each call
    TEMPORARY = enum.auto()
    RESULT = enum.auto()  # new memory on each call
    PART = enum.auto()  # the stretch of another buffer that one tile or one thread works on


@dataclass(eq=False, slots=True)
class Buffer:
    """Flat memory. One op at most writes it."""

    kind: Kind
    size: int
    dtype: DType
    name: str = ""
    array: Array | None = None  # for the kinds whose memory is known in advance; a constant's is on the host
    device: Device = CPU  # all logical CPUs count as one


def physical(device: Device) -> Device:
    return CPU if device.kind == "cpu" else device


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
    def within(view: Array, memory: Array) -> Layout:
        offset = (address(view) - address(memory)) // view.itemsize
        return Layout.of(view.shape, tuple(stride // view.itemsize for stride in view.strides), offset)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def strides_over(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """The strides once broadcast to `shape`."""
        return (0,) * (len(shape) - len(self.shape)) + self.strides

    def view(self, memory: Array) -> Array:
        return strided(memory, *self)


class Value(NamedTuple):
    buffer: Buffer
    layout: Layout

    @staticmethod
    def new(kind: Kind, shape: tuple[int, ...], dtype: DType, name: str = "", device: Device = CPU) -> Value:
        array = np.empty(1) if kind is Kind.HOST else None
        return Value(Buffer(kind, math.prod(shape), dtype, name, array, physical(device)), Layout.dense(shape))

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

    def forward(self, memory: Mapping[Buffer, Array]) -> Array:
        """Compute the output as plain mode would, with NumPy or CuPy."""
        arrays = [value.layout.view(memory[value.buffer]) for value in self.inputs]
        device = self.inputs[0].buffer.device
        return dense(device, device._run(self.primitive.forward, *arrays, **self.attrs))

    def run(self, memory: Mapping[Buffer, Array]) -> None:
        """As `forward`, into the output's buffer."""
        out, expected = self.forward(memory), self.output
        if (out.shape, out.dtype) != (expected.shape, expected.dtype):
            raise JitError(
                f"{self.primitive.name} gave {out.dtype} of shape {out.shape}, but {expected.dtype} of shape "
                f"{expected.shape} when it was recorded. Under mg.jit, shapes cannot depend on values."
            )
        expected.buffer.device._run(set_at, expected.layout.view(memory[expected.buffer]), (), out)


@dataclass
class Graph:
    """Ops in an order that works. Stores come last, so every other op sees state as the call found it."""

    ops: list[Op] = field(default_factory=list)
    inputs: list[Buffer] = field(default_factory=list)  # one for each tensor, array or float passed in
    live_arrays: list[tuple[Buffer, np.ndarray]] = field(default_factory=list)  # read anew on each call
    host_inputs: list[tuple[Buffer, Callable[[], float]]] = field(default_factory=list)
    results: list[Value] = field(default_factory=list)

    def without_ops(self) -> Graph:
        return Graph([], self.inputs, self.live_arrays, self.host_inputs, self.results)
