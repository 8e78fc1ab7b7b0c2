"""Comparing a result with the right one, and guessing the mistake when they differ."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import numpy as np
from numpy.typing import ArrayLike

# A *suspect* is the result that a known mistake would give. Each is listed under the words that describe that mistake.
Suspects = Mapping[str, ArrayLike]


class Mistake(Exception):
    """What a check has found to be wrong, with a hint. A *diagnosis* is a mistake that would give these numbers."""

    def __init__(self, problem: str, hint: str, is_diagnosis: bool = False) -> None:
        self.problem = problem
        self.advice = f"Likely mistake: {hint}" if is_diagnosis else f"Hint: {hint}"


def require(condition: object, problem: str, hint: str) -> None:
    if not condition:
        raise Mistake(problem, hint)


@contextmanager
def trying(what: str, hint: str) -> Iterator[None]:
    """If the student's code raises inside this block, note what was being tried, and the likely cause."""
    try:
        yield
    except Exception as error:
        vars(error).setdefault("attempt", (what, hint))
        raise


def is_close(actual: ArrayLike, expected: ArrayLike, tolerance: float = 1e-8) -> bool:
    """Return whether the shapes are equal, and the values agree relative to the largest expected value."""
    a, b = np.asarray(actual, dtype=float), np.asarray(expected, dtype=float)
    size = np.abs(b).max(initial=0) or 1e-4  # if all the expected values are 0, this still leaves room for rounding
    allowed = tolerance * size
    return a.shape == b.shape and bool((np.abs(a - b) <= allowed).all())


def expect(
    what: str, actual: object, expected: ArrayLike, hint: str, suspects: Suspects | None = None, tolerance: float = 1e-8
) -> None:
    """Raise a `Mistake` unless `actual` is numbers that are close to `expected`.

    The mistake's hint is that of the first suspect that matches `actual`. Failing that, it is `hint`.
    """
    require(actual is not None, f"{what} is None.", "a `return` is missing.")
    is_numbers = isinstance(actual, (int, float, np.number, np.ndarray)) and np.asarray(actual).dtype.kind in "iuf"
    require(
        is_numbers,
        f"{what} has the type {type(actual).__name__}.",
        "it should be a number, or a NumPy array of numbers.",
    )
    got, right = np.asarray(actual, dtype=float), np.asarray(expected, dtype=float)
    if is_close(got, right, tolerance):
        return
    matches = [advice for advice, wrong in (suspects or {}).items() if is_close(got, wrong, max(tolerance, 1e-7))]
    diagnosis = matches[0] if matches else _sign_or_factor(got, right, hint)
    raise Mistake(f"{what} {_difference(got, right)}.", diagnosis or hint, is_diagnosis=bool(diagnosis))


def _difference(got: np.ndarray, right: np.ndarray) -> str:
    if got.shape != right.shape:
        return f"has the shape {got.shape}, but should have the shape {right.shape}"
    worst = np.unravel_index(np.argmax(np.nan_to_num(np.abs(got - right), nan=np.inf)), got.shape)
    place = f" at {[int(i) for i in worst]}" if got.ndim else ""
    # Two numbers that are nearly equal need more digits to show that they differ.
    digits = 5 if f"{got[worst]:.5g}" != f"{right[worst]:.5g}" else 10
    # Adding 0.0 turns a negative zero into a plain one.
    return f"is {got[worst] + 0.0:.{digits}g}{place}, but should be {right[worst] + 0.0:.{digits}g}"


def _sign_or_factor(got: np.ndarray, right: np.ndarray, hint: str) -> str | None:
    """Return a diagnosis, followed by the hint, if the result is off by its sign or by a constant factor."""
    if got.shape != right.shape or not right.any() or not got.any():
        return None
    if is_close(got, -right, 1e-6):
        return f"the sign is wrong. Hint: {hint}"
    factor = float((got * right).sum() / (right * right).sum())
    if np.count_nonzero(right) > 1 and abs(factor - 1) > 1e-3 and is_close(got, factor * right, 1e-6):
        return f"every value is {factor:.4g} times what it should be. Hint: {hint}"
    return None
