"""Losses over classes. `reduction` is 'mean', 'sum' or 'none'."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from minigrad.autodiff.by_definition import inlined_composite
from minigrad.core import Tensor, apply, int64
from minigrad.core.errors import DTypeError, LabelError, ShapeError, warn
from minigrad.core.slots import fits, node_of
from minigrad.nn.functional.activations import SOFTMAX, log_softmax
from minigrad.nn.functional.losses import reduced
from minigrad.ops.axes import one_axis, takes_axis
from minigrad.ops.checks import check_range
from minigrad.ops.creation import arange
from minigrad.ops.data_movement import GATHER
from minigrad.ops.elementwise import chain
from minigrad.ops.operands import TensorLike, as_tensor, promote
from minigrad.ops.views import moveaxis

__all__ = ["cross_entropy", "nll_loss"]


@takes_axis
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
    """The cross-entropy between the softmax of the logits in `input`, and `target`.

    The classes lie along `axis`, which is 1 by default (0 for a single row). `target` holds either
    integer labels, in the shape of `input` without that axis, or probabilities in its full shape.
    `weight` has one factor per class.

    >>> round(F.cross_entropy(mg.zeros((4, 10)), [3, 1, 4, 1]).item(), 4)  # log(10)
    2.3026
    """
    (logits,) = promote(input, floating=True)
    if (node := node_of(logits)) and node.primitive is SOFTMAX:
        warn("cross_entropy applies softmax itself, but got a softmax's output. Pass it the raw scores.")
    if isinstance(target, np.ndarray) and target.dtype.kind in "iu":
        target = as_tensor(target, None, logits.device)
    is_last = axis in (None, 1, -1) if logits.ndim == 2 else logits.ndim > 2 and axis == -1
    if is_last and isinstance(label_smoothing, (int, float)) and _fits(target, logits):
        rows: list[Any] = [logits, target]
        if logits.ndim > 2:
            rows = [x.reshape(math.prod(logits.shape[:-1]), *x.shape[logits.ndim - 1 :]) for x in rows]
        rows += [] if weight is None else [_class_weights("cross_entropy", weight, logits, -1)]
        rows += [as_tensor(label_smoothing, logits.dtype, logits.device)] if label_smoothing != 0 else []
        if reduction in ("mean", "sum"):
            return apply(CROSS_ENTROPY, *rows, ignore_index=ignore_index, reduction=reduction)
        losses = apply(CROSS_ENTROPY, *rows, ignore_index=ignore_index, reduction="none")
        return reduced(losses.reshape(logits.shape[:-1]), reduction)
    return _class_loss(
        "cross_entropy", log_softmax, logits, target, weight, ignore_index, reduction, label_smoothing, axis
    )


def _fits(target: TensorLike, logits: Tensor) -> bool:
    """Whether it is labels or probabilities for the last axis, which need no conversion."""
    if not isinstance(target, Tensor):
        return False
    return target.shape == logits.shape[:-1] if target.dtype == int64 else fits(target, logits)


@takes_axis
def nll_loss(
    input: TensorLike,
    target: TensorLike,
    weight: TensorLike | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    axis: int | None = None,
) -> Tensor:
    """As `cross_entropy`, for an input that holds log-probabilities already."""
    (scores,) = promote(input, floating=True)
    if (node := node_of(scores)) and node.primitive is SOFTMAX:
        warn("nll_loss needs log-probabilities, but got a softmax's output. Use log_softmax.")
    return _class_loss("nll_loss", lambda x: x, scores, target, weight, ignore_index, reduction, 0.0, axis)


def _class_loss(
    name: str,
    log_probabilities: Callable[[Tensor], Tensor],
    logits: Tensor,
    target: TensorLike,
    weight: TensorLike | None,
    ignore_index: int,
    reduction: str,
    label_smoothing: float,
    axis: int | None,
) -> Tensor:
    if not isinstance(target, Tensor):
        is_soft = as_tensor(target).dtype.kind == "f"
        target = as_tensor(target, logits.dtype if is_soft else None, logits.device)
    class_axis = _class_axis(name, logits, target, axis)
    classes = logits.shape[class_axis]
    weight = None if weight is None else _class_weights(name, weight, logits, class_axis)
    smoothing = None
    if not isinstance(label_smoothing, (int, float)) or label_smoothing != 0:
        smoothing = check_range(as_tensor(label_smoothing, logits.dtype, logits.device), 0, 1, _bad_smoothing)

    if class_axis != logits.ndim - 1:
        logits = moveaxis(logits, class_axis, -1)
        target = moveaxis(target, class_axis, -1) if target.dtype.kind == "f" else target
    costs = -log_probabilities(logits)
    if weight is not None:
        costs = chain(weight, costs)  # `chain` makes 0 * inf zero: a class with no share costs nothing

    if target.dtype.kind == "f":
        shares = as_tensor(target, logits.dtype)
        if smoothing is not None:
            shares = shares * (1 - smoothing) + smoothing / classes
        return reduced(chain(shares, costs).sum(-1), reduction)

    labels = as_tensor(target, int64)
    counted = labels != ignore_index
    labels = check_range(labels * counted, 0, classes - 1, lambda label: _bad_label(name, label, classes))
    losses = _pick(costs, labels)
    if smoothing is not None:
        losses = chain(1 - smoothing, losses) + chain(smoothing, costs.mean(-1))
    counts = counted.astype(logits.dtype)
    return reduced(chain(counts, losses), reduction, counts if weight is None else counts * weight[labels])


def _class_weights(name: str, weight: TensorLike, logits: Tensor, axis: int) -> Tensor:
    weight, classes = as_tensor(weight, logits.dtype, logits.device), logits.shape[axis]
    if weight.shape != (classes,):
        raise ShapeError(f"{name} needs one weight for each of {classes} classes, not {weight.shape}.")
    return weight


def weight_and_smoothing(options: Sequence[Any]) -> tuple[Any, Any]:
    """The optional inputs of `CROSS_ENTROPY`, a vector and a number, or `None` for each that is left out."""
    by_ndim = {option.ndim: option for option in options}
    return by_ndim.get(1), by_ndim.get(0)


def _of_rows(logits: Tensor, target: Tensor, *options: Tensor, ignore_index: int, reduction: str) -> Tensor:
    weight, smoothing = weight_and_smoothing(options)
    smoothing = 0.0 if smoothing is None else smoothing
    return _class_loss("cross_entropy", log_softmax, logits, target, weight, ignore_index, reduction, smoothing, 1)


CROSS_ENTROPY = inlined_composite("cross_entropy", _of_rows)


def _pick(values: Tensor, labels: Tensor) -> Tensor:
    """From each row along the last axis, the entry at its label. The labels are already checked."""
    if labels.ndim != 1:
        return _pick(values.reshape(math.prod(labels.shape), values.shape[-1]), labels.ravel()).reshape(labels.shape)
    return apply(GATHER, values, arange(len(labels), device=labels.device), labels)


def _class_axis(name: str, logits: Tensor, target: Tensor, axis: int | None) -> int:
    shape = logits.shape
    chosen = one_axis(name, min(1, logits.ndim - 1) if axis is None else axis, logits.shape)
    without = shape[:chosen] + shape[chosen + 1 :]
    if target.dtype.kind == "f" and target.shape == without:
        raise DTypeError(f"{name} needs integer labels, but got floats.", "Use .astype('int64').")
    is_soft = target.dtype.kind == "f"
    fits_last = axis is None and logits.ndim > 2 and target.shape == (shape if is_soft else shape[:-1])
    if target.shape != (shape if is_soft else without):
        raise ShapeError(
            f"{name} got logits of shape {shape}, with the classes in axis {chosen}, and a target of shape "
            f"{target.shape}. It needs integer labels of shape {without}, or probabilities of shape {shape}.",
            "If the classes are in the last axis, pass axis=-1." * fits_last,
        )
    if fits_last:
        warn(
            f"{name} takes axis 1 of {shape} for the classes, but the last axis would fit too. "
            "Pass axis=1 or axis=-1 to say which."
        )
    return chosen


def _bad_label(name: str, label: int, classes: int) -> Exception:
    return LabelError(
        f"{name} got the label {label}, but the logits have {classes} classes, so labels run from 0 to {classes - 1}.",
        f"Count labels from 0, widen the last layer, or pass ignore_index={label}.",
    )


def _bad_smoothing(value: float) -> Exception:
    return ValueError(f"label_smoothing must be between 0 and 1, but got {value}.")
