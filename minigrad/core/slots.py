"""How the rest of minigrad reaches into a tensor. These are functions, so that the class shows users none of it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter
from typing import Any

from minigrad.core.device import Array, Device
from minigrad.core.dtypes import float32, float64
from minigrad.core.tensors import Node, Tensor, tick

array_of: Callable[[Tensor], Array] = attrgetter("_data")
node_of: Callable[[Tensor], Node | None] = attrgetter("_node")
base_of: Callable[[Tensor], Tensor | None] = attrgetter("_base")
name_of: Callable[[Tensor], str | None] = attrgetter("_name")
needs_grad: Callable[[Tensor], bool] = attrgetter("_requires_grad")
is_result: Callable[[Tensor], bool] = attrgetter("_is_result")
is_scalar: Callable[[Tensor], bool] = attrgetter("_is_scalar")


def node_or_leaf(tensor: Tensor) -> Node | Tensor:
    """What stands for a tensor on the tape. Several tensors may share a node, and forks share an id."""
    return tensor._node or tensor


def are_alike(operands: Sequence[Any]) -> bool:
    """Whether they are ordinary tensors of one float dtype, which is the usual case, and needs no promotion."""
    if not (operands and isinstance(operands[0], Tensor)):
        return False
    dtype = operands[0]._data.dtype
    for x in operands:
        if not isinstance(x, Tensor) or x._is_scalar or x._data.dtype is not dtype:
            return False
    return dtype is float32 or dtype is float64


def fits(x: Tensor, other: Tensor) -> bool:
    """Whether they have one shape, one dtype and one device."""
    a, b = x._data, other._data
    return a.dtype is b.dtype and x.device is other.device and a.shape == b.shape


def type_of(x: Tensor) -> tuple[Any, ...]:
    """All that selects the code for an op on `x`. It can be hashed, and quickly."""
    return "tensor", x._data.shape, x._data.dtype, id(x.device), x._is_scalar


def is_mapped(tensor: Tensor) -> bool:
    """Whether it stands for all the examples of a `vmap`."""
    return getattr(tensor._data, "is_mapped", False)


def unmapped(tensor: Tensor) -> Tensor:
    """The stack of all the examples that `tensor` stands for, or itself if it is not mapped."""
    while is_mapped(tensor):
        tensor = tensor._data.stacked
    return tensor


def owner_of(tensor: Tensor) -> Tensor:
    """The tensor whose memory this one uses: itself, unless it is a view."""
    return tensor if tensor._base is None else tensor._base


def written_at(tensor: Tensor) -> int:
    return (tensor if tensor._base is None else tensor._base)._written_at


def mark_written(*tensors: Tensor, date: int | None = None) -> None:
    date = tick() if date is None else date
    for x in tensors:
        (x if x._base is None else x._base)._written_at = date


def mark_owners_written(owners: Iterable[Tensor]) -> None:
    date = tick()
    for x in owners:
        x._written_at = date


def version_bump_calls(tensors: Iterable[Tensor]) -> list[tuple[Any, ...]]:
    """`mark_written` for each, as a function and its arguments, with no Python in it."""
    now = tick()
    return [(setattr, x if x._base is None else x._base, "_written_at", now) for x in tensors]


def mention(tensor: Tensor) -> str:
    owner = owner_of(tensor)
    return f"'{owner._name}'" if owner._name else f"tensor {owner.id} of shape {owner.shape}"


def set_name(tensor: Tensor, name: str | None) -> Tensor:
    tensor._name = name
    return tensor


def set_scalar(tensor: Tensor, value: bool) -> Tensor:
    tensor._is_scalar = value
    return tensor


def set_result(tensor: Tensor, value: bool) -> Tensor:
    tensor._is_result = value
    return tensor


def set_needs_grad(tensor: Tensor, value: bool) -> Tensor:
    tensor._requires_grad = value
    return tensor


def set_values(tensor: Tensor, data: Array, node: Node | None, base: Tensor | None) -> None:
    """For a tensor that outlives the trace that made it."""
    tensor._data, tensor._node, tensor._base = data, node, base


def set_memory(tensor: Tensor, data: Array, device: Device) -> None:
    tensor._data, tensor.device, tensor._base = data, device, None
    mark_written(tensor)
