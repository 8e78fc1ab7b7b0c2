"""A module keeps the attributes that its `forward` sets, even under `mg.grad` or `mg.functional_call`."""

import copy
import warnings

import numpy as np
import pytest

import minigrad as mg
from minigrad import nn
from tests.helpers import assert_close

X = np.float32([[1, 2], [3, -1]])


class Stateful(nn.Module):
    def __init__(self):
        self.layer = nn.Linear(2, 2)
        self.register_buffer("mean", mg.zeros(2))
        self.hidden, self.calls, self.spare = None, 0, "unused"

    def forward(self, x):
        out = self.layer(x)
        self.mean = 0.5 * self.mean + 0.5 * out.detach().mean(0)
        self.hidden = mg.tanh(out if self.hidden is None else out + self.hidden.detach())
        self.calls += 1
        self.latest = self.layer
        if self.calls == 2:
            del self.spare
        return ((self.hidden - self.mean) ** 2).sum() * self.calls


def by_grad(model, x):
    return mg.grad(lambda model: model(x))(model)


def by_functional_call(model, x):
    return mg.functional_call(model, {"layer.weight": model.layer.weight * 1}, x).backward()


@pytest.mark.parametrize("differentiate", [by_grad, by_functional_call])
def test_state_goes_on_as_under_backward(differentiate, run):
    model = nn.Sequential(Stateful())[0]
    reference = copy.deepcopy(model)
    step = run(lambda x: differentiate(model, x)[model.layer.weight])
    for _ in range(4):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*Python")  # the counter makes a compiled step run its Python again
            found = step(X)
        assert_close(found, reference(X).backward()[reference.layer.weight], 1e-5)
    assert_close(model.mean, reference.mean, 1e-6)
    assert_close(model.hidden.detach(), reference.hidden.detach(), 1e-6)
    assert model.calls == 4 and model.latest is model.layer and not hasattr(model, "spare")


def test_a_substituted_buffer_leaves_the_modules_own_alone():
    model = Stateful()
    mg.functional_call(model, {"mean": mg.ones(2)}, X)
    assert not model.mean.any()


class Caching(nn.Module):
    def __init__(self):
        self.weight, self.square = nn.Parameter(mg.ones(2)), None

    def forward(self):
        if self.square is None:
            self.square = self.weight**2
        return (self.square + self.weight).sum()


def test_a_stored_function_of_the_weights_never_passes_for_a_constant(run):
    model = Caching()
    slope = run(lambda: mg.grad(lambda model: model())(model)[model.weight])
    assert slope().tolist() == [3, 3]
    for again in (slope, lambda: model().backward()):
        with pytest.raises(RuntimeError, match=r"stored this tensor during an earlier mg\.grad"):
            again()


def test_under_vmap_a_buffer_cannot_take_each_examples_value():
    model = Stateful()
    with pytest.raises(TypeError, match="each example gives the buffer 'mean'"):
        mg.vmap(by_grad, (None, 0))(model, X[:, None])
    assert model.calls == 0
