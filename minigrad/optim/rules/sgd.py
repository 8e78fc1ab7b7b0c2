"""Stochastic gradient descent."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from minigrad.core import Tensor
from minigrad.ops.creation import zeros_like
from minigrad.ops.logic import where
from minigrad.optim.base_rule import State, step_count
from minigrad.optim.config import OptimizerConfig, With
from minigrad.optim.validation import hyperparameter


@dataclass(frozen=True)
class SGDConfig(OptimizerConfig):
    """Gradient descent with momentum (Polyak, 1964; Nesterov's form from Sutskever et al., 2013).

        b = g on the first step, then momentum * b + (1 - dampening) * g
        w -= lr * (g + momentum * b if nesterov else b)

    Without momentum it is `w -= lr * g`, and `dampening` and `nesterov` have no effect.
    """

    momentum: float = hyperparameter(0.0, at_least=0, below=1)
    dampening: float = hyperparameter(0.0, at_least=0, at_most=1)
    nesterov: bool = False

    def init_state(self, param: Tensor) -> State:
        return {"step": step_count(), "velocity": zeros_like(param)} if self.momentum else {}

    def update(self, lr: Tensor, param: Tensor, grad: Tensor, state: State) -> tuple[Tensor, State]:
        direction = grad
        if self.momentum:
            intake = where(state["step"] == 0, 1.0, 1 - self.dampening)
            velocity = self.momentum * state["velocity"] + intake * grad
            direction = grad + self.momentum * velocity if self.nesterov else velocity
            state = {"step": state["step"] + 1, "velocity": velocity}
        return param - lr * direction, state

    if TYPE_CHECKING:
        with_momentum: ClassVar[With[float]]
        with_dampening: ClassVar[With[float]]
        with_nesterov: ClassVar[With[bool]]
        __getattr__: ClassVar[None]  # type: ignore[assignment, misc]  # any other name is a type error
