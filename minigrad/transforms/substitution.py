"""Running a module on weights other than its own, for `functional_call`, `mg.grad` and `nn.Ensemble`.

The module's weights are never swapped. Instead a `ShallowCopy` of the module holds the substitutes, and shares all else
with the original. Afterwards, any attributes that `forward` has set on the copy can be moved to the original.
"""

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
_DELETED = object()  # the new value of an attribute that has been deleted
_MOST_PATHS_SHOWN = 8  # how many of a module's paths an error lists


class ShallowCopy(Generic[M]):
    """A copy of a module and its submodules, with some tensors replaced. All else is shared with the original.

    Each substitute takes the class, id and name of the tensor that it replaces. So `parameters()` still finds it, and
    gradients that are computed on the copy are filed under the ids of the original's parameters.

    Args:
        module: The module to copy.
        substitutes: The substitute for each tensor that is to be replaced.

    Attributes:
        module: The copy.
    """

    def __init__(self, module: M, substitutes: Mapping[Tensor, Tensor]) -> None:
        copies: dict[int, Any] = {}  # of tensors and modules, by the `id()` of the original
        for tensor, substitute in substitutes.items():
            substitute.__class__ = type(tensor)
            substitute.id = tensor.id
            copies[id(tensor)] = set_name(substitute, name_of(tensor))
        modules = list({id(item): item for _, item, _ in walk(module) if isinstance(item, ModuleBase)}.values())
        # All the copies exist before any is filled in, since the modules may refer to each other.
        copies.update({id(original): object.__new__(type(original)) for original in modules})

        # `to_copies(value)` puts the copies in place of the originals inside `value`, even in a closure. The flag tells
        # wrappers that are found there that the copy will be called only once (see `Wrapper.for_one_call`).
        to_copies = Rebinding(copies, is_for_one_call=True)
        # For each module: the original, its copy, and the attributes that the copy started with.
        self._pairs: list[tuple[ModuleBase, ModuleBase, dict[str, object]]] = []
        for original in modules:
            attributes = {name: to_copies(value) for name, value in vars(original).items()}
            vars(copies[id(original)]).update(attributes)
            self._pairs.append((original, copies[id(original)], attributes))
        self._originals = {id(copies[id(original)]): original for original in (*substitutes, *modules)}
        self.module: M = copies[id(module)]

    def update_original(self, detach: Callable[[object], object] | None = None) -> None:
        """Give the original the attributes that have been set on the copy, such as a counter or a hidden state.

        An attribute may be a nest of containers. If it holds a tensor that is on the tape, then `detach` is first
        applied to every value in the nest.
        """
        changes = []
        for original, copy, before in self._pairs:
            for name, value in _changed(before, vars(copy)).items():
                if id(before.get(name)) in self._originals and isinstance(before[name], Tensor):
                    continue  # the attribute held a substitute, and the original must keep its own tensor
                if trees.any_leaf(value, _is_per_example):
                    _refuse_buffer(original, name)
                    continue
                if detach is not None and trees.any_leaf(value, _is_on_tape):
                    value = trees.map(detach, value)
                to_originals = Rebinding(self._originals, is_for_one_call=False)
                changes.append((original, name, to_originals(value)))
        # The changes are made only now, so that an error from `_refuse_buffer` leaves the original as it was.
        for original, name, value in changes:
            if value is _DELETED:
                delattr(original, name)
            else:
                setattr(original, name, value)


def _changed(before: dict[str, object], after: dict[str, object]) -> dict[str, object]:
    """Return the attributes that are new or have another value, and `_DELETED` for each that is gone."""
    changed = {name: value for name, value in after.items() if value is not before.get(name, _DELETED)}
    return changed | dict.fromkeys(before.keys() - after.keys(), _DELETED)


def _is_per_example(leaf: object) -> bool:
    return isinstance(leaf, Tensor) and is_mapped(leaf)


def _is_on_tape(leaf: object) -> bool:
    return isinstance(leaf, Tensor) and node_of(leaf) is not None


def _refuse_buffer(module: ModuleBase, name: str) -> None:
    """Raise if this attribute is a buffer. It has a value for each example of a `vmap`, and a buffer holds one."""
    if name in buffer_names(module):
        raise TypeError(
            f"Under vmap, each example gives the buffer '{name}' of {type(module).__name__} another value. "
            "Return the value, and update the buffer outside vmap."
        )


def functional_call(module: Any, weights: Mapping[str, TensorLike], *args: Any, **kwargs: Any) -> Any:
    """Return `module(*args, **kwargs)`, computed with `weights` in place of some of its parameters or buffers.

    The result is differentiable in the substitutes, and the module keeps its own weights. Other attributes that its
    `forward` sets, such as a hidden state, are kept as after an ordinary call.

    Args:
        module: The module to call.
        weights: The substitutes, by their paths in the module, such as `"0.weight"`. A parameter or buffer that is not
            named keeps its value. Tied weights need only one of their paths.
        *args: The module's arguments. Pass each by itself, and not in a tuple.
        **kwargs: The module's keyword arguments.

    Shapes:
        - Each substitute: that of the tensor that it replaces.

    Examples:
        >>> mg.functional_call(nn.Linear(2, 1), {"weight": [[1, 2]], "bias": [0]}, [10, 10])
        tensor([30.])
    """
    if len(args) == 1 and type(args[0]) is tuple and len(args[0]) == 1 and getattr(args[0][0], "ndim", 0) > 0:
        warn("functional_call passes (x,) on as it is, and a layer reads that as x[None]. Write x, not (x,).")
    copy = ShallowCopy(module, _substitutes_for(module, weights))
    result = copy.module(*args, **kwargs)
    copy.update_original()
    return result


def _substitutes_for(module: ModuleBase, weights: Mapping[str, TensorLike]) -> dict[Tensor, Tensor]:
    """Check `weights` against the module, and return the substitute for each tensor that they name."""
    originals = tensors_of(module, saved_only=False)
    substitutes: dict[Tensor, Tensor] = {}
    given: dict[Tensor, TensorLike] = {}  # the first value that was given for each tensor
    problems = []
    for path, value in weights.items():
        if path not in originals:
            some_paths = ", ".join(list(originals)[:_MOST_PATHS_SHOWN])
            problems.append(f"'{path}' is not in the module, whose paths are {some_paths}")
            continue
        original = originals[path]
        tensor = as_tensor(value, None if isinstance(value, Tensor) else original.dtype, original.device)
        if tensor.shape != original.shape:
            problems.append(f"'{path}' has shape {tensor.shape}, but needs {original.shape}")
        elif given.setdefault(original, value) is not value:
            problems.append(f"'{path}' is tied to a path that has another substitute; give just one of them")
        else:
            # `ShallowCopy` changes the class and id of a substitute, so it gets a view and not the caller's tensor.
            substitutes[original] = tensor.reshape(tensor.shape)
    if problems:
        raise StateMismatchError(problems)
    return substitutes
