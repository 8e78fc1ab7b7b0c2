"""One global counter of changes to modules and similar objects.

Before `mg.jit` reuses compiled code, its *guards* check that the Python state which the function read is still the
same. Checking every attribute of every layer on each call would be slow. So modules inherit from `Tracked`, and
raise the counter whenever an attribute is set. While the counter stands still, the guards can skip those objects.
"""

from __future__ import annotations

# The counter is a global rather than a class attribute, because each write to an attribute of `Tracked` would empty
# Python's method caches for all its subclasses.
_changes = 0


class Tracked:
    """A base class that counts every assignment to an attribute, and every deletion, as a change.

    Any class, whether or not it inherits from this one, may also list attributes in `__unguarded__`. The guards of
    `mg.jit` ignore those attributes, so no compiled step may depend on them.
    """

    def __setattr__(self, name: str, value: object) -> None:
        super().__setattr__(name, value)
        note_change()

    def __delattr__(self, name: str) -> None:
        super().__delattr__(name)
        note_change()


class Revision:
    """A token that `mg.jit` guards in place of some unguarded state, such as an optimizer's table of tensors.

    The owner of the state replaces the token with a new `Revision()` whenever the layout of the state changes. A
    compiled step that has read the old token then fails its guard, and is traced again.
    """

    __slots__ = ()


def count_changes() -> int:
    """Return the number of changes so far. If two calls return the same number, nothing tracked changed in between."""
    return _changes


def note_change() -> None:
    """Count one change. Call this directly for a change that does not set an attribute of a `Tracked` object."""
    global _changes
    _changes += 1
