"""The update rule of NAdam.

`OptimizerAdaptor` calls `update` for each parameter, after it has clipped the gradient. It has also added any weight
decay to the gradient, unless the decay is decoupled: then `self.decayed` shrinks the parameter instead.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from minigrad.core import Tensor
from minigrad.ops.creation import zeros_like
from minigrad.ops.operands import scalar
from minigrad.optim.base_rule import State, step_count
from minigrad.optim.config import OptimizerConfig, With
from minigrad.optim.validation import hyperparameter


@dataclass(frozen=True)
class NAdamConfig(OptimizerConfig):
    r"""NAdam, which is Adam with Nesterov's look-ahead, and with a momentum $\mu_t$ that rises towards $\beta_1$.

    $$
    \begin{aligned}
    g &\leftarrow g + \lambda \theta \\
    \mu_t &= \beta_1 (1 - 0.96^{t \psi} / 2), \quad P_t = \mu_1 \mu_2 \cdots \mu_t \\
    m &\leftarrow \beta_1 m + (1 - \beta_1) g \\
    v &\leftarrow \beta_2 v + (1 - \beta_2) g^2 \\
    \hat{m} &= \frac{\mu_{t+1}}{1 - P_{t+1}} m + \frac{1 - \mu_t}{1 - P_t} g \\
    \hat{v} &= v / (1 - \beta_2^t) \\
    \theta &\leftarrow \theta - \eta \frac{\hat{m}}{\sqrt{\hat{v}} + \epsilon}
    \end{aligned}
    $$

    Here $\theta$ is a parameter, $g$ is its gradient, $\eta$ is the learning rate, and $t$ counts steps from 1.

    Args:
        beta1: $\beta_1$, the share of $m$ that each step keeps, in $[0, 1)$.
        beta2: $\beta_2$, the share of $v$ that each step keeps, in $[0, 1)$.
        epsilon: $\epsilon$, which keeps the denominator away from zero.
        momentum_decay: $\psi$, how fast $\mu_t$ rises from $\beta_1 / 2$ to $\beta_1$. With 0 it does not rise.
        decoupled_weight_decay: If True, the first equation becomes $\theta \leftarrow (1 - \eta \lambda) \theta$,
            as in `optim.AdamWConfig`.
        weight_decay: $\lambda$, the strength of the weight decay. None means 0.
        grad_clipping: An `optim.GradientClippingConfig` that limits $g$ before anything else uses it, or None.

    State:
        - `m`: $m$, the moving average of the gradient. It has the parameter's shape, and starts at zero.
        - `v`: $v$, the moving average of the squared gradient. It has the parameter's shape, and starts at zero.
        - `mu_product`: $P_t$, a float64 of shape `()` that starts at 1.
        - `step`: the number of steps that this parameter has had, an integer of shape `()`.

    Examples:
        Here every $\mu_t$ is $1/4$. A gradient of 2 gives $m = 1$, $\hat{m} = 4/15 + 2$ and $\hat{v} = 4$, so the first
        step moves by $0.15 \cdot 17/15 = 0.17$.

        >>> w = mg.tensor(1.0, requires_grad=True)
        >>> _ = optim.NAdamConfig(beta1=0.5, momentum_decay=0).init().step(0.15, [w], (2 * w).backward())
        >>> round(w.item(), 4)
        0.83

    References:
        Dozat (2016), "Incorporating Nesterov Momentum into Adam".
    """

    beta1: float = hyperparameter(0.9, at_least=0, below=1)
    beta2: float = hyperparameter(0.999, at_least=0, below=1)
    epsilon: float = hyperparameter(1e-8, at_least=0)
    momentum_decay: float = hyperparameter(4e-3, at_least=0)
    decoupled_weight_decay: bool = False

    def init_state(self, param: Tensor) -> State:
        return {"step": step_count(), "mu_product": scalar(1.0), "m": zeros_like(param), "v": zeros_like(param)}

    def update(self, lr: Tensor, param: Tensor, grad: Tensor, state: State) -> tuple[Tensor, State]:
        t = state["step"] + 1
        mu, next_mu = (self.beta1 * (1 - 0.96 ** (n * self.momentum_decay) / 2) for n in (t, t + 1))
        mu_product = state["mu_product"] * mu
        m = self.beta1 * state["m"] + (1 - self.beta1) * grad
        v = self.beta2 * state["v"] + (1 - self.beta2) * grad * grad
        m_hat = next_mu / (1 - mu_product * next_mu) * m + (1 - mu) / (1 - mu_product) * grad
        change = lr * m_hat / ((v / (1 - self.beta2**t)).sqrt() + self.epsilon)
        return self.decayed(lr, param) - change, {"step": t, "mu_product": mu_product, "m": m, "v": v}

    # Each field has a `with_<field>` method, which is made on demand. These lines declare them for type checkers.
    if TYPE_CHECKING:
        with_beta1: ClassVar[With[float]]
        with_beta2: ClassVar[With[float]]
        with_epsilon: ClassVar[With[float]]
        with_momentum_decay: ClassVar[With[float]]
        with_decoupled_weight_decay: ClassVar[With[bool]]
        __getattr__: ClassVar[None]  # type: ignore[assignment, misc]  # any other name is a type error
