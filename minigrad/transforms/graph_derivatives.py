"""What the derivatives of loops and of `remat` share: going back through a graph, and carrying the results."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence

from minigrad.autodiff.annotations import Cotangent
from minigrad.autodiff.backward import cotangents
from minigrad.autodiff.conditional_gradients import either
from minigrad.autodiff.pruning import between, fresh_input
from minigrad.autodiff.singularities import Facts
from minigrad.core import CPU, Tensor, bool_, mode, tick, using
from minigrad.core.slots import node_of, node_or_leaf
from minigrad.graph.evaluation import evaluate
from minigrad.graph.graphs import Graph, Var
from minigrad.ops.creation import zeros_like
from minigrad.ops.operands import as_tensor


def pull_back_through(
    graph: Graph,
    inputs: Sequence[Tensor],
    wanted: Mapping[int, Facts],
    seeds: Mapping[int, Cotangent],
    known: Mapping[Var, Tensor] | None = None,
) -> dict[int, Cotangent]:
    """Run `graph` again. From the gradients of some outputs, those of the `wanted` inputs; both by position.

    An input that no gradient reaches is left out.
    """
    since = tick()
    variables = {i: fresh_input(inputs[i]) for i in wanted}
    with using(grad=True, differentiating=mode.differentiating or since):
        results = evaluate(graph, [variables.get(i, x) for i, x in enumerate(inputs)], known)
    outputs = [results[i] for i in seeds]
    within, reads_outside = between(list(variables.values()), outputs, since)
    pairs = [(out, seed) for out, seed in zip(outputs, seeds.values()) if node_or_leaf(out) in within]
    sources = {i: node_or_leaf(x) for i, x in variables.items()}
    facts = {source: wanted[i]._replace(varies=True) for i, source in sources.items()}
    with using(grad=mode.grad and (reads_outside or any(seed.values.requires_grad for _, seed in pairs))):
        found = cotangents(pairs, set(map(node_of, variables.values())), within, facts=facts)
    return {i: each for i, source in sources.items() if isinstance(each := found.get(source), Cotangent)}


class Packing:
    """A loop carries only tensors. This says which parts of each input's `Cotangent` the backward loop carries.

    Every gradient has its values. Those in `flagged` also say whether they exist, and those in `marked` have marks.
    """

    def __init__(self, flagged: Collection[int], marked: Collection[int]) -> None:
        self._flagged, self._marked = flagged, marked

    def pack(self, i: int, cotangent: Cotangent | None, like: Tensor) -> list[Tensor]:
        """The tensors for input `i`. If it has no gradient, they are zeros like `like`."""
        values, present, live = cotangent or Cotangent(zeros_like(like))
        parts = [values]
        if i in self._flagged:
            parts.append(as_tensor(cotangent is not None, bool_, CPU) if present is None else present)
        if i in self._marked:
            parts.append(zeros_like(like) if live is None else (live != 0).astype(like.dtype))
        return parts

    def unpack(self, i: int, parts: Iterator[Tensor]) -> Cotangent:
        values = next(parts)
        present = next(parts) if i in self._flagged else None
        return Cotangent(values, present, next(parts) if i in self._marked else None)


def added(total: Cotangent, part: Cotangent | None) -> Cotangent:
    """A running total of a loop's turns, with one more. A part of the total that is not carried stays `None`."""
    if part is None:
        return total
    present = total.present
    if present is not None:
        present = as_tensor(True, bool_, CPU) if part.present is None else either(present, part.present)
    live = total.live if total.live is None or part.live is None else total.live + part.live
    return Cotangent(total.values + part.values, present, live)
