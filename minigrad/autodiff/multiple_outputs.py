"""Ops with several results.

On the tape, such an op has one node whose result is a bundle, and each real result is picked from that by a node
of its own. So the sweep gathers all their gradients before it comes to the op.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from minigrad.core import AbstractArray, Primitive, Tensor, each, float64, put_on_tape, wrap
from minigrad.core.slots import array_of
from minigrad.ops import families
from minigrad.ops.creation import zeros_like
from minigrad.ops.data_movement import Piece


class Bundle(AbstractArray):
    """The arrays of an op's results. In a gradient, the tensors that have arrived for them, by position."""

    shape, ndim, size, dtype = (), 0, 1, float64

    def __init__(self, items: dict[int, Any]) -> None:
        self.items = items


def _bundled(pieces: list[Piece]) -> Tensor:
    grads: dict[int, Tensor] = {}
    for piece in pieces:
        grads[piece.place] = grads[piece.place] + piece.values if piece.place in grads else piece.values
    return wrap(Bundle(grads), pieces[0].values.device)


PICK = Primitive(
    "pick", families.OPAQUE, None, each(lambda g, out, bundle, position: Piece(g, (), position, _bundled, ())), False
)


def results_of(bundle: Tensor) -> tuple[Tensor, ...]:
    return tuple(put_on_tape(PICK, (bundle,), {"position": i}, data) for i, data in array_of(bundle).items.items())


def put_all_on_tape(primitive: Primitive, inputs: tuple[Tensor, ...], attrs: dict[str, Any], data: Any) -> Any:
    """As `put_on_tape`, but a tuple of arrays gives a tuple of tensors. Then `vjp` gets tuples as `g` and `out`."""
    if type(data) is not tuple:
        return put_on_tape(primitive, inputs, attrs, data)

    def vjp(needs: Sequence[bool], g: Tensor, out: Tensor, *inputs: Tensor, **attrs: Any) -> Sequence[Any]:
        results, arrived = results_of(out), array_of(g).items
        skips = primitive.spans_devices  # its rule takes `None` for a result that gets nothing
        grads = tuple(arrived.get(i) if skips or i in arrived else zeros_like(x) for i, x in enumerate(results))
        return primitive.vjp(needs, grads, results, *inputs, **attrs)

    # A loop keeps its own rule, which takes more than gradients: see `annotations.py`.
    bundled = primitive if "loop" in attrs else replace(primitive, vjp=vjp)
    return results_of(put_on_tape(bundled, inputs, attrs, Bundle(dict(enumerate(data)))))
