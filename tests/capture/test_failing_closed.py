"""The guards fail closed: if they cannot be sure that a trace still fits, the function's Python runs again.

In each test, eager mode gives the expected value.
"""

import gc
import importlib
import statistics
import sys
import threading
import types
import weakref
from collections import deque

import numpy as np
import pytest

import minigrad as mg
from minigrad import nn, optim
from minigrad.guards import opcodes
from tests.helpers import assert_close, python, python_runs

pytestmark = pytest.mark.filterwarnings("ignore:mg.jit:RuntimeWarning")  # about running the Python often


def assert_change_is_seen(function, change):
    """Check that `change()` affects the jitted function as it does eager mode. Five calls come first, so C checks."""
    compiled = mg.jit(function)
    before = [compiled().item() for _ in range(5)][-1]
    change()
    assert function().item() != pytest.approx(before)
    assert compiled().item() == pytest.approx(function().item())


def a_layer():
    return nn.Linear(2, 2)


NEW_LAYERS = {
    "into an empty list": (list, lambda holder: holder.append(a_layer())),
    "into an empty dict": (dict, lambda holder: holder.update(extra=a_layer())),
    "into a list of numbers": (lambda: [1, 2], lambda holder: holder.append(a_layer())),
    "for a None": (lambda: [None], lambda holder: holder.__setitem__(0, a_layer())),
    "into a list in a dict": (lambda: {"a": []}, lambda holder: holder["a"].append(a_layer())),
    "into a list in a tuple": (lambda: ([], 1), lambda holder: holder[0].append(a_layer().weight)),
    "out of a list": (lambda: [a_layer()], list.clear),
}


@pytest.mark.parametrize("name", NEW_LAYERS)
def test_a_layer_that_is_put_somewhere_later(name):
    make, change = NEW_LAYERS[name]
    model = a_layer()
    model.extras = make()
    assert_change_is_seen(lambda: sum((p * p).sum() for p in model.parameters()), lambda: change(model.extras))


class PlainObject:
    pass


class Tagged(nn.Parameter):
    pass


HOLDERS = {
    "an object": PlainObject,
    "a namespace": types.SimpleNamespace,
    "a module": nn.Identity,
    "a tensor's subclass": lambda: Tagged(mg.ones(1)),
    "a function": lambda: lambda: None,
    "a class": lambda: type("Settings", (), {}),
    "a subclass of dict": type("Table", (dict,), {}),
    "a subclass of deque": type("Queue", (deque,), {}),
}
CHANGES = {
    "set": lambda holder: setattr(holder, "old", 5.0),
    "added": lambda holder: setattr(holder, "new", 7.0),
    "removed": lambda holder: delattr(holder, "old"),
    "moved": lambda holder: (setattr(holder, "new", holder.old), delattr(holder, "old")),
    "added in the place of another": lambda holder: (setattr(holder, "new", 7.0), delattr(holder, "unread")),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("kind", HOLDERS)
def test_an_attribute_of_any_object(kind, change):
    holder = HOLDERS[kind]()
    holder.old, holder.unread = 2.0, 0.0
    assert_change_is_seen(
        lambda: mg.ones(()) * getattr(holder, "old", 3.0) + 10 * getattr(holder, "new", 0.0),
        lambda: CHANGES[change](holder),
    )


@pytest.mark.parametrize("name", ["_types", "_typing_of_mine", "colorsys", "scipy_like", "statistics"])
def test_a_users_module_is_guarded_whatever_its_name(name, tmp_path, monkeypatch):
    (tmp_path / f"{name}.py").write_text("class Settings:\n    scale = 1.0\ndef scale():\n    return Settings.scale\n")
    spec = importlib.util.spec_from_file_location(name, tmp_path / f"{name}.py")
    module = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, name, module)
    spec.loader.exec_module(module)
    assert_change_is_seen(lambda: mg.ones(()) * module.scale(), lambda: setattr(module.Settings, "scale", 2.0))
    assert_change_is_seen(lambda: mg.ones(()) * module.Settings.scale, lambda: setattr(module.Settings, "scale", 3.0))


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
def test_a_draw_inside_a_library_is_new_on_each_call():
    matlib, normal = importlib.import_module("numpy.matlib"), statistics.NormalDist()
    for step in [mg.jit(lambda x: x * normal.samples(1)[0]), mg.jit(lambda x: x * float(matlib.rand(1)[0, 0]))]:
        assert len({step(mg.tensor(1.0)).item() for _ in range(4)}) == 4


def template():
    return "{0.factor}"


def by_name(holder, pattern, new, count):
    return getattr(holder, pattern.replace("?", new, count))


READS = {
    "a returned format": lambda settings: float(template().format(settings)),
    "a format in a constant tuple": lambda settings: float(("{0.factor}", "")[len("")].format(settings)),
    "a computed name": lambda settings: by_name(settings, "?", "factor", 1),
}


@pytest.mark.parametrize("read", READS)
def test_an_attribute_that_no_bytecode_names(read):
    settings = PlainObject()
    settings.factor = 1
    assert_change_is_seen(lambda: mg.ones(()) * READS[read](settings), lambda: setattr(settings, "factor", 5))


def test_the_type_of_a_float_argument_in_a_generator_expression():
    assert mg.jit(lambda x, rate: x * (2 if all(type(v) is float for v in [rate]) else 3))(mg.ones(()), 0.5) == 2


def test_an_opcode_that_is_not_known_makes_the_python_run_again(monkeypatch):
    monkeypatch.setattr(opcodes, "KNOWN", opcodes.KNOWN - {"UNARY_INVERT"})
    step = mg.jit(lambda x: ~x)
    assert [step(mg.tensor(True)).item() for _ in range(3)] == [False] * 3
    assert python_runs(step) == 3


def test_threads_never_get_the_same_draws():
    draws, seen = [mg.jit(lambda: mg.random.uniform(50_000, dtype="float64").sum()) for _ in range(2)], []
    draws.append(lambda: mg.random.uniform(50_000, dtype="float64").sum())
    threads = [threading.Thread(target=lambda f=f: seen.extend([f().item() for _ in range(300)])) for f in draws]
    for draw in draws:
        draw()
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len({round(total, 7) for total in seen}) == 900


def test_a_model_that_has_been_replaced_is_freed():
    notebook, weights = types.SimpleNamespace(), []

    @mg.jit
    def step(x):
        notebook.opt.step(0.1, notebook.model, notebook.model(x).sum().backward())

    for _ in range(4):
        notebook.model, notebook.opt = a_layer(), optim.AdamConfig().init()
        weights.append(weakref.ref(notebook.model))
        for _ in range(4):
            step(mg.ones(2))
    gc.collect()
    assert [weight() is not None for weight in weights] == [False, False, False, True]


# What can change between two steps of `for_each`


def both_ways(make):
    """Check three passes of `for_each` against a Python loop. `make()` returns a step and its loader."""
    step, loader = make()
    expected = mg.stack([step(*batch) for _ in range(3) for batch in loader])
    step, loader = make()
    step = mg.jit(step)
    assert_close(mg.concatenate([step.for_each(loader) for _ in range(3)]), expected, 1e-5)


@pytest.mark.parametrize("what", ["a number", "a tensor", "the mode", "the data"])
def test_for_each_sees_what_a_schedule_changes(what):
    def make():
        mg.seed(0)
        model, opt, data = nn.Linear(1, 1), optim.SGDConfig().init(), np.ones((6, 1), "float32")
        ramp = types.SimpleNamespace(number=0.0, tensor=mg.zeros(()))

        def schedule(n):
            if what == "a number":
                ramp.number = n / 4
            elif what == "a tensor":
                ramp.tensor.assign(n / 4)
            elif what == "the mode":
                model.train(n % 4 < 2)
            else:
                data[...] = n
            return 0.01

        def step(x):
            result = x.sum() * (1 + ramp.number + ramp.tensor + model.training)
            opt.step(schedule, model, model(x).sum().backward())
            return result

        return step, mg.data.DataLoader(data, batch_size=1)

    both_ways(make)


def test_for_each_sees_what_the_step_writes_into_the_data():
    def make():
        data = mg.arange(6.0)

        def step(x):
            data.assign(mg.roll(data, 2) + x)
            return x.sum()

        return step, mg.data.DataLoader(data, batch_size=1)

    both_ways(make)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it limits the address space")
def test_compiled_code_that_runs_out_of_memory_raises_and_leaves_the_state_whole():
    program = """
import resource, minigrad as mg
count, query, keys = mg.zeros(()), mg.ones((12, 1)), mg.ones((40_000_000, 1))
attend = mg.jit(lambda q, k: (count.assign(count + 1), mg.nn.functional.scaled_dot_product_attention(q, k, k))[1])
attend(query, keys[:50])
resource.setrlimit(resource.RLIMIT_AS, (2 << 30, 2 << 30))
try:
    attend(query, keys)
except MemoryError:
    print(count.item(), attend(query, keys[:50]).mean().item())
"""
    assert [round(float(x), 4) for x in python("-c", program, OPENBLAS_NUM_THREADS=1).stdout.split()] == [1, 1]
