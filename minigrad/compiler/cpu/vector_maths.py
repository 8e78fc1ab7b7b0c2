"""Making a fused loop call the maths functions in `maths/`, which can be vectorised, in place of the C library's.

`fused_loops.py` calls `with_vector_maths`. A program includes only the headers whose functions it uses. The commonest
functions, such as `exp`, are not handled here: they are in `exponentials.h` and `functions.h`, which every program has.

Some functions have rare *hard* arguments, for which only the C library is accurate. A huge angle is one. A call of the
library would stop the loop from being vectorised, even if that call never ran. So such a kernel first looks for a hard
argument, which takes little time, and then runs one of two versions of its loop:

    int is_hard = 0;
    for (...) is_hard |= mg_is_huge_angle(x);
    if (is_hard) {
        for (...) y = mg_is_huge_angle(x) ? sin(x) : mg_vector_sin(x);
    } else {
        for (...) y = mg_vector_sin(x);
    }

Both versions give the same result for any other argument, so an element's result never depends on its neighbours.

The C library also remains in use in three places. One is a scalar kernel (see `scalarisation.py`), since for a single
number the library's branches and tables are quicker. The others are exported code, and a processor that has no fused
multiply-add, for which the macro `MG_IF_FMA` picks its second argument.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import NamedTuple

from minigrad.compiler.c_text import KernelSource, block, c_type, nest
from minigrad.compiler.fuse import FusedKernel
from minigrad.compiler.fused_loop_body import ExpressionWriter, c_expression, loop_of
from minigrad.compiler.ir import Buffer, Op
from minigrad.core import float64


class _VectorFunction(NamedTuple):
    """Where the vector version of a function is defined, and which arguments it cannot handle."""

    header: str  # the name of a file in `maths/`
    hard_test: str = ""  # the C function that returns whether the arguments are hard, if any are


# The functions that have vector versions, by the name with which an op's C expression calls them.
_FUNCTIONS = {
    **dict.fromkeys(["exp2", "log2", "log10", "pow", "hypot"], _VectorFunction("powers")),
    **dict.fromkeys(["sin", "cos", "tan"], _VectorFunction("trigonometry", "mg_is_huge_angle")),
    **dict.fromkeys(["asin", "acos", "atan", "atan2"], _VectorFunction("trigonometry")),
    **dict.fromkeys(["sinh", "cosh", "asinh", "acosh", "atanh"], _VectorFunction("hyperbolic")),
    **dict.fromkeys(["erf", "erfc", "mg_erfinv"], _VectorFunction("error_function")),
    "lgamma": _VectorFunction("gamma", "mg_is_among_zeros_of_lgamma"),
    "mg_polygamma": _VectorFunction("gamma"),
    **dict.fromkeys(["mg_remainder", "mg_floor_divide"], _VectorFunction("remainders", "mg_is_huge_quotient")),
}
# The vector versions of these two for doubles are in functions.h. An op may call them anywhere in its expression.
_FOR_DOUBLES = re.compile(r"\b(log1p|expm1)\(")


def with_vector_maths(
    source: KernelSource, fused: FusedKernel, write_loops: Callable[[ExpressionWriter], list[str]]
) -> list[str]:
    """Return the body of a fused loop's C function, and add the headers that it needs to `source`.

    `write_loops` returns the kernel's loops, given the function that writes each op as a C expression.
    """
    hard_ops = []
    for op in fused.ops:
        function = _vector_function(op)
        if function is None:
            continue
        headers = [(f"maths/{name}", c_type(op.output.dtype)) for name in ("coefficients", "basics", function.header)]
        source.headers = [*source.headers, *headers]
        if function.hard_test:
            hard_ops.append(op)
    if not hard_ops:
        return write_loops(_quick_expression)

    search = loop_of(source, FusedKernel(_with_ancestors(hard_ops, fused)), _searching_expression)
    careful = block("if (is_hard)", write_loops(_careful_expression))
    quick = block("} else", write_loops(_quick_expression))
    return ["int is_hard = 0;", *nest(search.shape, search.body), *careful[:-1], *quick]


def _is_exported(op: Op) -> bool:
    """Return whether the op is part of an exported file, which `portable/expressions.py` has written it for."""
    return "expression" in op.attrs


def _vector_function(op: Op) -> _VectorFunction | None:
    """Return the entry of `_FUNCTIONS` for the op, or None if the op keeps its usual C expression."""
    if _is_exported(op) or op.output.dtype.kind != "f":
        return None
    name = (op.primitive.kernel or "").partition("(")[0]
    if name == "erf" and op.output.dtype.itemsize == 4:  # this one is in exponentials.h
        return None
    return _FUNCTIONS.get(name)


def _with_ancestors(ops: list[Op], fused: FusedKernel) -> list[Op]:
    """Return these ops, and all the ops of the kernel that they are computed from, in the kernel's order."""
    found = []
    needed: set[Buffer] = set()
    for op in reversed(fused.ops):
        # An op that reads the buffer of a store wants the old value, so it does not depend on that store.
        if op in ops or (op.output.buffer in needed and not op.is_store):
            found.append(op)
            needed.update(value.buffer for value in op.inputs)
    return found[::-1]


def _quick_expression(op: Op, *operands: str, position: str = "") -> str:
    """Return the op as a C expression that can be vectorised, and that is wrong for hard arguments."""
    usual = c_expression(op, *operands, position=position)
    if _vector_function(op) is None:
        is_double = op.output.dtype == float64 and not _is_exported(op)
        return _FOR_DOUBLES.sub(r"MG_IF_FMA(mg_\1, \1)(", usual) if is_double else usual
    name, _, rest = usual.partition("(")
    if "whole_exponent" in op.attrs:  # `ops/arithmetic.py` gives this attribute to a power such as x ** 6
        call = f"mg_vector_whole_pow_{c_type(op.output.dtype)}({operands[0]}, {op.attrs['whole_exponent']})"
        return f"MG_IF_FMA({call}, {usual})"
    return f"MG_IF_FMA(mg_vector_{name.removeprefix('mg_')}_{c_type(op.output.dtype)}, {name})({rest}"


def _careful_expression(op: Op, *operands: str, position: str = "") -> str:
    """Return the op as a C expression that is right for all arguments."""
    quick = _quick_expression(op, *operands, position=position)
    test = _hard_test(op, operands)
    return f"{test} ? {c_expression(op, *operands)} : {quick}" if test else quick


def _searching_expression(op: Op, *operands: str, position: str = "") -> str:
    """Return the op as a C expression that also notes any hard argument. The C compiler drops a value left unused."""
    quick = _quick_expression(op, *operands, position=position)
    test = _hard_test(op, operands)
    return f"(is_hard |= {test}, {quick})" if test else quick


def _hard_test(op: Op, operands: tuple[str, ...]) -> str:
    """Return a C expression for whether the op's arguments are hard, or "" if they never are."""
    function = _vector_function(op)
    if function is None or not function.hard_test:
        return ""
    return f"MG_IF_FMA({function.hard_test}_{c_type(op.output.dtype)}({', '.join(operands)}), 0)"
