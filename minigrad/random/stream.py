"""The random number generator: its state, and the bits and uniform numbers that all draws are made from.

The generator is SplitMix64, from Steele, Lea and Flood (2014), "Fast Splittable Pseudorandom Number Generators". Its
state is one 64-bit integer, and its output number `i` is `mix(state + i * GAMMA)`, where `mix` scrambles the bits. No
output depends on the output before it, so a whole tensor is drawn by one element-wise op. For example, a draw of three
numbers takes `i` = 1, 2 and 3, and then adds `3 * GAMMA` to the state.

The state is a tensor, so a compiled function reads and updates it as it does any other tensor.
"""

from __future__ import annotations

import hashlib
import math
import operator
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import numpy as np

from minigrad.core import Array, ArrayModule, Device, Tensor, apply, current, define, mode
from minigrad.core.dtypes import int64
from minigrad.core.locks import new_lock
from minigrad.core.slots import set_name
from minigrad.ops import families, views
from minigrad.ops.elementwise import elementwise
from minigrad.ops.logic import where

# The state's increment for each output: 2**64 divided by the golden ratio. It is odd, so the state passes through all
# 2**64 values before it repeats. The name is SplitMix's, and is unrelated to the gamma distribution.
GAMMA = 0x9E3779B97F4A7C15
# The generator's state. It starts from the operating system's randomness, until `seed` is called.
generator = set_name(Tensor(int.from_bytes(os.urandom(8)), "uint64"), "random_state")
# This lock is held from reading the state until advancing it, so that no two threads draw the same numbers.
lock = new_lock()


def _mix(xp: ArrayModule, state: Array, position: Array) -> Array:
    """Return the top 53 bits of SplitMix64's output number `position` after `state`. `xp` is NumPy or CuPy."""
    z = xp.add(xp.multiply(position, np.uint64(GAMMA)), state)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        z ^= z >> np.uint64(shift)
        z *= np.uint64(factor)
    z ^= z >> np.uint64(31)
    return (z >> np.uint64(11)).astype(int64)


# `_mix` as an op. It keeps 53 bits because a double holds that many exactly. The string is the same op in C.
RANDOM_BITS = elementwise("random_bits", "mg_random_bits({0}, {1})", forward=_mix)
# This op divides those 53 bits by 2**53, which gives a double in [0, 1).
FRACTION = elementwise("fraction", "mg_fraction({0})", forward=lambda xp, bits: bits * 2.0**-53)
# This op numbers the elements of its input 1, 2, 3, ... It uses the input's shape and device, but not its values.
# `batch` is its rule under `mg.vmap`: the elements of one example are numbered, and all examples get those numbers.
POSITIONS = define(
    "positions",
    families.ELEMENTWISE,
    forward=lambda xp, like: xp.arange(1, like.size + 1, dtype="uint64").reshape(like.shape),
    kernel="{position} + 1",
    batch=lambda batch, op, like: batch.stacked(apply(op, batch.stacked(like)[0])),
)


def seed(n: int) -> None:
    """Seed all of minigrad's randomness: initial weights, dropout, shuffling and draws. `np.random` is left alone.

    Args:
        n: Any integer. The same seed gives the same draws.

    Examples:
        >>> mg.seed(0); first = mg.random.normal(3)
        >>> mg.seed(0); first.tolist() == mg.random.normal(3).tolist()
        True
    """
    # The seed is hashed, so that neighbouring seeds start far apart in the generator's single long cycle.
    start = int.from_bytes(hashlib.sha256(str(operator.index(n)).encode()).digest()[:8])
    with lock:
        _state().assign(start)


@contextmanager
def keeping_the_random_state() -> Iterator[None]:
    """A block that may seed and draw as it likes. Afterwards the generator is where it was before."""
    before = _state().detach()
    try:
        yield
    finally:
        _state().assign(before)


def _state() -> Tensor:
    """Return the state to draw from: the global `generator`, unless this thread has been given a separate state."""
    return generator if mode.stream is None else mode.stream


def bits_after(state: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Return the outputs that follow `state`, as 53-bit integers in `shape`. The state is not advanced."""
    return apply(RANDOM_BITS, state, apply(POSITIONS, views.broadcast_to(state, shape)))


def _lock_of(state: Tensor) -> AbstractContextManager[object]:
    """Return what keeps other threads from drawing from this state. Only the global `generator` is shared."""
    return lock if state is generator else nullcontext()


@contextmanager
def holding_the_state() -> Iterator[Tensor]:
    """A block that gets the state to draw from, and must `advance` it. No other thread can draw from it meanwhile."""
    state = _state()
    with _lock_of(state):
        yield state


def advance(state: Tensor, outputs: int) -> None:
    """Move `state` past this many outputs."""
    state.assign(state + outputs * GAMMA % 2**64)


def next_bits(shape: tuple[int, ...], device: Device) -> Tensor:
    """Draw 53-bit integers in `shape`, and advance the generator past them."""
    state = _state()

    def draw(batch: tuple[int, ...]) -> Tensor:
        with _lock_of(state):
            bits = bits_after(state.to(device), (*batch, *shape))
            advance(state, math.prod((*batch, *shape)))
        return bits

    # Inside `mg.vmap`, `batch` is the shape of the mapped axes, so each example gets its own numbers. Elsewhere it is
    # ().
    return current().per_example(draw)


def reserve_tries(tries: int, shape: tuple[int, ...], device: Device) -> Tensor:
    """Advance the generator as `next_bits((tries, *shape))` would, but leave the bits to be computed when needed.

    Return a state for each element of `shape`. Its bits for try `t` are `RANDOM_BITS(state, t * math.prod(shape))`.
    """
    state = _state()
    size = math.prod(shape)

    def draw(batch: tuple[int, ...]) -> Tensor:
        # Each example of a `vmap` takes all its tries before the next example begins.
        examples = np.arange(math.prod(batch), dtype="uint64").reshape(batch + (1,) * len(shape))
        with _lock_of(state):
            start = state.to(device)
            positions = apply(POSITIONS, views.broadcast_to(start, shape))
            states = start + (positions + examples * np.uint64(tries * size)) * GAMMA
            advance(state, examples.size * tries * size)
        return states

    return current().per_example(draw)


def shuffled(n: int, key: int) -> np.ndarray:
    """Return the permutation of `range(n)` that `key` determines.

    The global generator is not used, so a data loader can make the same order again from the key alone.
    """
    bits = bits_after(Tensor(key, "uint64"), (n,)).numpy()
    # The default sort is ten times as fast as a stable sort, and gives the same order unless two values are equal.
    order = np.argsort(bits)
    return order if np.diff(bits[order]).all() else np.argsort(bits, kind="stable")


def unit_uniform(shape: tuple[int, ...], device: Device) -> Tensor:
    """Draw doubles that are uniform in [0, 1)."""
    return apply(FRACTION, next_bits(shape, device))


def first_accepted(candidates: Tensor, is_accepted: Tensor, otherwise: Tensor | float) -> Tensor:
    """Return the first accepted candidate along axis 0, or `otherwise` where no candidate was accepted.

    Rejection sampling usually loops until a candidate is accepted. The samplers here instead make a fixed number of
    tries at once, along axis 0, so they need no loop that depends on the data. They make enough tries that `otherwise`
    is almost never used.
    """
    is_first = is_accepted & (is_accepted.cumsum(0) == 1)
    return where(is_accepted.any(0), where(is_first, candidates, 0).sum(0), otherwise)
