"""Gradient maps: what `backward` returns, and how an optimizer reads one device's or several."""

from __future__ import annotations

import gc
import math
import numbers
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any, NoReturn, TypeAlias

from minigrad.autodiff.conditions import only_if, set_only_if
from minigrad.autodiff.models import Model, ModuleBase, named_parameters, walk
from minigrad.core import Device, DeviceLike, Tensor, trees
from minigrad.core.by_id import ById
from minigrad.core.errors import DeviceError, ShapeError
from minigrad.core.slots import mention
from minigrad.core.trees import Shell
from minigrad.ops.operands import Proxy, TensorLike, as_tensor, scalar

__all__ = ["GradAdaptor", "Gradients", "GradientsParams", "MultiGradientsParams"]

Key: TypeAlias = "Tensor | int"


def id_of(key: Key) -> int:
    if isinstance(key, Tensor):
        return key.id
    if isinstance(key, numbers.Integral):
        return int(key)
    raise TypeError(f"Gradients are looked up by a tensor or its id, not by {type(key).__name__}.")


class _Arithmetic:
    """Sums, differences and multiples of maps. Each is a new map, and a missing gradient counts as zero."""

    __array_ufunc__ = None  # so that NumPy's numbers leave `number * grads` to the map

    def _as_one(self) -> Gradients:
        raise NotImplementedError

    def _each(self, change: Callable[[Tensor], Tensor]) -> Any:
        grads = self._as_one()
        return _like(grads)({key: set_only_if(change(grad), only_if(grad)) for key, grad in grads._grads.items()})

    def _scaled(self, op: Callable[[Tensor, Tensor], Tensor], factor: Any) -> Any:
        if not isinstance(factor, (numbers.Real, Tensor, Proxy)) and getattr(factor, "shape", None) != ():
            raise TypeError(
                f"A gradient map is scaled by one number, not by a {type(factor).__name__}. "
                "For other arithmetic, use mg.tree.map(f, grads, ...)."
            )
        if (number := scalar(factor)).ndim:
            raise ShapeError(f"A gradient map is scaled by one number, not by a tensor of shape {number.shape}.")
        return self._each(lambda grad: op(grad, number))

    def __add__(self, other: Gradients | MultiGradientsParams | int) -> Gradients:
        if isinstance(other, int) and other == 0:  # where Python's sum starts
            return self._each(Tensor.copy)
        if not isinstance(other, _Arithmetic):
            return NotImplemented
        ours, theirs = self._as_one(), other._as_one()
        keys = ours._grads | theirs._grads
        return _like(ours, theirs)({key: _sum(key, ours.get(key), theirs.get(key)) for key in keys})

    __radd__ = __add__

    def __sub__(self, other: Gradients | MultiGradientsParams) -> Gradients:
        return self + -other if isinstance(other, _Arithmetic) else NotImplemented

    def __neg__(self) -> Gradients:
        return self._each(operator.neg)

    def __mul__(self, factor: float | Tensor) -> Gradients:
        return self._scaled(operator.mul, factor)

    __rmul__ = __mul__

    def __truediv__(self, divisor: float | Tensor) -> Gradients:
        return self._scaled(operator.truediv, divisor)

    def __array__(self, *args: object, **kwargs: object) -> NoReturn:
        """NumPy would read the map as a list of its ids."""
        raise TypeError("A gradient map is not an array. Read grads[w], or to scale it by a tensor write grads * s.")


def _like(*maps: Gradients) -> type[Gradients]:
    return GradientsParams if any(isinstance(grads, GradientsParams) for grads in maps) else Gradients


def _sum(key: int, a: Tensor | None, b: Tensor | None) -> Tensor:
    if a is None or b is None:
        alone: Any = b if a is None else a
        return set_only_if(alone.copy(), only_if(alone))
    if a.shape != b.shape:
        raise ShapeError(f"Id {key} has gradients of the shapes {a.shape} and {b.shape}, which cannot be added.")
    first, second = only_if(a), only_if(b)
    return set_only_if(a + b, None if first is None or second is None else first | second)


def _names_of(ids: Iterable[int]) -> dict[int, str]:
    """A map holds only ids, so that no step pays for names. To print it, look through the living modules."""
    wanted, walks = set(ids), []
    for module in [x for x in gc.get_objects() if issubclass(type(x), ModuleBase)]:
        with suppress(Exception):  # a broken module elsewhere is no reason not to print
            walks.append(walk(module))
    # The largest module comes last, so a parameter gets its path in the whole model.
    found = (entry for entries in sorted(walks, key=len) for entry in reversed(entries))
    return {x.id: path for path, x, _ in found if isinstance(x, Tensor) and x.id in wanted}


class Gradients(_Arithmetic, Mapping["Key", "Tensor"]):
    """A read-only map from tensor id to gradient. A tensor that was not used is absent, not zero.

    >>> w, unused = mg.ones(2, requires_grad=True), mg.ones(2, requires_grad=True)
    >>> grads = (3 * w).sum().backward()
    >>> grads[w], w.id in grads, grads.get(unused)
    (tensor([3., 3.]), True, None)
    >>> (grads + 0.5 * grads)[w]
    tensor([4.5, 4.5])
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

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_grads": ById(self._grads)}

    def __setitem__(self, key: Key, grad: TensorLike) -> None:
        raise TypeError("Gradients are read-only. Make a map that can be edited: grads = mg.GradientsParams(grads).")

    def _as_one(self) -> Gradients:
        return self

    def __repr__(self) -> str:
        names = _names_of(self._grads)
        lines = [f"{names.get(key, key)!r}: shape {getattr(self[key], 'shape', '?')}" for key in sorted(self._grads)]
        inside = ", ".join(lines) if len(lines) < 4 else "".join(f"\n  {line}," for line in lines) + "\n"
        return f"{type(self).__name__}({{{inside}}})"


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

    def __setitem__(self, key: Key, grad: TensorLike) -> None:
        self.register(key, grad)

    def __delitem__(self, key: Key) -> None:
        self[key]  # raises if it is absent
        self.remove(key)

    def remove(self, id: Key) -> Tensor | None:
        """Take the gradient for `id` out of the map, and return it if there was one."""
        return self._grads.pop(id_of(id), None)

    def to_device(self, device: DeviceLike) -> GradientsParams:
        """A new map with every gradient on `device`."""
        return GradientsParams({key: grad.to(device) for key, grad in self._grads.items()})


class MultiGradientsParams(_Arithmetic):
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

    def _as_one(self) -> Gradients:
        source = GradAdaptor(self)
        return GradientsParams({key: taken[0] for key in source.ids() if (taken := source.remove(key))})

    def __repr__(self) -> str:
        shards = ", ".join(f"({grads!r}, '{device}')" for grads, device in self.shards)
        return f"{type(self).__name__}([{shards}], weights={self.weights})"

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
