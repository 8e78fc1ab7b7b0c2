"""Once a function has been called a few times, C handles its usual calls. This shortcut must change no behaviour."""

import gc
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import minigrad as mg
from minigrad import nn, optim
from minigrad.capture.jitted import Jitted
from minigrad.compiler import toolchain
from minigrad.compiler.cpu import bridge
from minigrad.guards import guard_set
from minigrad.guards.guard_kinds import Source, key_guard, names_guard
from minigrad.guards.value_guards import slots_of
from tests.helpers import assert_close, the_bridge


@pytest.fixture(params=["in C", "in Python"])
def either_way(request, monkeypatch):
    if request.param == "in C":
        the_bridge()
    else:
        monkeypatch.setattr(bridge, "load", lambda wait: None)


def warmed_up(function, *args):
    """Return the jitted function after enough calls with `args` that the next such call takes the shortcut."""
    step = mg.jit(function)
    for _ in range(3):
        step(*args)
    return step


def test_tensors_arrays_numbers_and_tuples_of_them_take_the_shortcut(monkeypatch):
    the_bridge()

    def f(pair, array, gain, name):
        return pair[0] * np.cos(gain) + array, (None, pair[1] * gain)

    def arguments(n):
        return (mg.full(2, n), mg.arange(9.0)[3:5] + n), np.full(4, n, "float32")[::2], n, "text"

    step = warmed_up(f, *arguments(1.0))
    monkeypatch.setattr(Jitted, "_find", None)
    (first, (nothing, second)), expected = step(*arguments(2.0)), f(*arguments(2.0))
    assert_close([first, second], [expected[0], expected[1][1]], 1e-6)
    assert nothing is None and repr(step).startswith("<mg.jit(f): 4 calls")


def test_lists_dicts_and_leaves_that_need_gradients_take_the_shortcut(monkeypatch):
    the_bridge()

    def f(params, x):
        loss = (params["scale"] * x + params["shifts"][1]).sum()
        return {"loss": loss.detach(), "more": [loss.backward()[x], (None, params["shifts"][0] + 1)]}

    def arguments(n):
        return {"scale": mg.full(2, n), "shifts": [mg.full(3, n), mg.full(2, -n)]}, mg.full(2, 3.0, requires_grad=True)

    step = warmed_up(f, *arguments(1.0))
    monkeypatch.setattr(Jitted, "_find", None)
    got = mg.tree.map(lambda x: x.tolist(), step(*arguments(2.0)))
    assert got == {"loss": 8, "more": [[2, 2], (None, [3, 3, 3])]}


@pytest.mark.parametrize(
    "other",
    [
        lambda: {"b": [mg.ones(2)], "a": mg.full(2, 2.0, requires_grad=True)},
        lambda: {"a": mg.ones(2, requires_grad=True), "c": [mg.ones(2)]},
        lambda: {"a": mg.ones(2, requires_grad=True)},
        lambda: {"a": mg.ones(2, requires_grad=True), "b": [mg.ones(2)], "c": None},
        lambda: {"a": mg.ones(2, requires_grad=True), "b": [mg.ones(2), mg.ones(2)]},
        lambda: {"a": mg.ones(2, requires_grad=True), "b": (mg.ones(2),)},
        lambda: {"a": mg.ones(2), "b": [mg.ones(2)]},
    ],
)
def test_other_dicts_do_not_take_the_shortcut(other):
    def f(tree):
        traits = repr(mg.tree.map(lambda x: x.requires_grad, tree))
        return mg.tree.leaves(tree)[0].detach() + sum(i * ord(letter) for i, letter in enumerate(traits))

    step = warmed_up(f, {"a": mg.ones(2, requires_grad=True), "b": [mg.ones(2)]})
    assert step(other()).tolist() == f(other()).tolist()


def test_a_result_on_the_tape_does_not_take_the_shortcut_of_a_leaf(monkeypatch):
    the_bridge()
    step = warmed_up(lambda x: x.detach() + 1, mg.ones(2, requires_grad=True))
    monkeypatch.setattr(Jitted, "_call", lambda *args: "in Python")
    assert step(mg.ones(2, requires_grad=True)).tolist() == [2, 2]
    assert step(mg.ones(2, requires_grad=True) * 2) == "in Python"


@pytest.mark.parametrize(
    "other",
    [
        lambda: (mg.ones(3), mg.ones(1)),
        lambda: (mg.ones(2, "int64"), mg.ones(2)),
        lambda: [mg.ones(2), mg.ones(2)],
        lambda: (mg.ones(2), mg.ones(2), mg.ones(2)),
        lambda: (mg.ones(2), np.ones(2)),
        lambda: (mg.ones(2), 2.0),
        lambda: (mg.ones(2),) * 2,
        lambda: (mg.ones(2, requires_grad=True), mg.ones(2)),
    ],
)
def test_other_arguments_do_not_take_the_shortcut(other):
    def f(xs):
        return sum(xs) + (xs[0] is xs[1]) + 2 * isinstance(xs, list) + 4 * xs[0].requires_grad

    got, expected = warmed_up(f, (mg.ones(2), mg.ones(2)))(other()), f(other())
    assert (got.tolist(), got.dtype) == (expected.tolist(), expected.dtype)


@pytest.mark.parametrize("passed", [lambda w: w, lambda w: w[::-1]])
def test_an_argument_in_the_memory_that_is_written_does_not_take_the_shortcut(passed):
    def outcome(wrap):
        w = mg.arange(4.0)
        step = wrap(lambda x: w.assign(w + 1).sum() * 0 + x)
        return [step(x).tolist() for x in (*[mg.ones(4)] * 3, passed(w))]

    assert outcome(mg.jit) == outcome(lambda f: f)


@pytest.mark.parametrize("count", [1, 70])
def test_the_shortcut_marks_the_tensors_that_it_writes(count):
    ws = [mg.ones(1, requires_grad=True) for _ in range(count)]
    step = warmed_up(mg.no_grad()(lambda: [w.assign(w * 2) for w in ws] and None))
    losses = [(w * w).sum() for w in ws]
    assert step() is None
    for loss in losses:
        with pytest.raises(mg.TapeError):
            loss.backward()


def test_a_result_has_no_tape_and_a_failed_check_changes_nothing(either_way):
    w = mg.ones(3, requires_grad=True)
    opt = optim.SGDConfig().init()
    step = warmed_up(lambda i: (loss := w[i].sum(), opt.step(0.25, [w], loss.backward()))[0], mg.tensor([1]))
    with pytest.raises(mg.TapeError, match="no tape"):
        step(mg.tensor([1])).backward()
    with pytest.raises(IndexError, match="7"):
        step(mg.tensor([7]))
    assert w.tolist() == [1, 0, 1]


def test_the_shortcut_makes_results_like_those_of_other_calls():
    w = mg.ones(2, requires_grad=True)
    step = mg.jit(lambda: (w * 2, w.detach() + 1))
    (_, slow, *quick), before = [step() for _ in range(4)], mg.ones(())
    ids = [x.id for pair in (*quick, (before,)) for x in pair]
    assert ids == sorted(set(ids))
    for got, expected in zip(quick[0], slow):
        for slot in {*slots_of(mg.Tensor)} - {"id", "_data", "_node"}:
            assert getattr(got, slot) is getattr(expected, slot)
        assert got.tolist() == expected.tolist() and not np.shares_memory(got._data, quick[1][0]._data)
    taped, untaped = quick[0]
    assert (taped._node.id, untaped._node) == (taped.id, None) and taped._node.output is taped._data


def test_calls_keep_nothing_and_code_is_freed_without_the_garbage_collector():
    the_bridge()
    model, x = nn.Linear(2, 2), mg.ones((4, 2))
    step, gain = warmed_up(lambda x, gain: model(x) * gain, x, 0.5), float("0.25")
    counted = [x._data, gain, None, True, np.ndarray, model]
    gc.disable()
    try:
        before = list(map(sys.getrefcount, counted))
        results = [weakref.ref(step(x, gain)._data) for _ in range(1000)]
        assert not any(result() is not None for result in results)
        del results
        assert np.abs(np.subtract(list(map(sys.getrefcount, counted)), before)).max() < 100
        call = weakref.ref(step._last_replayed.call)
        step._last_replayed = None
        step._trace_cache.variants.clear()
        step._trace_cache.last = None
        assert call() is None
    finally:
        gc.enable()


def test_other_threads_run_during_a_step():
    """The step's C waits for a flag that only another Python thread can set, so it must have released the GIL."""
    the_bridge()
    source = "int step(volatile int **memory) { *memory[0] = 1; while (*memory[0] < 2) {} return 0; }"
    call, flag = warmed_up(lambda x: x + 1, mg.ones(1))._last_replayed.call, np.zeros(1, np.intc)
    call._step, call._pointers[0] = toolchain.load(source).step, flag.ctypes.data

    def answer():
        while not flag[0]:
            time.sleep(0.001)
        flag[0] = 2

    threading.Thread(target=answer).start()
    call.in_c(the_bridge())([np.ones(1, "float32")])
    assert flag[0] == 2


def test_threads_that_share_a_step_run_one_at_a_time_even_after_a_failure():
    total, table = mg.zeros(()), mg.arange(1000.0)
    step = warmed_up(lambda i, gain: total.assign(total + 1) * 0 + (table * gain)[i], mg.tensor(0), 1.0)
    with pytest.raises(IndexError):
        step(mg.tensor(1000), 1.0)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda i: step(mg.tensor(i), float(i)).item(), range(1000)))
    assert results == [i * i for i in range(1000)] and total.item() == 1003


def test_the_shortcut_respects_transforms_and_no_grad():
    w = mg.ones(1, requires_grad=True)
    step = warmed_up(lambda x: w * x, x := mg.ones(1))
    assert mg.grad(lambda x: step(x).sum())(x).tolist() == [1]
    with mg.no_grad():
        assert not step(x).requires_grad
    assert step(x).requires_grad


@pytest.mark.parametrize("wait", [True, False])
def test_the_c_is_loaded_only_for_a_function_that_is_called_often(monkeypatch, wait):
    the_bridge()
    monkeypatch.setattr(bridge, "_loader", bridge._Loader())
    monkeypatch.setattr(bridge, "AFTER_CALLS", 8)
    step, x, end = mg.jit(mg.exp, wait=wait), mg.zeros(1), time.monotonic() + 60
    assert [step(x).item() for _ in range(7)] == [1] * 7 and not bridge._loader.has_tried
    while step(x).item() == 1 and not step._last_replayed and not wait and time.monotonic() < end:
        time.sleep(0.01)
    monkeypatch.setattr(Jitted, "_find", None)
    assert step(x).item() == 1


def test_the_c_agrees_with_python_on_dicts_that_change_at_random():
    random, source = np.random.default_rng(0), Source("", "")
    keys, values = [f"key{i}" for i in range(12)], [object(), object()]
    for mapping in ({}, vars(type("Box", (), {})())):  # an instance shares its keys with its class
        for _ in range(150):
            guards = [names_guard(source, holder, mapping) for holder in (object(), object)]  # an instance, a class
            guards.append(key_guard(source, mapping, keys[random.integers(12)]))
            tests = [the_bridge().for_reads([guard.read], [guard.value]) for guard in guards]
            dict_tests = [maker.for_dicts([{"a": 1}, mapping]) for maker in (the_bridge(), guard_set.GuardTestMaker())]
            items = [*mapping.items()]
            for key in [keys[i] for i in random.integers(12, size=20)]:
                if (choice := random.integers(40)) < 20:
                    mapping.pop(key, None)
                elif choice < 39:
                    mapping[key] = values[choice % 2]
                else:
                    mapping.clear()
                assert [test() for test in tests] == [guard.read() is guard.value for guard in guards]
                assert [test() for test in dict_tests] == [[*mapping.items()] == items] * 2


def test_an_error_in_a_read_comes_through_the_c():
    with pytest.raises(ZeroDivisionError):
        the_bridge().for_reads([lambda: 1 / 0], [None])()


def test_arrays_of_another_layout_leave_the_c_unused(monkeypatch):
    monkeypatch.setattr(bridge, "OBJECT_HEADER_BYTES", bridge.OBJECT_HEADER_BYTES - 8)
    (loader := bridge._Loader()).load()
    assert loader.has_tried and loader.bridge is None
