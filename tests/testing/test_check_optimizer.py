"""`check_optimizer` catches the mistakes that students make in update rules, and passes every optimizer of ours."""

import itertools

import numpy as np
import pytest

import minigrad as mg
from minigrad import optim
from minigrad.testing import CheckFailure, check_optimizer


def config_with(update, make_state=lambda param: {}, **fields):
    class Student(optim.OptimizerConfig):
        decoupled_weight_decay = True

        def init_state(self, param):
            return make_state(param)

        def update(self, lr, param, grad, state):
            return update(lr, param, grad, state)

    return Student(**fields)


def velocity(param):
    return {"v": mg.zeros_like(param)}


def velocity_and_count(param):
    return {"v": mg.zeros_like(param), "t": 0}


def writes_its_state(lr, param, grad, state):
    state["v"].assign(0.9 * state["v"] + grad)
    return param - lr * state["v"], state


def writes_the_parameter(lr, param, grad, state):
    param[...] = param - lr * grad
    return param, state


def counts_in_a_global(lr, param, grad, state, count=itertools.count(1)):  # noqa: B008
    return param - lr * grad / next(count), state


def corrects_from_zero(lr, param, grad, state):
    v = 0.9 * state["v"] + 0.1 * grad
    return param - lr * v / (1 - 0.9 ** state["t"]), {"v": v, "t": state["t"] + 1}


def branches_on_the_count(lr, param, grad, state):
    v = grad if state["t"] == 0 else 0.9 * state["v"] + grad
    return param - lr * v, {"v": v, "t": state["t"] + 1}


def descent(lr, param, grad, state):
    return param - lr * grad, state


WRONG_OPTIMIZERS = {
    "uphill": ("sign", lambda lr, w, g, s: (w + lr * g, s)),
    "a minus twice": ("sign", lambda lr, w, g, s: (w - lr * (0.9 * s["v"] - g), {"v": 0.9 * s["v"] - g}), velocity),
    "the step for the parameter": ("step", lambda lr, w, g, s: (-lr * g, s)),
    "the old parameter": ("step", lambda lr, w, g, s: (w, s)),
    "a fixed rate": ("rate", lambda lr, w, g, s: (w - 0.1 * g, s)),
    "no state returned": ("state", lambda lr, w, g, s: w - lr * g),
    "the old state": ("state", lambda lr, w, g, s: (w - lr * (0.9 * s["v"] + g), s), velocity),
    "a count that never grows": ("state", lambda lr, w, g, s: (w - lr * g, {"v": g, "t": s["t"]}), velocity_and_count),
    "an entry dropped": ("state", lambda lr, w, g, s: (w - lr * g, {"v": g}), velocity_and_count),
    "a scalar for a velocity": ("state", lambda lr, w, g, s: (w - lr * g, {"v": s["v"] + g}), lambda w: {"v": 0.0}),
    "a float32 velocity": (
        "state",
        lambda lr, w, g, s: (w - lr * g, {"v": s["v"] + g}),
        lambda w: {"v": mg.zeros(w.shape)},
    ),
    "state written in place": ("impure", writes_its_state, velocity),
    "parameter written in place": ("impure", writes_the_parameter),
    "a global count": ("impure", counts_in_a_global),
    "noise from NumPy": ("impure", lambda lr, w, g, s: (w - lr * g * np.random.default_rng().random(), s)),
    "no epsilon": ("not finite", lambda lr, w, g, s: (w - lr * g / (g * g).sqrt(), s)),
    "the root of a gradient": ("not finite", lambda lr, w, g, s: (w - lr * g / (g.sqrt() + 1e-8), s)),
    "a correction from t = 0": ("not finite", corrects_from_zero, velocity_and_count),
    "an if on the count": ("jit", branches_on_the_count, velocity_and_count),
}


@pytest.mark.parametrize("name", WRONG_OPTIMIZERS)
def test_each_mistake_is_caught_and_named(name):
    mistake, *functions = WRONG_OPTIMIZERS[name]
    with pytest.raises(CheckFailure) as caught:
        check_optimizer(config_with(*functions))
    assert caught.value.mistake == mistake, str(caught.value)


def test_a_decoupled_decay_that_is_never_applied_is_caught():
    with pytest.raises(CheckFailure, match="decayed"):
        check_optimizer(config_with(descent, weight_decay=0.1))


def test_the_check_of_resuming_finds_a_global_by_itself_and_checks_can_be_switched_off():
    config = config_with(counts_in_a_global)
    with pytest.raises(CheckFailure, match="resumed run"):
        check_optimizer(config, purity=False, downhill=False)
    assert len(check_optimizer(config, purity=False, downhill=False, resuming=False, jit=False).passed) == 1


def test_noise_from_minigrad_is_allowed_and_the_random_state_is_kept():
    langevin = config_with(lambda lr, w, g, s: (w - lr * (g + 0.01 * mg.random.normal(w.shape, dtype=w.dtype)), s))
    expected = mg.random.uniform(2).tolist()
    mg.seed(0)
    assert len(check_optimizer(langevin).passed) == 5
    assert mg.random.uniform(2).tolist() == expected


CLASSES = [value for name in optim.__all__ if isinstance(value := getattr(optim, name), type)]
OURS = [kind() for kind in CLASSES if issubclass(kind, optim.OptimizerConfig) and kind is not optim.OptimizerConfig]
OURS += [
    optim.SGDConfig(momentum=0.9, nesterov=True, weight_decay=0.01),
    optim.AdamConfig(amsgrad=True, grad_clipping=optim.GradientClippingConfig.norm(1.0)),
    optim.RMSPropConfig(momentum=0.9, centered=True),
    optim.LionConfig(weight_decay=0.1),
    optim.MuonConfig(weight_decay=0.1),
]


@pytest.mark.parametrize("config", OURS, ids=lambda config: type(config).__name__)
@pytest.mark.sampled(every=8)
def test_every_optimizer_of_ours_passes(config):
    assert len(check_optimizer(config).passed) == 5
