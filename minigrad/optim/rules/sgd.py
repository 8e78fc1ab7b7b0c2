"""Stochastic gradient descent, the simplest update rule. `OptimizerAdaptor` applies it to each parameter."""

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
    r"""Stochastic gradient descent, which moves a parameter $\theta$ against its gradient $g$ at learning rate $\eta$.

    $$
    \begin{aligned}
    g &\leftarrow g + \lambda \theta \\
    b &\leftarrow \mu b + (1 - \tau) g \quad \text{(on the first step, } b \leftarrow g \text{)} \\
    \theta &\leftarrow \theta - \eta b \quad \text{(with Nesterov, } \theta - \eta (g + \mu b) \text{)}
    \end{aligned}
    $$

    Args:
        momentum: $\mu$, in $[0, 1)$. With 0, the step is $\theta - \eta g$, and the next two arguments have no effect.
        dampening: $\tau$, the share of each new gradient that is left out of the velocity $b$, in $[0, 1]$.
        nesterov: Whether to use Nesterov's form, which looks one step ahead along the velocity.
        weight_decay: $\lambda$, or None for 0. The optimizer adds $\lambda \theta$ to $g$ before it calls `update`.
        grad_clipping: An `optim.GradientClippingConfig` that limits $g$ before anything else uses it, or None.

    State:
        With momentum only: `velocity`, which is $b$ and has the parameter's shape, and `step`, a count of shape `()`.

    Examples:
        >>> w = mg.tensor(1.0, requires_grad=True)
        >>> optim.SGDConfig().init().step(0.1, [w], (2 * w).backward())  # 1 - 0.1 * 2
        [tensor(0.8, requires_grad=True)]

    References:
        - Polyak (1964), "Some methods of speeding up the convergence of iteration methods".
        - Sutskever et al. (2013), "On the importance of initialization and momentum in deep learning".
    """

    momentum: float = hyperparameter(0.0, at_least=0, below=1)
    dampening: float = hyperparameter(0.0, at_least=0, at_most=1)
    nesterov: bool = False

    def init_state(self, param: Tensor) -> State:
        return {"step": step_count(), "velocity": zeros_like(param)} if self.momentum else {}

    def update(self, lr: Tensor, param: Tensor, grad: Tensor, state: State) -> tuple[Tensor, State]:
        direction = grad
        if self.momentum:
            # The first gradient is not dampened. Unlike an `if` on a tensor's value, `where` can be compiled.
            grad_share = where(state["step"] == 0, 1.0, 1 - self.dampening)
            velocity = self.momentum * state["velocity"] + grad_share * grad
            direction = grad + self.momentum * velocity if self.nesterov else velocity
            state = {"step": state["step"] + 1, "velocity": velocity}
        return param - lr * direction, state

    # Each field has a `with_<field>` method, which is made on demand. These lines declare them for type checkers.
    if TYPE_CHECKING:
        with_momentum: ClassVar[With[float]]
        with_dampening: ClassVar[With[float]]
        with_nesterov: ClassVar[With[bool]]
        __getattr__: ClassVar[None]  # type: ignore[assignment, misc]  # any other name is a type error
