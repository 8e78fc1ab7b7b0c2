"""Data sets that give their items by index."""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Generic, TypeVar

import numpy as np

from minigrad import random
from minigrad.core import Tensor
from minigrad.core.errors import DTypeError, ShapeError
from minigrad.data.reading import as_array, read_rows
from minigrad.ops.operands import refuse_masked

Item = TypeVar("Item", covariant=True)
_ROUNDING = 1e-12


class Dataset(Generic[Item]):
    """A base for your own data set, which needs `__len__` and `__getitem__`. Any object with those two will do.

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
    """Item `i` is the tuple of row `i` of each tensor or array. They are not copied."""

    def __init__(self, *tensors: Any) -> None:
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


def _with_rows(name: str, source: Any) -> Any:
    refuse_masked(name, source)
    return source if isinstance(source, Tensor) and source.ndim else read_rows(name, source)


class Subset(Dataset[Any]):
    """The items of `dataset` at `indices`, in that order. They are read from it whenever they are asked for."""

    def __init__(self, dataset: Any, indices: Iterable[int] | Tensor) -> None:
        self.dataset = dataset
        self.indices: list[int] = checked_indices("Subset", indices, len(dataset)).tolist()

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: Any) -> Any:
        return getattr(self.dataset, "iloc", self.dataset)[self.indices[index]]  # pandas would go by label

    def __repr__(self) -> str:
        return f"{type(self).__name__}({len(self)} of the {len(self.dataset)} items of a {type(self.dataset).__name__})"


def random_split(dataset: Any, lengths: Sequence[float]) -> list[Subset]:
    """Divide a data set at random into parts of these sizes, or of these fractions. It follows `mg.seed`.

    >>> [len(part) for part in mg.data.random_split(range(11), [0.8, 0.2])]
    [9, 2]
    """
    total, shares = len(dataset), list(lengths)
    is_valid = all(isinstance(share, numbers.Real) and share >= 0 for share in shares)
    if is_valid and math.isclose(sum(shares), 1):
        # 100 * 0.58 is 57.99999999999999, so a product is rounded a little before it is cut off.
        sizes = [math.floor(total * share * (1 + _ROUNDING)) for share in shares]
        takers = [part for part, share in enumerate(shares) if share]
        for turn in range(total - sum(sizes)):
            sizes[takers[turn % len(takers)]] += 1
    elif is_valid and sum(shares) == total and all(share == int(share) for share in shares):
        sizes = [int(share) for share in shares]
    else:
        raise ValueError(f"random_split needs sizes that add up to {total}, or fractions that add up to 1: {shares}.")
    order = random.permutation(total).numpy()
    return [Subset(dataset, part) for part in np.split(order, np.cumsum(sizes)[:-1])]


def common_length(what: str, sources: Iterable[Any]) -> int:
    lengths = [len(source) for source in sources]
    if len(set(lengths)) > 1:
        raise ShapeError(f"{what} must have one row for each example, but their lengths are {lengths}.")
    return lengths[0]


def checked_indices(owner: str, indices: Any, rows: int) -> np.ndarray:
    """`indices` as a vector of numbers from 0 to `rows - 1`. A negative one counts from the end."""
    array = as_array(f"{owner}'s indices", indices if hasattr(indices, "__array__") else list(indices))
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise DTypeError(
            f"{owner} needs a flat run of whole numbers as indices, not {array.dtype} of shape {array.shape}.",
            "For a mask, use np.flatnonzero(mask)." if array.dtype.kind == "b" else "",
        )
    if (outside := array[(array < -rows) | (array >= rows)]).size:
        raise IndexError(f"{owner} has the index {outside[0]}, but there are {rows} items.")
    return array.astype(np.int64) % max(rows, 1)


def arrays_behind(dataset: Any) -> tuple[tuple[Any, ...], np.ndarray | None] | None:
    """The arrays whose rows are the items, and which rows if not all, unless some code of the user's makes them."""
    if (read := getattr(type(dataset), "__getitem__", None)) is TensorDataset.__getitem__:
        return (dataset.tensors, None) if len(dataset) == len(dataset.tensors[0]) else None
    if read is Subset.__getitem__ and len(dataset) == len(dataset.indices):
        if not (found := arrays_behind(dataset.dataset)):
            return None
        rows = checked_indices("Subset", dataset.indices, len(dataset.dataset))
        return found[0], rows if found[1] is None else found[1][rows]
    return None
