"""Helpers that the tools of this package share, for observing a running model without changing it."""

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
    """The base of the interpreters that see every op and every derivative, and change none.

    An interpreter is an object that takes over each op while it is active, which is inside `with observer:`. There, a
    function that is wrapped in `mg.jit` runs op by op, so the observer sees its ops too.
    """

    observes_derivatives = True

    def looks_inside(self, inputs: tuple[Tensor, ...]) -> bool:
        return True


@contextmanager
def unchanged(model: Module) -> Iterator[None]:
    """When the block ends, undo every write to a tensor or the random state, and restore the model's attributes."""
    with Undo() as undo:
        for module in model.modules():
            undo.note_changing(module)
        yield


def require_module(caller: str, model: object) -> None:
    """Raise a `TypeError` unless `model` is an `nn.Module`. `caller` is the tool's name, for the message."""
    if not isinstance(model, Module):
        cure = f"Make one with {model.__name__}(...)." if isinstance(model, type) else "Pass the model first."
        raise TypeError(f"{caller} needs an nn.Module, but got a {type(model).__name__}. {cure}")


def tensors_in(tree: object) -> list[Tensor]:
    """Return the tensors in a tree of nested lists, tuples, dicts and the like.

    An object of the user's own class that holds no array, such as a config, is not taken apart.
    """
    return [leaf for leaf in trees.leaves(tree, is_leaf=trees.is_settings) if isinstance(leaf, Tensor)]


def values_of(tensor: Tensor) -> np.ndarray:
    """Return a tensor's values as a NumPy array.

    Inside `mg.vmap`, the array holds the values of all the examples. For an op with several results, whose node holds a
    `Bundle` of them, the results are flattened and joined into one vector.
    """
    if isinstance(bundle := array_of(tensor), Bundle):
        parts = (x if isinstance(x, Tensor) else wrap(x, tensor.device) for x in bundle.items.values())
        return np.concatenate([values_of(part).ravel() for part in parts])
    return unmapped(tensor).numpy()


def norm_of(values: np.ndarray) -> float:
    """Return the Euclidean norm of all the elements, computed in float64."""
    with np.errstate(all="ignore"):
        return float(np.sqrt(np.square(values, dtype=float).sum()))


def rms_of(values: np.ndarray) -> float:
    """Return the root mean square of the elements, or 0 for an empty array."""
    return norm_of(values) / max(values.size, 1) ** 0.5
