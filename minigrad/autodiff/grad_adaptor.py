"""How an optimizer reads gradients by id, whether one device has made them or several."""

from __future__ import annotations

from typing import Any, TypeAlias

from minigrad.autodiff.conditional_gradients import Entry, assume_present, resolved
from minigrad.autodiff.gradient_maps import Gradients, Key, MultiGradientsParams, entries_of, id_of
from minigrad.core import Device, Tensor

__all__ = ["GradAdaptor"]

AnyGradients: TypeAlias = "Gradients | MultiGradientsParams | GradAdaptor"


class GradAdaptor:
    """One way to read any gradient map, and the only way that optimizers do. The map stays whole.

    >>> w = mg.ones(1, requires_grad=True)
    >>> grads = GradAdaptor((2 * w).sum().backward())
    >>> grads.remove(w), grads.remove(w)
    ((tensor([2.]), Device('cpu:0')), None)
    """

    def __init__(self, grads: AnyGradients) -> None:
        source: Any = grads._source if isinstance(grads, GradAdaptor) else grads
        if not isinstance(source, (Gradients, MultiGradientsParams)):
            raise TypeError(
                "Expected the gradients that loss.backward() returns, a GradientsParams or a "
                f"MultiGradientsParams, but got {type(grads).__name__}."
            )
        self._source: Gradients | MultiGradientsParams = source
        self._taken: set[int] = set(grads._taken) if isinstance(grads, GradAdaptor) else set()

    def ids(self) -> list[int]:
        """The ids whose gradients have not been removed yet."""
        source = self._source
        maps = [source] if isinstance(source, Gradients) else [grads for grads, _ in source.shards]
        return [key for key in dict.fromkeys(key for grads in maps for key in grads) if key not in self._taken]

    def remove(self, id: Key) -> tuple[Tensor, Device] | None:
        """The gradient for `id` and its device the first time, and `None` after that."""
        entry = take_entry(self, id if type(id) is int else id_of(id))
        if entry is None:
            return None
        grad = assume_present(entry)
        return grad, grad.device


def take_entry(grads: GradAdaptor, key: int) -> Entry | None:
    """`GradAdaptor.remove`, for code that handles a `Conditional`: a gradient that a compiled branch may leave out."""
    if key in grads._taken:
        return None
    source = grads._source
    if isinstance(source, Gradients):
        entry = resolved(source._grads.get(key))
    else:
        entry = source._combine(key)  # the devices' gradients, moved to one device and added up
    grads._taken.add(key)
    return entry


def take_all(grads: GradAdaptor) -> dict[int, Entry]:
    """The entries of all the ids that have not been removed yet."""
    return {key: entry for key, entry in entries_of(grads._source._as_one()).items() if key not in grads._taken}
