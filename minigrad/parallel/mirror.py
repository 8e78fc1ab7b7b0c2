"""Keeping forks of a model the same as the model, whatever is done to it between steps."""

from __future__ import annotations

import types
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from minigrad.autodiff.models import buffer_names
from minigrad.core import Device, Tensor, no_grad, outside_trace
from minigrad.nn.module import Module

Path: TypeAlias = tuple[object, ...]

_EAGER_MODE = frozenset({bool, int, float, str, bytes, type(None)})
_NOT_COPIED = (type, types.FunctionType, types.MethodType, types.ModuleType)


class Survey:
    """All that a fork copies from `model`. Unless `facts` has changed, an earlier fork can be brought up to date."""

    def __init__(self, model: Module) -> None:
        self.tensors: dict[Path, Tensor] = {}
        self.modules: dict[Path, Module] = {}
        self.facts: list[object] = []
        self._seen: dict[int, object] = {}  # holds on to each object, so that its id is not used again
        self._visit((), model)

    def _visit(self, path: Path, value: Any) -> None:
        if type(value) in _EAGER_MODE:
            self.facts.append((path, type(value), value))
            return
        self.facts.append((path, id(value)))
        if id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if isinstance(value, Tensor):
            self.tensors[path] = value
            self.facts.append(value.dtype)
        elif isinstance(value, np.ndarray):
            self.facts.append(value.tobytes())
        elif isinstance(value, set):
            self.facts.append(frozenset(value))
        elif isinstance(value, (list, tuple, dict)):
            self._visit_items(path, value if isinstance(value, dict) else dict(enumerate(value)))
        elif isinstance(value, Module):
            self.modules[path] = value
            self._visit_items(path, {name: item for name, item in vars(value).items() if name != "training"})
        elif hasattr(value, "__dict__") and not isinstance(value, _NOT_COPIED):  # such as a settings object
            self._visit_items(path, vars(value))

    def _visit_items(self, path: Path, items: dict[Any, Any]) -> None:
        if _EAGER_MODE.issuperset(map(type, items.values())):  # keeps a long vocabulary cheap
            self.facts.append(dict(items))
            return
        for key, item in items.items():
            self._visit((*path, key), item)


class Mirror:
    """One fork of a model on each device."""

    def __init__(self, model: Module, devices: Sequence[Device]) -> None:
        self._devices = devices
        self._fork(model, Survey(model))

    def _fork(self, model: Module, survey: Survey) -> None:
        with outside_trace():
            self.forks = [model.fork(device) for device in self._devices]
        self._survey, self._fork_surveys = survey, [Survey(fork) for fork in self.forks]

    @no_grad()
    def refresh(self, model: Module, count: int) -> None:
        """Bring the first `count` forks up to date: in place if it can, so that their compiled steps stay valid."""
        survey = Survey(model)
        if survey.facts != self._survey.facts:
            self._fork(model, survey)
        for fork in self._fork_surveys[:count]:
            for path, module in fork.modules.items():
                if path in survey.modules and module.training != survey.modules[path].training:
                    module.training = survey.modules[path].training
                for name in buffer_names(module):  # a forward that rebinds one has made a new tensor
                    if (*path, name) in fork.tensors and (buffer := getattr(module, name)) is not None:
                        fork.tensors[*path, name] = buffer
            for path, tensor in fork.tensors.items():
                if (source := survey.tensors.get(path)) is not None:
                    tensor.requires_grad = source.requires_grad
                    tensor.assign(source.to(tensor.device))
