"""Compiled loops, such as `mg.scan`: what their C holds, what moves out of a body, and what stays out of NumPy."""

import re
import signal
import threading

import numpy as np
import pytest

import minigrad as mg
from minigrad import nn
from minigrad.compiler.cpu import emit, parallel_loops
from minigrad.compiler.lowered_loops import all_ops, apply_inside_loops_too, body_of
from minigrad.compiler.sum_after_loop import sink_sums
from minigrad.nn import functional as F
from tests.helpers import assert_close, assert_same, leaf, names, ops_of
from tests.transforms.random_loops import PYTHON


def kalman_like_cost(a, observations):
    """Return the cost of a loop like a Kalman filter's, whose body factorises small matrices and sorts."""

    def advance(cov, y):
        cov = a @ cov @ a.T + mg.eye(2, dtype="float64")
        cost = y @ mg.linalg.solve(cov, y) + mg.linalg.slogdet(cov)[1] + mg.linalg.det(mg.linalg.cholesky(cov))
        return mg.linalg.inv(cov), cost + mg.top_k(cov.ravel(), 2).values.sum()

    return mg.scan(advance, a, observations)[1].sum()


def source_of(function, *shapes):
    return mg.jit(function).source(*(mg.ones(shape, "float64") for shape in shapes))


def test_the_code_does_not_grow_with_the_iterations_and_never_pauses_for_numpy():
    short, long = (source_of(mg.grad(kalman_like_cost), (2, 2), (iterations, 2)) for iterations in (20, 10_000))
    assert long.count("\n") < 1.2 * short.count("\n")
    assert "through NumPy" not in long and "mg_matmul" not in long


@pytest.mark.parametrize("layer", [nn.RNN, nn.LSTM, nn.GRU])
def test_recurrent_layers_are_not_unrolled(layer):
    model = layer(3, 4, num_layers=2, bidirectional=True)

    def count(steps):
        return len(list(all_ops(ops_of(lambda: list(model(mg.ones((steps, 2, 3)))[0].sum().backward().values())))))

    assert count(5) == count(200)


def test_an_iteration_of_small_ops_is_one_kernel():
    def pendulum(y, _):
        return y + 0.1 * mg.stack([y[1], -mg.sin(y[0])]) @ mg.eye(2, dtype="float64"), y.sum()

    source = source_of(lambda y: mg.scan(pendulum, y, length=100), (2,))
    segment = re.search(r"iteration\[0\] \+= 1\) \{\s+if \(\(failed = (\w+)", source)[1]
    assert re.fullmatch(
        r"\s+scalars_\d+\(.*\);\s+return 0;\s",
        source.partition(f"int {segment}(void *const *memory) {{")[2].partition("}")[0],
    )


def test_what_is_the_same_in_every_iteration_moves_out_unless_it_might_not_run():
    w, i = mg.ones((3, 3)), mg.tensor(1)

    def ops_left_inside(loop):
        ops = apply_inside_loops_too(lambda ops: ops, ops_of(lambda: [loop(lambda x: mg.tanh(x @ w.exp()) + w[i])]))
        return set(names(body_of(next(filter(body_of, ops))).ops)) & {"exp", "check_range", "tanh"}

    assert ops_left_inside(lambda f: mg.fori_loop(0, 5, lambda _, x: f(x), w)) == {"tanh"}
    assert ops_left_inside(lambda f: mg.while_loop(lambda x: x.sum() < 99, f, w)) == {"tanh", "check_range"}


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.slow
def test_a_weights_gradient_is_one_product_after_the_loop(reverse):
    rng = np.random.default_rng(0)
    w, u, xs = (leaf(rng.normal(size=shape) / 9) for shape in [(65, 65), (65, 65), (6, 3, 65)])

    def grads(loops=mg):
        ys = loops.scan(lambda h, x: (mg.tanh(mg.tanh(h @ w.T + x @ u) @ w),) * 2, xs[0], xs[1:], reverse=reverse)[1]
        found = ys.square().sum().backward()
        return [found[w], found[u], found[xs]]

    products = [op for op in apply_inside_loops_too(sink_sums, ops_of(grads)) if op.primitive.name == "matmul"]
    assert [op.inputs[0].shape for op in products] == [(65, 15)] * 3
    for got, expected in zip(mg.jit(grads)(), grads(PYTHON)):
        assert_close(got, expected)


@pytest.mark.parametrize(
    ("mix", "is_shared"),
    [
        (lambda h, w: mg.concatenate([F.softmax(h[:, :2] @ w[:2]), h], 1)[:, ::2] + mg.sin(h @ w.T), True),
        (lambda h, w: F.dropout(mg.tanh(h @ w), 0.2), None),
        (lambda h, w: mg.tanh(h @ w) - h.mean(0), False),
        (lambda h, w: mg.tanh(h @ w)[::-1], False),
        (lambda h, w: mg.tanh(w @ h + h.T), False),
    ],
)
@pytest.mark.slow
def test_threads_share_a_loop_only_if_its_rows_are_independent(mix, is_shared, monkeypatch):
    """Where `is_shared` is None, any amount of repeated work is allowed, and only the numbers are checked."""
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    monkeypatch.setattr(parallel_loops, "CYCLES_PER_THREAD", 1)
    monkeypatch.setattr(
        parallel_loops, "MAX_REPEATED_WORK", 1 if is_shared is None else parallel_loops.MAX_REPEATED_WORK
    )
    monkeypatch.setattr(emit, "CYCLES_BETWEEN_PAUSES", 5000)
    w, xs = mg.random.normal((13, 13), dtype="float64") / 4, mg.random.normal((7, 13, 13), dtype="float64")

    def loss(w, xs, loops=mg):
        def body(carry, x):
            h = mix(carry[0] + x, w)
            return (h, carry[1] + h.square().sum(), carry[2] * 0.9 + w[0]), (h.cos(), carry[2])

        last, ys = loops.scan(body, (xs[0], xs.sum(), w[1]), xs, reverse=True)
        return sum(part.sin().sum() for part in (*last, *ys))

    compiled = mg.jit(mg.value_and_grad(loss, (0, 1)))
    mg.seed(1)
    got = compiled(w, xs)
    mg.seed(1)
    mg.tree.map(lambda a, b: assert_close(a, b, 1e-10), got, mg.value_and_grad(loss, (0, 1))(w, xs, PYTHON))
    assert is_shared is None or ("if (part == 2)" in compiled.source()) == is_shared


def test_a_float32_gradient_over_many_iterations_stays_accurate():
    slope = mg.grad(lambda w, xs: mg.scan(lambda total, x: (total + w * x, None), 0.0, xs)[0])
    assert_close(mg.jit(slope)(mg.tensor(1.0), mg.full(1_000_000, 0.1)) / 1e5, 1.0, 1e-6)


@pytest.mark.parametrize(
    "change",
    [
        lambda table, i, new: mg.dynamic_update_slice(table, new[None], [i, 0]),
        lambda table, i, new: table.at[i].set(new).at[i - 1, 0].add(new[1]),
        lambda table, i, new: table.at[i].set(new) + 0 * table,  # the old table is needed afterwards
    ],
    ids=["slice", "chain", "read later"],
)
@pytest.mark.sampled(every=3)
def test_a_buffer_is_filled_in_place_with_the_right_values(change, request):
    def fill(x, loops=mg):
        def body(i, pair):
            return change(pair[0], i, mg.sin(pair[0][i - 1] + x[i])), pair[1] + pair[0][i].sum()

        table, total = loops.fori_loop(1, 40, body, (x / 2, x[0, 0]))
        return table.square().sum() + total

    x, compiled = mg.random.normal((40, 2), dtype="float64"), mg.jit(mg.value_and_grad(fill))
    mg.tree.map(assert_close, compiled(x), mg.value_and_grad(fill)(x, PYTHON))
    loop_body = mg.jit(fill).source(x).partition("int segment_1(")[2].partition("}")[0]
    assert ("move_" in loop_body) == (request.node.callspec.id == "read later")


def test_ctrl_c_stops_a_loop_that_never_ends_and_leaves_the_state_consistent():
    count = mg.zeros((), "int64")

    def body(x):
        count.assign(count + 1)
        return x - 1

    spin = mg.jit(lambda x: mg.while_loop(lambda x: x != 0, body, x))
    spin(mg.tensor(3))
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.1, signal.raise_signal, [signal.SIGINT]).start()
        spin(mg.tensor(-1))
    spin(mg.tensor(2))
    assert count.item() == 5


@pytest.mark.sampled(every=4)
@pytest.mark.parametrize(
    ("n", "dtype"), [(3, "float64"), (1, "float32"), (2, "float32"), (9, "float64"), (25, "float64")]
)
def test_factorisations_equal_numpys(n, dtype):
    rng = np.random.default_rng(n)
    a, b = rng.normal(size=(2, 3, n, n)).astype(dtype), rng.normal(size=(3, 2, n)).astype(dtype)
    a[0, 0, 0, 0] = n == 1  # a zero pivot, so that rows must be swapped

    def everything(xp, a, b):
        square = a @ a.mT + xp.eye(n, dtype=dtype)
        return [xp.linalg.solve(a.mT, b.mT), xp.linalg.inv(a), *xp.linalg.slogdet(a), xp.linalg.cholesky(square)]

    def ours(a, b):
        return [*everything(mg, a, b), mg.linalg.det(a), mg.grad(lambda a: mg.linalg.det(a).sum())(a)]

    expected = [*everything(np, a, b), det := np.linalg.det(a), det[..., None, None] * np.linalg.inv(a).mT]
    for got, value in zip(mg.jit(ours)(mg.tensor(a), mg.tensor(b)), expected, strict=True):
        assert_close(got, value, 1e-9 if dtype == "float64" else 1e-4)


@pytest.mark.slow
def test_factorisations_of_singular_and_extreme_matrices():
    sizes = mg.jit(lambda a: (mg.linalg.det(a), *mg.linalg.slogdet(a), mg.grad(mg.linalg.det)(a)))
    singular = mg.tensor([[1, 2, 0], [2, 4, 0], [0, 0, 3]], "float64")
    assert [x.item() for x in sizes(singular)[:3]] == [0, 0, -np.inf]
    assert_close(sizes(singular)[3], [[12, -6, 0], [-6, 3, 0], [0, 0, 0]])
    for rows in np.random.default_rng(0).integers(-9, 9, (50, 2, 3)):  # singular, so rounding decides the result
        a = np.array([*rows, 2 * rows[0] - 3 * rows[1]], float)
        assert_same(mg.stack(sizes(mg.tensor(a))[1:3]), np.array(np.linalg.slogdet(a)))
    det, sign, log, _ = sizes(mg.tensor(np.diag([1e200, -1e200, 1e-300])))
    assert_close(mg.stack([det / 1e100, sign, log]), [-1, -1, 100 * np.log(10)])
    assert np.isnan(sizes(singular * np.nan)[0].item())
    for function, words in [(mg.linalg.inv, "Singular matrix"), (mg.linalg.cholesky, "not positive definite")]:
        with pytest.raises(np.linalg.LinAlgError, match=words):
            mg.jit(lambda a, function=function: (singular.assign(a + 1), function(a)))(singular.copy())
        assert singular[0, 0] == 1


@pytest.mark.sampled(every=3)
@pytest.mark.parametrize("shape", [(7, 1, 37), (0, 3), (2, 4097)])
def test_sorting_is_stable_with_nan_last(shape):
    x = np.random.default_rng(0).choice([-np.inf, -1, -0.0, 0, 2, 3, np.inf, np.nan], shape)

    def orders(xp, x, **options):
        return [xp.argsort(y, axis, **options) for y in (x, x.T[::-1] > 0) for axis in range(x.ndim)]

    mg.tree.map(assert_same, mg.jit(lambda x: orders(mg, x))(mg.tensor(x)), orders(np, x, kind="stable"))


@pytest.mark.slow
@pytest.mark.parametrize("bias", [True, False])
def test_a_product_that_widens_the_inputs_moves_into_the_loop(bias):
    layer = mg.nn.GRU(5, 30, bias=bias, bidirectional=True, dtype="float64")
    x = mg.random.normal((90, 17, 5), dtype="float64")

    def run(x):
        outputs, _ = layer(x)
        return outputs, *map(outputs.sin().sum().backward().__getitem__, layer.parameters())

    compiled = mg.jit(run)
    for got, expected in zip(compiled(x), run(x)):
        assert_close(got, expected, 1e-9)
    assert re.search(r"\((17|8), 5\) @ \(5, 90\)", compiled.source())
