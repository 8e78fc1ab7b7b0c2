"""Taking nested arguments and results apart into leaves and a description, and putting them together.

A leaf (a tensor, an array or a float) may differ from call to call. The description holds all the
rest and can be hashed, so it selects a recording.
"""

from __future__ import annotations

import enum
import types
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import numpy as np

from minigrad.autodiff.gradient_maps import Gradients
from minigrad.core import Device, Tensor, trees
from minigrad.core.errors import JitError
from minigrad.core.slots import needs_grad, node_of, type_of
from minigrad.core.trees import Shell
from minigrad.ops.operands import Proxy

Spec: TypeAlias = tuple[Any, ...]  # a tag, then what that tag needs

_BY_VALUE = (int, str, bytes, type(None), range, enum.Enum, np.integer, np.bool_, np.dtype, Device, types.MethodType)


class Identity:
    """Any other object, such as a module: it selects a recording by being that very object."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Identity) and other.value is self.value


def describe(value: Any, leaves: list[Any]) -> Spec:
    """The description of `value`. Its leaves are appended to `leaves`."""
    if isinstance(value, Tensor):
        leaves.append(value)
        # Where gradients are taken, it matters whether two arguments are one tensor.
        return (*type_of(value), _gradient_role(value, leaves)) if needs_grad(value) else type_of(value)
    kind = type(value)
    if kind is tuple:  # every call has one, and this is quicker than what the tree's rule would give
        return "tree", kind, None, None, *[describe(item, leaves) for item in value]
    if isinstance(value, (np.ndarray, np.floating)) and not hasattr(value, "mask"):
        leaves.append(np.asarray(value))
        return "array", value.shape, value.dtype
    if isinstance(value, (float, Proxy)):
        leaves.append(value)
        return ("float",)
    if isinstance(value, _BY_VALUE):
        return "value", kind, value
    if kind is slice:
        return "tree", kind, None, None, *[describe(item, leaves) for item in (value.start, value.stop, value.step)]
    if level := trees.split(value, trees.is_settings):
        (_, keys, extra), items = level
        return "tree", kind, _static(keys), _static(extra), *[describe(item, leaves) for item in items]
    if hasattr(kind, "__array__"):
        raise JitError(f"mg.jit takes and returns tensors and arrays, not a {kind.__name__}.", "Use np.asarray on it.")
    return "object", Identity(value)


def _static(value: Any) -> Spec:
    """What a tree holds besides its children, such as its keys. No part of it is a leaf."""
    if type(value) is tuple:
        return "tree", tuple, None, None, *map(_static, value)
    try:
        hash(value)
    except TypeError:
        return "object", Identity(value)
    return ("object", Identity(value)) if isinstance(value, Tensor) else ("value", type(value), value)


def _gradient_role(tensor: Tensor, leaves: list[Any]) -> tuple[bool, int]:
    return node_of(tensor) is None, next(i for i, leaf in enumerate(leaves) if leaf is tensor)


def rebuild(spec: Spec, leaves: Iterator[Any], rename: Callable[[int], int] = int) -> Any:
    """The inverse of `describe`, around other leaves. `rename` maps the ids in gradient maps."""
    tag = spec[0]
    if tag in ("tensor", "array", "float"):
        return next(leaves)
    if tag == "value":
        return spec[2]
    if tag == "object":
        return spec[1].value
    kind, items = spec[1], [rebuild(child, leaves, rename) for child in children(spec)]
    if kind is tuple or kind is slice:
        return tuple(items) if kind is tuple else slice(*items)
    keys = tuple(map(rename, keys_of(spec))) if is_gradients(spec) else keys_of(spec)
    return trees.join(Shell(kind, keys, rebuild(spec[3], leaves)), items)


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
