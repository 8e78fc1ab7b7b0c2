"""A jitted function does what it would do in eager mode, or raises and says why."""

import argparse
import collections
import copy
import dataclasses
import functools
import math
import threading
import types

import numpy as np
import pytest

import minigrad as mg
from minigrad import nn, optim
from minigrad.capture import trace_cache
from minigrad.nn import functional as F
from tests.helpers import assert_close, assert_same, leaf, need_a_compiler, python_runs

SCALE = 1.0


# Arguments


def test_tensors_arrays_gradient_maps_and_floats_are_run_time_inputs():
    w = leaf(1)
    f = mg.jit(lambda t, a, grads, nested, *, k: t + a + grads[w] + nested["x"][0] + k)
    for i in range(10):
        out = f(mg.tensor(i), np.array(i), (w * i).backward(), {"x": [float(i)]}, k=np.float32(i))
        assert out.item() == 5 * i
    assert python_runs(f) == 1


def test_everything_else_selects_a_trace():
    f = mg.jit(lambda x, setting: (x * 2, setting))
    layer, x = nn.ReLU(), mg.ones(2)
    calls = [(x, 1), (x, 2), (x, True), (x, "a"), (x, None), (x, layer), (x, nn.ReLU()), (mg.ones(3), 1)]
    calls += [(x.astype("float64"), 1), (x.to("cpu:1"), 1), (leaf([1, 1], "float32"), 1)]
    for count, (tensor, setting) in enumerate(calls, 1):
        for _ in range(2):
            out, same = f(tensor, setting)
            assert (out.shape, out.dtype, out.device) == (tensor.shape, tensor.dtype, tensor.device)
            assert (out.requires_grad, same is setting, python_runs(f)) == (tensor.requires_grad, True, count)
    with mg.no_grad():
        assert not f(*calls[-1])[0].requires_grad


def test_floats_and_arrays_keep_their_own_arithmetic():
    def f(lr, pixels, x):
        scaled = (pixels / 255).reshape(-1)[::-1] - pixels.mean()
        return lr * 0.1 + 1, np.cos(lr) * x, mg.exp(lr), scaled, scaled * x, np.tanh(scaled), x * [lr, 2 * lr], lr > 0

    arguments = (0.3, np.uint8([[0, 200]]).T[::-1], mg.ones(2))
    for got, expected in zip(mg.jit(f)(*arguments), f(*arguments)):
        assert isinstance(got, mg.Tensor) == isinstance(expected, mg.Tensor)
        assert np.asarray(got).dtype == np.asarray(expected).dtype
        assert_close(got, expected, 1e-6 if isinstance(got, mg.Tensor) else 1e-15)


def test_recompiling_on_every_call_warns_with_the_cause_and_the_cache_is_bounded():
    f = mg.jit(lambda x, epoch: x + 1)
    with pytest.warns(RuntimeWarning, match="'epoch' was the str '4' and now is the str '5'") as caught:
        for epoch in range(trace_cache.MAX_TRACES + 5):
            f(mg.ones(1), str(epoch))
    assert (len(caught), len(f._trace_cache.variants)) == (1, trace_cache.MAX_TRACES)

    args = argparse.Namespace(lr=0.0)
    g = mg.jit(lambda x: x + 0 * args.lr)
    with pytest.warns(RuntimeWarning, match=r"test_contract.py:\d+: args.lr has changed"):
        for args.lr in map(float, range(8)):
            g(mg.ones(1))


def test_parameters_passed_as_arguments_keep_their_own_state():
    opt, a, b = optim.SGDConfig(momentum=0.5).init(), leaf(0), leaf(0)
    step = mg.jit(lambda params: opt.step(1.0, params, (-params[0]).backward()))
    for param in (a, a, b, a):
        step([param])
    assert (a.item(), b.item()) == (4.25, 1)


def test_an_argument_may_be_a_tensor_that_the_function_also_reaches(run):
    w, buffer = leaf(3), mg.ones(2)
    slope = run(lambda x, y: (x * y * w).backward()[x])
    other = leaf(5)
    assert [slope(*pair).item() for pair in [(other, leaf(2)), (w, other), (other, other), (w, w)]] == [6, 30, 30, 27]

    @run
    def bump(x):
        buffer.assign(buffer + 1)
        return x * 1

    assert [bump(x).tolist() for x in (mg.zeros(2), buffer, buffer[::-1], mg.zeros(2))] == [
        [0, 0],
        [3, 3],
        [4, 4],
        [0, 0],
    ]


def test_written_arguments_may_overlap_or_be_strided(run):
    @run
    def copy_then_add(a, b):
        a[...] = b * 2
        return a + b

    x = mg.tensor([1.0, 2.0, 3.0, 4.0])
    assert copy_then_add(mg.zeros(2), x[:2]).tolist() == [3, 6]
    assert copy_then_add(x[1:3], x[:2]).tolist() == [3, 6]
    assert copy_then_add(x[::2], mg.ones(2)).tolist() == [3, 3]
    assert x.tolist() == [2, 2, 2, 4]


def test_a_map_from_outside_is_looked_up_for_the_tensor_at_hand():
    a, b = leaf(1), leaf(1)
    grads = (2 * a + 3 * b).backward()
    passed, captured = mg.jit(lambda w, grads: grads[w] * 1), mg.jit(lambda w: grads[w] * 1)
    assert [passed(a, grads).item(), passed(b, grads).item(), captured(a).item(), captured(b).item()] == [2, 3, 2, 3]


# Results


def test_each_call_takes_one_step_and_results_own_their_memory():
    w, opt = leaf(1), optim.SGDConfig().init()

    @mg.jit
    def step():
        opt.step(1.0, [w], (-w).backward())
        return w, w * 1

    results = [step() for _ in range(4)]
    assert [(a.item(), b.item()) for a, b in results] == [(2, 2), (3, 3), (4, 4), (5, 5)]
    assert opt.step_count == 4


Pair = collections.namedtuple("Pair", "hidden grads")


@dataclasses.dataclass
class Batch:
    x: mg.Tensor
    name: str


def test_results_may_be_nested_and_gradient_maps_follow_the_call():
    @mg.jit
    def f(batch):
        hidden = batch.x * 3
        return {"pair": Pair(hidden, (hidden * hidden).backward(keep=[hidden])), "batch": Batch(hidden, batch.name)}

    for value in (1, 2):
        x = leaf(value)
        out = f(Batch(x, "a"))
        hidden, grads = out["pair"]
        assert (grads[x].item(), grads[hidden].item(), len(grads)) == (18 * value, 6 * value, 2)
        assert (out["batch"].x is hidden, out["batch"].name) == (True, "a")


def test_backward_never_drops_a_gradient_at_the_boundary():
    w = leaf(1)
    with pytest.raises(RuntimeError, match="inside the jitted function"):
        (mg.jit(lambda: w * 2)() + w).backward()
    outside = w * 2
    with pytest.raises(RuntimeError, match="computed outside"):
        mg.jit(lambda x: (x * x).backward())(outside)
    assert outside.backward()[w].item() == 2


def test_tensors_made_inside_are_made_anew_on_each_call():
    @mg.jit
    def f(x):
        total = mg.zeros(2)
        total += x
        total[0] += 1
        return total

    assert f(mg.ones(2)).tolist() == f(mg.ones(2)).tolist() == [2, 1]


# State, and the Python around the function


def test_state_is_used_where_it_lives():
    def train(wrap):
        mg.seed(0)
        model, opt, x = nn.Linear(2, 2).astype("float64"), optim.AdamConfig().init(), mg.ones(2)
        model.register_buffer("average", mg.zeros(2, "float64"))
        saved = model.state_dict()

        def eager_step():
            opt.step(0.1, model, (model(x) ** 2).sum().backward())
            model.average *= 0.9
            model.average += 0.1 * model.bias.detach()

        step = wrap(eager_step)
        for between in (
            eager_step,
            lambda: model.bias.assign(3),
            eager_step,
            lambda: model.load_state_dict(saved),
            eager_step,
        ):
            step()
            between()
        return model.state_dict().values()

    for got, expected in zip(train(mg.jit), train(lambda f: f)):
        assert_close(got, expected)


def test_two_tensors_can_be_swapped_and_one_transposed_in_place():
    a, b, square = mg.zeros(3), mg.ones(3), mg.arange(4).reshape(2, 2).detach()

    @mg.jit
    def swap():
        old = a.detach()
        a.assign(b)
        b.assign(old)
        square.assign(square.T)

    swap()
    assert (a.tolist(), b.tolist(), square.tolist()) == ([1, 1, 1], [0, 0, 0], [[0, 2], [1, 3]])


@dataclasses.dataclass(slots=True)
class Slotted:
    gain: float = 1.0


def scaled(x):
    return x * SCALE


class Net(nn.Module):
    offset = 0.0

    def __init__(self):
        self.body = nn.Sequential(nn.Linear(2, 2), nn.Dropout(0.5))
        self.heads = [nn.Linear(2, 2)]
        self.settings = {"power": 1}

    def forward(self, x):
        return scaled(self.heads[0](self.body(x)) ** self.settings["power"] + self.offset)


CHANGES = {
    "eval": lambda s: s.model.eval(),
    "freeze": lambda s: s.model.body.freeze(),
    "requires_grad": lambda s: setattr(s.model.heads[0].bias, "requires_grad", False),
    "move": lambda s: s.model.to("cpu:1"),
    "cast": lambda s: s.model.astype("float32"),
    "replace a layer": lambda s: s.model.body.__setitem__(1, nn.Tanh()),
    "add a layer": lambda s: s.model.body.append(nn.Linear(2, 2, dtype="float64")),
    "replace a layer in a list": lambda s: s.model.heads.__setitem__(0, nn.Tanh()),
    "replace a parameter": lambda s: setattr(s.model.heads[0], "bias", nn.Parameter(np.ones(2))),
    "attribute": lambda s: setattr(s.model.body[1], "p", 0.1),
    "attribute with a class default": lambda s: setattr(s.model, "offset", 2.0),
    "class attribute": lambda s: s.patch.setattr(Net, "offset", 3.0),
    "dict in a module": lambda s: s.model.settings.update(power=2),
    "global in a helper": lambda s: s.patch.setitem(globals(), "SCALE", 2.0),
    "closure": lambda s: s.rebind(),
    "dict": lambda s: s.config["loss"].update(weight=3.0),
    "settings object": lambda s: setattr(s.args, "lr", 0.5),
    "slots": lambda s: setattr(s.slotted, "gain", 2.0),
    "small array": lambda s: s.small.fill(3),
    "large array": lambda s: s.large.fill(3),
    "the update rule": lambda s: setattr(s.opt, "config", optim.AdamConfig()),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.sampled(every=5)
def test_a_change_takes_effect_on_the_next_call(change):
    def train(wrap, apply_change):
        mg.seed(0)
        model, opt = Net().astype("float64"), optim.SGDConfig(momentum=0.5).init()
        config, args, slotted, shift = {"loss": {"weight": 1.0}}, argparse.Namespace(lr=0.1), Slotted(), 0.0
        small, large = np.ones(2), np.ones((10_000, 2))

        def rebind():
            nonlocal shift
            shift = 1.0

        @wrap
        def step(x):
            loss = (model(x + shift + small * 2 + large[:8]) * slotted.gain).mean() * config["loss"]["weight"]
            opt.step(args.lr, model, loss.backward())
            return loss

        with pytest.MonkeyPatch.context() as patch:
            losses = [step(np.ones((8, 2))).item() for _ in range(2)]
            apply_change(types.SimpleNamespace(**locals()))
            results = [step(np.ones((8, 2))) for _ in range(2)]
        return losses + [r.item() for r in results], results[-1].dtype, results[-1].device

    got, expected = train(mg.jit, CHANGES[change]), train(lambda f: f, CHANGES[change])
    assert expected != train(lambda f: f, lambda scope: None)
    assert_close(got[0], expected[0], 1e-5 if change == "cast" else 1e-12)
    assert got[1:] == expected[1:]


def test_changes_that_do_not_matter_cost_no_new_trace():
    model, args = Net(), argparse.Namespace(gain=2.0, epoch=0)
    model.history, model.seen = [], 0
    f = mg.jit(lambda x: model(x) * args.gain)
    for args.epoch in range(10):
        model.train(args.epoch % 2 == 0)
        model.history.append(f(mg.ones(2)))
        model.seen += 1
        args.gain = float("2")
        nn.Linear(1, 1)
    assert python_runs(f) == 2


def test_switching_the_mode_inside_the_function_still_switches_it():
    model = Net()
    predict = mg.jit(lambda x: model.eval()(x))
    for _ in range(3):
        model.train()
        assert_close(predict(mg.ones(2)), model(mg.ones(2)), 1e-6)
        assert not model.training


def test_methods_modules_partials_and_nested_jitted_functions():
    class Scaler(nn.Module):
        factor = 2

        @mg.jit
        def forward(self, x):
            return x * self.factor

    first, second = Scaler(), Scaler()
    outer = mg.jit(functools.partial(lambda layer, x: layer(x) + 1, second))
    first.compiled = mg.jit(first)
    for second.factor in (3, 4):
        assert (first.compiled(mg.ones(())).item(), outer(mg.ones(())).item()) == (2, second.factor + 1)
    twin = copy.deepcopy(first)
    twin.factor = 7
    assert twin.compiled(mg.ones(())).item() == 7


def test_threads_can_share_a_function():
    need_a_compiler()  # now, since another thread could not skip the test
    f, results = mg.jit(lambda x: (x @ x).sum()), {}

    def work(n):
        results[n] = {f(mg.full((64, 64), float(n))).item() for _ in range(200)}

    threads = [threading.Thread(target=work, args=(n,)) for n in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == {n: {n * n * 64**3} for n in range(4)}


# What cannot be traced

OUTSIDE = mg.ones(())
UNTRACEABLE = [
    lambda x, lr: x.sum().item(),
    lambda x, lr: 1 if x.sum() > 0 else 0,
    lambda x, lr: x.numpy(),
    lambda x, lr: x.tolist(),
    lambda x, lr: np.ptp(x),
    lambda x, lr: f"{x[0]:.2f}",
    lambda x, lr: float(OUTSIDE),
    lambda x, lr: x[x > 0],
    lambda x, lr: x[: x.argmax()],
    lambda x, lr: math.cos(lr),
    lambda x, lr: max(lr, 0.1),
    lambda x, lr: nn.Linear(2, 2)(x),
    lambda x, lr: optim.SGDConfig().init(),
]


@pytest.mark.parametrize("function", UNTRACEABLE)
def test_the_error_is_at_the_users_line(function):
    with pytest.raises(RuntimeError, match=f"test_contract.py:{function.__code__.co_firstlineno}: mg.jit cannot"):
        mg.jit(function)(mg.ones(2), 0.5)


def test_a_refusal_reaches_the_caller_though_the_function_catches_it():
    def function(x):
        try:
            k = float(x.sum())
        except Exception:
            k = 1
        return x * k

    with pytest.raises(mg.JitError, match="reading a tensor's value"):
        mg.jit(function)(mg.ones(2))


def test_a_refused_call_leaves_python_state_as_it_was():
    holder, log = types.SimpleNamespace(calls=0, last=None), []

    def function(x):
        holder.calls, holder.last = holder.calls + 1, x * 2
        log.append(x * 3)
        return x.item()

    with pytest.raises(mg.JitError):
        mg.jit(function)(mg.ones(1))
    assert (holder.calls, holder.last, log) == (0, None, [])


def test_a_failed_check_changes_no_state_at_all():
    model, opt = nn.Sequential(nn.Dropout(0.5), nn.Linear(2, 3)), optim.AdamConfig().init()
    table, calls = mg.ones((3, 2)), mg.zeros(())

    @mg.jit
    def step(rows, labels, late):
        calls.assign(calls + 1)
        opt.step(0.1, model, F.cross_entropy(model(table[rows]), labels).backward())
        table[late]

    before, first_draw = model.state_dict(), (mg.seed(1), mg.random.uniform(1))[1]
    mg.seed(1)
    for arguments in ([2**50], [0], [0]), ([0], [3], [0]), ([0], [0], [-4]):
        with pytest.raises(IndexError):
            step(*map(np.array, arguments))
    assert (calls.item(), opt.step_count) == (0, 0)
    assert_same(model[1].weight, before["1.weight"])
    assert_same(mg.random.uniform(1), first_draw)


# frozen=True and check=True


def test_frozen_reads_python_state_once_and_check_finds_that(capsys):
    def make(**options):
        w, count = leaf(0), 0

        @mg.jit(frozen=True, **options)
        def step():
            nonlocal count
            count += 1
            print("ran", w * 2)
            w.assign(w + count)

        return step, w

    step, w = make()
    for _ in range(3):
        step()
    assert (w.item(), capsys.readouterr().out.count("ran")) == (3, 1)
    step, w = make(check=True)
    step()
    with pytest.raises(RuntimeError, match="counter"):
        step()
    assert w.item() == 1


def test_frozen_still_follows_tensors_and_the_mode():
    class Gain(nn.Module):
        def __init__(self):
            self.weight, self.scale = nn.Parameter(np.ones(())), 2.0

        def forward(self, x):
            return x * self.weight * self.scale * (10 if self.training else 1)

    model = Gain()
    f = mg.jit(model, frozen=True)
    assert f(mg.ones(())).item() == 20
    model.scale = 3.0
    model.weight.assign(2)
    assert f(mg.ones(())).item() == 40
    model.scale = 2.0
    model.eval()
    assert f(mg.ones(())).item() == 4


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.sampled(every=2)
def test_check_passes_a_correct_step_and_takes_it_once(dtype):
    def train(check):
        mg.seed(0)
        model, opt = Net().astype(dtype), optim.AdamWConfig().init()

        def step(x):
            loss = F.cross_entropy(model(x), np.arange(16) % 2)
            opt.step(0.01, model, grads := loss.backward())
            return loss, grads

        step = mg.jit(step, check=check)
        return [step(mg.random.normal((16, 2)))[0].item() for _ in range(30)]

    assert train(True) == train(False)


# Ops with no kernel, and the source


def test_a_custom_op_runs_through_numpy_between_segments():
    def inverse(matrix):
        return np.linalg.inv(matrix)  # it would fail on made-up inputs such as ones

    op = mg.custom_op(inverse, lambda g, out, x: -out.T @ g @ out.T)
    f = mg.jit(lambda x: op(x * 2).sum().backward()[x])
    for scale in (1, 2):
        assert_close(f(leaf(scale * np.eye(2))), np.full((2, 2), -0.5 / scale**2))
    source = f.source()
    assert source.index("int segment_0") < source.index("through NumPy") < source.index("int segment_2")
    assert "inverse(" in source


def test_a_custom_op_whose_shape_depends_on_values_raises():
    f = mg.jit(mg.custom_op(np.unique, lambda g, out, x: None))
    assert f(mg.tensor([2, 1, 2])).tolist() == [1, 2]
    with pytest.raises(RuntimeError, match="depend on values"):
        f(mg.tensor([1, 2, 3]))


def test_source_takes_no_step_and_keeps_names_as_text():
    hostile = '*/ oops(); /* "\\\n#include <é>'
    model, opt = nn.Sequential({hostile: nn.Linear(2, 2)}), optim.AdamWConfig().init()

    def forward(x):
        return x

    forward.__name__ = hostile
    op = mg.custom_op(forward, lambda g, out, x: g)
    step = mg.jit(lambda x: opt.step(0.1, model, op(model(x)).sum().backward()))
    with pytest.raises(RuntimeError, match="Call the function first"):
        step.source()
    assert "oops()" not in step.source(mg.ones(2))
    assert opt.step_count == 0
    step(mg.ones(2))
    assert opt.step_count == 1
