"""`per_member`: a config with one set of numbers for each member of an ensemble."""

from __future__ import annotations

import dataclasses
import numbers
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Self

from minigrad.core import trees
from minigrad.optim.base_rule import BaseRule
from minigrad.optim.config import OptimizerConfig
from minigrad.optim.config_files import refuse_unknown_keys
from minigrad.optim.validation import ConfigError, brief


def per_member(configs: Iterable[OptimizerConfig]) -> OptimizerConfig:
    """A config for an `nn.Ensemble` whose member i follows `configs[i]`. They are of one rule, and differ in numbers.

    A field reads as a tuple, and `with_<field>` sets it for all the members.

    >>> config = optim.per_member(optim.AdamWConfig(weight_decay=decay) for decay in (None, 0.1))
    >>> config.with_beta2(0.95).beta2, config.weight_decay
    ((0.95, 0.95), (None, 0.1))
    """
    return PerMember(tuple(configs) if isinstance(configs, Iterable) else ())


@dataclass(frozen=True)
class PerMember(OptimizerConfig):
    configs: tuple[OptimizerConfig, ...]
    weight_decay: Any = field(init=False, repr=False)
    grad_clipping: Any = field(init=False, repr=False)

    def __post_init__(self) -> None:
        if not self.configs or not all(isinstance(x, OptimizerConfig) and not x._members for x in self.configs):
            raise ConfigError(
                "per_member takes a list with one rule's config for each member.",
                "Write optim.per_member([optim.AdamConfig(beta1=beta) for beta in (0.8, 0.9)]).",
            )
        if len(rules := {type(config): config._kind() for config in self.configs}) > 1:
            problem = f"per_member needs configs of one rule, but got {' and '.join(rules.values())}."
            raise ConfigError(problem, "Make an ensemble and an optimizer for each rule.")
        for spec in dataclasses.fields(self.configs[0]):
            values = tuple(getattr(config, spec.name) for config in self.configs)
            _require_only_numbers_differ(spec.name, values)
            if spec.name in ("weight_decay", "grad_clipping"):
                object.__setattr__(self, spec.name, values)

    @property
    def _members(self) -> tuple[BaseRule, ...]:
        return self.configs

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "configs":
            raise AttributeError(name)
        found = tuple(getattr(config, name) for config in self.configs)
        return (lambda value: per_member(change(value) for change in found)) if name.startswith("with_") else found

    def _to_json(self) -> dict[str, Any]:
        return {"configs": [{"kind": config._kind(), **config._to_json()} for config in self.configs]}

    @classmethod
    def _from_json(cls, data: Any) -> Self:
        refuse_unknown_keys(cls.__name__, data, ["configs"])
        entries, configs = data.get("configs"), []
        if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
            raise ConfigError(f"configs must be a list with an object for each member, not {brief(entries)}.")
        for number, entry in enumerate(entries):
            try:
                configs.append(OptimizerConfig._from_tagged_json(entry))
            except ConfigError as error:
                raise ConfigError(f"configs[{number}]: {error.problem}", error.cure) from None
        return cls(tuple(configs))


def _require_only_numbers_differ(name: str, values: tuple[Any, ...]) -> None:
    """None may stand in for a number or for a clipping, and means that it is off."""

    def graph_key(value: Any) -> Any:
        return trees.map(lambda x: float if isinstance(x, numbers.Real) and not isinstance(x, bool) else x, value)

    is_optional = name == "grad_clipping" or any(graph_key(value) is float for value in values)
    (first, a), *others = [pair for pair in enumerate(values) if pair[1] is not None or not is_optional] or [(0, None)]
    for number, b in others:
        if a is not b and (graph_key(a) == graph_key(b)) is not True:
            raise ConfigError(
                f"Only numbers may differ in per_member, but {name} is {a!r} in config {first} and {b!r} in {number}.",
                f"Give all the same {name}, or make an ensemble and an optimizer for each.",
            )
