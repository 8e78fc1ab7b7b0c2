"""A graph's structure as a hashable key, so that a cache can find the code that was compiled for a graph like it.

The key leaves out the values of constants, and callbacks (Python functions among an op's attributes). So the graphs of
`x * 2.0` and `x * 3.0` have equal keys, and may share their code. `compiler/code_cache.py` is the main user.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from minigrad.autodiff.custom_rules import CustomRule
from minigrad.core import Device, Primitive
from minigrad.graph.graphs import Graph, Var
from minigrad.graph.layouts import Layout
from minigrad.graph.loops import Loop

CALLBACKS = ("error", "compute")  # the names of the attributes that hold a function for compiled code to call
_KEY_TYPES = {int, bool, str, type(None), type(...), Layout, Primitive, Device}  # their values are keys as they are


class Identity:
    """A key for any object, hashable or not. Two such keys are equal only if they hold the very same object."""

    __slots__ = ("value",)

    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Identity) and other.value is self.value


def frozen(value: Any) -> Any:
    """Return a hashable key for an op's attribute, or for a dict of attributes."""
    kind = type(value)
    if kind in _KEY_TYPES or isinstance(value, (np.dtype, np.integer)):
        return value
    if kind is list or isinstance(value, tuple):  # this includes named tuples, such as a convolution's window
        return tuple([item if type(item) is int else frozen(item) for item in value])
    if kind is dict:
        return dict, *value, *map(frozen, value.values())
    if kind is slice:
        return slice, frozen((value.start, value.stop, value.step))
    if kind in (float, range) or isinstance(value, np.floating):
        return kind, repr(value)  # unlike `==`, this tells 0.0 from -0.0, and finds NaN equal to itself
    if kind is CustomRule:  # it changes only the op's derivative, whose own ops are in the graph if they are needed
        return CustomRule
    return Identity(value)


class GraphKey:
    """A graph, split into its structure (`key`), its constants and its callbacks.

    Two graphs whose `key`s are equal compute the same, if they are given the same constants and callbacks.
    """

    def __init__(self, graph: Graph) -> None:
        self.constants: dict[Var, np.ndarray] = {}  # those of the graph, and of the bodies of its loops
        self.callbacks: list[Callable[..., Any]] = []
        self.graphs: dict[Graph, int] = {}  # the graph and those bodies, numbered in the order in which they are met
        self.key = self._key_of(graph)

    def _key_of(self, graph: Graph) -> Hashable:
        """Return the graph as one flat tuple, in which each `Var` is replaced by a serial number."""
        if graph in self.graphs:
            return self.graphs[graph]
        self.graphs[graph] = len(self.graphs)
        self.constants.update(graph.constants)
        numbers = {var: i for i, var in enumerate([*graph.inputs, *graph.constants])}
        number_of = numbers.__getitem__
        key: list[Hashable] = [(var.shape, var.dtype, id(var.device), var.name) for var in numbers]
        for call in graph.calls:
            key += call.primitive, *map(number_of, call.inputs)
            for name, value in call.attrs.items():
                key += name, self._attribute_key(name, value)
            for var in call.outputs:
                numbers[var] = len(numbers)
                # `family.shape`, if there is one, finds the dtype too, from the inputs and attributes in the key.
                key.append(var.shape if call.primitive.family.shape else (var.shape, var.dtype))
        outputs = map(number_of, graph.outputs)
        updates = map(number_of, [*graph.updates, *graph.updates.values()])
        return *key, None, *outputs, None, *updates  # each None separates two lists

    def _attribute_key(self, name: str, value: Any) -> Hashable:
        if name in CALLBACKS:
            self.callbacks.append(value)
            return None
        if type(value) is Loop:
            return self._key_of(value.body), value.carries, value.rows, value.length, value.reverse, value.stops
        return frozen(value)
