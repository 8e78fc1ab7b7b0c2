"""Testing that one example of a batch does not affect the results for another.

The test changes one example, or *row*, of the inputs, and looks at which elements of the outputs change. They must all
lie in that row. A softmax or a mean over the wrong axis fails, and so does a reshape that was meant to be a transpose.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from minigrad.core import Tensor, no_grad, trees
from minigrad.nn.containers import Sequential
from minigrad.nn.module import Module
from minigrad.ops.undo import Undo
from minigrad.testing.localising import OpCall, OpLog
from minigrad.testing.results import Mistake
from minigrad.testing.subject import jittered

BatchAxis = int | Sequence[int | None] | Literal["auto"] | None


def batch_axes(module: Module, inputs: Sequence[Any], batch_axis: BatchAxis) -> list[int | None]:
    """Return the batch axis of each input, or None for an input that all the examples share."""
    if batch_axis is None:
        return [None] * len(inputs)
    if isinstance(batch_axis, (list, tuple)):
        if len(batch_axis) != len(inputs):
            raise ValueError(f"batch_axis has {len(batch_axis)} entries, but there are {len(inputs)} inputs.")
        return list(batch_axis)
    if isinstance(batch_axis, int):
        return [batch_axis] * len(inputs)
    if batch_axis != "auto":
        raise ValueError(f"batch_axis is an axis, a tuple with one for each input, or None, but got {batch_axis!r}.")

    # The built-in sequence layers say where their batch is. Any other module is taken to have it first.
    while isinstance(module, Sequential) and len(module):
        module = module[0]
    is_built_in = type(module).__module__.startswith("minigrad.")
    layers = module.modules() if is_built_in else [module]
    batch_first = next((vars(layer)["batch_first"] for layer in layers if "batch_first" in vars(layer)), None)
    first = next((x for x in trees.leaves(inputs) if isinstance(x, Tensor)), None)
    least_ndim = 3 if is_built_in and batch_first is not None else 2
    if first is None or first.ndim < least_ndim:
        return [None] * len(inputs)  # The input is a single example.
    axis = 1 if batch_first is False else 0
    # A sequence layer's masks have fewer axes than its sequences, and are left as they are.
    return [axis if least_ndim == 2 or getattr(x, "ndim", 3) >= 3 else None for x in inputs]


def check_rows_are_independent(module: Module, inputs: Sequence[Any], axes: list[int | None]) -> bool:
    """Raise if one row affects another. Return False if there was no batch of two or more rows to test."""
    sizes = [
        leaf.shape[axis]
        for x, axis in zip(inputs, axes)
        for leaf in trees.leaves(x)
        if axis is not None and isinstance(leaf, Tensor) and -leaf.ndim <= axis < leaf.ndim
    ]
    if not sizes or sizes[0] < 2:
        return False
    size = sizes[0]
    outputs, calls = _run(module, inputs)
    for row in (0, size - 1):
        changed_inputs = [trees.map(_RowChanger(axis, size, row), x) for x, axis in zip(inputs, axes)]
        changed_outputs, changed_calls = _run(module, changed_inputs)
        for out, changed in zip(outputs, changed_outputs):
            # If no axis is a multiple of the batch size, the output, such as a loss, is meant to depend on every row.
            has_batch = any(length % size == 0 for length in out.shape)
            if has_batch and not _stays_in_row(out, changed, size, row):
                lines = [f"In eval() mode, a change to row {row} of the batch changes the results for other rows."]
                lines += _where_rows_first_mix(calls, changed_calls, size, row)
                explanation = (
                    "an op runs over the wrong axis, a reshape stands where a transpose is needed, or the layer uses "
                    "the batch's statistics in eval() mode. If the batch is not where check_module has assumed "
                    f"(batch_axis={tuple(axes)}), pass batch_axis, or None if the rows are meant to mix."
                )
                raise Mistake("batch", explanation).failure(*lines)
    return True


class _RowChanger:
    """Gives one row of a batched leaf other values that are still valid, by taking them from the next row."""

    def __init__(self, axis: int | None, size: int, row: int) -> None:
        self.axis = axis
        self.size = size
        self.row = row

    def __call__(self, leaf: Any) -> Any:
        axis = self.axis
        if axis is None or not isinstance(leaf, Tensor) or not -leaf.ndim <= axis < leaf.ndim:
            return leaf
        if leaf.shape[axis] != self.size or leaf.dtype.kind == "b":
            return leaf
        values = leaf.numpy()
        rows = np.moveaxis(values, axis, 0)
        other = rows[(self.row + 1) % self.size]
        # The rows may all be equal, as in a batch of ones or zeros, so floats are moved a little besides.
        if values.dtype.kind == "f":
            other = jittered(other, np.random.default_rng(0))
        rows[self.row] = other
        return Tensor(values, leaf.dtype, leaf.device)


def _run(module: Module, inputs: Sequence[Any]) -> tuple[list[Tensor], list[OpCall]]:
    # On leaving the block, `Undo` takes back any writes to tensors, and any random draws.
    with no_grad(), Undo(), OpLog() as log:
        result = module(*inputs)
    return [leaf for leaf in trees.leaves(result) if isinstance(leaf, Tensor)], log.calls


def _stays_in_row(before: Tensor, after: Tensor, size: int, row: int) -> bool:
    """Return whether, along some axis that could be the batch's, only the given row has changed."""
    if before.shape != after.shape:
        return True
    old, new = before.numpy().astype(float), after.numpy().astype(float)
    largest = np.abs(old[np.isfinite(old)]).max(initial=0)
    changed = np.nonzero(np.atleast_1d(~np.isclose(old, new, rtol=0, atol=1e-9 * largest, equal_nan=True)))
    if not len(changed[0]):
        return True
    if any(length == size and (indices == row).all() for length, indices in zip(old.shape, changed)):
        return True
    # The batch may have been merged with another axis, such as time, in the order (batch, time) or (time, batch).
    for length, indices in zip(old.shape, changed):
        if length % size == 0 and ((indices // (length // size) == row).all() or (indices % size == row).all()):
            return True
    return False


def _where_rows_first_mix(calls: list[OpCall], changed_calls: list[OpCall], size: int, row: int) -> list[str]:
    for call, changed in zip(calls, changed_calls):
        if not all(_stays_in_row(a, b, size, row) for a, b in zip(call.results, changed.results)):
            return [f"The rows first mix in the {call.name} {call.place}."]
    return []
