"""The compiled kernel of a large random draw. `random/sampling.py` explains samplers, and calls this file.

Each element of the draw is a row. Its noise depends only on the generator's state and on the element's position, so a
tile can compute its share of every block without the other tiles.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import numpy as np

from minigrad.core import Tensor, apply, wrap
from minigrad.core.device import CPU
from minigrad.core.kernel_registry import register
from minigrad.eager.kernels import run_on_rows, trace
from minigrad.eager.tiles import FLAT_TILE
from minigrad.random.sampling import Noise, Sampler, sample
from minigrad.random.stream import GAMMA, RANDOM_BITS, advance, holding_the_state


class _TileNoise(Noise):
    """The noise for some elements of a draw.

    Args:
        state: The generator's state before the draw.
        size: The number of elements in the whole draw.
        positions: The positions of these elements in the draw, counted from 1.

    Attributes:
        blocks: The number of blocks that have been taken so far.
    """

    def __init__(self, state: Tensor, size: Tensor, positions: Tensor) -> None:
        super().__init__(positions.shape, CPU)
        self._state = state
        self._size = size
        self._positions = positions
        self.blocks = 0

    def bits(self, tries: int | None = None) -> Tensor:
        first_block = self.reserve(tries or 1)
        later_blocks = np.arange(tries, dtype="uint64")[:, None] if tries else np.uint64(0)
        return apply(RANDOM_BITS, first_block, self._size * later_blocks)

    def reserve(self, tries: int) -> Tensor:
        states = self._state + (self._positions + self._size * self.blocks) * GAMMA
        self.blocks += tries
        return states

    def block_size(self) -> Tensor:
        return self._size


@functools.cache
def _count_blocks(sampler: Sampler, dtypes: tuple[np.dtype, ...], options: tuple[tuple[str, object], ...]) -> int:
    """Return how many blocks the sampler takes, by tracing it for one element."""
    counts = []

    def run(state: Tensor, size: Tensor, positions: Tensor, *parameters: Tensor) -> list[Tensor]:
        noise = _TileNoise(state, size, positions)
        draws = sampler(noise, *parameters, **dict(options))
        counts.append(noise.blocks)
        return draws

    uint64 = np.dtype("uint64")
    trace(run, [((), uint64), ((), uint64), ((1,), uint64), *(((), dtype) for dtype in dtypes)])
    return counts[0]


def _sample_in_tiles(
    sampler: Sampler, shape: tuple[int, ...], parameters: Sequence[Tensor], options: dict[str, object]
) -> list[Tensor] | None:
    """Do the work of `sample` with a kernel, or return `None` if there is no compiler."""

    def on_one_tile(state: Tensor, size: Tensor, positions: Tensor, *parameters: Tensor) -> list[Tensor]:
        return sampler(_TileNoise(state, size, positions), *parameters, **options)

    size = math.prod(shape)
    arrays = [np.array(size, "uint64"), np.arange(1, size + 1, dtype="uint64")]
    for x in parameters:
        values = x.detach().numpy()
        arrays.append(np.broadcast_to(values, shape).ravel() if x.ndim else values)
    has_rows = [False, *(x.ndim == 1 for x in arrays)]
    named_options = tuple(options.items())
    blocks = _count_blocks(sampler, tuple(x.dtype for x in parameters), named_options)
    with holding_the_state() as state:
        key = ("a random draw", sampler, named_options)
        draws = run_on_rows(key, on_one_tile, [state.numpy(), *arrays], has_rows, FLAT_TILE)
        if draws is None:
            return None
        advance(state, blocks * size)
    return [wrap(draw.reshape(shape), CPU) for draw in draws]


register(sample, "numpy", _sample_in_tiles)
