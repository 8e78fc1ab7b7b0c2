"""Whatever the Python of a compiled body changes or reads, the result is that of eager mode, or an error."""

import sys
import types

import numpy as np
import pytest

import minigrad as mg
from minigrad import nn, optim
from minigrad.compiler import simplify
from tests.helpers import assert_close, leaf

SWITCHES = {
    "eval": lambda model: model.eval(),
    "freeze": lambda model: model[0].freeze(),
    "requires_grad": lambda model: setattr(model[0].bias, "requires_grad", False),
    "a setting": lambda model: setattr(model[1], "p", 0.0),
    "a new attribute": lambda model: setattr(model, "scale", 3.0),
    "a removed attribute": lambda model: vars(model).pop("shift", None),
    "a new key": lambda model: model.options.update(power=3),
    "an element of an array": lambda model: model.table.fill(2),
}


def train_with(switch, wrap, taken):
    mg.seed(0)
    model, opt = nn.Sequential(nn.Linear(2, 2), nn.Dropout(0.5)), optim.SGDConfig().init()
    model.shift, model.options, model.table = 1.0, {}, np.ones(2, "float32")

    def step(x, now):
        mg.cond(now, lambda: (switch(model), None)[1], lambda: None)
        y = model(x) * getattr(model, "scale", 1) * model.table + getattr(model, "shift", 0)
        loss = (y ** model.options.get("power", 2)).mean()
        if loss.requires_grad:
            opt.step(0.01, model, loss.backward())
        return loss.detach()

    step = wrap(step)
    return mg.stack([step(mg.ones((4, 2)), mg.tensor(now)) for now in taken])


@pytest.mark.parametrize("name", SWITCHES)
@pytest.mark.sampled(every=3)
def test_a_change_in_a_branch_happens_when_the_branch_is_taken(name):
    taken = [False] * 5 + [True, False, True, False]
    assert_close(train_with(SWITCHES[name], mg.jit, taken), train_with(SWITCHES[name], lambda f: f, taken), 1e-5)


class Counter(nn.Module):
    count = 0

    def forward(self, x):
        self.count += 1
        return x + self.count


class Remembering(nn.Module):
    def forward(self, x):
        self.state = self.state + x if hasattr(self, "state") else x
        return self.state


class Doubling(nn.Module):
    value = None

    def forward(self, x):
        self.value = np.ones((), "float32") if self.value is None else self.value * 2
        return x + self.value


class FirstIterationDiffers(nn.Module):
    def forward(self, x):
        is_first, self.has_run = not hasattr(self, "has_run"), True
        return x * 5 if is_first else x + 1


class Growing(nn.Module):
    def __init__(self):
        self.seen = set()

    def forward(self, x):
        self.seen.add(len(self.seen))
        return x + len(self.seen)


@pytest.mark.parametrize("kind", [Counter, Remembering, Doubling, FirstIterationDiffers, Growing])
def test_a_loop_whose_iterations_would_differ_is_refused_and_leaves_nothing_behind(kind):
    cell = kind()
    before = repr(vars(cell))
    with pytest.raises(mg.JitError, match="body of a compiled loop"):
        mg.jit(lambda x: mg.scan(lambda carry, _: (cell(carry), None), x, length=4)[0])(mg.tensor(1.0))
    assert repr(vars(cell)) == before


def test_a_table_that_is_filled_on_first_use_is_no_obstacle():
    tables = {}

    def iteration(carry, _):
        return carry * tables.setdefault("factor", np.float32(2)), None

    assert mg.jit(lambda x: mg.scan(iteration, x, length=3)[0])(mg.tensor(1.0)) == 8


def test_a_loop_that_takes_no_iteration_changes_nothing():
    state = types.SimpleNamespace(has_run=False)

    def body(x):
        state.has_run = True
        return x + 1

    count_up = mg.jit(lambda x: mg.while_loop(lambda x: x < 3, body, x))
    assert (count_up(mg.tensor(5)), state.has_run) == (5, False)
    assert (count_up(mg.tensor(0)), state.has_run) == (3, True)


def test_a_body_that_reads_an_iterator_is_refused_before_it_has_taken_anything():
    numbers = iter(range(100))
    total = mg.jit(lambda x: mg.scan(lambda carry, _: (carry + next(numbers), None), x, length=3)[0])
    with pytest.raises(mg.JitError, match="takes a value from numbers"):
        total(mg.tensor(0))
    assert next(numbers) == 0


def test_an_accumulator_keeps_its_gradients_while_the_branch_that_steps_is_not_taken(run):
    v, w, opt, accumulator = leaf(0.0), leaf(0.0), optim.SGDConfig().init(), optim.GradientsAccumulator()

    @run
    def micro_step(param, is_last):
        accumulator.accumulate([v, w], (3 * param).backward())
        mg.cond(is_last, lambda: (opt.step(1.0, [v, w], accumulator.grads()), None)[1], lambda: None)

    for round_ in range(1, 5):
        micro_step(v, mg.tensor(False))
        micro_step(w, mg.tensor(True))
        assert (v.item(), w.item()) == (-3 * round_, -3 * round_)


@pytest.mark.parametrize("read", [lambda grads, x: x in grads, lambda grads, x: grads.get(x) is not None])
def test_a_gradient_that_a_branch_leaves_out_is_missing_from_the_map(read):
    a, b = leaf(1.0), leaf(1.0)

    def gradients(first):
        return mg.cond(first, lambda: 2 * a, lambda: 3 * b).backward()

    inside, returned = mg.jit(lambda first: read(gradients(first), a)), mg.jit(gradients)
    for first in [True, False, False, True, False]:
        assert inside(mg.tensor(first)) == first
        assert read(returned(mg.tensor(first)), a) == first


@pytest.mark.slow
def test_the_work_for_a_chain_of_branches_does_not_double_with_each(monkeypatch):
    passes, trimmed = [], simplify._trimmed
    monkeypatch.setattr(simplify, "_trimmed", lambda *args: passes.append(None) or trimmed(*args))

    def chain(n, x, k):
        return mg.cond(k == n, lambda: x * n, lambda: chain(n - 1, x, k)) if n else x

    assert mg.jit(mg.grad(lambda x, k: chain(12, x, k)))(mg.tensor(1.0), mg.tensor(2)) == 2
    assert 0 < len(passes) < 2**12


@pytest.mark.parametrize("max_steps", [sys.maxsize, 2**50])
def test_a_max_steps_that_no_memory_could_hold_is_named(max_steps):
    slope = mg.jit(mg.grad(lambda x: mg.while_loop(lambda c: c < 100, lambda c: c * c, x, max_steps=max_steps)))
    with pytest.raises(MemoryError, match="max_steps"):
        list(map(slope, [mg.tensor(2.0)]))
