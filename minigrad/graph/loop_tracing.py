"""Tracing one turn of a loop. What the body reads from outside becomes an input, and what it writes a carry."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn, TypeAlias

import numpy as np

from minigrad.core import Array, Node, Primitive, Tensor, apply, current, no_grad, run_on, using, wrap
from minigrad.core.errors import JitError, user_line
from minigrad.core.slots import array_of, is_scalar, mention, node_of, owner_of, set_scalar, type_of, unmapped
from minigrad.graph.graphs import Call, Graph, Var
from minigrad.graph.tracing import TracedArray, Tracer, ask_host
from minigrad.ops import families
from minigrad.ops.copies import cast, copy, to
from minigrad.ops.data_movement import GATHER
from minigrad.ops.operands import as_tensor

# From the carries and one row of each stack: the next carries, and what is to be stacked.
Iteration: TypeAlias = Callable[[list[Tensor], list[Tensor]], tuple[list[Tensor], list[Tensor]]]


def _out_of_the_turn(*args: object) -> Any:
    raise JitError(
        "backward() in the body of a loop reached the carry or xs, whose tape lies outside this turn.",
        "Call .detach() on them, or call backward() after the loop.",
    )


_OUTSIDE = Primitive("loop", families.OPAQUE, _out_of_the_turn, _out_of_the_turn)


class _BodyTracer(Tracer):
    """It works on top of any stack."""

    def __init__(self) -> None:
        outer = current()
        super().__init__(getattr(outer, "locate", type(None)))
        self.started_at = outer.started_at
        self.known_shapes, self.dependencies = getattr(outer, "known_shapes", {}), getattr(outer, "dependencies", set())
        self.captured: dict[Tensor, TracedArray] = {}
        self._origins: dict[Var, Tensor] = {}

    def stand_in(self, x: Tensor, shape: tuple[int, ...], is_taped: bool) -> Tensor:
        """A carry like `x`, or a row of it."""
        data = self._take_in(x, shape)
        tensor = set_scalar(
            wrap(data, x.device, Node(0, _OUTSIDE, (), [], {}, data) if is_taped else None), is_scalar(x)
        )
        if node := node_of(tensor):
            node.id = tensor.id
        elif shape == x.shape:
            tensor.id = x.id  # an optimizer may know it
        return tensor

    def _take_in(self, x: Tensor, shape: tuple[int, ...]) -> TracedArray:
        traced = self._input(var := Var(shape, x.dtype, x.device), "", None)
        traced.memory.home, self._lasting[var], self._origins[var] = var, traced.memory, x
        return traced

    def _traced(self, tensor: Tensor) -> TracedArray:
        if type(data := array_of(tensor)) is TracedArray and data.memory.tracer is self:
            return data
        if tensor.id == owner_of(tensor).id and not tensor.requires_grad:  # a carry's twin
            tensor = owner_of(tensor)
        if tensor not in self.captured:
            self.captured[tensor] = self._take_in(tensor, tensor.shape)
        return self.captured[tensor]

    def substitute(self, x: Tensor, known: Tensor) -> None:
        """Let `x` keep its place on the tape, but have the values of `known`."""
        traced = self._traced(x)
        traced.var = traced.memory.current = self.value_of(known)

    def _can_stay_fixed(self, var: Var, action: str, cure: str) -> bool:
        if is_captured := any(traced.memory.home is var for traced in self.captured.values()):
            self.rest.fixed_values(self._origins[var], action, cure)
        return is_captured

    def write(self, target: Tensor, values: Tensor, indices: Sequence[Tensor]) -> None:
        with no_grad():
            super().write(target, copy(values), indices)  # no gradient passes through a write

    def pull_back(self, node: Node, grad: Tensor, derivative: Callable[[], Sequence[Any]]) -> Sequence[Any]:
        return derivative()  # an observer below would find no values

    def per_example(self, draw: Callable[[tuple[int, ...]], Tensor]) -> Tensor:
        """A `vmap` below maps the finished graph. So draw for all its examples, and let each pick its own."""
        sizes: list[int] = []

        def numbers(shape: tuple[int, ...]) -> Tensor:
            sizes.extend(shape)
            return as_tensor(np.arange(math.prod(shape)).reshape(shape))

        with using(interpreter=self.below):
            number = self.rest.per_example(numbers)
        drawn = draw(tuple(sizes))
        if not sizes:
            return drawn
        return apply(GATHER, drawn.reshape(math.prod(sizes), *drawn.shape[len(sizes) :]), to(number, drawn.device))

    def from_host(self, compute: Callable[[int], float], counter: Tensor | None, source: object) -> Any:
        if source is None or counter is None:
            return self.rest.from_host(compute, None, source)
        return ask_host(self.rest.for_compiled_code(compute, source), counter)

    def note_assumption(self) -> None:
        self.rest.note_assumption()

    def note_custom_op(self) -> None:
        self.rest.note_custom_op()

    def host_only(self, action: str, cure: str) -> NoReturn:
        self.rest.host_only(action, cure)
        raise JitError(
            f"This code is traced, for mg.vmap or for a loop of no turns, so it cannot hold {action}.",
            cure,
            f"{user_line()}:",
        )

    def _input_sample(self, var: Var) -> Array:
        """The first turn's value, of the first example."""
        tensor = unmapped(self._origins[var])
        if not tensor.size:
            return run_on(var.device, lambda xp: xp.ones(var.shape, var.dtype))
        return self.rest.sample(tensor)[(*[0] * (tensor.ndim - len(var.shape)), ...)]

    def _run_for_shapes(self, call: Call, inputs: tuple[Tensor, ...]) -> tuple[bool, list[Var]]:
        """Shapes are the same in every turn, so the derivative's loop need not run the whole loop to find them."""
        key = call.primitive, repr(call.attrs), *(type_of(x)[:3] for x in inputs)
        if key not in self.known_shapes:
            self.known_shapes[key] = super()._run_for_shapes(call, inputs)
        return self.known_shapes[key]


class BodyTrace(NamedTuple):
    body: Graph  # its inputs: the carries, what it writes, the rows, and what it only reads
    carry: list[Tensor]  # the first carries, in the dtypes that the body settles on
    moving: list[int]  # those of them that the body has as inputs. It passes the others on as they are.
    written: list[Tensor]
    shared: list[Tensor]
    outputs: list[Tensor]  # the body's own, which tell what is a scalar and what is on the tape


def trace_iteration(iteration: Iteration, carry: Sequence[Tensor], stacks: Sequence[Tensor]) -> BodyTrace:
    """Trace until the carries go in as they come out: on the tape or off it, and with a dtype for each number."""
    carry = list(carry)
    taped = {i for i, x in enumerate(carry) if x.requires_grad}
    kept = {i for i in taped if node_of(carry[i]) is None}  # a parameter may be carried only to be passed on
    while True:
        tracer, before = _BodyTracer(), (set(taped), set(kept), list(map(type_of, carry)))
        held = [x if i in kept else tracer.stand_in(x, x.shape, i in taped) for i, x in enumerate(carry)]
        rows = [tracer.stand_in(x, x.shape[1:], x.requires_grad) for x in stacks]
        with tracer:
            new, ys = iteration(held, rows)
        for i, (old, x) in enumerate(zip(held, new)):
            taped.update([i] * x.requires_grad)
            if x is not old:
                kept.discard(i)
            elif i not in kept and array_of(x).memory.writes:
                kept.add(i)  # it is changed in place, as any tensor from outside is
            if is_scalar(old) and type_of(x) != type_of(old):
                carry[i] = set_scalar(copy(to(cast(carry[i], x.dtype), x.device)), is_scalar(x))
        if before == (taped, kept, list(map(type_of, carry))):
            break

    moving = [i for i in range(len(carry)) if i not in kept]
    graph = tracer.finish(outputs := [*(new[i] for i in moving), *ys])
    homes = {x: traced.memory.home for x, traced in tracer.captured.items()}
    written = [x for x in homes if homes[x] in graph.updates]
    shared = [x for x in homes if homes[x] not in graph.updates]
    if len(written) < len(graph.updates):
        raise JitError(
            "The body of a compiled loop writes into a row of xs, or into a carry that it does not pass on.",
            "Write into a .copy(), or use x.at[i].set(v).",
        )
    _refuse_aliases(written, [*homes, *stacks, *(carry[i] for i in moving)])
    own = [array_of(x).memory.home for x in (*(held[i] for i in moving), *rows)]
    inputs: list[Any] = [*own[: len(moving)], *map(homes.get, written), *own[len(moving) :], *map(homes.get, shared)]
    results = graph.outputs.copy()
    results[len(moving) : len(moving)] = [graph.updates[var] for var in inputs[len(moving) :][: len(written)]]
    return BodyTrace(Graph(inputs, graph.constants, graph.calls, results), carry, moving, written, shared, outputs)


def _refuse_aliases(written: list[Tensor], used: list[Tensor]) -> None:
    owners = [id(owner_of(x)) for x in used]
    for x in written:
        if owners.count(id(owner_of(x))) > 1:
            raise JitError(
                f"The body of a compiled loop changes {mention(x)}, and also gets it as the carry, as xs, or through "
                "a view that was taken outside.",
                "Pass a .copy(), or take the view inside the body.",
            )
