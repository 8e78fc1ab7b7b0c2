"""Adding up the gradients that arrive at one tensor. Those of slices stay small until they are needed."""

from __future__ import annotations

from minigrad.core.dispatch import apply
from minigrad.core.tensors import Node, Tensor
from minigrad.ops.basics import ADD
from minigrad.ops.moves import Piece
from minigrad.ops.views import RESHAPE, TRANSPOSE, inverse_order, reshape, transpose


class Total:
    """A gradient that has come in several parts."""

    __slots__ = ("dense", "pieces")

    def __init__(self) -> None:
        self.dense: Tensor | None = None
        self.pieces: list[Piece] = []

    def add(self, part: Tensor | Piece) -> None:
        if isinstance(part, Piece):
            self.pieces.append(part)
        else:
            self.dense = part if self.dense is None else apply(ADD, self.dense, part)


def add_up(total: Total | Tensor | None, part: Tensor | Piece) -> Total | Tensor:
    if total is None and not isinstance(part, Piece):
        return part
    if not isinstance(total, Total):
        first, total = total, Total()
        total.dense = first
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
    return total.dense


def pieces_before(node: Node, total: Total) -> list[Piece]:
    """If the gradient of a transpose or a reshape is all pieces, the same pieces for its input; otherwise none."""
    if total.dense is not None or not node.inputs or node.primitive not in (TRANSPOSE, RESHAPE):
        return []
    shape = node.inputs[0].shape
    undo = (reshape, shape) if node.primitive is RESHAPE else (transpose, inverse_order(node.attrs["axes"]))
    return [Piece(p.values, p.within, p.place, p.assemble, shape, (*p.views, undo)) for p in total.pieces]
