"""One trace has to stand for every call of a file, so whatever could change between calls is refused."""

import itertools
import time

import numpy as np
import pytest

import minigrad as mg
from minigrad import nn, optim
from minigrad.exporters.traces import FunctionToExport
from tests.exporters.programs import exported
from tests.helpers import assert_close

X = mg.tensor([[1.0, 2.0]])


def counting():
    seen = {"calls": 0}

    def f(x):
        seen["calls"] += 1
        return x * seen["calls"]

    return f, lambda: seen == {"calls": 0}


def logging():
    losses = []
    return lambda x: losses.append(x.sum()), lambda: losses == []


def toggling():
    is_on = False

    def f(x):
        nonlocal is_on
        is_on = not is_on
        return x * is_on

    return f, lambda: not is_on


def first_time_only():
    is_first = True

    def f(x):
        nonlocal is_first
        scale, is_first = 2 if is_first else 3, False
        return x * scale

    return f, lambda: is_first


def remembering():
    layer = nn.Linear(2, 2)
    layer.last = None

    def f(x):
        layer.last = layer(x if layer.last is None else layer.last)
        return layer.last

    return f, lambda: layer.last is None


def switching_weights():
    first, later = mg.ones(2), mg.zeros(2)
    held = {"weight": first}

    def f(x):
        weight, held["weight"] = held["weight"], later
        return x * weight

    return f, lambda: held["weight"] is first


def scheduled(in_a_loop=False):
    layer, opt, schedule = nn.Linear(2, 1), optim.AdamConfig().init(), optim.schedules.cosine(0.1, 10)

    def step(x):
        opt.step(schedule, layer, layer(x).sum().backward())
        return x

    return (lambda x: mg.fori_loop(0, 2, lambda i, x: step(x), x)) if in_a_loop else step, lambda: not opt.step_count


def stateless(f):
    return lambda: (f, lambda: X.tolist() == [[1, 2]])


def iterating():
    numbers = itertools.count()
    return lambda x: x * next(numbers), lambda: True


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (counting, "changes seen"),
        (logging, "changes a list"),
        (toggling, "changes is_on"),
        (first_time_only, "changes is_first"),
        (remembering, "changes .*layer"),
        (switching_weights, "changes held"),
        (iterating, "numbers"),
        (scheduled, "a schedule"),
        (lambda: scheduled(in_a_loop=True), "a schedule"),
        (stateless(lambda x: x * time.time()), "time"),
        (stateless(lambda x: x + np.random.rand()), "random"),
        (stateless(lambda x: x if x.sum() > 0 else -x), "mg.export cannot trace"),
        (stateless(lambda x: x[x > 1]), "mg.export cannot trace"),
        (stateless(lambda x: x.assign(x + 1)), "changes its argument 'x'"),
    ],
)
def test_what_a_file_cannot_follow_is_refused_with_the_line_and_changes_nothing(make, words, tmp_path):
    f, is_unchanged = make()
    with pytest.raises(mg.JitError, match=rf"test_traces.py:\d+: .*{words}"):
        mg.export(f, (X,), tmp_path / "model.c")
    assert is_unchanged()
    assert list(tmp_path.iterdir()) == []


def test_numbers_are_inputs_unless_they_are_static():
    def f(x, scale, count, kind="sum"):
        return sum(x * scale for _ in range(count))

    with pytest.raises(mg.JitError, match="functools.partial"):
        FunctionToExport(f, (X, 0.5, 3)).trace()
    traced = FunctionToExport(mg.jit(f, static_argnames="count"), (X, 0.5, 3, "sum")).trace()
    assert [(name, var.dtype) for var, name in traced.inputs.items()] == [("x", "float32"), ("scale", "float64")]
    (out,) = traced.graph.run([X.numpy(), np.array(2.0)])
    assert (out.tolist(), out.dtype) == ([[6, 12]], "float32")


def test_a_cache_that_is_filled_once_is_followed():
    masks = {}

    def f(x):
        if x.shape not in masks:
            masks[x.shape] = np.tri(*x.shape, dtype="float32")
        return x * masks[x.shape]

    assert FunctionToExport(f, (X,)).trace().graph.run([X.numpy()])[0].tolist() == [[1, 0]]


def test_a_tensor_that_is_passed_twice_is_two_inputs_and_rows_repeat():
    traced = FunctionToExport(lambda a, b: a - b, (X, X)).trace(batch=3)
    assert traced.graph.run([np.full((3, 2), 5, "f"), np.ones((3, 2), "f")])[0].tolist() == [[4, 4]] * 3


def test_a_jitted_method_that_switches_modes_and_its_state_by_name():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = nn.Sequential(nn.Linear(2, 2), nn.Dropout())

        @mg.jit
        def predict(self, x):
            return self.eval().body(x)

    traced = FunctionToExport((net := Net()).predict, (X,)).trace()
    assert ([var.name for var in traced.state], traced.graph.updates) == (["body.0.weight", "body.0.bias"], {})
    assert net.training


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ((X, (X,), "a.c"), TypeError, "module or a function"),
        ((mg.sin, X, "a.c"), TypeError, r"write \(x,\)"),
        ((mg.sin, (X,), None), TypeError, "file name"),
        ((mg.sin, (X,), "a.h"), ValueError, "must end in .c or .onnx"),
        ((mg.sin, (X,), "nowhere/a.c"), FileNotFoundError, "no folder"),
        ((nn.Linear(3, 1), (X,), "a.c"), mg.ShapeError, "Linear"),
    ],
)
def test_bad_arguments(arguments, error, words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(error, match=words):
        mg.export(*arguments)
    assert list(tmp_path.iterdir()) == []


def test_a_training_step_on_a_gpu_exports_to_c_and_follows_the_python_one(gpu, tmp_path):
    model = nn.Sequential(nn.Linear(2, 5), nn.BatchNorm1d(5), nn.Dropout(), nn.Linear(5, 2)).to(gpu)
    opt, x = optim.AdamConfig(epsilon=1e-3).init(), mg.random.normal((3, 4, 2), device=gpu)

    def epoch(x, lr):
        def iteration(_, batch):
            loss = nn.functional.cross_entropy(model(batch), [0, 1, 1, 0])
            opt.step(lr, model, loss.backward())
            return None, loss.to("cpu")

        return mg.scan(iteration, None, x)[1]

    calls = exported(epoch, (x, 0.1), tmp_path).run([(x, 0.1), (x, 0.05)])
    for (status, (losses,)), lr in zip(calls, (0.1, 0.05)):
        assert status == 0
        assert_close(losses, epoch(x, lr), 1e-4)
