"""Losses as modules. Each class keeps its settings and calls its function in `nn.functional`.

A loss's `weight` and `pos_weight` are kept as buffers: they move to a device with the module, and are not trained.
"""

from __future__ import annotations

from minigrad.core import Tensor
from minigrad.core.recipes import recipe_of, set_recipe
from minigrad.nn import functional as F
from minigrad.nn.module import Module
from minigrad.ops.axes import advises_on_dim
from minigrad.ops.operands import TensorLike, as_tensor

__all__ = ["BCELoss", "BCEWithLogitsLoss", "CrossEntropyLoss", "GaussianNLLLoss", "HuberLoss", "KLDivLoss", "L1Loss"]
__all__ += ["CTCLoss", "MSELoss", "NLLLoss", "SmoothL1Loss"]


def _register_weights(loss: Module, name: str, weights: TensorLike | None) -> None:
    """Keep class weights as a buffer. Python numbers keep their recipe, so that they suit a float64 input too."""
    loss.register_buffer(name, weights)
    if weights is not None:
        set_recipe(getattr(loss, name), recipe_of(as_tensor(weights).detach()))


class CrossEntropyLoss(Module):
    r"""The usual loss for classification: the cross-entropy between a target and the softmax of raw scores.

    For an example with the scores (logits) $x$ and the label $y$, it is the negative log-probability of the right
    class:

    $$
    \ell = -w_y \log \frac{e^{x_y}}{\sum_j e^{x_j}}
    $$

    In general the target is a distribution $t$ over the $C$ classes, and a label stands for the distribution with
    $t_y = 1$. Label smoothing mixes $t$ with the uniform distribution:

    $$
    \ell = -\sum_c w_c \left((1 - \epsilon) \, t_c + \frac{\epsilon}{C}\right) \log \frac{e^{x_c}}{\sum_j e^{x_j}}
    $$

    With labels, the mean divides by the sum of $w_y$ over the examples that are not ignored, and it is 0 if all are
    ignored. With probabilities, it divides by the number of examples.

    Args:
        weight: A factor $w_c$ for each class, of shape `(classes,)`. By default each is 1.
        ignore_index: A label that marks examples to leave out, such as padding. Their loss is 0.
        reduction: How the losses $\ell$ are combined: `"mean"` or `"sum"` of them all, or `"none"` to keep each.
        label_smoothing: The share $\epsilon$ of the target that is spread evenly over all classes, from 0 to 1.
        axis: The axis of the input that holds the classes. By default it is 1, or 0 if the input has only one axis.

    Shapes:
        - Input: `(batch, classes, ...)` with the default `axis`, or `(classes,)` for one example.
        - Target: integer labels, in the shape of the input without the class axis; or probabilities, in the shape of
          the input.
        - Output: a scalar, or with `reduction="none"` the shape of the input without the class axis.

    Examples:
        >>> scores = mg.zeros((2, 10))  # ten classes that are equally likely, so the loss is log(10)
        >>> round(nn.CrossEntropyLoss()(scores, mg.tensor([3, 1])).item(), 4)
        2.3026

    References:
        For label smoothing: Szegedy, Vanhoucke, Ioffe, Shlens and Wojna (2016), "Rethinking the Inception Architecture
        for Computer Vision".
    """

    weight: Tensor | None

    @advises_on_dim
    def __init__(
        self,
        weight: TensorLike | None = None,
        *,
        ignore_index: int = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        axis: int | None = None,
    ) -> None:
        self.ignore_index, self.reduction = ignore_index, reduction
        self.label_smoothing, self.axis = label_smoothing, axis
        _register_weights(self, "weight", weight)

    def forward(self, input: TensorLike, target: TensorLike) -> Tensor:
        """Return the loss, combined as `reduction` says.

        Args:
            input: The raw scores $x$, with no softmax applied.
            target: The integer labels $y$, or the probabilities $t$.
        """
        return F.cross_entropy(
            input,
            target,
            weight=self.weight,
            ignore_index=self.ignore_index,
            reduction=self.reduction,
            label_smoothing=self.label_smoothing,
            axis=self.axis,
        )


class NLLLoss(Module):
    r"""The negative log-likelihood: a loss for classification whose input holds log-probabilities already.

    For an example with the log-probabilities $x$ and the label $y$:

    $$
    \ell = -w_y \, x_y
    $$

    The mean divides by the sum of $w_y$ over the examples that are not ignored, and it is 0 if all are ignored. If the
    target holds probabilities $t$, then $\ell = -\sum_c w_c t_c x_c$, and the mean divides by the number of examples.
    `nn.LogSoftmax` followed by this loss equals `nn.CrossEntropyLoss`.

    Args:
        weight: A factor $w_c$ for each class, of shape `(classes,)`. By default each is 1.
        ignore_index: A label that marks examples to leave out, such as padding. Their loss is 0.
        reduction: How the losses $\ell$ are combined: `"mean"` or `"sum"` of them all, or `"none"` to keep each.
        axis: The axis of the input that holds the classes. By default it is 1, or 0 if the input has only one axis.

    Shapes:
        - Input: `(batch, classes, ...)` with the default `axis`, or `(classes,)` for one example.
        - Target: integer labels, in the shape of the input without the class axis; or probabilities, in the shape of
          the input.
        - Output: a scalar, or with `reduction="none"` the shape of the input without the class axis.

    Examples:
        >>> log_probabilities = mg.tensor([[0.25, 0.75]]).log()
        >>> round(nn.NLLLoss()(log_probabilities, mg.tensor([0])).item(), 4)  # -log(0.25)
        1.3863
    """

    weight: Tensor | None

    @advises_on_dim
    def __init__(
        self,
        weight: TensorLike | None = None,
        *,
        ignore_index: int = -100,
        reduction: str = "mean",
        axis: int | None = None,
    ) -> None:
        self.ignore_index, self.reduction, self.axis = ignore_index, reduction, axis
        _register_weights(self, "weight", weight)

    def forward(self, input: TensorLike, target: TensorLike) -> Tensor:
        """Return the loss, combined as `reduction` says.

        Args:
            input: The log-probabilities $x$.
            target: The integer labels $y$, or the probabilities $t$.
        """
        return F.nll_loss(
            input, target, weight=self.weight, ignore_index=self.ignore_index, reduction=self.reduction, axis=self.axis
        )


class BCELoss(Module):
    r"""Binary cross-entropy: the loss for yes-or-no predictions that are given as probabilities.

    For each predicted probability $x$ and its target $y$:

    $$
    \ell = -w \left(y \log x + (1 - y) \log(1 - x)\right)
    $$

    As in PyTorch, a logarithm below -100 counts as -100, so the loss is always finite. If $x$ would come from a
    sigmoid, `nn.BCEWithLogitsLoss` on the raw scores is more accurate.

    Args:
        weight: Factors $w$ for the losses, which are broadcast to the shape of the input. By default each is 1.
        reduction: How the losses $\ell$ are combined: `"mean"` or `"sum"` of them all, or `"none"` to keep each.

    Shapes:
        - Input and target: any shape, but the same for both. They are not broadcast.
        - Output: a scalar, or the shape of the input with `reduction="none"`.

    Examples:
        >>> round(nn.BCELoss()(mg.tensor([0.5]), mg.tensor([1.0])).item(), 4)  # -log(0.5)
        0.6931
    """

    weight: Tensor | None

    def __init__(self, weight: TensorLike | None = None, *, reduction: str = "mean") -> None:
        self.reduction = reduction
        _register_weights(self, "weight", weight)

    def forward(self, input: TensorLike, target: TensorLike) -> Tensor:
        """Return the loss, combined as `reduction` says.

        Args:
            input: The predicted probabilities $x$, from 0 to 1.
            target: The targets $y$, from 0 to 1.
        """
        return F.binary_cross_entropy(input, target, weight=self.weight, reduction=self.reduction)


class BCEWithLogitsLoss(Module):
    r"""Binary cross-entropy for yes-or-no predictions that are given as raw scores (logits).

    For each score $x$ and its target $y$, with the sigmoid $\sigma(x) = 1 / (1 + e^{-x})$:

    $$
    \ell = -w \left(p \, y \log \sigma(x) + (1 - y) \log(1 - \sigma(x))\right)
    $$

    Unlike `nn.Sigmoid` followed by `nn.BCELoss`, it stays accurate for scores so large that the sigmoid rounds to 0 or
    1.

    Args:
        weight: Factors $w$ for the losses, which are broadcast to the shape of the input. By default each is 1.
        reduction: How the losses $\ell$ are combined: `"mean"` or `"sum"` of them all, or `"none"` to keep each.
        pos_weight: Factors $p$ for the term of the positive targets, which are broadcast like `weight`. A factor above
            1 makes up for positive examples being rare. By default each is 1.

    Shapes:
        - Input and target: any shape, but the same for both. They are not broadcast.
        - Output: a scalar, or the shape of the input with `reduction="none"`.

    Examples:
        >>> nn.BCEWithLogitsLoss(reduction="none")(mg.tensor([0.0, -200.0]), mg.tensor([1.0, 1.0])).round(3)
        tensor([  0.693, 200.   ])
    """

    weight: Tensor | None
    pos_weight: Tensor | None

    def __init__(
        self, weight: TensorLike | None = None, *, reduction: str = "mean", pos_weight: TensorLike | None = None
    ) -> None:
        self.reduction = reduction
        _register_weights(self, "weight", weight)
        _register_weights(self, "pos_weight", pos_weight)

    def forward(self, input: TensorLike, target: TensorLike) -> Tensor:
        """Return the loss, combined as `reduction` says.

        Args:
            input: The raw scores $x$, with no sigmoid applied.
            target: The targets $y$, from 0 to 1.
        """
        return F.binary_cross_entropy_with_logits(
            input, target, weight=self.weight, reduction=self.reduction, pos_weight=self.pos_weight
        )


class MSELoss(Module):
    r"""The mean squared error, which is the usual loss for regression.

    For each prediction $x$ and its target $y$:

    $$
    \ell = (x - y)^2
    $$

    Args:
        reduction: How the losses $\ell$ are combined: `"mean"` or `"sum"` of them all, or `"none"` to keep each.

    Shapes:
        - Input and target: any shape, but the same for both. They are not broadcast.
        - Output: a scalar, or the shape of the input with `reduction="none"`.

    Examples:
        >>> nn.MSELoss()(mg.tensor([1.0, 3.0]), mg.zeros(2)).item()  # (1 + 9) / 2
        5.0
    """

    def __init__(self, *, reduction: str = "mean") -> None:
        self.reduction = reduction

    def forward(self, input: TensorLike, target: TensorLike) -> Tensor:
        """Return the loss, combined as `reduction` says.

        Args:
            input: The predictions $x$.
            target: The true values $y$.
        """
        return F.mse_loss(input, target, reduction=self.reduction)


class L1Loss(Module):
    r"""The mean absolute error, which gives outliers less influence than `nn.MSELoss` does.

    For each prediction $x$ and its target $y$:

    $$
    \ell = |x - y|
    $$

    Args:
        reduction: How the losses $\ell$ are combined: `"mean"` or `"sum"` of them all, or `"none"` to keep each.

    Shapes:
        - Input and target: any shape, but the same for both. They are not broadcast.
        - Output: a scalar, or the shape of the input with `reduction="none"`.

    Examples:
        >>> nn.L1Loss()(mg.tensor([1.0, -3.0]), mg.zeros(2)).item()  # (1 + 3) / 2
        2.0
    """

    def __init__(self, *, reduction: str = "mean") -> None:
        self.reduction = reduction

    def forward(self, input: TensorLike, target: TensorLike) -> Tensor:
        """Return the loss, combined as `reduction` says.

        Args:
            input: The predictions $x$.
            target: The true values $y$.
        """
        return F.l1_loss(input, target, reduction=self.reduction)


class HuberLoss(Module):
    r"""A regression loss that is quadratic for small errors and linear for large ones, so outliers count less.

    For each prediction $x$ and its target $y$:

    $$
    \ell = \begin{cases}
    \frac{1}{2} (x - y)^2 & \text{if } |x - y| < \delta \\
    \delta \left(|x - y| - \frac{\delta}{2}\right) & \text{otherwise}
    \end{cases}
    $$

    Args:
        reduction: How the losses $\ell$ are combined: `"mean"` or `"sum"` of them all, or `"none"` to keep each.
        delta: The size $\delta$ of the error at which the loss becomes linear. It must be above 0.

    Shapes:
        - Input and target: any shape, but the same for both. They are not broadcast.
        - Output: a scalar, or the shape of the input with `reduction="none"`.

    Examples:
        >>> nn.HuberLoss(reduction="none", delta=2.0)(mg.tensor([1.0, 5.0]), mg.zeros(2)).tolist()
        [0.5, 8.0]

    References:
        Huber (1964), "Robust Estimation of a Location Parameter".
    """

    def __init__(self, reduction: str = "mean", delta: float = 1.0) -> None:
        self.reduction, self.delta = reduction, delta

    def forward(self, input: TensorLike, target: TensorLike) -> Tensor:
        """Return the loss, combined as `reduction` says.

        Args:
            input: The predictions $x$.
            target: The true values $y$.
        """
        return F.huber_loss(input, target, reduction=self.reduction, delta=self.delta)


class SmoothL1Loss(Module):
    r"""The absolute error, with its corner at 0 rounded off by a parabola.

    For each prediction $x$ and its target $y$:

    $$
    \ell = \begin{cases}
    \frac{(x - y)^2}{2 \beta} & \text{if } |x - y| < \beta \\
    |x - y| - \frac{\beta}{2} & \text{otherwise}
    \end{cases}
    $$

    This is `nn.HuberLoss` with $\delta = \beta$, divided by $\beta$. With $\beta = 0$ it is `nn.L1Loss`.

    Args:
        reduction: How the losses $\ell$ are combined: `"mean"` or `"sum"` of them all, or `"none"` to keep each.
        beta: The size $\beta$ of the error at which the loss becomes linear. It must be 0 or more.

    Shapes:
        - Input and target: any shape, but the same for both. They are not broadcast.
        - Output: a scalar, or the shape of the input with `reduction="none"`.

    Examples:
        >>> nn.SmoothL1Loss(reduction="none", beta=2.0)(mg.tensor([1.0, 5.0]), mg.zeros(2)).tolist()
        [0.25, 4.0]

    References:
        Girshick (2015), "Fast R-CNN".
    """

    def __init__(self, *, reduction: str = "mean", beta: float = 1.0) -> None:
        self.reduction, self.beta = reduction, beta

    def forward(self, input: TensorLike, target: TensorLike) -> Tensor:
        """Return the loss, combined as `reduction` says.

        Args:
            input: The predictions $x$.
            target: The true values $y$.
        """
        return F.smooth_l1_loss(input, target, reduction=self.reduction, beta=self.beta)


class GaussianNLLLoss(Module):
    r"""The negative log-likelihood of a normal distribution, for a model that predicts a mean and a variance.

    For each predicted mean $\mu$, predicted variance $v$ and target $y$:

    $$
    \ell = \frac{1}{2} \left(\log \max(v, \epsilon) + \frac{(\mu - y)^2}{\max(v, \epsilon)}\right)
    $$

    Args:
        full: Whether to add the constant $\frac{1}{2} \log 2 \pi$, which completes the log-likelihood and changes no
            gradient.
        eps: The smallest variance $\epsilon$. A variance below it counts as $\epsilon$, but still gets a gradient.
        reduction: How the losses $\ell$ are combined: `"mean"` or `"sum"` of them all, or `"none"` to keep each.

    Shapes:
        - Input and target: any shape, but the same for both.
        - Variance: a single number, or the shape of the input. Its last axis may be missing, and any axis may have size
          1.
        - Output: a scalar, or the shape of the input with `reduction="none"`.

    Examples:
        >>> nn.GaussianNLLLoss()(mg.tensor([3.0]), mg.tensor([1.0]), var=1.0).item()  # (log(1) + 2 ** 2) / 2
        2.0

    References:
        Nix and Weigend (1994), "Estimating the Mean and Variance of the Target Probability Distribution".
    """

    def __init__(self, *, full: bool = False, eps: float = 1e-6, reduction: str = "mean") -> None:
        self.full, self.eps, self.reduction = full, eps, reduction

    def forward(self, input: TensorLike, target: TensorLike, var: TensorLike) -> Tensor:
        r"""Return the loss, combined as `reduction` says.

        Args:
            input: The predicted means $\mu$.
            target: The observed values $y$.
            var: The predicted variances $v$, which must not be negative.
        """
        return F.gaussian_nll_loss(input, target, var, self.full, self.eps, self.reduction)


class KLDivLoss(Module):
    r"""The Kullback-Leibler divergence, which measures how far a predicted distribution is from a target one.

    The input holds log-probabilities $x = \log q$, and the target holds probabilities $p$. For each element:

    $$
    \ell = p \, (\log p - x)
    $$

    Where $p$ is 0, $\ell$ is 0. The sum of $\ell$ over the classes of one example is the divergence
    $\mathrm{KL}(p \| q)$.

    Args:
        reduction: How the losses $\ell$ are combined. `"batchmean"` divides their sum by the size of the first axis,
            which gives the mean divergence of an example. `"mean"` divides it by the number of all elements, so by the
            number of classes too. `"sum"` adds them up, and `"none"` keeps each.
        log_target: Whether the target holds $\log p$ instead of $p$.

    Shapes:
        - Input and target: any shape, but the same for both. They are not broadcast.
        - Output: a scalar, or the shape of the input with `reduction="none"`.

    Examples:
        >>> log_q, p = mg.tensor([[0.5, 0.5]]).log(), mg.tensor([[1.0, 0.0]])
        >>> round(nn.KLDivLoss(reduction="batchmean")(log_q, p).item(), 4)  # log(2)
        0.6931

    References:
        Kullback and Leibler (1951), "On Information and Sufficiency".
    """

    def __init__(self, *, reduction: str = "mean", log_target: bool = False) -> None:
        self.reduction, self.log_target = reduction, log_target

    def forward(self, input: TensorLike, target: TensorLike) -> Tensor:
        """Return the loss, combined as `reduction` says.

        Args:
            input: The predicted log-probabilities $x$.
            target: The target probabilities $p$, or their logarithms with `log_target`.
        """
        return F.kl_div(input, target, reduction=self.reduction, log_target=self.log_target)


class CTCLoss(Module):
    r"""Connectionist temporal classification: the loss for a sequence of labels whose timing is not known.

    It suits speech and handwriting. The input $x$ has a log-probability for each time step $t$ and each class, of which
    one is the *blank*. An alignment $a$ picks a class for each time step:

    $$
    \ell = -\log \sum_{a} \prod_t e^{x_{t, a_t}}
    $$

    The sum is over the alignments that give the target when their repeats are merged and then their blanks are dropped.
    If the input is too short for any alignment, the loss is infinite and its gradient is 0.

    Args:
        blank: The class that stands for no label.
        reduction: `"sum"`, `"none"` to keep each loss, or `"mean"`, which first divides each by its target's length.
        zero_infinity: Whether an infinite loss counts as 0.

    Shapes:
        - Log-probabilities: `(steps, batch, classes)`, or `(steps, classes)` for one example.
        - Targets: `(batch, longest target)` or `(sum of the target lengths,)`, or `(labels,)` for one example.
        - Lengths: `(batch,)`, or `()` for one example.
        - Output: a scalar, or `(batch,)` with `reduction="none"`.

    Examples:
        Two labels in two steps have a single alignment, whose probability here is 1/9.

        >>> log_probs = F.log_softmax(mg.zeros((2, 1, 3)))
        >>> loss = nn.CTCLoss(reduction="sum")(log_probs, [[1, 2]], input_lengths=[2], target_lengths=[2])
        >>> round(loss.exp().item(), 4)
        9.0

    References:
        Graves, Fernández, Gomez and Schmidhuber (2006), "Connectionist Temporal Classification: Labelling Unsegmented
        Sequence Data with Recurrent Neural Networks".
    """

    def __init__(self, blank: int = 0, reduction: str = "mean", zero_infinity: bool = False) -> None:
        self.blank, self.reduction, self.zero_infinity = blank, reduction, zero_infinity

    def forward(
        self, log_probs: TensorLike, targets: TensorLike, input_lengths: TensorLike, target_lengths: TensorLike
    ) -> Tensor:
        """Return the loss, combined as `reduction` says.

        Args:
            log_probs: The log-probabilities $x$, as `F.log_softmax` gives them.
            targets: The integer labels, none of which may be the blank, as padded rows or joined in one vector.
            input_lengths: The number of real time steps in each input.
            target_lengths: The number of labels in each target.
        """
        return F.ctc_loss(
            log_probs, targets, input_lengths, target_lengths, self.blank, self.reduction, self.zero_infinity
        )
