"""The update rule of RAdam.

`OptimizerAdaptor` calls `update` for each parameter, after it has clipped the gradient. It has also added any weight
decay to the gradient, unless the decay is decoupled: then `self.decayed` shrinks the parameter instead.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from minigrad.core import Tensor
from minigrad.ops.creation import zeros_like
from minigrad.ops.logic import where
from minigrad.optim.base_rule import State, step_count
from minigrad.optim.config import OptimizerConfig, With
from minigrad.optim.validation import hyperparameter


@dataclass(frozen=True)
class RAdamConfig(OptimizerConfig):
    r"""RAdam (rectified Adam), which divides by $\sqrt{v}$ only once that average rests on enough gradients.

    $\rho_t$ estimates how many gradients $v$ rests on. While it is at most 5, the step is along the averaged gradient
    alone. After that the step is Adam's, times a factor $r_t$ that rises towards 1.

    $$
    \begin{aligned}
    g &\leftarrow g + \lambda \theta \\
    m &\leftarrow \beta_1 m + (1 - \beta_1) g, \quad \hat{m} = m / (1 - \beta_1^t) \\
    v &\leftarrow \beta_2 v + (1 - \beta_2) g^2 \\
    \rho_\infty &= \frac{2}{1 - \beta_2} - 1, \quad \rho_t = \rho_\infty - \frac{2 t \beta_2^t}{1 - \beta_2^t} \\
    r_t &= \sqrt{\frac{(\rho_t - 4) (\rho_t - 2) \rho_\infty}{(\rho_\infty - 4) (\rho_\infty - 2) \rho_t}}
    \end{aligned}
    $$

    $$
    \theta \leftarrow \begin{cases}
    \theta - \eta \hat{m} r_t \frac{\sqrt{1 - \beta_2^t}}{\sqrt{v} + \epsilon} & \text{if } \rho_t > 5 \\
    \theta - \eta \hat{m} & \text{otherwise}
    \end{cases}
    $$

    Here $\theta$ is a parameter, $g$ is its gradient, $\eta$ is the learning rate, and $t$ counts steps from 1.

    Args:
        beta1: $\beta_1$, the share of $m$ that each step keeps, in $[0, 1)$.
        beta2: $\beta_2$, the share of $v$ that each step keeps, in $[0, 1)$.
        epsilon: $\epsilon$, which keeps the denominator away from zero.
        decoupled_weight_decay: If True, the first equation becomes $\theta \leftarrow (1 - \eta \lambda) \theta$,
            as in `optim.AdamWConfig`.
        weight_decay: $\lambda$, the strength of the weight decay. None means 0.
        grad_clipping: An `optim.GradientClippingConfig` that limits $g$ before anything else uses it, or None.

    State:
        - `m`: $m$, the moving average of the gradient. It has the parameter's shape, and starts at zero.
        - `v`: $v$, the moving average of the squared gradient. It has the parameter's shape, and starts at zero.
        - `step`: the number of steps that this parameter has had, an integer of shape `()`.

    Examples:
        The first step has $\rho_1 = 1$ and $\hat{m} = g$, so it is a step of plain gradient descent: $1 - 0.1 \cdot 2$.

        >>> w = mg.tensor(1.0, requires_grad=True)
        >>> _ = optim.RAdamConfig().init().step(0.1, [w], (2 * w).backward())
        >>> round(w.item(), 4)
        0.8

    References:
        Liu et al. (2020), "On the Variance of the Adaptive Learning Rate and Beyond".
    """

    beta1: float = hyperparameter(0.9, at_least=0, below=1)
    beta2: float = hyperparameter(0.999, at_least=0, below=1)
    epsilon: float = hyperparameter(1e-8, at_least=0)
    decoupled_weight_decay: bool = False

    def init_state(self, param: Tensor) -> State:
        return {"step": step_count(), "m": zeros_like(param), "v": zeros_like(param)}

    def update(self, lr: Tensor, param: Tensor, grad: Tensor, state: State) -> tuple[Tensor, State]:
        t = state["step"] + 1
        m = self.beta1 * state["m"] + (1 - self.beta1) * grad
        v = self.beta2 * state["v"] + (1 - self.beta2) * grad * grad
        rho_infinity = 2 / (1 - self.beta2) - 1
        v_correction = 1 - self.beta2**t
        rho = rho_infinity - 2 * t * self.beta2**t / v_correction
        # On the first steps `r` may be NaN, but `where` then takes the other branch.
        r = ((rho - 4) * (rho - 2) * rho_infinity / ((rho_infinity - 4) * (rho_infinity - 2) * rho)).sqrt()
        direction = where(rho > 5, m * (r * v_correction.sqrt()) / (v.sqrt() + self.epsilon), m)
        return self.decayed(lr, param) - lr / (1 - self.beta1**t) * direction, {"step": t, "m": m, "v": v}

    # Each field has a `with_<field>` method, which is made on demand. These lines declare them for type checkers.
    if TYPE_CHECKING:
        with_beta1: ClassVar[With[float]]
        with_beta2: ClassVar[With[float]]
        with_epsilon: ClassVar[With[float]]
        with_decoupled_weight_decay: ClassVar[With[bool]]
        __getattr__: ClassVar[None]  # type: ignore[assignment, misc]  # any other name is a type error
