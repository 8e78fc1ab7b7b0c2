"""NAdam."""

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
    """Adam with Nesterov's look-ahead, and a momentum that warms up (Dozat, 2016).

    mu(t) = beta1 * (1 - 0.96**(t * momentum_decay) / 2), and P(t) = mu(1) * ... * mu(t)
    m and v_hat are Adam's
    m_hat = mu(t + 1) * m / (1 - P(t + 1)) + (1 - mu(t)) * g / (1 - P(t))
    w -= lr * m_hat / (sqrt(v_hat) + epsilon)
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
        product = state["mu_product"] * mu
        m = self.beta1 * state["m"] + (1 - self.beta1) * grad
        v = self.beta2 * state["v"] + (1 - self.beta2) * grad * grad
        m_hat = next_mu / (1 - product * next_mu) * m + (1 - mu) / (1 - product) * grad
        change = lr * m_hat / ((v / (1 - self.beta2**t)).sqrt() + self.epsilon)
        return self.decayed(lr, param) - change, {"step": t, "mu_product": product, "m": m, "v": v}

    if TYPE_CHECKING:
        with_beta1: ClassVar[With[float]]
        with_beta2: ClassVar[With[float]]
        with_epsilon: ClassVar[With[float]]
        with_momentum_decay: ClassVar[With[float]]
        with_decoupled_weight_decay: ClassVar[With[bool]]
        __getattr__: ClassVar[None]  # type: ignore[assignment, misc]  # any other name is a type error
