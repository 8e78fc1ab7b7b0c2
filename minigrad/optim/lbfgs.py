"""L-BFGS, an optimizer for smooth losses that are computed on the whole data set, as in physics-informed networks.

Unlike the other optimizers it has no config, because it does not treat each parameter by itself. It joins them all into
one flat vector of float64, works on that in NumPy, and evaluates the loss several times in one step. `_Problem` is the
loss as a function of that vector, `_direction` chooses where to go, and `line_search.py` chooses how far.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterable
from functools import partial

import numpy as np

from minigrad.autodiff.models import Model, named_parameters, paths_by_id
from minigrad.core import CPU, QUIET, Array, Tensor, current, enable_grad, no_grad, refuse_while_tracing, wrap
from minigrad.core.errors import StateMismatchError
from minigrad.core.hint_base import HintBase
from minigrad.files.loading import SavedState, StateDict, is_list_of, require_version
from minigrad.ops.creation import zeros_like
from minigrad.ops.writes import run_uninterrupted
from minigrad.optim.clipping import NonFiniteGradientError
from minigrad.optim.line_search import Trial, strong_wolfe
from minigrad.optim.matching import count_parameters, match_gradients, model_to_hold, trainable_as_one_vector
from minigrad.optim.validation import NOT_NEGATIVE, POSITIVE, Range, check_whole

_PROBES_PER_SEARCH = 25  # the most evaluations of the loss in one line search
# A pair (s, y) joins the history only if the cosine of the angle between s and y is above this. With y . s <= 0, the
# estimate of the inverse Hessian would stop being positive definite, and its direction might not lead downhill.
_LEAST_COSINE = 1e-10


class LBFGS(HintBase):  # the base class adds advice to the error for a missing attribute
    r"""Limited-memory BFGS, which approximates Newton's method by estimating the curvature from recent moves.

    It suits smooth losses that are computed on the whole data set, and not noisy mini-batches. All the parameters form
    one vector $\theta$, with the loss $f$ and the gradient $g$. Each iteration $k$ moves along a direction $d_k$, and
    remembers the move $s_k$ and the change of gradient $y_k$:

    $$
    \begin{aligned}
    d_k &= -H_k g_k \\
    \theta_{k+1} &= \theta_k + \alpha_k d_k \\
    s_k &= \theta_{k+1} - \theta_k, \quad y_k = g_{k+1} - g_k
    \end{aligned}
    $$

    $H_k$ estimates the inverse of the Hessian, and is never formed as a matrix. It starts as the identity, scaled by
    $s^T y / y^T y$ of the latest pair if there is one. Each remembered pair, oldest first, then corrects it so that
    $H y = s$. A pair is remembered only if $y^T s$ is clearly above 0.

    $$
    H \leftarrow \left( I - \frac{s y^T}{y^T s} \right) H \left( I - \frac{y s^T}{y^T s} \right) + \frac{s s^T}{y^T s}
    $$

    A line search looks for a distance $\alpha_k$ at which the loss has fallen enough and the slope has flattened
    enough. These are the strong Wolfe conditions:

    $$
    \begin{aligned}
    f(\theta_{k+1}) &\le f(\theta_k) + 10^{-4} \alpha_k g_k^T d_k \\
    |g_{k+1}^T d_k| &\le 0.9 |g_k^T d_k|
    \end{aligned}
    $$

    Args:
        params: A module, or a list or dict of leaf tensors and modules. It cannot be an `nn.Ensemble`.
        lr: The distance $\alpha$ that each line search tries first. While no pair is remembered, that distance is
            divided by $\max(1, \|g\|_1)$.
        max_iter: The most iterations that one call of `step` runs.
        history_size: The most pairs $(s, y)$ to remember.
        tolerance_grad: `step` stops once no element of $g$ is larger than this in absolute value.
        tolerance_change: `step` stops once an iteration moves no element by more than this, or lowers the loss by less
            than this fraction of its absolute value.

    State:
        - `history`: up to `history_size` pairs $(s, y)$. Each vector is float64, of shape `(n,)`, where `n` is the
          number of elements in all the parameters that are not frozen.
        - `layout`: the path and the shape of each of those parameters, in the order in which the vectors hold them.

    Examples:
        On $f(w) = (w - 3)^2$ from $w = 0$, the first iteration moves by $s = 1$, and the gradient changes by $y = 2$.
        So $H = 1/2$, which is exact, and the second iteration lands on the minimum.

        >>> w = mg.tensor(0.0, "float64", requires_grad=True)
        >>> optim.LBFGS([w], max_iter=2).step(lambda: (w - 3) ** 2).item()  # the loss before the step
        9.0
        >>> round(w.item(), 6)
        3.0

        Rosenbrock's function has a narrow, curved valley, with its minimum at $(1, 1)$:

        >>> x = mg.tensor([-1.2, 1.0], "float64", requires_grad=True)
        >>> _ = optim.LBFGS([x], max_iter=100).step(lambda: (1 - x[0]) ** 2 + 100 * (x[1] - x[0] ** 2) ** 2)
        >>> x.numpy().round(3)
        array([1., 1.])

    References:
        - Liu and Nocedal (1989), "On the limited memory BFGS method for large scale optimization".
        - Nocedal and Wright (2006), "Numerical Optimization", for the line search.
    """

    def __init__(
        self,
        params: Model,
        lr: float = 1.0,
        max_iter: int = 20,
        history_size: int = 100,
        *,
        tolerance_grad: float = 1e-7,
        tolerance_change: float = 1e-9,
    ) -> None:
        self._model = model_to_hold(params)
        trainable_as_one_vector(self._model, "LBFGS")  # this refuses an ensemble before the first step
        self.lr = POSITIVE.check("lr", lr)
        self.max_iter = check_whole("max_iter", max_iter, Range(1))
        self.history_size = check_whole("history_size", history_size, Range(1))
        self.tolerance_grad = NOT_NEGATIVE.check("tolerance_grad", tolerance_grad)
        self.tolerance_change = NOT_NEGATIVE.check("tolerance_change", tolerance_change)
        self._params: list[Tensor] = []  # the parameters that the history's vectors cover, in their order
        self._history: list[tuple[Array, Array]] = []  # pairs (s, y) of flat float64 vectors, oldest first

    def step(self, closure: Callable[[], Tensor]) -> Tensor:
        """Run up to `max_iter` iterations, and return the loss from before the first of them.

        Args:
            closure: A function with no arguments that computes and returns the loss. It is called several times. It
                does not call `backward`, unless it is compiled with `mg.jit`: then it returns
                `(loss, loss.backward())`. If it raises, the parameters go back to where this call found them.
        """
        refuse_while_tracing(
            "LBFGS, whose control flow depends on the loss", "Jit a closure that returns (loss, loss.backward())."
        )
        if not callable(closure):
            raise TypeError("LBFGS.step takes a function that computes the loss: opt.step(lambda: loss_of(model)).")
        current().note_changing(self)  # so that a tool that undoes a call, such as gradcheck, can restore this object
        params = trainable_as_one_vector(self._model, "LBFGS")
        # The history is of use only for the same set of parameters, which freezing may have changed.
        same_params = {param.id for param in params} == {param.id for param in self._params}
        problem = _Problem(self._params if same_params else params, closure)
        history = list(self._history) if same_params else []
        loss, grad = problem.evaluate()
        start = problem.position()
        try:
            # `QUIET` turns off NumPy's warnings, since the line search expects to meet infinities and NaNs.
            QUIET.copy().run(self._iterate, problem, history, loss.item(), grad)
        except BaseException:
            run_uninterrupted([partial(problem.move_to, start)])
            raise
        self._params = problem.params
        self._history = history
        return loss

    def _iterate(self, problem: _Problem, history: list[tuple[Array, Array]], loss: float, grad: Array) -> None:
        """Run the iterations from the present `loss` and `grad`, changing the parameters and `history` in place."""
        if not math.isfinite(loss + float(grad.sum())):
            raise NonFiniteGradientError(f"LBFGS cannot start where the loss ({loss}) or its gradient is not finite.")
        for _ in range(self.max_iter):
            if abs(grad).max() <= self.tolerance_grad:
                return
            here = problem.position()
            direction = _direction(history, grad)
            origin = Trial(0.0, loss, float(grad @ direction), grad)
            largest_component = float(abs(direction).max())

            # With no history the direction is the raw gradient, whose scale may be far off, so the first try is short.
            distance = self.lr if history else self.lr * min(1, 1 / float(abs(grad).sum()))
            found = origin
            if origin.slope < 0:
                probe = problem.along(here, direction)
                resolution = self.tolerance_change / largest_component  # distances closer than this count as equal
                found = strong_wolfe(probe, origin, distance, resolution, _PROBES_PER_SEARCH)
            problem.move_to(here + found.distance * direction if found.distance else here)
            if not found.distance:
                if not history:
                    return
                # No lower point lies this way, so the history no longer describes the loss. Try straight downhill.
                history.clear()
                continue

            s = problem.position() - here
            y = found.grad - grad
            if y @ s > _LEAST_COSINE * math.sqrt((y @ y) * (s @ s)):
                history[:] = [*history, (s, y)][-self.history_size :]
            barely_moved = found.distance * largest_component <= self.tolerance_change
            barely_improved = loss - found.loss < self.tolerance_change * abs(loss)
            if barely_moved or barely_improved:
                return
            loss, grad = found.loss, found.grad

    def __repr__(self) -> str:
        settings = f"lr={self.lr}, max_iter={self.max_iter}, history_size={self.history_size}"
        return f"{type(self).__name__}({count_parameters(self._model)}, {settings})"

    def state_dict(self) -> StateDict:
        """Return a copy of the history, with the paths and shapes of the parameters that it covers."""
        return copy.deepcopy(self.__saved_state__(None))

    def load_state_dict(self, state: SavedState) -> None:
        """Restore a `state_dict`, matching parameters by path. If anything does not fit, nothing changes."""
        run_uninterrupted([self.__prepare_load__(None, state)])

    def __saved_state__(self, model: Model | None) -> StateDict:
        """Return what a checkpoint saves. The paths are those in `model`, or in the held parameters if it is None."""
        paths = paths_by_id(self._model if model is None else model)
        if any(param.id not in paths for param in self._params):
            raise ValueError("This optimizer has parameters that are not in this model. Pass its own.")
        layout = [[paths[param.id][0], list(param.shape)] for param in self._params]
        pairs = [[wrap(vector, CPU) for vector in pair] for pair in self._history]
        return {"version": 1, "layout": layout, "history": pairs}

    def __prepare_load__(self, model: Model | None, state: SavedState) -> Callable[[], None]:
        """Check `state` without loading it, and return a function that loads it and cannot fail."""
        require_version(state, "LBFGS", ["layout", "history"])
        layout, pairs = state["layout"], state["history"]
        if not (is_list_of(layout, list) and all(len(entry) == 2 and isinstance(entry[0], str) for entry in layout)):
            raise StateMismatchError(["LBFGS's layout is not a list of paths and shapes"])
        model = self._model if model is None else model
        paths = paths_by_id(model)
        known = {path: param for _, param in named_parameters(model) for path in paths[param.id]}
        mismatched = [(path, shape) for path, shape in layout if path not in known or [*known[path].shape] != shape]
        if mismatched:
            raise StateMismatchError([f"LBFGS has state for a '{path}' of shape {shape}" for path, shape in mismatched])
        params = [known[path] for path, _ in layout]
        vector_shape = (sum(param.size for param in params),)

        def is_two_vectors(pair: Iterable[object]) -> bool:
            return [getattr(vector, "shape", None) for vector in pair] == [vector_shape, vector_shape]

        if not (is_list_of(pairs, (list, tuple)) and all(map(is_two_vectors, pairs))):
            raise StateMismatchError(["LBFGS's history does not fit its layout"])
        history = [(Tensor(s, "float64").numpy(), Tensor(y, "float64").numpy()) for s, y in pairs]

        def commit() -> None:
            self._params = params
            self._history = history[-self.history_size :]

        return commit


def _direction(history: list[tuple[Array, Array]], grad: Array) -> Array:
    """Return -H g, where H is the estimate of the inverse Hessian that the history of pairs (s, y) defines.

    This is the two-loop recursion (Nocedal and Wright, 2006, algorithm 7.4). It applies the factors of the formula for
    H in the docstring of `LBFGS` to the vector one at a time, so it needs only dot products and no matrix.
    """
    direction = -grad
    coefficients = []
    for s, y in reversed(history):
        coefficients.append((s @ direction) / (y @ s))
        direction -= coefficients[-1] * y
    if history:
        s, y = history[-1]
        direction *= (y @ s) / (y @ y)
    for (s, y), coefficient in zip(history, reversed(coefficients)):
        direction += (coefficient - (y @ direction) / (y @ s)) * s
    return direction


class _Problem:
    """The loss as a function of one flat float64 vector that holds all the parameters.

    The vectors are NumPy arrays on the CPU, because the line search branches on every value that it computes.
    """

    def __init__(self, params: list[Tensor], closure: Callable[[], Tensor]) -> None:
        self.params = params
        self._closure = closure

    def _flat(self, tensors: list[Tensor]) -> Array:
        return np.concatenate([tensor.numpy().ravel() for tensor in tensors], dtype="float64")

    def position(self) -> Array:
        """Return the parameters' present values as one vector."""
        return self._flat(self.params)

    def move_to(self, position: Array) -> None:
        """Write the vector `position` into the parameters."""
        start = 0
        for param in self.params:
            param.assign(position[start : start + param.size].reshape(param.shape))
            start += param.size

    def evaluate(self) -> tuple[Tensor, Array]:
        """Return the loss and the flat gradient at the present position. A missing gradient counts as zeros."""
        with enable_grad():
            result = self._closure()
        loss, grads = result if isinstance(result, tuple) else (result, None)
        if not isinstance(loss, Tensor):
            raise TypeError(f"The closure must return the loss as a tensor, not {type(loss).__name__}.")
        found = match_gradients(self.params, loss.backward() if grads is None else grads).grads
        with no_grad():
            # `self.params` is a list, so the path of each parameter is its index.
            parts = [found[str(i)] if str(i) in found else zeros_like(param) for i, param in enumerate(self.params)]
        return loss.detach(), self._flat(parts)

    def along(self, start: Array, direction: Array) -> Callable[[float], Trial]:
        """Return a function that moves the parameters to `start + distance * direction` and evaluates them there."""

        def probe(distance: float) -> Trial:
            self.move_to(start + distance * direction)
            loss, grad = self.evaluate()
            return Trial(distance, loss.item(), float(grad @ direction), grad)

        return probe
