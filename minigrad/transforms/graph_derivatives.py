"""Differentiating a graph, which the derivative rules of the loop op and of `remat` both need to do.

`remat` is the op that saves memory by computing a block again in the backward pass. Neither op keeps a tape of what
happens inside it. So `pull_back_through` runs the op's graph again, this time on the tape, and sweeps back through it.

A gradient here is a `Cotangent`, from `autodiff/annotations.py`. Beside its `values` it may have two more parts:

- A **flag**, `present`, says at run time whether the gradient exists at all. A parameter of a branch that was not taken
  has no gradient, which to an optimizer is not the same as a gradient of zeros.
- **Marks**, `live`, say which elements the result really depends on. A marked element's gradient can still be zero
  by chance, as that of `y` in `cos(y)` is at y = 0. Such a zero must give NaN, and not 0, if it later meets an infinite
  slope. See `autodiff/zero_times_infinity.py`.

A loop can carry only tensors, so `CotangentPacking` turns cotangents into lists of tensors and back.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence

from minigrad.autodiff.annotations import Cotangent
from minigrad.autodiff.backward import cotangents
from minigrad.autodiff.conditional_gradients import either
from minigrad.autodiff.pruning import fresh_input, tape_between
from minigrad.autodiff.singularities import TensorFacts
from minigrad.core import CPU, Tensor, bool_, mode, tick, using
from minigrad.core.slots import node_of, node_or_leaf
from minigrad.graph.evaluation import evaluate
from minigrad.graph.graphs import Graph, Var
from minigrad.ops.creation import zeros_like
from minigrad.ops.operands import as_tensor


def pull_back_through(
    graph: Graph,
    inputs: Sequence[Tensor],
    wanted: Mapping[int, TensorFacts],
    seeds: Mapping[int, Cotangent],
    known: Mapping[Var, Tensor] | None = None,
) -> dict[int, Cotangent]:
    """Run `graph` on the tape, and return the gradients of some inputs, given those of some outputs.

    Args:
        graph: The graph to differentiate.
        inputs: A tensor for each of its inputs.
        wanted: The positions of the inputs whose gradients are wanted, each with what is known of that input without
            looking at its data, such as a lower bound.
        seeds: The gradients of the outputs, by position.
        known: Saved values that need not be computed again. See `evaluate`.

    Returns:
        The gradients, by the position of the input. An input that no gradient reaches is left out.
    """
    started_at = tick()
    variables = {i: fresh_input(inputs[i]) for i in wanted}
    # `mode.differentiating` is the tick (a count that serves as a clock) at which the outermost derivative began.
    with using(grad=True, differentiating=mode.differentiating or started_at):
        results = evaluate(graph, [variables.get(i, x) for i, x in enumerate(inputs)], known)
    outputs = [results[i] for i in seeds]
    tape, reads_outside = tape_between(list(variables.values()), outputs, started_at)
    seeded = [(out, seed) for out, seed in zip(outputs, seeds.values()) if node_or_leaf(out) in tape]
    sources = {i: node_or_leaf(x) for i, x in variables.items()}
    # `varies` says that a gradient flows through the tensor.
    facts = {source: wanted[i]._replace(varies=True) for i, source in sources.items()}
    # The sweep itself goes on the tape only if its results depend on some other tensor that requires a gradient.
    may_be_differentiated = reads_outside or any(seed.values.requires_grad for _, seed in seeded)
    with using(grad=mode.grad and may_be_differentiated):
        found = cotangents(seeded, set(map(node_of, variables.values())), tape, facts=facts)
    gradients = {i: found.get(source) for i, source in sources.items()}
    return {i: gradient for i, gradient in gradients.items() if isinstance(gradient, Cotangent)}


class CotangentPacking:
    """Converts between the `Cotangent` of each input of a loop and the tensors that the backward loop carries for it.

    Every iteration must carry the same tensors, so the choice is made beforehand. The values are always carried.

    Args:
        flagged: The positions of the inputs whose flag is carried too.
        marked: The positions of the inputs whose marks are carried too.
    """

    def __init__(self, flagged: Collection[int], marked: Collection[int]) -> None:
        self._flagged = flagged
        self._marked = marked

    def pack(self, i: int, cotangent: Cotangent | None, like: Tensor) -> list[Tensor]:
        """Return the tensors for input `i`. With no cotangent, they are zeros like `like` and a false flag."""
        values, present, live = cotangent or Cotangent(zeros_like(like))
        parts = [values]
        if i in self._flagged:
            parts.append(as_tensor(cotangent is not None, bool_, CPU) if present is None else present)
        if i in self._marked:
            parts.append(zeros_like(like) if live is None else (live != 0).astype(like.dtype))
        return parts

    def unpack(self, i: int, parts: Iterator[Tensor]) -> Cotangent:
        """Take the tensors that `pack` made for input `i` from `parts`, and return them as a cotangent."""
        values = next(parts)
        present = next(parts) if i in self._flagged else None
        live = next(parts) if i in self._marked else None
        return Cotangent(values, present, live)


def add_to_total(total: Cotangent, term: Cotangent | None) -> Cotangent:
    """Add one iteration's gradient to a running total. If the total has no flag or no marks, nor does the result."""
    if term is None:
        return total
    present = total.present
    if present is not None:  # the total exists as soon as any term does, and a term with no flag always exists
        present = as_tensor(True, bool_, CPU) if term.present is None else either(present, term.present)
    live = total.live
    if live is not None and term.live is not None:
        live = live + term.live
    return Cotangent(total.values + term.values, present, live)
