"""Inside `mg.nan_on_failure()`, a numerical failure gives NaN for just that example, and spoils no other."""

import threading

import numpy as np
import pytest

import minigrad as mg
from minigrad import distributions as D
from minigrad import linalg
from minigrad.ops.failures import raise_or_nan
from tests.exporters.programs import exported
from tests.helpers import assert_close, leaf, value_and_gradients

FACTORISATIONS = {
    "cholesky": linalg.cholesky,
    "inv": linalg.inv,
    "solve": lambda a: linalg.solve(a, np.arange(1.0, a.shape[-1] + 1)),
    "solve_lower": lambda a: linalg.solve_triangular(a, np.ones((a.shape[-1], 2)), lower=True),
    "solve_upper": lambda a: linalg.solve_triangular(a, np.ones((a.shape[-1], 2))),
    "matrix_power": lambda a: linalg.matrix_power(a, -2),
}
IS_BAD = np.array([False, True, False, False, True])


def matrices(size):
    """Return five positive definite matrices, except that those of `IS_BAD` have a last row and column of zeros."""
    roots = np.random.default_rng(0).normal(size=(5, size, size))
    a = roots @ roots.mT + size * np.eye(size)
    a[IS_BAD, -1] = a[IS_BAD, :, -1] = 0
    return a


def assert_only_the_bad_are_nan(got, expected_for_the_good):
    assert np.isnan(got.numpy()[IS_BAD]).all()
    assert_close(got.numpy()[~IS_BAD], expected_for_the_good, 1e-10)


@pytest.mark.sampled(every=5)
@pytest.mark.parametrize(("size", "maps"), [(3, False), (30, True)])
def test_a_failed_factorisation_gives_nan_for_that_matrix(run, size, maps):
    def results(a):
        return [value_and_gradients(mg.vmap(f) if maps else f)(a) for f in FACTORISATIONS.values()]

    a = matrices(size)
    with mg.nan_on_failure():
        got = run(results)(leaf(a))
    for (value, grad), (good_value, good_grad) in zip(got, results(leaf(a[~IS_BAD]))):
        assert_only_the_bad_are_nan(value, good_value)
        assert np.isnan(grad.numpy()[IS_BAD]).any((1, 2)).all()
        assert_close(grad.numpy()[~IS_BAD], good_grad, 1e-10)


@pytest.mark.sampled(every=4)
@pytest.mark.parametrize(("size", "columns", "dtype"), [(3, 1, "float64"), (3, 100, "float32"), (70, 70, "float64")])
def test_the_kernels_give_nan_where_numpy_does(run, size, columns, dtype):
    """Even eager mode uses the kernels for so many matrices."""
    a = np.tile(matrices(size), (1 + 1000 // size**2, 1, 1)).astype(dtype)
    a[1::5, size // 2, size // 2] = -1
    a[4::5] = np.nan
    b = np.ones((size, columns), dtype)

    @mg.nan_on_failure()
    def results(a):
        factor = linalg.cholesky(a)
        lower, upper = linalg.solve_triangular(factor, b, lower=True), linalg.solve_triangular(factor.mT, b)
        return factor, lower, upper, linalg.solve(factor, b), linalg.inv(factor)

    with mg.definitions_only():
        expected = results(mg.tensor(a))
    for got, wanted in zip(run(results)(mg.tensor(a)), expected):
        assert mg.isnan(got[1::5]).all() and mg.isnan(got[4::5]).all()
        assert_close(got, wanted, 1e-5 if dtype == "float32" else 1e-12)


def test_the_setting_works_on_each_device(run, device):
    a = matrices(3)
    with mg.nan_on_failure():
        factor, inverse = run(lambda a: (linalg.cholesky(a), linalg.inv(a)))(mg.tensor(a, device=device))
    assert_only_the_bad_are_nan(factor, np.linalg.cholesky(a[~IS_BAD]))
    assert_only_the_bad_are_nan(inverse, np.linalg.inv(a[~IS_BAD]))


@pytest.mark.slow
def test_exported_c_gives_nan_too(tmp_path):
    a = matrices(3)
    (got,) = exported(mg.nan_on_failure()(linalg.cholesky), (mg.tensor(a),), tmp_path)(mg.tensor(a))
    assert_only_the_bad_are_nan(mg.tensor(got), np.linalg.cholesky(a[~IS_BAD]))


def test_a_jitted_function_follows_the_setting():
    step = mg.jit(linalg.cholesky)
    bad = -mg.eye(2)
    for _ in range(2):
        for _ in range(5):  # enough calls for C to take them over
            with mg.nan_on_failure():
                assert mg.isnan(step(bad)).all()
        with pytest.raises(np.linalg.LinAlgError):
            step(bad)
        for _ in range(5):
            assert step(-bad).tolist() == [[1, 0], [0, 1]]


def test_the_setting_is_for_one_thread():
    errors = []

    def work():
        with pytest.raises(np.linalg.LinAlgError) as error:
            linalg.inv(mg.zeros((2, 2)))
        errors.append(error)

    with mg.nan_on_failure():
        thread = threading.Thread(target=work)
        thread.start()
        thread.join()
    assert len(errors) == 1


@pytest.mark.parametrize("name", ["cholesky", "inv", "solve", "slogdet"])
def test_failures_that_a_loss_leaves_out_do_not_spoil_a_shared_gradient(run, name):
    f = FACTORISATIONS.get(name, lambda a: linalg.slogdet(a).logabsdet)

    def gradient(scale, a):
        with mg.nan_on_failure():
            losses = mg.vmap(lambda a: f(scale * a).square().sum())(a)
        return mg.where(mg.isfinite(losses), losses, 0).sum().backward()[scale]  # this is outside the block

    a = matrices(2)
    scale = leaf(1.5)
    assert_close(run(gradient)(scale, mg.tensor(a)), f(scale * a[~IS_BAD]).square().sum().backward()[scale])


@pytest.mark.parametrize("name", ["cholesky", "inv", "solve"])
def test_forward_mode_gives_nan_for_that_matrix(name):
    f, a = FACTORISATIONS[name], matrices(3)
    with mg.nan_on_failure():
        _, tangent = mg.jvp(f, (a,), (np.ones_like(a),))
    assert_only_the_bad_are_nan(tangent, mg.jvp(f, (a[~IS_BAD],), (np.ones_like(a[~IS_BAD]),))[1])


def test_the_setting_holds_in_a_loops_body_and_in_its_backward_pass(run):
    def body(total, variance):
        with mg.nan_on_failure():
            root = linalg.cholesky(variance.reshape(1, 1))[0, 0]
        return total + mg.where(mg.isnan(root), 0, root), None

    total, grad = run(mg.value_and_grad(lambda v: mg.scan(body, mg.zeros(()), v)[0]))(mg.tensor([4.0, -1.0, 16.0]))
    assert (total.item(), grad.tolist()) == (6, [0.25, 0, 0.125])


def test_a_gradient_that_does_not_exist_is_nan(run):
    def first_vector(a):
        return linalg.eigh(a).eigenvectors[..., 0, 0].sum()

    a = np.array([[[1.0, 0.0], [0.0, 1.0]], [[2.0, 1.0], [1.0, 3.0]]])
    with mg.nan_on_failure():
        grad = run(mg.grad(first_vector))(mg.tensor(a))
    assert mg.isnan(grad[0]).all()
    assert_close(grad[1], mg.grad(first_vector)(a[1]))


# Each makes a distribution that is valid for p = 0.5, and invalid for p = -1.
FAMILIES = {
    "Normal": lambda p: D.Normal(0.3, p),
    "LogNormal": lambda p: D.LogNormal(0.3, p),
    "Laplace": lambda p: D.Laplace(0.3, p),
    "StudentT": lambda p: D.StudentT(5 * p),
    "Exponential": D.Exponential,
    "Gamma": lambda p: D.Gamma(p, 2),
    "Gamma's rate": lambda p: D.Gamma(2, p),
    "Beta": lambda p: D.Beta(2, p),
    "Uniform": lambda p: D.Uniform(0, p),
    "Bernoulli": D.Bernoulli,
    "Poisson": D.Poisson,
    "Categorical": lambda p: D.Categorical(mg.stack([p, p * p], -1)),
    "Dirichlet": lambda p: D.Dirichlet(mg.stack([p, p * p], -1)),
    "MultivariateNormal": lambda p: D.MultivariateNormal([0, 1], mg.eye(2) * p[..., None, None] + 0.1),
    "precision": lambda p: D.MultivariateNormal([0, 1], precision_matrix=mg.eye(2) * p[..., None, None]),
    "scale_tril": lambda p: D.MultivariateNormal([0, 1], scale_tril=mg.eye(2) * p[..., None, None]),
    "Independent": lambda p: D.Independent(D.Normal([0, 1], p[..., None]), 1),
    "Mixture": lambda p: D.MixtureSameFamily(D.Categorical([1, 2]), D.Normal([0, 1], p[..., None])),
}
PARAMETERS = np.where(IS_BAD, -1, 0.5)


@pytest.mark.parametrize("name", FAMILIES)
def test_an_invalid_distribution_gives_nan_from_every_method(name):
    make = FAMILIES[name]
    valid = make(mg.tensor(0.5, "float64"))
    x = valid.sample()
    methods = [
        lambda d: d.log_prob(x),
        lambda d: d.entropy(),
        lambda d: d.cdf(x),
        lambda d: d.icdf(mg.full_like(x, 0.3)),
    ]
    methods += [lambda d: d.mean, lambda d: d.variance]
    methods += [lambda d: D.kl_divergence(d, valid), lambda d: D.kl_divergence(valid, d)]
    with pytest.raises((ValueError, np.linalg.LinAlgError)):
        make(mg.tensor(PARAMETERS))
    for method in methods:
        try:
            expected = method(valid)
        except NotImplementedError:
            continue
        with mg.nan_on_failure():
            assert_only_the_bad_are_nan(method(make(mg.tensor(PARAMETERS))), mg.stack([expected] * 3))
    if name != "Categorical":
        with mg.nan_on_failure():
            draws = make(mg.tensor(PARAMETERS)).sample().numpy()
        assert np.isnan(draws[IS_BAD]).all() and np.isfinite(draws[~IS_BAD]).all()


@pytest.mark.sampled(every=9)
@pytest.mark.parametrize("name", FAMILIES)
def test_an_invalid_distribution_spoils_no_other_gradient(name):
    run = mg.jit if name in ("Gamma", "Dirichlet", "MultivariateNormal") else lambda function: function
    make = FAMILIES[name]
    valid = make(mg.tensor(0.5, "float64"))
    x = valid.sample().astype("float64")
    expected, slope_in_x = mg.grad(lambda p, x: make(p).log_prob(x), (0, 1))(np.float64(0.5), x)

    @mg.nan_on_failure()
    def gradients(p):
        def loss(shared, x):
            log_probs = make(p * shared).log_prob(x)
            return mg.where(mg.isnan(log_probs), 0, log_probs).sum()

        return mg.vmap(mg.grad(lambda p: make(p).log_prob(x)))(p), *mg.grad(loss, (0, 1))(mg.ones((), "float64"), x)

    each, shared, shared_x = run(gradients)(mg.tensor(PARAMETERS))
    assert_only_the_bad_are_nan(each, mg.stack([expected] * 3))
    assert_close(shared, 3 * 0.5 * expected)
    assert_close(shared_x, 3 * slope_in_x)


def test_a_value_outside_the_support_gives_nan():
    with mg.nan_on_failure():
        log_probs = D.Exponential(mg.ones((3, 1))).log_prob([2.0, -1.0])
    assert_close(log_probs, [[-2, np.nan]] * 3)


def test_an_index_out_of_range_and_an_integer_draw_still_raise(run):
    with mg.nan_on_failure():
        with pytest.raises(IndexError):
            run(lambda x, i: x[i])(mg.ones(3), mg.tensor(3))
        with pytest.raises(ValueError, match="whole number from 0 to 1"):
            D.Categorical([1, 1]).log_prob(2)
        with pytest.raises(ValueError, match="lam must be"):
            mg.random.poisson(-1.0)
        with pytest.raises(ValueError, match="probs must be"):
            mg.random.categorical(probs=[-1.0, 2.0])


def test_raise_or_nan_takes_a_tree_and_a_flag_for_each_example(run):
    def solver(x):
        return raise_or_nan({"x": x, "size": x.sum()}, x.sum() < 0, lambda count: ArithmeticError("It diverged."))

    step = run(mg.vmap(solver))
    x = mg.tensor([[1.0, 2.0], [1.0, -2.0]])
    with pytest.raises(ArithmeticError, match="diverged"):
        step(x)
    with mg.nan_on_failure():
        result = step(x)
    assert_close(result["x"], [[1, 2], [np.nan, np.nan]])
    assert_close(result["size"], [3, np.nan])
