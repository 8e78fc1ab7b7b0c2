"""Reading the IDX file format, in which MNIST and similar data sets are published.

A file holds one array. It starts with two zero bytes, a byte that gives the element type, and a byte that gives the
number of axes. The size of each axis follows as a 32-bit integer, and then the elements. All numbers are big-endian.
"""

from __future__ import annotations

import gzip
import io
import math
import os
import struct
import zlib

import numpy as np

# The NumPy dtype for each code of an element type.
_DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_CHUNK = 1 << 20  # The data is read this many bytes at a time.
# gzip's algorithm, deflate, cannot pack more bytes than this into one.
_BEST_GZIP_RATIO = 1032
# Formats that a user may pass by mistake, by their first two bytes. Each text says what the file is, and what to do.
_OTHER_FORMATS = {
    b"PK": "a zip archive: unpack it",
    b"7z": "a 7-Zip archive: unpack it",
    b"\x1f\x8b": "gzipped twice: unpack it once",
    b"\xfd7": "compressed with xz: unpack it with `xz -d`",
    b"BZ": "compressed with bzip2: unpack it with `bzip2 -d`",
    b"\x28\xb5": "compressed with Zstandard: unpack it with `zstd -d`",
}


def read_idx(path: str | os.PathLike[str]) -> np.ndarray:
    """Return the NumPy array that is stored in an IDX file, the format of MNIST.

    Args:
        path: The file. It may be gzipped, which is recognised from its contents rather than its name.

    Raises:
        ValueError: The file is not IDX, or does not hold exactly as much data as its header claims. This is checked
            before memory is taken for the array.

    Examples:
        >>> import pathlib, tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     path = pathlib.Path(folder, "labels-idx1-ubyte")
        ...     _ = path.write_bytes(bytes([0, 0, 8, 1, 0, 0, 0, 3, 7, 2, 1]))  # bytes, one axis of size 3, the data
        ...     mg.data.read_idx(path).tolist()
        [7, 2, 1]
    """
    if os.path.isdir(path):
        raise IsADirectoryError(f"Cannot read '{os.fspath(path)}' as IDX: it is a folder. Add the name of a file.")
    with open(path, "rb") as file:
        file_size = os.fstat(file.fileno()).st_size
        is_gzip = file.read(2) == b"\x1f\x8b"
        file.seek(0)
        try:
            return _read(gzip.GzipFile(fileobj=file) if is_gzip else file, file_size)
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            problem = f"its gzip data is truncated or damaged ({error}). Download it again"
        except ValueError as error:
            problem = str(error)
    raise ValueError(f"Cannot read '{os.fspath(path)}' as IDX: {problem}.")


def _read(stream: io.BufferedIOBase, file_size: int) -> np.ndarray:
    """Read the array from an open stream. `file_size` is the size on disk, before any unpacking.

    The message of each `ValueError` is a clause, which `read_idx` completes with the file's name.
    """
    magic = stream.read(4)
    if len(magic) < 4:
        raise ValueError("it is empty, or truncated inside its header")
    type_code, ndim = magic[2:]
    if magic[:2] != b"\0\0" or type_code not in _DTYPES or ndim > 32:
        kind = _OTHER_FORMATS.get(magic[:2])
        raise ValueError(f"it is {kind}" if kind else f"it starts with {magic!r}, which is not an IDX header")
    sizes = stream.read(4 * ndim)
    if len(sizes) < 4 * ndim:
        raise ValueError("it is truncated inside its header")
    shape = struct.unpack(f">{ndim}I", sizes)
    dtype = np.dtype(_DTYPES[type_code])

    # A damaged header could claim a huge array, so compare the bytes that it claims with the bytes that the file holds.
    claimed = math.prod(shape) * dtype.itemsize
    start = stream.tell()
    claim = f"its header claims shape {shape}, which is {claimed:,} bytes"
    if not isinstance(stream, gzip.GzipFile):
        held = file_size - start
    elif claimed > file_size * _BEST_GZIP_RATIO:
        raise ValueError(f"{claim}, more than a gzip file of {file_size:,} bytes can hold. It is truncated or damaged")
    else:
        # Only unpacking tells how much a gzip file holds, so unpack it once without keeping anything.
        held = 0
        while held <= claimed and (chunk := stream.read(_CHUNK)):
            held += len(chunk)
        stream.seek(start)
    if held < claimed:
        raise ValueError(f"{claim}, but it holds only {held:,}. It is truncated: download it again")
    if held > claimed:
        raise ValueError(f"{claim}, but it holds more. The header is wrong, or two files were joined")

    data = np.empty(claimed, np.uint8)
    for offset in range(0, claimed, _CHUNK):
        chunk = stream.read(_CHUNK)
        data[offset : offset + _CHUNK] = np.frombuffer(chunk, np.uint8)
    return data.view(dtype).reshape(shape).astype(dtype.newbyteorder("="), copy=False)
