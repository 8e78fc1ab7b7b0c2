"""RAdam."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from minigrad.core import Tensor
from minigrad.ops.creation import zeros_like
from minigrad.ops.logic import where
from minigrad.optim.base_rule import State, step_count
from minigrad.optim.config import OptimizerConfig, With
from minigrad.optim.validation import hyperparameter


@dataclass(frozen=True)
class RAdamConfig(OptimizerConfig):
    """Adam that trusts its second moment only once that rests on enough steps (Liu et al., 2020).

    m_hat and v are Adam's
    R = 2 / (1 - beta2) - 1, and rho = R - 2 * t * beta2**t / (1 - beta2**t)
    r = sqrt((rho - 4) * (rho - 2) * R / ((R - 4) * (R - 2) * rho))
    w -= lr * m_hat * (r * sqrt(1 - beta2**t) / (sqrt(v) + epsilon) if rho > 5 else 1)
    """

    beta1: float = hyperparameter(0.9, at_least=0, below=1)
    beta2: float = hyperparameter(0.999, at_least=0, below=1)
    epsilon: float = hyperparameter(1e-8, at_least=0)
    decoupled_weight_decay: bool = False

    def init_state(self, param: Tensor) -> State:
        return {"step": step_count(), "m": zeros_like(param), "v": zeros_like(param)}

    def update(self, lr: Tensor, param: Tensor, grad: Tensor, state: State) -> tuple[Tensor, State]:
        t = state["step"] + 1
        m = self.beta1 * state["m"] + (1 - self.beta1) * grad
        v = self.beta2 * state["v"] + (1 - self.beta2) * grad * grad
        limit, unbias = 2 / (1 - self.beta2) - 1, 1 - self.beta2**t
        rho = limit - 2 * t * self.beta2**t / unbias
        r = ((rho - 4) * (rho - 2) * limit / ((limit - 4) * (limit - 2) * rho)).sqrt()
        direction = where(rho > 5, m * (r * unbias.sqrt()) / (v.sqrt() + self.epsilon), m)
        return self.decayed(lr, param) - lr / (1 - self.beta1**t) * direction, {"step": t, "m": m, "v": v}

    if TYPE_CHECKING:
        with_beta1: ClassVar[With[float]]
        with_beta2: ClassVar[With[float]]
        with_epsilon: ClassVar[With[float]]
        with_decoupled_weight_decay: ClassVar[With[bool]]
        __getattr__: ClassVar[None]  # type: ignore[assignment, misc]  # any other name is a type error
