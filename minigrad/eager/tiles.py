"""A graph that is compiled for one tile, and then run over any number of rows.

The compiler writes every size into its C as a literal. A kernel for a whole batch would therefore be compiled again
for each batch size. But most ops treat each row, or each example, by itself. So their kernel is compiled for a *tile*
of a few rows, and `tiles.c` calls it for one tile after another, on several threads.
"""

from __future__ import annotations

import ctypes
import enum
import functools
import itertools
import math
from array import array as Table
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from minigrad.compiler import toolchain
from minigrad.compiler.code_cache import collector_paused, likely_to_vary
from minigrad.compiler.cpu import threads
from minigrad.compiler.cpu.emit import FIRST_SLOT
from minigrad.compiler.cpu.program import DENSE_AND_ALIGNED, address_of
from minigrad.compiler.ir import Buffer
from minigrad.compiler.lowering import lower
from minigrad.compiler.memory import ALIGNMENT
from minigrad.compiler.pipeline import make_cpu_program
from minigrad.eager.libraries import Library
from minigrad.graph.cache_key import GraphKey
from minigrad.graph.graphs import Graph
from minigrad.graph.tracing import Sources

MOST_PARTS = 32
FLAT_TILE = 2048  # the elements in a tile of an element-wise op
TILE_ELEMENTS = 4096  # about so many make a tile of short rows, such as a layer norm's
_DRIVER = Path(__file__).with_name("tiles.c").read_text(encoding="utf-8")
_READ, _WRITTEN = 1, 2
_LEAST_ROW_TO_STAGE = 128  # bytes. NumPy is quicker to close the gaps between shorter rows.


class Role(enum.Enum):
    """How the tiles share one of a graph's inputs or outputs."""

    ROWS = enum.auto()  # each tile takes its own rows, along axis 0
    SHARED = enum.auto()  # every tile reads all of it, as of a weight
    PER_TILE = enum.auto()  # axis 0 counts tiles: what a forward kernel saves for its backward kernel
    TOTAL = enum.auto()  # axis 0 counts parts, and each tile adds to its own part's entry


class _Operand(NamedTuple):
    """The `operand` of tiles.c, which says what each field means."""

    address: int
    slot: int
    tile_step: int = 0
    part_step: int = 0
    access: int = 0
    row_bytes: int = 0
    row_step: int = 0
    staging: int = 0
    staged_row_bytes: int = 0
    element_bytes: int = 0
    sum: int = 0


# The `job` of tiles.c is a table of integers: its own fields, and then those of each operand.
_JOB_FIELDS, _OPERAND_FIELDS = 13, len(_Operand._fields)
_TILE_STEP, _ROW_BYTES, _ROW_STEP, _SUM = map(_Operand._fields.index, ("tile_step", "row_bytes", "row_step", "sum"))


class Job(NamedTuple):
    """A call of a kernel, ready to be made: `run(address)`. That gives 0, unless a check in the kernel fails."""

    run: Callable[[int], int]
    address: int
    table: Table[int]  # what lies at that address
    arrays: list[np.ndarray]  # the inputs and the outputs
    keeps: object  # the other memory that the call uses

    def point_at(self, position: int, array: np.ndarray) -> None:
        """Give the next call another input, which must be dense and outlive the call."""
        self.table[_JOB_FIELDS + position * _OPERAND_FIELDS] = address_of(array)


@functools.cache
def _driver() -> Any:
    run = toolchain.open_library(toolchain.build(_DRIVER)[0]).mg_run_tiles
    run.argtypes = [ctypes.c_void_p]
    return run


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


class TileProgram(Library):
    """`roles` has an entry for each input of the graph, and then for each output. The graph may write to its inputs."""

    def __init__(self, graph: Graph, roles: Sequence[Role], tile_rows: int) -> None:
        self.tile_rows, self._roles = tile_rows, list(roles)
        # Most floats become inputs, so that a new `eps` or `momentum` finds the same code in the cache.
        graph_key = GraphKey(graph)
        constants = list(graph_key.constants.items())
        free = [constants[i] for i in sorted(likely_to_vary(graph_key))]
        with collector_paused():
            ops, boundary = lower(graph, Sources(list(graph.inputs)), [[var] for var, _ in free], graph_key.callbacks)
            self._program = make_cpu_program(ops, boundary, most_threads=1)

        listing = self._program.listing
        self.needs_numpy = any(listing.pauses)  # for an op that has no kernel, which no thread could wait for
        self._constants = {buffer: buffer.array for buffer in listing.slots if buffer.array is not None}
        self._constants |= {buffer: data for buffer, (_, data) in zip(boundary.given, free)}
        self._buffers = [*boundary.inputs, *(value.buffer for value in boundary.results)]
        self._accesses = [_READ | _WRITTEN * (var in graph.updates) for var in graph.inputs]
        self._accesses += [_WRITTEN] * len(graph.outputs)
        self._results = [(var.shape, var.dtype, role) for var, role in zip(graph.outputs, roles[len(graph.inputs) :])]
        super().__init__(self._program.source)

    def drop_unread_residuals(self) -> list[bool]:
        """Drop the residuals, which are the `PER_TILE` inputs, that the compiled code never reads.

        The result says for each residual whether it is still an input.
        """
        stays = [
            role is not Role.PER_TILE or x in self._program.listing.slots for role, x in zip(self._roles, self._buffers)
        ]
        found = [stay for stay, role in zip(stays, self._roles) if role is Role.PER_TILE]
        self._roles = list(itertools.compress(self._roles, stays))
        self._buffers = list(itertools.compress(self._buffers, stays))
        self._accesses = list(itertools.compress(self._accesses, stays))
        return found

    def build(self) -> bytes:
        if _driver.cache_info().currsize:
            return super().build()
        # The first kernel also needs the loop over its tiles, and the threads. All three compile side by side.
        with toolchain.meanwhile(_DRIVER, ()), toolchain.meanwhile(*threads.POOL):
            return super().build()

    def bind(self, library: ctypes.CDLL) -> None:
        self._job = self._blank_job(ctypes.cast(library.mg_step, ctypes.c_void_p).value or 0)
        self._totals = [i for i, role in enumerate(self._roles) if role is Role.TOTAL]
        self._run = _driver()

    def _blank_job(self, kernel: int) -> Table[int]:
        """The `job` of tiles.c, with zeros for what differs from call to call."""
        listing = self._program.listing
        unused_slot = FIRST_SLOT + len(listing.slots)  # for the arrays that the kernel never looks at
        pointers = aligned(self._program.arena.size + listing.room)
        counters = pointers + 8 * (unused_slot + 1)
        end = aligned(counters + 8 * listing.counters)

        operands: list[int] = []
        for buffer, role, access in zip(self._buffers, self._roles, self._accesses):
            slot, size = listing.slots.get(buffer, unused_slot), _bytes_of(buffer)
            operand = _Operand(address=0, slot=slot, element_bytes=buffer.dtype.itemsize)
            if role is Role.ROWS:
                row_bytes = size // self.tile_rows
                operand = operand._replace(row_bytes=row_bytes, row_step=row_bytes, staged_row_bytes=row_bytes)
                operand = operand._replace(tile_step=size, access=access, staging=end)
                end += aligned(size)
            elif role is Role.PER_TILE:
                operand = operand._replace(tile_step=size)
            elif role is Role.TOTAL:
                operand = operand._replace(part_step=size)
            operands += operand
        for buffer, array in self._constants.items():
            operands += _Operand(address_of(array), listing.slots.get(buffer, unused_slot))

        self._scratch_bytes = end
        count = len(operands) // _OPERAND_FIELDS
        return Table("q", [0, 0, 0, 0, 0, 0, kernel, self.tile_rows, end, pointers, counters, 0, count, *operands])

    def __call__(
        self, rows: int, parts: int, arrays: Sequence[np.ndarray], clears: bool = False, sums: Sequence[np.ndarray] = ()
    ) -> list[np.ndarray] | None:
        """The outputs, or None if a check has failed. `arrays` are the inputs, and then any outputs to fill.

        With `clears`, the totals start from zero. `sums` may have an array for each total, to add up its parts in.
        """
        job = self.prepare(rows, parts, arrays, clears, sums)
        return None if job.run(job.address) else job.arrays[len(job.arrays) - len(self._results) :]

    def on_short_rows(self, rows: int, parts: int, inputs: Sequence[np.ndarray]) -> list[np.ndarray] | None:
        """For rows that may be shorter than the kernel's own. There is one output, which is like the first input."""
        out = np.empty(inputs[0].shape, inputs[0].dtype)
        job = self.prepare(rows, parts, [*map(np.ascontiguousarray, inputs), out])
        for i, (array, role) in enumerate(zip(job.arrays, self._roles)):
            if role is Role.ROWS:
                operand, row_bytes = _JOB_FIELDS + i * _OPERAND_FIELDS, array.nbytes // rows
                job.table[operand + _ROW_BYTES] = job.table[operand + _ROW_STEP] = row_bytes
                job.table[operand + _TILE_STEP] = row_bytes * self.tile_rows
        return None if job.run(job.address) else [out]

    def prepare(
        self, rows: int, parts: int, given: Sequence[np.ndarray], clears: bool = False, sums: Sequence[np.ndarray] = ()
    ) -> Job:
        arrays, job, tiles = list(given), self._job[:], -(-rows // self.tile_rows)
        for shape, dtype, role in self._results[len(self._results) - len(self._roles) + len(arrays) :]:
            arrays.append(np.empty((rows, *shape[1:]) if role is Role.ROWS else (tiles, *shape), dtype))

        for i, array in enumerate(arrays):
            operand = _JOB_FIELDS + i * _OPERAND_FIELDS
            if array.flags.num & DENSE_AND_ALIGNED != DENSE_AND_ALIGNED:
                if self._roles[i] is Role.ROWS and _has_dense_rows(array, must_stay=self._accesses[i] != _READ):
                    job[operand + _ROW_STEP] = array.strides[0]
                    job[operand + _TILE_STEP] = array.strides[0] * self.tile_rows
                else:
                    array = arrays[i] = array.copy()
            job[operand] = address_of(array)
        for i, array in zip(self._totals, sums):
            job[_JOB_FIELDS + i * _OPERAND_FIELDS + _SUM] = address_of(array)

        workers = min(self.most_threads, parts)
        pool = threads.pool() if workers > 1 else None
        scratch = np.empty(workers * self._scratch_bytes + ALIGNMENT, np.uint8)
        job[0], job[1], job[2] = rows, aligned(address_of(scratch)), parts
        job[3], job[4], job[5] = workers, pool or 0, clears
        return Job(self._run, job.buffer_info()[0], job, arrays, (self, scratch))


def program_for(graph: Graph, roles: Sequence[Role], tile_rows: int) -> TileProgram | None:
    """None if the graph has an op for which the compiler has no kernel."""
    program = TileProgram(graph, roles, tile_rows)
    return None if program.needs_numpy else program


def _bytes_of(buffer: Buffer) -> int:
    return buffer.size * buffer.dtype.itemsize


def _has_dense_rows(array: np.ndarray, must_stay: bool) -> bool:
    row = array[0, ...]
    return row.flags.c_contiguous and array.flags.aligned and (must_stay or row.nbytes >= _LEAST_ROW_TO_STAGE)


def count_parts(rows: int, tile_rows: int, most: float = MOST_PARTS) -> int:
    """A power of two, so that it divides well among threads. It does not depend on how many threads there are."""
    limit = min(math.ceil(rows / tile_rows), most, MOST_PARTS)
    return 1 << max(int(limit).bit_length() - 1, 0)


def rows_in_a_tile(row_size: int) -> int:
    """For an op with no weights to prepare."""
    return max(1, TILE_ELEMENTS // row_size)


@functools.lru_cache(256)
def best_tile(rows: int, choices: tuple[int, ...], set_up: float) -> int:
    """Every tile prepares the weights anew, at the cost of `set_up` rows. But the last tile is filled up with zeros."""

    def cost(tile_rows: int) -> float:
        tiles = math.ceil(rows / tile_rows)
        return (tiles + tiles % 2) * (tile_rows + set_up)  # two threads can share only an even number

    return min(choices, key=cost)
