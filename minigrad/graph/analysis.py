"""What can be known before any call: what a value rests on, how far it lies from another, and a graph's work."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping

from minigrad.graph.graphs import Call, Graph, Var
from minigrad.ops import families

_FASTER_AS_A_WHOLE = 8  # a composite's kernel, beside the single ops of its definition
_ELEMENTS_IN_AN_OP = 20_000


def roots_of(var: Var, producers: Mapping[Var, Call]) -> set[Var] | None:
    """The inputs and constants that `var` is computed from; `None` if the host has a say in it too."""
    seen, pending = {var}, [var]
    while pending:
        if call := producers.get(pending.pop()):
            if call.primitive.family.name in (families.OPAQUE.name, families.LOOP.name, "host"):
                return None
            pending += set(call.inputs) - seen
            seen.update(call.inputs)
    return seen - producers.keys()


def difference(a: Var, b: Var, graph: Graph, producers: Mapping[Var, Call]) -> int | None:
    """`a - b` for two integers, if it is the same in every call, as for `(i + 1) * n` and `i * n`."""

    def terms(var: Var, depth: int = 8) -> Counter[Var | None]:
        """A factor for each unknown, and under `None` the constant term."""
        if var in graph.constants:
            return Counter({None: graph.constants[var].item()})
        call = producers.get(var)
        is_whole = call and depth and all(x.dtype.kind in "iu" and not x.shape for x in call.inputs)
        name = call.primitive.name if call and is_whole else None
        if not call or name not in ("add", "subtract", "multiply", "copy", "transfer"):
            return Counter({var: 1})
        total, *others = (terms(x, depth - 1) for x in call.inputs)
        for other in others:
            if name != "multiply":
                total.update(other) if name == "add" else total.subtract(other)
            elif set(total) == {None} or set(other) == {None}:
                factor, rest = (total[None], other) if set(total) == {None} else (other[None], total)
                total = Counter({key: factor * count for key, count in rest.items()})
            else:
                return Counter({var: 1})
        return total

    (rest := terms(a)).subtract(terms(b))
    constant = rest.pop(None, 0)
    return None if any(rest.values()) else constant


def work_of(graph: Graph, op_cost: int = 0) -> float:
    """Roughly how long eager mode takes for it, counted in elements.

    The Python of the ops in a loop counts too, since tracing sees only one iteration.
    """
    total = 0.0
    for call in graph.calls:
        if call.primitive.family is families.LOOP:
            loop = call.attrs["loop"]
            total += (math.inf if loop.length is None else loop.length) * work_of(loop.body, _ELEMENTS_IN_AN_OP)
        elif call.body is not None:
            total += work_of(call.body) / _FASTER_AS_A_WHOLE + op_cost
        elif not call.primitive.family.is_view:
            total += math.prod(call.outputs[0].shape) + op_cost
    return total
