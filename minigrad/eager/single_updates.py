"""`adamw_update` and `sgd_update` as one kernel each, which works in place."""

from __future__ import annotations

from typing import Any

import numpy as np

from minigrad.compiler.cuda import updates as on_a_gpu
from minigrad.core import Array, Tensor, float64, run_on
from minigrad.core.kernel_registry import register
from minigrad.core.slots import array_of, mark_written, owner_of, set_scalar
from minigrad.eager.cache import cached
from minigrad.eager.kernels import WORK_FOR_A_PART, roles_of, trace
from minigrad.eager.tiles import FLAT_TILE, TileProgram, count_parts, program_for
from minigrad.ops.writes import write_all
from minigrad.optim.kernels import update_elements


def _update_elements(formula: Any, numbers: list[float], grad: Tensor, *targets: Tensor) -> bool:
    arrays = [array_of(tensor) for tensor in (grad, *targets)]
    are_apart = len({id(owner_of(tensor)) for tensor in (grad, *targets)}) == len(arrays)
    are_dense = all(x.flags.c_contiguous and getattr(x.flags, "writeable", True) for x in arrays)
    if not (grad.size and are_apart and are_dense):
        return False
    mark_written(*targets)
    if grad.device.kind == "cpu":
        return _on_the_cpu(formula, numbers, arrays)
    return run_on(grad.device, on_a_gpu.launch, formula, numbers, arrays)


def _on_the_cpu(formula: Any, numbers: list[float], arrays: list[Array]) -> bool:
    if not all(x.flags.aligned for x in arrays):  # a kernel would work on a copy
        return False
    count, size, dtype = len(numbers), arrays[0].size, arrays[0].dtype

    def update(*inputs: Tensor) -> None:
        for number in inputs[:count]:
            set_scalar(number, True)  # like a Python float, it takes the dtype of the tensors that it meets
        write_all(zip(inputs[count + 1 :], formula(*inputs)))

    def make() -> TileProgram | None:
        graph = trace(update, [((), float64)] * count + [((FLAT_TILE,), dtype)] * len(arrays))
        return program_for(graph, roles_of([False] * count + [True] * len(arrays)), FLAT_TILE)

    program = cached((formula, dtype), "an update", make)
    if program is None:
        return False
    inputs = [np.array(number, float64) for number in numbers] + [x.reshape(-1) for x in arrays]
    program(size, count_parts(size, FLAT_TILE, size / WORK_FOR_A_PART), inputs)
    return True


register(update_elements, "c", _update_elements)
register(update_elements, "cuda", _update_elements)
