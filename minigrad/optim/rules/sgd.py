"""Stochastic gradient descent."""

from dataclasses import dataclass
from typing import Any

from minigrad.core.arrays import blocks
from minigrad.core.device import Array
from minigrad.core.tensors import Tensor
from minigrad.ops.creation import zeros_like
from minigrad.ops.logic import where
from minigrad.optim.config import OptimizerConfig, State, step_count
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
        if not self.momentum:
            return param - lr * grad, {}
        intake = where(state["step"] == 0, 1.0, 1 - self.dampening)
        velocity = self.momentum * state["velocity"] + intake * grad
        direction = grad + self.momentum * velocity if self.nesterov else velocity
        return param - lr * direction, {"step": state["step"] + 1, "velocity": velocity}

    def _update_in_place(self, xp: Any, lr: float, param: Array, grad: Array, state: dict[str, Array]) -> None:
        if not self.momentum:
            for w, g, scratch in blocks(xp, param, grad):
                w -= xp.multiply(g, lr, out=scratch)
            return
        intake = 1 - self.dampening if state["step"] else 1.0
        state["step"] += 1
        for w, g, velocity, scratch in blocks(xp, param, grad, state["velocity"]):
            velocity *= self.momentum
            velocity += xp.multiply(g, intake, out=scratch)
            direction = g + self.momentum * velocity if self.nesterov else velocity
            w -= xp.multiply(direction, lr, out=scratch)
