"""From lowered ops to a program for the devices that it uses."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from minigrad.compiler.bodies import all_ops, everywhere
from minigrad.compiler.buffers import Boundary, Given, Op
from minigrad.compiler.cpu.gathered_sums import gather_sums
from minigrad.compiler.cpu.sunk_products import sink_products
from minigrad.compiler.long_sums import widen_long_sums
from minigrad.compiler.patches import gather_patches
from minigrad.compiler.simplify import drop_unused, share_repeats, turn_products
from minigrad.compiler.sunk_sums import sink_sums
from minigrad.core import CPU, Array


class Program(Protocol):
    source: str

    def build(self) -> bool:
        """Compile, or raise `toolchain.CannotBuild`. False if the cache on disk had the code."""

    def bind(self, given: Given) -> Callable[[Sequence[Any]], list[Array]]:
        """A function of one array or number for each argument of the graph, and then for each value from the host."""


def simplified(ops: list[Op]) -> list[Op]:
    """After the passes that every back end takes."""
    ops = everywhere(sink_sums, drop_unused(share_repeats(ops)))
    ops = drop_unused(everywhere(turn_products, ops))
    ops = drop_unused(gather_sums(sink_products(ops))) if (is_on_cpu := _is_on_cpu(ops)) else ops
    return drop_unused(gather_patches(everywhere(widen_long_sums, ops), in_place=is_on_cpu))


def _is_on_cpu(ops: list[Op]) -> bool:
    return all(value.buffer.device is CPU for op in all_ops(ops) for value in (op.inputs[0], op.output))


def make_program(ops: list[Op], boundary: Boundary, is_timed: bool = False) -> Program:
    if _is_on_cpu(ops := simplified(ops)):
        from minigrad.compiler.cpu.program import CpuProgram

        return CpuProgram(ops, boundary, is_timed)
    from minigrad.compiler.cuda.program import CudaProgram

    return CudaProgram(ops, boundary)
