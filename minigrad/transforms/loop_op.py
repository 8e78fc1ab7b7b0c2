"""The one op behind every loop and branch. Its derivative and its rule for `vmap` are loops again."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import compress
from typing import Any

from minigrad.autodiff.annotations import Cotangent
from minigrad.autodiff.multiple_outputs import put_all_on_tape
from minigrad.autodiff.singularities import Facts, Hazard, hidden_by
from minigrad.core import Primitive, Tensor, apply, current, int64, mode, no_grad, sums, using, wrap
from minigrad.core.errors import JitError
from minigrad.core.slots import array_of, is_scalar, name_of, set_scalar
from minigrad.graph.evaluation import apply_loop, evaluate
from minigrad.graph.graphs import Call, Graph, Var
from minigrad.graph.loop_tracing import Iteration
from minigrad.graph.loops import Loop
from minigrad.ops import families
from minigrad.ops.copies import COPY
from minigrad.ops.creation import arange, zeros, zeros_like
from minigrad.ops.data_movement import GATHER
from minigrad.ops.families import Batch
from minigrad.ops.joining import stack
from minigrad.ops.logic import where
from minigrad.ops.views import broadcast_to
from minigrad.ops.writes import write_all
from minigrad.transforms.batching import vmap
from minigrad.transforms.body_effects import trace_body
from minigrad.transforms.graph_derivatives import Packing, added, pull_back_through

Tensors = list[Tensor]
_CHECKED_COPY = replace(COPY, name="a loop or remat", reads_inputs=True)


def before_writes(x: Tensor) -> Tensor:
    """A copy of a tensor that is about to change. A gradient that comes this far raises, as it does in Python."""
    return set_scalar(apply(_CHECKED_COPY if x.requires_grad else COPY, x, dtype=x.dtype), is_scalar(x))


def python_loop(
    iteration: Iteration, carry: Tensors, xs: Tensors, length: int, reverse: bool
) -> tuple[Tensors, Tensors]:
    """What a loop of at least one turn means."""
    order, ys = -1 if reverse else 1, []
    for i in range(length)[::order]:
        carry, y = iteration(carry, [x[i] for x in xs])
        ys.append(y)
    return carry, [stack(column) for column in zip(*ys[::order])]


def traced_loop(
    iteration: Iteration,
    carry: Tensors,
    xs: Tensors,
    length: int | None,
    reverse: bool = False,
    *,
    stops: bool = False,
    streams: Sequence[int] = (),
    saves: bool = True,
) -> tuple[Tensors, Tensors]:
    """`python_loop` as one op. With `stops`, it ends once the first carry is false."""

    def counting(held: Tensors, rows: Tensors) -> tuple[Tensors, Tensors]:
        new, ys = iteration(held[1:], rows)
        return [held[0] + 1, *new], ys

    trace = trace_body(counting, [zeros((), int64), *carry], xs, length, carry[0] if stops else None)
    body, carry, moving, written, shared, outputs = trace
    carries = len(moving) + len(written)
    generators = {moving.index(i + 1) for i in streams}
    generators |= {i for i, x in enumerate(written, len(moving)) if x is mode.stream or name_of(x) == "random_state"}
    loop = Loop(body, carries, len(xs), length, reverse, stops, frozenset(generators))
    is_taped = any(x.requires_grad for x in (*outputs, *(carry[i] for i in moving)))
    if is_taped and length is not None:
        loop = _saving(loop, saves)

    inputs = [*(carry[i] for i in moving), *written, *xs, *shared]
    if not current().values_known:  # a later write must not count against the tape. Compiled, these copies are free.
        differentiable = loop.reaching([True] * len(loop.results))
        with no_grad():
            inputs = [
                x if x.requires_grad and var in differentiable else x.copy() for x, var in zip(inputs, body.inputs)
            ]
    with using(grad=is_taped):
        inputs[len(moving) : carries] = map(before_writes, written)
        results = apply_loop(LOOP, *inputs, loop=loop)
    write_all(zip(written, results[len(moving) :]) if length != 0 else ())
    for i, result in zip(moving, results):
        carry[i] = set_scalar(result, is_scalar(carry[i]))
    return carry[1:], results[carries:][: len(outputs) - len(moving)]


def _saving(loop: Loop, saves_results: bool) -> Loop:
    """With more outputs: each turn's carries and costly results. The compiler drops those that nothing reads."""
    body = loop.body
    varying = loop.reached([True] * (loop.carries + loop.rows))
    costly = [var for call in body.calls if saves_results and _is_costly(call) for var in call.outputs]
    saved = [*body.inputs[: loop.carries], *(var for var in costly if var in varying or loop.length == 1)]
    outputs = body.outputs + [var for var in saved if var not in body.outputs[loop.carries :]]
    return replace(loop, body=Graph(body.inputs, body.constants, body.calls, outputs), saved=frozenset(saved))


def _is_costly(call: Call) -> bool:
    """An inner loop is not counted: to save its stacks would take memory for the product of the two lengths."""
    if call.primitive.family is families.ELEMENTWISE:
        return call.outputs[0].dtype.kind == "f" and families.calls_a_function(call.primitive)
    costly = families.CONTRACTION, families.COMPOSITE, families.MATRIX, families.SORT, families.OPAQUE
    return call.primitive.family in costly


def _run(primitive: Primitive, inputs: tuple[Tensor, ...], attrs: dict[str, Any]) -> Any:
    loop: Loop = attrs["loop"]
    carries, rows, iterations = loop.carries, loop.carries + loop.rows, 0
    with no_grad():
        held = [x.copy() for x in inputs[:carries]]
        stacks = [zeros(var.shape, var.dtype, var.device) for var in loop.results[carries:]]
        while iterations != loop.length and (not loop.stops or held[1]):
            i, iterations = -1 - iterations if loop.reverse else iterations, iterations + 1
            results = evaluate(loop.body, [*held, *(x[i] for x in inputs[carries:rows]), *inputs[rows:]])
            held = [x.copy() for x in results[:carries]]
            for whole, y in zip(stacks, results[carries:]):
                whole[i] = y
    return put_all_on_tape(primitive, inputs, attrs, tuple(map(array_of, (*held, *stacks))))


class _Backward:
    """A loop the other way. It carries the carries' gradients, and the totals for what every turn reads."""

    def __init__(
        self,
        loop: Loop,
        needs: Sequence[bool],
        grads: Sequence[Cotangent | None],
        results: Tensors,
        inputs: Sequence[Tensor],
        facts: Sequence[Facts],
    ) -> None:
        self.loop, self.grads, self.inputs = loop, grads, inputs
        body, carries, rows = loop.body, loop.carries, loop.carries + loop.rows
        live = loop.reached(needs, on_tape=True) & loop.reaching([g is not None for g in grads])
        inside = loop.facts(facts)
        # By position: the inputs that may get a gradient, with their facts; and those again by their roles.
        self.wanted = {i: inside[var] for i, var in enumerate(body.inputs) if var in live}
        self.carried = [i for i in self.wanted if i < carries]
        self.sliced = [i for i in self.wanted if carries <= i < rows]
        self.summed = [i for i in self.wanted if i >= rows]
        self.seeded = {i: g for i, g in enumerate(grads) if i >= carries and g is not None and body.outputs[i] in live}
        self.saved = {var: x for var, x in zip(body.outputs[carries:], results[carries:]) if var in loop.saved}
        self.marked_rows = [i for i, g in self.seeded.items() if g.live is not None]
        # What each turn reads a row of.
        self.stacks = [*self.saved.values(), *inputs[carries:rows], *(g.values for g in self.seeded.values())]
        self.stacks += [self.seeded[i].live for i in self.marked_rows]  # type: ignore[misc]
        self.is_traced = loop.stops or not loop.length or not current().values_known
        self.reached: set[int] = set()  # the inputs that a turn has had a gradient for

        sure = loop.surely_reaching([g is not None and g.present is None for g in grads])
        self.unsure = [i for i in self.wanted if body.inputs[i] not in sure]
        # Whether any gradient exists may depend on whether the carries have one.
        flagged = {*self.unsure, *self.carried} if self.unsure else set()
        hazards = ~Hazard.NONE if mode.grad else ~Hazard.KINK
        if not any(g is not None and g.live is not None for g in grads) and not _may_hide_an_overflow(body, inside):
            hazards &= ~Hazard.OVERFLOW  # no turn could get a mark for one, and carrying marks takes time
        self.packing = Packing(flagged, {i for i, its_facts in self.wanted.items() if its_facts.hazards & hazards})

    def first(self) -> Tensors:
        """The carries of the backward loop at its start."""
        held = [x for i in self.carried for x in self.packing.pack(i, self.grads[i], self.inputs[i])]
        for i in self.summed:
            total = zeros_like(self.inputs[i], sums.running_type(self.inputs[i].dtype, self.loop.length or 0))
            held += self.packing.pack(i, None, total)
        return held

    def iteration(self, held: Tensors, row: Tensors) -> tuple[Tensors, Tensors]:
        loop, packing, from_held, from_row = self.loop, self.packing, iter(held), iter(row)
        known = {var: next(from_row) for var in self.saved}
        given = [known[var] for var in loop.body.inputs[: loop.carries]]
        given += [next(from_row) for _ in range(loop.rows)]
        given += self.inputs[len(given) :]
        seeds = {i: packing.unpack(i, from_held) for i in self.carried}
        seeds |= {i: Cotangent(next(from_row), g.present) for i, g in self.seeded.items()}
        seeds |= {i: seeds[i]._replace(live=next(from_row)) for i in self.marked_rows}

        found = pull_back_through(loop.body, given, self.wanted, seeds, known if self.is_traced else None)
        self.reached.update(found)
        new = [x for i in self.carried for x in packing.pack(i, found.get(i), given[i])]
        for i in self.summed:
            total = added(packing.unpack(i, from_held), found.get(i))
            new += packing.pack(i, total, total.values)
        return new, [x for i in self.sliced for x in packing.pack(i, found.get(i), given[i])]

    def turn_by_number(self, held: Tensors, row: Tensors) -> tuple[Tensors, Tensors]:
        """For a loop that stops by itself. The first two carries say whether a turn is left, and how many are."""
        i = held[1] - 1
        row = [x[0] if self.loop.length == 1 else apply(GATHER, x, i.to(x.device)) for x in self.stacks]
        new, _ = self.iteration(held[2:], row)
        return [i > 0, i, *new], []

    def gradients(self, last: Tensors) -> list[Cotangent | None]:
        """Those of the loop's inputs, from the last carries and the stacks of the backward loop."""
        found: list[Cotangent | None] = [None] * len(self.inputs)
        parts = iter(last)
        for i in self.carried + self.summed + self.sliced:
            values, present, live = self.packing.unpack(i, parts)
            if i not in self.unsure:
                present = None
            elif present is not None and i in self.sliced:
                present = present.any()
            if i in self.reached or i in self.carried:
                found[i] = Cotangent(values.astype(self.inputs[i].dtype), present, live)
        return found


def _may_hide_an_overflow(body: Graph, facts: Mapping[Var, Facts]) -> bool:
    """Whether an op in the body may turn an overflow into a slope of zero, as `log` does in `log(1 + exp(x))`.

    An inner loop is not searched, and is assumed to have such an op.
    """
    for call in body.calls:
        reads_one = any(Hazard.OVERFLOW in facts.get(x, Facts()).hazards for x in call.inputs)
        if "loop" in call.attrs or (reads_one and Hazard.OVERFLOW in hidden_by(call.primitive)):
            return True
    return False


def _vjp(
    needs: Sequence[bool],
    grads: Sequence[Cotangent | None],
    results: Tensors,
    *inputs: Tensor,
    loop: Loop,
    facts: Sequence[Facts],
) -> list[Cotangent | None]:
    if loop.length is None:
        raise JitError(
            "To differentiate a compiled loop, its turns are saved, so their number needs a limit.",
            "Pass max_steps to mg.while_loop, or give mg.fori_loop integers as its bounds.",
        )
    for x, var in zip(results, loop.results):
        x.device = var.device
    backward = _Backward(loop, needs, grads, results, inputs, facts)
    if not backward.wanted:
        return [None] * len(inputs)
    if loop.stops:
        first = [results[0] > 0, results[0], *backward.first()]
        held, _ = traced_loop(backward.turn_by_number, first, [], loop.length, stops=True)
        return backward.gradients(held[2:])
    run = traced_loop if backward.is_traced else python_loop
    held, stacks = run(backward.iteration, backward.first(), backward.stacks, loop.length, not loop.reverse)
    return backward.gradients(held + stacks)


def _batch(batch: Batch, op: Primitive, *inputs: Tensor, loop: Loop) -> tuple[Tensor, ...]:
    """One loop for all the examples. If they stop at different turns, it goes on until the last one does."""
    body, carries, rows = loop.body, loop.carries, loop.carries + loop.rows
    differs = loop.reached(map(batch.maps, inputs))
    mapped, results_mapped = [var in differs for var in body.inputs], loop.reached_results(map(batch.maps, inputs))
    given = [batch.stacked(x) if is_mapped else x for x, is_mapped in zip(inputs, mapped)]
    in_axes, out_axes = ([0 if flag else None for flag in flags] for flags in (mapped, results_mapped))
    one_turn = vmap(lambda *example: evaluate(body, example), in_axes, out_axes)

    def iteration(held: Tensors, row: Tensors) -> tuple[Tensors, Tensors]:
        held = held[loop.stops :]
        values = [*held, *row, *given[rows:]]
        if is_uneven := loop.stops and mapped[1]:
            # An example that has stopped runs as a copy of one that has not, so it fails no check of its own.
            source = where(held[1], arange(batch.size, device=held[1].device), held[1].astype(int64).argmax())
            values = [apply(GATHER, x, source.to(x.device)) if flag else x for x, flag in zip(values, mapped)]
        results = one_turn(*values)
        new = results[:carries]
        for i in compress(range(carries), mapped) if is_uneven else ():
            new[i] = where(held[1].to(new[i].device).reshape(-1, *[1] * (new[i].ndim - 1)), new[i], held[i])
        return [new[1].any(), *new] if loop.stops else new, results[carries:]

    first = [wrap(array_of(x), x.device) if is_scalar(x) and not x.requires_grad else x for x in given[:carries]]
    xs = [x.swapaxes(0, 1) if flag else x for x, flag in zip(given[carries:rows], mapped[carries:])]
    last, ys = traced_loop(
        iteration,
        [first[1].any(), *first] if loop.stops else first,
        xs,
        loop.length,
        loop.reverse,
        stops=loop.stops,
        streams=[i + loop.stops for i in loop.streams],
        saves=len(loop.saved) > carries,
    )
    ys = [y.swapaxes(0, 1) if flag else y for y, flag in zip(ys, results_mapped[carries:])]
    results = zip([*last[loop.stops :], *ys], results_mapped)
    return tuple(x if flag else broadcast_to(x, (batch.size, *x.shape)) for x, flag in results)


LOOP = Primitive("loop", families.LOOP, None, _vjp, batch=_batch, run=_run, spans_devices=True)
