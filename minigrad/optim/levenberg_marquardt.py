"""Levenberg-Marquardt, an optimizer for a loss that is a sum of squares, as in a curve fit or a small regression net.

Like L-BFGS, it treats all the parameters as one vector, and evaluates a closure several times in one step. Unlike
L-BFGS, it is written in tensor ops and `while_loop`, so `mg.jit` can compile a whole step. The closure runs on trial
values in place of the parameters, which are written only once, at the end of the step.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from minigrad.autodiff.models import Model
from minigrad.core import Tensor, bool_, enable_grad, float64, int64, no_grad, outside_trace, trees
from minigrad.core.errors import ShapeError, StateMismatchError, TapeError
from minigrad.core.hint_base import HintBase
from minigrad.core.modes import nan_on_failure
from minigrad.core.slots import owner_of
from minigrad.core.trees import Tree
from minigrad.files.loading import SavedState, StateDict, require_version
from minigrad.linalg.systems import solve
from minigrad.ops.arithmetic import sqrt
from minigrad.ops.checks import check_range
from minigrad.ops.creation import eye, ones_like, zeros, zeros_like
from minigrad.ops.joining import concatenate
from minigrad.ops.logic import isfinite, where
from minigrad.ops.piecewise import clip
from minigrad.ops.writes import run_uninterrupted, write_all
from minigrad.optim.clipping import NonFiniteGradientError
from minigrad.optim.matching import NoGradientsError, count_parameters, model_to_hold, trainable_as_one_vector
from minigrad.optim.row_jacobians import jacobian_matrix
from minigrad.optim.validation import NOT_NEGATIVE, POSITIVE, Range, check_whole
from minigrad.transforms.closures import Replacing, run_and_watch
from minigrad.transforms.control import while_loop

_LEAST_DAMPING = 1e-16  # any less would be lost in rounding when it is added to the diagonal
_MOST_DAMPING = 1e30
# All the parameters are damped alike, which suits a net. But none gets more than this many times its own curvature, so
# that a parameter in very different units can still move.
_MOST_EXTRA_DAMPING = 1e4
_NEARBY = 0.1  # the fraction of a step at which the residuals are evaluated to find their second derivative


class LevenbergMarquardt(HintBase):  # the base class adds advice to the error for a missing attribute
    r"""The Levenberg-Marquardt method, which minimises the mean of the squares of some residuals.

    It suits fits of up to a few thousand parameters, or to a few thousand data points, and needs far fewer iterations
    than other optimizers do. All the parameters form one vector $\theta$ of $n$ elements. Each iteration finds the
    Jacobian $J$ of the $m$ residuals $r$, and takes the step that would be best if the residuals were linear:

    $$
    \begin{aligned}
    v &= -(J^T J + \lambda D)^{-1} J^T r = -D^{-1} J^T (J D^{-1} J^T + \lambda I)^{-1} r \\
    \theta &\leftarrow \theta + v + a / 2
    \end{aligned}
    $$

    The first form solves $n$ equations, and the second $m$, so the smaller is used. Both are solved in float64.
    The *geodesic acceleration* $a$ bends the step along a curved valley, and about halves the number of iterations. It
    has the formula of $v$, with the second derivative of $r$ along $v$ in place of $r$. It is left out if it is longer
    than $v$.

    The damping $\lambda$ shortens the step, and turns it downhill. If a step does not lower the loss, it is tried again
    with more damping. If it lowers the loss by about as much as predicted, the damping shrinks. $D$ is diagonal. With
    $d$ for the diagonal of $J^T J$, each $D_{ii}$ is the mean of $d$, clipped to lie from $d_i$ to $10^4 d_i$.

    Args:
        params: A module, or a list or dict of leaf tensors and modules. It cannot be an `nn.Ensemble`.
        max_iter: The most iterations that one call of `step` runs. Each computes one Jacobian.
        damping: The first $\lambda$. The optimizer also goes back to this value once it has converged.
        tolerance_change: `step` stops once an iteration lowers the loss by less than this fraction of it.

    State:
        - `damping`: the present $\lambda$, a float64 tensor of shape `()`.

    Examples:
        Fit $a e^{-k t}$ to three points that lie on $2 \cdot 0.5^t$:

        >>> t, measured = mg.tensor([0.0, 1.0, 2.0]), mg.tensor([2.0, 1.0, 0.5])
        >>> a, k = mg.tensor(1.0, requires_grad=True), mg.tensor(0.0, requires_grad=True)
        >>> optim.LevenbergMarquardt([a, k]).step(lambda: a * mg.exp(-k * t) - measured)  # the loss before the step
        tensor(0.41666666)
        >>> round(a.item(), 3), round(k.item(), 3)
        (2.0, 0.693)

    References:
        - Marquardt (1963), "An algorithm for least-squares estimation of nonlinear parameters".
        - Nielsen (1999), "Damping parameter in Marquardt's method", for the changes of $\lambda$.
        - Transtrum and Sethna (2012), "Improvements to the Levenberg-Marquardt algorithm for nonlinear least-squares
          minimization", for the acceleration.
    """

    def __init__(
        self, params: Model, max_iter: int = 20, *, damping: float = 1e-2, tolerance_change: float = 1e-12
    ) -> None:
        self._model = model_to_hold(params)
        trainable_as_one_vector(self._model, "LevenbergMarquardt")  # this refuses an ensemble before the first step
        self.max_iter = check_whole("max_iter", max_iter, Range(1))
        self.damping = POSITIVE.check("damping", damping)
        self.tolerance_change = NOT_NEGATIVE.check("tolerance_change", tolerance_change)
        with outside_trace():
            self._damping = Tensor(self.damping, float64)

    def step(self, closure: Callable[[], Tree]) -> Tensor:
        """Run up to `max_iter` iterations, and return the mean squared residual from before the first of them.

        To compile the work, call this method in a function that `mg.jit` wraps.

        Args:
            closure: A function with no arguments that returns the residuals, such as `model(x) - y`, and not their
                squares. They may be a tensor of any shape, or a tree of tensors. It is called several times. If it
                raises, nothing changes.
        """
        if not callable(closure):
            raise TypeError(
                "LevenbergMarquardt.step takes a function that computes the residuals: opt.step(lambda: model(x) - y)."
            )
        params = trainable_as_one_vector(self._model, "LevenbergMarquardt")
        problem = _Problem(params, closure)
        with no_grad():
            values = [param.detach() for param in params]
            first_residuals = problem.first_residuals(values)
            precision = float(np.finfo(first_residuals.dtype).eps)
            loss = _squared_length(first_residuals.astype(float64))
            count, is_finished = zeros((), int64, loss.device), zeros((), bool_, loss.device)

            def goes_on(now: _Iterate) -> Tensor:
                return ~now.is_finished & (now.iterations < self.max_iter)

            def advance(now: _Iterate) -> _Iterate:
                return _iterate(problem, now, self.tolerance_change, precision)

            first = _Iterate(values, loss, self._damping.to(loss.device), count, is_finished)
            last = while_loop(goes_on, advance, first)
            # At a minimum the damping grows without limit, and would then hold back a step on new data.
            damping = where(last.is_finished, self.damping, last.damping).to(self._damping.device)
            write_all(zip([*params, self._damping], [*last.values, damping]))
            return (loss / len(first_residuals)).astype(first_residuals.dtype)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({count_parameters(self._model)}, max_iter={self.max_iter})"

    def state_dict(self) -> StateDict:
        """Return a copy of the state, which is only the present damping."""
        return {"version": 1, "damping": self._damping.copy()}

    def load_state_dict(self, state: SavedState) -> None:
        """Restore a `state_dict`. If it does not fit, nothing changes."""
        run_uninterrupted([self.__prepare_load__(None, state)])

    def __saved_state__(self, model: Model | None) -> StateDict:
        """Return what a checkpoint saves."""
        return self.state_dict()

    def __prepare_load__(self, model: Model | None, state: SavedState) -> Callable[[], None]:
        """Check `state` without loading it, and return a function that loads it and cannot fail."""
        require_version(state, "LevenbergMarquardt", ["damping"])
        saved = state["damping"]
        if getattr(saved, "shape", None) != () or not 0 < float(saved) < math.inf:
            raise StateMismatchError(["LevenbergMarquardt's damping is not one number above 0"])
        damping = Tensor(float(saved), float64)
        return lambda: write_all([(self._damping, damping)])


class _Problem:
    """The residuals as a function of a list of values, one tensor for each parameter."""

    def __init__(self, params: list[Tensor], closure: Callable[[], Tree]) -> None:
        if not params:
            raise NoGradientsError("Every parameter of this LevenbergMarquardt is frozen.", "Unfreeze at least one.")
        self._params = params
        self._closure = closure

    def residuals(self, values: list[Tensor]) -> Tensor:
        """Return all the residuals as one vector."""
        with enable_grad(), Replacing(dict(zip(self._params, values))):
            leaves = trees.leaves(self._closure())
            for leaf in leaves:
                if not isinstance(leaf, Tensor):
                    raise TypeError(
                        f"The closure must return the residuals as tensors, but gave a {type(leaf).__name__}."
                    )
            if not sum(leaf.size for leaf in leaves):
                raise ShapeError("The closure has returned no residuals.", "Return a tensor such as model(x) - y.")
            return concatenate([leaf.reshape(-1) for leaf in leaves])

    def first_residuals(self, values: list[Tensor]) -> Tensor:
        """Return the residuals at the start of a step, after checking the closure for the usual mistakes."""
        try:
            residuals, tensors_read = run_and_watch(lambda: self.residuals(values).detach())
        except TapeError as error:
            error.add_note("The closure of LevenbergMarquardt returns the residuals, and does not call backward().")
            raise
        if not set(self._params).isdisjoint(map(owner_of, tensors_read)):
            raise TapeError(
                "The closure uses a view of a parameter that was taken outside it, which a trial step cannot move.",
                "Index, unpack or transpose the parameter inside the closure.",
            )
        _require_finite(residuals, "residuals")
        return residuals

    def linearize(self, values: list[Tensor]) -> tuple[Tensor, Tensor]:
        """Return the Jacobian, with a row for each residual, and the residuals. Both are in float64."""

        def differentiable_residuals(values: list[Tensor]) -> Tensor:
            residuals = self.residuals(values)
            if not residuals.requires_grad:
                raise NoGradientsError(
                    "The residuals do not depend on this optimizer's parameters.",
                    "Compute them from the parameters inside the closure, and not under mg.no_grad().",
                )
            return residuals

        slopes, residuals = jacobian_matrix(differentiable_residuals, values)
        return slopes, residuals.astype(float64)

    @nan_on_failure()  # a solver in the closure may fail at trial values, which only rules that trial out
    def residuals_after(self, values: list[Tensor], step: Tensor) -> Tensor:
        """Return the residuals, in float64, after a step from these values."""
        return self.residuals(_moved(values, step)).detach().astype(float64)


def _require_finite(x: Tensor, name: str) -> None:
    message = f"LevenbergMarquardt cannot start, because the {name} are not all finite."
    cure = "Check the data for NaNs, or start from other parameters."
    check_range(isfinite(x).all().astype(int64), 1, 1, lambda _: NonFiniteGradientError(f"{message} {cure}"))


def _squared_length(vector: Tensor) -> Tensor:
    return vector @ vector


class _Iterate(NamedTuple):
    values: list[Tensor]
    loss: Tensor  # the sum of the squared residuals
    damping: Tensor
    iterations: Tensor
    is_finished: Tensor


class _Trial(NamedTuple):
    """The result of one try at a step."""

    step: Tensor
    loss: Tensor
    predicted_gain: Tensor  # how much the loss would have fallen if the residuals were linear
    damping: Tensor  # with which this step was found
    growth: Tensor  # the factor on the damping for the next try


def _iterate(problem: _Problem, now: _Iterate, tolerance_change: float, precision: float) -> _Iterate:
    """Find the Jacobian, and try ever more damped steps until one lowers the loss. `precision` is the residuals'."""
    slopes, residuals = problem.linearize(now.values)
    curvatures = (slopes * slopes).sum(axis=0)
    _require_finite(where(now.iterations == 0, curvatures, 0), "derivatives of the residuals")
    # With each column divided by the root of its element of D, the damping becomes a multiple of the identity.
    scales = sqrt(clip(curvatures.mean(), curvatures, _MOST_EXTRA_DAMPING * curvatures))
    inverse_scales = 1 / where(scales > 0, scales, 1)
    slopes = slopes * inverse_scales
    is_wide = slopes.shape[0] < slopes.shape[1]
    normal = slopes @ slopes.T if is_wide else slopes.T @ slopes
    identity = eye(len(normal), dtype=float64, device=normal.device)

    def try_step(damping: Tensor, growth: Tensor) -> _Trial:
        damped = normal + damping * identity

        @nan_on_failure()  # a singular matrix is tried again with more damping
        def step_against(errors: Tensor) -> Tensor:
            return -(solve(damped, errors) @ slopes if is_wide else solve(damped, errors @ slopes))

        velocity = step_against(residuals)
        linear_change = slopes @ velocity
        predicted_gain = _squared_length(linear_change) + 2 * damping * _squared_length(velocity)

        # The second derivative of the residuals along the step, by a finite difference, gives a correction that makes
        # the step follow a curved valley. A correction that is not small cannot be trusted.
        nearby = problem.residuals_after(now.values, _NEARBY * velocity * inverse_scales)
        acceleration = step_against(2 / _NEARBY * ((nearby - residuals) / _NEARBY - linear_change))
        is_small = _squared_length(acceleration) <= _squared_length(velocity)
        step = where(is_small, velocity + acceleration / 2, velocity) * inverse_scales
        return _Trial(step, _squared_length(problem.residuals_after(now.values, step)), predicted_gain, damping, growth)

    def try_again(trial: _Trial) -> _Trial:
        return try_step(trial.damping * trial.growth, 2 * trial.growth)

    def goes_on(trial: _Trial) -> Tensor:
        # The comparisons are false for a NaN, which thus gets another try.
        is_hopeless = (trial.predicted_gain <= precision * now.loss) | (trial.damping > _MOST_DAMPING)
        return ~((trial.loss < now.loss) | is_hopeless)

    # The loop starts from a pretended failure, so that its body appears only once in compiled code.
    one = ones_like(now.loss)
    trial = while_loop(goes_on, try_again, _Trial(zeros_like(scales), now.loss, now.loss, now.damping, one))

    gain = now.loss - trial.loss
    # The factor is 1/5 if the gain is as predicted, 1 if it is half of that, and 2 if there is hardly any gain.
    factor = clip(1 - (2 * gain / trial.predicted_gain - 1) ** 3, 1 / 5, 2)
    return _Iterate(
        _moved(now.values, where(gain > 0, trial.step, 0)),
        where(gain > 0, trial.loss, now.loss),
        clip(trial.damping * factor, _LEAST_DAMPING, _MOST_DAMPING),
        now.iterations + 1,
        ~(gain > tolerance_change * now.loss),
    )


def _moved(values: list[Tensor], step: Tensor) -> list[Tensor]:
    """Return the values after a step, which is one vector for all of them."""
    moved = []
    start = 0
    for x in values:
        part = step[start : start + x.size].reshape(x.shape).to(x.device)
        moved.append((x + part).astype(x.dtype))
        start += x.size
    return moved
