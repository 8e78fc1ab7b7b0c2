"""The blocks that change a thread's mode, such as `mg.no_grad`, and the stack of interpreters."""

import contextlib
import itertools
import sys
import threading

import numpy as np
import pytest

import minigrad as mg
from minigrad import nn, optim
from minigrad.core.dispatch import apply
from minigrad.core.interpreters import Interpreter
from minigrad.core.modes import mode
from minigrad.ops.undo import Undo
from minigrad.parallel import Replicas
from tests.helpers import assert_close, leaf, python


def test_enable_grad_undoes_no_grad(run):
    @mg.enable_grad()
    def slope(x):
        return (x * x).backward()[x]

    @mg.no_grad()
    def outside(x):
        with mg.enable_grad():
            with mg.no_grad():
                assert not (x * 2).requires_grad
            assert (x * 2).requires_grad
        assert not (x * 2).requires_grad
        return slope(x)

    assert run(outside)(leaf(3.0)).item() == 6


@pytest.mark.parametrize("switch", [mg.no_grad, mg.definitions_only])
def test_a_switch_ends_with_its_block_and_stays_in_its_thread(switch):
    seen = []
    with pytest.raises(KeyError), switch():
        thread = threading.Thread(target=lambda: seen.append((mode.grad, mode.use_kernels)))
        thread.start()
        thread.join()
        assert not (mode.grad and mode.use_kernels)
        raise KeyError
    assert seen == [(mode.grad, mode.use_kernels)] == [(True, True)]


def test_definitions_only_runs_a_jitted_functions_python(capsys):
    doubled = mg.jit(lambda x: print("ran") or x * 2)
    doubled(mg.ones(1))
    with mg.definitions_only():
        assert doubled(mg.ones(1)).tolist() == [2]
    doubled(mg.ones(1))
    assert capsys.readouterr().out == "ran\nran\n"


class Log(Interpreter):
    """An interpreter that appends a line to `lines` for each op, and then passes the op down the stack."""

    def __init__(self, label, lines):
        self.label, self.lines = label, lines

    def apply(self, primitive, inputs, attrs):
        self.lines.append(f"{self.label} {primitive.name} {inputs[0].shape}")
        return apply(primitive, *inputs, **attrs)


def test_an_op_goes_from_the_top_of_the_stack_to_the_bottom():
    lines = []

    def example(x):
        with Log("top", lines):
            return x.exp()

    with Log("bottom", lines):
        mg.vmap(example)(mg.ones((5, 2)))
    assert [line for line in lines if "exp" in line] == ["top exp (2,)", "bottom exp (5, 2)"]
    assert mode.interpreter is None


def inside(block):
    """Return a decorator that runs a function inside `with block():`."""

    def wrap(function):
        def wrapped(x):
            with block():
                return function(x)

        return wrapped

    return wrap


WRAPPERS = {
    "vmap": mg.vmap,
    "anomalies": inside(mg.detect_anomaly),
    "undo": inside(Undo),
    "log": inside(lambda: Log("", [])),
}


@pytest.mark.parametrize("order", list(itertools.permutations(WRAPPERS)), ids="-".join)
def test_interpreters_nest_in_any_order(order):
    function, x = mg.grad(lambda x: nn.functional.log_softmax(x * x)[0]), np.linspace(-1, 1, 6).reshape(3, 2)
    for name in order:
        function = WRAPPERS[name](function)
    assert_close(function(mg.tensor(x)), 2 * x * ([1, 0] - np.exp(x * x) / np.exp(x * x).sum(1, keepdims=True)))


@pytest.mark.parametrize("order", [("vmap", "anomalies"), ("anomalies", "vmap")])
def test_an_anomaly_is_found_on_either_side_of_vmap(order):
    function = mg.grad(lambda x: x.sqrt())
    for name in order:
        function = WRAPPERS[name](function)
    with pytest.raises(mg.AnomalyError, match="gradient of sqrt"):
        function(mg.tensor([1.0, 0.0]))


@pytest.mark.parametrize("block", [contextlib.nullcontext, mg.definitions_only, mg.detect_anomaly])
def test_replicas_work_in_the_callers_mode(block):
    seen = []
    with block():
        expected = mode.use_kernels, mode.interpreter
        Replicas(nn.Linear(1, 1), ["cpu:0", "cpu:1"]).run(
            lambda model, x: seen.append((mode.use_kernels, mode.interpreter)) or model(x).mean(), mg.ones((2, 1))
        )
    assert seen == [expected] * 2


def test_an_error_has_its_problem_and_cure_as_fields():
    with pytest.raises(mg.ShapeError) as caught:
        mg.ones(2) + mg.ones(3)
    error = caught.value
    assert error.problem == "add cannot broadcast shapes (2,) and (3,)."
    assert error.cure.startswith("Counting from the last axis")
    assert str(error) == f"{error.problem} {error.cure}"


def test_importing_leaves_the_allocator_alone():
    script = """
import minigrad as mg
from minigrad import optim
from minigrad.numpy_kernels.scratch import keep_freed_memory
mg.jit, mg.ones(3) * 2
print(keep_freed_memory.cache_info().misses)
"""
    assert python("-c", script).stdout == "0\n"


def interrupted(action, place):
    """Run `action`, with a Ctrl-C at the start or the end of its function call number `place`. Say if it struck."""
    places = itertools.count()

    def strike(frame, event, argument):
        is_switching = event in ("call", "c_return") and frame.f_globals["__name__"] == "minigrad.core.modes"
        if is_switching and next(places) == place:
            raise KeyboardInterrupt

    try:
        sys.setprofile(strike)
        action()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    return False


def test_ctrl_c_anywhere_in_a_step_leaves_the_settings_as_they_were():
    """Otherwise, one Ctrl-C in a notebook could silently turn `mg.jit` off for good."""

    class Unusual(optim.SGDConfig):
        def update(self, lr, param, grad, state):
            return param - float(lr) * grad.detach(), state

    w, grads, opt = leaf([1.0]), [mg.ones(1)], Unusual().init()
    opt.step(0.1, [w], grads)  # the first step tries to trace the rule, and so makes more calls than the rest
    before = vars(mode).copy()
    for place in itertools.count():
        struck = interrupted(lambda: opt.step(0.1, [w], grads), place)
        after = vars(mode).copy()
        vars(mode).update(before)
        assert after == before
        if not struck:
            break
    assert place > 4
