"""Where a zero gradient meets an infinite slope, the answer must be the true derivative or NaN, never a wrong number.

The expected values come from calculus, not from another implementation.
"""

import math

import numpy as np
import pytest

import minigrad as mg
from minigrad import nn
from minigrad.nn import functional as F
from tests.helpers import assert_close

MASK, MIXING = np.array([0.0, 1.0]), np.array([[1.0, -1.0], [2.0, 1.0]])
POINTS = np.array([[0.0, 1.0], [2.0, 1.0]])


def through_scan(f):
    """Return `f` as the body of a loop with one iteration."""
    return lambda x: mg.scan(lambda carry, _: (f(carry), None), x, length=1)[0]


def matern(r):
    return (1 + r) * mg.exp(-r)


def gaps(x):
    """Return the differences between all pairs of rows. Those on the diagonal are zero."""
    return x[:, None] - x


# Functions whose gradient must be exact at x = (0, 1), each with the gradient of its sum.
EXACT = {
    "a root squared": (lambda x: mg.sqrt(x) ** 2, [1, 1]),
    "a root times another of the same": (lambda x: mg.sqrt(x) * x**0.5, [1, 1]),
    "a scaled root squared": (lambda x: (-3 * mg.sqrt(x) / 2).square(), [2.25, 2.25]),
    "a factor, and a root twice": (lambda x: (lambda s: -0.5 * s * s)(mg.sqrt(x)), [-0.5, -0.5]),
    "a moved root squared": (lambda x: mg.sqrt(x)[::-1, None][mg.tensor([1, 1])] ** 2, [2, 0]),
    "a root cubed": (lambda x: mg.sqrt(x) ** 3, [0, 1.5]),
    "a root to a higher power": (lambda x: mg.sqrt(x) ** 4 + mg.sqrt(x) ** 2.5, [0, 3.25]),
    "a root to the power of a tensor": (lambda x: mg.power(mg.sqrt(x), mg.tensor(2.0)), [1, 1]),
    "a function of a squared root": (lambda x: mg.exp(-(mg.sqrt(x) ** 2)), [-1, -1 / math.e]),
    "where": (
        lambda x: mg.where(x > 0, mg.log(x), 0).cos() + mg.where(x > 0, x.sqrt().cos(), 0),
        [0, -math.sin(1) / 2],
    ),
    "an index": (lambda x: mg.sqrt(x).sin()[1], [0, math.cos(1) / 2]),
    "relu": (lambda x: F.relu(mg.sqrt(x) - 0.5) ** 2, [0, 0.5]),
    "relu before the root": (lambda x: mg.sqrt(F.relu(x)).cos(), [0, -math.sin(1) / 2]),
    "a maximum": (lambda x: (mg.sqrt(x).max() - 1) ** 2 + mg.log(x).clip(-1) ** 2, [0, 0]),
    "a mask": (lambda x: (mg.sqrt(x) * MASK).cos(), [0, -math.sin(1) / 2]),
    "a mask before the root": (lambda x: mg.sqrt(x * MASK).cos(), [0, -math.sin(1) / 2]),
    "a mask as a matrix": (lambda x: (np.diag(MASK) @ mg.sqrt(x)).cos(), [0, -math.sin(1) / 2]),
    "a row that is left out behind a layer": (lambda x: (mg.sqrt(x)[:, None] @ MIXING[:1]).square()[1], [0, 2]),
    "a factor with a finite slope": (lambda x: x * mg.sqrt(x), [0, 1.5]),
    "a sigmoid that overflows": (lambda x: 1 / (1 + mg.exp(1000 * (1 - x))), [0, 250]),
    "an exponential of a pole": (lambda x: mg.exp(-1 / x), [0, 1 / math.e]),
    "an activation that flattens a pole": (
        lambda x: mg.logaddexp(-1 / x, 0).sin(),
        [0, math.cos(math.log1p(1 / math.e)) / (1 + math.e)],
    ),
    "the logarithm of a softmax": (lambda x: mg.logsumexp(F.softmax(1000 * x).log()), [0, 0]),
    "a Gaussian kernel": (lambda x: mg.exp(-((mg.sqrt(gaps(x) ** 2) / 2) ** 2)), np.array([1, -1]) * math.exp(-0.25)),
    "a Matern kernel": (lambda x: matern(mg.sqrt(gaps(x) ** 2)), [2 / math.e, -2 / math.e]),
    "a Matern kernel of a norm": (
        lambda x: matern(mg.linalg.norm(gaps(x)[..., None], axis=-1)),
        [2 / math.e, -2 / math.e],
    ),
    "a Matern kernel of a product": (lambda x: matern(mg.sqrt((x - MASK) @ MIXING @ (x - MASK))), [0, 0]),
    "a Matern kernel with weights": (lambda x: matern(mg.sqrt((mg.tensor(MIXING[1]) * (x - MASK) ** 2).sum())), [0, 0]),
}
# Functions whose slope at x = 0 the chain rule cannot find, each with that true slope.
UNKNOWN = {
    "exp of log": (lambda x: mg.exp(mg.log(x)), 1),
    "cos of a root": (lambda x: mg.sqrt(x).cos(), -0.5),
    "terms that cancel": (lambda x: (lambda s: s.exp() - s)(mg.sqrt(x)), 0.5),
    "a fourth root": (lambda x: (x**0.25) ** 4, 1),
    "a root of a root": (lambda x: x.sqrt().sqrt() ** 4, 1),
    "two roots": (lambda x: mg.sqrt(x) * mg.sqrt(4 * x), 2),
    "two roots that only look alike": (lambda x: (mg.sqrt(x + 0) * mg.sqrt(x + 4)) * mg.sqrt(x), 2),
    "Hellinger's distance": (lambda x: (mg.sqrt(x) - np.sqrt(MASK)) ** 2, 1),
    "a reciprocal twice": (lambda x: 1 / (1 / x), 1),
    "a layer between two reciprocals": (lambda x: 1 / F.linear(1 / x[:, None], mg.tensor(MIXING[1:, :1])), 0.5),
    "an activation between two reciprocals": (lambda x: 1 / F.gelu(1 / x), 1),
    "logaddexp between two reciprocals": (lambda x: 1 / mg.logaddexp(1 / x, 0), 1),
    "Hill's equation": (lambda x: 1 / (1 + 2 / x), 0.5),
    "arctan of a pole": (lambda x: mg.arctan(1 / x), -1),
    "sigmoid of log": (lambda x: mg.log(x).sigmoid(), 1),
    "softmax of log": (lambda x: F.softmax(mg.log(x))[0], 1),
    "logsumexp of log": (lambda x: mg.logsumexp(mg.log(x)), 1),
    "cross-entropy of log": (lambda x: F.cross_entropy(mg.log(x)[None], mg.tensor([1])), 1),
    "log of an overflow": (lambda x: mg.log(1 + mg.exp(1000 * (1 - x))), -1000),
    "cos of arccos": (lambda x: (mg.arccos(1 - x)).cos(), -1),
    "a product with itself": (lambda x: (lambda s: s @ s)(mg.sqrt(x)), 1),
    "behind a layer": (
        lambda x: F.mse_loss(F.linear(mg.sqrt(x)[:, None], mg.tensor(MIXING[:, :1])), mg.zeros((2, 2))),
        1.25,
    ),
    "behind a sum": (lambda x: mg.sqrt(x[:1]).sum().sin() ** 2, 1),
    "a user's op": (lambda x: mg.custom_op(np.cos, lambda g, out, x: -g * x.sin())(mg.sqrt(x)), -0.5),
}
# Ways to wrap a function that must not change its gradient.
WAYS = {
    "as it is": lambda f: f,
    "in remat": mg.remat,
    "in a scan": lambda f: lambda x: mg.scan(lambda carry, row: (carry, f(row)), None, x[None])[1],
    "in a branch": lambda f: lambda x: mg.cond(x[1] > -1, f, lambda x: f(x + 1), x),
    "mapped": lambda f: lambda x: mg.vmap(f)(x[None]),
}


def gradients(functions):
    """Return one function that computes the gradients of all the `functions`, so that they share one slow compile."""
    return lambda x: {name: mg.grad(lambda x, f=f: f(x).sum())(x) for name, f in functions.items()}


def at(*values):
    return mg.tensor(values, "float64")


@pytest.mark.parametrize("way", WAYS)
def test_what_is_known_is_exact(way, run):
    found = run(gradients({name: WAYS[way](f) for name, (f, _) in EXACT.items()}))(at(0, 1))
    wrong = {name: found[name].tolist() for name, (_, true) in EXACT.items() if not mg.allclose(found[name], true)}
    assert wrong == {}


@pytest.mark.sampled(every=5)
@pytest.mark.parametrize("way", WAYS)
def test_what_is_not_known_is_never_a_finite_wrong_number(way, run):
    found = run(gradients({name: WAYS[way](f) for name, (f, _) in UNKNOWN.items()}))(at(0, 1))
    slopes = {name: found[name][0].item() for name in UNKNOWN}
    assert {name: x for name, x in slopes.items() if not (math.isnan(x) or math.isclose(x, UNKNOWN[name][1]))} == {}
    assert all(mg.isfinite(found[name][1]) for name in UNKNOWN if name != "log of an overflow")


@pytest.mark.parametrize("block", [mg.remat, through_scan, lambda f: lambda x: mg.cond(x.sum() > -9, f, f, x)])
def test_the_zero_and_the_slope_may_lie_on_two_sides_of_a_loop(block, run):
    functions = {
        "root inside": lambda x: block(mg.sqrt)(x).cos(),
        "cos inside": lambda x: block(mg.cos)(mg.sqrt(x)),
        "each in one": lambda x: block(mg.cos)(block(mg.sqrt)(x)),
        "masked outside": lambda x: block(lambda x: x.sqrt().cos())(x) * MASK,
        "masked inside": lambda x: block(lambda s: s * MASK)(x.sqrt()).cos(),
        "a distance inside": lambda x: mg.exp(-(block(lambda x: mg.sqrt(x * x))(x) ** 2)),
    }
    slopes = [x[0].item() for x in run(gradients(functions))(at(0, 1)).values()]
    np.testing.assert_array_equal(slopes, [np.nan] * 3 + [0] * 3)


def test_an_overflow_and_its_logarithm_may_lie_on_two_sides_of_a_loop(run):
    functions = {
        "the logarithm inside": lambda x: through_scan(mg.log)(1 + mg.exp(1000 * (1 - x))),
        "both outside": lambda x: mg.log(through_scan(lambda y: y + 1)(mg.exp(1000 * (1 - x)))),
        "the overflow inside": lambda x: mg.log(through_scan(lambda y: 1 + mg.exp(y))(1000 * (1 - x))),
    }
    for name, grad in run(gradients(functions))(at(0, 1)).items():
        assert np.isnan(grad[0].item()) or grad[0].item() == -1000, name
        assert_close(grad[1], -500)


def test_one_iteration_may_flatten_what_the_one_before_has_made_steep(run):
    def f(x):
        return mg.scan(lambda carry, _: ((carry[1].cos(), carry[0].sqrt()), None), (x, x + 1), length=2)[0][0]

    assert mg.isnan(run(mg.grad(f))(mg.tensor(0.0)))


def test_the_other_gradients_stay_right(run):
    def f(x, y):
        return ((mg.sqrt(x) - y) ** 2).sum() + mg.logsumexp(mg.log(x) + y)

    of_x, of_y = run(mg.grad(f, (0, 1)))(at(0, 1), at(0, 1))
    assert mg.isnan(of_x).tolist() == [True, False] and of_y.tolist() == [0, 1]


EYE = np.eye(2)
# Functions whose second derivatives must be exact at x = (0, 0), each with the Hessian of its sum.
SECOND = {
    "norm": (lambda x: mg.linalg.norm(x) ** 2, 2 * EYE),
    "a multiple of a norm": (lambda x: (2 * mg.linalg.norm(x)).square(), 8 * EYE),
    "each written twice": (lambda x: mg.linalg.norm(x) * mg.linalg.norm(x) + abs(x[0]) * abs(x[0]), np.diag([4, 2])),
    "each written twice, with constants": (lambda x: abs(x + 1 - [1, 1]) * abs(x + 1 - [1, 1]), 2 * EYE),
    "the norms of rows": (lambda x: mg.linalg.norm(mg.stack([x, x + 1]), axis=1, keepdims=True) ** 2, 4 * EYE),
    "abs": (lambda x: abs(x) ** 2, 2 * EYE),
    "higher powers": (lambda x: abs(x) ** 3 + mg.linalg.norm(x) ** 4 + abs(x) ** 2.5, 0 * EYE),
    "std": (lambda x: x.std() ** 2, EYE - 0.5),
    "hypot": (lambda x: mg.hypot(x[0], x[1]) ** 2, 2 * EYE),
    "a root": (lambda x: mg.exp(-(mg.sqrt(x) ** 2)), EYE),
    "a Gaussian kernel": (lambda x: mg.exp(-((mg.sqrt((x * x).sum()) / 2) ** 2)), -EYE / 2),
    "a scale that varies": (lambda x: (mg.sqrt(x[0]) * (1 + x[1])) ** 2, 2 - 2 * EYE),
    "a kink alone": (abs, 0 * EYE),
    "where": (lambda x: mg.where(x > 0, mg.sqrt(x) * x[::-1], x) ** 2, 2 * EYE),
}


@pytest.mark.sampled(every=99)
@pytest.mark.parametrize("way", WAYS)
def test_second_derivatives_that_are_exact(way, run):
    def hessians(x):
        return {name: mg.hessian(lambda x, f=f: WAYS[way](f)(x).sum())(x) for name, (f, _) in SECOND.items()}

    found = run(hessians)(at(0, 0))
    assert {
        name: found[name].tolist() for name, (_, true) in SECOND.items() if not mg.allclose(found[name], true)
    } == {}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("root", [mg.linalg.norm, lambda x: mg.sqrt(x @ x), lambda x: mg.sqrt((x * x).sum()), abs])
@pytest.mark.sampled(every=3)
def test_a_second_derivative_that_is_not_known_is_nan_though_the_first_is_right(root, way, run):
    def f(x):
        return WAYS[way](lambda x: root(x).cos())(x).sum()

    first, second = run(lambda x: (mg.grad(f)(x), mg.hessian(f)(x)))(at(0, 0))
    assert first.tolist() == [0, 0] and mg.isnan(second.diagonal()).all()


def test_forces_with_each_atoms_distance_to_itself_masked_can_be_trained(run):
    net, others = nn.Sequential(nn.Linear(1, 4), nn.Tanh(), nn.Linear(4, 1)).astype("float64"), 1 - np.eye(2)

    def loss(x, shift):
        def energy(x):
            distances = mg.sqrt((gaps(x) ** 2).sum(-1) + shift * np.eye(2))
            return (net(distances[..., None])[..., 0] * others).sum()

        return mg.grad(energy)(x).square().sum()

    def both(x, shift):
        grads = loss(x, shift).backward()
        return grads[x], grads[net[0].weight]

    x = mg.tensor(POINTS, requires_grad=True)
    for got, expected in zip(run(lambda x: both(x, 0.0))(x), both(x, 1.0)):  # the shift avoids sqrt(0)
        assert_close(got, expected)


def test_a_gradient_does_not_go_around_the_variable_or_a_changed_input():
    x = mg.zeros(2, requires_grad=True)
    root = mg.sqrt(x)
    assert mg.hessian(lambda s: (s * s).sum())(root).tolist() == [[2, 0], [0, 2]]
    x.assign(5)
    assert (root * root).tolist() == [0, 0]


def test_a_root_from_before_a_compiled_call_is_an_ordinary_argument():
    square = mg.jit(lambda s: s * s)
    for values in ([4.0, 0.0], [0.0, 9.0]):
        assert square(mg.sqrt(mg.tensor(values, requires_grad=True))).tolist() == values
