"""Linear layers, dropout and cross-entropy: their edge cases, warnings and error messages."""

import numpy as np
import pytest

import minigrad as mg
from minigrad import nn
from minigrad.nn import functional as F
from tests.helpers import assert_close, leaf, value_and_gradients


def test_linear_starts_uniform_within_its_bound():
    weight = nn.Linear(100, 400).weight.numpy()
    assert 0.099 < np.abs(weight).max() <= 0.1
    assert weight.std() == pytest.approx(0.1 / np.sqrt(3), rel=0.02)


def test_dropout_keeps_the_mean_and_uses_one_mask_both_ways(run):
    out, grad = run(value_and_gradients(nn.Dropout(0.25)))(leaf(np.ones(40_000)))
    assert set(out.tolist()) == {0, 1 / 0.75}
    assert out.mean().item() == pytest.approx(1, abs=0.01)
    assert out.tolist() == grad.tolist()
    assert nn.Dropout(0.25).eval()([1.0, 2.0]).tolist() == [1, 2]


@pytest.mark.parametrize(("p", "kept"), [(1.0, 0), (0.0, 1)])
def test_dropout_at_its_ends(run, p, kept):
    out, grad = run(lambda x, p: value_and_gradients(lambda x: F.dropout(x, p))(x))(leaf([1, 1]), p)
    assert out.tolist() == grad.tolist() == [kept, kept]


@pytest.mark.parametrize(
    ("logits", "target", "loss", "gradient"),
    [
        ([[1, 2], [3, -np.inf]], [-100, -100], 0, [[0, 0], [0, 0]]),
        ([[0, 0, -np.inf]], [[0.5, 0.5, 0]], np.log(2), [[0, 0, 0]]),
        ([[0, 0, -np.inf]], [1], np.log(2), [[0.5, -0.5, 0]]),
        ([[1e30, -1e30]], [1], 2e30, [[1, -1]]),
        ([[-np.inf, 0], [0, 0]], [-100, 0], np.log(2), [[0, 0], [-0.5, 0.5]]),
        ([0, 0], 1, np.log(2), [0.5, -0.5]),
    ],
)
def test_cross_entropy_at_the_edges(run, logits, target, loss, gradient):
    out, grad = run(value_and_gradients(lambda x: F.cross_entropy(x, target)))(leaf(logits, "float32"))
    assert_close(out, loss, 1e-6)
    assert_close(grad, gradient, 1e-6)


@pytest.mark.parametrize("label", [3, -1])
def test_a_label_out_of_range_is_named_with_the_range(run, label):
    with pytest.raises(IndexError, match=f"label {label},.* 0 to 2"):
        run(F.cross_entropy)(mg.zeros((2, 3)), np.array([0, label]))


def test_cross_entropy_warns_of_a_softmax_and_of_an_ambiguous_axis():
    with pytest.warns(UserWarning, match="softmax"):
        F.cross_entropy(nn.Softmax()(leaf([[1, 2]])), [0])
    logits, labels = mg.zeros((2, 3, 3)), np.zeros((2, 3), "uint8")
    with pytest.warns(UserWarning, match="axis=-1"):
        F.cross_entropy(logits, labels)
    assert_close(F.cross_entropy(logits, labels, axis=-1), np.log(3), 1e-6)


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: F.mse_loss(mg.ones((3, 1)), mg.ones(3)), r"\(3, 1\).*\(3,\)"),
        (lambda: F.mse_loss([1], [1], reduction="avg"), "'mean'"),
        (lambda: F.cross_entropy(mg.ones((2, 3)), [0.0, 1.0]), "integer labels"),
        (lambda: F.cross_entropy(mg.ones((2, 3)), [[0], [1]]), r"labels of shape \(2,\)"),
        (lambda: F.cross_entropy(mg.ones((2, 4, 3)), np.zeros((2, 4), int)), "axis=-1"),
        (lambda: F.cross_entropy(mg.ones((2, 3)), [0, 1], [1, 1]), "3 classes"),
        (lambda: F.cross_entropy(mg.ones((2, 3)), [0, 1], label_smoothing=2), "between 0 and 1"),
    ],
)
def test_errors(action, message):
    with pytest.raises(ValueError, match=message):
        action()
