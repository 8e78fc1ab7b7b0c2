"""Ops with several results, such as an SVD or a loop.

A node on the tape has just one result, but the derivative rule of such an op needs the gradients of all its results
at once. So the op gets one node, whose result is a `Bundle` of all the arrays. Each tensor that the user sees is then
picked out of the bundle by a `PICK` node. For `a, b = op(x)`, the tape is:

    x --- op --- bundle --+-- pick 0 --- a
                          +-- pick 1 --- b

The picks are newer than the op, so the sweep visits them first. Each pick sends its gradient to the bundle as a
`Piece`, which is the gradient of one part of a tensor, such as a slice. When the sweep comes to the op, it assembles
those pieces into a bundle of gradients, and the op's derivative rule runs once. The sweep itself needs no special case.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from minigrad.core import AbstractArray, Array, Attrs, Primitive, Tensor, float64, per_input, put_on_tape, wrap
from minigrad.core.slots import array_of
from minigrad.ops import families
from minigrad.ops.creation import zeros_like
from minigrad.ops.data_movement import Piece


class Bundle(AbstractArray):
    """Several values that take the place of one array inside a tensor. `items` maps each position to its value.

    In the forward pass, the values are the arrays of an op's results. In the backward pass, they are the gradients
    of those results, as tensors, and a result that got no gradient is missing.
    """

    # A bundle poses as a single float, so that `put_on_tape` gives it a node and the sweep leaves its shape alone.
    shape = ()
    ndim = 0
    size = 1
    dtype = float64

    def __init__(self, items: dict[int, Array | Tensor]) -> None:
        self.items = items


def _bundle_gradients(pieces: list[Piece]) -> Tensor:
    """Assemble the pieces that the picks have sent. The `place` of each piece is the position of its result."""
    grads: dict[int, Tensor] = {}
    for piece in pieces:
        grads[piece.place] = grads[piece.place] + piece.values if piece.place in grads else piece.values
    return wrap(Bundle(grads), pieces[0].values.device)


def _gradient_of_pick(g: Tensor, out: Tensor, bundle: Tensor, position: int) -> Piece:
    return Piece(g, (), position, _bundle_gradients, ())


PICK = Primitive("pick", families.OPAQUE, forward=None, vjp=per_input(_gradient_of_pick), reads_inputs=False)


def results_of(bundle: Tensor) -> tuple[Tensor, ...]:
    """Return a tensor for each array in the bundle. A `PICK` node links each tensor to the bundle."""
    return tuple(put_on_tape(PICK, (bundle,), {"position": i}, data) for i, data in array_of(bundle).items.items())


def put_all_on_tape(
    primitive: Primitive, inputs: tuple[Tensor, ...], attrs: Attrs, data: Array | tuple[Array, ...]
) -> Any:
    """Do the same as `put_on_tape`, except that `data` may be a tuple of arrays, which gives a tuple of tensors.

    The op's vjp then gets tuples for its arguments `g` and `out`. A result that got no gradient has zeros in `g`.
    """
    if type(data) is not tuple:
        return put_on_tape(primitive, inputs, attrs, data)

    def vjp_of_bundle(
        needs: Sequence[bool], g: Tensor, out: Tensor, *inputs: Tensor, **attrs: object
    ) -> Sequence[Tensor | Piece | None]:
        results = results_of(out)
        arrived = array_of(g).items
        # `spans_devices` marks an op whose inputs may be on different devices. It has a second meaning here: the vjp of
        # such an op takes `None` in place of those zeros.
        takes_none = primitive.spans_devices
        grads = tuple(arrived.get(i) if takes_none or i in arrived else zeros_like(x) for i, x in enumerate(results))
        return primitive.vjp(needs, grads, results, *inputs, **attrs)

    # A loop keeps its own vjp, which takes each gradient with its annotations, such as a flag that says whether the
    # gradient exists. `annotations.py` explains those, and unpacks the bundle for a loop.
    bundled = primitive if "loop" in attrs else replace(primitive, vjp=vjp_of_bundle)
    return results_of(put_on_tape(bundled, inputs, attrs, Bundle(dict(enumerate(data)))))
