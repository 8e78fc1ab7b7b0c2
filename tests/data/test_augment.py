"""Augmentation. The draws are read back from the results, and the rest follows from the definitions."""

import numpy as np
import pytest

import minigrad as mg
from minigrad.data.augment import mixup, normalize, random_crop, random_flip
from tests.helpers import assert_close, assert_same, leaf, peer

IMAGES = np.arange(1.0, 400 * 2 * 3 * 4 + 1).reshape(400, 2, 3, 4)


def test_each_image_gets_a_draw_of_its_own(run, device):
    @run
    def augmented(x, labels):
        crops, flips = random_crop(x, (4, 4), padding=1), random_flip(x, 0.25)
        grads = [out.sum().backward()[x] for out in (random_crop(x, 2) ** 2, random_flip(x, axis=-2) ** 2)]
        return crops, flips, *grads, normalize(x, (1, 2), [4, 8]), *mixup(x, labels, 0.4, 400)

    results = augmented(leaf(IMAGES, device=device), mg.arange(400, device=device))
    assert all((x.device, x.dtype) == (device, "float64") for x in results)
    crops, flips, crop_grads, flip_grads, normal, mixed, soft = (x.numpy() for x in results)

    padded = np.pad(IMAGES, [(0, 0), (0, 0), (1, 1), (1, 1)])
    fits = np.array([(padded[..., i : i + 4, j : j + 4] == crops).all((1, 2, 3)) for i in range(2) for j in range(3)])
    assert (fits.sum(0) == 1).all()
    assert_close(fits.mean(1), [1 / 6] * 6, 0.05)
    is_flipped = (flips == IMAGES[..., ::-1]).all((1, 2, 3))
    assert_same(flips[~is_flipped], IMAGES[~is_flipped])
    assert abs(is_flipped.mean() - 0.25) < 0.06
    assert ((crop_grads == 2 * IMAGES).sum((2, 3)) == 4).all() and np.count_nonzero(crop_grads) == 400 * 2 * 4
    assert_close(flip_grads, 2 * IMAGES)
    assert_close(normal, np.stack([(IMAGES[:, 0] - 1) / 4, (IMAGES[:, 1] - 2) / 8], 1))
    assert_close(mixed, np.tensordot(soft, IMAGES, 1))  # each label says what its image is made of
    assert_close(np.diag(soft) + np.diag(np.roll(soft, 1, 1)), np.ones(400))
    assert_close([np.diag(soft).mean(), np.diag(soft).var()], [0.5, 1 / (4 * (2 * 0.4 + 1))], 0.04)


def test_the_shares_of_mixup_follow_the_beta_distribution():
    signs = np.tile([1.0, 0.0], 1000)
    shares = mixup(signs, signs, alpha=2.0)[1].numpy()[::2]
    assert peer("scipy.stats").kstest(shares, "beta", (2, 2)).pvalue > 0.01


@pytest.mark.slow
def test_a_compiled_step_draws_what_eager_mode_does_on_every_call():
    def augmented(x, y):
        return mixup(normalize(random_flip(random_crop(x, 3, 2)), 128, 64), y, num_classes=3)

    x, y, results = IMAGES[:5].astype("uint8"), np.arange(5) % 3, []
    for step in (augmented, mg.jit(augmented)):
        mg.seed(0)
        results.append([step(x, y) for _ in range(2)])
    mg.tree.map(lambda a, b: assert_close(a, b, 1e-6), *results)
    assert results[0][0][0].dtype == "float32" and (results[0][0][0] != results[0][1][0]).any()


@pytest.mark.parametrize(
    "augment", [lambda x: random_crop(x, 2, 1), random_flip, lambda x: mixup(x, x)[0]], ids=["crop", "flip", "mixup"]
)
def test_examples_under_vmap_get_separate_draws_and_any_batch_will_do(augment):
    mapped = mg.vmap(augment)(mg.stack([IMAGES[:20, 0]] * 2))
    assert mapped.shape[:2] == (2, 20) and (mapped[0] != mapped[1]).any()
    for shape in [(0, 3, 2, 2), (1, 2, 2), (2, 3, 4, 2, 2)]:
        assert augment(mg.ones(shape)).shape == shape


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda x: random_crop(x[0, 0], 2), r"image\[None\]"),
        (lambda x: random_crop(x, 4), "does not fit"),
        (lambda x: random_crop(x, 0), "above 0"),
        (lambda x: random_crop(x, 2, -1), "0 or more"),
        (lambda x: random_flip(x, 2), "between 0 and 1"),
        (lambda x: random_flip(x, axis=0), "the batch"),
        (lambda x: normalize(x, [0, 0, 0, 0], 1), "2 channels"),
        (lambda x: normalize(x, 0, [1, 0]), "above 0"),
        (lambda x: mixup(x, [0, 1]), "num_classes"),
        (lambda x: mixup(x, [0, 2], num_classes=2), "label 2"),
        (lambda x: mixup(x, [0.0, 1.0], num_classes=2), "not 2 classes"),
        (lambda x: mixup(x, [0.0]), "a label for each"),
        (lambda x: mixup(x, x, 0), "leave mixup out"),
    ],
)
def test_bad_arguments_are_named(use, message):
    with pytest.raises(ValueError, match=message):
        use(IMAGES[:2])
