"""Collation, which is putting the items of a data set together as a batch. `sources.py` calls it for `DataLoader`.

An item may be a *tree* of nested tuples, lists and dicts, whose *leaves* are arrays, numbers or strings. The batch has
the same nesting, with each leaf stacked over the items. For example, the items `(image_0, 3)` and `(image_1, 7)` give
`(tensor of both images, tensor([3, 7]))`. A `Target` says which dtype and device the tensors get, and checks for NaN.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from minigrad.core import Tensor, trees
from minigrad.core.errors import DTypeError, ShapeError
from minigrad.data.reading import Target, as_array
from minigrad.ops.creation import full
from minigrad.ops.joining import concatenate
from minigrad.ops.operands import TensorLike, as_tensor, common_dtype, device_of, refuse_masked

# What a loader yields. Each part is usually a tensor, but may be a list of strings, a tree, or what `collate_fn` made.
Batch: TypeAlias = tuple[Any, ...]

_NUMBERS = (int, float, np.number, np.bool_)


def _is_numbers(value: object) -> bool:
    """Return whether `value` is a list of numbers, perhaps nested, which counts as one array rather than a tree."""
    return isinstance(value, (list, range)) and (not value or isinstance(value[0], _NUMBERS) or _is_numbers(value[0]))


def _as_batch(value: object) -> Batch:
    """Return `value` as a tuple, which every batch is. A list is converted, and anything else is wrapped."""
    if isinstance(value, tuple):
        return value
    return tuple(value) if isinstance(value, list) else (value,)


def collate(items: Sequence[object], indices: Sequence[int], target: Target) -> Batch:
    """Return the items as a batch, each leaf stacked. `indices` are their places in the data set, for messages."""

    def join(path: str, parts: Sequence[Any]) -> object:
        """Collate `parts`, which holds what each item has at `path`."""
        name = f"The data set's '{path}'" if path else "The data set"
        parts = [dict(part) if isinstance(part, Mapping) and not isinstance(part, dict) else part for part in parts]
        level = trees.split(parts[0], _is_numbers)
        if level is None:
            return _stacked(name, parts, indices, target)
        shell = level[0]  # The shell is the container without its children.
        rows = []
        for index, part in zip(indices, parts):
            try:
                rows.append(trees.children_like(shell, part))
            except ValueError as error:
                raise ShapeError(f"{name} is nested differently in items {indices[0]} and {index}. {error}") from None
        # Each row holds the children of one item, so each column holds the same child of every item.
        children = [join(trees.join_path(path, key), column) for key, *column in zip(shell.keys, *rows)]
        return trees.join(shell, children)

    batch = join("", items)
    return (batch,) if isinstance(items[0], (str, bytes)) else _as_batch(batch)


def _stacked(name: str, parts: Sequence[object], indices: Sequence[int], target: Target) -> Tensor | list[object]:
    """Stack one leaf of every item into a tensor. Strings are gathered in a list instead."""
    if all(isinstance(part, (str, bytes)) for part in parts):
        return list(parts)
    arrays = [as_array(f"{name} in item {index}", part) for index, part in zip(indices, parts)]
    for index, part, array in zip(indices, parts, arrays):
        if array.dtype.kind not in "biuf":
            raise DTypeError(
                f"{name} is not numeric: in item {index} it is a {type(part).__name__}.",
                "Return numbers, arrays or tensors from the data set, or pass a collate_fn.",
            )
        if array.shape != arrays[0].shape:
            raise ShapeError(
                f"{name} has shape {arrays[0].shape} in item {indices[0]}, but {array.shape} in item {index}.",
                "Give the items one shape, or pass a collate_fn that pads them with mg.data.pad_sequence.",
            )
    batch = np.array(arrays)
    target.check(name, batch, lambda row: f"item {indices[row]}")
    return target.tensor(batch, target.device_for(parts[0]))


def collate_with(collate_fn: Callable[[list[Any]], object], items: list[object], target: Target) -> Batch:
    """Return `collate_fn(items)` as a tuple, with its numeric arrays made into tensors and all else unchanged."""

    def convert(path: str, leaf: object) -> object:
        name = f"Part '{path}' of collate_fn's batch"
        # A mapping that is not a dict, such as a tokenizer returns, arrives here as a leaf.
        if isinstance(leaf, Mapping):
            return trees.map_with_paths(convert, dict(leaf), path=path)
        if not hasattr(leaf, "__array__"):
            return leaf
        array = as_array(name, leaf)
        if array.dtype.kind not in "biuf":
            return leaf
        target.check(name, array)
        return target.tensor(array, target.device_for(leaf))

    batch = collate_fn(items)
    if batch is None:
        raise TypeError("collate_fn returned None. It takes a list of items, and returns the batch.")
    return trees.map_with_paths(convert, _as_batch(batch))


def without_rows(batch: Batch) -> Batch:
    """Return the batch with every tensor, and every list that holds no tensors, cut to length 0.

    In parallel training, this is the batch of a process whose share of the examples is empty.
    """

    def is_column(value: object) -> bool:
        return isinstance(value, list) and not trees.any_leaf(value, lambda leaf: isinstance(leaf, Tensor))

    def cut(leaf: Any) -> Any:
        return leaf[:0] if is_column(leaf) or (isinstance(leaf, Tensor) and leaf.ndim) else leaf

    return trees.map(cut, batch, is_leaf=is_column)


def pad_sequence(sequences: Iterable[TensorLike], padding_value: float = 0, multiple_of: int = 1) -> Tensor:
    """Stack sequences of different lengths into one tensor, padding each at its end.

    Args:
        sequences: The tensors, arrays or lists to stack. They may differ only in the length of their first axis.
        padding_value: The value that fills the space after a sequence.
        multiple_of: The padded length is rounded up to a multiple of this. `mg.jit` compiles once for each shape, so
            fewer distinct lengths mean less compiling.

    Shapes:
        - Input: each sequence is `(length, ...)`.
        - Output: `(batch, padded_length, ...)`.

    Examples:
        >>> mg.data.pad_sequence([[1, 2, 3], [4]], multiple_of=2).tolist()
        [[1, 2, 3, 0], [4, 0, 0, 0]]
    """
    if isinstance(multiple_of, bool) or operator.index(multiple_of) < 1:
        raise ValueError(f"multiple_of must be a whole number of at least 1, but got {multiple_of}.")
    given = list(sequences)
    if not given:
        raise ValueError("pad_sequence needs at least one sequence.")
    refuse_masked("A sequence", given)
    device = device_of(given)
    parts = [as_tensor(sequence, device=device) for sequence in given]
    # An empty list says nothing about the dtype or the other axes, so it is left out of the checks.
    non_empty = [part for part in parts if part.shape != (0,)] or parts
    for part in non_empty:
        if not part.ndim or part.shape[1:] != non_empty[0].shape[1:]:
            raise ShapeError(
                f"pad_sequence needs sequences that differ only in their first axis, not {non_empty[0].shape} and "
                f"{part.shape}."
            )
    dtype = common_dtype(non_empty)
    lengths = np.array([len(part) for part in parts])[:, None]
    # PyTorch's second argument is `batch_first`, so a bool here is probably meant as that.
    if isinstance(padding_value, bool) and dtype.kind != "b":
        raise TypeError(f"padding_value is {padding_value}. The batch always comes first: pad_sequence(sequences, 0).")
    if dtype.kind != "f" and isinstance(padding_value, float) and not padding_value.is_integer():
        raise DTypeError(f"Sequences of {dtype} cannot be padded with {padding_value}.", "Make them floats first.")
    # All the sequences are joined end to end, followed by one row of padding. A single indexing op then builds the
    # result: each position picks its own row, or the padding if it lies past the end of its sequence.
    rows = concatenate([*non_empty, full((1, *non_empty[0].shape[1:]), padding_value, dtype=dtype, device=device)])
    padded_length = -(-lengths.max() // multiple_of) * multiple_of  # The two minus signs make the division round up.
    positions = np.arange(padded_length)
    starts = lengths.cumsum(0) - lengths
    return rows[np.where(positions < lengths, starts + positions, len(rows) - 1)]
