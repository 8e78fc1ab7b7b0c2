"""The checks of lab 1. The right answers come from calculus."""

import numpy as np
from numpy.random import Generator

from checks.comparing import expect, is_close, require, trying
from engine import finite_differences as yours
from milestones import lab01


def check_1_1(rng: Generator) -> None:
    x, rate = rng.uniform(0.5, 1.5, 2)
    hint = "the central difference is (f(x + h) - f(x - h)) / (2 * h)."

    def f(point: float) -> float:
        return float(np.exp(rate * point))

    h = rng.uniform(0.1, 0.3)
    # For this function, the central difference has a closed form.
    right = f(x) * np.sinh(rate * h) / h
    suspects = {
        "the difference is one-sided. Take one point on each side of x.": f(x) * np.expm1(rate * h) / h,
        "the difference is one-sided. Take a point above x too.": -f(x) * np.expm1(-rate * h) / h,
        "the two points are 2 * h apart, so divide by 2 * h.": 2 * right,
        "`/ 2 * h` multiplies by h. Write `/ (2 * h)`.": right * h * h,
        "the argument h is not used.": rate * f(x),
    }
    what = f"The slope of exp({rate:.3f} * x) at x = {x:.3f}"
    expect(f"{what}, with h = {h:.3f},", yours.derivative(f, x, h), right, hint, suspects)
    expect(what, yours.derivative(f, x), rate * f(x), hint, tolerance=1e-7)


def check_1_2(rng: Generator) -> None:
    hint = "each slope is a central difference in which one element moves, and all the others keep their values."
    for shape in [(3,), (2, 3), ()]:
        x = rng.normal(size=shape)
        before = x.copy()
        h = rng.uniform(0.1, 0.3)
        with trying(f"Calling numerical_gradient with x.shape={shape}", "`np.ndindex(x.shape)` suits any shape."):
            result = yours.numerical_gradient(lambda point: (point**3).sum() + point.sum() ** 2, x, h)
        advice = "it nudges x itself, and does not put it back. Nudge a copy."
        require(is_close(x, before, 1e-12), "numerical_gradient has changed its argument x.", advice)
        # The central difference of a cube is too large by exactly h**2.
        exact = 3 * x**2 + 2 * x.sum()
        suspects = {
            "the two points are 2 * h apart, so divide by 2 * h.": 2 * (exact + h * h),
            "the difference is one-sided. Take one point on each side of x.": exact + h * h + 3 * x * h + h,
            "the argument h is not used.": exact,
            "both points are the same array, which has been changed twice. Use two copies.": 0 * x,
            "the result is flat. Give it the shape of x.": np.ravel(exact + h * h),
        }
        expect(f"The gradient of sum(x**3) + sum(x)**2, with h = {h:.3f},", result, exact + h * h, hint, suspects)

    whole = rng.integers(1, 9, 4)
    advice = (
        "a copy of an array of integers, or `np.zeros_like` of one, cannot hold fractions. Make an array of floats."
    )
    with trying("Calling numerical_gradient on integers", advice):
        result = yours.numerical_gradient(lambda point: np.log(point + 0.5).sum(), whole)
    what = f"The gradient of sum(log(x + 0.5)) at the integers {whole}"
    expect(what, result, 1 / (whole + 0.5), advice, tolerance=1e-6)


def check_1_3(rng: Generator) -> None:
    hint = "the relative error is max|a - b| / max(max|a|, max|b|)."
    for scale in (1.0, 1e-15, 1e9):
        small, large = scale * rng.uniform(0.1, 1, (2, 3)), -scale * rng.uniform(2, 9, (2, 3))
        for a, b in [(small, large), (large, small), (-small, -large)]:
            gap, size = np.abs(a - b).max(), np.abs(large).max()
            suspects = {
                "that is the absolute error. Divide it by the size of the values.": gap,
                "the gap needs an absolute value.": (a - b).max() / size,
                "the divisor is the size of only one array, or lacks an absolute value.": gap / np.abs(small).max(),
                "it divides element by element. Take the largest gap first, and divide once.": (
                    np.abs((a - b) / large).max()
                ),
            }
            advice = hint if scale >= 1 else "a constant such as 1e-8 in the divisor swamps tiny values. Leave it out."
            what = f"For values of about {scale:g}, the relative error"
            expect(what, yours.relative_error(a, b), gap / size, advice, suspects)
    advice = "the result is 0 only if *every* element of *both* arrays is 0. Test whether the divisor is 0."
    for a, b in [(np.zeros(2), np.array([0.0, 2.0])), (np.array([3.0, 0.0]), np.zeros(2))]:
        expect(f"For {a} and {b}, the relative error", yours.relative_error(a, b), 1, advice)
    advice = "0 / 0 has no value, so two arrays of zeros need a case of their own."
    with trying("Calling relative_error on zeros", advice):
        expect("For two arrays of zeros, the relative error", yours.relative_error(np.zeros(3), np.zeros(3)), 0, advice)


def check_1_4(rng: Generator) -> None:
    x, matrix = rng.uniform(0.5, 1, 3), rng.normal(size=(4, 3))
    hint = "compare `vjp(g, x)` with the numerical gradient of `(g * f(x)).sum()`, and use the same g in both."

    with trying("Checking a function from 3 numbers to 4", "g has the shape of `f(x)`, and is vjp's first argument."):
        verdict = yours.gradcheck(lambda x: matrix @ x**3, lambda g, x: 3 * x**2 * (g @ matrix), x, rng)
    require(isinstance(verdict, (bool, np.bool_)), f"gradcheck returns {verdict!r}.", "return True or False.")
    require(verdict, "gradcheck rejects a right rule.", hint)

    verdict = yours.gradcheck(np.exp, lambda g, x: 2 * g * np.exp(x), x, rng)
    require(not verdict, "gradcheck accepts a rule that is twice too large.", hint)
    verdict = yours.gradcheck(np.exp, lambda g, x: np.exp(x), x, rng)
    require(not verdict, "gradcheck accepts a rule that ignores g.", "g is all ones. Draw it from `rng`.")
    verdict = yours.gradcheck(np.exp, lambda g, x: g[::-1] * np.exp(x), x, rng)
    require(not verdict, "gradcheck accepts a rule that reverses g.", "each element of g needs a draw of its own.")
    verdict = yours.gradcheck(np.exp, lambda g, x: 1.00001 * g * np.exp(x), x, rng)
    require(not verdict, "gradcheck accepts a relative error of 1e-5.", "the limit should be 1e-6.")
    verdict = yours.gradcheck(lambda x: 1e-12 * x, lambda g, x: 2e-12 * g, x, rng)
    require(not verdict, "gradcheck accepts a tiny gradient that is wrong.", "judge by `relative_error`.")


def check_1_5(rng: Generator) -> None:
    error, rejected = lab01.run(rng)
    require(error < 0.01, f"The fitted numbers are off by {error:.3g}.", "numerical_gradient is wrong somewhere.")
    require(rejected == ["softmax"], f"gradcheck rejects {rejected}, and not just softmax.", "see task 1.4 again.")
