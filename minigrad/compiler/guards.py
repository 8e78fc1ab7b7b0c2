"""Guards: telling in a few microseconds whether a recording still matches the Python around it."""

from __future__ import annotations

import operator
from collections.abc import Collection, Iterable
from functools import partial
from typing import Any

import numpy as np

from minigrad.compiler.reach import Reach, Watch, holds, is_recorded
from minigrad.core.errors import JitError
from minigrad.core.modes import Tracked
from minigrad.core.tensors import Tensor


def _same(a: Any, b: Any) -> bool:
    if a is b:
        return True
    if type(a) is not type(b):
        return False
    if type(a) is tuple:
        return len(a) == len(b) and (all(map(operator.is_, a, b)) or all(map(_same, a, b)))
    if isinstance(a, (float, np.floating)):
        return repr(a) == repr(b)  # NaN is NaN, and -0.0 is not 0.0
    return isinstance(a, (int, str, bytes, np.integer)) and bool(a == b)


def _first_changed(watches: list[Watch]) -> Watch | None:
    for watch in watches:
        now = watch.read()
        if now is not watch.value and not _same(now, watch.value):
            return watch
    return None


def _tensor_watches(tensors: Iterable[tuple[Tensor, str]]) -> list[Watch]:
    return [
        Watch(
            f"{what} {tensor._name or label}",
            partial(getattr, tensor, slot),
            None,
            "variable",
            True,
            getattr(tensor, slot),
        )
        for tensor, label in tensors
        for slot, what in (("_data", "the dtype or device of"), ("_requires_grad", "requires_grad of"))
    ]


class Guards:
    """Made before a recording, and settled after it."""

    def __init__(self, reach: Reach) -> None:
        self._reach = reach
        self._watches = reach.watches + _tensor_watches(reach.tensors.items())
        self._always: list[Watch] = []
        self._tracked: list[Watch] = []
        self._checked_at = -1
        self._spent: str | None = None

    def undo_leaks(self, state: Collection[Tensor]) -> JitError | None:
        """Put back each variable that the function rebound to a recorded tensor; say why that cannot work."""
        error = None
        for watch in self._watches:
            if _is_leak(watch, watch.read(), state):
                assert watch.write is not None
                watch.write(watch.value)
                error = JitError(
                    f"The function puts a new tensor into {watch.label}, but Python assignments happen only while "
                    "mg.jit records. Return the tensor, or keep one tensor there and update it with .assign(value)."
                )
        return error

    def settle(self, state: Collection[Tensor]) -> None:
        """Sort out what the function itself changed, and add the tensors that it turned out to use."""
        found = _tensor_watches((tensor, "a tensor") for tensor in state if tensor not in self._reach.tensors)
        for watch in self._watches + found:
            now = watch.read()
            if _same(now, watch.value):
                (self._tracked if watch.tracked else self._always).append(watch)
            elif watch.role != "contents" and type(now) not in (int, float, str):
                # Such as model.eval(): a replay would not repeat it, so this recording serves one call.
                # Counters and logs are left unwatched instead, or they would never let one be reused.
                self._spent = watch.label
        del self._reach, self._watches

    @property
    def reusable(self) -> bool:
        return self._spent is None

    def change(self) -> str | None:
        """What has changed since the recording, if anything."""
        watch = _first_changed(self._always)
        if watch is None and self._checked_at != (changes := Tracked.changes):
            watch = _first_changed(self._tracked)
            if watch is None:
                self._checked_at = changes
        return watch.label if watch else self._spent


def _is_leak(watch: Watch, now: Any, state: Collection[Tensor]) -> bool:
    if watch.write is None or _same(now, watch.value) or not holds(now, is_recorded):
        return False
    if watch.role == "variable":
        return True
    # Appending to a log is harmless, unless the function also reads what it appended before.
    replaced = not _same(now[: len(watch.value)], watch.value)
    return replaced or holds(watch.value, lambda item: isinstance(item, Tensor) and item in state)
