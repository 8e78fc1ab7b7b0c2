"""The settings that the solvers share, and the error that they raise."""

from __future__ import annotations

import math
import numbers
from typing import NamedTuple

import numpy as np

from minigrad.core import Tensor, float32, float64, no_grad
from minigrad.core.errors import MinigradError, warn
from minigrad.core.trees import Tree
from minigrad.ops.checks import check_range
from minigrad.ops.operands import Proxy, TensorLike, as_tensor, concrete
from minigrad.ops.piecewise import maximum
from minigrad.solvers.vectors import TreeLayout, join

DEFAULT_RTOL = {float32: 1e-5, float64: 1e-8}
DEFAULT_ATOL = {float32: 1e-7, float64: 1e-10}


class SolverError(MinigradError, RuntimeError):
    """Raised when `odeint` or `find_root` cannot find a solution. Inside `mg.nan_on_failure()` they give NaN."""


class Tolerance(NamedTuple):
    """The error that is allowed in an element `y` is `absolute + relative * abs(y)`."""

    relative: Tensor
    absolute: Tensor  # one number, or one for each element

    def allowed(self, magnitude: Tensor) -> Tensor:
        return self.absolute + self.relative * magnitude


def checked_tolerance(rtol: TensorLike | None, atol: Tree, layout: TreeLayout, vector: Tensor) -> Tolerance:
    """Return the tolerance for `vector`, whose tree has this `layout`. `None` stands for the dtype's default."""
    dtype, device = vector.dtype, vector.device
    precision = np.finfo(dtype)
    rtol = DEFAULT_RTOL[dtype] if rtol is None else rtol
    atol = DEFAULT_ATOL[dtype] if atol is None else atol
    if isinstance(rtol, float) and 0 < rtol < precision.eps / 2:
        advice = " For more precision, start from a float64 tensor." if dtype is float32 else ""
        warn(f"rtol={rtol:g} is finer than {dtype} can hold, so {precision.eps:.1e} is used.{advice}")

    def checked(name: str, value: Tensor) -> Tensor:
        return check_range(
            value, 0, math.inf, lambda bad: ValueError(f"{name} must be at least 0, but is {bad:g}.")
        ).detach()

    with no_grad():
        relative = as_tensor(rtol, dtype, device).reshape(())
        is_one_number = isinstance(atol, numbers.Real) or getattr(atol, "shape", None) == ()
        if is_one_number or (isinstance(atol, Proxy) and atol.is_number):
            absolute = as_tensor(atol, dtype, device)
        else:
            absolute = join(layout.leaves_of(atol, "atol"), dtype, device)
        # Neither part may be zero, since errors are divided by their sum.
        return Tolerance(
            maximum(checked("rtol", relative), float(precision.eps)),
            maximum(checked("atol", absolute), float(precision.tiny)),
        )


def checked_max_steps(max_steps: int) -> int:
    """Return `max_steps` as an int, or raise unless it is a whole number above zero."""
    count = concrete(max_steps)
    if not (isinstance(count, (int, float, np.integer)) and count >= 1 and float(count).is_integer()):
        raise ValueError(f"max_steps must be a whole number above 0, but is {count!r}.")
    return int(count)
