"""The vectorised maths functions of exponentials.h and functions.h, against NumPy's in a more precise dtype."""

import itertools
import math

import numpy as np
import pytest

import minigrad as mg

EDGES = [0, -0.0, 1, -1, 2, -2, 3, -3, 0.5, -0.5, 0.625, np.inf, -np.inf, np.nan, 1e-42, -1e-42, 2**24 - 1, -(2**25)]
# These lie near the arguments at which exp overflows or underflows, in float32 and in float64.
OVERFLOWS = [88.72, 88.73, -103.9, 709.78, 709.79, -745.1, -745.2]


def assert_within_three_ulp(got, exact):
    """Assert an error of at most 3 units in the last place, and the right signs, zeros, infinities and NaNs."""
    got, rounded = got.numpy(), exact.astype(got.dtype)
    is_ordinary, is_number = np.isfinite(rounded) & (exact != 0), ~np.isnan(rounded)
    np.testing.assert_array_equal(got[~is_ordinary], rounded[~is_ordinary])
    np.testing.assert_array_equal(np.signbit(got[is_number]), np.signbit(rounded[is_number]))
    assert (np.abs(got - exact) / np.abs(np.spacing(rounded)))[is_ordinary].max() <= 3


@pytest.fixture(autouse=True)
def ignore_float_warnings():
    with np.errstate(all="ignore"):
        yield


@pytest.mark.parametrize("name", ["exp", "log", "tanh", "erf", "sin", "cos", "log1p", "expm1"])
@pytest.mark.sampled(every=4)
def test_float32(name):
    every_kind = np.arange(0, 2**32, 2099, dtype="uint64").astype("uint32").view("float32")
    # These lie near the zeros of sin and cos. The first is the float32 that comes nearest to one.
    near_zeros = [16367173 * 2.0**72, *np.arange(100_000) * np.pi / 2]
    x = np.concatenate([every_kind, np.float32(EDGES + OVERFLOWS + near_zeros)])
    exact = (np.vectorize(math.erf) if name == "erf" else getattr(np, name))(x.astype("float64"))
    assert_within_three_ulp(mg.jit(getattr(mg, name))(x), exact)


@pytest.mark.parametrize("name", ["exp", "log", "tanh"])
@pytest.mark.sampled(every=3)
def test_float64(name):
    rng, size = np.random.default_rng(0), 200_000
    every_kind, subnormal = (rng.integers(end, size=size, dtype="uint64").view("float64") for end in (2**64, 2**52))
    x = np.concatenate([every_kind, subnormal[:999], *rng.normal(0, [[0.3], [2], [400]], (3, size)), EDGES, OVERFLOWS])
    assert_within_three_ulp(mg.jit(getattr(mg, name))(x), getattr(np, name)(x.astype(np.longdouble)))


def test_float32_powers():
    rng, size = np.random.default_rng(0), 100_000
    any_pair = rng.integers(2**32, size=(2, size), dtype="uint32").view("float32")
    usual, whole = rng.normal(1, [[1], [30]], (2, size)), rng.integers(-20, 20, (2, size))
    x, y = np.concatenate(
        [any_pair, usual, whole, np.transpose([*itertools.product(EDGES, EDGES)])], 1, dtype="float32"
    )
    assert_within_three_ulp(mg.jit(mg.power)(x, y), np.power(x.astype("float64"), y.astype("float64")))
