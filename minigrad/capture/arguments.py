"""Takes nested arguments and results apart into leaves and a description, and puts them together again.

A *leaf* is a tensor, an array or a number, and its value may differ from call to call. The *description*, a `Spec`,
holds all the rest. It can be hashed, so `mg.jit` uses it as the key under which it caches traces.

>>> leaves = []
>>> spec = describe((0.5, "mean"), leaves)
>>> leaves
[0.5]
>>> children(spec)
(('number', <class 'float'>), ('value', <class 'str'>, 'mean'))
>>> rebuild(spec, iter([0.25]))
(0.25, 'mean')

A description is a plain tuple, because one is built on every call. Its first item is a tag:

    ("tensor", shape, dtype, ...)             a leaf; the rest gives its device and whether it needs a gradient
    ("array", shape, dtype, type)             a leaf
    ("number", type)                          a leaf
    ("value", type, value, ...)               compared by equality, such as a string, a bool or None
    ("object", Identity(value))               compared by identity, such as a model
    ("tree", type, keys, extra, *children)    a container; `keys`, `extra` and each child are descriptions too

`extra` is whatever else is needed to rebuild a container, such as a defaultdict's factory. A plain tuple needs neither
`keys` nor `extra`, and has None for both.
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
from minigrad.core.slots import needs_grad, node_of, type_key
from minigrad.core.trees import ContainerSpec
from minigrad.graph.cache_key import Identity
from minigrad.guards.trust import package_of
from minigrad.ops.operands import Proxy

Spec: TypeAlias = tuple[Any, ...]
Leaf: TypeAlias = Any  # a tensor, an array or a number; the description says which

LEAF_TAGS = ("tensor", "array", "number")
# The numbers that are leaves: Python's int and float, and NumPy's integers, float32 and float64. A bool is not one.
NUMBER_TYPES: frozenset[type] = frozenset([int, float, *(np.dtype(code).type for code in "bhilqBHILQfd")])
# A value of one of these types that is not a leaf is compared by equality.
_BY_VALUE = (int, float, str, bytes, type(None), range, enum.Enum, np.generic, np.dtype, Device, types.MethodType)
# The libraries whose arrays are leaves.
_ARRAY_LIBRARIES = ("numpy", "torch", "pandas", "jax", "jaxlib")


class Arguments(NamedTuple):
    """The arguments of one call, both as they were passed and taken apart. A leaf's *position* indexes `leaves`."""

    args: tuple[object, ...]
    kwargs: dict[str, object]
    spec: Spec  # the description of the pair `(args, kwargs)`
    leaves: list[Leaf]
    names: dict[str, Spec]  # each argument's name and description, in order

    def name_of(self, position: int) -> str:
        """Return the name of the argument that holds the leaf at `position`."""
        names = [name for name, spec in self.names.items() for part in parts(spec) if part[0] in LEAF_TAGS]
        return names[position]

    def with_their_lists(self, positions: set[int]) -> set[int]:
        """Return `positions`, together with all the positions in each list of ints that includes any of them.

        If one item of a list of tokens has varied between calls, the other items are bound to vary sooner or later.
        """
        found = set(positions)
        leaves_before = 0
        for part in parts(self.spec):
            if part[0] in LEAF_TAGS:
                leaves_before += 1
            elif part[:2] == ("tree", list) and all(child == ("number", int) for child in children(part)):
                in_this_list = range(leaves_before, leaves_before + len(children(part)))
                if not positions.isdisjoint(in_this_list):
                    found.update(in_this_list)
        return found


class Static(NamedTuple):
    """Wraps a static argument, which goes into the description whole, and so has no leaves."""

    value: object


def describe(value: Any, leaves: list[Leaf] | None) -> Spec:
    """Return the description of `value`, and append its leaves to `leaves`.

    If `leaves` is None, nothing counts as a leaf, and the description holds the numbers, arrays and tensors too.
    """
    kind = type(value)
    if kind is tuple:  # every call has a tuple, mostly of tensors, and this is quicker than `trees.split`
        spec = ["tree", kind, None, None]
        for item in value:
            if type(item) is Tensor and leaves is not None and not needs_grad(item):
                leaves.append(item)
                spec.append(type_key(item))
            else:
                spec.append(describe(item, leaves))
        return tuple(spec)
    if leaves is not None:
        if kind is Tensor and not needs_grad(value):
            leaves.append(value)
            return type_key(value)
        if kind in NUMBER_TYPES:
            leaves.append(value)
            return "number", kind
        if kind is np.ndarray and value.dtype.kind in "biuf":
            leaves.append(value)
            return "array", value.shape, value.dtype, kind
        if issubclass(kind, (Tensor, Proxy)):
            leaves.append(value)
            if issubclass(kind, Proxy):  # the stand-in for a number or an array in a function that is being traced
                return "number", kind
            has_attributes = bool(getattr(value, "__dict__", None))
            return *type_key(value), kind, _gradient_role(value), has_attributes
    if issubclass(kind, _BY_VALUE):
        return _describe_static(value)
    if kind is Static:
        return describe(value.value, None)
    if shell_and_items := _split(value):
        (_, keys, extra), items = shell_and_items
        described_items = [describe(item, leaves) for item in items]
        return "tree", kind, _describe_static(keys), _describe_static(extra), *described_items
    if leaves is not None:
        array = as_array(value)
        if array is not None:
            leaves.append(value)
            return "array", array.shape, array.dtype, kind
    return "object", Identity(value)


def _gradient_role(tensor: Tensor) -> str | None:
    """Return whether the tensor is an op's "result" on the tape, a "leaf" of the tape, or needs no gradient (None)."""
    if not needs_grad(tensor):
        return None
    return "result" if node_of(tensor) else "leaf"


def _split(value: object) -> tuple[ContainerSpec, Sequence[object]] | None:
    """Return a container's `ContainerSpec`, which says how to rebuild it, and its items. Return None for any other
    value.
    """
    if type(value) is slice:
        return ContainerSpec(slice, range(3)), (value.start, value.stop, value.step)
    if isinstance(value, Gradients):
        # A gradient from a compiled branch is a `Conditional`: a pair of the gradient and a flag that says whether it
        # exists. `entries_of` keeps such pairs, because the flag differs between calls and so must be a leaf too.
        entries = entries_of(value)
        return ContainerSpec(type(value), tuple(entries)), list(entries.values())
    return trees.split(value, trees.is_settings)


def _join(shell: ContainerSpec, items: list[object]) -> object:
    """Undo `_split`."""
    return slice(*items) if shell.kind is slice else trees.join(shell, items)


def as_array(value: object) -> np.ndarray | None:
    """Return a numeric array of NumPy's, PyTorch's, JAX's or pandas's as a NumPy array, and anything else as None."""
    kind = type(value)
    if package_of(kind.__module__) in _ARRAY_LIBRARIES and hasattr(kind, "__array__") and "Masked" not in kind.__name__:
        with contextlib.suppress(TypeError, ValueError, RuntimeError):  # the array is on a GPU, or needs a gradient
            array = np.asarray(value)
            return array if array.dtype.kind in "biuf" else None
    return None


def _describe_static(value: object) -> Spec:
    """Return the description of a value that has no leaves, such as a string or the keys of a dict."""
    if type(value) is tuple:
        return "tree", tuple, None, None, *map(_describe_static, value)
    if isinstance(value, (float, np.floating)):
        # Tuples compare their items by identity first, so the one object `math.nan` makes every NaN equal. The sign
        # tells -0.0 from 0.0.
        return "value", type(value), value if value == value else math.nan, math.copysign(1, value)
    try:
        hash(value)
    except TypeError:
        return "object", Identity(value)
    return ("object", Identity(value)) if isinstance(value, Tensor) else ("value", type(value), value)


def rebuild(spec: Spec, leaves: Iterator[Leaf], new_id: Callable[[int], int] = int) -> Any:
    """Return a value that has the description `spec`, and takes its leaves from `leaves`. This undoes `describe`.

    A map of gradients is keyed by the ids of tensors. `new_id` translates each of those ids for the new value.
    """
    tag = spec[0]
    if tag in LEAF_TAGS:
        return next(leaves)
    if tag == "value":
        return spec[2]
    if tag == "object":
        return spec[1].value
    kind = spec[1]
    items = [rebuild(child, leaves, new_id) for child in children(spec)]
    if kind is tuple:
        return tuple(items)
    keys = tuple(map(new_id, keys_of(spec))) if is_gradients(spec) else keys_of(spec)
    extra = rebuild(spec[3], leaves)
    return _join(ContainerSpec(kind, keys, extra), items)


def with_leaves(value: object, spec: Spec, leaves: Iterator[Leaf], containers: list[tuple[object, bool]]) -> Any:
    """Return `value`, whose description is `spec`, with its leaves replaced by those from `leaves`.

    Unlike `rebuild`, this copies a container only if some leaf inside it differs. Each container of the result is
    appended to `containers`, inner ones first, paired with whether it is a copy.
    """
    if spec[0] != "tree":
        return next(leaves) if spec[0] in LEAF_TAGS else value
    shell, old_items = _split(value)  # type: ignore[misc]
    new_items = [with_leaves(item, child, leaves, containers) for item, child in zip(old_items, children(spec))]
    is_copy = not all(map(operator.is_, old_items, new_items))
    container = _join(shell, new_items) if is_copy else value
    containers.append((container, is_copy))
    return container


def keys_of(spec: Spec) -> Any:
    """Return the keys of the container that `spec` describes."""
    return rebuild(spec[2], iter(()))


def is_gradients(spec: Spec) -> bool:
    return spec[0] == "tree" and issubclass(spec[1], Gradients)


def children(spec: Spec) -> Spec:
    """Return the descriptions of a container's items. Any other description has none."""
    return spec[4:] if spec[0] == "tree" else ()


def parts(spec: Spec) -> Iterator[Spec]:
    """Yield `spec`, and then the description of each item inside it at any depth, in the order of the leaves."""
    yield spec
    for child in children(spec):
        yield from parts(child)


def objects_in(spec: Spec) -> Iterator[object]:
    """Yield every Python object that a description holds whole, and the class of each container except a tuple."""
    for part in parts(spec):
        if part[0] in ("object", "value"):
            yield rebuild(part, iter(()))
        elif part[0] == "tree" and part[2]:  # only a plain tuple has None for its keys
            _, kind, keys, extra = part[:4]
            yield from (kind, *objects_in(keys), *objects_in(extra))
