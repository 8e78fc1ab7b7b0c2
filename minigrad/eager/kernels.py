"""Runs a function of tensors, or its derivative, on a compiled kernel that is traced from the function itself.

The function must treat the *rows* of its inputs, which are the slices along axis 0, independently. It is traced for a
*tile*, a fixed number of rows, and `tiles.py` runs the compiled code on every tile of the real inputs. The tiles are
divided into *parts*, which the threads take. A list called `has_rows` says for each input whether it is cut into tiles
or is shared by all of them. For a linear layer `x @ weight.T`, the list is `[True, False]`.

`layers.py` and `channel_norms.py` call `run_on_rows` for a forward pass. `layers.py` calls `gradients_on_rows` for a
backward pass.
"""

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

# With fewer elements than this in a part, handing the part to another thread costs more time than it saves.
LEAST_ELEMENTS_PER_PART = 20_000


def trace(function: Callable[..., object], types: Sequence[tuple[tuple[int, ...], DType]]) -> Graph:
    """Return the graph of `function` for tensors with these `(shape, dtype)` pairs. It may write to its inputs."""
    tracer = Tracer()
    inputs = [wrap(np.zeros(shape, dtype), CPU) for shape, dtype in types]
    for x in inputs:
        tracer.add_argument(x.numpy(), CPU, x)
    with using(interpreter=None, differentiating=0), no_grad(), tracer:
        results = function(*inputs)
    return tracer.finish(trees.leaves(results))


def tile_types(arrays: Arrays, has_rows: Sequence[bool], tile_rows: int) -> list[tuple[tuple[int, ...], DType]]:
    """Return the `(shape, dtype)` of each array as the kernel sees it: one tile of it, or all of it if shared."""
    return [((tile_rows, *x.shape[1:]) if is_tiled else x.shape, x.dtype) for x, is_tiled in zip(arrays, has_rows)]


def roles_of(has_rows: Sequence[bool]) -> list[Role]:
    return [Role.ROWS if is_tiled else Role.SHARED for is_tiled in has_rows]


def _parts_for(arrays: Arrays, rows: int, tile_rows: int, most: float) -> int:
    """Return how many parts to divide the rows into: at most `most`, and each with enough work for a thread."""
    work = max([x.size for x in arrays]) * len(arrays)
    return count_parts(rows, tile_rows, min(most, work / LEAST_ELEMENTS_PER_PART))


def run_on_rows(
    key: tuple[Any, ...],
    function: Callable[..., object],
    arrays: Arrays,
    has_rows: Sequence[bool],
    tile_rows: int,
    width: int | None = None,
) -> list[np.ndarray] | None:
    """Return the results of `function(*arrays)` from a compiled kernel, or `None` if NumPy must do the work.

    Args:
        key: Identifies the function in the cache. Its first item is the name to show to the user.
        function: A function of tensors. Row i of each result may depend only on row i of the inputs that have rows,
            and on the shared inputs.
        arrays: The inputs.
        has_rows: For each input, whether it is cut into tiles along axis 0.
        tile_rows: The number of rows in a tile.
        width: If given, the function sees each row padded with zeros to this length. It must then have a single result,
            with the shape and dtype of its first input.
    """
    types = tile_types(arrays, has_rows, tile_rows)
    if width is not None:
        types = [
            ((tile_rows, width) if is_tiled else shape, dtype) for (shape, dtype), is_tiled in zip(types, has_rows)
        ]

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
    """The gradients of shared inputs, such as weights, to which every tile adds its share.

    Each part adds to its own copy of each total, so that threads never write to the same memory. At the end, the kernel
    adds the copies up in a fixed order.

    Args:
        like: The shared inputs, whose shapes and dtypes the gradients have.
        parts: The number of parts.
        tiles: The number of tiles in all the parts together. A total that takes many additions may get a wider dtype.

    Attributes:
        types: The `(shape, dtype)` of each total in one part.
        sums: Set by `allocate`: the arrays in which the parts' copies are added up. It is empty for a single part.
    """

    def __init__(self, like: Arrays, parts: int, tiles: int) -> None:
        self._like, self.parts = like, parts
        self.types = [(x.shape, sums.accumulator_dtype(x.dtype, -(-tiles // parts))) for x in like]

    def allocate(self) -> list[np.ndarray]:
        """Return an uninitialised array for each total, whose axis 0 counts the parts.

        Several calls of a kernel may add to these arrays, as in `recurrence.py`. The first call must be given
        `clears=True`, which zeroes them. The last must be given `sums=self.sums`, where it adds up the parts' copies.
        """
        totals = [np.empty((self.parts, *shape), dtype) for shape, dtype in self.types]
        self.sums = [np.empty(shape, dtype) for shape, dtype in self.types] if self.parts > 1 else []
        self._results = self.sums or [total[0, ...] for total in totals]
        return totals

    def results(self) -> list[np.ndarray]:
        """Return the finished gradients, in the dtypes of their inputs, once the kernel has run."""
        return [np.asarray(total, x.dtype) for total, x in zip(self._results, self._like)]


def add_to_totals(totals: Sequence[Tensor], grads: Sequence[Tensor], has_rows: Sequence[bool]) -> list[Tensor]:
    """Inside a trace, add each shared input's gradient to its total. Return the gradients that have rows."""
    shared = [grad for grad, is_tiled in zip(grads, has_rows) if not is_tiled]
    for total, grad in zip(totals, shared, strict=True):
        grad = grad if grad.shape == total.shape else sum_to(grad, total.shape)
        write(total, total + grad.astype(total.dtype))
    return list(itertools.compress(grads, has_rows))


def in_input_order(
    needs: Sequence[bool], has_rows: Sequence[bool], by_rows: Arrays, shared: Arrays
) -> list[np.ndarray | None]:
    """Merge two lists of gradients into one that has an entry for each input, with `None` where no gradient is needed.

    `by_rows` holds the gradients of the inputs that have rows, and `shared` those of the other inputs.
    """
    sources = {True: iter(by_rows), False: iter(shared)}
    return [next(sources[is_tiled]) if needed else None for needed, is_tiled in zip(needs, has_rows)]


def gradients_on_rows(
    key: tuple[Any, ...],
    vjp: Callable[..., Sequence[Any]],
    needs: Sequence[bool],
    arrays: Arrays,
    has_rows: Sequence[bool],
    tile_rows: int,
    most_parts: float,
) -> list[np.ndarray | None] | None:
    """Return the gradient of each input of an op from a compiled kernel, or `None` if NumPy must do the work.

    `key`, `has_rows` and `tile_rows` are as in `run_on_rows`.

    Args:
        vjp: The op's derivative rule (vector-Jacobian product), called as `vjp(needs, g, out, *inputs)`.
        needs: For each input, whether it needs a gradient.
        arrays: The gradient `g` of the op's result, the result `out`, and then the op's inputs.
        most_parts: A limit on the number of parts, each of which keeps its own copy of the shared inputs' gradients.
    """
    rows = len(arrays[0])
    inputs, input_has_rows = arrays[2:], has_rows[2:]
    parts = _parts_for(arrays, rows, tile_rows, most_parts)
    shared = [x for x, needed, is_tiled in zip(inputs, needs, input_has_rows) if needed and not is_tiled]
    tiles = -(-rows // tile_rows)  # a division that rounds up
    totals = Totals(shared, parts, tiles)
    types = tile_types(arrays, has_rows, tile_rows) + totals.types

    def traced(*tensors: Tensor) -> list[Tensor]:
        """The backward pass for one tile. `tensors` stand for `arrays`, followed by the totals."""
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
    return None if by_rows is None else in_input_order(needs, input_has_rows, by_rows, totals.results())
