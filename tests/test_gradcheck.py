"""`mg.testing.gradcheck` catches wrong derivatives, accepts kinks, and leaves its inputs as they were."""

import numpy as np
import pytest

import minigrad as mg
from minigrad import nn
from minigrad.nn import functional as F
from minigrad.testing import gradcheck
from tests.helpers import assert_same

WRONG = {
    "a sign": lambda g, out, a, b: (-g * b * b, (g * 2 * a * b).sum(0)),
    "a factor": lambda g, out, a, b: (g * b * b, (g * 2.001 * a * b).sum(0)),
    "a missing term": lambda g, out, a, b: (g * b * b, (g * a * b).sum(0)),
    "a missing sum": lambda g, out, a, b: (g * b * b, (g * 2 * a * b)[0]),
    "a forgotten g": lambda g, out, a, b: (b * b + 0 * g, (g * 2 * a * b).sum(0)),
    "no gradient": lambda g, out, a, b: (None, (g * 2 * a * b).sum(0)),
    "a NaN": lambda g, out, a, b: (g * np.nan, (g * 2 * a * b).sum(0)),
}


@pytest.mark.parametrize("fault", WRONG)
@pytest.mark.parametrize("size", [3, 2000])
def test_a_wrong_derivative_is_caught(fault, size):
    op = mg.custom_op(lambda a, b: a * b * b, WRONG[fault])
    with pytest.raises(AssertionError, match=r"input [01], at element \[\d+.*tape gives .* differences give"):
        gradcheck(op, mg.random.normal((2, size)), mg.random.normal(size))


def test_one_wrong_element_in_a_big_input_is_found():
    double = mg.custom_op(lambda x: 2 * x, lambda g, out, x: (2 * g).at[31, 7].set(0))
    with pytest.raises(AssertionError, match=r"\[31, 7\]: the tape gives 0, but finite differences give 2\."):
        gradcheck(lambda x: double(x).sum(), mg.ones((50, 50)))


def test_a_wrong_second_derivative_is_caught_only_at_order_two():
    square = mg.custom_op(np.square, lambda g, out, x: 2 * g * x.detach())
    gradcheck(square, mg.ones(2))
    with pytest.raises(AssertionError, match="order 2"):
        gradcheck(square, mg.ones(2), order=2)


@pytest.mark.parametrize(
    "function",
    [
        mg.relu,
        mg.abs,
        mg.max,
        mg.floor,
        F.dropout,
        mg.sort,
        lambda x: x.clip(0, 1),
        lambda x: F.max_pool1d(x[None], 2),
        lambda x: (x - x.mean()).relu().relu(),
    ],
)
def test_kinks_and_dropout_pass(function):
    gradcheck(function, mg.tensor([0.0, 0.0, 1.0, 1.0, -2.0, 1e-7]), order=2)


@pytest.mark.parametrize("slope", [lambda x: 2 * (x > 0), lambda x: (x > 0) + 9 * (x == 0)])
def test_a_wrong_derivative_is_caught_even_at_a_kink(slope):
    relu = mg.custom_op(lambda x: np.maximum(x, 0), lambda g, out, x: g * slope(x))
    with pytest.raises(AssertionError, match="wrong"):
        gradcheck(relu, mg.zeros(1))


def test_a_big_model_is_sampled_reported_by_path_and_left_as_it_was():
    model = nn.Sequential(nn.Linear(300, 300), nn.BatchNorm1d(300), nn.ReLU(), nn.Dropout(), nn.Linear(300, 5))
    x, before, calls = mg.random.normal((8, 300)), model.state_dict(), []
    mg.seed(1)
    draw = mg.random.uniform(1)
    mg.seed(1)
    report = gradcheck(lambda m: calls.append(None) or F.cross_entropy(m(x), np.arange(8) % 5), model)
    assert len(calls) < 1000
    assert [row.name for row in report.rows] == [f"'{path}' of input 0" for path, _ in model.named_parameters()]
    assert "sampled directions" in str(report)
    for path, value in model.state_dict().items():
        assert_same(value, before[path])
    assert_same(mg.random.uniform(1), draw)


def test_a_module_can_be_the_function_and_names_its_wrong_parameter():
    class Wrong(nn.Linear):
        def forward(self, x):
            return F.linear(x, self.weight, self.bias.detach())

    gradcheck(nn.LSTM(2, 2), np.ones((2, 2), "float32"), order=2)
    with pytest.raises(AssertionError, match="'bias'"):
        gradcheck(Wrong(2, 2), mg.ones(2))


def test_what_cannot_be_checked_says_why():
    model = nn.Linear(2, 2)
    with pytest.raises(TypeError, match="float32.*as an input"):
        gradcheck(lambda x: model(x), mg.ones(2))
    with pytest.raises(ValueError, match="nothing to check"):
        gradcheck(mg.sum, mg.arange(2))
    with pytest.raises(AssertionError, match="no slope"):
        gradcheck(mg.log, -1.0)
