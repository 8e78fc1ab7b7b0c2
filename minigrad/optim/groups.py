"""Groups: which parameters follow which rule."""

from __future__ import annotations

import fnmatch
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from minigrad.autodiff.models import Model, named_parameters, paths_by_id
from minigrad.core import Tensor
from minigrad.optim.base_rule import BaseRule
from minigrad.optim.validation import NOT_NEGATIVE, ConfigError

Selector: TypeAlias = str | Callable[[str, Tensor], bool]


@dataclass(frozen=True)
class Group:
    selector: Selector
    config: BaseRule | None
    lr_scale: float

    def __post_init__(self) -> None:
        if not isinstance(self.selector, str) and (not callable(self.selector) or hasattr(self.selector, "parameters")):
            raise TypeError(
                "A group's selector is a glob on the path, such as 'head.*', or a function of "
                f"(path, parameter), not a {type(self.selector).__name__}."
            )
        if not isinstance(self.config, BaseRule | None):
            raise TypeError(f"A group's config is a rule such as optim.SGDConfig(), or None, not {self.config!r}.")
        if self.config and self.config.grad_clipping and self.config.grad_clipping.kind == "global_norm":
            raise ConfigError("global_norm covers all the groups, so it belongs in the optimizer's own config.")
        object.__setattr__(self, "lr_scale", NOT_NEGATIVE.check("lr_scale", self.lr_scale))

    def matches(self, path: str, param: Tensor) -> bool:
        if isinstance(self.selector, str):
            return fnmatch.fnmatchcase(path, self.selector)
        return bool(self.selector(path, param))


def assign_groups(groups: Sequence[Group], model: Model) -> dict[int, Group]:
    """The group of each parameter that has one, by id. A tied parameter matches through any of its paths."""
    if not groups:
        return {}
    params, paths, chosen = named_parameters(model), paths_by_id(model), {}
    for group in groups:
        members = [param.id for _, param in params if any(group.matches(path, param) for path in paths[param.id])]
        if not members:
            examples = ", ".join(f"'{path}'" for path, _ in params[:8]) + ", ..." * (len(params) > 8)
            raise ConfigError(f"The group {group.selector!r} matches no parameter.", f"The paths are {examples}.")
        chosen.update(dict.fromkeys(members, group))
    return chosen
