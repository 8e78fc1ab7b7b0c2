"""Finding the tensors that a function *closes over*, and running the function with other tensors in their place.

`lambda y: -rate * y` closes over `rate`: it uses that tensor without getting it as an argument. The transforms work on
arguments. So a solver that has to differentiate the user's function with respect to `rate` needs the tools here.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

from minigrad.autodiff.pruning import fresh_input
from minigrad.core import Attrs, Interpreter, Primitive, Tensor, apply, current, enable_grad, tick
from minigrad.core.errors import JitError
from minigrad.graph.evaluation import evaluate
from minigrad.graph.graphs import Graph
from minigrad.graph.loop_tracing import trace_iteration
from minigrad.transforms.rematerialisation import OpLogger

R = TypeVar("R")


class _Watching(Interpreter):
    """Lets each op run, and notes those of its inputs that are older than this interpreter."""

    def __init__(self) -> None:
        self._started_at = tick()  # ids rise with time, so an older tensor has a smaller id than this
        self.older_inputs: dict[Tensor, None] = {}  # an ordered set

    def apply(self, primitive: Primitive, inputs: tuple[Tensor, ...], attrs: Attrs) -> Tensor | tuple[Tensor, ...]:
        self.older_inputs.update((x, None) for x in inputs if x.id < self._started_at)
        return apply(primitive, *inputs, **attrs)


def run_and_watch(f: Callable[[], R]) -> tuple[R, list[Tensor]]:
    """Return `f()`, and the tensors from before the call that its ops have read."""
    with _Watching() as watching:
        return f(), list(watching.older_inputs)


class Replacing(Interpreter):
    """Within this `with` block, an op that is applied to a key of `replacements` gets that key's value instead."""

    def __init__(self, replacements: Mapping[Tensor, Tensor]) -> None:
        self._replacements = replacements

    def apply(self, primitive: Primitive, inputs: tuple[Tensor, ...], attrs: Attrs) -> Tensor | tuple[Tensor, ...]:
        return apply(primitive, *(self._replacements.get(x, x) for x in inputs), **attrs)


def convert_closure(
    f: Callable[[Tensor], Tensor], x: Tensor
) -> tuple[Callable[[Tensor, Sequence[Tensor]], Tensor], list[Tensor]]:
    """Return a function `pure` and the tensors that `f` closes over, so that `pure(x, those tensors)` is `f(x)`.

    `pure` repeats the ops of `f`, and not its Python. So it can be called later, as in a backward pass, when the
    variables that `f` reads have changed.
    """
    variable = fresh_input(x.detach())  # a graph lets a gradient through only the ops that were on the tape
    with enable_grad():
        if current().values_known and not current().is_mapping:
            # The ops really run, so `f` may branch on their values.
            with OpLogger(None) as logger:
                argument = logger.var_of(variable)
                result = logger.var_of(f(variable))
            others = [var for var in logger.inputs if var is not argument]
            graph = Graph([argument, *others], {}, logger.calls, [result])
            captured = [logger.inputs[var] for var in others]
        else:
            trace = trace_iteration(lambda no_carries, rows: ([], [f(rows[0])]), [], [variable[None]])
            if trace.written:
                raise JitError(
                    "This function runs again for its derivative, so it must not draw random numbers or write to a "
                    "tensor from outside.",
                    "Draw the numbers before the call, and put a module in eval() mode.",
                )
            graph, captured = trace.body, trace.shared
    return (lambda x, captured: evaluate(graph, [x, *captured])[0]), captured
