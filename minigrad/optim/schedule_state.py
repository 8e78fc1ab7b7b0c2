"""Saving and restoring the state of a learning-rate schedule, for optimizers and checkpoints.

Most schedules depend only on the step count, which the optimizer saves. The exception is `reduce_on_plateau`, which
depends on the metrics that have been reported to it. That list of metrics, its "history", is all that is saved of it.
"""

from __future__ import annotations

import numbers
from collections.abc import Callable, Sequence

from minigrad.core.errors import StateMismatchError
from minigrad.files.loading import is_list_of
from minigrad.optim.schedule_formulas import Formula
from minigrad.optim.schedules import reduce_on_plateau


def _find_plateau_schedules(schedule: object) -> list[reduce_on_plateau]:
    """Return each `reduce_on_plateau` in a schedule, in the schedules that it is built from, or in a list of them."""
    parts = schedule.parts if isinstance(schedule, Formula) else schedule
    if isinstance(parts, (list, tuple)):
        return [found for part in parts for found in _find_plateau_schedules(part)]
    return [schedule] if isinstance(schedule, reduce_on_plateau) else []


class ScheduleState:
    """An optimizer's link to the `reduce_on_plateau` schedules inside its learning rate.

    The schedule is an argument of `step`, so an optimizer that loads a checkpoint before its first step has not seen
    the schedule yet. The loaded histories then wait here until `attach` is called.
    """

    def __init__(self, schedule: object = None) -> None:
        self._latest = schedule  # the schedule last attached, kept only so that it need not be searched at each step
        self._plateaus = _find_plateau_schedules(schedule)
        self._waiting: list[list[float]] = []  # histories that have been loaded, and have no schedule yet

    def __getstate__(self) -> dict[str, object]:
        # `_latest` may be a lambda, which cannot be pickled. Without it, `attach` merely searches once more.
        return vars(self) | {"_latest": None}

    def attach(self, schedule: object) -> None:
        """Note the schedule that the optimizer is about to use, and give it any histories that are waiting."""
        if schedule is self._latest:
            return
        plateaus = _find_plateau_schedules(schedule)
        self._latest = schedule
        if not plateaus:
            return
        if self._waiting:
            _check_count(plateaus, self._waiting)
            for plateau, history in zip(plateaus, self._waiting):
                plateau._replay([*history, *plateau._history])  # keep any reports made since the load
        self._plateaus = plateaus
        self._waiting = []

    def export(self) -> list[list[float]]:
        """Return a copy of each history, for saving."""
        histories = self._waiting or [plateau._history for plateau in self._plateaus]
        return [list(history) for history in histories]

    def prepare_load(self, saved: Sequence[Sequence[float]]) -> Callable[[], None]:
        """Check the saved histories without loading them, and return a function that loads them and cannot fail."""
        if not (is_list_of(saved, (list, tuple)) and all(is_list_of(history, numbers.Real) for history in saved)):
            raise StateMismatchError(["the schedule's reports are not lists of numbers"])
        histories = [[float(metric) for metric in history] for history in saved]
        if self._plateaus and histories:
            _check_count(self._plateaus, histories)

        def commit() -> None:
            self._waiting = [] if self._plateaus else histories
            for position, plateau in enumerate(self._plateaus):
                plateau._replay(histories[position] if histories else [])

        return commit


def _check_count(plateaus: list[reduce_on_plateau], histories: list[list[float]]) -> None:
    if len(plateaus) != len(histories):
        raise StateMismatchError(
            [f"{len(histories)} reduce_on_plateau schedules were saved, but there are {len(plateaus)}"]
        )
