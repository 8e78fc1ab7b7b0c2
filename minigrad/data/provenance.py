"""Checking that a run which resumes from a checkpoint gets the same data as the run that saved it.

A checkpoint holds a loader's position but not its data. So `DataLoader` saves a few summaries of the data beside the
position, which `fingerprints.py` computes, and compares them twice. A mismatch at load time is an error. A mismatch
later, when the interrupted pass over the data continues, is a warning.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from minigrad.core.errors import warn
from minigrad.data import fingerprints
from minigrad.files.loading import SavedState, StateDict

# This advice ends each message about data that does not match.
_ADVICE = (
    "Call mg.seed, and seed any other generator, before the data is made, shuffled or split. "
    "To go on with other data, leave out loader="
)


class Provenance:
    """What one loader knows about its data. The argument `parts` is the arrays or data sets that the loader reads."""

    def __init__(self, parts: list[object]) -> None:
        # A sample of the data as it was when the loader was made. The user may write new values into the arrays later.
        self._first = _sample(parts)
        # The names of the random generators, other than minigrad's, that reading the data has drawn from.
        self._draws: set[str] = set()
        # If the source or the sampler is an iterable, this is the last item of the latest batch that it gave.
        self._last_item: object = None
        # A state that has been loaded, which is kept until its pass continues and `check_resumed` compares it.
        self._pending: SavedState = {}

    @contextmanager
    def noting_draws(self) -> Iterator[None]:
        """Note which global random generators, other than minigrad's, are used inside this block."""
        before = fingerprints.foreign_states()
        yield
        self._draws |= fingerprints.drawn_since(before)

    def note_item(self, item: object) -> None:
        self._last_item = item

    def state(self, parts: list[object], sampler: object) -> StateDict:
        """Return the summaries of the data that a checkpoint stores, as JSON data.

        - "splits": for each part, a hash of its indices if it is a `Subset`, and otherwise None.
        - "first" and "latest": samples of the data, from when the loader was made and from now.
        - "draws": the names of the random generators, other than minigrad's, that the data depends on.
        - "item": a number that stands for the last item from an iterable, or None.
        """
        state = {
            "splits": list(map(fingerprints.split_of, parts)),
            "first": self._first,
            "latest": _sample(parts),
            "draws": sorted(self._draws | fingerprints.own_generators(sampler, *parts)),
            "item": None if self._last_item is None else fingerprints.number_for(self._last_item),
        }
        # If a loaded pass has not continued yet, the loaded summaries still describe its position.
        return state | {key: self._pending[key] for key in ("item", "latest") if key in self._pending}

    def problems(self, saved: Any, parts: list[object]) -> list[str]:
        """Return the reasons why `saved`, an earlier result of `state`, cannot belong to this data.

        `saved` is None for an older checkpoint that holds no summaries, and such a checkpoint is accepted.
        """
        if saved is None:
            return []
        draws = saved.get("draws") if isinstance(saved, Mapping) else None
        if not (isinstance(draws, list) and all(isinstance(name, str) for name in draws)):
            return ["the saved description of the loader's data is not valid"]
        if saved.get("splits") != list(map(fingerprints.split_of, parts)):
            return [f"the loader has another split of its data, so held-out items may have been trained on. {_ADVICE}"]
        is_same = fingerprints.are_close(saved.get("first"), self._first)
        if not (is_same or fingerprints.are_close(saved.get("latest"), _sample(parts))):
            return [f"the loader has other data than it was saved with, or has it in another order. {_ADVICE}"]
        return []

    def prepare_load(self, saved: SavedState | None, is_in_a_pass: bool) -> Callable[[], None]:
        """Warn if the saved run cannot be repeated exactly, and return a function that completes the load."""
        if saved and saved["draws"]:
            warn(
                f"The loader's data draws from {' and '.join(saved['draws'])}, whose state is in no checkpoint. So the "
                "resumed run will get other data than an uninterrupted run. Draw from mg.random instead."
            )

        def commit() -> None:
            self._draws = set(saved["draws"] if saved else ())
            self._pending = saved if saved and is_in_a_pass else {}
            self._last_item = None

        return commit

    def check_resumed(self, parts: list[object]) -> None:
        """Warn if the data has changed since the checkpoint was saved.

        The loader calls this when a loaded pass continues. By then, an iterable has been read up to its saved position
        again.
        """
        saved, self._pending = self._pending, {}
        if not saved or saved["draws"]:
            return
        is_same = fingerprints.are_close(saved.get("latest"), _sample(parts))
        if self._last_item is not None and saved.get("item") is not None:
            is_same = fingerprints.are_close([[saved["item"]]], [[fingerprints.number_for(self._last_item)]])
        if not is_same:
            warn(
                "The loader has resumed its pass, but its data is not as it was when the checkpoint was saved. "
                "So this pass may repeat some items and leave out others. Make the data come in the same order."
            )


def _sample(parts: list[object]) -> list[list[float]]:
    return [column for part in parts for column in fingerprints.sample_of(part)]
