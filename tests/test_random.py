"""Tests of `mg.random`: draws have the right distributions and gradients, and the same bits in every mode.

The `run` fixture runs a test's function once in eager mode and once compiled. `peer` imports a library to compare with.
"""

import math

import numpy as np
import pytest

import minigrad as mg
from minigrad import random
from tests.helpers import assert_close, assert_same, leaf, peer
from tests.op_table import splitmix64

# The number of draws in a statistical test.
N = 100_000


def draws(p):
    """Return one of each simple kind of draw. `p` serves as a probability, a mean and a standard deviation."""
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
    for eager, compiled in zip(*results):
        assert_same(compiled, eager)
    assert (results[1][0] != results[1][9]).all()


def test_a_draw_uses_all_53_bits_of_the_generator(run):
    exact = np.array([(z >> 11) / 2**53 for z in splitmix64(77, 100)])
    random.generator.assign(77)
    assert_same(run(lambda: random.uniform(100, dtype="float64"))(), exact)
    draw = run(lambda p: random.bernoulli(p, dtype=bool))
    for probabilities in (exact, np.nextafter(exact, 1), np.nextafter(exact, 0), 0 * exact, 0 * exact + 1):
        random.generator.assign(77)
        assert_same(draw(mg.tensor(probabilities, "float64")), exact < probabilities)


def test_seeding_repeats_and_leaves_numpy_alone():
    before = np.random.get_state()[1].copy()
    samples = []
    for seed in (1, 1, 2):
        mg.seed(seed)
        samples.append(random.uniform(4).tolist())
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
    # The bound is the Kolmogorov-Smirnov statistic's critical value for a significance level of 0.001.
    assert np.abs([cdf(x) for x in np.sort(sample)] - np.arange(N) / N).max() < 1.95 / math.sqrt(N)
    assert abs(np.corrcoef(sample[1:], sample[:-1])[0, 1]) < 4 / math.sqrt(N)


@pytest.mark.parametrize(
    ("draw", "frequencies"),
    [
        (lambda: random.integers(-1, 2, N) + 1, [1 / 3] * 3),
        (lambda: random.bernoulli(0.2, N), [0.8, 0.2]),
        (lambda: random.categorical(probs=[1, 0, 3], shape=N), [0.25, 0, 0.75]),
        (lambda: random.choice(3, N), [1 / 3] * 3),
        (lambda: random.choice(7, N, p=[0, 2, 0, 0, 3, 5, 0]), [0, 0.2, 0, 0, 0.3, 0.5]),
        # This is the second of two draws without replacement. For example, it is item 0 if item 2 came first and 0 then
        # won among the rest (0.3 * 2/7), or likewise after item 3 (0.5 * 2/5).
        (
            lambda: mg.vmap(lambda _: random.choice(4, 2, False, [2, 0, 3, 5])[1])(mg.zeros(N)),
            [0.3 * 2 / 7 + 0.5 * 2 / 5, 0, 0.2 * 3 / 8 + 0.5 * 3 / 5, 0.2 * 5 / 8 + 0.3 * 5 / 7],
        ),
        (lambda: random.categorical(probs=np.tile([1, 0, 3], (N, 1))), [0.25, 0, 0.75]),
        (lambda: random.categorical(logits=np.tile([[0], [-np.inf], [np.log(3)]], N), axis=0), [0.25, 0, 0.75]),
    ],
)
def test_discrete_draws_have_the_right_frequencies(draw, frequencies):
    np.testing.assert_allclose(np.bincount(draw().numpy().astype(int)) / N, frequencies, rtol=0.025)


def draws_by_rejection_and_search(a):
    """Return draws from the samplers that use rejection or a search, with the positive vector `a` as the parameters."""
    doubles = {"dtype": "float64"}
    return [
        random.gamma(a, (40, 5), scale=2, **doubles),
        random.beta(a, 0.5, (40, 5), **doubles),
        random.gamma(a),
        random.poisson(9 * a, (40, 5)),
        random.choice(a, 30, p=a),
        random.choice(a, 3, replace=False, p=a),
        random.categorical(logits=a.log(), shape=(4, 6)),
        random.beta(a, a, (0, 5)),
        random.poisson(a[:0]),
        random.choice(a[:0], 0),
    ]


def test_draws_by_rejection_and_search_have_the_same_bits_compiled_and_on_a_gpu(run, device):
    results = []
    for function, place in ((draws_by_rejection_and_search, "cpu"), (run(draws_by_rejection_and_search), device)):
        mg.seed(3)
        results.append([*function(mg.tensor([0.002, 0.3, 1, 7, 4000], device=place)), random.uniform(2, device=place)])
    for eager, other in zip(*results, strict=True):
        assert other.device == device
        assert_same(other, eager)


@pytest.mark.parametrize(
    ("name", "parameters"),
    [("gamma", [a]) for a in (0.02, 0.5, 1, 3.7, 1e6)] + [("beta", ab) for ab in ([0.3, 0.4], [2, 5], [0.02, 300])],
)
def test_gamma_and_beta_pass_kolmogorov_smirnov(name, parameters):
    sample = getattr(random, name)(*parameters, N // 2, dtype="float64").numpy()
    assert peer("scipy.stats").kstest(sample, name, parameters).pvalue > 0.001


@pytest.mark.parametrize("lam", [0.05, 3, 31.9, 32, 500, 1e14])
def test_poisson_passes_a_chi_squared_test(lam):
    stats = peer("scipy.stats")
    sample = random.poisson(lam, N).numpy()
    reference = stats.poisson(lam) if lam < 1e9 else stats.norm(lam, lam**0.5)
    edges = np.unique(np.floor(reference.ppf([0.0005, *np.linspace(0.02, 0.98, 30), 0.9995])))
    counts = np.bincount(np.searchsorted(edges, sample), minlength=len(edges) + 1)
    assert stats.chisquare(counts, N * np.diff([0, *reference.cdf(edges), 1])).pvalue > 0.001


def test_draws_stay_inside_their_support():
    assert random.poisson(0, 99).max() == 0 < random.gamma(1e-5, 99).min()
    sample = random.beta(1e-5, 3e-5, 10_000)
    assert 0 < sample.min() <= sample.max() < 1 and abs(sample.mean() - 0.25) < 0.02
    with pytest.raises(ValueError, match="uint8 cannot hold"):
        random.poisson(999, dtype="uint8")


def test_a_gamma_draw_moves_as_its_quantile_does():
    """The first two derivatives of a draw match finite differences of SciPy's quantile at a fixed probability."""
    special = peer("scipy.special")
    a = np.tile(np.geomspace(0.05, 1e4, 40), 50)
    concentration = leaf(a)
    draws = random.gamma(concentration, dtype="float64").log()
    slope = draws.sum().backward(create_graph=True)[concentration]
    probability = special.gammainc(a, draws.exp().numpy())
    left, middle, right = (np.log(special.gammaincinv(a * (1 + step), probability)) for step in (-1e-3, 0, 1e-3))
    np.testing.assert_allclose(slope.numpy(), (right - left) / (2e-3 * a), 3e-6)
    curvature = slope.sum().backward()[concentration]
    np.testing.assert_allclose(curvature.numpy(), (right - 2 * middle + left) / (1e-3 * a) ** 2, 1e-4)


def test_choice_takes_whole_items_and_passes_their_gradients():
    table = leaf([[1, 2, 3], [4, 5, 6]])
    columns = random.choice(table, (5, 4), axis=1)
    assert_close(columns[1] - columns[0], np.full((5, 4), 3))
    assert columns.sum().backward()[table].sum() == 40
    assert sorted(random.choice(9, 9, replace=False).tolist()) == list(range(9))


def test_passing_categorical_its_default_shape_changes_nothing():
    logits = random.normal((4, 3, 5))
    found = []
    for shape in (None, (4, 5)):
        mg.seed(1)
        found.append(random.categorical(logits=logits, axis=1, shape=shape))
    assert_same(*found)
    assert random.categorical(logits=99 * mg.eye(3), axis=0, shape=(2, 3)).tolist() == [[0, 1, 2]] * 2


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
        (lambda: random.categorical(logits=np.zeros((2, 3)), shape=5), r"shape=\(n, 2\)"),
        (lambda: random.gamma(0.0), "a must be finite and positive"),
        (lambda: random.gamma(1.0, scale=np.nan), "scale must"),
        (lambda: random.beta([1, 2], [1, 2, 3]), "beta cannot broadcast"),
        (lambda: random.beta(1, -1), "b must"),
        (lambda: random.poisson(-1.0, 2), "lam must"),
        (lambda: random.choice(0), "1 items from 0"),
        (lambda: random.choice(3, 4, replace=False), "replace=True"),
        (lambda: random.choice(3, 2, False, [0, 1, 0]), "positive for only 1"),
        (lambda: random.choice(3, p=[0, 0, 0]), "adds up to 0"),
        (lambda: random.choice(3, p=[1, 1]), "one weight for each"),
    ],
)
def test_a_bad_draw_raises_and_does_not_advance_the_generator(run, draw, message):
    expected = random.uniform(2)
    mg.seed(0)
    with pytest.raises(ValueError, match=message):
        run(draw)()
    assert_same(random.uniform(2), expected)
