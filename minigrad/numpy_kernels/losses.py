"""The NumPy kernel of cross-entropy, and its backward pass or *vjp* (vector-Jacobian product).

Labels, class weights and label smoothing all come down to a target vector `t` for each row of logits `z`:

    loss = -sum(t * log_softmax(z)) = sum(t) * log(sum(exp(z))) - sum(t * z)
    d loss / d z = sum(t) * softmax(z) - t

For a plain label, `t` is 1 at the label and 0 elsewhere, so the gradient is the familiar `softmax(z) - t`. The kernel
does not build that vector. It describes `t` by three values:

- `at_label` is the amount that `t` has at the label alone.
- `per_class` is the amount that `t` has at each class besides, from smoothing or from a target of probabilities.
- `mass` is `sum(t)`.

The kernel returns `None` for a label or a smoothing that is out of range, and for a weight or a loss that is not
finite. The op's definition then runs instead, and raises any error.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from minigrad.core import Array, ArrayModule
from minigrad.core.arrays import MANY_ELEMENTS
from minigrad.core.kernel_registry import GradArrays, ResultAndSaved, register
from minigrad.nn.functional.classification import CROSS_ENTROPY, weight_and_smoothing
from minigrad.numpy_kernels.scratch import dot, filled, keep_freed_memory, row_dots


@functools.lru_cache(8)
def _row_starts(rows: int, classes: int) -> Array:
    """Return the index of each row's first element in the flattened logits."""
    return np.arange(0, rows * classes, classes)


def cross_entropy(
    xp: ArrayModule, logits: Array, target: Array, *options: Array, ignore_index: int, reduction: str
) -> ResultAndSaved | None:
    """Return the loss, and what to save for the backward pass.

    `logits` has the shape `(rows, classes)`. `target` has a label for each row, or a probability for each logit.
    `options` hold the class weights and the label smoothing, where those are given.
    """
    rows, classes = logits.shape
    label_indices = None  # where each row's label lies in the flattened logits
    counted = None  # which rows are not ignored, or None if all rows count
    per_class = None
    weight, given_smoothing = weight_and_smoothing(options) if options else (None, None)
    starts = _row_starts(rows, classes)
    ones = filled(classes, 1.0, logits.dtype)
    smoothing = 0.0 if given_smoothing is None else float(given_smoothing)
    count = float(rows)  # what a mean divides by
    if not 0 <= smoothing <= 1 or (weight is not None and not math.isfinite(weight.dot(weight))):
        return None

    if logits.size >= MANY_ELEMENTS:
        keep_freed_memory()  # so that each step need not get its large arrays from the operating system again
    # Subtracting each row's largest logit does not change the loss, and keeps `exp` from overflowing.
    shifted = np.subtract(logits, logits.take(starts + logits.argmax(1))[:, None], order="C")

    # Work out the target `t`, and `picked`, which is sum(t * shifted) for each row.
    at_label = mass = 1.0
    if target.ndim == 2:
        per_class = target * (1 - smoothing) + smoothing / classes if smoothing else target
        if weight is not None:
            per_class = per_class * weight
        mass = dot(per_class, ones)
        picked = row_dots(per_class, shifted)[:, 0]
    else:
        # As an unsigned number, a negative label is huge, so one comparison checks both ends of the range.
        unsigned = target.view("uint64")
        if unsigned[unsigned.argmax()] >= classes or 0 <= ignore_index < classes:
            counted = target != ignore_index
            target = target * counted  # an ignored row gets the label 0, and its loss is set to zero below
            count = int(np.count_nonzero(counted))
            if target.view("uint64").max() >= classes:
                return None
        target = target.astype(np.intp, copy=False)  # in a browser, indices have 32 bits and `take` refuses int64
        label_indices = starts + target
        picked = shifted.take(label_indices)
        if weight is not None:
            at_label = mass = weight.take(target)
            count = float(np.add.reduce(at_label if counted is None else at_label * counted))
            picked = picked * at_label
        if smoothing:
            at_label = at_label * (1 - smoothing)
            per_class = (ones if weight is None else weight) * (smoothing / classes)
            mass = at_label + per_class.sum()
            picked = picked * (1 - smoothing) + dot(shifted, per_class)

    exponentials = np.exp(shifted, shifted)
    totals = dot(exponentials, ones)
    # If `mass` is still a Python float, it is 1, and the multiplication can be skipped.
    losses = (np.log(totals) if type(mass) is float else np.log(totals) * mass) - picked
    if counted is not None:
        losses = losses * counted
    count = (count or 1) if reduction == "mean" else 1
    loss = np.add.reduce(losses) / count
    if not math.isfinite(loss):
        return None
    saved = exponentials, totals, label_indices, counted, count, at_label, per_class, mass
    return losses if reduction == "none" else np.asarray(loss), saved


def cross_entropy_vjp(
    needs: Sequence[bool], g: Array, out: Array, saved: tuple[Any, ...], *inputs: Array, **attrs: object
) -> GradArrays | None:
    """Return the logits' gradient, `g * (mass * softmax(z) - t)`. Decline if another input needs a gradient."""
    exponentials, totals, label_indices, counted, count, at_label, per_class, mass = saved
    row_grad = g if g.ndim else float(g) / count  # the gradient of each row's loss
    if True in needs[1:] or not math.isfinite(row_grad.sum() if g.ndim else row_grad):
        return None
    grad = exponentials * (row_grad * mass / totals)[:, None]
    if label_indices is not None:
        grad.reshape(-1)[label_indices] -= row_grad * at_label
    if per_class is not None:
        grad -= (row_grad[:, None] if g.ndim else row_grad) * per_class
    if counted is not None:
        grad[~counted] = 0
    return [grad, *[None] * (len(inputs) - 1)]


register(CROSS_ENTROPY, "numpy", cross_entropy, cross_entropy_vjp)
