"""Adds up the gradients that the backward sweep sends to one tensor.

A tensor that was used several times gets one *part* of its gradient from each use. `add_up` collects the parts in a
`Total`, and `whole` returns their sum.

The gradient that a slice `x[i]` sends to `x` is zero everywhere except in row `i`. If a loop took all n rows, and
each row's gradient were padded to the size of `x`, the backward pass would take time proportional to n squared. So
such a part stays a `Piece`, which holds just the row's gradient and its position. `whole` writes all the pieces into
one buffer at the end.
"""

from __future__ import annotations

import math

import numpy as np

from minigrad.core import CPU, QUIET, Node, Tensor, apply, float32, float64, mode, wrap
from minigrad.core.arrays import MANY_ELEMENTS
from minigrad.core.slots import array_of
from minigrad.core.sums import SHORT_SUM
from minigrad.ops.basics import ADD
from minigrad.ops.data_movement import Piece
from minigrad.ops.views import RESHAPE, TRANSPOSE, inverse_order, reshape, transpose

# The gradient from one use of a tensor: either a full-size tensor, or a `Piece` if that use took a slice.
Part = Tensor | Piece
# Gathers with fewer elements than this always share one scatter, since for them the number of ops matters most.
_LARGE_GATHER = 4096


class Total:
    """The running sum of the parts of one gradient. Its value is `dense`, plus `earlier`, plus all the `pieces`."""

    __slots__ = ("buffer", "count", "dense", "earlier", "pieces")

    def __init__(self, first: Tensor | None) -> None:
        self.dense = first  # the sum of the full-size parts
        self.count = 1  # how many full-size parts there have been, once `dense` is set
        self.pieces: list[Piece] = []
        # A long float32 sum loses accuracy (see `core/sums.py`). So after every `SHORT_SUM` parts, `dense` moves into
        # this float64 total and starts again.
        self.earlier: Tensor | None = None
        # The array of `dense`, if `_sum` allocated it. Nobody else holds that array, so it may be overwritten.
        self.buffer: np.ndarray | None = None

    def add(self, part: Part) -> None:
        if isinstance(part, Piece):
            self.pieces.append(part)
            return
        if self.dense is None:
            self.dense = part
            return
        self.count += 1
        if self.count % SHORT_SUM == 0 and part.dtype == float32:
            self.earlier = self.dense.astype(float64) + (0 if self.earlier is None else self.earlier)
            self.dense = part
            self.buffer = None
        elif self.buffer is not None and self.buffer.dtype is (values := array_of(part)).dtype:
            QUIET.copy().run(np.add, self.buffer, values, self.buffer)  # buffer += values, without NumPy's warnings
        else:
            self.dense = self._sum(self.dense, part)

    def _sum(self, a: Tensor, b: Tensor) -> Tensor:
        """Return `a + b`, if possible in a buffer to which the later parts can be added in place."""
        # The sum must be an ordinary op if the tape or an interpreter has to see it, or if kernels are turned off.
        must_be_an_op = mode.grad or mode.interpreter is not None or not mode.use_kernels
        # The buffer needs the CPU and at least one axis, since `np.add` returns a NumPy scalar for 0-d arrays.
        # For many elements the op is quicker anyway, since its kernel uses several threads.
        if must_be_an_op or a.device is not CPU or not a.ndim or a.size >= MANY_ELEMENTS:
            return apply(ADD, a, b)
        self.buffer = QUIET.copy().run(np.add, array_of(a), array_of(b), order="C")
        return wrap(self.buffer, CPU)


def add_up(total: Total | Tensor | None, part: Part) -> Total | Tensor:
    """Add `part` to `total`, and return the new total. `None` means that nothing has arrived yet.

    Most tensors are used only once. To keep that case cheap, a single full-size part serves as its own total.
    """
    if total is None and not isinstance(part, Piece):
        return part
    if not isinstance(total, Total):
        total = Total(total)
    total.add(part)
    return total


def whole(total: Total | Tensor) -> Tensor:
    """Return the finished sum as one tensor. Call this only once for each `Total`, since it adds the pieces in."""
    if not isinstance(total, Total):
        return total
    # Pieces can share one buffer if they come from the same kind of indexing into the same view of the tensor.
    # `ops/data_movement.py` explains the fields of a `Piece`.
    groups: dict[object, list[Piece]] = {}
    for piece in total.pieces:
        index_count = len(piece.place) if isinstance(piece.place, list) else 0
        # A gather may be larger than the tensor that it read, as the overlapping frames of a sound are. Joining such
        # a piece to the others would cost more than a buffer of its own.
        is_large = index_count and piece.values.size >= max(math.prod(piece.within), _LARGE_GATHER)
        key = id(piece) if is_large else (piece.assemble, index_count, piece.within, piece.views)
        groups.setdefault(key, []).append(piece)
    for group in groups.values():
        part = group[0].assemble(group)
        for view, argument in group[0].views:  # the reshapes and transposes that `pieces_through_view` put off
            part = view(part, argument)
        total.add(part)
    assert total.dense is not None
    return total.dense if total.earlier is None else (total.earlier + total.dense).astype(float32)


def pieces_through_view(node: Node, total: Total) -> list[Piece]:
    """Pass a gradient that consists only of pieces back through a reshape or a transpose, and keep it in pieces.

    This keeps a loop over `x.T[i]` as cheap as a loop over `x[i]`. Each returned piece belongs to the node's input,
    and notes the view that will undo the op after assembly. For any other node or gradient, the list is empty.
    """
    if total.dense is not None or not node.inputs or node.primitive not in (TRANSPOSE, RESHAPE):
        return []
    shape = node.inputs[0].shape
    undo = (reshape, shape) if node.primitive is RESHAPE else (transpose, inverse_order(node.attrs["axes"]))
    return [Piece(p.values, p.within, p.place, p.assemble, shape, (*p.views, undo)) for p in total.pieces]
