"""Lab 3: the ops that work element by element. A rule, or vjp, returns a tuple with a gradient for each input."""

import numpy as np

from engine.tensors import Primitive, Tensor


def add_vjp(g: Tensor, out: Tensor, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    return g, g


def subtract_vjp(g: Tensor, out: Tensor, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    # BEGIN TASK 3.1
    return g, -g
    # END TASK


def multiply_vjp(g: Tensor, out: Tensor, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    # BEGIN TASK 3.1
    return g * b, g * a
    # END TASK


def divide_vjp(g: Tensor, out: Tensor, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    # BEGIN TASK 3.1
    return g / b, -g * out / b
    # END TASK


def power_vjp(g: Tensor, out: Tensor, x: Tensor, exponent: float) -> tuple[Tensor]:
    # BEGIN TASK 3.2
    if exponent == 0:  # the general formula would give 0 * infinity at x = 0
        return (g * 0,)
    return (g * exponent * x ** (exponent - 1),)
    # END TASK


def exp_vjp(g: Tensor, out: Tensor, x: Tensor) -> tuple[Tensor]:
    return (g * out,)


def log_vjp(g: Tensor, out: Tensor, x: Tensor) -> tuple[Tensor]:
    # BEGIN TASK 3.2
    return (g / x,)
    # END TASK


def tanh_vjp(g: Tensor, out: Tensor, x: Tensor) -> tuple[Tensor]:
    # BEGIN TASK 3.2
    return (g * (1 - out * out),)
    # END TASK


def relu_vjp(g: Tensor, out: Tensor, x: Tensor) -> tuple[Tensor]:
    # BEGIN TASK 3.2
    return (g * (x > 0),)
    # END TASK


ADD = Primitive("add", np.add, add_vjp, "{0} + {1}")
SUBTRACT = Primitive("subtract", np.subtract, subtract_vjp, "{0} - {1}")
MULTIPLY = Primitive("multiply", np.multiply, multiply_vjp, "{0} * {1}")
DIVIDE = Primitive("divide", np.divide, divide_vjp, "{0} / {1}")
POWER = Primitive("power", lambda x, exponent: x**exponent, power_vjp, "pow({0}, {exponent})")
EXP = Primitive("exp", np.exp, exp_vjp, "exp({0})")
LOG = Primitive("log", np.log, log_vjp, "log({0})")
TANH = Primitive("tanh", np.tanh, tanh_vjp, "tanh({0})")
RELU = Primitive("relu", lambda x: np.maximum(x, 0), relu_vjp, "{0} < 0 ? 0 : {0}")
# A comparison gives 1 or 0. A tiny nudge does not change that, so its slopes are 0.
GREATER = Primitive("greater", np.greater, lambda g, out, a, b: (g * 0, g * 0), "{0} > {1}")
