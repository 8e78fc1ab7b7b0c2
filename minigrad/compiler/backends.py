"""From a recorded graph to a program for the devices that it uses."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol

from minigrad.compiler.bodies import all_ops, everywhere
from minigrad.compiler.long_sums import widen_long_sums
from minigrad.compiler.lowering import lower
from minigrad.compiler.simplify import drop_unused, share_repeats, turn_products
from minigrad.compiler.sunk_sums import sink_sums
from minigrad.core import CPU, Array
from minigrad.graph.graphs import Graph
from minigrad.graph.tracing import Sources


class Program(Protocol):
    source: str

    def load(self) -> bool:
        """Compile, and lay out the memory. False if there is no compiler."""

    def __call__(self, inputs: Sequence[Any]) -> list[Array]:
        """Run on one array or float for each of the graph's inputs."""


def make_program(graph: Graph, sources: Sources) -> Program:
    ops, boundary = lower(graph, sources)
    ops = everywhere(sink_sums, drop_unused(share_repeats(ops)))
    ops = everywhere(widen_long_sums, drop_unused(everywhere(turn_products, ops)))
    if all(value.buffer.device is CPU for op in all_ops(ops) for value in (op.inputs[0], op.output)):
        from minigrad.compiler.cpu.program import CpuProgram

        return CpuProgram(ops, boundary)
    from minigrad.compiler.cuda.program import CudaProgram

    return CudaProgram(ops, boundary)
