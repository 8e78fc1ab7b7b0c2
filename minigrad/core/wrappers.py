"""Functions that wrap another, such as `mg.remat(f)`, as objects that say what they hold.

A closure would hide `f`. If `f` is a method of a module, a copy of that module would then still run the original.
"""

from __future__ import annotations

import copy
import functools
import sys
import types
from collections.abc import Callable
from typing import Any, Self, cast

from minigrad.core import autoreload


class Wrapper:
    """What `copy`, `pickle` and `mg.functional_call` need of any such object."""

    __slots__ = ()
    __wrapped__: Any

    def __init__(self, function: Any) -> None:
        functools.update_wrapper(cast(Any, self), function, updated=())
        autoreload.teach(Wrapper)

    def become(self, newer: Self) -> None:
        """Behave as `newer` from now on. It is the same definition, from a module that has been reloaded."""
        raise NotImplementedError

    def recipe(self) -> tuple[Any, ...]:
        """`(make, *options)`, such that `make(function, *options)` is a wrapper like this one."""
        raise NotImplementedError

    def around(self, function: Any) -> Any:
        """The same wrapper around another function."""
        make, *options = self.recipe()
        return make(function, *options)

    def for_one_call(self, function: Any) -> Any:
        """As `around`, for a wrapper that will be called just once."""
        return self.around(function)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return self.around(copy.deepcopy(self.__wrapped__, memo))


class Transformed(Wrapper):
    """`transform(function, *options)`, which does its work by calling `run`."""

    __slots__ = ("__dict__", "__weakref__", "_options", "_run", "_transform")

    def __init__(self, run: Callable[..., Any], transform: Callable[..., Any], function: Any, *options: Any) -> None:
        super().__init__(function)
        self._run, self._transform, self._options = run, transform, options

    def become(self, newer: Self) -> None:
        Transformed.__init__(self, newer._run, newer._transform, newer.__wrapped__, *newer._options)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._run(*args, **kwargs)

    def recipe(self) -> tuple[Any, ...]:
        return self._transform, *self._options

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> str | tuple[Any, ...]:
        if under_the_name_of(self) is self:  # it is a decorator's result, and the function has lost its name to it
            return vars(self)["__qualname__"]
        return self._transform, (self.__wrapped__, *self._options)

    def __repr__(self) -> str:
        return f"<mg.{self._transform.__name__} of {self.__wrapped__!r}>"


def transformed(run: Callable[..., Any], transform: Callable[..., Any], function: Any, *options: Any) -> Any:
    """A `Transformed`, which type checkers take for whatever the transform says that it returns."""
    return Transformed(run, transform, function, *options)


def under_the_name_of(function: Any) -> Any:
    """What its module has under the function's name."""
    found = sys.modules.get(getattr(function, "__module__", ""))
    for name in getattr(function, "__qualname__", "").split("."):
        found = getattr(found, name, None)
    return found
