"""`step.for_each(loader)` gives the same results as a Python loop over the loader, bit for bit."""

import signal
import threading

import numpy as np
import pytest

import minigrad as mg
from minigrad import nn, optim
from minigrad.capture.cached_trace import CachedTrace
from minigrad.data import loader as loader_module
from minigrad.nn import functional as F
from tests.helpers import assert_same


class Training:
    """A small model with its optimizer and its loader. The row `bad_row`, if given, has an invalid label."""

    def __init__(self, lr=0.01, device="cpu", bad_row=None):
        mg.seed(0)
        rng = np.random.default_rng(0)
        labels = np.where(np.arange(43) == bad_row, 9, rng.integers(3, size=43))
        self.loader = mg.data.DataLoader(
            rng.normal(size=(43, 2)), labels, batch_size=5, shuffle=bad_row is None, device=device
        )
        self.model = nn.Sequential(nn.Linear(2, 4), nn.BatchNorm1d(4), nn.Dropout(0.2), nn.Linear(4, 3)).to(device)
        self.opt, self.lr = optim.AdamConfig().init(), lr

    @mg.jit
    def step(self, x, y, scale=1.0):
        loss = F.cross_entropy(self.model.train()(x), y)
        self.opt.step(self.lr, self.model, (scale * loss).backward())
        return {"loss": loss, "means": (x.mean(0), None)}

    def epoch_in_python(self, *args):
        return mg.tree.map(lambda *parts: mg.stack(parts), *(self.step(*batch, *args) for batch in self.loader))

    def outcome(self):
        position = [self.opt.step_count, *map(self.loader.state_dict().get, ("epoch", "key", "served"))]
        return self.model.state_dict(), position, mg.random.uniform(2)


@pytest.mark.parametrize("lr", [0.01, optim.schedules.exponential(0.1, 0.9)], ids=["constant", "schedule"])
@pytest.mark.sampled(every=4)
def test_for_each_equals_the_python_loop(lr, device, monkeypatch):
    monkeypatch.setattr(loader_module, "_STACK_BYTES", 400)  # three batches

    def outcome(epoch):
        training = Training(lr, device)
        training.model.eval()
        return [epoch(training), epoch(training), training.outcome()]

    ours = outcome(lambda training: training.step.for_each(training.loader, 2.0))
    assert ours[0]["loss"].shape == (9,)
    mg.tree.map(assert_same, ours, outcome(lambda training: training.epoch_in_python(2.0)))


@pytest.mark.slow
def test_python_takes_no_part_in_the_steps(monkeypatch):
    training = Training()
    monkeypatch.setattr(CachedTrace, "replay", None)
    assert len(training.step.for_each(training.loader)["loss"]) == training.opt.step_count == 9


@pytest.mark.parametrize("batches", [0, 4], ids=["between passes", "within one"])
@pytest.mark.slow
def test_a_run_resumes_bit_for_bit(batches, tmp_path):
    def files(training):
        return {"model": training.model, "optimizer": training.opt, "loader": training.loader}

    whole = Training(optim.schedules.exponential(0.1, 0.9))
    for _ in range(3):
        whole.step.for_each(whole.loader)
    expected, first = whole.outcome(), Training(whole.lr)
    first.step.for_each(first.loader)
    for _, batch in zip(range(batches), first.loader):
        first.step(*batch)
    mg.save_checkpoint(tmp_path / "run.safetensors", **files(first))
    second = Training(whole.lr)
    mg.load_checkpoint(tmp_path / "run.safetensors", **files(second))
    assert [len(second.step.for_each(second.loader)["loss"]) for _ in range(2)] == [9 - batches, 9]
    mg.tree.map(assert_same, second.outcome(), expected)


@pytest.mark.slow
def test_a_bad_batch_stops_for_each_where_the_loop_stops():
    def outcome(epoch):
        with pytest.raises(IndexError, match="9"):
            epoch(training := Training(bad_row=27))
        assert training.opt.step_count == 5
        return training.outcome()

    mg.tree.map(
        assert_same,
        outcome(lambda training: training.step.for_each(training.loader)),
        outcome(Training.epoch_in_python),
    )


@pytest.mark.slow
def test_ctrl_c_leaves_the_loader_at_the_steps_that_were_taken():
    count = mg.zeros((), "int64")

    @mg.jit
    def step(iterations):
        count.assign(count + 1 + mg.while_loop(lambda n: n != 0, lambda n: n - 1, iterations[0]))

    step(mg.tensor([0]))
    loader = mg.data.DataLoader(np.array([5, 1, 2, -1, 3]), batch_size=1)
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.3, signal.raise_signal, [signal.SIGINT]).start()
        step.for_each(loader)
    assert count.item() - 1 == loader.state_dict()["served"] == 3


def test_any_iterable_of_tuples_will_do_and_a_subclass_keeps_its_own_iter():
    class Doubled(mg.data.DataLoader):
        def __iter__(self):
            return ((2 * x,) for (x,) in super().__iter__())

    total = mg.jit(lambda x: (x.sum(), len(x)))
    assert [x.tolist() for x in total.for_each(Doubled(np.arange(4), batch_size=2))] == [[2, 10], [2, 2]]
    assert total.for_each((mg.tensor([n, n]),) for n in range(3))[0].tolist() == [0, 2, 4]
    assert total.for_each([]).shape == (0,)
    with pytest.raises(TypeError, match="a batch is a tuple"):
        total.for_each([mg.ones(2)])
    with pytest.raises(mg.ShapeError, match="drop_last"):
        mg.jit(mg.negative).for_each(mg.data.DataLoader(np.arange(3), batch_size=2))


def test_a_step_may_pause_for_numpy_and_return_what_is_no_tensor():
    double, model = mg.custom_op(lambda x: 2 * x, None), nn.Identity()
    step = mg.jit(lambda x: (model, double(x).sum(), mg.linalg.det(x[:, None] * mg.ones(2))))
    same, totals, dets = step.for_each(mg.data.DataLoader(np.arange(6.0), batch_size=2))
    assert same is model and totals.tolist() == [2, 10, 18] and dets.tolist() == [0, 0, 0]
