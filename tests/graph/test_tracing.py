"""Tracing gives a pure graph, in which composite ops and views are not yet taken apart."""

import numpy as np
import pytest

import minigrad as mg
from minigrad import nn, optim
from minigrad.core.kernel_registry import BACKEND_KERNELS, BackendKernel
from minigrad.core.primitive import PRIMITIVES
from minigrad.graph.tracing import graph_of
from minigrad.nn import functional as F
from tests.helpers import assert_close, names, ops_of, traced

X = np.linspace(-1, 2, 6).reshape(2, 3)


def test_a_graph_runs_on_other_arrays():
    graph = graph_of(lambda x, y: (F.softmax(x.T * 2), x @ y), [mg.zeros((2, 3), "float64"), mg.zeros(3, "float64")])
    first, second = graph.run([X, X[1]])
    assert_close(first, np.exp(X.T * 2) / np.exp(X.T * 2).sum(1, keepdims=True))
    assert_close(second, X @ X[1])


def test_composites_and_views_stay_whole_until_they_are_lowered():
    layer, x = nn.Conv2d(1, 2, 3), mg.ones((1, 1, 5, 5))

    def step():
        return [layer(x).mT.sum().backward()[layer.weight]]

    calls = traced(step)[0].calls
    assert {"convolution", "transpose", "convolution_vjp"} <= set(names(calls))
    assert "matmul" not in names(calls)
    assert "matmul" in names(calls[names(calls).index("convolution")].body.calls)
    assert not {"convolution", "transpose"} & set(names(ops_of(step)))


def test_state_is_an_input_and_an_output_and_tracing_changes_nothing():
    w = mg.tensor([1.0, 2.0], requires_grad=True)
    opt = optim.SGDConfig().init()
    graph, sources = traced(lambda: opt.step(0.25, [w], (w * w).sum().backward()) and None)
    arrays = [sources.state[var].reshape(var.shape) if var in sources.state else np.array(0.25) for var in graph.inputs]
    updates = sorted(array.tolist() for array in map(np.ravel, graph.run(arrays)))
    assert updates == [[0.25], [0.5, 1], [1]]  # the latest learning rate, the weights and the count of steps
    assert (w.tolist(), opt.step_count) == ([1, 2], 0)


def test_a_write_is_seen_through_a_view_taken_before_it():
    def function(x):
        table = mg.zeros_like(x)
        row, before = table[1], table[1] + 1
        table[:, ::2] = x[:, ::2]
        return row * 1, before

    row, before = graph_of(function, [mg.tensor(X)]).run([X])
    assert_close(row, X[1] * [1, 0, 1])
    assert_close(before, [1, 1, 1])


def test_a_function_with_other_inputs_has_no_graph_of_its_own():
    hidden = mg.ones(2)
    with pytest.raises(mg.JitError, match="more than its inputs"):
        graph_of(lambda x: x + hidden, [mg.ones(2)])


@pytest.mark.parametrize("declines", [False, True])
def test_a_back_ends_kernel_takes_the_place_of_a_composites_body(declines, monkeypatch):
    def exponentials(lowering, x, **attrs):
        return None if declines else lowering.inline(graph_of(mg.exp, [mg.tensor(X)]), [x])

    monkeypatch.setitem(BACKEND_KERNELS["c"], PRIMITIVES["softmax"], BackendKernel(exponentials))
    assert_close(mg.jit(F.softmax)(mg.tensor(X)), np.exp(X) / (np.exp(X).sum(1, keepdims=True) if declines else 1))
