"""The families of ops. A family holds what all the ops of one kind share, so that each op need not repeat it.

Every primitive names its family, such as `ELEMENTWISE` or `REDUCTION`; the list is at the end of this file. A family
has two functions, and the compiler later adds its code generators:

- The *shape rule* returns the shape and dtype of an op's result without computing the result. `mg.jit` needs it while
  it traces a function.
- The *batching rule* applies the op to a whole batch at once. `mg.vmap` runs a function that was written for one
  example, on tensors that secretly hold a *stack* of examples along a new first axis. For instance, if the function
  calls `x.sum(axis=0)` on an example of shape (3, 4), and there are 8 examples, the batching rule of the reductions
  calls `sum(axis=1)` on the stack of shape (8, 3, 4).

In this file `op` is a primitive, and `attrs` are its arguments that are not tensors, such as an axis. `op.axes`
holds the names of those attributes that are axes, as in `("axis",)`.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any, Protocol, TypeAlias

import numpy as np

from minigrad.core import CPU, Attrs, DType, Family, Primitive, Tensor, apply, int64, run_on
from minigrad.ops.axes import SliceKey

Shape: TypeAlias = tuple[int, ...]
ShapeAndDType: TypeAlias = tuple[Shape, DType]  # what a shape rule returns


class Batch(Protocol):
    """One running `mg.vmap`, as a batching rule sees it. `transforms/batching.py` implements it.

    A batching rule is called as `rule(batch, op, *inputs, **attrs)`, and returns the stack of all examples' results.
    """

    size: int  # the number of examples

    def maps(self, x: Tensor) -> bool:
        """Return whether `x` differs from example to example, rather than being shared by them all."""

    def stacked(self, x: Tensor) -> Tensor:
        """Return `x` with the batch as its first axis. A shared tensor is repeated for each example."""

    def aligned(self, x: Tensor, ndim: int) -> Tensor:
        """Return `x` in a shape that broadcasts against a stack of examples that have `ndim` axes each."""

    def numbered(self, indices: Sequence[Tensor]) -> list[Tensor]:
        """Return the stacked `indices`, with a new index in front that selects each example's own row of a stack."""

    def by_definition(self, op: Primitive, *inputs: Tensor, **attrs: object) -> Tensor:
        """Batch a composite op by running its definition, and batching each op in that definition."""

    def one_by_one(self, op: Primitive, *inputs: Tensor, **attrs: object) -> Tensor | tuple[Tensor, ...]:
        """Apply `op` to each example in a Python loop, and stack the results."""


def axes_of(op: Primitive, attrs: Attrs, ndim: int) -> tuple[int, ...]:
    """Return the axes that a reduction or a running total goes along, as numbers that are not negative."""
    axes = attrs[op.axes[0]]
    return (axes % ndim,) if isinstance(axes, int) else tuple(axis % ndim for axis in axes)


def calls_a_function(op: Primitive) -> bool:
    """Return whether the op's C expression calls a function, such as `exp`, and so costs more than arithmetic."""
    return bool(re.search(r"\w\(", op.kernel or ""))


def reduced_shape(shape: tuple[int, ...], axis: tuple[int, ...], keepdims: bool) -> tuple[int, ...]:
    """Return `shape` after a reduction over `axis`: those axes are dropped, or with `keepdims` have size 1."""
    return tuple([1 if i in axis else size for i, size in enumerate(shape) if keepdims or i not in axis])


def _axis_in_stack(axis: Any) -> Any:
    """Return the number that an example's axis, or each of a tuple of axes, has once the batch axis is in front."""
    if isinstance(axis, int):
        return axis + 1 if axis >= 0 else axis
    return tuple(map(_axis_in_stack, axis))


def on_stack(batch: Batch, op: Primitive, *inputs: Tensor, **attrs: Any) -> Tensor:
    """The usual batching rule: apply the same op to the stacks, with its axis attributes moved past the batch axis."""
    return apply(op, *map(batch.stacked, inputs), **attrs | {name: _axis_in_stack(attrs[name]) for name in op.axes})


def broadcasting(batch: Batch, op: Primitive, *inputs: Tensor, **attrs: object) -> Tensor:
    """The batching rule for ops that broadcast their inputs. The batch axis is one more axis to broadcast over."""
    ndim = max(x.ndim for x in inputs)
    return apply(op, *(batch.aligned(x, ndim) for x in inputs), **attrs)


def _batch_product(batch: Batch, op: Primitive, a: Tensor, b: Tensor) -> Tensor:
    return batch.aligned(a, max(a.ndim, b.ndim)) @ batch.aligned(b, max(a.ndim, b.ndim))


def _batch_gather(batch: Batch, op: Primitive, x: Tensor, *indices: Tensor) -> Tensor:
    """Batch `x[indices]`. If each example has its own `x`, one more index selects the example."""
    if batch.maps(x):
        return apply(op, batch.stacked(x), *batch.numbered(indices))
    return apply(op, x, *map(batch.stacked, indices))


def _batch_scatter(batch: Batch, op: Primitive, values: Tensor, *indices: Tensor, shape: Shape, add: bool) -> Tensor:
    return apply(op, batch.stacked(values), *batch.numbered(indices), shape=(batch.size, *shape), add=add)


def _batch_join(
    batch: Batch, op: Primitive, *parts: Tensor, keys: Sequence[SliceKey], shape: Shape, add: bool
) -> Tensor:
    return on_stack(batch, op, *parts, keys=[(slice(None), *key) for key in keys], shape=(batch.size, *shape), add=add)


def _batch_composite(batch: Batch, op: Primitive, *inputs: Tensor, **attrs: object) -> Tensor:
    """An op that declares which attributes are axes can run on the stack as it is. Any other runs its definition."""
    return on_stack(batch, op, *inputs, **attrs) if op.axes else batch.by_definition(op, *inputs, **attrs)


def _batch_opaque(batch: Batch, op: Primitive, *inputs: Tensor, **attrs: object) -> Tensor | tuple[Tensor, ...]:
    """An op that declares which attributes are axes can run on the stack as it is. Any other runs once per example."""
    return on_stack(batch, op, *inputs, **attrs) if op.axes else batch.one_by_one(op, *inputs, **attrs)


def _elementwise_shape(op: Primitive, *inputs: Tensor, **attrs: object) -> ShapeAndDType:
    """The shapes of the inputs broadcast. The dtype is found by running the op on arrays of one element."""
    sample = run_on(CPU, op.forward, *(np.ones(1, x.dtype) for x in inputs), **attrs)
    # Usually all the inputs that have axes have the same shape, and then NumPy need not be asked.
    shapes = {x.shape for x in inputs} - {()} or {()}
    shape = shapes.pop() if len(shapes) == 1 else np.broadcast_shapes(*shapes)
    return shape, sample.dtype


def _reduction_shape(op: Primitive, x: Tensor, keepdims: bool = False, **attrs: Any) -> ShapeAndDType:
    return reduced_shape(x.shape, axes_of(op, attrs, x.ndim), keepdims), x.dtype


def _product_shape(op: Primitive, a: Tensor, b: Tensor) -> ShapeAndDType:
    return (*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1]), a.dtype


def _matrix_shape(op: Primitive, *inputs: Tensor) -> ShapeAndDType:
    """The leading axes broadcast. The other axes and the dtype are found by running the op on identity matrices."""
    sample = run_on(CPU, op.forward, *(np.eye(*x.shape[-2:], dtype=x.dtype) for x in inputs))
    return (*np.broadcast_shapes(*(x.shape[:-2] for x in inputs)), *sample.shape), sample.dtype


def _given_shape(op: Primitive, x: Tensor, *others: Tensor, **attrs: Any) -> ShapeAndDType:
    """The shape is the attribute `shape` if the op has one, and otherwise the shape of the first input."""
    return attrs.get("shape", x.shape), x.dtype


def _sort_shape(op: Primitive, x: Tensor, axis: int, ranks: tuple[int, int], **attrs: object) -> ShapeAndDType:
    shape = list(x.shape)
    shape[axis] = ranks[1] - ranks[0]
    return tuple(shape), int64


def _fourier_shape(op: Primitive, x: Tensor, axis: int, n: int, **attrs: object) -> ShapeAndDType:
    """A spectrum has an axis of size 2, for its real and imaginary parts, before `axis`. See `fourier.py`."""
    before = x.shape[:axis] if op.name == "rfft" else x.shape[: axis - 1]
    along = {"fft": (2, n), "rfft": (2, n // 2 + 1), "irfft": (n,)}[op.name]
    return (*before, *along, *x.shape[axis:][1:]), x.dtype


def _gather_shape(op: Primitive, x: Tensor, *indices: Tensor) -> ShapeAndDType:
    """The indices all have one shape, which replaces the leading axes of `x` that they index."""
    return indices[0].shape + x.shape[len(indices) :], x.dtype


# Each family is given its name, its shape rule and its batching rule.

# The inputs broadcast, and each element of the result depends only on the elements at the same position.
ELEMENTWISE: Family = Family("elementwise", _elementwise_shape, broadcasting)
# The elements along some axes are combined, in any order, as in a sum. With `keepdims` those axes stay, with size 1.
REDUCTION: Family = Family("reduction", _reduction_shape, on_stack)
# A running total along one axis, such as `cumsum`.
CUMULATIVE: Family = Family("cumulative", _given_shape, on_stack)
# The result is the input's memory, read in another shape or order. The tracer finds its shape along with its strides,
# so there is no shape rule. Each view op brings its own batching rule.
VIEW: Family = Family("view", None, on_stack, is_view=True)
# A gather reads, and a scatter writes, at the positions that integer tensors give.
GATHER: Family = Family("gather", _gather_shape, _batch_gather)
SCATTER: Family = Family("scatter", _given_shape, _batch_scatter)
# Each input fills one slice of the result, as in `concatenate`.
JOIN: Family = Family("join", _given_shape, _batch_join)
# A matrix product.
CONTRACTION: Family = Family("contraction", _product_shape, _batch_product)
# The op checks the values of its input, and either raises an error or returns them unchanged.
CHECK: Family = Family("check", _given_shape, on_stack)
# The op is defined in terms of other ops (see `composites.py`). Running that definition gives the shape.
COMPOSITE: Family = Family("composite", None, _batch_composite)
# Linear algebra, such as a factorisation, on the matrices in the last two axes.
MATRIX: Family = Family("matrix", _matrix_shape, broadcasting)
# The result holds the indices that would sort the input along one axis.
SORT: Family = Family("sort", _sort_shape, on_stack)
# A discrete Fourier transform along one axis.
FOURIER: Family = Family("fourier", _fourier_shape, on_stack)
# Nothing is known about the op but its forward function, so it has to be run to find the shape.
OPAQUE: Family = Family("opaque", None, _batch_opaque)
# The op holds the graph of a loop's body, and runs it once per iteration. It brings its own derivative rule and
# batching rule: see `transforms/loop_op.py`.
LOOP: Family = Family("loop", None, _batch_opaque)
