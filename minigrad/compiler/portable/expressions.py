"""A pass that respells each op's C expression so that any C or C++ compiler accepts it, with any flags.

An op's usual expression relies on the setting in which `mg.jit` compiles it. There `sin` picks its version by the type
of its argument, and a flag makes signed integers wrap around on overflow. An exported file can count on neither:

    op and dtype    usual expression    portable expression
    sin, float32    sin({0})            sinf({0})
    add, int32      {0} + {1}           (int32_t)((uint32_t){0} + (uint32_t){1})

This file also knows which header defines each function that an expression calls.
"""

from __future__ import annotations

import re

import numpy as np

from minigrad.compiler.c_text import c_type
from minigrad.compiler.ir import Op
from minigrad.compiler.lowered_loops import all_ops
from minigrad.core import DType
from minigrad.ops import families

_CALLED_FUNCTION = re.compile(r"\w+(?=\()")
# For float32, `cpu/exponentials.h` has minigrad's own versions of these functions. The others come from the C library.
_OWN_VERSIONS = ("exp", "log", "tanh", "erf")
# The operator of each op whose integers can overflow.
_WRAPPING = {"add": "+", "sum": "+", "cumsum": "+", "subtract": "-", "multiply": "*", "prod": "*", "cumprod": "*"}
_HEADER_OF = {
    "mg_remainder": "functions/division.h",
    "mg_floor_divide": "functions/division.h",
    "mg_integer_power": "functions/division.h",
    "mg_random_bits": "functions/random.h",
    "mg_fraction": "functions/random.h",
    "mg_poisson": "functions/random.h",
    "mg_erfinv": "functions/special.h",
    "mg_polygamma": "functions/special.h",
}


def with_portable_expressions(ops: list[Op]) -> list[Op]:
    """Store the portable form of each op's C expression in the op's attribute "expression".

    `c_expression` in `fused_loop_body.py` then uses that attribute in place of the usual expression.
    """
    for op in all_ops(ops):
        if op.primitive.kernel:
            op.attrs = op.attrs | {"expression": _portable_expression(op)}
    return ops


def headers_of_expression(op: Op) -> set[str]:
    """Return the paths of the headers that define the functions in the op's expression."""
    headers = set()
    for function in _CALLED_FUNCTION.findall(_template(op)):
        if function.startswith("mg_"):
            headers.add(_HEADER_OF[function])
        elif function in _OWN_VERSIONS and op.inputs[-1].dtype == np.float32:
            headers.add("cpu/exponentials.h")
    return headers


def _template(op: Op) -> str:
    """Return the op's usual C expression for its dtype, or "" if the op has none."""
    if op.inputs[-1].dtype.kind != "f" and op.primitive.integer_kernel:
        return op.primitive.integer_kernel
    return op.primitive.kernel or ""


def _portable_expression(op: Op) -> str:
    """Return the op's expression with no type-generic functions, which C++ lacks, and with no signed overflow."""
    dtype = op.inputs[-1].dtype
    name = op.primitive.name
    template = _template(op)
    if dtype.kind in "iu" and op.family is not families.CHECK:
        # C would promote a narrower type to a signed `int`, so the unsigned type has at least 32 bits.
        to_unsigned = f"(uint{max(32, 8 * dtype.itemsize)}_t)"
        to_result = f"({c_type(op.output.dtype)})"
        if name in _WRAPPING:
            return f"{to_result}({to_unsigned}{{0}} {_WRAPPING[name]} {to_unsigned}{{1}})"
        if name in ("negative", "abs"):
            return template.replace("-{0}", f"{to_result}(0 - {to_unsigned}{{0}})")
    return _CALLED_FUNCTION.sub(lambda call: _typed_name(call[0], dtype), template)


def _typed_name(function: str, dtype: DType) -> str:
    """Return the name of the version of a function that takes this dtype, such as `sinf` for `sin` and float32."""
    if function in ("mg_remainder", "mg_floor_divide"):
        suffix = {"f": c_type(dtype), "u": "unsigned"}.get(dtype.kind, "signed")
        return f"{function}_{suffix}"
    if dtype != np.float32 or function.startswith("mg_"):
        return function
    return f"mg_{function}f" if function in _OWN_VERSIONS else f"{function}f"
