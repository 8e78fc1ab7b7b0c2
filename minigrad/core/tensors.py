"""The tensor, and the node that remembers which op made it. The tape is nothing but these nodes."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import Any

from minigrad.core.attached import Attached
from minigrad.core.device import Array, Device
from minigrad.core.dtypes import DType
from minigrad.core.primitive import Primitive

# One clock gives the ids and dates in-place writes. So an op's inputs are always older than its result.
tick = itertools.count(1).__next__


class Tensor(Attached):
    """An n-dimensional array that behaves as NumPy's and remembers how it was computed.

    >>> x = mg.tensor([1.0, 2.0], requires_grad=True)
    >>> (x * x).sum().backward()[x]
    tensor([2., 4.])
    """

    id: int
    device: Device
    _data: Array
    _requires_grad: bool
    _node: Node | None  # the op that made it, if that is on the tape. A tensor with none is a leaf.
    _base: Tensor | None  # for a view, the tensor that owns the memory
    _written_at: int  # the tick of the last in-place write
    _is_result: bool  # made by an op, rather than from data
    _is_scalar: bool  # acts as a Python number does: see `ops.operands.scalar`
    _name: str | None  # a path in a module, for messages
    __slots__ = (
        *("id", "device", "_data", "_requires_grad", "_node", "_base"),
        *("_written_at", "_is_result", "_is_scalar", "_name", "__weakref__"),
    )

    @property
    def shape(self) -> tuple[int, ...]:
        return self._data.shape

    @property
    def ndim(self) -> int:
        return self._data.ndim

    @property
    def size(self) -> int:
        return self._data.size

    @property
    def dtype(self) -> DType:
        return self._data.dtype


@dataclass(slots=True, eq=False, repr=False)
class Node:
    """One op on the tape. It holds its result's array and not the tensor, so that there are no cycles."""

    id: int  # the result's
    primitive: Primitive
    inputs: tuple[Tensor, ...] | None  # None once a backward pass has freed the node
    needs: list[bool]  # which inputs needed a gradient when the op ran
    attrs: dict[str, Any]  # the op's other arguments, such as an axis
    output: Array
    saved: Any = None  # what a fast form keeps for its derivative


def wrap(data: Array, device: Device, node: Node | None = None, blank: Tensor | None = None) -> Tensor:
    """A tensor around `data` itself, with no copy and no checks. `blank` is an instance to fill in."""
    tensor = object.__new__(Tensor) if blank is None else blank
    tensor.id, tensor._data, tensor.device = tick(), data, device
    tensor._node, tensor._requires_grad = node, node is not None
    tensor._base = tensor._name = None
    tensor._is_result, tensor._is_scalar, tensor._written_at = True, False, 0
    return tensor
