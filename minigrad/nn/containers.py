"""Modules that hold other modules."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, Self, overload

from minigrad.nn.module import Module


class Sequential(Module):
    """Runs its layers in order. They are named '0', '1', ..., or by the keys of one dict.

    >>> net = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))
    >>> net(mg.ones((5, 4))).shape, net[0].weight.shape
    ((5, 2), (8, 4))
    """

    def __init__(self, *layers: Module | Mapping[str, Module]) -> None:
        named = layers[0] if len(layers) == 1 and isinstance(layers[0], Mapping) else dict(enumerate(layers))
        for name, layer in named.items():
            self._put(str(name), layer)

    def _put(self, name: str, layer: object) -> None:
        if not isinstance(layer, Module):
            if isinstance(layer, type):
                cure = f"Write {layer.__name__}() with brackets."
            elif isinstance(layer, (list, tuple)):
                cure = "Unpack the list: Sequential(*layers)."
            else:
                cure = "Wrap a function in a Module whose forward calls it."
            raise TypeError(f"Layer {name} of Sequential must be a module, but is {layer!r}. {cure}")
        setattr(self, name, layer)

    def _layers(self) -> list[tuple[str, Module]]:
        return [(name, layer) for name, layer in self.__dict__.items() if isinstance(layer, Module)]

    def _at(self, index: int) -> tuple[str, Module]:
        if not -len(self) <= index < len(self):
            raise IndexError(f"There is no layer {index} in a Sequential of {len(self)}.")
        return self._layers()[index]

    def forward(self, x: Any) -> Any:
        for _, layer in self._layers():
            x = layer(x)
        return x

    def append(self, layer: Module) -> Self:
        number = len(self)
        while hasattr(self, str(number)):  # a slice keeps its layers' old names
            number += 1
        self._put(str(number), layer)
        return self

    @overload
    def __getitem__(self, index: int) -> Any: ...
    @overload
    def __getitem__(self, index: slice) -> Sequential: ...
    def __getitem__(self, index: int | slice) -> Any:
        return Sequential(dict(self._layers()[index])) if isinstance(index, slice) else self._at(index)[1]

    def __setitem__(self, index: int, layer: Module) -> None:
        self._put(self._at(index)[0], layer)

    def __len__(self) -> int:
        return len(self._layers())

    def __iter__(self) -> Iterator[Module]:
        return (layer for _, layer in self._layers())
