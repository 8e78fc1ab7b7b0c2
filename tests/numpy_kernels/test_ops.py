"""Each NumPy kernel equals its op's definition, on ordinary values and where a NaN or an infinity gets in."""

import math
from collections import Counter
from functools import partial

import numpy as np
import pytest

import minigrad as mg
from minigrad import nn
from minigrad.core.kernel_registry import BACKEND_KERNELS, COMPILED_KERNELS, BackendKernel
from minigrad.core.primitive import PRIMITIVES, Primitive
from minigrad.nn import functional as F
from minigrad.numpy_kernels import convolutions, pools
from tests.helpers import assert_close, leaf
from tests.op_table import ROWS

WITH_A_KERNEL = [op for op in BACKEND_KERNELS["numpy"] if isinstance(op, Primitive)]
CASES = [row for row in ROWS if not row.is_special_case and PRIMITIVES[row.primitive] in WITH_A_KERNEL]


def outputs(function, arrays, seed, device="cpu"):
    """Return the function's result and its inputs' gradients. `seed` is repeated to fill the result's gradient."""
    inputs = [leaf(array.T, device=device).T for array in arrays]  # not contiguous
    out = function(*inputs)
    if not out.requires_grad:
        return [out.numpy()]
    grads = out.backward(np.resize(seed, out.shape), keep=inputs)
    return [out.numpy(), *(grads[x].numpy() for x in inputs)]


def assert_equals_definition(function, arrays, seed):
    with mg.definitions_only():
        expected = outputs(function, arrays, seed)
    for a, b in zip(outputs(function, arrays, seed), expected, strict=True):
        np.testing.assert_allclose(a, b, 1e-10, 1e-10)


@pytest.fixture
def answered(monkeypatch):
    """Count how often each op's forward and backward kernels have given a result, rather than declined."""
    counts = Counter()

    def counted(key, function):
        def part(*args, **attrs):
            result = function(*args, **attrs)
            counts[key] += result is not None
            return result

        return function and part

    for op in WITH_A_KERNEL:
        parts = (counted((op.name, name), part) for name, part in BACKEND_KERNELS["numpy"][op]._asdict().items())
        monkeypatch.setitem(BACKEND_KERNELS["numpy"], op, BackendKernel(*parts))
    return counts


def test_every_kernel_has_a_case():
    assert (
        {row.primitive for row in CASES}
        == {op.name for op in WITH_A_KERNEL}
        >= {op.name for op in BACKEND_KERNELS["cupy"]}
    )


@pytest.mark.parametrize("row", CASES, ids=lambda row: row.primitive)
def test_a_kernel_runs_and_equals_its_definition(row, answered):
    with mg.definitions_only():
        outputs(row.function, row.inputs(), [1.0])
    assert not answered
    assert_equals_definition(row.function, row.inputs(), np.linspace(-1, 2, 7))
    kernel = BACKEND_KERNELS["numpy"][PRIMITIVES[row.primitive]]
    assert [answered[row.primitive, name] > 0 for name in kernel._fields] == [part is not None for part in kernel]


@pytest.mark.parametrize("row", CASES, ids=lambda row: row.primitive)
def test_the_op_returns_what_its_kernel_computed(row, monkeypatch):
    op, seed = PRIMITIVES[row.primitive], np.linspace(1, 2, 7)
    kernel, (out, *grads) = BACKEND_KERNELS["numpy"][op], outputs(row.function, row.inputs(), seed)

    def forward(*args, **attrs):
        result, saved = kernel.forward(*args, **attrs)
        return (result[0] + 1, *result[1:]) if type(result) is tuple else np.asarray(result + 1), saved

    def backward(*args, **attrs):
        return [part if part is None else part + 1 for part in kernel.backward(*args, **attrs)]

    if kernel.forward:
        monkeypatch.setitem(BACKEND_KERNELS["numpy"], op, kernel._replace(forward=forward))
        assert not np.allclose(outputs(row.function, row.inputs(), seed)[0], out)
    if kernel.backward:
        monkeypatch.setitem(BACKEND_KERNELS["numpy"], op, kernel._replace(backward=backward))
        for spoilt, grad in zip(outputs(row.function, row.inputs(), seed)[1:], grads, strict=True):
            assert not np.allclose(spoilt, grad)


@pytest.mark.parametrize("row", [row for row in CASES if row.primitive != "gaussian"], ids=lambda row: row.primitive)
def test_extreme_inputs_and_gradients(row):
    rng = np.random.default_rng(0)
    for extreme in (0.0, 800.0, -800.0, np.inf, -np.inf, np.nan):
        for position in range(len(row.shapes) + 1):
            arrays = [*row.inputs(), rng.normal(size=7) * (rng.random(7) < 0.6)]
            arrays[position].flat[rng.integers(arrays[position].size)] = extreme
            assert_equals_definition(row.function, arrays[:-1], arrays[-1])


@pytest.mark.parametrize("name", ["argmax", "argmin"])
def test_the_kernels_for_a_gpu(name, gpu, monkeypatch):
    op, x, calls = PRIMITIVES[name], mg.tensor([[3.0, 1.0, 3.0], [0.0, np.nan, 5.0]], device=gpu), []
    forward = BACKEND_KERNELS["cupy"][op].forward
    monkeypatch.setitem(
        BACKEND_KERNELS["cupy"], op, BackendKernel(lambda *args, **attrs: calls.append(1) or forward(*args, **attrs))
    )
    with mg.definitions_only():
        expected = getattr(mg, name)(x, 1).tolist()
    assert (getattr(mg, name)(x, 1).tolist(), calls) == (expected, [1])


def test_a_gelu_over_several_blocks(answered, monkeypatch):
    monkeypatch.delitem(COMPILED_KERNELS, PRIMITIVES["tanh_gelu"])  # as with no compiler
    rng = np.random.default_rng(0)
    assert_equals_definition(lambda x: F.gelu(x, "tanh"), [rng.normal(size=(7, 9001))], rng.normal(size=99))
    assert answered["tanh_gelu", "forward"] == answered["tanh_gelu", "backward"] == 1


def assert_holds_for_extremes(function, arrays, rng):
    """Compare with the definition, and again with an infinity or a NaN in one input or in the gradient."""
    arrays = [*arrays, rng.normal(size=99) * (rng.random(99) < 0.8)]
    assert_equals_definition(function, arrays[:-1], arrays[-1])
    for extreme in (np.inf, -np.inf, np.nan):
        spoilt = [array.copy() for array in arrays]
        array = spoilt[rng.integers(len(arrays))]
        array.flat[rng.integers(array.size)] = extreme
        assert_equals_definition(function, spoilt[:-1], spoilt[-1])


@pytest.mark.parametrize("seed", range(60))
def test_convolutions_of_random_shapes(seed, answered, monkeypatch):
    rng, count = np.random.default_rng(seed), 1 + bool(seed % 4)
    for name, choices in (
        ("CHUNK_BYTES", [100, 20_000]),
        ("SMALL_PRODUCT", [1, 10**6]),
        ("NARROW", [1]),
        ("WIDE", [20]),
    ):
        monkeypatch.setattr(convolutions, name, int(rng.choice(choices)))
    kernel, stride, gap, padding = rng.integers([[1], [1], [1], [0]], [[5], [5], [4], [4]], (4, count)).tolist()
    if seed % 5 == 0:  # 1 by 1
        kernel, stride, padding = [1] * count, [1 + (seed % 15 == 0)] * count, [0] * count
    groups, inputs, outputs = int(rng.integers(1, 4)), rng.choice([1, 2, 8]), rng.choice([1, 3, 8])
    batch, weight = [(), (1,), (5,)][seed % 3], rng.normal(size=(groups * outputs, inputs, *kernel))
    sizes = [max(1, g * (k - 1) + 1 - 2 * p) + rng.integers(7) for k, g, p in zip(kernel, gap, padding)]
    slide, spread = (F.conv1d, F.conv_transpose1d) if count == 1 else (F.conv2d, F.conv_transpose2d)
    arrays = [rng.normal(size=(*batch, groups * inputs, *sizes)), weight, rng.normal(size=groups * outputs)]
    assert_holds_for_extremes(lambda *xs: slide(*xs, stride, padding, gap, groups), arrays, rng)
    shape = slide(*arrays, stride, padding, gap, groups).shape
    extra = [int((n + 2 * p - g * (k - 1) - 1) % s) for n, p, g, k, s in zip(sizes, padding, gap, kernel, stride)]
    arrays = [rng.normal(size=shape), weight, rng.normal(size=groups * inputs)]
    assert_holds_for_extremes(lambda *xs: spread(*xs, stride, padding, extra, groups, gap), arrays, rng)
    assert answered["convolution", "backward"] and answered["transposed_convolution", "backward"]


@pytest.mark.parametrize("seed", range(40))
def test_pools_of_random_shapes(seed, answered, monkeypatch):
    rng, count = np.random.default_rng(seed), 1 + bool(seed % 4)
    monkeypatch.setattr(pools, "CHUNK_BYTES", int(rng.choice([1, 10_000])))
    kernel, stride, gap = rng.integers(1, [[8], [5], [3]], (3, count)).tolist()
    kernel[0] += 1
    padding, ceil = [int(rng.integers(size // 2 + 1)) for size in kernel], bool(rng.integers(2))
    x = rng.normal(size=(*[(3,), (2, 5)][seed % 2], *rng.integers(15, [20, 70][seed % 5 == 1], count))).round()  # ties
    largest, mean = (F.max_pool1d, F.avg_pool1d) if count == 1 else (F.max_pool2d, F.avg_pool2d)
    assert_holds_for_extremes(lambda x: largest(x, kernel, stride, padding, gap, ceil), [x], rng)
    assert_holds_for_extremes(lambda x: mean(x, kernel, stride, padding, ceil, seed % 3 == 0), [x], rng)
    assert answered["max_pool", "backward"] and answered["sum_pool", "backward"]


def test_a_pool_that_is_wider_than_its_image_or_meets_only_minus_infinity():
    x = np.random.default_rng(0).normal(size=(9, 4, 2)).round()
    assert_equals_definition(lambda x: F.max_pool2d(x, 5, 1, 2), [x], np.arange(7.0))
    assert_equals_definition(lambda x: F.max_pool2d(x, 2, 1, 1), [np.where(x < 1, -np.inf, x)], np.arange(7.0))


def with_statistics(norm, x, *affine):
    """Run a norm in training mode, and return its result and its running statistics as one vector."""
    mean, variance = mg.zeros(x.shape[1], "float64"), mg.ones(x.shape[1], "float64")
    return mg.concatenate([norm(x, mean, variance, *affine, *[None] * (2 - len(affine)), True).ravel(), mean, variance])


NORMS = {
    "batch": ("channel_norm", partial(with_statistics, F.batch_norm)),
    "instance": ("channel_norm", lambda x, *affine: with_statistics(F.instance_norm, mg.stack([x, -x], 2), *affine)),
    "group": ("group_norm", lambda x, *affine: F.group_norm(x, 1 + (x.shape[1] % 2 == 0), *affine)),
    "rms": ("rms_norm", lambda x, w=None, b=0: F.rms_norm(x.swapaxes(1, -1), x.shape[1], w) + b),
}


@pytest.mark.parametrize("shape", [(5, 3), (1, 6, 7), (3, 1, 4, 2), (1100, 4), (2, 4, 1100)])
@pytest.mark.parametrize("kind", NORMS)
def test_norms_and_their_running_statistics(kind, shape, answered):
    (name, function), rng = NORMS[kind], np.random.default_rng(0)
    for count in (0, 1, 2, 2):
        assert_holds_for_extremes(function, [rng.normal(30, size=shape), *rng.normal(size=(count, shape[1]))], rng)
    assert answered[name, "backward"] >= 4


@pytest.mark.parametrize("seed", range(16))
def test_attention_with_random_masks_and_dropout(seed, answered):
    rng = np.random.default_rng(seed)
    queries, keys, depth, width = rng.integers(1, 6, 4)
    arrays = [rng.normal(size=(2, 3, *shape)) for shape in [(queries, depth), (keys, depth), (keys, width)]]
    shape = [(keys,), (queries, keys), (2, 1, 1, keys), (2, 3, queries, keys)][seed % 4]
    allowed, p, is_causal = rng.random(shape) < 0.5, rng.choice([0, 0.4]), rng.choice([False, True])

    def function(q, k, v, mask=allowed):
        mg.seed(0)
        return F.scaled_dot_product_attention(q, k, v, mask, float(p), is_causal)

    assert_holds_for_extremes(function, arrays, rng)
    assert_holds_for_extremes(function, [*arrays, np.where(allowed, rng.normal(size=shape), -np.inf)], rng)
    assert answered["masked_attention", "backward"] >= 2


def test_a_large_relu():
    x = np.resize([-np.inf, -1, 0, 2, np.inf, np.nan], 10_000)
    np.testing.assert_array_equal(mg.relu(x).numpy(), np.resize([0, 0, 0, 2, np.inf, np.nan], 10_000))


@pytest.mark.parametrize(
    "options",
    [
        {"reduction": "sum"},
        {"label_smoothing": 0},
        {"label_smoothing": 0.2, "ignore_index": 1},
        {"ignore_index": 2},
        {"reduction": "none", "label_smoothing": 0.1},
        {"weight": [0.5, 0.0, 3.0]},
        {"weight": [0.5, 0.0, 3.0], "label_smoothing": 0.3},
        {"weight": [0.0, 2.0, 0.0], "label_smoothing": 0.3, "ignore_index": 1},
        {"weight": [0.5, 2.0, 3.0], "label_smoothing": 1, "reduction": "none"},
    ],
)
def test_the_other_options_of_cross_entropy(options, answered):
    ignored, logits = options.get("ignore_index", -100), np.random.default_rng(0).normal(size=(2, 2, 3))
    seed = [2.0, -1.0, 0.0, 0.5]
    for labels in ([[0, 2], [1, 2]], [[0, ignored], [1, 2]], [[ignored] * 2] * 2):
        assert_equals_definition(lambda x: F.cross_entropy(x, np.array(labels), axis=-1, **options), [logits], seed)  # noqa: B023
    assert answered["cross_entropy", "backward"] == 3
    assert F.cross_entropy(leaf(logits[0], "float32"), np.array([0, ignored]), **options).dtype == "float32"


@pytest.mark.parametrize("seed", range(18))
@pytest.mark.parametrize("is_soft", [False, True])
def test_class_weights_and_probabilities_with_extreme_values(seed, is_soft, answered):
    rng = np.random.default_rng(seed)
    labels, logits, weight = np.array([*rng.integers(4, size=4), -100]), rng.normal(size=(5, 4)), rng.random(4)
    labels = mg.tensor(rng.random((5, 4)).round(1) if is_soft else labels)
    options = {"reduction": ["mean", "sum", "none"][seed % 3], "label_smoothing": 0.1 * (seed % 2)}
    assert_holds_for_extremes(lambda x, w: F.cross_entropy(x, labels, w, **options), [logits, weight], rng)
    assert_holds_for_extremes(lambda x: F.cross_entropy(x, labels, **options), [logits], rng)
    assert answered["cross_entropy", "backward"]
    weight[seed % 4] = [0, np.inf, np.nan][seed // 6]
    assert_holds_for_extremes(lambda x: F.cross_entropy(x, labels, weight, **options), [logits], rng)


def test_the_exact_gelu_in_float32():
    x = np.concatenate([np.linspace(-12, 12, 50_001), [-3e38, -1e10, 1e10, 3e38]]).astype("float32")
    share = np.array([0.5 * math.erfc(-value / math.sqrt(2)) for value in x.tolist()])
    out = F.gelu(tensor := leaf(x, "float32"))
    assert (abs(out.numpy() - share * x) <= 3e-7 * abs(x)).all()
    assert_close(
        out.backward(np.ones(len(x)))[tensor], share + x * np.exp(-(x.astype(float) ** 2) / 2) / math.tau**0.5, 1e-6
    )


def test_the_librarys_layers_reach_the_kernels(answered):
    nn.TransformerEncoderLayer(4, 2, 8, 0.0, "gelu", bias=False)(mg.ones((3, 2, 4))).sum().backward()
    assert [answered[name, "backward"] for name in ("attention", "gelu", "layer_norm")] == [1, 1, 2]
    x, hidden = mg.ones((3, 2, 4)), np.eye(3, dtype=bool)
    nn.TransformerDecoderLayer(4, 2, 8)(x, x, hidden, tgt_key_padding_mask=hidden[:2]).sum().backward()
    assert answered["masked_attention", "backward"] == 2
    layers = nn.Conv2d(2, 4, 3, 2, 1, groups=2, padding_mode="reflect"), nn.BatchNorm2d(4), nn.ConvTranspose2d(4, 2, 3)
    nn.Sequential(*layers, nn.MaxPool2d(3, 2, 1), nn.AvgPool2d(2))(mg.ones((2, 2, 8, 8))).sum().backward()
    for name in ("convolution", "channel_norm", "transposed_convolution", "max_pool", "sum_pool"):
        assert answered[name, "backward"] == 1


def test_pooling_gives_a_tie_to_the_first_in_reading_order(run):
    x = leaf([[[0, 5], [5, 5]]])
    assert run(lambda x: F.max_pool2d(x, 2).sum().backward()[x])(x).tolist() == [[[0, 1], [0, 0]]]


def test_a_kernels_result_can_be_differentiated_twice_after_freezing():
    x, weight = leaf([[1.0, 2.0, 4.0]]), leaf([1, 1, 1])
    out = F.layer_norm(x, 3, weight, mg.zeros(3, "float64"), eps=0.0)
    weight.requires_grad = False
    grads = (out * out).sum().backward(create_graph=True)  # the sum is 3, whatever x is
    assert abs(grads[x]).max() < 1e-12


@pytest.mark.parametrize("row", CASES, ids=lambda row: row.primitive)
def test_the_mode_may_change_between_forward_and_backward(row):
    def in_the_block(*inputs):
        with mg.definitions_only():
            return row.function(*inputs)

    def after_a_forward_kernel(*inputs):
        out = row.function(*inputs)
        block.__enter__()
        return out

    expected, block = outputs(row.function, row.inputs(), [1.0, 2.0]), mg.definitions_only()
    results = [outputs(function, row.inputs(), [1.0, 2.0]) for function in (in_the_block, after_a_forward_kernel)]
    block.__exit__()
    for got in results:
        for a, b in zip(got, expected, strict=True):
            assert_close(a, b, 1e-10)


def test_class_weights_scale_each_rows_loss_and_the_count():
    logits, labels = np.log([[0.5, 0.25, 0.25], [0.1, 0.1, 0.8], [1e-9, 0.5, 0.5]]), np.array([0, 2, -100])
    loss = F.cross_entropy(logits, labels, [1.0, 7.0, 3.0])
    assert loss.item() == pytest.approx(-(np.log(0.5) + 3 * np.log(0.8)) / 4)


@pytest.mark.parametrize("non_finite", [np.nan, np.inf])
def test_a_single_zero_does_not_hide_a_nan_or_an_infinity(non_finite):
    assert mg.isnan(F.linear(mg.zeros((1, 1)), mg.full((3, 1), non_finite))).all()
    assert mg.isnan(F.linear(mg.full((3, 1), non_finite), mg.zeros((1, 1)))).all()


@pytest.mark.parametrize("shape", [(37, 2205, 13), (1500, 31, 17), (9, 70, 1111), (100, 100, 100), (1, 1500, 500)])
def test_a_linear_layer_of_middling_size_is_right_though_its_products_go_in_pieces(shape):
    rows, inputs, outputs = shape
    rng = np.random.default_rng(0)
    arrays = [rng.normal(size=size) for size in [(rows, inputs), (outputs, inputs), (rows, outputs)]]
    x, weight, seed = (mg.tensor(each, "float32", requires_grad=True) for each in arrays)
    out = F.linear(x, weight)
    grads = out.backward(seed.detach())
    np.testing.assert_allclose(out.numpy(), arrays[0] @ arrays[1].T, 0, 1e-3)
    np.testing.assert_allclose(grads[x], arrays[2] @ arrays[1], 0, 1e-3)
    np.testing.assert_allclose(grads[weight], arrays[2].T @ arrays[0], 0, 1e-3)
