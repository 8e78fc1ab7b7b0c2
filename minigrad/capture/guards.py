"""Guards: telling in a few microseconds whether a recording still matches the Python around it."""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Iterable
from functools import partial
from typing import Any

import numpy as np

from minigrad.capture.reach import Reach, Watch, is_recorded
from minigrad.core import Tensor, count_changes, note_change
from minigrad.core.errors import JitError
from minigrad.core.slots import array_of, name_of, needs_grad, set_needs_grad
from minigrad.core.trees import holds


def _same(a: Any, b: Any) -> bool:
    if a is b:
        return True
    if type(a) is not type(b):
        return False
    if type(a) is tuple:
        return len(a) == len(b) and (all(map(operator.is_, a, b)) or all(map(_same, a, b)))
    if isinstance(a, (float, np.floating)):
        return repr(a) == repr(b)  # NaN is NaN, and -0.0 is not 0.0
    return isinstance(a, (int, str, bytes, frozenset, np.integer)) and bool(a == b)


def _first_changed(watches: list[Watch]) -> Watch | None:
    for watch in watches:
        now = watch.read()
        if now is not watch.value and not _same(now, watch.value):
            return watch
    return None


def _tensor_watches(tensors: Iterable[tuple[Tensor, str]]) -> list[Watch]:
    watches = []
    for tensor, label in tensors:
        name, freeze = name_of(tensor) or label, partial(set_needs_grad, tensor)
        watches += [
            Watch(f"the dtype or device of {name}", partial(array_of, tensor), value=array_of(tensor), tracked=True),
            Watch(
                f"requires_grad of {name}", partial(needs_grad, tensor), freeze, value=needs_grad(tensor), tracked=True
            ),
        ]
    return watches


class Guards:
    """Made before a recording, and settled after it."""

    def __init__(self, reach: Reach) -> None:
        self._reach = reach
        self._watches = reach.watches + _tensor_watches(reach.tensors.items())
        self._always: list[Watch] = []
        self._tracked: list[Watch] = []
        self._checked_at = -1
        self._spent: str | None = None
        self._switches: list[tuple[Callable[[Any], object], object]] = []

    def undo(self, state: Collection[Tensor]) -> JitError | None:
        """Take back what the recorded function did to variables that it also reads.

        A flag that it switched, as `model.eval()` does, is switched by each replay instead. A variable
        that it rebound to a recorded tensor cannot be, and the error returned says so.
        """
        error = None
        for watch in self._watches:
            now = watch.read()
            if watch.write is None or _same(now, watch.value):
                continue
            if watch.role == "variable" and {type(now), type(watch.value)} <= {bool, frozenset, type(None)}:
                self._switches.append((watch.write, now))
                watch.write(watch.value)
                note_change()
            elif _is_leak(watch, now, state):
                watch.write(watch.value)
                error = JitError(
                    f"The function puts a new tensor into {watch.label}, but Python assignments happen only while "
                    "mg.jit records.",
                    "Return the tensor, or keep one tensor there and update it with .assign(value).",
                )
        return error

    def switch_flags(self) -> None:
        for write, value in self._switches:
            write(value)
            note_change()

    def settle(self, state: Collection[Tensor], schedules: Collection[object]) -> None:
        """Sort out what the function itself changed, and add the tensors that it turned out to use."""
        if schedules:  # they run before every call, so what only they read needs no guard
            only_theirs = {watch.place for watch in self._reach.watches} - self._reach.places_without(schedules)
            self._watches = [watch for watch in self._watches if watch.place not in only_theirs]
        found = _tensor_watches((tensor, "a tensor") for tensor in state if tensor not in self._reach.tensors)
        for watch in self._watches + found:
            now = watch.read()
            if _same(now, watch.value):
                (self._tracked if watch.tracked else self._always).append(watch)
            elif watch.role != "contents" and type(now) not in (int, float, str):
                # Such as a cache being filled. A replay would not repeat that, so this recording serves one call.
                # Counters and logs are left unwatched instead, or they would never let one be reused.
                self._spent = watch.label
        del self._reach, self._watches

    @property
    def reusable(self) -> bool:
        return self._spent is None

    @property
    def is_steady(self) -> bool:
        """Whether a replay leaves the Python around it as it was."""
        return self._spent is None and not self._switches

    def change(self) -> str | None:
        """What has changed since the recording, if anything."""
        watch = _first_changed(self._always)
        if watch is None and self._checked_at != (changes := count_changes()):
            watch = _first_changed(self._tracked)
            if watch is None:
                self._checked_at = changes
        return watch.label if watch else self._spent


def _is_leak(watch: Watch, now: Any, state: Collection[Tensor]) -> bool:
    if not holds(now, is_recorded):
        return False
    if watch.role == "variable":
        return True
    # Appending to a log is harmless, unless the function also reads what it appended before.
    replaced = not _same(now[: len(watch.value)], watch.value)
    return replaced or holds(watch.value, lambda item: isinstance(item, Tensor) and item in state)
