"""Loading saved values into existing tensors in two phases: check them all, and then write them all.

So a load that fails has changed nothing. `prepare_load` does the checking, and returns a `commit` function that does
the writing and cannot fail. Optimizers and data loaders follow the same pattern in `__prepare_load__`, which lets a
checkpoint check all of its parts before it commits the first.

A tensor's *path* is its dotted name within a model, such as "0.weight". A *tied* tensor is one that several layers
share, so it has several paths.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from minigrad.core import Tensor, current, no_grad
from minigrad.core.errors import DTypeError, ShapeError, StateMismatchError
from minigrad.core.slots import node_of, owner_of
from minigrad.ops.operands import TensorLike, as_tensor
from minigrad.ops.writes import run_uninterrupted

# What an optimizer, a gradient accumulator or a data loader saves: JSON data by name, which may also hold tensors.
StateDict: TypeAlias = dict[str, Any]
# The same when it is given back to be loaded. It may come from a file, so its contents have yet to be checked.
SavedState: TypeAlias = Mapping[str, Any]


class UnmatchedKeys(NamedTuple):
    """The names that a load could not match up, which are allowed only with `strict=False`.

    Attributes:
        missing_keys: The model's tensors for which no value was given.
        unexpected_keys: The values for which the model has no tensor.
    """

    missing_keys: list[str]
    unexpected_keys: list[str]


@no_grad()
def prepare_load(
    targets: Mapping[str, Tensor], values: Mapping[str, TensorLike], strict: bool, problems: Iterable[str] = ()
) -> tuple[Callable[[], None], UnmatchedKeys]:
    """Check that the values fit their targets, or raise one `StateMismatchError` that lists every mismatch.

    Args:
        targets: The tensors to load into, by path. A tied tensor is listed under each of its paths.
        values: The saved values, by path.
        strict: Whether a path that only one side has is a mismatch.
        problems: Mismatches that the caller has already found, to be listed in the same error.

    Returns:
        The function that writes the values, and the paths that only one side has.
    """
    # A tied tensor is not missing as long as one of its paths has a value.
    given = {id(target) for path, target in targets.items() if path in values}
    unmatched = UnmatchedKeys(
        [path for path, target in targets.items() if id(target) not in given],
        [path for path in values if path not in targets],
    )
    problems = list(problems)
    if strict:
        problems += [f"'{path}' is missing" for path in unmatched.missing_keys]
        problems += [f"'{path}' has no place to go" for path in unmatched.unexpected_keys]
    owners = {owner_of(target) for target in targets.values()}
    ready: dict[Tensor, tuple[str, Tensor]] = {}  # for each target, the first path that had a value, and that value
    for path, target in targets.items():
        if path not in values:
            continue
        try:
            with np.errstate(invalid="raise"):  # raise when a float, such as NaN, cannot be cast to an integer
                value = as_tensor(values[path], None if isinstance(values[path], Tensor) else target.dtype)
        except (DTypeError, ShapeError, FloatingPointError, OverflowError) as error:
            problems.append(f"'{path}': {error}")
            continue
        # Old PyTorch files and some converters store a single number with the shape (1,).
        if value.shape == (1,) and not target.ndim:
            value = value.reshape(())
        if value.shape != target.shape:
            problems.append(f"'{path}' has shape {value.shape}, but needs {target.shape}")
        elif node_of(target) is not None:
            problems.append(f"'{path}' is a result on the tape, and only a leaf can be loaded")
        elif target not in ready:
            # A value that shares memory with some target could be overwritten before it has been read.
            if owner_of(value) in owners:
                value = value.copy()
            ready[target] = path, value
        elif current().values_known and _differ(value, ready[target][1]):  # under `mg.jit` they cannot be compared
            problems.append(f"'{path}' is tied to '{ready[target][0]}', but their values differ")
    if problems:
        raise StateMismatchError(problems)

    def commit() -> None:
        # `run_uninterrupted` holds back Ctrl-C until every value has been written.
        run_uninterrupted([partial(_assign, target, value) for target, (_, value) in ready.items()])

    return commit, unmatched


def _assign(target: Tensor, value: Tensor) -> None:
    target.assign(value.to(target.device))


def _differ(a: Tensor, b: Tensor) -> bool:
    """Return whether any element differs. A NaN in the same place in both counts as equal."""
    b = b.to(a.device)
    return bool(((a != b) & ((a == a) | (b == b))).any())


def load_values(targets: Mapping[str, Tensor], values: Mapping[str, TensorLike], strict: bool) -> UnmatchedKeys:
    """Check and write the values at once, and return the paths that only one side has. See `prepare_load`."""
    commit, unmatched = prepare_load(targets, values, strict)
    commit()
    return unmatched


def is_list_of(value: Any, kind: type | tuple[type, ...], length: int | None = None) -> bool:
    """Return whether `value` is a list or tuple whose items are all of the type `kind`, and has `length` if given."""
    is_list = isinstance(value, (list, tuple)) and length in (None, len(value))
    return is_list and all(isinstance(item, kind) for item in value)


def require_version(state: SavedState, owner: str, keys: Iterable[str]) -> None:
    """Raise unless `state` is a version 1 `state_dict` with these keys. `owner` is a phrase like "an optimizer"."""
    version = state.get("version") if isinstance(state, Mapping) else None
    if type(version) is int and version > 1:
        raise StateMismatchError([f"the state of {owner} has version {version}, so it needs a newer minigrad"])
    if version != 1 or any(key not in state for key in keys):
        raise StateMismatchError([f"this is not the state of {owner}"])
