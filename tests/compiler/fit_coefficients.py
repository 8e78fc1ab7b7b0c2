"""Computes the numbers in `minigrad/compiler/cpu/maths/coefficients.h`, and prints that file. It needs mpmath.

    python tests/compiler/fit_coefficients.py > minigrad/compiler/cpu/maths/coefficients.h

Each polynomial is a Chebyshev series, cut off after the fewest terms that are accurate enough for the type, and then
rewritten in powers of its variable. Such a series comes very close to the best polynomial of its degree.
"""

import textwrap
from collections.abc import Callable
from typing import NamedTuple

import mpmath
import numpy as np
from mpmath import mpf

mpmath.mp.dps = 50
NODES = 64  # the number of points at which each function is sampled, which is well above any degree in use

OPENING = """\
/* The coefficients of the polynomials in this folder, from the constant term up, and some constants in several parts.

   tests/compiler/fit_coefficients.py writes this file, so make any change there. */
#ifndef MG_IS_SINGLE_float
#define MG_IS_SINGLE_float 1
#define MG_IS_SINGLE_double 0
#endif
"""


class Fit(NamedTuple):
    """A polynomial to fit. `tolerance` is its greatest error, in units in the last place of the number 1."""

    name: str
    meaning: str
    function: Callable
    low: float
    high: float
    tolerance: float


def of_square(function):
    """Return an even function of x as a function of z = x**2."""
    return lambda z: function(mpmath.sqrt(z))


def scaled_erfc(t):
    v = t + mpf(0.5)
    x = 3 * v / (1 - v)
    return (mpmath.erfc(x) * mpmath.exp(x * x) * (1 + 2 * x) - 1) / v


def scaled_erfinv(t):
    s = 1 / (t + mpf(0.34375))
    y = mpmath.sqrt(-mpmath.expm1(4 - s * s))
    return mpmath.erfinv(y) / (y * s)


def lgamma_without_zeros(t):
    x = 2 * (1 + t) / (1 - t)
    return mpmath.loggamma(x) / ((x - 1) * (x - 2))


def stirling_remainder(inverse):
    x = 1 / inverse
    return x * (mpmath.loggamma(x) - (x - 0.5) * mpmath.log(x) + x - mpmath.log(2 * mpmath.pi) / 2)


DIGAMMA_ZERO = mpmath.findroot(mpmath.digamma, 1.46)


def digamma_without_zero(t):
    x = (2 + 4 * t) / (1 - t)
    return x * mpmath.digamma(x) / (x - DIGAMMA_ZERO)


def digamma_remainder(inverse):
    x = 1 / inverse
    return x * x * (mpmath.log(x) - inverse / 2 - mpmath.digamma(x))


def scaled_trigamma(t):
    shifted = 1 / (t + mpf(0.25))
    return shifted * mpmath.polygamma(1, shifted - 1)


def fits(is_single):
    """Return the polynomials for one type. Some ranges reach a little further than needed, to allow for rounding."""
    largest_erfc = 10.2 if is_single else 27.4  # beyond this, erfc underflows to 0
    largest_logarithm = 16 if is_single else 36.1  # this is -log(1 - y**2) for the last y before 1
    return [
        Fit("exp", "(exp(r) - 1 - r) / r^2", lambda r: (mpmath.expm1(r) - r) / r**2, -0.347, 0.347, 0.2),
        Fit(
            "log",
            "(2 atanh(s) - 2 s - 2 s^3 / 3) / s^5, in s^2",
            of_square(lambda s: (2 * mpmath.atanh(s) - 2 * s - 2 * s**3 / 3) / s**5),
            *(0, 0.0295, 0.3),
        ),
        Fit("sin", "(sin(r) - r) / r^3, in r^2", of_square(lambda r: (mpmath.sin(r) - r) / r**3), 0, 0.68, 0.25),
        Fit("cos", "(cos(r) - 1) / r^2, in r^2", of_square(lambda r: (mpmath.cos(r) - 1) / r**2), 0, 0.68, 0.1),
        Fit("atan", "(atan(t) - t) / t^3, in t^2", of_square(lambda t: (mpmath.atan(t) - t) / t**3), 0, 1, 0.2),
        Fit("asin", "(asin(s) - s) / s^3, in s^2", of_square(lambda s: (mpmath.asin(s) - s) / s**3), 0, 0.25, 0.3),
        Fit("sinh", "(sinh(x) - x) / x^3, in x^2", of_square(lambda x: (mpmath.sinh(x) - x) / x**3), 0, 1, 0.1),
        Fit("erf", "erf(x) / x - 1, in x^2", of_square(lambda x: mpmath.erf(x) / x - 1), 0, 1, 0.1),
        Fit(
            "erfc",
            "(erfc(x) exp(x^2) (1 + 2 x) - 1) / v, in v - 1/2, where v = x / (x + 3)",
            scaled_erfc,
            *(-0.5, largest_erfc / (largest_erfc + 3) - 0.5, 0.25),
        ),
        Fit(
            "erfinv",
            "erfinv(y) / (y s), in 1 / s - 11/32, where s = sqrt(4 - log(1 - y^2))",
            scaled_erfinv,
            *((largest_logarithm + 4) ** -0.5 - 0.34375, 0.5 - 0.34375, 0.1),
        ),
        Fit("lgamma", "lgamma(x) / ((x - 1) (x - 2)), in (x - 2) / (x + 2)", lgamma_without_zeros, -0.6, 0.6, 0.05),
        Fit(
            "stirling",
            "x (lgamma(x) - (x - 1/2) log(x) + x - log(2 pi) / 2), in 1 / x^2",
            of_square(stirling_remainder),
            *(0, 1 / 64, 4),
        ),
        Fit("digamma", "x digamma(x) / (x - its zero), in (x - 2) / (x + 4)", digamma_without_zero, -0.5, 0.5, 0.2),
        Fit(
            "digamma_tail",
            "x^2 (log(x) - 1 / (2 x) - digamma(x)), in 1 / x^2",
            of_square(digamma_remainder),
            *(0, 1 / 64, 8),
        ),
        Fit("trigamma", "(x + 2) trigamma(x + 1), in 1 / (x + 2) - 1/4", scaled_trigamma, -0.25, 0.25, 0.25),
        Fit("sinc", "sin(pi r) / (pi r), in r^2", of_square(mpmath.sincpi), 0, 0.25, 0.1),
        Fit("cot", "pi r cot(pi r), in r^2", of_square(lambda r: mpmath.cospi(r) / mpmath.sincpi(r)), 0, 0.25, 0.1),
    ]


# Each constant has its name, its meaning, its value and its number of parts.
CONSTANTS = [
    ("half_pi", "pi / 2", mpmath.pi / 2, 3),
    ("ln2", "ln 2", mpmath.ln2, 2),
    ("log2_e", "1 / ln 2", 1 / mpmath.ln2, 2),
    ("log10_e", "1 / ln 10", 1 / mpmath.ln10, 2),
    ("two_thirds", "2 / 3", mpf(2) / 3, 2),
    ("digamma_zero", "the positive zero of digamma", DIGAMMA_ZERO, 2),
]


def coefficients(fit, dtype):
    """Return the coefficients of the polynomial, from the constant term up."""
    middle, radius = (mpf(fit.high) + fit.low) / 2, (mpf(fit.high) - fit.low) / 2
    angles = [mpmath.pi * (k + 0.5) / NODES for k in range(NODES)]
    values = [fit.function(middle + radius * mpmath.cos(angle)) for angle in angles]
    series = [2 * mpmath.fdot(values, [mpmath.cos(n * angle) for angle in angles]) / NODES for n in range(NODES)]
    series[0] /= 2
    # No Chebyshev polynomial exceeds 1, so the dropped terms' coefficients bound the error.
    greatest_error = fit.tolerance * float(np.finfo(dtype).eps)
    count = next(n for n in range(1, NODES) if sum(map(abs, series[n:])) < greatest_error)
    scaled_variable = np.polynomial.Polynomial(np.array([-middle / radius, 1 / radius], object))
    return np.polynomial.chebyshev.chebval(scaled_variable, np.array(series[:count], object)).coef


def parts(value, count, dtype):
    """Return `count` numbers of this dtype that add up to nearly `value`. Each is what those before it have missed."""
    found = []
    for _ in range(count):
        found.append(float(dtype(float(value - mpmath.fsum(found)))))
    return found


def array(name, comment, numbers, dtype):
    """Return the lines of C that define an array."""
    suffix = "f" if dtype is np.float32 else ""
    literals = ", ".join(str(dtype(float(number))) + suffix for number in numbers)
    definition = f"static const T TYPED(mg_{name})[] = {{{literals}}};"
    return [f"/* {comment} */", *textwrap.wrap(definition, 120, subsequent_indent="    ", break_on_hyphens=False)]


def main():
    lines = [OPENING]
    for directive, dtype in (("#if TYPED(MG_IS_SINGLE)", np.float32), ("#else", np.float64)):
        lines.append(directive)
        for name, meaning, value, count in CONSTANTS:
            lines += array(f"{name}_parts", meaning, parts(value, count, dtype), dtype)
        for fit in fits(dtype is np.float32):
            lines += array(f"{fit.name}_terms", fit.meaning, coefficients(fit, dtype), dtype)
    print(*lines, "#endif", "#undef TYPED", "#undef T", sep="\n")


if __name__ == "__main__":
    main()
