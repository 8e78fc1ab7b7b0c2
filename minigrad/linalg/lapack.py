"""Calling LAPACK's `eigh` and `svd` on a batch, through NumPy or CuPy, which is the array module `xp`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from minigrad.core import Array, ArrayModule
from minigrad.core.kernel_registry import BACKEND_KERNELS

# A function of a batch of matrices, each of whose results starts with the batch's axes.
Decomposition: TypeAlias = Callable[[Array], Sequence[Array]]

# From this many elements on, a call goes to the kernel in `eager/lapack_batches.py`.
_LARGE = 1 << 13


def call_lapack(function: Decomposition, a: Array) -> Sequence[Array]:
    """Return `function(a)`. This is the definition for which that kernel is registered."""
    return function(a)


def decompose(xp: ArrayModule, function: Decomposition, a: Array) -> Sequence[Array]:
    """Return `function(a)`, with NaN for the results of any matrix that is not finite.

    NumPy would raise for the whole batch, so each such matrix is replaced by zeros for the call.
    """
    is_finite = xp.isfinite(a)
    if is_finite.all():
        call = BACKEND_KERNELS["numpy"][call_lapack].forward if xp is np and a.size >= _LARGE else call_lapack
        return call(function, a)
    is_finite = is_finite.all((-2, -1))
    results = function(xp.where(is_finite[..., None, None], a, 0))
    one_or_nan = xp.where(is_finite, 1, xp.nan).astype(a.dtype)
    return [x * one_or_nan.reshape(a.shape[:-2] + (1,) * (x.ndim - is_finite.ndim)) for x in results]


def thin_svd(xp: ArrayModule, a: Array) -> Sequence[Array]:
    """Return `U`, `s` and the transpose of `V`, as NumPy's `svd(a, full_matrices=False)` does."""
    return decompose(xp, lambda x: xp.linalg.svd(x, full_matrices=False), a)


def singular_values(xp: ArrayModule, a: Array) -> Array:
    """Return only the singular values, which takes less than half as long. On a GPU, the call is the usual one."""
    return decompose(xp, lambda x: [np.linalg.svdvals(x)], a)[0] if xp is np else thin_svd(xp, a)[1]
