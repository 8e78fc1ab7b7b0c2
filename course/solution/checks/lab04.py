"""The checks of lab 4. The right answers come from minigrad."""

from functools import partial

import numpy as np
from numpy.random import Generator

import minigrad as mg
from checks.comparing import Suspects, expect, is_close, require, trying
from checks.derivatives import OFF_THE_TAPE, check_function, check_rule, data_of, replay, tensor, true_gradients
from engine import array_ops
from milestones import lab04


def transpose_suspects(axes: tuple[int, ...], g: np.ndarray, x: np.ndarray) -> Suspects:
    return {
        "g is permuted by `axes` again. It needs the inverse permutation.": g.transpose(axes),
        "a reshape does not move any elements. g must be transposed back.": g.reshape(x.shape),
    }


def check_4_1(rng: Generator) -> None:
    hint = "g goes back to the shape of x."
    for shape in [(4, 6), (2, -1, 2)]:
        reference = partial(mg.reshape, shape=shape)
        check_rule(rng, array_ops.RESHAPE, reference, [rng.normal(size=(2, 3, 4))], hint, shape=shape)
    hint = "axis i of the result is axis `axes[i]` of x, and the rule must move each axis back."
    for size, axes in [((2, 3), (1, 0)), ((2, 3, 4), (1, 2, 0)), ((2, 2, 2, 2), (0, 3, 1, 2))]:
        reference, suspects = partial(mg.transpose, axes=axes), partial(transpose_suspects, axes)
        check_rule(rng, array_ops.TRANSPOSE, reference, [rng.normal(size=size)], hint, suspects, axes=axes)


def check_4_2(rng: Generator) -> None:
    cases = [((3, 4), (0,)), ((3, 3), (1,)), ((2, 3, 4), (0, 2)), ((2, 3, 4), (1,)), ((2, 3), (0, 1)), ((2, 3), ())]
    for keepdims in (True, False):
        hint = "g must be repeated along the summed axes, up to the shape of x."
        if not keepdims:
            hint = "the summed axes are missing from g. Put them back with a length of 1, and then broadcast."
        for shape, axis in cases:
            reference = partial(mg.sum, axis=axis, keepdims=keepdims)
            check_rule(rng, array_ops.SUM, reference, [rng.normal(size=shape)], hint, axis=axis, keepdims=keepdims)

    hint = "a mean is the sum, with the same `axis` and `keepdims`, divided by the number of terms in that sum."
    for keepdims in (True, False):
        for shape, axis in cases:
            x = rng.normal(size=shape)
            total = x.sum(axis, keepdims=keepdims)
            suspects = {"it divides by the size of all of x. Count only along the summed axes.": total / x.size}
            yours = partial(array_ops.mean, axis=axis, keepdims=keepdims)
            reference = partial(mg.mean, axis=axis, keepdims=keepdims)
            check_function(rng, f"mean(axis={axis}, keepdims={keepdims})", yours, reference, {"x": x}, hint, suspects)


def check_4_3(rng: Generator) -> None:
    added = "broadcasting adds axes in front. Sum over those, so that they go away."
    stretched = "broadcasting stretches axes of length 1. Sum over those with keepdims=True, so that they stay."
    both = "shapes line up at their last axes. Remove the added axes first, and then look for the stretched ones."
    cases = [
        ((4, 3), (3,), added),
        ((3, 3), (3,), added),
        ((2, 4, 3), (3,), "broadcasting may add several axes in front. Sum over all of them."),
        ((2, 3), (), added),
        ((4, 3), (4, 1), stretched),
        ((3, 3), (1, 3), stretched),
        ((2, 4, 3), (1, 4, 1), "broadcasting may stretch several axes of length 1. Sum over all of them."),
        ((2, 4, 3), (4, 1), both),
        ((1, 3, 2, 3), (1, 2, 1), both),
        ((2, 3), (2, 3), "if nothing was broadcast, the gradient stays as it is."),
    ]
    for large, small, hint in cases:
        values = rng.normal(size=large)
        grad = tensor(values)
        (right,) = true_gradients(partial(mg.broadcast_to, shape=large), [np.zeros(small)], values)
        what = f"sum_to from {large} to {small}"
        with trying(f"Calling {what}", hint):
            total = array_ops.sum_to(grad, small)
        suspects = {
            "the gradients of the copies are averaged. They must be added up.": right * right.size / values.size
        }
        expect(f"The result of {what}", data_of(what, total), right, hint, suspects)
        problem = "The result of sum_to is right, but lab 10 could not differentiate it."
        require(is_close(replay(total, {grad.id: 2 * values}), 2 * right), problem, OFF_THE_TAPE)


def matmul_suspects(g: np.ndarray, a: np.ndarray, b: np.ndarray) -> Suspects:
    return {
        "the gradient of a lacks a transpose of b.": g @ b,
        "the gradient of b lacks a transpose of a.": a @ g,
        "in the gradient of a, the two factors are in the wrong order.": b.T @ g,
        "in the gradient of b, the two factors are in the wrong order.": g @ a.T,
        "the gradient of b is transposed.": g.T @ a,
        "`*` multiplies element by element. The rule needs matrix products.": g * b.T,
    }


def check_4_4(rng: Generator) -> None:
    hint = "each gradient is a product of g with the transpose of the other input, in the order that fits the shapes."
    check_rule(rng, array_ops.MATMUL, mg.matmul, list(rng.normal(size=(2, 3, 3))), hint, matmul_suspects)
    check_rule(rng, array_ops.MATMUL, mg.matmul, [rng.normal(size=(2, 3)), rng.normal(size=(3, 4))], hint)
    hint = "for a stack of matrices, only the last two axes are transposed. `.mT` does that."
    check_rule(rng, array_ops.MATMUL, mg.matmul, [rng.normal(size=(5, 2, 3)), rng.normal(size=(5, 3, 4))], hint)
    arrays = {"a": rng.normal(size=(5, 2, 3)), "b": rng.normal(size=(3, 4))}
    check_function(rng, "a @ b", lambda a, b: a @ b, mg.matmul, arrays, hint, gradient_hint=hint)


def check_4_5(rng: Generator) -> None:
    accuracy = lab04.run(rng)
    require(accuracy >= 0.9, f"The accuracy is {accuracy:.1%}, and not 90%.", "a gradient is wrong somewhere.")
