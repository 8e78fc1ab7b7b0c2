"""Compiled gathers and scatters along inner axes, against NumPy."""

import numpy as np
import pytest

import minigrad as mg
from minigrad.nn import functional as F
from tests.compiler.training import cut_finely
from tests.helpers import assert_close


def random_case(rng):
    """Return an array, an order for its axes, and a key with one or two index arrays that may repeat or be negative."""
    shape = rng.choice([1, 3, 5, 8], 4)
    order = rng.permutation(4) if rng.random() < 0.4 else np.arange(4)
    key = [slice(None, None, rng.choice([1, 1, -1])) for _ in range(4)]
    index_shape = rng.integers(1, 5, rng.integers(1, 3))
    for axis in rng.choice([1, 2, 3], rng.integers(1, 3), replace=False):
        key[axis] = rng.integers(-shape[order[axis]], shape[order[axis]], index_shape)
    return rng.normal(size=shape), tuple(map(int, order)), tuple(key)


def compare_some(seed):
    """Check the values and the gradients of twelve random cases against NumPy."""
    rng = np.random.default_rng(seed)
    cases = [random_case(rng) for _ in range(12)]
    seeds = [rng.normal(size=x.transpose(order)[key].shape) for x, order, key in cases]

    @mg.jit
    def both_ways(arrays, seeds):
        results = []
        for x, seed, (_, order, key) in zip(arrays, seeds, cases):
            y = (x * 2).transpose(order)[key]
            results.append((y + 1, y.backward(seed)[x]))
        return results

    arrays = [mg.tensor(x, "float64", requires_grad=True) for x, _, _ in cases]
    results = both_ways(arrays, [mg.tensor(seed, "float64") for seed in seeds])
    for (y, grad), seed, (x, order, key) in zip(results, seeds, cases):
        expected = np.zeros_like(x)
        np.add.at(expected.transpose(order), key, 2 * seed)
        assert_close(y, 2 * x.transpose(order)[key] + 1, 1e-12)
        assert_close(grad, expected, 1e-12)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.sampled(every=3)
def test_random_keys_give_numpys_values_and_gradients(monkeypatch, seed):
    if seed % 2:
        cut_finely(monkeypatch, threads=2)
    compare_some(seed)


@pytest.mark.parametrize(("rows", "iterations"), [(2, 3), (64, 400)])
def test_a_loop_adds_up_the_gradient_of_columns_that_each_iteration_picks(monkeypatch, rows, iterations):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    rng = np.random.default_rng(0)
    x, picks = rng.normal(size=(rows, 5)), rng.integers(5, size=(iterations, 3))

    def total(x, picks):
        last, _ = mg.scan(lambda sums, pick: (sums + x[:, pick] ** 2, None), mg.zeros((rows, 3), "float64"), picks)
        return last.sum()

    grad = mg.jit(mg.grad(total))(mg.tensor(x, "float64"), mg.tensor(picks))
    assert_close(grad, 2 * x * np.bincount(picks.ravel(), minlength=5), 1e-12)


def test_a_column_that_is_picked_very_often_gets_an_accurate_sum():
    picks = np.zeros(300_000, int)
    grad = mg.jit(mg.grad(lambda x, w: (x[:, picks] * w).sum()))(mg.ones((2, 3)), mg.full((2, len(picks)), 0.1))
    assert_close(grad, [[30_000, 0, 0]] * 2, 1e-6)


def test_resizing_an_image_transposes_no_array():
    resize = mg.jit(mg.grad(lambda x: (F.interpolate(x, scale_factor=2, mode="bilinear") ** 2).sum()))
    source = resize.source(mg.ones((2, 3, 5, 7)))
    assert "gather of (2, 3, 5, 2, 14) in (2, 3, 5, 7)" in source
    assert "scatter of (2, 3, 5, 2, 14) in (2, 3, 5, 7)" in source
