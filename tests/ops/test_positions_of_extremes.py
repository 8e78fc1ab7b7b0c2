"""On long axes, argmax and argmin find the right index, and use no more memory than max does."""

import tracemalloc

import numpy as np
import pytest

import minigrad as mg
from tests.helpers import assert_same

# Each case is a way to view a long vector, and the axis to search.
VIEWS = [
    (lambda x: x, None),
    (lambda x: x[3:], None),
    (lambda x: x.reshape(2, -1), 1),
    (lambda x: x.reshape(-1, 2), 0),
    (lambda x: x.reshape(4, -1, 5), 1),
    (lambda x: x.reshape(4, -1, 5)[:, ::-1], None),
    (lambda x: x.reshape(1000, -1).T, None),
]


@pytest.mark.sampled(every=4)
def test_the_first_extreme_of_a_long_axis_is_found(run, device):
    def positions(x):
        return [view(x).argmax(axis) for view, axis in VIEWS] + [view(x).argmin(axis) for view, axis in VIEWS[1::2]]

    step, rng = run(positions), np.random.default_rng(0)
    for marks in ([], [9.0], [9.0, -9.0] * 4, [9.0, -9.0, np.nan, np.nan]):
        for places in (rng.integers(100_000, size=len(marks)), -1 - np.arange(len(marks))):
            x = np.zeros(100_000, "float32")
            x[places] = marks
            for got, expected in zip(step(mg.tensor(x, device=device)), positions(x)):
                assert_same(got, expected)


@pytest.mark.slow
def test_twenty_megabytes_take_no_more_memory_than_max_does(run):
    x = mg.zeros(20_000_000, "uint8")

    def peak(*names):
        step = run(lambda x: [getattr(view(x), name)(axis) for name in names for view, axis in VIEWS])
        tracemalloc.start()
        try:
            step(x)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak("max") + 2e6 > peak("argmax")  # the trace itself takes a little
