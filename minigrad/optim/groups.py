"""Parameter groups, which give some of a model's parameters their own config or a multiple of the learning rate.

`opt.add_group("*.bias", lr_scale=2)` stores a `Group`. An optimizer does not hold its model, so it calls
`assign_groups` at each step to find the parameters that each group selects.

An `nn.Ensemble` stacks the parameters of several models, which are called its *members*.
"""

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

# A glob on a parameter's path, such as "head.*", or a function of the path and the parameter.
Selector: TypeAlias = str | Callable[[str, Tensor], bool]
_PATHS_IN_AN_ERROR = 8  # the most paths to list when a group matches nothing


@dataclass(frozen=True)
class Group:
    """The arguments of one call of `add_group`."""

    selector: Selector
    config: BaseRule | None  # None means the optimizer's own config
    lr_scale: float  # the factor on the learning rate

    def __post_init__(self) -> None:
        # A module is callable too, but it is no selector.
        is_function = callable(self.selector) and not hasattr(self.selector, "parameters")
        if not (isinstance(self.selector, str) or is_function):
            raise TypeError(
                "A group's selector is a glob on the path, such as 'head.*', or a function of "
                f"(path, parameter), not a {type(self.selector).__name__}."
            )
        if not isinstance(self.config, BaseRule | None):
            raise TypeError(f"A group's config is one such as optim.SGDConfig(), or None, not {self.config!r}.")
        if self.config is not None:
            # A config from `per_member` holds one config for each member of an ensemble.
            configs = self.config._member_configs or [self.config]
            if any(config.grad_clipping and config.grad_clipping.kind == "global_norm" for config in configs):
                raise ConfigError("global_norm covers all the groups, so it belongs in the optimizer's own config.")
        object.__setattr__(self, "lr_scale", NOT_NEGATIVE.check("lr_scale", self.lr_scale))

    def __repr__(self) -> str:
        parts = [repr(self.selector) if isinstance(self.selector, str) else name_of_function(self.selector)]
        if self.config is not None:
            parts.append(repr(self.config))
        if self.lr_scale != 1:
            parts.append(f"lr_scale={self.lr_scale}")
        return f"({', '.join(parts)})"

    def matches(self, path: str, param: Tensor) -> bool:
        """Return whether the selector picks the parameter that lies at `path`."""
        if isinstance(self.selector, str):
            return fnmatch.fnmatchcase(path, self.selector)
        if not count_members(param):
            return bool(self.selector(path, param))
        # An ensemble's parameter has an extra first axis for its members. A selector such as `p.ndim == 2` is written
        # for one model, so it must see one member's shape. It must also get the parameter itself, since it may test
        # `p is ...` or `id(p)`. So the parameter's array is swapped for a placeholder while the selector runs.
        stacked = array_of(param)
        last_write = written_at(param)
        try:
            set_memory(param, _MemberPlaceholder(param), param.device)
            return bool(self.selector(path, param))
        finally:
            set_memory(param, stacked, param.device)
            mark_written(param, date=last_write)  # the swap must not count as a change to the parameter


class _MemberPlaceholder(AbstractArray):
    """A placeholder for one member's slice of an ensemble's parameter. It has a shape and a dtype, but no values."""

    def __init__(self, param: Tensor) -> None:
        self.shape = param.shape[1:]
        self.ndim = param.ndim - 1
        self.dtype = param.dtype
        self.size = math.prod(self.shape)

    def refuse(self) -> NoReturn:
        raise ConfigError(
            "A group holds a parameter for all the members of an ensemble, so its selector cannot read values.",
            "Select by path, shape or dtype.",
        )


def assign_groups(groups: Sequence[Group], model: Model) -> dict[int, Group]:
    """Return the group of each parameter that is in one, by the parameter's id.

    A later group overrides an earlier one. A tied parameter has several paths, and matches through any of them.
    """
    if not groups:
        return {}
    params = named_parameters(model)
    paths = paths_by_id(model)
    group_by_id: dict[int, Group] = {}
    for group in groups:
        selected = [param.id for _, param in params if any(group.matches(path, param) for path in paths[param.id])]
        if not selected:
            examples = ", ".join(f"'{path}'" for path, _ in params[:_PATHS_IN_AN_ERROR])
            if len(params) > _PATHS_IN_AN_ERROR:
                examples += ", ..."
            raise ConfigError(f"The group {group.selector!r} matches no parameter.", f"The paths are {examples}.")
        group_by_id.update(dict.fromkeys(selected, group))
    return group_by_id
