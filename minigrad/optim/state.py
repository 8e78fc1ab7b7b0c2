"""What an optimizer keeps from step to step, and how that is saved and restored.

`OptimizerState` is the base of `OptimizerAdaptor`, so that `adaptor.py` holds nothing but the step. A parameter's
state is the dict of tensors that the update rule keeps for it, such as Adam's two moving averages. In memory, states
are kept by the parameter's id. Ids differ from process to process, so saved states are kept by the parameter's path
in the model, such as "0.weight".
"""

from __future__ import annotations

import copy
import numbers
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self

from minigrad.autodiff.models import Model, named_parameters, paths_by_id
from minigrad.core import Device, DType, Tensor, Tracked, current, int64, outside_trace, refuse_while_tracing
from minigrad.core.change_tracking import Revision
from minigrad.core.errors import StateMismatchError
from minigrad.core.id_maps import ById
from minigrad.core.slots import array_of, set_name
from minigrad.files.loading import SavedState, StateDict, prepare_load, require_version
from minigrad.ops import writes
from minigrad.ops.writes import run_uninterrupted
from minigrad.optim.base_rule import BaseRule, State
from minigrad.optim.ensemble_updates import StackedState, initial_state
from minigrad.optim.groups import Group, Selector, assign_groups
from minigrad.optim.latest_rate import LastRate, LatestRate
from minigrad.optim.rule_calls import KernelCache
from minigrad.optim.schedule_state import ScheduleState

_FLUSH_EVERY = 64  # the number of steps between flushes of tiny numbers from the state


@dataclass
class _StateEntry:
    """One parameter's state, with the config, dtype and device that the state was made for."""

    state: State
    config: BaseRule
    dtype: DType
    device: Device


class OptimizerState(Tracked):
    """The base of `OptimizerAdaptor`. It holds the config, the groups, each parameter's state and the step count."""

    # `mg.jit` traces a function again when an attribute that it has read changes, but it does not check these four.
    # In place of `_state_table`, it checks `_revision`.
    __unguarded__ = ("_state_table", "_kernel_cache", "_schedule_state", "_latest_rate")

    def __init__(self, config: BaseRule) -> None:
        refuse_while_tracing("making an optimizer", "Make it once, outside the function.")
        if not isinstance(config, BaseRule):
            raise TypeError(f"Expected a config such as optim.AdamWConfig(), but got {config!r}.")
        self.config: Any = config
        self._groups: tuple[Group, ...] = ()
        self._state_table = ById[_StateEntry]()
        self._kernel_cache = KernelCache()
        self._schedule_state = ScheduleState()
        self._latest_rate = LatestRate()
        # This token is replaced when entries of `_state_table` are, so that `mg.jit` traces its steps again.
        self._revision = Revision()
        # The step count is a tensor, so that compiled code can advance it.
        self._count = set_name(Tensor(0, int64), "step_count")

    @property
    def step_count(self) -> int:
        """The number of steps taken so far, which is the step number that a schedule gets next."""
        return self._count.item()

    @property
    def last_lr(self) -> LastRate:
        """The learning rate of the latest step, before any group's `lr_scale`.

        It is None before the first step, and a tuple if each member of an ensemble had its own rate.
        """
        return self._latest_rate.get()

    def add_group(self, selector: Selector, config: BaseRule | None = None, lr_scale: float = 1.0) -> Self:
        """Give some parameters their own config, or multiply their learning rate by `lr_scale`. Return the optimizer.

        `selector` is a glob on the parameter's path, such as `"*.bias"`, or a function of `(path, parameter)`.
        The last group that matches a parameter wins. A step raises if some group matches no parameter.
        """
        refuse_while_tracing("adding a group", "Add it outside the function.")
        self._groups = (*self._groups, Group(selector, config, lr_scale))
        return self

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(self._description())})"

    def _description(self) -> list[str]:
        """Return the parts of the repr. The step count and the rate are left out while `mg.jit` traces."""
        parts = [repr(self.config)]
        if self._groups:
            parts.append(f"groups={list(self._groups)}")
        if current().values_known:
            parts += [f"step_count={self.step_count}", f"last_lr={self.last_lr}"]
        return parts

    def _is_time_to_flush(self) -> bool:
        """Return whether this step sets the state's subnormal (tiny) floats to zero. Those are slow on some CPUs."""
        # While `mg.jit` traces, the step count has no value to test, so compiled code flushes at every step.
        return not current().values_known or int(array_of(self._count)) % _FLUSH_EVERY == _FLUSH_EVERY - 1

    def _state_of(self, path: str, param: Tensor, config: BaseRule) -> State:
        """Return the parameter's state, which is created on first use.

        If the parameter's dtype or device has changed, the state is converted to match. If the config has changed,
        the tensors carry over as long as it is of the same class, and otherwise the state starts afresh.
        """
        entry = self._state_table.get(param.id)
        if entry and entry.config is config and entry.dtype is param.dtype and entry.device is param.device:
            return entry.state

        # The state outlives this call, so it must be made of real tensors even while `mg.jit` traces.
        with outside_trace():
            state = initial_state(config, path, param)
            for name, fresh in state.items():
                if entry and entry.config._rule_class is config._rule_class and name in entry.state:
                    state[name] = entry.state[name]
                    writes.move(state[name], fresh.dtype, fresh.device)
                    if isinstance(entry.state, StackedState):
                        # In an ensemble, members that have not been using this tensor start it afresh.
                        entry.state.restart_unused(name, fresh)
        self._state_table[param.id] = _StateEntry(state, config, param.dtype, param.device)
        if entry:
            self._revision = Revision()
        return state

    # Saving and restoring

    def state_dict(self, model: Model) -> StateDict:
        """Return a copy of the step count and of each parameter's state, by the parameter's path in `model`.

        The hyperparameters and the groups are not in it.
        """
        return copy.deepcopy(self.__saved_state__(model))

    def load_state_dict(self, model: Model, state: SavedState) -> None:
        """Restore a `state_dict`, matching parameters by path in `model`. If any does not fit, nothing changes."""
        run_uninterrupted([self.__prepare_load__(model, state)])

    def _parameters_with_configs(self, model: Model) -> Iterator[tuple[str, Tensor, BaseRule]]:
        """Yield `(path, parameter, config)`, with the config of the parameter's group or else the optimizer's own."""
        groups = assign_groups(self._groups, model)
        for path, param in named_parameters(model):
            group = groups.get(param.id)
            yield path, param, (group and group.config) or self.config

    def __saved_state__(self, model: Model) -> StateDict:
        """Return what a checkpoint saves. Unlike `state_dict`, it holds the state's own tensors, and not copies."""
        refuse_while_tracing("saving an optimizer", "Save it outside the function.")
        # "rule" is the format's key for the name of the config's class. Parameters with no step yet are left out.
        # `claim` is like `get`, but also takes back an entry that has moved to a copy of the parameter.
        parameters = {
            path: {"rule": config._rule_class._kind(), "state": dict(self._state_of(path, param, config))}
            for path, param, config in self._parameters_with_configs(model)
            if self._state_table.claim(param.id)
        }
        if self._state_table and not parameters:
            raise ValueError("This optimizer has never stepped this model, so it has no state for it. Pass its own.")
        saved: StateDict = {"version": 1, "step": self.step_count, "parameters": parameters}
        last = self.last_lr
        if last is not None:
            saved["last_lr"] = list(last) if isinstance(last, tuple) else last
        return saved | {"schedule": self._schedule_state.export()}

    def __prepare_load__(self, model: Model, saved: SavedState) -> Callable[[], None]:
        """Check `saved` without loading it, and return a function that loads it and cannot fail."""
        refuse_while_tracing("loading an optimizer", "Load it outside the function.")
        require_version(saved, "an optimizer", ["step", "parameters", "schedule"])
        if not _is_well_formed(saved):
            raise StateMismatchError(["the optimizer's step count, rate or table of parameters is not valid"])
        step = int(saved["step"])
        unclaimed = dict(saved["parameters"])  # the saved entries that no parameter has matched yet
        paths = paths_by_id(model)
        problems: list[str] = []
        new_entries: dict[int, _StateEntry] = {}
        targets: dict[str, Tensor] = {}  # the state's tensors, under keys such as "0.weight/m"
        values: dict[str, Tensor] = {}  # the saved values, under the same keys
        for path, param, config in self._parameters_with_configs(model):
            # A tied parameter has several paths, and may have been saved under any of them.
            saved_entry = next((unclaimed.pop(alias) for alias in paths[param.id] if alias in unclaimed), None)
            if saved_entry is None:  # the parameter had not been stepped before the save
                continue
            kind = config._rule_class._kind()
            if saved_entry["rule"] != kind:
                problems.append(f"'{path}' has state for {saved_entry['rule']}, but its config is {kind}")
                continue
            # Existing tensors are loaded in place, since compiled steps may be using them.
            has_state = self._state_table.claim(param.id)
            state = self._state_of(path, param, config) if has_state else initial_state(config, path, param)
            new_entries[param.id] = _StateEntry(state, config, param.dtype, param.device)
            targets.update({f"{path}/{name}": tensor for name, tensor in state.items()})
            values.update({f"{path}/{name}": value for name, value in saved_entry["state"].items()})
        problems += [f"the optimizer has state for '{path}', which is not in the model" for path in unclaimed]
        load_tensors, _ = prepare_load(targets, values, strict=True, problems=problems)
        load_schedule = self._schedule_state.prepare_load(saved["schedule"])

        def commit() -> None:
            load_tensors()
            load_schedule()
            self._count.assign(step)
            self._latest_rate.set(saved.get("last_lr"))
            # The optimizer may also step other models, whose state stays as it is.
            others = {key: entry for key, entry in self._state_table.items() if key not in paths}
            if (others | new_entries).keys() != self._state_table.keys():
                self._revision = Revision()
            self._state_table = ById(others | new_entries)

        return commit


def _is_well_formed(saved: SavedState) -> bool:
    """Return whether the rate, the step count and the table of parameters in `saved` have valid types and ranges."""
    step = saved["step"]
    table = saved["parameters"]
    last_lr = saved.get("last_lr")
    if last_lr is not None:
        rates = last_lr if last_lr and isinstance(last_lr, list) else [last_lr]
        if not all(isinstance(rate, float) and rate >= 0 for rate in rates):
            return False
    # The step count must be a whole number that fits in an int64.
    if not (isinstance(step, numbers.Real) and 0 <= float(step) < 2**63 and step == int(float(step))):
        return False
    return isinstance(table, Mapping) and all(
        isinstance(entry, Mapping) and "rule" in entry and isinstance(entry.get("state"), Mapping)
        for entry in table.values()
    )
