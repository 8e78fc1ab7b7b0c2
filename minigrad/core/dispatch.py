"""`apply`: the one place where an op runs and goes on the tape."""

from __future__ import annotations

from typing import Any

from minigrad.core.arrays import compute
from minigrad.core.device import Array
from minigrad.core.errors import DeviceError
from minigrad.core.modes import mode
from minigrad.core.primitive import Primitive
from minigrad.core.tensors import Node, Tensor, wrap


def apply(primitive: Primitive, /, *inputs: Tensor, **attrs: Any) -> Tensor:
    """Run an op on tensors. `attrs` are its other arguments, such as an axis."""
    device, arrays = inputs[0].device, []
    for x in inputs:
        if x.device is not device and not primitive.spans_devices:
            problem = f"{primitive.name} got tensors on '{device}' and '{x.device}'."
            raise DeviceError(problem, f"Move one with .to('{device}').")
        arrays.append(x._data)
    # An interpreter, such as `mg.jit` or `mg.vmap`, takes over every op. A composite runs its definition.
    other = mode.interpreter or primitive.run
    if other is not None:
        return other(primitive, inputs, attrs)
    return put_on_tape(primitive, inputs, attrs, compute(primitive, device, arrays, attrs))


def put_on_tape(
    primitive: Primitive, inputs: tuple[Tensor, ...], attrs: dict[str, Any], data: Array, saved: Any = None
) -> Tensor:
    """The op's result as a tensor. It gets a node if a gradient will have to pass through it."""
    first, needs = inputs[0], []
    for x in inputs:
        needs.append(x._requires_grad)
    out = wrap(data, first.device)
    if primitive.family.is_view:
        out._base = first if first._base is None else first._base
    if True in needs and mode.grad and data.dtype.kind == "f":
        out._node, out._requires_grad = Node(out.id, primitive, inputs, needs, attrs, data, saved), True
    return out
