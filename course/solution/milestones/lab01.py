"""Fit a damped wave with numerical gradients alone, and then find the wrong one among three derivative rules."""

from collections.abc import Callable

import numpy as np

from engine.finite_differences import gradcheck, numerical_gradient

Function = Callable[..., np.ndarray]


def wave(numbers: np.ndarray, t: np.ndarray) -> np.ndarray:
    height, damping, frequency = numbers
    return height * np.exp(-damping * t) * np.cos(frequency * t)


def softmax(x: np.ndarray) -> np.ndarray:
    return np.exp(x) / np.exp(x).sum()


# Each function has a rule `vjp(g, x)` that looks plausible.
RULES: dict[str, tuple[Function, Function]] = {
    "sine": (np.sin, lambda g, x: g * np.cos(x)),
    "softmax": (softmax, lambda g, x: g * softmax(x) * (1 - softmax(x))),
    "running sum": (np.cumsum, lambda g, x: np.cumsum(g[::-1])[::-1]),
}


def run(rng: np.random.Generator) -> tuple[float, list[str]]:
    t = np.linspace(0, 3, 40)
    true_numbers = rng.uniform([1.0, 0.3, 1.5], [1.5, 0.6, 2.5])
    observed = wave(true_numbers, t)

    def loss(numbers: np.ndarray) -> float:
        return float(((wave(numbers, t) - observed) ** 2).mean())

    numbers = np.array([1.0, 0.5, 2.0])
    for _ in range(1000):
        numbers = numbers - 0.3 * numerical_gradient(loss, numbers)
    print(f"True height, damping and frequency: {true_numbers.round(3)}")
    print(f"Found by gradient descent:          {numbers.round(3)}")

    rejected = [name for name, (f, vjp) in RULES.items() if not gradcheck(f, vjp, rng.normal(size=4), rng)]
    print(f"Rules that fail the gradient check: {rejected}")
    return float(np.abs(numbers - true_numbers).max()), rejected


if __name__ == "__main__":
    run(np.random.default_rng(0))
