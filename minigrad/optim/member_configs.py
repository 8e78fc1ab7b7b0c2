"""`per_member`, which gives each member of an `nn.Ensemble` its own hyperparameters, as a sweep over them needs.

The members of an ensemble are models of one architecture that are trained side by side. `ensemble_updates.py` steps
them all at once, so their configs must be of one class, and may differ only in numbers.
"""

from __future__ import annotations

import dataclasses
import numbers
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Self

from minigrad.core import trees
from minigrad.optim.base_rule import BaseRule
from minigrad.optim.config import OptimizerConfig
from minigrad.optim.config_files import JsonObject, refuse_unknown_keys
from minigrad.optim.validation import ConfigError, brief


def per_member(configs: Iterable[OptimizerConfig]) -> OptimizerConfig:
    """Return a config for an `nn.Ensemble`, under which member `i` follows `configs[i]`.

    Reading a field of the result gives a tuple with each member's value, and `with_<field>` sets it for all of them.

    Args:
        configs: One config for each member. They must be of one class, and may differ only in numbers, including the
            threshold of their clipping. None, which switches something off, may take the place of such a number or of
            the clipping.

    Examples:
        >>> config = optim.per_member(optim.AdamWConfig(weight_decay=decay) for decay in (None, 0.1))
        >>> config.with_beta2(0.95).beta2, config.weight_decay
        ((0.95, 0.95), (None, 0.1))
    """
    return PerMember(tuple(configs) if isinstance(configs, Iterable) else ())


@dataclass(frozen=True)
class PerMember(OptimizerConfig):
    """The config that `per_member` returns. It has no update rule of its own: each member's config supplies one."""

    configs: tuple[OptimizerConfig, ...]
    # `__getattr__` gives any other field as a tuple. It never sees these two, which are inherited, so `__post_init__`
    # sets them to tuples.
    weight_decay: Any = field(init=False, repr=False)
    grad_clipping: Any = field(init=False, repr=False)

    def __post_init__(self) -> None:
        # Only a `PerMember` has `_member_configs`, and one may not be nested in another.
        if not self.configs or not all(isinstance(x, OptimizerConfig) and not x._member_configs for x in self.configs):
            raise ConfigError(
                "per_member takes a list with one config for each member.",
                "Write optim.per_member([optim.AdamConfig(beta1=beta) for beta in (0.8, 0.9)]).",
            )
        kinds = {type(config): config._kind() for config in self.configs}
        if len(kinds) > 1:
            problem = f"per_member needs configs of one class, but got {' and '.join(kinds.values())}."
            raise ConfigError(problem, "Make an ensemble and an optimizer for each update rule.")
        for spec in dataclasses.fields(self.configs[0]):
            values = tuple(getattr(config, spec.name) for config in self.configs)
            _require_only_numbers_differ(spec.name, values)
            if spec.name in ("weight_decay", "grad_clipping"):
                object.__setattr__(self, spec.name, values)

    @property
    def _member_configs(self) -> tuple[BaseRule, ...]:
        return self.configs

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "configs":
            raise AttributeError(name)
        found = tuple(getattr(config, name) for config in self.configs)
        if name.startswith("with_"):
            return lambda value: per_member(with_field(value) for with_field in found)
        return found

    def _to_json(self) -> JsonObject:
        return {"configs": [{"kind": config._kind(), **config._to_json()} for config in self.configs]}

    @classmethod
    def _from_json(cls, data: JsonObject) -> Self:
        refuse_unknown_keys(cls.__name__, data, ["configs"])
        entries = data.get("configs")
        if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
            raise ConfigError(f"configs must be a list with an object for each member, not {brief(entries)}.")
        configs = []
        for number, entry in enumerate(entries):
            try:
                configs.append(OptimizerConfig._from_tagged_json(entry))
            except ConfigError as error:
                raise ConfigError(f"configs[{number}]: {error.problem}", error.cure) from None
        return cls(tuple(configs))


def _without_numbers(value: object) -> object:
    """Return `value` with each number in it, however deeply nested, replaced by the type `float`."""
    return trees.map(lambda x: float if isinstance(x, numbers.Real) and not isinstance(x, bool) else x, value)


def _require_only_numbers_differ(name: str, values: tuple[object, ...]) -> None:
    """Raise unless the members' `values` of the field `name` are the same apart from the numbers in them.

    None may take the place of a number or of a clipping, and means that it is switched off for that member.
    """
    allows_none = name == "grad_clipping" or any(_without_numbers(value) is float for value in values)
    compared = [(member, value) for member, value in enumerate(values) if value is not None or not allows_none]
    if not compared:
        return
    (first_member, first), *others = compared
    for member, value in others:
        # `==` on arrays gives an array, which `is not True` counts as a difference.
        if first is not value and (_without_numbers(first) == _without_numbers(value)) is not True:
            raise ConfigError(
                f"Only numbers may differ in per_member, but {name} is {first!r} in config {first_member} "
                f"and {value!r} in {member}.",
                f"Give all the same {name}, or make an ensemble and an optimizer for each.",
            )
