"""Running a function of rows, or its derivative, on a kernel that is traced for one tile."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from minigrad.core import CPU, DType, Tensor, no_grad, sums, trees, using, wrap
from minigrad.eager.cache import cached
from minigrad.eager.tiles import Role, TileProgram, count_parts, program_for
from minigrad.graph.graphs import Graph
from minigrad.graph.tracing import Tracer
from minigrad.ops.basics import sum_to
from minigrad.ops.writes import write

Arrays = Sequence[np.ndarray]

WORK_FOR_A_PART = 20_000  # elements. With less, handing it to another thread costs more than it saves.


def trace(function: Callable[..., Any], types: Sequence[tuple[tuple[int, ...], DType]]) -> Graph:
    """The graph of a function of tensors with these shapes and dtypes. It may write to them."""
    tracer = Tracer()
    inputs = [wrap(np.zeros(shape, dtype), CPU) for shape, dtype in types]
    for x in inputs:
        tracer.add_argument(x.numpy(), CPU, x)
    with using(interpreter=None, differentiating=0), no_grad(), tracer:
        results = function(*inputs)
    return tracer.finish(trees.leaves(results))


def tile_types(arrays: Arrays, has_rows: Sequence[bool], tile_rows: int) -> list[tuple[tuple[int, ...], DType]]:
    return [((tile_rows, *x.shape[1:]) if is_cut else x.shape, x.dtype) for x, is_cut in zip(arrays, has_rows)]


def roles_of(has_rows: Sequence[bool]) -> list[Role]:
    return [Role.ROWS if is_cut else Role.SHARED for is_cut in has_rows]


def _parts_for(arrays: Arrays, rows: int, tile_rows: int, most: float) -> int:
    work = max([x.size for x in arrays]) * len(arrays)
    return count_parts(rows, tile_rows, min(most, work / WORK_FOR_A_PART))


def run_on_rows(
    key: tuple[Any, ...],
    function: Callable[..., Any],
    arrays: Arrays,
    has_rows: Sequence[bool],
    tile_rows: int,
    width: int | None = None,
) -> list[np.ndarray] | None:
    """`function(*tensors)`, each row of whose results depends only on that row of the inputs that have rows.

    `key` stands for the function, and starts with its name. None means that NumPy must do it.
    With `width`, the function sees each row filled up with zeros to that length.
    It must then have one result, which is like its first input.
    """
    types = tile_types(arrays, has_rows, tile_rows)
    if width is not None:
        types = [((tile_rows, width) if is_cut else shape, dtype) for (shape, dtype), is_cut in zip(types, has_rows)]

    def make() -> TileProgram | None:
        graph = trace(function, types)
        return program_for(graph, roles_of([*has_rows, *[True] * len(graph.outputs)]), tile_rows)

    program = cached((key, *types), key[0], make)
    if program is None:
        return None
    rows = len(arrays[has_rows.index(True)])
    parts = _parts_for(arrays, rows, tile_rows, np.inf)
    return program(rows, parts, arrays) if width is None else program.on_short_rows(rows, parts, arrays)


class Totals:
    """The gradients of shared inputs, such as weights, to which every tile adds. Each part has totals of its own."""

    def __init__(self, like: Arrays, parts: int, tiles: int) -> None:
        self._like, self.parts = like, parts
        self.types = [(x.shape, sums.running_type(x.dtype, -(-tiles // parts))) for x in like]

    def allocate(self) -> list[np.ndarray]:
        """Memory that the first call of the kernel must clear. Its last call must be given `sums`."""
        totals = [np.empty((self.parts, *shape), dtype) for shape, dtype in self.types]
        self.sums = [np.empty(shape, dtype) for shape, dtype in self.types] if self.parts > 1 else []
        self._results = self.sums or [total[0, ...] for total in totals]
        return totals

    def results(self) -> list[np.ndarray]:
        return [np.asarray(total, x.dtype) for total, x in zip(self._results, self._like)]


def add_to_totals(totals: Sequence[Tensor], grads: Sequence[Tensor], has_rows: Sequence[bool]) -> list[Tensor]:
    """While tracing: add the gradients that have no rows to their totals, and return the others."""
    shared = [grad for grad, is_cut in zip(grads, has_rows) if not is_cut]
    for total, grad in zip(totals, shared, strict=True):
        grad = grad if grad.shape == total.shape else sum_to(grad, total.shape)
        write(total, total + grad.astype(total.dtype))
    return list(itertools.compress(grads, has_rows))


def in_order(needs: Sequence[bool], has_rows: Sequence[bool], by_rows: Arrays, shared: Arrays) -> list[Any]:
    """One entry for each input: its gradient from either list, or None if it needs none."""
    sources = {True: iter(by_rows), False: iter(shared)}
    return [next(sources[is_cut]) if needed else None for needed, is_cut in zip(needs, has_rows)]


def gradients_on_rows(
    key: tuple[Any, ...],
    vjp: Callable[..., Sequence[Any]],
    needs: Sequence[bool],
    arrays: Arrays,
    has_rows: Sequence[bool],
    tile_rows: int,
    most_parts: float,
) -> list[Any] | None:
    """`vjp(needs, g, out, *inputs)` for a function as in `run_on_rows`. `arrays` are `g`, `out` and the inputs."""
    rows, inputs, input_has_rows = len(arrays[0]), arrays[2:], has_rows[2:]
    parts = _parts_for(arrays, rows, tile_rows, most_parts)
    shared = [x for x, needed, is_cut in zip(inputs, needs, input_has_rows) if needed and not is_cut]
    totals = Totals(shared, parts, -(-rows // tile_rows))
    types = tile_types(arrays, has_rows, tile_rows) + totals.types

    def traced(*tensors: Tensor) -> list[Tensor]:
        grads = list(itertools.compress(vjp(needs, *tensors[: len(arrays)]), needs))
        return add_to_totals(tensors[len(arrays) :], grads, list(itertools.compress(input_has_rows, needs)))

    def make() -> TileProgram | None:
        graph = trace(traced, types)
        roles = roles_of(has_rows) + [Role.TOTAL] * len(shared) + [Role.ROWS] * len(graph.outputs)
        return program_for(graph, roles, tile_rows)

    program = cached((key, tuple(needs), *types), f"the derivative of {key[0]}", make)
    if program is None:
        return None
    by_rows = program(rows, parts, [*arrays, *totals.allocate()], clears=True, sums=totals.sums)
    return None if by_rows is None else in_order(needs, input_has_rows, by_rows, totals.results())
