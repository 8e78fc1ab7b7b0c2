"""Eager mode's kernels for `adamw_update` and `sgd_update` on a GPU. `eager/single_updates.py` calls `launch`.

The update's *formula* is a function of some numbers (its settings, such as the learning rate) and some tensors of one
shape. It is traced, and each op of the trace becomes one line of CUDA. The size and the settings are parameters of the
kernel, so the same code updates a tensor of any size in a single launch.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np

from minigrad.compiler.c_text import c_type, literal
from minigrad.compiler.cuda.thread_mapping import BLOCK, compile_module, prelude
from minigrad.compiler.fused_loop_body import c_expression
from minigrad.core import Array, DType, Tensor
from minigrad.graph.tracing import graph_of
from minigrad.ops.creation import zeros
from minigrad.ops.operands import scalar

if TYPE_CHECKING:
    import cupy

# A launch has at most this many blocks of threads, so each thread takes several elements of a large tensor. What a
# thread computes from the settings alone, such as Adam's bias corrections, then serves all of those elements.
_MOST_BLOCKS = 2048
_NUMBERS = 8  # the length of the array of settings, which is more than any formula needs
_KERNEL = """
typedef struct {{ double values[{numbers}]; }} Numbers;
MG_KERNEL void update({arrays}, int64_t size, Numbers numbers) {{
    {on_numbers}
    for (int64_t i = MG_THREAD; i < size; i += (int64_t)gridDim.x * blockDim.x) {{
        {on_elements}
    }}
}}
"""


def source(formula: Callable[..., Sequence[Tensor]], number_count: int, array_count: int, dtype: DType) -> str:
    """Return the CUDA for a formula that takes `number_count` numbers, and then `array_count` tensors of this dtype.

    The first tensor is the gradient. The formula's results are the new values of the other tensors.
    """
    graph = graph_of(formula, [*[scalar(0.0)] * number_count, *[zeros(2, dtype)] * array_count])
    inputs = [f"numbers.values[{i}]" for i in range(number_count)] + [f"a{i}[i]" for i in range(array_count)]
    names = dict(zip(graph.inputs, inputs))
    names |= {var: literal(data.item(), var.dtype) for var, data in graph.constants.items()}

    # An op on the settings alone runs once, before the loop over the elements.
    on_numbers, on_elements = list[str](), list[str]()
    for call in graph.calls:
        (out,) = call.outputs
        value = c_expression(call, *(names[var] for var in call.inputs))
        names[out] = f"v{len(names)}"
        statements = on_elements if out.shape else on_numbers
        statements.append(f"const {c_type(out.dtype)} {names[out]} = {value};")
    on_elements += [f"a{i}[i] = {names[var]};" for i, var in enumerate(graph.outputs, 1)]

    return prelude() + _KERNEL.format(
        numbers=_NUMBERS,
        arrays=", ".join(f"{c_type(dtype)} *restrict a{i}" for i in range(array_count)),
        on_numbers="\n    ".join(on_numbers),
        on_elements="\n        ".join(on_elements),
    )


@functools.cache
def _compiled(
    xp: ModuleType, formula: Callable[..., Sequence[Tensor]], number_count: int, array_count: int, dtype: DType
) -> cupy.RawModule | None:
    return compile_module(xp, source(formula, number_count, array_count, dtype))


def launch(xp: ModuleType, formula: Callable[..., Sequence[Tensor]], numbers: list[float], arrays: list[Array]) -> bool:
    """Write the formula's results into all the arrays but the first. Return False if it could not be compiled."""
    module = _compiled(xp, formula, len(numbers), len(arrays), arrays[0].dtype)
    if module is None:
        return False
    settings = np.zeros(1, [("values", "float64", _NUMBERS)])  # CuPy passes a structured array by value
    settings["values"][0, : len(numbers)] = numbers
    size = arrays[0].size
    blocks = min(-(-size // BLOCK), _MOST_BLOCKS)
    module.get_function("update")((blocks,), (BLOCK,), (*arrays, size, settings))
    return True
