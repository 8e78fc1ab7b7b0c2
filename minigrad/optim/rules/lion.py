"""The update rule of Lion.

`OptimizerAdaptor` calls `update` for each parameter, after it has clipped the gradient. The weight decay is not
added to the gradient: `update` shrinks the parameter directly.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from minigrad.core import Tensor
from minigrad.ops.creation import zeros_like
from minigrad.optim.base_rule import State
from minigrad.optim.config import OptimizerConfig, With
from minigrad.optim.validation import hyperparameter


@dataclass(frozen=True)
class LionConfig(OptimizerConfig):
    r"""Lion, which steps by the sign of a blend of the gradient and its moving average.

    Every element moves by the whole learning rate, however small its gradient is, so use a smaller rate than for Adam.

    $$
    \begin{aligned}
    c &= \beta_1 m + (1 - \beta_1) g \\
    \theta &\leftarrow (1 - \eta \lambda) \theta - \eta \, \mathrm{sign}(c) \\
    m &\leftarrow \beta_2 m + (1 - \beta_2) g
    \end{aligned}
    $$

    Here $\theta$ is a parameter, $g$ is its gradient and $\eta$ is the learning rate.

    Args:
        beta1: $\beta_1$, the share of $m$ in the blend $c$ that decides the direction, in $[0, 1)$.
        beta2: $\beta_2$, the share of $m$ that each step keeps, in $[0, 1)$.
        weight_decay: $\lambda$, which shrinks the parameter directly and stays out of the state. None means 0.
        grad_clipping: An `optim.GradientClippingConfig` that limits $g$ before anything else uses it, or None.

    State:
        - `m`: $m$, the moving average of the gradient. It has the parameter's shape, and starts at zero.

    Examples:
        A gradient of 2 and a gradient of 50 each move the weight by the learning rate.

        >>> w = mg.tensor(1.0, requires_grad=True)
        >>> opt = optim.LionConfig().init()
        >>> opt.step(0.25, [w], (2 * w).backward())
        [tensor(0.75, requires_grad=True)]
        >>> opt.step(0.25, [w], (50 * w).backward())
        [tensor(0.5, requires_grad=True)]

    References:
        Chen et al. (2023), "Symbolic Discovery of Optimization Algorithms".
    """

    beta1: float = hyperparameter(0.9, at_least=0, below=1)
    beta2: float = hyperparameter(0.99, at_least=0, below=1)
    decoupled_weight_decay = True

    def init_state(self, param: Tensor) -> State:
        return {"m": zeros_like(param)}

    def update(self, lr: Tensor, param: Tensor, grad: Tensor, state: State) -> tuple[Tensor, State]:
        direction = (self.beta1 * state["m"] + (1 - self.beta1) * grad).sign()
        new_param = self.decayed(lr, param) - lr * direction
        m = self.beta2 * state["m"] + (1 - self.beta2) * grad
        return new_param, {"m": m}

    # Each field has a `with_<field>` method, which is made on demand. These lines declare them for type checkers.
    if TYPE_CHECKING:
        with_beta1: ClassVar[With[float]]
        with_beta2: ClassVar[With[float]]
        __getattr__: ClassVar[None]  # type: ignore[assignment, misc]  # any other name is a type error
