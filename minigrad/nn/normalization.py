"""Normalisation layers. Weights start at 1 and biases at 0."""

from __future__ import annotations

from minigrad.autodiff.models import Parameter
from minigrad.core import DeviceLike, DTypeLike, Tensor, int64
from minigrad.core.errors import ShapeError
from minigrad.nn import functional as F
from minigrad.nn.functional.windows import require_images
from minigrad.nn.module import Module
from minigrad.ops.axes import ShapeLike, as_shape
from minigrad.ops.creation import ones, zeros
from minigrad.ops.operands import TensorLike, as_tensor, scalar

__all__ = ["BatchNorm1d", "BatchNorm2d", "GroupNorm", "InstanceNorm1d", "InstanceNorm2d", "LayerNorm", "RMSNorm"]


class _Affine(Module):
    def _make_weights(
        self, shape: ShapeLike, weight: bool, bias: bool, device: DeviceLike | None, dtype: DTypeLike | None
    ) -> None:
        self.weight = Parameter(ones(shape, dtype, device)) if weight else None
        self.bias = Parameter(zeros(shape, dtype, device)) if weight and bias else None


class LayerNorm(_Affine):
    """Normalises the last axes, which have `normalized_shape`. See `F.layer_norm`."""

    def __init__(
        self,
        normalized_shape: ShapeLike,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: DeviceLike | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        self.normalized_shape, self.eps = as_shape(normalized_shape), eps
        self._make_weights(normalized_shape, elementwise_affine, bias, device, dtype)

    def forward(self, x: TensorLike) -> Tensor:
        return F.layer_norm(x, self.normalized_shape, self.weight, self.bias, self.eps)


class RMSNorm(_Affine):
    """Divides the last axes by their root mean square. See `F.rms_norm`."""

    def __init__(
        self,
        normalized_shape: ShapeLike,
        eps: float | None = None,
        elementwise_affine: bool = True,
        device: DeviceLike | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        self.normalized_shape, self.eps = as_shape(normalized_shape), eps
        self._make_weights(normalized_shape, elementwise_affine, False, device, dtype)

    def forward(self, x: TensorLike) -> Tensor:
        return F.rms_norm(x, self.normalized_shape, self.weight, self.eps)


class GroupNorm(_Affine):
    """Normalises each example within groups of channels. See `F.group_norm`."""

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        device: DeviceLike | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        if num_groups < 1 or num_channels % num_groups:
            raise ShapeError(
                f"GroupNorm cannot split {num_channels} channels into {num_groups} groups.",
                "Choose a num_groups that divides them.",
            )
        self.num_groups, self.num_channels, self.eps = num_groups, num_channels, eps
        self._make_weights(num_channels, affine, True, device, dtype)

    def forward(self, x: TensorLike) -> Tensor:
        return F.group_norm(x, self.num_groups, self.weight, self.bias, self.eps)


class _RunningNorm(_Affine):
    running_mean: Tensor | None
    running_var: Tensor | None
    num_batches_tracked: Tensor | None

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: DeviceLike | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        if momentum is not None and not 0 <= momentum <= 1:
            raise ValueError(f"momentum is the new batch's share, between 0 and 1, but got {momentum}.")
        self.num_features, self.eps, self.momentum = num_features, eps, momentum
        self._make_weights(num_features, affine, True, device, dtype)
        statistics = {
            "running_mean": zeros(num_features, dtype, device),
            "running_var": ones(num_features, dtype, device),
            "num_batches_tracked": zeros((), int64, device),
        }
        for name, tensor in statistics.items():
            self.register_buffer(name, tensor if track_running_stats else None)


class _BatchNorm(_RunningNorm):
    _ranks: tuple[int, ...]

    def forward(self, x: TensorLike) -> Tensor:
        shape, seen = as_tensor(x).shape, self.num_batches_tracked
        if len(shape) not in self._ranks or shape[1] != self.num_features:
            raise ShapeError(
                f"{type(self).__name__}({self.num_features}) needs {' or '.join(map(str, self._ranks))} axes, with "
                f"{self.num_features} channels in axis 1, but got shape {shape}."
            )
        # With no momentum, the running statistics are plain means over all the batches.
        share = self.momentum if self.momentum is not None else 0.0 if seen is None else 1 / scalar(seen + 1)
        training = self.training or seen is None
        out = F.batch_norm(x, self.running_mean, self.running_var, self.weight, self.bias, training, share, self.eps)
        if self.training and seen is not None:
            seen.assign(seen + 1)
        return out


class BatchNorm1d(_BatchNorm):
    """Normalises each feature of `(batch, features)` or `(batch, features, length)`. See `F.batch_norm`."""

    _ranks = (2, 3)


class BatchNorm2d(_BatchNorm):
    """Normalises each channel of `(batch, channels, height, width)`. See `F.batch_norm`."""

    _ranks = (4,)


class _InstanceNorm(_RunningNorm):
    _axes: int

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = False,
        track_running_stats: bool = False,
        device: DeviceLike | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        if momentum is None and track_running_stats:
            raise ValueError(f"{type(self).__name__} counts no batches, so to track statistics it needs a momentum.")
        super().__init__(num_features, eps, momentum, affine, track_running_stats, device, dtype)

    def forward(self, x: TensorLike) -> Tensor:
        like = self.running_mean if self.weight is None else self.weight
        x = as_tensor(x) if like is None else as_tensor(x, like.dtype, like.device)
        require_images(type(self).__name__, x, self._axes)
        axis = x.ndim - self._axes - 1
        if x.shape[axis] != self.num_features:
            raise ShapeError(
                f"{type(self).__name__} needs {self.num_features} channels in axis {axis}, but got shape {x.shape}."
            )
        state = (self.running_mean, self.running_var, self.weight, self.bias)
        measures = self.training or self.running_mean is None
        out = F.instance_norm(x if axis else x[None], *state, measures, self.momentum or 0.0, self.eps)
        return out if axis else out[0]


class InstanceNorm1d(_InstanceNorm):
    """Normalises each channel of each example in `(batch, channels, length)`. See `F.instance_norm`."""

    _axes = 1


class InstanceNorm2d(_InstanceNorm):
    """Normalises each channel of each image in `(batch, channels, height, width)`. See `F.instance_norm`."""

    _axes = 2
