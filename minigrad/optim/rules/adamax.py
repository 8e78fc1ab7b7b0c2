"""The update rule of Adamax.

`OptimizerAdaptor` calls `update` for each parameter, after it has clipped the gradient and added any weight decay.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from minigrad.core import Tensor
from minigrad.ops.creation import zeros_like
from minigrad.ops.piecewise import maximum
from minigrad.optim.base_rule import State, step_count
from minigrad.optim.config import OptimizerConfig, With
from minigrad.optim.validation import hyperparameter


@dataclass(frozen=True)
class AdamaxConfig(OptimizerConfig):
    r"""Adamax, a form of Adam that divides by a decaying maximum of the gradient's size, not by its root mean square.

    $$
    \begin{aligned}
    g &\leftarrow g + \lambda \theta \\
    m &\leftarrow \beta_1 m + (1 - \beta_1) g \\
    u &\leftarrow \max(\beta_2 u, |g| + \epsilon) \\
    \theta &\leftarrow \theta - \frac{\eta}{1 - \beta_1^t} \cdot \frac{m}{u}
    \end{aligned}
    $$

    Here $\theta$ is a parameter, $g$ is its gradient, $\eta$ is the learning rate, and $t$ counts steps from 1.

    Args:
        beta1: $\beta_1$, the share of $m$ that each step keeps, in $[0, 1)$.
        beta2: $\beta_2$, the factor by which the maximum $u$ decays at each step, in $[0, 1)$.
        epsilon: $\epsilon$, which keeps the denominator away from zero.
        weight_decay: $\lambda$, which is the same as adding $\lambda \|\theta\|^2 / 2$ to the loss. None means 0.
        grad_clipping: An `optim.GradientClippingConfig` that limits $g$ before anything else uses it, or None.

    State:
        - `m`: $m$, the moving average of the gradient. It has the parameter's shape, and starts at zero.
        - `u`: $u$, the decaying maximum of $|g|$. It has the parameter's shape, and starts at zero.
        - `step`: the number of steps that this parameter has had, an integer of shape `()`.

    Examples:
        With a gradient of 2, the first step has $m = 1$ and $u = 2$, so it moves by $0.1 / 0.5 \cdot 1 / 2$.

        >>> w = mg.tensor(1.0, requires_grad=True)
        >>> _ = optim.AdamaxConfig(beta1=0.5).init().step(0.1, [w], (2 * w).backward())
        >>> round(w.item(), 4)
        0.9

    References:
        Kingma and Ba (2015), "Adam: A Method for Stochastic Optimization", section 7.1.
    """

    beta1: float = hyperparameter(0.9, at_least=0, below=1)
    beta2: float = hyperparameter(0.999, at_least=0, below=1)
    epsilon: float = hyperparameter(1e-8, at_least=0)

    def init_state(self, param: Tensor) -> State:
        return {"step": step_count(), "m": zeros_like(param), "u": zeros_like(param)}

    def update(self, lr: Tensor, param: Tensor, grad: Tensor, state: State) -> tuple[Tensor, State]:
        t = state["step"] + 1
        m = self.beta1 * state["m"] + (1 - self.beta1) * grad
        u = maximum(self.beta2 * state["u"], abs(grad) + self.epsilon)
        return param - lr / (1 - self.beta1**t) * m / u, {"step": t, "m": m, "u": u}

    # Each field has a `with_<field>` method, which is made on demand. These lines declare them for type checkers.
    if TYPE_CHECKING:
        with_beta1: ClassVar[With[float]]
        with_beta2: ClassVar[With[float]]
        with_epsilon: ClassVar[With[float]]
        __getattr__: ClassVar[None]  # type: ignore[assignment, misc]  # any other name is a type error
