"""`OptimizerConfig`: the base of every update rule."""

from __future__ import annotations

import dataclasses
import difflib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeAlias

from minigrad.core.device import Array
from minigrad.core.dtypes import int64
from minigrad.core.operands import scalar
from minigrad.core.tensors import Tensor
from minigrad.optim.clipping import GradientClippingConfig
from minigrad.optim.validation import ANY, NOT_NEGATIVE, ConfigError, check_flag

if TYPE_CHECKING:
    from minigrad.optim.adaptor import OptimizerAdaptor

State: TypeAlias = dict[str, Tensor]


class WeightDecayConfig(float):
    """The strength of weight decay. It is the number itself, so `WeightDecayConfig(0.1) == 0.1`."""

    __slots__ = ()

    def __new__(cls, penalty: float) -> Self:
        return super().__new__(cls, NOT_NEGATIVE.check("weight_decay", penalty))

    @property
    def penalty(self) -> float:
        return float(self)

    def with_penalty(self, penalty: float) -> WeightDecayConfig:
        return WeightDecayConfig(penalty)


@dataclass(frozen=True)
class OptimizerConfig:
    """An update rule: its hyper-parameters, and the maths for one tensor.

    A subclass is a frozen dataclass with `init_state` and `update`. Each field gets a `with_<field>`
    that returns a changed copy, and `init()` gives the optimizer.

    >>> optim.SGDConfig().with_momentum(0.9).with_weight_decay(1e-4).momentum
    0.9
    """

    weight_decay: float | None = field(default=None, kw_only=True)
    grad_clipping: GradientClippingConfig | None = field(default=None, kw_only=True)

    # False: the adaptor adds `weight_decay * param` to the gradient. True: `update` applies the decay.
    decoupled_decay: ClassVar[bool] = False

    def init_state(self, param: Tensor) -> State:
        """What the rule remembers about `param` before its first step."""
        return {}

    def update(self, lr: Tensor, param: Tensor, grad: Tensor, state: State) -> tuple[Tensor, State]:
        """The parameter and its state after one step, written in tensor ops and changing nothing.

        `lr`, and 0-d integers in `state`, act like Python numbers: they compute in 64 bits until
        they meet a tensor, and then take its dtype.
        """
        raise NotImplementedError(f"{type(self).__name__} needs update(self, lr, param, grad, state).")

    def _update_in_place(self, xp: Any, lr: float, param: Array, grad: Array, state: dict[str, Array]) -> None:
        """`update` on arrays, with few temporaries. Built-in rules have one, for speed in plain mode."""
        raise NotImplementedError

    @classmethod
    def new(cls) -> Self:
        """The default config."""
        return cls()

    def init(self) -> OptimizerAdaptor:
        """A new optimizer that follows this rule."""
        from minigrad.optim.adaptor import OptimizerAdaptor

        return OptimizerAdaptor(self)

    def __post_init__(self) -> None:
        for spec in dataclasses.fields(self):
            object.__setattr__(self, spec.name, _checked(spec, getattr(self, spec.name), type(self).__name__))

    def __getattr__(self, name: str) -> Callable[[Any], Self]:
        fields = [spec.name for spec in dataclasses.fields(self)]
        if name.startswith("with_") and name[5:] in fields:
            return lambda value: dataclasses.replace(self, **{name[5:]: value})
        if name == "step":
            raise AttributeError("A config is only the rule. Call .init() for the optimizer, and step that.")
        close = difflib.get_close_matches(name, fields + [f"with_{f}" for f in fields], n=1)
        raise AttributeError(f"{type(self).__name__} has no {name}." + "".join(f" Did you mean {c}?" for c in close))


def _checked(spec: dataclasses.Field[Any], value: Any, rule: str) -> Any:
    name = f"{rule}.{spec.name}"
    if spec.name == "weight_decay":
        return None if value is None else WeightDecayConfig(value)
    if spec.name == "grad_clipping":
        if value is not None and not isinstance(value, GradientClippingConfig):
            raise ConfigError(f"{name} must be None or a GradientClippingConfig, such as .norm(1.0), not {value!r}.")
        return value
    if spec.type in (bool, "bool"):
        return check_flag(name, value)
    if spec.type in (float, "float"):
        return spec.metadata.get("range", ANY).check(name, value)
    return value


def step_count() -> Tensor:
    """A counter for a rule's state. An integer, since float32 stops counting at 2**24."""
    return scalar(0, int64)


def blocks(xp: Any, *arrays: Array) -> Iterator[list[Array]]:
    """Matching flat stretches of the arrays, then scratch space, all small enough to stay in the cache."""
    flat = [array.reshape(-1) for array in arrays]
    size, length = flat[0].size, 32768
    scratch = xp.empty(min(size, length), flat[0].dtype)
    if size <= length:
        yield [*flat, scratch]
        return
    for start in range(0, size, length):
        yield [*(array[start : start + length] for array in flat), scratch[: size - start]]
