"""The generator: its state, and the bits and uniform numbers that come from it."""

from __future__ import annotations

import hashlib
import math
import operator
import os
from contextlib import nullcontext
from typing import Any

import numpy as np

from minigrad.core import Array, Device, Tensor, apply, current, define, mode
from minigrad.core.dtypes import int64
from minigrad.core.locks import new_lock
from minigrad.core.slots import set_name
from minigrad.ops import families, views
from minigrad.ops.elementwise import elementwise
from minigrad.ops.logic import where

GAMMA = 0x9E3779B97F4A7C15
generator = set_name(Tensor(int.from_bytes(os.urandom(8)), "uint64"), "random_state")
lock = new_lock()  # held from reading the generator's state to moving it on, so that no two threads draw alike


def _mix(xp: Any, state: Array, position: Array) -> Array:
    z = xp.add(xp.multiply(position, np.uint64(GAMMA)), state)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        z ^= z >> np.uint64(shift)
        z *= np.uint64(factor)
    z ^= z >> np.uint64(31)
    return (z >> np.uint64(11)).astype(int64)


# The top 53 bits of the generator's output, `position` steps after `state`.
RANDOM_BITS = elementwise("random_bits", "mg_random_bits({0}, {1})", forward=_mix)
# Those bits over 2**53.
FRACTION = elementwise("fraction", "mg_fraction({0})", forward=lambda xp, bits: bits * 2.0**-53)
# 1, 2, 3, ... in `shape`. Its input only says on which device.
POSITIONS = define(
    "positions",
    families.ELEMENTWISE,
    forward=lambda xp, like: xp.arange(1, like.size + 1, dtype="uint64").reshape(like.shape),
    kernel="{position} + 1",
    batch=lambda batch, op, like: batch.stacked(apply(op, batch.stacked(like)[0])),
)


def seed(n: int) -> None:
    """Seed all of minigrad: initial weights, dropout, shuffling and draws. `np.random` is left alone.

    >>> mg.seed(0); first = mg.random.normal(3)
    >>> mg.seed(0); first.tolist() == mg.random.normal(3).tolist()
    True
    """
    # Hashed, so that neighbouring seeds start far apart in the generator's one long cycle.
    start = int.from_bytes(hashlib.sha256(str(operator.index(n)).encode()).digest()[:8])
    with lock:
        _state().assign(start)


def _state() -> Tensor:
    """The generator, unless this thread has a stream of its own for now."""
    return generator if mode.stream is None else mode.stream


def bits_after(state: Tensor, shape: tuple[int, ...]) -> Tensor:
    return apply(RANDOM_BITS, state, apply(POSITIONS, views.broadcast_to(state, shape)))


def next_bits(shape: tuple[int, ...], device: Device) -> Tensor:
    state = _state()

    def draw(batch: tuple[int, ...]) -> Tensor:
        with lock if state is generator else nullcontext():
            bits = bits_after(state.to(device), (*batch, *shape))
            state.assign(state + math.prod((*batch, *shape)) * GAMMA % 2**64)
        return bits

    return current().per_example(draw)


def shuffled(n: int, key: int) -> np.ndarray:
    """The permutation that belongs to `key`. It takes nothing from the generator, so it can be made again."""
    bits = bits_after(Tensor(key, "uint64"), (n,)).numpy()
    order = np.argsort(bits)  # ten times as fast as a stable sort, and the same unless two are equal
    return order if np.diff(bits[order]).all() else np.argsort(bits, kind="stable")


def unit(shape: tuple[int, ...], device: Device) -> Tensor:
    """Uniform doubles in [0, 1)."""
    return apply(FRACTION, next_bits(shape, device))


def first_accepted(candidates: Tensor, is_accepted: Tensor, otherwise: Tensor | float) -> Tensor:
    """Rejection sampling with a fixed number of tries, along the first axis, so that it needs no loop."""
    is_first = is_accepted & (is_accepted.cumsum(0) == 1)
    return where(is_accepted.any(0), where(is_first, candidates, 0).sum(0), otherwise)
