"""Running a module on other weights than its own."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, Generic, TypeVar

from minigrad.autodiff.models import ModuleBase, buffer_names, tensors_of, walk
from minigrad.core import Tensor, trees
from minigrad.core.errors import StateMismatchError, warn
from minigrad.core.slots import is_mapped, name_of, node_of, set_name
from minigrad.ops.operands import TensorLike, as_tensor
from minigrad.transforms.rebinding import Rebinding

M = TypeVar("M", bound=ModuleBase)
_DELETED = object()


class ShallowCopy(Generic[M]):
    """A copy of a tree of modules with some tensors replaced. All else is shared with the original.

    Each substitute takes the class and id of the tensor that it replaces, so `parameters()` still finds
    it, and a gradient map of the copy fits the original.
    """

    def __init__(self, module: M, substitutes: Mapping[Tensor, Tensor]) -> None:
        copies: dict[int, Any] = {}
        for original, substitute in substitutes.items():
            substitute.__class__, substitute.id = type(original), original.id
            copies[id(original)] = set_name(substitute, name_of(original))
        modules = list({id(item): item for _, item, _ in walk(module) if isinstance(item, ModuleBase)}.values())
        copies.update({id(each): object.__new__(type(each)) for each in modules})

        translate = Rebinding(copies, is_for_one_call=True)
        self._layers: list[tuple[ModuleBase, ModuleBase, dict[str, Any]]] = []
        for each in modules:
            attributes = {name: translate(value) for name, value in vars(each).items()}
            vars(copies[id(each)]).update(attributes)
            self._layers.append((each, copies[id(each)], attributes))
        self._originals = {id(copies[id(each)]): each for each in (*substitutes, *modules)}
        self.module: M = copies[id(module)]

    def hand_back(self, outside: Callable[[Any], Any] | None = None) -> None:
        """Give the original the attributes that have been set on the copy, such as a counter or a hidden state.

        `outside` gives the form in which a leaf of such an attribute can outlive the call.
        """
        changes = []
        for original, copy, before in self._layers:
            for name, value in _changed(before, vars(copy)).items():
                if id(before.get(name)) in self._originals and isinstance(before[name], Tensor):
                    continue  # the substitute's successor must not replace the module's own tensor
                if trees.holds(value, _is_per_example):
                    _refuse_buffer(original, name)
                    continue
                if outside is not None and trees.holds(value, _is_on_tape):
                    value = trees.map(outside, value)
                changes.append((original, name, Rebinding(self._originals, is_for_one_call=False)(value)))
        for original, name, value in changes:
            if value is _DELETED:
                delattr(original, name)
            else:
                setattr(original, name, value)


def _changed(before: dict[str, Any], after: dict[str, Any]) -> dict[str, Any]:
    changed = {name: value for name, value in after.items() if value is not before.get(name, _DELETED)}
    return changed | dict.fromkeys(before.keys() - after.keys(), _DELETED)


def _is_per_example(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) and is_mapped(leaf)


def _is_on_tape(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) and node_of(leaf) is not None


def _refuse_buffer(module: ModuleBase, name: str) -> None:
    """Under `vmap`, each example has its own value, so there is no one value that the module could keep."""
    if name in buffer_names(module):
        raise TypeError(
            f"Under vmap, each example gives the buffer '{name}' of {type(module).__name__} another value. "
            "Return the value, and update the buffer outside vmap."
        )


def functional_call(module: Any, weights: Mapping[str, TensorLike], *args: Any, **kwargs: Any) -> Any:
    """`module(*args, **kwargs)` with `{path: tensor}` in place of those parameters or buffers.

    The result is differentiable in the substitutes, and the module keeps its own weights.

    >>> mg.functional_call(nn.Linear(2, 1), {"weight": [[1, 2]], "bias": [0]}, [10, 10])
    tensor([30.])
    """
    if len(args) == 1 and type(args[0]) is tuple and len(args[0]) == 1 and getattr(args[0][0], "ndim", 0) > 0:
        warn("functional_call passes (x,) on as it is, and a layer reads that as x[None]. Write x, not (x,).")
    own, substitutes, given, problems = tensors_of(module, saved_only=False), {}, dict[Tensor, object](), []
    for path, value in weights.items():
        if path not in own:
            problems.append(f"'{path}' is not in the module, whose paths are {', '.join(list(own)[:8])}")
            continue
        original = own[path]
        tensor = as_tensor(value, None if isinstance(value, Tensor) else original.dtype, original.device)
        if tensor.shape != original.shape:
            problems.append(f"'{path}' has shape {tensor.shape}, but needs {original.shape}")
        elif given.setdefault(original, value) is not value:
            problems.append(f"'{path}' is tied to a path that has another substitute; give just one of them")
        else:
            substitutes[original] = tensor.reshape(tensor.shape)
    if problems:
        raise StateMismatchError(problems)
    copy = ShallowCopy(module, substitutes)
    result = copy.module(*args, **kwargs)
    copy.hand_back()
    return result
