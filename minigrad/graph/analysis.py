"""Small questions about a graph that can be answered without running it.

The tracer asks which inputs a value depends on, and whether two integers always differ by the same amount. `mg.jit`
asks how much work a graph is, to decide whether tracing or compiling it is worth the time.

`producers` always maps each computed `Var` to the `Call` that computes it. Inputs and constants are not in it.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping

from minigrad.graph.graphs import Call, Graph, Var
from minigrad.ops import families

# A composite is an op that is defined in other ops, which are its `Call.body`. Its kernel is roughly this many times
# faster than those single ops.
_COMPOSITE_SPEEDUP = 8
_OP_OVERHEAD = 20_000  # the time that Python spends on one op, as the number of elements that take as long to compute
_MOST_DEPTH = 8  # how many ops back `difference` follows an integer


def roots_of(var: Var, producers: Mapping[Var, Call]) -> set[Var] | None:
    """Return the inputs and constants that `var` is computed from.

    Return `None` if Python code may affect the value. That is so if there is a loop on the way, an opaque op (one of
    which nothing is known but its forward function), or a call of a schedule, whose family is named "host".
    """
    seen = {var}
    pending = [var]
    while pending:
        call = producers.get(pending.pop())
        if call is not None:
            if call.primitive.family.name in (families.OPAQUE.name, families.LOOP.name, "host"):
                return None
            pending += set(call.inputs) - seen
            seen.update(call.inputs)
    return seen - producers.keys()


def difference(a: Var, b: Var, graph: Graph, producers: Mapping[Var, Call]) -> int | None:
    """Return `a - b` for two integers if it is provably the same in every call, and else `None`.

    This gives the slice `x[i * 4 : (i + 1) * 4]` a fixed length though `i` is traced. Its ends are written as `4i` and
    `4i + 4`, and the unknown `i` cancels.
    """
    terms = _linear_terms(a, graph, producers, _MOST_DEPTH)
    terms.subtract(_linear_terms(b, graph, producers, _MOST_DEPTH))
    constant = terms.pop(None, 0)
    return None if any(terms.values()) else constant


def _linear_terms(var: Var, graph: Graph, producers: Mapping[Var, Call], depth: int) -> Counter[Var | None]:
    """Write an integer as a sum of multiples of unknowns, looking through at most `depth` ops.

    The result has the coefficient of each unknown, and the constant term under `None`: `4 * i + 3` is
    `{i: 4, None: 3}`. A value that cannot be taken apart is itself an unknown.
    """
    if var in graph.constants:
        return Counter({None: graph.constants[var].item()})
    unknown: Counter[Var | None] = Counter({var: 1})
    call = producers.get(var)
    if call is None or depth == 0:
        return unknown
    name = call.primitive.name
    takes_single_integers = all(x.dtype.kind in "iu" and not x.shape for x in call.inputs)
    if not takes_single_integers or name not in ("add", "subtract", "multiply", "copy", "transfer"):
        return unknown

    total, *others = (_linear_terms(x, graph, producers, depth - 1) for x in call.inputs)
    for other in others:
        if name == "add":
            total.update(other)
        elif name != "multiply":
            total.subtract(other)
        # A product is linear only if one of its factors is a constant.
        elif set(total) == {None}:
            total = Counter({key: total[None] * coefficient for key, coefficient in other.items()})
        elif set(other) == {None}:
            total = Counter({key: other[None] * coefficient for key, coefficient in total.items()})
        else:
            return unknown
    return total


def work_of(graph: Graph, op_cost: int = 0) -> float:
    """Estimate how long the graph takes in eager mode, as a number of elements to compute.

    `op_cost` is added for each op, for the time that Python spends on it. That is counted only inside loops, where
    eager mode pays it in every iteration and tracing pays it once.
    """
    total = 0.0
    for call in graph.calls:
        if call.primitive.family is families.LOOP:
            loop = call.attrs["loop"]
            iterations = math.inf if loop.length is None else loop.length
            total += iterations * work_of(loop.body, _OP_OVERHEAD)
        elif call.body is not None:
            total += work_of(call.body) / _COMPOSITE_SPEEDUP + op_cost
        elif not call.primitive.family.is_view:
            total += math.prod(call.outputs[0].shape) + op_cost
    return total
