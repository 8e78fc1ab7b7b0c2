"""The NumPy kernel for the usual length of vectors, which is the default of `linalg.norm`.

The definition scales each vector so that its squares cannot overflow, which takes several passes and is seldom needed.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from minigrad.core import Array, ArrayModule, sums
from minigrad.core.kernel_registry import register
from minigrad.linalg.norms import MODERATE, TWO_NORM
from minigrad.ops.families import reduced_shape


def two_norm(xp: ArrayModule, x: Array, axes: tuple[int, ...]) -> tuple[Array, tuple[()]] | None:
    """Return the lengths, or decline unless the sums of squares show that no vector needs scaling."""
    length = math.prod(x.shape[i] for i in axes)
    if axes == (x.ndim - 1,) and length <= sums.SHORT_SUM:
        total = np.einsum("...i,...i->...", x, x)  # `sum` is slow along short rows
    else:
        total = sums.total(xp, x * x, axes, keepdims=False)
    if not (total.min() > length / MODERATE**2 and total.max() < MODERATE**2):
        return None
    return xp.asarray(xp.sqrt(total), order="C"), ()


def two_norm_vjp(
    needs: Sequence[bool], g: Array, out: Array, saved: object, x: Array, axes: tuple[int, ...]
) -> list[Array]:
    """The gradient of a vector's length is the unit vector in its direction."""
    return [x * (g / out).reshape(reduced_shape(x.shape, axes, keepdims=True))]


register(TWO_NORM, "numpy", two_norm, two_norm_vjp)
