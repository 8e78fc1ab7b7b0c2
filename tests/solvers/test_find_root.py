"""`mg.find_root` finds roots from poor guesses, has the implicit derivatives, and fails clearly."""

import math

import numpy as np
import pytest

import minigrad as mg
from minigrad import nn
from tests.exporters.programs import exported
from tests.helpers import assert_close, peer


def doubles(values):
    return mg.tensor(values, "float64")


def cubic_root(a, guess=0.0):
    """The inverse of `x**3 + x`. At `a = 2` it is 1, and its derivatives are `CUBIC_DERIVATIVES`."""
    return mg.find_root(lambda x: x**3 + x - a, guess)


CUBIC_DERIVATIVES = [1, 1 / 4, -6 / 4**3, 3 * 6**2 / 4**5 - 6 / 4**4]


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("float64", 1e-9)])
@pytest.mark.parametrize(
    ("f", "guess", "root"),
    [
        (mg.arctan, 100, 0),  # an undamped step would fly off
        (lambda x: mg.log(x) + 10, 1, math.exp(-10)),  # an undamped step would leave the domain
        (lambda x: [1e6 * (x[1] - x[0] ** 2), 1 - x[0]], [-1.2, 1], [1, 1]),  # badly scaled
        (lambda x: [x[0] - 2, x[0] * x[1] - 6], [0, 0], [2, 3]),  # singular at the guess
        (lambda x: x * x, 0, 0),  # singular at the guess, which is the root
    ],
)
def test_it_finds_the_root(f, guess, root, dtype, tolerance):
    found = mg.find_root(f, mg.tensor(guess, dtype))
    assert found.dtype == dtype
    assert_close(found, root, tolerance)


def test_it_settles_for_what_rounding_allows():
    assert_close(mg.find_root(lambda x: (1000 + x * x) - 1002.1, 1.0, rtol=0, atol=0), math.sqrt(2.1), 1e-4)
    assert_close(mg.find_root(lambda x: (x - 1) ** 2, doubles(3)), 1, 1e-7)


@pytest.mark.sampled(every=4)
def test_trees_and_args(run, device):
    def f(x, a):
        return {"sum": x["u"] - a[0], "products": [x["v"] * x["u"] - a]}

    def solve(a):
        return mg.find_root(f, {"u": 1.0, "v": mg.ones(2, device=device)}, a)

    slopes = run(mg.jacobian(solve))(mg.tensor([2, 3], "float64", device))
    assert_close(slopes["u"], [1, 0])
    assert_close(slopes["v"], [[0, 0], [-3 / 4, 1 / 2]])


@pytest.mark.sampled(every=5)
@pytest.mark.parametrize("guess", [0.0, 1.0])
@pytest.mark.parametrize("modes", ["r", "f", "rr", "rf", "fr", "ff", "rrr", "fff", "frf"])
def test_derivatives_of_any_order_in_either_mode_even_from_the_answer(modes, guess):
    def derivative(a):
        return cubic_root(a, guess)

    for letter in modes:
        derivative = (mg.grad if letter == "r" else mg.jacfwd)(derivative)
    assert_close(derivative(doubles(2)), CUBIC_DERIVATIVES[len(modes)])


@pytest.mark.slow
def test_mapped_roots_and_their_derivatives(run):
    def all_orders(a):
        return mg.stack([cubic_root(a), mg.jacfwd(cubic_root)(a), mg.hessian(cubic_root)(a)])

    assert_close(run(mg.vmap(all_orders))(doubles([2, 0])), [CUBIC_DERIVATIVES[:3], [0, 1, 0]])


def test_the_guess_gets_no_gradient():
    assert_close(mg.grad(cubic_root, argnums=1)(doubles(2), doubles(3)), 0)


def test_the_gradient_reaches_the_parameters_of_a_module():
    layer = nn.Linear(3, 3).astype("float64")
    grads = mg.find_root(lambda z: layer(z) / 2 - z, mg.zeros(3)).sum().backward()
    inverse = np.linalg.inv(2 * np.eye(3) - layer.weight.numpy())
    assert_close(grads[layer.bias], inverse.sum(0))
    assert_close(grads[layer.weight], np.outer(inverse.sum(0), inverse @ layer.bias.numpy()))


def test_the_backward_pass_is_not_fooled_by_a_variable_that_has_changed_since():
    def fourth_root(a):
        for _ in range(2):
            a = mg.find_root(lambda x: x * x - a, 1.0)  # noqa: B023
        return a

    assert_close(mg.grad(fourth_root)(doubles(16)), 1 / 32)


def test_the_function_may_take_a_gradient_or_in_eager_mode_branch_in_python():
    def minimum(a):
        return mg.find_root(mg.grad(lambda x: mg.exp(x) - a * x if x > -5 else -x), 0.0)

    assert_close(mg.grad(mg.grad(minimum))(doubles(2)), -1 / 4)  # the minimum is at log(a)


@pytest.mark.slow
def test_shooting_through_odeint():
    def first_speed(target):
        def miss(speed):
            return mg.odeint(lambda y, t: [y[1], -y[0]], mg.stack([0 * speed, speed]), [0, 1])[1, 0] - target

        return mg.find_root(miss, doubles(0))

    assert_close(mg.jit(mg.grad(first_speed))(doubles(0.5)), 1 / math.sin(1), 1e-6)


@pytest.mark.slow
def test_a_root_and_its_gradient_export_to_c(tmp_path):
    program = exported(mg.value_and_grad(lambda a: mg.find_root(lambda x: x * x - a, 1.0)), (doubles(2),), tmp_path)
    (status, outputs), (failure, _) = program.run([(9.0,), (-1.0,)])
    assert status == 0 and failure != 0
    assert_close(np.array(outputs), [3, 1 / 6])


@pytest.mark.parametrize(
    ("f", "guess"),
    [
        (lambda x: x * x + 1, 1.0),
        (lambda x: (x - 1000) ** 2 + 0.01, 1.0),
        (mg.exp, -90.0),  # it underflows to zero
        (lambda x: mg.sqrt(x) + 1, 0.0),  # an infinite slope makes the step zero
        (mg.log, -1.0),
    ],
)
def test_a_root_that_does_not_exist_raises(f, guess):
    with pytest.raises(RuntimeError, match="no root.*another x0"):
        mg.find_root(f, guess)


@pytest.mark.sampled(every=2)
def test_a_failed_solve_in_a_batch_gives_nan_and_leaves_the_shared_gradient_alone(run):
    def loss(scale, squares):
        with mg.nan_on_failure():
            roots = mg.vmap(lambda a: mg.find_root(lambda x: scale * x * x - a, 1.0))(squares)
        return mg.where(mg.isnan(roots), 0, roots).sum(), roots

    grad, roots = run(mg.grad(loss, has_aux=True))(doubles(1), doubles([4, -1]))
    assert_close(roots, [2, math.nan])
    assert_close(grad, -1)


def test_other_failures_name_their_cause():
    with pytest.raises(RuntimeError, match="max_steps=2 .*raise max_steps"):
        mg.find_root(lambda x: x * x - 2, 100.0, max_steps=2)
    with pytest.raises(mg.ShapeError, match="3 values and x0 has 1.*LevenbergMarquardt"):
        mg.find_root(lambda x: x - mg.ones(3), 0.0)
    with pytest.raises(RuntimeError, match="no derivative.*double root"):
        mg.grad(lambda a: mg.find_root(lambda x: x * x - a, 0.0))(0.0)


def test_onnx_refuses_the_solve_by_its_name(tmp_path):
    peer("onnx")
    with pytest.raises(mg.JitError, match="'solve' of float32 to ONNX"):
        mg.export(lambda a: mg.find_root(lambda x: x * x - a, mg.ones(2)), (mg.ones(2),), tmp_path / "root.onnx")
