"""Tests of `mg.distributions` in far tails, with huge parameters, and with mixture weights of zero.

The expected values are mathematical limits, finite differences, or come from Python's standard library.
"""

import math
from statistics import NormalDist

import numpy as np
import pytest

import minigrad as mg
from minigrad import distributions as D
from tests.helpers import assert_close


def doubles(values):
    return mg.tensor(values, "float64")


TAILS = [1e-300, 1e-100, 1e-20, 1e-9, 0.01, 0.5, 0.99, 1 - 1e-12]
# For each family, a function that makes the distribution, and its exact quantile function.
QUANTILES = {
    "Normal": (lambda: D.Normal(doubles(0), 1), NormalDist().inv_cdf),
    "LogNormal": (lambda: D.LogNormal(doubles(0), 1), lambda p: math.exp(NormalDist().inv_cdf(p))),
    "Laplace": (lambda: D.Laplace(doubles(0), 1), lambda p: math.log(2 * p) if p < 0.5 else -math.log(2 * (1 - p))),
    "Exponential": (lambda: D.Exponential(doubles(1)), lambda p: -math.log1p(-p)),
}


@pytest.mark.parametrize("name", QUANTILES)
def test_quantiles_and_the_cdf_reach_far_into_the_tails(name, run):
    make, quantile = QUANTILES[name]
    expected = list(map(quantile, TAILS))
    found, back = run(lambda p, x: (make().icdf(p), make().cdf(x)))(doubles(TAILS), doubles(expected))
    np.testing.assert_allclose(found, expected, 1e-9)
    np.testing.assert_allclose(back, TAILS, 1e-9)


def test_a_normal_quantile_in_float32_and_its_slope():
    assert_close(D.Normal(0, 1).icdf(1e-20), np.float32(-9.26234), 1e-5)
    slope = mg.grad(D.Normal(doubles(0), 1).icdf)(doubles(1e-20))
    assert slope.item() == pytest.approx(1 / NormalDist().pdf(NormalDist().inv_cdf(1e-20)))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("size", [1e10, 1e16, 1e30])
def test_with_a_huge_parameter_a_distribution_is_about_normal(size, dtype):
    """Each case is a distribution, its mean, the point at which its density is checked, and its variance."""
    n = mg.tensor(size, dtype)
    cases = [
        (D.StudentT(n), 0, 1, 1),
        (D.Gamma(n, n), 1, 1, 1 / size),
        (D.Poisson(n), n, n, size),
        (D.Beta(n, n), 0.5, 0.5, 1 / (8 * size)),
    ]
    for distribution, mean, x, variance in cases:
        log_scale = math.log(math.tau * variance) / 2
        assert float(distribution.log_prob(x)) == pytest.approx(-log_scale - float(x - mean) ** 2 / 2, 1e-5), (
            distribution
        )
        if not isinstance(distribution, D.Poisson):  # which has no entropy in closed form
            assert float(distribution.entropy()) == pytest.approx(log_scale + 0.5, 1e-5), distribution


@pytest.mark.parametrize("what", ["log_prob", "cdf", "mean", "variance"])
def test_the_slope_of_a_mixture_in_a_weight_of_zero(what, run):
    def measure(weights):
        mixture = D.MixtureSameFamily(D.Categorical(weights), D.Normal(doubles([0, 2, -1]), doubles([1, 0.5, 2])))
        found = getattr(mixture, what)
        return found(doubles(1.5)) if callable(found) else found

    weights, step = doubles([0.7, 0, 0.3]), 1e-7
    expected = mg.stack([(measure(weights + step * row) - measure(weights)) / step for row in np.eye(3)])
    assert_close(run(mg.grad(measure))(weights), expected, 1e-4)
