"""The direct kernels for convolution give what its definition does."""

import numpy as np
import pytest

import minigrad as mg
from minigrad.nn import functional as F
from tests.helpers import assert_close


def random_case(seed, dtype):
    """A function for the result and all the gradients, and its inputs."""
    rng = np.random.default_rng(seed)
    count, (inputs, outputs) = 1 + (seed % 4 > 0), rng.choice([16, 19, 33, 50], 2) - [0, 8 * (seed % 2)]
    kernel, stride, gap = rng.integers([[2], [1], [1]], [[4], [4], [3]], (3, count))
    padding, sizes = rng.integers(0, 3, count), gap * kernel + rng.integers(0, 22 if count == 2 else 700, count)
    batch = [(), (1,), (3,), (4,), (6,)][seed % 5]
    shapes = [(*batch, inputs, *sizes), (outputs, inputs, *kernel), (outputs,)][: 2 + (seed % 3 > 0)]

    def function(x, weight, bias=None):
        out = (F.conv1d, F.conv2d)[count - 1](x, weight, bias, stride.tolist(), padding.tolist(), gap.tolist())
        grads = out.backward(mg.cos(mg.arange(out.size).astype(dtype)).reshape(out.shape))
        return out, *(grads[each] for each in (x, weight, bias) if each is not None and each.requires_grad)

    return function, [
        mg.tensor(rng.normal(size=s), dtype, requires_grad=i + seed % 7 > 0) for i, s in enumerate(shapes)
    ]


def compare(cases, tolerance):
    def everything(inputs):
        return [function(*its) for (function, _), its in zip(cases, inputs)]

    compiled, inputs = mg.jit(everything), [its for _, its in cases]
    for spoil in (False, True):
        for seed, its in enumerate(inputs if spoil else ()):
            with mg.no_grad():
                its[seed % 2].reshape(-1)[seed] = (np.nan, np.inf, -np.inf)[seed % 3]
        with mg.definitions_only():
            expected = everything(inputs)
        for got, right in zip(mg.tree.leaves(compiled(inputs)), mg.tree.leaves(expected), strict=True):
            scale = np.abs(np.nan_to_num(right.numpy(), posinf=0, neginf=0)).max() + 1
            assert_close(got.numpy() / scale, right.numpy() / scale, tolerance)
    assert compiled.source().count(", for a convolution */") > 3 * len(cases)


@pytest.mark.parametrize(("dtype", "first", "tolerance"), [("float32", 0, 1e-5), ("float64", 7, 1e-12)])
@pytest.mark.slow
def test_random_shapes_and_options(dtype, first, tolerance):
    compare([random_case(seed, dtype) for seed in range(first, first + 7)], tolerance)


def test_long_sums_stay_accurate():
    x, weight = mg.full((2, 130, 3, 3000), 0.3), mg.full((8, 130, 3, 3), 0.3, requires_grad=True)

    @mg.jit
    def function():
        out = F.conv2d(x, weight)
        return out, out.sum().backward()[weight]

    out, grad = function()
    assert_close(out / (130 * 9 * 0.09), np.ones(out.shape), 1e-5)
    assert_close(grad / (2 * 2998 * 0.3), np.ones(grad.shape), 1e-5)


def test_in_a_loop_that_threads_share():
    x, weight = mg.random.normal((8, 16, 8, 8)), mg.random.normal((16, 16, 3, 3)) / 12

    def loss(weight):
        return mg.scan(lambda x, _: (F.conv2d(x, weight, padding=1).tanh(), None), x, length=3)[0].mean()

    assert_close(mg.jit(mg.grad(loss))(weight), mg.grad(loss)(weight), 1e-5)
