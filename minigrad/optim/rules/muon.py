"""Muon."""

import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, ClassVar, Literal

from minigrad.core import Tensor
from minigrad.core.errors import ShapeError
from minigrad.ops.creation import zeros_like
from minigrad.ops.operands import scalar
from minigrad.ops.piecewise import maximum
from minigrad.optim.base_rule import State
from minigrad.optim.config import OptimizerConfig, With
from minigrad.optim.validation import hyperparameter


@dataclass(frozen=True)
class MuonConfig(OptimizerConfig):
    """Momentum, made nearly orthogonal by Newton-Schulz steps (Jordan et al., 2024). For matrices only.

    m = momentum * m + (1 - momentum) * g
    X = momentum * m + (1 - momentum) * g if nesterov else m, divided by max(its norm, epsilon)
    ns_steps times, with (a, b, c) = ns_coefficients and A = X X^T:  X = a * X + (b * A + c * A A) X
    w -= lr * (scale * X + weight_decay * w)

    The scale is sqrt(max(1, rows / columns)), or with "match_rms_adamw" 0.2 * sqrt(max(rows, columns)).
    """

    weight_decay: float | None = field(default=0.1, kw_only=True)
    momentum: float = hyperparameter(0.95, at_least=0, below=1)
    nesterov: bool = True
    ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315)
    epsilon: float = hyperparameter(1e-7, above=0)
    ns_steps: int = hyperparameter(5, at_least=1, below=100)
    adjust_lr_fn: Literal["original", "match_rms_adamw"] | None = None
    decoupled_weight_decay = True

    def init_state(self, param: Tensor) -> State:
        if param.ndim != 2:
            raise ShapeError(
                f"Muon updates only matrices, not shape {param.shape}.",
                "Give the others another rule: opt.add_group(lambda path, p: p.ndim != 2, optim.AdamWConfig()).",
            )
        return {"m": zeros_like(param)}

    def update(self, lr: Tensor, param: Tensor, grad: Tensor, state: State) -> tuple[Tensor, State]:
        m = self.momentum * state["m"] + (1 - self.momentum) * grad
        x = self.momentum * m + (1 - self.momentum) * grad if self.nesterov else m
        rows, columns = param.shape
        x = x.T if rows > columns else x  # so that X X^T is the smaller square
        x = x / maximum(scalar(x.astype("float64").square().sum()).sqrt(), self.epsilon)
        a, b, c = self.ns_coefficients
        for _ in range(self.ns_steps):
            gram = x @ x.T
            x = a * x + (b * gram + c * (gram @ gram)) @ x
        if self.adjust_lr_fn == "match_rms_adamw":
            scale = 0.2 * math.sqrt(max(rows, columns))
        else:
            scale = math.sqrt(max(1, rows / max(columns, 1)))
        return self.decayed(lr, param) - lr * scale * (x.T if rows > columns else x), {"m": m}

    if TYPE_CHECKING:
        with_momentum: ClassVar[With[float]]
        with_nesterov: ClassVar[With[bool]]
        with_ns_coefficients: ClassVar[With[tuple[float, float, float]]]
        with_epsilon: ClassVar[With[float]]
        with_ns_steps: ClassVar[With[int]]
        with_adjust_lr_fn: ClassVar[With[Literal["original", "match_rms_adamw"] | None]]
        __getattr__: ClassVar[None]  # type: ignore[assignment, misc]  # any other name is a type error
