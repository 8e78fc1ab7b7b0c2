"""The ready-made data sets of images. They are read from local files, and nothing is downloaded.

Each function returns `(x_train, y_train), (x_test, y_test)` as NumPy arrays, with float32 pixels in [0, 1] and int64
labels. The files are in the IDX format, which `idx.py` reads.
"""

from __future__ import annotations

import os
from pathlib import Path
from typing import TypeAlias

import numpy as np

from minigrad.data.idx import read_idx

Split: TypeAlias = tuple[np.ndarray, np.ndarray]  # The images and their labels.
Folder: TypeAlias = str | os.PathLike[str]

_BUNDLED = Path(__file__).parent / "bundled"
_DEBIAN_FASHION_MNIST = "/usr/share/datasets/fashion-mnist"
# `read_idx` reads files with the first two endings. The others are looked for so that its error can say how to unpack
# them.
_ENDINGS = ("", ".gz", ".xz", ".bz2", ".zst", ".zip")
_FILES = ("train-images-idx3-ubyte", "train-labels-idx1-ubyte", "t10k-images-idx3-ubyte", "t10k-labels-idx1-ubyte")


def digits() -> tuple[Split, Split]:
    """Return 1,797 handwritten digits of 8 by 8 pixels, which are bundled with minigrad.

    The first 1,437 images in the order `default_rng(0).permutation(1797)` form the training set, and the other 360 form
    the test set. The same people wrote both sets, so the test accuracy is higher than it would be on a new person's
    handwriting. The data is by Alpaydin and Kaynak, from the UCI repository, under the licence CC BY 4.0.

    Returns:
        The NumPy arrays `(x_train, y_train), (x_test, y_test)`. Each image is a row of 64 float32 pixels in [0, 1], and
        each label is an int64.

    Examples:
        >>> (x_train, y_train), (x_test, y_test) = mg.data.digits()
        >>> x_train.shape, y_test.shape
        ((1437, 64), (360,))
    """
    order = np.random.default_rng(0).permutation(1797)
    x = read_idx(_BUNDLED / "digits-images-idx2-ubyte.gz")[order].astype(np.float32) / 16
    y = read_idx(_BUNDLED / "digits-labels-idx1-ubyte.gz")[order].astype(np.int64)
    return (x[:1437], y[:1437]), (x[1437:], y[1437:])


def fashion_mnist(folder: Folder | None = None) -> tuple[Split, Split]:
    """Read Fashion-MNIST, which has 60,000 pictures of clothes for training and 10,000 for testing.

    The data is by Zalando Research, under the MIT licence. minigrad does not download it.

    Args:
        folder: The folder that holds the four IDX files. The default is where Debian's package `dataset-fashion-mnist`
            puts them.

    Returns:
        The NumPy arrays `(x_train, y_train), (x_test, y_test)`. Each image is 28 by 28 float32 pixels in [0, 1], and
        each label is an int64.

    Examples:
        >>> (x_train, y_train), (x_test, y_test) = mg.data.fashion_mnist()  # doctest: +SKIP
        >>> x_train.shape  # doctest: +SKIP
        (60000, 28, 28)
    """
    return _load(
        "Fashion-MNIST",
        _DEBIAN_FASHION_MNIST if folder is None else folder,
        "On Debian or Ubuntu, run `sudo apt install dataset-fashion-mnist`. Elsewhere, download the four .gz "
        "files from https://github.com/zalandoresearch/fashion-mnist and pass their folder.",
    )


def mnist(folder: Folder) -> tuple[Split, Split]:
    """Read MNIST, which has 60,000 handwritten digits for training and 10,000 for testing.

    The data is by LeCun, Cortes and Burges. minigrad does not download it.

    Args:
        folder: The folder that holds the four IDX files, which may be gzipped.

    Returns:
        The NumPy arrays `(x_train, y_train), (x_test, y_test)`. Each image is 28 by 28 float32 pixels in [0, 1], and
        each label is an int64.

    Examples:
        >>> (x_train, y_train), (x_test, y_test) = mg.data.mnist("~/mnist")  # doctest: +SKIP
        >>> x_train.shape  # doctest: +SKIP
        (60000, 28, 28)
    """
    return _load(
        "MNIST", folder, "Download the four .gz files linked from https://github.com/cvdfoundation/mnist into it."
    )


def _find(folder: Path, name: str) -> Path | None:
    """Return the path of the IDX file `name` in `folder`, under any of its usual spellings, or None."""
    # Unpacking tools and mirror sites vary the name, or put the file in a folder of that name. torchvision uses raw/.
    spellings = [stem + ending for stem in (name, name.replace("-idx", ".idx")) for ending in _ENDINGS]
    places = (folder, folder / name, folder / "raw")
    return next((place / file for place in places for file in spellings if (place / file).is_file()), None)


def _load(title: str, folder: Folder, advice: str) -> tuple[Split, Split]:
    """Read a data set's four files from `folder`. If any is missing, the error ends with `advice`."""
    folder = Path(folder).expanduser()
    found = {name: path for name in _FILES if (path := _find(folder, name))}
    missing = [f"{name}.gz" for name in _FILES if name not in found]
    if missing:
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
