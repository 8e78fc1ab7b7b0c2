"""Telling whether a resumed run has the data that the saved one had. A checkpoint holds only a position."""

from __future__ import annotations

import hashlib
import numbers
import os
import random
import sys
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from minigrad.core import Tensor, trees
from minigrad.core.slots import array_of

_ROWS = 32  # that are looked at, evenly spread
_TOLERANCE = 1e-3  # since data that is computed may round in another way on another machine
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)


def split_of(dataset: Any) -> str | None:
    """A hash of the indices of a subset, ours or PyTorch's, and of the subsets under it. `None` for other data."""
    digest, is_subset = hashlib.sha256(), False
    while "Subset" in {kind.__name__ for kind in type(dataset).__mro__} and hasattr(dataset, "indices"):
        digest.update(np.asarray(dataset.indices, "<i8").tobytes())
        dataset, is_subset = dataset.dataset, True
    return digest.hexdigest() if is_subset else None


def sample_of(data: Any, depth: int = 4) -> list[list[float]]:
    """For each array or list in `data`, a number from each of a few rows. No code of the user's runs for it.

    Of a data set, it looks at the attributes that have an entry for each item, such as arrays or a list of files.
    """
    if isinstance(data, (np.ndarray, Tensor, list, tuple)):
        places = np.linspace(0, len(data) - 1, min(_ROWS, len(data))).astype(int).tolist()
        return [[number_for(data[place]) for place in places]]
    found = []
    for name, value in sorted(getattr(data, "__dict__", {}).items()):
        if name == "dataset" and depth:
            found += sample_of(value, depth - 1)
        elif name in ("tensors", "datasets") and isinstance(value, (list, tuple)) and depth:
            found += [column for each in value for column in sample_of(each, depth - 1)]
        elif name != "indices" or split_of(data) is None:
            found += sample_of(value) if _has_a_row_for_each_item(value, data) else []
    return found


def _has_a_row_for_each_item(value: Any, dataset: Any) -> bool:
    has_rows = isinstance(value, (list, tuple)) or (isinstance(value, (np.ndarray, Tensor)) and value.ndim > 0)
    return has_rows and hasattr(dataset, "__len__") and len(value) == len(dataset)


def number_for(item: Any) -> float:
    """A number that most other items would not give."""
    total = 0.0
    for position, leaf in enumerate(trees.leaves(item)[:_ROWS], 1):
        if isinstance(leaf, (str, os.PathLike)):  # the folder of a file may have moved
            total += position * zlib.crc32(os.fsencode(os.path.basename(leaf))) / 2**32
        elif isinstance(leaf, (np.ndarray, np.generic, Tensor, numbers.Real)):
            total += position * _weighted_sum(leaf)
    return total


def _weighted_sum(leaf: Any) -> float:
    if isinstance(leaf, Tensor):
        leaf = array_of(leaf) if leaf.device.kind == "cpu" else leaf.numpy()
    values = np.asarray(leaf).ravel()
    if values.dtype.kind not in "biuf":
        return 0.0
    with np.errstate(all="ignore"):
        values = np.nan_to_num(values.astype(float), nan=0, posinf=0, neginf=0)
        total = values @ np.cos(np.arange(values.size))  # weights, so that the order within the row counts too
    return float(np.nan_to_num(total))


def are_close(saved: Any, now: Sequence[Sequence[float]]) -> bool:
    """Whether two samples come from the same data. `saved` has been read from a file, so it may be anything."""
    try:
        pairs = [(np.array(a, float), np.array(b, float)) for a, b in zip(saved, now, strict=True)]
    except (TypeError, ValueError):
        return False
    return all(a.shape == b.shape and (abs(a - b) <= _TOLERANCE * abs(b).max(initial=0)).all() for a, b in pairs)


def foreign_states() -> dict[str, object]:
    """The states of the global random generators that a checkpoint does not hold."""
    _, keys, position, *_ = np.random.get_state(legacy=True)
    states: dict[str, object] = {"np.random": (np.asarray(keys).tobytes(), position), "random": random.getstate()}
    if hasattr(torch := sys.modules.get("torch"), "get_rng_state"):
        states["PyTorch"] = torch.get_rng_state().numpy().tobytes()  # type: ignore[union-attr]
    return states


def drawn_since(before: Mapping[str, object]) -> set[str]:
    return {name for name, state in foreign_states().items() if before.get(name, state) != state}


def own_generators(*holders: Any) -> set[str]:
    """The random generators that these samplers, data sets or iterables keep as attributes."""
    found = set()
    for holder in holders:
        for name, value in getattr(holder, "__dict__", {}).items():
            if (
                isinstance(value, _GENERATORS)
                or f"{type(value).__module__}.{type(value).__name__}" == "torch._C.Generator"
            ):
                found.add(f"{type(holder).__name__}.{name}")
            elif name == "dataset" and value is not holder:
                found |= own_generators(value)
    return found
