"""Solve u'' = -u with u(0) = 0 and u'(0) = 1, by training a net on that equation in one compiled step.

The solution is sin(t), which the net is never shown. The loss contains a second derivative, so its gradient is a third.
"""

import time

import numpy as np

from engine.backward import sweep
from engine.compiler import jit
from engine.tensors import Tensor
from engine.transforms import grad

TIMES = np.linspace(0, 3, 12).reshape((-1, 1))
NEURONS = 8
STEPS = 20_000


def solution(t: Tensor, first: Tensor, bias: Tensor, second: Tensor) -> Tensor:
    """Return u(t). This form has u(0) = 0 and u'(0) = 1 whatever the weights are."""
    return t + t * t * ((t @ first + bias).tanh() @ second)


def step(t: Tensor, *weights: Tensor) -> list[Tensor]:
    """Return the loss, followed by the weights after one step of gradient descent."""
    # Each u depends only on its own t, so the gradient of their sum holds each one's derivative.
    slope = grad(lambda t: solution(t, *weights).sum())
    curvature = grad(lambda t: slope(t).sum())
    loss = ((curvature(t) + solution(t, *weights)) ** 2).mean()
    grads = sweep(loss, Tensor(1.0))
    return [loss, *(weight - 0.001 * grads[weight] for weight in weights)]


def run(rng: np.random.Generator) -> float:
    weights = [rng.normal(size=(1, NEURONS)) * 0.3, rng.normal(size=NEURONS) * 0.3, np.zeros((NEURONS, 1))]
    start = time.perf_counter()
    for _ in range(20):
        step(*(Tensor(array, requires_grad=True) for array in [TIMES, *weights]))
    python_seconds = (time.perf_counter() - start) / 20

    compiled_step = jit(step, [TIMES, *weights])
    start = time.perf_counter()
    for number in range(1, STEPS + 1):
        loss, *weights = compiled_step(TIMES, *weights)
        if number % 4000 == 0:
            print(f"step {number}: loss {float(loss):.6f}")
    compiled_seconds = (time.perf_counter() - start) / STEPS

    error = float(np.abs(solution(*map(Tensor, [TIMES, *weights])).data - np.sin(TIMES)).max())
    print(f"The net differs from sin(t) by at most {error:.4f}.")
    print(f"A step takes {python_seconds * 1e6:.0f} microseconds in Python, and {compiled_seconds * 1e6:.0f} in C.")
    return error


if __name__ == "__main__":
    run(np.random.default_rng(0))
