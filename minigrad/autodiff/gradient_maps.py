"""Gradient maps, which hold gradients under the ids of their tensors.

- `Gradients` is the read-only map that `backward` returns.
- `GradientsParams` is a map that can be edited.
- `MultiGradientsParams` holds one map, called a *shard*, from each of several devices.

What a map stores under an id is an *entry*. That is nearly always a plain tensor. But under `mg.jit`, a gradient may
exist only if a branch is taken, and its entry is then a `Conditional` (see `conditional_gradients.py`). Arithmetic on
maps carries such entries along. Reading one with `grads[w]` makes the trace assume that the gradient exists.

A `Conditional` holds the gradient's `values` and a *flag*, `present`: a bool tensor that says whether the gradient
exists. Once the compiled call has returned, the flag can be read, and `resolved` turns the entry into a tensor or None.
"""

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
    either,
    entry_of,
    map_entry,
    resolved,
    values_and_flag,
    zero_unless,
)
from minigrad.autodiff.models import Model, ModuleBase, named_parameters, walk
from minigrad.core import Device, DeviceLike, Tensor, trees
from minigrad.core.errors import DeviceError, ShapeError
from minigrad.core.id_maps import ById
from minigrad.core.slots import describe_tensor, same_shape_dtype_device
from minigrad.core.trees import ContainerSpec, Tree
from minigrad.ops.logic import where
from minigrad.ops.operands import Proxy, TensorLike, as_tensor, scalar

__all__ = ["Gradients", "GradientsParams", "MultiGradientsParams"]

Key: TypeAlias = "Tensor | int"


def id_of(key: Key) -> int:
    """Return the id that a key stands for. A key is a tensor or a tensor's id."""
    if isinstance(key, Tensor):
        return key.id
    if isinstance(key, numbers.Integral):
        return int(key)
    raise TypeError(f"Gradients are looked up by a tensor or its id, not by {type(key).__name__}.")


class _Arithmetic:
    """The operators of the maps: sums, differences and multiples. A missing gradient counts as zero."""

    __array_ufunc__ = None  # makes a NumPy number leave `number * grads` to this class's `__rmul__`

    def _as_one(self) -> Gradients:
        """Return the gradients as a single map, with the shards of several devices combined."""
        raise NotImplementedError

    def _map_values(self, change: Callable[[Tensor], Tensor]) -> Any:
        """Return a new map with `change` applied to each gradient."""
        grads = self._as_one()
        return _result_class(grads)({key: map_entry(entry, change) for key, entry in entries_of(grads).items()})

    def _scaled(self, op: Callable[[Tensor, Tensor], Tensor], factor: TensorLike) -> Any:
        """Return a new map with `op(gradient, factor)` for each gradient. `factor` must be a single number."""
        if not isinstance(factor, (numbers.Real, Tensor, Proxy)) and getattr(factor, "shape", None) != ():
            raise TypeError(
                f"A gradient map is scaled by one number, not by a {type(factor).__name__}. "
                "For other arithmetic, use mg.tree.map(f, grads, ...)."
            )
        number = scalar(factor)
        if number.ndim:
            raise ShapeError(f"A gradient map is scaled by one number, not by a tensor of shape {number.shape}.")
        return self._map_values(lambda grad: op(grad, number))

    def __add__(self, other: Gradients | MultiGradientsParams | int) -> Gradients:
        if isinstance(other, int) and other == 0:  # Python's `sum(maps)` starts by adding 0
            return self._map_values(Tensor.copy)
        if not isinstance(other, _Arithmetic):
            return NotImplemented
        ours, theirs = self._as_one(), other._as_one()
        first, second = entries_of(ours), entries_of(theirs)
        return _result_class(ours, theirs)(
            {key: _add_entries(key, first.get(key), second.get(key)) for key in first | second}
        )

    __radd__ = __add__

    def __sub__(self, other: Gradients | MultiGradientsParams) -> Gradients:
        return self + -other if isinstance(other, _Arithmetic) else NotImplemented

    def __neg__(self) -> Gradients:
        return self._map_values(operator.neg)

    def __mul__(self, factor: float | Tensor) -> Gradients:
        return self._scaled(operator.mul, factor)

    __rmul__ = __mul__

    def __truediv__(self, divisor: float | Tensor) -> Gradients:
        return self._scaled(operator.truediv, divisor)

    def __array__(self, *args: object, **kwargs: object) -> NoReturn:
        """Refuse to become an array. NumPy would otherwise read the map as a list of its ids."""
        raise TypeError("A gradient map is not an array. Read grads[w], or to scale it by a tensor write grads * s.")


def _result_class(*maps: Gradients) -> type[Gradients]:
    """Return the class for the result of arithmetic on these maps. It can be edited if any of them can."""
    return GradientsParams if any(isinstance(grads, GradientsParams) for grads in maps) else Gradients


def _add_entries(key: int, first: Entry | None, second: Entry | None) -> Entry:
    """Return the sum of two entries, of which one may be missing. The sum never shares memory with either."""
    if first is None or second is None:
        alone: Any = second if first is None else first
        return map_entry(alone, Tensor.copy)
    a, has_a = values_and_flag(first)
    b, has_b = values_and_flag(second)
    if a.shape != b.shape:
        raise ShapeError(f"Id {key} has gradients of the shapes {a.shape} and {b.shape}, which cannot be added.")
    return entry_of(a + b, either(has_a, has_b))


def entries_of(grads: Gradients) -> dict[int, Entry]:
    """Return the map's entries by id, for code that can handle a `Conditional`. Do not change the returned dict.

    The map's own methods would instead assume that each conditional gradient exists.
    """
    entries = grads._grads
    if Conditional not in map(type, entries.values()):
        return entries
    remaining = {}
    for key, entry in entries.items():
        known = resolved(entry)
        if known is not None:
            remaining[key] = known
    return remaining


def _names_of(ids: Iterable[int]) -> dict[int, str]:
    """Return the path of each parameter among `ids`, such as "0.weight", for printing a map.

    A map holds only ids, so that a training step spends no time on names. This function therefore has to search all the
    modules that are alive.
    """
    wanted = set(ids)
    walks = []
    for module in [x for x in gc.get_objects() if issubclass(type(x), ModuleBase)]:
        with suppress(Exception):  # a broken module elsewhere is no reason not to print
            walks.append(walk(module))
    # A later path overwrites an earlier one. So each parameter ends up with its first path in the largest module that
    # holds it, which is the whole model.
    names = {}
    for entries in sorted(walks, key=len):
        for path, x, _ in reversed(entries):
            if isinstance(x, Tensor) and x.id in wanted:
                names[x.id] = path
    return names


class Gradients(_Arithmetic, Mapping["Key", "Tensor"]):
    """A read-only map from tensors to their gradients, as `Tensor.backward` returns it.

    Look a gradient up by its tensor, `grads[w]`, or by that tensor's id. Iterating gives the ids. A tensor that was
    not used in computing the loss is absent from the map, which differs from a zero gradient: optimizers skip it.

    Maps can be added, subtracted, negated, and multiplied or divided by a number. Each operation returns a new map, and
    treats a missing gradient as zero. For any other function of the gradients, use `mg.tree.map`.

    Args:
        grads: Another gradient map, or a dict from tensor id to gradient. By default the map is empty.

    Examples:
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
        """Return the gradient for an id, or `None`. In a trace, assume that a conditional gradient exists."""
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
            name = describe_tensor(key) if isinstance(key, Tensor) else f"id {key}"
            raise KeyError(
                f"No gradient for {name}: it was not used, has requires_grad=False, "
                "or is a result that was not listed in backward(keep=...)."
            )
        return grad

    def get(self, key: Key, default: Any = None) -> Any:
        """Return the gradient for a tensor or an id, or `default` if the map has none.

        Under `mg.jit`, a branch may decide whether the gradient exists. Compiled code can make that choice if
        `default` is a tensor with the gradient's shape, dtype and device, as in `grads.get(w, mg.zeros_like(w))`.
        """
        entry = resolved(self._grads.get(id_of(key)))
        if (
            isinstance(entry, Conditional)
            and isinstance(default, Tensor)
            and same_shape_dtype_device(default, entry.values)
        ):
            return where(entry.present.to(default.device), entry.values, default)
        return default if entry is None else assume_present(entry)

    def __contains__(self, key: object) -> bool:
        return isinstance(key, (Tensor, numbers.Integral)) and self._read(id_of(key)) is not None  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[int]:
        return iter(self._keys())

    def __len__(self) -> int:
        return len(self._keys())

    def __getstate__(self) -> dict[str, object]:
        """In a deep copy or a pickle, make each gradient follow its tensor to that tensor's new id."""
        return vars(self) | {"_grads": ById(entries_of(self))}

    def __setitem__(self, key: Key, grad: TensorLike) -> None:
        raise TypeError("Gradients are read-only. Make a map that can be edited: grads = mg.GradientsParams(grads).")

    def _as_one(self) -> Gradients:
        return self

    def __repr__(self) -> str:
        values = {key: values_and_flag(entry)[0] for key, entry in entries_of(self).items()}
        names = _names_of(values)
        lines = [f"{names.get(key, key)!r}: shape {getattr(values[key], 'shape', '?')}" for key in sorted(values)]
        inside = ", ".join(lines) if len(lines) < 4 else "".join(f"\n  {line}," for line in lines) + "\n"
        return f"{type(self).__name__}({{{inside}}})"


class GradientsParams(Gradients):
    """A map of the gradients of parameters on one device. It is read like `Gradients`, and can also be edited.

    Args:
        grads: Another gradient map, or a dict from tensor id to gradient. By default the map is empty.

    Examples:
        >>> w = mg.ones(2, requires_grad=True)
        >>> grads = mg.GradientsParams((3 * w).sum().backward())
        >>> grads[w] = grads[w] + 1
        >>> grads[w]
        tensor([4., 4.])
        >>> del grads[w]
        >>> len(grads)
        0
    """

    @classmethod
    def from_grads(cls, grads: Gradients, module: Model) -> GradientsParams:
        """Return a new map with only those gradients in `grads` that belong to the parameters of `module`."""
        entries = entries_of(grads)
        return cls({param.id: entries[param.id] for _, param in named_parameters(module) if param.id in entries})

    def register(self, id: Key, grad: TensorLike) -> None:
        """Set the gradient for a tensor or an id, replacing any earlier gradient. `grads[id] = grad` does the same.

        If `id` is a tensor, `grad` must have that tensor's shape, and is converted to that tensor's dtype.
        """
        if isinstance(id, Tensor):
            grad = as_tensor(grad, id.dtype, id.device)
            if grad.shape != id.shape:
                raise ShapeError(
                    f"The gradient for {describe_tensor(id)} must have shape {id.shape}, not {grad.shape}."
                )
        self._grads[id_of(id)] = as_tensor(grad)

    def __setitem__(self, key: Key, grad: TensorLike) -> None:
        self.register(key, grad)

    def __delitem__(self, key: Key) -> None:
        self[key]  # raises if it is absent
        self.remove(key)

    def remove(self, id: Key) -> Tensor | None:
        """Remove the gradient for a tensor or an id from the map, and return it. Return `None` if there was none."""
        grad = self._read(id_of(id))
        self._grads.pop(id_of(id), None)
        return grad

    def to_device(self, device: DeviceLike) -> GradientsParams:
        """Return a new map with every gradient on `device`."""
        return GradientsParams(self._map_values(lambda grad: grad.to(device)))


class MultiGradientsParams(_Arithmetic):
    r"""The gradients that several devices computed, each from its own shard of a batch.

    An optimizer reads this object as a single map. A parameter's gradient $g$ is the sum of its gradients $g_k$ in the
    shards, or, with weights $n_k$, their weighted mean:

    $$
    g = \sum_k g_k \qquad \text{or} \qquad g = \frac{\sum_k n_k g_k}{\sum_k n_k}
    $$

    A shard that has no gradient for the parameter counts as zero. The result is formed on the lowest-numbered device in
    `shards`, whichever devices hold a gradient for that parameter.

    Args:
        shards: Pairs of a gradient map and the device that its gradients are on.
        weights: The number of examples in each shard. If each shard's loss is a mean over its examples, these weights
            give the gradient of the mean over the whole batch.

    Examples:
        >>> w = mg.ones(1, requires_grad=True)
        >>> first = (2 * w).sum().backward()
        >>> second = mg.GradientsParams((6 * w).sum().backward()).to_device("cpu:1")
        >>> both = mg.MultiGradientsParams([(first, "cpu:0"), (second, "cpu:1")], weights=[3, 1])
        >>> mg.GradAdaptor(both).remove(w)
        (tensor([3.]), Device('cpu:0'))
    """

    def __init__(self, shards: Iterable[tuple[Gradients, DeviceLike]], weights: Iterable[float] | None = None) -> None:
        self.shards: list[tuple[Gradients, Device]] = []
        for shard in shards:
            if not (isinstance(shard, (tuple, list)) and len(shard) == 2 and isinstance(shard[0], Gradients)):
                raise TypeError("MultiGradientsParams takes a list of (GradientsParams, device) pairs.")
            grads = shard[0]
            device = Device(shard[1])
            devices = {str(values_and_flag(entry)[0].device) for entry in entries_of(grads).values()}
            other_devices = devices - {str(device)}
            if other_devices:
                raise DeviceError(
                    f"Shard {len(self.shards)} is listed under '{device}' but has gradients on '{min(other_devices)}'.",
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
        combined = {}
        for key in keys:
            entry = self._combine(key)
            if entry is not None:
                combined[key] = entry
        return GradientsParams(combined)

    def __repr__(self) -> str:
        shards = ", ".join(f"({grads!r}, '{device}')" for grads, device in self.shards)
        return f"{type(self).__name__}([{shards}], weights={self.weights})"

    def _combine(self, key: int) -> Entry | None:
        """Return the sum or the weighted mean of the shards' gradients for one id, or `None` if no shard has any."""
        target = min((device for _, device in self.shards), key=lambda d: (d.kind, d.index), default="cpu")
        total = None
        present = None  # the flag of `total`
        for position, (grads, device) in enumerate(self.shards):
            entry = resolved(grads._grads.get(key))
            if entry is None:
                continue
            part, part_is_present = values_and_flag(entry)
            part = part.to(target)
            if total is not None and part.shape != total.shape:
                raise ShapeError(f"Id {key} has a gradient of shape {part.shape} on '{device}', not {total.shape}.")
            if self.weights is not None:
                share = self.weights[position] / sum(self.weights)
                if share:
                    part = part * share
                else:
                    # The mean over an empty shard is NaN, and 0 * NaN is still NaN. So make zeros from a comparison.
                    part = as_tensor(0, part.dtype, part.device) * (part > 0)
            if total is None:
                total, present = part, part_is_present
            else:
                total = total + part
                present = either(present, part_is_present)
        return None if total is None else entry_of(total, present)


# The rest of this file makes the maps into trees (see `core/trees.py`), whose leaves are the gradients.


def _join_shards(shell: ContainerSpec, maps: list[Tree]) -> MultiGradientsParams:
    """Rebuild a `MultiGradientsParams` without the constructor's checks, since the new leaves may be anything."""
    devices, weights = shell.extra
    joined = MultiGradientsParams([])
    joined.shards = list(zip(maps, devices))
    joined.weights = weights
    return joined


def _split_shards(tree: MultiGradientsParams) -> tuple[range, list[Gradients], object]:
    devices = tuple(device for _, device in tree.shards)
    return range(len(devices)), [grads for grads, _ in tree.shards], (devices, tree.weights)


class _Flags(dict[int, Tensor]):
    """The flags of a map's conditional gradients, by id.

    They are stored in `ContainerSpec.extra` rather than as leaves, so `mg.tree.map` passes them on unchanged.
    """

    def __eq__(self, other: object) -> bool:
        """Ignore the flags in comparisons, so that two maps with the same keys count as nested alike."""
        return other is None or isinstance(other, _Flags)

    def __ne__(self, other: object) -> bool:
        return not self == other


def _split_map(tree: Gradients) -> tuple[tuple[int, ...], list[Tensor], _Flags | None]:
    entries = entries_of(tree)
    flags = _Flags({key: entry.present for key, entry in entries.items() if isinstance(entry, Conditional)})
    return tuple(entries), [values_and_flag(entry)[0] for entry in entries.values()], flags or None


def _join_map(shell: ContainerSpec, grads: list[Tree]) -> Gradients:
    """Rebuild a map around new values, and give each conditional gradient its flag again."""
    entries = dict(zip(shell.keys, grads))
    for key, present in (shell.extra or {}).items():
        values = entries[key]
        if isinstance(values, Tensor):
            entries[key] = Conditional(zero_unless(present, values), present)
        else:  # only a tensor can carry a flag
            assume_present(Conditional(values, present))
    return shell.kind(entries)


def _with_certain_keys(tree: Gradients) -> Gradients:
    """Return the map without flags. Reading each gradient makes the trace assume that the gradient exists."""
    return type(tree)({key: tree[key] for key in tree})


trees.set_handler(MultiGradientsParams, trees.TreeHandler(_split_shards, _join_shards))
trees.set_handler(Gradients, trees.TreeHandler(_split_map, _join_map, _with_certain_keys))
