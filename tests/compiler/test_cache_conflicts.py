"""A transposed read with a stride that is bad for the cache goes through a copy, and still gives NumPy's numbers."""

import itertools

import numpy as np
import pytest

import minigrad as mg
from minigrad.compiler.cpu.cache_conflicts import avoid_cache_conflicts
from tests.helpers import assert_same, ops_of


def views(x):
    """Return every transpose of a part of `x`, and one more that has a reversed axis and an axis of size 1."""
    awkward = x[::-1, None, 3:, :20].transpose(2, 1, 3, 0)
    return [awkward, *(x[1:].transpose(order) for order in itertools.permutations(range(3)))]


@pytest.mark.parametrize("dtype", ["float32", "float64", "int32"])
def test_every_transpose_gives_the_same_numbers(dtype):
    x = np.random.default_rng(0).integers(-99, 99, (15, 32, 32)).astype(dtype)
    tripled = mg.jit(lambda x: [view + view * 2 for view in views(x)])(mg.tensor(x))
    for got, view in zip(tripled, views(x), strict=True):
        assert_same(got, view * 3)


def test_a_tensor_can_be_assigned_its_own_transpose():
    before = np.random.default_rng(0).normal(size=(32, 32, 32))
    x = mg.tensor(before)
    mg.jit(lambda: x.assign(x.transpose(1, 2, 0) + x))()
    assert_same(x, before.transpose(1, 2, 0) + before)


@pytest.mark.parametrize(("shape", "copies"), [((24, 32, 32), 1), ((24, 32, 33), 0), ((8, 32, 32), 0)])
def test_only_a_crowded_set_costs_a_copy(shape, copies):
    x = mg.ones(shape)
    ops = ops_of(lambda: [x.transpose(1, 2, 0).exp()])
    assert len(avoid_cache_conflicts(ops)) == len(ops) + copies
