"""Element-wise ops. What ONNX lacks, or its Runtime has only in float32, is a formula in the others."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import numpy as np

from minigrad.core.dtypes import float32, float64
from minigrad.exporters.onnx_graphs.nodes import Value, constant, isnan, op, unary, where

exp, log, sqrt, sin, cos, floor = map(unary, ["Exp", "Log", "Sqrt", "Sin", "Cos", "Floor"])


def _is_negative(x: Value) -> Value:
    """True of -0 too."""
    return (x < 0) | (1 / x < 0)


def _with_sign_of(size: Value, x: Value) -> Value:
    return size * where(_is_negative(x), constant(-1, x.dtype), 1)


def _log1p(x: Value) -> Value:
    """Kahan's way: the ratio makes up for the rounding of 1 + x."""
    u = x + 1
    return where(u.equals(1) | u.equals(np.inf), x, log(u) * (x / (u - 1)))


def _expm1(x: Value) -> Value:
    u = exp(x)
    return where(u.equals(1), x, where(abs(x) < 1, (u - 1) * x / log(u), u - 1))


def _hypot(a: Value, b: Value) -> Value:
    a, b = abs(a), abs(b)
    large, ratio = op("Max", a, b), where(a < b, a / b, b / a)
    scaled = where(large.equals(0), 0, large * sqrt(ratio * ratio + 1))
    return where(a.equals(np.inf) | b.equals(np.inf), np.inf, scaled)


def _arctan(x: Value) -> Value:
    """One of Newton's steps from the float32 answer."""
    x, angle = op("Clip", x, -1e30, 1e30), op("Atan", x.astype(float32)).astype(float64)
    return angle + (x * cos(angle) - sin(angle)) / (cos(angle) + x * sin(angle))


def _arctan2(y: Value, x: Value) -> Value:
    slope = where(y.equals(0) & x.equals(0), 0, where(abs(y).equals(abs(x)), 1, abs(y / x)))
    angle = RULES["arctan"](slope)
    return _with_sign_of(where(_is_negative(x), math.pi - angle, angle), y)


def _arcsinh(x: Value) -> Value:
    size = abs(x)
    moderate = _log1p(size + size * size / (sqrt(size * size + 1) + 1))
    return _with_sign_of(where(size > 1e9, log(size) + math.log(2), moderate), x)


def _cosh(x: Value) -> Value:
    root = exp(abs(x) / 2)  # so that it overflows no sooner than the result
    return root / 2 * root + 0.5 / root / root


@functools.cache
def _erfc_series() -> np.polynomial.Chebyshev:
    """log(erfc(x) / t) + x * x is smooth in t = 2 / (2 + x). Beyond x = 26, erfc is about to underflow."""
    smooth = np.vectorize(lambda t: math.log(math.erfc(2 / t - 2) / t) + (2 / t - 2) ** 2)
    return np.polynomial.Chebyshev.interpolate(smooth, 24, [2 / 28, 1])


def _erfc(x: Value) -> Value:
    series, size = _erfc_series(), abs(x.astype(float64))
    t, (offset, scale) = 2 / (size + 2), series.mapparms()
    place = t * scale + offset
    last = before = constant(0.0)
    for coefficient in series.coef[::-1]:  # Clenshaw's recurrence
        last, before = place * last * 2 - before + coefficient, last
    tail = t * exp(last - place * before - size * size)
    return where(x < 0, 2 - tail, tail).astype(x.dtype)


def _erf(x: Value) -> Value:
    square, total = x * x, constant(0.0)
    for n in reversed(range(12)):  # Taylor's series, where 1 - erfc would cancel
        total = total * square + (-1) ** n * 2 / math.sqrt(math.pi) / math.factorial(n) / (2 * n + 1)
    return where(abs(x) < 0.5, total * x, 1 - _erfc(x))


def _divided(a: Value, b: Value) -> tuple[Value, Value]:
    """The quotient, rounded down, and the remainder. An integer divided by 0 gives 0 for both."""
    if a.dtype.kind == "f":
        rest = op("Mod", a, b, fmod=1)
        is_over = ~rest.equals(0) & ((rest < 0) ^ (b < 0))
        quotient = op("Round", (a - rest) / b) - is_over.astype(a.dtype)
        return where(b.equals(0), a / b, quotient), where(is_over, rest + b, rest)
    is_signed = a.dtype.kind == "i"
    traps = b.equals(0) | b.equals(-1) if is_signed else b.equals(0)  # the lowest number by -1 would
    safe = where(traps, 1, b)
    rest, quotient = op("Mod", a, safe), a / safe
    if is_signed:
        quotient -= (~rest.equals(0) & ((a < 0) ^ (b < 0))).astype(a.dtype)
    return where(traps, a * b, quotient), rest


def _power(base: Value, exponent: Value) -> Value:
    """Integers by repeated squaring, since Pow would round them."""
    if base.dtype.kind == "f":
        return op("Pow", base, exponent)
    most = np.iinfo(base.dtype).max if exponent.data is None else exponent.data.max()
    result = constant(1, base.dtype)
    for bit in range(max(int(most).bit_length(), 1)):
        result, base = result * where((exponent & constant(1 << bit, base.dtype)).equals(0), 1, base), base * base
    return result


def _own_for(kind: str, dtypes: str, otherwise: Callable[[Value], Value] = lambda x: x) -> Callable[[Value], Value]:
    return lambda x: op(kind, x) if x.dtype.str[1:] in dtypes else otherwise(x)


RULES: dict[str, Callable[..., Value]] = {
    "copy": Value.astype,
    "transfer": lambda x, device: x,
    "gamma_quantile": lambda a, log_z: log_z,
    "add": Value.__add__,
    "subtract": Value.__sub__,
    "multiply": Value.__mul__,
    "divide": Value.__truediv__,
    "negative": Value.__neg__,
    "abs": Value.__abs__,
    "chain": lambda g, slope: where(g.equals(0), 0, g * slope),
    "floor_divide": lambda a, b: _divided(a, b)[0],
    "remainder": lambda a, b: _divided(a, b)[1],
    "power": _power,
    "equal": Value.equals,
    "not_equal": lambda a, b: ~a.equals(b),
    "less": Value.__lt__,
    "less_equal": Value.__le__,
    "bitwise_and": Value.__and__,
    "bitwise_or": Value.__or__,
    "bitwise_xor": Value.__xor__,
    "isfinite": lambda x: abs(x) < np.inf if x.dtype.kind == "f" else x.equals(x),
    "where": where,
    "maximum": lambda a, b, **tie: op("Max", a, b),
    "minimum": lambda a, b, **tie: op("Min", a, b),
    "sign": lambda x: where(isnan(x), x, op("Sign", x)) if x.dtype.kind == "f" else op("Sign", x),
    "relu": _own_for("Relu", "f4 f8", lambda x: op("Max", x, 0)),
    "floor": _own_for("Floor", "f4 f8"),
    "ceil": _own_for("Ceil", "f4 f8"),
    "rint": _own_for("Round", "f4 f8"),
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
    "sigmoid": lambda x: 1 / (exp(-x) + 1),  # ONNX Runtime's own is 0 below -18, so its log would be -inf
    "sin": sin,
    "cos": cos,
    "tanh": unary("Tanh"),
    "tan": _own_for("Tan", "f4", lambda x: sin(x) / cos(x)),
    "sinh": _own_for("Sinh", "f4", lambda x: _expm1(x) / 2 - _expm1(-x) / 2),
    "cosh": _own_for("Cosh", "f4", _cosh),
    "arctan": _own_for("Atan", "f4", _arctan),
    "arctan2": _arctan2,
    "arcsin": _own_for("Asin", "f4", lambda x: _arctan(x / sqrt((1 - x) * (x + 1)))),
    "arccos": _own_for("Acos", "f4", lambda x: _arctan(sqrt((1 - x) / (x + 1))) * 2),
    "arcsinh": _own_for("Asinh", "f4", _arcsinh),
    "arccosh": _own_for("Acosh", "f4", lambda x: _arcsinh(sqrt(x - 1) * sqrt(x + 1))),
    "arctanh": _own_for("Atanh", "f4", lambda x: (_log1p(x) - _log1p(-x)) / 2),
    "erf": _own_for("Erf", "f4", _erf),
    "erfc": _erfc,
}
