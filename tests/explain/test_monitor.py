"""`mg.explain.Monitor` and its plots."""

import math
import sys

import pytest

import minigrad as mg
from minigrad import nn, optim
from minigrad.explain import Monitor


def training(name="layer"):
    """loss = (2 w)^2 / 2 from w = 1, at a rate that halves w at each step."""
    model, opt = nn.Sequential({name: nn.Linear(1, 1, bias=False)}), optim.SGDConfig().init()
    model[0].weight.assign(1)

    def step(x):
        print("ran")
        loss = model(x).square().sum() / 2
        opt.step(0.125, model, loss.backward())
        return loss

    return model, step


def record(model, step, steps=5, every=2):
    monitor = Monitor(model, every)
    for _ in range(steps):
        with monitor.step():
            loss = step(mg.full((1, 1), 2.0))
        monitor.log(train=loss)
    return monitor


def test_the_curves_are_those_of_the_maths(run):
    model, step = training()
    monitor = record(model, run(step))
    assert monitor.losses == {"train": {t: 2 * 0.25**t for t in range(5)}}
    assert monitor.activations == monitor.gradients == {"layer": {t: 2 * 0.5**t for t in (0, 2, 4)}}
    assert monitor.updates == {"layer.weight": {0: 0.5, 2: 0.5, 4: 0.5}}
    assert "layer.weight" in str(monitor)


def test_a_jitted_step_is_not_traced_again(capsys):
    model, step = training()
    step = mg.jit(step)
    step(mg.ones((1, 1)))
    capsys.readouterr()
    record(model, step, steps=12, every=4)
    assert capsys.readouterr().out == "ran\n" * 3


def test_it_nests_with_detect_anomaly():
    model, step = training()
    with pytest.raises(mg.AnomalyError), mg.detect_anomaly(), Monitor(model).step():
        step(mg.full((1, 1), math.nan))
    monitor = Monitor(model)
    with monitor.step(), mg.detect_anomaly():
        step(mg.full((1, 1), 2.0))
    assert monitor.gradients == {"layer": {0: 2.0}}


def test_log_works_without_steps():
    monitor = Monitor(nn.ReLU())
    for loss in (3.0, -1.0):
        monitor.log(loss=loss)
    assert monitor.losses == {"loss": {0: 3, 1: -1}}
    (axes,) = monitor.plot().axes
    assert axes.get_yscale() == "linear"


@pytest.mark.slow
def test_the_plot_has_four_panels_and_any_name_stays_text(tmp_path):
    name = r"_$\nonsense$"
    figure = record(*training(name)[:2]).plot(tmp_path / "curves.png")
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")
    assert [list(axes.lines[0].get_ydata())[:2] for axes in figure.axes] == [[2, 0.5], [2, 0.5], [2, 0.5], [0.5, 0.5]]
    assert "nonsense" in figure.axes[1].get_legend().get_texts()[0].get_text()


def test_without_matplotlib_a_notebook_gets_a_table(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    monitor = record(*training("<b>")[:2])
    assert "&lt;b&gt;" in monitor._repr_html_()
    with pytest.raises(ImportError, match="pip install matplotlib"):
        monitor.plot()


def test_errors():
    monitor = Monitor(nn.ReLU())
    with pytest.raises(ValueError, match="nothing to plot"):
        monitor.plot()
    with pytest.raises(ValueError, match="at least 1"):
        Monitor(nn.ReLU(), every=0)
    with pytest.raises(mg.ShapeError, match="one number for 'loss'"):
        monitor.log(loss=mg.ones(2))
    with pytest.raises(mg.JitError, match="log it outside"):
        mg.jit(lambda x: monitor.log(loss=x))(mg.ones(()))
