"""Keeps functions that are decorated with `mg.jit` or another transform up to date under IPython's `%autoreload`.

After `from lib import step`, the name `step` still holds the old object when `lib` is reloaded. So `%autoreload`
changes the old object in place. It knows how to do that for functions and classes, but it would leave a jitted
function as it was. `wrappers.py` calls `register_wrapper_class` to close that gap.
"""

from __future__ import annotations

import sys
import types
from typing import Any


def register_wrapper_class(wrapper_class: type) -> None:
    """Tell `%autoreload`, if it is loaded, how to update instances of `wrapper_class`: by their method `become`."""
    # IPython keeps a list of pairs `(applies(old, new), update(old, new))`, and uses the first pair that applies.
    updaters = getattr(sys.modules.get("IPython.extensions.autoreload"), "UPDATE_RULES", None)
    if updaters is None or any(update is _update for _, update in updaters):
        return

    def applies(old: object, new: object) -> bool:
        if type(old) is type(new):
            return isinstance(old, wrapper_class)
        # The types differ if a decorator has been added, removed or exchanged. IPython copes with that for a method,
        # whose qualified name has a dot, but not for a function at the top level of a module.
        are_functions = all(isinstance(version, (wrapper_class, types.FunctionType)) for version in (old, new))
        return are_functions and "." not in getattr(new, "__qualname__", "")

    updaters.append((applies, _update))


def _update(old: Any, new: Any) -> None:
    """Make everyone who holds `old` get the behaviour of `new`."""
    if type(old) is type(new):
        old.become(new)
        return
    # The old object cannot change its type, so point every global variable that holds it at the new object.
    for module in list(sys.modules.values()):
        variables = vars(module) if type(module) is types.ModuleType else {}
        for name in [name for name, value in variables.items() if value is old]:
            variables[name] = new
