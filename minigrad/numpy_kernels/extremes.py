"""The kernels of `argmax` and `argmin` in eager mode, for NumPy and CuPy, and that of `x.at[...].max` and `.min`.

NumPy's own `argmax` first copies an array that it cannot read in order, such as a transposed one. To keep those copies
small, a large array is halved again and again, and NumPy searches each piece.
"""

from __future__ import annotations

import math
from functools import partial

import numpy as np

from minigrad.core import Array, ArrayModule
from minigrad.core.kernel_registry import ResultAndSaved, register
from minigrad.ops.at import SCATTER_EXTREME
from minigrad.ops.reductions import ARGMAX, ARGMIN

PART_BYTES = 1 << 17  # the largest piece that NumPy is allowed to copy


def positions(name: str, xp: ArrayModule, x: Array, axis: tuple[int, ...]) -> ResultAndSaved:
    """Return the index of the first extreme value, and `()` since there is nothing to save for a backward pass.

    `name` is "argmax" or "argmin". `axis` holds neighbouring axes, which are searched as if flattened into one.
    """
    before, after = x.shape[: axis[0]], x.shape[axis[-1] + 1 :]
    if xp is not np or x.nbytes <= PART_BYTES:
        lines = x if len(axis) == 1 else x.reshape(*before, math.prod(x.shape[i] for i in axis), *after)
        best = getattr(lines, name)(axis[0])
        if xp is not np and x.dtype.kind == "f":  # NumPy finds the first of several NaNs, but CuPy may find any
            is_nan = lines != lines
            best = xp.where(is_nan.max(axis[0]), is_nan.argmax(axis[0]), best)
        return xp.asarray(best, np.int64, order="C"), ()
    out = np.empty(before + after, np.intp)
    _fill(name, np.moveaxis(x, axis, range(-len(axis), 0)), out)
    return out.astype(np.int64, copy=False), ()


def _fill(name: str, x: np.ndarray, out: np.ndarray) -> None:
    """Write the indices into `out`. The leading axes of `x` match those of `out`, and the other axes are searched."""
    if x.nbytes <= PART_BYTES or (x.flags.c_contiguous and x.flags.writeable):
        getattr(x.reshape(*out.shape, -1), name)(-1, out)
        return
    axis = next(i for i, size in enumerate(x.shape) if size > 1)
    halves = np.array_split(x, 2, axis)
    if axis < out.ndim:  # the halves hold separate searches, so each fills its own half of `out`
        for half, part in zip(halves, np.array_split(out, 2, axis)):
            _fill(name, half, part)
        return
    # A single search is left, and it has been cut in two. Search each half, and then compare the two winners.
    found = []
    for half in halves:
        _fill(name, half, out)
        found.append(out.item())
    second_wins = getattr(np, name)([half.flat[place] for half, place in zip(halves, found)])
    out[...] = halves[0].size + found[1] if second_wins else found[0]


def scatter_extreme(xp: ArrayModule, x: Array, values: Array, places: Array, largest: bool) -> ResultAndSaved:
    out = x.copy()
    (np.maximum if largest else np.minimum).at(out, places, values)
    return out, ()


register(SCATTER_EXTREME, "numpy", scatter_extreme)
for _backend in ("numpy", "cupy"):
    register(ARGMAX, _backend, partial(positions, "argmax"))
    register(ARGMIN, _backend, partial(positions, "argmin"))
