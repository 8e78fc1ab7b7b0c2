"""Running a function's Python once under the tracer, and judging whether that run can stand for later calls."""

from __future__ import annotations

import gc
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from minigrad.capture.arguments import NUMBER_TYPES, Arguments, describe, objects_in, with_leaves
from minigrad.capture.array_proxies import ArrayProxy
from minigrad.capture.proxies import ArgumentProxy, Inputs, NeedsRealValue, NumberProxy
from minigrad.capture.results import Result
from minigrad.capture.schedule_callbacks import Schedules
from minigrad.core import AbstractArray, Tensor, note_change, trees
from minigrad.core.errors import JitError, user_line
from minigrad.core.slots import array_of, needs_grad, set_needs_grad
from minigrad.graph.tracing import TracedArray, Tracer
from minigrad.guards.guard_kinds import Guard, Role, Source, most_telling
from minigrad.guards.line_tracer import following
from minigrad.guards.read_set import ReadSet
from minigrad.guards.value_guards import guards_of_container, has_own_attributes, is_users_tensor
from minigrad.ops.operands import Proxy

KINDS = ("int", "float", "array")
_KEEP_IN_A_TENSOR = (
    "Do that outside the function, with what it returns; or keep the state in a tensor, and .assign() to it."
)
_PASS_IT_IN = "Pass the value in as an argument or make it a tensor; or give mg.jit frozen=True if it never changes."
_DRAW_OUTSIDE = "Use mg.random, or take the value outside the function and pass it in."


class NoReplayReason(NamedTuple):
    """Why a run cannot stand for later calls."""

    cause: str
    cure: str
    may_pass: bool = False  # whether it looks like a cache that is being filled


@dataclass
class Choices:
    """How the leaves are handed to the function."""

    real: dict[str, str]  # the kinds that go as they are, each with the line that needs it
    ints: frozenset[int] = frozenset()  # the ints that have been seen to vary. Others go as they are.
    as_state: frozenset[int] = frozenset()  # the tensors that share memory with something that is written
    is_frozen: bool = False


def kind_of(leaf: Any) -> str:
    if type(leaf) in NUMBER_TYPES:
        return "int" if isinstance(leaf, (int, np.integer)) else "float"
    return "tensor" if isinstance(leaf, Tensor) else "array"


class TraceAttempt:
    """No tensor has changed, but the Python around it may have. Mostly that can be taken back."""

    def __init__(self, function: Any, arguments: Arguments, choices: Choices, tracer: Tracer) -> None:
        self.arguments, self.choices, self.tracer = arguments, choices, tracer
        self.inputs = Inputs(tracer, arguments.leaves)
        self.read_set = _reach_from(function, arguments)
        self.free: dict[Tensor, int] = {}  # the tensors that are inputs of the graph
        self.real: list[int] = []  # the numbers and arrays that go as they are
        self.kinds: set[str] = set()  # of the others
        self.error: BaseException | None = None
        self.has_stopped_in_time = False
        self._containers: list[Guard] = []
        self.schedules = Schedules()
        vars(tracer).update(
            trusts_python_state=choices.is_frozen,
            can_start_again=lambda: self.can_undo,
            for_compiled_code=self.schedules.for_compiled_code,
        )
        try:
            self._call(function)
        except BaseException as error:
            self.error = error
        self.inputs.is_open = False

    def _call(self, function: Callable[..., Any]) -> None:
        args, kwargs, spec, leaves, _ = self.arguments
        given: dict[int, Any] = {}
        seen = [self._stand_in(i, leaf, given) for i, leaf in enumerate(leaves)]
        containers: list[tuple[Any, bool]] = []
        args, kwargs = with_leaves((args, kwargs), spec, iter(seen), containers)
        copies: list[Guard] = []
        source = Source("a list, dict or dataclass among the arguments", _first_line(function))
        for container, is_copy in containers[:-2]:  # the last two are ours: the keywords, and the pair
            if type(container) is not tuple:
                (copies if is_copy else self._containers).extend(guards_of_container(source, container))
        self._needed_grad = {x: needs_grad(x) for x in leaves if isinstance(x, Tensor)}

        if self.kinds and not self.choices.is_frozen:
            self.read_set.on_doubt = self._start_again
            if self.read_set.doubts:
                self._start_again()

        token = JitError.noted.set(refusals := list[JitError]())
        try:
            with self.tracer, following(self.read_set):
                returned = function(*args, **kwargs)
        finally:
            JitError.noted.reset(token)
        if refusals:
            raise refusals[0]
        if not all(guard.holds() for guard in copies):
            held = trees.leaves([container for container, is_copy in containers[:-2] if is_copy])
            kinds = {kind for x in held if isinstance(x, ArgumentProxy) for kind in x._kinds}
            self.inputs.wants_real.update(dict.fromkeys(kinds or self.kinds, source.line))
        self.result = Result(returned, self._take_logs(), self.tracer, leaves, self.read_set.seen)

    def _start_again(self) -> None:
        """From here on nothing could be put back, should a stand-in fail. And no replay will come of this run."""
        self.has_stopped_in_time = True
        raise NeedsRealValue

    def _take_logs(self) -> list[tuple[list[Any], list[Any]]]:
        """If all that the function has done is append new values to lists, those count as results."""
        changes = [guard for guard in self.changes() if not _is_flag(guard)]
        if self.read_set.doubts or any(guard.role is not Role.LOG for guard in changes):
            return []
        logs = [(log := guard.read.__self__, log[guard.value :]) for guard in changes]  # type: ignore[attr-defined]
        entries, leaves, containers = [new for _, new in logs], list[Any](), list[Any]()
        spec = describe(entries, leaves)
        with_leaves(entries, spec, iter(leaves), containers)
        if any(id(x) in self.read_set.seen and type(x) is not tuple for x, _ in containers):
            return []
        for data in (array_of(x) for x in leaves if isinstance(x, Tensor)):
            if type(data) is not TracedArray or data.memory.tracer is not self.tracer or data.memory.home:
                return []
        for guard in changes:
            guard.undo()
        return logs

    def _stand_in(self, position: int, leaf: Any, given: dict[int, Any]) -> Any:
        if isinstance(leaf, Proxy):  # from an earlier run
            leaf = self.inputs.formulas.values[position] = leaf._value  # type: ignore[attr-defined]
        if (kind := kind_of(leaf)) == "tensor":
            if isinstance(array_of(leaf), AbstractArray):
                array_of(leaf).refuse()
            if position not in self.choices.as_state and self.free.setdefault(leaf, position) == position:
                self.tracer.add_argument(array_of(leaf), leaf.device, leaf)
                self.inputs.places.append(position)
            return leaf
        if kind in self.choices.real or (kind == "int" and position not in self.choices.ints):
            self.real.append(position)
            return leaf
        self.kinds.add(kind)
        if kind != "array":
            return NumberProxy(self.inputs, position, frozenset([kind]), None)
        if id(leaf) not in given:
            given[id(leaf)] = ArrayProxy(self.inputs, position, frozenset([kind]), None)
        return given[id(leaf)]

    def kinds_to_make_real(self) -> dict[str, str]:
        """Those whose stand-ins may have been told from the real thing, each with a line."""
        wanted, read_set = dict(self.inputs.wants_real), self.read_set
        if self.has_stopped_in_time:
            return dict.fromkeys(KINDS, "")
        if wanted or not self.kinds or not isinstance(self.error, Exception | None):
            return wanted
        line = read_set.root.line
        if self.error is not None:
            if self.inputs.looked_at and "read-only" in str(self.error):
                return {"array": self.inputs.looked_at}
            is_suspect = "int" in self.kinds or isinstance(self.error, (TypeError, AttributeError, BufferError))
            wanted = {next(kind for kind in KINDS if kind in self.kinds): line} if is_suspect else {}
        elif any(proxy() is not None for proxy in self.inputs.proxies):
            gc.collect()
            escaped = [x for proxy in self.inputs.proxies if (x := proxy()) is not None]
            wanted = {kind: line for x in escaped for kind in x._kinds}
        for kind, line in read_set.typed.items():
            suspects = {ArrayProxy: ["array"], NumberProxy: ["int", "float"], object: KINDS}.get(kind, ())
            wanted.update(dict.fromkeys(suspects, line))
        if read_set.compares_with_bool and self.inputs.has_bools:
            wanted.update(dict.fromkeys(KINDS, read_set.compares_with_bool))
        arrays = [leaf for leaf in self.arguments.leaves if kind_of(leaf) == "array" and id(leaf) in read_set.seen]
        if arrays and (read_set.compares_identity or self.changes()):
            wanted["array"] = read_set.root.line
        return {kind: line for kind, line in wanted.items() if kind in self.kinds}

    @property
    def watches(self) -> list[Guard]:
        watches = self.read_set.watches
        if not self.choices.is_frozen:
            return watches
        return [guard for guard in watches if guard.source.is_ours or guard.source.label.endswith(".training")]

    def changes(self) -> list[Guard]:
        return [guard for guard in (*self.watches, *self._containers) if not guard.holds()]

    def switches(self) -> Sequence[Callable[[list[Any]], object]]:
        """A flag that the function has switched, as `model.eval()` does, is switched by each replay."""
        flags = [partial(_write, guard.write, guard.read()) for guard in self.changes() if _is_flag(guard)]
        changed = [(i, x) for i, x in enumerate(self.arguments.leaves) if isinstance(x, Tensor)]
        return flags + [
            partial(_set_grad, i, needs_grad(x)) for i, x in changed if needs_grad(x) != self._needed_grad[x]
        ]

    def verdict(self) -> NoReplayReason | None:
        if self.read_set.obstacle:  # even a frozen function has to be followed, for flags such as `training`
            return NoReplayReason(*self.read_set.obstacle)
        if changes := [guard for guard in self.changes() if not _is_flag(guard)]:
            source = most_telling(changes).source
            return NoReplayReason(f"{source.line}: it changes {source.label}", _KEEP_IN_A_TENSOR, source.is_ours)
        if self.read_set.doubts and not self.choices.is_frozen:
            source, problem, is_volatile = self.read_set.doubts[0]
            return NoReplayReason(
                f"{source.line}: {source.label} {problem}", _DRAW_OUTSIDE if is_volatile else _PASS_IT_IN
            )
        if self.inputs.looked_at or any(kind_of(self.arguments.leaves[i]) == "array" for i in self.real):
            cause = "it needs an array argument itself, to keep it, change it, convert it or ask its type"
            line = self.inputs.looked_at or self.choices.real["array"] or self.read_set.root.line
            return NoReplayReason(f"{line}: {cause}", "Pass a tensor, or do that outside the function.")
        if self.result.new_object:
            cure = "Return tensors in a tuple, a dict or a dataclass, or register the class with mg.tree.register."
            return NoReplayReason(f"{self.read_set.root.line}: it returns a new {self.result.new_object}", cure)
        return None

    @property
    def can_undo(self) -> bool:
        return self.has_stopped_in_time or self.choices.is_frozen or not self.read_set.doubts

    def undo(self, only_if: Callable[[Guard], bool] = bool) -> None:
        for guard in reversed([*self.read_set.watches, *self._containers]):
            if only_if(guard):
                guard.undo()
        for x, needed in getattr(self, "_needed_grad", {}).items():
            set_needs_grad(x, needed)
        note_change()

    def fail(self, error: BaseException) -> None:
        """A refusal changes nothing. After another error Python's changes stay, but for tensors that have no values."""
        if isinstance(error, (JitError, NeedsRealValue)):
            self.undo()
        else:
            self.undo(lambda guard: not guard.holds() and _holds_stand_ins(guard))

    def close(self) -> None:
        """Let go of all that the run has seen, without waiting for the garbage collector."""
        for part in (self.tracer, self.read_set, self.inputs):
            vars(part).clear()
        self.inputs.is_open, self.error = False, None


def _is_flag(guard: Guard) -> bool:
    is_variable = guard.write is not None and guard.role is Role.VARIABLE
    return is_variable and {type(guard.read()), type(guard.value)} <= {bool, frozenset, type(None)}


def _write(write: Any, value: Any, leaves: list[Any]) -> None:
    write(value)


def _set_grad(position: int, value: bool, leaves: list[Any]) -> None:
    set_needs_grad(leaves[position], value)


def _holds_stand_ins(guard: Guard) -> bool:
    def is_stand_in(x: Any) -> bool:
        return isinstance(x, Proxy) or (isinstance(x, Tensor) and isinstance(array_of(x), AbstractArray))

    return guard.role is Role.LOG or trees.holds(guard.read(), is_stand_in)


def _first_line(function: Any) -> str:
    code = getattr(getattr(function, "forward", function), "__code__", None)
    return f"{code.co_filename}:{code.co_firstlineno}" if code else user_line()


def _reach_from(function: Any, arguments: Arguments) -> ReadSet:
    read_set = ReadSet(root := Source(getattr(function, "__name__", type(function).__name__), _first_line(function)))
    read_set.visit(root._replace(label="self"), getattr(function, "__self__", None))
    read_set.visit(root, function)
    for name, spec in arguments.names.items():
        for value in objects_in(spec):
            read_set.visit(root._replace(label=value.__name__ if isinstance(value, type) else name), value)
    for position, leaf in enumerate(arguments.leaves):
        if isinstance(leaf, Tensor) and is_users_tensor(leaf):  # its attributes are Python state like any other
            source = root._replace(label=arguments.name_of(position))
            read_set.visit(source, leaf if has_own_attributes(leaf) else type(leaf))
    return read_set
