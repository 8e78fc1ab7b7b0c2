"""Adam and AdamW."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, ClassVar

from minigrad.core import Tensor
from minigrad.ops.creation import zeros_like
from minigrad.ops.piecewise import maximum
from minigrad.optim.base_rule import State, step_count
from minigrad.optim.config import OptimizerConfig, With
from minigrad.optim.validation import hyperparameter


@dataclass(frozen=True)
class AdamConfig(OptimizerConfig):
    """Adam (Kingma and Ba, 2015), optionally AMSGrad (Reddi et al., 2018). Decay joins the gradient.

    m = beta1 * m + (1 - beta1) * g          m_hat = m / (1 - beta1**t)
    v = beta2 * v + (1 - beta2) * g**2       v_hat = v / (1 - beta2**t), from the largest v so far if amsgrad
    w -= lr * m_hat / (sqrt(v_hat) + epsilon)
    """

    beta1: float = hyperparameter(0.9, at_least=0, below=1)
    beta2: float = hyperparameter(0.999, at_least=0, below=1)
    epsilon: float = hyperparameter(1e-8, at_least=0)
    amsgrad: bool = False

    def init_state(self, param: Tensor) -> State:
        state = {"step": step_count(), "m": zeros_like(param), "v": zeros_like(param)}
        return {**state, "v_max": zeros_like(param)} if self.amsgrad else state

    def update(self, lr: Tensor, param: Tensor, grad: Tensor, state: State) -> tuple[Tensor, State]:
        t = state["step"] + 1
        m = self.beta1 * state["m"] + (1 - self.beta1) * grad
        v = self.beta2 * state["v"] + (1 - self.beta2) * grad * grad
        new = {"step": t, "m": m, "v": v}
        if self.amsgrad:
            v = new["v_max"] = maximum(state["v_max"], v)
        # The bias corrections are scalars, so they are folded in before they meet a tensor.
        root_v_hat = v.sqrt() * (1 - self.beta2**t) ** -0.5
        return self.decayed(lr, param) - m / (root_v_hat + self.epsilon) * (lr / (1 - self.beta1**t)), new

    if TYPE_CHECKING:
        with_beta1: ClassVar[With[float]]
        with_beta2: ClassVar[With[float]]
        with_epsilon: ClassVar[With[float]]
        with_amsgrad: ClassVar[With[bool]]
        __getattr__: ClassVar[None]  # type: ignore[assignment, misc]  # any other name is a type error


@dataclass(frozen=True)
class AdamWConfig(AdamConfig):
    """Adam with decay kept out of the moments (Loshchilov and Hutter, 2019).

    w -= lr * (m_hat / (sqrt(v_hat) + epsilon) + weight_decay * w)
    """

    weight_decay: float | None = field(default=0.01, kw_only=True)
    decoupled_weight_decay = True
