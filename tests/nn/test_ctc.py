"""The CTC loss, against a list of all the alignments, against PyTorch, and against finite differences."""

import itertools

import numpy as np
import pytest

import minigrad as mg
from minigrad import nn
from minigrad.nn import functional as F
from tests.helpers import assert_close, leaf, peer, python_runs, value_and_gradients

SCORES = np.random.default_rng(0).normal(0, 2, (6, 5, 4))
# The targets are: ordinary, with a repeat, empty, too long for its input, and empty with an empty input.
TARGETS = np.array([[1, 2, 3], [2, 2, -7], [99, 0, 0], [3, 3, 3], [1, 1, 1]])
INPUT_LENGTHS, TARGET_LENGTHS = np.array([6, 4, 3, 4, 0]), np.array([3, 2, 0, 3, 0])
JOINED = np.concatenate([row[:length] for row, length in zip(TARGETS, TARGET_LENGTHS)])


def loss_of(scores, targets=TARGETS, input_lengths=INPUT_LENGTHS, target_lengths=TARGET_LENGTHS):
    return F.ctc_loss(F.log_softmax(scores), targets, input_lengths, target_lengths, zero_infinity=True)


def by_listing(log_probs, target):
    """Return the loss of one example, by trying every alignment."""
    total = 0.0
    for alignment in itertools.product(range(log_probs.shape[1]), repeat=len(log_probs)):
        if [label for label, _ in itertools.groupby(alignment) if label] == target:
            total += np.exp(log_probs[range(len(alignment)), list(alignment)].sum()) if alignment else 1
    return -np.log(total) if total else np.inf


@pytest.mark.parametrize("targets", [TARGETS, JOINED], ids=["padded", "joined"])
def test_the_loss_sums_over_every_alignment(targets, run):
    def losses(*arguments):
        return F.ctc_loss(*arguments, reduction="none")

    got = run(losses)(*map(mg.tensor, (SCORES, targets, INPUT_LENGTHS, TARGET_LENGTHS)))
    expected = [
        by_listing(SCORES[: INPUT_LENGTHS[n], n], TARGETS[n, : TARGET_LENGTHS[n]].tolist()) for n in range(len(TARGETS))
    ]
    np.testing.assert_allclose(got.numpy(), expected, rtol=1e-12)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("seed", range(9))
def test_losses_and_gradients_are_pytorchs(seed, dtype, device):
    torch, rng = peer("torch"), np.random.default_rng(seed)
    settings = {"blank": seed % 5, "reduction": ("mean", "sum", "none")[seed % 3], "zero_infinity": True}
    scores = rng.normal(0, 3, (30, 4, 5)).astype(dtype)
    targets = rng.choice([label for label in range(5) if label != settings["blank"]], (4, 12))
    lengths = [rng.integers(8, 31, 4), rng.integers(0, 13, 4)]
    if seed % 4 == 1:
        targets = np.concatenate([row[:length] for row, length in zip(targets, lengths[1])])
    elif seed % 4 == 2:
        scores, targets, lengths = scores[:, 0], targets[0, : lengths[1][0]], [each[0] for each in lengths]
    theirs, ours = torch.tensor(scores, dtype=torch.float64, requires_grad=True), leaf(scores, dtype, device)
    expected = torch.nn.CTCLoss(**settings)(theirs.log_softmax(-1), *map(torch.tensor, [targets, *lengths]))
    expected.sum().backward()
    got = nn.CTCLoss(**settings)(F.log_softmax(ours), targets, *lengths)
    tolerance = 1e-10 if dtype == "float64" else 1e-4
    assert got.dtype == dtype
    assert_close(got, expected.detach(), tolerance)
    assert_close(got.sum().backward()[ours], theirs.grad, tolerance)


def test_the_gradient_for_the_log_probabilities_themselves_matches_finite_differences():
    mg.testing.gradcheck(
        lambda x: F.ctc_loss(x, TARGETS, INPUT_LENGTHS, TARGET_LENGTHS, zero_infinity=True), leaf(SCORES)
    )


def test_the_kernel_and_the_definition_agree():
    from_kernel = mg.value_and_grad(loss_of)(mg.tensor(SCORES))
    with mg.definitions_only():
        from_definition = mg.value_and_grad(loss_of)(mg.tensor(SCORES))
    for got, expected in zip(from_kernel, from_definition, strict=True):
        assert_close(got, expected)


def test_the_second_derivative_matches_finite_differences():
    x, direction = mg.tensor(SCORES), np.cos(SCORES)
    _, got = mg.jvp(mg.grad(loss_of), (x,), (mg.tensor(direction),))
    expected = (mg.grad(loss_of)(x + 1e-6 * direction) - mg.grad(loss_of)(x - 1e-6 * direction)) / 2e-6
    assert_close(got, expected, 1e-7)


def test_padding_and_impossible_targets_and_classes_leave_the_gradient_finite(run):
    log_probs = F.log_softmax(mg.tensor(SCORES)).numpy()
    log_probs[4:, 1] = np.nan
    log_probs[2, 0, 1] = -np.inf
    both = value_and_gradients(lambda x: F.ctc_loss(x, TARGETS, INPUT_LENGTHS, TARGET_LENGTHS, reduction="none"))
    losses, grad = run(both)(leaf(log_probs))
    assert mg.isfinite(losses).tolist() == [True, True, True, False, True]
    assert mg.isfinite(grad).all() and not grad[:, 3].any() and not grad[4:, 1].any()


def test_a_nan_in_a_real_step_reaches_the_loss_of_its_own_example():
    log_probs = SCORES.copy()
    log_probs[1, 0] = np.nan
    losses = F.ctc_loss(log_probs, TARGETS, INPUT_LENGTHS, TARGET_LENGTHS, reduction="none", zero_infinity=True)
    assert mg.isnan(losses).tolist() == [True, False, False, False, False]


def test_a_long_input_does_not_underflow():
    steps = 3000
    loss = F.ctc_loss(mg.full((steps, 2), np.log(0.5), "float64"), [1], steps, 1)
    assert_close(loss, steps * np.log(2) - np.log(steps * (steps + 1) / 2), 1e-10)  # one run of ones, anywhere


def test_compiled_and_mapped_gradients_are_the_eager_ones_for_any_lengths():
    both = mg.value_and_grad(loss_of)
    stacks = [np.stack([each, np.roll(each, 1, 0)]) for each in (SCORES, TARGETS, INPUT_LENGTHS, TARGET_LENGTHS)]
    compiled, mapped = mg.jit(both), mg.vmap(both)(*map(mg.tensor, stacks))
    for i in range(2):
        arguments = [mg.tensor(each[i]) for each in stacks]
        for expected, from_jit, from_vmap in zip(both(*arguments), compiled(*arguments), mapped, strict=True):
            assert_close(from_jit, expected, 1e-10)
            assert_close(from_vmap[i], expected, 1e-10)
    assert python_runs(compiled) == 1


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"scores": SCORES.swapaxes(0, 1)}, mg.ShapeError, "batch first"),
        ({"scores": SCORES[None]}, mg.ShapeError, r"\(steps, batch, classes\)"),
        ({"targets": TARGETS[:2]}, mg.ShapeError, r"targets of shape \(5, labels\)"),
        ({"targets": TARGETS * 1.0}, mg.DTypeError, "integers as targets"),
        ({"targets": TARGETS + 1}, IndexError, "the label 4, but log_probs has the classes 0 to 3"),
        ({"targets": TARGETS - 1}, IndexError, "found the blank"),
        ({"targets": np.append(JOINED, 1)}, ValueError, "9 joined labels, but the target_lengths add up to 8"),
        ({"input_lengths": INPUT_LENGTHS + 1}, ValueError, "input_lengths from 0 to 6, not 7"),
        ({"target_lengths": TARGET_LENGTHS + 1}, ValueError, "target_lengths from 0 to 3, not 4"),
    ],
)
def test_bad_input_names_its_cause(change, error, message, run):
    arguments = {"scores": SCORES, "targets": TARGETS, "input_lengths": INPUT_LENGTHS, "target_lengths": TARGET_LENGTHS}
    with pytest.raises(error, match=message):
        run(loss_of)(*map(mg.tensor, (arguments | change).values()))
