"""PUT, the op behind `x.at[key].set(values)` and `mg.dynamic_update_slice`: a copy of `x`, with new values in a part.

The part is a *view* of `x`, or some indices into that view. For `x.at[1:, [0, 2]].set(v)`, the view is `x[1:].T` and
the index is `[0, 2]` (see `indexing.py`). A view costs compiled code nothing but its strides, and the compiler lets a
run of such ops share one copy.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from minigrad.core import Array, ArrayModule, Primitive, Tensor, apply, current, define, int64
from minigrad.core.arrays import clone, fill, set_at
from minigrad.ops import families
from minigrad.ops.axes import SliceKey
from minigrad.ops.data_movement import GATHER, SCATTER, SLICE
from minigrad.ops.logic import where
from minigrad.ops.views import BROADCAST


class View(NamedTuple):
    """The part of a tensor that PUT writes to: `x[key].transpose(axes)`. By default it is the whole tensor."""

    key: SliceKey = (...,)
    axes: tuple[int, ...] | None = None  # None leaves the axes in their order

    def of(self, x: Any) -> Any:
        """Return this view of an array or of a tensor."""
        part = apply(SLICE, x, key=self.key) if isinstance(x, Tensor) else x[self.key]
        return part if self.axes is None else part.transpose(self.axes)

    def in_a_stack(self) -> View:
        """Return the same view of each example, in a stack that has the examples along a new first axis."""
        return View((slice(None), *self.key), None if self.axes is None else (0, *(axis + 1 for axis in self.axes)))


WHOLE = View()


def _put(
    xp: ArrayModule, x: Array, values: Array, *indices: Array, view: View = WHOLE, may_repeat: bool = False
) -> Array:
    out = clone(xp, x)
    if indices:
        set_at(xp, view.of(out), indices, values)
    else:
        fill(view.of(out), ..., values)
    return out


def _put_vjp(
    needs: Sequence[bool],
    g: Tensor,
    out: Tensor,
    x: Tensor,
    values: Tensor,
    *indices: Tensor,
    view: View = WHOLE,
    may_repeat: bool = False,
) -> list[Tensor | None]:
    """The elements that were overwritten get no gradient, and neither does a value that a later one replaced."""
    zeros = apply(BROADCAST, current().constant(np.zeros(()), x.dtype, x.device), shape=values.shape)
    x_grad = apply(PUT, g, zeros, *indices, view=view, may_repeat=may_repeat) if needs[0] else None
    if not needs[1]:
        return [x_grad, None]
    written = view.of(g)
    values_grad = apply(GATHER, written, *indices) if indices else written
    if may_repeat:
        # The positions in the index arrays are numbered, and the last number that is written to a place stays there.
        shape = indices[0].shape
        numbers = current().constant(np.arange(math.prod(shape)).reshape(shape), int64, x.device)
        last = apply(SCATTER, numbers, *indices, shape=written.shape[: len(indices)], add=False)
        is_last = apply(GATHER, last, *indices) == numbers
        values_grad = where(is_last.reshape(shape + (1,) * (values.ndim - len(shape))), values_grad, 0)
    return [x_grad, values_grad]


def _batch_put(
    batch: families.Batch, op: Primitive, x: Tensor, values: Tensor, *indices: Tensor, view: View = WHOLE, **attrs: bool
) -> Tensor:
    stacked_indices = batch.numbered(indices) if indices else ()
    return apply(op, batch.stacked(x), batch.stacked(values), *stacked_indices, view=view.in_a_stack(), **attrs)


# A copy of the first input, in which the second input is stored at `view[indices]`, or with no indices in all of the
# view. The second input has just the shape of that part. A place may be selected twice only with `may_repeat`.
PUT: Primitive = define("put", families.SCATTER, _put, vjp=_put_vjp, reads_inputs=False, batch=_batch_put)
