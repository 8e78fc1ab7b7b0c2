"""Losses that compare a prediction with a target element by element.

Each function computes a loss for every element, and `reduced` then combines those losses as the `reduction` argument
asks. The helpers take the public function's `name` for their error messages.

`chain(a, b)` is `a * b`, except that it is 0 where `a` is 0, even if `b` is infinite or NaN.
"""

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

# `binary_cross_entropy` limits its logarithms to this value, as PyTorch does, so that log(0) gives a finite loss.
_LOWEST_LOG = -100


def reduced(losses: Tensor, reduction: str, weights: Tensor | None = None) -> Tensor:
    """Return the mean of `losses`, their sum, or for the reduction "none" the losses themselves.

    If `weights` is given, the mean divides by the sum of the weights instead of by the number of losses. The caller has
    already multiplied the losses by them, so weights that are all 0 give a mean of 0.
    """
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction is 'mean', 'sum' or 'none', not {reduction!r}.")
    if reduction != "mean":
        return losses.sum() if reduction == "sum" else losses
    if weights is None:
        return losses.mean()
    total = weights.sum()
    return losses.sum() / where(total == 0, 1, total)


def _checked_pair(name: str, input: TensorLike, target: TensorLike) -> Sequence[Tensor]:
    """Return the prediction and the target as floats of one dtype, after checking that their shapes are equal."""
    input, target = promote(input, target, floating=True)
    if input.shape != target.shape:
        raise ShapeError(
            f"{name} got a prediction of shape {input.shape} and a target of shape {target.shape}.",
            "Broadcasting them would compare the wrong pairs; reshape one to match the other.",
        )
    return input, target


def _weighted(name: str, losses: Tensor, weight: TensorLike | None) -> Tensor:
    """Return the losses times `weight`, which must broadcast to their shape, or may be None."""
    if weight is None:
        return losses
    weight = as_tensor(weight, losses.dtype, losses.device)
    if not broadcasts_to(weight.shape, losses.shape):
        raise ShapeError(f"{name} got a weight of shape {weight.shape}, which does not broadcast to {losses.shape}.")
    return chain(weight, losses)


def _checked_probabilities(name: str, what: str, x: Tensor, remedy: str) -> Tensor:
    """Return `x` after checking that it lies from 0 to 1. The error calls it `what`, and ends with `remedy`."""
    return check_range(x, 0, 1, lambda bad: ValueError(f"{name} needs {what} between 0 and 1, but got {bad}. {remedy}"))


def mse_loss(input: TensorLike, target: TensorLike, *, reduction: str = "mean") -> Tensor:
    r"""Return the mean squared error between the predictions and the targets.

    $$
    \ell = (x - y)^2
    $$

    Args:
        input: The predictions $x$.
        target: The true values $y$.
        reduction: `"mean"` or `"sum"` to combine the losses into one number, or `"none"` to return them all.

    Shapes:
        - Input and target: the same shape. They are never broadcast, since that would compare the wrong pairs.
        - Output: `()`, or with `reduction="none"` the shape of the input.

    Examples:
        >>> F.mse_loss([1.0, 2.0], [0.0, 5.0]).item()  # (1 + 9) / 2
        5.0
    """
    input, target = _checked_pair("mse_loss", input, target)
    return reduced((input - target).square(), reduction)


def l1_loss(input: TensorLike, target: TensorLike, *, reduction: str = "mean") -> Tensor:
    r"""Return the mean absolute error between the predictions and the targets.

    $$
    \ell = |x - y|
    $$

    Args:
        input: The predictions $x$.
        target: The true values $y$.
        reduction: `"mean"` or `"sum"` to combine the losses into one number, or `"none"` to return them all.

    Shapes:
        - Input and target: the same shape. They are never broadcast, since that would compare the wrong pairs.
        - Output: `()`, or with `reduction="none"` the shape of the input.

    Examples:
        >>> F.l1_loss([1.0, 2.0], [0.0, 5.0]).item()  # (1 + 3) / 2
        2.0
    """
    input, target = _checked_pair("l1_loss", input, target)
    return reduced(abs(input - target), reduction)


def _huber(input: Tensor, target: Tensor, delta: Tensor | float) -> Tensor:
    error = input - target
    return where(abs(error) < delta, error.square() / 2, delta * (abs(error) - delta / 2))


def huber_loss(input: TensorLike, target: TensorLike, reduction: str = "mean", delta: float = 1.0) -> Tensor:
    r"""Return a loss that is quadratic for small errors and linear for large ones, so that outliers count for less.

    $$
    \ell = \begin{cases}
    (x - y)^2 / 2 & \text{if } |x - y| < \delta \\
    \delta \, (|x - y| - \delta / 2) & \text{otherwise}
    \end{cases}
    $$

    Args:
        input: The predictions $x$.
        target: The true values $y$.
        reduction: `"mean"` or `"sum"` to combine the losses into one number, or `"none"` to return them all.
        delta: The size of error $\delta$, above 0, at which the loss becomes linear.

    Shapes:
        - Input and target: the same shape. They are never broadcast, since that would compare the wrong pairs.
        - Output: `()`, or with `reduction="none"` the shape of the input.

    Examples:
        >>> F.huber_loss([0.5, 3.0], [0.0, 0.0], reduction="none").tolist()
        [0.125, 2.5]

    References:
        Huber (1964), "Robust Estimation of a Location Parameter".
    """
    input, target = _checked_pair("huber_loss", input, target)
    if isinstance(delta, (int, float)) and not delta > 0:
        raise ValueError(f"huber_loss needs a delta above 0, but got {delta}.")
    return reduced(fused(_huber, input, target, numbers=(delta,)), reduction)


def _checked_not_negative(name: str, what: str, value: TensorLike, like: Tensor, remedy: str = "") -> Tensor:
    """Return the argument called `what` in the dtype and on the device of `like`, after checking that it is >= 0."""
    return check_range(
        as_tensor(value, like.dtype, like.device),
        0,
        math.inf,
        lambda bad: ValueError(f"{name} needs a {what} of 0 or more, but got {bad}. {remedy}".strip()),
    )


def _smooth_l1(input: Tensor, target: Tensor, width: Tensor) -> Tensor:
    error = input - target
    return where(abs(error) < width, error.square() / (2 * width), abs(error) - width / 2)


def smooth_l1_loss(input: TensorLike, target: TensorLike, *, reduction: str = "mean", beta: float = 1.0) -> Tensor:
    r"""Return the absolute error with its corner rounded off, which is `F.huber_loss` divided by its `delta`.

    $$
    \ell = \begin{cases}
    (x - y)^2 / (2 \beta) & \text{if } |x - y| < \beta \\
    |x - y| - \beta / 2 & \text{otherwise}
    \end{cases}
    $$

    Args:
        input: The predictions $x$.
        target: The true values $y$.
        reduction: `"mean"` or `"sum"` to combine the losses into one number, or `"none"` to return them all.
        beta: The size of error $\beta$ at which the loss becomes linear. With 0, the loss is `F.l1_loss`.

    Shapes:
        - Input and target: the same shape. They are never broadcast, since that would compare the wrong pairs.
        - Output: `()`, or with `reduction="none"` the shape of the input.

    Examples:
        >>> F.smooth_l1_loss([1.0, 5.0], [0.0, 0.0], beta=2.0, reduction="none").tolist()
        [0.25, 4.0]

    References:
        Girshick (2015), "Fast R-CNN".
    """
    input, target = _checked_pair("smooth_l1_loss", input, target)
    width = _checked_not_negative("smooth_l1_loss", "beta", beta, input)
    return reduced(fused(_smooth_l1, input, target, width), reduction)


def gaussian_nll_loss(
    input: TensorLike,
    target: TensorLike,
    var: TensorLike,
    full: bool = False,
    eps: float = 1e-6,
    reduction: str = "mean",
) -> Tensor:
    r"""Return the negative log-likelihood of the target under a normal distribution with a predicted mean and variance.

    $$
    \ell = \frac{1}{2} \left(\log v + \frac{(x - y)^2}{v}\right)
    $$

    Args:
        input: The predicted means $x$.
        target: The true values $y$.
        var: The predicted variances $v$, which must not be negative.
        full: Whether to add the constant $\frac{1}{2} \log 2\pi$, which completes the log-likelihood.
        eps: The least variance. A smaller variance counts as `eps`, but still gets a gradient.
        reduction: `"mean"` or `"sum"` to combine the losses into one number, or `"none"` to return them all.

    Shapes:
        - Input and target: the same shape.
        - Var: `()`, the shape of the input without its last axis, or the shape of the input with any axes of size 1.
        - Output: `()`, or with `reduction="none"` the shape of the input.

    Examples:
        >>> F.gaussian_nll_loss([3.0], [1.0], var=1.0).item()  # (0 + 4) / 2
        2.0

    References:
        Nix and Weigend (1994), "Estimating the Mean and Variance of the Target Probability Distribution".
    """
    name = "gaussian_nll_loss"
    input, target = _checked_pair(name, input, target)
    given = _checked_not_negative(name, "var", var, input, "Pass a raw output through softplus or exp first.")
    variance = given[..., None] if given.ndim and given.shape == input.shape[:-1] else given
    if variance.ndim not in (0, input.ndim) or not broadcasts_to(variance.shape, input.shape):
        raise ShapeError(
            f"{name} got a var of shape {given.shape} for a prediction of shape {input.shape}.",
            "Give it the same shape, with a 1 for each axis that shares a variance.",
        )
    # `variance - variance.detach()` is 0 with a slope of 1, so a variance that is raised to `eps` keeps its gradient.
    variance = where(variance < eps, variance - variance.detach() + eps, variance)
    losses = (variance.log() + (input - target).square() / variance) / 2
    return reduced(losses + math.log(2 * math.pi) / 2 if full else losses, reduction)


def binary_cross_entropy(
    input: TensorLike, target: TensorLike, weight: TensorLike | None = None, *, reduction: str = "mean"
) -> Tensor:
    r"""Return the cross-entropy between yes-or-no targets and predicted probabilities.

    $$
    \ell = -w \left(y \log p + (1 - y) \log(1 - p)\right)
    $$

    As in PyTorch, each logarithm is limited to -100 from below, so the loss is finite. For a net that ends in a
    sigmoid, `F.binary_cross_entropy_with_logits` is more accurate.

    Args:
        input: The predicted probabilities $p$, from 0 to 1.
        target: The targets $y$, from 0 to 1.
        weight: A factor $w$ for each element, which broadcasts to the shape of the input. The default is 1.
        reduction: `"mean"` or `"sum"` to combine the losses into one number, or `"none"` to return them all.

    Shapes:
        - Input and target: the same shape. They are never broadcast, since that would compare the wrong pairs.
        - Output: `()`, or with `reduction="none"` the shape of the input.

    Examples:
        >>> round(F.binary_cross_entropy([0.5, 0.5], [0.0, 1.0]).item(), 4)  # log(2)
        0.6931
    """
    name = "binary_cross_entropy"
    p, y = _checked_pair(name, input, target)
    p = _checked_probabilities(name, "predictions", p, f"For raw scores, use {name}_with_logits.")
    y = _checked_probabilities(name, "targets", y, "Use the labels 0 and 1.")
    losses = -(y * p.log().clip(_LOWEST_LOG) + (1 - y) * (-p).log1p().clip(_LOWEST_LOG))
    return reduced(_weighted(name, losses, weight), reduction)


def _logistic_losses(x: Tensor, y: Tensor, pos_weight: TensorLike | None = None) -> Tensor:
    """Return the binary cross-entropy of each logit in `x` against its target in `y`.

    It uses `-log(sigmoid(x)) = log(1 + exp(-x))` and `-log(1 - sigmoid(x)) = log(1 + exp(x))`. `logaddexp` computes the
    right-hand sides without overflow.
    """
    for_ones = _weighted("binary_cross_entropy_with_logits", chain(y, logaddexp(-x, 0)), pos_weight)
    return for_ones + chain(1 - y, logaddexp(x, 0))


def binary_cross_entropy_with_logits(
    input: TensorLike,
    target: TensorLike,
    weight: TensorLike | None = None,
    *,
    reduction: str = "mean",
    pos_weight: TensorLike | None = None,
) -> Tensor:
    r"""Return the binary cross-entropy of the sigmoid of the input, in a way that stays accurate for huge logits.

    $$
    \ell = w \left(k \, y \log(1 + e^{-x}) + (1 - y) \log(1 + e^{x})\right)
    $$

    Args:
        input: The logits $x$: raw scores, to which no sigmoid has been applied.
        target: The targets $y$, from 0 to 1.
        weight: A factor $w$ for each element, which broadcasts to the shape of the input. The default is 1.
        reduction: `"mean"` or `"sum"` to combine the losses into one number, or `"none"` to return them all.
        pos_weight: A factor $k$ for the positive targets' term, which can make up for their being rare. It broadcasts
            to the shape of the input, and the default is 1.

    Shapes:
        - Input and target: the same shape. They are never broadcast, since that would compare the wrong pairs.
        - Output: `()`, or with `reduction="none"` the shape of the input.

    Examples:
        >>> F.binary_cross_entropy_with_logits([1000.0, 1000.0], [1.0, 0.0], reduction="none").tolist()
        [0.0, 1000.0]
    """
    name = "binary_cross_entropy_with_logits"
    x, y = _checked_pair(name, input, target)
    node = node_of(x)
    if node and node.primitive is PRIMITIVES["sigmoid"]:
        warn(f"{name} applies sigmoid itself, but got a sigmoid's output. Pass it the raw scores.")
    y = _checked_probabilities(name, "targets", y, "Use the labels 0 and 1.")
    # `fused` runs the function as one op if the tensors are large.
    losses = fused(_logistic_losses, x, y) if pos_weight is None else _logistic_losses(x, y, pos_weight)
    return reduced(_weighted(name, losses, weight), reduction)


def kl_div(input: TensorLike, target: TensorLike, *, reduction: str = "mean", log_target: bool = False) -> Tensor:
    r"""Return the Kullback-Leibler divergence $\text{KL}(p \| q)$ between a target $p$ and a prediction $q$.

    $$
    \ell = p \, (\log p - \log q)
    $$

    This is the term of one class, and is 0 where $p = 0$. The divergence is the sum of the terms over the classes.

    Args:
        input: The predicted log-probabilities $\log q$.
        target: The target probabilities $p$.
        reduction: `"batchmean"` divides the sum of all terms by the size of axis 0, which gives the mean divergence of
            an example. `"mean"` divides by the number of classes as well. `"sum"` adds up the terms, and `"none"`
            returns them all.
        log_target: Whether `target` holds $\log p$ instead of $p$.

    Shapes:
        - Input and target: the same shape. They are never broadcast, since that would compare the wrong pairs.
        - Output: `()`, or with `reduction="none"` the shape of the input.

    Examples:
        >>> log_q = mg.tensor([[0.5, 0.5]]).log()
        >>> round(F.kl_div(log_q, [[1.0, 0.0]], reduction="batchmean").item(), 4)  # log(2)
        0.6931

    References:
        Kullback and Leibler (1951), "On Information and Sufficiency".
    """
    log_q, target = _checked_pair("kl_div", input, target)
    p, log_p = (target.exp(), target) if log_target else (target, target.log())
    losses = where(p == 0, 0, p * (log_p - log_q))
    if reduction == "batchmean":
        batch_size = len(losses) if losses.ndim else 1
        return losses.sum() / batch_size
    return reduced(losses, reduction)
