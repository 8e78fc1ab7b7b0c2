"""Compiles a graph for one tile, and runs the compiled code over any number of rows.

The compiler writes every size into its C as a constant, so a kernel for a whole batch would be compiled again for each
batch size. But most ops treat the *rows* of their input, its slices along axis 0, independently. So a kernel is
compiled for a *tile*, which is a fixed number of rows, and the loop in `tiles.c` calls it once for each tile. The tiles
are divided into *parts*, and each thread takes whole parts.

For example, a linear layer that is compiled for tiles of 32 rows runs a batch of 100 rows like this:

    rows    0-31      32-63     64-95     96-99, and 28 rows of zeros whose results are dropped
    tile    0         1         2         3
    part    0         0         1         1

Every tile reads the whole weight. In the backward pass, every tile also adds to the weight's gradient, which is called
a *total*. Each part has its own copy of a total, so threads need no locks. An array's `Role` says how tiles use it.

`kernels.py` traces the graphs, and passes them to `program_for`.
"""

from __future__ import annotations

import ctypes
import enum
import functools
import itertools
import math
from array import array as Table
from collections.abc import Callable, Sequence
from typing import NamedTuple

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
from minigrad.eager.libraries import Library, c_source
from minigrad.graph.cache_key import GraphKey
from minigrad.graph.graphs import Graph
from minigrad.graph.tracing import Sources

MOST_PARTS = 32  # the most parts into which one call is divided
FLAT_TILE = 2048  # the number of elements in a tile of an element-wise op
TILE_ELEMENTS = 4096  # roughly the number of elements in a tile of short rows, such as a layer norm's
DRIVER_SOURCE = c_source("tiles.c", "strided.c", "indexed.c")  # the hand-written code that all kernels share
_READ, _WRITTEN = 1, 2  # the bits of an operand's `access`, as in tiles.c
# If an input has gaps between its rows, tiles.c *stages* it: it copies each tile to contiguous scratch memory. For rows
# of fewer bytes than this, it is quicker to let NumPy copy the whole array first.
_LEAST_ROW_TO_STAGE = 128


class Role(enum.Enum):
    """How the tiles share one of a graph's inputs or outputs."""

    ROWS = enum.auto()  # each tile takes its own rows, along axis 0
    SHARED = enum.auto()  # every tile reads the whole array, such as a weight
    PER_TILE = enum.auto()  # axis 0 counts tiles. A forward kernel saves such arrays for its backward kernel.
    TOTAL = enum.auto()  # axis 0 counts parts, and each tile adds to the entry of the part that it belongs to


class _Operand(NamedTuple):
    """One array of a call. This mirrors the struct `operand` in tiles.c, which says what each field means."""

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


# The struct `job` in tiles.c is filled in as a table of integers: the job's own fields, and then each operand's fields.
# The constants below are the numbers of fields, and the positions of some fields within an operand.
_JOB_FIELDS, _OPERAND_FIELDS = 14, len(_Operand._fields)
_TILE_STEP, _ROW_BYTES, _ROW_STEP, _SUM = map(_Operand._fields.index, ("tile_step", "row_bytes", "row_step", "sum"))


class Job(NamedTuple):
    """A prepared call of a kernel. `job.run(job.address)` makes it, and returns 0 unless a run-time check fails."""

    run: Callable[[int], int]  # the function `mg_run_tiles` of tiles.c
    address: int  # the address of `table`
    table: Table[int]  # the struct `job` of tiles.c
    arrays: list[np.ndarray]  # the inputs, and then the outputs
    keeps: object  # the program and the scratch memory, which must stay alive as long as the table points at them

    def point_at(self, position: int, array: np.ndarray) -> None:
        """Replace the input at `position` with `array`, which must be contiguous and must outlive the call."""
        self.table[_JOB_FIELDS + position * _OPERAND_FIELDS] = address_of(array)


@functools.cache
def driver() -> ctypes.CDLL:
    """Compile the hand-written code on first use, and return its library."""
    library = toolchain.open_library(toolchain.build(DRIVER_SOURCE)[0])
    library.mg_run_tiles.argtypes = [ctypes.c_void_p]
    return library


def aligned(size: int) -> int:
    """Round a size or an address up to a multiple of `ALIGNMENT`."""
    return -(-size // ALIGNMENT) * ALIGNMENT


class TileProgram(Library):
    """A graph that is compiled for one tile. Once it is loaded, calling it runs the graph over any number of rows.

    Args:
        graph: The computation for one tile. It may write to its inputs.
        roles: The role of each input of the graph, and then of each output.
        tile_rows: The number of rows in a tile.

    Attributes:
        needs_numpy: Whether the graph has an op that the compiler leaves to NumPy. Such a program cannot be used,
            because the threads that run the tiles cannot stop and wait for Python.
    """

    def __init__(self, graph: Graph, roles: Sequence[Role], tile_rows: int) -> None:
        self.tile_rows = tile_rows
        self._roles = list(roles)
        # Most float constants become run-time inputs. A new `eps` or `momentum` then gives the same C source, which
        # the compiler's cache already has.
        graph_key = GraphKey(graph)
        constants = list(graph_key.constants.items())
        varying = [constants[i] for i in sorted(likely_to_vary(graph_key))]
        with collector_paused():
            ops, boundary = lower(
                graph, Sources(list(graph.inputs)), [[var] for var, _ in varying], graph_key.callbacks
            )
            self._program = make_cpu_program(ops, boundary, most_threads=1)

        listing = self._program.listing
        self.needs_numpy = any(listing.pauses)  # the C pauses at each op that NumPy must run
        # The kernel finds its arrays in a table of pointers. A buffer's *slot* is its index in that table.
        self._constants = {buffer: buffer.array for buffer in listing.slots if buffer.array is not None}
        self._constants |= {buffer: data for buffer, (_, data) in zip(boundary.given, varying)}
        # `_buffers` and `_accesses`, like `_roles`, have an entry for each input and then for each output.
        self._buffers = [*boundary.inputs, *(value.buffer for value in boundary.results)]
        self._accesses = [(_READ | _WRITTEN) if var in graph.updates else _READ for var in graph.inputs]
        self._accesses += [_WRITTEN] * len(graph.outputs)
        self._results = [(var.shape, var.dtype, role) for var, role in zip(graph.outputs, roles[len(graph.inputs) :])]
        super().__init__(self._program.source)

    def drop_unread_residuals(self) -> list[bool]:
        """Remove the residuals that the compiled code never reads. Return, for each residual, whether it was kept.

        The residuals are the `PER_TILE` inputs: the values that a forward kernel has saved for this backward kernel.
        """
        slots = self._program.listing.slots  # only the buffers that the code uses have a slot
        stays = [role is not Role.PER_TILE or buffer in slots for role, buffer in zip(self._roles, self._buffers)]
        residuals_kept = [stay for stay, role in zip(stays, self._roles) if role is Role.PER_TILE]
        self._roles = list(itertools.compress(self._roles, stays))
        self._buffers = list(itertools.compress(self._buffers, stays))
        self._accesses = list(itertools.compress(self._accesses, stays))
        return residuals_kept

    def build(self) -> bytes:
        if driver.cache_info().currsize:
            return super().build()
        # The first kernel of a process also needs tiles.c and the thread pool. All three compile at the same time.
        with toolchain.compiling_ahead(DRIVER_SOURCE, ()), toolchain.compiling_ahead(*threads.POOL):
            return super().build()

    def bind(self, library: ctypes.CDLL) -> None:
        self._job = self._blank_job(ctypes.cast(library.mg_step, ctypes.c_void_p).value or 0)
        self._totals = [i for i, role in enumerate(self._roles) if role is Role.TOTAL]
        self._run = driver().mg_run_tiles

    def _blank_job(self, kernel: int) -> Table[int]:
        """Return the table of a job, with zeros in the fields that `prepare` fills in for each call."""
        listing = self._program.listing
        unused_slot = FIRST_SLOT + len(listing.slots)  # for the arrays that the kernel never looks at
        # A thread's scratch memory holds the kernel's temporary arrays, its table of pointers, its loop counters, and a
        # staged tile of each array that has rows. The next three values are offsets in bytes, at 8 bytes an entry.
        # The temporaries are the arena, followed by the working memory that the kernel's ops have asked for.
        pointers = aligned(self._program.arena.size + listing.scratch_bytes)
        counters = pointers + 8 * (unused_slot + 1)
        end = aligned(counters + 8 * listing.counters)

        operands: list[int] = []
        for buffer, role, access in zip(self._buffers, self._roles, self._accesses):
            slot = listing.slots.get(buffer, unused_slot)
            size = _bytes_of(buffer)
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
        per_call_fields = [0] * 6
        has_failed = 0
        operand_count = len(operands) // _OPERAND_FIELDS
        fields = [*per_call_fields, kernel, self.tile_rows, end, pointers, counters, has_failed]
        fields += [unused_slot, operand_count]
        return Table("q", fields + operands)  # "q" is the type code of a 64-bit integer

    def __call__(
        self, rows: int, parts: int, arrays: Sequence[np.ndarray], clears: bool = False, sums: Sequence[np.ndarray] = ()
    ) -> list[np.ndarray] | None:
        """Run the program, and return its outputs, or `None` if a run-time check in the kernel fails.

        Args:
            rows: The number of rows in the whole input.
            parts: The number of parts to divide the tiles into, from `count_parts`.
            arrays: The inputs, and then optionally arrays for the first outputs. The other outputs are allocated.
            clears: Whether the totals are set to zero first.
            sums: If given, an array for each total, in which the parts' copies of that total are added up.
        """
        job = self.prepare(rows, parts, arrays, clears, sums)
        return None if job.run(job.address) else job.arrays[len(job.arrays) - len(self._results) :]

    def on_short_rows(self, rows: int, parts: int, inputs: Sequence[np.ndarray]) -> list[np.ndarray] | None:
        """Run the program on rows that may be shorter than it was compiled for. tiles.c pads them with zeros.

        The program must have a single output, which gets the shape and dtype of the first input.
        """
        out = np.empty(inputs[0].shape, inputs[0].dtype)
        job = self.prepare(rows, parts, [*map(np.ascontiguousarray, inputs), out])
        for i, (array, role) in enumerate(zip(job.arrays, self._roles)):
            if role is Role.ROWS:
                operand = _JOB_FIELDS + i * _OPERAND_FIELDS
                row_bytes = array.nbytes // rows
                job.table[operand + _ROW_BYTES] = job.table[operand + _ROW_STEP] = row_bytes
                job.table[operand + _TILE_STEP] = row_bytes * self.tile_rows
        return None if job.run(job.address) else [out]

    def prepare(
        self, rows: int, parts: int, given: Sequence[np.ndarray], clears: bool = False, sums: Sequence[np.ndarray] = ()
    ) -> Job:
        """Return a `Job` that is ready to run, once or many times. The arguments are those of `__call__`."""
        arrays = list(given)
        job = self._job[:]
        tiles = -(-rows // self.tile_rows)  # a division that rounds up
        outputs_given = len(arrays) - (len(self._roles) - len(self._results))
        for shape, dtype, role in self._results[outputs_given:]:
            arrays.append(np.empty((rows, *shape[1:]) if role is Role.ROWS else (tiles, *shape), dtype))

        for i, array in enumerate(arrays):
            operand = _JOB_FIELDS + i * _OPERAND_FIELDS
            if array.flags.num & DENSE_AND_ALIGNED != DENSE_AND_ALIGNED:
                if self._roles[i] is Role.ROWS and _should_stage(array, is_written=self._accesses[i] != _READ):
                    job[operand + _ROW_STEP] = array.strides[0]
                    job[operand + _TILE_STEP] = array.strides[0] * self.tile_rows
                else:
                    array = arrays[i] = array.copy()
            job[operand] = address_of(array)
        for i, array in zip(self._totals, sums):
            job[_JOB_FIELDS + i * _OPERAND_FIELDS + _SUM] = address_of(array)

        workers = min(self.most_threads, parts)
        scratch = np.empty(workers * self._scratch_bytes + ALIGNMENT, np.uint8)
        # These are the first six fields of the struct `job` in tiles.c.
        job[0], job[1], job[2] = rows, aligned(address_of(scratch)), parts
        job[3], job[4], job[5] = workers, self.pool, clears
        return Job(self._run, job.buffer_info()[0], job, arrays, (self, scratch))


def program_for(graph: Graph, roles: Sequence[Role], tile_rows: int) -> TileProgram | None:
    """Return the graph as a `TileProgram`, or `None` if it has an op that the compiler cannot turn into C."""
    program = TileProgram(graph, roles, tile_rows)
    return None if program.needs_numpy else program


def _bytes_of(buffer: Buffer) -> int:
    return buffer.size * buffer.dtype.itemsize


def _should_stage(array: np.ndarray, is_written: bool) -> bool:
    """Return whether tiles.c should copy this strided array a tile at a time, rather than NumPy all at once.

    tiles.c needs each row to be contiguous. An array that is written cannot be replaced by a copy, however short its
    rows are.
    """
    row = array[0, ...]
    return row.flags.c_contiguous and array.flags.aligned and (is_written or row.nbytes >= _LEAST_ROW_TO_STAGE)


def count_parts(rows: int, tile_rows: int, most: float = MOST_PARTS) -> int:
    """Return how many parts to divide the tiles into: a power of two, so that threads can share the parts evenly.

    The number does not depend on how many threads there are, so neither does the order in which totals are added up.
    """
    limit = min(math.ceil(rows / tile_rows), most, MOST_PARTS)
    return 1 << max(int(limit).bit_length() - 1, 0)


def rows_in_a_tile(row_size: int) -> int:
    """Return the number of rows in a tile, for an op whose tiles cost nothing to set up. Compare `best_tile`."""
    return max(1, TILE_ELEMENTS // row_size)


@functools.lru_cache(256)
def best_tile(rows: int, choices: tuple[int, ...], set_up_cost: float) -> int:
    """Return the tile size among `choices` that takes the least time for this number of rows.

    Each tile rearranges the weights anew, which takes as long as computing `set_up_cost` rows, so large tiles are
    better. But the last tile is padded with zeros, and a large tile wastes more work on that padding.
    """

    def cost(tile_rows: int) -> float:
        tiles = math.ceil(rows / tile_rows)
        # Two threads take as long for an odd number of tiles as for the next even number.
        return (tiles + tiles % 2) * (tile_rows + set_up_cost)

    return min(choices, key=cost)
