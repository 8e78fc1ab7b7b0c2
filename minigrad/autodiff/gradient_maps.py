"""Gradient maps: what `backward` returns, and how an optimizer reads one device's or several."""

from __future__ import annotations

import copy
import math
import numbers
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self, TypeAlias

from minigrad.autodiff.models import Model, named_parameters
from minigrad.core import Device, DeviceLike, Tensor, trees
from minigrad.core.by_id import ById
from minigrad.core.errors import DeviceError, ShapeError
from minigrad.core.slots import mention
from minigrad.core.trees import Shell
from minigrad.ops.operands import TensorLike, as_tensor

__all__ = ["GradAdaptor", "Gradients", "GradientsParams", "MultiGradientsParams"]

Key: TypeAlias = "Tensor | int"


def id_of(key: Key) -> int:
    if isinstance(key, Tensor):
        return key.id
    if isinstance(key, numbers.Integral):
        return int(key)
    raise TypeError(f"Gradients are looked up by a tensor or its id, not by {type(key).__name__}.")


class Gradients(Mapping["Key", "Tensor"]):
    """A read-only map from tensor id to gradient. A tensor that was not used is absent, not zero.

    >>> w, unused = mg.ones(2, requires_grad=True), mg.ones(2, requires_grad=True)
    >>> grads = (3 * w).sum().backward()
    >>> grads[w], w.id in grads, grads.get(unused)
    (tensor([3., 3.]), True, None)
    """

    def __init__(self, grads: Mapping[int, Tensor] | None = None) -> None:
        self._grads = dict(grads or {})

    def __getitem__(self, key: Key) -> Tensor:
        try:
            return self._grads[id_of(key)]
        except KeyError:
            name = mention(key) if isinstance(key, Tensor) else f"id {key}"
            raise KeyError(
                f"No gradient for {name}: it was not used, has requires_grad=False, "
                "or is a result that was not listed in backward(keep=...)."
            ) from None

    def __contains__(self, key: object) -> bool:
        return isinstance(key, (Tensor, numbers.Integral)) and id_of(key) in self._grads  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[int]:
        return iter(self._grads)

    def __len__(self) -> int:
        return len(self._grads)

    def __deepcopy__(self, memo: dict[Any, Any]) -> Self:
        twin = copy.copy(self)
        twin._grads = copy.deepcopy(ById(self._grads), memo)
        return twin

    def __repr__(self) -> str:
        shapes = ", ".join(f"{key}: shape {getattr(grad, 'shape', '?')}" for key, grad in self._grads.items())
        return f"{type(self).__name__}({{{shapes}}})"


class GradientsParams(Gradients):
    """The gradients of one device's parameters. It reads as `Gradients` does, and can be edited."""

    @classmethod
    def from_grads(cls, grads: Gradients, module: Model) -> GradientsParams:
        """The part of `grads` that belongs to the parameters of `module`."""
        return cls({param.id: grads[param] for _, param in named_parameters(module) if param in grads})

    def register(self, id: Key, grad: TensorLike) -> None:
        """Set the gradient for `id`, replacing any earlier one."""
        if isinstance(id, Tensor):
            grad = as_tensor(grad, id.dtype, id.device)
            if grad.shape != id.shape:
                raise ShapeError(f"The gradient for {mention(id)} must have shape {id.shape}, not {grad.shape}.")
        self._grads[id_of(id)] = as_tensor(grad)

    def remove(self, id: Key) -> Tensor | None:
        """Take the gradient for `id` out of the map, and return it if there was one."""
        return self._grads.pop(id_of(id), None)

    def to_device(self, device: DeviceLike) -> GradientsParams:
        """A new map with every gradient on `device`."""
        return GradientsParams({key: grad.to(device) for key, grad in self._grads.items()})


class MultiGradientsParams:
    """The gradients that several devices computed, as `(grads, device)` pairs.

    An id's gradient is the sum over the devices. With `weights` (the shards' sizes) it is the
    weighted mean, in which a missing gradient counts as zero. It is formed on the lowest-numbered
    device listed, whichever devices happen to hold it.
    """

    def __init__(self, shards: Iterable[tuple[Gradients, DeviceLike]], weights: Iterable[float] | None = None) -> None:
        self.shards: list[tuple[Gradients, Device]] = []
        for shard in shards:
            if not (isinstance(shard, (tuple, list)) and len(shard) == 2 and isinstance(shard[0], Gradients)):
                raise TypeError("MultiGradientsParams takes a list of (GradientsParams, device) pairs.")
            grads, device = shard[0], Device(shard[1])
            if stray := {str(grad.device) for grad in grads.values()} - {str(device)}:
                raise DeviceError(
                    f"Shard {len(self.shards)} is listed under '{device}' but has gradients on '{min(stray)}'.",
                    f"List it under that device, or move it with .to_device('{device}').",
                )
            self.shards.append((grads, device))
        self.weights = None if weights is None else tuple(float(weight) for weight in weights)
        if self.weights is not None:
            if len(self.weights) != len(self.shards):
                raise ValueError(f"Got {len(self.weights)} weights for {len(self.shards)} shards. Give one each.")
            if not (0 < sum(self.weights) < math.inf and min(self.weights) >= 0):
                raise ValueError(f"Weights are shard sizes: finite, not negative, not all 0. Got {self.weights}.")

    def _combine(self, key: int) -> Tensor | None:
        home = min((device for _, device in self.shards), key=lambda d: (d.kind, d.index), default="cpu")
        total = None
        for position, (grads, device) in enumerate(self.shards):
            if key not in grads:
                continue
            part = grads[key].to(home)
            if total is not None and part.shape != total.shape:
                raise ShapeError(f"Id {key} has a gradient of shape {part.shape} on '{device}', not {total.shape}.")
            if self.weights is not None:
                share = self.weights[position] / sum(self.weights)
                # An empty shard's mean is NaN, and must not count at all.
                part = part * share if share else as_tensor(0, part.dtype, part.device) * (part > 0)
            total = part if total is None else total + part
        return total


AnyGradients: TypeAlias = "Gradients | MultiGradientsParams | GradAdaptor"


class GradAdaptor:
    """One way to read any gradient map, and the only way that optimizers do. The map stays whole.

    >>> w = mg.ones(1, requires_grad=True)
    >>> grads = GradAdaptor((2 * w).sum().backward())
    >>> grads.remove(w), grads.remove(w)
    ((tensor([2.]), Device('cpu:0')), None)
    """

    def __init__(self, grads: AnyGradients) -> None:
        source: Any = grads._source if isinstance(grads, GradAdaptor) else grads
        if not isinstance(source, (Gradients, MultiGradientsParams)):
            raise TypeError(
                "Expected the gradients that loss.backward() returns, a GradientsParams or a "
                f"MultiGradientsParams, but got {type(grads).__name__}."
            )
        self._source: Gradients | MultiGradientsParams = source
        self._taken: set[int] = set(grads._taken) if isinstance(grads, GradAdaptor) else set()

    def ids(self) -> list[int]:
        """The ids whose gradients have not been removed yet."""
        source = self._source
        maps = [source] if isinstance(source, Gradients) else [grads for grads, _ in source.shards]
        return [key for key in dict.fromkeys(key for grads in maps for key in grads) if key not in self._taken]

    def remove(self, id: Key) -> tuple[Tensor, Device] | None:
        """The gradient for `id` and its device the first time, and `None` after that."""
        key = id if type(id) is int else id_of(id)
        if key in self._taken:
            return None
        source = self._source
        grad = source._grads.get(key) if isinstance(source, Gradients) else source._combine(key)
        self._taken.add(key)
        return None if grad is None else (grad, grad.device)


def _shards_around(shell: Shell, maps: list[Any]) -> MultiGradientsParams:
    shards = MultiGradientsParams([])
    shards.shards, shards.weights = list(zip(maps, shell.extra[0])), shell.extra[1]
    return shards


def _split_shards(tree: MultiGradientsParams) -> tuple[range, list[Gradients], Any]:
    devices = tuple(device for _, device in tree.shards)
    return range(len(devices)), [grads for grads, _ in tree.shards], (devices, tree.weights)


trees.set_rule(MultiGradientsParams, trees.Rule(_split_shards, _shards_around))
trees.set_rule(
    Gradients,
    trees.Rule(
        lambda tree: (tuple(tree), [*tree.values()], None),
        lambda shell, grads: shell.kind(dict(zip(shell.keys, grads))),
    ),
)
