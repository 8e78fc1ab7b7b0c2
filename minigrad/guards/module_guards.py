"""Guards on which layers and parameters an `nn.Module` holds. These are called the module's *members*.

A *guard* checks that a Python value is unchanged, so that `mg.jit` may reuse compiled code (see `guard_kinds.py`).
`read_set.py` makes a guard for each attribute that a function names. But `model.parameters()` finds members by
searching all of a module's attributes, and the lists and dicts in them, without naming any. So
`model.extras.append(nn.Linear(2, 2))` changes what a step does, even if no line of the step mentions `extras`. To
notice that, `read_set.py` also adds the guards that are made here.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from functools import partial
from typing import Any

from minigrad.autodiff.models import ModuleBase, Parameter, members
from minigrad.core import trees
from minigrad.guards.guard_kinds import Guard, Role, Source

# Values of these types cannot hold a member, so the search skips them at once.
_SIMPLE_TYPES = frozenset([int, float, bool, str, type(None)])
# The search before each call looks at this many items at the end of a container, and this many levels deep.
_NEWEST_ITEMS = 64
_MAX_DEPTH = 8


def is_member(value: object) -> bool:
    return isinstance(value, (ModuleBase, Parameter))


def names_holding_members(module: ModuleBase) -> set[str]:
    """Return the names of the attributes that are a layer or a parameter, or that have one inside."""
    return {path.partition(".")[0] for path, _ in members(module)}


def member_guards(source: Source, module: ModuleBase) -> list[Guard]:
    """Return guards that fail when the module's members change, even when a layer is put into an empty list.

    A module may hold a very long list, such as a vocabulary or a log, which would be slow to search before every call.
    So there are two guards. The first searches everything. Because it has an `owner`, it is skipped until some module
    has been made or changed. The second is checked before every call, and looks only at the newest items.

    `source` says how the function reached the module, for use in messages.
    """
    source = source._replace(label=f"the layers of {source.label}", is_internal=True)
    guards = [Guard(source, partial(_snapshot_of_members, module), role=Role.CONTENTS, owner=module)]
    if names := _names_that_may_gain_members(module):
        guards.append(Guard(source, partial(_has_gained_a_member, vars(module), names)))
    return guards


def _snapshot_of_members(module: ModuleBase) -> tuple[object, ...]:
    """Return one flat tuple of each member's path and the member, and then the names that may gain members."""
    return *itertools.chain.from_iterable(members(module)), *_names_that_may_gain_members(module)


def _names_that_may_gain_members(module: ModuleBase) -> list[str]:
    """Return the attributes that hold no member, but that could be given one without an assignment to the module."""
    skipped = names_holding_members(module) | {"_buffers"}
    return [name for name, value in vars(module).items() if name not in skipped and _may_gain_items(value, _MAX_DEPTH)]


def _may_gain_items(value: object, depth: int) -> bool:
    """Return whether `value` is or holds a mutable container. Beyond `depth` levels, any container counts."""
    if value is None or trees.handler_for(type(value)) is None:
        return False
    is_frozen_dataclass = getattr(getattr(value, "__dataclass_params__", None), "frozen", False)
    is_immutable = isinstance(value, tuple) or is_frozen_dataclass
    if not is_immutable or depth == 0:
        return True
    return any(_may_gain_items(item, depth - 1) for item in _newest_items(value))


def _has_gained_a_member(attributes: dict[str, object], names: list[str]) -> bool:
    return _holds_member([attributes.get(name) for name in names], _MAX_DEPTH)


def _holds_member(items: Iterable[object], depth: int) -> bool:
    for item in items:
        if type(item) in _SIMPLE_TYPES:
            continue
        if is_member(item):
            return True
        if depth and trees.handler_for(type(item)) and _holds_member(_newest_items(item), depth - 1):
            return True
    return False


def _newest_items(container: Any) -> Iterable[object]:
    """Return the last items of a container, or all the fields of a dataclass."""
    if type(container) in (list, tuple):
        return container[-_NEWEST_ITEMS:]
    if type(container) is dict:
        return itertools.islice(reversed(container.values()), _NEWEST_ITEMS)
    if hasattr(container, "__dataclass_fields__") and hasattr(container, "__dict__"):  # quicker than `trees.split`
        return vars(container).values()
    return list(trees.split(container)[1][-_NEWEST_ITEMS:])  # type: ignore[index]
