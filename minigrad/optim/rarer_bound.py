"""The bound forms of the optimizers that are used less often. `bound.py` explains what a bound form is.

Each class takes PyTorch's arguments and builds a config from them. The maths is in `rules/`.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar

from minigrad.autodiff.models import Model
from minigrad.optim.bound import BoundOptimizer, two_betas
from minigrad.optim.config import With
from minigrad.optim.rates import Rate
from minigrad.optim.rules.adadelta import AdadeltaConfig
from minigrad.optim.rules.adagrad import AdagradConfig
from minigrad.optim.rules.adamax import AdamaxConfig
from minigrad.optim.rules.nadam import NAdamConfig
from minigrad.optim.rules.radam import RAdamConfig


class Adagrad(BoundOptimizer):
    r"""Adagrad in PyTorch's style: `optim.AdagradConfig`, bound to parameters and a learning rate.

    It divides each gradient by the root of the sum of all its squares so far.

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
        params: A module, or a list or dict of leaf tensors and modules, or an iterator such as `model.parameters()`.
        lr: $\eta$: a number, a scalar tensor or a schedule, or for an `nn.Ensemble` a list of them.
        lr_decay: $\gamma$, which makes the learning rate fall with the number of steps. With 0 it stays constant.
        weight_decay: $\lambda$, which is the same as adding $\lambda \|\theta\|^2 / 2$ to the loss. None means 0.
        initial_accumulator_value: The value at which every element of $s$ starts.
        eps: $\epsilon$, which keeps the denominator away from zero.
        maximize: Whether to climb the loss, by negating $g$ first.

    State:
        - `sum`: $s$, the sum of the squared gradients. It has the parameter's shape.
        - `step`: the number of steps that this parameter has had, an integer of shape `()`.

    Examples:
        The first step divides the gradient by its own size, so it moves by the learning rate.

        >>> w = mg.tensor(1.0, requires_grad=True)
        >>> _ = optim.Adagrad([w], lr=0.1).step((2 * w).backward())
        >>> round(w.item(), 4)
        0.9

    References:
        Duchi, Hazan and Singer (2011), "Adaptive Subgradient Methods for Online Learning and Stochastic Optimization".
    """

    def __init__(
        self,
        params: Model,
        lr: Rate = 1e-2,
        lr_decay: float = 0.0,
        weight_decay: float | None = 0.0,
        initial_accumulator_value: float = 0.0,
        eps: float = 1e-10,
        *,
        maximize: bool = False,
    ) -> None:
        config = AdagradConfig(lr_decay, initial_accumulator_value, eps, weight_decay=weight_decay)
        super().__init__(params, lr, config, maximize)

    # These lines declare for type checkers the `with_<field>` methods that `__getattr__` makes on demand.
    if TYPE_CHECKING:
        with_lr_decay: ClassVar[With[float]]
        with_initial_accumulator_value: ClassVar[With[float]]
        with_epsilon: ClassVar[With[float]]
        __getattr__: ClassVar[None]  # type: ignore[assignment, misc]  # any other name is a type error


class Adadelta(BoundOptimizer):
    r"""Adadelta in PyTorch's style: `optim.AdadeltaConfig`, bound to parameters and a learning rate.

    It scales the gradient by the size of the recent steps over the size of the recent gradients.

    $$
    \begin{aligned}
    g &\leftarrow g + \lambda \theta \\
    v &\leftarrow \rho v + (1 - \rho) g^2 \\
    \delta &= g \frac{\sqrt{u + \epsilon}}{\sqrt{v + \epsilon}} \\
    u &\leftarrow \rho u + (1 - \rho) \delta^2 \\
    \theta &\leftarrow \theta - \eta \delta
    \end{aligned}
    $$

    Here $\theta$ is a parameter, $g$ is its gradient and $\eta$ is the learning rate. The paper has $\eta = 1$.

    Args:
        params: A module, or a list or dict of leaf tensors and modules, or an iterator such as `model.parameters()`.
        lr: $\eta$: a number, a scalar tensor or a schedule, or for an `nn.Ensemble` a list of them.
        rho: $\rho$, the share of $u$ and of $v$ that each step keeps, in $[0, 1)$.
        eps: $\epsilon$, which must be above 0. Since $u$ starts at zero, it also sets the size of the first steps.
        weight_decay: $\lambda$, which is the same as adding $\lambda \|\theta\|^2 / 2$ to the loss. None means 0.
        maximize: Whether to climb the loss, by negating $g$ first.

    State:
        - `v`: $v$, the moving average of the squared gradient. It has the parameter's shape, and starts at zero.
        - `u`: $u$, the moving average of $\delta^2$. It has the parameter's shape, and starts at zero.

    Examples:
        With these settings, the first step halves the gradient of 2.

        >>> w = mg.tensor(1.0, requires_grad=True)
        >>> _ = optim.Adadelta([w], lr=0.1, rho=0.25, eps=1).step((2 * w).backward())
        >>> round(w.item(), 4)
        0.9

    References:
        Zeiler (2012), "ADADELTA: An Adaptive Learning Rate Method".
    """

    def __init__(
        self,
        params: Model,
        lr: Rate = 1.0,
        rho: float = 0.9,
        eps: float = 1e-6,
        weight_decay: float | None = 0.0,
        *,
        maximize: bool = False,
    ) -> None:
        config = AdadeltaConfig(rho, eps, weight_decay=weight_decay)
        super().__init__(params, lr, config, maximize)

    # These lines declare for type checkers the `with_<field>` methods that `__getattr__` makes on demand.
    if TYPE_CHECKING:
        with_rho: ClassVar[With[float]]
        with_epsilon: ClassVar[With[float]]
        __getattr__: ClassVar[None]  # type: ignore[assignment, misc]  # any other name is a type error


class Adamax(BoundOptimizer):
    r"""Adamax in PyTorch's style: `optim.AdamaxConfig`, bound to parameters and a learning rate.

    It is a form of Adam that divides by a decaying maximum of the gradient's size.

    $$
    \begin{aligned}
    g &\leftarrow g + \lambda \theta \\
    m &\leftarrow \beta_1 m + (1 - \beta_1) g \\
    u &\leftarrow \max(\beta_2 u, |g| + \epsilon) \\
    \theta &\leftarrow \theta - \frac{\eta}{1 - \beta_1^t} \cdot \frac{m}{u}
    \end{aligned}
    $$

    Here $\theta$ is a parameter, $g$ is its gradient, $\eta$ is the learning rate, and $t$ counts steps from 1.

    Args:
        params: A module, or a list or dict of leaf tensors and modules, or an iterator such as `model.parameters()`.
        lr: $\eta$: a number, a scalar tensor or a schedule, or for an `nn.Ensemble` a list of them.
        betas: $(\beta_1, \beta_2)$, the shares of $m$ and of $u$ that each step keeps, both in $[0, 1)$.
        eps: $\epsilon$, which keeps the denominator away from zero.
        weight_decay: $\lambda$, which is the same as adding $\lambda \|\theta\|^2 / 2$ to the loss. None means 0.
        maximize: Whether to climb the loss, by negating $g$ first.

    State:
        - `m`: $m$, the moving average of the gradient. It has the parameter's shape, and starts at zero.
        - `u`: $u$, the decaying maximum of $|g|$. It has the parameter's shape, and starts at zero.
        - `step`: the number of steps that this parameter has had, an integer of shape `()`.

    Examples:
        The first step divides the gradient by its own size, so it moves by the learning rate.

        >>> w = mg.tensor(1.0, requires_grad=True)
        >>> _ = optim.Adamax([w], lr=0.1).step((2 * w).backward())
        >>> round(w.item(), 4)
        0.9

    References:
        Kingma and Ba (2015), "Adam: A Method for Stochastic Optimization", section 7.1.
    """

    def __init__(
        self,
        params: Model,
        lr: Rate = 2e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float | None = 0.0,
        *,
        maximize: bool = False,
    ) -> None:
        config = AdamaxConfig(*two_betas(betas), eps, weight_decay=weight_decay)
        super().__init__(params, lr, config, maximize)

    # These lines declare for type checkers the `with_<field>` methods that `__getattr__` makes on demand.
    if TYPE_CHECKING:
        with_beta1: ClassVar[With[float]]
        with_beta2: ClassVar[With[float]]
        with_epsilon: ClassVar[With[float]]
        __getattr__: ClassVar[None]  # type: ignore[assignment, misc]  # any other name is a type error


class NAdam(BoundOptimizer):
    r"""NAdam in PyTorch's style: `optim.NAdamConfig`, bound to parameters and a learning rate.

    It is Adam with Nesterov's look-ahead.

    $$
    \begin{aligned}
    g &\leftarrow g + \lambda \theta \\
    \mu_t &= \beta_1 (1 - 0.96^{t \psi} / 2), \quad P_t = \mu_1 \mu_2 \cdots \mu_t \\
    m &\leftarrow \beta_1 m + (1 - \beta_1) g \\
    v &\leftarrow \beta_2 v + (1 - \beta_2) g^2 \\
    \hat{m} &= \frac{\mu_{t+1}}{1 - P_{t+1}} m + \frac{1 - \mu_t}{1 - P_t} g \\
    \hat{v} &= v / (1 - \beta_2^t) \\
    \theta &\leftarrow \theta - \eta \frac{\hat{m}}{\sqrt{\hat{v}} + \epsilon}
    \end{aligned}
    $$

    Here $\theta$ is a parameter, $g$ is its gradient, $\eta$ is the learning rate, and $t$ counts steps from 1.

    Args:
        params: A module, or a list or dict of leaf tensors and modules, or an iterator such as `model.parameters()`.
        lr: $\eta$: a number, a scalar tensor or a schedule, or for an `nn.Ensemble` a list of them.
        betas: $(\beta_1, \beta_2)$, the shares of $m$ and of $v$ that each step keeps, both in $[0, 1)$.
        eps: $\epsilon$, which keeps the denominator away from zero.
        weight_decay: $\lambda$, the strength of the weight decay. None means 0.
        momentum_decay: $\psi$, how fast $\mu_t$ rises from $\beta_1 / 2$ to $\beta_1$. With 0 it does not rise.
        decoupled_weight_decay: If True, the first equation becomes $\theta \leftarrow (1 - \eta \lambda) \theta$,
            as in `optim.AdamWConfig`.
        maximize: Whether to climb the loss, by negating $g$ first.

    State:
        - `m`: $m$, the moving average of the gradient. It has the parameter's shape, and starts at zero.
        - `v`: $v$, the moving average of the squared gradient. It has the parameter's shape, and starts at zero.
        - `mu_product`: $P_t$, a float64 of shape `()` that starts at 1.
        - `step`: the number of steps that this parameter has had, an integer of shape `()`.

    Examples:
        Without momentum there is nothing to look ahead along, so the first step moves by the learning rate.

        >>> w = mg.tensor(1.0, requires_grad=True)
        >>> _ = optim.NAdam([w], lr=0.1, betas=(0.0, 0.999)).step((2 * w).backward())
        >>> round(w.item(), 4)
        0.9

    References:
        Dozat (2016), "Incorporating Nesterov Momentum into Adam".
    """

    def __init__(
        self,
        params: Model,
        lr: Rate = 2e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float | None = 0.0,
        momentum_decay: float = 4e-3,
        decoupled_weight_decay: bool = False,
        *,
        maximize: bool = False,
    ) -> None:
        config = NAdamConfig(*two_betas(betas), eps, momentum_decay, decoupled_weight_decay, weight_decay=weight_decay)
        super().__init__(params, lr, config, maximize)

    # These lines declare for type checkers the `with_<field>` methods that `__getattr__` makes on demand.
    if TYPE_CHECKING:
        with_beta1: ClassVar[With[float]]
        with_beta2: ClassVar[With[float]]
        with_epsilon: ClassVar[With[float]]
        with_momentum_decay: ClassVar[With[float]]
        with_decoupled_weight_decay: ClassVar[With[bool]]
        __getattr__: ClassVar[None]  # type: ignore[assignment, misc]  # any other name is a type error


class RAdam(BoundOptimizer):
    r"""RAdam in PyTorch's style: `optim.RAdamConfig`, bound to parameters and a learning rate.

    It takes the steps of Adam only once the average of the squared gradient rests on enough gradients.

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
        params: A module, or a list or dict of leaf tensors and modules, or an iterator such as `model.parameters()`.
        lr: $\eta$: a number, a scalar tensor or a schedule, or for an `nn.Ensemble` a list of them.
        betas: $(\beta_1, \beta_2)$, the shares of $m$ and of $v$ that each step keeps, both in $[0, 1)$.
        eps: $\epsilon$, which keeps the denominator away from zero.
        weight_decay: $\lambda$, the strength of the weight decay. None means 0.
        decoupled_weight_decay: If True, the first equation becomes $\theta \leftarrow (1 - \eta \lambda) \theta$,
            as in `optim.AdamWConfig`.
        maximize: Whether to climb the loss, by negating $g$ first.

    State:
        - `m`: $m$, the moving average of the gradient. It has the parameter's shape, and starts at zero.
        - `v`: $v$, the moving average of the squared gradient. It has the parameter's shape, and starts at zero.
        - `step`: the number of steps that this parameter has had, an integer of shape `()`.

    Examples:
        The first step is one of plain gradient descent.

        >>> w = mg.tensor(1.0, requires_grad=True)
        >>> _ = optim.RAdam([w], lr=0.1).step((2 * w).backward())
        >>> round(w.item(), 4)
        0.8

    References:
        Liu et al. (2020), "On the Variance of the Adaptive Learning Rate and Beyond".
    """

    def __init__(
        self,
        params: Model,
        lr: Rate = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float | None = 0.0,
        decoupled_weight_decay: bool = False,
        *,
        maximize: bool = False,
    ) -> None:
        config = RAdamConfig(*two_betas(betas), eps, decoupled_weight_decay, weight_decay=weight_decay)
        super().__init__(params, lr, config, maximize)

    # These lines declare for type checkers the `with_<field>` methods that `__getattr__` makes on demand.
    if TYPE_CHECKING:
        with_beta1: ClassVar[With[float]]
        with_beta2: ClassVar[With[float]]
        with_epsilon: ClassVar[With[float]]
        with_decoupled_weight_decay: ClassVar[With[bool]]
        __getattr__: ClassVar[None]  # type: ignore[assignment, misc]  # any other name is a type error
