"""The kernels of reductions, such as `sum` and `max`, and of running totals, such as `cumsum`.

Both see their input as a dense array of shape `(outer, length, inner)`, and work along the middle axis. The loops are
in `along_axes.c`, which is compiled once for each op and dtype, around the op's own C expression.
"""

from __future__ import annotations

import ctypes
import functools
import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from minigrad.compiler.c_text import c_type, handwritten
from minigrad.compiler.cpu.emit import ALWAYS_INCLUDED
from minigrad.compiler.cpu.program import address_of
from minigrad.compiler.cpu.running_totals import running_total_loops, total_type
from minigrad.compiler.fused_loop_body import c_expression, identity
from minigrad.compiler.ir import Kind, Op, Value
from minigrad.core import Attrs, DType, Primitive
from minigrad.eager.cache import cached
from minigrad.eager.libraries import Library, c_source
from minigrad.eager.strided import dense, packed
from minigrad.graph.cache_key import frozen
from minigrad.ops import families

Array = np.ndarray


class _Kernel(Library):
    """The loops along an axis for one op and one dtype."""

    def __init__(self, primitive: Primitive, dtype: DType, attrs: Attrs) -> None:
        # The compiler's functions read the C expression and the dtype from an op of its own kind.
        value = Value.new(Kind.TEMPORARY, (), dtype)
        op = Op(primitive, (value,), attrs, value)
        macros = {
            "T": c_type(dtype),
            "TOTAL": c_type(total_type(primitive, dtype)),
            "COMBINE(a, b)": f"({c_expression(op, '(a)', '(b)')})",
            "IDENTITY": identity(op),
        }
        if primitive.family is families.CUMULATIVE:
            strides = "line_stride", "stride"
            macros["RUNNING_TOTAL(lanes)"] = " ".join(
                running_total_loops(op, "lines", "length", "lanes", strides, strides)
            )
        definitions = [f"#define {name} {text}" for name, text in macros.items()]
        super().__init__("\n".join([*map(handwritten, ALWAYS_INCLUDED), *definitions, c_source("along_axes.c")]))

    def bind(self, library: ctypes.CDLL) -> None:
        self._run = library.mg_along_axis

    def run(self, x: Array, out: Array, sizes: tuple[int, int, int]) -> Array:
        if self._run(packed(self.pool, self.most_threads, address_of(x), address_of(out), *sizes)):
            raise MemoryError
        return out


def _kernel(op: Primitive, dtype: DType, attrs: Attrs) -> _Kernel | None:
    if op.kernel is None or dtype.kind == "b":
        return None
    # The C expression may name an attribute, but the axes are no part of the code.
    in_expression = frozen([value for name, value in attrs.items() if f"{{{name}}}" in op.kernel])
    return cached((op, dtype, in_expression), op.name, partial(_Kernel, op, dtype, attrs))


@functools.lru_cache(256)
def _stages(shape: tuple[int, ...], axes: tuple[int, ...]) -> list[tuple[int, int, int]]:
    """Return the `(outer, length, inner)` of each pass that a reduction over `axes` makes, one for each run of axes.

    The shape (2, 3, 4, 5) with the axes (0, 2, 3) takes the passes (6, 20, 1) and (1, 2, 3).
    """
    stages = []
    length = inner = 1
    for axis in reversed(range(len(shape))):
        if axis in axes:
            length *= shape[axis]
        elif shape[axis] != 1:
            if length > 1:
                stages.append((math.prod(shape[: axis + 1]), length, inner))
            length, inner = 1, inner * shape[axis]
    return [*stages, (1, length, inner)] if length > 1 else stages


def reduction(op: Primitive, arrays: Sequence[Array], attrs: Attrs) -> Array | None:
    (x,) = arrays
    axes = families.axes_of(op, attrs, x.ndim)
    stages = _stages(x.shape, axes)
    kernel = _kernel(op, x.dtype, attrs) if stages else None
    if kernel is None:
        return None
    shape = families.reduced_shape(x.shape, axes, attrs.get("keepdims", False))
    x = dense(x)
    for outer, length, inner in stages[:-1]:
        x = kernel.run(x, np.empty(outer * inner, x.dtype), (outer, length, inner))
    return kernel.run(x, np.empty(shape, x.dtype), stages[-1])


def running_total(op: Primitive, arrays: Sequence[Array], attrs: Attrs) -> Array | None:
    (x,) = arrays
    kernel = _kernel(op, x.dtype, attrs)
    if kernel is None:
        return None
    (axis,) = families.axes_of(op, attrs, x.ndim)
    sizes = math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :])
    return kernel.run(dense(x), np.empty(x.shape, x.dtype), sizes)
