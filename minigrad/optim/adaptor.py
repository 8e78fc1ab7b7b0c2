"""The adaptor: everything about an optimizer except its rule."""

from __future__ import annotations

import copy
import numbers
import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple, Self, TypeVar

from minigrad.autodiff.conditions import Conditional
from minigrad.autodiff.gradient_maps import (
    AnyGradients,
    GradAdaptor,
    Gradients,
    MultiGradientsParams,
    id_of,
    take_entry,
)
from minigrad.autodiff.models import Model, StackedParameter, named_parameters, paired_leaves, paths_by_id
from minigrad.core import Device, DType, Tensor, Tracked, current, host_only, int64, lasting, no_grad
from minigrad.core.by_id import ById
from minigrad.core.errors import MinigradError, ShapeError, StateMismatchError
from minigrad.core.slots import array_of, fits, set_name
from minigrad.core.tracking import Revision
from minigrad.files.loading import prepare_load, require_version
from minigrad.habits.advice import for_attribute
from minigrad.ops import writes
from minigrad.ops.checks import check_range
from minigrad.ops.operands import as_tensor
from minigrad.ops.writes import to_the_end
from minigrad.optim.base_rule import BaseRule, State
from minigrad.optim.clipping import clip_all
from minigrad.optim.groups import Group, Selector, assign_groups
from minigrad.optim.latest_rate import LastRate, LatestRate
from minigrad.optim.members import StackedState, StackedUpdate, clip_members, first_state, require_members
from minigrad.optim.rates import Rate, rate_at, rates_at, refuse_to_lose_gradient
from minigrad.optim.rule_calls import Notes, Update, apply_updates
from minigrad.optim.schedule_state import ScheduleState

M = TypeVar("M", bound=Model)
_FLUSH_EVERY = 64  # steps


class NoGradientsError(MinigradError, ValueError, RuntimeError):
    """Gradients of which none belongs to the parameters."""


@dataclass
class _Memory:
    """One parameter's state, and what it was made for."""

    state: State
    config: BaseRule
    dtype: DType
    device: Device


class OptimizerAdaptor(Tracked):
    """Applies a rule to every parameter of a model, and keeps the rule's state by parameter id.

    >>> w = mg.tensor(1.0, requires_grad=True)
    >>> optim.SGDConfig().init().step(0.1, [w], (2 * w).backward())
    [tensor(0.8, requires_grad=True)]
    """

    __unwatched__ = ("_memories", "_notes", "_schedule_state", "_latest_rate")

    def __init__(self, config: BaseRule) -> None:
        host_only("making an optimizer", "Make it once, outside the function.")
        if not isinstance(config, BaseRule):
            raise TypeError(f"Expected a config such as optim.AdamWConfig(), but got {config!r}.")
        self.config: Any = config
        self._groups: tuple[Group, ...] = ()
        self._memories = ById[_Memory]()
        self._notes, self._schedule_state = Notes(), ScheduleState()
        self._latest_rate = LatestRate()
        self._revision = Revision()  # of `_memories`
        self._count = set_name(Tensor(0, int64), "step_count")

    @property
    def step_count(self) -> int:
        """How many steps have been taken: the number that a schedule gets next."""
        return self._count.item()

    @property
    def last_lr(self) -> LastRate:
        """The rate of the latest step, before any group's `lr_scale`: one for each member, if they had their own.

        It is None before the first step.
        """
        return self._latest_rate.get()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(self._description())})"

    def _description(self) -> list[str]:
        parts = [repr(self.config), *([f"groups={list(self._groups)}"] if self._groups else [])]
        if current().values_known:
            parts += [f"step_count={self.step_count}", f"last_lr={self.last_lr}"]
        return parts

    def add_group(self, selector: Selector, config: BaseRule | None = None, lr_scale: float = 1.0) -> Self:
        """Give some parameters their own rule or rate, and return the optimizer.

        `selector` is a glob on the path, such as `"*.bias"`, or a function of `(path, parameter)`.
        The last group that matches wins, and a step raises if one matches nothing.
        """
        host_only("adding a group", "Add it outside the function.")
        self._groups = (*self._groups, Group(selector, config, lr_scale))
        return self

    def step(self, lr: Rate, model: M, grads: AnyGradients | M) -> M:
        """Update `model` (a module, or a list or dict of leaves) in place, and return it.

        `lr` is a number, a scalar tensor, or a function of the step number; for an `nn.Ensemble`, it may hold
        one rate for each member. A parameter that is frozen or has no gradient is left alone, state and all.
        If this raises, nothing has changed.
        """
        self._step(lr, model, grads)
        return model

    @no_grad()
    def _step(self, lr: Rate, model: Model, grads: Any, ascend: bool = False) -> list[Tensor]:
        params, found, flags = match_gradients(model, grads)
        refuse_to_lose_gradient("An optimizer's step", *found.values())
        groups, stack = assign_groups(self._groups, model), current()
        if ascend:
            found = {path: -grad for path, grad in found.items()}
        rate, found = self._rate_and_clipped(lr, params, found, groups)

        updates = []
        stack.changing(self)
        # Flushing is next to free in generated code, which could not look at the count anyway.
        flush = not stack.values_known or int(array_of(self._count)) % _FLUSH_EVERY == _FLUSH_EVERY - 1
        for path, param in params.items():
            group = groups.get(param.id)
            config = (group and group.config) or self.config
            stack.depends_on(param, id_of)
            is_settled = (memory := self._memories.claim(param.id)) is None or memory.config is config
            state, scale = self._state_of(path, param, config), group.lr_scale if group else 1.0
            kind = StackedUpdate if type(param) is StackedParameter else Update
            updates.append(kind(config, scale, path, param, found[path], state, flush, is_settled, flags.get(path)))
        apply_updates(updates, rate, self._count, self._notes)
        self._latest_rate.set(rate)
        return list(params.values())

    def _rate_and_clipped(
        self, lr: Rate, params: dict[str, Tensor], grads: dict[str, Tensor], groups: dict[int, Group]
    ) -> tuple[float | Tensor, dict[str, Tensor]]:
        root, meet = self.config, self._schedule_state.meet
        own = {path: g.config for path, p in params.items() if (g := groups.get(p.id)) and g.config} if groups else {}
        is_per_member = root._members or (own and any(group.config and group.config._members for group in self._groups))
        if not (is_per_member or StackedParameter in map(type, params.values()) or not params):
            rate = rate_at(lr, self._count, meet)
            limits = {path: config.grad_clipping for path, config in own.items() if config.grad_clipping}
            return rate, clip_all(root.grad_clipping, limits, grads) if root.grad_clipping or limits else grads
        rate = rates_at(lr, self._count, meet)
        for path, param in params.items():
            if configs := own.get(path, root)._members:
                require_members(len(configs), "per_member", path, param)
            if isinstance(rate, Tensor) and rate.ndim:
                require_members(len(rate), "lr", path, param)
        return rate, clip_members(root, own, params, grads)

    def _state_of(self, path: str, param: Tensor, config: BaseRule) -> State:
        """The parameter's state: made on first use, and kept in step with its device, dtype and rule."""
        memory = self._memories.get(param.id)
        if memory and memory.config is config and memory.dtype is param.dtype and memory.device is param.device:
            return memory.state

        with lasting():
            state = first_state(config, path, param)
            for name, fresh in state.items():
                if memory and memory.config._rule is config._rule and name in memory.state:
                    state[name] = memory.state[name]
                    writes.move(state[name], fresh.dtype, fresh.device)
                    if isinstance(memory.state, StackedState):
                        memory.state.restart_unused(name, fresh)
        self._memories[param.id] = _Memory(state, config, param.dtype, param.device)
        if memory:
            self._revision = Revision()
        return state

    # Saving and restoring

    def state_dict(self, model: Model) -> dict[str, Any]:
        """A copy of all that the optimizer has learnt, by the paths in `model`. Its settings are not in it."""
        return copy.deepcopy(self.__saved_state__(model))

    def load_state_dict(self, model: Model, state: Mapping[str, Any]) -> None:
        """Restore a `state_dict`, matching by path. If anything does not fit, nothing changes."""
        to_the_end([self.__prepare_load__(model, state)])

    def _rules(self, model: Model) -> Iterator[tuple[str, Tensor, BaseRule]]:
        groups = assign_groups(self._groups, model)
        for path, param in named_parameters(model):
            yield path, param, (param.id in groups and groups[param.id].config) or self.config

    def __saved_state__(self, model: Model) -> dict[str, Any]:
        host_only("saving an optimizer", "Save it outside the function.")
        parameters = {
            path: {"rule": config._rule._kind(), "state": dict(self._state_of(path, param, config))}
            for path, param, config in self._rules(model)
            if self._memories.claim(param.id)
        }
        if self._memories and not parameters:
            raise ValueError("This optimizer has never stepped this model, so it has no state for it. Pass its own.")
        saved: dict[str, Any] = {"version": 1, "step": self.step_count, "parameters": parameters}
        if (last := self.last_lr) is not None:
            saved["last_lr"] = list(last) if isinstance(last, tuple) else last
        return saved | {"schedule": self._schedule_state.export()}

    def __prepare_load__(self, model: Model, saved: Mapping[str, Any]) -> Callable[[], None]:
        """Check `saved`, and return the function that loads it and cannot fail."""
        host_only("loading an optimizer", "Load it outside the function.")
        require_version(saved, "an optimizer", ["step", "parameters", "schedule"])
        if not _is_well_formed(saved):
            raise StateMismatchError(["the optimizer's step count, rate or table of parameters is not valid"])
        step, entries, paths = int(saved["step"]), dict(saved["parameters"]), paths_by_id(model)
        problems, memories, targets, values = [], {}, {}, {}
        for path, param, config in self._rules(model):
            entry = next((entries.pop(alias) for alias in paths[param.id] if alias in entries), None)
            if entry is None:  # it had not been stepped yet
                continue
            if entry["rule"] != (rule := config._rule._kind()):
                problems.append(f"'{path}' has state for {entry['rule']}, but its rule is {rule}")
                continue
            known = self._memories.claim(param.id)
            state = self._state_of(path, param, config) if known else first_state(config, path, param)
            memories[param.id] = _Memory(state, config, param.dtype, param.device)
            targets.update({f"{path}/{name}": tensor for name, tensor in state.items()})
            values.update({f"{path}/{name}": value for name, value in entry["state"].items()})
        problems += [f"the optimizer has state for '{path}', which is not in the model" for path in entries]
        load_tensors, _ = prepare_load(targets, values, strict=True, problems=problems)
        load_schedule = self._schedule_state.prepare_load(saved["schedule"])

        def commit() -> None:
            load_tensors()
            load_schedule()
            self._count.assign(step)
            self._latest_rate.set(saved.get("last_lr"))
            others = {key: memory for key, memory in self._memories.items() if key not in paths}
            if (others | memories).keys() != self._memories.keys():
                self._revision = Revision()
            self._memories = ById(others | memories)

        return commit


def _is_well_formed(saved: Mapping[str, Any]) -> bool:
    step, table, last = saved["step"], saved["parameters"], saved.get("last_lr")
    rates = [] if last is None else last if last and isinstance(last, list) else [last]
    if not all(isinstance(rate, float) and rate >= 0 for rate in rates):
        return False
    if not (isinstance(step, numbers.Real) and 0 <= float(step) < 2**63 and step == int(float(step))):
        return False
    return isinstance(table, Mapping) and all(
        isinstance(entry, Mapping) and "rule" in entry and isinstance(entry.get("state"), Mapping)
        for entry in table.values()
    )


def model_to_hold(params: Model) -> Model:
    """`params` in a form that an optimizer can keep and walk at every step."""
    model = list(params) if isinstance(params, Iterator) else params
    if isinstance(model, list) and any(map(_is_pytorchs_group, model)):
        raise TypeError(f"Pass the model itself, and add groups after. {for_attribute('opt', 'add_param_group')}")
    if not named_parameters(model):
        raise ValueError("The optimizer got no parameters. Pass the module, or a list of its parameters.")
    return model


def _is_pytorchs_group(item: object) -> bool:
    return isinstance(item, dict) and "params" in item and any(isinstance(x, numbers.Real) for x in item.values())


def count_parameters(model: Model) -> str:
    sizes = [param.size for _, param in named_parameters(model)]
    return f"{sum(sizes):,} parameters in {len(sizes)} tensor{'s' * (len(sizes) != 1)}"


class Matched(NamedTuple):
    """The parameters to update and their gradients, by path."""

    params: dict[str, Tensor]
    grads: dict[str, Tensor]
    flags: dict[str, Tensor]  # whether the gradient exists, for those where compiled code decides that


def match_gradients(model: Model, given: Any) -> Matched:
    params, found, flags = {}, {}, {}
    is_sure = False  # whether some gradient belongs to the model in every call
    everything, ignore_freezing = named_parameters(model), False
    if not isinstance(given, (Gradients, MultiGradientsParams, GradAdaptor)):
        sums: dict[int, Tensor] = {}
        for key, part in paired_leaves(model, given):
            sums[key] = sums[key] + part if key in sums else part
        given = Gradients(sums)
        # mg.grad needs no requires_grad, so plain tensors that all lack it are not frozen.
        ignore_freezing = all(type(param) is Tensor and not param.requires_grad for _, param in everything)
    grads = GradAdaptor(given)
    for path, param in everything:
        grad = take_entry(grads, param.id)
        if grad is None:
            continue
        if isinstance(grad, Conditional):
            grad, flags[path] = grad
        else:
            is_sure = True
        if not (param.requires_grad or ignore_freezing):
            continue
        if not fits(grad, param):
            if grad.shape != param.shape:
                raise ShapeError(f"'{path}' has shape {param.shape}, but its gradient has shape {grad.shape}.")
            grad = as_tensor(grad, param.dtype).to(param.device)
        params[path], found[path] = param, grad
    if not is_sure:
        if not flags:
            raise _no_gradients()
        check_range(reduce(operator.or_, flags.values()).astype(int64), 1, 1, _no_gradients)
    return Matched(params, found, flags)


def _no_gradients(*value: object) -> Exception:
    return NoGradientsError(
        "None of these gradients belongs to a parameter of this model.",
        "Are they from another model or a deepcopy? Is every parameter frozen, or are the weights plain tensors "
        "instead of nn.Parameter?",
    )
