"""`mg.find_root`, which solves a system of equations by Newton's method, and differentiates the solution implicitly.

The root `x` depends on the parameters `p` through `f(x, p) = 0`. Differentiating that equation gives

    df/dx dx + df/dp dp = 0,   and so   dx = -inv(df/dx) df/dp dp

This needs only the root itself, and not the iterations that found it. So those run off the tape, and the root then gets
this formula as its derivative rule.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from minigrad.core import Tensor, bool_, float64, int64, mode, no_grad, trees
from minigrad.core.errors import ShapeError
from minigrad.core.modes import nan_on_failure
from minigrad.core.trees import Tree
from minigrad.linalg.systems import solve
from minigrad.ops.arithmetic import sqrt
from minigrad.ops.checks import check_range
from minigrad.ops.creation import ones, zeros
from minigrad.ops.failures import raise_or_nan
from minigrad.ops.logic import isfinite, where
from minigrad.ops.operands import device_of
from minigrad.solvers.settings import SolverError, Tolerance, checked_max_steps, checked_tolerance
from minigrad.solvers.vectors import TreeLayout, as_exact_tensor, float_dtype_of, join
from minigrad.transforms.closures import convert_closure
from minigrad.transforms.control import while_loop
from minigrad.transforms.custom_derivatives import LinearBwd, custom_vjp
from minigrad.transforms.derivatives import vjp
from minigrad.transforms.jacobians import jacobian

Residuals = Callable[[Tensor], Tensor]  # the user's function, from a vector to a vector

_LEAST_GAIN = 1e-4  # a step must lower the residuals by this share of what the Jacobian predicts


def find_root(
    f: Callable[..., Tree], x0: Tree, *args: object, rtol: float | None = None, atol: Tree = None, max_steps: int = 100
) -> Tree:
    r"""Return an `x` for which `f(x, *args)` is zero, by a damped Newton's method that starts from `x0`.

    Each step solves $J \Delta = -f(x)$ for the Jacobian $J$ of `f`, and is halved until it makes `f` smaller.

    The root has derivatives of any order with respect to `args` and every tensor or module that `f` closes over. They
    come from the implicit function theorem, so they do not depend on `x0` or on the steps:

    $$
    \frac{\partial x}{\partial p} = -J^{-1} \frac{\partial f}{\partial p}
    $$

    Args:
        f: Takes `(x, *args)`, and returns a tensor or a tree with as many elements as `x` has.
        x0: The first guess: a tensor, an array, a number, or a tree of those.
        *args: Further arguments for `f`.
        rtol: The search ends with a step that moves no element by more than `atol + rtol * abs(x)`. The default is
            `1e-8` in float64, and `1e-5` in float32.
        atol: One number, or one for each element, nested and shaped as `x0` is. The default is `1e-10` in float64, and
            `1e-7` in float32.
        max_steps: The most steps to take.

    Shapes:
        - Output: nested and shaped as `x0` is.

    Raises:
        RuntimeError: If no root is found. Inside `mg.nan_on_failure()`, the result is NaN instead.

    Examples:
        The square root of 4, and the slope of the square root there:

        >>> def square_root(a):
        ...     return mg.find_root(lambda x: x * x - a, 1.0)
        >>> mg.value_and_grad(square_root)(4.0)
        (tensor(2.), tensor(0.25))
    """
    if not callable(f):
        raise TypeError(f"find_root takes a function f(x, *args) first, not a {type(f).__name__}.")
    max_steps = checked_max_steps(max_steps)
    layout = TreeLayout("x0", x0)

    def residual_leaves(x: Tree) -> list[Tensor]:
        return [as_exact_tensor(leaf) for leaf in trees.leaves(f(x, *args))]

    with no_grad():
        first_residuals = residual_leaves(layout.tree)
    equations = sum(leaf.size for leaf in first_residuals)
    if equations != layout.size:
        raise ShapeError(
            f"find_root needs as many equations as unknowns, but f gives {equations} values and x0 has {layout.size}.",
            "To make the sum of their squares as small as possible, use optim.LevenbergMarquardt.",
        )
    tensors = [*layout.leaves, *first_residuals]
    dtype, device = float_dtype_of(tensors), device_of(tensors)

    def residuals(x: Tensor) -> Tensor:
        return join(residual_leaves(layout.split(x)), dtype, device)

    with no_grad():
        guess = join(layout.leaves, dtype, device).detach()
        last = _newton(residuals, guess, checked_tolerance(rtol, atol, layout, guess), max_steps)
    # A search that has failed may have ended at a NaN, which would spoil the gradients that a batch of solves shares.
    root = where(last.has_converged, last.x, guess)
    if mode.grad and residuals(root).requires_grad:
        root = _with_implicit_derivative(residuals, root)
    root = raise_or_nan(root, last.is_stuck, _stuck)
    root = raise_or_nan(root, ~(last.has_converged | last.is_stuck), lambda _: _out_of_steps(max_steps))
    return layout.split(root)


def _stuck(count: int) -> Exception:
    return SolverError(
        "find_root has found no root. It has come to a point where f is not zero, and where no step makes f smaller.",
        "Check that a root exists and that f is finite at x0, or try another x0. To get NaN for such a solve, use "
        "mg.nan_on_failure().",
    )


def _out_of_steps(max_steps: int) -> Exception:
    return SolverError(
        f"find_root has found no root in max_steps={max_steps} steps.",
        "Check that a root exists, try an x0 that is nearer to it, or raise max_steps.",
    )


def _no_derivative(count: int) -> Exception:
    return SolverError(
        "The result of find_root has no derivative, because the Jacobian of f is singular or not finite there.",
        "That is so at a double root, or if one equation follows from the others. Rewrite f, or .detach() the root.",
    )


class _Iterate(NamedTuple):
    x: Tensor
    residuals: Tensor
    steps: Tensor
    has_converged: Tensor
    is_stuck: Tensor


def _length(vector: Tensor) -> Tensor:
    precise = vector.astype(float64)  # a square would soon overflow in float32
    return sqrt((precise * precise).sum())


def _newton(f: Residuals, guess: Tensor, tolerance: Tolerance, max_steps: int) -> _Iterate:
    """Take damped Newton steps until they converge, get stuck or run out."""
    precision = np.finfo(guess.dtype)
    eps = float(precision.eps)

    def goes_on(now: _Iterate) -> Tensor:
        return ~(now.has_converged | now.is_stuck) & (now.steps < max_steps)

    def advance(now: _Iterate) -> _Iterate:
        step, is_newtons = _direction(jacobian(f)(now.x), now.residuals)
        is_within_tolerance = is_newtons & (abs(step) <= tolerance.allowed(abs(now.x))).all()
        # Rounding errors in `f` may keep the steps above the tolerance. A step that is this small, and yet does not
        # lower the residuals, consists of those errors.
        may_be_rounding = is_newtons & (abs(step).max() <= eps**0.5 * abs(now.x).max() + 10 * eps)
        least_fraction = where(is_within_tolerance, 1, where(may_be_rounding, 2.0**-8, 2.0**-40))
        x, residuals, is_lower = _line_search(f, now, step, least_fraction)
        # Residuals that fade away until they underflow, as those of `exp(x)` do, have not come to a root.
        is_exact = (residuals == 0).all() & (abs(now.residuals).max() > float(precision.tiny))
        has_converged = is_within_tolerance | (may_be_rounding & ~is_lower) | is_exact
        return _Iterate(x, residuals, now.steps + 1, has_converged, ~(is_lower | has_converged))

    residuals = f(guess)
    steps, is_stuck = zeros((), int64, guess.device), zeros((), bool_, guess.device)
    return while_loop(goes_on, advance, _Iterate(guess, residuals, steps, (residuals == 0).all(), is_stuck))


def _direction(slopes: Tensor, residuals: Tensor) -> tuple[Tensor, Tensor]:
    """Return the step to try, and whether it is Newton's. `slopes` is the Jacobian.

    If the Jacobian is singular, the step goes straight downhill on the sum of the squared residuals instead, as far as
    is best if `f` is linear.
    """
    with nan_on_failure():
        newtons = -solve(slopes, residuals)
    is_newtons = isfinite(newtons).all() & isfinite(slopes).all()
    gradient = residuals @ slopes
    distance = (_length(gradient) / _length(slopes @ gradient)) ** 2
    return where(is_newtons, newtons, -distance.astype(gradient.dtype) * gradient), is_newtons


def _line_search(f: Residuals, now: _Iterate, step: Tensor, least_fraction: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Halve the step until it lowers the residuals. Return the new point, its residuals, and whether they are lower.

    If they are no lower even at the `least_fraction` of the step, the point stays as it is.
    """
    length_now = _length(now.residuals)

    def is_lower(fraction: Tensor, residuals: Tensor) -> Tensor:
        return _length(residuals) < (1 - _LEAST_GAIN * fraction) * length_now  # false for a NaN

    def goes_on(trial: tuple[Tensor, Tensor]) -> Tensor:
        fraction, residuals = trial
        return ~is_lower(fraction, residuals) & (fraction > least_fraction)

    def halve(trial: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        fraction = trial[0] / 2
        return fraction, f(now.x + fraction * step)

    fraction, residuals = while_loop(goes_on, halve, (ones((), step.dtype, step.device), f(now.x + step)))
    found = is_lower(fraction, residuals)
    return where(found, now.x + fraction * step, now.x), where(found, residuals, now.residuals), found


def _with_implicit_derivative(f: Residuals, root: Tensor) -> Tensor:
    """Return `root`, as a function of the tensors that `f` closes over."""
    pure_f, captured = convert_closure(f, root)
    differentiable = [i for i, x in enumerate(captured) if x.requires_grad]
    gives_nan = mode.nan_on_failure

    @custom_vjp
    def find_root(root: Tensor, parameters: Sequence[Tensor]) -> Tensor:
        return root

    def forward(root: Tensor, parameters: Sequence[Tensor]) -> tuple[Tensor, Tree]:
        # The saved root has this same derivative rule. So the derivative of `backward` is implicit too, and so on.
        root = find_root(root, parameters)
        return root, (root, parameters)

    def backward(saved: Tree, g: Tensor) -> tuple[None, list[Tensor | None]]:
        root, parameters = saved
        slopes = jacobian(pure_f)(root, parameters)
        with nan_on_failure():
            multipliers = solve(slopes.T, -g)
        if not gives_nan:
            is_singular = isfinite(g).all() & ~isfinite(multipliers).all()
            check_range(is_singular.astype(int64), 0, 0, _no_derivative)

        def f_of_variables(variables: dict[int, Tensor]) -> Tensor:
            return pure_f(root, [variables.get(i, x) for i, x in enumerate(parameters)])

        _, pull_back = vjp(f_of_variables, {i: parameters[i] for i in differentiable})
        (grads,) = pull_back(multipliers)
        return None, [grads.get(i) for i in range(len(parameters))]

    find_root.defvjp(forward, LinearBwd(backward))
    return find_root(root, captured)
