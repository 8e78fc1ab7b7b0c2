"""The compiler from end to end.

A graph is lowered to ops. A target's passes rewrite those. They are then fused into kernels and put in order, which
gives a plan, and the plan is written out as code. There are three targets:

- C for this processor, for `mg.jit` and for eager mode's kernels;
- CUDA, for `mg.jit` on a GPU;
- portable C, for `mg.export`.

With `MINIGRAD_SHOW_IR=1`, the ops are printed after each pass that changes them, and so is a plan for C.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

from minigrad.compiler.cpu import attention, convolution, inner_indices, threads  # noqa: F401  three register forms
from minigrad.compiler.cpu.emit import emit
from minigrad.compiler.cpu.merge_weight_gradients import gather_sums
from minigrad.compiler.cpu.packing import pack_weights
from minigrad.compiler.cpu.plan_text import plan_as_text
from minigrad.compiler.cpu.plans import Plan, make_plan
from minigrad.compiler.cpu.product_into_loop import sink_products
from minigrad.compiler.cpu.program import CpuProgram
from minigrad.compiler.in_place_writes import gather_patches
from minigrad.compiler.ir import Boundary, Given, Op
from minigrad.compiler.ir_text import as_text
from minigrad.compiler.long_sums import widen_long_sums
from minigrad.compiler.lowered_loops import all_ops, everywhere
from minigrad.compiler.portable.expressions import with_portable_expressions
from minigrad.compiler.portable.folding import fold_constants
from minigrad.compiler.portable.plans import make_portable_plan
from minigrad.compiler.portable.products import lay_out_products
from minigrad.compiler.simplify import drop_unused, share_repeats, turn_products
from minigrad.compiler.sum_after_loop import sink_sums
from minigrad.core import CPU, Array

MOST_COMPILERS = 8  # that work on one source at once


class Pass(NamedTuple):
    name: str
    rewrite: Callable[[list[Op]], list[Op]]


def _move_counters(ops: list[Op]) -> list[Op]:
    from minigrad.compiler.cuda.scalars_to_gpu import move_numbers_into_loops  # the CUDA back end loads on first use

    return move_numbers_into_loops(ops)


DROP_UNUSED = Pass("drop the ops that nothing needs", drop_unused)
_WIDEN_SUMS = Pass("add up long sums in doubles", partial(everywhere, widen_long_sums))
_FIRST = [
    Pass("compute each repeated op once", share_repeats),
    DROP_UNUSED,
    Pass("sum a weight's gradient after its loop", partial(everywhere, sink_sums)),
    Pass("turn products to read along the rows", partial(everywhere, turn_products)),
    DROP_UNUSED,
]
# Both kinds of C take these.
C_PASSES = [
    *_FIRST,
    Pass("move a widening product into its loop", sink_products),
    Pass("join the products for one weight's gradient", gather_sums),
    DROP_UNUSED,
    _WIDEN_SUMS,
    Pass("gather the writes to one buffer", partial(gather_patches, in_place=True)),
    DROP_UNUSED,
]
CPU_PASSES = [*C_PASSES, Pass("pack the weights of products", pack_weights)]
_FOLD_CONSTANTS = Pass("compute what rests on constants alone", fold_constants)  # an exported file's weights are known
PORTABLE_PASSES = [
    DROP_UNUSED,
    _FOLD_CONSTANTS,
    *C_PASSES,
    Pass("lay out the operands of products", partial(everywhere, lay_out_products)),
    _FOLD_CONSTANTS,
    DROP_UNUSED,
    Pass("write each op in portable C", with_portable_expressions),
]
CUDA_PASSES = [
    *_FIRST,
    _WIDEN_SUMS,
    Pass("gather the writes to one buffer", partial(gather_patches, in_place=False)),
    DROP_UNUSED,
    Pass("move the counters of loops to the GPU", _move_counters),
]

# Each is called with a stage's name and its ops. The tests put `verifier.verify` here.
observers: list[Callable[[str, list[Op]], object]] = []


def run_passes(passes: Sequence[Pass], ops: list[Op]) -> list[Op]:
    watching = [*observers, _printer()] if _is_shown() else observers
    for name, rewrite in [Pass("lower the graph", list), *passes]:
        ops = rewrite(ops)
        for observe in watching:
            observe(name, ops)
    return ops


def _is_shown() -> bool:
    return os.environ.get("MINIGRAD_SHOW_IR", "0") not in ("", "0")


def _show_plan(plan: Plan) -> None:
    if _is_shown():
        print(f"# fuse the ops into kernels\n{plan_as_text(plan)}\n", file=sys.stderr)


def _printer() -> Callable[[str, list[Op]], None]:
    last = ""

    def show(name: str, ops: list[Op]) -> None:
        nonlocal last
        text = as_text(ops)
        print(f"# {name}: no change" if text == last else f"# {name}\n{text}\n", file=sys.stderr)
        last = text

    return show


class Program(Protocol):
    source: str

    def build(self) -> bool:
        """Compile, or raise `toolchain.CannotBuild`. False if the cache on disk had the code."""

    def bind(self, given: Given) -> Callable[[Sequence[Any]], list[Array]]:
        """A function of one array or number for each argument of the graph, and then for each value from the host."""


def make_program(ops: list[Op], boundary: Boundary, is_timed: bool = False) -> Program:
    """The program for the devices that these lowered ops use."""
    if _is_on_cpu(ops) or _is_on_cpu(drop_unused(ops)):
        return make_cpu_program(ops, boundary, is_timed)
    from minigrad.compiler.cuda.program import CudaProgram

    return CudaProgram(run_passes(CUDA_PASSES, ops), boundary)


def make_cpu_program(
    ops: list[Op], boundary: Boundary, is_timed: bool = False, most_threads: int = threads.MOST
) -> CpuProgram:
    count = min(threads.count(), most_threads)
    plan, arena, _ = make_plan(run_passes(CPU_PASSES, ops), count)
    _show_plan(plan)
    listing = emit(plan, arena, min(count, MOST_COMPILERS), is_timed)
    return CpuProgram(listing, arena, boundary)


def plan_for_export(ops: list[Op]) -> Plan:
    """The ops must have been through `PORTABLE_PASSES`. `portable/emit.py` writes the plan out."""
    plan = make_portable_plan(ops)
    _show_plan(plan)
    return plan


def _is_on_cpu(ops: list[Op]) -> bool:
    return all(value.buffer.device is CPU for op in all_ops(ops) for value in (op.inputs[0], op.output))
