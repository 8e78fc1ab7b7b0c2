"""From a trace to ops for a C file: the compiler's passes, and those that need the weights to be known."""

from __future__ import annotations

import contextlib
import re
from dataclasses import replace
from functools import partial

import numpy as np

from minigrad.compiler.bodies import all_ops, body_of, everywhere, move_to
from minigrad.compiler.buffers import Boundary, Kind, Op
from minigrad.compiler.c_text import c_type
from minigrad.compiler.lowering import lower
from minigrad.compiler.pipeline import C_PASSES, DROP_UNUSED, Pass, run_passes
from minigrad.core import CPU
from minigrad.core.primitive import PRIMITIVES
from minigrad.exporters.c_products import lay_out_products
from minigrad.exporters.traces import Traced
from minigrad.ops import families

ALWAYS_FOLDED = 256  # elements. A larger result is kept only if it is no larger than what it is made from.

_WRITTEN_OUT = ("exp", "log", "tanh", "erf")  # of prelude.h, for float32. The others are left to libm.
_WRAPPING = {"add": "+", "sum": "+", "cumsum": "+", "subtract": "-", "multiply": "*", "prod": "*", "cumprod": "*"}


def lowered(traced: Traced) -> tuple[list[Op], Boundary]:
    """The state has its first values as its arrays. What no call changes of it is constant."""
    ops, boundary = lower(traced.graph, traced.sources, is_portable=True)
    move_to(CPU, ops)  # a file knows no devices
    for buffer, (var, data) in zip(boundary.given, traced.state.items()):
        buffer.array, buffer.kind = data.reshape(-1), Kind.STATE if var in traced.graph.updates else Kind.CONSTANT
    fold_constants = Pass("compute what rests on constants alone", _fold_constants)
    passes = [
        DROP_UNUSED,
        fold_constants,
        *C_PASSES,
        Pass("lay out the operands of products", partial(everywhere, lay_out_products)),
        fold_constants,
        DROP_UNUSED,
        Pass("write each op in portable C", _with_portable_expressions),
    ]
    return run_passes(passes, ops), boundary


def _with_portable_expressions(ops: list[Op]) -> list[Op]:
    for op in all_ops(ops):
        if op.primitive.kernel:
            op.attrs = op.attrs | {"expression": _portable_expression(op)}
    return ops


def _fold_constants(ops: list[Op]) -> list[Op]:
    """Compute now what rests on constants alone, such as a batch norm's scale or a transposed weight."""
    kept = []
    for op in ops:
        if body := body_of(op):
            kept.append(replace(body, ops=_fold_constants(body.ops)).as_op())
        elif not _fold(op):
            kept.append(op)
    return kept


def _fold(op: Op) -> bool:
    sources = {value.buffer: value.buffer.array for value in op.inputs}
    if any(buffer.kind is not Kind.CONSTANT for buffer in sources) or op.output.buffer.kind is not Kind.TEMPORARY:
        return False
    is_ours = op.primitive.name in PRIMITIVES and op.primitive.forward is PRIMITIVES[op.primitive.name].forward
    if not is_ours or op.output.buffer.size > max(ALWAYS_FOLDED, sum(buffer.size for buffer in sources)):
        return False
    results = {value.buffer: np.empty(value.buffer.size, value.dtype) for value in op.outputs}
    with contextlib.suppress(Exception):  # a check that fails may lie in a branch that is never taken
        op.run(lambda value: value.view(sources | results))
        name = max(sources, key=lambda buffer: (buffer.name != "constant", buffer.size)).name
        for buffer, array in results.items():
            buffer.kind, buffer.array = Kind.CONSTANT, array
            buffer.name = name if name == "constant" or name.startswith("from ") else f"from {name}"
        return True
    return False


def _portable_expression(op: Op) -> str:
    """The op's C with no generic functions, which C++ lacks, and with integers that wrap under any flags."""
    dtype, name = op.inputs[-1].dtype, op.primitive.name
    text = (dtype.kind != "f" and op.primitive.integer_kernel) or op.primitive.kernel or ""
    if dtype.kind in "iu" and op.family is not families.CHECK:
        own, unsigned = f"({c_type(op.output.dtype)})", f"(uint{max(32, 8 * dtype.itemsize)}_t)"
        if name in _WRAPPING:
            return f"{own}({unsigned}{{0}} {_WRAPPING[name]} {unsigned}{{1}})"
        if name in ("negative", "abs"):
            return text.replace("-{0}", f"{own}(0 - {unsigned}{{0}})")

    def typed(call: re.Match[str]) -> str:
        if call[0] in ("mg_remainder", "mg_floor_divide"):
            return f"{call[0]}_{c_type(dtype) if dtype.kind == 'f' else 'unsigned' if dtype.kind == 'u' else 'signed'}"
        if dtype != np.float32 or call[0].startswith("mg_"):
            return call[0]
        return f"mg_{call[0]}f" if call[0] in _WRITTEN_OUT else f"{call[0]}f"

    return re.sub(r"\w+(?=\()", typed, text)
