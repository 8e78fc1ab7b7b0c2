"""Looking at a model at work: running it plain, watching its ops, and putting back what it changed."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np

from minigrad.core import trees
from minigrad.core.modes import Observer, Tracked, mode, using
from minigrad.core.primitive import Node, Primitive
from minigrad.core.tensors import Tensor, wrap
from minigrad.nn.module import Module
from minigrad.ops import writes


class Watcher:
    """An observer that passes everything on to the one before it, so that blocks nest."""

    def __init__(self) -> None:
        self._outer = mode.observer

    def after_op(self, primitive: Primitive, inputs: Sequence[Tensor], out: Tensor) -> None:
        if self._outer is not None:
            self._outer.after_op(primitive, inputs, out)

    def pull_back(self, node: Node, grad: Tensor, derivative: Callable[[], Sequence[Any]]) -> Sequence[Any]:
        return derivative() if self._outer is None else self._outer.pull_back(node, grad, derivative)


def plainly(observer: Observer | None) -> AbstractContextManager[None]:
    """A block that `observer` watches. As inside a transform, jitted functions run op by op."""
    return using(observer=observer, transforms=mode.transforms + 1)


@contextmanager
def unchanged(model: Module) -> Iterator[None]:
    """Afterwards, undo every write to a tensor (the random state too) and every change to the model's attributes."""
    attributes = [(module, dict(vars(module))) for module in model.modules()]
    containers = [(x, x.copy()) for _, saved in attributes for x in saved.values() if type(x) in (list, dict)]
    dates = [(tensor, tensor._written_at) for tensor in (*model.parameters(), *model.buffers())]
    log: list[tuple[Tensor, Any]] = []
    try:
        with using(undo_log=log):
            yield
    finally:
        for tensor, old in reversed(log):
            writes.write(tensor, wrap(old, tensor.device))
        for tensor, date in dates:  # or an earlier tape would take them for changed
            tensor._written_at = date
        for module, saved in attributes:
            vars(module).clear()
            vars(module).update(saved)
        for container, contents in containers:  # such as a cache of keys and values
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(contents)
        Tracked._changes += 1


def require_module(caller: str, model: object) -> None:
    if not isinstance(model, Module):
        cure = f"Make one with {model.__name__}(...)." if isinstance(model, type) else "Pass the model first."
        raise TypeError(f"{caller} needs an nn.Module, but got a {type(model).__name__}. {cure}")


def tensors_in(tree: object) -> list[Tensor]:
    return [leaf for leaf in trees.leaves(tree, is_leaf=trees.is_settings) if isinstance(leaf, Tensor)]


def values_of(tensor: Tensor) -> np.ndarray:
    """The values on the host. Inside `vmap`, those of all the examples."""
    return unmapped(tensor).numpy()


def unmapped(tensor: Tensor) -> Tensor:
    batches: Any = mode.batches
    for batch in reversed(batches):
        if batch.maps(tensor):
            tensor = batch.stacked(tensor)
    return tensor


def norm_of(values: np.ndarray) -> float:
    with np.errstate(all="ignore"):
        return float(np.sqrt(np.square(values, dtype=float).sum()))


def rms_of(values: np.ndarray) -> float:
    return norm_of(values) / max(values.size, 1) ** 0.5
