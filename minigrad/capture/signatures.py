"""The names of a function's arguments, and which of them are static."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable
from typing import Any

from minigrad.capture.arguments import Spec, Static, children


class Signature:
    """An argument that is named as static is so by position too, and the other way round."""

    def __init__(self, function: Callable[..., Any], numbers: Any, names: Any) -> None:
        try:
            parameters = list(inspect.signature(getattr(function, "forward", function)).parameters.values())
        except (TypeError, ValueError):
            parameters = list(inspect.signature(lambda *args, **kwargs: None).parameters.values())
        self._positional = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        known, kinds = [p.name for p in parameters], {p.kind.name for p in parameters}
        self._numbers, self._names = _listed("static_argnums", numbers, int), _listed("static_argnames", names, str)
        count = len(self._positional)
        for number in self._numbers if "VAR_POSITIONAL" not in kinds else ():
            if not -count <= number < count:
                raise ValueError(
                    f"static_argnums has {number}, but the function takes only {self._positional} by position."
                )
        for name in self._names if "VAR_KEYWORD" not in kinds else ():
            if name not in known:
                raise ValueError(f"static_argnames has '{name}', but the function's arguments are {known}.")
        if "VAR_POSITIONAL" not in kinds:
            self._numbers = {number % count for number in self._numbers}
        self._names |= {name for i, name in enumerate(self._positional) if i in self._numbers}
        self._numbers |= {i for i, name in enumerate(self._positional) if name in self._names}
        self.has_static = bool(self._numbers or self._names)

    def marked(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        is_static = [i in self._numbers or i - len(args) in self._numbers for i in range(len(args))]
        return (
            tuple(Static(value) if flag else value for value, flag in zip(args, is_static)),
            {name: Static(value) if name in self._names else value for name, value in kwargs.items()},
        )

    def named(self, positional: Spec, keywords: Spec, names: Iterable[str]) -> dict[str, Spec]:
        known = self._positional
        found = {known[i] if i < len(known) else f"args[{i}]": spec for i, spec in enumerate(children(positional))}
        return found | {f"{name}=" if name in found else name: spec for name, spec in zip(names, children(keywords))}


def _listed(option: str, value: Any, kind: type) -> set[Any]:
    items = (
        [] if value is None else list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    )
    if not all(type(item) is kind for item in items):
        raise TypeError(f"{option} takes one {kind.__name__} or several, but got {value!r}.")
    return set(items)
