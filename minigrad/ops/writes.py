"""Changing a tensor in place: `x[key] = value`, `x.assign(value)`, and `+=` and its relatives.

Writes are dangerous to autodiff. The tape does not copy the inputs of an op, but refers to them, and the backward pass
reads them later. If an input has been overwritten in between, its value is *stale*, and the gradient would be wrong. So
every write is stamped with the time, by the same counter that gives tensors their ids. The backward pass raises an
error if it needs an input that was written after the op ran:

>>> w = mg.tensor(3.0, requires_grad=True)
>>> loss = w * w
>>> _ = w.assign(5.0)
>>> loss.backward()  # doctest: +IGNORE_EXCEPTION_DETAIL
Traceback (most recent call last):
TapeError: ...

A write is not itself recorded on the tape, so the functions here refuse any write through which a gradient would have
to flow. `x.at[key].set(value)`, in `at.py`, is the differentiable alternative.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial

from minigrad.core import Device, DType, Tensor, current, mode, no_grad, note_change, refuse_while_tracing
from minigrad.core.errors import DeviceError, DTypeError, ShapeError, TapeError
from minigrad.core.slots import (
    array_of,
    describe_tensor,
    is_mapped,
    is_result,
    mark_written,
    name_of,
    node_of,
    owner_of,
    set_memory,
)
from minigrad.ops import indexing, logic, views
from minigrad.ops.axes import Index
from minigrad.ops.operands import TensorLike, as_tensor


def write(target: Tensor, values: Tensor, indices: Sequence[Tensor] = ()) -> None:
    """Do `target[*indices] = values` and stamp the time. The caller must see to the dtype and device of the values.

    The write goes through the current interpreter, so that a running `mg.jit`, `mg.vmap` or `Undo` sees it.
    """
    current().write(target, values, indices)
    mark_written(target)


def move(target: Tensor, dtype: DType, device: Device) -> None:
    """Give `target` new memory, in another dtype or on another device. It stays the same object, with the same id."""
    if (dtype, device) != (target.dtype, target.device):
        refuse_while_tracing("moving or casting a module", "Call .to() or .astype() outside the function.")
        set_memory(target, array_of(Tensor(target, dtype, device)), device)
        note_change()


class ComputedName(str):
    """Marks, by the type of its name, a tensor that is computed anew whenever it is read, such as a normalised weight.

    A write to such a tensor would be lost, so it is refused.
    """

    __slots__ = ()


def _values_for(target: Tensor, value: TensorLike) -> Tensor:
    """Return `value` as a tensor to write into `target`, after checking that `target` may be written at all."""
    if isinstance(name_of(owner_of(target)), ComputedName) and is_result(owner_of(target)):
        raise TapeError(
            f"{describe_tensor(target)} is computed from other parameters, so writing to it would not change the "
            f"layer.",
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


def _refuse_parameter_in_grad_mode(target: Tensor) -> None:
    """Raise an error if `target` is a leaf that requires a gradient, and gradients are being recorded."""
    if mode.grad and target.requires_grad and node_of(target) is None:
        raise TapeError(
            f"Cannot change {describe_tensor(target)} in place while gradients are recorded.",
            "Do it under `with mg.no_grad():`, or use .assign(value).",
        )


def assign(target: Tensor, value: TensorLike) -> Tensor:
    """Overwrite the values of a leaf in place, and return that same tensor.

    `value` must have the tensor's shape, or be a single number, and no gradient flows back to it. Unlike
    `x[...] = value`, this works on a parameter without `mg.no_grad`. The tensor keeps its id, so gradients and
    optimizers still find it.

    Examples:
        >>> mg.zeros(2).assign([1, 2])
        tensor([1., 2.])
    """
    with no_grad():
        values = _values_for(target, value)
    if values.ndim and values.shape != target.shape:
        raise ShapeError(f"Cannot assign values of shape {values.shape} to a tensor of shape {target.shape}.")
    write(target, values)
    return target


def setitem(target: Tensor, key: Index, value: TensorLike) -> None:
    """Do `target[key] = value`, with NumPy's indexing and broadcasting."""
    _refuse_parameter_in_grad_mode(target)
    values = _values_for(target, value)
    if mode.grad and values.requires_grad:
        raise TapeError(
            "`x[i] = v` would lose the gradient of v.", "Write x = x.at[i].set(v), or build x with mg.stack."
        )
    with no_grad():
        # One value under a mask needs only `where`. No shape then depends on the mask, so the write can be compiled.
        mask = None if values.ndim else indexing.as_mask(target, key)
        if mask is not None:
            write(target, logic.where(mask, values, target))
            return
        selection = indexing.select(target, key)
        shape = selection.shape
        # As in NumPy, the values may have extra leading axes of size 1.
        while values.ndim > len(shape) and values.shape[0] == 1:
            values = views.squeeze(values, 0)
        write(selection.view, selection.to_front(views.broadcast_to(values, shape)), selection.indices)


def augmented(op: Callable[[TensorLike, TensorLike], Tensor]) -> Callable[[Tensor, TensorLike], Tensor]:
    """Return the method for an operator such as `+=`, given the `op` that it applies, such as `add`.

    `x += y` writes in place if `x` was made from data, for example by `mg.zeros`. But it means `x = x + y`, and leaves
    the old tensor unchanged, if `x` is the result of an op or if the sum needs a gradient. So `total += loss` is
    differentiable.
    """

    def update(target: Tensor, other: TensorLike) -> Tensor:
        _refuse_parameter_in_grad_mode(target)
        result = op(target, other)
        if type(result) is not Tensor:  # it is a complex value
            raise DTypeError(f"Cannot store {result.dtype} in a tensor of {target.dtype}.", "Write x = x + y.")
        # Tell `mg.jit` that its trace is valid only while `target` is the same kind of tensor: a result, or made from
        # data.
        current().depends_on(target, is_result)
        is_parameter = target.requires_grad and node_of(target) is None
        # Under `mg.vmap`, a tensor that all the examples share has no room for a different result for each.
        becomes_mapped = is_mapped(result) and not is_mapped(target)
        if result.requires_grad or becomes_mapped or (is_result(target) and not is_parameter):
            return result
        if result.dtype.kind != target.dtype.kind:
            raise DTypeError(f"Cannot store {result.dtype} in a tensor of {target.dtype}.", "Write x = x + y.")
        return assign(target, result)

    return update


def write_all(pairs: Iterable[tuple[Tensor, Tensor]]) -> None:
    """Write each `(target, value)` pair, so that Ctrl-C leaves either all of them written or none.

    No value may also be one of the targets.
    """
    run_uninterrupted([partial(write, target, value) for target, value in pairs])


def run_uninterrupted(actions: Iterable[Callable[[], object]]) -> None:
    """Call every one of `actions`, in order, and hold back any interruption, such as Ctrl-C, until all have run.

    An action that was interrupted is called again, so each must be safe to repeat.
    """
    pending = deque(actions)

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
