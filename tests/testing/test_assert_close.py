"""`assert_close`."""

import numpy as np
import pytest

import minigrad as mg
from minigrad import nn
from minigrad.testing import CheckFailure, assert_close


@pytest.mark.parametrize(
    ("actual", "expected"),
    [
        (np.float32([1.000001]), np.float64([1])),
        (0.1 + 0.2, 0.3),
        (np.inf, np.inf),
        (np.zeros((0, 2)), np.zeros((0, 2))),
        ({"a": [np.ones(2), None], "b": "text"}, {"b": "text", "a": ([1, 1], None)}),
    ],
)
def test_values_that_agree_pass(actual, expected):
    assert "agree" in str(assert_close(actual, expected))


@pytest.mark.parametrize(
    ("actual", "expected", "message"),
    [
        (np.float64([1.000001]), np.float64([1]), "1.000001, but 1.0"),
        (np.float32(1.001), 1.0, "It is 1.001"),
        (np.int64([2**62 + 1]), np.int64([2**62]), "1 of 1 element"),
        (np.nan, np.nan, "nan"),
        (1e300, np.inf, "inf was expected"),
        (np.ones((2, 1)), np.ones(2), r"shapes differ: \(2, 1\)"),
        ({"a": 1}, {"b": 1}, "nested differently"),
        ([1, 2], [1, 2, 3], "nested differently"),
        ({"a": 1}, {"a": None}, "at 'a'"),
        ({"a": [0, np.array([[1, 2.1], [3, 9]])]}, {"a": [0, [[1, 2], [3, 4]]]}, r"at 'a.1', in 2 of 4.*\[1, 1\]"),
    ],
)
def test_a_difference_is_named(actual, expected, message):
    with pytest.raises(CheckFailure, match=message):
        assert_close(actual, expected)


def test_tolerances_shapes_and_nans_can_be_relaxed():
    assert_close(1.05, 1.0, rtol=0.1)
    assert_close(mg.tensor([1, 2]), [2, 2], atol=1)
    assert_close(mg.zeros((2, 2)), 0, shapes=False)
    assert "1 element agrees" in str(assert_close(np.nan, np.nan, equal_nan=True))


def test_tensors_on_the_tape_gradient_maps_and_modules_are_compared(device):
    model = nn.Linear(2, 1).to(device)
    loss = model(mg.ones(2, device=device)).sum()
    assert_close(loss, model.weight.sum() + model.bias.sum())
    assert_close(loss.backward(), {model.weight.id: [[1, 1]], model.bias.id: [1]})
    with pytest.raises(CheckFailure, match="at 'weight'"):
        assert_close(model, nn.Linear(2, 1))
