"""Turning PyTorch's hidden gradients into variables, such as the `grads` in `grads = loss.backward()`.

`gradient_events.py` finds what the program does to each *store* of gradients. Here the program is followed through
its branches, loops and calls, to find which backward passes can reach each read. Compilers call that *reaching
definitions*. It answers the questions that decide the port:

- A backward pass that always finds its store empty becomes `grads = ...`. Any other must add: `grads += ...`.
- A `zero_grad()` that is followed by such an addition becomes `grads = mg.Gradients()`. Any other is removed.
- If gradients pass from one call of a function to other code, their variable is global.

All stores share one variable if each read would then still get the same backward passes, as is nearly always so.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import libcst as cst

from minigrad.porting.rewriter.facts import Facts
from minigrad.porting.rewriter.gradient_events import INTERMEDIATES, Action, Event, Events
from minigrad.porting.rewriter.program import Program
from minigrad.porting.rewriter.syntax import Node, children, receiver


class Source(NamedTuple):
    """An event whose effect is still in a store. The event None is the start of the program."""

    event: Event | None
    has_left_its_call: bool = False


State: TypeAlias = frozenset[Source]
# What each event does to the store that is being followed. It is one of the three words below.
Effects: TypeAlias = Mapping[Event, str]
_READS, _ADDS, _REPLACES = "reads", "adds", "replaces"
_JUMPS = (cst.Break, cst.Continue, cst.Return, cst.Raise)


class _Paths:
    """The parts of a program that lead to events, and a way to follow one store through them."""

    def __init__(self, facts: Facts, events: list[Event]) -> None:
        self._facts = facts
        self._events: dict[Node, list[Event]] = defaultdict(list)
        for event in events:
            self._events[event.anchor or event.node].append(event)
        self._relevant: set[Node] = set()  # the nodes that hold an event, or a call that leads to one
        self._called: dict[Node, list[Node]] = defaultdict(list)
        self._mark(list(self._events))
        functions = [function for function in facts.nodes(cst.FunctionDef) if function in self._relevant]
        called = {function for functions_of_call in self._called.values() for function in functions_of_call}
        self._uncalled = [function for function in functions if function not in called]
        for jump in (node for kind in _JUMPS for node in facts.nodes(kind)):
            if facts.enclosing(jump, cst.For, cst.While, cst.FunctionDef) in self._relevant:
                self._relevant.update([jump, *facts.ancestors(jump)])
        self._parts = {node: [part for part in children(node) if part in self._relevant] for node in self._relevant}

    def _mark(self, pending: list[Node]) -> None:
        facts = self._facts
        callers = defaultdict(list)
        for call, functions in facts.callees.items():
            for function in functions:
                callers[function].append(call)
        while pending:
            node = pending.pop()
            for outer in [node, *facts.ancestors(node)]:
                if outer in self._relevant:
                    break
                self._relevant.add(outer)
                if isinstance(outer, cst.FunctionDef):
                    # A method may also be called on an object whose class is not known.
                    by_name = facts.methods[outer.name.value] if facts.class_of(outer) else []
                    unresolved = [call for call in by_name if facts.value(receiver(call)).is_unknown]
                    for call in callers[outer] + unresolved:
                        self._called[call].append(outer)
                        pending.append(call)
                    break

    def follow(self, effects: Effects) -> dict[Event, State]:
        """Return what the store can hold just before each of these events."""
        self._effects = effects
        self._found: dict[Event, State] = defaultdict(frozenset)
        self._jumps: dict[type, State] = defaultdict(frozenset)
        self._history: list[State] = []  # every state that an event has led to
        self._stack: list[Node] = []
        state = start = frozenset([Source(None)])
        for module in self._facts.modules:
            state = self._run(module, state)
        # Code elsewhere may call these functions, in any order and any number of times.
        for _ in range(2):
            for function in self._uncalled:
                start |= self._call(function, start)
        return self._found

    def _run(self, node: Any, state: State) -> State:
        if node not in self._relevant or isinstance(node, (cst.FunctionDef, cst.ClassDef)):
            return state
        if isinstance(node, cst.If):
            state = self._run(node.test, state)
            state = self._run(node.body, state) | self._run(node.orelse, state)
        elif isinstance(node, (cst.For, cst.While)):
            state = self._run_loop(node, state)
        elif isinstance(node, cst.Try):
            state = self._run_try(node, state)
        else:
            for part in self._parts[node]:
                state = self._run(part, state) | state if isinstance(part, cst.MatchCase) else self._run(part, state)
        if node in self._called:
            state = frozenset().union(*(self._call(function, state) for function in self._called[node]))
        for event in self._events.get(node, ()):
            state = self._happen(event, state)
        if isinstance(node, _JUMPS):
            self._jumps[type(node)] |= state
            return frozenset()
        return state

    def _happen(self, event: Event, state: State) -> State:
        effect = self._effects.get(event)
        if effect is None or not state:  # An empty state means that this code cannot be reached.
            return state
        self._found[event] |= state
        if effect == _READS:
            return state
        kept = [source for source in state if effect == _ADDS and _is_gradients(source)]
        self._history.append(frozenset([*kept, Source(event)]))
        return self._history[-1]

    def _run_loop(self, loop: Any, state: State) -> State:
        outer_jumps: dict[type, State] = {
            kind: self._jumps.pop(kind, frozenset()) for kind in (cst.Break, cst.Continue)
        }
        state = self._run(getattr(loop, "iter", None), state)
        while True:
            end = self._run(loop.body, self._run(getattr(loop, "test", None), state)) | self._jumps[cst.Continue]
            if end <= state:
                break
            state |= end
        # A loop is taken to run at least once, so what leaves it comes from the end of its body.
        end = self._run(loop.orelse, end) | self._jumps[cst.Break] or state
        self._jumps.update(outer_jumps)
        return end

    def _run_try(self, statement: cst.Try, state: State) -> State:
        # An exception can leave the body after any of its events.
        first = len(self._history)
        end = self._run(statement.body, state)
        interrupted = state.union(*self._history[first:])
        end = self._run(statement.orelse, end).union(*(self._run(part, interrupted) for part in statement.handlers))
        return self._run(statement.finalbody, end)

    def _call(self, function: Any, state: State) -> State:
        if function in self._stack:
            return state
        self._stack.append(function)
        outer_returns = self._jumps.pop(cst.Return, frozenset())
        end = self._run(function.body, state) | self._jumps[cst.Return]
        self._jumps[cst.Return] = outer_returns
        self._stack.pop()
        return frozenset(
            Source(source.event, True)
            if source.event and self._facts.scope_of(source.event.node) is function
            else source
            for source in end
        )


def _is_gradients(source: Source) -> bool:
    return source.event is not None and source.event.action is not Action.CLEAR


def _gradients_in(state: State) -> set[Event | None]:
    return {source.event for source in state if _is_gradients(source)}


@dataclass(eq=False)
class Variable:
    """A variable of the ported program that holds gradients.

    Attributes:
        effects: What each event does to the variable. A `zero_grad()` that is not listed is just removed.
        expected: The backward passes that each read gets in PyTorch.
    """

    effects: dict[Event, str] = field(default_factory=dict)
    expected: dict[Event, set[Event | None]] = field(default_factory=dict)
    name: str = ""

    def adds(self, event: Event) -> bool:
        return self.effects[event] == _ADDS

    @property
    def is_edited(self) -> bool:
        return any(event.action is Action.SET for event in self.effects)


def _variable_for(store: Hashable, events: list[Event], paths: _Paths) -> Variable:
    """Return a variable that holds just what one store does, wherever that store is read."""
    as_in_pytorch = {Action.READ: _READS, Action.ADD: _ADDS, Action.SET: _ADDS, Action.CLEAR: _REPLACES}
    if store == INTERMEDIATES:
        as_in_pytorch[Action.ADD] = _REPLACES
    own = [event for event in events if store in event.stores]
    before = paths.follow({event: as_in_pytorch[event.action] for event in own})
    variable = Variable()
    for event in own:
        if event.action in (Action.READ, Action.SET):
            variable.effects[event] = as_in_pytorch[event.action]
            variable.expected[event] = _gradients_in(before[event])
    for backward in set().union(*variable.expected.values()):
        if backward and backward.action is Action.ADD:
            variable.effects[backward] = as_in_pytorch[Action.ADD] if _gradients_in(before[backward]) else _REPLACES
    # The variable must really be emptied wherever an empty store can be added to or read.
    for event, effect in list(variable.effects.items()):
        for source in before[event] if effect != _REPLACES else ():
            if source.event and source.event.action is Action.CLEAR:
                variable.effects[source.event] = _REPLACES
    return variable


def _merged(variables: list[Variable], paths: _Paths) -> Variable | None:
    """Return one variable that can serve in place of all these, or None if some read would then get other gradients."""
    merged = Variable()
    for variable in variables:
        merged.expected |= variable.expected
        for event, effect in variable.effects.items():
            if merged.effects.setdefault(event, effect) != effect:
                return None
    before = paths.follow(merged.effects)
    reads = [event for event in merged.expected if event.action is Action.READ]
    return merged if all(_gradients_in(before[read]) == merged.expected[read] for read in reads) else None


class GradientPlan:
    """The variables that hold a program's gradients, and the statements that they need.

    Attributes:
        events: The event at each node.
        doubtful: The calls of `zero_grad`, and the reads of `.grad`, for which it is not certain what is cleared.
        variables: The variables, of which there is usually one.
        resets: The variables to empty after each statement.
        starts: The variables to empty before each statement at the top level.
        global_names: The variables that each function must declare global.
    """

    def __init__(self, program: Program) -> None:
        self._facts = facts = program.facts
        events = Events(facts)
        self.events = {event.node: event for event in events.found if event.action is not Action.CLEAR}
        self.doubtful = events.doubtful
        paths = _Paths(facts, events.found)
        separate = [_variable_for(store, events.found, paths) for store in events.stores]
        together = _merged(separate, paths)
        self.variables = [together] if together else self._grouped(separate, paths)
        self.resets: dict[Node, list[Variable]] = defaultdict(list)
        self.starts: dict[Node, list[Variable]] = defaultdict(list)
        self.global_names: dict[Node | None, set[str]] = defaultdict(set)
        for position, variable in enumerate(self.variables):
            variable.name = program.free_name("grads", position)
            self._place(variable, paths.follow(variable.effects))

    @staticmethod
    def _grouped(separate: list[Variable], paths: _Paths) -> list[Variable]:
        groups: list[Variable] = []
        for variable in separate:
            for position, group in enumerate(groups):
                merged = _merged([group, variable], paths)
                if merged:
                    groups[position] = merged
                    break
            else:
                groups.append(variable)
        return groups

    def _place(self, variable: Variable, before: dict[Event, State]) -> None:
        """Decide where the variable is emptied, and in which functions it is global."""
        facts = self._facts
        needs_a_start = False
        for event, effect in variable.effects.items():
            if event.action is Action.CLEAR:
                if variable not in self.resets[event.anchor]:
                    self.resets[event.anchor].append(variable)
                continue
            scope = facts.scope_of(event.node)
            for source in before[event] if effect != _REPLACES else ():
                needs_a_start = needs_a_start or source.event is None
                origin = facts.scope_of(source.event.node) if source.event else None
                if origin is not scope or source.has_left_its_call:
                    self.global_names[scope].add(variable.name)
                    self.global_names[origin].add(variable.name)
        if needs_a_start:
            first = min((event.node for event in variable.effects), key=facts.order.__getitem__)
            outermost = [
                node for node in facts.ancestors(first) if not isinstance(node, (cst.Module, cst.SimpleStatementLine))
            ]
            self.starts[outermost[-1]].append(variable)

    def variables_of(self, node: Node) -> Iterator[Variable]:
        """Yield the variables that a backward pass fills, or the one that a read needs."""
        return (variable for variable in self.variables if self.events.get(node) in variable.effects)
