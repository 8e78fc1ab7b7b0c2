"""Running a module on other weights than its own."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypeVar

from minigrad.autodiff.models import ModuleBase, tensors_of, walk
from minigrad.core import Tensor
from minigrad.core.errors import StateMismatchError, warn
from minigrad.core.slots import name_of, set_name
from minigrad.ops.operands import TensorLike, as_tensor
from minigrad.transforms.rebinding import Rebinding

M = TypeVar("M", bound=ModuleBase)


def with_substitutes(module: M, substitutes: Mapping[Tensor, Tensor]) -> M:
    """A copy of the tree of modules with some tensors replaced. All else is shared with the original.

    Each substitute takes the class and id of the tensor that it replaces, so `parameters()` still finds
    it, and a gradient map of the copy fits the original.
    """
    copies: dict[int, Any] = {}
    for original, substitute in substitutes.items():
        substitute.__class__, substitute.id = type(original), original.id
        copies[id(original)] = set_name(substitute, name_of(original))
    modules = list({id(item): item for _, item, _ in walk(module) if isinstance(item, ModuleBase)}.values())
    copies.update({id(each): object.__new__(type(each)) for each in modules})
    translate = Rebinding(copies, is_for_one_call=True)
    for each in modules:
        vars(copies[id(each)]).update({name: translate(value) for name, value in vars(each).items()})
    return copies[id(module)]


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
    return with_substitutes(module, substitutes)(*args, **kwargs)
