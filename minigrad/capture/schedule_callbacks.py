"""Lets compiled code call a user's learning-rate schedule, and catches a schedule that has side effects.

In `opt.step(schedule, model, grads)`, the schedule may be any Python function of the step count. It is not traced.
Instead it is called each time that the compiled code runs, and its answer is an input of that code. That goes wrong if
the schedule also changes something that the step reads:

    def schedule(n):
        settings.noise = 1 / (n + 1)    # the trace has the old value of `settings.noise` baked in
        return 0.01

In eager mode, the step's lines before `opt.step` would see the old value, and those after it the new value. Compiled
code cannot do that: it has read all Python state before it calls the schedule, and reads all tensors afterwards. So
the change is undone or refused, and `NeedsEagerMode` is raised, which makes `mg.jit` run that call in eager mode.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import NoReturn

from minigrad.core import Interpreter, Tensor, note_change, outside_trace
from minigrad.core.errors import NeedsEagerMode, user_line
from minigrad.core.slots import describe_tensor
from minigrad.graph.purity import Proof
from minigrad.guards.guard_set import GuardSet
from minigrad.optim.schedule_formulas import users_functions

_REMEDY = "Let the schedule only compute the rate. Make the other change between steps, or pass that value in."


class Schedules:
    """The schedules that one trace calls.

    Attributes:
        sources: The schedules, as the user passed them.
        has_users_code: Whether any of them runs a function of the user's, rather than only minigrad's own formulas.
        guards: The checks that tell whether the Python values that the step read have changed (see `guards/`).
            `CachedTrace` sets them. While they are `None`, only writes into tensors are caught.
    """

    def __init__(self) -> None:
        self.sources: list[object] = []
        self.has_users_code = False
        self.guards: GuardSet | None = None

    def are_pure(self) -> bool:
        """Return whether the schedules' bytecode proves that they change nothing."""
        functions = [function for source in self.sources for function in users_functions(source)]
        return all(Proof(function, ()).is_proved for function in functions)

    def for_compiled_code(self, compute: Callable[[int], float], source: object) -> Callable[[int], float]:
        """Add the schedule `source`, and return the function that compiled code is to call for its rate.

        `compute` gives the schedule's rate for a step count. If it runs the user's code, it is wrapped in checks.
        """
        self.sources.append(source)
        with outside_trace():
            runs_users_code = bool(users_functions(source))
        if not runs_users_code:
            return compute
        self.has_users_code = True
        return partial(self._call_with_checks, compute, user_line())

    def _call_with_checks(self, compute: Callable[[int], float], line: str, step: int) -> float:
        with _RefusesWrites(line):
            rate = compute(step)
        if self.guards is None:
            return rate
        failed = self.guards.changed()
        if failed is None:
            return rate
        self.guards.undo()
        note_change()  # the undoing is itself a change of Python state: see `core/change_tracking.py`
        raise NeedsEagerMode(f"its schedule changes {failed.source.label}", _REMEDY, failed.source.line)


class _RefusesWrites(Interpreter):
    """While this interpreter is active, a write into any tensor raises. `line` is where the schedule was passed in."""

    is_guarded = False  # every call runs the schedule again, so what the schedule reads needs no guards

    def __init__(self, line: str) -> None:
        self._line = line

    def write(self, target: Tensor, values: Tensor, indices: Sequence[Tensor]) -> NoReturn:
        raise NeedsEagerMode(f"its schedule changes {describe_tensor(target)}", _REMEDY, self._line)
