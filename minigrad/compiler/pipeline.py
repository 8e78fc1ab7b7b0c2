"""The compiler from end to end: a graph is lowered to ops, a target's passes rewrite those, and they become code.

With `MINIGRAD_SHOW_IR=1`, the ops are printed after each pass that changes them.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

from minigrad.compiler.bodies import all_ops, everywhere
from minigrad.compiler.buffers import Boundary, Given, Op
from minigrad.compiler.cpu.gathered_sums import gather_sums
from minigrad.compiler.cpu.packing import pack_weights
from minigrad.compiler.cpu.program import CpuProgram
from minigrad.compiler.cpu.sunk_products import sink_products
from minigrad.compiler.ir_text import as_text
from minigrad.compiler.long_sums import widen_long_sums
from minigrad.compiler.patches import gather_patches
from minigrad.compiler.simplify import drop_unused, share_repeats, turn_products
from minigrad.compiler.sunk_sums import sink_sums
from minigrad.core import CPU, Array


class Pass(NamedTuple):
    name: str
    rewrite: Callable[[list[Op]], list[Op]]


def _move_counters(ops: list[Op]) -> list[Op]:
    from minigrad.compiler.cuda.placing import move_numbers_into_loops  # the CUDA back end loads on first use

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
# These suit any C, so the exporter takes them too.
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
    watching = [*observers, _printer()] if os.environ.get("MINIGRAD_SHOW_IR", "0") not in ("", "0") else observers
    for name, rewrite in [Pass("lower the graph", list), *passes]:
        ops = rewrite(ops)
        for observe in watching:
            observe(name, ops)
    return ops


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
    """The program for the devices that these lowered ops use. It fuses them, plans their memory and writes the code."""
    if _is_on_cpu(ops) or _is_on_cpu(drop_unused(ops)):
        return CpuProgram(run_passes(CPU_PASSES, ops), boundary, is_timed)
    from minigrad.compiler.cuda.program import CudaProgram

    return CudaProgram(run_passes(CUDA_PASSES, ops), boundary)


def _is_on_cpu(ops: list[Op]) -> bool:
    return all(value.buffer.device is CPU for op in all_ops(ops) for value in (op.inputs[0], op.output))
