"""The chain rule of forward mode: given the tangents of an op's inputs, find the tangent of its result.

A **tangent** is the rate at which a tensor changes as the inputs of the whole function move in one direction. An op
with the Jacobian `J` turns the tangent `v` into `J @ v`. Its derivative rule for reverse mode, the vjp, turns `g` into
`J.T @ g`. No op needs a second rule, because the first product follows from the op's family:

    element-wise    J is diagonal, and so equal to J.T: the vjp does the job.     sin(x)    ->  v * cos(x)
    linear          J is the op itself.                                           x[2:]     ->  v[2:]
    product         The op is linear in each factor: the product rule.            a @ b     ->  v_a @ b + a @ v_b

For any other op, the vjp is a linear function of `g` whose own Jacobian is `J.T`. So the vjp of the vjp is `J @ v`:

>>> J = mg.tensor([[1.0, 2.0], [3.0, 4.0]])
>>> _, pullback = mg.vjp(lambda x: J @ x, mg.ones(2))
>>> pullback(mg.tensor([1.0, 0.0]))[0]  # the first row of J
tensor([1., 2.])
>>> _, pushforward = mg.vjp(lambda g: pullback(g)[0], mg.zeros(2))
>>> pushforward(mg.tensor([1.0, 0.0]))[0]  # the first column
tensor([1., 3.])

Throughout this file, `None` stands for a tangent that is known to be zero.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from itertools import compress
from typing import Any

import numpy as np

from minigrad.autodiff.accumulation import add_up, whole
from minigrad.autodiff.by_definition import results_and_gradients
from minigrad.autodiff.multiple_outputs import Bundle
from minigrad.autodiff.singularities import (
    DATA_MOVEMENT,
    PRODUCTS,
    Hazard,
    TensorFacts,
    hidden_by,
    is_custom_op,
    is_piecewise_linear,
)
from minigrad.autodiff.sweep import pull_back
from minigrad.core import Attrs, Node, Primitive, Tensor, apply, current, int64, no_grad, wrap
from minigrad.core.arrays import has_nan
from minigrad.core.errors import TapeError
from minigrad.core.slots import array_of, unmapped
from minigrad.ops import families
from minigrad.ops.basics import sum_to
from minigrad.ops.checks import check_range
from minigrad.ops.copies import TRANSFER, cast, to
from minigrad.ops.creation import zeros_like
from minigrad.ops.elementwise import UNKNOWN_SLOPE, chain
from minigrad.ops.logic import isnan, where
from minigrad.ops.operands import as_tensor
from minigrad.ops.views import broadcast_to
from minigrad.transforms.probes import irregular_fractions

Tangents = Sequence[Tensor | None]

# The rules of these element-wise ops pass a tangent on, or choose it, and so cannot meet 0 * infinity.
_NEVER_MULTIPLY_BY_ZERO = {"add", "subtract", "negative", "copy", "where"}
# A user's rule counts as linear if two sums that should be equal differ by less than this share of their terms' size.
# That leaves room for rounding, and for a rule that solves a system only roughly.
_LINEARITY_TOLERANCE = 0.01


def push_forward(node: Node, inputs: Sequence[Tensor], tangents: Tangents, facts: Sequence[TensorFacts]) -> Tangents:
    """Return the tangent of each of the op's results. `facts` says which inputs may have an infinite tangent."""
    primitive = node.primitive
    if primitive is TRANSFER:
        return [to(_total(tangents), node.attrs["device"])]
    if primitive is UNKNOWN_SLOPE:  # even a tangent of zero gives NaN here, since it may be zero only by chance
        return [_total(tangents) * math.nan]
    if primitive.family is families.ELEMENTWISE:
        return [_elementwise(node, inputs, tangents, facts)]
    if primitive.family is families.CHECK:  # the op returns its input, and the tangent need not pass the check
        return tangents
    if primitive.is_linear or primitive.family in DATA_MOVEMENT:
        return [_linear(node, inputs, tangents)]
    if is_product(node):
        return [_product(node, inputs, tangents)]
    return _by_transposing(node, inputs, tangents)


def is_product(node: Node) -> bool:
    return node.primitive.name in PRODUCTS and not is_custom_op(node.primitive)


def has_users_rule(primitive: Primitive, attrs: Attrs) -> bool:
    """Return whether the op comes from a user's `mg.custom_op` or `mg.custom_vjp`."""
    return is_custom_op(primitive) or ("rule" in attrs and not attrs["rule"].is_linear)


def _total(terms: Tangents) -> Tensor:
    return functools.reduce(operator.add, [term for term in terms if term is not None])


def _shaped_as_result(tangent: Tensor, node: Node) -> Tensor:
    """Return the tangent with the shape and dtype of the op's result. It may lack those of a constant operand."""
    out = node.output
    tangent = cast(tangent, out.dtype)
    return tangent if tangent.shape == out.shape else broadcast_to(tangent, out.shape)


def _elementwise(node: Node, inputs: Sequence[Tensor], tangents: Tangents, facts: Sequence[TensorFacts]) -> Tensor:
    """Add up each input's tangent times the op's slope in that input."""

    def times_slope(position: int, factor: Tensor) -> Any:
        needs = [i == position for i in range(len(inputs))]
        return pull_back(node, inputs, needs, factor)[position]

    terms = []
    for position, tangent in enumerate(tangents):
        if tangent is None or (term := times_slope(position, tangent)) is None:
            continue
        if _zero_slope_wins(node, position, facts) and _may_hold_nan(term):
            with no_grad():
                slope = times_slope(position, as_tensor(1, tangent.dtype, tangent.device))
            term = where(isnan(term), chain(slope, term), term)  # `chain` gives 0 if its first factor is 0
        terms.append(term)
    return _shaped_as_result(_total(terms or [zeros_like(inputs[-1])]), node)


def _zero_slope_wins(node: Node, position: int, facts: Sequence[TensorFacts]) -> bool:
    """Return whether this input's tangent may be infinite, and if so, whether a slope of zero rightly cancels it.

    It does in `mask * sqrt(x)` at 0, and in `1 / (1 + exp(x))` once `exp` has overflowed. It does not in `cos(sqrt(x))`
    at 0, whose slope is -1/2. There the product stays NaN. `autodiff/singularities.py` has the same reasoning for
    reverse mode, and explains the hazards.
    """
    primitive = node.primitive
    hazards = facts[position].hazards & ~Hazard.KINK
    if not hazards or Hazard.UNKNOWN in hazards or primitive.name in _NEVER_MULTIPLY_BY_ZERO:
        return False
    if is_piecewise_linear(primitive) or (primitive.name == "divide" and position == 0):
        return True
    if is_product(node):
        # At any hazard but a root the factor is infinite too, so that the product itself is NaN.
        # Two roots hide each other, as in sqrt(x) * sqrt(4 * x).
        return Hazard.ROOT in hazards and Hazard.ROOT not in facts[1 - position].hazards
    return not hazards & hidden_by(primitive)


def _may_hold_nan(x: Tensor) -> bool:
    data = array_of(unmapped(x))
    return not (current().values_known and type(data) is np.ndarray) or has_nan(data)


def _linear(node: Node, inputs: Sequence[Tensor], tangents: Tangents) -> Tensor:
    """Apply the op itself to the tangents. An input of integers is an index, and stays as it is."""
    operands = []
    for x, tangent in zip(inputs, tangents):
        if tangent is None:
            operands.append(zeros_like(x) if x.dtype.kind == "f" else x)
        else:
            operands.append(tangent)
    return apply(node.primitive, *operands, **node.attrs)


def _product(node: Node, inputs: Sequence[Tensor], tangents: Tangents) -> Tensor:
    """Apply the product rule to the first two inputs. A third input is a bias, which the op adds to the product."""
    a, b, *_ = inputs
    a_tangent, b_tangent, *terms = tangents
    if a_tangent is not None:
        terms.append(apply(node.primitive, a_tangent, b, **node.attrs))
    if b_tangent is not None:
        terms.append(apply(node.primitive, a, b_tangent, **node.attrs))
    return _shaped_as_result(_total(terms), node)


def _by_transposing(node: Node, inputs: Sequence[Tensor], tangents: Tangents) -> Tangents:
    """Differentiate the op's vjp with respect to the gradients that the vjp is given."""
    has_several_results = isinstance(node.output, Bundle)
    device = inputs[0].device
    is_custom_vjp = "rule" in node.attrs
    if is_custom_vjp:  # this op returns its first inputs, each on its own device
        results = list(inputs[: len(node.output.items)])
    else:
        arrays = node.output.items.values() if has_several_results else [node.output]
        results = [wrap(data, device) for data in arrays]
    is_float = [x.dtype.kind == "f" for x in results]
    needs = [tangent is not None for tangent in tangents]
    seeds = [tangent for tangent in tangents if tangent is not None]

    def vjp(*grads: Tensor) -> list[Tensor]:
        positions = compress(range(len(results)), is_float)
        g = wrap(Bundle(dict(zip(positions, grads))), device) if has_several_results else grads[0]
        parts = list(pull_back(node, inputs, needs, g))
        parts += [None] * (len(inputs) - len(parts))  # a rule may leave out its last inputs, such as indices
        return [
            zeros_like(x) if part is None else sum_to(whole(add_up(None, part)), x.shape)
            for x, part in compress(zip(inputs, parts), needs)
        ]

    # A linear function has the same derivative everywhere, so zeros will do for our own rules. But a user's rule may
    # iterate until it has converged, and from zeros it would take no steps.
    is_users_rule = has_users_rule(node.primitive, node.attrs)
    gradient_like = _irregular_like if is_users_rule else zeros_like
    grads = [gradient_like(x) for x in compress(results, is_float)]
    pulled_back, found = results_and_gradients(vjp, grads, [True] * len(grads), seeds)
    if is_users_rule:
        name = node.attrs["rule"].name if is_custom_vjp else node.primitive.name
        _refuse_unless_linear(name, [*zip(grads, found)], [*zip(pulled_back, seeds)])
    unread = iter(found)
    return [next(unread) if has_tangent else None for has_tangent in is_float]


def _irregular_like(x: Tensor) -> Tensor:
    """Return fixed numbers between 1/2 and 1 that follow no pattern which a rule could have in common with them."""
    return cast((1 + irregular_fractions(x, start=1)) / 2, x.dtype)


def _refuse_unless_linear(
    name: str, forward: Sequence[tuple[Tensor, Tensor]], backward: Sequence[tuple[Tensor, Tensor]]
) -> None:
    """Raise unless `g . (J @ v)` equals `(J.T @ g) . v`. The two arguments hold the pairs of factors of those sums.

    The sums differ if the rule clips its gradient, say, or computes with NumPy, where the tape cannot follow it.
    """
    with no_grad():
        device = forward[0][0].device
        terms = [*(a * b for a, b in forward), *(-a * b for a, b in backward)]
        difference = _total([to(term.sum(), device) for term in terms])
        size = _total([to(abs(term).sum(), device) for term in terms])
        check_range(
            cast(abs(difference) > _LINEARITY_TOLERANCE * size, int64),
            0,
            0,
            lambda _: TapeError(
                f"Forward mode cannot use the derivative rule of {name}, because that rule is not linear in the "
                "gradient that it gets, or is not written in tensor ops.",
                "Use mg.grad, mg.vjp or mg.jacrev in place of mg.jvp or mg.jacfwd.",
            ),
        )
