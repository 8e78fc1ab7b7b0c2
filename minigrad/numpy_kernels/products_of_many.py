"""Shortcuts for the derivatives of `prod` and `cumprod`, in eager mode.

The derivative rules never divide, so that they are right at a factor of zero, and that takes them many passes. But if
every product is an ordinary number, neither zero nor near the ends of its dtype's range, then the product of the other
factors is just `product / factor`. In any other case these kernels return `None`, and the rules run.

The kernels are written in tensor ops, which use several threads on large inputs.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from minigrad.core import CPU, Array, Tensor, wrap
from minigrad.core.arrays import is_all_finite
from minigrad.core.kernel_registry import GradArrays, register
from minigrad.core.slots import array_of
from minigrad.ops.cumulative import CUMPROD, PROD, cumsum
from minigrad.ops.families import reduced_shape
from minigrad.ops.ordering import flip


def _divided(terms: Tensor, products: Array, x: Array) -> GradArrays | None:
    """Return the gradient `terms / x`, unless one of the `products` behind the terms is near underflow."""
    if not x.size or not abs(wrap(products, CPU)).min() > np.sqrt(np.finfo(x.dtype).tiny):
        return None
    grad = array_of(terms / wrap(x, CPU))
    return [grad] if is_all_finite(grad) else None


def prod_vjp(
    needs: Sequence[bool], g: Array, out: Array, saved: None, x: Array, axis: tuple[int, ...], keepdims: bool
) -> GradArrays | None:
    return _divided(wrap(np.reshape(g * out, reduced_shape(x.shape, axis, keepdims=True)), CPU), out, x)


def cumprod_vjp(needs: Sequence[bool], g: Array, out: Array, saved: None, x: Array, axis: int) -> GradArrays | None:
    """`x[i]` is a factor of every result from `i` onwards."""
    terms = wrap(g, CPU) * wrap(out, CPU)
    return _divided(flip(cumsum(flip(terms, axis), axis), axis), out, x)


register(PROD, "numpy", backward=prod_vjp)
register(CUMPROD, "numpy", backward=cumprod_vjp)
