"""Each NumPy shortcut equals its definition, on ordinary values and where a NaN or an infinity gets in."""

import numpy as np
import pytest

import minigrad as mg
from minigrad.core.modes import using
from minigrad.core.primitive import PRIMITIVES
from minigrad.explain.probing import Watcher
from minigrad.nn import functional as F
from minigrad.nn.numpy_forms import images
from tests.helpers import leaf
from tests.op_table import ROWS

CASES = [row for row in ROWS if PRIMITIVES[row.primitive].array_vjp]


def outputs(function, arrays, seed):
    inputs = [leaf(array.T).T for array in arrays]  # not contiguous
    out = function(*inputs)
    grads = out.backward(np.resize(seed, out.shape), keep=inputs)
    return [out.numpy(), *(grads[x].numpy() for x in inputs)]


def assert_equals_definition(function, arrays, seed):
    with using(observer=Watcher()):  # which wants to see every op
        expected = outputs(function, arrays, seed)
    for a, b in zip(outputs(function, arrays, seed), expected, strict=True):
        np.testing.assert_allclose(a, b, 1e-10, 1e-10)


@pytest.mark.parametrize("row", CASES, ids=lambda row: row.primitive)
def test_shortcuts_with_extreme_inputs_and_gradients(row):
    rng = np.random.default_rng(0)
    for extreme in (0.0, 800.0, -800.0, np.inf, -np.inf, np.nan):
        for position in range(len(row.shapes) + 1):
            arrays = [*row.inputs(), rng.normal(size=7) * (rng.random(7) < 0.6)]
            arrays[position].flat[rng.integers(arrays[position].size)] = extreme
            assert_equals_definition(row.function, arrays[:-1], arrays[-1])


def test_a_convolution_over_several_chunks(monkeypatch):
    monkeypatch.setattr(images, "CHUNK_BYTES", 20_000)
    rng = np.random.default_rng(0)
    arrays = [rng.normal(size=shape) for shape in [(7, 2, 6, 5), (3, 2, 3, 2), (3,)]]
    assert_equals_definition(lambda *xs: F.conv2d(*xs, padding=(2, 1), dilation=(1, 2)), arrays, rng.normal(size=99))


def test_pooling_gives_a_tie_to_the_first_in_reading_order(run):
    x = leaf([[[0, 5], [5, 5]]])
    assert run(lambda x: F.max_pool2d(x, 2).sum().backward()[x])(x).tolist() == [[[0, 1], [0, 0]]]


def test_a_shortcut_can_be_differentiated_twice_after_freezing():
    x, weight = leaf([[1.0, 2.0, 4.0]]), leaf([1, 1, 1])
    out = F.layer_norm(x, 3, weight, mg.zeros(3, "float64"), eps=0.0)
    weight.requires_grad = False
    grads = (out * out).sum().backward(create_graph=True)  # the sum is 3, whatever x is
    assert abs(grads[x]).max() < 1e-12
