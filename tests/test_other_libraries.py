"""SciPy, matplotlib and `np.testing` take tensors as they take arrays, and no gradient is dropped quietly."""

import numpy as np
import pytest

import minigrad as mg
from minigrad import nn, optim
from tests.helpers import leaf, peer

START = np.array([-1.2, 1.0, 0.5])


def residuals(x):
    """Rosenbrock's, which are all zero where each x is 1."""
    return mg.concatenate([10 * (x[1:] - x[:-1] ** 2), 1 - x[:-1]])


def rosenbrock(x):
    return (residuals(x) ** 2).sum()


@pytest.mark.parametrize("method", ["BFGS", "CG", "L-BFGS-B", "SLSQP", "TNC", "Newton-CG", "trust-constr", "trust-ncg"])
def test_minimize_goes_the_way_that_it_does_with_scipys_own_derivatives(method, run):
    optimize = peer("scipy.optimize")
    uses_hessian = method.startswith(("Newton", "trust"))
    hessian = run(mg.hessian(rosenbrock)) if uses_hessian else None
    options = {"maxfun": 1000} if method == "TNC" else {}
    found = optimize.minimize(
        run(mg.value_and_grad(rosenbrock)), START, jac=True, hess=hessian, method=method, options=options
    )
    assert type(found.x) is np.ndarray and type(found.jac) is not mg.Tensor
    np.testing.assert_allclose(found.x, 1, atol=5e-3)


@pytest.mark.parametrize("method", ["trf", "dogbox", "lm"])
def test_least_squares(method, run):
    optimize = peer("scipy.optimize")
    found = optimize.least_squares(run(residuals), START, run(mg.jacobian(residuals)), method=method)
    assert {type(found.x), type(found.fun), type(found.jac)} == {np.ndarray}
    np.testing.assert_allclose(found.x, 1, atol=1e-6)


def test_constraints_with_their_jacobian(run):
    """The point of the unit circle that is nearest to (3, 4)."""
    optimize = peer("scipy.optimize")

    def on_the_circle(x):
        return (mg.asarray(x) ** 2).sum(keepdims=True) - 1

    distance = run(mg.value_and_grad(lambda x: ((x - mg.tensor([3.0, 4.0], "float64")) ** 2).sum()))
    constraint = {"type": "eq", "fun": run(on_the_circle), "jac": run(mg.jacobian(on_the_circle))}
    found = optimize.minimize(distance, np.ones(2), jac=True, method="SLSQP", constraints=constraint)
    np.testing.assert_allclose(found.x, [0.6, 0.8], atol=1e-4)


def test_the_function_may_use_weights_that_need_gradients(run):
    optimize, target = peer("scipy.optimize"), leaf([1.0, 2.0])
    objective = run(mg.value_and_grad(lambda x: ((x - target) ** 2).sum()))
    np.testing.assert_allclose(optimize.minimize(objective, np.zeros(2), jac=True, method="L-BFGS-B").x, [1, 2])


def test_the_derivative_of_a_solvers_answer_is_refused():
    optimize, integrate = peer("scipy.optimize"), peer("scipy.integrate")

    def best(target):
        objective = mg.value_and_grad(lambda x: ((x - target) ** 2).sum())
        return optimize.minimize(objective, np.zeros(2), jac=True, method="L-BFGS-B").x[0] * target.sum()

    with pytest.raises(mg.TapeError, match="cannot differentiate this call of scipy.optimize.minimize"):
        mg.grad(best)(np.ones(2))
    rate = leaf([1.0])
    with pytest.raises(mg.TapeError, match="cannot differentiate this call of scipy.integrate.solve_ivp"):
        integrate.solve_ivp(lambda t, y: -rate * y, (0, 1), [1.0])


def losses_of_training(run):
    model, opt = nn.Linear(2, 1), optim.SGDConfig().init()

    @run
    def step(x):
        loss = (model(x) ** 2).mean()
        opt.step(0.1, model, loss.backward())
        return loss

    return [step(mg.ones((3, 2))) for _ in range(4)]


def test_the_losses_of_steps_become_an_array_since_they_have_no_tape_to_lose(run):
    losses = losses_of_training(run)
    expected = [loss.item() for loss in losses]
    assert np.array(losses).tolist() == expected
    assert np.asarray(mg.stack(losses) * 2).tolist() == [2 * loss for loss in expected]
    with pytest.raises(mg.TapeError, match="would lose its gradient"):
        np.asarray(mg.stack(losses) * leaf(2.0))


def test_matplotlib_draws_losses_and_outputs(run):
    pytest.importorskip("matplotlib")
    from matplotlib.figure import Figure

    losses, axes = losses_of_training(run), Figure().subplots()
    assert axes.plot(losses)[0].get_xydata()[:, 1].tolist() == [loss.item() for loss in losses]
    x = leaf([1.0, 2.0, 3.0])
    squares = x * x
    assert axes.plot(x, squares)[0].get_xydata().tolist() == [[1, 1], [2, 4], [3, 9]]
    assert axes.scatter(x, squares, c=x).get_offsets().tolist() == [[1, 1], [2, 4], [3, 9]]
    assert [bar.get_height() for bar in axes.bar(x, squares)] == [1, 4, 9]
    assert axes.hist(squares, bins=2)[0].tolist() == [2, 1]
    assert axes.imshow(x[:, None] * x).get_array().tolist() == np.outer([1, 2, 3], [1, 2, 3]).tolist()
    axes.fill_between(x, squares, squares + 1)
    axes.errorbar(x, squares, yerr=x)
    axes.contourf(x, x, x[:, None] * x)
    axes.axhline(losses[0])
    axes.figure.draw_without_rendering()
    assert squares.sum().backward()[x].tolist() == [2, 4, 6]


@pytest.mark.parametrize("name", ["assert_allclose", "assert_array_equal", "assert_array_almost_equal"])
@pytest.mark.parametrize("values", [2.0, [1.0, 2.0]])
def test_numpys_assertions_pass_and_fail_as_they_should(name, values, run):
    check, doubled = getattr(np.testing, name), run(lambda x: 2 * x)(leaf(values))
    check(doubled, 2 * np.array(values))
    check(2 * np.array(values), doubled)
    check(doubled, doubled * 1)
    with pytest.raises(AssertionError):
        check(doubled, 3 * np.array(values))
    with pytest.raises(AssertionError):
        check(doubled, doubled + 1)
