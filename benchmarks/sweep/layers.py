"""The cases for layers, losses, distributions and random draws.

Here `lib.F` is `nn.functional`, and `lib.D` is `distributions`. A layer that only calls a function of `nn.functional`
is timed as that function.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from benchmarks.sweep.cases import (
    Case,
    Input,
    below,
    between,
    calling,
    definite,
    fixed,
    fraction,
    named,
    normal,
    positive,
)
from benchmarks.sweep.ops import GRID

IMAGES = "batch channels side side"
OBLONG_IMAGES = "batch channels side wide"
SIGNALS = "batch channels length"
SEQUENCES = "steps batch features"
HEADS = "batch 4 steps features"
LABELS = below("columns", "rows")

ACTIVATIONS = [
    *(calling(f"F.{name}", GRID) for name in ["elu", "gelu", "glu", "hardswish", "leaky_relu", "logsigmoid", "relu6"]),
    *(calling(f"F.{name}", GRID) for name in ["selu", "silu", "softplus", "normalize"]),
    *(calling("F.softmax", GRID, axis=axis) for axis in (0, 1)),
    named("softmax of a few classes", calling("F.softmax", "steps keys 5", axis=-1)),
    calling("F.log_softmax", GRID, axis=1),
    calling("F.gelu", GRID, approximate="tanh"),
    calling("F.prelu", IMAGES, "channels"),
    calling("F.rotary_embedding", HEADS),
    Case("dropout", lambda lib, x: lib.F.dropout(x, 0.2), GRID, is_random=True),
    Case("dropout2d", lambda lib, x: lib.F.dropout2d(x, 0.2), IMAGES, is_random=True),
    Case("gumbel_softmax", lambda lib, x: lib.F.gumbel_softmax(x), GRID, is_random=True),
]


def _ctc_loss(lib: Any, scores: Any, *labels_and_lengths: Any) -> Any:
    return lib.F.ctc_loss(lib.F.log_softmax(scores, axis=-1), *labels_and_lengths, reduction="sum")


_CTC_LABELS = Input("batch 4", lambda rng, shape, sizes: rng.integers(1, sizes["features"], shape), False)
_INPUT_LENGTHS = Input("batch", lambda rng, shape, sizes: sizes["steps"] - rng.integers(3, size=shape), False)
_TARGET_LENGTHS = Input("batch", lambda rng, shape, sizes: rng.integers(1, 5, shape), False)
_TARGET = fixed(normal(GRID))
_PROBABILITIES = fixed(fraction(GRID))
LOSSES = [
    *(calling(f"F.{name}_loss", GRID, _TARGET) for name in ("huber", "l1", "mse", "smooth_l1")),
    calling("F.binary_cross_entropy", fraction(GRID), _PROBABILITIES),
    calling("F.binary_cross_entropy_with_logits", GRID, _PROBABILITIES),
    calling("F.cross_entropy", GRID, LABELS),
    calling("F.cross_entropy", GRID, LABELS, label_smoothing=0.1),
    named("cross_entropy of pixels", calling("F.cross_entropy", IMAGES, below("channels", "batch side side"))),
    calling("F.nll_loss", GRID, LABELS),
    calling("F.kl_div", GRID, _PROBABILITIES, reduction="sum"),
    calling("F.gaussian_nll_loss", GRID, _TARGET, positive(GRID)),
    calling("F.cosine_similarity", GRID, GRID),
    Case("ctc_loss", _ctc_loss, SEQUENCES, _CTC_LABELS, _INPUT_LENGTHS, _TARGET_LENGTHS),
]


def _filters(shape: str) -> Input:
    return normal(shape, 0.1)


_SQUARE_FILTERS = _filters("channels channels 3 3")
CONVOLUTIONS_AND_POOLS = [
    calling("F.conv1d", SIGNALS, _filters("channels channels 5"), "channels"),
    calling("F.conv_transpose1d", SIGNALS, _filters("channels channels 4"), stride=2),
    calling("F.conv2d", IMAGES, _SQUARE_FILTERS, "channels", padding=1),
    calling("F.conv2d", IMAGES, _SQUARE_FILTERS, stride=2),
    named("conv2d of oblong images", calling("F.conv2d", OBLONG_IMAGES, _SQUARE_FILTERS)),
    named("conv2d 1 by 1", calling("F.conv2d", IMAGES, _filters("wide channels 1 1"))),
    Case(
        "conv2d depthwise",
        lambda lib, x, w: lib.F.conv2d(x, w, padding=1, groups=len(w)),
        *(IMAGES, _filters("channels 1 3 3")),
    ),
    calling("F.conv_transpose2d", IMAGES, _filters("channels channels 2 2"), stride=2),
    *(calling(f"F.{kind}_pool1d", SIGNALS, kernel_size=3) for kind in ("avg", "max")),
    *(calling(f"F.{kind}_pool2d", IMAGES, kernel_size=2) for kind in ("avg", "max")),
    calling("F.max_pool2d", OBLONG_IMAGES, kernel_size=3, stride=2, padding=1),
    calling("F.adaptive_avg_pool1d", SIGNALS, output_size=1),
    *(calling(f"F.adaptive_{kind}_pool2d", IMAGES, output_size=5) for kind in ("avg", "max")),
    *(calling("F.interpolate", IMAGES, scale_factor=2, mode=mode) for mode in ("nearest", "bilinear")),
    calling("F.grid_sample", IMAGES, between(-1, 1, "batch side side 2"), align_corners=True),
    calling("F.unfold", IMAGES, kernel_size=3, padding=1),
    calling("F.fold", "batch 36 400", output_size=20, kernel_size=3, padding=1),
    Case(
        "bicubic",
        lambda lib, layer, x: layer(x),
        IMAGES,
        layer=lambda nn, sizes: nn.Upsample(scale_factor=2, mode="bicubic"),
    ),
    calling("F.pixel_shuffle", IMAGES, upscale_factor=2),
    named("pad of images", calling("F.pad", IMAGES, pad=(1, 1, 1, 1), mode="replicate")),
]


def _batch_norm(lib: Any, x: Any, weight: Any, bias: Any) -> Any:
    return lib.F.batch_norm(x, None, None, weight, bias, training=True)


NORMS = [
    Case("batch_norm of images", _batch_norm, IMAGES, "channels", "channels"),
    Case("batch_norm of vectors", _batch_norm, GRID, "columns", "columns"),
    Case("group_norm", lambda lib, x, w, b: lib.F.group_norm(x, 2, w, b), OBLONG_IMAGES, "channels", "channels"),
    calling("F.instance_norm", SIGNALS),
    Case("layer_norm", lambda lib, x, w, b: lib.F.layer_norm(x, w.shape, w, b), GRID, "columns", "columns"),
    Case("rms_norm", lambda lib, x, w: lib.F.rms_norm(x, w.shape, w, 1e-6), GRID, "columns"),
]


def _layer(name: str, function: Callable[..., Any], *inputs: str, sizes: str, **keywords: object) -> Case:
    """Return the case of a layer whose first arguments are `sizes`, written like a shape."""

    def make(nn: Any, given: dict[str, int]) -> Any:
        return getattr(nn, name)(*(given.get(word) or int(word) for word in sizes.split()), **keywords)

    return Case(name, function, *inputs, layer=make)


_SMALL_BLOCK = {"dim_feedforward": 100, "dropout": 0.0}
DENSE_AND_SEQUENCES = [
    calling("F.linear", "rows features", "columns features", "columns"),
    calling("F.embedding", below("keys", "steps steps"), "keys features"),
    Case("one_hot", lambda lib, labels, like: lib.F.one_hot(labels, like.shape[0]), LABELS, fixed(normal("columns"))),
    calling("F.scaled_dot_product_attention", HEADS, HEADS, HEADS, is_causal=True),
    named(
        "attention with a mask", calling("F.scaled_dot_product_attention", *[HEADS] * 3, fixed(normal("steps steps")))
    ),
    Case(
        "attention with dropout",
        lambda lib, q, k, v: lib.F.scaled_dot_product_attention(q, k, v, dropout_p=0.1),
        *[HEADS] * 3,
        is_random=True,
    ),
    *(_layer(name, lambda lib, f, x: f(x)[0], SEQUENCES, sizes="features wide") for name in ("RNN", "GRU", "LSTM")),
    *(_layer(name, lambda lib, f, x: f(x), "rows features", sizes="features wide") for name in ("RNNCell", "GRUCell")),
    _layer("LSTMCell", lambda lib, f, x: f(x)[0], "rows features", sizes="features wide"),
    _layer("MultiheadAttention", lambda lib, f, x: f(x, x, x)[0], SEQUENCES, sizes="features 4"),
    _layer("TransformerEncoderLayer", lambda lib, f, x: f(x), SEQUENCES, sizes="features 4", **_SMALL_BLOCK),
    _layer("TransformerDecoderLayer", lambda lib, f, x: f(x, x), SEQUENCES, sizes="features 4", **_SMALL_BLOCK),
]


class _Density(Case):
    """The case that makes a distribution and takes the logarithm of its density."""

    def __init__(self, name: str, value: Input, *parameters: Input | str) -> None:
        super().__init__(f"{name}.log_prob", f"D.{name}", fixed(value), *parameters)

    def bound_to(self, lib: Any) -> Callable[..., Any]:
        family = super().bound_to(lib)
        return lambda x, *parameters: family(*parameters).log_prob(x)


def _mixture(lib: Any, x: Any, logits: Any, means: Any, scales: Any) -> Any:
    return lib.D.MixtureSameFamily(lib.D.Categorical(logits=logits), lib.D.Normal(means, scales)).log_prob(x)


def _divergence(lib: Any, means: Any, scales: Any) -> Any:
    return lib.D.kl_divergence(lib.D.Normal(means, scales), lib.D.Normal(0.0, 1.0))


_POSITIVE = positive(GRID)
_COINS = Input(GRID, lambda rng, shape, sizes: rng.integers(2, size=shape) * 1.0)
_COUNTS = Input(GRID, lambda rng, shape, sizes: rng.poisson(3, shape) * 1.0)
_SHARES = Input(GRID, lambda rng, shape, sizes: rng.dirichlet([5] * shape[1], shape[0]))
DISTRIBUTIONS = [
    *(_Density(name, normal(GRID), GRID, _POSITIVE) for name in ("Normal", "Laplace")),
    _Density("Bernoulli", _COINS, fraction(GRID)),
    _Density("Beta", fraction(GRID), _POSITIVE, _POSITIVE),
    _Density("Dirichlet", _SHARES, _POSITIVE),
    _Density("Exponential", _POSITIVE, _POSITIVE),
    _Density("Gamma", _POSITIVE, _POSITIVE, _POSITIVE),
    _Density("LogNormal", _POSITIVE, GRID, _POSITIVE),
    _Density("Poisson", _COUNTS, _POSITIVE),
    _Density("StudentT", normal(GRID), _POSITIVE, GRID, _POSITIVE),
    _Density("Uniform", fraction(GRID), between(-2, -1, GRID), between(1, 2, GRID)),
    Case(
        "MultivariateNormal.log_prob",
        lambda lib, x, mean, a: lib.D.MultivariateNormal(mean, a + a.mT).log_prob(x),
        *(fixed(normal("keys side")), "side", definite("side side")),
    ),
    Case("Categorical.log_prob", lambda lib, i, x: lib.D.Categorical(logits=x).log_prob(i), LABELS, GRID),
    Case("Categorical.entropy", lambda lib, x: lib.D.Categorical(logits=x).entropy(), GRID),
    Case("MixtureSameFamily.log_prob", _mixture, fixed(normal("steps keys")), "5", "5", positive("5")),
    Case("kl_divergence", _divergence, GRID, _POSITIVE),
]

_LIKE = fixed(_POSITIVE)
_DRAWS: dict[str, tuple[Any, ...]] = {
    "uniform": (lambda lib, x: lib.random.uniform(x.shape, dtype=x.dtype), _LIKE),
    "normal": (lambda lib, x: lib.random.normal(x.shape, dtype=x.dtype), _LIKE),
    "integers": (lambda lib, x: lib.random.integers(0, 1000, x.shape), _LIKE),
    "permutation": (lambda lib, x: lib.random.permutation(len(x)), fixed(normal("long"))),
    "choice": (lambda lib, p: lib.random.choice(len(p), (len(p),), p=p / p.sum()), fixed(positive("long"))),
    "bernoulli": (lambda lib, p: lib.random.bernoulli(p), _PROBABILITIES),
    "categorical": (lambda lib, logits: lib.random.categorical(logits=logits), _TARGET),
    "poisson": (lambda lib, rate: lib.random.poisson(rate), fixed(between(0.1, 30, "steps keys"))),
    "gamma": (lambda lib, a: lib.random.gamma(a), positive("steps keys")),
    "beta": (lambda lib, a, b: lib.random.beta(a, b), positive("steps keys"), positive("steps keys")),
}
DRAWS = [Case(f"random.{name}", *described, is_random=True) for name, described in _DRAWS.items()]

CASES = [*ACTIVATIONS, *LOSSES, *CONVOLUTIONS_AND_POOLS, *NORMS, *DENSE_AND_SEQUENCES, *DISTRIBUTIONS, *DRAWS]
