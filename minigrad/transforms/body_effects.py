"""Tracing a loop's body that changes Python state, as `model.eval()` does, or a layer that fills a table on first use.

Compiled code repeats only the body's tensor ops, while its Python runs just to be traced. So a change is kept only if
making it once is the same as making it in every iteration, and only if the body really runs. When a trace has changed
something, `trace_body` traces the body a second time, and decides:

- If the second run changes something too, as `self.count += 1` does, the body is refused.
- In a loop, the second trace must compute the same as the first. Then the change is kept. If the two differ, the first
  iteration would not be like the others, and the body is refused.
- A branch may not be taken, so its change is undone. A call that does take that branch runs in eager mode.

The changes are found by `guards/loop_bodies.py`. Each comes as a `Guard`, which names a variable, an attribute or a
container, and can restore its old value.
"""

from __future__ import annotations

from collections.abc import Sequence

from minigrad.core import AbstractArray, Tensor, current, tick, trees
from minigrad.core.change_tracking import Revision
from minigrad.core.errors import JitError
from minigrad.core.slots import array_of, unmapped
from minigrad.graph.cache_key import GraphKey
from minigrad.graph.loop_tracing import BodyTrace, Iteration, trace_iteration
from minigrad.guards.guard_kinds import Guard, Role, best_change_to_report
from minigrad.guards.loop_bodies import ONLY_ONCE, noting_changes, undo_changes
from minigrad.ops.checks import assume

_MOST_REVISIONS = 3  # the most times that a body is traced because an optimizer or an accumulator has made new state


def trace_body(
    iteration: Iteration, carry: Sequence[Tensor], stacks: Sequence[Tensor], length: int | None, runs: Tensor | None
) -> BodyTrace:
    """Return `trace_iteration(iteration, carry, stacks)`, and keep, undo or refuse the body's changes to Python state.

    `length` is the largest number of iterations, or `None` for no limit. If a condition decides whether the loop takes
    any iteration at all, `runs` is that condition.
    """
    started_at = tick()  # ids rise with time, so a tensor with a smaller id than this existed before the body
    trace, changes = _trace_with_changes(iteration, carry, stacks)
    if not changes:
        return trace
    # A traced tensor has no values outside the body, so the body must not store one.
    leaks = [change for change in changes if trees.any_leaf(change.read(), _is_traced)]
    if leaks:
        undo_changes(changes)
        raise _error_for(leaks)
    second_trace, second_changes = _trace_with_changes(iteration, carry, stacks)
    if second_changes:
        undo_changes(changes + second_changes)
        raise _error_for(second_changes)

    runs_at_most_once = length is not None and length <= 1
    if not runs_at_most_once and _fingerprint(trace, started_at) != _fingerprint(second_trace, started_at):
        undo_changes(changes)
        raise _error_for(changes)
    if length == 0:
        undo_changes(changes)
    elif runs is not None:
        # Under `mg.vmap` each example has its own condition, and the body runs if any of them is true.
        _keep_if_it_runs(changes, unmapped(runs).any(), is_branch=runs_at_most_once)
    return trace


def _trace_with_changes(
    iteration: Iteration, carry: Sequence[Tensor], stacks: Sequence[Tensor]
) -> tuple[BodyTrace, list[Guard]]:
    """Return the body's trace, and the changes that one run of the body has made to Python state.

    Tracing may run the body several times, so the user's state is restored before each further run. A changed
    `Revision` is not the user's: it says that an optimizer or an accumulator has made new state. That is kept, and the
    body is traced again with it in place.
    """
    changes: list[Guard] = []

    def user_changes() -> list[Guard]:
        return [change for change in changes if not isinstance(change.value, Revision)]

    def iteration_from_clean_state(carried: list[Tensor], rows: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        if changes:
            undo_changes(user_changes())
            changes.clear()
        with noting_changes(changes):
            return iteration(carried, rows)

    for _ in range(_MOST_REVISIONS):
        trace = trace_iteration(iteration_from_clean_state, carry, stacks)
        if len(user_changes()) == len(changes):
            break
    return trace, changes


def _keep_if_it_runs(changes: list[Guard], runs: Tensor, is_branch: bool) -> None:
    """Keep the changes if the body runs, and otherwise undo them.

    If `runs` is traced, this has to guess: that a branch is not taken, and that a loop takes some iterations. `assume`
    sends a call for which the guess is wrong to eager mode.
    """
    changed = best_change_to_report(changes).source.label
    fix = "Make that change outside the compiled function."
    if current().values_known:
        if not runs:
            undo_changes(changes)
    elif is_branch:
        undo_changes(changes)
        assume(~runs, f"it takes a branch that changes {changed}", fix)
    else:
        assume(runs, f"a loop that would change {changed} takes no iterations", fix)


def _fingerprint(trace: BodyTrace, started_at: int) -> object:
    """Return a value that is equal for two traces only if they compute the same from the same outer tensors."""
    graph_key = GraphKey(trace.body)
    constants = [data.tobytes() for data in graph_key.constants.values()]
    captured = [id(x) for x in (*trace.written, *trace.shared) if x.id < started_at]
    return graph_key.key, constants, captured, [call.is_taped for call in trace.body.calls]


def _is_traced(value: object) -> bool:
    return isinstance(value, Tensor) and isinstance(array_of(value), AbstractArray)


def _error_for(changes: list[Guard]) -> JitError:
    """Return the error that refuses the body, naming the change that will mean most to the user."""
    change = best_change_to_report(changes)
    verb = "appends to" if change.role is Role.LOG else "sets"
    return JitError(
        f"The body of a compiled loop or branch {verb} '{change.source.label}', {ONLY_ONCE}",
        "Put the value into the carry, or return it; or make the change before the loop.",
        f"{change.source.line}:",
    )
