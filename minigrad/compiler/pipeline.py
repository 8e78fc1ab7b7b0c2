"""The compiler from end to end: the list of its passes, and the functions that run all its stages in order.

1. `lowering.py` translates a graph into a list of ops.
2. The passes listed here rewrite that list, one after another.
3. The ops are fused into kernels, and the kernels are put in order. The result is called a *plan*.
4. The plan is written out as source code.

There are three targets, each with its own list of passes:

- C for this processor, for `mg.jit` and for eager mode's kernels;
- CUDA, for `mg.jit` on a GPU;
- portable C, for `mg.export`.

With `MINIGRAD_SHOW_IR=1`, the ops are printed after each pass that changes them. For C, the plan is printed too.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, Protocol

# Importing the first three of these modules registers their kernels with the lowering.
from minigrad.compiler.cpu import attention, convolution, inner_indices, threads  # noqa: F401
from minigrad.compiler.cpu.emit import emit
from minigrad.compiler.cpu.merge_weight_gradients import merge_gradient_terms
from minigrad.compiler.cpu.packing import pack_weights
from minigrad.compiler.cpu.plan_text import plan_as_text
from minigrad.compiler.cpu.plans import Plan, make_plan
from minigrad.compiler.cpu.product_into_loop import move_products_into_loops
from minigrad.compiler.cpu.program import CpuProgram
from minigrad.compiler.in_place_writes import merge_overwrites
from minigrad.compiler.ir import Boundary, CodeInput, Op, TraceData
from minigrad.compiler.ir_text import as_text
from minigrad.compiler.long_sums import widen_long_sums
from minigrad.compiler.lowered_loops import all_ops, apply_inside_loops_too
from minigrad.compiler.portable.expressions import with_portable_expressions
from minigrad.compiler.portable.folding import fold_constants
from minigrad.compiler.portable.plans import make_portable_plan
from minigrad.compiler.portable.products import lay_out_products
from minigrad.compiler.simplify import drop_unused, share_repeats, transpose_products
from minigrad.compiler.sum_after_loop import sink_sums
from minigrad.core import CPU, Array

MOST_COMPILERS = 8  # the most C compiler processes that work on the pieces of one source at once


class Pass(NamedTuple):
    """One rewriting of the ops, which must not change what they compute."""

    name: str  # what `MINIGRAD_SHOW_IR` and the verifier call the pass
    rewrite: Callable[[list[Op]], list[Op]]


def _move_counters(ops: list[Op]) -> list[Op]:
    from minigrad.compiler.cuda.scalars_to_gpu import move_numbers_into_loops  # the CUDA back end loads on first use

    return move_numbers_into_loops(ops)


DROP_UNUSED = Pass("drop the ops that nothing needs", drop_unused)
_WIDEN_SUMS = Pass("add up long sums in doubles", partial(apply_inside_loops_too, widen_long_sums))
# The passes that every target runs. `apply_inside_loops_too` applies a pass inside the bodies of loops too.
_COMMON_PASSES = [
    Pass("compute each repeated op once", share_repeats),
    DROP_UNUSED,
    Pass("sum a weight's gradient after its loop", partial(apply_inside_loops_too, sink_sums)),
    Pass("transpose the products that are only read transposed", partial(apply_inside_loops_too, transpose_products)),
    DROP_UNUSED,
]
# The passes that C for this processor and portable C have in common.
C_PASSES = [
    *_COMMON_PASSES,
    Pass("move a widening product into its loop", move_products_into_loops),
    Pass("join the products for one weight's gradient", merge_gradient_terms),
    DROP_UNUSED,
    _WIDEN_SUMS,
    Pass("gather the writes to one buffer", partial(merge_overwrites, in_place=True)),
    DROP_UNUSED,
]
CPU_PASSES = [*C_PASSES, Pass("pack the weights of products", pack_weights)]
# Only an export folds constants, since there the weights are known at compile time.
_FOLD_CONSTANTS = Pass("compute what depends only on constants", fold_constants)
PORTABLE_PASSES = [
    DROP_UNUSED,
    _FOLD_CONSTANTS,
    *C_PASSES,
    Pass("lay out the operands of products", partial(apply_inside_loops_too, lay_out_products)),
    _FOLD_CONSTANTS,
    DROP_UNUSED,
    Pass("write each op in portable C", with_portable_expressions),
]
CUDA_PASSES = [
    *_COMMON_PASSES,
    _WIDEN_SUMS,
    Pass("gather the writes to one buffer", partial(merge_overwrites, in_place=False)),
    DROP_UNUSED,
    Pass("move the counters of loops to the GPU", _move_counters),
]

# Functions that are called after every pass, with its name and the ops. The tests put `verifier.verify` here.
observers: list[Callable[[str, list[Op]], object]] = []


def run_passes(passes: Sequence[Pass], ops: list[Op]) -> list[Op]:
    """Apply the passes in order, and return the final ops. The observers see the ops as they arrive, too."""
    all_observers = [*observers, _printer()] if _is_shown() else observers
    for name, rewrite in [Pass("lower the graph", list), *passes]:
        ops = rewrite(ops)
        for observe in all_observers:
            observe(name, ops)
    return ops


def _is_shown() -> bool:
    return os.environ.get("MINIGRAD_SHOW_IR", "0") not in ("", "0")


def _show_plan(plan: Plan) -> None:
    if _is_shown():
        print(f"# fuse the ops into kernels\n{plan_as_text(plan)}\n", file=sys.stderr)


def _printer() -> Callable[[str, list[Op]], None]:
    """Return an observer that prints the ops after each pass, unless the pass has changed nothing."""
    last = ""

    def show(name: str, ops: list[Op]) -> None:
        nonlocal last
        text = as_text(ops)
        print(f"# {name}: no change" if text == last else f"# {name}\n{text}\n", file=sys.stderr)
        last = text

    return show


class Program(Protocol):
    """The generated code for one graph, on the CPU or on GPUs. Traces of the same structure share one program."""

    source: str  # the text of the C or CUDA

    def build(self) -> bool:
        """Compile the source, or raise `toolchain.CannotBuild`. Return False if the disk cache had the code."""

    def bind(self, given: TraceData) -> Callable[[Sequence[CodeInput]], list[Array]]:
        """Return a function that runs the program on one trace's state and constants.

        That function takes a list: an array or a number for each argument of the graph, followed by each number that
        Python supplies before a call. It returns the arrays of the results.
        """


def make_program(ops: list[Op], boundary: Boundary, is_timed: bool = False) -> Program:
    """Run the compiler on lowered ops, and return the program for the devices that they use.

    `boundary` lists the buffers through which values enter and leave the program. With `is_timed`, a program for the
    CPU also measures the time that each of its kernels takes.
    """
    # An op on a GPU does not count if nothing needs it. The first test saves dropping such ops in the usual case.
    if _is_on_cpu(ops) or _is_on_cpu(drop_unused(ops)):
        return make_cpu_program(ops, boundary, is_timed)
    from minigrad.compiler.cuda.program import CudaProgram

    return CudaProgram(run_passes(CUDA_PASSES, ops), boundary)


def make_cpu_program(
    ops: list[Op], boundary: Boundary, is_timed: bool = False, most_threads: int = threads.MAX_THREADS
) -> CpuProgram:
    """Run the compiler on ops that are all on the CPU. The program uses at most `most_threads` threads."""
    count = min(threads.count(), most_threads)
    plan, arena, _ = make_plan(run_passes(CPU_PASSES, ops), count)
    _show_plan(plan)
    listing = emit(plan, arena, min(count, MOST_COMPILERS), is_timed)
    return CpuProgram(listing, arena, boundary)


def plan_for_export(ops: list[Op]) -> Plan:
    """Return the plan for ops that have been through `PORTABLE_PASSES`. `portable/emit.py` writes it out as C."""
    plan = make_portable_plan(ops)
    _show_plan(plan)
    return plan


def _is_on_cpu(ops: list[Op]) -> bool:
    return all(value.buffer.device is CPU for op in all_ops(ops) for value in (op.inputs[0], op.output))
