"""Adan."""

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
    """Adaptive Nesterov momentum (Xie et al., 2022). As in Adam, a beta is the share kept: 1 less the paper's.

    d = g - the previous g, and 0 on the first step
    m = beta1 * m + (1 - beta1) * g
    v = beta2 * v + (1 - beta2) * d
    n = beta3 * n + (1 - beta3) * (g + beta2 * d)**2
    w = (w - lr * (m_hat + beta2 * v_hat) / (sqrt(n_hat) + epsilon)) / (1 + lr * weight_decay)

    A hat is Adam's bias correction.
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
        # The rate and the bias corrections are scalars, so they are folded in before they meet a tensor.
        ahead = lr / (1 - self.beta1**t) * m + lr * self.beta2 / (1 - self.beta2**t) * v
        moved = param - ahead / (n.sqrt() * (1 - self.beta3**t) ** -0.5 + self.epsilon)
        moved = moved / (1 + lr * self.weight_decay) if self.weight_decay else moved
        return moved, {"step": t, "m": m, "v": v, "n": n, "previous": grad}

    if TYPE_CHECKING:
        with_beta1: ClassVar[With[float]]
        with_beta2: ClassVar[With[float]]
        with_beta3: ClassVar[With[float]]
        with_epsilon: ClassVar[With[float]]
        __getattr__: ClassVar[None]  # type: ignore[assignment, misc]  # any other name is a type error
