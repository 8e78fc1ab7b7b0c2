"""Gradient maps: what `backward` returns on one device, and the maps of several devices together."""

from __future__ import annotations

import gc
import math
import numbers
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any, NoReturn, TypeAlias

from minigrad.autodiff.conditional_gradients import (
    Conditional,
    Entry,
    assume_present,
    changed,
    either,
    entry_of,
    parts_of,
    resolved,
    zero_unless,
)
from minigrad.autodiff.models import Model, ModuleBase, named_parameters, walk
from minigrad.core import Device, DeviceLike, Tensor, trees
from minigrad.core.errors import DeviceError, ShapeError
from minigrad.core.id_maps import ById
from minigrad.core.slots import fits, mention
from minigrad.core.trees import Shell
from minigrad.ops.logic import where
from minigrad.ops.operands import Proxy, TensorLike, as_tensor, scalar

__all__ = ["Gradients", "GradientsParams", "MultiGradientsParams"]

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
        return _like(grads)({key: changed(entry, change) for key, entry in entries_of(grads).items()})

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
        first, second = entries_of(ours), entries_of(theirs)
        return _like(ours, theirs)({key: _sum(key, first.get(key), second.get(key)) for key in first | second})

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


def _sum(key: int, first: Entry | None, second: Entry | None) -> Entry:
    if first is None or second is None:
        alone: Any = second if first is None else first
        return changed(alone, Tensor.copy)
    (a, has_a), (b, has_b) = parts_of(first), parts_of(second)
    if a.shape != b.shape:
        raise ShapeError(f"Id {key} has gradients of the shapes {a.shape} and {b.shape}, which cannot be added.")
    return entry_of(a + b, either(has_a, has_b))


def entries_of(grads: Gradients) -> dict[int, Entry]:
    """What the map holds, for code that handles a `Conditional`. The map's own methods assume that one exists."""
    entries = grads._grads
    if Conditional not in map(type, entries.values()):
        return entries
    return {key: known for key, entry in entries.items() if (known := resolved(entry)) is not None}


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

    def __init__(self, grads: Mapping[int, Tensor | Conditional] | None = None) -> None:
        self._grads: dict[int, Entry] = dict(entries_of(grads) if isinstance(grads, Gradients) else grads or {})

    def _read(self, key: int) -> Tensor | None:
        entry = self._grads.get(key)
        if isinstance(entry, Conditional):
            known = resolved(entry)
            return None if known is None else assume_present(known)
        return entry

    def _keys(self) -> list[int]:
        return [key for key in self._grads if self._read(key) is not None]

    def __getitem__(self, key: Key) -> Tensor:
        grad = self._read(id_of(key))
        if grad is None:
            name = mention(key) if isinstance(key, Tensor) else f"id {key}"
            raise KeyError(
                f"No gradient for {name}: it was not used, has requires_grad=False, "
                "or is a result that was not listed in backward(keep=...)."
            )
        return grad

    def get(self, key: Key, default: Any = None) -> Any:
        """The gradient for `key`, or `default` if there is none."""
        entry = resolved(self._grads.get(id_of(key)))
        if isinstance(entry, Conditional) and isinstance(default, Tensor) and fits(default, entry.values):
            return where(entry.present.to(default.device), entry.values, default)
        return default if entry is None else assume_present(entry)

    def __contains__(self, key: object) -> bool:
        return isinstance(key, (Tensor, numbers.Integral)) and self._read(id_of(key)) is not None  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[int]:
        return iter(self._keys())

    def __len__(self) -> int:
        return len(self._keys())

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_grads": ById(entries_of(self))}

    def __setitem__(self, key: Key, grad: TensorLike) -> None:
        raise TypeError("Gradients are read-only. Make a map that can be edited: grads = mg.GradientsParams(grads).")

    def _as_one(self) -> Gradients:
        return self

    def __repr__(self) -> str:
        values = {key: parts_of(entry)[0] for key, entry in entries_of(self).items()}
        names = _names_of(values)
        lines = [f"{names.get(key, key)!r}: shape {getattr(values[key], 'shape', '?')}" for key in sorted(values)]
        inside = ", ".join(lines) if len(lines) < 4 else "".join(f"\n  {line}," for line in lines) + "\n"
        return f"{type(self).__name__}({{{inside}}})"


class GradientsParams(Gradients):
    """The gradients of one device's parameters. It reads as `Gradients` does, and can be edited."""

    @classmethod
    def from_grads(cls, grads: Gradients, module: Model) -> GradientsParams:
        """The part of `grads` that belongs to the parameters of `module`."""
        entries = entries_of(grads)
        return cls({param.id: entries[param.id] for _, param in named_parameters(module) if param.id in entries})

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
        grad = self._read(id_of(id))
        self._grads.pop(id_of(id), None)
        return grad

    def to_device(self, device: DeviceLike) -> GradientsParams:
        """A new map with every gradient on `device`."""
        return GradientsParams(self._each(lambda grad: grad.to(device)))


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
            devices = {str(parts_of(entry)[0].device) for entry in entries_of(grads).values()}
            if stray := devices - {str(device)}:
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
        keys = dict.fromkeys(key for grads, _ in self.shards for key in grads._grads)
        return GradientsParams({key: entry for key in keys if (entry := self._combine(key)) is not None})

    def __repr__(self) -> str:
        shards = ", ".join(f"({grads!r}, '{device}')" for grads, device in self.shards)
        return f"{type(self).__name__}([{shards}], weights={self.weights})"

    def _combine(self, key: int) -> Entry | None:
        home = min((device for _, device in self.shards), key=lambda d: (d.kind, d.index), default="cpu")
        total, present = None, None
        for position, (grads, device) in enumerate(self.shards):
            if (entry := resolved(grads._grads.get(key))) is None:
                continue
            part, is_there = parts_of(entry)
            part = part.to(home)
            if total is not None and part.shape != total.shape:
                raise ShapeError(f"Id {key} has a gradient of shape {part.shape} on '{device}', not {total.shape}.")
            if self.weights is not None:
                share = self.weights[position] / sum(self.weights)
                # An empty shard's mean is NaN, and must not count at all.
                part = part * share if share else as_tensor(0, part.dtype, part.device) * (part > 0)
            total, present = (part, is_there) if total is None else (total + part, either(present, is_there))
        return None if total is None else entry_of(total, present)


def _shards_around(shell: Shell, maps: list[Any]) -> MultiGradientsParams:
    shards = MultiGradientsParams([])
    shards.shards, shards.weights = list(zip(maps, shell.extra[0])), shell.extra[1]
    return shards


def _split_shards(tree: MultiGradientsParams) -> tuple[range, list[Gradients], Any]:
    devices = tuple(device for _, device in tree.shards)
    return range(len(devices)), [grads for grads, _ in tree.shards], (devices, tree.weights)


class _Flags(dict[int, Tensor]):
    """The flags of a map's conditional gradients. They are no leaves, so `mg.tree.map` passes them on as they are."""

    def __eq__(self, other: object) -> bool:
        """Two maps with the same keys are nested alike."""
        return other is None or isinstance(other, _Flags)

    def __ne__(self, other: object) -> bool:
        return not self == other


def _split_map(tree: Gradients) -> tuple[tuple[int, ...], list[Tensor], _Flags | None]:
    entries = entries_of(tree)
    flags = _Flags({key: entry.present for key, entry in entries.items() if isinstance(entry, Conditional)})
    return tuple(entries), [parts_of(entry)[0] for entry in entries.values()], flags or None


def _map_around(shell: Shell, grads: list[Any]) -> Gradients:
    entries = dict(zip(shell.keys, grads))
    for key, present in (shell.extra or {}).items():
        values = entries[key]
        if isinstance(values, Tensor):
            entries[key] = Conditional(zero_unless(present, values), present)
        else:
            assume_present(Conditional(values, present))
    return shell.kind(entries)


def _with_sure_keys(tree: Gradients) -> Gradients:
    return type(tree)({key: tree[key] for key in tree})


trees.set_rule(MultiGradientsParams, trees.Rule(_split_shards, _shards_around))
trees.set_rule(Gradients, trees.Rule(_split_map, _map_around, _with_sure_keys))
