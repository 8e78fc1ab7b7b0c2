"""The hyperparameters of configs: their defaults, their ranges and the `with_<field>` methods."""

import dataclasses

import numpy as np
import pytest

from minigrad import optim
from tests.helpers import RULES


def test_defaults():
    assert optim.SGDConfig.new() == optim.SGDConfig(momentum=0, dampening=0, nesterov=False, weight_decay=None)
    assert optim.AdamWConfig() == optim.AdamWConfig(0.9, 0.999, 1e-8, False, weight_decay=0.01)
    assert optim.RMSPropConfig() == optim.RMSPropConfig(alpha=0.99, momentum=0.9, epsilon=1e-5, centered=False)


def test_with_returns_a_new_frozen_config():
    base = optim.RMSPropConfig()
    changed = base.with_alpha(0.95).with_weight_decay(optim.WeightDecayConfig(penalty=0.05))
    assert changed == optim.RMSPropConfig(alpha=0.95, weight_decay=0.05) != base
    assert changed.weight_decay.penalty == changed.weight_decay == 0.05
    with pytest.raises(dataclasses.FrozenInstanceError):
        base.alpha = 0.5
    with pytest.raises(AttributeError, match="with_momentum"):
        base.with_momentun(0.1)


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("bad", [-0.1, np.nan, np.inf, "0.5", [1]])
def test_every_field_refuses_a_bad_value(rule, bad):
    for field in dataclasses.fields(rule):
        with pytest.raises(optim.ConfigError, match=field.name):
            getattr(rule(), f"with_{field.name}")(bad)


@pytest.mark.parametrize(
    "make",
    [
        lambda: optim.AdamConfig(beta1=1),
        lambda: optim.AdamConfig(beta2=True),
        lambda: optim.SGDConfig(dampening=1.5),
        lambda: optim.RMSPropConfig(alpha=1),
        lambda: optim.WeightDecayConfig(-1),
        lambda: optim.GradientClippingConfig.norm(0),
        lambda: optim.GradientClippingConfig.value(np.nan),
        lambda: optim.GradientClippingConfig("l1", 1),
    ],
)
def test_ranges(make):
    with pytest.raises(optim.ConfigError):
        make()
