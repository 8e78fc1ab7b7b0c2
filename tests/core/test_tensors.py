"""Tensors: how they are created, which dtype a result gets, in-place writes and views, and the errors for misuse."""

import copy

import numpy as np
import pytest

import minigrad as mg
from tests.helpers import assert_close, assert_same, leaf


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda: mg.tensor([1.5, 2]), np.float32([1.5, 2])),
        (lambda: mg.tensor([[1], [2]]), np.int64([[1], [2]])),
        (lambda: mg.tensor(True), np.bool_(True)),
        (lambda: mg.tensor([]), np.float32([])),
        (lambda: mg.tensor(np.float64(0.1)), np.float64(0.1)),
        (lambda: mg.tensor([np.ones(2), np.ones(2)]), np.ones((2, 2))),
        (lambda: mg.tensor([mg.ones(()), 2]), np.float32([1, 2])),
        (lambda: mg.tensor(np.array([1], ">i2")), np.int16([1])),
        (lambda: mg.tensor(0.1, "float64"), np.float64(0.1)),
        (lambda: mg.zeros(2), np.zeros(2, "float32")),
        (lambda: mg.ones((1, 2), dtype=bool), np.ones((1, 2), bool)),
        (lambda: mg.full(2, 7), np.int64([7, 7])),
        (lambda: mg.full(2, 0.5), np.float32([0.5, 0.5])),
        (lambda: mg.arange(3), np.arange(3)),
        (lambda: mg.arange(0, 1, 0.5), np.float32([0, 0.5])),
        (lambda: mg.linspace(0, 1, 3), np.float32([0, 0.5, 1])),
        (lambda: mg.eye(2, 3, 1), np.eye(2, 3, 1, "float32")),
        (lambda: mg.zeros_like(np.ones(2, "int8")), np.int8([0, 0])),
        (lambda: mg.full_like(mg.ones(1, "float64"), 0.1), np.float64([0.1])),
    ],
)
def test_creation(make, expected):
    assert_same(make(), expected)


def test_every_creation_function_takes_the_same_keywords():
    like = mg.ones(2)
    makers = [(mg.tensor, [1]), (mg.zeros, 2), (mg.ones, 2), (mg.full, 2, 1), (mg.arange, 2), (mg.linspace, 0, 1)]
    makers += [(mg.eye, 2), (mg.zeros_like, like), (mg.ones_like, like), (mg.full_like, like, 3)]
    makers += [(mg.random.normal, 2), (mg.random.uniform, 2), (mg.random.integers, 0, 3, 2)]
    makers += [(mg.random.bernoulli, 0.5, 2), (mg.random.permutation, 3)]
    for make, *args in makers:
        made = make(*args, dtype="float64", device="cpu:1", requires_grad=True)
        assert (made.dtype, made.device) == ("float64", "cpu:1")
        assert made in made.sum().backward()


def test_float32_never_creeps_to_float64(run):
    def mixed(t, integers, array, number):
        results = [np.float64(2) * t, np.ones((2, 2)) @ t, t.mean(), t / integers, integers * t, t + array, array - t]
        return [
            *results,
            t**number,
            t * [1.0, 2.0],
            mg.where(integers > 1, t, 0.5),
            t * (array / 3),
            mg.stack([t, array]),
        ]

    for out in run(mixed)(leaf([1, 2], "float32"), mg.tensor([1, 2]), np.ones(2), 0.3):
        assert isinstance(out, mg.Tensor)
        assert out.dtype == "float32"
        assert out.requires_grad


def test_other_promotions():
    integers, small = mg.tensor([1, 2]), mg.tensor([200], "uint8")
    assert (mg.ones(1) + mg.ones(1, "float64")).dtype == "float64"
    assert {(integers / 2).dtype, (integers * 0.5).dtype, mg.exp(integers).dtype, integers.mean().dtype} == {mg.float32}
    assert {(integers // 2).dtype, (integers**2).dtype, (integers > 1).sum().dtype, ((integers > 1) + 1).dtype} == {
        mg.int64
    }
    assert_same(small + 1, np.uint8([201]))
    assert (small < 300).item()
    assert (mg.tensor(2**24 + 1) > 2.0**24).item()
    assert (mg.ones((), "float64") * 10**30).item() == 1e30
    assert (mg.ones((), "float64") * 0.1).item() == 0.1


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "int64", "uint64", "float32", "float64"])
@pytest.mark.sampled(every=5)
def test_division_and_wrapping_follow_numpy(run, dtype):
    def results(a, b):
        return a // b, a % b, a * b, a - b, -a, abs(a), a**2, np.sign(a), np.maximum(a, b), a.max(0), a.sum(0)

    a, b = np.array([[-128], [-7], [0], [7], [127]]).astype(dtype), np.array([-3, -1, 0, 2]).astype(dtype)
    with np.errstate(all="ignore"):
        for got, expected in zip(run(results)(mg.tensor(a), mg.tensor(b)), results(a, b)):
            assert_same(got, expected)


def test_bools_follow_numpy(run):
    def results(a, b):
        logic = [a + b, a * b, a & b, a | b, a ^ b, ~a, np.logical_and(a, 2), np.logical_or(a, b), np.logical_not(b)]
        return *logic, a.max(), a.min(), a.any(0), (a | b).all(1), a.sum(), b.argmax(), a @ a.T, abs(a)

    a, b = np.array([[True], [False]]), np.array([False, True])
    for got, expected in zip(run(results)(mg.tensor(a), mg.tensor(b)), results(a, b)):
        assert_same(got, expected)


def test_copies_do_not_follow_later_writes():
    source = np.ones(2)
    x = mg.tensor(source)
    copies = [x.numpy(), x.detach(), np.asarray(x), x.astype("float64"), x.flatten(), copy.copy(x), x[0]]
    source[:] = 5
    assert x.tolist() == [1, 1]
    x.assign([8, 9])
    assert all((kept == 1).all() for kept in copies)


def test_in_place_updates_keep_the_id():
    p = alias = leaf([1, 2, 3])
    with mg.no_grad():
        p -= 1
        p[0] = 9
        p[1:] *= 2
        p[p > 8] = 7
    assert p is alias
    assert p.tolist() == [7, 2, 4]


def test_augmented_assignment_rebinds_a_result_and_changes_data(run):
    def update(x, buffer):
        y = before = x * 2
        y += 1
        total = mg.zeros(2, "float64")
        total += y
        buffer += 1
        return before, y, total.sum().backward()[x]

    buffer = mg.zeros(1)
    assert [t.tolist() for t in run(update)(leaf([1, 2]), buffer)] == [[2, 4], [3, 5], [2, 2]]
    assert buffer.item() == 1


def test_views_share_memory(run):
    def write(x):
        row, flipped = x[0], x.T
        x[0][1] = 5
        flipped[0, 1] = 7
        x[0, 0], x[1, 1] = x[1, 1], x[0, 0]
        return row * 1

    x = mg.tensor([[1.0, 2.0], [3.0, 4.0]])
    assert run(write)(x).tolist() == [4, 5]
    assert x.tolist() == [[4, 5], [7, 1]]


def setitem(x, value):
    x[0] = value


def subtract_in_place(x):
    x -= 1


@pytest.mark.parametrize(
    ("action", "error", "message"),
    [
        (lambda: subtract_in_place(leaf(1)), RuntimeError, "no_grad"),
        (lambda: setitem(leaf([1]), 0), RuntimeError, "no_grad"),
        (lambda: setitem(leaf([1]) * 2, 0), RuntimeError, "result"),
        (lambda: setitem(mg.zeros(2), leaf(1)), RuntimeError, "lose the gradient"),
        (lambda: setitem(mg.broadcast_to(mg.ones(1), 3), 0), ValueError, "read-only"),
        (lambda: mg.zeros((2, 2)).assign([1, 2]), ValueError, r"\(2,\)"),
        (lambda: setattr(leaf(1) * 2, "requires_grad", False), RuntimeError, "leaf"),
        (lambda: mg.tensor([1], requires_grad=True), TypeError, "floats"),
        (lambda: mg.tensor([leaf(1), leaf(2)]), RuntimeError, "mg.stack"),
        (lambda: mg.full(2, leaf(1)), RuntimeError, "broadcast_to"),
        (lambda: mg.tensor(np.ones(1, "float16")), TypeError, "float32"),
        (lambda: mg.tensor(["a"]), TypeError, "floats, integers or bools"),
        (lambda: mg.tensor([[1], [1, 2]]), ValueError, "differ in length"),
        (lambda: mg.zeros(2, 3), TypeError, r"zeros\(\(2, 3\)\)"),
        (lambda: mg.zeros(-1), ValueError, "negative"),
        (lambda: leaf(1).grad, AttributeError, r"grads = loss.backward\(\)"),
        (lambda: mg.ones(2).sum(dim=0), TypeError, "axis="),
        (lambda: mg.mean(mg.ones(2), keepdim=True), TypeError, "keepdims="),
        (lambda: mg.concatenate([mg.ones(2)], dim=0), TypeError, "axis="),
        (lambda: mg.ones(2).sum(1), ValueError, "axis 1"),
        (lambda: mg.ones((2, 2)).sum((0, -2)), ValueError, "twice"),
        (lambda: mg.ones(0).max(), ValueError, "empty"),
        (lambda: mg.ones(2) + mg.ones(3), ValueError, r"add.*\(2,\) and \(3,\)"),
        (lambda: mg.ones((2, 3)) @ mg.ones((2, 3)), ValueError, "inner sizes 3 and 2"),
        (lambda: mg.ones(6).reshape(4, -1), ValueError, "6 elements"),
        (lambda: mg.ones((2, 3, 4)).transpose(0, 1), ValueError, "swapaxes"),
        (lambda: mg.stack([mg.ones(2), mg.ones(3)]), ValueError, "tensor 1"),
        (lambda: mg.concatenate([mg.ones((1, 2)), mg.ones((1, 3))]), ValueError, "tensor 1"),
        (lambda: mg.ones(1) + mg.ones(1, device="cpu:1"), ValueError, r"\.to\("),
        (lambda: mg.ones(1, device="gpu"), ValueError, "not a device"),
        (lambda: mg.ones(1, device="cuda:99"), ValueError, "cuda:99"),
        (lambda: bool(mg.ones(2)), ValueError, r"\.any\(\)"),
        (lambda: mg.tensor([2]) ** -1, ValueError, "float"),
        (lambda: -(mg.ones(1) > 0), TypeError, "~"),
        (lambda: mg.ones(1) & mg.ones(1), TypeError, "brackets"),
    ],
)
def test_errors_name_the_cause_or_the_fix(action, error, message):
    with pytest.raises(error, match=message):
        action()


def test_pytorchs_transpose_warns():
    with pytest.warns(UserWarning, match="swapaxes") as caught:
        assert mg.ones((2, 3)).transpose(0, 1).shape == (2, 3)
    assert caught[0].filename == __file__


def test_devices_equal_their_names_and_operands_follow_the_tensor():
    assert mg.Device("cpu") == "cpu:0" == mg.Device("cpu:0") != "cpu:1"
    x = mg.ones(2, device="cpu:1")
    assert (np.ones(2) + x * 2)[[0]].device == "cpu:1"


def test_numpy_functions_differentiate_or_raise():
    x = leaf([0.5, 1.0])
    assert_close(np.sum(np.tanh(x)).backward()[x], 1 - np.tanh([0.5, 1.0]) ** 2)
    for drop in (np.asarray, np.ptp, np.cbrt, np.add.reduce, lambda t: np.array([t, t]), lambda t: np.dstack([t])):
        with pytest.raises(RuntimeError, match=r"\.numpy\(\)"):
            drop(x)
    assert np.ptp(x.detach()) == 0.5
    assert np.allclose(x, [0.5, 1.0])
    assert np.shape(x) == (2,)


def test_python_protocols():
    x = mg.tensor([[1.5, 2.0]], device="cpu:1", requires_grad=True)
    assert repr(x) == "tensor([[1.5, 2. ]], device='cpu:1', requires_grad=True)"
    assert (f"{x[0, 0]:.2f}", float(x[0, 1]), len(x), [row.shape for row in x]) == ("1.50", 2, 1, [(2,)])
    assert "abc"[mg.tensor(1)] == "b"
    assert 2 in x
    assert (x == None) is False  # noqa: E711
    assert copy.deepcopy(x).id > x.id
