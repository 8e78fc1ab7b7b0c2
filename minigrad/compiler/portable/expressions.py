"""Each op's expression as C that C++ accepts too, and the header for each function that it calls."""

from __future__ import annotations

import re

import numpy as np

from minigrad.compiler.c_text import c_type
from minigrad.compiler.ir import Op
from minigrad.compiler.lowered_loops import all_ops
from minigrad.core import DType
from minigrad.ops import families

_CALLED_FUNCTION = re.compile(r"\w+(?=\()")
_WRITTEN_OUT = ("exp", "log", "tanh", "erf")  # in float32, by exponentials.h. The others are left to libm.
_WRAPPING = {"add": "+", "sum": "+", "cumsum": "+", "subtract": "-", "multiply": "*", "prod": "*", "cumprod": "*"}
_HEADER_OF = {
    "mg_remainder": "functions/division.h",
    "mg_floor_divide": "functions/division.h",
    "mg_integer_power": "functions/division.h",
    "mg_random_bits": "functions/random.h",
    "mg_fraction": "functions/random.h",
    "mg_erfinv": "functions/special.h",
    "mg_polygamma": "functions/special.h",
}


def with_portable_expressions(ops: list[Op]) -> list[Op]:
    for op in all_ops(ops):
        if op.primitive.kernel:
            op.attrs = op.attrs | {"expression": _portable_expression(op)}
    return ops


def headers_of_expression(op: Op) -> set[str]:
    headers = set()
    for function in _CALLED_FUNCTION.findall(_template(op)):
        if function.startswith("mg_"):
            headers.add(_HEADER_OF[function])
        elif function in _WRITTEN_OUT and op.inputs[-1].dtype == np.float32:
            headers.add("cpu/exponentials.h")
    return headers


def _template(op: Op) -> str:
    is_float = op.inputs[-1].dtype.kind == "f"
    return (not is_float and op.primitive.integer_kernel) or op.primitive.kernel or ""


def _portable_expression(op: Op) -> str:
    """The op's C with no generic functions, which C++ lacks, and with integers that wrap under any flags."""
    dtype, name, template = op.inputs[-1].dtype, op.primitive.name, _template(op)
    if dtype.kind in "iu" and op.family is not families.CHECK:
        own, unsigned = f"({c_type(op.output.dtype)})", f"(uint{max(32, 8 * dtype.itemsize)}_t)"
        if name in _WRAPPING:
            return f"{own}({unsigned}{{0}} {_WRAPPING[name]} {unsigned}{{1}})"
        if name in ("negative", "abs"):
            return template.replace("-{0}", f"{own}(0 - {unsigned}{{0}})")
    return _CALLED_FUNCTION.sub(lambda call: _typed_name(call[0], dtype), template)


def _typed_name(function: str, dtype: DType) -> str:
    if function in ("mg_remainder", "mg_floor_divide"):
        suffix = {"f": c_type(dtype), "u": "unsigned"}.get(dtype.kind, "signed")
        return f"{function}_{suffix}"
    if dtype != np.float32 or function.startswith("mg_"):
        return function
    return f"mg_{function}f" if function in _WRITTEN_OUT else f"{function}f"
