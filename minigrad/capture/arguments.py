"""Taking nested arguments and results apart into leaves and a description, and putting them together.

A leaf (a tensor, an array or a number) may differ from call to call. The description holds all the
rest and can be hashed, so it selects among the traces.
"""

from __future__ import annotations

import contextlib
import enum
import math
import operator
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from minigrad.autodiff.gradient_maps import Gradients, entries_of
from minigrad.core import Device, Tensor, trees
from minigrad.core.slots import needs_grad, node_of, type_of
from minigrad.core.trees import Shell
from minigrad.graph.cache_key import Identity
from minigrad.guards.trust import package_of
from minigrad.ops.operands import Proxy

Spec: TypeAlias = tuple[Any, ...]  # a tag, then what that tag needs

LEAF_TAGS = ("tensor", "array", "number")
NUMBER_TYPES: frozenset[type] = frozenset([int, float, *(np.dtype(code).type for code in "bhilqBHILQfd")])
_BY_VALUE = (int, float, str, bytes, type(None), range, enum.Enum, np.generic, np.dtype, Device, types.MethodType)
_ARRAY_LIBRARIES = ("numpy", "torch", "pandas", "jax", "jaxlib")


class Arguments(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    spec: Spec  # of the pair of those
    leaves: list[Any]
    names: dict[str, Spec]  # of the arguments, in order

    def name_of(self, position: int) -> str:
        """The argument that holds a leaf."""
        owners = [name for name, spec in self.names.items() for part in parts(spec) if part[0] in LEAF_TAGS]
        return owners[position]

    def with_their_lists(self, positions: set[int]) -> set[int]:
        """Those leaves, and the rest of each list of ints that holds one: tokens vary, though not all at once."""
        found, start = set(positions), 0
        for part in parts(self.spec):
            start += part[0] in LEAF_TAGS
            if part[:2] == ("tree", list) and all(child == ("number", int) for child in children(part)):
                items = range(start, start + len(children(part)))
                found.update(() if positions.isdisjoint(items) else items)
        return found


class Static(NamedTuple):
    """Marks an argument that has no leaves."""

    value: Any


def describe(value: Any, leaves: list[Any] | None) -> Spec:
    """The description of `value`. Its leaves are appended to `leaves`; without that, the description holds them."""
    kind = type(value)
    if kind is tuple:  # every call has one, mostly of tensors, and this is quicker than the tree's rule
        spec = ["tree", kind, None, None]
        for item in value:
            if type(item) is Tensor and leaves is not None and not needs_grad(item):
                leaves.append(item)
                spec.append(type_of(item))
            else:
                spec.append(describe(item, leaves))
        return tuple(spec)
    if leaves is not None:
        if kind is Tensor and not needs_grad(value):
            leaves.append(value)
            return type_of(value)
        if kind in NUMBER_TYPES:
            leaves.append(value)
            return "number", kind
        if kind is np.ndarray and value.dtype.kind in "biuf":
            leaves.append(value)
            return "array", value.shape, value.dtype, kind
        if issubclass(kind, (Tensor, Proxy)):
            leaves.append(value)
            if issubclass(kind, Proxy):
                return "number", kind
            return *type_of(value), kind, _gradient_role(value), bool(getattr(value, "__dict__", None))
    if issubclass(kind, _BY_VALUE):
        return _static(value)
    if kind is Static:
        return describe(value.value, None)
    if level := _split(value):
        (_, keys, extra), items = level
        return "tree", kind, _static(keys), _static(extra), *[describe(item, leaves) for item in items]
    if leaves is not None and (array := as_array(value)) is not None:
        leaves.append(value)
        return "array", array.shape, array.dtype, kind
    return "object", Identity(value)


def _gradient_role(tensor: Tensor) -> str | None:
    return ("result" if node_of(tensor) else "leaf") if needs_grad(tensor) else None


def _split(value: Any) -> tuple[Shell, Sequence[Any]] | None:
    if type(value) is slice:
        return Shell(slice, range(3)), (value.start, value.stop, value.step)
    if isinstance(value, Gradients):  # the flag of a conditional gradient is a leaf here, as it differs between calls
        entries = entries_of(value)
        return Shell(type(value), tuple(entries)), list(entries.values())
    return trees.split(value, trees.is_settings)


def _join(shell: Shell, items: list[Any]) -> Any:
    return slice(*items) if shell.kind is slice else trees.join(shell, items)


def as_array(value: Any) -> np.ndarray | None:
    """The numbers in an array of NumPy's or of another known library."""
    kind = type(value)
    if package_of(kind.__module__) in _ARRAY_LIBRARIES and hasattr(kind, "__array__") and "Masked" not in kind.__name__:
        with contextlib.suppress(TypeError, ValueError, RuntimeError):  # it is on a GPU, or needs a gradient
            return array if (array := np.asarray(value)).dtype.kind in "biuf" else None
    return None


def _static(value: Any) -> Spec:
    """What a tree holds besides its children, such as its keys. No part of it is a leaf."""
    if type(value) is tuple:
        return "tree", tuple, None, None, *map(_static, value)
    if isinstance(value, (float, np.floating)):  # NaN is NaN, and -0.0 is not 0.0
        return "value", type(value), value if value == value else math.nan, math.copysign(1, value)
    try:
        hash(value)
    except TypeError:
        return "object", Identity(value)
    return ("object", Identity(value)) if isinstance(value, Tensor) else ("value", type(value), value)


def rebuild(spec: Spec, leaves: Iterator[Any], rename: Callable[[int], int] = int) -> Any:
    """The inverse of `describe`, around other leaves. `rename` maps the ids in gradient maps."""
    tag = spec[0]
    if tag in LEAF_TAGS:
        return next(leaves)
    if tag == "value":
        return spec[2]
    if tag == "object":
        return spec[1].value
    kind, items = spec[1], [rebuild(child, leaves, rename) for child in children(spec)]
    if kind is tuple:
        return tuple(items)
    keys = tuple(map(rename, keys_of(spec))) if is_gradients(spec) else keys_of(spec)
    return _join(Shell(kind, keys, rebuild(spec[3], leaves)), items)


def with_leaves(value: Any, spec: Spec, leaves: Iterator[Any], containers: list[tuple[Any, bool]]) -> Any:
    """`value` around other leaves. A container is copied only if need be; `containers` gets each, and whether."""
    if spec[0] != "tree":
        return next(leaves) if spec[0] in LEAF_TAGS else value
    shell, old = _split(value)  # type: ignore[misc]
    new = [with_leaves(item, child, leaves, containers) for item, child in zip(old, children(spec))]
    is_copy = not all(map(operator.is_, old, new))
    containers.append((_join(shell, new) if is_copy else value, is_copy))
    return containers[-1][0]


def keys_of(spec: Spec) -> Any:
    return rebuild(spec[2], iter(()))


def is_gradients(spec: Spec) -> bool:
    return spec[0] == "tree" and issubclass(spec[1], Gradients)


def children(spec: Spec) -> Spec:
    return spec[4:] if spec[0] == "tree" else ()


def parts(spec: Spec) -> Iterator[Spec]:
    """`spec` and every description inside it."""
    yield spec
    for child in children(spec):
        yield from parts(child)


def objects_in(spec: Spec) -> Iterator[Any]:
    """All that a description holds whole, and the classes of its containers."""
    for part in parts(spec):
        if part[0] in ("object", "value"):
            yield rebuild(part, iter(()))
        elif part[0] == "tree" and part[2]:
            yield from (part[1], *objects_in(part[2]), *objects_in(part[3]))
