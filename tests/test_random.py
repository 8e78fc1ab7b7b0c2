import math

import numpy as np
import pytest

import minigrad as mg
from minigrad import random
from tests.helpers import assert_same, leaf

N = 100_000


def draws(p):
    floats = [
        draw((3, 37), dtype=dtype) for draw in (random.normal, random.uniform) for dtype in ("float32", "float64")
    ]
    whole = [random.integers(-3, 9, 50), random.categorical(logits=mg.zeros((20, 5))), random.permutation(9)]
    return [*floats, *whole, random.bernoulli(p, 70), random.normal(5, mean=p, std=p, device="cpu:1")]


def test_compiled_draws_are_fresh_and_have_the_same_bits():
    results = []
    for function in (draws, mg.jit(draws)):
        mg.seed(3)
        results.append([*function(0.3), *function(0.6), random.uniform(2)])
    for plain, compiled in zip(*results):
        assert_same(compiled, plain)
    assert (results[1][0] != results[1][9]).all()


def test_seeding_repeats_and_leaves_numpy_alone():
    before = np.random.get_state()[1].copy()
    samples = [(mg.seed(seed), random.uniform(4).tolist())[1] for seed in (1, 1, 2)]
    assert samples[0] == samples[1] != samples[2]
    assert_same(np.random.get_state()[1], before)


@pytest.mark.parametrize(
    ("draw", "cdf"),
    [
        (lambda: random.normal(N, mean=1, std=2), lambda x: (1 + math.erf((x - 1) / 2 / math.sqrt(2))) / 2),
        (lambda: random.uniform(N, low=-1, high=3), lambda x: (x + 1) / 4),
    ],
)
def test_continuous_draws_pass_kolmogorov_smirnov(draw, cdf):
    sample = draw().numpy()
    assert np.abs([cdf(x) for x in np.sort(sample)] - np.arange(N) / N).max() < 1.95 / math.sqrt(N)  # p = 0.001
    assert abs(np.corrcoef(sample[1:], sample[:-1])[0, 1]) < 4 / math.sqrt(N)


@pytest.mark.parametrize(
    ("draw", "shares"),
    [
        (lambda: random.integers(-1, 2, N) + 1, [1 / 3] * 3),
        (lambda: random.bernoulli(0.2, N), [0.8, 0.2]),
        (lambda: random.categorical(probs=np.tile([1, 0, 3], (N, 1))), [0.25, 0, 0.75]),
        (lambda: random.categorical(logits=np.tile([[0], [-np.inf], [np.log(3)]], N), axis=0), [0.25, 0, 0.75]),
    ],
)
def test_discrete_draws_have_the_right_shares(draw, shares):
    np.testing.assert_allclose(np.bincount(draw().numpy().astype(int)) / N, shares, rtol=0.025)


def test_a_permutation_holds_each_number_once():
    order = random.permutation(100).tolist()
    assert sorted(order) == list(range(100)) != order


def test_uniform_never_rounds_up_to_high():
    assert (random.uniform(1000, low=1, high=1 + 2**-22) < 1 + 2**-22).all()


def test_a_draw_passes_gradients_to_its_parameters():
    mean = leaf([1, 2])
    assert random.normal((3, 2), mean=mean).sum().backward()[mean].tolist() == [3, 3]


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda: random.normal(2, std=-1), "std"),
        (lambda: random.normal(2, mean=np.zeros(3)), "broadcast"),
        (lambda: random.normal(2, dtype="int64"), "integers"),
        (lambda: random.uniform(2, low=1, high=0), "high - low"),
        (lambda: random.bernoulli(1.5, 2), "between 0 and 1"),
        (lambda: random.integers(3, 3, 2), "low < high"),
        (lambda: random.categorical(probs=[0, 0]), "possible class"),
        (lambda: random.categorical(logits=[0, np.nan]), "nan"),
    ],
)
def test_a_bad_draw_raises_and_uses_no_numbers(run, draw, message):
    expected = random.uniform(2)
    mg.seed(0)
    with pytest.raises(ValueError, match=message):
        run(draw)()
    assert_same(random.uniform(2), expected)
