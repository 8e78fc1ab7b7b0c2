"""Data sets that give their items by index, and ways to take parts of them.

An *item* is one example, such as an image with its label. `DataLoader` accepts these classes, and any other object with
`__len__` and `__getitem__`.
"""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterable, Iterator, Sequence, Sized
from typing import Any, Generic, TypeVar

import numpy as np

from minigrad import random
from minigrad.core import Tensor
from minigrad.core.errors import DTypeError, ShapeError
from minigrad.data.reading import as_array, read_rows
from minigrad.ops.operands import TensorLike, refuse_masked

Item = TypeVar("Item", covariant=True)
# `random_split` raises each size by this fraction before rounding it down, because in floating point `100 * 0.58` is
# 57.99999999999999.
_ROUNDING = 1e-12


class Dataset(Generic[Item]):
    """A base class for your own data set, which must define `__len__` and `__getitem__`.

    The base class is optional: `DataLoader` accepts any object with those two methods.

    Examples:
        >>> class Squares(mg.data.Dataset):
        ...     def __len__(self):
        ...         return 3
        ...     def __getitem__(self, i):
        ...         return i, i * i
        >>> next(iter(mg.data.DataLoader(Squares(), batch_size=3)))
        (tensor([0, 1, 2]), tensor([0, 1, 4]))
    """

    def __len__(self) -> int:
        raise TypeError(f"{type(self).__name__} needs a __len__ that gives its number of items.")

    def __getitem__(self, index: int) -> Item:
        raise NotImplementedError(f"{type(self).__name__} needs a __getitem__ that gives the item at an index.")

    def __iter__(self) -> Iterator[Item]:
        return (self[index] for index in range(len(self)))


class TensorDataset(Dataset[tuple[Any, ...]]):
    """A data set whose item `i` is a tuple that holds row `i` of each of some tensors or arrays.

    Args:
        *tensors: Tensors or arrays with the same number of rows. They are not copied.

    Examples:
        >>> dataset = mg.data.TensorDataset(mg.tensor([[1, 2], [3, 4]]), mg.tensor([5, 6]))
        >>> [part.tolist() for part in dataset[1]]
        [[3, 4], 6]
    """

    def __init__(self, *tensors: TensorLike) -> None:
        if not tensors:
            raise ValueError("TensorDataset needs at least one tensor: TensorDataset(x, y).")
        self.tensors = tuple(_with_rows(f"TensorDataset's array {i}", x) for i, x in enumerate(tensors))
        common_length("TensorDataset's arrays", self.tensors)

    def __len__(self) -> int:
        return len(self.tensors[0])

    def __getitem__(self, index: Any) -> tuple[Any, ...]:
        return tuple(x[index] for x in self.tensors)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(str(x.shape) for x in self.tensors)})"


def _with_rows(name: str, source: TensorLike) -> Tensor | np.ndarray:
    """Return a tensor as it is, and anything else as a numeric array. Raise if `source` has no first axis."""
    refuse_masked(name, source)
    return source if isinstance(source, Tensor) and source.ndim else read_rows(name, source)


class Subset(Dataset[Any]):
    """A data set that consists of some of the items of another. Each item is read only when it is asked for.

    Args:
        dataset: The data set to take the items from.
        indices: The indices of the items, in the order in which the subset gives them.

    Examples:
        >>> list(mg.data.Subset(["a", "b", "c"], [2, 0]))
        ['c', 'a']
    """

    def __init__(self, dataset: Any, indices: Iterable[int] | Tensor) -> None:
        self.dataset = dataset
        self.indices: list[int] = checked_indices("Subset", indices, len(dataset)).tolist()

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: Any) -> Any:
        # A pandas object is indexed through `iloc`, since its own brackets go by label rather than by position.
        return getattr(self.dataset, "iloc", self.dataset)[self.indices[index]]

    def __repr__(self) -> str:
        return f"{type(self).__name__}({len(self)} of the {len(self.dataset)} items of a {type(self.dataset).__name__})"


def random_split(dataset: Any, lengths: Sequence[float]) -> list[Subset]:
    """Divide a data set at random into parts that do not overlap. The same `mg.seed` gives the same parts.

    Args:
        dataset: The data set to divide.
        lengths: The sizes of the parts, which must add up to `len(dataset)`, or their fractions, which must add up to
            1. With fractions, the sizes are rounded down, and the items left over are dealt out from the first part on.

    Returns:
        A `Subset` for each part.

    Examples:
        >>> [len(part) for part in mg.data.random_split(range(11), [0.8, 0.2])]
        [9, 2]
    """
    total = len(dataset)
    shares = list(lengths)
    is_valid = all(isinstance(share, numbers.Real) and share >= 0 for share in shares)
    if is_valid and math.isclose(sum(shares), 1):
        sizes = [math.floor(total * share * (1 + _ROUNDING)) for share in shares]
        nonzero_parts = [part for part, share in enumerate(shares) if share]
        for leftover in range(total - sum(sizes)):
            sizes[nonzero_parts[leftover % len(nonzero_parts)]] += 1
    elif is_valid and sum(shares) == total and all(share == int(share) for share in shares):
        sizes = [int(share) for share in shares]
    else:
        raise ValueError(f"random_split needs sizes that add up to {total}, or fractions that add up to 1: {shares}.")
    order = random.permutation(total).numpy()
    return [Subset(dataset, part) for part in np.split(order, np.cumsum(sizes)[:-1])]


def common_length(what: str, sources: Iterable[Sized]) -> int:
    """Return the length that all the sources share, or raise. `what` names the sources in the message."""
    lengths = [len(source) for source in sources]
    if len(set(lengths)) > 1:
        raise ShapeError(f"{what} must have one row for each example, but their lengths are {lengths}.")
    return lengths[0]


def checked_indices(owner: str, indices: Iterable[int] | Tensor, rows: int) -> np.ndarray:
    """Return `indices` as an int64 vector of numbers from 0 to `rows - 1`, or raise an error that names `owner`.

    A negative index counts from the end.
    """
    array = as_array(f"{owner}'s indices", indices if hasattr(indices, "__array__") else list(indices))
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise DTypeError(
            f"{owner} needs a flat list of whole numbers as indices, not {array.dtype} of shape {array.shape}.",
            "For a mask, use np.flatnonzero(mask)." if array.dtype.kind == "b" else "",
        )
    outside = array[(array < -rows) | (array >= rows)]
    if outside.size:
        raise IndexError(f"{owner} has the index {outside[0]}, but there are {rows} items.")
    return array.astype(np.int64) % max(rows, 1)


def arrays_behind(dataset: Any) -> tuple[tuple[Tensor | np.ndarray, ...], np.ndarray | None] | None:
    """Return `(arrays, rows)` if the data set's items are only rows of arrays, and otherwise None.

    That holds for a `TensorDataset` and its subsets, unless a subclass changes the items or the length. The loader can
    then gather a whole batch at once. `rows` gives each item's row in the arrays, or is None if item `i` is row `i`.
    """
    getitem = getattr(type(dataset), "__getitem__", None)
    if getitem is TensorDataset.__getitem__:
        return (dataset.tensors, None) if len(dataset) == len(dataset.tensors[0]) else None
    if getitem is Subset.__getitem__ and len(dataset) == len(dataset.indices):
        found = arrays_behind(dataset.dataset)
        if not found:
            return None
        arrays, parent_rows = found
        rows = checked_indices("Subset", dataset.indices, len(dataset.dataset))
        return arrays, rows if parent_rows is None else parent_rows[rows]
    return None
