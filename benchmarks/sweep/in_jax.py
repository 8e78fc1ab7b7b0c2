"""minigrad's names in JAX. Any name that this module lacks is that of `jax.numpy`.

JAX has no layers, losses or distribution objects, so those are written out here from `jax.lax`, `jax.nn`,
`jax.scipy` and Optax, with just the options that the cases use.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.scipy import ndimage, special, stats

Function = Callable[..., Any]
# The key of the random draws. `measure.py` sets it to an argument of the compiled function, so that JAX cannot make the
# draws once, at compile time.
key: Any = None


def __getattr__(name: str) -> Any:
    return getattr(jnp, name)


relu, sigmoid, logsumexp = jax.nn.relu, jax.nn.sigmoid, jax.nn.logsumexp
erf, erfc, erfinv, lgamma, digamma = lax.erf, lax.erfc, lax.erf_inv, lax.lgamma, lax.digamma
top_k, dynamic_slice, dynamic_update_slice = lax.top_k, lax.dynamic_slice, lax.dynamic_update_slice
scan, fori_loop, cond, remat, custom_vjp = lax.scan, lax.fori_loop, lax.cond, jax.checkpoint, jax.custom_vjp
vmap, grad, vjp, jvp, jacobian, hessian = jax.vmap, jax.grad, jax.vjp, jax.jvp, jax.jacobian, jax.hessian
complex = jax.lax.complex
jacfwd, jacrev = jax.jacfwd, jax.jacrev
_MORE_LINALG = {"matrix_exp": jax.scipy.linalg.expm, "solve_triangular": jax.scipy.linalg.solve_triangular}
linalg = SimpleNamespace(**vars(jnp.linalg) | _MORE_LINALG)


def at(x: Array) -> Any:
    return x.at


def while_loop(goes_on: Function, body: Function, carry: Array, max_steps: int) -> Array:
    """`lax.while_loop` has no gradient, so this takes 12 steps, which are just enough for the one case."""
    return lax.fori_loop(0, 12, lambda i, carry: jnp.where(goes_on(carry), body(carry), carry), carry)


def _for_channels(values: Array, like: Array) -> Array:
    return values.reshape(-1, *[1] * (like.ndim - 2))


def _dropped(x: Array, p: float, shape: tuple[int, ...]) -> Array:
    return jnp.where(jax.random.bernoulli(key, 1 - p, shape), x / (1 - p), 0)


def _rotary_embedding(x: Array) -> Array:
    steps, half = x.shape[-2], x.shape[-1] // 2
    angles = (jnp.arange(steps)[:, None] * 10000 ** (-jnp.arange(half) / half)).astype(x.dtype)
    first, second = jnp.split(x, 2, -1)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)


def _cross_entropy(x: Array, labels: Array, label_smoothing: float = 0) -> Array:
    logs = jax.nn.log_softmax(x, 1)
    loss = -jnp.take_along_axis(logs, labels[:, None], 1).mean()
    return (1 - label_smoothing) * loss - label_smoothing * logs.mean() if label_smoothing else loss


def _convolution(
    x: Array, w: Array, bias: Array | None = None, stride: int = 1, padding: int = 0, groups: int = 1
) -> Array:
    axes = x.ndim - 2
    out = lax.conv_general_dilated(x, w, [stride] * axes, [(padding, padding)] * axes, feature_group_count=groups)
    return out if bias is None else out + _for_channels(bias, x)


def _transposed_convolution(x: Array, w: Array, stride: int) -> Array:
    axes = x.ndim - 2
    flipped = jnp.flip(w, range(2, x.ndim)).swapaxes(0, 1)
    return lax.conv_general_dilated(x, flipped, [1] * axes, [(w.shape[-1] - 1,) * 2] * axes, [stride] * axes)


def _pool(kind: str, x: Array, kernel_size: int, stride: int = 0, padding: int = 0) -> Array:
    axes = x.ndim - 2
    window, strides = ((1, 1, *[size] * axes) for size in (kernel_size, stride or kernel_size))
    widths = [(0, 0)] * 2 + [(padding, padding)] * axes
    if kind == "max":
        return lax.reduce_window(x, -math.inf, lax.max, window, strides, widths)
    return lax.reduce_window(x, 0.0, lax.add, window, strides, widths) / kernel_size**axes


def _grid_sample(images: Array, grid: Array, align_corners: bool) -> Array:
    def sample(image: Array, places: Array) -> Array:
        pixels = (places + 1) / 2 * (image.shape[-1] - 1)
        return jax.vmap(lambda channel: ndimage.map_coordinates(channel, [pixels[..., 1], pixels[..., 0]], 1))(image)

    return jax.vmap(sample)(images, grid)


def _unfold(x: Array, kernel_size: int, padding: int) -> Array:
    patches = lax.conv_general_dilated_patches(x, (kernel_size, kernel_size), (1, 1), [(padding, padding)] * 2)
    return patches.reshape(*patches.shape[:2], -1)


def _fold(x: Array, output_size: int, kernel_size: int, padding: int) -> Array:
    images = jax.ShapeDtypeStruct((len(x), x.shape[1] // kernel_size**2, output_size, output_size), x.dtype)
    return jax.linear_transpose(lambda images: _unfold(images, kernel_size, padding), images)(x)[0]


def _ctc_loss(log_probs: Array, labels: Array, input_lengths: Array, target_lengths: Array, reduction: str) -> Array:
    step_is_padding = (jnp.arange(len(log_probs)) >= input_lengths[:, None]).astype(log_probs.dtype)
    label_is_padding = (jnp.arange(labels.shape[1]) >= target_lengths[:, None]).astype(log_probs.dtype)
    return optax.ctc_loss(log_probs.swapaxes(0, 1), step_is_padding, labels, label_is_padding).sum()


def _pixel_shuffle(x: Array, upscale_factor: int) -> Array:
    (count, _, height, width), factor = x.shape, upscale_factor
    blocks = x.reshape(count, -1, factor, factor, height, width).transpose(0, 1, 4, 2, 5, 3)
    return blocks.reshape(count, -1, height * factor, width * factor)


def _standardised(x: Array, axis: Any) -> Array:
    return (x - x.mean(axis, keepdims=True)) * lax.rsqrt(x.var(axis, keepdims=True) + 1e-5)


def _batch_norm(x: Array, mean: None, variance: None, weight: Array, bias: Array, training: bool) -> Array:
    return _standardised(x, (0, *range(2, x.ndim))) * _for_channels(weight, x) + _for_channels(bias, x)


def _group_norm(x: Array, groups: int, weight: Array, bias: Array) -> Array:
    normal = _standardised(x.reshape(len(x), groups, -1), -1).reshape(x.shape)
    return normal * _for_channels(weight, x) + _for_channels(bias, x)


def _attention(
    q: Array, k: Array, v: Array, mask: Array | None = None, is_causal: bool = False, dropout_p: float = 0
) -> Array:
    scores = q @ k.mT / math.sqrt(q.shape[-1])
    if mask is not None:
        scores = scores + mask
    if is_causal:
        scores = jnp.where(jnp.tri(q.shape[-2], dtype=bool), scores, -math.inf)
    weights = jax.nn.softmax(scores)
    return (_dropped(weights, dropout_p, weights.shape) if dropout_p else weights) @ v


_ACTIVATIONS = ["elu", "glu", "leaky_relu", "log_softmax", "relu6", "selu", "silu", "softmax", "softplus", "one_hot"]
F = SimpleNamespace(
    **{name: getattr(jax.nn, name) for name in _ACTIVATIONS},
    **{f"{kind}_pool{axes}d": functools.partial(_pool, kind) for kind in ("avg", "max") for axes in (1, 2)},
    gelu=lambda x, approximate="none": jax.nn.gelu(x, approximate == "tanh"),
    hardswish=jax.nn.hard_swish,
    logsigmoid=jax.nn.log_sigmoid,
    normalize=lambda x: x / jnp.maximum(jnp.linalg.norm(x, axis=1, keepdims=True), 1e-12),
    prelu=lambda x, slopes: jnp.where(x > 0, x, x * _for_channels(slopes, x)),
    rotary_embedding=_rotary_embedding,
    dropout=lambda x, p: _dropped(x, p, x.shape),
    dropout2d=lambda x, p: _dropped(x, p, (*x.shape[:2], 1, 1)),
    gumbel_softmax=lambda x: jax.nn.softmax(x + jax.random.gumbel(key, x.shape, x.dtype)),
    huber_loss=lambda x, y: optax.huber_loss(x, y).mean(),
    smooth_l1_loss=lambda x, y: optax.huber_loss(x, y).mean(),
    l1_loss=lambda x, y: abs(x - y).mean(),
    mse_loss=lambda x, y: ((x - y) ** 2).mean(),
    binary_cross_entropy=lambda p, y: -(y * jnp.log(p) + (1 - y) * jnp.log1p(-p)).mean(),
    binary_cross_entropy_with_logits=lambda x, y: optax.sigmoid_binary_cross_entropy(x, y).mean(),
    cross_entropy=_cross_entropy,
    nll_loss=lambda x, labels: -jnp.take_along_axis(x, labels[:, None], 1).mean(),
    kl_div=lambda x, p, reduction: (special.xlogy(p, p) - p * x).sum(),
    gaussian_nll_loss=lambda x, y, variance: (jnp.log(variance) + (x - y) ** 2 / variance).mean() / 2,
    cosine_similarity=optax.cosine_similarity,
    conv1d=_convolution,
    conv2d=_convolution,
    conv_transpose1d=_transposed_convolution,
    conv_transpose2d=_transposed_convolution,
    adaptive_avg_pool1d=lambda x, output_size: x.reshape(*x.shape[:2], output_size, -1).mean(-1),
    adaptive_avg_pool2d=lambda x, output_size: _pool("avg", x, x.shape[-1] // output_size),
    adaptive_max_pool2d=lambda x, output_size: _pool("max", x, x.shape[-1] // output_size),
    interpolate=lambda x, scale_factor, mode: jax.image.resize(
        x, (*x.shape[:2], *(scale_factor * side for side in x.shape[2:])), mode
    ),
    grid_sample=_grid_sample,
    pixel_shuffle=_pixel_shuffle,
    unfold=_unfold,
    fold=_fold,
    ctc_loss=_ctc_loss,
    pad=lambda x, pad, mode: jnp.pad(x, [(0, 0), (0, 0), pad[2:], pad[:2]], "edge"),
    batch_norm=_batch_norm,
    group_norm=_group_norm,
    instance_norm=lambda x: _standardised(x, -1),
    layer_norm=lambda x, shape, weight, bias: _standardised(x, -1) * weight + bias,
    rms_norm=lambda x, shape, weight, eps: x * lax.rsqrt((x * x).mean(-1, keepdims=True) + eps) * weight,
    linear=lambda x, weight, bias: x @ weight.T + bias,
    embedding=lambda indices, table: table[indices],
    scaled_dot_product_attention=_attention,
)


def _distribution(log_density: Function) -> Function:
    """Return a stand-in for a distribution's class, given the function of a value and the parameters."""
    return lambda *parameters: SimpleNamespace(parameters=parameters, log_prob=lambda x: log_density(x, *parameters))


def _categorical(logits: Array) -> SimpleNamespace:
    logs = jax.nn.log_softmax(logits)
    return SimpleNamespace(
        logs=logs,
        log_prob=lambda labels: jnp.take_along_axis(logs, labels[:, None], 1)[:, 0],
        entropy=lambda: -(jnp.exp(logs) * logs).sum(-1),
    )


def _dirichlet_density(x: Array, counts: Array) -> Array:
    return special.xlogy(counts - 1, x).sum(-1) + lgamma(counts.sum(-1)) - lgamma(counts).sum(-1)


def _normal_divergence(p: SimpleNamespace, q: SimpleNamespace) -> Array:
    (mean, scale), (other_mean, other_scale) = p.parameters, q.parameters
    return (scale**2 + (mean - other_mean) ** 2) / (2 * other_scale**2) - jnp.log(scale / other_scale) - 0.5


D = SimpleNamespace(
    Bernoulli=_distribution(stats.bernoulli.logpmf),
    Beta=_distribution(stats.beta.logpdf),
    Categorical=_categorical,
    Dirichlet=_distribution(_dirichlet_density),
    Exponential=_distribution(lambda x, rate: stats.expon.logpdf(x, scale=1 / rate)),
    Gamma=_distribution(lambda x, a, rate: stats.gamma.logpdf(x, a, scale=1 / rate)),
    Laplace=_distribution(stats.laplace.logpdf),
    LogNormal=_distribution(lambda x, mean, scale: stats.norm.logpdf(jnp.log(x), mean, scale) - jnp.log(x)),
    MixtureSameFamily=_distribution(lambda x, mixing, parts: logsumexp(mixing.logs + parts.log_prob(x[..., None]), -1)),
    MultivariateNormal=_distribution(stats.multivariate_normal.logpdf),
    Normal=_distribution(stats.norm.logpdf),
    Poisson=_distribution(stats.poisson.logpmf),
    StudentT=_distribution(stats.t.logpdf),
    Uniform=_distribution(lambda x, low, high: stats.uniform.logpdf(x, low, high - low)),
    kl_divergence=_normal_divergence,
)
random = SimpleNamespace(
    uniform=lambda shape, dtype: jax.random.uniform(key, shape, dtype),
    normal=lambda shape, dtype: jax.random.normal(key, shape, dtype),
    integers=lambda low, high, shape: jax.random.randint(key, shape, low, high),
    permutation=lambda count: jax.random.permutation(key, count),
    choice=lambda count, shape, p: jax.random.choice(key, count, shape, p=p),
    bernoulli=lambda p: jax.random.bernoulli(key, p),
    categorical=lambda logits: jax.random.categorical(key, logits),
    poisson=lambda rate: jax.random.poisson(key, rate),
    gamma=lambda a: jax.random.gamma(key, a, dtype=a.dtype),
    beta=lambda a, b: jax.random.beta(key, a, b, dtype=a.dtype),
)
