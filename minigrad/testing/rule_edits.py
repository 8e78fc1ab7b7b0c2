"""Finding the mistake in a derivative rule by trying small edits to it, until one makes the gradient right.

A derivative rule is tensor code, so an *interpreter*, an object that intercepts each op, can change one of its ops as
it runs. Take this rule for a softmax over axis 1:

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

from minigrad.core import PRIMITIVES, Attrs, Interpreter, Primitive, Tensor, apply
from minigrad.ops import families
from minigrad.ops.operands import as_tensor
from minigrad.ops.products import matmul
from minigrad.testing.evidence import Evidence, is_match
from minigrad.testing.localising import OpCall
from minigrad.testing.results import Mistake

_MOST_OPS = 100  # Only this many of the rule's ops are edited.
_REVERSED = slice(None, None, -1)

# What runs in place of an op. It gets the op's inputs and attributes.
Replacement = Callable[..., Tensor]


class _Edit(NamedTuple):
    replacements: dict[int, Replacement]  # By the position of the op among those of the backward pass.
    mistake: Mistake  # What was wrong, if this edit mends the gradient.


class _Editor(Interpreter):
    """An interpreter that runs some of the ops in another way. It counts the ops as `OpLog` does."""

    observes_derivatives = True  # so that the backward pass runs op by op, with no faster kernel in a rule's place

    def __init__(self, replacements: dict[int, Replacement]) -> None:
        self._replacements = replacements
        self._positions = itertools.count()

    def apply(self, primitive: Primitive, inputs: tuple[Tensor, ...], attrs: Attrs) -> Any:
        replacement = self._replacements.get(next(self._positions), partial(apply, primitive))
        return replacement(*inputs, **attrs)


def edit_that_mends(evidence: Evidence) -> Mistake | None:
    """Return the mistake that one small edit of the rule would mend, if there is one."""
    # Edits need a single faulty op. They also need several measured elements, since one might match by chance.
    if evidence.call is None or len(evidence.positions) < 2:
        return None
    calls = evidence.rule_calls[:_MOST_OPS]
    edits = itertools.chain(
        _axis_edits(calls),
        _edits_of_every_use_of_an_axis(calls),
        _alignment_edits(calls),
        _product_edits(calls),
        _operand_edits(calls, evidence),
    )
    for edit in edits:
        claim = _claim_with(evidence, edit.replacements)
        if claim is not None and is_match(claim, evidence.true):
            return edit.mistake
    return _wrong_term(calls, evidence)


def _claim_with(evidence: Evidence, replacements: dict[int, Replacement]) -> np.ndarray | None:
    """Return the gradient that the edited rule gives, or None if the edit makes the rule raise."""
    incoming = evidence.weights
    with suppress(Exception):
        return evidence.at_positions(evidence.subject.gradients(incoming, _Editor(replacements))[evidence.name])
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


def _axis_of(call: OpCall) -> int | None:
    """Return the one axis along which an op works, as a sum, a softmax or a flip does. Otherwise return None."""
    if call.name == "slice":
        flipped = [axis for axis, index in enumerate(call.attrs["key"]) if index == _REVERSED]
        return flipped[0] if len(flipped) == 1 else None
    if call.primitive.axes != ("axis",):  # these are the names of the op's attributes that hold axes
        return None
    axes = np.atleast_1d(call.attrs["axis"])
    return int(axes[0]) if len(axes) == 1 else None


def _along_another_axis(
    call: OpCall, axis: int, keeps_mean: bool, adds_keepdims: bool, /, *inputs: Tensor, **attrs: Any
) -> Tensor:
    """Run the op along `axis`. With `keeps_mean`, a sum is scaled so that the division after it still gives a mean."""
    x = inputs[0]
    if call.name == "slice":
        return x[(slice(None),) * axis + (_REVERSED,)]
    changes: dict[str, object] = {"axis": (axis,) if isinstance(attrs["axis"], tuple) else axis}
    if adds_keepdims and "keepdims" in attrs:
        changes["keepdims"] = True
    result = _with_attributes(call.primitive, changes, *inputs, **attrs)
    if keeps_mean and call.name == "sum":
        return result * (x.shape[attrs["axis"][0]] / x.shape[axis])
    return result


def _edits_of_every_use_of_an_axis(calls: list[OpCall]) -> Iterator[_Edit]:
    """Move all the ops that work along one axis to another, as when both means of a norm are taken the wrong way."""
    axes = [_axis_of(call) for call in calls]
    for old in sorted({axis for axis in axes if axis is not None}):
        users = {position: calls[position] for position, axis in enumerate(axes) if axis == old}
        first = users[min(users)]
        new_axes = [axis for axis in range(first.inputs[0].ndim) if axis != old]
        for new, keeps_mean, adds_keepdims in itertools.product(new_axes, (False, True), (False, True)):
            fix = f"axis {new}, with keepdims=True" if adds_keepdims else f"axis {new}"
            explanation = f"the wrong axis. From the op {first.place} on, axis {old} should be {fix}."
            replacements: dict[int, Replacement] = {
                position: partial(_along_another_axis, call, new, keeps_mean, adds_keepdims)
                for position, call in users.items()
            }
            yield _Edit(replacements, Mistake("axis", explanation))


def _with_reshaped_input(
    primitive: Primitive, side: int, shape: tuple[int, ...], /, *inputs: Tensor, **attrs: Any
) -> Tensor:
    return apply(primitive, *(x.reshape(shape) if i == side else x for i, x in enumerate(inputs)), **attrs)


def _alignment_edits(calls: list[OpCall]) -> Iterator[_Edit]:
    """Let a vector that is broadcast in an element-wise op lie along another axis, as a column in place of a row."""
    for position, call in enumerate(calls):
        if call.primitive.family is not families.ELEMENTWISE:
            continue
        result_shape = call.results[0].shape
        for side, x in enumerate(call.inputs):
            is_vector = x.size > 1 and x.size in x.shape
            for axis, length in enumerate(result_shape):
                if is_vector and length == x.size:
                    shape = tuple(length if i == axis else 1 for i in range(len(result_shape)))
                    explanation = (
                        f"the wrong axis. In the {call.name} {call.place}, the operand of shape {x.shape} is broadcast "
                        f"the wrong way, and needs the shape {shape}."
                    )
                    replacement = partial(_with_reshaped_input, call.primitive, side, shape)
                    yield _Edit({position: replacement}, Mistake("axis", explanation))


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
    """Let the rule read the op's output, or a transpose, in place of an input, either everywhere or in a single op."""
    operands = evidence.operands()
    substitutions = [
        (operands[old], operands[new], Mistake("operand", f"the rule uses {old} where it needs {new}."))
        for old, new in itertools.permutations(operands, 2)
    ]
    for name, matrix in operands.items():
        if matrix.ndim >= 2:
            mistake = Mistake("transpose", f"the rule uses {name} where it needs the transpose of that matrix.")
            substitutions.append((matrix, matrix.swapaxes(-1, -2), mistake))
    for old, new, mistake in substitutions:
        if old.shape != new.shape or np.array_equal(old, new):
            continue
        readers = {
            position: partial(_with_operand, call.primitive, old, new)
            for position, call in enumerate(calls)
            if any(np.array_equal(x.numpy(), old) for x in call.inputs)
        }
        yield _Edit(dict(readers), mistake)
        for position, replacement in readers.items():
            yield _Edit({position: replacement}, mistake)


def _with_scaled_term(primitive: Primitive, side: int, factor: float, *terms: Tensor) -> Tensor:
    return apply(primitive, *(term * factor if i == side else term for i, term in enumerate(terms)))


def _wrong_term(calls: list[OpCall], evidence: Evidence) -> Mistake | None:
    """Find one term of an addition or a subtraction that some constant factor would put right."""
    if len(evidence.positions) < 3:  # with fewer measured elements, some factor might fit by chance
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
