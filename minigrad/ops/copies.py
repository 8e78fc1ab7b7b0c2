"""Copying a tensor: unchanged, into another dtype, or onto another device. Gradients flow back through each copy.

`copy`, `astype`, `to` and `to_device` become methods of `Tensor`.
"""

from __future__ import annotations

from minigrad.core import (
    Device,
    DeviceLike,
    DType,
    DTypeLike,
    Primitive,
    Tensor,
    apply,
    as_dtype,
    define,
    float64,
    per_input,
    run_on,
)
from minigrad.core.arrays import convert, receive
from minigrad.core.recipes import set_recipe
from minigrad.ops import families
from minigrad.ops.unrounding import in_float64

# A copy whose option `dtype` is the result's dtype. Its derivative converts the gradient `g` back to the input's dtype.
COPY: Primitive = define(
    "copy",
    families.ELEMENTWISE,
    forward=convert,
    vjp=per_input(lambda g, out, x, dtype: cast(g, x.dtype)),
    reads_inputs=False,
    kernel="{0}",
)
# A copy whose option `device` is the result's device. Its derivative sends the gradient back to the input's device.
TRANSFER = define(
    "transfer",
    families.ELEMENTWISE,
    forward=lambda xp, x, device: run_on(device, receive, x),
    vjp=per_input(lambda g, out, x, device: to(g, x.device)),
    reads_inputs=False,
    batch=lambda batch, op, x, device: to(batch.stacked(x), device),
    kernel="{0}",
)


def copy(x: Tensor) -> Tensor:
    """Return a copy with memory of its own. Gradients flow through it, unlike through `detach`."""
    return apply(COPY, x, dtype=x.dtype)


def astype(x: Tensor, dtype: DTypeLike, *, copy: bool = True, device: DeviceLike | None = None) -> Tensor:
    """Return a copy of `x` in `dtype`, and on `device` if one is given. The gradient of `x` keeps the dtype of `x`.

    With `copy=False`, `x` itself is returned if it already has that dtype and is on that device.
    """
    dtype = as_dtype(dtype)
    # The user asks for this very dtype, so a copy in float32 keeps no recipe for float64.
    out = set_recipe(apply(COPY, x, dtype=dtype), None) if copy and x.dtype == dtype else cast(x, dtype)
    return out if device is None else to(out, device)


def cast(x: Tensor, dtype: DType) -> Tensor:
    """Return `x` in `dtype`. No copy is made if `x` has that dtype already."""
    if x.dtype == dtype:
        return x
    return in_float64(x) if dtype is float64 else apply(COPY, x, dtype=dtype)


def to(x: Tensor, device: DeviceLike) -> Tensor:
    """Return `x` itself if it is on `device`, and otherwise a copy there. The gradient is sent back to `x`'s device."""
    if device is x.device:
        return x
    target = Device(device)
    if target is x.device:
        return x
    out = apply(TRANSFER, x, device=target)
    out.device = target
    return out


def to_device(x: Tensor, device: DeviceLike, /, *, stream: None = None) -> Tensor:
    """Return `x.to(device)`. This is the array API standard's name for that method."""
    if stream is not None:
        raise ValueError("minigrad has no streams. Leave out stream=.")
    return to(x, device)
