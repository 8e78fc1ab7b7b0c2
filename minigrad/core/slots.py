"""Functions through which the rest of minigrad reads and writes a tensor's private fields.

They are functions rather than methods so that users do not see them on `Tensor`. `tensors.py` describes the fields.
The setters check nothing, and most of them return the tensor, so that calls can be nested.

`tick()` is a counter that serves as a clock: it returns 1, 2, 3 and so on. The *date* of an in-place write is its tick.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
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
is_weak_scalar: Callable[[Tensor], bool] = attrgetter("_is_weak_scalar")


def node_or_leaf(tensor: Tensor) -> Node | Tensor:
    """Return the key under which a sweep collects the tensor's gradient: its node, or the tensor itself for a leaf.

    The id would not do as a key. Several tensors may share one node, and `Module.fork` makes copies that share an id.
    """
    return tensor._node or tensor


def is_forward_only(node: Node) -> bool:
    """Return whether only `mg.jvp` needs the node. Any other op on the tape has an input that needs a gradient."""
    return bool(node.needs) and not any(node.needs)


def share_float_dtype(operands: Sequence[object]) -> bool:
    """Return whether the operands are all tensors of the same float dtype, and none acts as a Python number.

    This is the usual case, in which an op can skip the promotion of dtypes.
    """
    if not (operands and isinstance(operands[0], Tensor)):
        return False
    dtype = operands[0]._data.dtype
    for x in operands:
        if not isinstance(x, Tensor) or x._is_weak_scalar or x._data.dtype is not dtype:
            return False
    return dtype is float32 or dtype is float64


def same_shape_dtype_device(x: Tensor, other: Tensor) -> bool:
    """Return whether two tensors have the same shape, dtype and device."""
    a, b = x._data, other._data
    return a.dtype is b.dtype and x.device is other.device and a.shape == b.shape


def type_key(x: Tensor) -> tuple[Hashable, ...]:
    """Return a cache key that holds everything about `x` that decides which code an op on `x` runs."""
    return "tensor", x._data.shape, x._data.dtype, id(x.device), x._is_weak_scalar


def is_mapped(tensor: Tensor) -> bool:
    """Return whether the tensor is inside `mg.vmap`, and stands for a whole stack of examples."""
    return getattr(tensor._data, "is_mapped", False)


def unmapped(tensor: Tensor) -> Tensor:
    """Return the stack of examples that a tensor in `mg.vmap` stands for. Any other tensor is returned as is."""
    while is_mapped(tensor):
        tensor = tensor._data.stacked
    return tensor


def owner_of(tensor: Tensor) -> Tensor:
    """Return the tensor that owns the memory: the base of a view, and otherwise the tensor itself."""
    return tensor if tensor._base is None else tensor._base


def written_at(tensor: Tensor) -> int:
    """Return the tick of the last in-place write to the tensor's memory, through any view, or 0 if there was none."""
    return (tensor if tensor._base is None else tensor._base)._written_at


def mark_written(*tensors: Tensor, date: int | None = None) -> None:
    """Record an in-place write to the tensors' memory, so that `backward` can refuse values that have changed."""
    date = tick() if date is None else date
    for x in tensors:
        (x if x._base is None else x._base)._written_at = date


def mark_owners_written(owners: Iterable[Tensor]) -> None:
    """Do the same as `mark_written`, but faster, for tensors that are known not to be views."""
    date = tick()
    for x in owners:
        x._written_at = date


def mark_written_calls(tensors: Iterable[Tensor]) -> list[tuple[Any, ...]]:
    """Return the work of `mark_written` as a list of `(function, *arguments)`, to be called later.

    To bump a tensor's version is to record the date of a write to it. Each function in the list is built in, so making
    those calls runs no Python code.
    """
    now = tick()
    return [(setattr, x if x._base is None else x._base, "_written_at", now) for x in tensors]


def describe_tensor(tensor: Tensor) -> str:
    """Return a phrase for the tensor in an error message: its name in a module, or else its id and its shape."""
    owner = owner_of(tensor)
    return f"'{owner._name}'" if owner._name else f"tensor {owner.id} of shape {owner.shape}"


def set_name(tensor: Tensor, name: str | None) -> Tensor:
    tensor._name = name
    return tensor


def set_weak_scalar(tensor: Tensor, value: bool) -> Tensor:
    tensor._is_weak_scalar = value
    return tensor


def set_result(tensor: Tensor, value: bool) -> Tensor:
    tensor._is_result = value
    return tensor


def set_needs_grad(tensor: Tensor, value: bool) -> Tensor:
    tensor._requires_grad = value
    return tensor


def set_values(tensor: Tensor, data: Array, node: Node | None, base: Tensor | None) -> None:
    """Replace the tensor's array, node and base.

    A tensor that is computed while `mg.jit` traces a function has no values yet. If it outlives the trace, it gets its
    real values this way.
    """
    tensor._data, tensor._node, tensor._base, tensor._recipe = data, node, base, None


def set_memory(tensor: Tensor, data: Array, device: Device) -> None:
    """Give the tensor a new array of its own, perhaps on another device. This counts as an in-place write."""
    tensor._data, tensor.device, tensor._base = data, device, None
    mark_written(tensor)
