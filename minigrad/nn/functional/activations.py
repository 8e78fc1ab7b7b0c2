"""Activation functions: softmax and its relatives, and the element-wise non-linearities.

Softmax, log-softmax and GELU are *composites*: single ops that are defined in terms of simpler ops. Each has a
hand-written derivative rule, its vjp (vector-Jacobian product), which takes the gradient `g` of the result `out` and
returns the gradient of the input `x`. The vjps of softmax and log-softmax stay correct where scores are *masked*, that
is, set to -inf.

Two helpers appear throughout. `chain(a, b)` is `a * b`, except that it is 0 where `a` is 0, even if `b` is infinite or
NaN. `fused(function, x)` is `function(x)`, run as a single op if `x` is large.
"""

from __future__ import annotations

import math

import numpy as np

from minigrad import random
from minigrad.core import Primitive, Tensor, apply, float64, per_input
from minigrad.core.errors import ShapeError
from minigrad.nn.functional.fusing import fused
from minigrad.ops import families
from minigrad.ops.axes import advises_on_dim, one_axis
from minigrad.ops.checks import check_range
from minigrad.ops.composites import composite
from minigrad.ops.elementwise import chain
from minigrad.ops.exponentials import logaddexp
from minigrad.ops.joining import split
from minigrad.ops.logic import where
from minigrad.ops.operands import TensorLike, as_tensor, promote
from minigrad.ops.piecewise import maximum
from minigrad.ops.special import erf

__all__ = ["elu", "gelu", "glu", "gumbel_softmax", "hardswish", "leaky_relu", "log_softmax", "logsigmoid", "prelu"]
__all__ += ["relu6", "selu", "silu", "softmax", "softplus"]

# The tanh approximation of GELU takes the tanh of u = GELU_LINEAR * x + GELU_CUBIC * x**3.
GELU_LINEAR = math.sqrt(2 / math.pi)
GELU_CUBIC = 0.044715 * GELU_LINEAR
# With these constants, SELU maps a standard normal input to an output with mean 0 and variance 1.
SELU_ALPHA, SELU_SCALE = 1.6732632423543772, 1.0507009873554805


def _softmax_terms(x: Tensor, axis: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return `x` minus its maximum along `axis`, the exponentials of those differences, and their sum.

    Softmax is unchanged when a constant is subtracted from a row, and subtracting the maximum keeps `exp` from
    overflowing. The two calls of `maximum` matter only in a row that is all -inf. There they prevent `inf - inf` and
    `0 / 0`, so the row's probabilities come out as 0.
    """
    shifted = x - maximum(x.max(axis, keepdims=True), np.finfo(x.dtype).min)
    weights = shifted.exp()
    return shifted, weights, maximum(weights.sum(axis, keepdims=True), 1)


def _softmax(x: Tensor, axis: int) -> Tensor:
    _, weights, total = _softmax_terms(x, axis)
    return weights / total


def _log_softmax(x: Tensor, axis: int) -> Tensor:
    shifted, _, total = _softmax_terms(x, axis)
    return shifted - total.log()


def _softmax_vjp(g: Tensor, out: Tensor, x: Tensor, axis: int) -> Tensor:
    """Return the gradient of softmax's input, which is `y * g - y * sum(y * g)` for the output `y`."""
    # With `chain`, a class of probability 0 contributes nothing, even if its gradient is infinite or NaN.
    weighted = chain(out, g)
    return weighted - chain(weighted.sum(axis, keepdims=True), out)


def _log_softmax_vjp(g: Tensor, out: Tensor, x: Tensor, axis: int) -> Tensor:
    """Return the gradient of log-softmax's input: `g - softmax(x) * sum(g)`, or 0 in a row that is all -inf."""
    has_possible_class = out.max(axis, keepdims=True) != -np.inf
    return chain(has_possible_class, g) - chain(g.sum(axis, keepdims=True), out.exp())


SOFTMAX = composite("softmax", _softmax, per_input(_softmax_vjp), reads_inputs=False, axes=("axis",))
LOG_SOFTMAX = composite("log_softmax", _log_softmax, per_input(_log_softmax_vjp), reads_inputs=False, axes=("axis",))


def _apply_along_axis(primitive: Primitive, input: TensorLike, axis: int) -> Tensor:
    """Apply `SOFTMAX` or `LOG_SOFTMAX` along `axis`. An empty axis has no maximum, so such an input is just copied."""
    (x,) = promote(input, floating=True)
    axis = one_axis(primitive.name, axis, x.shape)
    return apply(primitive, x, axis=axis) if x.shape[axis] else x.copy()


@advises_on_dim
def softmax(input: TensorLike, axis: int = -1) -> Tensor:
    r"""Turn scores into probabilities that sum to 1 along an axis.

    $$
    y_i = \frac{\exp(x_i)}{\sum_j \exp(x_j)}
    $$

    A score of `-inf` gets the probability 0. A row whose scores are all `-inf` gives zeros, not NaN.

    Args:
        input: The scores $x$.
        axis: The axis that $i$ and $j$ run along.

    Shapes:
        - Input: any shape with at least one axis.
        - Output: the shape of the input.

    Examples:
        >>> F.softmax(mg.tensor([0.0, 0.0, -float("inf")]))
        tensor([0.5, 0.5, 0. ])
    """
    return _apply_along_axis(SOFTMAX, input, axis)


@advises_on_dim
def log_softmax(input: TensorLike, axis: int = -1) -> Tensor:
    r"""Return the logarithm of `F.softmax`, which stays accurate where the probabilities would underflow to 0.

    $$
    y_i = x_i - \log \sum_j \exp(x_j)
    $$

    Args:
        input: The scores $x$.
        axis: The axis that $i$ and $j$ run along.

    Shapes:
        - Input: any shape with at least one axis.
        - Output: the shape of the input.

    Examples:
        >>> F.log_softmax(mg.tensor([0.0, -1000.0])).tolist()
        [0.0, -1000.0]
    """
    return _apply_along_axis(LOG_SOFTMAX, input, axis)


@advises_on_dim
def gumbel_softmax(logits: TensorLike, tau: TensorLike = 1.0, hard: bool = False, *, axis: int = -1) -> Tensor:
    r"""Draw a class at random, as a nearly one-hot vector that is differentiable with respect to the logits.

    $$
    y = \text{softmax}\left(\frac{x + G}{\tau}\right), \quad G_i = -\log(-\log U_i)
    $$

    The $U_i$ are uniform on $[0, 1)$, which makes $G$ Gumbel noise. The position of the largest $x_i + G_i$ is an exact
    draw from $\text{softmax}(x)$, and the softmax above is a smooth version of taking that position.

    Args:
        logits: The unnormalised log-probabilities $x$ of the classes.
        tau: The temperature $\tau$, above 0. The lower it is, the nearer the result is to one-hot.
        hard: Whether to return an exactly one-hot vector. Its gradient is still that of $y$.
        axis: The axis of the classes.

    Shapes:
        - Input: any shape with at least one axis.
        - Output: the shape of the input.

    Examples:
        >>> F.gumbel_softmax(mg.tensor([0.0, 100.0, 0.0]), hard=True)
        tensor([0., 1., 0.])

    References:
        Jang, Gu and Poole (2017), "Categorical Reparameterization with Gumbel-Softmax".
    """
    (x,) = promote(logits, floating=True)
    axis = one_axis("gumbel_softmax", axis, x.shape)
    temperature = check_range(
        as_tensor(tau, x.dtype, x.device),
        float(np.finfo(x.dtype).tiny),
        math.inf,
        lambda bad: ValueError(f"gumbel_softmax needs a tau above 0, but got {bad}."),
    )
    exponential_noise = -random.uniform(x.shape, dtype=float64, device=x.device).log()
    scores = x - exponential_noise.log().astype(x.dtype)
    soft = softmax(scores / temperature, axis)
    if not hard or not x.size:
        return soft
    classes = np.arange(x.shape[axis]).reshape(-1, *[1] * (x.ndim - 1 - axis))
    one_hot = (scores.argmax(axis, keepdims=True) == classes).astype(x.dtype)
    # The second term is 0, but has the gradient of `soft`. This is known as the straight-through estimator.
    return one_hot + (soft - soft.detach())


def _gelu_gate(x: Tensor) -> Tensor:
    """Return the factor `(1 + tanh(u)) / 2` of the approximate GELU, computed as the equal `sigmoid(2 * u)`."""
    return (x * (2 * GELU_LINEAR + 2 * GELU_CUBIC * x * x)).sigmoid()


def _tanh_gelu_vjp(g: Tensor, out: Tensor, x: Tensor) -> Tensor:
    """Differentiate `x * gate` by the product rule. The slope of the gate is `gate * (1 - gate) * 2 * du/dx`."""
    gate = _gelu_gate(x)
    return chain(g, gate + chain(gate * (1 - gate), x * (2 * GELU_LINEAR + 6 * GELU_CUBIC * (x * x))))


def _normal_cdf(x: Tensor) -> Tensor:
    """Return the probability that a standard normal variable is below `x`."""
    return 0.5 + 0.5 * erf(x * math.sqrt(0.5))


def _exact_gelu_vjp(g: Tensor, out: Tensor, x: Tensor) -> Tensor:
    """Differentiate `x * cdf(x)` by the product rule, which gives `cdf(x) + x * density(x)`."""
    return chain(g, _normal_cdf(x) + chain((-0.5 * (x * x)).exp(), x / math.sqrt(math.tau)))


# Because GELU has its own vjp, a compiled training step keeps two arrays for the backward pass instead of five.
TANH_GELU = composite(
    "tanh_gelu", lambda x: chain(_gelu_gate(x), x), per_input(_tanh_gelu_vjp), batch=families.broadcasting
)
GELU = composite("gelu", lambda x: chain(_normal_cdf(x), x), per_input(_exact_gelu_vjp), batch=families.broadcasting)


def gelu(input: TensorLike, approximate: str = "none") -> Tensor:
    r"""Apply the Gaussian error linear unit, a smooth relative of `F.relu`.

    $$
    y = x \, \Phi(x)
    $$

    Here $\Phi$ is the cumulative distribution function of the standard normal distribution. GPT-2 approximates it by

    $$
    \Phi(x) \approx \frac{1}{2} \left(1 + \tanh\left(\sqrt{2 / \pi} \, (x + 0.044715 x^3)\right)\right)
    $$

    Args:
        input: The values $x$.
        approximate: `"none"` for the exact $\Phi$, or `"tanh"` for the approximation.

    Shapes:
        - Input: any shape.
        - Output: the shape of the input.

    Examples:
        >>> round(F.gelu(1.0).item(), 4)
        0.8413

    References:
        Hendrycks and Gimpel (2016), "Gaussian Error Linear Units (GELUs)".
    """
    if approximate not in ("none", "tanh"):
        raise ValueError(f"gelu's approximate is 'none' or 'tanh', not {approximate!r}.")
    (x,) = promote(input, floating=True)
    return apply(GELU if approximate == "none" else TANH_GELU, x)


def _silu(x: Tensor) -> Tensor:
    return chain(x.sigmoid(), x)


def silu(input: TensorLike) -> Tensor:
    r"""Apply the sigmoid linear unit, which is also called swish.

    $$
    y = x \, \text{sigmoid}(x) = \frac{x}{1 + e^{-x}}
    $$

    Args:
        input: The values $x$.

    Shapes:
        - Input: any shape.
        - Output: the shape of the input.

    Examples:
        >>> F.silu(mg.tensor([0.0, 50.0])).tolist()
        [0.0, 50.0]

    References:
        Elfwing, Uchibe and Doya (2018), "Sigmoid-Weighted Linear Units for Neural Network Function Approximation in
            Reinforcement Learning".
    """
    (x,) = promote(input, floating=True)
    return fused(_silu, x)


def _leaky_relu(x: Tensor, negative_slope: Tensor | float) -> Tensor:
    return where(x > 0, x, chain(negative_slope, x))


def leaky_relu(input: TensorLike, negative_slope: float = 0.01) -> Tensor:
    r"""Apply a ReLU that has a small slope for negative inputs, so that they still get a gradient.

    $$
    y = \begin{cases} x & \text{if } x > 0 \\ a x & \text{otherwise} \end{cases}
    $$

    Args:
        input: The values $x$.
        negative_slope: The slope $a$.

    Shapes:
        - Input: any shape.
        - Output: the shape of the input.

    Examples:
        >>> F.leaky_relu(mg.tensor([-2.0, 3.0]), 0.25).tolist()
        [-0.5, 3.0]

    References:
        Maas, Hannun and Ng (2013), "Rectifier Nonlinearities Improve Neural Network Acoustic Models".
    """
    (x,) = promote(input, floating=True)
    if type(negative_slope) in (int, float) and negative_slope == 0:
        # This is `relu`, whose zero slope should cancel an infinite gradient, as in sqrt(relu(x)) for a negative x. The
        # backward pass allows that only if it sees the individual ops, so they are not fused.
        return _leaky_relu(x, negative_slope)
    return fused(_leaky_relu, x, numbers=(negative_slope,))


def _elu(x: Tensor, alpha: float) -> Tensor:
    return where(x > 0, x, alpha * x.expm1())


def elu(input: TensorLike, alpha: float = 1.0) -> Tensor:
    r"""Apply the exponential linear unit, which levels off smoothly for negative inputs.

    $$
    y = \begin{cases} x & \text{if } x > 0 \\ \alpha (e^x - 1) & \text{otherwise} \end{cases}
    $$

    Args:
        input: The values $x$.
        alpha: The scale $\alpha$. Very negative inputs give $-\alpha$.

    Shapes:
        - Input: any shape.
        - Output: the shape of the input.

    Examples:
        >>> F.elu(mg.tensor([-100.0, 3.0])).tolist()
        [-1.0, 3.0]

    References:
        Clevert, Unterthiner and Hochreiter (2016), "Fast and Accurate Deep Network Learning by Exponential Linear Units
            (ELUs)".
    """
    (x,) = promote(input, floating=True)
    return fused(_elu, x, numbers=(alpha,))


def _softplus(x: Tensor, beta: float, threshold: float) -> Tensor:
    return where(beta * x > threshold, x, logaddexp(beta * x, 0) / beta)


def softplus(input: TensorLike, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    r"""Apply a smooth version of `F.relu`, which is often used to make a net's output positive.

    $$
    y = \frac{1}{\beta} \log\left(1 + e^{\beta x}\right)
    $$

    Args:
        input: The values $x$.
        beta: The sharpness $\beta$. The larger it is, the nearer the function is to a ReLU.
        threshold: Where $\beta x$ is above this value, the result is $x$ itself.

    Shapes:
        - Input: any shape.
        - Output: the shape of the input.

    Examples:
        >>> round(F.softplus(0.0).item(), 4)  # log(2)
        0.6931
    """
    (x,) = promote(input, floating=True)
    return fused(_softplus, x, numbers=(beta, threshold))


def _selu(x: Tensor) -> Tensor:
    return SELU_SCALE * _elu(x, SELU_ALPHA)


def selu(input: TensorLike) -> Tensor:
    r"""Apply an `F.elu` that is scaled so that activations keep a mean of 0 and a variance of 1 from layer to layer.

    $$
    y = \lambda \begin{cases} x & \text{if } x > 0 \\ \alpha (e^x - 1) & \text{otherwise} \end{cases}
    $$

    The constants are $\lambda \approx 1.0507$ and $\alpha \approx 1.6733$.

    Args:
        input: The values $x$.

    Shapes:
        - Input: any shape.
        - Output: the shape of the input.

    Examples:
        >>> round(F.selu(1.0).item(), 4)
        1.0507

    References:
        Klambauer, Unterthiner, Mayr and Hochreiter (2017), "Self-Normalizing Neural Networks".
    """
    (x,) = promote(input, floating=True)
    return fused(_selu, x)


def prelu(input: TensorLike, weight: TensorLike) -> Tensor:
    r"""Apply a leaky ReLU whose slope for negative inputs is a tensor, which can be learned.

    $$
    y = \begin{cases} x & \text{if } x > 0 \\ a x & \text{otherwise} \end{cases}
    $$

    Args:
        input: The values $x$.
        weight: The slope $a$: a single value, or one for each channel in axis 1 of the input.

    Shapes:
        - Input: any shape for a single slope, and otherwise `(batch, channels, ...)`.
        - Weight: `()`, `(1,)` or `(channels,)`.
        - Output: the shape of the input.

    Examples:
        >>> F.prelu(mg.tensor([[-4.0, -4.0]]), [0.25, 0.5]).tolist()
        [[-1.0, -2.0]]

    References:
        He, Zhang, Ren and Sun (2015), "Delving Deep into Rectifiers: Surpassing Human-Level Performance on ImageNet
            Classification".
    """
    (slopes,) = promote(weight, floating=True)
    x = as_tensor(input, slopes.dtype, slopes.device)
    if slopes.shape not in ((), (1,), x.shape[1:2]):
        raise ShapeError(
            f"prelu has slopes of shape {slopes.shape} for an input of shape {x.shape}.",
            "Give it one slope, or one for each channel in axis 1.",
        )
    per_channel_shape = () if slopes.size == 1 else (slopes.size, *[1] * (x.ndim - 2))
    return fused(_leaky_relu, x, slopes.reshape(per_channel_shape))


def _relu6(x: Tensor) -> Tensor:
    return where(x >= 6, 6, x.relu())


def relu6(input: TensorLike) -> Tensor:
    r"""Apply a ReLU that is capped at 6. The gradient is 0 at both corners, $x = 0$ and $x = 6$.

    $$
    y = \min(\max(x, 0), 6)
    $$

    Args:
        input: The values $x$.

    Shapes:
        - Input: any shape.
        - Output: the shape of the input.

    Examples:
        >>> F.relu6(mg.tensor([-1.0, 3.0, 8.0]))
        tensor([0., 3., 6.])
    """
    (x,) = promote(input, floating=True)
    return fused(_relu6, x)


def _hardswish(x: Tensor) -> Tensor:
    return where(x >= 3, x, where(x <= -3, 0, x * (x + 3) / 6))


def hardswish(input: TensorLike) -> Tensor:
    r"""Apply an approximation of `F.silu` that needs no exponential.

    $$
    y = \begin{cases} 0 & \text{if } x \le -3 \\ x & \text{if } x \ge 3 \\ x (x + 3) / 6 & \text{otherwise} \end{cases}
    $$

    Args:
        input: The values $x$.

    Shapes:
        - Input: any shape.
        - Output: the shape of the input.

    Examples:
        >>> F.hardswish(mg.tensor([-4.0, 1.5, 4.0])).tolist()
        [0.0, 1.125, 4.0]

    References:
        Howard et al. (2019), "Searching for MobileNetV3".
    """
    (x,) = promote(input, floating=True)
    return fused(_hardswish, x)


def _logsigmoid(x: Tensor) -> Tensor:
    return -logaddexp(0, -x)


def logsigmoid(input: TensorLike) -> Tensor:
    r"""Return the logarithm of the sigmoid, which stays accurate where the sigmoid would underflow to 0.

    $$
    y = -\log\left(1 + e^{-x}\right)
    $$

    Args:
        input: The values $x$.

    Shapes:
        - Input: any shape.
        - Output: the shape of the input.

    Examples:
        >>> F.logsigmoid(-1000.0).item()
        -1000.0
    """
    (x,) = promote(input, floating=True)
    return fused(_logsigmoid, x)


def _gated(values: Tensor, gates: Tensor) -> Tensor:
    return chain(gates.sigmoid(), values)


@advises_on_dim
def glu(input: TensorLike, axis: int = -1) -> Tensor:
    r"""Apply the gated linear unit: split an axis in two, and let the second half $b$ gate the first half $a$.

    $$
    y = a \, \text{sigmoid}(b)
    $$

    Args:
        input: The values $a$, followed along `axis` by the gates $b$.
        axis: The axis to split, whose size must be even.

    Shapes:
        - Input: `(..., 2 * n, ...)`, with `2 * n` in `axis`.
        - Output: `(..., n, ...)`.

    Examples:
        >>> F.glu(mg.tensor([2.0, 6.0, 0.0, 0.0]))
        tensor([1., 3.])

    References:
        Dauphin, Fan, Auli and Grangier (2017), "Language Modeling with Gated Convolutional Networks".
    """
    (x,) = promote(input, floating=True)
    if x.shape[one_axis("glu", axis, x.shape)] % 2:
        raise ShapeError(f"glu cannot halve axis {axis} of shape {x.shape}.", "Give that axis an even size.")
    values, gates = split(x, 2, axis)
    return fused(_gated, values, gates)
