"""`mg.vmap` gives what a Python loop over the examples would, and so do its gradients."""

import itertools

import numpy as np
import pytest

import minigrad as mg
from minigrad import nn
from minigrad.nn import functional as F
from tests.helpers import assert_close, leaf
from tests.op_table import ROWS


@pytest.mark.parametrize(
    "row", [r for r in ROWS if r.primitive not in ("positions", "random_bits")], ids=lambda r: r.primitive
)
@pytest.mark.sampled(every=3)
def test_vmap_equals_a_loop_for_every_primitive_and_so_do_its_gradients(row, device):
    for in_axes in set(itertools.product([None, -1], repeat=len(row.shapes))) - {(None,) * len(row.shapes)}:
        inputs = [
            leaf(x if axis is None else np.stack([x, 0.97 * x, x], -1), device=device)
            for x, axis in zip(row.inputs(), in_axes)
        ]
        examples = ([x if axis is None else x[..., i] for x, axis in zip(inputs, in_axes)] for i in range(3))
        looped, mapped = mg.stack([row.function(*xs) for xs in examples]), mg.vmap(row.function, in_axes)(*inputs)
        assert (mapped.dtype, mapped.device) == (looped.dtype, looped.device)
        assert_close(mapped, looped)
        if looped.requires_grad:
            expected, grads = looped.sin().sum().backward(), mapped.sin().sum().backward()
            inner = mg.vmap(mg.grad(lambda *xs: row.function(*xs).sin().sum(), range(len(inputs))), in_axes)(*inputs)
            for x, axis, each in zip(inputs, in_axes, inner):
                assert_close(grads[x], expected[x], 1e-10)
                assert_close(each.sum(0) if axis is None else mg.moveaxis(each, 0, -1), expected[x], 1e-10)


def test_the_work_does_not_grow_with_the_batch():
    def ops_for(size):
        first = mg.zeros(()).id
        mg.vmap(mg.grad(lambda x: F.softmax(x @ mg.eye(3))[x.argmax()]))(mg.ones((size, 3)))
        return mg.zeros(()).id - first

    assert ops_for(2) == ops_for(500)


def test_per_sample_gradients_of_a_module(run):
    layers = [nn.Conv1d(4, 2, 2), nn.GroupNorm(1, 2), nn.MaxPool1d(2), nn.Flatten(), nn.Linear(2, 3)]
    model = nn.Sequential(nn.Embedding(5, 3), *layers).astype("float64")
    x, y = np.random.default_rng(0).integers(5, size=(6, 4)), np.arange(6) % 3

    def loss(model, x, y):
        return F.cross_entropy(model(x[None]), y[None])

    grads = run(mg.vmap(mg.grad(loss), in_axes=(None, 0, 0)))(model, x, y)
    for i in range(6):
        expected = loss(model, x[i], np.asarray(y[i])).backward()
        for param in model.parameters():
            assert_close(grads[param][i], expected[param])


def test_nested_maps_nests_and_axes(run):
    def f(pair, offset=0):
        return {"sum": pair["a"] + pair["b"] + offset, "same": 7}

    table = mg.vmap(mg.vmap(f, ({"a": None, "b": 0},)), ({"a": 0, "b": None},), out_axes={"sum": 1, "same": 0})
    out = run(table)({"a": mg.tensor([10, 20]), "b": mg.tensor([1, 2, 3])}, offset=100)
    assert (out["sum"].tolist(), out["same"].tolist()) == ([[111, 121], [112, 122], [113, 123]], [[7] * 3] * 2)


def test_each_example_gets_its_own_random_numbers_and_local_totals_work(run):
    def f(x):
        total = mg.zeros(50)
        total += F.dropout(mg.ones(50)) * x
        return total

    assert len(set(map(tuple, run(mg.vmap(mg.vmap(f)))(mg.ones((2, 3))).reshape(6, 50).tolist()))) == 6


def test_a_custom_op_is_run_for_each_example(run):
    total = mg.custom_op(np.sum, lambda g, out, x: g * mg.ones_like(x))
    values, grads = run(mg.vmap(mg.value_and_grad(total)))(mg.tensor([[1.0, 2.0], [3.0, 4.0]]))
    assert (values.tolist(), grads.tolist()) == ([3, 7], [[1, 1], [1, 1]])


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: mg.vmap(mg.add)(mg.ones(2), mg.ones(3)), r"\[2, 3\]"),
        (lambda: mg.vmap(mg.add, (0,))(mg.ones(2), mg.ones(2)), "in_axes for 1"),
        (lambda: mg.vmap(lambda m, x: m(x))(nn.ReLU(), mg.ones(2)), "in_axes to None"),
        (lambda: mg.vmap(lambda x: x if x > 0 else -x)(mg.ones(2)), "every example"),
        (lambda: mg.vmap(lambda x: mg.zeros(1).assign(x))(mg.ones(2)), "every example"),
        (lambda: mg.vmap(lambda i: mg.ones(2)[i])(mg.tensor([0, 2])), "Index 2"),
    ],
)
def test_errors(action, message):
    with pytest.raises((TypeError, ValueError, RuntimeError, IndexError), match=message):
        action()
