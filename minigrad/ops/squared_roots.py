"""Exact derivatives for the square of a root, a norm or an absolute value.

At x = 0, the chain rule turns the slope of `sqrt(x) ** 2` into 0 * infinity, though the function is just `x`. This
matters in practice, because `norm(a - b) ** 2` is a common way to write a squared distance. So wherever a squared root
is zero, the square is computed from what lies under the root:

    sqrt(x) ** 2          becomes   x
    abs(x) ** 2           becomes   x * x
    (sqrt(x) / s) ** 2    becomes   x / s / s

>>> mg.grad(lambda x: mg.sqrt(x) ** 2)(mg.tensor(0.0))
tensor(1.)

The values stay the same. Only the tape changes, so derivatives of every order come out right. `multiply` passes each of
its results to `exact_at_zero`, which recognises a root by looking back along the tape. So nothing here has any effect
unless a gradient is being recorded.

In this file a *root* is the result of `sqrt`, `abs` or `hypot`. Two tensors are *twins* if they are one tensor, or were
computed by the same ops from the same inputs, like the two factors of `abs(x - 1) * abs(x - 1)`.
"""

from __future__ import annotations

import itertools
from dataclasses import replace

import numpy as np

from minigrad.core import PRIMITIVES, Node, Tensor, apply, current
from minigrad.core.recipes import pass_on_recipes
from minigrad.core.slots import array_of, is_weak_scalar, node_of, set_weak_scalar, unmapped, written_at
from minigrad.ops import families
from minigrad.ops.copies import cast
from minigrad.ops.elementwise import UNKNOWN_SLOPE
from minigrad.ops.logic import WHERE, equal, where

# This is the same op as `where`, but a separate object. By it the backward sweep recognises a square that is smooth at
# zero (see `autodiff/zero_times_infinity.py`).
EXACT_SQUARE = replace(WHERE)

# The names of the ops that give a root, and of the ops that may scale or rearrange a root on the way to its square.
_ROOTS = {"sqrt", "abs", "hypot"}
_SCALINGS = {"multiply", "divide", "negative"}
_MOVES = {"reshape", "transpose", "broadcast_to", "slice", "gather", "copy"}
_LEADS_TO_A_ROOT = _ROOTS | _SCALINGS | _MOVES
_DEPTH = 4  # how many ops back from a product to look for a root
_DEPTH_OF_TWINS = 10  # how many ops back to compare two roots, to see whether they are twins

# Pairs of constants, one from the history of each of two twins. The twins are equal only if each pair is.
ConstantPairs = list[tuple[Tensor, Tensor]]


def exact_at_zero(product: Tensor) -> Tensor:
    """Return `product`, the result of a `multiply`, or if it squares a root, equal values with exact derivatives."""
    node = node_of(product)
    if node is None or not node.inputs:
        return product
    a, b = node.inputs
    if not (is_scaled_root(b) and is_scaled_root(a)):
        return product
    # Take both operands apart into factors and divisors, and look for a root that occurs in both.
    factors, divisors = _factors_of(a)
    other_factors, other_divisors = _factors_of(b)
    match = _shared_root(factors, other_factors)
    if match is None:
        return product
    root, twin, constants = match
    factors, other_factors = _without(factors, root), _without(other_factors, twin)
    if not may_hold_zero(root):
        return product

    exact = _square_of(root)
    for factor in factors + other_factors:
        exact = exact * factor
    for divisor in divisors + other_divisors:
        exact = exact / divisor
    # The result is `exact` where the root is zero, and the ordinary product elsewhere. No gradient may go back through
    # the root where it is zero, so the operands of the ordinary product are masked there too.
    is_zero = equal(root, 0)
    for ours, theirs in constants:  # the two roots are equal only if these constants are
        is_zero = is_zero & equal(ours, theirs).all()
    ordinary = apply(node.primitive, where(is_zero, 0, a), where(is_zero, 0, b))
    # EXACT_SQUARE promises that `exact` is chosen wherever the root is zero, which is untrue if any constants differ.
    choice = WHERE if constants else EXACT_SQUARE
    inputs = is_zero, cast(exact, product.dtype), cast(ordinary, product.dtype)
    chosen = apply(choice, *inputs)
    pass_on_recipes(apply, choice, inputs, {}, chosen)  # as in `where`
    return set_weak_scalar(chosen, is_weak_scalar(product))


def is_scaled_root(x: Tensor, depth: int = _DEPTH) -> bool:
    """Return whether the tape shows that `x` is a root, perhaps after being rearranged, negated or scaled."""
    node = node_of(x)
    if node is None or node.primitive.name not in _LEADS_TO_A_ROOT or not depth:
        return False
    if node.primitive.name in _ROOTS:
        return bool(_inputs_of(node))
    # Either operand of a multiplication may be the root, but only the first input of the other ops. Every product runs
    # this function, so the costlier check, `_inputs_of`, comes last.
    inputs = node.inputs or ()
    for candidate in inputs if node.primitive is PRIMITIVES["multiply"] else inputs[:1]:
        if is_scaled_root(candidate, depth - 1):
            return bool(_inputs_of(node))
    return False


def may_be_looked_into(x: Tensor) -> bool:
    """Return whether `exact_at_zero` may need the inputs of the op that made `x`, which forward mode would drop."""
    return is_scaled_root(x, _DEPTH + 1)  # the product itself is one op further from the root than its factors


def may_hold_zero(x: Tensor) -> bool:
    """Return whether some element of `x` may be zero. It is False only if the values are at hand, and none is zero."""
    data = array_of(unmapped(x))  # inside `vmap`, these are the values of all the examples
    return not (current().values_known and isinstance(data, np.ndarray) and data.all())


def _inputs_of(node: Node) -> tuple[Tensor, ...]:
    """Return the inputs of `node`, or an empty tuple if it is not safe to compute with them in place of its result."""
    inputs = node.inputs
    # The node may have been freed, or be older than the trace that is running.
    if not inputs or node.id < current().started_at:
        return ()
    # The name of a user's `custom_op` does not say what the op does. Nor does the name of UNKNOWN_SLOPE, which is
    # called "copy" but has a derivative of NaN.
    is_custom = node.primitive.family is families.OPAQUE and node.primitive.run is not None
    if is_custom or node.primitive is UNKNOWN_SLOPE:
        return ()
    # An input that has been written in place since the op ran no longer holds the values that the op saw.
    if any(written_at(x) > node.id for x in inputs):
        return ()
    # `mg.grad` marks each of its variables with a reshape that changes nothing. A gradient must not bypass that mark.
    is_alias = node.primitive.name == "reshape" and node.attrs["shape"] == inputs[0].shape
    return () if is_alias else inputs


def _factors_of(x: Tensor, depth: int = _DEPTH) -> tuple[list[Tensor | int], list[Tensor]]:
    """Return `(factors, divisors)`, such that `x` is the product of the factors divided by each of the divisors.

    Only products and quotients that lead to a root are taken apart. A negation becomes the factor -1.
    """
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


def _shared_root(
    factors: list[Tensor | int], other_factors: list[Tensor | int]
) -> tuple[Tensor, Tensor, ConstantPairs] | None:
    """Return `(root, twin, constants)` for a root among `factors` that has a twin among `other_factors`, or None.

    The two are equal if each pair in `constants` is.
    """
    for root, twin in itertools.product(factors, other_factors):
        constants: ConstantPairs = []
        if isinstance(root, int) or isinstance(twin, int):
            continue
        if is_scaled_root(root) and _are_twins(root, twin, constants, _DEPTH_OF_TWINS):
            return root, twin, constants
    return None


def _without(factors: list[Tensor | int], root: Tensor) -> list[Tensor | int]:
    """Return `factors` with one occurrence of `root` removed. `list.remove` would compare the tensors' values."""
    position = next(i for i, factor in enumerate(factors) if factor is root)
    return factors[:position] + factors[position + 1 :]


def _are_twins(a: Tensor, b: Tensor, constants: ConstantPairs, depth: int) -> bool:
    """Return whether `a` and `b` are one tensor, or come from the same ops on the same variables.

    The values of constants may not be known yet, under `mg.jit`. So they are not compared here: each pair of
    corresponding constants is appended to `constants`, for the caller to compare with tensor ops.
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
    """Return `root * root`, computed from what lies under the root."""
    node = node_of(root)
    assert node is not None
    under, *others = _inputs_of(node)
    if node.primitive.name == "sqrt":
        return under
    if node.primitive.name == "abs":
        return under * under
    if node.primitive.name == "hypot":
        return under * under + others[0] * others[0]
    # Square first, and rearrange afterwards. The product `under * under` passes through `exact_at_zero` too.
    if node.primitive.name in _MOVES:
        return apply(node.primitive, under * under, *others, **node.attrs)
    return root * root
