"""Changing a tensor in place. Every write is dated, so the tape can tell when a value went stale."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from minigrad.core import Device, DType, Tensor, current, host_only, mode, no_grad, note_change
from minigrad.core.errors import DeviceError, DTypeError, ShapeError, TapeError
from minigrad.core.slots import (
    array_of,
    is_mapped,
    is_result,
    mark_written,
    mention,
    name_of,
    node_of,
    owner_of,
    set_memory,
)
from minigrad.ops import indexing, logic, views
from minigrad.ops.operands import TensorLike, as_tensor


def write(target: Tensor, values: Tensor, indices: Sequence[Tensor] = ()) -> None:
    """`target[*indices] = values`, for values that already have the right dtype and device."""
    current().write(target, values, indices)
    mark_written(target)


def move(target: Tensor, dtype: DType, device: Device) -> None:
    """Give `target` new memory of another dtype or on another device. It keeps its id."""
    if (dtype, device) != (target.dtype, target.device):
        host_only("moving or casting a module", "Call .to() or .astype() outside the function.")
        set_memory(target, array_of(Tensor(target, dtype, device)), device)
        note_change()


class ComputedName(str):
    """The name of a tensor that is computed anew whenever it is read, so that a write to it would be lost."""

    __slots__ = ()


def _values_for(target: Tensor, value: TensorLike) -> Tensor:
    if isinstance(name_of(owner_of(target)), ComputedName) and is_result(owner_of(target)):
        raise TapeError(
            f"{mention(target)} is computed from other parameters, so writing to it would not change the layer.",
            "Set the weight before it is normalised, or write to the parameters that it is computed from.",
        )
    if node_of(target) is not None or node_of(owner_of(target)) is not None:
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
    if mode.grad and target.requires_grad and node_of(target) is None:
        raise TapeError(
            f"Cannot change {mention(target)} in place while gradients are recorded.",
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
    if mode.grad and values.requires_grad:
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
        current().depends_on(target, is_result)
        is_parameter = target.requires_grad and node_of(target) is None
        becomes_mapped = is_mapped(result) and not is_mapped(target)
        if result.requires_grad or becomes_mapped or (is_result(target) and not is_parameter):
            return result
        if result.dtype.kind != target.dtype.kind:
            raise DTypeError(f"Cannot store {result.dtype} in a tensor of {target.dtype}.", "Write x = x + y.")
        return assign(target, result)

    return update


def write_all(pairs: Iterable[tuple[Tensor, Tensor]]) -> None:
    """Write each value into its target: all of them, or if Ctrl-C comes first none. No value may be a target."""
    to_the_end([partial(write, target, value) for target, value in pairs])


def to_the_end(steps: Iterable[Callable[[], object]]) -> None:
    """Take every step, and only then let an interruption through. Each must be safe to repeat."""
    pending = deque(steps)

    def work() -> None:
        while pending:
            pending[0]()
            pending.popleft()

    try:
        work()
    except BaseException:
        while pending:
            with suppress(KeyboardInterrupt):
                work()
        raise
