"""Making tensors, from data or from a shape, in a given `dtype` and on a given `device`."""

from __future__ import annotations

import numpy as np

from minigrad.core import Device, DeviceLike, DTypeLike, Tensor, as_dtype, float32, mode
from minigrad.core.errors import TapeError
from minigrad.core.slots import set_result
from minigrad.ops import copies
from minigrad.ops.axes import ShapeLike
from minigrad.ops.operands import TensorLike, as_tensor
from minigrad.ops.views import broadcast_to

__all__ = ["arange", "eye", "from_dlpack", "full", "full_like", "linspace", "ones", "ones_like", "tensor"]
__all__ += ["array", "asarray", "astype", "empty", "empty_like", "zeros", "zeros_like"]


def tensor(
    data: TensorLike, dtype: DTypeLike | None = None, device: DeviceLike | None = None, requires_grad: bool = False
) -> Tensor:
    """A new leaf with a copy of `data`. Python floats give float32, ints int64; arrays keep their dtype.

    >>> mg.tensor([[1, 2], [3, 4]], dtype="float64")
    tensor([[1., 2.],
            [3., 4.]], dtype=float64)
    """
    return Tensor(data, dtype, device, requires_grad)


def asarray(
    obj: TensorLike, dtype: DTypeLike | None = None, *, device: DeviceLike | None = None, copy: bool | None = None
) -> Tensor:
    """`obj` as a tensor, which stays on the tape. A tensor that already fits is returned as it is, unless `copy`."""
    out = as_tensor(obj, None if dtype is None else as_dtype(dtype), Device(device) if device else None)
    out = copies.to(out, device or out.device)
    if out is obj and not copy:
        return out
    if copy is False:
        raise ValueError("Only a tensor of the right dtype and device needs no copy. Leave out copy=False.")
    out = copies.copy(out) if out is obj else out
    return set_result(out, out.requires_grad)


def array(
    object: TensorLike,
    dtype: DTypeLike | None = None,
    *,
    device: DeviceLike | None = None,
    copy: bool | None = True,
    requires_grad: bool = False,
) -> Tensor:
    """A copy of `object`. Unlike `mg.tensor` it stays on the tape, so a matrix can be written out from tensors.

    With `requires_grad` it is a new leaf.

    >>> t = mg.tensor(2.0, requires_grad=True)
    >>> mg.array([[t, 1], [0, t * t]]).sum().backward()[t]
    tensor(5.)
    """
    return Tensor(object, dtype, device, True) if requires_grad else asarray(object, dtype, device=device, copy=copy)


def astype(x: TensorLike, dtype: DTypeLike, *, copy: bool = True, device: DeviceLike | None = None) -> Tensor:
    """`x.astype(dtype)`."""
    return asarray(x, as_dtype(dtype), device=device, copy=copy or None)


def full(
    shape: ShapeLike,
    fill_value: TensorLike,
    dtype: DTypeLike | None = None,
    device: DeviceLike | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """A tensor filled with `fill_value`."""
    if mode.grad and isinstance(fill_value, Tensor) and fill_value.requires_grad:
        raise TapeError("full would lose the gradient of its fill value.", "Use mg.broadcast_to(value, shape).")
    value = as_tensor(fill_value, None if dtype is None else as_dtype(dtype), Device(device) if device else None)
    return Tensor(broadcast_to(value, shape), device=device, requires_grad=requires_grad)


def _float_unless(dtype: DTypeLike | None) -> DTypeLike:
    if isinstance(dtype, int):
        raise TypeError("The shape is one argument, as in NumPy: write zeros((2, 3)), not zeros(2, 3).")
    return float32 if dtype is None else dtype


def zeros(
    shape: ShapeLike, dtype: DTypeLike | None = None, device: DeviceLike | None = None, requires_grad: bool = False
) -> Tensor:
    """A tensor of zeros, in float32 by default."""
    return full(shape, 0, _float_unless(dtype), device, requires_grad)


def ones(
    shape: ShapeLike, dtype: DTypeLike | None = None, device: DeviceLike | None = None, requires_grad: bool = False
) -> Tensor:
    """A tensor of ones, in float32 by default."""
    return full(shape, 1, _float_unless(dtype), device, requires_grad)


def full_like(
    a: TensorLike,
    fill_value: TensorLike,
    dtype: DTypeLike | None = None,
    device: DeviceLike | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """`fill_value` in the shape of `a`, and by default in its dtype and on its device."""
    a = as_tensor(a)
    return full(a.shape, fill_value, a.dtype if dtype is None else dtype, device or a.device, requires_grad)


def zeros_like(
    a: TensorLike, dtype: DTypeLike | None = None, device: DeviceLike | None = None, requires_grad: bool = False
) -> Tensor:
    """Zeros in the shape of `a`, and by default in its dtype and on its device."""
    return full_like(a, 0, dtype, device, requires_grad)


def ones_like(
    a: TensorLike, dtype: DTypeLike | None = None, device: DeviceLike | None = None, requires_grad: bool = False
) -> Tensor:
    """Ones in the shape of `a`, and by default in its dtype and on its device."""
    return full_like(a, 1, dtype, device, requires_grad)


def empty(
    shape: ShapeLike, dtype: DTypeLike | None = None, device: DeviceLike | None = None, requires_grad: bool = False
) -> Tensor:
    """A tensor to fill in. It holds zeros, so that a run repeats."""
    return zeros(shape, dtype, device, requires_grad)


def empty_like(
    prototype: TensorLike, dtype: DTypeLike | None = None, device: DeviceLike | None = None, requires_grad: bool = False
) -> Tensor:
    """A tensor to fill in, as `zeros_like` makes it."""
    return zeros_like(prototype, dtype, device, requires_grad)


def arange(
    start: float,
    stop: float | None = None,
    step: float = 1,
    dtype: DTypeLike | None = None,
    device: DeviceLike | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """Evenly spaced values that stop short of `stop`: int64 for integer arguments, else float32."""
    if step == 0:
        raise ValueError("arange needs a step that is not 0.")
    values = np.arange(0, start, step) if stop is None else np.arange(start, stop, step)
    if values.dtype.kind == "i":
        values = values.astype("int64", copy=False)  # in a browser, NumPy gives int32
    return Tensor(values, _float_unless(dtype) if values.dtype.kind == "f" else dtype, device, requires_grad)


def linspace(
    start: float,
    stop: float,
    num: int = 50,
    endpoint: bool = True,
    dtype: DTypeLike | None = None,
    device: DeviceLike | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """`num` evenly spaced values from `start` to `stop`."""
    values = np.linspace(np.asarray(start), np.asarray(stop), num, endpoint, dtype=as_dtype(_float_unless(dtype)))
    return Tensor(values, None, device, requires_grad)


def eye(
    N: int,
    M: int | None = None,
    k: int = 0,
    dtype: DTypeLike | None = None,
    device: DeviceLike | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """An `N` by `M` matrix with ones on diagonal `k`."""
    return Tensor(np.eye(N, M, k, dtype=bool), _float_unless(dtype), device, requires_grad)


def from_dlpack(x: object, /, *, device: DeviceLike | None = None, copy: bool | None = None) -> Tensor:
    """A copy of another library's array, such as a PyTorch tensor or a JAX array."""
    if not hasattr(x, "__dlpack__"):
        raise TypeError(f"A {type(x).__name__} does not support DLPack. Use mg.tensor.")
    if copy is False:
        raise BufferError("A tensor never shares its memory. Leave out copy=False.")
    if isinstance(x, Tensor):
        device = device or x.device
    return Tensor(x if hasattr(x, "__cuda_array_interface__") else np.from_dlpack(x), device=device)  # type: ignore[arg-type]
