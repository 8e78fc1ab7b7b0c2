"""Loops under `vmap` whose examples stop at different times, and the choice between two ways to run them.

- In the **masked** form, there is one loop for the whole batch. It goes on until the last example has stopped, and the
  results for the examples that have stopped already are thrown away.
- In the **per-example** form, an outer loop goes over the examples, and each example runs its own loop to the end.

The per-example form does no work in vain, keeps a small example in registers, and lets threads share the examples. The
masked form fills vector registers with many examples, and turns their products with a shared weight into one large
product. The batching rule in `loop_op.py` builds both forms, and `is_quicker_per_example` chooses for it.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from minigrad.core import int64
from minigrad.graph.graphs import Call, Graph, Var
from minigrad.graph.loops import Loop
from minigrad.graph.tracing import CALL_SCHEDULE
from minigrad.ops import families
from minigrad.ops.data_movement import GATHER
from minigrad.ops.views import BROADCAST

# The slowest example of a batch is assumed to take this many times the iterations of an average example.
ASSUMED_UNEVENNESS = 2.5
ASSUMED_ITERATIONS = 10  # for an average example
# The rest are rough costs in clock cycles. This is the cost of starting an op on a batch, or on a large example.
OP_CYCLES = 10
# A function such as exp takes this long for one number, and hardly longer for a whole vector register.
FUNCTION_CYCLES = 40
VECTOR_BYTES = 32  # the size of a typical vector register
# The names of such functions in an op's C expression. Others, such as fabs and sqrt, are single instructions.
_SLOW_FUNCTIONS = re.compile("exp|log|pow|sin|cos|tan|erf|gamma")
# The compiler writes C for these factorisations. NumPy, which runs the others, would be slow on one matrix at a time.
FACTORISATIONS_IN_C = (
    *("solve", "solve_lower", "solve_upper", "inv", "det", "det_sign", "log_det", "cofactors"),
    *("cholesky", "qr", "pinv", "rank", "matrix_exp", "matrix_exp_derivative"),
)


def is_quicker_per_example(loop: Loop, mapped: Sequence[bool], examples: int, gradient_size: int) -> bool:
    """Return whether compiled code should run the loop for one example at a time.

    The answer depends only on the loop's ops and their shapes.

    Args:
        loop: The loop for one example.
        mapped: Whether each of its inputs differs between the examples.
        examples: The number of examples.
        gradient_size: The number of elements in the shared inputs that need a gradient. In the per-example form, each
            example fills a gradient of its own for those.
    """
    # Each draw of random numbers serves the whole batch, so the examples have to keep in step.
    if loop.streams or not examples:
        return False
    loops = list(_with_inner_loops(loop, mapped))
    if not all(_stays_in_compiled_code(each.body) for each, _ in loops):
        return False
    # A loop of at most one iteration is a branch.
    uneven = [(each, values) for each, values in loops if each.stops and each.body.inputs[1] in values]
    if all(each.length is not None and each.length <= 1 for each, _ in uneven):
        return False

    # These two are the cycles that one iteration of one example takes in each form.
    per_example = gradient_size / ASSUMED_ITERATIONS
    masked = 0.0
    for each, values in loops:
        for call in _simple_calls(each.body):
            per_example += _cycles_alone(call)
            masked += _cycles_in_a_batch(call, values) + OP_CYCLES / examples
    for each, _ in uneven:  # the masked form picks out each carry before an iteration, and chooses it afterwards
        masked += sum(1 + math.prod(var.shape) / 2 for var in each.body.inputs[1 : each.carries])
    return per_example < ASSUMED_UNEVENNESS * masked


def _with_inner_loops(loop: Loop, mapped: Sequence[bool]) -> Iterator[tuple[Loop, set[Var]]]:
    """Yield the loop and all the loops inside it, each with the values of its body that differ between the examples."""
    values = loop.dependent_values(mapped)
    yield loop, values
    for call in loop.body.calls:
        if call.primitive.family is families.LOOP:
            yield from _with_inner_loops(call.attrs["loop"], [var in values for var in call.inputs])


def _stays_in_compiled_code(body: Graph) -> bool:
    """Return whether the body is all on the CPU, and has no op that must return to Python, as a custom op must."""
    calls = list(_simple_calls(body))
    values = [*body.inputs, *(call.outputs[0] for call in calls)]
    return all(var.device.kind == "cpu" for var in values) and all(map(_runs_in_c, calls))


def _runs_in_c(call: Call) -> bool:
    family = call.primitive.family
    if family is families.MATRIX:
        return call.primitive.name in FACTORISATIONS_IN_C
    if family is families.CONTRACTION:
        return call.outputs[0].dtype.kind == "f"
    return family is not families.OPAQUE and call.primitive is not CALL_SCHEDULE


def _simple_calls(graph: Graph) -> Iterator[Call]:
    """Yield the graph's ops other than loops and views, with each composite replaced by the ops of its definition."""
    for call in graph.calls:
        if call.body is not None:
            yield from _simple_calls(call.body)
        elif call.primitive.family is not families.LOOP and not call.primitive.family.is_view:
            yield call


def _vectors(call: Call) -> float:
    """Return how many vector registers the op's elements would fill. For a product, count its multiplications."""
    family = call.primitive.family
    largest = call.inputs[0] if family is families.REDUCTION else call.outputs[0]
    depth = call.inputs[0].shape[-1] if family is families.CONTRACTION else 1
    return math.prod(largest.shape) * depth * largest.dtype.itemsize / VECTOR_BYTES


def _is_a_slow_function(call: Call) -> bool:
    return bool(_SLOW_FUNCTIONS.search(call.primitive.kernel or ""))


def _cycles_alone(call: Call) -> float:
    """Estimate the time of the op for an example that runs on its own."""
    if call.primitive.family is families.MATRIX:
        return OP_CYCLES * math.prod(call.inputs[0].shape)
    vectors = math.ceil(_vectors(call))
    if call.primitive.family is families.CONTRACTION and vectors > 4:  # a smaller product is plain arithmetic
        return 1.5 * vectors + 4 * OP_CYCLES
    return vectors * (FUNCTION_CYCLES if _is_a_slow_function(call) else 1)


def _cycles_in_a_batch(call: Call, mapped_values: set[Var]) -> float:
    """Estimate one example's share of the time of the op, when that runs on the whole batch."""
    vectors = _vectors(call)
    if call.primitive.family is families.CONTRACTION:
        shares_a_matrix = not mapped_values.issuperset(call.inputs)
        return vectors / 4 if shares_a_matrix else _cycles_alone(call)
    if call.primitive.family is not families.ELEMENTWISE:  # such an op handles the examples one by one anyway
        return max(2, _cycles_alone(call))
    if _is_a_slow_function(call):  # the processor overlaps the work on several vectors
        return vectors * FUNCTION_CYCLES / 4
    return vectors * 2  # the values pass through memory


def tables_of(loop: Loop) -> list[int]:
    """Return the positions of the loop's shared inputs that are **tables**: the body only picks elements from them.

    The stacks in which a `while_loop` saves its iterations are tables to the loop that computes its derivative.
    """
    body = loop.body
    used_otherwise = set(body.outputs)
    for call in body.calls:
        used_otherwise.update(call.inputs[1:] if call.primitive is GATHER else call.inputs)
    return [i for i in range(loop.carries + loop.rows, len(body.inputs)) if body.inputs[i] not in used_otherwise]


def with_stacked_tables(body: Graph, tables: Sequence[int], examples: int) -> Graph:
    """Return a body that takes the tables of all the examples, and an example's number for each as a further input.

    So `table[i]` becomes `tables[number, i]`. The masked form can then give one example the table of another by
    changing a number, where a copy of the table would take time in proportion to its size in every iteration.
    """
    inputs = body.inputs.copy()
    replacements: dict[Var, tuple[Var, Var]] = {}
    for i in tables:
        table = inputs[i]
        inputs[i] = replace(table, shape=(examples, *table.shape))
        inputs.append(Var((), int64, table.device))
        replacements[table] = inputs[i], inputs[-1]
    calls = []
    for call in body.calls:
        table, *indices = call.inputs
        if table in replacements:
            stacked, number = replacements[table]
            index = replace(number, shape=indices[0].shape)  # the indices of a gather all have one shape
            calls.append(Call(BROADCAST, [number], {"shape": index.shape}, [index]))
            call = replace(call, inputs=[stacked, index, *indices])
        calls.append(call)
    return Graph(inputs, body.constants, calls, body.outputs)
