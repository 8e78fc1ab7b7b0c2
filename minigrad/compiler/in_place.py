"""The C and CUDA forms of `adamw_update` and `sgd_update`: a formula's graph as the body of `in_place.h`."""

from __future__ import annotations

import ctypes
import functools
from typing import Any

import numpy as np

from minigrad.compiler import toolchain
from minigrad.compiler.c_text import c_type, handwritten, literal
from minigrad.compiler.cpu import threads
from minigrad.compiler.cuda.threads import BLOCK, compile_module, prelude
from minigrad.compiler.loop_body import in_c
from minigrad.core import Array, DType, Tensor, run_on
from minigrad.core.arrays import address
from minigrad.core.fast_forms import register
from minigrad.core.slots import array_of, mark_written, owner_of
from minigrad.graph.tracing import graph_of
from minigrad.ops.creation import zeros
from minigrad.ops.operands import scalar
from minigrad.optim.kernels import update_elements

_ELEMENTS_PER_THREAD = 32_768
_MOST_BLOCKS = 2048  # so that a thread's bias corrections serve several elements


def source(formula: Any, numbers: int, arrays: int, dtype: DType) -> str:
    """The ops on numbers prepare the update, and the rest are one element's."""
    graph = graph_of(formula, [*[scalar(0.0)] * numbers, *[zeros(2, dtype)] * arrays])
    places = [f"numbers.values[{i}]" for i in range(numbers)] + [f"a{i}[i]" for i in range(arrays)]
    names = dict(zip(graph.inputs, places))
    names |= {var: literal(data.item(), var.dtype) for var, data in graph.constants.items()}
    prepare, element = list[str](), list[str]()
    for call in graph.calls:
        (out,), text = call.outputs, in_c(call, *(names[var] for var in call.inputs))
        names[out] = f"v{len(names)}"
        (element if out.shape else prepare).append(f"const {c_type(out.dtype)} {names[out]} = {text};")
    element += [f"a{i}[i] = {names[var]};" for i, var in enumerate(graph.outputs, 1)]
    macros = {"T": c_type(dtype), "PREPARE": " ".join(prepare), "ELEMENT": " ".join(element)}
    return "".join(f"\n#define {name} {text}\n" for name, text in macros.items()) + handwritten("in_place.h")


@functools.cache
def _compiled(xp: Any, *kind: Any) -> Any:
    if xp is not np:
        return compile_module(xp, prelude() + source(*kind))
    headers = handwritten("cpu/prelude.h") + handwritten("scalars.h")
    return toolchain.load(headers + source(*kind), ["-fno-strict-aliasing"])


def _launch(xp: Any, formula: Any, numbers: list[float], arrays: list[Array]) -> bool:
    if (compiled := _compiled(xp, formula, len(numbers), len(arrays), arrays[0].dtype)) is None:
        return False
    size, arrays = arrays[0].size, (arrays * 4)[:4]  # a formula ignores those that it does not have
    settings = np.array([((numbers + [0.0] * 8)[:8],)], [("values", "float64", 8)])  # CuPy passes this by value
    if xp is np:
        count = max(1, min(threads.count(), size // _ELEMENTS_PER_THREAD))
        *pointers, place = (ctypes.c_void_p(address(array)) for array in (*arrays, settings))
        pool = ctypes.c_void_p(threads.pool() if count > 1 else None)
        compiled.update(*pointers, ctypes.c_int64(size), place, pool, count)
    elif size:
        compiled.get_function("update")((min(-(-size // BLOCK), _MOST_BLOCKS),), (BLOCK,), (*arrays, size, settings))
    return True


def _update_elements(formula: Any, numbers: list[float], grad: Tensor, *targets: Tensor) -> bool:
    arrays = [array_of(tensor) for tensor in (grad, *targets)]
    are_apart = len({id(owner_of(tensor)) for tensor in (grad, *targets)}) == len(arrays)
    if not (are_apart and all(x.flags.c_contiguous and getattr(x.flags, "writeable", True) for x in arrays)):
        return False
    mark_written(*targets)
    return run_on(grad.device, _launch, formula, numbers, arrays)


register(update_elements, "c", _update_elements)
register(update_elements, "cuda", _update_elements)
