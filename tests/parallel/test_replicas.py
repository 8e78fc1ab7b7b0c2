"""`Replicas` trains as one device would, follows every change to the model, and explains a bad call."""

import threading
import types

import numpy as np
import pytest

import minigrad as mg
from minigrad import nn, optim, parallel
from minigrad.nn import functional as F
from tests.helpers import assert_close, assert_same, python, python_runs
from tests.parallel.problem import CONFIGS, LR, STEPS, X, Y, gradients, new_model, on_one_device, weights

TWO, THREE = ["cpu:0", "cpu:1"], ["cpu:2", "cpu:0", "cpu:1"]


def forward(replica, x):
    return replica(x)


def gradient_of(grads, param):
    return mg.GradAdaptor(grads).remove(param)[0]


@pytest.mark.parametrize("rule", CONFIGS)
def test_micro_batches_reach_the_full_batchs_weights(rule):
    model, opt, accumulator = new_model(), CONFIGS[rule].init(), optim.GradientsAccumulator()
    for _ in range(STEPS):
        for x, y in zip(np.split(X, [1, 8]), np.split(Y, [1, 8])):
            accumulator.accumulate(model, gradients(model, x, y)[1], weight=len(x))
        opt.step(LR, model, accumulator.grads())
    assert_close(weights(model), on_one_device(rule), 1e-10)


@pytest.mark.parametrize("rule", CONFIGS)
@pytest.mark.parametrize("devices", [TWO, THREE], ids=len)
@pytest.mark.sampled(every=5)
def test_uneven_shards_reach_the_full_batchs_weights(rule, devices, run):
    model, opt, function = new_model(), CONFIGS[rule].init(), run(gradients)
    replicas = parallel.Replicas(model, devices)
    for _ in range(STEPS):
        opt.step(LR, model, replicas.run(function, X, Y)[1])
    assert_close(weights(model), on_one_device(rule), 1e-10)


@pytest.mark.parametrize("check", [False, True])
def test_a_whole_parallel_step_compiles(check):
    model, opt = new_model(), CONFIGS["AdamW"].init()
    replicas = parallel.Replicas(model, TWO)

    @mg.jit(check=check)
    def step(x, y, lr):
        opt.step(lr, model, replicas.run(gradients, x, y)[1])

    for _ in range(STEPS):
        step(X, Y, LR)
    assert_close(weights(model), on_one_device("AdamW"), 1e-10)


def test_layers_on_different_devices_train(run):
    model, opt = new_model(), CONFIGS["AdamW"].init()
    model[2].to("cpu:1")

    @run
    def step(x, y):
        opt.step(LR, model, F.mse_loss(model[2](model[0](x).tanh().to("cpu:1")), y).backward())

    for _ in range(STEPS):
        step(mg.tensor(X), mg.tensor(Y, device="cpu:1"))
    assert_close(weights(model), on_one_device("AdamW"), 1e-10)


def test_a_transform_works_inside_and_is_refused_outside():
    model = nn.Linear(1, 1, bias=False)
    replicas, x = parallel.Replicas(model, TWO), mg.tensor([[1.0], [2.0], [9.0]])
    assert_close(gradient_of(replicas.run(mg.grad(lambda m, x: m(x).mean()), x), model.weight), [[4]], 1e-6)
    with pytest.raises(mg.TapeError, match="Put it inside"):
        mg.grad(lambda m: replicas.run(forward, x).mean())(model)


def test_results_are_joined_by_kind():
    def function(replica, batch, nothing, scale):
        x = batch["x"]
        return {
            "rows": x * scale,
            "mean": x.mean(),
            "count": (x > 1).sum(),
            "plain": [len(x), x.mean().item(), nothing],
        }

    x = mg.tensor([1.0, 2, 3, 4, 10], "float64", device="cpu:1")
    out = parallel.Replicas(new_model(), THREE).run(function, {"x": x}, None, scale=mg.tensor(2.0))
    assert (out["rows"].tolist(), out["rows"].device, out["count"].item()) == ([2, 4, 6, 8, 20], "cpu:1", 4)
    assert (out["mean"].item(), out["plain"]) == (pytest.approx(4), [5, pytest.approx(4), None])


def test_devices_without_rows_sit_the_step_out():
    model = new_model()
    loss, grads = parallel.Replicas(model, THREE).run(gradients, X[:2], Y[:2])
    assert ([device for _, device in grads.shards], grads.weights) == (["cpu:2", "cpu:0"], (1, 1))
    assert_close(loss, ((model(X[:2]).numpy() - Y[:2]) ** 2).mean())


def test_a_parameter_that_some_replicas_skip_counts_as_zero_there():
    model = nn.ModuleList([nn.Linear(1, 1, bias=False) for _ in range(3)])
    x = mg.tensor([[1.0], [2.0], [9.0]])
    grads = parallel.Replicas(model, TWO).run(lambda m, x: m[int(x.max() > 5)](x).mean().backward(), x)
    assert_close(gradient_of(grads, model[0].weight), [[(1 + 2) / 3]], 1e-6)
    assert_close(gradient_of(grads, model[1].weight), [[9 / 3]], 1e-6)
    assert mg.GradAdaptor(grads).remove(model[2].weight) is None


def test_replicas_run_at_the_same_time_in_the_callers_grad_mode():
    meeting, replicas = threading.Barrier(3, timeout=20), parallel.Replicas(new_model(), THREE)

    def on_the_tape(replica, x):
        meeting.wait()
        return replica(x).requires_grad

    assert replicas.run(on_the_tape, X) == 3
    with mg.no_grad():
        assert replicas.run(on_the_tape, X) == 0


def masks(seed, first, compile=lambda function: function):
    """Return the dropout masks of two steps, in which the replica on `first` always draws before the other."""
    mg.seed(seed)
    replicas, drop, found = parallel.Replicas(nn.Dropout(0.5), TWO), compile(forward), []

    def in_order(replica, x, drawn):
        assert x.device == first or drawn.wait(20)
        out = drop(replica, x)
        drawn.set()
        return out

    for _ in range(2):
        found += replicas.run(in_order, mg.ones((2, 64)), drawn=threading.Event()).tolist()
    return found


def test_dropout_differs_by_replica_and_step_but_not_by_timing(run):
    found = masks(0, "cpu:0")
    assert len(set(map(tuple, found))) == 4
    assert found == masks(0, "cpu:1", run) != masks(1, "cpu:0")


def test_a_run_that_draws_nothing_leaves_the_generator_alone():
    replicas = parallel.Replicas(new_model(), TWO)
    mg.seed(3)
    replicas.run(gradients, X, Y)
    after = mg.random.normal(3)
    mg.seed(3)
    assert_same(after, mg.random.normal(3))


def test_a_checkpoint_brings_back_the_replicas_dropout(tmp_path):
    replicas, x = parallel.Replicas(nn.Dropout(0.5), TWO), mg.ones((2, 64))
    replicas.run(forward, x)
    mg.save_checkpoint(tmp_path / "run")
    expected = replicas.run(forward, x)
    mg.load_checkpoint(tmp_path / "run")
    assert_same(parallel.Replicas(nn.Dropout(0.5), TWO).run(forward, x), expected)


def test_a_failing_replica_is_named_and_changes_nothing():
    model = nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(0.5))
    replicas = parallel.Replicas(model, TWO)
    mg.seed(1)
    expected = parallel.Replicas(model.fork("cpu"), TWO).run(forward, X)
    mg.seed(1)
    with pytest.raises(IndexError, match="replica on 'cpu:1', given rows 6:11"):
        replicas.run(lambda m, x, y: F.cross_entropy(m(x), y), X, np.array([0] * 10 + [7]))
    assert (model[0].running_mean.tolist(), model[0].num_batches_tracked.item()) == ([0] * 4, 0)
    assert_same(replicas.run(forward, X), expected)
    assert model[0].num_batches_tracked.item() == 1


def test_batch_norm_keeps_the_weighted_mean_of_the_shards_statistics(run):
    model = nn.BatchNorm1d(1, momentum=0.5, dtype="float64")
    model.register_buffer("constant", np.append(np.linspace(0.1, 0.9, 50), -np.inf))
    out = parallel.Replicas(model, TWO).run(run(forward), np.array([[1.0], [2], [3], [10], [14]]))
    assert_close(out[3:], [[-1], [1]], 1e-5)
    assert_close(model.running_mean, [0.5 * 6])
    assert_close(model.running_var, [0.5 + 0.5 * (3 * 1 + 2 * 8) / 5])
    assert_same(model.constant, np.append(np.linspace(0.1, 0.9, 50), -np.inf))


def test_a_buffer_that_forward_rebinds_stays_in_step():
    class Total(nn.Module):
        def forward(self, x):
            self.total = self.total + x.mean()

    model = Total()
    model.register_buffer("total", 0.0)
    replicas = parallel.Replicas(model, TWO)
    replicas.run(forward, mg.tensor([1.0, 3.0]))
    model.total.assign(model.total + 100)
    replicas.run(forward, mg.tensor([1.0, 3.0]))
    assert model.total.item() == 104


class Configurable(nn.Module):
    def __init__(self):
        self.layers, self.drop = [nn.Linear(4, 2)], nn.Dropout(1.0)
        self.gain, self.settings, self.table = 1.0, types.SimpleNamespace(shift=0.0), mg.zeros(2)

    def forward(self, x):
        out = self.layers[0](x)
        return (out + self.drop(out)) * self.gain + self.settings.shift + self.table.to(x.device)


@pytest.mark.parametrize("compiled", ["nothing", "replica", "everything"])
@pytest.mark.sampled(every=3)
def test_replicas_follow_every_change_to_the_model(compiled):
    model, x = Configurable(), mg.tensor(X, "float32")
    replicas, inner = parallel.Replicas(model, TWO), mg.jit(forward) if compiled == "replica" else forward

    def both(x):
        return replicas.run(inner, x)

    function = mg.jit(both) if compiled == "everything" else both
    changes = [
        lambda: None,
        model.eval,
        lambda: model.load_state_dict(Configurable().state_dict()),
        lambda: model.table.assign(5),
        lambda: setattr(model, "gain", 3.0),
        lambda: setattr(model.settings, "shift", 1.0),
        lambda: model.layers.__setitem__(0, nn.Linear(4, 2)),
        lambda: model.register_forward_hook(lambda module, args, out: -out),
        model.freeze,
        model.unfreeze,
        model.train,
        lambda: model.astype("float64"),
    ]
    for change in changes:
        change()
        for _ in range(2):
            got, expected = function(x), model(x)
            assert (got.dtype, got.requires_grad) == (expected.dtype, expected.requires_grad)
            assert_close(got, expected, 1e-5)


def test_switching_modes_keeps_the_compiled_traces():
    model = nn.Dropout(0.5)
    replicas, function = parallel.Replicas(model, TWO), mg.jit(lambda m, x: m(x))
    for training in [True, False] * 3:
        model.train(training)
        replicas.run(function, X)
    assert python_runs(function) == 4  # two devices in two modes


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((gradients, X, Y[:3]), mg.ShapeError, r"\[11, 3\]"),
        ((gradients, X[:0], Y[:0]), mg.ShapeError, "no rows"),
        ((forward,), mg.ShapeError, "no rows"),
        ((forward, X, 0.1), TypeError, "single float.*by keyword"),
        ((X, Y), TypeError, "takes a function"),
        ((forward, mg.tensor(X, requires_grad=True) * 2), mg.TapeError, "detach"),
        ((lambda m, x: m(x).sum(axis=0), X), mg.ShapeError, "one row for each example"),
        ((lambda m, x: "done", X), TypeError, "Cannot join"),
        ((lambda m, x: [1] * len(x), X), TypeError, "nested in different ways"),
        ((lambda m, x: optim.SGD(m, 0.1).step(m(x).sum().backward()), X), RuntimeError, "step the model after"),
    ],
)
def test_a_bad_call_says_what_to_do(arguments, error, message):
    with pytest.raises(error, match=message):
        parallel.Replicas(new_model(), TWO).run(*arguments)


@pytest.mark.parametrize("devices", [[], ["cpu", "cpu:0"], "cpu:1", 2])
def test_devices_must_be_a_list_without_repeats(devices):
    with pytest.raises(mg.DeviceError, match="list of different devices"):
        parallel.Replicas(new_model(), devices)


@pytest.mark.slow
def test_the_example_learns_on_three_devices():
    done = python("-W", "error", "examples/multi_device.py", "--epochs=3", "--no-jit", "--devices", *THREE)
    assert float(done.stdout.split()[-1].rstrip("%")) > 85
    assert "100%|" in done.stderr


def test_a_jitted_draw_uses_the_stream_of_the_replica_that_calls_it():
    def draws(noise):
        mg.seed(0)
        replicas = mg.parallel.Replicas(nn.Linear(1, 1), [f"cpu:{i}" for i in range(8)])
        return [replicas.run(lambda replica, x: noise().to(x.device), mg.ones(8)).tolist() for _ in range(2)]

    def noise():
        return mg.random.normal(1)

    assert draws(mg.jit(noise)) == draws(noise)  # with no warning about eight traces
