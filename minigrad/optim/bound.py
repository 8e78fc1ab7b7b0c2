"""The bound form: an optimizer that holds its parameters and its rate, as PyTorch's do."""

from __future__ import annotations

import copy
import numbers
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Self

from minigrad.autodiff.grad_adaptor import AnyGradients
from minigrad.autodiff.models import Model, named_parameters
from minigrad.core import Tensor, Tracked, float64, host_only
from minigrad.core.errors import ShapeError, StateMismatchError
from minigrad.ops.writes import to_the_end
from minigrad.optim.clipping import GradientClippingConfig
from minigrad.optim.config import OptimizerConfig, With
from minigrad.optim.ensemble_updates import require_members
from minigrad.optim.groups import Selector
from minigrad.optim.latest_rate import LastRate
from minigrad.optim.matching import count_parameters, model_to_hold
from minigrad.optim.rates import Rate, checked_rates, is_scheduled, is_several, value_at
from minigrad.optim.rules.adam import AdamConfig, AdamWConfig
from minigrad.optim.rules.rmsprop import RMSPropConfig
from minigrad.optim.rules.sgd import SGDConfig
from minigrad.optim.schedule_formulas import users_functions
from minigrad.optim.validation import NOT_NEGATIVE, ConfigError, check_flag, name_of_function
from minigrad.porting.hooks import missing_attribute


class BoundOptimizer(Tracked):
    """A config's adaptor, tied to some parameters and a rate. Here `with_*` changes the optimizer."""

    def __init__(self, params: Model, lr: Rate, config: OptimizerConfig, maximize: bool) -> None:
        self._params = model_to_hold(params)
        self._adaptor = config.init()
        self._maximize = check_flag("maximize", maximize)
        self._own_rates: Tensor | None = None
        self.lr = lr

    @property
    def config(self) -> OptimizerConfig:
        return self._adaptor.config

    @property
    def lr(self) -> Rate:
        """A number, a scalar tensor or a schedule, or a list of one for each member. It can be set between steps."""
        return self._lr

    @lr.setter
    def lr(self, lr: Rate) -> None:
        host_only("setting an optimizer's lr", "Set it outside the function: that costs no compile.")
        self._lr = lr = self._checked(lr)
        tensor = lr if isinstance(lr, Tensor) else None
        if isinstance(lr, tuple) and not is_scheduled(lr):  # one tensor serves every list, so none needs a compile
            own = self._own_rates
            tensor = self._own_rates = (
                own.assign(lr) if own is not None and len(own) == len(lr) else Tensor(lr, float64)
            )
        # A compiled step asks for the rate before each call. It is recorded for one kind of rate, which this names.
        self._source = tensor if tensor is not None else (is_several(lr), bool(users_functions(lr)))
        self._adaptor._schedule_state.meet(lr)

    def _checked(self, lr: Any) -> Any:
        if callable(lr) or isinstance(lr, Tensor):
            return lr
        if not is_several(lr):
            return NOT_NEGATIVE.check("lr", lr)
        lr = tuple(lr) if is_scheduled(lr) else checked_rates(lr)
        for path, param in named_parameters(self._params):
            if param.requires_grad:
                require_members(len(lr), "lr", path, param)
        return lr

    def __schedule_parts__(self) -> list[Any]:
        return [self._lr]

    def _rate_at(self, step: int) -> Any:
        return value_at(self._lr, step)

    def step(self, grads: AnyGradients | None = None) -> dict[int, Tensor]:
        """Update the parameters, and return copies of the new values by id."""
        if grads is None:
            raise TypeError("step needs the gradients, which are values here: opt.step(loss.backward()).")
        lr = self._source if isinstance(self._source, Tensor) else self._rate_at
        return {param.id: param.detach() for param in self._adaptor._step(lr, self._params, grads, self._maximize)}

    def add_group(self, selector: Selector, config: OptimizerConfig | None = None, lr_scale: float = 1.0) -> Self:
        """See `OptimizerAdaptor.add_group`."""
        self._adaptor.add_group(selector, config, lr_scale)
        return self

    @property
    def step_count(self) -> int:
        return self._adaptor.step_count

    @property
    def last_lr(self) -> LastRate:
        """The number that the latest step used, whatever `lr` is. It is None before the first step."""
        return self._adaptor.last_lr

    def __repr__(self) -> str:
        parts = [
            count_parameters(self._params),
            f"lr={name_of_function(self._lr)}",
            *["maximize=True"] * self._maximize,
        ]
        return f"{type(self).__name__}({', '.join([*parts, *self._adaptor._description()])})"

    def state_dict(self) -> dict[str, Any]:
        """The adaptor's `state_dict`, and the rate unless it is a schedule."""
        return copy.deepcopy(self.__saved_state__(None))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        to_the_end([self.__prepare_load__(None, state)])

    def __saved_state__(self, model: Model | None) -> dict[str, Any]:
        state = self._adaptor.__saved_state__(self._params if model is None else model)
        lr: Any = self._lr
        is_list = is_several(lr) and getattr(lr, "size", None) != 1
        return state | {"lr": None if is_scheduled(lr) else list(map(float, lr)) if is_list else float(lr)}

    def __prepare_load__(self, model: Model | None, state: Mapping[str, Any]) -> Callable[[], None]:
        load = self._adaptor.__prepare_load__(self._params if model is None else model, state)
        try:
            lr: Any = None if state.get("lr") is None else self._checked(state["lr"])
        except (ConfigError, ShapeError) as error:
            raise StateMismatchError([f"the saved {error.problem}"]) from None
        given = self._lr if isinstance(self._lr, Tensor) else None
        if given is not None and is_several(lr) and given.shape != (len(lr),):
            raise StateMismatchError([f"{len(lr)} rates were saved, but lr is a tensor of shape {given.shape}"])

        def commit() -> None:
            load()
            if lr is not None and not is_scheduled(self._lr):
                self.lr = lr if given is None else given.assign(lr)

        return commit

    def with_lr(self, lr: Rate) -> Self:
        self.lr = lr
        return self

    if TYPE_CHECKING:
        with_weight_decay: ClassVar[With[float | None]]
        with_grad_clipping: ClassVar[With[GradientClippingConfig | None]]

    def __dir__(self) -> list[str]:
        return list({*super().__dir__(), *(name for name in dir(self.config) if name.startswith("with_"))})

    def __getattr__(self, name: str) -> Callable[[Any], Self]:
        if not name.startswith("with_"):
            raise missing_attribute(type(self), "opt", name, "Its hyper-parameters are in .config.")
        getattr(self.config, name)

        def change(value: Any) -> Any:
            self._adaptor.config = getattr(self.config, name)(value)
            return self

        return change


class SGD(BoundOptimizer):
    """`SGDConfig` in the bound form.

    >>> w = mg.tensor(1.0, requires_grad=True)
    >>> opt = optim.SGD([w], 0.1).with_momentum(0.9)
    >>> opt.step((2 * w).backward())[w.id]
    tensor(0.8)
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
        """Any number but 0 switches it on."""
        is_number = isinstance(nesterov, numbers.Real) and nesterov == nesterov
        self._adaptor.config = self.config.with_nesterov(bool(nesterov) if is_number else nesterov)
        return self

    if TYPE_CHECKING:
        with_momentum: ClassVar[With[float]]
        with_dampening: ClassVar[With[float]]
        __getattr__: ClassVar[None]  # type: ignore[assignment, misc]  # any other name is a type error


SDG = SGD


def _two_betas(betas: tuple[float, float]) -> tuple[float, float]:
    if not isinstance(betas, (tuple, list)) or len(betas) != 2:
        raise ConfigError(f"betas must be a pair such as (0.9, 0.999), not {betas!r}.")
    return betas


class Adam(BoundOptimizer):
    """`AdamConfig` in the bound form."""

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
        super().__init__(params, lr, AdamConfig(*_two_betas(betas), eps, amsgrad, weight_decay=weight_decay), maximize)

    if TYPE_CHECKING:
        with_beta1: ClassVar[With[float]]
        with_beta2: ClassVar[With[float]]
        with_epsilon: ClassVar[With[float]]
        with_amsgrad: ClassVar[With[bool]]
        __getattr__: ClassVar[None]  # type: ignore[assignment, misc]  # any other name is a type error


class AdamW(BoundOptimizer):
    """`AdamWConfig` in the bound form."""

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
        super().__init__(params, lr, AdamWConfig(*_two_betas(betas), eps, amsgrad, weight_decay=weight_decay), maximize)

    if TYPE_CHECKING:
        with_beta1: ClassVar[With[float]]
        with_beta2: ClassVar[With[float]]
        with_epsilon: ClassVar[With[float]]
        with_amsgrad: ClassVar[With[bool]]
        __getattr__: ClassVar[None]  # type: ignore[assignment, misc]  # any other name is a type error


class RMSprop(BoundOptimizer):
    """`RMSPropConfig` in the bound form, with PyTorch's defaults: no momentum, and `eps` 1e-8."""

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

    if TYPE_CHECKING:
        with_alpha: ClassVar[With[float]]
        with_momentum: ClassVar[With[float]]
        with_epsilon: ClassVar[With[float]]
        with_centered: ClassVar[With[bool]]
        __getattr__: ClassVar[None]  # type: ignore[assignment, misc]  # any other name is a type error
