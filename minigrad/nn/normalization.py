"""Normalisation layers, which rescale activations so that their size stays steady during training.

All but `RMSNorm` subtract a mean and divide by a standard deviation. They differ in which values share those
statistics. For images of shape `(batch, channels, height, width)`:

- `BatchNorm2d` takes them over the batch and the pixels, for each channel.
- `InstanceNorm2d` takes them over the pixels, for each example and channel.
- `GroupNorm` takes them over the pixels and a group of channels, for each example and group.
- `LayerNorm` takes them over the last axes, for each index of the axes before those.

A layer is called affine if it then multiplies by a learnt weight, which starts at 1, and adds a learnt bias, which
starts at 0. The computation is in `functional/normalization.py`.
"""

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
    """The base of all the normalisation layers, which makes their optional weight and bias."""

    def _make_weights(
        self, shape: ShapeLike, has_weight: bool, has_bias: bool, device: DeviceLike | None, dtype: DTypeLike | None
    ) -> None:
        """Set `weight` and `bias`, each to a parameter or to `None`. A layer with no weight has no bias either."""
        self.weight = Parameter(ones(shape, dtype, device)) if has_weight else None
        self.bias = Parameter(zeros(shape, dtype, device)) if has_weight and has_bias else None


class LayerNorm(_Affine):
    r"""Layer normalisation, which gives the features of each example a mean of 0 and a variance of 1.

    With $x_1, \ldots, x_n$ the values in the last axes, and a learnt scale $\gamma$ and shift $\beta$ for each of them:

    $$
    y_i = \frac{x_i - \mu}{\sqrt{\sigma^2 + \epsilon}} \, \gamma_i + \beta_i, \qquad
    \mu = \frac{1}{n} \sum_j x_j, \qquad
    \sigma^2 = \frac{1}{n} \sum_j (x_j - \mu)^2
    $$

    The examples of a batch do not affect each other, and the layer does the same in training and in evaluation.

    Args:
        normalized_shape: The sizes of the last axes, which are normalised together. One number means the last axis
            alone.
        eps: A small number $\epsilon$ that is added to the variance, to avoid dividing by 0.
        elementwise_affine: Whether the layer learns $\gamma$ and $\beta$.
        bias: Whether the layer learns $\beta$, if `elementwise_affine` is set.
        device: The device that holds the weights. By default it is the CPU.
        dtype: The float dtype of the weights. By default it is `mg.get_default_dtype()`.

    Shapes:
        - Input: `(..., *normalized_shape)`.
        - Output: the same shape as the input.

    Attributes:
        weight: $\gamma$, of shape `normalized_shape`, or `None`. It starts at 1.
        bias: $\beta$, of shape `normalized_shape`, or `None`. It starts at 0.

    Examples:
        >>> nn.LayerNorm(2)(mg.tensor([[1.0, 3.0], [50.0, 10.0]])).round(3).tolist()
        [[-1.0, 1.0], [1.0, -1.0]]

    References:
        Ba, Kiros and Hinton (2016), "Layer Normalization".
    """

    def __init__(
        self,
        normalized_shape: ShapeLike,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: DeviceLike | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        self.normalized_shape = as_shape(normalized_shape)
        self.eps = eps
        self._make_weights(normalized_shape, elementwise_affine, bias, device, dtype)

    def forward(self, x: TensorLike) -> Tensor:
        return F.layer_norm(x, self.normalized_shape, self.weight, self.bias, self.eps)


class RMSNorm(_Affine):
    r"""Divides the features of each example by their root mean square.

    It is a simpler `nn.LayerNorm`, which subtracts no mean and adds no bias. With $x_1, \ldots, x_n$ the values in the
    last axes, and a learnt scale $\gamma$ for each of them:

    $$
    y_i = \frac{x_i}{\sqrt{\frac{1}{n} \sum_j x_j^2 + \epsilon}} \, \gamma_i
    $$

    Args:
        normalized_shape: The sizes of the last axes, which are normalised together. One number means the last axis
            alone.
        eps: A small number $\epsilon$ that avoids dividing by 0. By default it is the machine epsilon of the dtype,
            `np.finfo(dtype).eps`.
        elementwise_affine: Whether the layer learns $\gamma$.
        device: The device that holds the weights. By default it is the CPU.
        dtype: The float dtype of the weights. By default it is `mg.get_default_dtype()`.

    Shapes:
        - Input: `(..., *normalized_shape)`.
        - Output: the same shape as the input.

    Attributes:
        weight: $\gamma$, of shape `normalized_shape`, or `None`. It starts at 1.

    Examples:
        >>> nn.RMSNorm(4)(mg.tensor([6.0, 0.0, 0.0, 0.0])).round(3).tolist()  # the root mean square is 3
        [2.0, 0.0, 0.0, 0.0]

    References:
        Zhang and Sennrich (2019), "Root Mean Square Layer Normalization".
    """

    def __init__(
        self,
        normalized_shape: ShapeLike,
        eps: float | None = None,
        elementwise_affine: bool = True,
        device: DeviceLike | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        self.normalized_shape = as_shape(normalized_shape)
        self.eps = eps
        self._make_weights(normalized_shape, elementwise_affine, False, device, dtype)

    def forward(self, x: TensorLike) -> Tensor:
        return F.rms_norm(x, self.normalized_shape, self.weight, self.eps)


class GroupNorm(_Affine):
    r"""Group normalisation, which normalises each example within groups of consecutive channels.

    For example $n$, let $\mu_{n,g}$ and $\sigma^2_{n,g}$ be the mean and the variance of all the values in the channels
    of group $g$. The variance divides by the number of values. Then, at each position $i$ of a channel $c$ in that
    group:

    $$
    y_{n,c,i} = \frac{x_{n,c,i} - \mu_{n,g}}{\sqrt{\sigma^2_{n,g} + \epsilon}} \, \gamma_c + \beta_c
    $$

    Unlike batch normalisation, it does not depend on the size of the batch, and does the same in training and in
    evaluation.

    Args:
        num_groups: The number of groups, which must divide `num_channels`.
        num_channels: The number of channels in the input.
        eps: A small number $\epsilon$ that is added to the variance, to avoid dividing by 0.
        affine: Whether the layer learns a scale $\gamma$ and a shift $\beta$ for each channel.
        device: The device that holds the weights. By default it is the CPU.
        dtype: The float dtype of the weights. By default it is `mg.get_default_dtype()`.

    Shapes:
        - Input: `(batch, num_channels, ...)`.
        - Output: the same shape as the input.

    Attributes:
        weight: $\gamma$, of shape `(num_channels,)`, or `None`. It starts at 1.
        bias: $\beta$, of shape `(num_channels,)`, or `None`. It starts at 0.

    Examples:
        >>> nn.GroupNorm(2, 4)(mg.tensor([[1.0, 3.0, 50.0, 10.0]])).round(3).tolist()
        [[-1.0, 1.0, 1.0, -1.0]]

    References:
        Wu and He (2018), "Group Normalization".
    """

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
    """The base of batch and instance normalisation, which can keep running averages of their statistics.

    The averages are buffers, which training updates and evaluation uses. Without `track_running_stats`, all three
    buffers are `None`.
    """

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
    """The `forward` that `BatchNorm1d` and `BatchNorm2d` share."""

    _ranks: tuple[int, ...]  # the numbers of axes that an input may have

    def forward(self, x: TensorLike) -> Tensor:
        shape = as_tensor(x).shape
        batches_seen = self.num_batches_tracked  # None if the layer keeps no running statistics
        if len(shape) not in self._ranks or shape[1] != self.num_features:
            raise ShapeError(
                f"{type(self).__name__}({self.num_features}) needs {' or '.join(map(str, self._ranks))} axes, with "
                f"{self.num_features} channels in axis 1, but got shape {shape}."
            )
        momentum: float | Tensor
        if self.momentum is not None:
            momentum = self.momentum
        elif batches_seen is None:
            momentum = 0.0  # there are no running statistics to update
        else:
            # Giving the n-th batch a share of 1/n makes the running statistics plain means over all the batches.
            # `scalar` makes the count act like a Python float, so the share does not change the statistics' dtype.
            momentum = 1 / scalar(batches_seen + 1)
        use_batch_stats = self.training or batches_seen is None
        out = F.batch_norm(
            x, self.running_mean, self.running_var, self.weight, self.bias, use_batch_stats, momentum, self.eps
        )
        if self.training and batches_seen is not None:
            batches_seen.assign(batches_seen + 1)
        return out


class BatchNorm1d(_BatchNorm):
    r"""Batch normalisation of vectors or sequences, which normalises each channel over the whole batch.

    In training, the mean $\mu$ and the variance $\sigma^2$ of a channel are taken over its $n$ values, one from each
    example and each position in the sequence. There must be at least two values.

    $$
    y = \frac{x - \mu}{\sqrt{\sigma^2 + \epsilon}} \, \gamma + \beta, \qquad
    \mu = \frac{1}{n} \sum_i x_i, \qquad
    \sigma^2 = \frac{1}{n} \sum_i (x_i - \mu)^2
    $$

    Each call in training also updates running estimates of the two statistics:

    $$
    \hat{\mu} \leftarrow (1 - m) \, \hat{\mu} + m \, \mu, \qquad
    \hat{v} \leftarrow (1 - m) \, \hat{v} + m \, \frac{n}{n - 1} \, \sigma^2
    $$

    After `eval()`, the layer uses $\hat{\mu}$ and $\hat{v}$ in place of $\mu$ and $\sigma^2$, so an example's output
    does not depend on the rest of its batch.

    Args:
        num_features: The number of channels, which is the size of the input's axis 1.
        eps: A small number $\epsilon$ that is added to the variance, to avoid dividing by 0.
        momentum: The share $m$ of the newest batch in the running estimates, from 0 to 1. With `None`, they are plain
            means over all the batches so far.
        affine: Whether the layer learns a scale $\gamma$ and a shift $\beta$ for each channel.
        track_running_stats: Whether the layer keeps running estimates. Without them, it uses the batch's statistics in
            evaluation too.
        device: The device that holds the weights. By default it is the CPU.
        dtype: The float dtype of the weights. By default it is `mg.get_default_dtype()`.

    Shapes:
        - Input: `(batch, num_features)` or `(batch, num_features, length)`.
        - Output: the same shape as the input.

    Attributes:
        weight: $\gamma$, of shape `(num_features,)`, or `None`. It starts at 1.
        bias: $\beta$, of shape `(num_features,)`, or `None`. It starts at 0.
        running_mean: The buffer $\hat{\mu}$, of shape `(num_features,)`, or `None`. It starts at 0.
        running_var: The buffer $\hat{v}$, of shape `(num_features,)`, or `None`. It starts at 1.
        num_batches_tracked: A buffer that counts the calls in training, or `None`.

    Examples:
        >>> norm = nn.BatchNorm1d(1, momentum=0.5)
        >>> norm(mg.tensor([[2.0], [6.0]])).round(3).tolist()
        [[-1.0], [1.0]]
        >>> norm.running_mean.tolist()  # halfway from 0 to the batch's mean of 4
        [2.0]

    References:
        Ioffe and Szegedy (2015), "Batch Normalization: Accelerating Deep Network Training by Reducing Internal
        Covariate Shift".
    """

    _ranks = (2, 3)


class BatchNorm2d(_BatchNorm):
    r"""Batch normalisation of images, which normalises each channel over the whole batch.

    In training, the mean $\mu$ and the variance $\sigma^2$ of a channel are taken over its $n$ values, which are all
    its pixels in all the images. There must be at least two values.

    $$
    y = \frac{x - \mu}{\sqrt{\sigma^2 + \epsilon}} \, \gamma + \beta, \qquad
    \mu = \frac{1}{n} \sum_i x_i, \qquad
    \sigma^2 = \frac{1}{n} \sum_i (x_i - \mu)^2
    $$

    Each call in training also updates running estimates of the two statistics:

    $$
    \hat{\mu} \leftarrow (1 - m) \, \hat{\mu} + m \, \mu, \qquad
    \hat{v} \leftarrow (1 - m) \, \hat{v} + m \, \frac{n}{n - 1} \, \sigma^2
    $$

    After `eval()`, the layer uses $\hat{\mu}$ and $\hat{v}$ in place of $\mu$ and $\sigma^2$, so an example's output
    does not depend on the rest of its batch.

    Args:
        num_features: The number of channels, which is the size of the input's axis 1.
        eps: A small number $\epsilon$ that is added to the variance, to avoid dividing by 0.
        momentum: The share $m$ of the newest batch in the running estimates, from 0 to 1. With `None`, they are plain
            means over all the batches so far.
        affine: Whether the layer learns a scale $\gamma$ and a shift $\beta$ for each channel.
        track_running_stats: Whether the layer keeps running estimates. Without them, it uses the batch's statistics in
            evaluation too.
        device: The device that holds the weights. By default it is the CPU.
        dtype: The float dtype of the weights. By default it is `mg.get_default_dtype()`.

    Shapes:
        - Input: `(batch, num_features, height, width)`.
        - Output: the same shape as the input.

    Attributes:
        weight: $\gamma$, of shape `(num_features,)`, or `None`. It starts at 1.
        bias: $\beta$, of shape `(num_features,)`, or `None`. It starts at 0.
        running_mean: The buffer $\hat{\mu}$, of shape `(num_features,)`, or `None`. It starts at 0.
        running_var: The buffer $\hat{v}$, of shape `(num_features,)`, or `None`. It starts at 1.
        num_batches_tracked: A buffer that counts the calls in training, or `None`.

    Examples:
        >>> images = mg.tensor([2.0, 6.0]).reshape(2, 1, 1, 1)  # two images of one pixel each
        >>> nn.BatchNorm2d(1)(images).round(3).ravel().tolist()
        [-1.0, 1.0]

    References:
        Ioffe and Szegedy (2015), "Batch Normalization: Accelerating Deep Network Training by Reducing Internal
        Covariate Shift".
    """

    _ranks = (4,)


class _InstanceNorm(_RunningNorm):
    """The constructor and the `forward` that `InstanceNorm1d` and `InstanceNorm2d` share."""

    _spatial_axes: int  # how many axes follow the channel axis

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
        # The input takes the dtype and the device of the layer's own tensors, if it has any.
        like = self.running_mean if self.weight is None else self.weight
        x = as_tensor(x) if like is None else as_tensor(x, like.dtype, like.device)
        require_images(type(self).__name__, x, self._spatial_axes)
        channel_axis = x.ndim - self._spatial_axes - 1
        if x.shape[channel_axis] != self.num_features:
            raise ShapeError(
                f"{type(self).__name__} needs {self.num_features} channels in axis {channel_axis}, "
                f"but got shape {x.shape}."
            )
        is_batched = channel_axis == 1
        state = (self.running_mean, self.running_var, self.weight, self.bias)
        use_input_stats = self.training or self.running_mean is None
        out = F.instance_norm(x if is_batched else x[None], *state, use_input_stats, self.momentum or 0.0, self.eps)
        return out if is_batched else out[0]


class InstanceNorm1d(_InstanceNorm):
    r"""Instance normalisation of sequences, which normalises each channel of each sequence by itself.

    With $x_1, \ldots, x_n$ the values of one channel of one sequence, of which there must be at least two:

    $$
    y_i = \frac{x_i - \mu}{\sqrt{\sigma^2 + \epsilon}} \, \gamma + \beta, \qquad
    \mu = \frac{1}{n} \sum_j x_j, \qquad
    \sigma^2 = \frac{1}{n} \sum_j (x_j - \mu)^2
    $$

    By default the layer has no weights, and does the same in training and in evaluation. With `track_running_stats`,
    each call in training updates running estimates from the means of the statistics over the batch, and evaluation uses
    $\hat{\mu}$ and $\hat{v}$ in place of $\mu$ and $\sigma^2$:

    $$
    \hat{\mu} \leftarrow (1 - m) \, \hat{\mu} + m \, \mathrm{mean}(\mu), \qquad
    \hat{v} \leftarrow (1 - m) \, \hat{v} + m \, \frac{n}{n - 1} \, \mathrm{mean}(\sigma^2)
    $$

    Args:
        num_features: The number of channels.
        eps: A small number $\epsilon$ that is added to the variance, to avoid dividing by 0.
        momentum: The share $m$ of the newest batch in the running estimates, from 0 to 1. It cannot be `None` if the
            layer keeps them.
        affine: Whether the layer learns a scale $\gamma$ and a shift $\beta$ for each channel.
        track_running_stats: Whether the layer keeps running estimates for evaluation.
        device: The device that holds the weights. By default it is the CPU.
        dtype: The float dtype of the weights. By default it is `mg.get_default_dtype()`.

    Shapes:
        - Input: `(batch, num_features, length)`, or the same without the batch axis.
        - Output: the same shape as the input.

    Attributes:
        weight: $\gamma$, of shape `(num_features,)`, or `None`. It starts at 1.
        bias: $\beta$, of shape `(num_features,)`, or `None`. It starts at 0.
        running_mean: The buffer $\hat{\mu}$, of shape `(num_features,)`, or `None`. It starts at 0.
        running_var: The buffer $\hat{v}$, of shape `(num_features,)`, or `None`. It starts at 1.

    Examples:
        >>> nn.InstanceNorm1d(2)(mg.tensor([[1.0, 3.0], [50.0, 10.0]])).round(3).tolist()
        [[-1.0, 1.0], [1.0, -1.0]]

    References:
        Ulyanov, Vedaldi and Lempitsky (2016), "Instance Normalization: The Missing Ingredient for Fast Stylization".
    """

    _spatial_axes = 1


class InstanceNorm2d(_InstanceNorm):
    r"""Instance normalisation of images, which normalises each channel of each image by itself.

    With $x_1, \ldots, x_n$ the pixels of one channel of one image, of which there must be at least two:

    $$
    y_i = \frac{x_i - \mu}{\sqrt{\sigma^2 + \epsilon}} \, \gamma + \beta, \qquad
    \mu = \frac{1}{n} \sum_j x_j, \qquad
    \sigma^2 = \frac{1}{n} \sum_j (x_j - \mu)^2
    $$

    By default the layer has no weights, and does the same in training and in evaluation. With `track_running_stats`,
    each call in training updates running estimates from the means of the statistics over the batch, and evaluation uses
    $\hat{\mu}$ and $\hat{v}$ in place of $\mu$ and $\sigma^2$:

    $$
    \hat{\mu} \leftarrow (1 - m) \, \hat{\mu} + m \, \mathrm{mean}(\mu), \qquad
    \hat{v} \leftarrow (1 - m) \, \hat{v} + m \, \frac{n}{n - 1} \, \mathrm{mean}(\sigma^2)
    $$

    Args:
        num_features: The number of channels.
        eps: A small number $\epsilon$ that is added to the variance, to avoid dividing by 0.
        momentum: The share $m$ of the newest batch in the running estimates, from 0 to 1. It cannot be `None` if the
            layer keeps them.
        affine: Whether the layer learns a scale $\gamma$ and a shift $\beta$ for each channel.
        track_running_stats: Whether the layer keeps running estimates for evaluation.
        device: The device that holds the weights. By default it is the CPU.
        dtype: The float dtype of the weights. By default it is `mg.get_default_dtype()`.

    Shapes:
        - Input: `(batch, num_features, height, width)`, or the same without the batch axis.
        - Output: the same shape as the input.

    Attributes:
        weight: $\gamma$, of shape `(num_features,)`, or `None`. It starts at 1.
        bias: $\beta$, of shape `(num_features,)`, or `None`. It starts at 0.
        running_mean: The buffer $\hat{\mu}$, of shape `(num_features,)`, or `None`. It starts at 0.
        running_var: The buffer $\hat{v}$, of shape `(num_features,)`, or `None`. It starts at 1.

    Examples:
        >>> nn.InstanceNorm2d(1)(mg.tensor([[[0.0, 8.0], [8.0, 0.0]]])).round(3).tolist()
        [[[-1.0, 1.0], [1.0, -1.0]]]

    References:
        Ulyanov, Vedaldi and Lempitsky (2016), "Instance Normalization: The Missing Ingredient for Fast Stylization".
    """

    _spatial_axes = 2
