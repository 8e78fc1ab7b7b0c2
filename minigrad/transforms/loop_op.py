"""The one op behind every loop and branch. Its derivative and its rule for `vmap` are loops again."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import compress
from typing import Any

from minigrad.autodiff.bundles import put_all_on_tape
from minigrad.autodiff.conditions import set_only_if
from minigrad.core import Primitive, Tensor, apply, current, int64, mode, no_grad, sums, using, wrap
from minigrad.core.errors import JitError
from minigrad.core.slots import array_of, is_scalar, name_of, set_scalar
from minigrad.graph.bodies import Turn, trace_turn
from minigrad.graph.evaluation import apply_loop, evaluate
from minigrad.graph.graphs import Call, Graph
from minigrad.graph.loops import Loop
from minigrad.ops import families
from minigrad.ops.copies import COPY
from minigrad.ops.creation import arange, zeros, zeros_like
from minigrad.ops.families import Batch
from minigrad.ops.joining import stack
from minigrad.ops.logic import where
from minigrad.ops.moves import GATHER
from minigrad.ops.views import broadcast_to
from minigrad.ops.writes import write_all
from minigrad.transforms.batching import vmap
from minigrad.transforms.derivatives import vjp

Tensors = list[Tensor]
_CHECKED_COPY = replace(COPY, name="a loop or remat", reads_inputs=True)


def before_writes(x: Tensor) -> Tensor:
    """A copy of a tensor that is about to change. A gradient that comes this far raises, as it does in Python."""
    return set_scalar(apply(_CHECKED_COPY if x.requires_grad else COPY, x, dtype=x.dtype), is_scalar(x))


def python_loop(turn: Turn, carry: Tensors, xs: Tensors, length: int, reverse: bool) -> tuple[Tensors, Tensors]:
    """What a loop of at least one turn means."""
    order, ys = -1 if reverse else 1, []
    for i in range(length)[::order]:
        carry, y = turn(carry, [x[i] for x in xs])
        ys.append(y)
    return carry, [stack(column) for column in zip(*ys[::order])]


def traced_loop(
    turn: Turn,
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
        new, ys = turn(held[1:], rows)
        return [held[0] + 1, *new], ys

    body, carry, moving, written, shared, outputs = trace_turn(counting, [zeros((), int64), *carry], xs)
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
    carries, rows, turns = loop.carries, loop.carries + loop.rows, 0
    with no_grad():
        held = [x.copy() for x in inputs[:carries]]
        stacks = [zeros(var.shape, var.dtype, var.device) for var in loop.results[carries:]]
        while turns != loop.length and (not loop.stops or held[1]):
            i, turns = -1 - turns if loop.reverse else turns, turns + 1
            results = evaluate(loop.body, [*held, *(x[i] for x in inputs[carries:rows]), *inputs[rows:]])
            held = [x.copy() for x in results[:carries]]
            for whole, y in zip(stacks, results[carries:]):
                whole[i] = y
    return put_all_on_tape(primitive, inputs, attrs, tuple(map(array_of, (*held, *stacks))))


def pull_back_through(
    graph: Graph, inputs: Sequence[Tensor], wanted: list[int], seeds: dict[int, Tensor], known: Any = None
) -> dict[int, Tensor]:
    """Run `graph` again. From the gradients of some outputs, those of the `wanted` inputs; both by position."""

    def again(*chosen: Tensor) -> Tensors:
        replaced = dict(zip(wanted, chosen))
        outputs = evaluate(graph, [replaced.get(i, x) for i, x in enumerate(inputs)], known)
        return [outputs[i] for i in seeds]

    _, pull_back = vjp(again, *(inputs[i] for i in wanted))
    return dict(zip(wanted, pull_back(list(seeds.values()))))


def _vjp(needs: Sequence[bool], grads: Any, results: Tensors, *inputs: Tensor, loop: Loop) -> list[Tensor | None]:
    """A loop the other way. It carries the carries' gradients, and the totals for what every turn reads."""
    if loop.length is None:
        raise JitError(
            "To differentiate a compiled loop, its turns are saved, so their number needs a limit.",
            "Pass max_steps to mg.while_loop, or give mg.fori_loop integers as its bounds.",
        )
    body, carries, rows, length = loop.body, loop.carries, loop.carries + loop.rows, loop.length
    for x, var in zip(results, loop.results):
        x.device = var.device
    live = loop.reached(needs, on_tape=True) & loop.reaching([g is not None for g in grads])
    wanted = [i for i, var in enumerate(body.inputs) if var in live]
    carried, summed = [i for i in wanted if i < carries], [i for i in wanted if i >= rows]
    sliced = [i for i in wanted if carries <= i < rows]
    seeded = [i for i in range(carries, len(grads)) if grads[i] is not None and body.outputs[i] in live]
    saved = {var: x for var, x in zip(body.outputs[carries:], results[carries:]) if var in loop.saved}
    stacks = [*saved.values(), *inputs[carries:rows], *(grads[i] for i in seeded)]
    is_traced = loop.stops or not length or not current().values_known

    def turn(held: Tensors, row: Tensors) -> tuple[Tensors, Tensors]:
        known, end = dict(zip(saved, row)), len(saved) + loop.rows
        given = [*(known[var] for var in body.inputs[:carries]), *row[len(saved) : end], *inputs[rows:]]
        seeds = dict(zip(carried + seeded, [*held[: len(carried)], *row[end:]]))
        found = pull_back_through(body, given, wanted, seeds, known if is_traced else None)
        totals = [total + found[i] for i, total in zip(summed, held[len(carried) :])]
        return [found[i] for i in carried] + totals, [found[i] for i in sliced]

    def turn_by_number(held: Tensors, row: Tensors) -> tuple[Tensors, Tensors]:
        i = held[1] - 1
        new, _ = turn(held[2:], [x[0] if length == 1 else apply(GATHER, x, i.to(x.device)) for x in stacks])
        return [i > 0, i, *new], []

    first = [zeros_like(inputs[i]) if grads[i] is None else grads[i] for i in carried]
    first += [zeros_like(inputs[i], sums.running_type(inputs[i].dtype, length)) for i in summed]
    if not wanted:
        return [None] * len(inputs)
    if loop.stops:
        has_run = results[0] > 0
        (_, _, *last), _ = traced_loop(turn_by_number, [has_run, results[0], *first], [], length, stops=True)
    else:
        held, ys = (traced_loop if is_traced else python_loop)(turn, first, stacks, length, not loop.reverse)
        last = held + ys
    found = {i: grad.astype(inputs[i].dtype) for i, grad in zip(carried + summed + sliced, last)}
    for i in summed if loop.stops else ():
        set_only_if(found[i], has_run)
    return [found.get(i) for i in range(len(inputs))]


def _batch(batch: Batch, op: Primitive, *inputs: Tensor, loop: Loop) -> tuple[Tensor, ...]:
    """One loop for all the examples. If they stop at different turns, it goes on until the last one does."""
    body, carries, rows = loop.body, loop.carries, loop.carries + loop.rows
    differs = loop.reached(map(batch.maps, inputs))
    mapped, results_mapped = [var in differs for var in body.inputs], loop.reached_results(map(batch.maps, inputs))
    given = [batch.stacked(x) if is_mapped else x for x, is_mapped in zip(inputs, mapped)]
    in_axes, out_axes = ([0 if flag else None for flag in flags] for flags in (mapped, results_mapped))
    one_turn = vmap(lambda *example: evaluate(body, example), in_axes, out_axes)

    def turn(held: Tensors, row: Tensors) -> tuple[Tensors, Tensors]:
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
        turn,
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
