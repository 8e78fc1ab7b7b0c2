"""Adam and AdamW."""

import functools
import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from minigrad.core.arrays import blocks
from minigrad.core.device import Array
from minigrad.core.dtypes import DType
from minigrad.core.tensors import Tensor
from minigrad.ops.creation import zeros_like
from minigrad.ops.functions import maximum
from minigrad.optim.config import OptimizerConfig, State, step_count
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

    def _update_in_place(self, xp: Any, lr: float, param: Array, grad: Array, state: dict[str, Array]) -> None:
        state["step"][...] = t = int(state["step"]) + 1
        shrink = 1 - lr * self.weight_decay if self.decoupled_weight_decay and self.weight_decay else 1.0
        beta1, rest1, beta2, rest2, floor, rate, decay = _factors(
            self.beta1, self.beta2, self.epsilon, t, lr, shrink, param.dtype, xp
        )
        multiply, v_used = xp.multiply, state["v_max" if self.amsgrad else "v"]
        for w, g, m, v, peak, scratch in blocks(xp, param, grad, state["m"], state["v"], v_used):
            m *= beta1
            m += multiply(g, rest1, scratch)
            v *= beta2
            v += multiply(multiply(g, rest2, scratch), g, scratch)
            if self.amsgrad:
                xp.maximum(peak, v, out=peak)
            if shrink != 1:
                w *= decay
            xp.sqrt(peak, scratch)
            scratch += floor
            w -= multiply(xp.divide(m, scratch, scratch), rate, scratch)


@functools.lru_cache(16)
def _factors(
    beta1: float, beta2: float, epsilon: float, t: int, lr: float, shrink: float, dtype: DType, xp: Any
) -> list[Any]:
    """One step's numbers, which all parameters share. The correction of `v` goes into epsilon and the rate."""
    root = math.sqrt(1 - beta2**t)
    numbers = [beta1, 1 - beta1, beta2, 1 - beta2, epsilon * root, lr * root / (1 - beta1**t), shrink]
    return [np.array(number, dtype) for number in numbers] if xp is np else numbers  # NumPy takes arrays faster


@dataclass(frozen=True)
class AdamWConfig(AdamConfig):
    """Adam with decay kept out of the moments (Loshchilov and Hutter, 2019).

    w -= lr * (m_hat / (sqrt(v_hat) + epsilon) + weight_decay * w)
    """

    weight_decay: float | None = field(default=0.01, kw_only=True)
    decoupled_weight_decay = True
