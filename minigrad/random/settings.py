"""The first and last stages of every draw in this package: checking its parameters, and making its result."""

from __future__ import annotations

import sys

from minigrad.core import Device, Tensor, mode, using
from minigrad.core.dtypes import DType, DTypeLike, as_dtype, float64, get_default_dtype
from minigrad.core.errors import DTypeError, ShapeError
from minigrad.ops import views
from minigrad.ops.axes import ShapeLike, as_shape
from minigrad.ops.elementwise import broadcast_shapes
from minigrad.ops.failures import in_range_or_nan, nan_where
from minigrad.ops.logic import isnan
from minigrad.ops.operands import TensorLike, as_tensor

# The smallest normal double above 0, and the largest finite double. Range checks include their ends, so these two
# express "positive" and "finite".
SMALLEST_POSITIVE, LARGEST = sys.float_info.min, sys.float_info.max


def shape_for(name: str, shape: ShapeLike | None, *parameters: TensorLike) -> tuple[int, ...]:
    """Return the shape of a draw: `shape` if it is given, and otherwise the shape that the parameters broadcast to."""
    return broadcast_shapes(name, *(as_tensor(x).shape for x in parameters)) if shape is None else as_shape(shape)


def float_dtype(dtype: DTypeLike | None) -> DType:
    """Return the dtype of a continuous draw, which must be a float."""
    dtype = get_default_dtype() if dtype is None else as_dtype(dtype)
    if dtype.kind != "f":
        raise DTypeError(f"This draw gives floats, not {dtype}.", "For whole numbers, use mg.random.integers.")
    return dtype


def checked_parameter(
    name: str, value: TensorLike, shape: tuple[int, ...], device: Device, low: float, high: float, requirement: str
) -> Tensor:
    """Return the distribution's parameter `name` as doubles on `device`.

    Raise unless it broadcasts to the draw's `shape` and lies from `low` to `high`, both included. `requirement` states
    that range in words, for the error message. Inside `mg.nan_on_failure()`, a value out of range becomes NaN instead.
    """
    tensor = as_tensor(value, float64, device)
    if not views.broadcasts_to(tensor.shape, shape):
        raise ShapeError(f"{name} has shape {tensor.shape}, which does not broadcast to {shape}.")
    return in_range_or_nan(tensor, low, high, lambda bad: ValueError(f"{name} must be {requirement}, but got {bad}."))


def nan_only_in(dtype: DType) -> using:
    """Return a `with` block in which a failure raises an error unless `dtype` is a float. Integers have no NaN."""
    return using(nan_on_failure=mode.nan_on_failure and dtype.kind == "f")


def with_failures_of(parameter: Tensor, draw: Tensor) -> Tensor:
    """Return `draw`, with NaN wherever its parameter has failed. A sampler that compares numbers loses the NaN."""
    if mode.nan_on_failure and draw.dtype.kind == "f":
        return nan_where(views.broadcast_to(isnan(parameter), draw.shape), draw)
    return draw


def as_result(draw: Tensor, dtype: DType, requires_grad: bool) -> Tensor:
    """Return `draw` in `dtype`, as the tensor that the user gets.

    If the distribution's parameters need gradients, the result stays on the tape and passes gradients on to them.
    Otherwise it is a new leaf, which needs a gradient only if `requires_grad` is true.
    """
    return draw.astype(dtype) if draw.requires_grad else Tensor(draw, dtype, requires_grad=requires_grad)
