"""Saving schedules. Most need only the step count; one that follows a metric needs its reports too."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Sequence

from minigrad.core.errors import StateMismatchError
from minigrad.files.loading import is_list_of
from minigrad.optim.schedule_formulas import Formula
from minigrad.optim.schedules import reduce_on_plateau


def _with_state(schedule: object) -> list[reduce_on_plateau]:
    if isinstance(parts := schedule.parts if isinstance(schedule, Formula) else schedule, (list, tuple)):
        return [found for part in parts for found in _with_state(part)]
    return [schedule] if isinstance(schedule, reduce_on_plateau) else []


class ScheduleState:
    """An optimizer meets its schedule only at a step, so state that is loaded earlier waits here until then."""

    def __init__(self, schedule: object = None) -> None:
        self._latest, self._parts = schedule, _with_state(schedule)
        self._waiting: list[list[float]] = []

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_latest": None}  # it only saves a search, and may be a lambda, which has no pickle

    def meet(self, schedule: object) -> None:
        if schedule is self._latest:
            return
        self._latest, parts = schedule, _with_state(schedule)
        if not parts:
            return
        if self._waiting:
            _check_count(parts, self._waiting)
            for part, history in zip(parts, self._waiting):
                part._replay([*history, *part._history])  # it may have had reports since the load
        self._parts, self._waiting = parts, []

    def export(self) -> list[list[float]]:
        return [list(history) for history in self._waiting or (part._history for part in self._parts)]

    def prepare_load(self, saved: Sequence[Sequence[float]]) -> Callable[[], None]:
        if not (is_list_of(saved, (list, tuple)) and all(is_list_of(history, numbers.Real) for history in saved)):
            raise StateMismatchError(["the schedule's reports are not lists of numbers"])
        histories = [[float(metric) for metric in history] for history in saved]
        if self._parts and histories:
            _check_count(self._parts, histories)

        def commit() -> None:
            self._waiting = [] if self._parts else histories
            for position, part in enumerate(self._parts):
                part._replay(histories[position] if histories else [])

        return commit


def _check_count(parts: list[reduce_on_plateau], histories: list[list[float]]) -> None:
    if len(parts) != len(histories):
        raise StateMismatchError(
            [f"{len(histories)} reduce_on_plateau schedules were saved, but there are {len(parts)}"]
        )
