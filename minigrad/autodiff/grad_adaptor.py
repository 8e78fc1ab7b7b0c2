"""How an optimizer reads each parameter's gradient by id, whether one device computed the gradients or several did."""

from __future__ import annotations

from typing import TypeAlias

from minigrad.autodiff.conditional_gradients import Entry, assume_present, resolved
from minigrad.autodiff.gradient_maps import Gradients, Key, MultiGradientsParams, entries_of, id_of
from minigrad.core import Device, Tensor

__all__ = ["GradAdaptor"]

AnyGradients: TypeAlias = "Gradients | MultiGradientsParams | GradAdaptor"


class GradAdaptor:
    """Hands out each gradient of a `Gradients` or a `MultiGradientsParams` once. Optimizers read gradients this way.

    The adaptor only remembers which ids it has handed out, so `grads` itself does not change.

    Examples:
        >>> w = mg.ones(1, requires_grad=True)
        >>> grads = mg.GradAdaptor((2 * w).sum().backward())
        >>> grads.remove(w), grads.remove(w)
        ((tensor([2.]), Device('cpu:0')), None)
    """

    def __init__(self, grads: AnyGradients) -> None:
        source = grads._source if isinstance(grads, GradAdaptor) else grads
        if not isinstance(source, (Gradients, MultiGradientsParams)):
            raise TypeError(
                "Expected the gradients that loss.backward() returns, a GradientsParams or a "
                f"MultiGradientsParams, but got {type(grads).__name__}."
            )
        self._source: Gradients | MultiGradientsParams = source
        self._taken: set[int] = set(grads._taken) if isinstance(grads, GradAdaptor) else set()

    def ids(self) -> list[int]:
        """Return the ids whose gradients have not been removed yet."""
        source = self._source
        maps = [source] if isinstance(source, Gradients) else [grads for grads, _ in source.shards]
        unique_ids = dict.fromkeys(key for grads in maps for key in grads)
        return [key for key in unique_ids if key not in self._taken]

    def remove(self, id: Key) -> tuple[Tensor, Device] | None:
        """Return `(gradient, device)` for a tensor or its id, or `None` if it has no gradient or was removed before."""
        entry = take_entry(self, id if type(id) is int else id_of(id))
        if entry is None:
            return None
        grad = assume_present(entry)  # the entry's values, without the flag that `take_entry` describes
        return grad, grad.device


def take_entry(grads: GradAdaptor, key: int) -> Entry | None:
    """Remove and return an `Entry`: a gradient, with a flag if it exists in only one branch of a compiled `cond`."""
    if key in grads._taken:
        return None
    source = grads._source
    if isinstance(source, Gradients):
        entry = resolved(source._grads.get(key))  # drops the flag once it is known: see `conditional_gradients.py`
    else:
        entry = source._combine(key)  # moves the gradients of all the devices to one device, and adds them up
    grads._taken.add(key)
    return entry


def take_all(grads: GradAdaptor) -> dict[int, Entry]:
    """Return the entries of all the ids that have not been removed yet, and leave them in the adaptor."""
    return {key: entry for key, entry in entries_of(grads._source._as_one()).items() if key not in grads._taken}
