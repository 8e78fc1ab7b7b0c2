"""The body of a compiled loop or branch is recorded once, so what its Python does to Python state must be known."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from minigrad.core import AbstractArray, Tensor, current, note_change, trees
from minigrad.core.errors import JitError, NeedsEagerMode, user_line
from minigrad.core.slots import array_of
from minigrad.guards.guard_kinds import Guard, Source
from minigrad.guards.line_tracer import following
from minigrad.guards.read_set import ReadSet

ONLY_ONCE = "but its Python runs only once, to be recorded."
_changes: ContextVar[list[Guard]] = ContextVar("changes")


@contextmanager
def noting_changes(changes: list[Guard]) -> Iterator[None]:
    """In this block, `call_body` appends to `changes` each place that the body has changed."""
    token = _changes.set(changes)
    try:
        yield
    finally:
        _changes.reset(token)


def take_back(changes: list[Guard]) -> None:
    for watch in reversed(changes):
        watch.undo()
    note_change()


def call_body(f: Callable[..., Any], *args: Any) -> Any:
    """`f(*args)`. If that is traced, it may use only Python state that can be watched."""
    stack = current()
    if stack.values_known:
        return f(*args)
    read_set = ReadSet(Source("the body", user_line()))
    read_set.has_limits = False  # each place is compared only once, so its size does not matter
    can_start_again = stack.can_start_again()

    def refuse_doubt() -> None:
        """It is called before the doubtful value has been used."""
        source, problem, is_volatile = read_set.doubts[-1]
        if is_volatile:
            raise JitError(
                f"The body of a compiled loop or branch takes a value from {source.label}, {ONLY_ONCE}",
                "Use mg.random, or make the values beforehand and pass them as xs.",
                f"{source.line}:",
            )
        if not stack.trusts_python_state:
            raise NeedsEagerMode(
                f"the body of a loop or branch uses {source.label}, which {problem}",
                "Read the value outside the body; or give mg.jit frozen=True if it never changes.",
                source.line,
                is_repeatable=can_start_again,
            )

    outside = [leaf for leaf in trees.leaves(args) if not _is_traced(leaf)]
    read_set.visit(read_set.root, (f, outside))
    if read_set.doubts:
        refuse_doubt()
    read_set.on_doubt = refuse_doubt
    with following(read_set):
        result = f(*args)
    if read_set.obstacle:
        refuse_doubt()
    changes = [watch for watch in read_set.watches if not (watch.source.is_cache or watch.holds())]
    _changes.get([]).extend(changes)
    vars(read_set).clear()  # it is full of cycles, and must not keep the body's tensors alive
    return result


def _is_traced(leaf: object) -> bool:
    return isinstance(leaf, Tensor) and isinstance(array_of(leaf), AbstractArray)
