"""Containers: modules that hold other modules, or parameters.

`Sequential` runs its layers in order. The lists and dicts compute nothing. They are here for code that comes from
PyTorch, since a `Module` also finds the layers and parameters in a plain list or dict.
"""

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
    """The base of all the containers, which keeps each item as an attribute that is named by its number or its key."""

    _item_type: type = Module
    _item_noun = "layer"  # what error messages call an item

    def _put(self, name: str, item: object) -> None:
        """Check `item` and store it as the attribute `name`. A container of parameters converts a tensor."""
        container = type(self).__name__
        if self._item_type is Parameter:
            if not isinstance(item, (Tensor, np.ndarray)):
                raise TypeError(f"Item {name} of {container} must be a parameter or a tensor, but is {item!r}.")
            if not name or "." in name:
                raise ValueError(f"{container} cannot hold a parameter called {name!r}: use a name that has no dot.")
            if not isinstance(item, Parameter):
                item = Parameter(item)
        elif not isinstance(item, Module):
            if isinstance(item, type):
                remedy = f"Write {item.__name__}() with brackets."
            elif isinstance(item, (list, tuple)):
                remedy = "Unpack the list, as in Sequential(*layers), or wrap it in a ModuleList."
            else:
                remedy = "Wrap a function in a Module whose forward calls it."
            raise TypeError(f"Layer {name} of {container} must be a module, but is {item!r}. {remedy}")
        if hasattr(self, name) and name not in self._items_by_name():
            raise ValueError(
                f"{container} cannot hold a {self._item_noun} called '{name}', since an attribute has that name."
            )
        setattr(self, name, item)

    def _items_by_name(self) -> dict[str, Any]:
        """Return the items by name, in the order in which they were added."""
        return {name: item for name, item in self.__dict__.items() if isinstance(item, self._item_type)}

    def __len__(self) -> int:
        return len(self._items_by_name())


class _ListContainer(_Container, Generic[Item]):
    """The base of the containers that are indexed like a list. A slice is a new container of the same items."""

    def _name_at(self, index: int) -> str:
        if not -len(self) <= index < len(self):
            raise IndexError(f"There is no {self._item_noun} {index} in a {type(self).__name__} of {len(self)}.")
        return list(self._items_by_name())[index]

    def append(self, layer: Item) -> Self:
        """Add an item at the end, and return this container."""
        number = len(self)
        # A slice of a `Sequential` keeps its layers' old names, so the next number may be taken already.
        while hasattr(self, str(number)):
            number += 1
        self._put(str(number), layer)
        return self

    def extend(self, layers: Iterable[Item]) -> Self:
        """Add each of the items at the end, and return this container."""
        for layer in list(layers):
            self.append(layer)
        return self

    def __getitem__(self, index: int | slice) -> Any:
        if not isinstance(index, slice):
            return getattr(self, self._name_at(index))
        selected = dict(list(self._items_by_name().items())[index])
        if isinstance(self, ParameterList):
            return ParameterList(selected.values())
        return Sequential(selected) if isinstance(self, Sequential) else ModuleList(selected.values())

    def __setitem__(self, index: int, layer: Item) -> None:
        self._put(self._name_at(index), layer)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._items_by_name().values())


class Sequential(_ListContainer[Module]):
    r"""Runs its layers in order, passing the output of each to the next.

    For the layers $f_1, \ldots, f_n$:

    $$
    y = f_n(\cdots f_2(f_1(x)))
    $$

    It can be indexed, sliced, iterated over and appended to like a list.

    Args:
        *layers: The modules, which get the names `"0"`, `"1"` and so on. To choose the names, pass a single dict from
            names to modules instead.

    Shapes:
        - Input: whatever the first layer takes.
        - Output: whatever the last layer returns.

    Examples:
        >>> net = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))
        >>> net(mg.ones((5, 4))).shape, net[0].weight.shape
        ((5, 2), (8, 4))
        >>> list(nn.Sequential({"head": nn.Linear(8, 2)}).state_dict())
        ['head.weight', 'head.bias']
    """

    def __init__(self, *layers: Module | Mapping[str, Module]) -> None:
        named = layers[0] if len(layers) == 1 and isinstance(layers[0], Mapping) else dict(enumerate(layers))
        for name, layer in named.items():
            self._put(str(name), layer)

    def forward(self, x: Any) -> Any:
        # An array, or the proxy that stands for one under `mg.jit`, is moved to the weights' device here. A first
        # layer that has no weights, such as `Flatten`, would not know which device to put it on.
        if isinstance(x, (np.ndarray, Proxy)):
            weight = next(self.parameters(), None)
            if weight is not None and weight.device is not CPU:
                x = as_tensor(x, device=weight.device)
        for layer in self:
            x = layer(x)
        return x


class ModuleList(_ListContainer[Module]):
    """A list of modules, for code that comes from PyTorch. A plain list in a module's attribute works too.

    It has no `forward`: loop over it, or index it, in the `forward` of the module that holds it.

    Args:
        modules: The modules to start with. They get the names `"0"`, `"1"` and so on.

    Examples:
        >>> layers = nn.ModuleList(nn.Linear(2, 2, bias=False) for _ in range(2))
        >>> len(layers), list(layers.state_dict())
        (2, ['0.weight', '1.weight'])
    """

    def __init__(self, modules: Iterable[Module] | None = None) -> None:
        self.extend(modules or ())


class ParameterList(_ListContainer[Tensor]):
    """A list of parameters, for code that comes from PyTorch. A plain list of parameters works too.

    Args:
        values: The parameters to start with. A tensor or an array is copied into a new `nn.Parameter`.

    Examples:
        >>> gains = nn.ParameterList([mg.ones(2), mg.ones(3)])
        >>> gains[1].requires_grad, list(gains.state_dict())
        (True, ['0', '1'])
    """

    _item_type = Parameter
    _item_noun = "parameter"

    def __init__(self, values: Iterable[Tensor] | None = None) -> None:
        self.extend(() if values is None else values)


class _DictContainer(_Container, Generic[Item]):
    """The base of the containers that are indexed like a dict, by strings."""

    def update(self, modules: Mapping[str, Item] | Iterable[tuple[str, Item]]) -> None:
        """Add the items of a dict or of `(key, item)` pairs, replacing any that have the same keys."""
        for key, module in dict(modules).items():
            self._put(key, module)

    def __getitem__(self, key: str) -> Any:
        return self._items_by_name()[key]

    def __setitem__(self, key: str, module: Item) -> None:
        self._put(key, module)

    def __delitem__(self, key: str) -> None:
        if key not in self:
            raise KeyError(key)
        delattr(self, key)

    def __iter__(self) -> Iterator[str]:
        return iter(self._items_by_name())

    def keys(self) -> Iterable[str]:
        return self._items_by_name().keys()

    def values(self) -> Iterable[Any]:
        return self._items_by_name().values()

    def items(self) -> Iterable[tuple[str, Any]]:
        return self._items_by_name().items()


class ModuleDict(_DictContainer[Module]):
    """A dict of modules, which are also its attributes. A plain dict in a module's attribute works too.

    It has no `forward`: look a module up in the `forward` of the module that holds the dict.

    Args:
        modules: The modules to start with, as a dict or as `(key, module)` pairs. A key is a string, and cannot be the
            name of another attribute, such as `"train"`.

    Examples:
        >>> heads = nn.ModuleDict({"digit": nn.Linear(8, 10), "parity": nn.Linear(8, 2)})
        >>> list(heads), heads["digit"] is heads.digit
        (['digit', 'parity'], True)
    """

    def __init__(self, modules: Mapping[str, Module] | Iterable[tuple[str, Module]] | None = None) -> None:
        self.update(modules or {})


class ParameterDict(_DictContainer[Tensor]):
    """A dict of parameters, which are also its attributes. A plain dict of parameters works too.

    Args:
        parameters: The parameters to start with, as a dict or as `(key, parameter)` pairs. A key is a string with no
            dot in it. A tensor or an array is copied into a new `nn.Parameter`.

    Examples:
        >>> affine = nn.ParameterDict({"scale": mg.ones(2), "shift": mg.zeros(2)})
        >>> affine.scale.requires_grad, list(affine.state_dict())
        (True, ['scale', 'shift'])
    """

    _item_type = Parameter
    _item_noun = "parameter"

    def __init__(self, parameters: Mapping[str, Tensor] | Iterable[tuple[str, Tensor]] | None = None) -> None:
        self.update(parameters or {})
