"""Compiled code gives the results of eager mode: on training runs, on random graphs, and kernel by kernel."""

import numpy as np
import pytest

import minigrad as mg
from minigrad import nn, optim
from minigrad.nn import functional as F
from tests.helpers import assert_close, assert_same, leaf
from tests.random_graphs import random_program


def train(wrap, dtype, steps, device="cpu"):
    """Train a small net with its step wrapped in `wrap`. Return each step's loss and gradients, then the weights."""
    mg.seed(1)
    model = nn.Sequential(nn.Linear(9, 37), nn.ReLU(), nn.Dropout(0.3), nn.Linear(37, 11), nn.Tanh(), nn.Linear(11, 5))
    model.astype(dtype).to(device)
    opt = optim.AdamWConfig(grad_clipping=optim.GradientClippingConfig.global_norm(0.3)).init()

    @wrap
    def step(x, y, lr):
        loss = F.cross_entropy(model(x), y)
        grads = loss.backward()
        opt.step(lr, model, grads)
        return loss, *(grads[p] for p in model.parameters())

    rng = np.random.default_rng(0)
    history = [step(rng.normal(size=(13, 9)), rng.integers(5, size=13), 0.01 / (1 + i)) for i in range(steps)]
    return [*(tensor for results in history for tensor in results), *model.parameters()]


@pytest.mark.slow
def test_100_float64_steps_with_dropout_and_a_changing_rate(device):
    for got, expected in zip(train(mg.jit, "float64", 100, device), train(lambda f: f, "float64", 100), strict=True):
        assert_close(got, expected, 1e-9)


def test_one_float32_loss_and_its_gradients():
    for got, expected in zip(train(mg.jit, "float32", 1)[:7], train(lambda f: f, "float32", 1)):
        assert got.dtype == "float32"
        assert abs(got - expected).max() <= 1e-4 * abs(expected).max()


def test_a_compiled_run_repeats_bit_for_bit():
    for first, second in zip(train(mg.jit, "float32", 5), train(mg.jit, "float32", 5)):
        assert_same(first, second)


@pytest.mark.parametrize("seed", range(40))
@pytest.mark.sampled(every=41)
def test_random_graphs(seed, device):
    program, make_inputs = random_program(seed)
    compiled = mg.jit(program)
    eager_inputs, compiled_inputs = make_inputs(), make_inputs(device)
    for _ in range(2):  # the second call starts from what the first one wrote
        got, expected = [*compiled(*compiled_inputs), *compiled_inputs], [*program(*eager_inputs), *eager_inputs]
        for a, b in zip(got, expected, strict=True):
            assert a.dtype == b.dtype
            assert_close(a, b, 1e-9)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("float64", 1e-12)])
@pytest.mark.sampled(every=5)
def test_products_of_awkward_sizes_and_layouts(dtype, tolerance, device):
    rng = np.random.default_rng(0)
    sizes = [(1, 1, 1), (7, 3, 15), (9, 257, 33), (16, 600, 64), (50, 1, 17), (1, 40, 70), (3, 0, 2)]
    pairs = [(rng.normal(size=(m, k)).astype(dtype), rng.normal(size=(k, n)).astype(dtype)) for m, k, n in sizes]

    def products(pairs):
        return [(a @ b, b.T @ a.T, a[::-1, ::2] @ b[::2, ::-1]) for a, b in pairs]

    for got, expected in zip(
        mg.jit(products)([[mg.tensor(x, device=device) for x in pair] for pair in pairs]), products(pairs)
    ):
        for a, b in zip(got, expected):
            assert_close(a, b, tolerance)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("float64", 1e-12)])
@pytest.mark.sampled(every=2)
def test_products_with_few_columns(dtype, tolerance):
    rng = np.random.default_rng(0)
    sizes = [(1, 16, 1), (5, 45, 3), (37, 21, 4), (48, 32, 2)]
    pairs = [(rng.normal(size=(2, m, k)).astype(dtype), rng.normal(size=(k, n)).astype(dtype)) for m, k, n in sizes]
    pairs[1][0][0, 0, 31] = np.inf  # where the last vector of a row overlaps the one before

    def products(pairs):
        return [(a @ b, a @ (b + 0 * a[:, :1, :1]), a.mT @ a[..., 1:4], a[0].T.copy().T @ b) for a, b in pairs]

    with np.errstate(invalid="ignore"):
        mg.tree.map(
            lambda a, b: assert_close(a, b, tolerance), mg.jit(products)(mg.tree.map(mg.tensor, pairs)), products(pairs)
        )


def test_long_float32_sums_stay_accurate(device):
    sums = mg.jit(lambda x: (x.sum(), x[:, :2].sum(), x.T.sum(1)[0] * 0 + x.reshape(2, -1).T.sum(0)[0]))
    assert_close([t.item() for t in sums(mg.full((1_000_000, 3), 0.1, device=device))], [3e5, 2e5, 1.5e5], 1e-6)


def test_elementwise_arithmetic_rounds_as_in_eager_mode():
    def arithmetic(a, b):
        return a * b + a, (a * b - b * a).sqrt(), a / b - 0.1

    a, b = mg.random.normal(1000), mg.random.normal(1000)
    for got, expected in zip(mg.jit(arithmetic)(a, b), arithmetic(a, b)):
        assert_same(got, expected)


def test_a_long_chain_compiles_to_few_kernels():
    def chain(x):
        y = x
        for _ in range(3000):
            y = y + 1
        return y, y.sum().backward()[x]

    compiled = mg.jit(chain)
    assert [t.tolist() for t in compiled(leaf([0, 1]))] == [[3000, 3001], [1, 1]]
    assert compiled.source().count("MG_KERNEL void") < 8
