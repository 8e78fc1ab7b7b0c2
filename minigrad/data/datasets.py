"""Image data sets. Each gives `(x_train, y_train), (x_test, y_test)`: float32 pixels in [0, 1], int64 labels."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TypeAlias

import numpy as np

from minigrad.data.idx import read_idx

Split: TypeAlias = tuple[np.ndarray, np.ndarray]
Folder: TypeAlias = str | os.PathLike[str]

_BUNDLED = Path(__file__).parent / "bundled"
_DEBIAN_FASHION_MNIST = "/usr/share/datasets/fashion-mnist"
# `read_idx` reads the first two kinds, and says how to unpack the others.
_ENDINGS = ("", ".gz", ".xz", ".bz2", ".zst", ".zip")
_FILES = ("train-images-idx3-ubyte", "train-labels-idx1-ubyte", "t10k-images-idx3-ubyte", "t10k-labels-idx1-ubyte")


def digits() -> tuple[Split, Split]:
    """1,797 handwritten digits of 8 by 8 pixels, each a row of 64 (Alpaydin and Kaynak, UCI, CC BY 4.0).

    The first 1,437 of `default_rng(0).permutation(1797)` train and the other 360 test. Both halves
    share writers, so the test accuracy is higher than it would be on a new person's handwriting.

    >>> (x_train, y_train), (x_test, y_test) = mg.data.digits()
    >>> x_train.shape, y_test.shape
    ((1437, 64), (360,))
    """
    order = np.random.default_rng(0).permutation(1797)
    x = read_idx(_BUNDLED / "digits-images-idx2-ubyte.gz")[order].astype(np.float32) / 16
    y = read_idx(_BUNDLED / "digits-labels-idx1-ubyte.gz")[order].astype(np.int64)
    return (x[:1437], y[:1437]), (x[1437:], y[1437:])


def fashion_mnist(folder: Folder | None = None) -> tuple[Split, Split]:
    """60,000 and 10,000 pictures of clothes, 28 by 28 (Zalando Research, MIT licence).

    They are read from the four IDX files in `folder`, or from where Debian's package puts them.
    """
    return _load(
        "Fashion-MNIST",
        _DEBIAN_FASHION_MNIST if folder is None else folder,
        "On Debian or Ubuntu, run `sudo apt install dataset-fashion-mnist`. Elsewhere, download the four .gz "
        "files from https://github.com/zalandoresearch/fashion-mnist and pass their folder.",
    )


def mnist(folder: Folder) -> tuple[Split, Split]:
    """60,000 and 10,000 handwritten digits, 28 by 28 (LeCun, Cortes and Burges), from IDX files in `folder`."""
    return _load(
        "MNIST", folder, "Download the four .gz files linked from https://github.com/cvdfoundation/mnist into it."
    )


def _find(folder: Path, name: str) -> Path | None:
    # Unpacking tools and mirrors vary the name, or make a folder of it; torchvision adds raw/.
    spellings = [stem + ending for stem in (name, name.replace("-idx", ".idx")) for ending in _ENDINGS]
    places = (folder, folder / name, folder / "raw")
    return next((place / file for place in places for file in spellings if (place / file).is_file()), None)


def _load(title: str, folder: Folder, advice: str) -> tuple[Split, Split]:
    folder = Path(folder).expanduser()
    found = {name: path for name in _FILES if (path := _find(folder, name))}
    if missing := [f"{name}.gz" for name in _FILES if name not in found]:
        raise FileNotFoundError(f"{title} is not in '{folder}': no {', '.join(missing)}. {advice}")
    paths = list(found.values())
    return _read_split(*paths[:2]), _read_split(*paths[2:])


def _read_split(images_path: Path, labels_path: Path) -> Split:
    images, labels = read_idx(images_path), read_idx(labels_path)
    if images.dtype != np.uint8 or images.shape[1:] != (28, 28):
        raise ValueError(f"'{images_path}' should hold 28 by 28 bytes an image, not {images.dtype} {images.shape}.")
    if labels.dtype.kind not in "iu" or labels.shape != images.shape[:1]:
        raise ValueError(
            f"'{labels_path}' should hold a label for each of {len(images)} images, not {labels.dtype} {labels.shape}."
        )
    return np.divide(images, 255, dtype=np.float32), labels.astype(np.int64)
