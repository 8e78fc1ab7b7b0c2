"""`OptimizerConfig`, the class that every optimizer's config inherits from, built-in or a user's own.

A config holds an optimizer's hyperparameters and its update rule, which is the maths for one tensor. `base_rule.py`
declares the update rule's methods. This file adds the checking of hyperparameters, `init()`, and the conversion to and
from the JSON data that `config_files.py` writes and reads. In a file, the "kind" is the name of the config's class:

    {"kind": "SGDConfig", "version": 1, "momentum": 0.9}

The configs that Burn, a deep-learning framework for Rust, writes can be loaded too: see `burn_files.py`.
"""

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
from minigrad.optim.config_files import JsonConfig, JsonObject, normalised_kind, refuse_unknown_keys, unquoted
from minigrad.optim.validation import ANY, NOT_NEGATIVE, ConfigError, brief, check_value, suggest

Config = TypeVar("Config")
Value_contra = TypeVar("Value_contra", contravariant=True)


class With(Protocol[Value_contra]):
    """The static type of a `with_<field>` method, which takes a value and returns an object of its owner's class.

    These methods are made on demand by `__getattr__`, so an editor or a type checker knows only those that a class
    declares, as in `with_momentum: ClassVar[With[float]]`. The built-in classes also declare `__getattr__` to be None.
    That hides the method from type checkers, which then report any undeclared name as an error.
    """

    def __get__(self, config: Config, owner: object = None) -> Callable[[Value_contra], Config]: ...


class WeightDecayConfig(JsonConfig, float):
    r"""The strength of weight decay. It is a `float`, so a plain number can be used wherever this class can.

    Args:
        penalty: The strength $\lambda$, at least 0. Each optimizer's equations show how it is applied.

    Examples:
        >>> optim.WeightDecayConfig(0.1) == 0.1
        True
    """

    __slots__ = ()

    def __new__(cls, penalty: float) -> Self:
        return super().__new__(cls, NOT_NEGATIVE.check("weight_decay", penalty))

    @property
    def penalty(self) -> float:
        """The strength, as a plain float."""
        return float(self)

    def with_penalty(self, penalty: float) -> WeightDecayConfig:
        """Return a new `WeightDecayConfig` of the given strength."""
        return WeightDecayConfig(penalty)

    def __format__(self, spec: str) -> str:
        # Without this, an f-string would use `JsonConfig.__str__`, and show JSON in place of the number.
        return format(float(self), spec)

    def _to_json(self) -> JsonObject:
        return {"penalty": float(self)}

    @classmethod
    def _from_json(cls, data: Any) -> Self:
        if not isinstance(data, dict):
            return cls(unquoted(data))
        refuse_unknown_keys("weight_decay", data, ["penalty"])
        return cls(NOT_NEGATIVE.check("weight_decay.penalty", unquoted(data.get("penalty"))))


@dataclass(frozen=True)
class OptimizerConfig(BaseRule):
    r"""The base of every optimizer's config, which holds its hyperparameters and its update rule.

    The update rule is the maths for one tensor. From a parameter $\theta$, its gradient $g$, its state $s$ and the
    learning rate $\eta$, it gives the next parameter and state:

    $$
    (\theta, s) \leftarrow \mathrm{update}(\eta, \theta, g, s)
    $$

    To write an optimizer of your own, subclass this as a frozen dataclass, and define `update`, and `init_state` if it
    needs state. Each field gets a `with_<field>` method, which returns a changed copy, and `init()` returns the
    optimizer.

    Args:
        weight_decay: $\lambda$, or None for 0. The optimizer adds $\lambda \theta$ to $g$ before it calls `update`,
            unless the class sets `decoupled_weight_decay = True` and applies the decay itself.
        grad_clipping: An `optim.GradientClippingConfig` that limits $g$ before anything else uses it, or None.

    Examples:
        >>> optim.SGDConfig().with_momentum(0.9).with_weight_decay(1e-4).momentum
        0.9

        >>> class SignConfig(optim.OptimizerConfig):
        ...     def update(self, lr, param, grad, state):
        ...         return param - lr * grad.sign(), state
        >>> w = mg.tensor(1.0, requires_grad=True)
        >>> SignConfig().init().step(0.25, [w], (7 * w).backward())
        [tensor(0.75, requires_grad=True)]
    """

    if TYPE_CHECKING:
        with_weight_decay: ClassVar[With[float | None]]
        with_grad_clipping: ClassVar[With[GradientClippingConfig | None]]

    def __dir__(self) -> list[str]:
        # `_rule_class` is this config's own class or, for a `per_member` config, that of the members' configs.
        return [*super().__dir__(), *(f"with_{name}" for name in _field_names(self._rule_class))]

    def __init_subclass__(cls) -> None:
        """Register each subclass under its kind, so that `OptimizerConfig.load` can find it."""
        super().__init_subclass__()
        _CLASSES_BY_KIND[cls._kind()] = cls

    def __new__(cls, *args: object, **kwargs: object) -> Self:
        return super().__new__(_as_dataclass(cls))

    @classmethod
    def new(cls) -> Self:
        """Return a config with the default hyperparameters."""
        return cls()

    def init(self) -> OptimizerAdaptor:
        """Return a new optimizer that follows this config, and has no state yet."""
        return OptimizerAdaptor(self)

    def __post_init__(self) -> None:
        """Check each hyperparameter, and store it in its standard form: a list becomes a tuple, for example."""
        for spec in dataclasses.fields(self):
            if spec.init:
                object.__setattr__(self, spec.name, _checked(type(self), spec, getattr(self, spec.name)))

    @classmethod
    def _kind(cls) -> str:
        """Return the class's name in files. If a user's class has a built-in one's name, it gets "custom." in front."""
        known = _CLASSES_BY_KIND.get(cls.__name__, cls)
        is_taken = known.__module__.startswith("minigrad.") and not cls.__module__.startswith("minigrad.")
        return f"custom.{cls.__name__}" if is_taken else cls.__name__

    def _to_json(self) -> JsonObject:
        # `weight_decay` and `grad_clipping` are written last.
        names = sorted(_field_names(type(self)), key=lambda name: name in _NESTED)
        values = {name: getattr(self, name) for name in names}
        return {name: value._to_json() if isinstance(value, JsonConfig) else value for name, value in values.items()}

    @classmethod
    def _find_own_section(cls, data: JsonObject) -> JsonObject:
        """Return the optimizer's section if `data` is the config of a whole training run, and otherwise `data`."""
        kind = data.get("kind")
        config_class = _CLASSES_BY_KIND.get(kind, cls) if cls is OptimizerConfig and isinstance(kind, str) else cls
        sections = [
            key for key, value in data.items() if isinstance(value, dict) and key not in _field_names(config_class)
        ]
        if "optimizer" in sections:
            return data["optimizer"]
        if likely := [key for key in sections if re.search(r"(?i)optim|(\b|_)opt(\b|_)", key)]:
            choices = " or ".join(f"key={brief(key)}" for key in likely[:4])
            raise ConfigError("it looks like a training config, but has no 'optimizer'.", f"Pass {choices}.")
        return data

    @classmethod
    def _class_for(cls, kind: str | None, data: JsonObject) -> type[Self]:
        """Return the class to load `data` as. A subclass loads only itself, and `OptimizerConfig` loads any."""
        if cls is not OptimizerConfig:
            return super()._class_for(kind, data)
        return _class_with_fields(data) if kind is None else _class_of_kind(kind)

    @classmethod
    def _from_json(cls, data: JsonObject) -> Self:
        data = from_burn(cls, _field_names(cls), data)
        refuse_unknown_keys(cls.__name__, data, _field_names(cls))
        for spec in dataclasses.fields(cls):
            # "1e-5" in quotes is read as a number, unless the field accepts it as it is, as a field of strings does.
            if spec.name in data and (spec.name in _NESTED or not _is_valid(cls, spec, data[spec.name])):
                data[spec.name] = unquoted(data[spec.name])
            has_no_default = spec.default is spec.default_factory is dataclasses.MISSING
            if spec.init and spec.name not in data and has_no_default:
                raise ConfigError(f"{spec.name} is missing, and {cls.__name__} has no default for it.")
        nested = {name: kind._from_json(data[name]) for name, kind in _NESTED.items() if data.get(name) is not None}
        return cls(**{**data, **nested})


# Every subclass of `OptimizerConfig`, by kind. Loading a file picks from these, and never imports anything.
_CLASSES_BY_KIND: dict[str, type[OptimizerConfig]] = {}
# The fields whose values are configs themselves, and so are nested objects in a file.
_NESTED: dict[str, type[JsonConfig]] = {"weight_decay": WeightDecayConfig, "grad_clipping": GradientClippingConfig}


def _class_of_kind(kind: str) -> Any:
    """Return the config class that a file's kind names. An exact spelling is preferred to a loose one."""
    loose_matches = (each for name, each in _CLASSES_BY_KIND.items() if normalised_kind(name) == normalised_kind(kind))
    config_class = (
        _CLASSES_BY_KIND.get(kind.strip()) or _CLASSES_BY_KIND.get(f"{kind.strip()}Config") or next(loose_matches, None)
    )
    if config_class is None:
        hint = suggest(kind, sorted(_CLASSES_BY_KIND))
        raise ConfigError(f"kind {brief(kind)} is no known config.", f"{hint} Import a config of your own first.")
    return config_class


def _class_with_fields(data: JsonObject) -> Any:
    """For a file with no kind, such as Burn's, return the only built-in config class that has all of its keys."""
    built_in = [each for each in _CLASSES_BY_KIND.values() if each.__module__.startswith("minigrad.optim.rules.")]
    fitting = [each for each in built_in if not _count_unknown_keys(each, data)]
    if len(fitting) == 1:
        return fitting[0]
    # If no class fits, the closest one reports the key that it cannot take. If several fit, the file is ambiguous.
    closest = min(built_in, key=lambda each: _count_unknown_keys(each, data))
    fields = _field_names(closest)
    owner = f"{closest.__name__}, the closest config to a file with no kind,"
    refuse_unknown_keys(owner, from_burn(closest, fields, data), fields)
    raise ConfigError(
        f"kind is missing, and the fields fit {', '.join(each.__name__ for each in fitting)}.",
        f'Add one, as in "kind": "{closest.__name__}", or use that class\'s load.',
    )


def _as_dataclass(config_class: Any) -> Any:
    """Apply `@dataclass(frozen=True)` to a subclass that lacks it, whose fields would otherwise be silently ignored."""
    return config_class if "__dataclass_fields__" in vars(config_class) else dataclass(frozen=True)(config_class)


def _field_names(config_class: type) -> list[str]:
    return [spec.name for spec in dataclasses.fields(_as_dataclass(config_class)) if spec.init]


def _count_unknown_keys(config_class: type, data: JsonObject) -> float:
    """Return how many keys of a file the class has no field for."""
    try:
        return len(from_burn(config_class, _field_names(config_class), data).keys() - _field_names(config_class))
    except ConfigError:
        # The class knows one of Burn's keys, but refuses its value. That is no fit, but closer than an unknown key.
        return 0.5


def _is_valid(config_class: type, spec: dataclasses.Field[object], value: object) -> bool:
    try:
        _checked(config_class, spec, value)
    except ConfigError:
        return False
    return True


@functools.lru_cache(256)
def _annotations(config_class: type) -> dict[str, object]:
    """Return the type of each field of a config class, with annotations that are strings evaluated."""
    try:
        return typing.get_type_hints(config_class)
    except NameError:
        # Some annotation names a type that exists only inside a function. Built-in types can still be looked up.
        return {spec.name: vars(builtins).get(str(spec.type), spec.type) for spec in dataclasses.fields(config_class)}


def _checked(config_class: type, spec: dataclasses.Field[object], value: Any) -> object:
    """Return `value` in the form that the field `spec` stores, or raise if its type or range is wrong."""
    name = f"{config_class.__name__}.{spec.name}"
    if spec.name == "weight_decay":
        return None if value is None else WeightDecayConfig(value)
    if spec.name == "grad_clipping":
        if value is not None and not isinstance(value, GradientClippingConfig):
            raise ConfigError(f"{name} must be None or a GradientClippingConfig, such as .norm(1.0), not {value!r}.")
        return value
    return check_value(name, value, _annotations(config_class)[spec.name], spec.metadata.get("range", ANY))
