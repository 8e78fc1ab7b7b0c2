"""The update rule of RMSProp.

`OptimizerAdaptor` calls `update` for each parameter, after it has clipped the gradient and added any weight decay.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from minigrad.core import Tensor
from minigrad.ops.creation import zeros_like
from minigrad.ops.piecewise import maximum
from minigrad.optim.base_rule import State
from minigrad.optim.config import OptimizerConfig, With
from minigrad.optim.validation import hyperparameter


@dataclass(frozen=True)
class RMSPropConfig(OptimizerConfig):
    r"""RMSProp, which divides the gradient by the root of a moving average of its square.

    The maths is the same as PyTorch's, but the defaults are those of Burn, the Rust framework: a momentum of 0.9 and an
    epsilon of 1e-5. `optim.RMSprop` has PyTorch's defaults.

    $$
    \begin{aligned}
    g &\leftarrow g + \lambda \theta \\
    v &\leftarrow \alpha v + (1 - \alpha) g^2 \\
    a &\leftarrow \alpha a + (1 - \alpha) g \quad \text{(if not centred, } a = 0 \text{)} \\
    b &\leftarrow \mu b + \frac{g}{\sqrt{\max(v - a^2, 0)} + \epsilon} \\
    \theta &\leftarrow \theta - \eta b
    \end{aligned}
    $$

    Here $\theta$ is a parameter, $g$ is its gradient and $\eta$ is the learning rate.

    Args:
        alpha: $\alpha$, the share of $v$ and of $a$ that each step keeps, in $[0, 1)$.
        momentum: $\mu$, the share of the velocity $b$ that each step keeps, in $[0, 1)$.
        epsilon: $\epsilon$, which keeps the denominator away from zero.
        centered: Whether to subtract $a^2$, and so divide by the gradient's standard deviation.
        weight_decay: $\lambda$, which is the same as adding $\lambda \|\theta\|^2 / 2$ to the loss. None means 0.
        grad_clipping: An `optim.GradientClippingConfig` that limits $g$ before anything else uses it, or None.

    State:
        - `square`: $v$, the moving average of the squared gradient.
        - `mean`: $a$, the moving average of the gradient. It is kept only with `centered`.
        - `velocity`: $b$. It is kept only with momentum.

        Each has the parameter's shape, and starts at zero.

    Examples:
        With a gradient of 2, the first step has $v = 0.25 \cdot 4 = 1$ and $b = 2 / 1$.

        >>> w = mg.tensor(1.0, requires_grad=True)
        >>> _ = optim.RMSPropConfig(alpha=0.75, epsilon=0).init().step(0.1, [w], (2 * w).backward())
        >>> round(w.item(), 4)
        0.8

    References:
        - Tieleman and Hinton (2012), "Neural Networks for Machine Learning", lecture 6.5.
        - Graves (2013), "Generating Sequences With Recurrent Neural Networks", for the centred form.
    """

    alpha: float = hyperparameter(0.99, at_least=0, below=1)
    momentum: float = hyperparameter(0.9, at_least=0, below=1)
    epsilon: float = hyperparameter(1e-5, at_least=0)
    centered: bool = False

    def init_state(self, param: Tensor) -> State:
        state = {"square": zeros_like(param)}
        if self.centered:
            state["mean"] = zeros_like(param)
        if self.momentum:
            state["velocity"] = zeros_like(param)
        return state

    def update(self, lr: Tensor, param: Tensor, grad: Tensor, state: State) -> tuple[Tensor, State]:
        second_moment = self.alpha * state["square"] + (1 - self.alpha) * grad * grad
        new_state = {"square": second_moment}
        if self.centered:
            mean = self.alpha * state["mean"] + (1 - self.alpha) * grad
            new_state["mean"] = mean
            # This is the variance, but rounding can take the difference below zero.
            second_moment = maximum(second_moment - mean * mean, 0)
        direction = grad / (second_moment.sqrt() + self.epsilon)
        if self.momentum:
            direction = self.momentum * state["velocity"] + direction
            new_state["velocity"] = direction
        return param - lr * direction, new_state

    # Each field has a `with_<field>` method, which is made on demand. These lines declare them for type checkers.
    if TYPE_CHECKING:
        with_alpha: ClassVar[With[float]]
        with_momentum: ClassVar[With[float]]
        with_epsilon: ClassVar[With[float]]
        with_centered: ClassVar[With[bool]]
        __getattr__: ClassVar[None]  # type: ignore[assignment, misc]  # any other name is a type error
