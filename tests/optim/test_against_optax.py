"""The update rules that PyTorch lacks follow Optax, or their paper, for 100 float64 steps."""

import numpy as np
import pytest

from minigrad import optim
from tests.helpers import assert_close, leaf, peer

jax, optax = peer("jax"), peer("optax")
START, *TARGETS = np.random.default_rng(0).normal(size=(101, 7))


def rate(step):
    return 0.05 / (1 + 0.1 * step)


def with_minigrad(run, config, device):
    w, opt = leaf(START, device=device), config.init()
    step = run(lambda target: opt.step(rate, [w], ((w - target) ** 2 / 2).sum().backward()))
    for target in TARGETS:
        step(target)
    return w


@pytest.mark.parametrize(
    ("config", "make"),
    [
        (optim.LionConfig(), lambda: optax.lion(1.0, weight_decay=0)),
        (optim.LionConfig(0.7, 0.8, weight_decay=0.3), lambda: optax.lion(1.0, 0.7, 0.8, weight_decay=0.3)),
        # Optax weighs the difference by 1 - beta2 where the paper has beta2, so they agree at one half.
        (optim.AdanConfig(beta2=0.5), lambda: optax.adan(1.0, b2=0.5, eps_root=0)),
    ],
)
def test_rules_follow_optax(run, config, make, device):
    with jax.enable_x64():
        theirs, w = make(), jax.numpy.asarray(START)
        state = theirs.init(w)
        for step, target in enumerate(TARGETS):
            change, state = theirs.update(w - target, state, w)
            w = w + rate(step) * change
    assert_close(with_minigrad(run, config, device), w, 1e-10)


def test_adan_follows_its_paper(run, device):
    b1, b2, b3, decay = 0.02, 0.08, 0.01, 0.02  # in the paper's own notation
    w, m, v, n, previous = START, 0, 0, 0, START - TARGETS[0]
    for k, target in enumerate(TARGETS, 1):
        g = w - target
        m, v = (1 - b1) * m + b1 * g, (1 - b2) * v + b2 * (g - previous)
        n, previous = (1 - b3) * n + b3 * (g + (1 - b2) * (g - previous)) ** 2, g
        eta = rate(k - 1) / (np.sqrt(n / (1 - (1 - b3) ** k)) + 1e-8)
        w = (w - eta * (m / (1 - (1 - b1) ** k) + (1 - b2) * v / (1 - (1 - b2) ** k))) / (1 + decay * rate(k - 1))
    assert_close(with_minigrad(run, optim.AdanConfig(weight_decay=decay), device), w, 1e-10)
