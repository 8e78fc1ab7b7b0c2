"""Groups: which parameters follow which rule."""

from __future__ import annotations

import fnmatch
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NoReturn, TypeAlias

from minigrad.autodiff.models import Model, count_members, named_parameters, paths_by_id
from minigrad.core import AbstractArray, Tensor
from minigrad.core.slots import array_of, mark_written, set_memory, written_at
from minigrad.optim.base_rule import BaseRule
from minigrad.optim.validation import NOT_NEGATIVE, ConfigError, name_of_function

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
        configs = (self.config._members or [self.config]) if self.config else []
        if any(config.grad_clipping and config.grad_clipping.kind == "global_norm" for config in configs):
            raise ConfigError("global_norm covers all the groups, so it belongs in the optimizer's own config.")
        object.__setattr__(self, "lr_scale", NOT_NEGATIVE.check("lr_scale", self.lr_scale))

    def __repr__(self) -> str:
        parts = [repr(self.selector) if isinstance(self.selector, str) else name_of_function(self.selector)]
        parts += [repr(self.config)] * (self.config is not None) + [f"lr_scale={self.lr_scale}"] * (self.lr_scale != 1)
        return f"({', '.join(parts)})"

    def matches(self, path: str, param: Tensor) -> bool:
        if isinstance(self.selector, str):
            return fnmatch.fnmatchcase(path, self.selector)
        if not count_members(param):
            return bool(self.selector(path, param))
        # The selector sees one member's shape. It gets the parameter itself, as it may ask `p is ...` or `id(p)`.
        stacked, date = array_of(param), written_at(param)
        try:
            set_memory(param, _AnyMember(param), param.device)
            return bool(self.selector(path, param))
        finally:
            set_memory(param, stacked, param.device)
            mark_written(param, date=date)


class _AnyMember(AbstractArray):
    """The shape and dtype of a member's part of a parameter, without values."""

    def __init__(self, param: Tensor) -> None:
        self.shape, self.ndim, self.dtype = param.shape[1:], param.ndim - 1, param.dtype
        self.size = math.prod(self.shape)

    def refuse(self) -> NoReturn:
        raise ConfigError(
            "A group holds a parameter for all the members of an ensemble, so its selector cannot read values.",
            "Select by path, shape or dtype.",
        )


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
