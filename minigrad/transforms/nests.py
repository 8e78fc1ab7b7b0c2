"""Nested lists, tuples, dicts and gradient maps, as the transforms take and return them."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from minigrad.autodiff.gradients import Gradients


def map_nest(function: Callable[..., Any], nest: Any, *others: Any) -> Any:
    """`nest` with `function` applied to each leaf, and to the matching parts of `others`. None stays None."""
    if nest is None:
        return None
    if not isinstance(nest, (list, tuple, dict, Gradients)):
        return function(nest, *others)
    is_map = isinstance(nest, (dict, Gradients))
    keys: Any = list(nest) if is_map else range(len(nest))
    for other in others:
        if (
            not isinstance(other, (dict, Gradients) if is_map else (list, tuple))
            or len(other) != len(nest)
            or (is_map and set(other) != set(keys))
        ):
            raise ValueError(f"Expected something nested like {_outline(nest)}, but got {_outline(other)}.")
    items = [map_nest(function, nest[key], *(other[key] for other in others)) for key in keys]
    if is_map:
        return (type(nest) if isinstance(nest, Gradients) else dict)(dict(zip(keys, items)))
    return like_sequence(nest, items)


def like_sequence(sequence: Any, items: list[Any]) -> Any:
    """`items` as the same kind of list, tuple or named tuple."""
    return type(sequence)(*items) if hasattr(sequence, "_fields") else type(sequence)(items)


def leaves_of(nest: Any) -> list[Any]:
    found: list[Any] = []
    map_nest(found.append, nest)
    return found


def refilled(nest: Any, leaves: Iterable[Any]) -> Any:
    supply = iter(leaves)
    return map_nest(lambda _: next(supply), nest)


def _outline(nest: Any) -> str:
    if isinstance(nest, dict):
        return f"a dict with the keys {list(nest)}"
    return f"a {type(nest).__name__}" + (f" of {len(nest)}" if isinstance(nest, (list, tuple, Gradients)) else "")
