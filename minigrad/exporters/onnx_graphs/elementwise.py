"""The ONNX translators for element-wise ops. `translation.py` finds them in `TRANSLATORS`.

A *translator* takes an op's inputs as `Value`s, adds ONNX nodes, and returns the result. Arithmetic on a `Value` adds a
node, so each translator reads as a formula. Many ops are a single node. Where ONNX lacks an op, or ONNX Runtime has it
only for float32, the op is built from others, in a form that stays accurate for tiny and huge inputs.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import numpy as np

from minigrad.core.dtypes import float32, float64
from minigrad.exporters.onnx_graphs.nodes import Value, constant, isnan, op, unary, where

exp, log, sqrt, sin, cos, floor = map(unary, ["Exp", "Log", "Sqrt", "Sin", "Cos", "Floor"])


def _is_negative(x: Value) -> Value:
    """Return whether `x` is negative or -0. The reciprocal tells the zeros apart, since 1 / -0 is -inf."""
    return (x < 0) | (1 / x < 0)


def _with_sign_of(magnitude: Value, x: Value) -> Value:
    return magnitude * where(_is_negative(x), constant(-1, x.dtype), 1)


def _log1p(x: Value) -> Value:
    """Return log(1 + x) by Kahan's method, in which the ratio x / (u - 1) makes up for the rounding of u = 1 + x."""
    u = x + 1
    return where(u.equals(1) | u.equals(np.inf), x, log(u) * (x / (u - 1)))


def _expm1(x: Value) -> Value:
    """Return exp(x) - 1. For small `x`, the ratio x / log(u) makes up for the rounding of u = exp(x)."""
    u = exp(x)
    return where(u.equals(1), x, where(abs(x) < 1, (u - 1) * x / log(u), u - 1))


def _hypot(a: Value, b: Value) -> Value:
    """Return sqrt(a * a + b * b), with the larger value factored out so that the squares cannot overflow."""
    a, b = abs(a), abs(b)
    large, ratio = op("Max", a, b), where(a < b, a / b, b / a)
    scaled = where(large.equals(0), 0, large * sqrt(ratio * ratio + 1))
    return where(a.equals(np.inf) | b.equals(np.inf), np.inf, scaled)


def _arctan(x: Value) -> Value:
    """Return the arctangent in float64, by refining the float32 answer with one step of Newton's method."""
    finite = op("Clip", x, -1e30, 1e30)
    angle = op("Atan", x.astype(float32)).astype(float64)
    return angle + (finite * cos(angle) - sin(angle)) / (cos(angle) + finite * sin(angle))


def _arctan2(y: Value, x: Value) -> Value:
    slope = where(y.equals(0) & x.equals(0), 0, where(abs(y).equals(abs(x)), 1, abs(y / x)))
    angle = TRANSLATORS["arctan"](slope)
    return _with_sign_of(where(_is_negative(x), math.pi - angle, angle), y)


def _arcsinh(x: Value) -> Value:
    """Return log(x + sqrt(x * x + 1)), rearranged to be accurate near 0. For huge `x` that is log(2 * x)."""
    magnitude = abs(x)
    moderate = _log1p(magnitude + magnitude * magnitude / (sqrt(magnitude * magnitude + 1) + 1))
    return _with_sign_of(where(magnitude > 1e9, log(magnitude) + math.log(2), moderate), x)


def _cosh(x: Value) -> Value:
    # Use the square root of exp(|x|), so that nothing overflows unless the result itself does.
    root = exp(abs(x) / 2)
    return root / 2 * root + 0.5 / root / root


@functools.cache
def _erfc_series() -> np.polynomial.Chebyshev:
    """Return a Chebyshev series for log(erfc(x) / t) + x * x, which is a smooth function of t = 2 / (2 + x).

    The series covers `x` from 0 to 26. Beyond that, erfc is about to underflow.
    """
    smooth = np.vectorize(lambda t: math.log(math.erfc(2 / t - 2) / t) + (2 / t - 2) ** 2)
    return np.polynomial.Chebyshev.interpolate(smooth, 24, [2 / 28, 1])


def _erfc(x: Value) -> Value:
    """Return erfc(x), from the series of `_erfc_series` and the identity erfc(-x) = 2 - erfc(x)."""
    series = _erfc_series()
    magnitude = abs(x.astype(float64))
    t = 2 / (magnitude + 2)
    offset, scale = series.mapparms()  # these map the range of t onto [-1, 1]
    mapped_t = t * scale + offset
    latest = previous = constant(0.0)
    # Clenshaw's recurrence sums a Chebyshev series, as Horner's method sums a polynomial.
    for coefficient in series.coef[::-1]:
        latest, previous = mapped_t * latest * 2 - previous + coefficient, latest
    tail = t * exp(latest - mapped_t * previous - magnitude * magnitude)
    return where(x < 0, 2 - tail, tail).astype(x.dtype)


def _erf(x: Value) -> Value:
    """Return erf(x). Near 0 it uses the Taylor series, since 1 - erfc(x) would lose its digits to cancellation."""
    square = x * x
    total = constant(0.0)
    for n in reversed(range(12)):
        total = total * square + (-1) ** n * 2 / math.sqrt(math.pi) / math.factorial(n) / (2 * n + 1)
    return where(abs(x) < 0.5, total * x, 1 - _erfc(x))


def _divmod(a: Value, b: Value) -> tuple[Value, Value]:
    """Return the quotient, rounded down, and the remainder. An integer divided by 0 gives 0 for both.

    ONNX's integer division and its float remainder round towards zero, so they are corrected where the signs differ.
    """
    if a.dtype.kind == "f":
        remainder = op("Mod", a, b, fmod=1)
        needs_correction = ~remainder.equals(0) & ((remainder < 0) ^ (b < 0))
        quotient = op("Round", (a - remainder) / b) - needs_correction.astype(a.dtype)
        return where(b.equals(0), a / b, quotient), where(needs_correction, remainder + b, remainder)
    is_signed = a.dtype.kind == "i"
    # Dividing by 0 would crash the runtime, and so would dividing the lowest integer by -1. For both divisors, the
    # quotient that is wanted equals a * b.
    would_trap = b.equals(0) | b.equals(-1) if is_signed else b.equals(0)
    safe = where(would_trap, 1, b)
    remainder, quotient = op("Mod", a, safe), a / safe
    if is_signed:
        quotient -= (~remainder.equals(0) & ((a < 0) ^ (b < 0))).astype(a.dtype)
    return where(would_trap, a * b, quotient), remainder


def _power(base: Value, exponent: Value, whole_exponent: int | None = None) -> Value:
    """Return `base ** exponent`. Integers are raised by repeated squaring, since Pow would round them.

    `whole_exponent` only repeats the exponent, as a hint for the compiler.
    """
    if base.dtype.kind == "f":
        return op("Pow", base, exponent)
    most = np.iinfo(base.dtype).max if exponent.data is None else exponent.data.max()
    result = constant(1, base.dtype)
    for bit in range(max(int(most).bit_length(), 1)):
        result, base = result * where((exponent & constant(1 << bit, base.dtype)).equals(0), 1, base), base * base
    return result


def _left_shift(x: Value, places: Value) -> Value:
    """Return `x << places` as a product that wraps round, since ONNX's BitShift takes no signed integers."""
    return x * _power(constant(2, x.dtype), places)


def _right_shift(x: Value, places: Value) -> Value:
    """Return `x >> places` as a quotient that is rounded down."""
    two = constant(2, x.dtype)
    most = np.iinfo(x.dtype).max.bit_length() - 1  # the exponent of the largest power of two that the dtype holds
    shifted, _ = _divmod(x, _power(two, op("Min", places, most)))
    # After `most` places a single bit of the number is left, and one more place leaves only the sign.
    return where(places > most, _divmod(shifted, two)[0], shifted)


def _native_for(kind: str, dtypes: str, otherwise: Callable[[Value], Value] = lambda x: x) -> Callable[[Value], Value]:
    """Return a translator that uses the ONNX op `kind` for the listed dtypes, and `otherwise` for all others.

    The dtypes are NumPy's codes: "f4" is float32, and "f8" is float64. By default, other dtypes pass through unchanged.
    """
    return lambda x: op(kind, x) if x.dtype.str[1:] in dtypes else otherwise(x)


# The translator of each op, by the op's name in minigrad.
TRANSLATORS: dict[str, Callable[..., Value]] = {
    "copy": Value.astype,
    "transfer": lambda x, device: x,
    "gamma_quantile": lambda a, log_z: log_z,  # this op only attaches a gradient to `log_z`
    "add": Value.__add__,
    "subtract": Value.__sub__,
    "multiply": Value.__mul__,
    "divide": Value.__truediv__,
    "negative": Value.__neg__,
    "abs": Value.__abs__,
    "chain": lambda g, slope: where(g.equals(0), 0, g * slope),  # a product in which 0 times anything is 0
    "floor_divide": lambda a, b: _divmod(a, b)[0],
    "remainder": lambda a, b: _divmod(a, b)[1],
    "power": _power,
    "equal": Value.equals,
    "not_equal": lambda a, b: ~a.equals(b),
    "less": Value.__lt__,
    "less_equal": Value.__le__,
    "bitwise_and": Value.__and__,
    "bitwise_or": Value.__or__,
    "bitwise_xor": Value.__xor__,
    "left_shift": _left_shift,
    "right_shift": _right_shift,
    "isfinite": lambda x: abs(x) < np.inf if x.dtype.kind == "f" else x.equals(x),
    "where": where,
    # `tie` says how two equal inputs share the gradient, which does not affect the result.
    "maximum": lambda a, b, **tie: op("Max", a, b),
    "minimum": lambda a, b, **tie: op("Min", a, b),
    "sign": lambda x: where(isnan(x), x, op("Sign", x)) if x.dtype.kind == "f" else op("Sign", x),
    "relu": _native_for("Relu", "f4 f8", lambda x: op("Max", x, 0)),
    "floor": _native_for("Floor", "f4 f8"),
    "ceil": _native_for("Ceil", "f4 f8"),
    "rint": _native_for("Round", "f4 f8"),
    "sqrt": sqrt,
    "hypot": _hypot,
    "signbit": _is_negative,  # ONNX cannot read the sign of a NaN
    "exp": exp,
    "exp2": lambda x: op("Pow", 2, x),
    "expm1": _expm1,
    "log": log,
    "log1p": _log1p,
    "log2": lambda x: log(x) / math.log(2),
    "log10": lambda x: log(x) / math.log(10),
    "logaddexp": lambda a, b: op("Max", a, b) + _log1p(exp(where(a.equals(b), 0, -abs(a - b)))),
    # ONNX Runtime's own Sigmoid gives 0 below -18, and the logarithm of that would be -inf.
    "sigmoid": lambda x: 1 / (exp(-x) + 1),
    "sin": sin,
    "cos": cos,
    "tanh": unary("Tanh"),
    "tan": _native_for("Tan", "f4", lambda x: sin(x) / cos(x)),
    "sinh": _native_for("Sinh", "f4", lambda x: _expm1(x) / 2 - _expm1(-x) / 2),
    "cosh": _native_for("Cosh", "f4", _cosh),
    "arctan": _native_for("Atan", "f4", _arctan),
    "arctan2": _arctan2,
    "arcsin": _native_for("Asin", "f4", lambda x: _arctan(x / sqrt((1 - x) * (x + 1)))),
    "arccos": _native_for("Acos", "f4", lambda x: _arctan(sqrt((1 - x) / (x + 1))) * 2),
    "arcsinh": _native_for("Asinh", "f4", _arcsinh),
    "arccosh": _native_for("Acosh", "f4", lambda x: _arcsinh(sqrt(x - 1) * sqrt(x + 1))),
    "arctanh": _native_for("Atanh", "f4", lambda x: (_log1p(x) - _log1p(-x)) / 2),
    "erf": _native_for("Erf", "f4", _erf),
    "erfc": _erfc,
}
