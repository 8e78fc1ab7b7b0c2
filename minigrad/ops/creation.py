"""Making tensors, either from data (`tensor`, `asarray`, `array`) or from a shape (`zeros`, `arange`, `eye`, ...).

Most of these functions take a `dtype`, a `device` and `requires_grad`, which mean what they do in `tensor`. A *leaf* is
a tensor with no history on the tape: gradients can be computed for it, but do not flow back through it.
"""

from __future__ import annotations

import numpy as np

from minigrad.core import Device, DeviceLike, DTypeLike, Tensor, as_dtype, mode
from minigrad.core.dtypes import get_default_dtype
from minigrad.core.errors import ComplexOperandError, TapeError
from minigrad.core.recipes import set_recipe
from minigrad.core.slots import set_result
from minigrad.ops import copies
from minigrad.ops.axes import ShapeLike
from minigrad.ops.complex_operands import on_complex
from minigrad.ops.operands import TensorLike, as_tensor, from_data, holds_tensors
from minigrad.ops.views import broadcast_to

__all__ = ["arange", "eye", "from_dlpack", "full", "full_like", "linspace", "ones", "ones_like", "tensor"]
__all__ += ["array", "asarray", "astype", "empty", "empty_like", "zeros", "zeros_like"]


def tensor(
    data: TensorLike, dtype: DTypeLike | None = None, device: DeviceLike | None = None, requires_grad: bool = False
) -> Tensor:
    """Return a new tensor that holds a copy of `data`. It is a leaf, so no gradient flows back to `data`.

    Args:
        data: A number, a nested list of numbers, a NumPy array or a tensor.
        dtype: The type of the elements. By default, Python floats give `mg.get_default_dtype()`, Python ints give
            int64, and an array or a tensor keeps its dtype.
        device: Where the tensor is stored, such as "cpu" or "cuda". By default it is where `data` is.
        requires_grad: Whether `backward` should compute a gradient for this tensor.

    Examples:
        >>> mg.tensor([[1, 2], [3, 4]], dtype="float64")
        tensor([[1., 2.],
                [3., 4.]], dtype=float64)
    """
    return Tensor(data, dtype, device, requires_grad)


def asarray(
    obj: TensorLike, dtype: DTypeLike | None = None, *, device: DeviceLike | None = None, copy: bool | None = None
) -> Tensor:
    """Return `obj` as a tensor, copying it only if necessary. Gradients flow back to `obj`, unlike with `mg.tensor`.

    A tensor that already has the right dtype and device is returned as it is. With `copy=True` a copy is always made,
    and with `copy=False` it is an error if a copy is needed. Complex data gives a complex value: see `mg.complex`.
    """
    try:
        out = as_tensor(obj, None if dtype is None else as_dtype(dtype), Device(device) if device else None)
    except ComplexOperandError:
        return on_complex("asarray", obj, dtype, device=device, copy=copy)
    out = copies.to(out, device or out.device)
    if out is obj and not copy:
        return out
    if copy is False:
        raise ValueError("Only a tensor of the right dtype and device needs no copy. Leave out copy=False.")
    out = copies.copy(out) if out is obj else out
    if dtype is not None or not holds_tensors(obj):
        set_recipe(out, None)  # the user has asked for these very values, as with `mg.tensor`
    # `x += y` writes in place only if `x` is not marked as the result of an op (see `writes.augmented`). So the copy
    # gets that mark only if it needs a gradient.
    return set_result(out, out.requires_grad)


def array(
    object: TensorLike,
    dtype: DTypeLike | None = None,
    *,
    device: DeviceLike | None = None,
    copy: bool | None = True,
    requires_grad: bool = False,
) -> Tensor:
    """Return a tensor with a copy of `object`, which may be a nested list that holds tensors.

    Unlike with `mg.tensor`, gradients flow back to those tensors, so a matrix can be written out entry by entry. With
    `requires_grad=True` the result is a new leaf instead. `copy` is as for `mg.asarray`.

    Examples:
        >>> t = mg.tensor(2.0, requires_grad=True)
        >>> mg.array([[t, 1], [0, t * t]]).sum().backward()[t]
        tensor(5.)
    """
    return Tensor(object, dtype, device, True) if requires_grad else asarray(object, dtype, device=device, copy=copy)


def astype(x: TensorLike, dtype: DTypeLike, *, copy: bool = True, device: DeviceLike | None = None) -> Tensor:
    """Return a copy of `x` in `dtype`. With `copy=False`, a tensor that needs no change is returned as it is."""
    return asarray(x, as_dtype(dtype), device=device, copy=copy or None)


def full(
    shape: ShapeLike,
    fill_value: TensorLike,
    dtype: DTypeLike | None = None,
    device: DeviceLike | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """Return a tensor of `shape` filled with `fill_value`. By default it has the dtype that `mg.tensor` would give."""
    if mode.grad and isinstance(fill_value, Tensor) and fill_value.requires_grad:
        raise TapeError("full would lose the gradient of its fill value.", "Use mg.broadcast_to(value, shape).")
    convert = as_tensor if isinstance(fill_value, Tensor) else from_data
    value = convert(fill_value, None if dtype is None else as_dtype(dtype), Device(device) if device else None)
    return Tensor(broadcast_to(value, shape), device=device, requires_grad=requires_grad)


def _dtype_or_default(dtype: DTypeLike | None) -> DTypeLike:
    """Return `dtype`, or the default if it is None. An int means that the user wrote `zeros(2, 3)`, as in PyTorch."""
    if isinstance(dtype, int):
        raise TypeError("The shape is one argument, as in NumPy: write zeros((2, 3)), not zeros(2, 3).")
    return get_default_dtype() if dtype is None else dtype


def zeros(
    shape: ShapeLike, dtype: DTypeLike | None = None, device: DeviceLike | None = None, requires_grad: bool = False
) -> Tensor:
    """Return a tensor of zeros in the default dtype. The shape is one argument, as in `mg.zeros((2, 3))`."""
    return full(shape, 0, _dtype_or_default(dtype), device, requires_grad)


def ones(
    shape: ShapeLike, dtype: DTypeLike | None = None, device: DeviceLike | None = None, requires_grad: bool = False
) -> Tensor:
    """Return a tensor of ones in the default dtype. The shape is one argument, as in `mg.ones((2, 3))`."""
    return full(shape, 1, _dtype_or_default(dtype), device, requires_grad)


def full_like(
    a: TensorLike,
    fill_value: TensorLike,
    dtype: DTypeLike | None = None,
    device: DeviceLike | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """Return a tensor filled with `fill_value` that has the shape of `a`, and by default its dtype and device."""
    a = as_tensor(a)
    return full(a.shape, fill_value, a.dtype if dtype is None else dtype, device or a.device, requires_grad)


def zeros_like(
    a: TensorLike, dtype: DTypeLike | None = None, device: DeviceLike | None = None, requires_grad: bool = False
) -> Tensor:
    """Return a tensor of zeros that has the shape of `a`, and by default its dtype and device."""
    return full_like(a, 0, dtype, device, requires_grad)


def ones_like(
    a: TensorLike, dtype: DTypeLike | None = None, device: DeviceLike | None = None, requires_grad: bool = False
) -> Tensor:
    """Return a tensor of ones that has the shape of `a`, and by default its dtype and device."""
    return full_like(a, 1, dtype, device, requires_grad)


def empty(
    shape: ShapeLike, dtype: DTypeLike | None = None, device: DeviceLike | None = None, requires_grad: bool = False
) -> Tensor:
    """Return a tensor that is meant to be filled in. Unlike NumPy's, it holds zeros, so that runs are repeatable."""
    return zeros(shape, dtype, device, requires_grad)


def empty_like(
    prototype: TensorLike, dtype: DTypeLike | None = None, device: DeviceLike | None = None, requires_grad: bool = False
) -> Tensor:
    """Return a tensor that is meant to be filled in. It holds zeros, exactly as from `mg.zeros_like(prototype)`."""
    return zeros_like(prototype, dtype, device, requires_grad)


def arange(
    start: float,
    stop: float | None = None,
    step: float = 1,
    dtype: DTypeLike | None = None,
    device: DeviceLike | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """Return the values from `start` up to but not including `stop`, `step` apart. `arange(n)` counts from 0 to n - 1.

    By default the dtype is int64 if the arguments are all integers, and otherwise `mg.get_default_dtype()`.

    Examples:
        >>> mg.arange(1, 7, 2)
        tensor([1, 3, 5])
    """
    if step == 0:
        raise ValueError("arange needs a step that is not 0.")
    values = np.arange(0, start, step) if stop is None else np.arange(start, stop, step)
    if values.dtype.kind == "i":
        values = values.astype("int64", copy=False)  # in a browser, NumPy gives int32
    return Tensor(values, _dtype_or_default(dtype) if values.dtype.kind == "f" else dtype, device, requires_grad)


def linspace(
    start: float,
    stop: float,
    num: int = 50,
    endpoint: bool = True,
    dtype: DTypeLike | None = None,
    device: DeviceLike | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """Return `num` evenly spaced values from `start` to `stop`. With `endpoint=False` they stop one step short.

    Examples:
        >>> mg.linspace(0, 1, 3)
        tensor([0. , 0.5, 1. ])
    """
    if np.iscomplexobj(np.asarray(start) + np.asarray(stop)):
        raise ComplexOperandError("linspace takes real ends.", "Write start + (stop - start) * mg.linspace(0, 1, num).")
    values = np.linspace(np.asarray(start), np.asarray(stop), num, endpoint, dtype=as_dtype(_dtype_or_default(dtype)))
    return Tensor(values, None, device, requires_grad)


def eye(
    N: int,
    M: int | None = None,
    k: int = 0,
    dtype: DTypeLike | None = None,
    device: DeviceLike | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """Return an `N` by `M` matrix with ones on one diagonal and zeros elsewhere. By default it is the identity.

    `M` defaults to `N`. `k` chooses the diagonal: 0 is the main one, 1 is just above it, and -1 is just below it.
    """
    return Tensor(np.eye(N, M, k, dtype=bool), _dtype_or_default(dtype), device, requires_grad)


def from_dlpack(x: object, /, *, device: DeviceLike | None = None, copy: bool | None = None) -> Tensor:
    """Return a copy of an array from another library that supports DLPack, such as a PyTorch tensor or a JAX array."""
    if not hasattr(x, "__dlpack__"):
        raise TypeError(f"A {type(x).__name__} does not support DLPack. Use mg.tensor.")
    if copy is False:
        raise BufferError("A tensor never shares its memory. Leave out copy=False.")
    if isinstance(x, Tensor):
        device = device or x.device
    return Tensor(x if hasattr(x, "__cuda_array_interface__") else np.from_dlpack(x), device=device)  # type: ignore[arg-type]
