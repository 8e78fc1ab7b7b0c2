"""Exact derivatives for the square of a root, a norm or an absolute value.

At x = 0, the chain rule turns the slope of `sqrt(x) ** 2` into 0 * infinity, though the function is just `x`.
So wherever a squared root is zero, the square is computed from what lies under the root:

    sqrt(x) ** 2          becomes   x
    abs(x) ** 2           becomes   x * x
    (sqrt(x) / s) ** 2    becomes   x / s / s

The values stay the same. Only the tape changes, so derivatives of every order follow.
The tape is also how a root is recognised, so nothing here runs unless a gradient is being recorded.
"""

from __future__ import annotations

import itertools
from dataclasses import replace

import numpy as np

from minigrad.core import PRIMITIVES, Node, Tensor, apply, current
from minigrad.core.slots import array_of, is_scalar, node_of, set_scalar, unmapped, written_at
from minigrad.ops import families
from minigrad.ops.copies import cast
from minigrad.ops.elementwise import UNKNOWN_SLOPE
from minigrad.ops.logic import WHERE, equal, where

# The same op as `where`. The backward sweep knows this one for a square that is smooth at zero.
EXACT_SQUARE = replace(WHERE)

_ROOTS = {"sqrt", "abs", "hypot"}
_SCALINGS = {"multiply", "divide", "negative"}
_MOVES = {"reshape", "transpose", "broadcast_to", "slice", "gather", "copy"}
_LEADS_TO_A_ROOT = _ROOTS | _SCALINGS | _MOVES
_DEPTH = 4  # how many ops may lie between a root and its square
_DEPTH_OF_TWINS = 10  # how many ops of a root that is written twice are compared

Pairs = list[tuple[Tensor, Tensor]]


def exact_at_zero(product: Tensor) -> Tensor:
    """`product`, which `multiply` has just made. If it squares a root, the same values with an exact tape."""
    node = node_of(product)
    if node is None or node.inputs is None:
        return product
    a, b = node.inputs
    if not (is_scaled_root(b) and is_scaled_root(a)):
        return product
    factors, divisors = _factors_of(a)
    others, other_divisors = _factors_of(b)
    match = _shared_root(factors, others)
    if match is None:
        return product
    root, twin, constants = match
    factors, others = _without(factors, root), _without(others, twin)
    if not may_hold_zero(root):
        return product

    exact = _square_of(root)
    for factor in factors + others:
        exact = exact * factor
    for divisor in divisors + other_divisors:
        exact = exact / divisor
    # No gradient may go back through the root where it is zero, so the ordinary product leaves those places out.
    is_zero = equal(root, 0)
    for ours, theirs in constants:  # the two roots are one only if these agree
        is_zero = is_zero & equal(ours, theirs).all()
    ordinary = apply(node.primitive, where(is_zero, 0, a), where(is_zero, 0, b))
    choice = WHERE if constants else EXACT_SQUARE
    chosen = apply(choice, is_zero, cast(exact, product.dtype), cast(ordinary, product.dtype))
    return set_scalar(chosen, is_scalar(product))


def is_scaled_root(x: Tensor, depth: int = _DEPTH) -> bool:
    """Whether `x` is a root, perhaps after it has been moved, or multiplied or divided by something else."""
    node = node_of(x)
    if node is None or node.primitive.name not in _LEADS_TO_A_ROOT or not depth:
        return False
    if node.primitive.name in _ROOTS:
        return bool(_inputs_of(node))
    # Every product asks this, so the costlier check comes last.
    inputs = node.inputs or ()
    for candidate in inputs if node.primitive is PRIMITIVES["multiply"] else inputs[:1]:
        if is_scaled_root(candidate, depth - 1):
            return bool(_inputs_of(node))
    return False


def may_hold_zero(x: Tensor) -> bool:
    """False if the values of `x` are at hand, and none of them is zero."""
    data = array_of(unmapped(x))
    return not (current().values_known and isinstance(data, np.ndarray) and data.all())


def _inputs_of(node: Node) -> tuple[Tensor, ...]:
    """The inputs of `node`, or none if a new op could not use them in the place of its result."""
    inputs = node.inputs
    if not inputs or node.id < current().started_at:
        return ()
    is_foreign = node.primitive.family is families.OPAQUE and node.primitive.run is not None  # a `custom_op`, say
    if is_foreign or node.primitive is UNKNOWN_SLOPE:  # the name of these does not say what they do
        return ()
    if any(written_at(x) > node.id for x in inputs):
        return ()
    # `mg.grad` marks its variables with a reshape that changes nothing. A gradient must not go around one.
    is_alias = node.primitive.name == "reshape" and node.attrs["shape"] == inputs[0].shape
    return () if is_alias else inputs


def _factors_of(x: Tensor, depth: int = _DEPTH) -> tuple[list[Tensor | int], list[Tensor]]:
    """The factors whose product is `x`, once it has been divided by the divisors, which come second."""
    node = node_of(x)
    if node is None or node.primitive.name not in _SCALINGS or not is_scaled_root(x, depth):
        return [x], []
    first, *rest = _inputs_of(node)
    factors, divisors = _factors_of(first, depth - 1)
    if node.primitive.name == "negative":
        return [*factors, -1], divisors
    if node.primitive.name == "divide":
        return factors, divisors + rest
    more_factors, more_divisors = _factors_of(rest[0], depth - 1)
    return factors + more_factors, divisors + more_divisors


def _shared_root(factors: list[Tensor | int], others: list[Tensor | int]) -> tuple[Tensor, Tensor, Pairs] | None:
    """A root among `factors` and its twin among `others`, with the constants that must agree for them to be equal."""
    for root, twin in itertools.product(factors, others):
        constants: Pairs = []
        if isinstance(root, int) or isinstance(twin, int):
            continue
        if is_scaled_root(root) and _are_twins(root, twin, constants, _DEPTH_OF_TWINS):
            return root, twin, constants
    return None


def _without(factors: list[Tensor | int], root: Tensor) -> list[Tensor | int]:
    position = next(i for i, factor in enumerate(factors) if factor is root)
    return factors[:position] + factors[position + 1 :]


def _are_twins(a: Tensor, b: Tensor, constants: Pairs, depth: int) -> bool:
    """Whether they are one tensor, or the same ops on the same variables, as in `abs(x - 1) * abs(x - 1)`.

    Constants may have no values yet, so each two that correspond are added to `constants`.
    """
    if a is b:
        return True
    if not (a.requires_grad or b.requires_grad):
        constants.append((a, b))
        return (a.shape, a.dtype, a.device) == (b.shape, b.dtype, b.device)
    first, second = node_of(a), node_of(b)
    if first is None or second is None or first.primitive is not second.primitive or not depth:
        return False
    ours, theirs = _inputs_of(first), _inputs_of(second)
    if not ours or len(ours) != len(theirs) or repr(first.attrs) != repr(second.attrs):
        return False
    return all(_are_twins(x, y, constants, depth - 1) for x, y in zip(ours, theirs))


def _square_of(root: Tensor) -> Tensor:
    """`root * root`, from what lies under it."""
    node = node_of(root)
    assert node is not None
    under, *others = _inputs_of(node)
    if node.primitive.name == "sqrt":
        return under
    if node.primitive.name == "abs":
        return under * under
    if node.primitive.name == "hypot":
        return under * under + others[0] * others[0]
    if node.primitive.name in _MOVES:
        return apply(node.primitive, under * under, *others, **node.attrs)
    return root * root
