"""Guards: telling in about a microsecond whether many watches all still hold."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from operator import call, is_
from typing import Any

from minigrad.core import Tensor, count_changes
from minigrad.watching.watches import Role, Watch

# From reads and their values, to a test that each still gives that very object.
TestFor = Callable[[list[Callable[[], Any]], list[Any]], Callable[[], bool]]


def _test_in_python(reads: list[Callable[[], Any]], values: list[Any]) -> Callable[[], bool]:
    return lambda: all(map(is_, map(call, reads), values))


class _Group:
    """Most watches hold by identity, and those are tested all at once."""

    def __init__(self, watches: list[Watch]) -> None:
        self._quick = [w for w in watches if w.role is Role.VARIABLE or (type(w.value) is int and w.value <= 256)]
        self._others = list(filter({*watches}.difference(self._quick).__contains__, watches))
        self.use(_test_in_python)

    def use(self, test_for: TestFor) -> None:
        self._test_for = test_for
        self._are_same = test_for([watch.read for watch in self._quick], [watch.value for watch in self._quick])

    def changed(self) -> Watch | None:
        try:
            is_same = self._are_same()
        except ValueError:  # a closure's variable has been deleted
            is_same = False
        if is_same and not self._others:
            return None
        for watch in self._others if is_same else self._quick + self._others:
            if not watch.holds():
                return watch
        if not is_same:  # equal numbers, in other objects
            reads = [watch.read for watch in self._quick]
            self._are_same = self._test_for(reads, list(map(call, reads)))
        return None


class Guards:
    """What an object owns is looked at only once some object has changed."""

    def __init__(self, watches: Iterable[Watch]) -> None:
        watches = list(watches)
        self._always = _Group([watch for watch in watches if watch.owner is None])
        self._owned = _Group([watch for watch in watches if watch.owner is not None])
        owners = {id(watch.owner): watch.owner for watch in watches if not isinstance(watch.owner, Tensor)}
        self._spaces = [vars(owner) for owner in owners.values() if hasattr(owner, "__dict__")]
        self._copies: list[dict[str, Any]] = []
        self._checked_at = -1

    def use(self, test_for: TestFor) -> None:
        """Take up a quicker way to test by identity."""
        self._always.use(test_for)
        self._owned.use(test_for)

    def changed(self) -> Watch | None:
        """The first watch that no longer holds."""
        if (watch := self._always.changed()) is not None:
            return watch
        try:  # a write straight into `__dict__` is not counted
            if self._checked_at == (changes := count_changes()) and self._spaces == self._copies:
                return None
        except Exception:  # it put in something that does not compare, such as an array
            pass
        if (watch := self._owned.changed()) is None:
            self._checked_at, self._copies = changes, list(map(dict, self._spaces))
        return watch
