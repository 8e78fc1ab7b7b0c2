"""Maps from tensor ids. A deep copy or a pickle gives each tensor a new id, and a map that goes along must follow."""

from __future__ import annotations

import copy
import os
from typing import Any, TypeVar

from minigrad.core.errors import warn
from minigrad.core.tensors import tick

V = TypeVar("V")
_RUN = os.urandom(16)  # with the process's number, it says whose ids these are


class _Memo:
    def __reduce__(self) -> tuple[Any, ...]:
        return dict, ()


# A pickle stores an object once, so all that mention this one get the same new dict, as deepcopy's hooks do.
PICKLE_MEMO = _Memo()


class ById(dict[int, V]):
    """In a deep copy, an entry moves to the copy of its tensor, whichever of the two is copied first."""

    def __init__(self, *entries: Any) -> None:
        super().__init__(*entries)
        self._moved: dict[int, int] = {}
        self._awaited: dict[int, int] = {}  # another process's ids, and the unused ones that their entries are under

    def claim(self, key: int) -> V | None:
        """As `get`. But if the entry has followed a copy that has not used it yet, the original takes it back."""
        if self._moved:
            if key not in self and key in self._moved:
                self[key] = self.pop(self._moved[key])
            self._moved = {old: new for old, new in self._moved.items() if key not in (old, new)}
        if self._awaited and key not in self:
            self._awaited = {}
            warn(
                "This optimizer or accumulator was pickled without some of its parameters, so their state starts "
                "afresh. Pickle it together with its model: pickle.dumps((model, opt))."
            )
        return self.get(key)

    def _follow(self, old: int, new: int) -> None:
        if old in self:
            self[new], self._moved[old] = self.pop(old), new

    def _arrive(self, old: int, new: int) -> None:
        if old in self._awaited:
            self[new] = self.pop(self._awaited.pop(old))

    def __deepcopy__(self, memo: dict[Any, Any]) -> ById[V]:
        return _rebuilt({key: copy.deepcopy(value, memo) for key, value in self.items()}, memo, (_RUN, os.getpid()))

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuilt, (dict(self), PICKLE_MEMO, (_RUN, os.getpid()))


def _rebuilt(entries: dict[int, V], memo: dict[Any, Any], process: tuple[bytes, int]) -> ById[V]:
    twin = ById[V](entries)
    follow = twin._follow
    if process != (_RUN, os.getpid()):  # here, those ids are other tensors'
        awaited = {key: tick() for key in entries}
        twin = ById[V]({awaited[key]: value for key, value in entries.items()})
        twin._awaited, follow = awaited, twin._arrive
    new_ids, followers = memo.setdefault("minigrad ids", ({}, []))
    followers.append(follow)
    for key in filter(new_ids.__contains__, entries):
        follow(key, new_ids[key])
    return twin


def note_copy(old: int, new: int, memo: dict[Any, Any]) -> None:
    new_ids, followers = memo.setdefault("minigrad ids", ({}, []))
    new_ids.setdefault(old, new)
    for follow in followers:
        follow(old, new)
