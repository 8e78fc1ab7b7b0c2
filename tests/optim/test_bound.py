"""Optimizers in PyTorch's style, such as `optim.SGD`, which hold their parameters and their learning rate."""

import pytest

from minigrad import nn, optim
from tests.helpers import assert_close, leaf


def test_with_changes_the_optimizer_and_step_returns_lasting_values(run):
    model = nn.Linear(1, 1, bias=False).astype("float64")
    w = model.weight.assign(1)
    opt = optim.SDG(model.parameters(), 0.1)
    assert opt.with_nesterov(1.0).with_momentum(0.9).with_weight_decay(0.0).with_dampening(0.0) is opt
    step = run(lambda: opt.step((2 * w).backward()))
    first, second = step(), step()
    assert_close([first[w.id].item(), second[w.id].item()], [0.62, 0.078])
    assert_close(model.update_params(first).weight, [[0.62]])


def test_settings_may_change_between_steps(run):
    w = leaf(0)
    opt = optim.SGD([w], 1.0)
    step = run(lambda: opt.step((-w).backward())[w.id])
    for power in range(10):
        opt.lr = 2.0**power
        assert step().item() == 2 ** (power + 1) - 1
    opt.with_lr(1.0).with_momentum(0.5)
    assert [step().item(), step().item()] == [1024, 1025.5]
    opt.with_momentum(0.25)
    assert step().item() == 1025.5 + 1.375


@pytest.mark.parametrize(
    ("action", "error", "message"),
    [
        (lambda: optim.SGD([leaf(1)]).zero_grad(), AttributeError, "nothing to clear"),
        (lambda: optim.SGD([leaf(1)]).step(), TypeError, "backward"),
        (lambda: optim.SGD([leaf(1)], -1), optim.ConfigError, "lr"),
        (lambda: optim.SGD([]), ValueError, "no parameters"),
        (lambda: optim.Adam([leaf(1)], betas=0.9), optim.ConfigError, "pair"),
        (lambda: optim.Adam([leaf(1) * 2]), RuntimeError, "not a leaf"),
    ],
)
def test_errors(action, error, message):
    with pytest.raises(error, match=message):
        action()
