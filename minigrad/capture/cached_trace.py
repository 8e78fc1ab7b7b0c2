"""One trace of a function: which calls it fits, and how it is replayed."""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import numpy as np

from minigrad.capture.arguments import LEAF_TAGS, is_gradients, keys_of, parts
from minigrad.capture.compile_budget import load
from minigrad.capture.results import EscapedTensors
from minigrad.capture.trace_attempt import NoReplayReason, TraceAttempt, kind_of
from minigrad.compiler.code_cache import Code, find_code
from minigrad.compiler.cpu.bridge import Bridge
from minigrad.core import Array, Tensor, note_change
from minigrad.core.slots import (
    array_of,
    mark_owners_written,
    mark_written,
    mention,
    node_of,
    owner_of,
    written_at,
)
from minigrad.graph.cache_key import GraphKey
from minigrad.guards import trust
from minigrad.guards.guard_kinds import Guard, Role, Source, same, tensor_guards
from minigrad.guards.guard_set import GuardSet
from minigrad.random import stream


class Sharing:
    """Which tensor arguments cannot be treated as memory apart from all the rest."""

    def __init__(self, run: TraceAttempt) -> None:
        tracer = run.tracer
        self._free = list(run.free.values())
        self._owners = {owner_of(tensor) for tensor in tracer.state}
        self.written_state = {owner for owner in tracer.written if owner in self._owners}
        self.written_arguments = [i for x, i in run.free.items() if tracer.is_written(x)]

    def entangled(self, leaves: list[Any]) -> list[int]:
        found = []
        for i in self._free:
            if owner_of(leaves[i]) in self.written_state:
                found.append(i)
        for i in self.written_arguments:
            owner, flags = owner_of(leaves[i]), array_of(leaves[i]).flags
            sharers = [j for j in self._free if owner_of(leaves[j]) is owner]
            is_simple = flags.c_contiguous and getattr(flags, "writeable", True) and node_of(owner) is None
            if len(sharers) > 1 or owner in self._owners or not is_simple:
                found += sharers
        return found


class CachedTrace:
    """A run's graph. With no `verdict` against it, it serves later calls for as long as `values_for` says so."""

    def __init__(
        self, run: TraceAttempt, sharing: Sharing, verdict: NoReplayReason | None, survivors: EscapedTensors | None
    ) -> None:
        tracer, self.result, self.sharing, self.verdict = run.tracer, run.result, sharing, verdict
        self.graph, self.sources = tracer.finish([]), tracer.sources
        self.graph.outputs = [*self.result.vars, *(survivors.outputs() if survivors else ())]
        self.graph_key, self.state = GraphKey(self.graph), set(tracer.state)
        self.used_at, self.answers = 0, tracer.answers()
        self.call: Any = None
        self.run: Any = None  # `call`, or the same in C
        self.shortcut: Any = None  # once it has taken up the bridge
        self._code: Code | None = None
        self.inputs = [(place, place in run.free.values()) for place in run.inputs.places]
        self.asks, self.schedules = list(self.sources.host.values()), run.schedules
        self._has_users_ops = tracer.has_run_users_ops
        asks_in_a_loop = self.schedules.has_users_code and tracer.has_loops
        self.may_need_eager_mode = tracer.makes_assumptions or asks_in_a_loop  # in the middle of its compiled code
        if asks_in_a_loop:  # on this first call, the Python has run already
            self.schedules.guards = GuardSet(guard.renewed() for guard in run.watches)
        self.has_returned = False  # whether its tensors had been replaced by others once, and have come back
        draws = stream.generator in sharing.written_state
        self.lock: AbstractContextManager[object] = stream.lock if draws else nullcontext()
        self.switches: Sequence[Callable[[list[Any]], object]] = ()
        self.example = self.inputs_from(run.inputs.formulas.values)  # for `report`
        if verdict is None:
            self._guard(run)

    # Which calls it fits

    def _guard(self, run: TraceAttempt) -> None:
        arguments, tracer, read_set = run.arguments, run.tracer, run.read_set
        leaves, self.switches = arguments.leaves, run.switches()
        source = Source("a tensor", read_set.root.line, True)
        watches = run.watches + [w for x in tracer.state if x not in read_set.tensors for w in tensor_guards(source, x)]
        for x, traced in tracer.state.items():
            if traced.memory.home in tracer.fixed:
                watches.append(Guard(source._replace(label=mention(x)), partial(written_at, x), role=Role.CONTENTS))
        self.guards = GuardSet(guard for guard in watches if guard.role is not Role.LOG)
        self.formulas = run.inputs.formulas.finish([*run.inputs.places, *self.result.places])

        self._real = run.real and operator.itemgetter(*run.real, run.real[0])
        self._real_values = self._real and self._real(leaves)
        self._real_names = {i: (arguments.name_of(i), leaves[i]) for i in run.real[:16]}
        # A tensor that the function also finds by itself, or whose id it uses, has to be the same one next time.
        self._known = [*(read_set.seen.values() if read_set.compares_identity else read_set.tensors), *tracer.state]
        self.reached = set(map(id, [*self._known, *self.sharing.written_state]))
        own = {i for x, i in run.free.items() if x in read_set.tensors or x.id in self.result.ints}
        self._pins: list[Any] = [(i, id, id(leaves[i]), leaves[i]) for i in own]
        self._pins += [(i, array_of, array_of(leaves[i]), None) for i in run.choices.as_state]
        self._pins += [(run.free[x], read, read(x), None) for x, read in tracer.dependencies if x in run.free]
        others = [i for i, leaf in enumerate(leaves) if kind_of(leaf) in ("tensor", "array")]
        self._strangers = [i for i in others if id(leaves[i]) not in self.reached]
        specs = [part for part in parts(arguments.spec) if part[0] in LEAF_TAGS]
        counts = Counter(specs[i] for i in others)
        self.alike = [i for i in others if counts[specs[i]] > 1]
        self._aliases = _aliases(leaves, self.alike)
        self._free = list(run.free.values())
        self._map_keys = read_set.integer_keys.union(*map(keys_of, filter(is_gradients, parts(arguments.spec))))
        self._looked_up = self._ids_in_maps(leaves)
        is_special = self._real or self._pins or self._map_keys or self.sharing.written_arguments
        # If so, any tensors and arrays fit that are apart from each other and from all that it has reached.
        self.is_ordinary = not is_special and self._aliases == self.alike

    def end_first_call(self) -> None:
        self.schedules.guards = self.guards if self.verdict is None else None

    def is_for_replaced_objects(self) -> bool:
        """Whether a variable that it has read has been given another object since, such as a new model."""
        return any(w.role is not Role.NAMES and not trust.is_constant(w.value) for w in self.guards.all_changed())

    def values_for(self, leaves: list[Any]) -> list[Any] | str:
        """What `replay` needs for a call with the same description, or why this trace cannot serve it."""
        if why := self._misfit(leaves):
            return why
        if (guard := self.guards.changed()) is not None:
            return f"{guard.source.line}: {guard.source.label} has changed"
        return leaves if self.formulas is None else self.formulas(leaves)

    def _misfit(self, leaves: list[Any]) -> str | None:
        if self._real and not same(self._real(leaves), self._real_values):
            names = [name for i, (name, value) in self._real_names.items() if not same(leaves[i], value)]
            return f"the argument '{names[0]}' has another value" if names else "an argument has another value"
        for i, read, value, _ in self._pins:
            if (now := read(leaves[i])) is not value and not same(now, value):
                return "it depends on which tensor is passed, and gets another"
        for i in self._strangers:
            if id(leaves[i]) in self.reached:
                return "it is passed a tensor that it also finds by itself"
        if self.alike and _aliases(leaves, self.alike) != self._aliases:
            return "it is passed one tensor twice, or no longer is"
        if self._map_keys and self._ids_in_maps(leaves) != self._looked_up:
            return "it looks a tensor up by id, and gets another"
        return "an argument shares memory with a tensor that it changes" if self.sharing.entangled(leaves) else None

    def _ids_in_maps(self, leaves: list[Any]) -> dict[int, int]:
        return {i: leaves[i].id for i in self._free if leaves[i].id in self._map_keys}

    # Its code

    @property
    def code(self) -> Code:
        if self._code is None:
            self._code = find_code(self.graph, self.sources, self.graph_key)
        return self._code

    def load(self, wait: bool) -> bool:
        """Whether it can be replayed now."""
        if self.call is None:
            call = load(self.code, self.sources, self.graph_key, wait)
            if call is not None:
                self.run, self.call = self._locked(call), call
        return self.call is not None

    def take_up(self, bridge: Bridge) -> None:
        """From now on, C tests the guards and starts the step."""
        self.guards.use(bridge)
        self.run = self._locked(self.call.in_c(bridge) if hasattr(self.call, "in_c") else self.call)

    def _locked(self, run: Callable[[list[Any]], Any]) -> Callable[[list[Any]], Any]:
        lock = self.lock

        def run_with_the_lock(inputs: list[Any]) -> Any:
            with lock:
                return run(inputs)

        return run if isinstance(lock, nullcontext) else run_with_the_lock

    # Replaying

    def inputs_from(self, values: list[Any]) -> list[Any]:
        return [array_of(values[place]) if is_tensor else values[place] for place, is_tensor in self.inputs]

    def replay(self, values: list[Any]) -> Any:
        inputs = []
        for place, is_tensor in self.inputs:
            inputs.append(array_of(values[place]) if is_tensor else values[place])
        for ask in self.asks:
            inputs.append(ask())
        outputs = self.result.wrap(self.run(inputs))
        for switch in self.switches:
            switch(values)
            note_change()
        self.date_writes(values)
        return self.result.build(outputs, values)

    def date_writes(self, values: list[Any]) -> None:
        mark_owners_written(self.sharing.written_state)
        for i in self.sharing.written_arguments:
            mark_written(values[i])

    def written_owners(self, values: list[Any]) -> set[Tensor]:
        """The tensors whose memory a call changes."""
        return self.sharing.written_state | {owner_of(values[i]) for i in self.sharing.written_arguments}

    def can_repeat(self, batch: list[Tensor], leaves: list[Any]) -> bool:
        """Whether a call leaves nothing for Python to do, or to look at again, before that for the next batch."""
        is_first = leaves[0] is batch[0] and self.inputs[: len(batch)] == [(i, True) for i in range(len(batch))]
        return (
            is_first
            and not (self.result.has_numbers or self.result.logs or self.switches)
            and not (self._has_users_ops or self.may_need_eager_mode)
            and hasattr(self.call, "repeat")
            and self.schedules.are_pure()
        )

    def replay_many(self, values: list[Any], stacks: list[Array], done: np.ndarray) -> Any:
        """`replay` with each row of `stacks` as the first leaves. `done[0]` counts the calls that end."""
        others = self.inputs_from(values)[len(stacks) :]
        try:
            with self.lock:
                arrays = self.call.repeat(stacks, others, self.asks, bool(self.schedules.sources), done)
        finally:
            if done[0]:
                self.date_writes(values)
        return self.result.build(self.result.wrap(arrays), values)


def _aliases(leaves: list[Any], positions: list[int]) -> list[int]:
    first: dict[int, int] = {}
    return [first.setdefault(id(leaves[i]), i) for i in positions]
