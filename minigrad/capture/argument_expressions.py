"""Notes what Python and NumPy compute from number and array arguments, so that each replay can compute it again.

A *replay* is a later call that reuses a trace instead of running the function. While `mg.jit` traces a function, its
float and array arguments are proxies (`proxies.py`), and so is any int argument that has differed between calls.

Each operation on a proxy is computed at once, and is also appended to a small program. The program works on a list
of values, whose positions are called *slots*. The first slots hold the arguments. Tracing

    def step(x, epoch):
        rate = 0.1 / epoch
        return x * rate if epoch % 2 else x

with `epoch=5` gives roughly this program:

    slot 0: x                   slot 4: 2
    slot 1: epoch               slot 5: slot 1 % slot 4   must be an int
    slot 2: 0.1                 slot 6: bool(slot 5)      must be True, since the `if` has relied on that
    slot 3: slot 2 / slot 1     must be a float

Before each replay, the program runs on the new arguments, and slot 3 is passed to the compiled code. The trace thus
serves every odd epoch. For an even epoch the check on slot 6 fails, and the function is traced again.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeAlias

from minigrad.capture.arguments import Leaf
from minigrad.core import outside_trace
from minigrad.guards.guard_kinds import same

# What the slots hold in one call: the leaves of its arguments, and then constants and what Python computes from them.
SlotValues: TypeAlias = list[Any]


class _Expression(NamedTuple):
    """One line of the program: `values[slot] = function(*operands)`, and a check on the result."""

    slot: int
    function: Callable[..., object]
    operands: list[int]  # their slots
    summarise: Callable[[object], object]  # returns the part of the result that the trace relies on
    expected: object  # what `summarise` returned while tracing
    failure: str  # the reason to report if the check fails


def _type_and_shape(value: Any) -> tuple[object, ...]:
    """Return the type of a value, its shape or length if it has one, and the dtype of an array."""
    shape: Any = len(value) if type(value) in (tuple, list) else getattr(value, "shape", None)
    return (
        type(value),
        tuple(shape) if isinstance(shape, tuple) else shape,
        str(getattr(value, "dtype", "")) if shape else None,
    )


class ArgumentExpressions:
    """The program of one trace. `values` holds what each slot contains in the call that is being traced."""

    def __init__(self, leaves: list[Leaf]) -> None:
        self.values = list(leaves)
        self._leaf_count = len(leaves)
        self._expressions: list[_Expression] = []
        self._required: set[int] = set()  # the slots that each replay must compute, if only to check them

    def add_constant(self, value: object) -> int:
        """Put a value in a new slot, and return that slot."""
        self.values.append(value)
        return len(self.values) - 1

    def add(self, function: Callable[..., object], operands: list[int], failure: str, fix_value: bool = False) -> int:
        """Apply `function` to the values in the slots `operands`, add that to the program, and return the new slot.

        The trace fits a later call only if the result then has the same type and shape. With `fix_value`, the result
        must have the same value too. Otherwise `failure` is reported as the reason for tracing again.
        """
        summarise: Callable[[object], object] = (lambda value: value) if fix_value else _type_and_shape
        with outside_trace():  # each replay calls `function` again, so what it reads needs no guards
            value = function(*[self.values[i] for i in operands])
            slot = self.add_constant(value)
            self._expressions.append(_Expression(slot, function, operands, summarise, summarise(value), failure))
        self._required.add(slot)
        return slot

    def make_optional(self, slot: int) -> None:
        """Let replays skip a slot unless something else needs it, as when the graph computes the same value itself."""
        self._required.discard(slot)

    def finish(self, wanted: Iterable[int]) -> Callable[[list[Leaf]], SlotValues | str] | None:
        """Return the program as a function, or None if replays have nothing to compute.

        The function takes the leaves of a later call's arguments. It returns the list of values, in which at least the
        slots in `wanted` are filled. If a check fails, it returns the reason as a string instead.
        """
        needed = self._required.union(wanted)
        program: list[_Expression] = []
        for expression in reversed(self._expressions):
            if expression.slot in needed:
                needed.update(expression.operands)
                program.append(expression)
        program.reverse()

        # Keep only the constants that are needed, so that the traced call's other values can be freed.
        constants = needed - {expression.slot for expression in self._expressions}
        initial = [value if slot in constants else None for slot, value in enumerate(self.values)]
        after_leaves = initial[self._leaf_count :]

        def values_for(leaves: list[Leaf]) -> SlotValues | str:
            values = leaves + after_leaves
            for slot, function, operands, summarise, expected, failure in program:
                try:
                    values[slot] = value = function(*[values[i] for i in operands])
                except Exception:  # the function's Python will then run, and raise the error at the user's own line
                    return failure
                if not same(summarise(value), expected):
                    return failure
            return values

        return values_for if program else None
