"""Packing, regions and tiles: how they arrange a program's kernels, and that they change no result."""

import functools
import tracemalloc

import numpy as np
import pytest

import minigrad as mg
from minigrad import nn, optim
from minigrad.compiler.cpu import bridge, regions
from minigrad.compiler.cpu.packing import PACK, pack_weights
from minigrad.compiler.cpu.region_tiles import TiledRegion, tile_regions
from minigrad.compiler.fuse import fuse
from minigrad.compiler.memory import plan_memory
from minigrad.nn import functional as F
from tests.compiler.training import NETWORKS, cut_finely, train
from tests.helpers import assert_close, assert_same, names, ops_of
from tests.random_graphs import random_program


def plan_of(function, threads=2):
    return tile_regions(regions.find_regions(fuse(pack_weights(ops_of(function))), threads))


def ops_by_region(plan):
    """Return the names of the ops in each tiled region of the plan."""
    return [
        [name for kernel in item.tile for name in names(kernel.ops)] for item in plan if isinstance(item, TiledRegion)
    ]


def test_a_weight_is_packed_once_however_often_it_is_used():
    layer, x = nn.Linear(8, 8), mg.ones((4, 8))
    ops = pack_weights(ops_of(lambda: [layer(layer(layer(x)))]))
    assert [op.primitive for op in ops].count(PACK) == 1


@pytest.mark.parametrize(("rows", "width", "dtype"), [(1, 371, "float32"), (13, 417, "float32"), (5, 289, "float64")])
@pytest.mark.parametrize("has_loop", [False, True])
def test_a_large_weight_is_packed_only_for_many_products(monkeypatch, rows, width, dtype, has_loop):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    rng = np.random.default_rng(0)
    x, w = rng.normal(size=(rows, width)), rng.normal(size=(width, width)) / width**0.5
    inputs = mg.tensor(x, dtype), mg.tensor(w, dtype)

    def power(x, w, iterations=9):
        if has_loop:
            return mg.scan(lambda x, _: (x @ w.T, None), x, length=iterations)[0]
        return functools.reduce(mg.matmul, [x, *[w.T] * iterations])

    compiled = mg.jit(power)
    assert_close(compiled(*inputs), x @ np.linalg.matrix_power(w.T, 9), 1e-4)
    assert "in strips */" in compiled.source()
    assert "in strips */" not in mg.jit(functools.partial(power, iterations=2)).source(*inputs)


def test_a_product_its_bias_and_a_softmax_share_their_tiles():
    layer, x = nn.Linear(64, 256), mg.ones((4096, 64))
    plan = plan_of(lambda: [F.softmax(layer(x).relu())])
    (region,) = ops_by_region(plan)
    assert {"matmul", "add", "relu", "max", "exp", "sum", "divide"} <= set(region)
    assert plan_memory(plan).size < 4096 * 256 * 4 / 2  # half of just one of its temporaries


def test_a_convolutions_columns_never_exist_for_the_whole_batch():
    layer, x = nn.Conv2d(16, 16, 3, padding=1), mg.ones((64, 16, 14, 14))
    plan = plan_of(lambda: list(F.max_pool2d(layer(x).relu(), 2).sum().backward().values()))
    assert plan_memory(plan).size < 9 * x.size * 4 / 4


def test_a_region_ends_where_one_tile_needs_anothers_results():
    x = mg.ones((512, 512))
    assert ops_by_region(plan_of(lambda: [x.exp() - x.exp().sum(0)])) == [["exp", "sum"], ["subtract", "copy"]]


def test_small_kernels_stay_whole_and_on_one_thread():
    x = mg.ones((16, 16))
    assert not ops_by_region(plan_of(lambda: [(x @ x).tanh()]))


@pytest.mark.parametrize("seed", range(40, 64))
@pytest.mark.sampled(every=24)
def test_random_graphs_cut_as_finely_as_can_be(monkeypatch, seed):
    cut_finely(monkeypatch, threads=1 + seed % 3)
    program, make_inputs = random_program(seed)
    compiled, eager_inputs, compiled_inputs = mg.jit(program), make_inputs(), make_inputs()
    for _ in range(2):
        for a, b in zip([*compiled(*compiled_inputs), *compiled_inputs], [*program(*eager_inputs), *eager_inputs]):
            assert_close(a, b, 1e-9)


@pytest.mark.parametrize("finely", [False, True])
@pytest.mark.parametrize("name", NETWORKS)
@pytest.mark.sampled(every=6)
def test_networks_of_odd_sizes_train_as_in_eager_mode_and_repeat_exactly(monkeypatch, name, finely):
    if finely:
        cut_finely(monkeypatch, threads=3)
    compiled = train(name, mg.jit)
    for got, again, expected in zip(compiled, train(name, mg.jit), train(name, lambda f: f), strict=True):
        assert_same(got, again)
        assert_close(got, expected, 1e-8)


# The second case pretends to have AVX-512, so that its tile sizes are tested on any processor.
@pytest.mark.parametrize("flags", ["", "-D__AVX512F__"])
@pytest.mark.slow
def test_large_products_in_every_layout(monkeypatch, flags):
    monkeypatch.setenv("MINIGRAD_CFLAGS", flags)
    rng = np.random.default_rng(0)
    pairs = [(rng.normal(size=(m, k)), rng.normal(size=(k, n))) for m, k, n in [(401, 530, 270), (70, 300, 77)]]
    pairs = [(a.astype("float32"), b.astype("float32")) for a, b in pairs]

    def products(pairs):
        return [(a @ b, a.T.copy().T @ b, a @ b.T.copy().T, a[:9] @ b) for a, b in pairs]

    for got, expected in zip(mg.jit(products)([tuple(map(mg.tensor, pair)) for pair in pairs]), products(pairs)):
        for a, b in zip(got, expected):
            assert_close(a, b, 2e-4)


def test_rows_of_every_short_length():
    arrays = [np.random.default_rng(n).normal(size=(3, n)) for n in (2, 5, 7, 9, 15, 17, 31, 50, 513)]

    def rows(arrays):
        return [(x * x[0], (x * x[1]).sum(1), x.max(1), (x > 0).sum(1)) for x in arrays]

    for got, expected in zip(mg.jit(rows)(list(map(mg.tensor, arrays))), rows(arrays)):
        for a, b in zip(got, expected):
            assert_close(a, b)


@pytest.mark.parametrize("threads", [1, 3])
def test_a_loop_writes_its_results_straight_into_a_join(monkeypatch, threads):
    cut_finely(monkeypatch, threads)

    def joins(x):
        a, b = x.exp(), x * x[0]
        side_by_side, interleaved = mg.concatenate([a, b, a + b], 1), mg.stack([b, a], -1)
        return (
            side_by_side[:, :19] * 2,
            side_by_side[:, 19:38] + 1,
            interleaved,
            mg.concatenate([a, b]),
            mg.stack([a > b] * 2, 1),
        )

    x, compiled = mg.random.normal((7, 19)), mg.jit(joins)
    for got, expected in zip(compiled(x), joins(x), strict=True):
        assert_close(got, expected, 1e-5)
    assert ", join" in compiled.source()


def test_exp_over_short_rows_gets_a_loop_of_its_own():
    x = mg.random.normal((45, 3))
    compiled = mg.jit(lambda x: (x - x[:, :1]).exp().sum(1))
    assert_close(compiled(x), np.exp(x.numpy() - x.numpy()[:, :1]).sum(1), 1e-5)
    assert "/* exp over" in compiled.source()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_products_of_few_rows_need_no_packing(dtype):
    rng = np.random.default_rng(0)
    sizes = [(1, 45, 37), (2, 70, 5), (3, 100, 11), (7, 250, 19), (16, 256, 9), (13, 272, 27)]
    pairs = [(rng.normal(size=(m, k)).astype(dtype), rng.normal(size=(n, k)).astype(dtype)) for m, k, n in sizes]
    for _, b in pairs:
        b[0, -17], b[1, -1] = np.inf, np.nan  # the infinity lies where two vectors overlap
    compiled = mg.jit(lambda pairs: [a @ b.T for a, b in pairs])
    for got, (a, b) in zip(compiled([tuple(map(mg.tensor, pair)) for pair in pairs]), pairs):
        with np.errstate(invalid="ignore"):
            assert_close(got, (a[:, None] * b).sum(-1), 1e-4)
    assert compiled.source().count("    mg_inner_") >= 4


@pytest.mark.slow
def test_a_call_allocates_nothing_but_its_results():
    model, opt = nn.Sequential(nn.Linear(300, 300), nn.ReLU(), nn.Linear(300, 5)), optim.AdamWConfig().init()
    step = mg.jit(lambda x, y: opt.step(0.1, model, F.cross_entropy(model(x), y).backward()) and None)
    x, y = mg.ones((200, 300)), mg.zeros(200, "int64")
    for _ in range(bridge.AFTER_CALLS + 1):  # the last two calls set up the C bridge
        step(x, y)
    tracemalloc.start()
    step(x, y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 200 * 5 * 4  # which is the size of the logits alone


def test_a_dead_units_momentum_does_not_stay_subnormal(run):
    w, opt = mg.ones(3, requires_grad=True), optim.AdamConfig().init()
    step = run(lambda scale: opt.step(0.1, [w], (scale * w).sum().backward()))
    for scale in [1.0] + [0.0] * 900:  # 0.1 * 0.9 ** 900 is 7e-43
        step(scale)
    assert opt.state_dict([w])["parameters"]["0"]["state"]["m"].tolist() == [0, 0, 0]
