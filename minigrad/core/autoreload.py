"""Keeping decorated functions up to date under IPython's `%autoreload`.

After `from lib import step`, the name `step` still holds the old object when `lib` is reloaded. So `%autoreload`
changes that object in place. It has rules for functions and classes, and would leave a jitted function as it was.
"""

from __future__ import annotations

import sys
import types
from typing import Any


def teach(kind: type) -> None:
    """Give `%autoreload`, if it is loaded, a rule for the instances of `kind`. They have a method `become`."""
    rules = getattr(sys.modules.get("IPython.extensions.autoreload"), "UPDATE_RULES", None)
    if rules is None or any(update is _update for _, update in rules):
        return

    def applies(old: Any, new: Any) -> bool:
        if type(old) is type(new):
            return isinstance(old, kind)
        # A decorator has been added, removed or exchanged. IPython copes with that in a class, but not in a module.
        is_callable = [isinstance(each, (kind, types.FunctionType)) for each in (old, new)]
        return all(is_callable) and "." not in getattr(new, "__qualname__", "")

    rules.append((applies, _update))


def _update(old: Any, new: Any) -> None:
    if type(old) is type(new):
        old.become(new)
        return
    # An object cannot change its kind, so the names that hold it get the new one.
    for module in list(sys.modules.values()):
        variables = vars(module) if type(module) is types.ModuleType else {}
        for name in [name for name, value in variables.items() if value is old]:
            variables[name] = new
