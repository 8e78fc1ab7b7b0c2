"""Optimizers in PyTorch's style, such as `optim.Adam(model, lr=1e-3)`.

These are called the bound forms, because each is bound to its parameters and its learning rate, so that `step` needs
only the gradients. Each wraps an `OptimizerAdaptor`, which does the work, and builds its config from arguments with
PyTorch's names and defaults. The maths is in `rules/`.
"""

from __future__ import annotations

import copy
import numbers
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, Self

from minigrad.autodiff.grad_adaptor import AnyGradients
from minigrad.autodiff.models import Model, named_parameters
from minigrad.core import Tensor, Tracked, float64, refuse_while_tracing
from minigrad.core.errors import ShapeError, StateMismatchError
from minigrad.files.loading import SavedState, StateDict
from minigrad.ops.writes import run_uninterrupted
from minigrad.optim.clipping import GradientClippingConfig
from minigrad.optim.config import OptimizerConfig, With
from minigrad.optim.ensemble_updates import require_members
from minigrad.optim.groups import Selector
from minigrad.optim.latest_rate import LastRate
from minigrad.optim.matching import count_parameters, model_to_hold
from minigrad.optim.rates import Rate, checked_rates, is_per_member, is_scheduled, value_at
from minigrad.optim.rules.adam import AdamConfig, AdamWConfig
from minigrad.optim.rules.rmsprop import RMSPropConfig
from minigrad.optim.rules.sgd import SGDConfig
from minigrad.optim.schedule_formulas import users_functions
from minigrad.optim.validation import NOT_NEGATIVE, ConfigError, check_flag, name_of_function
from minigrad.porting.hooks import missing_attribute


class BoundOptimizer(Tracked):
    """An `OptimizerAdaptor` together with the parameters and the learning rate to step with.

    A `with_<field>` method, such as `with_momentum`, changes this optimizer and returns it. A config's method of the
    same name returns a copy. The base class `Tracked` counts each assignment to an attribute as a change, for the
    guards of `mg.jit`.
    """

    def __init__(self, params: Model, lr: Rate, config: OptimizerConfig, maximize: bool) -> None:
        self._params = model_to_hold(params)
        self._adaptor = config.init()
        self._maximize = check_flag("maximize", maximize)
        # If `lr` is a list of numbers, one for each member of an ensemble, this tensor holds them.
        self._own_rates: Tensor | None = None
        self.lr = lr

    @property
    def config(self) -> OptimizerConfig:
        """The config, which holds every hyperparameter but the learning rate."""
        return self._adaptor.config

    @property
    def lr(self) -> Rate:
        """The learning rate, which can be set between steps.

        It is a number, a scalar tensor or a schedule. For an `nn.Ensemble`, it may be a list with one for each member.
        """
        return self._lr

    @lr.setter
    def lr(self, lr: Rate) -> None:
        refuse_while_tracing("setting an optimizer's lr", "Set it outside the function: that costs no compile.")
        lr = self._checked(lr)
        self._lr = lr
        # `mg.jit` traces a step again when an attribute that the step has read is replaced. So `step` reads
        # `_rate_source` and never `_lr`, and `_rate_source` changes only if the kind of learning rate does.
        self._rate_source: Tensor | tuple[bool, bool]
        if isinstance(lr, Tensor):
            self._rate_source = lr
        elif isinstance(lr, tuple) and not is_scheduled(lr):
            # Every list of numbers is written into the same tensor, so a new list needs no compile.
            if self._own_rates is not None and len(self._own_rates) == len(lr):
                self._own_rates = self._own_rates.assign(lr)
            else:
                self._own_rates = Tensor(lr, float64)
            self._rate_source = self._own_rates
        else:
            # Compiled code calls `_rate_at` before each step. Its trace depends only on whether there is a rate for
            # each member, and on whether a function of the user's has to run.
            self._rate_source = (is_per_member(lr), bool(users_functions(lr)))
        self._adaptor._schedule_state.attach(lr)

    def _checked(self, lr: Any) -> Rate:
        """Return `lr` in the form to store, in which a list is a tuple, or raise if it is not valid."""
        if callable(lr) or isinstance(lr, Tensor):
            return lr
        if not is_per_member(lr):
            return NOT_NEGATIVE.check("lr", lr)
        lr = tuple(lr) if is_scheduled(lr) else checked_rates(lr)
        for path, param in named_parameters(self._params):
            if param.requires_grad:
                require_members(len(lr), "lr", path, param)
        return lr

    def __schedule_parts__(self) -> list[object]:
        """Return the schedules that `_rate_at` may call, for `users_functions` to look through."""
        return [self._lr]

    def _rate_at(self, step: int) -> Any:
        return value_at(self._lr, step)

    def step(self, grads: AnyGradients | None = None) -> dict[int, Tensor]:
        """Update the parameters in place from `grads`, which is what `loss.backward()` returns.

        Returns:
            A copy of the new value of each parameter that was updated, by the parameter's id.
        """
        if grads is None:
            raise TypeError("step needs the gradients, which are values here: opt.step(loss.backward()).")
        lr = self._rate_source if isinstance(self._rate_source, Tensor) else self._rate_at
        updated = self._adaptor._step(lr, self._params, grads, self._maximize)
        return {param.id: param.detach() for param in updated}

    def add_group(self, selector: Selector, config: OptimizerConfig | None = None, lr_scale: float = 1.0) -> Self:
        """Give some parameters their own config, or multiply their learning rate by `lr_scale`. Return the optimizer.

        `selector` is a glob on the parameter's path, such as `"*.bias"`, or a function of `(path, parameter)`.
        The last group that matches a parameter wins. A step raises if some group matches no parameter.
        """
        self._adaptor.add_group(selector, config, lr_scale)
        return self

    @property
    def step_count(self) -> int:
        """The number of steps taken so far, which is the step number that a schedule gets next."""
        return self._adaptor.step_count

    @property
    def last_lr(self) -> LastRate:
        """The value of the learning rate at the latest step, even if `lr` is a schedule. It is None before any step."""
        return self._adaptor.last_lr

    def __repr__(self) -> str:
        parts = [count_parameters(self._params), f"lr={name_of_function(self._lr)}"]
        if self._maximize:
            parts.append("maximize=True")
        parts += self._adaptor._description()
        return f"{type(self).__name__}({', '.join(parts)})"

    def state_dict(self) -> StateDict:
        """Return a copy of each parameter's state, the step count, and the learning rate unless it is a schedule."""
        return copy.deepcopy(self.__saved_state__(None))

    def load_state_dict(self, state: SavedState) -> None:
        """Restore a `state_dict`, matching parameters by path. If anything does not fit, nothing changes."""
        run_uninterrupted([self.__prepare_load__(None, state)])

    def __saved_state__(self, model: Model | None) -> StateDict:
        """Return what a checkpoint saves. The paths are those in `model`, or in the held parameters if it is None."""
        state = self._adaptor.__saved_state__(self._params if model is None else model)
        lr: Any = self._lr
        if is_scheduled(lr):
            return state | {"lr": None}
        # A tensor with a single element is saved as one number, even if it has an axis.
        if is_per_member(lr) and getattr(lr, "size", None) != 1:
            return state | {"lr": list(map(float, lr))}
        return state | {"lr": float(lr)}

    def __prepare_load__(self, model: Model | None, state: SavedState) -> Callable[[], None]:
        """Check `state` without loading it, and return a function that loads it and cannot fail."""
        load = self._adaptor.__prepare_load__(self._params if model is None else model, state)
        try:
            lr: Any = None if state.get("lr") is None else self._checked(state["lr"])
        except (ConfigError, ShapeError) as error:
            raise StateMismatchError([f"the saved {error.problem}"]) from None
        # If the user gave a tensor as `lr`, the saved rate is written into that tensor, which stays in use.
        lr_tensor = self._lr if isinstance(self._lr, Tensor) else None
        if lr_tensor is not None and is_per_member(lr) and lr_tensor.shape != (len(lr),):
            raise StateMismatchError([f"{len(lr)} rates were saved, but lr is a tensor of shape {lr_tensor.shape}"])

        def commit() -> None:
            load()
            if lr is not None and not is_scheduled(self._lr):
                self.lr = lr if lr_tensor is None else lr_tensor.assign(lr)

        return commit

    def with_lr(self, lr: Rate) -> Self:
        """Set the learning rate, and return the optimizer."""
        self.lr = lr
        return self

    # These lines declare for type checkers the `with_<field>` methods that `__getattr__` makes on demand.
    if TYPE_CHECKING:
        with_weight_decay: ClassVar[With[float | None]]
        with_grad_clipping: ClassVar[With[GradientClippingConfig | None]]

    def __dir__(self) -> list[str]:
        return list({*super().__dir__(), *(name for name in dir(self.config) if name.startswith("with_"))})

    def __getattr__(self, name: str) -> Callable[[object], Self]:
        """Make a `with_<field>` method on demand for each field of the config."""
        if not name.startswith("with_"):
            raise missing_attribute(type(self), "opt", name, "Its hyper-parameters are in .config.")
        getattr(self.config, name)  # this raises at once if the config has no such field

        def change(value: object) -> Any:
            self._adaptor.config = getattr(self.config, name)(value)
            return self

        return change


class SGD(BoundOptimizer):
    r"""Stochastic gradient descent in PyTorch's style: `optim.SGDConfig`, bound to parameters and a learning rate.

    $$
    \begin{aligned}
    g &\leftarrow g + \lambda \theta \\
    b &\leftarrow \mu b + (1 - \tau) g \quad \text{(on the first step, } b \leftarrow g \text{)} \\
    \theta &\leftarrow \theta - \eta b \quad \text{(with Nesterov, } \theta - \eta (g + \mu b) \text{)}
    \end{aligned}
    $$

    Here $\theta$ is a parameter, $g$ is its gradient and $\eta$ is the learning rate.
    To clip the gradients, call `opt.with_grad_clipping` once, with an `optim.GradientClippingConfig`.

    Args:
        params: A module, or a list or dict of leaf tensors and modules, or an iterator such as `model.parameters()`.
        lr: $\eta$: a number, a scalar tensor or a schedule from `optim.schedules`. For an `nn.Ensemble`, it may also be
            a list with a rate for each member.
        momentum: $\mu$, the share of the velocity $b$ that each step keeps, in $[0, 1)$. With 0, the step is
            $\theta - \eta g$, and `dampening` and `nesterov` have no effect.
        dampening: $\tau$, the share of each new gradient that is left out of the velocity, in $[0, 1]$.
        weight_decay: $\lambda$, which is the same as adding $\lambda \|\theta\|^2 / 2$ to the loss. None means 0.
        nesterov: Whether to use Nesterov's form, which looks one step ahead along the velocity.
        maximize: Whether to climb the loss, by negating $g$ first.

    State:
        - `velocity`: $b$, of the parameter's shape.
        - `step`: the number of steps that this parameter has had, an integer of shape `()`.

        Without momentum there is no state.

    Examples:
        With a gradient of 2 at both steps, the velocity is 2 and then $0.5 \cdot 2 + 2 = 3$.

        >>> w = mg.tensor(1.0, requires_grad=True)
        >>> opt = optim.SGD([w], lr=0.125, momentum=0.5)
        >>> opt.step((2 * w).backward())[w.id]
        tensor(0.75)
        >>> opt.step((2 * w).backward())[w.id]
        tensor(0.375)

    References:
        - Polyak (1964), "Some methods of speeding up the convergence of iteration methods".
        - Sutskever et al. (2013), "On the importance of initialization and momentum in deep learning".
    """

    def __init__(
        self,
        params: Model,
        lr: Rate = 1e-3,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float | None = 0.0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
    ) -> None:
        super().__init__(params, lr, SGDConfig(momentum, dampening, weight_decay=weight_decay), maximize)
        self.with_nesterov(nesterov)

    def with_nesterov(self, nesterov: float) -> Self:
        """Switch Nesterov's form on or off, and return the optimizer. Any number but 0 counts as True."""
        # NaN is not equal to itself. Like anything else that is no number, it is left for the config to refuse.
        is_number = isinstance(nesterov, numbers.Real) and nesterov == nesterov
        self._adaptor.config = self.config.with_nesterov(bool(nesterov) if is_number else nesterov)
        return self

    # These lines declare for type checkers the `with_<field>` methods that `__getattr__` makes on demand.
    if TYPE_CHECKING:
        with_momentum: ClassVar[With[float]]
        with_dampening: ClassVar[With[float]]
        __getattr__: ClassVar[None]  # type: ignore[assignment, misc]  # any other name is a type error


SDG = SGD  # another public spelling of the same class


def two_betas(betas: tuple[float, float]) -> tuple[float, float]:
    """Return the argument `betas`, after checking that it is a pair."""
    if not isinstance(betas, (tuple, list)) or len(betas) != 2:
        raise ConfigError(f"betas must be a pair such as (0.9, 0.999), not {betas!r}.")
    return betas


class Adam(BoundOptimizer):
    r"""Adam in PyTorch's style: `optim.AdamConfig`, bound to parameters and a learning rate.

    It divides a moving average of the gradient by the root of a moving average of its square. Both averages start at
    zero, and $\hat{m}$ and $\hat{v}$ correct the bias that this causes.

    $$
    \begin{aligned}
    g &\leftarrow g + \lambda \theta \\
    m &\leftarrow \beta_1 m + (1 - \beta_1) g \\
    v &\leftarrow \beta_2 v + (1 - \beta_2) g^2 \\
    \hat{m} &= m / (1 - \beta_1^t) \\
    \hat{v} &= v / (1 - \beta_2^t) \\
    \theta &\leftarrow \theta - \eta \frac{\hat{m}}{\sqrt{\hat{v}} + \epsilon}
    \end{aligned}
    $$

    Here $\theta$ is a parameter, $g$ is its gradient, $\eta$ is the learning rate, and $t$ counts steps from 1.
    To clip the gradients, call `opt.with_grad_clipping` once, with an `optim.GradientClippingConfig`.

    Args:
        params: A module, or a list or dict of leaf tensors and modules, or an iterator such as `model.parameters()`.
        lr: $\eta$: a number, a scalar tensor or a schedule from `optim.schedules`. For an `nn.Ensemble`, it may also be
            a list with a rate for each member.
        betas: $(\beta_1, \beta_2)$, the shares of $m$ and of $v$ that each step keeps, both in $[0, 1)$.
        eps: $\epsilon$, which keeps the denominator away from zero. The config calls it `epsilon`.
        weight_decay: $\lambda$, which is the same as adding $\lambda \|\theta\|^2 / 2$ to the loss. None means 0.
        amsgrad: Whether $\hat{v}$ comes from the largest $v$ so far, element by element, and not from the latest.
        maximize: Whether to climb the loss, by negating $g$ first.

    State:
        - `m`: $m$, the moving average of the gradient. It has the parameter's shape, and starts at zero.
        - `v`: $v$, the moving average of the squared gradient. It has the parameter's shape, and starts at zero.
        - `v_max`: the largest $v$ so far, of the parameter's shape. It is kept only with `amsgrad`.
        - `step`: the number of steps that this parameter has had, an integer of shape `()`.

    Examples:
        With a gradient of 2, the first step has $\hat{m} = 2$ and $\hat{v} = 4$, so it moves by the learning rate.

        >>> w = mg.tensor(1.0, requires_grad=True)
        >>> _ = optim.Adam([w], lr=0.1).step((2 * w).backward())
        >>> round(w.item(), 4)
        0.9

    References:
        - Kingma and Ba (2015), "Adam: A Method for Stochastic Optimization".
        - Reddi, Kale and Kumar (2018), "On the Convergence of Adam and Beyond", for AMSGrad.
    """

    def __init__(
        self,
        params: Model,
        lr: Rate = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float | None = 0.0,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
    ) -> None:
        super().__init__(params, lr, AdamConfig(*two_betas(betas), eps, amsgrad, weight_decay=weight_decay), maximize)

    # These lines declare for type checkers the `with_<field>` methods that `__getattr__` makes on demand.
    if TYPE_CHECKING:
        with_beta1: ClassVar[With[float]]
        with_beta2: ClassVar[With[float]]
        with_epsilon: ClassVar[With[float]]
        with_amsgrad: ClassVar[With[bool]]
        __getattr__: ClassVar[None]  # type: ignore[assignment, misc]  # any other name is a type error


class AdamW(BoundOptimizer):
    r"""AdamW in PyTorch's style: `optim.AdamWConfig`, bound to parameters and a learning rate.

    It is Adam with decoupled weight decay: the decay shrinks the parameter and never joins the gradient.

    $$
    \begin{aligned}
    m &\leftarrow \beta_1 m + (1 - \beta_1) g \\
    v &\leftarrow \beta_2 v + (1 - \beta_2) g^2 \\
    \hat{m} &= m / (1 - \beta_1^t) \\
    \hat{v} &= v / (1 - \beta_2^t) \\
    \theta &\leftarrow (1 - \eta \lambda) \theta - \eta \frac{\hat{m}}{\sqrt{\hat{v}} + \epsilon}
    \end{aligned}
    $$

    Here $\theta$ is a parameter, $g$ is its gradient, $\eta$ is the learning rate, and $t$ counts steps from 1.
    To clip the gradients, call `opt.with_grad_clipping` once, with an `optim.GradientClippingConfig`.

    Args:
        params: A module, or a list or dict of leaf tensors and modules, or an iterator such as `model.parameters()`.
        lr: $\eta$: a number, a scalar tensor or a schedule from `optim.schedules`. For an `nn.Ensemble`, it may also be
            a list with a rate for each member.
        betas: $(\beta_1, \beta_2)$, the shares of $m$ and of $v$ that each step keeps, both in $[0, 1)$.
        eps: $\epsilon$, which keeps the denominator away from zero. The config calls it `epsilon`.
        weight_decay: $\lambda$, which shrinks the parameter directly and stays out of the state. None means 0.
        amsgrad: Whether $\hat{v}$ comes from the largest $v$ so far, element by element, and not from the latest.
        maximize: Whether to climb the loss, by negating $g$ first.

    State:
        - `m`: $m$, the moving average of the gradient. It has the parameter's shape, and starts at zero.
        - `v`: $v$, the moving average of the squared gradient. It has the parameter's shape, and starts at zero.
        - `v_max`: the largest $v$ so far, of the parameter's shape. It is kept only with `amsgrad`.
        - `step`: the number of steps that this parameter has had, an integer of shape `()`.

    Examples:
        The decay takes the weight from 1 to $1 - 0.1 \cdot 0.5 = 0.95$, and Adam's first step subtracts the rate.

        >>> w = mg.tensor(1.0, requires_grad=True)
        >>> _ = optim.AdamW([w], lr=0.1, weight_decay=0.5).step((2 * w).backward())
        >>> round(w.item(), 4)
        0.85

    References:
        Loshchilov and Hutter (2019), "Decoupled Weight Decay Regularization".
    """

    def __init__(
        self,
        params: Model,
        lr: Rate = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float | None = 0.01,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
    ) -> None:
        super().__init__(params, lr, AdamWConfig(*two_betas(betas), eps, amsgrad, weight_decay=weight_decay), maximize)

    # These lines declare for type checkers the `with_<field>` methods that `__getattr__` makes on demand.
    if TYPE_CHECKING:
        with_beta1: ClassVar[With[float]]
        with_beta2: ClassVar[With[float]]
        with_epsilon: ClassVar[With[float]]
        with_amsgrad: ClassVar[With[bool]]
        __getattr__: ClassVar[None]  # type: ignore[assignment, misc]  # any other name is a type error


class RMSprop(BoundOptimizer):
    r"""RMSProp in PyTorch's style: `optim.RMSPropConfig`, bound to parameters and a learning rate.

    It divides the gradient by the root of a moving average of its square. Unlike the config, it has PyTorch's defaults:
    no momentum, and an `eps` of 1e-8.

    $$
    \begin{aligned}
    g &\leftarrow g + \lambda \theta \\
    v &\leftarrow \alpha v + (1 - \alpha) g^2 \\
    a &\leftarrow \alpha a + (1 - \alpha) g \quad \text{(if not centred, } a = 0 \text{)} \\
    b &\leftarrow \mu b + \frac{g}{\sqrt{\max(v - a^2, 0)} + \epsilon} \\
    \theta &\leftarrow \theta - \eta b
    \end{aligned}
    $$

    Here $\theta$ is a parameter, $g$ is its gradient and $\eta$ is the learning rate.
    To clip the gradients, call `opt.with_grad_clipping` once, with an `optim.GradientClippingConfig`.

    Args:
        params: A module, or a list or dict of leaf tensors and modules, or an iterator such as `model.parameters()`.
        lr: $\eta$: a number, a scalar tensor or a schedule from `optim.schedules`. For an `nn.Ensemble`, it may also be
            a list with a rate for each member.
        alpha: $\alpha$, the share of $v$ and of $a$ that each step keeps, in $[0, 1)$.
        eps: $\epsilon$, which keeps the denominator away from zero. The config calls it `epsilon`.
        weight_decay: $\lambda$, which is the same as adding $\lambda \|\theta\|^2 / 2$ to the loss. None means 0.
        momentum: $\mu$, the share of the velocity $b$ that each step keeps, in $[0, 1)$.
        centered: Whether to subtract $a^2$, and so divide by the gradient's standard deviation.
        maximize: Whether to climb the loss, by negating $g$ first.

    State:
        - `square`: $v$, the moving average of the squared gradient.
        - `mean`: $a$, the moving average of the gradient. It is kept only with `centered`.
        - `velocity`: $b$. It is kept only with momentum.

        Each has the parameter's shape, and starts at zero.

    Examples:
        With a gradient of 2, the first step has $v = 0.25 \cdot 4 = 1$ and $b = 2 / 1$.

        >>> w = mg.tensor(1.0, requires_grad=True)
        >>> _ = optim.RMSprop([w], lr=0.1, alpha=0.75).step((2 * w).backward())
        >>> round(w.item(), 4)
        0.8

    References:
        - Tieleman and Hinton (2012), "Neural Networks for Machine Learning", lecture 6.5.
        - Graves (2013), "Generating Sequences With Recurrent Neural Networks", for the centred form.
    """

    def __init__(
        self,
        params: Model,
        lr: Rate = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float | None = 0.0,
        momentum: float = 0.0,
        centered: bool = False,
        *,
        maximize: bool = False,
    ) -> None:
        super().__init__(params, lr, RMSPropConfig(alpha, momentum, eps, centered, weight_decay=weight_decay), maximize)

    # These lines declare for type checkers the `with_<field>` methods that `__getattr__` makes on demand.
    if TYPE_CHECKING:
        with_alpha: ClassVar[With[float]]
        with_momentum: ClassVar[With[float]]
        with_epsilon: ClassVar[With[float]]
        with_centered: ClassVar[With[bool]]
        __getattr__: ClassVar[None]  # type: ignore[assignment, misc]  # any other name is a type error
