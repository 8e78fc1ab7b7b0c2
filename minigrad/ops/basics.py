"""The ops that a first network needs, each with its forward and its derivative.

A rule takes `g`, the gradient of the result, then the result and the inputs. It returns one input's gradient.
`chain(g, slope)` is `g * slope`, except that a zero `g` gives zero whatever the slope.
"""

from __future__ import annotations

from minigrad.core import Primitive, Tensor, apply, define, each, sums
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
    vjp=each(lambda g, out, a, b: g, lambda g, out, a, b: g),
    reads_inputs=False,
    kernel="{0} + {1}",
)
MULTIPLY = define(
    "multiply",
    families.ELEMENTWISE,
    forward=lambda xp, a, b: xp.multiply(a, b),
    vjp=each(lambda g, out, a, b: chain(g, b), lambda g, out, a, b: chain(g, a)),
    kernel="{0} * {1}",
)
SUM = define(
    "sum",
    families.REDUCTION,
    forward=lambda xp, x, axis, keepdims: sums.total(xp, x, axis, keepdims),  # x.sum(...), but a long one in doubles
    vjp=each(lambda g, out, x, axis, keepdims: broadcast_to(with_axes_kept(g, x, axis), x.shape)),
    reads_inputs=False,
    axes=("axis",),
    kernel="{0} + {1}",
)
# Both inputs have two axes or more: `products.matmul` sees to that.
MATMUL: Primitive = define(
    "matmul",
    families.CONTRACTION,
    forward=lambda xp, a, b: sums.product(xp, a, b),  # a @ b, with the same care
    vjp=each(lambda g, out, a, b: apply(MATMUL, g, b.mT), lambda g, out, a, b: apply(MATMUL, a.mT, g)),
)


def add(x1: TensorLike, x2: TensorLike) -> Tensor:
    """`x1 + x2`."""
    return run_pair(ADD, x1, x2)  # this makes the operands tensors of one dtype, and calls `apply`


def multiply(x1: TensorLike, x2: TensorLike) -> Tensor:
    """`x1 * x2`."""
    return exact_at_zero(run_pair(MULTIPLY, x1, x2))  # that changes nothing, unless this is a root times itself


def sum_to(grad: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Undo a broadcast from `shape`: sum over the axes that it added or stretched."""
    added = grad.ndim - len(shape)
    stretched = [i for i, size in enumerate(shape, added) if size != grad.shape[i]]
    total = apply(SUM, grad, axis=(*range(added), *stretched), keepdims=not added)
    return total if total.shape == shape else total.reshape(shape)
