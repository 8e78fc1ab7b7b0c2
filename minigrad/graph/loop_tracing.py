"""Tracing the body of a loop, which gives the graph of one iteration.

`transforms/loop_op.py` wraps that graph in a single op. The body's Python runs on **proxies**: traced tensors that
stand for the **carries** (the values that each iteration hands to the next) and for one **row** of each stacked input.
But a body can also use tensors from outside, which a pure graph cannot. So the tracer **captures** those:

    def body(h, x):
        steps.assign(steps + 1)
        return mg.tanh(h @ w + x), None

Here `h` is a carry and `x` a row. The body only reads `w`, which becomes one more input, **shared** by all iterations.
It writes into `steps`, which becomes one more carry, and is stored back after the loop. The graph is thus the function
`(h, steps, x, w) -> (next h, next steps)`.

One graph must serve for every iteration, yet the first may differ from the rest. If `h` starts as zeros, it needs no
gradient at first, but does after meeting `w`. A carry that starts as the number `0` may come back as float32. In such a
case the body is traced again, with the carries as they came out, until they come out as they went in.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from types import NoneType
from typing import Any, NamedTuple, NoReturn, TypeAlias

import numpy as np

from minigrad.core import Array, Node, Primitive, Tensor, apply, current, no_grad, run_on, using, wrap
from minigrad.core.errors import JitError, user_line
from minigrad.core.slots import (
    array_of,
    describe_tensor,
    is_weak_scalar,
    node_of,
    owner_of,
    set_weak_scalar,
    type_key,
    unmapped,
)
from minigrad.graph.graphs import Call, Graph, Var
from minigrad.graph.tracing import TracedArray, Tracer, call_host
from minigrad.ops import families
from minigrad.ops.copies import cast, copy, to
from minigrad.ops.data_movement import GATHER
from minigrad.ops.operands import as_tensor

# A loop's body on flat lists of tensors: `(carries, one row of each stack) -> (next carries, outputs to be stacked)`.
Iteration: TypeAlias = Callable[[list[Tensor], list[Tensor]], tuple[list[Tensor], list[Tensor]]]


def _refuse_backward(*args: object) -> NoReturn:
    raise JitError(
        "backward() in the body of a loop reached the carry or xs, whose tape lies outside this iteration.",
        "Call .detach() on them, or call backward() after the loop.",
    )


# The op on the tape node of a proxy. It stands for all that was computed before the iteration, and raises if a backward
# sweep inside the body gets that far.
_BEFORE_THE_ITERATION = Primitive("loop", families.OPAQUE, _refuse_backward, _refuse_backward)


def loops_run_in_c() -> bool:
    """Return whether a loop op that is applied now is meant for `mg.jit`, rather than for eager mode or an export."""
    if getattr(current(), "is_exporting", False):
        return False
    return getattr(current(), "loops_run_in_c", not current().values_known)


class _BodyTracer(Tracer):
    """The tracer for one iteration. It may run in eager mode, or inside `vmap` or another tracer.

    So a tensor from outside need not be real, and is captured as a tensor, with no look at its memory. Requests that
    concern the whole call are passed on to `self.rest`, the interpreters below this one. An interpreter is an object,
    such as a tracer, that intercepts ops. Each thread has a stack of them (see `core/interpreters.py`).
    """

    def __init__(self) -> None:
        outer = current()
        # `locate` finds an op's place in the user's program. The fallback, `NoneType`, returns None when called.
        super().__init__(getattr(outer, "locate", NoneType))
        self.started_at = outer.started_at
        self.known_shapes = getattr(outer, "known_shapes", {})
        self.dependencies = getattr(outer, "dependencies", set())
        self.loops_run_in_c = loops_run_in_c()
        self.captured: dict[Tensor, TracedArray] = {}  # the tensors from outside that the body has used
        self._outer_tensors: dict[Var, Tensor] = {}  # the tensor outside the loop that each input comes from

    def proxy(self, x: Tensor, shape: tuple[int, ...], is_taped: bool) -> Tensor:
        """Add an input for the carry `x`, or for a row of the stack `x`, and return a tensor that stands for it."""
        data = self._add_input_for(x, shape)
        node = Node(0, _BEFORE_THE_ITERATION, (), [], {}, data) if is_taped else None
        tensor = set_weak_scalar(wrap(data, x.device, node), is_weak_scalar(x))
        if node is not None:
            node.id = tensor.id
        elif shape == x.shape:
            tensor.id = x.id  # an optimizer may keep state for the tensor under this id
        return tensor

    def _add_input_for(self, x: Tensor, shape: tuple[int, ...]) -> TracedArray:
        """Add an input of `shape` that comes from the outer tensor `x`. A write into it becomes an update."""
        var = Var(shape, x.dtype, x.device)
        traced = self._add_input(var, "", None)
        traced.memory.input_var = var
        self._persistent_memories[var] = traced.memory
        self._outer_tensors[var] = x
        return traced

    def _traced(self, tensor: Tensor) -> TracedArray:
        """Return the traced array that stands for `tensor`, capturing the tensor if it is from outside."""
        data = array_of(tensor)
        if type(data) is TracedArray and data.memory.tracer is self:
            return data
        # `transforms/carries.py` hands the body an alias of the caller's tensor, with the same id. Both count as one.
        if tensor.id == owner_of(tensor).id and not tensor.requires_grad:
            tensor = owner_of(tensor)
        if tensor not in self.captured:
            self.captured[tensor] = self._add_input_for(tensor, tensor.shape)
        return self.captured[tensor]

    def substitute(self, x: Tensor, known: Tensor) -> None:
        """Give `x` the values of `known`, while it keeps its place on the tape. See `graph/evaluation.py`."""
        traced = self._traced(x)
        traced.var = traced.memory.current = self.value_of(known)

    def _can_stay_fixed(self, var: Var, action: str, fix: str) -> bool:
        """Return whether the input `var` has the same values in every iteration, as only a captured tensor can.

        The interpreters below raise if its values may differ from call to call.
        """
        is_captured = any(traced.memory.input_var is var for traced in self.captured.values())
        if is_captured:
            self.rest.fixed_values(self._outer_tensors[var], action, fix)
        return is_captured

    def write(self, target: Tensor, values: Tensor, indices: Sequence[Tensor]) -> None:
        """Write a copy of `values` that is off the tape, since no gradient may pass through a write."""
        with no_grad():
            super().write(target, copy(values), indices)

    def pull_back(self, node: Node, grad: Tensor, derivative: Callable[[], Sequence[Any]]) -> Sequence[Any]:
        """Hide the backward sweep from any debugging tool lower on the stack, which would find no values to look at."""
        # The tracer of `mg.jit` must still know which op the derivative belongs to: see `capture/origins.py`.
        with getattr(self.rest, "in_derivative_of", nullcontext)(node):
            return derivative()

    def per_example(self, draw: Callable[[tuple[int, ...]], Tensor]) -> Tensor:
        """Return random numbers that differ between the examples of any `vmap` around the loop.

        Such a `vmap` sees only the finished graph, too late to change the shape of a draw. So the body draws for all
        the examples at once, and captures a mapped tensor of example numbers, by which each example picks out its own
        part.
        """
        batch_shape: list[int] = []

        def example_numbers(shape: tuple[int, ...]) -> Tensor:
            batch_shape.extend(shape)
            return as_tensor(np.arange(math.prod(shape)).reshape(shape))

        with using(interpreter=self.below):
            example_number = self.rest.per_example(example_numbers)
        drawn = draw(tuple(batch_shape))
        if not batch_shape:
            return drawn
        one_row_each = drawn.reshape(math.prod(batch_shape), *drawn.shape[len(batch_shape) :])
        return apply(GATHER, one_row_each, to(example_number, drawn.device))

    def from_host(self, compute: Callable[[int], float], counter: Tensor | None, source: object) -> Any:
        """Get a number from Python: once for the whole loop, or in each iteration if it depends on a count of steps."""
        if source is None or counter is None:
            return self.rest.from_host(compute, None, source)
        return call_host(self.rest.for_compiled_code(compute, source), counter)

    def note_assumption(self) -> None:
        self.rest.note_assumption()

    def note_custom_op(self) -> None:
        self.rest.note_custom_op()

    def refuse_while_tracing(self, action: str, fix: str) -> NoReturn:
        """Refuse the action. Under `mg.jit` the tracer below raises first. Otherwise, say why this code is traced."""
        self.rest.refuse_while_tracing(action, fix)
        raise JitError(
            f"This code is traced, for mg.vmap or for a loop of no iterations, so it cannot hold {action}.",
            fix,
            f"{user_line()}:",
        )

    def _input_sample(self, var: Var) -> Array:
        """Return the input's value in the first row and for the first example; or ones, if there is no such value."""
        tensor = unmapped(self._outer_tensors[var])
        if not tensor.size:
            return run_on(var.device, lambda xp: xp.ones(var.shape, var.dtype))
        leading_axes = tensor.ndim - len(var.shape)
        return self.rest.sample(tensor)[(0,) * leading_axes + (...,)]

    def _run_for_shapes(self, call: Call, inputs: tuple[Tensor, ...]) -> tuple[bool, list[Var]]:
        """Find the shapes of an op's results as `Tracer` does, but only once for each op and types of inputs.

        The loop's derivative applies the same ops again. To get real values for those, the whole loop would have to
        run.
        """
        # The first three items of a type key hold the shape and the dtype, but not the device.
        key = call.primitive, repr(call.attrs), *(type_key(x)[:3] for x in inputs)
        if key not in self.known_shapes:
            self.known_shapes[key] = super()._run_for_shapes(call, inputs)
        return self.known_shapes[key]


class BodyTrace(NamedTuple):
    """The graph of one iteration, and the tensors outside the loop that its inputs come from."""

    # Its inputs are the changing carries, the written tensors, the rows and the shared tensors. Its outputs are the
    # next values of the first two groups, and then the values to be stacked.
    body: Graph
    carry: list[Tensor]  # the first value of every carry, in the dtype that the body has settled on
    changing: list[int]  # the positions of the carries that the graph carries; the body passes the others on untouched
    written: list[Tensor]  # the captured tensors that the body writes into
    shared: list[Tensor]  # the captured tensors that the body only reads
    outputs: list[Tensor]  # the traced tensors that the body returned for the changing carries, and to be stacked


def trace_iteration(iteration: Iteration, carry: Sequence[Tensor], stacks: Sequence[Tensor]) -> BodyTrace:
    """Trace `iteration`, as often as it takes for each carry to come out with the type that it went in with.

    The type includes whether the carry is on the tape, and for a Python number, the dtype that it takes on.
    """
    carry = list(carry)
    taped = {i for i, x in enumerate(carry) if x.requires_grad}
    # These carries go into the body as themselves, with no proxy, and are captured like any tensor from outside. A
    # parameter starts here, since it may be carried only to be passed on, and an optimizer in the body must recognise
    # it.
    passed_on = {i for i in taped if node_of(carry[i]) is None}
    while True:
        tracer = _BodyTracer()
        assumed = set(taped), set(passed_on), list(map(type_key, carry))
        carry_in = [x if i in passed_on else tracer.proxy(x, x.shape, i in taped) for i, x in enumerate(carry)]
        rows = [tracer.proxy(x, x.shape[1:], x.requires_grad) for x in stacks]
        with tracer:
            carry_out, ys = iteration(carry_in, rows)
        for i, (old, new) in enumerate(zip(carry_in, carry_out)):
            if new.requires_grad:
                taped.add(i)
            if new is not old:
                passed_on.discard(i)
            elif i not in passed_on and array_of(new).memory.writes:
                passed_on.add(i)  # the body changes it in place, so the writes must reach the caller's tensor
            if is_weak_scalar(old) and type_key(new) != type_key(old):
                carry[i] = set_weak_scalar(copy(to(cast(carry[i], new.dtype), new.device)), is_weak_scalar(new))
        if assumed == (taped, passed_on, list(map(type_key, carry))):
            break

    changing = [i for i in range(len(carry)) if i not in passed_on]
    outputs = [*(carry_out[i] for i in changing), *ys]
    graph = tracer.finish(outputs)
    written = [x for x, traced in tracer.captured.items() if traced.memory.input_var in graph.updates]
    shared = [x for x, traced in tracer.captured.items() if traced.memory.input_var not in graph.updates]
    if len(written) < len(graph.updates):
        raise JitError(
            "The body of a compiled loop writes into a row of xs, or into a carry that it does not pass on.",
            "Write into a .copy(), or use x.at[i].set(v).",
        )
    _refuse_aliases(written, [*tracer.captured, *stacks, *(carry[i] for i in changing)])

    # Put the inputs in the order that `Loop` expects, and turn each update into the output of a carry.
    def input_of(x: Tensor) -> Any:
        return (tracer.captured.get(x) or array_of(x)).memory.input_var

    inputs = [input_of(x) for x in (*(carry_in[i] for i in changing), *written, *rows, *shared)]
    next_written = [graph.updates[input_of(x)] for x in written]
    results = [*graph.outputs[: len(changing)], *next_written, *graph.outputs[len(changing) :]]
    body = Graph(inputs, graph.constants, graph.calls, results)
    return BodyTrace(body, carry, changing, written, shared, outputs)


def _refuse_aliases(written: list[Tensor], used: list[Tensor]) -> None:
    """Raise if a written tensor shares memory with another of the loop's inputs, which would not see the writes."""
    owners = [id(owner_of(x)) for x in used]
    for x in written:
        if owners.count(id(owner_of(x))) > 1:
            raise JitError(
                f"The body of a compiled loop changes {describe_tensor(x)}, and also gets it as the carry, as xs, or "
                "through a view that was taken outside.",
                "Pass a .copy(), or take the view inside the body.",
            )
