"""Learning-rate schedules give the same rates as PyTorch's and Optax's, in eager mode and compiled."""

import numpy as np
import pytest

import minigrad as mg
from minigrad import optim
from minigrad.optim import schedules as S
from tests.helpers import assert_close, leaf, peer, python_runs


def rates_applied(run, schedule, after_step=lambda step: None):
    """Return the learning rates that 100 steps of an optimizer really use."""
    w, opt = leaf(0), optim.SGDConfig().init()

    @run
    def step():
        opt.step(schedule, [w.assign(0)], (-w).backward())

    rates = [(step(), after_step(number), w.item())[-1] for number in range(100)]
    assert run is not mg.jit or python_runs(step) == 1
    return rates


def pytorchs_rates(make, metrics=None):
    torch = peer("torch")
    opt = torch.optim.SGD([torch.zeros(1)], lr=0.5)
    scheduler, rates = make(torch.optim.lr_scheduler, opt), []
    for step in range(100):
        rates.append(opt.param_groups[0]["lr"])
        opt.step()
        scheduler.step(*([] if metrics is None else [metrics[step]]))
    return rates


@pytest.mark.parametrize(
    ("ours", "make"),
    [
        (S.constant(0.5), lambda T, opt: T.ConstantLR(opt, 1.0)),
        (S.linear(0.5, 0.1, 60), lambda T, opt: T.LinearLR(opt, 1.0, 0.2, 60)),
        (S.cosine(0.5, 100, 0.01), lambda T, opt: T.CosineAnnealingLR(opt, 100, 0.01)),
        (S.cosine_restarts(0.5, 30), lambda T, opt: T.CosineAnnealingWarmRestarts(opt, 30)),
        (S.cosine_restarts(0.5, 2, 3, 0.01), lambda T, opt: T.CosineAnnealingWarmRestarts(opt, 2, 3, 0.01)),
        (S.exponential(0.5, 0.97), lambda T, opt: T.ExponentialLR(opt, 0.97)),
        (S.step(0.5, 30, 0.3), lambda T, opt: T.StepLR(opt, 30, 0.3)),
        (S.multi_step(0.5, [70, 5, 70]), lambda T, opt: T.MultiStepLR(opt, [5, 70, 70])),
        (S.one_cycle(0.5, 100), lambda T, opt: T.OneCycleLR(opt, 0.5, 100)),
        (
            S.one_cycle(2, 103, 0.25, 4, 9),
            lambda T, opt: T.OneCycleLR(opt, 2, 103, pct_start=0.25, div_factor=4, final_div_factor=9),
        ),
        (
            S.product(S.step(0.5, 30), S.exponential(1, 0.9)),
            lambda T, opt: T.ChainedScheduler([T.StepLR(opt, 30), T.ExponentialLR(opt, 0.9)]),
        ),
    ],
)
def test_schedules_follow_pytorch(run, ours, make):
    assert_close(rates_applied(run, ours), pytorchs_rates(make))


@pytest.mark.parametrize(
    ("ours", "make"),
    [
        (S.warmup(S.cosine(0.5, 70, 0.1), 10, 0.01), lambda o: o.warmup_cosine_decay_schedule(0.01, 0.5, 10, 80, 0.1)),
        (S.warmup(0.5, 10), lambda o: o.warmup_constant_schedule(0, 0.5, 10)),
        (S.exponential(0.5, 0.1, every=40), lambda o: o.exponential_decay(0.5, 40, 0.1)),
        (
            S.sequence([0.3, S.linear(1, 0, 50), S.cosine(2, 9)], [10, 80]),
            lambda o: o.join_schedules(
                [lambda _: 0.3, o.linear_schedule(1, 0, 50), o.cosine_decay_schedule(2, 9)], [10, 80]
            ),
        ),
    ],
)
def test_schedules_follow_optax(run, ours, make):
    with peer("jax").enable_x64():
        expected = [float(make(peer("optax").schedules)(np.float64(step))) for step in range(100)]
    assert_close(rates_applied(run, ours), expected)


def test_noam_peaks_at_the_end_of_its_warm_up(run):
    rates = rates_applied(run, S.noam(64, 25, factor=2))
    assert_close([rates[0], rates[24], rates[99]], [0.25 / 125, 0.25 / 5, 0.25 / 10])


@pytest.mark.parametrize(
    "settings",
    [{"patience": 2}, {"mode": "max", "patience": 1, "cooldown": 3, "min_lr": 0.01, "threshold_mode": "abs"}],
)
def test_reduce_on_plateau_follows_pytorch_and_never_recompiles(run, settings):
    metrics = (np.random.default_rng(0).random(100) + 9 / np.arange(1, 101)).tolist()
    metrics[40] = np.nan
    ours = S.reduce_on_plateau(0.5, factor=0.7, **settings)
    expected = pytorchs_rates(lambda T, opt: T.ReduceLROnPlateau(opt, factor=0.7, **settings), metrics)
    assert len(set(expected)) > 5
    assert_close(rates_applied(run, ours, lambda step: ours.step(metrics[step])), expected)


def test_a_users_schedule_may_read_changing_variables(run):
    settings = {"lr": 0.0}
    rates = rates_applied(run, lambda step: settings["lr"], lambda step: settings.update(lr=step + 1.0))
    assert rates == list(range(100))


def test_a_rate_read_from_a_schedule_inside_the_step_stays_current(run):
    w, opt, plateau = leaf(0), optim.SGDConfig().init(), S.reduce_on_plateau(1.0, factor=0.5, patience=0)
    step = run(lambda: opt.step(plateau.lr, [w], (-w).backward()))
    for _ in range(3):
        plateau.step(1)
        step()
    assert w.item() == 1.75


@pytest.mark.parametrize(
    "make",
    [
        lambda: S.cosine(0.1, 0),
        lambda: S.cosine(100, 0.1),
        lambda: S.constant(np.nan),
        lambda: S.step(0.1, 10, gamma=-1),
        lambda: S.one_cycle(0.1, 10, pct_start=30),
        lambda: S.sequence([0.1, 0.2], []),
        lambda: S.sequence([1, 2, 3], [9, 5]),
        lambda: S.product("0.1"),
        lambda: S.reduce_on_plateau(0.1, mode="low"),
    ],
)
def test_bad_settings_are_refused_at_once(make):
    with pytest.raises(optim.ConfigError):
        make()
