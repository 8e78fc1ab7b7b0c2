"""A recurrent layer in eager mode: kernels for a few steps of a few sequences, called for each chunk of time.

So a kernel serves every batch size and every length. Steps past the end of the last chunk are marked as padding, which
the layer already knows how to skip.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from minigrad.autodiff.by_definition import results_and_gradients
from minigrad.compiler import background
from minigrad.core import Primitive, Tensor
from minigrad.eager.cache import cached
from minigrad.eager.kernels import Totals, add_to_totals, in_order, roles_of, tile_types, trace
from minigrad.eager.residuals import split_at_seeds
from minigrad.eager.tiles import Role, TileProgram, best_tile, count_parts, program_for
from minigrad.nn.recurrent import Weights, over_steps

CHUNK = 8  # steps
MOST_IN_TOTALS = 1 << 20  # elements. Each part adds up the weights' gradients by itself.
SEQUENCES_IN_A_TILE = (1, 2, 4, 8, 12, 16)


class Kernels(NamedTuple):
    forward: TileProgram
    backward: TileProgram | None

    @property
    def is_loaded(self) -> bool:
        return self.forward.is_loaded and (self.backward is None or self.backward.is_loaded)

    def load(self) -> None:
        """The two compile side by side."""
        if self.backward is not None:
            background.submit(self.backward.load_quietly)
        self.forward.load()
        if self.backward is not None:
            self.backward.load()


class Saved(NamedTuple):
    tile_rows: int
    wanted: tuple[bool, ...]
    chunks: list[tuple[list[np.ndarray], list[np.ndarray]]]  # each one's inputs, and its residuals


def _has_rows(inputs: Sequence[Any], states: int) -> list[bool]:
    """The inputs are the steps, which of those are real, the state, and then the weights."""
    return [i < 2 + states for i in range(len(inputs))]


def _totals(inputs: Sequence[np.ndarray], wanted: Sequence[bool], states: int, tile_rows: int, chunks: int) -> Totals:
    batch, weights = len(inputs[0]), list(itertools.compress(inputs[2 + states :], wanted[2 + states :]))
    most_parts = max(2, MOST_IN_TOTALS / max(1, sum(weight.size for weight in weights)))
    return Totals(weights, count_parts(batch, tile_rows, most_parts), chunks * math.ceil(batch / tile_rows))


def _kernels(
    inputs: Sequence[np.ndarray], wanted: Sequence[bool], tile_rows: int, total_types: Any, advance: Any, states: int
) -> Kernels | None:
    has_rows = _has_rows(inputs, states)
    types = tile_types(inputs, has_rows, tile_rows)
    state_types = types[2 : 2 + states]
    (_, hidden), dtype = state_types[0]
    seed_types = [((tile_rows, CHUNK, hidden), dtype), *state_types]

    def chunk(x: Tensor, is_real: Tensor, *rest: Tensor) -> list[Tensor]:
        state, weights = list(rest[:states]), Weights(*rest[states:])
        state, outputs = over_steps(advance, x.swapaxes(0, 1), is_real.swapaxes(0, 1), state, weights)
        return [outputs.swapaxes(0, 1), *state]

    def with_gradients(*tensors: Tensor) -> list[Tensor]:
        seeds, totals = tensors[len(types) :][: len(seed_types)], tensors[len(types) + len(seed_types) :]
        results, grads = results_and_gradients(chunk, tensors[: len(types)], wanted, seeds)
        return results + add_to_totals(totals, grads, list(itertools.compress(has_rows, wanted)))

    def make() -> Kernels | None:
        roles = roles_of(has_rows)
        results = [Role.ROWS] * len(seed_types)
        if not any(wanted):
            forward = program_for(trace(chunk, types), roles + results, tile_rows)
            return Kernels(forward, None) if forward else None
        both = trace(with_gradients, types + seed_types + total_types)
        first, second = split_at_seeds(both, inputs=len(types), results=len(seed_types))
        outputs, residuals = first.outputs[: len(results)], first.outputs[len(results) :]
        later_roles = results + [Role.TOTAL] * len(total_types) + [Role.PER_TILE] * len(residuals)
        backward = program_for(second, roles + later_roles + [Role.ROWS] * len(second.outputs), tile_rows)
        if backward is None:
            return None
        # The backward loop is handed all that the forward one had, and only the compiler sees what it does not use.
        residuals = list(itertools.compress(residuals, backward.drop_unread_residuals()))
        first.outputs = outputs + residuals
        forward = program_for(first, roles + results + [Role.PER_TILE] * len(residuals), tile_rows)
        return Kernels(forward, backward) if forward else None

    return cached((advance, *wanted, *types, *total_types), "a recurrent layer", make)


def _chunk_of(x: np.ndarray, start: int) -> np.ndarray:
    """So many steps from `start` on, with zeros past the end."""
    part = x[:, start : start + CHUNK]
    if part.shape[1] == CHUNK:
        return part
    whole = np.zeros((len(x), CHUNK, *x.shape[2:]), x.dtype)
    whole[:, : part.shape[1]] = part
    return whole


def recur(
    op: Primitive,
    needs: Sequence[bool],
    x: np.ndarray,
    is_real: np.ndarray,
    *rest: np.ndarray,
    advance: Any,
    states: int,
) -> Any:
    (batch, steps), state, weights = x.shape[:2], list(rest[:states]), rest[states:]
    # The gradient of a chunk's first state is the next seed, so it is wanted whenever any gradient is.
    wanted = (*needs[:2], *[any(needs)] * states, *needs[2 + states :])
    tile_rows, starts = best_tile(batch, SEQUENCES_IN_A_TILE, set_up=3), range(0, steps, CHUNK)
    first = [_chunk_of(x, 0), _chunk_of(is_real, 0), *rest]
    total_types = _totals(first, wanted, states, tile_rows, len(starts)).types
    if not (kernels := _kernels(first, wanted, tile_rows, total_types, advance, states)):
        return None

    out = np.empty((batch, steps + states, state[0].shape[1]), x.dtype)
    saved, parts = Saved(tile_rows, wanted, []), count_parts(batch, tile_rows)
    for start in starts:
        inputs = [_chunk_of(x, start), _chunk_of(is_real, start), *state, *weights]
        outputs = _chunk_of(out[:, :steps], start)
        results: Any = kernels.forward(batch, parts, [*inputs, outputs])
        if start + CHUNK > steps:
            out[:, start:steps] = outputs[:, : steps - start]
        state = results[1 : 1 + states]
        saved.chunks.append((inputs, results[1 + states :]))
    out[:, steps:] = np.stack(state, 1)
    return out, saved


def recur_vjp(
    op: Primitive, needs: Sequence[bool], g: np.ndarray, out: Any, saved: Saved, x: np.ndarray, *rest: Any, **attrs: Any
) -> Any:
    (tile_rows, wanted, chunks), states, (batch, steps) = saved, attrs["states"], x.shape[:2]
    first = chunks[0][0]
    totals = _totals(first, wanted, states, tile_rows, len(chunks))
    kernels = _kernels(first, wanted, tile_rows, totals.types, attrs["advance"], states)
    if not (kernels and kernels.backward):
        return None

    for_x = np.empty((batch, len(chunks) * CHUNK, x.shape[2]), x.dtype) if wanted[0] else None
    for_state = [g[:, steps + i] for i in range(states)]
    for_weights = totals.allocate()
    for number, (inputs, residuals) in reversed(list(enumerate(chunks))):
        seeds = [_chunk_of(g[:, :steps], number * CHUNK), *for_state]
        places = [] if for_x is None else [_chunk_of(for_x, number * CHUNK)]
        arrays = [*inputs, *seeds, *for_weights, *residuals, *places]
        sums = totals.sums if number == 0 else ()
        results: Any = kernels.backward(batch, totals.parts, arrays, clears=number == len(chunks) - 1, sums=sums)
        for_state = results[len(places) :]
    by_rows = for_state if for_x is None else [for_x[:, :steps], *for_state]
    return in_order(wanted, _has_rows(first, states), by_rows, totals.results())
