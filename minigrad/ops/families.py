"""The families of ops, each with its rules for shapes and for `vmap`. The compiler adds their kernels."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from minigrad.core import CPU, Family, Primitive, Tensor, apply, int64, run_on


class Batch(Protocol):
    """What a batching rule gets: one running `vmap`. A rule returns the stack of all the examples' results."""

    size: int

    def maps(self, x: Tensor) -> bool:
        """Whether `x` differs from example to example."""

    def stacked(self, x: Tensor) -> Tensor:
        """`x` with the batch as its first axis."""

    def aligned(self, x: Tensor, ndim: int) -> Tensor:
        """`x` in a shape that broadcasts against a stack of examples that have `ndim` axes."""

    def numbered(self, indices: Sequence[Tensor]) -> list[Tensor]:
        """The stacked indices, after one more that holds each example's number."""

    def by_definition(self, op: Primitive, *inputs: Tensor, **attrs: Any) -> Tensor: ...

    def one_by_one(self, op: Primitive, *inputs: Tensor, **attrs: Any) -> Any: ...


def axes_of(op: Primitive, attrs: Mapping[str, Any], ndim: int) -> tuple[int, ...]:
    """The axes that a reduction or a running total goes along, counted from the front."""
    axes = attrs[op.axes[0]]
    return (axes % ndim,) if isinstance(axes, int) else tuple(axis % ndim for axis in axes)


def calls_a_function(op: Primitive) -> bool:
    """Whether its kernel is more than arithmetic, as that of exp is."""
    return bool(re.search(r"\w\(", op.kernel or ""))


def reduced_shape(shape: tuple[int, ...], axis: tuple[int, ...], keepdims: bool) -> tuple[int, ...]:
    return tuple([1 if i in axis else size for i, size in enumerate(shape) if keepdims or i not in axis])


def _later(axis: Any) -> Any:
    return axis + (axis >= 0) if isinstance(axis, int) else tuple(map(_later, axis))


def on_stack(batch: Batch, op: Primitive, *inputs: Tensor, **attrs: Any) -> Tensor:
    """The same op with the batch in front, so that each axis comes one later."""
    return apply(op, *map(batch.stacked, inputs), **attrs | {name: _later(attrs[name]) for name in op.axes})


def broadcasting(batch: Batch, op: Primitive, *inputs: Tensor, **attrs: Any) -> Tensor:
    ndim = max(x.ndim for x in inputs)
    return apply(op, *(batch.aligned(x, ndim) for x in inputs), **attrs)


def _batch_product(batch: Batch, op: Primitive, a: Tensor, b: Tensor) -> Tensor:
    return batch.aligned(a, max(a.ndim, b.ndim)) @ batch.aligned(b, max(a.ndim, b.ndim))


def _batch_gather(batch: Batch, op: Primitive, x: Tensor, *indices: Tensor) -> Tensor:
    if batch.maps(x):
        return apply(op, batch.stacked(x), *batch.numbered(indices))
    return apply(op, x, *map(batch.stacked, indices))


def _batch_scatter(batch: Batch, op: Primitive, values: Tensor, *indices: Tensor, shape: Any, add: bool) -> Tensor:
    return apply(op, batch.stacked(values), *batch.numbered(indices), shape=(batch.size, *shape), add=add)


def _batch_join(batch: Batch, op: Primitive, *parts: Tensor, keys: Any, shape: Any, add: bool) -> Tensor:
    return on_stack(batch, op, *parts, keys=[(slice(None), *key) for key in keys], shape=(batch.size, *shape), add=add)


def _batch_composite(batch: Batch, op: Primitive, *inputs: Tensor, **attrs: Any) -> Tensor:
    return on_stack(batch, op, *inputs, **attrs) if op.axes else batch.by_definition(op, *inputs, **attrs)


def _batch_opaque(batch: Batch, op: Primitive, *inputs: Tensor, **attrs: Any) -> Any:
    return on_stack(batch, op, *inputs, **attrs) if op.axes else batch.one_by_one(op, *inputs, **attrs)


def _elementwise_shape(op: Primitive, *inputs: Tensor, **attrs: Any) -> Any:
    sample = run_on(CPU, op.forward, *(np.ones(1, x.dtype) for x in inputs), **attrs)
    shapes = {x.shape for x in inputs} - {()} or {()}
    return shapes.pop() if len(shapes) == 1 else np.broadcast_shapes(*shapes), sample.dtype


def _reduction_shape(op: Primitive, x: Tensor, keepdims: bool = False, **attrs: Any) -> Any:
    return reduced_shape(x.shape, axes_of(op, attrs, x.ndim), keepdims), x.dtype


def _product_shape(op: Primitive, a: Tensor, b: Tensor) -> Any:
    return (*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1]), a.dtype


def _matrix_shape(op: Primitive, *inputs: Tensor) -> Any:
    sample = run_on(CPU, op.forward, *(np.eye(*x.shape[-2:], dtype=x.dtype) for x in inputs))
    return (*np.broadcast_shapes(*(x.shape[:-2] for x in inputs)), *sample.shape), sample.dtype


def _given_shape(op: Primitive, x: Tensor, *others: Tensor, **attrs: Any) -> Any:
    return attrs.get("shape", x.shape), x.dtype


# The inputs broadcast, and each element of the result stands alone.
ELEMENTWISE: Family = Family("elementwise", _elementwise_shape, broadcasting)
# Some axes are folded away, in any order; with the attribute `keepdims`, down to size 1.
REDUCTION: Family = Family("reduction", _reduction_shape, on_stack)
# A running total along one axis.
CUMULATIVE: Family = Family("cumulative", _given_shape, on_stack)
# The same memory, read another way. Its strides give its shape, and each view has its own rule for a batch.
VIEW: Family = Family("view", None, on_stack, is_view=True)
# Reading, and writing, at the places that integer tensors give.
GATHER: Family = Family(
    "gather", lambda op, x, *places: (places[0].shape + x.shape[len(places) :], x.dtype), _batch_gather
)
SCATTER: Family = Family("scatter", _given_shape, _batch_scatter)
# Each input fills one slice of the result.
JOIN: Family = Family("join", _given_shape, _batch_join)
# A matrix product.
CONTRACTION: Family = Family("contraction", _product_shape, _batch_product)
# It passes its input on, or raises.
CHECK: Family = Family("check", _given_shape, on_stack)
# Short for other ops. Its definition gives its shape.
COMPOSITE: Family = Family("composite", None, _batch_composite)
# A factorisation of the last two axes.
MATRIX: Family = Family("matrix", _matrix_shape, broadcasting)
# The places that would put each line along one axis in order.
SORT: Family = Family("sort", lambda op, x, **attrs: (x.shape, int64), on_stack)
# Only its forward is known. Running it gives its shape.
OPAQUE: Family = Family("opaque", None, _batch_opaque)

# It holds a graph, and runs that in turns. Its entry has its rules.
LOOP: Family = Family("loop", None, _batch_opaque)
