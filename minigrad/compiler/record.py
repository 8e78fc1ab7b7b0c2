"""The recorder: it turns ops and in-place writes into a graph, and changes nothing."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from minigrad.compiler.buffers import Buffer, Graph, Kind, Layout, Op, Value, physical
from minigrad.compiler.placeholder import Memory, Placeholder
from minigrad.compiler.shapes import output_type, view_layout
from minigrad.core.arrays import receive, root_array, set_at, strided
from minigrad.core.device import CPU, Array, Device
from minigrad.core.dtypes import DType, as_dtype, float64
from minigrad.core.modes import NoValues, no_grad, recording
from minigrad.core.primitive import Family, Primitive
from minigrad.core.tensors import Tensor, tick
from minigrad.ops.copies import COPY, TRANSFER


def _overwrite(xp: Any, old: Array, values: Array, *indices: Array, shape: tuple[int, ...], into: Layout) -> Array:
    out = old.copy()
    set_at(xp, into.view(out), indices, values)
    return out


# A write to part of a buffer, as a pure op. It exists only in graphs, so it is not in the table.
OVERWRITE = Primitive("overwrite", Family.SCATTER, _overwrite)
# A copy to or from a GPU. Unlike one between logical CPUs, it cannot join a loop.
CROSSING = Primitive("transfer", Family.OPAQUE, TRANSFER.forward)


class GraphRecorder:
    """Implements `minigrad.core.modes.Recorder`."""

    def __init__(self, is_live: Callable[[np.ndarray], bool]) -> None:
        self.started_at = tick()
        self.graph = Graph()
        self.state: dict[Tensor, Placeholder] = {}  # real tensors that the function found by itself
        self.written: dict[Tensor, int] = {}  # owners of real memory that was written, and their old dates
        self.pins: list[tuple[Tensor, str]] = []
        self.schedules: list[object] = []
        self._is_live = is_live
        self._arguments: dict[Tensor, Placeholder] = {}
        self._lasting: dict[object, Memory] = {}
        self._constants: dict[tuple[DType, Device, bytes], Buffer] = {}
        self._producers: dict[Buffer, Op] = {}
        self._samples: dict[Buffer, Array] = {}  # this call's values, for `_evaluate`

    # Inputs

    def add_input(
        self, sample: Array, tensor: Tensor | None = None, kind: Kind = Kind.ARGUMENT, device: Device = CPU
    ) -> Placeholder:
        """Add the call's next input. `tensor`, if given, is read through it from now on."""
        dtype = as_dtype(sample.dtype)
        value = Value.new(kind, sample.shape, dtype, "argument", device)
        self.graph.inputs.append(value.buffer)
        self._samples[value.buffer] = device._run(lambda xp: xp.asarray(sample, dtype, order="C"))
        placeholder = self._place(value)
        if tensor is not None:
            placeholder.memory.home = value.buffer
            self._lasting[value.buffer] = placeholder.memory
            self._arguments[tensor] = placeholder
        return placeholder

    def constant(self, array: np.ndarray, dtype: DType, device: Device) -> Placeholder:
        device._require()
        if self._is_live(array) and array.dtype.isnative and array.dtype != np.float16:
            value = Value.new(Kind.ARGUMENT, array.shape, array.dtype, "array")
            self.graph.live_arrays.append((value.buffer, array))
            self._samples[value.buffer] = np.asarray(array, order="C")
            value = value if dtype == array.dtype else self._emit(COPY, [value], {"dtype": dtype})
            return self._place(value if device.kind == "cpu" else self._transfer(value, device))
        data = np.array(array, dtype, order="C").reshape(-1)
        fresh = Buffer(Kind.CONSTANT, data.size, dtype, "constant", data, physical(device))
        buffer = (
            self._constants.setdefault((dtype, fresh.device, data.tobytes()), fresh) if data.size <= 4096 else fresh
        )
        return self._place(Value(buffer, Layout.dense(array.shape)))

    def host_input(self, compute: Callable[[], float], schedule: object = None) -> Placeholder:
        if schedule is not None:
            self.schedules.append(schedule)
        value = Value.new(Kind.HOST, (), float64, "rate")
        self.graph.host_inputs.append((value.buffer, compute))
        return self._place(value)

    def pin(self, tensor: Tensor, attribute: str) -> None:
        self.pins.append((tensor, attribute))

    def _place(self, value: Value) -> Placeholder:
        return Placeholder(Memory(self, value.buffer), value.layout)

    def _placeholder(self, tensor: Tensor) -> Placeholder:
        data = tensor._data
        if isinstance(data, NoValues):
            return data if isinstance(data, Placeholder) and data.memory.recorder is self else data.refuse()
        known = self._arguments.get(tensor) or self.state.get(tensor)
        if known is None:
            root = root_array(data)  # views that were taken before the call share one Memory too
            if id(root) not in self._lasting:
                flat = root.ravel("K") if isinstance(root, np.ndarray) else strided(root, (root.size,), (1,))
                home = Buffer(Kind.STATE, root.size, root.dtype, "tensor", flat, physical(tensor.device))
                self._lasting[id(root)] = Memory(self, home, home)
            known = self.state[tensor] = Placeholder(self._lasting[id(root)], Layout.within(data, root))
        return known

    # Ops

    def apply(self, primitive: Primitive, inputs: Sequence[Tensor], attrs: dict[str, Any]) -> Placeholder:
        if primitive.expand is not None:
            with no_grad():
                return self._place(self._whole(self._placeholder(primitive.expand(*inputs, **attrs)).value))
        placeholders = [self._placeholder(tensor) for tensor in inputs]
        if primitive.family is Family.CHECK and (known := placeholders[0].value).buffer.kind is Kind.CONSTANT:
            self._evaluate(Op(primitive, (known,), attrs, known))  # it passes on every call, or on none
            return self._place(known)
        if primitive is TRANSFER:
            return self._place(self._transfer(placeholders[0].value, attrs["device"]))
        if primitive.family is not Family.VIEW:
            return self._place(self._emit(primitive, [p.value for p in placeholders], attrs))
        (source,) = placeholders
        if (layout := view_layout(primitive, source.layout, attrs)) is not None:
            return Placeholder(source.memory, layout)
        return self._place(Value(self._copy(source.value).buffer, Layout.dense(attrs["shape"])))

    def _emit(self, primitive: Primitive, inputs: Sequence[Value], attrs: dict[str, Any]) -> Value:
        op, device = Op(primitive, tuple(inputs), attrs, inputs[0]), inputs[0].buffer.device
        if primitive is CROSSING:
            op.output = Value.new(Kind.TEMPORARY, inputs[0].shape, inputs[0].dtype, device=attrs["device"])
        elif primitive.family in (Family.OPAQUE, Family.MATRIX):
            sample = self._evaluate(op)
            op.output = Value.new(Kind.TEMPORARY, sample.shape, sample.dtype, device=device)
            self._samples[op.output.buffer] = sample
        else:
            op.output = Value.new(Kind.TEMPORARY, *output_type(primitive, inputs, attrs), device=device)
        self.graph.ops.append(op)
        self._producers[op.output.buffer] = op
        return op.output

    def _copy(self, value: Value) -> Value:
        return self._emit(COPY, [value], {"dtype": value.dtype})

    def _transfer(self, value: Value, device: Device) -> Value:
        if physical(device) is value.buffer.device:
            return self._copy(value)
        if value.buffer.kind is Kind.CONSTANT:  # it goes there once, not on every call
            return self.constant(value.layout.view(value.buffer.array), value.dtype, device).value
        device._require()
        return self._emit(CROSSING, [value], {"device": device})

    def _whole(self, value: Value) -> Value:
        return value if value.is_whole and value.buffer.kind is Kind.TEMPORARY else self._copy(value)

    def _evaluate(self, op: Op) -> Array:
        """Run an op that has no shape rule. It gets this call's real values: made-up ones might not be valid."""
        hosts, pending = dict(self.graph.host_inputs), [value.buffer for value in op.inputs]
        with recording(None):
            while pending:
                buffer = pending.pop()
                if buffer in self._samples:
                    continue
                producer = self._producers.get(buffer)
                if buffer.kind is Kind.CONSTANT:
                    self._samples[buffer] = buffer.device._run(receive, buffer.array)
                elif producer is None:
                    self._samples[buffer] = np.asarray(hosts[buffer]()) if buffer in hosts else buffer.array
                elif unknown := [v.buffer for v in producer.inputs if v.buffer not in self._samples]:
                    pending += [buffer, *unknown]
                else:
                    self._samples[buffer] = producer.forward(self._samples)
            return op.forward(self._samples)

    # Writes

    def write(self, target: Tensor, values: Tensor, indices: Sequence[Tensor]) -> None:
        place, new = self._placeholder(target), self._placeholder(values).value
        if place.size and any(size > 1 and not stride for size, stride in zip(*place.layout[:2])):
            raise ValueError("Cannot write into a broadcast view: it is read-only. Write into a .copy().")
        memory = place.memory
        if not indices:
            new = Value(new.buffer, Layout.of(place.shape, new.layout.strides_over(place.shape), new.layout.offset))
        if not indices and place.value.is_whole:
            new = self._whole(new)
        else:
            shape = (memory.current.size,)
            inputs = [Value(memory.current, Layout.dense(shape)), new, *(self._placeholder(i).value for i in indices)]
            new = self._emit(OVERWRITE, inputs, {"shape": shape, "into": place.layout})
        memory.current = new.buffer
        memory.writes += 1
        if memory.home is not None:
            self.written.setdefault(target._owner, target._owner._written_at)

    def count_writes(self, target: Tensor) -> int:
        return self._placeholder(target).memory.writes

    def is_written(self, argument: Tensor) -> bool:
        return self._arguments[argument].memory.writes > 0

    def finish(self, results: Sequence[Tensor]) -> Graph:
        """Close the graph: copy each result into memory of its own, then store all that was written."""
        graph = self.graph
        for tensor, placeholder in self.state.items():
            if placeholder.memory.home is not None and tensor._owner._name:
                placeholder.memory.home.name = tensor._owner._name
        for tensor in results:
            value = self._placeholder(tensor).value
            graph.results.append(Value.new(Kind.RESULT, value.shape, value.dtype, "result", tensor.device))
            graph.ops.append(Op(COPY, (value,), {"dtype": value.dtype}, graph.results[-1]))
        for memory in self._lasting.values():
            if memory.home is not None and memory.writes:
                last = self._producers[memory.current].output
                graph.ops.append(Op(COPY, (last,), {"dtype": last.dtype}, Value(memory.home, last.layout)))
        return graph

    def close(self) -> None:
        """Take back the dates that writes left on real tensors, since no write has really happened."""
        for owner, date in self.written.items():
            owner._written_at = date
        self._samples.clear()
