"""Learning-rate schedules. A schedule is any function from the step number, counted from 0, to a rate.

>>> schedule = optim.schedules.warmup(optim.schedules.cosine(1.0, 100), 10)
>>> [round(schedule(step), 3) for step in (0, 5, 10, 60, 110, 999)]
[0.0, 0.5, 1.0, 0.5, 0.0, 0.0]
"""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Literal, SupportsFloat

from minigrad.core import host_only
from minigrad.optim.rates import Schedule
from minigrad.optim.schedule_formulas import Formula, described
from minigrad.optim.validation import FRACTION, NOT_NEGATIVE, POSITIVE, ConfigError, Range, check_value, check_whole

__all__ = [
    "constant",
    "cosine",
    "cosine_restarts",
    "exponential",
    "linear",
    "multi_step",
    "noam",
    "one_cycle",
    "product",
    "reduce_on_plateau",
    "sequence",
    "step",
    "warmup",
]


def _rate(name: str, value: float) -> float:
    return NOT_NEGATIVE.check(name, value)


def _length(name: str, value: int) -> int:
    return check_whole(name, value, Range(1))


def _half_cosine(start: float, end: float, share: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * min(share, 1))) / 2


@described
def constant(lr: float) -> Schedule:
    """Always `lr`."""
    lr = _rate("lr", lr)
    return lambda step: lr


@described
def linear(start: float, end: float, steps: int) -> Schedule:
    """A straight line from `start` at step 0 to `end` at `steps`, and `end` from then on."""
    start, end, steps = _rate("start", start), _rate("end", end), _length("steps", steps)
    return lambda step: end + (start - end) * (1 - min(step / steps, 1))


@described
def cosine(lr: float, steps: int, end: float = 0.0) -> Schedule:
    """Half a cosine from `lr` at step 0 to `end` at `steps`, and `end` from then on (Loshchilov and Hutter, 2017)."""
    lr, end, steps = _rate("lr", lr), _rate("end", end), _length("steps", steps)
    return lambda step: _half_cosine(lr, end, step / steps)


@described
def cosine_restarts(lr: float, steps: int, multiplier: int = 1, end: float = 0.0) -> Schedule:
    """`cosine`, starting again from `lr` after `steps`. Each cycle is `multiplier` times as long as the last.

    This is PyTorch's `CosineAnnealingWarmRestarts`, whose `T_0`, `T_mult` and `eta_min` come in the same order.

    >>> [round(optim.schedules.cosine_restarts(1.0, 2, 2)(step), 2) for step in range(7)]
    [1.0, 0.5, 1.0, 0.85, 0.5, 0.15, 1.0]
    """
    lr, end, steps = _rate("lr", lr), _rate("end", end), _length("steps", steps)
    multiplier = _length("multiplier", multiplier)

    def rate(step: int) -> float:
        length = steps
        while multiplier > 1 and step >= length:  # in whole numbers, where a logarithm could round across a restart
            step, length = step - length, length * multiplier
        return _half_cosine(lr, end, step % length / length)

    return rate


@described
def exponential(lr: float, gamma: float, every: int = 1) -> Schedule:
    """`lr * gamma ** (step / every)`."""
    lr, gamma, every = _rate("lr", lr), POSITIVE.check("gamma", gamma), _length("every", every)
    return lambda step: lr * gamma ** (step / every)


@described
def step(lr: float, step_size: int, gamma: float = 0.1) -> Schedule:
    """`lr`, multiplied by `gamma` after every `step_size` steps."""
    lr, gamma, step_size = _rate("lr", lr), POSITIVE.check("gamma", gamma), _length("step_size", step_size)
    return lambda step: lr * gamma ** (step // step_size)


@described
def multi_step(lr: float, milestones: Iterable[int], gamma: float = 0.1) -> Schedule:
    """`lr`, multiplied by `gamma` at each of the `milestones`."""
    lr, gamma = _rate("lr", lr), POSITIVE.check("gamma", gamma)
    places = sorted(check_whole("A milestone", place) for place in milestones)
    return lambda step: lr * gamma ** bisect.bisect_right(places, step)


@described
def noam(model_size: int, warmup_steps: int, factor: float = 1.0) -> Schedule:
    """The Transformer's schedule (Vaswani et al., 2017).

    With n = step + 1, it is `factor / sqrt(model_size) * min(n ** -0.5, n * warmup_steps ** -1.5)`.
    """
    scale = _rate("factor", factor) / math.sqrt(_length("model_size", model_size))
    warmup_steps = _length("warmup_steps", warmup_steps)
    return lambda step: scale * min((step + 1) ** -0.5, (step + 1) * warmup_steps**-1.5)


@described
def one_cycle(
    max_lr: float, total_steps: int, pct_start: float = 0.3, div_factor: float = 25.0, final_div_factor: float = 1e4
) -> Schedule:
    """Half a cosine up from `max_lr / div_factor`, then one down to `final_div_factor` below that start.

    The peak comes after `pct_start` of the steps (Smith and Topin, 2019). The last rate then holds.
    """
    max_lr, last = _rate("max_lr", max_lr), _length("total_steps", total_steps) - 1
    peak = FRACTION.check("pct_start", pct_start) * total_steps - 1
    start = max_lr / POSITIVE.check("div_factor", div_factor)
    end = start / POSITIVE.check("final_div_factor", final_div_factor)

    def rate(step: int) -> float:
        if step <= peak:
            return _half_cosine(start, max_lr, step / peak if peak else 1)
        return _half_cosine(max_lr, end, (step - peak) / (last - peak) if last > peak else 1)

    return rate


def _combined(parts: Iterable[Schedule | float], rate: Callable[[list[Schedule], int], float]) -> Schedule:
    schedules = [part if callable(part) else constant(part) for part in parts]
    return Formula(partial(rate, schedules), schedules)


@described
def warmup(schedule: Schedule | float, steps: int, start: float = 0.0) -> Schedule:
    """A straight line from `start` to where `schedule` begins, over `steps`; then `schedule`, from its step 0."""
    start, steps = _rate("start", start), check_whole("steps", steps)

    def rate(parts: list[Schedule], step: int) -> float:
        return start + (parts[0](0) - start) * step / steps if step < steps else parts[0](step - steps)

    return _combined([schedule], rate)


@described
def sequence(schedules: Sequence[Schedule | float], boundaries: Sequence[int]) -> Schedule:
    """One schedule after another. Each takes over at its boundary, and counts its steps from 0 there."""
    starts = [0, *(check_whole("A boundary", boundary) for boundary in boundaries)]
    if len(starts) != len(schedules) or any(a > b for a, b in itertools.pairwise(starts)):
        raise ConfigError(
            f"{len(schedules)} schedules need {len(schedules) - 1} boundaries in rising order, not {list(boundaries)}."
        )

    def rate(parts: list[Schedule], step: int) -> float:
        current = bisect.bisect_right(starts, step) - 1
        return parts[current](step - starts[current])

    return _combined(schedules, rate)


@described
def product(*schedules: Schedule | float) -> Schedule:
    """The product of the schedules' rates."""
    return _combined(schedules, lambda parts, step: math.prod(part(step) for part in parts))


class reduce_on_plateau:
    """Multiplies the rate by `factor` when a metric has not improved for more than `patience` reports.

    Pass it as the rate, and report the metric with `.step(value)`, say once an epoch. The arguments
    are PyTorch's. Checkpoints restore it along with its optimizer.

    >>> schedule = optim.schedules.reduce_on_plateau(1.0, patience=1)
    >>> [schedule.step(loss) for loss in (3, 2, 2, 2)]
    [1.0, 1.0, 1.0, 0.1]
    """

    _best: float
    _resting: int

    def __init__(
        self,
        lr: float,
        mode: Literal["min", "max"] = "min",
        factor: float = 0.1,
        patience: int = 10,
        threshold: float = 1e-4,
        threshold_mode: Literal["rel", "abs"] = "rel",
        cooldown: int = 0,
        min_lr: float = 0.0,
    ) -> None:
        self._first_lr, self._min_lr = _rate("lr", lr), _rate("min_lr", min_lr)
        self._sign = 1 if check_value("mode", mode, Literal["min", "max"]) == "min" else -1
        self._relative = check_value("threshold_mode", threshold_mode, Literal["rel", "abs"]) == "rel"
        self._factor = Range(0, 1, open_low=True, open_high=True).check("factor", factor)
        self._patience, self._cooldown = check_whole("patience", patience), check_whole("cooldown", cooldown)
        self._threshold = NOT_NEGATIVE.check("threshold", threshold)
        self._replay([])

    @property
    def lr(self) -> float:
        """The rate now."""
        return self._current

    @lr.setter
    def lr(self, lr: float) -> None:
        self._current = lr

    def __call__(self, step: int) -> float:
        return self._current

    def __schedule_parts__(self) -> list[Schedule]:
        return [] if type(self).__call__ is reduce_on_plateau.__call__ else [partial(self.__call__)]

    def __repr__(self) -> str:
        settings = f"mode={'min' if self._sign > 0 else 'max'!r}, factor={self._factor}, patience={self._patience}"
        return f"{type(self).__name__}(lr={self._first_lr}, {settings}, now {self._current:g})"

    def step(self, metric: SupportsFloat) -> float:
        """Report the metric, and get the rate from now on. NaN counts as no improvement."""
        host_only("reporting a metric", "Return it, and report it outside the function.")
        self._history.append(float(metric))
        score = self._sign * self._history[-1]
        margin = self._threshold * (abs(self._best) if self._relative and math.isfinite(self._best) else 1)
        if score < self._best - margin:
            self._best, self._waited = score, 0
        else:
            self._waited += 1
        if self._resting:
            self._resting, self._waited = self._resting - 1, 0
        if self._waited > self._patience:
            self._current = min(self._current, max(self._current * self._factor, self._min_lr))
            self._resting, self._waited = self._cooldown, 0
        return self._current

    def _replay(self, history: Iterable[float]) -> None:
        """The reports so far are the whole state."""
        self._current = self._first_lr
        self._best, self._waited, self._resting = math.inf, 0, 0
        self._history: list[float] = []
        for metric in history:
            self.step(metric)
