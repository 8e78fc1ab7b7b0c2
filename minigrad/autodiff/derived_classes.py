"""Subclasses that are made while the program runs, as `mg.remat` and `weight_norm` make them of a module's class.

Pickle finds a class by its name, and these have none. So each keeps the recipe that makes it again.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple


class Recipe(NamedTuple):
    members_for: Callable[..., dict[str, Any]]
    base: type | Recipe
    arguments: tuple[Hashable, ...]


@functools.cache  # the members of an ensemble must be of one class
def derived_class(members_for: Callable[..., dict[str, Any]], base: Any, *arguments: Hashable) -> Any:
    """The subclass of `base` that has the members `members_for(base, *arguments)`. Those may include its `__name__`."""
    recipe = Recipe(members_for, recipe_of(base), arguments)

    def reduce(self: Any, protocol: int) -> tuple[Any, ...]:
        return _blank, (recipe_of(type(self)),), self.__getstate__()

    members = {"__module__": base.__module__, "__doc__": base.__doc__, **members_for(base, *arguments)}
    name = members.pop("__name__", base.__name__)
    return type(name, (base,), {**members, "__reduce_ex__": reduce, "__recipe__": recipe})


def recipe_of(kind: type) -> type | Recipe:
    """What can be pickled in the place of a class."""
    return vars(kind).get("__recipe__", kind)


def class_from(recipe: type | Recipe) -> Any:
    if isinstance(recipe, type):
        return recipe
    return derived_class(recipe.members_for, class_from(recipe.base), *recipe.arguments)


def _blank(recipe: type | Recipe) -> Any:
    kind = class_from(recipe)
    return kind.__new__(kind)
