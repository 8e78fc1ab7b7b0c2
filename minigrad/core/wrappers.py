"""The objects that transforms return, such as `mg.remat(f)` and `mg.jit(f)`.

A transform could return a closure, but a closure hides `f`. Suppose that a module stores `mg.remat(self.block)`, where
`block` is a method. A deep copy of the module would share that closure, and so still run the *original* module's
method. A `Wrapper` exposes its function and its options instead, so that it can be rebuilt around the copied method.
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
    """The base class of transformed functions. It offers what `copy`, `pickle` and `mg.functional_call` need."""

    __slots__ = ()
    __wrapped__: Callable[..., Any]  # the function that was transformed

    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(cast(Any, self), function, updated=())
        autoreload.register_wrapper_class(Wrapper)

    def become(self, newer: Self) -> None:
        """Change this wrapper in place to behave like `newer`, its new version from a module that was reloaded."""
        raise NotImplementedError

    def recipe(self) -> tuple[Any, ...]:
        """Return `(make, *options)`, such that `make(function, *options)` is a wrapper like this one."""
        raise NotImplementedError

    def around(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Return a wrapper with the same transform and options, around another function."""
        make, *options = self.recipe()
        return make(function, *options)

    def for_one_call(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Do the same as `around`, for a wrapper that will be called only once. A subclass may save work then."""
        return self.around(function)

    def __deepcopy__(self, memo: dict[int, object]) -> Callable[..., Any]:
        return self.around(copy.deepcopy(self.__wrapped__, memo))


class Transformed(Wrapper):
    """The result of `transform(function, *options)`. Calling it calls `run`, the closure that does the work."""

    __slots__ = ("__dict__", "__weakref__", "_options", "_run", "_transform")

    def __init__(
        self, run: Callable[..., Any], transform: Callable[..., Any], function: Callable[..., Any], *options: Any
    ) -> None:
        super().__init__(function)
        self._run = run
        self._transform = transform
        self._options = options

    def become(self, newer: Self) -> None:
        Transformed.__init__(self, newer._run, newer._transform, newer.__wrapped__, *newer._options)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._run(*args, **kwargs)

    def recipe(self) -> tuple[Any, ...]:
        return self._transform, *self._options

    def __get__(self, instance: object, owner: type | None = None) -> Self | types.MethodType:
        """Bind to an instance as a plain function does, so that a transform can decorate a method."""
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> str | tuple[object, ...]:
        # Pickle finds a function by its name. If the transform was used as a decorator, that name leads to this
        # wrapper and no longer to the function, so pickle the wrapper itself by name.
        if lookup_by_name(self) is self:
            return vars(self)["__qualname__"]
        return self._transform, (self.__wrapped__, *self._options)

    def __repr__(self) -> str:
        return f"<mg.{self._transform.__name__} of {self.__wrapped__!r}>"


def transformed(
    run: Callable[..., Any], transform: Callable[..., Any], function: Callable[..., Any], *options: object
) -> Any:
    """Return a `Transformed`, typed as `Any` so that each transform can declare a precise return type of its own."""
    return Transformed(run, transform, function, *options)


def lookup_by_name(function: object) -> object:
    """Return the object that is found in the function's module under the function's name, or `None`.

    For a decorated function, that object is the decorator's result and not the function.
    """
    found = sys.modules.get(getattr(function, "__module__", ""))
    for name in getattr(function, "__qualname__", "").split("."):
        found = getattr(found, name, None)
    return found
