"""The kernels for all but the smallest factorisations. Their C is in `blocks.h` and the `blocked_....h` headers.

Most of these ops run in two stages. The first finds the matrix's **factors**, and the second uses them. The lowering
makes each stage an op of its own, so `solve(a, b)` and its gradient become:

    t0 = lu(a)
    x = solve(a, b, t0)
    t1 = lu(a)
    g_b = solve(a.T, g, t1)

The ordinary passes do the rest. They drop `t1` as a repeat of `t0`, and move `lu` out of a loop if `a` stays the same.
The second stage still has `a` as an input, so that NumPy can run the op if the factors cannot be trusted. A Cholesky
factorisation and an exponential have only one stage.

A **job** describes one stage to the C. It is divided into **items**, which the threads share: an item is one matrix of
the batch, or one strip of columns of one result. `eager/factorisations.py` runs the same jobs in eager mode.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from minigrad.compiler.c_text import KernelSource, merge_axes, nest, subscript
from minigrad.compiler.cpu import threads
from minigrad.compiler.cpu.sizes import ceil_div, round_up
from minigrad.compiler.ir import Op, Value, transposed
from minigrad.compiler.lowering import Lowering
from minigrad.core import CPU, Array, ArrayModule, Attrs, Family, Primitive, float64
from minigrad.graph.graphs import Var
from minigrad.linalg.tolerant import gives_nan
from minigrad.ops import families

STRIP_WIDTH = 24  # MG_STRIP_WIDTH in blocks.h
WIDEST_VECTOR = 8  # the largest value that MG_SIDE has in blocks.h, on any processor
# Less work than this does not pay for handing it to another thread.
_CYCLES_PER_THREAD = 20_000
# Up to this many rows, the padded factors are many times the size of the matrix. So they are not kept, and each item of
# the second stage runs the first stage for itself.
MAX_TINY_ROWS = 6

# For each op that runs in two stages, the name of the first.
FIRST_STAGES = {
    **dict.fromkeys(("solve", "inv", "cofactors", "det", "det_sign", "log_det"), "lu"),
    **dict.fromkeys(("solve_lower", "solve_upper"), "triangle"),
    **dict.fromkeys(("qr", "pinv", "rank"), "householder"),
}
SOLVERS = ("solve", "solve_lower", "solve_upper")
_EXPONENTIALS = ("matrix_exp", "matrix_exp_derivative")
_DETERMINANTS = ("det", "det_sign", "log_det")
# The ops whose result is one number for each matrix.
GIVE_A_NUMBER = (*_DETERMINANTS, "rank")
# The header that has the function `mg_item_<name>`, for each op and each first stage.
HEADERS = {
    **dict.fromkeys((*FIRST_STAGES, "lu", "triangle", "cholesky"), "cpu/blocked_systems.h"),
    **dict.fromkeys(("qr", "pinv", "rank", "householder"), "cpu/blocked_qr.h"),
    **dict.fromkeys(_EXPONENTIALS, "cpu/blocked_exponential.h"),
}
# The headers that all of those build on.
BASE_HEADERS = ("cpu/matrices.h", "cpu/blocks.h")

# A first stage never fails, and appears only after tracing. So its family needs no shape rule, and borrows the other.
_FACTORS = Family("factors", None, families.OPAQUE.batch)
_FIRST_STAGE_OPS = {name: Primitive(name, _FACTORS, None) for name in FIRST_STAGES.values()}


class Job(NamedTuple):
    """The sizes of one stage. The first five are fields of `mg_job` in blocks.h, in this order.

    Attributes:
        room_size: The number of doubles of scratch memory that each thread needs.
        matrices: The number of matrices in the batch.
        rows: The number of rows of the first input.
        columns: The number of columns of the right-hand side if there is one, and otherwise of the first input.
        stride: The distance from one row to the next in a padded copy of the first input.
        items: The number of items.
        cycles: A rough estimate of the clock cycles that they take on one core.
    """

    room_size: int
    matrices: int
    rows: int
    columns: int
    stride: int
    items: int
    cycles: int

    def threads(self, most: int) -> int:
        """Return how many threads are worth using, of at most `most`."""
        return max(1, min(most, self.cycles // _CYCLES_PER_THREAD))


def _stride(columns: int) -> int:
    """Return the length of a padded row. Rows that lie a high power of two apart would compete for the cache."""
    padded = round_up(columns, WIDEST_VECTOR)
    return padded if padded % (4 * WIDEST_VECTOR) else padded + WIDEST_VECTOR


def factors_size(stage: str, rows: int, columns: int) -> int:
    """Return the number of doubles in the `mg_factors` or the `mg_reflections` of one matrix."""
    extra_rows = 2 * WIDEST_VECTOR if stage == "householder" else 1
    return WIDEST_VECTOR + (extra_rows + round_up(rows, WIDEST_VECTOR)) * _stride(columns)


def runs_both_stages(name: str, rows: int) -> bool:
    """Return whether one job runs both stages of this op, on matrices with this many rows."""
    return name in FIRST_STAGES and rows <= MAX_TINY_ROWS


def call_of_job(name: str, both_stages: bool, items: str) -> str:
    """Return a C expression that runs the `mg_job` named `job`, and gives 1 if that gives up."""
    if both_stages:
        stages = f"(mg_stages){{&job, mg_item_{FIRST_STAGES[name]}, mg_item_{name}}}"
        return f"mg_share(job.team, mg_item_both_stages, &{stages}, {items})"
    return f"mg_share(job.team, mg_item_{name}, &job, {items})"


@functools.lru_cache(256)
def job_for(name: str, count: int, matrix_shape: tuple[int, ...], last_input_columns: int) -> Job:
    """Return the job of an op or a first stage, on `count` matrices of this shape."""
    columns = last_input_columns if name in SOLVERS else matrix_shape[1]
    rows, stride = matrix_shape[0], _stride(matrix_shape[1])
    padded_rows = round_up(rows, WIDEST_VECTOR)
    # A product does about 16 multiplications in a cycle, and an element takes about 2 cycles to copy in and out.
    cycles = count * padded_rows * round_up(columns, WIDEST_VECTOR) * (matrix_shape[1] + 32) // 16
    items, room_size = count, 0
    if name in _EXPONENTIALS:
        has_derivative = name == "matrix_exp_derivative"
        room_size = (14 if has_derivative else 7) * padded_rows * stride  # five powers and two sums
        cycles *= 20 if has_derivative else 7
    elif name == "cholesky":
        room_size = (1 + padded_rows) * stride
    elif name in _DETERMINANTS:
        cycles = count * (4 * rows + 40)
    elif name in FIRST_STAGES:
        items = count * ceil_div(columns, STRIP_WIDTH)
        room_size = padded_rows * STRIP_WIDTH
    if runs_both_stages(name, rows):
        room_size = WIDEST_VECTOR * STRIP_WIDTH + factors_size(FIRST_STAGES[name], *matrix_shape)
        cycles = max(cycles, items * 400)
    return Job(room_size, count, rows, columns, stride, items, cycles)


def is_stored_transposed(stage: str, strides: Sequence[int]) -> bool:
    """Return whether this first stage should work on the transpose of a matrix that has these strides.

    A matrix and its transpose then get the same factors, which serve for both.
    """
    return stage != "householder" and abs(strides[-2]) < abs(strides[-1])


def lower_in_two_stages(
    primitive: Primitive, lowering: Lowering, inputs: Sequence[Value], shape: tuple[int, ...]
) -> list[Value]:
    """Emit the two stages of an op whose result has this shape, and return that result."""
    a = inputs[0]
    stage = FIRST_STAGES[primitive.name]
    is_transposed = is_stored_transposed(stage, a.layout.strides)
    # The factors of each matrix are one long row, so their batch axes line up with those of the other inputs.
    factors_type = Var((*a.shape[:-2], 1, factors_size(stage, *a.shape[-2:])), float64, CPU)
    (factors,) = lowering.emit(_FIRST_STAGE_OPS[stage], [transposed(a) if is_transposed else a], {}, factors_type)
    attrs: Attrs = {"is_transposed": is_transposed}
    return lowering.emit(_second_stage(primitive), [*inputs, factors], attrs, Var(shape, a.dtype, CPU))


@functools.cache
def _second_stage(primitive: Primitive) -> Primitive:
    """Return a copy of the op that takes the factors as a last input. When NumPy runs that op, it ignores them."""

    def forward(xp: ArrayModule, *inputs: Array, is_transposed: bool) -> Array:
        return primitive.forward(xp, *inputs[:-1])

    return replace(primitive, forward=forward)


def is_second_stage(op: Op) -> bool:
    return "is_transposed" in op.attrs


def blocked_kernel(op: Op) -> list[KernelSource]:
    """Write a kernel that runs the op's job. It returns 1 if it gives up on a matrix, and 0 otherwise."""
    name, out = op.primitive.name, op.output
    matrices = op.inputs[:-1] if is_second_stage(op) else op.inputs
    source = KernelSource(name, f"{name} of {matrices[0].shape}", [out.buffer], declaration="MG_KERNEL int")
    source.headers = (*BASE_HEADERS, HEADERS[name])
    source.inlined_lines = 300  # roughly what the functions from those headers add to the C compiler's work

    # These are the job's `a`, `b` and `out`. A second stage reads the factors in place of the first input.
    operands = {"a": op.inputs[-1] if is_second_stage(op) else op.inputs[0], "out": out}
    if len(matrices) > 1:
        operands["b"] = matrices[1]
    batch = out.shape if name in GIVE_A_NUMBER else out.shape[:-2]
    strides = {field: x.layout.strides_over((*batch, 0, 0)) for field, x in operands.items()}
    strides["out"] = (*out.layout.strides, 0, 0)[: len(batch) + 2]  # a number has no rows or columns

    # A job has one batch axis. It takes the longest, and any others become loops around the job.
    sizes, merged = merge_axes(batch, [each[:-2] for each in strides.values()])
    count = max(sizes, default=1)
    inner = sizes.index(count) if sizes else 0
    job = job_for(name, count, matrices[0].shape[-2:], matrices[-1].shape[-1])
    source.threads = job.threads(threads.count())
    source.extra["void *pool"] = "memory[1]"

    fields = [f".team = {{{{0, pool}}, {source.threads}}}"]
    if job.room_size:
        fields.append(f".room = (intptr_t){source.request_scratch(job.room_size, float64)}")
    fields += [f".{field} = {getattr(job, field)}" for field in ("room_size", "matrices", "rows", "columns", "stride")]
    fields.append(f".is_transposed = {int(op.attrs.get('is_transposed', False))}")
    if gives_nan(op.primitive):
        fields.append(".gives_nan = 1")
    for field, x in operands.items():
        outer_strides = list(merged[strides[field][:-2]])
        step = outer_strides.pop(inner) if sizes else 0
        address = f"(intptr_t)({source.pointer(x.buffer, x.layout.offset)} + {subscript(outer_strides)})"
        row, column = strides[field][-2:]
        fields.append(f".{field} = {{{address}, {x.dtype.itemsize}, {step}, {row}, {column}}}")

    body = ["const mg_job job = {", *(f"    {field}," for field in fields), "};"]
    body.append(f"if ({call_of_job(name, runs_both_stages(name, job.rows), str(job.items))}) return 1;")
    source.body = [*nest(sizes[:inner] + sizes[inner + 1 :], body), "return 0;"]
    return [source]


_FACTORS.kernels["c"] = blocked_kernel
