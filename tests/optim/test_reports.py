"""What optimizers and schedules report about themselves: `last_lr` and their reprs."""

import copy

import numpy as np
import pytest

import minigrad as mg
from minigrad import nn, optim
from minigrad.optim import schedules as S
from tests.helpers import leaf


def test_the_latest_rate_is_that_of_the_latest_step_that_was_taken(run, device):
    w = leaf(1.0, device=device)
    clipped = optim.SGDConfig(grad_clipping=optim.GradientClippingConfig.norm(1))
    given, held, scheduled = clipped.init(), optim.SGDConfig().init(), optim.SGD([w], S.exponential(1, 0.5))

    @run
    def step(lr, x):
        grads = (w * x).backward()
        given.step(lr, [w], grads)
        held.step(x * x, [w], grads)
        scheduled.step(grads)

    assert (given.last_lr, scheduled.last_lr) == (None, None)
    for number, lr in enumerate([0.1, 0.0, 0.3]):
        step(lr, mg.tensor(number, "float64", device))
        assert (given.last_lr, held.last_lr, scheduled.last_lr) == (lr, number**2, 0.5**number)
    with pytest.raises(ValueError, match="inf"):
        step(0.4, mg.tensor(np.inf, "float64", device))
    assert (given.last_lr, held.last_lr, scheduled.last_lr) == (0.3, 4, 0.25)


def test_the_latest_rate_follows_loops_and_branches(run):
    w, opt, schedule = leaf(1.0), optim.SGDConfig().init(), S.exponential(1, 0.5)

    def update():
        opt.step(schedule, [w], (w * w).backward())

    step = run(lambda go: mg.fori_loop(0, 2, lambda i, _: mg.cond(go[0], update, lambda: None), None))
    if run is mg.jit:
        step.for_each(mg.data.DataLoader([True, True, False], batch_size=1))
    else:
        [step(mg.tensor([go])) for go in (True, True, False)]
    assert (opt.step_count, opt.last_lr) == (4, 0.125)


def test_each_member_has_its_latest_rate_and_it_is_saved_and_copied(run, tmp_path):
    model, opt = nn.Ensemble([nn.Linear(1, 1) for _ in range(2)]), optim.SGDConfig().init()
    step = run(lambda lr: opt.step(lr, model, model(mg.ones(1)).sum().backward()))
    for lr, expected in [([0.1, 0.2], (0.1, 0.2)), (0.3, 0.3), ([0.4, 0.5], (0.4, 0.5))]:
        step(lr)
        mg.save_checkpoint(tmp_path / "run", model=model, optimizer=opt)
        mg.load_checkpoint(tmp_path / "run", model=model, optimizer=(loaded := optim.SGDConfig().init()))
        assert opt.last_lr == loaded.last_lr == copy.deepcopy((model, opt))[1].last_lr == expected


def test_optimizers_show_their_settings_and_progress():
    model, config = nn.Linear(2, 3), optim.SGDConfig(0.9)
    opt = config.init().add_group("bias", lr_scale=2)
    opt.step(0.5, model, model(mg.ones(2)).sum().backward())
    assert repr(opt) == f"OptimizerAdaptor({config!r}, groups=[('bias', lr_scale=2.0)], step_count=1, last_lr=0.5)"
    bound = optim.SGD(model, S.constant(0.1), 0.9)
    assert repr(bound) == (
        f"SGD(9 parameters in 2 tensors, lr=constant(lr=0.1), {bound.config!r}, step_count=0, last_lr=None)"
    )
    assert repr(optim.LBFGS([model.bias])) == "LBFGS(3 parameters in 1 tensor, lr=1.0, max_iter=20, history_size=100)"


def test_a_schedule_prints_as_the_call_that_made_it():
    assert repr(S.warmup(S.cosine(0.1, 90), steps=10)) == "warmup(schedule=cosine(lr=0.1, steps=90), steps=10)"
    plateau = S.reduce_on_plateau(1, patience=0)
    both = S.product(plateau, lambda step: 2)
    plateau.step(1), plateau.step(1)
    assert repr(both) == (
        "product(schedules=[reduce_on_plateau(lr=1.0, mode='min', factor=0.1, patience=0, now 0.1), <lambda>])"
    )
