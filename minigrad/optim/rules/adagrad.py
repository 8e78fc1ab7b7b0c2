"""The update rule of Adagrad.

`OptimizerAdaptor` calls `update` for each parameter, after it has clipped the gradient and added any weight decay.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from minigrad.core import Tensor
from minigrad.ops.creation import full_like
from minigrad.optim.base_rule import State, step_count
from minigrad.optim.config import OptimizerConfig, With
from minigrad.optim.validation import hyperparameter


@dataclass(frozen=True)
class AdagradConfig(OptimizerConfig):
    r"""Adagrad, which divides each element's gradient by the root of the sum of all its squared gradients so far.

    The sum only grows, so the steps shrink as training goes on, and they shrink least for elements that seldom have
    a gradient.

    $$
    \begin{aligned}
    g &\leftarrow g + \lambda \theta \\
    s &\leftarrow s + g^2 \\
    \theta &\leftarrow \theta - \frac{\eta}{1 + (t - 1) \gamma} \cdot \frac{g}{\sqrt{s} + \epsilon}
    \end{aligned}
    $$

    Here $\theta$ is a parameter, $g$ is its gradient, $\eta$ is the learning rate, and $t$ counts steps from 1.

    Args:
        lr_decay: $\gamma$, which makes the learning rate fall with the number of steps. With 0 it stays constant.
        initial_accumulator_value: The value at which every element of $s$ starts.
        epsilon: $\epsilon$, which keeps the denominator away from zero.
        weight_decay: $\lambda$, which is the same as adding $\lambda \|\theta\|^2 / 2$ to the loss. None means 0.
        grad_clipping: An `optim.GradientClippingConfig` that limits $g$ before anything else uses it, or None.

    State:
        - `sum`: $s$, the sum of the squared gradients. It has the parameter's shape.
        - `step`: the number of steps that this parameter has had, an integer of shape `()`.

    Examples:
        Gradients of 3 and then 4 make $s$ 9 and then 25, so the steps are $0.1 \cdot 3 / 3$ and $0.1 \cdot 4 / 5$.

        >>> w = mg.tensor(1.0, requires_grad=True)
        >>> opt = optim.AdagradConfig().init()
        >>> _ = opt.step(0.1, [w], (3 * w).backward())
        >>> round(w.item(), 4)
        0.9
        >>> _ = opt.step(0.1, [w], (4 * w).backward())
        >>> round(w.item(), 4)
        0.82

    References:
        Duchi, Hazan and Singer (2011), "Adaptive Subgradient Methods for Online Learning and Stochastic Optimization".
    """

    lr_decay: float = hyperparameter(0.0, at_least=0)
    initial_accumulator_value: float = hyperparameter(0.0, at_least=0)
    epsilon: float = hyperparameter(1e-10, at_least=0)

    def init_state(self, param: Tensor) -> State:
        return {"step": step_count(), "sum": full_like(param, self.initial_accumulator_value)}

    def update(self, lr: Tensor, param: Tensor, grad: Tensor, state: State) -> tuple[Tensor, State]:
        squares = state["sum"] + grad * grad
        rate = lr / (1 + state["step"] * self.lr_decay)
        new_param = param - rate * grad / (squares.sqrt() + self.epsilon)
        return new_param, {"step": state["step"] + 1, "sum": squares}

    # Each field has a `with_<field>` method, which is made on demand. These lines declare them for type checkers.
    if TYPE_CHECKING:
        with_lr_decay: ClassVar[With[float]]
        with_initial_accumulator_value: ClassVar[With[float]]
        with_epsilon: ClassVar[With[float]]
        __getattr__: ClassVar[None]  # type: ignore[assignment, misc]  # any other name is a type error
