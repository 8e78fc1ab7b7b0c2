"""A product whose batch axes broadcast gives NumPy's numbers, and builds one gradient for a shared matrix."""

import math

import numpy as np
import pytest

import minigrad as mg
from minigrad.graph.tracing import graph_of
from tests.helpers import assert_close


def random_operands(rng):
    """Return two arrays whose product has up to three batch axes, each of which either operand may lack."""
    batch = rng.integers(1, 4, rng.integers(1, 4))
    rows, depth, columns = rng.choice([1, 1, 2, 3, 9, 17], 3)
    operands = []
    for matrix in ((rows, depth), (depth, columns)):
        own = np.where(rng.random(len(batch)) < 0.4, 1, batch)[rng.integers(len(batch) + 1) // 2 :]
        operands.append(rng.normal(size=(*own, *matrix)))
    return operands


def summed_to(gradient, shape):
    gradient = gradient.sum(tuple(range(gradient.ndim - len(shape))))
    return gradient.sum(tuple(axis for axis, size in enumerate(shape) if size == 1), keepdims=True)


def products_and_gradients(cases):
    results = []
    for a, b, g in cases:
        product, pullback = mg.vjp(mg.matmul, a, b)
        results.append((product, *pullback(g)))
    return results


@pytest.mark.parametrize(("wrap", "count"), [(lambda f: f, 300), (mg.jit, 12)], ids=["eager", "compiled"])
def test_random_shapes(wrap, count):
    rng = np.random.default_rng(0)
    cases = [(a, b, rng.normal(size=(a @ b).shape)) for a, b in (random_operands(rng) for _ in range(count))]
    for (a, b, g), got in zip(cases, wrap(products_and_gradients)(mg.tree.map(mg.tensor, cases))):
        expected = a @ b, summed_to(g @ b.mT, a.shape), summed_to(a.mT @ g, b.shape)
        for ours, numpys in zip(got, expected):
            assert_close(ours, numpys)


def test_nan_and_infinity_stay_in_their_own_example(run):
    rng = np.random.default_rng(0)
    w, x = rng.normal(size=(20, 20)), rng.normal(size=(5, 20, 2))
    x[1, 3, 0], x[2, 4, 1] = np.nan, np.inf
    np.testing.assert_allclose(run(mg.matmul)(w, x).numpy(), w @ x, 1e-10)


@pytest.mark.parametrize(
    ("a", "b"), [((9, 9), (0, 9, 2)), ((0, 1, 1, 9), (3, 9, 9)), ((9, 0), (3, 0, 1)), ((3, 0, 9), (1, 9, 9))]
)
def test_empty_operands(a, b):
    assert_close(mg.ones(a) @ mg.ones(b), np.ones(a) @ np.ones(b))


@pytest.mark.parametrize("columns", [1, 2])
def test_the_result_is_in_row_major_order(columns):
    product = mg.ones((4, 20, 20)) @ mg.ones((3, 4, 20, columns))
    assert product.reshape(-1).shape == mg.reshape(product, -1, copy=False).shape


@pytest.mark.parametrize(
    ("function", "w", "x"),
    [
        (lambda w, x: w @ x, (20, 30), (30,)),
        (lambda w, x: w @ x, (20, 30), (30, 3)),
        (lambda w, x: x @ w, (4, 30, 20), (4, 2, 30)),
        (lambda w, x: mg.einsum("im,iom->om", x, w), (20, 30, 4), (20, 4)),
    ],
)
def test_the_gradient_of_a_shared_weight_is_never_held_for_each_example(function, w, x):
    examples = 7
    gradient = mg.grad(lambda w, xs: mg.vmap(function, (None, 0))(w, xs).square().sum())
    graph = graph_of(gradient, [mg.ones(w), mg.ones((examples, *x))])
    assert max(math.prod(var.shape) for call in graph.calls for var in call.outputs) < examples * math.prod(w)


def test_the_hessian_of_a_logistic_regression(run):
    rng = np.random.default_rng(0)
    x, w = rng.normal(size=(90, 7)), rng.normal(size=7)
    p = 1 / (1 + np.exp(-x @ w))
    hessian = run(mg.hessian(lambda w, x: mg.logaddexp(0, x @ w).sum()))(mg.tensor(w), mg.tensor(x))
    assert_close(hessian, x.T * p * (1 - p) @ x, 1e-11)
