"""A new op is one entry. Nothing else in the package hears of these, and they work in every mode."""

import math

import numpy as np
import pytest

import minigrad as mg
from minigrad.core.dispatch import apply
from minigrad.core.primitive import PRIMITIVES, define, per_input
from minigrad.ops import families
from minigrad.ops.elementwise import elementwise
from minigrad.ops.reductions import reduction
from minigrad.ops.views import with_axes_kept
from tests.helpers import assert_close, leaf, names, ops_of

LOG_ADD_EXP = reduction(
    "log_add_exp",
    lambda xp, x, axis, keepdims: xp.log(xp.exp(x).sum(axis=axis, keepdims=keepdims)),
    lambda g, out, x, axis, keepdims: with_axes_kept(g, x, axis) * (x - with_axes_kept(out, x, axis)).exp(),
    "log(exp({0}) + exp({1}))",
    identity=-math.inf,
)
SHRINK = elementwise(
    "shrink",
    "{0} > {by} ? {0} - {by} : {0} < -({by}) ? {0} + {by} : 0",
    lambda g, out, x, by: mg.where(abs(x) > by, g, 0),
    forward=lambda xp, x, by: x - xp.minimum(xp.maximum(x, -by), by),
)
RUNNING_TOTAL = define(
    "running_total",
    families.CUMULATIVE,
    lambda xp, x, along: x.cumsum(along),
    vjp=per_input(lambda g, out, x, along: mg.flip(apply(RUNNING_TOTAL, mg.flip(g, along), along=along), along)),
    axes=("along",),
    kernel="{0} + {1}",
)
for entry in (LOG_ADD_EXP, SHRINK, RUNNING_TOTAL):
    del PRIMITIVES[entry.name]  # other tests go through the whole table

# Each with its attributes, and the same in NumPy
CASES = [
    (LOG_ADD_EXP, {"axis": (0,), "keepdims": False}, lambda x: np.logaddexp.reduce(x, 0)),
    (LOG_ADD_EXP, {"axis": (1,), "keepdims": True}, lambda x: np.logaddexp.reduce(x, 1, keepdims=True)),
    (SHRINK, {"by": 0.5}, lambda x: np.sign(x) * np.maximum(abs(x) - 0.5, 0)),
    (RUNNING_TOTAL, {"along": 0}, lambda x: np.add.accumulate(x, 0)),
    (RUNNING_TOTAL, {"along": 1}, lambda x: np.add.accumulate(x, 1)),
]
pytestmark = pytest.mark.parametrize(("op", "attrs", "reference"), CASES, ids=[case[0].name for case in CASES])
STACK = np.random.default_rng(0).normal(size=(2, 3, 37))


def test_alone_and_under_vmap(op, attrs, reference, run, device):
    def both(x):
        return apply(op, x[0], **attrs), mg.vmap(lambda example: apply(op, example, **attrs))(x)

    first, mapped = run(both)(mg.tensor(STACK, device=device))
    assert_close(first, reference(STACK[0]))
    assert_close(mapped, [reference(example) for example in STACK])


def test_its_derivative(op, attrs, reference, run):
    step = np.random.default_rng(1).normal(size=STACK.shape) * 1e-6
    expected = [(reference(x + h) ** 2 - reference(x - h) ** 2).sum() / 2 for x, h in zip(STACK, step)]
    grads = run(mg.vmap(mg.grad(lambda x: apply(op, x, **attrs).square().sum())))(leaf(STACK))
    np.testing.assert_allclose((grads.numpy() * step).sum((1, 2)), expected, 1e-6)


def test_it_becomes_generated_code(op, attrs, reference):
    ops = ops_of(lambda: [apply(op, mg.tensor(STACK[0]), **attrs)])
    assert ops[names(ops).index(op.name)].family is op.family  # and not OPAQUE, which runs through NumPy
