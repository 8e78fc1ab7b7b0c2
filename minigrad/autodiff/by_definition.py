"""Composites that take their derivative from their definition too."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from minigrad.autodiff.backward import gradients
from minigrad.autodiff.pruning import between, fresh_input
from minigrad.core import PRIMITIVES, Primitive, Tensor, apply, enable_grad, tick, trees
from minigrad.core.locks import new_lock
from minigrad.core.slots import node_of, node_or_leaf
from minigrad.ops.composites import composite
from minigrad.ops.creation import zeros_like

_defining = new_lock()


def results_and_gradients(
    function: Callable[..., Any], inputs: Sequence[Tensor], wanted: Sequence[bool], seeds: Sequence[Tensor]
) -> tuple[list[Tensor], list[Tensor]]:
    """The function's results, and the gradient of each input that is `wanted`, given `seeds` for the results."""
    since = tick()
    with enable_grad():
        fresh = [fresh_input(x) if needed else x for x, needed in zip(inputs, wanted)]
        results = trees.leaves(function(*fresh))
    variables = list(itertools.compress(fresh, wanted))
    within, _ = between(variables, results, since)
    pairs = [(out, seed) for out, seed in zip(results, seeds) if node_or_leaf(out) in within]
    found = gradients(pairs, {node_of(x) for x in variables}, within)
    return results, [found[key] if (key := node_or_leaf(x)) in found else zeros_like(x) for x in variables]


def inlined_composite(name: str, definition: Callable[..., Any]) -> Primitive:
    """Define a composite with no derivative of its own. Without a fast form, its single ops go on the tape.

    A node of it is differentiated by running the definition again. That is one more composite, `name_vjp`, so a
    graph holds it whole too. The compiler merges the repeated ops with those of the forward pass.
    """

    def pulled_back(*tensors: Tensor, wanted: tuple[bool, ...], attrs: dict[str, Any]) -> tuple[Tensor, ...]:
        inputs, seeds = tensors[: len(wanted)], tensors[len(wanted) :]
        return tuple(results_and_gradients(partial(definition, **attrs), inputs, wanted, seeds)[1])

    def vjp(needs: Sequence[bool], g: Any, out: Any, *inputs: Tensor, **attrs: Any) -> list[Tensor | None]:
        with _defining:  # on first use, since it has a derivative in turn
            derivative = PRIMITIVES.get(f"{name}_vjp") or inlined_composite(f"{name}_vjp", pulled_back)
        grads = iter(apply(derivative, *inputs, *trees.leaves(g), wanted=tuple(needs), attrs=attrs))
        return [next(grads) if needed else None for needed in needs]

    return composite(name, definition, vjp, is_inlined=True)
