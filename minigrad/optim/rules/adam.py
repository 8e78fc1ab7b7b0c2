"""The update rules of Adam and AdamW, which differ only in how they apply weight decay.

`OptimizerAdaptor` calls `update` for each parameter, after it has clipped the gradient. For Adam it has also added the
weight decay to the gradient. For AdamW, `self.decayed` shrinks the parameter instead.
"""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, ClassVar

from minigrad.core import Tensor
from minigrad.ops.creation import zeros_like
from minigrad.ops.piecewise import maximum
from minigrad.optim.base_rule import State, step_count
from minigrad.optim.config import OptimizerConfig, With
from minigrad.optim.validation import hyperparameter


@dataclass(frozen=True)
class AdamConfig(OptimizerConfig):
    r"""Adam, which divides a moving average of the gradient by the root of a moving average of its square.

    So each element moves by an amount that does not depend on the scale of its gradient. Both averages start at zero,
    which makes them too small at first, and $\hat{m}$ and $\hat{v}$ correct that bias.

    $$
    \begin{aligned}
    g &\leftarrow g + \lambda \theta \\
    m &\leftarrow \beta_1 m + (1 - \beta_1) g \\
    v &\leftarrow \beta_2 v + (1 - \beta_2) g^2 \\
    \hat{m} &= m / (1 - \beta_1^t) \\
    \hat{v} &= v / (1 - \beta_2^t) \\
    \theta &\leftarrow \theta - \eta \frac{\hat{m}}{\sqrt{\hat{v}} + \epsilon}
    \end{aligned}
    $$

    Here $\theta$ is a parameter, $g$ is its gradient, $\eta$ is the learning rate, and $t$ counts steps from 1.

    Args:
        beta1: $\beta_1$, the share of $m$ that each step keeps, in $[0, 1)$.
        beta2: $\beta_2$, the share of $v$ that each step keeps, in $[0, 1)$.
        epsilon: $\epsilon$, which keeps the denominator away from zero.
        amsgrad: Whether $\hat{v}$ comes from the largest $v$ so far, element by element, and not from the latest.
        weight_decay: $\lambda$, which is the same as adding $\lambda \|\theta\|^2 / 2$ to the loss. None means 0.
        grad_clipping: An `optim.GradientClippingConfig` that limits $g$ before anything else uses it, or None.

    State:
        - `m`: $m$, the moving average of the gradient. It has the parameter's shape, and starts at zero.
        - `v`: $v$, the moving average of the squared gradient. It has the parameter's shape, and starts at zero.
        - `v_max`: the largest $v$ so far, of the parameter's shape. It is kept only with `amsgrad`.
        - `step`: the number of steps that this parameter has had, an integer of shape `()`.

    Examples:
        With a gradient of 2, the first step has $\hat{m} = 2$ and $\hat{v} = 4$, so it moves by the learning rate.

        >>> w = mg.tensor(1.0, requires_grad=True)
        >>> _ = optim.AdamConfig().init().step(0.1, [w], (2 * w).backward())
        >>> round(w.item(), 4)
        0.9

    References:
        - Kingma and Ba (2015), "Adam: A Method for Stochastic Optimization".
        - Reddi, Kale and Kumar (2018), "On the Convergence of Adam and Beyond", for AMSGrad.
    """

    beta1: float = hyperparameter(0.9, at_least=0, below=1)
    beta2: float = hyperparameter(0.999, at_least=0, below=1)
    epsilon: float = hyperparameter(1e-8, at_least=0)
    amsgrad: bool = False

    def init_state(self, param: Tensor) -> State:
        state = {"step": step_count(), "m": zeros_like(param), "v": zeros_like(param)}
        if self.amsgrad:
            state["v_max"] = zeros_like(param)
        return state

    def update(self, lr: Tensor, param: Tensor, grad: Tensor, state: State) -> tuple[Tensor, State]:
        t = state["step"] + 1
        m = self.beta1 * state["m"] + (1 - self.beta1) * grad
        v = self.beta2 * state["v"] + (1 - self.beta2) * grad * grad
        new_state = {"step": t, "m": m, "v": v}
        if self.amsgrad:
            v = maximum(state["v_max"], v)
            new_state["v_max"] = v
        # `lr` and the bias corrections are single numbers, so they are combined first, to save passes over the tensor.
        root_v_hat = v.sqrt() * (1 - self.beta2**t) ** -0.5
        new_param = self.decayed(lr, param) - m / (root_v_hat + self.epsilon) * (lr / (1 - self.beta1**t))
        return new_param, new_state

    # Each field has a `with_<field>` method, which is made on demand. These lines declare them for type checkers.
    if TYPE_CHECKING:
        with_beta1: ClassVar[With[float]]
        with_beta2: ClassVar[With[float]]
        with_epsilon: ClassVar[With[float]]
        with_amsgrad: ClassVar[With[bool]]
        __getattr__: ClassVar[None]  # type: ignore[assignment, misc]  # any other name is a type error


@dataclass(frozen=True)
class AdamWConfig(AdamConfig):
    r"""AdamW, which is Adam with decoupled weight decay: the decay shrinks the parameter and never joins the gradient.

    In `optim.AdamConfig` the decay is divided by $\sqrt{\hat{v}}$ along with the gradient, so elements with large
    gradients decay less. In AdamW every element decays by the same factor.

    $$
    \begin{aligned}
    m &\leftarrow \beta_1 m + (1 - \beta_1) g \\
    v &\leftarrow \beta_2 v + (1 - \beta_2) g^2 \\
    \hat{m} &= m / (1 - \beta_1^t) \\
    \hat{v} &= v / (1 - \beta_2^t) \\
    \theta &\leftarrow (1 - \eta \lambda) \theta - \eta \frac{\hat{m}}{\sqrt{\hat{v}} + \epsilon}
    \end{aligned}
    $$

    Here $\theta$ is a parameter, $g$ is its gradient, $\eta$ is the learning rate, and $t$ counts steps from 1.

    Args:
        beta1: $\beta_1$, the share of $m$ that each step keeps, in $[0, 1)$.
        beta2: $\beta_2$, the share of $v$ that each step keeps, in $[0, 1)$.
        epsilon: $\epsilon$, which keeps the denominator away from zero.
        amsgrad: Whether $\hat{v}$ comes from the largest $v$ so far, element by element, and not from the latest.
        weight_decay: $\lambda$, which shrinks the parameter directly and stays out of the state. None means 0.
        grad_clipping: An `optim.GradientClippingConfig` that limits $g$ before anything else uses it, or None.

    State:
        - `m`: $m$, the moving average of the gradient. It has the parameter's shape, and starts at zero.
        - `v`: $v$, the moving average of the squared gradient. It has the parameter's shape, and starts at zero.
        - `v_max`: the largest $v$ so far, of the parameter's shape. It is kept only with `amsgrad`.
        - `step`: the number of steps that this parameter has had, an integer of shape `()`.

    Examples:
        The decay takes the weight from 1 to $1 - 0.1 \cdot 0.5 = 0.95$, and Adam's first step subtracts the rate.

        >>> w = mg.tensor(1.0, requires_grad=True)
        >>> _ = optim.AdamWConfig(weight_decay=0.5).init().step(0.1, [w], (2 * w).backward())
        >>> round(w.item(), 4)
        0.85

    References:
        Loshchilov and Hutter (2019), "Decoupled Weight Decay Regularization".
    """

    weight_decay: float | None = field(default=0.01, kw_only=True)
    decoupled_weight_decay = True
