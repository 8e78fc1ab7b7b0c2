"""Every primitive's values, and its first and second derivatives, using its row in `tests/op_table.py`."""

from contextlib import nullcontext

import numpy as np
import pytest

import minigrad as mg
from minigrad.core.interpreters import Interpreter
from minigrad.core.primitive import PRIMITIVES
from tests.helpers import assert_close, leaf
from tests.op_table import ROWS

DIFFERENTIABLE = [row for row in ROWS if PRIMITIVES[row.primitive].vjp]


def name(row):
    return row.primitive


def test_every_primitive_has_a_row():
    assert {row.primitive for row in ROWS} == {name for name in PRIMITIVES if not name.endswith("_vjp")}


class Seen(Interpreter):
    """An interpreter that notes the name of each primitive that runs."""

    def __init__(self):
        self.ops = set()

    def apply(self, primitive, inputs, attrs):
        self.ops.add(primitive.name)
        return super().apply(primitive, inputs, attrs)


@pytest.mark.parametrize("definitions", [nullcontext, mg.definitions_only])
@pytest.mark.parametrize("row", ROWS, ids=name)
def test_a_row_runs_its_primitive_and_matches_its_reference(row, device, definitions):
    with definitions(), Seen() as seen:
        out = row.function(*(leaf(array, device=device) for array in row.inputs()))
    assert row.primitive in seen.ops
    assert out.requires_grad == (PRIMITIVES[row.primitive].vjp is not None)
    assert_close(out, row.reference(*row.inputs()))


def score(out):
    """Reduce `out` to a number that weighs each element differently. It is curved, to exercise second derivatives."""
    weights = np.cos(np.arange(out.size) + 1.0).reshape(out.shape)
    return (np.sin(out / 3) * weights).sum()


def slope(row, inputs):
    """Return the score's slope in a fixed direction, kept on the tape so that it can be differentiated again."""
    grads = score(row.function(*inputs)).backward(create_graph=True)
    return sum((grads[x] * np.sin(np.arange(x.size) + 2.0).reshape(x.shape)).sum() for x in inputs)


def finite_differences(function, arrays, step=1e-6):
    """Yield the gradient of `function(arrays)` for each of the arrays, by central differences."""
    for position, array in enumerate(arrays):
        grad = np.zeros(array.shape)
        for index in np.ndindex(array.shape):
            for sign in (1, -1):
                moved = [np.array(a) for a in arrays]
                moved[position][index] += sign * step
                grad[index] += sign * function(moved) / (2 * step)
        yield grad


@pytest.mark.parametrize("row", DIFFERENTIABLE, ids=name)
def test_first_derivative_matches_finite_differences(row, device):
    inputs = [leaf(array, device=device) for array in row.inputs()]
    grads = score(row.function(*inputs)).backward()
    for x, expected in zip(inputs, finite_differences(lambda xs: score(row.reference(*xs)), row.inputs())):
        assert_close(grads[x], expected, 1e-7)


@pytest.mark.parametrize("row", DIFFERENTIABLE, ids=name)
@pytest.mark.sampled(every=3)
def test_second_derivative_matches_finite_differences(row):
    inputs = [leaf(array) for array in row.inputs()]
    grads = slope(row, inputs).backward()
    differences = finite_differences(lambda xs: slope(row, [leaf(x) for x in xs]).item(), row.inputs())
    for x, expected in zip(inputs, differences):
        assert_close(grads.get(x, np.zeros(x.shape)), expected, 1e-6)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-11), ("float32", 1e-4)])
@pytest.mark.slow
def test_compiled_values_and_both_derivatives_equal_those_of_eager_mode(dtype, tolerance, device):
    def everything(all_inputs):
        results = []
        for row, inputs in zip(ROWS, all_inputs):
            out = row.function(*inputs)
            found = [out]
            if out.requires_grad:
                for grads in (score(out).backward(), slope(row, inputs).backward()):
                    found += [grads[x] for x in inputs if x in grads]
            results.append(found)
        return results

    all_inputs = [[leaf(array, dtype, device) for array in row.inputs()] for row in ROWS]
    for row, got, expected in zip(ROWS, mg.jit(everything)(all_inputs), everything(all_inputs), strict=True):
        for a, b in zip(got, expected, strict=True):
            assert (a.dtype, a.device) == (b.dtype, b.device), row.primitive
            np.testing.assert_allclose(a.numpy(), b.numpy(), tolerance, tolerance, err_msg=row.primitive)
