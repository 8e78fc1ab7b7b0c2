"""The loop op, which every traced loop and branch becomes, with its derivative rule and its batching rule for `vmap`.

`control.py` and `remat` call `traced_loop`. It traces one iteration into a graph, the **body**, and applies the op
`LOOP` with that graph as an attribute. The op means the same as `python_loop`. It has three kinds of input: the
**carries**, which each iteration hands to the next; the **stacks**, which give one **row** to each iteration; and the
**shared** tensors, which all iterations read. Carry 0 counts the iterations. In a loop that `stops`, carry 1 is the
condition for going on. See `graph/loops.py`.

**The derivative is a loop that runs the other way.** Take a loop with the carry `h`, the stack `x` and the shared `w`,
whose body is `h = h * w + x[i]`. The forward loop saves the carry of each iteration, as one more stacked output. The
backward loop takes the vector-Jacobian product (vjp) of one iteration at a time, starting from `g`, the gradient of the
last `h`:

    g_w = 0
    for i in reversed(range(length)):
        g_x[i] = g                 # a stack's gradient is stacked, row by row
        g_w += g * saved_h[i]      # a shared tensor's gradient is summed over the iterations
        g = g * w                  # a carry's gradient is carried

That is again a loop with carries, stacks and shared tensors. So it too can be a loop op, which is compiled or
differentiated in the same way. Each of its iterations runs the body once more to get a tape. The results of costly ops,
such as matrix products, are saved beside the carries, so that only the cheap ops are really computed twice.

**Forward mode** needs no saved values. It is a loop in the same direction, which carries tangents beside the values.

**The batching rule is also a loop**, whose body is `vmap` of the old body. But if the examples stop at different times,
it may instead be a loop over the examples, whose body is the old loop. `uneven_loops.py` compares the two.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import compress

from minigrad.autodiff.annotations import Cotangent
from minigrad.autodiff.multiple_outputs import put_all_on_tape
from minigrad.autodiff.singularities import Hazard, TensorFacts, hidden_by
from minigrad.core import Attrs, Primitive, Tensor, apply, current, int64, mode, no_grad, sums, using, wrap
from minigrad.core.errors import JitError
from minigrad.core.slots import array_of, is_weak_scalar, name_of, set_weak_scalar
from minigrad.graph.evaluation import apply_loop, evaluate
from minigrad.graph.graphs import Call, Graph, Var
from minigrad.graph.loop_tracing import Iteration, loops_run_in_c
from minigrad.graph.loops import Loop
from minigrad.ops import families
from minigrad.ops.copies import COPY
from minigrad.ops.creation import arange, zeros, zeros_like
from minigrad.ops.data_movement import GATHER
from minigrad.ops.families import Batch
from minigrad.ops.joining import stack
from minigrad.ops.logic import where
from minigrad.ops.views import alias, broadcast_to
from minigrad.ops.writes import write_all
from minigrad.transforms.batching import vmap
from minigrad.transforms.body_effects import trace_body
from minigrad.transforms.forward_mode import Tangent, facts_of, push_through
from minigrad.transforms.graph_derivatives import CotangentPacking, add_to_total, pull_back_through
from minigrad.transforms.uneven_loops import is_quicker_per_example, tables_of, with_stacked_tables

Tensors = list[Tensor]

# A copy whose derivative claims to need its input, so that the backward sweep raises if that input has been written
# since the copy was made.
_CHECKED_COPY = replace(COPY, name="a loop or remat", reads_inputs=True)


def copy_before_write(x: Tensor) -> Tensor:
    """Return a copy of a tensor that is about to be written into.

    A gradient that flows back to the tensor through the copy raises, as it would after a write in a Python loop.
    """
    return set_weak_scalar(apply(_CHECKED_COPY if x.requires_grad else COPY, x, dtype=x.dtype), is_weak_scalar(x))


def python_loop(
    iteration: Iteration, carry: Tensors, xs: Tensors, length: int, reverse: bool
) -> tuple[Tensors, Tensors]:
    """Run the loop in Python, and return the last carries and the stacked outputs. `length` must be at least 1."""
    direction = -1 if reverse else 1
    ys = []
    for i in range(length)[::direction]:
        carry, y = iteration(carry, [x[i] for x in xs])
        ys.append(y)
    return carry, [stack(rows) for rows in zip(*ys[::direction])]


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
    is_over_examples: bool = False,
) -> tuple[Tensors, Tensors]:
    """Compute what `python_loop` does, by tracing `iteration` and applying one loop op.

    Args:
        iteration: The body, which takes `(carries, rows)` and returns `(next carries, outputs to be stacked)`.
        carry: The first carries.
        xs: The stacks.
        length: The largest number of iterations, or `None` for no limit.
        reverse: Whether the last row comes first.
        stops: Whether the loop ends as soon as `carry[0]` is false.
        streams: The positions in `carry` that hold the state of a random generator.
        saves: Whether the results of costly ops are saved for the derivative. The carries always are.
        is_over_examples: Whether the iterations are the examples of a `vmap`.
    """

    def counted_iteration(carried: Tensors, rows: Tensors) -> tuple[Tensors, Tensors]:
        next_carried, ys = iteration(carried[1:], rows)
        return [carried[0] + 1, *next_carried], ys

    # From here on, carry 0 counts the iterations, and the caller's carries come one place later.
    trace = trace_body(counted_iteration, [zeros((), int64), *carry], xs, length, carry[0] if stops else None)
    body, carry, changing, written, shared, outputs = trace
    # `note_changing` has the positions of the carries that the body does not just pass on. The op's own carries are
    # these, followed by `written`: the tensors from outside the loop that the body writes into.
    first_carries = [carry[i] for i in changing]
    written_start, carries = len(changing), len(changing) + len(written)
    generators = {changing.index(i + 1) for i in streams}
    generators |= {i for i, x in enumerate(written, written_start) if x is mode.stream or name_of(x) == "random_state"}
    loop = Loop(
        body, carries, len(xs), length, reverse, stops, frozenset(generators), is_over_examples=is_over_examples
    )
    is_taped = any(x.requires_grad for x in (*outputs, *first_carries))
    if is_taped and length is not None:
        loop = _with_saved_values(loop, saves)

    inputs = [*first_carries, *written, *xs, *shared]
    if not current().values_known:
        # The backward sweep raises if an input was written after its op ran. So each input that gets no gradient is
        # replaced by a copy, and may safely be written later. In compiled code these copies cost nothing.
        differentiable = loop.may_get_gradient([True] * len(loop.results))
        # The exception is the copy of a view. A table or a broadcast weight may be far larger than what is read of it.
        large_views = range(len(inputs)) if is_over_examples else tables_of(loop)
        with no_grad():
            for i, (x, var) in enumerate(zip(inputs, body.inputs)):
                if not (x.requires_grad and var in differentiable) and (is_taped or i not in large_views):
                    inputs[i] = x.copy()
    with using(grad=is_taped):
        inputs[written_start:carries] = map(copy_before_write, written)
        results = apply_loop(LOOP, *inputs, loop=loop)
    write_all(zip(written, results[written_start:]) if length != 0 else ())
    for i, result in zip(changing, results):
        carry[i] = set_weak_scalar(result, is_weak_scalar(carry[i]))
    # The caller gets neither the counter nor the stacks that were added for the derivative.
    stacked_outputs = len(outputs) - len(changing)
    return carry[1:], results[carries : carries + stacked_outputs]


def _with_saved_values(loop: Loop, saves_costly_results: bool) -> Loop:
    """Return the loop with more stacked outputs, for its derivative: each iteration's carries and costly results.

    A result that is the same in all of several iterations is not saved. The compiler drops any stack that nothing
    reads.
    """
    body = loop.body
    varying = loop.dependent_values([True] * (loop.carries + loop.rows))
    saved = body.inputs[: loop.carries]
    if saves_costly_results:
        for call in filter(_is_costly, body.calls):
            saved += [var for var in call.outputs if var in varying or loop.length == 1]
    outputs = body.outputs + [var for var in saved if var not in body.outputs[loop.carries :]]
    return replace(loop, body=Graph(body.inputs, body.constants, body.calls, outputs), saved=frozenset(saved))


def _is_costly(call: Call) -> bool:
    """Return whether the op's results are better saved than computed again.

    An inner loop never counts, since to save its stacks would take memory for the product of the two loops' lengths.
    """
    if call.primitive.family is families.ELEMENTWISE:
        return call.outputs[0].dtype.kind == "f" and families.calls_a_function(call.primitive)
    costly = families.CONTRACTION, families.COMPOSITE, families.MATRIX, families.SORT, families.OPAQUE
    return call.primitive.family in (*costly, families.FOURIER)


def _run(primitive: Primitive, inputs: tuple[Tensor, ...], attrs: Attrs) -> tuple[Tensor, ...]:
    """Run the loop op without a compiler, by evaluating its body once for each iteration."""
    loop: Loop = attrs["loop"]
    carries = loop.carries
    xs, shared = inputs[carries : carries + loop.rows], inputs[carries + loop.rows :]
    with no_grad():
        carried = [x.copy() for x in inputs[:carries]]
        if loop.is_over_examples:  # NumPy is much quicker on all the examples at once
            stacks = vmap(lambda *rows: evaluate(loop.body, [*carried, *rows, *shared])[carries:])(*xs)
            carried = [counter + len(xs[0]) for counter in carried]
        else:
            stacks = [zeros(var.shape, var.dtype, var.device) for var in loop.results[carries:]]
            count = 0
            while count != loop.length and (not loop.stops or carried[1]):
                i = -1 - count if loop.reverse else count
                results = evaluate(loop.body, [*carried, *(x[i] for x in xs), *shared])
                carried = [x.copy() for x in results[:carries]]
                for stacked, y in zip(stacks, results[carries:]):
                    stacked[i] = y
                count += 1
    return put_all_on_tape(primitive, inputs, attrs, tuple(map(array_of, (*carried, *stacks))))


class _BackwardLoop:
    """The parts of the loop that computes the gradients of a loop op's inputs.

    It carries the gradients of the forward loop's carries, followed by running totals for the shared tensors. It stacks
    the gradients of the rows. A gradient may come with a *flag*, `present`, that says whether it exists, and with
    *marks*, `live`, on the elements that may be zero only by chance: see `graph_derivatives.py`. Inputs and results are
    identified by their positions throughout.

    Args:
        loop: The forward loop.
        needs: Whether each input needs a gradient.
        grads: The gradient of each result, or `None` for a result that has none.
        results: The forward loop's results, which include the stacks of saved values.
        inputs: The forward loop's inputs.
        facts: What is known of each input's history, as `autodiff/singularities.py` describes.
    """

    def __init__(
        self,
        loop: Loop,
        needs: Sequence[bool],
        grads: Sequence[Cotangent | None],
        results: Tensors,
        inputs: Sequence[Tensor],
        facts: Sequence[TensorFacts],
    ) -> None:
        self.loop, self.grads, self.inputs = loop, grads, inputs
        body, carries = loop.body, loop.carries
        shared_start = carries + loop.rows
        # The body's values that lie on a path from an input that needs a gradient to a result that has one.
        active = loop.dependent_values(needs, on_tape=True) & loop.may_get_gradient([g is not None for g in grads])
        body_facts = loop.facts(facts)

        # The inputs that may get a gradient, with their facts; and the same positions, split by the kind of input.
        self.wanted = {i: body_facts[var] for i, var in enumerate(body.inputs) if var in active}
        self.wanted_carries = [i for i in self.wanted if i < carries]
        self.wanted_rows = [i for i in self.wanted if carries <= i < shared_start]
        self.wanted_shared = [i for i in self.wanted if i >= shared_start]
        self.reached: set[int] = set()  # the inputs that have had a gradient in some iteration so far

        # The backward loop's own stacks: the saved values, the forward loop's stacks, and the gradients of its stacked
        # outputs, followed by any marks of those gradients.
        self.saved = {var: x for var, x in zip(body.outputs[carries:], results[carries:]) if var in loop.saved}
        self.y_grads = {
            i: g for i, g in enumerate(grads) if i >= carries and g is not None and body.outputs[i] in active
        }
        self.y_marks = {i: g.live for i, g in self.y_grads.items() if g.live is not None}
        self.stacks = [*self.saved.values(), *inputs[carries:shared_start]]
        self.stacks += [*(g.values for g in self.y_grads.values()), *self.y_marks.values()]

        # Whether the backward loop has to be a loop op. If not, it runs in Python.
        self.is_traced = loop.stops or not loop.length or not current().values_known

        # The inputs whose gradient exists only in some calls need a flag. That flag may depend on whether the carries
        # have gradients, so then the carries need flags too.
        sure = loop.always_get_gradient([g is not None and g.present is None for g in grads])
        self.conditional = [i for i in self.wanted if body.inputs[i] not in sure]
        flagged = {*self.conditional, *self.wanted_carries} if self.conditional else set()
        self.packing = CotangentPacking(flagged, self._inputs_that_need_marks(body_facts))

    def _inputs_that_need_marks(self, body_facts: Mapping[Var, TensorFacts]) -> set[int]:
        """Return the wanted inputs that have a hazard behind them: an op at which 0 * infinity could arise."""
        # A kink is a jump in a slope, as in `abs` at 0. It matters only to a second derivative, which can be taken only
        # if this backward pass is itself being recorded on the tape.
        hazards = ~Hazard.NONE if mode.grad else ~Hazard.KINK
        gets_marks = any(g is not None and g.live is not None for g in self.grads)
        if not gets_marks and not _may_hide_an_overflow(self.loop.body, body_facts):
            hazards &= ~Hazard.OVERFLOW  # no iteration could get a mark for an overflow, and carrying marks takes time
        return {i for i, facts in self.wanted.items() if facts.hazards & hazards}

    def first_carries(self) -> Tensors:
        """Return the gradients of the forward loop's last carries, and a total of zero for each shared tensor."""
        carried: Tensors = []
        for i in self.wanted_carries:
            carried += self.packing.pack(i, self.grads[i], self.inputs[i])
        for i in self.wanted_shared:
            total = zeros_like(self.inputs[i], sums.accumulator_dtype(self.inputs[i].dtype, self.loop.length or 0))
            carried += self.packing.pack(i, None, total)
        return carried

    def iteration(self, carried: Tensors, rows: Tensors) -> tuple[Tensors, Tensors]:
        """Go back through one iteration. Return the next carries, and the gradients of that iteration's rows."""
        loop, packing = self.loop, self.packing
        unread_carries, unread_rows = iter(carried), iter(rows)

        # Put together the inputs that the body had in this iteration, and the gradients of its outputs.
        saved = {var: next(unread_rows) for var in self.saved}
        body_inputs = [saved[var] for var in loop.body.inputs[: loop.carries]]
        body_inputs += [next(unread_rows) for _ in range(loop.rows)]
        body_inputs += self.inputs[len(body_inputs) :]
        seeds = {i: packing.unpack(i, unread_carries) for i in self.wanted_carries}
        seeds |= {i: Cotangent(next(unread_rows), g.present) for i, g in self.y_grads.items()}
        seeds |= {i: seeds[i]._replace(live=next(unread_rows)) for i in self.y_marks}

        grads = pull_back_through(loop.body, body_inputs, self.wanted, seeds, saved if self.is_traced else None)
        self.reached.update(grads)

        next_carried: Tensors = []
        for i in self.wanted_carries:
            next_carried += packing.pack(i, grads.get(i), body_inputs[i])
        for i in self.wanted_shared:
            total = add_to_total(packing.unpack(i, unread_carries), grads.get(i))
            next_carried += packing.pack(i, total, total.values)
        row_grads: Tensors = []
        for i in self.wanted_rows:
            row_grads += packing.pack(i, grads.get(i), body_inputs[i])
        return next_carried, row_grads

    def counted_iteration(self, carried: Tensors, no_rows: Tensors) -> tuple[Tensors, Tensors]:
        """Do `iteration` for a forward loop that stopped on a condition, and so filled only some of its rows.

        This counts down from the number of iterations that were taken, and picks out its rows itself. The first two
        carries say whether any iterations are left, and how many.
        """
        i = carried[1] - 1
        rows = [x[0] if self.loop.length == 1 else apply(GATHER, x, i.to(x.device)) for x in self.stacks]
        next_carried, _ = self.iteration(carried[2:], rows)
        return [i > 0, i, *next_carried], []

    def input_gradients(self, results: Tensors) -> list[Cotangent | None]:
        """Return the gradient of each input of the forward loop, from the backward loop's last carries and stacks."""
        grads: list[Cotangent | None] = [None] * len(self.inputs)
        unread = iter(results)
        for i in self.wanted_carries + self.wanted_shared + self.wanted_rows:
            values, present, live = self.packing.unpack(i, unread)
            if i not in self.conditional:
                present = None
            elif present is not None and i in self.wanted_rows:
                present = present.any()  # a stack has a gradient if any of its rows has one
            if i in self.reached or i in self.wanted_carries:
                grads[i] = Cotangent(values.astype(self.inputs[i].dtype), present, live)
        return grads


def _may_hide_an_overflow(body: Graph, facts: Mapping[Var, TensorFacts]) -> bool:
    """Return whether an op in the body may turn an overflow into a slope of zero, as `log` does in `log(1 + exp(x))`.

    An inner loop is not searched, and is assumed to have such an op.
    """
    for call in body.calls:
        reads_overflow = any(Hazard.OVERFLOW in facts.get(x, TensorFacts()).hazards for x in call.inputs)
        if "loop" in call.attrs or (reads_overflow and Hazard.OVERFLOW in hidden_by(call.primitive)):
            return True
    return False


def _vjp(
    needs: Sequence[bool],
    grads: Sequence[Cotangent | None],
    results: Tensors,
    *inputs: Tensor,
    loop: Loop,
    facts: Sequence[TensorFacts],
) -> list[Cotangent | None]:
    """The loop op's derivative rule, which runs a `_BackwardLoop`. That class explains the arguments."""
    if loop.length is None:
        raise JitError(
            "To differentiate a compiled loop, its iterations are saved, so their number needs a limit.",
            "Pass max_steps to mg.while_loop, or give mg.fori_loop integers as its bounds.",
        )
    # A result is wrapped with the device of the op's first input, but a loop may span several devices.
    for x, var in zip(results, loop.results):
        x.device = var.device
    backward = _BackwardLoop(loop, needs, grads, results, inputs, facts)
    if not backward.wanted:
        return [None] * len(inputs)
    if loop.stops:
        iterations_taken = results[0]
        first = [iterations_taken > 0, iterations_taken, *backward.first_carries()]
        last, _ = traced_loop(backward.counted_iteration, first, [], loop.length, stops=True)
        return backward.input_gradients(last[2:])
    is_over_examples = loop.is_over_examples and not backward.wanted_shared
    run_loop = partial(traced_loop, is_over_examples=is_over_examples) if backward.is_traced else python_loop
    last, stacks = run_loop(
        backward.iteration, backward.first_carries(), backward.stacks, loop.length, not loop.reverse
    )
    return backward.input_gradients(last + stacks)


def _loop_like(loop: Loop, iteration: Iteration, carry: Tensors, xs: Tensors) -> tuple[Tensors, Tensors]:
    """Trace and run a loop that has the settings of `loop`, but a transformed `iteration`.

    If `loop` stops on a condition, `carry` starts with one more carry than it did, which is the new loop's condition.
    """
    extra_carries = 1 if loop.stops else 0
    return traced_loop(
        iteration,
        carry,
        xs,
        loop.length,
        loop.reverse,
        stops=loop.stops,
        streams=[i + extra_carries for i in loop.streams],
        saves=len(loop.saved) > loop.carries,  # whether the old loop saved any costly results besides its carries
        is_over_examples=loop.is_over_examples,
    )


def _jvp(inputs: Sequence[Tensor], given: Sequence[Tangent | None], loop: Loop) -> tuple[Tensors, list[Tangent | None]]:
    """The loop op's rule for forward mode. Return its results and their tangents, from one loop that computes both.

    A carry's tangent is one more carry, a stack's is one more stack, and that of a shared tensor is shared.
    """
    body, carries = loop.body, loop.carries
    shared_start = carries + loop.rows
    # A carry that starts with no tangent needs one all the same, if a later iteration gives it one.
    varying = loop.dependent_values([tangent is not None for tangent in given], on_tape=True)
    varying_inputs = [i for i, var in enumerate(body.inputs) if var in varying]
    varying_carries = [i for i in varying_inputs if i < carries]
    varying_rows = [i for i in varying_inputs if carries <= i < shared_start]
    varying_ys = [i for i in range(carries, len(body.outputs)) if body.outputs[i] in varying]
    input_facts = list(map(facts_of, inputs, given))
    facts = loop.facts(input_facts)
    # `traced_loop` wants the condition in front, so a loop that stops carries its condition twice.
    extra_carries = 1 if loop.stops else 0
    tangents_start = extra_carries + carries

    def iteration(carried: Tensors, rows: Tensors) -> tuple[Tensors, Tensors]:
        values = [*carried[extra_carries:tangents_start], *rows[: loop.rows], *operands[shared_start:]]
        tangents = list(given)
        for i, x in zip(varying_carries + varying_rows, carried[tangents_start:] + rows[loop.rows :]):
            tangents[i] = Tangent(x, facts[body.inputs[i]])
        outputs, found = push_through(lambda *variables: evaluate(body, variables), values, tangents)
        next_carried = [*outputs[:carries], *_values_of(found, outputs, varying_carries)]
        ys = [*outputs[carries:], *_values_of(found, outputs, varying_ys)]
        return [outputs[1], *next_carried] if loop.stops else next_carried, ys

    # The dtypes of the carries are settled, so one that acts as a Python number becomes an ordinary tensor, as an
    # alias is. An alias is also off the tape if nothing is being recorded, and then the new loop saves nothing.
    operands = [alias(x) if i < carries or x.requires_grad else x for i, x in enumerate(inputs)]
    first = [*operands[:carries], *_values_of(given, inputs, varying_carries)]
    xs = [*operands[carries:shared_start], *_values_of(given, inputs, varying_rows)]
    last, stacks = _loop_like(loop, iteration, [operands[1], *first] if loop.stops else first, xs)
    y_count = len(body.outputs) - carries
    results = [*last[extra_carries:tangents_start], *stacks[:y_count]]
    result_facts = loop.facts_of_results(input_facts)
    tangents: list[Tangent | None] = [None] * len(results)
    for i, x in zip(varying_carries + varying_ys, last[tangents_start:] + stacks[y_count:]):
        tangents[i] = Tangent(x, result_facts[i])
    return results, tangents


def _values_of(tangents: Sequence[Tangent | None], tensors: Sequence[Tensor], positions: Sequence[int]) -> Tensors:
    """Return the tangents of the tensors at these positions, with zeros for those that have none."""
    return [tangent.values if (tangent := tangents[i]) else zeros_like(tensors[i]) for i in positions]


def _batch(batch: Batch, op: Primitive, *inputs: Tensor, loop: Loop) -> tuple[Tensor, ...]:
    """The loop op's batching rule."""
    gradient_size = sum(x.size for x in inputs if _gets_gradient(x) and not batch.maps(x))
    if loops_run_in_c() and is_quicker_per_example(loop, list(map(batch.maps, inputs)), batch.size, gradient_size):
        return _batch_per_example(batch, inputs, loop)
    return _batch_together(batch, inputs, loop)


def _gets_gradient(x: Tensor) -> bool:
    return x.requires_grad and mode.grad


def _batch_per_example(batch: Batch, inputs: Sequence[Tensor], loop: Loop) -> tuple[Tensor, ...]:
    """Run an outer loop over the examples, in which each example goes through the whole of `loop` on its own."""
    # A shared tensor that needs a gradient is broadcast, and so gets a row of gradients for each example. A running
    # total would tie each iteration of the derivative's loop to the one before, and threads could not share them.
    has_rows = [batch.maps(x) or _gets_gradient(x) for x in inputs]

    def iteration(no_carries: Tensors, rows: Tensors) -> tuple[Tensors, Tensors]:
        unread = iter(rows)
        return [], apply_loop(LOOP, *(next(unread) if is_row else x for x, is_row in zip(inputs, has_rows)), loop=loop)

    xs = [batch.stacked(x) for x in compress(inputs, has_rows)]
    _, results = traced_loop(iteration, [], xs, batch.size, is_over_examples=True)
    return tuple(results)


def _batch_together(batch: Batch, inputs: Sequence[Tensor], loop: Loop) -> tuple[Tensor, ...]:
    """Run one loop for all the examples, whose body is `vmap` of the old body.

    If the loop stops on a condition, the new loop has one more carry in front, which says whether any example is still
    running. An example that has stopped keeps its carries until the last one stops too.
    """
    body, carries = loop.body, loop.carries
    shared_start = carries + loop.rows
    extra_carries = 1 if loop.stops else 0
    # A carry that starts out the same for all the examples must still be mapped if a later iteration makes it differ.
    mapped_values = loop.dependent_values(map(batch.maps, inputs))
    inputs_mapped = [var in mapped_values for var in body.inputs]
    results_mapped = loop.dependent_results(map(batch.maps, inputs))
    stops_unevenly = loop.stops and inputs_mapped[1]
    operands = [batch.stacked(x) if is_mapped else x for x, is_mapped in zip(inputs, inputs_mapped)]
    in_axes = [0 if is_mapped else None for is_mapped in inputs_mapped]
    out_axes = [0 if is_mapped else None for is_mapped in results_mapped]
    tables = [i for i in tables_of(loop) if inputs_mapped[i]] if stops_unevenly else []
    if tables:
        body = with_stacked_tables(body, tables, batch.size)
        in_axes = [None if i in tables else axis for i, axis in enumerate(in_axes)] + [0] * len(tables)
    mapped_body = vmap(lambda *example: evaluate(body, example), in_axes, out_axes)

    def iteration(carried: Tensors, rows: Tensors) -> tuple[Tensors, Tensors]:
        carried = carried[extra_carries:]
        values = [*carried, *rows, *operands[shared_start:]]
        if stops_unevenly:
            # The values of an example that has stopped might fail a check, such as that of an index. So it runs on the
            # values of the first example that is still running, and its results are thrown away.
            is_running = carried[1]
            source = where(is_running, arange(batch.size, device=is_running.device), is_running.astype(int64).argmax())
            for i in compress(range(len(values)), inputs_mapped):
                if i not in tables:
                    values[i] = apply(GATHER, values[i], source.to(values[i].device))
            values += [source.to(values[i].device) for i in tables]
        outputs = mapped_body(*values)
        next_carried, ys = outputs[:carries], outputs[carries:]
        if stops_unevenly:
            for i in compress(range(carries), inputs_mapped):
                new = next_carried[i]
                takes_new = is_running.to(new.device).reshape(-1, *[1] * (new.ndim - 1))
                next_carried[i] = where(takes_new, new, carried[i])
        if loop.stops:
            return [next_carried[1].any(), *next_carried], ys
        return next_carried, ys

    # The dtypes of the carries are settled, so one that acts as a Python number becomes an ordinary tensor.
    first = [
        wrap(array_of(x), x.device) if is_weak_scalar(x) and not x.requires_grad else x for x in operands[:carries]
    ]
    # `vmap` has the examples along the first axis of a stack, but the loop needs the iterations there.
    xs = _swap_leading_axes(operands[carries:shared_start], inputs_mapped[carries:shared_start])
    last, ys = _loop_like(loop, iteration, [first[1].any(), *first] if loop.stops else first, xs)
    results = [*last[extra_carries:], *_swap_leading_axes(ys, results_mapped[carries:])]
    return tuple(
        x if is_mapped else broadcast_to(x, (batch.size, *x.shape)) for x, is_mapped in zip(results, results_mapped)
    )


def _swap_leading_axes(stacks: Tensors, mapped: Sequence[bool]) -> Tensors:
    """Swap the axis of examples with the axis of iterations, in those stacks that have both."""
    return [x.swapaxes(0, 1) if is_mapped else x for x, is_mapped in zip(stacks, mapped)]


LOOP = Primitive("loop", families.LOOP, None, _vjp, jvp=_jvp, batch=_batch, run=_run, spans_devices=True)
