r"""Learning-rate schedules. A schedule is any function from the step number $t$, counted from 0, to a rate $\eta_t$.

Pass a schedule wherever an optimizer takes `lr`. The optimizer counts its own steps and calls the schedule before each
one, so lengths are in steps, and not in epochs. Any function of your own will do as well as those here.

Examples:
    Rise for 10 steps, and then fall along a cosine for 100:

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

from minigrad.core import refuse_while_tracing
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


def _check_rate(name: str, value: float) -> float:
    return NOT_NEGATIVE.check(name, value)


def _check_length(name: str, value: int) -> int:
    return check_whole(name, value, Range(1))


def _half_cosine(start: float, end: float, progress: float) -> float:
    """Return the point `progress` of the way along half a cosine wave from `start` to `end`. Past 1, return `end`."""
    return end + (start - end) * (1 + math.cos(math.pi * min(progress, 1))) / 2


# `@described` makes each schedule print and pickle as the call that made it.
@described
def constant(lr: float) -> Schedule:
    r"""Return a schedule that gives the same rate at every step $t$.

    $$
    \eta_t = \eta
    $$

    Args:
        lr: The rate $\eta$.

    Examples:
        >>> schedule = optim.schedules.constant(0.1)
        >>> [round(schedule(step), 4) for step in (0, 1000)]
        [0.1, 0.1]
    """
    lr = _check_rate("lr", lr)
    return lambda step: lr


@described
def linear(start: float, end: float, steps: int) -> Schedule:
    r"""Return a schedule that moves in a straight line from one rate to another, and then stays there.

    $$
    \eta_t = \eta_0 + (\eta_T - \eta_0) \min(t / T, 1)
    $$

    Args:
        start: $\eta_0$, the rate at step $t = 0$.
        end: $\eta_T$, the rate from step $T$ on.
        steps: $T$, the number of steps that the change takes.

    Examples:
        >>> schedule = optim.schedules.linear(1.0, 0.0, 4)
        >>> [round(schedule(step), 4) for step in range(6)]
        [1.0, 0.75, 0.5, 0.25, 0.0, 0.0]
    """
    start = _check_rate("start", start)
    end = _check_rate("end", end)
    steps = _check_length("steps", steps)
    return lambda step: end + (start - end) * (1 - min(step / steps, 1))


@described
def cosine(lr: float, steps: int, end: float = 0.0) -> Schedule:
    r"""Return a schedule that follows half a cosine wave from one rate to another, and then stays there.

    $$
    \eta_t = \eta_T + (\eta_0 - \eta_T) \frac{1 + \cos(\pi \min(t / T, 1))}{2}
    $$

    Args:
        lr: $\eta_0$, the rate at step $t = 0$.
        steps: $T$, the number of steps that the change takes.
        end: $\eta_T$, the rate from step $T$ on.

    Examples:
        >>> schedule = optim.schedules.cosine(1.0, 3)
        >>> [round(schedule(step), 4) for step in range(5)]
        [1.0, 0.75, 0.25, 0.0, 0.0]

    References:
        Loshchilov and Hutter (2017), "SGDR: Stochastic Gradient Descent with Warm Restarts".
    """
    lr = _check_rate("lr", lr)
    end = _check_rate("end", end)
    steps = _check_length("steps", steps)
    return lambda step: _half_cosine(lr, end, step / steps)


@described
def cosine_restarts(lr: float, steps: int, multiplier: int = 1, end: float = 0.0) -> Schedule:
    r"""Return a schedule that falls along half a cosine wave, jumps back to its first rate, and repeats.

    $$
    \eta_t = \eta_{\min} + (\eta_0 - \eta_{\min}) \frac{1 + \cos(\pi s / T_i)}{2}, \quad T_i = T_0 k^i
    $$

    Here step $t$ lies in cycle $i$, counted from 0, and $s$ steps have passed since that cycle began. This is PyTorch's
    `CosineAnnealingWarmRestarts`, whose `T_0`, `T_mult` and `eta_min` come in the same order.

    Args:
        lr: $\eta_0$, the rate at the start of each cycle.
        steps: $T_0$, the length of the first cycle.
        multiplier: $k$, a whole number. Each cycle is this many times as long as the one before.
        end: $\eta_{\min}$, the rate that each cycle falls towards.

    Examples:
        >>> schedule = optim.schedules.cosine_restarts(1.0, 2, multiplier=2)
        >>> [round(schedule(step), 4) for step in range(7)]
        [1.0, 0.5, 1.0, 0.8536, 0.5, 0.1464, 1.0]

    References:
        Loshchilov and Hutter (2017), "SGDR: Stochastic Gradient Descent with Warm Restarts".
    """
    lr = _check_rate("lr", lr)
    end = _check_rate("end", end)
    steps = _check_length("steps", steps)
    multiplier = _check_length("multiplier", multiplier)

    def rate(step: int) -> float:
        length = steps
        # Skip the finished cycles one by one. A logarithm would count them at once, but could round across a restart.
        while multiplier > 1 and step >= length:
            step = step - length
            length = length * multiplier
        return _half_cosine(lr, end, step % length / length)

    return rate


@described
def exponential(lr: float, gamma: float, every: int = 1) -> Schedule:
    r"""Return a schedule that changes by the same factor at every step $t$.

    $$
    \eta_t = \eta_0 \gamma^{t / T}
    $$

    Args:
        lr: $\eta_0$, the first rate.
        gamma: $\gamma$, the factor over $T$ steps. It must be above 0.
        every: $T$. The rate changes smoothly over these steps. For sudden drops, use `optim.schedules.step`.

    Examples:
        >>> schedule = optim.schedules.exponential(1.0, 0.25, every=2)
        >>> [round(schedule(step), 4) for step in range(4)]
        [1.0, 0.5, 0.25, 0.125]
    """
    lr = _check_rate("lr", lr)
    gamma = POSITIVE.check("gamma", gamma)
    every = _check_length("every", every)
    return lambda step: lr * gamma ** (step / every)


@described
def step(lr: float, step_size: int, gamma: float = 0.1) -> Schedule:
    r"""Return a schedule that holds its rate for a fixed number of steps, and then multiplies it by a factor.

    $$
    \eta_t = \eta_0 \gamma^{\lfloor t / T \rfloor}
    $$

    Args:
        lr: $\eta_0$, the rate at step $t = 0$.
        step_size: $T$, the number of steps between changes.
        gamma: $\gamma$, the factor. It must be above 0.

    Examples:
        >>> schedule = optim.schedules.step(1.0, 2, gamma=0.5)
        >>> [round(schedule(step), 4) for step in range(5)]
        [1.0, 1.0, 0.5, 0.5, 0.25]
    """
    lr = _check_rate("lr", lr)
    gamma = POSITIVE.check("gamma", gamma)
    step_size = _check_length("step_size", step_size)
    return lambda step: lr * gamma ** (step // step_size)


@described
def multi_step(lr: float, milestones: Iterable[int], gamma: float = 0.1) -> Schedule:
    r"""Return a schedule that multiplies its rate by a factor at each of some chosen steps.

    $$
    \eta_t = \eta_0 \gamma^{n(t)}
    $$

    Here $n(t)$ is the number of milestones that are at most the step number $t$.

    Args:
        lr: $\eta_0$, the rate before the first milestone.
        milestones: The step numbers at which the rate changes, in any order.
        gamma: $\gamma$, the factor. It must be above 0.

    Examples:
        >>> schedule = optim.schedules.multi_step(1.0, [1, 4])
        >>> [round(schedule(step), 4) for step in range(5)]
        [1.0, 0.1, 0.1, 0.1, 0.01]
    """
    lr = _check_rate("lr", lr)
    gamma = POSITIVE.check("gamma", gamma)
    sorted_milestones = sorted(check_whole("A milestone", milestone) for milestone in milestones)
    return lambda step: lr * gamma ** bisect.bisect_right(sorted_milestones, step)


@described
def noam(model_size: int, warmup_steps: int, factor: float = 1.0) -> Schedule:
    r"""Return the Transformer's schedule, which rises in a straight line and then falls as an inverse square root.

    $$
    \eta_t = \frac{c}{\sqrt{d}} \min\left( \frac{1}{\sqrt{t + 1}}, \frac{t + 1}{W^{3/2}} \right)
    $$

    Args:
        model_size: $d$, the width of the model's embeddings.
        warmup_steps: $W$, the length of the rise. The peak is at step $t = W - 1$.
        factor: $c$, which scales every rate.

    Examples:
        >>> schedule = optim.schedules.noam(model_size=4, warmup_steps=4)
        >>> [round(schedule(step), 4) for step in (0, 1, 3, 15)]
        [0.0625, 0.125, 0.25, 0.125]

    References:
        Vaswani et al. (2017), "Attention Is All You Need".
    """
    scale = _check_rate("factor", factor) / math.sqrt(_check_length("model_size", model_size))
    warmup_steps = _check_length("warmup_steps", warmup_steps)
    return lambda step: scale * min((step + 1) ** -0.5, (step + 1) * warmup_steps**-1.5)


@described
def one_cycle(
    max_lr: float, total_steps: int, pct_start: float = 0.3, div_factor: float = 25.0, final_div_factor: float = 1e4
) -> Schedule:
    r"""Return a schedule that rises along half a cosine wave, falls along another, and then holds its last rate.

    $$
    \eta_t = \begin{cases}
    h(\eta_0, \eta_{\max}, t / P) & \text{if } t \le P \\
    h(\eta_{\max}, \eta_{\text{end}}, (t - P) / (T - 1 - P)) & \text{otherwise}
    \end{cases}
    $$

    Here $h(a, b, x) = b + (a - b) (1 + \cos(\pi \min(x, 1))) / 2$ goes from $a$ to $b$ as $x$ goes from 0 to 1.

    Args:
        max_lr: $\eta_{\max}$, the rate at the peak.
        total_steps: $T$, the length of the cycle. The last rate is reached at step $t = T - 1$.
        pct_start: $p$, the share of the cycle that is spent rising, from 0 to 1. The peak is at step $P = p T - 1$.
        div_factor: The first rate $\eta_0$ is `max_lr / div_factor`.
        final_div_factor: The last rate $\eta_{\text{end}}$ is the first rate divided by this.

    Examples:
        >>> schedule = optim.schedules.one_cycle(1.0, 6, pct_start=0.5, div_factor=10, final_div_factor=10)
        >>> [round(schedule(step), 4) for step in range(7)]
        [0.1, 0.55, 1.0, 0.7525, 0.2575, 0.01, 0.01]

    References:
        Smith and Topin (2019), "Super-Convergence: Very Fast Training of Neural Networks Using Large Learning Rates".
    """
    max_lr = _check_rate("max_lr", max_lr)
    last_step = _check_length("total_steps", total_steps) - 1
    peak_step = FRACTION.check("pct_start", pct_start) * total_steps - 1
    start = max_lr / POSITIVE.check("div_factor", div_factor)
    end = start / POSITIVE.check("final_div_factor", final_div_factor)

    def rate(step: int) -> float:
        if step <= peak_step:
            return _half_cosine(start, max_lr, step / peak_step if peak_step else 1)
        return _half_cosine(max_lr, end, (step - peak_step) / (last_step - peak_step) if last_step > peak_step else 1)

    return rate


def _combined(parts: Iterable[Schedule | float], rate: Callable[[list[Schedule], int], float]) -> Schedule:
    """Return the schedule `step -> rate(parts, step)`, which lists its parts so that a checkpoint can find them."""
    schedules = [part if callable(part) else constant(part) for part in parts]
    return Formula(partial(rate, schedules), schedules)


@described
def warmup(schedule: Schedule | float, steps: int, start: float = 0.0) -> Schedule:
    r"""Return a schedule that moves in a straight line to the first rate of another schedule, and then follows that.

    $$
    \eta_t = \begin{cases}
    \eta_0 + (f(0) - \eta_0) t / W & \text{if } t < W \\
    f(t - W) & \text{otherwise}
    \end{cases}
    $$

    Args:
        schedule: $f$, the schedule to follow afterwards, from its own step 0. A number stands for a constant rate.
        steps: $W$, the length of the warm-up.
        start: $\eta_0$, the rate at step $t = 0$.

    Examples:
        >>> schedule = optim.schedules.warmup(1.0, 4)
        >>> [round(schedule(step), 4) for step in range(6)]
        [0.0, 0.25, 0.5, 0.75, 1.0, 1.0]
    """
    start = _check_rate("start", start)
    steps = check_whole("steps", steps)

    def rate(parts: list[Schedule], step: int) -> float:
        return start + (parts[0](0) - start) * step / steps if step < steps else parts[0](step - steps)

    return _combined([schedule], rate)


@described
def sequence(schedules: Sequence[Schedule | float], boundaries: Sequence[int]) -> Schedule:
    r"""Return a schedule that follows several schedules, one after another. Each counts its own steps from 0.

    $$
    \eta_t = f_i(t - b_i) \quad \text{for } b_i \le t < b_{i+1}, \quad b_0 = 0
    $$

    Args:
        schedules: $f_0, f_1, \ldots$, of which the last goes on for ever. A number stands for a constant rate.
        boundaries: $b_1, b_2, \ldots$, the steps $t$ at which each schedule but the first takes over, in rising order.

    Examples:
        >>> schedule = optim.schedules.sequence([1.0, optim.schedules.linear(0.5, 0.0, 2)], [2])
        >>> [round(schedule(step), 4) for step in range(5)]
        [1.0, 1.0, 0.5, 0.25, 0.0]
    """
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
    r"""Return a schedule whose rate at each step $t$ is the product of the rates of several schedules.

    $$
    \eta_t = f_1(t) f_2(t) \cdots f_n(t)
    $$

    Args:
        *schedules: $f_1, \ldots, f_n$. A number stands for a constant factor.

    Examples:
        >>> schedule = optim.schedules.product(0.1, optim.schedules.linear(1.0, 0.0, 2))
        >>> [round(schedule(step), 4) for step in range(3)]
        [0.1, 0.05, 0.0]
    """
    return _combined(schedules, lambda parts, step: math.prod(part(step) for part in parts))


class reduce_on_plateau:
    r"""A schedule that lowers its rate when a metric, such as the validation loss, has stopped improving.

    Pass it to the optimizer as the rate, and report the metric with `.step(value)`, say once an epoch. A report $x$
    is an improvement if $x < b - \delta$, where $b$ is the value of the latest improvement and $\delta$ is a margin.
    When more than `patience` reports in a row are no improvement, the rate $\eta$ falls, and the count starts again:

    $$
    \eta \leftarrow \min(\eta, \max(\gamma \eta, \eta_{\min}))
    $$

    The arguments are PyTorch's. A checkpoint restores the schedule along with its optimizer.

    Args:
        lr: The first rate.
        mode: `"min"` if a lower metric is better. With `"max"`, an improvement is $x > b + \delta$.
        factor: $\gamma$, above 0 and below 1.
        patience: How many reports in a row may fail to improve before the rate falls.
        threshold: The size of the margin $\delta$.
        threshold_mode: With `"rel"` the margin is `threshold` times $|b|$, and with `"abs"` it is `threshold` itself.
        cooldown: How many reports after each fall do not count against the patience.
        min_lr: $\eta_{\min}$, below which the rate does not fall.

    Examples:
        The third report is the first that is no improvement, and the fourth exceeds the patience.

        >>> schedule = optim.schedules.reduce_on_plateau(1.0, patience=1)
        >>> [schedule.step(loss) for loss in (3, 2, 2, 2)]
        [1.0, 1.0, 1.0, 0.1]
    """

    _best: float  # the score of the latest improvement
    _bad_reports: int  # the number of reports in a row that were no improvement
    _cooldown_left: int  # the number of reports still to come that will not count as bad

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
        self._first_lr = _check_rate("lr", lr)
        self._min_lr = _check_rate("min_lr", min_lr)
        # A report's score is its metric times this sign, so a lower score is better in both modes.
        self._sign = 1 if check_value("mode", mode, Literal["min", "max"]) == "min" else -1
        self._relative = check_value("threshold_mode", threshold_mode, Literal["rel", "abs"]) == "rel"
        self._factor = Range(0, 1, open_low=True, open_high=True).check("factor", factor)
        self._patience = check_whole("patience", patience)
        self._cooldown = check_whole("cooldown", cooldown)
        self._threshold = NOT_NEGATIVE.check("threshold", threshold)
        self._replay([])

    @property
    def lr(self) -> float:
        """The present rate."""
        return self._current

    @lr.setter
    def lr(self, lr: float) -> None:
        self._current = lr

    def __call__(self, step: int) -> float:
        return self._current

    def __schedule_parts__(self) -> list[Schedule]:
        """Return the user's code that calling this schedule runs, which is none unless a subclass has `__call__`.

        `mg.jit` asks, through `users_functions` in `schedule_formulas.py`, because such code may have side effects.
        """
        if type(self).__call__ is reduce_on_plateau.__call__:
            return []
        # `partial` hides the method's `__self__`, which would lead `users_functions` back here.
        return [partial(self.__call__)]

    def __repr__(self) -> str:
        mode = "min" if self._sign > 0 else "max"
        settings = f"mode={mode!r}, factor={self._factor}, patience={self._patience}"
        return f"{type(self).__name__}(lr={self._first_lr}, {settings}, now {self._current:g})"

    def step(self, metric: SupportsFloat) -> float:
        """Report the metric, and return the rate to be used from now on. NaN counts as no improvement."""
        refuse_while_tracing("reporting a metric", "Return it, and report it outside the function.")
        self._history.append(float(metric))
        score = self._sign * self._history[-1]
        margin = self._threshold * (abs(self._best) if self._relative and math.isfinite(self._best) else 1)
        if score < self._best - margin:
            self._best = score
            self._bad_reports = 0
        else:
            self._bad_reports += 1
        if self._cooldown_left:
            self._cooldown_left = self._cooldown_left - 1
            self._bad_reports = 0
        if self._bad_reports > self._patience:
            self._current = min(self._current, max(self._current * self._factor, self._min_lr))
            self._cooldown_left = self._cooldown
            self._bad_reports = 0
        return self._current

    def _replay(self, history: Iterable[float]) -> None:
        """Start again, and take each report in `history`. That is how a checkpoint, which saves only those, loads."""
        self._current = self._first_lr
        self._best = math.inf
        self._bad_reports = 0
        self._cooldown_left = 0
        self._history: list[float] = []
        for metric in history:
            self.step(metric)
