"""Maps from tensor ids. A deep copy gives each tensor a new id, and a map that is copied along must follow."""

from __future__ import annotations

import copy
from typing import Any, TypeVar

V = TypeVar("V")


class ById(dict[int, V]):
    """In a deep copy, an entry moves to the copy of its tensor, whichever of the two is copied first."""

    def __init__(self, *entries: Any) -> None:
        super().__init__(*entries)
        self._moved: dict[int, int] = {}

    def claim(self, key: int) -> V | None:
        """As `get`. But if the entry has followed a copy that has not used it yet, the original takes it back."""
        if self._moved:
            if key not in self and key in self._moved:
                self[key] = self.pop(self._moved[key])
            self._moved = {old: new for old, new in self._moved.items() if key not in (old, new)}
        return self.get(key)

    def _follow(self, old: int, new: int) -> None:
        if old in self:
            self[new], self._moved[old] = self.pop(old), new

    def __deepcopy__(self, memo: dict[Any, Any]) -> ById[V]:
        twin = ById[V]({key: copy.deepcopy(value, memo) for key, value in self.items()})
        new_ids, maps = memo.setdefault("minigrad ids", ({}, []))
        maps.append(twin)
        for key in [key for key in self if key in new_ids]:
            twin._follow(key, new_ids[key])
        return twin


def note_copy(old: int, new: int, memo: dict[Any, Any]) -> None:
    new_ids, maps = memo.setdefault("minigrad ids", ({}, []))
    new_ids.setdefault(old, new)
    for each in maps:
        each._follow(old, new)
