"""`Ensemble`, which runs many modules of one architecture as a single module.

The modules are called members. An ensemble does not keep them. It becomes a deep copy of the first member, in which
each parameter and buffer is replaced by a stack: that tensor of all the members, along a new first axis. So an ensemble
of three `Linear(4, 2)` layers has the attribute `weight`, of shape `(3, 2, 4)`.

To run, the ensemble calls `mg.vmap` over its stacks. Inside `vmap` each stack looks like one member's tensor. The
ensemble makes a shallow copy of itself that holds those tensors, gives the copy the members' class, and calls it. The
members' own `forward` thus runs once, for all of them together.
"""

from __future__ import annotations

import copy
import functools
import operator
import types
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from minigrad.autodiff.derived_classes import Recipe, class_from, recipe_of
from minigrad.autodiff.models import Parameter, StackedParameter, buffer_names, tensors_of
from minigrad.core import Tensor, no_grad, refuse_while_tracing, trees
from minigrad.core.errors import ShapeError, TapeError
from minigrad.core.slots import name_of, same_shape_dtype_device, set_name, set_result, unmapped
from minigrad.core.trees import Tree
from minigrad.nn.containers import Sequential
from minigrad.nn.module import Module
from minigrad.nn.same_architecture import require_same_architecture
from minigrad.ops.axes import one_axis
from minigrad.ops.creation import zeros
from minigrad.ops.joining import stack
from minigrad.ops.operands import Proxy, as_tensor
from minigrad.transforms.batching import map_axes, vmap
from minigrad.transforms.rebinding import Rebinding
from minigrad.transforms.substitution import ShallowCopy

__all__ = ["Ensemble"]

# The attributes of a member that the ensemble does not take over as its own. They are meant for one member's inputs
# and output, and not for the stacked output of the whole ensemble.
_MEMBER_ONLY_ATTRIBUTES = ("forward", "_hooks", "_pre_hooks")


class _Members(NamedTuple):
    """What an ensemble needs to know of its members, beyond the attributes that it has taken over."""

    recipe: type | Recipe  # the members' class, in a form that can be pickled
    size: int  # the number of members
    attributes: dict[str, object]  # the values of any `_MEMBER_ONLY_ATTRIBUTES` that a member has


class _MethodConverter(Rebinding):
    """Converts between bound methods and partials, in the attributes of an ensemble or of a member taken out of one.

    A member may keep one of its own methods in an attribute, as in `self.slope = mg.grad(self.energy)`. In the
    ensemble, that method is bound to the ensemble instead. `pickle` would look such a method up by its name, but the
    class `Ensemble` has no method of that name, or in the case of `forward` a different one. So an ensemble holds
    `functools.partial(function, ensemble)` in the method's place, and a member that is taken out gets its method back.

    The base class does the search through attributes, closures and wrappers. It is given no copies to put in, so only
    methods and partials are replaced.
    """

    def __init__(self, owner: Module) -> None:
        super().__init__(copies={}, is_for_one_call=False)
        self._owner = owner

    def __call__(self, value: object) -> object:
        if isinstance(self._owner, Ensemble):
            if isinstance(value, types.MethodType) and value.__self__ is self._owner:
                return functools.partial(value.__func__, self._owner)
        elif type(value) is functools.partial:
            binds_only_owner = len(value.args) == 1 and value.args[0] is self._owner and not value.keywords
            if binds_only_owner:
                return types.MethodType(value.func, self._owner)
        return super().__call__(value)

    def apply(self) -> Module:
        """Convert the attributes of the owner and of every module inside it, in place, and return the owner."""
        for module in self._owner.modules():
            vars(module).update({name: self(value) for name, value in vars(module).items()})
        return self._owner


class Ensemble(Module):
    r"""Many modules of one architecture, called members, that are run and trained together as a single module.

    The ensemble copies the members, and stacks their parameters and buffers on a new first axis. With $f$ the members'
    `forward` and $\theta_i$ the weights of member $i$, the outputs are stacked in the same way:

    $$
    y_i = f(x; \theta_i)
    $$

    The ensemble has the same attributes and paths as a member. An optimizer treats each member as a model of its own.
    So add the members' losses up, and each member trains as it would alone.

    Args:
        modules: The members. They may differ only in the values of their parameters and buffers.

    Shapes:
        - Input: whatever a member takes. An input that `in_axes` divides among the members has one more axis.
        - Output: `(members, *shape of one member's output)`.

    Examples:
        >>> ensemble = nn.Ensemble(nn.Linear(4, 2) for _ in range(3))
        >>> len(ensemble), ensemble.weight.shape, ensemble(mg.ones((5, 4))).shape
        (3, (3, 2, 4), (3, 5, 2))
        >>> ensemble[0].weight.shape  # a stand-alone copy of the first member
        (2, 4)
    """

    def __init__(self, modules: Iterable[Module]) -> None:
        refuse_while_tracing("making an ensemble", "Make it once, outside the function.")
        # A `Sequential` is iterable too, but it is one model and not a list of members.
        is_collection = isinstance(modules, Iterable) and not isinstance(modules, Sequential)
        members = list(modules) if is_collection else []
        if not members or not all(isinstance(member, Module) for member in members):
            raise TypeError("Ensemble takes a list of one or more modules: nn.Ensemble([Net() for _ in range(8)]).")
        if any(isinstance(module, Ensemble) for module in members[0].modules()):
            raise TypeError("A member cannot be or hold an ensemble. Make one ensemble of all the inner members.")
        require_same_architecture(members)

        # `deepcopy` uses whatever its memo holds for an object in place of copying that object. So in the copy of the
        # first member's attributes, each tensor becomes a stack, and a reference to the member becomes this ensemble.
        memo: dict[int, object] = {id(members[0]): self}
        with no_grad():
            for same_path in zip(*map(_tensors_in_path_order, members)):
                memo[id(same_path[0])] = _copy_like(same_path[0], stack(same_path), StackedParameter)
        attributes = copy.deepcopy(vars(members[0]), memo)
        member_only = {name: attributes.pop(name) for name in _MEMBER_ONLY_ATTRIBUTES if name in attributes}
        vars(self).update(attributes)
        self._ensemble = _Members(recipe_of(type(members[0])), len(members), member_only)
        _MethodConverter(self).apply()

    def __len__(self) -> int:
        return self._ensemble.size

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: int) -> Any:
        """Return a stand-alone copy of one member. Changing the copy does not change the ensemble."""
        refuse_while_tracing(
            "copying a member of an ensemble", "Index the ensemble's output, or copy outside the function."
        )
        index = operator.index(index)
        if not -len(self) <= index < len(self):
            raise IndexError(f"There is no member {index} in an ensemble of {len(self)}.")
        with no_grad():
            memo = {id(x): _copy_like(x, x[index], Parameter) for x in self._stacks()}
        return _MethodConverter(_into_member(copy.deepcopy(self, memo))).apply()

    def forward(self, *inputs: Tree, in_axes: Tree = None, **shared: object) -> Tree:
        """Run all the members, and return their outputs stacked on a new first axis.

        Args:
            *inputs: The positional arguments of a member's `forward`.
            in_axes: The axis of each input along which it holds one value for each member, as in `mg.vmap`. With
                `None`, all the members get the same input.
            **shared: Keyword arguments, which all the members get alike.
        """
        stacks = self._stacks()
        if isinstance(in_axes, (list, tuple)) and len(in_axes) != len(inputs):
            raise ValueError(f"Ensemble got in_axes for {len(in_axes)} inputs, but was called with {len(inputs)}.")
        if in_axes is not None:
            inputs = map_axes(lambda leaf, axis: _checked_input(leaf, axis, len(self), stacks), in_axes, inputs)

        # A member's `forward` may set a buffer to a new tensor, as in `self.count = self.count + 1`. Such tensors are
        # listed here as `(layer, name, tensor)`, and are returned through `vmap`, which stacks them.
        replaced_buffers: list[tuple[Module, str, Tensor]] = []

        def run_member(tensors: list[Tensor], inputs: tuple[Tree, ...]) -> tuple[Tree, list[Tensor]]:
            # `+=` gives a new tensor for the result of an op, but writes into any other tensor. These tensors are
            # marked as not being results, so that `+=` updates a buffer in place, as it does outside an ensemble.
            substitutes = {stacked: set_result(x, False) for stacked, x in zip(stacks, tensors)}
            member = _into_member(ShallowCopy(self, substitutes).module)
            layers = [(layer, copied, dict(vars(copied))) for layer, copied in zip(self.modules(), member.modules())]
            output = member(*inputs, **shared)
            for layer, copied, attributes_before in layers:
                replaced_buffers.extend(_copy_changes_back(layer, copied, attributes_before))
            return output, [value for _, _, value in replaced_buffers]

        # If the members have no tensors, `vmap` learns their number from a placeholder.
        outputs, stacked_buffers = vmap(run_member, (0, in_axes))(stacks or [zeros(len(self))], inputs)
        for (layer, name, _), new in zip(replaced_buffers, stacked_buffers):
            old = vars(layer).get(name)
            if old is not None and same_shape_dtype_device(new, old):
                old.assign(new)  # in place, as `self.count += 1` is in a module outside an ensemble
            else:
                setattr(layer, name, new)
        return outputs

    def _stacks(self) -> list[Tensor]:
        """Return the stacked parameters and buffers, each once. Raise if a tensor of the ensemble is not a stack."""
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


def _tensors_in_path_order(module: Module) -> list[Tensor]:
    """Return the parameters and buffers sorted by path, so that the lists of two members line up."""
    tensors = tensors_of(module, saved_only=False)
    return [tensors[path] for path in sorted(tensors)]


def _copy_like(original: Tensor, values: Tensor, parameter_class: type[Parameter]) -> Tensor:
    """Return a copy of `values` that can take the place of `original`, whose name it gets.

    If `original` is a parameter, the copy is a `parameter_class` with the same `requires_grad`. If `original` is a
    buffer, the copy is a plain tensor.
    """
    tensor = parameter_class(values, original.requires_grad) if isinstance(original, Parameter) else Tensor(values)
    return set_name(tensor, name_of(original))


def _into_member(copied: Ensemble) -> Module:
    """Turn a copy of an ensemble, which holds one member's tensors, into that member by changing its class."""
    recipe, _, member_only = vars(copied).pop("_ensemble")
    # Any hooks here were registered on the ensemble. They give way to the member's own.
    for name in _MEMBER_ONLY_ATTRIBUTES:
        vars(copied).pop(name, None)
    vars(copied).update(member_only)
    object.__setattr__(copied, "__class__", class_from(recipe))
    return copied


def _checked_input(leaf: object, axis: int | None, member_count: int, stacks: list[Tensor]) -> object:
    """Check that an input has one entry for each member along `axis`, and return it as a tensor.

    An input that all the members share (`axis` is `None`), or that is not an array, is returned as it is.
    """
    if axis is None or not isinstance(leaf, (Tensor, np.ndarray, Proxy)):
        return leaf
    x = as_tensor(leaf)
    if x.shape[one_axis("Ensemble", axis, x.shape)] != member_count:
        raise ShapeError(
            f"in_axes says that axis {axis} of an input of shape {x.shape} counts the members, "
            f"but there are {member_count}.",
            "Stack one batch for each member, or set in_axes to None for an input that all share.",
        )
    like = next((weight for weight in stacks if weight.dtype.kind == "f"), None)
    if like is None or isinstance(leaf, Tensor):
        return x
    # An array goes to the weights' device, and a float array also takes their dtype.
    return as_tensor(leaf, like.dtype if x.dtype.kind == "f" else None, like.device)


def _copy_changes_back(
    layer: Module, copied: Module, before: dict[str, object]
) -> Iterator[tuple[Module, str, Tensor]]:
    """Set on the ensemble's `layer` the attributes that a `forward` has set on `copied`, its shallow copy.

    `before` holds the copy's attributes from before that `forward`. A buffer is not set, but yielded as
    `(layer, name, tensor)`, since the members' values have yet to be stacked.
    """
    for name, value in vars(copied).items():
        if name in before and value is before[name]:
            continue
        if name in buffer_names(copied) and value is not None:
            yield layer, name, value
        elif trees.any_leaf(value, _differs_by_member):
            raise TapeError(
                f"{type(copied).__name__} stores a tensor in '{name}', where an ensemble cannot keep each member's.",
                f"Return it from forward, or make it state with register_buffer('{name}', ...).",
            )
        else:
            setattr(layer, name, value)


def _differs_by_member(value: object) -> bool:
    """Return whether `value` is a tensor inside `vmap` that stands for a different value in each member."""
    return isinstance(value, Tensor) and unmapped(value) is not value
