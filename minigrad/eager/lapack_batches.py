"""A quicker way to call LAPACK's `eigh` or `svd` on a large input, which changes no result.

`factorisation_routes.py` registers `call_on_threads` as the kernel of `call_lapack` in `linalg/lapack.py`. It serves
compiled code too, which pauses for those two ops.
"""

from __future__ import annotations

import contextlib
import contextvars
import math
import threading
from collections.abc import Sequence

import numpy as np

from minigrad.compiler.cpu import threads
from minigrad.core.system import IN_A_BROWSER
from minigrad.linalg.lapack import Decomposition
from minigrad.numpy_kernels.scratch import keep_freed_memory

# For matrices with a longer side than this, LAPACK starts threads of its own, which ours would only hinder.
_LONGEST_SIDE_TO_SHARE = 25
# With fewer elements than this for a thread, starting the thread costs more time than it saves.
_LEAST_ELEMENTS_PER_THREAD = 6000


def call_on_threads(function: Decomposition, a: np.ndarray) -> Sequence[np.ndarray]:
    """Return `function(a)`. Threads share a batch of small matrices, since NumPy lets them run LAPACK at once."""
    keep_freed_memory()  # or LAPACK's work arrays would come from the operating system anew in each call
    count = math.prod(a.shape[:-2])
    workers = min(count, a.size // _LEAST_ELEMENTS_PER_THREAD, threads.count())
    if workers < 2 or max(a.shape[-2:]) > _LONGEST_SIDE_TO_SHARE or IN_A_BROWSER:
        return function(a)

    shares = np.array_split(a.reshape(count, *a.shape[-2:]), workers)
    results: dict[int, Sequence[np.ndarray]] = {}

    def run_share(i: int) -> None:
        with contextlib.suppress(Exception):  # the calling thread tries a failed share again below, and raises
            results[i] = function(shares[i])

    # A new thread needs a copy of the context, which holds NumPy's settings for warnings.
    helpers = [threading.Thread(target=contextvars.copy_context().run, args=(run_share, i)) for i in range(1, workers)]
    for helper in helpers:
        helper.start()
    run_share(0)
    for helper in helpers:
        helper.join()
    parts = [results.get(i) or function(share) for i, share in enumerate(shares)]
    return [np.concatenate(each).reshape(a.shape[:-2] + each[0].shape[1:]) for each in zip(*parts)]
