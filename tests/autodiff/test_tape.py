"""`backward` and the tape: adding up gradients, seeds, freeing, higher derivatives, and overwritten tensors."""

import gc
import threading
import tracemalloc
import weakref

import numpy as np
import pytest

import minigrad as mg
from minigrad import nn, optim
from minigrad.nn import functional as F
from tests.helpers import assert_close, assert_same, leaf, value_and_gradients


def test_repeated_indices_add_up(run):
    _, grad = run(value_and_gradients(lambda x: x[[2, 0, 2, 2]] * [1, 2, 3, 4]))(leaf([5, 6, 7]))
    assert grad.tolist() == [2, 0, 8]


def test_broadcasting_is_undone(run):
    _, column, row = run(value_and_gradients(mg.multiply))(leaf([[1], [2]]), leaf([[3, 4, 5]]))
    assert (column.tolist(), row.tolist()) == ([[12], [12]], [[3, 3, 3]])


def test_a_value_used_twice_gets_both_parts(run):
    assert run(value_and_gradients(lambda x: (u := 3 * x) * u + u))(leaf(2))[1].item() == 39


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (lambda x: x.sum(0), (0, 3)),
        (lambda x: x.T @ x, (0, 3)),
        (lambda x: x @ x.T, (0, 3)),
        (lambda x: x.max(1), (0, 3)),
        (lambda x: x[[]], (2, 3)),
        (lambda x: x[2:], (2, 3)),
        (lambda x: x * np.ones((0, 1)), (3,)),
        (lambda x: np.concatenate([x, x]).reshape(3, 0), (0,)),
    ],
)
def test_empty_tensors_have_numpys_shapes_and_zero_gradients(run, function, shape):
    out, grad = run(value_and_gradients(function))(leaf(np.ones(shape)))
    assert_same(out, function(np.ones(shape)))
    assert_same(grad, np.zeros(shape))


def test_backward_twice_needs_retain_graph():
    x = leaf([1, 2])
    y = (x * x).sum()
    assert y.backward(retain_graph=True)[x].tolist() == y.backward()[x].tolist() == [2, 4]
    with pytest.raises(RuntimeError, match="retain_graph"):
        y.backward()


def test_create_graph_gives_any_order():
    x = leaf(2)
    y, expected = x**5, [80, 160, 240, 240, 120]
    for value in expected:
        y = y.backward(create_graph=True)[x]
        assert y.item() == pytest.approx(value)


def test_keep_adds_intermediates():
    x = leaf([1, 2])
    hidden, other = x * 3, x * 5
    loss = (hidden * hidden + other).sum()
    grads = loss.backward(keep=[hidden, loss])
    assert (grads[hidden].tolist(), grads[loss].item()) == ([6, 12], 1)
    assert other not in grads


def test_a_non_scalar_needs_a_seed_of_its_shape():
    x = leaf([1, 2])
    with pytest.raises(RuntimeError, match="seed"):
        (x * 2).backward()
    with pytest.raises(ValueError, match=r"\(3,\)"):
        (x * 2).backward([1, 2, 3])
    assert (x * 2).backward([1, 10])[x].tolist() == [2, 20]
    with pytest.raises(RuntimeError, match="requires_grad"):
        mg.ones(()).backward()


def test_a_gradient_has_its_tensors_dtype_and_device_and_its_own_memory():
    a, b, c = leaf([1, 2], "float32"), leaf([1, 2]), leaf([3, 4])
    grads = (a + b + c).to("cpu:1").sum().backward()
    assert (grads[a].dtype, grads[b].dtype, grads[a].device) == ("float32", "float64", "cpu")
    grads[b][0] = 9
    assert grads[c].tolist() == [1, 1]


@pytest.mark.slow
def test_a_long_chain_differentiates_prints_and_is_freed():
    x = leaf(1)
    for differentiate in (True, False):
        y = first = x + 1
        watcher = weakref.ref(first)
        del first
        for _ in range(100_000):
            y = y + 1
        assert "100002" in repr(y)
        if differentiate:
            assert y.backward()[x].item() == 1
        del y
        assert watcher() is None


@pytest.mark.slow
def test_memory_stays_flat_without_the_collector_even_if_losses_are_kept():
    model, opt = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 4)), optim.AdamConfig().init()
    x, y, losses = mg.ones((256, 8)), np.zeros(256, int), []
    gc.disable()
    tracemalloc.start()
    try:
        for step in range(1000):
            losses.append(F.cross_entropy(model(x), y))
            opt.step(1e-3, model, losses[-1].backward())
            if step == 10:
                early = tracemalloc.get_traced_memory()[0]
        growth = tracemalloc.get_traced_memory()[0] - early
    finally:
        tracemalloc.stop()
        gc.enable()
    assert growth < 1000 * 1000  # room for the losses, but not for each step's 64 kB of activations


def test_slicing_in_a_loop_makes_one_full_size_gradient():
    x = leaf(np.ones((200, 500)))
    loss = sum(x[i].sum() + x[[i]].sum() for i in range(200))
    grad = loss.backward(create_graph=True)[x]
    assert_same(grad, np.full((200, 500), 2.0))

    def full_size_arrays(x):
        return sum(x[i].sum() for i in range(1, len(x))).backward()[x]

    def through_views(x):
        return sum(x[:, [i]].sum() + x.T[i].sum() + x.ravel()[i] for i in range(50)).backward()[x]

    assert mg.jit(full_size_arrays).source(x).count("    zero_") == 1
    assert mg.jit(through_views).source(x).count("    zero_") == 3
    assert through_views(x)[:2, 49:51].tolist() == [[3, 0], [2, 0]]


def test_arrays_are_copied_onto_the_tape():
    x, factor, index = leaf([1, 2]), np.array([3.0, 4.0]), np.array([0, 0])
    y = (x * factor)[index].sum()
    factor[:], index[:] = 0, 1
    assert y.backward()[x].tolist() == [6, 0]


def test_an_index_tensor_may_change_after_the_forward_pass():
    x, index = leaf([1, 2]), mg.tensor([0, 0])
    y = x[index].sum()
    index.assign(1)
    assert y.backward()[x].tolist() == [2, 0]


@pytest.mark.parametrize("through", [lambda c: c, lambda c: c[::-1], lambda c: c.reshape(2, 1)[:, 0]])
def test_a_changed_tensor_is_an_error_through_views_too(through):
    x, factor = leaf([1, 2]), mg.tensor([3.0, 4.0], "float64")
    y = (x * factor[:]).sum()
    through(factor)[0] = 7
    with pytest.raises(RuntimeError, match=f"tensor {factor.id}"):
        y.backward()


def test_a_step_between_forward_and_backward_names_the_parameter(run):
    model, opt, x = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1)), optim.SGDConfig().init(), mg.ones((1, 2))
    step = run(lambda: opt.step(0.1, model, model(x).sum().backward()))
    step()
    loss = model(x).sum()
    step()
    with pytest.raises(RuntimeError, match=r"'1\.weight'"):
        loss.backward()


def test_no_grad_survives_exceptions_and_stays_in_its_thread():
    x = leaf(1)
    with pytest.raises(KeyError), mg.no_grad():
        raise KeyError
    assert (x * 2).requires_grad
    seen = []
    with mg.no_grad():
        thread = threading.Thread(target=lambda: seen.append((x * 2).requires_grad))
        thread.start()
        thread.join()
        seen.append((x * 2).requires_grad)
    assert seen == [True, False]
    assert not mg.no_grad()(lambda: x * 2)().requires_grad


def test_a_custom_op_differentiates_twice(run):
    softplus = mg.custom_op(lambda x: np.logaddexp(0, x), lambda g, out, x: g * mg.sigmoid(x))

    def derivatives(x):
        first = softplus(x * 2).backward(create_graph=True)[x]
        return first, first.backward()[x]

    assert_close([d.item() for d in run(derivatives)(leaf(0))], [1, 1])


@pytest.mark.parametrize(
    ("vjp", "message"), [(lambda g, out, a, b: g, "1 gradients for 2"), (lambda g, out, a, b: (g, g), "Sum it")]
)
def test_a_custom_ops_vjp_is_checked(vjp, message):
    with pytest.raises((RuntimeError, ValueError), match=message):
        mg.custom_op(np.add, vjp)(leaf([1, 2]), leaf(3)).sum().backward()
