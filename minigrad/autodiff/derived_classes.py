"""Subclasses that are created while the program runs, and whose instances can still be pickled.

`mg.remat` and `weight_norm` change what a module does by deriving a new subclass from the module's class. Pickle finds
a class by importing its name, which fails for a class that no file defines. So each derived class keeps a `Recipe`,
and a pickle stores that recipe, from which the class is created again on loading.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple


class Recipe(NamedTuple):
    """The arguments of one call of `derived_class`, in a form that can be pickled."""

    members_for: Callable[..., dict[str, Any]]
    base: type | Recipe  # a recipe, if the base is a derived class too
    arguments: tuple[Hashable, ...]


# The cache makes equal arguments give the very same class, since the models in an ensemble must all have one class.
@functools.cache
def derived_class(members_for: Callable[..., dict[str, Any]], base: type, *arguments: Hashable) -> Any:
    """Return a subclass of `base`, with the methods and attributes in the dict `members_for(base, *arguments)`.

    The subclass has the name of `base`, unless that dict has a `__name__`.
    """
    recipe = Recipe(members_for, recipe_of(base), arguments)

    def reduce(self: object, protocol: int) -> tuple[object, ...]:
        return _blank, (recipe_of(type(self)),), self.__getstate__()

    members = {"__module__": base.__module__, "__doc__": base.__doc__, **members_for(base, *arguments)}
    name = members.pop("__name__", base.__name__)
    return type(name, (base,), {**members, "__reduce_ex__": reduce, "__recipe__": recipe})


def recipe_of(kind: type) -> type | Recipe:
    """Return what to pickle in place of a class: the recipe of a derived class, or else the class itself."""
    return vars(kind).get("__recipe__", kind)


def class_from(recipe: type | Recipe) -> Any:
    """Return the class that `recipe_of` gave this recipe for."""
    if isinstance(recipe, type):
        return recipe
    return derived_class(recipe.members_for, class_from(recipe.base), *recipe.arguments)


def _blank(recipe: type | Recipe) -> object:
    """Return an instance with no attributes, for pickle to fill in.

    A pickle stores the name of this function, so renaming or moving it would make saved pickles unreadable.
    """
    kind = class_from(recipe)
    return kind.__new__(kind)
