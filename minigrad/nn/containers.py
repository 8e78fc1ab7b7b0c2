"""Modules that hold other modules, or parameters."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Generic, Self, TypeVar

import numpy as np

from minigrad.autodiff.models import Parameter
from minigrad.core import CPU, Tensor
from minigrad.nn.module import Module
from minigrad.ops.operands import Proxy, as_tensor

__all__ = ["ModuleDict", "ModuleList", "ParameterDict", "ParameterList", "Sequential"]


Item = TypeVar("Item")


class _Container(Module):
    """Keeps each item as an attribute, under a number or a key."""

    _holds: type = Module
    _noun = "layer"

    def _put(self, name: str, layer: object) -> None:
        kind = type(self).__name__
        if self._holds is Parameter:
            if not isinstance(layer, (Tensor, np.ndarray)):
                raise TypeError(f"Item {name} of {kind} must be a parameter or a tensor, but is {layer!r}.")
            if not name or "." in name:
                raise ValueError(f"{kind} cannot hold a parameter called {name!r}: use a name that has no dot.")
            layer = layer if isinstance(layer, Parameter) else Parameter(layer)
        elif not isinstance(layer, Module):
            if isinstance(layer, type):
                cure = f"Write {layer.__name__}() with brackets."
            elif isinstance(layer, (list, tuple)):
                cure = "Unpack the list, as in Sequential(*layers), or wrap it in a ModuleList."
            else:
                cure = "Wrap a function in a Module whose forward calls it."
            raise TypeError(f"Layer {name} of {kind} must be a module, but is {layer!r}. {cure}")
        if hasattr(self, name) and name not in self._layers():
            raise ValueError(f"{kind} cannot hold a {self._noun} called '{name}', since an attribute has that name.")
        setattr(self, name, layer)

    def _layers(self) -> dict[str, Any]:
        return {name: layer for name, layer in self.__dict__.items() if isinstance(layer, self._holds)}

    def __len__(self) -> int:
        return len(self._layers())


class _Series(_Container, Generic[Item]):
    def _name_at(self, index: int) -> str:
        if not -len(self) <= index < len(self):
            raise IndexError(f"There is no {self._noun} {index} in a {type(self).__name__} of {len(self)}.")
        return list(self._layers())[index]

    def append(self, layer: Item) -> Self:
        number = len(self)
        while hasattr(self, str(number)):  # a slice of a Sequential keeps its layers' old names
            number += 1
        self._put(str(number), layer)
        return self

    def extend(self, layers: Iterable[Item]) -> Self:
        for layer in list(layers):
            self.append(layer)
        return self

    def __getitem__(self, index: int | slice) -> Any:
        if not isinstance(index, slice):
            return getattr(self, self._name_at(index))
        part = dict(list(self._layers().items())[index])
        if isinstance(self, ParameterList):
            return ParameterList(part.values())
        return Sequential(part) if isinstance(self, Sequential) else ModuleList(part.values())

    def __setitem__(self, index: int, layer: Item) -> None:
        self._put(self._name_at(index), layer)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._layers().values())


class Sequential(_Series[Module]):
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


class ModuleList(_Series[Module]):
    """A list of modules. A plain list works too; this is for code that comes from PyTorch."""

    def __init__(self, modules: Iterable[Module] | None = None) -> None:
        self.extend(modules or ())


class ParameterList(_Series[Tensor]):
    """A list of parameters; a tensor becomes one. A plain list of parameters works too."""

    _holds, _noun = Parameter, "parameter"

    def __init__(self, values: Iterable[Tensor] | None = None) -> None:
        self.extend(() if values is None else values)


class _Keyed(_Container, Generic[Item]):
    def update(self, modules: Mapping[str, Item] | Iterable[tuple[str, Item]]) -> None:
        for key, module in dict(modules).items():
            self._put(key, module)

    def __getitem__(self, key: str) -> Any:
        return self._layers()[key]

    def __setitem__(self, key: str, module: Item) -> None:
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


class ModuleDict(_Keyed[Module]):
    """A dict of modules. A plain dict works too; here they are also attributes."""

    def __init__(self, modules: Mapping[str, Module] | Iterable[tuple[str, Module]] | None = None) -> None:
        self.update(modules or {})


class ParameterDict(_Keyed[Tensor]):
    """A dict of parameters, which are also its attributes; a tensor becomes one. A plain dict works too."""

    _holds, _noun = Parameter, "parameter"

    def __init__(self, parameters: Mapping[str, Tensor] | Iterable[tuple[str, Tensor]] | None = None) -> None:
        self.update(parameters or {})
