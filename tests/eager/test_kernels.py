"""Large ops run on compiled kernels in eager mode, and give what their definitions give."""

import math

import numpy as np
import pytest

import minigrad as mg
from minigrad import nn, optim
from minigrad.compiler.cpu import blocked_kernels
from minigrad.core.kernel_registry import COMPILED_KERNELS
from minigrad.eager import cache
from minigrad.eager.strided import Movers
from minigrad.nn import functional as F
from minigrad.ops.families import ELEMENTWISE as ELEMENTWISE_OPS
from tests.helpers import RULES, assert_close, leaf
from tests.op_table import ROWS

LARGE = 70_000
# Each entry has the op's name, a function that makes the layer, and the input's shape. No number of rows is a multiple
# of the tile size, so the last tile is always padded.
LAYERS = {
    "linear": ("linear", lambda: nn.Linear(45, 131), (403, 45)),
    "convolution": ("convolution", lambda: nn.Conv2d(13, 21, 3, padding=1), (7, 13, 19, 19)),
    "layer norm": ("layer_norm", lambda: nn.LayerNorm(90), (7, 53, 90)),
    "batch norm": ("channel_norm", lambda: nn.BatchNorm2d(13), (7, 13, 19, 19)),
    "max pool": ("max_pool", lambda: nn.MaxPool2d(3, 2, 1), (7, 13, 19, 19)),
    "gelu": ("gelu", nn.GELU, (3, 11_003)),
    "linear with no bias": ("linear", lambda: nn.Linear(300, 7, bias=False), (5, 301, 300)),
    "one image": ("convolution", lambda: nn.Conv2d(3, 9, 5, stride=2, bias=False), (1, 3, 77, 77)),
    "dilated groups": (
        "convolution",
        lambda: nn.Conv2d(12, 18, 3, padding="same", dilation=2, groups=3),
        (9, 12, 15, 15),
    ),
    "depthwise": ("convolution", lambda: nn.Conv2d(20, 20, 3, groups=20), (9, 20, 15, 15)),
    "pointwise": ("convolution", lambda: nn.Conv2d(40, 33, 1), (37, 40, 5, 5)),
    "many tiles": ("convolution", lambda: nn.Conv2d(1, 2, 2), (9001, 1, 3, 3)),
    "transposed": ("transposed_convolution", lambda: nn.ConvTranspose2d(13, 6, 4, 2, 1), (7, 13, 19, 19)),
    "layer norm of two axes": ("layer_norm", lambda: nn.LayerNorm((5, 7)), (1001, 5, 7)),
    "rms norm": ("rms_norm", lambda: nn.RMSNorm(5001), (7, 5001)),
    "group norm": ("group_norm", lambda: nn.GroupNorm(3, 12), (9, 12, 19, 19)),
    "group norm of oblong images": ("group_norm", lambda: nn.GroupNorm(3, 12), (9, 12, 19, 35)),
    "batch norm of signals": ("channel_norm", lambda: nn.BatchNorm1d(13), (7, 13, 801)),
    "prelu": ("fused", lambda: nn.PReLU(13), (7, 13, 801)),
    "glu": ("fused", nn.GLU, (301, 502)),
    "hardswish": ("fused", nn.Hardswish, (3, 23_003)),
    "relu6": ("fused", nn.ReLU6, (3, 23_003)),
    "selu": ("fused", nn.SELU, (3, 23_003)),
    "instance norm": ("channel_norm", lambda: nn.InstanceNorm2d(13, affine=True), (7, 13, 19, 19)),
    "mean pool": ("sum_pool", lambda: nn.AvgPool2d(2), (7, 13, 19, 19)),
    "softmax": ("softmax", lambda: nn.Softmax(-1), (7, 53, 190)),
    "softmax of long rows": ("softmax", lambda: nn.Softmax(-1), (7, 12_288)),
    "log softmax": ("log_softmax", lambda: nn.LogSoftmax(-1), (7001, 10)),
    "silu": ("fused", nn.SiLU, (3, 23_003)),
    "leaky relu": ("fused", lambda: nn.LeakyReLU(0.2), (3, 23_003)),
    "elu": ("fused", lambda: nn.ELU(0.7), (3, 23_003)),
    "softplus": ("fused", lambda: nn.Softplus(3, 4), (3, 23_003)),
    "tanh gelu": ("tanh_gelu", lambda: nn.GELU("tanh"), (3, 11_003)),
}
# Some costly element-wise ops, each with a reference implementation.
COSTLY = {"exp": np.exp, "expm1": np.expm1, "log": np.log, "log1p": np.log1p, "sin": np.sin, "cos": np.cos}
COSTLY |= {"tanh": np.tanh, "sigmoid": lambda x: np.exp(-np.logaddexp(0, -x)), "erf": np.vectorize(math.erf)}
COSTLY |= {"logaddexp": lambda x: np.logaddexp(0.5, x), "relu": lambda x: np.maximum(x, 0)}
QUICK = list(LAYERS)[:6]
LAYER_CASES = [pytest.param(name, "float32", marks=[] if name in QUICK else pytest.mark.slow) for name in LAYERS]
LAYER_CASES += [pytest.param(name, "float64", marks=pytest.mark.slow) for name in LAYERS]


def test_every_op_with_a_forward_kernel_has_a_case():
    with_tests_of_their_own = {"recurrence", "attention", "masked_attention", "gaussian", "nextafter"}
    with_tests_of_their_own |= {
        op.name for op in COMPILED_KERNELS if op.name in (*blocked_kernels.HEADERS, "cofactors")
    }
    tested = {op for op, *_ in LAYERS.values()} | with_tests_of_their_own
    assert tested == {op.name for op in COMPILED_KERNELS if COMPILED_KERNELS[op].forward}


def outcome(make, x, dtype, *args, **kwargs):
    """Make a layer and run it. Return its results, its buffers and all the gradients."""
    mg.seed(1)
    layer = make().astype(dtype)
    for param in layer.parameters():
        param.assign(param + 0.1 * mg.random.normal(param.shape))
    x = leaf(x.T, dtype).T  # not contiguous
    results = mg.tree.leaves(layer(x, *args, **kwargs))
    loss = sum((out * np.cos(np.arange(out.size)).reshape(out.shape)).sum() for out in results)
    grads = loss.backward(keep=[x])
    inputs = [x, *layer.parameters(), *(each for each in mg.tree.leaves(args) if each.requires_grad)]
    return [each.numpy() for each in (*results, *layer.buffers(), *(grads[each] for each in inputs))]


def assert_as_defined(make, x, dtype, *args, **kwargs):
    with mg.definitions_only():
        expected = outcome(make, x, dtype, *args, **kwargs)
    for got, wanted in zip(outcome(make, x, dtype, *args, **kwargs), expected, strict=True):
        scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=1)
        assert got.dtype == wanted.dtype
        np.testing.assert_allclose(got, wanted, 0, scale * (1e-4 if dtype == "float32" else 1e-11))


@pytest.mark.parametrize(("name", "dtype"), LAYER_CASES)
def test_a_layer_runs_on_kernels_and_equals_its_definition(name, dtype, answered):
    op, make, shape = LAYERS[name]
    assert_as_defined(make, np.random.default_rng(0).normal(size=shape), dtype)
    assert answered[op, "forward"] == answered[op, "backward"] == 1


@pytest.mark.parametrize("non_finite", [np.nan, np.inf])
@pytest.mark.parametrize(
    "name", [*QUICK, *(pytest.param(name, marks=pytest.mark.slow) for name in ("softmax", "log softmax", "elu"))]
)
def test_a_nan_or_an_infinity_reaches_what_it_does_in_the_definition(name, non_finite):
    _, make, shape = LAYERS[name]
    x = np.random.default_rng(0).normal(size=shape)
    x.flat[[5, -7]] = non_finite, -non_finite
    with mg.definitions_only():
        expected = outcome(make, x, "float32")
    for got, wanted in zip(outcome(make, x, "float32"), expected, strict=True):
        np.testing.assert_array_equal(np.isfinite(got), np.isfinite(wanted))


def test_batch_norm_keeps_its_digits_far_from_zero(answered):
    x = (1e4 + np.random.default_rng(0).normal(size=(7, 13, 19, 19))).astype("float32")
    exact = (x - x.mean((0, 2, 3), "float64", keepdims=True)) / np.sqrt(
        x.var((0, 2, 3), "float64", keepdims=True) + 1e-5
    )
    assert_close(nn.BatchNorm2d(13)(x), exact, 1e-5)
    assert answered["channel_norm", "forward"] == 1


RECURRENT = {
    "lstm": lambda: nn.LSTM(5, 43, batch_first=True),
    "gru": lambda: nn.GRU(5, 43, 2, bidirectional=True, batch_first=True),
    "relu with no bias": lambda: nn.RNN(5, 43, nonlinearity="relu", bias=False, batch_first=True),
}


@pytest.mark.sampled(every=6)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", RECURRENT)
def test_a_recurrent_layer_runs_on_kernels_with_a_state_and_with_lengths(name, dtype, answered):
    rng, make = np.random.default_rng(0), RECURRENT[name]
    x, lengths = rng.normal(size=(11, 21, 5)), [21, 0, 1, 8, 9, 16, 17, 20, 3, 21, 7]
    assert_as_defined(make, x, dtype)
    x[np.arange(21) >= np.array(lengths)[:, None]] = np.nan
    count = 4 if name == "gru" else 1
    h, c = (leaf(rng.normal(size=(count, 11, 43)), dtype) for _ in range(2))
    assert_as_defined(make, x, dtype, (h, c) if name == "lstm" else h, lengths=lengths)
    assert answered["recurrence", "forward"] == answered["recurrence", "backward"] == 2 * count


@pytest.mark.slow
@pytest.mark.parametrize("make", [RECURRENT["lstm"], lambda: nn.Sequential(nn.Linear(5, 300), nn.LayerNorm(300))])
def test_a_second_derivative_and_a_mapped_one_go_through_a_kernels_result(make):
    def derivatives():
        mg.seed(0)
        layer, x = make().astype("float64"), mg.random.normal((11, 21, 5), dtype="float64")

        def f(x):
            return mg.tree.leaves(layer(x))[0].sin().sum((1, 2))[:2]

        return mg.jacobian(f)(x), mg.grad(lambda x: mg.grad(lambda x: f(x).sum())(x).square().sum())(x)

    with mg.definitions_only():
        expected = derivatives()
    for got, wanted in zip(derivatives(), expected):
        assert_close(got, wanted, 1e-8)


ELEMENTWISE = [
    row for row in ROWS if row.primitive in {op.name for op in COMPILED_KERNELS if op.family is ELEMENTWISE_OPS}
]


@pytest.mark.sampled(every=12)
@pytest.mark.parametrize("row", ELEMENTWISE, ids=lambda row: row.primitive)
def test_the_derivative_of_a_large_elementwise_op_equals_its_definition(row):
    small = np.broadcast_arrays(*row.inputs())
    arrays = [np.resize(x, (LARGE // x.size + 3, *x.shape)) for x in small]
    for x, extremes in zip(arrays, ([0, np.inf, np.nan], [np.nan, 0, -np.inf])):
        x.flat[:3] = x.flat[3:6] = extremes
    seed = np.resize([0, 0, 0, 1, -2, 3, 0.5], arrays[0].shape)

    def gradients():
        inputs = list(map(leaf, arrays))
        grads = row.function(*inputs).backward(seed)
        return [grads[x].numpy() for x in inputs if x in grads]

    with mg.definitions_only():
        expected = gradients()
    for got, wanted in zip(gradients(), expected, strict=True):
        np.testing.assert_allclose(got, wanted, 1e-9, 1e-12)


@pytest.mark.sampled(every=10)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", COSTLY)
def test_a_costly_function_runs_on_a_kernel_and_is_right_to_a_few_last_digits(name, dtype, answered):
    rng = np.random.default_rng(0)
    x = (rng.normal(size=LARGE) * 10.0 ** rng.integers(-9, 3, LARGE)).astype(dtype)
    x[:7] = 0, -0.0, np.inf, -np.inf, np.nan, 1, -1
    got = mg.logaddexp(0.5, mg.tensor(x)) if name == "logaddexp" else getattr(mg, name)(mg.tensor(x))
    with np.errstate(all="ignore"):
        expected = COSTLY[name](x.astype("float64")).astype(dtype)
    np.testing.assert_allclose(got, expected, 50 * np.finfo(dtype).eps, 4 * np.finfo(dtype).tiny, strict=True)
    assert answered[name, "forward"] == 1


@pytest.mark.slow
@pytest.mark.parametrize("function", [F.softmax, F.log_softmax])
def test_a_softmax_with_masked_scores_has_few_kernels_for_all_lengths(function, monkeypatch):
    monkeypatch.setattr(cache, "_kernels", type(cache._kernels)())
    rng = np.random.default_rng(0)

    def results(x):
        out = function(x)
        return out.numpy(), out.backward(np.cos(np.arange(x.size)).reshape(x.shape))[x].numpy()

    for length in (33, 47, 63, 64):
        x = np.where(rng.random((2100, length)) < 0.3, -np.inf, rng.normal(size=(2100, length)) - 50)
        x[5] = -np.inf
        with mg.definitions_only():
            expected = results(leaf(x))
        for got, wanted in zip(results(leaf(x)), expected):
            np.testing.assert_allclose(got, wanted, 1e-11, 1e-13)
    assert len(cache._kernels.keys() - {Movers}) == 2


@pytest.mark.slow
def test_a_large_logistic_loss_is_one_op_with_gradients_of_two_orders(answered):
    x, y = leaf(np.linspace(-30, 30, LARGE)), leaf(np.linspace(0, 1, LARGE))
    chances = 1 / (1 + np.exp(-x.numpy()))
    grads = F.binary_cross_entropy_with_logits(x, y, reduction="sum").backward()
    assert_close(grads[x], chances - y.numpy())
    assert_close(grads[y], -x.numpy())
    assert answered["fused", "backward"] == 1
    slopes = F.binary_cross_entropy_with_logits(x, y, reduction="sum").backward(create_graph=True)[x]
    assert_close(slopes.sum().backward()[x], chances * (1 - chances))


def test_a_single_number_gets_the_sum_of_its_gradients(answered):
    x, gain = leaf(np.linspace(0, 1, LARGE + 1)), leaf(3.0)
    grads = (gain * x).sum().backward()
    assert_close(grads[gain], (LARGE + 1) / 2)
    assert_close(grads[x], np.full(x.shape, 3.0))
    assert answered["multiply", "backward"] == 1


@pytest.mark.sampled(every=8)
@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule.__name__)
def test_the_update_of_a_large_parameter_equals_its_definition(rule):
    def trained():
        mg.seed(0)
        w, opt = mg.random.normal((131, 127), dtype="float64", requires_grad=True), rule(weight_decay=0.01).init()
        for _ in range(3):
            opt.step(0.1, [w], [mg.random.normal((127, 131), dtype="float64").T])
        return [w, *mg.tree.leaves(opt.state_dict([w])["parameters"]["0"]["state"])]

    with mg.definitions_only():
        expected = trained()
    for got, wanted in zip(trained(), expected, strict=True):
        assert_close(got, wanted, 1e-9)


def test_a_new_setting_or_size_of_an_optimizer_needs_no_new_kernel(monkeypatch):
    monkeypatch.setattr(cache, "_kernels", type(cache._kernels)())
    for size, beta in [(20_000, 0.9), (30_001, 0.8)]:
        w = mg.zeros(size, requires_grad=True)
        optim.AdamConfig(beta1=beta).init().step(0.5, [w], [mg.ones(size)])
        assert_close(w, np.full(size, -0.5), 1e-6)
    assert len(cache._kernels) == 1


def test_a_weight_that_may_change_its_width_stays_on_numpy(answered):
    x = mg.ones((300, 200))
    assert F.linear(x, x).min() == 200 and abs(F.layer_norm(x, 200)).max() < 1e-6
    assert not answered["linear", "forward"] and not answered["layer_norm", "forward"]
