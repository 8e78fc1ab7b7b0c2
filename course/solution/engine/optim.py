"""Lab 6: three update rules, and the one adaptor that applies any of them to a model."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from engine.backward import Gradients
from engine.grad_adaptor import GradAdaptor, MultiGradientsParams
from engine.nn import Module

State = dict[str, Any]  # what an update rule remembers about one parameter, as arrays and numbers


class OptimizerConfig:
    """An optimizer's hyperparameters, with its maths for one parameter. A subclass defines the two methods."""

    init_state: Callable[..., State]  # returns a parameter's state before its first step
    update: Callable[..., tuple[np.ndarray, State]]  # returns the new values and the new state, and changes nothing

    def init(self) -> OptimizerAdaptor:
        return OptimizerAdaptor(self)


@dataclass
class SGDConfig(OptimizerConfig):
    momentum: float = 0.0

    def init_state(self, param: np.ndarray) -> State:
        return {"velocity": np.zeros_like(param)}

    def update(self, lr: float, param: np.ndarray, grad: np.ndarray, state: State) -> tuple[np.ndarray, State]:
        # BEGIN TASK 6.1
        velocity = self.momentum * state["velocity"] + grad
        return param - lr * velocity, {"velocity": velocity}
        # END TASK


@dataclass
class RMSPropConfig(OptimizerConfig):
    alpha: float = 0.99
    epsilon: float = 1e-5

    def init_state(self, param: np.ndarray) -> State:
        return {"square": np.zeros_like(param)}

    def update(self, lr: float, param: np.ndarray, grad: np.ndarray, state: State) -> tuple[np.ndarray, State]:
        # BEGIN TASK 6.2
        square = self.alpha * state["square"] + (1 - self.alpha) * grad**2
        return param - lr * grad / (np.sqrt(square) + self.epsilon), {"square": square}
        # END TASK


@dataclass
class AdamWConfig(OptimizerConfig):
    beta1: float = 0.9
    beta2: float = 0.999
    epsilon: float = 1e-8
    weight_decay: float = 0.01

    def init_state(self, param: np.ndarray) -> State:
        return {"m": np.zeros_like(param), "v": np.zeros_like(param), "step": 0}

    def update(self, lr: float, param: np.ndarray, grad: np.ndarray, state: State) -> tuple[np.ndarray, State]:
        # BEGIN TASK 6.3
        step = state["step"] + 1
        m = self.beta1 * state["m"] + (1 - self.beta1) * grad
        v = self.beta2 * state["v"] + (1 - self.beta2) * grad**2
        m_hat = m / (1 - self.beta1**step)
        v_hat = v / (1 - self.beta2**step)
        decayed = (1 - lr * self.weight_decay) * param
        return decayed - lr * m_hat / (np.sqrt(v_hat) + self.epsilon), {"m": m, "v": v, "step": step}
        # END TASK


class OptimizerAdaptor:
    """The optimizer itself. It knows about models and ids, so that the update rules do not have to."""

    def __init__(self, config: OptimizerConfig) -> None:
        self.config = config
        self.states: dict[int, State] = {}  # each parameter's state, under the parameter's id

    def step(self, lr: float, model: Module, grads: Gradients | MultiGradientsParams) -> None:
        """Update each parameter of the model that has a gradient. Leave the others, and their states, alone."""
        gradients = GradAdaptor(grads)
        # BEGIN TASK 6.4
        for param in model.parameters():
            grad = gradients.remove(param.id)
            if grad is None:
                continue
            if param.id not in self.states:
                self.states[param.id] = self.config.init_state(param.data)
            param.data, self.states[param.id] = self.config.update(lr, param.data, grad.data, self.states[param.id])
        # END TASK
