"""Objects that count their changes, so that `mg.jit` can tell at once that there was none."""

from __future__ import annotations

from typing import Any


class Tracked:
    """`__unwatched__` names the attributes that no compiled step depends on, in any class."""

    _changes = 0

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        Tracked._changes += 1

    def __delattr__(self, name: str) -> None:
        super().__delattr__(name)
        Tracked._changes += 1


def count_changes() -> int:
    return Tracked._changes


def note_change() -> None:
    """For a change that does not go through an attribute of a `Tracked` object."""
    Tracked._changes += 1
