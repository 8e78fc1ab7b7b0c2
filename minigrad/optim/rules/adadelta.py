"""The update rule of Adadelta.

`OptimizerAdaptor` calls `update` for each parameter, after it has clipped the gradient and added any weight decay.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from minigrad.core import Tensor
from minigrad.ops.creation import zeros_like
from minigrad.optim.base_rule import State
from minigrad.optim.config import OptimizerConfig, With
from minigrad.optim.validation import hyperparameter


@dataclass(frozen=True)
class AdadeltaConfig(OptimizerConfig):
    r"""Adadelta, which scales the gradient by the size of the recent steps over the size of the recent gradients.

    $$
    \begin{aligned}
    g &\leftarrow g + \lambda \theta \\
    v &\leftarrow \rho v + (1 - \rho) g^2 \\
    \delta &= g \frac{\sqrt{u + \epsilon}}{\sqrt{v + \epsilon}} \\
    u &\leftarrow \rho u + (1 - \rho) \delta^2 \\
    \theta &\leftarrow \theta - \eta \delta
    \end{aligned}
    $$

    Here $\theta$ is a parameter, $g$ is its gradient and $\eta$ is the learning rate. The paper has $\eta = 1$.

    Args:
        rho: $\rho$, the share of $u$ and of $v$ that each step keeps, in $[0, 1)$.
        epsilon: $\epsilon$, which must be above 0. Since $u$ starts at zero, it also sets the size of the first steps.
        weight_decay: $\lambda$, which is the same as adding $\lambda \|\theta\|^2 / 2$ to the loss. None means 0.
        grad_clipping: An `optim.GradientClippingConfig` that limits $g$ before anything else uses it, or None.

    State:
        - `v`: $v$, the moving average of the squared gradient. It has the parameter's shape, and starts at zero.
        - `u`: $u$, the moving average of $\delta^2$. It has the parameter's shape, and starts at zero.

    Examples:
        With a gradient of 2, the first step has $v = 3$ and $\delta = 2 \sqrt{1} / \sqrt{4} = 1$.

        >>> w = mg.tensor(1.0, requires_grad=True)
        >>> _ = optim.AdadeltaConfig(rho=0.25, epsilon=1).init().step(0.1, [w], (2 * w).backward())
        >>> round(w.item(), 4)
        0.9

    References:
        Zeiler (2012), "ADADELTA: An Adaptive Learning Rate Method".
    """

    rho: float = hyperparameter(0.9, at_least=0, below=1)
    epsilon: float = hyperparameter(1e-6, above=0)

    def init_state(self, param: Tensor) -> State:
        return {"v": zeros_like(param), "u": zeros_like(param)}

    def update(self, lr: Tensor, param: Tensor, grad: Tensor, state: State) -> tuple[Tensor, State]:
        v = self.rho * state["v"] + (1 - self.rho) * grad * grad
        delta = grad * (state["u"] + self.epsilon).sqrt() / (v + self.epsilon).sqrt()
        new_param = param - lr * delta
        u = self.rho * state["u"] + (1 - self.rho) * delta * delta
        return new_param, {"v": v, "u": u}

    # Each field has a `with_<field>` method, which is made on demand. These lines declare them for type checkers.
    if TYPE_CHECKING:
        with_rho: ClassVar[With[float]]
        with_epsilon: ClassVar[With[float]]
        __getattr__: ClassVar[None]  # type: ignore[assignment, misc]  # any other name is a type error
