"""Taking the tensors out of a nested value, and putting other tensors in their places.

An op takes a flat list of tensors, but the arguments of an `mg.custom_vjp` function may be any tree, with modules and
plain Python values among its leaves. For `{"w": w, "axis": 1, "layer": nn.Linear(2, 2)}`, the tensors are `w` and the
layer's two parameters, and the template remembers all the rest.
"""

from __future__ import annotations

from collections.abc import Iterable

from minigrad.autodiff.models import ModuleBase
from minigrad.core import Tensor, trees
from minigrad.core.slots import set_needs_grad
from minigrad.core.trees import Tree
from minigrad.ops.views import alias
from minigrad.transforms.substitution import ShallowCopy


class TensorTemplate:
    """A tree, together with the list `tensors` of the tensors in it. A module contributes its parameters."""

    def __init__(self, tree: Tree) -> None:
        self._leaves, self._structure = trees.flatten(tree, is_leaf=trees.is_settings)
        self.tensors: list[Tensor] = []
        self.parameter_ids: dict[int, int] = {}  # The id of each module's parameter, by its position in `tensors`.
        for leaf in self._leaves:
            if isinstance(leaf, Tensor):
                self.tensors.append(leaf)
            elif isinstance(leaf, ModuleBase):
                for _, parameter in leaf.named_parameters():
                    self.parameter_ids[len(self.tensors)] = parameter.id
                    self.tensors.append(parameter)

    def filled(self, tensors: Iterable[Tensor]) -> Tree:
        """Return the tree with `tensors` in the places of its own. A module is replaced by a copy that uses them."""
        remaining = iter(tensors)
        leaves = []
        for leaf in self._leaves:
            if isinstance(leaf, Tensor):
                leaf = next(remaining)
            elif isinstance(leaf, ModuleBase):
                parameters: list[Tensor] = [parameter for _, parameter in leaf.named_parameters()]
                substitutes = {parameter: _own_alias(next(remaining)) for parameter in parameters}
                leaf = ShallowCopy(leaf, substitutes).module
            leaves.append(leaf)
        return trees.unflatten(self._structure, leaves)


def _own_alias(x: Tensor) -> Tensor:
    """Return an alias of `x` for `ShallowCopy` to change in place of `x`. That sets a tensor's class and its id."""
    return set_needs_grad(alias(x), x.requires_grad)
