"""Looking at a model at work: running it plain, watching its ops, and putting back what it changed."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from minigrad.autodiff.multiple_outputs import Bundle
from minigrad.core import Interpreter, Tensor, trees, wrap
from minigrad.core.slots import array_of, unmapped
from minigrad.nn.module import Module
from minigrad.ops.undo import Undo


class Observer(Interpreter):
    """Sees every op and every derivative, and changes none. Under one, jitted functions run op by op."""

    observes_derivatives = True

    def looks_inside(self, inputs: tuple[Tensor, ...]) -> bool:
        return True


@contextmanager
def unchanged(model: Module) -> Iterator[None]:
    """Afterwards, undo every write to a tensor (the random state too) and every change to the model's attributes."""
    with Undo() as undo:
        for module in model.modules():
            undo.changing(module)
        yield


def require_module(caller: str, model: object) -> None:
    if not isinstance(model, Module):
        cure = f"Make one with {model.__name__}(...)." if isinstance(model, type) else "Pass the model first."
        raise TypeError(f"{caller} needs an nn.Module, but got a {type(model).__name__}. {cure}")


def tensors_in(tree: object) -> list[Tensor]:
    return [leaf for leaf in trees.leaves(tree, is_leaf=trees.is_settings) if isinstance(leaf, Tensor)]


def values_of(tensor: Tensor) -> np.ndarray:
    """The values on the host. Inside `vmap`, those of all the examples; of an op's several results, all in a row."""
    if isinstance(bundle := array_of(tensor), Bundle):
        parts = (x if isinstance(x, Tensor) else wrap(x, tensor.device) for x in bundle.items.values())
        return np.concatenate([values_of(part).ravel() for part in parts])
    return unmapped(tensor).numpy()


def norm_of(values: np.ndarray) -> float:
    with np.errstate(all="ignore"):
        return float(np.sqrt(np.square(values, dtype=float).sum()))


def rms_of(values: np.ndarray) -> float:
    return norm_of(values) / max(values.size, 1) ** 0.5
