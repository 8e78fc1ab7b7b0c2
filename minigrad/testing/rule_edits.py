"""Finding the mistake in a derivative rule by trying small edits to it, until one makes the gradient right.

A derivative rule is tensor code, so an interpreter can change one of its ops as it runs. Take this rule for a softmax
over axis 1:

    out * (g - (g * out).sum(axis=0, keepdims=True))

One of the edits runs that `sum` over axis 1 instead. The gradient then matches finite differences, so the message can
name both the line and the fix. The user's code is not changed.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from minigrad.core import PRIMITIVES, Interpreter, Primitive, Tensor, apply
from minigrad.core.errors import MinigradError
from minigrad.ops import families
from minigrad.ops.operands import as_tensor
from minigrad.ops.products import matmul
from minigrad.testing.evidence import Evidence, is_match
from minigrad.testing.localising import OpCall, OpLog
from minigrad.testing.results import Mistake

_MOST_OPS = 100  # Only this many of the rule's ops are edited.

# What runs in place of an op. It gets the op's inputs and attributes.
Replacement = Callable[..., Tensor]


class _Edit(NamedTuple):
    replacements: dict[int, Replacement]  # By the position of the op among those of the backward pass.
    mistake: Mistake  # What was wrong, if this edit mends the gradient.


class _Editor(Interpreter):
    """An interpreter that runs some of the ops in another way. It counts the ops as `OpLog` does."""

    observes_derivatives = True

    def __init__(self, replacements: dict[int, Replacement]) -> None:
        self._replacements = replacements
        self._positions = itertools.count()

    def apply(self, primitive: Primitive, inputs: tuple[Tensor, ...], attrs: dict[str, Any]) -> Any:
        replacement = self._replacements.get(next(self._positions), partial(apply, primitive))
        return replacement(*inputs, **attrs)


def edit_that_mends(evidence: Evidence) -> Mistake | None:
    """Return the mistake that one small edit of the rule would mend, if there is one."""
    if evidence.call is None or len(evidence.positions) < 2:
        return None
    log = OpLog()
    evidence.subject.gradients(evidence.weights, log)
    calls = log.calls[:_MOST_OPS]
    edits = itertools.chain(_axis_edits(calls), _product_edits(calls), _operand_edits(calls, evidence))
    for edit in edits:
        claim = _claim_with(evidence, edit.replacements)
        if claim is not None and is_match(claim, evidence.true):
            return edit.mistake
    return _wrong_term(calls, evidence)


def _claim_with(evidence: Evidence, replacements: dict[int, Replacement]) -> np.ndarray | None:
    """Return the gradient that the edited rule gives, or None if the edit makes the rule raise."""
    with suppress(MinigradError, ValueError, IndexError):
        return evidence.at_positions(evidence.subject.gradients(evidence.weights, _Editor(replacements))[evidence.name])
    return None


def _with_attributes(primitive: Primitive, changes: dict[str, Any], *inputs: Tensor, **attrs: Any) -> Tensor:
    return apply(primitive, *inputs, **(attrs | changes))


def _axis_edits(calls: list[OpCall]) -> Iterator[_Edit]:
    """Run a reduction or a running total along another axis, or let a reduction keep its axis."""
    for position, call in enumerate(calls):
        primitive, ndim = call.primitive, call.inputs[0].ndim
        options: list[tuple[dict[str, Any], str]] = []
        if primitive.family is families.REDUCTION:
            if not call.attrs["keepdims"]:
                options.append(({"keepdims": True}, "needs keepdims=True"))
            for count in range(1, ndim + 1):
                for axes in itertools.combinations(range(ndim), count):
                    fix = f"should run over axis {axes[0]}" if count == 1 else f"should run over the axes {axes}"
                    options.append(({"axis": axes}, fix))
                    options.append(({"axis": axes, "keepdims": True}, f"{fix}, with keepdims=True"))
        elif primitive.family is families.CUMULATIVE:
            options += [({"axis": axis}, f"should run along axis {axis}") for axis in range(ndim)]
        for changes, fix in options:
            mistake = Mistake("axis", f"the wrong axis. The {call.name} {call.place} {fix}.")
            yield _Edit({position: partial(_with_attributes, primitive, changes)}, mistake)


def _rearranged_product(swaps: bool, transposes_a: bool, transposes_b: bool, a: Tensor, b: Tensor) -> Tensor:
    left = a.mT if transposes_a else a
    right = b.mT if transposes_b else b
    return matmul(right, left) if swaps else matmul(left, right)


def _product_edits(calls: list[OpCall]) -> Iterator[_Edit]:
    """Transpose or swap the operands of a matrix product, and exchange a multiplication with a division."""
    for position, call in enumerate(calls):
        if call.name == "matmul":
            for swaps, transposes_a, transposes_b in itertools.product((False, True), repeat=3):
                a = "a.T" if transposes_a else "a"
                b = "b.T" if transposes_b else "b"
                fixed = f"{b} @ {a}" if swaps else f"{a} @ {b}"
                explanation = f"a transpose or the order in the product `a @ b` {call.place}. It should be `{fixed}`."
                replacement = partial(_rearranged_product, swaps, transposes_a, transposes_b)
                yield _Edit({position: replacement}, Mistake("transpose", explanation))
        elif call.name in ("multiply", "divide"):
            other = "divide" if call.name == "multiply" else "multiply"
            mistake = Mistake("formula", f"the rule should {other} {call.place}, where it does the opposite.")
            yield _Edit({position: partial(apply, PRIMITIVES[other])}, mistake)


def _with_operand(primitive: Primitive, old: np.ndarray, new: np.ndarray, *inputs: Tensor, **attrs: Any) -> Tensor:
    replaced = [as_tensor(new, x.dtype, x.device) if np.array_equal(x.numpy(), old) else x for x in inputs]
    return apply(primitive, *replaced, **attrs)


def _operand_edits(calls: list[OpCall], evidence: Evidence) -> Iterator[_Edit]:
    """Let the rule read the op's output in place of an input, say, either everywhere or in a single op."""
    for (old_name, old), (new_name, new) in itertools.permutations(evidence.operands().items(), 2):
        if old.shape != new.shape or np.array_equal(old, new):
            continue
        readers = {
            position: partial(_with_operand, call.primitive, old, new)
            for position, call in enumerate(calls)
            if any(np.array_equal(x.numpy(), old) for x in call.inputs)
        }
        mistake = Mistake("operand", f"the rule uses {old_name} where it needs {new_name}.")
        yield _Edit(dict(readers), mistake)
        for position, replacement in readers.items():
            yield _Edit({position: replacement}, mistake)


def _with_scaled_term(primitive: Primitive, side: int, factor: float, *terms: Tensor) -> Tensor:
    return apply(primitive, *(term * factor if i == side else term for i, term in enumerate(terms)))


def _wrong_term(calls: list[OpCall], evidence: Evidence) -> Mistake | None:
    """Find one term of an addition or a subtraction that some constant factor would put right."""
    if len(evidence.positions) < 3:
        return None
    for (position, call), side in itertools.product(enumerate(calls), (1, 0)):
        if call.name not in ("add", "subtract"):
            continue
        # The gradient usually depends linearly on the term. One more run then shows which factor would close the gap.
        doubled = _claim_with(evidence, {position: partial(_with_scaled_term, call.primitive, side, 2.0)})
        if doubled is None or is_match(doubled, evidence.claimed):
            continue
        effect = doubled - evidence.claimed
        factor = round(float(1 + (evidence.true - evidence.claimed) @ effect / (effect @ effect)), 7)
        claim = _claim_with(evidence, {position: partial(_with_scaled_term, call.primitive, side, factor)})
        if claim is None or not is_match(claim, evidence.true):
            continue
        term = f"the {('first', 'second')[side]} term of the {'+' if call.name == 'add' else '-'} {call.place}"
        if abs(factor + 1) < 1e-5:
            return Mistake("sign", f"{term} has the wrong sign.")
        if abs(factor) < 1e-5:
            return Mistake("term", f"{term} should not be there.")
        return Mistake("factor", f"{term} lacks a factor of {factor:.6g}.")
    return None
