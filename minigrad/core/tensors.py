"""The tensor, and the node that remembers which op made it.

Each node points at the tensors that its op took, and those point at their own nodes. This web of nodes is called
the *tape*: there is no separate list of ops. A tensor that has no node, such as a parameter, is a *leaf*.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import Any

from minigrad.core.attached import Attached
from minigrad.core.device import Array, Device
from minigrad.core.dtypes import DType
from minigrad.core.primitive import Attrs, Primitive

# `tick()` returns 1, 2, 3 and so on. Every new tensor takes the next tick as its id, and every in-place write takes
# one as its date. So an op's result has a larger id than its inputs, and a later write has a larger date than both.
tick = itertools.count(1).__next__


class Tensor(Attached):  # `minigrad/methods.py` attaches the methods and operators to this base class
    """An n-dimensional array that behaves like NumPy's and remembers how it was computed.

    Examples:
        >>> x = mg.tensor([1.0, 2.0], requires_grad=True)
        >>> (x * x).sum().backward()[x]
        tensor([2., 4.])
    """

    id: int  # the key under which `backward` returns this tensor's gradient
    device: Device
    _data: Array  # the values: a NumPy array, or a CuPy array on a GPU
    _requires_grad: bool
    _node: Node | None  # the op that made this tensor, or None for a leaf or a result that needs no gradient
    _base: Tensor | None  # if this tensor is a view (a slice, say), the tensor that owns the memory
    _written_at: int  # the tick of the last in-place write, or 0 if there was none
    _is_result: bool  # whether an op made this tensor, in which case `x += 1` makes a new tensor and does not write
    _is_weak_scalar: bool  # whether it takes on the other operand's dtype, as a Python number does
    _recipe: Any  # how to compute it in float64, if it comes from Python numbers alone: see `recipes.py`
    _name: str | None  # a parameter's path in its module, such as "0.weight", for error messages
    __slots__ = (
        *("id", "device", "_data", "_requires_grad", "_node", "_base"),
        *("_written_at", "_is_result", "_is_weak_scalar", "_recipe", "_name", "__weakref__"),
    )

    @property
    def shape(self) -> tuple[int, ...]:
        """The length of each axis."""
        return self._data.shape

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return self._data.ndim

    @property
    def size(self) -> int:
        """The number of elements. As in NumPy, this is an attribute and not a method."""
        return self._data.size

    @property
    def dtype(self) -> DType:
        """The type of the elements, as a NumPy dtype."""
        return self._data.dtype


@dataclass(slots=True, weakref_slot=True, eq=False, repr=False)
class Node:
    """One op on the tape, with all that the backward pass needs to differentiate it."""

    id: int  # the id of the op's result
    primitive: Primitive
    inputs: tuple[Tensor, ...] | None  # None once a backward pass has freed the node
    needs: list[bool]  # for each input, whether it required a gradient when the op ran
    attrs: Attrs  # the op's arguments that are not tensors, such as an axis
    output: Array  # the result's array. Holding the result's tensor would make a reference cycle.
    saved: object = None  # intermediate values that a kernel (see `kernel_registry.py`) keeps for its backward pass


def wrap(data: Array, device: Device, node: Node | None = None, blank: Tensor | None = None) -> Tensor:
    """Return a tensor that holds `data`, with no copy and no checks. `Tensor.__init__` passes itself as `blank`."""
    tensor = object.__new__(Tensor) if blank is None else blank
    tensor.id = tick()
    tensor._data, tensor.device = data, device
    tensor._node, tensor._requires_grad = node, node is not None
    tensor._base = tensor._name = tensor._recipe = None
    tensor._is_result, tensor._is_weak_scalar = True, False
    tensor._written_at = 0
    return tensor
