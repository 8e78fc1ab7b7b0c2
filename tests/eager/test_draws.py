"""Large draws, which run as one kernel in eager mode, and the Poisson op, which computes only the tries it needs."""

import numpy as np
import pytest

import minigrad as mg
from minigrad import nn, random
from minigrad.core import apply
from minigrad.core.device import CPU
from minigrad.eager import cache
from minigrad.eager.strided import Movers
from minigrad.random.stream import next_bits, reserve_tries
from tests.helpers import assert_same

SHAPE = (3, 22_001)
RATES = np.array([[0.3], [20], [500]])
DRAWS = {
    "uniform": lambda: random.uniform(SHAPE, low=-RATES, high=2),
    "normal": lambda: random.normal(SHAPE, mean=1, std=3, dtype="float64"),
    "bernoulli": lambda: random.bernoulli(0.3, SHAPE, dtype=bool),
    "integers": lambda: random.integers(-5, 1000, SHAPE),
    "gamma": lambda: random.gamma(RATES, SHAPE),
    "poisson": lambda: random.poisson(RATES, SHAPE),
}


@pytest.mark.parametrize("name", DRAWS)
def test_a_kernel_gives_numpys_draws_and_leaves_the_generator_in_the_same_place(name):
    def draw_and_next():
        mg.seed(3)
        return DRAWS[name](), random.uniform(2)

    with mg.definitions_only():
        expected = draw_and_next()
    for got, wanted in zip(draw_and_next(), expected):
        assert_same(got, wanted.numpy())


def test_a_large_draw_passes_gradients_to_its_parameters():
    mean = mg.tensor(1.0, requires_grad=True)
    assert random.normal(SHAPE, mean=mean).sum().backward()[mean].item() == 3 * 22_001


def test_initial_weights_compile_no_kernel_for_their_draws(monkeypatch):
    monkeypatch.setattr(cache, "_kernels", type(cache._kernels)())
    nn.Linear(300, 300)
    nn.Embedding(300, 300)
    assert set(cache._kernels) <= {Movers}  # which copies any large tensor


def test_reserved_tries_are_the_bits_that_would_have_been_drawn_even_under_vmap(run):
    def reserved(x):
        tries = mg.tensor(6 * np.arange(4).reshape(4, 1, 1), "uint64")
        return apply(random.RANDOM_BITS, reserve_tries(4, (2, 3), CPU), tries), random.uniform(2)

    def drawn(x):
        return next_bits((4, 2, 3), CPU), random.uniform(2)

    results = []
    for function in (reserved, drawn):
        mg.seed(0)
        results.append(run(mg.vmap(mg.vmap(function)))(mg.zeros((2, 5))))
    for got, expected in zip(*results):
        assert_same(got, expected.numpy())


def test_the_kernel_for_the_gradient_of_gamma_draws_matches_the_definition():
    a = mg.tensor(np.geomspace(0.01, 100, 9001), requires_grad=True)

    def gradient():
        mg.seed(0)
        return random.gamma(a, dtype="float64").sum().backward()[a]

    with mg.definitions_only():
        expected = gradient()
    np.testing.assert_allclose(gradient().numpy(), expected.numpy(), 1e-9)
