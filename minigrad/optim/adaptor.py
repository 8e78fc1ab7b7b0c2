"""The adaptor: everything about an optimizer except its rule."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any, TypeVar, cast

from minigrad.core import writes
from minigrad.core.device import Device
from minigrad.core.dtypes import DType, float64, int64
from minigrad.core.errors import ShapeError
from minigrad.core.gradients import AnyGradients, GradAdaptor
from minigrad.core.modes import Tracked, mode, no_grad, recording, refuse_in_jit
from minigrad.core.operands import as_tensor, scalar
from minigrad.core.primitive import QUIET
from minigrad.core.tensors import GRADIENTS_ARE_VALUES, Tensor, absent
from minigrad.core.trees import Model, named_parameters
from minigrad.optim.config import OptimizerConfig, State
from minigrad.optim.rates import Rate, rate_at

M = TypeVar("M", bound=Model)


class NoGradientsError(ValueError, RuntimeError):
    """Gradients of which none belongs to the parameters."""


@dataclass
class _Memory:
    """One parameter's state, and what it was made for."""

    state: State
    config: OptimizerConfig
    dtype: DType
    device: Device


class OptimizerAdaptor(Tracked):
    """Applies a rule to every parameter of a model, and keeps the rule's state by parameter id.

    >>> w = mg.tensor(1.0, requires_grad=True)
    >>> optim.SGDConfig().init().step(0.1, [w], (2 * w).backward())
    [tensor(0.8, requires_grad=True)]
    """

    _unwatched = ("_memories",)

    def __init__(self, config: OptimizerConfig) -> None:
        refuse_in_jit("making an optimizer", "Make it once, outside the function.")
        if not isinstance(config, OptimizerConfig):
            raise TypeError(f"Expected a config such as optim.AdamWConfig(), but got {config!r}.")
        self.config = config
        self._memories: dict[int, _Memory] = {}
        self._count = Tensor(0, int64)
        self._count._name = "step_count"

    @property
    def step_count(self) -> int:
        """How many steps have been taken: the number that a schedule gets next."""
        return self._count.item()

    def step(self, lr: Rate, model: M, grads: AnyGradients) -> M:
        """Update `model` (a module, or a list or dict of leaves) in place, and return it.

        `lr` is a number, a scalar tensor, or a function of the step number. A parameter that is
        frozen or has no gradient is left alone, state and all. If this raises, nothing has changed.
        """
        self._step(lr, model, grads)
        return model

    @no_grad()
    def _step(self, lr: Rate, model: Model, grads: AnyGradients, ascend: bool = False) -> list[Tensor]:
        params, found = _match(model, GradAdaptor(grads))
        rate = rate_at(lr, self._count)
        config = self.config
        if ascend:
            found = {path: -grad for path, grad in found.items()}
        if config.grad_clipping is not None:
            found = config.grad_clipping._clip(found)

        # First all that can fail, and only then the writes.
        in_place, assignments = [], []
        for path, param in params.items():
            grad, state = found[path], self._state_of(path, param, config)
            if config.weight_decay and not config.decoupled_decay:
                grad = grad + config.weight_decay * param
            if isinstance(rate, float) and _has_fast_path(cast(type, type(config))) and param._base is None:
                in_place.append((config, rate, param, grad, state))
            else:
                assignments += _updated(config, rate, path, param, grad, state)
        for arguments in in_place:
            QUIET.copy().run(_update_in_place, *arguments)
        for target, value in assignments:
            writes.write(target, value)
        writes.write(self._count, self._count + 1)
        return list(params.values())

    def _state_of(self, path: str, param: Tensor, config: OptimizerConfig) -> State:
        """The parameter's state: made on first use, and kept in step with its device, dtype and rule."""
        if mode.recorder is not None:
            mode.recorder.pin(param, "id")
        memory = self._memories.get(param.id)
        if memory and memory.config is config and memory.dtype is param.dtype and memory.device is param.device:
            return memory.state

        with recording(None):  # the state outlives the call, so it is real even while recording
            state = {name: _owned(value, param) for name, value in config.init_state(_read_only(param)).items()}
            for name, fresh in state.items():
                fresh._name = f"{path}.{name}"
                if memory and type(memory.config) is type(config) and name in memory.state:
                    state[name] = memory.state[name]
                    writes.move(state[name], fresh.dtype, fresh.device)
        self._memories[param.id] = _Memory(state, config, param.dtype, param.device)
        if memory:
            self._rebuilt = object()  # recordings that use the old state must notice
        return state

    _rebuilt: object = None
    zero_grad = absent(GRADIENTS_ARE_VALUES)


def _match(model: Model, grads: GradAdaptor) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The parameters to update and their gradients, both by path."""
    params, found, matched = {}, {}, False
    for path, param in named_parameters(model):
        taken = grads.remove(param.id)
        matched = matched or taken is not None
        if taken is None or not param._requires_grad:
            continue
        grad = taken[0]
        if grad.shape != param.shape:
            raise ShapeError(f"'{path}' has shape {param.shape}, but its gradient has shape {grad.shape}.")
        params[path], found[path] = param, as_tensor(grad, param.dtype).to(param.device)
    if not matched:
        raise NoGradientsError(
            "None of these gradients belongs to a parameter of this model. Are they from another model or a "
            "deepcopy? Is every parameter frozen, or are the weights plain tensors instead of nn.Parameter?"
        )
    return params, found


def _read_only(param: Tensor) -> Tensor:
    """A view for a rule to read. It counts as a result, so `param -= ...` in a rule only rebinds."""
    return param.reshape(param.shape)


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
def _has_fast_path(rule: type) -> bool:
    """Whether the rule has an in-place version, and no subclass has redefined the maths since."""
    for cls in rule.__mro__:
        if vars(cls).keys() & {"update", "init_state", "_update_in_place"}:
            return cls is not OptimizerConfig and "_update_in_place" in vars(cls)
    return False


def _update_in_place(config: OptimizerConfig, rate: float, param: Tensor, grad: Tensor, state: State) -> None:
    arrays = {name: tensor._data for name, tensor in state.items()}
    config._update_in_place(param.device.xp, rate, param._data, grad._data, arrays)
    writes.mark_written(param)


def _updated(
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
        # A rule may hand back what it was given, such as the old parameter, which is about to change.
        is_alias = any(value._owner is other._owner for other in targets)
        pairs.append((target, value.copy() if is_alias else value))
    return pairs
