"""A copy of a module runs its own weights and not the original's, however the module's layers are wrapped.

Each wrapper, such as `mg.jit` or `mg.remat`, is tried alone and inside each other wrapper, with every way to copy a
module.
"""

import copy
import functools
import itertools
import pickle

import numpy as np
import pytest

import minigrad as mg
from minigrad import nn, optim
from minigrad.nn.utils import spectral_norm, weight_norm
from tests.helpers import assert_close, assert_same

# A decorated method is one jitted function for all the modules of its class, and each test brings new ones.
pytestmark = pytest.mark.filterwarnings("ignore:mg.jit has had to run the Python of forward")
X = mg.tensor(np.random.default_rng(0).normal(size=(3, 2)))


class Holder(nn.Module):
    """Calls its layer through an attribute: the result of `wrap` on one of its own methods, or on the layer."""

    def __init__(self, layer, wrap, wraps_the_layer=False):
        self.layer = layer
        self.wrapped = wrap(layer if wraps_the_layer else self.call_the_layer)

    def call_the_layer(self, x):
        return self.layer(x).sin()

    def forward(self, x):
        return self.wrapped(x)


class Decorated(nn.Module):
    """Calls its layer through methods that are decorated in the class."""

    def __init__(self, layer):
        self.layer = layer

    @mg.jit
    def forward(self, x):
        return self.block(x)

    @mg.remat
    def block(self, x):
        return self.layer(x).sin()


class Forces(nn.Module):
    """Returns a gradient of its layer's output, by way of an attribute that holds `mg.grad` of a method."""

    def __init__(self, layer):
        self.layer = layer
        self.slope = mg.grad(self.energy)

    def energy(self, x):
        return self.layer(x).sin().sum()

    def forward(self, x):
        return self.slope(x)


class Committee(nn.Module):
    """Returns the mean output of an ensemble."""

    def __init__(self, members):
        self.members = nn.Ensemble(members)

    def forward(self, x):
        return self.members(x).mean(0)


def linear():
    return nn.Linear(2, 2).astype("float64")


LAYERS = {
    "plain": linear,
    "weight_norm": lambda: weight_norm(linear()),
    "spectral_norm": lambda: spectral_norm(linear()),
    "both norms": lambda: spectral_norm(weight_norm(linear(), "bias", None)),
}
# Each wrapper is given a function that makes the module to wrap.
WRAPPERS = {
    "jit of a method": lambda make: Holder(make(), mg.jit),
    "jit of a layer": lambda make: Holder(make(), mg.jit, wraps_the_layer=True),
    "remat of a method": lambda make: Holder(make(), mg.remat),
    "remat of a layer": lambda make: Holder(make(), mg.remat, wraps_the_layer=True),
    "jit of remat of a partial": lambda make: Holder(make(), lambda f: mg.jit(mg.remat(functools.partial(f)))),
    "decorators": lambda make: Decorated(make()),
    "grad of a method": lambda make: Forces(make()),
    "an ensemble": lambda make: Committee([make(), make()]),
    "a moving average": lambda make: optim.ExponentialMovingAverage(make()).model.unfreeze(),
}
COPIES = {
    "deepcopy": copy.deepcopy,
    "pickle": lambda model: pickle.loads(pickle.dumps(model)),
    "fork": lambda model: model.fork("cpu"),
    "a moving average": lambda model: optim.ExponentialMovingAverage(model).model.unfreeze(),
    "a pickled moving average": lambda model: pickle.loads(pickle.dumps(optim.ExponentialMovingAverage(model))).model,
}


def build(layer, wrappers):
    """Return the layer of this name inside the named wrappers, of which the first is the innermost."""
    make = LAYERS[layer]
    for name in wrappers:
        make = functools.partial(WRAPPERS[name], make)
    return make()


def train(model):
    """Take one step. The whole step is jitted, since a gradient passes a jitted layer only inside `mg.jit`."""
    opt = optim.SGDConfig().init()
    mg.jit(lambda: opt.step(0.1, model, model(X).square().sum().backward()))()


def as_arrays(model):
    return {path: x.numpy() for path, x in model.state_dict().items()}


PAIRS = [pair for pair in itertools.product(WRAPPERS, repeat=2) if pair != ("an ensemble", "an ensemble")]
CASES = [(layer, ()) for layer in LAYERS]
CASES += [(layer, (wrapper,)) for layer in LAYERS for wrapper in WRAPPERS]
CASES += list(zip(itertools.cycle(LAYERS), PAIRS))


@pytest.mark.sampled(every=41)
@pytest.mark.parametrize(("layer", "wrappers"), CASES, ids=[", in ".join([layer, *rest]) for layer, rest in CASES])
def test_a_copy_goes_on_as_the_original_does_but_by_itself(layer, wrappers):
    model = build(layer, wrappers)
    train(model)
    twins = {name: make(model).unfreeze() for name, make in COPIES.items()}
    start = as_arrays(model)
    train(model)
    end = as_arrays(model)
    assert any(not np.array_equal(start[path], end[path]) for path in start)

    for name, twin in twins.items():
        np.testing.assert_equal(as_arrays(twin), start, err_msg=name)
        train(twin)
        for path, value in as_arrays(twin).items():
            np.testing.assert_allclose(value, end[path], 1e-9, 1e-9, err_msg=f"{name}: {path}")
    np.testing.assert_equal(as_arrays(model), end)


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("layer", ["plain", "both norms"])
@pytest.mark.sampled(every=3)
def test_functional_call_runs_the_weights_that_it_is_given(layer, wrapper):
    model, other = build(layer, [wrapper]).eval(), build(layer, [wrapper]).eval()
    with mg.no_grad():
        before = model(X)
        assert_close(mg.functional_call(model, dict([*other.named_parameters(), *other.named_buffers()]), X), other(X))
        assert_same(model(X), before)


class Pulled(nn.Linear):
    """Keeps a transform of its own `forward` in an attribute. An ensemble has another method of that name."""

    def __init__(self):
        super().__init__(2, 1)
        self.slope = mg.jacobian(self.forward)


def test_a_member_keeps_its_own_forward_in_a_pickled_ensemble():
    members = [Pulled(), Pulled()]
    ensemble = pickle.loads(pickle.dumps(nn.Ensemble(members)))
    assert_same(ensemble[1].slope(mg.ones(2)), members[1].weight)
    assert len(nn.Ensemble([ensemble[0], Pulled()])) == 2
