"""Making the attributes of a copied module refer to the copy, and no longer to the original.

An attribute can lead back to the module or to its layers, through a bound method, a partial, a closure, a hook, or a
wrapper such as `mg.remat`. For example:

    self.block = lambda x: self.layer(x).relu()

This lambda holds the original `self` in its closure. If a copy of the module simply shared it, then the copy's `block`
would run on the original's weights. `Rebinding` builds a new lambda whose closure holds the copy. `ShallowCopy` and the
deep copy of a module both apply it to every attribute.
"""

from __future__ import annotations

import contextlib
import functools
import operator
import types
from collections.abc import Mapping, Sequence
from typing import Any

from minigrad.core import trees
from minigrad.core.wrappers import Wrapper

_SIMPLE_TYPES = frozenset([int, float, bool, str, type(None)])  # their values hold no other objects


class Rebinding:
    """A function that puts copies in the place of the originals, wherever those occur inside a value.

    Args:
        copies: The copy of each module and tensor, by the `id()` of the original.
        is_for_one_call: Whether the copy will be called only once. See `Wrapper.for_one_call`.
    """

    def __init__(self, copies: Mapping[int, object], is_for_one_call: bool) -> None:
        self._copies = copies
        self._is_for_one_call = is_for_one_call
        # The ids of the values that are being searched. A value that contains itself must not be entered again.
        self._in_progress: set[int] = set()

    def __call__(self, value: Any) -> Any:
        """Return `value` with copies in the place of the originals. If it holds none, return that same object."""
        if id(value) in self._copies:
            return self._copies[id(value)]
        if type(value) in _SIMPLE_TYPES or id(value) in self._in_progress:
            return value
        self._in_progress.add(id(value))
        try:
            return self._rebuild(value)
        finally:
            self._in_progress.remove(id(value))

    def _rebind_parts(self, parts: Sequence[Any]) -> list[Any] | None:
        """Return a list with each of `parts` rebound, or `None` if none of them changes."""
        new = list(map(self, parts))
        return None if all(map(operator.is_, parts, new)) else new

    def _rebuild(self, value: Any) -> Any:
        """Take `value` apart according to its type, and build it again if rebinding changes any of the parts."""
        if isinstance(value, types.MethodType):
            new = self._rebind_parts([value.__self__])
            return value if new is None else types.MethodType(value.__func__, new[0])
        if type(value) is functools.partial:
            new = self._rebind_parts([value.func, value.args, value.keywords])
            if new is None:
                return value
            function, args, keywords = new
            return functools.partial(function, *args, **keywords)
        if isinstance(value, types.FunctionType):
            return self._rebuild_function(value)
        if isinstance(value, Wrapper):
            new = self._rebind_parts([value.__wrapped__])
            if new is None:
                return value
            return value.for_one_call(new[0]) if self._is_for_one_call else value.around(new[0])
        if hasattr(type(value), "__rebound__"):  # the class rebuilds itself, as a module's hook does
            return value.__rebound__(self)
        container = trees.split(value)
        if container is None:
            return value
        shell, children = container
        new = self._rebind_parts(children)
        return value if new is None else trees.join(shell, new)

    def _rebuild_function(self, function: types.FunctionType) -> types.FunctionType:
        """Rebind a function's closure and defaults. A closure variable that holds no original stays shared."""
        old_cells = function.__closure__ or ()
        cells = tuple(map(self._rebuild_cell, old_cells))
        defaults = self._rebind_parts([function.__defaults__, function.__kwdefaults__])
        if defaults is None and all(map(operator.is_, cells, old_cells)):
            return function
        rebuilt = types.FunctionType(function.__code__, function.__globals__, function.__name__, closure=cells)
        rebuilt.__defaults__, rebuilt.__kwdefaults__ = defaults or (function.__defaults__, function.__kwdefaults__)
        rebuilt.__qualname__ = function.__qualname__
        vars(rebuilt).update(vars(function))
        return rebuilt

    def _rebuild_cell(self, cell: types.CellType) -> types.CellType:
        """Rebind a cell, which is the box in which a closure holds one variable."""
        with contextlib.suppress(ValueError):  # raised if the variable has no value yet
            new = self._rebind_parts([cell.cell_contents])
            if new is not None:
                return types.CellType(new[0])
        return cell
