"""Calling LAPACK's `eigh` and `svd` on a batch, through NumPy or CuPy, which is the array module `xp`."""

from __future__ import annotations

import contextlib
import contextvars
import math
import threading
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from minigrad.core import Array, ArrayModule
from minigrad.core.system import IN_A_BROWSER

# A function of a batch of matrices, each of whose results starts with the batch's axes.
Decomposition: TypeAlias = Callable[[Array], Sequence[Array]]

# For matrices with a longer side than this, LAPACK starts threads of its own, which ours would only hinder.
_LONGEST_SIDE_TO_SHARE = 25
# With fewer elements than this for a thread, starting the thread costs more time than it saves.
_LEAST_ELEMENTS_PER_THREAD = 6000


def decompose(xp: ArrayModule, function: Decomposition, a: Array) -> Sequence[Array]:
    """Return `function(a)`, with NaN for the results of any matrix that is not finite.

    NumPy would raise for the whole batch, so each such matrix is replaced by zeros for the call.
    """
    is_finite = xp.isfinite(a)
    if is_finite.all():
        return _on_threads(function, a) if xp is np else function(a)
    is_finite = is_finite.all((-2, -1))
    results = function(xp.where(is_finite[..., None, None], a, 0))
    return [xp.where(is_finite.reshape(a.shape[:-2] + (1,) * (x.ndim - is_finite.ndim)), x, xp.nan) for x in results]


def thin_svd(xp: ArrayModule, a: Array) -> Sequence[Array]:
    """Return `U`, `s` and the transpose of `V`, as NumPy's `svd(a, full_matrices=False)` does."""
    return decompose(xp, lambda x: xp.linalg.svd(x, full_matrices=False), a)


def singular_values(xp: ArrayModule, a: Array) -> Array:
    """Return only the singular values, which takes less than half as long. On a GPU, the call is the usual one."""
    return decompose(xp, lambda x: [np.linalg.svdvals(x)], a)[0] if xp is np else thin_svd(xp, a)[1]


def _on_threads(function: Decomposition, a: np.ndarray) -> Sequence[np.ndarray]:
    """Return `function(a)`. A large batch of small matrices is shared among threads, which changes no result.

    NumPy lets other threads run while it is in LAPACK.
    """
    count = math.prod(a.shape[:-2])
    most_threads = min(count, a.size // _LEAST_ELEMENTS_PER_THREAD)
    if most_threads < 2 or max(a.shape[-2:]) > _LONGEST_SIDE_TO_SHARE or IN_A_BROWSER:
        return function(a)
    from minigrad.compiler.cpu import threads  # the compiler's package loads on first use

    shares = np.array_split(a.reshape(count, *a.shape[-2:]), min(most_threads, threads.count()))
    results: dict[int, Sequence[np.ndarray]] = {}

    def run_share(i: int) -> None:
        with contextlib.suppress(np.linalg.LinAlgError):  # the caller tries this share again below, and raises
            results[i] = function(shares[i])

    # A new thread needs a copy of the context, which holds NumPy's settings for warnings.
    helpers = [
        threading.Thread(target=contextvars.copy_context().run, args=(run_share, i)) for i in range(1, len(shares))
    ]
    for helper in helpers:
        helper.start()
    run_share(0)
    for helper in helpers:
        helper.join()
    parts = [results.get(i) or function(share) for i, share in enumerate(shares)]
    return [np.concatenate(each).reshape(a.shape[:-2] + each[0].shape[1:]) for each in zip(*parts)]
