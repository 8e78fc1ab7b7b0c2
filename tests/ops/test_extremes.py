"""Values and gradients at kinks, poles, infinities and NaN, in eager mode and compiled."""

import math

import numpy as np
import pytest

import minigrad as mg
from minigrad.nn import functional as F
from tests.helpers import assert_close, leaf, value_and_gradients

INF, NAN = np.inf, np.nan

# Each case is a function, its input, and the expected gradient of the sum of its result.
GRADIENTS = {
    "max shares": (mg.max, [1, 3, 3], [0, 0.5, 0.5]),
    "min shares": (mg.min, [1, 1, 3], [0.5, 0.5, 0]),
    "max of infinities": (mg.max, [INF, 0, INF], [0.5, 0, 0.5]),
    "maximum shares": (lambda x: mg.maximum(x, 1), [0, 1, 2], [0, 0.5, 1]),
    "minimum shares": (lambda x: mg.minimum(1, x), [0, 1, 2], [1, 0.5, 0]),
    "relu at 0": (mg.relu, [-1, 0, 1], [0, 0, 1]),
    "abs at 0": (mg.abs, [-1, 0, 1], [-1, 0, 1]),
    "clip at its limits": (lambda x: x.clip(0, 1), [-1, 0, 1, 2], [0, 1, 1, 0]),
    "powers of 0": (lambda x: x ** np.array([0, 1, 2]), 0, 1),
    "0 to a power": (lambda b: np.array([0, 3]) ** b, [2, 2], [0, 9 * np.log(3)]),
    "a negative base": (lambda x: x**4.0, [-2], [-32]),
    "std of equal values": (mg.std, [2, 2, 2], [0, 0, 0]),
    "log not taken": (lambda x: mg.where(x > 0, mg.log(x), 3 * x), [0, 2], [3, 0.5]),
    "sqrt not taken": (lambda x: mg.where(x > 0, mg.tanh(mg.sqrt(x)) * 0 + x, 3 * x), [-1, 4], [3, 1]),
    "division not taken": (lambda x: mg.where(x != 0, 1 / x, x), [0, 2], [1, -0.25]),
    "overflow not taken": (lambda x: mg.where(x < 1, mg.exp(x), x), [0, 1000], [1, 1]),
    "p log p": (lambda p: mg.where(p > 0, p * mg.log(p), 0), [0, 1], [0, 1]),
    "root of relu": (lambda x: mg.sqrt(mg.relu(x)), [-1, 4], [0, 0.25]),
    "a pole that is sliced away": (lambda x: mg.log(x)[1:], [0, 2], [0, 0.5]),
    "the norm of zeros": (mg.linalg.norm, [0, 0], [0, 0]),
    "a 3-norm of zeros": (lambda x: mg.linalg.norm(x, 3), [0, 0], [0, 0]),
    "the spectral norm of zeros": (lambda x: mg.linalg.norm(x, 2), [[0, 0]], [[0, 0]]),
    "a norm that would overflow": (mg.linalg.norm, [3e300, 4e300], [0.6, 0.8]),
    "hypot and arctan2 at the origin": (lambda x: mg.hypot(x[0], x[1]) + mg.arctan2(x[0], x[1]), [0, 0], [0, 0]),
    "prod with a zero": (mg.prod, [2, 0, 3], [0, 6, 0]),
    "prod with two zeros": (mg.prod, [0, 0, 3], [0, 0, 0]),
    "cumprod with a zero": (mg.cumprod, [2, 0, 3], [1, 8, 0]),
    "det of a singular matrix": (mg.linalg.det, [[1, 2], [2, 4]], [[4, -2], [-2, 1]]),
    "logsumexp of nothing": (mg.logsumexp, [-INF, -INF], [0, 0]),
    "logsumexp of huge values": (mg.logsumexp, [1e300, 1e300, -INF], [0.5, 0.5, 0]),
    "logaddexp of equal infinities": (lambda x: mg.logaddexp(x[0], x[1]), [-INF, -INF], [0.5, 0.5]),
    "the last of repeated writes": (lambda v: mg.zeros(2, device=v.device).at[[0, 0, 1]].set(v), [1, 2, 3], [0, 1, 1]),
    "max pooling takes the first": (lambda x: F.max_pool1d(x, 3), [[1, 3, 3]], [[0, 1, 0]]),
    "top_k takes the first": (lambda x: mg.top_k(x, 1).values, [1, 3, 3], [0, 1, 0]),
    "cosine similarity with zeros": (lambda x: F.cosine_similarity(x, [[0, 0]]), [[0, 0]], [[0, 0]]),
    "BCE with logits at 0": (
        lambda x: F.binary_cross_entropy_with_logits(x, [0, 1], reduction="sum"),
        [0, 0],
        [0.5, -0.5],
    ),
    "BCE with huge logits": (
        lambda x: F.binary_cross_entropy_with_logits(x, [0, 1, 1, 0], reduction="sum"),
        [1e30, -1e30, INF, -INF],
        [1, -1, 0, 0],
    ),
    "KL with an impossible class": (lambda x: F.kl_div(x, [1, 0], reduction="sum"), [0, -INF], [-1, 0]),
    "Huber far out": (lambda x: F.huber_loss(x, [0]), [1e300], [1]),
    "a true pole": (mg.sqrt, [0], [INF]),
}


@pytest.mark.parametrize("case", GRADIENTS)
@pytest.mark.sampled(every=7)
def test_gradient(run, case, device):
    function, x, expected = GRADIENTS[case]
    assert_close(run(value_and_gradients(function))(leaf(x, device=device))[1], expected)


def test_powers_of_zero_sum_to_one(run):
    assert run(lambda x: (x ** [0, 1, 2]).sum())(leaf(0)).item() == 1


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.sampled(every=3)
def test_activations_saturate_without_warnings(run, dtype, device):
    def outputs(x):
        functions = [mg.sigmoid, mg.tanh, mg.relu, F.softmax, F.log_softmax, F.gelu, lambda x: F.gelu(x, "tanh")]
        return [value_and_gradients(f)(x) for f in (*functions, F.silu, F.softplus, F.elu)]

    expected = [[1, 0, 0], [1, -1, -1], [200, 0, 0], [1, 0, 0], [0, -400, -2200], *[[200, 0, 0]] * 4, [200, -1, -1]]
    for (out, grad), value in zip(run(outputs)(leaf([200, -200, -2000], dtype, device)), expected):
        assert_close(out, value)
        assert np.isfinite(grad.numpy()).all()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.sampled(every=3)
def test_nan_is_never_hidden(run, dtype, device):
    def outputs(x, long):
        each = [x.relu(), x.clip(0, 1), mg.maximum(x, 0), mg.maximum(0, x), mg.minimum(x, 0), mg.minimum(0, x)]
        each += [mg.clip(0.5, x, 1), x.abs(), x.sign(), x.exp(), x.log(), x.tanh(), x.sigmoid()]
        each += [
            F.gelu(x),
            F.silu(x),
            F.elu(x),
            F.leaky_relu(x),
            F.softplus(x),
            mg.logsumexp(long),
            mg.linalg.norm(long),
        ]
        each += [F.max_pool1d(long[None], 200)[0, 0], mg.top_k(long, 1).values[0], F.huber_loss(x, 0)]
        return mg.stack([*each, long.max(), long.min(), F.softmax(long)[0]]), long.argmax(), long.argmin()

    long = np.arange(200, dtype=dtype)
    long[77] = NAN
    values, largest, smallest = run(outputs)(mg.tensor(NAN, dtype, device), mg.tensor(long, device=device))
    assert np.isnan(values.numpy()).all()
    assert largest.item() == smallest.item() == 77


@pytest.mark.parametrize(("function", "masked"), [(F.softmax, 0), (F.log_softmax, -INF)])
def test_a_fully_masked_row_has_no_probability_and_no_gradient(run, function, masked):
    def weighted(x):
        out = function(x)
        return out, out.backward([[1, 2], [1, 2]])[x]

    out, grad = run(weighted)(leaf([[-INF, -INF], [0, 0]]))
    assert (out[0].tolist(), grad[0].tolist()) == ([masked, masked], [0, 0])
    assert_close(grad[1], [-0.25, 0.25] if function is F.softmax else [-0.5, 0.5])


def test_attention_on_a_fully_masked_row_gives_zeros(run):
    attend = value_and_gradients(lambda q, k, v: F.scaled_dot_product_attention(q, k, v, [[False, False]]))
    for result in run(attend)(leaf([[1, 2]]), leaf(np.eye(2)), leaf(np.eye(2))):
        assert not result.any()


def test_normalisation_is_accurate_far_from_zero(run):
    def outputs(x):
        batch = F.batch_norm(x[:, None], None, None, training=True)
        return F.layer_norm(x, 3), F.group_norm(x[None], 1).ravel(), batch.ravel()

    for values in ([30000, 30001, 30002], [30000.25, 30001, 30002.5]):
        for out in run(outputs)(mg.tensor(values, "float32")):
            assert_close(out, (values - np.mean(values)) / np.sqrt(np.var(values) + 1e-5), 1e-6)


def test_bce_keeps_its_value_for_huge_logits(run):
    loss = run(F.binary_cross_entropy_with_logits)(mg.tensor([1e30, -200, INF]), mg.tensor([0, 1, 1]), reduction="none")
    assert_close(loss, [1e30, 200, 0], 1e-6)


@pytest.mark.parametrize(("dtype", "ulps"), [("float32", 2), ("float64", 2)])
def test_erf_is_accurate(dtype, ulps):
    x = np.concatenate([np.linspace(-7, 7, 20001), np.geomspace(1e-30, 1, 999), [INF, -INF]]).astype(dtype)
    exact = np.array([math.erf(value) for value in x])
    assert (np.abs(mg.erf(x).numpy() - exact) <= ulps * np.finfo(dtype).eps * np.abs(exact)).all()
