"""Large attention runs on the compiler's kernel in eager mode, for sequences of any length."""

from collections import OrderedDict

import numpy as np
import pytest

import minigrad as mg
from minigrad import nn
from minigrad.eager import cache
from minigrad.eager.attention import HeadKernel
from minigrad.nn import functional as F
from tests.helpers import leaf


def outcome(arrays, dtype, **options):
    """Return attention's result and gradients. Each head is a strided view, as it is in a transformer."""
    inputs = [leaf(x.swapaxes(-2, -3), dtype) for x in arrays]
    out = F.scaled_dot_product_attention(*(x.swapaxes(-2, -3) for x in inputs), **options)
    grads = out.backward(np.cos(np.arange(out.size)).reshape(out.shape))
    return [each.numpy() for each in (out, *(grads[x] for x in inputs))]


def assert_as_defined(arrays, dtype="float32", **options):
    with mg.definitions_only():
        expected = outcome(arrays, dtype, **options)
    for got, wanted in zip(outcome(arrays, dtype, **options), expected, strict=True):
        np.testing.assert_allclose(got, wanted, 0, 1e-4 if dtype == "float32" else 1e-11, strict=True)


def heads(queries, keys, batch=(5, 7), depth=21, width=21):
    """Return random arrays for q, k and v."""
    rng = np.random.default_rng(queries)
    return [rng.normal(size=(*batch, *shape)) for shape in [(queries, depth), (keys, depth), (keys, width)]]


def test_two_kernels_serve_all_lengths(answered, monkeypatch):
    monkeypatch.setattr(cache, "_kernels", OrderedDict())
    lengths = [(29, 29), (64, 64), (12, 301), (301, 3), (67, 45), (45, 67)]
    for queries, keys in lengths:
        for is_causal in (False, True):
            assert_as_defined(heads(queries, keys), is_causal=is_causal)
    assert answered["attention", "forward"] == answered["attention", "backward"] == 2 * len(lengths)
    assert sum(isinstance(kernel, HeadKernel) for kernel in cache._kernels.values()) == 2


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("non_finite", [np.nan, np.inf])
def test_a_nan_or_an_infinity_reaches_what_it_does_in_the_definition(non_finite, is_causal):
    for which in range(3):
        arrays = heads(50, 50)
        arrays[which][1, 2, 40, 3] = non_finite
        with mg.definitions_only():
            expected = outcome(arrays, "float32", is_causal=is_causal)
        for got, wanted in zip(outcome(arrays, "float32", is_causal=is_causal), expected):
            np.testing.assert_array_equal(np.isfinite(got), np.isfinite(wanted))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("shape", [(), (45,), (37, 1), (37, 45), (5, 1, 1, 45), (5, 7, 37, 45)])
def test_a_mask_of_any_shape(shape, dtype, answered):
    values = np.random.default_rng(0).normal(size=shape)
    for mask in (values > -0.5, np.where(values > -1, values, -np.inf)):
        assert_as_defined(heads(37, 45, width=8), dtype, attn_mask=mask, is_causal=len(shape) == 1, scale=0.3)
    assert answered["masked_attention", "forward"] == answered["masked_attention", "backward"] == 2


@pytest.mark.slow
def test_one_batch_axis_and_rows_that_are_not_dense(answered):
    q, k, v = (mg.tensor(x.mT.copy()).mT[::-1] for x in heads(40, 50, batch=(30,)))
    mask = np.arange(50) < np.arange(20, 50)[:, None, None]
    with mg.definitions_only():
        expected = F.scaled_dot_product_attention(q, k, v, mask)
    np.testing.assert_allclose(F.scaled_dot_product_attention(q, k, v, mask), expected, 0, 1e-5)
    assert answered["masked_attention", "forward"] == 1


@pytest.mark.slow
def test_a_layer_with_two_masks(answered):
    layer, x = nn.MultiheadAttention(64, 4, batch_first=True), mg.random.normal((8, 40, 64), requires_grad=True)
    masks = {"key_padding_mask": np.arange(40) > np.arange(30, 38)[:, None], "attn_mask": mg.random.normal((40, 40))}

    def gradient():
        return layer(x, x, x, need_weights=False, **masks)[0].square().sum().backward()[x]

    with mg.definitions_only():
        expected = gradient()
    np.testing.assert_allclose(gradient(), expected, 0, 1e-5)
    assert answered["masked_attention", "backward"] == 1


@pytest.mark.slow
def test_the_three_projections_run_on_kernels(answered):
    layer, x = nn.MultiheadAttention(96, 4), mg.random.normal((40, 8, 96))

    def gradient():
        return layer(x, x, x)[0].square().sum().backward()[layer.in_proj_weight]

    with mg.definitions_only():
        expected = gradient()
    np.testing.assert_allclose(gradient(), expected, 0, 1e-4)
    assert answered["linear", "backward"] == 4


def test_a_mask_that_is_trained_gets_its_gradient(answered):
    q, k, v = map(mg.tensor, heads(30, 30))
    bias = mg.zeros((30, 30), dtype=q.dtype, requires_grad=True)
    assert abs(F.scaled_dot_product_attention(q, k, v, bias).square().sum().backward()[bias]).max() > 0
    assert not answered["masked_attention", "forward"]
