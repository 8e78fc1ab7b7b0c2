"""Lowering, the compiler's first stage: it translates a traced graph into the ops of `ir.py`.

A graph is written in the user's terms, and the IR in terms of memory. Three things change on the way:

- A composite (an op that is defined by other ops, such as a linear layer) is replaced by the ops of its body.
- A view (a transpose, a slice, most reshapes) disappears into the strides with which later ops read the buffer.
- The new value of a piece of state becomes a *store*: a copy into that state's memory, at the end of the program.

For example, a function that sets `total.assign(total + x.T.exp())` for a 2 by 3 matrix `x` is lowered like this:

    graph                          IR
    a = transpose(x)
    b = exp(a)                     t0: float32[3, 2] = exp(argument0[3, 2 by 1, 3])
    c = add(total, b)              t1: float32[3, 2] = add(total[3, 2], t0[3, 2])
    c is the new value of total    total: float32[3, 2] = copy(t1[3, 2])

Here `[3, 2 by 1, 3]` means the shape (3, 2), read with the strides (1, 3). A *target* is what the compiler writes code
for: C for the CPU, or CUDA for a GPU.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from minigrad.compiler.ir import GPU_TRANSFER, Boundary, Buffer, Callback, Kind, Op, Value, copy_into, physical
from minigrad.compiler.lowered_loops import Body, CarriedBuffer
from minigrad.core import CPU, Attrs, Device, Primitive
from minigrad.core.kernel_registry import BACKEND_KERNELS
from minigrad.graph.graphs import Call, Graph, Var
from minigrad.graph.layouts import OVERWRITE, STRIDED, Layout, layout_of, view_layout
from minigrad.graph.loops import Loop
from minigrad.graph.tracing import Sources
from minigrad.ops import families
from minigrad.ops.copies import COPY, TRANSFER
from minigrad.ops.putting import PUT, WHOLE

# Equal constants of up to this many elements share one buffer, so that equal ops on them can be computed once.
_LARGEST_SHARED_CONSTANT = 1 << 20
# Code for an op of these families is generated from the C expression in its primitive.
_NEED_AN_EXPRESSION = (families.ELEMENTWISE, families.REDUCTION, families.CUMULATIVE)


def lower(
    graph: Graph,
    sources: Sources,
    run_time_groups: Sequence[Sequence[Var]] = (),
    callbacks: Sequence[object] = (),
    is_portable: bool = False,
) -> tuple[list[Op], Boundary]:
    """Return the graph as ops, in an order in which they can run, and the buffers of its inputs and results.

    The stores come last, so every other op sees the state as it was when the call began.

    Args:
        sources: Which of the graph's inputs are arguments, which are state, and which are numbers from Python.
        run_time_groups: The constants whose values are supplied at run time, in groups. The constants of a group
            share one buffer, so they must be equal to each other whenever the code runs.
        callbacks: The Python functions in the attributes of the graph's ops. The lowered ops refer to each by its
            position in this list, so that other traces can use the same code with their own functions.
        is_portable: Whether the ops are for `mg.export`, which cannot use the hand-written kernels of a target.
    """
    lowering = Lowering(run_time_groups, callbacks)
    lowering.is_portable = is_portable
    computed = [var for call in graph.calls for var in call.outputs]
    lowering.is_on_cpu = all(var.device.kind == "cpu" for var in (*graph.inputs, *graph.constants, *computed))

    inputs = {
        var: Value.new(_kind_of_input(var, sources), var.shape, var.dtype, var.name, var.device) for var in graph.inputs
    }
    values = lowering.inline(graph, list(inputs.values()))

    results = [Value.new(Kind.RESULT, var.shape, var.dtype, "result", var.device) for var in graph.outputs]
    copies = list(zip(values, results))
    for var, value in zip(graph.updates, values[len(results) :]):
        # The store takes the shape of the op that computes the new value, so that the two can be fused.
        new_state = lowering.as_op_output(value)
        copies.append((new_state, Value(inputs[var].buffer, new_state.layout)))

    state = [inputs[var].buffer for var in sources.state]
    run_time_constants = [lowering.run_time_constants[group[0]].buffer for group in run_time_groups]
    boundary = Boundary(
        [inputs[var].buffer for var in sources.arguments],
        [inputs[var].buffer for var in sources.host],
        state + run_time_constants,
        results,
    )
    return lowering.ops + [copy_into(value, into) for value, into in copies], boundary


def _kind_of_input(var: Var, sources: Sources) -> Kind:
    # Python supplies a `HOST` number before each call. It is either an argument (in `numbers`), or a value that Python
    # computes, such as a learning rate (in `host`).
    if var in sources.numbers or var in sources.host:
        return Kind.HOST
    return Kind.STATE if var in sources.state else Kind.ARGUMENT


class Lowering:
    """The translation of one graph, while it is in progress. It collects the lowered ops in `ops`.

    A target may lower an op in a way of its own, as the CPU does for convolution, by registering a kernel for that op
    in `BACKEND_KERNELS`. The kernel's `forward` gets this object, adds ops with `emit`, and returns the values of the
    results. It may also return None to decline, and then the op is lowered as usual.

    For a composite, the kernel is called as `forward(lowering, *values, **attrs)`.
    For any other op, it is called as `forward(lowering, values, attrs, shape_of_the_result)`.
    """

    # Portable C uses none of the registered kernels, since each of them depends on the headers of its own target.
    is_portable = False

    def __init__(self, run_time_groups: Sequence[Sequence[Var]] = (), callbacks: Sequence[object] = ()) -> None:
        self.ops: list[Op] = []
        # Whether the whole graph is on the CPU. If any of it is on a GPU, NumPy runs the CPU's share, and not C.
        self.is_on_cpu = False
        self.run_time_constants: dict[Var, Value] = {}
        for group in run_time_groups:
            first = group[0]
            shared = Value.new(Kind.CONSTANT, first.shape, first.dtype, "constant", first.device)
            self.run_time_constants.update(dict.fromkeys(group, shared))
        self._callbacks = {id(function): Callback(i) for i, function in enumerate(callbacks)}
        self._origin = None  # where in the user's program the current op comes from
        self._depth = 0  # the number of loops around the current op
        self._constants: dict[object, Buffer] = {}  # by dtype, device and contents
        self._outputs: dict[Buffer, Value] = {}  # each buffer written so far, in the shape that its op gives it

    def inline(self, graph: Graph, inputs: Sequence[Value]) -> list[Value]:
        """Lower the ops of `graph` on these inputs. Return its outputs, followed by the new values of its state."""
        values = dict(zip(graph.inputs, inputs))
        for var, data in graph.constants.items():
            values[var] = self.run_time_constants.get(var) or self.constant(data, var.device)
        for call in graph.calls:
            self._origin = call.origin or self._origin
            values.update(zip(call.outputs, self._lower(call, [values[var] for var in call.inputs])))
        return [values[var] for var in (*graph.outputs, *graph.updates.values())]

    def _lower(self, call: Call, inputs: list[Value]) -> Sequence[Value]:
        """Lower one op of a graph, and return the values of its outputs."""
        primitive, attrs = call.primitive, call.attrs
        first, out = inputs[0], call.outputs[0]
        if primitive.family is families.LOOP:
            return self._lower_loop(attrs["loop"], inputs)
        if call.body is not None and self.is_portable:
            return self.inline(call.body, inputs)
        if primitive is COPY and first.dtype == out.dtype and first.is_whole:
            # No buffer changes before the final stores, so the original is as good as a copy.
            return [first]

        attrs = {name: self._callbacks.get(id(value), value) for name, value in attrs.items()}
        if primitive is PUT:
            # Both ops store values in a view of a copy. OVERWRITE describes that view by its strides.
            primitive, attrs = OVERWRITE, {"into": layout_of(attrs.get("view", WHOLE), out.shape)}
        if call.body is not None:
            return self._lower_composite(primitive, call.body, inputs, attrs)

        if primitive is STRIDED:
            # This view comes with its layout, which refers to the input's elements in row-major order.
            return [Value(self.whole(first).buffer, attrs["layout"])]
        if primitive.family.is_view:
            if layout := view_layout(primitive, first.layout, attrs):
                return [Value(first.buffer, layout)]
            # No strides can express this reshape, so it needs a copy.
            return [Value(self.copy(first).buffer, Layout.dense(out.shape))]

        if primitive is TRANSFER and physical(out.device) is first.buffer.device:
            # Both devices are the same hardware, as "cpu:0" and "cpu:1" are, so an ordinary copy will do.
            return [self.copy(first)]
        if primitive is TRANSFER and first.buffer.array is not None:
            # A constant is placed on the other device once, instead of being sent there in every call.
            return [self.constant(first.layout.view(first.buffer.array).copy(), out.device)]

        kernel = BACKEND_KERNELS["c"].get(primitive) if self.is_on_cpu and not self.is_portable else None
        values = kernel.forward(self, inputs, attrs, out.shape) if kernel else None
        if values:
            return values
        if primitive.family in _NEED_AN_EXPRESSION and primitive.kernel is None:
            # With no C expression, the op has to run through NumPy or CuPy.
            primitive = replace(primitive, family=families.OPAQUE)
        if primitive is TRANSFER:
            primitive = GPU_TRANSFER  # a copy to or from a GPU, which cannot be fused with other ops
        return self.emit(primitive, inputs, attrs, *call.outputs)

    def _lower_composite(self, primitive: Primitive, body: Graph, inputs: list[Value], attrs: Attrs) -> Sequence[Value]:
        """Use the target's own kernel for a composite if there is one that accepts, and otherwise inline its body."""
        kernels = BACKEND_KERNELS["c" if inputs[0].buffer.device is CPU else "cuda"]
        # The primitive of a derivative is defined only on first use, so its kernel is registered under its name.
        kernel = kernels.get(primitive) or kernels.get(primitive.name)
        values = kernel.forward(self, *inputs, **attrs) if kernel else None
        return values or self.inline(body, inputs)

    def _lower_loop(self, loop: Loop, inputs: list[Value]) -> list[Value]:
        """Lower a loop to one op that holds a `Body`. Return the final carries, followed by the output stacks.

        `inputs` holds the initial carries, then the input stacks, and then whatever else the body reads.
        See `lowered_loops.py` for these terms.
        """
        graph, carry_count = loop.body, loop.carries
        starts = inputs[:carry_count]
        input_stacks = inputs[carry_count : carry_count + loop.rows]
        other_inputs = inputs[carry_count + loop.rows :]
        output_stacks = [
            Value.new(Kind.TEMPORARY, var.shape, var.dtype, device=var.device) for var in loop.results[carry_count:]
        ]
        if loop.length == 0:
            return starts + [self.constant(np.empty(x.shape, x.dtype), x.buffer.device) for x in output_stacks]

        # A carry that the body returns unchanged needs no buffer, unless it controls the loop.
        controlling = 2 if loop.stops else 1  # the counter, and perhaps the flag that says whether to go on
        carries = {
            i: CarriedBuffer.of(start)
            for i, start in enumerate(starts)
            if graph.outputs[i] is not graph.inputs[i] or i < controlling
        }
        body = Body([], [], [], [], loop.length, loop.reverse, loop.stops, self._depth)
        rows = [body.row_of(stack, Kind.ARGUMENT) for stack in input_stacks]
        body.rows.extend(row.buffer for row, stack in zip(rows, input_stacks) if row.buffer is not stack.buffer)
        current = [carries[i].current if i in carries else start for i, start in enumerate(starts)]

        # While the loop's graph is being lowered, new ops go into the body.
        outer_ops, self.ops = self.ops, body.ops
        self._depth += 1
        results = self.inline(graph, [*current, *rows, *other_inputs])
        self._depth -= 1
        self.ops = outer_ops

        body.carries.extend(carry._replace(new=results[i]) for i, carry in carries.items())
        body.stacks.extend(zip(results[carry_count:], output_stacks))
        op = body.as_op()
        self.ops.append(op)
        self._outputs.update((value.buffer, value) for value in op.outputs)
        return [carries[i].last if i in carries else start for i, start in enumerate(starts)] + output_stacks

    def emit(self, primitive: Primitive, inputs: Sequence[Value], attrs: Attrs, *results: Var) -> list[Value]:
        """Add an op, and return its outputs: new temporaries with the shapes, dtypes and devices of `results`."""
        outputs = [Value.new(Kind.TEMPORARY, var.shape, var.dtype, device=var.device) for var in results]
        outputs[0].buffer.origin = self._origin
        self.ops.append(Op(primitive, tuple(inputs), attrs, outputs[0], tuple(outputs[1:])))
        self._outputs.update((value.buffer, value) for value in outputs)
        return outputs

    def copy(self, value: Value) -> Value:
        """Add an op that copies `value` into a new buffer in row-major order, and return the copy."""
        return self.emit(COPY, [value], {"dtype": value.dtype}, Var(value.shape, value.dtype, value.buffer.device))[0]

    def whole(self, value: Value) -> Value:
        """Return `value` if it covers all of its buffer in row-major order, and otherwise a copy that does."""
        return value if value.is_whole else self.copy(value)

    def constant(self, data: np.ndarray, device: Device) -> Value:
        """Return a constant whose values the generated code may rely on."""
        buffer = Buffer(Kind.CONSTANT, data.size, data.dtype, "constant", data.reshape(-1), physical(device))
        if data.size <= _LARGEST_SHARED_CONSTANT:
            buffer = self._constants.setdefault((data.dtype, buffer.device, data.tobytes()), buffer)
        return Value(buffer, Layout.dense(data.shape))

    def as_op_output(self, value: Value) -> Value:
        """Return the elements of `value`, in the same order, as the entire output of an op and in that op's shape.

        If no op has such an output, a copy is added.
        """
        if value.is_whole and value.buffer in self._outputs:
            return self._outputs[value.buffer]
        return self.copy(value)
