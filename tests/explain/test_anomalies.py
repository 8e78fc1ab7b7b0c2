"""`mg.detect_anomaly` names the op that made a harmful NaN or infinity, and lets harmless ones pass."""

import math

import numpy as np
import pytest

import minigrad as mg
from minigrad import nn, optim
from minigrad.nn import functional as F
from tests.helpers import assert_close, leaf


class Root(nn.Module):
    def forward(self, x):
        return x.sqrt()


def report(action):
    with pytest.raises(mg.AnomalyError) as caught, mg.detect_anomaly():
        action()
    return str(caught.value)


@pytest.mark.parametrize(
    ("value", "event"),
    [(-1.0, "sqrt made a NaN in the forward pass"), (0.0, "The gradient of sqrt made an infinity in the backward")],
)
def test_the_op_the_line_and_the_layer_are_named(run, value, event):
    model = nn.Sequential(nn.Identity(), nn.Sequential({"root": Root()}), nn.Linear(2, 1))
    step = run(lambda x: model(x).sum().backward()[x])
    step(leaf([[1.0, 1.0]]))
    message = report(lambda: step(leaf([[value, 1.0]])))
    assert message.startswith(event)
    assert f"{__file__}:{Root.forward.__code__.co_firstlineno + 1}" in message
    assert "return x.sqrt()" in message and "layer '1.root'" in message


@pytest.mark.parametrize(
    ("action", "event"),
    [
        (lambda: mg.log(mg.tensor([-1.0, 1.0])), "log made a NaN"),
        (lambda: mg.log(leaf(0.0)).backward(), "log made an infinity"),
        (lambda: (lambda e: e / e.sum())(mg.tensor([100.0, 1.0]).exp()), "exp made an infinity"),
        (lambda: 1 / mg.tensor([100.0, 1.0]).exp(), "exp made an infinity"),
        (lambda: mg.tensor([1e30]) @ mg.tensor([1e30]), "matmul made an infinity"),
        (lambda: (lambda x: mg.where(x < 2, x.log(), 0))(leaf([-1.0, 3.0])), "log made a NaN"),
        (lambda: mg.tensor([0.0, 1.0]) * -math.inf, "multiply made a NaN"),
        (lambda: nn.Linear(2, 1)(np.array([[np.nan, 1], [1, 1]])), "linear got a NaN"),
        (lambda: nn.Linear(2, 1)(np.array([[np.inf, 1], [1, 1]])), "linear got an infinity"),
        (lambda: F.cross_entropy(leaf([[0.0, 0.0]]) + np.array([0, -np.inf]), [1]).backward(), "add got an infinity"),
        (lambda: leaf([[0.0, 1.0]]).T[0].sqrt().sum().backward(), "The gradient of sqrt made"),
        (lambda: (leaf([0.0, 1.0]) * 2).sqrt().sum().backward(), "The gradient of sqrt made"),
        (lambda: mg.grad(mg.sqrt)(0.0), "The gradient of sqrt made"),
        (lambda: mg.grad(mg.sqrt)(leaf(0.0)), "The gradient of sqrt made"),
        (lambda: mg.vmap(mg.log)(mg.tensor([-1.0, 1.0])), "log made a NaN"),
        (lambda: mg.vmap(mg.vmap(mg.log))(mg.tensor([[-1.0, 1.0]])), "log made a NaN"),
        (lambda: mg.vmap(mg.grad(mg.sqrt))(mg.tensor([0.0, 1.0])), "The gradient of sqrt made"),
    ],
)
def test_the_first_op_is_blamed(action, event):
    assert report(action).startswith(event)


MASKED = {
    "where": lambda x: mg.where(x > 0, x.log(), 0),
    "where, later": lambda x: mg.where(x > 0, x * x.log() + 1, 0),
    "whole rows": lambda x: mg.where((x > 0).all(-1), x.log().sum(-1), 0),
    "clip": lambda x: x.relu().log().clip(-100),
    "relu before sqrt": lambda x: x.relu().sqrt(),
    "causal": lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True),
    "float mask": lambda x: F.scaled_dot_product_attention(x, x, x, np.triu(np.full((3, 3), -np.inf))),
    "log of a mask": lambda x: F.softmax(x + mg.tril(mg.ones((3, 3))).log()).square(),
    "masked class": lambda x: F.cross_entropy(x + np.array([0, 0, -np.inf]), [0, 1, 0]),
    "masked logsumexp": lambda x: mg.logsumexp(mg.where(x > 0, x, -math.inf), -1).exp(),
    "max pooling": lambda x: F.max_pool2d(x[None], 3, 1, 1),
    "missing data": lambda x: x * (lambda d: mg.where(mg.isnan(d), 0, d))(mg.tensor([[np.nan, 1, 2]])[0]),
    "sampling": lambda x: x * mg.random.categorical(probs=[0.0, 1.0]),
    "kl": lambda x: F.kl_div(F.log_softmax(x), np.eye(3)),
    "bce": lambda x: F.binary_cross_entropy(x.clip(0, 1), (x > 0).astype("float64")),
    "elu": lambda x: F.elu(1000 * x),
    "std": lambda x: (0 * x).std(),
    "vmap": lambda x: mg.vmap(mg.grad(lambda row: mg.where(row > 0, row.log(), 0).sum()))(x),
}


@pytest.mark.parametrize("function", MASKED.values(), ids=MASKED)
def test_masks_raise_no_alarm_and_the_gradients_are_the_same(function):
    x = leaf([[-1.0, 0.0, 2.0], [1.0, 2.0, 3.0], [-1.0, -2.0, -3.0]])
    expected = function(x).sum().backward()[x]
    with mg.detect_anomaly():
        got = function(x).sum().backward()[x]
    assert np.isfinite(got.numpy()).all()
    assert_close(got, expected)


def test_a_healthy_transformer_trains():
    model, opt, x = nn.TransformerEncoderLayer(4, 2, 8), optim.AdamConfig().init(), mg.random.normal((3, 2, 4))
    with mg.detect_anomaly():
        for _ in range(2):
            opt.step(1e-3, model, model(x, is_causal=True).square().mean().backward())
    assert opt.step_count == 2


def test_the_step_is_stopped_before_it_spoils_the_weights():
    w = leaf([0.0, 1.0])
    report(lambda: optim.SGDConfig().init().step(0.1, [w], w.sqrt().sum().backward()))
    assert w.tolist() == [0, 1]


def test_a_spoilt_parameter_is_named():
    model = nn.Sequential(nn.Linear(2, 2))
    model[0].weight.assign(math.nan)
    assert "got a NaN in '0.weight'" in report(lambda: model(mg.ones((1, 2))))


def test_a_tape_from_before_the_block_is_still_checked():
    assert "put the forward pass inside" in report(leaf(0.0).sqrt().backward)


def test_another_error_learns_of_the_nan_before_it():
    with pytest.raises(ValueError, match="between 0 and 1") as caught, mg.detect_anomaly():
        F.binary_cross_entropy(mg.tensor([-1.0, 1.0]).sqrt(), [0.0, 1.0])
    assert "sqrt made a NaN" in caught.value.__notes__[0]


def test_it_is_off_after_the_block():
    report(lambda: mg.log(-1.0).sum())
    assert math.isnan(mg.log(mg.tensor([-1.0])).sum().item())


def test_inside_jit_it_says_where_it_belongs():
    with pytest.raises(mg.JitError, match="around the call"):
        mg.jit(mg.detect_anomaly()(mg.exp))(mg.ones(2))


@pytest.mark.parametrize("root", [mg.linalg.norm, mg.std, lambda x: abs(x).sum(), lambda x: mg.hypot(x[0], x[1])])
def test_a_second_derivative_that_is_zero_times_infinity(root):
    def function(x):
        return root(x).cos()

    with mg.detect_anomaly():
        assert mg.grad(function)(mg.zeros(2)).tolist() == [0, 0]
        assert mg.hessian(function)(mg.tensor([1.0, 3.0])).any()
        mg.hessian(lambda x: mg.linalg.norm(x) ** 2)(mg.zeros(2))
    message = r"(?s)second derivative met 0 \* infinity.*test_anomalies.py:\d+.*add a little"
    with pytest.raises(mg.AnomalyError, match=message), mg.detect_anomaly():
        mg.hessian(function)(mg.zeros(2))


@pytest.mark.parametrize("transform", [lambda f: f, mg.vmap])
def test_a_first_derivative_that_is_zero_times_infinity_names_the_steep_op_and_its_line(transform):
    def function(x):
        logarithm = mg.log(2 * x)
        return logarithm.exp()

    message = r"(?s)gradient of log met 0 \* infinity.*logarithm = mg.log\(2 \* x\).*log\(x \+ 1e-12\)"
    with pytest.raises(mg.AnomalyError, match=message), mg.detect_anomaly():
        transform(mg.grad(lambda x: function(x).sum()))(mg.tensor([0.0, 1.0]))


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: mg.where(x > 0, x.sqrt(), 0) ** 4, [0, 2]),
        (lambda x: x.sqrt() * (x > 0), [0, -0.25]),
        (lambda x: x.relu() ** 2, [0, 2]),
        (lambda x: x * x, [2, 2]),
        (abs, [0, 0]),
    ],
)
def test_a_zero_by_choice_hides_nothing(function, expected):
    with mg.detect_anomaly():
        assert mg.hessian(lambda x: function(x).sum())(mg.tensor([0.0, 1.0])).diagonal().tolist() == expected
