"""Knows the names of a jitted function's arguments, for messages, and which of the arguments are static.

A *static* argument is one that `static_argnums` or `static_argnames` lists. The function gets its real value, which is
baked into the trace, so each value needs a trace of its own.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable
from typing import Any

from minigrad.capture.arguments import Spec, Static, children


class Signature:
    """A function's parameters. A static argument is static whether a call passes it by position or by name."""

    def __init__(self, function: Callable[..., object], static_argnums: object, static_argnames: object) -> None:
        try:
            parameters = list(inspect.signature(getattr(function, "forward", function)).parameters.values())
        except (TypeError, ValueError):  # the function has no signature, so assume that it takes anything
            parameters = list(inspect.signature(lambda *args, **kwargs: None).parameters.values())
        all_names = [p.name for p in parameters]
        self._positional = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        positions = _as_set("static_argnums", static_argnums, int)
        names = _as_set("static_argnames", static_argnames, str)

        # With `*args`, any position is valid, and `marked` resolves a negative one for each call.
        if not any(p.kind == p.VAR_POSITIONAL for p in parameters):
            count = len(self._positional)
            for position in positions:
                if not -count <= position < count:
                    raise ValueError(
                        f"static_argnums has {position}, but the function takes only {self._positional} by position."
                    )
            positions = {position % count for position in positions}
        # With `**kwargs`, any name is valid.
        if not any(p.kind == p.VAR_KEYWORD for p in parameters):
            for name in names:
                if name not in all_names:
                    raise ValueError(f"static_argnames has '{name}', but the function's arguments are {all_names}.")

        names |= {name for i, name in enumerate(self._positional) if i in positions}
        positions |= {i for i, name in enumerate(self._positional) if name in names}
        self._static_positions = positions
        self._static_names = names
        self.has_static = bool(positions or names)

    def marked(
        self, args: tuple[object, ...], kwargs: dict[str, object]
    ) -> tuple[tuple[object, ...], dict[str, object]]:
        """Return a call's arguments, with each static one wrapped in `Static`."""
        positions = self._static_positions
        is_static = [i in positions or i - len(args) in positions for i in range(len(args))]
        return (
            tuple(Static(value) if flag else value for value, flag in zip(args, is_static)),
            {name: Static(value) if name in self._static_names else value for name, value in kwargs.items()},
        )

    def named(self, args_spec: Spec, kwargs_spec: Spec, keywords: Iterable[str]) -> dict[str, Spec]:
        """Return the description of each argument by its name, given the descriptions of `args` and of `kwargs`."""
        by_position = {}
        for i, spec in enumerate(children(args_spec)):
            by_position[self._positional[i] if i < len(self._positional) else f"args[{i}]"] = spec
        by_keyword = {}
        for name, spec in zip(keywords, children(kwargs_spec)):
            # A keyword may have the same name as a parameter that is positional only.
            by_keyword[f"{name}=" if name in by_position else name] = spec
        return by_position | by_keyword


def _as_set(option: str, value: object, kind: type) -> set[Any]:
    """Return the value of an option as a set. It may be None, one item of type `kind`, or an iterable of those."""
    if value is None:
        items = []
    elif isinstance(value, Iterable) and not isinstance(value, str):
        items = list(value)
    else:
        items = [value]
    if not all(type(item) is kind for item in items):
        raise TypeError(f"{option} takes one {kind.__name__} or several, but got {value!r}.")
    return set(items)
