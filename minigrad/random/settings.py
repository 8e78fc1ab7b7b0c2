"""What all draws share: checking their parameters, and making the result."""

from __future__ import annotations

import sys

from minigrad.core import Device, Tensor
from minigrad.core.dtypes import DType, DTypeLike, as_dtype, float32, float64
from minigrad.core.errors import DTypeError, ShapeError
from minigrad.ops import views
from minigrad.ops.axes import ShapeLike, as_shape
from minigrad.ops.checks import check_range
from minigrad.ops.elementwise import broadcast_shapes
from minigrad.ops.operands import TensorLike, as_tensor

SMALLEST, LARGEST = sys.float_info.min, sys.float_info.max


def shape_for(name: str, shape: ShapeLike | None, *parameters: TensorLike) -> tuple[int, ...]:
    """`shape`, or else the one that the parameters broadcast to."""
    return broadcast_shapes(name, *(as_tensor(x).shape for x in parameters)) if shape is None else as_shape(shape)


def float_dtype(dtype: DTypeLike | None) -> DType:
    dtype = float32 if dtype is None else as_dtype(dtype)
    if dtype.kind != "f":
        raise DTypeError(f"This draw gives floats, not {dtype}.", "For whole numbers, use mg.random.integers.")
    return dtype


def setting(
    name: str, value: TensorLike, shape: tuple[int, ...], device: Device, low: float, high: float, rule: str
) -> Tensor:
    """A distribution's parameter, checked and in doubles."""
    tensor = as_tensor(value, float64, device)
    if not views.broadcasts_to(tensor.shape, shape):
        raise ShapeError(f"{name} has shape {tensor.shape}, which does not broadcast to {shape}.")
    return check_range(tensor, low, high, lambda bad: ValueError(f"{name} must be {rule}, but got {bad}."))


def finish(draw: Tensor, dtype: DType, requires_grad: bool) -> Tensor:
    """A leaf, unless the distribution's parameters need gradients: then the draw passes them on."""
    return draw.astype(dtype) if draw.requires_grad else Tensor(draw, dtype, requires_grad=requires_grad)
