"""One finished trace of a function: which later calls it fits, and how it is replayed.

A *trace* is the graph of tensor ops from one run of the function's Python. To *replay* it is to run its compiled code
in place of the function. `jitted.py` only offers a trace the calls whose arguments have the right structure, shapes
and dtypes. `CachedTrace.values_for` then checks three more things:

1. The arguments relate to each other, and to the function's own tensors, as they did. For example, a trace of
   `f(a, a)` has a single input, so it does not fit `f(a, b)`.
2. The guards hold: the Python variables and attributes that the function read are unchanged.
3. Each decision that Python made from number and array arguments has the same outcome (`argument_expressions.py`).

A *leaf* is a tensor, an array or a number among the arguments, and its *position* is its index in the list of leaves.
The *state* is the tensors that the function finds by itself, such as parameters. A tensor's *owner* is the tensor whose
memory it uses: itself, unless it is a view. A *proxy* stands in for a leaf during the trace, so that the trace also
fits other values of that leaf (`proxies.py`).
"""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import numpy as np

from minigrad.capture.argument_expressions import SlotValues
from minigrad.capture.arguments import LEAF_TAGS, Leaf, is_gradients, keys_of, parts
from minigrad.capture.compile_budget import load
from minigrad.capture.results import EscapedTensors
from minigrad.capture.trace_attempt import NoReplayReason, TraceAttempt, kind_of
from minigrad.compiler.code_cache import CachedCode, find_code
from minigrad.compiler.cpu.bridge import Bridge
from minigrad.compiler.ir import CodeInput, CompiledCall
from minigrad.core import Array, Tensor, note_change
from minigrad.core.dtypes import DEFAULTS
from minigrad.core.slots import (
    array_of,
    describe_tensor,
    mark_owners_written,
    mark_written,
    node_of,
    owner_of,
    written_at,
)
from minigrad.graph.cache_key import GraphKey
from minigrad.guards import trust
from minigrad.guards.guard_kinds import Guard, Role, Source, same, tensor_guards
from minigrad.guards.guard_set import GuardSet
from minigrad.random import stream

# Of the leaves that were passed without proxies, this many keep their argument's name for messages.
_MAX_NAMED_LEAVES = 16


class MemorySharing:
    """Which memory a trace writes, and which arguments would make those writes go wrong.

    The graph treats each tensor argument as memory of its own. That is wrong if the function writes to memory that an
    argument shares, as in `step(w[::-1])` where `step` updates `w`.

    Attributes:
        written_state: The owners of the state that the trace writes.
        written_arguments: The positions of the tensor arguments that the trace writes.
    """

    def __init__(self, attempt: TraceAttempt) -> None:
        tracer = attempt.tracer
        self._input_positions = list(attempt.tensor_inputs.values())
        self._state_owners = {owner_of(tensor) for tensor in tracer.state}
        self.written_state = {owner for owner in tracer.written if owner in self._state_owners}
        self.written_arguments = [i for x, i in attempt.tensor_inputs.items() if tracer.is_written(x)]

    def conflicts(self, leaves: list[Leaf]) -> list[int]:
        """Return the positions of the tensors among `leaves` that cannot be treated as memory of their own."""
        found = []
        for i in self._input_positions:
            if owner_of(leaves[i]) in self.written_state:
                found.append(i)
        for i in self.written_arguments:
            owner = owner_of(leaves[i])
            flags = array_of(leaves[i]).flags
            sharers = [j for j in self._input_positions if owner_of(leaves[j]) is owner]
            can_write_directly = flags.c_contiguous and getattr(flags, "writeable", True) and node_of(owner) is None
            if len(sharers) > 1 or owner in self._state_owners or not can_write_directly:
                found += sharers
        return found


class CachedTrace:
    """The graph of a successful `TraceAttempt`, with all that is needed to run it.

    Args:
        no_replay_reason: Why the trace can serve only the call that made it, or None if later calls may replay it.
            Only a trace that may be replayed has `guards`, and supports `values_for`.
        escaped: The tensors that outlive the call, for which the graph gets extra outputs.
    """

    def __init__(
        self,
        attempt: TraceAttempt,
        sharing: MemorySharing,
        no_replay_reason: NoReplayReason | None,
        escaped: EscapedTensors | None,
    ) -> None:
        tracer = attempt.tracer
        self.result = attempt.result
        self.sharing = sharing
        self.no_replay_reason = no_replay_reason

        self.graph = tracer.finish([])
        self.graph.outputs = [*self.result.vars, *(escaped.outputs() if escaped else ())]
        self.graph_key = GraphKey(self.graph)
        self.sources = tracer.sources
        self.state = set(tracer.state)

        # For each argument of the graph: its slot in the list that `values_for` returns, and whether it is a tensor.
        self.inputs = [(slot, slot in attempt.tensor_inputs.values()) for slot in attempt.proxy_context.input_slots]
        # The graph's other inputs are *host values*: numbers that Python supplies on each call, such as a schedule's
        # rate. These are the functions that supply them, and the values that they gave in the traced call.
        self.host_callbacks = list(self.sources.host.values())
        self.host_values = tracer.answers()
        self.schedules = attempt.schedules

        self._code: CachedCode | None = None
        # The compiled code, as a function from a list of inputs to a list of arrays. `load` sets it.
        self.call: Any = None
        # What a replay calls: `call`, or a version that starts the code from C, wrapped so that it holds `lock`.
        self.run: Any = None
        # The function from `fast_dispatch.py` that handles a whole call. `jitted.py` sets it after `use_bridge`.
        self.shortcut: Any = None

        # The number of the latest call that looked this trace up. The cache evicts the trace with the lowest.
        self.used_at = 0
        # Whether the cache dropped an earlier trace of the same state as outdated, and that state is now in use again.
        # If so, the cache does not repeat its mistake by dropping this trace as outdated.
        self.state_has_come_back = False

        self._has_custom_ops = tracer.has_run_custom_ops
        may_call_schedule_in_loop = self.schedules.has_users_code and tracer.has_loops
        # Whether the compiled code may stop part of the way through, and hand the call over to eager mode.
        self.may_need_eager_mode = tracer.makes_assumptions or may_call_schedule_in_loop
        if may_call_schedule_in_loop:
            # On this first call the function's Python has run already, so a schedule's changes are measured from now.
            self.schedules.guards = GuardSet(guard.renewed() for guard in attempt.guards)

        # Calls that draw random numbers run one at a time, so that no two threads get the same numbers.
        draws = stream.generator in sharing.written_state
        self.lock: AbstractContextManager[object] = stream.lock if draws else nullcontext()
        # These repeat the function's changes to flags, as by `model.eval()`, after each replay.
        self.flag_setters: Sequence[Callable[[list[Leaf]], object]] = ()
        # `step.report()` times the code on these inputs.
        self.example_inputs = self.inputs_from(attempt.proxy_context.expressions.values)

        if no_replay_reason is None:
            self.flag_setters = attempt.flag_setters()
            self.guards = _guards_for_replay(attempt)
            wanted_slots = [*attempt.proxy_context.input_slots, *self.result.slots]
            # This computes the values from the leaves. It is None if the leaves are all the values that are needed.
            self.compute_values = attempt.proxy_context.expressions.finish(wanted_slots)
            self._prepare_argument_checks(attempt)

    # Which calls the trace fits

    def _prepare_argument_checks(self, attempt: TraceAttempt) -> None:
        """Note all that `_argument_mismatch` compares with later calls."""
        arguments, tracer, read_set = attempt.arguments, attempt.tracer, attempt.read_set
        leaves = arguments.leaves
        tensor_inputs = attempt.tensor_inputs

        # A leaf that was passed without a proxy is baked into the graph, so it must keep its value. The first position
        # is repeated because `itemgetter` returns a tuple only for two items or more.
        real = attempt.real_positions
        self._get_fixed_leaves = operator.itemgetter(*real, real[0]) if real else None
        self._fixed_leaves = self._get_fixed_leaves(leaves) if self._get_fixed_leaves else None
        self._named_fixed_leaves = {i: (arguments.name_of(i), leaves[i]) for i in real[:_MAX_NAMED_LEAVES]}

        # These are the objects that the function has reached by itself. The list keeps their ids from being reused.
        self._reached = [*(read_set.seen.values() if read_set.compares_identity else read_set.tensors), *tracer.state]
        self.reached_ids = set(map(id, [*self._reached, *self.sharing.written_state]))

        # A *pin* says that `read(leaves[position])` must keep its value. It is (position, read, value, an object to
        # keep alive). A tensor that the function also finds by itself, or whose id it returns, must be the same
        # tensor next time. One that was treated as state must have the same array. Ops may have asked for more pins.
        identified = {i for x, i in tensor_inputs.items() if x in read_set.tensors or x.id in self.result.ints}
        self._pins: list[Any] = [(i, id, id(leaves[i]), leaves[i]) for i in identified]
        self._pins += [(i, array_of, array_of(leaves[i]), None) for i in attempt.choices.as_state]
        self._pins += [(tensor_inputs[x], read, read(x), None) for x, read in tracer.dependencies if x in tensor_inputs]

        # If the function could not reach a tensor or an array argument by itself, the same must be true next time.
        non_numbers = [i for i, leaf in enumerate(leaves) if kind_of(leaf) in ("tensor", "array")]
        self._unreached_positions = [i for i in non_numbers if id(leaves[i]) not in self.reached_ids]

        # Two leaves can be the same object only if they have the same description. That sharing must not change.
        specs = [part for part in parts(arguments.spec) if part[0] in LEAF_TAGS]
        counts = Counter(specs[i] for i in non_numbers)
        self.lookalike_positions = [i for i in non_numbers if counts[specs[i]] > 1]
        self._aliases = _aliases(leaves, self.lookalike_positions)

        # A map of gradients is keyed by the ids of tensors, so `grads[x]` depends on which tensor `x` is.
        self._input_positions = list(tensor_inputs.values())
        keys_of_gradients = [keys_of(part) for part in parts(arguments.spec) if is_gradients(part)]
        self._map_keys = read_set.integer_keys.union(*keys_of_gradients)
        self._ids_among_keys = self._ids_in_maps(leaves)

        # If this is true, any tensors and arrays fit that are distinct from each other and from all that the function
        # has reached. That is simple enough for the fast dispatch to check in C.
        has_other_checks = real or self._pins or self._map_keys or self.sharing.written_arguments
        self.fits_any_distinct_leaves = not has_other_checks and self._aliases == self.lookalike_positions

    def end_first_call(self) -> None:
        """From here on, check the trace's own guards after each call of a user's schedule."""
        self.schedules.guards = self.guards if self.no_replay_reason is None else None

    def is_for_replaced_objects(self) -> bool:
        """Return whether a variable that the trace has read has since been given another object, such as a model."""
        # A guard with the role NAMES watches which attributes an object has, and not what any variable holds.
        return any(
            guard.role is not Role.NAMES and not trust.is_constant(guard.value) for guard in self.guards.all_changed()
        )

    def values_for(self, leaves: list[Leaf]) -> SlotValues | str:
        """Return the values that `replay` needs for a call with these leaves, or the reason why the trace does not fit.

        The values are the leaves, followed by what Python computes from them.
        """
        if reason := self._argument_mismatch(leaves):
            return reason
        failed = self.guards.changed()
        if failed is not None:
            return f"{failed.source.line}: {failed.source.label} has changed"
        return leaves if self.compute_values is None else self.compute_values(leaves)

    def _argument_mismatch(self, leaves: list[Leaf]) -> str | None:
        """Return the reason why the trace does not fit these leaves, or None if it does."""
        if self._get_fixed_leaves and not same(self._get_fixed_leaves(leaves), self._fixed_leaves):
            names = [name for i, (name, value) in self._named_fixed_leaves.items() if not same(leaves[i], value)]
            return f"the argument '{names[0]}' has another value" if names else "an argument has another value"
        for i, read, expected, _ in self._pins:
            now = read(leaves[i])
            if now is not expected and not same(now, expected):
                return "it depends on which tensor is passed, and gets another"
        for i in self._unreached_positions:
            if id(leaves[i]) in self.reached_ids:
                return "it is passed a tensor that it also finds by itself"
        if self.lookalike_positions and _aliases(leaves, self.lookalike_positions) != self._aliases:
            return "it is passed one tensor twice, or no longer is"
        if self._map_keys and self._ids_in_maps(leaves) != self._ids_among_keys:
            return "it looks a tensor up by id, and gets another"
        if self.sharing.conflicts(leaves):
            return "an argument shares memory with a tensor that it changes"
        return None

    def _ids_in_maps(self, leaves: list[Leaf]) -> dict[int, int]:
        """Return, by position, the id of each tensor argument that is a key in some dict that the function can see."""
        return {i: leaves[i].id for i in self._input_positions if leaves[i].id in self._map_keys}

    # The compiled code

    @property
    def code(self) -> CachedCode:
        """The compiler's entry for this graph, which traces with the same structure share. It may not be built yet."""
        if self._code is None:
            self._code = find_code(self.graph, self.sources, self.graph_key)
        return self._code

    def load(self, wait: bool) -> bool:
        """Compile the graph if need be, in the background unless `wait`. Return whether it can be replayed now."""
        if self.call is None:
            call = load(self.code, self.sources, self.graph_key, wait)
            if call is not None:
                self.run = self._with_lock(call)
                self.call = call
        return self.call is not None

    def use_bridge(self, bridge: Bridge) -> None:
        """From here on, let the C of `compiler/cpu/bridge.c` test the guards and start the compiled code."""
        self.guards.use(bridge)
        self.run = self._with_lock(self.call.in_c(bridge) if hasattr(self.call, "in_c") else self.call)

    def _with_lock(self, run: CompiledCall) -> CompiledCall:
        lock = self.lock

        def run_with_the_lock(inputs: list[CodeInput]) -> list[Array]:
            with lock:
                return run(inputs)

        return run if isinstance(lock, nullcontext) else run_with_the_lock

    # Replaying

    def inputs_from(self, values: SlotValues) -> list[CodeInput]:
        """Return the arrays and numbers for the graph's arguments."""
        return [array_of(values[slot]) if is_tensor else values[slot] for slot, is_tensor in self.inputs]

    def replay(self, values: SlotValues) -> Any:
        """Run the compiled code on the `values` from `values_for`, and return what the function would return."""
        inputs = []
        for slot, is_tensor in self.inputs:  # this is `inputs_from`, written out to save a call
            inputs.append(array_of(values[slot]) if is_tensor else values[slot])
        for callback in self.host_callbacks:
            inputs.append(callback())
        outputs = self.result.wrap(self.run(inputs))
        for set_flag in self.flag_setters:
            set_flag(values)
            note_change()
        self.mark_writes(values)
        return self.result.build(outputs, values)

    def mark_writes(self, values: SlotValues) -> None:
        """Stamp the tensors that the code has written, so that `backward` through their old values raises."""
        mark_owners_written(self.sharing.written_state)
        for i in self.sharing.written_arguments:
            mark_written(values[i])

    def written_owners(self, values: SlotValues) -> set[Tensor]:
        """Return the owners of all the memory that a replay with these values changes."""
        return self.sharing.written_state | {owner_of(values[i]) for i in self.sharing.written_arguments}

    def can_repeat(self, batch: list[Tensor], leaves: list[Leaf]) -> bool:
        """Return whether C may replay the trace for batch after batch, with no Python and no guards in between."""
        batch_inputs = [(i, True) for i in range(len(batch))]
        batch_comes_first = leaves[0] is batch[0] and self.inputs[: len(batch)] == batch_inputs
        return (
            batch_comes_first
            and not (self.result.has_numbers or self.result.logs or self.flag_setters)
            and not (self._has_custom_ops or self.may_need_eager_mode)
            and hasattr(self.call, "repeat")
            and self.schedules.are_pure()
        )

    def replay_many(self, values: SlotValues, stacks: list[Array], finished: np.ndarray) -> Any:
        """Replay the trace once for each row of `stacks`, and return the results, stacked.

        The rows take the place of the first leaves in `values`. `finished[0]` counts the calls that have ended, and is
        valid even if a later call raises.
        """
        other_inputs = self.inputs_from(values)[len(stacks) :]
        host_values_vary = bool(self.schedules.sources)
        try:
            with self.lock:
                arrays = self.call.repeat(stacks, other_inputs, self.host_callbacks, host_values_vary, finished)
        finally:
            if finished[0]:
                self.mark_writes(values)
        return self.result.build(self.result.wrap(arrays), values)


def _guards_for_replay(attempt: TraceAttempt) -> GuardSet:
    """Return the guards on all that the attempt has read, including the state that only the tracer has seen."""
    tracer, read_set = attempt.tracer, attempt.read_set
    source = Source("a tensor", read_set.root.line, is_internal=True)
    guards = [*attempt.guards, Guard(source._replace(label="the default dtype"), partial(DEFAULTS.get, "float"))]
    for x in tracer.state:
        if x not in read_set.tensors:
            guards += tensor_guards(source, x)
    for x, traced in tracer.state.items():
        # The graph depends on the values of a fixed tensor, as the shape of `x[mask]` depends on those of the mask.
        if traced.memory.input_var in tracer.fixed:
            guards.append(Guard(source._replace(label=describe_tensor(x)), partial(written_at, x), role=Role.CONTENTS))
    # A list that the function only appends to may have any length.
    return GuardSet(guard for guard in guards if guard.role is not Role.LOG)


def _aliases(leaves: list[Leaf], positions: list[int]) -> list[int]:
    """Return, for each of `positions`, the first of them that holds the very same object."""
    first: dict[int, int] = {}
    return [first.setdefault(id(leaves[i]), i) for i in positions]
