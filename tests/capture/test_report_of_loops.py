"""`step.report()` credits the work inside a loop to its layer and its line, and tells forward from backward."""

import pytest

import minigrad as mg
from minigrad import nn, optim
from tests.helpers import need_a_compiler


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.cell, self.last = nn.Linear(4, 70), nn.Linear(70, 70), nn.Linear(70, 3)

    def forward(self, x):
        def advance(h, _):
            return self.cell(h), None

        return self.last(mg.scan(advance, self.first(x), length=6)[0])


def train_once(model, opt, x):
    opt.step(0.001, model, model(x).square().mean().backward())


def train_in_a_loop(model, opt, x):
    mg.fori_loop(0, 3, lambda i, _: train_once(model, opt, x), None)


def train_mapped(model, opt, x):
    opt.step(0.001, model, mg.vmap(model)(x).square().mean().backward())


def train_with_remat(model, opt, x):
    opt.step(0.001, model, mg.remat(lambda x: model(x))(x).square().mean().backward())


@pytest.mark.parametrize("train", [train_once, train_in_a_loop, train_mapped, train_with_remat])
def test_each_layer_has_a_forward_and_a_backward_time(train):
    need_a_compiler()
    model, opt = Recurrent(), optim.SGDConfig().init()
    step = mg.jit(lambda x: train(model, opt, x))
    step(mg.ones((8, 4)))
    (by_layer, _), (by_line, _) = step.report().parts[-2:]
    has_times = {path: (bool(forward), bool(backward)) for path, _, forward, backward, _ in by_layer[1:]}
    assert has_times["first"] == has_times["cell"] == has_times["last"] == (True, True)
    assert has_times["(optimizer)"] == (True, False)
    assert "return self.cell(h), None" in [source for _, source, _, _ in by_line]
