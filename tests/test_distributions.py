"""Tests of `mg.distributions`: against PyTorch and SciPy, at the edges of the supports, and as trees of parameters.

Most tests run over the table `CASES`, which has at least one row for each family. `peer` imports a library to compare
with, and the `run` fixture runs a test's function once in eager mode and once compiled.
"""

import copy
import itertools
import math

import numpy as np
import pytest

import minigrad as mg
from minigrad import distributions as D
from tests.helpers import assert_close, leaf, peer

INF, NAN = math.inf, math.nan


def normal(*shape):
    """Return fixed normal draws as doubles that float32 can hold exactly."""
    return np.random.default_rng([1, *shape]).normal(size=shape).astype("float32").astype("float64")


def positive(*shape):
    return abs(normal(*shape)) * 2 + 0.25


def fraction(*shape):
    """Return fixed numbers strictly between 0 and 1. They are multiples of 1/64, and so exact in float32."""
    return np.ceil(32 / (1 + np.exp(normal(*shape)))) / 32 - 1 / 64


def simplex(*shape):
    """Return fixed vectors of three positive numbers that add up to 1."""
    parts = fraction(*shape, 2) / 2
    return np.concatenate([parts, 1 - parts.sum(-1, keepdims=True)], -1)


def labels(count, *shape):
    """Return fixed whole numbers from 0 to `count - 1`, as doubles."""
    return np.random.default_rng(2).integers(count, size=shape).astype("float64")


def positive_definite(*shape):
    """Return fixed symmetric positive definite matrices of size 3 by 3."""
    root = np.round(normal(*shape, 3, 3) * 8) / 8
    return root @ root.mT + np.eye(3)


def family(name, *keywords):
    """Return a function `make(lib, *parameters)` that builds the family `name` from minigrad's or PyTorch's module.

    The last parameters are passed by the names in `keywords`, and the others by position.
    """

    def make(lib, *args):
        positional = len(args) - len(keywords)
        return getattr(lib, name)(*args[:positional], **dict(zip(keywords, args[positional:])))

    return make


def mixture(lib, logits, loc, scale):
    return lib.MixtureSameFamily(lib.Categorical(logits=logits), lib.Normal(loc, scale))


def vector_mixture(lib, probs, loc, scale):
    return lib.MixtureSameFamily(lib.Categorical(probs), lib.Independent(lib.Normal(loc, scale), 1))


# Each row has a function that makes the distribution, its parameters, and values at which to evaluate it. The shapes
# differ on purpose, so that the parameters and the values have to broadcast.
CASES = {
    "Normal": (family("Normal"), [normal(3), positive(2, 1)], normal(4, 1, 3)),
    "LogNormal": (family("LogNormal"), [normal(2, 3), fraction()], positive(4, 2, 1)),
    "Uniform": (family("Uniform"), [-fraction(3), 1 + positive(2, 1)], fraction(4, 2, 3)),
    "Laplace": (family("Laplace"), [normal(), positive(2, 3)], normal(4, 1, 1)),
    "Exponential": (family("Exponential"), [positive(2, 3)], positive(4, 1, 3)),
    "Gamma": (family("Gamma"), [positive(2, 3), positive(3)], positive(4, 2, 1)),
    "Beta": (family("Beta"), [positive(2, 1), 1 + positive(3)], fraction(4, 1, 3)),
    "Dirichlet": (family("Dirichlet"), [positive(2, 3) + np.eye(3)[0]], simplex(4, 1)),
    "StudentT": (family("StudentT"), [2 + positive(3), normal(2, 1), positive()], normal(4, 2, 3)),
    "Bernoulli": (family("Bernoulli"), [fraction(2, 3)], labels(2, 4, 1, 3)),
    "Bernoulli of logits": (family("Bernoulli", "logits"), [normal(2, 3)], labels(2, 4, 2, 1)),
    "Categorical": (family("Categorical"), [positive(2, 3, 5)], labels(5, 4, 1, 3)),
    "Categorical of logits": (family("Categorical", "logits"), [normal(2, 1, 5)], labels(5, 3)),
    "Poisson": (family("Poisson"), [positive(2, 3)], labels(7, 4, 1, 3)),
    "MultivariateNormal": (family("MultivariateNormal"), [normal(2, 3), positive_definite()], normal(4, 1, 3)),
    "of a precision": (
        family("MultivariateNormal", "precision_matrix"),
        [normal(3), positive_definite(2)],
        normal(4, 2, 3),
    ),
    "of a factor": (
        lambda lib, loc, a: lib.MultivariateNormal(loc, scale_tril=(mg if lib is D else peer("torch")).tril(a)),
        [normal(2, 1, 3), positive_definite(4)],
        normal(3),
    ),
    "Independent": (
        lambda lib, a, b: lib.Independent(lib.Gamma(a, b), 2),
        [positive(2, 2, 3), fraction(3)],
        fraction(2, 3),
    ),
    "MixtureSameFamily": (mixture, [normal(5), normal(2, 5), positive(5)], normal(4, 1)),
    "of vectors": (vector_mixture, [positive(2, 5), normal(2, 5, 3), positive(3)], normal(4, 1, 3)),
}
PROPERTIES = ["mean", "mode", "variance", "stddev", "probs", "logits", "scale_tril", "covariance_matrix"]
PROPERTIES += ["precision_matrix"]


def results(d, x, u):
    """Return, by name, every property and method result that `d` has, at the values `x` and the probabilities `u`."""
    queries = {name: lambda name=name: getattr(d, name) for name in PROPERTIES if hasattr(type(d), name)}
    queries |= {"log_prob": lambda: d.log_prob(x), "cdf": lambda: d.cdf(x), "icdf": lambda: d.icdf(u)}
    queries |= {"entropy": d.entropy, "perplexity": d.perplexity, "enumerate_support": d.enumerate_support}
    found = {}
    for name, query in queries.items():
        try:
            found[name] = query()
        except NotImplementedError:
            continue
    return found


def is_smooth(name):
    """Return whether the gradient of the result called `name` can be compared with PyTorch's."""
    return name not in ("mode", "enumerate_support", "cdf")  # PyTorch cannot differentiate Gamma's cdf


def weighted(out, convert=lambda x: x):
    """Reduce `out` to a scalar with a different weight for each element, so that errors in a gradient do not cancel."""
    return (out * convert(np.cos(np.arange(math.prod(out.shape)) + 1.0).reshape(out.shape))).sum()


def test_the_table_has_every_family():
    assert set(CASES) >= set(D.__all__) - {"kl_divergence"}


@pytest.mark.parametrize("name", CASES)
def test_values_shapes_and_gradients_match_pytorch(name, device):
    torch, (make, parameters, x) = peer("torch"), CASES[name]
    theirs = [torch.tensor(a, requires_grad=True) for a in parameters]
    reference = make(torch.distributions, *theirs)
    u = fraction(*reference.batch_shape, *reference.event_shape)
    expected = results(reference, torch.tensor(x), torch.tensor(u))
    for dtype, tolerance in (("float64", 1e-8), ("float32", 2e-4))[: 2 if device == "cpu" else 1]:
        ours = [leaf(a, dtype, device) for a in parameters]
        d = make(D, *ours)
        assert (d.batch_shape, d.event_shape) == (reference.batch_shape, reference.event_shape)
        assert (d.has_rsample, d.has_enumerate_support) == (reference.has_rsample, reference.has_enumerate_support)
        draw, shape = d.sample((7, 1)), (7, 1, *reference.batch_shape, *reference.event_shape)
        assert (draw.shape, draw.device, draw.requires_grad) == (shape, device, False)
        assert draw.dtype == ("int64" if isinstance(d, D.Categorical) else dtype)
        found = results(d, x, u)
        assert found.keys() == expected.keys()
        for key, wanted in expected.items():
            assert found[key].dtype == (dtype if wanted.is_floating_point() else "int64"), key
            assert_close(found[key], wanted.detach(), tolerance)
            if is_smooth(key) and wanted.requires_grad:
                grads = weighted(found[key]).backward(retain_graph=True)
                slopes = torch.autograd.grad(weighted(wanted, torch.tensor), theirs, None, True, materialize_grads=True)
                for a, slope in zip(ours, slopes):
                    got = grads.get(a, mg.zeros_like(a))
                    if a.shape[-2:] == (3, 3) and "factor" not in name:  # only symmetric changes are allowed
                        got, slope = got + got.mT, slope + slope.mT
                    assert_close(got, slope, 10 * tolerance)


@pytest.mark.parametrize("name", [name for name in CASES if name != "Dirichlet"])
@pytest.mark.sampled(every=4)
def test_two_orders_of_derivatives_of_log_prob_and_cdf(name):
    make, parameters, x = CASES[name]
    is_continuous = name.split()[0] not in ("Bernoulli", "Categorical", "Poisson")

    def function(*inputs):
        d, value = make(D, *inputs[: len(parameters)]), inputs[-1] if is_continuous else x
        has_cdf = name in ("Normal", "LogNormal", "Uniform", "Laplace", "Exponential", "Gamma", "MixtureSameFamily")
        return d.log_prob(value) + (d.cdf(value) if has_cdf else 0)

    values = [x] if is_continuous else []  # a discrete value has no derivative
    mg.testing.gradcheck(function, *parameters, *values, order=2)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.sampled(every=4)
def test_vmap_makes_takes_and_draws_from_distributions(name):
    make, parameters, x = CASES[name]
    stacks = [mg.tensor(np.stack([a, a * 0.75])) for a in parameters]
    stacked = mg.vmap(lambda *a: make(D, *a))(*stacks)
    mapped, draws = mg.vmap(lambda d: (results(d, x, fraction(*d.event_shape)), d.sample((5,))))(stacked)
    for i in range(2):
        d = make(D, *(a[i] for a in stacks))
        assert stacked.batch_shape == (2, *d.batch_shape) and draws[i].shape == d.sample(5).shape
        for key, wanted in results(d, x, fraction(*d.event_shape)).items():
            assert_close(mapped[key][i], wanted)
        assert_close(stacked.log_prob(mg.moveaxis(draws, 0, 1))[:, i], d.log_prob(draws[i]))


@pytest.mark.slow
def test_compiled_equals_eager(device):
    rows = list(CASES.values()) if device == "cpu" else [CASES["Categorical"], CASES["Normal"]]

    def everything(inputs):
        found = []
        for (make, _, _), parameters in zip(rows, inputs):
            d = make(D, *parameters)
            draw = d.rsample() if d.has_rsample else d.sample()
            total = d.log_prob(draw)
            if not isinstance(d, (D.Poisson, D.MixtureSameFamily)):
                total = total + (d.entropy() if isinstance(d, D.StudentT) else D.kl_divergence(d, rescaled(d)))
            grads = total.sum().backward()
            found.append((draw, total, [grads[a] for a in parameters]))
        return found

    inputs = [[leaf(a, device=device) for a in parameters] for _, parameters, _ in rows]
    outcomes = []
    for function in (mg.jit(everything), everything):
        mg.seed(0)
        outcomes.append(function(inputs))
    mg.tree.map(lambda *pair: assert_close(*pair, 1e-9), *outcomes)


def rescaled(d):
    """Return a different distribution of the same family, whose support contains that of `d`."""
    return mg.tree.map(lambda x: x * (1.25 if isinstance(d, D.Uniform) else 0.75), d)


# "inside" is a uniform distribution within (0, 1), so its divergence from a beta or a gamma is finite.
KL_CASES = {**CASES, "inside": (family("Uniform"), [fraction(3) / 4, 0.5 + fraction(2, 1) / 2], None)}
PAIRS = [(name, name) for name in CASES if name not in ("StudentT", "MixtureSameFamily", "of vectors")]
PAIRS += [("MultivariateNormal", "of a precision"), ("Bernoulli of logits", "Bernoulli"), ("Normal", "Laplace")]
PAIRS += [("Bernoulli", "Poisson"), ("Poisson", "Bernoulli"), ("inside", "Beta"), ("inside", "Gamma")]
PAIRS += [("inside", "Exponential"), ("inside", "Uniform"), ("Uniform", "inside")]
_CROSSED = ["Normal", "Uniform", "Exponential", "Gamma", "Beta"]
PAIRS += [(p, q) for p, q in itertools.product([*_CROSSED, "Laplace"], _CROSSED) if p != q]


@pytest.mark.parametrize(("first", "second"), PAIRS)
def test_kl_divergence_matches_pytorch(first, second):
    torch, (make_p, for_p, _), (make_q, for_q, _) = peer("torch"), KL_CASES[first], KL_CASES[second]
    arrays = [*for_p, *(a * (1.25 if second == "Uniform" else 0.875) for a in for_q)]

    def divergence(lib, inputs):
        return lib.kl_divergence(make_p(lib, *inputs[: len(for_p)]), make_q(lib, *inputs[len(for_p) :]))

    expected = divergence(torch.distributions, [torch.tensor(a) for a in arrays])
    assert_close(divergence(D, [mg.tensor(a) for a in arrays]), expected, 1e-8)
    if expected.isfinite().all():
        mg.testing.gradcheck(lambda *inputs: divergence(D, inputs), *arrays)


@pytest.mark.parametrize("q", [D.Normal(1, 2), D.Gamma(2, 3), D.Exponential(0.5)], ids=repr)
def test_kl_divergence_from_a_log_normal_is_its_integral(q):
    p, x = D.LogNormal(np.float64(0.25), 0.5), np.exp(np.linspace(-6, 6, 999))
    ours, theirs = p.log_prob(x), q.log_prob(mg.tensor(x))
    assert_close(D.kl_divergence(p, q), mg.trapezoid(ours.exp() * (ours - theirs) * x, np.log(x)), 1e-9)


N = 20_000
# Each row has a function that makes a distribution, and SciPy's name and arguments for the same distribution.
SCIPY_COUNTERPARTS = [
    (lambda: D.Normal(1, 2), "norm", (1, 2)),
    (lambda: D.LogNormal(1, 0.5), "lognorm", (0.5, 0, math.e)),
    (lambda: D.Uniform(-1, 3), "uniform", (-1, 4)),
    (lambda: D.Laplace(1, 2), "laplace", (1, 2)),
    (lambda: D.Exponential(4), "expon", (0, 0.25)),
    (lambda: D.Gamma(0.5, 4), "gamma", (0.5, 0, 0.25)),
    (lambda: D.Beta(2, 0.75), "beta", (2, 0.75)),
    (lambda: D.StudentT(0.75, 1, 2), "t", (0.75, 1, 2)),
    (lambda: D.StudentT(9), "t", (9,)),
]


@pytest.mark.parametrize(("make", "scipy_name", "arguments"), SCIPY_COUNTERPARTS)
def test_draws_pass_kolmogorov_smirnov(make, scipy_name, arguments):
    assert peer("scipy.stats").kstest(make().sample((N,)).numpy(), scipy_name, arguments).pvalue > 0.001


def test_draws_of_vectors_and_mixtures_pass_kolmogorov_smirnov():
    stats, direction, covariance = peer("scipy.stats"), np.array([1, -2, 0.5]), positive_definite()
    shares = D.Dirichlet([0.5, 2, 3]).sample((N,)).numpy()
    checks = [(shares[:, 0], stats.beta(0.5, 5).cdf), (shares[:, 1] / shares[:, 1:].sum(1), stats.beta(2, 3).cdf)]
    for given in ({"covariance_matrix": covariance}, {"precision_matrix": np.linalg.inv(covariance)}):
        along = D.MultivariateNormal(np.ones(3), **given).sample((N,)).numpy() @ direction
        checks.append((along, stats.norm(direction.sum(), (direction @ covariance @ direction) ** 0.5).cdf))
    pairs = vector_mixture(D, [1, 3], [[0, 0], [4, 4]], 1).sample((N,)).numpy()  # both from one component
    checks.append((pairs.sum(1), lambda x: stats.norm(0, 2**0.5).cdf(x) / 4 + stats.norm(8, 2**0.5).cdf(x) * 3 / 4))
    assert min(stats.kstest(*check).pvalue for check in checks) > 0.001


@pytest.mark.parametrize(
    ("make", "probabilities"),
    [
        (lambda: D.Bernoulli(logits=math.log(3)), [0.25, 0.75]),
        (lambda: D.Categorical([1, 2, 5]), [1 / 8, 2 / 8, 5 / 8]),
        (lambda: D.Poisson(1), [1 / math.e, 1 / math.e, 1 - 2 / math.e]),
    ],
)
def test_discrete_draws_pass_a_chi_squared_test(make, probabilities):
    counts = np.bincount(make().sample((N,)).numpy().astype(int).clip(max=2))
    assert peer("scipy.stats").chisquare(counts, N * np.array(probabilities)).pvalue > 0.001


@pytest.mark.parametrize("name", [name for name, (make, a, _) in CASES.items() if make(D, *a).has_rsample])
@pytest.mark.sampled(every=4)
def test_the_gradient_of_draws_is_that_of_their_moments(name):
    """Each of 16 groups of draws has its own parameters, so the groups' spread gives the standard error."""
    make, parameters, _ = CASES[name]
    if name == "StudentT":
        # More degrees of freedom give the estimate a finite variance.
        parameters = [parameters[0] + 6, *parameters[1:]]

    def estimate(inputs):
        draws = make(D, *inputs).rsample((100,))
        return weighted((draws + draws * draws).mean(0))

    def exact(inputs):
        d = make(D, *inputs)
        return weighted(d.mean + d.variance + d.mean**2)

    groups = mg.vmap(lambda _: mg.grad(estimate)(parameters))(mg.zeros(16))
    for found, wanted in zip(groups, mg.grad(exact)(parameters)):
        assert (abs(found.mean(0) - wanted) <= 5 * found.std(0) / 4 + 1e-9).all()


def test_gammas_cdf_matches_scipy_far_into_the_tails():
    special, a = peer("scipy.special"), np.geomspace(1e-3, 1e5, 41)
    x = special.gammaincinv(a, np.array([1e-30, 1e-6, 0.01, 0.3, 0.49, 0.5, 0.6, 0.99, 1 - 1e-9])[:, None])
    x = np.concatenate([x.clip(1e-300), np.ones((2, 41)) * [[1 - 1e-9], [1]]])
    np.testing.assert_allclose(D.Gamma(a, 1).cdf(x).numpy(), special.gammainc(a, x), 1e-8, 1e-300)


def test_float32_keeps_its_digits_where_large_terms_cancel():
    stats, big = peer("scipy.stats"), 2.0**22
    for got, wanted in [
        (D.Poisson(big).log_prob(big + 99), stats.poisson(big).logpmf(big + 99)),
        (D.Gamma(big, 1).log_prob(big), stats.gamma(big).logpdf(big)),
        (D.Gamma(big, 1).entropy(), stats.gamma(big).entropy()),
        (D.Beta(big, big).log_prob(0.5), stats.beta(big, big).logpdf(0.5)),
        (D.StudentT(big).log_prob(1), stats.t(big).logpdf(1)),
        (D.kl_divergence(D.Gamma(big, 1), D.Gamma(big + 2048, 1)), 0.49992),
        (D.Normal(0, 1).cdf(-9), stats.norm.cdf(-9)),
        (D.Normal(0, 1).icdf(1e-9), stats.norm.ppf(1e-9)),
        (D.Bernoulli(logits=40).log_prob(0), -40),
        (D.Bernoulli(logits=40).variance, math.exp(-40)),
    ]:
        assert got.dtype == "float32" and got.item() == pytest.approx(wanted, 4e-4 if wanted == 0.49992 else 2e-5, 0)


def at_the_edges():
    """Return pairs of a result at the edge of a support or of a parameter's range, and its expected value."""
    masked = D.Categorical(logits=[0, -INF, 0])
    unvalidated = {"validate_args": False}
    steps = D.MixtureSameFamily(D.Categorical([1, 3, 0]), D.Uniform([0, 2, 4], [1, 3, 5]))
    return [
        (D.Bernoulli([0, 1]).log_prob([[0], [1]]), [[0, -INF], [-INF, 0]]),
        (D.Bernoulli(logits=[-INF, INF]).log_prob([0, 1]), [0, 0]),
        (D.Bernoulli([0, 1]).entropy(), [0, 0]),
        (D.Bernoulli(0.25, **unvalidated).log_prob([0.5, 2]), [math.log(3 / 16) / 2, -INF]),
        (masked.entropy(), math.log(2)),
        (masked.log_prob(1), -INF),
        (D.Categorical([1, 1], **unvalidated).log_prob([-1, 2, 0.5]), [-INF] * 3),
        (D.kl_divergence(masked, D.Categorical([[1, 0, 1], [1, 2, 1], [0, 1, 1]])), [0, math.log(2), INF]),
        (D.kl_divergence(D.Categorical(logits=[0, -999]), D.Categorical([1, 0])), INF),
        (D.Poisson(0).log_prob([0, 1]), [0, -INF]),
        (D.kl_divergence(D.Poisson([0, 0, 1]), D.Poisson([0, 2, 0])), [0, 2, INF]),
        (D.Gamma([0.5, 1, 2], 1).log_prob([[0], [INF]]), [[INF, 0, -INF], [-INF] * 3]),
        (D.Gamma(2, 1).cdf([-1, 0, INF, NAN]), [0, 0, 1, NAN]),
        (D.Beta(1, 2).log_prob([0, 1]), [math.log(2), -INF]),
        (D.Beta([0.5, 1, 1], [0.25, 1, 0.5]).mode, [1, NAN, 1]),
        (D.Dirichlet([1, 1]).log_prob([0, 1]), 0),
        (D.Uniform(0, 1, **unvalidated).log_prob([-1, 0, 1, NAN]), [-INF, 0, -INF, NAN]),
        (D.LogNormal(0, 1, **unvalidated).log_prob([-1, 0]), [-INF, -INF]),
        (D.Exponential(1, **unvalidated).log_prob(-1), -INF),
        (D.Laplace(0, 1).icdf([0, 0.5, 1]), [-INF, 0, INF]),
        (D.StudentT([1, 2, 4]).variance, [NAN, INF, 2]),
        (steps.log_prob([0.5, 2.5, 4.5]), [math.log(0.25), math.log(0.75), -INF]),
        (steps.cdf([-1, 1.5, 9]), [0, 0.25, 1]),
    ]


def test_the_edges_of_supports():
    for got, wanted in at_the_edges():
        assert_close(got, wanted, 1e-6)


def test_gradients_at_the_edges_are_finite_and_right():
    def entropy_and_divergence(logits):
        p = D.Categorical(logits=logits)
        return p.entropy() + D.kl_divergence(p, D.Categorical(probs=mg.nn.functional.softmax(2 * logits)))

    masked = mg.grad(entropy_and_divergence)(np.array([0.5, -INF, 2]))
    with mg.detect_anomaly():
        entropy_and_divergence(leaf([0.5, -INF, 2]))
    assert_close(masked[[0, 2]], mg.grad(entropy_and_divergence)(np.array([0.5, 2])))
    assert masked[1] == 0
    assert_close(mg.grad(lambda p: D.Categorical(p).log_prob(0))(np.array([2.0, 0, 2])), [0.25, -0.25, -0.25])
    assert_close(mg.grad(lambda a: D.Gamma(a, 1).log_prob(2))(np.float64(1)), math.log(2) + np.euler_gamma)
    assert mg.grad(lambda p: D.Bernoulli(p).log_prob(1))(1.0) == 1 == -mg.grad(lambda r: D.Poisson(r).log_prob(0))(0.0)
    assert mg.grad(D.Laplace(0, 1).cdf)(0.0) == 0.5
    assert mg.hessian(lambda m: D.kl_divergence(D.Laplace(m, 1), D.Laplace(0, 1)))(0.0) == 1


@pytest.mark.parametrize("name", CASES)
@pytest.mark.sampled(every=4)
def test_expanded_and_empty_batches(name):
    make, parameters, _ = CASES[name]
    d = make(D, *parameters)
    x = d.sample()
    assert d.sample((0,)).shape == (0, *x.shape) and d.log_prob(d.sample((0,))).shape == (0, *d.batch_shape)
    for size in (0, 3):
        wide = d.expand((size, *d.batch_shape))
        assert type(wide) is type(d) and wide.sample((2,)).shape == (2, size, *x.shape)
        assert_close(wide.log_prob(x), np.broadcast_to(d.log_prob(x).numpy(), wide.batch_shape))


@pytest.mark.parametrize("name", CASES)
@pytest.mark.sampled(every=4)
def test_detect_anomaly_finds_nothing_to_report(name):
    make, parameters, _ = CASES[name]
    with mg.detect_anomaly():
        d = make(D, *map(leaf, parameters))
        d.log_prob(d.rsample((99,)) if d.has_rsample else d.sample((99,))).sum().backward()


def test_a_distribution_is_a_tree(run):
    @run
    def improve(q, rate):
        slopes = mg.grad(lambda q: D.kl_divergence(q, D.Independent(D.Normal(mg.ones(2), rate), 1)))(q)
        return mg.tree.map(lambda w, g: w - rate * g, q, slopes)

    q = D.Independent(D.Normal([0, 2], 1), 1)
    assert [x.shape for x in mg.tree.leaves(q)] == [(2,), (2,)]
    assert_close(improve(q, 1.0).mean, [1, 1])
    assert_close(improve(q, 2.0).stddev, [2.5, 2.5])
    with pytest.raises(ValueError, match="scale must be positive"):
        improve(q, -1.0)


def test_a_distribution_as_a_carry_and_as_a_closed_over_value(run):
    loc = mg.zeros(2)
    prior = D.MultivariateNormal(loc, np.eye(2))

    @run
    def update(flips):
        last, seen = mg.scan(
            lambda d, x: (D.Beta(d.concentration1 + x, d.concentration0 + 1 - x), d), D.Beta(1, 1), flips
        )
        return last.mean, seen.mean, prior.log_prob([1, 1])

    for shift in (0, 1):
        loc.assign(shift)
        last, seen, density = update(mg.tensor([1.0, 1, 0]))
        assert_close(
            mg.array([last, *seen, density]), [3 / 5, 1 / 2, 2 / 3, 3 / 4, shift - 1 - math.log(2 * math.pi)], 1e-6
        )


def test_subclasses_copies_and_reprs():
    class Tempered(D.Normal):
        def __init__(self, loc, heat):
            super().__init__(loc, heat)
            self.heat, self.note = mg.tensor(heat), "hot"

    doubled = mg.tree.map(lambda x: 2 * x, copy.deepcopy(Tempered(1.0, 2.0)))
    assert (doubled.note, doubled.heat, D.kl_divergence(doubled, D.Normal(2, 4))) == ("hot", 4, 0)
    assert mg.tree.leaves(mg.tree.map(lambda x: x.ndim, doubled)) == [0, 0, 0]
    assert repr(D.Bernoulli(logits=0)) == "Bernoulli(logits=tensor(0.))"
    assert repr(D.Exponential(mg.ones((2, 3)))) == "Exponential(rate=<float32 of shape (2, 3)>)"


def test_a_distribution_with_scalar_parameters_moves_to_the_device_of_its_argument(gpu):
    prior, x = D.Normal(0, 1), mg.zeros(3, "float64", gpu)
    for out in (prior.log_prob(x), D.kl_divergence(D.Normal(x, 1), prior), D.kl_divergence(prior, D.Normal(x, 1))):
        assert (out.device, out.dtype, out.shape) == (gpu, "float64", (3,))
    with pytest.raises(mg.DeviceError, match="tree.map"):
        D.Normal(mg.zeros(3), 1).log_prob(x)


EYE = np.eye(2)
STANDARD_NORMAL = D.Normal(0, 1)
# Each row is an action that raises a ValueError, and a pattern for its message.
BAD_VALUES = [
    (lambda: D.Normal(0, [1, 0]), "Normal's scale must be positive and finite, but got 0"),
    (lambda: D.Categorical(logits=[-INF, -INF]), "must have a possible class"),
    (lambda: D.MultivariateNormal([0, 0], 1 - EYE), "positive definite"),
    (lambda: D.Categorical([1, 1]).log_prob([0, 2, -1]), "from 0 to 1, but 2 of 3 failed"),
    (lambda: D.Normal(NAN, 1), "loc must be finite, but got nan"),
    (lambda: D.Laplace(0, INF), "Laplace's scale"),
    (lambda: D.LogNormal(0, -1), "LogNormal's scale"),
    (lambda: D.StudentT(0), "df must be positive"),
    (lambda: D.Uniform(1, 1), "low must be below its high"),
    (lambda: D.Exponential(-1), "rate must be positive"),
    (lambda: D.Gamma(0, 1), "concentration must"),
    (lambda: D.Beta(1, -2), "concentration0 must.*-2"),
    (lambda: D.Dirichlet([1, 0]), "concentration must"),
    (lambda: D.Poisson(-1), "not negative"),
    (lambda: D.Bernoulli(1.5), "between 0 and 1.*logits="),
    (lambda: D.Bernoulli(logits=NAN), "logits must be a number"),
    (lambda: D.Categorical([1, -1]), "not negative.*logits="),
    (lambda: D.Categorical([0, 0]), "possible class"),
    (lambda: D.Categorical(logits=[0, INF]), "finite or -inf"),
    (lambda: D.MultivariateNormal([0, 0], [[2, 1], [0, 2]]), "symmetric"),
    (lambda: D.MultivariateNormal([0, 0], precision_matrix=-EYE), "precision_matrix must be positive definite"),
    (lambda: D.MultivariateNormal([0, 0], scale_tril=1 + EYE), "lower triangular"),
    (lambda: STANDARD_NORMAL.log_prob(NAN), "must be a number"),
    (lambda: STANDARD_NORMAL.icdf(2), "between 0 and 1"),
    (lambda: D.Uniform(0, 1).log_prob(2), "between low and high"),
    (lambda: D.LogNormal(0, 1).log_prob(0), "positive"),
    (lambda: D.Gamma(1, 1).log_prob(-1), "at least 0"),
    (lambda: D.Dirichlet([1, 1]).log_prob([0.5, 0.4]), "add up to 1"),
    (lambda: D.Bernoulli(0.5).log_prob(0.5), "0 or 1.*validate_args=False"),
    (lambda: D.Poisson(1).log_prob(INF), "whole number"),
    (lambda: D.Independent(D.Beta([1], 1), 1).log_prob([2]), "between 0 and 1"),
    (lambda: D.MixtureSameFamily(D.Categorical([1]), D.Poisson([1])).log_prob(0.5), "whole number"),
]
# Each row is an action, the error that it raises, and a pattern for the message.
BAD_USES = [
    (lambda: D.Normal([0, 0], [1, 1, 1]), mg.ShapeError, r"Normal\(loc, scale\).*\(2,\) and \(3,\)"),
    (lambda: D.Normal([0, 0], 1).log_prob([0, 0, 0]), mg.ShapeError, "log_prob.*broadcast"),
    (lambda: D.Normal([0, 0], 1).expand((3,)), mg.ShapeError, "does not broadcast"),
    (lambda: STANDARD_NORMAL.sample((-1,)), mg.ShapeError, "negative"),
    (lambda: D.Exponential(1, 2), TypeError, "validate_args"),
    (lambda: D.Bernoulli(), ValueError, "exactly one of probs and logits"),
    (lambda: D.Categorical([1], [1]), ValueError, "exactly one"),
    (lambda: D.Categorical(0.5), mg.ShapeError, "last axis"),
    (lambda: D.Dirichlet(1), mg.ShapeError, "last axis"),
    (lambda: D.MultivariateNormal([0, 0], [1, 1]), mg.ShapeError, "Independent"),
    (lambda: D.MultivariateNormal([0, 0, 0], EYE), mg.ShapeError, r"\(3,\) and \(2, 2\)"),
    (lambda: D.MultivariateNormal([0, 0], EYE).log_prob([0]), mg.ShapeError, "event_shape"),
    (lambda: D.Independent(STANDARD_NORMAL, 1), mg.ShapeError, "0 to 0"),
    (lambda: D.Independent(mg.ones(2), 1), TypeError, "not a Tensor"),
    (lambda: D.MixtureSameFamily(STANDARD_NORMAL, STANDARD_NORMAL), TypeError, "must be a Categorical"),
    (lambda: mixture(D, [0, 0], np.zeros((2, 3)), 1), mg.ShapeError, "Independent"),
    (lambda: D.Categorical([1]).rsample(), NotImplementedError, "gumbel_softmax"),
    (lambda: D.Poisson(1).entropy(), NotImplementedError, "Estimate"),
    (lambda: D.kl_divergence(STANDARD_NORMAL, D.StudentT(3)), NotImplementedError, "Normal and StudentT"),
    (lambda: D.kl_divergence(D.Independent(STANDARD_NORMAL, 0), STANDARD_NORMAL), NotImplementedError, "Wrap both"),
    (lambda: D.kl_divergence(mg.ones(2), STANDARD_NORMAL), TypeError, "kl_div"),
    (lambda: D.kl_divergence(D.Categorical([1]), D.Categorical([1, 1])), mg.ShapeError, "1 and 2 classes"),
    (lambda: D.kl_divergence(D.Dirichlet([1]), D.Dirichlet([1, 1])), mg.ShapeError, "event_shape"),
]


@pytest.mark.parametrize(("action", "error", "message"), [(f, ValueError, text) for f, text in BAD_VALUES] + BAD_USES)
def test_bad_arguments(action, error, message):
    with pytest.raises(error, match=message):
        action()


@pytest.mark.parametrize(("action", "message"), BAD_VALUES[:4])
@pytest.mark.slow
def test_a_compiled_step_checks_values_too(action, message):
    with pytest.raises(ValueError, match=message):
        mg.jit(action)()
