"""Changing a tensor in place. Every write is dated, so the tape can tell when a value went stale."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from minigrad.core import tensors
from minigrad.core.arrays import clone, set_at
from minigrad.core.device import Device
from minigrad.core.dtypes import DType
from minigrad.core.errors import DeviceError, DTypeError, ShapeError, TapeError
from minigrad.core.modes import Batched, Tracked, mode, no_grad, refuse_in_jit
from minigrad.ops import indexing, logic, views
from minigrad.ops.operands import TensorLike, as_tensor

if TYPE_CHECKING:
    from minigrad.core.tensors import Tensor


def write(target: Tensor, values: Tensor, indices: Sequence[Tensor] = ()) -> None:
    """`target[*indices] = values`, for values that already have the right dtype and device."""
    if mode.undo_log is not None:
        mode.undo_log.append((target, target.device._run(clone, target._data)))
    if mode.recorder is not None:
        mode.recorder.write(target, values, indices)
    else:
        target.device._run(set_at, target._data, [index._data for index in indices], values._data)
    mark_written(target)


def mark_written(target: Tensor) -> None:
    target._owner._written_at = tensors.tick()


def move(target: Tensor, dtype: DType, device: Device) -> None:
    """Give `target` new memory of another dtype or on another device. It keeps its id."""
    if (dtype, device) != (target.dtype, target.device):
        refuse_in_jit("moving or casting a module", "Call .to() or .astype() outside the function.")
        moved = tensors.Tensor(target, dtype, device)
        target._data, target.device, target._base = moved._data, device, None
        mark_written(target)
        Tracked._changes += 1


def _values_for(target: Tensor, value: TensorLike) -> Tensor:
    if target._node is not None or target._owner._node is not None:
        raise TapeError(
            "Cannot write into a result that is on the tape.",
            "Make a new tensor with x.at[i].set(v), or write into a .detach() copy.",
        )
    values = as_tensor(value, target.dtype, target.device)
    if values.device is not target.device:
        raise DeviceError(
            f"Cannot write values on '{values.device}' into a tensor on '{target.device}'.",
            f"Move them with .to('{target.device}').",
        )
    return values


def _refuse_while_taping(target: Tensor) -> None:
    if mode.grad and target._requires_grad and target._node is None:
        raise TapeError(
            f"Cannot change {target._describe()} in place while gradients are recorded.",
            "Do it under `with mg.no_grad():`, or use .assign(value).",
        )


def assign(target: Tensor, value: TensorLike) -> Tensor:
    """Overwrite a leaf with `value`, which has its shape or is one number. The id stays the same."""
    with no_grad():
        values = _values_for(target, value)
    if values.ndim and values.shape != target.shape:
        raise ShapeError(f"Cannot assign values of shape {values.shape} to a tensor of shape {target.shape}.")
    write(target, values)
    return target


def setitem(target: Tensor, key: Any, value: TensorLike) -> None:
    """`target[key] = value`, with NumPy's indexing and broadcasting."""
    _refuse_while_taping(target)
    values = _values_for(target, value)
    if mode.grad and values._requires_grad:
        raise TapeError(
            "`x[i] = v` would lose the gradient of v.", "Write x = x.at[i].set(v), or build x with mg.stack."
        )
    with no_grad():
        if values.ndim == 0 and (mask := indexing.as_mask(target, key)) is not None:
            write(target, logic.where(mask, values, target))  # no shape depends on the mask, so it compiles
            return
        selection = indexing.select(target, key)
        shape = selection.shape
        while values.ndim > len(shape) and values.shape[0] == 1:
            values = views.squeeze(values, 0)
        write(selection.view, selection.to_front(views.broadcast_to(values, shape)), selection.indices)


def augmented(op: Callable[[TensorLike, TensorLike], Tensor]) -> Callable[[Tensor, TensorLike], Tensor]:
    """`x += y` and its kin: in place on a tensor made from data, and `x = x + y` on a result."""

    def update(target: Tensor, other: TensorLike) -> Tensor:
        _refuse_while_taping(target)
        result = op(target, other)
        if mode.recorder is not None:
            mode.recorder.pin(target, "_is_result")
        is_parameter = target._requires_grad and target._node is None
        if result._requires_grad or isinstance(result._data, Batched) or (target._is_result and not is_parameter):
            return result
        if result.dtype.kind != target.dtype.kind:
            raise DTypeError(f"Cannot store {result.dtype} in a tensor of {target.dtype}.", "Write x = x + y.")
        return assign(target, result)

    return update
