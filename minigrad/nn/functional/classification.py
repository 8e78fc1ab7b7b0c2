"""Losses for classification: `cross_entropy` and `nll_loss`.

`_class_loss` holds the maths of both. A target is either integer *labels*, one for each example, or a probability for
each class. In the common case, where the classes are in the last axis, `cross_entropy` wraps that maths in the single
op `CROSS_ENTROPY`, for which there are fast kernels.

`chain(a, b)` is `a * b`, except that it is 0 where `a` is 0, even if `b` is infinite or NaN.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from minigrad.autodiff.by_definition import inlined_composite
from minigrad.core import Tensor, apply, int64
from minigrad.core.errors import DTypeError, LabelError, ShapeError, warn
from minigrad.core.slots import node_of, same_shape_dtype_device
from minigrad.nn.functional.activations import SOFTMAX, log_softmax
from minigrad.nn.functional.losses import reduced
from minigrad.ops.axes import advises_on_dim, one_axis
from minigrad.ops.checks import check_range
from minigrad.ops.creation import arange
from minigrad.ops.data_movement import GATHER
from minigrad.ops.elementwise import chain
from minigrad.ops.operands import TensorLike, as_tensor, promote
from minigrad.ops.views import broadcast_to, moveaxis

__all__ = ["cross_entropy", "nll_loss"]


@advises_on_dim
def cross_entropy(
    input: TensorLike,
    target: TensorLike,
    weight: TensorLike | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    axis: int | None = None,
) -> Tensor:
    r"""Return the cross-entropy between the target and the softmax of the logits.

    For one example with $C$ classes, let $p = \text{softmax}(x)$, and let $t_c$ be the target's probability of class
    $c$. A label $y$ stands for $t_y = 1$, with 0 for the other classes. The example's loss is

    $$
    \ell = -\sum_c w_c \left((1 - \epsilon) \, t_c + \frac{\epsilon}{C}\right) \log p_c
    $$

    With a label and the default arguments, this is $-\log p_y$.

    For labels, the mean divides the total loss by the sum of $w_y$ over the examples that are not ignored, and is 0 if
    all are ignored. For probabilities, it divides by the number of examples.

    Args:
        input: The logits $x$: raw scores, to which no softmax has been applied.
        target: Integer labels from 0 to $C - 1$, or the probabilities $t$.
        weight: A factor $w_c$ for each class. The default is 1.
        ignore_index: A label whose examples have a loss of 0 and do not count in the mean, such as that of padding.
        reduction: `"mean"` or `"sum"` to combine the losses into one number, or `"none"` to return them all.
        label_smoothing: The fraction $\epsilon$ of the target that is spread evenly over all classes.
        axis: The axis of the classes. The default is 1, or 0 for a single example.

    Shapes:
        - Input: `(classes,)`, `(batch, classes)` or `(batch, classes, ...)`, unless `axis` says otherwise.
        - Target: for labels, the shape of the input without the class axis. For probabilities, its full shape.
        - Output: `()`, or with `reduction="none"` the shape of the input without the class axis.

    Examples:
        >>> round(F.cross_entropy(mg.zeros((4, 10)), [3, 1, 4, 1]).item(), 4)  # log(10)
        2.3026

    References:
        For label smoothing: Szegedy et al. (2016), "Rethinking the Inception Architecture for Computer Vision".
    """
    (logits,) = promote(input, floating=True)
    node = node_of(logits)
    if node and node.primitive is SOFTMAX:
        warn("cross_entropy applies softmax itself, but got a softmax's output. Pass it the raw scores.")
    if isinstance(target, np.ndarray) and target.dtype.kind in "iu":
        target = as_tensor(target, None, logits.device)
    if logits.ndim == 2:
        classes_are_last = axis in (None, 1, -1)
    else:
        classes_are_last = logits.ndim > 2 and axis == -1
    if classes_are_last and isinstance(label_smoothing, (int, float)) and _is_ready_target(target, logits):
        # This is the common case, which runs as one op on a matrix with a row for each example.
        operands: list[Any] = [logits, target]
        if logits.ndim > 2:
            operands = [x.reshape(math.prod(logits.shape[:-1]), *x.shape[logits.ndim - 1 :]) for x in operands]
        if weight is not None:
            operands.append(_class_weights("cross_entropy", weight, logits, -1))
        if label_smoothing != 0:
            operands.append(as_tensor(label_smoothing, logits.dtype, logits.device))
        if reduction in ("mean", "sum"):
            return apply(CROSS_ENTROPY, *operands, ignore_index=ignore_index, reduction=reduction)
        losses = apply(CROSS_ENTROPY, *operands, ignore_index=ignore_index, reduction="none")
        return reduced(losses.reshape(logits.shape[:-1]), reduction)
    return _class_loss(
        "cross_entropy", log_softmax, logits, target, weight, ignore_index, reduction, label_smoothing, axis
    )


def _is_ready_target(target: TensorLike, logits: Tensor) -> bool:
    """Return whether `target` is a tensor of labels or probabilities for the last axis, and needs no conversion."""
    if not isinstance(target, Tensor):
        return False
    # `same_shape_dtype_device` compares the shapes, the dtypes and the devices.
    return target.shape == logits.shape[:-1] if target.dtype == int64 else same_shape_dtype_device(target, logits)


@advises_on_dim
def nll_loss(
    input: TensorLike,
    target: TensorLike,
    weight: TensorLike | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    axis: int | None = None,
) -> Tensor:
    r"""Return the negative log-likelihood of the target, given log-probabilities such as those of `F.log_softmax`.

    For one example with the label $y$, the loss is

    $$
    \ell = -w_y \, x_y
    $$

    For a target of probabilities $t$, it is $-\sum_c w_c t_c x_c$. The mean is taken as in `F.cross_entropy`.

    Args:
        input: The log-probabilities $x$ of the classes.
        target: Integer labels that count from 0, or the probabilities $t$.
        weight: A factor $w_c$ for each class. The default is 1.
        ignore_index: A label whose examples have a loss of 0 and do not count in the mean.
        reduction: `"mean"` or `"sum"` to combine the losses into one number, or `"none"` to return them all.
        axis: The axis of the classes. The default is 1, or 0 for a single example.

    Shapes:
        - Input: `(classes,)`, `(batch, classes)` or `(batch, classes, ...)`, unless `axis` says otherwise.
        - Target: for labels, the shape of the input without the class axis. For probabilities, its full shape.
        - Output: `()`, or with `reduction="none"` the shape of the input without the class axis.

    Examples:
        >>> F.nll_loss(mg.tensor([[-1.0, -2.0], [-3.0, -4.0]]), [0, 1]).item()  # (1 + 4) / 2
        2.5
    """
    (scores,) = promote(input, floating=True)
    node = node_of(scores)
    if node and node.primitive is SOFTMAX:
        warn("nll_loss needs log-probabilities, but got a softmax's output. Use log_softmax.")
    return _class_loss("nll_loss", lambda x, axis: x, scores, target, weight, ignore_index, reduction, 0.0, axis)


def _class_loss(
    name: str,
    log_probabilities: Callable[[Tensor, int], Tensor],
    logits: Tensor,
    target: TensorLike,
    weight: TensorLike | None,
    ignore_index: int,
    reduction: str,
    label_smoothing: float,
    axis: int | None,
) -> Tensor:
    """Compute `cross_entropy` or `nll_loss` in simple ops.

    `name` is the public function's name, for error messages. `log_probabilities` turns `logits` into log-probabilities
    along the last axis. The other arguments are those of `cross_entropy`.
    """
    if not isinstance(target, Tensor):
        holds_probabilities = as_tensor(target).dtype.kind == "f"
        target = as_tensor(target, logits.dtype if holds_probabilities else None, logits.device)
    class_axis = _class_axis(name, logits, target, axis)
    classes = logits.shape[class_axis]
    weight = None if weight is None else _class_weights(name, weight, logits, class_axis)
    smoothing = None
    if not isinstance(label_smoothing, (int, float)) or label_smoothing != 0:
        smoothing = check_range(as_tensor(label_smoothing, logits.dtype, logits.device), 0, 1, _bad_smoothing)

    scores = log_probabilities(logits, class_axis)
    if class_axis != logits.ndim - 1:
        scores = moveaxis(scores, class_axis, -1)
        target = moveaxis(target, class_axis, -1) if target.dtype.kind == "f" else target
    # The score of a class is minus the loss that the example would have if that class were its label.
    if weight is not None:
        # With `chain`, a class of weight 0 costs nothing, even if its log-probability is -inf.
        scores = chain(weight, scores)
    if target.dtype.kind == "f":
        probabilities = as_tensor(target, logits.dtype)
        if smoothing is not None:
            probabilities = probabilities * (1 - smoothing) + smoothing / classes
        return reduced(0 - chain(probabilities, scores).sum(-1), reduction)

    labels = as_tensor(target, int64)
    counted = labels != ignore_index
    # An ignored label becomes 0, which is a valid index. Its loss is multiplied by 0 at the end.
    labels = check_range(labels * counted, 0, classes - 1, lambda label: _bad_label(name, label, classes))
    losses = -_pick(scores, labels)
    if smoothing is not None:
        losses = chain(1 - smoothing, losses) + chain(smoothing, -scores.mean(-1))
    counts = counted.astype(logits.dtype)
    return reduced(chain(counts, losses), reduction, counts if weight is None else counts * weight[labels])


def _class_weights(name: str, weight: TensorLike, logits: Tensor, axis: int) -> Tensor:
    """Return `weight` as a tensor like `logits`, after checking that it has one value for each class in `axis`."""
    weight, classes = as_tensor(weight, logits.dtype, logits.device), logits.shape[axis]
    if weight.shape != (classes,):
        raise ShapeError(f"{name} needs one weight for each of {classes} classes, not {weight.shape}.")
    return weight


def weight_and_smoothing(options: Sequence[Any]) -> tuple[Any, Any]:
    """Return the class weights and the label smoothing from the optional inputs of `CROSS_ENTROPY`.

    The weights are a vector and the smoothing is a scalar, so the number of axes tells them apart. Either is None if it
    was left out. Kernels call this with arrays, and the op's definition calls it with tensors.
    """
    by_ndim = {option.ndim: option for option in options}
    return by_ndim.get(1), by_ndim.get(0)


def _cross_entropy_of_rows(
    logits: Tensor, target: Tensor, *options: Tensor, ignore_index: int, reduction: str
) -> Tensor:
    """Define the op `CROSS_ENTROPY`, whose logits have the shape `(examples, classes)`."""
    weight, smoothing = weight_and_smoothing(options)
    smoothing = 0.0 if smoothing is None else smoothing
    return _class_loss("cross_entropy", log_softmax, logits, target, weight, ignore_index, reduction, smoothing, 1)


CROSS_ENTROPY = inlined_composite("cross_entropy", _cross_entropy_of_rows)


def _pick(values: Tensor, labels: Tensor) -> Tensor:
    """Return, from each row along the last axis, the entry at that row's label. The caller has checked the labels."""
    if not labels.ndim:
        return apply(GATHER, values, labels)
    # Every other axis is indexed by 0, 1, 2, ..., so that each label stays in its own row.
    rows = [arange(size, device=labels.device) for size in labels.shape]
    if labels.ndim > 1:
        rows = [broadcast_to(row.reshape(-1, *[1] * later), labels.shape) for later, row in enumerate(rows[::-1])][::-1]
    return apply(GATHER, values, *rows, labels)


def _class_axis(name: str, logits: Tensor, target: Tensor, axis: int | None) -> int:
    """Return the axis of the classes, after checking the target's shape. Warn if the default axis may be a mistake."""
    shape = logits.shape
    class_axis = one_axis(name, min(1, logits.ndim - 1) if axis is None else axis, logits.shape)
    label_shape = shape[:class_axis] + shape[class_axis + 1 :]
    if target.dtype.kind == "f" and target.shape == label_shape:
        raise DTypeError(f"{name} needs integer labels, but got floats.", "Use .astype('int64').")
    holds_probabilities = target.dtype.kind == "f"
    fits_last = axis is None and logits.ndim > 2 and target.shape == (shape if holds_probabilities else shape[:-1])
    if target.shape != (shape if holds_probabilities else label_shape):
        remedy = "If the classes are in the last axis, pass axis=-1." if fits_last else ""
        raise ShapeError(
            f"{name} got logits of shape {shape}, with the classes in axis {class_axis}, and a target of shape "
            f"{target.shape}. It needs integer labels of shape {label_shape}, or probabilities of shape {shape}.",
            remedy,
        )
    if fits_last:
        warn(
            f"{name} takes axis 1 of {shape} for the classes, but the last axis would fit too. "
            "Pass axis=1 or axis=-1 to say which."
        )
    return class_axis


def _bad_label(name: str, label: int, classes: int) -> Exception:
    return LabelError(
        f"{name} got the label {label}, but the logits have {classes} classes, so labels run from 0 to {classes - 1}.",
        f"Count labels from 0, widen the last layer, or pass ignore_index={label}.",
    )


def _bad_smoothing(value: float) -> Exception:
    return ValueError(f"label_smoothing must be between 0 and 1, but got {value}.")
