"""Copies of a tensor: as it is, in another dtype, or on another device."""

from __future__ import annotations

from minigrad.core import Device, DeviceLike, DType, DTypeLike, Primitive, Tensor, apply, as_dtype, define, each, run_on
from minigrad.core.arrays import convert, receive
from minigrad.ops import families

COPY: Primitive = define(
    "copy",
    families.ELEMENTWISE,
    forward=convert,
    vjp=each(lambda g, out, x, dtype: cast(g, x.dtype)),
    reads_inputs=False,
    kernel="{0}",
)
TRANSFER = define(
    "transfer",
    families.ELEMENTWISE,
    forward=lambda xp, x, device: run_on(device, receive, x),
    vjp=each(lambda g, out, x, device: to(g, x.device)),
    reads_inputs=False,
    batch=lambda batch, op, x, device: to(batch.stacked(x), device),
    kernel="{0}",
)


def copy(x: Tensor) -> Tensor:
    """A copy that stays on the tape."""
    return apply(COPY, x, dtype=x.dtype)


def astype(x: Tensor, dtype: DTypeLike, *, copy: bool = True, device: DeviceLike | None = None) -> Tensor:
    """A copy in `dtype`, unless `copy` is off and nothing changes. The gradient comes back in the dtype of `x`."""
    out = apply(COPY, x, dtype=as_dtype(dtype)) if copy else cast(x, as_dtype(dtype))
    return out if device is None else to(out, device)


def cast(x: Tensor, dtype: DType) -> Tensor:
    """As `astype`, but with no copy where the dtype is right already."""
    return x if x.dtype == dtype else apply(COPY, x, dtype=dtype)


def to(x: Tensor, device: DeviceLike) -> Tensor:
    """`x` itself if it is on `device`, else a copy there. The gradient travels back."""
    if device is x.device or (target := Device(device)) is x.device:
        return x
    out = apply(TRANSFER, x, device=target)
    out.device = target
    return out


def to_device(x: Tensor, device: DeviceLike, /, *, stream: None = None) -> Tensor:
    """`x.to(device)`, as the array API standard spells it."""
    if stream is not None:
        raise ValueError("minigrad has no streams. Leave out stream=.")
    return to(x, device)
