"""A table of test cases, with at least one row for every primitive. `test_primitives.py` fails if one is missing."""

import math
from collections.abc import Callable
from functools import cache, partial
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

import minigrad as mg
from minigrad import linalg, random
from minigrad.core.dispatch import apply
from minigrad.linalg.norms import TWO_NORM
from minigrad.linalg.powers import MATRIX_EXP_DERIVATIVE
from minigrad.linalg.systems import COFACTORS
from minigrad.nn import functional as F
from minigrad.nn.functional.fusing import FUSED
from minigrad.nn.recurrent import RECURRENCE, _tanh_step
from minigrad.ops import checks
from minigrad.ops.data_movement import SCATTER
from minigrad.ops.elementwise import chain
from minigrad.random.gammas import GAMMA_QUANTILE
from minigrad.random.poisson_counts import POISSON


class Row(NamedTuple):
    primitive: str
    function: Callable
    reference: Callable  # computes the same result on arrays, without minigrad
    shapes: tuple
    positive: bool = False
    is_special_case: bool = False  # whether a fast kernel may leave it to the definition

    def inputs(self):
        """Return inputs that stay away from 0, from whole numbers and from each other, where ops have their kinks."""
        rng = np.random.default_rng(list(self.primitive.encode()))
        sizes = [int(np.prod(shape)) for shape in self.shapes]
        grid = rng.permutation(np.linspace(0.15, 0.85, sum(sizes))) + rng.integers(2, size=sum(sizes))
        grid += rng.uniform(0, 1e-3, len(grid))  # so that no ratio is a whole number
        grid *= 1 if self.positive else rng.choice([-1, 1], size=len(grid))
        return [part.reshape(shape) for part, shape in zip(np.split(grid, np.cumsum(sizes)), self.shapes)]


ONE, TWO = ((2, 3),), ((2, 1, 3), (4, 1))


def like_numpy(name, shapes=ONE, positive=False, **keywords):
    return Row(
        name,
        lambda *xs: getattr(mg, name)(*xs, **keywords),
        lambda *xs: getattr(np, name)(*xs, **keywords),
        shapes,
        positive,
    )


def mixed_parts(z):
    return z.real + 2 * z.imag


def both(primitive, function, *shapes):
    """Return a row whose function is its own reference, because the same code works on tensors and on arrays."""
    return Row(primitive, function, function, shapes)


def softmax(x, axis):
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


def tanh_gelu(x):
    return x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))


def layer_norm(x, weight, bias):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5) * weight + bias


def attention(q, k, v, bias=0):
    return softmax(np.where(np.tri(2, 3), q @ k.mT / np.sqrt(2) + bias, -np.inf), -1) @ v


def recurrence(x, h, from_input, from_hidden):
    is_real = mg.ones((2, 2, 1), "bool", x.device)
    return apply(RECURRENCE, x, is_real, h, from_input, from_hidden, advance=_tanh_step, states=1)


def one_label(x):
    """Return the CTC loss of the target [1] in two time steps, which has three alignments."""
    return -np.log(np.exp([x[0, 1] + x[1, 1], x[0, 1] + x[1, 0], x[0, 0] + x[1, 1]]).sum())


def two_steps(x, h, from_input, from_hidden):
    first = np.tanh(x[:, 0] @ from_input.T + h @ from_hidden.T)
    second = np.tanh(x[:, 1] @ from_input.T + first @ from_hidden.T)
    return np.stack([first, second, second], 1)


def convolution(x, weight, bias):
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(x, [(0, 0), (0, 0), (1, 1), (0, 0)]), (2, 2), (2, 3))
    return np.einsum("bchwij,ocij->bohw", windows, weight) + bias[:, None, None]


def transposed_convolution(x, weight, bias):
    out = np.zeros((len(x), weight.shape[1], 2 * x.shape[2] + 1)) + bias[:, None]
    for i in range(x.shape[2]):
        out[..., 2 * i : 2 * i + 3] += np.einsum("bc,cok->bok", x[..., i], weight)
    return out


def scatter_add(values):
    out = np.zeros((4, 2))
    np.add.at(out, [3, 0, 3], values)
    return out


def scatter_max(x, values):
    out = x.copy()
    np.maximum.at(out, [3, 0, 3, 3], values)
    return out


def stored(key):
    def reference(x, values):
        out = x.copy()
        out[key] = values
        return out

    return reference


def splitmix64(state, count):
    for _ in range(count):
        state = z = (state + 0x9E3779B97F4A7C15) % 2**64
        z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
        yield z ^ z >> 31


def positions(x):
    return apply(random.POSITIONS, x)


def definite(x):
    return x @ x.mT + np.eye(x.shape[-1])


def solve_triangle(a, b, lower):
    a = a + 4 * np.eye(3)
    if isinstance(a, mg.Tensor):
        return linalg.solve_triangular(a, b, lower=lower)
    return np.linalg.solve(np.tril(a) if lower else np.triu(a), b)


def symmetric_cholesky(x):
    return np.linalg.cholesky((x + x.mT) / 2 + 9 * np.eye(3))


def cofactors(x):
    return np.linalg.det(x)[..., None, None] * np.linalg.inv(x).mT


def signless_svd(x):
    """Combine all three parts of an SVD into a result that does not depend on the signs of the singular vectors."""
    u, s, vt = np.linalg.svd(x, full_matrices=False)
    return np.concatenate([(u * u).ravel(), s, (vt * vt).ravel()])


def signless_eigh(x):
    w, v = np.linalg.eigh(x + x.mT)
    return v * v + w


def exponential_series(x):
    return sum(np.linalg.matrix_power(x, k) / math.factorial(k) for k in range(40))


def poisson_median(x):
    """Return the Poisson draw for the rate floor(8 x) and a uniform number of 1/2. Such a rate needs no other noise."""
    unused = mg.tensor(0, "uint64", x.device)
    rate = (x * 8).astype("int64").astype("float64")
    return apply(POISSON, rate, mg.tensor(0.5, "float64", x.device), unused, unused, unused)


def median_count(rate):
    probabilities = [math.exp(-rate) * rate**k / math.factorial(k) for k in range(60)]
    return float(np.searchsorted(np.cumsum(probabilities), 0.5))


def series_derivative(x, direction):
    """The derivative of the exponential is the upper right block of the exponential of a larger matrix."""
    return exponential_series(np.block([[x, direction], [0 * x, x]]))[:2, 2:]


def digamma(x):
    far = x + 100
    return np.log(far) - 1 / (2 * far) - 1 / (12 * far**2) + 1 / (120 * far**4) - sum(1 / (x + k) for k in range(100))


@cache
def log_median_series():
    """Chebyshev's series for the log of a gamma distribution's median, in the log of the concentration."""

    def by_bisection(log_a):
        a, low, high = math.exp(log_a), -9, 2
        for _ in range(60):
            z = math.exp(middle := (low + high) / 2)
            below = np.cumprod(z / (a + np.arange(60))).sum() * z ** (a - 1) * math.exp(-z) / math.gamma(a)
            low, high = (middle, high) if below < 0.5 else (low, middle)
        return low

    return np.polynomial.chebyshev.chebinterpolate(np.vectorize(by_bisection), 19)


def log_median(x):
    """Return the log of the gamma distribution's median for the concentration x + 0.5, on arrays or tensors."""
    t, last, before = np.log(x + 0.5), 0, 0
    for coefficient in log_median_series()[::-1]:
        last, before = float(coefficient) + 2 * t * last - before, last
    return last - t * before


NORMAL = NormalDist()
SQUARES = ((2, 3, 3),)
ROWS = [
    *(like_numpy(name) for name in ("exp2", "arctan", "sinh", "cosh", "arcsinh")),
    *(both(name, lambda x, name=name: getattr(np, name)(x / 2), (2, 3)) for name in ("arcsin", "arccos", "arctanh")),
    both("arccosh", lambda x: np.arccosh(1 + x * x), (2, 3)),
    both("rint", lambda x: np.round(x), (2, 3)),
    Row("erf", mg.erf, np.vectorize(math.erf), ONE),
    Row("erfc", mg.erfc, np.vectorize(math.erfc), ONE),
    Row("erfinv", lambda x: mg.erfinv(x / 2), np.vectorize(lambda x: NORMAL.inv_cdf(0.5 + x / 4) / 2**0.5), ONE),
    Row("lgamma", mg.lgamma, np.vectorize(math.lgamma), ONE),
    Row("polygamma", lambda x: mg.digamma(x + 2), lambda x: digamma(x + 2), ONE),
    *(like_numpy(name, TWO) for name in ("hypot", "arctan2", "logaddexp")),
    *(like_numpy(name, ((5, 2),), axis=axis) for name in ("cumsum", "cumprod", "prod") for axis in (0, -1)),
    like_numpy("prod", ((2, 2, 2),), axis=(2, 0)),
    both("cumprod", lambda x: np.cumprod(x * np.array([1, 0, 1, 0, 1])), (5,))._replace(is_special_case=True),
    both("solve", lambda a, b: np.linalg.solve(definite(a), b), (2, 3, 3), (3, 2)),
    both("solve_lower", lambda a, b: solve_triangle(a, b, lower=True), (2, 3, 3), (3, 2)),
    both("solve_upper", lambda a, b: solve_triangle(a, b, lower=False), (3, 3), (2, 3, 2)),
    both("inv", lambda x: np.linalg.inv(x + 4 * np.eye(3)), *SQUARES),
    both("det", np.linalg.det, *SQUARES),
    both("log_det", lambda x: np.linalg.slogdet(definite(x))[1], *SQUARES),
    both("det_sign", lambda x: np.linalg.slogdet(x)[0], *SQUARES),
    Row("cofactors", lambda x: apply(COFACTORS, x), cofactors, SQUARES),
    Row("cholesky", lambda x: linalg.cholesky(x + 9 * np.eye(3)), symmetric_cholesky, SQUARES),
    both("svd", lambda x: np.linalg.norm(x, "nuc"), (2, 3)),
    both("svd", signless_svd, (3, 2)),
    both("eigh", signless_eigh, (3, 3)),
    both("qr", lambda x: np.concatenate(np.linalg.qr(x)), (3, 2)),
    both("reflections", lambda x: np.linalg.qr(x, "complete").Q, (3, 1)),
    both("pinv", np.linalg.pinv, (2, 3)),
    Row("two_norm", lambda x: apply(TWO_NORM, x, axes=(1,)), lambda x: np.linalg.norm(x, axis=1), ((2, 3),)),
    both("rank", np.linalg.matrix_rank, (2, 3)),
    Row("matrix_exp", linalg.matrix_exp, exponential_series, ((2, 2),)),
    Row("matrix_exp_derivative", lambda a, e: apply(MATRIX_EXP_DERIVATIVE, a, e), series_derivative, ((2, 2), (2, 2))),
    *(like_numpy(name) for name in ("negative", "exp", "expm1", "sin", "cos", "tanh", "abs", "sign", "floor", "ceil")),
    *(like_numpy(name, positive=True) for name in ("log", "log1p", "log2", "log10", "sqrt")),
    *(like_numpy(name, TWO) for name in ("add", "subtract", "multiply", "divide", "maximum", "minimum")),
    *(like_numpy(name, TWO) for name in ("floor_divide", "remainder", "equal", "not_equal", "less", "less_equal")),
    like_numpy("power", TWO, positive=True),
    like_numpy("isfinite"),
    like_numpy("signbit"),
    both("tan", lambda x: np.tan(x / 2), (2, 3)),
    both("power", lambda x: x**5, (2, 3)),
    both("minimum", lambda x: x.clip(-0.5, 1.0), (3, 4)),
    Row("sigmoid", mg.sigmoid, lambda x: 1 / (1 + np.exp(-x)), ONE),
    Row("relu", mg.relu, lambda x: np.maximum(x, 0), ONE),
    Row("chain", chain, np.multiply, TWO),
    both("where", lambda a, b: np.where(a > b, a, b * b), *TWO),
    both("bitwise_and", lambda a, b: (a > 0) & (b > 0), *TWO),
    both("bitwise_or", lambda a, b: (a > 0) | (b > 0), *TWO),
    both("bitwise_xor", lambda a, b: ~(a > 0) ^ (b > 0), *TWO),
    both("copy", lambda x: x.copy(), (2, 3)),
    Row("transfer", lambda x: x.to("cpu:1"), lambda x: x, ONE),
    Row("check_range", lambda x: checks.check_range(x, -9, 9, ValueError), lambda x: x, ONE),
    *(
        like_numpy(name, ((2, 3, 2),), axis=axis, keepdims=keepdims)
        for name in ("sum", "max", "min")
        for axis, keepdims in ((None, False), (-1, True), ((0, 2), False), ((), False))
    ),
    *(like_numpy(name, ((3, 4),), axis=axis) for name in ("argmax", "argmin", "argsort") for axis in (None, 0, -1)),
    both("sum", lambda x: x.sum(), ()),
    both("sum", lambda x: x.mean(0) + x.var(0, ddof=1) + x.std(), (3, 2)),
    both("reshape", lambda x: x.T.reshape(2, -1), (2, 3, 2)),
    both("transpose", lambda x: x.transpose(2, 0, 1), (2, 3, 2)),
    both("broadcast_to", lambda x: np.broadcast_to(x, (2, 2, 3)), (2, 1)),
    both("slice", lambda x: x[1:, None, ::-2] * x[0, :2], (3, 4)),
    both("gather", lambda x: x[[2, 0, -1], 1:], (3, 3)),
    both("gather", lambda x: x[[1, 1]] * x[[0, 1]] * x[[0, 1], [1, 1]] * x[:2], (3, 2)),
    Row(
        "scatter",
        lambda x: apply(SCATTER, x, mg.tensor([3, 0, 3], device=x.device), shape=(4, 2), add=True),
        scatter_add,
        ((3, 2),),
    ),
    Row(
        "put",
        lambda x, new: mg.dynamic_update_slice(x, new, [mg.tensor(1), -2]),
        lambda x, new: np.block([[x[:1]], [x[1:3, :1], new], [x[3:]]]),
        ((4, 3), (2, 2)),
    ),
    Row("put", lambda x, new: x.at[1:, [2, 0, 2]].set(new), stored(np.s_[1:, [2, 0, 2]]), ((3, 4), (2, 3))),
    Row("put", lambda x, new: x.at[::-2, None, 1].set(new), stored(np.s_[::-2, None, 1]), ((3, 4), (2, 1))),
    Row("scatter_extreme", lambda x, new: x.at[[3, 0, 3, 3]].max(new), scatter_max, ((5,), (4,))),
    both("left_shift", lambda a, b: (a * 9).astype("int64") << abs(b * 40).astype("int64"), *TWO),
    both("right_shift", lambda a, b: (a * 99).astype("int16") >> abs(b * 9).astype("int16"), *TWO),
    both("nextafter", lambda x: np.nextafter(x, 0.5), (2, 3)),
    Row("argsort", lambda x: mg.top_k(x, 2).indices, lambda x: np.argsort(-x)[:, :2], ((2, 40),)),
    both("join", lambda a, b: np.concatenate([a, b, a], axis=1), (2, 1), (2, 3)),
    both("join", lambda a, b: np.stack([a, b], axis=-1), (2, 3), (2, 3)),
    *(
        both("matmul", lambda a, b: a @ b, *shapes)
        for shapes in (
            ((2, 3), (3, 4)),
            ((3,), (3,)),
            ((2, 3), (3,)),
            ((3,), (3, 2)),
            ((3,), (2, 3, 2)),
            ((2, 2, 3), (3,)),
            ((2, 2, 3), (3, 2)),
            ((2, 1, 2, 3), (2, 3, 1)),
        )
    ),
    Row("linear", F.linear, lambda x, w, b: x @ w.T + b, ((2, 2, 3), (4, 3), (4,))),
    Row("linear", F.linear, lambda x, w: x @ w.T, ((3,), (2, 3))),
    Row("softmax", lambda x: F.softmax(x, 0), lambda x: softmax(x, 0), ONE),
    Row("log_softmax", F.log_softmax, lambda x: np.log(softmax(x, -1)), ONE),
    Row("tanh_gelu", lambda x: F.gelu(x, "tanh"), tanh_gelu, ONE),
    Row("gelu", F.gelu, lambda x: x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2, ONE),
    Row("layer_norm", lambda x, w, b: F.layer_norm(x, 3, w, b), layer_norm, ((2, 2, 3), (3,), (3,))),
    Row(
        "attention",
        partial(F.scaled_dot_product_attention, is_causal=True),
        attention,
        ((2, 2, 2), (2, 3, 2), (2, 3, 1)),
    ),
    Row(
        "masked_attention",
        lambda q, k, v, bias: F.scaled_dot_product_attention(q, k, v, bias, is_causal=True),
        attention,
        ((2, 2, 2), (2, 3, 2), (2, 3, 1), (2, 3)),
    ),
    Row(
        "rms_norm",
        lambda x, w: F.rms_norm(x, 3, w, 1e-5),
        lambda x, w: x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * w,
        ((2, 2, 3), (3,)),
    ),
    Row(
        "group_norm",
        lambda x, w, b: F.group_norm(x, 2, w, b),
        lambda x, w, b: layer_norm(x.reshape(2, 2, 4), 1, 0).reshape(x.shape) * w[:, None] + b[:, None],
        ((2, 4, 2), (4,), (4,)),
    ),
    Row(
        "channel_norm",
        lambda x, w, b: F.batch_norm(x, None, None, w, b, training=True),
        lambda x, w, b: (
            layer_norm(x.swapaxes(0, 1).reshape(2, 6), w[:, None], b[:, None]).reshape(2, 2, 3).swapaxes(0, 1)
        ),
        ((2, 2, 3), (2,), (2,)),
    ),
    Row(
        "cross_entropy",
        lambda x: F.cross_entropy(x, mg.tensor([2, 0], device=x.device)),
        lambda x: -np.log(softmax(x, 1)[[0, 1], [2, 0]]).mean(),
        ONE,
    ),
    Row("fused", lambda x, y: apply(FUSED, x, y, function=mg.multiply), np.multiply, ((2, 3), (2, 3))),
    Row("recurrence", recurrence, two_steps, ((2, 2, 3), (2, 2), (2, 3), (2, 2))),
    Row("forward_algorithm", partial(F.ctc_loss, targets=[1], input_lengths=2, target_lengths=1), one_label, ONE),
    Row("convolution", partial(F.conv2d, padding=(1, 0)), convolution, ((2, 2, 2, 3), (2, 2, 2, 2), (2,))),
    Row(
        "transposed_convolution",
        partial(F.conv_transpose1d, stride=2),
        transposed_convolution,
        ((2, 2, 2), (2, 1, 3), (1,)),
    ),
    Row("max_pool", lambda x: F.max_pool2d(x, (2, 3)), lambda x: x.reshape(1, 2, 2, 2, 3).max((2, 4)), ((1, 4, 6),)),
    Row("sum_pool", lambda x: F.avg_pool2d(x, (2, 3)), lambda x: x.reshape(1, 2, 2, 2, 3).mean((2, 4)), ((1, 4, 6),)),
    Row(
        "gamma_quantile",
        lambda x: apply(GAMMA_QUANTILE, x + 0.5, mg.tensor(log_median(x), device=x.device)),
        log_median,
        ((4,),),
        positive=True,
    ),
    Row("fft", lambda x: mixed_parts(mg.fft.fft([1, 1j] @ x)), lambda x: mixed_parts(np.fft.fft([1, 1j] @ x)), ONE),
    Row("rfft", lambda x: mixed_parts(mg.fft.rfft(x, 4)), lambda x: mixed_parts(np.fft.rfft(x, 4)), ONE),
    Row("irfft", lambda x: mg.fft.irfft([1, 1j] @ x), lambda x: np.fft.irfft([1, 1j] @ x), ONE),
    Row("positions", positions, lambda x: np.arange(1, 7).reshape(2, 3), ONE),
    Row(
        "random_bits",
        lambda x: apply(random.RANDOM_BITS, mg.tensor(1234567, "uint64", x.device), positions(x)),
        lambda x: np.array([z >> 11 for z in splitmix64(1234567, 5)]),
        ((5,),),
    ),
    Row(
        "fraction",
        lambda x: apply(random.FRACTION, (x * 8).astype("int64") * (2**48 + 1)),
        lambda x: np.floor(x * 8) * (2**48 + 1) / 2**53,
        ((5,),),
        positive=True,
    ),
    Row("poisson", poisson_median, lambda x: np.vectorize(median_count)(np.floor(x * 8)), ((5,),), positive=True),
    Row(
        "gaussian",
        lambda u, v: apply(random.GAUSSIAN, mg.tensor(u, "float64") / 2, mg.tensor(v, "float64") / 2),
        lambda u, v: np.sqrt(-2 * np.log1p(-u / 2)) * np.sin(np.pi * (v / 2 - 0.5)),
        ((5,), (5,)),
        positive=True,
    ),
]
