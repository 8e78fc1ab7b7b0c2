"""More element-wise functions: inverse and hyperbolic trigonometry, `erf`, `logaddexp` and rounding."""

from __future__ import annotations

import functools
import math
from typing import TYPE_CHECKING, Any

import numpy as np

from minigrad.core.device import Array
from minigrad.ops.arithmetic import chain
from minigrad.ops.elementwise import elementwise, run
from minigrad.ops.logic import isfinite, where
from minigrad.ops.operands import TensorLike, as_tensor

if TYPE_CHECKING:
    from minigrad.core.tensors import Tensor

_ERF_STEPS = 128  # table entries per unit, up to 6, beyond which erf is 1


@functools.cache
def _erf_table() -> np.ndarray:
    """Taylor coefficients at each entry. The derivatives of erf are Hermite polynomials times a Gaussian."""
    x = np.arange(6 * _ERF_STEPS + 1) / _ERF_STEPS
    slopes = [
        (-1) ** n * np.polynomial.hermite.hermval(x, [0] * n + [1]) * np.exp(-x * x) / math.factorial(n + 1)
        for n in range(7)
    ]
    return np.array([list(map(math.erf, x)), *(2 / math.sqrt(math.pi) * np.array(slopes))])


def _erf(xp: Any, x: Array) -> Array:
    """NumPy has no erf, so step from the nearest entry of a table."""
    if xp is not np:
        return xp.erf(x)
    size = xp.minimum(xp.abs(x), 6)
    nearest = xp.rint(xp.fmax(size, 0) * _ERF_STEPS)
    offset, entry, total = size - nearest / _ERF_STEPS, nearest.astype("int64"), 0
    for row in _erf_table()[: 4 if x.dtype.itemsize == 4 else 8][::-1]:
        total = total * offset + xp.asarray(row, x.dtype).take(entry)
    return xp.copysign(total, x)


def _over_length(part: Tensor, length: Tensor) -> Tensor:
    """`part / length`, and 0 at the origin."""
    return where(length == 0, 0, part / length)


def _share(a: Tensor, b: Tensor) -> Tensor:
    return where((a == b) & ~isfinite(a), 0, a - b).sigmoid()


EXP2 = elementwise("exp2", "exp2({0})", lambda g, out, x: chain(g, out * math.log(2)), reads_inputs=False)
ARCSIN = elementwise("arcsin", "asin({0})", lambda g, out, x: chain(g, 1 / ((1 - x) * (1 + x)).sqrt()))
ARCCOS = elementwise("arccos", "acos({0})", lambda g, out, x: chain(g, -1 / ((1 - x) * (1 + x)).sqrt()))
ARCTAN = elementwise("arctan", "atan({0})", lambda g, out, x: chain(g, 1 / (1 + x * x)))
SINH = elementwise("sinh", "sinh({0})", lambda g, out, x: chain(g, cosh(x)))
COSH = elementwise("cosh", "cosh({0})", lambda g, out, x: chain(g, sinh(x)))
ARCSINH = elementwise("arcsinh", "asinh({0})", lambda g, out, x: chain(g, 1 / hypot(x, 1)))
ARCCOSH = elementwise("arccosh", "acosh({0})", lambda g, out, x: chain(g, 1 / ((x - 1).sqrt() * (x + 1).sqrt())))
ARCTANH = elementwise("arctanh", "atanh({0})", lambda g, out, x: chain(g, 1 / ((1 - x) * (1 + x))))
ERF = elementwise("erf", "erf({0})", lambda g, out, x: chain(g, 2 / math.sqrt(math.pi) * (-x * x).exp()), forward=_erf)
RINT = elementwise("rint", "rint({0})", lambda g, out, x: chain(0, g), reads_inputs=False)
HYPOT = elementwise(
    "hypot",
    "hypot({0}, {1})",
    lambda g, out, a, b: chain(g, _over_length(a, out)),
    lambda g, out, a, b: chain(g, _over_length(b, out)),
)
ARCTAN2 = elementwise(
    "arctan2",
    "atan2({0}, {1})",
    lambda g, out, y, x: chain(g, _over_length(_over_length(x, r := hypot(y, x)), r)),
    lambda g, out, y, x: chain(g, _over_length(_over_length(-y, r := hypot(y, x)), r)),
)
LOGADDEXP = elementwise(
    "logaddexp",
    "({0} > {1} ? {0} : {1}) + log1p(exp({0} == {1} ? 0 : -fabs({0} - {1})))",
    lambda g, out, a, b: chain(g, _share(a, b)),
    lambda g, out, a, b: chain(g, _share(b, a)),
)


def exp2(x: TensorLike) -> Tensor:
    """2 to the power `x`."""
    return run(EXP2, x, floating=True)


def arcsin(x: TensorLike) -> Tensor:
    """The inverse sine, in radians."""
    return run(ARCSIN, x, floating=True)


def arccos(x: TensorLike) -> Tensor:
    """The inverse cosine, in radians."""
    return run(ARCCOS, x, floating=True)


def arctan(x: TensorLike) -> Tensor:
    """The inverse tangent, in radians."""
    return run(ARCTAN, x, floating=True)


def sinh(x: TensorLike) -> Tensor:
    """The hyperbolic sine."""
    return run(SINH, x, floating=True)


def cosh(x: TensorLike) -> Tensor:
    """The hyperbolic cosine."""
    return run(COSH, x, floating=True)


def arcsinh(x: TensorLike) -> Tensor:
    """The inverse hyperbolic sine."""
    return run(ARCSINH, x, floating=True)


def arccosh(x: TensorLike) -> Tensor:
    """The inverse hyperbolic cosine."""
    return run(ARCCOSH, x, floating=True)


def arctanh(x: TensorLike) -> Tensor:
    """The inverse hyperbolic tangent."""
    return run(ARCTANH, x, floating=True)


def erf(x: TensorLike) -> Tensor:
    """The error function."""
    return run(ERF, x, floating=True)


def hypot(x1: TensorLike, x2: TensorLike) -> Tensor:
    """The length of the vector `(x1, x2)`, with no overflow. At the origin, the gradient is 0."""
    return run(HYPOT, x1, x2, floating=True)


def arctan2(x1: TensorLike, x2: TensorLike) -> Tensor:
    """The angle of the point at height `x1` and abscissa `x2`. At the origin, the gradient is 0."""
    return run(ARCTAN2, x1, x2, floating=True)


def logaddexp(x1: TensorLike, x2: TensorLike) -> Tensor:
    """`log(exp(x1) + exp(x2))`, with no overflow."""
    return run(LOGADDEXP, x1, x2, floating=True)


def round(a: TensorLike, decimals: int = 0) -> Tensor:
    """Round to `decimals` places; halves go to the even neighbour."""
    a, scale = as_tensor(a), 10.0 ** abs(decimals)
    if a.dtype.kind != "f":
        return a.copy() if decimals >= 0 else round(a.astype("float64"), decimals).astype(a.dtype)
    if decimals == 0:
        return run(RINT, a)
    return run(RINT, a * scale) / scale if decimals > 0 else run(RINT, a / scale) * scale
