"""Objects that count their changes, so that `mg.jit` can tell at once that there was none."""

from __future__ import annotations

from typing import Any

_changes = 0  # on the class, each change would empty the method caches of all its subclasses


class Tracked:
    """`__unguarded__` names the attributes that no compiled step depends on, in any class."""

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        note_change()

    def __delattr__(self, name: str) -> None:
        super().__delattr__(name)
        note_change()


class Revision:
    """Stands for the layout of some state that `mg.jit` does not watch, such as an optimizer's table of tensors.

    The owner replaces it whenever that layout changes. A compiled step that has read it is then traced again.
    """

    __slots__ = ()


def count_changes() -> int:
    return _changes


def note_change() -> None:
    """For a change that does not go through an attribute of a `Tracked` object."""
    global _changes
    _changes += 1
