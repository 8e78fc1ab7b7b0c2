"""Losses that compare two tensors element by element. `reduction` is 'mean', 'sum' or 'none'."""

from __future__ import annotations

import math
from collections.abc import Sequence

from minigrad.core import PRIMITIVES, Tensor
from minigrad.core.errors import ShapeError, warn
from minigrad.core.slots import node_of
from minigrad.nn.functional.fusing import fused
from minigrad.ops.checks import check_range
from minigrad.ops.elementwise import chain
from minigrad.ops.exponentials import logaddexp
from minigrad.ops.logic import where
from minigrad.ops.operands import TensorLike, as_tensor, promote
from minigrad.ops.views import broadcasts_to

__all__ = ["binary_cross_entropy", "binary_cross_entropy_with_logits", "gaussian_nll_loss", "huber_loss", "kl_div"]
__all__ += ["l1_loss", "mse_loss", "smooth_l1_loss"]


def reduced(losses: Tensor, reduction: str, weights: Tensor | None = None) -> Tensor:
    """With `weights`, the mean divides by their sum, and is 0 if that is."""
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction is 'mean', 'sum' or 'none', not {reduction!r}.")
    if reduction != "mean":
        return losses.sum() if reduction == "sum" else losses
    if weights is None:
        return losses.mean()
    total = weights.sum()
    return losses.sum() / where(total == 0, 1, total)


def _pair(name: str, input: TensorLike, target: TensorLike) -> Sequence[Tensor]:
    input, target = promote(input, target, floating=True)
    if input.shape != target.shape:
        raise ShapeError(
            f"{name} got a prediction of shape {input.shape} and a target of shape {target.shape}.",
            "Broadcasting them would compare the wrong pairs; reshape one to match the other.",
        )
    return input, target


def _weighted(name: str, losses: Tensor, weight: TensorLike | None) -> Tensor:
    if weight is None:
        return losses
    weight = as_tensor(weight, losses.dtype, losses.device)
    if not broadcasts_to(weight.shape, losses.shape):
        raise ShapeError(f"{name} got a weight of shape {weight.shape}, which does not broadcast to {losses.shape}.")
    return chain(weight, losses)


def _probabilities(name: str, what: str, x: Tensor, cure: str) -> Tensor:
    return check_range(x, 0, 1, lambda bad: ValueError(f"{name} needs {what} between 0 and 1, but got {bad}. {cure}"))


def mse_loss(input: TensorLike, target: TensorLike, *, reduction: str = "mean") -> Tensor:
    """The squared error between two tensors of the same shape. They never broadcast."""
    input, target = _pair("mse_loss", input, target)
    return reduced((input - target).square(), reduction)


def l1_loss(input: TensorLike, target: TensorLike, *, reduction: str = "mean") -> Tensor:
    """The absolute error."""
    input, target = _pair("l1_loss", input, target)
    return reduced(abs(input - target), reduction)


def huber_loss(input: TensorLike, target: TensorLike, reduction: str = "mean", delta: float = 1.0) -> Tensor:
    """Half the squared error up to `delta`, and a straight line beyond."""
    input, target = _pair("huber_loss", input, target)
    if isinstance(delta, (int, float)) and not delta > 0:
        raise ValueError(f"huber_loss needs a delta above 0, but got {delta}.")
    error = input - target
    return reduced(where(abs(error) < delta, error.square() / 2, delta * (abs(error) - delta / 2)), reduction)


def _not_negative(name: str, what: str, value: TensorLike, like: Tensor, cure: str = "") -> Tensor:
    return check_range(
        as_tensor(value, like.dtype, like.device),
        0,
        math.inf,
        lambda bad: ValueError(f"{name} needs a {what} of 0 or more, but got {bad}. {cure}".strip()),
    )


def smooth_l1_loss(input: TensorLike, target: TensorLike, *, reduction: str = "mean", beta: float = 1.0) -> Tensor:
    """`huber_loss` with a `delta` of `beta`, divided by `beta`. At 0 it is `l1_loss`."""
    input, target = _pair("smooth_l1_loss", input, target)
    error, width = input - target, _not_negative("smooth_l1_loss", "beta", beta, input)
    return reduced(where(abs(error) < width, error.square() / (2 * width), abs(error) - width / 2), reduction)


def gaussian_nll_loss(
    input: TensorLike,
    target: TensorLike,
    var: TensorLike,
    full: bool = False,
    eps: float = 1e-6,
    reduction: str = "mean",
) -> Tensor:
    """`(log(var) + (input - target) ** 2 / var) / 2`, and with `full` also the constant `log(2 * pi) / 2`.

    `var` is one number, or has the shape of `input`; its last axis may be missing, and any may have size 1.
    Below `eps` it counts as `eps`, and still gets a gradient.
    """
    name = "gaussian_nll_loss"
    input, target = _pair(name, input, target)
    given = _not_negative(name, "var", var, input, "Pass a raw output through softplus or exp first.")
    variance = given[..., None] if given.ndim and given.shape == input.shape[:-1] else given
    if variance.ndim not in (0, input.ndim) or not broadcasts_to(variance.shape, input.shape):
        raise ShapeError(
            f"{name} got a var of shape {given.shape} for a prediction of shape {input.shape}.",
            "Give it the same shape, with a 1 for each axis that shares a variance.",
        )
    variance = where(variance < eps, variance - variance.detach() + eps, variance)
    losses = (variance.log() + (input - target).square() / variance) / 2
    return reduced(losses + math.log(2 * math.pi) / 2 if full else losses, reduction)


def binary_cross_entropy(
    input: TensorLike, target: TensorLike, weight: TensorLike | None = None, *, reduction: str = "mean"
) -> Tensor:
    """`-(y log(p) + (1 - y) log(1 - p))` for probabilities `p`. As in PyTorch, a log is at least -100."""
    name = "binary_cross_entropy"
    p, y = _pair(name, input, target)
    p = _probabilities(name, "predictions", p, f"For raw scores, use {name}_with_logits.")
    y = _probabilities(name, "targets", y, "Use the labels 0 and 1.")
    return reduced(_weighted(name, -(y * p.log().clip(-100) + (1 - y) * (-p).log1p().clip(-100)), weight), reduction)


def _logistic_losses(x: Tensor, y: Tensor, pos_weight: TensorLike | None = None) -> Tensor:
    for_ones = _weighted("binary_cross_entropy_with_logits", chain(y, logaddexp(0, -x)), pos_weight)
    return for_ones + chain(1 - y, logaddexp(0, x))


def binary_cross_entropy_with_logits(
    input: TensorLike,
    target: TensorLike,
    weight: TensorLike | None = None,
    *,
    reduction: str = "mean",
    pos_weight: TensorLike | None = None,
) -> Tensor:
    """`binary_cross_entropy(sigmoid(input), target)`, exact for huge logits too. `pos_weight` scales the 1s' term."""
    name = "binary_cross_entropy_with_logits"
    x, y = _pair(name, input, target)
    if (node := node_of(x)) and node.primitive is PRIMITIVES["sigmoid"]:
        warn(f"{name} applies sigmoid itself, but got a sigmoid's output. Pass it the raw scores.")
    y = _probabilities(name, "targets", y, "Use the labels 0 and 1.")
    losses = fused(_logistic_losses, x, y) if pos_weight is None else _logistic_losses(x, y, pos_weight)
    return reduced(_weighted(name, losses, weight), reduction)


def kl_div(input: TensorLike, target: TensorLike, *, reduction: str = "mean", log_target: bool = False) -> Tensor:
    """`target * (log(target) - input)`, where `input` holds log-probabilities.

    `reduction="batchmean"` gives the divergence for each example; "mean" also divides by the classes.
    """
    log_q, target = _pair("kl_div", input, target)
    p, log_p = (target.exp(), target) if log_target else (target, target.log())
    losses = where(p == 0, 0, p * (log_p - log_q))
    return (
        losses.sum() / (len(losses) if losses.ndim else 1) if reduction == "batchmean" else reduced(losses, reduction)
    )
