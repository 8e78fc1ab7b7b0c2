"""`optim.LevenbergMarquardt` finds least-squares fits, eagerly and compiled, and resumes exactly."""

import math
import pickle

import numpy as np
import pytest

import minigrad as mg
from minigrad import nn, optim
from minigrad.optim import row_jacobians
from minigrad.transforms.closures import Replacing
from tests.helpers import ROOT, assert_close, assert_same, leaf, peer, python_runs


def small_net(width=8):
    return nn.Sequential(nn.Linear(1, width), nn.Tanh(), nn.Linear(width, 1)).astype("float64")


def sine_residuals(model, points=40):
    x = mg.linspace(-1, 1, points, dtype="float64")[:, None]
    return lambda: model(x) - mg.sin(3 * x)


@pytest.mark.parametrize("shape", [(12, 4), (4, 12)], ids=["tall", "wide"])
def test_a_linear_problem_takes_the_step_of_the_formula_from_the_smaller_system(shape, monkeypatch):
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=shape), rng.normal(size=shape[0])
    w = leaf(np.zeros(shape[1]))
    sizes, solve = set(), optim.levenberg_marquardt.solve
    monkeypatch.setattr(optim.levenberg_marquardt, "solve", lambda m, v: sizes.add(m.shape) or solve(m, v))
    loss = optim.LevenbergMarquardt([w], max_iter=1, damping=0.5).step(lambda: a @ w - b)
    curvatures = np.diag(a.T @ a)
    assert_close(w, np.linalg.solve(a.T @ a + 0.5 * np.diag(np.maximum(curvatures, curvatures.mean())), a.T @ b), 1e-10)
    assert_close(loss, (b**2).mean())
    assert sizes == {(4, 4)}


def test_a_noisy_curve_fit_agrees_with_scipy(run):
    t = np.linspace(0, 10, 200)

    def curve(t, *p):
        return p[0] * np.exp(-p[1] * t) + p[2] * np.exp(-(((t - p[3]) / p[4]) ** 2))

    measured = curve(t, 3, 0.5, 2, 5, 0.7) + 0.05 * np.random.default_rng(0).normal(size=200)
    start = [2, 1, 1, 4.5, 1]
    expected, _ = peer("scipy.optimize").curve_fit(curve, t, measured, start, xtol=1e-14, ftol=1e-14)
    p = leaf(start)
    opt = optim.LevenbergMarquardt([p], max_iter=50)
    run(lambda: opt.step(lambda: curve(t, *p) - measured))()
    assert_close(p, expected, 1e-6)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("float64", 1e-9)])
def test_parameters_in_very_different_units(dtype, tolerance, device):
    t = mg.linspace(0, 1e-8, 30, dtype=dtype, device=device)
    height, lifetime = leaf(5e3, dtype, device), leaf(5e-9, dtype, device)
    optim.LevenbergMarquardt([height, lifetime]).step(lambda: height * mg.exp(-t / lifetime) - 1e4 * mg.exp(-t / 2e-9))
    assert_close(mg.stack([height / 1e4, lifetime / 2e-9]), [1, 1], tolerance)


@pytest.mark.slow
def test_a_small_net_reaches_a_loss_of_1e_8_in_a_few_dozen_iterations(run):
    model = nn.Sequential(nn.Linear(1, 16), nn.Tanh(), nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 1)).astype("float64")
    residuals = sine_residuals(model, 200)
    opt = optim.LevenbergMarquardt(model, max_iter=20)
    step = run(lambda: opt.step(residuals))
    step(), step()
    assert (residuals() ** 2).mean() < 1e-8
    assert not hasattr(step, "__wrapped__") or python_runs(step) == 1


def test_residuals_may_be_a_tree_and_frozen_or_unused_parameters_stay():
    used, frozen, unused = leaf([0, 0]), mg.tensor(5.0), leaf(7)
    closure = mg.jit(lambda: {"data": used - frozen, "penalty": [used]})
    optim.LevenbergMarquardt([used, frozen, unused]).step(closure)
    assert_close(used, [2.5, 2.5], 1e-7)
    assert (frozen, unused) == (5, 7)


@pytest.mark.slow
def test_a_trial_at_which_the_closure_fails_is_only_ruled_out():
    a = leaf(4)  # the first full step would make `a` negative
    optim.LevenbergMarquardt([a], max_iter=40).step(lambda: mg.find_root(lambda x: x * x - a, 1.0) - 0.1)
    assert_close(a, 0.01, 1e-9)


@pytest.mark.slow
def test_it_fits_a_rate_through_odeint():
    rate, ts = leaf(2), np.linspace(0, 1, 5)
    opt = optim.LevenbergMarquardt([rate], max_iter=6)
    mg.jit(lambda: opt.step(lambda: mg.odeint(lambda y, t: -rate * y, 1.0, ts, rtol=1e-6) - np.exp(-ts / 2)))()
    assert_close(rate, 0.5, 1e-5)


def test_after_converging_it_still_follows_new_data():
    w = leaf(0, "float32")
    opt = optim.LevenbergMarquardt([w])
    for targets in ([1, 2], [1, 2], [1, 2], [5, 6]):
        opt.step(lambda: w - mg.tensor(targets))  # noqa: B023
        assert_close(w, sum(targets) / 2, 1e-3)


class Scaled(nn.Module):
    """A layer that is written with `@` and `*`, and that uses its weight twice."""

    def __init__(self):
        super().__init__()
        self.weight, self.scale = nn.Parameter(mg.random.normal((6, 6))), nn.Parameter(mg.ones(6))

    def forward(self, x):
        return mg.tanh(x @ self.weight) @ self.weight * self.scale


class Transposed(Scaled):
    def forward(self, x):
        return x @ self.weight.T * self.scale


@pytest.mark.parametrize(
    ("layers", "has_independent_rows"),
    [
        (lambda: [nn.Linear(6, 5), nn.Tanh(), nn.Linear(5, 1)], True),
        (lambda: [nn.Linear(6, 5, bias=False), nn.LayerNorm(5), nn.Linear(5, 3)], True),
        (lambda: [nn.Unflatten(1, (1, 2, 3)), nn.Conv2d(1, 6, 2, bias=False), nn.Flatten(), nn.Linear(12, 2)], True),
        (lambda: [Scaled()], True),
        (lambda: [Transposed()], False),
        (lambda: [nn.Linear(6, 6), nn.BatchNorm1d(6, affine=False), nn.Linear(6, 1)], False),
        (lambda: [nn.Linear(6, 6), nn.Softmax(0), nn.Linear(6, 1)], False),
    ],
)
def test_the_jacobian_by_rows_is_the_general_one_and_is_used_only_where_it_holds(
    layers, has_independent_rows, monkeypatch
):
    model, x = nn.Sequential(*layers()).astype("float64"), mg.random.normal((40, 6), dtype="float64")
    params = list(model.parameters())

    def residuals(values):
        with Replacing(dict(zip(params, values))):
            return model(x).reshape(-1)

    general_calls = []
    monkeypatch.setattr(row_jacobians, "jacobian", lambda *a, **k: general_calls.append(1) or mg.jacobian(*a, **k))
    with mg.no_grad():
        matrix, _ = row_jacobians.jacobian_matrix(residuals, params)
        blocks = mg.jacrev(residuals)(params)
    assert_close(matrix, mg.concatenate([block.reshape(len(block), -1) for block in blocks], axis=1), 1e-10)
    assert bool(general_calls) != has_independent_rows


def test_it_resumes_exactly_from_a_checkpoint_or_a_pickle(tmp_path):
    model, resumed = small_net(), small_net()
    opt, resumed_opt = optim.LevenbergMarquardt(model, max_iter=3), optim.LevenbergMarquardt(resumed, max_iter=3)
    opt.step(sine_residuals(model))
    mg.save_checkpoint(tmp_path / "run", model=model, optimizer=opt)
    mg.load_checkpoint(tmp_path / "run", model=resumed, optimizer=resumed_opt)
    copied, copied_opt = pickle.loads(pickle.dumps((model, opt)))
    assert opt.state_dict()["damping"] != opt.damping
    for each_model, each_opt in [(model, opt), (resumed, resumed_opt), (copied, copied_opt)]:
        each_opt.step(sine_residuals(each_model))
        assert_same(sine_residuals(each_model)(), sine_residuals(model)().numpy())


def test_a_saved_file_of_version_1_opens():
    w = leaf([0, 0])
    opt = optim.LevenbergMarquardt([w])
    mg.load_checkpoint(ROOT / "tests/formats/checkpoint-v1-levenberg-marquardt.safetensors", model=[w], optimizer=opt)
    assert w.tolist() == [1, 2] and opt.state_dict()["damping"] == 0.25


@pytest.mark.parametrize("damping", [None, 0.5, mg.ones(2), mg.tensor(-1.0), mg.tensor(math.nan)])
def test_a_damaged_state_or_another_optimizers_is_refused(damping):
    w = leaf(0)
    opt = optim.LevenbergMarquardt([w])
    state = optim.LBFGS([w]).state_dict() if damping is None else {"version": 1, "damping": damping}
    with pytest.raises(RuntimeError, match="LevenbergMarquardt"):
        opt.load_state_dict(state)
    assert opt.state_dict()["damping"] == opt.damping


def test_a_step_that_raises_says_why_and_changes_nothing():
    w, calls = leaf(0), []
    opt = optim.LevenbergMarquardt([w])

    def interrupted():
        calls.append(None)
        return mg.exp(w) - 9 if len(calls) < 8 else 1 / 0

    for closure, message in [
        (w - 1, "takes a function"),
        (lambda: 1.0, "residuals as tensors"),
        (lambda: None, "no residuals"),
        (lambda: mg.ones(2), "do not depend"),
        (lambda: w - math.nan, "the residuals are not all finite"),
        (lambda: mg.sqrt(w) - 1, "derivatives of the residuals are not all finite"),
        (lambda: ((w - 1) ** 2, ((w - 1) ** 2).backward()), "does not call backward"),
        (lambda view=w[None]: view - 1, "view of a parameter"),
        (interrupted, "division by zero"),
    ]:
        with pytest.raises(Exception, match=message):
            opt.step(closure)
        assert w == 0 and opt.state_dict()["damping"] == opt.damping
    with pytest.raises(optim.ConfigError, match="max_iter"):
        optim.LevenbergMarquardt([w], max_iter=0)
    with pytest.raises(optim.ConfigError, match="ensemble"):
        optim.LevenbergMarquardt(nn.Ensemble([small_net(), small_net()]))
