"""What an optimizer remembers from step to step, and how that is saved and restored."""

from __future__ import annotations

import copy
import numbers
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from minigrad.autodiff.models import Model, named_parameters, paths_by_id
from minigrad.core import Device, DType, Tensor, Tracked, current, host_only, int64, outside_trace
from minigrad.core.change_tracking import Revision
from minigrad.core.errors import StateMismatchError
from minigrad.core.id_maps import ById
from minigrad.core.slots import set_name
from minigrad.files.loading import prepare_load, require_version
from minigrad.ops import writes
from minigrad.ops.writes import to_the_end
from minigrad.optim.base_rule import BaseRule, State
from minigrad.optim.ensemble_updates import StackedState, first_state
from minigrad.optim.groups import Group, assign_groups
from minigrad.optim.latest_rate import LastRate, LatestRate
from minigrad.optim.rule_calls import Notes
from minigrad.optim.schedule_state import ScheduleState


@dataclass
class _Memory:
    """One parameter's state, and what it was made for."""

    state: State
    config: BaseRule
    dtype: DType
    device: Device


class OptimizerState(Tracked):
    """The base of `OptimizerAdaptor`: its settings, each parameter's state by id, and the count of its steps."""

    __unguarded__ = ("_memories", "_notes", "_schedule_state", "_latest_rate")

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

    def _state_of(self, path: str, param: Tensor, config: BaseRule) -> State:
        """The parameter's state: made on first use, and kept in step with its device, dtype and rule."""
        memory = self._memories.get(param.id)
        if memory and memory.config is config and memory.dtype is param.dtype and memory.device is param.device:
            return memory.state

        with outside_trace():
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
