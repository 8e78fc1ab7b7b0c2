"""Finds the layers and the parameters in a model.

A *model* is whatever an optimizer accepts: a module, a tensor, or a tree (nested lists, dicts and so on) of modules
and tensors. Each thing in a model has a dotted *path*, such as "layers.0.weight". A *tied* parameter is one tensor
that is stored under several paths. A *buffer* is a module's tensor that is not trained, such as a running mean.

`Parameter` and the base class of `nn.Module` are defined here rather than in `nn`, because gradient maps, transforms
and other code that `nn` imports must be able to recognise them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Protocol, TypeAlias

from minigrad.core import Tensor, Tracked, refuse_while_tracing, trees
from minigrad.core.errors import TapeError
from minigrad.core.slots import node_of
from minigrad.core.trees import Tree, join_path
from minigrad.ops.operands import TensorLike


class Parameter(Tensor):
    """A tensor that belongs to a module, and that an optimizer trains.

    Store it in an attribute of an `nn.Module`, directly or inside a list or a dict, and the module finds it by itself.

    Args:
        data: The initial values. They are copied.
        requires_grad: Whether the parameter gets gradients. `False` freezes it.

    Examples:
        >>> nn.Parameter([1.0, 2.0])
        tensor([1., 2.], requires_grad=True)
    """

    __slots__ = ()

    def __init__(self, data: TensorLike, requires_grad: bool = True) -> None:
        refuse_while_tracing("making a parameter", "Build the layers outside the function.")
        super().__init__(data, requires_grad=requires_grad)


class StackedParameter(Parameter):
    """One parameter of all the models in an ensemble, stacked along a new first axis.

    Optimizers treat each row as the parameter of a separate model.
    """

    __slots__ = ()


def count_members(tensor: Tensor) -> int:
    """Return the number of models in the ensemble that `tensor` is a parameter of, or 0 for any other tensor."""
    return tensor.shape[0] if type(tensor) is StackedParameter else 0


class ModuleBase(Tracked):
    """The base class of `nn.Module`, with as much of it as the packages that `nn` imports need to know.

    As a `Tracked` object, a module counts each assignment to an attribute as a change (see `core/change_tracking.py`).
    """

    # The name of each buffer, and whether that buffer is saved. This default is shared by all modules, so a module
    # replaces the dict and never edits it.
    _buffers: Mapping[str, bool] = {}

    def named_parameters(self, *, remove_duplicate: bool = True) -> Iterator[tuple[str, Parameter]]:
        raise NotImplementedError


# A module is a leaf of any tree that holds it, even if its class is also a dataclass or a container.
trees.set_handler(ModuleBase, None)

_MEMBER_TYPES = (ModuleBase, Parameter)
_PLAIN_TYPES = {int, float, bool, str, type(None)}  # values of these types cannot hold a member, so they are skipped


def buffer_names(module: ModuleBase) -> Iterable[str]:
    return module._buffers.keys()


def members(module: ModuleBase) -> list[tuple[str, ModuleBase | Parameter]]:
    """Return `(path, item)` for each module and parameter in the attributes of `module`, but not in its submodules."""
    found: list[tuple[str, ModuleBase | Parameter]] = []
    for name, value in module.__dict__.items():
        if type(value) in _PLAIN_TYPES:
            continue
        if isinstance(value, _MEMBER_TYPES):
            found.append((name, value))
        else:
            found += _members_in(name, value, ())
    return found


def _members_in(path: str, tree: Tree, ancestors: tuple[int, ...]) -> Iterator[tuple[str, ModuleBase | Parameter]]:
    """Yield the modules and parameters inside nested containers, with their paths.

    `ancestors` holds the ids of the enclosing containers, so that the search ends even if a container holds itself.
    """
    if isinstance(tree, _MEMBER_TYPES):
        yield path, tree
        return
    level = None if id(tree) in ancestors else trees.split(tree)
    if level is None:
        return
    shell, children = level  # the shell describes the outermost container: its type and its keys
    # Checking all the types at once is much faster than recursing, for a long list such as a vocabulary.
    if not _PLAIN_TYPES.issuperset(map(type, children)):
        for key, child in zip(shell.keys, children):
            yield from _members_in(f"{path}.{key}", child, (*ancestors, id(tree)))


def walk(module: ModuleBase) -> list[tuple[str, Any, bool]]:
    """Return `(path, item, is_saved)` for `module` and for every submodule, parameter and buffer below it.

    An item with several paths is listed once for each. `is_saved` is true for a tensor that belongs in a weights file.
    """
    found = [("", module, False)]
    _collect(module, "", (), found)
    return found


def _collect(module: ModuleBase, prefix: str, ancestors: tuple[ModuleBase, ...], found: list[Any]) -> None:
    """Append the entries of `walk` for everything below `module` to `found`: first its tensors, then its submodules."""
    children = []
    for name, member in members(module):
        if isinstance(member, ModuleBase):
            children.append((prefix + name, member))
        else:
            found.append((prefix + name, member, True))
    for name, is_saved in module._buffers.items():
        buffer = module.__dict__.get(name)
        if buffer is not None:
            found.append((prefix + name, buffer, is_saved))
    ancestors = (*ancestors, module)
    for path, child in children:
        if child not in ancestors:  # a layer may keep a reference to its parent
            found.append((path, child, False))
            _collect(child, path + ".", ancestors, found)


def tensors_of(module: ModuleBase, saved_only: bool) -> dict[str, Tensor]:
    """Return the module's own parameters and buffers, not copies, by path. A tied tensor is under each of its paths."""
    return {path: x for path, x, is_saved in walk(module) if isinstance(x, Tensor) and (is_saved or not saved_only)}


class HasParameters(Protocol):
    """Any object that lists its parameters as a module does."""

    def named_parameters(self, *, remove_duplicate: bool = True) -> Iterator[tuple[str, Tensor]]: ...


Model: TypeAlias = "HasParameters | Tensor | Iterable[Any]"


def named_parameters(model: Model) -> list[tuple[str, Tensor]]:
    """Return `(path, tensor)` for each parameter of `model`. A tied parameter is listed once, under its first path.

    Raise an error for a tensor that an optimizer could not update.
    """
    found: dict[int, tuple[str, Tensor]] = {}
    # A single module is the usual case, and this function runs in every training step, so that case takes a shortcut.
    is_module = hasattr(model, "named_parameters")
    named = model.named_parameters() if is_module else _tensors_in(model, lambda module: module.named_parameters())  # type: ignore[union-attr]
    for path, tensor in named:
        node = node_of(tensor)
        if node is not None:
            raise TapeError(
                f"Parameter '{path}' is not a leaf: it is the result of {node.primitive.name}, so no "
                "optimizer can update it.",
                "Scale first and wrap last, as in nn.Parameter(mg.ones(3) * 0.1).",
            )
        first_path, first = found.setdefault(tensor.id, (path, tensor))
        if first is not tensor:  # `Module.fork` makes copies of parameters that keep the ids of the originals
            raise TapeError(f"'{first_path}' and '{path}' are forks with one id.", "Step one, and use copy_from.")
    return list(found.values())


def paths_by_id(model: Model) -> dict[int, list[str]]:
    """Return all the paths of each parameter, by its id. Only a tied parameter has more than one."""
    paths: dict[int, list[str]] = {}
    for path, tensor in _tensors_in(model, lambda module: module.named_parameters(remove_duplicate=False)):
        paths.setdefault(tensor.id, []).append(path)
    return paths


def saved_tensors(model: Model) -> dict[str, Tensor]:
    """Return the parameters and buffers that belong in a weights file, not copies, under each of their paths."""
    return dict(_tensors_in(model, lambda module: tensors_of(module, saved_only=True).items()))


def paired_leaves(model: Model, grads: Tree) -> list[tuple[int, Tensor]]:
    """Return `(parameter id, gradient)` pairs, from gradients nested like `model`, as `mg.grad` returns them."""
    pairs: list[tuple[int, Tensor]] = []
    expected = "Expected the gradients that loss.backward() returns, or those that mg.grad returns for these parameters"

    def pair(path: str, leaf: object, grad: object) -> None:
        if hasattr(leaf, "named_parameters") and isinstance(grad, Mapping):  # a module's gradient is a map by id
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


def _as_tree(value: Any) -> Tree:
    """Turn a generator, a set or a custom mapping into a list or a dict, since those may hold parameters too."""
    is_other_iterable = (
        isinstance(value, Iterable) and not isinstance(value, (str, bytes)) and not trees.handler_for(type(value))
    )
    if not is_other_iterable or hasattr(value, "named_parameters") or hasattr(value, "__array__"):
        return value
    return dict(value) if isinstance(value, Mapping) else list(value)


def _tensors_in(
    model: Model, tensors_of_module: Callable[[Any], Iterable[tuple[str, Tensor]]], path: str = ""
) -> Iterator[tuple[str, Tensor]]:
    """Yield `(path, tensor)` for each tensor in a model. For a module, `tensors_of_module` chooses the tensors."""
    if isinstance(model, Tensor):
        yield path or "0", model
    elif hasattr(model, "named_parameters"):
        yield from ((join_path(path, name), tensor) for name, tensor in tensors_of_module(model))
    elif level := trees.split(_as_tree(model)):
        shell, children = level
        for key, child in zip(shell.keys, children):
            yield from _tensors_in(child, tensors_of_module, join_path(path, key))
    else:
        where = f" at '{path}'" if path else ""
        raise TypeError(f"Expected a module, or a list or dict of tensors, but got {type(model).__name__}{where}.")
