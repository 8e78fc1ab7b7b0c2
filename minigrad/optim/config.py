"""`OptimizerConfig`: the base of every update rule."""

from __future__ import annotations

import builtins
import dataclasses
import functools
import re
import typing
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, Self, TypeVar

from minigrad.optim.adaptor import OptimizerAdaptor
from minigrad.optim.base_rule import BaseRule
from minigrad.optim.burn_files import from_burn
from minigrad.optim.clipping import GradientClippingConfig
from minigrad.optim.config_files import JsonConfig, plain_kind, refuse_unknown_keys, unquoted
from minigrad.optim.validation import ANY, NOT_NEGATIVE, ConfigError, brief, check_value, suggest

Config = TypeVar("Config")
Value_contra = TypeVar("Value_contra", contravariant=True)


class With(Protocol[Value_contra]):
    """The type of a `with_<field>`. These are made on demand, so an editor knows only those that a rule declares.

    A rule that also declares `__getattr__` to be None hides that method from type checkers, and so any other name.
    """

    def __get__(self, config: Config, owner: object = None) -> Callable[[Value_contra], Config]: ...


class WeightDecayConfig(JsonConfig, float):
    """The strength of weight decay. It is the number itself, so `WeightDecayConfig(0.1) == 0.1`."""

    __slots__ = ()

    def __new__(cls, penalty: float) -> Self:
        return super().__new__(cls, NOT_NEGATIVE.check("weight_decay", penalty))

    @property
    def penalty(self) -> float:
        return float(self)

    def with_penalty(self, penalty: float) -> WeightDecayConfig:
        return WeightDecayConfig(penalty)

    def __format__(self, spec: str) -> str:
        return format(float(self), spec)

    def _to_json(self) -> dict[str, Any]:
        return {"penalty": float(self)}

    @classmethod
    def _from_json(cls, data: Any) -> Self:
        if not isinstance(data, dict):
            return cls(unquoted(data))
        refuse_unknown_keys("weight_decay", data, ["penalty"])
        return cls(NOT_NEGATIVE.check("weight_decay.penalty", unquoted(data.get("penalty"))))


@dataclass(frozen=True)
class OptimizerConfig(BaseRule):
    """An update rule: its hyper-parameters, and the maths for one tensor.

    A subclass is a frozen dataclass with `init_state` and `update`. Each field gets a `with_<field>`
    that returns a changed copy, and `init()` gives the optimizer.

    >>> optim.SGDConfig().with_momentum(0.9).with_weight_decay(1e-4).momentum
    0.9
    """

    if TYPE_CHECKING:
        with_weight_decay: ClassVar[With[float | None]]
        with_grad_clipping: ClassVar[With[GradientClippingConfig | None]]

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *(f"with_{name}" for name in _field_names(self._rule))]

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        _RULES[cls._kind()] = cls

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        return super().__new__(_as_dataclass(cls))

    @classmethod
    def new(cls) -> Self:
        """The default config."""
        return cls()

    def init(self) -> OptimizerAdaptor:
        """A new optimizer that follows this rule."""
        return OptimizerAdaptor(self)

    def __post_init__(self) -> None:
        for spec in dataclasses.fields(self):
            if spec.init:
                object.__setattr__(self, spec.name, _checked(type(self), spec, getattr(self, spec.name)))

    @classmethod
    def _kind(cls) -> str:
        """The rule's name in files. A user's rule cannot take a built-in one's."""
        known = _RULES.get(cls.__name__, cls)
        is_taken = known.__module__.startswith("minigrad.") and not cls.__module__.startswith("minigrad.")
        return f"custom.{cls.__name__}" if is_taken else cls.__name__

    def _to_json(self) -> dict[str, Any]:
        names = sorted(_field_names(type(self)), key=lambda name: name in _NESTED)
        values = {name: getattr(self, name) for name in names}
        return {name: value._to_json() if isinstance(value, JsonConfig) else value for name, value in values.items()}

    @classmethod
    def _own_part(cls, data: dict[str, Any]) -> dict[str, Any]:
        """A training config holds the optimizer's among other things."""
        kind = data.get("kind")
        rule = _RULES.get(kind, cls) if cls is OptimizerConfig and isinstance(kind, str) else cls
        others = [key for key, value in data.items() if isinstance(value, dict) and key not in _field_names(rule)]
        if "optimizer" in others:
            return data["optimizer"]
        if likely := [key for key in others if re.search(r"(?i)optim|(\b|_)opt(\b|_)", key)]:
            choices = " or ".join(f"key={brief(key)}" for key in likely[:4])
            raise ConfigError("it looks like a training config, but has no 'optimizer'.", f"Pass {choices}.")
        return data

    @classmethod
    def _class_for(cls, kind: Any, data: dict[str, Any]) -> type[Self]:
        if cls is not OptimizerConfig:
            return super()._class_for(kind, data)
        if kind is not None:
            alike = (rule for name, rule in _RULES.items() if plain_kind(name) == plain_kind(kind))
            if (rule := _RULES.get(kind.strip()) or _RULES.get(f"{kind.strip()}Config") or next(alike, None)) is None:
                hint = suggest(kind, sorted(_RULES))
                raise ConfigError(f"kind {brief(kind)} is no known rule.", f"{hint} Import a rule of your own first.")
            return rule
        built_in = [rule for rule in _RULES.values() if rule.__module__.startswith("minigrad.optim.rules.")]
        fitting = [rule for rule in built_in if not _strange_keys(rule, data)]
        if len(fitting) != 1:
            closest = min(built_in, key=lambda rule: _strange_keys(rule, data))
            fields = _field_names(closest)
            owner = f"{closest.__name__}, the closest rule to a file with no kind,"
            refuse_unknown_keys(owner, from_burn(closest, fields, data), fields)
            raise ConfigError(
                f"kind is missing, and the fields fit {', '.join(rule.__name__ for rule in fitting)}.",
                f'Add one, as in "kind": "{closest.__name__}", or use that class\'s load.',
            )
        return fitting[0]

    @classmethod
    def _from_json(cls, data: Any) -> Self:
        data = from_burn(cls, _field_names(cls), data)
        refuse_unknown_keys(cls.__name__, data, _field_names(cls))
        for spec in dataclasses.fields(cls):
            if spec.name in data and (spec.name in _NESTED or not _is_valid(cls, spec, data[spec.name])):
                data[spec.name] = unquoted(data[spec.name])
            if spec.init and spec.name not in data and spec.default is spec.default_factory is dataclasses.MISSING:
                raise ConfigError(f"{spec.name} is missing, and {cls.__name__} has no default for it.")
        nested = {name: kind._from_json(data[name]) for name, kind in _NESTED.items() if data.get(name) is not None}
        return cls(**{**data, **nested})


_RULES: dict[str, Any] = {}  # by kind; loading a file picks from these, and never imports anything
_NESTED: dict[str, type[JsonConfig]] = {"weight_decay": WeightDecayConfig, "grad_clipping": GradientClippingConfig}


def _as_dataclass(rule: Any) -> Any:
    """Without the decorator, a subclass's fields would be silently ignored, so supply it."""
    return rule if "__dataclass_fields__" in vars(rule) else dataclass(frozen=True)(rule)


def _field_names(rule: type) -> list[str]:
    return [spec.name for spec in dataclasses.fields(_as_dataclass(rule)) if spec.init]


def _strange_keys(rule: type, data: dict[str, Any]) -> float:
    """How many keys of a file the rule has no field for."""
    try:
        return len(from_burn(rule, _field_names(rule), data).keys() - _field_names(rule))
    except ConfigError:  # it knows the key, but not the value
        return 0.5


def _is_valid(rule: Any, spec: dataclasses.Field[Any], value: Any) -> bool:
    try:
        _checked(rule, spec, value)
    except ConfigError:
        return False
    return True


@functools.lru_cache(256)
def _annotations(rule: Any) -> dict[str, Any]:
    try:
        return typing.get_type_hints(rule)
    except NameError:  # a type that exists only inside some function
        return {spec.name: vars(builtins).get(str(spec.type), spec.type) for spec in dataclasses.fields(rule)}


def _checked(rule: Any, spec: dataclasses.Field[Any], value: Any) -> Any:
    name = f"{rule.__name__}.{spec.name}"
    if spec.name == "weight_decay":
        return None if value is None else WeightDecayConfig(value)
    if spec.name == "grad_clipping":
        if value is not None and not isinstance(value, GradientClippingConfig):
            raise ConfigError(f"{name} must be None or a GradientClippingConfig, such as .norm(1.0), not {value!r}.")
        return value
    return check_value(name, value, _annotations(rule)[spec.name], spec.metadata.get("range", ANY))
