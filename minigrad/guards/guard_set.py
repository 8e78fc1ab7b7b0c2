"""Guards: telling in about a microsecond whether many watches all still hold."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from itertools import chain
from operator import call, is_
from typing import Any

from minigrad.core import Tensor, count_changes
from minigrad.guards.guard_kinds import Guard, Role

Test = Callable[[], bool]


class Tests:
    """The two kinds of test that guards are made of. A subclass has them in C."""

    def for_reads(self, reads: list[Callable[[], Any]], values: list[Any]) -> Test:
        """Whether each of `reads` still gives that very value."""
        return lambda: all(map(is_, map(call, reads), values))

    def for_dicts(self, dicts: list[dict[str, Any]]) -> Test:
        """Whether each still holds the very objects that it does now."""

        def contents() -> list[Any]:
            return [*chain.from_iterable(dicts), *chain.from_iterable(map(dict.values, dicts))]

        sizes, before = list(map(len, dicts)), contents()
        return lambda: list(map(len, dicts)) == sizes and all(map(is_, contents(), before))


class _Group:
    """Most watches hold by identity, and those are tested all at once."""

    def __init__(self, watches: list[Guard]) -> None:
        by_identity = Role.VARIABLE, Role.NAMES
        self._quick = [w for w in watches if w.role in by_identity or (type(w.value) is int and w.value <= 256)]
        self.others = list(filter({*watches}.difference(self._quick).__contains__, watches))

    def use(self, tests: Tests) -> None:
        self._tests, self._reads = tests, [watch.read for watch in self._quick]
        self.are_same = tests.for_reads(self._reads, [watch.value for watch in self._quick])

    def changed(self) -> Guard | None:
        try:
            is_same = self.are_same()
        except ValueError:  # a closure's variable has been deleted
            is_same = False
        for watch in self.others if is_same else self._quick + self.others:
            if not watch.holds():
                return watch
        if not is_same:  # equal numbers, in other objects
            self.are_same = self._tests.for_reads(self._reads, list(map(call, self._reads)))
        return None


class GuardSet:
    """What an object owns is looked at only once some object has changed."""

    def __init__(self, watches: Iterable[Guard]) -> None:
        self._watches = watches = list(watches)
        self._always = _Group([watch for watch in watches if watch.owner is None])
        self._owned = _Group([watch for watch in watches if watch.owner is not None])
        owners = {id(watch.owner): watch.owner for watch in watches if not isinstance(watch.owner, Tensor)}
        self._spaces = [vars(owner) for owner in owners.values() if hasattr(owner, "__dict__")]
        self.use(Tests())

    def use(self, tests: Tests) -> None:
        self._tests, self._checked_at = tests, -1
        self._are_spaces_same: Test = lambda: False
        self._always.use(tests)
        self._owned.use(tests)

    def all_changed(self) -> list[Guard]:
        return [watch for watch in self._watches if not watch.holds()]

    def undo(self) -> None:
        for watch in reversed(self._watches):
            watch.undo()

    def changed(self) -> Guard | None:
        """The first watch that no longer holds."""
        always, changes = self._always, count_changes()
        are_spaces_same = self._are_spaces_same()  # a write straight into `__dict__` is not counted
        if are_spaces_same and changes == self._checked_at:
            try:
                return None if not always.others and always.are_same() else always.changed()
            except ValueError:
                return always.changed()
        if (watch := always.changed() or self._owned.changed()) is None:
            self._checked_at = changes
            if not are_spaces_same:
                self._are_spaces_same = self._tests.for_dicts(self._spaces)
        return watch
