"""A function whose Python runs on every call gives eager mode's numbers, whichever way each call goes."""

import dataclasses
import gc
import random
import threading
import types
import weakref

import numpy as np
import pytest

import minigrad as mg
from minigrad import nn, optim
from minigrad.capture import reruns
from minigrad.graph.tracing import Tracer
from minigrad.nn import functional as F
from tests.helpers import assert_close, leaf

pytestmark = pytest.mark.filterwarnings("ignore:mg.jit (runs|has had to run) the Python")


@pytest.fixture(autouse=True)
def rerun_even_a_few_ops(monkeypatch):
    monkeypatch.setattr(reruns, "MIN_OPS", 0)


def eager(function):
    return function


def same_both_ways(program):
    """Check that a program gives the same results with `mg.jit` as without, and return the jitted step's history.

    `program(wrap)` returns a tree of results, and the step that it has wrapped.
    """
    mg.seed(0)
    expected, _ = program(eager)
    mg.seed(0)
    got, step = program(mg.jit)
    for a, b in zip(mg.tree.leaves(got), mg.tree.leaves(expected), strict=True):
        assert_close(a, b, 1e-9)
    return step._trace_cache.history


@pytest.fixture
def traced_ops(monkeypatch):
    """A list that grows with each op that goes into a graph."""
    calls, add = [], Tracer._add
    monkeypatch.setattr(Tracer, "_add", lambda self, call: calls.append(None) or add(self, call))
    return calls


def small_net(device="cpu"):
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Dropout(0.25), nn.Linear(4, 2)).astype("float64").to(device)


def batch(i, device=None):
    rng = np.random.default_rng(i)
    return mg.tensor(rng.normal(size=(5, 3)), device=device), mg.tensor(rng.integers(2, size=5), device=device)


def by_backward(model, x, y):
    loss = F.cross_entropy(model(x), y)
    return loss, loss.backward()


def by_transform(model, x, y):
    return mg.value_and_grad(lambda model: F.cross_entropy(model(x), y))(model)


@pytest.mark.parametrize("gradient", [by_backward, pytest.param(by_transform, marks=pytest.mark.slow)])
def test_a_step_with_a_counter_traces_nothing_once_it_has_settled(gradient, traced_ops, compiles):
    def program(wrap):
        model, opt, state = small_net(), optim.AdamWConfig().init(), types.SimpleNamespace(n=0)

        @wrap
        def step(x, y):
            state.n += 1
            loss, grads = gradient(model, x, y)
            opt.step(0.01 * min(1, state.n / 100), model, grads)
            return loss

        losses = [step(*batch(i)) for i in range(18)]
        traced_ops.clear()
        losses += [step(*batch(i)) for i in range(18, 40)]
        assert not traced_ops
        return (losses, list(model.parameters()), opt.step_count, opt.last_lr), step

    assert same_both_ways(program).eager_calls == 0
    assert len(compiles) == (1 if gradient is by_backward else 2)  # the first call may have code of its own


def test_a_first_call_that_sets_up_state_rounds_as_the_later_calls_do():
    cache, weight = {}, mg.random.normal((64, 64))

    @mg.jit
    def step(x):
        if "scale" not in cache:
            cache["scale"] = 0.3
        return mg.tanh(x @ weight * cache["scale"]).exp().sum(axis=0)

    x = mg.random.normal((50, 64))
    first, *later = (step(x).tolist() for _ in range(4))
    assert later == [first] * 3


def test_on_a_gpu(gpu):
    def program(wrap):
        model, opt, state = small_net(gpu), optim.SGD, types.SimpleNamespace(n=0)
        opt = opt(model, 0.1, momentum=0.5)

        @wrap
        def step(x, y):
            state.n += 1
            loss, grads = by_backward(model, x, y)
            opt.step(grads)
            return loss

        return ([step(*batch(i, gpu)) for i in range(9)], list(model.parameters())), step

    assert same_both_ways(program).eager_calls == 0


@pytest.mark.slow
def test_calls_that_alternate_each_find_their_branch(traced_ops):
    def program(wrap):
        model, opt, state = small_net(), optim.AdamConfig().init(), types.SimpleNamespace(n=0)
        total = optim.GradientsAccumulator()

        @wrap
        def step(x, y):
            state.n += 1
            loss, grads = by_backward(model, x, y)
            total.accumulate(model, grads)
            if state.n % 3 == 0:
                opt.step(0.01, model, total.grads())
            return loss

        losses = [step(*batch(i)) for i in range(40)]
        traced_ops.clear()
        losses += [step(*batch(i)) for i in range(20)]
        assert not traced_ops
        return (losses, list(model.parameters())), step

    same_both_ways(program)


def test_numbers_and_tensors_may_be_new_in_every_call(traced_ops):
    def program(wrap):
        data = mg.tensor(np.arange(120.0).reshape(40, 3))
        state = types.SimpleNamespace(n=0, h=mg.zeros(3, "float64"), rows=iter([data[i] for i in range(40)]))

        @wrap
        def step(array, gain):
            state.n += 1
            state.h = mg.tanh(state.h * gain + next(state.rows) / state.n) + array
            return state.h[1:]

        results = [step(np.full(3, i / 7), 1 / (i + 2)) for i in range(22)]
        traced_ops.clear()
        results += [step(np.full(3, i / 7), 1 / (i + 2)) for i in range(18)]
        assert not traced_ops
        return (results, state.h), step

    same_both_ways(program)


@dataclasses.dataclass(frozen=True)
class ReadsAGlobal(optim.OptimizerConfig):
    def update(self, lr, param, grad, state):
        return param - lr * GAIN * grad, state


GAIN = 1.0


@pytest.mark.sampled(every=4)
@pytest.mark.parametrize(
    "change",
    [
        lambda s: globals().update(GAIN=3.0),
        lambda s: s.model[0].freeze(),
        lambda s: s.model.eval(),
        lambda s: setattr(s, "model", small_net()),
        lambda s: setattr(s, "opt", optim.SGDConfig(0.9).init()),
        lambda s: setattr(s.opt, "config", optim.LionConfig()),
        lambda s: s.opt.add_group("*.bias", lr_scale=5.0),
        lambda s: s.model[0].weight.assign(0.5),
        lambda s: s.model.astype("float32").astype("float64"),
        lambda s: s.opt.load_state_dict(s.model, s.opt.state_dict(s.model)),
        lambda s: mg.seed(5),
    ],
)
def test_a_change_between_two_calls_counts(change):
    def program(wrap):
        globals().update(GAIN=1.0)
        state = types.SimpleNamespace(n=0, model=small_net(), opt=ReadsAGlobal().init())

        @wrap
        def step(x, y):
            state.n += 1
            loss, grads = by_backward(state.model, x, y)
            state.opt.step(0.1, state.model, grads)
            return loss

        losses = [step(*batch(i)) for i in range(8)]
        change(state)
        losses += [step(*batch(i)) for i in range(6)]
        return (losses, list(state.model.parameters())), step

    same_both_ways(program)


def test_a_tape_that_differs_behind_the_same_ops():
    def program(wrap):
        w, state = leaf([1.0, 2.0]), types.SimpleNamespace(n=0)

        @wrap
        def step():
            state.n += 1
            square = w * w
            same = square.detach()
            return (w * (same if state.n % 2 else square)).sum().backward()[w]

        return [step() for _ in range(14)], step

    same_both_ways(program)


def test_a_failed_call_changes_no_tensor_and_the_next_goes_on():
    model, opt, state = small_net().eval(), optim.SGDConfig().init(), types.SimpleNamespace(n=0)

    @mg.jit
    def step(x, y):
        state.n += 1
        state.loss, grads = by_backward(model, x, y)
        opt.step(0.1, model, grads)

    x, y = batch(0)
    for _ in range(7):
        step(x, y)
    before, outside = model[0].weight.detach().copy(), model(x).sum()
    with pytest.raises(IndexError):
        step(x, y + 5)
    assert_close(model[0].weight, before, 0)
    assert model[0].weight in outside.backward()  # nor does it count as written

    left_behind = state.loss
    for _ in range(3):
        step(x, y)
    assert opt.step_count == 10
    with pytest.raises(mg.JitError, match="no values"):
        left_behind.item()


def test_a_rerun_marks_the_tensors_that_it_writes():
    w, state = leaf([1.0, 2.0]), types.SimpleNamespace(n=0)
    opt = optim.SGDConfig().init()

    @mg.jit
    def step():
        state.n += 1
        opt.step(0.1, [w], (w * w).sum().backward())

    for _ in range(7):
        stale = (w * w).sum()
        step()
        with pytest.raises(mg.TapeError, match="changed since"):
            stale.backward()


def test_a_write_to_shared_memory_that_only_a_late_call_makes_is_refused():
    state, whole = types.SimpleNamespace(n=0), mg.zeros(4)

    @mg.jit
    def step(a, b):
        state.n += 1
        if state.n == 7:
            a.assign(1.0)
        return b * 1

    for _ in range(6):
        step(whole[:3], whole[1:])
    with pytest.raises(mg.JitError, match="shares memory"):
        step(whole[:3], whole[1:])
    assert whole.tolist() == [0] * 4


def test_ops_that_keep_changing_end_in_eager_mode(compiles, traced_ops):
    data, state = mg.arange(400.0), types.SimpleNamespace(n=0)

    @mg.jit
    def step():
        state.n += 1
        return data[state.n : state.n + 2].sum()

    assert [step().item() for _ in range(300)] == [2 * n + 1 for n in range(1, 301)]
    assert len(compiles) == 1 and len(traced_ops) < 100


@pytest.mark.slow
def test_threads_do_not_share_a_tracer():
    calls, results = [], {}

    @mg.jit
    def double(x):
        calls.append(len(calls))
        return 2 * x

    def work(offset):
        results[offset] = [double(mg.tensor(float(offset + i))).item() for i in range(200)]

    work(0)
    threads = [threading.Thread(target=work, args=(offset,)) for offset in (1000, 2000, 3000)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == {offset: [2 * (offset + i) for i in range(200)] for offset in (0, 1000, 2000, 3000)}


def test_a_rerun_keeps_no_argument_alive():
    state = types.SimpleNamespace(n=0)

    @mg.jit
    def step(x):
        state.n += 1
        return x + 1

    references = []
    for _ in range(9):
        x = mg.ones(3)
        references += [weakref.ref(x), weakref.ref(step(x))]
    del x
    gc.collect()
    assert [reference() for reference in references[8:]] == [None] * 10


# Random programs. Each line runs only in some of the calls, so the calls branch at any point, and meet again.

LINES = [
    "a = mg.tanh(a @ s.w + b)",
    "b = a.sum(0) * (s.n % 7)",
    "b = b * 0.5 + x[1]",
    "a = a + s.buffer",
    "s.buffer.assign(a.detach())",
    "s.buffer[1] = b.detach()",
    "s.row.assign(s.row * 0.5 + 1)",
    "a = a + view",
    "view = s.buffer.T",
    "view = scratch[::-1]",
    "scratch[0] = b.detach()",
    "scratch.assign(x)",
    "a = a * mg.sin(scratch)",
    "a = a.detach()",
    "a = a + s.kept",
    "s.kept = a.detach() * 0.5",
    "s.log.append(a.detach()[1])",
    "a = F.dropout(a, 0.5)",
    "a = a + mg.sqrt(a * a + 1) ** 1.5 * 0.1",
    "a = a + mg.linalg.qr(x)[1]",
    "a = a + mg.vmap(lambda row: row * row.sum())(x) * 0.1",
    "b = b + mg.grad(lambda v: (v * v * x).sum())(b.detach()) * 0.1",
    "b = b + x[s.index]",
    "a = a + np.full((3, 3), s.n / 50)",
    "s.opt.step(0.01 / s.n, [s.w], (mg.sin(x @ s.w) * scratch).sum().backward()); a, b = a.detach(), b.detach()",
    "s.log.append((mg.cos(x @ s.w) * b.detach()).sum().backward()[s.w])",
    "a = a + mg.scan(lambda c, row: (c + row, c), x[0], x)[1]",
]
CONDITIONS = ["True", "True", "True", "True", "s.n % 2", "s.n % 2 == 0", "s.n % 3 == 0", "s.n > 12"]


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, *(pytest.param(i, marks=pytest.mark.slow) for i in range(1, 16))])
def test_random_programs(seed, monkeypatch):
    monkeypatch.setattr(reruns, "MAX_DEBT", 1000.0)
    rng = random.Random(seed)
    lines = [f"    if {rng.choice(CONDITIONS)}: {rng.choice(LINES)}" for _ in range(10)]
    start = "def step(x):\n    s.n += 1\n    a, b, scratch = x * 1, x[0], mg.zeros_like(x)\n    view = scratch.T\n"
    source = start + "\n".join(lines) + "\n    return a.detach(), b.detach(), view"

    def program(wrap):
        s = types.SimpleNamespace(n=0, w=leaf(np.eye(3)), opt=optim.AdamConfig().init(), log=[], index=mg.tensor(1))
        s.buffer, s.kept = mg.ones((3, 3), "float64"), mg.ones((3, 3), "float64")
        s.row = s.buffer[2]
        names = {"s": s, "mg": mg, "F": F, "np": np}
        exec(source, names)
        step = wrap(names["step"])
        results = [mg.tree.map(mg.Tensor.copy, step(batch(i)[0][:3])) for i in range(34)]
        return (results, s.w, s.buffer, s.kept, s.log), step

    same_both_ways(program)
