"""Watching which layers and parameters a module holds. `parameters()` finds those without naming any attribute."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from functools import partial
from typing import Any

from minigrad.autodiff.models import ModuleBase, Parameter, members
from minigrad.core import trees
from minigrad.guards.guard_kinds import Guard, Role, Source

_SETTINGS = frozenset([int, float, bool, str, type(None)])
_NEWEST = 64  # items of a container, which are looked at before every call
_DEPTH = 8


def is_member(value: object) -> bool:
    return isinstance(value, (ModuleBase, Parameter))


def names_holding_members(module: ModuleBase) -> set[str]:
    return {path.partition(".")[0] for path, _ in members(module)}


def member_watches(source: Source, module: ModuleBase) -> list[Guard]:
    """Watches for a layer that is put where there was none, as into an empty list.

    Such a list may as well be a vocabulary or a growing log, so it is searched whole only once some module has been
    made or changed. Before other calls, only its newest items are.
    """
    source = source._replace(label=f"the layers of {source.label}", is_ours=True)
    watches = [Guard(source, partial(_layout, module), role=Role.CONTENTS, owner=module)]
    if names := _without_members(module):
        watches.append(Guard(source, partial(_has_gained_a_member, vars(module), names)))
    return watches


def _layout(module: ModuleBase) -> tuple[Any, ...]:
    return *itertools.chain.from_iterable(members(module)), *_without_members(module)


def _without_members(module: ModuleBase) -> list[str]:
    """The attributes that hold no layer, but could be given one with no assignment to the module."""
    taken = names_holding_members(module) | {"_buffers"}
    return [name for name, value in vars(module).items() if name not in taken and _may_gain_items(value, _DEPTH)]


def _may_gain_items(value: Any, depth: int) -> bool:
    if value is None or trees.rule_for(type(value)) is None:
        return False
    is_fixed = isinstance(value, tuple) or getattr(getattr(value, "__dataclass_params__", None), "frozen", False)
    return not is_fixed or not depth or any(_may_gain_items(item, depth - 1) for item in _newest_items(value))


def _has_gained_a_member(attributes: dict[str, Any], names: list[str]) -> bool:
    return _holds_member([attributes.get(name) for name in names], _DEPTH)


def _holds_member(items: Iterable[Any], depth: int) -> bool:
    for item in items:
        if type(item) in _SETTINGS:
            continue
        if is_member(item):
            return True
        if depth and trees.rule_for(type(item)) and _holds_member(_newest_items(item), depth - 1):
            return True
    return False


def _newest_items(tree: Any) -> Iterable[Any]:
    if type(tree) in (list, tuple):
        return tree[-_NEWEST:]
    if type(tree) is dict:
        return itertools.islice(reversed(tree.values()), _NEWEST)
    if hasattr(tree, "__dataclass_fields__") and hasattr(tree, "__dict__"):  # quicker than the tree's rule
        return vars(tree).values()
    return list(trees.split(tree)[1][-_NEWEST:])  # type: ignore[index]
