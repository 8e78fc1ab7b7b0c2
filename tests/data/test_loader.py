"""`DataLoader` over arrays, tensors and pandas objects."""

import numpy as np
import pandas as pd
import pytest

import minigrad as mg
from minigrad.data import DataLoader


def test_batches_cover_the_rows_with_the_right_dtypes_and_devices():
    loader = DataLoader(np.ones((5, 2)), mg.arange(5, device="cpu:1"), [True] * 5, batch_size=2)
    assert [len(x) for x, _, _ in loader] == [2, 2, 1]
    assert [(t.dtype, t.device) for t in next(iter(loader))] == [
        ("float32", "cpu"),
        ("int64", "cpu:1"),
        ("bool", "cpu"),
    ]
    short = DataLoader([0.1] * 5, batch_size=2, drop_last=True, dtype="float64", device="cpu:1")
    assert [(x.tolist(), x.device) for (x,) in short] == [([0.1, 0.1], "cpu:1")] * 2
    assert (len(loader), len(short)) == (3, 2)


def test_shuffling_keeps_rows_together_changes_each_pass_and_follows_the_seed():
    loader = DataLoader(np.arange(50), -np.arange(50), batch_size=8, shuffle=True)

    def one_pass():
        batches = list(loader)
        assert all((a == -b).all() for a, b in batches)
        return [row for a, _ in batches for row in a.tolist()]

    first, second = one_pass(), one_pass()
    mg.seed(0)
    assert one_pass() == first != second
    assert sorted(first) == list(range(50))


def test_a_batch_is_a_copy():
    source = np.zeros(2, "float32")
    next(iter(DataLoader(source, batch_size=2)))[0].assign(1)
    assert not source.any()


def test_pandas_objects_are_read_by_position():
    table = pd.DataFrame({"a": [1.5, 2.5], "b": [True, False], "c": pd.array([3, 4], "Int64")}, index=[9, 3])
    table["d"] = pd.Series([5, 6], index=[9, 3], dtype=object)
    ((x, y),) = DataLoader(table, table["c"], batch_size=2)
    assert (x.tolist(), x.dtype, y.tolist(), y.dtype) == ([[1.5, 1, 3, 5], [2.5, 0, 4, 6]], "float32", [3, 4], "int64")


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ([pd.DataFrame({"age": [1], "town": ["Oslo"]})], "'town' is not numeric.*'Oslo'"),
        ([pd.DataFrame({"when": pd.to_datetime(["2020-01-01"])})], "'when' is not numeric"),
        ([pd.Series(["a"], dtype="category", name="kind")], "'kind' is not numeric"),
        ([pd.DataFrame({"age": [1, None]})], "'age' holds NaN.*row 1"),
        ([pd.DataFrame({"age": pd.array([1, None], "Int64")})], "'age' holds NaN"),
        ([np.ones(2), np.array([[1, 2], [3, np.nan]])], "array 1 holds NaN, first in row 1, column 1"),
        ([np.array([1e300])], "too large for float32"),
        ([["a"]], "not numeric"),
        ([[[1], [1, 2]]], "differ in length"),
        ([np.ones(2), np.ones(3)], r"\[2, 3\]"),
        ([3], "no rows"),
        ([], "at least one"),
    ],
)
def test_bad_data_is_named(arrays, message):
    with pytest.raises(ValueError, match=message):
        DataLoader(*arrays, batch_size=1)


@pytest.mark.parametrize("options", [{"batch_size": 0}, {"batch_size": 3, "drop_last": True}])
def test_a_loader_that_would_yield_nothing_is_refused(options):
    with pytest.raises(ValueError, match="batch_size"):
        DataLoader(np.ones(2), **options)
