"""A small weight's gradient over a long batch, which the compiler sums in stretches."""

import numpy as np
import pytest

import minigrad as mg


@pytest.mark.parametrize(
    ("batch", "inputs", "outputs", "dtype", "is_split"),
    [
        (1000, 32, 32, "float32", True),
        (777, 3, 21, "float64", True),
        (512, 17, 1, "float32", True),
        (997, 8, 8, "float32", False),
    ],
)
def test_it_is_the_whole_product(batch, inputs, outputs, dtype, is_split):
    rng = np.random.default_rng(batch)
    x, w = (rng.normal(size=shape).astype(dtype) for shape in [(batch, inputs), (inputs, outputs)])
    gradient = mg.jit(mg.grad(lambda w, x: (x @ w).sin().sum()))
    expected = x.T @ np.cos(x.astype("float64") @ w)
    np.testing.assert_allclose(gradient(mg.tensor(w), mg.tensor(x)), expected, atol=2000 * np.finfo(dtype).eps)
    assert (f", {batch}, in0" not in gradient.source()) == is_split
    x[batch - 1, 0] = np.nan
    assert np.isnan(gradient(mg.tensor(w), mg.tensor(x)).numpy()).all()
