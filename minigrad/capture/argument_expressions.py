"""What Python and NumPy compute from the numbers and arrays among the arguments, as steps before each replay."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from minigrad.core import outside_trace
from minigrad.guards.guard_kinds import same


class _Step(NamedTuple):
    place: int
    function: Callable[..., Any]
    operands: list[int]
    summary: Callable[[Any], Any]  # what the rest of the run has relied on
    expected: Any
    why: str  # for when that differs


def _type_of(value: Any) -> tuple[Any, ...]:
    shape: Any = len(value) if type(value) in (tuple, list) else getattr(value, "shape", None)
    return (
        type(value),
        tuple(shape) if isinstance(shape, tuple) else shape,
        str(getattr(value, "dtype", "")) if shape else None,
    )


class Formulas:
    """A place is a position in a list of values, which starts with the leaves of the arguments."""

    def __init__(self, leaves: list[Any]) -> None:
        self.values, self._count = list(leaves), len(leaves)
        self._steps: list[_Step] = []
        self._needed: set[int] = set()

    def constant(self, value: Any) -> int:
        self.values.append(value)
        return len(self.values) - 1

    def step(self, function: Callable[..., Any], operands: list[int], why: str, is_read: bool = False) -> int:
        """The trace holds while the result has this type and shape; if it `is_read`, while it has this value."""
        summary: Any = (lambda value: value) if is_read else _type_of
        with outside_trace():  # each replay does this again, so it needs no watching
            value = function(*[self.values[i] for i in operands])
            self._steps.append(_Step(place := self.constant(value), function, operands, summary, summary(value), why))
        self._needed.add(place)
        return place

    def spare(self, place: int) -> None:
        """The graph computes this too, so the step is taken only if another needs it."""
        self._needed.discard(place)

    def finish(self, wanted: Iterable[int]) -> Callable[[list[Any]], list[Any] | str] | None:
        """From other leaves to the values, or to why the trace does not hold. `None` if the leaves are all."""
        needed, steps = self._needed.union(wanted), list[_Step]()
        for step in reversed(self._steps):
            if step.place in needed:
                needed.update(step.operands)
                steps.append(step)
        steps.reverse()
        needed -= {step.place for step in self._steps}
        rest = [value if i in needed else None for i, value in enumerate(self.values)][self._count :]

        def values_for(leaves: list[Any]) -> list[Any] | str:
            values = leaves + rest
            for place, function, operands, summary, expected, why in steps:
                try:
                    values[place] = value = function(*[values[i] for i in operands])
                except Exception:  # the Python runs, and raises it at the user's line
                    return why
                if not same(summary(value), expected):
                    return why
            return values

        return values_for if steps else None
