"""Activation functions as modules, so that they can be layers of an `nn.Sequential`.

Each class keeps its settings and calls its function in `nn.functional`. Where PyTorch's class takes `inplace`, the
argument is accepted here too, and has no effect.
"""

from __future__ import annotations

from minigrad.autodiff.models import Parameter
from minigrad.core import DeviceLike, DTypeLike, Tensor
from minigrad.nn import functional as F
from minigrad.nn.module import Module
from minigrad.ops.axes import advises_on_dim
from minigrad.ops.creation import ones
from minigrad.ops.operands import TensorLike

__all__ = ["ELU", "GELU", "GLU", "SELU", "Hardswish", "LeakyReLU", "LogSoftmax", "PReLU", "ReLU", "ReLU6", "SiLU"]
__all__ += ["Sigmoid", "Softmax", "Softplus", "Tanh"]


class ReLU(Module):
    r"""The rectified linear unit, which replaces each negative element with 0.

    $$
    y = \max(x, 0)
    $$

    Args:
        inplace: Accepted so that PyTorch code runs unchanged. It has no effect.

    Shapes:
        - Input: any shape.
        - Output: the same shape as the input.

    Examples:
        >>> nn.ReLU()(mg.tensor([-1.0, 0.0, 2.0]))
        tensor([0., 0., 2.])

    References:
        Nair and Hinton (2010), "Rectified Linear Units Improve Restricted Boltzmann Machines".
    """

    def __init__(self, inplace: bool = False) -> None:
        pass

    def forward(self, x: TensorLike) -> Tensor:
        return F.relu(x)


class Tanh(Module):
    r"""The hyperbolic tangent, which squashes each element into the range from -1 to 1.

    $$
    y = \tanh(x) = \frac{e^x - e^{-x}}{e^x + e^{-x}}
    $$

    Shapes:
        - Input: any shape.
        - Output: the same shape as the input.

    Examples:
        >>> nn.Tanh()(mg.tensor([-100.0, 0.0, 100.0])).round(3)
        tensor([-1.,  0.,  1.])
    """

    def forward(self, x: TensorLike) -> Tensor:
        return F.tanh(x)


class Sigmoid(Module):
    r"""The logistic function, which squashes each element into the range from 0 to 1.

    $$
    y = \sigma(x) = \frac{1}{1 + e^{-x}}
    $$

    Shapes:
        - Input: any shape.
        - Output: the same shape as the input.

    Examples:
        >>> nn.Sigmoid()(mg.tensor([-20.0, 0.0, 20.0])).round(3)
        tensor([0. , 0.5, 1. ])
    """

    def forward(self, x: TensorLike) -> Tensor:
        return F.sigmoid(x)


class _AlongAxis(Module):
    """The base of the activations whose only setting is the axis that they work along."""

    @advises_on_dim
    def __init__(self, axis: int = -1) -> None:
        self.axis = axis


class Softmax(_AlongAxis):
    r"""Turns scores into probabilities, which add up to 1 along `axis`.

    $$
    y_i = \frac{e^{x_i}}{\sum_j e^{x_j}}
    $$

    A score of `-inf` gets the probability 0, and a row in which every score is `-inf` gives zeros. Leave this layer out
    before `nn.CrossEntropyLoss` or `F.cross_entropy`, which apply the softmax themselves.

    Args:
        axis: The axis that $i$ and $j$ run along.

    Shapes:
        - Input: any shape.
        - Output: the same shape as the input.

    Examples:
        >>> nn.Softmax()(mg.tensor([1.0, 3.0]).log()).round(3)
        tensor([0.25, 0.75])
    """

    def forward(self, x: TensorLike) -> Tensor:
        return F.softmax(x, self.axis)


class LogSoftmax(_AlongAxis):
    r"""Turns scores into log-probabilities along `axis`, as `nn.NLLLoss` and `nn.KLDivLoss` need them.

    $$
    y_i = x_i - \log \sum_j e^{x_j}
    $$

    This is the logarithm of `nn.Softmax`, but it stays finite where a tiny probability would round to 0.

    Args:
        axis: The axis that $i$ and $j$ run along.

    Shapes:
        - Input: any shape.
        - Output: the same shape as the input.

    Examples:
        >>> nn.LogSoftmax()(mg.tensor([0.0, -1000.0]))
        tensor([    0., -1000.])
    """

    def forward(self, x: TensorLike) -> Tensor:
        return F.log_softmax(x, self.axis)


class GELU(Module):
    r"""The Gaussian error linear unit, a smooth relative of `nn.ReLU` that is usual in transformers.

    It multiplies $x$ by $\Phi(x)$, the probability that a standard normal variable is below $x$:

    $$
    y = x \, \Phi(x) = \frac{x}{2} \left(1 + \mathrm{erf}\left(\frac{x}{\sqrt{2}}\right)\right)
    $$

    With `approximate="tanh"` it uses the same approximation as GPT-2:

    $$
    y = \frac{x}{2} \left(1 + \tanh\left(\sqrt{2 / \pi} \, (x + 0.044715 \, x^3)\right)\right)
    $$

    Args:
        approximate: `"none"` for the exact formula, or `"tanh"` for the approximation.

    Shapes:
        - Input: any shape.
        - Output: the same shape as the input.

    Examples:
        >>> nn.GELU()(mg.tensor([-1.0, 0.0, 1.0])).round(3)
        tensor([-0.159,  0.   ,  0.841])

    References:
        Hendrycks and Gimpel (2016), "Gaussian Error Linear Units (GELUs)".
    """

    def __init__(self, approximate: str = "none") -> None:
        self.approximate = approximate

    def forward(self, x: TensorLike) -> Tensor:
        return F.gelu(x, approximate=self.approximate)


class SiLU(Module):
    r"""The sigmoid linear unit, also called swish, which multiplies each element by its own sigmoid.

    $$
    y = x \, \sigma(x) = \frac{x}{1 + e^{-x}}
    $$

    Args:
        inplace: Accepted so that PyTorch code runs unchanged. It has no effect.

    Shapes:
        - Input: any shape.
        - Output: the same shape as the input.

    Examples:
        >>> nn.SiLU()(mg.tensor([-1.0, 0.0, 1.0])).round(3)
        tensor([-0.269,  0.   ,  0.731])

    References:
        Elfwing, Uchibe and Doya (2018), "Sigmoid-Weighted Linear Units for Neural Network Function Approximation in
        Reinforcement Learning".
    """

    def __init__(self, inplace: bool = False) -> None:
        pass

    def forward(self, x: TensorLike) -> Tensor:
        return F.silu(x)


class LeakyReLU(Module):
    r"""A rectifier that scales negative elements down instead of zeroing them, so that they still get a gradient.

    $$
    y = \begin{cases} x & \text{if } x > 0 \\ a x & \text{otherwise} \end{cases}
    $$

    Args:
        negative_slope: The slope $a$ for negative inputs.
        inplace: Accepted so that PyTorch code runs unchanged. It has no effect.

    Shapes:
        - Input: any shape.
        - Output: the same shape as the input.

    Examples:
        >>> nn.LeakyReLU(0.25)(mg.tensor([-4.0, 2.0]))
        tensor([-1.,  2.])

    References:
        Maas, Hannun and Ng (2013), "Rectifier Nonlinearities Improve Neural Network Acoustic Models".
    """

    def __init__(self, negative_slope: float = 0.01, inplace: bool = False) -> None:
        self.negative_slope = negative_slope

    def forward(self, x: TensorLike) -> Tensor:
        return F.leaky_relu(x, negative_slope=self.negative_slope)


class ELU(Module):
    r"""The exponential linear unit, which keeps positive elements and levels off smoothly for negative ones.

    $$
    y = \begin{cases} x & \text{if } x > 0 \\ \alpha (e^x - 1) & \text{otherwise} \end{cases}
    $$

    Args:
        alpha: The scale $\alpha$. Very negative inputs give outputs close to $-\alpha$.
        inplace: Accepted so that PyTorch code runs unchanged. It has no effect.

    Shapes:
        - Input: any shape.
        - Output: the same shape as the input.

    Examples:
        >>> nn.ELU()(mg.tensor([-20.0, 0.0, 2.0])).round(3)
        tensor([-1.,  0.,  2.])

    References:
        Clevert, Unterthiner and Hochreiter (2016), "Fast and Accurate Deep Network Learning by Exponential Linear Units
        (ELUs)".
    """

    def __init__(self, alpha: float = 1.0, inplace: bool = False) -> None:
        self.alpha = alpha

    def forward(self, x: TensorLike) -> Tensor:
        return F.elu(x, alpha=self.alpha)


class Softplus(Module):
    r"""A smooth version of `nn.ReLU`. It is often used to make an output positive, such as a variance.

    $$
    y = \begin{cases}
    x & \text{if } \beta x > t \\
    \frac{1}{\beta} \log(1 + e^{\beta x}) & \text{otherwise}
    \end{cases}
    $$

    Args:
        beta: The sharpness $\beta$. The larger it is, the closer the function is to `nn.ReLU`.
        threshold: The value $t$ of $\beta x$ above which the output is $x$ itself.

    Shapes:
        - Input: any shape.
        - Output: the same shape as the input.

    Examples:
        >>> nn.Softplus()(mg.tensor([0.0, 30.0])).round(3)  # log(2) is 0.693
        tensor([ 0.693, 30.   ])
    """

    def __init__(self, beta: float = 1.0, threshold: float = 20.0) -> None:
        self.beta = beta
        self.threshold = threshold

    def forward(self, x: TensorLike) -> Tensor:
        return F.softplus(x, beta=self.beta, threshold=self.threshold)


class ReLU6(Module):
    r"""A rectifier whose output is capped at 6. The gradient is 0 at both corners, where $x$ is 0 or 6.

    $$
    y = \min(\max(x, 0), 6)
    $$

    Args:
        inplace: Accepted so that PyTorch code runs unchanged. It has no effect.

    Shapes:
        - Input: any shape.
        - Output: the same shape as the input.

    Examples:
        >>> nn.ReLU6()(mg.tensor([-1.0, 3.0, 8.0]))
        tensor([0., 3., 6.])
    """

    def __init__(self, inplace: bool = False) -> None:
        pass

    def forward(self, x: TensorLike) -> Tensor:
        return F.relu6(x)


class SELU(Module):
    r"""The scaled exponential linear unit: an `nn.ELU` whose constants keep a mean of 0 and a variance of 1.

    $$
    y = \lambda \begin{cases} x & \text{if } x > 0 \\ \alpha (e^x - 1) & \text{otherwise} \end{cases}
    $$

    With $\lambda \approx 1.0507$ and $\alpha \approx 1.6733$, a standard normal input gives an output that again has
    mean 0 and variance 1.

    Args:
        inplace: Accepted so that PyTorch code runs unchanged. It has no effect.

    Shapes:
        - Input: any shape.
        - Output: the same shape as the input.

    Examples:
        >>> nn.SELU()(mg.tensor([-20.0, 0.0, 1.0])).round(3)
        tensor([-1.758,  0.   ,  1.051])

    References:
        Klambauer, Unterthiner, Mayr and Hochreiter (2017), "Self-Normalizing Neural Networks".
    """

    def __init__(self, inplace: bool = False) -> None:
        pass

    def forward(self, x: TensorLike) -> Tensor:
        return F.selu(x)


class Hardswish(Module):
    r"""An approximation of `nn.SiLU` that needs no exponential.

    $$
    y = \begin{cases}
    0 & \text{if } x \le -3 \\
    x & \text{if } x \ge 3 \\
    x (x + 3) / 6 & \text{otherwise}
    \end{cases}
    $$

    Args:
        inplace: Accepted so that PyTorch code runs unchanged. It has no effect.

    Shapes:
        - Input: any shape.
        - Output: the same shape as the input.

    Examples:
        >>> nn.Hardswish()(mg.tensor([-4.0, 1.5, 4.0]))
        tensor([0.   , 1.125, 4.   ])

    References:
        Howard et al. (2019), "Searching for MobileNetV3".
    """

    def __init__(self, inplace: bool = False) -> None:
        pass

    def forward(self, x: TensorLike) -> Tensor:
        return F.hardswish(x)


class GLU(_AlongAxis):
    r"""The gated linear unit, in which one half of the input decides how much of the other half passes.

    The input is split along `axis` into a first half $a$ and a second half $b$, which are combined element by element:

    $$
    y = a \, \sigma(b) = \frac{a}{1 + e^{-b}}
    $$

    Args:
        axis: The axis to split. Its size must be even.

    Shapes:
        - Input: any shape with an even size along `axis`.
        - Output: the same shape, with half that size along `axis`.

    Examples:
        >>> nn.GLU()(mg.tensor([2.0, 6.0, 0.0, 0.0]))
        tensor([1., 3.])

    References:
        Dauphin, Fan, Auli and Grangier (2017), "Language Modeling with Gated Convolutional Networks".
    """

    def forward(self, x: TensorLike) -> Tensor:
        return F.glu(x, self.axis)


class PReLU(Module):
    r"""The parametric rectifier: an `nn.LeakyReLU` that learns its slope for negative inputs.

    $$
    y = \begin{cases} x & \text{if } x > 0 \\ a x & \text{otherwise} \end{cases}
    $$

    Args:
        num_parameters: 1 for a single slope $a$, or the number of channels for a slope for each channel.
        init: The value that each slope starts with.
        device: The device that holds the weights. By default it is the CPU.
        dtype: The float dtype of the weights. By default it is `mg.get_default_dtype()`.

    Shapes:
        - Input: any shape if there is one slope, and otherwise `(batch, num_parameters, ...)`.
        - Output: the same shape as the input.

    Attributes:
        weight: The slopes $a$, of shape `(num_parameters,)`.

    Examples:
        >>> nn.PReLU(init=0.25)(mg.tensor([-4.0, 2.0])).tolist()
        [-1.0, 2.0]

    References:
        He, Zhang, Ren and Sun (2015), "Delving Deep into Rectifiers: Surpassing Human-Level Performance on ImageNet
        Classification".
    """

    def __init__(
        self,
        num_parameters: int = 1,
        init: float = 0.25,
        device: DeviceLike | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        self.num_parameters = num_parameters
        self.weight = Parameter(init * ones(num_parameters, dtype, device))

    def forward(self, x: TensorLike) -> Tensor:
        return F.prelu(x, self.weight)
