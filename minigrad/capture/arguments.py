"""Taking nested arguments and results apart into leaves and a description, and putting them together.

A leaf (a tensor, an array or a float) may differ from call to call. The description holds all the
rest and can be hashed, so it selects a recording.
"""

from __future__ import annotations

import dataclasses
import enum
import types
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import numpy as np

from minigrad.autodiff.gradients import Gradients, MultiGradientsParams
from minigrad.core.device import Device
from minigrad.core.errors import JitError
from minigrad.core.modes import Pending
from minigrad.core.tensors import Tensor

Spec: TypeAlias = tuple[Any, ...]  # a tag, then what that tag needs

_BY_VALUE = (int, str, bytes, type(None), range, enum.Enum, np.integer, np.bool_, np.dtype, Device, types.MethodType)
_FIRST_CHILD = {"slice": 1, "sequence": 2, "shards": 2, "mapping": 3, "gradients": 3, "dataclass": 3}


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
        data = value._data
        leaves.append(value)
        # Where gradients are taken, it matters whether two arguments are one tensor.
        role = _gradient_role(value, leaves) if value._requires_grad else value._is_scalar
        return "tensor", data.shape, data.dtype, value.device._text, role
    kind = type(value)
    if kind is tuple or kind is list or (isinstance(value, tuple) and hasattr(value, "_fields")):
        return "sequence", kind, *[describe(item, leaves) for item in value]
    if isinstance(value, (np.ndarray, np.floating)) and not hasattr(value, "mask"):
        leaves.append(np.asarray(value))
        return "array", value.shape, value.dtype
    if isinstance(value, (float, Pending)):
        leaves.append(value)
        return ("float",)
    if isinstance(value, _BY_VALUE):
        return "value", kind, value
    if kind is dict or kind is OrderedDict:
        return "mapping", kind, tuple(map(_static, value)), *_each(value.values(), leaves)
    if isinstance(value, Gradients):
        return "gradients", kind, tuple(value), *_each(value.values(), leaves)
    if isinstance(value, MultiGradientsParams):
        return "shards", value.weights, describe(value.shards, leaves)
    if kind is slice:
        return "slice", *_each((value.start, value.stop, value.step), leaves)
    if dataclasses.is_dataclass(kind) and _holds_data(value):
        names = tuple(spec.name for spec in dataclasses.fields(value))
        return "dataclass", kind, names, *_each((getattr(value, name) for name in names), leaves)
    if hasattr(kind, "__array__"):
        raise JitError(f"mg.jit takes and returns tensors and arrays, not a {kind.__name__}.", "Use np.asarray on it.")
    return _static(value)


def _static(value: object) -> Spec:
    by_value = isinstance(value, (*_BY_VALUE, float, frozenset)) or type(value) is tuple
    return ("value", type(value), value) if by_value else ("object", Identity(value))


def _each(values: Any, leaves: list[Any]) -> list[Spec]:
    return [describe(value, leaves) for value in values]


def _gradient_role(tensor: Tensor, leaves: list[Any]) -> tuple[bool, int]:
    return tensor._node is None, next(i for i, leaf in enumerate(leaves) if leaf is tensor)


def _holds_data(record: Any) -> bool:
    """A dataclass of tensors is a batch or a result; one without any is a settings object."""
    leaves: list[Any] = []
    for spec in dataclasses.fields(record):
        if not hasattr(value := getattr(record, spec.name, None), "iloc"):
            describe(value, leaves)
    return any(not isinstance(leaf, float) for leaf in leaves)


def rebuild(spec: Spec, leaves: Iterator[Any], rename: Callable[[int], int] = int) -> Any:
    """The inverse of `describe`, around other leaves. `rename` maps the ids in gradient maps."""
    tag = spec[0]
    if tag in ("tensor", "array", "float"):
        return next(leaves)
    if tag == "value":
        return spec[2]
    if tag == "object":
        return spec[1].value
    items = [rebuild(child, leaves, rename) for child in children(spec)]
    match tag:
        case "sequence":
            return spec[1](*items) if hasattr(spec[1], "_fields") else spec[1](items)
        case "mapping":
            return spec[1](zip([rebuild(key, leaves) for key in spec[2]], items))
        case "gradients":
            return spec[1](dict(zip(map(rename, spec[2]), items)))
        case "shards":
            return MultiGradientsParams(items[0], spec[1])
        case "slice":
            return slice(*items)
    record = object.__new__(spec[1])
    for name, item in zip(spec[2], items):
        object.__setattr__(record, name, item)
    return record


def children(spec: Spec) -> Spec:
    return spec[_FIRST_CHILD.get(spec[0], len(spec)) :]


def parts(spec: Spec) -> Iterator[Spec]:
    """`spec` and every description inside it."""
    yield spec
    for child in children(spec):
        yield from parts(child)
