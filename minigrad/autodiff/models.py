"""Finding the parameters of whatever an optimizer is given: a module, or lists and dicts of tensors."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

from minigrad.core import tensors
from minigrad.core.errors import TapeError

if TYPE_CHECKING:
    from minigrad.core.tensors import Tensor


class HasParameters(Protocol):
    def named_parameters(self, *, remove_duplicate: bool = True) -> Iterator[tuple[str, Tensor]]: ...


Model: TypeAlias = "HasParameters | Tensor | Iterable[Any]"


def join_path(prefix: str, name: object) -> str:
    return f"{prefix}.{name}" if prefix else str(name)


def named_parameters(model: Model) -> list[tuple[str, Tensor]]:
    """Each leaf tensor in `model` with its path. A tied one is listed once."""
    found: dict[int, tuple[str, Tensor]] = {}
    is_module = hasattr(model, "named_parameters")  # the usual case, which every step walks
    for path, tensor in model.named_parameters() if is_module else _walk(model, "", lambda m: m.named_parameters()):  # type: ignore[union-attr]
        if tensor._node is not None:
            raise TapeError(
                f"Parameter '{path}' is not a leaf: it is the result of {tensor._node.primitive.name}, so no "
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
    for path, tensor in _walk(model, "", lambda module: module.named_parameters(remove_duplicate=False)):
        paths.setdefault(tensor.id, []).append(path)
    return paths


def saved_tensors(model: Model) -> dict[str, Tensor]:
    """The parameters and buffers that belong in a file, themselves and not copies, under every path."""
    return dict(_walk(model, "", lambda module: module._tensors(saved_only=True).items()))


def paired_leaves(model: Any, grads: Any, path: str = "") -> Iterator[tuple[int, Tensor]]:
    """`(parameter id, gradient)` from gradients that are nested as `model` is."""
    if hasattr(model, "named_parameters") and isinstance(grads, Mapping):
        yield from grads.items()
    elif isinstance(model, tensors.Tensor) and isinstance(grads, tensors.Tensor):
        yield model.id, grads
    elif isinstance(model, Mapping) and isinstance(grads, Mapping) and model.keys() == grads.keys():
        for key in model:
            yield from paired_leaves(model[key], grads[key], join_path(path, key))
    elif isinstance(model, (list, tuple)) and isinstance(grads, (list, tuple)) and len(model) == len(grads):
        for position, pair in enumerate(zip(model, grads)):
            yield from paired_leaves(*pair, join_path(path, position))
    else:
        raise TypeError(
            f"Expected the gradients that loss.backward() returns, or those that mg.grad returns for these parameters, "
            f"but got a {type(grads).__name__} for a {type(model).__name__}" + (f" at '{path}'." if path else ".")
        )


def _walk(
    value: Any, path: str, look_into: Callable[[Any], Iterable[tuple[str, Tensor]]]
) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, tensors.Tensor):
        yield path or "0", value
    elif hasattr(value, "named_parameters"):
        for name, tensor in look_into(value):
            yield join_path(path, name), tensor
    elif isinstance(value, Iterable) and not isinstance(value, (str, bytes)) and not hasattr(value, "__array__"):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _walk(item, join_path(path, key), look_into)
    else:
        where = f" at '{path}'" if path else ""
        raise TypeError(f"Expected a module, or a list or dict of tensors, but got {type(value).__name__}{where}.")
