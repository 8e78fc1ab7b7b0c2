"""Modules that hold other modules."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

import numpy as np

from minigrad.core import CPU
from minigrad.nn.module import Module
from minigrad.ops.operands import Proxy, as_tensor

__all__ = ["ModuleDict", "ModuleList", "Sequential"]


class _Container(Module):
    """Keeps each layer as an attribute, under a number or a key."""

    def _put(self, name: str, layer: object) -> None:
        kind = type(self).__name__
        if not isinstance(layer, Module):
            if isinstance(layer, type):
                cure = f"Write {layer.__name__}() with brackets."
            elif isinstance(layer, (list, tuple)):
                cure = "Unpack the list, as in Sequential(*layers), or wrap it in a ModuleList."
            else:
                cure = "Wrap a function in a Module whose forward calls it."
            raise TypeError(f"Layer {name} of {kind} must be a module, but is {layer!r}. {cure}")
        if hasattr(self, name) and name not in self._layers():
            raise ValueError(f"{kind} cannot hold a layer called '{name}', since it has an attribute of that name.")
        setattr(self, name, layer)

    def _layers(self) -> dict[str, Any]:
        return {name: layer for name, layer in self.__dict__.items() if isinstance(layer, Module)}

    def __len__(self) -> int:
        return len(self._layers())


class _Series(_Container):
    def _name_at(self, index: int) -> str:
        if not -len(self) <= index < len(self):
            raise IndexError(f"There is no layer {index} in a {type(self).__name__} of {len(self)}.")
        return list(self._layers())[index]

    def append(self, layer: Module) -> Self:
        number = len(self)
        while hasattr(self, str(number)):  # a slice of a Sequential keeps its layers' old names
            number += 1
        self._put(str(number), layer)
        return self

    def extend(self, layers: Iterable[Module]) -> Self:
        for layer in list(layers):
            self.append(layer)
        return self

    def __getitem__(self, index: int | slice) -> Any:
        if not isinstance(index, slice):
            return getattr(self, self._name_at(index))
        part = dict(list(self._layers().items())[index])
        return Sequential(part) if isinstance(self, Sequential) else ModuleList(part.values())

    def __setitem__(self, index: int, layer: Module) -> None:
        self._put(self._name_at(index), layer)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._layers().values())


class Sequential(_Series):
    """Runs its layers in order. They are named '0', '1', ..., or by the keys of one dict.

    >>> net = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))
    >>> net(mg.ones((5, 4))).shape, net[0].weight.shape
    ((5, 2), (8, 4))
    """

    def __init__(self, *layers: Module | Mapping[str, Module]) -> None:
        named = layers[0] if len(layers) == 1 and isinstance(layers[0], Mapping) else dict(enumerate(layers))
        for name, layer in named.items():
            self._put(str(name), layer)

    def forward(self, x: Any) -> Any:
        if isinstance(x, (np.ndarray, Proxy)) and (first := next(self.parameters(), None)) is not None:
            # A layer with no weights, such as Flatten, would not know where a plain array is to go.
            x = x if first.device is CPU else as_tensor(x, device=first.device)
        for layer in self:
            x = layer(x)
        return x


class ModuleList(_Series):
    """A list of modules. A plain list works too; this is for code that comes from PyTorch."""

    def __init__(self, modules: Iterable[Module] | None = None) -> None:
        self.extend(modules or ())


class ModuleDict(_Container):
    """A dict of modules. A plain dict works too; here they are also attributes."""

    def __init__(self, modules: Mapping[str, Module] | Iterable[tuple[str, Module]] | None = None) -> None:
        self.update(modules or {})

    def update(self, modules: Mapping[str, Module] | Iterable[tuple[str, Module]]) -> None:
        for key, module in dict(modules).items():
            self._put(key, module)

    def __getitem__(self, key: str) -> Any:
        return self._layers()[key]

    def __setitem__(self, key: str, module: Module) -> None:
        self._put(key, module)

    def __delitem__(self, key: str) -> None:
        if key not in self:
            raise KeyError(key)
        delattr(self, key)

    def __iter__(self) -> Iterator[str]:
        return iter(self._layers())

    def keys(self) -> Iterable[str]:
        return self._layers().keys()

    def values(self) -> Iterable[Any]:
        return self._layers().values()

    def items(self) -> Iterable[tuple[str, Any]]:
        return self._layers().items()
