"""Long float32 sums are accurate to 1e-5, in every op and gradient that contains one.

Each case here would be far off if its terms were simply added one after another in float32.
"""

import numpy as np
import pytest

import minigrad as mg
from minigrad import nn, optim
from minigrad.nn import functional as F
from tests.helpers import leaf, values

N = 300_000
THIRD = float(np.float32(0.3))


def assert_all_near(got, expected):
    assert got.dtype == mg.float32
    np.testing.assert_allclose(values(got), np.broadcast_to(expected, got.shape), 1e-5)


def gradient(function, shape, device, fill=0.0):
    """Return a function of `x` that gives the gradient of `function(x, w).sum()` for a parameter `w` of this shape."""
    w = leaf(np.full(shape, fill), "float32", device)
    return lambda x: function(x, w).sum().backward()[w]


def test_the_mean_of_a_set_of_images(run):
    assert_all_near(run(lambda x: x.mean(axis=(0, 1, 2)))(mg.full((2000, 32, 32, 3), 0.3)), 0.3)


def test_the_gradient_of_a_bias(run):
    assert_all_near(run(gradient(lambda x, b: (x + b).mean(), 4, "cpu"))(mg.zeros((1_000_000, 4))), 0.25)


# Each case is a function of a tensor of shape (N, 2) filled with 0.3, and the value expected in its result.
FORWARD = {
    "sum": (lambda x: x.sum(0), N * THIRD),
    "sum of all": (lambda x: x.sum(), 2 * N * THIRD),
    "sum of a transposed view": (lambda x: x.T.sum(1), N * THIRD),
    "sum of a column": (lambda x: x[:, 0].sum(), N * THIRD),
    "sum of a broadcast": (lambda x: mg.broadcast_to(x[0], (N, 2)).sum(), 2 * N * THIRD),
    "sum over a middle axis": (lambda x: x.reshape(2, -1, 2).sum(1), N / 2 * THIRD),
    "sum over two axes apart": (lambda x: x.reshape(-1, 2, 2).sum((0, 2)), N * THIRD),
    "var": (lambda x: mg.concatenate([x, -x]).var(0), THIRD**2),
    "norm": (lambda x: mg.linalg.norm(x, 1, axis=0), N * THIRD),
    "logsumexp": (lambda x: mg.logsumexp(mg.concatenate([x, x * 0]), 0).exp(), N * (1 + np.exp(THIRD))),
    "softmax": (lambda x: F.softmax(mg.concatenate([x, x * 0]), 0)[-1], 1 / (N * (1 + np.exp(THIRD)))),
    "cumsum": (lambda x: x.cumsum(0), np.arange(1, N + 1)[:, None] * THIRD),
    "cumsum of all": (lambda x: x.cumsum()[-1], 2 * N * THIRD),
    "dot": (lambda x: x[:, 0] @ x[:, 1], N * THIRD**2),
    "matmul": (lambda x: x.T @ x, N * THIRD**2),
    "einsum": (lambda x: mg.einsum("ij,ij->j", x, x), N * THIRD**2),
    "scatter-add": (lambda x: (x[:1] * 0).at[np.zeros(N, int)].add(x), N * THIRD),
    "average pooling": (lambda x: F.adaptive_avg_pool2d(x.reshape(1, 1, -1, 2), 1), THIRD),
}


@pytest.mark.parametrize("name", FORWARD)
@pytest.mark.sampled(every=7)
def test_ops(name, run, device):
    function, expected = FORWARD[name]
    assert_all_near(run(function)(mg.full((N, 2), 0.3, device=device)), expected)


def test_a_deep_product_of_wide_matrices(run):
    assert_all_near(run(lambda x: x.T @ x)(mg.full((1_000_003, 8), 0.3)), 1_000_003 * THIRD**2)


# Each case is a function of that tensor and of a parameter, the parameter's shape, and its expected gradient.
BACKWARD = {
    "broadcast": (lambda x, w: x * w, (2,), N * THIRD),
    "embedding": (lambda x, w: F.embedding(np.zeros(N, int), w) * x, (1, 2), N * THIRD),
    "linear weight": (F.linear, (3, 2), N * THIRD),
    "linear bias": (lambda x, b: F.linear(x, x[:2], b) * x, (2,), N * THIRD),
    "layer norm bias": (lambda x, b: F.layer_norm(x, 2, x[0], b) * x, (2,), N * THIRD),
    "convolution weight": (lambda x, w: F.conv2d(x.reshape(-1, 1, 10, 10), w), (2, 1, 1, 1), 2 * N * THIRD),
    "convolution bias": (
        lambda x, b: F.conv2d(x.reshape(-1, 1, 10, 10), x[:2, :1, None, None], b) * 0.3,
        (2,),
        2 * N * THIRD,
    ),
    "cumsum": (lambda x, w: mg.concatenate([w, x]).cumsum(0)[1:] * x, (1, 2), N * THIRD),
}


@pytest.mark.parametrize("name", BACKWARD)
@pytest.mark.sampled(every=5)
def test_gradients(name, run, device):
    function, shape, expected = BACKWARD[name]
    assert_all_near(run(gradient(function, shape, device))(mg.full((N, 2), 0.3, device=device)), expected)


def test_batch_norm_statistics(run):
    layer = nn.BatchNorm2d(3, momentum=1.0)
    run(layer)(mg.full((2000, 3, 8, 8), 0.3))
    assert_all_near(layer.running_mean, THIRD)


@pytest.mark.parametrize("use", [lambda w: w * 0.3, lambda w: w[:] * 0.3, lambda w: w[[0]] * 0.3])
@pytest.mark.sampled(every=3)
def test_a_tensor_that_is_used_very_often(use):
    w = leaf([1.0], "float32")
    assert_all_near(mg.stack([use(w) for _ in range(5000)]).sum().backward()[w], 5000 * THIRD)


def test_a_long_round_of_an_accumulator():
    w, accumulator = leaf([1.0], "float32"), optim.GradientsAccumulator()
    grads = (w * 0.3).sum().backward()
    for _ in range(5000):
        accumulator.accumulate([w], grads)
    assert_all_near(accumulator.grads()[w], 5000 * THIRD)
