"""RMSProp."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from minigrad.core import Tensor
from minigrad.ops.creation import zeros_like
from minigrad.ops.piecewise import maximum
from minigrad.optim.base_rule import State
from minigrad.optim.config import OptimizerConfig, With
from minigrad.optim.validation import hyperparameter


@dataclass(frozen=True)
class RMSPropConfig(OptimizerConfig):
    """RMSProp (Tieleman and Hinton, 2012; centred as in Graves, 2013): PyTorch's maths, Burn's defaults.

    v = alpha * v + (1 - alpha) * g**2
    a = alpha * a + (1 - alpha) * g          if centered, else 0
    b = momentum * b + g / (sqrt(v - a**2) + epsilon)
    w -= lr * b
    """

    alpha: float = hyperparameter(0.99, at_least=0, below=1)
    momentum: float = hyperparameter(0.9, at_least=0, below=1)
    epsilon: float = hyperparameter(1e-5, at_least=0)
    centered: bool = False

    def init_state(self, param: Tensor) -> State:
        names = ["square"] + ["mean"] * self.centered + ["velocity"] * bool(self.momentum)
        return {name: zeros_like(param) for name in names}

    def update(self, lr: Tensor, param: Tensor, grad: Tensor, state: State) -> tuple[Tensor, State]:
        spread = self.alpha * state["square"] + (1 - self.alpha) * grad * grad
        new = {"square": spread}
        if self.centered:
            mean = new["mean"] = self.alpha * state["mean"] + (1 - self.alpha) * grad
            spread = maximum(spread - mean * mean, 0)  # rounding can take the difference below zero
        direction = grad / (spread.sqrt() + self.epsilon)
        if self.momentum:
            direction = new["velocity"] = self.momentum * state["velocity"] + direction
        return param - lr * direction, new

    if TYPE_CHECKING:
        with_alpha: ClassVar[With[float]]
        with_momentum: ClassVar[With[float]]
        with_epsilon: ClassVar[With[float]]
        with_centered: ClassVar[With[bool]]
        __getattr__: ClassVar[None]  # type: ignore[assignment, misc]  # any other name is a type error
