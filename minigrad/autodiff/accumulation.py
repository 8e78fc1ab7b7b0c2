"""Adding up the gradients that arrive at one tensor. Those of slices stay small until they are needed."""

from __future__ import annotations

import numpy as np

from minigrad.core import CPU, QUIET, Node, Tensor, apply, float32, float64, mode, wrap
from minigrad.core.slots import array_of
from minigrad.core.sums import SHORT_SUM
from minigrad.ops.basics import ADD
from minigrad.ops.data_movement import Piece
from minigrad.ops.views import RESHAPE, TRANSPOSE, inverse_order, reshape, transpose

# A gradient on its way to a tensor: all of it, or the gradient of a slice with the place where it belongs.
Part = Tensor | Piece


class Total:
    """A gradient that has come in several parts."""

    __slots__ = ("carried", "count", "dense", "memory", "pieces")

    def __init__(self, first: Tensor | None) -> None:
        self.dense, self.pieces, self.count = first, list[Piece](), 1
        self.carried: Tensor | None = None  # in doubles: the earlier stretches of a long sum of float32
        self.memory: np.ndarray | None = None  # the array of `dense`, if `_sum` made it and so may overwrite it

    def add(self, part: Part) -> None:
        if isinstance(part, Piece):
            self.pieces.append(part)
        elif self.dense is None:
            self.dense = part
        elif (count := self.count + 1) % SHORT_SUM == 0 and part.dtype == float32:
            self.carried, self.dense = self.dense.astype(float64) + (0 if self.carried is None else self.carried), part
            self.count, self.memory = count, None
        elif self.memory is not None and self.memory.dtype is (values := array_of(part)).dtype:
            QUIET.copy().run(np.add, self.memory, values, self.memory)
            self.count = count
        else:
            self.dense, self.count = self._sum(self.dense, part), count

    def _sum(self, a: Tensor, b: Tensor) -> Tensor:
        if mode.grad or mode.interpreter is not None or not mode.use_kernels or a.device is not CPU or not a.ndim:
            return apply(ADD, a, b)
        # No tape and no interpreter needs to see this sum, so the later parts can be added to it in place.
        self.memory = QUIET.copy().run(np.add, array_of(a), array_of(b), order="C")
        return wrap(self.memory, CPU)


def add_up(total: Total | Tensor | None, part: Part) -> Total | Tensor:
    if total is None and not isinstance(part, Piece):
        return part
    if not isinstance(total, Total):
        total = Total(total)
    total.add(part)
    return total


def whole(total: Total | Tensor) -> Tensor:
    """The sum as one tensor. However many pieces there are, those of one kind share one buffer."""
    if not isinstance(total, Total):
        return total
    kinds: dict[object, list[Piece]] = {}
    for piece in total.pieces:
        indices = len(piece.place) if isinstance(piece.place, list) else 0
        kinds.setdefault((piece.assemble, indices, piece.within, piece.views), []).append(piece)
    for alike in kinds.values():
        part = alike[0].assemble(alike)
        for view, argument in alike[0].views:
            part = view(part, argument)
        total.add(part)
    assert total.dense is not None
    return total.dense if total.carried is None else (total.carried + total.dense).astype(float32)


def pieces_before(node: Node, total: Total) -> list[Piece]:
    """If the gradient of a transpose or a reshape is all pieces, the same pieces for its input; otherwise none."""
    if total.dense is not None or not node.inputs or node.primitive not in (TRANSPOSE, RESHAPE):
        return []
    shape = node.inputs[0].shape
    undo = (reshape, shape) if node.primitive is RESHAPE else (transpose, inverse_order(node.attrs["axes"]))
    return [Piece(p.values, p.within, p.place, p.assemble, shape, (*p.views, undo)) for p in total.pieces]
