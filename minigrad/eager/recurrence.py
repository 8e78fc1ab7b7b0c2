"""Compiled kernels for a whole `RNN`, `GRU` or `LSTM` layer in eager mode. `routes.py` sends large calls here.

A kernel is compiled for fixed sizes, but the batch size and the length of the sequences keep changing. So the kernels
cover a *tile* of a few sequences (see `tiles.py`) and a *chunk* of 8 time steps. `recur` calls the forward kernel for
each chunk, and hands the state on. A sequence of 19 time steps takes three calls:

    state -> [0 ... 7] -> state -> [8 ... 15] -> state -> [16, 17, 18, five of padding] -> last state

The padding is marked false in `is_real`, and the layer's definition leaves the state unchanged at such time steps.

`recur_vjp` (the vector-Jacobian product) is backpropagation through time. It calls the backward kernel on the chunks in
reverse order, and the gradient of one chunk's first state is the gradient of the previous chunk's last state. The two
kernels are traced as one graph, which `residuals.py` then splits. So the forward kernel saves the intermediate values
that the backward kernel needs, the *residuals*, and they are not computed twice.

The op is `RECURRENCE`, from `nn/recurrent.py`. Its inputs are `x` of shape `(batch, time, features)`, `is_real`, the
arrays of the first state, and the weights. Its attribute `states` is the number of state arrays (2 for an LSTM, and
otherwise 1), and `advance` is the function that computes one time step.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from minigrad.autodiff.by_definition import results_and_gradients
from minigrad.compiler import background
from minigrad.core import DType, Primitive, Tensor
from minigrad.eager.cache import cached
from minigrad.eager.kernels import Totals, add_to_totals, in_input_order, roles_of, tile_types, trace
from minigrad.eager.residuals import split_at_seeds
from minigrad.eager.tiles import Role, TileProgram, best_tile, count_parts, program_for
from minigrad.nn.recurrent import Advance, Weights, scan_over_steps

CHUNK = 8  # the number of time steps in one call of a kernel
# Each thread's part of the batch needs its own copy of the weights' gradients. The number of parts is chosen so that
# the copies have at most this many elements in all, though two parts are always allowed.
MOST_IN_TOTALS = 1 << 20
SEQUENCES_IN_A_TILE = (1, 2, 4, 8, 12, 16)  # the tile sizes to choose among


class Kernels(NamedTuple):
    """A layer's two kernels, which are cached together. `backward` is `None` if no gradient is wanted."""

    forward: TileProgram
    backward: TileProgram | None

    @property
    def is_loaded(self) -> bool:
        return self.forward.is_loaded and (self.backward is None or self.backward.is_loaded)

    def load(self) -> None:
        """Compile both kernels at the same time, the backward kernel in a background thread."""
        if self.backward is not None:
            background.submit(self.backward.load_quietly)
        self.forward.load()
        if self.backward is not None:
            self.backward.load()


class Saved(NamedTuple):
    """What the forward pass keeps for the backward pass."""

    tile_rows: int  # the number of sequences in a tile
    wanted: tuple[bool, ...]  # for each input of a chunk, whether the backward kernel computes its gradient
    chunks: list[tuple[list[np.ndarray], list[np.ndarray]]]  # each chunk's inputs and residuals


def _has_rows(inputs: Sequence[np.ndarray], states: int) -> list[bool]:
    """Return whether each input has a row for each sequence: `x`, `is_real` and the state do, but no weight does."""
    return [i < 2 + states for i in range(len(inputs))]


def _totals(inputs: Sequence[np.ndarray], wanted: Sequence[bool], states: int, tile_rows: int, chunks: int) -> Totals:
    """Return the running sums for the gradients of the wanted weights, which cover all chunks and all tiles."""
    batch = len(inputs[0])
    weights = list(itertools.compress(inputs[2 + states :], wanted[2 + states :]))
    most_parts = max(2, MOST_IN_TOTALS / max(1, sum(weight.size for weight in weights)))
    return Totals(weights, count_parts(batch, tile_rows, most_parts), chunks * math.ceil(batch / tile_rows))


def _kernels(
    inputs: Sequence[np.ndarray],
    wanted: Sequence[bool],
    tile_rows: int,
    total_types: list[tuple[tuple[int, ...], DType]],
    advance: Advance,
    states: int,
) -> Kernels | None:
    """Return the kernels for one chunk, or `None` if NumPy must do the work.

    `inputs` are the inputs of one chunk, and `total_types` has the `(shape, dtype)` of each wanted weight's gradient.
    """
    has_rows = _has_rows(inputs, states)
    types = tile_types(inputs, has_rows, tile_rows)
    state_types = types[2 : 2 + states]
    (_, hidden), dtype = state_types[0]
    # The seeds are the gradients of a chunk's results: its outputs, and its last state.
    seed_types = [((tile_rows, CHUNK, hidden), dtype), *state_types]

    def chunk(x: Tensor, is_real: Tensor, *rest: Tensor) -> list[Tensor]:
        """Run the layer's definition over one chunk, and return its outputs and its last state."""
        state = list(rest[:states])
        weights = Weights(*rest[states:])
        state, outputs = scan_over_steps(advance, x.swapaxes(0, 1), is_real.swapaxes(0, 1), state, weights)
        return [outputs.swapaxes(0, 1), *state]

    def with_gradients(*tensors: Tensor) -> list[Tensor]:
        """Run a chunk and its backward pass. `tensors` are the chunk's inputs, the seeds and the weights' totals."""
        seeds = tensors[len(types) :][: len(seed_types)]
        totals = tensors[len(types) + len(seed_types) :]
        results, grads = results_and_gradients(chunk, tensors[: len(types)], wanted, seeds)
        return results + add_to_totals(totals, grads, list(itertools.compress(has_rows, wanted)))

    def make() -> Kernels | None:
        input_roles = roles_of(has_rows)
        result_roles = [Role.ROWS] * len(seed_types)
        if not any(wanted):
            forward = program_for(trace(chunk, types), input_roles + result_roles, tile_rows)
            return Kernels(forward, None) if forward else None

        joint_graph = trace(with_gradients, types + seed_types + total_types)
        forward_graph, backward_graph = split_at_seeds(joint_graph, inputs=len(types), results=len(seed_types))
        outputs = forward_graph.outputs[: len(result_roles)]
        residuals = forward_graph.outputs[len(result_roles) :]

        # The backward kernel takes the chunk's inputs, the seeds, the totals and the residuals. It returns gradients.
        backward_roles = input_roles + result_roles + [Role.TOTAL] * len(total_types)
        backward_roles += [Role.PER_TILE] * len(residuals) + [Role.ROWS] * len(backward_graph.outputs)
        backward = program_for(backward_graph, backward_roles, tile_rows)
        if backward is None:
            return None

        # In the graph, every value of the forward loop over time is an input of the backward loop. Only the compiler
        # finds out which of them are read. So the backward kernel is made first, and the forward kernel saves only the
        # values that the backward kernel reads.
        residuals = list(itertools.compress(residuals, backward.drop_unread_residuals()))
        forward_graph.outputs = outputs + residuals
        forward = program_for(forward_graph, input_roles + result_roles + [Role.PER_TILE] * len(residuals), tile_rows)
        return Kernels(forward, backward) if forward else None

    return cached((advance, *wanted, *types, *total_types), "a recurrent layer", make)


def _chunk_of(x: np.ndarray, start: int) -> np.ndarray:
    """Return `CHUNK` time steps from `start` on: a view of `x`, or a copy padded with zeros if `x` ends earlier."""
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
    advance: Advance,
    states: int,
) -> tuple[np.ndarray, Saved] | None:
    """Return `(out, saved)`. Along its time axis, `out` has the layer's outputs, and then the last state's arrays.

    If there are no kernels for this call, return `None`, and NumPy does the work instead.
    """
    batch, steps = x.shape[:2]
    state, weights = list(rest[:states]), rest[states:]
    # The backward pass carries the state's gradient from chunk to chunk, so it is wanted whenever any gradient is.
    wanted = (*needs[:2], *[any(needs)] * states, *needs[2 + states :])
    tile_rows = best_tile(batch, SEQUENCES_IN_A_TILE, set_up_cost=3)  # a tile's set-up costs as much as 3 rows
    starts = range(0, steps, CHUNK)
    first_inputs = [_chunk_of(x, 0), _chunk_of(is_real, 0), *rest]
    total_types = _totals(first_inputs, wanted, states, tile_rows, len(starts)).types
    kernels = _kernels(first_inputs, wanted, tile_rows, total_types, advance, states)
    if not kernels:
        return None

    out = np.empty((batch, steps + states, state[0].shape[1]), x.dtype)
    saved = Saved(tile_rows, wanted, [])
    parts = count_parts(batch, tile_rows)
    for start in starts:
        inputs = [_chunk_of(x, start), _chunk_of(is_real, start), *state, *weights]
        outputs = _chunk_of(out[:, :steps], start)
        results: Any = kernels.forward(batch, parts, [*inputs, outputs])
        if start + CHUNK > steps:  # `outputs` is then a padded copy, and not a view of `out`
            out[:, start:steps] = outputs[:, : steps - start]
        # The results are the outputs, the new state, and then the residuals.
        state = results[1 : 1 + states]
        saved.chunks.append((inputs, results[1 + states :]))
    out[:, steps:] = np.stack(state, 1)
    return out, saved


def recur_vjp(
    op: Primitive,
    needs: Sequence[bool],
    g: np.ndarray,
    out: np.ndarray,
    saved: Saved,
    x: np.ndarray,
    *rest: np.ndarray,
    **attrs: Any,
) -> Sequence[np.ndarray | None] | None:
    """Return the gradient of each input of `recur`. `g` is laid out like its result: outputs, then the last state."""
    tile_rows, wanted, chunks = saved
    states = attrs["states"]
    batch, steps = x.shape[:2]
    first_inputs = chunks[0][0]
    totals = _totals(first_inputs, wanted, states, tile_rows, len(chunks))
    kernels = _kernels(first_inputs, wanted, tile_rows, totals.types, attrs["advance"], states)
    if not (kernels and kernels.backward):
        return None

    x_grad = np.empty((batch, len(chunks) * CHUNK, x.shape[2]), x.dtype) if wanted[0] else None
    state_grads = [g[:, steps + i] for i in range(states)]
    weight_totals = totals.allocate()
    for number, (inputs, residuals) in reversed(list(enumerate(chunks))):
        seeds = [_chunk_of(g[:, :steps], number * CHUNK), *state_grads]
        # The kernel writes this chunk's share of `x_grad` in place.
        outputs = [] if x_grad is None else [_chunk_of(x_grad, number * CHUNK)]
        arrays = [*inputs, *seeds, *weight_totals, *residuals, *outputs]
        # The first call clears the weights' totals, and the last call adds up the copies that the parts have kept.
        clears = number == len(chunks) - 1
        sums = totals.sums if number == 0 else ()
        results: Any = kernels.backward(batch, totals.parts, arrays, clears=clears, sums=sums)
        state_grads = results[len(outputs) :]
    by_rows = state_grads if x_grad is None else [x_grad[:, :steps], *state_grads]
    return in_input_order(wanted, _has_rows(first_inputs, states), by_rows, totals.results())
