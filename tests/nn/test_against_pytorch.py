"""A small network, cross-entropy and interpolation give the same values and gradients as PyTorch's."""

import itertools

import numpy as np
import pytest

from minigrad import nn
from minigrad.nn import functional as F
from tests.helpers import assert_close, leaf, peer

torch = peer("torch")


def test_a_network_takes_pytorchs_weights_and_matches_its_gradients(run):
    def build(nn):
        layers = [nn.Flatten(), nn.Linear(6, 5), nn.ReLU(), nn.Linear(5, 5), nn.Tanh(), nn.Linear(5, 3, bias=False)]
        return nn.Sequential(*layers, nn.Sigmoid(), nn.Softmax(1), nn.LogSoftmax(0))

    theirs, ours = build(torch.nn).double(), build(nn).astype("float64")
    assert list(ours.state_dict()) == list(theirs.state_dict())
    ours.load_state_dict(theirs.state_dict())
    x, y = np.random.default_rng(0).normal(size=(4, 2, 3)), np.ones((4, 3))
    torch.nn.functional.mse_loss(theirs(torch.tensor(x)), torch.tensor(y)).backward()
    grads = run(lambda x: F.mse_loss(ours(x), y).backward())(x)
    for mine, other in zip(ours.parameters(), theirs.parameters(), strict=True):
        assert_close(grads[mine], other.grad)


@pytest.mark.parametrize("shape", [(6, 4), (3, 4, 2)])
def test_cross_entropy_with_every_option(run, shape):
    rng = np.random.default_rng(1)
    logits, labels = rng.normal(size=shape), rng.integers(4, size=(shape[0], *shape[2:]))
    labels[1] = -100
    cases = list(
        itertools.product([labels, rng.random(shape)], [None, rng.random(4)], ["mean", "sum", "none"], [0, 0.2])
    )

    def one(x, target, weight, reduction, smoothing):
        loss = F.cross_entropy(x, target, weight, reduction=reduction, label_smoothing=smoothing, axis=1)
        return loss, loss.sum().backward()[x]

    def losses(x):
        return [one(x, *case) for case in cases]

    for (target, weight, reduction, smoothing), (loss, grad) in zip(cases, run(losses)(leaf(logits))):
        x = torch.tensor(logits, requires_grad=True)
        weight = None if weight is None else torch.tensor(weight)
        expected = torch.nn.functional.cross_entropy(
            x, torch.tensor(target), weight, reduction=reduction, label_smoothing=smoothing
        )
        expected.sum().backward()
        assert_close(loss, expected.detach())
        assert_close(grad, x.grad)


def test_interpolate_resizes_as_pytorchs_does(run):
    cases = [((7,), 3, None, "linear", True), ((3, 4), None, (2, 1.5), "nearest", None)]
    cases += [((3, 4), (5, 2), None, "bilinear", False), ((2, 3, 2), None, 1.5, "trilinear", True)]
    arrays = [np.random.default_rng(0).normal(size=(2, 1, *shape)) for shape, *_ in cases]

    def resized(*inputs):
        outputs = [F.interpolate(x, *case[1:]) for x, case in zip(inputs, cases)]
        return [(out, (out**2).sum().backward()[x]) for x, out in zip(inputs, outputs)]

    for array, case, (out, grad) in zip(arrays, cases, run(resized)(*map(leaf, arrays)), strict=True):
        x = torch.tensor(array, requires_grad=True)
        expected = torch.nn.functional.interpolate(x, *case[1:])
        assert_close(out, expected.detach())
        assert_close(grad, torch.autograd.grad((expected**2).sum(), x)[0])
