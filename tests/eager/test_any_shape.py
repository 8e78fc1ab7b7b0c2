"""Element-wise ops, reductions, running totals, indexing and sorts are right at any shape, eager and compiled."""

import math
from functools import partial

import numpy as np
import pytest

import minigrad as mg
from minigrad.eager import cache
from minigrad.ops.sorted_order import sorted_order
from tests.eager.large_ops import CHECKS, LARGE, assert_equal, check, stable_order
from tests.helpers import assert_close, leaf, python

DTYPES = ["float32", "float64", "int64", "int16"]
each_check = pytest.mark.parametrize("function", CHECKS, ids=lambda function: function.__name__)


@pytest.mark.sampled(every=5)
@pytest.mark.parametrize("dtype", DTYPES)
@each_check
def test_eager_mode_agrees_with_numpy(function, dtype):
    for seed in range(12):
        check(function, seed, dtype)


@pytest.mark.sampled(every=7)
@pytest.mark.parametrize("seed", range(20, 24))
@each_check
def test_compiled_code_agrees_with_numpy(function, seed):
    check(function, seed, DTYPES[seed % 4], mg.jit)


def test_each_family_runs_on_its_kernel(answered):
    x, indices = mg.ones((300, 300)), mg.arange(300)
    (x + x).sum(0), x.cumsum(1), x[indices], x.at[indices].add(x), mg.top_k(x, 2), mg.arange(LARGE)[mg.arange(LARGE)]
    assert all(
        answered[name, "forward"] for name in ["add", "sum", "cumsum", "gather", "scatter", "argsort", "check_range"]
    )


def test_new_shapes_and_layouts_need_no_new_kernels():
    def use(rows, columns):
        x = mg.ones((rows, columns), requires_grad=True)
        scaled = x * mg.ones(columns) + x.T.cumsum(0).T
        (scaled[mg.arange(rows)] * mg.ones((rows, 1))).sum(1).sum().backward()

    use(300, 300)
    made = cache.count_made()
    use(7, 20_011), use(20_011, 7), use(513, 255)
    assert cache.count_made() == made


@pytest.mark.slow
def test_results_do_not_depend_on_the_number_of_threads():
    script = "import minigrad as mg; mg.seed(0); x = mg.random.normal((999, 301))\n"
    script += "print([part.numpy().tobytes().hex() for part in (x.sum(), x.sum(0), x.sum(1), x.ravel().cumsum()[-9:])])"
    assert len({python("-c", script, OMP_NUM_THREADS=count).stdout for count in ("1", "2", "5")} - {""}) == 1


def test_a_large_index_that_is_out_of_range_is_named(run):
    indices = mg.arange(LARGE + 5).at[[LARGE + 3, 77]].set(mg.tensor([-LARGE - 9, 2 * LARGE]))
    with pytest.raises(IndexError, match=f"Index {2 * LARGE} is out"):
        run(lambda x, indices: x[indices])(mg.ones(LARGE + 5), indices)


def test_a_large_parameter_that_is_out_of_range_is_named(run):
    scales = mg.ones((301, 301)).at[200, 7].set(-3.0)
    with pytest.raises(ValueError, match="but got -3"):
        run(lambda scales: mg.distributions.Normal(0.0, scales).entropy())(scales.T)


@pytest.mark.parametrize("dtype", ["int64", "uint64", "uint8", "bool"])
@pytest.mark.parametrize("descending", [False, True])
def test_integers_of_any_size_are_sorted_stably(dtype, descending):
    rng = np.random.default_rng(0)
    # Few values differ in their high bits, so the bits that make room for the index decide the order.
    bits = (rng.integers(4, size=(3, 700), dtype="uint64") << np.uint64(62)) + rng.integers(
        99, size=700, dtype="uint64"
    )
    a = (bits % 2 if dtype == "bool" else bits).astype(dtype)
    for ranks in [(0, 700), (0, 3), (340, 346), (697, 700)]:
        expected = stable_order(a, 1, descending)[:, slice(*ranks)]
        np.testing.assert_array_equal(sorted_order(np, a, 1, descending, ranks), expected)


def test_a_shift_by_any_number_of_places_equals_numpys(run):
    places = np.arange(70)
    for dtype in ("int8", "int32", "int64", "uint16", "uint64"):
        a = np.array([np.iinfo(dtype).min, np.iinfo(dtype).max, 0, 1, 37], dtype)[:, None]
        left, right = run(lambda x, n: (x << n, x >> n))(mg.tensor(a), mg.tensor(places, dtype))
        assert_equal(left, a << places.astype(dtype))
        assert_equal(right, a >> places.astype(dtype))


def test_roll_takes_a_tensor_as_its_shift():
    a = np.arange(12.0).reshape(3, 4)

    def rolled(x, shift):
        return mg.roll(x, shift, 1), mg.roll(x, shift), mg.roll(x, (1, shift), (1, 0))

    compiled = mg.jit(rolled)
    for shift in (0, 1, -1, 4, 13, -27):
        expected = np.roll(a, shift, 1), np.roll(a, shift), np.roll(a, (1, shift), (1, 0))
        for function in (rolled, compiled):
            for got, wanted in zip(function(mg.tensor(a), mg.tensor(shift)), expected):
                assert_equal(got, wanted)
    assert_equal(
        mg.vmap(lambda row, n: mg.roll(row, n))(a, np.arange(3)), np.array([np.roll(a[i], i) for i in range(3)])
    )
    slope = mg.jit(mg.grad(lambda x, shift: (mg.roll(x, shift, 1) * a).sum()))
    assert_equal(slope(mg.tensor(a), mg.tensor(3)), np.roll(a, -3, 1))


def test_a_run_of_updates_in_a_loop_makes_no_copies():
    def advance(i, grid):
        new = 0.5 * grid
        for k in range(5):
            new = new.at[:, k].set(new[:, k] + grid[::-1, 4 - k])
        return new

    compiled, x = mg.jit(lambda grid: mg.fori_loop(0, 3, advance, grid)), mg.random.normal((50, 5), dtype="float64")
    expected = x.numpy()
    for _ in range(3):
        expected = 0.5 * expected + expected[::-1, ::-1]
    assert_close(compiled(x), expected)
    loop_body = compiled.source(x).partition("int segment_1(")[2].partition("}")[0]
    assert loop_body.count("move_") == 5


@pytest.mark.parametrize("factors", [[2, 0, 3, 4], [1e-30, 1e-30, 1e30, 1e30], [1e30, 1e30, 1e-30, 1], [2, -3, 0.5, 7]])
def test_the_gradient_of_a_product_is_right_whether_or_not_it_may_divide(factors):
    x = leaf(factors, "float32")
    with mg.definitions_only():
        expected = [total.backward()[x].numpy() for total in (x.prod(), x.cumprod().sum())]
    for total, wanted in zip((x.prod(), x.cumprod().sum()), expected):
        np.testing.assert_allclose(total.backward()[x].numpy(), wanted, 1e-6)


@pytest.mark.parametrize("dtype", ["float32", "int16", "bool"])
def test_a_long_dot_product_keeps_its_dtype(dtype, run):
    a, b = np.random.default_rng(0).integers(3, size=(2, LARGE + 3)).astype(dtype)
    assert_equal(run(mg.dot)(mg.tensor(a), mg.tensor(b)), a @ b)


@pytest.mark.parametrize("name", ["erf", "erfc", "lgamma"])
def test_special_functions_get_a_kernel_at_a_moderate_size(name, answered):
    x = np.random.default_rng(0).uniform(-3, 5, 5000)
    assert_close(getattr(mg, name)(x), np.vectorize(getattr(math, name))(x))
    assert answered[name, "forward"]


def test_large_densities_have_the_values_and_slopes_of_their_formulas(run):
    rng = np.random.default_rng(0)
    # Some counts are 0, and some are large enough for Stirling's series.
    rate = rng.choice([0.5, 3.0, 2000.0], LARGE + 1)
    count = rng.poisson(rate).astype("float64")
    log_factorial = np.vectorize(math.lgamma)(count + 1)
    expected = count * np.log(rate) - rate - log_factorial

    def poisson(rate, count):
        return mg.distributions.Poisson(rate).log_prob(count)

    def gamma(rate, count):  # the same formula, read as a density of the rate
        return mg.distributions.Gamma(count + 1, 1.0).log_prob(rate)

    def values_and_slopes(density, rate, count):
        return density(rate, count), mg.grad(lambda rate: density(rate, count).sum())(rate)

    for density in (poisson, gamma):
        values, slopes = run(partial(values_and_slopes, density))(mg.tensor(rate), mg.tensor(count))
        np.testing.assert_allclose(values.numpy(), expected, atol=1e-10)
        np.testing.assert_allclose(slopes.numpy(), count / rate - 1, atol=1e-10)
