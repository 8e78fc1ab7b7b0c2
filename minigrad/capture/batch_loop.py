"""`step.for_each(loader)`: the compiled step, called batch after batch from C."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, Protocol

import numpy as np

from minigrad.capture.cached_trace import CachedTrace
from minigrad.capture.results import NUMBERS
from minigrad.core import Tensor, trees, wrap
from minigrad.core.errors import ShapeError
from minigrad.core.slots import array_of, set_result
from minigrad.ops.creation import zeros
from minigrad.ops.joining import concatenate
from minigrad.ops.operands import as_tensor

# For a batch: a trace that can take a whole run of such steps, and its values.
Finder = Callable[[list[Tensor]], tuple[CachedTrace, list[Any]] | None]


class BatchSource(Protocol):
    """What a loader's `__runs__` yields, for as long as its pass has batches left."""

    @property
    def owners(self) -> set[Tensor]:
        """The tensors that hold its data."""

    def read(self, most: int | None) -> tuple[Tensor, ...]:
        """A stack of the next batches, all of one size. With `None`, as many as suit the cache."""

    def serve(self, count: int) -> None:
        """Tell the loader that so many of them have been handed out."""


def for_each(step: Callable[..., Any], find: Finder | None, count: Callable[[int], None], loader: Iterable[Any]) -> Any:
    """`count` is told of the calls that C makes by itself."""
    # A subclass that changes what is yielded has no runs to offer.
    iterates: Any = next((vars(kind) for kind in type(loader).__mro__ if "__iter__" in vars(kind)), {})
    if find is None or "__runs__" not in iterates or (runs := iterates["__runs__"](loader)) is None:
        parts = [_as_run(step(*_checked(batch))) for batch in loader]
    else:
        parts = [_take(step, find, count, run) for run in runs]
    return trees.map(_joined, *parts) if parts else zeros(0)


def _checked(batch: Any) -> Any:
    if not isinstance(batch, (tuple, list)):
        raise TypeError(
            f"for_each calls step(*batch), so a batch is a tuple, not a {type(batch).__name__}. Yield (x,)."
        )
    return batch


def _take(step: Callable[..., Any], find: Finder, count: Callable[[int], None], run: BatchSource) -> Any:
    """The results for the loader's next batch, and for as many after it as C can take by itself."""
    first = run.read(1)
    batch = [set_result(wrap(array_of(x)[0], x.device), False) for x in first]
    found = find(batch) if all(x.device.kind == "cpu" for x in batch) else None
    if found is None or not run.owners.isdisjoint(found[0].written_owners(found[1])):
        # Python, or the step itself, may change the data. So no batch is read before the one ahead of it has run.
        run.serve(1)
        return _as_run(step(*batch))
    cached_trace, values = found
    done, has_failed = np.zeros(1, np.int64), False
    try:
        return cached_trace.replay_many(values, list(map(array_of, run.read(None))), done)
    except Exception:
        has_failed = True
        raise
    finally:
        count(int(done[0]))
        run.serve(int(done[0]) + has_failed)


def _as_run(result: Any) -> Any:
    return trees.map(
        lambda leaf: as_tensor(leaf)[None].copy() if isinstance(leaf, (Tensor, *NUMBERS)) else leaf, result
    )


def _joined(*parts: Any) -> Any:
    if not isinstance(parts[0], Tensor):  # such as the model, which an optimizer's step returns
        if any(part is not parts[0] and part != parts[0] for part in parts):
            raise TypeError(f"for_each took every step, but cannot stack results that are a {type(parts[0]).__name__}.")
        return parts[0]
    if len(shapes := list(dict.fromkeys(part.shape[1:] for part in parts))) > 1:
        raise ShapeError(
            f"for_each took every step, but cannot stack results of the shapes {shapes[0]} and {shapes[1]}.",
            "Return a sum or a mean over the batch, or give the loader drop_last=True.",
        )
    return concatenate(parts) if len(parts) > 1 else parts[0]
