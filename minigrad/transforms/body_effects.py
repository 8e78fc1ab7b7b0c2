"""Tracing a body whose Python changes something, as `model.eval()` does, or a layer that fills a table on first use.

Compiled code repeats only the tensor ops. So a change can stand only if making it once is the same as making it in
every turn, and if the body really runs:

- A body that changes something on a second run too, as a counter does, is refused.
- A loop must compute the same after the change as before it. Then the change is kept.
- A branch may not be taken, so its change is taken back. A call that does take it runs in eager mode.
"""

from __future__ import annotations

from collections.abc import Sequence

from minigrad.core import AbstractArray, Tensor, current, tick, trees
from minigrad.core.change_tracking import Revision
from minigrad.core.errors import JitError
from minigrad.core.slots import array_of, unmapped
from minigrad.graph.cache_key import GraphKey
from minigrad.graph.loop_tracing import BodyTrace, Iteration, trace_iteration
from minigrad.guards.guard_kinds import Guard, Role, most_telling
from minigrad.guards.loop_bodies import ONLY_ONCE, noting_changes, take_back
from minigrad.ops.checks import assume

_MOST_REVISIONS = 3  # how often a body is traced again for new state of an optimizer or an accumulator


def trace_body(
    iteration: Iteration, carry: Sequence[Tensor], stacks: Sequence[Tensor], length: int | None, runs: Tensor | None
) -> BodyTrace:
    """`trace_iteration`, for a loop of at most `length` turns. If it may take none, `runs` says whether it takes any."""
    since = tick()
    trace, changes = _trace_once(iteration, carry, stacks)
    if not changes:
        return trace
    if kept := [watch for watch in changes if trees.holds(watch.read(), _is_traced)]:
        take_back(changes)
        raise _refusal(kept)
    later, again = _trace_once(iteration, carry, stacks)
    if again:
        take_back(changes + again)
        raise _refusal(again)

    is_once = length is not None and length <= 1
    if not is_once and _essence(trace, since) != _essence(later, since):
        take_back(changes)
        raise _refusal(changes)
    if length == 0:
        take_back(changes)
    elif runs is not None:
        _keep_if_it_runs(changes, unmapped(runs).any(), is_branch=is_once)
    return trace


def _trace_once(
    iteration: Iteration, carry: Sequence[Tensor], stacks: Sequence[Tensor]
) -> tuple[BodyTrace, list[Guard]]:
    """The trace, and what the body has changed of the user's state. Each pass over the body starts afresh."""
    changes: list[Guard] = []

    def users_changes() -> list[Guard]:
        return [watch for watch in changes if not isinstance(watch.value, Revision)]

    def noted_turn(held: list[Tensor], rows: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        if changes:
            take_back(users_changes())
            changes.clear()
        with noting_changes(changes):
            return iteration(held, rows)

    for _ in range(_MOST_REVISIONS):
        trace = trace_iteration(noted_turn, carry, stacks)
        if len(users_changes()) == len(changes):
            break
    return trace, changes


def _keep_if_it_runs(changes: list[Guard], runs: Tensor, is_branch: bool) -> None:
    what = most_telling(changes).source.label
    cure = "Make that change outside the compiled function."
    if current().values_known:
        if not runs:
            take_back(changes)
    elif is_branch:
        take_back(changes)
        assume(~runs, f"it takes a branch that changes {what}", cure)
    else:
        assume(runs, f"a loop that would change {what} takes no turn", cure)


def _essence(trace: BodyTrace, since: int) -> object:
    """It is equal for two traces only if they compute the same from the same tensors."""
    graph_key = GraphKey(trace.body)
    constants = [data.tobytes() for data in graph_key.constants.values()]
    captured = [id(x) for x in (*trace.written, *trace.shared) if x.id < since]
    return graph_key.key, constants, captured, [call.is_taped for call in trace.body.calls]


def _is_traced(value: object) -> bool:
    return isinstance(value, Tensor) and isinstance(array_of(value), AbstractArray)


def _refusal(changes: list[Guard]) -> JitError:
    watch = most_telling(changes)
    verb = "appends to" if watch.role is Role.LOG else "sets"
    return JitError(
        f"The body of a compiled loop or branch {verb} '{watch.source.label}', {ONLY_ONCE}",
        "Put the value into the carry, or return it; or make the change before the loop.",
        f"{watch.source.line}:",
    )
