"""The first pass: composites become their bodies, views become strides, and updates become stores."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from minigrad.compiler.ir import CROSSING, Boundary, Buffer, Callback, Kind, Op, Value, copy_into, physical
from minigrad.compiler.lowered_loops import Body, CarriedBuffer
from minigrad.core import CPU, Device, Primitive
from minigrad.core.kernel_registry import BACKEND_KERNELS
from minigrad.graph.graphs import Call, Graph, Var
from minigrad.graph.layouts import OVERWRITE, STRIDED, Layout, view_layout
from minigrad.graph.loops import Loop
from minigrad.graph.tracing import Sources
from minigrad.ops import families
from minigrad.ops.copies import COPY, TRANSFER
from minigrad.ops.data_movement import PUT

_SHARED_CONSTANT = 1 << 20  # elements. Up to this size, equal constants get one buffer, so ops on them can merge.


def lower(
    graph: Graph,
    sources: Sources,
    free: Sequence[Sequence[Var]] = (),
    callbacks: Sequence[object] = (),
    is_portable: bool = False,
) -> tuple[list[Op], Boundary]:
    """Ops in an order that works. Stores come last, so every other op sees state as the call found it.

    Of each group of constants in `free`, the ops rely only on their being equal. They hold `callbacks` by number.
    """
    lowering, places = Lowering(free, callbacks), {}
    made = [var for call in graph.calls for var in call.outputs]
    lowering.is_on_cpu = all(var.device.kind == "cpu" for var in (*graph.inputs, *graph.constants, *made))
    for var in graph.inputs:
        is_number = var in sources.numbers or var in sources.host
        kind = Kind.HOST if is_number else Kind.STATE if var in sources.state else Kind.ARGUMENT
        places[var] = Value.new(kind, var.shape, var.dtype, var.name, var.device)
    lowering.is_portable = is_portable
    values = lowering.inline(graph, list(places.values()))

    results = [Value.new(Kind.RESULT, var.shape, var.dtype, "result", var.device) for var in graph.outputs]
    copies = list(zip(values, results))
    for var, value in zip(graph.updates, values[len(results) :]):
        last = lowering.produced(value)  # in the shape of its own op, whose loop the store can then join
        copies.append((last, Value(places[var].buffer, last.layout)))
    return lowering.ops + [copy_into(value, into) for value, into in copies], Boundary(
        [places[var].buffer for var in sources.arguments],
        [places[var].buffer for var in sources.host],
        [*(places[var].buffer for var in sources.state), *(lowering.free[group[0]].buffer for group in free)],
        results,
    )


class Lowering:
    """A target may register its own form of an op, which returns the op's results, or None to decline.

    A composite's form is `forward(lowering, *values, **attrs)`.
    Any other op's is `forward(lowering, values, attrs, shape of the result)`.
    """

    is_portable = False  # then no form is used, since each rests on its back end's headers

    def __init__(self, free: Sequence[Sequence[Var]] = (), callbacks: Sequence[object] = ()) -> None:
        places = [Value.new(Kind.CONSTANT, var.shape, var.dtype, "constant", var.device) for var, *_ in free]
        self.free = {var: place for group, place in zip(free, places) for var in group}
        self._callbacks, self._origin = {id(f): Callback(i) for i, f in enumerate(callbacks)}, None
        self.ops: list[Op] = []
        self.is_on_cpu = False  # all of it. Otherwise NumPy runs the CPU's part.
        self._depth = 0
        self._constants: dict[object, Buffer] = {}
        self._outputs: dict[Buffer, Value] = {}

    def inline(self, graph: Graph, inputs: Sequence[Value]) -> list[Value]:
        """Lower `graph` on these inputs. Returns its outputs, and then its updates."""
        values = dict(zip(graph.inputs, inputs))
        for var, data in graph.constants.items():
            values[var] = self.free.get(var) or self.constant(data, var.device)
        for call in graph.calls:
            self._origin = call.origin or self._origin
            values.update(zip(call.outputs, self._lower(call, [values[var] for var in call.inputs])))
        return [values[var] for var in (*graph.outputs, *graph.updates.values())]

    def _lower(self, call: Call, inputs: list[Value]) -> Sequence[Value]:
        primitive, attrs, first, out = call.primitive, call.attrs, inputs[0], call.outputs[0]
        if primitive.family is families.LOOP:
            return self._lower_loop(attrs["loop"], inputs)
        if call.body is not None and self.is_portable:
            return self.inline(call.body, inputs)
        if primitive is COPY and first.dtype == out.dtype and first.is_whole:  # no buffer changes before the stores
            return [first]
        attrs = {name: self._callbacks.get(id(value), value) for name, value in attrs.items()}
        if primitive is PUT:
            primitive, attrs = OVERWRITE, {"into": Layout.dense(out.shape)}
        if call.body is not None:
            forms = BACKEND_KERNELS["c" if first.buffer.device is CPU else "cuda"]
            form = forms.get(primitive) or forms.get(primitive.name)  # a derivative is defined on first use
            return (form and form.forward(self, *inputs, **attrs)) or self.inline(call.body, inputs)
        if primitive is STRIDED:
            return [Value(self.whole(first).buffer, attrs["layout"])]
        if primitive.family.is_view:
            layout = view_layout(primitive, first.layout, attrs)
            return [Value(first.buffer, layout) if layout else Value(self.copy(first).buffer, Layout.dense(out.shape))]
        if primitive is TRANSFER and physical(out.device) is first.buffer.device:
            return [self.copy(first)]
        if primitive is TRANSFER and first.buffer.array is not None:  # it goes there once, not on every call
            return [self.constant(first.layout.view(first.buffer.array).copy(), out.device)]
        form = BACKEND_KERNELS["c"].get(primitive) if self.is_on_cpu and not self.is_portable else None
        if form and (values := form.forward(self, inputs, attrs, out.shape)):
            return values
        if primitive.family in _NEED_AN_EXPRESSION and primitive.kernel is None:
            primitive = replace(primitive, family=families.OPAQUE)
        return self.emit(CROSSING if primitive is TRANSFER else primitive, inputs, attrs, *call.outputs)

    def _lower_loop(self, loop: Loop, inputs: list[Value]) -> list[Value]:
        graph, count, rows = loop.body, loop.carries, loop.carries + loop.rows
        stacks = [Value.new(Kind.TEMPORARY, var.shape, var.dtype, device=var.device) for var in loop.results[count:]]
        if loop.length == 0:
            return inputs[:count] + [self.constant(np.empty(x.shape, x.dtype), x.buffer.device) for x in stacks]
        moving = [i for i in range(count) if graph.outputs[i] is not graph.inputs[i] or i <= loop.stops]
        carries = {i: CarriedBuffer.of(inputs[i]) for i in moving}
        body = Body([], [], [], [], loop.length, loop.reverse, loop.stops, self._depth)
        xs = [body.row_of(stack, Kind.ARGUMENT) for stack in inputs[count:rows]]
        body.rows.extend(x.buffer for x, stack in zip(xs, inputs[count:]) if x.buffer is not stack.buffer)

        outside, self.ops, self._depth = self.ops, body.ops, self._depth + 1
        held = [carries[i].held if i in carries else inputs[i] for i in range(count)]
        results = self.inline(graph, [*held, *xs, *inputs[rows:]])
        self.ops, self._depth = outside, self._depth - 1
        body.carries.extend(carry._replace(new=results[i]) for i, carry in carries.items())
        body.stacks.extend(zip(results[count:], stacks))
        self.ops.append(op := body.as_op())
        self._outputs.update((value.buffer, value) for value in op.outputs)
        return [carries[i].last if i in carries else inputs[i] for i in range(count)] + stacks

    def emit(self, primitive: Primitive, inputs: Sequence[Value], attrs: dict[str, Any], *results: Var) -> list[Value]:
        outputs = [Value.new(Kind.TEMPORARY, var.shape, var.dtype, device=var.device) for var in results]
        outputs[0].buffer.origin = self._origin
        self.ops.append(Op(primitive, tuple(inputs), attrs, outputs[0], tuple(outputs[1:])))
        self._outputs.update((value.buffer, value) for value in outputs)
        return outputs

    def copy(self, value: Value) -> Value:
        return self.emit(COPY, [value], {"dtype": value.dtype}, Var(value.shape, value.dtype, value.buffer.device))[0]

    def whole(self, value: Value) -> Value:
        """The same elements as all of a buffer, in order."""
        return value if value.is_whole else self.copy(value)

    def constant(self, data: np.ndarray, device: Device) -> Value:
        buffer = Buffer(Kind.CONSTANT, data.size, data.dtype, "constant", data.reshape(-1), physical(device))
        if data.size <= _SHARED_CONSTANT:
            buffer = self._constants.setdefault((data.dtype, buffer.device, data.tobytes()), buffer)
        return Value(buffer, Layout.dense(data.shape))

    def produced(self, value: Value) -> Value:
        """The same elements in the same order, as the whole output of some op."""
        return self._outputs[value.buffer] if value.is_whole and value.buffer in self._outputs else self.copy(value)


_NEED_AN_EXPRESSION = (families.ELEMENTWISE, families.REDUCTION, families.CUMULATIVE)
