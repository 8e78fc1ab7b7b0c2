"""Lab 2: the tensor, and the tape that records how each tensor was computed."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

tick = itertools.count(1).__next__  # `tick()` returns 1, then 2, and so on
mode = SimpleNamespace(grad=True)  # `mode.grad` says whether ops are being recorded
Operand: TypeAlias = "Tensor | ArrayLike"


class Primitive(NamedTuple):
    """A kind of op, such as `add`."""

    name: str
    forward: Callable[..., np.ndarray]  # forward(*arrays, **attrs) computes the result
    vjp: Callable[..., tuple[Tensor, ...]]  # the derivative rule, for lab 3
    kernel: str = ""  # one element of the result as a C expression, for lab 10


class Node(NamedTuple):
    """The record of the op that made one tensor."""

    primitive: Primitive
    inputs: tuple[Tensor, ...]
    attrs: dict[str, Any]  # the op's arguments that are not tensors, such as an axis


class Tensor:
    """An array with an id, which remembers how it was computed."""

    id: int  # larger than the id of every older tensor
    data: np.ndarray  # the tensor's own copy of its values, in float64
    requires_grad: bool
    device: str  # a label for where the values are, which matters from lab 7 on
    node: Node | None  # the op that made this tensor, or None for a leaf
    __array_ufunc__ = None  # this makes NumPy hand `array * tensor` over to `__rmul__`

    def __init__(self, data: ArrayLike, requires_grad: bool = False, device: str = "cpu:0") -> None:
        # BEGIN TASK 2.1
        self.id = tick()
        self.data = np.array(data, dtype=np.float64)
        self.requires_grad = requires_grad
        self.device = device
        self.node = None
        # END TASK

    def __repr__(self) -> str:
        return f"Tensor({self.data}, id={self.id})"

    def __bool__(self) -> bool:
        raise TypeError("A tensor is neither true nor false. In place of an `if`, multiply by a comparison.")

    @property
    def shape(self) -> tuple[int, ...]:
        return self.data.shape

    def __add__(self, other: Operand) -> Tensor:
        return apply(elementwise.ADD, self, other)

    def __sub__(self, other: Operand) -> Tensor:
        return apply(elementwise.SUBTRACT, self, other)

    def __rsub__(self, other: Operand) -> Tensor:
        return apply(elementwise.SUBTRACT, other, self)

    def __mul__(self, other: Operand) -> Tensor:
        return apply(elementwise.MULTIPLY, self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Tensor:
        return self * -1

    def __truediv__(self, other: Operand) -> Tensor:
        return apply(elementwise.DIVIDE, self, other)

    def __rtruediv__(self, other: Operand) -> Tensor:
        return apply(elementwise.DIVIDE, other, self)

    def __pow__(self, exponent: float) -> Tensor:
        return apply(elementwise.POWER, self, exponent=float(exponent))

    def __gt__(self, other: Operand) -> Tensor:
        return apply(elementwise.GREATER, self, other)

    def __matmul__(self, other: Operand) -> Tensor:
        return apply(array_ops.MATMUL, self, other)

    def exp(self) -> Tensor:
        return apply(elementwise.EXP, self)

    def log(self) -> Tensor:
        return apply(elementwise.LOG, self)

    def tanh(self) -> Tensor:
        return apply(elementwise.TANH, self)

    def relu(self) -> Tensor:
        return apply(elementwise.RELU, self)

    def sum(self, axis: int | tuple[int, ...] | None = None, keepdims: bool = False) -> Tensor:
        return apply(array_ops.SUM, self, axis=array_ops.as_axes(axis, self.shape), keepdims=keepdims)

    def mean(self, axis: int | tuple[int, ...] | None = None, keepdims: bool = False) -> Tensor:
        return array_ops.mean(self, array_ops.as_axes(axis, self.shape), keepdims)

    def broadcast_to(self, shape: Sequence[int]) -> Tensor:
        return apply(array_ops.BROADCAST_TO, self, shape=tuple(shape))

    def reshape(self, shape: Sequence[int]) -> Tensor:
        return apply(array_ops.RESHAPE, self, shape=tuple(shape))

    def transpose(self, axes: Sequence[int]) -> Tensor:
        return apply(array_ops.TRANSPOSE, self, axes=array_ops.as_axes(tuple(axes), self.shape))

    @property
    def mT(self) -> Tensor:
        """The tensor with its last two axes swapped."""
        return self.transpose((*range(len(self.shape) - 2), -1, -2))

    def backward(self) -> backward.Gradients:
        return backward.backward(self)


def as_tensors(operands: Sequence[Operand]) -> tuple[Tensor, ...]:
    """Return an op's operands as tensors. Numbers and arrays go to the device of the operands that are tensors."""
    devices = sorted({x.device for x in operands if isinstance(x, Tensor)}) or ["cpu:0"]
    if len(devices) > 1:
        raise ValueError(f"An op cannot mix tensors on {devices[0]} and {devices[1]}.")
    return tuple(x if isinstance(x, Tensor) else Tensor(x, device=devices[0]) for x in operands)


def apply(primitive: Primitive, *operands: Operand, **attrs: object) -> Tensor:
    """Run an op and return its result. The result gets a node if a gradient may have to pass through it."""
    inputs = as_tensors(operands)
    # BEGIN TASK 2.2
    arrays = [x.data for x in inputs]
    out = Tensor(primitive.forward(*arrays, **attrs), device=inputs[0].device)
    if mode.grad and any(x.requires_grad for x in inputs):
        out.requires_grad = True
        out.node = Node(primitive, inputs, attrs)
    return out
    # END TASK


@contextmanager
def no_grad() -> Iterator[None]:
    """Inside `with no_grad():`, no op is recorded. Afterwards `mode.grad` is what it was before."""
    # BEGIN TASK 2.3
    before = mode.grad
    mode.grad = False
    try:
        yield
    finally:
        mode.grad = before
    # END TASK


def tape(*results: Tensor) -> list[Tensor]:
    """Return the results and all the tensors that they were computed from, each once and the oldest first."""
    # BEGIN TASK 2.4
    found: dict[int, Tensor] = {}
    waiting = list(results)
    while waiting:
        tensor = waiting.pop()
        if tensor.id not in found:
            found[tensor.id] = tensor
            if tensor.node is not None:
                waiting.extend(tensor.node.inputs)
    return [found[id] for id in sorted(found)]
    # END TASK


# These files need `Tensor`, and its methods need them. So they can be imported only now that it is defined.
from engine import array_ops, backward, elementwise  # noqa: E402
