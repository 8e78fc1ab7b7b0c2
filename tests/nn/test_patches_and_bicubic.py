"""What the maths says of `unfold`, `fold` and bicubic resizing. test_layers_against_pytorch.py has the rest."""

import numpy as np
import pytest

import minigrad as mg
from minigrad.nn import functional as F
from tests.helpers import assert_close, leaf, peer

IMAGES = np.random.default_rng(0).normal(size=(2, 2, 4, 6))


@pytest.mark.parametrize("settings", [{"stride": 2}, {"padding": 1, "dilation": (1, 2)}])
def test_fold_is_the_derivative_of_unfold(settings):
    x = leaf(IMAGES)
    columns = F.unfold(x, 2, **settings)
    seed = mg.cos(columns.detach())
    assert_close(columns.backward(seed)[x], F.fold(seed, (4, 6), 2, **settings))


def test_a_write_to_the_patches_leaves_the_image_alone():
    image = mg.ones((1, 2, 2))
    F.unfold(image, 2).assign(0)
    F.fold(image, (1, 2), 1).assign(0)
    assert image.all()


@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.unfold(x, (2, 3), padding=1, stride=(1, 2)),
        lambda x: F.fold(x[0], (3, 4), 2),
        lambda x: F.interpolate(x, (7, 5), mode="bicubic"),
    ],
    ids=["unfold", "fold", "bicubic"],
)
def test_gradients_match_finite_differences(function):
    mg.testing.gradcheck(function, leaf(IMAGES))


@pytest.mark.parametrize("align_corners", [False, True])
def test_bicubic_resizing_is_pytorchs(align_corners):
    torch = peer("torch")
    sizes = [{"size": size} for size in (1, (4, 6), (4, 13), (9, 3))]
    for settings in sizes + [{"scale_factor": factor} for factor in (2, 1.1, (1.1, 1.7), 0.6)]:
        settings |= {"mode": "bicubic", "align_corners": align_corners}
        expected = torch.nn.functional.interpolate(torch.tensor(IMAGES), **settings)
        np.testing.assert_allclose(F.interpolate(IMAGES, **settings), expected, atol=1e-12, err_msg=str(settings))
