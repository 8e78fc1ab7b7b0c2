"""`adamw_update` and `sgd_update`, which update one tensor in place, and the struct `AdamParams`."""

import struct

import numpy as np
import pytest

import minigrad as mg
from minigrad import optim
from tests.helpers import assert_close, leaf


def test_adam_params_is_eight_floats():
    params = optim.AdamParams(0.5, 0.25, 0.125, 1.0, 2.0, 3)
    assert params.to_bytes() == struct.pack("8f", 0.5, 0.25, 0.125, 1, 2, 3, 0, 0)
    assert optim.AdamParams.from_bytes(params.to_bytes()) == params
    assert optim.AdamParams.zeroed().to_bytes() == bytes(32)
    for bad in (bytes(31), b"\1" * 32):
        with pytest.raises(ValueError, match="bytes"):
            optim.AdamParams.from_bytes(bad)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("float64", 1e-12)])
@pytest.mark.parametrize("view", [lambda t: t, lambda t: t.T[::2]], ids=["dense", "strided"])
@pytest.mark.sampled(every=5)
def test_the_updates_follow_their_formulas(run, dtype, tolerance, view, device):
    rng = np.random.default_rng(0)
    w, m, v = rng.normal(size=(5, 7)), np.zeros((5, 7)), np.zeros((5, 7))
    tensors = [view(mg.tensor(array, dtype, device)) for array in (w, m, v)]
    w, m, v = map(view, (w, m, v))
    params = optim.AdamParams(0.125, 0.75, 0.875, 2**-10, 0.25, 0)  # all exact in float32

    @run
    def step(grad):
        optim.adamw_update(tensors[0], grad, *tensors[1:], params)
        optim.sgd_update(tensors[0], grad, 0.01)

    for t in range(1, 4):
        g, params.t = rng.normal(size=w.shape), t
        step(g)
        m, v = 0.75 * m + 0.25 * g, 0.875 * v + 0.125 * g * g
        w = w - 0.125 * (m / (1 - 0.75**t) / (np.sqrt(v / (1 - 0.875**t)) + 2**-10) + 0.25 * w) - 0.01 * g
    for got, expected in zip(tensors, (w, m, v)):
        assert_close(got, expected, tolerance)


def test_an_update_is_seen_by_the_tape():
    w = leaf([1, 2])
    loss = (w * w).sum()
    optim.sgd_update(w, [1, 1], 0.5)
    with pytest.raises(RuntimeError, match="changed"):
        loss.backward()


def test_bad_arguments_change_nothing():
    w, m, v, good = mg.ones(3), mg.zeros(3), mg.zeros(3), optim.AdamParams(0.1, 0.9, 0.999, 1e-8, 0, 1)
    for arguments, message in [
        ((w, w * 1, m, v, optim.AdamParams.zeroed()), "t must be at least 1"),
        ((w, mg.ones(4), m, v, good), "shape"),
        ((w, w * 1, mg.zeros(3, "float64"), v, good), "float64"),
        ((w, w * 1, m, mg.zeros(3, device="cpu:1"), good), "cpu:1"),
        ((w, w * 1, m, m, good), "different"),
    ]:
        with pytest.raises(ValueError, match=message):
            optim.adamw_update(*arguments)
    assert (w.tolist(), m.tolist()) == ([1, 1, 1], [0, 0, 0])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.sampled(every=4)
def test_every_element_of_a_long_unaligned_tensor_is_updated_once(monkeypatch, dtype, device):
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    w, m, v, grad = (mg.zeros(600_004, dtype, device)[3:] for _ in range(4))
    optim.adamw_update(w, grad + 2, m, v, optim.AdamParams(0.5, 0.5, 0.75, 0, 0, 1))
    optim.sgd_update(w, grad + 2, 0.25)
    assert [set(x.tolist()) for x in (w, m, v)] == [{-1}, {1}, {1}]
