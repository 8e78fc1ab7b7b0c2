"""The checks of lab 3. The right answers come from minigrad."""

from functools import partial
from typing import TypeVar

import numpy as np
from numpy.random import Generator

import minigrad as mg
from checks.comparing import Suspects, expect, is_close, require, trying
from checks.derivatives import OFF_THE_TAPE, check_rule, constant, data_of, replay, tensor, true_gradients
from engine import elementwise
from engine.backward import Gradients, sweep
from engine.tensors import Primitive, Tensor, apply
from milestones import lab03

EitherTensor = TypeVar("EitherTensor", Tensor, mg.Tensor)


def away_from_zero(rng: Generator) -> np.ndarray:
    return rng.uniform(0.3, 2, 12) * np.resize([1, -1], 12)


def check_3_1(rng: Generator) -> None:
    arrays = [away_from_zero(rng), rng.permuted(away_from_zero(rng))]
    check_rule(rng, elementwise.SUBTRACT, mg.subtract, arrays, "a - b has the slope 1 in a, and the slope -1 in b.")
    check_rule(rng, elementwise.MULTIPLY, mg.multiply, arrays, "a * b has the slope b in a, and the slope a in b.")
    hint = "a / b has the slope 1 / b in a, and the slope -a / b**2 in b."
    check_rule(rng, elementwise.DIVIDE, mg.divide, arrays, hint, divide_suspects)


def divide_suspects(g: np.ndarray, a: np.ndarray, b: np.ndarray) -> Suspects:
    return {
        "the slope in b needs b squared in its divisor.": -g * a / b,
        "`out` is already a / b, so divide it by b only once more.": -g * a / b**3,
    }


def power_suspects(g: np.ndarray, x: np.ndarray) -> Suspects:
    return {"the exponent must go down by one.": g * 3 * x**3, "the factor `exponent` is missing.": g * x**2}


def tanh_suspects(g: np.ndarray, x: np.ndarray) -> Suspects:
    return {
        "the slope is 1 - out**2, with the result `out` and not the input x.": g * (1 - x * x),
        "`out` is already tanh(x), so do not apply tanh to it again.": g * (1 - np.tanh(np.tanh(x)) ** 2),
        "g multiplies only one term. Check the brackets.": g - np.tanh(x) ** 2,
    }


def relu_suspects(g: np.ndarray, x: np.ndarray) -> Suspects:
    return {
        "the gradient passes everywhere, but it must not pass where x is negative.": g,
        "the test is on g, but it should be on x.": g * (g > 0),
        "the slope is 1 where x is positive, and not x.": g * np.maximum(x, 0),
    }


def check_3_2(rng: Generator) -> None:
    x = away_from_zero(rng)
    hint = "x**p has the slope p * x**(p - 1)."
    check_rule(rng, elementwise.POWER, lambda x: x**3, [x], hint, power_suspects, exponent=3.0)
    check_rule(rng, elementwise.POWER, lambda x: x**-0.5, [abs(x)], hint, exponent=-0.5)
    check_rule(rng, elementwise.POWER, lambda x: x, [x], hint, exponent=1.0)
    hint = "x**2 has the slope 0 at x = 0. A formula that divides by x gives 0 / 0 there."
    check_rule(rng, elementwise.POWER, lambda x: x**2, [np.zeros(2)], hint, exponent=2.0)
    hint = "x**0 is a constant. At x = 0 the general formula gives 0 * infinity, so this exponent needs its own case."
    check_rule(rng, elementwise.POWER, lambda x: x * 0 + 1, [np.append(x, 0)], hint, exponent=0.0)

    check_rule(rng, elementwise.LOG, mg.log, [abs(x)], "log(x) has the slope 1 / x, with the input x and not `out`.")
    check_rule(rng, elementwise.TANH, mg.tanh, [x], "tanh(x) has the slope 1 - out**2.", tanh_suspects)
    hint = "relu(x) has the slope 1 where x > 0, and the slope 0 elsewhere."
    check_rule(rng, elementwise.RELU, mg.relu, [x], hint, relu_suspects)
    check_rule(rng, elementwise.RELU, mg.relu, [np.zeros(2)], "the slope at exactly 0 is taken to be 0.")


def check_3_3(rng: Generator) -> None:
    values = rng.normal(size=(3, 2))
    parts = [tensor(row) for row in values]
    x, twin = tensor([1.0, 2.0]), tensor([1.0, 2.0])
    grads = Gradients()
    with trying("Accumulating a tensor's first gradient", "the first time, the map has no entry to add to."):
        grads.accumulate(x, parts[0])
    problem = "After `accumulate(x, part)`, `by_id` has no entry under `x.id`."
    require(list(grads.by_id) == [x.id], problem, "the key is the id of the tensor whose gradient this is.")
    expect("After one part, the gradient", data_of("The entry", grads[x]), values[0], "store the first part as it is.")

    grads.accumulate(twin, parts[0])
    grads.accumulate(x, parts[1])
    grads.accumulate(x, parts[2])
    suspects = {"each part overwrites the last. The parts must be added up.": values[2]}
    total = data_of("The entry", grads[x])
    expect("After three parts, the gradient", total, values.sum(0), "the parts add up.", suspects)
    hint = "it adds in place, in `.data`. The rule of `add` gives one tensor to both inputs, so make a new tensor."
    require(is_close(grads[twin].data, values[0]), "Adding to one tensor's gradient has changed another's.", hint)
    replayed = replay(grads[x], {part.id: 2 * part.data for part in parts})
    require(is_close(replayed, 2 * total), "The sum is right, but lab 10 could not differentiate it.", OFF_THE_TAPE)


def tangled(a: EitherTensor, b: EitherTensor, choices: np.ndarray) -> EitherTensor:
    """Compute a random formula in either engine. Most of its values are used several times, at different depths."""
    values = [a, b, a - b]
    for first, second in choices:
        values.append((values[first % len(values)] * values[-1]).tanh() + values[second % len(values)] / 2)
    return values[-1]


def check_3_4(rng: Generator) -> None:
    start, seed = rng.uniform(0.5, 2, (2, 3))
    x, k = tensor(start), constant(start)
    hint = "visit the tape from the newest tensor to the oldest. Skip a leaf, and pull back each other's own gradient."
    with trying("Sweeping back from (x * k).exp()", hint):
        grads = sweep((x * k).exp(), constant(seed))
    require(isinstance(grads, Gradients), f"sweep returns {type(grads).__name__}.", "return a `Gradients`.")
    require(x.id in grads.by_id, "In (x * k).exp(), x gets no gradient.", hint)
    slope = start * np.exp(start**2)
    suspects = {
        "the sweep starts from ones. Start it from `seed`.": slope,
        "every tensor pulls back `seed`. Each needs its own gradient, from the map.": seed * start,
    }
    expect("In (x * k).exp(), the gradient of x", grads[x].data, seed * slope, hint, suspects)

    hint = "a tensor's gradient is the sum over all its uses. Add each part with `grads.accumulate`."
    expect("In x * x, the gradient of x", sweep(x * x, constant(seed))[x].data, 2 * start * seed, hint)
    with trying("Sweeping back from a leaf", "the map starts with `seed` as the gradient of `result`."):
        expect("For a result that is a leaf, its own gradient", sweep(x, constant(seed))[x].data, seed, hint)

    hint = "visit *all* the tensors of `tape` in reverse order, so that each gradient is complete when it is passed on."
    for _ in range(3):
        arrays, choices = list(rng.normal(size=(2, 3))), rng.integers(0, 100, (8, 2))
        a, b = map(tensor, arrays)
        right = true_gradients(partial(tangled, choices=choices), arrays, seed)[1]
        with trying("Sweeping back from a formula that reuses its values", hint):
            found = sweep(tangled(a, b, choices), constant(seed))[b]
        expect("In a formula that reuses its values, a gradient", found.data, right, hint)

    _check_the_work_of_the_sweep(x, seed)
    hidden = x * 3
    grads = sweep(hidden * hidden, constant(seed))
    problem = "The map has no gradient for an intermediate result."
    require(hidden.id in grads.by_id, problem, "leave every entry in the map, since lab 10 reads such gradients.")
    problem = "The sweep's own ops are not recorded, so lab 10 could not differentiate them."
    require(grads[x].node is not None, problem, "do not use no_grad() in `sweep`. `backward` does that.")


def _check_the_work_of_the_sweep(x: Tensor, seed: np.ndarray) -> None:
    calls = []

    def counting_vjp(g: Tensor, out: Tensor, x: Tensor) -> tuple[Tensor]:
        calls.append(g)
        return (g,)

    shared = apply(Primitive("copy", np.copy, counting_vjp), x)
    sweep(shared + shared * shared, constant(seed))
    hint = "the sweep follows each path separately, which can take exponential time. Visit each tensor of `tape` once."
    require(len(calls) == 1, f"The rule of one op has run {len(calls)} times in one sweep.", hint)

    chain = x
    for _ in range(1500):
        chain = chain + 1
    with trying("Sweeping back through 1,500 ops", "recursion stops at a depth of about 1,000. Loop over `tape`."):
        expect("After 1,500 additions, the gradient", sweep(chain, constant(seed))[x].data, seed, hint)


def check_3_5(rng: Generator) -> None:
    error = lab03.run(rng)
    require(error < 0.1, f"The net's worst answer is off by {error:.3g}.", "a rule or the sweep is wrong somewhere.")
