"""Count what one compiled call of each workload asks of a GPU: kernel launches, matrix products, copies and waits.

The counting is done by the mock of CuPy that the tests use, so no GPU is needed.
"""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import loop_workloads
import networks
import workloads
from compare import print_table

import minigrad as mg

GPU = "cuda:0"
COLUMNS = {"launches": "Kernels", "products": "cuBLAS", "graphs": "Graphs", "to GPU": "Copies in", "to host": "Waits"}


def call_of(name: str) -> Callable[[], float]:
    if name in loop_workloads.STANDARD:
        return loop_workloads.with_minigrad(name, loop_workloads.STANDARD[name], "jit", GPU)
    sizes = networks.STANDARD[name]
    weights = {path: x.numpy() for path, x in networks.as_module(name, sizes, mg).state_dict().items()}
    step, convert = workloads.with_minigrad(name, sizes, weights, "jit", GPU)
    x, y = map(convert, *networks.batches(name, sizes, 1))
    return lambda: step(x, y).item()


def main() -> None:
    sys.path.insert(0, str(Path(__file__).parents[1]))
    from tests.gpu import emulation, mock_cupy

    def skip(*launch: Any) -> None:
        """Skip a launch: the counts do not depend on what the kernels compute, and emulating them is slow."""

    mock_cupy.install()  # type: ignore[no-untyped-call]
    emulation.launch = skip
    rows = {}
    for name in (*networks.STANDARD, *loop_workloads.STANDARD):
        call = call_of(name)
        # Keep the counts of the third call, which only replays code that is already compiled.
        for _ in range(3):
            mock_cupy.traffic.clear()
            call()
        # Do not count the copy with which this benchmark itself reads the loss.
        mock_cupy.traffic["to host"] -= 1
        rows[name] = [str(mock_cupy.traffic[kind]) for kind in COLUMNS]
    print_table("One call", rows, list(COLUMNS.values()))


if __name__ == "__main__":
    main()
