"""`adamw_update` and `sgd_update` on a GPU: one launch for a tensor of any size, with the settings passed by value."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from minigrad.compiler.c_text import c_type, literal
from minigrad.compiler.cuda.thread_mapping import BLOCK, compile_module, prelude
from minigrad.compiler.fused_loop_body import in_c
from minigrad.core import Array, DType
from minigrad.graph.tracing import graph_of
from minigrad.ops.creation import zeros
from minigrad.ops.operands import scalar

_MOST_BLOCKS = 2048  # so that a thread's bias corrections serve several elements
_NUMBERS = 8  # in the struct, which has room to spare
_KERNEL = """
typedef struct {{ double values[{numbers}]; }} Numbers;
MG_KERNEL void update({arrays}, int64_t size, Numbers numbers) {{
    {on_numbers}
    for (int64_t i = MG_THREAD; i < size; i += (int64_t)gridDim.x * blockDim.x) {{
        {on_elements}
    }}
}}
"""


def source(formula: Any, numbers: int, arrays: int, dtype: DType) -> str:
    """The kernel for `formula`, which takes so many numbers and arrays. The first array is the gradient."""
    graph = graph_of(formula, [*[scalar(0.0)] * numbers, *[zeros(2, dtype)] * arrays])
    places = [f"numbers.values[{i}]" for i in range(numbers)] + [f"a{i}[i]" for i in range(arrays)]
    names = dict(zip(graph.inputs, places))
    names |= {var: literal(data.item(), var.dtype) for var, data in graph.constants.items()}

    on_numbers, on_elements = list[str](), list[str]()
    for call in graph.calls:
        (out,) = call.outputs
        value = in_c(call, *(names[var] for var in call.inputs))
        names[out] = f"v{len(names)}"
        statements = on_elements if out.shape else on_numbers
        statements.append(f"const {c_type(out.dtype)} {names[out]} = {value};")
    on_elements += [f"a{i}[i] = {names[var]};" for i, var in enumerate(graph.outputs, 1)]

    return prelude() + _KERNEL.format(
        numbers=_NUMBERS,
        arrays=", ".join(f"{c_type(dtype)} *restrict a{i}" for i in range(arrays)),
        on_numbers="\n    ".join(on_numbers),
        on_elements="\n        ".join(on_elements),
    )


@functools.cache
def _compiled(xp: Any, formula: Any, numbers: int, arrays: int, dtype: DType) -> Any:
    return compile_module(xp, source(formula, numbers, arrays, dtype))


def launch(xp: Any, formula: Any, numbers: list[float], arrays: list[Array]) -> bool:
    """Write the formula's results into all the arrays but the first. False means that it could not be compiled."""
    module = _compiled(xp, formula, len(numbers), len(arrays), arrays[0].dtype)
    if module is None:
        return False
    settings = np.zeros(1, [("values", "float64", _NUMBERS)])  # CuPy passes a structured array by value
    settings["values"][0, : len(numbers)] = numbers
    size = arrays[0].size
    blocks = min(-(-size // BLOCK), _MOST_BLOCKS)
    module.get_function("update")((blocks,), (BLOCK,), (*arrays, size, settings))
    return True
