"""Finds the order of a stable sort on arrays. This is the forward function of the op `argsort` in `ordering.py`.

NumPy's stable sort compares one pair of elements at a time. Its ordinary sort uses vector instructions, and is about
ten times as fast, but it is not stable and gives no indices. So each element is *packed* into one integer: its value in
the high bits, and its index in the low bits. No two of those integers are equal, so any sort of them is stable, and
the indices can be read from the result. For the values 30, 10, 30 and in decimal digits:

    packed    300  101  302
    sorted    101  300  302
    indices     1    0    2
"""

from __future__ import annotations

import numpy as np

from minigrad.core import Array, ArrayModule, int64
from minigrad.core.arrays import has_nan

# With fewer elements than this, packing them takes longer than it saves.
_WORTH_PACKING = 1024
# If at most this fraction of the ranks is wanted, they are selected first, and then only they are sorted.
_WORTH_SELECTING = 1 / 8


def sorted_order(xp: ArrayModule, x: Array, axis: int, descending: bool, ranks: tuple[int, int]) -> Array:
    """Return the indices of the elements that a stable sort along `axis` puts at the positions `range(*ranks)`."""
    rows = x.swapaxes(axis, -1)
    if xp is np and x.size >= _WORTH_PACKING and ranks[0] < ranks[1]:
        keys = _ordered_integers(rows)
        order = _order_of_integers(~keys if descending else keys, *ranks)
    elif descending:
        # Reversing the ascending order would also reverse equal values. Flipping the input first cancels that out.
        ascending = xp.argsort(rows[..., ::-1], axis=-1, kind="stable")
        order = (rows.shape[-1] - 1 - ascending[..., ::-1])[..., slice(*ranks)]
    else:
        order = xp.argsort(rows, axis=-1, kind="stable")[..., slice(*ranks)]
    return order.astype("int64", copy=False).swapaxes(axis, -1)  # in a browser, NumPy gives int32


def _ordered_integers(x: np.ndarray) -> np.ndarray:
    """Return signed integers that are in the same order as `x`, in which NaN counts as the largest value."""
    if x.dtype.kind != "f":
        # Flipping the top bit of a 64-bit unsigned integer takes 2**63 away from it.
        return (x ^ np.uint64(1 << 63)).view(int64) if x.dtype == np.uint64 else x.astype(int64, copy=False)
    x = np.add(x, 0, order="C")  # this copy turns -0.0 into 0.0
    if has_nan(x):
        x[np.isnan(x)] = np.nan  # NaNs differ in their bits, but must count as equal
    # The bits of a positive float rise with its value. Those of a negative float fall, so all but the sign are flipped.
    bits = x.view(f"i{x.itemsize}")
    flips = bits >> (8 * x.itemsize - 1)
    flips &= np.iinfo(bits.dtype).max
    bits ^= flips
    return bits


def _order_of_integers(keys: np.ndarray, start: int, stop: int) -> np.ndarray:
    """Return the indices of the ranks from `start` up to `stop`, along the last axis."""
    length = keys.shape[-1]
    index_bits = (length - 1).bit_length()
    key_bits = 32 if keys.itemsize == 4 else max(int(keys.max()), -int(keys.min())).bit_length() + 1
    # A 64-bit key may leave no room for the index. Its lowest bits are then left out for now.
    lost_bits = max(key_bits + index_bits - 64, 0)
    packed = np.right_shift(keys, lost_bits, dtype=int64, order="C")
    packed <<= index_bits
    packed |= np.arange(length)

    if stop - start <= _WORTH_SELECTING * length:
        # One more rank is selected on each side, to see whether the lost bits could have mattered to the choice.
        first, end = max(start - 1, 0), min(stop + 1, length)
        if first:
            packed.partition(first)
        if end < length:
            packed[..., first:].partition(end - first)
        chosen = np.sort(packed[..., first:end])
        if not lost_bits or np.diff(chosen >> index_bits).all():
            return chosen[..., start - first : stop - first] & ((1 << index_bits) - 1)

    packed.sort()
    order = packed & ((1 << index_bits) - 1)
    if lost_bits:
        order = _with_near_ties_in_order(keys, order, packed >> index_bits)
    return order[..., start:stop]


def _with_near_ties_in_order(keys: np.ndarray, order: np.ndarray, high_bits: np.ndarray) -> np.ndarray:
    """Finish an order that has gone by the sorted `high_bits` of the keys alone, and return it.

    Only the elements that share their high bits with a neighbour can be out of place, and they are usually few.
    """
    ties_with_next = high_bits[..., 1:] == high_bits[..., :-1]
    is_tied = np.zeros(order.shape, bool)
    is_tied[..., 1:] = ties_with_next
    is_tied[..., :-1] |= ties_with_next
    places = np.flatnonzero(is_tied)
    rows, indices = places // order.shape[-1], order.ravel()[places]
    tied_keys = keys.reshape(-1, order.shape[-1])[rows, indices]
    order.ravel()[places] = indices[np.lexsort((tied_keys, rows))]
    return order
