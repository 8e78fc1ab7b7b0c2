"""What each family of primitives makes of its inputs' shapes, dtypes and layouts, with no data."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from minigrad.compiler.buffers import Layout, Value
from minigrad.core.device import CPU
from minigrad.core.dtypes import DType
from minigrad.core.primitive import Family, Primitive
from minigrad.ops.reductions import reduced_shape
from minigrad.ops.views import RESHAPE

_NOWHERE = np.empty(1, np.uint8)


def view_layout(primitive: Primitive, layout: Layout, attrs: dict[str, Any]) -> Layout | None:
    """The layout after a view op, or `None` for a reshape that has to copy.

    NumPy works it out, on an array that has the right strides and whose memory is never touched.
    """
    phantom = np.lib.stride_tricks.as_strided(_NOWHERE, layout.shape, layout.strides, writeable=False)
    if primitive is RESHAPE:
        try:
            view = np.reshape(phantom, attrs["shape"], copy=False)
        except ValueError:
            return None
    else:
        view = primitive.forward(np, phantom, **attrs)
    shape, strides, offset = Layout.within(view, _NOWHERE)
    return Layout.of(shape, strides, layout.offset + offset)


def output_type(primitive: Primitive, inputs: Sequence[Value], attrs: dict[str, Any]) -> tuple[tuple[int, ...], DType]:
    first = inputs[0]
    match primitive.family:
        case Family.ELEMENTWISE:
            samples = [np.ones(1, value.dtype) for value in inputs]
            dtype = CPU._run(primitive.forward, *samples, **attrs).dtype
            return np.broadcast_shapes(*(value.shape for value in inputs)), dtype
        case Family.REDUCTION:
            shape = reduced_shape(first.shape, attrs["axis"], attrs["keepdims"])
        case Family.GATHER:
            shape = inputs[1].shape + first.shape[len(inputs) - 1 :]
        case Family.SCATTER | Family.JOIN:
            shape = attrs["shape"]
        case Family.CONTRACTION:
            a, b = first.shape, inputs[1].shape
            shape = (*np.broadcast_shapes(a[:-2], b[:-2]), a[-2], b[-1])
        case Family.CHECK | Family.SCAN:
            shape = first.shape
        case _:
            raise AssertionError(f"{primitive.family} has no shape rule")
    return shape, first.dtype
