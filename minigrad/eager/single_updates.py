"""Kernels for the functions `optim.adamw_update` and `optim.sgd_update`, which update one parameter in place.

Both functions pass an element-wise formula to `update_elements`, in `optim/kernels.py`. The kernel for that function
traces the formula, and compiles it into a single loop in C or CUDA. The optimizer classes use `updates.py` instead.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from minigrad.compiler.cuda import updates as on_a_gpu
from minigrad.core import Array, Tensor, float64, run_on
from minigrad.core.kernel_registry import register
from minigrad.core.slots import array_of, mark_written, owner_of, set_weak_scalar
from minigrad.eager.cache import cached
from minigrad.eager.kernels import LEAST_ELEMENTS_PER_PART, roles_of, trace
from minigrad.eager.tiles import FLAT_TILE, TileProgram, count_parts, program_for
from minigrad.ops.writes import write_all
from minigrad.optim.kernels import update_elements


def _update_elements(
    formula: Callable[..., Sequence[Tensor]], numbers: list[float], grad: Tensor, *targets: Tensor
) -> bool:
    """Write `formula(*numbers, grad, *targets)` into `targets`, and return `True`. Return `False` to decline.

    The targets are the parameter and its state, and `numbers` are settings such as the learning rate. The kernel works
    in place, so it declines tensors that share memory or are not contiguous. `update_elements` then runs the formula as
    ordinary tensor ops.
    """
    arrays = [array_of(tensor) for tensor in (grad, *targets)]
    are_apart = len({id(owner_of(tensor)) for tensor in (grad, *targets)}) == len(arrays)
    are_dense = all(x.flags.c_contiguous and getattr(x.flags, "writeable", True) for x in arrays)
    if not (grad.size and are_apart and are_dense):
        return False
    mark_written(*targets)
    if grad.device.kind == "cpu":
        return _on_the_cpu(formula, numbers, arrays)
    return run_on(grad.device, on_a_gpu.launch, formula, numbers, arrays)


def _on_the_cpu(formula: Callable[..., Sequence[Tensor]], numbers: list[float], arrays: list[Array]) -> bool:
    """Run the update on `arrays`, which are the gradient and the targets. Return whether there was a kernel."""
    if not all(x.flags.aligned for x in arrays):  # the kernel would update an aligned copy, and not the array itself
        return False
    count = len(numbers)
    size, dtype = arrays[0].size, arrays[0].dtype

    def update(*inputs: Tensor) -> None:
        """The function to trace. `inputs` are the numbers, the gradient and the targets."""
        for number in inputs[:count]:
            set_weak_scalar(number, True)  # like a Python float, it takes the dtype of the tensors that it meets
        write_all(zip(inputs[count + 1 :], formula(*inputs)))

    def make() -> TileProgram | None:
        """Compile the update for a tile of `FLAT_TILE` elements, which serves arrays of any size (see `tiles.py`)."""
        graph = trace(update, [((), float64)] * count + [((FLAT_TILE,), dtype)] * len(arrays))
        is_cut_into_tiles = [False] * count + [True] * len(arrays)
        return program_for(graph, roles_of(is_cut_into_tiles), FLAT_TILE)

    program = cached((formula, dtype), "an update", make)
    if program is None:
        return False
    inputs = [np.array(number, float64) for number in numbers] + [x.reshape(-1) for x in arrays]
    program(size, count_parts(size, FLAT_TILE, size / LEAST_ELEMENTS_PER_PART), inputs)
    return True


register(update_elements, "c", _update_elements)
register(update_elements, "cuda", _update_elements)
