"""Small summaries of a loader's data, which tell whether a resumed run has the same data as the saved run.

A checkpoint holds a loader's position but not its data, so the script must make the same data again. To check that it
has, `provenance.py` saves three kinds of summary with the position:

- a hash of the indices of a subset, which reveals a different split into training and held-out items (`split_of`);
- one number from each of a few rows, which reveals different values or a different order (`sample_of`);
- the names of the random generators, other than minigrad's, that the data draws from (`drawn_since`, `own_generators`).
"""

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

# A sample looks at this many rows, evenly spread, and at no more than this many parts of each row.
_ROWS = 32
# Samples may differ by this fraction, since computed data may be rounded differently on another machine.
_TOLERANCE = 1e-3
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)


def split_of(dataset: Any) -> str | None:
    """Return a hash of the indices of a `Subset`, minigrad's or PyTorch's, and of the subsets under it, or None."""
    digest = hashlib.sha256()
    is_subset = False
    while "Subset" in {kind.__name__ for kind in type(dataset).__mro__} and hasattr(dataset, "indices"):
        digest.update(np.asarray(dataset.indices, "<i8").tobytes())
        dataset = dataset.dataset
        is_subset = True
    return digest.hexdigest() if is_subset else None


def sample_of(data: object, depth: int = 4) -> list[list[float]]:
    """Return a list for each array or list in `data`, which holds one number for each of a few rows.

    A data set's own `__getitem__` is never called. Instead, this looks at the attributes that have an entry for each
    item, such as arrays or a list of files, and at the data sets that it wraps, down to `depth` levels.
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
        elif name == "indices" and split_of(data) is not None:
            continue  # The hash from `split_of` already covers a subset's indices.
        elif _has_a_row_for_each_item(value, data):
            found += sample_of(value)
    return found


def _has_a_row_for_each_item(value: Any, dataset: object) -> bool:
    has_rows = isinstance(value, (list, tuple)) or (isinstance(value, (np.ndarray, Tensor)) and value.ndim > 0)
    return has_rows and hasattr(dataset, "__len__") and len(value) == len(dataset)


def number_for(item: object) -> float:
    """Return a number that summarises an item, and that most other items would not give.

    Unlike a hash, it changes only a little if the item's values are rounded differently.
    """
    total = 0.0
    for position, leaf in enumerate(trees.leaves(item)[:_ROWS], 1):
        # Only the last part of a path counts, since the file's folder may have moved.
        if isinstance(leaf, (str, os.PathLike)):
            total += position * zlib.crc32(os.fsencode(os.path.basename(leaf))) / 2**32
        elif isinstance(leaf, (np.ndarray, np.generic, Tensor, numbers.Real)):
            total += position * _weighted_sum(leaf)
    return total


def _weighted_sum(leaf: Tensor | np.ndarray | np.generic | numbers.Real) -> float:
    if isinstance(leaf, Tensor):
        leaf = array_of(leaf) if leaf.device.kind == "cpu" else leaf.numpy()
    values = np.asarray(leaf).ravel()
    if values.dtype.kind not in "biuf":
        return 0.0
    with np.errstate(all="ignore"):
        values = np.nan_to_num(values.astype(float), nan=0, posinf=0, neginf=0)
        # Each position has a different weight, so that the order within the row counts too.
        total = values @ np.cos(np.arange(values.size))
    return float(np.nan_to_num(total))


def are_close(saved: Any, now: Sequence[Sequence[float]]) -> bool:
    """Return whether two samples come from the same data. `saved` was read from a file, so it may be anything."""
    try:
        pairs = [(np.array(a, float), np.array(b, float)) for a, b in zip(saved, now, strict=True)]
    except (TypeError, ValueError):
        return False
    return all(a.shape == b.shape and (abs(a - b) <= _TOLERANCE * abs(b).max(initial=0)).all() for a, b in pairs)


def foreign_states() -> dict[str, object]:
    """Return the states of the global random generators of NumPy, Python and PyTorch, which no checkpoint holds."""
    _, keys, position, *_ = np.random.get_state(legacy=True)
    states: dict[str, object] = {"np.random": (np.asarray(keys).tobytes(), position), "random": random.getstate()}
    torch = sys.modules.get("torch")
    if hasattr(torch, "get_rng_state"):
        states["PyTorch"] = torch.get_rng_state().numpy().tobytes()  # type: ignore[union-attr]
    return states


def drawn_since(before: Mapping[str, object]) -> set[str]:
    """Return the names of the generators that have been used since `foreign_states` returned `before`."""
    return {name for name, state in foreign_states().items() if before.get(name, state) != state}


def own_generators(*holders: object) -> set[str]:
    """Return the names of the random generators that these samplers, data sets or iterables keep as attributes."""
    found = set()
    for holder in holders:
        for name, value in getattr(holder, "__dict__", {}).items():
            is_pytorchs = f"{type(value).__module__}.{type(value).__name__}" == "torch._C.Generator"
            if isinstance(value, _GENERATORS) or is_pytorchs:
                found.add(f"{type(holder).__name__}.{name}")
            elif name == "dataset" and value is not holder:
                found |= own_generators(value)
    return found
