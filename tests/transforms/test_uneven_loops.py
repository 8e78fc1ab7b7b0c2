"""A mapped loop whose examples stop at different times gives what each example gives alone, in either of its forms."""

import _thread
import os
import threading

import numpy as np
import pytest

import minigrad as mg
from minigrad import optim
from minigrad.compiler import toolchain
from minigrad.compiler.cpu import independent_loops
from minigrad.graph.cache_key import GraphKey
from minigrad.graph.tracing import graph_of
from minigrad.transforms import uneven_loops
from tests.helpers import assert_close, assert_same, leaf, need_a_compiler, program_path, python, sanitizer_environment
from tests.transforms.random_loops import PYTHON, Program

ON_WORKERS = "mg_start_workers(memory, region"


@pytest.fixture(params=["masked", "per example"])
def form(request, monkeypatch):
    """Run the test with each form, whichever is quicker. Three threads share the examples, however few those are."""
    monkeypatch.setattr(uneven_loops, "ASSUMED_UNEVENNESS", 0 if request.param == "masked" else 1e9)
    monkeypatch.setattr(independent_loops, "CYCLES_PER_THREAD", 1)
    monkeypatch.setattr(independent_loops, "FEW_ITERATIONS", 0)
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    return request.param


def power(x, n, max_steps=40):
    """Return x ** n, by n multiplications."""
    return mg.while_loop(lambda c: c[0] < n, lambda c: (c[0] + 1, c[1] * x), (0, 1 + 0 * x), max_steps)[1]


def powers(count=200):
    rng = np.random.default_rng(0)
    return rng.uniform(0.8, 1.2, count), rng.integers(0, 30, count)


def loops_in(function, *args):
    graphs = GraphKey(graph_of(function, list(map(mg.tensor, args)))).graphs
    return [call.attrs["loop"] for graph in graphs for call in graph.calls if "loop" in call.attrs]


def runs_per_example(function, *args):
    return any(loop.is_over_examples for loop in loops_in(function, *args))


def check_powers_and_their_derivatives():
    def everything(x, n):
        def total(x):
            return mg.vmap(power)(x, n).sum()

        shared = mg.grad(lambda base: mg.vmap(power, (None, 0))(base, n).sum())(x[0])
        return mg.vmap(power)(x, n), mg.vmap(mg.grad(power))(x, n), mg.grad(total)(x), shared

    x, n = powers()
    slopes = n * x ** (n - 1.0)
    expected = x**n, slopes, slopes, (n * x[0] ** (n - 1.0)).sum()
    for got, wanted in zip(mg.jit(everything)(mg.tensor(x), mg.tensor(n)), expected, strict=True):
        assert_close(got, wanted, 1e-11)


def test_values_and_derivatives_in_both_orders(form):
    check_powers_and_their_derivatives()


def test_second_derivatives_and_nested_maps(form):
    x, n = (each.reshape(4, 5) for each in powers(20))
    twice = mg.vmap(mg.vmap(mg.grad(mg.grad(power))))
    assert_close(mg.jit(twice)(mg.tensor(x), mg.tensor(n)), n * (n - 1) * x ** (n - 2.0), 1e-11)
    hessian = mg.hessian(lambda x, n: mg.vmap(power)(x, n).sum())
    x, n = x[0], n[0]
    assert_close(mg.jit(hessian)(mg.tensor(x), mg.tensor(n)), np.diag(n * (n - 1) * x ** (n - 2.0)), 1e-11)


def test_the_per_example_form_runs_without_a_compiler(monkeypatch):
    def refuse(*args, **kwargs):
        raise toolchain.CannotBuild("no compiler in this test")

    monkeypatch.setattr(toolchain, "build", refuse)
    assert runs_per_example(mg.vmap(power), *powers())
    with pytest.warns():
        check_powers_and_their_derivatives()


@pytest.mark.sampled(every=3)
@pytest.mark.parametrize("seed", [0, 6, 13])
@pytest.mark.parametrize("form", ["per example"], indirect=True)
def test_random_bodies(seed, form):
    def of(loops):
        program = Program(seed, loops, effects=False)

        def repeated(x, w):
            end = 1 + (x.sum() > 0).astype("int64")
            step = lambda c: (c[0] + 1, c[1] * program(c[1], w).cos())  # noqa: E731
            return loops.while_loop(lambda c: c[0] < end, step, (0, x), 3)[1].sum()

        return repeated, program.inputs

    (ours, (x, w)), (plain, _) = of(mg), of(PYTHON)
    xs, w = mg.tensor(np.stack([x, -0.7 * x, 0.3 * x])), mg.tensor(w)
    got = mg.jit(mg.grad(lambda w, xs: mg.vmap(ours, (0, None))(xs, w).sum()))(w, xs)
    assert_close(got, sum(mg.grad(plain, 1)(x, w) for x in xs), 1e-8)


def test_the_masked_form_never_copies_the_saved_iterations(monkeypatch):
    monkeypatch.setattr(uneven_loops, "ASSUMED_UNEVENNESS", 0)
    slope = mg.vmap(mg.grad(lambda x, n: power(x, n, max_steps=1234)))
    for loop in loops_in(slope, *powers(7)):
        assert not any(1234 in var.shape for call in loop.body.calls for var in call.outputs)


def test_each_example_reads_its_own_table(form, run):
    def follow(table, start):
        """Count the links from `start` to 0. An example that has arrived would be out of range in another's table."""
        return mg.while_loop(lambda c: c[0] != 0, lambda c: (table[c[0]], c[1] + 1), (start, 0))[1]

    tables = mg.tensor([[9, 0, 1, 2], [9, 9, 0, 2], [9, 0, 9, 9]])
    assert run(mg.vmap(follow))(tables, mg.tensor([3, 2, 0])).tolist() == [3, 1, 0]


def test_the_form_follows_from_the_ops_and_their_shapes():
    def settle(w, x):
        return mg.while_loop(lambda z: abs(z).max() > 1e-3, lambda z: mg.tanh(w @ z), x)

    x, n = powers()
    assert runs_per_example(mg.vmap(power), x, n)
    assert not runs_per_example(mg.vmap(power, (0, None)), x, n[0])  # the examples all stop together
    assert not runs_per_example(mg.vmap(settle, (None, 0)), np.eye(64), np.ones((100, 64)))
    assert not runs_per_example(mg.vmap(lambda x: mg.cond(x > 1, mg.negative, mg.square, x)), x)


@pytest.mark.parametrize("rows", [2, 25])
@pytest.mark.parametrize("name", ["inv", "cholesky", "det", "pinv", "eigvalsh", "matrix_exp"])
@pytest.mark.parametrize("form", ["per example"], indirect=True)
def test_no_example_returns_to_numpy_on_its_own(name, rows, form):
    def shrink(a):
        return mg.while_loop(lambda a: a[0, 0] > 1, lambda a: a / (2 + getattr(mg.linalg, name)(a).sum()), a)

    matrices = np.stack([np.eye(rows)] * 3)
    source = mg.jit(mg.vmap(shrink)).source(matrices)
    assert not ("through NumPy" in source and runs_per_example(mg.vmap(shrink), matrices))


@pytest.mark.parametrize("rows", [3, 13, 70])
@pytest.mark.parametrize("form", ["per example"], indirect=True)
def test_workers_factorise_without_sharing_memory(rows, form):
    def advance(linalg, a):
        root = linalg.cholesky(a @ a.T)
        return a + 0.01 * (linalg.inv(root) + linalg.pinv(a) + abs(linalg.qr(a)[1]))

    def repeat(a, n):
        return mg.while_loop(lambda c: c[0] < n, lambda c: (c[0] + 1, advance(mg.linalg, c[1])), (0, a))[1]

    rng = np.random.default_rng(0)
    a, n = np.eye(rows) + rng.normal(0, 0.02, (30, rows, rows)), rng.integers(1, 4, 30)
    expected = a.copy()
    for i in range(30):
        for _ in range(n[i]):
            expected[i] = advance(np.linalg, expected[i])
    mapped = mg.jit(mg.vmap(repeat))
    assert ON_WORKERS in mapped.source(a, n)
    np.testing.assert_allclose(mapped(a, n).numpy(), expected, atol=1e-12)


def test_random_draws_are_those_of_eager_mode(form):
    def draw_until(limit):
        return mg.while_loop(lambda x: x < limit, lambda x: x + mg.random.uniform(()), 0 * limit)

    results = []
    for function in (mg.vmap(draw_until), mg.jit(mg.vmap(draw_until))):
        mg.seed(0)
        results.append(mg.concatenate([function(mg.arange(6.0)), mg.random.uniform(2)]))
    assert_same(*results)


def test_the_number_of_threads_changes_no_bit(monkeypatch):
    def settle(w, x):
        return mg.while_loop(lambda z: z @ z > 1e-3, lambda z: w @ z * 0.3, x, 100).sum()

    rng = np.random.default_rng(0)
    w, xs = mg.tensor(rng.uniform(size=(2, 2)), "float32"), mg.tensor(rng.normal(size=(1001, 2)), "float32")
    results = []
    for threads in (1, 2, 5):
        monkeypatch.setenv("OMP_NUM_THREADS", str(threads))
        slopes = mg.jit(mg.grad(lambda w, xs: mg.vmap(settle, (None, 0))(w, xs).sum(), (0, 1)))
        assert (ON_WORKERS in slopes.source(w, xs)) == (threads > 1)
        results += [slopes(w, xs), slopes(w, xs)]
    for result in results:
        for got, expected in zip(result, results[0]):
            assert_same(got, expected)


@pytest.mark.parametrize("form", ["per example"], indirect=True)
def test_the_first_example_that_fails_gives_the_error_and_no_state_changes(form):
    table, calls = mg.arange(50.0), mg.zeros(())

    @mg.jit
    def step(delays, indices):
        def late_look_up(delay, i):
            return mg.while_loop(lambda c: c[0] < delay, lambda c: (c[0] + 1, table[i * (c[0] == delay - 1)]), (0, 0.0))

        calls.assign(calls + 1)
        return mg.vmap(late_look_up)(delays, indices)[1]

    delays, indices = np.ones(40, int), np.arange(40)
    assert ON_WORKERS in step.source(delays, indices)
    delays[1] = 3_000_000  # long enough for a pause, and for the later examples to fail first
    with pytest.raises(IndexError, match="101"):
        step(delays, indices + 100 * (indices % 10 == 1))
    assert calls == 0
    assert step(delays, indices).tolist() == indices.tolist()
    with pytest.raises(RuntimeError, match="max_steps=5"):
        mg.jit(mg.vmap(lambda x, n: power(x, n, 5)))(*powers())


@pytest.mark.parametrize("form", ["per example"], indirect=True)
def test_a_worker_can_hand_a_matrix_to_numpy(form):
    def repeated_solve(a, n):
        body = lambda c: (c[0] + 1, mg.linalg.solve(2 * a, c[1]))  # noqa: E731
        return mg.while_loop(lambda c: c[0] < n, body, (0, mg.ones(2, "float64")))[1]

    rng = np.random.default_rng(0)
    a, n = rng.normal(size=(30, 2, 2)), rng.integers(1, 4, 30)
    a[::3, 0, 0] = np.nan
    a[1::6, 1, 1] = np.inf
    solve = mg.jit(mg.vmap(repeated_solve))
    assert ON_WORKERS in solve.source(a, n)
    expected = np.ones((30, 2))
    for i in range(30):
        for _ in range(n[i]):
            expected[i] = np.linalg.solve(2 * a[i], expected[i])
    np.testing.assert_allclose(solve(a, n).numpy(), expected, 1e-9)
    a[20] = 0
    with pytest.raises(np.linalg.LinAlgError):
        solve(a, n)


@pytest.mark.parametrize("form", ["per example"], indirect=True)
def test_ctrl_c_stops_the_workers(form):
    need_a_compiler()
    count_down = mg.jit(mg.vmap(lambda n: mg.while_loop(lambda n: n != 0, lambda n: n - 1, n)))
    assert count_down(mg.tensor([3, 1, 2, 5])).tolist() == [0] * 4
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.1, _thread.interrupt_main).start()
        count_down(mg.tensor([3, -1, 2, -1]))
    assert count_down(mg.tensor([3, 1, 2, 5])).tolist() == [0] * 4


def test_the_workers_of_an_inner_loop_see_the_outer_loops_row(form):
    x, n = (each.reshape(5, 40) for each in powers())
    rows = mg.jit(lambda x, n: mg.scan(lambda total, row: (total * 0.5 + mg.vmap(power)(*row), None), 0 * x[0], (x, n)))
    assert_close(rows(x, n)[0], 0.5 ** np.arange(4, -1, -1) @ x**n, 1e-11)


def test_a_weight_in_a_branch_that_no_example_takes_is_treated_alike_in_both_forms(form):
    def outcome(wrap):
        w, opt = leaf(2.0), optim.AdamWConfig(weight_decay=0.5).init()
        start = leaf([1.0, 3.0, 9.0])

        def grow(x):
            return mg.while_loop(lambda x: x < 20, lambda x: mg.cond(x < 0, lambda: x * w, lambda: x * 2), x, 9)

        wrap(lambda: opt.step(0.1, [w, start], mg.vmap(grow)(start).sum().backward()))()
        return [w.item(), *start.tolist()]

    assert_close(outcome(mg.jit), outcome(lambda f: f))


@pytest.mark.slow
@pytest.mark.parametrize(("compiler", "flags"), [("clang", ""), ("gcc", "-march=x86-64"), ("gcc", "-march=haswell")])
@pytest.mark.parametrize("form", ["per example"], indirect=True)
def test_the_workers_with_other_compilers_and_targets(compiler, flags, form, monkeypatch):
    program_path(compiler)
    if flags and (os.uname().machine != "x86_64" or "avx2" not in toolchain._processor()):
        pytest.skip(f"{flags} cannot run here")
    monkeypatch.setenv("CC", compiler)
    monkeypatch.setenv("MINIGRAD_CFLAGS", flags)
    check_powers_and_their_derivatives()


@pytest.mark.slow
def test_the_workers_under_the_sanitizers():
    code = f"from {__name__} import *; check_powers_and_their_derivatives()"
    assert python("-W", "error", "-c", code, OMP_NUM_THREADS=3, **sanitizer_environment()).stderr == ""


def test_a_small_gather_in_a_body_reads_through_strides_and_negative_indices():
    rng = np.random.default_rng(0)
    table, flags = rng.normal(size=(2, 5, 7)), rng.random(5) < 0.5
    rows, columns = rng.integers(-5, 5, (9, 2)), rng.integers(-6, 6, (9, 2))

    def look_up(table, flags, i, j):
        return table.T[:0:-1][j, i], flags[i]

    def in_a_loop(table, flags, *indices):
        return mg.scan(lambda _, ij: (None, look_up(table, flags, *ij)), None, indices)[1]

    got = mg.jit(in_a_loop)(*map(mg.tensor, (table, flags, rows, columns)))
    for ours, numpys in zip(got, look_up(table, flags, rows, columns), strict=True):
        assert_same(ours, numpys)


@pytest.mark.parametrize("form", ["per example"], indirect=True)
def test_a_report_times_the_workers(form):
    need_a_compiler()
    mapped = mg.jit(mg.vmap(power))
    mapped(*powers())
    assert "mg.while_loop" in str(mapped.report())
