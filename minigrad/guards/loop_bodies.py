"""Finds out what the body of a compiled loop or branch does to Python state.

Under `mg.jit`, the body of `mg.scan`, `mg.cond` and the like is traced: its Python runs once, and compiled code
repeats only its tensor ops. A body that counts its calls, or draws from `np.random`, would therefore silently differ
from eager mode. `call_body` follows the body's lines, with a read set of its own, to catch both cases. It raises for
a value that cannot be guarded, and reports each change to `transforms/body_effects.py`, which decides what to do.

A *place* is anywhere that Python keeps a value, such as a variable or an attribute. A *guard* remembers what one place
held, and a *read set* has a guard for each place that the code may have read. See `read_set.py`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

from minigrad.core import AbstractArray, Tensor, current, note_change, trees
from minigrad.core.errors import JitError, NeedsEagerMode, user_line
from minigrad.core.slots import array_of
from minigrad.guards.guard_kinds import Guard, Source
from minigrad.guards.line_tracer import follow_lines
from minigrad.guards.read_set import ReadSet

# The end of each error message about a body.
ONLY_ONCE = "but its Python runs only once, to be traced."
# The list of the innermost `noting_changes` block.
_changes: ContextVar[list[Guard]] = ContextVar("changes")


@contextmanager
def noting_changes(changes: list[Guard]) -> Iterator[None]:
    """Within this block, `call_body` appends to `changes` the guard of each place that a body has changed."""
    token = _changes.set(changes)
    try:
        yield
    finally:
        _changes.reset(token)


def undo_changes(changes: list[Guard]) -> None:
    """Undo the changes that `noting_changes` has collected, the latest first."""
    for guard in reversed(changes):
        guard.undo()
    note_change()


R = TypeVar("R")


def call_body(f: Callable[..., R], *args: object) -> R:
    """Return `f(*args)`. While that is being traced, `f` may use only Python state that can be guarded.

    Raises:
        JitError: If `f` uses a source of ever new values, such as an iterator or `np.random`.
        NeedsEagerMode: If `f` uses any other state that cannot be guarded, unless `mg.jit` has `frozen=True`.
    """
    interpreter = current()
    if interpreter.values_known:  # nothing is being traced
        return f(*args)
    read_set = ReadSet(Source("the body", user_line()))
    read_set.has_size_limits = False  # each place is compared only once, so its size does not matter
    can_start_again = interpreter.can_start_again()

    def refuse_unguardable_read() -> None:
        """Raise for the latest unguardable read. The read set calls this before the body has used the value."""
        source, problem, is_volatile = read_set.unguardable_reads[-1]
        if is_volatile:
            raise JitError(
                f"The body of a compiled loop or branch takes a value from {source.label}, {ONLY_ONCE}",
                "Use mg.random, or make the values beforehand and pass them as xs.",
                f"{source.line}:",
            )
        if not interpreter.trusts_python_state:
            raise NeedsEagerMode(
                f"the body of a loop or branch uses {source.label}, which {problem}",
                "Read the value outside the body; or give mg.jit frozen=True if it never changes.",
                source.line,
                is_repeatable=can_start_again,
            )

    untraced_arguments = [leaf for leaf in trees.leaves(args) if not _is_traced(leaf)]
    read_set.visit(read_set.root, (f, untraced_arguments))
    if read_set.unguardable_reads:
        refuse_unguardable_read()
    read_set.on_unguardable_read = refuse_unguardable_read
    with follow_lines(read_set):
        result = f(*args)
    if read_set.obstacle:  # some lines may have run unseen, which counts as an unguardable read
        refuse_unguardable_read()
    # A new entry in the table of a `functools.lru_cache` does not count as a change.
    changes = [guard for guard in read_set.guards if not (guard.source.is_cache or guard.holds())]
    _changes.get([]).extend(changes)
    vars(read_set).clear()  # the read set is full of reference cycles, which would keep the body's tensors alive
    return result


def _is_traced(leaf: object) -> bool:
    return isinstance(leaf, Tensor) and isinstance(array_of(leaf), AbstractArray)
