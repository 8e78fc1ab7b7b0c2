"""A weight's gradient: summed across the tiles of a long batch, or merged from the terms of a Python loop."""

import numpy as np
import pytest

import minigrad as mg
from minigrad import nn
from minigrad.compiler.pipeline import C_PASSES, run_passes
from tests.compiler.training import cut_finely
from tests.helpers import assert_close, names, ops_of


@pytest.mark.parametrize(
    ("batch", "inputs", "outputs", "dtype"),
    [(1000, 32, 32, "float32"), (777, 3, 21, "float64"), (512, 17, 1, "float32"), (997, 21, 3, "float32")],
)
def test_tiles_add_up_to_the_whole_product(monkeypatch, batch, inputs, outputs, dtype):
    cut_finely(monkeypatch, threads=2)
    rng = np.random.default_rng(batch)
    x, w = (rng.normal(size=shape).astype(dtype) for shape in [(batch, inputs), (inputs, outputs)])
    gradient = mg.jit(mg.grad(lambda w, x: (x @ w).sin().sum()))
    expected = x.T @ np.cos(x.astype("float64") @ w)
    np.testing.assert_allclose(gradient(mg.tensor(w), mg.tensor(x)), expected, atol=2000 * np.finfo(dtype).eps)
    assert "the start of a matmul" in gradient.source()
    x[batch - 1, 0] = np.nan
    assert np.isnan(gradient(mg.tensor(w), mg.tensor(x)).numpy()).all()


@pytest.mark.slow
@pytest.mark.parametrize(("batch", "width", "threads"), [(1, 9, 1), (7, 1, 1), (13, 21, 2), (6, 70, 3)])
def test_a_weight_that_a_python_loop_uses_again_and_again(monkeypatch, batch, width, threads):
    cut_finely(monkeypatch, threads)
    rng = np.random.default_rng(batch)
    shapes = (width, width), (width,), (batch, width)
    inputs = [mg.tensor(rng.normal(size=shape) / width**0.5, "float64") for shape in shapes]

    def loss(weight, bias, h):
        for iteration in range(20):  # the weight is also used transposed, and outside the loop
            h = (h @ (weight.T if iteration % 2 else weight) + bias).tanh()
        return (h[:1] @ weight).sum() + h.sum() + (weight**2).sum()

    gradient = mg.grad(loss, (0, 1))
    compiled = mg.jit(gradient)
    for got, expected in zip(compiled(*inputs), gradient(*inputs)):
        assert_close(got, expected, 1e-12)


def test_a_loops_terms_become_one_product_and_one_sum():
    layer, x = nn.Linear(5, 5), mg.ones((3, 5))
    found = names(run_passes(C_PASSES, ops_of(lambda: list(nn.Sequential(*[layer] * 10)(x).backward(x).values()))))
    # Nine products go forwards, as the last output is not needed. Nine go backwards, and one gives the weight's
    # gradient. The bias's gradient is summed in two stages.
    assert (found.count("matmul"), found.count("sum")) == (9 + 9 + 1, 2)
