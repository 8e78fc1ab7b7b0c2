"""The gradient for a tensor that a forward hook has stored, as Grad-CAM needs."""

import numpy as np
import pytest

import minigrad as mg
from minigrad import nn
from tests.helpers import assert_close, leaf, peer

IMAGES = np.random.default_rng(0).normal(size=(2, 1, 6, 6))


def network(nn):
    return nn.Sequential(nn.Conv2d(1, 3, 3), nn.ReLU(), nn.Conv2d(3, 2, 3), nn.Tanh(), nn.Flatten(), nn.Linear(8, 4))


@pytest.mark.parametrize("is_frozen", [False, True])
def test_keep_gives_what_pytorchs_backward_hook_gets(is_frozen, run):
    torch = peer("torch")
    theirs, ours, expected = network(torch.nn).double(), network(nn).astype("float64"), []
    ours.load_state_dict(theirs.state_dict())
    theirs[1].register_full_backward_hook(lambda module, grad_input, grad_output: expected.extend(grad_output))
    theirs(torch.tensor(IMAGES))[:, 3].sum().backward()
    if is_frozen:
        ours.freeze()

    def slopes(images):
        stored = []
        with ours[1].register_forward_hook(lambda module, args, output: stored.append(output)):
            score = ours(images)[:, 3].sum()
        return score.backward(keep=stored)[stored[0]]

    slopes = run(slopes)
    for _ in range(2):
        assert_close(slopes(leaf(IMAGES) if is_frozen else mg.tensor(IMAGES)), expected[0], 1e-10)
