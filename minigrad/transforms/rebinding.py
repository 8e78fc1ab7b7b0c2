"""Making what a module's attributes hold refer to a copy of that module.

An attribute may lead back to the module or its layers: through a method, a partial, a closure, a hook, or a wrapper
such as `mg.remat`. Left as it is, such an attribute of the copy would run the original's weights.
"""

from __future__ import annotations

import contextlib
import functools
import operator
import types
from collections.abc import Mapping
from typing import Any

from minigrad.core import trees
from minigrad.core.wrappers import Wrapper

_SETTINGS = frozenset([int, float, bool, str, type(None)])


class Rebinding:
    """`copies` has the copy of each module and tensor, by the original's `id`."""

    def __init__(self, copies: Mapping[int, Any], is_for_one_call: bool) -> None:
        self._copies, self._is_for_one_call = copies, is_for_one_call
        self._above: set[int] = set()  # the values that are being looked into, since one may hold itself

    def __call__(self, value: Any) -> Any:
        """`value` with copies in the place of the originals. If it holds none, it is returned itself."""
        if id(value) in self._copies:
            return self._copies[id(value)]
        if type(value) in _SETTINGS or id(value) in self._above:
            return value
        self._above.add(id(value))
        try:
            return self._rebuilt(value)
        finally:
            self._above.remove(id(value))

    def _all(self, parts: Any) -> list[Any] | None:
        """Each of `parts` rebound; or `None` if that changes nothing."""
        new = list(map(self, parts))
        return None if all(map(operator.is_, parts, new)) else new

    def _rebuilt(self, value: Any) -> Any:
        if isinstance(value, types.MethodType):
            new = self._all([value.__self__])
            return value if new is None else types.MethodType(value.__func__, new[0])
        if type(value) is functools.partial:
            new = self._all([value.func, value.args, value.keywords])
            return value if new is None else functools.partial(new[0], *new[1], **new[2])
        if isinstance(value, types.FunctionType):
            return self._function(value)
        if isinstance(value, Wrapper):
            if (new := self._all([value.__wrapped__])) is None:
                return value
            return value.for_one_call(new[0]) if self._is_for_one_call else value.around(new[0])
        if hasattr(type(value), "__rebound__"):
            return value.__rebound__(self)
        if (level := trees.split(value)) is None:
            return value
        new = self._all(level[1])
        return value if new is None else trees.join(level[0], new)

    def _function(self, function: types.FunctionType) -> types.FunctionType:
        """The variables of a closure that hold no original stay shared with the old function."""
        old_cells = function.__closure__ or ()
        cells, defaults = tuple(map(self._cell, old_cells)), self._all([function.__defaults__, function.__kwdefaults__])
        if defaults is None and all(map(operator.is_, cells, old_cells)):
            return function
        twin = types.FunctionType(function.__code__, function.__globals__, function.__name__, closure=cells)
        twin.__defaults__, twin.__kwdefaults__ = defaults or (function.__defaults__, function.__kwdefaults__)
        twin.__qualname__ = function.__qualname__
        vars(twin).update(vars(function))
        return twin

    def _cell(self, cell: types.CellType) -> types.CellType:
        with contextlib.suppress(ValueError):  # the variable has no value yet
            if (new := self._all([cell.cell_contents])) is not None:
                return types.CellType(new[0])
        return cell
