"""Large factorisations in eager mode, on the handwritten C kernels that `mg.jit` uses too.

`compiler/cpu/blocked_kernels.py` explains their jobs, and their two stages. The sizes are run-time arguments, so one
compiled library serves matrices of all sizes and both dtypes. Only a batch of tiny matrices gets a library for its own
size. `factorisation_routes.py` sends large calls to `run`.

In compiled code, the ops on one matrix share its factors. Here they do so through a small cache, which serves the
gradient of a solve or a determinant, the two results of `slogdet`, and a run of solves with one matrix.
"""

from __future__ import annotations

import ctypes
import math
import struct
import weakref
from functools import partial
from typing import NamedTuple

import numpy as np

from minigrad.compiler.c_text import block, handwritten
from minigrad.compiler.cpu import threads
from minigrad.compiler.cpu.blocked_kernels import (
    BASE_HEADERS,
    FIRST_STAGES,
    GIVE_A_NUMBER,
    HEADERS,
    MAX_TINY_ROWS,
    SOLVERS,
    call_of_job,
    factors_size,
    is_stored_transposed,
    job_for,
)
from minigrad.compiler.cpu.factorisations import plain_kernel, suits_plain_loops
from minigrad.compiler.cpu.program import address_of
from minigrad.compiler.ir import Kind, Op, Value
from minigrad.compiler.memory import ALIGNMENT
from minigrad.core import PRIMITIVES, DType, Primitive
from minigrad.core.arrays import root_array
from minigrad.eager import cache
from minigrad.eager.libraries import Library
from minigrad.linalg.tolerant import gives_nan, tolerant_twin

Array = np.ndarray

# The layout of `mg_job` in blocks.h: two pointers, and then 24 integers of 64 bits.
_JOB = struct.Struct("2P24q")
# The cache holds the factors of this many inputs, each of which has at most this many elements.
_MOST_KEPT = 4
_LARGEST_KEPT = 1 << 23


class JobLibrary(Library):
    """The compiled functions of one header. `functions[name](job, items)` runs a job, and returns 1 if it gives up."""

    def __init__(self, header: str) -> None:
        self._names = [name for name in HEADERS if HEADERS[name] == header]
        lines = [*map(handwritten, ("cpu/prelude.h", "functions/indices.h", *BASE_HEADERS, header))]
        for name in self._names:
            body = ["mg_job job;", "memcpy(&job, packed, sizeof job);"]
            if name in FIRST_STAGES:
                body.append(f"if (job.rows <= {MAX_TINY_ROWS}) return {call_of_job(name, True, 'items')};")
            body.append(f"return {call_of_job(name, False, 'items')};")
            lines += block(f"int mg_run_{name}(const char *packed, int64_t items)", body)
        super().__init__("\n".join(lines))

    def bind(self, library: ctypes.CDLL) -> None:
        self.functions = {name: library[f"mg_run_{name}"] for name in self._names}
        for function in self.functions.values():
            function.argtypes = [ctypes.c_char_p, ctypes.c_int64]


class PlainLibrary(Library):
    """The plain loops for one op on tiny matrices of one size. `run(count, *inputs, out)` returns 1 if it gives up."""

    def __init__(self, op: Primitive, dtype: DType, shapes: list[tuple[int, ...]]) -> None:
        *inputs, out = (Value.new(Kind.ARGUMENT, shape, dtype) for shape in shapes)
        (kernel,) = plain_kernel(Op(op, tuple(inputs), {}, out))
        # The kernel does one matrix. Its parameters are pointers, which move on to the next matrix after each call.
        pointers = [f"{pointer} + i * {buffer.size}" for (buffer, _), pointer in kernel.arguments.items()]
        loop = f"for (int64_t i = 0; i < count; i++) if (one_matrix({', '.join(pointers)})) return 1;"
        lines = [*map(handwritten, ("cpu/prelude.h", "cpu/matrices.h"))]
        lines += block(f"MG_INLINE int one_matrix({kernel.parameters()})", kernel.body)
        lines += block(f"int mg_run(int64_t count, {kernel.parameters()})", [loop, "return 0;"])
        self._pointer_count = len(pointers)
        super().__init__("\n".join(lines))

    def bind(self, library: ctypes.CDLL) -> None:
        self.run = library.mg_run
        self.run.argtypes = [ctypes.c_int64, *[ctypes.c_void_p] * self._pointer_count]


class _Kept(NamedTuple):
    """An entry of the cache of factors."""

    matrices: Array  # a copy, which shows whether the input has been written to since
    factors: Array
    watcher: weakref.ref[Array]  # its callback drops this entry when the input's memory is freed


# By the stage, and the input's address, shape and strides. The latest entry is at the end.
kept_factors: dict[tuple[object, ...], _Kept] = {}


def _aligned_doubles(size: int) -> Array:
    """Return an uninitialised array that starts on a cache line, so that no vector in it straddles two."""
    memory = np.empty(size + ALIGNMENT // 8)
    start = -address_of(memory) % ALIGNMENT // 8
    return memory[start : start + size]


def _as_stack(x: Array, batch: tuple[int, ...]) -> Array:
    """Return the matrices of `x`, broadcast to `batch`, along a single axis. Usually that is a view."""
    if x.shape[:-2] != batch:
        x = np.broadcast_to(x, batch + x.shape[-2:])
    return (x if x.flags.aligned else x.copy()).reshape(-1, *x.shape[-2:])


def _run_job(
    library: JobLibrary,
    name: str,
    inputs: list[Array],
    out: Array,
    factors: Array | None,
    is_transposed: bool = False,
    is_tolerant: bool = False,
) -> bool:
    """Fill `out`, and return whether the kernel gave up. A second stage reads `factors` in place of the first input."""
    job = job_for(name, math.prod(out.shape[:-2]), inputs[0].shape[-2:], inputs[-1].shape[-1])
    workers = job.threads(library.most_threads)
    pool = threads.pool() if workers > 1 else None
    room = _aligned_doubles(min(workers, job.items) * job.room_size)
    fields = [0, pool or 0, workers, address_of(room), *job[:5], is_transposed, is_tolerant]

    a, *b = (_as_stack(x, out.shape[:-2]) for x in (inputs[0] if factors is None else factors, *inputs[1:]))
    for x in (a, b[0] if b else None, _as_stack(out, out.shape[:-2])):
        fields += [0] * 5 if x is None else [address_of(x), x.itemsize, *(stride // x.itemsize for stride in x.strides)]
    return bool(library.functions[name](_JOB.pack(*fields), job.items))


def _factors_of(library: JobLibrary, stage: str, a: Array) -> Array:
    """Return the result of a first stage, from the cache if it is there. Each matrix's factors are one long row."""
    key = stage, address_of(a), a.shape, a.strides, a.dtype
    # The factors of a triangle are only a copy of it, which is as quick to make again as to check.
    may_keep = stage != "triangle" and a.size <= _LARGEST_KEPT
    kept = kept_factors.get(key) if may_keep else None
    if kept is not None and (kept.matrices == a).all():
        return kept.factors

    shape = (*a.shape[:-2], 1, factors_size(stage, *a.shape[-2:]))
    factors = _aligned_doubles(math.prod(shape)).reshape(shape)
    _run_job(library, stage, [a], factors, None)
    if may_keep:
        kept_factors[key] = _Kept(a.copy(), factors, weakref.ref(root_array(a), partial(kept_factors.pop, key)))
        for old_key in list(kept_factors)[:-_MOST_KEPT]:
            kept_factors.pop(old_key, None)
    return factors


def _result_shape(name: str, inputs: list[Array]) -> tuple[int, ...]:
    """Return the shape of the op's result. A result that is a number counts as a matrix of one element."""
    batch = inputs[0].shape[:-2]
    if inputs[-1].shape[:-2] != batch:
        batch = np.broadcast_shapes(batch, inputs[-1].shape[:-2])
    rows, columns = inputs[-1 if name in SOLVERS else 0].shape[-2:]
    if name in GIVE_A_NUMBER:
        return (*batch, 1, 1)
    if name == "pinv":
        return (*batch, columns, rows)
    return (*batch, rows + columns if name == "qr" else rows, columns)


def _run_plain(op: Primitive, inputs: list[Array], out: Array) -> bool:
    """Fill `out` by the plain loops, and return whether that has succeeded."""
    name = op.name
    shapes = [*(x.shape[-2:] for x in inputs), () if name in GIVE_A_NUMBER else out.shape[-2:]]
    library = cache.cached((op, out.dtype, *shapes), name, partial(PlainLibrary, op, out.dtype, shapes))
    stacks = [np.ascontiguousarray(_as_stack(x, out.shape[:-2])) for x in (*inputs, out)]
    return library is not None and not library.run(len(stacks[0]), *map(address_of, stacks))


def _run_blocked(op: Primitive, inputs: list[Array], out: Array) -> bool:
    """Fill `out` by the op's jobs, and return whether that has succeeded."""
    name = op.name
    library = cache.cached(HEADERS[name], name, partial(JobLibrary, HEADERS[name]))
    if library is None:
        return False
    a = inputs[0]
    factors, is_transposed = None, False
    if name in FIRST_STAGES and a.shape[-2] > MAX_TINY_ROWS:
        is_transposed = is_stored_transposed(FIRST_STAGES[name], a.strides)
        factors = _factors_of(library, FIRST_STAGES[name], a.mT if is_transposed else a)
    return not _run_job(library, name, inputs, out, factors, is_transposed, gives_nan(op))


def run(name: str, inputs: list[Array], is_tolerant: bool = False) -> Array | None:
    """Return the result of the op of this name, or of its tolerant twin. Return `None` if NumPy must do the work."""
    op = tolerant_twin(PRIMITIVES[name]) if is_tolerant else PRIMITIVES[name]
    out = np.empty(_result_shape(name, inputs), inputs[0].dtype)
    fill = _run_plain if suits_plain_loops(name, inputs) else _run_blocked
    if not fill(op, inputs, out):
        return None
    return out.reshape(out.shape[:-2]) if name in GIVE_A_NUMBER else out
