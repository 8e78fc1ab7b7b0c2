"""`step.for_each(loader)`: calls a jitted step on every batch of a data loader, where possible in a loop in C.

For a small model, the Python between two steps can take longer than a step. So where the loader can hand over many
batches at once, stacked into one array, C runs the compiled step on each row of that stack. Otherwise this file falls
back on an ordinary Python loop. Either way the results of all the steps are stacked along a new first axis.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, Protocol

import numpy as np

from minigrad.capture.argument_expressions import SlotValues
from minigrad.capture.cached_trace import CachedTrace
from minigrad.capture.results import NUMERIC_RESULTS
from minigrad.core import Tensor, trees, wrap
from minigrad.core.errors import ShapeError
from minigrad.core.slots import array_of, set_result
from minigrad.ops.creation import zeros
from minigrad.ops.joining import concatenate
from minigrad.ops.operands import as_tensor

# Given one batch, this returns a trace that C can repeat for many such batches, and the input values with which
# to replay it (see `CachedTrace.values_for`). It returns None if there is no such trace.
TraceFinder = Callable[[list[Tensor]], tuple[CachedTrace, SlotValues] | None]


class BatchSource(Protocol):
    """Hands out a loader's batches in stacks.

    A loader offers this through `__batch_stacks__`, which is minigrad's own counterpart of `__iter__`. That method's
    iterator keeps yielding a `BatchSource` until the pass over the data has no batches left.
    """

    @property
    def owners(self) -> set[Tensor]:
        """The tensors whose memory holds the loader's data."""

    def read(self, most: int | None) -> tuple[Tensor, ...]:
        """Return up to `most` of the next batches, all of one size, stacked, without advancing the loader.

        With None, the stack has as many batches as suit the processor's cache.
        """

    def serve(self, count: int) -> None:
        """Advance the loader past `count` batches."""


def for_each(
    step: Callable[..., object],
    find_trace: TraceFinder | None,
    count_calls: Callable[[int], None],
    loader: Iterable[object],
) -> Any:
    """Return the stacked results of `step(*batch)` for each batch of `loader`.

    Args:
        find_trace: Finds a trace for the loop in C. If it is None, every batch goes through `step`.
        count_calls: Is told how many calls C has made by itself, which `step` has not counted.
    """
    sources = None if find_trace is None else _batch_sources(loader)
    if find_trace is None or sources is None:
        stacks = [_as_stack_of_one(step(*_checked(batch))) for batch in loader]
    else:
        stacks = [_run_next_batches(step, find_trace, count_calls, source) for source in sources]
    return trees.map(_join_stacks, *stacks) if stacks else zeros(0)


def _batch_sources(loader: Iterable[object]) -> Iterable[BatchSource] | None:
    """Return the result of the loader's `__batch_stacks__`, or None if the loader cannot hand out stacks of batches."""
    # `__batch_stacks__` must come from the class that defines `__iter__`. A subclass that overrides only `__iter__`
    # changes what is yielded, and the inherited `__batch_stacks__` would bypass that change.
    for kind in type(loader).__mro__:
        methods = vars(kind)
        if "__iter__" in methods:
            return methods["__batch_stacks__"](loader) if "__batch_stacks__" in methods else None
    return None


def _checked(batch: object) -> tuple[object, ...] | list[object]:
    if not isinstance(batch, (tuple, list)):
        raise TypeError(
            f"for_each calls step(*batch), so a batch is a tuple, not a {type(batch).__name__}. Yield (x,)."
        )
    return batch


def _run_next_batches(
    step: Callable[..., object], find_trace: TraceFinder, count_calls: Callable[[int], None], source: BatchSource
) -> Any:
    """Run the step on the next batch, and on as many more as C can take by itself. Return their stacked results."""
    # `set_result` marks each tensor as the user's data, and not the result of an op.
    batch = [set_result(wrap(array_of(stack)[0], stack.device), False) for stack in source.read(1)]
    found = find_trace(batch) if all(x.device.kind == "cpu" for x in batch) else None
    cached_trace, values = found or (None, [])
    if cached_trace is None or not source.owners.isdisjoint(cached_trace.written_owners(values)):
        # The step's Python, or its compiled code, may change the data. So no batch is read ahead of its own step.
        source.serve(1)
        return _as_stack_of_one(step(*batch))
    finished = np.zeros(1, np.int64)  # C counts the calls here, so that the count is known after an error too
    failed = 0  # a batch whose step fails has been handed out too, as in a Python loop
    try:
        return cached_trace.replay_many(values, list(map(array_of, source.read(None))), finished)
    except Exception:
        failed = 1
        raise
    finally:
        count_calls(int(finished[0]))
        source.serve(int(finished[0]) + failed)


def _as_stack_of_one(result: object) -> object:
    """Return one step's result with a new first axis on each tensor, array and number."""
    return trees.map(
        lambda leaf: as_tensor(leaf)[None].copy() if isinstance(leaf, (Tensor, *NUMERIC_RESULTS)) else leaf, result
    )


def _join_stacks(*stacks: Any) -> Any:
    """Concatenate the stacks for one leaf of the result. A leaf that is not a tensor must be equal in every step."""
    first = stacks[0]
    if not isinstance(first, Tensor):  # such as the model, which an optimizer's step returns
        if any(stack is not first and stack != first for stack in stacks):
            raise TypeError(f"for_each took every step, but cannot stack results that are a {type(first).__name__}.")
        return first
    shapes = list(dict.fromkeys(stack.shape[1:] for stack in stacks))
    if len(shapes) > 1:
        raise ShapeError(
            f"for_each took every step, but cannot stack results of the shapes {shapes[0]} and {shapes[1]}.",
            "Return a sum or a mean over the batch, or give the loader drop_last=True.",
        )
    return concatenate(stacks) if len(stacks) > 1 else first
