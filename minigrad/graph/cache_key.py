"""A graph's outline: its structure as a key, apart from its constants and callbacks."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from minigrad.core import Device, Primitive
from minigrad.graph.graphs import Graph, Var
from minigrad.graph.layouts import Layout
from minigrad.graph.loops import Loop

CALLBACKS = ("error", "compute")  # the attributes that hold a function for compiled code to call
_AS_THEY_ARE = {int, bool, str, type(None), type(...), Layout, Primitive, Device}


class Identity:
    """Any object as a key, equal only to the key of that very object."""

    __slots__ = ("value",)

    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Identity) and other.value is self.value


def frozen(value: Any) -> Any:
    """An op's attribute as a key."""
    kind = type(value)
    if kind in _AS_THEY_ARE or isinstance(value, (np.dtype, np.integer)):
        return value
    if kind is list or isinstance(value, tuple):  # a named tuple too, such as a convolution's window
        return tuple([item if type(item) is int else frozen(item) for item in value])
    if kind is dict:
        return dict, *value, *map(frozen, value.values())
    if kind is slice:
        return slice, frozen((value.start, value.stop, value.step))
    return (kind, repr(value)) if kind in (float, range) or isinstance(value, np.floating) else Identity(value)


class GraphKey:
    """Two graphs with equal keys compute the same, given the same constants and callbacks."""

    def __init__(self, graph: Graph) -> None:
        self.constants: dict[Var, np.ndarray] = {}  # with those of the bodies
        self.callbacks: list[Callable[..., Any]] = []
        self.graphs: dict[Graph, int] = {}  # all whose constants those are
        self.key = self._key_of(graph)

    def _key_of(self, graph: Graph) -> Hashable:
        if graph in self.graphs:
            return self.graphs[graph]
        self.graphs[graph] = len(self.graphs)
        self.constants.update(graph.constants)
        number = {var: i for i, var in enumerate([*graph.inputs, *graph.constants])}
        key: list[Any] = [(var.shape, var.dtype, id(var.device), var.name) for var in number]
        place = number.__getitem__
        for call in graph.calls:
            key += call.primitive, *map(place, call.inputs)
            for name, value in call.attrs.items():
                key += name, self._attribute(name, value)
            for var in call.outputs:
                number[var] = len(number)
                key.append(var.shape if call.primitive.family.shape else (var.shape, var.dtype))
        return *key, None, *map(place, graph.outputs), None, *map(place, [*graph.updates, *graph.updates.values()])

    def _attribute(self, name: str, value: Any) -> Hashable:
        if name in CALLBACKS:
            self.callbacks.append(value)
            return None
        if type(value) is Loop:
            return self._key_of(value.body), value.carries, value.rows, value.length, value.reverse, value.stops
        return frozen(value)
