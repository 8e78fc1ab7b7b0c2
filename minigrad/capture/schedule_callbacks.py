"""A user's schedule is Python that compiled code calls, so it may change what the step has been recorded with."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import NoReturn

from minigrad.core import Interpreter, Tensor, note_change, outside_trace
from minigrad.core.errors import NeedsEagerMode, user_line
from minigrad.core.slots import mention
from minigrad.graph.purity import Proof
from minigrad.guards.guard_set import GuardSet
from minigrad.optim.schedule_formulas import users_functions

_CURE = "Let the schedule only compute the rate. Make the other change between steps, or pass that value in."


class Schedules:
    """Those that one trace asks."""

    def __init__(self) -> None:
        self.sources: list[object] = []
        self.has_users_code = False
        self.guards: GuardSet | None = None  # for the Python state as it is when compiled code starts

    def are_pure(self) -> bool:
        """Whether they surely change nothing."""
        functions = [function for source in self.sources for function in users_functions(source)]
        return all(Proof(function, ()).is_found for function in functions)

    def for_compiled_code(self, compute: Callable[[int], float], source: object) -> Callable[[int], float]:
        """`compute`, which leaves the call to eager mode if the schedule changes what the step reads.

        Compiled code has read the Python state when it asks, and reads the tensors afterwards. Eager mode reads some
        of each before, and some after.
        """
        self.sources.append(source)
        with outside_trace():
            is_ours = not users_functions(source)
        self.has_users_code |= not is_ours
        return compute if is_ours else partial(self._ask, compute, user_line())

    def _ask(self, compute: Callable[[int], float], line: str, step: int) -> float:
        with _RefusesWrites(line):
            answer = compute(step)
        if self.guards is None or (guard := self.guards.changed()) is None:
            return answer
        self.guards.undo()
        note_change()
        raise NeedsEagerMode(f"its schedule changes {guard.source.label}", _CURE, guard.source.line)


class _RefusesWrites(Interpreter):
    is_followed = False  # every call asks the schedule again

    def __init__(self, line: str) -> None:
        self._line = line

    def write(self, target: Tensor, values: Tensor, indices: Sequence[Tensor]) -> NoReturn:
        raise NeedsEagerMode(f"its schedule changes {mention(target)}", _CURE, self._line)
