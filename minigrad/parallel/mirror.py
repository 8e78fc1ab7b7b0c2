"""Keeps the replicas of a model equal to the model, whatever the user does to it between training steps.

A replica is a *fork*: a copy of the model on some device, made by `Module.fork`. `Replicas.run` calls `Mirror.refresh`
before each run. Forking again every time would be simple, but new tensors would invalidate whatever `mg.jit` has
compiled for the old forks. So the mirror takes a `Snapshot` of the model, and tells two kinds of change apart:

    opt.step(...), model.eval(), model.freeze()       the values and flags are copied into the existing forks
    model.head = nn.Linear(8, 2), model.gain = 3.0    a layer or a setting is new, so the model is forked again
"""

from __future__ import annotations

import types
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from minigrad.autodiff.models import buffer_names
from minigrad.core import Device, Tensor, no_grad, outside_trace
from minigrad.nn.module import Module

# The attribute names, indices and keys that lead from the model to a value, such as `("layers", 0, "weight")`.
Path: TypeAlias = tuple[object, ...]

# Values of these types are compared by value. Any other object is compared by its id, and by what it holds.
_SIMPLE_TYPES = frozenset({bool, int, float, str, bytes, type(None)})
# A fork does not copy the insides of objects of these types, so a snapshot does not look inside them.
_NOT_COPIED = (type, types.FunctionType, types.MethodType, types.ModuleType)


class Snapshot:
    """A record of everything that a fork would copy from `model`.

    Attributes:
        tensors: Every tensor in the model, under the first path that leads to it.
        modules: Every module in the model, in the same way.
        fingerprint: A description of all that cannot be updated in place: the objects' ids, the tensors' dtypes, and
            the values of the other attributes. While it stays equal, an earlier fork can be brought up to date.
    """

    def __init__(self, model: Module) -> None:
        self.tensors: dict[Path, Tensor] = {}
        self.modules: dict[Path, Module] = {}
        self.fingerprint: list[object] = []
        self._seen: dict[int, object] = {}  # keeps each object alive, so that no other object can take its id
        self._visit((), model)

    def _visit(self, path: Path, value: Any) -> None:
        """Add `value`, and everything inside it, to the snapshot."""
        if type(value) in _SIMPLE_TYPES:
            self.fingerprint.append((path, type(value), value))
            return
        self.fingerprint.append((path, id(value)))
        if id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if isinstance(value, Tensor):
            self.tensors[path] = value
            self.fingerprint.append(value.dtype)
        elif isinstance(value, np.ndarray):
            self.fingerprint.append(value.tobytes())
        elif isinstance(value, set):
            self.fingerprint.append(frozenset(value))
        elif isinstance(value, (list, tuple, dict)):
            self._visit_items(path, value if isinstance(value, dict) else dict(enumerate(value)))
        elif isinstance(value, Module):
            self.modules[path] = value
            # `refresh` copies the flag `training` in place, so a change of that flag must not force a new fork.
            self._visit_items(path, {name: item for name, item in vars(value).items() if name != "training"})
        elif hasattr(value, "__dict__") and not isinstance(value, _NOT_COPIED):  # such as a settings object
            self._visit_items(path, vars(value))

    def _visit_items(self, path: Path, items: dict[Any, object]) -> None:
        if _SIMPLE_TYPES.issuperset(map(type, items.values())):  # a shortcut for a long table, such as a vocabulary
            self.fingerprint.append(dict(items))
            return
        for key, item in items.items():
            self._visit((*path, key), item)


class Mirror:
    """Holds `forks`, which has one fork of a model for each device."""

    def __init__(self, model: Module, devices: Sequence[Device]) -> None:
        self._devices = devices
        self._fork(model, Snapshot(model))

    def _fork(self, model: Module, snapshot: Snapshot) -> None:
        """Replace all the forks with new ones. `snapshot` describes the model as it is at this moment."""
        with outside_trace():
            self.forks = [model.fork(device) for device in self._devices]
        self._snapshot = snapshot
        self._fork_snapshots = [Snapshot(fork) for fork in self.forks]

    @no_grad()
    def refresh(self, model: Module, count: int) -> None:
        """Make the first `count` forks equal to `model`, in place if possible, so that compiled code stays valid."""
        snapshot = Snapshot(model)
        if snapshot.fingerprint != self._snapshot.fingerprint:
            self._fork(model, snapshot)
        for fork in self._fork_snapshots[:count]:
            for path, module in fork.modules.items():
                if path in snapshot.modules and module.training != snapshot.modules[path].training:
                    module.training = snapshot.modules[path].training
                # A `forward` that does `self.total = self.total + x` has replaced a buffer of the fork with a new
                # tensor, so the fork's list of its tensors must be brought up to date.
                for name in buffer_names(module):
                    buffer = getattr(module, name) if (*path, name) in fork.tensors else None
                    if buffer is not None:
                        fork.tensors[*path, name] = buffer
            for path, tensor in fork.tensors.items():
                source = snapshot.tensors.get(path)
                if source is not None:
                    tensor.requires_grad = source.requires_grad
                    tensor.assign(source.to(tensor.device))
