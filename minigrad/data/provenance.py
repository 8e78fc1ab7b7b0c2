"""What a loader notes of its data, so that a resumed run gets the same data or is told that it cannot."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from minigrad.core.errors import warn
from minigrad.data import fingerprints

_SAME_SCRIPT = (
    "Call mg.seed, and seed any other generator, before the data is made, shuffled or split. "
    "To go on with other data, leave out loader="
)


class Provenance:
    """Each method takes `parts`, the arrays or data sets that the loader reads."""

    def __init__(self, parts: list[Any]) -> None:
        self._first = _sample(parts)  # before any refill
        self._draws: set[str] = set()  # the generators, other than minigrad's, that reading has drawn from
        self._last_item: Any = None  # the last that an iterable has given
        self._awaited: Mapping[str, Any] = {}  # a loaded state, until its pass has been taken up again

    @contextmanager
    def noting_draws(self) -> Iterator[None]:
        before = fingerprints.foreign_states()
        yield
        self._draws |= fingerprints.drawn_since(before)

    def note_item(self, item: Any) -> None:
        self._last_item = item

    def state(self, parts: list[Any], sampler: Any) -> dict[str, Any]:
        """As JSON data."""
        state = {
            "splits": list(map(fingerprints.split_of, parts)),
            "first": self._first,
            "latest": _sample(parts),
            "draws": sorted(self._draws | fingerprints.own_generators(sampler, *parts)),
            "item": None if self._last_item is None else fingerprints.number_for(self._last_item),
        }
        return state | {key: self._awaited[key] for key in ("item", "latest") if key in self._awaited}

    def problems(self, saved: Any, parts: list[Any]) -> list[str]:
        """Why `saved` cannot be a state for this data. A file from before this was noted has none."""
        if saved is None:
            return []
        draws = saved.get("draws") if isinstance(saved, Mapping) else None
        if not (isinstance(draws, list) and all(isinstance(name, str) for name in draws)):
            return ["the loader's notes on its data are not valid"]
        if saved.get("splits") != list(map(fingerprints.split_of, parts)):
            return [
                f"the loader has another split of its data, so held-out items may have been trained on. {_SAME_SCRIPT}"
            ]
        is_same = fingerprints.are_close(saved.get("first"), self._first)
        if not (is_same or fingerprints.are_close(saved.get("latest"), _sample(parts))):
            return [f"the loader has other data than it was saved with, or has it in another order. {_SAME_SCRIPT}"]
        return []

    def prepare_load(self, saved: Mapping[str, Any] | None, is_in_a_pass: bool) -> Callable[[], None]:
        if saved and saved["draws"]:
            warn(
                f"The loader's data draws from {' and '.join(saved['draws'])}, whose state is in no checkpoint. So the "
                "resumed run will not see what the unbroken one would have. Draw from mg.random instead."
            )

        def commit() -> None:
            self._draws = set(saved["draws"] if saved else ())
            self._awaited = saved if saved and is_in_a_pass else {}
            self._last_item = None

        return commit

    def check_resumed(self, parts: list[Any]) -> None:
        """Called when a loaded pass goes on. An iterable has been read up to its saved place again by then."""
        saved, self._awaited = self._awaited, {}
        if not saved or saved["draws"]:
            return
        is_same = fingerprints.are_close(saved.get("latest"), _sample(parts))
        if self._last_item is not None and saved.get("item") is not None:
            is_same = fingerprints.are_close([[saved["item"]]], [[fingerprints.number_for(self._last_item)]])
        if not is_same:
            warn(
                "The loader has taken up its pass again, but its data is not as it was when the checkpoint was saved. "
                "So this pass may repeat some items and leave out others. Make the data come in the same order."
            )


def _sample(parts: list[Any]) -> list[list[float]]:
    return [column for part in parts for column in fingerprints.sample_of(part)]
