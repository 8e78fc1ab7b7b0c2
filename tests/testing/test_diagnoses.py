"""`gradcheck` catches each mistake, names it, and says where it is."""

import re

import numpy as np
import pytest

import minigrad as mg
from minigrad import nn
from minigrad.ops.basics import MATMUL
from minigrad.testing import CheckFailure, gradcheck
from tests.testing.wrong_ops import WRONG_OPS, inputs_for, softmax


def failure_of(*args, **kwargs):
    with pytest.raises(CheckFailure) as caught:
        gradcheck(*args, **kwargs)
    return caught.value


@pytest.mark.parametrize("name", WRONG_OPS)
@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (1, 2))])
def test_each_mistake_is_caught_and_named(name, seed):
    mistake, function, *specs = WRONG_OPS[name]
    mg.seed(seed)
    failure = failure_of(function, *inputs_for(specs))
    assert failure.mistake == mistake, str(failure)


def test_the_two_numbers_are_one_entry_of_the_jacobian():
    cube = mg.custom_op(lambda x: x**3, lambda g, out, x: g * x**2)
    message = str(failure_of(cube, mg.tensor([2.0, 1.0])))
    assert "at element [0]: the tape gives 4, but finite differences give 12." in message
    assert "the slope of element [0] of the output with respect to that element, at 2." in message
    assert "lacks a factor of 3" in message


def test_a_rule_that_ignores_g_is_shown_with_an_incoming_gradient_of_two():
    loss = mg.custom_op(lambda x: (x * x).sum(), lambda g, out, x: 2 * x)
    message = str(failure_of(loss, mg.tensor([3.0])))
    assert "the tape gives 6, but finite differences give 12" in message and "incoming gradient of 2" in message


def test_the_wrong_op_is_named_with_its_layer_and_its_line():
    def good(x):
        return np.sin(x)

    def bad(x):
        return np.cos(x)

    class Waves(nn.Module):
        def forward(self, x):
            x = mg.custom_op(good, lambda g, out, x: g * mg.cos(x))(x)
            return mg.custom_op(bad, lambda g, out, x: g * mg.sin(x))(x)

    model = nn.Sequential(nn.Linear(3, 30), Waves(), nn.Linear(30, 30), nn.Tanh())
    message = str(failure_of(model, mg.random.normal((2, 3))))
    line = Waves.forward.__code__.co_firstlineno + 2
    assert f"rule of bad, which is called in layer '1', Waves, at {__file__}:{line}" in message
    claimed, measured = re.search(
        r"For that op alone.*gives (\S+), but finite differences give (\S+)\.", message
    ).groups()
    assert float(claimed) == pytest.approx(-float(measured), rel=1e-4)


def test_the_line_of_a_wrong_axis_and_of_a_cut_is_named():
    def rule(g, out, x):
        total = (g * out).sum(0, keepdims=True)
        return out * (g - total)

    message = str(failure_of(mg.custom_op(softmax, rule), mg.random.normal((3, 4))))
    assert f"The sum at {__file__}:{rule.__code__.co_firstlineno + 1} should run over axis 1" in message

    def normalise(x):
        length = mg.linalg.norm(x).detach()
        return x / length

    message = str(failure_of(normalise, mg.random.normal(3)))
    assert f"leaves the tape at {__file__}:{normalise.__code__.co_firstlineno + 1}" in message


def test_a_wrong_definition_is_caught_although_a_kernel_runs_in_its_place():
    right = MATMUL.vjp
    object.__setattr__(MATMUL, "vjp", lambda *args: [g if g is None else -g for g in right(*args)])
    try:
        failure = failure_of(nn.Linear(3, 3), mg.random.normal((3, 3)))
        gradcheck(nn.Linear(3, 3), mg.random.normal((3, 3)), definitions=False)
    finally:
        object.__setattr__(MATMUL, "vjp", right)
    assert failure.mistake == "sign" and "rule of matmul" in str(failure) and "definitions_only" in str(failure)


def test_a_wrong_kernel_is_caught_although_its_definition_is_right(monkeypatch):
    from minigrad.core.kernel_registry import BACKEND_KERNELS

    linear = mg.core.PRIMITIVES["linear"]
    kernel = BACKEND_KERNELS["numpy"][linear]
    doubled = kernel._replace(backward=lambda *args: [g if g is None else 2 * g for g in kernel.backward(*args)])
    monkeypatch.setitem(BACKEND_KERNELS["numpy"], linear, doubled)
    failure = failure_of(nn.Linear(3, 3), mg.random.normal((3, 3)))
    assert failure.mistake == "factor" and "rule of linear" in str(failure)


def test_a_small_slope_is_not_hidden_by_a_large_output_beside_it():
    cube = mg.custom_op(lambda x: x**3, lambda g, out, x: g * x * x * mg.where(x < 1, 6, 3))
    assert "element [1]" in str(failure_of(cube, mg.tensor([1e6, 1e-3], "float64")))


def test_one_wrong_layer_among_many_is_found():
    class Halved(nn.Linear):
        def forward(self, x):
            return nn.functional.linear(x, self.weight, (self.bias + self.bias.detach()) / 2)

    layers = [(Halved if i == 17 else nn.Linear)(4, 4) for i in range(30)]
    failure = failure_of(lambda layers, x: sum(layer(x).tanh() for layer in layers), layers, mg.ones((2, 4)))
    assert "'bias' of input 0.17" in str(failure)


def test_a_rule_in_numpy_has_no_second_derivative():
    sine = mg.custom_op(np.sin, lambda g, out, x: g * np.cos(x.numpy()))
    failure = failure_of(sine, mg.tensor([0.5]), order=2)
    assert failure.mistake == "missing" and f"finite differences give {-np.sin(0.5):.6g}" in str(failure)


RIGHT_AT_ANY_SCALE = {
    "cube": lambda x: x**3,
    "log": lambda x: mg.log(abs(x)),
    "reciprocal": lambda x: 1 / x,
    "root": lambda x: mg.sqrt(abs(x)),
    "relu": mg.relu,
    "tanh": mg.tanh,
    "softmax": lambda x: nn.functional.softmax(x, 0),
    "total of a softmax": lambda x: nn.functional.softmax(x, 0).sum() - 1,
    "normalise": lambda x: x / mg.linalg.norm(x),
    "standardise": lambda x: (x - x.mean()) / x.std(),
    "cancellation": lambda x: (x + 1e4 * abs(x).max()) - 1e4 * abs(x).max(),
    "offset": lambda x: x * x + 1e6,
    "dropout": nn.functional.dropout,
    "sort": mg.sort,
}


@pytest.mark.parametrize("name", RIGHT_AT_ANY_SCALE)
@pytest.mark.parametrize("scale", [1e-30, 1e-12, 1e-6, 1e-3, 1, 30, 1e6, 1e15])
@pytest.mark.sampled(every=3)
def test_a_right_derivative_passes_at_any_scale(name, scale):
    x = mg.random.normal(4, dtype="float64") * scale
    for output_scale in (1e-20, 1, 1e20):
        report = gradcheck(lambda x, by=output_scale: RIGHT_AT_ANY_SCALE[name](x) * by, x)
        assert report.rows[0].probes == 4


def naive_softplus(factor):
    return mg.custom_op(lambda x: np.log(1 + np.exp(x)), lambda g, out, x: factor * g * x.sigmoid())


@pytest.mark.parametrize("x", [-60.0, -30.0, -9.0, -6.0, 1e-15])
def test_rounding_inside_an_op_raises_no_alarm_and_hides_no_mistake(x):
    gradcheck(nn.functional.gelu, x, order=2)
    gradcheck(naive_softplus(1), x)
    failure_of(naive_softplus(2), x)


def test_a_fast_wave_at_a_large_input_and_an_approximation_with_a_wider_tolerance_pass():
    assert gradcheck(mg.sin, mg.tensor([1e6, 3e8, 2e12], "float64")).rows[0].kinks == 0
    rough = mg.custom_op(np.sin, lambda g, out, x: g * (mg.cos(x) + 1e-4))
    for tolerance in ({"atol": 1e-3}, {"rtol": 1e-3}):
        gradcheck(rough, mg.tensor([0.1, 0.2]), **tolerance)
    failure_of(rough, mg.tensor([0.1, 0.2]))


def test_a_large_bias_before_a_batch_norm_has_no_gradient_and_passes():
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4))
    model[0].bias.assign(1e3)
    assert len(gradcheck(model, mg.random.normal((5, 3))).rows) == 5
