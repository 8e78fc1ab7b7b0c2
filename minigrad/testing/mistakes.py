"""Guessing the mistake in a derivative rule from the numbers that it gives.

Each guess is a function that returns a `Mistake` if the evidence fits it exactly, and otherwise None. For example, the
guess "the sign is wrong" fits if the claimed gradient is minus the true one, for every measured element. The guesses
are tried in the order of `_GUESSES`, with the most specific first. In the explanations, `g` is the incoming gradient.
"""

from __future__ import annotations

import itertools
import math
from contextlib import suppress

import numpy as np

from minigrad.autodiff.singularities import is_custom_op
from minigrad.core import no_grad
from minigrad.ops.operands import as_tensor
from minigrad.testing.evidence import Evidence, is_match
from minigrad.testing.results import Mistake
from minigrad.testing.rule_edits import edit_that_mends
from minigrad.testing.subject import random_weights, unit

_MOST_USES = 64  # How many uses of one element are followed back through the rule, one backward pass each.


def probable_mistake(evidence: Evidence) -> Mistake:
    """Return the first guess that fits the evidence."""
    if evidence.subject.order > 1 and np.isfinite(evidence.claimed).all():
        return Mistake(
            "missing",
            "the rule gives the right values, but its own derivative is missing. Write it in tensor ops on what it is "
            "given, with no `.detach()`, no NumPy, and no array saved from the forward pass.",
        )
    for guess in _GUESSES:
        # A guess may call the rule with values that it was not written for. If that raises, the guess does not fit.
        with suppress(Exception):
            mistake = guess(evidence)
            if mistake:
                return mistake
    return Mistake("formula", "the formula for the slope is wrong, in a way that fits no usual slip. Derive it again.")


def _not_finite(evidence: Evidence) -> Mistake | None:
    if np.isfinite(evidence.claimed).all():
        return None
    return Mistake(
        "not finite",
        "the rule gives NaN or infinity, by a division by zero, a log of zero or an overflow. Rearrange its formula, "
        "or check at inputs where the true slope is finite.",
    )


def _missing(evidence: Evidence) -> Mistake | None:
    if evidence.whole_claim.any():
        return None
    return Mistake("missing", f"the gradient of {evidence.name} is missing: the rule returns None or zeros for it.")


def _not_linear_in_g(evidence: Evidence) -> Mistake | None:
    """Test how the rule uses the incoming gradient. A right rule is a linear function of it."""
    weights, claimed = evidence.weights, evidence.claimed
    if not is_match(evidence.claim_for(weights), claimed):
        return Mistake("not repeatable", "the rule keeps state or draws random numbers, so it gives two answers.")
    other_weights = random_weights(weights.size, seed=1) * 1.5
    other_claim = evidence.claim_for(other_weights)
    at_zero = evidence.claim_for(0 * weights)
    if is_match(other_claim, claimed) and is_match(at_zero, claimed):
        return Mistake("g ignored", "the rule ignores the incoming gradient g. By the chain rule, multiply by g.")
    if at_zero.any():
        return Mistake(
            "g ignored",
            "part of the rule ignores the incoming gradient g, since its result is not zero when g is. Multiply every "
            "term by g, and check the brackets.",
        )
    is_additive = is_match(evidence.claim_for(weights + other_weights), claimed + other_claim)
    if is_additive and is_match(evidence.claim_for(-2 * weights), -2 * claimed):
        return None
    return Mistake(
        "not linear",
        "the rule is not linear in the incoming gradient g. It may square, clip or test g, or apply a function to g "
        "that was meant for the input.",
    )


def _flat(evidence: Evidence) -> Mistake | None:
    if evidence.jacobian.any():
        return None
    return Mistake(
        "flat",
        f"the forward pass does not change with {evidence.name} here, but the rule gives it a gradient. A "
        "straight-through estimator does that on purpose, and cannot pass gradcheck.",
    )


def _swapped(evidence: Evidence) -> Mistake | None:
    for name, grad in evidence.comparison.grads.items():
        if name != evidence.name and evidence.is_true(grad):
            return Mistake("swapped", f"the gradients of {evidence.name} and {name} are swapped.")
    return None


def _sign_or_factor(evidence: Evidence) -> Mistake | None:
    true, claimed = evidence.true, evidence.claimed
    ratio = float(claimed @ true / (true @ true))
    # With a single element any ratio fits, so the ratio must also be the same at the user's own inputs.
    if not (is_match(claimed, ratio * true) and math.isclose(ratio, evidence.ratio_at_the_inputs, rel_tol=1e-4)):
        return None
    if math.isclose(ratio, -1, rel_tol=1e-4):
        return Mistake("sign", "the sign is wrong: the rule gives exactly minus the true gradient.")
    uses = np.count_nonzero(evidence.jacobian[:, 0])
    if uses > 1 and _is_broadcast(evidence) and math.isclose(ratio, 1 / uses, rel_tol=1e-4):
        return Mistake(
            "broadcast",
            f"the gradient is averaged over a broadcast, where it must be summed, so it lacks a factor of {uses}.",
        )
    explanation = f"a constant factor. The rule gives {ratio:.6g} times the true gradient"
    if abs(ratio) < 1:
        explanation += f", so it lacks a factor of {1 / ratio:.6g}"
    return Mistake("factor", f"{explanation}.{_origin_of_factor(evidence, max(abs(ratio), 1 / abs(ratio)))}")


def _origin_of_factor(evidence: Evidence, factor: float) -> str:
    """Return a sentence on where a factor of 1 or more may come from, or nothing."""
    shape = evidence.shape
    sizes = {math.prod(axes) for count in range(len(shape)) for axes in itertools.combinations(shape, count + 1)}
    for size in sorted(sizes - {0, 1}):
        if math.isclose(factor, size, rel_tol=1e-4):
            return f" If the forward pass takes a mean or a sum of {size} elements, the rule must do the same."
        if math.isclose(factor, size / (size - 1), rel_tol=1e-4):
            return f" One of the two passes may divide by {size}, and the other by {size - 1}."
    for base in (2, 10):
        if any(math.isclose(factor, math.log(base) ** power, rel_tol=1e-4) for power in (1, -1)):
            return f" That is the ln({base}) of a logarithm or a power in base {base}."
    return ""


def _is_broadcast(evidence: Evidence) -> bool:
    """Return whether the variable is repeated: each element feeds equally many outputs, and shares none of them."""
    calls = [evidence.call, *evidence.rule_calls] if evidence.call else []
    has_indices = any(x.dtype.kind in "iu" and x.ndim for call in calls for x in call.operands)
    feeds = evidence.jacobian != 0
    repeats = evidence.weights.size / math.prod(evidence.shape)
    return not has_indices and feeds.sum(axis=1).max() == 1 and feeds.sum(axis=0).max() == repeats


def _uses_not_added(evidence: Evidence) -> Mistake | None:
    """Test whether the rule passes back some of an element's uses correctly, and drops the others."""
    slopes = evidence.jacobian[:, 0]
    uses = np.flatnonzero(slopes)
    position = evidence.positions[0]
    if len(uses) > _MOST_USES:
        half = _MOST_USES // 2
        uses = np.union1d([*uses[:half], *uses[-half:]], uses[uses == position])
    claims = np.array([evidence.claim_for(unit(slopes.shape, int(use)))[0] for use in uses])
    is_kept = np.isclose(claims, slopes[uses], rtol=1e-4, atol=0)
    if not (is_kept.any() and (claims == 0).any() and (is_kept | (claims == 0)).all()):
        return None
    # A rule that sends the dropped gradients to other elements has some other mistake.
    dropped_use = uses[claims == 0][0]
    elsewhere = evidence.claim_for(unit(slopes.shape, dropped_use))
    if elsewhere[evidence.jacobian[dropped_use] == 0].any():
        return None

    ends = np.cumsum([math.prod(shape) for shape in evidence.output_shapes])
    output_of_use = np.searchsorted(ends, uses, side="right")
    if set(output_of_use[is_kept]).isdisjoint(output_of_use[~is_kept]):
        return Mistake("missing", f"the gradient that comes from output {output_of_use[~is_kept][0]} is missing.")
    if _is_broadcast(evidence):
        return Mistake("broadcast", "the input is broadcast, and its gradient is not summed over all of the copies.")
    is_diagonal = evidence.output_shapes == [evidence.shape] and uses[is_kept].tolist() == [position]
    is_gather = (evidence.jacobian != 0).sum(axis=1).max() == 1
    if is_diagonal and not is_gather:
        return Mistake(
            "term",
            "a term is missing. The rule treats the op as element-wise, but each input affects other outputs too, "
            "for example through a sum or a mean.",
        )
    return Mistake(
        "repeated indices",
        "an element is used more than once, through repeated indices or overlapping windows, and the gradients of its "
        "uses are not added up. `grad[i] = g` and `grad[i] += g` keep only one. Write `grad.at[i].add(g)`.",
    )


def _transposed(evidence: Evidence) -> Mistake | None:
    claim, shape = evidence.whole_claim, evidence.shape
    g: np.ndarray = evidence.weights.reshape(evidence.output_shapes[0])
    if claim.ndim >= 2 and evidence.is_true(claim.swapaxes(-1, -2)):
        slopes = evidence.jacobian[evidence.jacobian != 0]
        is_sum_or_mean = g.ndim < claim.ndim and np.allclose(slopes, slopes[0], rtol=1e-4, atol=0)
        if is_sum_or_mean:
            return Mistake(
                "axis", "g is repeated along the wrong axis. Put back the axis that the forward pass removed."
            )
        return Mistake("transpose", "the rule returns the transpose of the true gradient.")
    if g.ndim >= 2 and g.shape[-1] == g.shape[-2] and is_match(evidence.claim_for(g.swapaxes(-1, -2)), evidence.true):
        if g.ndim > claim.ndim:
            return Mistake("axis", "g is summed over the wrong axis.")
        return Mistake("transpose", "the rule uses the transpose of g, or lacks a transpose of g.")
    if claim.size == g.size and sorted(shape) == sorted(g.shape):
        is_reshaped = is_match(evidence.claimed, evidence.at_positions(g)) and claim.ndim >= 2
        if is_reshaped and is_match(np.sort(np.abs(evidence.jacobian), axis=0)[-1], np.ones(len(evidence.positions))):
            return Mistake("transpose", "the rule keeps g in its order, where it must transpose or move it back.")
    return None


def _forward_map_again(evidence: Evidence) -> Mistake | None:
    """Test whether the rule multiplies g by the Jacobian, where it should multiply by the Jacobian's transpose."""
    if evidence.weights.size != evidence.whole_claim.size:
        return None
    direction = {evidence.name: evidence.weights.reshape(evidence.shape)}
    if not is_match(evidence.comparison.slopes(direction, evidence.step), np.ravel(evidence.whole_claim)):
        return None
    return Mistake(
        "transpose",
        "the rule applies the forward map to g again, where it needs the transpose of that map: the transposed matrix, "
        "the inverse permutation, the opposite shift, the flipped filter, or the running sum from the other end.",
    )


def _wrong_axis_throughout(evidence: Evidence) -> Mistake | None:
    """Test whether the rule is right for transposed tensors. That also covers a rule that is written in NumPy."""
    call, operands = evidence.call, evidence.operands()
    if call is None or not is_custom_op(call.primitive) or len(evidence.shape) < 2 or len(evidence.output_shapes) > 1:
        return None
    device = call.inputs[0].device
    inputs = [operands.get(f"input {i}", x.numpy()) for i, x in enumerate(call.inputs)]
    g = evidence.weights.reshape(evidence.output_shapes[0])
    tensors = [as_tensor(np.transpose(x), device=device) for x in (g, operands["the output"], *inputs)]
    needs = [f"input {i}" == evidence.name for i in range(len(inputs))]
    with no_grad():
        grad = call.primitive.vjp(needs, *tensors, **call.attrs)[needs.index(True)]
    if grad is None or not evidence.is_true(grad.numpy().T):
        return None
    return Mistake("axis", "the rule works along the wrong axis. It would be right for the transposed input.")


def _factor_of_an_operand(evidence: Evidence) -> Mistake | None:
    """Test whether the gradient lacks a factor that is one of the op's inputs or its output, or has one too many."""
    if len(evidence.positions) < 2:
        return None
    for name, values in evidence.operands().items():
        with suppress(ValueError):
            factor = evidence.at_positions(np.broadcast_to(values, evidence.shape))
            if is_match(evidence.claimed * factor, evidence.true):
                return Mistake("factor", f"a factor is missing: the gradient must be multiplied by {name}.")
            if is_match(evidence.claimed, evidence.true * factor):
                return Mistake("factor", f"there is a factor too many: the gradient must be divided by {name}.")
    return None


def _wrong_mask(evidence: Evidence) -> Mistake | None:
    """Test whether the rule is right in one case of a function that has cases, such as `relu`, and wrong in another."""
    true, claimed = evidence.true, evidence.claimed
    is_wrong = np.abs(claimed - true) > 1e-4 * np.abs(true) + 1e-9 * np.abs(true).max()
    if is_wrong.all():
        if ((claimed == 0) != (true == 0)).all():
            return Mistake("mask", "the mask is inverted: the gradient is zero just where it should not be.")
        return None
    x = evidence.at_positions(evidence.subject.point(evidence.name))
    wrong_x, right_x = x[is_wrong], x[~is_wrong]
    if not len(wrong_x):
        return None
    if not true[is_wrong].any():
        return Mistake("mask", "a mask is missing or wrong: the rule gives a gradient to elements that have no effect.")
    if not claimed[is_wrong].any():
        return Mistake("mask", "a mask is wrong: the gradient is missing for some elements, and right for the others.")
    if not ((wrong_x.min() < right_x) & (right_x < wrong_x.max())).any() and len(x) > 2:
        return Mistake(
            "mask",
            f"one case of the function is wrong or masked wrongly. The rule fails for inputs from {wrong_x.min():.3g} "
            f"to {wrong_x.max():.3g}, and is right for the others.",
        )
    return None


def _missing_term(evidence: Evidence) -> Mistake | None:
    """Test whether the gradient lacks a multiple of g, or a term that is the same along a whole axis."""
    gap = evidence.true - evidence.claimed
    if evidence.output_shapes != [evidence.shape] or len(gap) < 3:
        return None
    g = evidence.at_positions(evidence.weights)
    share = gap @ g / (g @ g)
    if is_match(gap, share * g):
        return Mistake("term", f"a term is missing: the gradient needs {share:.6g} * g added to it.")
    is_element_wise = np.count_nonzero(evidence.jacobian) <= len(gap)
    if is_element_wise:
        return None
    # Suppose that a layer norm's rule treats the variance as a constant. An output's slope with respect to its own
    # input is then still roughly right. Its slopes with respect to the other inputs are 0, or the constant of a mean.
    own_slopes = evidence.jacobian[evidence.positions, np.arange(len(gap))]
    first_row = evidence.claim_for(unit(evidence.weights.shape, evidence.positions[0]))
    if abs(first_row[0] - own_slopes[0]) < abs(first_row[0]) and evidence.jacobian.shape[0] > 2:
        others_are_ignored = not first_row[1:].any()
        others_are_alike = len(np.unique(np.round(first_row[1:] / first_row[0], 8))) <= 2
        if others_are_ignored or others_are_alike:
            return Mistake(
                "term",
                "a term is missing. Each input also reaches the other outputs, through a statistic such as a mean, a "
                "variance or a norm, and the rule treats that statistic as a constant.",
            )
    return None


def _misplaced(evidence: Evidence) -> Mistake | None:
    if len(evidence.positions) != evidence.whole_claim.size:
        return None
    if not is_match(np.sort(evidence.claimed), np.sort(evidence.true)):
        return None
    return Mistake("order", "the rule gives the right numbers in the wrong places. Check its indices and its axes.")


def _nearly_right(evidence: Evidence) -> Mistake | None:
    if np.abs(evidence.claimed - evidence.true).max() > 0.02 * np.abs(evidence.true).max():
        return None
    return Mistake(
        "precision",
        "the rule is nearly right. It may use an approximation, a rounded constant or another epsilon than the forward "
        "pass does. If that is intended, pass a larger rtol.",
    )


_GUESSES = [
    _not_finite,
    _missing,
    _not_linear_in_g,
    _flat,
    _swapped,
    _sign_or_factor,
    _transposed,
    edit_that_mends,
    _uses_not_added,
    _forward_map_again,
    _wrong_axis_throughout,
    _factor_of_an_operand,
    _misplaced,
    _wrong_mask,
    _missing_term,
    _nearly_right,
]
