"""What a graph is lowered to: buffers, strided ways to read them, and ops between them."""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from minigrad.core import CPU, Array, Device, DType, Family, Primitive, run_on
from minigrad.core.arrays import compute, set_at, strided
from minigrad.core.errors import JitError
from minigrad.graph.layouts import Layout
from minigrad.ops import families
from minigrad.ops.copies import COPY, TRANSFER
from minigrad.ops.families import axes_of


class Kind(enum.Enum):
    ARGUMENT = enum.auto()  # a tensor or array that each call brings
    STATE = enum.auto()  # a tensor that outlives the call, used where it lives
    CONSTANT = enum.auto()  # with no array, one that each trace gives
    HOST = enum.auto()  # a number that Python supplies before each call
    TEMPORARY = enum.auto()
    RESULT = enum.auto()  # new memory on each call
    PART = enum.auto()  # the stretch of another buffer that one tile, one thread or one turn works on


_LASTING = Kind.STATE, Kind.ARGUMENT


@dataclass(eq=False, slots=True)
class Buffer:
    """Flat memory. One op at most writes it."""

    kind: Kind
    size: int
    dtype: DType
    name: str = ""
    array: Array | None = None  # a constant's values, on the host, if the code may rely on them
    device: Device = CPU  # all logical CPUs count as one
    # A window has no memory of its own. It lies `start + step * counter` bytes into `whole`.
    whole: Buffer | None = None
    start: int = 0
    step: int = 0
    counter: str | int = 0  # the running "tile", "part" or "thread"; or the turn of the loop at that depth
    origin: Any = None  # that of the call which it comes from

    def become(self, window: Buffer) -> None:
        self.kind, self.whole, self.counter = window.kind, window.whole, window.counter
        self.start, self.step = window.start, window.step

    @property
    def stays_put(self) -> bool:
        """Whether its memory is the same in every call and every turn."""
        return not self.step and (self.whole.stays_put if self.whole else self.kind not in (Kind.ARGUMENT, Kind.RESULT))

    def located(self, iterations: Sequence[int]) -> tuple[Buffer, int]:
        """The buffer whose memory this one uses in those turns of the loops, and how many elements into it."""
        if self.whole is None:
            return self, 0
        root, offset = self.whole.located(iterations)
        return root, offset + (self.start + self.step * int(iterations[int(self.counter)])) // self.dtype.itemsize


def physical(device: Device) -> Device:
    return CPU if device.kind == "cpu" else device


class Value(NamedTuple):
    buffer: Buffer
    layout: Layout

    @staticmethod
    def new(kind: Kind, shape: tuple[int, ...], dtype: DType, name: str = "", device: Device = CPU) -> Value:
        return Value(Buffer(kind, math.prod(shape), dtype, name, None, physical(device)), Layout.dense(shape))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.layout.shape

    @property
    def dtype(self) -> DType:
        return self.buffer.dtype

    def view(self, memory: Mapping[Buffer, Array], iterations: Sequence[int] = ()) -> Array:
        root, offset = self.buffer.located(iterations)
        return strided(memory[root], *self.layout[:2], self.layout.offset + offset if self.layout.size else 0)

    @property
    def is_whole(self) -> bool:
        """Whether this is all of its buffer, in order."""
        return self.layout.is_all_of(self.buffer.size)


def transposed(x: Value) -> Value:
    """With the last two axes swapped."""
    shape, strides = ((*each[:-2], each[-1], each[-2]) for each in x.layout[:2])
    return Value(x.buffer, Layout(shape, strides, x.layout.offset))


@dataclass(eq=False, slots=True)
class Op:
    primitive: Primitive
    inputs: tuple[Value, ...]
    attrs: dict[str, Any]
    output: Value  # whole, but for `PLACE`
    more: tuple[Value, ...] = ()  # further outputs, of a loop or of an op that runs through NumPy or CuPy

    @property
    def outputs(self) -> tuple[Value, ...]:
        return self.output, *self.more

    @property
    def axes(self) -> tuple[int, ...]:
        """Those that a reduction or a running total goes along."""
        return axes_of(self.primitive, self.attrs, len(self.inputs[0].shape))

    @property
    def family(self) -> Family:
        return self.primitive.family

    @property
    def is_store(self) -> bool:
        """Whether it changes something that outlives the call."""
        return self.output.buffer.kind in _LASTING

    def forward(self, view: Callable[[Value], Array]) -> Any:
        """Compute the output as eager mode would, with NumPy or CuPy."""
        return compute(self.primitive, self.inputs[0].buffer.device, list(map(view, self.inputs)), self.attrs)

    def run(self, view: Callable[[Value], Array]) -> None:
        """As `forward`, into the outputs' buffers."""
        arrays = out if type(out := self.forward(view)) is tuple else (out,)
        if [(x.shape, x.dtype) for x in arrays] != [(x.shape, x.dtype) for x in self.outputs]:
            got, expected = (" and ".join(f"{x.dtype} of shape {x.shape}" for x in xs) for xs in (arrays, self.outputs))
            raise JitError(
                f"{self.primitive.name} gave {got}, but {expected} when it was recorded. "
                "Under mg.jit, shapes cannot depend on values."
            )
        for array, value in zip(arrays, self.outputs):
            run_on(value.buffer.device, set_at, view(value), (), array)


def copy_into(value: Value, into: Value) -> Op:
    return Op(COPY, (value,), {"dtype": into.dtype}, into)


# A copy to or from a GPU. Unlike one between logical CPUs, it cannot join a loop.
CROSSING = Primitive("transfer", families.OPAQUE, TRANSFER.forward)


@dataclass
class Boundary:
    """The buffers through which values enter and leave a program."""

    inputs: list[Buffer] = field(default_factory=list)  # one for each tensor, array or number passed in
    asked: list[Buffer] = field(default_factory=list)  # for the functions that give a number before each call
    given: list[Buffer] = field(default_factory=list)  # the state, and then the constants that have no array
    results: list[Value] = field(default_factory=list)


class Given(NamedTuple):
    """What one trace brings to code that others may share."""

    arrays: list[Array]
    callbacks: list[Callable[..., Any]]


class Callback(NamedTuple):
    """In an op's attributes, it stands for a function of the trace that is running."""

    number: int


def with_callbacks(op: Op, given: Given) -> Op:
    attrs = {name: given.callbacks[x.number] if type(x) is Callback else x for name, x in op.attrs.items()}
    return replace(op, attrs=attrs)
