"""Loading saved values into tensors in two phases: check them all, then write them all."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from minigrad.core import Tensor, current, no_grad
from minigrad.core.errors import DTypeError, ShapeError, StateMismatchError
from minigrad.core.slots import node_of, owner_of
from minigrad.ops.operands import TensorLike, as_tensor
from minigrad.ops.writes import to_the_end


class UnmatchedKeys(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]


@no_grad()
def prepare_load(
    targets: Mapping[str, Tensor], values: Mapping[str, TensorLike], strict: bool, problems: Iterable[str] = ()
) -> tuple[Callable[[], None], UnmatchedKeys]:
    """Raise with every mismatch and any earlier `problems`, or return the function that writes the values."""
    given = {id(target) for path, target in targets.items() if path in values}  # a tied tensor needs one path
    unmatched = UnmatchedKeys(
        [path for path, target in targets.items() if id(target) not in given],
        [path for path in values if path not in targets],
    )
    problems = list(problems)
    if strict:
        problems += [f"'{path}' is missing" for path in unmatched.missing_keys]
        problems += [f"'{path}' has no place to go" for path in unmatched.unexpected_keys]
    owners = {owner_of(target) for target in targets.values()}
    ready: dict[Tensor, tuple[str, Tensor]] = {}
    for path, target in targets.items():
        if path not in values:
            continue
        try:
            with np.errstate(invalid="raise"):  # a float that no integer can hold
                value = as_tensor(values[path], None if isinstance(values[path], Tensor) else target.dtype)
        except (DTypeError, ShapeError, FloatingPointError, OverflowError) as error:
            problems.append(f"'{path}': {error}")
            continue
        if value.shape == (1,) and not target.ndim:  # as old PyTorch files and some converters store a scalar
            value = value.reshape(())
        if value.shape != target.shape:
            problems.append(f"'{path}' has shape {value.shape}, but needs {target.shape}")
        elif node_of(target) is not None:
            problems.append(f"'{path}' is a result on the tape, and only a leaf can be loaded")
        elif target not in ready:
            ready[target] = path, value.copy() if owner_of(value) in owners else value
        elif current().values_known and _differ(value, ready[target][1]):
            problems.append(f"'{path}' is tied to '{ready[target][0]}', but their values differ")
    if problems:
        raise StateMismatchError(problems)

    def commit() -> None:
        to_the_end([partial(_assign, target, value) for target, (_, value) in ready.items()])

    return commit, unmatched


def _assign(target: Tensor, value: Tensor) -> None:
    target.assign(value.to(target.device))


def _differ(a: Tensor, b: Tensor) -> bool:
    b = b.to(a.device)
    return bool(((a != b) & ((a == a) | (b == b))).any())


def load_values(targets: Mapping[str, Tensor], values: Mapping[str, TensorLike], strict: bool) -> UnmatchedKeys:
    commit, unmatched = prepare_load(targets, values, strict)
    commit()
    return unmatched


def is_list_of(value: Any, kind: Any, length: int | None = None) -> bool:
    is_list = isinstance(value, (list, tuple)) and length in (None, len(value))
    return is_list and all(isinstance(item, kind) for item in value)


def require_version(state: Any, owner: str, keys: Iterable[str]) -> None:
    """Raise unless `state` is version 1 of a `state_dict` with these keys."""
    version = state.get("version") if isinstance(state, Mapping) else None
    if type(version) is int and version > 1:
        raise StateMismatchError([f"the state of {owner} has version {version}, so it needs a newer minigrad"])
    if version != 1 or any(key not in state for key in keys):
        raise StateMismatchError([f"this is not the state of {owner}"])
