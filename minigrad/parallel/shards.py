"""Divides a batch into *shards*, one for each device, and joins the results that were computed from them.

A shard is a run of consecutive rows: 11 rows on three devices give shards of 4, 4 and 3 rows. `Replicas.run` makes a
`Shards` for each batch. A batch or a result may be nested in tuples, lists and dicts, whose items are called *leaves*.
"""

from __future__ import annotations

import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from minigrad.autodiff.gradient_maps import Gradients, GradientsParams, MultiGradientsParams
from minigrad.core import Device, Tensor, mode, trees
from minigrad.core.errors import ShapeError, TapeError
from minigrad.core.slots import node_of
from minigrad.ops.joining import concatenate
from minigrad.ops.operands import Proxy, TensorLike, as_tensor


def shard_span(rows: int, index: int, count: int) -> slice:
    """Return the rows of shard `index` out of `count`. If rows are left over, the first shards take one more each."""
    size, left_over = divmod(rows, count)
    return slice(index * size + min(index, left_over), (index + 1) * size + min(index + 1, left_over))


def _is_joined_whole(value: object) -> bool:
    """Return whether `value` counts as a single leaf when results are joined, and is not taken apart."""
    return value is None or isinstance(value, Gradients)


class Shards:
    """A batch, divided by rows among devices.

    Attributes:
        devices: The devices that get a shard. If there are fewer rows than devices, the last devices are left out.
        spans: The rows of each shard.
        sizes: The number of rows in each shard.
    """

    def __init__(self, batch: tuple[object, ...], devices: Sequence[Device]) -> None:
        tensors: list[Tensor] = []

        def read(leaf: TensorLike) -> Tensor:
            if not (isinstance(leaf, Proxy) or hasattr(leaf, "__array__")) or not as_tensor(leaf).ndim:
                raise TypeError(
                    f"Positional arguments are split by rows, but one holds a single {type(leaf).__name__}. "
                    "Pass the batch as tensors or arrays, and pass by keyword what every replica gets whole."
                )
            tensors.append(as_tensor(leaf))
            return tensors[-1]

        self._batch = trees.map(read, batch)
        lengths = [len(tensor) for tensor in tensors]
        if len(set(lengths)) > 1:
            raise ShapeError(
                f"A batch's tensors must have one row for each example, but their lengths are {lengths}.",
                "Pass by keyword what every replica gets whole.",
            )
        if not any(lengths):
            raise ShapeError("There are no rows to split.", "Pass a batch that is not empty: replicas.run(f, x, y).")
        self.devices = devices[: lengths[0]]
        self._home = tensors[0].device  # the device on which the results are joined
        self.spans = [shard_span(lengths[0], index, len(self.devices)) for index in range(len(self.devices))]
        self.sizes = [span.stop - span.start for span in self.spans]

    def arguments(self, index: int, shared: Mapping[str, object]) -> tuple[tuple[object, ...], dict[str, object]]:
        """Return shard `index`'s rows of the batch, and all of `shared`, with the tensors on that shard's device."""

        def place(leaf: object, is_split: bool) -> object:
            if not isinstance(leaf, Tensor):
                return leaf
            if node_of(leaf) is not None and mode.grad:
                raise TapeError(
                    "An argument is a result on the tape, and the replicas cannot each run backward through it.",
                    "Compute it inside the function, or .detach() it.",
                )
            return (leaf[self.spans[index]] if is_split else leaf).to(self.devices[index])

        rows = trees.map(lambda leaf: place(leaf, True), self._batch)
        return rows, trees.map(lambda leaf: place(leaf, False), shared, is_leaf=trees.is_settings)

    def mean(self, parts: Sequence[Any]) -> Any:
        """Return the mean of `parts`, which has a number or a tensor for each shard, weighted by the shards' sizes."""
        return sum(part * (size / sum(self.sizes)) for part, size in zip(parts, self.sizes))

    def join(self, results: Sequence[object]) -> object:
        """Combine the shards' results into the result that the whole batch would have given."""
        try:
            trees.map(lambda *parts: None, *results, is_leaf=_is_joined_whole)  # this only compares the nesting
        except ValueError:
            raise TypeError(
                "The replicas' results are nested in different ways. Return the same things from each."
            ) from None
        return trees.map(self._join_leaves, *results, is_leaf=_is_joined_whole)

    def _join_leaves(self, *parts: Any) -> Any:
        """Join one leaf from each shard: average floats and gradients, add up integers, and concatenate rows."""
        if all(part is None for part in parts):
            return None
        if all(isinstance(part, Gradients) for part in parts):
            pairs = [(GradientsParams(part).to_device(device), device) for part, device in zip(parts, self.devices)]
            return MultiGradientsParams(pairs, self.sizes)
        if all(isinstance(part, numbers.Real) for part in parts):
            return sum(parts) if all(isinstance(part, numbers.Integral) for part in parts) else self.mean(parts)
        if not all(isinstance(part, (Tensor, np.ndarray, Proxy)) for part in parts):
            raise TypeError(
                f"Cannot join the replicas' results, of types {[type(part).__name__ for part in parts]}. "
                "Return tensors, numbers and gradient maps, alone or in tuples, lists and dicts."
            )
        tensors = [as_tensor(part).to(self._home) for part in parts]
        if not any(tensor.ndim for tensor in tensors):
            return self.mean(tensors) if tensors[0].dtype.kind == "f" else sum(tensors)
        if [tensor.shape[:1] for tensor in tensors] != [(size,) for size in self.sizes]:
            raise ShapeError(
                f"Cannot join results of shapes {[tensor.shape for tensor in tensors]} from shards of {self.sizes} "
                "rows.",
                "Return a scalar, or a tensor with one row for each example.",
            )
        return concatenate(tensors)
