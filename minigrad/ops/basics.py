"""The ops that a first network needs, each with its forward computation and its derivative.

`forward` computes on arrays, with `xp` being NumPy (or CuPy on a GPU). `vjp`, short for vector-Jacobian product, holds
one derivative rule for each input. Such a rule takes `g`, the gradient of the result, then the result `out` and the
inputs, and returns that input's gradient. `chain(g, slope)` is `g * slope`, except that a zero `g` gives zero even if
the slope is infinite. `kernel` is the op in C, for the compiler, with `{0}` and `{1}` for the operands.
`reads_inputs=False` says that the derivative needs only the shapes of the inputs, and not their values. The family,
such as ELEMENTWISE, and `axes` tell `mg.jit` and `mg.vmap` how to treat the op: see `families.py`.
"""

from __future__ import annotations

from minigrad.core import Primitive, Tensor, apply, define, per_input, sums
from minigrad.ops import families
from minigrad.ops.elementwise import chain, run_pair
from minigrad.ops.operands import TensorLike
from minigrad.ops.squared_roots import exact_at_zero
from minigrad.ops.views import broadcast_to, with_axes_kept

__all__ = ["add", "multiply"]

ADD = define(
    "add",
    families.ELEMENTWISE,
    forward=lambda xp, a, b: xp.add(a, b),
    vjp=per_input(lambda g, out, a, b: g, lambda g, out, a, b: g),
    reads_inputs=False,
    kernel="{0} + {1}",
)
MULTIPLY = define(
    "multiply",
    families.ELEMENTWISE,
    forward=lambda xp, a, b: xp.multiply(a, b),
    vjp=per_input(lambda g, out, a, b: chain(g, b), lambda g, out, a, b: chain(g, a)),
    kernel="{0} * {1}",
)
SUM = define(
    "sum",
    families.REDUCTION,
    # This is x.sum(...), except that a long float32 sum is added up in float64, to limit rounding.
    forward=lambda xp, x, axis, keepdims: sums.total(xp, x, axis, keepdims),
    # Each term of a sum has slope 1, so `g` is repeated along the summed axes.
    vjp=per_input(lambda g, out, x, axis, keepdims: broadcast_to(with_axes_kept(g, x, axis), x.shape)),
    reads_inputs=False,
    is_linear=True,
    axes=("axis",),
    kernel="{0} + {1}",
)
# Both inputs have at least two axes: `products.matmul` turns vectors into matrices first.
# For out = a @ b, the gradients are g @ b.mT and a.mT @ g, where .mT transposes the last two axes.
MATMUL: Primitive = define(
    "matmul",
    families.CONTRACTION,
    forward=lambda xp, a, b: sums.product(xp, a, b),  # a @ b, again with care for long float32 sums
    vjp=per_input(lambda g, out, a, b: apply(MATMUL, g, b.mT), lambda g, out, a, b: apply(MATMUL, a.mT, g)),
)


def add(x1: TensorLike, x2: TensorLike) -> Tensor:
    """Return `x1 + x2`, element by element. The shapes broadcast, as in NumPy."""
    return run_pair(ADD, x1, x2)  # `run_pair` makes the operands tensors of one dtype, and calls `apply`


def multiply(x1: TensorLike, x2: TensorLike) -> Tensor:
    """Return `x1 * x2`, element by element. The shapes broadcast, as in NumPy."""
    # `exact_at_zero` matters only for a product like sqrt(x) * sqrt(x), whose slope at 0 is 1, not 0 times infinity.
    return exact_at_zero(run_pair(MULTIPLY, x1, x2))


def sum_to(grad: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Return `grad` summed down to `shape`, over the axes that broadcasting from `shape` added or stretched.

    Broadcasting uses each element of an input many times, and the gradients of all those uses add up.
    """
    added = grad.ndim - len(shape)
    stretched = [i for i, size in enumerate(shape, added) if size != grad.shape[i]]
    total = apply(SUM, grad, axis=(*range(added), *stretched), keepdims=not added)
    return total if total.shape == shape else total.reshape(shape)
