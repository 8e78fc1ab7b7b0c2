"""Escaped tensors: a tensor that a jitted function stores somewhere, rather than returning it, gets its value too."""

import functools
import types

import numpy as np
import pytest

import minigrad as mg
from minigrad import nn, optim
from minigrad.compiler import code_cache
from minigrad.nn import functional as F
from tests.helpers import assert_close, leaf, python_runs

pytestmark = pytest.mark.filterwarnings("ignore:mg.jit runs the Python")


def test_a_logged_loss_and_a_hooks_activations(device, compiles):
    def train(wrap):
        mg.seed(0)
        model = nn.Sequential(nn.Linear(2, 3), nn.Dropout(0.3), nn.Linear(3, 1)).astype("float64").to(device)
        opt, losses, kept = optim.AdamWConfig().init(), [], {}
        model[0].register_forward_hook(lambda layer, args, out: kept.update(hidden=out))

        @wrap
        def step(x, lr):
            losses.append(loss := model(x / 2).square().mean())
            opt.step(lr, model, loss.backward())
            return loss

        for i in range(12):
            assert step(np.full((4, 2), i + 1.0), 0.1 / (i + 1)) is losses[-1]
        return mg.stack(losses), kept["hidden"], model[0].weight

    for got, expected in zip(train(mg.jit), train(lambda f: f)):
        assert_close(got, expected, 1e-9)
    assert len(compiles) <= 2  # the first call, with proxies for its arguments, and the reruns


@pytest.mark.parametrize("check", [False, True])
def test_appending_to_a_log_stays_on_the_fast_path(check):
    box, w = types.SimpleNamespace(log=[]), mg.zeros(())

    @mg.jit(check=check)
    def step(x, lr):
        w.assign(w + x)
        box.log.append({"total": w * 1, "lr": lr})

    for i in range(5):
        step(mg.ones(()), i / 2)
    assert [(each["total"].item(), each["lr"]) for each in box.log] == [(i + 1, i / 2) for i in range(5)]
    assert python_runs(step) == 1
    box.log = []
    step.for_each([(mg.ones(()),)] * 3, 0.5)
    assert [each["total"].item() for each in box.log] == [6, 7, 8]


def test_a_log_of_state_holds_that_very_tensor():
    log, w = [], mg.zeros(())
    step = mg.jit(lambda: log.append(w.assign(w + 1)))
    for _ in range(3):
        step()
    assert [x is w for x in log] == [True] * 3


def test_a_heavy_step_reuses_its_code_when_its_python_runs_again():
    box, x = types.SimpleNamespace(n=1), mg.ones(1 << 19)

    @mg.jit
    def step(array, gain):
        box.n += 1
        box.last = x * box.n * gain + array / 2
        return box.last[-1]

    assert [step(np.full(1, 2.0 * i), 0.5).item() for i in range(12)] == [(i + 2) / 2 + i for i in range(12)]
    assert box.last[0].item() == 17.5
    assert len(code_cache._latest) == 2  # the code of the first call, and that of the reruns
    assert step._trace_cache.history.eager_calls == 0


def test_a_cached_mask_is_made_once_and_then_costs_nothing(recwarn):
    @functools.lru_cache
    def mask(size):
        return mg.tril(mg.ones((size, size)))

    f = mg.jit(lambda x: mask(len(x)) @ x)
    assert [f(mg.ones(3)).tolist() for _ in range(5)] == [[1, 2, 3]] * 5
    assert (mask(3).sum().item(), python_runs(f), len(recwarn)) == (6, 2, 0)


def test_a_returned_object_is_new_on_each_call():
    f = mg.jit(lambda x: types.SimpleNamespace(doubled=x * 2, get=lambda: x))
    results = [f(mg.full((), float(i))) for i in range(5)]
    assert [(each.doubled.item(), each.get().item()) for each in results] == [(2 * i, i) for i in range(5)]


def test_views_share_memory_afterwards_as_in_eager_mode(run):
    state, given, box = mg.zeros((2, 2)), mg.zeros(3), types.SimpleNamespace()

    @run
    def f(x):
        box.own = mg.tensor([[1.0, 2.0], [3.0, 4.0]])
        box.column, box.row, box.tail = box.own[:, 0], state[1], x[1:]
        box.own[0] += 10

    f(given)
    box.own[1], state[1], given[2] = 7, 8, 9
    assert (box.column.tolist(), box.row.tolist(), box.tail.tolist()) == ([11, 7], [8, 8], [0, 9])


def test_backward_through_a_kept_tensor_raises():
    w, kept = leaf(1), []
    mg.jit(lambda: kept.append(w * 2))()
    with pytest.raises(mg.TapeError, match="inside the jitted function"):
        kept[0].backward()


def test_kept_arguments_are_the_real_ones():
    kept, array = [], np.ones(2)
    f = mg.jit(lambda *args: kept.append(args))
    for i in range(5):
        f(i, 0.5, array)
    assert [(type(i), type(x), a is array) for i, x, a in kept] == [(int, float, True)] * 5


def test_a_graph_that_keeps_growing_is_not_compiled_each_time(compiles):
    seen = []
    f = mg.jit(lambda x: seen.append(x * 1) or mg.stack(seen).sum())
    assert [f(mg.ones(())).item() for _ in range(40)] == list(range(1, 41))
    assert len(compiles) == 1


def test_a_schedule_and_a_custom_op_see_python_state_as_it_was_at_their_line():
    box, w, opt = types.SimpleNamespace(rate=1.0), leaf(0), optim.SGDConfig().init()
    scaled = mg.custom_op(lambda x: x * box.rate, lambda g, out, x: g)

    @mg.jit
    def step(x):
        opt.step(lambda count: box.rate, [w], (-w).backward())
        return x * 1, setattr(box, "rate", box.rate / 2)

    other = mg.jit(lambda x: (scaled(x), setattr(box, "rate", box.rate * 2))[0])
    assert [(step(mg.ones(())), w.item())[1] for _ in range(5)] == [1, 1.5, 1.75, 1.875, 1.9375]
    assert [other(mg.ones(())).item() * 32 for _ in range(5)] == [1, 2, 4, 8, 16]


def test_a_failed_check_leaves_no_tensor_without_values():
    losses = []
    f = mg.jit(lambda labels: losses.append(F.cross_entropy(mg.zeros((1, 2)), labels)))
    with pytest.raises(IndexError):
        f(mg.tensor([2]))
    f(mg.tensor([1]))
    assert_close(mg.stack(losses), [np.log(2)], 1e-6)


def test_the_python_is_no_longer_run_once_a_warm_up_is_over():
    box = types.SimpleNamespace(n=0)

    @mg.jit
    def f(x):
        box.n = min(box.n + 1, 10)
        return x * box.n

    assert [f(mg.ones(())).item() for _ in range(50)] == [min(n, 10) for n in range(1, 51)]
    assert python_runs(f) == 16
