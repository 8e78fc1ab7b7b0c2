"""Fast forms: quicker ways to get what a definition gives. They register from outside, and may always decline.

The back ends are "numpy" and "cupy" in plain mode, and "c" and "cuda" for generated code.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any, NamedTuple

from minigrad.core.modes import mode


class FastForm(NamedTuple):
    """For an op in plain mode, each is as the op's own, but on arrays, and returns `None` to decline.

    `forward(xp, *arrays, **attrs)` returns the result and what to save, which must not be `None`.
    `backward(needs, g, out, saved, *arrays, **attrs)` returns the gradients.
    """

    forward: Any = None
    backward: Any = None


FORMS: dict[str, dict[object, FastForm]] = {"numpy": {}, "cupy": {}, "c": {}, "cuda": {}}
ON_DEMAND: dict[str, str] = {}  # by a definition's name: the module that registers its forms


def register(definition: object, backend: str, forward: Any = None, backward: Any = None) -> None:
    """`definition` is an op, or a function whose docstring says what its forms take and return."""
    FORMS[backend][definition] = FastForm(forward, backward)


def fast_form(definition: Callable[..., Any], backend: str) -> Any:
    """The form of a function, if there is one, and no interpreter needs to see its ops and writes."""
    if mode.interpreter is not None or not mode.fast:
        return None
    if definition not in FORMS[backend] and definition.__name__ in ON_DEMAND:
        importlib.import_module(ON_DEMAND[definition.__name__])
    return FORMS[backend].get(definition, FastForm()).forward
