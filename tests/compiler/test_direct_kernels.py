"""The handwritten kernels for convolution and attention give the same results as the ops' definitions.

Each function in `KINDS` makes a random case from a seed and a dtype. A case is a function, which returns an op's
result and case_inputs gradients, together with the inputs for that function.
"""

import re

import numpy as np
import pytest

import minigrad as mg
from minigrad.nn import functional as F
from minigrad.nn.functional.attention import attend
from tests.helpers import assert_close


def convolution(seed, dtype, depthwise=False):
    """Return a case with a random size, stride, dilation and padding, in one or two dimensions."""
    rng = np.random.default_rng(seed)
    count, (inputs, outputs) = 1 + (seed % 4 > 0), rng.choice([16, 19, 33, 50], 2) - [0, 8 * (seed % 2)]
    kernel, stride, gap = rng.integers([[2], [1], [1]], [[4], [4], [3]], (3, count))
    padding, sizes = rng.integers(0, 3, count), gap * kernel + rng.integers(0, 22 if count == 2 else 700, count)
    batch = [(), (1,), (3,), (4,), (6,)][seed % 5]
    groups, outputs = (int(inputs), inputs) if depthwise else (1, outputs)
    shapes = [(*batch, inputs, *sizes), (outputs, inputs // groups, *kernel), (outputs,)][: 2 + (seed % 3 > 0)]

    def function(x, weight, bias=None):
        out = (F.conv1d, F.conv2d)[count - 1](x, weight, bias, stride.tolist(), padding.tolist(), gap.tolist(), groups)
        return with_gradients(out, x, weight, bias)

    return function, [
        mg.tensor(rng.normal(size=s), dtype, requires_grad=i + seed % 7 > 0) for i, s in enumerate(shapes)
    ]


def depthwise(seed, dtype):
    return convolution(seed, dtype, depthwise=True)


def winograd(seed, dtype):
    """Return a case with 3 by 3 filters, which Winograd's method takes if the dtype is float32."""
    rng = np.random.default_rng(seed)
    (inputs, outputs), padding = rng.choice([12, 16, 21, 45, 70], 2), rng.integers(0, 3, 2).tolist()
    batch = [(), (1,), (3,), (4,), (6,)][seed % 5]
    shapes = (*batch, inputs, *rng.integers(4, 24, 2)), (outputs, inputs, 3, 3)

    def function(x, weight):
        return with_gradients(F.conv2d(x, weight, padding=padding), x, weight)

    return function, [mg.tensor(rng.normal(size=s), dtype, requires_grad=True) for s in shapes]


def pointwise(seed, dtype):
    """Return a case with 1 by 1 filters."""
    rng = np.random.default_rng(seed)
    count, (inputs, outputs) = 1 + (seed % 4 > 0), rng.choice([32, 45, 70, 128], 2) - [0, 24 * (seed % 2)]
    batch = [(), (1,), (3,), (4,), (6,)][seed % 5]
    shapes = [(*batch, inputs, *rng.integers(1, 10, count)), (outputs, inputs, *[1] * count), (outputs,)]

    def function(x, weight, bias):
        reordered = weight.swapaxes(0, 1).copy().swapaxes(0, 1) if seed % 3 else weight
        return with_gradients((F.conv1d, F.conv2d)[count - 1](x, reordered, bias), x, weight, bias)

    return function, [mg.tensor(rng.normal(size=s), dtype, requires_grad=True) for s in shapes]


def attention(seed, dtype):
    rng = np.random.default_rng(seed)
    (queries, keys), (depth, width) = rng.choice([13, 32, 50, 64, 77, 300], 2), rng.choice([1, 5, 16, 32, 45, 70], 2)
    batch = [(), (3,), (1, 4), (2, 3)][seed % 4]

    def function(*inputs):
        reordered = [x.mT.copy().mT if seed % 3 == i else x for i, x in enumerate(inputs)]
        return with_gradients(F.scaled_dot_product_attention(*reordered, is_causal=seed % 5 > 0), *inputs)

    shapes = (queries, depth), (keys, depth), (keys, width)
    return function, [
        mg.tensor(rng.normal(size=(*batch, *s)), dtype, requires_grad=i != seed % 7) for i, s in enumerate(shapes)
    ]


def masked_attention(seed, dtype):
    """Return a case with a boolean mask, a mask that is added, or both."""
    rng = np.random.default_rng(seed)
    queries, keys, depth = rng.choice([13, 32, 50, 77]), (50, 517, 77)[seed % 3], rng.choice([5, 16, 45])
    shape = [(queries, keys), (2, 1, 1, keys), (2, 3, queries, keys), (queries, 1), (keys,)][seed % 5]
    hiding, adding = rng.random(shape) < 0.7, np.where(rng.random(shape[-1:]) < 0.2, -np.inf, rng.normal(size=shape))
    masks = [mg.tensor(hiding), mg.tensor(adding, dtype)][:: 1 if seed % 2 else -1][: 1 + (seed % 4 < 2)]

    def function(q, k, v):
        return with_gradients(attend(q, k, v, masks, 0.0, keys < 512, None), q, k, v)

    return function, [
        mg.tensor(rng.normal(size=(2, 3, n, depth)), dtype, requires_grad=True) for n in (queries, keys, keys)
    ]


KINDS = convolution, depthwise, winograd, pointwise, attention, masked_attention


def with_gradients(out, *inputs):
    """Return `out`, followed by the gradient of each input that requires one."""
    grads = out.backward(mg.cos(mg.arange(out.size).astype(out.dtype)).reshape(out.shape))
    return out, *(grads[x] for x in inputs if x is not None and x.requires_grad)


def compare(cases, tolerance):
    """Check the compiled cases against the definitions, and then again with a NaN or an infinity in each case."""

    def everything(inputs):
        return [function(*case_inputs) for (function, _), case_inputs in zip(cases, inputs)]

    compiled, inputs = mg.jit(everything), [case_inputs for _, case_inputs in cases]
    for has_non_finite in (False, True):
        for seed, case_inputs in enumerate(inputs if has_non_finite else ()):
            with mg.no_grad():
                case_inputs[seed % len(case_inputs)].reshape(-1)[-1 - seed] = (np.nan, np.inf, -np.inf)[seed // 2 % 3]
        with mg.definitions_only():
            expected = everything(inputs)
        for got, reference in zip(mg.tree.leaves(compiled(inputs)), mg.tree.leaves(expected), strict=True):
            scale = np.abs(np.nan_to_num(reference.numpy(), posinf=0, neginf=0)).max() + 1
            assert_close(got.numpy() / scale, reference.numpy() / scale, tolerance)
    assert compiled.source().count(".h */\nMG_PRODUCT_KERNEL") >= 2 * len(cases)


@pytest.mark.parametrize(
    ("dtype", "seeds", "tolerance"), [("float32", range(5), 1e-5), ("float64", range(5, 8), 1e-12)]
)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.slow
def test_random_shapes_and_options(kind, dtype, seeds, tolerance):
    compare([kind(seed, dtype) for seed in seeds], tolerance)


def compare_one_of_each():
    """Check one case of each kind. test_targets.py calls this under other compilers."""
    compare([kind(9, "float32") for kind in KINDS], 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(("inputs", "stride"), [(128, 1), (192, 2)])
def test_a_large_filter_gets_its_gradient_in_bands(inputs, stride):
    def function(x, weight):
        return with_gradients(F.conv2d(x, weight, stride=stride, padding=1), x, weight)

    shapes = (3, inputs, 5, 6), (20, inputs, 3, 3)
    compare([(function, [mg.tensor(mg.random.normal(shape), requires_grad=True) for shape in shapes])], 1e-5)


def test_a_large_image_keeps_its_layout_for_filters_of_one_pixel():
    x, weight = mg.random.normal((3, 40, 11, 13)), mg.random.normal((24, 40, 1, 1))
    compiled = mg.jit(F.conv2d)
    assert_close(compiled(x, weight), np.einsum("nchw,oc->nohw", x.numpy(), weight.numpy()[..., 0, 0]), 1e-4)
    assert "mg_channels_last" not in compiled.source()


def test_winograd_keeps_infinities_and_nans_where_they_belong():
    def function(x, weight, grad):
        out, pull_back = mg.vjp(lambda *both: F.conv2d(*both, padding=1), x, weight)
        return out, *pull_back(grad)

    rng, compiled = np.random.default_rng(0), mg.jit(function)
    for trial in range(36):
        inputs = [rng.normal(size=s).astype("float32") for s in [(2, 13, 5, 7), (40, 13, 3, 3), (2, 40, 5, 7)]]
        inputs[trial % 3].flat[rng.integers(inputs[trial % 3].size)] = (np.inf, -np.inf, np.nan, 1e3)[trial % 4]
        with mg.definitions_only():
            expected = function(*map(mg.tensor, inputs))
        for got, reference in zip(compiled(*map(mg.tensor, inputs)), expected):
            np.testing.assert_allclose(got.numpy(), reference.numpy(), atol=2e-3)
    assert "mg_convolve_tiles_float(" in compiled.source()


@pytest.mark.slow
def test_winograd_rounds_less_than_twice_as_badly_as_direct_sums():
    x, weight = mg.random.normal((2, 64, 20, 20)).relu(), mg.random.normal((64, 64, 3, 3))
    reference = F.conv2d(x.astype("float64"), weight.astype("float64"))
    winograd_error, direct_error = ((each(x, weight) - reference).std() for each in (mg.jit(F.conv2d), F.conv2d))
    assert winograd_error < 2 * direct_error


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_non_finite_mask_also_affects_the_keys_that_causal_attention_hides(value):
    x, mask = mg.random.normal((70, 4)), mg.zeros((70, 70)).at[3, 2].set(value)

    def function(q, k, v):
        return with_gradients(F.scaled_dot_product_attention(q, k, v, mask, is_causal=True), q, k, v)

    inputs = [mg.tensor(x + i, requires_grad=True) for i in range(3)]
    with mg.definitions_only():
        expected = function(*inputs)
    for got, reference in zip(mg.jit(function)(*inputs), expected):
        assert_close(got, reference, 1e-4)


@pytest.mark.parametrize("is_padded", [False, True])
def test_attention_takes_memory_in_proportion_to_the_context(is_padded):
    def temporaries(length):
        mask = mg.arange(length) < 900 if is_padded else None
        source = mg.jit(mg.grad(lambda x: F.scaled_dot_product_attention(x, x, x, mask, is_causal=True).sum())).source
        return int(re.search(r"share (\d+) bytes", source(mg.ones((2, length, 8))))[1])

    assert temporaries(10_000) <= 11 * temporaries(1_000)


def test_attention_over_a_long_context_stays_accurate():
    q, k, v = mg.ones((12, 1)), mg.arange(200_000.0)[:, None] % 2, mg.full((200_000, 1), 0.3)
    assert_close(mg.jit(F.scaled_dot_product_attention)(q, k, v), np.full((12, 1), 0.3), 1e-5)


def test_long_sums_stay_accurate():
    x, weight = mg.full((2, 130, 3, 3000), 0.3), mg.full((8, 130, 3, 3), 0.3, requires_grad=True)

    @mg.jit
    def function():
        out = F.conv2d(x, weight)
        return out, out.sum().backward()[weight]

    out, grad = function()
    assert_close(out / (130 * 9 * 0.09), np.ones(out.shape), 1e-5)
    assert_close(grad / (2 * 2998 * 0.3), np.ones(grad.shape), 1e-5)


def test_convolution_in_a_loop_that_threads_share():
    x, weight = mg.random.normal((8, 16, 8, 8)), mg.random.normal((16, 16, 3, 3)) / 12

    def loss(weight):
        return mg.scan(lambda x, _: (F.conv2d(x, weight, padding=1).tanh(), None), x, length=3)[0].mean()

    assert_close(mg.jit(mg.grad(loss))(weight), mg.grad(loss)(weight), 1e-5)


@pytest.mark.sampled(every=8)
@pytest.mark.parametrize("mask", ["PixelCNN's", "one input channel", "one weight"])
@pytest.mark.parametrize(("channels", "size"), [(16, 8), (45, 13)])
def test_nothing_passes_a_weight_of_zero_in_either_direction(channels, size, mask):
    """The first call has no weight of zero, so the compiled code must look at the weights in every call."""
    rng = np.random.default_rng(0)
    x, seed = (rng.normal(size=(2, channels, size, size)).astype("float32") for _ in range(2))
    weight = rng.normal(size=(channels, channels, 3, 3)).astype("float32")

    @mg.jit
    def both_ways(x, seed, weight):
        out, pull_back = mg.vjp(lambda x: F.conv2d(x, weight, padding=1), x)
        return out, *pull_back(seed)

    def run(x, seed):
        return [each.numpy() for each in both_ways(mg.tensor(x), mg.tensor(seed), mg.tensor(weight))]

    run(x, seed)
    hidden = {"PixelCNN's": np.s_[:, :, 1:], "one input channel": np.s_[:, 3], "one weight": np.s_[3, 3, 0, 0]}
    weight[hidden[mask]] = 0
    spike = np.zeros_like(x)
    spike[:, 3, 4, 4] = 1e9
    probe, taps = mg.tensor(spike, "float64"), mg.tensor(abs(weight), "float64")
    reached = F.conv2d(probe, taps, padding=1), F.conv_transpose2d(probe, taps, padding=1)
    for before, after, moved in zip(run(x, seed), run(x + spike, seed + spike), reached):
        assert ((before == after) == (moved.numpy() == 0)).all()
