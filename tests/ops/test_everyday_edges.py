"""Where the ops of `test_everyday_numpy.py` meet ties, infinities, the ends of a dtype and bad arguments."""

import warnings

import numpy as np
import pytest

import minigrad as mg
from minigrad.ops import signals
from tests.helpers import assert_close, assert_same, leaf, value_and_gradients

INF, NAN = np.inf, np.nan
X, V = mg.ones((2, 3)), mg.tensor([1.0, 2.0, 3.0])


@pytest.mark.sampled(every=4)
def test_neighbours_and_signs_are_numpys_to_the_bit(run, device):
    def is_subnormal(x):
        return (x != 0) & (abs(x) < np.finfo(x.dtype).smallest_normal)

    pairs = []
    for dtype in (np.float32, np.float64):
        info = np.finfo(dtype)
        powers = np.ldexp(dtype(1), np.arange(info.minexp - info.nmant, info.maxexp))
        some = powers[:-1] * np.random.default_rng(0).uniform(1, 2, len(powers) - 1).astype(dtype)
        near = [np.nextafter(powers, dtype(goal)) for goal in (0, INF)]
        sizes = np.concatenate([powers, *near, some, np.array([0, info.max, INF], dtype)])
        pairs.append((np.concatenate([sizes, -sizes])[:, None], np.array([-INF, -1, -0.0, 0.0, 1, INF], dtype)))
    names = "nextafter", "copysign"
    got = run(lambda pairs: [[getattr(mg, name)(*pair) for name in names] for pair in pairs])(
        mg.tree.map(lambda x: mg.tensor(x, device=device), pairs)
    )
    for pair, results in zip(pairs, got):
        for name, out in zip(names, results):
            with np.errstate(all="ignore"):
                found, expected = out.numpy(), getattr(np, name)(*pair)
            if device != "cpu" and found.dtype == np.float32:  # CuPy flushes their subnormals to zero
                is_flushed = is_subnormal(pair[0]) | is_subnormal(expected)
                found, expected = found[~is_flushed], expected[~is_flushed]
            assert_same(found.view("uint8"), expected.view("uint8"))
    assert mg.isnan(mg.nextafter([NAN, 1.0, INF], [1.0, NAN, NAN])).all()
    assert mg.signbit([-0.0, 0.0, -INF, 1e-45, NAN]).tolist() == [True, False, True, False, False]


def test_infinities_and_nan_spread_as_in_numpy(run):
    calls = [
        lambda lib, x: lib.median(x, 1),
        lambda lib, x: lib.median(x[:, :2], 1),
        lambda lib, x: lib.quantile(x, 0.5, 1, method="lower"),
        lambda lib, x: lib.nan_to_num(x),
        lambda lib, x: lib.nanmean(x, 1),
        lambda lib, x: lib.convolve(x.ravel(), x[0, :2]),
        lambda lib, x: lib.convolve(x[3], x[0]),
        lambda lib, x: lib.interp(x, x[3] * [1, 1, 2], x[0]),
        lambda lib, x: lib.interp([0.5, 1.0, 1.5, 2.0, 3.0], [1.0, 2.0, 2.0], x[0]),
        lambda lib, x: lib.interp(x[:, 0], [1.0, 1.0, 1.0], x[3]),
    ]
    x = np.array([[1, 2, INF], [INF, INF, 0], [NAN, 1, 2], [0.1, 0.1, 3], [-INF, 1, 1], [NAN, NAN, NAN]])
    with warnings.catch_warnings(action="ignore"):
        expected = [call(np, x) for call in calls]
    for got, theirs in zip(run(lambda x: [call(mg, x) for call in calls])(mg.tensor(x)), expected):
        assert_close(got, theirs)


def test_no_op_makes_a_nan_of_its_own_that_would_alarm_detect_anomaly():
    x = leaf([3, 0, 2, 5])
    with mg.detect_anomaly():
        terms = mg.copysign(x, -x), mg.nextafter(x, 1), mg.interp(x, [1.0, 2, 5, 5], x), mg.quantile(x, [0, 0.5, 1])
        total = sum(term.sum() for term in terms) + mg.full(3, -INF).at[[0, 0, 1, 1]].max(x)[:2].sum()
        assert mg.isfinite(total.backward()[x]).all()


def test_what_is_replaced_or_left_out_gets_no_gradient():
    x = leaf([1, NAN, INF, 3])
    assert mg.nan_to_num(x).sum().backward()[x].tolist() == [1, 0, 0, 1]
    x = leaf([[1, NAN, 3], [NAN, NAN, NAN]])
    assert mg.nanmean(x, 1).sum().backward()[x].tolist() == [[0.5, 0, 0.5], [0, 0, 0]]
    x = leaf([1, 2, INF])
    assert mg.median(x).backward()[x].tolist() == [0, 1, 0]


def test_a_quantile_of_equal_values_is_that_value_and_of_none_is_nan():
    assert (mg.quantile(mg.full(7, 0.1), np.linspace(0, 1, 101)) == 0.1).all()
    assert mg.isnan(mg.median(mg.ones((2, 0)), 1)).tolist() == [True, True]


def test_integers_keep_their_digits_or_give_float32():
    big = mg.tensor([2**62 + 1, 2**62, 5])
    assert mg.quantile(big, 1, method="higher").item() == 2**62 + 1
    assert mg.searchsorted(mg.sort(big), 2**62 + 1).item() == 2
    assert mg.isin(mg.tensor([44], "uint8"), [300]).tolist() == [False]
    assert not mg.allclose(mg.tensor([2**30 + 1]), 2**30, rtol=0)
    assert mg.allclose(mg.tensor([1], "uint8"), mg.tensor([2], "uint8"), atol=1)
    assert_same(mg.convolve(mg.tensor([True, False]), [True, True]), [True, True, False])
    for op in (mg.median, mg.average, mg.nanmean, mg.cov, mg.trapezoid):
        assert_close(out := op(mg.tensor([1, 2, 4, 8])), getattr(np, op.__name__)([1, 2, 4, 8]), 1e-6)
        assert out.dtype == "float32"


def test_ties_at_an_index_share_the_gradient(run):
    def both(x, v):
        return value_and_gradients(lambda x, v: x.at[[0, 0, 0, 1, 1, 2, 2]].max(v))(x, v), (-x).at[[2, 2]].min(-v[5:])

    (out, for_x, for_v), lowest = run(both)(leaf([2, -INF, 0, -INF]), leaf([2, 2, 1, 5, 5, NAN, 1]))
    assert_same(out, [2, 5, NAN, -INF])
    assert_same(lowest, [-2, INF, NAN, INF])
    assert_close(for_x[[0, 1, 3]], [1 / 3, 0, 1])
    assert_close(for_v[:5], [1 / 3, 1 / 3, 0, 0.5, 0.5])


def test_a_product_at_an_index_has_its_gradient_at_zero():
    out, for_x, for_v = value_and_gradients(lambda x, v: x.at[[0, 1, 0, 0]].multiply(v))(
        leaf([2, 0]), leaf([3, 7, 0, 5])
    )
    assert (out.tolist(), for_x.tolist(), for_v.tolist()) == ([0, 0], [0, 7], [0, 0, 30, 0])


def test_bools_and_unsigned_integers_at_an_index():
    assert mg.full(2, 9, "uint8").at[[0, 0]].min(mg.tensor([0, 3], "uint8")).tolist() == [0, 9]
    flags, new = mg.tensor([True, True]), [False, True]
    assert flags.at[[0, 0]].min(new).tolist() == flags.at[[0, 0]].multiply(new).tolist() == new


@pytest.mark.parametrize(("length", "taps"), [(1024, 1), (1024, 7), (1500, 64), (1601, 100), (1281, 9)])
def test_a_long_signal_is_taken_in_blocks(length, taps, run):
    rng = np.random.default_rng(0)
    a, v, weights = rng.normal(size=length), rng.normal(size=taps), rng.normal(size=length + taps - 1)
    grads = run(mg.grad(lambda a, v, weights: mg.convolve(a, v) @ weights, (0, 1)))(*map(mg.tensor, (a, v, weights)))
    assert_close(grads[0], np.correlate(weights, v))
    assert_close(grads[1], np.correlate(weights, a))
    assert_close(run(mg.convolve)(mg.tensor(a), mg.tensor(v)), np.convolve(a, v))
    v[0] = np.inf
    assert_close(mg.convolve(a, v), np.convolve(a, v))


def test_a_long_kernel_is_taken_in_parts(monkeypatch):
    monkeypatch.setattr(signals, "PRODUCTS_AT_ONCE", 100)
    a, v = np.random.default_rng(0).normal(size=20), np.arange(11.0)
    assert_close(mg.convolve(a, v), np.convolve(a, v))


def test_nan_is_one_value_to_unique_and_many_to_the_standards_functions():
    x = leaf([NAN, 2, NAN, 2])
    assert (len(mg.unique(x)), len(mg.unique_values(x))) == (2, 3)
    assert mg.unique(x)[0].backward()[x].tolist() == [0, 1, 0, 0]


@pytest.mark.parametrize("op", [mg.nonzero, mg.where, mg.unique, mg.unique_counts, mg.bincount])
def test_a_shape_that_depends_on_values_neither_compiles_nor_maps(op):
    x = mg.tensor([[0, 1], [1, 1]])
    with pytest.raises(RuntimeError, match=f"{op.__name__}.*shape depends on the values"):
        mg.jit(op)(x[0])
    with pytest.raises(ValueError, match=f"vmap cannot map {op.__name__}"):
        mg.vmap(op)(x)


def test_bincount_never_drops_a_value_to_keep_its_length():
    x = mg.tensor([0, 3])
    assert mg.bincount(x, minlength=2).tolist() == [1, 0, 0, 1]
    for run in (mg.jit, lambda f: lambda x: mg.vmap(f)(x[None])):
        with pytest.raises(ValueError, match="got 3.*minlength=2"):
            run(lambda x: mg.bincount(x, minlength=2))(x)
    assert mg.jit(lambda w: mg.bincount([2, 0, 2], w))(V).tolist() == [2, 0, 4]


@pytest.mark.parametrize("name", ["split", "array_split"])
def test_positions_that_do_not_rise_are_cut_as_in_numpy_with_a_warning(name):
    x, cut = mg.arange(6), getattr(mg, name)
    with pytest.warns(UserWarning, match=rf"mg.{name}\(x, \[2, 4\]\)") as caught:
        assert [len(part) for part in cut(x, [2, 2, 2])] == [2, 0, 0, 4]
    assert caught[0].filename == __file__
    with pytest.warns(UserWarning, match="do not rise"):
        assert [part.tolist() for part in cut(x, [4, 2])] == [[0, 1, 2, 3], [], [2, 3, 4, 5]]
    assert [len(part) for part in cut(x, [2, -1])] == [2, 3, 1]


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: mg.hstack([X, X.T]), r"hstack.*\(2, 3\).*\(3, 2\)"),
        (lambda: mg.vstack([]), "vstack needs at least one"),
        (lambda: mg.column_stack([X, V]), r"column_stack.*\(2, 3\)"),
        (lambda: mg.array_split(X, 0), r"array_split.*\(2, 3\)"),
        (lambda: mg.unstack(X, axis=2), "unstack got axis 2"),
        (lambda: mg.meshgrid(V, indexing="yx"), "meshgrid's indexing"),
        (lambda: mg.broadcast_arrays(X, X.T), r"broadcast_arrays.*\(2, 3\) and \(3, 2\)"),
        (lambda: mg.cumulative_sum(X), "cumulative_sum needs an axis"),
        (lambda: mg.var(X, ddof=1, correction=1), "only one"),
        (lambda: mg.where(X > 0, X), "both x and y"),
        (lambda: mg.nonzero(V[0]), "at least one axis"),
        (lambda: mg.diff(V, -1), "diff cannot take -1"),
        (lambda: mg.diff(V[0]), "diff got axis -1"),
        (lambda: mg.trapezoid(X, V[:2]), r"trapezoid.*\(2, 3\) and \(2,\)"),
        (lambda: mg.interp(V, V, V[:2]), r"interp.*\(3,\) and \(2,\)"),
        (lambda: mg.interp(V, -V, V), "rising order"),
        (lambda: mg.interp(V, V, V, period=0), "period of 0"),
        (lambda: mg.convolve(X, V), r"convolve.*\(2, 3\)"),
        (lambda: mg.convolve(V, V, "causal"), "convolve's mode"),
        (lambda: mg.quantile(V, 50), "from 0 to 1, but got 50"),
        (lambda: mg.quantile(V, NAN, method="lower"), "from 0 to 1, but got nan"),
        (lambda: mg.quantile(V, 0.5, method="best"), "'best' is not a valid method"),
        (lambda: mg.median(X, 2), "median got axis 2"),
        (lambda: mg.average(X, weights=V), r"average.*\(2, 3\).*\(3,\)"),
        (lambda: mg.average(V, weights=V - 2), "add up to zero"),
        (lambda: mg.cov(X, V[:2]), r"cov.*\(2, 3\) and \(2,\)"),
        (lambda: mg.cov(X, aweights=-V), "aweights cannot be -1"),
        (lambda: mg.cov(X, fweights=V / 2), "whole counts"),
        (lambda: mg.nan_to_num(V, 0.5), "nan=value"),
        (lambda: mg.allclose(X, X.T), r"allclose.*\(2, 3\) and \(3, 2\)"),
        (lambda: mg.searchsorted(X, V), r"searchsorted.*\(2, 3\)"),
        (lambda: mg.searchsorted(V, V, "middle"), "searchsorted's side"),
        (lambda: mg.bincount(V), "counts integers"),
        (lambda: mg.bincount([1, -1]), "negative number -1"),
        (lambda: mg.bincount([1, 1], V), r"bincount.*\(2,\) and \(3,\)"),
        (lambda: V << 1, "need integers"),
        (lambda: mg.arange(2) >> -1, "shift by -1"),
        (lambda: V.at[[0, 0]].max(V), r"\(2,\).*\(3,\)"),
    ],
)
def test_bad_arguments_say_what_is_wrong(action, message):
    with pytest.raises((ValueError, TypeError, ZeroDivisionError), match=message):
        action()


def test_a_check_on_values_survives_compiling():
    step = mg.jit(lambda xp: mg.interp(V, xp, V))
    assert step(V).tolist() == [1, 2, 3]
    with pytest.raises(ValueError, match="rising order"):
        step(-V)


@pytest.mark.parametrize("wild", [np.nan, np.inf])
@pytest.mark.parametrize("depth", [1, 2, 40])
def test_a_product_with_a_vector_of_zeros_keeps_a_nan(depth, wild):
    matrix, zeros = mg.full((3, depth), wild), mg.zeros(depth)
    assert all(mg.isnan(product).all() for product in (matrix @ zeros, zeros @ matrix.T, zeros @ matrix[0]))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_sign_of_a_zero_and_of_a_nan(dtype, run):
    x = np.copysign([np.nan, np.nan, 0, 0, np.inf], [-1, 1, -1, 1, -1]).astype(dtype)
    negative, signs, poles = run(lambda x: (mg.signbit(x), mg.copysign(1, x), mg.digamma(x[2:4])))(mg.tensor(x))
    assert negative.tolist() == [True, False, True, False, True]
    assert signs.tolist() == [-1, 1, -1, 1, -1]
    assert poles.tolist() == [np.inf, -np.inf]


@pytest.mark.parametrize("key", [np.zeros(0, bool), (slice(None), np.zeros(0, bool)), np.zeros((0, 0), bool)])
def test_an_empty_mask_selects_nothing_as_in_numpy(key):
    assert mg.zeros((2, 3))[key].shape == np.zeros((2, 3))[key].shape


@pytest.mark.skipif(not hasattr(np, "top_k"), reason="this NumPy has no top_k, and does not sort in falling order")
@pytest.mark.parametrize("axis", [0, -1, None])
def test_numpys_own_functions_put_nan_where_they_do_for_an_array(run, axis):
    values = np.array([[3, np.nan, 1, 5], [-np.inf, 2, np.nan, np.inf], [0, -7, 4, 6]])

    def orderings(x):
        return [
            np.sort(x, axis, descending=True),
            np.argsort(x, axis, descending=True, stable=True),
            np.argsort(x > 2, axis, descending=True, stable=True),
            *np.top_k(x, 2, axis=axis),
            *np.top_k(x, 2, axis=axis, mode="smallest"),
        ]

    for got, expected in zip(run(orderings)(mg.tensor(values)), orderings(values)):
        assert isinstance(got, mg.Tensor)
        np.testing.assert_array_equal(got, expected)
    slope = mg.grad(lambda x: np.top_k(x, 2)[0].sum())(mg.tensor(values[0]))
    assert slope.tolist() == [1, 0, 0, 1]
