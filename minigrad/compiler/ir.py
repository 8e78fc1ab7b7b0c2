"""The compiler's intermediate representation (IR): what a graph is lowered to, and what every pass rewrites.

A program is a list of ops, in an order in which they can run. Three classes describe it:

- A `Buffer` is flat memory, with no shape.
- A `Value` is a way to read a buffer as a tensor: the buffer, plus a layout of shape, strides and offset.
- An `Op` applies a primitive to input values, and writes an output value.

A view, such as a transpose or a slice, therefore needs no op. It is just another `Value` of the same buffer. For
example, `x @ weight.T + bias` becomes these ops, in the notation of `ir_text.py`:

    t0: float32[4, 2] = matmul(argument0[4, 3], weight[3, 2 by 1, 3])
    t1: float32[4, 2] = add(t0[4, 2], bias[2])
    result0: float32[4, 2] = copy(t1[4, 2])

All that remains of the transpose is the strides `by 1, 3` with which the product reads `weight`.

At most one op writes each buffer, so a pass can move or drop an op by looking only at which ops read its output.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeAlias

from minigrad.core import CPU, Array, Attrs, Device, DType, Family, Primitive, run_on
from minigrad.core.arrays import compute, set_at, strided
from minigrad.core.errors import JitError
from minigrad.graph.layouts import Layout
from minigrad.ops import families
from minigrad.ops.copies import COPY, TRANSFER
from minigrad.ops.families import axes_of

CodeInput: TypeAlias = Array | float  # what compiled code takes for one argument of its graph
CompiledCall: TypeAlias = Callable[[list[CodeInput]], list[Array]]  # runs compiled code, and returns its results


class Kind(enum.Enum):
    """Where a buffer's memory comes from, and how long it lives."""

    ARGUMENT = enum.auto()  # a tensor or array that is passed to each call
    STATE = enum.auto()  # a tensor that outlives the call, such as a weight; the code uses its memory directly
    CONSTANT = enum.auto()  # a value that is the same in all the calls of one trace; see `Buffer.array`
    HOST = enum.auto()  # a number that Python supplies before each call, such as a learning rate
    TEMPORARY = enum.auto()  # an intermediate result, which lives in one shared block, the arena (`memory.py`)
    RESULT = enum.auto()  # a result of the function, which gets new memory on each call
    PART = enum.auto()  # the segment of another buffer that one tile, one thread or one iteration works on


_OUTLIVE_THE_CALL = Kind.STATE, Kind.ARGUMENT


@dataclass(eq=False, slots=True)
class Buffer:
    """A flat block of memory, which at most one op writes. Buffers compare by identity.

    A buffer can also be a *window*, which has no memory of its own, but lies inside another buffer and may slide along
    it. The row that a loop reads in its current iteration is a window. The fields from `parent` to `counter` say where
    a window lies: at `start` bytes into `parent`, plus `counter_stride` bytes for each count of the counter.
    """

    kind: Kind
    size: int  # in elements
    dtype: DType
    name: str = ""  # for people who read the IR or the generated code
    # A constant's values, in the host's memory, if the generated code may rely on them. A constant with no array is a
    # run-time constant: each trace that shares the code supplies its own values (see `code_cache.py`).
    array: Array | None = None
    device: Device = CPU  # the logical CPUs, such as "cpu:0" and "cpu:1", count as one device
    parent: Buffer | None = None  # the buffer that this window lies in, or None if this buffer is not a window
    start: int = 0  # the window's offset in bytes when its counter is 0
    counter_stride: int = 0  # how many bytes the window moves when its counter goes up by 1
    # Which counter moves the window. An int means the current iteration of the loop at that depth of nesting.
    # The strings "tile", "part" and "thread" mean the number of the current tile, part or thread on the CPU.
    # A tile is a block of rows, and a part is a run of tiles that one thread takes (see `cpu/regions.py`).
    counter: str | int = 0
    origin: Any = None  # where in the user's program the value was computed, copied from the graph's `Call`

    def place_like(self, other: Buffer) -> None:
        """Give this buffer the kind and the place of `other`. If `other` is a window, so is this buffer afterwards."""
        self.kind, self.parent, self.counter = other.kind, other.parent, other.counter
        self.start, self.counter_stride = other.start, other.counter_stride

    @property
    def has_fixed_address(self) -> bool:
        """Whether the buffer has the same address in every call, and in every iteration of a loop."""
        if self.counter_stride:
            return False
        if self.parent:
            return self.parent.has_fixed_address
        return self.kind not in (Kind.ARGUMENT, Kind.RESULT)

    def locate(self, iterations: Sequence[int]) -> tuple[Buffer, int]:
        """Return the buffer that really holds this buffer's memory, and the offset into it in elements.

        `iterations` gives the current iteration of each enclosing loop, indexed by the loop's depth.
        """
        if self.parent is None:
            return self, 0
        root, offset = self.parent.locate(iterations)
        start_in_bytes = self.start + self.counter_stride * int(iterations[int(self.counter)])
        return root, offset + start_in_bytes // self.dtype.itemsize


def physical(device: Device) -> Device:
    """Return the hardware behind a device. All logical CPUs share one memory, so the compiler treats them as one."""
    return CPU if device.kind == "cpu" else device


class Value(NamedTuple):
    """A tensor in the IR: a buffer, and the shape, strides and offset with which to read it."""

    buffer: Buffer
    layout: Layout

    @staticmethod
    def new(kind: Kind, shape: tuple[int, ...], dtype: DType, name: str = "", device: Device = CPU) -> Value:
        """Return a value that fills a new buffer, in row-major order."""
        return Value(Buffer(kind, math.prod(shape), dtype, name, None, physical(device)), Layout.dense(shape))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.layout.shape

    @property
    def dtype(self) -> DType:
        return self.buffer.dtype

    def view(self, memory: Mapping[Buffer, Array], iterations: Sequence[int] = ()) -> Array:
        """Return this value as a NumPy or CuPy view. `memory` holds the flat array behind each buffer."""
        root, offset = self.buffer.locate(iterations)
        shape, strides, own_offset = self.layout
        return strided(memory[root], shape, strides, own_offset + offset if self.layout.size else 0)

    @property
    def is_whole(self) -> bool:
        """Whether this value covers all of its buffer, in row-major order."""
        return self.layout.is_all_of(self.buffer.size)


def transposed(x: Value) -> Value:
    """Return a view of `x` with the last two axes swapped."""
    shape, strides = ((*each[:-2], each[-1], each[-2]) for each in (x.layout.shape, x.layout.strides))
    return Value(x.buffer, Layout(shape, strides, x.layout.offset))


@dataclass(eq=False, slots=True)
class Op:
    """One instruction of the IR: `output = primitive(*inputs, **attrs)`. Ops compare by identity."""

    primitive: Primitive
    inputs: tuple[Value, ...]
    attrs: Attrs  # the arguments that are not tensors, such as an axis
    output: Value  # it covers all of its buffer, unless the primitive is `PLACE` (see `fused_loop_body.py`)
    extra_outputs: tuple[Value, ...] = ()  # any further outputs, of a loop or of an op that runs through NumPy or CuPy

    @property
    def outputs(self) -> tuple[Value, ...]:
        return self.output, *self.extra_outputs

    @property
    def axes(self) -> tuple[int, ...]:
        """The axes that a reduction or a running total goes along."""
        return axes_of(self.primitive, self.attrs, len(self.inputs[0].shape))

    @property
    def family(self) -> Family:
        return self.primitive.family

    @property
    def is_store(self) -> bool:
        """Whether the op overwrites something that outlives the call: state, or one of the caller's arguments."""
        return self.output.buffer.kind in _OUTLIVE_THE_CALL

    def forward(self, view: Callable[[Value], Array]) -> Array | tuple[Array, ...]:
        """Compute the op as eager mode would, with NumPy or CuPy. `view` gives the array for each value."""
        return compute(self.primitive, self.inputs[0].buffer.device, list(map(view, self.inputs)), self.attrs)

    def run(self, view: Callable[[Value], Array]) -> None:
        """Compute the op as `forward` does, and copy the results into the buffers of its outputs."""
        result = self.forward(view)
        arrays = result if type(result) is tuple else (result,)
        if [(x.shape, x.dtype) for x in arrays] != [(x.shape, x.dtype) for x in self.outputs]:
            raise JitError(
                f"{self.primitive.name} gave {_types_as_text(arrays)}, but {_types_as_text(self.outputs)} when it was "
                "traced. Under mg.jit, shapes cannot depend on values."
            )
        for array, value in zip(arrays, self.outputs):
            run_on(value.buffer.device, set_at, view(value), (), array)


def _types_as_text(values: Sequence[Array | Value]) -> str:
    return " and ".join(f"{x.dtype} of shape {x.shape}" for x in values)


def copy_into(value: Value, into: Value) -> Op:
    """Return the op that copies `value` to `into`, converting its dtype if the two differ."""
    return Op(COPY, (value,), {"dtype": into.dtype}, into)


# A copy to or from a GPU. A copy between logical CPUs can be fused with other ops, but this primitive cannot.
GPU_TRANSFER = Primitive("transfer", families.OPAQUE, TRANSFER.forward)


@dataclass
class Boundary:
    """The buffers through which values enter and leave a compiled program."""

    # One buffer for each tensor, array or number that is passed to a call.
    inputs: list[Buffer] = field(default_factory=list)
    # One buffer for each Python function, such as a schedule, that is asked for a number before each call.
    from_host: list[Buffer] = field(default_factory=list)
    # The buffers that `TraceData.arrays` fills: first the state, and then the run-time constants.
    given: list[Buffer] = field(default_factory=list)
    # The values that a call returns.
    results: list[Value] = field(default_factory=list)


class TraceData(NamedTuple):
    """The data that belongs to one trace. Several traces can share compiled code, each with its own `TraceData`."""

    arrays: list[Array]  # the memory for each buffer in `Boundary.given`
    callbacks: list[Callable[..., Any]]  # Python functions that ops call, such as the one that makes a check's error


class Callback(NamedTuple):
    """A placeholder in an op's attributes for the function `TraceData.callbacks[number]` of the running trace."""

    number: int


def with_callbacks(op: Op, given: TraceData) -> Op:
    """Return a copy of `op` in which each `Callback` is replaced by the trace's real function."""
    attrs = {name: given.callbacks[x.number] if type(x) is Callback else x for name, x in op.attrs.items()}
    return replace(op, attrs=attrs)
