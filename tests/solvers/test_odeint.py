"""`mg.odeint` agrees with closed forms and with SciPy, has the right derivatives, and fails clearly."""

import math
import tracemalloc

import numpy as np
import pytest

import minigrad as mg
from minigrad import nn
from tests.exporters.programs import exported
from tests.helpers import assert_close, assert_same, need_a_compiler, peer, python_runs

ADAPTIVE = ["dopri5", "rosenbrock"]


def doubles(values):
    return mg.tensor(values, "float64")


def decay(y, t, rate=1.0):
    return -rate * y


def forced(y, t):
    """From `y = 1` at `t = 0`, the solution is `1 / (1 + sin(t)**2)`."""
    return -mg.sin(2 * t) * y * y


def robertson(y, t):
    first = -0.04 * y[0] + 1e4 * y[1] * y[2]
    third = 3e7 * y[1] * y[1]
    return [first, -first - third, third]


def van_der_pol(y, t):
    return [y[1], 1000 * (1 - y[0] * y[0]) * y[1] - y[0]]


def pendulum(y, t):
    return [y[1], -np.sin(y[0]) - 0.2 * y[1] + np.cos(1.3 * t)]


def counting(f):
    """Return `f`, and a list that gains an item for each of its calls."""
    calls = []
    return lambda *args: calls.append(None) or f(*args), calls


# Values


@pytest.mark.parametrize("method", [*ADAPTIVE, "rk4"])
@pytest.mark.parametrize("end", [1, -1])
def test_an_equation_that_depends_on_time_is_solved_in_either_direction(method, end):
    ts = np.linspace(0, end, 21)
    states = mg.odeint(forced, 1.0, ts, method=method, rtol=1e-6)
    assert states.dtype == mg.float64 and states[0] == 1
    assert_close(states, 1 / (1 + np.sin(ts) ** 2), 1e-5)


@pytest.mark.parametrize(
    ("f", "y0", "ts", "method"),
    [
        (robertson, [1, 0, 0], np.r_[0, np.logspace(-4, 5, 10)], "rosenbrock"),
        (van_der_pol, [2, 0], np.linspace(0, 2000, 9), "rosenbrock"),
        (pendulum, [1, 0], np.linspace(2, 20, 300), "rosenbrock"),
        (pendulum, [1, 0], np.linspace(2, 20, 300), "dopri5"),
    ],
)
def test_it_agrees_with_scipy_at_tight_tolerances(f, y0, ts, method):
    expected = peer("scipy.integrate").odeint(f, y0, ts, rtol=1e-13, atol=1e-17, mxstep=10**6)
    solve = mg.jit(lambda y0: mg.odeint(f, y0, ts, method=method, rtol=1e-11, atol=1e-15))
    largest = abs(expected).max(axis=0)
    assert_close(solve(doubles(y0)) / largest, expected / largest, 1e-8)


@pytest.mark.slow
@pytest.mark.parametrize("method", ADAPTIVE)
def test_the_error_falls_with_the_tolerance_and_the_work_rises_as_order_5_says(method):
    ts = np.linspace(0, 6, 40)
    errors, work = [], []
    for tolerance in (1e-6, 1e-9):
        f, calls = counting(forced)
        states = mg.odeint(f, 1.0, ts, method=method, rtol=tolerance, atol=tolerance)
        errors.append(abs(states.numpy() - 1 / (1 + np.sin(ts) ** 2)).max())
        work.append(len(calls))
        assert errors[-1] < 100 * tolerance
    assert 200 < errors[0] / errors[1] < 20_000
    assert work[1] / work[0] == pytest.approx(1000 ** (1 / 5), rel=0.3)


def test_rk4_takes_one_step_for_each_interval_and_has_order_4():
    assert_close(mg.odeint(decay, doubles(1), [0, 1], method="rk4")[1], 1 - 1 + 1 / 2 - 1 / 6 + 1 / 24)
    exact = 1 / (1 + math.sin(1) ** 2)
    errors = [mg.odeint(forced, 1.0, np.linspace(0, 1, n + 1), method="rk4")[-1].item() - exact for n in (60, 120)]
    assert errors[0] / errors[1] == pytest.approx(16, rel=0.1)


@pytest.mark.slow
def test_a_stiff_solution_is_accurate_between_the_steps():
    """Prothero and Robinson's equation, on which a step of any length ends on the solution."""
    ts = np.linspace(0, 10, 101)

    def f(y, t):
        return -1e6 * (y - mg.cos(t)) - mg.sin(t)

    assert_close(mg.jit(lambda y0: mg.odeint(f, y0, ts, method="rosenbrock"))(doubles(1)), np.cos(ts), 1e-7)


@pytest.mark.slow
def test_float32_gets_through_a_jump_that_is_shorter_than_it_can_add_to_the_time():
    solve = mg.jit(lambda y0: mg.odeint(van_der_pol, y0, [0, 1000, 2000], method="rosenbrock"))
    single = solve(mg.tensor([2.0, 0.0]))
    assert single.dtype == mg.float32
    assert_close(single, solve(doubles([2, 0])), 1e-4)


def test_more_times_need_no_more_steps():
    work = []
    for count in (2, 200):
        f, calls = counting(decay)
        ts = np.linspace(0, 3, count)
        assert_close(mg.odeint(f, mg.tensor(1.0), ts), np.exp(-ts), 1e-5)
        work.append(len(calls))
    assert work[0] == work[1]


@pytest.mark.parametrize("method", [*ADAPTIVE, "rk4"])
@pytest.mark.parametrize("ts", [[2], [2, 2], [2, 2, 2.1, 2.1, 2.2, 2.2], [2, 1.9, 1.9]])
def test_times_may_be_repeated_or_alone(method, ts):
    assert_close(mg.odeint(decay, doubles(1), ts, method=method), np.exp(2 - np.array(ts)), 1e-6)


def test_a_state_at_rest_notices_a_later_push():
    states = mg.odeint(lambda y, t: mg.exp(-(((t - 60) / 0.5) ** 2)), mg.tensor(0.0), [0, 100])
    assert_close(states[1], 0.5 * math.sqrt(math.pi), 1e-4)


@pytest.mark.sampled(every=2)
def test_a_tree_keeps_its_nesting_and_may_have_a_tolerance_for_each_element(run):
    def f(y, t, stiffness):
        return {"v": -stiffness * y["x"], "x": y["v"], "clock": 1}

    y0 = {"x": doubles(np.eye(2)), "v": np.zeros((2, 2)), "clock": 0}
    atol = {"x": np.full((2, 2), 1e-9), "v": np.full((2, 2), 1e-8), "clock": 1}
    states = run(lambda y0: mg.odeint(f, y0, [0, 0.5], 4.0, atol=atol))(y0)
    assert_close(states["x"][1], math.cos(1) * np.eye(2), 1e-7)
    assert_close(states["v"][1], -2 * math.sin(1) * np.eye(2), 1e-7)
    assert_close(states["clock"], [0, 0.5])


def test_python_numbers_follow_the_default_dtype(request):
    request.addfinalizer(lambda: mg.set_default_dtype("float32"))
    mg.set_default_dtype("float64")
    assert_close(mg.odeint(decay, 0.1, [0, 0.1])[1], 0.1 * math.exp(-0.1), 1e-9)
    assert_close(mg.find_root(lambda x: x * x - 0.1, 1), math.sqrt(0.1))


def test_the_dtype_is_the_widest_of_the_state_and_the_slope_and_python_numbers_are_not_rounded():
    assert mg.odeint(decay, 1.0, [0, 1]).dtype == mg.float32
    assert mg.odeint(decay, mg.ones(2), np.array([0.0, 1.0])).dtype == mg.float32
    assert mg.odeint(decay, np.array([1, 2]), np.array([0.0, 1.0])).dtype == mg.float64
    assert_close(mg.odeint(decay, 0.1, [0, 0.1], doubles(1), rtol=1e-13, atol=0)[1], 0.1 * math.exp(-0.1), 1e-13)


@pytest.mark.slow
def test_it_runs_on_any_device(device, run):
    def last(rate):
        return mg.odeint(decay, mg.ones(2, device=device), [0, 0.3], rate).sum()

    slope = run(mg.grad(last))(mg.tensor(1.0, device=device))
    assert slope.device == mg.Device(device)
    assert_close(slope, -0.6 * math.exp(-0.3), 1e-4)


# Derivatives


def damped(y0, ts, rate, push, method):
    def f(y, t, rate):
        return mg.stack([y[1], -mg.sin(y[0]) - rate * y[1] + push * mg.cos(t)])

    return mg.odeint(f, y0, ts, rate, method=method, rtol=1e-11, atol=1e-11)


@pytest.mark.slow
@pytest.mark.parametrize("method", [*ADAPTIVE, "rk4"])
def test_both_modes_agree_with_finite_differences_for_every_input(method):
    def solve(x):
        return damped(x[:2], x[2:6], x[6], x[7], method)

    x = doubles([1, 0.5, 2, 1.7, 1.2, 0.4, 0.3, 0.8])
    nudges = 1e-4 * np.eye(8)
    compiled = mg.jit(solve)
    expected = mg.stack([(compiled(x + nudge) - compiled(x - nudge)) / 2e-4 for nudge in nudges], axis=-1)
    for transform in (mg.jacrev, mg.jacfwd):
        assert_close(mg.jit(transform(solve))(x), expected, 1e-6)


@pytest.mark.sampled(every=3)
@pytest.mark.parametrize("transform", [mg.grad, mg.jacfwd])
@pytest.mark.parametrize("method", ADAPTIVE)
def test_derivatives_in_eager_mode(method, transform):
    def last(x):
        y0, start, end, rate = x
        return mg.odeint(lambda y, t: -rate * t * y, y0, mg.stack([start, start, end]), method=method, rtol=1e-6)[-1]

    y = 3 * math.exp(-0.5 * (1.2**2 - 1) / 2)
    assert_close(transform(last)(doubles([3, 1, 1.2, 0.5])), [y / 3, 0.5 * y, -0.6 * y, -0.22 * y], 1e-4)


@pytest.mark.slow
def test_second_derivatives():
    def last(rate):
        return mg.odeint(decay, doubles(1), [0, 2], rate, rtol=1e-6)[1]

    for second in (mg.jit(mg.hessian(last)), mg.grad(mg.grad(last))):
        assert_close(second(doubles(0.5)), 4 / math.e, 1e-4)


def test_the_gradient_reaches_the_parameters_of_a_module():
    layer = nn.Linear(1, 1).astype("float64")
    layer.load_state_dict({"weight": doubles([[-1]]), "bias": doubles([0])})
    grads = mg.odeint(lambda y, t: layer(y), doubles([1]), [0, 1])[1].sum().backward()
    assert_close(grads[layer.weight], [[1 / math.e]], 1e-6)
    assert_close(grads[layer.bias], [1 - 1 / math.e], 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "dtype", "tolerance"), [("dopri5", "float32", 3e-3), ("rosenbrock", "float64", 3e-6)]
)
def test_motions_that_the_solution_does_not_show_still_have_the_right_derivatives(method, dtype, tolerance):
    """A quick spring is at rest beside a slow decay, and a quick force has an amplitude of zero."""

    def last(x):
        def f(y, t):
            return [y[1], -100 * y[0], -y[2] + x[3] * mg.sin(30 * t)]

        return mg.odeint(f, x[:3], [0, 3], method=method)[1]

    response = (math.sin(90) - 30 * math.cos(90) + 30 * math.exp(-3)) / 901
    expected = [
        [math.cos(30), math.sin(30) / 10, 0, 0],
        [-10 * math.sin(30), math.cos(30), 0, 0],
        [0, 0, math.exp(-3), response],
    ]
    assert_close(mg.jit(mg.jacrev(last))(mg.tensor([0, 0, 1, 0], dtype)), expected, tolerance)


def test_the_gradient_at_an_equilibrium():
    def last(y0, level):
        return mg.odeint(lambda y, t: 40 * (level - y), y0, [0, 0.1, 5])

    by_start, by_level = mg.jacobian(last, argnums=(0, 1))(2.0, 2.0)
    assert_close(by_start, [1, math.exp(-4), 0], 1e-4)
    assert_close(by_level, [0, 1 - math.exp(-4), 1], 1e-4)


@pytest.mark.slow
def test_a_rejected_step_that_gives_nan_does_not_spoil_the_gradient(run):
    """The push at `t = 1` meets a long step, whose stages go below zero. The solution itself stays above."""
    nans = []

    def last(w, watch=False):
        def f(y, t):
            slope = -mg.where(t > 1, 2000, 0) * (w @ mg.sqrt(y) ** 4)
            if watch:
                nans.append(mg.isnan(slope).any().item())
            return slope

        return mg.odeint(f, doubles([1]), [0, 2])[1, 0]

    w = doubles([[1]])
    assert_close(last(w, watch=True), 1 / 2001, 1e-8)
    assert any(nans)
    assert_close(run(mg.grad(last))(w), [[-2000 / 2001**2]], 1e-8)


def test_in_eager_mode_the_function_may_branch_in_python():
    def last(rate):
        return mg.odeint(lambda y, t: -rate * y if t < 5 else y, doubles(1), [0, 1], rtol=1e-6)[1]

    assert_close(mg.grad(last)(doubles(1)), -1 / math.e, 1e-5)


def test_an_op_with_no_forward_mode_still_has_a_gradient():
    negative = mg.custom_op(np.negative, lambda g, out, x: (mg.tensor(-g.numpy()),))
    with pytest.warns(UserWarning, match="cannot check the error of its derivatives"):
        slope = mg.grad(lambda y0: mg.odeint(lambda y, t: negative(y), y0, [0, 1])[1])(1.0)
    assert_close(slope, 1 / math.e, 1e-4)


@pytest.mark.slow
def test_the_memory_of_a_compiled_gradient_is_far_less_than_max_steps_states():
    need_a_compiler()
    y0 = mg.ones(5000)
    tracemalloc.start()
    slope = mg.jit(mg.grad(lambda rate: mg.odeint(decay, y0, [0, 1], rate)[1].mean()))(mg.tensor(1.0))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert_close(slope, -1 / math.e, 1e-4)
    assert peak < 50_000 * y0.size * 4 / 10


# Compiled, mapped and exported


@pytest.mark.slow
def test_each_example_of_a_batch_takes_its_own_steps(run):
    rates, ends = doubles([0.1, 1, 30]), doubles([3, -1, 0.2])

    def last(rate, end):
        # A small `max_steps` makes the solver split its steps into several legs.
        return mg.odeint(decay, doubles(1), mg.stack([0 * end, end / 2, end]), rate, rtol=1e-6, max_steps=50)[2]

    exact = mg.exp(-rates * ends)
    assert_close(run(mg.vmap(last))(rates, ends), exact, 1e-5)
    assert_close(run(mg.vmap(mg.grad(last)))(rates, ends), -ends * exact, 1e-5)
    assert_close(run(mg.grad(lambda rates: mg.vmap(last)(rates, ends).sum()))(rates), -ends * exact, 1e-5)
    assert_close(run(mg.vmap(last, (None, 0)))(rates[1], ends), mg.exp(-ends), 1e-5)


def test_a_compiled_solve_takes_new_numbers_without_running_its_python():
    solve = mg.jit(lambda rate, end, rtol: mg.odeint(decay, doubles(1), [0, end], rate, rtol=rtol)[1])
    for rate, end, rtol in [(1.0, 2.0, 1e-7), (3.0, -0.5, 1e-9), (0.5, 0.25, 1e-8)]:
        assert_close(solve(rate, end, rtol), math.exp(-rate * end), 1e-6)
    assert python_runs(solve) == 1


@pytest.mark.slow
@pytest.mark.parametrize("method", [*ADAPTIVE, "rk4"])
def test_a_solve_and_its_gradient_export_to_c(method, tmp_path):
    def last(y0):
        return mg.odeint(lambda y, t: y * y, y0, np.linspace(0, 1, 50), method=method)[-1]

    program = exported(mg.value_and_grad(last), (doubles(0.1),), tmp_path)
    (status, outputs), (failure, _) = program.run([(0.5,), (2.0,)])
    assert status == 0 and failure != 0
    assert_close(np.array(outputs), [1, 4], 1e-6)


# Failures


@pytest.mark.sampled(every=6)
@pytest.mark.parametrize("method", ["dopri5", "rk4", "rosenbrock"])
def test_a_blow_up_says_when(method, run):
    with pytest.raises(RuntimeError, match=r"t = (1|0\.9999).*blows up"):
        run(lambda y0: mg.odeint(lambda y, t: y * y, y0, np.linspace(0, 2, 30), method=method, rtol=1e-4))(1.0)


def test_a_slope_that_is_nan_from_the_start_raises():
    with pytest.raises(RuntimeError, match="t = 3,.*NaN"):
        mg.odeint(lambda y, t: mg.sqrt(y), -1.0, [3, 4])


@pytest.mark.slow
def test_a_stiff_equation_is_sent_to_rosenbrock_long_before_max_steps():
    f, calls = counting(robertson)
    with pytest.raises(RuntimeError, match="too stiff.*method='rosenbrock'"):
        mg.odeint(f, doubles([1, 0, 0]), [0, 1e5])
    assert len(calls) < 10_000


def test_running_out_of_steps_names_max_steps():
    with pytest.raises(RuntimeError, match="max_steps=3 steps.*Raise max_steps"):
        mg.odeint(forced, 1.0, [0, 100], max_steps=3)


@pytest.mark.sampled(every=2)
def test_times_that_turn_back_are_refused_even_where_failures_give_nan(run):
    solve = run(lambda ts: mg.odeint(lambda y, t: y * y, 1.0, ts))
    for ts in ([0, 2, 2, 1], [1, 0, 0, 3], [0, 1, math.nan, 2], [0, 1, 2, math.inf]):
        with pytest.raises(ValueError, match="either rise or fall.*Sort"), mg.nan_on_failure():
            solve(doubles(ts))


@pytest.mark.slow
@pytest.mark.parametrize("method", ["dopri5", "rk4"])
def test_a_failed_solve_in_a_batch_gives_nan_and_leaves_the_shared_gradient_alone(method):
    def loss(w, starts):
        def last(y0):
            return mg.odeint(lambda y, t: w @ (y * y), y0[None], np.linspace(0, 1, 50), method=method)[-1, 0]

        with mg.nan_on_failure():
            ends = mg.vmap(last)(starts)
        return mg.where(mg.isnan(ends), 0, ends).sum(), ends

    grad, ends = mg.jit(mg.grad(loss, has_aux=True))(doubles([[1]]), doubles([0.5, 2]))
    assert_close(ends, [1, math.nan], 1e-6)
    assert_close(grad, [[1]], 1e-6)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"method": "RK45"}, "'dopri5', 'rosenbrock' or 'rk4'"),
        ({"ts": 10}, r"pass \[0, 10\]"),
        ({"ts": []}, "at least one time"),
        ({"y0": mg.zeros(0)}, "no elements"),
        ({"y0": [1.0, 2.0], "f": lambda y, t: mg.stack(y)}, r"mg.tensor\(y0\)"),
        ({"f": lambda y, t: y[:1]}, r"shape \(1,\) where y0 has shape \(2,\)"),
        ({"f": None}, "takes a function"),
        ({"rtol": -1.0}, "rtol must be at least 0"),
        ({"atol": math.nan}, "atol must be at least 0"),
        ({"atol": np.ones(3)}, r"atol has shape \(3,\)"),
        ({"max_steps": 0}, "max_steps must be a whole number"),
    ],
)
def test_bad_arguments_are_named(change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mg.odeint(**{"f": decay, "y0": mg.ones(2), "ts": [0, 1]} | change)


def test_a_tolerance_that_float32_cannot_reach_warns():
    with pytest.warns(UserWarning, match="float64"):
        states = mg.odeint(decay, mg.tensor(1.0), [0, 1], rtol=1e-12)
    assert_same(states[0], np.float32(1))
    assert_close(states[1], 1 / math.e, 1e-6)
