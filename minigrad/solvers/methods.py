"""One step of each method for `dy/dt = f(y, t)`, where `y` is a vector.

Each method evaluates `f` at a few points within the step, its *stages*, and combines the results. The numbers that say
how to combine them are from Hairer, Nørsett and Wanner, "Solving Ordinary Differential Equations", volumes I and II.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from minigrad.core import Tensor
from minigrad.core.modes import nan_on_failure
from minigrad.linalg.systems import solve
from minigrad.ops.creation import eye
from minigrad.ops.logic import isfinite, where
from minigrad.transforms.jacobians import jacobian

Slope: TypeAlias = Callable[[Tensor, Tensor], Tensor]  # the function `f(y, t)`


class Step(NamedTuple):
    """What one step of an adaptive method gives."""

    y: Tensor  # the state at the end of the step
    slope: Tensor  # the slope there, which is also the first stage of the next step
    errors: list[Tensor]  # one or more estimates of the error in each element
    polynomial: list[Tensor]  # the coefficients from which `interpolate` finds the states within the step
    # For an explicit method, two states at the end of the step, and then their slopes. `is_stiff` compares them.
    last_stages: list[Tensor]


class AdaptiveMethod(NamedTuple):
    step: Callable[[Slope, Tensor, Tensor, Tensor, Tensor], Step]  # takes `(f, y, slope, t, h)`
    order: int  # the error of a solution is proportional to `h ** order`, and so is the estimate for one step
    coefficients: int  # how many there are in a step's polynomial


def weighted_sum(weights: Sequence[float], vectors: Sequence[Tensor]) -> Tensor:
    terms = [weight * vector for weight, vector in zip(weights, vectors, strict=True) if weight]
    return sum(terms[1:], terms[0])


def interpolate(polynomial: Sequence[Tensor], s: Tensor | float) -> Tensor:
    """Return the state at the fraction `s` of a step: `c0 + s * (c1 + (1 - s) * (c2 + s * (c3 + (1 - s) * c4)))`.

    In this form, `c0` and `c1` give the straight line between the two ends, and the other terms vanish at both ends.
    """
    factors = s, 1 - s
    value = polynomial[-1]
    for i in reversed(range(len(polynomial) - 1)):
        value = polynomial[i] + factors[i % 2] * value
    return value


def rk4_step(f: Slope, y: Tensor, t: Tensor, h: Tensor) -> Tensor:
    """Return the state after one step of the classical Runge-Kutta method, which has order 4."""
    half = h / 2
    k1 = f(y, t)
    k2 = f(y + half * k1, t + half)
    k3 = f(y + half * k2, t + half)
    k4 = f(y + h * k3, t + h)
    return y + h / 6 * (k1 + 2 * (k2 + k3) + k4)


# For each stage after the first: its time as a fraction of the step, and the weights of the earlier stages' slopes.
_DOPRI5_STAGES = [
    (1 / 5, [1 / 5]),
    (3 / 10, [3 / 40, 9 / 40]),
    (4 / 5, [44 / 45, -56 / 15, 32 / 9]),
    (8 / 9, [19372 / 6561, -25360 / 2187, 64448 / 6561, -212 / 729]),
    (1, [9017 / 3168, -355 / 33, 46732 / 5247, 49 / 176, -5103 / 18656]),
    (1, [35 / 384, 0, 500 / 1113, 125 / 192, -2187 / 6784, 11 / 84]),
]
# These weights give the difference between the solution of order 5 and another of order 4.
_DOPRI5_ERROR = [71 / 57600, 0, -71 / 16695, 71 / 1920, -17253 / 339200, 22 / 525, -1 / 40]
_DOPRI5_QUARTIC_TERM = [
    -12715105075 / 11282082432,
    0,
    87487479700 / 32700410799,
    -10690763975 / 1880347072,
    701980252875 / 199316789632,
    -1453857185 / 822651844,
    69997945 / 29380423,
]


def dopri5_step(f: Slope, y: Tensor, slope: Tensor, t: Tensor, h: Tensor) -> Step:
    """Take one step of Dormand and Prince's explicit Runge-Kutta method. Its last stage is at the new state."""
    states, slopes = [y], [slope]
    for fraction, weights in _DOPRI5_STAGES:
        change = h * weighted_sum(weights, slopes)
        states.append(y + change)
        slopes.append(f(states[-1], t + fraction * h))
    error = h * weighted_sum(_DOPRI5_ERROR, slopes)

    # The first four coefficients make the cubic that has the right state and slope at both ends.
    quadratic = h * slope - change
    cubic = change - h * slopes[-1] - quadratic
    quartic = h * weighted_sum(_DOPRI5_QUARTIC_TERM, slopes)
    return Step(states[-1], slopes[-1], [error], [y, change, quadratic, cubic, quartic], states[-2:] + slopes[-2:])


class _RosenbrockStage(NamedTuple):
    """The numbers of one stage, with the letters that they have in the formula of `rosenbrock_step`."""

    fraction: float
    a: list[float]
    c: list[float]
    d: float


_GAMMA = 0.25
_RODAS_FIFTH_STAGE = [1.221224509226641, 6.019134481288629, 12.53708332932087, -0.687886036105895]
_RODAS_STAGES = [
    _RosenbrockStage(0.386, [1.544], [-5.6688], -0.1043),
    _RosenbrockStage(0.21, [0.9466785280815826, 0.2557011698983284], [-2.430093356833875, -0.2063599157091915], 0.1035),
    _RosenbrockStage(
        0.63,
        [3.314825187068521, 2.896124015972201, 0.9986419139977817],
        [-0.1073529058151375, -9.594562251023355, -20.47028614809616],
        -0.0362,
    ),
    _RosenbrockStage(
        1, _RODAS_FIFTH_STAGE, [7.496443313967647, -10.24680431464352, -33.99990352819905, 11.7089089320616], 0
    ),
    _RosenbrockStage(
        1,
        [*_RODAS_FIFTH_STAGE, 1],
        [8.083246795921522, -7.981132988064893, -31.52159432874371, 16.31930543123136, -6.058818238834054],
        0,
    ),
]
_RODAS_QUADRATIC_TERM = [
    10.12623508344586,
    -7.487995877610167,
    -34.80091861555747,
    -7.992771707568823,
    1.025137723295662,
]
_RODAS_CUBIC_TERM = [-0.6762803392801253, 6.087714651680015, 16.43084320892478, 24.76722511418386, -6.594389125716872]


def rosenbrock_step(f: Slope, y: Tensor, slope: Tensor, t: Tensor, h: Tensor) -> Step:
    """Take one step of RODAS, a Rosenbrock method of order 4, which is stable for a step of any size.

    With the Jacobian `J = df/dy`, each stage solves a linear system for its increment `k`:

        (I - gamma h J) k = gamma (h f(y + sum(a k), t + fraction h) + sum(c k) + d h**2 df/dt)

    The sums are over the earlier stages. The matrix shrinks the fast motions that would make an explicit step unstable.
    """
    # An infinite derivative, such as that of `sqrt(t)` at 0, is left out. The error estimate still judges the step.
    by_state, by_time = (where(isfinite(part), part, 0) for part in jacobian(f, argnums=(0, 1))(y, t))
    matrix = eye(len(y), dtype=y.dtype, device=y.device) - _GAMMA * h * by_state
    drift = h * h * by_time

    @nan_on_failure()  # a singular matrix then merely has the step rejected
    def increment(right_side: Tensor) -> Tensor:
        return solve(matrix, _GAMMA * right_side)

    increments = [increment(h * slope + _GAMMA * drift)]
    for fraction, a, c, d in _RODAS_STAGES:
        change = weighted_sum(a, increments)
        right_side = h * f(y + change, t + fraction * h) + weighted_sum(c, increments)
        increments.append(increment(right_side + d * drift if d else right_side))
    # The last stage is at a solution of order 3. So the last increment, which corrects that, estimates its error.
    error = increments.pop()
    change = change + error
    new_y = y + change

    # On a stiff problem, a long step can end at the right state although the polynomial strays in between. So a second
    # estimate measures how far the polynomial is from obeying the equation. It does not look at the middle of the
    # step, where the polynomial's error tends to cross zero.
    quadratic = weighted_sum(_RODAS_QUADRATIC_TERM, increments)
    cubic = weighted_sum(_RODAS_CUBIC_TERM, increments)
    polynomial = [y, change, quadratic, cubic]
    s = 0.25
    polynomials_slope = change + (1 - 2 * s) * quadratic + s * (2 - 3 * s) * cubic  # with respect to `s`
    inner_error = increment(h * f(interpolate(polynomial, s), t + s * h) - polynomials_slope)
    return Step(new_y, f(new_y, t + h), [error, inner_error], polynomial, [])


ADAPTIVE_METHODS = {
    "dopri5": AdaptiveMethod(dopri5_step, order=5, coefficients=5),
    "rosenbrock": AdaptiveMethod(rosenbrock_step, order=4, coefficients=4),
}
