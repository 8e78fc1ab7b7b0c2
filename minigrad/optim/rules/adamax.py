"""Adamax."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from minigrad.core import Tensor
from minigrad.ops.creation import zeros_like
from minigrad.ops.piecewise import maximum
from minigrad.optim.base_rule import State, step_count
from minigrad.optim.config import OptimizerConfig, With
from minigrad.optim.validation import hyperparameter


@dataclass(frozen=True)
class AdamaxConfig(OptimizerConfig):
    """Adam with a fading maximum in place of the root mean square (Kingma and Ba, 2015, section 7.1).

    m = beta1 * m + (1 - beta1) * g
    u = max(beta2 * u, |g| + epsilon)
    w -= lr / (1 - beta1**t) * m / u
    """

    beta1: float = hyperparameter(0.9, at_least=0, below=1)
    beta2: float = hyperparameter(0.999, at_least=0, below=1)
    epsilon: float = hyperparameter(1e-8, at_least=0)

    def init_state(self, param: Tensor) -> State:
        return {"step": step_count(), "m": zeros_like(param), "u": zeros_like(param)}

    def update(self, lr: Tensor, param: Tensor, grad: Tensor, state: State) -> tuple[Tensor, State]:
        t = state["step"] + 1
        m = self.beta1 * state["m"] + (1 - self.beta1) * grad
        u = maximum(self.beta2 * state["u"], abs(grad) + self.epsilon)
        return param - lr / (1 - self.beta1**t) * m / u, {"step": t, "m": m, "u": u}

    if TYPE_CHECKING:
        with_beta1: ClassVar[With[float]]
        with_beta2: ClassVar[With[float]]
        with_epsilon: ClassVar[With[float]]
        __getattr__: ClassVar[None]  # type: ignore[assignment, misc]  # any other name is a type error
