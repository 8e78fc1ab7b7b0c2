"""Optimizers and their aids under `copy.deepcopy`, `mg.summary` and `mg.grad`."""

import copy

import numpy as np
import pytest

import minigrad as mg
from minigrad import nn, optim
from tests.helpers import assert_close, assert_same, leaf

X = np.linspace(-1, 1, 6, dtype="float32").reshape(3, 2)


def gradients(model):
    return model(mg.tensor(X, device=model.weight.device)).square().mean().backward()


def assert_twins(model, twin):
    for a, b in zip(model.parameters(), twin.parameters(), strict=True):
        assert a.id != b.id
        assert_same(a, b)


def copy_both(first, second, reverse):
    return copy.deepcopy((second, first))[::-1] if reverse else copy.deepcopy((first, second))


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("config", [optim.SGDConfig(momentum=0.9), optim.AdamWConfig()])
def test_a_copy_of_a_model_with_its_optimizer_goes_on_alike(config, reverse, device):
    model, opt = nn.Linear(2, 2).to(device), config.init()
    for _ in range(3):
        opt.step(0.1, model, gradients(model))
    twin, its_opt = copy_both(model, opt, reverse)
    for _ in range(2):
        opt.step(0.1, model, gradients(model))
        its_opt.step(0.1, twin, gradients(twin))
        assert_twins(model, twin)
    assert opt.step_count == its_opt.step_count == 5


@pytest.mark.parametrize("reverse", [False, True])
def test_a_bound_optimizer(reverse, run):
    model = nn.Linear(2, 2)
    opt = optim.SGD(model, lr=0.1, momentum=0.9)
    for _ in range(3):
        opt.step(gradients(model))
    twin, its_opt = copy_both(model, opt, reverse)
    opt.step(gradients(model))
    run(lambda: its_opt.step(gradients(twin)) and None)()
    assert_close(twin.weight, model.weight, 1e-6)


def test_an_optimizer_that_is_copied_alone_serves_the_same_model():
    w, opt = leaf([0.0]), optim.SGDConfig(momentum=0.5).init()
    opt.step(1.0, [w], [mg.ones(1)])
    alone, (_, with_a_twin) = copy.deepcopy(opt), copy.deepcopy((w, opt))
    for each, expected in zip((alone, opt, with_a_twin), (-2.5, -4, -5.5)):
        assert each.step(1.0, [w], [mg.ones(1)])[0].item() == expected


@pytest.mark.parametrize("reverse", [False, True])
def test_an_accumulator_a_gradient_map_and_an_average(reverse):
    model, accumulator = nn.Linear(2, 2), optim.GradientsAccumulator()
    accumulator.accumulate(model, grads := gradients(model))
    twin, (its_accumulator, its_grads, its_average) = copy_both(
        model, (accumulator, grads, optim.ExponentialMovingAverage(model)), reverse
    )
    assert_same(its_grads[twin.weight], grads[model.weight])
    its_accumulator.accumulate(twin, its_grads)
    assert_same(its_accumulator.grads()[twin.weight], 2 * grads[model.weight])
    assert_same(accumulator.grads()[model.weight], grads[model.weight])
    its_average.update(twin)
    assert_twins(model, its_average.model)


@pytest.mark.parametrize("how", ["adaptor", "bound", "kernels", "accumulator"])
def test_a_summary_takes_back_a_step_in_forward(how):
    class Learner(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.sums = nn.Linear(2, 2), optim.GradientsAccumulator()
            self.opt, self.bound = optim.SGDConfig(momentum=0.5).init(), optim.AdamW(self.layer)
            self.m, self.v = mg.zeros(2), mg.zeros(2)

        def forward(self, x):
            with mg.enable_grad():
                grads = gradients(layer := self.layer)
            if how == "kernels":
                optim.sgd_update(layer.weight, grads[layer.weight], 0.1)
                optim.adamw_update(
                    layer.bias, grads[layer.bias], self.m, self.v, optim.AdamParams(1, 0.9, 0.9, 0, 0, 1)
                )
            elif how == "accumulator":
                self.sums.accumulate(layer, grads)
                self.opt.step(0.1, layer, self.sums.grads())
                self.sums.accumulate(layer, grads)
            else:
                self.opt.step(0.1, layer, grads) if how == "adaptor" else self.bound.step(grads)
            return layer(x)

    model = Learner()
    twin = copy.deepcopy(model)
    for _ in range(3):  # before the state exists, and after
        mg.summary(model, mg.tensor(X))
        assert_twins(model, twin)
        assert_same(model(mg.tensor(X)), twin(mg.tensor(X)))
    assert model.opt.step_count == twin.opt.step_count


def test_an_average_keeps_infinities(run):
    model = nn.Module()
    model.mask = nn.Parameter(mg.tensor([-np.inf, np.inf, 1.0]), requires_grad=False)
    average = optim.ExponentialMovingAverage(model, decay=0.5)
    model.mask.assign([-np.inf, np.inf, 3.0])
    run(lambda: average.update(model))()
    assert average.model.mask.tolist()[:2] == [-np.inf, np.inf]
    assert average.model.mask[2] == 2


LOSSES = {
    "the rate": lambda w, x: optim.SGDConfig().init().step(x, [w], [mg.ones(())]),
    "a bound rate": lambda w, x: optim.SGD([w], lr=x).step([mg.ones(())]),
    "a schedule": lambda w, x: optim.SGDConfig().init().step(lambda step: x, [w], [mg.ones(())]),
    "a gradient": lambda w, x: optim.SGDConfig().init().step(0.1, [w], [x * 2]),
    "a kernel's rate": lambda w, x: optim.sgd_update(w, mg.ones(()), x),
    "a kernel's gradient": lambda w, x: optim.sgd_update(w, x * 2, 0.1),
}


@pytest.mark.parametrize("name", LOSSES)
def test_a_derivative_through_a_step_is_refused(name):
    w = leaf(1.0, "float32")
    with pytest.raises(mg.TapeError, match=r"config\.update"):
        mg.grad(lambda x: (LOSSES[name](w, x), w * w)[1])(mg.tensor(0.1))
    assert w.item() == 1


def test_the_way_that_the_error_shows(run):
    config, w = optim.SGDConfig(), mg.tensor(1.0)

    def loss_after_a_step(lr):
        return config.update(lr, w, 2 * w, config.init_state(w))[0] ** 2

    assert_close(run(mg.grad(loss_after_a_step))(mg.tensor(0.1)), -4 * (1 - 2 * 0.1), 1e-6)
