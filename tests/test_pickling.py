"""What can be deep-copied can be pickled, with the same result."""

import copy
import pickle
import subprocess
import sys

import numpy as np
import pytest

import minigrad as mg
from minigrad import nn, optim
from minigrad.core import id_maps
from minigrad.optim import schedules
from tests.exporters import models
from tests.helpers import ROOT, assert_same, leaf, need_a_compiler

X = np.linspace(-1, 1, 12, dtype="float32").reshape(6, 2)


def pickled(value):
    return pickle.loads(pickle.dumps(value))


@pytest.fixture(params=["here", "elsewhere"])
def send(request, monkeypatch):
    """A round trip within this process, or one that seems to come from another."""

    def round_trip(value):
        with monkeypatch.context() as patch:
            if request.param == "elsewhere":
                patch.setattr(id_maps, "_RUN", b"another")
            data = pickle.dumps(value)
        return pickle.loads(data)

    return round_trip


def gradients(model):
    return model(mg.tensor(X)).square().mean().backward()


def assert_twins(model, twin):
    for a, b in zip(model.parameters(), twin.parameters(), strict=True):
        assert a.id != b.id and type(a) is type(b) and a.requires_grad == b.requires_grad
        assert_same(a, b)


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_tensors(protocol, device):
    w = mg.tensor([[1.0, 2.0], [3.0, 4.0]], "float64", device, requires_grad=True)
    given = [w, w, w * 2, w.T, mg.tensor(2**64 - 1, "uint64"), mg.zeros((0, 3), "bool"), mg.broadcast_to(w[0], (3, 2))]
    twins = pickle.loads(pickle.dumps(given, protocol))
    for x, twin, deep in zip(given, twins, copy.deepcopy(given)):
        assert_same(twin, x)
        assert twin.id > x.id and twin.device is x.device and twin.dtype is x.dtype
        assert twin.requires_grad == deep.requires_grad == (x is w)
    assert twins[0] is twins[1]
    twins[0].assign(0), twins[-1].assign(5)
    assert_same(twins[3], w.T)  # a view has memory of its own


def test_a_tensor_owns_its_memory_even_if_the_pickle_lends_it_some():
    data = pickle.dumps(mg.ones(4), 5, buffer_callback=(buffers := []).append)
    first, second = (pickle.loads(data, buffers=[each.raw().toreadonly() for each in buffers]) for _ in range(2))
    first += 1
    assert first.tolist() == [2] * 4 and second.tolist() == [1] * 4


def test_a_traced_tensor_is_refused():
    with pytest.raises(mg.JitError, match="pickling a tensor"):
        mg.jit(pickle.dumps)(mg.ones(1))


@pytest.mark.parametrize("name", models.LAYERS)
def test_every_layer(name):
    model, inputs = models.build(name)
    model = getattr(model, "args", [model])[0]  # without what the table wraps it in
    twin = pickled(model)
    assert_twins(model, twin)
    assert repr(twin) == repr(model) and not twin.training
    mg.tree.map(assert_same, twin(*inputs), model(*inputs))


def test_a_recomputing_module():
    block = mg.remat(nn.Linear(2, 2))
    assert type(pickled(block)) is type(block)
    assert_same(pickled(block)(X), block(X))
    assert_same(pickled(nn.Ensemble([nn.Sequential(block)] * 2))[1](X), block(X))


def doubled(module, args, output):
    return 2 * output


@pytest.mark.parametrize("duplicate", [pickled, copy.deepcopy])
def test_ties_freezing_and_hooks(duplicate):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    model[1].weight, model[0].bias.requires_grad = model[0].weight, False
    plain = model(X)
    hook, twin = duplicate((model.register_forward_hook(doubled), model))
    assert_twins(model, twin)
    assert twin[1].weight is twin[0].weight
    assert_same(twin(X), 2 * plain)
    hook.remove()
    assert_same(twin(X), plain)
    assert_same(model(X), 2 * plain)


CONFIGS = [
    kind() for kind in vars(optim).values() if "update" in getattr(kind, "__dict__", ()) and "rules" in kind.__module__
]


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("config", [*CONFIGS, optim.SGDConfig(momentum=0.9)])
def test_an_optimizer_goes_on_alike(config, order, send):
    model, opt = nn.Linear(2, 2, bias=False), config.init()
    for _ in range(3):
        opt.step(lambda step: 0.1, model, gradients(model))
    twin, its_opt = send((model, opt)[::order])[::order]
    for _ in range(2):
        opt.step(0.1, model, gradients(model))
        its_opt.step(0.1, twin, gradients(twin))
        assert_twins(model, twin)
    assert its_opt.step_count == 5


@pytest.mark.parametrize("order", [1, -1])
def test_a_bound_optimizer_with_groups_and_a_schedule(order, send, run):
    model, plateau = nn.Linear(2, 2), schedules.reduce_on_plateau(0.1, patience=0)
    opt = optim.AdamW(model, lr=schedules.warmup(plateau, 2)).add_group("bias", optim.SGDConfig(momentum=0.5), 2)

    def train(model, opt, plateau):
        step = run(lambda: opt.step(gradients(model)) and None)
        for _ in range(3):
            step(), plateau.step(1.0)

    train(model, opt, plateau)
    twins = send((model, opt, plateau)[::order])[::order]
    train(model, opt, plateau), train(*twins)
    assert_twins(model, twins[0])
    assert twins[1].last_lr == opt.last_lr == pytest.approx(1e-5)


@pytest.mark.parametrize("order", [1, -1])
def test_an_accumulator_a_gradient_map_and_an_average(order, send):
    model, sums = nn.Linear(2, 2), optim.GradientsAccumulator()
    sums.accumulate(model, grads := gradients(model))
    twin, sums, its_grads, average = send((model, sums, grads, optim.ExponentialMovingAverage(model))[::order])[::order]
    sums.accumulate(twin, its_grads)
    assert_same(sums.grads()[twin.weight], 2 * grads[model.weight])
    average.update(twin)
    assert_twins(model.freeze(), average.model)


def test_an_optimizer_alone_serves_the_same_model_but_no_stranger_with_its_ids(monkeypatch):
    w, opt = leaf([0.0]), optim.SGDConfig(momentum=0.5).init()
    opt.step(1.0, [w], [mg.ones(1)])
    data = pickle.dumps(opt)
    assert pickle.loads(data).step(1.0, [w], [mg.ones(1)])[0].item() == -2.5
    monkeypatch.setattr(id_maps, "_RUN", b"another")
    with pytest.warns(UserWarning, match="pickled without some of its parameters"):
        assert pickle.loads(data).step(1.0, [w], [mg.ones(1)])[0].item() == -3.5


def test_lbfgs_keeps_its_history(send):
    x = leaf([-1.2, 1.0])
    opt = optim.LBFGS([x], max_iter=3)

    def advance(x, opt):
        opt.step(lambda: (1 - x[0]) ** 2 + 100 * (x[1] - x[0] ** 2) ** 2)
        return x

    advance(x, opt)
    assert_same(advance(*send((x, opt))), advance(x, opt))


def test_an_error_comes_back_from_a_worker_as_it_was():
    for fail in (lambda: nn.Linear(1, 1).load_state_dict({}), lambda: nn.Linear(1, 1)(X)):
        with pytest.raises(mg.ShapeError) as caught:
            fail()
        assert str(pickled(caught.value)) == str(caught.value)


def test_schedules():
    milestones = [2, 4]
    made = {
        "constant": schedules.constant(0.5),
        "cosine": schedules.cosine(1.0, steps=5),
        "cosine_restarts": schedules.cosine_restarts(1.0, 2, 2),
        "exponential": schedules.exponential(1.0, 0.5),
        "linear": schedules.linear(1.0, 0.0, 5),
        "multi_step": schedules.multi_step(1.0, (n for n in (1, 3))),
        "noam": schedules.noam(4, 2),
        "one_cycle": schedules.one_cycle(1.0, 8),
        "product": schedules.product(2, schedules.multi_step(1.0, milestones)),
        "reduce_on_plateau": schedules.reduce_on_plateau(0.3),
        "sequence": schedules.sequence([1.0, schedules.cosine(1.0, 3)], [2]),
        "step": schedules.step(1.0, 2),
        "warmup": schedules.warmup(0.5, 3),
    }
    milestones.clear()
    assert sorted(made) == schedules.__all__
    for schedule in made.values():
        for twin in pickled(schedule), copy.deepcopy(schedule):
            assert [twin(n) for n in range(8)] == [schedule(n) for n in range(8)] and repr(twin) == repr(schedule)


@pytest.mark.parametrize(
    "make",
    [
        lambda: mg.data.DataLoader(X, np.arange(6), batch_size=2, shuffle=True),
        lambda: mg.data.DataLoader(mg.data.Subset(mg.data.TensorDataset(mg.tensor(X)), [4, 1, 0]), batch_size=2),
        lambda: mg.data.DataLoader([{"x": row} for row in X], batch_size=2, shuffle=True, dtype="float64"),
        lambda: mg.data.DataLoader(X, batch_size=2, sampler=mg.data.WeightedRandomSampler(np.ones(6), 6)),
    ],
)
def test_loaders(make):
    loader, passes = make(), []
    list(loader), next(iter(loader))
    for each in loader, pickled(loader):
        mg.seed(1)
        passes.append(mg.tree.leaves(list(each)))
        assert each.epoch == 2
    for a, b in zip(*passes, strict=True):
        assert_same(a, b)
        assert a.dtype is b.dtype


class Net(nn.Module):
    def __init__(self):
        self.layer = nn.Linear(2, 2)
        self.fast = mg.jit(self.layer)

    @mg.jit
    def forward(self, x):
        return self.layer(x)


def test_jitted_methods_and_attributes_follow_their_module():
    net = Net()
    forward, twin = pickled((net.forward, net))
    twin.layer.weight.assign(0)
    with mg.definitions_only():
        for each in forward, twin, twin.fast:
            assert_same(each(mg.tensor(X))[0], net.layer.bias)


SCRIPT = """
import pickle
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
import minigrad as mg

@mg.jit(static_argnames="scale")
def step(model, opt, x, scale):
    opt.step(0.1, model, (model(x).square().mean() * (scale if scale > 0 else 1)).backward())

def train(step, opt, model, loader):
    mg.seed(1)
    for (x,) in loader:
        step(model, opt, x, 2.0)
    return model, opt

if __name__ == "__main__":
    assert pickle.loads(pickle.dumps(step)) is step
    model, opt = mg.nn.Linear(2, 2), mg.optim.AdamConfig().init()
    loader = mg.data.DataLoader(mg.random.normal((8, 2)), batch_size=2, shuffle=True)
    train(step, opt, model, loader)
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        twin, its_opt = pool.submit(train, step, opt, model, loader).result()
    train(step, its_opt, twin, loader)
    train(step, opt, model, loader), train(step, opt, model, loader)
    print(twin.weight.tolist() == model.weight.tolist(), its_opt.step_count)
"""


@pytest.mark.slow
def test_a_run_goes_on_in_a_worker_and_comes_back(tmp_path, monkeypatch):
    need_a_compiler()
    (script := tmp_path / "script.py").write_text(SCRIPT)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    done = subprocess.run([sys.executable, "-W", "error", script], capture_output=True, text=True)
    assert done.stdout == "True 12\n", done.stderr
