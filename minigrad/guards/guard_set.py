"""Checks in about a microsecond whether all the guards of a trace still hold. `mg.jit` asks before every replay.

A guard (see `guard_kinds.py`) is a place that the function has read, with the value that it held. Even a small training
step has about a hundred guards, too many to call `holds` on each. Two shortcuts avoid that:

- Most places still hold the very same object. These guards are tested together, by identity, in a single loop.
- Most guards are on the attributes of layers and optimizers. Such objects raise a global counter whenever they are
  changed, so their guards are skipped for as long as the counter stays the same. Such an object is the guard's
  `owner`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from itertools import chain
from operator import call, is_

from minigrad.core import Tensor, count_changes
from minigrad.guards.guard_kinds import Guard, Role

# A function that returns whether some state is still as it was when the function was made.
GuardTest = Callable[[], bool]

# CPython keeps a single object for each small int, so a small length can be compared by identity.
_LARGEST_SHARED_INT = 256


class GuardTestMaker:
    """Makes the two kinds of test that a `GuardSet` runs. The subclass in `compiler/cpu/bridge.py` makes them in C."""

    def for_reads(self, reads: list[Callable[[], object]], values: list[object]) -> GuardTest:
        """Return a test of whether each function in `reads` still returns the very object that `values` has for it."""
        return lambda: all(map(is_, map(call, reads), values))

    def for_dicts(self, dicts: list[dict[str, object]]) -> GuardTest:
        """Return a test of whether each dict still holds the very keys and values that it holds now."""

        def contents() -> list[object]:
            return [*chain.from_iterable(dicts), *chain.from_iterable(map(dict.values, dicts))]

        sizes = list(map(len, dicts))
        before = contents()
        return lambda: list(map(len, dicts)) == sizes and all(map(is_, contents(), before))


def _can_compare_by_identity(guard: Guard) -> bool:
    """Return whether the guard's `read` gives the very same object for as long as nothing changes.

    That is so for the object in a variable, and for the test of which attributes an object has. A snapshot of a
    container is built anew by each read, so it has to be compared by value.
    """
    is_small_int = type(guard.value) is int and guard.value <= _LARGEST_SHARED_INT
    return guard.role in (Role.VARIABLE, Role.NAMES) or is_small_int


class _GuardGroup:
    """Guards that are checked together: most by one test of identity, and the rest one at a time."""

    def __init__(self, guards: list[Guard]) -> None:
        self._by_identity = [guard for guard in guards if _can_compare_by_identity(guard)]
        self.by_value = [guard for guard in guards if not _can_compare_by_identity(guard)]

    def use(self, tests: GuardTestMaker) -> None:
        self._tests = tests
        self._reads = [guard.read for guard in self._by_identity]
        self.are_identical = tests.for_reads(self._reads, [guard.value for guard in self._by_identity])

    def changed(self) -> Guard | None:
        """Return the first guard that no longer holds, or None if all hold."""
        try:
            are_identical = self.are_identical()
        except ValueError:  # a closure's variable has been deleted
            are_identical = False
        to_check = self.by_value if are_identical else self._by_identity + self.by_value
        for guard in to_check:
            if not guard.holds():
                return guard
        if not are_identical:
            # Some place holds an equal value in another object, such as a float that was computed again. Expect the
            # new objects from here on, so that the next check is quick again.
            self.are_identical = self._tests.for_reads(self._reads, list(map(call, self._reads)))
        return None


class GuardSet:
    """All the guards of one trace. Those with an `owner` are checked only after some such owner has changed."""

    def __init__(self, guards: Iterable[Guard]) -> None:
        self._guards = guards = list(guards)
        self._unowned = _GuardGroup([guard for guard in guards if guard.owner is None])
        self._owned = _GuardGroup([guard for guard in guards if guard.owner is not None])
        owners = {id(guard.owner): guard.owner for guard in guards if not isinstance(guard.owner, Tensor)}
        # A write straight into an owner's `__dict__` does not raise the counter, so these dicts are compared too.
        self._owner_dicts = [vars(owner) for owner in owners.values() if hasattr(owner, "__dict__")]
        self.use(GuardTestMaker())

    def use(self, tests: GuardTestMaker) -> None:
        """Check the guards with the tests that `tests` makes. This is how a trace switches from Python to C."""
        self._tests = tests
        self._checked_at = -1  # the value of `count_changes()` when the owned guards last held
        self._are_dicts_unchanged: GuardTest = lambda: False
        self._unowned.use(tests)
        self._owned.use(tests)

    def all_changed(self) -> list[Guard]:
        """Return every guard that no longer holds. Unlike `changed`, this takes no shortcuts."""
        return [guard for guard in self._guards if not guard.holds()]

    def undo(self) -> None:
        """Put the old value back in every place that has changed."""
        for guard in reversed(self._guards):
            guard.undo()

    def changed(self) -> Guard | None:
        """Return the first guard that no longer holds, or None if all hold."""
        unowned = self._unowned
        change_count = count_changes()
        are_dicts_unchanged = self._are_dicts_unchanged()
        if are_dicts_unchanged and change_count == self._checked_at:  # the usual case: no owner has changed
            try:
                if not unowned.by_value and unowned.are_identical():
                    return None
                return unowned.changed()
            except ValueError:  # a closure's variable has been deleted
                return unowned.changed()
        failed = unowned.changed() or self._owned.changed()
        if failed is None:
            self._checked_at = change_count
            if not are_dicts_unchanged:
                self._are_dicts_unchanged = self._tests.for_dicts(self._owner_dicts)
        return failed
