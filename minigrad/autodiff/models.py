"""Finding the layers and tensors in a model: a module, or a tree of modules and tensors."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Protocol, TypeAlias

from minigrad.core import Tensor, Tracked, host_only, trees
from minigrad.core.errors import TapeError
from minigrad.core.slots import node_of
from minigrad.core.trees import join_path
from minigrad.ops.operands import TensorLike


class Parameter(Tensor):
    """A leaf tensor that a module owns and an optimizer trains. It copies `data`."""

    __slots__ = ()

    def __init__(self, data: TensorLike, requires_grad: bool = True) -> None:
        host_only("making a parameter", "Build the layers outside the function.")
        super().__init__(data, requires_grad=requires_grad)


class StackedParameter(Parameter):
    """A parameter of an ensemble. Its first axis counts the members, which optimizers treat apart."""

    __slots__ = ()


def count_members(tensor: Tensor) -> int:
    """The size of the ensemble that `tensor` is a parameter of, or 0."""
    return tensor.shape[0] if type(tensor) is StackedParameter else 0


class ModuleBase(Tracked):
    """What the parts below `nn` know of a module. It is a leaf of any tree, with a tree of its own inside."""

    _buffers: Mapping[str, bool] = {}  # name -> whether it is saved; replaced, never edited

    def named_parameters(self, *, remove_duplicate: bool = True) -> Iterator[tuple[str, Parameter]]:
        raise NotImplementedError


trees.set_rule(ModuleBase, None)
_SETTINGS, _MEMBERS = {int, float, bool, str, type(None)}, (ModuleBase, Parameter)


def buffer_names(module: ModuleBase) -> Iterable[str]:
    return module._buffers.keys()


def members(module: ModuleBase) -> list[tuple[str, Any]]:
    """The modules and parameters directly inside `module`, by path."""
    found: list[tuple[str, Any]] = []
    for name, value in module.__dict__.items():
        if type(value) not in _SETTINGS:
            found += [(name, value)] if isinstance(value, _MEMBERS) else _search(name, value, ())
    return found


def _search(path: str, tree: Any, above: tuple[int, ...]) -> Iterator[tuple[str, Any]]:
    if isinstance(tree, _MEMBERS):
        yield path, tree
    # Looking at the types first keeps a long vocabulary cheap.
    elif id(tree) not in above and (level := trees.split(tree)) and not _SETTINGS.issuperset(map(type, level[1])):
        for key, child in zip(level[0].keys, level[1]):
            yield from _search(f"{path}.{key}", child, (*above, id(tree)))


def walk(module: ModuleBase) -> list[tuple[str, Any, bool]]:
    """`(path, item, is_saved)` for `module` and each module and tensor below it, once for each path to it."""
    found = [("", module, False)]
    _collect(module, "", (), found)
    return found


def _collect(module: ModuleBase, prefix: str, above: tuple[ModuleBase, ...], found: list[Any]) -> None:
    children = []
    for name, member in members(module):
        if isinstance(member, ModuleBase):
            children.append((prefix + name, member))
        else:
            found.append((prefix + name, member, True))
    for name, persistent in module._buffers.items():
        if (buffer := module.__dict__.get(name)) is not None:
            found.append((prefix + name, buffer, persistent))
    above = (*above, module)
    for path, child in children:
        if child not in above:  # a layer may keep a reference to its parent
            found.append((path, child, False))
            _collect(child, path + ".", above, found)


def tensors_of(module: ModuleBase, saved_only: bool) -> dict[str, Tensor]:
    """The parameters and buffers, themselves and not copies, under every path."""
    return {path: x for path, x, is_saved in walk(module) if isinstance(x, Tensor) and (is_saved or not saved_only)}


class HasParameters(Protocol):
    def named_parameters(self, *, remove_duplicate: bool = True) -> Iterator[tuple[str, Tensor]]: ...


Model: TypeAlias = "HasParameters | Tensor | Iterable[Any]"


def named_parameters(model: Model) -> list[tuple[str, Tensor]]:
    """Each leaf tensor in `model` with its path. A tied one is listed once."""
    found: dict[int, tuple[str, Tensor]] = {}
    is_module = hasattr(model, "named_parameters")  # the usual case, which every step walks
    for path, tensor in model.named_parameters() if is_module else _tensors_in(model, lambda m: m.named_parameters()):  # type: ignore[union-attr]
        if (node := node_of(tensor)) is not None:
            raise TapeError(
                f"Parameter '{path}' is not a leaf: it is the result of {node.primitive.name}, so no "
                "optimizer can update it.",
                "Scale first and wrap last, as in nn.Parameter(mg.ones(3) * 0.1).",
            )
        first_path, first = found.setdefault(tensor.id, (path, tensor))
        if first is not tensor:
            raise TapeError(f"'{first_path}' and '{path}' are forks with one id.", "Step one, and use copy_from.")
    return list(found.values())


def paths_by_id(model: Model) -> dict[int, list[str]]:
    """Every path that leads to each parameter. A tied one has several."""
    paths: dict[int, list[str]] = {}
    for path, tensor in _tensors_in(model, lambda module: module.named_parameters(remove_duplicate=False)):
        paths.setdefault(tensor.id, []).append(path)
    return paths


def saved_tensors(model: Model) -> dict[str, Tensor]:
    """The parameters and buffers that belong in a file, themselves and not copies, under every path."""
    return dict(_tensors_in(model, lambda module: tensors_of(module, saved_only=True).items()))


def paired_leaves(model: Any, grads: Any) -> list[tuple[int, Tensor]]:
    """`(parameter id, gradient)` from gradients that are nested as `model` is."""
    pairs: list[tuple[int, Tensor]] = []
    expected = "Expected the gradients that loss.backward() returns, or those that mg.grad returns for these parameters"

    def pair(path: str, leaf: Any, grad: Any) -> None:
        if hasattr(leaf, "named_parameters") and isinstance(grad, Mapping):
            pairs.extend(grad.items())
        elif isinstance(leaf, Tensor) and isinstance(grad, Tensor):
            pairs.append((leaf.id, grad))
        else:
            where = f" at '{path}'" if path else ""
            raise TypeError(f"{expected}, but got a {type(grad).__name__} for a {type(leaf).__name__}{where}.")

    try:
        trees.map_with_paths(pair, _as_tree(model), grads)
    except ValueError as error:
        raise TypeError(f"{expected}. {error}") from None
    return pairs


def _as_tree(value: Any) -> Any:
    """A generator, a set or another kind of mapping may hold parameters too."""
    is_other = isinstance(value, Iterable) and not isinstance(value, (str, bytes)) and not trees.rule_for(type(value))
    if not is_other or hasattr(value, "named_parameters") or hasattr(value, "__array__"):
        return value
    return dict(value) if isinstance(value, Mapping) else list(value)


def _tensors_in(
    model: Any, look_into: Callable[[Any], Iterable[tuple[str, Tensor]]], path: str = ""
) -> Iterator[tuple[str, Tensor]]:
    if isinstance(model, Tensor):
        yield path or "0", model
    elif hasattr(model, "named_parameters"):
        yield from ((join_path(path, name), tensor) for name, tensor in look_into(model))
    elif level := trees.split(_as_tree(model)):
        for key, child in zip(level[0].keys, level[1]):
            yield from _tensors_in(child, look_into, join_path(path, key))
    else:
        where = f" at '{path}'" if path else ""
        raise TypeError(f"Expected a module, or a list or dict of tensors, but got {type(model).__name__}{where}.")
