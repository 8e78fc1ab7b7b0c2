"""Connectionist temporal classification (CTC): the loss for reading a short sequence of labels from a longer signal.

In speech or handwriting, the target says which labels occur, but not when. So a network gives, at each time step, a
probability for each label and for an extra class, the *blank*. An *alignment* picks one class for each time step. It
spells a target if merging its repeats and then dropping its blanks gives that target. With `-` for the blank, `aa-b`
and `-abb` both spell `ab`, but `aa` needs a blank in the middle, as in `a-aa`.

The probability of a target is the sum over all the alignments that spell it. There are too many to list, so the
*forward algorithm* adds them up one time step after another. It writes the target with a blank around each label, as in
`-a-b-`, and calls each place in that a *state*. At each time step an alignment stays in its state, moves to the next,
or skips the blank between two different labels.
"""

from __future__ import annotations

import math

import numpy as np

from minigrad.autodiff.by_definition import inlined_composite
from minigrad.core import Tensor, apply, current, int64
from minigrad.core.errors import DTypeError, LabelError, ShapeError
from minigrad.core.slots import is_mapped
from minigrad.nn.functional.losses import reduced
from minigrad.ops.checks import check_range
from minigrad.ops.exponentials import logaddexp
from minigrad.ops.joining import concatenate, stack
from minigrad.ops.logic import where
from minigrad.ops.operands import TensorLike, as_tensor, promote
from minigrad.ops.reductions import logsumexp
from minigrad.ops.repeats import pad

__all__ = ["ctc_loss"]


def _forward_algorithm(emissions: Tensor, may_skip: Tensor) -> Tensor:
    """Define the op `FORWARD_ALGORITHM`, which returns `alpha` before each time step and after the last.

    `alpha[s]` is the log of the total probability of the alignments that have reached the state `s`.

    Args:
        emissions: The log-probability of each state's class at each time step, of shape `(steps, states, batch)`.
        may_skip: Whether a state can be reached from the state two before it, of shape `(states, batch)`.
    """
    from minigrad.transforms.control import scan  # imported on first use, to keep `import minigrad` quick

    def advance(alpha: Tensor, emission: Tensor) -> tuple[Tensor, Tensor]:
        shifted = pad(alpha, [(2, 0), (0, 0)], constant_values=-math.inf)
        moves = stack([alpha, shifted[1:-1], where(may_skip, shifted[:-2], -math.inf)])
        alpha = logsumexp(moves, 0) + emission
        return alpha, alpha

    # Before the first time step, all the probability is in the first blank.
    start = np.full(may_skip.shape, -math.inf)
    start[0] = 0
    first_alpha = as_tensor(start, emissions.dtype, emissions.device)
    _, alphas = scan(advance, first_alpha, emissions)
    return concatenate([first_alpha[None], alphas])


# Making the loop a single op lets eager mode run it on the kernel in `numpy_kernels/alignments.py`.
FORWARD_ALGORITHM = inlined_composite("forward_algorithm", _forward_algorithm)


def _log_likelihoods(
    log_probs: Tensor, labels: Tensor, input_lengths: Tensor, target_lengths: Tensor, blank: int
) -> Tensor:
    """Return the log-probability of each target, by the forward algorithm. `labels` has the shape `(width, batch)`."""
    steps, batch, _ = log_probs.shape
    examples = np.arange(batch)
    states = 2 * len(labels) + 1
    # `classes` holds the class of each state: the labels in the odd rows, and blanks in the even rows.
    classes = pad(labels, [(0, 1), (0, 0)], constant_values=blank)[np.arange(states) // 2]
    classes = where(np.arange(states)[:, None] % 2 == 1, classes, blank)
    # A blank has another blank two states before it, so this test also forbids skipping a label.
    may_skip = classes != pad(classes, [(2, 0), (0, 0)], constant_values=blank)[:-2]
    is_real_step = input_lengths > np.arange(steps)[:, None, None]
    emissions = where(is_real_step, log_probs[:, examples, classes], 0)
    alphas = apply(FORWARD_ALGORITHM, emissions, may_skip)
    # An alignment ends in the target's last label, if it has one, or in the blank after that.
    in_blank = alphas[input_lengths, 2 * target_lengths, examples]
    in_label = alphas[input_lengths, 2 * target_lengths - 1, examples]
    return logaddexp(in_blank, where(target_lengths > 0, in_label, -math.inf))


def _integers(what: str, values: TensorLike, like: Tensor) -> Tensor:
    """Return the argument named `what` as int64, on the device of `like`."""
    tensor = as_tensor(values).to(like.device)
    if tensor.dtype.kind not in "iu" and tensor.size:
        raise DTypeError(f"ctc_loss needs integers as {what}, but got {tensor.dtype}.", "Use .astype('int64').")
    return tensor.astype(int64)


def _checked_lengths(what: str, values: TensorLike, most: int, log_probs: Tensor) -> Tensor:
    """Return the argument named `what` as a vector with one length for each example, each from 0 to `most`."""
    lengths = _integers(what, values, log_probs)
    batch = log_probs.shape[1]
    if lengths.size != batch:
        raise ShapeError(
            f"ctc_loss needs {batch} {what} for log_probs of shape {log_probs.shape}, but got {lengths.size}.",
            "The axes of log_probs are (steps, batch, classes). If yours has the batch first, use .swapaxes(0, 1).",
        )
    return check_range(
        lengths.reshape(batch), 0, most, lambda bad: ValueError(f"ctc_loss takes {what} from 0 to {most}, not {bad}.")
    )


def _checked_labels(targets: Tensor, lengths: Tensor, classes: int, blank: int) -> Tensor:
    """Return the targets as the columns of a matrix, padded with blanks, after checking each label."""
    # Under `mg.jit` or `mg.vmap` the lengths cannot be read, so there must be room for the longest that they could be.
    can_read_lengths = current().values_known and not is_mapped(lengths)
    width = int(lengths.max()) if can_read_lengths and len(lengths) else targets.shape[-1]
    places = np.arange(width)[:, None]
    is_real = lengths > places
    if targets.ndim == 1:
        size = len(targets)
        check_range(
            lengths.sum(),
            size,
            size,
            lambda bad: ValueError(f"ctc_loss got {size} joined labels, but the target_lengths add up to {bad}."),
        )
        starts = lengths.cumsum(0) - lengths
        labels = targets[where(is_real, starts + places, 0)]
    else:
        labels = targets.T[:width]
    labels = check_range(
        where(is_real, labels, blank),
        0,
        classes - 1,
        lambda bad: LabelError(f"ctc_loss got the label {bad}, but log_probs has the classes 0 to {classes - 1}."),
    )
    remedy = "Keep one class for the blank alone, and choose it with blank=."
    check_range(
        (is_real & (labels == blank)).sum(),
        0,
        0,
        lambda count: LabelError(f"ctc_loss found the blank, class {blank}, {count} times in the targets.", remedy),
    )
    return labels


def ctc_loss(
    log_probs: TensorLike,
    targets: TensorLike,
    input_lengths: TensorLike,
    target_lengths: TensorLike,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Tensor:
    r"""Return the CTC loss: the negative log-probability of a sequence of labels whose timing is not known.

    $$
    \ell = -\log \sum_{a} \prod_t e^{x_{t, a_t}}
    $$

    An alignment $a$ picks a class for each time step $t$. The sum is over the alignments that give the target when
    their repeats are merged and then their blanks are dropped. If the input is too short for any alignment, the loss is
    infinite and its gradient is 0.

    The gradient for `log_probs` is the true one. PyTorch's adds a term that the derivative of `log_softmax` cancels, so
    the two agree on everything before that layer.

    Args:
        log_probs: The log-probabilities $x$, as `F.log_softmax` gives them.
        targets: The integer labels, none of which may be the blank. Each target is a row, padded with anything, or
            all the targets are joined in one vector. Under `mg.jit`, rows are faster.
        input_lengths: The number of real time steps in each input. The steps after those are not read.
        target_lengths: The number of labels in each target.
        blank: The class that stands for no label.
        reduction: `"sum"`, `"none"` to keep each loss, or `"mean"`, which first divides each by its target's length.
        zero_infinity: Whether an infinite loss counts as 0.

    Shapes:
        - Log-probabilities: `(steps, batch, classes)`, or `(steps, classes)` for one example.
        - Targets: `(batch, longest target)` or `(sum of the target lengths,)`, or `(labels,)` for one example.
        - Lengths: `(batch,)`, or `()` for one example.
        - Output: a scalar, or `(batch,)` with `reduction="none"`.

    Examples:
        Two steps and two classes give four alignments. All but the one of two blanks spell the target `[1]`.

        >>> log_probs = mg.log(mg.full((2, 2), 0.5))
        >>> round(mg.exp(-F.ctc_loss(log_probs, [1], 2, 1)).item(), 4)
        0.75

    References:
        Graves, Fernández, Gomez and Schmidhuber (2006), "Connectionist Temporal Classification: Labelling Unsegmented
            Sequence Data with Recurrent Neural Networks".
    """
    (x,) = promote(log_probs, floating=True)
    labels = _integers("targets", targets, x)
    if x.ndim not in (2, 3):
        raise ShapeError(f"ctc_loss needs log_probs of shape (steps, batch, classes), but got {x.shape}.")
    batch_shape = x.shape[1:-1]
    if not batch_shape:
        x = x[:, None]
        labels = labels[None] if labels.ndim == 1 else labels
    steps, batch, classes = x.shape
    if blank not in range(classes):
        raise ValueError(f"ctc_loss's blank is a class from 0 to {classes - 1}, not {blank!r}.")
    input_lengths = _checked_lengths("input_lengths", input_lengths, steps, x)
    if labels.ndim != 1 and labels.shape[:-1] != (batch,):
        raise ShapeError(f"ctc_loss needs targets of shape ({batch}, labels), or one vector, but got {labels.shape}.")
    target_lengths = _checked_lengths("target_lengths", target_lengths, labels.shape[-1], x)
    labels = _checked_labels(labels, target_lengths, classes, blank)

    losses = -_log_likelihoods(x, labels, input_lengths, target_lengths, blank)
    # `where` gives no gradient to what it drops, so an impossible target does not disturb the others' training.
    losses = where(losses == math.inf, 0 if zero_infinity else math.inf, losses)
    if reduction == "mean":
        losses = losses / target_lengths.clip(min=1).astype(losses.dtype)
    return reduced(losses.reshape(batch_shape), reduction)
