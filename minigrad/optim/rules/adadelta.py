"""Adadelta."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from minigrad.core import Tensor
from minigrad.ops.creation import zeros_like
from minigrad.optim.base_rule import State
from minigrad.optim.config import OptimizerConfig, With
from minigrad.optim.validation import hyperparameter


@dataclass(frozen=True)
class AdadeltaConfig(OptimizerConfig):
    """Steps take their size from the recent steps (Zeiler, 2012). The paper's `lr` is 1.

    v = rho * v + (1 - rho) * g**2
    d = g * sqrt(u + epsilon) / sqrt(v + epsilon)
    u = rho * u + (1 - rho) * d**2
    w -= lr * d
    """

    rho: float = hyperparameter(0.9, at_least=0, below=1)
    epsilon: float = hyperparameter(1e-6, above=0)

    def init_state(self, param: Tensor) -> State:
        return {"v": zeros_like(param), "u": zeros_like(param)}

    def update(self, lr: Tensor, param: Tensor, grad: Tensor, state: State) -> tuple[Tensor, State]:
        v = self.rho * state["v"] + (1 - self.rho) * grad * grad
        delta = grad * (state["u"] + self.epsilon).sqrt() / (v + self.epsilon).sqrt()
        return param - lr * delta, {"v": v, "u": self.rho * state["u"] + (1 - self.rho) * delta * delta}

    if TYPE_CHECKING:
        with_rho: ClassVar[With[float]]
        with_epsilon: ClassVar[With[float]]
        __getattr__: ClassVar[None]  # type: ignore[assignment, misc]  # any other name is a type error
