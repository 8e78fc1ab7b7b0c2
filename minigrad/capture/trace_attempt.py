"""Runs a function's Python once under the tracer, and judges whether later calls can replay the trace.

While the function runs, three things take notes:

- The tracer (`graph/tracing.py`) collects its tensor ops into a graph. No tensor is really changed.
- The read set (`guards/read_set.py`) makes a guard for each Python variable, attribute or container that it reads.
- Proxies (`proxies.py`), which it gets in place of number and array arguments, note what it computes from those.

A replay skips the Python, so it is only right if the Python has no lasting effect of its own. The guards show whether
it had one: any guard that fails right after the run is on a place that the function has changed. Two kinds of change
are harmless, because a replay can repeat them:

    model.eval()           # sets a *flag*: a place that holds a bool, None or a frozenset
    losses.append(loss)    # appends to a *log*: a list that the function does not otherwise use
    self.count += 1        # any other change: this trace serves only the call that made it

It is called an *attempt* because a proxy may prove inadequate. `trace_cache.py` then undoes the attempt's changes to
Python state, and tries again with real values. `mg.export` traces through this file too.
"""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from minigrad.capture.arguments import NUMBER_TYPES, Arguments, Leaf, describe, objects_in, with_leaves
from minigrad.capture.array_proxies import ArrayProxy
from minigrad.capture.proxies import ArgumentProxy, NeedsRealValue, NumberProxy, ProxyContext
from minigrad.capture.results import Logs, ResultTemplate
from minigrad.capture.schedule_callbacks import Schedules
from minigrad.core import CPU, AbstractArray, Array, Tensor, note_change, trees
from minigrad.core.errors import JitError, user_line
from minigrad.core.recipes import Recipe, recipe_of, set_recipe
from minigrad.core.slots import array_of, needs_grad, set_needs_grad
from minigrad.graph.tracing import TracedArray, Tracer
from minigrad.guards.guard_kinds import Guard, Role, Source, best_change_to_report
from minigrad.guards.line_tracer import follow_lines
from minigrad.guards.read_set import ReadSet
from minigrad.guards.value_guards import guards_of_container, has_own_attributes, is_users_tensor
from minigrad.ops.operands import Proxy
from minigrad.ops.unrounding import in_float64

# The kinds of argument that can be replaced with proxies.
PROXY_KINDS = ("int", "float", "array")
# A call of `type(x)` shows that `x` is a proxy. By the class of `x`, these are the kinds of argument that then need
# their real values. `object` means that the class is not known.
_KINDS_EXPOSED_BY_TYPE: dict[type, Sequence[str]] = {
    ArrayProxy: ["array"],
    NumberProxy: ["int", "float"],
    object: PROXY_KINDS,
}

_KEEP_IN_A_TENSOR = (
    "Do that outside the function, with what it returns; or keep the state in a tensor, and .assign() to it."
)
_PASS_IT_IN = "Pass the value in as an argument or make it a tensor; or give mg.jit frozen=True if it never changes."
_DRAW_OUTSIDE = "Use mg.random, or take the value outside the function and pass it in."


class NoReplayReason(NamedTuple):
    """Why a trace can serve only the call that made it. The first two fields go into a warning."""

    cause: str
    remedy: str
    may_be_temporary: bool = False  # whether the change looks like filling a cache, which later calls will not repeat


@dataclass
class ArgumentChoices:
    """How an attempt hands the leaves of the arguments to the function. A position is an index among those leaves."""

    # The kinds of argument that get no proxies, each with the line that needs the real value, or "" if no line does.
    real_kinds: dict[str, str]
    # The positions of the ints that have varied between calls. Only these get proxies, since most ints, such as an axis
    # or a size, never change.
    varying_ints: frozenset[int] = frozenset()
    # The positions of the tensors that share memory with something that is written. They are not made inputs of the
    # graph, but are treated like tensors that the function finds by itself, whose sharing the tracer understands.
    as_state: frozenset[int] = frozenset()
    # Whether `mg.jit` was given `frozen=True`, so that the user's Python state needs no guards.
    is_frozen: bool = False


def kind_of(leaf: object) -> str:
    """Return "int", "float", "tensor" or "array"."""
    if type(leaf) in NUMBER_TYPES:
        return "int" if isinstance(leaf, (int, np.integer)) else "float"
    return "tensor" if isinstance(leaf, Tensor) else "array"


class TraceAttempt:
    """One traced run of a function. The constructor runs the function, and keeps any error rather than raising it.

    Afterwards no tensor has changed, but Python state may have. Most such changes can be taken back with `undo`.

    Attributes:
        result: The form of the returned value. It is set only if there is no `error`.
        error: What the function has raised, if anything.
        tensor_inputs: The tensor arguments that are inputs of the graph, each with its position among the leaves.
        real_positions: The positions of the numbers and arrays that were passed as they are, without proxies.
        proxy_kinds: The kinds of the arguments that were replaced with proxies.
        stopped_early: Whether the run was stopped just before it first used state that cannot be guarded.
    """

    def __init__(
        self, function: Callable[..., object], arguments: Arguments, choices: ArgumentChoices, tracer: Tracer
    ) -> None:
        self.arguments = arguments
        self.choices = choices
        self.tracer = tracer
        self.proxy_context = ProxyContext(tracer, arguments.leaves)
        self.read_set = _initial_read_set(function, arguments)
        self.schedules = Schedules()
        self.tensor_inputs: dict[Tensor, int] = {}
        self.real_positions: list[int] = []
        self.proxy_kinds: set[str] = set()
        self.error: BaseException | None = None
        self.stopped_early = False
        # These guards are on the caller's own lists, dicts and dataclasses among the arguments.
        self._container_guards: list[Guard] = []
        # The `requires_grad` of each tensor argument before the run.
        self._needed_grad: dict[Tensor, bool] = {}
        # Loops and optimizers read these three from `current()`, which is the tracer while the function runs.
        vars(tracer).update(
            trusts_python_state=choices.is_frozen,
            can_start_again=lambda: self.can_undo,
            for_compiled_code=self.schedules.for_compiled_code,
        )
        try:
            self._call(function)
        except BaseException as error:
            self.error = error
        self.proxy_context.is_tracing = False

    # Running the function

    def _call(self, function: Callable[..., object]) -> None:
        args, kwargs, spec, leaves, _ = self.arguments
        array_proxies: dict[int, ArrayProxy] = {}
        new_leaves = [self._leaf_to_pass(i, leaf, array_proxies) for i, leaf in enumerate(leaves)]
        containers: list[tuple[object, bool]] = []
        args, kwargs = with_leaves((args, kwargs), spec, iter(new_leaves), containers)
        del containers[-2:]  # the last two are not the user's: the dict of keywords, and the pair `(args, kwargs)`

        # A container that holds a proxy is a copy of the caller's. Both kinds are guarded, to see if they are changed.
        source = Source("a list, dict or dataclass among the arguments", _first_line(function))
        guards_on_copies: list[Guard] = []
        for container, is_copy in containers:
            if type(container) is not tuple:
                guards = guards_on_copies if is_copy else self._container_guards
                guards.extend(guards_of_container(source, container))
        self._needed_grad = {x: needs_grad(x) for x in leaves if isinstance(x, Tensor)}

        if self.proxy_kinds and not self.choices.is_frozen:
            self.read_set.on_unguardable_read = self._stop_early
            if self.read_set.unguardable_reads:
                self._stop_early()

        refusals: list[JitError] = []
        token = JitError.noted.set(refusals)
        try:
            with self.tracer, self._recipes_as_inputs(), follow_lines(self.read_set):
                returned = function(*args, **kwargs)
        finally:
            JitError.noted.reset(token)
        if refusals:  # the function has caught a `JitError`, so it may have gone another way than in eager mode
            raise refusals[0]

        if not all(guard.holds() for guard in guards_on_copies):
            # The caller would never see a change to a copy. Without proxies, the function gets the original.
            in_copies = trees.leaves([container for container, is_copy in containers if is_copy])
            kinds = {kind for x in in_copies if isinstance(x, ArgumentProxy) for kind in x._kinds}
            self.proxy_context.needs_real.update(dict.fromkeys(kinds or self.proxy_kinds, source.line))
        self.result = ResultTemplate(returned, self._extract_logs(), self.tracer, leaves, self.read_set.seen)

    def _leaf_to_pass(self, position: int, leaf: Leaf, array_proxies: dict[int, ArrayProxy]) -> object:
        """Return what the function gets for one leaf of its arguments: a proxy, or the leaf itself.

        `array_proxies` holds the proxies so far by the id of their array, so that an array passed twice gets only one.
        """
        if isinstance(leaf, Proxy):  # it is left over from an earlier trace
            leaf = self.proxy_context.expressions.values[position] = leaf._value  # type: ignore[attr-defined]
        kind = kind_of(leaf)
        if kind == "tensor":
            if isinstance(array_of(leaf), AbstractArray):
                array_of(leaf).refuse()
            if position not in self.choices.as_state and leaf not in self.tensor_inputs:
                self.tensor_inputs[leaf] = position
                self.tracer.add_argument(array_of(leaf), leaf.device, leaf)
                self.proxy_context.input_slots.append(position)
            return leaf
        if kind in self.choices.real_kinds or (kind == "int" and position not in self.choices.varying_ints):
            self.real_positions.append(position)
            return leaf
        self.proxy_kinds.add(kind)
        if kind != "array":
            return NumberProxy(self.proxy_context, position, frozenset([kind]), None)
        if id(leaf) not in array_proxies:
            array_proxies[id(leaf)] = ArrayProxy(self.proxy_context, position, frozenset([kind]), None)
        return array_proxies[id(leaf)]

    @contextmanager
    def _recipes_as_inputs(self) -> Iterator[None]:
        """Within this block, an argument's recipe asks each call for that call's argument in float64.

        A recipe is how a tensor such as `mg.sqrt(2.0)` stays accurate when it meets float64: see `core/recipes.py`.
        """
        originals = {x: recipe_of(x) for x in self.tensor_inputs if recipe_of(x)}

        def add_input(x: Tensor) -> Tensor:
            set_recipe(x, originals[x])
            slot = self.proxy_context.expressions.add(_array_in_float64, [self.tensor_inputs[x]], "")
            set_recipe(x, traced_recipes[x])
            return self.proxy_context.add_graph_input(slot)

        traced_recipes = {x: Recipe(partial(add_input, x), work=x.size) for x in originals}
        try:
            for x, recipe in traced_recipes.items():
                # The further input would be on the CPU and off the tape, so any other argument goes without a recipe.
                set_recipe(x, recipe if x.device is CPU and not needs_grad(x) else None)
            yield
        finally:
            for x, original in originals.items():
                set_recipe(x, original)

    def _stop_early(self) -> None:
        """End the attempt just before its first unguardable read, such as `next(iterator)`.

        If a proxy failed after that read, the call could not start again, since the read cannot be undone. And the
        proxies would gain nothing, since a trace with such a read is never replayed.
        """
        self.stopped_early = True
        raise NeedsRealValue

    def _extract_logs(self) -> Logs:
        """If the function has only set flags and appended to logs, take the new entries out again and return them.

        The entries then count as results, which each replay appends. If that is not possible, return an empty list,
        and leave the logs as they are.
        """
        changes = [guard for guard in self.changes() if not _is_flag(guard)]
        if self.read_set.unguardable_reads or any(guard.role is not Role.LOG for guard in changes):
            return []
        logs = []
        for guard in changes:  # such a guard reads `log.__len__`, and its value is the old length
            log = guard.read.__self__  # type: ignore[attr-defined]
            logs.append((log, log[guard.value :]))

        # A replay builds new entries. That would be wrong for a container or a tensor that existed before the call.
        entries = [new_entries for _, new_entries in logs]
        leaves: list[Leaf] = []
        containers: list[tuple[object, bool]] = []
        spec = describe(entries, leaves)
        with_leaves(entries, spec, iter(leaves), containers)
        if any(id(x) in self.read_set.seen and type(x) is not tuple for x, _ in containers):
            return []
        for data in (array_of(x) for x in leaves if isinstance(x, Tensor)):
            if type(data) is not TracedArray or data.memory.tracer is not self.tracer or data.memory.input_var:
                return []

        for guard in changes:
            guard.undo()
        return logs

    # Judging the run

    def kinds_to_make_real(self) -> dict[str, str]:
        """Return the kinds of argument whose proxies may have changed what the function did, each with a line to blame.

        If there are any, the attempt should be repeated with real values for those kinds.
        """
        if self.stopped_early:
            return dict.fromkeys(PROXY_KINDS, "")
        context, read_set = self.proxy_context, self.read_set
        was_interrupted = not isinstance(self.error, Exception | None)  # as by Ctrl-C
        if context.needs_real or not self.proxy_kinds or was_interrupted:
            return dict(context.needs_real)

        first_line = read_set.root.line
        suspects: dict[str, str] = {}
        if self.error is not None:
            if context.converted_at and "read-only" in str(self.error):  # a write into a proxy's read-only array
                return {"array": context.converted_at}
            # A proxy may have caused the error. The kinds are ruled out one at a time.
            if "int" in self.proxy_kinds or isinstance(self.error, (TypeError, AttributeError, BufferError)):
                first_kind = next(kind for kind in PROXY_KINDS if kind in self.proxy_kinds)
                suspects[first_kind] = first_line
        elif any(reference() is not None for reference in context.proxies):
            # A proxy that is still alive has been stored somewhere, where the user expects to find the real value.
            gc.collect()
            for reference in context.proxies:
                proxy = reference()
                if proxy is not None:
                    suspects.update(dict.fromkeys(proxy._kinds, first_line))

        # A proxy cannot disguise itself from `type(x)`, nor from `x is True`.
        for argument_class, line in read_set.type_calls.items():
            suspects.update(dict.fromkeys(_KINDS_EXPOSED_BY_TYPE.get(argument_class, ()), line))
        if read_set.bool_identity_line and context.has_bools:
            suspects.update(dict.fromkeys(PROXY_KINDS, read_set.bool_identity_line))
        # If the function also finds an array argument by itself, it may compare the two with `is`, or change the array.
        finds_an_array = any(kind_of(leaf) == "array" and id(leaf) in read_set.seen for leaf in self.arguments.leaves)
        if finds_an_array and (read_set.compares_identity or self.changes()):
            suspects["array"] = first_line
        return {kind: line for kind, line in suspects.items() if kind in self.proxy_kinds}

    @property
    def guards(self) -> list[Guard]:
        """The guards that count. Under `frozen=True`, those are only on minigrad's own state and on `training`."""
        guards = self.read_set.guards
        if not self.choices.is_frozen:
            return guards
        return [guard for guard in guards if guard.source.is_internal or guard.source.label.endswith(".training")]

    def changes(self) -> list[Guard]:
        """Return the guards on the places that the function has changed."""
        return [guard for guard in (*self.guards, *self._container_guards) if not guard.holds()]

    def flag_setters(self) -> Sequence[Callable[[list[Leaf]], object]]:
        """Return functions that repeat the run's changes to flags, and to the `requires_grad` of its arguments.

        Each replay calls them with the leaves of its own arguments.
        """
        setters = [partial(_set_flag, guard.write, guard.read()) for guard in self.changes() if _is_flag(guard)]
        for position, x in enumerate(self.arguments.leaves):
            if isinstance(x, Tensor) and needs_grad(x) != self._needed_grad[x]:
                setters.append(partial(_set_requires_grad, position, needs_grad(x)))
        return setters

    def no_replay_reason(self) -> NoReplayReason | None:
        """Return why later calls cannot replay this trace, or None if they can."""
        read_set = self.read_set
        # An obstacle is a reason why some lines may have run unseen. It counts even with `frozen=True`, since the lines
        # must still be followed to find flags such as `training`.
        if read_set.obstacle:
            return NoReplayReason(*read_set.obstacle)
        if changes := [guard for guard in self.changes() if not _is_flag(guard)]:
            source = best_change_to_report(changes).source
            cause = f"{source.line}: it changes {source.label}"
            return NoReplayReason(cause, _KEEP_IN_A_TENSOR, may_be_temporary=source.is_internal)
        if read_set.unguardable_reads and not self.choices.is_frozen:
            source, problem, is_volatile = read_set.unguardable_reads[0]
            remedy = _DRAW_OUTSIDE if is_volatile else _PASS_IT_IN
            return NoReplayReason(f"{source.line}: {source.label} {problem}", remedy)
        got_a_real_array = any(kind_of(self.arguments.leaves[i]) == "array" for i in self.real_positions)
        if self.proxy_context.converted_at or got_a_real_array:
            cause = "it needs an array argument itself, to keep it, change it, convert it or ask its type"
            line = self.proxy_context.converted_at or self.choices.real_kinds["array"] or read_set.root.line
            return NoReplayReason(f"{line}: {cause}", "Pass a tensor, or do that outside the function.")
        if self.result.new_object:
            remedy = "Return tensors in a tuple, a dict or a dataclass, or register the class with mg.tree.register."
            return NoReplayReason(f"{read_set.root.line}: it returns a new {self.result.new_object}", remedy)
        return None

    # Cleaning up

    @property
    def can_undo(self) -> bool:
        """Whether `undo` takes back all that matters of the run, so that the function may run again for this call."""
        return self.stopped_early or self.choices.is_frozen or not self.read_set.unguardable_reads

    def undo(self, only_if: Callable[[Guard], bool] | None = None) -> None:
        """Take back the function's changes to Python state: all of them, or those whose guard passes `only_if`."""
        for guard in reversed([*self.read_set.guards, *self._container_guards]):
            if only_if is None or only_if(guard):
                guard.undo()
        for x, needed in self._needed_grad.items():
            set_needs_grad(x, needed)
        note_change()

    def clean_up_after(self, error: BaseException) -> None:
        """Leave Python state as it should be after a call that has failed with `error`.

        If `mg.jit` has refused the call, every change is undone. After an error of the function's own, its changes
        stay, as in eager mode. The exception is a place that now holds a proxy, or a tensor that will never get values.
        """
        if isinstance(error, (JitError, NeedsRealValue)):
            self.undo()
        else:
            self.undo(lambda guard: not guard.holds() and _may_hold_traced_values(guard))

    def close(self) -> None:
        """Let go of all that the attempt has seen. It is full of cycles, which would wait for the garbage collector."""
        for part in (self.tracer, self.read_set, self.proxy_context):
            vars(part).clear()
        self.proxy_context.is_tracing = False  # a proxy that has survived still reads this
        self.error = None


def _array_in_float64(x: Tensor) -> Array:
    return array_of(in_float64(x))


def _is_flag(guard: Guard) -> bool:
    """Return whether the guard is on a variable whose old and new values are each a bool, None or a frozenset."""
    is_variable = guard.write is not None and guard.role is Role.VARIABLE
    return is_variable and {type(guard.read()), type(guard.value)} <= {bool, frozenset, type(None)}


def _set_flag(write: Any, value: object, leaves: list[Leaf]) -> None:
    write(value)


def _set_requires_grad(position: int, value: bool, leaves: list[Leaf]) -> None:
    set_needs_grad(leaves[position], value)


def _may_hold_traced_values(guard: Guard) -> bool:
    """Return whether the guard's place holds a proxy or a tensor with no values. A log is assumed to."""

    def is_traced(x: object) -> bool:
        return isinstance(x, Proxy) or (isinstance(x, Tensor) and isinstance(array_of(x), AbstractArray))

    return guard.role is Role.LOG or trees.any_leaf(guard.read(), is_traced)


def _first_line(function: object) -> str:
    """Return "file:number" for the definition of a function or of a module's `forward`, or else for the caller."""
    code = getattr(getattr(function, "forward", function), "__code__", None)
    return f"{code.co_filename}:{code.co_firstlineno}" if code else user_line()


def _initial_read_set(function: object, arguments: Arguments) -> ReadSet:
    """Return a read set that has reached the function itself, and the Python objects among its arguments."""
    root = Source(getattr(function, "__name__", type(function).__name__), _first_line(function))
    read_set = ReadSet(root)
    read_set.visit(root._replace(label="self"), getattr(function, "__self__", None))
    read_set.visit(root, function)
    for name, spec in arguments.names.items():
        for value in objects_in(spec):
            read_set.visit(root._replace(label=value.__name__ if isinstance(value, type) else name), value)
    for position, leaf in enumerate(arguments.leaves):
        # The attributes of a user's subclass of `Tensor` are Python state like any other.
        if isinstance(leaf, Tensor) and is_users_tensor(leaf):
            source = root._replace(label=arguments.name_of(position))
            read_set.visit(source, leaf if has_own_attributes(leaf) else type(leaf))
    return read_set
