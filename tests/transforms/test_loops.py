"""Each loop and branch gives what the Python that it stands for would, or raises an error that says why it cannot."""

import copy
import tracemalloc
from typing import NamedTuple

import numpy as np
import pytest

import minigrad as mg
from minigrad import nn, optim
from tests.helpers import assert_close, assert_same, leaf
from tests.transforms.random_loops import PYTHON, Program, derivatives


def outcome(seed, loops, wrap, device=None):
    """Return the derivatives from two calls of a random program, and the state that those calls leave behind."""
    program = Program(seed, loops, device=device)
    run, inputs = wrap(derivatives(program)), [leaf(x, device=device) for x in program.inputs]
    return [*run(*inputs), *run(*inputs), *program.state()]


def assert_like_python(seed, wrap, device=None):
    for got, expected in zip(outcome(seed, mg, wrap, device), outcome(seed, PYTHON, lambda f: f), strict=True):
        assert_close(got, expected, 1e-8)


@pytest.mark.sampled(every=10)
@pytest.mark.parametrize("seed", [*range(29), 82])
def test_random_bodies(seed):
    assert_like_python(seed, lambda f: f)


@pytest.mark.sampled(every=20)
@pytest.mark.parametrize("seed", [0, 1, 2, 3, 6, 7, 9, 10, 12, 13, 14, 16, 17, 19, 20, 21])
def test_random_bodies_compiled(seed):
    assert_like_python(seed, mg.jit)


@pytest.mark.sampled(every=4)
@pytest.mark.parametrize("seed", [0, 1, 2, 6, 16])
def test_random_bodies_on_a_gpu(seed, gpu, run):
    assert_like_python(seed, run, gpu)


@pytest.mark.sampled(every=12)
@pytest.mark.parametrize("seed", [1, 0, 2, 6, 9, 13])
def test_random_bodies_under_vmap_in_both_orders(seed, run):
    def of(loops):
        program = Program(seed, loops, effects=False)
        return lambda x, w: program(x, w) + x.sum() * w.sum(), program.inputs

    (ours, (x, w)), (python, _) = of(mg), of(PYTHON)
    xs, w = mg.tensor(np.stack([x, -0.7 * x, 0.3 * x])), mg.tensor(w)
    each, whole = run(
        lambda xs, w: (
            mg.vmap(mg.grad(ours, 1), (0, None))(xs, w),
            mg.grad(lambda xs: mg.vmap(ours, (0, None))(xs, w).square().sum())(xs),
        )
    )(xs, w)
    assert_close(each, mg.stack([mg.grad(python, 1)(x, w) for x in xs]), 1e-8)
    assert_close(whole, mg.stack([2 * python(x, w) * mg.grad(python)(x, w) for x in xs]), 1e-8)


def test_derivatives_of_a_power_to_the_fourth_order(run):
    def power(x):
        return mg.while_loop(lambda c: c[0] < 5, lambda c: (c[0] + 1, c[1] * x), (0, 1.0), max_steps=9)[1]

    def all_orders(x):
        second = mg.grad(mg.grad(power))
        return [power(x), mg.jvp(power, (x,), (1.0,))[1], second(x), mg.grad(mg.grad(second))(x)]

    assert [x.item() for x in run(all_orders)(mg.tensor(2.0))] == [32, 80, 160, 240]


def test_no_iterations_give_the_first_carry_and_empty_stacks(run):
    carry, ys = run(lambda c: mg.scan(lambda c, x: (c * x, {"y": mg.stack([c, c]) > 0}), c, mg.ones((0, 3))))(
        mg.ones(3)
    )
    assert_same(carry, np.ones(3, "float32"))
    assert_same(ys["y"], np.empty((0, 2, 3), bool))


def test_a_number_as_the_carry_takes_the_dtype_of_what_it_meets(run):
    def totals(xs):
        return mg.scan(lambda total, x: (total + x, total), 0, xs), mg.fori_loop(0, 4, lambda i, t: t + i * 0.1, 0)

    for dtype in ("float32", "float64"):
        (total, before), tenths = run(totals)(mg.tensor([0.5, 0.25], dtype))
        assert_same(mg.stack([*before, total]), np.array([0, 0.5, 0.75], dtype))
        assert tenths.item() == 0.1 + 0.2 + 3 * 0.1


def test_adding_to_the_carry_leaves_the_callers_tensor_alone(run):
    def body(total, x):
        total += x
        return total, total

    start = mg.zeros(2)
    assert run(lambda xs: mg.scan(body, start, xs)[1])(mg.ones((3, 2)))[:, 0].tolist() == [1, 2, 3]
    assert start.tolist() == [0, 0]


def test_a_carry_that_is_written_in_place_is_written_as_in_python(run):
    def body(i, table):
        table[i] = i * i
        return table

    table = mg.zeros(4, "int64")
    assert run(lambda: mg.fori_loop(0, 4, body, table))().tolist() == table.tolist() == [0, 1, 4, 9]


def test_parameters_and_modules_can_be_passed_on_in_the_carry(run):
    class State(NamedTuple):
        model: nn.Module
        weights: list

    model, w, opt = nn.Identity(), leaf(8.0), optim.SGDConfig().init()

    def body(state, _):
        opt.step(0.25, state.weights, state.model(state.weights[0]).square().backward())
        return state, state.weights[0]

    assert run(lambda: mg.scan(body, State(model, [w]), length=3)[1])().tolist() == [4, 2, 1]


def test_a_schedule_counts_the_steps_that_a_branch_really_takes(run):
    w, opt = leaf(0.0), optim.SGDConfig().init()

    def step():
        opt.step(lambda n: 10.0**n, [w], (-w).backward())

    def steps(flags):
        mg.scan(lambda _, flag: (None, mg.cond(flag, step, lambda: None)), None, flags)
        step()

    steps = run(steps)
    steps(mg.tensor([True, False, True]))
    steps(mg.tensor([False, False, True]))
    assert (w.item(), opt.step_count) == (11111, 5)


def test_a_branch_that_is_not_taken_fails_no_check_and_spoils_no_gradient(run):
    def pick(x, i):
        return mg.cond(i < 2, lambda: x[i].sqrt(), lambda: -x.sum())

    x = mg.tensor([4.0, 0.25])
    assert run(mg.vmap(mg.grad(pick), (None, 0)))(x, mg.tensor([1, 7, 0])).tolist() == [[0, 1], [-1, -1], [0.25, 0]]


@pytest.mark.slow
def test_a_parameter_of_the_branch_not_taken_is_not_stepped(device):
    def outcome(wrap, cond):
        a, b, both = params = [leaf(1.0, device=device) for _ in range(3)]
        opt = optim.AdamW(params, lr=0.1)

        def step(x):
            early = a.sin()
            opt.step(cond(x > 0, lambda: early * both * x, lambda: (b + both) * x).backward())

        step = wrap(step)
        for x in (-1.0, 1.0, 2.0, -3.0, 1.0):
            step(mg.tensor(x, "float64", device))
        return mg.stack(params)

    assert_close(outcome(mg.jit, mg.cond), outcome(lambda f: f, PYTHON.cond))


def test_numbers_act_as_in_python(run):
    def time_steps(dt):
        return mg.while_loop(lambda c: c[0] < 1.0, lambda c: (c[0] + dt, c[1] + 1), (0.0, 0))[1]

    small, xs = mg.tensor([1, 2], "int32"), mg.tensor([-1.0, 2.0], device="cpu:1")
    assert run(time_steps)(0.01) == 100
    assert_same(run(lambda x: mg.fori_loop(0, 3, lambda i, c: c + i, x))(small), np.array([4, 5], "int32"))
    assert run(lambda xs: mg.scan(lambda seen, x: (seen | (x > 0),) * 2, False, xs)[1])(xs).tolist() == [False, True]


def test_each_branch_may_change_its_operands_containers(run):
    def add(amount):
        return lambda box: box.update(x=box["x"] + amount) or box

    assert run(lambda x: mg.cond(x > 0, add(1), add(10), {"x": x}))(mg.tensor(-1.0))["x"] == 9


@pytest.mark.slow
def test_examples_stop_at_their_own_iterations_and_draw_their_own_numbers(run):
    def draw_until(limit):
        return mg.while_loop(lambda x: x >= limit, lambda x: mg.random.uniform(), mg.ones(()))

    limits = mg.tensor([0.05] * 20 + [0.5, 2.0])
    drawn = run(mg.vmap(draw_until))(limits)
    assert (drawn < limits).all() and drawn[-1] == 1 and len(set(drawn.tolist())) == 22


def test_random_bits_under_vmap_are_those_of_the_python_loop(run):
    def walks(loops):
        mg.seed(1)
        walk = mg.vmap(mg.vmap(lambda x: loops.scan(lambda x, _: (x + mg.random.normal(2),) * 2, x, length=3)[1]))
        return (run(walk) if loops is mg else walk)(mg.zeros((2, 3, 2))), mg.random.uniform()

    for got, expected in zip(walks(mg), walks(PYTHON)):
        assert_same(got, expected)


def test_bounds_may_be_tensors(run):
    total = run(lambda a, b: mg.fori_loop(a, b, lambda i, total: total + i, 0))
    assert [total(mg.tensor(a), mg.tensor(b)).item() for a, b in [(2, 5), (5, 2), (-1, 1)]] == [9, 0, -1]


def test_a_custom_op_runs_in_each_iteration(run):
    cube = mg.custom_op(lambda x: x**3, lambda g, out, x: 3 * g * x * x)
    slope = mg.grad(lambda xs: mg.scan(lambda c, x: (c, cube(x + c)), 1.0, xs)[1].sum())
    assert run(slope)(mg.tensor([1.0, 2.0, 3.0])).tolist() == [12, 27, 48]


@pytest.mark.parametrize(
    ("body", "kind", "words"),
    [
        (lambda c: {"h": c["h"][:1], "n": 0}, mg.ShapeError, r"at 'h' has shape \(2,\) before .* shape \(1,\) after"),
        (lambda c: {"h": c["h"].astype("float64"), "n": 0}, mg.DTypeError, "at 'h' has dtype float32 .* float64"),
        (lambda c: {"h": c["h"].to("cpu:1"), "n": 0}, mg.DeviceError, "at 'h' has device 'cpu:0'"),
        (lambda c: {"h": c["h"]}, TypeError, "nested as the one it got"),
        (lambda c: {"h": (c["h"], c["h"]), "n": 0}, TypeError, "nested as the one it got"),
        (lambda c: {"h": c["h"], "n": "0"}, TypeError, "Only tensors, arrays and numbers"),
    ],
)
@pytest.mark.parametrize("wrap", [lambda f: f, mg.jit], ids=["eager", "compiled"])
def test_a_carry_must_stay_as_it_is(body, kind, words, wrap):
    init = {"h": mg.ones(2), "n": 0}
    for loop in (
        lambda: mg.scan(lambda c, _: (body(c), None), init, length=2),
        lambda: mg.fori_loop(0, 2, lambda i, c: body(c), init),
        lambda: mg.while_loop(lambda c: c["n"] < 1, body, init),
    ):
        with pytest.raises(kind, match=words):
            wrap(loop)()


@pytest.mark.parametrize(
    ("call", "kind", "words"),
    [
        (lambda: mg.scan(lambda c, x: c, 0, mg.ones(2)), TypeError, "must return a pair"),
        (lambda: mg.scan(lambda c, x: (c, x), 0), TypeError, "xs or a length"),
        (lambda: mg.scan(lambda c, x: (c, x), 0, [1.0, 2.0]), mg.ShapeError, "A list is a tree"),
        (lambda: mg.scan(lambda c, x: (c, x), 0, (mg.ones(2), mg.ones(3))), mg.ShapeError, r"\[2, 3\]"),
        (lambda: mg.scan(lambda c, x: (c, x), 0, length=-1), ValueError, "negative"),
        (lambda: mg.fori_loop(0, 2.5, lambda i, c: c, 0), mg.DTypeError, "must be integers"),
        (lambda: mg.while_loop(lambda c: c > 0, lambda c: c, mg.ones(2)), mg.ShapeError, r"\.any\(\)"),
        (lambda: mg.cond(True, 1.0, 2.0), TypeError, "mg.where"),
        (lambda: mg.remat(mg.ones(2)), TypeError, r"mg.remat\(f\)\(x\)"),
    ],
)
def test_bad_arguments(call, kind, words):
    with pytest.raises(kind, match=words):
        call()


def stepping_a_view(w):
    view = w[:1]
    return mg.scan(lambda c, _: (c, (w.assign(w + 1), view.sum())[1]), None, length=2)


def rebinding(w):
    total = w.sum()

    def add(x):
        nonlocal total
        total = total + x

    return mg.scan(lambda c, x: (c, add(x)), None, w)


def leaking(w):
    kept = []
    mg.scan(lambda c, x: (c, kept.append(x + 1)), None, w)
    return kept[0] + 1


@pytest.mark.parametrize(
    ("function", "kind", "words"),
    [
        (
            lambda w: mg.cond(w[0] > 0, lambda: [w], lambda: [w[:1]]),
            mg.ShapeError,
            r"at '0' has shape \(2,\) in the true",
        ),
        (lambda w: mg.cond(w[0] > 0, lambda: w, lambda: w > 0), mg.DTypeError, "bool in the false"),
        (lambda w: mg.cond(w[0] > 0, lambda: w, lambda: None), TypeError, "nested alike"),
        (mg.grad(lambda w: mg.while_loop(lambda x: x < 9, mg.exp, w[0])), mg.JitError, "max_steps"),
        (mg.grad(lambda w: mg.scan(lambda c, x: (c, x.backward()), 0, w)[0]), mg.JitError, r"\.detach\(\)"),
        (lambda w: mg.scan(lambda c, x: (c, x.item()), 0, w), mg.JitError, "mg.cond"),
        (stepping_a_view, mg.JitError, "take the view inside"),
        (rebinding, mg.JitError, "sets 'total'"),
        (lambda w: mg.cond(w[0] > 0, lambda: w, lambda: -w).assign(5), mg.JitError, "Write inside the branches"),
        (lambda w: mg.fori_loop(0, 1, lambda i, c: w[i:], w[:1]), mg.JitError, "fixed size"),
        (leaking, mg.JitError, "appends to"),
    ],
)
def test_what_cannot_be_compiled_says_why_and_changes_nothing(function, kind, words):
    w = mg.ones(2)
    with pytest.raises(kind, match=words):
        mg.jit(lambda: function(w))()
    assert w.tolist() == [1, 1]


def test_running_past_max_steps_raises(run, device):
    double = run(lambda x: mg.while_loop(lambda x: x < 100, lambda x: 2 * x, x, max_steps=3))
    assert double(mg.tensor(20.0, device=device)).item() == 160
    with pytest.raises(RuntimeError, match="max_steps=3 iterations, and its condition still holds"):
        double(mg.tensor(10.0, device=device))


def test_an_index_out_of_range_in_a_late_iteration_leaves_whole_state(device):
    table, before, after = mg.arange(5.0, device=device), mg.zeros((), device=device), mg.zeros((), device=device)

    def body(_, i):
        before.assign(before + 1)
        value = table[i]
        after.assign(after + 1)
        return None, value

    look_up = mg.jit(lambda places: mg.scan(body, None, places)[1])
    with pytest.raises(IndexError, match="Index 7 is out of range"):
        look_up(mg.tensor([0, 1, 2, 7, 9], device=device))
    assert before.item() == after.item() == 0
    assert look_up(mg.tensor([4, 3, 2, 1, -1], device=device)).tolist() == [4, 3, 2, 1, 4]
    assert before.item() == after.item() == 5


def test_remat_draws_the_same_numbers_again_and_changes_buffers_once(run):
    def outcome(wrap):
        mg.seed(0)
        model = nn.Sequential(nn.Linear(3, 4), wrap(nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(0.5), nn.Tanh())))
        model = copy.deepcopy(model).astype("float64")
        grads = run(lambda x: model(x).square().sum().backward())(mg.random.normal((6, 3), dtype="float64"))
        return {**model.state_dict(), **{f"d {path}": grads[p] for path, p in model.named_parameters()}}

    mg.tree.map(assert_close, outcome(mg.remat), outcome(lambda module: module))


def test_in_eager_mode_a_block_under_remat_may_do_anything():
    class Block(nn.Module):
        def __init__(self):
            self.layer = nn.Linear(2, 2)
            self.register_buffer("mean", mg.zeros(2))
            self.register_buffer("scale", mg.ones(2))

        def forward(self, x):
            self.mean = 0.5 * self.mean + x.mean(0).detach()
            self.scale[0] = self.scale[1] + x.detach().sum()
            self.hidden = self.layer(x * self.scale.copy() - self.mean)
            return self.hidden.sin() if x.sum().item() > 0 else self.hidden.cos()

    def outcome(wrap):
        mg.seed(0)
        block, x = Block(), leaf([[1.0, -3.0]], "float32")
        y = wrap(lambda x: wrap(block)(wrap(block)(x) + 2))(x)
        grads = (y.sum() + block.hidden.square().sum()).backward()
        return [grads[x], grads[block.layer.weight], block.mean, block.scale]

    mg.tree.map(lambda a, b: assert_close(a, b, 1e-5), outcome(mg.remat), outcome(lambda f: f))


def test_debugging_tools_see_inside_remat():
    with pytest.raises(mg.AnomalyError, match="log"), mg.detect_anomaly():
        mg.remat(mg.log)(leaf(-1.0))


@pytest.mark.slow
def test_remat_on_nested_scans_takes_memory_for_the_square_root(run):
    def peak(side, wrap):
        def inner(x):
            return mg.scan(lambda x, _: (mg.tanh(x + mg.random.uniform(x.shape)), None), x, length=side)[0]

        slope = run(mg.grad(lambda x: mg.scan(lambda x, _: (wrap(inner)(x), None), x, length=side)[0].sum()))
        x = mg.ones(60_000)
        tracemalloc.start()
        try:
            slope(x)
            return tracemalloc.get_traced_memory()[1] / (4 * x.size)
        finally:
            tracemalloc.stop()

    assert peak(12, mg.remat) < 5 * 12 + 30  # the whole tape would hold 3 * 12 * 12


def test_dynamic_slices(run, device):
    x = np.arange(24.0).reshape(2, 4, 3)

    def both(x, starts):
        part = mg.dynamic_slice(x, starts, (2, 2, 3))
        return part, mg.dynamic_update_slice(x, -part[:1, :, :2], [1, starts[1], -2])

    both = run(both)
    for start in (0, 2, -3):
        part, changed = both(mg.tensor(x, device=device), mg.tensor([0, start, 0], device=device))
        expected, rows = x.copy(), slice(start % 4, start % 4 + 2)
        expected[1:, rows, 1:] = -x[:1, rows, :2]
        assert_same(part, x[:, rows])
        assert_same(changed, expected)
    for starts, words in [([0, 3, 0], "3:5 does not lie within axis 1"), ([1, 0, 0], "axis 0"), ([0, -5, 0], "-1:1")]:
        with pytest.raises(IndexError, match=words):
            both(mg.tensor(x, device=device), mg.tensor(starts, device=device))


def test_dynamic_slices_refuse_what_does_not_fit():
    with pytest.raises(mg.ShapeError, match="one start for each axis"):
        mg.dynamic_slice(mg.ones((2, 2)), [0], [1])
    with pytest.raises(mg.ShapeError, match="no larger"):
        mg.dynamic_update_slice(mg.ones(2), mg.ones(3), [0])
    with pytest.raises(mg.DTypeError, match="one integer"):
        mg.dynamic_slice(mg.ones(2), [0.5], [1])
