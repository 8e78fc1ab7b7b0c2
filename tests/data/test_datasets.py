"""The ready-made data sets, and the reader of their IDX files."""

import gzip
import lzma
import os
import struct
import tracemalloc

import numpy as np
import pytest

from minigrad import data
from minigrad.data import datasets
from tests.helpers import assert_same

CODES = {"uint8": 8, "int8": 9, "int16": 11, "int32": 12, "float32": 13, "float64": 14}


def idx(array, shape=None):
    shape = array.shape if shape is None else shape
    header = bytes([0, 0, CODES[array.dtype.name], len(shape)]) + struct.pack(f">{len(shape)}I", *shape)
    return header + array.astype(array.dtype.newbyteorder(">")).tobytes()


def gzipped(content):
    return gzip.compress(content, compresslevel=1, mtime=0)


def test_the_digits_are_the_uci_ones_in_the_stated_split():
    (x_train, y_train), (x_test, y_test) = data.digits()
    assert (x_train.shape, x_test.shape, x_train.dtype, y_train.dtype) == ((1437, 64), (360, 64), "float32", "int64")
    undo = np.argsort(np.random.default_rng(0).permutation(1797))
    x, y = np.concatenate([x_train, x_test])[undo], np.concatenate([y_train, y_test])[undo]
    # Facts of scikit-learn's copy.
    assert np.bincount(y).tolist() == [178, 182, 177, 183, 181, 182, 181, 179, 174, 180]
    assert (y[:10].tolist(), (16 * x[0, :8]).tolist()) == (list(range(10)), [0, 0, 5, 13, 9, 1, 0, 0])
    assert (x.min(), x.max(), 16 * x.sum(dtype=float)) == (0, 1, 561718)


@pytest.mark.parametrize("dtype", CODES)
@pytest.mark.parametrize("pack", [bytes, gzipped])
@pytest.mark.parametrize("shape", [(2, 3, 4), (0, 2), (), (140_000,)])
def test_read_idx(tmp_path, dtype, pack, shape):
    array = np.arange(np.prod(shape)).astype(dtype).reshape(shape)
    (tmp_path / "any name").write_bytes(pack(idx(array)))
    assert_same(data.read_idx(tmp_path / "any name"), array)


NOISE = np.random.default_rng(0).integers(256, size=200_000).astype("uint8")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "empty"),
        (idx(NOISE)[:6], "inside its header"),
        (idx(NOISE)[:-1], "truncated"),
        (idx(NOISE) + b"\0", "holds more"),
        (idx(NOISE, (2**32 - 1,) * 3), "claims"),
        (gzipped(idx(NOISE, (2**31, 2))), "claims"),
        (gzipped(idx(NOISE, (150_000_000,))), "holds only 200,000"),
        (gzipped(idx(np.zeros(30_000_000, "uint8"), (30_000_001,))), "truncated"),
        (gzipped(idx(NOISE))[:-100], "truncated or damaged"),
        (gzipped(idx(NOISE))[:-8] + bytes(8), "truncated or damaged"),
        (b"<html>404</html>", "not an IDX header"),
        (b"PK\3\4", "zip"),
        (lzma.compress(idx(NOISE[:10])), "xz -d"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_before_memory_is_taken(tmp_path, content, message):
    (tmp_path / "bad").write_bytes(content)
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=f"bad.*{message}"):
            data.read_idx(tmp_path / "bad")
        assert tracemalloc.get_traced_memory()[1] < 8_000_000
    finally:
        tracemalloc.stop()


def test_mnist_reads_the_usual_spellings_and_checks_the_pairs(tmp_path):
    images, labels = idx(np.full((3, 28, 28), 255, "uint8")), idx(np.uint8([1, 2, 3]))
    (tmp_path / "t10k-labels-idx1-ubyte").mkdir()
    (tmp_path / "train-images-idx3-ubyte.gz").write_bytes(gzipped(images))
    (tmp_path / "train-labels-idx1-ubyte").write_bytes(labels)
    (tmp_path / "t10k-images.idx3-ubyte").write_bytes(images)
    (tmp_path / "t10k-labels-idx1-ubyte" / "t10k-labels.idx1-ubyte").write_bytes(labels)
    for x, y in data.mnist(tmp_path):
        assert_same(x, np.ones((3, 28, 28), "float32"))
        assert_same(y, np.int64([1, 2, 3]))
    (tmp_path / "train-labels-idx1-ubyte").write_bytes(idx(np.uint8([1])))
    with pytest.raises(ValueError, match="each of 3 images"):
        data.mnist(tmp_path)


def test_missing_data_says_how_to_get_it(tmp_path):
    with pytest.raises(FileNotFoundError, match="apt install dataset-fashion-mnist"):
        data.fashion_mnist(tmp_path)
    with pytest.raises(FileNotFoundError, match="train-images-idx3-ubyte.gz.*Download"):
        data.mnist(tmp_path / "nowhere")


@pytest.mark.skipif(not os.path.isdir(datasets._DEBIAN_FASHION_MNIST), reason="Debian's package is not installed")
@pytest.mark.slow
def test_fashion_mnist_finds_debians_package():
    (x_train, y_train), (x_test, y_test) = data.fashion_mnist()
    assert (x_train.shape, x_test.shape, x_train.max()) == ((60000, 28, 28), (10000, 28, 28), 1)
    assert (set(np.bincount(y_train)), set(np.bincount(y_test))) == ({6000}, {1000})
