"""A `custom_op` with several results, in every mode."""

import numpy as np
import pytest

import minigrad as mg
from tests.helpers import assert_close, leaf

polar = mg.custom_op(
    lambda x, y: ((x * x + y * y) ** 0.5, y / x),
    lambda g, out, x, y: (g[0] * x / out[0] - g[1] * out[1] / x, g[0] * y / out[0] + g[1] / x),
)
# The results of this op differ in shape and in dtype.
peak = mg.custom_op(
    lambda x: (x.max(), x.argmax().astype("int64"), x * 2), lambda g, out, x: g[0] * (x == out[0]) + 2 * g[2]
)


def by_ops(x, y):
    """Compute the same as `polar`, from built-in ops."""
    return (x * x + y * y).sqrt(), y / x


def test_values_and_gradients(run, device):
    def step(x, y):
        radius, slope = polar(x, y)
        grads = (radius * radius + slope).backward()
        return radius, slope, grads[x], grads[y]

    assert_close(
        mg.stack(run(step)(leaf(3.0, device=device), leaf(4.0, device=device))), [5, 4 / 3, 6 - 4 / 9, 8 + 1 / 3]
    )


def test_an_unused_result_has_a_zero_gradient(run):
    assert_close(run(mg.grad(lambda x: polar(x, 4.0)[1]))(leaf(3.0)), -4 / 9)


def test_results_of_different_kinds(run, device):
    def step(x):
        top, place, doubled = peak(x)
        assert not place.requires_grad
        return place, (top * 10 + doubled.sum()).backward()[x]

    place, grad = run(step)(leaf([1.0, 7.0, 2.0], device=device))
    assert (place.item(), place.dtype, grad.tolist()) == (1, mg.int64, [2, 12, 2])


@pytest.mark.parametrize("transform", [mg.vmap, mg.jacobian, mg.hessian, lambda f: mg.vmap(mg.grad(f))])
def test_transforms(transform, run):
    def both(op):
        return run(transform(lambda x: (lambda radius, slope: (radius * slope).sum())(*op(x, x * x + 1))))

    x = mg.tensor([0.5, 2.0, 3.0], "float64")
    assert_close(both(polar)(x), both(by_ops)(x))


def test_gradcheck_judges_each_result():
    assert mg.testing.gradcheck(polar, leaf([3.0, 1.0]), leaf([4.0, 2.0]), order=2)
    forgetful = mg.custom_op(lambda x: (x * 2, x * 3), lambda g, out, x: 2 * g[0])
    with pytest.raises(AssertionError):
        mg.testing.gradcheck(forgetful, leaf([1.0]))


def test_the_vjp_runs_once_for_all_results():
    calls = []
    op = mg.custom_op(lambda x: (x, -x), lambda g, out, x: calls.append(g) or g[0] - g[1])
    first, second = op(x := leaf(1.0))
    assert (first * 5 + second * 2 + first).backward()[x].item() == 4
    assert [[part.item() for part in g] for g in calls] == [[6, 2]]


def test_used_as_one_tensor_the_results_are_their_stack():
    op = mg.custom_op(lambda x: (x, x * x), lambda g, out, x: g[0] + 2 * x * g[1])
    out = op(x := leaf(3.0))
    assert (out.shape, (out * 2).tolist(), out.sum().backward()[x].item()) == ((2,), [6, 18], 7)


def test_draw_and_detect_anomaly_handle_several_results():
    radius, slope = polar(leaf(3.0), leaf(4.0))
    assert "lambda" in mg.draw(radius + slope)
    with pytest.raises(mg.AnomalyError, match="made an infinity"), np.errstate(all="ignore"), mg.detect_anomaly():
        polar(leaf(0.0), leaf(4.0))[1].backward()
