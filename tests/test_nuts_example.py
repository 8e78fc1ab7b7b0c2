"""The NUTS example draws from the right distribution."""

import runpy
import sys

import numpy as np
import pytest

import minigrad as mg
from minigrad.distributions import MultivariateNormal
from tests.helpers import ROOT, need_a_compiler

pytestmark = pytest.mark.slow


@pytest.fixture
def nuts(tmp_path, monkeypatch):
    """Run the example, and return its variables."""
    need_a_compiler()
    pytest.importorskip("matplotlib")
    monkeypatch.setattr(sys, "argv", ["nuts.py", "--points=8", "--draws=2000", f"--out={tmp_path / 'nuts.png'}"])
    try:
        yield runpy.run_path(str(ROOT / "examples/nuts.py"), run_name="__main__")
    finally:
        mg.set_default_dtype("float32")


def moments_by_quadrature(times, measured):
    """Return the posterior's mean and standard deviation for each parameter's logarithm, from a sum over a grid."""
    axis = np.linspace(-5, 4, 46)
    logs = np.stack(np.meshgrid(axis, axis, axis, indexing="ij"), -1).reshape(-1, 3)
    height, length, noise = np.exp(logs).T[..., None, None]
    covariance = height**2 * np.exp(-(((times[:, None] - times) / length) ** 2) / 2) + noise**2 * np.eye(len(times))
    squares = np.linalg.solve(covariance, measured) @ measured + (logs**2).sum(1)
    weights = np.exp(-(squares + np.linalg.slogdet(covariance)[1]) / 2)
    mean = np.average(logs, 0, weights)
    return mean, np.average((logs - mean) ** 2, 0, weights) ** 0.5


def test_the_draws_have_the_moments_that_maths_gives(nuts, tmp_path):
    mean, spread = moments_by_quadrature(nuts["times"].numpy(), nuts["measured"].numpy())
    draws = nuts["pooled"].numpy()
    assert (abs(draws.mean(0) - mean) < 0.08 * spread).all()
    np.testing.assert_allclose(draws.std(0), spread, rtol=0.06)
    positions = nuts["result"].positions
    assert (nuts["r_hat"](positions) < 1.01).all()
    assert (nuts["r_hat"](positions + mg.arange(4)[:, None, None]) > 1.2).all()
    assert (tmp_path / "nuts.png").read_bytes().startswith(b"\x89PNG")

    # The correlation of one observation, under a flat prior. Beyond -1 and 1, the covariance matrix is not valid, and
    # every chain runs into those walls.
    def log_density(position):
        correlation = position[0]
        return MultivariateNormal([0, 0], mg.array([[1, correlation], [correlation, 1]])).log_prob([0.9, 0.4])

    result = nuts["sample"](log_density, mg.zeros((4, 1)), 5000)
    grid = np.linspace(-1, 1, 2001)[1:-1]
    weights = np.exp(-(0.81 + 0.16 - 0.72 * grid) / (2 * (1 - grid**2))) / np.sqrt(1 - grid**2)
    assert result.has_diverged.any() and (abs(result.positions) < 1).all()
    assert result.positions.mean().item() == pytest.approx(np.average(grid, weights=weights), abs=0.03)
    assert result.positions.square().mean().item() == pytest.approx(np.average(grid**2, weights=weights), abs=0.02)
