"""`Ensemble`: many modules of one architecture, run as one."""

from __future__ import annotations

import copy
import functools
import operator
import types
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from minigrad.autodiff.derived_classes import class_from, recipe_of
from minigrad.autodiff.models import Parameter, StackedParameter, buffer_names, tensors_of
from minigrad.core import Tensor, host_only, no_grad, trees
from minigrad.core.errors import ShapeError, TapeError
from minigrad.core.slots import fits, name_of, set_name, set_result, unmapped
from minigrad.nn.containers import Sequential
from minigrad.nn.module import Module
from minigrad.nn.same_architecture import require_alike
from minigrad.ops.axes import one_axis
from minigrad.ops.creation import zeros
from minigrad.ops.joining import stack
from minigrad.ops.operands import Proxy, as_tensor
from minigrad.transforms.batching import map_axes, vmap
from minigrad.transforms.rebinding import Rebinding
from minigrad.transforms.substitution import ShallowCopy

__all__ = ["Ensemble"]

_NOT_TAKEN_OVER = ("forward", "_hooks", "_pre_hooks")  # a member's are for its own output, and not for the stack


class _Members(NamedTuple):
    recipe: Any  # of their class
    size: int
    attributes: dict[str, Any]  # those not taken over


class _Rewriting(Rebinding):
    """Changes the methods that a member keeps in attributes, which are bound to the ensemble in its place.

    `pickle` would look such a method up by its name, and the ensemble's class has none, or another `forward`.
    So an ensemble holds them as partials, and a member that is taken out of it gets its methods back.
    """

    def __init__(self, owner: Module) -> None:
        super().__init__({}, is_for_one_call=False)
        self._owner = owner

    def __call__(self, value: Any) -> Any:
        if isinstance(self._owner, Ensemble):
            if isinstance(value, types.MethodType) and value.__self__ is self._owner:
                return functools.partial(value.__func__, self._owner)
        elif type(value) is functools.partial and list(map(id, value.args)) == [id(self._owner)] and not value.keywords:
            return types.MethodType(value.func, self._owner)
        return super().__call__(value)

    def apply(self) -> Module:
        for module in self._owner.modules():
            vars(module).update({name: self(value) for name, value in vars(module).items()})
        return self._owner


class Ensemble(Module):
    """Copies of `modules`, with their parameters and buffers stacked on a new first axis.

    It has a member's attributes and paths. An optimizer treats each member as a model of its own, so
    add the members' losses up, and each trains as it would alone.

    >>> ensemble = nn.Ensemble(nn.Linear(4, 2) for _ in range(3))
    >>> len(ensemble), ensemble.weight.shape, ensemble(mg.ones((5, 4))).shape
    (3, (3, 2, 4), (3, 5, 2))
    >>> ensemble[0].weight.shape
    (2, 4)
    """

    def __init__(self, modules: Iterable[Module]) -> None:
        host_only("making an ensemble", "Make it once, outside the function.")
        members = list(modules) if isinstance(modules, Iterable) and not isinstance(modules, Sequential) else []
        if not members or not all(isinstance(member, Module) for member in members):
            raise TypeError("Ensemble takes a list of one or more modules: nn.Ensemble([Net() for _ in range(8)]).")
        if any(isinstance(module, Ensemble) for module in members[0].modules()):
            raise TypeError("A member cannot be or hold an ensemble. Make one ensemble of all the inner members.")
        require_alike(members)

        # What a deep copy finds in its memo, it takes in place of a copy.
        memo: dict[int, Any] = {id(members[0]): self}
        with no_grad():
            for column in zip(*map(_tensors, members)):
                memo[id(column[0])] = _like(column[0], stack(column), StackedParameter)
        attributes = copy.deepcopy(vars(members[0]), memo)
        left = {name: attributes.pop(name) for name in _NOT_TAKEN_OVER if name in attributes}
        vars(self).update(attributes)
        self._ensemble = _Members(recipe_of(type(members[0])), len(members), left)
        _Rewriting(self).apply()

    def __len__(self) -> int:
        return self._ensemble.size

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: int) -> Any:
        """A stand-alone copy of one member."""
        host_only("copying a member of an ensemble", "Index the ensemble's output, or copy outside the function.")
        if not -len(self) <= (index := operator.index(index)) < len(self):
            raise IndexError(f"There is no member {index} in an ensemble of {len(self)}.")
        with no_grad():
            memo = {id(x): _like(x, x[index], Parameter) for x in self._stacks()}
        return _Rewriting(_into_member(copy.deepcopy(self, memo))).apply()

    def forward(self, *inputs: Any, in_axes: Any = None, **shared: Any) -> Any:
        """The members' outputs, stacked. All get the same inputs, except along `in_axes`, which is as in `mg.vmap`."""
        stacks, rebound = self._stacks(), list[tuple[Module, str, Tensor]]()
        if isinstance(in_axes, (list, tuple)) and len(in_axes) != len(inputs):
            raise ValueError(f"Ensemble got in_axes for {len(in_axes)} inputs, but was called with {len(inputs)}.")
        if in_axes is not None:
            inputs = map_axes(lambda leaf, axis: _checked_input(leaf, axis, len(self), stacks), in_axes, inputs)

        def run_one(tensors: list[Tensor], inputs: tuple[Any, ...]) -> tuple[Any, list[Tensor]]:
            rows = {whole: set_result(x, False) for whole, x in zip(stacks, tensors)}  # state, as a lone module's is
            member = _into_member(ShallowCopy(self, rows).module)
            layers = [(ours, its, dict(vars(its))) for ours, its in zip(self.modules(), member.modules())]
            output = member(*inputs, **shared)
            rebound.extend(buffer for layer in layers for buffer in _keep_attributes(*layer))
            return output, [value for _, _, value in rebound]

        outputs, buffers = vmap(run_one, (0, in_axes))(stacks or [zeros(len(self))], inputs)
        for (layer, name, _), new in zip(rebound, buffers):
            if (old := vars(layer).get(name)) is not None and fits(new, old):
                old.assign(new)  # in place, as `self.count += 1` is in a lone module
            else:
                setattr(layer, name, new)
        return outputs

    def _stacks(self) -> list[Tensor]:
        tensors = tensors_of(self, saved_only=False)
        for path, x in tensors.items():
            if type(x) is Parameter or x.shape[:1] != (len(self),):
                raise ShapeError(
                    f"'{path}' was put into this ensemble later, and is not a stack of its {len(self)} members.",
                    "Change the members and make a new ensemble, or keep it in a module around the ensemble.",
                )
        return list(dict.fromkeys(tensors.values()))

    def extra_repr(self) -> str:
        return f"{len(self)} x {class_from(self._ensemble.recipe).__name__}"


def _tensors(module: Module) -> list[Tensor]:
    return [tensor for _, tensor in sorted(tensors_of(module, saved_only=False).items(), key=operator.itemgetter(0))]


def _like(model: Tensor, values: Tensor, kind: type[Parameter]) -> Tensor:
    """A copy of `values` that is a parameter of this kind, or a buffer, as `model` is."""
    tensor = kind(values, model.requires_grad) if isinstance(model, Parameter) else Tensor(values)
    return set_name(tensor, name_of(model))


def _into_member(twin: Ensemble) -> Module:
    """Give a copy of an ensemble, which holds one member's tensors, the class of a member."""
    recipe, _, attributes = vars(twin).pop("_ensemble")
    for name in _NOT_TAKEN_OVER:
        vars(twin).pop(name, None)
    vars(twin).update(attributes)
    object.__setattr__(twin, "__class__", class_from(recipe))
    return twin


def _checked_input(leaf: Any, axis: int | None, size: int, stacks: list[Tensor]) -> Any:
    if axis is None or not isinstance(leaf, (Tensor, np.ndarray, Proxy)):
        return leaf
    x = as_tensor(leaf)
    if x.shape[one_axis("Ensemble", axis, x.shape)] != size:
        raise ShapeError(
            f"in_axes says that axis {axis} of an input of shape {x.shape} counts the members, but there are {size}.",
            "Stack one batch for each member, or set in_axes to None for an input that all share.",
        )
    like = next((weight for weight in stacks if weight.dtype.kind == "f"), None)
    if like is None or isinstance(leaf, Tensor):
        return x
    return as_tensor(leaf, like.dtype if x.dtype.kind == "f" else None, like.device)  # an array follows the weights


def _keep_attributes(layer: Module, twin: Module, before: dict[str, Any]) -> Iterator[tuple[Module, str, Tensor]]:
    """Set on `layer` what a forward has set on its twin. Buffers are yielded instead, since they need stacking."""
    for name, value in vars(twin).items():
        if name in before and value is before[name]:
            continue
        if name in buffer_names(twin) and value is not None:
            yield layer, name, value
        elif trees.holds(value, lambda x: isinstance(x, Tensor) and unmapped(x) is not x):
            raise TapeError(
                f"{type(twin).__name__} stores a tensor in '{name}', where an ensemble cannot keep each member's.",
                f"Return it from forward, or make it state with register_buffer('{name}', ...).",
            )
        else:
            setattr(layer, name, value)
