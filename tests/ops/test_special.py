"""The special functions against SciPy, far into their tails."""

import numpy as np
import pytest

import minigrad as mg
from tests.helpers import assert_close, assert_same, leaf, peer

INF, NAN = np.inf, np.nan
SIZES = np.geomspace(1e-30, 1e30, 301)
NEGATIVE = -np.arange(0.03, 60, 0.37)
CLOSE = np.geomspace(1e-15, 0.5, 60)
# For each function: SciPy's name, the points, and the size below which the error is absolute, near a zero.
GRIDS = {
    "lgamma": ("gammaln", [*SIZES, *np.linspace(0.01, 12, 500), *(1 + CLOSE), *(2 - CLOSE)], 0.01),
    "lgamma:negative": ("gammaln", [*NEGATIVE, *(-CLOSE), *(-3 + CLOSE[30:])], 1),
    "digamma": ("digamma", [*SIZES, *np.linspace(0.01, 12, 500), *NEGATIVE, *(-CLOSE)], 1),
    "erfc": ("erfc", [*np.linspace(-6, 26, 999), *SIZES], 0),
    "erfinv": ("erfinv", [*np.linspace(-0.999, 0.999, 999), *SIZES[:150], *(1 - CLOSE), *(CLOSE - 1)], 0),
}


@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-13), ("float32", 2e-6)])
def test_values_match_scipy(run, dtype, tolerance):
    special = peer("scipy.special")
    points = {name: np.array(grid[1], dtype) for name, grid in GRIDS.items()}
    results = run(lambda xs: {name: getattr(mg, name.partition(":")[0])(x) for name, x in xs.items()})(points)
    for name, (theirs, _, floor) in GRIDS.items():
        expected = getattr(special, theirs)(points[name].astype("float64"))
        assert results[name].dtype == dtype
        margin = max(floor * tolerance, np.finfo(dtype).tiny)
        np.testing.assert_allclose(results[name].numpy(), expected, tolerance, margin, err_msg=name)


def test_lgamma_keeps_its_digits_at_its_zeros(run):
    """SciPy loses digits there, so the reference is the start of the Taylor series."""
    t = np.array([2.0**-50, -(2.0**-40), 2.0**-30])
    near_one = -np.euler_gamma * t + np.pi**2 / 12 * t * t
    np.testing.assert_allclose(run(mg.lgamma)(np.stack([1 + t, 2 + t])), [near_one, near_one + np.log1p(t)], 1e-14)


def test_five_derivatives_of_lgamma_match_scipy(run):
    special, x = peer("scipy.special"), np.array([1e-3, 0.4, 1, 3, 9, 50, 1e6, -0.3, -2.4, -7.9])

    def derivatives(x):
        found = [mg.lgamma(x)]
        for _ in range(5):
            found.append(found[-1].sum().backward(create_graph=True)[x])
        return [each.detach() for each in found[1:]]

    for order, got in enumerate(run(derivatives)(leaf(x))):
        np.testing.assert_allclose(got.numpy(), special.polygamma(order, x), 1e-12)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.sampled(every=2)
def test_poles_and_ends(run, device, dtype):
    def outputs(x):
        return mg.lgamma(x), mg.digamma(x), mg.erfc(x), mg.erfinv(x), mg.erfinv(x[:0]), mg.lgamma(x[0])

    lgamma, digamma, erfc, erfinv, empty, one = run(outputs)(mg.tensor([0, 1, -1, 2, INF, NAN], dtype, device))
    assert_same(lgamma, np.array([INF, 0, INF, 0, INF, NAN], dtype))
    assert_close(digamma, [-INF, -np.euler_gamma, NAN, 1 - np.euler_gamma, INF, NAN], 1e-6)
    assert_close(erfc[[0, 4, 5]], [1, 0, NAN])
    assert_same(erfinv, np.array([0, INF, -INF, NAN, NAN, NAN], dtype))
    assert (empty.shape, one.shape) == ((0,), ())


def test_integers_give_float32():
    assert_close(out := mg.lgamma(mg.arange(1, 6)).exp(), [1, 1, 2, 6, 24], 1e-6)
    assert out.dtype == mg.digamma(3).dtype == "float32"
