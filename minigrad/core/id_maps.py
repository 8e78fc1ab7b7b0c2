"""A dict keyed by tensor id that stays correct when it is copied or pickled together with the tensors.

An optimizer keeps each parameter's state under that parameter's id. But `copy.deepcopy((model, opt))` gives every
copied parameter a new id, so the keys of the copied optimizer must change to match. Pickling has the same problem.

The tensors and the dict may be copied in either order, so they meet in the *memo*, the scratch dict that all the
objects of one deep copy share. Each copied tensor reports its old and new id there, by calling `note_copy`. Each
copied `ById` applies the reports so far, and registers a callback for the reports still to come.
"""

from __future__ import annotations

import copy
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias, TypeVar

from minigrad.core.errors import warn
from minigrad.core.tensors import tick

V = TypeVar("V")
# The memo of a deep copy. It holds each object's copy under the original's `id()`, and notes under other keys.
Memo: TypeAlias = dict[Any, Any]
# Ids are unique only within one process. This random token and the process id together identify the process.
_RUN = os.urandom(16)


class _Memo:
    """An object that is unpickled as an empty dict."""

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return dict, ()


# Pickle gives its hooks no memo, so this object provides one. A pickle stores each object only once. Therefore all the
# tensors and maps in one pickle that refer to this object receive the same new dict when they are loaded.
PICKLE_MEMO = _Memo()


class ById(dict[int, V]):
    """A dict from tensor id to a value. In a deep copy or a pickle, each entry moves to the id of the copied tensor."""

    def __init__(self, *entries: Mapping[int, V] | Iterable[tuple[int, V]]) -> None:
        super().__init__(*entries)
        # Old id -> new id, for each entry that has moved to a copied tensor and has not been claimed since.
        self._moved: dict[int, int] = {}
        # For a map from another process: old id -> temporary key, for each entry whose tensor has not been loaded.
        self._awaited: dict[int, int] = {}

    def claim(self, key: int) -> V | None:
        """Return the entry for a tensor that is about to be used, or `None` if there is no entry.

        After `copy.deepcopy((model, opt))`, the copied optimizer's entries are under the ids of the copied parameters.
        But the user may still step the original model with it. So whichever of the original tensor and its copy claims
        the entry first gets it.
        """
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

    def _move_to_copy(self, old: int, new: int) -> None:
        if old in self:
            self[new] = self.pop(old)
            self._moved[old] = new

    def _move_to_loaded_tensor(self, old: int, new: int) -> None:
        if old in self._awaited:
            self[new] = self.pop(self._awaited.pop(old))

    def __deepcopy__(self, memo: Memo) -> ById[V]:
        return _rebuilt({key: copy.deepcopy(value, memo) for key, value in self.items()}, memo, (_RUN, os.getpid()))

    def __reduce__(self) -> tuple[object, ...]:
        return _rebuilt, (dict(self), PICKLE_MEMO, (_RUN, os.getpid()))


def _rebuilt(entries: dict[int, V], memo: Memo, process: tuple[bytes, int]) -> ById[V]:
    """Return the copy of a `ById`. The keys of `entries` are ids from `process`. Pickles name this function."""
    if process == (_RUN, os.getpid()):
        new_map = ById[V](entries)
        move_entry = new_map._move_to_copy
    else:
        # In this process, the old ids may belong to unrelated tensors. So park each entry under an unused id.
        temporary_keys = {key: tick() for key in entries}
        new_map = ById[V]({temporary_keys[key]: value for key, value in entries.items()})
        new_map._awaited = temporary_keys
        move_entry = new_map._move_to_loaded_tensor
    new_ids, callbacks = _ids_and_callbacks(memo)
    callbacks.append(move_entry)
    for key in entries:
        if key in new_ids:
            move_entry(key, new_ids[key])
    return new_map


def note_copy(old: int, new: int, memo: Memo) -> None:
    """Tell the maps in this deep copy or pickle that the tensor with the id `old` now has a copy with the id `new`."""
    new_ids, callbacks = _ids_and_callbacks(memo)
    new_ids.setdefault(old, new)
    for move_entry in callbacks:
        move_entry(old, new)


def _ids_and_callbacks(memo: Memo) -> tuple[dict[int, int], list[Callable[[int, int], None]]]:
    """Return the new id of each tensor that has been copied so far, and the callback of each map that has been."""
    return memo.setdefault("minigrad ids", ({}, []))
