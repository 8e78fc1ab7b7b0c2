"""The checks of lab 8. The right answers come from plain loops and from minigrad."""

from functools import partial

import numpy as np
from numpy.random import Generator

from checks.comparing import expect, require, trying
from checks.derivatives import Reference, check_function, check_rule, in_minigrad
from engine import convolution
from milestones import lab08
from minigrad.nn import functional as F


def picking(indices: np.ndarray) -> Reference:
    return lambda x: x[indices]


def check_8_1(rng: Generator) -> None:
    # Some indices repeat, and the last row is never picked.
    cases = [((), np.array([2, 0, 2, 2])), ((3,), np.array([1, 1, 0])), ((2, 3), np.array([[0, 3, 3], [1, 0, 2]]))]
    hint = "the result has `length` rows, and one row's shape is what follows the shape of `indices` in `rows.shape`."
    for row_shape, indices in cases:
        rows = rng.normal(size=(*indices.shape, *row_shape))
        right = np.array([rows[indices == row].sum(0) for row in range(5)])
        overwritten = np.zeros(right.shape)
        overwritten[indices] = rows
        suspects = {"`total[indices] += rows` keeps only one use of a repeated index. Use `np.add.at`.": overwritten}
        what = f"scatter_add_forward with rows.shape={rows.shape}, indices.shape={indices.shape}"
        with trying(f"Calling {what}", hint):
            result = convolution.scatter_add_forward(rows, indices, 5)
        expect(f"The result of {what}", result, right, hint, suspects)

    hint = "each row of g is added back to the row of x that it came from. x has `x.shape[0]` rows."
    for row_shape, indices in cases:
        check_rule(rng, convolution.TAKE, picking(indices), [rng.normal(size=(5, *row_shape))], hint, indices=indices)


def their_windows(size: int, stride: int, shape: tuple[int, ...]) -> Reference:
    """Return a minigrad function in which element [n, c, i, j, u, v] is x[n, c, i * stride + u, j * stride + v]."""
    rows = np.arange(0, shape[2] - size + 1, stride)[:, None, None, None] + np.arange(size)[:, None]
    columns = np.arange(0, shape[3] - size + 1, stride)[:, None, None] + np.arange(size)
    return lambda x: x[:, :, rows, columns]


def check_8_2(rng: Generator) -> None:
    hint = "`take` needs the flattened x, and result[n, c, i, j, u, v] is x[n, c, i * stride + u, j * stride + v]."
    advice = "the windows are cut from `x.data`. Cut them from an array of positions, and then call `take`."
    for shape, size, stride in [((2, 3, 4, 5), 2, 1), ((2, 1, 7, 6), 3, 2), ((1, 2, 5, 9), 2, 3)]:
        x = rng.normal(size=shape)
        reference = their_windows(size, stride, shape)
        suspects = {
            "the stride is ignored.": in_minigrad(their_windows(size, 1, shape), x),
            "the last window in each direction is missing.": in_minigrad(reference, x)[:, :, :-1, :-1],
        }
        yours = partial(convolution.windows, size=size, stride=stride)
        what = f"windows(size={size}, stride={stride})"
        check_function(rng, what, yours, reference, {"x": x}, hint, suspects, gradient_hint=advice)


def check_8_3(rng: Generator) -> None:
    hint = "a patch and a filter must both be flat in the order (channels, size, size). Transpose before you reshape."
    for shape, filters, size, stride in [((2, 1, 4, 5), 3, 2, 1), ((2, 3, 5, 4), 4, 2, 1), ((3, 2, 7, 5), 2, 3, 2)]:
        x, bias = rng.normal(size=shape), rng.normal(size=filters)
        weight = rng.normal(size=(filters, shape[1], size, size))
        reference = partial(F.conv2d, stride=stride)
        right = in_minigrad(reference, x, weight, bias)
        filters_last = right.transpose(0, 2, 3, 1)
        suspects = {
            "the bias is not added.": right - bias[:, None, None],
            "the filters are on the last axis. Transpose them to axis 1.": filters_last,
            "a reshape does not move the filters to axis 1. That takes a transpose.": filters_last.reshape(right.shape),
            "the filters are flipped. In a neural net they are not.": (
                in_minigrad(reference, x, weight[..., ::-1, ::-1].copy(), bias)
            ),
            "the stride is ignored.": in_minigrad(F.conv2d, x, weight, bias),
        }
        yours, arrays = partial(convolution.conv2d, stride=stride), {"x": x, "weight": weight, "bias": bias}
        check_function(rng, f"conv2d(stride={stride})", yours, reference, arrays, hint, suspects)


def check_8_4(rng: Generator) -> None:
    hint = "each result is the largest of the size * size values in one window, and the stride is `size`."
    for shape, size in [((2, 3, 4, 6), 2), ((1, 2, 7, 10), 3)]:
        x = rng.normal(size=shape) - 2  # mostly negative, so that a maximum which starts from 0 is noticed
        suspects = {
            "the windows overlap. Their stride should be `size`.": in_minigrad(lambda x: F.max_pool2d(x, 2, 1), x),
            "that is the mean of each window.": in_minigrad(partial(F.avg_pool2d, kernel_size=size), x),
            "it picks the smallest value in each window, or the largest magnitude.": -in_minigrad(
                partial(F.max_pool2d, kernel_size=size), -x
            ),
        }
        yours, reference = partial(convolution.max_pool2d, size=size), partial(F.max_pool2d, kernel_size=size)
        check_function(rng, f"max_pool2d(size={size})", yours, reference, {"x": x}, hint, suspects)

    advice = "`window == maximum` marks every element of a tie. `argmax` picks only the first."
    yours, reference = partial(convolution.max_pool2d, size=2), partial(F.max_pool2d, kernel_size=2)
    flat = {"x": np.full((1, 1, 4, 4), rng.uniform(1, 2))}
    check_function(rng, "max_pool2d of equal values", yours, reference, flat, advice, gradient_hint=advice)


def check_8_5(rng: Generator) -> None:
    accuracy = lab08.run(rng)
    require(accuracy >= 0.9, f"The accuracy is {accuracy:.1%}, and not 90%.", "a layer is wrong somewhere.")
