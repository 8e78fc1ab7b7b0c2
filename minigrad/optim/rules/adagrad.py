"""Adagrad."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from minigrad.core import Tensor
from minigrad.ops.creation import full_like
from minigrad.optim.base_rule import State, step_count
from minigrad.optim.config import OptimizerConfig, With
from minigrad.optim.validation import hyperparameter


@dataclass(frozen=True)
class AdagradConfig(OptimizerConfig):
    """Each element's step shrinks with the sum of its squared gradients (Duchi et al., 2011).

    s = s + g**2, starting from initial_accumulator_value
    w -= lr / (1 + (t - 1) * lr_decay) * g / (sqrt(s) + epsilon)
    """

    lr_decay: float = hyperparameter(0.0, at_least=0)
    initial_accumulator_value: float = hyperparameter(0.0, at_least=0)
    epsilon: float = hyperparameter(1e-10, at_least=0)

    def init_state(self, param: Tensor) -> State:
        return {"step": step_count(), "sum": full_like(param, self.initial_accumulator_value)}

    def update(self, lr: Tensor, param: Tensor, grad: Tensor, state: State) -> tuple[Tensor, State]:
        squares = state["sum"] + grad * grad
        rate = lr / (1 + state["step"] * self.lr_decay)
        return param - rate * grad / (squares.sqrt() + self.epsilon), {"step": state["step"] + 1, "sum": squares}

    if TYPE_CHECKING:
        with_lr_decay: ClassVar[With[float]]
        with_initial_accumulator_value: ClassVar[With[float]]
        with_epsilon: ClassVar[With[float]]
        __getattr__: ClassVar[None]  # type: ignore[assignment, misc]  # any other name is a type error
