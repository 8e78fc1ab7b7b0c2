"""The update rule of Muon.

`OptimizerAdaptor` calls `update` for each parameter, after it has clipped the gradient.
Muon's weight decay is decoupled, which means that `update` itself shrinks the parameter.
"""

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
    r"""Muon, which makes a matrix's momentum nearly orthogonal and steps along the result. It updates only matrices.

    Each Newton-Schulz iteration keeps the singular vectors of $X$, and maps each singular value $\sigma$ to
    $a \sigma + b \sigma^3 + c \sigma^5$. Repeated, that brings the singular values near to 1, so the step is about as
    long in the momentum's weak directions as in its strong ones. Give biases and other parameters that are not matrices
    another config, with `opt.add_group(lambda path, p: p.ndim != 2, optim.AdamWConfig())`.

    $$
    \begin{aligned}
    m &\leftarrow \mu m + (1 - \mu) g \\
    X &= \mu m + (1 - \mu) g \quad \text{(without Nesterov, } X = m \text{)} \\
    X &\leftarrow X / \max(\|X\|_F, \epsilon) \\
    X &\leftarrow a X + b (X X^T) X + c (X X^T)^2 X \quad \text{(repeated } k \text{ times)} \\
    \theta &\leftarrow (1 - \eta \lambda) \theta - \eta s X
    \end{aligned}
    $$

    Here $\theta$ is a parameter, $g$ is its gradient and $\eta$ is the learning rate.
    The Frobenius norm $\|X\|_F$ is the root of the sum of the squares of the elements.

    Args:
        momentum: $\mu$, the share of $m$ that each step keeps, in $[0, 1)$.
        nesterov: Whether to use Nesterov's form, which blends the gradient into $X$ once more.
        ns_coefficients: $(a, b, c)$, the coefficients of the Newton-Schulz iteration.
        epsilon: $\epsilon$, the least norm that $X$ is divided by. It must be above 0.
        ns_steps: $k$, the number of Newton-Schulz iterations, from 1 to 99.
        adjust_lr_fn: How the scale $s$ follows from the shape, for a parameter of $R$ rows and $C$ columns. None and
            `"original"` give $\sqrt{\max(1, R / C)}$, and `"match_rms_adamw"` gives $0.2 \sqrt{\max(R, C)}$.
        weight_decay: $\lambda$, which shrinks the parameter directly and stays out of the state. None means 0.
        grad_clipping: An `optim.GradientClippingConfig` that limits $g$ before anything else uses it, or None.

    State:
        - `m`: $m$, the moving average of the gradient. It has the parameter's shape `(R, C)`, and starts at zero.

    Examples:
        A diagonal gradient of 3 and 4 is normalised to 0.6 and 0.8. One iteration of $1.5 \sigma - 0.5 \sigma^3$ takes
        those to 0.792 and 0.944.

        >>> w = mg.zeros((2, 2), requires_grad=True)
        >>> opt = optim.MuonConfig(ns_coefficients=(1.5, -0.5, 0), ns_steps=1).init()
        >>> _ = opt.step(1.0, [w], (w * [[3, 0], [0, 4]]).sum().backward())
        >>> w.numpy().diagonal().round(3)
        array([-0.792, -0.944], dtype=float32)

    References:
        Jordan et al. (2024), "Muon: An optimizer for hidden layers in neural networks".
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
                "Give the other parameters their own config: "
                "opt.add_group(lambda path, p: p.ndim != 2, optim.AdamWConfig()).",
            )
        return {"m": zeros_like(param)}

    def update(self, lr: Tensor, param: Tensor, grad: Tensor, state: State) -> tuple[Tensor, State]:
        m = self.momentum * state["m"] + (1 - self.momentum) * grad
        x = self.momentum * m + (1 - self.momentum) * grad if self.nesterov else m
        rows, columns = param.shape
        is_tall = rows > columns
        if is_tall:
            # Iterating on the transpose gives the transposed result, and makes X X^T the smaller of the two squares.
            x = x.T
        # The norm is summed in float64. As a `scalar` it acts like a Python number, so `x` keeps its dtype.
        norm = scalar(x.astype("float64").square().sum()).sqrt()
        x = x / maximum(norm, self.epsilon)
        a, b, c = self.ns_coefficients
        for _ in range(self.ns_steps):
            gram = x @ x.T
            x = a * x + (b * gram + c * (gram @ gram)) @ x
        if self.adjust_lr_fn == "match_rms_adamw":
            scale = 0.2 * math.sqrt(max(rows, columns))
        else:
            scale = math.sqrt(max(1, rows / max(columns, 1)))
        return self.decayed(lr, param) - lr * scale * (x.T if is_tall else x), {"m": m}

    # Each field has a `with_<field>` method, which is made on demand. These lines declare them for type checkers.
    if TYPE_CHECKING:
        with_momentum: ClassVar[With[float]]
        with_nesterov: ClassVar[With[bool]]
        with_ns_coefficients: ClassVar[With[tuple[float, float, float]]]
        with_epsilon: ClassVar[With[float]]
        with_ns_steps: ClassVar[With[int]]
        with_adjust_lr_fn: ClassVar[With[Literal["original", "match_rms_adamw"] | None]]
        __getattr__: ClassVar[None]  # type: ignore[assignment, misc]  # any other name is a type error
