"""Lab 10: derivatives of derivatives."""

from collections.abc import Callable

import numpy as np

from engine.backward import sweep
from engine.tensors import Tensor, mode


def grad(f: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """Return the function that gives the gradient of `f`. That gradient is on the tape, so it has a gradient too."""

    def gradient(x: Tensor) -> Tensor:
        if not mode.grad:
            raise ValueError("grad needs the tape, so it cannot run inside no_grad().")
        # BEGIN TASK 10.1
        variable = x * 1 if x.requires_grad else Tensor(x.data, requires_grad=True, device=x.device)
        grads = sweep(f(variable), Tensor(1.0, device=x.device))
        return grads.by_id.get(variable.id, Tensor(np.zeros(x.shape), device=x.device))
        # END TASK

    return gradient


def hessian_vector_product(f: Callable[[Tensor], Tensor], x: Tensor, v: np.ndarray) -> Tensor:
    """Return the matrix of second derivatives of `f` at `x`, times `v`, without forming that matrix."""
    # BEGIN TASK 10.2
    return grad(lambda point: (grad(f)(point) * v).sum())(x)
    # END TASK
