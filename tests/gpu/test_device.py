"""What is special about a GPU. These run on the mock, or with `--device cuda` on the real thing."""

import types

import numpy as np
import pytest

import minigrad as mg
from minigrad import nn, optim, random
from minigrad.nn import functional as F
from tests.helpers import assert_close, assert_same, leaf, python


def net(dtype="float64"):
    mg.seed(0)
    return nn.Sequential(nn.Linear(6, 9), nn.BatchNorm1d(9), nn.Tanh(), nn.Dropout(0.2), nn.Linear(9, 3)).astype(dtype)


def trainer(run, model, opt):
    @run
    def step(x, y):
        loss = F.cross_entropy(model(x), y)
        opt.step(optim.schedules.exponential(0.1, 0.9), model, loss.backward())
        return loss

    return step


X, Y = np.random.default_rng(0).normal(size=(8, 6)), np.arange(8) % 3


def test_importing_minigrad_does_not_import_cupy():
    python("-c", "import sys, minigrad as mg; mg.jit(mg.sin)(mg.ones(1)); assert 'cupy' not in sys.modules")


def test_devices_lists_the_cpu_and_then_the_gpus(gpu):
    found = mg.devices()
    assert found[0] == "cpu" and mg.Device(gpu) in found
    with pytest.raises(ValueError, match=f"no such GPU.*'{found[-1]}'"):
        mg.ones(1, device=f"cuda:{len(found) - 1}")


def test_tensors_move_and_never_mix(gpu):
    x = leaf([1, 2], device=gpu)
    assert (x.device, x.to("cpu").device, (x * np.ones(2)).device) == (mg.Device(gpu), "cpu", mg.Device(gpu))
    assert f"device='{mg.Device(gpu)}'" in repr(x)
    with pytest.raises(ValueError, match=r"\.to\("):
        x + mg.ones(2)
    assert_same(mg.tensor(x._data), [1.0, 2.0])  # a CuPy array is copied, where it is
    assert mg.tensor(x._data).device == x.device and (x + x._data).tolist() == [2, 4]


def test_another_librarys_array_stays_on_its_gpu(gpu):
    held = mg.tensor([1.0, 2.0], device=gpu)
    x = mg.tensor(types.SimpleNamespace(__cuda_array_interface__=held._data.__cuda_array_interface__))
    held.assign(0)
    assert x.device == gpu and x.tolist() == [1, 2]


def test_shifts_sorts_and_casts_give_what_they_give_on_the_cpu(run, gpu):
    def work(x, keys):
        x[1:] = x[:-1]
        return mg.argsort(keys), x.astype("uint8"), x.astype("uint64")

    x, keys = mg.tensor([-1.5, -3, 200, 9], device=gpu), np.array([1, -np.nan, 0.0, -0.0, np.nan, -np.inf])
    order, narrow, wide = run(work)(x, mg.tensor(keys, device=gpu))
    assert x.tolist() == [-1.5, -1.5, -3, 200] and order.tolist() == [5, 2, 3, 0, 1, 4]
    assert narrow.tolist() == [255, 255, 253, 200] and wide.tolist() == [2**64 - 1, 2**64 - 1, 2**64 - 3, 200]


def test_a_plain_array_finds_the_model_through_a_layer_with_no_weights(run, gpu):
    model = nn.Sequential(nn.Flatten(), nn.Linear(4, 1)).to(gpu)
    assert run(model)(np.ones((3, 2, 2))).device == gpu


def test_draws_have_the_bits_that_they_have_on_the_cpu(run, gpu):
    def draws(device):
        floats = [random.normal((3, 99), device=device), random.uniform(7, dtype="float64", device=device)]
        return *floats, random.integers(0, 9, 20, device=device), random.permutation(9, device=device)

    mg.seed(1)
    expected = [*draws("cpu"), *draws("cpu")]
    mg.seed(1)
    draws = run(draws)
    for got, same in zip([*draws(gpu), *draws(gpu)], expected, strict=True):
        assert got.device == gpu
        assert_same(got, same)


def test_the_last_of_repeated_indices_wins_and_integers_add_up(run, gpu):
    def change(x, rows):
        y = x.detach()
        y[rows] = mg.arange(8, device=gpu).reshape(4, 2)
        return y, x.at[rows, 0].set([5, 6, 7, 8]), x.at[rows].add(-1), x @ x.T

    results = run(change)(mg.ones((3, 2), "int64", gpu), mg.tensor([2, 0, -1, 2], device=gpu))
    expected = [[[2, 3], [1, 1], [6, 7]], [[6, 1], [1, 1], [8, 1]], [[0, 0], [1, 1], [-2, -2]], [[2] * 3] * 3]
    assert [result.tolist() for result in results] == expected


def test_division_rounds_as_in_python(run, gpu):
    a, b = np.meshgrid([1, -1, 5.5, 0, 1e20, np.inf], [0.1, -0.1, 3, 0, np.inf, -np.inf])
    got = run(lambda a, b: (a // b, a % b))(mg.tensor(a, device=gpu), mg.tensor(b, device=gpu))
    with np.errstate(all="ignore"):
        assert_same(got[0], a // b), assert_same(got[1], a % b)


def test_a_broadcast_view_is_read_only_and_a_singular_matrix_raises(run, gpu):
    with pytest.raises(ValueError, match="read-only"):
        run(lambda x: mg.broadcast_to(x, (2, 2)).assign(0))(mg.ones(2, device=gpu))
    with pytest.raises(np.linalg.LinAlgError):
        run(mg.linalg.inv)(mg.ones((2, 2), device=gpu))


def test_a_bad_label_raises_and_changes_nothing(gpu):
    model, opt = net().to(gpu), optim.AdamWConfig().init()
    step = trainer(mg.jit, model, opt)
    step(X, Y)
    before, draw = model.state_dict(), random.generator.item()
    with pytest.raises(IndexError, match="label 7"):
        step(X, np.where(Y == 1, 7, Y))
    assert (opt.step_count, random.generator.item()) == (1, draw)
    for path, value in model.state_dict().items():
        assert_same(value, before[path])
    step(X, Y)
    assert opt.step_count == 2


@pytest.mark.sampled(every=2)
def test_a_checkpoint_moves_between_devices_and_so_does_optimizer_state(run, gpu, tmp_path):
    straight, opt = net(), optim.RMSPropConfig().init()
    expected = [trainer(lambda f: f, straight, opt)(X, Y) for _ in range(6)]

    model, opt = net().to(gpu), optim.RMSPropConfig().init()
    step = trainer(run, model, opt)
    losses = [step(X, Y), step(X, Y)]
    mg.save_checkpoint(tmp_path / "run", model=model, optimizer=opt)
    model, opt = net(), optim.RMSPropConfig().init()
    mg.load_checkpoint(tmp_path / "run", model=model, optimizer=opt)
    step = trainer(run, model, opt)
    losses.append(step(X, Y))
    mg.save_checkpoint(tmp_path / "run", model=model, optimizer=opt)
    model.to(gpu)
    losses += [step(X, Y), step(X, Y)]
    mg.load_checkpoint(tmp_path / "run", model=model, optimizer=opt)
    losses += [step(X, Y), step(X, Y), step(X, Y)][2:]
    assert_close([loss.item() for loss in losses], [loss.item() for loss in expected], 1e-7)


@pytest.mark.sampled(every=2)
def test_a_model_spread_over_devices_trains(run, gpu):
    class Spread(nn.Module):
        def __init__(self, devices):
            mg.seed(0)
            self.layers = [nn.Linear(6, 6).astype("float64").to(device) for device in devices]

        def forward(self, x):
            for layer in self.layers:
                x = layer(mg.tensor(x) if isinstance(x, np.ndarray) else x.to(layer.weight.device)).tanh()
            return x

    models = [Spread(["cpu"] * 4), Spread(["cpu", gpu, "cuda:0", "cpu:1"])]
    for model in models:
        config = optim.AdamConfig(grad_clipping=optim.GradientClippingConfig.global_norm(0.1))
        step = trainer(run, model, config.init())
        for _ in range(5):
            step(mg.tensor(X), Y)
    for a, b in zip(*(model.parameters() for model in models)):
        assert_close(a, b, 1e-9)


def test_training_aids_and_custom_ops_work_there(run, gpu):
    cube = mg.custom_op(lambda x: x * x * x, lambda g, out, x: 3 * g * x * x)
    w, accumulator, opt = leaf([1, 2], device=gpu), optim.GradientsAccumulator(), optim.SGDConfig().init()
    average = optim.ExponentialMovingAverage([w], 0.5)

    @run
    def step(x):
        for weight in (1, 3):
            accumulator.accumulate([w], (weight * cube(w) * x).sum().backward(), weight)
        opt.step(0.1, [w], accumulator.grads())
        average.update([w])

    (x,) = next(iter(mg.data.DataLoader(np.ones(2), batch_size=2, device=gpu)))
    step(x)
    assert_close(w, [0.25, -1]), assert_close(average.model[0], [0.625, 0.5])
    mg.testing.gradcheck(lambda x: F.dropout(cube(x), 0.5), leaf([1, 2, 3], device=gpu))


def test_check_mode_compares_there_too(gpu):
    step = trainer(mg.jit(check=True), net().to(gpu), optim.SGDConfig().init())
    assert step(X, Y).device == gpu


def test_reductions_of_every_form(gpu):
    shapes = {(70_001,): 0, (3, 40_000): 1, (40_000, 3): 0, (300, 70): 0, (5, 300): 1, (6, 5, 7): (0, 2), (2, 1): 1}
    arrays = [np.random.default_rng(0).normal(size=shape) for shape in shapes]

    def reduce(arrays):
        return [((x * x).sum(axis), (x * x).max(axis), (x > 0).sum(axis)) for x, axis in zip(arrays, shapes.values())]

    for got, expected in zip(mg.jit(reduce)([mg.tensor(x, device=gpu) for x in arrays]), reduce(arrays)):
        for a, b in zip(got, expected):
            assert_close(a, b)


@pytest.mark.sampled(every=2)
def test_replicas_on_gpus_take_the_step_that_one_device_takes(run, gpu):
    def gradients(model, x, y):
        return F.cross_entropy(model(x), y).backward()

    alone, shared = (net()[::2].eval() for _ in range(2))
    replicas = mg.parallel.Replicas(shared.to(gpu), dict.fromkeys(map(mg.Device, ["cuda:0", gpu, "cpu"])))
    opts, each = [optim.AdamWConfig().init() for _ in range(2)], run(gradients)
    for _ in range(3):
        opts[0].step(0.1, alone, gradients(alone, X, Y))
        opts[1].step(0.1, shared, replicas.run(each, X, Y))
    for a, b in zip(alone.parameters(), shared.parameters()):
        assert_close(a, b, 1e-10)


def test_the_tools_for_seeing_inside_work_there(gpu):
    model = net().to(gpu)
    with mg.detect_anomaly():
        loss = F.cross_entropy(model(X), Y)
    assert "tanh" in mg.draw(loss) and not mg.diagnose(model, loss).names
    assert mg.summary(model, X).total == 6 * 9 + 9 + 2 * 9 + 9 * 3 + 3
