"""The update rule of Adan.

`OptimizerAdaptor` calls `update` for each parameter, after it has clipped the gradient. The weight decay is left to
`update`.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from minigrad.core import Tensor
from minigrad.ops.creation import zeros_like
from minigrad.ops.logic import where
from minigrad.optim.base_rule import State, step_count
from minigrad.optim.config import OptimizerConfig, With
from minigrad.optim.validation import hyperparameter


@dataclass(frozen=True)
class AdanConfig(OptimizerConfig):
    r"""Adan (adaptive Nesterov momentum), a relative of Adam that also averages the gradient's change between steps.

    $$
    \begin{aligned}
    d &= g - g_{\text{previous}} \quad \text{(on the first step, } d = 0 \text{)} \\
    m &\leftarrow \beta_1 m + (1 - \beta_1) g \\
    v &\leftarrow \beta_2 v + (1 - \beta_2) d \\
    n &\leftarrow \beta_3 n + (1 - \beta_3) (g + \beta_2 d)^2 \\
    \hat{m} &= \frac{m}{1 - \beta_1^t}, \quad \hat{v} = \frac{v}{1 - \beta_2^t}, \quad
    \hat{n} = \frac{n}{1 - \beta_3^t} \\
    \theta &\leftarrow \frac{1}{1 + \eta \lambda}
    \left( \theta - \eta \frac{\hat{m} + \beta_2 \hat{v}}{\sqrt{\hat{n}} + \epsilon} \right)
    \end{aligned}
    $$

    Here $\theta$ is a parameter, $g$ is its gradient, $\eta$ is the learning rate, and $t$ counts steps from 1.
    As in Adam, each $\beta$ is the share of an average that a step keeps. The paper's $\beta$ is 1 minus that share.

    Args:
        beta1: $\beta_1$, the share of $m$ that each step keeps, in $[0, 1)$.
        beta2: $\beta_2$, the share of $v$ that each step keeps, in $[0, 1)$.
        beta3: $\beta_3$, the share of $n$ that each step keeps, in $[0, 1)$.
        epsilon: $\epsilon$, which keeps the denominator away from zero.
        weight_decay: $\lambda$, which shrinks the parameter directly and stays out of the state. None means 0.
        grad_clipping: An `optim.GradientClippingConfig` that limits $g$ before anything else uses it, or None.

    State:
        - `m`, `v` and `n`: the three moving averages. Each has the parameter's shape, and starts at zero.
        - `previous`: the gradient of the previous step, of the parameter's shape.
        - `step`: the number of steps that this parameter has had, an integer of shape `()`.

    Examples:
        With a gradient of 2, the first step has $\hat{m} = 2$, $\hat{v} = 0$ and $\hat{n} = 4$. The weight becomes
        $(1 - 0.1) / (1 + 0.1 \cdot 2)$.

        >>> w = mg.tensor(1.0, requires_grad=True)
        >>> _ = optim.AdanConfig(weight_decay=2).init().step(0.1, [w], (2 * w).backward())
        >>> round(w.item(), 4)
        0.75

    References:
        Xie et al. (2022), "Adan: Adaptive Nesterov Momentum Algorithm for Faster Optimizing Deep Models".
    """

    beta1: float = hyperparameter(0.98, at_least=0, below=1)
    beta2: float = hyperparameter(0.92, at_least=0, below=1)
    beta3: float = hyperparameter(0.99, at_least=0, below=1)
    epsilon: float = hyperparameter(1e-8, at_least=0)
    decoupled_weight_decay = True

    def init_state(self, param: Tensor) -> State:
        return {"step": step_count(), **{name: zeros_like(param) for name in ("m", "v", "n", "previous")}}

    def update(self, lr: Tensor, param: Tensor, grad: Tensor, state: State) -> tuple[Tensor, State]:
        t = state["step"] + 1
        d = where(t == 1, 0, grad - state["previous"])
        m = self.beta1 * state["m"] + (1 - self.beta1) * grad
        v = self.beta2 * state["v"] + (1 - self.beta2) * d
        n = self.beta3 * state["n"] + (1 - self.beta3) * (grad + self.beta2 * d) ** 2
        # `lr` and the bias corrections are single numbers, so they are combined first, to save passes over the tensor.
        numerator = lr / (1 - self.beta1**t) * m + lr * self.beta2 / (1 - self.beta2**t) * v
        new_param = param - numerator / (n.sqrt() * (1 - self.beta3**t) ** -0.5 + self.epsilon)
        if self.weight_decay:
            new_param = new_param / (1 + lr * self.weight_decay)
        return new_param, {"step": t, "m": m, "v": v, "n": n, "previous": grad}

    # Each field has a `with_<field>` method, which is made on demand. These lines declare them for type checkers.
    if TYPE_CHECKING:
        with_beta1: ClassVar[With[float]]
        with_beta2: ClassVar[With[float]]
        with_beta3: ClassVar[With[float]]
        with_epsilon: ClassVar[With[float]]
        __getattr__: ClassVar[None]  # type: ignore[assignment, misc]  # any other name is a type error
