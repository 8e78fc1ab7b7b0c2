"""An argument of a jitted function behaves like the value that was passed, and a new number needs no new compile."""

import collections
import copy
import dataclasses
import json
import math
import numbers
import operator
import warnings
from fractions import Fraction

import numpy as np
import pytest

import minigrad as mg
from minigrad import nn, optim
from minigrad.nn import functional as F
from tests.helpers import assert_close, leaf, peer, python_runs

TABLE, PIXELS = mg.arange(24.0).reshape(6, 4).detach(), np.uint8([[0, 200, 30], [255, 7, 90]])


def assert_alike(got, expected):
    assert type(got) is type(expected)
    if isinstance(expected, (tuple, list)):
        for pair in zip(got, expected, strict=True):
            assert_alike(*pair)
    elif isinstance(expected, (mg.Tensor, np.ndarray, np.generic)):
        assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
        assert_close(got, expected, 1e-6)
    else:
        assert got == expected


def outcome(function, value):
    """Return the function's result on a copy of `value`, with that copy afterwards; or the type of the error."""
    mg.seed(0)
    try:
        value = copy.deepcopy(value)
        return function(value), value
    except (ArithmeticError, IndexError, TypeError, ValueError) as error:
        return type(error)


def compare(function, values):
    """Check that the jitted function does what eager mode does for each value, and return the jitted function."""
    compiled = mg.jit(function)
    for value in values:
        assert_alike(outcome(compiled, value), outcome(function, value))
    return compiled


@pytest.fixture
def quietly():
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "mg.jit")
        yield


INDEX_OR_OPERAND = [
    lambda i: TABLE[i],
    lambda i: TABLE[-i - 1, i % 4],
    lambda i: TABLE[i : i + 2],
    lambda i: TABLE[:, i // 3 * 2 : (i // 3 + 1) * 2].sum(0),
    lambda i: TABLE * i - TABLE / (i + 1),
    lambda i: TABLE * 0.9**i * np.cos(i / 10),
    lambda i: mg.arange(4) + i,
    lambda i: mg.where(mg.arange(6) < i, TABLE[:, 0], 0),
    lambda i: TABLE.at[i].set(i),
    lambda i: mg.full((2,), i) + mg.tensor([i, 1]),
    lambda i: mg.dynamic_slice(TABLE, (i, 0), (1, 4)),
    lambda i: mg.fori_loop(0, 3, lambda k, x: x + TABLE[i], TABLE[0]),
    lambda i: (i + 1, isinstance(i, int), TABLE[0] * 2),
]


@pytest.mark.parametrize("function", INDEX_OR_OPERAND)
@pytest.mark.sampled(every=3)
def test_an_int_that_is_only_an_index_or_an_operand_is_traced_twice(function, compiles):
    assert python_runs(compare(function, [0, 1, 2, 3, 4, 2, 0, 3])) == 2
    assert len(compiles) <= 2


def test_once_one_int_of_a_list_has_varied_all_may_vary(compiles):
    step = mg.jit(lambda scale, tokens, axis: (scale * TABLE[mg.tensor(tokens)]).sum(axis))
    for tokens in ([0, 0, 0], [0, 0, 1], [0, 1, 2], [1, 2, 3], [2, 3, 0]):
        np.testing.assert_allclose(step(2, tokens, 0), 2 * TABLE.numpy()[tokens].sum(0), rtol=1e-6)
    assert len(compiles) <= 2


INTS = [
    lambda i: TABLE[i],
    lambda i: TABLE[i : i + 3],
    lambda i: TABLE[:i],
    lambda i: TABLE.sum(i),
    lambda i: TABLE.reshape(i, -1),
    lambda i: TABLE**i,
    lambda i: TABLE * min(i / 4, 1),
    lambda i: TABLE * math.cos(i),
    lambda i: TABLE * (1 / i),
    lambda i: TABLE * 2**i,
    lambda i: TABLE.astype("int8") + i * 60,
    lambda i: TABLE if i % 2 else -TABLE,
    lambda i: sum(TABLE[k] for k in range(i)),
    lambda i: [1, 2, 3][i] * {1: 5}.get(i, 1),
    lambda i: (type(i) is int, (i > 1) is True, hasattr(i, "shape"), isinstance(i, collections.abc.Iterable)),
    lambda i: (json.dumps(i), f"{i:03}", "ab" * i, Fraction(i, 3), divmod(i, 2), np.arange(i)),
    lambda i: (mg.zeros(i), mg.arange(i), mg.roll(TABLE, i), mg.tril(TABLE, i)),
    lambda i: F.one_hot(mg.tensor([0]), abs(i)),
    lambda i: mg.random.integers(0, i, (3,)),
    lambda i: mg.fori_loop(0, i, lambda k, x: x * 2, TABLE),
    lambda i: mg.cond(i > 1, lambda: TABLE * 2, lambda: TABLE * 3),
    lambda i: mg.vmap(lambda row: row[i] * i)(TABLE),
]


@pytest.mark.parametrize("function", INTS)
@pytest.mark.sampled(every=4)
def test_any_use_of_an_int_gives_the_eager_result(function, quietly, monkeypatch):
    monkeypatch.setattr("minigrad.capture.cached_trace.CachedTrace.load", interpreted)
    compare(function, [1, 2, 3, 0, -1, 5, 9, 2, np.int64(1), np.int64(2), True])


def interpreted(cached_trace, wait):
    """Replace `CachedTrace.load`, so that graphs are evaluated op by op. That saves compiles, but allows no writes."""
    graph, sources = cached_trace.graph, cached_trace.sources
    state = {var: array.reshape(var.shape) for var, array in sources.state.items()}

    def call(inputs):
        given = state | dict(zip([*sources.arguments, *sources.host], map(np.asarray, inputs)))
        arrays = graph.run([given[var] for var in graph.inputs])
        return [np.array(array) for array in arrays[: len(graph.outputs)]]

    cached_trace.call = cached_trace.run = call
    return True


FAST_ARRAYS = [
    lambda x: mg.tensor(x / 255 if isinstance(x, np.ndarray) else x),
    lambda x: (x + x, x * 0.5, -x, x > 9, x.sum(), x.mean(0), x[0, 1], x.T[::-1], x.astype("float16")),
    lambda x: (np.median(x), np.quantile(x, 0.3), np.cov(x), np.sqrt(x), np.ptp(x), np.concatenate([x, x])),
    lambda x: (TABLE[:2, :3] * np.clip(x, 5, 100), x.cumsum(), np.nonzero(x >= 0), np.split(x, 2)),
    lambda x: [TABLE[0, :3] * row for row in x],
    lambda x: (len(x), x.shape, x.ndim, x.size, x.dtype == np.uint8, np.isscalar(x[0, 0]), x is x),
    lambda x: TABLE[0, :3] * (x[mg.tensor([1, 0])] / 255).mean(0),
    lambda x: mg.scan(lambda c, i: (c + x[i], None), mg.zeros(3), mg.arange(2))[0],
    lambda x: x / 255 if x.max() > 1 else x,
]


@pytest.mark.parametrize("function", FAST_ARRAYS)
@pytest.mark.sampled(every=3)
def test_an_array_follows_numpy_with_one_trace(function):
    assert python_runs(compare(function, [PIXELS, PIXELS // 2, PIXELS[::-1]])) == 1


ANY_USE = [
    lambda x: type(x) is np.ndarray,
    lambda x: mg.tensor(np.asarray(x, "float32")) * 2,
    lambda x: operator.iadd(x, 1) is x,
    lambda x: x.sort(),
    lambda x: operator.setitem(x, 0, 1) or mg.tensor(x),
    lambda x: np.add(x, 1, out=x).sum(),
    lambda x: mg.tensor(x[x > 20]),
    lambda x: (x.tolist(), float(x.sum()), str(x), bytes(memoryview(x.copy()))),
    lambda x: np.apply_along_axis(lambda row: row[::-1], 1, x),
    lambda x: x.reshape(5),
]


@pytest.mark.parametrize("function", ANY_USE)
def test_any_use_of_an_array_gives_the_eager_result(function, quietly, monkeypatch):
    monkeypatch.setattr("minigrad.capture.cached_trace.CachedTrace.load", interpreted)
    compare(function, [PIXELS, PIXELS // 2, PIXELS // 3, PIXELS // 4, PIXELS // 5, PIXELS.astype("float16")])


FLOATS = [
    lambda p: (isinstance(p, float), isinstance(p, numbers.Real), np.isscalar(p), hasattr(p, "shape"), p * 3 - 1),
    lambda p: (type(p) is float, (p > 0.3) is True),
    lambda p: (TABLE / p, 1 / p, round(p * 10), np.cos(p), p * PIXELS),
    lambda p: (json.dumps([p]), f"{p:.2f}"),
    lambda p: F.layer_norm(TABLE, (4,), eps=p) + F.leaky_relu(-TABLE, p),
]


@pytest.mark.parametrize("function", FLOATS)
def test_a_float_is_a_float(function, quietly, monkeypatch):
    monkeypatch.setattr("minigrad.capture.cached_trace.CachedTrace.load", interpreted)
    compare(function, [0.5, 0.25, 0.0, np.float32(0.5), np.float64(0.125)])


def test_identity_is_as_in_eager_mode(quietly):
    a, b, p = mg.ones(2), mg.ones(2), nn.Parameter(np.ones(2, "float32"))
    known = {a: 5}

    def f(x, y):
        return x is y, x is a, known.get(y), isinstance(x, nn.Parameter), x.id

    compiled = mg.jit(f)
    for pair in [(b, mg.ones(2)), (b, b), (a, b), (b, a), (mg.ones(2), b), (p, b), (leaf([1, 1], "float32"), b)] * 2:
        assert compiled(*pair) == f(*pair)
    same = mg.jit(lambda x, y: (x is y, x is PIXELS))
    copies = PIXELS.copy(), PIXELS.copy()
    assert [same(*pair) for pair in (copies, copies[:1] * 2, (PIXELS, copies[0]), copies)] == [
        (False, False),
        (True, False),
        (False, True),
        (False, False),
    ]


def test_a_dataclass_keeps_what_post_init_adds():
    @dataclasses.dataclass
    class Batch:
        x: np.ndarray

        def __post_init__(self):
            self.size, self.doubled = len(self.x), self.x * 2

    f = mg.jit(lambda batch: mg.tensor(batch.doubled) / batch.size)
    assert [f(Batch(np.full(2, value))).tolist() for value in (1.0, 3.0)] == [[1, 1], [3, 3]]


def test_containers_among_the_arguments_are_changed_as_in_eager_mode():
    @mg.jit
    def step(x, cache, stats):
        cache.append(x * 2)
        stats["calls"] += 1
        stats["rate"] /= 2
        return mg.stack(cache).sum()

    cache, stats = [], {"calls": 0, "rate": 1.0}
    with pytest.warns(RuntimeWarning, match="among the arguments") as caught:
        assert [step(mg.ones(()), cache, stats).item() for _ in range(6)] == [2, 4, 6, 8, 10, 12]
    assert (len(caught), repr(stats), cache[0].item()) == (1, "{'calls': 6, 'rate': 0.015625}", 2)


def test_an_argument_may_hold_itself():
    node = {"x": mg.ones(())}
    node["root"] = node
    with pytest.warns(RuntimeWarning, match="holds itself"):
        assert mg.jit(lambda node: node["root"]["x"] * 2)(node).item() == 2


def test_other_libraries_arrays_are_run_time_inputs():
    torch, jnp, model = peer("torch"), peer("jax.numpy"), nn.Linear(2, 1)

    def f(x):
        return model(x) + mg.tensor(x[:, :1] * 2) * x.shape[0], isinstance(x, np.ndarray)

    for make in (torch.tensor, jnp.array):
        assert python_runs(compare_results(f, [make([[1.0, value]]) for value in (2.0, 3.0, 4.0)])) == 1
    with pytest.warns(RuntimeWarning, match="torch.sin"):
        compare_results(lambda x: mg.tensor(torch.sin(x)), [torch.full((2,), value) for value in (2.0, 3.0, 4.0)])


def compare_results(function, values):
    compiled = mg.jit(function)
    for value in values:
        assert_alike(compiled(value), function(value))
    return compiled


def test_static_arguments_select_a_trace():
    def f(x, gain, shift=0.0, *, power=1.0):
        return (x * gain if gain > 1 else x) + math.floor(shift) + int(power)

    with pytest.raises(mg.JitError, match="static_argnums"):
        mg.jit(f)(mg.ones(()), 2.0)
    for compiled in (
        mg.jit(f, (1, -1), "power"),
        mg.jit(static_argnums=2, static_argnames=["gain", "power"])(f),
    ):
        for gain in (2.0, 0.5, 2.0, 0.5):
            assert compiled(mg.ones(()), gain, shift=1.5, power=2.5).item() == max(gain, 1) + 3
        assert python_runs(compiled) == 2
        assert compiled(mg.ones(()), gain=3.0).item() == 4


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"static_argnums": 2}, "takes only"),
        ({"static_argnames": "z"}, "arguments are"),
        ({"static_argnums": "y"}, "int"),
    ],
)
def test_static_arguments_must_exist(options, words):
    with pytest.raises((TypeError, ValueError), match=words):
        mg.jit(lambda x, y: x, **options)


def test_a_sweep_compiles_once(compiles):
    x, labels = mg.random.normal((8, 3)), mg.arange(8) % 2

    def trial(wrap, number):
        mg.seed(0)
        decay, beta1, beta2, p, smoothing, limit = np.random.default_rng(number).uniform(0.05, 0.9, 6).tolist()
        model = nn.Sequential(nn.Linear(3, 5), nn.Dropout(p), nn.Linear(5, 2))
        clipping = optim.GradientClippingConfig.global_norm(limit)
        opt = optim.AdamWConfig(beta1, beta2, weight_decay=decay, grad_clipping=clipping).init()

        @wrap
        def step():
            loss = F.cross_entropy(model(x), labels, label_smoothing=smoothing)
            opt.step(0.01 * (number + 1), model, loss.backward())
            return loss

        return [step().item() for _ in range(4)]

    for number in range(5):
        assert_close(trial(mg.jit, number), trial(lambda f: f, number), 1e-5)
    assert len(compiles) == 1


def test_rates_of_dropout_and_smoothing_may_be_arguments(compiles):
    def f(p):
        return F.cross_entropy(F.dropout(TABLE, p) / 9, mg.arange(6) % 4, label_smoothing=p)

    compare(f, [0.5, 0.25, 0.1, 1.5])
    assert len(compiles) == 1


def test_constants_that_were_equal_may_differ_later():
    def make(gains):
        return mg.jit(lambda x: mg.stack([x * gain for gain in gains]))

    for gains in ([2.0, 2.0, 2.0], [3.0, 3.0, 3.0], [2.0, 3.0, 2.0], [0.0, 1.0, np.inf], [1.0, 0.0, 5.0]):
        assert make(gains)(mg.ones(())).tolist() == gains


def test_a_slice_may_start_at_a_tensor(run, device):
    table = TABLE.to(device)
    window = run(lambda i: (table[i : i + 2], table[:, (i - 1) * 2 : i * 2]))
    for i in (1, 2):
        rows, columns = window(mg.tensor(i, device=device))
        assert (rows.tolist(), columns.tolist()) == (TABLE[i : i + 2].tolist(), TABLE[:, 2 * i - 2 : 2 * i].tolist())


def test_a_slice_at_a_tensor_cannot_be_cut_short():
    with pytest.raises(IndexError, match="cannot shorten"):
        mg.jit(lambda i: TABLE[i : i + 2])(mg.tensor(5))


def test_a_mask_that_is_constant_compiles():
    mask = mg.tensor([True, False, True])
    mean = mg.jit(lambda x: (x[mask].mean(), x[mg.arange(3) > 0].mean()))
    assert [value.item() for value in mean(mg.tensor([1.0, 2.0, 5.0]))] == [3, 3.5]


def test_a_call_unlike_the_ones_before_is_not_taken_for_them():
    w = mg.tensor([1.0, 2.0], requires_grad=True)

    def f(x, k=1, how="sum", layer=None):
        y = getattr(mg, how)((layer(x) if layer else x) * w * k + x * np.float32(1))
        return y, y.requires_grad

    x, relu = mg.tensor([-3.0, 4.0]), mg.nn.ReLU()
    usual, step = (x, 2, "sum", relu), mg.jit(f)
    others = [
        (x, 2, "sum"),
        (x, 2.5, "sum", relu),
        (x, 2, "max", relu),
        (x, 2, "sum", mg.nn.Tanh()),
        (x[:1], 2, "sum", relu),
        (x[::-1], 2, "sum", relu),
        (x.astype("float64"), 2, "sum", relu),
        (w, 2, "sum", relu),
        (x.numpy(), 2, "sum", None),
    ]
    for args, setting in [*((args, mg.enable_grad) for args in others), (usual, mg.no_grad)]:
        for _ in range(3):
            step(*usual)
        with setting():
            (got, has_tape), (expected, needs_grad) = step(*args), f(*args)
        assert (got.dtype, has_tape) == (expected.dtype, needs_grad)
        assert got.item() == pytest.approx(expected.item())
    assert mg.grad(lambda x: step(x, *usual[1:])[0])(x).tolist() == [1, 5]


@pytest.mark.parametrize("module_name", ["my_proxies", "proxies", "lab.array_proxies"])
@pytest.mark.parametrize(("argument", "kind"), [(np.ones(2), np.ndarray), (0.5, float)])
def test_a_users_module_sees_the_true_type_whatever_the_module_is_called(module_name, argument, kind):
    names = {"__name__": module_name, "mg": mg, "kind": kind}
    exec("def f(a): return mg.ones(()) * (2 if isinstance(a, kind) else 3)", names)
    assert mg.jit(names["f"])(argument).item() == 2
