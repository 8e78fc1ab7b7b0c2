"""An optimizer's step: its results, its state, clipping, learning rates, errors, and a user's own update rule."""

from dataclasses import dataclass

import numpy as np
import pytest

import minigrad as mg
from minigrad import nn, optim
from tests.helpers import RULES, assert_close, assert_same, leaf

Clip = optim.GradientClippingConfig
BUILT_IN = [
    optim.SGDConfig(),
    optim.SGDConfig(momentum=0.9, dampening=0.1, nesterov=True, weight_decay=0.1),
    optim.AdamConfig(amsgrad=True),
    optim.AdamWConfig(),
    optim.RMSPropConfig(centered=True),
]
OTHERS = [rule() for rule in RULES if rule not in map(type, BUILT_IN)]


def grads_of(*pairs):
    grads = mg.GradientsParams()
    for param, grad in pairs:
        grads.register(param, grad)
    return grads


@pytest.mark.parametrize(
    ("config", "lr", "grad", "expected"),
    [
        (optim.SGDConfig(momentum=0.9, dampening=0.5), 0.1, 2, [0.8, 0.52]),
        (optim.SGDConfig(momentum=0.9, nesterov=True), 0.1, 2, [0.62, 0.078]),
        (optim.SGDConfig(weight_decay=0.5), 0.1, 0, [0.95]),
        (optim.AdamConfig(), 0.1, 2, [0.9]),
        (optim.AdamWConfig(weight_decay=0.5), 0.1, 2, [0.85]),
        (optim.RMSPropConfig(epsilon=1e-8, momentum=0), 0.01, 1e-4, [0.9001]),
    ],
)
def test_steps_worked_by_hand(run, config, lr, grad, expected):
    w, opt = leaf(1), config.init()
    step = run(lambda: opt.step(lr, [w], (w * grad).backward()))
    for value in expected:
        step()
        assert_close(w, value, 1e-6)


def test_a_tied_weight_is_stepped_once(run):
    w, opt = leaf(1), optim.SGDConfig().init()
    run(lambda: opt.step(0.1, {"a": w, "b": [w]}, (w + w).backward()))()
    assert_close(w, 0.8)


@pytest.mark.parametrize("config", BUILT_IN + OTHERS, ids=lambda config: type(config).__name__)
@pytest.mark.sampled(every=13)
def test_float32_stays_finite_under_constant_zero_and_tiny_gradients(run, config):
    w, opt = leaf(np.ones((6, 1)), "float32"), config.init()
    still = leaf(np.ones((2, 2)), "float32")
    grads = grads_of((w, np.c_[[0.1, 0.3, 7, 0, 1e-20, 1e-42]]), (still, np.zeros((2, 2))))
    step = run(lambda: opt.step(0.1, [w, still], grads))
    for _ in range(2000):
        step()
    assert mg.isfinite(w).all() and mg.isfinite(still).all()


@pytest.mark.parametrize("config", BUILT_IN, ids=lambda config: type(config).__name__)
def test_the_in_place_version_equals_update(config):
    rng = np.random.default_rng(0)
    start = rng.normal(size=(7, 10_001))  # several blocks and a ragged end
    w, opt, expected = leaf(start), config.init(), mg.tensor(start)
    state = config.init_state(expected)
    for grad in map(mg.tensor, rng.normal(size=(4, *start.shape))):
        opt.step(0.1, [w], grads_of((w, grad)))
        if config.weight_decay and not config.decoupled_weight_decay:
            grad = grad + config.weight_decay * expected
        expected, state = config.update(mg.tensor(0.1, "float64"), expected, grad, state)
    assert_close(w, expected, 1e-13)


def test_overriding_update_drops_the_in_place_version():
    class Still(optim.AdamConfig):
        def update(self, lr, param, grad, state):
            return param, state

    w = leaf(1)
    Still().init().step(0.1, [w], (2 * w).backward())
    assert w.item() == 1


def test_frozen_parameters_are_left_alone_and_start_afresh(run):
    model = nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1)).astype("float64")
    opt, before = optim.AdamConfig(weight_decay=0.1).init(), model[0].bias.assign(1).item()
    grads = grads_of(*((p, np.full(p.shape, 2.0)) for p in model.parameters()))
    step = run(lambda: opt.step(0.1, model, grads))
    model[0].freeze()
    for _ in range(1000):
        step()
    assert model[0].bias.item() == before
    model.unfreeze()
    assert step() is model
    assert_close(model[0].bias, [0.9], 1e-8)


def test_state_survives_assign_and_follows_the_model(run):
    model, opt = nn.Linear(1, 1, bias=False), optim.SGDConfig(momentum=0.5).init()
    step = run(lambda: opt.step(1.0, model, model.weight.sum().backward()))
    changes = [lambda: None, lambda: None, lambda: model.to("cpu:1"), lambda: model.astype("float64")]
    for change, velocity in zip(changes, [1, 1.5, 1.75, 1.875]):
        change()
        model.weight.assign(0)
        step()
        assert model.weight.item() == -velocity


@pytest.mark.parametrize(
    ("clipping", "dtype", "grads", "expected"),
    [
        (Clip.norm(1), "float32", [[3e20, 4e20], [0.3]], [[0.6, 0.8], [0.3]]),
        (Clip.norm(1), "float64", [[3e300, 4e300], [0.0]], [[0.6, 0.8], [0]]),
        (Clip.global_norm(1), "float32", [[3e20, 0], [4e20]], [[0.6, 0], [0.8]]),
        (Clip.global_norm(1), "float32", [[0.0], []], [[0], []]),
        (Clip.value(1), "float32", [[-3, 0.5], [2]], [[-1, 0.5], [1]]),
    ],
)
def test_clipping(run, clipping, dtype, grads, expected):
    params = [leaf(np.zeros(len(grad)), dtype) for grad in grads]
    run(optim.SGDConfig(grad_clipping=clipping).init().step)(1.0, params, grads_of(*zip(params, grads)))
    for param, value in zip(params, expected):
        assert_close(-param, value, 1e-6)


@pytest.mark.parametrize("clipping", [Clip.value(1), Clip.norm(1), Clip.global_norm(1)])
@pytest.mark.parametrize("bad", [np.inf, -np.inf, np.nan])
def test_clipping_a_non_finite_gradient_names_the_parameter_and_changes_nothing(run, clipping, bad):
    params, opt = {"first": leaf([1]), "second": leaf([1, 1])}, optim.AdamConfig(grad_clipping=clipping).init()
    step = run(lambda grad: opt.step(0.1, params, grads_of((params["first"], [1]), (params["second"], grad))))
    with pytest.raises(ValueError, match="'second'"):
        step(np.array([1, bad]))
    assert (params["first"].item(), opt.step_count) == (1, 0)
    step(np.ones(2))
    assert_close(params["first"], [0.9], 1e-7)


def test_a_rate_is_a_number_a_tensor_or_a_schedule(run):
    w, opt, asked = leaf(0), optim.SGDConfig().init(), []

    def schedule(step):
        return 10.0**step

    @run
    def steps(tensor_rate):
        for lr in (1, tensor_rate, schedule, schedule):
            opt.step(lr, [w], (-w).backward())

    for rate in (0.5, 0.25):
        steps(mg.tensor(rate, "float64"))
        asked.append(w.item())
    assert asked == [1101.5, 11_001_102.75]


@pytest.mark.parametrize("lr", [-0.1, np.nan, np.inf, lambda step: -1, mg.tensor(-1.0), mg.ones(2), "0.1", None])
def test_a_bad_rate_changes_nothing(run, lr):
    w, opt = leaf(1), optim.SGDConfig().init()
    with pytest.raises(optim.ConfigError, match="lr"):
        run(lambda lr: opt.step(lr, [w], (2 * w).backward()))(lr)
    assert (w.item(), opt.step_count) == (1, 0)


def test_gradients_that_do_not_fit_are_errors():
    model, other, opt = nn.Linear(1, 1), nn.Linear(1, 1), optim.SGDConfig().init()
    with pytest.raises(ValueError, match="another model"):
        opt.step(0.1, model, other([1.0]).backward())
    scaled = mg.ones(3, requires_grad=True) * 0.1
    with pytest.raises(RuntimeError, match="not a leaf"):
        opt.step(0.1, [scaled], scaled.sum().backward())
    before = model.weight.numpy()
    with pytest.raises(ValueError, match="'bias' has shape"):
        opt.step(0.1, model, grads_of((model.weight, [[1]]), (model.bias.id, [1.0, 2.0])))
    assert_same(model.weight, before)
    with pytest.raises(TypeError, match="backward"):
        opt.step(0.1, model, model([1.0]))


@dataclass(frozen=True)
class Lagging(optim.OptimizerConfig):
    """A student's update rule, which returns one of its inputs, uses `-=`, and counts its steps in a Python int."""

    decay: float = 0.1

    def init_state(self, param):
        return {"previous": param, "step": 0}

    def update(self, lr, param, grad, state):
        previous = param
        state["step"] += 1
        param -= lr * (grad + state["previous"]) * self.decay ** state["step"]
        return param, {**state, "previous": previous}


def test_a_new_rule_gets_everything_and_keeps_its_precision(run):
    w, narrow = leaf(1), leaf(1, "float32")
    opt = Lagging().with_decay(0.3).with_weight_decay(1).with_grad_clipping(Clip.value(1)).init()
    step = run(lambda: opt.step(0.1, [w, narrow], (2 * w + narrow).backward()))
    expected = previous = 1.0
    for t in range(1, 5):
        step()
        expected, previous = expected - 0.1 * (1 + expected + previous) * 0.3**t, expected
    assert_close(w, expected, 1e-15)
    assert narrow.dtype == "float32"


@pytest.mark.parametrize(
    ("update", "message"),
    [
        (lambda param, state: param, "must return"),
        (lambda param, state: (param, {}), "init_state made"),
        (lambda param, state: (param.sum(), state), "shape"),
        (lambda param, state: (param, {**state, "step": 0.5}), "0.0"),
    ],
)
def test_a_broken_rule_changes_no_parameter(update, message):
    class Broken(Lagging):
        def update(self, lr, param, grad, state):
            return update(param, state) if param.ndim else (param - 1, state)

    first, second = leaf(1), leaf([1, 1])
    with pytest.raises((TypeError, ValueError), match=message):
        Broken().init().step(0.1, [first, second], (first * second).sum().backward())
    assert first.item() == 1
