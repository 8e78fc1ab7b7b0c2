"""`mg.odeint`, which solves an ordinary differential equation from its first state."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Literal

from minigrad.core import Tensor, float64, int64, mode
from minigrad.core.errors import ShapeError
from minigrad.core.slots import is_weak_scalar
from minigrad.core.trees import Tree
from minigrad.ops.checks import check_range
from minigrad.ops.failures import nan_where
from minigrad.ops.joining import concatenate
from minigrad.ops.logic import isfinite, where
from minigrad.ops.operands import TensorLike, as_tensor, device_of, scalar
from minigrad.solvers.adaptive import solve_for_derivatives, solve_once
from minigrad.solvers.methods import ADAPTIVE_METHODS, Slope, rk4_step
from minigrad.solvers.settings import SolverError, checked_max_steps, checked_tolerance
from minigrad.solvers.step_control import Problem
from minigrad.solvers.vectors import TreeLayout, float_dtype_of, join
from minigrad.transforms.closures import run_and_watch
from minigrad.transforms.control import scan


def odeint(
    f: Callable[..., Tree],
    y0: Tree,
    ts: TensorLike,
    *args: object,
    method: Literal["dopri5", "rosenbrock", "rk4"] = "dopri5",
    rtol: float | None = None,
    atol: Tree = None,
    max_steps: int = 50_000,
) -> Tree:
    r"""Solve an ordinary differential equation, and return its states at the times `ts`.

    $$
    \frac{dy}{dt} = f(y, t, \mathrm{args}), \quad y(t_0) = y_0
    $$

    The result has derivatives with respect to `y0`, `ts`, `args` and every tensor or module that `f` closes over.

    | `method` | Order | Steps | Suits |
    |---|---|---|---|
    | `"dopri5"` | 5 | adaptive | most equations |
    | `"rosenbrock"` | 5 | adaptive | stiff equations of up to a few hundred variables |
    | `"rk4"` | 4 | one between each pair of times | a fixed cost, with no check of the error |

    Args:
        f: Takes `(y, t, *args)`, and returns the slope of `y`, nested and shaped as `y` is.
        y0: The state at `ts[0]`: a tensor, an array, a number, or a tree of those.
        ts: The times, which must either rise or fall. A time may be repeated.
        *args: Further arguments for `f`.
        method: One of the names in the table.
        rtol: An adaptive method keeps each step's error within about `atol + rtol * abs(y)`. The default is `1e-8` in
            float64, and `1e-5` in float32.
        atol: One number, or one for each element, nested and shaped as `y0` is. The default is `1e-10` in float64, and
            `1e-7` in float32.
        max_steps: The most steps that an adaptive method may try in all.

    Shapes:
        - `ts`: `(times,)`.
        - Output: `(times, ...)` for each leaf of `y0` with the shape `(...)`. The first row is `y0`.

    Raises:
        RuntimeError: If the solution blows up, or needs more than `max_steps` steps. Inside `mg.nan_on_failure()`,
            the states are NaN instead.

    Examples:
        The solution of $dy/dt = -k y$ is $y_0 e^{-k t}$, whose derivative with respect to $k$ is $-t y$.

        >>> def decay(k):
        ...     return mg.odeint(lambda y, t: -k * y, 1.0, [0.0, 1.0, 2.0])
        >>> decay(1.0).numpy().round(3)
        array([1.   , 0.368, 0.135], dtype=float32)
        >>> round(mg.grad(lambda k: decay(k)[2])(1.0).item(), 3)
        -0.271

    References:
        - Dormand and Prince (1980), "A family of embedded Runge-Kutta formulae", for `"dopri5"`.
        - Steinebach (2023), "Construction of Rosenbrock-Wanner method Rodas5P and numerical benchmarks within the Julia
          Differential Equations package", for `"rosenbrock"`.
    """
    if method != "rk4" and method not in ADAPTIVE_METHODS:
        raise ValueError(f"odeint's method must be 'dopri5', 'rosenbrock' or 'rk4', not {method!r}.")
    if not callable(f):
        raise TypeError(f"odeint takes a function f(y, t, *args) first, not a {type(f).__name__}.")
    max_steps = checked_max_steps(max_steps)
    layout = TreeLayout("y0", y0)
    times = _checked_times(ts)

    # One call of `f` shows in which dtype it computes, and which tensors it reads.
    first_time = scalar(times[0].detach())
    first_slope, tensors_read = run_and_watch(lambda: f(layout.tree, first_time, *args))
    tensors = [*layout.leaves, *layout.leaves_of(first_slope, "The result of f")]
    if all(is_weak_scalar(x) or x.dtype.kind != "f" for x in layout.leaves):
        tensors.append(as_tensor(ts))  # `y0` has no float dtype of its own, so that of the times counts too
    dtype, device = float_dtype_of(tensors), device_of(tensors)
    y = join(layout.leaves, dtype, device)
    times = times.to(device)

    def slope_of(y: Tensor, t: Tensor) -> Tensor:
        return join(layout.leaves_of(f(layout.split(y), t, *args), "The result of f"), dtype, device)

    if method == "rk4":
        return layout.split(_solve_with_rk4(slope_of, y, times))

    direction = where(times[-1] < times[0], -1, 1).astype(float64)
    targets = direction * (times - times[0])
    tolerance = checked_tolerance(rtol, atol, layout, y)
    span = targets.detach().max()
    problem = Problem(slope_of, times[0], direction, span, ADAPTIVE_METHODS[method], tolerance, max_steps)
    slope = slope_of(y, times[0].astype(dtype))
    if any(map(_may_be_differentiated, (y, times, slope))):
        first_state = set(layout.leaves)
        parameters = [x for x in tensors_read if _may_be_differentiated(x) and x not in first_state]
        outcome = solve_for_derivatives(problem, y, slope, targets, parameters)
    else:
        outcome = solve_once(problem, y, slope, targets)

    states = _fail_if(outcome.has_blown_up, outcome.states, outcome.last_time, _blow_up)
    states = _fail_if(outcome.is_too_stiff, states, outcome.last_time, partial(_too_stiff, max_steps))
    states = _fail_if(outcome.is_out_of_steps, states, outcome.last_time, partial(_out_of_steps, method, max_steps))
    return layout.split(states)


def _may_be_differentiated(x: Tensor) -> bool:
    return mode.grad and x.requires_grad


def _checked_times(ts: TensorLike) -> Tensor:
    """Return the times in float64, after checking that they are finite and go one way."""
    times = as_tensor(ts, float64)
    if times.ndim != 1 or not times.size:
        raise ShapeError(
            f"odeint's ts must be a vector of at least one time, but has shape {times.shape}.",
            "Its first element is the time of y0. To solve from 0 to 10, pass [0, 10].",
        )
    gaps = times[1:] - times[:-1]
    turns_back = (gaps > 0).any() & (gaps < 0).any()
    is_invalid = turns_back | ~isfinite(times).all()
    problem = "odeint's ts must be finite, and must either rise or fall, but these turn back or hold a NaN or infinity."
    cure = "Sort them with mg.sort, or call odeint once for each direction."
    check_range(is_invalid.astype(int64), 0, 0, lambda _: ValueError(f"{problem} {cure}"))
    return times


def _solve_with_rk4(f: Slope, y: Tensor, times: Tensor) -> Tensor:
    """Return the states at the times, with one step from each time to the next."""

    def step(y: Tensor, interval: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        y = rk4_step(f, y, *interval)
        return y, y

    def states_with(step_sizes: Tensor) -> Tensor:
        _, later_states = scan(step, y, (times[:-1].astype(y.dtype), step_sizes))
        return concatenate([y[None], later_states])

    step_sizes = (times[1:] - times[:-1]).astype(y.dtype)
    states = states_with(step_sizes)
    is_finite = isfinite(states).all(axis=1)
    has_failed = ~is_finite.all()
    if mode.nan_on_failure and states.requires_grad:
        # An infinity on the tape would spoil the gradients that a batch shares, so a failed solve stands still.
        states = states_with(where(has_failed, 0, step_sizes))
    return _fail_if(has_failed, states, times[is_finite.astype(int64).argmin()], _rk4_blow_up)


def _fail_if(has_failed: Tensor, states: Tensor, time: Tensor, error: Callable[[float], Exception]) -> Tensor:
    """Return the states, unless the solve has failed. Then raise `error(time)`, or give NaN if the user prefers."""
    if mode.nan_on_failure:
        return nan_where(has_failed, states)
    # The check hands `error` the value that is out of range. So any finite time is out of range, and infinity passes.
    check_range(where(has_failed, time.detach(), math.inf), math.inf, math.inf, error)
    return states


def _when(t: float) -> str:
    """Return the time of a failure in words. The header of an exported file shows the errors with no real time."""
    return f"t = {t:g}" if math.isfinite(t) else "some time t"


def _too_stiff(max_steps: int, t: float) -> Exception:
    return SolverError(
        f"This equation is too stiff for 'dopri5'. At {_when(t)}, its steps must be so short, to stay stable, that "
        f"max_steps={max_steps} of them are not enough.",
        "Pass method='rosenbrock' to odeint, or raise max_steps.",
    )


def _out_of_steps(method: str, max_steps: int, t: float) -> Exception:
    cure = "Raise max_steps, or loosen rtol and atol."
    if method == "dopri5":
        cure += " If the equation is stiff, pass method='rosenbrock'."
    return SolverError(f"odeint has tried max_steps={max_steps} steps, and has only reached {_when(t)}.", cure)


def _blow_up(t: float) -> Exception:
    return SolverError(
        f"odeint cannot get past {_when(t)}, however small its steps. The solution blows up there, or f gives a NaN or "
        "an infinity.",
        "Check f and its parameters, or end ts earlier. To get NaN for such a solve, use mg.nan_on_failure().",
    )


def _rk4_blow_up(t: float) -> Exception:
    return SolverError(
        f"odeint's state is not finite at {_when(t)}. The solution blows up, or the steps of 'rk4' are too long.",
        "Put the times closer together, or use method='dopri5', or method='rosenbrock' if the equation is stiff.",
    )
