"""Composite ops that have no derivative rule of their own, and are differentiated through their definitions.

A *composite* is an op that is defined as a function of other tensor ops (see `ops/composites.py`). Some composites
come with a hand-written vjp (vector-Jacobian product, the derivative rule). `inlined_composite` derives one instead:
it runs the definition on the tape, and sweeps back over that tape.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from minigrad.autodiff.backward import gradients
from minigrad.autodiff.pruning import fresh_input, tape_between
from minigrad.core import PRIMITIVES, Attrs, Primitive, Tensor, apply, enable_grad, tick, trees
from minigrad.core.locks import new_lock
from minigrad.core.slots import node_of, node_or_leaf
from minigrad.ops.composites import composite
from minigrad.ops.creation import zeros_like

# Keeps two threads from defining the same `<name>_vjp` op at once.
_defining = new_lock()


def results_and_gradients(
    function: Callable[..., Any], inputs: Sequence[Tensor], wanted: Sequence[bool], seeds: Sequence[Tensor]
) -> tuple[list[Tensor], list[Tensor]]:
    """Run `function(*inputs)` on the tape, and differentiate it.

    `seeds` holds a gradient for each of the function's results, and `wanted` says for each input whether to compute its
    gradient. Return the list of the results, and the list of the wanted gradients.
    """
    since = tick()  # every node that is made from now on has a larger id than this
    with enable_grad():
        # A fresh input is a new tensor with the same values, so that other uses of `x` do not count in its gradient.
        fresh = [fresh_input(x) if needed else x for x, needed in zip(inputs, wanted)]
        results = trees.leaves(function(*fresh))
    variables = list(itertools.compress(fresh, wanted))
    # `within` is the part of the tape that leads from the variables to the results. The sweep visits nothing else.
    within, _ = tape_between(variables, results, since)
    pairs = [(out, seed) for out, seed in zip(results, seeds) if node_or_leaf(out) in within]
    found = gradients(pairs, {node_of(x) for x in variables}, within)
    grads = []
    for x in variables:
        source = node_or_leaf(x)
        grads.append(found[source] if source in found else zeros_like(x))
    return results, grads


def inlined_composite(name: str, definition: Callable[..., Any]) -> Primitive:
    """Define a composite op whose derivative follows from `definition`, and return the op.

    If no kernel runs the op in eager mode, it is *inlined*: the ops of its definition go on the tape one by one, each
    with its own vjp. But if a kernel runs the op, or if it is being traced, the op is a single node. The vjp of that
    node runs the definition again and differentiates it. That work is itself a composite, named `<name>_vjp`, so a
    graph holds it as one op too. The compiler merges the repeated ops with those of the forward pass.
    """

    def definition_of_vjp(*tensors: Tensor, wanted: tuple[bool, ...], attrs: Attrs) -> tuple[Tensor, ...]:
        """Return the wanted gradients. `tensors` are the op's inputs, followed by the gradients of its results."""
        inputs, seeds = tensors[: len(wanted)], tensors[len(wanted) :]
        _, grads = results_and_gradients(partial(definition, **attrs), inputs, wanted, seeds)
        return tuple(grads)

    def vjp(
        needs: Sequence[bool],
        g: Tensor | tuple[Tensor, ...],
        out: Tensor | tuple[Tensor, ...],
        *inputs: Tensor,
        **attrs: object,
    ) -> list[Tensor | None]:
        # The derivative op is defined only on first use. It has a derivative op of its own, and so on without end.
        with _defining:
            derivative = PRIMITIVES.get(f"{name}_vjp") or inlined_composite(f"{name}_vjp", definition_of_vjp)
        grads = iter(apply(derivative, *inputs, *trees.leaves(g), wanted=tuple(needs), attrs=attrs))
        return [next(grads) if needed else None for needed in needs]

    return composite(name, definition, vjp, is_inlined=True)
