"""The ops that are built from other ops, against NumPy: in eager mode, through `np.`, under vmap and compiled.

`trials.py` explains the rows of the table. In a row, `f` is the op from NumPy or minigrad, and `c` is the `Case`.
"""

import inspect

import numpy as np
import pytest

import minigrad as mg
from minigrad.ops.interop import COUNTERPARTS
from tests.helpers import assert_close
from tests.ops import test_against_numpy
from tests.ops.trials import Case, Trial, check_compiled

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy warns of empty and infinite values
ROWS = {}


def rows(names, make):
    """Add a row `make(f, c)` for each op in `names`. A name such as "where:alone" adds a second row for one op."""
    for name in names.split():
        ROWS[name] = lambda lib, c, name=name: make(getattr(lib, name.partition(":")[0]), c)


def whole(x, dtype="int64"):
    return np.floor(x).astype(dtype)


def with_holes(c, x):
    """Return `x` with some of its elements replaced by NaN or an infinity."""
    return np.where(c.rng.random(x.shape) < 0.3, c.rng.choice([np.nan, np.nan, np.inf, -np.inf], x.shape), x)


def difference(f, c):
    x = c.x(least=1)
    ends = {end: c.x(c.pick((), x.shape)) for end in ("prepend", "append") if c.pick(0, 1)}
    return f(x, c.pick(0, 1, 1, 2, 7), c.axis(x), **ends)


def integral(f, c):
    y = c.x(least=1)
    axis = c.axis(y)
    return f(y, c.pick(None, c.x(y.shape), c.x([y.shape[axis]])), c.pick(0.5, c.x(())), axis)


def interpolation(f, c):
    n = c.pick(1, 2, 3, 6)
    options = c.pick({}, {"left": -3.0, "right": 4.0}, {"period": c.pick(1.25, -4.0)})
    return f(c.x(), np.cumsum(c.x([n], 0.3, 1)) - 1.5, c.x([n]), **options)


def quantiles(f, c):
    x, method = c.x(empty=False), c.pick("linear", "linear", "lower", "higher", "nearest", "midpoint", "hazen")
    q = c.x(c.shape(most=1, empty=False), 0, 1) if method == "linear" else c.pick(0.0, 0.4, 1.0, [0.9, 0.25])
    return f(
        x, q, c.pick(None, c.axis(x), (-1, 0) if x.ndim > 1 else None), method=method, keepdims=c.pick(False, True)
    )


def weighted(f, c):
    x = c.x(least=2, empty=False)
    axis = c.pick(0, -1, (-1, 0), (0, 1))
    own = c.x(np.take(x.shape, np.atleast_1d(axis)), 0.5)
    axis, weights = c.pick((axis, own), (axis, own), (c.axes(x), None), (c.axes(x), c.x(x.shape, 0.5)))
    return f(x, axis, weights, c.pick(False, True), keepdims=c.pick(False, True))


def covariance(f, c):
    n, rowvar = c.pick(4, 5), c.pick(True, False)
    m, y = (x if rowvar else x.T for x in (c.x((*c.pick((), (2,), (3,)), n)), c.x((*c.pick((), (2,)), n))))
    weights = c.pick(None, c.rng.integers(1, 4, n)), c.pick(None, c.x([n], 1))
    return f(m, c.pick(None, y), rowvar, c.pick(False, True), c.pick(None, None, 0, 2), *weights)


def counts(f, c):
    n = c.pick(0, 1, 7)
    x = c.x([n], 0, 4)
    return f(whole(x), c.pick(None, c.x([n])) if n else None, c.pick(4, 6))


def distinct(f, c):
    x = c.x(least=1, most=2, empty=False)
    flags = [c.pick(False, True) for _ in range(3)]
    return f(c.pick(x, whole(x)), *flags, axis=c.pick(None, c.axis(x)))


def at_row(name, ufunc):
    """Add the row for the method `name` of `x.at[key]`, whose reference is NumPy's `ufunc.at`."""

    def row(lib, c):
        x = c.x(least=1, empty=False)
        keys = 0, slice(None, None, -2), [0, -1, 0, 0, 0], (..., [0, 0]), c.rng.random(x.shape) < 0.5, slice(0), []
        key = c.pick(*keys)
        values = c.x(c.pick((), np.empty(x.shape)[key].shape))
        if c.pick(0, 0, 1):
            x, values = whole(x * 2, "int32"), whole(values * 2, "int32")
        if isinstance(x, mg.Tensor):
            return getattr(x.at[key], name)(values)
        ufunc.at(x := x.copy(), key, values)
        return x

    ROWS[f"at.{name}"] = row


def descending_row(name):
    """Add the row for `sort` or `argsort` in descending order."""

    def row(lib, c):
        x = np.floor(c.x(least=1)) if name == "argsort" else c.x(least=1)
        axis = c.pick(None, c.axis(x), c.axis(x))
        if lib is mg:
            return getattr(mg, name)(x, axis, descending=True)
        return -np.sort(-x, axis) if name == "sort" else np.argsort(-x, axis, stable=True)

    ROWS[f"{name}:descending"] = row


def parts(c):
    shape = c.shape()
    return [c.x(shape) for _ in range(c.pick(1, 3))]


def shift(f, c):
    dtype = c.pick("int8", "uint8", "int32", "int64", "uint64")
    x = whole(c.x(low=0 if dtype[0] == "u" else -127, high=127), dtype)
    return f(x, c.rng.choice([0, 1, 2, 6, 7, 8, 30, 31, 32, 62, 63, 64, 99], x.shape).astype(dtype))


rows("positive conj real imag trunc signbit atleast_1d atleast_2d atleast_3d", lambda f, c: f(c.x()))
rows("atleast_2d:several broadcast_arrays copysign", lambda f, c: f(*c.pair()))
rows("nextafter", lambda f, c: f(*c.pair()))
rows("bitwise_left_shift bitwise_right_shift", shift)
rows("nan_to_num", lambda f, c: f(with_holes(c, c.x()), nan=c.pick(0.0, 2.0), posinf=9.0, neginf=-9.0))
rows(
    "allclose",
    lambda f, c: f(x := with_holes(c, c.x()), x + c.pick(0, 0.05), *c.pick((0, 0.1, True), (0.1, 0, True), ())),
)
rows("astype", lambda f, c: f(x := c.x(low=0, high=99), c.pick("uint8", "bool", x.dtype)))
rows("hstack vstack column_stack", lambda f, c: f(parts(c)))
rows("array_split", lambda f, c: f(x := c.x(least=1), c.pick(1, 2, 3, 7, [1, 3]), c.axis(x)))
rows("unstack", lambda f, c: f(x := c.x(least=1, empty=False), axis=c.axis(x)))
rows(
    "meshgrid",
    lambda f, c: f(*[c.x(most=1) for _ in range(c.pick(1, 2, 3))], indexing=c.pick("xy", "ij"), sparse=c.pick(0, 0, 1)),
)
rows("cumulative_sum cumulative_prod", lambda f, c: f(x := c.x(), axis=c.axis(x), include_initial=c.pick(False, True)))
rows(
    "var:correction std:correction", lambda f, c: f(c.x((3, *c.shape(empty=False))), axis=0, correction=c.pick(0, 1.5))
)
rows("reshape:copy", lambda f, c: f(c.x(), (-1,), copy=True))
rows("diff", difference)
rows("diff:bools", lambda f, c: f(c.x(least=1) > 0))
rows("trapezoid", integral)
rows("interp", interpolation)
rows("convolve", lambda f, c: f(*(c.x(most=1, empty=False) for _ in "av"), c.pick("full", "same", "valid")))
rows("median", lambda f, c: f(x := c.x(least=1, empty=False), c.pick(None, c.axis(x), (0,)), keepdims=c.pick(0, 1)))
rows("quantile", quantiles)
rows("average", weighted)
rows("cov", covariance)
rows(
    "nanmean",
    lambda f, c: f(
        np.where(c.rng.random((x := c.x()).shape) < 0.3, np.nan, x), c.axes(x), keepdims=c.pick(False, True)
    ),
)
rows("count_nonzero", lambda f, c: f(x := np.floor(c.x()), c.axes(x), keepdims=c.pick(False, True)))
rows(
    "searchsorted",
    lambda f, c: f(
        np.sort(with_holes(c, np.floor(c.x([c.pick(*range(12))])))),
        with_holes(c, np.floor(c.x())),
        c.pick("left", "right"),
    ),
)
rows("searchsorted:sorter", lambda f, c: f(x := c.x([9]), c.x(), sorter=np.argsort(x)))
rows("isin", lambda f, c: f(*(with_holes(c, np.floor(9 * x)) for x in (c.x(), c.x())), invert=c.pick(False, True)))
rows("bincount", counts)
for _name, _ufunc in {"max": np.maximum, "min": np.minimum, "multiply": np.multiply}.items():
    at_row(_name, _ufunc)
descending_row("sort")
descending_row("argsort")
# The shapes of the results so far do not depend on the values, so these rows also run under `mg.jit` and `mg.vmap`.
STATIC = list(ROWS)

# The shapes of these results depend on the values.
rows("nonzero where:alone", lambda f, c: f(np.floor(c.x(least=1))))
rows("bincount:open", lambda f, c: f(whole(c.x([c.pick(0, 9)], 0, 9)), minlength=c.pick(0, 3)))
rows("unique", distinct)
rows("unique_all unique_counts unique_inverse", lambda f, c: f(whole(c.x())))
ROWS["unique_values"] = lambda lib, c: np.sort(lib.unique_values(c.x()))  # NumPy's come in any order


def test_every_op_has_a_row():
    elsewhere = ("creation", "array_api", "linalg", "fft", "complex_values")  # they have tables of their own
    unwrapped = map(inspect.unwrap, COUNTERPARTS.values())
    ops = {op.__name__ for op in unwrapped if not set(op.__module__.split(".")) & set(elsewhere)}
    assert ops - {"broadcast_shapes"} <= {*ROWS, *test_against_numpy.ROWS, "where"}


@pytest.mark.parametrize("name", ROWS)
@pytest.mark.sampled(every=3)
def test_values_and_gradients(name, device):
    for number in range(16 if device == "cpu" else 6):
        trial = Trial(name, ROWS[name], number, np, device)
        outputs, grads = trial.run(trial.inputs)
        trial.check(outputs, grads)
        assert all(out.device == device for out in outputs)
        if number < 4 and name != "allclose":
            trial.check(*trial.run(trial.inputs, lib=np))


@pytest.mark.slow
def test_compiled(device):
    numbers = (0, 1) if device == "cpu" else (2,)
    check_compiled([Trial(name, ROWS[name], number, np, device) for name in STATIC for number in numbers])


@pytest.mark.parametrize("name", STATIC)
@pytest.mark.sampled(every=3)
def test_mapped_values_and_gradients_are_those_of_each_example(name):
    for number in (0, 2, 4, 6):
        trial = Trial(name, ROWS[name], number, np, "cpu")

        def both(inputs, trial=trial):
            def score(inputs):
                outputs, total = trial.outputs_and_score(mg, Case(trial.seed, inputs))
                return total + sum(x.sum() for x in inputs), outputs

            grads, outputs = mg.grad(score, has_aux=True)(inputs)
            return [*outputs, *grads]

        examples = [[x.detach() * scale for x in trial.inputs] for scale in (1, 0.9, 0.7)]
        mapped = mg.vmap(both)([mg.stack(each) for each in zip(*examples)])
        for got, *expected in zip(mapped, *map(both, examples), strict=True):
            assert_close(got, mg.stack(expected))


@pytest.mark.parametrize("name", ["interp", "quantile", "cov", "average", "convolve", "at.multiply", "at.max"])
def test_second_derivatives_match_finite_differences(name):
    trial = Trial(name, ROWS[name], 2, np, "cpu")
    mg.testing.gradcheck(lambda *xs: trial.outputs_and_score(mg, Case(trial.seed, xs))[1] ** 2, *trial.inputs, order=2)
