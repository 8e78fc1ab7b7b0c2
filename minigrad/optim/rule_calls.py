"""Calling a rule on one parameter, and holding it to its contract."""

from __future__ import annotations

import functools
from typing import Any, TypeAlias

import numpy as np

from minigrad.core.dtypes import float64
from minigrad.core.errors import ShapeError
from minigrad.core.modes import mode, no_grad
from minigrad.core.tensors import Tensor
from minigrad.ops import writes
from minigrad.ops.logic import where
from minigrad.ops.operands import as_tensor, scalar
from minigrad.optim.config import OptimizerConfig, State

Update: TypeAlias = tuple[OptimizerConfig, float, Tensor, Tensor, State]  # with the rate, parameter and gradient


def _read_only(param: Tensor) -> Tensor:
    """A view for a rule to read. It counts as a result, so `param -= ...` in a rule only rebinds."""
    return param.reshape(param.shape)


@no_grad()
def fresh_state(config: OptimizerConfig, path: str, param: Tensor) -> State:
    try:
        first = config.init_state(_read_only(param))
    except ShapeError as error:
        raise ShapeError(error.problem, error.cure, f"Parameter '{path}':") from None
    if not isinstance(first, dict):
        raise TypeError(f"{type(config).__name__}.init_state must return a dict, not {type(first).__name__}.")
    state = {name: _owned(value, param) for name, value in first.items()}
    for name, tensor in state.items():
        tensor._name = f"{path}.{name}"
    return state


def _owned(value: Any, param: Tensor) -> Tensor:
    """An entry of `init_state` as a tensor of the adaptor's own. Numbers and counts become scalars."""
    is_number = isinstance(value, (int, float))
    tensor = Tensor(value, float64 if isinstance(value, float) else None, param.device)
    tensor._is_scalar = (
        is_number or getattr(value, "_is_scalar", False) or (not tensor.ndim and tensor.dtype.kind == "i")
    )
    tensor._is_result = True
    return tensor


@functools.cache
def has_fast_path(rule: type) -> bool:
    """Whether the rule has an in-place version, and no subclass has redefined the maths since."""
    for cls in rule.__mro__:
        if vars(cls).keys() & {"update", "init_state", "_update_in_place"}:
            return cls is not OptimizerConfig and "_update_in_place" in vars(cls)
    return False


def update_in_place(xp: Any, updates: list[Update]) -> None:
    for config, rate, param, grad, state in updates:
        config._update_in_place(xp, rate, param._data, grad._data, {name: x._data for name, x in state.items()})
        writes.mark_written(param)


def without_subnormals(value: Tensor) -> Tensor:
    """A dead unit's momentum decays into the subnormal numbers and stays, and some processors crawl on those."""
    return where(abs(value) < float(np.finfo(value.dtype).tiny), 0, value)


def updated_values(
    config: OptimizerConfig, rate: float | Tensor, path: str, param: Tensor, grad: Tensor, state: State
) -> list[tuple[Tensor, Tensor]]:
    """Run the rule, check what it returns, and list the `(target, new value)` pairs."""
    rule = f"{type(config).__name__}.update"
    result = config.update(scalar(rate), _read_only(param), _read_only(grad), dict(state))
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
        raise TypeError(f"{rule} must return (new parameter, dict of new state), not {type(result).__name__}.")
    new_param, new_state = result
    if new_state.keys() != state.keys():
        raise ValueError(f"{rule} returned the state {list(new_state)}, but init_state made {list(state)}.")

    pairs = []
    targets = [param, *state.values()]
    for name, target, new in zip([path, *state], targets, [new_param, *(new_state[key] for key in state)]):
        value = as_tensor(new, target.dtype, target.device)
        if value.shape != target.shape:
            raise ShapeError(f"{rule} turned '{name}' from shape {target.shape} into {value.shape}.")
        if target.dtype.kind != "f" and as_tensor(new).dtype.kind == "f":
            raise TypeError(f"{rule} returned floats for '{name}', which init_state made an integer. Start it at 0.0.")
        if mode.recorder is not None and target is not param and target.ndim and target.dtype.kind == "f":
            value = without_subnormals(value)  # next to free here; plain mode does it now and then
        # A rule may hand back what it was given, such as the old parameter, which is about to change.
        is_alias = any(value._owner is other._owner for other in targets)
        pairs.append((target, value.copy() if is_alias else value))
    return pairs
