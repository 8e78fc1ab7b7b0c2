"""Lion."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from minigrad.core import Tensor
from minigrad.ops.creation import zeros_like
from minigrad.optim.base_rule import State
from minigrad.optim.config import OptimizerConfig, With
from minigrad.optim.validation import hyperparameter


@dataclass(frozen=True)
class LionConfig(OptimizerConfig):
    """Every element moves by the same amount, so use a smaller `lr` than for Adam (Chen et al., 2023).

    w -= lr * (sign(beta1 * m + (1 - beta1) * g) + weight_decay * w)
    m = beta2 * m + (1 - beta2) * g
    """

    beta1: float = hyperparameter(0.9, at_least=0, below=1)
    beta2: float = hyperparameter(0.99, at_least=0, below=1)
    decoupled_weight_decay = True

    def init_state(self, param: Tensor) -> State:
        return {"m": zeros_like(param)}

    def update(self, lr: Tensor, param: Tensor, grad: Tensor, state: State) -> tuple[Tensor, State]:
        direction = (self.beta1 * state["m"] + (1 - self.beta1) * grad).sign()
        return self.decayed(lr, param) - lr * direction, {"m": self.beta2 * state["m"] + (1 - self.beta2) * grad}

    if TYPE_CHECKING:
        with_beta1: ClassVar[With[float]]
        with_beta2: ClassVar[With[float]]
        __getattr__: ClassVar[None]  # type: ignore[assignment, misc]  # any other name is a type error
