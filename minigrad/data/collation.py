"""Putting items together as a batch."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from minigrad.core import Tensor, trees
from minigrad.core.errors import DTypeError, ShapeError
from minigrad.data.reading import Target, as_array
from minigrad.ops.creation import full
from minigrad.ops.joining import concatenate
from minigrad.ops.operands import TensorLike, as_tensor, common_dtype, device_of, refuse_masked

_NUMBERS = (int, float, np.number, np.bool_)


def _is_numbers(value: object) -> bool:
    """Whether it is a list of numbers, perhaps nested, which counts as one array."""
    return isinstance(value, (list, range)) and (not value or isinstance(value[0], _NUMBERS) or _is_numbers(value[0]))


def _as_batch(value: Any) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else tuple(value) if isinstance(value, list) else (value,)


def collate(items: Sequence[Any], numbers: Sequence[int], target: Target) -> tuple[Any, ...]:
    """The items' tree, with each leaf stacked over the items. `numbers` are the items' own, for messages."""

    def join(path: str, parts: Sequence[Any]) -> Any:
        name = f"The data set's '{path}'" if path else "The data set"
        parts = [dict(part) if isinstance(part, Mapping) and not isinstance(part, dict) else part for part in parts]
        if (level := trees.split(parts[0], _is_numbers)) is None:
            return _stacked(name, parts, numbers, target)
        shell, rows = level[0], []
        for number, part in zip(numbers, parts):
            try:
                rows.append(trees.children_like(shell, part))
            except ValueError as error:
                raise ShapeError(f"{name} is nested differently in items {numbers[0]} and {number}. {error}") from None
        return trees.join(shell, [join(trees.join_path(path, key), rest) for key, *rest in zip(shell.keys, *rows)])

    batch = join("", items)
    return (batch,) if isinstance(items[0], (str, bytes)) else _as_batch(batch)


def _stacked(name: str, parts: Sequence[Any], numbers: Sequence[int], target: Target) -> Any:
    if all(isinstance(part, (str, bytes)) for part in parts):
        return list(parts)
    arrays = [as_array(f"{name} in item {number}", part) for number, part in zip(numbers, parts)]
    for number, part, array in zip(numbers, parts, arrays):
        if array.dtype.kind not in "biuf":
            raise DTypeError(
                f"{name} is not numeric: in item {number} it is a {type(part).__name__}.",
                "Return numbers, arrays or tensors from the data set, or pass a collate_fn.",
            )
        if array.shape != arrays[0].shape:
            raise ShapeError(
                f"{name} has shape {arrays[0].shape} in item {numbers[0]}, but {array.shape} in item {number}.",
                "Give the items one shape, or pass a collate_fn that pads them with mg.data.pad_sequence.",
            )
    target.check(name, batch := np.array(arrays), lambda row: f"item {numbers[row]}")
    return target.tensor(batch, target.device_for(parts[0]))


def collate_with(collate_fn: Callable[[list[Any]], Any], items: list[Any], target: Target) -> tuple[Any, ...]:
    """What `collate_fn` returns, as a tuple, with its arrays made tensors. All else stays as it is."""

    def convert(path: str, leaf: Any) -> Any:
        name = f"Part '{path}' of collate_fn's batch"
        if isinstance(leaf, Mapping):  # one that is no dict, as tokenizers return
            return trees.map_with_paths(convert, dict(leaf), path=path)
        if not (hasattr(leaf, "__array__") and (array := as_array(name, leaf)).dtype.kind in "biuf"):
            return leaf
        target.check(name, array)
        return target.tensor(array, target.device_for(leaf))

    if (batch := collate_fn(items)) is None:
        raise TypeError("collate_fn returned None. It takes a list of items, and returns the batch.")
    return trees.map_with_paths(convert, _as_batch(batch))


def without_rows(batch: tuple[Any, ...]) -> tuple[Any, ...]:
    """The batch with every tensor, and every list of plain values, cut to length 0."""

    def is_column(value: object) -> bool:
        return isinstance(value, list) and not trees.holds(value, lambda leaf: isinstance(leaf, Tensor))

    def cut(leaf: Any) -> Any:
        return leaf[:0] if is_column(leaf) or (isinstance(leaf, Tensor) and leaf.ndim) else leaf

    return trees.map(cut, batch, is_leaf=is_column)


def pad_sequence(sequences: Iterable[TensorLike], padding_value: float = 0, multiple_of: int = 1) -> Tensor:
    """Sequences of shape `(length, ...)` as one `(batch, longest, ...)` tensor, each filled up at its end.

    The padded length is rounded up to `multiple_of`, so that a compiled step meets few shapes.

    >>> mg.data.pad_sequence([[1, 2, 3], [4]], multiple_of=2).tolist()
    [[1, 2, 3, 0], [4, 0, 0, 0]]
    """
    if isinstance(multiple_of, bool) or operator.index(multiple_of) < 1:
        raise ValueError(f"multiple_of must be a whole number of at least 1, but got {multiple_of}.")
    if not (given := list(sequences)):
        raise ValueError("pad_sequence needs at least one sequence.")
    refuse_masked("A sequence", given)
    device = device_of(given)
    parts = [as_tensor(sequence, device=device) for sequence in given]
    filled = [part for part in parts if part.shape != (0,)] or parts  # an empty list has no dtype and no features
    for part in filled:
        if not part.ndim or part.shape[1:] != filled[0].shape[1:]:
            raise ShapeError(
                f"pad_sequence needs sequences that differ only in their first axis, not {filled[0].shape} and "
                f"{part.shape}."
            )
    dtype, lengths = common_dtype(filled), np.array([len(part) for part in parts])[:, None]
    if isinstance(padding_value, bool) and dtype.kind != "b":  # PyTorch has batch_first in this place
        raise TypeError(f"padding_value is {padding_value}. The batch always comes first: pad_sequence(sequences, 0).")
    if dtype.kind != "f" and isinstance(padding_value, float) and not padding_value.is_integer():
        raise DTypeError(f"Sequences of {dtype} cannot be padded with {padding_value}.", "Make them floats first.")
    rows = concatenate([*filled, full((1, *filled[0].shape[1:]), padding_value, dtype=dtype, device=device)])
    steps = np.arange(-(-lengths.max() // multiple_of) * multiple_of)
    return rows[np.where(steps < lengths, lengths.cumsum(0) - lengths + steps, len(rows) - 1)]
