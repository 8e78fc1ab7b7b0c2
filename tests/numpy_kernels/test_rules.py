"""The optimizer's kernel is traced from the update rule, and equals it. Where tracing fails, the definition runs."""

import dataclasses
import gc
import signal
import sys
import time
from dataclasses import dataclass

import numpy as np
import pytest

import minigrad as mg
from minigrad import optim
from minigrad.numpy_kernels import updates
from minigrad.optim import kernels
from minigrad.optim.rule_calls import Update
from tests.helpers import RULES, assert_close, leaf

SHAPES = [(3, 2), (3, 2), (4, 5), (1, 1), (updates.SMALL // 64 + 1, 64), (updates.BLOCK // 50, 101)]
OPTIONS = {
    optim.SGDConfig: [{"momentum": 0.9, "dampening": 0.1}, {"momentum": 0.9, "nesterov": True}],
    optim.AdamConfig: [{"amsgrad": True}],
    optim.RMSPropConfig: [{"momentum": 0.5, "centered": True}],
}


def rule(update, **state):
    """Return a config as a student might write it, from `update(lr, param, grad, state)` and the first state."""
    first = tuple(state.items())

    @dataclass(frozen=True)
    class Rule(optim.OptimizerConfig):
        def init_state(self, param):
            return {name: mg.full_like(param, value) if name == "m" else value for name, value in first}

        def update(self, lr, param, grad, state):
            return update(lr, param, grad, state)

    return Rule()


STUDENTS = {
    "norms": rule(lambda lr, w, g, s: (w - lr * g * mg.linalg.norm(w) / (abs(g).max() + g.square().mean()), s)),
    "a running number": rule(
        lambda lr, w, g, s: (w - lr * g / (1 + s["size"]), {"size": s["size"] * 0.5 + abs(g).sum()}), size=0.0
    ),
    "the old weights": rule(lambda lr, w, g, s: (w - lr * g + 0.5 * (w - s["m"]), {"m": w}), m=0.0),
    "a swap": rule(lambda lr, w, g, s: (s["m"], {"m": w - lr * g}), m=1.0),
    "the gradient as state": rule(lambda lr, w, g, s: (w - lr * s["m"], {"m": g}), m=0.0),
    "choices": rule(
        lambda lr, w, g, s: (mg.where(s["t"] % 2 == 0, w - lr * g.sign(), w.clip(-1, 1)), {"t": s["t"] + 1}), t=0
    ),
    "rows": rule(lambda lr, w, g, s: (w - lr * (g - g.mean(-1, keepdims=True)), s)),
    "an op that NumPy lacks": rule(lambda lr, w, g, s: (w - lr * mg.sigmoid(g), s)),
    "its size": rule(lambda lr, w, g, s: (w - lr * g / w.size**0.5, s)),
}
CONFIGS = {
    **{f"{kind.__name__}({options})": kind(**options) for kind in RULES for options in [{}, *OPTIONS.get(kind, [])]},
    **{f"{kind.__name__} with decay": kind(weight_decay=0.1) for kind in RULES},
    **STUDENTS,
}


def train(config, shapes=SHAPES, dtype="float64", device="cpu", before_step=lambda step: None):
    """Return the weights and the state after five steps. The first parameter misses a step, so the counts differ."""
    rng, opt = np.random.default_rng(0), config.init().add_group("1", lr_scale=0.5)
    params = [leaf(rng.normal(size=shape), dtype, device) for shape in shapes]
    for step in range(5):
        before_step(step)
        grads = {w.id: mg.tensor(rng.normal(size=w.shape), dtype, device) for w in params[step == 2 :]}
        opt.step(0.01 * (step + 1), params, mg.GradientsParams(grads))
    states = [entry["state"] for entry in opt.state_dict(params)["parameters"].values()]
    return [*params, *mg.tree.leaves(states)]


def assert_equals_definition(config, tolerance=1e-12, **arguments):
    mg.seed(0)
    got = train(config, **arguments)
    mg.seed(0)
    with mg.definitions_only():
        expected = train(config, **arguments)
    for a, b in zip(got, expected, strict=True):
        assert a.dtype == b.dtype
        assert_close(a, b, tolerance)


@pytest.fixture
def by_definition(monkeypatch):
    """Collect a parameter's path each time that a step outside `definitions_only` calls its update rule directly."""
    paths, assignments = [], Update.assignments

    def noted(self, rate):
        if mg.core.modes.mode.use_kernels:
            paths.append(self.path)
        return assignments(self, rate)

    monkeypatch.setattr(Update, "assignments", noted)
    return paths


@pytest.mark.sampled(every=3)
@pytest.mark.parametrize("name", CONFIGS)
def test_the_kernel_runs_and_equals_the_definition(name, by_definition):
    assert_equals_definition(CONFIGS[name], 1e-9 if "Muon" in name else 1e-12)
    assert by_definition == []


@pytest.mark.parametrize("name", [name for name in CONFIGS if "Muon" not in name and name != "rows"])
@pytest.mark.sampled(every=3)
def test_float32_and_odd_shapes(name, by_definition):
    assert_equals_definition(CONFIGS[name], 1e-5, shapes=[(), (1,), (7,), (), (updates.SMALL + 1,)], dtype="float32")
    assert by_definition == []


def test_on_a_gpu(gpu, by_definition):
    assert_equals_definition(optim.AdamWConfig(), shapes=SHAPES[:3], device=gpu)
    assert by_definition == []


def test_sign_at_the_edges():
    edges = [0.0, -0.0, 1e-45, -1e-45, 1e-30, 3e38, -np.inf, np.inf, np.nan]
    w = leaf(np.zeros(len(edges)), "float32")
    rule(lambda lr, w, g, s: (g.sign(), s)).init().step(1, [w], [mg.tensor(edges)])
    np.testing.assert_array_equal(w.numpy(), np.sign(np.float32(edges)))


GAIN, SETTINGS, ARRAY = 1.0, {"gain": 1.0}, np.ones(())


def gain():
    return GAIN


class Holder:
    gain = 1.0


IMPURE = {
    "a global": lambda lr, w, g, s: (w - GAIN * g, s),
    "a helper's global": lambda lr, w, g, s: (w - gain() * g, s),
    "a dict": lambda lr, w, g, s: (w - SETTINGS["gain"] * g, s),
    "an array": lambda lr, w, g, s: (w - float(ARRAY) * g, s),
    "a class": lambda lr, w, g, s: (w - Holder.gain * g, s),
    "a module": lambda lr, w, g, s: (w - sys.modules[__name__].GAIN * g, s),
    "NumPy's generator": lambda lr, w, g, s: (w - np.random.rand() * g, s),
    "minigrad's generator": lambda lr, w, g, s: (w - mg.random.normal(w.shape, dtype=w.dtype) * g, s),
    "a branch on a value": lambda lr, w, g, s: (w - (g if g.sum() > 0 else -g), s),
    "the rate as a float": lambda lr, w, g, s: (w - float(lr) * g, s),
}


@pytest.mark.parametrize("name", IMPURE)
def test_an_update_rule_that_reads_more_than_its_arguments(name, monkeypatch):
    def change(step):
        monkeypatch.setitem(globals(), "GAIN", step + 1.0)
        Holder.gain = SETTINGS["gain"] = ARRAY[()] = step + 1.0
        np.random.seed(step)

    assert_equals_definition(rule(IMPURE[name]), shapes=SHAPES[:3], before_step=change)


def test_an_update_rule_with_a_side_effect_runs_on_every_step():
    calls = []
    train(rule(lambda lr, w, g, s: calls.append(1) or (w, s)), shapes=SHAPES[:2])
    assert len(calls) == 9


def test_overriding_decayed(run):
    class Undecayed(optim.AdamWConfig):
        def decayed(self, lr, param):
            return param

    w, opt = leaf([1.0]), Undecayed(weight_decay=0.5).init()
    run(lambda: opt.step(0.1, [w], (w * 0).sum().backward()) and None)()
    assert w.tolist() == [1]


def test_patching_an_update_rule_or_replacing_its_config_takes_effect(monkeypatch):
    w, opt = leaf([1.0]), optim.SGDConfig().init()
    assert opt.step(0.5, [w], [mg.ones(1)])[0].item() == 0.5
    opt.config = dataclasses.replace(opt.config, weight_decay=2.0)
    assert [opt.step(0.5, [w], [mg.ones(1)])[0].item() for _ in range(3)] == [-0.5] * 3
    monkeypatch.setattr(optim.SGDConfig, "update", lambda self, lr, param, grad, state: (param * 4, state))
    assert opt.step(0.5, [w], [mg.ones(1)])[0].item() == -2


def test_a_gradient_that_is_another_parameter():
    a, b = leaf(np.full(updates.SMALL + 1, 1.0)), leaf(np.full(updates.SMALL + 1, 2.0))
    optim.SGDConfig().init().step(1.0, [a, b], mg.GradientsParams({a.id: b, b.id: a}))
    assert (a[0].item(), b[0].item()) == (-1, 1)


@pytest.mark.parametrize("size", [5, 100_000])
def test_the_generated_kernels_run_and_equal_their_definitions(size, device, monkeypatch):
    def updated():
        w, g, m, v = (mg.tensor(row, device=device) for row in np.random.default_rng(0).random((4, size)))
        optim.adamw_update(w, g, m, v, optim.AdamParams(0.1, 0.9, 0.99, 1e-8, 0.1, 3))
        optim.sgd_update(w, g, 0.3)
        return mg.stack([w, m, v])

    with mg.definitions_only():
        expected = updated()
    monkeypatch.delattr(kernels, "write_all")  # which the definition needs
    assert_close(updated(), expected)


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs a timer signal")
@pytest.mark.parametrize("how", ["fast", "by definition", "mixed"])
def test_ctrl_c_finds_a_step_whole_or_not_begun(how):
    """A step takes 1 from every weight, and adds 1 to every count."""
    counting = rule(lambda lr, w, g, s: (w - lr * g, {"m": s["m"] + 1, "t": s["t"] + 1}), m=0.0, t=0)
    params, opt = [leaf(np.zeros(size)) for size in [3] * 6 + [30_000] * 2], counting.init()
    if how != "fast":
        impure = rule(lambda lr, w, g, s: SETTINGS and (w - lr * g, {"m": s["m"] + 1, "t": s["t"] + 1}), m=0.0, t=0)
        opt.add_group("[16]" if how == "mixed" else "*", impure)
    grads, rng = [mg.ones_like(w) for w in params], np.random.default_rng(0)
    opt.step(1.0, params, grads)
    start = time.perf_counter()
    opt.step(1.0, params, grads)
    duration = time.perf_counter() - start
    before = signal.signal(signal.SIGALRM, signal.default_int_handler)
    gc.disable()  # a KeyboardInterrupt inside a callback of the garbage collector would be dropped
    try:
        for _ in range(150):
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, duration * rng.uniform(0.02, 1))
                for _ in range(10_000):
                    opt.step(1.0, params, grads)
            state = [entry["state"] for entry in opt.state_dict(params)["parameters"].values()]
            counts = {abs(end.item()) for x in (*params, *mg.tree.leaves(state)) for end in (x.min(), x.max())}
            assert counts == {opt.step_count}
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)
        gc.enable()
    assert mg.core.modes.mode.grad and mg.core.modes.mode.use_kernels


def test_optimizers_share_a_trace_only_while_their_rules_are_the_same(monkeypatch):
    @dataclass(frozen=True, slots=True)
    class Scaled(optim.OptimizerConfig):
        by: object = dataclasses.field(default=1.0, compare=False, repr=False)

        def update(self, lr, param, grad, state):
            return param - GAIN / (self.by() if callable(self.by) else self.by) * grad, state

    def step(config):
        return config.init().step(1, [leaf([0.0])], [mg.ones(1)])[0].item()

    assert [step(Scaled(by)) for by in (1.0, 2.0, 1.0, lambda: 4.0, lambda: 8.0)] == [-1, -0.5, -1, -0.25, -0.125]
    monkeypatch.setitem(globals(), "GAIN", 3.0)
    assert step(Scaled()) == -3
    decayed = step(optim.AdamWConfig(weight_decay=0.1))
    monkeypatch.setattr(updates, "graph_of", None)
    monkeypatch.delattr(Update, "assignments")
    assert (step(Scaled()), step(optim.AdamWConfig(weight_decay=0.1))) == (-3, decayed)
