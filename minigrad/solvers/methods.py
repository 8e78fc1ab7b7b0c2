"""One step of each method for `dy/dt = f(y, t)`, where `y` is a vector.

Each method evaluates `f` at a few points within the step, its *stages*, and combines the results. The numbers that say
how to combine them are from the papers that the docstring of `odeint` cites.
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
    polynomial: list[Tensor]  # the five coefficients from which `interpolate` finds the states within the step
    # For an explicit method, two states at the end of the step, and then their slopes. `is_stiff` compares them.
    last_stages: list[Tensor]


AdaptiveMethod: TypeAlias = Callable[[Slope, Tensor, Tensor, Tensor, Tensor], Step]  # takes `(f, y, slope, t, h)`
# In both adaptive methods, the error of a solution is proportional to `h ** ORDER`, and so is one step's estimate.
ORDER = 5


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
    d: float = 0


# fmt: off
_GAMMA = 0.21193756319429014
_RODAS_LATE_A = [-7.502846399306121, 2.561846144803919, -11.627539656261098, -0.18268767659942256, 0.030198172008377946]
_RODAS_STAGES = [  # after the first
    _RosenbrockStage(0.6358126895828704, a=[3.0], c=[-14.155112264123755], d=-0.42387512638858027),
    _RosenbrockStage(
        0.4095798393397535,
        a=[2.849394379747939, 0.45842242204463923],
        c=[-17.97296035885952, -2.859693295451294],
        d=-0.3384627126235924,
    ),
    _RosenbrockStage(
        0.9769306725060716,
        a=[-6.954028509809101, 2.489845061869568, -10.358996098473584],
        c=[147.12150275711716, -1.41221402718213, 71.68940251302358],
        d=1.8046452872882734,
    ),
    _RosenbrockStage(
        0.4288403609558664,
        a=[2.8029986275628964, 0.5072464736228206, -0.3988312541770524, -0.04721187230404641],
        c=[165.43517024871676, -0.4592823456491126, 42.90938336958603, -5.961986721573306],
        d=2.325825639765069,
    ),
    _RosenbrockStage(
        1,
        a=_RODAS_LATE_A,
        c=[24.854864614690072, -3.0009227002832186, 47.4931110020768, 5.5814197821558125, -0.6610691825249471],
    ),
    _RosenbrockStage(
        1,
        a=[*_RODAS_LATE_A, 1],
        c=[30.91273214028599, -3.1208243349937974, 77.79954646070892, 34.28646028294783, -19.097331116725623,
           -28.087943162872662],
    ),
    _RosenbrockStage(
        1,
        a=[*_RODAS_LATE_A, 1, 1],
        c=[37.80277123390563, -3.2571969029072276, 112.26918849496327, 66.9347231244047, -40.06618937091002,
           -54.66780262877968, -9.48861652309627],
    ),
]
# These weights give `p`, `q` and `r` in the term `s (1 - s) (p + s q + s**2 r)`, which bends the line between the ends.
_RODAS_CURVE = [
    [25.948786856663858, -2.5579724845846235, 10.433815404888879, -2.3679251022685204, 0.524948541321073,
     1.1241088310450404, 0.4272876194431874, -0.17202221070155493],
    [-9.91568850695171, -0.9689944594115154, 3.0438037242978453, -24.495224566215796, 20.176138334709044,
     15.98066361424651, -6.789040303419874, -6.710236069923372],
    [11.419903575922262, 2.8879645146136994, 72.92137995996029, 80.12511834622643, -52.072871366152654,
     -59.78993625266729, -0.15582684282751913, 4.883087185713722],
]
# fmt: on


def rosenbrock_step(f: Slope, y: Tensor, slope: Tensor, t: Tensor, h: Tensor) -> Step:
    """Take one step of Rodas5P, a Rosenbrock method of order 5, which is stable for a step of any size.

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
    # The last stage is at a solution of order 4. So the last increment, which corrects that, estimates its error.
    error = increments[-1]
    change = change + error
    new_y = y + change

    # On a stiff problem, a long step can end at the right state although the polynomial strays in between. So a second
    # estimate measures how far the polynomial is from obeying the equation. It does not look at the middle of the
    # step, where the polynomial's error tends to cross zero.
    p, q, r = (weighted_sum(weights, increments) for weights in _RODAS_CURVE)
    polynomial = [y, change, p, q + r, -r]
    s = 0.25
    polynomials_slope = weighted_sum([1, 1 - 2 * s, 2 * s - 3 * s**2, 3 * s**2 - 4 * s**3], [change, p, q, r])
    inner_error = increment(h * f(interpolate(polynomial, s), t + s * h) - polynomials_slope)
    return Step(new_y, f(new_y, t + h), [error, inner_error], polynomial, [])


ADAPTIVE_METHODS: dict[str, AdaptiveMethod] = {"dopri5": dopri5_step, "rosenbrock": rosenbrock_step}
