"""Kinks, poles, infinities and NaN, plain and compiled."""

import numpy as np
import pytest

import minigrad as mg
from minigrad.nn import functional as F
from tests.helpers import assert_close, leaf, value_and_gradients

INF, NAN = np.inf, np.nan

GRADIENTS = {
    "max shares": (mg.max, [1, 3, 3], [0, 0.5, 0.5]),
    "min shares": (mg.min, [1, 1, 3], [0.5, 0.5, 0]),
    "max of infinities": (mg.max, [INF, 0, INF], [0.5, 0, 0.5]),
    "maximum shares": (lambda x: mg.maximum(x, 1), [0, 1, 2], [0, 0.5, 1]),
    "minimum shares": (lambda x: mg.minimum(1, x), [0, 1, 2], [1, 0.5, 0]),
    "relu at 0": (mg.relu, [-1, 0, 1], [0, 0, 1]),
    "abs at 0": (mg.abs, [-1, 0, 1], [-1, 0, 1]),
    "clip at its limits": (lambda x: x.clip(0, 1), [-1, 0, 1, 2], [0, 1, 1, 0]),
    "powers of 0": (lambda x: x ** np.array([0, 1, 2]), 0, 1),
    "0 to a power": (lambda b: np.array([0, 3]) ** b, [2, 2], [0, 9 * np.log(3)]),
    "a negative base": (lambda x: x**4.0, [-2], [-32]),
    "std of equal values": (mg.std, [2, 2, 2], [0, 0, 0]),
    "log not taken": (lambda x: mg.where(x > 0, mg.log(x), 3 * x), [0, 2], [3, 0.5]),
    "sqrt not taken": (lambda x: mg.where(x > 0, mg.tanh(mg.sqrt(x)) * 0 + x, 3 * x), [-1, 4], [3, 1]),
    "division not taken": (lambda x: mg.where(x != 0, 1 / x, x), [0, 2], [1, -0.25]),
    "overflow not taken": (lambda x: mg.where(x < 1, mg.exp(x), x), [0, 1000], [1, 1]),
    "p log p": (lambda p: mg.where(p > 0, p * mg.log(p), 0), [0, 1], [0, 1]),
    "root of relu": (lambda x: mg.sqrt(mg.relu(x)), [-1, 4], [0, 0.25]),
    "a pole that is sliced away": (lambda x: mg.log(x)[1:], [0, 2], [0, 0.5]),
    "a true pole": (mg.sqrt, [0], [INF]),
}


@pytest.mark.parametrize("case", GRADIENTS)
def test_gradient(run, case):
    function, x, expected = GRADIENTS[case]
    assert_close(run(value_and_gradients(function))(leaf(x))[1], expected)


def test_powers_of_zero_sum_to_one(run):
    assert run(lambda x: (x ** [0, 1, 2]).sum())(leaf(0)).item() == 1


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_activations_saturate_without_warnings(run, dtype):
    def outputs(x):
        return [value_and_gradients(f)(x) for f in (mg.sigmoid, mg.tanh, mg.relu, F.softmax, F.log_softmax)]

    expected = [[1, 0, 0], [1, -1, -1], [200, 0, 0], [1, 0, 0], [0, -400, -2200]]
    for (out, grad), value in zip(run(outputs)(leaf([200, -200, -2000], dtype)), expected):
        assert_close(out, value)
        assert np.isfinite(grad.numpy()).all()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_nan_is_never_hidden(run, dtype):
    def outputs(x, long):
        each = [x.relu(), x.clip(0, 1), mg.maximum(x, 0), mg.maximum(0, x), mg.minimum(x, 0), mg.minimum(0, x)]
        each += [mg.clip(0.5, x, 1), x.abs(), x.sign(), x.exp(), x.log(), x.tanh(), x.sigmoid()]
        return mg.stack([*each, long.max(), long.min(), F.softmax(long)[0]]), long.argmax(), long.argmin()

    long = np.arange(200, dtype=dtype)
    long[77] = NAN
    values, largest, smallest = run(outputs)(mg.tensor(NAN, dtype), mg.tensor(long))
    assert np.isnan(values.numpy()).all()
    assert largest.item() == smallest.item() == 77


@pytest.mark.parametrize(("function", "masked"), [(F.softmax, 0), (F.log_softmax, -INF)])
def test_a_fully_masked_row_has_no_probability_and_no_gradient(run, function, masked):
    def weighted(x):
        out = function(x)
        return out, out.backward([[1, 2], [1, 2]])[x]

    out, grad = run(weighted)(leaf([[-INF, -INF], [0, 0]]))
    assert (out[0].tolist(), grad[0].tolist()) == ([masked, masked], [0, 0])
    assert_close(grad[1], [-0.25, 0.25] if function is F.softmax else [-0.5, 0.5])
