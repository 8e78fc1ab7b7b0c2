"""L-BFGS, for smooth full-batch problems such as physics-informed nets."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from minigrad.autodiff.models import Model, count_members, named_parameters, paths_by_id
from minigrad.core import CPU, QUIET, Array, Tensor, current, enable_grad, host_only, no_grad, wrap
from minigrad.core.errors import StateMismatchError
from minigrad.core.hint_base import Advisable
from minigrad.files.loading import is_list_of, require_version
from minigrad.ops.creation import zeros_like
from minigrad.ops.writes import to_the_end
from minigrad.optim.clipping import NonFiniteGradientError
from minigrad.optim.line_search import Trial, strong_wolfe
from minigrad.optim.matching import count_parameters, match_gradients, model_to_hold
from minigrad.optim.validation import NOT_NEGATIVE, POSITIVE, ConfigError, Range, check_whole

_PROBES_PER_SEARCH = 25


class LBFGS(Advisable):
    """Limited-memory BFGS (Liu and Nocedal, 1989) with a strong-Wolfe line search.

    It remembers the last `history_size` moves s and changes of gradient y, builds from them an
    estimate H of the inverse Hessian with H y = s, and searches along -H g, trying `lr` first.

    >>> x = mg.tensor([-1.2, 1.0], "float64", requires_grad=True)
    >>> _ = optim.LBFGS([x], max_iter=100).step(lambda: (1 - x[0]) ** 2 + 100 * (x[1] - x[0] ** 2) ** 2)
    >>> x.numpy().round(3)
    array([1., 1.])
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
        _trainable(self._model)
        self.lr, self.max_iter = POSITIVE.check("lr", lr), check_whole("max_iter", max_iter, Range(1))
        self.history_size = check_whole("history_size", history_size, Range(1))
        self.tolerance_grad = NOT_NEGATIVE.check("tolerance_grad", tolerance_grad)
        self.tolerance_change = NOT_NEGATIVE.check("tolerance_change", tolerance_change)
        self._params: list[Tensor] = []  # those that the history is about, in its order
        self._history: list[tuple[Array, Array]] = []  # (s, y), as flat doubles

    def step(self, closure: Callable[[], Tensor]) -> Tensor:
        """Run up to `max_iter` iterations on the loss that `closure` returns, and return the first loss.

        The closure does not call `backward`. A jitted one does, and returns `(loss, gradients)`.
        If it raises, the parameters go back to where this call found them.
        """
        host_only("LBFGS, whose path depends on the loss", "Jit a closure that returns (loss, loss.backward()).")
        if not callable(closure):
            raise TypeError("LBFGS.step takes a function that computes the loss: opt.step(lambda: loss_of(model)).")
        current().changing(self)
        params = _trainable(self._model)
        same = {param.id for param in params} == {param.id for param in self._params}
        problem = _Problem(self._params if same else params, closure)
        history = list(self._history) if same else []
        loss, grad = problem.evaluate()
        start = problem.position()
        try:
            QUIET.copy().run(self._iterate, problem, history, loss.item(), grad)
        except BaseException:
            to_the_end([partial(problem.move_to, start)])
            raise
        self._params, self._history = problem.params, history
        return loss

    def _iterate(self, problem: _Problem, history: list[tuple[Array, Array]], loss: float, grad: Array) -> None:
        if not math.isfinite(loss + float(grad.sum())):
            raise NonFiniteGradientError(f"LBFGS cannot start where the loss ({loss}) or its gradient is not finite.")
        for _ in range(self.max_iter):
            if abs(grad).max() <= self.tolerance_grad:
                return
            here, direction = problem.position(), _direction(history, grad)
            origin, reach = Trial(0.0, loss, float(grad @ direction), grad), float(abs(direction).max())
            # With no history the direction has no scale yet, so the first try is short.
            distance = self.lr if history else self.lr * min(1, 1 / float(abs(grad).sum()))
            found = origin
            if origin.slope < 0:
                probe = problem.along(here, direction)
                found = strong_wolfe(probe, origin, distance, self.tolerance_change / reach, _PROBES_PER_SEARCH)
            problem.move_to(here + found.distance * direction if found.distance else here)
            if not found.distance:
                if not history:
                    return
                history.clear()  # it no longer describes this loss; try straight downhill
                continue
            s, y = problem.position() - here, found.grad - grad
            if y @ s > 1e-10 * math.sqrt((y @ y) * (s @ s)):  # else H would stop being positive definite
                history[:] = [*history, (s, y)][-self.history_size :]
            if found.distance * reach <= self.tolerance_change or loss - found.loss < self.tolerance_change * abs(loss):
                return
            loss, grad = found.loss, found.grad

    def __repr__(self) -> str:
        settings = f"lr={self.lr}, max_iter={self.max_iter}, history_size={self.history_size}"
        return f"{type(self).__name__}({count_parameters(self._model)}, {settings})"

    def state_dict(self) -> dict[str, Any]:
        """A copy of the history."""
        return copy.deepcopy(self.__saved_state__(None))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        to_the_end([self.__prepare_load__(None, state)])

    def __saved_state__(self, model: Model | None) -> dict[str, Any]:
        paths = paths_by_id(self._model if model is None else model)
        if any(param.id not in paths for param in self._params):
            raise ValueError("This optimizer has parameters that are not in this model. Pass its own.")
        layout = [[paths[param.id][0], list(param.shape)] for param in self._params]
        pairs = [[wrap(vector, CPU) for vector in pair] for pair in self._history]
        return {"version": 1, "layout": layout, "history": pairs}

    def __prepare_load__(self, model: Model | None, state: Mapping[str, Any]) -> Callable[[], None]:
        require_version(state, "LBFGS", ["layout", "history"])
        layout, pairs = state["layout"], state["history"]
        if not (is_list_of(layout, list) and all(len(entry) == 2 and isinstance(entry[0], str) for entry in layout)):
            raise StateMismatchError(["LBFGS's layout is not a list of paths and shapes"])
        model = self._model if model is None else model
        paths = paths_by_id(model)
        known = {path: param for _, param in named_parameters(model) for path in paths[param.id]}
        if odd := [(path, shape) for path, shape in layout if path not in known or [*known[path].shape] != shape]:
            raise StateMismatchError([f"LBFGS has state for a '{path}' of shape {shape}" for path, shape in odd])
        params = [known[path] for path, _ in layout]
        shapes = [(sum(param.size for param in params),)] * 2
        if not is_list_of(pairs, (list, tuple)) or any(
            [getattr(x, "shape", 0) for x in two] != shapes for two in pairs
        ):
            raise StateMismatchError(["LBFGS's history does not fit its layout"])
        history = [(Tensor(s, "float64").numpy(), Tensor(y, "float64").numpy()) for s, y in pairs]

        def commit() -> None:
            self._params, self._history = params, history[-self.history_size :]

        return commit


def _trainable(model: Model) -> list[Tensor]:
    params = [param for _, param in named_parameters(model) if param.requires_grad]
    if any(map(count_members, params)):
        raise ConfigError(
            "LBFGS has one line search and one history, so it cannot treat the members of an ensemble apart.",
            "Run it on each `ensemble[i]`, or use another optimizer.",
        )
    return params


def _direction(history: list[tuple[Array, Array]], grad: Array) -> Array:
    """-H g, by the two-loop recursion."""
    direction, shares = -grad, []
    for s, y in reversed(history):
        shares.append((s @ direction) / (y @ s))
        direction -= shares[-1] * y
    if history:
        s, y = history[-1]
        direction *= (y @ s) / (y @ y)
    for (s, y), share in zip(history, reversed(shares)):
        direction += (share - (y @ direction) / (y @ s)) * s
    return direction


class _Problem:
    """The closure as a function of one flat vector of doubles, on the host: the search branches on every value."""

    def __init__(self, params: list[Tensor], closure: Callable[[], Any]) -> None:
        self.params, self._closure = params, closure

    def _flat(self, tensors: list[Tensor]) -> Array:
        return np.concatenate([tensor.numpy().ravel() for tensor in tensors], dtype="float64")

    def position(self) -> Array:
        return self._flat(self.params)

    def move_to(self, position: Array) -> None:
        end = 0
        for param in self.params:
            part = position[end : (end := end + param.size)].reshape(param.shape)
            param.assign(part)

    def evaluate(self) -> tuple[Tensor, Array]:
        with enable_grad():
            result = self._closure()
        loss, grads = result if isinstance(result, tuple) else (result, None)
        if not isinstance(loss, Tensor):
            raise TypeError(f"The closure must return the loss as a tensor, not {type(loss).__name__}.")
        found = match_gradients(self.params, loss.backward() if grads is None else grads).grads
        with no_grad():
            parts = [found[str(i)] if str(i) in found else zeros_like(param) for i, param in enumerate(self.params)]
        return loss.detach(), self._flat(parts)

    def along(self, start: Array, direction: Array) -> Callable[[float], Trial]:
        def probe(distance: float) -> Trial:
            self.move_to(start + distance * direction)
            loss, grad = self.evaluate()
            return Trial(distance, loss.item(), float(grad @ direction), grad)

        return probe
