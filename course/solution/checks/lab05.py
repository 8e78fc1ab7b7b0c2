"""The checks of lab 5. The right answers come from statistics and from minigrad."""

from functools import partial

import numpy as np
from numpy.random import Generator

from checks.comparing import expect, is_close, require, trying
from checks.derivatives import check_function, data_of, in_minigrad, tensor
from engine import nn
from engine.tensors import Tensor
from milestones import lab05
from minigrad.nn import functional as F


def module_with(**attributes: object) -> nn.Module:
    module = nn.Module()
    vars(module).update(attributes)
    return module


def check_5_1(rng: Generator) -> None:
    a, b, c = (nn.Parameter(rng.normal(size=2)) for _ in range(3))
    cases: list[tuple[str, object, list[nn.Parameter], str]] = [
        ("a parameter", a, [a], "a parameter by itself gives a list that holds just it."),
        ("a number", 3, [], "anything that is not a parameter, a module, a list or a tuple gives an empty list."),
        ("a plain tensor", tensor(1.0), [], "only a `Parameter` is trained, so test for that class."),
        (
            "a module",
            module_with(w=a, name="net", b=b),
            [a, b],
            "loop over `vars(value).values()`, and join the results.",
        ),
        ("a list", [b, 2, a], [b, a], "look at each item of a list."),
        ("a tuple", (c, a), [c, a], "look inside a tuple just as inside a list."),
        (
            "a module that holds a list of modules",
            module_with(layers=[module_with(w=c), [module_with(inner=module_with(w=a))]], last=b),
            [c, a, b],
            "call `parameters_in` on each thing inside, and join the lists that it returns.",
        ),
    ]
    flattening = "always return a list, and join the lists from inside with `+=` or `extend`, and not with `append`."
    for what, value, right, hint in cases:
        with trying(f"Calling parameters_in on {what}", hint):
            found = nn.parameters_in(value)
        is_flat = isinstance(found, list) and all(isinstance(x, Tensor) for x in found)
        require(is_flat, f"For {what}, parameters_in does not return a flat list of parameters.", flattening)
        ids, right_ids = [x.id for x in found], [x.id for x in right]
        require(sorted(ids) == sorted(right_ids), f"For {what}, it finds the ids {ids}, and not {right_ids}.", hint)


def check_5_2(rng: Generator) -> None:
    for shape in [(2000, 50), (1200, 3, 5, 5)]:
        weights = nn.kaiming_normal(shape, rng)
        is_array = isinstance(weights, np.ndarray) and weights.shape == shape
        require(is_array, f"kaiming_normal does not return an array of the shape {shape}.", "draw with `size=shape`.")
        fan_in = np.prod(shape[1:])
        right = np.sqrt(2 / fan_in)
        suspects = {
            "2 / fan_in is the variance. The standard deviation is its square root.": 2 / fan_in,
            "the 2 is missing, which makes up for the half that ReLU sets to zero.": np.sqrt(1 / fan_in),
            "it counts the outputs. The fan-in counts the inputs, which are on the later axes.": np.sqrt(2 / shape[0]),
            "the fan-in is the product of all the axes after the first.": np.sqrt(2 / shape[1]),
        }
        hint = "the weights are normal, with a mean of 0 and a standard deviation of sqrt(2 / fan_in)."
        # The statistics of 90,000 draws or more are within these tolerances by over six standard errors.
        what = f"For the shape {shape}, the standard deviation"
        expect(what, weights.std(), right, hint, suspects, tolerance=0.02)
        require(abs(weights.mean()) < 0.025 * right, f"The mean of the weights is {weights.mean():.3g}.", hint)
        require(np.abs(weights).max() > 3 * right, "The weights do not have a normal distribution's tails.", hint)

    first, second = (nn.kaiming_normal((3, 4), np.random.default_rng(1)) for _ in range(2))
    problem = "Two generators with the same seed give different weights."
    require(is_close(first, second), problem, "draw from the argument `rng`, and not from `np.random`.")
    problem = "Two layers get the same weights."
    require(not is_close(nn.kaiming_normal((3, 4), rng), nn.kaiming_normal((3, 4), rng)), problem, "draw from `rng`.")


def check_5_3(rng: Generator) -> None:
    def linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        layer = nn.Linear(weight.shape[1], weight.shape[0], rng)
        vars(layer).update(weight=weight, bias=bias)
        return layer(x)

    hint = "the weight has the shape (out_features, in_features), and the result is x @ weight.mT + bias."
    x, weight, bias = rng.normal(size=(5, 3)), rng.normal(size=(3, 3)), rng.normal(size=3)
    suspects = {"the weight is not transposed.": x @ weight + bias, "the bias is not added.": x @ weight.T}
    check_function(rng, "Linear", linear, F.linear, {"x": x, "weight": weight, "bias": bias}, hint, suspects)
    arrays = {"x": rng.normal(size=(2, 5, 3)), "weight": rng.normal(size=(4, 3)), "bias": rng.normal(size=4)}
    check_function(rng, "Linear", linear, F.linear, arrays, hint)


def check_5_4(rng: Generator) -> None:
    reference = partial(F.log_softmax, axis=-1)
    hint = "log_softmax is x - log(sum(exp(x))), where the sum is over the last axis and has keepdims=True."
    x = rng.normal(size=(4, 4))
    shifted = x - x.max(-1, keepdims=True)
    suspects = {
        "that is the softmax. Return its logarithm.": np.exp(in_minigrad(reference, x)),
        "the sum is over the examples. It should be over the last axis.": (
            shifted - np.log(np.exp(shifted).sum(0, keepdims=True))
        ),
        "the sum lacks keepdims=True, so it is subtracted along the wrong axis.": (
            shifted - np.log(np.exp(shifted).sum(-1))
        ),
        "the maximum is subtracted in only one of the two terms.": x - np.log(np.exp(shifted).sum(-1, keepdims=True)),
    }
    check_function(rng, "log_softmax", nn.log_softmax, reference, {"logits": x}, hint, suspects)
    check_function(rng, "log_softmax", nn.log_softmax, reference, {"logits": rng.normal(size=(2, 3, 5))}, hint)

    extremes = [
        (x + 1000, "exp overflows. Subtract the largest logit first."),
        (x + np.array([[0], [-1000], [0], [1000]]), "one maximum is used for all. Each row needs its own."),
        (x + np.array([0, -1000, 0, 1000]), "a probability has rounded to 0 before the log. Subtract logs instead."),
    ]
    for logits, advice in extremes:
        result = data_of("log_softmax", nn.log_softmax(tensor(logits)))
        expect("For logits as large as 1,000, log_softmax", result, in_minigrad(reference, logits), advice)


def check_5_5(rng: Generator) -> None:
    hint = "the loss is the mean of -log_softmax(logits)[example, label]. There are `logits.shape[-1]` classes."
    for examples, classes in [(6, 4), (1, 3)]:
        # The last class is never a label, as can happen in any batch.
        logits, labels = rng.normal(size=(examples, classes)), rng.integers(0, classes - 1, examples)
        yours, reference = partial(nn.cross_entropy, labels=labels), partial(F.cross_entropy, target=labels)
        right = in_minigrad(reference, logits)
        suspects = {
            "the examples' losses are summed. Take their mean.": right * examples,
            "the mean is over the classes too. Sum over the classes, and average over the examples.": right / classes,
            "the logits are used as they are. Apply log_softmax first.": -logits[np.arange(examples), labels].mean(),
        }
        check_function(rng, "cross_entropy", yours, reference, {"logits": logits}, hint, suspects)
    logits = np.array([[1000.0, 0.0]])
    result = data_of("cross_entropy", nn.cross_entropy(tensor(logits), np.array([1])))
    expect("For logits of 1,000 and 0, the loss", result, 1000, "use log_softmax, and never the log of a probability.")


def check_5_6(rng: Generator) -> None:
    accuracy = lab05.run(rng)
    require(
        accuracy >= 0.95, f"The accuracy is {accuracy:.1%}, and not 95%.", "a layer or the loss is wrong somewhere."
    )
